"""The sampler, the classifiers and the operators."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from imblearn.over_sampling import SMOTE, SMOTEN, SMOTENC
from sklearn.dummy import DummyClassifier
from sklearn.metrics import balanced_accuracy_score

import lale_orbis
from lale_orbis import OrbisClassifier, OrbisSampler, datasets
from lale_orbis.groups import Groups, compute_favorable_mask
from lale_orbis.repair.neighbors import find_exact_neighbors
from lale_orbis.repair.resampler import Resampler

from ..peers import fit_exponentiated_gradient
from .inputs import generate_table, list_text_columns
from .measuring import Contender
from .peers import create_plain_pipeline, create_plain_preparation, import_lale_fairness

PAPER_LEVELS = {"imbalance_repair_level": 0.8, "bias_repair_level": 1.0, "combine": "and"}
STRATEGIES = ["over", "under", "mixed", "minimum", "maximum"]
SIZES = {
    "numeric": [1_000, 10_000, 100_000, 1_000_000],
    "independent": [100_000, 1_000_000],
    "wide": [1_000, 100_000],
    "mixed": [1_000, 10_000, 100_000, 1_000_000],
    "categorical": [1_000, 10_000, 100_000, 1_000_000],
    "high cardinality": [10_000, 100_000, 1_000_000],
    "many groups": [10_000, 100_000, 1_000_000],
}


def add_warm_up(call, X, y, is_ours=False):
    """Return a `prepare` function that warms `call` up on a subsample."""

    def prepare():
        if is_ours:  # The subsample may be too small to load the compiled neighbor search.
            points = np.random.default_rng(0).random((5000, 2), dtype=np.float32)
            find_exact_neighbors(points, np.zeros((5000, 0), dtype=np.int32), np.arange(10), k=5)
        step = max(len(X) // 5000, 1)
        call(X[::step], y[::step])
        return lambda: call(X, y)

    return prepare


def create_sampler_contender(X, y, info, **settings):
    def call(X, y):
        return {
            "output_mb": OrbisSampler(**info, **settings, random_state=0).fit_resample(X, y)[0].size * 8 / 1e6
        }

    return Contender("OrbisSampler", add_warm_up(call, X, y, is_ours=True), timeout=120)


def create_smote_contender(X, y, info, **settings):
    """Create a contender that runs the matching SMOTE variant on the intersections, to our sizes."""
    text_columns = list_text_columns(X)
    kind = SMOTE if not text_columns else SMOTEN if len(text_columns) >= X.shape[1] - 1 else SMOTENC

    def create_call(X, y):
        planned = OrbisSampler(**info, **settings).fit(X, y)
        groups = Groups.of(X, info["protected_attributes"], pool_others=True).combine_attributes(
            planned.combine
        )
        cells = groups.encode_intersections(compute_favorable_mask(y, info["favorable_labels"]))
        options = {"sampling_strategy": dict(enumerate(planned.sizes_.new)), "random_state": 0}
        return lambda: (kind(text_columns, **options) if kind is SMOTENC else kind(**options)).fit_resample(
            X, cells
        )

    def prepare():
        if "group" not in X or X["group"].nunique() == 2:  # a few rows of many groups are too few for it
            create_call(X[:: max(len(X) // 2000, 1)], y[:: max(len(X) // 2000, 1)])()
        return create_call(X, y)

    return Contender(kind.__name__, prepare)


def benchmark_samplers(quick):
    for kind, sizes in SIZES.items():
        for n_rows in sizes[:1] if quick else sizes:
            data = generate_table(kind, 5000 if quick else n_rows)
            # The peers' search is quadratic, so at this size it is tried only on the simplest table.
            peers = [create_smote_contender(*data)] if n_rows < 1_000_000 or kind == "numeric" else []
            yield (kind, len(data[0])), [create_sampler_contender(*data), *peers]
        if quick:
            return


def load_adult(quick):
    return generate_table("mixed", 1000) if quick else datasets.load("adult", variant="paper")


def create_operator_contenders(X, y, info, **settings):
    """Create contenders that fit our `Orbis` operator and Lale's around a dummy classifier."""

    def wrap_dummy(get_module, is_ours):
        def call(X, y):
            return (
                get_module().Orbis(estimator=DummyClassifier(), **info, **PAPER_LEVELS | settings).fit(X, y)
            )

        return add_warm_up(call, X, y, is_ours)

    return [
        Contender("Orbis", wrap_dummy(lambda: lale_orbis, is_ours=True)),
        Contender("Lale's Orbis", wrap_dummy(import_lale_fairness, is_ours=False), timeout=90),
    ]


