"""Model files, the report, and each command from a cold start."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import skops.io

import lale_orbis
from lale_orbis import Boosting, OrbisClassifier, OrbisSearch, Prepare, report

from ..environments import ROOT
from .inputs import generate_table
from .measuring import Contender
from .peers import create_plain_pipeline

ROLE_ARGUMENTS = ["--target", "y", "--favorable", "1", "--protected", "group=1"]
OUTPUT = "OUTPUT"  # In an argument, it stands for a name that is new in each run.
COMMAND_ARGUMENTS = {
    "--help": [],
    "audit": ["table.csv", *ROLE_ARGUMENTS],
    "predict": ["model.skops", "table.csv", "--out", f"{OUTPUT}.csv"],
    "repair": ["table.csv", *ROLE_ARGUMENTS, "--out", f"{OUTPUT}.csv"],
    "search": ["table.csv", *ROLE_ARGUMENTS, "--out", OUTPUT],
    "compare": ["table.csv", *ROLE_ARGUMENTS, "--out", OUTPUT],
}

# What each command replaces, as a short script on the same file.
_READ = "import pandas as pd; X = pd.read_csv('table.csv'); y = X.pop('y');"
SCRIPTS = {
    "audit": _READ + "from fairlearn.metrics import MetricFrame, selection_rate;"
    "print(MetricFrame(metrics=selection_rate, y_true=y, y_pred=y, sensitive_features=X.group).ratio())",
    "predict": _READ
    + "import skops.io as io; model = io.load('plain.skops', io.get_untrusted_types(file='plain.skops'));"
    "X.assign(prediction=model.predict(X), p=model.predict_proba(X)[:, 1]).to_csv('plain.csv')",
    "repair": _READ
    + "from imblearn.over_sampling import SMOTENC; texts = list(X.select_dtypes(exclude='number'));"
    "X, y = SMOTENC(texts, sampling_strategy=0.84).fit_resample(X, y); X.assign(y=y).to_csv('plain.csv')",
}


def benchmark_model_files(quick):
    X, y, info = generate_table("mixed", 1000)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.skops"
        implementations = {
            "lale-orbis": (OrbisClassifier(**info), lale_orbis.save, lale_orbis.load),
            "skops, plain pipeline": (
                create_plain_pipeline(X),
                skops.io.dump,
                lambda path: skops.io.load(path, skops.io.get_untrusted_types(file=path)),
            ),
        }

        def prepare(step, model, save, load):
            save(model.fit(X, y), path)
            load(path)
            return partial(save, model, path) if step == "save" else partial(load, path)

        for step in "save", "load":
            yield (
                (step, len(X)),
                [
                    Contender(name, partial(prepare, step, *implementation))
                    for name, implementation in implementations.items()
                ],
            )


def benchmark_reports(quick):
    for kind, n_rows in (
        [("mixed", 1_000)] if quick else [("mixed", 1_000), ("many groups", 100_000), ("mixed", 1_000_000)]
    ):
        X, y, info = generate_table(kind, n_rows)

        def prepare(X=X, y=y, info=info):
            training_row_count = min(len(X) * 3 // 4, 20_000)
            search = OrbisSearch(Prepare >> Boosting, **info, repairs=["weight"], max_evals=2, n_jobs=1).fit(
                X[:training_row_count], y[:training_row_count]
            )
            return lambda: report.search_page(
                report.evaluate(
                    search,
                    X[:training_row_count],
                    y[:training_row_count],
                    X[training_row_count:],
                    y[training_row_count:],
                )
            )

        yield (kind, n_rows), [Contender("evaluate and draw", prepare)]


@contextmanager
def create_input_directory(n_rows, seed=0):
    """Yield a temporary directory with a CSV table, our model file and a plain pipeline's."""
    X, y, info = generate_table("mixed", n_rows, seed)
    with tempfile.TemporaryDirectory() as directory:
        X.assign(y=y).to_csv(Path(directory, "table.csv"), index=False)
        X, y = X[:1000], y[:1000]
        lale_orbis.save(OrbisClassifier(**info, method="weight").fit(X, y), Path(directory, "model.skops"))
        skops.io.dump(create_plain_pipeline(X).fit(X, y), Path(directory, "plain.skops"))
        yield directory


def create_process_contender(name, arguments, directory, python=None, timeout=200, warm_up=True):
    """Create a contender that starts `python`, or else this interpreter with this checkout.

    An untimed first run caches the bytecode, as an installation has it.
    """
    ignored_variables = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {key: value for key, value in os.environ.items() if key not in ignored_variables}
    environment |= {} if python else {"PYTHONPATH": str(ROOT)}
    program = Path(python or sys.executable).absolute()

    def run_process():
        command = [program, *(argument.replace(OUTPUT, uuid4().hex) for argument in arguments)]
        subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)

    def prepare():
        if warm_up:
            run_process()
        return run_process

    return Contender(name, prepare, timeout)


def create_command_contenders(name, directory, warm_up=True):
    """Create contenders for the command `name` and, if it has one, for its plain script."""
    create_contender = partial(create_process_contender, directory=directory, warm_up=warm_up)
    peers = [create_contender("script", ["-c", SCRIPTS[name]], timeout=40)] if name in SCRIPTS else []
    return [create_contender(name, ["-m", "lale_orbis", name, *COMMAND_ARGUMENTS[name]]), *peers]


def benchmark_cold_starts(quick):
    cases = {1_000: SCRIPTS} if quick else {1_000: COMMAND_ARGUMENTS, 1_000_000: SCRIPTS}
    for n_rows, names in cases.items():
        with create_input_directory(n_rows) as directory:
            for name in names:
                warm_up = n_rows == 1_000 and not quick
                yield (name, n_rows), create_command_contenders(name, directory, warm_up)
