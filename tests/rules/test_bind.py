"""Strategies become options with concrete cuts, and options become one rank's call."""

import itertools
import math

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from fshard.errors import RuleError
from fshard.ir import WHOLE, Cut, Pending, Split
from fshard.rules import (
    Factor,
    Option,
    Spec,
    Strategy,
    compatible,
    describe,
    localize,
    options,
    rule_for,
    unwrap,
    vacant,
)

aten = torch.ops.aten
SUM = Pending()


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def halves(dim, size):
    return Split(dim, Cut.even(size, 2))


def outcomes(op, args, states, contiguous=False):
    """What the op can give on two ranks without moving its inputs."""
    info = unwrap(op, args, {})
    cuts = [[state] if isinstance(state, Split) else [] for state in states]
    found = options(info, rule_for(op), 2, cuts, contiguous=contiguous)
    return [option.outputs for option in found if option.inputs == tuple(states)]


def test_replicated_comes_first_and_unsuggested_cuts_are_fresh():
    op, uneven = aten.neg.default, Split(0, Cut(2, (1, 5)))
    assert options(unwrap(op, (empty(6, 1),), {}), rule_for(op), 2, [[uneven]], contiguous=False) == [
        Option((WHOLE,), (WHOLE,)),
        Option((uneven,), (uneven,)),
        Option((halves(0, 6),), (halves(0, 6),), fresh=True),
        Option((SUM,), (SUM,)),
    ]


def test_a_wanted_output_suggests_a_cut():
    op, wanted = aten.arange.default, Split(0, Cut(2, (1, 2), outer=2))
    assert Option((), (wanted,)) in options(unwrap(op, (6,)), rule_for(op), 2, [[wanted]], contiguous=False)


def test_a_split_survives_flattening_and_unflattening():
    strided = Split(0, Cut(2, (2, 2), outer=3))
    assert outcomes(aten.view.default, (empty(3, 4, 5), [12, 5]), [halves(1, 4)]) == [(strided,)]
    assert outcomes(aten.view.default, (empty(12, 5), [3, 4, 5]), [strided]) == [(halves(1, 4),)]
    assert outcomes(aten.view.default, (empty(6, 4), [4, 6]), [halves(0, 6)]) == [(halves(0, 4),)]
    assert outcomes(aten.view.default, (empty(12), [3, 4]), [halves(0, 12)]) == []


def test_users_rules_and_handlers_get_only_contiguous_cuts():
    strided = Split(0, Cut(2, (1, 1), outer=2))
    assert outcomes(aten.neg.default, (empty(4),), [strided], contiguous=True) == []
    assert outcomes(aten._softmax.default, (empty(4), 0, False), [strided]) == []


def test_microbatches_stay_on_their_rank():
    assert outcomes(aten.slice.Tensor, (empty(8, 3), 0, 1, None, 2), [halves(0, 8)]) == [(halves(0, 4),)]


def test_grouped_queries_are_cut_in_proportion():
    op, args = (
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        [torch.empty(1, h, 2, 8) for h in (6, 3, 3)],
    )
    query = Split(1, Cut(2, (4, 2)))
    assert outcomes(op, args, [query, halves(1, 3), halves(1, 3)]) == [(query, query)]
    assert outcomes(op, args, [halves(1, 6), halves(1, 3), halves(1, 3)]) == []


def test_a_split_vocabulary_is_never_gathered():
    tokens = empty(5, dtype=torch.int64)
    assert outcomes(aten.embedding.default, (empty(8, 3), tokens), [halves(0, 8), WHOLE]) == [(SUM,)]
    assert outcomes(aten._log_softmax.default, (empty(5, 8), 1, False), [halves(1, 8)]) == [(halves(1, 8),)]
    loss = (empty(5, 8), tokens, None, 1, -100)
    assert outcomes(aten.nll_loss_forward.default, loss, [halves(1, 8), WHOLE]) == [(SUM, WHOLE)]


