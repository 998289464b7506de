"""What a trace knows about modules and source lines."""

import torch
from torch import nn
from torch.func import functional_call, grad

from tests.capture.interpreter import traced

X = torch.ones(2, 4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.spare = nn.Linear(4, 4, bias=False)
        self.spare.weight = self.blocks[0].weight

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)).sum()


MODEL = Model()
PARAMS = dict(MODEL.named_parameters())


def test_types_and_aliases_under_a_prefix_and_through_casts():
    def loss(state, x):
        return functional_call(MODEL, {k: v.double() for k, v in state["params"].items()}, x.double())

    modules = traced(grad(loss), {"a": X, "params": PARAMS}, X).modules
    linears = {(0, f"params.{name}"): nn.Linear for name in ("blocks.0", "blocks.1", "spare")}
    assert modules.types == {(0, "params"): Model, (0, "params.blocks"): nn.ModuleList} | linears
    assert list(modules.aliases.values()) == [("params.spare.weight",)]
    assert modules.owned == {1, 2, 3, 4}


def test_a_weight_computed_from_several_leaves_belongs_to_the_one_with_its_name():
    def loss(delta, params, x):
        return functional_call(MODEL, params | {"blocks.1.weight": params["blocks.1.weight"] + delta}, x)

    assert traced(loss, torch.ones(4, 4), PARAMS, X).modules.owned == {1, 2, 3, 4}


def test_paths_that_are_spelled_differently():
    def loss(params, x):
        weights = {f"blocks.{i}.weight": layer["w"] for i, layer in enumerate(params["layers"])}
        return functional_call(MODEL, weights, x)

    types = traced(loss, {"layers": [{"w": torch.ones(4, 4)}, {"w": torch.ones(4, 4)}]}, X).modules.types
    assert types[0, "layers.1"] is nn.Linear and types[0, "layers"] is nn.ModuleList


def test_backward_ops_have_their_forward_ops_origin():
    def step(params, x):
        first = grad(lambda p: functional_call(MODEL, p, x))(params)
        return first, grad(lambda p: functional_call(MODEL, p, x.sin()))(params)

    ops = traced(step, PARAMS, X).graph.ops
    origins = [op.origin for op in ops if "mm" in str(op.target)]
    assert {origin.source for origin in origins} == {
        f"test_modules.py:{Model.forward.__code__.co_firstlineno + 1}"
    }
    phases = list(dict.fromkeys((o.module, o.backward, o.sweep) for o in origins))
    order = [("blocks.0", False), ("blocks.1", True), ("blocks.0", True)]
    assert phases == [(*phase, sweep) for sweep in (0, 1) for phase in order]
