"""The set-up that gives the ORBIS paper's numbers. It is a poor one for any other purpose."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from experiments.runner import derive_seed
from experiments.samples import add_monitored_groups
from lale_orbis import FairStratifiedKFold, datasets, metrics, repair_sizes
from lale_orbis.groups import REFERENCE, Groups, compute_favorable_mask
from lale_orbis.repair.resampler import Resampler
from lale_orbis.repair.smote import interpolate_rows

DATASETS = [
    *("ricci", "tae", "creditg", "titanic", "compas_violent", "compas"),
    *("speeddating", "nursery", "meps19", "meps20", "bank", "adult"),
]
QUICK_DATASET = "small_loans"

# Each estimator with the form of matrix that it fits fastest. The trees read float32 in any case.
LEARNERS: dict[str, tuple[Any, Any]] = {
    "LR": (LogisticRegression, np.ascontiguousarray),
    "SV": (partial(LinearSVC, dual=True), np.ascontiguousarray),
    "GB": (GradientBoostingClassifier, csr_matrix),
    "NN": (MLPClassifier, partial(np.ascontiguousarray, dtype=np.float32)),
}


def _generate_small_loans() -> tuple[pd.DataFrame, pd.Series, dict[str, Any]]:
    """With its numbers scaled: beside incomes in the ten thousands, most of the estimators learn nothing."""
    X, y, info = datasets.make_loans(900)
    numbers = X.select_dtypes("number")
    only_sex = {"protected_attributes": info["protected_attributes"][:1]}
    return X.assign(**((numbers - numbers.mean()) / numbers.std())), y, info | only_sex


def load_dataset(dataset: str) -> tuple[pd.DataFrame, pd.Series, dict[str, Any]]:
    X, y, info = (
        _generate_small_loans() if dataset == QUICK_DATASET else datasets.load(dataset, variant="paper")
    )
    return X, y, add_monitored_groups(X, info)


@dataclass(frozen=True)
class Table:
    """Encoded rows. Label 1 is favorable, and a protected column is 1 in its reference group."""

    X: pd.DataFrame
    y: np.ndarray
    info: dict[str, Any]

    def take(self, rows: np.ndarray) -> Table:
        return Table(self.X.iloc[rows], self.y[rows], self.info)

    @cached_property
    def resampler(self) -> Resampler:
        """Kept with the rows, so that every trial on a fold shares its neighbors."""
        groups = Groups.of(self.X, self.info["protected_attributes"], pool_others=True).combine_attributes(
            "and"
        )
        return Resampler(
            self.X, groups.encode_intersections(self.y), distance="raw", rounding="none", exact=True
        )

    def oversample(self, imbalance: float, bias: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        counts = np.bincount(self.resampler.cells, minlength=4).reshape(2, 2)
        new = self.resampler.draw_rows(
            repair_sizes(counts, imbalance, bias), interpolate_rows, np.random.default_rng(seed)
        )
        return np.vstack([self.X, new.rows]), np.append(self.y, self.y[new.parents[:, 0]])

    def compute_scores(self, decisions: np.ndarray) -> dict[str, float]:
        """The paper's five metrics. As there, favoring nobody counts as a disparate impact of 1."""
        arguments = self.X, self.y, decisions
        impact = metrics.symmetric_disparate_impact_score(*arguments, **self.info)
        return {
            "ba": metrics.balanced_accuracy_score(*arguments, **self.info),
            "di": 1.0 if np.isnan(impact) else impact,
            "spd": metrics.statistical_parity_difference_score(*arguments, **self.info),
            "eod": metrics.equal_opportunity_difference_score(*arguments, **self.info),
            "aod": metrics.average_odds_difference_score(*arguments, **self.info),
        }


@cache
def load_encoded(dataset: str) -> Table:
    """Imputed, one-hot and unscaled, with each protected attribute as one 0/1 column."""
    X, y, info = load_dataset(dataset)
    groups = Groups.of(X, info["protected_attributes"], pool_others=True)
    flags = {
        a.name: groups.levels[groups.codes, index] == REFERENCE for index, a in enumerate(groups.attributes)
    }
    X = X.drop(columns=list(flags))
    if dataset == "tae":
        X = X.astype({"Course_instructor": int, "Course": int})  # numbers in the file that the paper read
    X = X.fillna(X.select_dtypes("number").mean()).fillna(X.mode().iloc[0])
    protected = [{"feature": name, "reference_group": [1]} for name in flags]
    return Table(
        pd.get_dummies(X).assign(**flags).astype(float),
        compute_favorable_mask(y, info["favorable_labels"]).astype(int),
        {"favorable_labels": [1], "protected_attributes": protected},
    )


@lru_cache(maxsize=8)
def split_fold(dataset: str, fold: int) -> tuple[Table, Table]:
    """Training and test rows of one of six folds (three, twice)."""
    table = load_encoded(dataset)
    splitter = FairStratifiedKFold(**table.info, n_repeats=2, shuffle=True, random_state=derive_seed(dataset))
    train, test = list(splitter.split(table.X, table.y))[fold]
    return table.take(train), table.take(test)


def evaluate_learner(
    train: Table, test: Table, learner: str, levels: tuple[float, float] | None, seed: int
) -> dict[str, float]:
    """Scores of one of the paper's estimators, after ORBIS at these imbalance and bias levels, if any."""
    X, y = train.oversample(*levels, seed) if levels else (train.X.to_numpy(), train.y)
    create_learner, convert_matrix = LEARNERS[learner]
    return test.compute_scores(
        create_learner(random_state=seed).fit(convert_matrix(X), y).predict(convert_matrix(test.X.to_numpy()))
    )
