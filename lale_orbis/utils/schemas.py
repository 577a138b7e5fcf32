"""Load the JSON Schemas that define each parameter's default, range, search space and documentation."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from inspect import cleandoc, isclass, signature
from numbers import Real
from os import PathLike
from pathlib import Path
from textwrap import fill, indent
from typing import Any

from .errors import Parameter, ParameterError

# A wheel has the schemas inside the package, and a checkout has them at its root.
_SCHEMA_DIRECTORY = Path(__file__).parents[1] / "schema_files"
if not _SCHEMA_DIRECTORY.is_dir():
    _SCHEMA_DIRECTORY = Path(__file__).parents[2] / "schemas"

_GENERATOR_TYPE_NAMES = "RandomState", "Generator"
# The values of the keyword "laleType", for types that JSON lacks: a description and a predicate for each.
_LALE_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "operator": ("an estimator object", lambda item: hasattr(item, "get_params") and not isclass(item)),
    "callable": ("a function", callable),
    "CrossvalGenerator": ("a splitter", lambda item: hasattr(item, "get_n_splits") or isinstance(item, list)),
    "numpy.random.RandomState": ("RandomState", lambda item: type(item).__name__ in _GENERATOR_TYPE_NAMES),
    "Client": ("a Dask client", lambda item: hasattr(item, "submit")),
    "path": ("a path", lambda item: isinstance(item, str | PathLike)),
}


@cache
def load_schema(name: str) -> dict:
    """Load the schema `name`, with each `{"$ref": "file.json#/path"}` replaced by its target."""
    text = (_SCHEMA_DIRECTORY / f"{name}.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=_resolve_reference)


def _resolve_reference(node: dict) -> dict:
    if "$ref" not in node:
        return node
    name, _, path = node.pop("$ref").partition(".json#/")
    target = load_schema(name)
    for key in path.split("/"):
        target = target[key]
    return {**target, **node}


def get_parameter_schemas(name: str) -> dict[str, dict]:
    """Return the schema of each parameter of the schema `name`."""
    return load_schema(name)["properties"]


def get_parameter_defaults(name: str) -> dict[str, Any]:
    """Return the default of each parameter of the schema `name` that has one."""
    schemas = get_parameter_schemas(name)
    return {parameter: schema["default"] for parameter, schema in schemas.items() if "default" in schema}


def register_choice(name: str, parameter: str, choice: str) -> None:
    """Add `choice` to the enum of `parameter`, in the schema `name` and in all schemas that reference it."""
    choices = get_parameter_schemas(name)[parameter]["enum"]
    if choice not in choices:
        choices.append(choice)


def list_execution_parameters() -> list[str]:
    """List the search parameters that only control execution, and so may change when a search resumes."""
    return load_schema("search")["freeOnResuming"]


def describe_allowed_values(schema: dict) -> str:
    """Describe the values that a parameter's `schema` allows, such as "number from 0 to 1"."""
    if "anyOf" in schema:
        return " or ".join(map(describe_allowed_values, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(repr, schema["enum"]))
    items = schema.get("items", {})
    if isinstance(items, dict) and all("enum" in option for option in items.get("anyOf", [items])):
        return f"list of {describe_allowed_values(items)}"
    type_name = {"array": "list", "object": "dict"}.get(schema.get("type", ""), schema.get("type", "any"))
    if "minimum" not in schema:
        return _LALE_TYPES[schema["laleType"]][0] if "laleType" in schema else type_name
    description = f"{type_name} {'above' if schema.get('exclusiveMinimum') else 'from'} {schema['minimum']}"
    if "maximum" in schema:
        description += f" to {'below ' if schema.get('exclusiveMaximum') else ''}{schema['maximum']}"
    return description


def convert_to_json(value: Any) -> Any:
    """Recursively convert tuples, arrays and NumPy scalars to lists and built-in scalars."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return {key: convert_to_json(item) for key, item in value.items()} if isinstance(value, dict) else value


@cache
def _create_validator(name: str, parameter: str) -> Any:
    from jsonschema import Draft4Validator, ValidationError, validators  # Not needed for prediction.

    def validate_lale_type(_validator: Any, type_name: str, value: Any, _schema: dict) -> Any:
        return [] if _LALE_TYPES[type_name][1](value) else [ValidationError(type_name)]

    validator_class = validators.extend(Draft4Validator, {"laleType": validate_lale_type})
    return validator_class(get_parameter_schemas(name)[parameter])


def check_parameters(name: str, values: Mapping[str, Any]) -> None:
    """Raise `ParameterError` if any of `values` violates the schema `name`.

    The parameters of `fairness_info` are skipped, because `groups` validates them against the data.
    """
    schemas = get_parameter_schemas(name)
    for parameter, value in values.items():
        if parameter not in schemas or parameter in get_parameter_schemas("fairness_info"):
            continue
        default = schemas[parameter].get("default", ...)
        if type(value) is type(default) and not isinstance(value, list | dict) and value == default:
            continue  # Defaults are valid, and importing jsonschema is slow.
        is_nan = isinstance(value, Real) and value != value
        if is_nan or not _create_validator(name, parameter).is_valid(convert_to_json(value)):
            allowed_values = describe_allowed_values(schemas[parameter])
            raise ParameterError(Parameter(parameter, value), f" is not allowed. Use: {allowed_values}.")


def add_parameters_docstring[Target: Callable](name: str) -> Callable[[Target], Target]:
    """Return a decorator that adds a numpydoc Parameters section, generated from the schema `name`."""

    def update_docstring(target: Target) -> Target:
        lines = ["", "", "Parameters", "----------"]
        for parameter in signature(target).parameters:
            if schema := get_parameter_schemas(name).get(parameter):
                default = f", default={schema['default']!r}" if "default" in schema else ""
                description = indent(fill(schema["description"], 96), "    ")
                lines += [f"{parameter} : {describe_allowed_values(schema)}{default}", description]
        docstring = cleandoc(target.__doc__ or "")
        # numpydoc puts Parameters before all other sections.
        first_section = re.search(r"\n\n[A-Z][\w ]+\n-{3,}\n", docstring)
        offset = first_section.start() if first_section else len(docstring)
        target.__doc__ = docstring[:offset] + "\n".join(lines) + docstring[offset:]
        return target

    return update_docstring
