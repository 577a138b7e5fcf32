"""A synthetic table of loan applications. No row describes a real person."""

import math
from typing import Any

import numpy as np
import pandas as pd

_ETHNICITIES = {"Alder": 0.46, "Birch": 0.2, "Cedar": 0.14, "Elm": 0.1, "Hazel": 0.06, "Rowan": 0.04}
_ETHNICITY_PENALTIES = np.array([0.0, 0.1, 0.5, 0.25, 0.7, 0.0])
_REGIONS = ["North", "East", "South", "West", "Central", "Coast"]
_OCCUPATIONS = ["care", "education", "retail", "office", "finance", "engineering", "transport", "building"]
_PURPOSES = {
    "car": 0.3,
    "home improvement": 0.22,
    "debt consolidation": 0.28,
    "study": 0.08,
    "business": 0.12,
}
_PURPOSE_EFFECTS = np.array([0.1, 0.3, -0.4, 0.0, -0.2])
_APPROVAL_RATE = 0.15


def make_loans(
    n_rows: int = 10_000, bias: float = 1.0, random_state: int | np.random.Generator | None = 0
) -> tuple[pd.DataFrame, pd.Series, dict[str, Any]]:
    """Generate synthetic loan applications, of which 15% are approved.

    `info` protects `sex` and `age`. `ethnicity` has six fictitious values, as an example of an attribute with
    many groups. Proxies are occupation and hours for sex, years of credit for age, and region for ethnicity.

    Parameters
    ----------
    n_rows : int, default=10_000
        The number of applications.
    bias : float, default=1.0
        The disadvantage of women, applicants under 25 and some ethnicities, both in their finances and in
        the decision itself. At 0 the label is independent of all three.
    random_state : int, Generator or None, default=0
        The seed.

    Returns
    -------
    X : DataFrame
    y : Series
        "approved" or "denied".
    info : dict
        Lale's `fairness_info`.

    Examples
    --------
    >>> make_loans(100)[0].shape
    (100, 16)
    """
    if not isinstance(n_rows, int | np.integer) or n_rows < 1:
        raise ValueError(f"n_rows must be a positive integer, got {n_rows!r}.")
    if not 0 <= bias < np.inf:
        raise ValueError(f"bias must be a finite number of 0 or more, got {bias!r}.")
    rng = np.random.default_rng(random_state)

    def draw_noise(scale: float = 1.0) -> np.ndarray:
        return rng.normal(0, scale, n_rows)

    def draw_bernoulli(probability: float | np.ndarray) -> np.ndarray:
        return rng.random(n_rows) < probability

    def draw_categories(probabilities: dict[str, float]) -> np.ndarray:
        return rng.choice(len(probabilities), n_rows, p=list(probabilities.values()))

    is_female = draw_bernoulli(0.45)
    age = np.minimum(18 + rng.gamma(1.7, 11, n_rows), 80).astype("int64")
    is_young = age < 25
    ethnicity = draw_categories(_ETHNICITIES)
    penalty = bias * (0.7 * is_female + 0.7 * is_young + _ETHNICITY_PENALTIES[ethnicity])

    region = np.where(draw_bernoulli(0.45), ethnicity, rng.integers(len(_REGIONS), size=n_rows))
    occupation = np.rint(4.5 - 2.2 * is_female + draw_noise(1.9)).clip(0, len(_OCCUPATIONS) - 1)
    is_part_time = draw_bernoulli(0.08 + 0.27 * is_female)
    hours = np.where(is_part_time, 22 + draw_noise(5), 40 + draw_noise(4)).clip(5).round()
    years_of_credit = ((age - 18) * rng.beta(4, 2, n_rows)).round(1)

    # The label depends on a group only through `penalty`, so that bias=0 is exactly fair.
    wealth = draw_noise() - 0.7 * penalty
    reliability = 0.3 * wealth + draw_noise(0.95)
    income = np.exp(10.9 + 0.4 * wealth + draw_noise(0.1))
    loan_to_income = np.exp(-1.3 + draw_noise(0.55))
    debt = rng.beta(2, 5, n_rows)
    late_payments = rng.poisson(np.exp(-0.6 - 0.7 * reliability))
    purpose = draw_categories(_PURPOSES)
    housing = np.digitize(wealth + draw_noise(), [0.0, 1.2])
    has_guarantor = draw_bernoulli(0.12)
    latent_score = (
        0.9 * wealth
        + 1.1 * reliability
        - 2.0 * loan_to_income
        - 6.0 * np.maximum(debt - 0.3, 0)
        - 0.8 * (late_payments > 1)
        + 0.9 * has_guarantor * (housing == 0)
        + _PURPOSE_EFFECTS[purpose]
        - 0.5 * penalty
        + rng.logistic(0, 0.65, n_rows)
    )
    approved = latent_score > np.quantile(latent_score, 1 - _APPROVAL_RATE)

    credit_score = (670 + 65 * reliability + draw_noise(20)).clip(300, 850).round()
    X = pd.DataFrame(
        {
            "sex": _decode_categories(["Male", "Female"], is_female),
            "age": age,
            "ethnicity": _decode_categories(list(_ETHNICITIES), ethnicity),
            "region": _decode_categories(_REGIONS, region),
            "occupation": _decode_categories(_OCCUPATIONS, occupation).mask(draw_bernoulli(0.03)),
            "hours_per_week": hours.astype("int64"),
            "income": np.where(draw_bernoulli(0.05), np.nan, income.round(2)),
            "housing": _decode_categories(["rent", "mortgage", "own"], housing),
            "years_of_credit": years_of_credit,
            "credit_score": np.where(
                draw_bernoulli(0.03 + 0.15 * (years_of_credit < 2)), np.nan, credit_score
            ),
            "late_payments": late_payments,
            "debt_to_income": debt.round(3),
            "amount": (income * loan_to_income).round(-2).clip(500).astype("int64"),
            "term_months": rng.choice([12, 24, 36, 48, 60], n_rows),
            "purpose": _decode_categories(list(_PURPOSES), purpose),
            "has_guarantor": has_guarantor,
        }
    )
    info = {
        "favorable_labels": ["approved"],
        "protected_attributes": [
            {"feature": "sex", "reference_group": ["Male"]},
            {"feature": "age", "reference_group": [[25, math.inf]]},
        ],
    }
    return X, _decode_categories(["denied", "approved"], approved).rename("decision"), info


def _decode_categories(values: list[str], codes: np.ndarray) -> pd.Series:
    return pd.Series(pd.array(values, dtype="str").take(codes.astype(int)))
