import subprocess
import sys
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn.pipeline import make_pipeline
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from lale_orbis import OrbisSampler, repair_sizes
from lale_orbis.repair.methods import REPAIR_METHODS, RepairMethod
from lale_orbis.repair.plan import RepairWarning
from lale_orbis.utils.schemas import get_parameter_schemas

INFO = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex", "reference_group": ["m"]}]}
BY_POSITION = {"favorable_labels": [1], "protected_attributes": [{"feature": 0, "reference_group": [1]}]}
FULL = {"imbalance_repair_level": 1, "bias_repair_level": 1}
both_methods = pytest.mark.parametrize("method", ["smote", "crossover"])


def make_table(n_rows=600, **columns):
    rng = np.random.default_rng(0)
    sex = rng.choice(["m", "f"], n_rows)
    X = pd.DataFrame({"sex": sex, "score": rng.normal(size=n_rows), "age": rng.integers(18, 80, n_rows)})
    y = pd.Series((rng.random(n_rows) < np.where(sex == "m", 0.3, 0.1)).astype(int), name="hired")
    return X.assign(**{name: generate(rng, n_rows) for name, generate in columns.items()}), y


def resample_table(X, y, info=INFO, **settings):
    sampler = OrbisSampler(**info, **{"random_state": 0} | settings)
    return sampler, *sampler.fit_resample(X, y)


def add_missing(values, rng):
    return pd.Series(values).mask(rng.random(len(values)) < 0.2)


EVERY_DTYPE = {
    "small": lambda rng, n: rng.integers(0, 255, n).astype("uint8"),
    "single": lambda rng, n: rng.normal(size=n).astype("float32"),
    "huge": lambda rng, n: 2**62 + rng.integers(0, 99, n),
    "nullable": lambda rng, n: add_missing(pd.array(rng.integers(0, 9, n), "Int64"), rng),
    "arrow": lambda rng, n: add_missing(pd.array(rng.integers(0, 9, n), "int32[pyarrow]"), rng),
    "whole": lambda rng, n: add_missing(rng.integers(0, 50, n).astype(float), rng),
    "flag": lambda rng, n: rng.random(n) < 0.3,
    "maybe": lambda rng, n: add_missing(pd.array(rng.random(n) < 0.3, "boolean"), rng),
    "text": lambda rng, n: add_missing(rng.choice(list("abc"), n), rng),
    "objects": lambda rng, n: pd.Series(rng.choice(list("abc"), n), dtype=object),
    "money": lambda rng, n: [Decimal(int(cents)) / 100 for cents in rng.integers(0, 999, n)],
    "grade": lambda rng, n: pd.Categorical(rng.choice(list("ab"), n), list("zba"), ordered=True),
    "day": lambda rng, n: add_missing(pd.to_datetime(rng.integers(0, 999, n), unit="D", utc=True), rng),
    "wait": lambda rng, n: pd.to_timedelta(rng.integers(0, 99, n), unit="h"),
    "nothing": lambda rng, n: np.full(n, np.nan),
    "endless": lambda rng, n: np.where(rng.random(n) < 0.1, np.inf, 1.5),
}


@both_methods
def test_original_rows_come_first_and_dtypes_are_preserved(method):
    X, y = make_table(**EVERY_DTYPE)
    sampler, X_new, y_new = resample_table(X, y, method=method)
    pd.testing.assert_frame_equal(X_new[: len(X)], X)
    pd.testing.assert_series_equal(y_new[: len(X)], y)
    counts = pd.crosstab(X.sex, y).to_numpy()
    assert (pd.crosstab(X_new.sex, y_new).to_numpy() == repair_sizes(counts, 0.8, 0.8)).all()
    assert sampler.sizes_.old.tolist() == counts.ravel().tolist()
    assert sampler.sizes_.new.sum() == len(X_new) == len(X) + len(sampler.parents_)
    assert sampler.levels_reached_ == pytest.approx({"imbalance": 0.8, "bias": 0.8}, abs=0.01)
    assert set(X_new.huge) <= set(X.huge)


@both_methods
def test_synthetic_rows_are_missing_as_often_as_real_ones(method):
    X, y = make_table(4000, **EVERY_DTYPE)
    _, X_new, _ = resample_table(X, y, method=method)
    real = X[y == 1].isna().mean()
    assert X_new[len(X) :].isna().mean().to_numpy() == pytest.approx(real.to_numpy(), abs=0.03)


