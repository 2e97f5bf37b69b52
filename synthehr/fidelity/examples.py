"""A few released timelines, to be drawn."""

from dataclasses import dataclass

import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, TIME, Cohort
from synthehr.cohort.strata import record_starts
from synthehr.conventions import HOUR, POOLED_AGE

LENGTH_QUANTILES = (0.25, 0.5, 0.9)
LANES = 16


@dataclass(frozen=True)
class ExampleTimeline:
    title: str
    lanes: dict[str, list[float]]  # code: hours from the start


def example_timelines(cohort: Cohort, profile: Profile) -> list[ExampleTimeline]:
    """Return a short, a middling and a long record."""
    by_length = cohort.subjects.sort("events", ID)["subject_id"]
    chosen = dict.fromkeys(by_length[int(quantile * len(cohort))] for quantile in LENGTH_QUANTILES)
    return [_example(cohort.only([subject]).frame(), profile) for subject in chosen]


def _example(events: pl.DataFrame, profile: Profile) -> ExampleTimeline:
    start, age = record_starts(events, profile).select("start", "age").row(0)
    about = events.filter(has_role(profile.sex) | has_role(profile.race))["code"].to_list()
    if age is not None:
        about.append(f"age {int(age)}{'+' if age >= POOLED_AGE else ''}")
    stays = [pattern for stay in profile.stays.values() for pattern in (stay.start, stay.end)]
    landmark = pl.any_horizontal(map(has_role, [profile.death, *stays]))
    hours = pl.col("hours")
    clinical = events.select(CODE, hours=(TIME - pl.lit(start, events.schema["time"])).dt.total_seconds() / HOUR)
    lanes = clinical.filter(hours >= 0).group_by(CODE).agg(hours)
    lanes = lanes.sort(landmark, hours.list.len(), CODE, descending=[True, True, False])
    shown = dict(lanes.head(LANES).sort(hours.list.first(), CODE).iter_rows())
    if lanes.height > LANES:
        shown[f"{lanes.height - LANES} other codes"] = lanes["hours"][LANES:].explode().to_list()
    return ExampleTimeline(", ".join([*about, f"{events.height:,} events"]), shown)
