"""End-to-end procedures that Python callers and the commands share.

This module holds their named choices and defaults. It imports nothing, so that `--help` stays fast.
"""

LEARNER_OPERATORS = {"logistic": "Logistic", "linear_svm": "LinearSVM", "boosting": "Boosting", "mlp": "MLP"}
LEARNER_FORMS = {"logistic": "linear", "linear_svm": "onehot", "boosting": "trees", "mlp": "onehot"}
DEFAULT_LEARNERS = ["logistic", "boosting"]
DEFAULT_TEST_SIZE = 0.25
DECISION_COLUMN = "prediction"  # the column in which `predict` writes its decisions
SYNTHETIC_COLUMN = "synthetic"  # the column in which `repair` marks synthetic rows
