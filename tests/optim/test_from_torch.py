"""`from_torch` and `adafactor` on plain tensors. `test_sharded.py` has them under `shard`."""

import contextlib
import math
import random
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from fshard import ArgumentError, optim
from fshard.trees import flatten, tree_leaves
from support import covering
from support.optimizers import CASES, ours, twin

SHAPES = {"w": (4, 3), "b": (3,), "stack": (2, 3, 2, 4), "gain": ()}
REAL_ONLY = ("Rprop", "Adafactor", "Muon", "OldAdam", "Anchored", "adafactor", "adafactor-scheduled")


def draw(seed, dtype, shapes):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()}


def follow(case, dtype, shapes=SHAPES, steps=8, absent=lambda step: ()):
    """Returns our parameters and state, then torch's parameters and optimizer."""
    shapes = {"w": (4, 3), "wide": (3, 5)} if case == "Muon" else shapes
    transform, params, expected = ours(case), draw(0, dtype, shapes), draw(0, dtype, shapes)
    state, (optimizer, step_twin) = transform.init(params), twin(case, expected)
    form = flatten(state)[1], [(x.shape, x.dtype) for x in tree_leaves(state)]
    for step in range(steps):
        grads = dict(reversed(draw(step + 1, dtype, shapes).items())) | dict.fromkeys(absent(step))
        updates, state = transform.update(grads, state, params)
        params = optim.apply_updates(params, updates)
        step_twin(grads)
    assert (flatten(state)[1], [(x.shape, x.dtype) for x in tree_leaves(state)]) == form
    return params, state, expected, optimizer


@pytest.mark.parametrize("case", CASES)
def test_parameters_and_state_are_torchs(case):
    params, state, expected, optimizer = follow(case, torch.float64)
    assert_close(params, expected, rtol=1e-12, atol=1e-12)
    for name, p in expected.items():
        for key, item in optimizer.state[p].items():
            trees = state._asdict() if case.islower() else state.state
            found = trees[key][name] if isinstance(trees[key], dict) else trees[key]
            value = torch.as_tensor(item)
            assert_close(found.reshape(value.shape), value, rtol=1e-12, atol=1e-12, check_dtype=False)


@pytest.mark.parametrize(("case", "dtype"), covering(CASES, [torch.bfloat16, torch.complex128], one_in=4))
def test_other_dtypes(case, dtype):
    if dtype.is_complex and case in REAL_ONLY:
        dtype = torch.float32
    params, _, expected, _ = follow(case, dtype, {"w": (4, 3)})
    tolerance = {torch.bfloat16: 4e-2, torch.float32: 1e-6, torch.complex128: 1e-12}[dtype]
    assert_close(params, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", ["SGD", "RAdam"])
def test_a_leaf_without_a_gradient_keeps_its_own_count(case):
    shapes = {"w": (4, 3), "b": (3,)}
    params, _, expected, _ = follow(case, torch.float64, shapes, absent=lambda step: ["b"] * (step in (0, 3)))
    assert_close(params, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("Adagrad", "sum", 0.3),
        ("Rprop", "step_size", 0.002),
        ("NAdam", "mu_product", 1),
        ("ASGD", "eta", 0.002),
    ],
)
def test_initial_state(case, key, value):
    found = ours(case).init({"w": torch.zeros(2), "ids": torch.arange(2), "none": None}).state[key]
    assert_close(found["w"], torch.full_like(found["w"], value))
    assert found["ids"] is None and found["none"] is None


def test_leaves_of_different_dtypes_share_a_global_norm():
    params = {"a": torch.zeros(1), "b": torch.zeros(1).double()}
    grads, transform = {"a": params["a"] + 3, "b": params["b"] + 4}, ours("Anchored")
    updates, _ = transform.update(grads, transform.init(params), params)
    assert_close(updates, {name: -0.05 * grad / 5 for name, grad in grads.items()})


def test_adafactors_mask_picks_what_decays():
    params, grads = draw(0, torch.float64, SHAPES), draw(1, torch.float64, SHAPES)
    masked, decayed, plain = (
        each.update(grads, each.init(params), params)[0]
        for each in (
            optim.adafactor(weight_decay=0.5, mask=lambda path, p: path == "w"),
            optim.adafactor(weight_decay=0.5),
            optim.adafactor(),
        )
    )
    assert_close(masked, plain | {"w": decayed["w"]}, rtol=0, atol=0)
    assert not torch.equal(plain["w"], decayed["w"])


def test_transformers_adafactor():
    cls = pytest.importorskip("transformers.optimization").Adafactor
    shapes = {"w": (4, 3), "b": (3,)}
    transform, params = optim.from_torch(cls), draw(0, torch.float32, shapes)
    expected = draw(0, torch.float32, shapes)
    state, optimizer = transform.init(params), cls(expected.values())
    for step in range(4):
        grads = draw(step + 1, torch.float32, shapes)
        updates, state = transform.update(grads, state, params)
        params = optim.apply_updates(params, updates)
        for name, p in expected.items():
            p.grad = grads[name]
        optimizer.step()
    assert_close(params, expected)


