"""The sharded tensors that users hold, and their moves outside a step."""
