"""Quantized weights in a stack of plain layers: what a plan does with them, and what is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.func import functional_call, grad
from torch.testing._internal.two_tensor import TwoTensor

import fshard
from fshard import optim
from fshard.passes import pipeline
from fshard.trees import flatten_parts, tree_map
from support import covering, mesh, on_ranks
from support.quantized import quantize, split

bnb = pytest.importorskip("bitsandbytes")
pytest.importorskip("torchao")

KINDS = ("nf4", "float8", "ao_nf4")
BY_LAYER = fshard.path_policy({"*": fshard.Wrap()})


def stack(kind, layers=2, width=64, bias=False):
    """Frozen layers. With a `kind` of None they are in bfloat16."""
    torch.manual_seed(0)
    if kind in ("nf4", "fp4"):
        made = (bnb.nn.Linear4bit(width, width, bias, quant_type=kind) for _ in range(layers))
        return nn.Sequential(*made).to("cpu").requires_grad_(False)
    model = nn.Sequential(*(nn.Linear(width, width, bias) for _ in range(layers))).requires_grad_(False)
    return quantize(model, kind) if kind else model.bfloat16()


def params_of(model):
    return dict(model.named_parameters())


def loss_for(model):
    return lambda scale, frozen, x: functional_call(model, frozen, (x * scale,)).square().sum()


def plan_of(model, policy, microbatches=None, **axes):
    def step(scale, frozen, x):
        def gradient(scale, x):
            return grad(loss_for(model))(scale, frozen, x)

        return (fshard.accumulate(gradient, microbatches) if microbatches else gradient)(scale, x)

    x = torch.ones(16, model[0].in_features, dtype=getattr(model, "input_dtype", torch.float32))
    step = fshard.shard(step, fshard.abstract_mesh(**axes or {"dp": 4}), policy, params_argnums=1)
    return step.plan(torch.ones((), dtype=x.dtype), params_of(model), x)


@pytest.mark.parametrize("kind", KINDS)
def test_each_gather_carries_a_units_packed_bytes(kind):
    model = stack(kind, layers=3, width=256)
    plan = plan_of(model, BY_LAYER)
    packed = sum(x.nbytes for x in flatten_parts(model[0].weight)[0][:-1])
    assert packed < 256 * 256 * (1.02 if kind == "float8" else 0.56)
    assert [c.kind for c in plan.collectives] == ["all_gather"] * 5 + ["all_reduce"]
    assert all(0.9 * packed < c.nbytes < 1.02 * packed for c in plan.collectives[:5])
    assert not plan.fallbacks


@pytest.mark.parametrize(
    ("kind", "case"),
    covering(KINDS, [("shard_grad_op", None), ("no_shard", 4), ("full_shard", None)], one_in=2),
    ids=str,
)
def test_a_deep_stack_folds_and_keeps_no_dequantized_weights(kind, case, monkeypatch):
    strategy, microbatches = case
    folded, extended = [], pipeline.extended
    monkeypatch.setattr(pipeline, "extended", lambda *args: (extended(*args), folded.append(True))[0])
    policy = fshard.path_policy({"*": fshard.Wrap(strategy)})
    plain = stack(None, layers=24, width=128)
    plain.input_dtype = torch.bfloat16
    plan = plan_of(stack(kind, layers=24, width=128), policy, microbatches)
    assert folded
    assert plan.memory.activations < 5 * 128 * 128 * 4  # NF4's own temporaries take four times a weight
    if kind == "nf4":
        assert plan.peak_bytes < 0.7 * plan_of(plain, policy, microbatches).peak_bytes


def test_a_policy_sees_one_leaf_with_the_shape_of_the_weight():
    nodes = set()
    plan_of(stack("nf4", layers=1), nodes.add)
    assert {(n.path, n.type and n.type.__name__, n.numel, n.shape) for n in nodes} == {
        ("0.weight", None, 4096, (64, 64)),
        ("0", "Linear4bit", 4096, None),
        ("", "Sequential", 4096, None),
    }


@pytest.mark.parametrize("kind", ["nf4", "ao_nf4"])
def test_a_placement_that_could_cut_a_block_is_refused(kind):
    policy = fshard.path_policy({"0.weight": fshard.Place(tp=Shard(1))})
    with pytest.raises(fshard.PolicyError, match=r"0.weight as Place\(tp=Shard\(1\)\).*quantized in blocks"):
        plan_of(stack(kind), policy, dp=2, tp=2)


@pytest.mark.parametrize("kind", KINDS)
def test_training_a_quantized_weight_is_refused(kind):
    model, world = stack(kind), fshard.abstract_mesh(dp=2)
    loss_of, params, x = loss_for(model), params_of(model), torch.ones(2, 64)
    for fn in (
        lambda p, x: grad(loss_of, 1)(1.0, p, x),
        lambda p, x: torch.autograd.grad(loss_of(1.0, p, x), list(p.values())),
        lambda p, x: tree_map(lambda w: w.requires_grad_(), p),
    ):
        with pytest.raises(fshard.TraceError, match="differentiates with respect to a quantized weight"):
            fshard.shard(fn, world, BY_LAYER).plan(params, x)
    with pytest.raises(fshard.ArgumentError, match="optimizer was given a quantized weight"):
        optim.adamw(1e-3).init(params)


def test_weights_that_cannot_be_taken_apart_say_why():
    repacked = stack("nf4")[0].weight
    repacked.quant_state.packing_format_for_cpu = True
    step = fshard.shard(lambda p: None, fshard.abstract_mesh(dp=2), BY_LAYER)
    for weight, message in (
        (bnb.nn.Linear4bit(64, 64).weight, "is not quantized yet"),
        (bnb.nn.Linear8bitLt(64, 64).weight, "Use load_in_4bit"),
        (repacked, "repacked for this CPU"),
        (stack("float8")[0].weight.requires_grad_(), "requires grad"),
    ):
        with pytest.raises(fshard.ArgumentError, match=f"proj is a .*{message}"):
            step.plan({"proj": weight})


@on_ranks(2)
def test_a_cast_of_all_parameters_leaves_the_packed_bytes_and_the_step_can_return_them():
    model, x = stack("nf4", bias=True), torch.linspace(-1, 1, 3 * 64).view(3, 64)
    for layer in model:
        layer.compute_dtype, layer.compute_type_is_set = torch.bfloat16, True
    params = fshard.distribute(model, mesh(dp=-1), BY_LAYER)

    def cast(params, x):
        return params, functional_call(model, tree_map(lambda p: p.to(torch.bfloat16), params), (x,))

    step = fshard.shard(cast, mesh(dp=-1), BY_LAYER, donate_argnums=0)
    for _ in range(2):
        params, y = step(params, x)
    assert model[0].bias.dtype == torch.float32
    torch.testing.assert_close(fshard.gather(y), model(x), atol=1e-2, rtol=0)
    assert fshard.gather(params)["0.weight"].quant_state == model[0].weight.quant_state


@on_ranks(2)
def test_verify_in_eval_mode_leaves_the_weights_as_they_are():
    model = stack("nf4", layers=1).eval()
    step = fshard.shard(lambda p, x: functional_call(model, p, (x,)), mesh(dp=-1), BY_LAYER)
    before = model[0].weight.data.clone()
    report = step.verify(params_of(model), torch.linspace(-1, 1, 3 * 64).view(3, 64))
    assert report, report
    assert not report.notes  # one device ran it eagerly
    assert torch.equal(model[0].weight.data, before)


def test_a_trace_leaves_the_library_as_it_was_for_subclasses_and_the_compiler():
    model, x = stack("nf4", layers=1), torch.ones(2, 64)
    plan_of(model, BY_LAYER)

    class Doubled(bnb.autograd._functions.MatMul4Bit):
        forward = staticmethod(lambda ctx, x: x * 2)

    assert torch.equal(Doubled.apply(x), x * 2)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


@on_ranks(3)
def test_any_tensor_with_the_protocol_works_even_inside_another():
    pair = TwoTensor(torch.arange(8.0).view(2, 4), -torch.arange(8.0).view(2, 4))
    params = fshard.distribute({"w": TwoTensor(pair, pair * 2)}, mesh(dp=-1), BY_LAYER)
    result = fshard.gather(fshard.shard(lambda p: p["w"].sin() + 1, mesh(dp=-1), BY_LAYER)(params))
    torch.testing.assert_close([result.a.b, result.b.a], [pair.b.sin() + 1, (2 * pair.a).sin() + 1])


def files_that_do_not_fit(folder):
    world, model = mesh(dp=-1), stack("nf4")
    params = fshard.distribute(model, world, BY_LAYER)
    assert split(params)[1].keys() == params_of(model).keys()
    assert copy.deepcopy(params)["0.weight"].shape == (64, 64)
    fshard.save(folder / "state", {"params": params, "losses": [2.0, 1.0]})
    assert fshard.load(folder / "state", like={"params": params, "losses": []})["losses"] == [2.0, 1.0]
    fshard.save(folder / "run", params)
    with pytest.raises(
        fshard.CheckpointError, match=r"0.weight is .*nf4.* in the checkpoint.*fp4.* in `like`"
    ):
        fshard.load(folder / "run", like=fshard.distribute(stack("fp4"), world, BY_LAYER))
    with pytest.raises(fshard.CheckpointError, match=r"doesn't write quantized weights, such as 0\.weight"):
        fshard.save_safetensors(folder / "export", params)
    fshard.save_safetensors(folder / "plain", params_of(stack(None)))
    with pytest.raises(fshard.CheckpointError, match=r"into a model with quantized weights"):
        fshard.distribute(model, world, BY_LAYER, weights=folder / "plain")
    with pytest.raises(fshard.FshardError, match="only packed parts"):
        params["0.weight"].float().sum()
    fshard.distribute(model, world, BY_LAYER, release=True)
    with pytest.raises(fshard.CheckpointError, match="quantized weights are on the meta device"):
        fshard.distribute(model, world, BY_LAYER)


def test_files_that_do_not_fit_are_refused(ranks, tmp_path):
    ranks(2).run(files_that_do_not_fit, tmp_path)
