"""The `lale-orbis` command: parse the arguments, and dispatch to a subcommand.

A subcommand imports the library only when it runs, so that `--help` is fast.
"""

import atexit
import gc
import sys
from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from .. import __version__
from .console import EXIT_ERROR, run_with_error_handling

if TYPE_CHECKING:
    from .options import Command

# For each subcommand, the module that defines its `Command` under the name in upper case, and its summary.
_COMMANDS = {
    "search": ("search", "find the most accurate model whose decisions stay fair, and write its report"),
    "predict": ("saved_model", "decide the rows of a new file with a saved model"),
    "export": ("saved_model", "write a saved model as ONNX, or as a table of points"),
    "audit": ("audit", "compare groups in a table's labels, or in any model's decisions"),
    "repair": ("repair", "add synthetic rows that repair imbalance and bias"),
    "compare": ("comparison", "run the search and other mitigation methods on the same folds"),
    "study": ("comparison", "compare the paper's five blends of accuracy and fairness as search objectives"),
}
_EXAMPLES = """examples:
  lale-orbis search --dataset loans
  lale-orbis audit loans.xlsx --target decision --favorable approved --protected sex=Male
  lale-orbis search loans.xlsx --target decision --favorable approved --protected sex=Male --out run
  lale-orbis predict run/model.skops applicants.csv --out decisions.csv

Each command has its own --help."""

# An argument with one of these metavars is an input file, unless it is in `_OUTPUT_OPTIONS`.
_FILE_METAVARS = ("DATA", "MODEL", "FILE")
_OUTPUT_OPTIONS = ("out", "html")
# Packages that our dependencies import when they load, but that these commands rarely or never use.
_SCIPY_IMPORTS = ["numpy.f2py", "numpy.testing", "scipy.stats"]
_DEFERRED_IMPORTS = {"predict": _SCIPY_IMPORTS, "search": [*_SCIPY_IMPORTS, "sklearn.datasets"]}
_DEFERRED_FUNCTIONS = {"scipy.stats": ["rankdata", "gmean"]}  # scikit-learn imports these by name


class _StoreOnce(Action):
    """Replaces argparse's default action, which silently keeps the last of several values."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: Any = None) -> None:
        stored_options = vars(namespace).setdefault("_stored_options", set())
        if self in stored_options:
            parser.error(f"{flag} was given twice, but takes one value. Run the command once for each value.")
        stored_options.add(self)
        setattr(namespace, self.dest, values)


class _CommandParser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=RawDescriptionHelpFormatter, **options)
        for action_name in (None, "store"):
            self.register("action", action_name, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_ERROR, f"Error: {message}\nSee '{self.prog} --help'.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in the process's arguments, and return its exit status.

    >>> main(["audit", "--dataset", "loans", "--fail-if-not-met"])  # doctest: +ELLIPSIS
    Verdict on the outcomes: not met...
    1
    """
    if argv is None:
        # Most objects in this process belong to libraries, so garbage collection only slows a short run.
        gc.set_threshold(1_000_000)  # above the count that the imports create
        gc.callbacks.append(lambda *_: gc.set_threshold(100_000))
        atexit.register(gc.freeze)
    first_argument, *other_arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    description = "Classifiers whose decisions stay fair on unseen people, with the evidence."
    parser = _CommandParser(prog="lale-orbis", description=description, epilog=_EXAMPLES)
    parser.add_argument("--version", action="version", version=f"lale-orbis {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary)
        if name == first_argument:
            command = getattr(import_module(f"{__name__}.{module_name}"), name.upper())
            subparser.description, subparser.epilog = command.description, command.examples
            command.add_arguments(subparser)
            deferred = _DEFERRED_IMPORTS.get(name, []) if argv is None else []  # only in our own process
            run_command = partial(_run_command, command, subparser, other_arguments, deferred)
            return run_with_error_handling(run_command, subparser.parse_args(other_arguments or ["--help"]))
    parser.parse_args([first_argument, *other_arguments])  # prints the help, the version or an error
    return EXIT_ERROR


def _run_command(
    command: Command, parser: ArgumentParser, argv: list[str], deferred: list[str], arguments: Namespace
) -> int | None:
    """Run `command` with the settings of the run that it resumes, and with its input files protected."""
    from ..files.filesystem import check_not_input, protect_inputs

    if command.resumed_options and arguments.out is not None and not arguments.overwrite:
        from ..workflow.run_directory import read_unfinished_settings

        # An option that is given replaces its recorded value, to which argparse would append.
        names = [
            name for name in command.resumed_options if getattr(arguments, name) == parser.get_default(name)
        ]
        parser.set_defaults(**read_unfinished_settings(arguments.out, names))
        arguments = parser.parse_args(argv)
    input_paths, output_paths = _collect_paths(parser, arguments)
    with protect_inputs(input_paths):
        for path in output_paths:
            check_not_input(path)
            if not arguments.overwrite and path.is_file() and path.stat().st_size:
                raise FileExistsError(
                    f"{path} exists, and was not changed. Choose another name, or add --overwrite."
                )
        for name in deferred:
            _defer_import(name)
        return command.run(arguments)


def _defer_import(name: str) -> None:
    """Make `import name` return a placeholder, which loads the package when an attribute is first read.

    `importlib.util.LazyLoader` does not serve, because the import statement itself triggers it.
    """
    if (spec := find_spec(name)) is None or name in sys.modules:
        return
    parent_name, _, child_name = name.rpartition(".")
    placeholder: Any = module_from_spec(spec)

    def load_attribute(attribute: str) -> Any:
        if attribute.startswith("__") and attribute not in ("__path__", "__all__"):
            raise AttributeError(attribute)
        if sys.modules.get(name) is placeholder:
            del sys.modules[name]
        return getattr(import_module(name), attribute)

    def call_function(function_name: str, /, *args: Any, **kwargs: Any) -> Any:
        return load_attribute(function_name)(*args, **kwargs)

    placeholder.__getattr__, sys.modules[name] = load_attribute, placeholder
    # The import of a submodule iterates over the path, and so loads the package first.
    placeholder.__path__ = chain.from_iterable(map(load_attribute, ["__path__"]))
    for function_name in _DEFERRED_FUNCTIONS.get(name, ()):
        setattr(placeholder, function_name, partial(call_function, function_name))
    if parent_name:
        setattr(sys.modules[parent_name], child_name, placeholder)


def _collect_paths(parser: ArgumentParser, arguments: Namespace) -> tuple[list[Path], list[Path]]:
    """Return the input files and the output files that `arguments` name."""
    paths = {
        action.dest: Path(value).expanduser()
        for action in parser._actions
        if action.metavar in _FILE_METAVARS and (value := getattr(arguments, action.dest))
    }
    output_paths = [paths.pop(name) for name in _OUTPUT_OPTIONS if name in paths]
    if dataset_name := vars(arguments).get("dataset"):
        from ..datasets import get_local_path

        paths |= {"dataset": path} if (path := get_local_path(dataset_name)) else {}
    return list(paths.values()), output_paths
