"""The coded forms, and what holds for all forms: privacy, special codes and unfamiliar values."""

import pickle
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from lale_orbis.learners import TablePreparation, make_learner, stacked

FORMS = ["onehot", "linear", "trees"]
pytestmark = pytest.mark.filterwarnings("ignore::lale_orbis.learners.UnfamiliarValuesWarning")


def make_applicants(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "score": rng.normal(650, 60, n_rows).round(),
            "income": rng.lognormal(10.5, 0.8, n_rows).round(2),
            "debt": np.where(rng.random(n_rows) < 0.1, np.nan, rng.random(n_rows)),
            "job": rng.choice(["Self-employed", "Clerk", "Nurse"], n_rows),
        }
    )
    return X, rng.logistic(size=n_rows) < (X.score - 650) / 30


def collect_stored_numbers(preparation):
    parts = [asdict(part) for part in preparation.summaries_ + preparation.codings_]
    values = [value for part in parts for name, value in part.items() if name != "keys" and value is not None]
    return np.concatenate([np.ravel(value).astype(float) for value in values])


@pytest.mark.parametrize("form", FORMS)
def test_fit_transform_equals_fit_then_transform(form):
    X, _ = make_applicants(500)
    transformed = TablePreparation(form=form).fit_transform(X)
    np.testing.assert_array_equal(
        np.asarray(transformed), np.asarray(TablePreparation(form=form).fit(X).transform(X))
    )


@pytest.mark.parametrize("form", FORMS)
def test_rows_can_be_selected_stacked_and_pickled(form):
    prepared = TablePreparation(form=form).fit_transform(make_applicants(300)[0], people=np.arange(300) // 2)
    restored = pickle.loads(pickle.dumps(stacked(prepared[np.arange(100)], prepared[np.arange(100, 300)])))
    assert len(restored) == 300
    np.testing.assert_array_equal(np.asarray(restored), np.asarray(prepared))


@pytest.mark.parametrize("form", FORMS)
def test_single_row_is_encoded_as_in_a_batch(form):
    X = make_applicants(200)[0].assign(
        day=pd.date_range("2020", periods=200),
        count=pd.array([1, 2, None, 4] * 50, dtype="Int64"),
        code=pd.Categorical([1.5, 2, None, 2] * 50),
        flag=[True, False] * 100,
        band=["<10", "10-<20", "25", None] * 50,
    )
    preparation = TablePreparation(form=form).fit(X)
    single_rows = [np.asarray(preparation.transform(X.iloc[[row]]))[0] for row in range(12)]
    np.testing.assert_array_equal(single_rows, np.asarray(preparation.transform(X))[:12])


def test_single_row_fast_path_agrees_with_batch_on_loans(loan_table):
    X = loan_table[0]
    preparation, rows = TablePreparation(form="trees").fit(X[:1000]), X[1000:1100]
    single_rows = [preparation.transform(rows.iloc[[index]]).codes for index in range(len(rows))]
    assert np.array_equal(np.concatenate(single_rows), preparation.transform(rows).codes)


@pytest.mark.parametrize(
    "ordered",
    [
        ["<20%", "20%-<30%", "30%-<36%", "36", "42", "49", "50%-60%", ">60%"],
        ["[0-10)", "[10-20)", "[90-100)", "[100-110)"],
        ["< 1 year", "1 year", "2 years", "10+ years"],
        ["Under $9,000", "$9,000 to $24,999", "$25,000 or more"],
    ],
)
def test_bands_keep_their_order(ordered):
    X = pd.DataFrame({"band": [*ordered, "Exempt"] * 5})
    codes = TablePreparation(form="trees").fit_transform(X).codes[: len(ordered) + 1, 0]
    assert codes.tolist() == [*range(1, len(ordered) + 1), 0]


@pytest.mark.parametrize("codes", [["1-5", "2-7", "3-4"], ["01-02", "03-04", "05-06"], ["1", "2", "3"]])
def test_codes_are_not_bands(codes):
    assert TablePreparation(form="trees").fit(pd.DataFrame({"code": codes * 5})).summaries_[0].keys == codes


@pytest.mark.parametrize("form", FORMS)
def test_no_stored_value_discloses_one_person(form):
    X = make_applicants(300)[0].assign(email=[f"person{number}@example.com" for number in range(300)])
    X.loc[:19, "income"] = 999999999
    X.loc[20, "income"] = top = 1234567.89
    people = np.arange(300).repeat(6)
    preparation = TablePreparation(form=form).fit(X.iloc[people], people=people)
    assert preparation.summaries_[-1].keys == []
    stored = collect_stored_numbers(preparation)
    assert not np.isin(X.income[20:], stored).any()
    assert not np.isclose(stored, top, rtol=0.2).any()
    assert not np.isclose(
        2 * stored - 999999999, top, rtol=0.2
    ).any()  # Recovered from the edge between them.
    for name, summary in zip(["score", "income", "debt"], preparation.summaries_, strict=False):
        assert np.unique(summary.encode_values(X[name].to_numpy()), return_counts=True)[1].min() >= 5


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("code", "share"), [(999999999, 0.06), (-9999, 0.3), (999999999, 0.001)])
def test_special_code_costs_no_more_auc_than_missing_value(form, code, share):
    X, y = make_applicants(4000)
    is_coded = np.random.default_rng(1).random(4000) < share

    def compute_auc(fill_value):
        filled = X.assign(score=X.score.mask(is_coded, fill_value))
        model = make_pipeline(TablePreparation(form=form), make_learner("logistic")).fit(
            filled[:2000], y[:2000]
        )
        return roc_auc_score(y[2000:], model.decision_function(filled[2000:]))

    assert compute_auc(code) > compute_auc(np.nan) - 0.005 > 0.75


