"""Checkpoints: atomic, verified, and readable by `torch.distributed.checkpoint`."""
