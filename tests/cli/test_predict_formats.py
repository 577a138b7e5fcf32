"""A model reads new files in the formats that its columns had in training."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lale_orbis
from lale_orbis.cli import main


def make_applicants(row_count=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "sex": rng.choice(["M", "F"], row_count),
            "debt": rng.integers(300, 1500, row_count),
            "weight": rng.integers(50, 100, row_count),
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(0, 18_000, row_count), "D"),
            "job": rng.choice(["Self-employed", "Employed"], row_count),
            "branch": rng.choice(["007", "012", "340"], row_count),
        }
    )
    score = (900 - table.debt) / 300 + (1975 - table.born.dt.year) / 15 + 2 * (table.branch == "007")
    return table.assign(y=(score + rng.normal(size=row_count) > 1).astype(int))


def format_cells(table):
    return table.assign(
        debt=table.debt.map("{:,}".format).str.replace(",", "."), weight=table.weight.map("{} kg".format)
    )


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    format_cells(make_applicants()).to_csv(directory / "train.csv", sep=";", index=False)
    options = (
        "--target y --favorable 1 --protected sex=M --decimal , --learners logistic --max-evals 1 --n-jobs 1"
    )
    assert main(["search", str(directory / "train.csv"), *options.split(), "--out", str(directory)]) == 0
    return directory / "model.skops"


@pytest.fixture
def predict(run, model_file):
    def predict(table, *extra_arguments, sep=",", status=0):
        table.to_csv("new.csv", sep=sep, index=False)
        output = run(
            "predict",
            model_file,
            "new.csv",
            "--out",
            "out.csv",
            "--overwrite",
            *extra_arguments,
            status=status,
        )
        return output.err if status else pd.read_csv("out.csv")

    return predict


@pytest.mark.parametrize("sep", [",", ";"])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"born": lambda table: table.born.dt.strftime("%m/%d/%y")},
        {"branch": lambda table: table.branch.astype(int)},
        {"weight": lambda table: table.weight.str.removesuffix(" kg")},
    ],
)
def test_decisions_are_independent_of_cell_format(predict, model_file, change, sep):
    decisions, model = (
        predict(format_cells(make_applicants()).assign(**change), sep=sep),
        lale_orbis.load(model_file),
    )
    assert decisions.prediction.tolist() == model.predict(make_applicants()).tolist()
    assert decisions.prediction_probability.to_numpy() == pytest.approx(
        model.predict_proba(make_applicants())[:, 1], abs=1e-6
    )
    assert decisions.prediction_unfamiliar.isna().all()


def test_two_digit_year_uses_century_of_training_rows(predict):
    assert (
        predict(format_cells(make_applicants()[:1]).assign(born="07/20/31")).born[0].startswith("1931-07-20")
    )


def test_incompatible_formats_are_reported_together(predict, model_file):
    table = make_applicants().assign(debt=lambda table: table.debt + 0.5)
    error = predict(table.assign(weight="150 lb"), status=2)
    assert "'weight' is written in 'lb', but was in 'kg'" in error
    assert "Column 'debt'" in error and "--decimal ." in error and not Path("out.csv").exists()
    expected = lale_orbis.load(model_file).predict(table)
    assert predict(table, "--decimal", ".").prediction.tolist() == expected.tolist()


def test_unfamiliar_columns_are_listed_for_each_row(predict):
    table = format_cells(make_applicants())
    table.loc[[3, 4], "job"], table.loc[[4, 5], "debt"] = "Self employed", "-99999"
    flags = predict(table).prediction_unfamiliar.dropna().to_dict()
    assert flags == {3: "job", 4: "debt + job", 5: "debt"}
