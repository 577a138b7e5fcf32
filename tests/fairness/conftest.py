import numpy as np
import pandas as pd
import pytest

from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.goal import Goal
from lale_orbis.fairness.verdict import compute_verdict
from lale_orbis.groups import Groups


@pytest.fixture(scope="session")
def make_verdict():
    """A function from each group's (selected count, row count) to the verdict under the default goal."""

    def make_verdict(is_predictive=True, failure_reason="", **group_counts):
        names = np.repeat(list(group_counts), [row_count for _, row_count in group_counts.values()])
        decisions = np.concatenate([np.arange(total) < selected for selected, total in group_counts.values()])
        outcomes = decisions if is_predictive else np.arange(len(decisions)) % 2 == 0
        groups = Groups.of(pd.DataFrame({"g": names}), [{"feature": "g"}])
        selection_counts = Population.from_outcomes(groups, outcomes).count_selected(decisions)
        return compute_verdict(Goal.from_parameters(), selection_counts, failure_reason)

    return make_verdict
