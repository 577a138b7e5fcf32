import hashlib
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

import lale_orbis
from lale_orbis.files.tables import read_table
from lale_orbis.files.writing import write_table
from lale_orbis.search.journal import Journal
from lale_orbis.workflow import preparation

SPECIAL_NAMES = ["<script>alert(1)</script>", "$x$", "=1+1", 'it\'s "a" \\ {name}', "'''\"\"\""]


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


def test_named_dataset_needs_no_output_directory(run):
    output = run("search", "--dataset", "loans", "QUICK")
    assert "2,500 rows that the search never saw" in output.text
    assert "Unmitigated" in output.out and "Chosen model" in output.out
    assert "--out" in output.err and not list(Path().iterdir())


def test_results_describe_saved_model(finished_run, refit_pipeline, read_results):
    saved, test = refit_pipeline(finished_run.out)
    result, decisions = read_results(finished_run.out), saved.predict(test)
    held_out = result["held_out"]["winner"]
    rates = (decisions == "approved").astype(float)
    rates = pd.Series(rates).groupby(test.sex.to_numpy()).mean()
    assert held_out["comparisons"][0]["estimate"] == pytest.approx(rates.min() / rates.max())
    assert held_out["performance"] == pytest.approx(balanced_accuracy_score(test.decision, decisions))
    assert result["held_out_rows"] == 300 and result["training_rows"] == 900
    assert result["model_sha256"] == hashlib.sha256(finished_run.model.read_bytes()).hexdigest()
    page = (finished_run.out / "report.html").read_text(encoding="utf-8")
    assert result["model_sha256"] in page and f"Fairness requirement: {result['verdict']}<" in page
    assert not {"applicant", "ethnicity", "sex", "age"} & set(saved.features_)
    assert len(read_table(finished_run.out / "trials.csv")) == 3


def copy_unfinished_run(finished_run):
    shutil.copytree(finished_run.out, "run", ignore=shutil.ignore_patterns("re*", "*.py", "*.csv", "*.skops"))


def test_same_command_resumes(run, finished_run, read_results):
    copy_unfinished_run(finished_run)
    assert "Resuming" in run(*finished_run.command, "--out", "run").err
    assert read_files("run")["journal.jsonl"] == read_files(finished_run.out)["journal.jsonl"]
    assert read_results("run")["held_out"] == read_results(finished_run.out)["held_out"]


def test_resumed_run_keeps_its_settings(run, finished_run, read_results):
    run(*finished_run.command, "--cv", "2", "--confidence", "0.9", "--out", "run")
    Path("run/results.json").unlink(), Path("run/report.html").unlink()
    assert "Resuming" in run(*finished_run.command, "--out", "run").err
    assert read_results("run")["settings"].items() >= {"cv": 2, "confidence": 0.9}.items()


def test_finished_run_requires_overwrite(run, finished_run, read_results):
    shutil.copytree(finished_run.out, "run")
    Path("run/pipeline.py").write_text("# my edits")
    before, repeated = (
        read_files("run"),
        [*finished_run.command, "--max-evals", "1", "--seed", "1", "--out", "run"],
    )
    assert "--overwrite" in run(*finished_run.command, "--out", "run", status=2).err
    assert "--overwrite" in run(*repeated, status=2).err and read_files("run") == before
    run(*repeated, "--overwrite")
    assert read_results("run")["settings"]["random_state"] == 1 and len(read_table("run/trials.csv")) == 1


@pytest.mark.parametrize(("change", "cause"), [(["--seed", "1"], "--seed"), (["--drop", "region"], "data")])
def test_different_run_is_not_overwritten(run, finished_run, change, cause):
    copy_unfinished_run(finished_run)
    before = read_files("run")
    error = run(*finished_run.command, *change, "--out", "run", status=2).err
    assert f"differs in: {cause}" in error and read_files("run") == before


def test_unrelated_files_are_not_overwritten(run):
    Path("report.html").write_text("mine")
    assert "report.html" in run("search", "--dataset", "loans", "QUICK", "--out", ".", status=2).err
    assert read_files(".") == {"report.html": b"mine"}


def test_immediate_failure_removes_directory(run):
    run("search", "--dataset", "loans", "QUICK", "--cv", "5000", "--out", "run", status=2)
    assert not Path("run").exists()


def test_interrupt_keeps_best_model_and_resumes_to_same_result(run, finished_run, read_results, monkeypatch):
    record = Journal.append_trial

    def interrupt_third(self, trial):
        if trial.number == 2:
            raise KeyboardInterrupt
        record(self, trial)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append_trial", interrupt_third)
        assert "interrupted" in run(*finished_run.command, "--out", "run", status=130).out
    assert read_results("run")["stopped"] == "interrupted" and lale_orbis.load("run/model.skops").features_
    run(*finished_run.command, "--out", "run")
    assert read_results("run")["held_out"] == read_results(finished_run.out)["held_out"]


