"""`check_nans` names the first op that makes a NaN, on every rank, and leaves healthy steps alone."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call, grad, grad_and_value

import fshard
from fshard import debug, optim
from fshard.passes.schedule import FoldedSchedule
from support import covering, mesh, on_ranks
from support.pipelines import layer, layers, rows, staged, train_alike, training


def checked(fn, policy=lambda node: None, **options):
    return fshard.shard(fn, mesh(dp=-1), policy, check_nans=True, **options)


class Root(nn.Linear):
    def forward(self, x):
        return super().forward(x.sqrt())


@on_ranks(3)
def test_a_nan_on_one_rank_is_named_on_all_and_nothing_is_lost():
    torch.manual_seed(0)
    model, optimizer, calls = nn.Sequential(nn.Identity(), Root(4, 4)), optim.adamw(0.1), torch.zeros(())
    seen = []

    def fn(params, state, x):
        calls.add_(1)
        debug.callback(seen.append, "before")
        grads = grad(lambda p: functional_call(model, p, x).sum())(params)
        loss = functional_call(model, params, x).sum()
        debug.callback(seen.append, "after")
        updates, state = optimizer.update(grads, state, params)
        for name, update in updates.items():
            params[name].data.add_(update)
        return state, loss

    step, params = checked(fn, donate_argnums=(0, 1)), fshard.distribute(model, mesh(dp=3), lambda node: None)
    state, _ = step(params, optimizer.init(params), torch.ones(6, 4))
    before = fshard.gather((params, state))
    for count in (6, 9, 12):
        x = torch.ones(count, 4)
        x[-1, 0] = -1
        pattern = r"aten.sqrt made a NaN in the forward pass, in the module 1, at .*py:\d+:\n +return su"
        with pytest.raises(fshard.FshardError, match=pattern):
            step(params, state, x)
    torch.testing.assert_close(fshard.gather((params, state)), before, rtol=0, atol=0)
    assert calls == 1 and seen == ["before", "after", *["before"] * 3] * (dist.get_rank() == 0)
    assert step(params, state, torch.ones(6, 4))[1].isfinite()


def update_of(p, x):
    gradient = grad(lambda p: (x @ p["w"]).sum())(p)["w"] * 0
    return {"w": p["w"] - gradient / gradient.abs()}


CULPRITS = [
    (lambda p, x: grad(lambda p: ((x * 0) @ p["w"]).sqrt().sum())(p), r"in the backward pass of \w+Backward"),
    (update_of, "aten.div made a NaN in the update"),
    (lambda p, x: torch.where(x > 9, x.neg().log(), 0), "aten.log made a NaN in the forward pass"),
    (lambda p, x: (x - torch.inf).softmax(-1).sum(), r"aten._?softmax made"),
    (lambda p, x: nn.functional.cross_entropy(x @ p["w"], torch.full((6,), -100)), "nll_loss"),
    (lambda p, x: ((x.cumsum(0) - 3.5) * torch.inf).sum(), "aten.sum made"),
]


@pytest.mark.filterwarnings("ignore:These ops gather the batch")
@on_ranks(2)
def test_the_op_and_its_phase_are_named():
    for fn, pattern in CULPRITS:
        with pytest.raises(fshard.FshardError, match=pattern):
            checked(fn)({"w": torch.ones(4, 4)}, torch.ones(6, 4))


@on_ranks(3)
def test_a_nan_that_comes_in_names_its_argument_unless_it_is_masked():
    scale = torch.ones(())
    step = checked(lambda p, batch: (batch["x"] @ p["w"].T).sum() * scale + batch["y"].nan_to_num().sum())
    params, batch = {"w": torch.ones(4, 4)}, {"x": torch.ones(2, 4), "y": torch.full((2,), torch.nan)}
    assert step(params, batch) == 32
    for x, name in (
        (scale, "tensor scale"),
        (batch["x"], r"argument batch\W+x"),
        (params["w"], r"argument p\W+w"),
    ):
        x.view(-1)[-1] = torch.nan
        with pytest.raises(fshard.FshardError, match=f"A NaN came into the step with the .*{name}"):
            step(params, batch)
        x.fill_(1)


def rooted(params, x):
    for each in params.values():
        x = layer(each, x)
    return (x.square().sum(1) - 1e-3).sqrt().mean()


@on_ranks(2)
def test_in_a_pipeline():
    policy = staged([0, 1], remat=True)
    batches = [rows(8), rows(16), rows(24)]
    train_alike(training(rooted, 4), mesh(pp=2), policy, layers(2), batches, check_nans=True)
    params, x = {name: {k: x * 0 for k, x in each.items()} for name, each in layers(2).items()}, rows(8)
    x[6] = 0
    with pytest.raises(fshard.FshardError, match=r"(?s)aten.sqrt made a NaN.*trip 2"):
        fshard.shard(fshard.accumulate(grad(rooted), 4), mesh(pp=2), policy, check_nans=True)(params, x)


@on_ranks(2)
def test_a_folded_stack_names_the_layer_and_calls_back_for_each():
    class Layer(nn.Linear):
        def forward(self, x):
            debug.callback(seen.append, x)
            return super().forward(x).sqrt()

    model, seen = nn.Sequential(*(Layer(2, 2) for _ in range(12))), []
    params = {name: torch.full_like(x, 0.3 + k / 100) for k, (name, x) in enumerate(model.named_parameters())}
    fn = grad(lambda p, x: functional_call(model, p, x).sum())
    step, x = checked(fn, fshard.ModuleWrapPolicy({Layer})), torch.ones(4, 2)
    torch.testing.assert_close(fshard.gather(step(params, x)), fn(params, x))
    assert len(seen) == 24 * (dist.get_rank() == 0)
    torch.testing.assert_close(seen[:12], seen[12:])
    assert isinstance(next(iter(step._traces._variants[-1].schedules.values())).schedule, FoldedSchedule)
    for k in (3, 6, 9):
        with pytest.raises(fshard.FshardError, match=f"aten.sqrt .* in the module {k}, "):
            step(params | {f"{k}.bias": torch.full((2,), -9.0)}, x)


@on_ranks(3)
def test_what_torch_masks_itself_is_no_alarm():
    def loss(p, x):
        h = x @ p["w"]
        mask = torch.zeros(1, 2, 2).masked_fill(torch.tensor([[True], [False]]), -torch.inf)
        q = h.view(-1, 1, 2, 2)
        attended = nn.functional.scaled_dot_product_attention(q, q, q, mask)
        buffer = torch.empty(4)
        buffer[:2] = p["b"]
        parts = (h * 0).norm(dim=1), torch.xlogy(h * 0, h * 0 + 1), (h * 0).std(1), (h * 0).pow(h * 0 + 1)
        return sum(part.sum() for part in (*parts, attended, buffer[:2]))

    params, x = {"w": torch.eye(4), "b": torch.ones(2)}, torch.arange(8.0).view(2, 4)
    result = checked(grad_and_value(loss))(params, x)
    torch.testing.assert_close(fshard.gather(result), grad_and_value(loss)(params, x))


@on_ranks(3)
def test_inside_shard_map_on_one_rank():
    def body(x):
        return fshard.psum((x - fshard.axis_index("dp")).sqrt().sum(), "dp")

    mapped = fshard.shard_map(body, mesh(dp=3), fshard.Place(dp=fshard.Shard(0)), fshard.Place())
    step = checked(grad(lambda p, x: mapped(x * p["w"])))
    assert fshard.gather(step({"w": torch.ones(1)}, torch.full((3,), 3.0)))["w"].isfinite()
    with pytest.raises(fshard.FshardError, match="sqrt made a NaN in the forward pass"):
        step({"w": torch.ones(1)}, torch.full((3,), 1.5))


def test_probes_keep_no_activation_that_remat_would_free():
    def peak(remat):
        policy = fshard.path_policy({f"layer{k}": fshard.Wrap(remat=remat) for k in range(6)})
        step = fshard.shard(grad(deep), fshard.abstract_mesh(dp=2), policy, check_nans=True)
        return step.plan(layers(6), rows(512)).peak_bytes

    def deep(params, x):
        for each in params.values():
            x = layer(each, layer(each, layer(each, x)))
        return x.square().mean()

    assert peak(True) < 0.6 * peak(False)


def test_auto_plans_a_step_with_probes():
    pytest.importorskip("scipy")
    step = fshard.shard(grad(rooted), fshard.abstract_mesh(dp=2), fshard.auto(), check_nans=True)
    assert step.plan(layers(2), rows(4)).search


SIZES = {"vocab_size": 32, "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
MODELS = {
    "LlamaForCausalLM": SIZES | {"intermediate_size": 16},
    "T5ForConditionalGeneration": SIZES | {"d_ff": 16, "d_kv": 8, "decoder_start_token_id": 0},
    "GPT2LMHeadModel": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
    "MixtralForCausalLM": SIZES | {"intermediate_size": 16, "num_key_value_heads": 2, "num_local_experts": 3},
}


def on_hugging_face(name, attention):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name], use_cache=False, attn_implementation=attention)).train()
    ids, mask = torch.randint(1, 32, (4, 6)), torch.ones(4, 6, dtype=torch.int64)
    mask[0, :3], mask[1, 4:] = 0, 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    optimizer = optim.adamw(1e-3)
    fn = training(lambda p, batch: functional_call(model, p, (), batch).loss, 1, optimizer)
    policy = fshard.size_policy(500)
    policy = fshard.or_policy(fshard.hf_ep_policy(model, "dp"), policy) if "Mixtral" in name else policy
    params = fshard.distribute(model, mesh(dp=3), policy, data_axes="dp")
    report = checked(fn, policy, data_axes="dp").verify(params, optimizer.init(params), batch)
    assert report, report


@pytest.mark.slow
@pytest.mark.parametrize(("name", "attention"), covering(MODELS, ("eager", "sdpa"), one_in=4))
def test_healthy_models_raise_nothing_and_verify(ranks, name, attention):
    pytest.importorskip("transformers")
    ranks(3).run(on_hugging_face, name, attention)
