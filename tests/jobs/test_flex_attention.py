"""`flex_attention` in a step, against dense attention on one device."""

import itertools
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import flex_attention as module
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
)

import fshard
from fshard import Place, Shard, TraceError, Wrap
from fshard.capture import flex
from jobs.placements.helpers import assert_matches, letters, unwrapped
from support import mesh, on_ranks

HEADS, KEY_HEADS, WIDTH = 4, 2, 3
SEQUENCE = {1: Place(cp=Shard(1))}


def on_grids(mod, shape, *scores):
    return mod(*scores, *torch.meshgrid(*map(torch.arange, shape), indexing="ij"))


def one_by_one(mod, shape, *scores):
    """Applies a mod to each score alone, which is all that it must be able to do."""
    places = itertools.product(*map(range, shape))
    results = [mod(*(x[place].clone() for x in scores), *map(torch.tensor, place)) for place in places]
    return torch.stack(results).view(shape)


def dense(
    query,
    key,
    value,
    score_mod=None,
    block_mask=None,
    scale=None,
    enable_gqa=False,
    return_aux=None,
    everywhere=on_grids,
):
    """Attention that holds every score."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = everywhere(score_mod, scores.shape, scores) if score_mod else scores
    seen = everywhere(block_mask.mask_mod if block_mask else module.noop_mask, scores.shape)
    any_seen = seen.any(-1)
    scores = scores.where(seen, -math.inf).where(any_seen[..., None], 0)
    out = (scores.softmax(-1) * seen) @ value
    lse, peaks = (x.where(any_seen, -math.inf) for x in (scores.logsumexp(-1), scores.amax(-1).detach()))
    return (out, module.AuxOutput(lse, peaks)) if return_aux else out


def inputs(rows=5, length=19, dtype=torch.float64):
    params = {
        "query": torch.randn(HEADS * WIDTH, 6, dtype=dtype),
        "key": torch.randn(KEY_HEADS * WIDTH, 6, dtype=dtype),
        "value": torch.randn(KEY_HEADS * WIDTH, 6, dtype=dtype),
        "slopes": torch.randn(HEADS, dtype=dtype),
        "relative": torch.randn(HEADS, 7, dtype=dtype),
    }
    documents = (torch.rand(rows, length) < 0.2).cumsum(1)  # the first is padding, whose rows see no key
    return params, {"x": torch.randn(rows, length, 6, dtype=dtype), "documents": documents}


def project(params, x):
    split = (x @ params[name].T for name in ("query", "key", "value"))
    return [y.unflatten(-1, (-1, WIDTH)).transpose(1, 2) for y in split]


def causal(b, h, q, kv):
    return q >= kv


def mask_of(documents, block=4):
    def same(b, h, q, kv):
        return (documents[b, q] == documents[b, kv]) & (documents[b, q] > 0)

    rows, length = documents.shape
    return create_block_mask(and_masks(causal, same), rows, None, length, length, "cpu", block)


def loss_of(attend, params, batch, mask=None):
    def score_mod(score, b, h, q, kv):
        score = 5 * torch.tanh(score / 5) + params["slopes"].exp()[h] * (kv - q) / 8
        return score + params["relative"][h, (q - kv).clamp(-3, 3) + 3]

    mask, tensors = mask or mask_of(batch["documents"]), project(params, batch["x"])
    request = AuxRequest(lse=True, max_scores=True)
    out, aux = attend(*tensors, score_mod, mask, scale=0.7, enable_gqa=True, return_aux=request)
    unmodified = attend(*tensors, block_mask=mask, enable_gqa=True)
    statistics = aux.lse.clamp(min=-9).square() + aux.max_scores.clamp(min=-9)
    return (out.sin().sum(-1) + unmodified.cos().sum(-1) + statistics).mean()


def train(attend, params, batch, mask=None):
    return torch.func.grad_and_value(partial(loss_of, attend))(params, batch, mask)


def policy(node):
    return Wrap() if node.path == "" else None


def by_heads(node):
    return None if node.shape is None else Place(tp=Shard(0))


def small_tiles(fn, *args):
    """Runs a test with several tiles in each short sequence."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "_CPU_TILE", 8)
        return fn(*args)


