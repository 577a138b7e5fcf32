"""The default learners, the preparation of their input, and the conversion of any learner to scikit-learn."""

from .boosting import BoostingClassifier
from .coded_table import CodedTable, stacked
from .logistic import LogisticClassifier
from .preparation import TablePreparation, UnfamiliarValuesWarning
from .steps import convert_to_sklearn_steps, make_learner

__all__ = [
    "BoostingClassifier",
    "CodedTable",
    "LogisticClassifier",
    "TablePreparation",
    "UnfamiliarValuesWarning",
    "convert_to_sklearn_steps",
    "make_learner",
    "stacked",
]
