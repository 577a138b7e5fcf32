"""The default search's winner on each named table, as ONNX: its decisions, and its time for one row.

Run: python -m experiments.exporting [--python PATH] [--tables NAME ...]

PATH is the Python that runs the files. Give that of an environment with only onnxruntime.
"""

import argparse
import json
import subprocess
import sys
import timeit
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pandas as pd

from lale_orbis import OrbisSearch, datasets, export

from .markdown import publish_tables

MAX_TRAINING_ROWS, TEST_ROWS, CORRUPTED_SHARE = 3000, 10_000, 0.05

# Runs in the onnxruntime environment, using only the model's declared inputs.
RUNTIME_SCRIPT = """
import json, sys, timeit
import numpy as np, onnxruntime

session, columns = onnxruntime.InferenceSession(sys.argv[1]), json.load(sys.stdin)
types = {"tensor(string)": object, "tensor(double)": float}
feeds = {one.name: np.array(columns[one.name], types[one.type])[:, None] for one in session.get_inputs()}
row = {name: cells[:1] for name, cells in feeds.items()}
seconds = min(timeit.repeat(lambda: session.run(None, row), number=20, repeat=1000)) / 20
score, favorable = session.run(["score", "favorable"], feeds)
json.dump({"score": score.tolist(), "favorable": favorable.tolist(), "seconds": seconds}, sys.stdout)
"""


def corrupt_rows(X, rng):
    """Add missing values and unseen categories, except in the first row, which is timed."""

    def sample_row_mask():
        return np.append(False, rng.random(len(X) - 1) < CORRUPTED_SHARE)

    text_columns = X.select_dtypes(exclude=["number", "datetime"]).columns
    X = X.assign(
        **{name: X[name].astype(object).mask(sample_row_mask(), "never seen") for name in text_columns}
    )
    return X.assign(**{name: X[name].mask(sample_row_mask()) for name in X})


def run_in_onnxruntime(python, path, rows):
    columns = {}
    for declared in onnx.load(path).graph.input:
        cells = rows[declared.name]
        is_text = declared.type.tensor_type.elem_type == onnx.TensorProto.STRING
        columns[declared.name] = (cells.astype(str).fillna("") if is_text else cells.astype(float)).tolist()
    stdout = subprocess.check_output(
        [python, "-I", "-c", RUNTIME_SCRIPT, path], input=json.dumps(columns), text=True
    )
    return json.loads(stdout)


def measure_export(name, python, path):
    X, y, info = datasets.load(name)
    rng = np.random.default_rng(0)
    train = rng.permutation(len(X))[:MAX_TRAINING_ROWS]
    search = OrbisSearch(**info, n_jobs=1, random_state=0).fit(X.iloc[train], y.iloc[train])
    export(search, path)

    model = search.best_estimator_
    clean = X[model.features_].sample(TEST_ROWS, replace=len(X) < TEST_ROWS, random_state=0)
    rows, row = corrupt_rows(clean.reset_index(drop=True), rng), clean[:1]
    onnx_result = run_in_onnxruntime(python, path, rows)
    is_favorable = np.isin(model.predict(rows), info["favorable_labels"])
    our_seconds = min(timeit.repeat(lambda: model.predict(row), number=2, repeat=1000)) / 2
    learner = type(model.steps_[-1]).__name__.removesuffix("Classifier")
    return {
        "Winner": f"{learner}, {model.decision_rule_.name}",
        "Columns": len(model.features_),
        "Same decision": f"{np.mean(is_favorable == onnx_result['favorable']):.2%}",
        "Largest score error": f"{np.abs(model.predict_score(rows) - onnx_result['score']).max():.0e}",
        "ONNX µs": round(1e6 * onnx_result["seconds"]),
        "predict µs": round(1e6 * our_seconds),
        "Ratio": onnx_result["seconds"] / our_seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the Python that runs the files")
    parser.add_argument("--tables", nargs="+", help="measure only these tables, and write no file")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        path = Path(directory, "model.onnx")
        results = {
            name: measure_export(name, arguments.python, path)
            for name in arguments.tables or datasets.names()
        }
    table = pd.DataFrame(results).T.rename_axis("Table")
    publish_tables({"exporting": table}, None if arguments.tables else Path(__file__).with_suffix(".md"))


if __name__ == "__main__":
    main()