def compare(axes):
    options = {"in_specs": {1: Place(cp=Shard(1), **{"dp": Shard(0)} if "dp" in axes else {})}}
    options = options if "cp" in axes else {"data_axes": ()} if "tp" in axes else {}
    step = fshard.shard(
        partial(train, flex_attention), mesh(**axes), by_heads if "tp" in axes else policy, **options
    )
    for params, batch in (inputs(), inputs()):  # a later call runs below autograd
        assert_matches(step(params, batch), train(dense, params, batch))
    plan = step.plan(params, batch)
    assert not plan.fallbacks
    return {axis: letters(plan, axis) for axis in axes}


@pytest.mark.parametrize(
    ("axes", "collectives"),
    [
        ({"dp": 1}, {"dp": ""}),
        ({"tp": 2}, {"tp": "R"}),
        ({"cp": 3}, {"cp": "GGGGGGSSSSRS"}),
        ({"dp": 2, "cp": 2}, {"dp": "GRS", "cp": "GGGGGGSSSSRS"}),
    ],
    ids=str,
)
def test_values_and_gradients_match_one_device(ranks, axes, collectives):
    size = math.prod(axes.values())
    assert ranks(size).run(small_tiles, compare, axes) == [collectives] * size


def step_on_one(fn):
    return fshard.shard(fn, mesh(dp=1), unwrapped)


def given_masks():
    traces = []

    def fn(params, batch, mask):
        traces.append(None)
        return train(flex_attention, params, batch, mask)

    step = fshard.shard(fn, mesh(dp=2), policy)
    for _ in range(2):
        params, batch = inputs(rows=4)
        mask = mask_of(batch["documents"])
        assert_matches(step(params, batch, mask), train(dense, params, batch))
    return len(traces), letters(step.plan(params, batch, mask), "dp")


def test_masks_that_are_passed_in_share_a_trace_and_stay_split(ranks):
    assert ranks(2).run(small_tiles, given_masks) == [(1, "GRS")] * 2


def tensors(queries=5, keys=7, features=WIDTH, dtype=torch.float64):
    shapes = (2, 2, queries, WIDTH), (2, 2, keys, WIDTH), (2, 2, keys, features)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def with_autograd(attend, tensors, **options):
    tensors = [x.detach().requires_grad_() for x in tensors]
    out = attend(*tensors, **options)
    return out.detach(), torch.autograd.grad(out.sin().sum(), tensors)


@on_ranks(1)
def test_a_closed_over_mask_is_followed_when_it_or_what_it_reads_changes():
    held = SimpleNamespace(mask=None)

    def hiding(hidden):
        return create_block_mask(lambda b, h, q, kv: ~hidden[kv] & (kv <= q + reach), None, None, 5, 7, "cpu")

    def fn(attend, _, qkv):
        return with_autograd(attend, qkv, block_mask=held.mask)

    step, qkv = (
        step_on_one(partial(fn, torch.compile(flex_attention, backend="eager", fullgraph=True))),
        tensors(features=2),
    )
    for reach, first in ((1, 0), (1, 2), (3, 2)):  # noqa: B007
        held.mask = hiding(torch.arange(7) == first)
        assert_matches(step({}, qkv), fn(dense, {}, qkv))
    reach = 2
    assert_matches(step({}, qkv), fn(dense, {}, qkv))


@on_ranks(1)
def test_a_step_may_cache_its_masks():
    held = SimpleNamespace(mask=None)
    made = cache(lambda: create_block_mask(causal, None, None, 5, 7, "cpu"))

    def fn(attend, _, qkv):
        held.mask = held.mask or create_block_mask(lambda b, h, q, kv: q != kv, None, None, 5, 7, "cpu")
        return [attend(*qkv, block_mask=mask) for mask in (made(), held.mask)]

    step, qkv = step_on_one(partial(fn, flex_attention)), tensors()
    results = [step({}, qkv) for _ in range(3)]
    assert_matches(results, [fn(dense, {}, qkv)] * 3)


@on_ranks(1)
def test_a_table_of_one_row_serves_the_whole_batch():
    bias, qkv = torch.randn(1, 7, dtype=torch.float64), tensors()
    step = step_on_one(lambda _, qkv: flex_attention(*qkv, lambda s, b, h, q, kv: s + bias[b, kv]))
    assert_matches(step({}, qkv), dense(*qkv, lambda s, b, h, q, kv: s + bias[0, kv]))


