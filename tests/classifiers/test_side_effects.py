"""Calls leave the warning filters unchanged, and their errors print no cell values."""

import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pandas as pd
import pytest

from lale_orbis import OrbisClassifier
from lale_orbis.learners import TablePreparation
from lale_orbis.utils.errors import emit_warning, preserve_warning_filters, suppress_warnings

SECRET = "Jane Example"


@pytest.fixture(scope="module")
def model(applicants, by_group):
    return OrbisClassifier(**by_group, method="weight", random_state=0).fit(*applicants(400))


def test_concurrent_calls_leave_warning_filters_unchanged(model, applicants):
    X, _ = applicants(20, seed=1)
    expected_filters, switch_interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda method: method(X), [model.reasons, model.predict, model.contributions] * 16))
    finally:
        sys.setswitchinterval(switch_interval)
    assert warnings.filters == expected_filters


def test_filters_are_restored_when_threads_exit_out_of_order():
    expected_filters, has_entered, may_exit = list(warnings.filters), Event(), Event()

    def exit_last():
        with preserve_warning_filters(), warnings.catch_warnings():
            has_entered.set()
            may_exit.wait(timeout=60)
            warnings.simplefilter("ignore", UnicodeWarning)  # the original list is installed by now

    with ThreadPoolExecutor(1) as pool:
        with preserve_warning_filters(), warnings.catch_warnings(action="ignore", category=BytesWarning):
            pool.submit(exit_last)
            has_entered.wait(timeout=60)
        may_exit.set()
    assert warnings.filters == expected_filters


def test_suppression_applies_only_to_its_thread():
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(record=True, action="always") as records:
        pool.submit(int).result()  # start the thread, so that it cannot inherit the context
        with suppress_warnings(UserWarning):
            emit_warning("suppressed", UserWarning)
            pool.submit(emit_warning, "emitted", UserWarning).result()
    assert [str(record.message) for record in records] == ["emitted"]


def test_records_predict_like_a_frame(model, applicants):
    X, _ = applicants(5, seed=1)
    expected, reordered = model.predict_score(X), X[X.columns[::-1]]
    assert np.array_equal(model.predict_score(reordered.to_dict("records")), expected)
    assert np.array_equal(model.predict_score(reordered.to_dict("list")), expected)
    assert np.array_equal(model.predict_score(reordered.to_dict("records")[0]), expected[:1])


@pytest.mark.parametrize(
    "invalid_input",
    [
        {"name": SECRET},
        [SECRET, 1.0, 2.0],
        np.array([SECRET, 1.0], dtype=object),
        pd.Series({"name": SECRET}),
        SECRET,
        {SECRET},
        [[SECRET, 1.0], [2.0]],
        {"income": SECRET, "debt": 0.0, "district": 0.0, "job": "cook"},
    ],
    ids=lambda value: type(value).__name__,
)
def test_prediction_error_omits_cell_values(model, invalid_input):
    with pytest.raises(ValueError, match=r"column|Column") as error:
        model.predict(invalid_input)
    assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("convert", [int, str])
def test_fit_error_locates_text_without_quoting_it(convert):
    with pytest.raises(ValueError, match="row index 200") as error:
        TablePreparation().fit(pd.DataFrame({"income": [*map(convert, range(900, 1100)), SECRET]}))
    assert SECRET not in str(error.value) and "900" not in str(error.value)
