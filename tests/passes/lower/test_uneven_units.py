"""Units of which a step wants only some members, or wants them in two dtypes, and units stored in rows."""

import contextlib
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad

import fshard
from fshard import Wrap, optim
from support import covering, mesh
from support.nccl import as_on_gpus, recorded

BLOCKS = ("b0", "b1", "b2")
TRAINED = {
    "all": lambda path, p: True,
    "adapters": lambda path, p: "lora" in path,
    "most": lambda path, p: "lora" not in path,
}


def weights(width, layers, device="cpu"):
    """In a unit's buffer, each adapter lies between two bases, and each scale between two biases."""
    shapes = {"base": (width, width), "lora": (2, width), "bias": (width,), "scale": (width,)}
    named = {
        f"{b}.l{k}.{name}": shape for b in BLOCKS for k in range(layers) for name, shape in shapes.items()
    }
    named |= {"embed": (3 * width + 1, width), "head": (3 * width + 1, width), "norm": (width,), "gain": ()}
    return {name: torch.randn(shape, dtype=torch.float64, device=device) / 3 for name, shape in named.items()}


def loss_of(params, tokens, narrow):
    """`narrow` rounds what autocast would: all but the embedding and the scales."""
    wide = ("embed", "scale", "norm", "gain")
    p = {k: x.float().double() if narrow and not k.endswith(wide) else x for k, x in params.items()}
    x = p["embed"][tokens]
    for layer in sorted({name.rpartition(".")[0] for name in p} - {""}):
        base, lora, bias, scale = (p[f"{layer}.{name}"] for name in ("base", "lora", "bias", "scale"))
        x = x + torch.tanh(x @ base + (x @ lora.T).sum(-1, keepdim=True) + bias) * scale
    return ((x * p["norm"]) @ p["head"].T * p["gain"]).square().mean()


def make_step(trained, narrow, update=True):
    optimizer = optim.sgd(0.01)

    def step(params, tokens):
        live, rest = fshard.partition(params, TRAINED[trained])
        grads = grad(lambda p: loss_of(p | rest, tokens, narrow))(live)
        if not update:
            return grads
        return params | optim.apply_updates(live, optimizer.update(grads, optimizer.init(live), live)[0])

    return step


def policy_of(wrap):
    return lambda node: node.path in ("", *BLOCKS) and wrap


def match_one_device(axes, wrap, on_gpus, trained, narrow, update):
    grid, policy = mesh(**axes), policy_of(wrap)
    whole, tokens = weights(7, 2), torch.randint(22, (12,))
    fn, params = make_step(trained, narrow, update), fshard.distribute(whole, grid, policy)
    with as_on_gpus() if on_gpus else contextlib.nullcontext():
        step = fshard.shard(fn, grid, policy, donate_argnums=(0,) * update)
        plan, result = step.plan(params, tokens), step(params, tokens)
        with recorded() as calls:
            result = step(result if update else params, tokens)
    expected = fn(fn(whole, tokens) if update else whole, tokens)
    torch.testing.assert_close(fshard.gather(result), expected, rtol=1e-5, atol=1e-6)
    if on_gpus and len(axes) == 1:  # the replicas of different shards have parts of different sizes
        assert calls == [(t.kind, t.nbytes) for c in plan.collectives for t in c.transfers]


SETTINGS = [
    (1, {"dp": 1}, Wrap()),
    (2, {"dp": 2}, Wrap("no_shard")),
    (3, {"dp": 3}, Wrap()),
    (3, {"dp": 3}, Wrap(layout="rows")),
    (4, {"dp": 4}, Wrap("shard_grad_op", reduce_dtype=torch.float32)),
    (4, {"node": 2, "gpu": 2}, Wrap(over="gpu")),
    (4, {"node": 2, "gpu": 2}, Wrap(layout="rows")),
]
STEPS = [("all", True, True), ("adapters", True, True), ("adapters", False, False), ("most", False, True)]


@pytest.mark.parametrize(("setting", "on_gpus", "step"), covering(SETTINGS, [False, True], STEPS))
def test_results_match_one_device_and_the_plan_lists_what_is_sent(ranks, setting, on_gpus, step):
    size, axes, wrap = setting
    ranks(size).run(match_one_device, axes, wrap, on_gpus, *step)


def planned(ranks, trained, narrow, layers=3, wrap=Wrap(), device="cuda"):
    """The parameters arrive as they would from `distribute`, which doesn't know what is trained."""
    flagged = {name: p.requires_grad_() for name, p in weights(512, layers, "meta").items()}
    step = fshard.shard(make_step(trained, narrow), fshard.abstract_mesh(device, dp=ranks), policy_of(wrap))
    return step.plan(flagged, torch.empty(ranks, dtype=torch.int64, device="meta"))


