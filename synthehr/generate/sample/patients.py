"""Sample the patients of a plan, as timelines with made-up ids and dates."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from math import gcd

import numpy as np

from synthehr.conventions import DAY, MADE_UP_YEARS
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.censoring import Censor, Censored
from synthehr.generate.sample.engine import Continuations, Prompts, sample
from synthehr.generate.sample.quotas import CohortPlan
from synthehr.generate.sample.rows import CAPPED
from synthehr.generate.sample.step import SamplingParams
from synthehr.generate.settings import Request
from synthehr.model.generator import Generator
from synthehr.timeline.tokens import Timelines

FIRST_DAY, LAST_DAY = np.array([f"{MADE_UP_YEARS[0]}-01-01", f"{MADE_UP_YEARS[1]}-12-30"], "M8[D]").astype(np.int64)
_GROUP = 16_384  # prompts at a time
_SLACK, _SLACK_STEPS = 1.5, 16  # how far a timeline may stray from the length in its header
_STRICT_ROUNDS, _ROUNDS = 3, 30
_MOST_FAILURES = 200  # in a row, once the rounds are over. Fewer would give up on a stratum that is only hard to fill.
_COMPILE_FROM = 300_000_000  # steps on a GPU; fewer do not repay a minute of compiling


@dataclass
class SamplingCounts:
    patients: int = 0
    tokens: int = 0
    capped: int = 0  # cut at the length cap and kept
    redrawn: int = 0  # sampled again, because they did not do what their header said
    censored: int = 0  # cut short of their 91st birthday and kept


class _Tickets:
    """Issues prompts, and remembers the headers of those that are still out."""

    def __init__(self, headers: Timelines, slack: float) -> None:
        self.headers, self.slack = headers, slack
        self.first, self.chosen, self.out = 0, np.empty(0, np.int64), np.empty(0, bool)

    def issue(self, groups: Iterable[np.ndarray]) -> Iterator[Prompts]:
        lengths = np.nan_to_num(self.headers.records["length"])
        for chosen in groups:
            # The longest go first, so that the batch does not end on a few stragglers.
            chosen = chosen[np.argsort(-lengths[chosen], kind="stable")]
            self.chosen, self.out = np.append(self.chosen, chosen), np.append(self.out, chosen >= 0)
            yield Prompts(self.headers[chosen], max_steps=((lengths[chosen] + _SLACK_STEPS) * self.slack).astype(int))

    def claim(self, tickets: np.ndarray) -> np.ndarray:
        chosen = self.chosen[tickets - self.first]
        self.out[tickets - self.first] = False
        over = int(np.append(self.out, True).argmax())
        self.chosen, self.out, self.first = self.chosen[over:], self.out[over:], self.first + over
        return np.asarray(chosen)


def _groups(plan: CohortPlan, counts: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    left = counts.copy()
    while left.any():
        some = rng.multivariate_hypergeometric(left, min(_GROUP, left.sum()))
        left -= some
        yield plan.draw_headers(some, rng)


def _failed(whole: Timelines, shard: Continuations, unfinished_bits: int, strict: bool) -> np.ndarray:
    """Mark timelines that owe a condition or a discharge, have no event to count an age at, or stray in length."""
    records = whole.records
    failed = (shard.state & unfinished_bits != 0) | (shard.timelines.records["steps"] == 0) & ~np.isnan(records["age"])
    strays = (shard.status == CAPPED) | ((records["steps"] + _SLACK_STEPS) * _SLACK < records["length"])
    return np.asarray(failed | strays & strict)


@dataclass(frozen=True)
class CheckedShard:
    kept: Timelines
    headers: np.ndarray  # of those kept
    capped: np.ndarray  # marks those kept that were cut at the length cap
    failed: np.ndarray  # the headers of the others


def sample_from_headers(
    model: Generator,
    headers: Timelines,
    groups: Iterable[np.ndarray],
    rules: SamplingParams,
    rng: np.random.Generator,
    strict: bool = True,
    compiled: bool = False,
    on_progress: Callable[[int], object] = lambda finished: None,
) -> Iterator[CheckedShard]:
    """Continue each chosen header once. Unless `strict`, a timeline may stray from its header's length."""
    tickets = _Tickets(headers, _SLACK if strict else 2 * _SLACK)
    for shard in sample(
        model, tickets.issue(groups), rules, int(rng.integers(2**63)), compiled=compiled, on_progress=on_progress
    ):
        chosen = tickets.claim(shard.timelines.records["id"])
        timelines = headers[chosen].followed_by(shard.timelines)
        failed = _failed(timelines, shard, model.vocab.end_banned_by * rules.grammar, strict and rules.grammar)
        kept = np.flatnonzero(~failed)
        yield CheckedShard(timelines[kept], chosen[kept], shard.status[kept] == CAPPED, chosen[failed])


