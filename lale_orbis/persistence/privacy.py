"""Keep data about fewer than `MIN_DISCLOSURE_COUNT` persons out of model files, or else warn."""

import warnings
from typing import Any

import numpy as np

from ..learners import TablePreparation
from ..utils import sklearn_private
from ..utils.sklearn_private import State, get_attributes, get_class_path
from ..utils.validation import MIN_DISCLOSURE_COUNT

# Attributes with an entry for each training row.
ROW_ATTRIBUTES = {
    "parents_",
    "fractions_",
    "sample_indices_",
    "estimators_samples_",
    "oob_decision_function_",
}
_ATTRIBUTES_BY_GROUP = ("rule", "rule_", "group_shift", "group_benefits")


class PrivacyWarning(UserWarning):
    """A step of the user's learner stores values that describe fewer than five persons.

    Examples
    --------
    To make `save` and `export` raise instead:

    >>> import warnings
    >>> warnings.simplefilter("error", PrivacyWarning)  # doctest: +SKIP
    """


def drop_small_groups(state: State) -> State:
    """Remove the names and sizes of undisclosable groups. Predictions do not use them."""
    state = dict(state)
    small_groups = set(state.pop("small_groups_", ()))
    if "old_sizes_" in state:
        names = state["group_names_"]
        sizes = state["old_sizes_"].sum(axis=1)
        small_groups |= {name for name, size in zip(names, sizes, strict=True) if size < MIN_DISCLOSURE_COUNT}
        kept_indices = [index for index, name in enumerate(names) if name not in small_groups]
        state["group_names_"] = [names[index] for index in kept_indices]
        state["old_sizes_"] = state["old_sizes_"][kept_indices]
        state["new_sizes_"] = state["new_sizes_"][kept_indices]
    for attribute in _ATTRIBUTES_BY_GROUP:
        # An operator has these parameters as lists of pairs.
        if isinstance(by_group := state.get(attribute), dict | list) and small_groups & set(dict(by_group)):
            state[attribute] = {
                name: value for name, value in dict(by_group).items() if name not in small_groups
            }
    return state


def get_one_hot_state(encoder: Any) -> State:
    """Anonymize the rare categories of an encoder that treats rare and unknown values alike."""
    state = get_attributes(encoder)
    if "categories_" in state and _is_pooling_rare_values(encoder):
        state["categories_"] = list(
            map(_anonymize_categories, encoder.categories_, encoder.infrequent_categories_, strict=False)
        )
    return state


def _is_pooling_rare_values(encoder: Any) -> bool:
    is_unknown_pooled = encoder.handle_unknown in ("infrequent_if_exist", "warn")
    return is_unknown_pooled and (encoder.min_frequency or 0) >= MIN_DISCLOSURE_COUNT


def _anonymize_categories(categories: np.ndarray, rare_values: np.ndarray | None) -> np.ndarray:
    if rare_values is None or not _has_text(categories):
        return categories
    names = {value for value in rare_values if isinstance(value, str)}
    values = [f"(rare value {index})" if value in names else value for index, value in enumerate(categories)]
    return np.array(values, dtype=object)


def _has_text(values: Any) -> bool:
    return any(isinstance(value, str) for value in values)


def warn_of_disclosure(objects: list) -> None:
    """Emit one warning, with a remedy for each type among `objects` that may describe a single person."""
    has_preparation = any(isinstance(instance, TablePreparation) for instance in objects)
    remedies = dict.fromkeys(_describe_disclosure(instance, has_preparation) for instance in objects)
    if text := " ".join(filter(None, remedies)):
        message = f"This model file may describe fewer than {MIN_DISCLOSURE_COUNT} persons. {text}"
        warnings.warn(message, PrivacyWarning, stacklevel=3)


def _describe_disclosure(instance: Any, has_preparation: bool) -> str | None:
    class_path = get_class_path(type(instance))
    if class_path == sklearn_private.TREE and instance.n_node_samples.min() < MIN_DISCLOSURE_COUNT:
        return f"A tree has smaller leaves than that; pass min_samples_leaf={MIN_DISCLOSURE_COUNT}."
    if class_path in sklearn_private.ENCODERS and _has_rare_category_names(instance):
        return (
            f"{type(instance).__name__} stores the name of every category, however rare; use Prepare, or "
            f"OneHotEncoder(min_frequency={MIN_DISCLOSURE_COUNT}, handle_unknown='infrequent_if_exist')."
        )
    if class_path in sklearn_private.VECTORIZERS and _has_rare_terms(instance):
        return (
            f"{type(instance).__name__} stores every term, however rare; pass min_df={MIN_DISCLOSURE_COUNT} "
            "(more if a person has several rows), or use text_features."
        )
    if has_preparation:
        return None
    if class_path == sklearn_private.MIN_MAX_SCALER and hasattr(instance, "data_max_"):
        return "MinMaxScaler stores each column's minimum and maximum; use Prepare or StandardScaler."
    if _has_native_categories(class_path, instance):
        return f"{class_path.partition('.')[0]} stores every category, however rare; put Prepare before it."
    return None


def _has_rare_category_names(encoder: Any) -> bool:
    has_fitted_text = encoder.categories == "auto" and any(
        map(_has_text, getattr(encoder, "categories_", ()))
    )
    return has_fitted_text and not _is_pooling_rare_values(encoder)


def _has_rare_terms(vectorizer: Any) -> bool:
    """A fractional `min_df` counts as too low, because the vectorizer does not keep the row count."""
    is_learned = hasattr(vectorizer, "vocabulary_") and vectorizer.vocabulary is None
    return is_learned and vectorizer.min_df < MIN_DISCLOSURE_COUNT


def _has_native_categories(class_path: str, instance: Any) -> bool:
    match class_path:
        case "lightgbm.basic.Booster":
            return any(map(_has_text, instance.pandas_categorical or ()))
        case "xgboost.core.Booster":
            return "c" in (instance.feature_types or ())
        case "catboost.core.CatBoostClassifier":
            return instance.is_fitted() and bool(instance.get_cat_feature_indices())
    return False
