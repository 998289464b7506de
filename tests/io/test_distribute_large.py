"""Large leaves: each rank computes only its share, and gets the values of running `init` on the whole."""

import copy
import hashlib
import itertools
import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import optree
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.dlpack import to_dlpack

import fshard
from fshard import Place, Shard, Wrap
from fshard.io.init import expressions
from fshard.io.init.twister import jumped
from support import mesh

ROWS, WIDTH = 1031, 517  # no multiple of a tile, a vector or the ranks


@pytest.mark.parametrize("drawn", [0, 1, 623, 624])
@pytest.mark.parametrize("words", [0, 1, 624, 625, 30_000, 1_234_567])
def test_a_jump_is_the_same_as_drawing(drawn, words):
    walker = torch.Generator().manual_seed(2**40 + 1)
    torch.rand(drawn, generator=walker)
    jumper = torch.Generator().set_state(jumped(walker.get_state(), words))
    torch.rand(words, generator=walker)
    assert torch.equal(torch.rand(1300, generator=jumper), torch.rand(1300, generator=walker))


class Experts(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(3, 301, WIDTH, dtype=dtype))

    def reset_parameters(self):
        for expert in self.weight:
            nn.init.xavier_normal_(expert)


def build(device="meta", dtype=torch.float32):
    with torch.device(device):
        table = nn.Embedding(ROWS, WIDTH, padding_idx=700, dtype=dtype)
        return nn.Sequential(table, nn.Linear(WIDTH, ROWS, dtype=dtype), Experts(dtype))


def on_one_device(model, init, seed=0):
    """What `distribute` promises: `init` on the whole model, seeded for each module by its path."""

    def visit(path, module):
        for name, child in module.named_children():
            visit(f"{path}.{name}".lstrip("."), child)
        digest = hashlib.blake2b(f"{seed} {path}".encode(), digest_size=8).digest()
        torch.manual_seed(int.from_bytes(digest))
        init(module)

    with torch.no_grad():
        visit("", model)
    return {name: x.detach() for name, x in model.named_parameters()}


def distributed(model, axes, patterns, init):
    """The values, and the elements that this rank drew for each one of the model's."""
    drawn, compute = [], expressions._Evaluator._compute

    def counted(self, node, tile):
        values = compute(self, node, tile)
        drawn.append(len(values) * (node.state is not None))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expressions._Evaluator, "_compute", counted)
        params = fshard.distribute(model, mesh(**axes), fshard.path_policy(patterns), init=init)
    whole = {name: x.detach() for name, x in fshard.gather(params).items()}
    return whole, sum(drawn) / sum(x.numel() for x in whole.values())


def each_weight(fill):
    """An `init` from a function of one weight. The bias shows where the generator has got to."""

    def init(module):
        if hasattr(module, "weight"):
            fill(module.weight)
        if hasattr(module, "bias"):
            module.bias.normal_()

    return init


def own_reset():
    return lambda module: getattr(module, "reset_parameters", lambda: None)()


def with_state():
    generator, depths = torch.Generator().manual_seed(5), itertools.count(1)
    return each_weight(lambda w: w.normal_(generator=generator).div_(next(depths)))


def rescaled_by_the_parent():
    def init(module):
        own_reset()(module)
        if isinstance(module, nn.Sequential):
            module[0].weight.data.mul_(torch.tensor(0.5)).tanh_()
            module[1].weight.copy_(module[0].weight + 1)

    return init


def replaced():
    def init(module):
        if hasattr(module, "weight"):
            module.weight = nn.Parameter(torch.randn(module.weight.shape).mul(0.02).to(module.weight.dtype))
        if hasattr(module, "bias"):
            module.bias.uniform_()

    return init


def reseeded(w):
    for part in w.view(-1).chunk(2):
        torch.manual_seed(1)
        part.uniform_()


