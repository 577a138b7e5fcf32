"""The main speed comparisons, in one run and one table. Run it on an otherwise idle machine."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
from scipy.stats import gmean

from ..accuracy.methods import run_method
from ..accuracy.tables import SMALL
from ..markdown import publish_tables
from ..runner import get_output_directory, run_jobs
from ..samples import LARGE_TABLES, QUICK_TABLE
from . import against_lale, commands, resampling
from .inputs import generate_table
from .measuring import measure_contender

_MIN_REPEATS = 5
_SAMPLE_COUNT = 3


def _compare_wall_times(work, peer_name, contenders, options):
    """Time our contender and then the peer's, each alone on the machine."""
    seconds = []
    for contender in contenders:
        repeats = 1 if options.quick else _MIN_REPEATS
        result = measure_contender(replace(contender, min_repeats=repeats, timeout=600))
        if "problem" in result:
            raise RuntimeError(f"{contender.name} failed on {work!r}: {result['problem']}.")
        seconds.append(result["seconds"])
    return work, peer_name, "wall", *seconds


def measure_cold_searches(options, _):
    arguments = ["-m", "lale_orbis", "search", "--dataset", "loans", *["--max-evals", "2"] * options.quick]
    with commands.create_input_directory(1_000) as directory:
        for suffix, output in {"": [], " --out": ["--out", commands.OUTPUT]}.items():
            create = partial(
                commands.create_process_contender,
                arguments=arguments + output,
                directory=directory,
                warm_up=not options.quick,
            )
            contenders = [create("this checkout"), create("the release", python=options.release)]
            work = f"`search --dataset loans{suffix}`, cold"
            yield _compare_wall_times(work, "Release 0.2.0", contenders, options)


def measure_resampling(options, _):
    adult = resampling.load_adult(options.quick)
    contenders = resampling.create_operator_contenders(*adult, sampling_strategy="over")
    yield _compare_wall_times("Resampling Adult", "Lale's Orbis", contenders, options)
    cases = [("numeric", 1_000), ("numeric", 10_000), ("wide", 100_000)]
    for kind, n_rows in cases[:1] if options.quick else cases:
        X, y, info = generate_table(kind, n_rows, options.seed)
        contenders = [
            resampling.create_sampler_contender(X, y, info),
            resampling.create_smote_contender(X, y, info),
        ]
        work = f"Resampling {n_rows:,} rows of {X.shape[1] - 1} numbers"
        yield _compare_wall_times(work, "SMOTE", contenders, options)


def measure_cold_commands(options, _):
    with commands.create_input_directory(1_000, options.seed) as directory:
        for name, peer_name in {"predict": "A skops script", "audit": "A Fairlearn script"}.items():
            contenders = commands.create_command_contenders(name, directory, warm_up=not options.quick)
            yield _compare_wall_times(f"`{name}` on 1,000 rows, cold", peer_name, contenders, options)


def measure_against_oxonfair(options, _):
    """OxonFair's time is that of its models and of one margin's rule, averaged over the margins."""
    samples = range(_SAMPLE_COUNT * options.seed, _SAMPLE_COUNT * (options.seed + 1))
    runs = (
        [(QUICK_TABLE, 0)] if options.quick else [(name, index) for name in LARGE_TABLES for index in samples]
    )

    def measure_seconds(method, name, sample_index):
        job = {"method": method, "dataset": name, "size": SMALL, "sample": sample_index}
        return pd.DataFrame(run_method({}, job)).cpu_seconds.mean()

    seconds = [[measure_seconds(method, *run) for method in ("2_trials", "oxonfair")] for run in runs]
    yield f"Two trials on {SMALL:,} rows", "OxonFair", "CPU", *gmean(seconds)


def measure_against_lale(options, directory):
    """With two jobs, a slow search of Lale's runs first, so that both sides share the machine alike."""
    names = ["loans"] if options.quick else against_lale.TABLES[::-1]
    ours, theirs = ([{"method": method, "dataset": name} for name in names] for method in ("default", "lale"))
    path, jobs = directory / "against_lale.csv", [theirs[0], *ours, *theirs[1:]]
    results = run_jobs(
        path, jobs, against_lale.run_search, shared=options.quick, n_jobs=options.n_jobs, again=True
    )
    publish_tables(against_lale.build_tables(results), directory / "results.md")
    seconds = [gmean(results.cpu_seconds[results.method == method]) for method in ("default", "lale")]
    yield "Default search", "Lale's Hyperopt over Lale's Orbis", "CPU", *seconds


# Each yields (work, peer, clock, our seconds, the peer's seconds). Those that fork are first, while this
# process has loaded neither our compiled kernels nor a thread pool.
MEASUREMENTS = {
    "resampling": measure_resampling,
    "cold_commands": measure_cold_commands,
    "cold_searches": measure_cold_searches,
    "oxonfair": measure_against_oxonfair,
    "lale": measure_against_lale,
}


def build_table(results):
    return pd.DataFrame(
        {
            "Work": results.work,
            "Peer": results.peer,
            "Time": results.clock,
            "Ours, s": results.seconds.map("{:.3g}".format),
            "Peer, s": results.peer_seconds.map("{:.3g}".format),
            "Times as fast": (results.peer_seconds / results.seconds).map("**{:.3g}**".format),
        }
    ).set_index("Work")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", metavar="PYTHON", help="of an environment with release 0.2.0")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, help="keep the other recorded rows")
    parser.add_argument("--seed", type=int, default=1, help="of the generated tables and the samples")
    parser.add_argument("--n-jobs", type=int, choices=[1, 2], default=1, help="for the comparison with Lale")
    parser.add_argument("--quick", action="store_true", help="a tiny run on built-in data, to check the code")
    parser.add_argument("--out", type=Path, help="write here instead of beside the committed results")
    options = parser.parse_args(arguments)
    names = [name for name in MEASUREMENTS if name in (options.only or MEASUREMENTS)]
    if "cold_searches" in names and options.release is None:
        parser.error("cold_searches requires --release PYTHON")
    directory = get_output_directory(options, Path(__file__).parent)
    directory.mkdir(parents=True, exist_ok=True)
    path, columns = directory / "summary.csv", ["work", "peer", "clock", "seconds", "peer_seconds"]
    recorded = pd.read_csv(path).to_numpy().tolist() if options.only and path.exists() else []
    rows_by_work = {row[0]: row for row in recorded}
    for name in names:
        for row in MEASUREMENTS[name](options, directory):
            print(*row, sep="  ", flush=True)
            rows_by_work[row[0]] = row
            results = pd.DataFrame(list(rows_by_work.values()), columns=columns)
            results.to_csv(path, index=False, float_format="%.5g")
    publish_tables({"summary": build_table(results)}, directory / "results.md")


if __name__ == "__main__":
    main()
