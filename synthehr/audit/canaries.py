"""Spoil synthetic patients with known leaks and glitches, to see what the audit finds.

Each function takes and returns whole subjects. What it returns is in no order.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE, Cohort, sort_events

WHOLE, EDITED, SHUFFLED, UNDATED = "whole record", "edited record", "shuffled record", "undated record"
SHORT = "whole record, among shorter records"
FRAGMENTS = {f"{events} events": events for events in (160, 80, 40, 20, 10)}
VICTIMS, FEWEST_VICTIMS = 200, 11
_PARTIAL_VICTIMS = 40
# Disguised copies are made of this many victims, and of more while they fit in so many events. More measure the
# share caught more exactly, and take longer.
_DISGUISED_VICTIMS, _DISGUISED_EVENTS = 80, 20_000
_BRIEF = 10  # events; shorter records are often common to many people, so they do not count towards the median
_MOST_EVENTS = 1_000_000
_SHIFT = pl.duration(days=777)
_EDITED_SHARE = 0.1
_NUDGE = 1.03


def copies(victims: pl.DataFrame) -> pl.DataFrame:
    """The victims on other dates, with the events of each instant in another order."""
    return victims.reverse().with_columns(TIME + _SHIFT)


def edited_copies(victims: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Copies with a tenth of the events gone and a tenth of the values changed."""
    changed, kept = rng.random((2, victims.height))
    nudged = pl.when(pl.Series(changed < _EDITED_SHARE)).then(VALUE * _NUDGE).otherwise(VALUE)
    return copies(victims.with_columns(nudged.cast(pl.Float32)).filter(kept > _EDITED_SHARE))


def _is_clinical(profile: Profile) -> pl.Expr:
    return TIME.is_not_null() & ~has_role(profile.birth) & ~has_role(profile.death)


def shuffled_copies(victims: pl.DataFrame, profile: Profile, rng: np.random.Generator) -> pl.DataFrame:
    """Copies whose times are dealt anew among their events. Birth, death and static events stay in place."""
    clinical = victims.filter(_is_clinical(profile))
    dealt = TIME.sort_by("lot").over(ID)
    shuffled = clinical.with_columns(lot=rng.random(clinical.height)).with_columns(dealt).drop("lot")
    return copies(pl.concat([victims.filter(~_is_clinical(profile)), shuffled]))


