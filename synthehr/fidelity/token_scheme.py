"""Tokenize MEDS events by the published scheme (Renc, 2025), only to count the tokens.

The scheme has static tokens, start and end, 19 intervals, deciles and the parts of hierarchical codes. It is computed
from MEDS alone, so every generator is measured alike, whatever tokens it uses itself.
"""

import re
from dataclasses import dataclass, field

import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, TIME, VALUE
from synthehr.cohort.strata import record_starts
from synthehr.conventions import DAY, HOUR, MINUTE
from synthehr.fidelity.metrics.r2 import COUNT, KEY
from synthehr.timeline.published import INTERVAL_SECONDS, QUANTILES

AGE_BAND_YEARS = 5

_SEPARATOR = "\x1f"  # a token's key is its group, this character, and its name within the group
GROUP = KEY.str.split_exact(_SEPARATOR, 1).struct[0]


def _format_duration(seconds: float) -> str:
    """Write a whole number of minutes in the largest unit that divides it, such as `2 h`."""
    for unit_seconds, unit in ((DAY, "d"), (HOUR, "h")):
        if seconds % unit_seconds == 0:
            return f"{seconds // unit_seconds:.0f} {unit}"
    return f"{seconds // MINUTE:.0f} min"


# The groups that every cohort has. The others are named after its codes.
START_GROUP = "timeline start"
END_GROUP = "timeline end"
AGE_GROUP = "static age"
SEX_GROUP = "static sex"
RACE_GROUP = "static race"
QUANTILE_GROUPS = [f"quantile Q{number + 1}" for number in range(QUANTILES)]
INTERVAL_GROUPS = [f"interval from {_format_duration(seconds)}" for seconds in INTERVAL_SECONDS]


def _token_key(group: str, name: str = "") -> str:
    return group + _SEPARATOR + name


def fit_deciles(events: pl.DataFrame) -> pl.DataFrame:
    """Return each code that has values, with the inner edges of its deciles as the columns `edge 1` to `edge 9`."""
    edges = (VALUE.quantile(k / QUANTILES, "lower").alias(f"edge {k}") for k in range(1, QUANTILES))
    return events.select(CODE, VALUE).drop_nulls().group_by(CODE).agg(edges)


@dataclass
class TokenScheme:
    """The published scheme, with deciles fitted to the training values."""

    profile: Profile
    deciles: pl.DataFrame
    _cached_tokens: dict[str, list[str]] = field(default_factory=dict)  # by code

    def count_tokens(self, events: pl.DataFrame, code_counts: pl.DataFrame) -> pl.DataFrame:
        """Return subject_id, key and count for the tokens of whole patients, given their events and `code_counts`."""
        starts = record_starts(events, self.profile)
        once = pl.lit(1, pl.Int64).alias("count")
        age_band = (pl.col("age") // AGE_BAND_YEARS).cast(pl.Int64).cast(pl.String)
        return pl.concat(
            [
                self._count_code_tokens(code_counts),
                starts.select(ID, pl.lit(_token_key(START_GROUP)).alias("key"), once),
                starts.select(ID, pl.lit(_token_key(END_GROUP)).alias("key"), once),
                starts.drop_nulls("age").select(ID, (_token_key(AGE_GROUP) + age_band).alias("key"), once),
                _count_bins(self._decile_bins(events), QUANTILE_GROUPS),
                _count_bins(_interval_bins(events, starts), INTERVAL_GROUPS),
            ]
        )

    def _tokenize_code(self, code: str) -> list[str]:
        """Return the keys of a code's tokens. A birth has none: the age token stands for it."""
        profile = self.profile
        if re.search(profile.birth, code):
            return []
        for group, pattern in ((SEX_GROUP, profile.sex), (RACE_GROUP, profile.race)):
            if re.search(pattern, code):
                return [_token_key(group, code)]
        for name, pattern in profile.hierarchies.items():
            if re.match(pattern, code):
                parts = profile.lineage(code)[1:]  # the first names only the family
                if parts:
                    return [_token_key(f"{name} part {depth}", part) for depth, part in enumerate(parts, 1)]
        family = re.split(r"[/|]", code)[0]
        return [_token_key(family, code)]

    def _count_code_tokens(self, code_counts: pl.DataFrame) -> pl.DataFrame:
        """Turn each patient's counts of codes into counts of those codes' tokens."""
        codes = code_counts["key"].unique().to_list()
        self._cached_tokens |= {code: self._tokenize_code(code) for code in codes if code not in self._cached_tokens}
        pairs = [(code, token) for code in codes for token in self._cached_tokens[code]]
        code_tokens = pl.DataFrame(pairs, {"key": pl.String, "token": pl.String}, orient="row")
        return code_counts.join(code_tokens, on="key").group_by(ID, key="token").agg(COUNT.sum())

    def _decile_bins(self, events: pl.DataFrame) -> pl.LazyFrame:
        """Return subject_id, bin and a count of 1 for each value. Its bin is the number of edges below it."""
        with_edges = events.lazy().filter(VALUE.is_not_null()).join(self.deciles.lazy(), on="code")
        return with_edges.select(ID, bin=pl.sum_horizontal(pl.col("^edge .*$") < VALUE), count=pl.lit(1))


def _interval_bins(events: pl.DataFrame, starts: pl.DataFrame) -> pl.LazyFrame:
    """Return subject_id, bin and count for the gaps between clinical events.

    A gap under the shortest interval has no token, and the longest interval's token repeats to cover a longer gap.
    """
    start = pl.lit(starts["start"].gather(events["subject_id"].rle_id()))
    gap = pl.col("gap")
    edges = pl.lit(pl.Series(INTERVAL_SECONDS, dtype=pl.Int64))
    return (
        events.select(ID, TIME)
        .filter(start <= TIME)
        .lazy()
        .select(ID, gap=pl.when(ID.shift() == ID).then(TIME.diff().dt.total_seconds()))
        .filter(gap >= INTERVAL_SECONDS[0])
        .select(ID, bin=edges.search_sorted(gap, "right") - 1, count=(gap // int(INTERVAL_SECONDS[-1])).clip(1))
    )


def _count_bins(binned: pl.LazyFrame, groups: list[str]) -> pl.DataFrame:
    """Sum rows of subject_id, bin and count into subject_id, key and count. Bin n is the one token of `groups[n]`."""
    counts = binned.group_by(ID, "bin").agg(COUNT.cast(pl.Int64).sum()).collect()
    keys = pl.Series("key", [_token_key(group) for group in groups])
    return counts.select(ID, keys.gather(counts["bin"]), COUNT)
