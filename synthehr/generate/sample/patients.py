"""Sample the patients of a cohort plan, as timelines with made-up ids and dates.

The sampler steers a timeline to keep its header's promises, but cannot always: a promised code may be banned at the
patient's age. The few timelines that break one are rejected, and other patients are sampled in the next round.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import gcd

import numpy as np

from synthehr.conventions import DAY, MADE_UP_YEARS
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.censoring import Censor, Censored
from synthehr.generate.sample.constraints import SLACK_STEPS
from synthehr.generate.sample.engine import Continuations, Prompts, sample
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.quotas import CohortPlan
from synthehr.generate.sample.rows import CAPPED
from synthehr.generate.settings import Request
from synthehr.model.generator import Generator
from synthehr.timeline.tokens import Timelines

# The days since 1970 between which a made-up record starts.
_FIRST_DAY = np.datetime64(f"{MADE_UP_YEARS[0]}-01-01").astype(np.int64)
_LAST_DAY = np.datetime64(f"{MADE_UP_YEARS[1]}-12-30").astype(np.int64)

_HEADERS_PER_GROUP = 16_384  # drawn and handed to the engine at a time, which bounds memory

_LENGTH_CAP_FACTOR = 3  # times its header's length, a timeline is cut. The length bias ends nearly all long before.

_MIN_ROUNDS = 30  # before sampling may give up
_MAX_REJECTIONS_IN_A_ROW = 200  # after those rounds. Fewer would give up on a stratum that is only hard to fill.

_MIN_STEPS_TO_COMPILE = 300_000_000  # on a GPU; fewer do not repay a minute of compiling
_GOLDEN_SECTION = 0.618


@dataclass
class SamplingCounts:
    """Running totals over the timelines of a cohort."""

    patients: int = 0
    tokens: int = 0
    capped: int = 0  # cut at the length cap and kept
    redrawn: int = 0  # rejected and sampled again
    censored: int = 0  # cut short of their 91st birthday and kept


@dataclass(frozen=True)
class CheckedShard:
    """A shard of timelines, split into those accepted and those rejected. Headers are given as indices in the pool."""

    kept: Timelines  # each with its header
    kept_headers: np.ndarray
    capped: np.ndarray  # marks the kept timelines that were cut at the length cap
    rejected_headers: np.ndarray


class _PendingRequests:
    """Turns headers into prompts, and remembers the header of each request id until its continuation comes back."""

    def __init__(self, headers: Timelines) -> None:
        self.headers = headers
        # The arrays cover the request ids from `first_id` on. All earlier ones have come back.
        self.first_id = 0
        self.header_of_request = np.empty(0, np.int64)
        self.is_pending = np.empty(0, bool)

    def prompts(self, groups: Iterable[np.ndarray]) -> Iterator[Prompts]:
        """Yield each group of header indices as prompts, each capped far beyond the length in its header."""
        lengths = np.nan_to_num(self.headers.records["length"])
        for group in groups:
            # The longest go first, so that the batch does not end on a few stragglers.
            chosen = group[np.argsort(-lengths[group], kind="stable")]
            self.header_of_request = np.append(self.header_of_request, chosen)
            self.is_pending = np.append(self.is_pending, np.ones(len(chosen), bool))
            length_caps = (lengths[chosen] + SLACK_STEPS) * _LENGTH_CAP_FACTOR
            yield Prompts(self.headers[chosen], max_steps=length_caps.astype(int))

    def pop_headers(self, request_ids: np.ndarray) -> np.ndarray:
        """Return the header indices of requests that have come back, and forget all before the first pending one."""
        places = request_ids - self.first_id
        headers = self.header_of_request[places]
        self.is_pending[places] = False
        first_pending = int(np.append(self.is_pending, True).argmax())
        self.header_of_request = self.header_of_request[first_pending:]
        self.is_pending = self.is_pending[first_pending:]
        self.first_id += first_pending
        return np.asarray(headers)


def _header_groups(plan: CohortPlan, counts: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield indices into `plan.headers` for `counts` patients of each pattern, in groups that are each a random mix.

    A pattern is one way of being inside or outside each stratum of --mix.
    """
    left = counts.copy()
    while left.any():
        group_counts = rng.multivariate_hypergeometric(left, min(_HEADERS_PER_GROUP, left.sum()))
        left -= group_counts
        yield plan.draw_headers(group_counts, rng)


def _is_rejected(timelines: Timelines, shard: Continuations, end_banned_by: int) -> np.ndarray:
    """Mark the timelines that do not do what their headers say. `timelines` is `shard` with its headers in front.

    `end_banned_by` holds the bits of the grammar's state that mean a condition or a discharge is still owed.
    """
    records = timelines.records
    owes_an_event = (shard.state & end_banned_by) != 0
    # A date of birth is worked out from the age at the first event, so an age needs an event.
    age_without_event = (shard.timelines.records["steps"] == 0) & ~np.isnan(records["age"])
    return np.asarray(owes_an_event | age_without_event)


