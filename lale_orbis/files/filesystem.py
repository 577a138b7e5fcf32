"""Access files as bytes: atomic writes, protection of inputs, compression and size limits."""

import bz2
import gzip
import lzma
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

LIMITS = {"bytes": 2_000_000_000, "rows": 20_000_000, "columns": 10_000, "cells": 500_000_000}

_input_paths: ContextVar[tuple[Path, ...]] = ContextVar("input_paths", default=())


class TableSizeError(ValueError):
    """A table exceeds one of `LIMITS`."""


def check_size(**sizes: int) -> None:
    """Raise `TableSizeError` if one of `sizes` exceeds its limit. Bytes are counted after decompression."""
    for unit, size in sizes.items():
        if size > LIMITS[unit]:
            raise TableSizeError(
                f"The table has more than {LIMITS[unit]:,} {unit}, which is the limit. "
                "Use a sample of its rows, or fewer columns."
            )


def check_shape(row_count: int, column_count: int) -> None:
    check_size(rows=row_count, columns=column_count, cells=row_count * column_count)


@contextmanager
def protect_inputs(paths: Iterable[str | os.PathLike[str]]) -> Iterator[None]:
    """Within the block, make `check_not_input`, and thus `write_atomically`, reject the files in `paths`."""
    with _input_paths.set((*_input_paths.get(), *(Path(path).expanduser() for path in paths))):
        yield


def check_not_input(path: Path) -> None:
    """Raise `FileExistsError` if `path` is a protected input, under any name, symbolic link or hard link."""
    for input_path in _input_paths.get():
        is_same_file = False
        with suppress(OSError):  # One of the two does not exist.
            is_same_file = path.resolve().samefile(input_path)
        if is_same_file:
            raise FileExistsError(
                f"The output {path} would replace the input {input_path}. Choose another output path."
            )


@contextmanager
def wrap_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add `path` to an `OSError` from the block, since a failed `write` call reports no file name."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Could not write {path} ({error.strerror or error}). Check the permissions, the file size limit "
            "and the free space, also in the temporary directory, then run again."
        ) from error


def _check_not_directory(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Give the path of a file.")


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error.

    The temporary path has the same file name, for writers that select a format by the suffix. Missing parent
    directories are created, and an existing file's permissions are preserved.
    """
    check_not_input(Path(path))
    _check_not_directory(Path(path))
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe. Give the path of a regular file.")
    with wrap_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"The directory of {path} is not writable. Choose another directory.")
    with wrap_write_errors(path), TemporaryDirectory(prefix=".writing-", dir=target.parent) as directory:
        temporary_path = Path(directory, target.name)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


@contextmanager
def _open_zip(path: Path, mode: Any) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path, mode[0], zipfile.ZIP_DEFLATED) as archive:
        names = [name for name in archive.namelist() if name[-1] != "/" and "__MACOSX" not in name]
        if mode == "rb" and len(names) != 1:
            raise ValueError(f"{path.name} must contain one file, got {len(names)}. Extract the table.")
        with archive.open(names[0] if names else path.stem, mode[0], force_zip64=True) as member:
            yield member


_OPENERS: dict[str, Callable[[Path, Any], Any]]
_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open, ".zip": _open_zip}
_READ_ERRORS = OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile


def get_format_suffix(path: Path) -> str:
    """Return the suffix that names the table's format: ".csv" for both `a.CSV` and `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_bytes(path: Path, mode: str) -> Any:
    """Open `path` in `mode` "rb" or "wb", with the compression that its suffix names."""
    return _OPENERS.get(path.suffix.lower(), open)(path, mode)


def read_bytes(path: Path) -> bytes:
    """Read and decompress a file, and stop as soon as it exceeds the size limit."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. Check the name and the directory.")
    _check_not_directory(path)
    check_size(bytes=path.stat().st_size)
    chunks: list[bytes] = []
    try:
        with open_bytes(path, "rb") as file:
            while chunk := file.read(1 << 24):
                chunks.append(chunk)
                check_size(bytes=sum(map(len, chunks)))
    except _READ_ERRORS as error:
        raise OSError(f"Could not read {path.name} ({error}). Check it, or export it again.") from error
    return b"".join(chunks)
