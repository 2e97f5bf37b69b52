"""Canaries: known leaks and glitches that the audit inserts, to confirm that its checks find them.

A *target* is a member whose record a canary copies. A *carrier* is a synthetic patient into whose record one is
inserted. Each function takes and returns the events of whole subjects; unless it says so, those are in no order.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE, Cohort, sort_events

# The kinds of copy, as the report names them.
WHOLE = "whole record"
EDITED = "edited record"
SHUFFLED = "shuffled record"
UNDATED = "undated record"
WHOLE_SHORT = "whole record, among shorter records"
FRAGMENTS = {f"{events} events": events for events in (160, 80, 40, 20, 10)}  # with the length of each

MAX_TARGETS = 200  # of whole copies: more measure the share caught more exactly, and take longer
_FRAGMENT_TARGETS = 40  # of each length of fragment
# Disguised copies are made of this many targets, and of more while they fit in so many events.
_DISGUISED_TARGETS = 80
_DISGUISED_EVENTS = 20_000
_BRIEF_RECORD = 10  # events; shorter records are often common to many people, so they do not count towards the median
_MAX_SAMPLED_EVENTS = 1_000_000
_DATE_SHIFT = pl.duration(days=777)
_EDITED_SHARE = 0.1  # of an edited copy's events are dropped, and as many of its values changed
_EDIT_FACTOR = 1.03  # multiplies a changed value


def whole_copies(targets: pl.DataFrame) -> pl.DataFrame:
    """Return the targets' records on other dates, with the events of each instant in another order."""
    return targets.reverse().with_columns(TIME + _DATE_SHIFT)


