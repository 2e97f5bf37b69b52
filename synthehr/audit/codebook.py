"""What the real data says about each code: who has it, at what age, and with what values."""

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE, ID, TIME, TRAIN, VALUE, Cohort
from synthehr.conventions import YEAR

BATCH_EVENTS = 1_000_000
QUARTILES = ("q25", "q50", "q75")
_VALUES_SAMPLED = 2_000_000
_TAIL = 0.005
# Codes form a panel if this many MinHashes of their holders agree. More ask for a closer overlap of the holders.
_PANEL_HASHES = 4
# A code that more subjects than this share have is in no panel: it says little, and overlaps with others by chance.
_PANEL_SHARE = 0.25
AGE = (TIME - pl.col("birth")).dt.total_seconds() / YEAR


def with_role(events: pl.DataFrame, pattern: str) -> pl.DataFrame:
    """Keep the events whose code matches. Testing each distinct code once is far quicker than testing each event."""
    codes = events.select(CODE.unique()).filter(has_role(pattern))["code"]
    return events.filter(CODE.is_in(codes.implode()))


def demographics(events: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Return subject_id, birth, death, female and male, for every subject."""
    rows = with_role(events, "|".join(f"(?:{p})" for p in (profile.birth, profile.death, profile.female, profile.male)))
    found = rows.group_by(ID).agg(
        birth=TIME.filter(has_role(profile.birth)).min(),
        death=TIME.filter(has_role(profile.death)).min(),
        female=has_role(profile.female).any(),
        male=has_role(profile.male).any(),
    )
    everyone = events.select(ID.unique().sort()).join(found, on="subject_id", how="left", maintain_order="left")
    return everyone.with_columns(pl.col("female", "male").fill_null(False))


def _holders(held: pl.DataFrame, members: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Count the members who have each code, given one row for each subject and code of a batch."""
    held = held.join(members, on="subject_id").join(demographics(held, profile), on="subject_id")
    person = pl.col("person")
    return (
        held.with_columns(youngest=AGE)
        .with_columns(time="last")
        .group_by(CODE)
        .agg(
            people=person.n_unique(),
            valued=person.filter("valued").n_unique(),
            women=person.filter("female").n_unique(),
            men=person.filter("male").n_unique(),
            youngest=pl.col("youngest").min(),
            oldest=AGE.max(),
        )
    )


def _minhashes(held: pl.DataFrame) -> pl.DataFrame:
    """Count and sketch the subjects who have each code, given one row for each subject and code of a batch."""
    lowest = {f"minhash_{seed}": ID.hash(seed).min() for seed in range(_PANEL_HASHES)}
    return held.group_by(CODE).agg(subjects=pl.len(), **lowest)


def _panels(minhashes: pl.DataFrame, subjects: int) -> pl.DataFrame:
    """Name each code's panel by the panel's first code. A panel is the codes that nearly the same subjects have."""
    sketch = pl.col("^minhash_.*$")
    codes = minhashes.group_by(CODE).agg(pl.col("subjects").sum(), sketch.min())
    uncommon = pl.col("subjects") <= _PANEL_SHARE * subjects
    first = CODE.min().over(pl.struct(sketch, uncommon))
    return codes.select(CODE, panel=pl.when(uncommon).then(first).otherwise(CODE))


def read_codebook(real: Cohort, profile: Profile) -> pl.DataFrame:
    """Return one row for each code of `real`.

    `people`, `valued`, `women` and `men` count training people, and `youngest` and `oldest` are their ages at the
    code. `low`, `high` and the quartiles describe the values of all real patients, so that they favour no one.
    `panel` is the same for codes that come together, as the tests of one order do; it too rests on all real patients.
    """
    members = real.split(TRAIN).subjects.select(ID, "person")
    rng, share = np.random.default_rng(0), _VALUES_SAMPLED / real.events
    holders, values, minhashes = [], [], []
    for events in real.batches(BATCH_EVENTS):
        held = events.group_by(ID, CODE).agg(TIME.min(), last=TIME.max(), valued=VALUE.count() > 0)
        holders.append(_holders(held, members, profile))
        minhashes.append(_minhashes(held))
        values.append(events.select(CODE, VALUE).filter(rng.random(events.height) < share).drop_nulls())
    counts = pl.col("people", "valued", "women", "men")
    held = pl.concat(holders).group_by(CODE).agg(counts.sum(), pl.col("youngest").min(), pl.col("oldest").max())
    spread = (
        pl.concat(values)
        .group_by(CODE)
        .agg(
            *(VALUE.quantile(int(name[1:]) / 100).alias(name) for name in QUARTILES),
            low=VALUE.quantile(_TAIL, "lower"),
            high=VALUE.quantile(1 - _TAIL, "higher"),
            sampled=pl.len(),
        )
    )
    codes = _panels(pl.concat(minhashes), len(real))
    book = codes.join(held, on="code", how="left").join(spread, on="code", how="left")
    return book.with_columns(counts.fill_null(0)).sort(CODE)
