import pytest
import torch

from fshard import CheckpointError
from fshard.hf.conversions import Conversion, Translation
from fshard.io.converting import translated
from fshard.io.safetensors import list_tensors

save_file = pytest.importorskip("safetensors.torch").save_file

TENSORS = {"a": torch.arange(24.0).view(4, 6), "b": -torch.arange(24.0).view(4, 6)}


def converted(folder, function):
    save_file(TENSORS, folder / "model.safetensors")
    conversion = Conversion(("a", "b"), lambda tensors: {"c": function(*tensors)})
    return translated(list_tensors(folder), Translation({}, [conversion]))[0]["c"]


@pytest.mark.parametrize(
    ("function", "from_file"),
    [
        (lambda a, b: a.chunk(2, 1)[1].contiguous(), True),
        (lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], -2), True),
        (lambda a, b: a.view(2, 2, 6).transpose(0, 1).reshape(4, 6)[1:], True),
        (lambda a, b: torch.cat([a.t().clone(), b.t()]), False),
        (lambda a, b: torch.cat([a, b]).mul_(2), False),
        (lambda a, b: torch.cat([a, b.double()]), False),
        (lambda a, b: a.view(torch.int16), False),
        (lambda a, b: torch.cat([a, a.new_zeros(1, 6)]), False),
    ],
)
def test_a_result_has_the_values_that_its_conversion_computes(tmp_path, function, from_file):
    stored = converted(tmp_path, function)
    torch.testing.assert_close(stored.whole(), function(*TENSORS.values()), rtol=0, atol=0)
    assert all(extent.source == tmp_path / "model.safetensors" for extent in stored.extents) == from_file


def test_a_conversion_that_fails_names_its_source(tmp_path):
    with pytest.raises(CheckpointError, match="a can't be converted"):
        converted(tmp_path, lambda a, b: torch.stack([a, b[1:]]))
