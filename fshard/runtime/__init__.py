"""A program on real ranks. Imports run from `calls` to `tensors` to `ranks`."""
