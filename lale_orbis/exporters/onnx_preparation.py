"""Translate a fitted `TablePreparation` to ONNX nodes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product, zip_longest
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from ..decisions.policy import EligibilityRule
from ..explanations.reasons import convert_ranges
from ..learners import TablePreparation
from ..learners.categorical_columns import CategoricalSummary
from ..learners.coded_table import compute_code_offsets
from ..learners.numeric_columns import NumericSummary
from .inputs import InputColumn, InputColumns, list_input_kinds
from .onnx_graph import DOUBLE, FLOAT, INT64, GraphBuilder, TreeEnsembleBuilder
from .onnx_parsing import MISSING_TEXTS, normalize_texts, parse_bands, parse_dates, parse_numbers

_MAX_DOUBLE = np.finfo(float).max
_MAX_VARIANT_COUNT = 32
# Substrings of a normalized category key, and the characters that Unicode normalization maps to them.
_DENORMALIZATIONS = {
    "ss": "ß",
    "i\N{COMBINING DOT ABOVE}": "İ",
    "m2": "m²",
    "m3": "m³",
    "\N{GREEK SMALL LETTER MU}": "\N{MICRO SIGN}",
    "...": "…",
    " ": "\N{NO-BREAK SPACE}",
    **{mark: chr(ord(mark) + 0xFEE0) for mark in "(),:;!?~"},  # Full-width punctuation.
}


@dataclass
class CodeTensor:
    """The graph's counterpart of a `CodedTable`, with the codes of all columns numbered consecutively."""

    graph: GraphBuilder
    floats: str  # The tensor, in which column `c` has the index `column_indices[c]`.
    column_indices: np.ndarray
    offsets: np.ndarray  # Each column's first code, followed by the total number of codes.
    form: str

    @cached_property
    def integers(self) -> str:
        return self.graph.cast_to(self.floats, INT64)

    def build_matrix(self) -> str:
        """Return the dense matrix that third-party learners receive from the form "trees"."""
        graph = self.graph
        codes = graph.take_columns(self.floats, self.column_indices)
        codes = graph.add_op("Sub", codes, self.offsets[:-1].astype(np.float32))
        return graph.add_op("Where", graph.add_op("Equal", codes, np.float32(0)), np.float32("nan"), codes)


@dataclass
class InputTable:
    """The raw columns `names`. Each is a graph input in `columns`, or has a value in `constants`."""

    graph: GraphBuilder
    columns: InputColumns
    names: list
    constants: dict = field(default_factory=dict)
    _prepared: dict[int, CodeTensor | str] = field(default_factory=dict)

    def apply_preparation(self, preparation: TablePreparation) -> CodeTensor | str:
        """Return codes, or the name of a float matrix. Learners that share a preparation share its nodes."""
        if id(preparation) not in self._prepared:
            translator = _PreparationTranslator(self, preparation)
            build = translator.build_one_hot if preparation.form == "onehot" else translator.build_codes
            self._prepared[id(preparation)] = build()
        return self._prepared[id(preparation)]

    def get_tensor(self, index: int, kind: str) -> str:
        name = self.names[index]
        if name not in self.constants:
            column = self.columns[name]
            needs_parsing = kind == "number" and column.kind != "number"
            return parse_numbers(self.graph, column.input) if needs_parsing else column.input
        value = float(self.constants[name]) if kind == "number" else str(self.constants[name])
        shape = self.graph.add_op("Shape", next(iter(self.columns.values())).input)
        return self.graph.add_op("Expand", self.graph.add_constant(value), shape)

    def get_spellings(self, index: int) -> list[str]:
        name = self.names[index]
        return [str(self.constants[name])] if name in self.constants else self.columns[name].spellings


