import pytest
import torch
import torch.distributed as dist
from torch import nn

import fshard
from fshard import CheckpointError, Place, Shard, Wrap
from fshard.io import safetensors as reading
from support import mesh

save_file = pytest.importorskip("safetensors.torch").save_file


def build(device):
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(9, 5), nn.Conv1d(5, 7, 3), nn.BatchNorm1d(7), nn.Linear(5, 9))
    model[3].weight = model[0].weight
    model[2].running_var.uniform_()
    return model


def state():
    return {name: x for name, x in build("cpu").state_dict().items() if name != "0.weight"}


def load(path, **options):
    return fshard.gather(
        fshard.distribute(build("meta"), mesh(dp=2), lambda node: None, weights=path, **options)
    )


def check_reads(path, axes, patterns):
    model, counts, read_at = build("meta").double(), [], reading._read_at
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_BUFFER_BYTES", 40)
        patch.setattr(reading, "_read_at", lambda *args: counts.append(read_at(*args)) or counts[-1])
        params = fshard.distribute(model, mesh(**axes), fshard.path_policy(patterns), weights=path)
    expected = build("cpu").double()
    torch.testing.assert_close(fshard.gather(params), dict(expected.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    own = sum(x.numel() * 4 for x in fshard.to_local(params).values())
    assert sum(counts) == own + sum(x.nbytes for x in build("cpu").buffers())


@pytest.mark.parametrize(
    ("axes", "patterns"),
    [
        ({"dp": 4}, {"1": Wrap()}),
        ({"dp": 4}, {"": Wrap(layout="rows")}),
        ({"dp": 2, "tp": 2}, {"1.weight": Place(tp=Shard(1)), "0.weight": Place(tp=Shard(0))}),
        ({"a": 2, "b": 2}, {"1.weight": Place(a=Shard(2), b=Shard(0))}),
    ],
)
def test_each_rank_reads_exactly_its_own_bytes(ranks, tmp_path, axes, patterns):
    save_file(state(), tmp_path / "model.safetensors")
    ranks(4).run(check_reads, tmp_path, axes, patterns)


def check_errors(folder):
    with pytest.raises(CheckpointError) as caught:
        load(folder / "unfit.safetensors")
    assert str(caught.value).splitlines()[1:4] == [
        "  Missing: 1.bias",
        "  Extra: other",
        "  Misshapen: 3.bias (stored f32[2], wanted f32[9])",
    ]
    for name, message in [
        ("untied.safetensors", "unequal: 0.weight = 3.weight"),
        ("cut.safetensors", "it ends before"),
        ("text.safetensors", "no header"),
        ("nothing", "doesn't exist"),
        ("", "Name the file"),
        ("nothing" if dist.get_rank() else "good.safetensors", "doesn't exist"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(folder / name)


def test_weights_that_do_not_fit_are_listed_on_every_rank(ranks, tmp_path):
    unfit = state() | {"other": torch.ones(1), "3.bias": torch.ones(2)}
    del unfit["1.bias"]
    for name, tensors in {
        "good": state(),
        "unfit": unfit,
        "untied": state() | {"0.weight": torch.ones(9, 5)},
    }.items():
        save_file(tensors, tmp_path / f"{name}.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "good.safetensors").read_bytes()[:-1])
    (tmp_path / "text.safetensors").write_text("version https://git-lfs")
    ranks(2).run(check_errors, tmp_path)


def ones(module):
    for p in module.parameters(recurse=False):
        p.view(-1).fill_(1)


def test_init_writes_only_what_the_weights_lack(ranks, tmp_path):
    path, tensors = tmp_path / "part.safetensors", state()
    del tensors["1.bias"]
    save_file(tensors, path)
    expected = dict(build("cpu").named_parameters())
    torch.testing.assert_close(ranks(2).run(load, path, init=ones)[1], expected | {"1.bias": torch.ones(7)})
    save_file(tensors | {"other": torch.ones(1)}, path)
    got = ranks(2).run(load, path, strict=False)[1]
    assert 0 < got["1.bias"].abs().max() < 15**-0.5
    torch.testing.assert_close(got, expected | {"1.bias": got["1.bias"]})
