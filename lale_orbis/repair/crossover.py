"""The method "crossover": each value of a synthetic row is copied from one of its two parents."""

import numpy as np
import pandas as pd

from .resampler import ParentPairs, Resampler


def recombine_rows(resampler: Resampler, pairs: ParentPairs, rng: np.random.Generator) -> pd.DataFrame:
    """Take each value from the second parent with probability `pairs.fractions`, else from the first."""
    donors = {
        index: resampler.select_donors(index, pairs, rng.random(len(pairs.parents)) < pairs.fractions)
        for index in range(resampler.frame.shape[1])
    }
    return resampler.assemble_frame([], donors)
