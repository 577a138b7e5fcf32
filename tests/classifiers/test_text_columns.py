"""Free text in the classifiers and the search: declared, undeclared, or vectorized by the user's pipeline."""

import pickle
import zipfile
from operator import itemgetter

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from lale_orbis import FairDecisionClassifier, OrbisClassifier, OrbisSearch, load, save
from lale_orbis.classifiers.columns import HiddenColumnWarning
from lale_orbis.learners import make_learner
from lale_orbis.learners.averages import AverageClassifier

INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex"}]}
TEXT = INFO | {"text_features": ["note"], "random_state": 0}
REVEALING = {"note:she", "note:he", "note:sorority"}
pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.classifiers.columns.HiddenColumnWarning")


def make_notes(row_count=600, seed=0):
    """Income alone decides about 60% of the rows correctly, and the note about 90%."""
    rng = np.random.default_rng(seed)
    is_female, is_reliable = rng.random((2, row_count)) < [[0.4], [0.6]]
    terms = np.column_stack(
        [
            np.where(is_female, "She", "He"),
            np.where(is_reliable, "reliable", "late"),
            np.where(is_female & (rng.random(row_count) < 0.1), "sorority", ""),
            rng.choice([f"word{index}" for index in range(50)], (row_count, 6)),
        ]
    )
    X = pd.DataFrame({"sex": np.where(is_female, "F", "M"), "income": rng.normal(size=row_count)})
    y = X.income + 6 * is_reliable - 3 + rng.logistic(size=row_count) > 0
    return X.assign(note=[" ".join(row) for row in terms]), y.astype(int).rename("approved")


def make_prepared(learner, form):
    return make_pipeline(make_learner("prepare", form=form), make_learner(learner))


def assert_reads_text_but_not_sex(model):
    X, y = make_notes(seed=1)
    assert (model.predict(X) == y).mean() > 0.85
    assert set(model.hidden_features_) == REVEALING
    swapped = X.assign(note=X.note.str.replace("He ", "She sorority "))
    np.testing.assert_array_equal(model.predict_score(swapped), model.predict_score(X))


@pytest.mark.parametrize(
    "parameters",
    [
        {"method": "weight"},
        {"method": "smote"},
        {"method": "crossover", "sampling_strategy": "mixed"},
        {"method": "relabel", "estimator": make_prepared("logistic", "linear")},
        {"method": "smote", "estimator": make_prepared("linear_svm", "onehot")},
        {"estimator": AverageClassifier([make_prepared("logistic", form) for form in ("onehot", "trees")])},
    ],
)
def test_every_repair_and_learner_reads_declared_text(parameters):
    assert_reads_text_but_not_sex(OrbisClassifier(**TEXT, **parameters).fit(*make_notes()))


def test_array_columns_are_declared_by_index():
    X, y = make_notes()
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": 0}], "text_features": [2]}
    model = OrbisClassifier(**info, method="weight").fit(X.to_numpy(), y)
    assert "2:she" in model.hidden_features_ and model.score(X.to_numpy(), y) > 0.85


def test_search_tokenizes_each_row_once(monkeypatch):
    texts, decode = [], CountVectorizer.decode
    monkeypatch.setattr(
        CountVectorizer, "decode", lambda self, text: texts.append(text) or decode(self, text)
    )
    search = OrbisSearch(**TEXT, n_jobs=1).fit(*make_notes())
    assert 600 <= len(texts) <= 601
    assert_reads_text_but_not_sex(search)


