"""Writes and reads checkpoints: atomic, verified, and readable by `torch.distributed.checkpoint`.

A tree goes in at `saving` and comes out at `loading`. docs/checkpoints.md gives the format. It may import
`runtime` and the folders before it.
"""
