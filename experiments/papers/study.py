"""The command-line interface and output paths shared by the studies."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from experiments import runner
from experiments.markdown import publish_tables

from .protocol import DATASETS, QUICK_DATASET

PAPERS_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class Study:
    directory: Path
    options: argparse.Namespace

    @property
    def quick(self) -> bool:
        return self.options.quick

    @property
    def datasets(self) -> list[str]:
        """The datasets that the report covers."""
        return [QUICK_DATASET] if self.quick else DATASETS

    @property
    def chosen_datasets(self) -> list[str]:
        """The datasets that `--datasets` selects for computation."""
        return [name for name in self.datasets if self.quick or name in self.options.datasets]

    def get_path(self, kind: str, name: str) -> Path:
        (self.directory / kind).mkdir(parents=True, exist_ok=True)
        return self.directory / kind / name

    def publish_table(self, name: str, table: pd.DataFrame) -> None:
        publish_tables({name: table}, self.directory / "results.md")

    def run_jobs(
        self, name: str, jobs: Sequence[runner.Job], run_job: Callable, **run_options: Any
    ) -> pd.DataFrame:
        if self.options.methods is not None:
            methods = [job.get("method", job.get("objective")) for job in jobs]
            jobs = [
                job
                for job, method in zip(jobs, methods, strict=True)
                if method in [None, *self.options.methods]
            ]
        path = self.get_path("results", f"{name}.csv")
        return runner.run_jobs(path, jobs, run_job, **runner.get_run_options(self.options), **run_options)

    def read_results(self, *names: str) -> pd.DataFrame:
        files = [self.get_path("results", f"{name}.csv") for name in names]
        if missing := [file.name for file in files if not file.exists()]:
            raise SystemExit(
                f"There is no {missing[0]} in {files[0].parent}. Run without --report-only first."
            )
        return pd.concat(map(runner.read_results, files), ignore_index=True)


def main(
    description: str | None,
    compute: Callable[[Study], None],
    report: Callable[[Study], None],
    arguments: Sequence[str] | None = None,
) -> None:
    parser = runner.create_argument_parser(description)
    parser.add_argument("--report-only", action="store_true", help="redraw from the results; fit nothing")
    parser.add_argument(
        "--datasets", nargs="+", choices=DATASETS, default=DATASETS, help="compute only these"
    )
    parser.add_argument(
        "--methods", nargs="+", help="compute only these methods or objectives, named as in the results"
    )
    options = parser.parse_args(arguments)
    study = Study(runner.get_output_directory(options, PAPERS_DIRECTORY), options)
    if not options.report_only:
        compute(study)
    report(study)
    print(f"Results, tables and figures are in {study.directory}")
