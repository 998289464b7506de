"""Each public name, with each argument in turn of each wrong kind: it works, or a `FshardError` names it."""

import inspect
import re
import warnings
from collections import namedtuple
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fshard
from fshard import Place, Shard, optim, rules
from fshard.rules.threads import on_threads

WRONG = [
    None,
    "wrong",
    3,
    2.5,
    ["a", "b"],
    {"a": "b"},
    object(),
    torch.ones(3),
    nn.Linear,
    nn.Linear(2, 2),
    len,
]
# Any callable is of the right kind for these, and what it raises when it is called is its own error.
FUNCTIONS = {"fn", "weight", "predicate", "init", "update", "lr", "mask", "op"}
MM = torch.ops.aten.mm.default


def params():
    return {"w": torch.ones(2, 2)}


def policy(node):
    return None


def loss(p, x):
    return (x @ p["w"]).sum()


def train(optimizer):
    return optimizer.update(params(), optimizer.init(params()), params())


def run(step):
    return step(params(), torch.ones(2, 2))


def follow(schedule):
    return schedule(torch.tensor(1))


def ask(policy):
    return policy(fshard.Node("a", nn.Linear, 4, 4, None))


def check(strategy):
    fshard.check_rule(torch.ops.aten.neg.default, lambda info: [strategy], torch.ones(4))


def in_a_body(collective):
    return lambda **given: on_threads(lambda x: (collective(**given), x)[1], [0])


