"""Peer pipelines built from scikit-learn and Lale."""

from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ..peers import LEARNERS
from .inputs import list_text_columns


def import_lale_fairness():
    import lale.lib.aif360

    return lale.lib.aif360


def create_plain_preparation(X, scaled=True):
    numbers = make_pipeline(SimpleImputer(), StandardScaler() if scaled else "passthrough")
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    text_columns = list_text_columns(X)
    return make_column_transformer(
        (numbers, X.columns.drop([*text_columns, "group"], errors="ignore").tolist()), (one_hot, text_columns)
    )


def create_plain_pipeline(X, learner="lightgbm"):
    return make_pipeline(create_plain_preparation(X), clone(LEARNERS[learner]))


def create_untunable_operator(estimator):
    """A Lale operator with nothing to tune. Lale takes many seconds to compile a frozen one's schema."""
    from lale.operators import make_operator

    method = "predict" if hasattr(estimator, "predict") else "transform"

    def fit(self, X, y=None):
        self.fitted_ = clone(estimator).fit(X, y)
        return self

    members = {"fit": fit, method: lambda self, X: getattr(self.fitted_, method)(X)}
    schemas = {
        "tags": {
            "pre": [],
            "op": ["estimator", "classifier"] if method == "predict" else ["transformer"],
            "post": [],
        },
        "properties": {
            "hyperparams": {"allOf": [{"type": "object", "relevantToOptimizer": [], "properties": {}}]},
            "input_fit": {"type": "object", "required": ["X", "y"]},
            **{f"{end}_{method}": {"laleType": "Any"} for end in ("input", "output")},
        },
    }
    name = type(estimator).__name__
    return make_operator(type(f"_{name}Impl", (), members), schemas, name)
