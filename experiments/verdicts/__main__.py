"""Run `run_search` and `audit` where the true ratio is known, and count how often "met" is false."""

import json
from pathlib import Path

import pandas as pd

from ..markdown import publish_tables
from ..runner import create_argument_parser, get_output_directory, get_run_options, read_results, run_jobs
from ..samples import THRESHOLD
from .adult import run_demo, run_races
from .cases import FAMILIES, SIZES
from .runs import run_case

VERDICTS = ["met", "inconclusive", "not met"]
PARTS = ["cases", "races", "demo"]
RECORDED_DIRECTORY = Path(__file__).parent


def summarize_runs(runs):
    met = runs[runs.verdict == "met"]
    false_count = (met.true_ratio < THRESHOLD).sum()
    return {
        "runs": len(runs),
        "true ratio below 0.8": (runs.true_ratio < THRESHOLD).sum(),
        **runs.verdict.value_counts().reindex(VERDICTS, fill_value=0),
        'false "met" (share of runs)': f"{false_count} ({false_count / len(runs):.1%})",
        'lowest true ratio of a "met"': met.true_ratio.min(),
    }


def build_verdict_table(results, keys):
    """A row for each category of the Series `keys` that occurs, and one for all runs."""
    rows = {key: summarize_runs(runs) for key, runs in results.groupby(keys, observed=True)}
    rows["**all**"] = summarize_runs(results)
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(keys.name)


def compare_met_counts(results, recorded):
    """The number of "met" verdicts in both results, over the runs that they share."""
    shared = results.merge(recorded, on=["family", "run"], suffixes=("", "_recorded"))
    counts = pd.DataFrame(
        {"runs": 1, "met": shared.verdict == "met", "recorded": shared.verdict_recorded == "met"}
    )
    table = counts.groupby(shared.family).sum()
    table.loc["**all**"] = table.sum()
    return table


def build_race_table(results):
    table = results.groupby("rows").agg(
        **{
            "met": ("verdict", lambda verdicts: f"{(verdicts == 'met').sum()} of {len(verdicts)}"),
            "balanced accuracy, mean": ("balanced_accuracy", "mean"),
            "least": ("balanced_accuracy", "min"),
            "most selected": ("selected", "max"),
            "worst ratio of the three large groups, mean": ("large_groups", "mean"),
            "worst": ("large_groups", "min"),
            "the same against any group, worst": ("large_against_any", "min"),
            "two small groups, mean": ("small_groups", "mean"),
        }
    )
    return table.rename(index="{:,}".format)


def main(arguments=None):
    parser = create_argument_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all; with --families, only cases")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, metavar="NAME", help="any of %(choices)s")
    parser.add_argument(
        "--max-runs", type=int, help="the maximum number of cases per family; 0 computes none"
    )
    # The method was developed on the runs below 3,000, so the recorded ones come after them.
    parser.add_argument("--first-run", type=int, default=3000, help="another number gives other cases")
    parser.add_argument("--search", type=json.loads, default={}, help="the search's options, as JSON")
    options = parser.parse_args(arguments)
    output_directory = get_output_directory(options, RECORDED_DIRECTORY)
    page = output_directory / "results.md"

    def run_part(name, jobs, run_job):
        return run_jobs(
            output_directory / f"{name}.csv", jobs, run_job, shared=options.search, **get_run_options(options)
        )

    parts = options.parts or (["cases"] if options.families else PARTS)
    families = [name for name in options.families or FAMILIES if not (options.quick and "real" in name)]
    if "cases" in parts:
        max_runs = 1 if options.quick and options.max_runs is None else options.max_runs
        jobs = [
            {"family": name, "run": options.first_run + index}
            for name in families
            for index in range(FAMILIES[name].run_count)[:max_runs]
        ]
        recorded = read_results(RECORDED_DIRECTORY / "cases.csv")
        results = run_part("cases", jobs, run_case)
        family_names = results.family.astype(pd.CategoricalDtype(list(FAMILIES)))
        publish_tables({"families": build_verdict_table(results, family_names)}, page)
        sizes = pd.cut(results.rows, [0, *SIZES], labels=[f"{size:,}" for size in SIZES])
        publish_tables({"sizes": build_verdict_table(results, sizes.rename("rows, at most"))}, page)
        publish_tables(
            {"against the results recorded before this run": compare_met_counts(results, recorded)}, None
        )
    if "races" in parts and not options.quick:
        jobs = [{"rows": rows, "run": seed} for rows in (6000, 32_000) for seed in range(5)]
        publish_tables({"races": build_race_table(run_part("races", jobs, run_races))}, page)
    if "demo" in parts:
        results = run_part("demo", [{"run": seed} for seed in range(1 if options.quick else 20)], run_demo)
        counts = results.verdict.value_counts().reindex(VERDICTS, fill_value=0)
        table = pd.DataFrame([{**counts, "seed 0, the README's": results.verdict[0]}], [len(results)])
        publish_tables({"demo": table.rename_axis("seeds")}, page)


if __name__ == "__main__":
    main()
