"""Figures and tables from the exact counts of codes and tokens."""

import numpy as np
import polars as pl

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity import tokens
from synthehr.fidelity.metrics.r2 import COUNT, r2, share_r2
from synthehr.fidelity.result import CodeShare, Figure, TokenGroup, rounded_count
from synthehr.fidelity.tokens import GROUP, KEY, KeyCounts, TokenCounts
from synthehr.stats.bootstrap import GroupTotals, Statistic, bootstrap_comparison, statistic_at_size

MOST_FAMILIES = 60
OTHER, RARE = "other common codes", "rare or unknown in training"
_FIRST = [tokens.START, tokens.END, tokens.AGE, tokens.SEX, tokens.RACE]
_LAST = [*tokens.QUANTILE_GROUPS, *tokens.INTERVAL_GROUPS, OTHER, RARE]
_COMMON = pl.col("people") >= MIN_PEOPLE


def figure(
    statistic: Statistic,
    synthetic: tuple[GroupTotals, GroupTotals] | None,
    unseen: tuple[GroupTotals, GroupTotals] | None,
    floor: float,
) -> Figure:
    """Score the synthetic and the unseen patients. Each comes paired with the training patients, who come first."""
    ours, theirs = (pair and bootstrap_comparison(statistic, *pair, floor) for pair in (synthetic, unseen))
    if synthetic and unseen and (share := unseen[1].patients.sum() / synthetic[1].patients.sum()) < 1:
        return Figure(ours, theirs, statistic_at_size(statistic, *synthetic, share))
    return Figure(ours, theirs)


def _paired(
    real: KeyCounts, other: KeyCounts, column: str, keys: pl.Series | None = None
) -> tuple[GroupTotals, GroupTotals]:
    """Align two cohorts, by default on every key of either."""
    if keys is None:
        keys = pl.concat([real.table["key"].unique(), other.table["key"].unique()]).unique().sort()
    return real.totals(keys, column), other.totals(keys, column)


def _coverage(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (other > 0).mean(-1)


def frequency_figures(real: TokenCounts, synthetic: TokenCounts, unseen: TokenCounts | None) -> dict[str, Figure]:
    def scored(statistic: Statistic, level: str, column: str, keys: pl.Series | None = None) -> Figure:
        ours, theirs = (
            _paired(getattr(real, level), getattr(other, level), column, keys) if other else None
            for other in (synthetic, unseen)
        )
        return figure(statistic, ours, theirs, -np.inf if keys is None else 0)

    figures = {
        "unigram_r2": scored(share_r2, "codes", "count"),
        "dimwise_r2": scored(share_r2, "codes", "share"),
        "token_unigram_r2": scored(share_r2, "tokens", "count"),
        "token_dimwise_r2": scored(share_r2, "tokens", "share"),
        "prevalence_r2": scored(r2, "codes", "patients"),
    }
    common = real.codes.overall().filter(_COMMON).sort("people", KEY)["key"]
    if len(rarer := common.head(len(common) // 4)):
        figures["rare_code_coverage"] = scored(_coverage, "codes", "patients", rarer)
    return figures


def _short(share: float) -> float:
    return float(f"{share:.4g}")


def code_shares(real: KeyCounts, synthetic: KeyCounts) -> list[CodeShare]:
    """Compare the codes that are common in training, the most frequent first."""
    ours, theirs = real.overall(), synthetic.overall()
    events, patients = rounded_count(ours.select(COUNT.sum()).item()), rounded_count(real.patients.sum())
    their_events, their_patients = theirs.select(COUNT.sum()).item(), synthetic.patients.sum()
    both = ours.filter(_COMMON).join(theirs, on="key", how="left").fill_null(0)
    rows = [
        CodeShare(
            row["key"],
            _short(rounded_count(row["count"]) / events),
            _short(row["count_right"] / their_events),
            _short(rounded_count(row["patients"]) / patients),
            _short(row["patients_right"] / their_patients),
        )
        for row in both.iter_rows(named=True)
    ]
    return sorted(rows, key=lambda row: (-row.real_share, row.code))


def token_groups(real: KeyCounts, synthetic: KeyCounts) -> list[TokenGroup]:
    """Count tokens and distinct tokens by group. A group is named only if one of its tokens is common in training."""
    ours, theirs = (tally.overall().with_columns(group=GROUP) for tally in (real, synthetic))
    sizes = ours.filter(_COMMON).group_by("group").agg(COUNT.sum()).sort(COUNT, "group", descending=[True, False])
    families = [name for name in sizes["group"] if name not in _FIRST + _LAST]
    shown = {name: name for name in sizes["group"]} | dict.fromkeys(families[MOST_FAMILIES:], OTHER)
    named = pl.col("group").replace_strict(shown, default=RARE)
    real_sums = {
        name: (rounded_count(count), distinct)
        for name, count, distinct in ours.group_by(named).agg(COUNT.sum(), _COMMON.sum()).iter_rows()
        if name != RARE
    }
    synthetic_sums = {
        name: (rounded_count(count), None) if name == RARE else (count, distinct)  # these may be copies of real ones
        for name, count, distinct in theirs.group_by(named).agg(COUNT.sum(), pl.len()).iter_rows()
    }
    real_total, synthetic_total = (sum(count for count, _ in sums.values()) for sums in (real_sums, synthetic_sums))
    groups = []
    for name in [*_FIRST, *sorted(families[:MOST_FAMILIES]), *_LAST]:
        if name in real_sums or name in synthetic_sums:
            count, distinct = real_sums.get(name, (None, None))
            made, made_distinct = synthetic_sums.get(name, (0, 0))
            share = count and _short(count / real_total)
            groups.append(TokenGroup(name, count, distinct, share, made, made_distinct, _short(made / synthetic_total)))
    return groups
