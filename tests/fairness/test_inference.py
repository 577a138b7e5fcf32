import numpy as np
import pytest
from scipy.stats import fisher_exact

from lale_orbis.fairness.inference import run_fisher_test


@pytest.mark.parametrize("alternative", ["two-sided", "greater"])
@pytest.mark.parametrize("max_size", [4, 30, 100_000])
def test_fisher_test_matches_scipy(alternative, max_size):
    rng = np.random.default_rng(0)
    for sizes in rng.integers(max_size, size=(40, 2)):
        selected = rng.binomial(sizes, rng.random() * rng.choice([1, 0.97], 2))
        expected = fisher_exact(np.column_stack([selected, sizes - selected]), alternative).pvalue
        p_value = run_fisher_test(selected[0], sizes[0], selected[1], sizes[1], alternative)
        assert p_value == pytest.approx(expected, rel=1e-6)
