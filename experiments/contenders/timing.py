"""Measure the CPU time and wall time of a call."""

import os
import time
from collections.abc import Callable
from typing import Any


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its terminated child processes."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def time_call(call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """Return the call's result, and its `cpu_seconds` and `wall_seconds`."""
    cpu_before, wall_before = get_cpu_seconds(), time.perf_counter()
    result = call()
    wall_seconds = time.perf_counter() - wall_before
    return result, {"cpu_seconds": get_cpu_seconds() - cpu_before, "wall_seconds": wall_seconds}