def sample_from_headers(
    model: Generator,
    headers: Timelines,
    groups: Iterable[np.ndarray],
    params: SamplingParams,
    rng: np.random.Generator,
    compiled: bool = False,
    on_progress: Callable[[int], object] = lambda finished: None,
) -> Iterator[CheckedShard]:
    """Continue each header whose index is in `groups` once, and accept or reject each timeline.

    Without the grammar, none is rejected for an event that it owes.
    """
    requests = _PendingRequests(headers)
    end_banned_by = model.vocab.end_banned_by if params.grammar else 0
    seed = int(rng.integers(2**63))
    for shard in sample(model, requests.prompts(groups), params, seed, compiled=compiled, on_progress=on_progress):
        chosen = requests.pop_headers(shard.timelines.records["id"])
        timelines = headers[chosen].followed_by(shard.timelines)
        rejected = _is_rejected(timelines, shard, end_banned_by)
        kept = np.flatnonzero(~rejected)
        yield CheckedShard(timelines[kept], chosen[kept], shard.status[kept] == CAPPED, chosen[rejected])


def _without_censoring(timelines: Timelines) -> Censored:
    nobody = np.zeros(len(timelines), bool)
    return Censored(timelines, cut=nobody, spoiled=nobody)


def _id_stride(patients: int) -> int:
    """Return a stride by which `n * stride % patients` visits every id once, scattered evenly.

    Long timelines finish in other shards than short ones. With scattered ids, any range of ids is still a fair sample.
    """
    stride = int(_GOLDEN_SECTION * patients) + 1
    while patients and gcd(stride, patients) != 1:
        stride += 1
    return stride


def _worth_compiling(model: Generator, plan: CohortPlan, patients: int) -> bool:
    expected_steps = patients * np.nan_to_num(plan.headers.records["length"]).mean()
    return bool(model.device.type == "cuda" and expected_steps > _MIN_STEPS_TO_COMPILE)


def sample_patients(
    checkpoint: Checkpoint,
    plan: CohortPlan,
    counts: np.ndarray,
    request: Request,
    first_id: int,
    totals: SamplingCounts,
    on_progress: Callable[[int], object],
    *,
    censored: bool = True,
) -> Iterator[Timelines]:
    """Yield `counts` patients of each of the plan's patterns, in shards, with the ids from `first_id` on.

    `totals` must start at zero, and is updated as shards are yielded.

    Unless `censored` is off, follow-up ends before the age of 91. A timeline that the cut spoils, like one that is
    rejected, gives way to another header of its pattern: trying the same one until it passes would make the old fall
    ill and die sooner.
    """
    model = checkpoint.model
    rng = np.random.default_rng([request.seed, first_id])
    params = SamplingParams(request.temperature, grammar=request.grammar)
    censor = Censor(checkpoint.tokenizer, request.strata) if censored else _without_censoring
    patients = int(counts.sum())
    id_stride = _id_stride(patients)

    missing_counts = counts
    rounds_done = 0
    rejections_in_a_row = 0
    while rounds_done < _MIN_ROUNDS or rejections_in_a_row < _MAX_REJECTIONS_IN_A_ROW:
        groups = _header_groups(plan, missing_counts, rng)
        compiled = rounds_done == 0 and _worth_compiling(model, plan, patients)
        to_replace = [np.empty(0, np.int64)]

        def round_progress(finished: int, from_earlier_rounds: int = totals.patients) -> None:
            on_progress(from_earlier_rounds + finished)

        for shard in sample_from_headers(model, plan.headers, groups, params, rng, compiled, round_progress):
            followed = censor(shard.kept)
            to_replace += [shard.rejected_headers, shard.kept_headers[followed.spoiled]]

            timelines = followed.timelines[np.flatnonzero(~followed.spoiled)]
            serial_numbers = totals.patients + np.arange(len(timelines))
            timelines.records["id"] = first_id + (serial_numbers * id_stride) % patients
            timelines.records["origin"] = rng.integers(_FIRST_DAY, _LAST_DAY, len(timelines)) * DAY

            rejections = len(shard.rejected_headers) + int(followed.spoiled.sum())
            totals.patients += len(timelines)
            totals.tokens += timelines.tokens
            totals.capped += int((shard.capped & ~followed.cut).sum())
            totals.censored += int((followed.cut & ~followed.spoiled).sum())
            totals.redrawn += rejections
            if len(timelines):
                rejections_in_a_row = 0
                yield timelines
            else:
                rejections_in_a_row += rejections

        missing_counts = np.bincount(plan.pattern[np.concatenate(to_replace)], minlength=len(counts))
        if not missing_counts.any():
            return
        rounds_done += 1
    raise InputError(
        "The model keeps failing to finish some timelines, or to give them their strata before the age of 91; use a "
        "--temp nearer 1, widen --where and --mix, or train for longer."
    )
