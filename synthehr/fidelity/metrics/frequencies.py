"""Figures and tables from the exact counts of codes and tokens."""

from collections.abc import Callable
from operator import attrgetter

import numpy as np
import polars as pl

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity import token_scheme
from synthehr.fidelity.metrics.r2 import COUNT, KEY, r2, share_r2
from synthehr.fidelity.result import CodeShare, Figure, TokenGroup, rounded_count
from synthehr.fidelity.token_counts import KeyCounts, TokenCounts
from synthehr.stats.bootstrap import GroupTotals, Statistic, bootstrap_comparison, statistic_at_size

MAX_CODE_FAMILIES = 60  # with a row of their own in the table of token groups
OTHER_GROUP = "other common codes"
RARE_GROUP = "rare or unknown in training"
# The table lists these groups first, then the families of codes, then the trailing groups.
_LEADING_GROUPS = [
    token_scheme.START_GROUP,
    token_scheme.END_GROUP,
    token_scheme.AGE_GROUP,
    token_scheme.SEX_GROUP,
    token_scheme.RACE_GROUP,
]
_TRAILING_GROUPS = [*token_scheme.QUANTILE_GROUPS, *token_scheme.INTERVAL_GROUPS, OTHER_GROUP, RARE_GROUP]
_IS_COMMON = pl.col("people") >= MIN_PEOPLE

TotalsPair = tuple[GroupTotals, GroupTotals]  # the training patients' totals, and another cohort's over the same keys


def bootstrap_figure(
    statistic: Statistic, synthetic_pair: TotalsPair | None, unseen_pair: TotalsPair | None, floor: float
) -> Figure:
    """Compare the synthetic and the unseen patients with the training patients, each with an interval.

    If the synthetic cohort is the larger, the figure also says what it would score at the unseen one's size.
    """
    synthetic = bootstrap_comparison(statistic, *synthetic_pair, floor) if synthetic_pair else None
    unseen = bootstrap_comparison(statistic, *unseen_pair, floor) if unseen_pair else None
    at_unseen_size = None
    if synthetic_pair and unseen_pair:
        size_ratio = unseen_pair[1].patients.sum() / synthetic_pair[1].patients.sum()
        if size_ratio < 1:
            at_unseen_size = statistic_at_size(statistic, *synthetic_pair, size_ratio)
    return Figure(synthetic, unseen, at_unseen_size)


def _aligned_totals(training: KeyCounts, other: KeyCounts, column: str, keys: pl.Series | None) -> TotalsPair:
    """Return one column of both cohorts' counts over the same `keys`, which are by default every key of either."""
    if keys is None:
        keys = pl.concat([training.table["key"].unique(), other.table["key"].unique()]).unique().sort()
    return training.totals(keys, column), other.totals(keys, column)


