"""Choose headers so that a cohort meets --where and --mix exactly."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass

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

_POOL = (4_096, 65_536)  # headers to choose from: the fewest, and the most at a time
_MAX_POOL, _ENOUGH = 2**20, 100


def stratum_codes(stratum: str, tokenizer: Tokenizer) -> list[int]:
    """Return the header codes that put a patient in a stratum."""
    if stratum in tokenizer.conditions:
        return [tokenizer.index["has", stratum]]
    named = [code for code, name in enumerate(tokenizer.names) if f"{name}//".startswith(f"{stratum}//")]
    if named and all(tokenizer.entries[code].kind == "static" for code in named):
        return named
    if named:
        raise InputError(
            f"`{stratum}` is not a stratum of this model; train with --condition-on {stratum} to make it one."
        )
    valid = {entry.name.lower(): entry.name for entry in tokenizer.entries if entry.kind in ("static", "has")}
    valid["age=60-79"] = "age=60-79"
    nearest = ", ".join(valid[name] for name in difflib.get_close_matches(stratum.lower(), valid, 3, cutoff=0))
    raise InputError(
        f"Unknown stratum `{stratum}`, or one of fewer than {tokenizer.min_people} patients. Nearest: {nearest}."
    )


def _inside(headers: Timelines, stratum: str, tokenizer: Tokenizer) -> np.ndarray:
    if ages := age_range(stratum):
        return np.asarray((headers.records["age"] >= ages[0]) & (headers.records["age"] < ages[1]))
    having = np.isin(headers.steps["code"], stratum_codes(stratum, tokenizer))
    return np.bincount(headers.owners[having], minlength=len(headers)) > 0


def _sides(request: Request) -> Iterator[tuple[str, bool]]:
    """Yield each side of each mixed stratum that the cohort must have patients on."""
    for stratum, share in sorted(request.mix.items()):
        yield from ((stratum, side) for side, part in ((True, share), (False, 1 - share)) if part > 0)


def validate_strata(request: Request, tokenizer: Tokenizer, train: Cohort) -> None:
    """Refuse strata that the model does not know, or that too few training people are in."""
    strata = sorted({*request.where, *request.mix})
    if not strata:
        return
    for stratum in strata:
        _ = age_range(stratum) or stratum_codes(stratum, tokenizer)
    table = pl.concat(
        stratum_memberships(events, strata, tokenizer.profile, tokenizer.conditions) for events in train.batches()
    )
    person = table.select("subject_id").join(train.subjects, on="subject_id", maintain_order="left")["person"]
    within = np.all([np.ones(len(person), bool), *(table[stratum].to_numpy() for stratum in request.where)], axis=0)
    groups = {" and ".join(sorted(request.where)): within}
    for stratum, side in _sides(request):
        name = " and ".join([*sorted(request.where), stratum if side else f"not {stratum}"])
        groups[name] = within & (table[stratum].to_numpy() == side)
    for name, chosen in groups.items():
        if person.filter(chosen).n_unique() < tokenizer.min_people:
            raise InputError(
                f"Fewer than {tokenizer.min_people} training patients are in the stratum `{name}`; widen it."
            )


def _exact_counts(expected: np.ndarray, patterns: np.ndarray, totals: list[int]) -> np.ndarray:
    """Round the expected patients of each pattern as little as possible, so that every margin is met."""
    if len(patterns) == 1 and totals[1:] == [totals[0] * inside for inside in patterns[0]]:
        return np.array(totals[:1])
    from scipy.optimize import LinearConstraint, milp  # it takes half a second, and only --mix needs it

    margins, identity = np.vstack([np.ones(len(patterns)), patterns.T]), np.eye(len(patterns))
    constraints = [  # over (counts, distances from the expected counts)
        LinearConstraint(np.hstack([margins, 0 * margins]), totals, totals),
        LinearConstraint(
            np.block([[identity, identity], [-identity, identity]]), np.concatenate([expected, -expected])
        ),
    ]
    is_count = np.repeat([1, 0], len(patterns))
    solution = milp(1 - is_count, constraints=constraints, integrality=is_count)
    if not solution.success:
        raise InputError("The --mix shares contradict each other or --where; no cohort can meet them all.")
    return np.asarray(solution.x[: len(patterns)].round(), dtype=np.int64)


def _quotas(request: Request, patients: int, inside: np.ndarray) -> list[int]:
    """Round shares to patients. Shares that split the whole cohort between them are rounded to fit it."""
    exact = np.array([share * patients for _, share in sorted(request.mix.items())])
    if len(exact) and np.isclose(exact.sum(), patients) and (inside.sum(1) <= 1).all():
        return np.diff(np.floor(exact.cumsum() + 0.5), prepend=0).astype(int).tolist()
    return np.floor(exact + 0.5).astype(int).tolist()


@dataclass(frozen=True)
class CohortPlan:
    """A pool of headers, sorted into patterns of the mixed strata, and how many patients each pattern gets."""

    headers: Timelines
    weights: np.ndarray
    pattern: np.ndarray
    counts: np.ndarray

    def draw_headers(self, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw headers at random, so that no cell's count is the real one."""
        chosen = [np.empty(0, np.int64)]
        for pattern in np.flatnonzero(counts):
            weights = self.weights * (self.pattern == pattern)
            chosen.append(rng.choice(len(weights), counts[pattern], p=weights / weights.sum()))
        return np.concatenate(chosen)


def plan_cohort(trained: Checkpoint, request: Request, patients: int) -> CohortPlan:
    model, tokenizer, mixed = trained.model, trained.tokenizer, sorted(request.mix)
    parts: list[Timelines] = []
    size = int(np.clip(4 * patients, *_POOL))
    while True:
        parts.append(sample_headers(model, tokenizer, size, request.temperature, request.seed * 100 + len(parts)))
        headers, size = concatenate(parts), min(2 * size, _POOL[1])
        inside = {stratum: _inside(headers, stratum, tokenizer) for stratum in {*request.where, *mixed}}
        within = np.all([np.ones(len(headers), bool), *(inside[stratum] for stratum in request.where)], axis=0)
        fewest = min([within.sum(), *((within & (inside[stratum] == side)).sum() for stratum, side in _sides(request))])
        if fewest >= _ENOUGH or len(headers) >= _MAX_POOL:
            break
    if not fewest:
        raise InputError("The model gives no patients in these strata; widen them, or raise --temp.")
    weights = header_weights(headers, model.vocab, trained.cells)[within]
    columns = np.array([inside[stratum][within] for stratum in mixed], bool).reshape(len(mixed), len(weights)).T
    patterns, pattern = np.unique(columns, axis=0, return_inverse=True)
    expected = patients * rake(np.bincount(pattern.ravel(), weights), patterns, [request.mix[name] for name in mixed])
    counts = _exact_counts(expected, patterns, [patients, *_quotas(request, patients, patterns)])
    return CohortPlan(headers[np.flatnonzero(within)], weights, pattern.ravel(), counts)
