"""The ranking of one axis's options. Each test lists the loser first, so that a tie fails it."""

import pytest

from fshard.ir import WHOLE, Cut, Pending, Split
from fshard.passes.propagate.costs import Operand, cost_of, rank
from fshard.rules import Option

ROWS, COLUMNS, UNEVEN = Split(0, Cut.even(8, 4)), Split(1, Cut.even(8, 4)), Split(0, Cut(4, (1, 1, 1, 5)))
SUM = Pending()
SMALL, LARGE = 1 << 10, 1 << 30


def lying(state, nbytes=SMALL, *, moved=(), last_use=True, placed=False):
    return Operand(nbytes, state, frozenset(moved), last_use, placed)


def option(*states, **fields):
    """The last state is the result's."""
    return Option(states[:-1], states[-1:], **fields)


def handler(info, axis):
    raise AssertionError("ranking runs no handler")


def ranked(options, *operands, later=SMALL, goal=None):
    return rank(options, operands, [later], 4, [goal])


def assert_prefers(better, worse, *operands, **rest):
    assert ranked([worse, better], *operands, **rest) == [better, worse]


def test_moving_nothing_beats_a_gather_however_large_the_later_reduction():
    assert_prefers(option(ROWS, SUM), option(WHOLE, WHOLE), lying(ROWS), later=LARGE)


def test_the_smaller_input_is_the_one_gathered():
    first, second = option(WHOLE, COLUMNS, COLUMNS), option(ROWS, WHOLE, ROWS)
    assert_prefers(first, second, lying(ROWS), lying(COLUMNS, LARGE))
    assert_prefers(second, first, lying(ROWS, LARGE), lying(COLUMNS))


def test_a_placed_weight_moves_last():
    operands = lying(ROWS, LARGE), lying(COLUMNS, placed=True)
    assert_prefers(option(WHOLE, COLUMNS, COLUMNS), option(ROWS, WHOLE, ROWS), *operands)


def test_a_gather_that_an_earlier_op_paid_for_is_free():
    operands = lying(ROWS, LARGE, moved=[WHOLE]), lying(COLUMNS)
    assert_prefers(option(WHOLE, COLUMNS, COLUMNS), option(ROWS, WHOLE, ROWS), *operands)


@pytest.mark.parametrize("state", [ROWS, SUM], ids=["all_to_all", "reduce_scatter"])
def test_moving_to_a_split_sends_less_than_moving_to_the_whole(state):
    split, whole = (cost_of(option(want, want), [lying(state)], [0], 4) for want in (COLUMNS, WHOLE))
    assert 0 < split.traffic < whole.traffic


def test_once_something_moves_a_later_reduction_counts():
    reducing, gathering = option(COLUMNS, SUM), option(WHOLE, WHOLE)
    assert_prefers(gathering, reducing, lying(ROWS, 1 << 24), later=LARGE)
    assert_prefers(reducing, gathering, lying(ROWS, 1 << 24), later=SMALL)


def test_a_sum_is_put_off_unless_it_grows():
    put_off, now = option(SUM, SUM), option(WHOLE, WHOLE)
    assert_prefers(put_off, now, lying(SUM), later=2 * SMALL)
    assert_prefers(now, put_off, lying(SUM), later=4 * SMALL)


def test_a_sum_that_is_read_again_is_not_put_off():
    now = option(WHOLE, WHOLE)
    assert ranked([option(SUM, SUM), now], lying(SUM, last_use=False)) == [now]


def test_a_split_is_never_gathered_to_be_masked():
    assert ranked([option(SUM, SUM)], lying(ROWS)) == []


def test_a_handler_runs_only_on_what_is_already_split():
    handled = option(ROWS, ROWS, handler=handler)
    assert ranked([handled], lying(WHOLE)) == []
    assert_prefers(handled, option(WHOLE, WHOLE), lying(ROWS))


def test_no_reduce_scatter_onto_a_cut_that_nothing_suggested():
    assert ranked([option(ROWS, ROWS, fresh=True)], lying(SUM)) == []


def test_a_fresh_cut_costs_more_on_a_new_dimension():
    assert_prefers(option(ROWS, ROWS, fresh=True), option(COLUMNS, COLUMNS, fresh=True), lying(UNEVEN))
    assert_prefers(option(WHOLE, WHOLE), option(COLUMNS, COLUMNS, fresh=True), lying(ROWS))
    assert_prefers(option(COLUMNS, COLUMNS, fresh=True), option(WHOLE, WHOLE), lying(ROWS, LARGE))


def test_a_placed_weights_gradient_is_made_in_its_split():
    summed, split = option(ROWS, SUM), option(WHOLE, COLUMNS)
    assert_prefers(summed, split, lying(ROWS, LARGE))
    assert_prefers(split, summed, lying(ROWS, LARGE), goal=COLUMNS)
    assert_prefers(option(ROWS, COLUMNS), option(ROWS, ROWS), lying(ROWS), goal=COLUMNS)


GATHERED = lying(ROWS, moved=[WHOLE])


@pytest.mark.parametrize(
    ("field", "better", "worse", "operand"),
    [
        ("has_handler", option(SUM, SUM), option(ROWS, ROWS, handler=handler), GATHERED),
        ("masked_inputs", option(ROWS, SUM), option(SUM, WHOLE), GATHERED),
        ("new_reductions", option(WHOLE, WHOLE), option(ROWS, SUM), GATHERED),
        ("changed_inputs", option(ROWS, ROWS), option(WHOLE, WHOLE), GATHERED),
        ("wasteful", option(WHOLE, WHOLE, fresh=True), option(ROWS, ROWS), lying(WHOLE)),
        ("fresh_cut", option(UNEVEN, UNEVEN), option(ROWS, ROWS, fresh=True), lying(WHOLE)),
    ],
)
def test_each_tie_break_outranks_those_after_it(field, better, worse, operand):
    assert_prefers(better, worse, operand)
    low, high = (cost_of(each, [operand], [SMALL], 4) for each in (better, worse))
    assert next(name for name in low._fields if getattr(low, name) != getattr(high, name)) == field


def test_equal_options_keep_the_rules_order():
    options = [option(ROWS, ROWS), option(COLUMNS, COLUMNS)]
    assert ranked(options, lying(WHOLE)) == options
    assert ranked(options[::-1], lying(WHOLE)) == options[::-1]
