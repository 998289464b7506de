"""One rank's program: plain tensors at local shapes, and collectives."""

from fshard.passes.lower.driver import lower
from fshard.passes.lower.program import Collective, Program

__all__ = ["Collective", "Program", "lower"]
