"""Makes the custom ops that every rank runs draw the same random values on each.

Such an op may draw from torch's default generators, which the ranks may have seeded differently.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fshard.runtime.ranks.comm import Communicator


@contextmanager
def drawing_alike(comm: Communicator, stage_axis: int | None = None) -> Iterator[None]:
    """Seeds the generators from the first rank's for the block, unless they are alike already.

    They are then put back, and advanced only if the block has drawn. In a pipeline each position draws
    other values, and a rank can't tell whether another has drawn, so all advance.
    """
    generators = [torch.default_generator]
    if comm.device.type == "cuda":
        generators.append(torch.cuda.default_generators[comm.device.index or 0])
    saved, code = [generator.get_state() for generator in generators], _code(generators)
    differ, seed = comm.control.agree("the random state of a step's custom ops", (), key=code, detail=code)
    if stage_axis is not None:
        seed += 1 + comm.coords[stage_axis]
    elif not differ:
        yield
        return
    seeded = _code([generator.manual_seed(seed) for generator in generators])
    try:
        yield
    finally:
        drew = _code(generators) != seeded
        for generator, state in zip(generators, saved, strict=True):
            generator.set_state(state)
        if drew or stage_axis is not None:
            torch.rand((), device="cpu")


def _code(generators: list[torch.Generator]) -> int:
    """Returns a checksum of their states, of 62 bits."""
    data = b"".join(generator.get_state().numpy().tobytes() for generator in generators)
    return zlib.crc32(data) << 30 ^ zlib.adler32(data)
