import numpy as np
import pytest

from lale_orbis.decisions.evaluator import CandidateEvaluator
from lale_orbis.decisions.incumbent import compare_with_incumbent
from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.goal import Goal
from lale_orbis.groups import Groups


def simulate_models(rng, row_count):
    """Return the groups, the outcomes, and the decisions of an incumbent and of a better, fairer model."""
    group, signal = rng.integers(2, size=row_count), rng.normal(size=row_count)
    is_favorable = signal + rng.normal(size=row_count) > 0.5
    incumbent, model = (signal + rng.normal(0, bias, row_count) - bias * group > 0.3 for bias in (0.6, 0.3))
    return group, is_favorable, incumbent, model


def compare_models(group, is_favorable, incumbent, model):
    population = Population.from_outcomes(Groups.of(group[:, None], [{"feature": 0}]), is_favorable)
    return compare_with_incumbent(CandidateEvaluator(Goal.from_parameters(), population), incumbent, model)


def test_paired_intervals_cover_the_true_differences():
    rng = np.random.default_rng(0)
    group, is_favorable, incumbent, model = simulate_models(rng, 400_000)
    comparison = compare_models(group, is_favorable, incumbent, model)
    expected = comparison.measures.difference
    assert expected.precision == pytest.approx(is_favorable[model].mean() - is_favorable[incumbent].mean())
    expected_gains = [(model & ~incumbent)[group == code].mean() for code in (0, 1)]
    assert comparison.by_group.gain.tolist() == pytest.approx(expected_gains)

    samples = [compare_models(*simulate_models(rng, 1500)).measures for _ in range(80)]
    coverage = np.mean([(sample.low <= expected) & (expected <= sample.high) for sample in samples], axis=0)
    assert (coverage >= 0.87).all()
    assert np.mean([sample.high.fairness - sample.low.fairness for sample in samples]) < 0.2
