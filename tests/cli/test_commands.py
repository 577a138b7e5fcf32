import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import lale_orbis
from lale_orbis.files.tables import read_table
from lale_orbis.files.writing import write_table


def list_imported_packages(*tokens):
    """The modules that a command loads in a fresh process."""
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lale_orbis", *map(str, tokens)],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-500:]
    packages = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "lale_orbis" in packages
    return packages


@pytest.mark.parametrize(
    "command", ["", "search", "predict", "audit", "repair", "compare", "export", "study"]
)
def test_help_has_examples_and_imports_no_heavy_library(run, command):
    assert f"examples:\n  lale-orbis {command}" in run(*command.split(), "--help").out
    assert not list_imported_packages(*command.split(), "--help") & {"sklearn", "lale", "pandas"}


def test_audit_does_not_import_scikit_learn(finished_run, tmp_path):
    table = ["--target", "decision", "--favorable", "approved", "--protected", "sex"]
    assert not list_imported_packages("audit", finished_run.data, *table, "--html", tmp_path / "a.html") & {
        "sklearn",
        "lale",
        "matplotlib",
    }


def test_search_report_needs_no_plotting_library(finished_run, tmp_path):
    table = ["--target", "decision", "--favorable", "approved", "--protected", "sex", "--n-jobs", "1"]
    options = ["--max-evals", "2", "--learners", "logistic", "--out", tmp_path]
    modules = list_imported_packages("search", finished_run.data, *table, *options)
    assert not modules & {"matplotlib", "scipy.stats._stats_py", "statsmodels"}
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "statement",
    [
        "from scipy.stats import rankdata; assert rankdata([5, 3]).tolist() == [2, 1]",
        "import scipy.stats; assert scipy.stats.norm.cdf(0) == 0.5",
        "from scipy.stats.contingency import margins; import scipy.stats; assert scipy.stats.norm",
    ],
)
def test_deferred_package_loads_on_first_use(statement):
    code = f"from lale_orbis.cli import _defer_import; _defer_import('scipy.stats'); {statement}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_predict_matches_model_without_importing_lale(finished_run, loans, tmp_path):
    packages = list_imported_packages(
        "predict", finished_run.model, finished_run.data, "--out", tmp_path / "decisions.csv"
    )
    assert not packages & {"lale", "hyperopt", "numba", "matplotlib", "scipy.stats._stats_py"}
    written, model = (
        pd.read_csv(tmp_path / "decisions.csv", dtype={"applicant": str}),
        lale_orbis.load(finished_run.model),
    )
    assert list(written.columns) == [
        *loans.columns,
        "prediction",
        "prediction_probability",
        "prediction_score",
        "prediction_unfamiliar",
    ]
    assert written.applicant.tolist() == loans.applicant.tolist()
    assert written.prediction.tolist() == model.predict(loans).tolist()
    approved = model.predict_proba(loans)[:, model.classes_.tolist().index("approved")]
    assert written.prediction_probability.to_numpy() == pytest.approx(approved, abs=1e-6)


def test_reformatted_file_without_protected_columns_gets_same_decisions(run, finished_run, loans):
    messy = (
        loans.drop(columns=["sex", "age", "decision"])
        .iloc[:, ::-1]
        .assign(housing=loans.housing.str.upper() + " ")
    )
    text = messy.rename(columns=str.title).to_csv(sep=";", decimal=",", index=False)
    Path("new.csv").write_text("Applications\n\n" + text, encoding="utf-8-sig")
    run("predict", finished_run.model, "new.csv", "--out", "decisions.parquet")
    written = pd.read_parquet("decisions.parquet")
    assert written.prediction.tolist() == lale_orbis.load(finished_run.model).predict(loans).tolist()
    assert written.Applicant.tolist() == loans.applicant.tolist()


def test_predict_reports_empty_rows_and_columns(run, finished_run, loans):
    write_table(pd.concat([pd.DataFrame({"applicant": ["(code)"]}), loans.assign(income=None)]), "new.csv")
    notes = run("predict", finished_run.model, "new.csv", "--out", "a.csv").err
    assert "Row 2 has no value" in notes and "100% of column 'income' is empty" in notes
    assert "'income' is empty" in run("audit", "new.csv", "TABLE", "--protected", "income", status=2).err


