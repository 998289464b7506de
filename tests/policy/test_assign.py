import gc
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.func import grad, grad_and_value

from fshard.capture import trace
from fshard.ir import Layout, MeshShape, Place, spell
from fshard.ir.trace import Leaf, Modules
from fshard.policy import Wrap, assign, assign_parameters, path_policy
from fshard.policy.dataflow import Dataflow
from fshard.trees import flatten, tree_map
from support.cases import CASES

MESH = MeshShape(("dp",), (2,))
X = torch.ones(4, 4)


def root_only(node):
    return None


class Call:
    """A traced call, whose leaves are named "<argument>.<path>"."""

    def __init__(self, fn, *args):
        tensors, structure = flatten(args)
        paths = structure.paths()
        self.names = [".".join(path) for path in paths]
        self.leaves = [
            Leaf(int(p[0]), p[1:], tuple(t.shape), t.dtype) for p, t in zip(paths, tensors, strict=True)
        ]

        def flat(inputs):
            results, returned = flatten(fn(*structure.unflatten(inputs)))
            self.results = returned.paths()
            return results

        self.trace = trace(flat, self.leaves, torch.device("cpu"))

    def assign(
        self, policy=root_only, *, params=(0,), incoming=None, in_specs=None, out_specs=None, mesh=MESH
    ):
        return assign(
            self.trace,
            self.leaves,
            self.results,
            mesh,
            policy,
            params=params,
            data_axes=None,
            in_specs=[(in_specs or {}).get(name) for name in self.names],
            out_specs=out_specs or [None] * len(self.results),
            incoming=[(incoming or {}).get(name) for name in self.names],
        )

    def layouts(self, assignment):
        return dict(zip(self.names, assignment.inputs, strict=True))

    def mirrors(self, assignment):
        """The parameter that each mirror shares its layout with."""
        rows = list(zip(self.names, assignment.inputs, assignment.roles, strict=True))
        owners = {layout: name for name, layout, role in rows if role == ""}
        return {name: owners[layout] for name, layout, role in rows if role}

    def successors(self, assignment):
        return [None if index is None else self.names[index] for index in assignment.successors]


def weights(*names):
    return {name: torch.ones(4, 4) for name in names or ("a.weight", "b.weight")}


def loss(params, x):
    for weight in params.values():
        x = F.linear(x, weight).tanh()
    return x.sum()


def descend(params, x):
    return tree_map(torch.sub, params, grad(loss)(params, x))


def momentum(params, mu, x):
    mu = tree_map(lambda m, g: 0.9 * m + g, mu, grad(loss)(params, x))
    return tree_map(torch.sub, params, mu), mu


