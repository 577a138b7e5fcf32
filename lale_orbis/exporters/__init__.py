"""Export a fitted model for use without this package, as an ONNX file or as a scorecard."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
from sklearn.utils.validation import check_is_fitted

from ..classifiers.base import FairClassifier
from ..files.filesystem import write_atomically
from ..files.writing import write_table
from ..persistence import unwrap_classifier
from ..persistence.privacy import warn_of_disclosure
from ..utils.sklearn_private import ROW_STORING_PREFIXES, get_class_path
from ..utils.validation import select_fitted_columns
from .inputs import build_input_columns, verify_export
from .scorecard import build_scorecard

_SCORECARD_SUFFIXES = (".csv", ".tsv", ".xlsx")


def export(model: Any, path: str | os.PathLike[str], X: Any = None) -> None:
    """Write a model atomically, for use without this package.

    Parameters
    ----------
    model : estimator
        A fitted `OrbisSearch`, whose best estimator is written, or a fitted classifier or trained operator of
        this package.
    path : str or path-like
        With the suffix .onnx, a graph from raw columns to the outputs "score" and "favorable". It requires
        the extra "onnx", and is written only if onnxruntime reproduces the model's decisions. With .csv, .tsv
        or .xlsx, a linear model's table of points.
    X : DataFrame or array-like, optional
        Rows on which to verify an ONNX file, in addition to probe rows generated from the model.

    Examples
    --------
    >>> from lale_orbis import OrbisClassifier, datasets
    >>> X, y, info = datasets.make_loans(500)
    >>> export(OrbisClassifier(**info, method="weight").fit(X, y), "model.onnx")  # doctest: +SKIP
    """
    write_export(model, Path(path).expanduser(), X, lambda note: None)


def write_export(model: Any, path: Path, X: Any, on_note: Callable[[str], None]) -> str:
    """Do the work of `export`, and return a sentence that describes the file."""
    if path.suffix.lower() not in (".onnx", *_SCORECARD_SUFFIXES):
        raise ValueError(
            f"Cannot infer the format of {path}. Use the suffix .onnx or, for a table of points, one of "
            f"{', '.join(_SCORECARD_SUFFIXES)}."
        )
    model = unwrap_classifier(model)
    if not isinstance(model, FairClassifier):
        raise ValueError(
            f"This {type(model).__name__} cannot be exported. Pass a fitted OrbisSearch, "
            "OrbisClassifier, ParityClassifier or FairDecisionClassifier, or a trained Orbis or Parity."
        )
    check_is_fitted(model)
    formats = getattr(model, "written_as_", {})  # An export cannot detect that it was sent 12 for 12%.
    if names := [repr(name) for name, column_format in formats.items() if column_format.get("unit") == "%"]:
        on_note(f"The exported model takes {', '.join(names)} as fractions: 12% is 0.12.")
    if path.suffix.lower() in _SCORECARD_SUFFIXES:
        write_table(build_scorecard(model), path)
        condition = " passes the eligibility rules and its" if model.policy_.eligibility else "'s"
        return f"A decision is favorable where a row{condition} points add up to more than the cut-off."

    rows = None if X is None else select_fitted_columns(X, model.features_, model, model.feature_positions_)
    columns = build_input_columns(model, rows)
    _check_privacy(model.score_model_)
    try:
        from .onnx_model import build_onnx_model

        content = build_onnx_model(model, columns).SerializeToString()
        row_count = verify_export(content, model, columns, rows)
    except ModuleNotFoundError as error:
        message = f"Writing ONNX needs {error.name}. Install it with: pip install 'lale-orbis[onnx]'"
        raise ModuleNotFoundError(message, name=error.name) from error
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    for name, column in columns.items():
        if column.input != str(name):
            on_note(f"ONNX allows no input named {name!r} here, so that column's input is {column.input!r}.")
    return (
        f"It has {len(columns):,} inputs and the outputs 'score' and 'favorable', and was checked against "
        f"the model on {row_count:,} probe rows."
    )


class _ObjectCollector(cloudpickle.Pickler):
    """Collect every object in an object graph, by pickling it."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.objects: list = []

    def persistent_id(self, instance: Any) -> None:
        self.objects.append(instance)


def _check_privacy(model: Any) -> None:
    """Apply the privacy rules of model files: reject stored training rows, and warn of small counts."""
    collector = _ObjectCollector()
    collector.dump(model)
    for cls in set(map(type, collector.objects)):
        if hasattr(cls, "fit") and get_class_path(cls).startswith(ROW_STORING_PREFIXES):
            raise ValueError(
                f"{cls.__name__} holds training rows, which an exported file must not. Use another "
                "learner, such as Logistic or Boosting."
            )
    warn_of_disclosure(collector.objects)