def test_parents_are_near_neighbors_in_one_intersection_and_values_lie_between_them():
    X, y = make_table()
    sampler, X_new, y_new = resample_table(X, y, k_neighbors=3)
    (first, second), new = sampler.parents_.T, X_new[len(X) :]
    cells = (X.sex + y.astype(str)).to_numpy()
    assert (cells[first] == cells[second]).all()
    assert (cells[first] == (X_new.sex + y_new.astype(str))[len(X) :]).all()
    numbers = X[["score", "age"]].to_numpy()
    distances = cdist(numbers[first], numbers, "seuclidean", V=numbers.var(axis=0))
    distances[cells[first][:, None] != cells] = np.inf
    assert (distances[np.arange(len(first)), second] <= np.sort(distances)[:, 3] + 1e-6).all()
    exact = numbers[first] + sampler.fractions_[:, None] * (numbers[second] - numbers[first])
    assert new.score.to_numpy() == pytest.approx(exact[:, 0])
    assert np.abs(new.age - exact[:, 1]).max() < 1


def test_integers_are_rounded_without_bias_and_one_hot_columns_stay_one_hot():
    X, y = make_table(
        6000,
        hot=lambda rng, n: (rng.random(n) < 0.5).astype(float),
        **{f"n{i}": lambda rng, n: rng.normal(size=n) for i in range(30)},
    )
    X["cold"] = 1 - X.hot
    sampler, X_new, _ = resample_table(X, y)
    (first, second), new = sampler.parents_.T, X_new[len(X) :]
    assert set(new.hot) == {0, 1}
    assert (new.hot + new.cold == 1).all()
    ages = X.age.to_numpy()
    exact = ages[first] + sampler.fractions_ * (ages[second] - ages[first])
    assert (new.age - exact).mean() == pytest.approx(0, abs=0.03)


def test_smote_takes_most_frequent_category_of_neighbors():
    X = pd.DataFrame({"sex": ["f"] * 24 + ["m"] * 24, "job": (["a"] * 3 + ["b"] + ["c"] * 20) * 2})
    y = np.array(([1] * 4 + [0] * 20) * 2)
    assert set(resample_table(X, y, k_neighbors=3)[1].job[48:]) == {"a"}


def test_crossover_takes_each_value_from_a_parent():
    X, y = make_table()
    sampler, X_new, _ = resample_table(X, y, method="crossover")
    from_first, from_second = (
        X_new[len(X) :].to_numpy() == X.to_numpy()[rows] for rows in sampler.parents_.T
    )
    assert (from_first | from_second).all()
    assert from_second[:, 1].mean() == pytest.approx(0.5, abs=0.1)


def test_registry_lists_the_methods_of_the_schema():
    assert set(REPAIR_METHODS) == set(get_parameter_schemas("orbis")["method"]["enum"])


def test_registered_method_synthesizes_the_rows(monkeypatch):
    def copy_rows(resampler, pairs, rng):
        return resampler.frame.take(pairs.parents[:, 1]).reset_index(drop=True)

    monkeypatch.setitem(REPAIR_METHODS, "crossover", RepairMethod("copied rows added", copy_rows))
    X, y = make_table()
    sampler, X_new, _ = resample_table(X, y, method="crossover")
    assert len(X_new) > len(X)
    assert np.array_equal(X_new[len(X) :], X.iloc[sampler.parents_[:, 1]])


def test_declared_codes_are_never_interpolated():
    X, y = make_table(
        code=lambda rng, n: rng.choice([10, 20, 90], n), noise=lambda rng, n: rng.normal(size=n)
    )
    assert set(resample_table(X, y, categorical_features=["code"])[1].code) == {10, 20, 90}
    assert len(set(resample_table(X, y)[1].code)) > 3


def test_result_is_invariant_to_column_scale():
    X, y = make_table()
    (one, unscaled, _), (other, scaled, _) = (
        resample_table(X, y),
        resample_table(X.assign(score=X.score * 1000, age=X.age * 1000), y),
    )
    assert (one.parents_ == other.parents_).all()
    assert (one.fractions_ == other.fractions_).all()
    assert scaled.score.to_numpy() == pytest.approx(unscaled.score.to_numpy() * 1000)


def test_memory_does_not_grow_with_the_number_of_categories():
    def measure_peak_bytes(n_values):
        X, y = make_table(6000, name=lambda rng, n: rng.integers(0, n_values, n).astype(str))
        resample_table(X, y)
        tracemalloc.start()
        resample_table(X, y)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(10**6) < 1.5 * measure_peak_bytes(3)


