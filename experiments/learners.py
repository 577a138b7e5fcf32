"""The mean of our two learners against CatBoost and one-hot logistic regression, where categories matter.

Run: python -m experiments.learners [--rows 10000]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lale_orbis import datasets
from lale_orbis.learners import TablePreparation, make_learner

from .markdown import publish_tables
from .speed.inputs import list_text_columns


def generate_postal_codes(n_rows=100_000):
    rng = np.random.default_rng(0)
    codes, numbers = rng.integers(500, size=n_rows), rng.normal(size=(n_rows, 4))
    log_odds = rng.normal(0, 1.8, 500)[codes] + numbers @ [0.8, 0.5, 0.3, 0] - 2
    X = pd.DataFrame(numbers, columns=list("abcd")).assign(postal_code=[f"P{code}" for code in codes])
    return X, rng.random(n_rows) < expit(log_odds)


def load_diabetes():
    X, y, info = datasets.load("diabetes")
    return X, y.isin(info["favorable_labels"]).to_numpy()


def predict_with_average(X, y, X_test):
    preparation = TablePreparation(form="trees")
    table, is_validation = preparation.fit_transform(X), np.arange(len(y)) % 3 == 0
    logistic = make_learner("logistic").fit(table[~is_validation], y[~is_validation])
    boosting = make_learner("boosting", n_estimators=300)
    boosting.fit(
        table[~is_validation], y[~is_validation], validation=(table[is_validation], y[is_validation], None)
    )

    def predict_average(share, rows):
        return expit(
            share * boosting.decision_function(rows) + (1 - share) * logistic.decision_function(rows)
        )

    share = min(
        np.linspace(0, 1, 11),
        key=lambda share: log_loss(y[is_validation], predict_average(share, table[is_validation])),
    )
    logistic.fit(table, y)
    boosting.set_params(**boosting.settled_).fit(table, y)
    return predict_average(share, preparation.transform(X_test))


def predict_with_onehot_logistic(X, y, X_test):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), list_text_columns(X)), remainder=StandardScaler()
    )
    model = make_pipeline(columns, LogisticRegression(max_iter=1000)).fit(_convert_categories_to_text(X), y)
    return model.predict_proba(_convert_categories_to_text(X_test))[:, 1]


def predict_with_catboost(X, y, X_test):
    model = CatBoostClassifier(
        cat_features=list_text_columns(X), thread_count=1, verbose=0, allow_writing_files=False
    )
    return model.fit(_convert_categories_to_text(X), y).predict_proba(_convert_categories_to_text(X_test))[
        :, 1
    ]


def _convert_categories_to_text(X):
    return X.assign(**{name: X[name].astype(str).fillna("") for name in list_text_columns(X)})


METHODS = {
    "ours": predict_with_average,
    "onehot_logistic": predict_with_onehot_logistic,
    "catboost": predict_with_catboost,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=10_000, help="training rows; the remaining rows are the test set"
    )
    n_rows = parser.parse_args().rows
    results = {}
    for name, (X, y) in {"500 postal codes": generate_postal_codes(), "diabetes": load_diabetes()}.items():
        train, test = np.split(np.random.default_rng(0).permutation(len(y)), [n_rows])
        for method_name, method in METHODS.items():
            start = time.process_time()
            probabilities = method(X.iloc[train], y[train], X.iloc[test])
            results[name, method_name] = {
                "CPU seconds": time.process_time() - start,
                "Balanced accuracy": balanced_accuracy_score(y[test], probabilities > y[train].mean()),
                "AUC": roc_auc_score(y[test], probabilities),
            }
    publish_tables(
        {"learners": pd.DataFrame(results).T.rename_axis(["Table", "Method"])},
        Path(__file__).with_suffix(".md"),
    )


if __name__ == "__main__":
    main()