def benchmark_adult(quick):
    X, y, info = load_adult(quick)
    for strategy in STRATEGIES[:1] if quick else STRATEGIES:
        settings = {"sampling_strategy": strategy}
        if strategy in ("minimum", "maximum"):
            settings["imbalance_repair_level"] = 1.0
        case = "operator around a dummy" + ("" if strategy == "over" else f", {strategy}")
        yield (case, len(X)), create_operator_contenders(X, y, info, **settings)
    yield (
        ("sampler", len(X)),
        [
            create_sampler_contender(X, y, info, **PAPER_LEVELS),
            create_smote_contender(X, y, info, **PAPER_LEVELS),
        ],
    )
    code = (
        "import time, lale_orbis; X, y, info = lale_orbis.datasets.load('adult', variant='paper');"
        f"sampler = lale_orbis.OrbisSampler(**info, **{PAPER_LEVELS});"
        "started = time.perf_counter(); sampler.fit_resample(X, y); print(time.perf_counter() - started)"
    )

    def prepare_first_call(cache):
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        return lambda: (
            lambda: {"seconds": float(subprocess.check_output([sys.executable, "-c", code], env=environment))}
        )

    with tempfile.TemporaryDirectory() as cache:
        for case in () if quick else ("first call ever, which compiles", "first call of a later process"):
            yield (case, len(X)), [Contender("OrbisSampler", prepare_first_call(cache))]


def benchmark_approximation(quick):
    """What the approximate neighbors of a large table cost in recall, and in the fitted model's score."""
    for kind in ["mixed"] if quick else ["mixed", "numeric", "categorical"]:
        X, y, info = generate_table(kind, 3000 if quick else 1_200_000)
        training_row_count = len(X) * 5 // 6

        def measure_recall(X=X[:training_row_count], y=y[:training_row_count]):
            cells = 2 * X["group"].to_numpy() + y.to_numpy()
            approximate, exact = (Resampler(X, cells, exact=exact) for exact in (False, True))
            query_indices = np.arange(min(2000, (cells == 3).sum()))

            def compute_distances(resampler):
                rows, neighbors = resampler.find_neighbors(3, query_indices)
                numbers, codes = (
                    resampler.table.numbers / resampler.table.compute_scales(),
                    resampler.table.codes,
                )
                return ((numbers[neighbors] - numbers[rows, None]) ** 2).sum(2) + (
                    codes[neighbors] != codes[rows, None]
                ).sum(2)

            return {
                "recall": (compute_distances(approximate) <= compute_distances(exact)[:, -1:] * 1.0001).mean()
            }

        def create_fit_contender(neighbors, seed, X=X, y=y, info=info, training_row_count=training_row_count):
            def call():
                model = OrbisClassifier(**info, neighbors=neighbors, random_state=seed).fit(
                    X[:training_row_count], y[:training_row_count]
                )
                return {
                    "balanced_accuracy": balanced_accuracy_score(
                        y[training_row_count:], model.predict(X[training_row_count:])
                    )
                }

            return Contender(f"{neighbors}, seed {seed}", lambda: call, timeout=200)

        yield (
            (kind, training_row_count),
            [Contender("recall", lambda measure_recall=measure_recall: measure_recall)],
        )
        if kind == "mixed":
            yield (
                ("mixed, fitted", training_row_count),
                [create_fit_contender("auto", 0), create_fit_contender("exact", 0)],
            )
            yield ("mixed, fitted with another seed", training_row_count), [create_fit_contender("auto", 1)]


def benchmark_classifiers(quick):
    for n_rows in [1000] if quick else [1_000, 30_000]:
        X, y, info = generate_table("mixed", n_rows)

        def create_contender(name, X=X, y=y, info=info):
            return Contender(
                name,
                add_warm_up(lambda X, y: getattr(lale_orbis, name)(**info).fit(X, y), X, y, is_ours=True),
            )

        def resample_and_fit(X, y):
            return create_plain_pipeline(X).fit(
                *SMOTENC(list_text_columns(X), sampling_strategy=0.84).fit_resample(X, y)
            )

        def fit_lale_orbis(X, y, info=info):
            operator = import_lale_fairness().Orbis(
                estimator=create_plain_pipeline(X), **info, sampling_strategy="over", bias_repair_level=1
            )
            return operator.fit(X, y)

        def fit_reduction(X, y):
            matrix = create_plain_preparation(X).fit_transform(X)
            return fit_exponentiated_gradient("lightgbm", matrix, y.to_numpy(), X["group"].to_numpy(), 0.8)

        yield (
            ("ORBIS, plain", n_rows),
            [
                create_contender("OrbisClassifier"),
                Contender("SMOTENC, then fit", add_warm_up(resample_and_fit, X, y)),
            ],
        )
        yield (
            ("ORBIS, Lale", n_rows),
            [create_contender("Orbis"), Contender("Lale's Orbis", add_warm_up(fit_lale_orbis, X, y))],
        )
        if not quick:
            peer = Contender("ExponentiatedGradient", add_warm_up(fit_reduction, X, y))
            yield ("parity, plain", n_rows), [create_contender("ParityClassifier"), peer]
            yield ("parity, Lale", n_rows), [create_contender("Parity")]
