"""Smoke tests of the benchmarks and unit tests of their helpers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments import margins, samples
from experiments.places.methods import select_with_group_thresholds


def run_quick_benchmark(module, directory, *options, file="results.csv"):
    command = [sys.executable, "-m", f"experiments.{module}", "--quick", "--out", directory, *options]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return pd.read_csv(directory / file)


def test_fairness_benchmark(tmp_path):
    methods = ["search", "geometric", "oxonfair", "exponentiated_gradient"]
    results = run_quick_benchmark("fairness", tmp_path, "--n-jobs", "1", "--methods", *methods)
    assert set(results.model) == {*methods, "unmitigated", "oxonfair_soft", "group_thresholds"}
    assert (results.balanced_accuracy > 0.55).all()


def test_accuracy_benchmark_with_a_search_in_another_process(tmp_path):
    methods = ["search", "release", "oxonfair", "gradient_logistic"]
    results = run_quick_benchmark("accuracy", tmp_path, "--release", sys.executable, "--methods", *methods)
    assert results.groupby("method").size().to_dict() == dict(zip(methods, [1, 1, 5, 5], strict=True))
    assert (results.balanced_accuracy > 0.6).all()
    assert (results.cpu_seconds > 0).all()


def test_verdicts_benchmark(tmp_path):
    families = ["two groups", "survey weights", "drift", "estimated groups, with geography"]
    results = run_quick_benchmark(
        "verdicts", tmp_path, "--n-jobs", "1", "--families", *families, file="cases.csv"
    )
    assert set(results.family) == set(families) and results.true_ratio.between(0.3, 1).all()


def test_places_benchmark(tmp_path):
    results = run_quick_benchmark("places", tmp_path, "--methods", "search", "reweighing")
    assert set(results.model) == {"search", "unmitigated", "group_thresholds", "reweighing"}
    assert np.allclose(results.favorable_rate, results.rate, atol=0.05)


def test_group_thresholds_change_quotas_minimally():
    group = np.repeat([0, 1], 100)
    selected = select_with_group_thresholds(np.arange(200.0), group, rate=0.1)
    assert np.flatnonzero(selected).tolist() == [*range(91, 100), *range(189, 200)]


def test_a_peer_gets_the_margin_nearest_to_our_pass_rate_and_then_the_better_one():
    ours = pd.DataFrame({"ratio": [0.9, 0.9]})
    peer = pd.DataFrame(
        {
            "margin": [0.8, 0.8, 0.9, 0.9, 0.99, 0.99],
            "ratio": [0.7, 0.8, 0.85, 0.9, 0.95, 1],
            "score": [3, 3, 2, 2, 1, 1],
        }
    )
    assert set(margins.select_nearest_margin(peer, ours, "score").margin) == {0.9}


def test_a_sample_keeps_people_together_and_a_third_for_testing(monkeypatch):
    people = np.arange(300) // 3
    rows = samples.Rows(pd.DataFrame({"x": people}), people % 2, people % 2, people)
    monkeypatch.setattr(samples, "_load_rows", lambda _: (rows, {}))
    sample = samples.draw_sample("any", 1000, 0)
    assert (len(sample.train.y), len(sample.test.y)) == (198, 102)
    assert not set(sample.train.people) & set(sample.test.people)


def test_monitored_groups_are_made_explicit():
    X = pd.DataFrame({"race": ["a", "b", "c", None], "age": [20, 30, 40, 50]})
    race, age = (
        {"feature": "race", "reference_group": ["b"]},
        {"feature": "age", "reference_group": [[25, 99]]},
    )
    info = samples.add_monitored_groups(X, {"protected_attributes": [race, age]})
    assert info["protected_attributes"] == [race | {"monitored_group": ["a", "c"]}, age]


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_speed_summary_keeps_the_rows_that_it_does_not_measure(tmp_path):
    (tmp_path / "summary.csv").write_text("work,peer,clock,seconds,peer_seconds\nEarlier,Peer,CPU,2,5\n")
    results = run_quick_benchmark("speed.summary", tmp_path, "--only", "resampling", file="summary.csv")
    assert results.peer.tolist() == ["Peer", "Lale's Orbis", "SMOTE"]
    assert "| Earlier | Peer | CPU | 2 | 5 | **2.5** |" in (tmp_path / "results.md").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_speed_benchmark(tmp_path):
    results = run_quick_benchmark(
        "speed", tmp_path, "--only", "adult", "scorers", "audits", "predictions", "model_files"
    )
    assert "problem" not in results
    assert {"Orbis", "Lale's Orbis", "SMOTENC", "Fairlearn", "MetricFrame"} <= set(results.contender)
