"""Turns the schedule, which all ranks share, into one rank's program: calls on plain local tensors.

driver.py has the order of the passes. Each returns a new program, and none needs a process group.
It may import passes/stages/, passes/schedule/, passes/propagate/, and the folders before passes/.
"""

from fshard.passes.lower.driver import lower
from fshard.passes.lower.program import Collective, Program

__all__ = ["Collective", "Program", "lower"]
