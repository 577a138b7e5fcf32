"""Adjusted gaps and outcomes at equal score, against statsmodels and scikit-learn called directly."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from lale_orbis.auditing.adjusted import compute_adjusted_gaps, select_controls
from lale_orbis.auditing.score_outcomes import compare_outcomes_at_equal_score, compute_calibration_table
from lale_orbis.fairness.counts import Population
from lale_orbis.groups import Groups

SEX = [{"feature": "sex", "reference_group": ["M"]}]
FORMULA = "female + tenure + C(job) + filled_rating + rating_missing"
CONTROLS = ["tenure", "job", "rating"]


@pytest.fixture
def rows():
    generator, size = np.random.default_rng(0), 3000
    person = generator.integers(0, 1500, size)
    female = (person % 5 < 2).astype(float)
    table = pd.DataFrame({"person": person, "female": female, "sex": np.where(female, "F", "M")})
    table["race"] = np.array(["a", "b", "c"])[person % 3]
    table["tenure"] = generator.normal(size=size) - 0.5 * female
    table["job"] = generator.choice(list("pqrstuvw"), size)
    table["rating"] = np.where(generator.random(size) < 0.1, np.nan, generator.normal(size=size))
    table["filled_rating"], table["rating_missing"] = table.rating.fillna(0), table.rating.isna()
    table["weight"] = generator.uniform(0.2, 3, size)
    signal = table.tenure + (table.job < "s") + 0.3 * table.filled_rating - 0.4 * female
    signal += generator.normal(size=1500)[person]
    table["hired"] = generator.random(size) < expit(signal)
    table["pay"] = 50_000 * np.exp(0.1 * signal)
    return table


def make_population(rows, attributes=SEX, weighted=False, clustered=False):
    weights, people = (
        rows.weight.to_numpy() if weighted else None,
        rows.person.to_numpy() if clustered else None,
    )
    return Population.from_outcomes(Groups.of(rows, attributes), rows.hired.to_numpy(), None, weights, people)


def adjust(rows, response, controls=CONTROLS, **options):
    population = make_population(rows, **options)
    columns = select_controls(rows, controls, population.groups)
    return compute_adjusted_gaps(population, rows[response].to_numpy(), columns, 0.95)


def get_covariance_options(rows, clustered):
    return {"cov_type": "cluster", "cov_kwds": {"groups": rows.person}} if clustered else {"cov_type": "HC1"}


def assert_interval(actual, estimate, low, high):
    """Compare with a normal interval. Ours is from Student's t, which is slightly wider."""
    assert actual[0] == pytest.approx(estimate, rel=1e-5)
    assert list(actual[1:]) == pytest.approx([low, high], abs=0.003 * (high - low))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("clustered", [False, True])
def test_amounts_match_least_squares(rows, weighted, clustered):
    gap = adjust(rows, "pay", weighted=weighted, clustered=clustered).table.iloc[0]
    weights, options = rows.weight if weighted else 1, get_covariance_options(rows, clustered)
    for response, prefix, convert in (
        ("pay", "", float),
        ("np.log(pay)", "percent_", lambda x: 100 * np.expm1(x)),
    ):
        result = smf.wls(f"{response} ~ {FORMULA}", rows, weights=weights).fit(**options)
        expected = map(convert, [result.params.female, *result.conf_int().loc["female"]])
        assert_interval([gap[prefix + name] for name in ("estimate", "low", "high")], *expected)
        unadjusted = smf.wls(f"{response} ~ female", rows, weights=weights).fit().params.female
        assert gap[prefix + "unadjusted"] == pytest.approx(convert(unadjusted))


@pytest.mark.parametrize("clustered", [False, True])
def test_decisions_match_average_marginal_effects(rows, clustered):
    result = adjust(rows, "hired", clustered=clustered)
    model = smf.logit(f"hired ~ {FORMULA}", rows.astype({"hired": int}))
    effects = model.fit(disp=False, **get_covariance_options(rows, clustered)).get_margeff(dummy=True)
    expected, gap = effects.summary_frame().loc["female"].to_numpy(), result.table.iloc[0]
    assert_interval([gap.estimate, gap.low, gap.high], *expected[[0, 4, 5]])
    assert gap.p_value == pytest.approx(expected[3], rel=0.2)
    assert (gap.group, gap.against, result.notes) == ("sex=F", "sex=M", [])


