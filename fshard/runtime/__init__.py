"""Runs programs on real ranks.

A call's tensors go in, and its results come out. What to run is decided by `passes` and `planner`: this
folder only starts processes, binds programs to groups and memory, and wraps what they return. It may import
every folder but `io`. Within it, imports run from `generation` to `calls` to `tensors` to `ranks`.
"""
