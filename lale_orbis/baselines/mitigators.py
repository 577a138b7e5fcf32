"""The catalog of baselines: adapters that give imbalanced-learn, AIF360 and Fairlearn one interface.

Each imports its library inside a method, so that the package loads without them.
"""

import runpy
from collections.abc import Callable
from importlib.resources import files
from importlib.util import find_spec
from inspect import signature
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.dummy import DummyClassifier

from ..repair.resampler import Resampler
from ..repair.smote import interpolate_rows


class Mitigator:
    """The base class, which fits the learner without mitigation.

    Methods take a numeric matrix `X`, labels `y` in which 1 is favorable, and a group code for each row.
    `Baseline` sets `learner` and `seed` on a copy of the catalog's entry.
    """

    learner: Any
    seed: int
    needs: tuple[str, ...] = ()  # Modules beyond this package's own dependencies.
    reads_protected = False  # At prediction time.
    randomized = False  # One person may get either decision.
    uses_learner = True

    def __init__(self, title: str, **attributes: Any) -> None:
        self.title = title
        vars(self).update(attributes)

    @property
    def missing(self) -> str:
        """A message that says what to install, or "" if the method can run."""
        if all(find_spec(module) for module in self.needs):
            return ""
        extra = "tensorflow" if "tensorflow" in self.needs else "baselines"
        return f"{self.title} needs {' and '.join(self.needs)}. Install this package's '{extra}' extra."

    def transform(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return X

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        self.learner.fit(self.transform(X, groups), y)

    def predict(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self.learner.predict(self.transform(X, groups))

    def predict_score(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Compute a score that increases with the probability of the favorable label."""
        if hasattr(self.learner, "predict_proba"):
            return self.learner.predict_proba(self.transform(X, groups))[:, 1]
        return self.learner.decision_function(self.transform(X, groups))


class DummyMitigator(Mitigator):
    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        self.learner = DummyClassifier().fit(X, y)


class SmoteMitigator(Mitigator):
    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        from imblearn.over_sampling import SMOTE

        self.learner.fit(*SMOTE(random_state=self.seed).fit_resample(X, y))


class ResizingMitigator(Mitigator):
    """Resamples each (group, class) intersection to the size that `compute_sizes(counts)` gives it."""

    compute_sizes: Callable[[np.ndarray], np.ndarray]

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        rng, intersections = np.random.default_rng(self.seed), 2 * groups + y
        counts = np.bincount(intersections, minlength=2 * groups.max() + 2).reshape(-1, 2)
        sizes = self.compute_sizes(counts)
        kept = [
            rng.permutation(np.flatnonzero(intersections == index))[:size]
            for index, size in enumerate(sizes.flat)
        ]
        rows = np.sort(np.concatenate(kept))
        resampler = Resampler(pd.DataFrame(X), intersections, distance="raw", rounding="none")
        synthetic = resampler.draw_rows(np.maximum(sizes, counts), interpolate_rows, rng)
        self.learner.fit(np.vstack([X[rows], synthetic.rows]), np.append(y[rows], y[synthetic.parents[:, 0]]))


def compute_fos_sizes(counts: np.ndarray) -> np.ndarray:
    """Grow each group's smaller class to its larger one (Dablain, Krawczyk and Chawla, 2022)."""
    return np.where(counts > 0, counts.max(axis=1, keepdims=True), 0)


def compute_fair_smote_sizes(counts: np.ndarray) -> np.ndarray:
    """Grow every intersection to the largest (Chakraborty, Majumder and Menzies, 2021)."""
    return np.where(counts > 0, counts.max(), 0)


def compute_undersampling_sizes(counts: np.ndarray) -> np.ndarray:
    """Shrink every intersection to the smallest (Valentim, Lourenço and Antunes, 2019)."""
    return np.where(counts > 0, counts[counts > 0].min(), 0)


def convert_to_aif360(groups: np.ndarray, X: Any = None, y: Any = None, group_is_feature: bool = True) -> Any:
    """Build a dataset with group 1 privileged. Omit `X` for post-processors, which copy it many times."""
    from aif360.datasets import BinaryLabelDataset

    table = pd.DataFrame(np.empty((len(groups), 0)) if X is None else X).rename(columns=str)
    dataset = BinaryLabelDataset(
        df=table.assign(group=groups, label=0 if y is None else y),
        label_names=["label"],
        protected_attribute_names=["group"],
        unprivileged_protected_attributes=[np.array([0.0])],
        privileged_protected_attributes=[np.array([1.0])],
    )
    if not group_is_feature:
        dataset.features, dataset.feature_names = dataset.features[:, :-1], dataset.feature_names[:-1]
    return dataset


class _AIF360Mitigator(Mitigator):
    """AIF360 supports only a privileged and an unprivileged group."""

    needs: tuple[str, ...] = ("aif360",)
    algorithm: str

    def create_model(self, stage: str, **options: Any) -> Any:
        """Create `algorithm` with the groups and the seed, where it takes them."""
        model_class = resolve_name(f"aif360.algorithms.{stage}:{self.algorithm}")
        shared = {
            "unprivileged_groups": [{"group": 0}],
            "privileged_groups": [{"group": 1}],
            "seed": self.seed,
        }
        names = shared.keys() & signature(model_class).parameters.keys()
        return model_class(**{name: shared[name] for name in names}, **options)


class ReweighingMitigator(_AIF360Mitigator):
    algorithm = "Reweighing"

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        dataset = self.create_model("preprocessing").fit_transform(convert_to_aif360(groups, y=y))
        self.learner.fit(X, y, sample_weight=dataset.instance_weights)


class DisparateImpactRemoverMitigator(_AIF360Mitigator):
    """The method has no fitted state: it aligns the groups of whichever rows it is given."""

    algorithm, needs, reads_protected = "DisparateImpactRemover", ("aif360", "BlackBoxAuditing"), True

    def transform(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        with patch("matplotlib.use"):  # It imports a module that would change matplotlib's backend.
            remover = self.create_model("preprocessing")
        return remover.fit_transform(convert_to_aif360(groups, X)).features[:, :-1]


class LFRMitigator(_AIF360Mitigator):
    algorithm = "LFR"

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        # Lale's weights on accuracy and parity. AIF360's are the reverse, and give a constant prediction.
        model = self.create_model("preprocessing", Ay=50.0, Az=1.0)
        self.model = model.fit(convert_to_aif360(groups, X, y, group_is_feature=False))
        super().fit(X, y, groups)

    def transform(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self.model.transform(convert_to_aif360(groups, X, group_is_feature=False)).features


class InProcessor(_AIF360Mitigator):
    """Trains a model of its own, and ignores the learner."""

    uses_learner = False

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray, **options: Any) -> None:
        dataset = convert_to_aif360(groups, X, y, self.reads_protected)
        self.model = self.create_model("inprocessing", **options).fit(dataset)

    def _predict_dataset(self, X: np.ndarray, groups: np.ndarray, **options: Any) -> Any:
        return self.model.predict(convert_to_aif360(groups, X, None, self.reads_protected), **options)

    def predict(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self._predict_dataset(X, groups).labels.ravel()

    def predict_score(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self._predict_dataset(X, groups).scores.ravel()


class AdversarialDebiasingMitigator(InProcessor):
    algorithm, needs = "AdversarialDebiasing", ("aif360", "tensorflow")

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray, **options: Any) -> None:
        import tensorflow.compat.v1 as tf

        config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
        with tf.Graph().as_default():  # Leaves eager execution on for the rest of the process.
            super().fit(X, y, groups, scope_name="debiasing", sess=tf.Session(config=config))


class GerryFairMitigator(InProcessor):
    algorithm, reads_protected = "GerryFairClassifier", True

    def predict_score(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self._predict_dataset(X, groups, threshold=None).labels.ravel()


class PrejudiceRemoverMitigator(_AIF360Mitigator):
    """Kamishima's model, which AIF360 ships, with the arguments that AIF360 gives it.

    AIF360's own wrapper starts whichever `python` is on the PATH and leaves the model in a temporary file.
    """

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        source = files("aif360") / "algorithms/inprocessing/kamfadm-2012ecmlpkdd/fadm/lr/pr.py"
        model = runpy.run_path(str(source))["LRwPRType4"](eta=1.0, C=1.0)
        model.fit(np.column_stack([X, groups]).astype(float), y, 1, itype=3)
        self.weights = model.coef_.reshape(2, -1)  # one logistic model per group; the intercept is last

    def predict_score(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        weights = self.weights[groups]
        return expit((X * weights[:, :-1]).sum(axis=1) + weights[:, -1])

    def predict(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self.predict_score(X, groups) > 0.5


class Postprocessor(_AIF360Mitigator):
    """Adjusts the learner's decisions. As in Lale, it is fitted on the learner's training rows."""

    reads_protected = True

    def _predict_dataset(self, X: np.ndarray, groups: np.ndarray) -> Any:
        dataset = convert_to_aif360(groups, y=self.learner.predict(X))
        dataset.scores = self.learner.predict_proba(X)[:, [1]].astype(float)
        return dataset

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        self.learner.fit(X, y)
        datasets = convert_to_aif360(groups, y=y), self._predict_dataset(X, groups)
        self.model = self.create_model("postprocessing").fit(*datasets)

    def predict(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self.model.predict(self._predict_dataset(X, groups)).labels.ravel()


class _FairlearnMitigator(Mitigator):
    needs, randomized = ("fairlearn",), True

    def __init__(self, title: str, constraint: str) -> None:
        super().__init__(f"{title}, {constraint.replace('_', ' ')}")
        self.constraint = constraint


class ExponentiatedGradientMitigator(_FairlearnMitigator):
    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        from fairlearn.reductions import DemographicParity, EqualizedOdds, ExponentiatedGradient

        moment = {"demographic_parity": DemographicParity, "equalized_odds": EqualizedOdds}[self.constraint]
        self.model = ExponentiatedGradient(self.learner, moment()).fit(X, y, sensitive_features=groups)

    def predict(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self.model.predict(X, random_state=self.seed)

    def predict_score(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Compute the probability of a favorable decision."""
        members = zip(self.model.predictors_, self.model.weights_[self.model.predictors_.index], strict=True)
        return sum((weight * member.predict(X) for member, weight in members if weight), np.zeros(len(X)))


class ThresholdOptimizerMitigator(_FairlearnMitigator):
    reads_protected = True

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray) -> None:
        from fairlearn.postprocessing import ThresholdOptimizer

        self.learner.fit(X, y)
        self.model = ThresholdOptimizer(estimator=self.learner, constraints=self.constraint, prefit=True)
        self.model.fit(X, y, sensitive_features=groups)

    def predict(self, X: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return self.model.predict(X, sensitive_features=groups, random_state=self.seed)


METHODS = {
    "dummy": DummyMitigator("Dummy", uses_learner=False),
    "unmitigated": Mitigator("Unmitigated"),
    "smote": SmoteMitigator("SMOTE"),
    "fos": ResizingMitigator("FOS", compute_sizes=compute_fos_sizes),
    "fair_smote": ResizingMitigator("Fair-SMOTE", compute_sizes=compute_fair_smote_sizes),
    "undersampling": ResizingMitigator(
        "Multivariate undersampling", compute_sizes=compute_undersampling_sizes
    ),
    "reweighing": ReweighingMitigator("Reweighing"),
    "disparate_impact_remover": DisparateImpactRemoverMitigator("Disparate impact remover"),
    "lfr": LFRMitigator("Learning fair representations"),
    "adversarial_debiasing": AdversarialDebiasingMitigator("Adversarial debiasing"),
    "gerryfair": GerryFairMitigator("GerryFair"),
    "meta_fair": InProcessor("Meta-fair", algorithm="MetaFairClassifier"),
    "prejudice_remover": PrejudiceRemoverMitigator(
        "Prejudice remover", reads_protected=True, uses_learner=False
    ),
    "calibrated_equalized_odds": Postprocessor(
        "Calibrated equalized odds", algorithm="CalibratedEqOddsPostprocessing", randomized=True
    ),
    "equalized_odds": Postprocessor("Equalized odds", algorithm="EqOddsPostprocessing", randomized=True),
    "reject_option": Postprocessor("Reject option", algorithm="RejectOptionClassification"),
    "exponentiated_gradient_dp": ExponentiatedGradientMitigator(
        "Exponentiated gradient", "demographic_parity"
    ),
    "exponentiated_gradient_eo": ExponentiatedGradientMitigator("Exponentiated gradient", "equalized_odds"),
    "threshold_optimizer_dp": ThresholdOptimizerMitigator("Threshold optimizer", "demographic_parity"),
    "threshold_optimizer_eo": ThresholdOptimizerMitigator("Threshold optimizer", "equalized_odds"),
}