@pytest.mark.parametrize("dtype", [float, "float32", int, object])
def test_array_dtype_is_preserved(dtype):
    X, y = make_table()
    array = X.assign(sex=(X.sex == "m").astype(int)).to_numpy().astype(dtype)
    _, X_new, y_new = resample_table(array, y.to_numpy(), BY_POSITION)
    assert (X_new.dtype, y_new.dtype) == (array.dtype, y.dtype)
    assert (X_new[: len(X)] == array).all()
    assert len(X_new) == len(y_new) > len(X)


def test_lists_and_text_only_tables():
    X, y = make_table()
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": 0, "reference_group": ["m"]}]}
    _, rows, labels = resample_table(X.to_numpy().tolist(), y.tolist(), info)
    assert rows == resample_table(X, y)[1].to_numpy().tolist()
    assert labels[:600] == y.tolist()
    text = X.astype(str).to_numpy().astype(str)
    assert set(resample_table(text, y, info)[1][:, 1]) == set(text[:, 1])


def test_polars_schema_is_preserved():
    X, y = make_table(
        **{name: EVERY_DTYPE[name] for name in ("nullable", "text", "flag", "maybe", "grade", "day")}
    )
    frame = pl.from_pandas(X).with_columns(
        pl.col("day").dt.date(), pl.col("sex").cast(pl.Enum(["x", "m", "f"]))
    )
    _, X_new, y_new = resample_table(frame, pl.from_pandas(y))
    assert X_new.schema == frame.schema
    assert X_new[: len(X)].equals(frame)
    assert y_new.to_list() == resample_table(X, y)[2].tolist()


@pytest.mark.parametrize("index", [np.arange(600)[::-1], np.arange(600) // 2, [f"r{i}" for i in range(600)]])
def test_any_index_works_if_x_and_y_agree(index):
    X, y = make_table()
    X_new = resample_table(X.set_axis(index), y.set_axis(index))[1]
    pd.testing.assert_frame_equal(X_new.reset_index(drop=True), resample_table(X, y)[1])
    with pytest.raises(ValueError, match="index"):
        resample_table(X.set_axis(index), y)


@pytest.mark.parametrize(("unfavorable", "favorable"), [("yes", "no"), (False, True), (1, 0)])
def test_the_spelling_of_labels_does_not_matter(unfavorable, favorable):
    X, y = make_table()
    spelling = {0: unfavorable, 1: favorable}
    _, X_new, y_new = resample_table(X, y.map(spelling), INFO | {"favorable_labels": [favorable]})
    _, X_expected, y_expected = resample_table(X, y)
    pd.testing.assert_frame_equal(X_new, X_expected)
    pd.testing.assert_series_equal(y_new, y_expected.map(spelling))


def test_synthetic_row_has_label_and_weight_of_first_parent():
    X, y = make_table()
    y = y + 2 * (X.score > 0)
    sampler = OrbisSampler(**INFO | {"favorable_labels": [1, 3]}, imbalance_repair_level=1, random_state=0)
    _, y_new, weights = sampler.fit_resample(X, y, sample_weight=np.arange(600.0))
    assert np.bincount(y_new, weights) / weights.sum() == pytest.approx([0.25] * 4, abs=0.002)
    assert y_new[600:].tolist() == y[sampler.parents_[:, 0]].tolist()
    assert weights.tolist() == [*range(600), *sampler.parents_[:, 0]]


@both_methods
@pytest.mark.parametrize("combine", ["keep_separate", "and", "or"])
def test_rows_stay_in_their_group_on_both_sides_of_a_range(method, combine):
    X, y = make_table(2000)
    attributes = [*INFO["protected_attributes"], {"feature": "age", "reference_group": [[25, 60]]}]
    sampler, X_new, _ = resample_table(
        X, y, INFO | {"protected_attributes": attributes}, method=method, combine=combine
    )
    assert (
        X_new[["sex", "age"]][2000:].to_numpy() == X[["sex", "age"]].to_numpy()[sampler.parents_[:, 0]]
    ).all()
    reference = {"and": (X.sex == "m") & X.age.between(25, 60), "or": (X.sex == "m") | X.age.between(25, 60)}
    if combine in reference:
        assert sampler.sizes_.old.tolist() == pd.crosstab(reference[combine], y).to_numpy().ravel().tolist()


@pytest.mark.parametrize("remaining_count", [1, 3])
def test_a_small_intersection_gets_fewer_neighbors_and_one_warning(remaining_count):
    X, y = make_table()
    y[y.index[(X.sex == "f") & (y == 1)][remaining_count:]] = 0
    with pytest.warns(RepairWarning, match="k_neighbors.*sex=not m, favorable") as caught:
        sampler, X_new, y_new = resample_table(X, y)
    assert len(caught) == 1
    assert X_new.score[(X_new.sex == "f") & (y_new == 1)].nunique() == (
        1 if remaining_count == 1 else sampler.sizes_.new.iloc[1]
    )


def test_an_empty_intersection_is_named_and_the_rest_is_repaired():
    X, y = make_table()
    with pytest.warns(RepairWarning, match="'sex=not m, favorable'.*levels_reached_"):
        sampler, *_ = resample_table(X, y.where(X.sex == "m", 0))
    assert sampler.levels_reached_ == pytest.approx({"imbalance": 0.8, "bias": 0}, abs=0.01)


def test_rows_with_a_missing_protected_value_stay_but_set_no_rate():
    X, y = make_table(3000)
    X.loc[y.index[y == 1][:200].union(y.index[y == 0][:40]), "sex"] = None
    _, X_new, y_new = resample_table(X, y, bias_repair_level=1)
    rates = y_new.groupby(X_new.sex, dropna=False).mean()
    assert rates["f"] == pytest.approx(rates["m"], abs=0.002)
    assert rates.iloc[-1] > rates["m"] + 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"favorable_labels": ["1"]}, "0, 1|1, 0"),
        ({"favorable_labels": [0, 1]}, "one class"),
        ({"protected_attributes": [{"feature": "sex", "reference_group": ["M"]}]}, "'M'.*'m'"),
        ({"protected_attributes": [{"feature": "sexx"}]}, "'sexx'.*'sex'"),
        ({"method": "weight"}, "method='weight'.*OrbisClassifier"),
        ({"method": "relabel"}, "method='relabel'.*OrbisClassifier"),
        ({"k_neighbors": 0}, "k_neighbors=0"),
        ({"group_shift": {"women": 1}}, "group_shift.*'women'.*'sex=not m', 'sex=m'"),
    ],
)
def test_invalid_parameters_raise_with_name_and_value(change, message):
    with pytest.raises(ValueError, match=message):
        OrbisSampler(**INFO | change).fit_resample(*make_table())


