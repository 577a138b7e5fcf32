"""The benchmark's declared truths, against plain counts of its generated rows."""

import numpy as np
import pandas as pd
import pytest

from experiments.verdicts import cases


@pytest.mark.parametrize("seed", range(4))
def test_the_strata_have_the_true_ratio_and_the_pooled_rates_are_equal(seed):
    case = cases.generate_audited_strata(np.random.default_rng(seed), 200_000)
    decisions = pd.Series(case.decisions)
    pooled = decisions.groupby(case.X.g).mean()
    within_strata = decisions.groupby([case.X.office, case.X.g]).mean().unstack().mean()
    assert pooled["B"] / pooled["A"] == pytest.approx(1, abs=0.02)
    assert within_strata["B"] / within_strata["A"] == pytest.approx(case.true_ratio, abs=0.02)


@pytest.mark.parametrize(
    "generate_case", [cases.generate_audited_persons, cases.generate_audited_small_groups]
)
def test_audited_decisions_have_the_true_ratio(generate_case):
    case = generate_case(np.random.default_rng(2), 200_000)
    rates = pd.Series(case.decisions).groupby(case.X.g.str[0]).mean()
    assert rates.min() / rates.max() == pytest.approx(case.true_ratio, abs=0.04)