def through_numpy(w):
    values = torch.randn(w.shape)
    array = values.numpy()
    values.mul_(2)
    w.copy_(torch.from_numpy(np.abs(array)))


def read_by_python(w):
    first, second, third = (torch.rand(w.numel()) for _ in range(3))
    total = first.tolist()[-1] + torch.tensor([second[5], second[6]]).sum() + copy.deepcopy(third)[7]
    w.copy_(torch.as_tensor(torch.rand(w.shape), dtype=torch.float64)).add_(total)


def in_inference_mode(w):
    with torch.inference_mode():
        w.copy_(torch.randn(w.shape[::-1]).permute(*range(w.ndim)[::-1]).reshape(-1).view(w.shape))


def many_steps(w):
    w.normal_()
    for _ in range(100):
        w.add_(0.25)
    for row in w.view(-1, WIDTH)[::7]:
        row.uniform_()


def in_a_thread(w):
    scale, values = torch.rand(w.shape), torch.empty(w.shape)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: values.normal_(generator=torch.Generator().manual_seed(1)).mul_(scale)).result()
    w.copy_(values)


def in_a_running_pool():
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    return each_weight(lambda w: w.copy_(pool.submit(torch.neg, torch.rand(w.shape)).result()))


def under_another_default_dtype(w):
    torch.set_default_dtype(torch.float64)
    values = (torch.rand(w.shape) > 0.5) * 0.1
    torch.set_default_dtype(torch.float32)
    w.copy_((values - 0.1) * 1e9)


def native_accesses(export):
    def read_a_temporary(w):
        w.copy_(torch.from_dlpack(export(torch.rand(w.shape))))

    def write_a_temporary(w):
        values = torch.zeros(w.shape)
        torch.from_dlpack(export(values)).numpy()[0] = 3
        w.copy_(values)

    def write_a_leaf(w):
        torch.from_dlpack(export(w.normal_()[:])).numpy()[0] = 3

    return read_a_temporary, write_a_temporary, write_a_leaf


unseen_export = partial(to_dlpack)  # called from C, so no hook reports it


def computed_first(w):
    values = torch.rand(w.shape)
    values.data_ptr()
    w.copy_(torch.from_dlpack(unseen_export(values)))


def inside_an_extension(w):
    """optree's C++ function makes a tensor and takes its pointer, as an extension's kernel would."""
    pair = optree.tree_structure((0, 0))
    exported = pair.unflatten(map(unseen_export, map(torch.rand, [w.shape] * 2)))
    w.copy_(torch.from_dlpack(exported[0]) - torch.from_dlpack(exported[1]))


def in_a_running_daemon():
    jobs, results = queue.Queue(), queue.Queue()

    def work():
        for _ in range(3):  # one for each weight
            results.put(-jobs.get())

    def fill(w):
        jobs.put(torch.rand(w.shape))
        w.copy_(results.get())

    threading.Thread(target=work, daemon=True).start()
    return each_weight(fill)


def scripted(w):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        traced = torch.jit.trace(lambda x: (x * 2.0 + 1) / 3, torch.rand(w.shape))
    w.copy_(traced(torch.rand(w.shape)))


def weights(fill):
    return lambda: each_weight(fill)