def test_missing_labels_and_sparse_input_raise():
    X, y = make_table()
    with pytest.raises(ValueError, match="7 of 600"):
        resample_table(X, y.mask(y.index < 7))
    with pytest.raises(TypeError, match="sparse"):
        resample_table(sparse.eye(600).tocsr(), y, BY_POSITION)


@pytest.mark.parametrize(
    ("index", "first_added"),
    [
        (pd.Index(np.arange(600)[::-1] * 2, name="id"), [1199, 1200]),
        (pd.Index(np.arange(600) % 256, dtype="uint8"), [256, 257]),
        (pd.Index(["synthetic-0", *(f"r{i}" for i in range(599))]), ["synthetic-1", "synthetic-2"]),
        (pd.date_range("2020-01-01", periods=600), None),
        (pd.MultiIndex.from_product([range(300), ["a", "b"]]), None),
    ],
)
def test_real_rows_keep_their_index_and_synthetic_ones_follow_the_rule(index, first_added):
    X, y = make_table()
    sampler, X_new, y_new = resample_table(X.set_axis(index), y.set_axis(index), sampling_strategy="mixed")
    n_kept = len(sampler.sample_indices_)
    assert X_new.index.equals(y_new.index)
    assert X_new.index.names == index.names
    assert X_new.index[:n_kept].tolist() == index[sampler.sample_indices_].tolist()
    assert X_new.index[n_kept:][:2].tolist() == (first_added or index[sampler.parents_[:2, 0]].tolist())


@pytest.mark.parametrize("strategy", ["over", "under", "mixed", "minimum", "maximum"])
def test_each_strategy_gives_its_sizes_and_every_row_can_be_traced(strategy):
    X, y = make_table(**EVERY_DTYPE)
    sampler, X_new, y_new = resample_table(X, y, sampling_strategy=strategy, **FULL)
    sizes = repair_sizes(pd.crosstab(X.sex, y), 1, 1, strategy)
    assert (pd.crosstab(X_new.sex, y_new).to_numpy() == sizes).all()
    kept = sampler.sample_indices_
    assert (np.diff(kept) > 0).all()
    pd.testing.assert_frame_equal(X_new[: len(kept)], X.iloc[kept])
    assert y_new.tolist() == y[[*kept, *sampler.parents_[:, 0]]].tolist()


