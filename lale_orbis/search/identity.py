"""Describes a search's parameters as JSON that is equal in every process and Python version.

A journal stores this identity, so that a search never resumes with scores from other parameters or code.
"""

import ast
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from ..utils.schemas import convert_to_json
from .problem import is_scorer

# Stands for code whose source is unavailable, or that a journal of format 1 or 2 identified by its bytecode.
UNVERIFIABLE = "<unverifiable code>"
_PROBE_COUNT = 2000
_MUTATION = r"\b{0}\.(append|extend|add|update|setdefault|pop|clear)\(|\b{0}\[.*\] ?[-+]?= |global .*\b{0}\b"


def describe_parameters(parameters: dict[str, Any], is_earlier_format: bool = False) -> dict[str, Any]:
    """Convert parameters to JSON data. An objective of two numbers is identified by its values.

    >>> def describe(objective):
    ...     return describe_parameters({"objective": objective})
    >>> describe(lambda a, b: a + b) == describe(lambda a, b: b + a) != describe(lambda a, b: a * b)
    True
    """
    objective: Any = parameters.get("objective")
    if callable(objective) and not is_scorer(objective) and not is_earlier_format:
        parameters = parameters | {"objective": _hash_data(list(_probe_objective(objective)))}
    encode = partial(_encode_value, is_earlier_format=is_earlier_format)
    return json.loads(json.dumps(parameters, default=encode))


def is_same_description(stored: Any, current: Any) -> bool:
    """Compare two descriptions. Unverifiable code matches anything."""
    if UNVERIFIABLE in (stored, current):
        return True
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(
            is_same_description(stored[k], current[k]) for k in stored
        )
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(is_same_description, stored, current, strict=True))
    return bool(stored == current)


def _hash_data(data: Any) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()


def _probe_objective(objective: Callable[[float, float], float]) -> Iterator[str]:
    """Evaluate on a low-discrepancy sequence in the unit square, rounded to absorb platform differences."""
    for index in range(1, _PROBE_COUNT + 1):
        try:
            with np.errstate(all="ignore"):
                yield f"{float(objective(index * 0.7548776662 % 1, index * 0.5698402910 % 1)):.7g}"
        except Exception as error:  # the objective may be undefined where no candidate lies
            yield type(error).__name__


def _encode_value(value: Any, is_earlier_format: bool) -> Any:
    """The `default` of `json.dumps`."""
    if isinstance(value, np.ndarray):
        return _hash_data(value.tolist())
    if isinstance(value, np.generic):
        return convert_to_json(value)
    if hasattr(type(value), "to_json") and hasattr(type(value), "is_frozen_trainable"):
        return value.to_json()
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, pd.DataFrame | pd.Series):
        return pd.util.hash_pandas_object(value).to_numpy()
    if callable(value):
        return UNVERIFIABLE if is_earlier_format else _hash_code(value)
    if hasattr(value, "__name__"):
        return value.__name__
    kind = type(value)
    state = value.get_params(deep=False) if hasattr(value, "get_params") else getattr(value, "__dict__", None)
    if is_earlier_format or not _is_user_module(kind.__module__):
        return [kind.__name__, state]
    return [kind.__name__, state, _hash_code(kind)]


def _hash_code(code: Any) -> str:
    try:
        return _hash_data(_describe_object(code, {}))
    except OSError:  # raised by inspect for code without source
        return UNVERIFIABLE


def _describe_object(value: Any, visited: dict[int, Any]) -> Any:
    """Nested lists of the source and values that `value` refers to. Installed packages are not followed."""
    if value is None or isinstance(value, Number | str | bytes | range | np.generic):
        return str(value) if isinstance(value, Number) else value
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe_object(item, visited)) for item in value)
    if not isinstance(value, tuple):
        if id(value) in visited:
            return list(visited).index(id(value))
        visited[id(value)] = value  # keeps the object alive, so that its id is not reused
    return [_describe_object(part, visited) for part in _list_parts(value)]


