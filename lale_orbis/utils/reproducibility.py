"""Reproducible results: random generators from seeds, and a fixed summation order in BLAS."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_MAX_SEED = 2**31 - 1


def create_generator(random_state: Any) -> np.random.Generator:
    """Create a generator from None, an integer, a `RandomState` or a `Generator`, not from global state."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(_MAX_SEED)
    return np.random.default_rng(random_state)


def draw_integer_seed(random_state: Any) -> int:
    """Draw an integer seed from any `random_state` that `create_generator` accepts."""
    return int(create_generator(random_state).integers(_MAX_SEED))


def get_thread_pools() -> ThreadpoolController:
    """Return the thread pools of the native libraries that are loaded."""
    return _find_thread_pools(len(sys.modules))


@lru_cache(maxsize=1)  # Discovery takes longer than resampling a small table, and only an import adds a pool.
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    return ThreadpoolController()


def get_blas_thread_count() -> int:
    """Return the number of threads that BLAS may currently use."""
    pools = get_thread_pools().select(user_api="blas").lib_controllers
    return min((pool.num_threads for pool in pools), default=1)


def use_one_blas_thread() -> Any:
    """Return a context manager in which matrix products do not depend on the number of cores."""
    return get_thread_pools().select(user_api="blas").limit(limits=1)