def test_other_threads_run_torchs_own_functions():
    masks = []

    def fn(_, x):
        with ThreadPoolExecutor(1) as pool:
            masks.append(pool.submit(create_block_mask, causal, None, None, 5, 5, "cpu", 4).result())
        return x + 1

    fshard.shard(fn, fshard.abstract_mesh(dp=2), unwrapped).plan({}, torch.ones(2))
    assert masks[0].kv_num_blocks.tolist() == [[[1, 2]]]


@on_ranks(1)
def test_a_mod_may_do_whatever_one_score_can():
    def fn(attend, params, qkv):
        def score_mod(score, b, h, q, kv):
            across, down = params["points"][q] - params["points"][kv]
            score += params["bias"][b][0][q][kv] * params["gain"] - (across**2 + down**2)
            score = score * score.detach().cos() + params["bias"][1, ..., q, q].sum()
            with torch.no_grad():
                fixed = params["points"][kv // 2, :].dot(params["points"][h])
            return torch.where(q > kv + 2, -math.inf, score + fixed) + (q - kv).abs().to(score.dtype)

        out = attend(*qkv, score_mod)
        return out.sin().sum()

    params = {"points": torch.randn(6, 2), "bias": torch.randn(2, 1, 3, 4), "gain": torch.randn(())}
    params, qkv = {name: x.double() for name, x in params.items()}, tensors(3, 4)
    grad = torch.func.grad_and_value(fn, (1, 2))
    want = grad(partial(dense, everywhere=one_by_one), params, qkv)
    assert_matches(step_on_one(partial(grad, flex_attention))(params, qkv), want)


@on_ranks(1)
def test_the_tables_of_a_mask_count_as_in_torchs_kernels():
    def table(*rows):
        return torch.tensor([[rows]], dtype=torch.int32)

    tables = table(1, 1), table([0, 1], [1, 0]), table(1, 0), table([1, 0], [0, 1])
    mask = BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=4, mask_mod=causal, seq_lengths=(5, 7))
    meant = SimpleNamespace(mask_mod=lambda b, h, q, kv: torch.where((q < 4) == (kv < 4), q >= kv, q < 4))
    qkv, step = tensors(), step_on_one(lambda _, qkv: with_autograd(flex_attention, qkv, block_mask=mask))
    assert_matches(step({}, qkv), with_autograd(dense, qkv, block_mask=meant))


@on_ranks(2)
def test_a_mask_that_the_step_returns_is_torchs():
    documents = inputs(rows=2)[1]["documents"]
    step = fshard.shard(lambda _, documents: mask_of(documents, (4, 3)), mesh(dp=2), unwrapped)
    got, want = fshard.gather(small_tiles(step, {}, documents)), mask_of(documents, (4, 3))
    torch.testing.assert_close(got.as_tuple()[:10], want.as_tuple()[:10], rtol=0, atol=0)
    assert torch.equal(*(create_mask(x.mask_mod, 2, 1, 19, 19, "cpu") for x in (got, want)))