def cases(folder):
    """For each name: the function, good arguments that are not its defaults, and what uses its result."""
    mesh, abstract = fshard.make_mesh("cpu", dp=1), fshard.abstract_mesh(dp=2)
    plan = fshard.shard(loss, abstract, policy).plan(params(), torch.ones(2, 2))
    info, rule = fshard.unwrap(MM, (torch.ones(2, 2),) * 2), fshard.einsum_rule("mk,kn->mn")
    cpu, adam, flat = fshard.Hardware.cpu(), optim.adamw(), optim.constant_schedule(0.1)
    whole = rules.Option((), ())
    planned = nn.ModuleDict({"up": nn.Linear(2, 2)})
    talker = nn.Linear(2, 2)
    talker.generate = lambda: talker(torch.ones(2, 2))
    planned.tp_plan = {"up": "colwise"}
    experts = nn.ParameterDict({"down_proj": torch.ones(2, 2, 2)})
    experts.is_transposed = experts.has_bias = False
    fshard.save(folder / "saved", params())
    x, laid_out = {"x": torch.ones(1), "axis_name": "axis"}, {"mesh": mesh, "policy": policy}
    timed = lambda hardware: str(plan.on(hardware))  # noqa: E731
    record = lambda value: {field.name: getattr(value, field.name) for field in fields(value)}  # noqa: E731

    table = {
        "shard": ({"fn": loss, **laid_out}, run),
        "shard_map": ({"fn": loss, "mesh": mesh, "in_specs": Place(), "out_specs": Place()}, run),
        "accumulate": ({"fn": loss, "n": 2}, run),
        "make_mesh": ({"dp": 1}, None),
        "abstract_mesh": ({"dp": 2}, None),
        "AbstractMesh": (record(abstract), lambda m: fshard.shard(loss, m, policy)),
        "launch": ({"fn": lambda: 0, "nprocs": 1}, None),
        "calibrate": ({"mesh": mesh}, None),
        "distribute": ({"model_or_tree": nn.Linear(2, 2, device="meta"), **laid_out}, None),
        "from_local": ({"tree": params(), "mesh": mesh, "pad": {"w": 0}}, None),
        **{name: ({"tree": params()}, None) for name in ("gather", "to_local", "as_dtensors", "global_norm")},
        "partition": ({"tree": params(), "predicate": lambda path, leaf: True}, None),
        "combine": ({"trees": params()}, None),
        "save": ({"path": folder / "new", "tree": params()}, None),
        "load": ({"path": folder / "saved", "like": params()}, None),
        "has_checkpoint": ({"path": folder}, None),
        "save_safetensors": ({"path": folder / "weights", "params": params()}, None),
        "Wrap": ({"stage": fshard.Stage("pp", 0)}, None),
        "Stage": ({"axis": "pp", "index": 0}, None),
        "Place": ({"dp": Shard(0)}, None),
        "Node": ({"path": "a", "type": None, "numel": 1, "unwrapped_numel": 1, "shape": None}, None),
        "ModuleWrapPolicy": ({"classes": {nn.Linear}}, ask),
        "size_policy": ({"min_numel": 1}, ask),
        "path_policy": ({"decisions": {"a": True}}, ask),
        "pipeline_policy": ({"model": planned, "classes": nn.Linear, "stages": 1}, ask),
        "or_policy": ({"policies": policy}, None),
        "and_policy": ({"policies": policy}, None),
        "hf_tp_policy": ({"model": planned}, ask),
        "hf_generate": ({"model": talker, "mesh": mesh, "policy": policy}, lambda generate: generate({})),
        "hf_ep_policy": ({"model": experts}, ask),
        "routed_linear": (
            {"x": torch.ones(1, 2), "weight": torch.ones(1, 2, 2), "index": torch.tensor([0])},
            None,
        ),
        "auto": ({}, None),
        "Auto": (record(fshard.auto()), None),
        "Link": ({"latency": 0, "bandwidth": 1}, None),
        "Hardware": (record(cpu), timed),
        "constrain": ({"x": torch.ones(1), "place": Place()}, None),
        "Factor": ({"dim": 0}, lambda factor: check(fshard.Strategy([factor], [factor]))),
        "Strategy": ({"inputs": [Shard(0)], "outputs": [Shard(0)]}, check),
        "OpInfo": (record(info), None),
        "Spec": (record(info.inputs[0]), None),
        "Option": (record(whole), None),
        "einsum_rule": ({"formula": "i->i"}, None),
        "unwrap": ({"op": MM, "args": (torch.ones(2, 2),) * 2}, None),
        "check_rule": (
            {"op": torch.ops.aten.neg.default, "rule": fshard.einsum_rule("i->i"), "args": torch.ones(2)},
            None,
        ),
        "describe": ({"op": MM, "args": (), "kwargs": {}, "inputs": (), "outputs": ()}, None),
        "options": ({"info": info, "rule": rule, "ranks": 2, "cuts": [], "contiguous": True}, None),
        "compatible": ({"options": [whole]}, None),
        "localize": ({"info": info}, None),
        "vacant": ({"info": info, "chosen": []}, None),
        **{name: ({"op": MM}, None) for name in ("rule_for", "own_decomposition", "is_elementwise")},
        **{name: ({}, train) for name in ("adamw", "muon", "scale_by_adam", "scale_by_muon")},
        "adafactor": ({"weight_decay": 0.1}, train),
        "from_torch": ({"cls": torch.optim.SGD}, train),
        **{name: ({"transform": adam}, train) for name in ("apply_if_finite", "loss_scale")},
        "all_finite": ({"tree": params()}, None),
        "AdafactorState": (optim.adafactor().init(params())._asdict(), None),
        "TorchState": ({"step": torch.tensor(0), "state": {}}, None),
        "LossScaleState": (optim.loss_scale(adam).init(params())._asdict(), None),
        "sgd": ({"momentum": 0.9}, train),
        "trace": ({"momentum": 0.9}, train),
        "Transform": (record(adam), train),
        "chain": ({"transforms": adam}, train),
        "partitioned": ({"predicate": lambda path, leaf: True, "matching": adam, "other": adam}, train),
        "stateless": ({"fn": lambda updates, params: updates}, train),
        "descend": ({"direction": optim.scale_by_adam(), "lr": 0.1, "weight_decay": 0.1}, train),
        "scale": ({"factor": 2.0}, train),
        "scale_by_learning_rate": ({"lr": 0.1}, train),
        "add_decayed_weights": ({"weight_decay": 0.1}, train),
        "clip_by_global_norm": ({"max_norm": 1.0}, train),
        "apply_updates": ({"params": params(), "updates": params()}, None),
        "orthogonalize": ({"stack": torch.ones(1, 2, 2)}, None),
        "AdamState": (adam.init(params())._asdict(), None),
        "MomentumState": (optim.sgd().init(params())._asdict(), None),
        "StepState": ({"step": torch.tensor(0)}, None),
        "constant_schedule": ({"value": 1.0}, follow),
        "linear_schedule": ({"init_value": 0.0, "end_value": 1.0, "transition_steps": 4}, follow),
        "cosine_decay_schedule": ({"init_value": 1.0, "decay_steps": 4}, follow),
        "exponential_decay": ({"init_value": 1.0, "transition_steps": 4, "decay_rate": 0.5}, follow),
        "warmup_cosine_decay_schedule": (
            {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 1, "decay_steps": 4},
            follow,
        ),
        "join_schedules": ({"schedules": [flat, flat], "boundaries": [1]}, follow),
    }
    public = {name: getattr(module, name) for module in (rules, optim, fshard) for name in module.__all__}
    found = {name: (public[name], public[name], *case) for name, case in table.items() if name in public}
    collectives = {
        **dict.fromkeys(("psum", "pmean", "pmax", "all_gather", "psum_scatter"), x),
        "all_to_all": x | {"split_axis": 0, "concat_axis": 0},
        "ppermute": x | {"perm": [(0, 0)]},
        "axis_index": {"axis_name": "axis"},
    }
    found |= {name: (public[name], in_a_body(public[name]), good, None) for name, good in collectives.items()}
    methods = {
        "Plan.on": (plan.on, {"hardware": cpu}),
        "Plan.save": (plan.save, {"path": folder / "plan.html"}),
        "Hardware.nominal": (cpu.nominal, {"device": torch.device("cpu")}),
        "Hardware.exchange": (
            cpu.exchange,
            {"kind": "all_reduce", "nbytes": 1, "axes": [0], "mesh": abstract.shape},
        ),
        "ModuleWrapPolicy.__call__": (
            fshard.ModuleWrapPolicy({nn.Linear}),
            {"node": fshard.Node("", None, 1, 1, None)},
        ),
    }
    methods["a schedule"] = flat, {"count": torch.tensor(0)}
    for name in ("adamw", "sgd", "muon", "adafactor"):
        for label, each in ((name, public[name]()), (f"a chain of {name}", optim.chain(public[name]()))):
            methods[f"{label}.init"] = each.init, {"params": params()}
            methods[f"{label}.update"] = (
                each.update,
                {"updates": params(), "state": each.init(params()), "params": params()},
            )
    return found | {name: (fn, fn, good, None) for name, (fn, good) in methods.items()}


