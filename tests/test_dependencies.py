import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
ZSTANDARD = {"compression", "backports"}  # Python has the first from 3.14 on


def imported_names():
    for path in ROOT.glob("proxy/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = [node.module] if isinstance(node, ast.ImportFrom) else []
                yield from (".".join([*start, alias.name]) for alias in node.names)


def test_the_declared_libraries_are_those_that_are_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["postgres"]
    declared = {re.match(r"[\w.-]+", requirement)[0] for requirement in requirements}
    packages = {name.partition(".")[0] for name in imported_names()}
    packages -= {
        "proxy",
        "opentelemetry",
        *ZSTANDARD,
        *sys.stdlib_module_names,
    }  # many distributions share the second
    distributions = packages_distributions()
    imported = {distributions[package][0].lower().replace("_", "-") for package in packages}
    assert imported == declared - {"backports.zstd"}


def test_no_private_name_is_imported():
    assert [name for name in imported_names() if re.search(r"\._[^_]", name)] == []
