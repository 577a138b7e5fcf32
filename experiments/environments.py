"""Call a function of `contenders` in another Python environment, through a persistent subprocess."""

import os
import pickle
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


class Environment:
    """A subprocess in a temporary directory. This checkout is importable only if `with_checkout`."""

    def __init__(self, python: str, with_checkout: bool = False) -> None:
        self._directory = tempfile.TemporaryDirectory()
        shutil.copytree(Path(__file__).with_name("contenders"), Path(self._directory.name) / "contenders")
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._process = subprocess.Popen(
            [Path(python).absolute(), "-m", "contenders"],  # resolving the link would leave its environment
            cwd=self._directory.name,
            env=variables | _ONE_THREAD | ({"PYTHONPATH": str(ROOT)} if with_checkout else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        pickle.dump((module, function, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(
                f"{module}.{function} terminated {self._process.args[0]}; see stderr."
            ) from None

    def close(self) -> None:
        self._process.communicate()
        self._directory.cleanup()


@cache
def get_cached_environment(python: str) -> Environment:
    """Return the environment shared by this process's jobs; it exits with this process."""
    return Environment(python)