def call(declared, fn, given):
    """Passes by position what has to be."""
    kinds = {p.name: p.kind for p in inspect.signature(declared).parameters.values()}
    by_position = inspect.Parameter.VAR_POSITIONAL in kinds.values()
    return fn(*given.values()) if by_position else fn(**given)


def outcomes(declared, fn, good, use):
    """Yields each argument's name, a wrong value for it, and the error that this gives, if any."""
    parameters = inspect.signature(declared).parameters.values()
    names = dict.fromkeys([*good, *(p.name for p in parameters if p.default is not p.empty)])
    for name in names:
        for value in (value for value in WRONG if not (callable(value) and name in FUNCTIONS)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    result = call(declared, fn, good | {name: value})
                    if use is not None:
                        use(result)
            except Exception as error:
                yield name, value, error
            else:
                yield name, value, None


# How an error may spell an argument, besides by its name.
ALSO = {
    "tree": "batch",
    "like": "tree",
    "params": "tree",
    "axes": "axis",
    "axis_name": "axis",
    "policies": "policy",
    "decisions": "path_policy maps",
    "args": "arguments",
    "kwargs": "arguments",
    "mesh": "DeviceMesh",
    "ns_steps": "steps",
}


def is_right_kind(case, name, value):
    """Whether only the value is at fault, such as by its shape, and so fails as it would on one device."""
    arrays = {"lr", "factor", "mask", "value", "dampening", "op_overhead", "capacity", "axes", "x", "args"}
    return (isinstance(value, torch.Tensor) and name in arrays) or (case, name, type(value)) in {
        ("launch", "nprocs", int),
        ("hf_tp_policy", "model", nn.Linear),
        ("hf_generate", "model", nn.Linear),
        ("Plan.save", "path", str),
        ("Transform", "init", type(None)),  # these may go unused
        ("Hardware", "within_node", type(None)),
    }


def test_every_public_name_is_swept(tmp_path):
    names = {
        name
        for module in (fshard, optim, rules)
        for name in module.__all__
        if (inspect.isfunction(item := getattr(module, name)) or inspect.isclass(item))
        and item.__module__.startswith("fshard.")
        and item.__module__ != "fshard.errors"
    }
    assert names - cases(tmp_path).keys() == {"FlatShard", "Plan", "Sharded"}  # only fshard makes these


def test_a_wrong_argument_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faults = []
    for case, (declared, fn, good, use) in cases(tmp_path).items():
        if case not in ("launch", "calibrate"):  # which take seconds
            (use or id)(call(declared, fn, good))
        for name, value, error in outcomes(declared, fn, good, use):
            named = re.search(rf"\b({name}|{ALSO.get(name, name)})\b", str(error))
            if error and not (isinstance(error, fshard.FshardError) and named):
                faults += [f"{case}({name}={value!r}): {error!r}"] * (not is_right_kind(case, name, value))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: optim.adamw(betas=0.9),
            "adamw's betas must be a tuple (a number, a number), but it is the float 0.9.",
        ),
        (lambda: optim.adamw(eps="1e-8"), "adamw's eps must be a number, but it is the str '1e-8'."),
        (
            lambda: optim.chain(optim.sgd(), optim.adamw),
            "chain's transforms[1] must be a Transform, but it is the function adamw.",
        ),
        (lambda: fshard.accumulate(None, 2), "accumulate's fn must be a function, but it is None."),
        (lambda: fshard.load("run"), "The arguments don't fit load: missing a required argument: 'like'."),
    ],
)
def test_the_words(mistake, message):
    with pytest.raises(fshard.ArgumentError) as caught:
        mistake()
    assert str(caught.value) == message and caught.value.__cause__ is None


