import numpy as np
import pandas as pd
import pytest

from lale_orbis import audit

from .test_disclosure import is_exposing, list_masks

STAGES = ["screen", "interview", "offer"]
SEX = [{"feature": "sex"}]


def simulate_hiring(row_count=3000, seed=0, race_shares=(0.6, 0.3, 0.1)):
    """Women are behind at the interview only."""
    rng = np.random.default_rng(seed)
    races = list("abcd")[: len(race_shares)]
    X = pd.DataFrame(
        {"sex": rng.choice(["F", "M"], row_count), "race": rng.choice(races, row_count, p=race_shares)}
    )
    X["screen"] = rng.random(row_count) < 0.6
    X["interview"] = X.screen & (rng.random(row_count) < np.where(X.sex == "F", 0.3, 0.6))
    X["offer"] = X.interview & (rng.random(row_count) < 0.7)
    return X


def compute_funnel(X, **options):
    return audit(X, stages=STAGES, **{"protected_attributes": SEX} | options).funnel


@pytest.mark.parametrize("is_weighted", [False, True])
def test_rates_and_ratios_match_pandas(is_weighted):
    X = simulate_hiring()
    weights = pd.Series(1 + is_weighted * (X.index % 3))
    attributes = [*SEX, {"feature": "race"}]
    funnel = compute_funnel(
        X, protected_attributes=attributes, sample_weight=weights if is_weighted else None
    )
    everyone = X.screen | True
    steps = [("screen", everyone), ("interview", X.screen), ("offer", X.interview), ("overall", everyone)]
    for stage, has_reached in steps:
        has_passed = X.get(stage, X.offer)
        for groups in "sex=" + X.sex, "race=" + X.race, "sex=" + X.sex + ", race=" + X.race:
            rates = (weights * has_passed).groupby(groups).sum() / (weights * has_reached).groupby(
                groups
            ).sum()
            actual = funnel[funnel.stage == stage].set_index("group").loc[rates.index]
            assert actual.people.tolist() == has_reached.groupby(groups).sum().tolist()
            assert actual.selection_rate.tolist() == pytest.approx(rates.tolist())
            assert actual.impact_ratio.tolist() == pytest.approx((rates / rates.max()).tolist())
    assert funnel[funnel.contributes_most & (funnel.group == "sex=F")].stage.tolist() == ["interview"]


def test_last_stage_is_audited_without_other_decisions():
    X = simulate_hiring()
    result = audit(X, stages=STAGES, protected_attributes=SEX)
    pd.testing.assert_frame_equal(result.impact, audit(X, y_pred=X.offer, protected_attributes=SEX).impact)
    assert "'interview'" in result.summary()


def test_repeated_rows_of_a_person_add_no_evidence():
    X = simulate_hiring(600)
    repeated = X.loc[X.index.repeat(4)]
    columns = ["people", "selection_rate", "p_value"]
    pd.testing.assert_frame_equal(
        compute_funnel(repeated, people=repeated.index)[columns], compute_funnel(X)[columns]
    )


@pytest.mark.parametrize(
    ("passed", "failed", "not_reached"),
    [
        (1, 0, 0),
        (1.0, 0.0, np.nan),
        (True, False, None),
        ("Yes", "No", "N/A"),
        ("Pass", "FAIL", None),
        ("x", None, None),
        ("2025-03-01", "", ""),
        ("Mar 1, 2025", None, None),
        ("Moved forward", "Not moving forward", None),
        (pd.Timestamp("2025-03-01"), pd.NaT, pd.NaT),
        ("weiter", "Absage", None),
    ],
)
def test_spellings_of_stages_give_the_same_funnel(passed, failed, not_reached):
    X = simulate_hiring(600)
    spelled, has_reached = X.copy(), np.ones(len(X), dtype=int)
    for stage in STAGES:
        spelled[stage] = [(not_reached, failed, passed)[index] for index in has_reached + X[stage]]
        has_reached = X[stage].astype(int)
    pd.testing.assert_frame_equal(compute_funnel(spelled, favorable_labels=["weiter"]), compute_funnel(X))


