"""Simulate the false alarm rate of monitoring, and its delay in detecting a decline in the ratio."""

from pathlib import Path

import numpy as np
import pandas as pd

from lale_orbis.auditing.monitoring import FairnessMonitor, list_period_windows
from lale_orbis.fairness.counts import OUTCOME_COUNT, UNFAVORABLE, Population, SelectionCounts
from lale_orbis.fairness.goal import Goal
from lale_orbis.groups import Groups

from .markdown import publish_tables

YEARS = 4000
# For each fair model: decisions a month, the groups' shares, the highest rate, and each group's ratio.
FAIR = {
    "Two groups at 0.9": (2000, [0.7, 0.3], 0.3, [1, 0.9]),
    "Two groups at 0.82": (2000, [0.7, 0.3], 0.3, [1, 0.82]),
    "Two groups at 0.801": (2000, [0.7, 0.3], 0.3, [1, 0.801]),
    "The same, 20% of the rows, 10% selected": (2000, [0.8, 0.2], 0.1, [1, 0.801]),
    "The same, the higher group is the small one": (500, [0.1, 0.9], 0.1, [1, 0.801]),
    "The same, 60 decisions a month": (60, [0.6, 0.4], 0.3, [1, 0.801]),
    "The same, 50,000 decisions a month": (50_000, [0.5, 0.5], 0.5, [1, 0.801]),
    "Five groups from 0.85 to 1": (2000, [0.5, 0.2, 0.15, 0.1, 0.05], 0.3, [1, 0.85, 0.9, 0.95, 0.85]),
    "Six groups, three at 0.801": (2000, [0.3, 0.3, 0.2, 0.1, 0.09, 0.01], 0.3, [1, 0.801] * 3),
}


def alarms(rows, shares, rates, periods_a_year=12, years=YEARS, seed=0) -> np.ndarray:
    """`[period, year]`: whether an alarm is raised, given each group's true rate as `[period, group]`."""
    sizes = np.rint(rows * np.array(shares)).astype(int)
    groups = Groups.of(pd.DataFrame({"group": np.arange(len(sizes)).repeat(sizes)}), [{"feature": "group"}])
    one_period = Population.from_outcomes(groups, np.zeros(sizes.sum(), dtype=bool))
    selected = np.random.default_rng(seed).binomial(sizes, rates, (years, *np.shape(rates)))

    def count_selections(periods: range) -> SelectionCounts:
        counts = one_period.take(np.tile(np.arange(sizes.sum()), len(periods))).counts
        return SelectionCounts(
            counts, selected[:, periods].sum(axis=1)[..., None] * np.eye(OUTCOME_COUNT)[UNFAVORABLE]
        )

    monitor = FairnessMonitor(Goal.from_parameters(), count_selections)
    windows_by_period = [list_period_windows(period, periods_a_year) for period in range(len(rates))]
    return np.array([np.any(list(map(monitor.is_triggered, after)), axis=0) for after in windows_by_period])


def fall(share: float, rate: float, before: float = 0.9, after: float = 0.65, good_months: int = 6):
    """Return the alarms in the six months after the ratio declines from `before` to `after`."""
    ratios = [[1, before]] * good_months + [[1, after]] * 6
    return alarms(2000, [1 - share, share], rate * np.array(ratios))[good_months:]


def build_false_alarm_table() -> pd.DataFrame:
    triggered = {
        name: alarms(row_count, shares, rate * np.array([ratios] * 12))
        for name, (row_count, shares, rate, ratios) in FAIR.items()
    }
    for name, period_count in ("weekly", 52), ("daily", 365):
        rates = 0.3 * np.array([[1, 0.801]] * period_count)
        triggered[f"Two groups at 0.801, looked at {name}"] = alarms(
            24_000 / period_count, [0.7, 0.3], rates, period_count
        )
    for before, after in (0.95, 0.85), (0.9, 0.82), (1, 0.801):
        triggered[f"A fall from {before} to {after} at midyear"] = fall(0.3, 0.3, before, after)
    cells = pd.Series({name: f"{flags.any(axis=0).mean():.1%}" for name, flags in triggered.items()})
    return cells.rename_axis("A fair model").to_frame("Years with a false alarm")


def build_detection_table(good_months: int) -> pd.DataFrame:
    """Tabulate the probability of detection within two months and, in parentheses, within six."""

    def format_cell(share: float, rate: float) -> str:
        triggered = fall(share, rate, good_months=good_months)
        return f"{triggered[:2].any(axis=0).mean():.0%} ({triggered.any(axis=0).mean():.0%})"

    columns = {
        f"{rate:.0%} selected": {f"{share:.0%}": format_cell(share, rate) for share in (0.2, 0.3, 0.4, 0.5)}
        for rate in (0.1, 0.2, 0.3, 0.4, 0.5)
    }
    return pd.DataFrame(columns).rename_axis("Share of the group")


def main() -> None:
    tables = {
        "false alarms": build_false_alarm_table(),
        "detection after a decline": build_detection_table(good_months=6),
        "detection from the start": build_detection_table(good_months=0),
    }
    publish_tables(tables, Path(__file__).with_suffix(".md"))


if __name__ == "__main__":
    main()
