"""What goes into a step, when it is traced again, and what comes out."""

import dataclasses
import types
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.func import functional_call, grad, vmap

import fshard
from fshard import FshardWarning, MeshError, PolicyError, TraceError
from support import mesh, on_ranks


def sharded(fn, **options):
    return fshard.shard(fn, mesh(dp=2), lambda node: None, **options)


def counted(fn, **options):
    traces = []

    def wrapper(*args, **kwargs):
        traces.append(None)
        return fn(*args, **kwargs)

    return sharded(wrapper, **options), traces


def data():
    return {"w": torch.randn(4, 3), "b": torch.randn(3)}, torch.randn(6, 4)


def loss(p, x):
    return (x @ p["w"] + p["b"]).square().mean()


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


@on_ranks(2)
def test_each_kind_of_result():
    p, x = data()
    step = sharded(
        lambda p, x: {"grads": grad(loss)(p, x), "loss": loss(p, x), "rows": x @ p["w"], "n": len(x)}
    )
    out = step(p, x)
    assert [type(v) for v in (out["grads"]["w"], out["loss"], out["rows"])] == [
        fshard.FlatShard,
        torch.Tensor,
        DTensor,
    ]
    expected = {"grads": grad(loss)(p, x), "loss": loss(p, x), "rows": x @ p["w"], "n": 6}
    torch.testing.assert_close(fshard.gather(out), expected)


@on_ranks(2)
def test_keywords_and_dataclasses():
    def fn(params, batch, *, shift=0.0):
        return {k: v * batch.scale + batch.x.sum() + shift for k, v in params.items()}

    p, x = data()
    out = sharded(fn)(batch=Batch(x, 2.0), shift=1.0, params=p)
    assert isinstance(out["w"], fshard.FlatShard)
    torch.testing.assert_close(fshard.gather(out), fn(p, Batch(x, 2.0), shift=1.0))


@on_ranks(2)
def test_plain_and_sharded_inputs_share_a_trace_but_dict_order_does_not():
    p, x = data()
    step, traces = counted(lambda p, x: ({k: v - 1 for k, v in p.items()}, next(iter(p.values())).sum()))
    new, _ = step(p, x)
    step(new, fshard.from_local(x[:3], mesh(dp=2)))
    assert len(traces) == 1
    torch.testing.assert_close(step(dict(reversed(p.items())), x)[1], p["b"].sum())


@on_ranks(2)
def test_static_values_are_told_apart_by_type_and_contents():
    step = sharded(lambda p, c: torch.ones(1, dtype=torch.bool) * getattr(c, "value", c))
    config = types.SimpleNamespace(value=3)
    with warnings.catch_warnings(action="ignore"):
        assert [step({}, c).dtype for c in (1, 1.0, True)] == [torch.int64, torch.float32, torch.bool]
        assert step({}, config) == 3
        config.value = 4
        assert step({}, config) == 4


@on_ranks(2)
def test_repeated_retracing_warns_with_the_argument_and_the_remedy():
    step, (p, _) = sharded(lambda p, lr: p["w"].sum() * lr), data()
    with pytest.warns(FshardWarning, match="lr changes.*0-d tensor"):
        for lr in range(5):
            step(p, lr / 10)


@on_ranks(2)
def test_the_cache_of_traces_is_bounded_and_keeps_the_recent():
    step, traces = counted(lambda p, x, scale: x.sum() * scale)
    with pytest.warns(FshardWarning, match="keeps retracing"):
        for scale in range(2, 40):
            assert step({}, torch.ones(1), 1) == 1
            assert step({}, torch.ones(1), scale) == scale
    assert len(traces) == 39
    step({}, torch.ones(1), 2)
    assert len(traces) == 40


@on_ranks(2)
def test_closed_over_tensors_modes_and_autocast_take_effect():
    model, scale = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False)), torch.ones(())
    p, x = dict(model.named_parameters()), torch.randn(6, 4)

    def fn(p, x):
        buffers = {name: b.clone() for name, b in model.named_buffers()}
        return functional_call(model, p | buffers, x) * scale * (1 + torch.is_grad_enabled())

    step, traces = counted(fn)
    for training in (True, False, True, False):
        model.train(training)
        scale += 1
        torch.testing.assert_close(fshard.gather(step(p, x)), fn(p, x))
    assert len(traces) == 2
    with torch.no_grad(), torch.autocast("cpu"):
        torch.testing.assert_close(fshard.gather(step(p, x)), fn(p, x))


@on_ranks(2)
def test_a_large_closed_over_tensor_warns():
    table = torch.ones(2048, 1024)
    with pytest.warns(FshardWarning, match="closes over.*table"):
        assert sharded(lambda p, i: table[i].sum())({}, torch.arange(2)) == 2048


@on_ranks(2)
def test_one_tensor_passed_twice_is_two_arguments():
    p, _ = data()
    step = sharded(lambda p, ema: {k: p[k] - 2 * ema[k] for k in p})
    step(p, p)
    other = {k: v + 1 for k, v in p.items()}
    torch.testing.assert_close(fshard.gather(step(p, other)), {k: p[k] - 2 * other[k] for k in p})