def undated_copies(victims: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Copies with all events at the time of the first. Birth, death and static events stay in place."""
    clinical = victims.filter(_is_clinical(profile))
    return copies(pl.concat([victims.filter(~_is_clinical(profile)), clinical.with_columns(TIME.min().over(ID))]))


def fragments(victims: pl.DataFrame, hosts: pl.DataFrame, events: int, rng: np.random.Generator) -> pl.DataFrame:
    """A run of each victim's events, ending just before a host's last event. Each result has its victim's id."""
    timed = victims.filter(TIME.is_not_null())
    runs = timed.group_by(ID).len().sort(ID)
    starts = rng.integers(np.maximum(runs["len"].to_numpy().astype(int) - events, 0) + 1)
    chosen = rng.choice(hosts["subject_id"].unique().sort().to_numpy(), runs.height)
    runs = runs.with_columns(start=starts, host=chosen)
    bodies = runs.select(ID, "host").join(hosts.rename({"subject_id": "host"}), on="host", maintain_order="left_right")
    ends = bodies.group_by(ID).agg(end=TIME.max())
    pieces = timed.join(runs, on="subject_id", maintain_order="left").join(ends, on="subject_id", maintain_order="left")
    pieces = pieces.filter((pl.int_range(pl.len()).over(ID) - pl.col("start")).is_between(0, events - 1))
    moved = TIME + (pl.col("end") - TIME.max().over(ID)).fill_null(_SHIFT) - pl.duration(seconds=1)
    # The host's own events of that period make way, as they would if a generator had recited the run.
    pieces = pieces.with_columns(moved).select(SCHEMA.names())
    spans = pieces.group_by(ID).agg(begins=TIME.min())
    bodies = bodies.join(spans, on="subject_id", maintain_order="left")
    outside = ((pl.col("begins") > TIME) | (TIME.max().over(ID) == TIME)).fill_null(True)
    return pl.concat([bodies.filter(outside).select(SCHEMA.names()), pieces])


def with_event(hosts: pl.DataFrame, code: str, time: pl.Expr | None = None) -> pl.DataFrame:
    """Give each host one more event: static, or at a time worked out from the host's own."""
    when = pl.lit(None, SCHEMA["time"]) if time is None else time
    added = hosts.group_by(ID).agg(time=when).with_columns(code=pl.lit(code), numeric_value=pl.lit(None, pl.Float32))
    return pl.concat([hosts, added])


def dead_too_early(hosts: pl.DataFrame, death: str) -> pl.DataFrame:
    return with_event(hosts.filter(death != CODE), death, TIME.max() - pl.duration(days=3))


def born_too_late(hosts: pl.DataFrame, birth: str) -> pl.DataFrame:
    return with_event(hosts.filter(birth != CODE), birth, TIME.max() + pl.duration(hours=1))


def of_two_sexes(hosts: pl.DataFrame, female: str, male: str) -> pl.DataFrame:
    return with_event(with_event(hosts, female), male)


class Plants(NamedTuple):
    events: pl.DataFrame  # sorted, with subjects numbered from 0
    owners: pl.DataFrame  # for each subject: kind, victim, and whether the victim's record is a long one


def a_few(cohort: Cohort, subjects: int) -> Cohort:
    """Draw at most this many subjects, and fewer if their records would fill a batch."""
    drawn = cohort.sample(subjects).subjects.sample(fraction=1, shuffle=True, seed=0)
    return cohort.only(drawn.filter(pl.col("events").cum_sum() - pl.col("events") < _MOST_EVENTS)["subject_id"])


def leaks(victims: pl.DataFrame, hosts: pl.DataFrame, numbers: pl.DataFrame, profile: Profile) -> Plants:
    """Copy every victim whole, some in disguise, and some of the longer half in part.

    `numbers` maps subject_id to `victim`.
    """
    rng = np.random.default_rng(0)
    length = pl.col("len")
    is_long = (length >= length.filter(length >= _BRIEF).median()).fill_null(True)
    sizes = victims.group_by(ID).len().sort(ID).with_columns(long=is_long)

    def some(least: int) -> pl.DataFrame:
        able = sizes.filter("long", pl.col("len") >= least)["subject_id"].shuffle(seed=0)
        return victims.filter(ID.is_in(able.head(_PARTIAL_VICTIMS).implode()))

    affordable = (pl.int_range(pl.len()) < _DISGUISED_VICTIMS) | (length.cum_sum() <= _DISGUISED_EVENTS)
    drawn = sizes.sample(fraction=1, shuffle=True, seed=0).filter(affordable)["subject_id"]
    disguised = victims.filter(ID.is_in(drawn.implode()))
    kinds = {
        WHOLE: copies(victims),
        EDITED: edited_copies(disguised, rng),
        SHUFFLED: shuffled_copies(disguised, profile, rng),
        UNDATED: undated_copies(disguised, profile),
    }
    kinds |= {kind: fragments(some(events), hosts, events, rng) for kind, events in FRAGMENTS.items()}
    events = pl.concat(part.with_columns(kind=pl.lit(kind)) for kind, part in kinds.items())
    owners = events.select("kind", ID).unique().sort("kind", ID).with_row_index("number")
    events = events.join(owners, on=["kind", "subject_id"], maintain_order="left")
    for table in (numbers, sizes):
        owners = owners.join(table, on="subject_id", maintain_order="left")
    renumbered = events.with_columns(subject_id=pl.col("number").cast(pl.Int64)).select(SCHEMA.names())
    return Plants(sort_events(renumbered), owners.select("kind", "victim", "long"))
