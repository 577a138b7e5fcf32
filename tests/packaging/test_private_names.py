"""Other libraries' private and deprecated interfaces."""

import ast
import re
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "lale_orbis"
MODULE_BY_LIBRARY = {"sklearn": "utils/sklearn_private.py", "lale": "operators/lale_private.py"}
# Public in namedtuple and IPython, or a suffix of our own names.
EXEMPT_NAMES = {"_replace", "_asdict", "_fields", "_repr_html_", "_score"}


@cache
def list_library_names():
    """List the private names that scikit-learn and Lale define."""
    paths = [path for name in MODULE_BY_LIBRARY for path in Path(find_spec(name).origin).parent.rglob("*.py")]
    text = "".join(path.read_text("utf-8") for path in paths if "tests" not in path.parts)
    return set(re.findall(r"(?:def |class |self\.)(_[A-Za-z]\w+)", text))


def find_foreign_names(sources):
    """Return (file, name) for each private name that is imported, or is not both defined and read here.

    A name that is only read is a library's attribute, and a method that is only defined is a library's hook.
    """
    imported, defined, methods, read = set(), set(), set(), set()
    for file, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.ImportFrom(level=0):
                    imported |= {(file, f"{node.module}.{alias.name}") for alias in node.names}
                case ast.Import():
                    imported |= {(file, alias.name) for alias in node.names}
                case ast.Constant(str(text)) if re.fullmatch(r"[\w.:]+", text):
                    imported.add((file, text))
                    read.add((file, text))
                case ast.Attribute(ctx=ast.Load()):
                    read.add((file, node.attr))
                case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.FunctionDef():
                    defined.add(node.name)
                case ast.ClassDef():
                    methods |= {(file, item.name) for item in node.body if isinstance(item, ast.FunctionDef)}
    own_names = EXEMPT_NAMES | (defined & {name for _, name in read})
    names = {(file, name) for file, name in read | methods if name in list_library_names()}
    lale_modules = r"lale\.(helpers|search)\b"  # Undocumented, though not named as private.
    private_path = re.compile(rf"((sklearn|lale)(\.\w+)*)?[.:]_[A-Za-z]|{lale_modules}")
    paths = {(file, path) for file, path in imported if private_path.match(path)}
    return paths | {(file, name) for file, name in names if name not in own_names}


def test_private_names_are_in_one_module_for_each_library():
    sources = {
        path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
    }
    for library, file in MODULE_BY_LIBRARY.items():
        paths = [name for _, name in find_foreign_names({file: sources.pop(file)}) if "." in name]
        assert all(path.startswith(library) for path in paths)
    assert not find_foreign_names(sources)


@pytest.mark.parametrize(
    "source",
    [
        "from sklearn.utils import _safe_indexing",
        "import sklearn.tree._tree",
        "resolve_name('sklearn.svm._classes:SVC')",
        "operator.class_name().endswith('._NoOpImpl')",
        "operator._impl",
        "getattr(estimator, '_metadata_request')",
        "class Scorer:\n def _accept_sample_weight(self): ...",
    ],
)
def test_each_kind_of_private_use_is_detected(source):
    assert len(find_foreign_names({"module.py": source})) == 1


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_deprecated_call_from_the_package_fails_a_test(category):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, "scorers.py", 1, module="lale_orbis.metrics.scorers")
