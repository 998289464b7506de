"""Quantized frozen weights, under LoRA adapters, against the same model on one device."""

import gc
import weakref

import pytest
import torch

import fshard
from fshard.trees import flatten_parts, is_packed
from support import covering, mesh
from support.quantized import build, policy_of, split, steps_of

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
pytest.importorskip("torchao")

KINDS = ("nf4", "fp4", "nf4_in_bf16", "float8", "ao_nf4", "nf4_as_floats", "int8")
TOKENS = torch.arange(5 * 6).mul(7).remainder(32).view(5, 6)


def parts(tree):
    return [x for x in flatten_parts(tree)[0] if isinstance(x, torch.Tensor)]


def nbytes(tree):
    return sum(x.nbytes for x in parts(tree))


def assert_same_bytes(got, expected):
    assert {k: type(x) for k, x in got.items() if is_packed(x)} == {
        k: type(x) for k, x in expected.items() if is_packed(x)
    }
    for x, y in zip(parts(got), parts(expected), strict=True):
        assert x.dtype == y.dtype
        assert torch.equal(x.reshape(-1).view(torch.uint8), y.reshape(-1).view(torch.uint8))


def on_one_device(model, steps):
    adapters, frozen = split(dict(model.named_parameters()))
    _, optimizer, step = steps_of(model, "autograd")
    state, losses = optimizer.init(adapters), []
    for _ in range(steps):
        adapters, state, loss = step(adapters, frozen, state, TOKENS)
        losses.append(loss)
    return adapters, losses


def own_model(kind, folder, **options):
    return build(kind, folder / str(torch.distributed.get_rank()), **options)


def train_and_resume(kind, how, folder):
    model, reference, world = own_model(kind, folder), own_model(kind, folder), mesh(dp=-1)
    whole = {name: x for name, x in reference.named_parameters() if is_packed(x)}
    policy, (_, optimizer, train_step) = policy_of(model), steps_of(model, how)
    own = [weakref.ref(x.untyped_storage()) for x in parts(list(model.parameters()))]
    adapters, frozen = split(fshard.distribute(model, world, policy, release=True))
    gc.collect()
    assert not any(ref() is not None for ref in own)
    packed = {name: frozen[name] for name in whole}
    assert_same_bytes(fshard.gather(packed), whole)

    step = fshard.shard(train_step, world, policy, params_argnums=(0, 1), donate_argnums=(0, 2))
    state, losses = optimizer.init(adapters), []
    for _ in range(3):
        adapters, state, loss = step(adapters, frozen, state, TOKENS)
        losses.append(loss)

    fshard.save(folder / "run", {"frozen": frozen})
    other = mesh(a=1, b=-1)
    like = split(fshard.distribute(reference, other, policy_of(model, layout="rows")))[1]
    for x in parts(fshard.to_local(like)):
        x.view(-1).view(torch.uint8).zero_()
    loaded = fshard.gather(fshard.load(folder / "run", like={"frozen": like})["frozen"])
    assert_same_bytes(loaded, fshard.gather(frozen))
    unsharded = fshard.load(folder / "run", like={"frozen": split(dict(reference.named_parameters()))[1]})
    assert_same_bytes(unsharded["frozen"], loaded)

    tolerance = {"atol": 2e-3 if "bf16" in kind else 2e-5, "rtol": 0}
    torch.testing.assert_close((fshard.gather(adapters), losses), on_one_device(reference, 3), **tolerance)
    assert losses[-1] < losses[0] - 0.005
    return nbytes(fshard.to_local(packed)), nbytes(whole)


CASES = covering(KINDS, [(3, "func"), (2, "autograd"), (2, "func"), (3, "autograd")], one_in=4)


@pytest.mark.parametrize(("kind", "case"), CASES, ids=str)
def test_it_trains_as_one_device_does_on_a_share_of_the_packed_bytes(ranks, kind, case, tmp_path):
    size, how = case
    shares, (whole, *_) = zip(*ranks(size).run(train_and_resume, kind, how, tmp_path), strict=True)
    assert sum(shares) == whole
    assert max(shares) < 1.15 * whole / size  # the scales share their buffer with norms and biases


def evaluate(kind, folder):
    """bitsandbytes would round and repack its weights in eval mode, on some CPUs."""
    model, world = own_model(kind, folder, layers=1), mesh(dp=-1)
    policy, (loss_of, _, _) = policy_of(model), steps_of(model)
    raw = split(dict(model.named_parameters()))
    traces = []

    def counted(*args):
        traces.append(None)
        return loss_of(*args)

    step = fshard.shard(counted, world, policy, params_argnums=(0, 1))
    batches = [TOKENS[:1, :2], TOKENS[:4]]
    with torch.no_grad():
        params = split(fshard.distribute(model, world, policy))
        model.eval()
        got = [step(*params, tokens) for tokens in batches]
        before = len(traces)
        got += [step(*params, TOKENS[:4, :5])]
        assert len(traces) == before
        got += [step(*raw, TOKENS)]
        model.train()
        torch.testing.assert_close(
            got, [loss_of(*raw, tokens) for tokens in (*batches, TOKENS[:4, :5], TOKENS)]
        )


@pytest.mark.parametrize(("kind",), covering(["nf4", "float8", "ao_nf4"], one_in=3))
def test_eval_mode_leaves_the_weights_as_they_are(ranks, kind, tmp_path):
    ranks(2).run(evaluate, kind, tmp_path)


def tensor_parallel(kind, folder):
    model, world = own_model(kind, folder, layers=1), mesh(dp=2, tp=2)
    policy = fshard.or_policy(fshard.hf_tp_policy(model), policy_of(model))
    adapters, frozen = split(fshard.distribute(model, world, policy))
    _, optimizer, train_step = steps_of(model)
    step = fshard.shard(train_step, world, policy, params_argnums=(0, 1))
    plan = step.plan(adapters, frozen, optimizer.init(adapters), TOKENS)
    assert not [c for c in plan.collectives if c.kind == "all_gather" and "tp" in c.axes]
    adapters, _, loss = step(adapters, frozen, optimizer.init(adapters), TOKENS)
    torch.testing.assert_close((fshard.gather(adapters), [loss]), on_one_device(model, 1), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("kind",), covering(["float8", "int8"], one_in=2))
def test_weights_with_a_scale_for_each_row_can_be_tensor_parallel(ranks, kind, tmp_path):
    ranks(4).run(tensor_parallel, kind, tmp_path)
