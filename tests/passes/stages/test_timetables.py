"""The schedules, their bubbles, and the proof that no rank waits forever."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
from torch.func import grad

import fshard
from fshard.ir.timetable import Await, Swap, Turn, check_no_deadlock
from fshard.passes.stages.orders import ORDERS, end_times, one_forward_one_backward
from fshard.trees import flatten
from support.pipelines import layers, loss, rows, staged


def pipelined(ranks, stages, microbatches, schedule="1f1b"):
    fn, mesh = fshard.accumulate(grad(loss), microbatches), fshard.abstract_mesh(pp=ranks)
    return fshard.shard(fn, mesh, staged(range(stages)), schedule=schedule), (
        layers(stages),
        rows(2 * microbatches),
    )


@pytest.mark.parametrize("name", ORDERS)
def test_any_counts_of_ranks_stages_and_microbatches_run_each_pass_once_and_in_a_trips_order(name):
    for ranks, each, microbatches in itertools.product(range(2, 7), range(1, 5), range(1, 20)):
        ends = end_times(ORDERS[name], ranks, ranks * each, microbatches)
        kinds = "FB" if name == "1f1b" else "FBW"
        assert ends.keys() == set(itertools.product(range(ranks * each), range(microbatches), kinds))
        for (stage, microbatch, kind), end in ends.items():
            assert kind != "W" or stage < ranks or end < ends[stage - ranks, microbatch, "B"]


@pytest.mark.parametrize(
    ("ranks", "each", "microbatches"), [(2, 1, 8), (3, 1, 7), (4, 2, 8), (3, 3, 6), (8, 1, 16)]
)
def test_bubbles_are_the_textbooks(ranks, each, microbatches):
    textbook = (ranks - 1) / (microbatches * each)
    for schedule, share in (("1f1b", 1), ("zero_bubble", 1 / 3)):
        step, args = pipelined(ranks, ranks * each, microbatches, schedule)
        assert step.plan(*args).pipeline.ideal_bubble == pytest.approx(share * textbook)


def timetable(ranks=3):
    step, args = pipelined(ranks, ranks, 4)
    sections = step._traces.scheduled(*flatten((args, {}))).schedule.sections
    return next(section.table for section in sections if section.table.loops)


def test_two_ranks_that_both_send_first_are_a_deadlock():
    table, steps = timetable(2), []
    for position, step in table.steps:
        swap = step.swap if isinstance(step, Await) else step
        if isinstance(swap, Swap) and swap.sent and swap.received:
            halves = [swap._replace(received=None), swap._replace(sent=None)]
            steps += [(position, half if step is swap else Await(half)) for half in halves]
        else:
            steps.append((position, step))
    assert len(steps) > len(table.steps)
    with pytest.raises(
        fshard.PolicyError, match=r"deadlock: position 0 sends F\d of stage 0 to 1, while position 1 sends B"
    ):
        check_no_deadlock(replace(table, steps=tuple(steps)))


def test_no_two_swaps_with_one_peer_can_change_places_and_no_step_can_go():
    table = timetable()
    check_no_deadlock(table)
    swaps = [k for k, (position, step) in enumerate(table.steps) if position == 0 and isinstance(step, Swap)]
    for first, second in itertools.pairwise(swaps):
        steps = list(table.steps)
        steps[first], steps[second] = steps[second], steps[first]
        with pytest.raises(fshard.PolicyError, match="The pipeline's schedule"):
            check_no_deadlock(replace(table, steps=tuple(steps)))
    for k in range(len(table.steps)):
        with pytest.raises(fshard.PolicyError, match="The pipeline's schedule"):
            check_no_deadlock(replace(table, steps=table.steps[:k] + table.steps[k + 1 :]))


def test_a_schedule_that_waits_for_what_it_has_not_sent_is_refused_with_the_plan():
    def eager_last_stage(rank, ranks, each, microbatches):
        return one_forward_one_backward(ranks - 1 - rank, ranks, each, microbatches)

    def broken(rank, *counts):
        return [action._replace(stage=rank) for action in eager_last_stage(rank, *counts)]

    with mock.patch.dict(ORDERS, broken=broken):
        step, args = pipelined(2, 2, 4, "broken")
        with pytest.raises(fshard.PolicyError, match="deadlock: position 0 would wait to run B0 of stage 0"):
            step.plan(*args)


def test_another_schedule_is_one_function():
    def gpipe(rank, *counts):
        return sorted(one_forward_one_backward(rank, *counts), key=lambda action: action.kind != "F")

    with mock.patch.dict(ORDERS, gpipe=gpipe):
        step, args = pipelined(2, 2, 4, "gpipe")
        spans = step.plan(*args).pipeline.ideal_spans
    assert "".join(span.kind for span in spans if span.position == 1) == "FFFFBBBB"


def test_a_send_and_the_receive_that_it_crosses_start_together():
    steps = timetable(2).by_position[0]
    assert sum(isinstance(step, Swap) and bool(step.sent and step.received) for step in steps) == 2
    assert [step.trip for step in steps if isinstance(step, Turn)] == [0, 1, 0, 2, 1, 3, 2, 3]