class _PreparationTranslator:
    def __init__(self, table: InputTable, preparation: TablePreparation) -> None:
        self.table, self.graph, self.preparation = table, table.graph, preparation
        self.summaries: list[Any] = preparation.summaries_
        kinds = np.array(list_input_kinds(preparation))
        self.indices_by_kind = {
            kind: np.flatnonzero(kinds == kind).tolist() for kind in ("number", "date", "band", "category")
        }
        *numeric_indices, self.categorical_indices = self.indices_by_kind.values()
        self.numeric_indices = [index for indices in numeric_indices for index in indices]

    def build_codes(self) -> CodeTensor:
        graph, offsets, parts = self.graph, compute_code_offsets(self.preparation.codings_), []
        if self.numeric_indices:
            summaries = [self.summaries[index] for index in self.numeric_indices]
            parts.append(bin_numbers(graph, self._parse_numbers(), summaries, offsets[self.numeric_indices]))
        if self.categorical_indices:
            first_codes = offsets[self.categorical_indices].astype(np.float32)
            parts.append(graph.add_op("Add", self._encode_categories(), first_codes))
        column_indices = np.argsort([*self.numeric_indices, *self.categorical_indices])
        return CodeTensor(graph, graph.stack_columns(parts), column_indices, offsets, self.preparation.form)

    def build_one_hot(self) -> str:
        graph, parts = self.graph, []
        if self.numeric_indices:
            numbers = graph.take_columns(self._parse_numbers(), np.argsort(self.numeric_indices))
            summaries = [self.summaries[index] for index in sorted(self.numeric_indices)]
            parts += _build_numeric_features(graph, numbers, summaries)
        indicators = [
            (rank, code)
            for rank, index in enumerate(self.categorical_indices)
            for code, _ in enumerate(self.summaries[index].keys, 1)
        ]
        if indicators:
            indices, codes = zip(*indicators, strict=True)
            repeated_codes = graph.take_columns(self._encode_categories(), indices)
            is_equal = graph.add_op("Equal", repeated_codes, np.array(codes, np.float32))
            parts.append(graph.cast_to(is_equal, FLOAT))
        if not parts:
            shape = graph.add_op("Shape", self.table.get_tensor(0, "category"))
            return graph.add_op("ConstantOfShape", shape)
        return graph.stack_columns(parts)

    def _list_tensors(self, kind: str) -> list[str]:
        return [self.table.get_tensor(index, kind) for index in self.indices_by_kind[kind]]

    def _parse_numbers(self) -> str:
        """Return doubles, with the columns in the order of `numeric_indices`."""
        graph, parts = self.graph, self._list_tensors("number")
        if dates := self._list_tensors("date"):
            may_be_duration = [
                self.summaries[index].may_be_duration for index in self.indices_by_kind["date"]
            ]
            parts.append(parse_dates(graph, graph.stack_columns(dates), may_be_duration))
        if bands := self._list_tensors("band"):
            keys = [key for index in self.indices_by_kind["band"] for key in self.summaries[index].band_keys]
            parts.append(parse_bands(graph, graph.stack_columns(bands), len(bands), keys))
        return graph.stack_columns(parts)

    def _encode_categories(self) -> str:
        """Return codes as floats. Values are prefixed with their column index, to share one lookup table."""
        graph, prefixes = self.graph, [f"{index}:" for index in self.categorical_indices]
        codes: dict[str, float] = {}
        for index in self.categorical_indices:
            spellings = _map_spellings(self.summaries[index], self.table.get_spellings(index))
            codes |= {f"{index}:{spelling}": code for spelling, code in spellings.items()}
        texts = normalize_texts(graph, graph.stack_columns(self._list_tensors("category")), len(prefixes))
        return graph.map_strings(graph.add_op("StringConcat", prefixes, texts), codes, 0, np.float32)


def build_rule_mask(graph: GraphBuilder, rule: EligibilityRule, column: InputColumn) -> str:
    """Translate `rule.find_passing_rows`, in double precision."""
    kind, ranges = convert_ranges(rule.values)
    keys, values, masks = sorted(rule.literal_keys), column.input, []
    if column.kind == "number":
        literals = pd.to_numeric(keys, errors="coerce")
        ranges = np.vstack([ranges, np.column_stack([literals, literals])])
    elif keys:
        codes = _map_spellings(CategoricalSummary(keys), column.spellings)
        masks.append(graph.map_strings(normalize_texts(graph, values, 1), dict(codes), 0))
    if kind == "date":  # Whole microseconds are exact in a double, and fractions of seconds are not.
        values = graph.add_op("Round", graph.add_op("Mul", parse_dates(graph, values, [False]), 1e6))
        ranges = np.round(ranges * 1e6)
    elif len(ranges):
        values = values if column.kind == "number" else parse_numbers(graph, values)
        for single, decimal in rule.float32_aliases.items():
            values = graph.add_op("Where", graph.add_op("Equal", values, single), decimal, values)
    for low, high in ranges:  # Both comparisons are false for NaN.
        bounds = graph.add_op("GreaterOrEqual", values, low), graph.add_op("LessOrEqual", values, high)
        masks.append(graph.cast_to(graph.add_op("And", *bounds), DOUBLE))
    return graph.add_op("Greater", graph.add_op("Sum", *masks), 0.0)


