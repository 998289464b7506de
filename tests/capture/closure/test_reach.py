"""A change to what the step closes over takes effect, however the step gets at it."""

import sys
from collections import defaultdict, deque
from types import MappingProxyType, ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.interpreter import traced
from tests.capture.replay import X, notices

SCALE, THREE = torch.tensor(2.0), torch.tensor(3.0)
DROP, LAYER = nn.Dropout(1.0), nn.Linear(3, 3)


class Helper:
    def method(self):
        return SCALE

    @property
    def attribute(self):
        return SCALE

    @staticmethod
    def static():
        return SCALE

    def forward(self, x):
        return DROP.forward(x)

    def flag(self, x):
        return F.dropout(x, 1.0, DROP.training)

    def layer(self, x):
        return LAYER(x)


class Scaled(nn.Module):
    def forward(self, x):
        return x * self.scale()

    def scale(self):
        return SCALE


class ScaledBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE.expand(2, 3)


def slope(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(ScaledBackward.apply(x), x)[0]


HELPER, SCALED = Helper(), Scaled()


@pytest.fixture(params=[(), ("profile",), ("profile", "trace")], ids=["alone", "profiled", "debugged"])
def hooks_taken(request):
    before = {name: getattr(sys, f"get{name}")() for name in request.param}
    for name in before:
        getattr(sys, f"set{name}")(lambda *_: None)
    taken = sys.getprofile(), sys.gettrace()
    yield
    assert (sys.getprofile(), sys.gettrace()) == taken
    for name, hook in before.items():
        getattr(sys, f"set{name}")(hook)


@pytest.mark.usefixtures("hooks_taken")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * HELPER.method(),
        lambda x: x * HELPER.attribute,
        lambda x: x * Helper.static(),
        lambda x: x * Helper().method(),
        SCALED,
        slope,
    ],
)
def test_a_global_that_a_helper_reads(fn, monkeypatch):
    assert len(notices(fn, lambda: monkeypatch.setitem(globals(), "SCALE", THREE)).traces) == 1


@pytest.mark.parametrize("fn", [HELPER.forward, HELPER.flag])
def test_the_mode_of_a_module_that_is_never_called(fn):
    DROP.train()
    notices(fn, DROP.eval)


def test_a_global_module_that_a_helper_calls(monkeypatch):
    notices(HELPER.layer, lambda: monkeypatch.setitem(globals(), "LAYER", nn.Linear(3, 3)))


def test_a_variable_that_a_method_closes_over():
    scale = SCALE

    class Local:
        def get(self):
            return scale

    def change():
        nonlocal scale
        scale = THREE

    local = Local()
    notices(lambda x: x * local.get(), change)


def test_a_python_module_imported_in_the_step(monkeypatch):
    module = ModuleType("user_settings")
    module.table = {"scale": SCALE}
    monkeypatch.setitem(sys.modules, "user_settings", module)

    def fn(x):
        import user_settings

        return x * user_settings.table["scale"]

    notices(fn, lambda: module.table.update(scale=THREE))


@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.parametrize("changed", ["class", "subclass", "instance"])
def test_a_class_attribute(base, changed):
    parent = type("Parent", (base,), {"scale": SCALE})
    item = type("Child", (parent,), {})()
    target = {"class": parent, "subclass": type(item), "instance": item}[changed]
    notices(lambda x: x * item.scale, lambda: setattr(target, "scale", THREE))


@pytest.mark.parametrize("make", [list, deque, lambda items: deque(items, maxlen=1)])
@pytest.mark.parametrize("read", [lambda items: items[-1], sum])
def test_an_append(make, read):
    items = make([SCALE])
    notices(lambda x: x * read(items), lambda: items.append(THREE))


def test_dicts():
    small = defaultdict(int, a=SCALE)
    notices(lambda x: x * sum(small.values()), lambda: small.update(b=THREE))
    proxy = MappingProxyType(small)
    notices(lambda x: x * proxy["a"], lambda: small.update(a=THREE))
    large = {i: [torch.tensor(float(i))] for i in range(3000)}
    notices(lambda x: x * large[1][0], lambda: large.update({1: [THREE]}))


def test_a_tensor_that_lies_deep():
    inner = outer = [SCALE]
    for _ in range(20):
        outer = [outer]

    def fn(x):
        item = outer
        while isinstance(item, list):
            item = item[0]
        return x * item

    notices(fn, lambda: inner.__setitem__(0, THREE))


@pytest.mark.parametrize(
    ("make", "read"), [(lambda: [torch.rand(3)], lambda a: a[0]), (lambda: nn.Linear(3, 3), lambda a: a.bias)]
)
def test_the_second_of_two_ways_to_an_object(make, read):
    box = SimpleNamespace(first=make())
    box.second = box.first
    notices(lambda x: x * read(box.second), lambda: setattr(box, "second", make()))


def test_a_gradient_from_a_later_backward_pass():
    layer = nn.Linear(3, 1)
    layer(X).sum().backward()
    step = notices(
        lambda x: x * layer.weight.grad, lambda: (layer.zero_grad(), layer(X * 2).sum().backward())
    )
    assert len(step.traces) == 1


def test_strides_and_requires_grad():
    box = SimpleNamespace(t=torch.ones(2, 3))
    result = traced(lambda x: x * box.t, X)
    box.t = torch.ones(3, 2).t()
    assert not result.still_valid()
    box.t = torch.ones(2, 3, requires_grad=True)
    assert not result.still_valid()
    box.t = torch.zeros(2, 3)
    assert result.still_valid()


def test_hooks_and_children():
    model = nn.Sequential(nn.Linear(3, 3))
    notices(model, lambda: model.append(nn.Tanh()))
    notices(model, lambda: model[0].register_forward_pre_hook(lambda module, args: args[0] + 1))
    hook = model.register_forward_hook(lambda module, args, y: y * 2)
    notices(model, lambda: (hook.remove(), model.register_forward_hook(lambda module, args, y: y * 3)))


def test_a_log_that_grows_between_calls_causes_no_trace():
    owner = SimpleNamespace(scale=SCALE, losses=[THREE])
    result = traced(lambda x: x * owner.scale, X)
    owner.losses.append(X)
    owner.count = 1
    assert result.still_valid()
