"""Choose a few released timelines for the fidelity page to draw."""

from dataclasses import dataclass

import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, TIME, Cohort
from synthehr.cohort.strata import record_starts
from synthehr.conventions import HOUR, POOLED_AGE

LENGTH_QUANTILES = (0.25, 0.5, 0.9)
MAX_LANES = 16  # codes drawn on a line of their own; the rest share one


@dataclass(frozen=True)
class ExampleTimeline:
    """One synthetic record, laid out for drawing."""

    title: str
    lanes: dict[str, list[float]]  # for each code, the hours of its events from the start


def example_timelines(cohort: Cohort, profile: Profile) -> list[ExampleTimeline]:
    """Return a short, a middling and a long record."""
    by_length = cohort.subjects.sort("events", ID)["subject_id"]
    chosen = dict.fromkeys(by_length[int(quantile * len(cohort))] for quantile in LENGTH_QUANTILES)
    records = [cohort.only([subject]).frame() for subject in chosen]
    return [ExampleTimeline(_title(events, profile), _lanes(events, profile)) for events in records]


def _title(events: pl.DataFrame, profile: Profile) -> str:
    """Describe one patient by sex, race, age and number of events."""
    parts = events.filter(has_role(profile.sex) | has_role(profile.race))["code"].to_list()
    age = record_starts(events, profile)["age"].item()
    if age is not None:
        parts.append(f"age {int(age)}{'+' if age >= POOLED_AGE else ''}")
    return ", ".join([*parts, f"{events.height:,} events"])


def _lanes(events: pl.DataFrame, profile: Profile) -> dict[str, list[float]]:
    """Return the hours of one patient's clinical events by code, in order of each code's first event.

    Deaths and the starts and ends of stays are sure of a lane, and the most frequent codes take the others.
    """
    start = pl.lit(record_starts(events, profile)["start"].item(), events.schema["time"])
    hours = pl.col("hours")
    clinical = events.select(CODE, hours=(TIME - start).dt.total_seconds() / HOUR).filter(hours >= 0)

    stay_patterns = [pattern for stay in profile.stays.values() for pattern in (stay.start, stay.end)]
    is_landmark = pl.any_horizontal(map(has_role, [profile.death, *stay_patterns]))
    by_code = clinical.group_by(CODE).agg(hours)
    ranked = by_code.sort(is_landmark, hours.list.len(), CODE, descending=[True, True, False])

    lanes = dict(ranked.head(MAX_LANES).sort(hours.list.first(), CODE).iter_rows())
    if ranked.height > MAX_LANES:
        lanes[f"{ranked.height - MAX_LANES} other codes"] = ranked["hours"][MAX_LANES:].explode().to_list()
    return lanes
