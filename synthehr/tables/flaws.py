"""Repair records that no patient can have: two births, two sexes, and events before birth or after death.

Every row that is skipped, or moved to the birth, goes in the skip log. A birth or a death that stands for a whole
month or year is no flaw: it is placed where the record allows, within that period.
"""

import polars as pl

from synthehr.cohort.read import ID, TIME
from synthehr.conventions import DATE_GRACE, MIN_PEOPLE
from synthehr.tables.skip_log import SkipLog

_GRACE = pl.duration(seconds=DATE_GRACE)
_PAPERWORK = pl.duration(days=90)  # so long after a death, its certificate or a late result may be the whole record
_HEAPED_SHARE = 0.9  # the share of dates on one day of the month, or of the year, that shows that day to be made up

# Of an event, from `roles_of`.
_IS_BIRTH = pl.col("is_birth")
_IS_DEATH = pl.col("is_death")
_IS_DEMOGRAPHIC = pl.col("is_demographic")
_IS_CLINICAL = ~_IS_DEMOGRAPHIC & ~_IS_DEATH
_SEX = pl.col("sex")  # 1 female, -1 male, 0 for any other event

# Of the event's patient.
_BIRTH = TIME.filter(_IS_BIRTH).min().over(ID)
_FIRST_CLINICAL = TIME.filter(_IS_CLINICAL).min().over(ID)
_LAST_CLINICAL = TIME.filter(_IS_CLINICAL).max().over(ID)
_DEATH = TIME.filter(_IS_DEATH).max().over(ID)
_MAJORITY_SEX = _SEX.sum().over(ID).sign()  # 0 in a tie

# The rows to skip, by reason, in the order applied. If a birth or a death is at odds with the whole record, it is the
# one row that is wrong.
_SKIP_RULES = {
    "the patient has another sex at least as often": (_SEX != 0) & (_SEX != _MAJORITY_SEX),
    "a birth after all of the patient's events": _IS_BIRTH & (TIME > _LAST_CLINICAL + _GRACE),
    "a death before all of the patient's events": (
        _IS_DEATH & (TIME < _FIRST_CLINICAL - _GRACE) & (TIME < _LAST_CLINICAL - _PAPERWORK)
    ),
    "the patient has an earlier birth": _IS_BIRTH & (TIME > _BIRTH),
    "over a day before the patient's birth": ~_IS_DEMOGRAPHIC & (TIME < _BIRTH - _GRACE),
    "the patient has a later death": _IS_DEATH & (TIME < _DEATH - _GRACE),
    "over a day after the patient's death": _IS_CLINICAL & (TIME > _DEATH + _GRACE),
}


def _subjects_to_inspect(events: pl.DataFrame, roles: pl.DataFrame) -> pl.Series:
    """Return the ids of the subjects with both sexes, or with an event before some birth or after some death.

    Only they can have a flaw. Most subjects have none, and this test is much quicker than the rules.
    """
    has_role = roles.select(_IS_BIRTH | _IS_DEATH | (_SEX != 0)).to_series()
    with_role = events.filter(has_role.gather(events["code"]))
    with_role = with_role.hstack(roles[with_role["code"]])
    subjects = with_role.group_by(ID).agg(
        last_birth=TIME.filter(_IS_BIRTH).max(),
        first_death=TIME.filter(_IS_DEATH).min(),
        has_both_sexes=(_SEX.max() == 1) & (_SEX.min() == -1),
    )
    subjects = subjects.join(events.group_by(ID).agg(first=TIME.min(), last=TIME.max()), on="subject_id")
    before_birth = pl.col("first") < pl.col("last_birth")
    after_death = pl.col("last") > pl.col("first_death") + _GRACE
    return subjects.filter(before_birth | after_death | pl.col("has_both_sexes"))["subject_id"]


def _coarse_period(events: pl.DataFrame, has_role: pl.Series) -> str | None:
    """Return `1y` or `1mo` if the events with a role are dated only to the year or the month, or else None.

    Such dates heap on one day of the year or month. `has_role` has an entry for each code number.
    """
    times = events["time"].filter(has_role.gather(events["code"])).drop_nulls()
    if len(times) < MIN_PEOPLE:
        return None
    for period, day in (("1y", times.dt.strftime("%m-%d")), ("1mo", times.dt.day())):
        if day.unique_counts().to_numpy().max() >= _HEAPED_SHARE * len(times):
            return period
    return None


def _place_coarse_dates(inspected: pl.DataFrame, batch: pl.DataFrame, roles: pl.DataFrame) -> pl.DataFrame:
    """Move a coarse birth to the patient's first event of its month or year, and a coarse death to the last.

    Otherwise a newborn's first weeks, or a patient's last illness, would be skipped. Only the `inspected` events
    change, but the whole `batch` shows whether dates are coarse.
    """
    if period := _coarse_period(batch, roles["is_birth"]):
        first = TIME.min().over(ID, TIME.dt.truncate(period))
        inspected = inspected.with_columns(time=pl.when(_IS_BIRTH).then(first).otherwise(TIME))
    if period := _coarse_period(batch, roles["is_death"]):
        last = TIME.max().over(ID, TIME.dt.truncate(period))
        inspected = inspected.with_columns(time=pl.when(_IS_DEATH).then(last).otherwise(TIME))
    return inspected


def repair_flaws(events: pl.DataFrame, roles: pl.DataFrame, skip_log: SkipLog) -> pl.DataFrame:
    """Repair a batch of whole subjects. Those that were inspected move to its end.

    `events` has subject_id, time, row, and code: a row number in `roles`, which comes from `roles_of`.
    """
    is_inspected = events["subject_id"].is_in(_subjects_to_inspect(events, roles).implode())
    if not is_inspected.any():
        return events
    inspected = events.filter(is_inspected)
    inspected = _place_coarse_dates(inspected.hstack(roles[inspected["code"]]), events, roles)
    for reason, rule in _SKIP_RULES.items():
        is_flawed = inspected.select(rule.fill_null(False)).to_series()
        skip_log.record(inspected["row"].filter(is_flawed), reason)
        inspected = inspected.filter(~is_flawed)

    # What still lies outside life is a sex, a race or an event within a day before birth.
    outside = (TIME < _BIRTH) | (TIME > _DEATH + _GRACE)
    moved_rows = inspected.filter(outside)["row"]
    skip_log.record(moved_rows, "dated just before birth, or a sex or race outside life", moved=True)
    inspected = inspected.with_columns(time=pl.when(outside).then(_BIRTH).otherwise(TIME))
    return pl.concat([events.filter(~is_inspected), inspected.select(events.columns)])
