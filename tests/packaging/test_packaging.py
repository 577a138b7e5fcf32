"""The wheel, the declared dependencies and the import layers."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_wheel_contains_the_files_for_a_search_and_its_report(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site" / "lale_orbis" / "py.typed").exists()
    assert "Apache License" in next(tmp_path.glob("site/*.dist-info/licenses/LICENSE")).read_text()
    code = (
        "import sys, lale_orbis.cli; print(lale_orbis.__file__);"
        "sys.exit(lale_orbis.cli.main('search --dataset loans --max-evals 2 --n-jobs 1 --out run'.split()))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert stdout.startswith(str(tmp_path / "site"))
    assert (tmp_path / "run" / "report.html").exists()


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {name: lines for name, lines in project["optional-dependencies"].items() if name != "test"}
    declared = {
        Requirement(line).name for lines in [project["dependencies"], *extras.values()] for line in lines
    }
    imported = set()
    for path in (ROOT / "lale_orbis").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    # The dask extra installs distributed. The others are imported only when a caller passes their objects.
    exempt = {"distributed", "polars", "catboost", "xgboost"}
    libraries = imported - sys.stdlib_module_names - exempt - {"lale_orbis"}
    providers = packages_distributions() | {"tensorflow": ["tensorflow-cpu"]}
    assert "markupsafe" in libraries
    assert not [
        name for name in libraries if not declared & set(map(canonicalize_name, providers.get(name, [name])))
    ]


def build_import_graph():
    """Map each module to the package's modules that it imports, including inside functions."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "lale_orbis").rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                qualified_names = [f"{source}.{alias.name}" for alias in node.names]
                imports[module] |= {name if name in paths else source for name in qualified_names} & set(
                    paths
                )
    return imports


def test_imports_follow_the_documented_layers_without_cycles():
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / "architecture.md").read_text(), flags=re.MULTILINE)
    layers = {package: depth for depth, row in enumerate(rows) for package in re.findall(r"\w+", row)}
    layers |= {"": -1, "__main__": len(rows)}

    def get_layer(module):
        return layers[f"{module}.".split(".")[1]]

    imports = build_import_graph()
    assert "lale_orbis.classifiers.base" in imports["lale_orbis.search.estimator"]
    assert not [
        (module, other)
        for module in imports
        for other in imports[module]
        if get_layer(other) > get_layer(module)
    ]
    TopologicalSorter(imports).prepare()  # Raises CycleError on an import cycle.
