import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from lale_orbis import MLP, Logistic, OrbisSearch, Prepare
from lale_orbis.learners import TablePreparation
from lale_orbis.search import runner

LOGISTIC = Prepare >> Logistic


def create_faulty_learner(failure_mode):
    """A learner that fails whenever it is given weights. It is local, so that it pickles by value."""

    class FaultyClassifier(LogisticRegression):
        def fit(self, X, y, sample_weight=None):
            super().fit(X, y)
            if sample_weight is not None and failure_mode == "nan":
                self.coef_ = self.coef_ * np.nan
            elif sample_weight is not None:
                {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "crash": lambda: os._exit(1)}[
                    failure_mode
                ]()
            return self

    return make_pipeline(TablePreparation(), FaultyClassifier())


@pytest.mark.parametrize(
    ("failure_mode", "parameters", "status", "cause"),
    [
        ("raise", {}, "failed", "ZeroDivisionError"),
        ("nan", {}, "failed", "NaN"),
        ("hang", {"max_fit_time": 4}, "timeout", "still running"),
        ("crash", {"n_jobs": 2}, "failed", "worker"),
    ],
)
def test_failed_trial_is_recorded_and_search_continues(failure_mode, parameters, status, cause, search_loans):
    search = search_loans(
        create_faulty_learner(failure_mode), max_evals=3, repairs=["none", "relabel", "parity"], **parameters
    )
    trials = search.trials_.set_index("repair")
    assert trials.status.to_dict() == {"none": "ok", "parity": "ok", "relabel": status}
    assert cause in trials.error["relabel"]


def test_max_time_ends_a_hung_trial(search_loans):
    search_loans(LOGISTIC, max_evals=1, n_jobs=2)  # so that the time is not spent on starting workers
    search = search_loans(
        create_faulty_learner("hang"), max_time=6, max_fit_time=600, n_jobs=2, repairs=["none", "weight"]
    )
    assert search.stopped_ == "max_time"
    assert search.trials_.status[:2].tolist() == ["ok", "timeout"]


def test_objective_that_is_always_nan_is_raised(search_loans):
    with pytest.raises(ValueError, match=r"objective.*NaN"):
        search_loans(LOGISTIC, objective=lambda accuracy, impact: np.nan)


SEARCH = """
import sys, lale_orbis
X, y, info = lale_orbis.datasets.load("loans")
info["protected_attributes"] = info["protected_attributes"][:1]
search = lale_orbis.OrbisSearch(**info, max_evals=10_000, n_jobs=2, random_state=0, journal=sys.argv[1])
search.fit(X[:1500], y[:1500])
print(search.stopped_, len(search.predict(X)))
"""


@pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_stopped_search_resumes_to_the_same_result(
    how, tmp_path, default_search, search_loans, assert_same_search
):
    journal = tmp_path / "journal.jsonl"
    process = subprocess.Popen(
        [sys.executable, "-c", SEARCH, journal], stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    while process.poll() is None and (not journal.exists() or journal.read_bytes().count(b"\n") < 7):
        time.sleep(0.02)
    os.killpg(process.pid, getattr(signal, how))
    assert process.communicate(timeout=100)[0] == ("interrupted 10000\n" if how == "SIGINT" else "")
    with journal.open("a") as file:
        file.write('{"number": 19, "ori')
    assert_same_search(default_search, search_loans(max_evals=20, journal=journal))


def test_finished_journal_supplies_all_trials_and_the_seed(
    tmp_path, search_loans, assert_same_search, monkeypatch
):
    first = search_loans(LOGISTIC, journal=tmp_path / "journal", random_state=None)
    monkeypatch.setattr(runner.TrialRunner, "_run_trial", None)
    assert_same_search(first, search_loans(LOGISTIC, journal=tmp_path / "journal", random_state=None))


def test_journal_of_another_search_is_rejected_and_not_modified(tmp_path, search_loans, loan_table):
    journal = tmp_path / "journal"
    search_loans(LOGISTIC, journal=journal, max_evals=1)
    content = journal.read_text()
    for name, change in [
        ("data", {"X": loan_table[0].assign(age=loan_table[0].age + 1)}),
        ("threshold", {"threshold": 0.9}),
        ("random_state", {"random_state": 1}),
        ("estimator", {"estimator": Prepare >> Logistic(C=2.0)}),
    ]:
        with pytest.raises(ValueError, match=f"with other {name}\\."):
            search_loans(**{"estimator": LOGISTIC} | change, journal=journal)
    assert journal.read_text() == content

    header, trial = content.splitlines()
    for text, message in [
        ("name,age", "not a search journal"),
        (json.dumps(json.loads(header) | {"version": 99}) + "\n", "newer"),
        (f"{header}\n{trial[:50]}\n", "damaged"),
    ]:
        journal.write_text(text)
        with pytest.raises(ValueError, match=message):
            search_loans(LOGISTIC, journal=journal)
        assert journal.read_text() == text


def test_journal_distinguishes_objectives_by_closure_values(tmp_path, search_loans):
    def weighted(share):
        return lambda accuracy, impact: share * accuracy + (1 - share) * impact

    for _ in range(2):
        search_loans(LOGISTIC, objective=weighted(1.0), journal=tmp_path / "journal", max_evals=1)
    with pytest.raises(ValueError, match="other objective"):
        search_loans(LOGISTIC, objective=weighted(0.3), journal=tmp_path / "journal", max_evals=1)


def test_resuming_with_more_trials_equals_an_uninterrupted_run(tmp_path, search_loans, assert_same_search):
    search_loans(max_evals=2, journal=tmp_path / "journal")
    assert_same_search(search_loans(max_evals=5, journal=tmp_path / "journal"), search_loans(max_evals=5))


def resume_format_1_search(search_loans, estimator, journal, max_evals):
    rows = np.arange(240)
    X = pd.DataFrame({"sex": np.where(rows % 3, "Male", "Female"), "score": rows % 17 + 4 * (rows % 3 > 0)})
    y = np.where(X.score + rows % 7 > 16, "approved", "denied")
    return search_loans(estimator, X, y, max_evals=max_evals, journal=journal)


@pytest.mark.parametrize(
    ("name", "estimator"), [("journal-1.jsonl", LOGISTIC), ("journal-1-default.jsonl", None)]
)
def test_format_1_journal_lists_its_trials_and_resumes(name, estimator, tmp_path, search_loans, monkeypatch):
    journal = Path(shutil.copy(Path(__file__).with_name(name), tmp_path))
    entries = sorted(map(json.loads, journal.read_text().splitlines()[1:]), key=lambda entry: entry["number"])
    earlier = [[entry["number"], entry["learner"], entry["repair"]] for entry in entries]

    listed = resume_format_1_search(search_loans, estimator, journal, max_evals=len(earlier))
    assert listed.trials_[["trial", "learner", "repair"]].to_numpy().tolist() == earlier
    further = resume_format_1_search(search_loans, estimator, journal, max_evals=len(earlier) + 2)
    assert further.trials_.trial.tolist() == list(range(len(earlier) + 2))
    assert further.trials_[["trial", "learner", "repair"]].to_numpy().tolist()[:-2] == earlier
    assert further.best_.performance > 0.75

    monkeypatch.setattr(runner.TrialRunner, "_run_trial", None)
    again = resume_format_1_search(search_loans, estimator, journal, max_evals=len(earlier))
    assert again.frontier_.equals(listed.frontier_)


def test_resumed_search_tries_failed_trials_again(loan_table, tmp_path, monkeypatch):
    def out_of_memory(*_, **__):
        raise MemoryError

    X, y, info = loan_table
    search = OrbisSearch(
        Prepare >> Logistic, **info, max_evals=2, n_jobs=1, journal=tmp_path / "journal.jsonl"
    )
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="MemoryError"):
        patch.setattr("lale_orbis.learners.logistic.LogisticClassifier.fit", out_of_memory)
        search.fit(X, y)
    assert set(search.fit(X, y).trials_.status) == {"ok"}


def test_journal_fingerprint_depends_on_column_kind_but_not_date_resolution(
    tmp_path, search_loans, loan_table, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    X = loan_table[0].assign(branch=np.arange(1500) % 9, day=pd.date_range("2020", periods=1500, unit="us"))
    parameters = {"journal": "~/journal", "max_evals": 1}
    search_loans(LOGISTIC, X, **parameters)
    assert (tmp_path / "journal").exists()
    search_loans(LOGISTIC, X.assign(day=X.day.dt.as_unit("ns")), **parameters)
    with pytest.raises(ValueError, match="other data"):
        search_loans(LOGISTIC, X.astype({"branch": "category"}), **parameters)


SHARES = {"accuracy": 1.0}


def test_journal_distinguishes_objectives_by_module_globals(tmp_path, search_loans, monkeypatch):
    parameters = {
        "objective": lambda a, i: SHARES["accuracy"] * a + i,
        "journal": tmp_path / "j",
        "max_evals": 1,
    }
    search_loans(LOGISTIC, **parameters)
    monkeypatch.setitem(SHARES, "accuracy", 0.2)
    with pytest.raises(ValueError, match="other objective"):
        search_loans(LOGISTIC, **parameters)


def test_ctrl_c_inside_a_neural_network_leaves_no_half_trained_trial(tmp_path, search_loans, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("sklearn.neural_network.MLPClassifier._update_no_improvement_count", interrupt)
    with pytest.raises(KeyboardInterrupt):
        search_loans(Prepare >> MLP, journal=tmp_path / "journal")
    assert len((tmp_path / "journal").read_text().splitlines()) == 1


def test_migrated_finalists_are_not_repeated(tmp_path, search_loans):
    journal = tmp_path / "journal"
    first = search_loans(LOGISTIC, screening_rows=500, max_evals=2, journal=journal)
    journal.write_text(journal.read_text().replace('"is_migrated": false', '"is_migrated": true'))
    resumed = search_loans(LOGISTIC, screening_rows=500, max_evals=2, journal=journal)
    assert set(first.trials_.stage) == {"sample", "full"}
    assert resumed.trials_.equals(first.trials_)
