"""`search` with eligibility rules, one-sided protection, row costs, text and a continuous outcome."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import lale_orbis
from lale_orbis.cli import main, values
from lale_orbis.decisions.policy import EligibilityRule

TABLE = "rows.csv --target repaid --favorable yes --protected age<62"
SEARCH = f"search {TABLE} --learners logistic --n-jobs 1 --max-evals 3 --out run"
POLICY = "--one-sided age --require dti<0.8 --require state=NY,NJ --cost-columns amount interest --text note"
INFO = {
    "favorable_labels": ["yes"],
    "protected_attributes": [{"feature": "age", "reference_group": [[0, 61]]}],
}


def make_book(row_count=2400):
    """Seniors repay more often. The interest is a product of two features."""
    rng = np.random.default_rng(0)
    age, has_plan = rng.integers(20, 85, row_count), rng.random(row_count) < 0.5
    income, dti = (rng.normal(size=row_count) + (age >= 62)).round(3), rng.random(row_count).round(2)
    amount, term = rng.lognormal(8, 0.7, row_count).round(-1), rng.choice([1, 2, 5], row_count)
    is_repaid = rng.random(row_count) < expit(1.5 * income - dti + 2 * has_plan - 0.5)
    words = rng.choice([f"word{index}" for index in range(40)], (row_count, 6))
    notes = [
        " ".join(["budget" if flag else "urgent", *row]) for flag, row in zip(has_plan, words, strict=True)
    ]
    columns = {"age": age, "income": income, "dti": dti, "amount": amount, "term": term, "note": notes}
    return pd.DataFrame(columns).assign(
        interest=0.15 * amount * term,
        state=rng.choice(["NY", "NJ", "CT"], row_count, p=[0.5, 0.4, 0.1]),
        old=np.where(income > 0.5, "yes", "no"),
        repaid=np.where(is_repaid, "yes", "no"),
    )


@pytest.fixture(scope="module")
def policy_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("policy")
    make_book().to_csv(directory / "rows.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert main(f"{SEARCH} {POLICY} --incumbent old".split()) == 0
    return directory


@pytest.fixture
def policy_run(run, policy_directory):
    shutil.copytree(policy_directory, ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("policy_run")
def test_results_count_decisions_through_rules_and_costs(refit_pipeline, read_results):
    model, test = refit_pipeline("run")
    results, page = read_results("run"), Path("run/report.html").read_text(encoding="utf-8")
    is_selected, is_repaid = model.predict(test) == "yes", test.repaid == "yes"
    is_eligible = (test.dti < 0.8) & (test.state != "CT")
    assert is_selected.any() and not is_selected[~is_eligible].any()
    assert {"amount", "note"} <= set(model.features_) and "interest" not in model.features_

    incumbent_decisions = make_book().old[test.index] == "yes"
    for role, decisions in ("winner", is_selected), ("incumbent", incumbent_decisions):
        total = test.amount[decisions & ~is_repaid].sum() + test.interest[~decisions & is_repaid].sum()
        assert results["costs"][role] == pytest.approx({"total": total, "per_row": total / len(test)})
        assert f"{total:,.0f}" in page and f"{total:,.0f}" in results["headline"]

    pass_rates = (test.dti < 0.8).groupby(test.age >= 62).mean()
    assert results["rules"][0]["impact_ratio"] == pytest.approx(min(pass_rates[True] / pass_rates[False], 1))
    assert results["rules"][-1]["pass_rate"] == pytest.approx(is_eligible.mean())
    expected_auc = roc_auc_score(is_repaid[is_eligible], model.predict_score(test)[is_eligible])
    assert results["held_out"]["winner"]["auc"] == pytest.approx(expected_auc) and "eligible rows" in page
    assert min(row["cutoff"] for row in results["cutoffs"]) > model.predict_score(test)[is_eligible].min()
    seniors = next(row for row in results["calibration"] if row["group"] == "age=over 61")
    assert seniors["predicted"] == pytest.approx(model.predict_proba(test[test.age >= 62])[:, 1].mean())


@pytest.mark.usefixtures("policy_run")
def test_outputs_of_predict_can_be_audited_against_each_other(run):
    make_book(600).drop(columns=["interest", "repaid", "old"]).to_csv("new.csv", index=False)
    run("predict run/model.skops rows.csv --out baseline.csv")
    run("predict run/model.skops new.csv --reasons 2 --out decisions.csv")
    audit = "audit decisions.csv --predictions prediction --favorable yes --protected age<62 --json"
    features = {row["feature"] for row in json.loads(run(f"{audit} --baseline baseline.csv").out)["drift"]}
    assert {"income", "dti"} <= features and not any(name.startswith("reason") for name in features)


@pytest.mark.usefixtures("skip_report_page")
def test_alternatives_are_listed_in_summary_and_results(run, read_results):
    make_book().drop(columns="note").to_csv("rows.csv", index=False)
    summary = run(f"{SEARCH} --incumbent old --objective least_disparity").text
    incumbent, *others = read_results("run")["alternatives"]
    assert incumbent["changed_share"] == 0 and others
    for row in others:
        cells = "{fairness:.3f} {performance:.3f} {roc_auc:.3f} {changed_share:.1%}".format_map(row)
        assert cells in summary


@pytest.mark.usefixtures("policy_run", "skip_report_page")
def test_resumed_run_keeps_its_policy(run, read_results):
    before = read_results("run")
    Path("run/results.json").unlink()
    assert "differs in: --require" in run(f"{SEARCH} --require dti<0.7", status=2).err
    assert "Resuming" in run(SEARCH).err
    assert all(read_results("run")[name] == before[name] for name in ("settings", "costs", "rules"))


@pytest.mark.usefixtures("skip_report_page")
def test_losing_group_is_named_unless_one_sided_protection_keeps_its_rate(run, read_results):
    book = make_book().drop(columns=["old", "note"])
    is_changed = (book.age >= 62) & (book.index % 3 > 0)
    book.assign(income=book.income + is_changed, repaid=book.repaid.mask(is_changed, "yes")).to_csv(
        "rows.csv", index=False
    )
    summary = run(f"{SEARCH}").text
    seniors = next(row for row in read_results("run")["by_group"] if row["group"] == "age=over 61")
    assert seniors["loses"] and seniors["model_rate"] < seniors["unmitigated_rate"] - 0.05
    assert f"from {seniors['unmitigated_rate']:.1%} to {seniors['model_rate']:.1%}" in summary

    run(f"{SEARCH} --one-sided age --monitored age>=62 --overwrite")
    assert not any(row["loses"] for row in read_results("run")["by_group"])


def test_audit_is_one_sided(run):
    make_book().to_csv("rows.csv", index=False)
    verdicts = [
        json.loads(run(f"audit {TABLE} --json {extra}").out)["verdict"] for extra in ("", "--one-sided age")
    ]
    assert verdicts[0] != "met" and verdicts[1] == "met"


@pytest.mark.usefixtures("skip_report_page")
def test_continuous_target_with_incumbent(run, refit_pipeline, read_results):
    table = make_book().drop(columns=["note", "repaid"])
    noise = np.random.default_rng(1).normal(size=len(table))
    table = table.assign(spend=np.exp(7 + 0.5 * table.income + noise).round(2), old=table.income > 1)
    table.rename(columns={"old": "selected"}).to_csv("rows.csv", index=False)
    run(SEARCH.replace("repaid --favorable yes", "spend --favorable 2000..") + " --incumbent selected")
    model, test = refit_pipeline("run")
    is_selected = model.predict(test) >= 2000
    assert (
        read_results("run")["wrong_decisions"]["rightly_favorable"]
        == (is_selected & (test.spend >= 2000)).sum()
    )


@pytest.mark.parametrize(
    ("loss", "is_feature"),
    [
        (lambda book: 0.6 * book.amount + 40 * book.term, False),
        (lambda book: book.amount.clip(lower=1000) ** 0.5 + book.amount / 1e3, False),
        (lambda book: book.state.map({"NY": 3, "NJ": 1, "CT": 7}), False),
        (lambda book: book.amount * (book.repaid == "no"), False),
        (lambda book: book.amount * np.random.default_rng(2).uniform(0.5, 1, len(book)), True),
    ],
)
def test_cost_column_is_a_feature_unless_determined_or_leaking(loss, is_feature):
    book = make_book(800).drop(columns=["note", "old"])
    dataset = lale_orbis.prepare_dataset(
        book.assign(loss=loss(book)), target="repaid", **INFO, sample_costs=["loss", "interest"]
    )
    assert ("loss" in dataset.X) == is_feature and "interest" not in dataset.X
    assert sum("'loss'" in note for note in dataset.notes) == 1


def test_only_rows_without_an_outcome_may_lack_costs():
    book = make_book(800).drop(columns="note")
    is_declined = book.pop("old") == "no"
    options = {"target": "repaid", "sample_costs": ["amount", "interest"]}
    book.loc[is_declined, "amount"] = np.nan
    with pytest.raises(ValueError, match="'amount'"):
        lale_orbis.prepare_dataset(book, **INFO, **options)
    book.loc[is_declined, "repaid"] = None
    dataset = lale_orbis.prepare_dataset(book, **INFO, **options)
    pd.testing.assert_series_equal(dataset.costs.amount, book.amount.fillna(book.amount.mean()))
    assert "amount" not in dataset.X


@pytest.mark.parametrize(
    ("text", "training", "passing", "failing"),
    [
        ("x>25", [20, 30], [25.5, 25 + 1e-12], [25, np.nan]),
        ("x<0.5", [0.1, 0.7], [0.5 - 1e-15], [0.5]),
        ("x<=0.5", [0.1, 0.2], [0.5], [0.5 + 1e-15]),
        ("x<2020-01-02", pd.to_datetime(["2019-05-01"]), ["2020-01-01 18:00"], ["2020-01-02 00:00"]),
        ("x<=2020-01-02", pd.to_datetime(["2019-05-01"]), ["2020-01-02 18:00"], ["2020-01-03 00:00"]),
        ("x=true", [True, False], [True], [False]),
    ],
)
def test_rule_bounds_are_exact_on_new_rows(text, training, passing, failing):
    rule = EligibilityRule(**values.parse_rule(text, pd.DataFrame({"x": training}), {}))
    column = pd.Series(passing + failing)
    new_rows = pd.DataFrame({"x": pd.to_datetime(column) if column.dtype == "str" else column})
    assert rule.find_passing_rows(new_rows).tolist() == [True] * len(passing) + [False] * len(failing)


@pytest.mark.parametrize(
    ("command", "causes"),
    [
        (f"{SEARCH} --require dit<1", ["'dit'", "'dti'"]),
        (f"{SEARCH} --require dti", ["--require", "dti"]),
        (f"{SEARCH} --require age>=21", ["--require", "'age'"]),
        (f"{SEARCH} --require dti<1 --drop dti", ["--require", "'dti'"]),
        (f"{SEARCH} --text note --drop note", ["--text", "'note'"]),
        (f"{SEARCH} --one-sided state", ["--one-sided", "'state'"]),
        (f"{SEARCH} --cost-columns amount income", ["--cost-columns", "'income'"]),
        (f"{SEARCH} --cost-columns amount interest --performance f1", ["--cost-columns", "--performance"]),
        (f"compare {TABLE} --require dti<1", ["--require", "search"]),
        (f"study {TABLE} --cost-columns amount interest", ["--cost-columns", "search"]),
    ],
)
def test_invalid_policy_error_names_cause(run, command, causes):
    make_book(300).to_csv("rows.csv", index=False)
    error = run(command, status=2).err.partition("Error:")[2]
    assert all(cause in error for cause in causes) and not Path("run").exists()


def test_term_that_reveals_a_group_is_hidden_unless_kept(run):
    book = make_book(800).drop(columns="old")
    book.assign(note=book.note + np.where(book.age >= 62, " retired", "")).to_csv("rows.csv", index=False)
    command = f"search {TABLE} --learners logistic --n-jobs 1 --max-evals 1 --text note"
    assert "reads protected information" not in (hidden := run(command).text) and "retired" in hidden
    assert "reads protected information, through note:retired" in run(f"{command} --keep note:retired").text