def stepping(body):
    class Custom(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                body(self, p)

    return Custom


def count_in_the_group(optimizer, p):
    optimizer.param_groups[0]["k"] = optimizer.param_groups[0].get("k", 0) + 1


class Delegating(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.inner = torch.optim.Adam(params)

    def step(self):
        self.inner.step()


def keep_a_view(optimizer, p):
    state = optimizer.state[p]
    state["flat"] = state.setdefault("sum", torch.zeros_like(p)).view(-1)


def swallow_the_refusal(optimizer, p):
    with contextlib.suppress(Exception):
        p.div_(float(p.norm()))


def halve_until_small(optimizer, p):
    while p.norm() > 1:
        p.mul_(0.5)


@pytest.mark.parametrize(
    ("cls", "options", "reason"),
    [
        (torch.optim.LBFGS, {}, "LBFGS. Its step needs a closure"),
        (torch.optim.SparseAdam, {}, "only sparse gradients"),
        (torch.optim.Adam, {"lr": -1.0}, "Invalid learning rate"),
        (torch.optim.Adam, {"momentum": 0.9}, "unexpected keyword argument 'momentum'"),
        (torch.optim.Muon, {}, r"Muon on b, which is f32\[3\]"),
        (lambda params: params, {}, "must make a torch.optim.Optimizer"),
        (list, {}, "must be a class of optimizers"),
        (stepping(count_in_the_group), {}, "changes param_groups.0.k"),
        (Delegating, {}, "changes inner.state"),
        (stepping(lambda _, p: setattr(p, "last", p.grad)), {}, "changes a parameter's last"),
        (stepping(keep_a_view), {}, r"state\['flat'\] shares memory"),
        (stepping(swallow_the_refusal), {}, "needs a tensor's value in Python"),
        (stepping(lambda _, p: p.add_(random.random())), {}, "Two steps from one state differ"),
        (stepping(halve_until_small), {}, "more than 64 branches"),
        (stepping(lambda _, p: p.add_(torch.randn_like(p))), {}, "draws random numbers"),
        (
            stepping(lambda _, p: p.div_(float(p.norm()))),
            {},
            r"needs a tensor's value in Python, at .*test_from",
        ),
        (stepping(lambda o, p: o.state[p].setdefault("past", [])), {}, r"state\['past'\] is a list"),
    ],
)
def test_refusals_say_why(cls, options, reason):
    sqrt = math.sqrt
    with pytest.raises(ArgumentError, match=reason):
        optim.from_torch(cls, **options).init({"w": torch.ones(2, 3), "b": torch.ones(3)})
    assert math.sqrt is sqrt and type(math) is types.ModuleType


def test_other_threads_keep_maths_own_functions():
    sqrt, seen = math.sqrt, []
    with ThreadPoolExecutor(1) as pool:
        cls = stepping(lambda _, p: seen.append(pool.submit(lambda: math.sqrt).result()))
        optim.from_torch(cls).init([torch.ones(1)])
    assert set(seen) == {sqrt}


def add_up_comparisons(optimizer, p):
    size = p.grad.sum().item()
    optimizer.state[p] = {"size": size}
    p.sub_((size > 1) + (size > 2))


def share_among_the_large(optimizer, p):
    if p.numel() > 1:
        p.sub_(sum(x.grad.sum() for x in optimizer.param_groups[0]["params"] if x.numel() > 1))


@pytest.mark.parametrize(
    ("body", "expected"), [(add_up_comparisons, [0, 0, -1, -2]), (share_among_the_large, [0, 0, -5, -5])]
)
def test_a_class_keeps_its_meaning(body, expected):
    transform, params = optim.from_torch(stepping(body)), [torch.ones(size) for size in (1, 1, 2, 3)]
    updates, _ = transform.update(params, transform.init(params), params)
    assert [x[0] for x in updates] == expected


@pytest.mark.parametrize("case", ["Adafactor", "adafactor"])
def test_adafactor_refuses_complex_leaves(case):
    with pytest.raises(ArgumentError, match="complex"):
        ours(case).init({"w": torch.ones(2, dtype=torch.complex64)})


def test_another_optimizers_state_is_refused():
    params = {"w": torch.ones(2)}
    with pytest.raises(ArgumentError, match="state for w doesn't fit"):
        ours("Adam").update(params, ours("Adagrad").init(params), params)


def test_a_class_that_can_tell_that_it_is_traced_is_refused():
    class Typed(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                count = self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p.sub_(p.grad * (count if isinstance(count, int) else 1))

    with pytest.raises(ArgumentError, match="takes other steps than it does itself"):
        optim.from_torch(Typed)
