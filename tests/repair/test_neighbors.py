import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from lale_orbis.repair import neighbors
from lale_orbis.repair.neighbors import find_approximate_neighbors, find_exact_neighbors


def make_points(n_rows, n_numbers, n_codes, n_values, seed=0):
    rng = np.random.default_rng(seed)
    points = rng.standard_t(3, size=(n_rows, n_numbers)).astype(np.float32)
    return points, rng.integers(-1, n_values, size=(n_rows, n_codes), dtype=np.int32)


def compute_distances(points, codes, queries):
    distances = cdist(points[queries], points, "sqeuclidean") + (codes[queries, None] != codes).sum(axis=2)
    distances[np.arange(len(queries)), queries] = np.inf
    return distances


@given(
    st.sampled_from([7, 70, 1100]),
    st.integers(0, 9),
    st.integers(0, 4),
    st.sampled_from([2, 900]),
    st.integers(1, 6),
)
def test_exact_neighbors_agree_with_brute_force(n_rows, n_numbers, n_codes, n_values, k):
    points, codes = make_points(n_rows, n_numbers, n_codes, n_values)
    queries = np.arange(0, n_rows, 3)
    distances, nearest = (
        compute_distances(points, codes, queries),
        find_exact_neighbors(points, codes, queries, k),
    )
    assert np.take_along_axis(distances, nearest, 1) == pytest.approx(np.sort(distances)[:, :k], rel=1e-5)
    assert all(len(set(row)) == k for row in nearest.tolist())


@pytest.fixture
def forced_kernel(monkeypatch):
    """Use the Numba kernel for small tables too."""
    monkeypatch.setattr(neighbors, "_MAX_BRUTE_FORCE_ROW_COUNT", 0)


def test_kernel_and_brute_force_break_ties_identically(request):
    points, codes = make_points(400, 3, 3, 3)
    arguments = points.round(), codes, np.arange(400), 5
    expected = find_exact_neighbors(*arguments)
    request.getfixturevalue("forced_kernel")
    assert (find_exact_neighbors(*arguments) == expected).all()


def test_duplicate_rows_tie_by_index_for_any_queries():
    points, codes = make_points(40, 12, 0, 2)
    points, codes = np.tile(points, (10, 1)), np.tile(codes, (10, 1))
    expected = compute_distances(points, codes, np.arange(400)).argsort(kind="stable")[:, :12]
    for queries in np.arange(400), np.array([399, 7, 123]):
        assert (find_exact_neighbors(points, codes, queries, 12) == expected[queries]).all()


def test_kernels_compile_without_writable_cache_directory(monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError("Read-only file system")

    monkeypatch.setattr("os.makedirs", raise_permission_error)
    path = neighbors.__file__.replace("neighbors.py", "kernels.py")
    kernel = runpy.run_path(path, run_name="lale_orbis.repair.read_only")["_has_value_below"]
    assert kernel(np.array([2.0, 0.5]), 1.0)
    assert kernel.stats.cache_path is None


@pytest.mark.usefixtures("forced_kernel")
@pytest.mark.parametrize(("n_numbers", "n_codes"), [(400, 0), (0, 600)])
def test_wide_tables_are_exact_too(n_numbers, n_codes):
    points, codes = make_points(150, n_numbers, n_codes, 5)
    distances = compute_distances(points, codes, np.arange(150))
    nearest = find_exact_neighbors(points, codes, np.arange(150), 3)
    assert np.take_along_axis(distances, nearest, 1) == pytest.approx(np.sort(distances)[:, :3], rel=1e-5)


@pytest.mark.usefixtures("forced_kernel")
def test_rows_far_from_the_origin_lose_no_precision():
    points, codes = make_points(300, 2, 0, 2)
    points = points / 100 + 500
    distances = compute_distances(points, codes, np.arange(300))
    nearest = find_exact_neighbors(points, codes, np.arange(300), 3)
    assert np.take_along_axis(distances, nearest, 1) == pytest.approx(np.sort(distances)[:, :3], rel=1e-4)


@pytest.mark.parametrize(("n_numbers", "n_codes"), [(6, 0), (4, 4), (0, 9)])
def test_approximate_neighbors_reach_recall_for_any_thread_count(n_numbers, n_codes):
    points, codes = make_points(12_000, n_numbers, n_codes, 4)
    nearest, queries = find_approximate_neighbors(points, codes, 5), np.arange(0, 12_000, 40)
    distances = compute_distances(points, codes, queries)
    fifth_distances = np.sort(distances)[:, [4]]
    assert (np.take_along_axis(distances, nearest[queries], 1) <= fifth_distances * 1.00001).mean() >= 0.9
    with threadpool_limits(1):
        assert (find_approximate_neighbors(points, codes, 5) == nearest).all()
