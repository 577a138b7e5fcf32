"""The `repair` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..utils.schemas import get_parameter_schemas
from ..workflow import SYNTHETIC_COLUMN
from . import options
from .console import print_note, print_result

_SIZE_OPTIONS = ["imbalance_repair_level", "bias_repair_level", "sampling_strategy", "replacement"]
_SAMPLER_OPTIONS = [*_SIZE_OPTIONS, "method", "combine", "k_neighbors", "neighbors", "random_state"]
_METHODS_WITHOUT_ROWS = ("weight", "relabel")


def _add_repair_arguments(parser: ArgumentParser) -> None:
    options.add_table_options(parser, policy=False)
    options.add_output_options(parser, column=SYNTHETIC_COLUMN, meaning="the mark of synthetic rows")
    schema = get_parameter_schemas("orbis")["method"]
    method = {
        "choices": [name for name in schema["enum"] if name not in _METHODS_WITHOUT_ROWS],
        "help": schema["description"].partition("; 'weight'")[0] + ".",
    }
    group = parser.add_argument_group("the repair")
    options.add_schema_options(group, "orbis", _SAMPLER_OPTIONS, method=method)
    options.add_reader_options(parser)


def _run_repair(arguments: Namespace) -> None:
    from ..files.writing import check_format, write_table
    from ..workflow.output_tables import build_repaired_table, check_new_columns
    from ..workflow.preparation import prepare_dataset
    from .inputs import read_input

    parameters = options.get_option_values(arguments, _SAMPLER_OPTIONS, "orbis")
    path, column = Path(arguments.out), arguments.column
    check_format(path)
    table = read_input(arguments)
    check_new_columns([column], list(table.frame.columns))
    dataset = prepare_dataset(**table.get_dataset_arguments(), test_size=None, for_evaluation=False)
    rows = table.frame.loc[dataset.table.index]
    repaired, sizes = build_repaired_table(dataset, rows, table.raw, path, column, parameters)
    write_table(repaired, path)
    synthetic_count = repaired[column].sum()
    print_result(sizes.to_string())
    print_result(
        f"\nWrote {len(repaired) - synthetic_count:,} real and {synthetic_count:,} synthetic rows to {path}."
    )
    print_note("Synthetic rows are made from real ones. They are not anonymous.")


REPAIR = options.Command(
    _add_repair_arguments,
    _run_repair,
    description="""\
Write the table with synthetic rows that repair imbalance and bias. Real rows come first, and a
column marks the others. Synthetic rows are made from real ones and are not anonymous.""",
    examples="""examples:
  lale-orbis repair --dataset loans --out repaired.csv
  lale-orbis repair loans.xlsx --target decision --favorable approved --protected sex=Male \\
      --bias-repair-level 1 --method crossover --out repaired.xlsx

Repair only rows for training: a model must be tested on real rows that were set aside first.""",
)
