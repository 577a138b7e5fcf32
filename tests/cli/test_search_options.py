"""`search` with a selection rate, constraints, time, a test file, an incumbent and estimated groups."""

import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import lale_orbis
from lale_orbis.cli import main

SEARCH = "search rows.csv --target repaid --favorable yes --n-jobs 1 --max-evals 4 --out run"
BY_SEX = f"{SEARCH} --protected sex=M"
ESTIMATED = "--probabilities race White=p_white Black=P_Black"


def make_applicants(row_count=1600, seed=0):
    rng = np.random.default_rng(seed)
    is_male = rng.random(row_count) < 0.5
    income, debt, noise = rng.normal(size=(3, row_count)).round(3)
    repaid = rng.random(row_count) < expit(1.8 * income - debt + 0.3 * is_male)
    return pd.DataFrame(
        {
            "sex": np.where(is_male, "M", "F"),
            "income": income,
            "debt": debt,
            "hours": (noise + 0.7 * is_male).round(3),
            "job": rng.choice(["clerk", "cook", "nurse"], row_count),
            "repaid": np.where(repaid, "yes", "no"),
        }
    )


def make_months(row_count, n_months=12):
    return [f"2024-{1 + row % n_months:02d}-01" for row in range(row_count)]


def write_csv(table, name="rows.csv"):
    table.to_csv(name, index=False)
    return table


@pytest.fixture(scope="module")
def fixed_rate_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rate")
    write_csv(make_applicants(4000), directory / "rows.csv")
    tokens = [directory / token if token in ("rows.csv", "run") else token for token in BY_SEX.split()]
    extra_arguments = ["--selection-rate", "30%", "--increasing", "Income", "--decreasing", "debt"]
    assert main([*map(str, tokens), *extra_arguments]) == 0
    return directory


@pytest.fixture
def predict(run, fixed_rate_run):
    shutil.copytree(fixed_rate_run, ".", dirs_exist_ok=True)

    def predict(table, options="", status=0):
        write_csv(table, "new.csv")
        output = run(f"predict run/model.skops new.csv --out out.csv --overwrite {options}", status=status)
        return output.err if status else pd.read_csv("out.csv", float_precision="round_trip")

    return predict


def test_selection_rate_and_monotonic_constraints_hold_on_new_rows(predict, refit_pipeline, read_results):
    new = make_applicants(3000, seed=1)
    decisions = predict(new)
    assert (decisions.prediction == "yes").mean() == pytest.approx(0.3, abs=0.03)
    assert (predict(new.assign(income=new.income + 0.4)).prediction_score >= decisions.prediction_score).all()
    assert (predict(new.assign(debt=new.debt + 0.4)).prediction_score <= decisions.prediction_score).all()
    assert read_results("run")["settings"]["selection_rate"] == 0.3
    refit_pipeline("run")


def test_scores_and_probabilities_order_decisions(predict):
    decisions = predict(make_applicants(3000, seed=1))
    assert ((decisions.prediction_score > 0) == (decisions.prediction == "yes")).all()
    for column in "prediction_score", "prediction_probability":
        by_decision = decisions.groupby("prediction")[column]
        assert by_decision.min()["yes"] > by_decision.max()["no"]


def test_top_selects_highest_scores(predict):
    decisions = predict(make_applicants(1000, seed=1), "--top 300")
    assert set(decisions.index[decisions.prediction == "yes"]) == set(
        decisions.prediction_score.nlargest(300).index
    )
    assert "--selection-rate 0.005" in predict(make_applicants(1000), "--top 5", status=2)
    assert "1,000 rows" in predict(make_applicants(1000), "--top 1001", status=2)
    assert "not a count" in predict(make_applicants(1000), "--top 0", status=2)


@pytest.mark.parametrize("quota_option", ["", "--top 270"])
def test_only_unfavorable_decisions_have_reasons(predict, quota_option):
    new = make_applicants(1000, seed=1)
    new.loc[0, ["income", "debt"]], new.loc[1, ["income", "debt"]] = (-3, 0), (0, 3)
    decisions = predict(new, f"--reasons 2 {quota_option}")
    assert decisions.columns[-4::2].tolist() == ["reason_1", "reason_2"]
    assert decisions.reason_1[:2].tolist() == ["income", "debt"]
    assert decisions.reason_1[decisions.prediction == "yes"].isna().all()
    assert decisions.reason_1[decisions.prediction == "no"].notna().mean() > 0.95


@pytest.mark.usefixtures("skip_report_page")
def test_resumed_run_keeps_rate_and_constraints(predict, run, read_results):
    before = read_results("run")
    Path("run/results.json").unlink(), Path("run/report.html").unlink()
    assert "differs in: --selection-rate" in run(f"{BY_SEX} --selection-rate 0.5", status=2).err
    assert "Resuming" in run(BY_SEX).err
    assert read_results("run")["settings"] == before["settings"]


