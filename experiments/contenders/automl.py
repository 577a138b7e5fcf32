"""MLJAR's fair AutoML, which needs an environment of its own."""

import tempfile

import pandas as pd
from supervised import AutoML

from .timing import time_call


def fit_and_predict(columns, y, group, test_columns, threshold, seed):
    """Fit the default mode and models without explanations. Tables are passed as dicts of lists."""
    X, sensitive = pd.DataFrame(columns), pd.DataFrame({"group": group})
    with tempfile.TemporaryDirectory() as directory:
        automl = AutoML(
            results_path=directory,
            fairness_metric="demographic_parity_ratio",
            fairness_threshold=threshold,
            explain_level=0,
            n_jobs=1,
            verbose=0,
            random_state=seed,
        )
        _, times = time_call(lambda: automl.fit(X, pd.Series(y), sensitive_features=sensitive))
        return automl.predict(pd.DataFrame(test_columns)).tolist(), times
