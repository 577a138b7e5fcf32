"""The search on a million rows and on ten million, and its winner's `predict`, beside release 0.2.0."""

import sys
from contextlib import closing
from pathlib import Path

from ..environments import Environment
from ..markdown import publish_tables
from ..runner import create_argument_parser, get_output_directory, get_run_options, run_jobs

MILLION, TEN_MILLION = 1_000_000, 10_000_000
METHODS = ["search", "release"]
TITLES = {
    "cpu_seconds": "search, CPU s",
    "wall_seconds": "search, wall s",
    "peak_gb": "peak GB",
    "trials": "trials",
    "learner": "winner",
    "repair": "repair",
    "one_row_ms": "predict one row, ms",
    "all_rows_ms": "predict a million, ms",
}


def run_size(release, job):
    """Run the job in a new process, to isolate its peak memory."""
    is_ours = job["method"] == "search"
    with closing(Environment(sys.executable if is_ours else release, with_checkout=is_ours)) as environment:
        return [environment.call("search", "measure_at_scale", job["rows"])]


def build_tables(results):
    return {"scale": results.set_index(["method", "rows"])[list(TITLES)].rename(columns=TITLES)}


def main(arguments=None):
    parser = create_argument_parser(__doc__, n_jobs=1)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--rows", nargs="+", type=int, default=[MILLION, TEN_MILLION])
    parser.add_argument("--release", metavar="PYTHON", help="of an environment with release 0.2.0")
    options = parser.parse_args(arguments)
    if "release" in options.methods and options.release is None:
        print("Not run: release, which needs --release PYTHON.")
    jobs = [
        {"method": method, "rows": n_rows}
        for n_rows in ([2000] if options.quick else options.rows)
        for method in options.methods
        if method == "search" or (options.release and n_rows <= MILLION)
    ]
    path = get_output_directory(options, Path(__file__).parent) / "scale.csv"
    results = run_jobs(path, jobs, run_size, shared=options.release, **get_run_options(options))
    publish_tables(build_tables(results), path.with_name("results.md"))


if __name__ == "__main__":
    main()
