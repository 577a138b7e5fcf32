"""The credit study's five tables and its models. Group 0 and group 1 are those of its appendix."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler

import lale_orbis
from experiments.runner import Job, Rows, derive_seed
from experiments.samples import add_monitored_groups
from lale_orbis.baselines import Baseline
from lale_orbis.groups import REFERENCE, Groups

from .cells import BASELINES, IMBALANCE_LEVEL

# Dataset, positive label, protected column, and the values of group 1.
PAIRS: dict[str, tuple[str, Any, str, list]] = {
    "synthetic": ("loans", "approved", "sex", ["Female"]),
    "german": ("creditg", "good", "personal_status", ["female div/dep/mar"]),
    "bank_marital": ("bank", 2, "V3", ["divorced"]),
    "bank_age": ("bank", 2, "V1", [[40, 1000]]),
    "default": ("default_credit", 1, "SEX", [2]),
}
PUBLISHED_MODELS = ["LR", "RF", "EG-DP", "EG-EO", "TO-DP", "TO-EO", "RW", "EO"]

# UCI's file has codes, which sort in this order. OpenML's has these names, which do not.
_GERMAN_ORDER = {
    "checking_status": ["<0", "0<=X<200", ">=200", "no checking"],
    "credit_history": [
        *("no credits/all paid", "all paid", "existing paid", "delayed previously"),
        "critical/other existing credit",
    ],
    "savings_status": ["<100", "100<=X<500", "500<=X<1000", ">=1000", "no known savings"],
    "employment": ["unemployed", "<1", "1<=X<4", "4<=X<7", ">=7"],
}


@cache
def _load_pair(pair: str, quick: bool) -> tuple[pd.DataFrame, np.ndarray, dict[str, Any]]:
    dataset, positive, feature, group_1 = PAIRS[pair]
    if dataset == "loans":
        X, y, _ = lale_orbis.datasets.make_loans(400 if quick else 6000)
        X = X.fillna(X.select_dtypes("number").mean()).fillna(X.mode().iloc[0])
    else:
        X, y, _ = lale_orbis.datasets.load(dataset, variant="paper")
    if dataset == "creditg":
        X = X.assign(**{name: X[name].map(order.index) for name, order in _GERMAN_ORDER.items()})
    info = {
        "favorable_labels": [1],
        "protected_attributes": [{"feature": feature, "reference_group": group_1}],
    }
    return X, (y == positive).to_numpy(dtype=int), add_monitored_groups(X, info)


def _create_model(method: str, info: dict[str, Any], seed: int, quick: bool) -> Any:
    if method == "search":
        budget = {"max_evals": 2} if quick else {}
        return lale_orbis.OrbisSearch(**info, **budget, intersectional=False, n_jobs=1, random_state=seed)
    label_encoding = make_column_transformer(
        (
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
            make_column_selector(dtype_exclude="number"),
        ),
        remainder="passthrough",
    )
    learner = RandomForestClassifier() if method == "RF" else LogisticRegression()
    pipeline = make_pipeline(label_encoding, StandardScaler(), learner)
    shared = info | {"redact": False, "random_state": seed}
    if method == "ORBIS":
        levels = {"imbalance_repair_level": IMBALANCE_LEVEL, "bias_repair_level": 1}
        return lale_orbis.OrbisClassifier(pipeline, **levels, **shared)
    return Baseline(BASELINES.get(method, "unmitigated"), pipeline, **shared)


def fit_model(quick: bool, job: Job) -> Rows:
    X, y, info = _load_pair(job["pair"], quick)
    seed = derive_seed(PAIRS[str(job["pair"])][0], job["split"])
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=seed)
    model = _create_model(str(job["method"]), info, seed, quick).fit(X_train, y_train)
    decisions = model.predict(X_test)
    ranking = (
        model.favorable_score(X_test) if isinstance(model, Baseline) else model.predict_proba(X_test)[:, 1]
    )
    groups = Groups.of(X_test, info["protected_attributes"], pool_others=True)
    in_group_1 = groups.levels[groups.codes, 0] == REFERENCE
    row = {
        "accuracy": np.mean(decisions == y_test),
        "ba": balanced_accuracy_score(y_test, decisions),
        "auc": roc_auc_score(y_test, ranking),
    }
    for group, members in enumerate([~in_group_1, in_group_1]):
        row[f"tpr_{group}"] = decisions[members & (y_test == 1)].mean()
        row[f"rate_{group}"] = decisions[members].mean()
    return [row]
