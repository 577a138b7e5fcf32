from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from lale_orbis import OrbisClassifier, ParityClassifier, export
from lale_orbis.learners import TablePreparation, make_learner
from lale_orbis.learners.parsing import parse_band
from lale_orbis.utils.columns import normalize_category

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def look_up_points(cell, entries, is_band):
    """Apply the documented lookup rules to one value."""
    by_value = {entry["value"]: entry["points"] for entry in entries}
    cell = parse_band(normalize_category(cell)) if is_band and not pd.isna(cell) else cell
    if pd.isna(cell):
        return by_value["(missing)"]
    if "(any other)" in by_value:
        return by_value.get(normalize_category(cell), by_value["(any other)"])
    if not is_band and str(cell) in by_value:
        return by_value[str(cell)]
    is_date = isinstance(cell, pd.Timestamp)
    read = pd.Timestamp if is_date else float
    for entry in entries:
        above, up_to = entry["above"], entry["up_to"]
        if (above or up_to) and (not above or read(above) < cell) and (not up_to or cell <= read(up_to)):
            if not entry.get("points_per_unit"):
                return entry["points"]
            units = (cell - read(above)) / (pd.Timedelta(days=1) if is_date else 1)
            return entry["points"] + units * float(entry["points_per_unit"])
    raise AssertionError(f"no entry for {cell}")


@pytest.mark.parametrize(
    ("form", "learner", "suffix"),
    [("linear", make_learner("logistic"), "csv"), ("onehot", LogisticRegression(), "xlsx")],
)
@pytest.mark.parametrize("method", ["weight", "relabel"])
def test_points_add_up_to_the_score(form, learner, suffix, method, applicants, new_rows, tmp_path):
    X, y, info = applicants
    pipeline = make_pipeline(TablePreparation(form=form), learner)
    model = OrbisClassifier(pipeline, **info, method=method, decision_threshold=0.3).fit(X, y)
    export(model, tmp_path / f"points.{suffix}")
    read = pd.read_csv if suffix == "csv" else partial(pd.read_excel, engine="openpyxl")
    table = read(tmp_path / f"points.{suffix}", dtype=str, keep_default_na=False).astype({"points": float})
    assert ("'=1+1" if suffix == "csv" else "=1+1") in table.value.tolist()
    table["value"] = table.value.str.removeprefix("'")

    rows, total = new_rows[:300], np.zeros(300)
    for name in model.features_:
        entries = table[table.column == name].to_dict("records")
        total += [look_up_points(cell, entries, name == "debt" and form == "linear") for cell in rows[name]]
    assert table.column.iloc[-1] == "(cut-off)"
    assert total - table.points.iloc[-1] == pytest.approx(model.predict_score(rows), abs=1e-5)


@pytest.mark.parametrize(
    ("classifier_type", "learner"), [(OrbisClassifier, "boosting"), (ParityClassifier, "logistic")]
)
def test_nonlinear_model_is_rejected_with_a_remedy(classifier_type, learner, applicants, tmp_path):
    X, y, info = applicants
    model = classifier_type(make_pipeline(TablePreparation(form="trees"), make_learner(learner)), **info).fit(
        X[:600], y[:600]
    )
    with pytest.raises(ValueError, match="--learners logistic"):
        export(model, tmp_path / "points.csv")
    assert not list(tmp_path.iterdir())
