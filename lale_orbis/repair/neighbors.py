"""Find nearest neighbors among the rows of one intersection, exactly or in near-linear time.

The distance is the squared Euclidean distance of `points`, plus 1 for each column of `codes` that differs.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from ..utils.reproducibility import get_blas_thread_count, use_one_blas_thread

# Above this row count, the approximate search is faster.
MAX_EXACT_ROW_COUNT = 10_000
# Up to this row count, NumPy takes milliseconds, whereas loading Numba takes half a second.
_MAX_BRUTE_FORCE_ROW_COUNT = 2_000
_BLOCK_PAIR_COUNT = 65_536  # Fits in the CPU cache.
_TARGET_RECALL = 0.93
_MIN_PAIRS_PER_THREAD = 1_000_000


class _NeighborSearch:
    """The `k` nearest candidates so far for each row. Candidates can be merged in any order."""

    def __init__(self, points: np.ndarray, codes: np.ndarray, k: int, n_jobs: int | None) -> None:
        from .kernels import merge_nearest

        # Numba would compile the kernel again for another memory layout, or for read-only arrays.
        points, codes = (np.require(array, requirements=["C", "W"]) for array in (points, codes))
        self.distances = np.full((len(points), k), np.finfo(np.float32).max)
        self.nearest = np.full((len(points), k), -1, dtype=np.int32)
        self.merge_candidates = partial(merge_nearest, points, codes, self.distances, self.nearest)
        self.n_jobs = n_jobs

    def find_nearest(self, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        self.run_in_threads(lambda chunk: self.merge_candidates(chunk, candidates), queries, len(candidates))
        return self.nearest[queries]

    def run_in_threads(
        self, function: Callable[[np.ndarray], None], queries: np.ndarray, pairs_per_query: int
    ) -> None:
        """Call `function` on chunks of `queries`, with at most `n_jobs` threads and no more than BLAS has."""
        max_count, n_jobs = get_blas_thread_count(), self.n_jobs or -1
        requested_count = min(n_jobs, max_count) if n_jobs > 0 else max_count + 1 + n_jobs
        thread_count = min(requested_count, 1 + len(queries) * pairs_per_query // _MIN_PAIRS_PER_THREAD)
        with use_one_blas_thread():
            if thread_count <= 1:
                function(queries)
            else:
                with ThreadPoolExecutor(thread_count) as pool:
                    list(pool.map(function, np.array_split(queries, thread_count)))


def find_exact_neighbors(
    points: np.ndarray, codes: np.ndarray, queries: np.ndarray, k: int, n_jobs: int | None = None
) -> np.ndarray:
    """Return the `k` nearest other rows of each query row, nearest first. Ties go to the lower index."""
    # The algorithm depends only on the table's shape, so that rounding does not depend on the queries.
    if len(points) > _MAX_BRUTE_FORCE_ROW_COUNT:
        return _NeighborSearch(points, codes, k, n_jobs).find_nearest(queries, np.arange(len(points)))
    with use_one_blas_thread():
        return _find_by_brute_force(points, codes, queries, k)


def _find_by_brute_force(points: np.ndarray, codes: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """Compute all distances as one float64 matrix product, and round them to float32, which restores ties."""
    norms, ones = np.einsum("ij,ij->i", points, points, dtype=float), np.ones(len(points))
    # A constant for each query keeps the order, and absorbs the rounding error of a distance of 0.
    offsets = (norms * 2**-20).astype(np.float32)
    left = np.column_stack([points, norms + offsets, ones])
    right = np.vstack([-2 * points.T, ones, norms])
    code_columns = np.ascontiguousarray(codes.T)

    nearest = np.empty((len(queries), k), dtype=np.int32)
    step = _BLOCK_PAIR_COUNT // len(points)
    for start in range(0, len(queries), step):
        block = queries[start : start + step]
        distances = (left[block] @ right).astype(np.float32)
        if codes.size:
            is_different = code_columns[:, block, None] != code_columns[:, None]
            distances += is_different.view(np.uint8).sum(axis=0, dtype=np.min_scalar_type(codes.shape[1]))
        rows, excluded = np.arange(len(block)), block
        for rank in range(k):
            distances[rows, excluded] = np.inf
            excluded = nearest[start : start + step, rank] = distances.argmin(axis=1)
    return nearest


def find_approximate_neighbors(
    points: np.ndarray, codes: np.ndarray, k: int, n_jobs: int | None = None
) -> np.ndarray:
    """Return `k` neighbors of each row, from its nearest k-means clusters. Rows must be in random order.

    The exact neighbors of a sample determine how many clusters must be probed to reach the target recall.
    """
    row_count, cluster_count = len(points), int(np.sqrt(len(points)))
    rows = np.arange(row_count)
    # The centroids are appended to the rows, and start as copies of the first ones.
    centroids = np.arange(row_count, row_count + cluster_count)
    points, codes = np.vstack([points, points[:cluster_count]]), np.vstack([codes, codes[:cluster_count]])

    def find_clusters(queries: np.ndarray, count: int) -> np.ndarray:
        subset = np.append(queries, centroids)
        search = _NeighborSearch(points[subset], codes[subset], count, n_jobs)
        return search.find_nearest(*np.split(np.arange(len(subset)), [len(queries)])) - len(queries)

    def find_exactly(queries: np.ndarray) -> np.ndarray:
        return find_exact_neighbors(points[:row_count], codes[:row_count], queries, k, n_jobs)

    training_rows = rows[: 24 * cluster_count]
    for _ in range(3):
        clusters = find_clusters(training_rows, 1)[:, 0]
        sizes = np.bincount(clusters, minlength=cluster_count).clip(min=1)
        for column in range(points.shape[1]):
            sums = np.bincount(clusters, points[training_rows, column], cluster_count)
            points[centroids, column] = sums / sizes

    sample = rows[-400:]
    neighbor_clusters = find_clusters(find_exactly(sample).ravel(), 1).reshape(len(sample), k, 1)
    ranks = (find_clusters(sample, cluster_count)[:, None, :] == neighbor_clusters).argmax(axis=2)
    probe_count = int(np.quantile(ranks, _TARGET_RECALL)) + 1
    if probe_count > cluster_count // 4:
        return find_exactly(rows)

    probes = find_clusters(rows, probe_count)
    members = _group_by_cluster(probes[:, :1], cluster_count)
    search = _NeighborSearch(points, codes, k, n_jobs)

    def search_clusters(chunk: np.ndarray) -> None:
        # A row's own cluster is first, because near candidates let the kernel skip most later ones.
        for clusters in probes[chunk, :1], probes[chunk, 1:]:
            for queries, candidates in zip(_group_by_cluster(clusters, cluster_count), members, strict=True):
                search.merge_candidates(chunk[queries], candidates)

    search.run_in_threads(search_clusters, rows, probe_count * row_count // cluster_count)
    if len(incomplete_rows := np.flatnonzero(search.nearest[:row_count, -1] < 0)):
        search.nearest[incomplete_rows] = find_exactly(incomplete_rows)
    return search.nearest[:row_count]


def _group_by_cluster(clusters: np.ndarray, cluster_count: int) -> list[np.ndarray]:
    """For each cluster, return the indices of the rows of `clusters` that contain it."""
    flattened = clusters.ravel().astype(np.uint16)  # NumPy uses radix sort for 16 bits.
    rows = np.argsort(flattened, kind="stable") // max(clusters.shape[1], 1)
    return np.split(rows, np.cumsum(np.bincount(flattened, minlength=cluster_count))[:-1])