def _uncensored(timelines: Timelines) -> Censored:
    nobody = np.zeros(len(timelines), bool)
    return Censored(timelines, nobody, nobody)


def sample_patients(
    trained: Checkpoint,
    plan: CohortPlan,
    counts: np.ndarray,
    request: Request,
    first_id: int,
    tally: SamplingCounts,
    on_progress: Callable[[int], object],
    *,
    censored: bool = True,
) -> Iterator[Timelines]:
    """Yield `counts` patients of each pattern in shards, numbered from `first_id`.

    A failed timeline is sampled again from its header. If that keeps failing, its length is let go, and it takes
    another header of its pattern. Unless `censored` is off, follow-up ends before the age of 91. If the cut spoils a
    timeline, it takes another header at once: the same one again would make the old fall ill and die sooner.
    """
    model, rng = trained.model, np.random.default_rng([request.seed, first_id])
    rules, groups = SamplingParams(request.temperature, grammar=request.grammar), _groups(plan, counts, rng)
    # Long timelines finish in other shards than short ones, so ids are scattered: any range of them is a fair sample.
    total = int(counts.sum())
    stride = next(stride for stride in count(int(0.618 * total) + 1) if gcd(stride, total) == 1 or not total)
    steps = total * np.nan_to_num(plan.headers.records["length"]).mean()
    compiled = model.device.type == "cuda" and steps > _COMPILE_FROM
    censor = Censor(trained.tokenizer, {*request.where, *request.mix}) if censored else _uncensored
    number = failures = 0
    while number < _ROUNDS or failures < _MOST_FAILURES:
        strict = number < _STRICT_ROUNDS
        again, replaced = [np.empty(0, np.int64)], [np.empty(0, np.int64)]

        def progress(finished: int, before: int = tally.patients) -> None:
            on_progress(before + finished)

        for tried in sample_from_headers(
            model, plan.headers, groups, rules, rng, strict, compiled and not number, progress
        ):
            followed = censor(tried.kept)
            kept = np.flatnonzero(~followed.spoiled)
            (again if strict else replaced).append(tried.failed)
            replaced.append(tried.headers[followed.spoiled])
            redrawn = len(tried.failed) + int(followed.spoiled.sum())
            failures = 0 if len(kept) else failures + redrawn
            timelines = followed.timelines[kept]
            timelines.records["id"] = first_id + (tally.patients + np.arange(len(timelines))) * stride % total
            timelines.records["origin"] = rng.integers(FIRST_DAY, LAST_DAY, len(timelines)) * DAY
            tally.patients += len(timelines)
            tally.tokens += timelines.tokens
            tally.capped += int((tried.capped & ~followed.cut).sum())
            tally.censored += int(followed.cut[kept].sum())
            tally.redrawn += redrawn
            if len(timelines):
                yield timelines
        same_headers = np.concatenate(again)
        missing = np.bincount(plan.pattern[np.concatenate(replaced)], minlength=len(counts))
        if not len(same_headers) and not missing.any():
            return
        groups = chain([same_headers], _groups(plan, missing, rng))
        number += 1
    raise InputError(
        "The model keeps failing to finish some timelines, or to give them their strata before the age of 91; use a "
        "--temp nearer 1, widen --where and --mix, or train for longer."
    )
