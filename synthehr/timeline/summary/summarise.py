"""Summarise training data through a gate: its codes, the rules that they keep, and their values.

A tokenizer can be built from summaries alone, so whatever the gate promises holds for the tokenizer too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE, YEAR
from synthehr.errors import InputError
from synthehr.privacy.counts import CountMechanism
from synthehr.progress import track
from synthehr.timeline.clock import PERIODS, units_in_gap
from synthehr.timeline.encode import lay_out
from synthehr.timeline.records import TidyEvents, last_of, matches
from synthehr.timeline.summary.values import Distribution, distributions
from synthehr.timeline.tokenizer import Entry, MinPeople, Tokenizer
from synthehr.timeline.vocab_arrays import AGE_BANDS
from synthehr.timeline.vocabulary import Survey, choose_entries, irregular_stays, static_group, tidy_batches

GAP = "gap"  # the kind of a series of gaps, whose name is its grid's number
EVERYONE = ""  # the name under which the families `sex` and `decade` count people with any code
DISCHARGED_AGAIN = 5  # the detail of the fact about hospital stays that counts people with several discharges
TOO_FEW = "Too few training people share their codes and values; it takes more patients, or a larger --epsilon."
_BIRTH = "birth"  # the kind of a code that gives the date of birth
_FACT = pl.Schema({"family": pl.String(), "name": pl.String(), "detail": pl.Int64()})


@dataclass(frozen=True)
class Summary:
    profile: Profile
    people: int
    codes: list[tuple[str, str]]  # static or event, and name
    # Family, name, detail and count. The families: a code in a `sex` or a `decade`; a code as the `ending`, or
    # `twice` in an instant; `several` static codes of one group; a kind of `stay` (0) and its irregularities (1-4);
    # a discharge without (0) and with (1) a `death` in its record.
    facts: list[tuple[str, str, int, float]]
    floor: float  # a fact with a lower count may be missing
    series: list[tuple[str, str, Distribution]]  # kind, name and values
    min_people: MinPeople = MIN_PEOPLE  # that the gate asked for
    birth: str | None = Tokenizer.birth  # as the source spells it; None if the gate let no such code out


def arrange(
    profile: Profile,
    codes: list[tuple[str, str]],
    endings: list[str],
    conditions: list[str],
    several: list[str],
    min_people: int,
) -> list[Entry]:
    """Return the entries of a vocabulary with these codes, in order, with no bins and no bans."""
    table = pl.DataFrame(codes, ["kind", "name"], orient="row").with_columns(
        *(pl.lit(0).alias(f"band{band}") for band in range(2 + AGE_BANDS)),
        static=pl.col("kind") == "static",
        people=min_people,
        valued=0,
        bare=1,
    )
    ending, many = (dict.fromkeys(names, min_people) for names in (endings, several))
    found = Survey(table, np.zeros(2 + AGE_BANDS), ending, many, {}, {}, min_people)
    return choose_entries(found, profile, min_people, conditions)


def _names(records: TidyEvents) -> pl.Series:
    return pl.Series(records.names, dtype=pl.String)


def select_codes(train: Cohort, profile: Profile, gate: CountMechanism) -> list[tuple[str, str]]:
    """Return the kind and name of each code that may be named: static, event, and the commonest one for birth."""

    def rows() -> Iterator[pl.DataFrame]:
        for records, person in tidy_batches(train, profile):
            held = pl.DataFrame({"person": person[records.owner], "static": records.static, "code": records.code})
            held = held.unique()
            kind = pl.when("static").then(pl.lit("static")).otherwise(pl.lit("event"))
            codes = held.select("person", kind=kind, name=_names(records).gather(held["code"]))
            births = records.births(person).select("person", kind=pl.lit(_BIRTH), name="name")
            yield pl.concat([codes, births]).with_columns(family=0, amount=1)

    chosen = gate.select("codes", rows())
    is_birth = pl.col("kind") == _BIRTH
    birth = chosen.filter(is_birth).sort("count", "name").tail(1)
    return pl.concat([chosen.filter(~is_birth), birth]).select("kind", "name").rows()


def _facts(records: TidyEvents, person: np.ndarray, profile: Profile) -> pl.DataFrame:
    names, owner, code = _names(records), records.owner, records.code
    age = (records.time - records.birth[owner]) / YEAR
    events = pl.DataFrame({"owner": owner, "code": code, "detail": (age // 10).clip(0, AGE_BANDS - 1)})
    timed = events.filter(~records.static).unique()
    timed = timed.with_columns(name=names.gather(timed["code"]))
    timed = pl.concat([timed, timed.with_columns(name=pl.lit(EVERYONE))])
    parts = [timed.drop_nans().with_columns(family=pl.lit("decade"))]
    for sex, pattern in enumerate((profile.female, profile.male)):
        having = records.having(matches(pattern, records.names)[code])[timed["owner"].to_numpy()]
        parts.append(timed.filter(having).with_columns(family=pl.lit("sex"), detail=sex))

    def add(family: str, owners: np.ndarray | pl.Series, name: str | pl.Series, detail: int = 0) -> None:
        table = pl.DataFrame({"owner": owners})
        parts.append(table.with_columns(family=pl.lit(family), name=pl.lit(name, pl.String), detail=detail))

    discharges = matches(profile.stays["hospital"].end, records.names)[code]
    last, dies = last_of(discharges, owner), records.having(matches(profile.death, records.names)[code])
    add("ending", owner[last], names.gather(code[last]))
    add("stay", np.flatnonzero(np.bincount(owner[discharges]) > 1), "hospital", DISCHARGED_AGAIN)
    for died in (0, 1):
        own = discharges & (dies[owner] == died)
        add("death", np.tile(owner[own], 2), names.gather(code[own]).extend_constant(EVERYONE, int(own.sum())), died)
    instants = events.select("owner", "code", time=records.time).filter(~records.static)
    again = instants.filter(instants.is_duplicated())
    add("twice", again["owner"], names.gather(again["code"]))
    statics = events.filter(records.static).select("owner", "code").unique()
    groups = {number: static_group(records.names[number], profile) for number in statics["code"].unique()}
    statics = statics.with_columns(pl.col("code").replace_strict(groups, return_dtype=pl.String))
    statics = statics.filter(statics.is_duplicated())
    add("several", statics["owner"], statics["code"])
    for name, stay in profile.stays.items():
        for detail, owners in enumerate(irregular_stays(records, stay.start, stay.end)):
            add("stay", owners, name, detail)
    tables = (part.select(*_FACT, person=person[part["owner"].to_numpy()]).cast(_FACT) for part in parts)
    return pl.concat(tables).unique().with_columns(amount=1)


def _possible_facts(codes: list[tuple[str, str]], profile: Profile) -> pl.DataFrame:
    events = [name for kind, name in codes if kind == "event"]
    endings = np.array(events, dtype=object)[matches(profile.stays["hospital"].end, events)]
    facts = [
        *product(["sex"], [EVERYONE, *events], range(2)),
        *product(["decade"], [EVERYONE, *events], range(AGE_BANDS)),
        *product(["ending"], endings, [0]),
        *product(["death"], [EVERYONE, *endings], range(2)),
        ("stay", "hospital", DISCHARGED_AGAIN),
        *product(["twice"], events, [0]),
        *product(["several"], {static_group(name, profile) for kind, name in codes if kind == "static"}, [0]),
        *product(["stay"], profile.stays, range(5)),
    ]
    return pl.DataFrame(sorted(set(facts)), _FACT, orient="row")


def _values(records: TidyEvents, person: np.ndarray, draft: Tokenizer) -> pl.DataFrame:
    """Number a series by its code. Those of gaps come after the codes, by the first grid that they lie on."""
    layout = lay_out(records, draft)
    rows = np.flatnonzero(~layout.repeat & draft.of_kind("static", "age", "clock", "length", "event")[layout.code])
    after, seconds, lies_on = layout.gaps()
    grid = np.argmax(lies_on, axis=0)
    table = {
        "person": person[layout.owner[np.concatenate([rows, after])]],
        "family": np.concatenate([layout.code[rows], len(draft.entries) + grid]).astype(np.int32),
        "value": np.concatenate([layout.value[rows], units_in_gap(seconds, grid)]).astype(np.float32),
    }
    return pl.DataFrame(table).group_by(list(table)).agg(amount=pl.len().cast(pl.Int64))


def summarise(train: Cohort, profile: Profile, gate: CountMechanism, scratch: Path) -> Summary:
    """Read `train` twice. `scratch` is a private folder."""
    with TemporaryDirectory(prefix=".scratch-", dir=scratch) as folder, track("Summarising", 3) as update:
        chosen = select_codes(train, profile, gate)
        codes = [(kind, name) for kind, name in chosen if kind != _BIRTH]
        if not any(kind == "event" for kind, _ in codes):
            raise InputError(TOO_FEW)
        update(1)
        draft = Tokenizer(profile, "fitted", arrange(profile, codes, [], [], [], gate.min_people), [], {})
        files: list[Path] = []

        def facts_while_saving_values() -> Iterator[pl.DataFrame]:
            for records, person in tidy_batches(train, profile):
                files.append(Path(folder) / f"{len(files)}.arrow")
                _values(records, person, draft).write_ipc(files[-1])
                yield _facts(records, person, profile)

        facts = gate.count("facts", facts_while_saving_values(), _possible_facts(codes, profile))
        update(2)
        found = distributions(lambda: (pl.read_ipc(file.read_bytes()) for file in files), gate)
    names = [*((entry.kind, entry.name) for entry in draft.entries), *((GAP, str(n)) for n in range(len(PERIODS)))]
    if draft.index["length", ""] not in found:
        raise InputError(TOO_FEW)
    return Summary(
        profile=profile,
        people=gate.people(train.people),
        codes=codes,
        facts=facts.filter(pl.col("count") > 0).with_columns(pl.col("count").round(2)).rows(),
        floor=gate.floor("facts"),
        series=[(*names[number], found[number]) for number in sorted(found)],
        min_people=gate.min_people,
        birth=dict(chosen).get(_BIRTH),
    )