def test_with_replacement_only_the_intersections_that_shrink_repeat_rows():
    X, y = make_table()
    sampler, X_new, y_new = resample_table(X, y, sampling_strategy="under", replacement=True, **FULL)
    assert len(X_new) == sampler.sizes_.new.sum()
    assert set(y_new[y_new.index.duplicated()]) == {0}


@pytest.mark.parametrize("container", [np.asarray, lambda frame: frame.to_numpy().tolist(), pl.from_pandas])
def test_undersampling_keeps_any_container(container):
    X, y = make_table()
    X = X.assign(sex=(X.sex == "m").astype(float))
    sampler, X_new, y_new = resample_table(container(X), container(y), BY_POSITION, sampling_strategy="under")
    assert type(X_new) is type(container(X))
    assert np.array_equal(X_new, X.iloc[sampler.sample_indices_])
    assert np.array_equal(y_new, y[sampler.sample_indices_])


@pytest.mark.parametrize("strategy", ["over", "under", "mixed", "minimum", "maximum"])
def test_three_classes_are_balanced(strategy):
    X, y = make_table(3000)
    grade = y.map({0: "refused", 1: "hired"}).mask((y == 0) & (X.score > 1), "waiting")
    info = INFO | {"favorable_labels": ["hired"]}
    sampler, X_new, y_new = resample_table(X, grade, info, sampling_strategy=strategy, **FULL)
    assert np.ptp(y_new.value_counts()) <= 2
    assert (y_new == "hired").groupby(X_new.sex).mean().tolist() == pytest.approx([1 / 3] * 2, abs=0.01)
    assert sampler.sizes_.new["sex=m"].to_dict() == y_new[X_new.sex == "m"].value_counts().to_dict()


def test_a_range_of_favorable_labels_cuts_a_number_in_two_classes():
    X, y = make_table()
    _, _, y_new = resample_table(X, y * 10 + X.age % 5, INFO | {"favorable_labels": [[10, 20]]}, **FULL)
    assert (y_new >= 10).mean() == pytest.approx(0.5, abs=0.002)


@pytest.mark.parametrize("strategy", ["over", "under", "mixed"])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_total_weights_decide_the_repair(strategy, scale):
    X, y = make_table(3000)
    weights = scale * np.random.default_rng(1).lognormal(size=3000) * np.where((X.sex == "m") & y, 3, 1)
    sampler = OrbisSampler(**INFO, **FULL, sampling_strategy=strategy, random_state=0)
    X_new, y_new, new_weights = sampler.fit_resample(X, y, weights)
    totals = pd.crosstab(X_new.sex, y_new, new_weights, aggfunc="sum").to_numpy()
    assert totals[:, 1] == pytest.approx(totals[:, 0], rel=0.03)
    assert sampler.sizes_.old.sum() == pytest.approx(weights.sum())


def test_integer_weights_equal_repeated_rows():
    X, y = make_table()
    repeat_counts = np.arange(600) % 4
    repeated = OrbisSampler(**INFO).fit(X.loc[X.index.repeat(repeat_counts)], y.repeat(repeat_counts))
    pd.testing.assert_frame_equal(OrbisSampler(**INFO).fit(X, y, repeat_counts).sizes_, repeated.sizes_)


def make_age_table(rates):
    """1,000 rows for each combination of age and sex, with the favorable `rates`."""
    X = pd.DataFrame({"age": np.repeat([30, 30, 70, 70], 1000), "sex": np.repeat(list("fmfm"), 1000)})
    return X, (np.tile(np.arange(1000), 4) < np.repeat(rates, 1000) * 1000).astype(int)


ONE_SIDED_AGE = {"feature": "age", "reference_group": [[0, 61]], "one_sided": True}


