"""What all commands have in common: their options, their help, and how they show a result."""

import inspect
import io
import json
import logging
import re
import shlex
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from typer.main import get_command
from typer.testing import CliRunner

import synthehr
from benchmarks.commands import STEPS
from synthehr.cli import console, options
from synthehr.cli.commands import fidelity, generate, import_, outcome, predict, synthesis
from synthehr.cli.main import app
from synthehr.cli.result import for_run, suggest
from synthehr.conventions import DEFAULT_RUN
from synthehr.progress import track

ROOT = Path(__file__).parents[2]
TOP = get_command(app).commands
COMMANDS = {name: command for name, command in TOP.items() if name != "federate"}
COMMANDS |= {f"federate {name}": command for name, command in TOP["federate"].commands.items()}


def flags(name):
    return {flag for option in COMMANDS[name].params for flag in (*option.opts, *option.secondary_opts)}


def test_an_option_takes_the_same_kind_of_value_in_every_command():
    kinds = defaultdict(set)
    for command in COMMANDS.values():
        for option in command.params:
            assert option.help or option.metavar.rstrip(".") in command.help, (command.name, option.name)
            kinds[option.opts[0]].add(option.metavar)
    assert {flag for flag, metavars in kinds.items() if len(metavars) > 1} == {"--out", "--synthetic"}
    assert all("--json" in flags(name) for name in COMMANDS)


@pytest.mark.parametrize("command", ["", "federate", "generate"])
def test_help_is_whole_on_a_narrow_terminal(command):
    text = CliRunner().invoke(app, [*command.split(), "--help"], terminal_width=78).stdout
    assert "Usage:" in text and "\\[" not in text
    assert not re.search(r"^  \w+  .*\.\.\.$", text, re.M)
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("function", "groups"),
    [
        ("import_tables", [import_.ImportOptions]),
        ("Training", [options.PeopleOptions, generate.ModelOptions]),
        ("audit_cohort", [options.OutsideCohortOptions]),
        ("score_fidelity", [options.OutsideCohortOptions, options.UsefulnessOptions]),
        ("sweep_temperatures", [fidelity.SweepOptions, options.UsefulnessOptions]),
        ("predict_outcomes", [predict.QuestionOptions, predict.CaseOptions, predict.MethodOptions]),
        ("explain", [predict.QuestionOptions]),
        ("study", [synthesis.StudyOptions]),
        ("outcome_task", [outcome.OutcomeOptions]),
        ("Federation", [outcome.FederationOptions]),
        ("simulate_outcomes", [outcome.StartOptions, options.PeopleOptions]),
        ("coordinate_outcomes", [outcome.StartOptions]),
        ("join_outcomes", [options.PeopleOptions]),
    ],
)
def test_the_api_takes_each_option_with_the_default_that_help_shows(function, groups):
    parameters = inspect.signature(getattr(synthehr, function)).parameters
    for field in (field for group in groups for field in fields(group)):
        default = parameters[field.name].default
        if field.default:
            assert field.default == (",".join(map(str, default)) if isinstance(default, tuple) else default)


def test_the_manual_and_the_benchmark_use_options_that_exist():
    pages = [page.read_text(encoding="utf-8").replace("\\\n", " ") for page in ROOT.glob("docs/*.md")]
    text = "\n".join([*pages, *(f"synthehr {step.command}" for step in STEPS.values())])
    used = re.findall(rf"synthehr ({'|'.join(COMMANDS)}) ([^`#&\n]*)", text)
    assert len(used) > 50
    assert not [
        (name, flag) for name, rest in used for flag in re.findall(r"--[\w-]+", rest) if flag not in flags(name)
    ]


@given(st.text(min_size=1))
def test_a_suggested_command_survives_the_shell(name):
    words = shlex.split(suggest("predict", run=Path("in") / name, code=[name, "B"], data=None))
    assert words == ["synthehr", "predict", "--run", str(Path("in") / name), "--code", name, "--code", "B"]


def test_a_remedy_names_the_run_that_it_is_about():
    remedy = "Train again (`synthehr train --retrain`)."
    assert for_run([remedy], Path(r"my \1")) == [r"Train again (`synthehr train --run 'my \1' --retrain`)."]
    assert for_run([remedy], DEFAULT_RUN) == [remedy]


def test_json_is_alone_on_stdout_and_paths_are_quoted(tmp_path):
    (tmp_path / "e.csv").write_text("subject_id,time,code\n1,2020-01-31,A\n")
    out = tmp_path / "my meds; $x"
    result = CliRunner().invoke(app, ["import", str(tmp_path / "e.csv"), "--out", str(out), "--json"])
    assert json.loads(result.stdout)["events"] == 1
    assert shlex.split(result.stderr.splitlines()[-1]) == ["Next:", "synthehr", "generate", "--data", str(out)]


def test_progress_shows_on_a_terminal_only_inside_the_block(monkeypatch, caplog):
    screen, log = io.StringIO(), logging.getLogger("synthehr.work")
    monkeypatch.setattr(console, "console", Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"}))
    with synthehr.show_progress(), track("Counting", 2):
        log.info("inside")
    with track("Unwatched", 2):
        log.warning("outside")
    assert re.findall("Counting|inside|Unwatched|outside", screen.getvalue())[:2] == ["Counting", "inside"]
    assert not re.search("Unwatched|outside", screen.getvalue())
    assert caplog.messages == ["outside"]