def test_weighted_decisions_of_several_attributes_match_counterfactual_predictions(rows):
    attributes = [*SEX, {"feature": "race", "reference_group": ["b"]}]
    rows.loc[:99, "race"] = None
    table = adjust(rows, "hired", ["tenure"], attributes=attributes, weighted=True).table.set_index("group")
    known = rows.dropna(subset="race").astype({"hired": int})
    result = smf.glm(
        "hired ~ race + tenure", known, family=sm.families.Binomial(), var_weights=known.weight
    ).fit()
    rates = {
        race: np.average(result.predict(known.assign(race=race)), weights=known.weight) for race in "abc"
    }
    assert table.index.tolist() == ["sex=F", "race=a", "race=c"]
    assert table.estimate.iloc[1:].tolist() == pytest.approx(
        [rates[race] - rates["b"] for race in "ac"], abs=1e-6
    )


def test_membership_probabilities_are_the_regressors(rows):
    rows["F"] = 0.2 + 0.6 * rows.female * rows.weight / 3
    rows["M"] = 1 - rows.F
    attributes = [{"feature": "sex", "probabilities": {"F": "F", "M": "M"}}]
    gap = adjust(rows.drop(columns="sex"), "pay", ["tenure"], attributes=attributes).table.iloc[0]
    assert gap.estimate == pytest.approx(smf.ols("pay ~ F + tenure", rows).fit().params.F)


@pytest.mark.parametrize("response", ["hired", "pay"])
def test_contributions_sum_to_the_explained_gap_in_any_order(rows, response):
    rows["department"] = rows.job < "s"  # A linear combination of the jobs.
    controls = [*CONTROLS, "department"]
    forward, backward = adjust(rows, response, controls), adjust(rows[::-1], response, controls[::-1])
    parts, gap = forward.contributions.set_index("control").contribution, forward.table.iloc[0]
    assert parts.sum() == pytest.approx(gap.unadjusted - gap.estimate)
    assert parts.tolist() == pytest.approx(backward.contributions.contribution[::-1].tolist(), rel=1e-4)
    assert parts.idxmin() == "tenure"
    if response == "pay":
        slope = smf.ols(f"pay ~ {FORMULA}", rows).fit().params.tenure
        assert parts.tenure == pytest.approx(slope * smf.ols("tenure ~ female", rows).fit().params.female)


def test_many_categories_dates_and_missing_amounts(rows):
    rows["office"] = (rows.person % 301).astype(str).mask(rows.index < 50)
    rows["start"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rows.tenure.round(3), unit="h")
    rows.loc[2900:, "pay"] = np.nan
    expected = smf.ols("pay ~ female + tenure.round(3) + office.fillna('none')", rows).fit().params.female
    assert adjust(rows, "pay", ["office", "start"]).table.estimate[0] == pytest.approx(expected)


def test_start_values_from_a_sample_do_not_change_the_result(rows, monkeypatch):
    rows["office"] = (rows.person % 40).astype(str)
    expected = adjust(rows, "hired", [*CONTROLS, "office"])
    monkeypatch.setattr("lale_orbis.auditing.regression._START_SAMPLE_SIZE", 100)
    actual = adjust(rows, "hired", [*CONTROLS, "office"])
    pd.testing.assert_frame_equal(actual.table, expected.table, atol=1e-6)
    assert actual.notes == expected.notes


def test_exact_fit_has_no_significant_gap(rows):
    rows["pay"] = 50_000 + 1234.5 * rows.tenure + 700 * (rows.job == "p")
    gaps = adjust(rows, "pay", attributes=[*SEX, {"feature": "race"}]).table
    assert (gaps.p_value > 0.99).all()


def test_proxy_of_the_group_is_named(rows):
    rows["title"] = np.where((rows.female == 1) ^ (rows.index % 50 == 0), "Ms", "Mr")
    result = adjust(rows, "hired", ["tenure", "title"])
    assert ["'title'" in note and "tenure" not in note for note in result.notes] == [True]
    assert result.table.notna().all(axis=None)
    result = adjust(rows, "pay", ["tenure", "female"])
    assert "'female'" in result.notes[0]
    assert result.table.estimate.isna().all()
    assert result.contributions.contribution.isna().all()


def test_separating_category_is_named_and_contributes_no_effect(rows):
    rows["hired"] &= rows.job != "w"
    result, others = adjust(rows, "hired"), rows[rows.job != "w"]
    assert ["'job'" in note and "tenure" not in note for note in result.notes] == [True]
    expected = adjust(others, "hired").table[["estimate", "low", "high"]].iloc[0] * len(others) / len(rows)
    assert_interval(result.table[["estimate", "low", "high"]].iloc[0].tolist(), *expected)


