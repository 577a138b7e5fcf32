import pickle
import shutil
from copy import copy, deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from hypothesis import example, given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import AdaBoostClassifier
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from lale_orbis import OrbisClassifier, ParityClassifier, load, persistence, save
from lale_orbis.datasets import make_loans
from lale_orbis.learners import make_learner

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore::lale_orbis.FairnessWarning",
    "ignore::lale_orbis.PrivacyWarning",
)

X, y, _ = make_loans(500)
INFO = {
    "favorable_labels": ["approved"],
    "protected_attributes": [{"feature": "sex", "reference_group": ["Male"]}],
}
SAVED = Path(__file__).parents[1] / "files" / "saved"


def make_prepared_pipeline(*steps):
    return make_pipeline(make_learner("prepare"), *steps)


@pytest.fixture(scope="module")
def model():
    return OrbisClassifier(make_prepared_pipeline(make_learner("logistic")), **INFO, random_state=0).fit(X, y)


def assert_round_trips(model, path):
    save(model, path)
    assert (load(path).predict(X) == model.predict(X)).all()
    assert (load(path).decision_function(X) == model.decision_function(X)).all()


@pytest.mark.parametrize(
    ("learner", "repair"),
    [
        (learner, repair)
        for learner in ("logistic", "linear_svm", "boosting", "mlp")
        for repair in ("smote", "crossover", "weight", "relabel", "parity")
        if (learner, repair) != ("linear_svm", "parity")  # it has no probabilities
    ],
)
def test_each_default_learner_and_repair_round_trips(learner, repair, path):
    learner = make_prepared_pipeline(make_learner(learner))
    model = (
        ParityClassifier(learner, **INFO, cv=2)
        if repair == "parity"
        else OrbisClassifier(learner, **INFO, method=repair)
    )
    assert_round_trips(model.set_params(random_state=0).fit(X, y), path)


def test_sklearn_pipeline_round_trips(path):
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["income"]),
        (OneHotEncoder(), ["region"]),
        ("passthrough", ["amount"]),
    )
    assert_round_trips(
        OrbisClassifier(make_pipeline(columns, GaussianNB()), **INFO, random_state=0).fit(X, y), path
    )


def test_search_and_trained_operator_round_trip(path):
    from lale_orbis import Logistic, Orbis, OrbisSearch, Prepare

    search = OrbisSearch(Prepare >> Logistic, **INFO, max_evals=2, n_jobs=1, random_state=0).fit(X, y)
    for trained in search, search.get_pipeline(), Orbis(estimator=Prepare() >> Logistic(), **INFO).fit(X, y):
        assert_round_trips(trained, path)


def test_skops_reads_the_file(path):
    """The format is skops', so its own reader is an oracle for our writer."""
    learner = make_prepared_pipeline(
        LGBMClassifier(n_estimators=5, verbose=-1, class_weight={True: 2, False: 1})
    )
    model = OrbisClassifier(learner, **INFO | {"favorable_labels": [True]}).fit(X, y == "approved")
    save(model, path)
    from_skops = skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))["model"]
    for loaded in from_skops, load(path):
        assert (loaded.decision_function(X) == model.decision_function(X)).all()
        assert repr(loaded.estimator[-1].class_weight) == "{True: 2, False: 1}"


KEYS = st.booleans() | st.integers(2, 99) | st.text("ab _", max_size=3) | st.just(np.int64(-1)) | st.just(0.5)
ARRAYS = st.sampled_from(
    [np.eye(2), np.array(["a", None]), np.array([["a"], [1]], dtype=object), np.float32(1)]
)
BUILTIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | ARRAYS,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS.filter(lambda key: key != ""), inner)
    ),
    max_leaves=8,
)


@given(BUILTIN_DATA)
@example([{3}, pd.Index(["a"], name="b"), slice(1, 2), np.dtype(object), np.str_("a"), np.bool_(False)])
@example({"__loader__": 1, "content": {"income": {"decimal": ","}}})
def test_builtin_and_numpy_data_round_trips(model, tmp_path_factory, data):
    path, annotated = tmp_path_factory.getbasetemp() / "plain.skops", copy(model)
    annotated.written_as_ = data
    save(annotated, path)
    assert repr(load(path).written_as_) == repr(data)


