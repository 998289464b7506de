from collections import Counter
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import lr_scheduler
from torch.testing import assert_close

from fshard import optim
from fshard.trees import flatten, tree_leaves

SHAPES = {"w": (4, 3), "b": (3,), "gain": ()}
MATRICES = {"a": (8, 4), "b": (4, 8), "c": (8, 4), "d": (5, 5)}


def draw(seed, dtype=torch.float64, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()}


def ours(optimizer, dtype=torch.float64, shapes=SHAPES, steps=6):
    params = draw(0, dtype, shapes)
    state = optimizer.init(params)
    before = flatten(state)[1], [leaf.dtype for leaf in tree_leaves(state)]
    for step in range(steps):
        grads = dict(reversed(draw(step + 1, dtype, shapes).items()))
        updates, state = optimizer.update(grads, state, params)
        params = optim.apply_updates(params, updates)
    assert (flatten(state)[1], [leaf.dtype for leaf in tree_leaves(state)]) == before
    return params


def theirs(make, dtype=torch.float64, shapes=SHAPES, steps=6, clip=None, scheduler=None):
    params = draw(0, dtype, shapes)
    optimizer = make(list(params.values()))
    schedule = scheduler and scheduler(optimizer)
    for step in range(steps):
        for name, grad in draw(step + 1, dtype, shapes).items():
            params[name].grad = grad
        if clip:
            torch.nn.utils.clip_grad_norm_(params.values(), clip)
        optimizer.step()
        if schedule:
            schedule.step()
    return params


def assert_same(actual, expected, tolerance=1e-12):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.complex128, 1e-12), (torch.bfloat16, 2e-2)]
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.3}),
    ],
)
def test_matches_torch(name, options, dtype, tolerance):
    expected = theirs(partial(getattr(torch.optim, name), **options), dtype)
    assert_same(ours(getattr(optim, name.lower())(**options), dtype), expected, tolerance)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_matches_torch(options):
    start = draw(0, torch.float32, MATRICES)
    actual = ours(optim.muon(0.1, **options), torch.float32, MATRICES)
    expected = theirs(partial(torch.optim.Muon, lr=0.1, **options), torch.float32, MATRICES)
    for name in MATRICES:
        assert (actual[name] - expected[name]).norm() < 0.03 * (expected[name] - start[name]).norm()


def test_muon_treats_each_matrix_of_a_stack_alone():
    stack, optimizer = torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0)), optim.muon(0.1)
    together, apart = (optimizer.update(p, optimizer.init(p), p)[0] for p in ([stack], list(stack)))
    torch.testing.assert_close(together[0], torch.stack(apart))


def test_muon_names_a_leaf_that_is_not_a_matrix():
    with pytest.raises(ValueError, match=r"b is f64\[3\].*partitioned"):
        optim.muon().init(draw(0))


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_matches_torch(max_norm):
    actual = ours(optim.chain(optim.clip_by_global_norm(max_norm), optim.sgd(0.1)))
    assert_same(actual, theirs(partial(torch.optim.SGD, lr=0.1), clip=max_norm))


def test_global_norm_of_halves_does_not_overflow():
    assert optim.global_norm([torch.full((4,), 1000.0, dtype=torch.float16), torch.arange(9)]) == 2000


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (
            optim.linear_schedule(0.02, 0.1, 4),
            partial(lr_scheduler.LinearLR, start_factor=0.2, total_iters=4),
        ),
        (
            optim.cosine_decay_schedule(0.1, 6, 0.01),
            partial(lr_scheduler.CosineAnnealingLR, T_max=6, eta_min=0.01),
        ),
        (optim.exponential_decay(0.1, 2, 0.5, True), partial(lr_scheduler.StepLR, step_size=2, gamma=0.5)),
    ],
)
def test_schedules_match_torch(schedule, scheduler):
    assert_same(ours(optim.adamw(schedule)), theirs(partial(torch.optim.AdamW, lr=0.1), scheduler=scheduler))


@pytest.mark.parametrize("mask", [lambda path, p: p.ndim == 2, {"gain": False, "b": False, "w": True}])
def test_a_mask_limits_decay(mask):
    def grouped(params):
        return torch.optim.AdamW([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}], 0.1)

    assert_same(ours(optim.adamw(0.1, mask=mask)), theirs(grouped))


def test_a_preset_equals_the_chain_of_its_parts():
    parts = optim.scale_by_adam(), optim.add_decayed_weights(0.01), optim.scale_by_learning_rate(0.1)
    assert_same(ours(optim.chain(*parts)), ours(optim.adamw(0.1)), 0)


def test_partitioned_gives_each_leaf_to_one_optimizer():
    both = ours(optim.partitioned(lambda path, p: path == "b", optim.sgd(0.1), optim.adamw(0.1)))
    assert_same(both, ours(optim.adamw(0.1)) | {"b": ours(optim.sgd(0.1))["b"]}, 0)


@pytest.mark.parametrize("optimizer", [optim.adamw(0.1), optim.sgd(0.1, 0.9, 0.1, 0.1), optim.muon(0.1)])
def test_integers_and_missing_gradients_pass_through(optimizer):
    params = {"w": torch.ones(2, 2), "unused": torch.ones(2, 2), "seen": torch.tensor(3)}
    state = optimizer.init(params)
    updates, new_state = optimizer.update(
        {"w": torch.ones(2, 2), "unused": None, "seen": None}, state, params
    )
    new = optim.apply_updates(params, updates)
    assert new["unused"] is params["unused"] and new["seen"] is params["seen"]
    assert new_state.mu["unused"] is state.mu["unused"]
    assert (new["w"] < 1).all()


def test_state_follows_the_parameters_without_requiring_grad():
    state = optim.adamw().init({"w": torch.nn.Parameter(torch.ones(2, device="meta"))})
    assert all(leaf.is_meta and not leaf.requires_grad for leaf in tree_leaves(state))


def test_apply_updates_keeps_the_dtype():
    assert optim.apply_updates([torch.ones(1).bfloat16()], [torch.ones(1)])[0].dtype == torch.bfloat16


def test_scalar_work_does_not_grow_with_the_leaves():
    optimizer = optim.adamw(optim.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9))

    def ops_by_ndim(count):
        params = [torch.ones(3) for _ in range(count)]
        graph = make_fx(lambda p, s: optimizer.update(p, s, p), tracing_mode="fake")(
            params, optimizer.init(params)
        )
        return Counter(node.meta["val"].ndim for node in graph.graph.nodes if node.op == "call_function")

    one, five = ops_by_ndim(1), ops_by_ndim(5)
    assert five[0] == one[0]
    assert five[1] == 5 * 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.adamw(-1.0), "lr"),
        (lambda: optim.adamw(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda: optim.sgd(nesterov=True), "Nesterov"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 5, 5), "warmup_steps"),
        (lambda: optim.adamw().update(draw(1), optim.adamw().init(draw(0))), "needs the parameters"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("make", [optim.sgd, optim.adamw, optim.muon])
def test_habits_from_torch_optim_are_refused(make):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"in init\(params\)"):
        make(model.parameters(), 1e-3)
    for params in (model, model.parameters()):
        with pytest.raises(TypeError, match="tree of tensors"):
            make().init(params)
