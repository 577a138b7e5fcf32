import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"


@pytest.mark.parametrize("name", ["quick_start", "lale_operators", "rq3"])
def test_a_notebook_runs_and_draws(name):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    if "visualize" in str(notebook.cells) and not shutil.which("dot"):
        pytest.skip("needs Graphviz's dot")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": FOLDER}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
