"""The definition of a subcommand, the options that several share, and options generated from schemas."""

from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from ..utils.schemas import check_parameters, get_parameter_schemas
from .console import get_option_name

READER_OPTIONS = ("sheet", "header_row", "separator", "encoding", "decimal", "date_order", "last_year")
TABLE_FILE_HELP = "a CSV, xlsx, Parquet or other file with a table"
COLUMN_LIST: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "COLUMN", "default": []}


class Command(NamedTuple):
    """A subcommand. `run` returns the exit status, or None for 0.

    Unless they are given again, `resumed_options` take their values from the unfinished run in --out.
    """

    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int | None]
    description: str
    examples: str
    resumed_options: Sequence[str] = ()


def parse_fraction(text: str) -> float:
    """Parse a fraction of the rows, written as 0.05 or 5%."""
    digits = text.strip().replace(",", ".")
    try:
        value = round(float(digits[:-1]) / 100, 12) if digits.endswith("%") else float(digits)
    except ValueError:
        value = 0
    if not 0 < value < 1:
        raise ArgumentTypeError(f"{text!r} is not a share between 0 and 1. Write it like 0.25 or 25%.")
    return value


def parse_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a count. Give a whole number from 1, in digits alone.")
    return int(text)


# The options that accept fewer forms than their parameter, or have another default.
_OPTION_OVERRIDES: dict[str, dict[str, Any]] = {
    "random_state": {"default": 0, "help": "The same seed gives the same result."},
    "selection_rate": {"type": parse_fraction, "metavar": "R"},
    "cv": {"help": "The number of folds, stratified by group and class."},
    "scheduler": {"help": "The address of a Dask scheduler to run on.", "metavar": "ADDRESS"},
    "costs": {"help": "For --performance cost: the cost of a wrong favorable decision, and of the reverse."},
    "progress": {"help": "Show a progress bar. The default shows one on a terminal."},
}
_ARGUMENT_TYPES = {"integer": (int, "N"), "number": (float, "X"), "string": (str, "TEXT")}


class ChoiceListAction(Action):
    """Collects distinct names, separated by spaces or commas. If `allowed` is given, they must be in it."""

    def __init__(self, *flags: Any, allowed: Iterable[str] = (), **options: Any) -> None:
        super().__init__(*flags, **options)
        self.nargs = "+"
        self.allowed = list(allowed)

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: Any = None) -> None:
        names = ",".join(values).lower().replace(",", " ").split()
        if not names or (self.allowed and not set(names) <= set(self.allowed)):
            allowed = ", ".join(self.allowed) or "the names"
            parser.error(f"{flag} takes some of {allowed}, not {' '.join(values)!r}.")
        previous = [] if getattr(namespace, self.dest) is self.default else getattr(namespace, self.dest)
        setattr(namespace, self.dest, list(dict.fromkeys(previous + names)))


def add_option(group: Any, usage: str, help_text: str, **settings: Any) -> None:
    """Add an option as `usage` shows it: "--flag", "--flag VALUE", or "--flag COLUMN..." for a list."""
    flag, _, metavar = usage.partition(" ")
    implied = {"": {"action": "store_true"}, "COLUMN...": COLUMN_LIST}.get(metavar, {"metavar": metavar})
    group.add_argument(flag, help=help_text, **implied | settings)


def _reject_search_option(text: str) -> NoReturn:
    raise ArgumentTypeError("this command does not support it. Omit it, or use the search command.")


def add_table_options(parser: ArgumentParser, *, features: bool = True, policy: bool = True) -> None:
    """Add the options for the table, its label and its groups; with `features`, also --drop and --keep."""
    parser.usage = (
        "%(prog)s DATA --target COLUMN --favorable VALUE --protected GROUP [options]\n"
        "       %(prog)s --dataset NAME [options]"
    )
    parser.add_argument("data", nargs="?", metavar="DATA", help=TABLE_FILE_HELP)
    add = partial(add_option, group := parser.add_argument_group("the table"))
    repeatable = partial(add, action="append", default=[])
    add("--dataset NAME", "a named table, such as loans or adult, in place of DATA and its options")
    add("--target COLUMN", "the column with the outcome")
    add("--favorable VALUE", "the favorable outcome; also 'a,b', '1..3' or, for an amount, '2000..'")
    repeatable("--unfavorable VALUE", "the unfavorable outcomes; rows with any other are left out")
    repeatable(
        "--protected GROUP",
        "an attribute and its reference group: sex=Male, race=White,Asian, 'age>=25' or age=25..60; "
        "a bare name makes each value a group; repeat for several attributes",
    )
    repeatable("--monitored GROUP", "compare the reference group with this group only, such as race=Black")
    if policy:
        add("--one-sided COLUMN...", "attributes whose reference group may have the lower rate")
    else:
        for flag in "--one-sided", "--require", "--cost-columns", "--text":
            parser.add_argument(flag, nargs="+", type=_reject_search_option, help=SUPPRESS)
    add_unknown_option(group)
    add("--weights COLUMN", "a column of sample weights")
    add("--categorical COLUMN...", "columns whose numbers are category codes")
    if features:
        add("--drop COLUMN...", "columns to leave out")
        add(
            "--keep COLUMN...",
            "columns to use even if they look like identifiers, leak a group or hold dates",
        )


