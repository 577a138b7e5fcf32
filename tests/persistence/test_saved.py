"""The files in tests/files/saved represent users' files. If one fails here, add a migration.

`.ci/run` also runs this file under the newest scikit-learn, so it must not need Lale.
"""

import re
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from lale_orbis import load
from lale_orbis.persistence.stored_types import ALLOWLIST, PACKAGE_CLASSES

SAVED = Path(__file__).parents[1] / "files" / "saved"
FILES = sorted(SAVED.glob("*.skops"))


def read_rows(version):
    if version == "1":
        return pd.read_csv(SAVED / "rows.csv", parse_dates=["applied"])  # some lie after the training period
    return pd.read_csv(SAVED / f"format-{version}-rows.csv")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_saved_file_reproduces_its_recorded_decisions(file):
    _, version, name = file.stem.split("-", 2)
    if name in ("xgboost", "catboost"):
        pytest.importorskip(name)
    rows, model = read_rows(version), load(file)
    assert model.predict(rows).tolist() == rows[name].tolist()
    if f"{name}-score" in rows:
        compute_scores = model.decision_function if version == "1" else model.predict_score
        assert compute_scores(rows) == pytest.approx(rows[f"{name}-score"], abs=1e-4)
    assert model.get_params()["favorable_labels"] == ["approved"]


def test_saved_files_cover_each_allowed_third_party_type():
    schemas = "".join(zipfile.ZipFile(file).read("schema.json").decode() for file in FILES)
    stored = set(re.findall(r'"__class__": "(\w+)"', schemas))
    third_party = {
        name for name in ALLOWLIST["ObjectNode"] - PACKAGE_CLASSES if not name.startswith("pandas")
    }
    assert not {name for name in third_party if name.rpartition(".")[2] not in stored}


@pytest.mark.parametrize("learner_name", ["boosting", "logistic"])
def test_saved_relabel_winner_has_one_learner(learner_name):
    model = load(SAVED / f"format-3-relabel-{learner_name}.skops")
    assert model.method == "relabel"
    assert type(model.score_model_).__name__ == "OutcomeModel"
    assert [type(step).__name__ for step in model.steps_] == [
        "TablePreparation",
        f"{learner_name.title()}Classifier",
    ]
