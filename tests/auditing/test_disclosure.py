from itertools import combinations

import numpy as np
import pandas as pd

from lale_orbis import audit
from lale_orbis.auditing.disclosure import select_disclosable


def is_exposing(masks, person_counts):
    """Brute force: a set of cells is exposed if deleting its columns lowers the rank of the masks."""
    masks, sizes = np.array(masks, dtype=float).reshape(-1, len(person_counts)), np.asarray(person_counts)
    masks, sizes = masks[:, sizes > 0], sizes[sizes > 0]
    small, rank = np.flatnonzero(sizes < 5), np.linalg.matrix_rank(masks)
    subsets = (list(subset) for size in range(1, 5) for subset in combinations(small, size))
    return any(
        np.linalg.matrix_rank(np.delete(masks, subset, axis=1)) < rank
        for subset in subsets
        if sizes[subset].sum() < 5
    )


def test_selection_exposes_no_cells_and_is_maximal():
    rng = np.random.default_rng(0)
    for _ in range(60):
        masks = rng.random((9, 9)) < rng.uniform(0.15, 0.6)
        person_counts = rng.choice([0, 1, 1, 1, 2, 3, 4, 5, 40], 9)
        is_selected = select_disclosable(masks, person_counts)
        assert not is_exposing(masks[is_selected], person_counts)
        for mask in masks[~is_selected]:
            assert is_exposing([*masks[is_selected], mask], person_counts)


def list_masks(cells, sides):
    names = [{f"{column}={value}" for column, value in cell.items()} for cell in cells.to_dict("records")]
    return [[set(side.split(", ")) <= cell_names for cell_names in names] for side in sides]


def test_chained_subtraction_reveals_no_group_of_the_impact_table():
    cells = pd.DataFrame({"race": list("aabbccdd"), "sex": list("FM") * 4})
    person_counts = [500, 500, 300, 300, 9, 3, 8, 7]
    X = cells.loc[cells.index.repeat(person_counts)]
    result = audit(X, None, np.arange(len(X)) % 2, protected_attributes=[{"feature": name} for name in X])
    assert {"race=c", "race=d", "race=b, sex=M"} <= set(result.impact.group)
    assert not is_exposing(list_masks(cells, result.impact.group), person_counts)