def test_column_of_the_furthest_stage_gives_the_same_funnel():
    X, values = simulate_hiring(), ["applied", *STAGES]
    status = pd.Series(np.take(values, X[STAGES].sum(axis=1))).str.title().mask(X.index < 50)
    result = audit(X[["sex"]].assign(status=status), stages={"status": values}, protected_attributes=SEX)
    pd.testing.assert_frame_equal(result.funnel, compute_funnel(X[50:]))
    assert result.overall["favorable_rate"] == pytest.approx(X.offer[50:].mean())


def test_main_stage_is_named_for_each_comparison():
    result = audit(simulate_hiring(), stages=STAGES, protected_attributes=[*SEX, {"feature": "race"}])
    findings = result.to_dict()["findings"]["funnel"]
    assert any("'interview'" in finding and "“sex=F”" in finding for finding in findings)


@pytest.mark.parametrize("pending", [np.nan, "No-show", "Candidate withdrew", "On hold"])
def test_rows_that_await_a_result_are_left_out_of_that_stage(pending):
    X = simulate_hiring()
    is_pending = X.interview & (X.index % 5 == 0)
    funnel = compute_funnel(X.assign(offer=X.offer.astype(object).mask(is_pending, pending))).set_index(
        "stage"
    )
    decided = X[~is_pending]
    expected = decided[decided.interview].groupby("sex").offer.mean(), decided.groupby("sex").offer.mean()
    for stage, rates in zip(["offer", "overall"], expected, strict=True):
        assert funnel.selection_rate[stage].tolist() == pytest.approx(rates.tolist())


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["screen", "offer", "interview"], "'interview' but not 'offer'"),
        (["screen", "intervew"], "stages.*'intervew'.*'interview'"),
        (["screen", "screen"], "stages.*distinct"),
        ([], "stages"),
        ({}, "stages"),
        ({"race": ["a", "b"]}, "'race'.*'c'.*stages"),
        ({"race": ["a", "b", "c", "A"]}, "stages.*distinct"),
        ({"race": ["a", "b", "c"], "sex": ["F", "M"]}, "stages.*one column"),
        (["screen", "race"], "'race' in stages"),
        (["rejected"], "'rejected' in stages"),
    ],
)
def test_invalid_stages_are_named(stages, message):
    X = simulate_hiring(300)
    with pytest.raises(ValueError, match=message):
        audit(X.assign(rejected=~X.screen), stages=stages, protected_attributes=SEX)


@pytest.mark.parametrize("people", [None, range(300)])
def test_stage_that_nobody_reaches_has_no_rows(people):
    funnel = compute_funnel(simulate_hiring(300).assign(interview=False, offer=False), people=people)
    assert funnel.stage.unique().tolist() == ["screen", "interview", "overall"]


def test_no_combination_of_figures_describes_under_five_persons_who_reached_a_stage():
    """A stage's size is published as `people`, and as the pass count of the stage before."""
    suppressed_count = 0
    for seed in range(12):
        X = simulate_hiring(250, seed, race_shares=(0.6, 0.25, 0.1, 0.05))
        funnel = compute_funnel(
            X, protected_attributes=[*SEX, {"feature": "race"}], people=None if seed % 2 else X.index
        )
        sizes = X.assign(entered=1).groupby(["sex", "race"], as_index=False).sum()
        for previous, stage in zip(["entered", *STAGES], STAGES, strict=False):
            passed = funnel[(funnel.stage == previous) & funnel.selection_rate.notna()]
            sides = {*funnel.group[funnel.stage == stage], *passed.group}
            assert not is_exposing(list_masks(sizes[["sex", "race"]], sides), sizes[previous])
            rows = funnel[funnel.stage == stage].dropna(subset="selection_rate")
            assert set(rows.against) <= set(rows.group)
            assert {"sex=F", "sex=M", "race=a"} <= set(rows.group)
        suppressed_count += funnel.selection_rate.isna().sum()
    assert suppressed_count
