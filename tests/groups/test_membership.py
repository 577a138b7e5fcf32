import math

import pandas as pd
import pyarrow as pa
import pytest

from lale_orbis.groups import Groups, compute_favorable_mask

PEOPLE = pd.DataFrame(
    {"age": [20, 25, 60, 61, None], "race": ["a", "b", "c", "a", "b"], "own": [True] * 4 + [False]}
)


def get_row_group_names(*attributes, combine="keep_separate"):
    groups = Groups.of(PEOPLE, list(attributes)).combine_attributes(combine)
    return [groups.names[code].partition("=")[2] for code in groups.codes]


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ([[25, 60]], ["outside 25 to 60", "25 to 60", "25 to 60", "outside 25 to 60"]),
        ([[25, math.inf]], ["under 25", *["25 or more"] * 3]),
        ([[math.nextafter(25, 99), math.inf]], [*["25 or less"] * 2, *["over 25"] * 2]),
        ([[-math.inf, 25]], [*["25 or less"] * 2, *["over 25"] * 2]),
        ([[-math.inf, math.nextafter(25, 0)]], ["under 25", *["25 or more"] * 3]),
        ([25, 61], ["20.0", "25 or 61", "60.0", "25 or 61"]),
    ],
)
def test_ranges_are_inclusive_and_named(reference, expected):
    assert get_row_group_names({"feature": "age", "reference_group": reference}) == [
        *expected,
        "unknown (missing)",
    ]


def test_monitored_groups_column_indices_and_booleans_are_supported():
    assert get_row_group_names({"feature": 1, "reference_group": ["a"], "monitored_group": ["a", "b"]})[
        :3
    ] == [
        "a",
        "a or b",
        "neither group",
    ]
    assert get_row_group_names({"feature": "own", "reference_group": [1]})[3:] == ["1", "False"]


def test_non_reference_values_are_separate_groups_unless_pooled():
    attributes = [{"feature": "race", "reference_group": ["b"]}]
    assert Groups.of(PEOPLE, attributes).names == ["race=a", "race=b", "race=c"]
    assert Groups.of(PEOPLE, attributes, pool_others=True).names == ["race=not b", "race=b"]


def test_order_of_probabilities_is_irrelevant():
    X, columns = pd.DataFrame({"p": [0.3] * 50, "q": 0.7}), [("a", "p"), ("b", "q")]
    first, second = (
        Groups.of(X, [{"feature": "race", "probabilities": dict(columns[::step])}]) for step in (1, -1)
    )
    assert (first.names, first.codes.tolist()) == (second.names, second.codes.tolist())


def test_every_estimated_group_is_sampled():
    X = pd.DataFrame({"p": [0.5] * 99 + [0.47], "q": 0.5})
    groups = Groups.of(X, [{"feature": "race", "probabilities": {"a": "p", "b": "q"}}])
    assert [groups.names[code] for code in groups.codes[-1:]] == ["race=other groups"]


def test_combination_uses_three_valued_logic():
    attributes = (
        {"feature": "age", "reference_group": [[25, 60]]},
        {"feature": "race", "reference_group": ["b"]},
    )
    assert get_row_group_names(*attributes, combine="and") == [
        "other",
        "reference",
        "other",
        "other",
        "unknown (missing)",
    ]
    assert get_row_group_names(*attributes, combine="or") == [
        "other",
        "reference",
        "reference",
        "other",
        "reference",
    ]


def test_favorable_ranges_must_not_overlap_unfavorable_labels():
    assert compute_favorable_mask([1, 2, 3, 4], [[2, 3]]).tolist() == [False, True, True, False]
    with pytest.raises(ValueError, match=r"3 .*unfavorable_labels"):
        compute_favorable_mask([1, 2, 3, 4], [[2, 3]], [3, 4])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("race", "protected_attributes.*'race'"),
        ([{"feature": "race", "reference": ["a"]}], "'reference'"),
        ([{"feature": "race", "reference_group": "a"}], "reference_group.*'a'"),
        ([{"feature": "age", "reference_group": [[60, 25]]}], r"reference_group.*\[60, 25\]"),
        ([{"feature": "race", "monitored_group": ["a"]}], "monitored_group.*reference_group"),
        ([{"feature": "race"}, {"feature": 1}], "protected_attributes"),
    ],
)
def test_malformed_attribute_is_rejected(attributes, message):
    with pytest.raises(ValueError, match=message):
        Groups.of(PEOPLE, attributes)


def test_spelling_variant_is_merged_or_rejected():
    X = pd.DataFrame({"sex": ["M", "m ", "F"]})
    assert Groups.of(X, [{"feature": "sex"}]).names == ["sex=F", "sex=M"]
    with pytest.raises(ValueError, match=r"'m '.*'M'"):
        Groups.of(X, [{"feature": "sex", "reference_group": ["M"]}])


@pytest.mark.parametrize("dtype", ["str", object, "category", pd.ArrowDtype(pa.string())])
@pytest.mark.parametrize("entry", [{}, {"reference_group": ["M"]}])
def test_blank_text_is_unknown(dtype, entry):
    blank, missing = (
        Groups.of(pd.DataFrame({"sex": pd.Series(values, dtype=dtype)}), [{"feature": "sex", **entry}])
        for values in (["", "M", " ", "F", None], [None, "M", None, "F", None])
    )
    assert (blank.names, blank.codes.tolist()) == (missing.names, missing.codes.tolist())


@pytest.mark.parametrize(("values", "reference"), [(["", "cane", "chair"], ""), (["", "x"], "x")])
def test_blank_text_is_group_if_listed_or_binary(values, reference):
    groups = Groups.of(pd.DataFrame({"aid": values}), [{"feature": "aid", "reference_group": [reference]}])
    assert groups.compared.tolist() == [True] * len(values)


def test_text_is_rejected_with_numeric_range():
    with pytest.raises(ValueError, match=r"'age'.*'under 25'"):
        Groups.of(
            pd.DataFrame({"age": [20, 30, "43"]}), [{"feature": "age", "reference_group": [[25, math.inf]]}]
        )


@pytest.mark.parametrize("value", [73.25, 0.9375])
def test_invalid_probability_error_omits_cell_values(value):
    X = pd.DataFrame({"p": [0.5, value], "q": 0.5})
    with pytest.raises(ValueError, match="1 rows") as raised:
        Groups.of(X, [{"feature": "race", "probabilities": {"a": "p", "b": "q"}}])
    assert not any(str(number) in str(raised.value) for number in (value, value + 0.5))
