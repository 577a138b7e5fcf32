from itertools import count

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from lale_orbis import OrbisClassifier, cli
from lale_orbis.workflow import blend_study
from lale_orbis.workflow.blend_study import run_blend_study

INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": "group", "reference_group": ["a"]}]}
ONE_REPEAT = {"n_repeats": 1, "max_evals": 2, "n_jobs": 1}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    group = rng.choice(["a", "b"], 360)
    X = pd.DataFrame({"skill": rng.normal(size=360) + 0.5 * (group == "a"), "noise": rng.normal(size=360)})
    return X.assign(group=group), (X.skill + rng.normal(0, 0.5, 360) > 0.6).astype(int)


@pytest.fixture
def recorded_fits(monkeypatch):
    """Replace the fit by a function of the levels: accuracy falls and fairness rises with the bias level."""
    fits = []

    def score_levels(shared, trial, split):
        fits.append((trial, split))
        level = trial.levels["bias_repair_level"]
        return 0.95 - 0.45 * level, 0.6 + 0.4 * level

    monkeypatch.setattr(blend_study, "_fit_and_score", score_levels)
    return fits


def test_scores_are_those_of_the_winner_on_rows_that_no_trial_used(table, monkeypatch):
    splits, fit_and_score = [], blend_study._fit_and_score

    def record_split(shared, trial, split):
        splits.append(split)
        return fit_and_score(shared, trial, split)

    monkeypatch.setattr(blend_study, "_fit_and_score", record_split)
    X, y = table
    winner = run_blend_study(X, y, **INFO, estimator=LogisticRegression(), **ONE_REPEAT).iloc[1]

    train, test = splits[-1]
    assert len(test) == 120
    assert set(np.concatenate([rows for split in splits[:6] for rows in split])) == set(train)
    levels = winner[["imbalance_repair_level", "bias_repair_level"]].to_dict()
    model = OrbisClassifier(LogisticRegression(), **INFO, **levels, method="smote", random_state=0)
    predictions = pd.Series(model.fit(X.iloc[train], y[train]).predict(X.iloc[test]), test)
    rates = predictions.groupby(X.group).mean()
    assert winner.balanced_accuracy == pytest.approx(balanced_accuracy_score(y[test], predictions))
    assert winner.disparate_impact == pytest.approx(rates.min() / rates.max())


def test_blends_share_the_startup_trials_and_then_diverge(table, recorded_fits):
    results = run_blend_study(*table, **INFO, n_repeats=1, max_evals=24, n_jobs=1).set_index("blend")
    levels = [trial.levels["bias_repair_level"] for trial, split in recorded_fits if len(split[1]) == 80]
    assert len(set(levels[:60])) == 20
    assert len(levels) == 3 * len(set(levels)) > 3 * 24
    assert 0 <= min(levels) < max(levels) <= 1
    assert len({trial.learner.steps_list()[-1].name() for trial, _ in recorded_fits}) == 4
    assert results.bias_repair_level.arithmetic < 0.2
    assert 0.5 <= results.bias_repair_level.hard_threshold < 0.7


def test_a_blend_is_averaged_over_folds(table, monkeypatch):
    # Trial 0 has the better means, but one unfair fold, which the arithmetic mean penalizes least.
    scores = iter([(0.9, 1), (0.9, 1), (0.9, 0), *[(0.7, 0.8)] * 5])
    monkeypatch.setattr(blend_study, "_fit_and_score", lambda *_: next(scores))
    assert run_blend_study(*table, **INFO, **ONE_REPEAT).trial.tolist() == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("evidence", ["declared", "identifier", "duplicates"])
def test_no_split_separates_the_rows_of_a_person(table, recorded_fits, evidence):
    person_ids = np.tile(np.arange(360), 2)
    X, y = (part.iloc[person_ids].reset_index(drop=True) for part in table)
    if evidence != "duplicates":
        X["noise"] = np.random.default_rng(1).normal(size=len(X))
    if evidence == "identifier":
        X["customer_id"] = [f"C{index:04}" for index in person_ids]
    run_blend_study(X, y, **INFO, people=person_ids if evidence == "declared" else None, **ONE_REPEAT)
    assert recorded_fits
    assert not any(set(person_ids[train]) & set(person_ids[test]) for _, (train, test) in recorded_fits)


