"""fshard's fakes read as torch's do, and no kernel runs on them."""

import pytest
import torch

from fshard.compat.fakes import Fakes, Geometry, change_geometry, geometry_of, is_fake
from fshard.compat.tensors import storage_id

CPU, HUGE = torch.device("cpu"), 1 << 20


@pytest.mark.parametrize("device", ["cpu", "meta", "cuda:1"])
def test_an_alias_shares_its_storage_and_has_its_own_geometry(device):
    fakes, device = Fakes(), torch.device(device)
    base = fakes.empty((4, 6), torch.complex64, device)
    geometry = Geometry((3, 2), (2, 6), 1, torch.complex64, conj=True)
    alias = fakes.make(geometry, device, base.untyped_storage())
    assert (geometry_of(alias), alias.device, alias.is_cuda) == (geometry, device, device.type == "cuda")
    assert storage_id(alias) == storage_id(base)
    assert fakes.owns(alias) and not Fakes().owns(alias)


def test_a_fake_that_outlives_its_trace_still_gives_fakes():
    fake = Fakes().empty((HUGE, HUGE), torch.float32, CPU)
    result = (fake @ fake).sum(0)
    assert is_fake(result) and result.shape == (HUGE,)
    assert "size=" in repr(fake)


def test_growing_a_fake_allocates_nothing():
    fake = Fakes().empty((0,), torch.float32, CPU)
    fake.memo = "stale"
    change_geometry(torch.ops.aten.resize_.default, (fake, [HUGE, HUGE]), {})
    assert (fake.shape, fake.untyped_storage().nbytes(), fake.memo) == ((HUGE, HUGE), 4 * HUGE**2, None)
