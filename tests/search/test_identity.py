import importlib
import json
import linecache
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from lale_orbis import OrbisSearch
from lale_orbis.search.identity import UNVERIFIABLE, describe_parameters

FILES = {
    "my_goal": """
import logging, numpy as np, my_helpers
from functools import lru_cache
from my_helpers import Penalty

WEIGHTS, MODE, CALLS, CACHE = [0.25, 0.75], {"estimator_type": {"strict", "fair", "sets"}}, [], {}
TABLE, LOG, PENALTY = np.arange(3), logging.getLogger("goal"), Penalty(11)

@lru_cache
def cached(x):
    return x * 12

def even(n):
    return n == 0 or odd(n - 1)

def odd(n):
    return n != 0 and even(n - 1) + 13

def objective(accuracy, impact, scale=14):
    from my_late import late
    CALLS.append(accuracy)
    CACHE[accuracy] = impact
    LOG.debug("called")
    parts = [my_helpers.blend(accuracy, weight) for weight in WEIGHTS]
    return np.mean(parts) + cached(1) + even(2) + PENALTY(impact) + late() + len(MODE) + TABLE.sum()

def unrelated():
    return 15
""",
    "my_helpers": """
def deep(x):
    return (lambda: x * 16)()

def blend(a, b):
    return deep(a) * b

class Base:
    @staticmethod
    def floor():
        return 17

class Penalty(Base):
    def __init__(self, size):
        self.size = size

    def __call__(self, impact):
        return self.size * impact * 18 + self.floor()

def unused():
    return 19
""",
    "my_late": "def late(): return 20",
}


def describe(value):
    """As a parameter that is identified by its source."""
    return json.dumps(describe_parameters({"cv": value}))


@pytest.fixture
def objective(tmp_path, monkeypatch):
    """The objective as a new process would import it, after one edit of the user's files."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in FILES:
            sys.modules.pop(name, None)

    def objective(old="", new=""):
        unload_modules()
        for name, code in FILES.items():
            (tmp_path / f"{name}.py").write_text(code.replace(old, new))
        importlib.invalidate_caches()
        linecache.clearcache()
        return importlib.import_module("my_goal").objective

    yield objective
    unload_modules()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in (11, 12, 13, 14, 16, 17, 18, 20)),
        ("0.25", "0.5"),
        ("strict", "lax"),
        ("arange(3)", "arange(4)"),
        ("np.mean", "np.median"),
    ],
)
def test_change_in_referenced_code_or_value_changes_the_identity(objective, old, new):
    assert describe(objective()) != describe(objective(old, new))


@pytest.mark.parametrize(("old", "new"), [("15", "99"), ("19", "99"), ("\ndef", "\n# A comment.\ndef")])
def test_unrelated_change_preserves_the_identity(objective, old, new):
    assert describe(objective()) == describe(objective(old, new))


def test_identity_is_equal_after_a_call_and_in_another_process(objective, tmp_path):
    function = objective()
    before = describe(function)
    function(0.5, 0.5)
    assert describe(function) == before
    code = """
import json, my_goal
from lale_orbis.search.identity import describe_parameters
print(json.dumps(describe_parameters({"cv": my_goal.objective})))
"""
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == before


def test_closures_partials_and_callable_objects(objective):
    def weighted(share):
        return lambda accuracy: share * accuracy

    penalty = type(objective().__globals__["PENALTY"])
    for make in weighted, penalty, lambda size: partial(max, size), lambda size: penalty(size).__call__:
        assert describe(make(1)) == describe(make(1)) != describe(make(2))


def test_objective_is_identified_by_its_values():
    def describe_objective(source):
        return describe_parameters({"objective": eval(source)})

    expected = describe_objective("lambda a, b: a if b > 0.8 else 0")
    assert describe_objective("lambda x, y: x * (y > 0.8)") == expected
    assert describe_objective("lambda a, b: a if b > 0.801 else 0") != expected


def test_lambda_is_identified_without_the_rest_of_its_line():
    first, _ = lambda model, X, y: 1, "one"
    second, _ = lambda model, X, y: 1, "two"
    assert describe(first) == describe(second)


def test_function_without_source_is_unverifiable():
    assert describe_parameters({"objective": eval("lambda model, X, y: 1")}) == {"objective": UNVERIFIABLE}


def blend_scores(performance, fairness):
    return 0.7 * performance + 0.3 * fairness


def resume_released_journal(name, directory, **parameters):
    """Return the fitted search, and the trials that release 0.2.0 wrote under Python 3.13."""
    source, journal = Path(__file__).with_name(name), directory / name
    if not journal.exists():
        shutil.copy(source, journal)
    table = pd.read_csv(source.parents[1] / "cli/release-0.2.0/rows.csv")
    info = {"favorable_labels": ["yes"], "protected_attributes": [{"feature": "race"}]}
    search = OrbisSearch(**info, n_jobs=1, random_state=0, journal=journal, **parameters)
    stored = pd.DataFrame(map(json.loads, source.read_text().splitlines()[1:])).sort_values("number")
    return search.fit(table.drop(columns="ok"), table.ok), stored


@pytest.mark.filterwarnings("ignore::lale_orbis.FairnessWarning")
def test_format_2_journal_resumes_with_its_measurements(tmp_path):
    for _ in range(2):  # the second run reads the migrated file
        search, stored = resume_released_journal("journal-2-default.jsonl", tmp_path)
        columns = ["learner", "repair", "status", "seconds"]
        assert search.trials_[columns][: len(stored)].values.tolist() == stored[columns].values.tolist()
        assert search.best_.trial in stored.number.tolist()


@pytest.mark.parametrize(
    "parameters",
    [{"eligibility": [{"feature": "income", "values": [[0, 1e9]]}]}, {"text_features": ["job"]}],
)
def test_format_2_journal_does_not_resume_with_a_newer_option(tmp_path, parameters):
    with pytest.raises(ValueError, match=f"other .*{next(iter(parameters))}"):
        resume_released_journal("journal-2-default.jsonl", tmp_path, **parameters)


def test_format_2_journal_with_callable_is_measured_again(tmp_path):
    name, parameters = "journal-2-callable.jsonl", {"max_evals": 3, "objective": blend_scores}
    search, stored = resume_released_journal(name, tmp_path, **parameters)
    columns = ["learner", "repair", "status"]
    assert search.trials_[columns].values.tolist() == stored[columns].values.tolist()
    assert not set(search.trials_.seconds) & set(stored.seconds)

    resumed, _ = resume_released_journal(name, tmp_path, **parameters)
    assert resumed.trials_.equals(search.trials_)
    with pytest.raises(ValueError, match="objective"):
        resume_released_journal(name, tmp_path, max_evals=3, objective=lambda first, second: first)
