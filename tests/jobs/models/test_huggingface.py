"""Unedited Hugging Face models through `shard`."""

import copy
import math

import pytest
import torch
from torch.func import functional_call, grad

import fshard
from fshard import ModuleWrapPolicy, Wrap
from support import covering, mesh
from tests.jobs.models.checks import assert_matches, assert_plain_fsdp, other_traffic, unit_traffic

hf = pytest.importorskip("transformers")
zoo = pytest.importorskip("tests.jobs.models.zoo")


def match_gradients(name):
    model, blocks, batch = zoo.build(name)
    params, fn = dict(model.named_parameters()), zoo.gradients_of(model)
    step = fshard.shard(fn, mesh(dp=2), ModuleWrapPolicy(blocks))
    assert_matches(step(params, batch), fn(params, batch))
    plan = step.plan(params, batch)
    assert len(plan.units) == 3
    assert_plain_fsdp(plan)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_gradients_match_with_only_the_collectives_of_fsdp(ranks, name):
    ranks(2).run(match_gradients, name)


def match_batch_norm(buffers_are):
    model, blocks, batch = zoo.build("resnet")
    reference = copy.deepcopy(model.train())
    params, buffers = dict(model.named_parameters()), dict(model.named_buffers())

    def closed_over(params, buffers, batch):
        leaves = {name: p.detach().requires_grad_() for name, p in params.items()}
        functional_call(model, leaves, kwargs=batch).loss.backward()
        return {name: p.grad for name, p in leaves.items()}

    passed = grad(lambda params, buffers, batch: functional_call(model, (params, buffers), kwargs=batch).loss)
    fn, given = (closed_over, {}) if buffers_are == "closed over" else (passed, buffers)
    options = {"params_argnums": (0, 1)} if buffers_are == "sharded" else {}
    step = fshard.shard(fn, mesh(dp=2), ModuleWrapPolicy(blocks), **options)
    for _ in range(2):
        reference.zero_grad()
        reference(**batch).loss.backward()
        expected = {name: p.grad for name, p in reference.named_parameters()}
        assert_matches(step(params, given, batch), expected, 1e-3)
        assert_matches(buffers, dict(reference.named_buffers()))
    plan = step.plan(params, given, batch)
    if buffers_are == "closed over":
        assert_plain_fsdp(plan, largest_sum=512)
    assert not plan.fallbacks and max(c.nbytes for c in other_traffic(plan)) <= 512


@pytest.mark.parametrize("buffers_are", ["closed over", "passed", "sharded"])
def test_batch_norm_statistics_cover_the_global_batch(ranks, buffers_are):
    ranks(2).run(match_batch_norm, buffers_are)


def evaluate():
    model, blocks, batch = zoo.build("llama", use_cache=False)
    policy = ModuleWrapPolicy(blocks)
    step = fshard.shard(lambda p, batch: functional_call(model, p, kwargs=dict(batch)), mesh(dp=2), policy)
    params, encoding = fshard.distribute(model, mesh(dp=2), policy), hf.BatchEncoding(batch)
    output, expected = step(params, encoding), model(**batch)
    assert type(output) is type(expected)
    assert output.logits.placements == (fshard.Shard(0),)
    assert_matches((output.loss, output.logits), (expected.loss, expected.logits))
    assert set(unit_traffic(step.plan(params, encoding), "all_gather").values()) == {1}


def test_a_batch_encoding_goes_in_and_a_model_output_comes_out(ranks):
    ranks(2).run(evaluate)


def match_tensor_parallel(name, axes):
    model, blocks, batch = zoo.build(name)
    policy = fshard.or_policy(fshard.hf_tp_policy(model), ModuleWrapPolicy(blocks))
    params, fn = dict(model.named_parameters()), zoo.gradients_of(model)
    step = fshard.shard(fn, mesh(**axes), policy)
    assert_matches(step(params, batch), fn(params, batch))
    plan = step.plan(params, batch)
    assert not plan.fallbacks
    assert {c.kind for c in plan.collectives if "tp" in c.axes} == {"all_reduce"}, str(plan)


@pytest.mark.parametrize(
    ("name", "axes"), covering(["llama", "qwen3", "gemma2"], [{"tp": 2}, {"dp": 2, "tp": 2}])
)
def test_the_declared_tensor_parallel_plan_gathers_no_weight(ranks, name, axes):
    ranks(math.prod(axes.values())).run(match_tensor_parallel, name, axes)


def train_lora():
    import peft

    base, blocks, batch = zoo.build("llama")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, policy = peft.get_peft_model(base, config), ModuleWrapPolicy(blocks)

    def fn(params, batch):
        adapters, frozen = fshard.partition(params, lambda _, leaf: leaf.requires_grad)
        grads = grad(lambda p: functional_call(model, (p, frozen), kwargs=batch).loss)(adapters)
        return params | {name: p - grads[name] for name, p in adapters.items()}

    params = fshard.distribute(model, mesh(dp=2), policy)
    step = fshard.shard(fn, mesh(dp=2), policy)
    new = step(params, batch)
    assert_matches(new, fn(dict(model.named_parameters()), batch))
    before, after = fshard.to_local((params, new))
    assert all(after[name].data_ptr() == p.data_ptr() for name, p in before.items() if "lora" not in name)
    reduced = sum(c.nbytes for c in step.plan(params, batch).collectives if c.kind == "reduce_scatter")
    assert reduced == sum(p.nbytes for p in model.parameters() if p.requires_grad)


def test_lora_reduces_only_the_adapters_and_leaves_the_rest_in_place(ranks):
    pytest.importorskip("peft")
    ranks(2).run(train_lora)


def match_remat():
    model, blocks, batch = zoo.build("gpt2")
    params, fn = dict(model.named_parameters()), zoo.gradients_of(model.train())
    results = []
    for remat in (False, True):
        torch.manual_seed(1)
        results.append(
            fshard.shard(fn, mesh(dp=2), ModuleWrapPolicy(blocks, Wrap(remat=remat)))(params, batch)
        )
    assert_matches(results[1], fshard.gather(results[0]), 1e-6)
    assert results[0][1] != model.eval()(**batch).loss


def test_remat_repeats_the_dropout_masks(ranks):
    ranks(2).run(match_remat)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing_points_to_remat():
    model, blocks, batch = zoo.build("llama")
    model.train().gradient_checkpointing_enable()
    step = fshard.shard(zoo.gradients_of(model), fshard.abstract_mesh(dp=2), ModuleWrapPolicy(blocks))
    with pytest.raises(fshard.TraceError, match=r"Wrap\(remat=True\)"):
        step.plan(dict(model.named_parameters()), batch)
