"""Starts processes and meshes, and makes the groups through which they talk.

A `DeviceMesh` goes in. Out comes its `Communicator`: a `Group` along any axes, for tensors, and a
`ControlPlane`, for agreeing. It may import the folders before `runtime`.
"""
