import pytest

from lale_orbis import Logistic, OrbisSearch, Prepare, fair_stratified_train_test_split
from lale_orbis.checks import check_columns
from lale_orbis.datasets import make_loans
from lale_orbis.report import evaluate


@pytest.fixture(scope="session")
def evaluation():
    """A search on a table whose names look like markup and mathematics."""
    X, y, info = make_loans(2000)
    X = X.rename(
        columns={
            "sex": "<script>alert(1)</script>",
            "credit_score": "$x$ \\frac{$",
            "income": "=1+1 収入\x01",
        }
    )
    info["protected_attributes"][0]["feature"] = "<script>alert(1)</script>"
    X_train, X_test, y_train, y_test = fair_stratified_train_test_split(X, y, **info, random_state=0)
    search = OrbisSearch(
        Prepare >> Logistic, **info, repairs=["none", "parity"], max_evals=4, n_jobs=1, random_state=0
    ).fit(X_train, y_train)
    return evaluate(search, X_train, y_train, X_test, y_test, checks=check_columns(X_train, y_train, **info))
