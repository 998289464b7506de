"""Records a call as other ops, where the op itself hides a write, reads data or could not be split.

In: the recorder, and a call's arguments by name. Out: the call's result, or NotImplemented to record it as
it is. `table` lists those that the dispatcher sees, and `scalars` those that are caught in Python.

It may import `errors`, `compat`, `ir`, and the recorder with what that imports.
"""
