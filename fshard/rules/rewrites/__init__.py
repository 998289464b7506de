"""Ops restated as other ops, for inputs that are split in a way that the op itself can't take.

A rewrite is traced at global shapes, so its counts are global and any number of axes may split it.
"""

from collections.abc import Mapping

from fshard.graph import Target
from fshard.rules.rewrites import layers, losses, reductions, segments

REWRITES: Mapping[Target, Target] = {
    **reductions.REWRITES,
    **losses.REWRITES,
    **layers.REWRITES,
    **segments.REWRITES,
}
