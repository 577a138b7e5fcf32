"""OxonFair and Fairlearn over scikit-learn's preparation, logistic regression and LightGBM."""

from dataclasses import dataclass

import numpy as np
from fairlearn.reductions import DemographicParity, ErrorRate, ExponentiatedGradient
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

LEARNERS = {
    "logistic": LogisticRegression(max_iter=200),
    "lightgbm": LGBMClassifier(n_jobs=1, verbose=-1, random_state=0),
}


def create_preparation(X):
    """Impute and scale numeric columns; one-hot encode categories with at least ten rows."""
    numbers = X.select_dtypes(["number", "bool"]).columns.tolist()
    one_hot = OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=10, sparse_output=False)
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (one_hot, X.columns.drop(numbers).tolist()),
    )


def fit_preparation(sample):
    """Return a fitted preparation without the protected column, and the training matrix."""
    prepare = create_preparation(sample.train.X.drop(columns=sample.protected))
    return prepare, prepare.fit_transform(sample.train.X)


def create_folds(sample):
    train = sample.train
    splitter = StratifiedKFold if train.people is None else StratifiedGroupKFold
    folds = splitter(3, shuffle=True, random_state=sample.seed)
    return list(folds.split(train.X, 2 * train.group + train.y, train.people))


@dataclass(frozen=True)
class FoldModels:
    """One model for each fold. Their mean scores new rows."""

    models: list
    out_of_fold: np.ndarray  # for the folds' test rows, in the folds' order

    @classmethod
    def fit(cls, learner, matrix, target, folds, weights=None):
        models, scores = [], []
        for train, test in folds:
            sample_weight = None if weights is None else weights[train]
            models.append(clone(learner).fit(matrix[train], target[train], sample_weight=sample_weight))
            scores.append(models[-1].predict_proba(matrix[test]))
        return cls(models, np.vstack(scores))

    def predict_proba(self, matrix):
        return np.mean([model.predict_proba(matrix) for model in self.models], axis=0)


def get_held_out_indices(folds):
    return np.concatenate([test for _, test in folds])


def _get_outcome_scores(data):
    return data[:, :2].copy()


def _get_group_probabilities(data):
    return data[:, 2:].copy()


def _get_hard_group_settings(probabilities):
    """Return settings for inferred groups. The default needs rows in each group and in the uncertain one."""
    if len(set(np.digitize(probabilities[:, 1], [1 / 3, 2 / 3]))) == 3:
        return {"inferred_groups": _get_group_probabilities}
    if len(set(probabilities.argmax(axis=1))) == 2:
        return {"inferred_groups": _get_group_probabilities, "threshold": 0}
    return {"inferred_groups": lambda data: np.tile([1.0, 0.0], (len(data), 1)), "threshold": 0}


class OxonFair:
    """Each learner's models of the outcome and of the group, which serve every margin.

    With one fold, that is OxonFair's usual validation set. With three, it fits its rule on all rows.
    """

    def __init__(self, sample, n_folds):
        train = sample.train
        self._prepare, matrix = fit_preparation(sample)
        folds = create_folds(sample)[:n_folds]
        self._validation_labels = {
            "target": train.y[get_held_out_indices(folds)],
            "groups": train.group[get_held_out_indices(folds)],
        }
        self._models = {
            name: [FoldModels.fit(learner, matrix, target, folds) for target in (train.y, train.group)]
            for name, learner in LEARNERS.items()
        }

    def build_inputs(self, test):
        """Build each learner's input for test rows. OxonFair requires labels but does not read them."""
        matrix = self._prepare.transform(test.X)
        labels = {"target": np.zeros_like(test.y), "groups": test.group}
        return {
            name: {"data": np.hstack([models.predict_proba(matrix) for models in pair])} | labels
            for name, pair in self._models.items()
        }

    def fit_best_rule(self, margin, groups="hard", rate=None):
        """Return the name and rule of the best learner that meets `margin` on the held-out rows.

        `groups` are inferred, "hard" or "soft", or they are the "true" ones, which read the attribute.
        With a `rate`, the rule finds the most favorable outcomes that it can within that share of the rows.
        """
        from oxonfair import FairPredictor
        from oxonfair.utils import group_metrics

        objective = group_metrics.balanced_accuracy if rate is None else group_metrics.recall
        rate_constraints = [] if rate is None else [(group_metrics.pos_pred_rate, rate, "<")]
        candidates = []
        for name, (outcome, group) in self._models.items():
            validation_data = self._validation_labels | {
                "data": np.hstack([outcome.out_of_fold, group.out_of_fold])
            }
            settings = {
                "hard": _get_hard_group_settings(group.out_of_fold),
                "soft": {"inferred_groups": _get_group_probabilities, "use_fast": False},
                "true": {},
            }
            rule = FairPredictor(_get_outcome_scores, validation_data, **settings[groups])
            rule.fit(
                objective, group_metrics.disparate_impact, margin, additional_constraints=rate_constraints
            )
            predictions = np.asarray(rule.predict(validation_data))
            rates = np.bincount(validation_data["groups"], predictions) / np.bincount(
                validation_data["groups"]
            )
            is_fair = rates.min() >= margin * rates.max() - 1e-9
            candidates.append(
                ((is_fair, balanced_accuracy_score(validation_data["target"], predictions)), name, rule)
            )
        return max(candidates, key=lambda entry: entry[0])[1:]


def fit_exponentiated_gradient(learner, matrix, favorable, group, margin):
    """Fit under demographic parity, with errors costed so that it maximizes balanced accuracy."""
    share = favorable.mean()
    reduction = ExponentiatedGradient(
        clone(LEARNERS[learner]),
        # Fairlearn bounds each group against the overall rate; this keeps two groups within the margin.
        DemographicParity(ratio_bound=margin**0.5, ratio_bound_slack=0),
        objective=ErrorRate(costs={"fp": share, "fn": 1 - share}),
        max_iter=20,
    )
    return reduction.fit(matrix, favorable, sensitive_features=group)
