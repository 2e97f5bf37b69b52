"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

import synthehr

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCES = {file: ast.parse(file.read_bytes()) for top in ("synthehr", "cli") for file in (ROOT / top).rglob("*.py")}


def imported_packages():
    for tree in SOURCES.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def loaded_by(statement):
    script = f"import sys\n{statement}\nprint(*{{name.partition('.')[0] for name in sys.modules}})"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_every_exported_name_can_be_imported():
    assert len(synthehr.__all__) > 40
    assert all(callable(getattr(synthehr, name)) for name in synthehr.__all__)


def test_each_layer_imports_only_what_it_needs():
    assert not loaded_by("import synthehr.cli.main") & {"torch", "polars", "numpy", "sklearn"}
    assert "torch" not in loaded_by("from synthehr import audit_cohort, score_fidelity, import_tables, merge_summaries")
    assert "scipy" not in loaded_by("from synthehr import verify_release")
    assert not loaded_by("import synthehr.generate.sample.engine, synthehr.generate.train.next_event") & {
        "polars",
        "scipy",
        "pydantic",
    }


def test_every_package_is_in_the_wheel():
    listed = PROJECT["tool"]["setuptools"]["packages"]
    folders = (file.parent.relative_to(ROOT) for file in SOURCES)
    assert set(listed) == {re.sub("^cli", "synthehr.cli", ".".join(folder.parts)) for folder in folders}


def test_every_package_that_we_import_is_declared_with_an_upper_bound():
    project = PROJECT["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["dp"], *extras["federated"]]
    bounded = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements if "<" in requirement}
    distributions = packages_distributions()
    outside = set(imported_packages()) - sys.stdlib_module_names - {"synthehr"}
    assert {distributions[package][0].lower().replace("_", "-") for package in outside} == bounded


def test_no_two_classes_share_a_name():
    classes = (node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_folder_has_more_than_15_modules():
    counts = Counter(file.parent for file in SOURCES if file.name != "__init__.py")
    assert [folder for folder, count in counts.items() if count > 15] == []


def test_one_module_uses_the_private_interfaces_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-z]|from torch[\w.]* import _")
    assert {file.name for file in SOURCES if private.search(file.read_text(encoding="utf-8"))} == {"torch_internals.py"}
