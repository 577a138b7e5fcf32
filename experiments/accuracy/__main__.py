"""Train on 3,000 and on 20,000 rows of each large table, and test on the rest."""

from pathlib import Path

from ..markdown import publish_tables
from ..runner import create_argument_parser, get_output_directory, get_run_options, run_jobs
from ..samples import LARGE_TABLES, MULTI_GROUP_TABLES, QUICK_TABLE
from .methods import METHODS, run_method
from .tables import LARGE, SMALL, build_tables

AT_BOTH_SIZES = ["search", "release", "release_without_parity"]
TABLES = [*LARGE_TABLES, *MULTI_GROUP_TABLES]


def is_applicable(method, dataset, size):
    """The peers and the ablations run on the small samples of the tables with two groups."""
    if dataset in MULTI_GROUP_TABLES:
        return method in AT_BOTH_SIZES
    return method != "release_without_parity" and (size == SMALL or method in AT_BOTH_SIZES)


def main(arguments=None):
    parser = create_argument_parser(__doc__, n_jobs=1)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--datasets", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--sizes", nargs="+", type=int, choices=[SMALL, LARGE], default=[SMALL, LARGE])
    parser.add_argument("--samples", nargs="+", type=int, default=range(5))
    parser.add_argument("--release", metavar="PYTHON", help="of an environment with release 0.2.0")
    parser.add_argument("--mljar", metavar="PYTHON", help="of an environment with mljar-supervised")
    options = parser.parse_args(arguments)
    if options.quick:
        options.datasets, options.sizes, options.samples = [QUICK_TABLE], [SMALL], [0]
    interpreters = {"release": options.release, "mljar": options.mljar}
    missing = [method for method in options.methods if interpreters.get(method.partition("_")[0], "") is None]
    for method in missing:
        print(f"Not run: {method}, which needs --{method.partition('_')[0]} PYTHON.")
    jobs = [
        {"method": method, "dataset": name, "size": size, "sample": sample_index}
        for sample_index in options.samples
        for size in options.sizes
        for name in options.datasets
        for method in options.methods
        if method not in missing and is_applicable(method, name, size)
    ]
    path = get_output_directory(options, Path(__file__).parent) / "results.csv"
    results = run_jobs(path, jobs, run_method, shared=interpreters, **get_run_options(options))
    publish_tables(build_tables(results), path.with_name("results.md"))


if __name__ == "__main__":
    main()
