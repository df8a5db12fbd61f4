"""Static checks of the design: the direction of imports."""

import ast
from importlib.util import resolve_name

import pytest

from ipt_tools.tests.helpers import ROOT

EXPERIMENTS_DIRECTORY = ROOT / "ipt_tools" / "experiments"


def list_imports(path):
    """Return the absolute, dotted name of each module or object that the file at `path` imports."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def test_ipt_never_names_the_tools():
    assert "ipt_tools" not in (ROOT / "ipt.py").read_text("utf-8")


def find_imported_parts(pattern):
    """Return the modules and subpackages of `experiments` that its files at `pattern` import."""
    parts = set()
    for path in EXPERIMENTS_DIRECTORY.glob(pattern):
        for name in list_imports(path):
            if name.startswith("ipt_tools.experiments."):
                parts.add(name.split(".")[2])
    return parts


def test_experiments_data_imports_no_other_part_but_versions():
    assert find_imported_parts("data/**/*.py") == {"data", "versions"}


@pytest.mark.parametrize(
    ("pattern", "later_parts"),
    [("*.py", {"execution", "reporting"}), ("execution/**/*.py", {"reporting"})],
)
def test_experiments_import_no_later_part_of_the_pipeline(pattern, later_parts):
    imported_parts = find_imported_parts(pattern)
    assert "data" in imported_parts  # The search finds imports.
    assert imported_parts & later_parts == set()
