import os

import pytest

from lale_orbis import datasets, metrics

requires_data = pytest.mark.skipif(not os.environ.get("LALE_ORBIS_DATA"), reason="LALE_ORBIS_DATA is not set")

# Rows, class imbalance and disparate impact in Table 1 of the ORBIS paper.
TABLE_1 = {
    "ricci": (118, 0.90, 0.50),
    "tae": (151, 0.50, 1.74),
    "creditg": (1_000, 0.43, 0.75),
    "titanic": (1_309, 0.62, 0.26),
    "compas_violent": (3_377, 0.21, 0.82),
    "compas": (5_278, 0.89, 0.69),
    "speeddating": (8_378, 0.20, 0.85),
    "nursery": (12_960, 0.45, 0.46),
    "meps19": (15_830, 0.21, 0.49),
    "meps20": (17_570, 0.21, 0.49),
    "bank": (45_211, 0.13, 0.84),
    "adult": (48_842, 0.31, 0.23),
}


@requires_data
@pytest.mark.parametrize("variant", ["default", "paper"])
@pytest.mark.parametrize("name", TABLE_1)
def test_table_1_of_paper_is_reproduced(name, variant):
    X, y, info = datasets.load(name, variant)
    larger, smaller = y.value_counts()
    impact = metrics.disparate_impact(**info).score_data(y_pred=y, X=X)
    assert (len(X), round(smaller / larger, 2), round(impact, 2)) == TABLE_1[name]


@requires_data
@pytest.mark.parametrize("name", datasets.names())
def test_disparate_impact_matches_lale(name):
    lale_fairness = pytest.importorskip("lale.lib.aif360")
    X, y, info = datasets.load(name)
    X, y = X.iloc[:: 1 + len(X) // 2000], y.iloc[:: 1 + len(X) // 2000]
    expected = lale_fairness.disparate_impact(**info).score_data(y_pred=y, X=X)
    assert metrics.disparate_impact(**info).score_data(y_pred=y, X=X) == pytest.approx(expected)


@requires_data
@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("ricci", {"Combine", "Written"}),
        ("titanic", {"boat", "body"}),
        ("bank", {"V12"}),
        ("adult", {"fnlwgt"}),
    ],
)
def test_only_paper_variant_has_leaks_and_weights(name, dropped):
    assert set(datasets.load(name, "paper")[0]) - set(datasets.load(name)[0]) == dropped


@requires_data
def test_codes_are_categorical_and_none_is_not_missing():
    dtypes = datasets.load("meps19")[0].dtypes.astype(str)
    assert list(dtypes[["REGION", "AGE", "RACE"]]) == ["category", "int64", "str"]
    assert "PERWT15F" not in dtypes
    assert datasets.load("creditg")[0].notna().all(axis=None)


@requires_data
def test_diabetes_person_ids_are_not_features():
    X, y, _ = datasets.load("diabetes")
    patients = datasets.people("diabetes")
    assert (len(X), patients.nunique(), round((y == "<30").mean(), 2)) == (101_766, 71_518, 0.11)
    assert patients.index.equals(X.index) and not {"patient_nbr", "encounter_id"} & set(X)
    assert X.race.isna().sum() == 2273
    assert list(X.dtypes.astype(str)[["diag_1", "race", "admission_type_id"]]) == [
        "category",
        "str",
        "category",
    ]
    assert datasets.people("adult") is None


def test_unknown_name_or_variant_is_rejected():
    with pytest.raises(ValueError, match=r"'adlut'.*adult"):
        datasets.load("adlut")
    with pytest.raises(ValueError, match=r"variant.*'raw'"):
        datasets.load("loans", variant="raw")