def test_all_frequent_categories_are_kept_and_learned():
    rng = np.random.default_rng(0)
    codes = rng.integers(20_000, size=240_000)
    y = rng.random(len(codes)) < np.where(codes % 2, 0.9, 0.1)
    prepared = TablePreparation(form="linear").fit_transform(pd.DataFrame({"code": pd.Categorical(codes)}))
    assert prepared.codes.nbytes == 2 * len(codes)
    assert (
        make_learner("logistic").fit(prepared[:200_000], y[:200_000]).score(prepared[200_000:], y[200_000:])
        > 0.88
    )


@pytest.mark.parametrize("form", FORMS)
def test_unfamiliar_values_are_flagged_with_few_false_positives(form):
    preparation, new = (
        TablePreparation(form=form).fit(make_applicants(2000)[0]),
        make_applicants(5000, seed=1)[0],
    )
    assert preparation.unfamiliar(new).any(axis=1).mean() < 0.003
    unusual_rows = pd.DataFrame(
        {
            "score": [-999, np.nan, 650, 650],
            "income": [4e4, 4e4, -999, 4e4],
            "debt": [0.5, np.nan, 0.5, 50],
            "job": ["Self employed", " CLERK", None, "Pilot"],
        },
        index=list("abcd"),
    )
    flags = preparation.unfamiliar(unusual_rows)
    assert flags.index.equals(unusual_rows.index)
    assert flags.to_numpy().tolist() == [[1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 1]]


def test_among_many_rare_categories_only_a_misspelling_is_unfamiliar():
    X = pd.DataFrame({"job": ["Self-employed"] * 50 + [f"job {letter}" for letter in "abcdefghij"]})
    flags = TablePreparation().fit(X).unfamiliar(pd.DataFrame({"job": ["Self employed", "Pilot"]}))
    assert flags.job.tolist() == [True, False]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("learner", ["logistic", "boosting"])
def test_any_column_name_works_with_pandas_output(form, learner):
    X, y = make_applicants(300)
    X = X.rename(columns={"income": 'income, "gross" [$]'})
    model = make_pipeline(TablePreparation(form=form), make_learner(learner))
    expected = model.fit(X, y).predict_proba(X)
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"form": "trees", "monotonic_cst": {"job": 1}}, "monotonic_cst.*'job'"),
        ({"form": "trees", "monotonic_cst": {"incme": 1}}, "'incme'"),
        ({"form": "trees", "monotonic_cst": {"income": 2}}, "monotonic_cst=.*2"),
        ({"monotonic_cst": {"income": 1}}, "monotonic_cst.*form='onehot'"),
    ],
)
def test_invalid_monotonic_constraint_raises(settings, pattern):
    with pytest.raises(ValueError, match=pattern):
        TablePreparation(**settings).fit(make_applicants(50)[0])


def test_different_text_stays_different():
    X = pd.DataFrame({"code": ["038.9", "38.9"] * 5, "age": [20.0, 90.0] * 5})
    assert TablePreparation().fit(X).summaries_[0].keys == ["038.9", "38.9"]
