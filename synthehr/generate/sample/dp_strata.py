"""Decide which strata a differentially private model may be asked for, without counting anyone.

A refusal that followed an exact count would reveal that count. So a group is allowed only if it contains something that
the privacy budget has already released, and that therefore has enough people: a code of the vocabulary, or a cell.
"""

import numpy as np

from synthehr.cohort.strata import age_range
from synthehr.conventions import POOLED_AGE
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.cells import FEMALE, MALE, POOLED_CELL, UNKNOWN_DECADE, CellParts, unpack_cells
from synthehr.generate.sample.quotas import StratumSide, group_name, requested_groups, stratum_codes
from synthehr.generate.settings import Request
from synthehr.timeline.tokenizer import Tokenizer


def _decades_on_side(decade: np.ndarray, ages: tuple[int, float], inside: bool) -> np.ndarray:
    """Mark the decades that lie wholly inside a range of ages, or wholly outside it. An unknown age is outside."""
    first, beyond = ages
    decade_first = 10 * decade
    decade_beyond = np.minimum(decade_first + 10, POOLED_AGE + 1)
    is_unknown = decade == UNKNOWN_DECADE
    if inside:
        return np.asarray(~is_unknown & (decade_first >= first) & (decade_beyond <= beyond))
    return np.asarray(is_unknown | (decade_beyond <= first) | (decade_first >= beyond))


def _sexes_on_side(sex: np.ndarray, side: StratumSide, tokenizer: Tokenizer) -> np.ndarray:
    """Mark the entries of `sex` that put a person on this side of a stratum of static codes.

    Cells record no static code but sex, so for a stratum such as a race nothing is marked.
    """
    codes = set(stratum_codes(side.stratum, tokenizer))
    on_side = np.zeros(len(sex), bool)
    if any(tokenizer.entries[code].group != "sex" for code in codes):
        return on_side
    for value, pattern in ((FEMALE, tokenizer.profile.female), (MALE, tokenizer.profile.male)):
        codes_of_sex = set(np.flatnonzero(tokenizer.with_role(pattern, "static")).tolist())
        wholly_on_side = codes_of_sex.issubset(codes) if side.inside else codes_of_sex.isdisjoint(codes)
        if wholly_on_side:
            on_side |= sex == value
    return on_side


def _cells_on_side(cells: CellParts, side: StratumSide, tokenizer: Tokenizer) -> np.ndarray:
    """Mark the cells whose people are all on this side of a stratum."""
    if ages := age_range(side.stratum):
        return _decades_on_side(cells.decade, ages, side.inside)
    if side.stratum in tokenizer.conditions:
        bit = tokenizer.conditions.index(side.stratum)
        has_condition = ((cells.conditions >> bit) & 1) == 1
        return np.asarray(has_condition == side.inside)
    return _sexes_on_side(cells.sex, side, tokenizer)


def _contains_a_code(side: StratumSide, tokenizer: Tokenizer) -> bool:
    """Say whether some code of the vocabulary has all its people on this side of a stratum.

    Inside, the stratum's own codes do. Outside, it takes another code of the same mutually exclusive group, such as
    the other sex.
    """
    if age_range(side.stratum):
        return False
    codes = stratum_codes(side.stratum, tokenizer)
    if side.inside:
        return True
    own_groups = {tokenizer.entries[code].group for code in codes}
    other_groups = {entry.group for code, entry in enumerate(tokenizer.entries) if entry.group and code not in codes}
    return len(own_groups) == 1 and own_groups <= other_groups


def validate_dp_strata(request: Request, checkpoint: Checkpoint) -> None:
    """Refuse a request for a group that contains neither a released code nor a released cell."""
    tokenizer = checkpoint.tokenizer
    cells = unpack_cells(np.array([cell for cell in checkpoint.cells if cell != POOLED_CELL], dtype=np.int64))
    for group in requested_groups(request):
        if not group:
            continue  # without --where, the first group is everyone
        if len(group) == 1 and _contains_a_code(group[0], tokenizer):
            continue
        cells_in_group = np.all([_cells_on_side(cells, side, tokenizer) for side in group], axis=0)
        if not cells_in_group.any():
            raise InputError(
                f"Within the privacy budget, the stratum `{group_name(group)}` is not known to hold enough patients. "
                "Widen it to whole decades of age, sexes and conditions."
            )