@pytest.mark.parametrize("repair", ["weight", "relabel", "parity"])
@pytest.mark.usefixtures("skip_report_page")
def test_time_holds_out_latest_rows_and_is_not_a_feature(run, refit_pipeline, repair):
    table = make_applicants()
    write_csv(table.assign(applied=make_months(len(table)), w=1 + table.index % 3))
    run(f"{BY_SEX} --time applied --weights w --repairs {repair}")
    model, test = refit_pipeline("run")
    assert set(test.applied.dt.month) == {10, 11, 12} and "applied" not in model.features_


@pytest.mark.usefixtures("skip_report_page")
def test_persons_may_return_in_later_period(run, refit_pipeline):
    table = make_applicants(1200)
    table = table.assign(applied=sorted(make_months(1200, 4)), who=[f"P{row % 300}" for row in table.index])
    write_csv(table.assign(sex=table.sex[table.index % 300].to_numpy()))
    assert "300 held-out rows are later rows" in run(f"{BY_SEX} --time applied").err
    refit_pipeline("run")


@pytest.mark.usefixtures("skip_report_page")
def test_test_file_uses_training_formats_and_excludes_duplicates(run, refit_pipeline, read_results):
    train, new = make_applicants(), make_applicants(400, seed=1)
    train.assign(number=train.index).to_csv("rows.csv", sep=";", decimal=",", index=False)
    test = pd.concat([new, train[:7]]).rename(columns=str.upper)
    test = test.assign(REPAID=test.REPAID.str.title(), SEX=test.SEX.str.lower())
    test.to_csv("later.csv", sep=";", decimal=",", index=False)
    assert "Left out 7 of the 407 held-out rows" in run(f"{BY_SEX} --test later.csv").err
    _, held_out = refit_pipeline("run")
    assert held_out.income.tolist() == new.income.tolist() and held_out.repaid.tolist() == new.repaid.tolist()
    assert read_results("run")["training_rows"] == 1600 and read_results("run")["test_data"] == "later.csv"


@pytest.mark.usefixtures("skip_report_page")
def test_person_in_both_files_is_excluded_from_test_rows(run, refit_pipeline):
    train, test = make_applicants(), make_applicants(400, seed=1)
    write_csv(train.assign(who=[f"P{row}" for row in train.index]))
    test.loc[:99, "sex"] = train.sex[1500:].to_numpy()
    write_csv(test.assign(who=[f"P{row + 1500}" for row in test.index]), "later.csv")
    assert "Left out 100 of the 400" in run(f"{BY_SEX} --test later.csv").err
    assert refit_pipeline("run")[1].income.tolist() == test.income[100:].tolist()


@pytest.mark.usefixtures("skip_report_page")
def test_identical_feature_vectors_stay_in_test_file(run, read_results):
    for name, table in {"rows.csv": make_applicants(), "later.csv": make_applicants(400, seed=1)}.items():
        write_csv(table[["sex", "job", "repaid"]].assign(band=table.income.round()), name)
    run(f"{BY_SEX} --test later.csv")
    assert read_results("run")["held_out_rows"] == 400


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("as_label", ""),
        ("current_model", ""),
        ("word", "--favorable-incumbent go"),
        ("old", "--selection-rate 25%"),
    ],
)
@pytest.mark.usefixtures("skip_report_page")
def test_search_matches_incumbent_selection_rate(run, column, options):
    table = make_applicants()
    old_score = (table.income + table.hours).round(4)
    selected = old_score > old_score.quantile(0.75)
    variants = {
        "old": old_score,
        "current_model": selected.astype(int),
        "word": np.where(selected, "go", "stop"),
    }
    variants["as_label"] = np.where(selected, "Yes", "No")
    write_csv(table.assign(**{column: variants[column]}))
    output = run(f"{BY_SEX} --incumbent {column} {options} --objective least_disparity --max-loss 0.02")
    model = lale_orbis.load("run/model.skops")
    assert (model.predict(make_applicants(4000, seed=1)) == "yes").mean() == pytest.approx(0.25, abs=0.04)
    assert column not in model.features_
    assert "incumbent" in output.text.lower()


def test_ambiguous_incumbent_is_error(run):
    table = make_applicants(300)
    write_csv(
        table.assign(repaid=(table.repaid == "no").astype(int), approved=(table.income > 0).astype(int))
    )
    assert "--favorable-incumbent" in run(f"{BY_SEX.replace('yes', '0')} --incumbent approved", status=2).err


def add_probabilities(table):
    white = np.random.default_rng(2).beta(0.5, 0.5, len(table)).round(3)
    return table.assign(p_white=white, p_black=(1 - white).round(3))


@pytest.mark.parametrize("repair", ["weight", "relabel", "parity"])
@pytest.mark.usefixtures("skip_report_page")
def test_group_probabilities_are_not_features(run, refit_pipeline, repair):
    write_csv(add_probabilities(make_applicants().drop(columns="sex")))
    assert "estimate" in run(f"{SEARCH} {ESTIMATED} --repairs {repair}").text
    model, _ = refit_pipeline("run")
    assert model.features_ == ["income", "debt", "hours", "job"]
    assert "race=Black" in Path("run/results.json").read_text()


