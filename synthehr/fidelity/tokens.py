"""Count codes, and the tokens of the published scheme, over every patient of a MEDS cohort.

The scheme (Renc, 2025) has static tokens, start and end, 19 intervals, deciles and the parts of hierarchical codes.
It is computed from MEDS alone, so every generator is measured alike, whatever tokens it uses itself.
"""

import re
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.cohort.strata import record_starts
from synthehr.conventions import DAY, HOUR, MINUTE
from synthehr.fidelity.metrics.r2 import COUNT, code_counts, with_share
from synthehr.progress import ProgressUpdate
from synthehr.stats.bootstrap import GroupTotals, random_groups
from synthehr.timeline.published import INTERVAL_SECONDS, QUANTILES

AGE_BAND = 5  # years to a static token
KEY = pl.col("key")
_JOIN = "\x1f"  # a token's key is its group, this, and its name within the group
GROUP = KEY.str.split_exact(_JOIN, 1).struct[0]


def _spoken(seconds: float) -> str:
    size, unit = next((size, unit) for size, unit in ((DAY, "d"), (HOUR, "h"), (MINUTE, "min")) if seconds % size == 0)
    return f"{seconds // size:.0f} {unit}"


START, END, AGE, SEX, RACE = "timeline start", "timeline end", "static age", "static sex", "static race"
QUANTILE_GROUPS = [f"quantile Q{number + 1}" for number in range(QUANTILES)]
INTERVAL_GROUPS = [f"interval from {_spoken(seconds)}" for seconds in INTERVAL_SECONDS]


def fit_deciles(events: pl.DataFrame) -> pl.DataFrame:
    """Return each code with the inner edges of its deciles."""
    edges = (VALUE.quantile(k / QUANTILES, "lower").alias(f"edge {k}") for k in range(1, QUANTILES))
    return events.select(CODE, VALUE).drop_nulls().group_by(CODE).agg(edges)


@dataclass
class Scheme:
    profile: Profile
    deciles: pl.DataFrame
    _spelt: dict[str, list[str]] = field(default_factory=dict)

    def spell(self, code: str) -> list[str]:
        """Return the keys of a code's tokens. A birth has none: the age token stands for it."""
        profile = self.profile
        if re.search(profile.birth, code):
            return []
        for group, pattern in ((SEX, profile.sex), (RACE, profile.race)):
            if re.search(pattern, code):
                return [group + _JOIN + code]
        for name, pattern in profile.hierarchies.items():
            if re.match(pattern, code) and (parts := profile.lineage(code)[1:]):  # the first names only the family
                return [f"{name} part {depth}{_JOIN}{part}" for depth, part in enumerate(parts, 1)]
        return [re.split(r"[/|]", code)[0] + _JOIN + code]

    def count(self, events: pl.DataFrame, codes: pl.DataFrame) -> pl.DataFrame:
        """Return subject_id, key and count for whole patients' tokens. `codes` is their `code_counts`."""
        present = codes["key"].unique().to_list()
        self._spelt |= {code: self.spell(code) for code in present if code not in self._spelt}
        pairs = [(code, token) for code in present for token in self._spelt[code]]
        spelling = pl.DataFrame(pairs, {"key": pl.String, "token": pl.String}, orient="row")
        starts = record_starts(events, self.profile)
        one = pl.lit(1, pl.Int64).alias("count")
        band = (pl.col("age") // AGE_BAND).cast(pl.Int64).cast(pl.String)
        return pl.concat(
            [
                codes.join(spelling, on="key").group_by(ID, key="token").agg(COUNT.sum()),
                *(starts.select(ID, pl.lit(name + _JOIN).alias("key"), one) for name in (START, END)),
                starts.drop_nulls("age").select(ID, (AGE + _JOIN + band).alias("key"), one),
                _binned(self._quantiles(events), QUANTILE_GROUPS),
                _binned(_intervals(events, starts), INTERVAL_GROUPS),
            ]
        )

    def _quantiles(self, events: pl.DataFrame) -> pl.LazyFrame:
        valued = events.lazy().filter(VALUE.is_not_null()).join(self.deciles.lazy(), on="code")
        return valued.select(ID, bin=pl.sum_horizontal(pl.col("^edge .*$") < VALUE), count=pl.lit(1))


def _intervals(events: pl.DataFrame, starts: pl.DataFrame) -> pl.LazyFrame:
    """A gap under the first edge has no token, and the last token repeats to cover a longer gap."""
    start = pl.lit(starts["start"].gather(events["subject_id"].rle_id()))
    gap, edges = pl.col("gap"), pl.lit(pl.Series(INTERVAL_SECONDS, dtype=pl.Int64))
    return (
        events.select(ID, TIME)
        .filter(start <= TIME)
        .lazy()
        .select(ID, gap=pl.when(ID.shift() == ID).then(TIME.diff().dt.total_seconds()))
        .filter(gap >= INTERVAL_SECONDS[0])
        .select(ID, bin=edges.search_sorted(gap, "right") - 1, count=(gap // int(INTERVAL_SECONDS[-1])).clip(1))
    )


def _binned(tokens: pl.LazyFrame, groups: list[str]) -> pl.DataFrame:
    counts = tokens.group_by(ID, "bin").agg(COUNT.cast(pl.Int64).sum()).collect()
    return counts.select(ID, pl.Series("key", [group + _JOIN for group in groups]).gather(counts["bin"]), COUNT)


@dataclass(frozen=True)
class KeyCounts:
    """How often each key occurs, within the random groups of people that intervals resample."""

    table: pl.DataFrame  # dealt, key, count, share (within a patient, summed), patients, people
    patients: np.ndarray  # in each group

    def overall(self) -> pl.DataFrame:
        return self.table.drop("dealt").group_by(KEY).sum().sort(KEY)

    def totals(self, keys: pl.Series, column: str) -> GroupTotals:
        """Lay one column out with these keys, in this order."""
        placed = self.table.join(keys.to_frame("key").with_row_index(), on="key")
        sums = np.zeros((len(self.patients), len(keys)))
        sums[placed["dealt"].to_numpy(), placed["index"].to_numpy()] = placed[column].to_numpy()
        return GroupTotals(sums, self.patients)


@dataclass(frozen=True)
class TokenCounts:
    codes: KeyCounts
    tokens: KeyCounts


def take_census(cohort: Cohort, scheme: Scheme, update: ProgressUpdate) -> TokenCounts:
    """Count every patient's codes and tokens. `update` is told how many events are done."""
    subjects = cohort.subjects.select(
        ID, "person", dealt=pl.Series(random_groups(cohort.subjects["person"].to_numpy()))
    )
    tables: dict[str, list[pl.DataFrame]] = {"codes": [], "tokens": []}
    done = 0
    for events in cohort.batches():
        codes = code_counts(events)
        here = subjects.filter(ID.is_in(codes["subject_id"].unique().implode()))
        for name, counts in (("codes", codes), ("tokens", scheme.count(events, codes))):
            sums = COUNT.sum(), pl.col("share").sum()
            table = with_share(counts).cast({"key": pl.Categorical}).join(here, on="subject_id").group_by("dealt", KEY)
            added = table.agg(*sums, patients=pl.len(), people=pl.col("person").n_unique())
            tables[name] = [pl.concat([*tables[name], added]).group_by("dealt", KEY).sum()]
        update(done := done + events.height)
    patients = np.bincount(subjects["dealt"].to_numpy())
    return TokenCounts(
        **{name: KeyCounts(table.cast({"key": pl.String}), patients) for name, (table,) in tables.items()}
    )