def test_output_is_deterministic(model, path):
    save(model, path)
    first = path.read_bytes()
    save(deepcopy(model), path)
    assert path.read_bytes() == first


def test_shared_object_is_stored_once_and_not_stored_is_respected(model, path, monkeypatch):
    monkeypatch.setattr(OrbisClassifier, "NOT_STORED", ("cache_",), raising=False)
    annotated = copy(model)
    annotated.written_as_, annotated.cache_ = model.steps_[0], print
    save(annotated, path)
    loaded = load(path)
    assert loaded.written_as_ is loaded.steps_[0] and not hasattr(loaded, "cache_")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([KNeighborsClassifier()], "KNeighborsClassifier.*training rows"),
        ([SVC()], "SVC.*training rows"),
        ([AdaBoostClassifier(n_estimators=2)], "AdaBoostClassifier.*allowlist"),
        ([FunctionTransformer(np.tanh), GaussianNB()], "tanh.*allowlist"),
    ],
)
def test_disallowed_step_is_named_in_the_error(steps, message, path):
    path.write_text("earlier")
    with pytest.raises(ValueError, match=message):
        save(OrbisClassifier(make_prepared_pipeline(*steps), **INFO, method="crossover").fit(X, y), path)
    assert path.read_text() == "earlier"


def test_only_fitted_fair_classifiers_are_saved(path):
    for invalid in OrbisClassifier(**INFO), GaussianNB().fit([[0], [1]], [0, 1]):
        with pytest.raises(ValueError, match=type(invalid).__name__):
            save(invalid, path)


def test_truncated_or_corrupt_file(model, path):
    save(model, path)
    data = path.read_bytes()
    for broken in b"", data[:50], data[:-30], data[:150] + bytes(40) + data[190:]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="truncated"):
            load(path)


@pytest.mark.parametrize(
    "data",
    [b"a,b\n1,2\n", pickle.dumps(GaussianNB()), skops.io.dumps(GaussianNB()), skops.io.dumps([1])],
    ids=range(4),
)
def test_file_of_another_format(data, path):
    path.write_bytes(data)
    with pytest.raises(ValueError, match="not a lale-orbis model"):
        load(path)


def test_file_of_a_newer_version(path):
    skops.io.dump({"format": persistence.FORMAT, "version": persistence.VERSION + 1, "model": SVC()}, path)
    with pytest.raises(ValueError, match=f"format {persistence.VERSION + 1}"):
        load(path)


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        ("FunctionNode", "builtins.print"),
        ("TypeNode", "lightgbm.basic.Booster"),
        ("ConstructorFromReduceNode", "lightgbm.basic.Booster"),
        ("ObjectNode", "sklearn.svm._classes.SVC"),  # which skops itself trusts
    ],
)
def test_disallowed_type_is_rejected_before_decoding(loader, name, model, path, edit_file, monkeypatch):
    save(model, path)
    module, _, class_name = name.rpartition(".")
    node = {"__loader__": loader, "__module__": module, "__class__": class_name}
    edit_file(path, lambda content, _: content.update(written_by=node), update_checksum=True)
    monkeypatch.setattr(
        persistence.serialization, "NodeReader", lambda *_: pytest.fail("The file was built.")
    )
    with pytest.raises(ValueError, match=f"{name}.*allowlist"):
        load(path)


def get_model_attributes(content):
    return content["model"]["content"]["content"]


def rename_features(content, _):
    get_model_attributes(content)["columns_"] = get_model_attributes(content).pop("features_")


def move_threshold(content, _):
    get_model_attributes(content)["decision_threshold"]["content"] = "0.7"


def drop_array(_, members):
    del members[next(name for name in members if name.endswith(".npy"))]


def set_format_version_1(content, _):
    content["version"]["content"] = "1"


@pytest.mark.parametrize("change", [rename_features, move_threshold, drop_array, set_format_version_1])
def test_edited_file(change, model, path, edit_file):
    save(model, path)
    edit_file(path, change)
    with pytest.raises(ValueError, match="edited"):
        load(path)


@pytest.mark.parametrize("change", [rename_features, drop_array])
def test_edited_file_of_format_1(change, path, edit_file):
    shutil.copy(SAVED / "format-1-orbis-svm.skops", path)
    edit_file(path, change)
    with pytest.raises(ValueError, match="edited"):
        load(path)
