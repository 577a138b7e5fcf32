"""Selecting one candidate, and selecting the top rows."""

import numpy as np
import pytest

from lale_orbis.decisions.candidates import find_pareto_front
from lale_orbis.decisions.policy import select_top_k
from lale_orbis.decisions.selection import find_best_index
from lale_orbis.utils.errors import Parameter, ParameterError

SCORES = np.r_[np.zeros(900), np.ones(100)]


def test_pareto_front_equals_brute_force():
    points = np.random.default_rng(0).random((200, 2))
    expected = [index for index, point in enumerate(points) if not (points > point).all(axis=1).any()]
    assert sorted(find_pareto_front(*points.T)) == expected


def test_best_index_skips_a_requirement_that_excludes_all_remaining_candidates():
    values = np.arange(4)
    assert find_best_index(values, values < 3, values == 3, values < 2) == 1


def test_top_k_takes_the_highest_scores_and_breaks_ties_randomly():
    is_selected = select_top_k(SCORES, 400, [[0.3, 0.5]])
    assert is_selected.sum() == 400 and is_selected[900:].all()
    assert is_selected[:450].sum() == pytest.approx(150, abs=25)  # a file may be sorted by group


def test_top_k_outside_the_fair_shares_reports_the_allowed_range():
    with pytest.raises(ParameterError, match=r"300.*500") as error:
        select_top_k(SCORES, 200, [[0.3, 0.5]])
    assert {Parameter("top", 200), Parameter("selection_rate", 0.2)} <= set(error.value.args)


@pytest.mark.parametrize("top", [0, 1001, 0.4])
def test_top_must_be_an_integer_within_the_row_count(top):
    with pytest.raises(ParameterError, match="1,000") as error:
        select_top_k(SCORES, top, [[0, 1]])
    assert Parameter("top", top) in error.value.args