SHARED = {
    "own": own_reset,
    "state": with_state,
    "parent": rescaled_by_the_parent,
    "replaced": replaced,
    "reseeded": weights(reseeded),
    "like": weights(lambda w: w.copy_(torch.where(torch.rand_like(w) < 0.5, torch.full_like(w, 2), 0))),
    "truncated": weights(lambda w: nn.init.trunc_normal_(w, std=0.02)),
}
OTHERS = {
    "rejecting": weights(lambda w: nn.init.trunc_normal_(w, a=-3, b=3)),
    "orthogonal": weights(lambda w: w.copy_(nn.init.orthogonal_(torch.empty(w.shape)))),
    "normalised": weights(lambda w: w.normal_().div_(w.norm())),
    "transposed": weights(lambda w: w.mT.normal_()),
    "broadcast": weights(lambda w: w.normal_().mul_(torch.rand(WIDTH))),
    "exponential": weights(lambda w: w.exponential_()),
    "numpy": weights(through_numpy),
    "python": weights(read_by_python),
    "inference": weights(in_inference_mode),
    "steps": weights(many_steps),
    "thread": weights(in_a_thread),
    **{fill.__name__: weights(fill) for fill in native_accesses(to_dlpack)},
    "computed first": weights(computed_first),
    "extension": weights(inside_an_extension),
    "daemon": in_a_running_daemon,
    "scripted": weights(scripted),
    "pool": in_a_running_pool,
    "default dtype": weights(under_another_default_dtype),
}
INITS = SHARED | OTHERS
COLUMNS = {"0.weight": Place(tp=Shard(1)), "1.weight": Place(tp=Shard(1)), "2.weight": Place(tp=Shard(1))}


def check_values(names, axes, patterns, dtype=torch.float32):
    for name in names:
        got, _ = distributed(build(dtype=dtype), axes, patterns, INITS[name]())
        expected = on_one_device(build("cpu", dtype), INITS[name]())
        torch.testing.assert_close(
            got, expected, rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", INITS)
def test_an_init_gives_the_values_of_one_device(ranks, name):
    ranks(3).run(check_values, [name], {"dp": 3}, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "patterns"),
    [
        ({"dp": 1}, {}),
        ({"dp": 2}, {"*": Wrap(layout="rows")}),
        ({"dp": 2}, {"": Wrap("no_shard")}),
        ({"tp": 3}, COLUMNS),
        ({"dp": 2, "tp": 2}, COLUMNS | {"1.weight": Place(tp=Shard(0))}),
        ({"dp": 2, "tp": 2}, COLUMNS | {"": Wrap(layout="rows")}),
        (
            {"ep": 2, "tp": 2},
            {"2.weight": Place(ep=Shard(0), tp=Shard(2)), "0.weight": Place(ep=Shard(1), tp=Shard(1))},
        ),
    ],
)
def test_so_does_every_layout(ranks, axes, patterns):
    ranks(int(np.prod(list(axes.values())))).run(check_values, ["parent", "truncated"], axes, patterns)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
def test_so_does_every_dtype(ranks, dtype):
    names = ["state", "reseeded"] if dtype.is_complex else ["own", "replaced", "like", "truncated"]
    ranks(2).run(check_values, names, {"tp": 2}, COLUMNS, dtype)


def share_drawn(name, axes, patterns):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expressions, "TILE", 1 << 12)  # so that whole tiles add little to a small share
        return distributed(build(), axes, patterns, INITS[name]())[1]


@pytest.mark.parametrize(
    ("name", "axes", "patterns"),
    [
        *((name, {"dp": 4}, {"*": Wrap()}) for name in SHARED),
        ("own", {"tp": 4}, COLUMNS),
        ("own", {"dp": 2, "tp": 2}, COLUMNS),
    ],
)
def test_a_rank_draws_only_its_share(ranks, name, axes, patterns):
    passes = 2 if name == "truncated" else 1  # one looks for values to reject
    for drawn in ranks(4).run(share_drawn, name, axes, patterns):
        assert 0.15 < drawn < passes / 4 + 0.08


