"""The search and its peers on five splits of every named table of 1,000 rows or more."""

from pathlib import Path

from lale_orbis import datasets

from ..markdown import publish_tables
from ..runner import create_argument_parser, get_output_directory, get_run_options, run_jobs
from .splits import SEARCHES, run_split
from .tables import build_tables

METHODS = [*SEARCHES, "oxonfair", "exponentiated_gradient"]
UNDER_1000_ROWS = {"ricci", "tae"}
NOT_IN_THE_PAPER = {"default_credit", "loans"}


def is_applicable(method, name):
    if method == "all_attributes":
        return name in ("adult", "meps19")
    return name not in UNDER_1000_ROWS and (method != "geometric" or name not in NOT_IN_THE_PAPER)


def main(arguments=None):
    parser = create_argument_parser(__doc__)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    # The study splits by row, which would put a patient's stays on both sides.
    dataset_names = [name for name in datasets.names() if name != "diabetes"]
    parser.add_argument("--datasets", nargs="+", choices=dataset_names, default=dataset_names)
    parser.add_argument("--splits", nargs="+", type=int, default=range(5))
    options = parser.parse_args(arguments)
    jobs = [
        {"method": method, "dataset": name, "split": split}
        for method in options.methods
        for split in options.splits
        for name in (["loans"] if options.quick else options.datasets)
        if (split == 0 if options.quick else is_applicable(method, name))
    ]
    path = get_output_directory(options, Path(__file__).parent) / "results.csv"
    results = run_jobs(path, jobs, run_split, shared=options.quick, **get_run_options(options))
    publish_tables(build_tables(results), path.with_name("results.md"))


if __name__ == "__main__":
    main()
