"""What a timeline's earlier steps leave behind: when it last had each code, and what that code's values have been."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.model.corpus import Corpus
from synthehr.model.value_stats import SLOTS
from synthehr.timeline.tokens import concatenated_ranges, take_rows
from synthehr.timeline.vocab_arrays import START, VocabArrays

MEMORY = 128  # the latest distinct rare codes that a timeline remembers. One from further back counts as new.


class CodeHistory(NamedTuple):
    """The slots of each row are the vocabulary's clusters, and then the memory of rare codes.

    A common code is a cluster by itself. A cluster of rare codes has the time of its latest member, and no values.
    """

    seen_at: Tensor  # [rows, slots] the clock of the slot's latest step, or -inf
    value_stats: Tensor  # [rows, slots, SLOTS]
    memory: Tensor  # [rows, MEMORY] the rare code in each slot after the clusters, or START; empty without rare codes


class LatestSteps(NamedTuple):
    """The latest step of every code that each of some rows has had, sorted by row and then by time."""

    row: np.ndarray
    steps: np.ndarray  # of CORPUS_STEP


def latest_steps(
    corpus: Corpus, firsts: np.ndarray, stops: np.ndarray, drop_controls: np.ndarray, vocab: VocabArrays
) -> LatestSteps:
    """Read one row for each range of steps, from a timeline's first step up to a stop within it.

    In the rows that `drop_controls` marks, control tokens count as never seen.
    """
    index = concatenated_ranges(firsts, stops - firsts)
    steps_back = np.asarray(corpus.steps)["steps_back"][index]
    repeats = np.flatnonzero(steps_back)
    is_latest = np.ones(len(index), bool)
    is_latest[repeats - steps_back[repeats]] = False

    row = np.repeat(np.arange(len(stops)), stops - firsts)[is_latest]
    steps = take_rows(corpus.steps, index[is_latest])
    kept = ~(drop_controls[row] & vocab.is_control(steps["code"]))
    return LatestSteps(row[kept], take_rows(steps, kept))


def read_code_history(
    corpus: Corpus,
    firsts: np.ndarray,
    stops: np.ndarray,
    drop_controls: np.ndarray,
    vocab: VocabArrays,
    device: torch.device,
) -> CodeHistory:
    """Return the history of the rows that `latest_steps` reads."""
    clusters = vocab.clusters
    memory = np.full((len(stops), MEMORY if clusters.has_rare_codes else 0), START)
    shape = (len(stops), clusters.count + memory.shape[1])
    seen_at = np.full(shape, -np.inf, np.float32)
    value_stats = np.zeros((*shape, SLOTS), np.float32)

    row, steps = latest_steps(corpus, firsts, stops, drop_controls, vocab)
    code = steps["code"]
    clock = steps["clock"].astype(np.float32)
    slot = clusters.of_code[code]
    np.maximum.at(seen_at, (row, slot), clock)

    rare = np.flatnonzero(clusters.is_rare[code])
    later_rare_codes = np.searchsorted(row[rare], row[rare], "right") - np.arange(len(rare)) - 1  # in the same row
    slot[rare] = clusters.count + later_rare_codes
    remembered = rare[later_rare_codes < MEMORY]
    memory[row[remembered], slot[remembered] - clusters.count] = code[remembered]

    has_slot = slot < shape[1]
    seen_at[row[has_slot], slot[has_slot]] = clock[has_slot]
    value_stats[row[has_slot], slot[has_slot]] = steps["value_stats"][has_slot]
    return CodeHistory(*(torch.as_tensor(array, device=device) for array in (seen_at, value_stats, memory)))
