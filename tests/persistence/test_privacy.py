"""A model file describes no fewer than five people."""

import io
from contextlib import nullcontext

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.tree import DecisionTreeClassifier

from lale_orbis import Orbis, OrbisClassifier, load, save
from lale_orbis.datasets import make_loans
from lale_orbis.learners import TablePreparation
from lale_orbis.persistence.privacy import PrivacyWarning
from lale_orbis.persistence.serialization import read_archive, write_archive

pytestmark = pytest.mark.filterwarnings("ignore", "error::lale_orbis.persistence.privacy.PrivacyWarning")

X, y, INFO = make_loans(500)
INFO["protected_attributes"] = INFO["protected_attributes"][:1]
X = X.assign(contact=["ann@example.org", *["by post", "by phone"] * 249, "bo@example.org"])


def fit_classifier(*steps, rows=X, **settings):
    return OrbisClassifier(make_pipeline(*steps), **INFO | settings, random_state=0).fit(rows, y)


def read_content(path):
    return b"".join(read_archive(path).values())


def read_arrays(path):
    return [np.load(io.BytesIO(data)) for name, data in read_archive(path).items() if name.endswith(".npy")]


@pytest.mark.parametrize(
    "learner", [LogisticRegression(), RandomForestClassifier(2, min_samples_leaf=40, oob_score=True)]
)
def test_file_has_no_per_row_arrays(learner, path):
    model = fit_classifier(TablePreparation(), learner)
    save(model, path)
    assert max(array.size for array in read_arrays(path)) < 100 < len(model.parents_)


def test_small_group_name_and_size_are_omitted(path):
    rows = X.assign(sex=["Zorblan", "Zorblan", *X.sex[2:]])
    settings = {"protected_attributes": [{"feature": "sex"}], "group_shift": {"sex=Zorblan": 0.1}}
    model = fit_classifier(TablePreparation(), LogisticRegression(), rows=rows, method="weight", **settings)
    save(model, path)
    assert b"Zorblan" not in read_content(path)
    assert load(path).sizes_.equals(model.sizes_.drop("sex=Zorblan"))
    assert (load(path).decision_function(X) == model.decision_function(X)).all()


@pytest.mark.parametrize("learner", [LGBMClassifier(verbose=-1), HistGradientBoostingClassifier(max_iter=3)])
def test_boosting_omits_column_maximum(learner, path):
    rows = X[["sex"]].assign(income=[987654321.0, *X.amount[1:].rank().floordiv(10)])
    save(fit_classifier(learner, rows=rows, method="weight"), path)
    assert b"987654321" not in read_content(path)
    assert all(array.max(initial=0) < 1e6 for array in read_arrays(path) if array.dtype == float)


def test_pooling_encoder_is_anonymized_without_changing_scores(path):
    encoder = OneHotEncoder(min_frequency=5, handle_unknown="infrequent_if_exist")
    model = fit_classifier(
        make_column_transformer((encoder, ["contact"])), LogisticRegression(), method="weight"
    )
    save(model, path)
    assert b"example.org" not in read_content(path) and b"by post" in read_content(path)
    assert (load(path).decision_function(X) == model.decision_function(X)).all()


@pytest.mark.parametrize(
    ("steps", "remedy"),
    [
        ([make_column_transformer((OneHotEncoder(), ["contact"])), LogisticRegression()], "min_frequency=5"),
        ([make_column_transformer((OrdinalEncoder(), ["contact"])), LogisticRegression()], "use Prepare"),
        ([TablePreparation(), DecisionTreeClassifier()], "min_samples_leaf=5"),
        ([LGBMClassifier(verbose=-1, n_estimators=2)], "put Prepare before it"),
    ],
)
def test_disclosing_step_emits_a_warning_with_a_remedy(steps, remedy, path):
    rows = X[["sex", "income", "contact"]].astype({"contact": "category"})
    with pytest.warns(PrivacyWarning, match=remedy):
        save(fit_classifier(*steps, rows=rows, method="weight"), path)


@pytest.mark.parametrize(
    "parameters",
    [
        {"method": "weight", "group_shift": {"sex=Zorblan": 0.1, "sex=Female": 0.5}},
        {
            "method": "relabel",
            "group_benefits": dict.fromkeys(["sex=Zorblan", "sex=Female", "sex=Male"], (0, 0.1)),
        },
    ],
    ids=lambda parameters: parameters["method"],
)
def test_small_group_name_is_omitted_from_operator_parameters(parameters, path):
    rows = X.assign(sex=["Zorblan", "Zorblan", *X.sex[2:].fillna("Male")])
    info = INFO | {"protected_attributes": [{"feature": "sex"}]}
    trained = Orbis(**info, **parameters, random_state=0).fit(rows, y)
    save(trained, path)
    assert b"Zorblan" not in read_content(path)
    assert (load(path).predict_score(X) == trained.predict_score(X)).all()


@pytest.mark.parametrize("vectorizer_type", [CountVectorizer, TfidfVectorizer])
@pytest.mark.parametrize("min_df", [1, 4, 0.001, 5])
def test_vectorizer_warns_unless_it_drops_rare_terms(vectorizer_type, min_df, path):
    columns = make_column_transformer((vectorizer_type(min_df=min_df), "contact"))
    model = fit_classifier(columns, LogisticRegression(), method="weight")
    with nullcontext() if min_df == 5 else pytest.warns(PrivacyWarning, match="min_df=5"):
        save(model, path)
    assert (b"example" in read_content(path)) == (min_df < 4)
    assert (load(path).predict_score(X) == model.predict_score(X)).all()


def test_loaded_vectorizer_cannot_open_files(path):
    columns = make_column_transformer((CountVectorizer(min_df=5), "contact"))
    save(fit_classifier(columns, LogisticRegression(), method="weight"), path)
    members = read_archive(path)
    members["schema.json"] = members["schema.json"].replace(rb'"\"content\""', rb'"\"filename\""')
    write_archive(members, path)
    with pytest.raises(ValueError, match="vectorizer"):
        load(path)
