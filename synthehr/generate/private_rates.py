"""How often each token comes, and each outcome's moments, measured with noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from synthehr.cohort.read import BATCH_EVENTS
from synthehr.generate.moments import Columns, Moments, amounts_of, longest_measured
from synthehr.model.lexicon import Lexicon
from synthehr.model.tokens import Timelines, spans, take
from synthehr.timeline.private_counts import Noisy

_BALLAST = -1
_LEVEL_SPREAD = 1.8  # the standard deviation of logistic scores


@dataclass(frozen=True)
class Rates:
    """Each token's share of its kind, with every person counting alike. A private generator starts from them."""

    gap: list[float]
    code: list[float]


def _rows(timelines: Timelines, person: np.ndarray, ballast: int) -> Iterator[pl.DataFrame]:
    """Count each person's tokens. A made-up one keeps the few of a short record from being scaled up."""
    table = pl.DataFrame({"person": person, "first": timelines.offsets[:-1], "size": timelines.records["steps"]})
    table = table.sort("person").with_columns(part=pl.col("size").cum_sum() // BATCH_EVENTS)
    for part in table.with_columns(pl.col("part").first().over("person")).partition_by("part"):
        owners, firsts, sizes = (part[name].to_numpy() for name in ("person", "first", "size"))
        steps = take(timelines.steps, spans(firsts, sizes))
        tokens = pl.DataFrame({"person": owners.repeat(sizes)} | {k: steps[k].astype(int) for k in ("gap", "code")})
        tokens = tokens.unpivot(index="person", variable_name="family", value_name="token")
        counts = tokens.group_by(tokens.columns).agg(amount=pl.len())
        padding = counts.select("person", "family").unique().with_columns(token=_BALLAST, amount=ballast)
        yield pl.concat([counts, padding], how="vertical_relaxed")


def private_rates(
    train: Timelines, person: np.ndarray, lexicon: Lexicon[np.ndarray], typical: float, gate: Noisy
) -> Rates:
    """`typical` is a public guess at a record's steps."""
    sizes = {"gap": lexicon.gaps, "code": lexicon.codes}
    keys = pl.concat(
        pl.DataFrame({"family": family, "token": np.arange(_BALLAST, size)}) for family, size in sizes.items()
    )
    counts = gate.count("rates", _rows(train, person, math.ceil(typical / 4)), keys).filter(pl.col("token") != _BALLAST)
    parts = np.split(counts["count"].to_numpy().clip(min=gate.floor("rates") / 6), [lexicon.gaps])
    return Rates(*((part / part.sum()).tolist() for part in parts))


def _scale(lexicon: Lexicon[np.ndarray], rates: Rates, typical: float) -> np.ndarray:
    """Give every amount a like share of the budget, and a typical person a norm of about 1."""
    at, codes, gaps = Columns.of(lexicon), typical * np.array(rates.code), typical * np.array(rates.gap)
    scale = np.empty(len(at))
    scale[at.has], scale[at.again], scale[at.gap] = 1, 0.7 / codes.clip(min=1.5), 0.4 / gaps.clip(min=1)
    scale[at.first], scale[at.level] = 0.8 / _LEVEL_SPREAD, 1 / _LEVEL_SPREAD
    scale[at.records], scale[at.steps] = 2, 2 / typical
    held = codes[lexicon.first_event :].clip(max=1).sum()
    return scale / math.sqrt(3 * held + 0.3 * gaps.clip(max=1).sum() + 8)


def private_moments(
    train: Timelines, person: np.ndarray, lexicon: Lexicon[np.ndarray], rates: Rates, typical: float, gate: Noisy
) -> Moments:
    longest, scale = longest_measured(typical), _scale(lexicon, rates, typical)
    sums = amounts_of(train, person, lexicon, longest, scale).sum(0).reshape(lexicon.outcomes, -1)
    return Moments(gate.noised("moments", sums * scale) / scale, longest, scale, gate.noise["moments"] / scale)