def bin_numbers(
    graph: GraphBuilder, numbers: str, summaries: list[NumericSummary], offsets: np.ndarray
) -> str:
    """Return each column's offset plus its bin code, as floats. One tree per column bisects the edges."""
    ensemble = TreeEnsembleBuilder()

    def add_bisection(index: int, first_bin: int, last_bin: int) -> int:
        if first_bin == last_bin:
            return ensemble.add_leaf(index, offsets[index] + 1 + first_bin)
        middle = (first_bin + last_bin) // 2
        node = ensemble.add_split(index, ("BRANCH_LEQ", summaries[index].edges[middle]))
        lower, upper = add_bisection(index, first_bin, middle), add_bisection(index, middle + 1, last_bin)
        return ensemble.link_children(node, lower, upper)

    for index, summary in enumerate(summaries):
        ensemble.start_tree()
        missing_code = offsets[index] + summary.missing_code
        upper_check = ensemble.add_split(index, ("BRANCH_LEQ", _MAX_DOUBLE))  # False for NaN too.
        lower_check = ensemble.add_split(index, ("BRANCH_GTE", -_MAX_DOUBLE))
        bisection = add_bisection(index, 0, len(summary.edges))
        ensemble.link_children(lower_check, bisection, ensemble.add_leaf(index, missing_code))
        ensemble.link_children(upper_check, lower_check, ensemble.add_leaf(index, missing_code))
    return ensemble.add_to_graph(graph, numbers, len(summaries), use_doubles=True)


def _build_numeric_features(graph: GraphBuilder, numbers: str, summaries: list[NumericSummary]) -> list[str]:
    """Return the standardized numbers and any indicators of missing values and special codes."""
    low, high, center, scale = np.array(
        [[item.low, item.high, item.center, item.scale] for item in summaries]
    ).T
    is_regular = is_finite = graph.add_op("Less", graph.add_op("Abs", numbers), np.inf)
    for codes in zip_longest(*(summary.special_codes for summary in summaries), fillvalue=np.nan):
        is_special = graph.add_op("Equal", numbers, codes)
        is_regular = graph.add_op("And", is_regular, graph.add_op("Not", is_special))
    clipped = graph.add_op("Min", graph.add_op("Max", numbers, low), high)
    standardized = graph.add_op("Div", graph.add_op("Sub", clipped, center), scale)
    features = [graph.add_op("Where", is_regular, standardized, 0.0)]

    missing_sentinel = np.inf
    indicators = [
        (index, value)
        for index, summary in enumerate(summaries)
        for value in [missing_sentinel] * summary.has_missing_indicator + summary.special_codes.tolist()
    ]
    if indicators:
        indices, values = zip(*indicators, strict=True)
        filled = graph.add_op("Where", is_finite, numbers, missing_sentinel)
        features.append(graph.add_op("Equal", graph.take_columns(filled, indices), values))
    return [graph.cast_to(part, FLOAT) for part in features]


def _map_spellings(summary: CategoricalSummary, observed_spellings: Iterable[str]) -> dict[str, int]:
    """Map the outputs of `normalize_texts` to category codes. Any other text has the code 0.

    ONNX lowercases only A to Z, so the likely spellings of other letters are enumerated.
    """
    code_by_key = summary.code_by_key
    spellings = [*observed_spellings, *(spelling for key in code_by_key for spelling in _list_spellings(key))]
    if summary.merges_numerals:
        spellings += [padded for key in code_by_key for padded in _list_zero_padded(key)]
    codes = dict.fromkeys(MISSING_TEXTS, code_by_key.get("", 0))
    # An integer column becomes float when it has a missing value.
    codes |= {f"{key}.0": code for key, code in code_by_key.items() if re.fullmatch(r"0|-?[1-9]\d*", key)}
    for spelling in spellings:
        if code := code_by_key.get(summary.key_function(spelling)):
            codes[spelling.strip(" ").encode().lower().decode()] = code
    return codes


def _list_spellings(key: str) -> list[str]:
    variants = [key]
    for old, new in _DENORMALIZATIONS.items():
        if old in key:
            fully_replaced = [text.replace(old, new) for text in variants]
            variants += [*fully_replaced, key.replace(old, new, 1), new.join(key.rsplit(old, 1))]
            variants = list(dict.fromkeys(variants))[:_MAX_VARIANT_COUNT]
    if key.isascii():
        return variants
    cased = dict.fromkeys(spelling for text in variants for spelling in _list_case_variants(text))
    return [*cased, *(normalize("NFD", spelling) for spelling in cased)]


def _list_case_variants(text: str) -> list[str]:
    lower = text.upper().lower()  # This restores a Greek final sigma, which case folding removes.
    variants_by_word = [
        [word] if word.isascii() else dict.fromkeys([word, word.capitalize(), word.upper()])
        for word in re.split(r"(\W)", lower)
    ]
    mixed = map("".join, islice(product(*variants_by_word), _MAX_VARIANT_COUNT))
    return [text, text.upper(), text.title(), text.capitalize(), lower.title(), lower.capitalize(), *mixed]


def _list_zero_padded(key: str) -> list[str]:
    if not re.fullmatch(r"\d+(\.\d+)?", key):
        return []
    suffixes = ["", "0", "00"] if "." in key else ["", ".0", ".00"]
    return ["0" * zero_count + key + suffix for zero_count in range(6) for suffix in suffixes]
