import numpy as np
import pandas as pd
import pytest

from lale_orbis import datasets
from lale_orbis.checks import screen_columns
from lale_orbis.groups import Groups


@pytest.fixture(scope="module")
def screen():
    """A function that screens the loans with added columns, and which loans are approved."""
    X, y, info = datasets.make_loans(2000)
    groups, approved = Groups.of(X, info["protected_attributes"]), (y == "approved").to_numpy()
    return lambda columns, **options: screen_columns(
        X.assign(**columns), groups, approved, **options
    ), approved


@pytest.mark.parametrize("stem", ["prediction", "offer"])
def test_prediction_outputs_are_excluded_under_any_name(screen, stem):
    screen_loans, _ = screen
    reason = "reason_1" if stem == "prediction" else "offer_reason_1"
    outputs = [stem, f"{stem}_probability", f"{stem}_score", f"{stem}_unfamiliar", reason]
    columns = dict.fromkeys([*outputs, "bureau", "bureau_score"], np.random.default_rng(1).random(2000))
    assert list(screen_loans(columns).excluded) == outputs


def test_reason_column_without_predictions_is_feature(screen):
    assert screen[0]({"reason_1": ["car", "home"] * 1000}).excluded == {}


def test_outcome_records_are_ambiguous_but_measurements_are_not(screen):
    screen_loans, approved = screen
    rng = np.random.default_rng(1)
    records = {
        "paid_out": pd.Series(rng.random(2000)).where(approved),
        "payout": approved * rng.lognormal(8, 1, 2000),
        "status": np.where(approved, "open", "closed"),
        "balance": 6 * approved + rng.normal(size=2000),
    }
    measurement = np.empty(2000)
    measurement[np.argsort(approved)] = np.sort(rng.normal(size=2000))
    screening = screen_loans(records | {"reading": measurement})
    assert {leak.column for leak in screening.leaks} == {*records, "reading"}
    assert set(screening.excluded) == set(records) and len(screening.ambiguities) == len(records)

    screening = screen_loans(records, keep_features=list(records))
    assert set(screening.kept) == set(records) and not screening.excluded and not screening.ambiguities


def test_a_person_code_that_predicts_the_label_is_an_identifier_and_no_leak():
    rng = np.random.default_rng(0)
    codes = np.append(rng.integers(60, 80, size=300), rng.integers(8, size=1500) * 7)
    sex, favorable = (rng.random((2, 80)) < 0.5)[:, codes]
    frame = pd.DataFrame({"customer": codes, "sex": sex, "income": rng.normal(size=len(codes))})
    screening = screen_columns(frame, Groups.of(frame, [{"feature": "sex"}]), favorable, has_person_ids=True)
    assert screening.excluded == {"customer": "is an identifier"} and not screening.leaks