def _list_parts(value: Any) -> Any:
    match value:
        case tuple() | list():
            return value
        case dict():
            return value.items()
        case pd.DataFrame() | pd.Series() | np.ndarray() | partial() | MethodType():
            return [_encode_value(value, is_earlier_format=False)]
        case property():
            return [value.fget]
        case ModuleType():
            return [value.__name__]
        case FunctionType():
            return _list_function_parts(value)
        case type() if _is_user_module(value.__module__):
            # The other members with underscores depend on the Python version, or on generated code.
            members = {
                name: member
                for name, member in vars(value).items()
                if not name.startswith(("__", "_abc_")) or _is_written_method(name, member)
            }
            return [value.__bases__, members]
        case type():
            return [value.__module__.partition(".")[0], value.__qualname__]
        case _ if hasattr(value, "__wrapped__"):  # a cached, compiled or static function
            return [value.__wrapped__]
        case _ if hasattr(type(value), "get_params"):
            return [type(value), value.get_params(deep=False)]
        case _ if _is_user_module(type(value).__module__):
            return [type(value), object.__getstate__(value)]
    # A scorer or a namespace holds parameters. A logger, a lock or an open file does not.
    has_parameters = callable(value) or type(value).__name__.endswith("Namespace")
    state = getattr(value, "__dict__", None) if has_parameters else None
    return [type(value), getattr(value, "__name__", None), state]


def _is_written_method(name: str, member: Any) -> bool:
    code = getattr(member, "__code__", None)
    return code is not None and code.co_name == name and code.co_filename != "<string>"


def _list_function_parts(function: FunctionType) -> list:
    nonlocals: dict[str, Any] = {}
    with suppress(ValueError):  # a cell that is not assigned yet
        nonlocals = dict(inspect.getclosurevars(function).nonlocals)
    bound = [function.__defaults__, function.__kwdefaults__]
    if not _is_user_module(function.__globals__.get("__name__")):
        return [function.__module__, function.__qualname__, *bound, nonlocals]

    source, tree = _get_source(function)
    namespaces = [function.__globals__ | nonlocals, *map(vars, _import_user_modules(function, tree))]
    local_names = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    variables = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    references = []
    for index, namespace in enumerate(namespaces):  # grows by each user module that is referenced
        names = variables | attributes if index else variables - local_names
        for name in sorted(names & namespace.keys()):
            value = namespace[name]
            if isinstance(value, ModuleType):
                if _is_user_module(value.__name__) and all(vars(value) is not seen for seen in namespaces):
                    namespaces.append(vars(value))
            # A counter, log or cache that the function writes to differs in each run.
            elif not (name.startswith("__") or re.search(_MUTATION.format(name), source)):
                references.append((name, value))
    return [source, *bound, references]


def _get_source(function: FunctionType) -> tuple[str, ast.AST]:
    """A function's own source without comment lines, and its syntax tree."""
    code = function.__code__
    file_source = "".join(inspect.findsource(code)[0])
    nodes: list[Any] = [
        node
        for node in ast.walk(ast.parse(file_source))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) == code.co_firstlineno
    ]
    if not nodes:
        raise OSError(f"The source of {function.__qualname__} was not found.")
    lines = "\n".join(ast.get_source_segment(file_source, node) or "" for node in nodes).splitlines()
    source = "\n".join(line for line in lines if line.strip()[:1] not in ("", "#"))
    return source, ast.Module(nodes, [])


def _import_user_modules(function: FunctionType, tree: ast.AST) -> Iterator[ModuleType]:
    """The user's modules that a function imports in its body."""
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = ["." * node.level + (node.module or "")]
        for name in names:
            with suppress(ImportError):
                if _is_user_module(name := resolve_name(name, function.__globals__.get("__package__"))):
                    yield import_module(name)


def _is_user_module(module_name: str | None) -> bool:
    """Whether a module is neither this package, nor the standard library, nor installed."""
    package = (module_name or "__main__").partition(".")[0]
    if package == "__main__":
        return True
    if package == __name__.partition(".")[0] or package in sys.stdlib_module_names:
        return False
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    paths = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return not any(re.search("(site|dist)-packages", path or "") for path in paths)