def check_ranks_that_differ():
    def logged(w):
        w.normal_()
        if dist.get_rank() == 0:
            assert not w.isnan().any() and w.std() > 0.9
        w.mul_(2)

    got, _ = distributed(build(), {"tp": 2}, COLUMNS, each_weight(logged))
    torch.testing.assert_close(got, on_one_device(build("cpu"), each_weight(logged)), rtol=0, atol=0)

    def logged_and_rescaled(module):
        rescaled_by_the_parent()(module)
        if isinstance(module, nn.Embedding) and dist.get_rank() == 0:
            assert module.weight[0, 0].item()

    got, _ = distributed(build(), {"tp": 2}, COLUMNS, logged_and_rescaled)
    torch.testing.assert_close(got, on_one_device(build("cpu"), logged_and_rescaled), rtol=0, atol=0)
    generator = torch.Generator().manual_seed(dist.get_rank())
    init = each_weight(lambda w: nn.init.trunc_normal_(w, a=-4.5, b=4.5, generator=generator))
    got, _ = distributed(build(), {"tp": 2}, COLUMNS, init)
    assert all(x.abs().max() <= 4.5 for name, x in got.items() if "weight" in name)


def test_an_init_may_depend_on_the_rank(ranks):
    ranks(2).run(check_ranks_that_differ)


def check_kept():
    kept = []

    def keep(w):
        kept.append(torch.rand(w.shape))
        w.copy_(kept[-1])

    got, _ = distributed(build(), {"dp": 2}, {}, each_weight(keep))
    assert all(type(x) is torch.Tensor and torch.equal(x, got[f"{k}.weight"]) for k, x in enumerate(kept))


def test_a_tensor_that_init_keeps_has_its_values(ranks):
    ranks(2).run(check_kept)


def check_errors():
    def fail_on_one_rank(w):
        if dist.get_rank():
            raise ValueError("no such file")
        nn.init.trunc_normal_(w)

    with pytest.raises(fshard.CheckpointError, match=r"values: 0\.weight, 1\.weight, 2\.weight\. "):
        distributed(build(), {"dp": 2}, {"*": Wrap()}, each_weight(lambda w: w[1:].normal_()))
    with pytest.raises(ValueError if dist.get_rank() else fshard.FshardError, match="no such file"):
        distributed(build(), {"dp": 2}, {}, each_weight(fail_on_one_rank))
    with pytest.raises(RuntimeError, match=r"std >= 0"):
        distributed(build(), {"dp": 2}, {}, each_weight(lambda w: w.normal_(0, -1)))


def test_gaps_and_failures_raise_on_every_rank(ranks):
    ranks(2).run(check_errors)


def check_under_a_profiler():
    def profiler(*event):
        pass

    sys.setprofile(profiler)
    try:
        check_values(["read_a_temporary", "write_a_leaf"], {"dp": 2}, {})
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_an_init_may_run_under_a_profiler(ranks):
    ranks(2).run(check_under_a_profiler)


def check_unseen_access():
    for fill in native_accesses(unseen_export):
        with pytest.raises(fshard.CheckpointError, match=r"can't watch.*Call data_ptr"):
            distributed(build(), {"dp": 2}, {}, each_weight(fill))


def test_an_unseen_use_of_uncomputed_memory_is_refused(ranks):
    ranks(2).run(check_unseen_access)


def check_huggingface(family, head, options):
    import transformers

    config = getattr(transformers, f"{family}Config")(hidden_size=512, num_hidden_layers=1, **options)
    with torch.device("meta"):
        model = getattr(transformers, family + head)(config)
    expected = on_one_device(copy.deepcopy(model).to_empty(device="cpu"), model._init_weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expressions, "TILE", 1 << 12)
        got, drawn = distributed(model, {"dp": 4}, {"": Wrap(layout="rows")}, None)
    torch.testing.assert_close(got, {name: expected[name] for name in got}, rtol=0, atol=0)
    assert 0.2 < drawn < 0.6


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Llama", "ForCausalLM", {"vocab_size": 1000, "intermediate_size": 600, "pad_token_id": 3}),
        ("GPT2", "Model", {"vocab_size": 1000, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}),
        ("ViT", "Model", {"intermediate_size": 600, "num_attention_heads": 2}),
    ],
)
def test_hugging_face_initialisers_are_shared_too(ranks, family, head, options):
    pytest.importorskip("transformers")
    ranks(4).run(check_huggingface, family, head, options)
