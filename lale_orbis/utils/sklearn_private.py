"""All use of scikit-learn's private module paths and attributes, most of it for model files.

Objects are restored from their attributes, also under a newer scikit-learn than the one that fitted them.
Native code follows a tree's indices without bounds checks, so every tree is validated on loading.
"""

import inspect
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import numpy as np

type State = dict[str, Any]

MIN_MAX_SCALER = "sklearn.preprocessing._data.MinMaxScaler"
ONE_HOT_ENCODER = "sklearn.preprocessing._encoders.OneHotEncoder"
ENCODERS = {ONE_HOT_ENCODER, "sklearn.preprocessing._encoders.OrdinalEncoder"}
TREE = "sklearn.tree._tree.Tree"
VECTORIZERS = {f"sklearn.feature_extraction.text.{name}Vectorizer" for name in ("Count", "Tfidf")}
_TREE_CLASSIFIERS = {
    "sklearn.tree._classes.DecisionTreeClassifier",
    "sklearn.tree._classes.ExtraTreeClassifier",
}
_FORESTS = {
    "sklearn.ensemble._forest.RandomForestClassifier",
    "sklearn.ensemble._forest.ExtraTreesClassifier",
}
_HISTOGRAM_BOOSTING = (
    "sklearn.ensemble._hist_gradient_boosting.gradient_boosting.HistGradientBoostingClassifier"
)

# The allowlist has these classes, and the keys of `STATE_GETTERS` and `RESTORERS`.
CLASSES = {
    MIN_MAX_SCALER,
    *ENCODERS,
    "sklearn.compose._column_transformer.ColumnTransformer",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.decomposition._pca.PCA",
    "sklearn.discriminant_analysis.LinearDiscriminantAnalysis",
    "sklearn.dummy.DummyClassifier",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper",
    "sklearn.feature_extraction.text.TfidfTransformer",
    "sklearn.frozen._frozen.FrozenEstimator",
    "sklearn.impute._base.MissingIndicator",
    "sklearn.impute._base.SimpleImputer",
    "sklearn.linear_model._logistic.LogisticRegression",
    "sklearn.linear_model._ridge.RidgeClassifier",
    "sklearn.naive_bayes.BernoulliNB",
    "sklearn.naive_bayes.GaussianNB",
    "sklearn.naive_bayes.MultinomialNB",
    "sklearn.neural_network._multilayer_perceptron.MLPClassifier",
    "sklearn.pipeline.FeatureUnion",
    "sklearn.pipeline.Pipeline",
    "sklearn.preprocessing._data.RobustScaler",
    "sklearn.preprocessing._data.StandardScaler",
    "sklearn.preprocessing._function_transformer.FunctionTransformer",  # Only with func=None.
    "sklearn.preprocessing._label.LabelBinarizer",
    "sklearn.preprocessing._label.LabelEncoder",
    "sklearn.svm._classes.LinearSVC",
}
# Estimators that contain training rows. They get a more specific error than other disallowed types.
ROW_STORING_PREFIXES = (
    "sklearn.neighbors.",
    "sklearn.gaussian_process.",
    "sklearn.semi_supervised.",
    "sklearn.kernel_approximation.Nystroem",
    "sklearn.decomposition._kernel_pca.",
    "sklearn.impute._knn.",
    "sklearn.svm._classes.SVC",
    "sklearn.svm._classes.NuSVC",
)
# Attributes that only training needs: a forest's row weights, a network's momentum and a memory address.
TRAINING_ATTRIBUTES = {"_sample_weight", "_optimizer", "_stop_words_id"}

# Fitted attributes that later scikit-learn releases read, with their values for an older model.
_ADDED_ATTRIBUTES: dict[str, dict[str, Callable[[State], Any]]] = {
    "SimpleImputer": {"_fill_dtype": lambda state: state.get("_fit_dtype")},
    "DecisionTreeClassifier": {"is_categorical_": lambda _: None},
    "ExtraTreeClassifier": {"is_categorical_": lambda _: None},
}
_NO_CHILD = -1
_BITSET_WORD_COUNT = 8


class WeightedScorerMixin:
    def _accept_sample_weight(self) -> bool:
        """Without metadata routing, scikit-learn calls this on each scorer in a dict."""
        return True


def take_rows(data: Any, rows: np.ndarray) -> Any:
    from sklearn.utils import _safe_indexing

    return _safe_indexing(data, rows)


