import re
import shutil
import threading
import time
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

from experiments import runner
from experiments.papers import cells, objectives, rq1, rq3, tables
from experiments.papers.protocol import QUICK_DATASET, split_fold
from experiments.papers.study import PAPERS_DIRECTORY, main

STUDIES = ["sizes", "rq1", "rq2", "levels", "rq3", "rq3_search", "credit"]


def run_study(name, *arguments):
    module = import_module(f"experiments.papers.{name}")
    main(None, module.compute, module.report, [*arguments, "--n-jobs", "1"])


def read_recorded_results(name):
    return runner.read_results(PAPERS_DIRECTORY / "results" / f"{name}.csv")


def draw_random_row(shared, job):
    if job["n"] == shared:
        raise RuntimeError("broken")
    return [{"value": np.random.default_rng(runner.derive_seed(job["n"])).random(), "shared": shared}]


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    jobs = [{"n": n} for n in range(4)]
    with pytest.raises(RuntimeError, match="broken"):
        runner.run_jobs(tmp_path / "a.csv", jobs[:3], draw_random_row, shared=2, n_jobs=1)
    resumed = runner.run_jobs(tmp_path / "a.csv", jobs, draw_random_row, shared=-1, n_jobs=1)
    assert resumed["shared"].tolist() == [2, 2, -1, -1]
    uninterrupted = runner.run_jobs(tmp_path / "b.csv", jobs[::-1], draw_random_row, shared=-1, n_jobs=2)
    assert resumed["value"].tolist() == uninterrupted["value"].tolist()


def test_again_replaces_only_the_chosen_jobs(tmp_path):
    jobs = [{"n": n} for n in range(3)]
    runner.run_jobs(tmp_path / "a.csv", jobs, draw_random_row, shared=-1, n_jobs=1)
    results = runner.run_jobs(tmp_path / "a.csv", jobs[1:2], draw_random_row, shared=-2, n_jobs=1, again=True)
    assert results["shared"].tolist() == [-1, -2, -1]


def test_dask_gives_the_same_rows(tmp_path):
    distributed = pytest.importorskip("distributed")
    jobs = [{"n": n} for n in range(3)]
    local = runner.run_jobs(tmp_path / "a.csv", jobs, draw_random_row, shared=-1, n_jobs=1)
    with distributed.LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        remote = runner.run_jobs(
            tmp_path / "b.csv", jobs, draw_random_row, shared=-1, scheduler=cluster.scheduler_address
        )
    pd.testing.assert_frame_equal(remote, local)


def test_the_cpu_limit_counts_cpu_time_only():
    def consume_cpu(
        seconds,
    ):  # in Python 3.13.0, a signal's exception can skip a `with` in the loop's own function
        start = time.thread_time()
        while time.thread_time() - start < seconds:
            pass

    def exceed_limit(seconds=0.3):
        with pytest.raises(TimeoutError, match="CPU seconds"), runner.limit_cpu_time(0.1):
            consume_cpu(seconds)
        stopped.append(True)

    stopped = []
    with runner.limit_cpu_time(0.5):
        time.sleep(0.7)
    exceed_limit(30)  # the kernel samples CPU time, so on a busy machine the signal can come late
    (thread := threading.Thread(target=exceed_limit)).start()
    thread.join()
    assert stopped == [True, True]


def test_a_timeout_is_recorded_and_skips_the_other_folds(monkeypatch):
    monkeypatch.setattr(cells, "CPU_SECONDS", 0.05)
    job = {"dataset": QUICK_DATASET, "method": "RO", "fold": 0}
    results = pd.DataFrame([job | cells.fit_cell(None, job)[0]])
    assert results["status"].tolist() == ["timed out"]
    assert cells.skip_after_timeout(job | {"fold": 1}, results)[0]["status"] == "timed out"
    assert cells.skip_after_timeout(job | {"method": "EO"}, results) is None


def test_rq3_holds_out_the_same_rows_as_rq3_search(monkeypatch):
    test_indices = []

    def record_split(shared, trial, split_indices):
        test_indices.append(split_indices[1].tolist())
        return 0.5, 0.5

    monkeypatch.setattr("lale_orbis.workflow.blend_study._fit_and_score", record_split)
    rq3.study_dataset({"n_repeats": 3, "max_evals": 1}, {"dataset": QUICK_DATASET})
    assert test_indices[-3:] == [split_fold(QUICK_DATASET, repeat)[1].X.index.tolist() for repeat in range(3)]


def test_ranks_share_ties():
    runs = pd.DataFrame({"method": ["AM", "GM", "HM"], "ba": [0.6, 0.8, 0.8], "di": [1, 0.5, 0.5]})
    ranks = objectives.compute_ranks(runs.assign(dataset="d"))
    assert ranks["BA"].loc["d"].tolist() == [3, 1.5, 1.5]
    assert ranks["all five"].loc["d"].tolist() == [1, 2.5, 2.5]


@pytest.mark.parametrize("name", STUDIES)
def test_quick_mode_runs_without_real_data_and_leaves_the_committed_files(name, tmp_path, monkeypatch):
    monkeypatch.delenv("LALE_ORBIS_DATA", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    page = (PAPERS_DIRECTORY / "results.md").read_text(encoding="utf-8")
    run_study(name, "--quick")
    (directory,) = tmp_path.glob("lale-orbis-*")
    for rows in map(runner.read_results, directory.glob("results/*.csv")):
        assert (
            rows[next(name for name in ("di", "disparate_impact", "ba") if name in rows)].between(0, 1).all()
        )
    if name == "rq3":
        assert runner.read_results(directory / "results" / "rq3.csv")["balanced_accuracy"].mean() > 0.65
    assert {path.suffix for path in directory.glob("*/*")} == {".csv", ".png"}
    assert "<!-- table: " in (directory / "results.md").read_text(encoding="utf-8")
    assert (PAPERS_DIRECTORY / "results.md").read_text(encoding="utf-8") == page


def test_the_documented_tables_come_from_the_committed_results(tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.papers.plots.save_figure", lambda *_: None)
    shutil.copytree(PAPERS_DIRECTORY / "results", tmp_path / "results")
    for name in STUDIES:
        run_study(name, "--report-only", "--out", str(tmp_path))
    page = (PAPERS_DIRECTORY / "results.md").read_text(encoding="utf-8")
    generated = (tmp_path / "results.md").read_text(encoding="utf-8")
    blocks = re.findall(r"<!-- table: .*?<!-- end -->", generated, flags=re.DOTALL)
    assert len(blocks) == page.count("<!-- table: ")
    for block in blocks:
        assert block in page, f"{block.splitlines()[0]} is stale: use --report-only"


def test_logistic_regression_matches_table_3_on_ten_datasets():
    close = rq1.is_within_tolerance(
        tables.summarize_results(read_recorded_results("rq1")).query("method in ['LR', 'OR100(LR)']")
    )
    assert len(close) == 24
    assert close.groupby("dataset").all().sum() >= 10


def test_rq3_has_every_blend_and_repeat_of_each_dataset():
    assert read_recorded_results("rq3").groupby("dataset").size().tolist() == [3 * 5] * 12