def add_unknown_option(group: Any) -> None:
    help_text = "a value that means 'not known', such as sex=3; a bare VALUE must be in one protected column"
    add_option(group, "--unknown COLUMN=VALUE", help_text, action="append", default=[])


def add_probabilities_option(parser: ArgumentParser) -> None:
    parser.add_argument_group("estimated groups").add_argument(
        "--probabilities",
        action="append",
        nargs="+",
        metavar=("ATTRIBUTE", "GROUP=COLUMN"),
        help="an attribute that is known only as probabilities of membership, in place of --protected or "
        "beside it: race White=p_white Black=p_black; for --one-sided, the first is the reference group",
    )


def add_row_options(parser: ArgumentParser) -> None:
    """Add the options of a command that trains: for unlabeled rows, persons and reading the file."""
    group = parser.add_argument_group("rows without an outcome (they do not train, but count in rates)")
    add_option(group, "--drop-unlabelled", "leave them out altogether")
    add_person_options(parser)
    add_reader_options(parser)


def add_person_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("people with several rows (a repeating identifier is detected)")
    add = partial(add_option, group.add_mutually_exclusive_group())
    add("--person COLUMN", "the column that identifies the person")
    add("--no-person", "take no column as the person")


def add_reader_options(parser: ArgumentParser) -> None:
    add = partial(
        add_option, parser.add_argument_group("reading the file (a message says when one is needed)")
    )
    add("--sheet NAME", "the sheet of a workbook")
    add("--header-row N", "the row with the column names, from 1; 0 if none", type=int)
    add("--separator C", "the separator of a text file, or tab or space")
    add("--encoding NAME", "the encoding of a text, SAS, Stata or SPSS file")
    add("--decimal MARK", "the decimal mark, '.' or ','")
    add("--date-order {dmy,mdy}", "how to read 03/04/2024", choices=["dmy", "mdy"])
    add("--last-year YEAR", "the latest year that two digits may stand for", type=int)


def add_gate_option(group: Any) -> None:
    add_option(group, "--fail-if-not-met", "exit with 1 unless the verdict is 'met'")


def add_overwrite_option(group: Any) -> None:
    add_option(group, "--overwrite", "replace existing output")


def add_output_options(parser: ArgumentParser, column: str, meaning: str) -> None:
    group = parser.add_argument_group("the output")
    add_option(group, "--out FILE", "a .csv, .tsv, .xlsx or .parquet file", required=True)
    add_option(group, "--column NAME", f"for {meaning} (default: {column})", default=column)
    add_overwrite_option(group)


def add_schema_options(group: Any, schema: str, names: Iterable[str], **overrides: dict[str, Any]) -> None:
    """Add an option for each parameter, with its schema's help, type, choices and default."""
    for name in names:
        parameter = get_parameter_schemas(schema)[name]
        options = {
            "default": parameter["default"],
            "help": parameter["description"].partition(" A callable")[0],
        }
        options |= _convert_schema(parameter) | _OPTION_OVERRIDES.get(name, {}) | overrides.get(name, {})
        options["help"] = options["help"].replace("%", "%%")
        options["help"] = options["help"].replace("None ", "0 " if options["default"] else "The default ")
        if (default := options["default"]) is not None:
            options["help"] += f" Default: {' '.join(default) if isinstance(default, list) else default}."
        group.add_argument(get_option_name(name), dest=name, **options)


def _convert_schema(parameter: dict) -> dict[str, Any]:
    """Convert the first variant of a parameter's JSON schema to arguments of `add_argument`."""
    variant = parameter.get("anyOf", [parameter])[0]
    if "enum" in variant:
        return {"choices": variant["enum"]}
    if variant["type"] == "boolean":
        return {"action": BooleanOptionalAction}
    if variant["type"] != "array":
        return dict(zip(["type", "metavar"], _ARGUMENT_TYPES[variant["type"]], strict=True))
    item_variants = variant["items"].get("anyOf", [variant["items"]])
    if choices := [choice for item in item_variants for choice in item.get("enum", ())]:
        return {"action": ChoiceListAction, "allowed": choices, "metavar": "NAME"}
    return _convert_schema(variant["items"]) | {"nargs": variant["minItems"]}


def get_option_values(
    arguments: Namespace, names: Iterable[str], schema: str | None = None
) -> dict[str, Any]:
    """Return the values of the named options, validated against `schema` before any file is read."""
    values = {name: getattr(arguments, name) for name in names}
    if schema is not None:
        check_parameters(schema, values)
    return values
