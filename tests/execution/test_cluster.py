"""A real scheduler and two worker processes, on loopback."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, Event, LocalCluster

from lale_orbis.execution import open_executor


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def list_shared_data_keys(client):
    """The names of all that the scheduler and the workers hold of ours."""
    held = client.run(lambda dask_worker: [*dask_worker.data, *dask_worker.state.tasks, *dask_worker.plugins])
    known = client.run_on_scheduler(
        lambda dask_scheduler: [*dask_scheduler.tasks, *dask_scheduler.worker_plugins]
    )
    return [name for names in [known, *held.values()] for name in names if "orbis" in name]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.05)


def test_shared_data_is_sent_to_each_worker_once(client):
    with open_executor([], scheduler=client.scheduler.address) as executor:
        calls = [executor.call(lambda seen: (seen.append(0), os.getpid(), len(seen))[1:]) for _ in range(8)]
    for worker in {process for process, _ in calls}:
        counts = [count for process, count in calls if process == worker]
        assert counts == list(range(1, len(counts) + 1))
    assert os.getpid() not in dict(calls)
    wait_until(lambda: not list_shared_data_keys(client))


def test_shared_data_is_released_when_client_is_killed(client):
    code = """
import sys, time
from lale_orbis.execution import open_executor
with open_executor("the table", scheduler=sys.argv[1]) as executor:
    print(executor.call(len), flush=True)
    time.sleep(600)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code, client.scheduler.address], stdout=subprocess.PIPE
    ) as user:
        try:
            assert user.stdout.readline() == b"9\n" and list_shared_data_keys(client)
        finally:
            user.kill()
    wait_until(lambda: not list_shared_data_keys(client))


def wait_for_event(_, name):
    Event(name).wait(60)


def test_timeout_excludes_time_in_the_queue(client):
    others = [
        client.submit(wait_for_event, at, "others", workers=[worker])
        for at, worker in enumerate(client.nthreads())
    ]
    threading.Timer(1.5, Event("others", client).set).start()
    with open_executor("shared", scheduler=client) as executor:
        assert executor.call(len, timeout=1) == 6
    client.gather(others)


def test_timed_out_call_does_not_block_later_calls(client):
    with open_executor("shared", scheduler=client) as executor:
        with pytest.raises(TimeoutError, match="still running"):
            executor.call(wait_for_event, "slow", timeout=0.1)
        assert [executor.call(len, timeout=30) for _ in range(4)] == [6] * 4
        with pytest.raises(TimeoutError, match="still running"):
            executor.call(wait_for_event, "slow", timeout=0.1)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="blocked"):
            patch.setattr("lale_orbis.execution._BLOCKED_TIMEOUT_SECONDS", 0)
            executor.call(len)
        Event("slow", client).set()
        assert executor.call(len, timeout=30) == 6


def test_worker_that_joins_late_is_used(client):
    def wait_for_peers(_, me):
        Event(f"arrived-{me}").set()
        return all(Event(f"arrived-{other}").wait(60) for other in range(3)), os.getpid()

    with open_executor(None, scheduler=client) as executor, ThreadPoolExecutor(3) as threads:
        assert executor.slots == 2
        calls = [threads.submit(executor.call, wait_for_peers, me) for me in range(3)]
        client.cluster.scale(3)
        met, processes = zip(*(call.result() for call in calls), strict=True)
        assert all(met) and len(set(processes)) == executor.slots == 3