def distributed(params, policy=root_only, prefix="0."):
    leaves = [Leaf(0, (name,), tuple(value.shape), value.dtype) for name, value in params.items()]
    layouts = assign_parameters(leaves, Modules(), MESH, policy, None).inputs
    return {prefix + name: layout for name, layout in zip(params, layouts, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_cases_keep_their_assignment_when_fed_back(name):
    case = CASES[name]()
    call = Call(case.step, case.params, case.batch)
    options = {"mesh": MeshShape(("dp", "tp"), (2, 2))}
    policy = path_policy({path: Place(tp=Shard(dim)) for path, dim in case.tp.items()})
    first = call.assign(policy, **options)
    moments = [path for path in case.params if path.startswith(("m.", "v.")) and "adamw" in name]
    assert call.mirrors(first) == {f"0.{path}": f"0.{path[2:]}" for path in moments}
    returned = dict(zip(map(".".join, call.results), first.outputs, strict=True))
    assert all(returned[f"0.{path}"] == call.layouts(first)[f"0.{path}"] for path in case.params)
    assert call.assign(policy, incoming=returned, **options) == first


def test_batch_scalars_and_specs():
    call = Call(lambda p, x, lr, y: (descend(p, x * lr + y), x), weights(), X, torch.tensor(1.0), X)
    specs = {"0.b.weight": Place(dp=Shard(1)), "3": Place()}
    assignment = call.assign(in_specs=specs, out_specs=[Place(), None, None])
    spelled = [
        spell(leaf.shape, leaf.dtype, at, MESH)
        for leaf, at in zip(call.leaves, assignment.inputs, strict=True)
    ]
    assert spelled == ["f32[4, 4] flat@dp", "f32[4, 4@dp]", "f32[4@dp, 4]", "f32[]", "f32[4, 4]"]
    assert (assignment.roles, assignment.units[0].leaves) == (("", None, None, None, None), ("a.weight",))
    assert assignment.outputs == (Layout.whole(MESH), *assignment.inputs[1:3])
    assert assignment.successors == (0, 1, 2)


def test_frozen_leaves_get_their_own_segment():
    call = Call(lambda p, x: p | {"a.weight": descend(p, x)["a.weight"]}, weights(), X)
    assert len(call.assign().units[0].segments) == 2


def test_longest_name_wins():
    params = weights("norm.weight", "blocks.0.norm.weight")
    call = Call(lambda p, state, x: loss(p, x), params, {"mu": params}, X)
    assignment = call.assign()
    assert call.mirrors(assignment) == {f"1.mu.{name}": f"0.{name}" for name in params}
    assert assignment.roles == ("", "", "1:mu", "1:mu", None)


def muon_step(state, x):
    grads = grad(lambda params: evaluate({"params": params}, x))(state["params"])
    mu = tree_map(lambda m, g: 0.9 * m + g, state["opt"]["mu"], grads)
    params = tree_map(lambda p, m: p - m @ m.T @ m, state["params"], mu)
    return {"params": params, "opt": {"mu": mu, "count": state["opt"]["count"] + 1}}


def evaluate(state, x):
    return loss({name: state["params"][name] for name in ("norm.weight", "blocks.0.norm.weight")}, x)


def test_train_state_is_laid_out_alike_for_training_and_evaluation():
    params = weights("norm.weight", "blocks.0.norm.weight", "spare.weight")
    state = {"params": params, "opt": {"mu": params, "count": torch.tensor(0)}}
    expected = {f"0.opt.mu.{name}": f"0.params.{name}" for name in params}
    train, test = Call(muon_step, state, X), Call(evaluate, state, X)
    trained = train.assign()
    assert train.mirrors(trained) == test.mirrors(test.assign()) == expected
    assert test.assign(incoming=train.layouts(trained)).inputs == trained.inputs


def test_names_without_the_train_state_prefix():
    call = Call(lambda state, ema, x: grad(loss)(state["params"], x), {"params": weights()}, weights(), X)
    assignment = call.assign()
    assert call.mirrors(assignment) == {f"1.{name}": f"0.params.{name}" for name in weights()}
    assert assignment.outputs == assignment.inputs[:2]


def test_bare_parameter_has_a_mirror_but_not_the_batch():
    def step(w, m, x):
        params, mu = momentum({"w": w}, {"w": m}, x)
        return params["w"], mu["w"]

    call = Call(step, X, X, X)
    assert call.mirrors(call.assign()) == {"1": "0"}
    assert call.successors(call.assign()) == ["0", "1"]
    assert Call(torch.mul, X, X).assign().roles == ("", None)


def test_loss_does_not_succeed_a_bare_scalar_parameter():
    def step(w, x):
        return grad_and_value(lambda w: (w * x).square().sum())(w)

    scalar = torch.tensor(1.0)
    assert Call(step, scalar, X).assign().successors == (0, None)
    assert Call(lambda w, x: step(w, x)[::-1], scalar, X).assign().outputs == (None, None)


def test_teacher_is_a_parameter_only_where_it_is_used():
    used = Call(lambda s, t, x: descend(s, x * loss(t, x)), weights(), weights(), X)
    assignment = used.assign(params=(0, 1))
    assert (assignment.units[0].numel, len(set(assignment.inputs[:4]))) == (64, 4)
    assert used.successors(assignment) == ["0.a.weight", "0.b.weight"]
    averaged = Call(lambda s, t, x: tree_map(torch.add, t, descend(s, x)), weights(), weights(), X)
    assert averaged.assign(params=(0, 1)).roles == ("", "", "1:", "1:", None)


def test_two_models_that_arrive_in_the_same_slots_are_kept_apart():
    call = Call(lambda s, t, x: descend(s, x * loss(t, x)), weights(), weights(), X)
    incoming = distributed(weights()) | distributed(weights(), prefix="1.")
    assignment = call.assign(params=(0, 1), incoming=incoming)
    assert assignment.inputs[0] == incoming["0.a.weight"]
    assert len(set(assignment.inputs[:4])) == 4
    assert call.assign(params=(0, 1), incoming=call.layouts(assignment)) == assignment


def test_rows_that_arrive_without_a_slot_rejoin_their_neighbours():
    call, policy = Call(descend, weights(), X), path_policy({"": Wrap(layout="rows")})
    first = call.assign(policy)
    assert call.assign(policy, incoming={"0.b.weight": call.layouts(first)["0.b.weight"]}) == first


def test_a_partition_stays_where_it_was_distributed():
    stored = list(distributed(weights("a.weight", "b.weight", "absent.weight")).values())
    call = Call(
        lambda live, frozen, x: descend(live, x * loss(frozen, x)),
        weights("a.weight"),
        weights("b.weight"),
        X,
    )
    assignment = call.assign(params=(0, 1), incoming={"0.a.weight": stored[0], "1.b.weight": stored[1]})
    assert list(assignment.inputs[:2]) == stored[:2]
    assert assignment.units[0].segments == (stored[0].slot.segment,)


@pytest.mark.parametrize(
    "decisions",
    [{"a": True}, {"": Wrap(layout="rows")}, {"": Wrap("no_shard")}, {"a.weight": Place(dp=Shard(0))}],
    ids=str,
)
def test_segments_that_do_not_suit_the_policy_are_left(decisions):
    call, policy = Call(descend, weights(), X), path_policy(decisions)
    assert call.assign(policy, incoming=distributed(weights())) == call.assign(policy)


def test_segment_that_holds_mirrors_as_members_is_left():
    call = Call(momentum, weights(), weights(), X)
    stored = distributed(weights("a.weight", "b.weight", "c.weight", "d.weight")).values()
    assert call.assign(incoming=dict(zip(call.names, stored, strict=False))) == call.assign()


def test_mirrors_of_different_dtypes_get_different_roles():
    call = Call(momentum, weights(), weights(), X)
    call.leaves[3] = replace(call.leaves[3], dtype=torch.bfloat16)
    assert len(set(call.assign().roles[2:4])) == 2


def test_one_trace_is_analysed_once_for_many_policies(monkeypatch):
    walks = []
    monkeypatch.setattr("fshard.policy.assignment.Dataflow", lambda g: walks.append(g) or Dataflow(g))
    call = Call(momentum, weights(), weights(), X)
    assert [len(call.assign(policy).units) for policy in (root_only, path_policy({"*": True}))] == [1, 3]
    assert len(walks) == 1
    assert call.assign(params=(1,)).roles[2:4] == ("", "")


def test_an_analysis_does_not_keep_its_graph_alive():
    call = Call(descend, weights(), X)
    call.assign()
    graph = weakref.ref(call.trace.graph)
    del call
    gc.collect()
    assert graph() is None
