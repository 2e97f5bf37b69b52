"""One row a patient: what the nearest-record attack and anonymeter work on."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from synthehr.audit.codebook import BATCH_EVENTS, demographics
from synthehr.cohort.profile import Profile, has_prefix, has_role
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.cohort.strata import record_starts

FEATURES = ("age", "female", "events", "span", "died", "^(mean|count)_[0-9]+$")
_CODES_OF_EACH_KIND = 24


class Tabulator:
    """Besides the basics: `mean_N` of much measured codes, `count_N` of telling ones, `has_N` of sensitive ones."""

    def __init__(self, codebook: pl.DataFrame, profile: Profile, sensitive: Sequence[str]) -> None:
        # A secret must not also be a clue, or the attack on it would work on members and non-members alike.
        apart = has_role(profile.birth) | has_role(profile.sex) | has_role(profile.death) | has_prefix(sensitive)
        clinical = codebook.filter(pl.col("people") > 0, ~apart)
        measured = clinical.filter(pl.col("valued") > 0, pl.col("low") < pl.col("high"))
        telling = (pl.col("people") - pl.col("people").max() / 2).abs()  # a code that half have says most
        self._means = measured.sort(-pl.col("valued").cast(pl.Int64), CODE)["code"].head(_CODES_OF_EACH_KIND).to_list()
        self._counts = clinical.sort(telling, CODE)["code"].head(_CODES_OF_EACH_KIND).to_list()
        self._profile, self._sensitive = profile, sensitive

    def _table(self, events: pl.DataFrame) -> pl.DataFrame:
        held = events.group_by(ID, CODE).agg(pl.len(), VALUE.cast(pl.Float64).mean(), TIME.max())
        chosen = held.filter(CODE.is_in(self._means + self._counts))
        columns = chosen.group_by(ID).agg(
            *(VALUE.filter(code == CODE).first().alias(f"mean_{n}") for n, code in enumerate(self._means)),
            *(pl.col("len").filter(code == CODE).sum().alias(f"count_{n}") for n, code in enumerate(self._counts)),
        )
        totals = held.group_by(ID).agg(
            *(has_prefix([prefix]).any().alias(f"has_{n}") for n, prefix in enumerate(self._sensitive)),
            events=pl.col("len").sum(),
            end=TIME.max(),
        )
        table = record_starts(events, self._profile)
        for part in (demographics(held, self._profile).drop("birth"), totals, columns):
            table = table.join(part, on="subject_id", how="left", maintain_order="left")
        return table.with_columns(
            pl.col("^count_[0-9]+$").fill_null(0),
            span=(pl.col("end") - pl.col("start")).dt.total_seconds(),
            died=pl.col("death").is_not_null(),
        )

    def of(self, cohort: Cohort) -> pl.DataFrame:
        return pl.concat(map(self._table, cohort.batches(BATCH_EVENTS))).sort(ID)


def ranked(table: pl.DataFrame, real: pl.DataFrame) -> np.ndarray:
    """Return each feature as its rank among real patients, from 0 to 1. A missing value ranks lowest."""
    wanted, known = (t.select(FEATURES).cast(pl.Float64) for t in (table, real))
    ranks = np.empty(wanted.shape, np.float32)
    for number, name in enumerate(wanted.columns):
        values, scale = wanted[name].fill_null(-np.inf).to_numpy(), known[name].fill_null(-np.inf).sort().to_numpy()
        ranks[:, number] = np.searchsorted(scale, values, "left") + np.searchsorted(scale, values, "right")
    return ranks / (2 * real.height)
