"""Every command, option and Python name that synthehr 0.1.0 documented still exists.

`documented_names.json` lists them. Its `keywords` are all that 0.1.0 took, since its manual promises one for each
option. Its `positional` arguments and its `results` are those that the manual shows.
"""

import inspect
import json
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from types import NoneType
from typing import get_args, get_type_hints

import pytest

NAMES = json.loads((Path(__file__).parent / "documented_names.json").read_text())


def find(name):
    module, _, attribute = f"synthehr.{name}".rpartition(".")
    return pkgutil.resolve_name(f"{module}:{attribute}")


def returned_by(function):
    return get_type_hints(function)["return"]


def type_of(owner, attribute):
    """Return the type of a field, a property or a method's result. Of a container, return that of its entries."""
    if attribute in (fields := get_type_hints(owner)):
        found = fields[attribute]
    else:
        member = getattr(owner, attribute)
        found = returned_by(getattr(member, "fget", None) or getattr(member, "func", member))
    while inner := [each for each in get_args(found) if each not in (NoneType, ...)]:
        found = inner[-1]
    return found


@pytest.mark.parametrize("command", NAMES["commands"])
def test_a_command_has_its_options(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [*command.split(), "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("synthehr.cli", run_name="__main__")
    assert ended.value.code == 0
    # Only the left column counts: a description may name an option that is gone.
    listed = re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", capsys.readouterr().out, re.MULTILINE)
    assert set(NAMES["commands"][command]) <= set(re.findall(r"-[\w-]+", " ".join(listed)))


def test_the_python_names_exist():
    for name in NAMES["python"]:
        assert find(name) is not None, name


@pytest.mark.parametrize("name", NAMES["keywords"])
def test_a_function_takes_its_keywords(name):
    inspect.signature(find(name)).bind(**dict.fromkeys(NAMES["keywords"][name]))


@pytest.mark.parametrize("name", NAMES["positional"])
def test_a_function_takes_its_arguments_in_order(name):
    shown = NAMES["positional"][name]
    assert inspect.signature(find(name)).bind_partial(*shown).arguments == dict(zip(shown, shown, strict=True))


@pytest.mark.parametrize("name", NAMES["results"])
def test_a_result_has_its_attributes(name):
    for path in NAMES["results"][name]:
        owner = returned_by(find(name))
        for attribute in path.split("."):
            owner = type_of(owner, attribute)
