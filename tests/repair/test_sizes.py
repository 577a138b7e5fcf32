import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import logit

from lale_orbis import repair_sizes

levels = st.floats(0, 1)
tables = st.lists(st.tuples(st.integers(30, 50_000), st.integers(30, 50_000)), min_size=2, max_size=6).map(
    np.array
)


def compute_class_ratio(sizes):
    return sizes.sum(axis=0).min() / sizes.sum(axis=0).max()


def compute_rates(sizes):
    return sizes[:, 1] / sizes.sum(axis=1)


@pytest.mark.parametrize(
    ("imbalance", "bias", "expected"),
    [
        (1, 1, (200, 200, 500, 500)),
        (1, 0, (259, 100, 341, 500)),
        (0, 1, (200, 300, 333, 500)),
        (0.8, 0.5, (200, 139, 396, 500)),
        (0.5, 0.5, (200, 153, 345, 500)),
        (0, 0, (200, 100, 200, 500)),
    ],
)
def test_the_papers_example(imbalance, bias, expected):
    assert repair_sizes([[200, 100], [200, 500]], imbalance, bias).ravel() == pytest.approx(expected, abs=1)


@given(tables, levels, levels)
@pytest.mark.parametrize("strategy", ["over", "under", "mixed"])
def test_each_strategy_meets_both_levels_up_to_rounding(strategy, old, imbalance, bias):
    new = repair_sizes(old, imbalance, bias, strategy)
    assert_matches_strategy(old, new, strategy)
    assert new.sum() <= 2 * old.sum() + old.size or bias < 1
    rounding = 2 / new.min()
    assert compute_class_ratio(new) == pytest.approx(
        compute_class_ratio(old) + imbalance * (1 - compute_class_ratio(old)), rel=rounding
    )
    before = compute_rates(old) / compute_rates(old).max()
    assert compute_rates(new) / compute_rates(new).max() == pytest.approx(
        before + bias * (1 - before), rel=rounding
    )


def assert_matches_strategy(old, new, strategy):
    assert ((new > 0) == (old > 0)).all()
    if strategy == "mixed":
        assert new.sum() == pytest.approx(old.sum(), abs=old.size)
    else:
        assert (new >= old if strategy == "over" else new <= old).all()


@given(tables)
def test_minimum_and_maximum_make_all_cells_equal(old):
    assert (repair_sizes(old, 1, 1, "minimum") == old.min()).all()
    assert (repair_sizes(old, 1, 1, "maximum") == old.max()).all()
    with pytest.raises(ValueError, match=r"sampling_strategy='minimum'.*bias_repair_level=1"):
        repair_sizes(old, 1, 0.8, "minimum")


def test_a_few_rows_that_are_not_compared_do_not_set_the_minimum():
    new = repair_sizes([[90, 40], [70, 50], [3, 2]], 1, 1, "minimum", compared=[True, True, False])
    assert new.tolist() == [[40, 40], [40, 40], [2, 2]]


@given(
    arrays(
        int,
        st.tuples(st.integers(2, 4), st.integers(3, 5)),
        elements=st.integers(100, 9000),
        fill=st.nothing(),
    ),
    st.integers(1, 2),
    levels,
    levels,
)
@pytest.mark.parametrize("strategy", ["over", "under", "mixed"])
def test_both_levels_are_met_among_more_classes(strategy, old, n_favorable, imbalance, bias):
    new = repair_sizes(old, imbalance, bias, strategy, favorable_classes=range(n_favorable))
    assert_matches_strategy(old, new, strategy)
    order = old.sum(axis=0).argsort()
    totals = [sizes.sum(axis=0)[order] for sizes in (old, new)]
    favorable_rates = [sizes[:, :n_favorable].sum(axis=1) / sizes.sum(axis=1) for sizes in (old, new)]
    for (before, after), level in [
        ([each[:-1] / each[1:] for each in totals], imbalance),
        ([each / each.max() for each in favorable_rates], bias),
    ]:
        assert after == pytest.approx(before + level * (1 - before), rel=2 / new.min())


@given(
    arrays(int, st.tuples(st.integers(1, 4), st.integers(2, 4)), elements=st.integers(0, 40)),
    levels,
    st.floats(0, 6),
)
@pytest.mark.parametrize("strategy", ["over", "under", "mixed"])
@pytest.mark.filterwarnings("error")
def test_small_and_empty_cells_are_handled(strategy, old, imbalance, bias):
    assert_matches_strategy(old, repair_sizes(old, imbalance, bias, strategy), strategy)


@pytest.mark.parametrize("strategy", ["under", "mixed"])
@pytest.mark.parametrize("old", [[[10_000, 1000], [50, 50]], [[10_000, 0], [1000, 500]]])
def test_classes_are_balanced_where_a_large_group_must_stay_behind(old, strategy):
    new = repair_sizes(old, 1, 0, strategy)
    before = compute_rates(np.array(old))
    assert compute_class_ratio(new) == pytest.approx(1, abs=0.02)
    assert compute_rates(new)[0] / compute_rates(new)[1] == pytest.approx(before[0] / before[1], abs=0.01)


def test_a_class_that_one_small_group_alone_has_is_balanced_too():
    new = repair_sizes([[900, 0, 300], [60, 20, 10]], 1, 1)
    assert np.ptp(new.sum(axis=0)) <= 1
    assert new[:, 2] / new.sum(axis=1) == pytest.approx([1 / 3] * 2, abs=0.01)


