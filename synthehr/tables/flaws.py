"""Mend records that no patient can have: two births, two sexes, and events before birth or after death.

Every row that is skipped, or moved to the birth, is noted in the ledger. A birth or a death that stands for a whole
month or year is no flaw: it is placed where the record allows, within that period.
"""

import polars as pl

from synthehr.cohort.read import ID, TIME
from synthehr.conventions import MIN_PEOPLE
from synthehr.tables.skip_log import SkipLog

_GRACE = pl.duration(days=1)  # a birth or a death may be a bare date, so that day's events can lie on its wrong side
_PAPERWORK = pl.duration(days=90)  # so long after a death, its certificate or a late result may be the whole record
_HEAPED = 0.9  # the share of dates on one day of the month, or of the year, that shows that day to be made up
_IS_BIRTH = pl.col("is_birth")
_IS_DEATH = pl.col("is_death")
_SEX = pl.col("sex")
_CLINICAL = ~pl.col("is_demographic") & ~_IS_DEATH
_BIRTH = TIME.filter(_IS_BIRTH).min().over(ID)
_FIRST = TIME.filter(_CLINICAL).min().over(ID)
_LAST = TIME.filter(_CLINICAL).max().over(ID)
_DEATH = TIME.filter(_IS_DEATH).max().over(ID)

# In the order applied. If a birth or a death is at odds with the whole record, it is the one row that is wrong.
_SKIPPED = {
    "the patient has another sex at least as often": (_SEX != 0) & (_SEX * _SEX.sum().over(ID) <= 0),
    "a birth after all of the patient's events": _IS_BIRTH & (_LAST + _GRACE < TIME),
    "a death before all of the patient's events": _IS_DEATH & (_FIRST - _GRACE > TIME) & (_LAST - _PAPERWORK > TIME),
    "the patient has an earlier birth": _IS_BIRTH & (TIME > _BIRTH),
    "over a day before the patient's birth": ~pl.col("is_demographic") & (TIME < _BIRTH - _GRACE),
    "the patient has a later death": _IS_DEATH & (TIME < _DEATH - _GRACE),
    "over a day after the patient's death": _CLINICAL & (TIME > _DEATH + _GRACE),
}


def _suspects(events: pl.DataFrame, roles: pl.DataFrame) -> pl.Series:
    """Return the subjects that may have a flaw. Most have none, and this look at them is quick."""
    is_vital = roles.select(_IS_BIRTH | _IS_DEATH | (_SEX != 0)).to_series()
    vital = events.filter(is_vital.gather(events["code"]))
    vital = vital.hstack(roles[vital["code"]])
    lives = vital.group_by(ID).agg(
        birth=TIME.filter(_IS_BIRTH).max(),
        death=TIME.filter(_IS_DEATH).min(),
        two_sexes=_SEX.max() - _SEX.min() == 2,
    )
    lives = lives.join(events.group_by(ID).agg(first=TIME.min(), last=TIME.max()), on="subject_id")
    outside = (pl.col("first") < pl.col("birth")) | (pl.col("last") > pl.col("death") + _GRACE)
    return lives.filter(outside | pl.col("two_sexes"))["subject_id"]


def _period(events: pl.DataFrame, has_role: pl.Series) -> str | None:
    """Return `1y` or `1mo` if the events with a role are dated only to the year or the month, or else None."""
    times = events["time"].filter(has_role.gather(events["code"])).drop_nulls()
    if len(times) < MIN_PEOPLE:
        return None
    for period, day in (("1y", times.dt.strftime("%m-%d")), ("1mo", times.dt.day())):
        if day.unique_counts().to_numpy().max() >= _HEAPED * len(times):
            return period
    return None


def _with_coarse_dates_placed(mended: pl.DataFrame, events: pl.DataFrame, roles: pl.DataFrame) -> pl.DataFrame:
    """Move a coarse birth to the first event of its month or year, and a coarse death to the last.

    Otherwise a newborn's first weeks, or a patient's last illness, would be skipped. `events` is the whole batch.
    """
    if period := _period(events, roles["is_birth"]):
        first = TIME.min().over(ID, TIME.dt.truncate(period))
        mended = mended.with_columns(time=pl.when(_IS_BIRTH).then(first).otherwise(TIME))
    if period := _period(events, roles["is_death"]):
        last = TIME.max().over(ID, TIME.dt.truncate(period))
        mended = mended.with_columns(time=pl.when(_IS_DEATH).then(last).otherwise(TIME))
    return mended


def without_flaws(events: pl.DataFrame, roles: pl.DataFrame, ledger: SkipLog) -> pl.DataFrame:
    """Mend a batch of whole subjects. `events` has subject_id, time, row, and code: a row's number in `roles_of`."""
    suspect = events["subject_id"].is_in(_suspects(events, roles).implode())
    if not suspect.any():
        return events
    mended = events.filter(suspect)
    mended = _with_coarse_dates_placed(mended.hstack(roles[mended["code"]]), events, roles)
    for reason, flaw in _SKIPPED.items():
        flawed = mended.select(flaw.fill_null(False)).to_series()
        ledger.note(mended["row"].filter(flawed), reason)
        mended = mended.filter(~flawed)
    outside = (TIME < _BIRTH) | (TIME > _DEATH + _GRACE)  # by now, a sex, a race or an event of the day of birth
    ledger.note(mended.filter(outside)["row"], "dated just before birth, or a sex or race outside life", moved=True)
    mended = mended.with_columns(time=pl.when(outside).then(_BIRTH).otherwise(TIME))
    return pl.concat([events.filter(~suspect), mended.select(events.columns)])
