import json
import shutil
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from lale_orbis import OrbisSearch, load, save
from lale_orbis.datasets import make_loans
from lale_orbis.decisions.rules import Rule, Threshold
from lale_orbis.learners import TablePreparation
from lale_orbis.persistence import migrations, serialization
from lale_orbis.persistence.stored_types import PACKAGE_CLASSES

SAVED = Path(__file__).parents[1] / "files" / "saved"
X, y, INFO = make_loans(600)
INFO["protected_attributes"] = INFO["protected_attributes"][:1]


def test_every_allowed_class_is_defined_at_its_path():
    for class_path in PACKAGE_CLASSES | set(migrations.CLASS_PATHS.values()):
        stored_class = resolve_name(class_path)
        assert f"{stored_class.__module__}.{stored_class.__name__}" == class_path


def test_old_names_are_migrated_only_in_older_files(path, edit_file, monkeypatch):
    expected = load(SAVED / "format-2-orbis.skops")
    current_path = f"{type(expected).__module__}.{type(expected).__name__}"
    monkeypatch.setitem(migrations.CLASS_PATHS, "retired.Classifier", current_path)
    monkeypatch.setitem(migrations.ATTRIBUTES, "retired.Classifier", {"inputs_": "features_"})

    def use_old_names(content, _):
        content["model"] |= {"__module__": "retired", "__class__": "Classifier"}
        attributes = content["model"]["content"]["content"]
        attributes["inputs_"] = attributes.pop("features_")

    save(expected, path)
    edit_file(path, use_old_names, update_checksum=True)
    with pytest.raises(ValueError, match=r"retired\.Classifier"):
        load(path)

    edit_file(path, lambda content, _: content["version"].update(content="2"), update_checksum=True)
    actual = load(path)
    assert type(actual) is type(expected)
    assert actual.features_ == expected.features_


@pytest.mark.parametrize("name", ["1-orbis-boosting", "1-parity-logistic", "2-orbis", "2-parity"])
def test_a_migrated_model_can_be_saved_in_the_current_format(name, path):
    model = load(SAVED / f"format-{name}.skops")
    rows = pd.read_csv(SAVED / ("rows.csv" if name.startswith("1") else "format-2-rows.csv"))
    save(model, path)
    content = json.loads(serialization.read_archive(path)["schema.json"])["content"]
    assert content["version"]["content"] == "3"
    np.testing.assert_array_equal(load(path).predict_score(rows), model.predict_score(rows))


def test_estimator_none_is_the_default_of_the_file_version(path, edit_file):
    def remove_estimator(content, _):
        attributes = content["model"]["content"]["content"]
        attributes["estimator"] = attributes["redact"] | {"content": "null"}

    shutil.copy(SAVED / "format-1-orbis-boosting.skops", path)
    edit_file(path, remove_estimator)
    assert type(load(path).estimator[-1]).__name__ == "LGBMClassifier"

    model = load(SAVED / "format-2-orbis.skops")
    assert model.estimator is None
    assert list(map(type, clone(model).fit(X, y).steps_)) == list(map(type, model.steps_))


def test_a_preparation_of_format_1_merges_numerals():
    state = {
        "columns_": ["code", "age"],
        "n_features_in_": 2,
        "kinds_": ["category", "number"],
        "gaps_": np.zeros(2),
        "centers_": np.array([40.0]),
        "scales_": np.array([10.0]),
        "ranges_": np.array([[18.0], [70.0]]),
        "marks_missing_": np.array([False]),
        "categories_": [["38.9"]],
    }
    preparation = TablePreparation()
    vars(preparation).update(migrations.migrate_state(migrations._PREPARATION, state, version=1))
    rows = pd.DataFrame({"code": ["038.9", "38.9"], "age": [20.0, 90.0]})
    assert preparation.transform(rows).tolist() == [[-2, 1], [3, 1]]


def test_a_subclass_cannot_replace_a_built_in_rule():
    with pytest.raises(TypeError, match="'threshold'"):

        class CustomThreshold(Threshold):
            pass

    assert type(Rule.from_json(Threshold().to_json())) is Threshold


@pytest.mark.filterwarnings("ignore:No useful", "ignore:Verdict")
def test_a_relabel_winner_holds_one_fitted_learner(path):
    search = OrbisSearch(**INFO, repairs=["relabel"], max_evals=2, n_jobs=1, random_state=0).fit(X, y)
    save(search, path)
    model = load(path)
    assert model.method == "relabel"
    np.testing.assert_array_equal(model.predict(X), search.predict(X))
    np.testing.assert_array_equal(model.predict_proba(X), search.predict_proba(X))

    fitted_classes = []

    def record_fitted_class(node):
        if node.get("__loader__") == "ObjectNode" and "classes_" in node.get("content", {}).get(
            "content", {}
        ):
            fitted_classes.append(node["__class__"])
        return node

    json.loads(serialization.read_archive(path)["schema.json"], object_hook=record_fitted_class)
    assert fitted_classes == [type(model.steps_[-1]).__name__, "OrbisClassifier"]