@pytest.mark.parametrize("ranks", [8, 1024])
def test_a_unit_in_two_dtypes_takes_two_collectives_and_the_root_one(ranks):
    plan, wide = planned(ranks, "all", True), planned(ranks, "all", False)
    gathers, stored = ({c.unit: c for c in p.collectives if c.kind == "all_gather"} for p in (plan, wide))
    matrices, scales = gathers["b0"].transfers
    assert matrices == ("all_gather", stored["b0"].nbytes // 2, 0)
    assert scales == ("broadcast" if ranks == 8 else "all_reduce", 3 * 512 * 8, 0)
    assert gathers[""].transfers == stored[""].transfers  # half is narrow, but on half of the ranks


def test_the_timeline_prices_each_call_of_the_backend():
    plan = planned(1024, "all", True)
    gather, begin, end = next(t for t in plan.timeline.transfers if t[0].unit == "b0")
    apart = [plan.hardware.exchange(kind, nbytes, [0], plan.mesh) for kind, nbytes, _ in gather.transfers]
    assert end - begin == pytest.approx(sum(apart))
    assert end - begin > 2 * plan.hardware.exchange("all_gather", gather.nbytes, [0], plan.mesh)


def test_on_a_gpu_the_copies_do_not_grow_with_the_members():
    def copies(layers, device):
        names = Counter(task.name for task in planned(8, "all", True, layers, device=device).tasks)
        return names["copy_"] + names["_foreach_copy_"]

    assert copies(2, "cuda") == copies(5, "cuda")
    assert copies(2, "cpu") < copies(5, "cpu")  # there, each is copied while it is still in the cache


def half_gradients(params, x):
    def loss(p):
        h = (x.bfloat16() @ p["first"].bfloat16()).tanh()
        return (h @ p["second"].bfloat16()).float().square().mean()

    return grad(loss)(params)


@pytest.mark.parametrize(("device", "ranks", "copies"), [("cuda", 8, 0), ("cuda", 1, 1), ("cpu", 8, 2)])
def test_gpus_write_half_precision_products_into_the_float32_buffer(device, ranks, copies):
    params = {name: torch.empty(64, 64, device="meta") for name in ("first", "second")}
    step = fshard.shard(half_gradients, fshard.abstract_mesh(device, dp=ranks), policy_of(Wrap()))
    tasks = step.plan(params, torch.empty(8, 64)).tasks
    assert sum(task.flops > 0 for task in tasks) == 5
    assert sum("copy_" in task.name and task.phase == "backward" for task in tasks) == copies


def half_gradients_match_one_device():
    params, x = {"first": torch.randn(5, 7), "second": torch.randn(7, 3)}, torch.randn(6, 5)
    with as_on_gpus():
        step = fshard.shard(half_gradients, mesh(dp=3), policy_of(Wrap()))
        result = step(params, x)
    torch.testing.assert_close(fshard.gather(result), half_gradients(params, x), rtol=2e-2, atol=2e-2)


def test_half_precision_products_match_one_device(ranks):
    ranks(3).run(half_gradients_match_one_device)


def test_the_gradients_of_a_large_head_and_embedding_are_not_held_together():
    def loss(params, tokens):
        p = {name: x.bfloat16() for name, x in params.items()}
        x = F.embedding(tokens, p["embed"])
        for block in BLOCKS:
            x = (x @ p[f"{block}.weight"]).tanh()
        return (x @ p["head"].T).float().square().mean()

    shapes = {"embed": (1 << 20, 256), "head": (1 << 20, 256)} | {f"{b}.weight": (256, 256) for b in BLOCKS}
    params = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    step = fshard.shard(grad(loss), fshard.abstract_mesh("cuda", dp=64), policy_of(Wrap()))
    table = params["head"].nbytes
    assert step.plan(params, torch.arange(64)).peak_bytes < 2.6 * table  # the buffer, and one in bfloat16


def test_rows_take_the_same_calls_on_any_number_of_ranks():
    few, many = (planned(ranks, "all", False, 1, Wrap(layout="rows")) for ranks in (64, 512))
    assert Counter(task.name for task in few.tasks) == Counter(task.name for task in many.tasks)


def test_recomputing_large_activations_gathers_no_unit_out_of_turn():
    small, large = (planned(ranks, "all", False, layers=1) for ranks in (8, 64))
    assert [(c.kind, c.unit) for c in large.collectives] == [(c.kind, c.unit) for c in small.collectives]
