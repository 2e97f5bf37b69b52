"""Decide which strata a private model may be asked for, without counting anyone.

A refusal that followed an exact count would tell that count. So a stratum is allowed only if it holds something that
the privacy budget has already named, and so has enough people: a code, or a cell of sex, decade and conditions.
"""

import numpy as np

from synthehr.cohort.strata import age_range
from synthehr.conventions import POOLED_AGE
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.cells import POOLED_CELL
from synthehr.generate.sample.quotas import stratum_codes
from synthehr.generate.settings import Request
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import AGE_BANDS


def _wholly(cells: np.ndarray, stratum: str, inside: bool, tokenizer: Tokenizer) -> np.ndarray:
    """Mark the cells (see `headers.cells_of`) whose people are all inside a stratum, or all outside it."""
    rest, sex = np.divmod(cells, 4)
    conditions, decade = np.divmod(rest, AGE_BANDS + 1)
    if ages := age_range(stratum):
        low, high = 10 * decade, np.minimum(10 * decade + 10, POOLED_AGE + 1)
        wholly = (low >= ages[0]) & (high <= ages[1]) if inside else (high <= ages[0]) | (low >= ages[1])
        return np.where(decade < AGE_BANDS, wholly, not inside)
    if stratum in tokenizer.conditions:
        return np.asarray((conditions >> tokenizer.conditions.index(stratum) & 1) == inside)
    named, profile = set(stratum_codes(stratum, tokenizer)), tokenizer.profile
    marked = np.zeros(len(cells), bool)
    if all(tokenizer.entries[code].group == "sex" for code in named):
        for number, pattern in enumerate((profile.female, profile.male), start=1):
            own = set(np.flatnonzero(tokenizer.with_role(pattern, "static")).tolist())
            marked |= (sex == number) & (own <= named if inside else not own & named)
    return marked


def _holds_a_code(stratum: str, inside: bool, tokenizer: Tokenizer) -> bool:
    if age_range(stratum):
        return False
    named = stratum_codes(stratum, tokenizer)
    groups = {tokenizer.entries[code].group for code in named}
    rivals = (entry.group for code, entry in enumerate(tokenizer.entries) if entry.group and code not in named)
    return inside or any(groups == {group} for group in rivals)


def validate_dp_strata(request: Request, trained: Checkpoint) -> None:
    tokenizer, cells = (
        trained.tokenizer,
        np.array([cell for cell in trained.cells if cell != POOLED_CELL], dtype=np.int64),
    )
    where = [(stratum, True) for stratum in sorted(set(request.where))]
    sides = [(s, inside) for s, share in request.mix.items() for inside in (True, False) if share != (not inside)]
    for group in filter(None, [where, *([*where, side] for side in sides)]):
        if len(group) == 1 and _holds_a_code(*group[0], tokenizer):
            continue
        if not np.all([_wholly(cells, *side, tokenizer) for side in group], axis=0).any():
            name = " and ".join(stratum if inside else f"not {stratum}" for stratum, inside in group)
            raise InputError(
                f"Within the privacy budget, the stratum `{name}` is not known to hold enough patients. "
                "Widen it to whole decades of age, sexes and conditions."
            )
