"""Paired comparisons with a peer, at the margin whose pass rate is nearest to ours."""

import pandas as pd

from .samples import THRESHOLD


def compute_pass_mask(rows: pd.DataFrame) -> pd.Series:
    return rows.ratio >= THRESHOLD


def format_count(flags: pd.Series) -> str:
    return f"{flags.sum()} of {len(flags)}"


def select_nearest_margin(peer: pd.DataFrame, ours: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Return the peer's rows at the margin nearest to our pass rate; the higher `measure` breaks ties."""
    by_margin = peer.assign(passed=compute_pass_mask(peer)).groupby("margin", dropna=False)
    distance = (by_margin.passed.mean() - compute_pass_mask(ours).mean()).abs().round(9)
    margin = by_margin[measure].mean()[distance == distance.min()].idxmax()
    return peer if pd.isna(margin) else peer[peer.margin == margin]


def pair_runs(ours: pd.DataFrame, theirs: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of the runs common to both frames, indexed by `keys`."""
    ours, theirs = ours.set_index(keys), theirs.set_index(keys)
    shared = ours.index.intersection(theirs.index)
    return ours.loc[shared], theirs.loc[shared]


def format_difference(ours: pd.Series, theirs: pd.Series) -> str:
    """Format the mean paired difference, with its standard error over the runs."""
    return f"{(ours - theirs).mean():+.4f} ± {(ours - theirs).sem():.4f}"
