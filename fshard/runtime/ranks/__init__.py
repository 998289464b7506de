"""Processes, meshes, and the groups through which they talk."""