@pytest.mark.parametrize("strategy", ["over", "under", "mixed"])
@pytest.mark.parametrize("bias_level", [1, 2])
def test_one_sided_group_is_repaired_only_if_it_is_behind(strategy, bias_level):
    def fit_sampler(rates, attribute):
        settings = {"imbalance_repair_level": 0, "bias_repair_level": bias_level}
        info = INFO | {"protected_attributes": [attribute]}
        return OrbisSampler(**info, **settings, sampling_strategy=strategy).fit(*make_age_table(rates))

    ahead = fit_sampler([0.3, 0.3, 0.7, 0.7], ONE_SIDED_AGE)
    assert ahead.sizes_.new.tolist() == ahead.sizes_.old.tolist()
    assert ahead.levels_reached_["bias"] == 1
    one_sided, two_sided = (
        fit_sampler([0.7, 0.7, 0.3, 0.3], ONE_SIDED_AGE | {"one_sided": flag}) for flag in (True, False)
    )
    assert one_sided.sizes_.new.tolist() == two_sided.sizes_.new.tolist() != one_sided.sizes_.old.tolist()


def test_one_sided_group_keeps_its_lead_while_another_attribute_is_repaired():
    X, y = make_age_table([0.2, 0.3, 0.4, 0.6])
    info = INFO | {"protected_attributes": [ONE_SIDED_AGE, *INFO["protected_attributes"]]}
    _, X_new, y_new = resample_table(X, y, info, imbalance_repair_level=0, bias_repair_level=1)
    rates = pd.Series(y_new).groupby([X_new.age, X_new.sex]).mean()
    assert (rates / rates.max()).tolist() == pytest.approx([0.5, 0.5, 1, 1], abs=0.005)
    with pytest.raises(ValueError, match=r"'maximum'.*one-sided"):
        resample_table(X, y, info, sampling_strategy="maximum", **FULL)


def test_small_one_sided_group_that_is_ahead_is_not_lowered():
    X, y = make_age_table([0.3, 0.3, 0.01, 0])
    info = INFO | {"protected_attributes": [ONE_SIDED_AGE]}
    sampler = OrbisSampler(**info, imbalance_repair_level=0, bias_repair_level=1).fit(X[:2015], y[:2015])
    assert sampler.sizes_.new.tolist() == sampler.sizes_.old.tolist()


def test_combine_error_raises_only_for_several_attributes():
    X, y = make_table()
    assert resample_table(X, y, combine="error")[1].equals(resample_table(X, y)[1])
    attributes = [*INFO["protected_attributes"], {"feature": "age", "reference_group": [[25, 60]]}]
    with pytest.raises(ValueError, match=r"combine='error'.*'sex', 'age'"):
        resample_table(X, y, INFO | {"protected_attributes": attributes}, combine="error")


def test_the_number_of_jobs_changes_no_row():
    X, y = make_table(20_000)
    with threadpool_limits(2):
        assert resample_table(X, y, n_jobs=1)[1].equals(resample_table(X, y, n_jobs=2)[1])


def test_a_small_repair_loads_no_heavy_library():
    code = """
import sys, numpy as np, pandas as pd
from lale_orbis.repair.methods import repair_table
X = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 20))).assign(sex=["m", "f"] * 500)
assert len(repair_table(X, X[0] > 0.5, INFO).X) > 1000
print(sorted({"numba", "scipy", "sklearn"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", f"INFO = {INFO}{code}"], text=True).strip() == "[]"


def test_sampler_works_in_imbalanced_learn_pipeline():
    X, y = make_table()
    X = X.assign(sex=X.sex == "m").to_numpy(dtype=float)
    repaired = make_pipeline(OrbisSampler(**BY_POSITION, imbalance_repair_level=1), LogisticRegression()).fit(
        X, y
    )
    assert repaired.predict(X).mean() > 0.2 > LogisticRegression().fit(X, y).predict(X).mean()


@pytest.mark.parametrize("requested", [None, True])
@config_context(enable_metadata_routing=True)
def test_routed_weights_are_used_only_if_requested(requested):
    X, y = make_table()
    X, weights = X.assign(sex=X.sex == "m").to_numpy(dtype=float), np.full(600, 2)
    sampler = OrbisSampler(**BY_POSITION)
    if requested:
        sampler.set_fit_request(sample_weight=True)
    scaler = StandardScaler(with_mean=False, with_std=False).set_fit_request(sample_weight=True)
    pipeline = make_pipeline(scaler, sampler, LogisticRegression().set_fit_request(sample_weight=False))
    fitted = clone(pipeline).fit(X, y, sample_weight=weights)
    assert fitted[1].sizes_.old.sum() == (1200 if requested else 600)
    assert len(fitted.predict(X)) == 600