def test_a_sparse_tensor_is_named():
    mesh, sparse = fshard.make_mesh("cpu", dp=1), {"w": torch.ones(2, 2).to_sparse()}
    step = fshard.shard(loss, mesh, policy)
    for fn, rest in (
        (fshard.from_local, [mesh]),
        (fshard.distribute, [mesh, policy]),
        (step.plan, [None]),
        (step, [None]),
    ):
        with pytest.raises(fshard.FshardError, match="dense"):
            fn(sparse, *rest)


def test_an_error_of_the_users_own_function_is_left_alone():
    with pytest.raises(KeyError, match="own"):
        fshard.partition(params(), lambda path, leaf: {}["own"])


def test_what_only_behaves_like_the_right_kind_is_accepted():
    plain = optim.sgd(0.5)
    for like in (SimpleNamespace(**vars(plain)), namedtuple("Pair", "init update")(plain.init, plain.update)):
        assert train(optim.chain(like))[0]["w"].unique().tolist() == [-0.5]
    want = train(optim.adamw(0.5, (0.5, 0.75)))[0]
    for betas in ([0.5, 0.75], np.array([0.5, 0.75]), iter((0.5, 0.75))):
        torch.testing.assert_close(train(optim.adamw(np.float64(0.5), betas))[0], want)
    train(optim.sgd(momentum=0.5, dampening=None, nesterov=0))
    train(optim.muon(ns_steps=np.int64(2), ns_coefficients=[3, -4, 2]))
    ramp = optim.linear_schedule(torch.tensor(0.0), np.float32(1), 4.0)
    assert follow(optim.join_schedules((ramp, ramp), np.array([5]))) == 0.25
    replace(fshard.Hardware.cpu(), between_nodes=None, capacity=1e9, axes={"dp": fshard.Link(0, 1)})


def path_on_one_rank(folder):
    for save in (fshard.save, fshard.save_safetensors, fshard.load):
        with pytest.raises(fshard.FshardError, match="must be a path"):
            save(folder if dist.get_rank() == 0 else None, params())


def test_a_wrong_path_on_some_ranks_raises_on_all(ranks, tmp_path):
    ranks(3).run(path_on_one_rank, tmp_path)
