"""The public names and their signatures. Programs depend on them, so a change here must be deliberate."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.distributed import tensor as dtensor

import fshard

SIGNATURES = """
shard(fn, mesh, policy, *, params_argnums=0, donate_argnums=(), data_axes=None, in_specs=None, \
out_specs=None, rules=None, compile=False, check_ranks=True, schedule='1f1b', check_nans=False)
Node(path, type, numel, unwrapped_numel, shape, aliases=())
Wrap(strategy='full_shard', over=None, layout='flat', remat=False, reduce_dtype=None, stage=None)
Stage(axis, index)
Place(**axes)
ModuleWrapPolicy(classes, wrap=Wrap())
size_policy(min_numel, wrap=Wrap())
path_policy(decisions)
pipeline_policy(model, classes, stages, axis='pp', wrap=Wrap())
or_policy(*policies)
and_policy(*policies)
hf_tp_policy(model, axis='tp')
hf_ep_policy(model, axis='ep')
hf_generate(model, mesh, policy, *, data_axes=None, rules=None)
routed_linear(x, weight, index)
auto(memory=None, hardware=None, *, time_limit=60)
calibrate(mesh)
make_mesh(device=None, timeout=None, **axes)
abstract_mesh(device='cpu', **axes)
launch(fn, nprocs, *args)
distribute(model_or_tree, mesh, policy, *, data_axes=None, weights=None, init=None, seed=0, strict=True, \
release=False)
from_local(tree, mesh, axes=None, *, pad=None, multiple=1)
gather(tree)
to_local(tree)
as_dtensors(tree)
partition(tree, predicate)
combine(*trees)
accumulate(fn, n, weight=None)
save(path, tree, *, block=True)
load(path, like)
has_checkpoint(path)
save_safetensors(path, params, *, model=None)
Strategy(inputs, outputs, handler=None)
Factor(dim, outer=1, inner=1)
einsum_rule(formula)
check_rule(op, rule, /, *args, **kwargs)
unwrap(op, args, kwargs=None)
shard_map(fn, mesh, in_specs, out_specs)
constrain(x, place)
psum(x, axis_name)
pmean(x, axis_name)
pmax(x, axis_name)
all_gather(x, axis_name, *, axis=0, tiled=False)
psum_scatter(x, axis_name, *, scatter_dimension=0, tiled=False)
all_to_all(x, axis_name, split_axis, concat_axis, *, tiled=False)
ppermute(x, axis_name, perm)
axis_index(axis_name)
""".strip().splitlines()

OPTIM_SIGNATURES = """
sgd(lr=0.001, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False, *, mask=None)
adamw(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, *, mask=None)
muon(lr=0.001, weight_decay=0.1, momentum=0.95, nesterov=True, ns_coefficients=(3.4445, -4.775, 2.0315), \
eps=1e-07, ns_steps=5, adjust_lr_fn=None, *, mask=None)
adafactor(lr=0.01, beta2_decay=-0.8, eps=(None, 0.001), d=1.0, weight_decay=0.0, *, mask=None)
from_torch(cls, **options)
apply_if_finite(transform)
loss_scale(transform, init_scale=65536.0, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000)
all_finite(tree)
Transform(init, update)
apply_updates(params, updates)
chain(*transforms)
partitioned(predicate, matching, other)
stateless(fn)
clip_by_global_norm(max_norm)
global_norm(tree)
scale_by_adam(betas=(0.9, 0.999), eps=1e-08)
scale_by_muon(momentum=0.95, nesterov=True, ns_coefficients=(3.4445, -4.775, 2.0315), eps=1e-07, \
ns_steps=5, adjust_lr_fn=None)
trace(momentum, dampening=0.0, nesterov=False)
descend(direction, lr, weight_decay=0.0, mask=None)
scale(factor)
scale_by_learning_rate(lr)
add_decayed_weights(weight_decay, mask=None)
orthogonalize(stack, coefficients=(3.4445, -4.775, 2.0315), steps=5, eps=1e-07)
constant_schedule(value)
linear_schedule(init_value, end_value, transition_steps)
cosine_decay_schedule(init_value, decay_steps, end_value=0.0)
exponential_decay(init_value, transition_steps, decay_rate, staircase=False)
warmup_cosine_decay_schedule(init_value, peak_value, warmup_steps, decay_steps, end_value=0.0)
join_schedules(schedules, boundaries)
""".strip().splitlines()

ERRORS = {"MeshError", "PolicyError", "TraceError", "RuleError", "RankMismatchError", "CheckpointError"}
ERRORS |= {"ArgumentError"}
PLACEMENTS = {"Shard", "Replicate", "Partial"}
TYPES = {
    "AbstractMesh",
    "Auto",
    "FlatShard",
    "Hardware",
    "Link",
    "OpInfo",
    "Plan",
    "Policy",
    "Rule",
    "Sharded",
}
OTHERS = {
    fshard: {*ERRORS, *PLACEMENTS, *TYPES, "FshardError", "FshardWarning", "debug", "optim"},
    fshard.debug: set(),
    fshard.optim: {
        "AdamState",
        "MomentumState",
        "StepState",
        "Schedule",
        "AdafactorState",
        "TorchState",
        "LossScaleState",
    },
}
DEBUG_SIGNATURES = ["print(text, /, **values)", "callback(fn, /, *values)"]
PINNED = {fshard: SIGNATURES, fshard.optim: OPTIM_SIGNATURES, fshard.debug: DEBUG_SIGNATURES}


def spelled(module, name):
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"


@pytest.mark.parametrize("module", PINNED, ids=lambda module: module.__name__)
def test_names_and_signatures(module):
    names = [line.partition("(")[0] for line in PINNED[module]]
    assert sorted(module.__all__) == sorted({*names, *OTHERS[module]})
    assert all(hasattr(module, name) for name in module.__all__)
    assert [spelled(module, name) for name in names] == PINNED[module]


def test_the_api_page_has_every_name():
    docs = Path(__file__).parents[2] / "docs"
    page = "".join((docs / name).read_text(encoding="utf-8") for name in ("api.md", "optimizers.md"))
    documented = set(re.findall(r"^(\w+)\(", page, re.MULTILINE)) | set(re.findall(r"`(\w+)[`(]", page))
    assert not {*fshard.__all__, *fshard.optim.__all__} - documented


@pytest.mark.parametrize("module", PINNED, ids=lambda module: module.__name__)
def test_every_function_has_an_example(module):
    functions = (item for name in module.__all__ if inspect.isfunction(item := getattr(module, name)))
    assert not [fn.__name__ for fn in functions if ">>>" not in fn.__doc__]


def test_base_classes():
    assert all(issubclass(getattr(fshard, name), fshard.FshardError) for name in ERRORS)
    assert all(getattr(fshard, name) is getattr(dtensor, name) for name in PLACEMENTS)
    assert issubclass(fshard.FshardWarning, UserWarning)
    assert issubclass(fshard.FlatShard, torch.Tensor)


def test_fields_of_op_info():
    fields = {field.name for field in dataclasses.fields(fshard.OpInfo)}
    assert fields == {"op", "args", "kwargs", "inputs", "outputs", "local_args", "local_kwargs"}


def test_fields_of_a_plan():
    step = fshard.shard(lambda p, x: x @ p["w"], fshard.abstract_mesh(dp=2), lambda node: None)
    plan = step.plan({"w": torch.empty(4, 4, device="meta")}, torch.empty(8, 4, device="meta"))
    (unit,), (gather,) = plan.units, plan.collectives
    assert (unit.path, unit.leaves, unit.numel, unit.strategy) == ("", ("w",), 16, "full_shard")
    assert (gather.kind, gather.axes, gather.nbytes) == ("all_gather", ("dp",), 64)
    assert gather.reason
    assert plan.fallbacks == ()
    assert plan.peak_bytes > 0
    assert callable(plan.policy)
