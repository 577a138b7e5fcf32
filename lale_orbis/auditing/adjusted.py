"""Estimate the gap between groups that remains among persons with equal control variables."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ..fairness.comparisons import Partition, partition_by_attribute
from ..fairness.counts import Population, compute_ratio
from ..groups import MIN_DISCLOSURE_COUNT, REFERENCE, Groups
from ..utils.columns import compute_category_codes, convert_to_floats, infer_column_kind, normalize_category
from ..utils.errors import Parameter, ParameterError
from ..utils.reproducibility import use_one_blas_thread
from ..utils.validation import find_name, format_values, get_column_index

if TYPE_CHECKING:
    from .regression import Design

_CONTROLS = Parameter("controls")
_MAX_CATEGORY_COUNT = 2000
# At this variance inflation factor, a control explains 80% of the variance of group membership.
_MAX_VARIANCE_INFLATION = 5
_GAP_COLUMNS = [
    "comparison",
    "group",
    "against",
    "people",
    "unadjusted",
    "estimate",
    "low",
    "high",
    "p_value",
]
_CONTRIBUTION_COLUMNS = ["comparison", "group", "control", "contribution", "share"]


class AdjustedGaps(NamedTuple):
    """Each group's gap in `table`, each control's part of it in `contributions`, and diagnostic `notes`."""

    table: pd.DataFrame
    contributions: pd.DataFrame
    notes: list[str]


def select_controls(frame: pd.DataFrame, controls: Any, groups: Groups) -> pd.DataFrame:
    """Return the columns `controls`. Raise a ParameterError for an unknown, protected or constant one."""
    columns = {}
    for control in controls if pd.api.types.is_list_like(controls) else [controls]:
        try:
            name = find_name(control, frame.columns) if isinstance(control, str) else control
            index = get_column_index(frame, name)
        except ValueError as error:
            raise ParameterError("Invalid ", _CONTROLS, f". {error}") from None
        column = frame.iloc[:, index]
        if index in groups.column_indices:
            raise _create_control_error(column, "is a protected attribute. Remove it")
        if all(rows.nunique(dropna=False) < 2 for rows in (column.iloc[:100], column)):
            raise _create_control_error(column, "is constant, so it explains nothing. Remove it")
        columns[index] = column.name
    if not columns:
        raise ParameterError(_CONTROLS, " must name at least one column.")
    return frame.iloc[:, list(columns)]


def _create_control_error(column: pd.Series, problem: str) -> ParameterError:
    return ParameterError(f"Column {column.name!r} in ", _CONTROLS, f" {problem}.")


def compute_adjusted_gaps(
    population: Population, values: np.ndarray, controls: pd.DataFrame, confidence: float
) -> AdjustedGaps:
    """Regress `values` on the groups and the `controls`, once for each protected attribute.

    Boolean values give the average marginal effects of a logistic regression. Amounts give least-squares
    coefficients and, if all are positive, percentages from a regression of their logarithms. Each group is
    compared with the reference group, or else with the largest. `confidence` is two-sided.
    """
    if not (is_valid := ~np.isnan(values) & (population.row_weights > 0)).all():
        rows = np.flatnonzero(is_valid)
        population, values, controls = population.take(rows), values[rows], controls.iloc[rows]
    results = []
    for index, attribute in enumerate(population.groups.attributes if len(values) else []):
        partition = partition_by_attribute(population.groups, index)
        person_counts = (partition.members @ population.counts.people).round(6)
        sides = np.flatnonzero(person_counts >= MIN_DISCLOSURE_COUNT)
        if len(sides) > 1:
            has_reference = attribute.has_reference and REFERENCE in sides
            reference = REFERENCE if has_reference else person_counts.argmax()
            sides = np.append(reference, sides[sides != reference])
            partition = partition_by_attribute(population.groups, index, sides)
            with use_one_blas_thread():  # The products are too small to share between threads.
                results.append(_adjust_partition(population, partition, values, controls, confidence))
    if not results:
        note = f"There are no adjusted gaps: they need two groups of {MIN_DISCLOSURE_COUNT} or more persons."
        return AdjustedGaps(
            pd.DataFrame(columns=_GAP_COLUMNS), pd.DataFrame(columns=_CONTRIBUTION_COLUMNS), [note]
        )
    tables, contributions, notes = zip(*results, strict=True)
    return AdjustedGaps(
        pd.concat(tables, ignore_index=True),
        pd.concat(contributions, ignore_index=True),
        list(dict.fromkeys(note for partition_notes in notes for note in partition_notes)),
    )


def _adjust_partition(
    population: Population,
    partition: Partition,
    values: np.ndarray,
    controls: pd.DataFrame,
    confidence: float,
) -> AdjustedGaps:
    """Compare each side of `partition` with its first side."""
    from .regression import GROUP_TERM, GroupRegression

    design, rows = _build_design(population, partition, controls)
    response, people = values[rows], None if population.people is None else population.people[rows]
    against, *groups = partition.sides
    contrasts = np.column_stack([-np.ones(len(groups)), np.eye(len(groups))])
    person_counts = partition.members @ population.counts.people
    # The size of the smaller side in a table without confounding that would give the same precision.
    inflation = design.compute_variance_inflation(contrasts, range(controls.shape[1]))
    comparable_counts = np.minimum(person_counts[1:], person_counts[0]) / inflation
    is_estimable = comparable_counts.round() >= MIN_DISCLOSURE_COUNT
    notes = _describe_confounding(design, contrasts, inflation, is_estimable, partition, controls.columns)

    def test_effects(model: GroupRegression) -> dict[str, np.ndarray]:
        result = model.test_average_effects(contrasts, people, comparable_counts - 1)
        low, high = result.conf_int(1 - confidence).T
        columns = {"estimate": result.effect, "low": low, "high": high, "p_value": result.pvalue}
        return {name: np.where(is_estimable, column, np.nan) for name, column in columns.items()}

    model = GroupRegression(design, response)
    unadjusted, parts = design.decompose_gaps(response, contrasts)
    table = pd.DataFrame({"comparison": partition.name, "group": groups, "against": against})
    table = table.assign(people=person_counts[1:].round().astype(int), unadjusted=unadjusted)
    table = table.assign(**test_effects(model))
    if model.is_logistic:
        terms, is_separated = model.find_separation(contrasts)
        table.loc[is_separated, ["low", "high", "p_value"]] = np.nan
        if names := [partition.name if term == GROUP_TERM else controls.columns[term] for term in terms]:
            notes.append(f"Separation: {format_values(names)} can predict some or all decisions exactly.")
        if is_separated.any():
            separated = format_values(table.group[is_separated])
            notes.append(f"Because of separation, there is no interval for {separated}.")
    elif not (values <= 0).any():
        log_gaps = {"unadjusted": design.decompose_gaps(np.log(response), contrasts)[0]}
        log_gaps |= test_effects(GroupRegression(design, np.log(response)))
        for name in "unadjusted", "estimate", "low", "high":
            table[f"percent_{name}"] = 100 * np.expm1(log_gaps[name])

    # The parts are exact for least squares. A logistic regression leaves a remainder, which is prorated.
    remainders = unadjusted - table.estimate.to_numpy() - parts.sum(axis=1)
    magnitudes = np.abs(parts) + np.finfo(float).tiny
    parts += remainders[:, None] * magnitudes / magnitudes.sum(axis=1, keepdims=True)
    shares = compute_ratio(parts, np.where(np.abs(unadjusted) > 1e-12, unadjusted, np.nan)[:, None])
    index = pd.MultiIndex.from_product([[partition.name], groups, controls.columns])
    contributions = pd.DataFrame({"contribution": parts.ravel(), "share": shares.ravel()}, index)
    return AdjustedGaps(table, contributions.reset_index(names=_CONTRIBUTION_COLUMNS[:3]), notes)


def _describe_confounding(
    design: Design,
    contrasts: np.ndarray,
    inflation: np.ndarray,
    is_estimable: np.ndarray,
    partition: Partition,
    names: pd.Index,
) -> list[str]:
    """Name the controls that nearly determine each group, and the groups that have no estimate."""
    groups, notes = np.array(partition.sides[1:]), []
    if (is_confounded := inflation >= _MAX_VARIANCE_INFLATION).any():
        by_control = [design.compute_variance_inflation(contrasts, [index]) for index in range(len(names))]
        for group, factors in zip(
            groups[is_confounded], np.transpose(by_control)[is_confounded], strict=True
        ):
            proxies = names[factors >= _MAX_VARIANCE_INFLATION]
            subject = format_values(proxies) if len(proxies) else f"{format_values(names)} together"
            notes.append(
                f"Membership in {group} is nearly determined by {subject}. "
                "Controlling for a proxy of the group can hide a real gap."
            )
    if not is_estimable.all():
        notes.append(
            f"There is no adjusted gap for {format_values(groups[~is_estimable])}: given the controls, "
            f"under {MIN_DISCLOSURE_COUNT} persons are comparable with {partition.sides[0]}."
        )
    return notes


def _build_design(
    population: Population, partition: Partition, controls: pd.DataFrame
) -> tuple[Design, np.ndarray | slice]:
    """Return the design matrix of the rows on any side of `partition`, and those rows.

    A missing value is one more category. For a number, it gets its own indicator.
    """
    from scipy import sparse

    from .regression import GROUP_TERM, Design

    def encode_one_hot(codes: np.ndarray, column_count: int, values: Any = None) -> sparse.csr_array:
        offsets = np.arange(0, codes.size + 1, codes.size // len(codes))
        values = np.ones(codes.size) if values is None else values.ravel()
        return sparse.csr_array((values, codes.ravel(), offsets), (len(codes), column_count))

    groups = population.groups
    group_codes, probabilities = groups.membership or (groups.codes, None)
    sides = encode_one_hot(group_codes, len(groups), probabilities) @ sparse.csr_array(partition.members.T)
    rows: np.ndarray | slice = slice(None)
    if not (has_side := sides.sum(axis=1) > 0).all():
        rows = np.flatnonzero(has_side)
        sides, controls = sides[rows], controls.iloc[rows]

    indicators, indicator_terms, numbers = [sides], [GROUP_TERM] * sides.shape[1], {}
    for index, (_, column) in enumerate(controls.items()):
        if (kind := infer_column_kind(column)) == "category":
            codes = encode_categories(column)[0]
            if codes.max() > min(_MAX_CATEGORY_COUNT, len(codes) / 2):
                problem = f"has {codes.max():,} categories in {len(codes):,} rows. Merge some, or remove it"
                raise _create_control_error(column, problem)
        else:
            floats = convert_to_floats(column, kind)
            if np.isinf(floats).any():
                raise _create_control_error(column, "has an infinite value. Correct it, or leave it empty")
            codes = np.isnan(floats)
            numbers[index] = floats - floats[codes.argmin()]  # A large offset, as of dates, loses precision.
            numbers[index][codes] = 0
        if codes.any():
            indicators.append(encode_one_hot(codes.astype(np.int32), codes.max() + 1))
            indicator_terms += [index] * indicators[-1].shape[1]
    matrix = np.column_stack(list(numbers.values())) if numbers else np.empty((len(controls), 0))
    terms, weights = np.array([*indicator_terms, *numbers]), population.row_weights[rows]
    return Design(sparse.hstack(indicators, "csr"), matrix, terms, weights / weights.mean()), rows


def encode_categories(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each row's index into the normalized categories. The first of them, "", means missing."""
    codes, values = compute_category_codes(column)
    new_codes, categories = pd.Index(["", *map(normalize_category, values.tolist())]).factorize()
    return np.roll(new_codes, -1)[codes], categories
