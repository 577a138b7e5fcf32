"""Errors and notes that mention parameters, and thread-safe control of warnings.

A message keeps its parameters as objects, so that Python shows `redact=False` where the command line shows
the corresponding option.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ContextDecorator, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Lock, get_ident
from typing import Any, Self


@dataclass(frozen=True)
class Parameter:
    """A parameter that a message mentions, optionally with a value."""

    name: str
    value: object = ...

    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={self.value!r}"


def _join_parts(parts: Iterable[str | Parameter], format_parameter: Callable[[Parameter], str]) -> str:
    return "".join(format_parameter(part) if isinstance(part, Parameter) else part for part in parts)


class ParameterError(ValueError):
    """An error whose arguments are the parts of its message: strings and `Parameter` objects."""

    def format_message(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the message, with `format_parameter` applied to each parameter."""
        return _join_parts(self.args, format_parameter)

    def __str__(self) -> str:
        return self.format_message(str)


class Note(str):
    """An informational message, built from the same parts as a `ParameterError`."""

    parts: tuple[str | Parameter, ...]

    def __new__(cls, *parts: str | Parameter) -> Self:
        note = super().__new__(cls, _join_parts(parts, str))
        note.parts = parts
        return note

    def format_message(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the message, with `format_parameter` applied to each parameter."""
        return _join_parts(self.parts, format_parameter)


class AmbiguousInputError(ParameterError):
    """The input has several interpretations. `remedy` says how the user can select one."""

    def __init__(self, problem: str, *remedy: str | Parameter) -> None:
        super().__init__(problem + " ", *remedy)


def raise_combined_error(errors: Iterable[AmbiguousInputError]) -> None:
    """Raise one error that lists all `errors` and each distinct remedy once. Do nothing without any."""
    problems_by_remedy: dict[tuple, list[str]] = {}
    for error in errors:
        problems_by_remedy.setdefault(error.args[1:], []).append(error.args[0])
    parts = [part for remedy, problems in problems_by_remedy.items() for part in (*problems, *remedy, "\n")]
    if parts:
        raise ParameterError(*parts[:-1])


_suppressed_categories: ContextVar[tuple[type[Warning], ...]] = ContextVar("suppressed", default=())


def emit_warning(message: str, category: type[Warning], stacklevel: int = 1) -> None:
    """Call `warnings.warn`, unless this thread is inside `suppress_warnings(category)`."""
    if not issubclass(category, _suppressed_categories.get()):
        warnings.warn(message, category, stacklevel + 1)


@contextmanager
def suppress_warnings(category: type[Warning]) -> Iterator[None]:
    """Silence `emit_warning` for `category` in this thread, without changing the process's filters."""
    with _suppressed_categories.set((*_suppressed_categories.get(), category)):
        yield


class _WarningFilterGuard(ContextDecorator):
    """Restore the process's warning filters when the last of any concurrent blocks exits.

    `warnings.catch_warnings`, which pandas and scikit-learn use, replaces the process's list of filters with
    a copy. If two threads interleave, a copy stays installed, or a temporary filter enters the original.
    """

    _lock, _active_count = Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._active_count:
                self._filters: Any = warnings.filters
                self._entries, self._thread_ids = list(warnings.filters), set[int]()
            self._active_count += 1
            self._thread_ids.add(get_ident())

    def __exit__(self, *exception_info: Any) -> None:
        with self._lock:
            self._active_count -= 1
            if not self._active_count:
                warnings.filters = self._filters
                if len(self._thread_ids) > 1:  # otherwise any change is the user's own
                    self._filters[:] = self._entries


_warning_filter_guard = _WarningFilterGuard()


def preserve_warning_filters() -> _WarningFilterGuard:
    """Make `warnings.catch_warnings` inside this block, or decorated function, safe to use from threads."""
    return _warning_filter_guard