@pytest.mark.parametrize("old", [[[8, 3], [4, 9]], [[9, 2], [7, 5]], [[2, 6], [5, 5]]])
def test_brute_force_finds_no_larger_undersample(old):
    sizes = (np.reshape(kept, (2, 2)) + 1 for kept in itertools.product(*map(range, np.ravel(old))))
    max_total = max(
        new.sum() for new in sizes if compute_class_ratio(new) == 1 and np.ptp(compute_rates(new)) == 0
    )
    assert repair_sizes(old, 1, 1, "under").sum() == max_total


@given(tables, levels, st.floats(1, 6))
def test_undersampling_past_parity_keeps_a_quarter_of_the_rows(old, imbalance, bias):
    at_parity, past_parity = (repair_sizes(old, imbalance, level, "under") for level in (1, bias))
    assert past_parity.sum() >= at_parity.sum() / 4 - old.size


def solve_appendix_d(o00, o01, o10, o11, ci, di):
    """The paper's loop. Its quadratic is derived again from Equation 3."""
    for n00 in range(o00, o00 + o01 + o10 + o11 + 1):
        b = n00 + o11 - o11 * ci - o11 * di
        c = n00 * o11 + o11**2 * ci * di - n00 * o11 * ci * di - o11**2 * ci - n00 * o11 * di
        if b * b >= 4 * c:
            n10 = (math.sqrt(b * b - 4 * c) - b) / 2
            n01 = (n00 + n10) / ci - o11
            if n10 >= o10 - 1e-6 and n01 >= o01 - 1e-6:
                return np.array([[n00, n01], [n10, o11]])
    return None


@given(
    st.tuples(st.integers(200, 900), st.integers(200, 900), st.integers(200, 900), st.integers(1500, 4000)),
    levels,
    levels,
)
def test_agrees_with_appendix_d(cells, imbalance, bias):
    old = np.reshape(cells, (2, 2))
    ci, di = old[:, 0].sum() / old[:, 1].sum(), compute_rates(old)[0] / compute_rates(old)[1]
    assume(ci <= 1 and di <= 1)
    expected = solve_appendix_d(*cells, ci + imbalance * (1 - ci), di + bias * (1 - di))
    assume(expected is not None)
    assert repair_sizes(old, imbalance, bias).sum() == pytest.approx(expected.sum(), rel=0.005)


@pytest.mark.parametrize("old", [[[4, 1], [3, 5]], [[6, 1], [5, 2]], [[1, 4], [3, 3]]])
def test_brute_force_finds_nothing_smaller(old):
    old = np.array(old)
    sizes = (old + np.reshape(added, (2, 2)) for added in itertools.product(range(7), repeat=4))
    min_total = min(
        new.sum() for new in sizes if compute_class_ratio(new) == 1 and np.ptp(compute_rates(new)) == 0
    )
    assert repair_sizes(old, 1, 1).sum() == min_total


def test_a_rare_favorable_class_is_not_swapped():
    adult = np.array([[14423, 1769], [22732, 9918]])
    new = compute_rates(repair_sizes(adult, 0.8, 0))
    assert new[0] / new[1] == pytest.approx(0.36, abs=0.001)


@given(tables, levels, st.floats(1, 6))
def test_past_parity_is_feasible_and_capped(old, imbalance, bias):
    new = repair_sizes(old, imbalance, bias)
    assert (new >= old).all()
    assert new.sum() <= max(4 * old.sum(), repair_sizes(old, imbalance, 1).sum())
    assert compute_class_ratio(new) == pytest.approx(
        compute_class_ratio(old) + imbalance * (1 - compute_class_ratio(old)), rel=0.01
    )


def test_past_parity_shifts_log_odds_even_where_the_data_is_almost_fair():
    old = np.array([[5000, 4990], [5000, 5000]])
    differences = [
        -np.diff(logit(compute_rates(repair_sizes(old, 1, level)))).item() for level in (1, 1.01, 1.5, 2)
    ]
    assert differences == pytest.approx([0, 0.01, 0.5, 1], abs=0.002)
    assert np.diff(logit(compute_rates(repair_sizes(old, 1, 2, group_shift=[0, 0.5])))) == pytest.approx(
        0.5, abs=0.002
    )


def test_a_small_group_does_not_set_the_rate():
    new = compute_rates(repair_sizes([[900, 100], [800, 200], [1, 9]], 0, 0.5))
    assert new[0] / new[1] == pytest.approx(0.75, abs=0.01)


def test_a_group_with_an_empty_cell_stays_and_the_classes_are_still_balanced():
    new = repair_sizes([[100, 0], [800, 200], [500, 50]], 1, 1)
    assert new[0].tolist() == [100, 0]
    assert compute_class_ratio(new) == pytest.approx(1, abs=0.002)
    assert compute_rates(new)[1] == pytest.approx(compute_rates(new)[2], abs=0.002)


def test_trillions_of_rows_need_no_loop_over_sizes():
    assert repair_sizes(np.array([[2, 1], [2, 5]]) * 10**12, 1, 1).ravel() / 1e12 == pytest.approx(
        [2, 2, 5, 5]
    )


@pytest.mark.parametrize(
    ("counts", "imbalance", "bias", "parameter"),
    [
        ([1, 2], 1, 1, "counts"),
        ([[1, -2]], 1, 1, "counts"),
        ([[1, 2]], 2, 1, "imbalance"),
        ([[1, 2]], 1, np.nan, "bias"),
    ],
)
def test_invalid_input_raises_with_parameter_name(counts, imbalance, bias, parameter):
    with pytest.raises(ValueError, match=parameter):
        repair_sizes(counts, imbalance, bias)
