"""Select 2%, 10% and 60% of each large table's unseen rows, after training on up to 20,000."""

from pathlib import Path

from ..markdown import publish_tables
from ..runner import create_argument_parser, get_output_directory, get_run_options, run_jobs
from ..samples import LARGE_TABLES, QUICK_TABLE
from .methods import METHODS, run_method
from .tables import build_tables


def main(arguments=None):
    parser = create_argument_parser(__doc__, n_jobs=1)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--datasets", nargs="+", choices=LARGE_TABLES, default=LARGE_TABLES)
    parser.add_argument("--samples", nargs="+", type=int, default=range(3))
    options = parser.parse_args(arguments)
    jobs = [
        {"method": method, "dataset": name, "sample": sample_index}
        for sample_index in ([0] if options.quick else options.samples)
        for name in ([QUICK_TABLE] if options.quick else options.datasets)
        for method in options.methods
    ]
    path = get_output_directory(options, Path(__file__).parent) / "results.csv"
    publish_tables(
        build_tables(run_jobs(path, jobs, run_method, **get_run_options(options))),
        path.with_name("results.md"),
    )


if __name__ == "__main__":
    main()
