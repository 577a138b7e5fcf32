import importlib
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from lale_orbis.execution import open_executor


def test_timed_out_worker_is_replaced_with_the_shared_data():
    with open_executor("shared", n_jobs=1) as executor:
        hung = psutil.Process(executor.call(lambda _: os.getpid()))
        with pytest.raises(TimeoutError):
            executor.call(lambda _: time.sleep(600), timeout=0.1)
        assert executor.call(lambda shared, suffix: shared + suffix, "!") == "shared!"
    assert not psutil.wait_procs([hung], timeout=60)[1]


@pytest.mark.parametrize("killable", [True, False])
def test_call_computes_on_one_thread(killable):
    def get_thread_counts(_):
        import numpy  # noqa: F401

        return {pool["num_threads"] for pool in threadpool_info()}

    with open_executor(None, n_jobs=1, killable=killable) as executor:
        assert executor.call(get_thread_counts) == {1}


def test_threads_run_concurrently_and_restore_process_state():
    import sklearn.cluster  # noqa: F401  (brings BLAS and OpenMP)

    both = threading.Barrier(2)

    def warn_and_count_threads(shared):
        both.wait(timeout=60)
        warnings.warn("noise", stacklevel=1)
        return shared, {pool["num_threads"] for pool in threadpool_info()}

    def call_executor(_):
        threadpool_limits(2, user_api="openmp")  # what a new thread has on two cores
        return executor.call(warn_and_count_threads)

    with threadpool_limits(2), warnings.catch_warnings(action="error"):
        before = threadpool_info(), list(warnings.filters)
        with (
            open_executor("shared", n_jobs=2, killable=False, threads=True) as executor,
            ThreadPoolExecutor(4) as callers,
        ):
            assert list(callers.map(call_executor, range(4))) == [("shared", {1})] * 4
        assert (threadpool_info(), warnings.filters) == before
    with pytest.raises(InterruptedError):
        executor.call(warn_and_count_threads)


def test_worker_is_not_restarted_when_its_memory_grows():
    with open_executor([], n_jobs=1) as executor:
        for _ in range(3):
            executor.call(lambda kept: (kept.append(b"x" * 200_000_000), time.sleep(1.05))[1])
        assert executor.call(len) == 3


def test_idle_worker_is_reused_unless_a_module_changed(tmp_path, monkeypatch):
    def write_module(directory, answer):
        (tmp_path / directory).mkdir(exist_ok=True)
        code = f"import os\ndef answer(_): return os.getpid(), {answer!r}"
        (tmp_path / directory / "my_learner.py").write_text(code)

    def call_in_worker(function):
        with open_executor(None, n_jobs=1) as executor:
            return executor.call(function)

    write_module("here", "first")
    write_module("there", "from elsewhere")
    kept = call_in_worker(lambda _: os.getpid())
    monkeypatch.syspath_prepend(tmp_path / "here")
    module = importlib.import_module("my_learner")
    try:
        assert call_in_worker(module.answer) == (kept, "first")
        write_module("here", "edited since")
        assert call_in_worker(importlib.reload(module).answer)[1] == "edited since"
        monkeypatch.syspath_prepend(tmp_path / "there")
        assert call_in_worker(importlib.reload(module).answer)[1] == "from elsewhere"
    finally:
        del sys.modules["my_learner"]


def test_worker_that_exited_while_idle_is_replaced():
    def shorten_idle_timeout(_):
        sys.modules["lale_orbis.execution"]._IDLE_TIMEOUT_SECONDS = 0
        return os.getpid()

    with open_executor(None, n_jobs=1) as executor:
        worker = psutil.Process(executor.call(shorten_idle_timeout))
    assert not psutil.wait_procs([worker], timeout=60)[1]
    with open_executor("shared", n_jobs=1) as executor:
        assert executor.call(len) == 6


def test_workers_do_not_outlive_a_killed_parent():
    code = """
import os, time
from lale_orbis.execution import open_executor
with open_executor(None, n_jobs=1) as executor:
    executor.call(lambda _: (print(os.getpid(), flush=True), time.sleep(600)))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the pipe closes only once the worker is gone too
