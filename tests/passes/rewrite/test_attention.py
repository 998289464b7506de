"""Attention gets the kernel that eager torch gets, or a better one, whatever mask the model builds."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.func import functional_call, grad, grad_and_value

import fshard
from fshard.kernels import ATTENTION, ATTENTION_BIAS
from support import gathers_the_batch
from support.kernels import watching
from support.pool import mesh

LENGTH = 12


def kernel_calls(step, *args):
    """The result; for each attention kernel, its causality, mask and key heads; and if any T x T exists."""
    step(*args)
    with watching() as seen:
        result = step(*args)
    found = set()
    for op, given, options, _ in seen:
        if "scaled_dot_product" in str(op):
            named = dict(zip((a.name for a in op._schema.arguments), given, strict=False)) | options
            mask = named.get("attn_mask")
            found.add(
                (
                    named.get("is_causal", False),
                    mask if mask is None else tuple(mask.shape[1:]),
                    named["key"].shape[1],
                )
            )
    made = [x for *_, x in seen if isinstance(x, torch.Tensor) and all(x.stride()[-2:])]
    squares = [x for x in made if x.shape[-2:] == (LENGTH, LENGTH)]
    return fshard.gather(result), found, bool(squares)


def language_model(family="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, num_hidden_layers=2, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).double()
    fn = grad_and_value(lambda p, batch: functional_call(model, p, kwargs=batch | {"use_cache": False}).loss)
    return model, fn, {name: p.detach() for name, p in model.named_parameters()}


def batches():
    tokens, positions = torch.randint(50, (6, LENGTH)), torch.arange(LENGTH).expand(6, -1)
    plain, lengths = {"input_ids": tokens, "labels": tokens}, torch.tensor([[3], [12], [7], [1], [12], [5]])
    one_row = torch.ones_like(tokens)
    one_row[0, -1] = 0
    return {
        "none": plain,
        "ones": plain | {"attention_mask": torch.ones_like(tokens)},
        "right": plain | {"attention_mask": (positions < lengths).long()},
        "left": plain | {"attention_mask": (positions >= LENGTH - lengths).long()},
        "one row": plain | {"attention_mask": one_row},
        "positions": plain | {"position_ids": positions.contiguous()},
        "packed": plain | {"position_ids": positions % 5},
    }


def check_llama(size):
    model, fn, params = language_model()
    step = fshard.shard(fn, mesh(dp=size), fshard.ModuleWrapPolicy({type(model.model.layers[0])}))
    padding, square = (1, 1, LENGTH), (1, LENGTH, LENGTH)
    first = torch.distributed.get_rank() == 0
    masks = {"right": padding, "left": padding, "one row": padding if first else None, "packed": square}
    for name, batch in batches().items():
        result, calls, squares = kernel_calls(step, params, batch)
        torch.testing.assert_close(result, fn(params, batch), rtol=1e-5, atol=1e-6)
        assert {call[1:] for call in calls} == {(masks.get(name), 2)}, (name, calls)
        assert all(causal for causal, _, _ in calls), name
        assert name == "packed" or not squares, name  # its length is within one tile
        assert {c.kind for c in step.plan(params, batch).collectives if c.unit is None} <= {"all_reduce"}


@pytest.mark.parametrize("size", [1, 3])
def test_a_llama_gets_causal_grouped_attention_with_a_mask_only_where_it_hides_something(ranks, size):
    ranks(size).run(check_llama, size)


def check_autocast():
    model, _, params = language_model()
    params = {name: x.float() for name, x in params.items()}

    @grad_and_value
    def fn(p, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return functional_call(model, p, kwargs=batch | {"use_cache": False}).loss

    batch = batches()["left"]
    result, calls, _ = kernel_calls(fshard.shard(fn, mesh(dp=1), lambda node: None), params, batch)
    torch.testing.assert_close(result, fn(params, batch), rtol=2e-2, atol=2e-3)
    assert {heads for *_, heads in calls} == {2}


def test_heads_stay_grouped_under_autocast(ranks):
    ranks(1).run(check_autocast)


def _ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


BANDS = [
    lambda i, j: (i >= j) & (i - j < 3),
    lambda i, j: (i - j >= 0) & (j - (i + 1) > -5),
    lambda i, j: (i - j).abs() <= 2,
    lambda i, j: (j + 1 - i).abs() < 4,
    lambda i, j: ~(j > i),
    lambda i, j: _ones(i.numel(), j.numel()).tril().triu(-4),
    lambda i, j: ~_ones(1, i.numel(), j.numel()).triu(2),
    lambda i, j: torch.ones(i.numel(), j.numel()).tril(1).bool() & ~(i - j > 3),
]
NO_BANDS = [
    lambda i, j: (i - j).abs() != 2,
    lambda i, j: (i + j).abs() <= 40,
    lambda i, j: ~((i - j).abs() < 2),
]


def attention_under(mask_of):
    def loss(p, x, memory):
        mask = mask_of(torch.arange(x.shape[2])[:, None], torch.arange(memory.shape[2]))
        return F.scaled_dot_product_attention(x * p, memory, memory * p, mask).sin().sum()

    return grad_and_value(loss)


def check_bands():
    for mask_of, keys in itertools.product(BANDS + NO_BANDS, (LENGTH, LENGTH + 3)):
        fn, arguments = (
            attention_under(mask_of),
            [torch.randn(4), *(torch.randn(1, 2, n, 4) for n in (LENGTH, keys))],
        )
        with mock.patch("fshard.passes.rewrite.attention._CPU_TILE", 4):
            got = fshard.shard(fn, mesh(dp=1), lambda node: None)(*arguments)
        torch.testing.assert_close(fshard.gather(got), fn(*arguments), rtol=1e-4, atol=1e-5)


def test_masks_of_distances_are_right_however_they_are_written(ranks):
    ranks(1).run(check_bands)


def peak_on_a_long_sequence(fn, *shapes):
    step = fshard.shard(fn, fshard.abstract_mesh(dp=1), lambda node: None)
    return step.plan(*(torch.empty(shape, device="meta") for shape in shapes)).peak_bytes


@pytest.mark.parametrize("mask_of", BANDS)
def test_masks_of_distances_are_never_built(mask_of):
    assert peak_on_a_long_sequence(attention_under(mask_of), (4,), *[(1, 2, 1 << 14, 4)] * 2) < 1 << 25


@grad_and_value
def of_other_shapes(p, x):
    narrow = F.scaled_dot_product_attention(x * p, x, x[..., :3], None, 0.0, True)
    wide = F.scaled_dot_product_attention(x[0, ..., :2], x[0, ..., 2:], x[0] * p, x[0, :, None, :, 0] > -1)
    return narrow.sin().sum() + wide.sin().sum()


def check_other_shapes():
    arguments = torch.randn(4).double(), torch.randn(1, 2, 520, 4).double()
    got = fshard.shard(of_other_shapes, mesh(dp=1), lambda node: None)(*arguments)
    torch.testing.assert_close(fshard.gather(got), of_other_shapes(*arguments))


def test_values_of_another_width_and_attention_without_heads_hold_no_square(ranks):
    ranks(1).run(check_other_shapes)
    assert peak_on_a_long_sequence(of_other_shapes, (4,), (1, 2, 1 << 14, 4)) < 1 << 25


def check_windows():
    for window, mask in ((5, (1, LENGTH, LENGTH)), (LENGTH, None)):
        _, fn, params = language_model("mistral", sliding_window=window)
        step = fshard.shard(fn, mesh(dp=2), lambda node: None)
        for name in ("none", "ones", "left"):
            batch = batches()[name]
            result, calls, _ = kernel_calls(step, params, batch)
            torch.testing.assert_close(result, fn(params, batch), rtol=1e-5, atol=1e-6)
            assert name == "left" or calls == {(True, mask, 2)}


def test_a_sliding_window_is_a_mask_only_if_the_sequence_is_longer(ranks):
    ranks(2).run(check_windows)


def check_split_heads(size):
    _, fn, params = language_model()
    split = ("q_proj", "k_proj", "v_proj") if size == 2 else ("q_proj",)  # else a group lies on two ranks
    places = {f"model.layers.*.self_attn.{name}.weight": fshard.Place(tp=fshard.Shard(0)) for name in split}
    places["model.layers.*.self_attn.o_proj.weight"] = fshard.Place(tp=fshard.Shard(1))
    step = fshard.shard(fn, mesh(tp=size), fshard.path_policy(places))
    for name in ("ones", "left", "packed"):
        batch = batches()[name]
        result, calls, _ = kernel_calls(step, params, batch)
        torch.testing.assert_close(result, fn(params, batch), rtol=1e-5, atol=1e-6)
        assert {heads for *_, heads in calls} == {1}, calls
        plan = step.plan(params, batch)
        others = [c for c in plan.collectives if c.kind != "all_reduce"]
        assert len(others) == (0 if size == 2 else 8), str(plan)  # to sum a group's gradients, for K and V


@pytest.mark.parametrize("size", [2, 4])
def test_heads_stay_split(ranks, size):
    ranks(size).run(check_split_heads, size)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def hand_written_masks():
    """Each makes a mask from which keys are real, and says whether the kernel is causal, and gets a mask."""
    ones, index = torch.ones(LENGTH, LENGTH, dtype=torch.bool), torch.arange(LENGTH)

    def square():
        return torch.ones(LENGTH, LENGTH, dtype=torch.bool)

    def order():
        return torch.arange(LENGTH)

    return [
        (lambda real: square().tril(), True, False),
        (lambda real: torch.full((LENGTH, LENGTH), -math.inf, dtype=torch.float64).triu(1), True, False),
        (lambda real: order()[:, None] >= order(), True, False),
        (lambda real: order() - 1 < order()[:, None], True, False),
        (lambda real: real[:, None, None], False, False),
        (lambda real: square().tril() & real[:, None, None], True, False),
        (lambda real: square().tril() & ~real[:, None, :, None], True, True),
        (lambda real: square().tril() & (real[:, None, None] ^ square().tril(-3)), True, True),
        (lambda real: real.cumsum(1)[:, None, :, None] >= real.cumsum(1)[:, None, None], True, False),
        (
            lambda real: real.cumsum(1)[:, None, :, None] // 2 >= real.cumsum(1)[:, None, None] // 2,
            False,
            True,
        ),
        (lambda real: square().tril(1), False, True),
        (lambda real: square().tril(-1), False, True),
        (lambda real: square().triu(), False, True),
        (lambda real: order()[:, None] > order(), True, True),
        (lambda real: order()[:, None] + 1 >= order(), False, True),
        (lambda real: order()[:, None] <= order(), False, True),
        (lambda real: order()[:, None] == order(), False, True),
        (lambda real: order()[:, None] // 4 >= order() // 4, False, True),
        (lambda real: square().tril() | (order() < 3), False, True),
        (lambda real: torch.full((LENGTH, LENGTH), -3.0, dtype=torch.float64).triu(1), False, True),
        (
            lambda real: square().tril() & (order()[:, None] - 4 < order()) & (square().tril(-2) == 0),
            True,
            True,
        ),
        (lambda real: (order()[:, None] + 2 >= order()) & (order()[:, None] <= order() + 3), False, True),
        (lambda real: ones.tril(), False, True),  # closed over, so it may change
        (lambda real: index[:, None] >= index, True, False),
    ]


def check_hand_written():
    x, real = torch.randn(2, 4, LENGTH, 8, dtype=torch.float64), torch.ones(2, LENGTH, dtype=torch.bool)
    params = {"scale": torch.randn(3, 8, dtype=torch.float64)}
    for k, (mask, causal, masked) in enumerate(hand_written_masks()):

        def fn(p, x, real, mask=mask):
            query, key, value = (x * scale for scale in p["scale"])
            return (
                F.scaled_dot_product_attention(
                    query, repeated(key[:, :2]), repeated(value[:, 2:]), mask(real)
                )
                .sin()
                .sum()
            )

        step = fshard.shard(grad_and_value(fn), mesh(dp=2), lambda node: None)
        result, calls, _ = kernel_calls(step, params, x, real)
        torch.testing.assert_close(result, grad_and_value(fn)(params, x, real))
        assert {(is_causal, shape is not None) for is_causal, shape, _ in calls} == {(causal, masked)}, k
        assert {heads for *_, heads in calls} == {2} or (masked and not causal), k
        other = torch.rand(2, LENGTH) < 0.6
        torch.testing.assert_close(
            fshard.gather(step(params, x, other)), grad_and_value(fn)(params, x, other)
        )


def test_hand_written_masks(ranks):
    ranks(2).run(check_hand_written)


def check_grouped_by_the_user():
    x, params = torch.randn(2, 4, LENGTH, 8).double(), {"scale": torch.randn(3, 8).double()}
    for mask, _, _ in hand_written_masks()[2:9]:

        @grad_and_value
        def fn(p, x, real, mask=mask):
            query, key, value = (x * scale for scale in p["scale"])
            out = F.scaled_dot_product_attention(query, key[:, :2], value[:, 2:], mask(real), enable_gqa=True)
            return out.sin().sum()

        step = fshard.shard(fn, mesh(dp=2), lambda node: None)
        for real in (torch.ones(2, LENGTH, dtype=torch.bool), torch.rand(2, LENGTH) < 0.6):
            torch.testing.assert_close(fshard.gather(step(params, x, real)), fn(params, x, real))


def test_enable_gqa_with_a_mask(ranks):
    ranks(2).run(check_grouped_by_the_user)


def check_masks_that_meet_the_mesh():
    x, whole, grid = torch.randn(2, 4, LENGTH, 8), fshard.Place(), mesh(dp=2)
    rows, heads = (fshard.Place(dp=fshard.Shard(dim)) for dim in (2, 1))

    def triangle():
        return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()

    def attend(x, mask, scale=None):
        return F.scaled_dot_product_attention(x, x, x, mask, scale=scale)

    def own_rows(query, key):
        places = fshard.axis_index("dp") * query.shape[2] + torch.arange(query.shape[2])
        return F.scaled_dot_product_attention(query, key, key, places[:, None] >= torch.arange(LENGTH))

    steps = [
        (lambda x: fshard.shard_map(own_rows, grid, in_specs=(rows, whole), out_specs=rows)(x, x), None),
        (
            lambda x: fshard.shard_map(attend, grid, in_specs=(heads, whole), out_specs=heads)(x, triangle()),
            None,
        ),
        (lambda x: attend(x, fshard.constrain(triangle(), whole)), None),
        (lambda x: attend(x, triangle(), 0.0), 0.0),
        (lambda x: attend(x, triangle(), -0.3), -0.3),
    ]
    for fn, scale in steps:
        result = fshard.shard(fn, grid, lambda node: None, params_argnums=())(x)
        torch.testing.assert_close(fshard.gather(result), attend(x, triangle(), scale))


def test_masks_from_per_rank_code_and_scales_that_are_not_positive(ranks):
    ranks(2).run(check_masks_that_meet_the_mesh)


def check_gradients_of_repeated_keys():
    def fn(p, x):
        return grad(lambda key: F.scaled_dot_product_attention(x, key, key, is_causal=True).sin().sum())(
            repeated(x[:, :2])
        )

    x = torch.randn(2, 4, LENGTH, 8)
    result, calls, _ = kernel_calls(fshard.shard(fn, mesh(dp=2), lambda node: None), {}, x)
    torch.testing.assert_close(result, fn({}, x))
    assert calls == {(True, None, 4)}


def test_keys_stay_repeated_if_each_copy_needs_its_own_gradient(ranks):
    ranks(2).run(check_gradients_of_repeated_keys)


@pytest.mark.parametrize("causal", [True, False])
def test_an_idle_bias_means_the_same_once_it_is_copied(causal):
    """Rows from a rank that found nothing to hide may be gathered with rows from one that did."""
    x, order = torch.randn(2, 2, LENGTH, 8), torch.arange(LENGTH)
    real = torch.ones(2, 1, 1, LENGTH, dtype=torch.bool)
    real[1, ..., 3] = False
    biases = [ATTENTION_BIAS([real[k : k + 1]], [], [], [], causal, x.dtype) for k in range(2)]
    assert [bias.stride(-1) for bias in biases] == [0, 1]
    got = ATTENTION(x, x, x, torch.cat(biases), None, 0.0, causal, None, ["cpu", "cpu"], [], [-1, -1], 0)[0]
    mask = real & (order[:, None] >= order) if causal else real
    torch.testing.assert_close(got, F.scaled_dot_product_attention(x, x, x, mask))


def check_no_square():
    for family, settings in (("llama", {}), ("mistral", {"sliding_window": 5})):
        _, fn, params = language_model(family, **settings)
        step, batch = fshard.shard(fn, mesh(dp=1), lambda node: None), batches()["packed"]
        with mock.patch("fshard.passes.rewrite.attention._CPU_TILE", 4):
            result, calls, squares = kernel_calls(step, params, batch)
        torch.testing.assert_close(result, fn(params, batch), rtol=1e-5, atol=1e-6)
        assert not squares and max(max(mask) for _, mask, _ in calls if mask) == 4, calls


def test_documents_and_windows_get_no_square_even_on_one_rank(ranks):
    ranks(1).run(check_no_square)


def check_near_misses():
    """Positions count up by one within a document only if documents break at every other step."""
    x = torch.randn(2, 2, LENGTH, 8).double()
    positions = torch.tensor([[0, 1, 2, 4, 6, 7, 0, 1, 0, -1, 0, 1], [5, 4, 3, 2, 3, 4, 6, 8, 10, 9, 8, 9]])

    def breaks(p, step=1):
        return (torch.diff(p, prepend=p[:, :1] - 1) != step).cumsum(-1)

    for documents in (
        breaks,
        lambda p: breaks(p, 2),
        lambda p: breaks(p, -1),
        lambda p: breaks(-p),
        lambda p: breaks(p.flip(0)),
    ):

        def fn(params, x, p, documents=documents):
            column, row, d = p[:, None, :, None], p[:, None, None], documents(p)
            mask = (row <= column) & (row > column - 2) & (d[:, None, :, None] == d[:, None, None])
            return F.scaled_dot_product_attention(x, x, x, mask)

        step = fshard.shard(fn, mesh(dp=1), lambda node: None)
        torch.testing.assert_close(fshard.gather(step({}, x, positions)), fn({}, x, positions))


def test_positions_stand_for_distances_only_within_their_own_documents(ranks):
    ranks(1).run(check_near_misses)


def check_shifts():
    x = torch.arange(2.0 * LENGTH).view(2, LENGTH)
    shifts = [
        lambda x: F.pad(x, (0, 1), value=-1.0)[:, 1:],
        lambda x: F.pad(x, (2, 1), value=7.0)[:, :-3],
        lambda x: F.pad(x, (1, 0, 1, 0))[:, :-1],
        lambda x: F.pad(x, (0, 0, 1, 0))[:-1],
        lambda x: F.pad(x, (LENGTH, 0))[:, :LENGTH],
        lambda x: F.pad(x, (-1, 1))[:, :-1],
    ]

    def fn(params, x):
        return [shift(x) for shift in shifts]

    step = fshard.shard(fn, mesh(cp=3), lambda node: None, in_specs={1: fshard.Place(cp=fshard.Shard(1))})
    torch.testing.assert_close(fshard.gather(step({}, x)), fn({}, x))


@gathers_the_batch
def test_a_padding_and_a_slice_make_a_shift(ranks):
    ranks(3).run(check_shifts)
