from itertools import combinations
from math import comb

import numpy as np
import pytest

from lale_orbis.explanations.trees import explain_forest
from lale_orbis.learners import BoostingClassifier


def compute_expectation(forest, tree, node, codes, known):
    """Return a node's expected value given only the `known` columns, and its share of the rows."""
    if node < 0:
        return forest.leaf_values[tree, ~node], forest.leaf_shares[tree, ~node]
    sides = [compute_expectation(forest, tree, child, codes, known) for child in forest.children[tree, node]]
    share, column = sides[0][1] + sides[1][1], forest.columns[tree, node]
    if column not in known:
        return sum(value * part for value, part in sides) / share, share
    goes_left = np.unpackbits(forest.left_codes[tree, node], bitorder="little")[codes[column]]
    return sides[1 - goes_left][0], share


def compute_shapley_values(forest, codes, output):
    def evaluate_coalition(known):
        trees = np.flatnonzero(forest.outputs == output)
        return sum(compute_expectation(forest, tree, 0, codes, known)[0] for tree in trees)

    n = len(codes)
    return [
        sum(
            (evaluate_coalition({*known, column}) - evaluate_coalition(known)) / (n * comb(n - 1, size))
            for size in range(n)
            for known in combinations(set(range(n)) - {column}, size)
        )
        for column in range(n)
    ]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_shapley_values_match_definition_for_single_row_and_batch(n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5))
    y = (X[:, 0] * X[:, 1] + X[:, 2:].sum(axis=1) + rng.normal(size=1000)).round().astype(int) % n_classes
    X[rng.random(X.shape) < 0.1] = np.nan
    model = BoostingClassifier(n_estimators=3, num_leaves=20, min_child_samples=5).fit(X, y)
    codes = model.encode_rows(X)
    batch = explain_forest(model.forest_, codes, model.intercept_)
    scores = batch.base_values + batch.contributions.sum(axis=1).T
    assert np.allclose(scores.squeeze(), model.decision_function(X), atol=1e-7)
    for row in range(3):
        single_row = explain_forest(model.forest_, codes[[row]], model.intercept_).contributions[:, :, 0]
        assert np.array_equal(single_row, batch.contributions[:, :, row])
        assert np.allclose(
            single_row[-1], compute_shapley_values(model.forest_, codes[row], len(single_row) - 1), atol=1e-7
        )
