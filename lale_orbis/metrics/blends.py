"""The paper's five blends of balanced accuracy and symmetric disparate impact into one score."""

from collections.abc import Callable
from typing import Any

import numpy as np

_PARAMETERS_SECTION = """

Parameters
----------
accuracy, impact : float or ndarray
    Balanced accuracy and symmetric disparate impact.
threshold : float, default=0.8
    The `impact` that the two threshold blends require.
"""


def _append_parameters_section[Function: Callable](blend: Function) -> Function:
    blend.__doc__ = f"{blend.__doc__}{_PARAMETERS_SECTION}"
    return blend


@_append_parameters_section
def arithmetic(accuracy: Any, impact: Any, threshold: float = 0.8) -> Any:
    """Compute the arithmetic mean."""
    return (accuracy + impact) / 2


@_append_parameters_section
def geometric(accuracy: Any, impact: Any, threshold: float = 0.8) -> Any:
    """Compute the geometric mean."""
    return np.sqrt(accuracy * impact)


@_append_parameters_section
def harmonic(accuracy: Any, impact: Any, threshold: float = 0.8) -> Any:
    """Compute the harmonic mean, which is 0 if both arguments are 0."""
    return 2 * accuracy * impact / np.maximum(accuracy + impact, np.finfo(float).tiny)


@_append_parameters_section
def hard_threshold(accuracy: Any, impact: Any, threshold: float = 0.8) -> Any:
    """Return `accuracy` if `impact` reaches `threshold`, and otherwise `impact` scaled to below 0.5."""
    return np.where(impact < threshold, impact / (2 * threshold), accuracy)[()]


@_append_parameters_section
def soft_threshold(accuracy: Any, impact: Any, threshold: float = 0.8) -> Any:
    """Compute `accuracy * min(impact / threshold, 1) ** 4`."""
    return accuracy * np.minimum(impact / threshold, 1) ** 4


BLENDS: dict[str, Callable] = {
    blend.__name__: blend for blend in (arithmetic, geometric, harmonic, hard_threshold, soft_threshold)
}
