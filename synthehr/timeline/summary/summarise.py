"""Summarise training data through a count mechanism: its codes, the constraints that they keep, and their values.

A tokenizer can be built from summaries alone, so whatever the mechanism guarantees holds for the tokenizer too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.privacy.counts import CountMechanism
from synthehr.progress import track
from synthehr.timeline.clock import PERIODS, units_in_gap
from synthehr.timeline.layout import lay_out
from synthehr.timeline.records import TidyEvents, tidy_batches
from synthehr.timeline.rules.breaches import static_group
from synthehr.timeline.summary.constraint_counts import Fact, facts_by_person, possible_facts
from synthehr.timeline.summary.values import Distribution, summarise_values
from synthehr.timeline.tokenizer import Entry, MinPeople, Tokenizer
from synthehr.timeline.vocabulary import arrange_vocabulary

GAP = "gap"  # the kind of a series of gaps, whose name is the number of its time resolution
_BIRTH = "birth"  # the kind of a code that gives the date of birth
_TOO_FEW = "Too few training people share their codes and values; it takes more patients, or a larger --epsilon."


@dataclass(frozen=True)
class Summary:
    """What a count mechanism let out about one training split. The fields are keys of a site's summary file."""

    profile: Profile
    people: int  # roughly
    codes: list[tuple[str, str]]  # each common code's kind (static or event) and name
    facts: list[Fact]  # the counts that the grammar is learned from; see constraint_counts
    floor: float  # a fact with a lower count may be missing
    series: list[tuple[str, str, Distribution]]  # the kind (an entry's, or GAP), name and values of each series
    min_people: MinPeople = MIN_PEOPLE  # the mechanism's threshold
    birth: str | None = Tokenizer.birth  # the code for birth as the source spells it, or None if none is common


def summarise(train: Cohort, profile: Profile, mechanism: CountMechanism, scratch: Path) -> Summary:
    """Summarise `train`, reading it twice. `scratch` is an owner-only folder, since real values are spilled into it."""
    with TemporaryDirectory(prefix=".scratch-", dir=scratch) as folder, track("Summarising", 3) as update:
        selected = select_common_codes(train, profile, mechanism)
        codes = [(kind, name) for kind, name in selected if kind != _BIRTH]
        if not any(kind == "event" for kind, _ in codes):
            raise InputError(_TOO_FEW)
        update(1)

        # The values take several queries, so they are saved to disk during the one pass that counts the facts.
        draft = _draft_tokenizer(codes, profile, mechanism.min_people)
        value_files: list[Path] = []

        def facts_while_saving_values() -> Iterator[pl.DataFrame]:
            for events, person in tidy_batches(train, profile):
                value_files.append(Path(folder) / f"{len(value_files)}.arrow")
                _values_by_person(events, person, draft).write_ipc(value_files[-1])
                yield facts_by_person(events, person, profile)

        def saved_values() -> Iterator[pl.DataFrame]:
            return (pl.read_ipc(file.read_bytes()) for file in value_files)

        facts = mechanism.count("facts", facts_while_saving_values(), possible_facts(codes, profile))
        update(2)
        distributions = summarise_values(saved_values, mechanism)

    if draft.index["length", ""] not in distributions:
        raise InputError(_TOO_FEW)
    series_keys = [*(entry.key for entry in draft.entries), *((GAP, str(number)) for number in range(len(PERIODS)))]
    return Summary(
        profile=profile,
        people=mechanism.people(train.people),
        codes=codes,
        facts=facts.filter(pl.col("count") > 0).with_columns(pl.col("count").round(2)).rows(),
        floor=mechanism.floor("facts"),
        series=[(*series_keys[number], distributions[number]) for number in sorted(distributions)],
        min_people=mechanism.min_people,
        birth=next((name for kind, name in selected if kind == _BIRTH), None),
    )


def select_common_codes(train: Cohort, profile: Profile, mechanism: CountMechanism) -> list[tuple[str, str]]:
    """Return the kind and name of each code that the mechanism lets out: static, event, and at most one for birth."""

    def codes_by_person() -> Iterator[pl.DataFrame]:
        for events, person in tidy_batches(train, profile):
            rows = pl.DataFrame({"person": person[events.owner], "static": events.static, "code": events.code}).unique()
            kind = pl.when("static").then(pl.lit("static")).otherwise(pl.lit("event"))
            codes = rows.select("person", kind=kind, name=events.names_of(rows["code"]))
            births = events.birth_codes(person).select("person", kind=pl.lit(_BIRTH), name="name")
            yield pl.concat([codes, births]).with_columns(family=0, amount=1)

    selected = mechanism.select("codes", codes_by_person())
    is_birth = pl.col("kind") == _BIRTH
    commonest_birth = selected.filter(is_birth).sort("count", "name").tail(1)
    return pl.concat([selected.filter(~is_birth), commonest_birth]).select("kind", "name").rows()


def _draft_tokenizer(codes: Sequence[tuple[str, str]], profile: Profile, min_people: int) -> Tokenizer:
    """Return a tokenizer that serves only to lay timelines out. It takes every static group to be exclusive."""
    entries = [
        Entry("static", name, group=static_group(name, profile)) if kind == "static" else Entry("event", name)
        for kind, name in codes
    ]
    entries = arrange_vocabulary(profile, entries, endings=[], conditions=[], min_people=min_people)
    return Tokenizer(profile, "fitted", entries, gaps=[], stays={})


def _values_by_person(events: TidyEvents, person: np.ndarray, draft: Tokenizer) -> pl.DataFrame:
    """Return one batch's values and gaps as the table that `summarise_values` reads. Repeats are left out.

    A series of values has the number of its entry. The series of gaps come after those, one for each time resolution,
    and a gap belongs to the first resolution that it ends on.
    """
    layout = lay_out(events, draft)
    may_have_value = draft.of_kind("static", "age", "clock", "length", "event")[layout.code]
    rows = np.flatnonzero(may_have_value & ~layout.repeat)
    gaps = layout.gaps()
    resolution = np.argmax(gaps.on_resolution, axis=0)
    table = pl.DataFrame(
        {
            "person": person[layout.owner[np.concatenate([rows, gaps.step])]],
            "family": np.concatenate([layout.code[rows], len(draft.entries) + resolution]).astype(np.int32),
            "value": np.concatenate([layout.value[rows], units_in_gap(gaps.seconds, resolution)]).astype(np.float32),
        }
    )
    return table.group_by(table.columns).agg(amount=pl.len().cast(pl.Int64))
