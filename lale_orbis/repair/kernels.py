"""The inner loop of the neighbor search, compiled by Numba. Arrays are row-major."""

from collections.abc import Callable

import numpy as np
import scipy.linalg  # noqa: F401  (Numba calls its BLAS, which must be loaded before threads are limited.)
from numba import njit

# A tile of queries by candidates fits in the CPU cache. A chunk of candidates is rejected in one comparison.
_TILE_QUERIES, _TILE_CANDIDATES, _CHUNK_SIZE = 64, 1024, 64


def compile_kernel(*, inline: str = "never") -> Callable:
    """Return a decorator that compiles with Numba, releases the GIL, and caches the result if possible."""

    def compile_function(function: Callable) -> Callable:
        try:
            return njit(function, cache=True, nogil=True, fastmath=True, inline=inline)
        except RuntimeError:  # No cache directory is writable, so each process compiles.
            return njit(function, nogil=True, fastmath=True, inline=inline)

    return compile_function


@compile_kernel()
def merge_nearest(
    points: np.ndarray,
    codes: np.ndarray,
    distances: np.ndarray,
    nearest: np.ndarray,
    queries: np.ndarray,
    candidates: np.ndarray,
) -> None:
    """Update each query's sorted `distances[query]` and `nearest[query]` with the candidates.

    A matrix product and the low byte of each code give a lower bound on each distance. The exact distance is
    computed only for the candidates that the bound cannot exclude. No category is one-hot encoded.
    """
    width, code_count, last = points.shape[1], codes.shape[1], nearest.shape[1] - 1
    safety_factor = np.float32(1 - 2.4e-7 * (np.sqrt(width) + 4))  # Covers the product's rounding error.
    block_size = max(_TILE_QUERIES, min(width, len(queries), _TILE_CANDIDATES))  # Amortizes BLAS's packing.
    for start in range(0, len(candidates), _TILE_CANDIDATES):
        tile = candidates[start : start + _TILE_CANDIDATES]
        size = len(tile)
        candidate_matrix = np.empty((width + 1, size), np.float32)
        code_bytes = np.empty((code_count, size), np.uint8)
        for j in range(size):
            norm = np.float32(0)
            for c in range(width):
                candidate_matrix[c, j] = -2 * points[tile[j], c]
                norm += points[tile[j], c] ** 2
            candidate_matrix[width, j] = norm * safety_factor
            for c in range(code_count):
                code_bytes[c, j] = codes[tile[j], c]
        mismatch_counts = np.empty(size, np.uint8)
        query_matrix = np.ones((block_size, width + 1), np.float32)
        bound_matrix = np.empty((block_size, size), np.float32)
        for first in range(0, len(queries), block_size):
            block = queries[first : first + block_size]
            for i in range(len(block)):
                for c in range(width):
                    query_matrix[i, c] = points[block[i], c]
            np.dot(query_matrix[: len(block)], candidate_matrix, bound_matrix[: len(block)])
            for i in range(len(block)):
                query, bounds = block[i], bound_matrix[i]
                if distances[query, last] == 0:
                    continue
                _add_mismatches(bounds, code_bytes, codes[query], mismatch_counts)
                norm = np.float32(0)
                for c in range(width):
                    norm += points[query, c] ** 2
                norm *= safety_factor
                limit = distances[query, last] - norm
                for offset in range(0, size, _CHUNK_SIZE):
                    if not _has_value_below(bounds[offset : offset + _CHUNK_SIZE], limit):
                        continue
                    for j in range(offset, min(offset + _CHUNK_SIZE, size)):
                        candidate = tile[j]
                        if bounds[j] >= limit or candidate == query:
                            continue
                        distance = np.float32(0)
                        for c in range(width):
                            distance += (points[query, c] - points[candidate, c]) ** 2
                        mismatch_count = 0
                        for c in range(code_count):
                            mismatch_count += codes[query, c] != codes[candidate, c]
                        distance += np.float32(mismatch_count)
                        if distance < distances[query, last]:
                            rank = last
                            while rank > 0 and distances[query, rank - 1] > distance:
                                distances[query, rank] = distances[query, rank - 1]
                                nearest[query, rank] = nearest[query, rank - 1]
                                rank -= 1
                            distances[query, rank], nearest[query, rank] = distance, candidate
                            limit = distances[query, last] - norm


@compile_kernel(inline="always")
def _add_mismatches(
    bounds: np.ndarray, code_bytes: np.ndarray, query_codes: np.ndarray, mismatch_counts: np.ndarray
) -> None:
    for start in range(0, len(query_codes), 255):  # A one-byte counter overflows above 255.
        for j in range(len(bounds)):
            mismatch_counts[j] = 0
        for c in range(start, min(start + 255, len(query_codes))):
            byte = np.uint8(query_codes[c])
            for j in range(len(bounds)):
                mismatch_counts[j] += np.uint8(code_bytes[c, j] != byte)
        for j in range(len(bounds)):
            bounds[j] += np.float32(mismatch_counts[j])


@compile_kernel(inline="always")
def _has_value_below(values: np.ndarray, limit: float) -> bool:
    is_found = False
    for j in range(len(values)):
        is_found |= values[j] < limit
    return is_found
