"""These checks run inside every fit, so no table may make them fail or warn."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from lale_orbis import checks
from lale_orbis.groups import Groups


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [2, 5, 21, 200])
@pytest.mark.parametrize("protected", ["sex", "constant", "age", "sparse"])
def test_unrelated_columns_of_every_type_have_no_findings(row_count, protected):
    rng = np.random.default_rng(row_count)

    def make_incomplete_series(values, dtype):
        return pd.Series(values, dtype=dtype).mask(np.arange(row_count) % 3 == 1)

    frame = pd.DataFrame(
        {
            "sex": rng.choice(["F", "M"], row_count),
            "age": rng.integers(18, 80, row_count),
            "constant": 1,
            "sparse": np.where(np.arange(row_count) < 2, "x", None),
            "empty": np.nan,
            "nothing": None,
            "no dates": pd.NaT,
            "infinite": np.where(rng.random(row_count) < 0.2, -np.inf, rng.random(row_count)),
            "nullable": make_incomplete_series(rng.integers(9, size=row_count), "Int64"),
            "truth": make_incomplete_series(rng.random(row_count) < 0.5, "boolean"),
            "arrow": make_incomplete_series(rng.random(row_count), "double[pyarrow]"),
            "mixed": pd.Series(rng.choice(np.array([1, "a", 2.5, None], dtype=object), row_count)),
            "decimal": [Decimal(int(value)) / 10 for value in rng.integers(9, size=row_count)],
            "huge": rng.integers(3, size=row_count).astype("uint64") + 2**63,
            "waited": pd.to_timedelta(rng.integers(9, size=row_count), "D"),
            "bins": pd.cut(rng.random(row_count), 3),
            ("a", 1): rng.random(row_count) < 0.5,
            0: np.arange(row_count) >= row_count / 2,
        }
    )
    favorable, attributes = np.arange(row_count) % 2 == 0, [{"feature": protected}]
    for table in frame, frame[[protected]], frame[[protected, "empty", 0]]:
        groups = Groups.of(table, attributes)
        assert checks.find_giveaways(table, groups) == {}
        assert checks.find_calendar_columns(table) == []
        assert checks.find_copies(table, favorable) is None
        assert checks.find_repair_mark(table) is None
        assert checks.find_person(table, groups.codes, favorable) is None
        result = checks.check_columns(
            table, favorable, favorable_labels=[True], protected_attributes=attributes
        )
        assert result.identifiers == result.doubtful == []