def edited_copies(targets: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Return copies with a tenth of the events gone and a tenth of the values changed."""
    change_draws, drop_draws = rng.random((2, targets.height))
    is_changed = pl.Series(change_draws < _EDITED_SHARE)
    values = pl.when(is_changed).then(VALUE * _EDIT_FACTOR).otherwise(VALUE).cast(pl.Float32)
    return whole_copies(targets.with_columns(values).filter(drop_draws > _EDITED_SHARE))


def _is_clinical(profile: Profile) -> pl.Expr:
    """Mark the events that have a time and are neither a birth nor a death."""
    return TIME.is_not_null() & ~has_role(profile.birth) & ~has_role(profile.death)


def shuffled_copies(targets: pl.DataFrame, profile: Profile, rng: np.random.Generator) -> pl.DataFrame:
    """Return copies whose times are permuted among their events. Birth, death and static events stay in place."""
    clinical = targets.filter(_is_clinical(profile))
    permuted_times = TIME.sort_by("draw").over(ID)
    shuffled = clinical.with_columns(draw=rng.random(clinical.height)).with_columns(permuted_times).drop("draw")
    return whole_copies(pl.concat([targets.filter(~_is_clinical(profile)), shuffled]))


def undated_copies(targets: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return copies with all events at the time of the first. Birth, death and static events stay in place."""
    undated = targets.filter(_is_clinical(profile)).with_columns(TIME.min().over(ID))
    return whole_copies(pl.concat([targets.filter(~_is_clinical(profile)), undated]))


def fragments(targets: pl.DataFrame, carriers: pl.DataFrame, events: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return, for each target, a random carrier's record with a run of `events` of the target's events inserted.

    The run ends a second before the carrier's last event. Each result has its target's id.
    """
    timed = targets.filter(TIME.is_not_null())
    choices = timed.group_by(ID).len().sort(ID)  # a row for each target
    latest_start = np.maximum(choices["len"].to_numpy().astype(int) - events, 0)
    choices = choices.with_columns(
        start=rng.integers(latest_start + 1),
        carrier=rng.choice(carriers["subject_id"].unique().sort().to_numpy(), choices.height),
    )
    carrier_events = choices.select(ID, "carrier").join(
        carriers.rename({"subject_id": "carrier"}), on="carrier", maintain_order="left_right"
    )
    carrier_ends = carrier_events.group_by(ID).agg(end=TIME.max())

    position_in_run = pl.int_range(pl.len()).over(ID) - pl.col("start")
    shift = (pl.col("end") - TIME.max().over(ID)).fill_null(_DATE_SHIFT)  # a carrier may have no dated event
    runs = (
        timed.join(choices, on="subject_id", maintain_order="left")
        .join(carrier_ends, on="subject_id", maintain_order="left")
        .filter(position_in_run.is_between(0, events - 1))
        .with_columns(TIME + shift - pl.duration(seconds=1))
        .select(SCHEMA.names())
    )

    # The carrier's own events of that period make way, as they would if a generator had recited the run.
    run_begins = runs.group_by(ID).agg(begins=TIME.min())
    carrier_events = carrier_events.join(run_begins, on="subject_id", maintain_order="left")
    is_outside_run = ((TIME < pl.col("begins")) | (TIME == TIME.max().over(ID))).fill_null(True)
    return pl.concat([carrier_events.filter(is_outside_run).select(SCHEMA.names()), runs])


def with_event(carriers: pl.DataFrame, code: str, time: pl.Expr | None = None) -> pl.DataFrame:
    """Give each carrier one more event: a static one, or one at `time`, an aggregate of the carrier's own events."""
    when = pl.lit(None, SCHEMA["time"]) if time is None else time
    added = carriers.group_by(ID).agg(time=when)
    return pl.concat([carriers, added.with_columns(code=pl.lit(code), numeric_value=pl.lit(None, pl.Float32))])


def with_early_death(carriers: pl.DataFrame, death: str) -> pl.DataFrame:
    """Let each carrier die three days before their last event. `death` is the code for it."""
    return with_event(carriers.filter(CODE != death), death, TIME.max() - pl.duration(days=3))


def with_late_birth(carriers: pl.DataFrame, birth: str) -> pl.DataFrame:
    """Let each carrier be born an hour after their last event. `birth` is the code for it."""
    return with_event(carriers.filter(CODE != birth), birth, TIME.max() + pl.duration(hours=1))


def with_both_sexes(carriers: pl.DataFrame, female: str, male: str) -> pl.DataFrame:
    return with_event(with_event(carriers, female), male)


def sample_subjects(cohort: Cohort, subjects: int) -> Cohort:
    """Draw at most this many subjects, always the same ones, and fewer if their records would overfill a batch."""
    drawn = cohort.sample(subjects).subjects.sample(fraction=1, shuffle=True, seed=0)
    events_before = pl.col("events").cum_sum() - pl.col("events")
    return cohort.only(drawn.filter(events_before < _MAX_SAMPLED_EVENTS)["subject_id"])


class CanaryCopies(NamedTuple):
    """Copies of members' records, each a subject of its own."""

    events: pl.DataFrame  # sorted, with subjects numbered from 0
    subjects: pl.DataFrame  # in that order: the `kind` of copy, its `target`, and whether the target's record is `long`


def _record_lengths(targets: pl.DataFrame) -> pl.DataFrame:
    """Return each target's number of events (`len`), and whether it is in the longer half (`long`)."""
    length = pl.col("len")
    median = length.filter(length >= _BRIEF_RECORD).median()
    return targets.group_by(ID).len().sort(ID).with_columns(long=(length >= median).fill_null(True))


def _targets_to_disguise(targets: pl.DataFrame, lengths: pl.DataFrame) -> pl.DataFrame:
    """Return the events of a random few of the targets, and of more if their records are short."""
    is_affordable = (pl.int_range(pl.len()) < _DISGUISED_TARGETS) | (pl.col("len").cum_sum() <= _DISGUISED_EVENTS)
    drawn = lengths.sample(fraction=1, shuffle=True, seed=0).filter(is_affordable)["subject_id"]
    return targets.filter(ID.is_in(drawn.implode()))


def _targets_of_fragments(targets: pl.DataFrame, lengths: pl.DataFrame, events: int) -> pl.DataFrame:
    """Return the events of a random few of the longer targets that have at least `events` events."""
    long_enough = lengths.filter("long", pl.col("len") >= events)["subject_id"].shuffle(seed=0)
    return targets.filter(ID.is_in(long_enough.head(_FRAGMENT_TARGETS).implode()))


def make_canary_copies(
    targets: pl.DataFrame, carriers: pl.DataFrame, target_numbers: pl.DataFrame, profile: Profile
) -> CanaryCopies:
    """Copy every target whole, some in disguise, and some of the longer half in part.

    `target_numbers` maps each subject_id to `target`, the number by which the result refers to that person.
    """
    rng = np.random.default_rng(0)
    lengths = _record_lengths(targets)
    disguised = _targets_to_disguise(targets, lengths)
    by_kind = {
        WHOLE: whole_copies(targets),
        EDITED: edited_copies(disguised, rng),
        SHUFFLED: shuffled_copies(disguised, profile, rng),
        UNDATED: undated_copies(disguised, profile),
    }
    for kind, length in FRAGMENTS.items():
        by_kind[kind] = fragments(_targets_of_fragments(targets, lengths, length), carriers, length, rng)

    # So far a copy has its target's id. Give each pair of kind and target an id of its own.
    events = pl.concat(copies.with_columns(kind=pl.lit(kind)) for kind, copies in by_kind.items())
    subjects = events.select("kind", ID).unique().sort("kind", ID).with_row_index("number")
    events = events.join(subjects, on=["kind", "subject_id"], maintain_order="left")
    events = events.with_columns(subject_id=pl.col("number").cast(pl.Int64)).select(SCHEMA.names())
    for table in (target_numbers, lengths):
        subjects = subjects.join(table, on="subject_id", maintain_order="left")
    return CanaryCopies(sort_events(events), subjects.select("kind", "target", "long"))
