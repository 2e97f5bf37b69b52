"""How often each token comes, and each outcome's moments, measured with noise."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import BATCH_EVENTS, Cohort
from synthehr.generate.train.moments import MomentLayout, TargetMoments, amounts_of, longest_measured
from synthehr.model.heads import LENGTH_STAGES, length_stage
from synthehr.privacy.counts import GaussianMechanism
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import summarise
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines, concatenated_ranges, take_rows
from synthehr.timeline.vocab_arrays import VocabArrays

_BALLAST, _HEADROOM = -1, 1.2
_LEVEL_SPREAD = 1.8  # the standard deviation of logistic scores


@dataclass(frozen=True)
class TokenRates:
    """[stages, tokens] each token's share of its kind, with every person counting alike. Stage 0 is the whole record.

    A private generator starts from these.
    """

    gap: list[list[float]]
    code: list[list[float]]


def _rows(
    train: Timelines, person: np.ndarray, lexicon: VocabArrays[np.ndarray], ballast: int
) -> Iterator[pl.DataFrame]:
    """Count each person's tokens at each stage. A made-up one keeps the few of a short record from being scaled up."""
    table = pl.DataFrame({"person": person, "first": train.offsets[:-1], "size": train.records["steps"]})
    table = table.with_columns(length=train.records["length"]).sort("person")
    table = table.with_columns(part=pl.col("size").cum_sum() // BATCH_EVENTS)
    for part in table.with_columns(pl.col("part").first().over("person")).partition_by("part"):
        owners, firsts, sizes, lengths = (part[name].to_numpy() for name in ("person", "first", "size", "length"))
        index = concatenated_ranges(firsts, sizes)
        code, position, length = (
            take_rows(train.steps, index)["code"],
            index - firsts.repeat(sizes),
            lengths.repeat(sizes),
        )
        stage = length_stage(torch.tensor(code.copy()), torch.tensor(position), torch.tensor(length), lexicon).clamp(
            min=1
        )
        following = take_rows(train.steps, index + 1)
        tokens = pl.DataFrame({family: following[family].astype(int) for family in ("gap", "code")})
        tokens = tokens.with_columns(person=owners.repeat(sizes), stage=stage.numpy())
        tokens = tokens.unpivot(index=["person", "stage"], variable_name="family", value_name="token")
        counts = tokens.group_by(tokens.columns).agg(amount=pl.len())
        padding = counts.select("person", stage=1, family="family", token=_BALLAST, amount=ballast).unique()
        yield pl.concat([counts, padding], how="vertical_relaxed")


def noisy_token_rates(
    train: Timelines, person: np.ndarray, lexicon: VocabArrays[np.ndarray], typical: float, gate: GaussianMechanism
) -> TokenRates:
    """`typical` is a public guess at a record's steps."""
    sizes = {"gap": lexicon.gaps, "code": lexicon.codes}
    tokens = [(family, token) for family, size in sizes.items() for token in range(_BALLAST, size)]
    keys = pl.DataFrame(
        [(n, *key) for n in range(1, LENGTH_STAGES) for key in tokens], ["stage", "family", "token"], orient="row"
    )
    found = gate.count("rates", _rows(train, person, lexicon, math.ceil(typical / 4)), keys)
    counts = found.filter(pl.col("token") != _BALLAST)["count"].to_numpy().reshape(LENGTH_STAGES - 1, -1)
    counts = np.vstack([counts.sum(0), counts]).clip(min=gate.floor("rates") / 6)
    return TokenRates(
        *((part / part.sum(1, keepdims=True)).tolist() for part in np.split(counts, [lexicon.gaps], axis=1))
    )


def _scale(lexicon: VocabArrays[np.ndarray], rates: TokenRates, typical: float) -> np.ndarray:
    """Give every amount a like share of the budget, and most people a norm under 1, which leaves them whole."""
    at, codes, gaps = MomentLayout.of(lexicon), typical * np.array(rates.code[0]), typical * np.array(rates.gap[0])
    scale = np.empty(len(at))
    scale[at.has], scale[at.again], scale[at.gap] = 1, 0.7 / codes.clip(min=1.5), 0.4 / gaps.clip(min=1)
    scale[at.first], scale[at.level] = 0.8 / _LEVEL_SPREAD, 1 / _LEVEL_SPREAD
    scale[at.goes_on] = 0.6 / codes.clip(min=1.5)
    scale[at.records], scale[at.steps] = 2, 2 / typical
    held = codes[lexicon.first_event :].clip(max=1).sum()
    return scale / _HEADROOM / math.sqrt(3 * held + 0.3 * gaps.clip(max=1).sum() + 8)


def noisy_moments(
    train: Timelines,
    person: np.ndarray,
    lexicon: VocabArrays[np.ndarray],
    rates: TokenRates,
    typical: float,
    gate: GaussianMechanism,
) -> TargetMoments:
    longest, scale = longest_measured(typical), _scale(lexicon, rates, typical)
    amounts = amounts_of(train, person, lexicon, longest) * np.tile(scale, lexicon.outcomes)
    sums = (1 / np.sqrt(amounts.power(2).sum(1)).clip(min=1) @ amounts).reshape(lexicon.outcomes, -1)
    return TargetMoments(
        gate.noised("moments", sums) / scale, np.ones(sums.shape, bool), longest, gate.noise["moments"] / scale
    )


log = logging.getLogger(__name__)


def fit_dp_tokenizer(
    train: Cohort, profile: Profile, conditions: Sequence[str], gate: GaussianMechanism, scratch: Path
) -> tuple[Tokenizer, int]:
    """Return the tokenizer and a noisy count of people."""
    summary = summarise(train, profile, gate, scratch)
    tokenizer = tokenizer_from_summaries([summary], conditions)
    descriptions = {code: text for code, text in train.descriptions().items() if code in tokenizer.codes}
    log.info(f"Vocabulary: {len(summary.codes):,} codes are common enough to be named within the privacy budget.")
    return replace(tokenizer, descriptions=descriptions), summary.people