def _coverage(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the share of the keys that occur at all in `other`."""
    return (other > 0).mean(-1)


def frequency_figures(training: TokenCounts, synthetic: TokenCounts, unseen: TokenCounts | None) -> dict[str, Figure]:
    """Return the figures that rest on exact counts: five R² figures, and the coverage of the rarer codes."""

    def figure(
        statistic: Statistic,
        level: Callable[[TokenCounts], KeyCounts],
        column: str,
        keys: pl.Series | None = None,
        floor: float = -np.inf,
    ) -> Figure:
        synthetic_pair = _aligned_totals(level(training), level(synthetic), column, keys)
        unseen_pair = _aligned_totals(level(training), level(unseen), column, keys) if unseen else None
        return bootstrap_figure(statistic, synthetic_pair, unseen_pair, floor)

    codes = attrgetter("codes")
    tokens = attrgetter("tokens")
    figures = {
        "unigram_r2": figure(share_r2, codes, "count"),
        "dimwise_r2": figure(share_r2, codes, "share"),
        "token_unigram_r2": figure(share_r2, tokens, "count"),
        "token_dimwise_r2": figure(share_r2, tokens, "share"),
        "prevalence_r2": figure(r2, codes, "patients"),
    }
    common_codes = training.codes.overall().filter(_IS_COMMON).sort("people", KEY)["key"]
    rarest_quarter = common_codes.head(len(common_codes) // 4)
    if len(rarest_quarter):
        figures["rare_code_coverage"] = figure(_coverage, codes, "patients", rarest_quarter, floor=0)
    return figures


def _four_digits(share: float) -> float:
    return float(f"{share:.4g}")


def code_shares(training: KeyCounts, synthetic: KeyCounts) -> list[CodeShare]:
    """Return each cohort's shares of the codes that are common in training, the most frequent first."""
    real_codes = training.overall()
    synthetic_codes = synthetic.overall()
    real_events = rounded_count(real_codes.select(COUNT.sum()).item())
    real_patients = rounded_count(training.patients.sum())
    synthetic_events = synthetic_codes.select(COUNT.sum()).item()
    synthetic_patients = synthetic.patients.sum()
    both = real_codes.filter(_IS_COMMON).join(synthetic_codes, on="key", how="left", suffix="_synthetic").fill_null(0)
    rows = [
        CodeShare(
            code=row["key"],
            real_share=_four_digits(rounded_count(row["count"]) / real_events),
            synthetic_share=_four_digits(row["count_synthetic"] / synthetic_events),
            real_prevalence=_four_digits(rounded_count(row["patients"]) / real_patients),
            synthetic_prevalence=_four_digits(row["patients_synthetic"] / synthetic_patients),
        )
        for row in both.iter_rows(named=True)
    ]
    return sorted(rows, key=lambda row: (-row.real_share, row.code))


def _table_rows(real_tokens: pl.DataFrame) -> tuple[list[str], pl.Expr]:
    """Return the rows of the table of token groups, in order, and the expression that gives each token its row.

    A group is named only if one of its tokens is common in training; the others share RARE_GROUP. The smallest of too
    many families of codes share OTHER_GROUP.
    """
    sizes = real_tokens.filter(_IS_COMMON).group_by("group").agg(COUNT.sum())
    largest_first = sizes.sort(COUNT, "group", descending=[True, False])["group"].to_list()
    families = [group for group in largest_first if group not in _LEADING_GROUPS + _TRAILING_GROUPS]
    row_of_group = {group: group for group in largest_first}
    row_of_group |= dict.fromkeys(families[MAX_CODE_FAMILIES:], OTHER_GROUP)
    rows = [*_LEADING_GROUPS, *sorted(families[:MAX_CODE_FAMILIES]), *_TRAILING_GROUPS]
    return rows, pl.col("group").replace_strict(row_of_group, default=RARE_GROUP)


def token_groups(training: KeyCounts, synthetic: KeyCounts) -> list[TokenGroup]:
    """Return each token group's numbers of tokens and distinct tokens, with nothing exact about real patients."""
    real_tokens = training.overall().with_columns(group=token_scheme.GROUP)
    synthetic_tokens = synthetic.overall().with_columns(group=token_scheme.GROUP)
    rows, row_of_token = _table_rows(real_tokens)

    # By row: the number of tokens, and of distinct tokens.
    real_sums = {
        row: (rounded_count(count), distinct)
        for row, count, distinct in real_tokens.group_by(row_of_token).agg(COUNT.sum(), _IS_COMMON.sum()).iter_rows()
        if row != RARE_GROUP
    }
    synthetic_sums = {
        row: (count, distinct)
        for row, count, distinct in synthetic_tokens.group_by(row_of_token).agg(COUNT.sum(), pl.len()).iter_rows()
    }
    if RARE_GROUP in synthetic_sums:  # these tokens may be copies of real ones
        rare_count, _ = synthetic_sums[RARE_GROUP]
        synthetic_sums[RARE_GROUP] = (rounded_count(rare_count), None)
    real_total = sum(count for count, _ in real_sums.values())
    synthetic_total = sum(count for count, _ in synthetic_sums.values())

    groups = []
    for row in rows:
        if row not in real_sums and row not in synthetic_sums:
            continue
        real_count, real_distinct = real_sums.get(row, (None, None))
        synthetic_count, synthetic_distinct = synthetic_sums.get(row, (0, 0))
        groups.append(
            TokenGroup(
                group=row,
                real=real_count,
                real_distinct=real_distinct,
                real_share=None if real_count is None else _four_digits(real_count / real_total),
                synthetic=synthetic_count,
                synthetic_distinct=synthetic_distinct,
                synthetic_share=_four_digits(synthetic_count / synthetic_total),
            )
        )
    return groups