@on_ranks(2)
def test_arguments_are_left_as_fn_leaves_them():
    def fn(p, state, batch):
        p["w"].mul_(2)
        state["seen"] = state["seen"] + batch.pop("x").sum()
        state["log"].append(p["b"].sum())

    step = sharded(fn)
    for place in (lambda p: p, lambda p: fshard.distribute(p, mesh(dp=2), lambda node: None)):
        (p, x), state = data(), {"seen": torch.zeros(()), "log": []}
        batch, placed = {"x": x}, place({k: v.clone() for k, v in p.items()})
        step(placed, state, batch)
        torch.testing.assert_close(fshard.gather(placed), {"w": 2 * p["w"], "b": p["b"]})
        torch.testing.assert_close(state, {"seen": x.sum(), "log": [p["b"].sum()]})
        assert batch == {}
    with pytest.raises(TraceError, match=r"p\.w in place.*shares memory with batch\.x"):
        step(p, {"seen": torch.zeros(()), "log": []}, {"x": p["w"][:2]})


@on_ranks(2)
def test_no_autograd_history_crosses_the_call():
    p, x = data()
    p["w"].requires_grad_()
    step = sharded(lambda p, x: ({k: v * 2 for k, v in p.items()}, loss(p, x)))
    new, value = step(p, x)
    assert (new["w"].requires_grad, new["b"].requires_grad, value.requires_grad) == (True, False, False)
    assert new["w"].grad_fn is None
    for nested in (grad(lambda p, x: step(p, x)[1]), vmap(step, (None, 0)), sharded(step)):
        with pytest.raises(TraceError, match="under grad, vmap or another shard"):
            nested(p, x)


class Opaque:
    def __init__(self, x):
        self.x = x


@on_ranks(2)
def test_bad_input_names_its_cause():
    p, x = data()
    with pytest.raises(TraceError, match="argument batch is a Opaque that holds tensors"):
        sharded(lambda p, batch: batch.x)(p, Opaque(x))
    with pytest.raises(TraceError, match="result is a Opaque"):
        sharded(lambda p, x: Opaque(x))(p, x)
    with pytest.raises(TraceError, match=r"argument x is on the meta device"):
        sharded(loss)(p, x.to("meta"))
    with pytest.raises(TraceError, match=r"(?s)test_arguments\.py:\d+.*torch\.where"):
        sharded(lambda p, x: x if p["w"].sum() > 0 else -x)(p, x)
    with pytest.raises(TraceError, match=r"test_arguments\.py:\d+"):
        sharded(lambda p, x: x[x > p["w"].sum()])(p, x)
    with pytest.raises(PolicyError, match="'yes' for w"):
        fshard.shard(loss, mesh(dp=2), lambda node: "yes" if node.path == "w" else None)(p, x)
    with pytest.raises(PolicyError, match="donate_argnums names the argument 2"):
        sharded(loss, donate_argnums=2)
    with pytest.raises(KeyError, match="missing"):
        sharded(lambda p, x: p["missing"])(p, x)
    with pytest.raises(MeshError, match=r"can only \.plan"):
        fshard.shard(loss, fshard.abstract_mesh(dp=2), lambda node: None)(p, x)
    torch.testing.assert_close(sharded(loss)(p, x), loss(p, x))


@on_ranks(2)
def test_an_argument_that_is_returned_loses_its_history_but_an_object_stays_itself():
    step = sharded(lambda p, scale, config: (scale, config))
    for _ in range(2):
        config = types.SimpleNamespace(value=1)
        scale, returned = step({}, 2 * torch.ones((), requires_grad=True), config)
        assert scale.grad_fn is None
        assert returned is config


@on_ranks(2)
def test_a_step_first_called_in_inference_mode_serves_the_other_modes():
    (values, x), step = data(), sharded(loss)
    p = fshard.distribute(values, mesh(dp=2), lambda node: None)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            torch.testing.assert_close(step(p, x), loss(values, x))
            torch.testing.assert_close(fshard.gather(p["w"].detach().double()), values["w"].double())


@on_ranks(2)
def test_0d_parameters_promote_dtypes_as_on_one_device():
    def fn(p, scale, shift):
        return {"gain": p["gain"] * scale, "count": p["count"] + shift}

    p = {"gain": torch.tensor(1.1, dtype=torch.bfloat16), "count": torch.tensor(100, dtype=torch.int8)}
    arguments = p, torch.tensor(1.2345), torch.tensor(1000)
    torch.testing.assert_close(fshard.gather(sharded(fn)(*arguments)), fn(*arguments))


@on_ranks(2)
def test_an_adam_that_counts_steps_by_element_is_not_taken_for_torchs():
    def fn(p, mu, nu, steps):
        g, t = p["w"].sin(), steps["w"]
        root = (1 - torch.pow(0.75, t)).sqrt()
        m, v = mu["w"].lerp(g, 0.5), torch.addcmul(nu["w"] * 0.75, g, g, value=0.25)
        direction = m / (v.sqrt() + root * 1e-8) * (root / (1 - torch.pow(0.5, t)))
        return {"w": p["w"] + direction * -0.1}, {"w": m}, {"w": v}

    arguments = [{"w": 1 + torch.rand(4, 3)} for _ in range(4)]
    torch.testing.assert_close(fshard.gather(sharded(fn)(*arguments)), fn(*arguments))
