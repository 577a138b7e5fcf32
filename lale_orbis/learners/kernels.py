"""The bitmask evaluation of `forest`, compiled by Numba for large batches. Its results are identical."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..repair.kernels import compile_kernel


@compile_kernel()  # The values are quantized, so fast math cannot change their sum.
def sum_leaf_values(
    codes: np.ndarray,
    columns: np.ndarray,
    n_codes: np.ndarray,
    offsets: np.ndarray,
    masks: np.ndarray,
    values: np.ndarray,
    bounds: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `scores`. Output `k` is the sum of the trees from `bounds[k]` up to `bounds[k + 1]`."""
    reachable = np.empty(masks.shape[1], masks.dtype)
    for row in range(len(codes)):
        reachable[:] = np.iinfo(masks.dtype).max
        for slot in range(len(columns)):
            code = np.int64(codes[row, columns[slot]])
            code_masks = masks[offsets[slot] + (code if code < n_codes[slot] else 0)]
            for tree in range(len(reachable)):
                reachable[tree] &= code_masks[tree]
        for output in range(len(bounds) - 1):
            total = 0.0
            for tree in range(np.uint64(bounds[output]), np.uint64(bounds[output + 1])):
                total += values[tree, trailing_zeros(reachable[tree])]
            scores[row, output] = total
