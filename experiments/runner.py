"""Run keyed jobs in parallel and record their rows in a CSV file, from which a later run resumes."""

import argparse
import signal
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from lale_orbis.execution import open_executor
from lale_orbis.files.filesystem import write_atomically

Job = dict[str, str | int]
Rows = list[dict[str, Any]]


def create_argument_parser(description: str | None, n_jobs: int = -1) -> argparse.ArgumentParser:
    """Create a parser with the options common to all experiments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny run on built-in data, to check the code")
    parser.add_argument("--out", type=Path, help="write here instead of beside the committed results")
    parser.add_argument("--again", action="store_true", help="first drop the results of the chosen jobs")
    parser.add_argument("--n-jobs", type=int, default=n_jobs, help="worker processes; -1 is one per core")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler")
    return parser


def get_run_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `run_jobs` that the command line sets."""
    return {"n_jobs": options.n_jobs, "scheduler": options.scheduler, "again": options.again}


def get_output_directory(options: argparse.Namespace, default_directory: Path) -> Path:
    """Return the output directory. A quick run never defaults to the committed results."""
    return options.out or (
        Path(tempfile.mkdtemp(prefix="lale-orbis-")) if options.quick else default_directory
    )


def derive_seed(*key: str | int) -> int:
    """Derive a seed from `key`, independent of the job order and the process."""
    return zlib.crc32("/".join(map(str, key)).encode()) >> 1


def read_results(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, keep_default_na=False, na_values=[""]) if path.exists() else pd.DataFrame()


def run_jobs(
    path: Path,
    jobs: Sequence[Job],
    run_job: Callable[[Any, Job], Rows],
    *,
    shared: Any = None,
    n_jobs: int = -1,
    scheduler: str | None = None,
    again: bool = False,
    shortcut: Callable[[Job, pd.DataFrame], Rows | None] | None = None,
) -> pd.DataFrame:
    """Call `run_job(shared, job)` for each job missing from `path`, and return all rows of the file.

    Jobs are dicts with the same keys, which become the first columns of each row that `run_job` returns. The
    file is replaced after every job, so a killed run loses only the jobs in progress. An exception stops
    the run and records nothing: a failure that is a result must be returned as a row. `shortcut` receives
    the recorded rows and may return a job's rows without running it. With `again`, the jobs' earlier rows
    are dropped first. Only one run at a time may use a file.
    """
    results = read_results(path)
    keys = list(jobs[0]) if jobs else []
    jobs_by_key = {tuple(str(job[key]) for key in keys): job for job in jobs}
    completed_keys = (
        [] if results.empty else list(results[keys].astype(str).itertuples(index=False, name=None))
    )
    if again and completed_keys:
        results, completed_keys = results[[key not in jobs_by_key for key in completed_keys]], []
    missing = [job for key, job in jobs_by_key.items() if key not in completed_keys]
    if not missing:
        return results
    results_lock = threading.Lock()

    def run_and_record(job: Job) -> None:
        nonlocal results
        rows = (shortcut and shortcut(job, results)) or executor.call(run_job, job)
        with results_lock:
            added = pd.DataFrame([job | row for row in rows])
            results = pd.concat([results, added]).sort_values(keys, kind="stable", ignore_index=True)
            with write_atomically(path) as temporary_path:
                results.to_csv(temporary_path, index=False, float_format="%.6g")

    with open_executor(shared, n_jobs=n_jobs, scheduler=scheduler) as executor:
        threads = ThreadPoolExecutor(executor.slots)
        try:
            pending = as_completed([threads.submit(run_and_record, job) for job in missing])
            for future in tqdm(pending, desc=path.stem, total=len(missing), disable=None):
                future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # closing the executor stops running jobs
    return read_results(path)


@contextmanager
def limit_cpu_time(seconds: float) -> Iterator[None]:
    """Raise TimeoutError if the block uses more CPU time than `seconds`.

    Only a main thread can be interrupted. On a Dask worker's thread the check follows the block.
    """

    def raise_timeout(*_: object) -> None:
        raise TimeoutError(f"over {seconds:g} CPU seconds")

    if threading.current_thread() is not threading.main_thread():
        start = time.thread_time()
        yield
        if time.thread_time() - start > seconds:
            raise_timeout()
        return
    previous = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)  # repeat each second, in case a library catches it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
