"""Made-up cohorts that differ only in the size of their vocabulary, for timing."""

import numpy as np
import polars as pl

from synthehr.cohort.write import write_cohort

PATIENTS = 16_000
EVENTS = 200  # for each patient
OWN_CODES = 200  # that a patient's events are drawn from, with repeats
EVEN_SHARE = 0.85  # of those are spread evenly, so that every code has enough people; the rest follow Zipf's law
CODES_PER_FAMILY = 10
EVENTS_PER_VISIT = 5
VALUED_SHARE = 0.15  # of the codes


def write_vocabulary_cohort(folder, codes):
    """Write a MEDS cohort in which about `codes` codes are common enough to be learned."""
    rng = np.random.default_rng(0)
    zipf = 1 / np.arange(1, codes + 1)
    shares = EVEN_SHARE / codes + (1 - EVEN_SHARE) * rng.permutation(zipf) / zipf.sum()
    own_codes = rng.choice(codes, (PATIENTS, OWN_CODES), p=shares)
    code = np.take_along_axis(own_codes, rng.integers(OWN_CODES, size=(PATIENTS, EVENTS)), 1).ravel()
    opens_visit = rng.random((PATIENTS, EVENTS)) < 1 / EVENTS_PER_VISIT
    day = (opens_visit * rng.integers(1, 60, opens_visit.shape)).cumsum(1).ravel()

    names = pl.Series([f"ITEM//F{number // CODES_PER_FAMILY}//{number % CODES_PER_FAMILY}" for number in range(codes)])
    has_value = rng.random(codes) < VALUED_SHARE
    events = pl.DataFrame(
        {
            "subject_id": np.arange(PATIENTS).repeat(EVENTS),
            "time": (np.datetime64("2015-01-01") + day).astype("datetime64[us]"),
            "code": names.gather(code),
            "numeric_value": np.where(has_value[code], rng.lognormal(2, 0.5, len(code)).round(1), np.nan),
        }
    )
    write_cohort(folder, [events.with_columns(pl.col("numeric_value").fill_nan(None).cast(pl.Float32))], {})
