"""What a call's arguments and results carry besides their values: strides, attributes, aliases."""

import types
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad

import fshard
from fshard import FshardError, FshardWarning, TraceError
from support import mesh, on_ranks


def sharded(fn, **options):
    return fshard.shard(fn, mesh(dp=2), lambda node: None, **options)


@on_ranks(2)
def test_strides_decide_whether_a_write_reaches_the_caller():
    def fn(p, y):
        return y.contiguous().masked_fill_(y == 5, -100).sum() + y.reshape(-1).add_(1).sum()

    step = sharded(fn)
    for view in (lambda t: t[:, 1:], lambda t: t[:3], lambda t: t.T, lambda t: t[:, :1].expand(4, 3)):
        ours, theirs = torch.arange(16).view(4, 4), torch.arange(16).view(4, 4)
        assert step({}, view(ours)) == fn({}, view(theirs))
        assert torch.equal(ours, theirs)


@on_ranks(2)
def test_a_channels_last_batch_takes_the_views_that_it_does_on_one_device():
    def fn(p, x):
        return nn.functional.conv2d(x, p["w"]).permute(0, 2, 3, 1).view(len(x), -1).cumsum(1)

    arguments = {"w": torch.randn(2, 3, 2, 2)}, torch.randn(5, 3, 4, 4).to(memory_format=torch.channels_last)
    torch.testing.assert_close(fshard.gather(sharded(fn)(*arguments)), fn(*arguments))


@on_ranks(2)
def test_channels_last_survives_being_sharded():
    def fn(p, x):
        def loss(p):
            y = nn.functional.conv2d(x, p["w"]).permute(0, 2, 3, 1).view(len(x), -1).relu_()
            return y.cumsum(1).mean() + p["w"].permute(0, 2, 3, 1).view(-1).cumsum(0).square().mean()

        return torch.func.grad_and_value(loss)(p)

    p = {"w": torch.randn(2, 3, 2, 2).double().to(memory_format=torch.channels_last)}
    x, shards = torch.randn(5, 3, 4, 4).double(), fshard.distribute(p, mesh(dp=2), lambda node: None)
    torch.testing.assert_close(fshard.gather(sharded(fn)(shards, x)), fn(p, x))


@pytest.mark.parametrize("kind", ["PerChannelMinMaxObserver", "MovingAveragePerChannelMinMaxObserver"])
@on_ranks(2)
def test_an_observer_sizes_its_buffers_on_the_first_call(kind):
    ours, theirs = (getattr(torch.ao.quantization, kind)(ch_axis=1) for _ in range(2))
    step, empty = sharded(lambda p, x: ours(x) / ours.max_val), ours.min_val.shape
    step.plan({}, torch.ones(5, 3))
    assert ours.min_val.shape == empty
    for x in torch.randn(3, 5, 3):
        torch.testing.assert_close(fshard.gather(step({}, x)), theirs(x) / theirs.max_val)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@on_ranks(2)
