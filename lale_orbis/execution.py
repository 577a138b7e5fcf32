"""Executors that run function calls in this process, in threads, in worker processes or on a Dask cluster.

Every call computes on one thread, so that results do not depend on the number of cores.
"""

import importlib
import math
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle
import loky
import psutil

from .utils.reproducibility import get_thread_pools

# scikit-learn's MLP catches KeyboardInterrupt, issues this warning and returns a partly trained model.
_INTERRUPT_WARNING = "Training interrupted by user"
_THREAD_VARIABLES = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT"]
# loky would restart a worker whose caches grow.
_WORKER_ENVIRONMENT = dict.fromkeys(_THREAD_VARIABLES, "1") | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
_IDLE_TIMEOUT_SECONDS = 120  # an unused local worker exits after this time
_BLOCKED_TIMEOUT_SECONDS = 600  # a Dask worker is blocked if an abandoned call runs this much longer

_idle_workers: list[Any] = []  # kept between executors, since starting one takes longer than a small search
_worker_state: dict[str, Any] = {}  # in a worker process: "start_time", "exit_time" and "shared"
_cluster_task_lock = threading.Lock()  # in a Dask worker: thread limits and warning filters are process-wide


class DeadlineError(TimeoutError):
    """The overall deadline passed, as opposed to the timeout of one call."""


@contextmanager
def open_executor(
    shared: Any, n_jobs: int | None = -1, scheduler: Any = None, killable: bool = True, threads: bool = False
) -> Iterator[Executor]:
    """Open an executor whose calls get `shared`, which is sent to each worker once, as their first argument.

    A Dask client or address as `scheduler` replaces the `n_jobs` local workers. These are processes, unless
    `killable` is False, so that timeouts need not stop a call, and there is one or `threads` is set.

    >>> with open_executor([3, 1, 2], n_jobs=2, killable=False, threads=True) as executor:
    ...     executor.call(sorted)
    [1, 2, 3]
    """
    executor: Executor
    with ExitStack() as stack:
        if scheduler is not None:
            executor = _ClusterExecutor(shared, stack.enter_context(_connect_client(scheduler)))
        elif threads and not killable:
            stack.enter_context(limit_threads_and_warnings())
            executor = Executor(shared, count_workers(n_jobs))
        elif count_workers(n_jobs) == 1 and not killable:
            executor = SerialExecutor(shared)
        else:
            executor = _ProcessExecutor(cloudpickle.dumps(shared, protocol=5), count_workers(n_jobs))
        yield stack.enter_context(closing(executor))


def count_workers(n_jobs: int | None) -> int:
    """Convert scikit-learn's `n_jobs` to a positive count."""
    if n_jobs == 0:
        raise ValueError("n_jobs=0 is not allowed. Use 1 or more, or -1 for one worker per core.")
    if n_jobs is None:
        return 1
    return n_jobs if n_jobs > 0 else max(loky.cpu_count() + 1 + n_jobs, 1)


@contextmanager
def limit_threads_and_warnings() -> Iterator[None]:
    """Limit numerical libraries to one thread and ignore warnings. Both settings are process-wide."""
    with get_thread_pools().limit(limits=1), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", _INTERRUPT_WARNING)
        yield


def _run_interruptibly(function: Callable, *args: Any) -> Any:
    """Call `function`, and restore a KeyboardInterrupt that scikit-learn converted to a warning."""
    try:
        return function(*args)
    except UserWarning as warning:
        if str(warning).startswith(_INTERRUPT_WARNING):
            raise KeyboardInterrupt from None
        raise


_run_single_threaded = limit_threads_and_warnings()(_run_interruptibly)


class Executor:
    """Runs calls, `slots` at a time. This base class uses the calling threads, and ignores `timeout`."""

    def __init__(self, shared: Any, slots: int = 1) -> None:
        self._shared, self._slots = shared, slots
        self._semaphore, self._closed = threading.Semaphore(slots), threading.Event()

    @property
    def slots(self) -> int:
        return self._slots

    def call(
        self, function: Callable, *args: Any, timeout: float | None = None, deadline: float | None = None
    ) -> Any:
        """Run `function(shared, *args)` and return its result. Several threads may call this at once.

        Raises TimeoutError after `timeout` seconds of running, or once `time.monotonic()` passes `deadline`.
        """
        with self._semaphore:
            self._check_deadline(deadline)
            return self._run_call(function, args, timeout, deadline)

    def close(self) -> None:
        """Make running and later calls raise InterruptedError."""
        self._closed.set()

    def _run_call(self, function: Callable, args: tuple, timeout: Any, deadline: Any) -> Any:
        # OpenMP, unlike BLAS, has a separate limit for each calling thread.
        with get_thread_pools().select(user_api="openmp").limit(limits=1):
            return _run_interruptibly(function, self._shared, *args)

    def _check_deadline(self, deadline: float | None) -> None:
        if self._closed.is_set():
            raise InterruptedError("cancelled")
        if deadline is not None and time.monotonic() > deadline:
            raise DeadlineError("the time limit was reached")

    def _wait_for_result(self, future: Any, timeout: Any, deadline: Any, start_event: Any = None) -> Any:
        """Return the future's result. `timeout` counts from when `start_event` is set, to exclude queuing."""
        start_time, finished = math.inf, threading.Event()
        future.add_done_callback(lambda _: finished.set())
        while not finished.wait(0.05):
            self._check_deadline(deadline)
            if timeout is not None:
                if start_time == math.inf and (start_event is None or start_event.is_set()):
                    start_time = time.monotonic()
                if time.monotonic() - start_time > timeout:
                    raise TimeoutError(f"still running after {timeout:.3g} s")
        return future.result()


