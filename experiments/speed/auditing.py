"""Adjusted gaps, the funnel and drift, each through `audit`, beside a plain statsmodels or pandas script."""

from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

from lale_orbis import audit

from .inputs import generate_table
from .measuring import Contender

CONTROLS = ["region", "occupation", "housing", "purpose", "hours_per_week"]
CONTROLS += ["income", "credit_score", "late_payments", "debt_to_income", "term_months"]
STAGES = ["screened", "interviewed", "offered", "hired"]
RACES = ["Asian", "Black", "Hispanic", "White"]
_WARM_UP_ROW_COUNT = 1000


def fit_plain_logit(table):
    formula = f"decision ~ group + {' + '.join(CONTROLS)}"
    result = smf.logit(formula, table).fit(disp=False, cov_type="HC1")
    return table.groupby("group").decision.mean(), result.get_margeff(dummy=True).summary_frame()


def fit_plain_least_squares(table):
    """Fit the amounts and their logarithms, as `audit` does."""
    formulas = [f"{response} ~ group + {' + '.join(CONTROLS)}" for response in ("amount", "np.log(amount)")]
    intervals = [smf.ols(formula, table).fit(cov_type="HC1").conf_int() for formula in formulas]
    return table.groupby("group").amount.mean(), intervals


def compute_plain_funnel(table):
    """Check the order of the stages, and return their rates and ratios by sex, by race and by both."""
    passed = table[STAGES].to_numpy()
    if (passed[:, 1:] > passed[:, :-1]).any():
        raise ValueError("The stages are out of order.")
    steps = [(stage, table[table[previous] == 1]) for previous, stage in pairwise(STAGES)]
    results = []
    for stage, reached in (STAGES[0], table), *steps, (STAGES[-1], table):
        for keys in "sex", "race", ["sex", "race"]:
            rates = reached.groupby(keys)[stage].agg(["size", "mean"])
            results.append(rates.assign(ratio=rates["mean"] / rates["mean"].max()))
    return results


def compute_plain_drift(table, baseline):
    """Return each column's population stability index, overall and by month."""
    months, psi = table["date"].dt.to_period("M"), {}
    for name, expected in baseline.items():
        actual = table[name]
        if expected.dtype.kind in "if":
            edges = [-np.inf, *expected.quantile(np.arange(1, 10) / 10).unique(), np.inf]
            actual, expected = pd.cut(actual, edges), pd.cut(expected, edges)
        counts = actual.groupby(months).value_counts().unstack(fill_value=0)
        counts = pd.concat([counts, counts.sum().to_frame("all").T])
        shares = counts.div(counts.sum(axis=1), axis=0).clip(lower=1e-4)
        expected_shares = expected.value_counts(normalize=True).clip(lower=1e-4)
        psi[name] = ((shares - expected_shares) * np.log(shares / expected_shares)).sum(axis=1)
    return pd.DataFrame(psi)


def _create_contenders(tables, **functions):
    """Create a contender for each function of `tables`. Each warms up on their first rows."""

    def prepare(function):
        function(*(table[:_WARM_UP_ROW_COUNT] for table in tables))
        return partial(function, *tables)

    return [
        Contender(name.replace("_", " "), partial(prepare, function), 300)
        for name, function in functions.items()
    ]


def _list_row_counts(quick):
    return [2000] if quick else [100_000, 1_000_000]


def benchmark_adjusted(quick):
    for n_rows in _list_row_counts(quick):
        X, y, info = generate_table("mixed", n_rows)
        tables = [X[["group", "amount", *CONTROLS]].assign(decision=y)]

        def adjust_decisions(table, info=info):
            return audit(table, y_pred=table.decision, **info, controls=CONTROLS).adjusted

        def adjust_amounts(table, attributes=info["protected_attributes"]):
            return audit(
                table, scores=table.amount, protected_attributes=attributes, controls=CONTROLS
            ).adjusted

        yield (
            ("decisions", n_rows),
            _create_contenders(tables, audit=adjust_decisions, statsmodels=fit_plain_logit),
        )
        yield (
            ("amounts", n_rows),
            _create_contenders(tables, audit=adjust_amounts, statsmodels=fit_plain_least_squares),
        )


def benchmark_funnel(quick):
    def compute_funnel(table):
        return audit(
            table, protected_attributes=[{"feature": "sex"}, {"feature": "race"}], stages=STAGES
        ).funnel

    for n_rows in _list_row_counts(quick):
        generator = np.random.default_rng(0)
        sex, race = generator.choice(["Female", "Male"], n_rows), generator.choice(RACES, n_rows)
        passes = generator.random((n_rows, len(STAGES))) < np.where(sex == "Female", 0.55, 0.6)[:, None]
        table = pd.DataFrame(passes.cumprod(axis=1), columns=STAGES).assign(sex=sex, race=race)
        yield (
            ("four stages", n_rows),
            _create_contenders([table], audit=compute_funnel, pandas=compute_plain_funnel),
        )


def benchmark_drift(quick):
    for n_rows in _list_row_counts(quick):
        X, y, info = generate_table("mixed", 2 * n_rows)
        days = pd.to_timedelta(np.random.default_rng(0).integers(365, size=n_rows), unit="D")
        table = X[:n_rows].assign(decision=y, date=pd.Timestamp("2025-01-01") + days)

        def compute_drift(table, baseline, info=info):
            return audit(table, y_pred=table.decision, **info, by="date", baseline=baseline).drift

        contenders = _create_contenders([table, X[n_rows:]], audit=compute_drift, pandas=compute_plain_drift)
        yield ("twelve months", n_rows), contenders
