"""Bazel's visibility says which folder may depend on which. This holds the imports to those dependencies."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "treadle"
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("*/BUILD"))


def imported_folders(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module == "treadle":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom | ast.Import):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from ([*module.split("."), "treadle"][1] for module in modules if module.split(".")[0] == "treadle")


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_just_what_it_depends_on(folder):
    deps = re.search(r"deps = \[(.*?)\]", (PACKAGE / folder / "BUILD").read_text(), re.DOTALL)
    declared = set(re.findall(r'"//npu/treadle/(\w+)"', deps[1] if deps else ""))
    imported = {each for path in (PACKAGE / folder).rglob("*.py") for each in imported_folders(path.read_text())}
    assert imported - {folder} == declared


def test_only_the_packages_own_file_lies_loose():
    assert [path.name for path in PACKAGE.glob("*.py")] == ["__init__.py"]
    assert sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py")) == FOLDERS


def test_an_import_is_seen_wherever_it_stands():
    source = "import treadle\ndef late():\n  from treadle import cli\n  import treadle.model.spec, treadle_common"
    assert [*imported_folders(source)] == ["treadle", "cli", "model"]