@pytest.mark.usefixtures("skip_report_page")
def test_unlabeled_rows_count_but_excluded_labels_do_not(run, refit_pipeline, read_results):
    table = make_applicants()
    table.loc[:99, "repaid"], table.loc[100:399, "repaid"] = "withdrawn", None
    write_csv(table)
    assert "300 of 1,600 rows have no value" in run(f"{BY_SEX} --unfavorable no --repairs parity").err
    assert read_results("run")["training_rows"] + read_results("run")["held_out_rows"] == 1500
    assert refit_pipeline("run")[1].repaid.isna().sum() == 75


@pytest.mark.usefixtures("skip_report_page")
def test_unlabeled_rows_can_be_dropped(run, refit_pipeline, read_results):
    table = make_applicants()
    write_csv(table.assign(repaid=(table.repaid == "yes").astype("Int64").mask(table.index < 400)))
    run(f"{BY_SEX.replace('yes', '1')} --drop-unlabelled")
    assert read_results("run")["training_rows"] == 900
    run("predict run/model.skops rows.csv --out out.csv")
    assert set(pd.read_csv("out.csv", dtype=str).prediction) == {"0", "1"}
    refit_pipeline("run")


def test_compare_counts_unlabeled_rows(run):
    table = make_applicants(600)
    write_csv(table.assign(repaid=table.repaid.mask(table.index < 100)))
    command = (
        "compare rows.csv --target repaid --favorable yes --protected sex=M --learner logistic --n-jobs 1"
    )
    run(f"{command} --methods unmitigated search --max-evals 2 --time-limit 0 --out all")
    assert set(pd.read_csv("all/comparison.csv").status) == {"ok"}
    assert "600, in" in Path("all/comparison.html").read_text(encoding="utf-8")


def test_no_output_file_names_group_of_under_five_persons(run, refit_pipeline):
    table = make_applicants()
    race = np.random.default_rng(3).choice(["White", "Black", "Asian"], len(table)).astype(object)
    race[:4] = "Zzyzx"
    table.loc[5, "repaid"] = "Qwerty"
    write_csv(table.assign(race=race))
    run(f"{SEARCH} --protected race=White --protected sex --unfavorable no --repairs parity")
    refit_pipeline("run")
    for file in Path("run").iterdir():
        parts = [file.read_bytes()] if file.suffix != ".skops" else read_archive_members(file)
        assert not [token for token in (b"Zzyzx", b"Qwerty") for part in parts if token in part], file.name


def read_archive_members(archive):
    with ZipFile(archive) as opened:
        return [opened.read(name) for name in opened.namelist()]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--selection-rate 5", "not a share"),
        ("--selection-rate 100%", "not a share"),
        ("--increasing job", "text or categories"),
        ("--increasing income --decreasing income", "Choose one"),
        ("--increasing debt --drop debt", "does not use column 'debt'"),
        ("--time quarter", "training periods in time column 'quarter', got 2"),
        ("--time job", "Column 'job' is not valid for --time"),
        ("--time gappy", "has no time in 1 of"),
        ("--time quarter --keep quarter", "two purposes"),
        ("--test rows.csv", "300 duplicate a training row"),
        ("--test short.csv", "lacks column 'debt'"),
        ("--test short.csv --test-size 0.3", "not allowed with"),
        ("--incumbent hours", "--selection-rate"),
        ("--incumbent job", "--favorable-incumbent"),
        ("--incumbent gappy", "is empty in 1 of"),
        ("--favorable-incumbent cook", "needs --incumbent"),
        ("--probabilities White=p_white Black=p_black", "an attribute's name"),
        ("--probabilities race White=p_white Black=p_blak", "p_black"),
        ("--probabilities race White=p_white Black=p_black Asian=half", "sum to more than 1"),
        ("--probabilities race White=p_white Black=job", "not a number"),
        ("--probabilities sex M=p_white F=p_black", "Choose one"),
    ],
)
def test_invalid_input_error_names_cause(run, options, cause):
    table = add_probabilities(make_applicants(300))
    table = write_csv(
        table.assign(quarter=table.index % 3, gappy=table.debt.mask(table.index == 0), half=0.5)
    )
    write_csv(table.drop(columns="debt"), "short.csv")
    assert cause in run(f"{BY_SEX} {options}", status=2).err
    assert not Path("run").exists()


def test_all_lender_options_combine(run, refit_pipeline, read_results):
    table = add_probabilities(make_applicants(3000))
    old_score = (table.income + table.hours).round(4)
    table = table.assign(
        old=old_score,
        applied=make_months(3000),
        repaid=table.repaid.where(old_score > old_score.quantile(0.2)),
    )
    table = table.assign(owner=(table.debt < 0).astype("boolean").mask(table.index % 50 == 0))
    is_late = table.applied > "2024-09-15"
    write_csv(table[~is_late]), write_csv(table[is_late], "later.csv")
    rules = "--increasing income --decreasing debt --time applied --test later.csv"
    run(f"{BY_SEX} {ESTIMATED} {rules} --incumbent old --selection-rate 60% --objective least_disparity")
    model, _ = refit_pipeline("run")
    assert model.features_ == ["income", "debt", "hours", "job", "owner"]
    assert read_results("run")["held_out_rows"] == is_late.sum()
