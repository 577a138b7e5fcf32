"""Save and load fitted classifiers as model files, which contain data but no code."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from .. import __version__
from ..learners.steps import is_lale
from ..utils.sklearn_private import get_class_path
from . import serialization
from .migrations import VERSION, is_complete_format_1
from .privacy import warn_of_disclosure
from .serialization import CHECKSUM, SCHEMA, Members
from .stored_types import PACKAGE_CLASSES

FORMAT = "lale-orbis model"


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model file atomically.

    Parameters
    ----------
    model : estimator
        A fitted `OrbisSearch`, whose best estimator is saved, or a fitted classifier or trained operator of
        this package. It must contain no training rows and no type outside the allowlist.
    path : str or path-like
        The file to write. An existing file is replaced.

    Examples
    --------
    >>> from lale_orbis import OrbisClassifier, datasets
    >>> X, y, info = datasets.make_loans(500)
    >>> save(OrbisClassifier(**info, method="weight").fit(X, y), "model.skops")  # doctest: +SKIP
    """
    classifier = unwrap_classifier(model)
    if not _is_fitted_classifier(classifier):
        raise ValueError(
            f"This {type(classifier).__name__} cannot be saved. Pass a fitted OrbisSearch, or a fitted "
            "classifier or trained operator of this package, such as OrbisClassifier or Orbis."
        )
    writer = serialization.NodeWriter()
    members = writer.build_members(
        {"format": FORMAT, "version": VERSION, "written_by": __version__, "model": classifier}
    )
    warn_of_disclosure(writer.objects)
    serialization.write_archive(members, Path(path).expanduser())


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model file of this or any earlier release. No code from the file runs.

    Parameters
    ----------
    path : str or path-like
        A file written by `save` or by a search.

    Returns
    -------
    estimator
        The fitted classifier.

    Examples
    --------
    >>> decisions = load("model.skops").predict(X)  # doctest: +SKIP
    """
    path = Path(path).expanduser()
    members = _read_members(path)
    content, version = _validate_members(members, path)
    try:
        model = serialization.NodeReader(members, version).decode_node(content["model"])
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"The model in {path} needs {error.name}, which is not installed. Install it.", name=error.name
        ) from error
    except Warning:  # The caller's filters turn warnings into errors.
        raise
    except Exception as error:  # Each library raises its own exception for an invalid state.
        raise ValueError(
            f"{path} could not be restored ({type(error).__name__}: {error}). It was edited or damaged "
            "after it was saved, or needs the library versions that saved it, which the report lists."
        ) from error
    if not _is_fitted_classifier(model):
        raise _make_format_error(path)
    return model


def unwrap_classifier(model: Any) -> Any:
    """Return the best estimator of a search, the implementation of an operator, or else `model`."""
    is_operator = is_lale(model) and hasattr(type(model), "impl")
    return model.impl if is_operator else getattr(model, "best_estimator_", model)


def _is_fitted_classifier(instance: Any) -> bool:
    is_package_class = any(get_class_path(base) in PACKAGE_CLASSES for base in type(instance).__mro__)
    if not is_package_class or not hasattr(instance, "favorable_labels"):
        return False
    try:
        check_is_fitted(instance)
    except NotFittedError:
        return False
    return True


def _read_members(path: Path) -> Members:
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a directory. Pass the model file, such as {path / 'model.skops'}."
        )
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file {path}. Check the path.")
    with path.open("rb") as file:
        if file.read(2) not in (b"PK", b""):
            raise _make_format_error(path)
    try:
        return serialization.read_archive(path)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, UnicodeError) as error:
        raise ValueError(
            f"{path} is truncated or damaged. Copy it again, or save the model again."
        ) from error


def _validate_members(members: Members, path: Path) -> tuple[dict, int]:
    """Check the format, the types and the checksum. Return the top-level nodes and the format version."""
    try:
        schema, node_types = serialization.parse_schema(members)
        name, version = (json.loads(schema["content"][key]["content"]) for key in ("format", "version"))
    except (ValueError, RecursionError) as error:
        raise _make_integrity_error(path) from error
    except (KeyError, TypeError) as error:
        raise _make_format_error(path) from error
    if name != FORMAT or not isinstance(version, int) or version < 1:
        raise _make_format_error(path)
    if version > VERSION:
        raise ValueError(
            f"{path} has format {version}, and this lale-orbis reads up to {VERSION}. Upgrade lale-orbis."
        )
    if disallowed := serialization.list_disallowed_types(node_types, version):
        names = ", ".join(disallowed[:3]) + (" and more" if len(disallowed) > 3 else "")
        raise ValueError(
            f"{path} contains {names}: not on the allowlist of types, so it was not loaded. "
            "If a newer lale-orbis wrote it, upgrade."
        )
    if CHECKSUM in members:
        is_intact = members[CHECKSUM] == serialization.compute_checksum(members)
    else:
        is_intact = version == 1 and is_complete_format_1(members[SCHEMA])
    if not is_intact:
        raise _make_integrity_error(path)
    return schema["content"], version


def _make_format_error(path: Path) -> ValueError:
    return ValueError(f"{path} is not a lale-orbis model file. Pass the model.skops that a search wrote.")


def _make_integrity_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} was edited or damaged after it was saved. Use the original, or save the model again."
    )
