"""Options that several commands take, and groups of them. Each means the same wherever it appears."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

RunFolder = Annotated[Path, Option("--run", metavar="DIR", help="The run folder: model, reports and release.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object on stdout.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Seed for every random choice.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where the model runs.")]
OutFile = Annotated[Path, Option(metavar="FILE", help="The new file to write.")]
OutFolder = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]

# Data
Data = Annotated[Path, Option(metavar="MEDS", help="Patient records.")]
RunData = Annotated[
    Path | None,
    Option(
        metavar="MEDS",
        help="Patient records, as MEDS or one event table.  [default: the run's own, or else the simulated hospital]",
    ),
]
Histories = Annotated[Path | None, Option(metavar="MEDS", help="Patient records.  [default: the run's own]")]
ProfileFile = Annotated[
    Path | None, Option("--profile", metavar="FILE", help="TOML file that says which codes mean sex, admission, etc.")
]
PersonMap = Annotated[
    Path | None, Option(metavar="FILE", help="Table of subject_id and person, where a person has several subjects.")
]
ExcludeCode = Annotated[
    list[str] | None, Option(metavar="CODE_PREFIX", help="Leave out events with such a code. Repeatable.")
]
ExcludePatients = Annotated[Path | None, Option(metavar="FILE", help="Leave out the patients whose ids it lists.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of an event table, a person map and an opt-out list.  [default: utf-8]")
]
AllowCode = Annotated[
    list[str] | None, Option(metavar="CODE", help="Keep this code although it looks like an identifier. Repeatable.")
]
PolicyFile = Annotated[
    Path | None,
    Option("--policy", metavar="FILE", help="TOML file of the audit's thresholds to change.  [default: the run's own]"),
]

# Training
TrainMinutes = Annotated[
    float | None, Option(metavar="M", help="Cap on training time.  [default: until the model stops improving]")
]
Retrain = Annotated[bool, Option("--retrain", help="Replace the model that is already trained.")]
ConditionOn = Annotated[
    list[str] | None, Option(metavar="CODE_PREFIX", help='Make "ever has such a code" a stratum. Repeatable.')
]
Size = Annotated[str | None, Option(metavar="N|published", help="The model's layers.  [default: to suit the data]")]
Epsilon = Annotated[float | None, Option(metavar="E", help="Train with differential privacy, within this budget.")]
Delta = Annotated[float | None, Option(metavar="D", help="The δ that goes with --epsilon.  [default: 1e-5]")]
_TOKENIZER = Option(metavar="FILE", help="The sites' shared tokenizer, from `federate merge`.")
Tokenizer = Annotated[Path | None, _TOKENIZER]
RequiredTokenizer = Annotated[Path, _TOKENIZER]
By = Annotated[str | None, Option(metavar="CODE_PREFIX", help="Form sites by such a code.  [default: at random]")]

# Questions
Tasks = Annotated[
    list[str] | None,
    Option(metavar="NAME_OR_FILE", help="A shipped task such as hospital-mortality, or a TOML file. Repeatable."),
]
Codes = Annotated[list[str] | None, Option(metavar="CODE", help="An outcome to predict, with no --task. Repeatable.")]
After = Annotated[str | None, Option(metavar="TIME", help="Predict this long after a record's start, such as 24h.")]
Within = Annotated[str | None, Option(metavar="TIME", help="The horizon for --code, such as 30d.")]
Futures = Annotated[int, Option(metavar="N", help="Futures to sample for each prediction.")]


@dataclass(frozen=True)
class PeopleOptions:
    """Whom and what to learn from."""

    person_map: PersonMap = None
    exclude_code: ExcludeCode = None
    exclude_patients: ExcludePatients = None
    resplit: Annotated[bool, Option("--resplit", help="Ignore the data's splits and split people anew.")] = False
    encoding: Encoding = None


@dataclass(frozen=True)
class OutsideCohortOptions:
    """Two cohorts to compare, in place of a run's own."""

    real: Annotated[Path | None, Option(metavar="MEDS", help="Real data with train and held_out splits.")] = None
    synthetic: Annotated[Path | None, Option(metavar="MEDS", help="Any generator's output, for --real.")] = None
    profile: ProfileFile = None
    person_map: PersonMap = None


@dataclass(frozen=True)
class UsefulnessOptions:
    """The outcome model that is trained on synthetic patients and tested on real ones."""

    outcome: Annotated[
        str | None, Option(metavar="CODE", help="What to predict in the test of usefulness.  [default: death]")
    ] = None
    after: After = "24h"
