import pytest

from lale_orbis import OrbisSearch


@pytest.fixture(scope="session")
def search_loans(loan_table):
    X, y, info = loan_table

    def search(estimator=None, X=X, y=y, **parameters):
        return OrbisSearch(
            estimator, **info | {"max_evals": 6, "n_jobs": 1, "random_state": 0} | parameters
        ).fit(X, y)

    return search


@pytest.fixture(scope="session")
def default_search(search_loans):
    return search_loans(max_evals=20)


@pytest.fixture(scope="session")
def assert_same_search(loan_table):
    def check(one, other):
        assert one.trials_.drop(columns="seconds").equals(other.trials_.drop(columns="seconds"))
        assert one.frontier_.equals(other.frontier_)
        assert (one.predict_proba(loan_table[0]) == other.predict_proba(loan_table[0])).all()

    return check
