"""Third-party learners in a model file."""

import io
import subprocess
import sys

import numpy as np
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from lale_orbis import OrbisClassifier, ParityClassifier, load, save
from lale_orbis.datasets import make_loans
from lale_orbis.learners import TablePreparation

pytestmark = pytest.mark.filterwarnings(
    "ignore::lale_orbis.PrivacyWarning", "ignore::lale_orbis.FairnessWarning"
)

X, y, INFO = make_loans(500)
INFO["protected_attributes"] = INFO["protected_attributes"][:1]
CODED = X[["sex", "income", "amount", "region"]].astype({"region": "category"})
QUIET = {"iterations": 5, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
LEARNERS = {
    "xgboost": XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1),
    "lightgbm": LGBMClassifier(n_estimators=5, verbose=-1),
    "histogram": HistGradientBoostingClassifier(max_iter=5, early_stopping=True),
    "catboost": CatBoostClassifier(**QUIET),
    "forest": RandomForestClassifier(3),
    "tree": DecisionTreeClassifier(),
}


def fit_classifier(name):
    learner = make_pipeline(TablePreparation(), LEARNERS[name])
    return OrbisClassifier(learner, **INFO, method="weight", random_state=0).fit(X, y)


def assert_round_trips(model, rows, path):
    save(model, path)
    save(load(path), path)  # A loaded model can be saved again.
    assert (load(path).decision_function(rows) == model.decision_function(rows)).all()


@pytest.mark.parametrize("name", LEARNERS)
def test_binary_and_multiclass_learners_round_trip(name, path):
    assert_round_trips(fit_classifier(name), X, path)
    learner = make_pipeline(TablePreparation(), LEARNERS[name])
    assert_round_trips(ParityClassifier(learner, **INFO, cv=2, random_state=0).fit(X, y), X, path)


@pytest.mark.parametrize(
    "learner",
    [
        LEARNERS["xgboost"],
        LEARNERS["lightgbm"],
        LEARNERS["histogram"],
        CatBoostClassifier(cat_features=("region",), **QUIET),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_native_categorical_features_round_trip(learner, path):
    model = OrbisClassifier(learner, **INFO, method="weight", random_state=0).fit(CODED, y)
    assert_round_trips(model, CODED, path)


def test_missing_library_is_named(path, monkeypatch):
    save(fit_classifier("xgboost"), path)
    monkeypatch.setitem(sys.modules, "xgboost.sklearn", None)
    with pytest.raises(ModuleNotFoundError, match="xgboost"):
        load(path)


def test_loading_unpickles_nothing_and_needs_neither_lale_nor_skops(tmp_path):
    for name in LEARNERS:
        save(fit_classifier(name), tmp_path / name)
    code = """
import sys, lale_orbis
events = []
sys.addaudithook(lambda event, _: event == "pickle.find_class" and events.append(event))
X = lale_orbis.datasets.make_loans(50)[0]
row_counts = [len(lale_orbis.load(name).predict(X)) for name in sys.argv[1:]]
print(row_counts, events, {"lale", "skops"} & set(sys.modules))
"""
    files = [tmp_path / name for name in LEARNERS]
    printed = subprocess.check_output([sys.executable, "-c", code, *files], text=True)
    assert printed == f"{[50] * len(LEARNERS)} [] set()\n"


@pytest.mark.parametrize(
    ("name", "field", "value", "cause"),
    [
        ("tree", "left_child", 10**6, "child index"),
        ("tree", "right_child", 0, "child index"),
        ("tree", "feature", -5, "feature index"),
        ("forest", "feature", 10**6, "feature index"),
        ("histogram", "left", 10**6, "child index"),
        ("histogram", "feature_idx", 10**6, "feature index"),
        ("histogram", "is_categorical", 1, "categorical split"),
    ],
)
def test_invalid_tree_index_never_reaches_native_code(name, field, value, cause, path, edit_file):
    def corrupt_node(_, members):
        arrays = {key: np.load(io.BytesIO(data)) for key, data in members.items() if key.endswith(".npy")}
        member, nodes = next((key, array) for key, array in arrays.items() if array.dtype.names)
        nodes[field][0] = value
        np.save(buffer := io.BytesIO(), nodes)
        members[member] = buffer.getvalue()

    save(fit_classifier(name), path)
    edit_file(path, corrupt_node, update_checksum=True)
    with pytest.raises(ValueError, match="edited or damaged") as raised:
        load(path)
    assert cause in str(raised.value.__cause__)


@pytest.mark.parametrize("name", ["tree", "forest", "histogram"])
def test_inconsistent_feature_count_is_rejected(name, path):
    model = fit_classifier(name)
    model.steps_[-1].n_features_in_ = 1
    save(model, path)
    with pytest.raises(ValueError, match="edited or damaged"):
        load(path)
