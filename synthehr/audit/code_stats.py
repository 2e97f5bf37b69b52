"""What the real data says about each code: who has it, at what age, and with what values.

The tokenizer counts the people who have each code too. The audit counts them again on purpose, with code of its own, so
that a mistake there cannot both release a rare code and hide it here.
"""

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, TIME, TRAIN, VALUE, Cohort
from synthehr.conventions import YEAR

AUDIT_BATCH_EVENTS = 1_000_000  # read at once: more take more memory
QUARTILES = {"q25": 0.25, "q50": 0.5, "q75": 0.75}  # by column name
AGE = (TIME - pl.col("birth")).dt.total_seconds() / YEAR

_EVENTS_SAMPLED = 2_000_000  # for the quantiles of values: more are more exact, and take more memory
_TAIL = 0.005  # the share of a code's values that lies below `low`, and above `high`
# Codes form a panel if this many MinHashes of their holders agree. More ask for a closer overlap of the holders.
_PANEL_HASHES = 4
# A code that more subjects than this share have is in no panel: it says little, and overlaps with others by chance.
_PANEL_SHARE = 0.25
_PEOPLE_COUNTS = pl.col("people", "people_with_value", "women", "men")


def events_with_role(events: pl.DataFrame, pattern: str) -> pl.DataFrame:
    """Keep the events whose code matches. Testing each distinct code once is far quicker than testing each event."""
    codes = events.select(CODE.unique()).filter(has_role(pattern))["code"]
    return events.filter(CODE.is_in(codes.implode()))


def demographics(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return subject_id, birth, death, female and male, for every subject."""
    any_role = "|".join(f"(?:{role})" for role in (profile.birth, profile.death, profile.female, profile.male))
    found = (
        events_with_role(events, any_role)
        .group_by(ID)
        .agg(
            birth=TIME.filter(has_role(profile.birth)).min(),
            death=TIME.filter(has_role(profile.death)).min(),
            female=has_role(profile.female).any(),
            male=has_role(profile.male).any(),
        )
    )
    everyone = events.select(ID.unique().sort()).join(found, on="subject_id", how="left", maintain_order="left")
    return everyone.with_columns(pl.col("female", "male").fill_null(False))


def _count_members(subject_codes: pl.DataFrame, members: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Count the members who have each code, and find their range of ages, in one batch.

    `subject_codes` has a row for each subject and code, with the `time` of its first event and the `last` time.
    """
    of_members = subject_codes.join(members, on="subject_id")
    of_members = of_members.join(demographics(subject_codes, profile), on="subject_id")
    person = pl.col("person")
    return (
        of_members.with_columns(first_age=AGE)
        .with_columns(time="last")  # AGE is now the age at the last event
        .group_by(CODE)
        .agg(
            people=person.n_unique(),
            people_with_value=person.filter("has_value").n_unique(),
            women=person.filter("female").n_unique(),
            men=person.filter("male").n_unique(),
            youngest=pl.col("first_age").min(),
            oldest=AGE.max(),
        )
    )


def _minhashes(subject_codes: pl.DataFrame) -> pl.DataFrame:
    """Count the subjects who have each code in one batch, and take the MinHashes of their ids."""
    lowest = {f"minhash_{seed}": ID.hash(seed).min() for seed in range(_PANEL_HASHES)}
    return subject_codes.group_by(CODE).agg(subjects=pl.len(), **lowest)


def _panels(minhashes: pl.DataFrame, subjects: int) -> pl.DataFrame:
    """Name each code's panel by the panel's first code. A panel is the codes that nearly the same subjects have."""
    signature = pl.col("^minhash_.*$")
    codes = minhashes.group_by(CODE).agg(pl.col("subjects").sum(), signature.min())
    is_uncommon = pl.col("subjects") <= _PANEL_SHARE * subjects
    first_code = CODE.min().over(pl.struct(signature, is_uncommon))
    return codes.select(CODE, panel=pl.when(is_uncommon).then(first_code).otherwise(CODE))


def _value_quantiles(values: pl.DataFrame) -> pl.DataFrame:
    """Return the quartiles and the central range of each code's values."""
    return values.group_by(CODE).agg(
        *(VALUE.quantile(share).alias(name) for name, share in QUARTILES.items()),
        low=VALUE.quantile(_TAIL, "lower"),
        high=VALUE.quantile(1 - _TAIL, "higher"),
        sampled_values=pl.len(),
    )


def real_code_stats(real: Cohort, profile: Profile) -> pl.DataFrame:
    """Return one row for each code of `real`.

    `people`, `people_with_value`, `women` and `men` count members, and `youngest` and `oldest` are their ages in years
    at the code. `low`, `high` and the quartiles describe `sampled_values` values of all real patients, so that they
    favour no one. `panel` is the same for codes that come together, as the tests of one order do; it too rests on all
    real patients.
    """
    members = real.split(TRAIN).subjects.select(ID, "person")
    rng = np.random.default_rng(0)
    sampled_share = _EVENTS_SAMPLED / real.events
    member_counts = []
    minhashes = []
    values = []
    for events in real.batches(AUDIT_BATCH_EVENTS):
        subject_codes = events.group_by(ID, CODE).agg(TIME.min(), last=TIME.max(), has_value=VALUE.count() > 0)
        member_counts.append(_count_members(subject_codes, members, profile))
        minhashes.append(_minhashes(subject_codes))
        is_sampled = rng.random(events.height) < sampled_share
        values.append(events.select(CODE, VALUE).filter(is_sampled).drop_nulls())

    holders = (
        pl.concat(member_counts)
        .group_by(CODE)
        .agg(_PEOPLE_COUNTS.sum(), pl.col("youngest").min(), pl.col("oldest").max())
    )
    return (
        _panels(pl.concat(minhashes), len(real))
        .join(holders, on="code", how="left")
        .join(_value_quantiles(pl.concat(values)), on="code", how="left")
        .with_columns(_PEOPLE_COUNTS.fill_null(0))
        .sort(CODE)
    )
