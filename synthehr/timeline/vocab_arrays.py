"""The vocabulary and its grammar as arrays of numbers, which is all that the model knows of them.

A timeline is a sequence of steps. A step holds up to three tokens: a gap, a code and a value's bin.
Codes are numbered in the order in which they may follow each other within one instant:

    START, NO_CONTROL | static codes, age, time of day | control tokens | clinical events, death last

The control tokens say how the record turns out: which conditions it has, its ending (its last discharge) and its
length. Under condition dropout, and in prediction, one NO_CONTROL step stands in for all of them.

A timeline's `state` is an integer whose bits the codes set and clear. The grammar bans a code while any of its
`banned_by` bits is set. From the lowest up, the bits say:

    stays     for each kind of stay, whether none, one or two are open (two are open during a transfer)
    sex       female, male
    age       the current decade of age, which the sampler works out from the clock
    pending   for each condition, that the header promises it and no event has met it yet
    lacks     for each condition, that the header rules it out
    ending    which discharge the header promises; the first of these bits means none, or no more
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

# Special codes.
START = 0
NO_CONTROL = 1
# Special gaps. All higher ones are bins of time.
SAME_INSTANT = 0
END = 1
# The bin of a step that has no value.
NO_BIN = 0

LENGTH_BASE = 1.3  # the length token gives a record's number of steps to within this factor
BIASES_PER_CODE = 5  # the biases that calibration fits for each cluster; model.generator lists them
LOGISTIC_SPREAD = 1.8  # about the standard deviation of the standard logistic distribution, pi / sqrt(3)

# These limits let the state fit in an int64.
MAX_STAYS = 6
MAX_CONDITIONS = 8
MAX_ENDINGS = 16
AGE_BANDS = 10  # decades of age; the last is 90 and over
STAY_BITS = 3  # for each kind of stay

# The first bit of each family after the stays.
SEX_BIT = STAY_BITS * MAX_STAYS
AGE_BIT = SEX_BIT + 2
PENDING_BIT = AGE_BIT + AGE_BANDS
LACKS_BIT = PENDING_BIT + MAX_CONDITIONS
ENDING_BIT = LACKS_BIT + MAX_CONDITIONS
CONTROL_BITS = -1 << PENDING_BIT  # a mask of all the bits that control tokens set

A = TypeVar("A", bound=Any)  # numpy arrays, or the same as tensors


class _Tables(Generic[A]):
    """A dataclass of integers, arrays and other such dataclasses."""

    def map_arrays(self, convert: Callable[[A], Any]) -> Any:
        """Return a copy with `convert` applied to every array, to make tensors of them for example."""
        converted = {
            name: value.map_arrays(convert) if isinstance(value, _Tables) else convert(value)
            for name, value in vars(self).items()
            if not isinstance(value, int)
        }
        return type(self)(**vars(self) | converted)


@dataclass(frozen=True)
class Clusters(_Tables[A]):
    """A division of the codes, by which the model sizes its tables. A code that shares its cluster is called rare.

    Clusters are numbered in the order of their last codes. So where no code is rare, a code is its cluster's number.
    """

    of_code: A  # [codes] each code's cluster
    place: A  # [codes] its column in `members`
    is_rare: A  # [codes]
    members: A  # [clusters, size] each cluster's codes, ascending, and padded with START
    last_code: A  # [clusters]
    ancestors: A  # [clusters, depth] those that all its codes share, numbered anew from 1, or 0

    @property
    def count(self) -> int:
        return len(self.last_code)

    @property
    def has_rare_codes(self) -> bool:
        return self.count < len(self.of_code)


def clusters_of(labels: np.ndarray, ancestors: np.ndarray) -> Clusters[np.ndarray]:
    """Put the codes with equal `labels` [codes] in one cluster. `ancestors` is that of VocabArrays."""
    code = np.arange(len(labels))
    _, labels = np.unique(labels, return_inverse=True)
    last_of_label = np.zeros(labels.max() + 1, np.int64)
    np.maximum.at(last_of_label, labels, code)
    last_code, cluster, sizes = np.unique(last_of_label[labels], return_inverse=True, return_counts=True)

    by_cluster = np.argsort(cluster, kind="stable")
    place = np.empty_like(code)
    place[by_cluster] = code - np.searchsorted(cluster[by_cluster], cluster[by_cluster])
    members = np.full((len(sizes), sizes.max()), START)
    members[cluster, place] = code

    is_shared = np.ones_like(ancestors[last_code], bool)
    np.logical_and.at(is_shared, cluster, ancestors == ancestors[last_code[cluster]])
    shared = ancestors[last_code] * is_shared
    renumbered = np.searchsorted(np.union1d(0, shared), shared)
    return Clusters(cluster, place, sizes[cluster] > 1, members, last_code, renumbered)


@dataclass(frozen=True)
class VocabArrays(_Tables[A]):
    """Look-up tables by code, by value bin and by gap. `grammar.vocab_arrays_of` makes them from a tokenizer."""

    first_control: int  # the lowest code of a control token
    first_event: int  # the lowest code of a clinical event
    end_banned_by: int  # state bits that keep the timeline from ending
    wait_banned_by: int  # state bits that keep time from passing
    allows_repeats: bool  # whether a value may be "the same as last time"

    clusters: Clusters[A]
    ancestors: A  # [codes, depth] ids of each code's ancestors in its hierarchy, padded with 0
    follow_from: A  # [codes] the lowest code that may come next in the same instant
    follow_to: A  # [codes] one past the highest
    may_wait: A  # [codes] time may pass after this code
    may_end: A  # [codes] the timeline may end after this code
    sets: A  # [codes] state bits that the code sets
    clears: A  # [codes] state bits that it clears
    raises: A  # [codes] state bits that move up one place if they are set: a stay opens
    lowers: A  # [codes] state bits that move down one place if they are set: a stay closes
    banned_by: A  # [codes] state bits that ban the code
    outcome: A  # [codes] summed over a header, these give its outcome class; see Timelines.outcomes
    may_lack_value: A  # [codes]
    may_have_value: A  # [codes]

    bin_code: A  # [bins] each bin's code. Bins are sorted by code, then by value; bin 0 is NO_BIN.
    bin_low: A  # [bins] the bin's lower edge, as a quantile score within its code; see bins.BinTable
    bin_high: A  # [bins] its upper edge, likewise
    bin_middle: A  # [bins] its median, likewise
    bin_tie_chance: A  # [bins] the chance that two draws from the bin are equal

    gap_resolution: A  # [gaps] the gap's time resolution, as an index into clock.PERIODS
    gap_units: A  # [gaps, draws] equally likely lengths of the gap in units of that resolution, ascending

    @property
    def codes(self) -> int:
        """The number of codes."""
        return len(self.may_lack_value)

    @property
    def gaps(self) -> int:
        """The number of gap tokens, with SAME_INSTANT and END."""
        return len(self.gap_resolution)

    @property
    def outcomes(self) -> int:
        """The number of outcome classes."""
        # The highest class is the largest ending's term, plus 1 for a death, plus 1 for having control tokens.
        highest = int(self.outcome.max()) + 2
        return highest + 1

    def clustered(self: "VocabArrays[np.ndarray]", labels: np.ndarray | None) -> "VocabArrays[np.ndarray]":
        """Return a copy in which the codes with equal `labels` [codes] share a cluster. None changes nothing."""
        return self if labels is None else replace(self, clusters=clusters_of(labels, self.ancestors))

    def next_state(self, state: Any, code: Any) -> Any:
        """Return the grammar's state after `code`. Both arguments may be arrays of one shape."""
        rising = state & self.raises[code]
        falling = state & self.lowers[code]
        kept = state & ~(self.clears[code] | rising | falling)
        return kept | self.sets[code] | (rising << 1) | (falling >> 1)

    @property
    def has_role(self) -> A:
        """[codes] marks the header's codes, and those that open or close a stay or end a life."""
        has_role: A = ~self.may_wait | ((self.raises | self.lowers) != 0)
        return has_role

    def is_control(self, code: Any) -> Any:
        """Mark the codes that are control tokens. NO_CONTROL is not one."""
        return (code >= self.first_control) & (code < self.first_event)
