"""Finds what a step reads and changes beyond its arguments: its closure, in a wide sense.

In: the step's function, and each function and module that runs while it is traced.
Out: the closed-over tensors that are inputs of the graph, how to read each afresh on a later call, and a
check that the trace is still valid.

A holder (`holders`) is a variable, attribute or entry. `reach` walks from holder to holder and takes
snapshots. `watcher` feeds it as the step runs, and `tensors` turns what it found into inputs and outputs.
`gradients` follows `.grad`, and `frozen` random generators and `torch.optim` objects.

`reads` follows the Python values that the step reads, with what `uses` finds in its bytecode and `objects`
knows of Python's own classes. `records` keeps them, and `guards` checks them before each call.

It may import `errors`, `compat`, `trees`, `ir`, and the recorder with what that imports.
"""
