"""Count codes, and the tokens of the published scheme, exactly: over every patient of a cohort, batch by batch."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from synthehr.cohort.read import ID, Cohort
from synthehr.fidelity.metrics.r2 import COUNT, KEY, code_counts, with_share
from synthehr.fidelity.token_scheme import TokenScheme
from synthehr.progress import ProgressUpdate
from synthehr.stats.bootstrap import GroupTotals, random_groups


@dataclass(frozen=True)
class KeyCounts:
    """How often each key (a code or a token) occurs in each of the random groups of people that intervals resample."""

    table: pl.DataFrame  # random_group, key, count, share (within a patient, summed), patients, people
    patients: np.ndarray  # in each random group

    def overall(self) -> pl.DataFrame:
        """Return the table summed over the random groups, sorted by key."""
        return self.table.drop("random_group").group_by(KEY).sum().sort(KEY)

    def totals(self, keys: pl.Series, column: str) -> GroupTotals:
        """Return one column of the table as a (groups, keys) matrix over these keys, in this order."""
        cells = self.table.join(keys.to_frame("key").with_row_index(), on="key")
        sums = np.zeros((len(self.patients), len(keys)))
        sums[cells["random_group"].to_numpy(), cells["index"].to_numpy()] = cells[column].to_numpy()
        return GroupTotals(sums, self.patients)


@dataclass(frozen=True)
class TokenCounts:
    """A cohort's exact counts, of MEDS codes and of the published scheme's tokens."""

    codes: KeyCounts
    tokens: KeyCounts


def _add_batch(table: pl.DataFrame | None, counts: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    """Add one batch's rows of subject_id, key and count to a running `KeyCounts.table`.

    A person's subjects share a batch, so the batches' counts of people add up.
    """
    rows = with_share(counts).cast({"key": pl.Categorical}).join(subjects, on="subject_id")
    batch = rows.group_by("random_group", KEY).agg(
        COUNT.sum(), pl.col("share").sum(), patients=pl.len(), people=pl.col("person").n_unique()
    )
    parts = [batch] if table is None else [table, batch]
    return pl.concat(parts).group_by("random_group", KEY).sum()


def count_codes_and_tokens(cohort: Cohort, scheme: TokenScheme, update: ProgressUpdate) -> TokenCounts:
    """Count every patient's codes and tokens, in a cohort that is not empty. `update` is told the events done."""
    groups = random_groups(cohort.subjects["person"].to_numpy())
    subjects = cohort.subjects.select(ID, "person", random_group=pl.Series(groups))
    code_table = None
    token_table = None
    events_done = 0
    for events in cohort.batches():
        codes = code_counts(events)
        batch_subjects = subjects.filter(ID.is_in(codes["subject_id"].unique().implode()))
        code_table = _add_batch(code_table, codes, batch_subjects)
        token_table = _add_batch(token_table, scheme.count_tokens(events, codes), batch_subjects)
        events_done += events.height
        update(events_done)
    assert code_table is not None and token_table is not None
    patients = np.bincount(groups)
    return TokenCounts(
        codes=KeyCounts(code_table.cast({"key": pl.String}), patients),
        tokens=KeyCounts(token_table.cast({"key": pl.String}), patients),
    )
