"""Write model files of the current format to tests/files/saved, with their decisions:

    python tests/persistence/write_saved.py

Run it last before a release. Files that a release wrote represent users' files, and are never overwritten.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

from lale_orbis import Boosting, Logistic, OrbisClassifier, OrbisSearch, ParityClassifier, Prepare, save
from lale_orbis.datasets import make_loans
from lale_orbis.persistence import VERSION

SAVED = Path(__file__).parents[1] / "files" / "saved"
TRAINING_ROW_COUNT = 800
WORDS = ["asked", "about", "rate", "term", "called", "branch", "online", "car", "home", "repair"]


def make_models(info):
    options = {"repairs": ["relabel"], "max_evals": 2, "n_jobs": 1}
    terms = make_column_transformer((TfidfVectorizer(min_df=5), "note"), (CountVectorizer(min_df=5), "note"))
    eligibility = [{"feature": "debt_to_income", "values": [[0, 0.4]]}]
    attributes = [info["protected_attributes"][0] | {"one_sided": True}]
    return {
        "policy-text": OrbisSearch(
            **info | {"protected_attributes": attributes},
            **options,
            eligibility=eligibility,
            text_features=["note"],
        ),
        "vectorizers": OrbisClassifier(make_pipeline(terms, MultinomialNB()), **info, method="weight"),
        "relabel-boosting": OrbisSearch(
            Prepare(form="trees") >> Boosting(n_estimators=10), **info, **options
        ),
        "relabel-logistic": OrbisSearch(Prepare(form="linear") >> Logistic, **info, **options),
        "parity": ParityClassifier(Prepare(form="linear") >> Logistic(), **info, monotonic_cst={"income": 1}),
    }


def is_released(path):
    with zipfile.ZipFile(path) as archive:
        return ".dev" not in json.loads(archive.read("schema.json"))["content"]["written_by"]["content"]


def main():
    rows_path = SAVED / f"format-{VERSION}-rows.csv"
    if any(map(is_released, SAVED.glob(f"format-{VERSION}-*.skops"))):
        raise SystemExit(f"A release wrote the files of format {VERSION}. Raise the format's version first.")
    X, y, info = make_loans(TRAINING_ROW_COUNT + 40)
    rng = np.random.default_rng(0)
    phrases = np.where((y == "approved") ^ (rng.random(len(y)) < 0.3), "steady job", "late payments")
    X["note"] = [" ".join([phrase, *rng.choice(WORDS, 5)]) for phrase in phrases]
    costs = np.column_stack([X.amount / X.amount.mean(), np.ones(len(X))])[:TRAINING_ROW_COUNT]
    info |= {"protected_attributes": info["protected_attributes"][:1], "random_state": 0}
    X[TRAINING_ROW_COUNT:].to_csv(rows_path, index=False)
    rows, predictions = pd.read_csv(rows_path), {}
    for name, model in make_models(info).items():
        columns = X.columns if name in ("policy-text", "vectorizers") else X.columns.drop("note")
        sample_costs = costs if name == "policy-text" else None
        model.fit(X[columns][:TRAINING_ROW_COUNT], y[:TRAINING_ROW_COUNT], sample_costs=sample_costs)
        save(model, SAVED / f"format-{VERSION}-{name}.skops")
        predictions[name] = model.predict(rows)
        predictions[f"{name}-score"] = model.predict_score(rows).round(6)
    rows.assign(**predictions).to_csv(rows_path, index=False)


if __name__ == "__main__":
    main()
