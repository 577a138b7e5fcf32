import warnings

import pytest

from lale_orbis import FairStratifiedKFold, metrics


@pytest.fixture(autouse=True)
def restore_warning_filters():
    with warnings.catch_warnings():
        yield


@pytest.fixture
def search_options(loan_table):
    info = loan_table[2]
    return {"cv": FairStratifiedKFold(**info), "scoring": metrics.geometric(**info)}
