"""The output directory of one run: locked while in use, resumed while unfinished, protected once finished.

`run.json` holds the run's identity, which is a fingerprint of the table and the settings, and the names of
the output files that the run has completed.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..files.filesystem import check_not_input, wrap_write_errors, write_atomically
from ..utils.errors import Parameter, ParameterError

SEARCH_FILES = ("model.skops", "report.html", "results.json", "trials.csv", "pipeline.py", "journal.jsonl")
COMPARISON_FILES = ("comparison.csv", "comparison.html")
STUDY_FILES = ("study.csv", "study.png", "journal.jsonl")

_RECORD_FILE, _LOCK_FILE, JOURNAL_FILE = "run.json", ".run.lock", "journal.jsonl"
_FORMAT, _VERSION = "lale-orbis run", 3
# For each earlier version, the value that a setting had where the next version has another default.
# "absent" applies to a setting that the record lacks, and "null" to one that it stores as null.
_MIGRATIONS: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        "absent": {"drop_unlabelled": True, "copies": False, "increasing": [], "decreasing": []}
        | dict.fromkeys(["selection_rate", "time", "incumbent", "test"]),
    },
    2: {
        "absent": dict.fromkeys(["eligibility", "sample_costs", "text_features"]),
        "null": {"repairs": ["none", "weight", "parity"]},
    },
}
_IDENTITY_LABELS: dict[str, str | Parameter] = {
    "data": "data",
    "cost_data": "the costs",
    "incumbent_labels": Parameter("favorable_incumbent"),
    "copies": "how duplicate records are held out",
}
_OUTPUT_DIRECTORY = Parameter("output_directory")
_REMEDY = (" Choose another ", _OUTPUT_DIRECTORY, ", or add ", Parameter("overwrite", True), ".")


class RunDirectory(NamedTuple):
    path: Path
    is_resumed: bool
    initial_version: int  # the version of `run.json` that the run started with


class _RunRecord(NamedTuple):
    identity: dict[str, str]  # Values are JSON text, because strict JSON has no infinity for open ranges.
    initial_version: int
    completed_files: list[str]


def check_run_directory(
    output_directory: str | os.PathLike[str] | None, file_names: Sequence[str], overwrite: bool
) -> None:
    """Reject a directory in which a run would replace an input, a finished run or unrelated files.

    `open_run_directory` repeats this check under the lock. Call it earlier to fail before reading any data.
    """
    if output_directory is None:
        return
    directory = Path(output_directory).expanduser()
    if directory.exists() and not directory.is_dir():
        raise ParameterError(f"{directory} is a file. Give ", _OUTPUT_DIRECTORY, " the name of a directory.")
    for name in (*file_names, _RECORD_FILE, _LOCK_FILE):
        check_not_input(directory / name)
    if overwrite:
        return
    record = _read_record(directory)
    if record is None:
        for name in (*file_names, _RECORD_FILE):
            if (directory / name).exists():
                raise ParameterError(f"{directory} already has a {name} that belongs to no run.", *_REMEDY)
    elif _is_finished(directory, record, file_names):
        raise ParameterError(f"{directory} holds a finished run, which was not changed.", *_REMEDY)


def read_unfinished_settings(
    output_directory: str | os.PathLike[str], setting_names: Iterable[str]
) -> dict[str, Any]:
    """Read those of `setting_names` that an unfinished run recorded, whatever the current defaults are."""
    directory = Path(output_directory).expanduser()
    record = _read_record(directory)
    if record is None or _is_finished(directory, record, record.completed_files):
        return {}
    return {name: json.loads(record.identity[name]) for name in setting_names if name in record.identity}


@contextmanager
def open_run_directory(
    output_directory: str | os.PathLike[str] | None,
    file_names: Sequence[str],
    table: Any,
    settings: Mapping[str, Any],
    overwrite: bool,
    on_note: Callable[[str], None] | None = None,
) -> Iterator[RunDirectory | None]:
    """Lock a directory for a new or resumed run, and mark the run finished if the block raises no error.

    A run resumes only with the same `table` and JSON-serializable `settings`. The block writes `file_names`.
    A new directory is removed again if the run fails before it has written a result or a trial.
    """
    from ..utils.columns import hash_table

    if output_directory is None:
        yield None
        return
    directory = Path(output_directory).expanduser()
    identity = {"data": hash_table(table)} | {name: json.dumps(value) for name, value in settings.items()}
    check_run_directory(directory, file_names, overwrite)
    with _lock_directory(directory):
        check_run_directory(directory, file_names, overwrite)  # Another run may have finished meanwhile.
        record = _read_record(directory)
        # Releases add and remove settings, so only those in both identities are compared.
        stored = record.identity if record else {}
        changed_names = [name for name, value in stored.items() if identity.get(name, value) != value]
        if changed_names and not overwrite:
            labels = [_IDENTITY_LABELS.get(name, Parameter(name)) for name in changed_names]
            parts = [part for label in labels for part in (", ", label)][1:]
            raise ParameterError(f"{directory} holds another run, which differs in: ", *parts, ".", *_REMEDY)
        is_resumed = record is not None and not changed_names
        if record is None or not is_resumed:
            record = _RunRecord(identity, _VERSION, [])
            if JOURNAL_FILE in file_names:
                (directory / JOURNAL_FILE).unlink(missing_ok=True)
        elif on_note is not None:
            on_note(f"Resuming the run in {directory}, with its settings.")
        other_files = [name for name in record.completed_files if name not in file_names]
        record = _RunRecord(record.identity | identity, record.initial_version, other_files)
        _write_record(directory, record)
        try:
            yield RunDirectory(directory, is_resumed, record.initial_version)
        except BaseException:
            if not is_resumed:
                _discard_empty_run(directory, file_names)
            raise
        _write_record(directory, record._replace(completed_files=[*other_files, *file_names]))


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an operating system lock, which a killed process releases and a suspended one keeps."""
    from filelock import FileLock, Timeout

    is_new, lock = not directory.exists(), FileLock(directory / _LOCK_FILE)
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire(blocking=False)
    if not lock.is_locked:
        raise ParameterError(
            f"{directory} is locked by another run, which is running or suspended. Wait for it, stop it, "
            "or choose another ",
            _OUTPUT_DIRECTORY,
            ".",
        )
    try:
        yield
    finally:
        with suppress(OSError):  # Removal must precede the release, or it could remove the next run's lock.
            (directory / _LOCK_FILE).unlink()
            if is_new:
                directory.rmdir()  # Fails unless it is empty.
        lock.release()


