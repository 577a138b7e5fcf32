import numpy as np
import pandas as pd
import pytest

from lale_orbis import datasets
from lale_orbis.checks import find_copies


def make_survey(person_count, question_count, seed=0, correlation=0.5):
    """Return correlated answers from 1 to 5 with a sex, and a rare outcome."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(person_count, 1))
    answers = correlation * latent + (1 - correlation**2) ** 0.5 * rng.normal(
        size=(person_count, question_count)
    )
    frame = pd.DataFrame((3 + 1.2 * answers).round().clip(1, 5)).assign(
        sex=rng.choice(["F", "M"], person_count)
    )
    return frame, latent[:, 0] + rng.normal(size=person_count) > 1.2


@pytest.mark.parametrize("question_count", [4, 6, 12])
@pytest.mark.parametrize("fraction", [1, 0.75])
def test_repeated_table_is_detected(question_count, fraction):
    frame, favorable = make_survey(400, question_count)
    rows = np.random.default_rng(0).permutation(2000)[: int(2000 * fraction)] % 400
    codes = find_copies(frame.iloc[rows], favorable[rows])
    assert pd.Series(codes).groupby(rows).nunique().max() == 1
    assert codes.max() + 1 >= len(frame.iloc[rows].drop_duplicates())


@pytest.mark.parametrize(("row_count", "duplicate_count"), [(1000, 50), (1000, 1000), (100_000, 5000)])
def test_appended_rows_are_detected(row_count, duplicate_count):
    X, y, _ = datasets.make_loans(row_count)
    rows = np.r_[:row_count, :duplicate_count]
    np.testing.assert_array_equal(find_copies(X.iloc[rows], (y == "approved").to_numpy()[rows]), rows)


def test_coarse_table_appended_to_itself_is_detected():
    frame, favorable = make_survey(2000, 3)
    assert find_copies(pd.concat([frame, frame]), np.tile(favorable, 2)).max() + 1 == 2000


@pytest.mark.parametrize("row_count", [200, 3000, 30_000])
@pytest.mark.parametrize("question_count", [0, 1, 3, 6, 10])
@pytest.mark.parametrize("correlation", [0, 0.9])
def test_coincidentally_equal_rows_are_not_duplicates(row_count, question_count, correlation):
    frame, favorable = make_survey(row_count, question_count, correlation=correlation)
    assert find_copies(frame, favorable) is None
    by_rule = frame.drop(columns="sex").sum(axis=1).to_numpy() > 3 * question_count
    assert find_copies(frame, by_rule) is None
    assert find_copies(pd.get_dummies(frame.astype(str)), by_rule) is None


def test_all_zero_rows_neither_are_nor_mask_duplicates():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 4)) * (rng.random((2000, 1)) < 0.7))
    frame["sex"], favorable = rng.integers(2, size=2000), rng.random(2000) < 0.2
    assert find_copies(frame, favorable) is None
    rows = np.r_[:2000, :300]
    assert find_copies(frame.iloc[rows], favorable[rows]) is not None
