"""A model file agrees with its report."""

from types import SimpleNamespace

import pandas as pd
import pytest

import lale_orbis
from lale_orbis.decisions.policy import revise_fair_shares
from lale_orbis.fairness.constraints import SelectionRate


def make_verdict(status, rate=None):
    goal = SimpleNamespace(selection_rate=rate and SelectionRate(rate))
    return SimpleNamespace(status=status, goal=goal, selection_counts=SimpleNamespace(favorable_rate=0.3))


@pytest.mark.parametrize(
    ("search_status", "pooled_status", "rate", "expected_rates"),
    [
        ("inconclusive", "met", 0.05, [0.05, 0.9]),
        ("inconclusive", "met", None, [0.3, 0.9]),
        ("inconclusive", "inconclusive", 0.05, [0.9]),
        ("inconclusive", "not met", 0.05, []),
        ("met", "inconclusive", 0.05, []),
    ],
)
def test_held_out_rows_revise_fair_selection_rates(search_status, pooled_status, rate, expected_rates):
    shares = revise_fair_shares(
        [[0.8, 1.0]], make_verdict(search_status, rate), make_verdict(pooled_status, rate)
    )
    assert expected_rates == [
        share for share in (0.05, 0.3, 0.9) if any(low <= share <= high for low, high in shares)
    ]


@pytest.mark.usefixtures("skip_report_page")
@pytest.mark.parametrize("repair", ["none", "weight", "relabel", "parity"])
def test_predict_and_export_report_verdict_that_is_not_met(run, loans, read_results, repair):
    shares = pd.Series(range(len(loans))).mod(37).astype(str) + "%"
    loans.assign(used=shares).to_csv("rows.csv", index=False)
    run(f"search rows.csv TABLE QUICK --repairs {repair} --selection-rate 5% --out run")
    status = read_results("run")["verdict"]
    assert lale_orbis.load("run/model.skops").verdict_ == status != "met"

    assert f"verdict is “{status}”" in run("predict run/model.skops rows.csv --out out.csv").err
    error = run("predict run/model.skops rows.csv --top 60 --out top.csv", status=2).err
    assert "made for about that share" in error and "--selection-rate" not in error

    pytest.importorskip("onnxruntime")
    notes = run("export run/model.skops --out model.onnx").err
    assert f"verdict is “{status}”" in notes and "'used' as fractions" in notes