def _discard_empty_run(directory: Path, file_names: Sequence[str]) -> None:
    """Remove the record of a run that has written at most the header line of its journal."""
    paths = [directory / name for name in file_names if (directory / name).exists()]
    if all(path.name == JOURNAL_FILE and path.read_bytes().count(b"\n") < 2 for path in paths):
        for path in (*paths, directory / _RECORD_FILE):
            path.unlink()


def _is_finished(directory: Path, record: _RunRecord, file_names: Sequence[str]) -> bool:
    """Whether all results in `file_names` were written and exist, and no interrupt stopped the search."""
    result_names = [name for name in file_names if name != JOURNAL_FILE]
    if "results.json" in result_names:
        with suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads((directory / "results.json").read_bytes())["stopped"] == "interrupted":
                return False
    return bool(result_names) and all(
        name in record.completed_files and (directory / name).exists() for name in result_names
    )


def _read_record(directory: Path) -> _RunRecord | None:
    """Read `run.json` and migrate it to the current version. None if it is missing or no run record."""
    try:
        content = json.loads((directory / _RECORD_FILE).read_bytes())
        identity, version = dict(content["identity"]), int(content.get("version", 1))
        if version == _VERSION:
            return _RunRecord(identity, content["initial_version"], content["completed_files"])
    except OSError, ValueError, KeyError, TypeError:
        return None
    if version > _VERSION:
        raise ValueError(f"{directory / _RECORD_FILE} is from a newer lale-orbis. Upgrade to use this run.")
    for migration in (migration for source, migration in _MIGRATIONS.items() if source >= version):
        for name, value in migration.get("absent", {}).items():
            identity.setdefault(name, json.dumps(value))
        for name, value in migration.get("null", {}).items():
            if identity.get(name) == "null":
                identity[name] = json.dumps(value)
    # Earlier versions did not record completion, so the existence of the files decides.
    return _RunRecord(identity, version, list(COMPARISON_FILES if "methods" in identity else SEARCH_FILES))


def _write_record(directory: Path, record: _RunRecord) -> None:
    content = {"format": _FORMAT, "version": _VERSION} | record._asdict()
    write_text(directory / _RECORD_FILE, json.dumps(content, indent=2))


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
