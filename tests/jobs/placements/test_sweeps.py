"""Quick samples of the sweeps, whose own modules run them at full length."""

import pytest

from jobs.placements import op_sweep, program_sweep, size_sweep


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count"), [(1, 5), (2, 25), (3, 15), (4, 20)])
def test_random_programs_match_one_device(ranks, size, count):
    assert not "\n".join(program_sweep.failures(ranks(size), range(count)))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count"), [(1, 3), (2, 6), (3, 4), (4, 3)])
def test_random_programs_match_one_device_over_random_sizes(ranks, size, count):
    failures, counts = size_sweep.sweep(ranks(size), range(10 * size, 10 * size + count))
    assert not "\n".join(failures)
    assert counts["reused"] and not [what for what in counts if what.startswith("fixed sizes")]


@pytest.mark.slow
def test_torchs_operator_samples(ranks):
    pytest.importorskip("expecttest")
    outcomes = list(op_sweep.sweep(ranks(2), ranks(2).run(op_sweep.names)[0][::12], 2))
    assert not [outcome for outcome in outcomes if outcome.verdict in ("wrong", "raised")]
    assert sum(outcome.verdict == "split" for outcome in outcomes) >= 0.6 * len(outcomes) > 30