class SerialExecutor(Executor):
    """Runs each call in the calling thread, without timeouts, and limits threads only during the call."""

    def call(self, function: Callable, *args: Any, **timeouts: float | None) -> Any:
        return _run_single_threaded(function, self._shared, *args)


class _ProcessExecutor(Executor):
    """Runs calls in one worker process for each slot. A worker whose call times out is killed."""

    def __init__(self, pickled: bytes, slots: int) -> None:
        super().__init__(pickled, slots)
        self._ready_workers: list[Any] = []

    def _run_call(self, function: Callable, args: tuple, timeout: Any, deadline: Any) -> Any:
        worker = _pop_worker(self._ready_workers) or self._acquire_worker(deadline)
        future = worker.submit(_run_in_worker, function, args)
        try:
            return self._wait_for_result(future, timeout, deadline)
        finally:
            if future.done() and not isinstance(future.exception(), loky.BrokenProcessPool):
                self._ready_workers.append(worker)
            else:
                worker.shutdown(wait=False, kill_workers=True)

    def _acquire_worker(self, deadline: float | None) -> Any:
        """Load the shared object into an idle worker that is alive and up to date, or else into a new one."""
        while True:
            idle_worker = _pop_worker(_idle_workers)
            worker = idle_worker or _create_worker()
            imports = (Path.cwd(), list(sys.path), _list_module_files()) if idle_worker else None
            try:
                self._wait_for_result(worker.submit(_load_shared, self._shared, imports), None, deadline)
            except BaseException as error:
                worker.shutdown(wait=False, kill_workers=True)
                if not (idle_worker and isinstance(error, loky.BrokenProcessPool | ImportError)):
                    raise
            else:
                return worker

    def close(self) -> None:
        super().close()
        while worker := _pop_worker(self._ready_workers):
            _release_worker(worker)


def _create_worker() -> Any:
    """Each worker is a pool of one process, so that it can be killed alone."""
    return loky.ProcessPoolExecutor(
        1, initializer=_initialize_worker, initargs=[os.getpid(), time.time()], env=_WORKER_ENVIRONMENT
    )


def start_workers(n_jobs: int | None, module_name: str) -> None:
    """Start worker processes in the background, and have them import a module."""
    for worker in [_pop_worker(_idle_workers) or _create_worker() for _ in range(count_workers(n_jobs))]:
        _release_worker(worker, module_name)


def _pop_worker(workers: list) -> Any:
    with suppress(IndexError):
        return workers.pop()
    return None


def _release_worker(worker: Any, module_name: str = __name__) -> None:
    with suppress(loky.BrokenProcessPool):
        worker.submit(_reset_worker, module_name)
        _idle_workers.append(worker)


def _initialize_worker(parent_pid: int, start_time: float) -> None:
    _worker_state.update(start_time=start_time, exit_time=math.inf)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    original_parent_pid = os.getppid()

    def exit_when_unused() -> None:  # a killed parent cannot stop its workers
        while psutil.pid_exists(parent_pid) and os.getppid() == original_parent_pid:
            time.sleep(1)
            if time.monotonic() > _worker_state["exit_time"]:
                break
        os._exit(1)

    threading.Thread(target=exit_when_unused, daemon=True).start()


def _reset_worker(module_name: str) -> None:
    _worker_state.update(shared=None, exit_time=time.monotonic() + _IDLE_TIMEOUT_SECONDS)
    importlib.import_module(module_name)


def _load_shared(pickled: bytes, imports: tuple | None) -> None:
    _worker_state["exit_time"] = math.inf
    if imports:
        _synchronize_imports(*imports)
    _worker_state["shared"] = cloudpickle.loads(pickled)


def _run_in_worker(function: Callable, args: tuple) -> Any:
    return _run_single_threaded(function, _worker_state["shared"], *args)