@on_ranks(1)
def test_results_have_the_dtypes_and_values_of_torchs_own():
    def fn(_, qkv):
        with torch.autocast("cpu", torch.bfloat16):
            return flex_attention(*qkv, lambda s, b, h, q, kv: s + (q - kv) / 4, return_lse=True)

    qkv = tensors(dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(module, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
        got, want = step_on_one(fn)({}, qkv), fn({}, qkv)
    torch.testing.assert_close(fshard.gather(got), want, atol=0.03, rtol=0.03)


@on_ranks(1)
def test_one_more_trace_serves_all_lengths():
    traces = []

    def fn(attend, _, qkv):
        traces.append(attend)
        length = qkv[0].shape[2]
        mask = create_block_mask(lambda b, h, q, kv: q + length // 4 >= kv, None, None, length, length, "cpu")
        return with_autograd(attend, qkv, block_mask=mask, score_mod=lambda s, b, h, q, kv: s + kv / length)

    step = step_on_one(partial(fn, flex_attention))
    for length in (8, 12, 16, 21):
        qkv = tensors(length, length)
        torch.testing.assert_close(fshard.gather(step({}, qkv)), fn(dense, {}, qkv), atol=1e-6, rtol=1e-6)
    assert traces.count(flex_attention) == 2


@on_ranks(2)
def test_an_unedited_transformers_model_trains_on_a_padded_batch():
    from transformers import Gemma2Config, Gemma2ForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "vocab_size": 11, "sliding_window": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    config = Gemma2Config(**sizes, **heads, initializer_range=0.5, attn_implementation="flex_attention")
    model = Gemma2ForCausalLM(config)
    tokens, real = torch.randint(11, (2, 6)), torch.arange(6) < torch.tensor([[6], [4]])
    batch = {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real, -100)}

    @torch.func.grad_and_value
    def fn(params, batch):
        return torch.func.functional_call(model, params, (), {**batch, "use_cache": False}).loss

    params = {name: p.detach() for name, p in model.named_parameters()}
    got = fshard.gather(fshard.shard(fn, mesh(dp=2), policy)(params, batch))
    model.set_attn_implementation("eager")
    torch.testing.assert_close(got, fn(params, batch), atol=1e-4, rtol=1e-4)


def test_the_plan_counts_the_products_and_holds_no_square():
    def planned(length, ranks):
        params, batch = inputs(rows=1, length=length, dtype=torch.float32)
        options = {"in_specs": SEQUENCE, "data_axes": ()}
        step = fshard.shard(
            partial(train, flex_attention), fshard.abstract_mesh(cp=ranks), unwrapped, **options
        )
        return step.plan(params, batch)

    length = 1 << 17
    for ranks in (1, 4):
        plan = planned(length, ranks)
        flops = sorted(task.flops for task in plan.tasks)[-4:]
        assert flops == [2 * products * HEADS * WIDTH * length**2 / ranks for products in (2, 2, 5, 5)]
        assert plan.peak_bytes < 1024 * length
        assert letters(plan, "cp") == ("GGGGGSSSSRR" if ranks > 1 else "")
    tile = HEADS * 256 * 256 * 4
    assert 2 * tile < planned(512, 1).peak_bytes < 16 * tile


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def modified(change):
    return lambda q, k, v: flex_attention(q, k, v, lambda score, b, h, q, kv: change(score, q))


def total(q, k, v):
    return flex_attention(q, k, v).sum()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (modified(lambda score, q: score if q > 0 else -score), "reads a score or an index into Python"),
        (modified(lambda score, q: score + torch.ones(9)[:q].sum()), "reads a score or an index into Python"),
        (modified(lambda score, q: score + torch.rand(())), "draws random values"),
        (modified(lambda score, q: torch.zeros(()).add_(score)), "writes to a tensor"),
        (modified(lambda score, q: score * torch.ones(2)), r"returns a torch.float32 tensor of shape \[2\]"),
        (modified(lambda score, q: Doubled.apply(score)), "calls an autograd.Function"),
        (
            torch.func.grad(lambda *qkv: modified(lambda s, q: Doubled.apply(s))(*qkv).sum()),
            "autograd.Function",
        ),
        (modified(lambda score, q: torch.vmap(torch.sin)(score[None])[0]), "through a transform"),
        (lambda *qkv: torch.vmap(flex_attention)(*(x[None] for x in qkv)), "under vmap"),
        (torch.func.jacrev(flex_attention), "under vmap or jacrev"),
        (torch.func.grad(lambda *qkv: torch.func.grad(total)(*qkv).sum()), "no second derivative"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_its_cause(fn, message):
    code = flex_attention.__code__
    step = fshard.shard(lambda _, qkv: fn(*qkv), fshard.abstract_mesh(dp=2), unwrapped)
    with pytest.raises(TraceError, match=message):
        step.plan({}, tensors())
    assert flex_attention.__code__ is code


def test_a_mask_for_other_lengths_is_refused():
    mask = create_block_mask(causal, None, None, 5, 5, "cpu")
    step = fshard.shard(
        lambda _, qkv: flex_attention(*qkv, None, mask), fshard.abstract_mesh(dp=2), unwrapped
    )
    with pytest.raises(ValueError, match="created for these lengths"):
        step.plan({}, tensors())
