"""The fair classifiers, as scikit-learn estimators. Each is a score model plus a decision rule."""

from .orbis import OrbisClassifier
from .parity import ParityClassifier

__all__ = ["OrbisClassifier", "ParityClassifier"]