def _synchronize_imports(directory: Path, search_path: list[str], parent_files: dict[str, str]) -> None:
    """In a worker: adopt the parent's import path, and raise ImportError if a loaded module is outdated."""
    os.chdir(directory)
    sys.path[:] = search_path
    importlib.invalidate_caches()
    for name, file in _list_module_files().items():
        is_moved = "." not in name and parent_files.get(name, file) != file
        with suppress(OSError):  # in an archive, or deleted
            if is_moved or _get_change_time(file) >= _worker_state["start_time"]:
                raise ImportError(f"Module {name!r} changed after the worker started.")


def _get_change_time(file: str) -> float:
    status = Path(file).stat()
    return max(status.st_mtime, status.st_ctime)


def _list_module_files() -> dict[str, str]:
    files = {}
    for name, module in sys.modules.copy().items():
        with suppress(AttributeError):  # getattr would load a lazy module
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and not name.startswith("__"):
                files[name] = file
    return files


@contextmanager
def _connect_client(scheduler: Any) -> Iterator[Any]:
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("scheduler requires Dask. Install the 'dask' extra.") from error
    if isinstance(scheduler, str):
        with closing(Client(scheduler, set_as_default=False, timeout=10)) as client:
            yield client
    else:
        yield scheduler


class _ClusterExecutor(Executor):
    """Runs calls on a Dask cluster. A call that times out is abandoned, since its worker belongs to the user.

    Each call goes to a worker that runs none of ours. The shared object is the result of a task: unlike
    scattered data, that survives its workers, and is released when the client disconnects.
    """

    def __init__(self, shared: Any, client: Any) -> None:
        client.wait_for_workers(1, timeout=30)
        payload = _SharedPayload(cloudpickle.dumps(shared, protocol=5))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            super().__init__(client.submit(copy, payload, key=_create_task_key()), slots=sys.maxsize)
        self._client, self._condition = client, threading.Condition()
        # By worker address: its copy of the shared object, its latest call, and when that was abandoned.
        self._replicas: dict[str, Any] = {}
        self._futures: dict[str, Any] = {}
        self._abandon_times: dict[str, float] = {}

    @property
    def slots(self) -> int:
        return max(len(self._client.nthreads()), 1)

    def _run_call(self, function: Callable, args: tuple, timeout: Any, deadline: Any) -> Any:
        from distributed import Event

        key = _create_task_key()
        # A partial hides the arguments from Dask, which would search them for nested tasks.
        task = partial(_run_on_cluster, function, args, None if timeout is None else key)
        with self._condition:
            address = self._wait_for_worker(deadline)
            submit = partial(self._client.submit, workers=[address], allow_other_workers=True)
            if address not in self._replicas:  # Dask drops idle replicas of one key, so each has its own
                self._replicas[address] = submit(copy, self._shared, key=_create_task_key())
            future = self._futures[address] = submit(task, self._replicas[address], key=key)
            self._abandon_times.pop(address, None)
        start_event = Event(key, self._client)
        try:
            return self._wait_for_result(future, timeout, deadline, start_event)
        except Exception:
            self._check_deadline(None)  # after `close`, Dask raises errors of its own
            raise
        finally:
            with self._condition:
                if not future.done():
                    self._abandon_times[address] = time.monotonic()
                self._condition.notify()
            if timeout is not None and not self._closed.is_set():
                start_event.clear()

    def _wait_for_worker(self, deadline: float | None) -> str:
        while True:
            self._check_deadline(deadline)
            addresses = self._client.nthreads()
            for address in addresses:
                if address not in self._futures or self._futures[address].done():
                    return address
            last_time = max((self._abandon_times.get(name, math.inf) for name in addresses), default=math.inf)
            if time.monotonic() - last_time > _BLOCKED_TIMEOUT_SECONDS:
                raise RuntimeError("Every Dask worker is blocked by a fit that timed out. Restart them.")
            self._condition.wait(0.25)

    def close(self) -> None:
        with self._condition:
            if not self._closed.is_set():
                super().close()
                self._client.cancel([self._shared, *self._replicas.values(), *self._futures.values()])


class _SharedPayload:
    """The shared object, which is transferred as bytes and so without the caches that calls add to it."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    @cached_property
    def shared(self) -> Any:
        return cloudpickle.loads(self.pickled)

    def __reduce__(self) -> tuple:
        return _SharedPayload, (self.pickled,)


def _run_on_cluster(function: Callable, args: tuple, event_name: str | None, payload: _SharedPayload) -> Any:
    from distributed import Event

    with _cluster_task_lock:
        shared = payload.shared
        if event_name is not None:
            Event(event_name).set()
        return _run_single_threaded(function, shared, *args)


def _create_task_key() -> str:
    return f"lale-orbis-{uuid4().hex}"
