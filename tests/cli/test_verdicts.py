"""Verdicts of the commands on tables with small groups, weights, leaks and duplicate records."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import balanced_accuracy_score

import lale_orbis

pytestmark = pytest.mark.usefixtures("skip_report_page")

OUTCOME = "rows.csv --target y --favorable 1"
SEARCH = f"search {OUTCOME} --n-jobs 1 --out run"


def save_counts(**counts):
    """For each group, its rows with the outcome 1 and with 0."""
    rows = [(group, y) for group, (ones, zeros) in counts.items() for y in [1] * ones + [0] * zeros]
    table = pd.DataFrame(rows, columns=["g", "y"])
    table.to_csv("rows.csv", index=False)
    return table


def run_audit(run, options, favorable="1"):
    result = json.loads(run(f"audit rows.csv --target y --favorable {favorable} {options} --json").out)
    return result["verdict"], round(result["worst_pair"]["estimate"], 3), result["worst_pair"]["lowest"]


def simulate_table(row_count, shifts, seed=0):
    """Groups of one size, each with this shift in the column `b`."""
    rng = np.random.default_rng(seed)
    group = rng.choice(list(shifts), row_count)
    a, b = rng.normal(size=(2, row_count)).round(3)
    shift = pd.Series(group).map(shifts).to_numpy()
    proxy = (2 * shift + 0.7 * rng.normal(size=row_count)).round(3)
    y = rng.random(row_count) < expit(2 * a + b + shift)
    return pd.DataFrame({"g": group, "a": a, "b": (b + shift).round(3), "proxy": proxy, "y": y.astype(int)})


def measure_ratio(table, weights=1):
    decisions = table.assign(w=weights, chosen=lale_orbis.load("run/model.skops").predict(table) * weights)
    sums = decisions.groupby("g")[["chosen", "w"]].sum()
    return (sums.chosen / sums.w).min() / (sums.chosen / sums.w).max()


def test_minorities_are_not_pooled_in_an_audit(run):
    save_counts(White=(430, 570), Black=(100, 300), Asian=(240, 160))
    assert run_audit(run, "--protected g=White") == ("not met", 0.417, "g=Black")


def test_minorities_are_not_pooled_in_a_search(run, read_results):
    shifts = {"White": 0, "Black": -0.8, "Asian": 0.8}
    simulate_table(6000, shifts).to_csv("rows.csv", index=False)
    run(f"{SEARCH} --protected g=White")
    assert (
        read_results("run")["verdict"] == "met"
        and measure_ratio(simulate_table(30_000, shifts, seed=1)) >= 0.8
    )


@pytest.mark.parametrize("others", [{}, {f"other{number}": (20, 5) for number in range(8)}])
def test_small_group_without_selections_is_named(run, others):
    save_counts(White=(750, 750), Black=(750, 750), Native=(0, 29), **others)
    assert run_audit(run, "--protected g") == ("not met", 0, "g=Native")


def test_search_is_not_met_if_small_group_has_no_selections(run, read_results):
    table = simulate_table(3000, {"White": 0, "Black": 0}).drop(columns=["b", "proxy"])
    table.loc[table.index[table.a < -1][:29], ["g", "y"]] = "Native", 0
    table.to_csv("rows.csv", index=False)
    assert "g=Native" in run(f"{SEARCH} --protected g --repairs none").text
    assert read_results("run")["verdict"] == "not met"


def test_the_demo_is_met_for_every_intersection(run, read_results):
    run("search --dataset loans --n-jobs 1 --out run")
    X, _, _ = lale_orbis.datasets.make_loans(60_000, random_state=1)
    approved = pd.Series(lale_orbis.load("run/model.skops").predict(X) == "approved")
    rates = approved.groupby([X.sex, X.age >= 25]).mean()
    assert read_results("run")["verdict"] == "met" and rates.min() / rates.max() >= 0.8


def test_small_groups_do_not_reduce_accuracy(run, read_results):
    table = simulate_table(2000, {"A": 0, "B": -0.2})
    table.loc[:49, "g"] = "C"
    table.to_csv("rows.csv", index=False)
    output = run(f"{SEARCH} --protected g")
    winner = read_results("run")["held_out"]["winner"]
    assert read_results("run")["verdict"] == "inconclusive" and "more rows" in output.text
    assert winner["overall"]["favorable_rate"] < 0.65 and winner["performance"] > 0.72


def test_weights_count_in_the_audit_and_in_the_search(run, read_results):
    def make_survey(row_count, seed):
        table = simulate_table(row_count, {"A": 0, "B": 0}, seed)
        is_rural = (table.g == "B") & (table.proxy < 0)
        return table.assign(w=np.where(is_rural, 5, 1), y=table.y * (~is_rural | (table.a > 0.8)))

    table = make_survey(6000, 0)
    table.to_csv("rows.csv", index=False)
    rates = (table.y * table.w).groupby(table.g).sum() / table.groupby("g").w.sum()
    assert run_audit(run, "--protected g=A --weights w") == ("not met", round(rates.B / rates.A, 3), "g=B")
    run(f"{SEARCH} --protected g=A --weights w")
    test_table = make_survey(30_000, 1)
    assert measure_ratio(test_table, test_table.w) >= 0.8


@pytest.mark.parametrize("options", ["", "--categorical code", "--keep code"])
def test_attribute_leak_is_hidden_unless_kept(run, refit_pipeline, options):
    table = simulate_table(800, {"F": -0.5, "M": 0.5})
    table.assign(code=(table.g == "M").astype(int)).to_csv("rows.csv", index=False)
    output = run(f"{SEARCH} --protected g=M --max-evals 3 {options}")
    model, _ = refit_pipeline("run")
    assert "'code'" in output.text.replace("“", "'").replace("”", "'")
    assert ("code" in model.features_) == (options == "--keep code")


@pytest.mark.parametrize("options", ["", "--keep day"])
def test_calendar_column_is_hidden_unless_kept(run, options):
    table = simulate_table(800, {"A": 0, "B": 0})
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(table.index % 500, "D")
    table.assign(day=days).to_csv("rows.csv", index=False)
    assert "'day'" in run(f"{SEARCH} --protected g --max-evals 2 {options}").text
    assert ("day" in lale_orbis.load("run/model.skops").features_) == bool(options)


def test_codes_that_differ_as_text_are_different_groups(run):
    save_counts(**{"1.1": (360, 40), "1.10": (40, 360)})
    assert run_audit(run, "--protected g --categorical g") == ("not met", 0.111, "g=1.10")


def test_model_without_signal_is_not_met(run, read_results):
    table = simulate_table(1500, {"A": 0, "B": 0})
    table.assign(y=table.y.sample(frac=1, random_state=0).to_numpy()).to_csv("rows.csv", index=False)
    run(f"{SEARCH} --protected g=A --fail-if-not-met", status=1)
    assert read_results("run")["verdict"] == "not met"


def test_too_few_rows_do_not_pass_the_gate(run):
    save_counts(White=(25, 25), Black=(7, 18))
    assert "inconclusive" in run(f"audit {OUTCOME} --protected g --fail-if-not-met", status=1).out


def test_withdrawn_applications_are_not_rejections(run):
    table = save_counts(M=(400, 100), F=(400, 400))
    pd.concat([table, pd.DataFrame({"g": "M", "y": [2] * 300})]).to_csv("rows.csv", index=False)
    error = run(f"audit {OUTCOME} --protected g=M", status=2).err
    assert "(500 rows)" in error and "(300 rows)" in error and "--unfavorable" in error
    assert run_audit(run, "--protected g=M --unfavorable 0") == ("not met", 0.625, "g=F")


@pytest.mark.parametrize(
    ("answer", "options"),
    [("Race Not Available", ""), ("Decline to self-identify", ""), ("ZZ", "--unknown zz")],
)
def test_non_response_is_not_a_group(run, answer, options):
    save_counts(White=(800, 200), Black=(200, 200), **{answer: (790, 10)})
    assert run_audit(run, f"--protected g=White {options}") == ("not met", 0.625, "g=Black")


def test_percentage_range_uses_column_format(run):
    table = save_counts(M=(240, 60), F=(90, 210))
    table.assign(y=table.y.map({1: "8.50%", 0: "19.25%"})).to_csv("rows.csv", index=False)
    assert run_audit(run, "--protected g=M", favorable="0..12%") == ("not met", 0.375, "g=F")
    assert "Every outcome" in run("audit rows.csv --target y --protected g=M --favorable 0..12", status=2).err


def make_responses(row_count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(1, 6, (row_count, 10))).add_prefix("q")
    y = rng.random(row_count) < expit(0.7 * (table.q0 - table.q1))
    return table.assign(g=rng.choice(["A", "B"], row_count), y=y.astype(int))


@pytest.mark.parametrize("numbered", [False, True])
def test_duplicate_records_do_not_cross_split(run, refit_pipeline, read_results, numbered):
    table = pd.concat([make_responses(400, 0)] * 5).sample(frac=1, random_state=0).reset_index(drop=True)
    table.to_csv("rows.csv", index=numbered, index_label="row")
    assert "1,600 of 2,000 rows" in run(f"{SEARCH} --protected g").err
    model, test = refit_pipeline("run")
    assert set(test[model.features_].value_counts()) == {5}
    test_table = make_responses(20_000, 1)
    truth = balanced_accuracy_score(test_table.y, model.predict(test_table))
    assert read_results("run")["held_out"]["winner"]["performance"] == pytest.approx(truth, abs=0.09)


@pytest.mark.parametrize("numbered", [False, True])
def test_duplicate_records_do_not_narrow_audit_interval(run, numbered):
    lows = []
    for times in 1, 5:
        table = pd.concat([make_responses(400, 0)] * times, ignore_index=True)
        table.to_csv("rows.csv", index=numbered, index_label="row")
        lows.append(json.loads(run(f"audit {OUTCOME} --protected g --json").out)["worst_pair"]["low"])
    assert lows[1] == pytest.approx(lows[0], abs=0.01)


def test_repaired_table_is_rejected_under_any_marker_name(run):
    simulate_table(600, {"A": 1, "B": -1}).to_csv("real.csv", index=False)
    run("repair real.csv --target y --favorable 1 --protected g=A --column generated --out rows.csv")
    assert "'generated' marks synthetic rows" in run(f"{SEARCH} --protected g=A", status=2).err