def get_histogram_trees(classifier: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the nodes of each tree of a HistGradientBoostingClassifier, and its initial scores."""
    trees = [tree.nodes for iteration in classifier._predictors for tree in iteration]
    return trees, classifier._baseline_prediction.ravel()


def get_class_path(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def get_attributes(instance: Any) -> State:
    return dict(instance.__getstate__() or {})


def create_instance(cls: Any, state: State) -> Any:
    """Create an instance with the attributes in `state`, without calling its constructor."""
    if cls.__module__.startswith("sklearn."):
        added = {name: compute(state) for name, compute in _ADDED_ATTRIBUTES.get(cls.__name__, {}).items()}
        state = get_default_parameters(cls) | added | state
    instance = object.__new__(cls)
    if hasattr(cls, "__setstate__"):
        instance.__setstate__(state)
    else:
        vars(instance).update(state)
    return instance


@cache
def get_default_parameters(cls: Any) -> State:
    """Return the constructor's defaults, which apply to a model saved before a parameter existed."""
    parameters = inspect.signature(cls).parameters
    defaults = {name: item.default for name, item in parameters.items() if item.default is not item.empty}
    factories = {field.name: field.default_factory for field in fields(cls)} if is_dataclass(cls) else {}
    return defaults | {name: factory() for name, factory in factories.items() if callable(factory)}


def _get_vectorizer_state(vectorizer: Any) -> State:
    """Store the terms as one list, because a dict takes two nodes for each entry."""
    state = get_attributes(vectorizer)
    if state["input"] != "content":
        raise ValueError(f"A model file cannot store a vectorizer with input={state['input']!r}. Pass text.")
    if "vocabulary_" in state:
        state["vocabulary_"] = list(map(str, vectorizer.get_feature_names_out()))
    return state


def _restore_vectorizer(cls: Any, state: State) -> Any:
    _check_condition(state["input"] == "content", "a vectorizer would open the files that its input names")
    if "vocabulary_" in state:
        state["vocabulary_"] = {term: index for index, term in enumerate(state["vocabulary_"])}
    return create_instance(cls, state)


def _get_tree_state(tree: Any) -> State:
    if (np.asarray(getattr(tree, "_n_categories", -1)) >= 0).any():
        raise ValueError("A model file cannot store a tree with categorical splits. Put Prepare before it.")
    state = tree.__getstate__()
    return {"n_features": tree.n_features, "nodes": state["nodes"], "values": state["values"]}


def _restore_tree(cls: Any, state: State) -> Any:
    from sklearn.tree._tree import NODE_DTYPE

    nodes, values = _convert_nodes(state["nodes"], NODE_DTYPE), state["values"]
    is_split = nodes["left_child"] != _NO_CHILD
    _check_tree(is_split, nodes["left_child"], nodes["right_child"], nodes["feature"], state["n_features"])
    _check_condition((nodes["right_child"][~is_split] == _NO_CHILD).all(), "a leaf has a child")
    node_count, output_count, class_count = values.shape
    _check_condition(
        node_count == len(nodes) and output_count == 1 and class_count > 0,
        "a tree's values do not match its nodes",
    )

    arguments = [state["n_features"], np.array([class_count], dtype=np.intp), output_count]
    if hasattr(cls, "_n_categories"):  # Since scikit-learn 1.10, where -1 marks a numeric feature.
        arguments.append(np.full(state["n_features"], -1, dtype=np.intp))
    tree = cls(*arguments)
    tree.__setstate__({"max_depth": 0, "node_count": node_count, "nodes": nodes, "values": values})
    tree.max_depth = tree.compute_node_depths().max() - 1
    return tree


def _restore_tree_classifier(cls: Any, state: State) -> Any:
    """The classifier validates the input's feature count, and its tree relies on that."""
    if "tree_" in state:
        _check_condition(get_class_path(type(state["tree_"])) == TREE, "tree_ is not a Tree")
        _check_condition(state["tree_"].n_features == state["n_features_in_"], "feature counts differ")
    return create_instance(cls, state)


def _restore_forest(cls: Any, state: State) -> Any:
    for member in state.get("estimators_", ()):
        _check_condition(get_class_path(type(member)) in _TREE_CLASSIFIERS, "a forest's member is not a tree")
        _check_condition(member.n_features_in_ == state["n_features_in_"], "feature counts differ")
    return create_instance(cls, state)


def _get_histogram_boosting_state(classifier: Any) -> State:
    state = get_attributes(classifier)
    if "_predictors" not in state:
        return state
    for training_attribute in "_loss", "_feature_subsample_rng", "_scorer":
        state.pop(training_attribute, None)
    state["_predictors"] = [[vars(tree) for tree in trees] for trees in state["_predictors"]]
    # A numeric feature's bin edges can reveal its values, and predictions do not use them.
    bin_mapper = state["_bin_mapper"] = copy(state["_bin_mapper"])
    bin_mapper.bin_thresholds_ = [
        edges if is_categorical else edges[:0]
        for edges, is_categorical in zip(bin_mapper.bin_thresholds_, bin_mapper.is_categorical_, strict=True)
    ]
    state["_preprocessor"] = deepcopy(state["_preprocessor"])
    _set_numeric_function(state["_preprocessor"], None)
    return state


def _restore_histogram_boosting(cls: Any, state: State) -> Any:
    from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
    from sklearn.utils import check_array

    classifier = create_instance(cls, state)
    if "_predictors" not in state:
        return classifier
    is_categorical = classifier._bin_mapper.is_categorical_.astype(bool)
    _check_condition(is_categorical.shape == (classifier.n_features_in_,), "feature counts differ")
    if classifier._preprocessor is not None:
        _check_preprocessor(classifier._preprocessor, classifier.n_features_in_)
    classifier._predictors = [
        [TreePredictor(**_validate_histogram_tree(tree, is_categorical)) for tree in trees]
        for trees in state["_predictors"]
    ]
    classifier._loss = classifier._get_loss(sample_weight=None)
    _set_numeric_function(
        classifier._preprocessor, partial(check_array, dtype=[np.float64], ensure_all_finite=False)
    )
    return classifier


def _set_numeric_function(preprocessor: Any, function: Any) -> None:
    """Set the function that the preprocessor applies to numeric features. A file cannot store it."""
    if preprocessor is not None:
        for name, step, _ in [*preprocessor.transformers, *preprocessor.transformers_]:
            if name == "numerical":
                step.func = function


def _check_preprocessor(preprocessor: Any, feature_count: int) -> None:
    """Check that the preprocessor outputs `feature_count` features."""
    (_, encoder, is_categorical), (_, identity, is_numeric), *_ = preprocessor.transformers_
    class_names = [type(step).__name__ for step in (preprocessor, encoder, identity)]
    _check_condition(
        class_names == ["ColumnTransformer", "OrdinalEncoder", "FunctionTransformer"],
        "the preprocessor has unexpected steps",
    )
    _check_condition(is_categorical.dtype == is_numeric.dtype == bool, "the encoder's columns are not a mask")
    _check_condition(is_categorical.sum() + is_numeric.sum() == feature_count, "feature counts differ")


def _validate_histogram_tree(tree: State, is_categorical: np.ndarray) -> State:
    from sklearn.ensemble._hist_gradient_boosting.common import PREDICTOR_RECORD_DTYPE

    nodes = _convert_nodes(tree["nodes"], PREDICTOR_RECORD_DTYPE)
    is_split = nodes["is_leaf"] == 0
    _check_tree(is_split, nodes["left"], nodes["right"], nodes["feature_idx"], len(is_categorical))
    splits = nodes[is_split & (nodes["is_categorical"] != 0)]
    _check_condition(is_categorical[splits["feature_idx"]].all(), "a numeric feature has a categorical split")
    for bitsets in tree["raw_left_cat_bitsets"], tree["binned_left_cat_bitsets"]:
        _check_condition(bitsets.shape[1:] == (_BITSET_WORD_COUNT,), "a category bitset has the wrong size")
        _check_condition((splits["bitset_idx"] < len(bitsets)).all(), "a bitset index is out of range")
    return tree | {"nodes": nodes}


def _check_tree(
    is_split: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, feature_count: int
) -> None:
    """Check that each node but the root has one earlier parent, and that feature indices are in range."""
    _check_condition(is_split.ndim == 1 and len(is_split) > 0, "a tree has no nodes")
    parents, features = np.flatnonzero(is_split), feature[is_split]
    children = np.concatenate([left[is_split], right[is_split]])
    _check_condition(
        np.array_equal(np.sort(children), np.arange(1, len(is_split))), "a child index is invalid"
    )
    _check_condition((children > np.tile(parents, 2)).all(), "a tree has a cycle")
    _check_condition(((features >= 0) & (features < feature_count)).all(), "a feature index is out of range")


def _convert_nodes(nodes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert nodes to the installed release's structured `dtype`. Fields that it added are zero."""
    converted = np.zeros(nodes.shape, dtype=dtype)
    for name in set(dtype.names or ()) & set(nodes.dtype.names or ()):
        converted[name] = nodes[name]
    return converted


def _check_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


STATE_GETTERS: dict[str, Callable[[Any], State]] = {
    TREE: _get_tree_state,
    **dict.fromkeys(VECTORIZERS, _get_vectorizer_state),
    _HISTOGRAM_BOOSTING: _get_histogram_boosting_state,
}
RESTORERS: dict[str, Callable[[Any, State], Any]] = {
    TREE: _restore_tree,
    **dict.fromkeys(VECTORIZERS, _restore_vectorizer),
    **dict.fromkeys(_TREE_CLASSIFIERS, _restore_tree_classifier),
    **dict.fromkeys(_FORESTS, _restore_forest),
    _HISTOGRAM_BOOSTING: _restore_histogram_boosting,
}
