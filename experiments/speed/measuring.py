"""One contender's time and memory, in a process of its own (Linux)."""

import multiprocessing
import os
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_ADDRESS_SPACE = 20 * 2**30
_MIN_TOTAL_SECONDS, _MAX_REPEATS = 0.6, 200


@dataclass(frozen=True)
class Contender:
    """`prepare()` does the set-up, warm-up included, and returns the call to time.

    If that call returns a dict, its items are recorded too.
    """

    name: str
    prepare: Callable[[], Callable[[], object]]
    timeout: float = 30
    min_repeats: int = 1


def _measure_in_child(contender, connection):
    os.setsid()
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    warnings.simplefilter("ignore")
    try:
        call = contender.prepare()
        connection.send("ready")
        Path("/proc/self/clear_refs").write_text("5")  # reset the peak resident set size
        initial_rss, times = psutil.Process().memory_info().rss, []
        while len(times) < (_MAX_REPEATS if sum(times) < _MIN_TOTAL_SECONDS else contender.min_repeats):
            started = time.perf_counter()
            result = call()
            times.append(time.perf_counter() - started)
            metadata, result = result if isinstance(result, dict) else {}, None
        peak = next(
            int(line.split()[1])
            for line in Path("/proc/self/status").read_text().splitlines()
            if "VmHWM" in line
        )
        memory = {"added_mb": max(peak * 1024 - initial_rss, 0) / 1e6}
        connection.send({"seconds": statistics.median(times), **memory, **metadata})
    except Exception as error:
        connection.send({"problem": type(error).__name__})
    time.sleep(60)  # until it is killed, together with its workers


def measure_contender(contender):
    """Return the median time of calls repeated for 0.6 s and the added memory, or the failure."""
    parent_connection, child_connection = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_measure_in_child, args=(contender, child_connection)
    )
    process.start()
    child_connection.close()
    try:
        result = parent_connection.recv()
        if result == "ready":
            result = (
                parent_connection.recv()
                if parent_connection.poll(contender.timeout)
                else {"problem": f"over {contender.timeout:g} s"}
            )
    except EOFError:
        result = {"problem": "killed"}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.join()
    return result