def test_an_interrupted_study_resumes_without_repeating_a_fit(table, recorded_fits, tmp_path, monkeypatch):
    expected = run_blend_study(*table, **INFO, **ONE_REPEAT)
    fit_count, score_levels, calls = len(recorded_fits), blend_study._fit_and_score, count()

    def interrupt_fifth_fit(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return score_levels(*arguments)

    monkeypatch.setattr(blend_study, "_fit_and_score", interrupt_fifth_fit)
    journal = tmp_path / "study.jsonl"
    with pytest.raises(KeyboardInterrupt):
        run_blend_study(*table, **INFO, **ONE_REPEAT, journal=journal)
    journal.write_text(journal.read_text() + '["incomplete", 0.')
    pd.testing.assert_frame_equal(run_blend_study(*table, **INFO, **ONE_REPEAT, journal=journal), expected)
    run_blend_study(*table, **INFO, **ONE_REPEAT, journal=journal)
    assert len(recorded_fits) == 2 * fit_count

    run_blend_study(table[0].assign(noise=0.0), table[1], **INFO, **ONE_REPEAT, journal=journal)
    assert len(recorded_fits) == 3 * fit_count


def test_a_foreign_journal_is_refused(table, tmp_path):
    journal = tmp_path / "notes.jsonl"
    journal.write_text("notes")
    with pytest.raises(FileExistsError, match="not the journal"):
        run_blend_study(*table, **INFO, **ONE_REPEAT, journal=journal)
    assert journal.read_text() == "notes"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_repeats": 0}, "n_repeats"),
        ({"max_evals": 2.5}, "max_evals"),
        ({"threshold": 8}, "threshold"),
        ({"favorable_labels": [0, 1]}, "one class"),
        ({"orbis_parameters": {"bias_repair_level": 1}}, "bias_repair_level"),
    ],
)
def test_invalid_arguments_are_refused_before_any_fit(table, recorded_fits, arguments, message):
    with pytest.raises(ValueError, match=message):
        run_blend_study(*table, **INFO | ONE_REPEAT | arguments)
    assert not recorded_fits


def test_a_group_that_is_missing_from_a_fold_is_refused(table):
    X, y = table
    with pytest.raises(ValueError, match="disparate impact is undefined"):
        run_blend_study(X.assign(group=np.where(X.index < 2, "b", "a")), y, **INFO, **ONE_REPEAT)


def run_command(input_path, output_directory, *options):
    roles = ["--target", "hired", "--favorable", "1", "--protected", "group=a"]
    budget = ["--n-repeats", "2", "--max-evals", "2", "--n-jobs", "1"]
    return cli.main(["study", str(input_path), *roles, *budget, "--out", str(output_directory), *options])


def test_the_command_writes_the_results_and_keeps_a_finished_study(table, tmp_path, capsys):
    table[0].assign(hired=table[1]).to_csv(tmp_path / "hiring.csv", index=False)
    assert run_command(tmp_path / "hiring.csv", tmp_path / "out") == 0
    results = pd.read_csv(tmp_path / "out" / "study.csv")
    assert len(results) == 10
    assert results.balanced_accuracy.min() > 0.7
    assert f"{results.query('blend == "geometric"').disparate_impact.mean():.3f}" in capsys.readouterr().out
    assert (tmp_path / "out" / "study.png").read_bytes().startswith(b"\x89PNG")
    assert run_command(tmp_path / "hiring.csv", tmp_path / "out", "--seed", "1") == 2
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out" / "study.csv"), results)


def test_the_command_never_replaces_its_input(table, tmp_path, capsys):
    input_path = tmp_path / "study.csv"
    table[0].assign(hired=table[1]).to_csv(input_path, index=False)
    content = input_path.read_bytes()
    assert run_command(input_path, tmp_path, "--overwrite") == 2
    assert "input" in capsys.readouterr().err
    assert input_path.read_bytes() == content