def test_screening_uses_training_rows_and_is_reported(run, loans, monkeypatch):
    table = loans.assign(paid_out=loans.amount.where(loans.decision == "approved"))
    write_table(table.assign(decision=table.decision.mask(table.index < 40)), "loans.csv")
    row_counts, screen = [], preparation.screen_columns
    monkeypatch.setattr(
        preparation,
        "screen_columns",
        lambda X, *rest, **options: row_counts.append(len(X)) or screen(X, *rest, **options),
    )
    error = run("search", "loans.csv", "TABLE", "QUICK", status=2).err
    assert all(token in error for token in ("'paid_out'", "--keep", "--drop"))
    assert row_counts == [900]
    output = run("search", "loans.csv", "TABLE", "QUICK", "--drop", "paid_out")
    assert "40 of 1,200 rows have no value" in output.err and "identifiers: 'applicant'" in output.err
    assert "proxies for sex: occupation" in output.out


def test_options_reach_the_search(run, loans, refit_pipeline, read_results):
    table = loans.assign(
        decision=(loans.decision == "approved").astype("boolean").mask(loans.index < 3), w=1 + loans.index % 3
    )
    write_table(table, "loans.csv")
    command = """search loans.csv --target Decision --favorable true --protected ethnicity=alder
        --monitored ethnicity=birch --repairs crossover --learners linear_svm,logistic --max-evals 4
        --n-jobs 1 --cv 2 --no-redact --weights w --performance cost --costs 1 4 --tolerance 0.2
        --constraint equal_opportunity --test-size 0.4 --categorical term_months --drop region,housing
        --screening-rows 0 --drop-unlabelled --seed 7 --out run"""
    run(*command.split())
    result = read_results("run")
    expected = {
        "costs": [1, 4],
        "tolerance": 0.2,
        "cv": 2,
        "redact": False,
        "random_state": 7,
        "screening_rows": None,
    }
    assert result["settings"].items() >= expected.items() and result["held_out_rows"] == 479
    assert result["settings"]["protected_attributes"][0]["monitored_group"] == ["Birch"]
    saved, _ = refit_pipeline("run")
    preparation = saved.steps_[0]
    assert (
        saved.method == "crossover"
        and preparation.kinds_[preparation.columns_.index("term_months")] == "category"
    )
    assert "ethnicity" in saved.features_ and not {"w", "region", "housing"} & set(saved.features_)


def test_every_parameter_of_the_search_has_an_option(run):
    from lale_orbis.cli.console import get_option_name
    from lale_orbis.utils.schemas import get_parameter_schemas

    by_other_options = {"estimator", "journal", *get_parameter_schemas("fairness_info")}
    tokens = run("search", "--help").out.replace(",", " ").split()
    assert not [
        name
        for name in get_parameter_schemas("search")
        if name not in by_other_options and get_option_name(name) not in tokens
    ]


def test_special_characters_in_names_are_escaped(run, loans, refit_pipeline):
    import openpyxl

    tag, maths, formula, quotes, triple = SPECIAL_NAMES
    table = loans.rename(
        columns={
            "sex": quotes,
            "credit_score": maths,
            "income": formula,
            "decision": triple,
            "debt_to_income": tag,
        }
    )
    table[quotes] = table[quotes].map({"Male": tag, "Female": maths})
    table[triple] = table[triple].map({"approved": formula, "denied": quotes})
    write_table(table, "loans.xlsx")
    run(
        "search",
        "loans.xlsx",
        "--target",
        triple,
        "--favorable",
        formula,
        "--protected",
        quotes,
        "QUICK",
        "--repairs",
        "parity",
        "--out",
        "run",
    )
    refit_pipeline("run")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert (
        "<script" not in page
        and ">$x$</text>" in page
        and "&lt;script&gt;alert(1)&lt;/script&gt;</text>" in page
    )

    run("predict", "run/model.skops", "loans.xlsx", "--out", "decisions.xlsx")
    cells = [cell for row in openpyxl.load_workbook("decisions.xlsx").active for cell in row]
    assert {cell.data_type for cell in cells if cell.value == formula} == {"s"}
    run("predict", "run/model.skops", "loans.xlsx", "--out", "decisions.csv")
    written = pd.read_csv("decisions.csv")
    assert "'=1+1" in written.columns and set(written.prediction) == {"'=1+1", quotes}


def test_table_without_signal_fails_gate(run, loans):
    write_table(loans[["sex", "decision"]].assign(branch="main"), "loans.csv")
    output = run("search", "loans.csv", "TABLE", "QUICK", "--fail-if-not-met", status=1)
    assert (
        output.out.startswith("Verdict: not met")
        and "No learner clearly beat a constant decision" in output.text
    )
