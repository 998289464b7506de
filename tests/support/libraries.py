"""Imports a library that would otherwise go to the network as it is imported."""

import contextlib
import importlib
import logging
import sys

from torch.distributions import Distribution


def import_bitsandbytes():
    """On some CPUs it fetches a kernel from a hub, if it finds `kernels`. PEFT imports it for any adapter."""
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    validates = Distribution._validate_args  # its import of Dynamo turns that off
    try:
        with contextlib.suppress(ImportError):
            importlib.import_module("bitsandbytes")
    finally:
        Distribution.set_default_validate_args(validates)
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
