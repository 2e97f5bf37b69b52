"""The `synthehr` program: its commands in the order of use, and how it ends on an error."""

import sys
import traceback
from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer, core

from synthehr.errors import InputError

from .command import add_command
from .commands import audit, fidelity, generate, import_, outcome, predict, synthesis
from .result import Result, Status

core.HAS_RICH = False  # or typer 0.20 loads rich for plain help too, and writes "\[default: ...]"

_ABOUT = """Make synthetic patient cohorts, audit them, and release only those that pass.

\b
On a simulated hospital:  synthehr generate && synthehr audit
On your own records:      synthehr import extract.csv --out meds
                          synthehr generate --data meds && synthehr audit
"""
_FEDERATE = """Learn across hospitals that cannot pool records.

\b
A shared outcome model:  try simulate; then keygen, coordinate, join, score.
A shared generator:      try study; then summarise, merge, pack, distil.
                         To release its cohort: clear, accept.
"""


def _group(about: str, *commands: Callable[..., Result | None]) -> Typer:
    group = Typer(
        help=about,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for command in commands:
        add_command(group, command)
    return group


app = _group(
    _ABOUT,
    import_.import_,
    generate.train,
    generate.generate,
    fidelity.fidelity,
    fidelity.sweep,
    audit.audit,
    audit.verify,
    predict.predict,
    predict.explain,
)
app.add_typer(_group(_FEDERATE, *outcome.COMMANDS, *synthesis.COMMANDS), name="federate")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"synthehr {version('synthehr')}")
        raise Exit


@app.callback()
def _start(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None: ...


def main() -> None:
    """Run the program, and turn an error into a message and an exit status."""
    try:
        app(prog_name="synthehr")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(Status.BAD_INPUT.value)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        print(f"Error: {error.strerror or error}{where}. Fix that and run the same command again.", file=sys.stderr)
        sys.exit(Status.BAD_INPUT.value)
    except Exception as error:
        # The exception's own text may quote a patient's record, so only its type and the stack are shown.
        traceback.print_tb(error.__traceback__)
        print(f"This is a bug in synthehr ({type(error).__name__}); please report the lines above.", file=sys.stderr)
        sys.exit(Status.OUR_BUG.value)
