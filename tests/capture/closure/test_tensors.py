"""Tensors that the step closes over."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fshard.errors import TraceError
from tests.capture.interpreter import run, traced

X = torch.ones(2, 3)
SCALE = torch.tensor(2.0)


def test_each_kind_of_holder_is_read_on_every_call(monkeypatch):
    cell, table, box = torch.tensor(1.0), {"a": [torch.tensor(1.0)]}, SimpleNamespace(t=torch.tensor(1.0))
    result = traced(lambda x: x * cell * table["a"][0] * box.t * SCALE, X)
    assert [item.name for item in result.captured] == ["cell", "table['a'][0]", "box.t", "SCALE"]
    cell, table["a"], box.t = torch.tensor(3.0), [torch.tensor(5.0)], torch.tensor(7.0)
    monkeypatch.setitem(globals(), "SCALE", torch.tensor(11.0))
    assert result.still_valid()
    assert torch.equal(run(result, X)[0], X * 3 * 5 * 7 * 11)
    box.t = torch.ones(3)
    assert not result.still_valid()


def test_two_holders_of_one_tensor_may_part():
    a = b = torch.ones(3)
    result = traced(lambda x: x * a + b, X)
    b = torch.zeros(3)
    assert not result.still_valid()


def test_buffers_change_when_the_graph_runs_and_not_before():
    model = nn.BatchNorm1d(3)
    result = traced(model, X)
    assert model.num_batches_tracked == 0 and not model.running_mean.any()
    run(result, X)
    assert model.num_batches_tracked == 1
    torch.testing.assert_close(model.running_mean, torch.full((3,), 0.1))
    assert result.still_valid()
    model.eval()
    assert not result.still_valid()


def test_a_modules_tensor_may_be_replaced_but_not_the_module():
    model = nn.Sequential(nn.Linear(3, 1))
    result = traced(model, X)
    model[0].bias = nn.Parameter(torch.tensor([9.0]))
    assert result.still_valid()
    torch.testing.assert_close(run(result, X)[0], model(X))
    model[0] = nn.Linear(3, 1)
    assert not result.still_valid()


def test_rebinding_a_buffer_is_a_write_and_leaves_no_fake_behind():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.last = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total, self.last, self.cache = self.total + x[0], x[1], x.sin()

    model = Counter()
    result = traced(model, X)
    assert not hasattr(model, "cache")
    run(result, X)
    run(result, X)
    assert (model.total.tolist(), model.last.tolist()) == ([2] * 3, [1] * 3)


def test_tracing_a_backward_pass_leaves_closed_over_parameters_alone():
    model = nn.Linear(3, 1)

    def step(x):
        model(x.requires_grad_()).sum().backward()
        return x.grad

    result = traced(step, X)
    assert model.weight.grad is None
    torch.testing.assert_close(run(result, X)[0], model.weight.expand(2, 3))


def test_a_meta_tensor_is_refused_only_if_it_matters():
    table = torch.ones(3, device="meta")
    assert not traced(lambda x: (table.sin(), x)[1], X).captured
    with pytest.raises(TraceError, match="meta device"):
        traced(lambda x: x + torch.ones(3, device=table.device), X)
    for fn in (lambda x: x * table, lambda x: x * table.to(x.device), lambda x: table):
        with pytest.raises(TraceError, match=r"table.*meta device"):
            traced(fn, X)


def test_writing_to_shared_memory_is_refused():
    whole = torch.zeros(4)
    part = whole[:3]
    with pytest.raises(TraceError, match="shares memory"):
        traced(lambda x: (whole.add_(1), x + part), X)


def test_a_wrapper_subclass_must_be_an_argument():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    wrapped = torch.Tensor._make_wrapper_subclass(Wrapper, (3,))
    with pytest.raises(TraceError, match=r"(?s)closes over a Wrapper.*as an argument"):
        traced(lambda x: x + wrapped, X)
