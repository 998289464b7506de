"""Initialises a model that is on the meta device, and is never whole in memory.

A model and its `init` go in. Out comes this rank's piece of each leaf, with the same values on any mesh.
It may import `io.matching`, `io.safetensors`, `runtime` and the folders before it.
"""
