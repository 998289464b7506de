"""The sharded tensors that users hold, and their moves outside a step.

A plain tensor, a `DTensor` or a `FlatShard` goes in, and a `TensorSpec` with this rank's piece comes out, or
the reverse. It may import `ranks`, and the folders before `runtime`.
"""
