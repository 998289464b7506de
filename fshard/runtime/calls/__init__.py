"""Makes one call of a sharded step.

Arguments go in at `sharded`. `dispatch` finds their entry, with `cache`, `builder` and `agreement` the first
time, `symbolic` for changing sizes, and `reads` for what the step asks of its batch. In `entry`, `operands`
turns them into buffers, `executable` runs the program, and `operands` wraps the results. `recovery` takes
over on a rank that fails. It may import `tensors`, `ranks`, and the folders before `runtime`.
"""