def test_weights_are_fake_quantized_by_channel():
    def job():
        quantize = torch.ao.quantization.default_fused_per_channel_wt_fake_quant()
        return quantize, lambda p, x: torch.autograd.grad((x @ quantize(p["w"])).square().sum(), p["w"])

    (ours, fn), (theirs, eager) = job(), job()
    step = sharded(fn)
    for w, x in torch.randn(2, 2, 3, 3):
        p = {"w": w.requires_grad_()}
        torch.testing.assert_close(fshard.gather(step(p, x)), eager(p, x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@on_ranks(2)
def test_a_closed_over_tensor_grows_and_shrinks():
    def appending_to(history):
        def fn(p, x):
            history.resize_(len(history) % 3 + 1)[-1] = x.sum()
            return history.sum()

        return fn

    ours, theirs = torch.ones(1), torch.ones(1)
    step = sharded(appending_to(ours))
    for x in torch.randn(4, 2):
        torch.testing.assert_close((step({}, x), ours), (appending_to(theirs)({}, x), theirs))


class Scaled(dict):
    def __init__(self, items):
        super().__init__(items)
        self._scale, self.shifts = 1.0, []


class Wrapper(Mapping):
    def __init__(self, items):
        self._items, self._order = dict(items), list(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._order)

    def __len__(self):
        return len(self._order)


@on_ranks(2)
def test_a_mapping_keeps_its_attributes():
    step, batch = sharded(lambda p, b: b["x"].sum() * b._scale + sum(b.shifts)), Scaled({"x": torch.ones(2)})
    assert step({}, batch) == 2
    batch._scale = 3.0
    batch.shifts.append(10)
    assert step({}, batch) == 16
    batch.shifts.append(100)
    assert step({}, batch) == 116
    batch.mask = torch.ones(2)
    with pytest.raises(TraceError, match="Scaled keeps a tensor in its attribute mask"):
        step({}, batch)


def test_a_mappings_own_storage_is_not_taken_for_an_attribute():
    tree = Wrapper({"a": torch.ones(1), "b": 2})
    first, second = fshard.partition(tree, lambda path, leaf: path == "a")
    assert (list(first), dict(second), type(first)) == (["a"], {"b": 2}, Wrapper)


@on_ranks(2)
def test_tensors_that_a_tree_would_hide_are_refused():
    p, model = {"w": torch.ones(4)}, nn.Linear(2, 2)
    for hide in (dict.values, dict.items, lambda p: (w for w in p.values()), lambda p: lambda: p["w"]):
        with pytest.raises(TraceError, match="The result is a"):
            sharded(hide_in(hide))(p)
    with pytest.raises(TraceError, match="text made from a tensor"):
        sharded(lambda p: f"{p['w'].sum():.2f}")(p)
    with pytest.raises(TraceError, match=r"generator.*named_parameters"):
        sharded(lambda p: 0)(model.parameters())
    with pytest.raises(TraceError, match=r"generator.*named_parameters"):
        fshard.distribute(model.parameters(), mesh(dp=2), lambda node: None)
    with pytest.raises(TraceError, match="In from_local, x is a SimpleNamespace"):
        fshard.from_local({"x": types.SimpleNamespace(rows=p["w"])}, mesh(dp=2))
    with pytest.raises(TraceError, match=r"In gather\(\), 0 is a SimpleNamespace"):
        fshard.gather([types.SimpleNamespace(**fshard.distribute(p, mesh(dp=2), lambda node: None))])


def hide_in(hide):
    return lambda p: hide({name: 2 * w for name, w in p.items()})


@on_ranks(2)
def test_each_call_returns_a_set_of_its_own():
    step = sharded(lambda p: {1, 2})
    step({}).clear()
    assert step({}) == {1, 2}


@on_ranks(2)
def test_editing_a_container_that_is_passed_twice_is_refused():
    def fn(p, first, second):
        first["n"] = first["n"] + 1
        return second["n"]

    step, state = sharded(fn), {"n": torch.zeros(())}
    assert step({}, dict(state), state) == 0
    with pytest.raises(TraceError, match="edits the dict in argument 1"):
        step({}, state, state)


@on_ranks(2)
def test_an_alias_of_a_donated_shard_raises_too():
    p = fshard.distribute({"w": torch.ones(8)}, mesh(dp=2), lambda node: None)
    alias, clone = p["w"].detach(), p["w"].clone()
    sharded(lambda p: {"w": 2 * p["w"]}, donate_argnums=0)(p)
    assert fshard.gather(clone).tolist() == [1] * 8
    with pytest.raises(FshardError, match="donated"):
        fshard.gather(alias)


@on_ranks(2)
def test_changing_modes_does_not_count_as_retracing():
    step = sharded(lambda p, x: x.sum())
    for enabled in (True, False):
        for dtype in (None, torch.bfloat16, torch.float16):
            with torch.set_grad_enabled(enabled), torch.autocast("cpu", dtype, enabled=dtype is not None):
                assert step({}, torch.ones(2)) == 2


@on_ranks(2)
def test_training_a_frozen_parameter_warns_but_averaging_into_one_does_not():
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    params, x = dict(model.named_parameters()), torch.ones(4, 2)

    def descend(p, x):
        grads = grad(lambda p: functional_call(model, p, x).sum())(p)
        return {name: p[name] - grads[name] for name in p}

    with pytest.warns(FshardWarning, match="requires_grad is False: bias"):
        sharded(descend)(params, x)

    def distil(p, teacher, x):
        target = functional_call(model, teacher, x)
        grads = grad(lambda p: (functional_call(model, p, x) * target).sum())(p)
        p = {name: p[name] - grads[name] for name in p}
        return p, {name: teacher[name].lerp(p[name], 0.1) for name in p}

    student, teacher = (
        {k: v.detach().requires_grad_(flag) for k, v in params.items()} for flag in (True, False)
    )
    arguments = student, {k: v.clone() for k, v in teacher.items()}, x
    torch.testing.assert_close(
        fshard.gather(sharded(distil, params_argnums=(0, 1))(*arguments)), distil(*arguments)
    )


def test_a_rule_for_a_composite_op_warns():
    rules = {torch.ops.aten.linear.default: fshard.einsum_rule("mk,nk->mn")}
    with pytest.warns(FshardWarning, match=r"aten\.linear\.default is never used"):
        fshard.shard(lambda p: p, fshard.abstract_mesh(dp=2), lambda node: None, rules=rules)


@on_ranks(2)
def test_a_gradient_from_outside_the_call_is_not_silently_lost():
    def fn(p, x):
        (x @ p["w"]).sum().backward()
        return p["w"].grad

    step, p, x = sharded(fn), {"w": torch.ones(2, requires_grad=True)}, torch.ones(4, 2)
    assert fshard.gather(step(p, x)).tolist() == [4, 4]
    with pytest.warns(FshardWarning, match="don't accumulate"):
        step(p, x)
    fn(p, x)
    with pytest.raises(TraceError, match=r"\.grad of p\.w, which was filled before the call"):
        step(p, x)


@on_ranks(2)
def test_a_closed_over_learning_rate_that_keeps_changing_warns():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def fn(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = sharded(fn, params_argnums=())
    with pytest.warns(FshardWarning, match="retracing because something that it closes over"):
        for _ in range(9):
            optimizer.param_groups[0]["lr"] /= 2
            step(torch.ones(2, 2))


@on_ranks(2)
def test_a_distribution_checks_its_arguments_as_the_step_runs():
    def fn(p, scale):
        return torch.distributions.Normal(0.0, scale).log_prob(torch.ones(4)).sum()

    step = sharded(fn)
    torch.testing.assert_close(step({}, torch.ones(4)), fn({}, torch.ones(4)))
    with pytest.raises(RuntimeError, match="scale"):
        step({}, -torch.ones(4))


@on_ranks(2)
def test_slices_share_the_trace_of_a_contiguous_batch():
    traces, numbers = [], {"scale": torch.tensor(2)}

    def fn(p, x):
        traces.append(None)
        return x.reshape(-1).sum() * numbers["scale"]

    step = sharded(fn)
    for width in range(6, 16):
        x = torch.ones(4, width, dtype=torch.int64)[:, :6]
        numbers[width] = step({}, x.clone() if mesh(dp=2).get_rank() else x).item()
        assert numbers[width] == 48
    assert len(traces) == 1


@on_ranks(2)
def test_a_step_that_starts_with_zero_grad_ignores_earlier_gradients():
    def fn(p, x):
        optimizer = torch.optim.SGD(p.values(), 0.5)
        optimizer.zero_grad()
        (x @ p["w"]).sum().backward()
        optimizer.step()

    step, p, x = sharded(fn), {"w": torch.zeros(2, requires_grad=True)}, torch.ones(4, 2)
    for call in (fn, step, step):
        call(p, x)
    assert p["w"].tolist() == [-6, -6]


@on_ranks(2)
def test_an_assertion_under_grad_is_checked_as_the_step_runs():
    def loss(p, x):
        torch._assert((x < 100).all(), "too large")
        return (x @ p["w"]).sum()

    step, p = sharded(grad(loss)), {"w": torch.ones(2)}
    assert fshard.gather(step(p, torch.ones(4, 2)))["w"].tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="too large"):
        step(p, torch.full((4, 2), 200.0))