def test_saved_model_has_no_rare_term_and_gives_reasons(tmp_path):
    X, y = make_notes()
    X.loc[:19, "note"] += " zebulon"
    people = np.append(np.arange(20) // 5, np.arange(20, 600))  # Four persons share that term.
    model = OrbisClassifier(**TEXT, method="weight").fit(X, y, people=people)
    save(model, tmp_path / "model.skops")
    with zipfile.ZipFile(tmp_path / "model.skops") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"reliable" in content and b"zebulon" not in content + pickle.dumps(model)
    loaded = load(tmp_path / "model.skops")
    np.testing.assert_array_equal(loaded.predict_score(X), model.predict_score(X))
    totals = loaded.contributions(X).sum(axis=1) + loaded.reference_score_
    np.testing.assert_allclose(totals, model.predict_score(X), atol=1e-6)
    assert (loaded.reasons(X).reason_1.dropna() == "note").mean() > 0.9


def test_terms_that_reveal_the_group_only_together_are_hidden():
    X, y = make_notes(2000)
    rng = np.random.default_rng(0)
    rates = np.where((X.sex == "F").to_numpy()[:, None] == (np.arange(40) % 2 == 0), 0.3, 0.1)
    X["note"] += [
        " " + " ".join(f"hobby{index}" for index in np.flatnonzero(row))
        for row in rng.random(rates.shape) < rates
    ]
    model = OrbisClassifier(**TEXT, method="weight").fit(X, y)

    def compute_auc(terms):
        classifier = make_pipeline(TfidfVectorizer(vocabulary=terms), LogisticRegression())
        return cross_val_score(classifier, X.note, X.sex, scoring="roc_auc").mean()

    assert compute_auc([f"hobby{index}" for index in range(40)]) > 0.9
    terms = model.steps_[0].summaries_[1].terms
    assert compute_auc(terms) < 0.78 and {"reliable", "late"} <= set(terms)


@pytest.mark.parametrize(
    ("parameters", "hidden", "kept"),
    [
        ({"keep_features": ["note:sorority"]}, {"note:she", "note:he"}, {"note:sorority"}),
        ({"keep_features": ["note"]}, set(), REVEALING),
        ({"redact": False}, set(), set()),
    ],
)
def test_revealing_terms_can_be_kept(parameters, hidden, kept):
    model = OrbisClassifier(**TEXT, **parameters, method="weight").fit(*make_notes())
    assert (set(model.hidden_features_), set(model.kept_features_)) == (hidden, kept)
    assert "sorority" in model.steps_[0].summaries_[-1].terms


def test_undeclared_text_is_told_from_an_identifier():
    X, y = make_notes()
    X["name"] = [f"Ann Smith{row}" for row in range(len(X))]
    X.loc[:30, "note"] = "no comment was given"
    with pytest.warns(HiddenColumnWarning, match="'note' .*text_features"):
        model = OrbisClassifier(**INFO, method="weight").fit(X, y)
    assert "identifier" in model.hidden_features_["name"]


@pytest.mark.parametrize("column", ["sex", "income"])
def test_text_features_rejects_other_columns(column):
    with pytest.raises(ValueError, match=f"'{column}'.*text_features"):
        OrbisClassifier(**INFO, text_features=[column]).fit(*make_notes())


@pytest.mark.parametrize(
    "steps",
    [
        [make_column_transformer((TfidfVectorizer(), "note"))],
        [make_column_transformer((TfidfVectorizer(), 2))],
        [
            make_column_transformer(
                (make_pipeline(FunctionTransformer(np.ravel), TfidfVectorizer()), ["note"])
            )
        ],
        [FunctionTransformer(itemgetter("note")), HashingVectorizer(n_features=512)],
    ],
)
def test_own_vectorizer_keeps_the_column_however_it_is_selected(steps):
    learner = make_pipeline(*steps, LogisticRegression())
    assert_reads_text_but_not_sex(OrbisClassifier(learner, **INFO, random_state=0).fit(*make_notes()))


def test_vectorizer_in_a_lale_pipeline_keeps_the_column():
    from lale.lib import lale, sklearn

    learner = lale.Project(columns=["note"]) >> sklearn.TfidfVectorizer() >> sklearn.LogisticRegression()
    assert_reads_text_but_not_sex(OrbisClassifier(learner, **INFO, random_state=0).fit(*make_notes()))


def test_own_vectorizer_in_a_search_and_prefit():
    learner = make_pipeline(make_column_transformer((TfidfVectorizer(), "note")), LogisticRegression())
    search = OrbisSearch(learner, **INFO, max_evals=2, n_jobs=1, random_state=0)
    assert_reads_text_but_not_sex(search.fit(*make_notes()))
    prefit = FairDecisionClassifier(learner.fit(*make_notes(seed=2)), **INFO, cv="prefit")
    assert_reads_text_but_not_sex(prefit.fit(*make_notes()))
