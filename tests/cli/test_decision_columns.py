"""Another model's decisions, beside outcomes that are spelled alike but may mean the opposite."""

import json

import numpy as np
import pandas as pd
import pytest

from lale_orbis.workflow.decision_columns import infer_incumbent_mask

AUDIT = "audit rows.csv --target default --favorable 0 --protected sex --json --predictions"
APPROVED = np.arange(400) % 10 < np.repeat([6, 3], 200)


def write_decisions(name, favorable, unfavorable):
    columns = {"sex": np.repeat(["M", "F"], 200), "default": np.arange(400) % 3 // 2}
    table = pd.DataFrame(columns | {name: np.where(APPROVED, favorable, unfavorable)})
    table.to_csv("rows.csv", index=False)


@pytest.mark.parametrize("name", ["approved", "WasApproved", "not_declined"])
def test_column_name_that_contradicts_labels_is_error(run, name):
    write_decisions(name, 1, 0)
    assert "--favorable-prediction" in run(f"{AUDIT} {name}", status=2).err
    result = json.loads(run(f"{AUDIT} {name} --favorable-prediction 1").out)
    assert result["worst_pair"]["estimate"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    "column",
    [("prediction", 0, 1), ("declined", 0, 1), ("approved", "Y", "N"), ("action", "Approved", "Declined")],
)
def test_unambiguous_decisions_need_no_option(run, column):
    write_decisions(*column)
    assert json.loads(run(f"{AUDIT} {column[0]}").out)["worst_pair"]["estimate"] == pytest.approx(0.5)


def test_yes_in_neutrally_named_column_is_ambiguous(run):
    write_decisions("prediction", "no", "yes")
    assert "--favorable-prediction" in run(f"{AUDIT} prediction", status=2).err


def test_incumbent_named_declined_is_inverted():
    declined = pd.Series([1, 0, 0], name="declined")
    with pytest.raises(ValueError, match="favorable_incumbent"):
        infer_incumbent_mask(declined, pd.Series([0, 1], name="repaid"), [1])
    assert infer_incumbent_mask(declined, pd.Series(["paid", "lost"]), ["paid"]).tolist() == [
        False,
        True,
        True,
    ]
