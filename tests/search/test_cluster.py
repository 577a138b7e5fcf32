"""A search on a real scheduler and two worker processes, on loopback."""

import os

import pytest
from distributed import Client, LocalCluster

from lale_orbis.search.journal import Journal


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_result_is_the_local_one_even_if_a_worker_is_killed(
    client, default_search, search_loans, assert_same_search, monkeypatch
):
    workers = set(client.run(os.getpid).values())
    monkeypatch.setattr(
        Journal, "append_trial", lambda _, trial: trial.number == 4 and os.kill(min(workers), 9)
    )
    assert_same_search(default_search, search_loans(max_evals=20, scheduler=client))
    assert min(workers) not in client.run(os.getpid).values()
