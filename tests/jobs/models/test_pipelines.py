"""Unedited Hugging Face models in pipelines, over several steps of AdamW with clipping."""

import math

import pytest
import torch
from torch.func import functional_call, grad_and_value

import fshard
from fshard import Place, Shard, Wrap, optim
from support import covering, mesh, on_ranks
from support.pipelines import train_alike, training, transfers

hf = pytest.importorskip("transformers")
zoo = pytest.importorskip("tests.jobs.models.zoo")
experts = pytest.importorskip("tests.jobs.models.experts")

DEEPER = {
    "llama": {"num_hidden_layers": 4, "tie_word_embeddings": True},
    "gpt2": {"n_layer": 4, "n_positions": 8},
    "t5": {"num_layers": 2},
}
# The weights that tensor parallelism splits by their outputs, and by their inputs.
SPLITS = {
    "llama": ("q_proj k_proj v_proj gate_proj up_proj embed_tokens", "o_proj down_proj"),
    "gpt2": ("mlp.c_proj", "mlp.c_fc"),
    "t5": ("q k v wi", "o wo"),
}
OPTIMIZER = optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(1e-2, eps=1e-3))


def tokens_in(batch):
    return (batch["labels"] != -100).sum()


def train(model, policy, axes, batches, microbatches=4, **options):
    fn = training(experts.loss_of(model), microbatches, OPTIMIZER, tokens_in)
    return train_alike(fn, mesh(**axes), policy, model, batches, OPTIMIZER, 2e-4, **options)


def match(name, axes, schedule):
    model, blocks, _ = zoo.build(name, use_cache=False, **DEEPER[name])
    stages = 4 if axes == {"pp": 2} else axes["pp"]
    policy = fshard.pipeline_policy(model, blocks, stages)
    if "tp" in axes:
        places = {f"**.{x}.weight": Place(tp=Shard(dim)) for dim in (0, 1) for x in SPLITS[name][dim].split()}
        policy = fshard.or_policy(policy, fshard.path_policy(places))
    batches = [experts.batch_of(8, 6, seed) for seed in range(3)]
    plan, params = train(model, policy, axes, batches, schedule=schedule)
    assert not plan.fallbacks and plan.pipeline.microbatches == 4
    textbook = (axes["pp"] - 1) / (stages // axes["pp"] * 4) / (3 if schedule == "zero_bubble" else 1)
    assert plan.pipeline.ideal_bubble == pytest.approx(textbook), str(plan)
    tied = [count for what, count in transfers(plan, 512).items() if what.startswith("f32[16")]
    assert 2 <= sum(tied) <= 2 + (name == "t5"), str(plan)  # T5's decoder looks its tokens up too
    return sum(x.numel() for x in fshard.to_local(params).values()) / sum(x.numel() for x in params.values())


MESHES = [{"pp": 2}, {"pp": 3}, {"pp": 4}, {"pp": 2, "dp": 2}, {"pp": 2, "tp": 2}]


@pytest.mark.parametrize(
    ("name", "axes", "schedule"), covering(DEEPER, MESHES, ["1f1b", "zero_bubble"], one_in=5), ids=str
)
def test_training_matches_one_device(ranks, name, axes, schedule):
    shares = ranks(math.prod(axes.values())).run(match, name, axes, schedule)
    assert max(shares) < 0.6 and ("tp" in axes or sum(shares) == pytest.approx(1))


@pytest.mark.slow
@on_ranks(2)
def test_microbatches_of_unequal_size_and_changing_lengths():
    model, blocks, _ = zoo.build("llama")
    policy = fshard.pipeline_policy(model, blocks, 2, wrap=Wrap(remat=True))
    batches = [experts.batch_of(11, length, length) for length in (6, 9)]
    train(model, policy, {"pp": 2}, batches, schedule="zero_bubble")


@pytest.mark.slow
@on_ranks(2)
def test_gpt2_draws_the_dropout_that_it_would_without_a_pipeline():
    model, blocks, _ = zoo.build("gpt2")
    fn, results = fshard.accumulate(zoo.gradients_of(model.train()), 4), []
    params, batch = dict(model.named_parameters()), experts.batch_of(8, 6)
    for axis, policy in (
        ("dp", fshard.ModuleWrapPolicy(blocks)),
        ("pp", fshard.pipeline_policy(model, blocks, 2)),
    ):
        torch.manual_seed(0)
        results.append(fshard.gather(fshard.shard(fn, mesh(**{axis: 2}), policy)(params, batch)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(
        results[0][1], fshard.accumulate(zoo.gradients_of(model.eval()), 4)(params, batch)[1]
    )


@pytest.mark.slow
@on_ranks(4)
def test_with_split_sequences():
    model, blocks, _ = zoo.build("llama", use_cache=False)
    options = {"in_specs": {2: Place(cp=Shard(1))}, "schedule": "zero_bubble"}
    batches = [experts.batch_of(4, 12)]
    plan, _ = train(model, fshard.pipeline_policy(model, blocks, 2), {"pp": 2, "cp": 2}, batches, **options)
    assert [*transfers(plan)] == ["f32[1, 12@cp, 16]"], str(plan)


@pytest.mark.slow
@on_ranks(4)
def test_with_placed_experts_whose_step_may_fail():
    model, block = experts.build("Qwen3Moe", layers=2, output_router_logits=True)
    policy = fshard.or_policy(fshard.hf_ep_policy(model), fshard.pipeline_policy(model, block, 2))
    axes, options = {"pp": 2, "ep": 2}, {"data_axes": "ep", "schedule": "zero_bubble"}
    batch = experts.batch_of(8, 6)
    fn, params = fshard.accumulate(zoo.gradients_of(model), 4), dict(model.named_parameters())
    step, bad = (
        fshard.shard(fn, mesh(**axes), policy, **options),
        {name: x.clone() for name, x in batch.items()},
    )
    bad["input_ids"][2, 0] = 99
    with pytest.raises((IndexError, RuntimeError, fshard.FshardError), match=r"out of range|out of bounds"):
        step(params, bad)
    torch.testing.assert_close(fshard.gather(step(params, batch)), fn(params, batch), atol=1e-4, rtol=1e-4)
    plan = step.plan(params, batch)
    assert experts.activation_traffic(plan)["all_to_all", "counts of rows for the experts"] == 4
    assert plan.worst_peak_bytes > plan.peak_bytes


@pytest.mark.slow
@on_ranks(3)
def test_adapters_on_the_last_layers_leave_the_first_stages_frozen():
    import peft

    base, blocks, _ = zoo.build("llama", num_hidden_layers=3, use_cache=False)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=[2], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    policy, batch = fshard.pipeline_policy(model, blocks, 3), experts.batch_of(8, 6)

    def fn(adapters, frozen, batch):
        def loss(adapters, batch):
            return functional_call(model, (adapters, frozen), kwargs=batch).loss

        return fshard.accumulate(grad_and_value(loss), 4)(adapters, batch)

    halves = fshard.partition(fshard.distribute(model, mesh(pp=3), policy), lambda _, p: p.requires_grad)
    step = fshard.shard(fn, mesh(pp=3), policy, params_argnums=(0, 1), schedule="zero_bubble")
    expected = fn(*fshard.gather(halves), batch)
    torch.testing.assert_close(fshard.gather(step(*halves, batch)), expected, atol=1e-4, rtol=1e-4)
    assert {span.stage for span in step.plan(*halves, batch).pipeline.ideal_spans if span.kind != "F"} == {2}
