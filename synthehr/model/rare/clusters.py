"""Divide a vocabulary into clusters: one for each common code, and one for each run of related rare codes."""

import math

import numpy as np

from synthehr.timeline.vocab_arrays import VocabArrays

# Up to so many event codes, all are common. In a larger vocabulary only the most frequent are. A common code has more
# weights of its own, and adds to the cost of every step.
MAX_UNCLUSTERED_CODES = 512
COMMON_CODES = 256
NEW = -1  # in `inherited`: the code has no cluster yet


def choose_clusters(
    vocab: VocabArrays[np.ndarray], counts: np.ndarray, inherited: np.ndarray | None = None
) -> np.ndarray:
    """Return [codes] labels, equal for the codes of one cluster. `counts` says how frequent each code is.

    A warm start passes the `inherited` labels of its model, and only the codes that are NEW there are divided.
    The codes of a cluster always obey the same rules, so the grammar permits or bans a cluster as a whole.
    """
    labels = np.full(vocab.codes, NEW) if inherited is None else inherited.copy()
    rules = _row_numbers(vocab.banned_by, vocab.clears)
    # The header's codes, and those that open or close a stay or end a life, are common however seldom they come.
    is_header = np.arange(vocab.codes) < vocab.first_event
    shapes_timeline = is_header | vocab.has_role
    rare = _all_but_the_commonest(np.flatnonzero((labels == NEW) & ~shapes_timeline), counts)

    # A step scores every cluster and one cluster's members, and a member costs about as much as four clusters.
    size = math.isqrt(len(rare) // 4)
    next_label = labels.max() + 1
    for rule in np.unique(rules[rare]):
        for cluster in _runs_of_relatives(rare[rules[rare] == rule], vocab.ancestors, size):
            labels[cluster] = next_label
            next_label += 1

    stands_alone = (labels == NEW) | shapes_timeline
    labels[stands_alone] = next_label + np.arange(stands_alone.sum())
    return _row_numbers(labels, rules)


def _row_numbers(*columns: np.ndarray) -> np.ndarray:
    """Number the rows of these columns from 0, so that equal rows get the same number."""
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1]


def _all_but_the_commonest(codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return, in ascending order, those of `codes` that count as rare: none if they are few."""
    if len(codes) <= MAX_UNCLUSTERED_CODES:
        return codes[:0]
    commonest_first = codes[np.argsort(-counts[codes], kind="stable")]
    return np.sort(commonest_first[COMMON_CODES:])


def _runs_of_relatives(codes: np.ndarray, ancestors: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut ascending codes into runs of at most `size`, where neighbours share the fewest ancestors.

    Codes are sorted by name, so relatives are neighbours. Every run but the last has at least half of `size`.
    """
    lineages = ancestors[codes]
    shared = ((lineages[1:] == lineages[:-1]) & (lineages[1:] > 0)).sum(1)
    shared_with_previous = np.append(0, shared)
    cuts = [0]
    while len(codes) - cuts[-1] > size:
        latest_first = np.arange(cuts[-1] + size, cuts[-1] + size // 2, -1)
        cuts.append(latest_first[shared_with_previous[latest_first].argmin()])
    return np.split(codes, cuts[1:])
