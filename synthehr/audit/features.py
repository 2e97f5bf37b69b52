"""One row of features for each patient: what the nearest-record attack and anonymeter work on."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from synthehr.audit.code_stats import AUDIT_BATCH_EVENTS, demographics
from synthehr.cohort.profile import Profile, has_prefix, has_role
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.cohort.strata import record_starts

FEATURES = ("age", "female", "events", "span", "died", "^(mean|count)_[0-9]+$")  # the columns that an attacker knows
_CODES_OF_EACH_KIND = 24  # with a mean, and with a count


class PatientFeatures:
    """Makes the same table of features for any cohort, with codes chosen once from the real data.

    Besides a patient's age, sex, death, `events` and `span` in seconds, the table has:

    - `mean_N`: the mean value of the code that the Nth most members have a value for
    - `count_N`: the number of events of the code whose number of holders is Nth nearest to half the commonest code's
    - `has_N`: whether the patient has a code that starts with the Nth sensitive prefix
    """

    def __init__(self, code_stats: pl.DataFrame, profile: Profile, sensitive_prefixes: Sequence[str]) -> None:
        self._profile = profile
        self._sensitive_prefixes = sensitive_prefixes

        # A secret must not also be a feature, or the attack on it would work on members and non-members alike.
        is_demographic = has_role(profile.birth) | has_role(profile.sex) | has_role(profile.death)
        clinical = code_stats.filter(pl.col("people") > 0, ~(is_demographic | has_prefix(sensitive_prefixes)))

        varying = clinical.filter(pl.col("people_with_value") > 0, pl.col("low") < pl.col("high"))
        most_measured = varying.sort(-pl.col("people_with_value").cast(pl.Int64), CODE)
        self._mean_codes = most_measured["code"].head(_CODES_OF_EACH_KIND).to_list()

        distance_from_half = (pl.col("people") - pl.col("people").max() / 2).abs()  # a code that half have says most
        most_informative = clinical.sort(distance_from_half, CODE)
        self._count_codes = most_informative["code"].head(_CODES_OF_EACH_KIND).to_list()

    def _of_batch(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return the features of a batch of whole, sorted subjects."""
        subject_codes = events.group_by(ID, CODE).agg(pl.len(), VALUE.cast(pl.Float64).mean(), TIME.max())
        chosen = subject_codes.filter(CODE.is_in(self._mean_codes + self._count_codes))
        by_code = chosen.group_by(ID).agg(
            *(VALUE.filter(CODE == code).first().alias(f"mean_{n}") for n, code in enumerate(self._mean_codes)),
            *(pl.col("len").filter(CODE == code).sum().alias(f"count_{n}") for n, code in enumerate(self._count_codes)),
        )
        totals = subject_codes.group_by(ID).agg(
            *(has_prefix([prefix]).any().alias(f"has_{n}") for n, prefix in enumerate(self._sensitive_prefixes)),
            events=pl.col("len").sum(),
            end=TIME.max(),
        )
        table = record_starts(events, self._profile)
        for part in (demographics(subject_codes, self._profile).drop("birth"), totals, by_code):
            table = table.join(part, on="subject_id", how="left", maintain_order="left")
        return table.with_columns(
            pl.col("^count_[0-9]+$").fill_null(0),
            span=(pl.col("end") - pl.col("start")).dt.total_seconds(),
            died=pl.col("death").is_not_null(),
        )

    def of(self, cohort: Cohort) -> pl.DataFrame:
        """Return the features of every subject, in order of id."""
        return pl.concat(map(self._of_batch, cohort.batches(AUDIT_BATCH_EVENTS))).sort(ID)


def rank_features(table: pl.DataFrame, reference: pl.DataFrame) -> np.ndarray:
    """Return [patients, `FEATURES`]: each value's mid-rank among the rows of `reference`, from 0 to 1.

    A missing value ranks lowest.
    """
    features = table.select(FEATURES).cast(pl.Float64)
    reference = reference.select(FEATURES).cast(pl.Float64)
    doubled_ranks = np.empty(features.shape, np.float32)
    for column, name in enumerate(features.columns):
        values = features[name].fill_null(-np.inf).to_numpy()
        scale = reference[name].fill_null(-np.inf).sort().to_numpy()
        doubled_ranks[:, column] = np.searchsorted(scale, values, "left") + np.searchsorted(scale, values, "right")
    return doubled_ranks / (2 * reference.height)
