"""Time every interface beside its peer. Run it on an otherwise idle machine."""

import argparse
from pathlib import Path

import pandas as pd

from ..markdown import publish_tables
from ..runner import get_output_directory, read_results
from . import auditing, commands, resampling, scoring
from .measuring import measure_contender

# Each yields ((case, rows), contenders). Ours is the first contender.
BENCHMARKS = {
    "adult": resampling.benchmark_adult,
    "samplers": resampling.benchmark_samplers,
    "approximation": resampling.benchmark_approximation,
    "classifiers": resampling.benchmark_classifiers,
    "scorers": scoring.benchmark_scorers,
    "audits": scoring.benchmark_audits,
    "adjusted": auditing.benchmark_adjusted,
    "funnel": auditing.benchmark_funnel,
    "drift": auditing.benchmark_drift,
    "predictions": scoring.benchmark_predictions,
    "model_files": commands.benchmark_model_files,
    "reports": commands.benchmark_reports,
    "cold_starts": commands.benchmark_cold_starts,
}
KEYS = ["benchmark", "case", "rows"]


def _format_duration(row):
    if pd.isna(row.seconds):
        return row.problem
    return f"{row.seconds * 1000:.3g} ms" if row.seconds < 0.9995 else f"{row.seconds:.3g} s"


def _compare_contenders(rows):
    """Format each contender's time and added memory, and each peer's time relative to ours."""
    score_names = [name for name in ("recall", "balanced_accuracy", "disparate_impact") if name in rows]

    def format_cell(row):
        memory = [f"{row.added_mb:,.0f} MB"] if row.added_mb >= 1 else []
        scores = [
            f"{name.replace('_', ' ')} {getattr(row, name):.3f}"
            for name in score_names
            if pd.notna(getattr(row, name))
        ]
        return ", ".join([_format_duration(row), *memory, *scores])

    ours, *peers = rows.itertuples()
    ratios = [
        f"**{peer.seconds / ours.seconds:,.{2 if peer.seconds < 2 * ours.seconds else 1}f}x**"
        for peer in peers
        if pd.notna(peer.seconds)
    ]
    return pd.Series(
        {
            "ours": format_cell(ours),
            "peer": "; ".join(f"{peer.contender}: {format_cell(peer)}" for peer in peers),
            "ratio": "; ".join(ratios),
        }
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--case", help="of those, only this case, such as adult or mixed")
    parser.add_argument("--quick", action="store_true", help="a tiny run on built-in data, to check the code")
    parser.add_argument("--out", type=Path, help="write here instead of beside the committed results")
    options = parser.parse_args(arguments)
    path = get_output_directory(options, Path(__file__).parent) / "results.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    results = read_results(path)
    for name in options.only:
        for (case, n_rows), contenders in BENCHMARKS[name](options.quick):
            if options.case in (None, case):
                key = dict(zip(KEYS, [name, case, n_rows], strict=True))
                rows = pd.DataFrame(
                    [
                        key | {"contender": contender.name} | measure_contender(contender)
                        for contender in contenders
                    ]
                )
                print(rows.to_string(header=False, index=False), flush=True)
                other_rows = (
                    results[(results[KEYS] != list(key.values())).any(axis=1)] if len(results) else None
                )
                results = pd.concat([other_rows, rows], ignore_index=True)
                results.to_csv(path, index=False, float_format="%.5g")
    for name, rows in results.groupby("benchmark", sort=False):
        table = rows.groupby(KEYS[1:], sort=False).apply(_compare_contenders)
        table = table.loc[:, (table != "").any()]
        publish_tables({name: table}, path.with_name("results.md"))


if __name__ == "__main__":
    main()