@pytest.mark.parametrize(("rule", "name"), [("tenure > 0", "'tenure'"), ("hired and sex == 'M'", "'sex'")])
def test_separation_of_the_contrast_has_no_interval(rows, rule, name):
    result = adjust(rows.assign(hired=rows.eval(rule)), "hired")
    assert name in result.notes[0]
    assert result.table[["low", "high", "p_value"]].isna().all(axis=None)
    assert result.table.estimate[0] == pytest.approx(0 if name == "'tenure'" else -0.5, abs=0.07)


def test_complete_separation_names_only_the_deciding_controls(rows):
    rows["hired"] = rows.tenure + rows.weight > 1.5
    note = adjust(rows, "hired", [*CONTROLS, "weight"]).notes[0]
    assert [name for name in ("sex", *CONTROLS, "weight") if repr(name) in note] == ["tenure", "weight"]


def test_group_of_under_five_persons_is_omitted(rows):
    rows.loc[rows.person < 4, "race"] = "rare"
    result = adjust(rows, "pay", attributes=[{"feature": "race"}], clustered=True)
    assert len(result.table) == 2
    assert "rare" not in repr(result)


@pytest.mark.parametrize("control", ["tenur", "sex", "constant", "identifier", "infinite"])
def test_invalid_control_is_named(rows, control):
    rows = rows.assign(constant="x", identifier=rows.index.astype(str), infinite=rows.rating.fillna(np.inf))
    with pytest.raises(ValueError, match=f"'{control}'"):
        adjust(rows, "pay", ["job", control])


def test_outcome_at_equal_score_recovers_label_bias_under_a_curved_relation(rows):
    scores, population = np.exp(rows.tenure.to_numpy()), make_population(rows, weighted=True)
    need = 2 * rows.tenure + rows.female + np.random.default_rng(1).normal(0, 0.3, len(rows))
    table = compare_outcomes_at_equal_score(population, scores, 0.95, need.to_numpy()).set_index("group")
    gap, women = table.loc["sex=F"], rows[rows.sex == "F"]
    assert abs(gap.unadjusted) < 0.2
    assert 0.95 < gap.low < 1 < gap.high < 1.05
    assert gap.auc == pytest.approx(roc_auc_score(women.hired, women.tenure, sample_weight=women.weight))
    assert gap.mean_outcome == pytest.approx(np.average(need[women.index], weights=women.weight))
    reversed_table = compare_outcomes_at_equal_score(population, -scores, 0.95, lower_is_better=True)
    assert reversed_table.auc.tolist() == pytest.approx(table.auc.tolist())


def test_calibration_of_amounts_matches_the_interval_of_a_mean(rows):
    table = compute_calibration_table(
        make_population(rows), rows.tenure.to_numpy(), 0.975, rows.pay.to_numpy()
    )
    top = rows[(rows.sex == "M") & (rows.tenure > rows.tenure.quantile(0.8))]
    expected = [top.tenure.mean(), top.pay.mean(), *sm.stats.DescrStatsW(top.pay).zconfint_mean()]
    assert table.iloc[-1][["predicted", "observed", "low", "high"]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("clustered", [False, True])
def test_outcomes_of_a_small_group_cannot_be_derived_by_subtraction(rows, clustered):
    rows.loc[rows.person.isin([1, 2, 3]) if clustered else rows.index < 3, "race"] = "rare"
    arguments = (
        make_population(rows, [*SEX, {"feature": "race"}], clustered=clustered),
        rows.tenure.to_numpy(),
        0.95,
    )
    for table in compute_calibration_table(*arguments), compare_outcomes_at_equal_score(*arguments):
        assert set(table.group) < {"sex=F", "sex=M", "race=a", "race=b", "race=c"}
        assert table.group.nunique() == 4


def test_mean_score_is_hidden_where_few_persons_lack_an_outcome(rows):
    amounts = rows.pay.mask(rows.index == rows.female.idxmax()).to_numpy()
    table = compare_outcomes_at_equal_score(make_population(rows), rows.tenure.to_numpy(), 0.95, amounts)
    assert table.group[table.mean_score.isna()].tolist() == ["sex=F"]
    assert table.mean_outcome.notna().all()


def test_scores_without_outcomes_give_empty_tables(rows):
    arguments = (
        make_population(rows, clustered=True),
        rows.tenure.to_numpy(),
        0.95,
        np.full(len(rows), np.nan),
    )
    assert compare_outcomes_at_equal_score(*arguments).empty
    assert compute_calibration_table(*arguments).empty