@pytest.mark.parametrize(
    ("source", "target", "passes"),
    [
        (torch.bfloat16, torch.float32, True),
        (torch.float32, torch.bfloat16, False),
        (torch.float16, torch.bfloat16, False),
        (torch.float32, torch.int64, False),
        (torch.int32, torch.int64, False),
    ],
)
def test_only_widening_casts_keep_a_sum_pending(source, target, passes):
    info = unwrap(aten._to_copy.default, (empty(2, dtype=source),), {"dtype": target})
    found = options(info, rule_for(info.op), 2, [[]], contiguous=False)
    assert (Option((SUM,), (SUM,)) in found) == passes


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda info: [Strategy((Shard(0), Shard(0)), (Shard(0),))], "inputs must .* 1 here"),
        (lambda info: [Strategy((Shard(0),), Shard(0))], "outputs must be a tuple"),
        (lambda info: [Strategy((Shard(2),), (Shard(0),))], r"inputs\[0\] is f32\[4, 6\]: .* no dimension 2"),
        (lambda info: [Strategy((Replicate(),), ("x",))], "'x' is not an entry"),
        (lambda info: [Strategy((Factor(0, outer=3),), (Partial(),))], "must divide"),
        (lambda info: [Strategy((Shard(0),), (Shard(0),), 3)], "A handler is a function"),
        (lambda info: [(Shard(0),)], "yields Strategy objects"),
        (lambda info: None, "raised TypeError"),
        (lambda info: info.inputs[3], "raised IndexError"),
    ],
)
def test_malformed_rules_are_named(rule, message):
    with pytest.raises(RuleError, match=r"aten.neg.default\(f32\[4, 6\]\).*" + message):
        options(unwrap(aten.neg.default, (empty(4, 6),), {}), rule, 2, [[]], contiguous=True)


def test_negative_dims_are_accepted_and_empty_ones_skipped():
    info = unwrap(aten.neg.default, (empty(0, 6),), {})
    found = options(
        info, lambda _: [Strategy((Shard(d),), (Shard(d),)) for d in (0, -1)], 2, [], contiguous=True
    )
    assert [option.inputs for option in found] == [(WHOLE,), (halves(1, 6),)]


def test_which_options_go_together():
    rows, columns = Option((halves(0, 4),), (SUM,)), Option((halves(1, 4),), (SUM,))
    handled, peak = Option(rows.inputs, (WHOLE,), print), Option(columns.inputs, (Pending("max"),))
    assert not compatible([handled, Option(columns.inputs, (WHOLE,), print)])
    assert list(filter(compatible, itertools.product([rows, handled], [rows, columns, peak]))) == [
        (rows, rows),
        (rows, columns),
        (handled, columns),
        (handled, peak),
    ]


def test_a_squeeze_keeps_a_dimension_that_is_only_locally_one():
    x, out = Spec((2, 1, 3), torch.float32, (((1, 2),), ((0, 1),), ((0, 3),))), (((1, 2),), ((0, 3),))
    info = describe(aten.squeeze.default, (empty(2, 1, 3),), {}, [x], [Spec((2, 3), torch.float32, out)])
    assert localize(info) == (aten.reshape.default, (x, [1, 3]), {})


def test_an_empty_rank_skips_the_kernel_unless_it_carries_a_sum():
    def spec(*held):
        return Spec((2,) * len(held), torch.float32, tuple(((0, 2),) if all_of else () for all_of in held))

    rows, columns = Split(0, Cut(2, (2, 0))), Split(1, Cut(2, (2, 0)))
    info = describe(aten.amax.default, (empty(2), [0]), {}, [spec(False)], [spec()])
    assert vacant(info, [Option((rows,), (Pending("max"),))]) == [-math.inf]
    inputs = [spec(True), spec(True, False), spec(False, True)]
    info = describe(aten.addmm.default, inputs, {}, inputs, [spec(True, True)])
    assert vacant(info, [Option((SUM, columns, rows), (SUM,))]) is None
