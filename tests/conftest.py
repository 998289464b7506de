import gc
import os
from collections.abc import Iterator

import pytest
import torch

from fshard.capture.closure import reach
from support import Pools, pool
from support.libraries import import_bitsandbytes

torch.set_num_threads(1)
import_bitsandbytes()
os.environ["FSHARD_VERIFY"] = "1"  # the ranks inherit it
# A pytest-xdist worker has a thread of its own, which the tracer would take for one of the user's.
reach._OPAQUE += ("execnet.",)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Iterator[None]:
    """Keeps the cycle collector from walking the imported modules, which last as long as the process."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True)
def _marks_reach_the_ranks(request: pytest.FixtureRequest) -> None:
    filters = [line.split(":") for mark in request.node.iter_markers("filterwarnings") for line in mark.args]
    pool.IGNORED_BY_TEST[:] = [parts[1] for parts in filters if parts[0] == "ignore" and parts[1:2] > [""]]


@pytest.fixture(scope="session")
def ranks(pytestconfig: pytest.Config) -> Iterator[Pools]:
    """`ranks(n).run(fn, *args)` calls `fn` on `n` Gloo ranks, and returns their results."""
    filters = [line.split(":") for line in pytestconfig.getini("filterwarnings")]
    pools = Pools([parts[1] for parts in filters if parts[0] == "ignore"])
    yield pools
    pools.close()