def test_predict_reports_respelled_and_missing_columns(run, finished_run, loans):
    write_table(loans.assign(has_guarantor=loans.has_guarantor.map({True: "Y", False: "N"})), "new.csv")
    assert (
        "100% of column 'has_guarantor'"
        in run("predict", finished_run.model, "new.csv", "--out", "a.csv").err
    )
    write_table(loans.drop(columns="income"), "new.csv")
    assert (
        "no column 'income'" in run("predict", finished_run.model, "new.csv", "--out", "b.csv", status=2).err
    )


@pytest.mark.parametrize("out", ["decisions.xlsx", "decisions.parquet", "decisions.tsv"])
def test_audit_reads_output_of_predict(run, finished_run, loans, out):
    write_table(loans, "loans.csv")
    run("predict", finished_run.model, "loans.csv", "--out", out)
    result = json.loads(
        run("audit", out, "TABLE", "--protected", "age>=25", "--predictions", "prediction", "--json").out
    )
    decisions = lale_orbis.load(finished_run.model).predict(loans)
    rates = pd.Series(decisions == "approved").groupby(loans.age >= 25).mean()
    assert result["comparisons"][1]["estimate"] == pytest.approx(rates.min() / rates.max())
    assert result["overall"]["accuracy"] == pytest.approx((decisions == loans.decision).mean())


def test_predict_requires_overwrite(run, finished_run, loans):
    write_table(loans, "loans.csv")
    Path("notes.csv").write_text("a,b\n1,2\n")
    before = {name: Path(name).read_bytes() for name in ("loans.csv", "notes.csv")}
    predict = ["predict", finished_run.model, "loans.csv", "--out"]
    assert "input" in run(*predict, "./loans.csv", "--overwrite", status=2).err
    assert "--overwrite" in run(*predict, "notes.csv", status=2).err
    assert before == {name: Path(name).read_bytes() for name in before}
    run(*predict, "notes.csv", "--overwrite")
    january = Path("notes.csv").read_bytes()
    write_table(loans[:50], "loans.csv")
    assert "--overwrite" in run(*predict, "notes.csv", status=2).err
    assert Path("notes.csv").read_bytes() == january
    assert "--column" in run("predict", finished_run.model, "notes.csv", "--out", "twice.csv", status=2).err


@pytest.fixture
def audit_command(run):
    """Men are hired 60 times in 100, and women 30. The other columns hire 50 of each."""
    rows = pd.DataFrame({"sex": ["M"] * 200 + ["F"] * 200, "position": [*range(100)] * 4})
    hired = (rows.position < rows.sex.map({"M": 60, "F": 30})).map({True: "yes", False: "no"})
    model = (rows.position < 50).map({True: "YES", False: "NO"})
    write_table(
        rows.assign(
            hired=hired, model=model, score=1 - (rows.position + 0.5) / 100, messy=["1,234", "x"] * 200
        ),
        "hires.csv",
    )
    return ["audit", "hires.csv", "--protected", "sex=M", "--favorable", "yes"]


def test_audit_exit_status_follows_verdict(run, audit_command):
    assert "not met" in run(*audit_command, "--target", "hired").out
    assert "0.500 times as often" in " ".join(
        run(*audit_command, "--target", "hired", "--fail-if-not-met", status=1).out.split()
    )
    assert (
        "inconclusive"
        in run(
            *audit_command, "--predictions", "model", "--threshold", "0.95", "--fail-if-not-met", status=1
        ).out
    )
    run(*audit_command, "--predictions", "model", "--threshold", "0.7", "--fail-if-not-met")


@pytest.mark.parametrize("column", [["model"], ["score", "--favorable-prediction", "0.5.."]])
def test_audit_accepts_other_spellings_and_scores(run, audit_command, column):
    result = json.loads(run(*audit_command, "--target", "hired", "--json", "--predictions", *column).out)
    assert result["worst_pair"]["estimate"] == 1 and result["overall"]["accuracy"] == pytest.approx(0.85)


