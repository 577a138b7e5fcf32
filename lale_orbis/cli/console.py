"""Print results to standard output, print notes and errors to standard error, and set the exit status."""

import io
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable

from ..utils.errors import Note, Parameter, ParameterError, preserve_warning_filters

EXIT_NOT_MET, EXIT_ERROR, EXIT_INTERRUPTED = 1, 2, 130

# The options whose name differs from that of their parameter.
_OPTION_NAMES = {
    "random_state": "seed",
    "output_directory": "out",
    "categorical_features": "categorical",
    "kinds": "categorical",
    "sample_weight": "weights",
    "sample_costs": "cost_columns",
    "text_features": "text",
    "eligibility": "require",
    "y_true": "target",
    "y_pred": "predictions",
    "people": "person",
    "keep_features": "keep",
    "monotonic_cst": "increasing",
    "favorable_labels": "favorable",
    "unfavorable_labels": "unfavorable",
    "protected_attributes": "protected",
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def get_option_name(parameter: str) -> str:
    return "--" + _OPTION_NAMES.get(parameter, parameter).replace("_", "-")


def _format_option(parameter: Parameter) -> str:
    option, value = get_option_name(parameter.name), parameter.value
    if value is False:
        return option.replace("--", "--no-")
    if value is ... or value is True:
        return option
    return " ".join([option, *map(str, value if isinstance(value, list | tuple) else [value])])


def _format_message(message: object) -> str:
    """Format a note, a warning or an error, with its parameters written as command-line options."""
    if isinstance(message, Warning) and message.args:
        message = message.args[0]
    return (
        message.format_message(_format_option) if isinstance(message, Note | ParameterError) else str(message)
    )


def print_result(text: str) -> None:
    print(_remove_control_characters(text))


def print_note(note: object) -> None:
    print(_remove_control_characters(f"Note: {_format_message(note)}"), file=sys.stderr)


def _remove_control_characters(text: str) -> str:
    """Prevent values from a file from injecting terminal escape sequences."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def run_with_error_handling(run: Callable[[Namespace], int | None], arguments: Namespace) -> int:
    """Run a command, printing warnings as notes and any exception as a short message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with (
            preserve_warning_filters(),
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ):
            warnings.simplefilter("ignore", SyntaxWarning)  # from compiling a dependency
            warnings.showwarning = lambda message, *args, **kwargs: print_note(message)
            status = run(arguments) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_ERROR
    except Exception as error:
        if os.environ.get("LALE_ORBIS_TRACEBACK"):
            raise
        print(_remove_control_characters(f"Error: {_describe_error(error, arguments)}"), file=sys.stderr)
        return EXIT_ERROR


def _describe_error(error: Exception, arguments: Namespace) -> str:
    message = (
        _format_message(error) if isinstance(error, ParameterError) else " ".join(str(error).splitlines())
    )
    if isinstance(error, MemoryError):
        remedy = ", or --n-jobs 1" if "n_jobs" in arguments else ""
        return f"Out of memory. Use fewer rows or columns{remedy}.\n{message}".strip()
    if isinstance(error, ValueError | OSError | ImportError):
        return message
    return f"{type(error).__name__}: {message}\nThis is unexpected. Set LALE_ORBIS_TRACEBACK=1 for details."
