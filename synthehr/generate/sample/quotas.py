"""Plan a cohort: choose among sampled headers so that it meets --where and --mix exactly.

A pattern says, for each stratum of --mix in sorted order, whether a patient is inside it. Raking fits the patterns'
shares to the mix, and an integer program rounds them to numbers of patients.
"""

import difflib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from synthehr.cohort.read import Cohort
from synthehr.cohort.strata import age_range, rake, stratum_memberships
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.cells import header_weights
from synthehr.generate.sample.headers import sample_headers
from synthehr.generate.settings import Request
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines, concatenate

# The pool of headers grows, by batches that double, until every group asked for has enough. A larger pool gives more
# varied patients and takes longer to sample.
_HEADERS_PER_PATIENT = 4  # in the first batch
_MIN_HEADER_BATCH = 4_096
_MAX_HEADER_BATCH = 65_536
_MAX_POOL = 2**20
_ENOUGH_HEADERS = 100


class StratumSide(NamedTuple):
    """The patients inside a stratum, or those outside it."""

    stratum: str
    inside: bool

    def __str__(self) -> str:
        return self.stratum if self.inside else f"not {self.stratum}"


@dataclass(frozen=True)
class CohortPlan:
    """A pool of headers that meet --where, sorted into patterns, and how many patients each pattern gets."""

    headers: Timelines
    weights: np.ndarray  # [headers] drawing by these gives the training set's mix
    pattern: np.ndarray  # [headers] an index into `counts`
    counts: np.ndarray  # [patterns]

    def draw_headers(self, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the indices of `counts` headers of each pattern, drawn by weight with replacement.

        They are drawn at random, not allotted to cells, so that the cohort does not give away a cell's real count.
        """
        chosen = [np.empty(0, np.int64)]
        for pattern in np.flatnonzero(counts):
            weights = self.weights * (self.pattern == pattern)
            chosen.append(rng.choice(len(weights), counts[pattern], p=weights / weights.sum()))
        return np.concatenate(chosen)


def stratum_codes(stratum: str, tokenizer: Tokenizer) -> list[int]:
    """Return the header codes that put a patient in a stratum other than an age range. Refuse an unknown stratum."""
    if stratum in tokenizer.conditions:
        return [tokenizer.index["has", stratum]]
    matching = [code for code, name in enumerate(tokenizer.names) if f"{name}//".startswith(f"{stratum}//")]
    if not matching:
        raise InputError(
            f"Unknown stratum `{stratum}`, or one of fewer than {tokenizer.min_people} patients. "
            f"Nearest: {', '.join(_nearest_strata(stratum, tokenizer))}."
        )
    if any(tokenizer.entries[code].kind != "static" for code in matching):
        raise InputError(
            f"`{stratum}` is not a stratum of this model; train with --condition-on {stratum} to make it one."
        )
    return matching


def _nearest_strata(misspelt: str, tokenizer: Tokenizer) -> list[str]:
    """Return the three valid strata that are spelt most like `misspelt`, ignoring case."""
    by_lower_case = {entry.name.lower(): entry.name for entry in tokenizer.entries if entry.kind in ("static", "has")}
    by_lower_case["age=60-79"] = "age=60-79"  # stands for any age range
    return [by_lower_case[name] for name in difflib.get_close_matches(misspelt.lower(), by_lower_case, 3, cutoff=0)]


def requested_groups(request: Request) -> list[list[StratumSide]]:
    """Return the groups in which the cohort must have patients, each as the sides that its patients are all on.

    The first is that of --where, and is empty without it. Each other adds one side of a --mix stratum, unless that
    side's share is 0.
    """
    where = [StratumSide(stratum, True) for stratum in sorted(set(request.where))]
    groups = [where]
    for stratum, share in sorted(request.mix.items()):
        if share > 0:
            groups.append([*where, StratumSide(stratum, True)])
        if share < 1:
            groups.append([*where, StratumSide(stratum, False)])
    return groups


def group_name(group: list[StratumSide]) -> str:
    return " and ".join(map(str, group))


def _in_group(group: list[StratumSide], in_stratum: dict[str, np.ndarray], count: int) -> np.ndarray:
    """Mark which of `count` patients are on every side of `group`, given each stratum's mask over them."""
    chosen = np.ones(count, bool)
    for side in group:
        chosen &= in_stratum[side.stratum] == side.inside
    return chosen


def validate_strata(request: Request, tokenizer: Tokenizer, train: Cohort) -> None:
    """Refuse strata that the model does not know, and groups that too few training people are in."""
    strata = sorted(request.strata)
    if not strata:
        return
    for stratum in strata:
        if not age_range(stratum):
            stratum_codes(stratum, tokenizer)  # raises if it is unknown
    table = pl.concat(
        stratum_memberships(events, strata, tokenizer.profile, tokenizer.conditions) for events in train.batches()
    )
    person = train.person_of(table["subject_id"])
    in_stratum = {stratum: table[stratum].to_numpy() for stratum in strata}
    for group in requested_groups(request):
        people_in_group = np.unique(person[_in_group(group, in_stratum, len(person))])
        if len(people_in_group) < tokenizer.min_people:
            raise InputError(
                f"Fewer than {tokenizer.min_people} training patients are in the stratum `{group_name(group)}`; "
                "widen it."
            )


def _headers_in_stratum(headers: Timelines, stratum: str, tokenizer: Tokenizer) -> np.ndarray:
    """Mark the headers that are in a stratum: by their age at the start, or by having one of its codes."""
    ages = age_range(stratum)
    if ages:
        first, beyond = ages
        return np.asarray((headers.records["age"] >= first) & (headers.records["age"] < beyond))
    matching_steps = np.isin(headers.steps["code"], stratum_codes(stratum, tokenizer))
    return np.bincount(headers.owners[matching_steps], minlength=len(headers)) > 0


def _sample_pool(checkpoint: Checkpoint, request: Request, patients: int) -> tuple[Timelines, dict[str, np.ndarray]]:
    """Sample headers until each requested group has enough. Return them all, and each stratum's mask over them."""
    tokenizer = checkpoint.tokenizer
    batches: list[Timelines] = []
    batch_size = int(np.clip(_HEADERS_PER_PATIENT * patients, _MIN_HEADER_BATCH, _MAX_HEADER_BATCH))
    while True:
        seed = request.seed * 100 + len(batches)
        batches.append(sample_headers(checkpoint.model, tokenizer, batch_size, request.temperature, seed))
        pool = concatenate(batches)
        in_stratum = {stratum: _headers_in_stratum(pool, stratum, tokenizer) for stratum in request.strata}
        smallest_group = min(_in_group(group, in_stratum, len(pool)).sum() for group in requested_groups(request))
        if smallest_group >= _ENOUGH_HEADERS or len(pool) >= _MAX_POOL:
            break
        batch_size = min(2 * batch_size, _MAX_HEADER_BATCH)
    if smallest_group == 0:
        raise InputError("The model gives no patients in these strata; widen them, or raise --temp.")
    return pool, in_stratum


def _round_quotas(shares: list[float], patients: int, patterns: np.ndarray) -> list[int]:
    """Return how many patients must be inside each mixed stratum, given its share and `patterns` [patterns, strata].

    Each is rounded to the nearest patient. If the strata split the whole cohort between them, the running total is
    rounded instead, so that the quotas add up to the cohort.
    """
    exact = np.array([share * patients for share in shares])
    strata_are_disjoint = (patterns.sum(1) <= 1).all()
    if shares and strata_are_disjoint and np.isclose(exact.sum(), patients):
        return np.diff(np.floor(exact.cumsum() + 0.5), prepend=0).astype(int).tolist()
    return np.floor(exact + 0.5).astype(int).tolist()


def _exact_counts(expected: np.ndarray, patterns: np.ndarray, patients: int, quotas: list[int]) -> np.ndarray:
    """Return whole counts for the patterns that add up to `patients` and meet each stratum's quota exactly.

    Of all such counts, these have the least absolute distance from `expected`. `patterns` is [patterns, strata].
    """
    if len(patterns) == 1 and quotas == [patients if inside else 0 for inside in patterns[0]]:
        return np.array([patients])
    from scipy.optimize import LinearConstraint, milp  # it takes half a second, and only --mix needs it

    # The variables are each pattern's count, and then each pattern's distance from its expected count.
    is_count = np.repeat([1, 0], len(patterns))
    is_distance = 1 - is_count

    margins = np.vstack([np.ones(len(patterns)), patterns.T])
    totals = [patients, *quotas]
    margins_are_met = LinearConstraint(np.hstack([margins, np.zeros_like(margins)]), lb=totals, ub=totals)

    # distance >= expected - count, and distance >= count - expected
    identity = np.eye(len(patterns))
    both_signs = np.block([[identity, identity], [-identity, identity]])
    distances_are_absolute = LinearConstraint(both_signs, lb=np.concatenate([expected, -expected]))

    solution = milp(is_distance, constraints=[margins_are_met, distances_are_absolute], integrality=is_count)
    if not solution.success:
        raise InputError("The --mix shares contradict each other or --where; no cohort can meet them all.")
    return np.asarray(solution.x[: len(patterns)].round(), dtype=np.int64)


def plan_cohort(checkpoint: Checkpoint, request: Request, patients: int) -> CohortPlan:
    """Sample a pool of headers, keep those that meet --where, and share `patients` among the patterns of --mix."""
    pool, in_stratum = _sample_pool(checkpoint, request, patients)
    meets_where = _in_group(requested_groups(request)[0], in_stratum, len(pool))
    weights = header_weights(pool, checkpoint.model.vocab, checkpoint.cells)[meets_where]

    mixed = sorted(request.mix)
    in_mixed = np.zeros((len(weights), len(mixed)), bool)
    for column, stratum in enumerate(mixed):
        in_mixed[:, column] = in_stratum[stratum][meets_where]
    patterns, pattern_of_header = np.unique(in_mixed, axis=0, return_inverse=True)
    pattern_of_header = pattern_of_header.ravel()

    shares = [request.mix[stratum] for stratum in mixed]
    expected = patients * rake(np.bincount(pattern_of_header, weights), patterns, shares)
    counts = _exact_counts(expected, patterns, patients, _round_quotas(shares, patients, patterns))
    return CohortPlan(pool[np.flatnonzero(meets_where)], weights, pattern_of_header, counts)