def test_audit_rejects_decisions_that_are_not_labels(run, audit_command):
    assert (
        "--favorable-prediction"
        in run(*audit_command, "--target", "hired", "--predictions", "score", status=2).err
    )


def test_audit_page_requires_overwrite(run, audit_command):
    Path("mine.html").write_text("mine")
    run(*audit_command, "--target", "hired", "--html", "mine.html", status=2)
    assert Path("mine.html").read_text() == "mine"
    run(*audit_command, "--target", "hired", "--html", "audit.html")
    run(*audit_command, "--predictions", "model", "--html", "audit.html", status=2)
    run(*audit_command, "--predictions", "model", "--html", "audit.html", "--overwrite")
    assert "Verdict on the decisions" in Path("audit.html").read_text(encoding="utf-8")


def test_repair_marks_synthetic_rows_and_omits_their_identifier(run, loans):
    table = loans.assign(decision=loans.decision.mask(loans.index == 5))
    write_table(table, "loans.csv")
    levels = ["--imbalance-repair-level", "1", "--bias-repair-level", "1"]
    assert "not anonymous" in run("repair", "loans.csv", "TABLE", *levels, "--out", "repaired.csv").err
    repaired = read_table("repaired.csv")
    real = repaired[~repaired.synthetic].drop(columns="synthetic")
    pd.testing.assert_frame_equal(real, table.drop(index=5).reset_index(drop=True), check_dtype=False)
    assert repaired.applicant[repaired.synthetic].isna().all()
    rates = (repaired.decision == "approved").groupby(repaired.sex).mean()
    assert rates.to_numpy() == pytest.approx([0.5, 0.5], abs=0.01)


def test_compare_writes_table_and_page(run, finished_run):
    quick = ["--learner", "logistic", "--max-evals", "2", "--n-jobs", "1", "--time-limit", "0", "--cv", "2"]
    command = ["compare", finished_run.data, "TABLE", *quick, "--out", "out", "--methods"]
    assert "OrbisSearch" in run(*command, "search", "dummy,unmitigated").out
    table = read_table("out/comparison.csv").set_index("method")
    assert list(table.index) == ["search", "dummy", "unmitigated"] and table.balanced_accuracy["dummy"] == 0.5
    assert f"{table.balanced_accuracy['search']:.3f}" in Path("out/comparison.html").read_text(
        encoding="utf-8"
    )
    assert "finished run" in run(*command, "dummy", status=2).err


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("serch", "search"),
        ("search nowhere.csv TABLE QUICK", "no file nowhere.csv"),
        ("search DATA --target decision QUICK", "--favorable and --protected"),
        ("search DATA --dataset loans QUICK", "either a file or --dataset"),
        ("search --dataset lones QUICK", "loans"),
        ("search DATA TABLE QUICK --drop incme", "Did you mean 'income'"),
        ("search DATA TABLE QUICK --drop sex", "two purposes"),
        ("search DATA TABLE QUICK --max-evals 0", "--max-evals 0 is not allowed"),
        ("search --dataset loans QUICK --performance cost", "and --costs"),
        ("search DATA TABLE QUICK --test-size 25", "0.25"),
        ("search DATA TABLE QUICK --repairs smite", "smote"),
        ("audit DATA TABLE --protected housing=rnt", "Did you mean 'rent'"),
        ("audit DATA TABLE --threshold 80", "--threshold 80.0 is not allowed"),
        ("audit DATA TABLE --constraint equalized_odds", "--predictions"),
        ("predict DATA DATA --out a.csv", "not a lale-orbis model"),
        ("repair DATA TABLE --out a.docx", ".xlsx"),
    ],
)
def test_errors_are_short_and_name_remedy(run, finished_run, command, remedy):
    tokens = [finished_run.data if token == "DATA" else token for token in command.split()]
    error = run(*tokens, status=2).err
    assert error.startswith("Error: ") and remedy in error and len(error.splitlines()) <= 2
    assert not list(Path().iterdir())
