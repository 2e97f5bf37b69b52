"""Timelines made ready to read from any point: each step notes what its timeline knew by then."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from synthehr.model.value_stats import SLOTS, update_stats
from synthehr.timeline.clock import hourly_phases
from synthehr.timeline.tokens import STEP, Timelines, concatenate_rows, sort_into_series
from synthehr.timeline.vocab_arrays import END, START, VocabArrays

# `back` is the distance to the code's previous step, or 0. The other notes hold just after the step.
NOTED = np.dtype([*STEP.descr, ("back", "i4"), ("beat", "i2"), ("state", "i8"), ("memory", "f4", SLOTS)])
_CLOSING = np.zeros(1, NOTED)
_CLOSING["gap"] = END


@dataclass(frozen=True)
class Corpus(Timelines):
    steps: np.ndarray  # NOTED, perhaps memory-mapped; one extra step closes the last timeline
    records: np.ndarray

    @cached_property
    def offsets(self) -> np.ndarray:
        return Timelines(self.steps, self.records).offsets


def _rounds(opens: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the second position of every run that `opens` marks, then the third, and so on."""
    continues = np.append(~opens, False)
    positions = np.flatnonzero(opens) + 1
    while len(positions := positions[continues[positions]]):
        yield positions
        positions = positions + 1


def _states(code: np.ndarray, lexicon: VocabArrays[np.ndarray]) -> np.ndarray:
    changes = ((lexicon.sets | lexicon.clears | lexicon.raises | lexicon.lowers) != 0)[code] | (code == START)
    changing = code[changes]
    state = lexicon.sets[changing]
    for at in _rounds(changing == START):
        state[at] = lexicon.next_state(state[at - 1], changing[at])
    return state[np.cumsum(changes) - 1]


def _noted(timelines: Timelines, lexicon: VocabArrays[np.ndarray]) -> np.ndarray:
    steps = np.zeros(len(timelines.steps), NOTED)
    steps[list(STEP.names or ())] = timelines.steps
    code = timelines.steps["code"].astype(np.int64)
    steps["beat"], steps["state"] = hourly_phases(timelines.steps["clock"], code == START), _states(code, lexicon)

    order, opens = sort_into_series(timelines.owners, code)
    steps["back"][order] = np.where(opens, 0, np.diff(order, prepend=0))
    tables, bins = lexicon.map_arrays(torch.as_tensor), torch.from_numpy(timelines.steps["bin"][order]).long()
    memory = torch.zeros(len(steps), SLOTS)
    memory[opens] = update_stats(memory[opens], bins[opens], tables)
    for at in map(torch.from_numpy, _rounds(opens)):
        memory[at] = update_stats(memory[at - 1], bins[at], tables)
    steps["memory"][order] = memory.numpy()
    return steps


def build_corpus(timelines: Timelines, lexicon: VocabArrays[np.ndarray]) -> Corpus:
    return Corpus(concatenate_rows([_noted(timelines, lexicon), _CLOSING]), timelines.records)


def write_corpus(folder: Path, batches: Iterable[Timelines], lexicon: VocabArrays[np.ndarray]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    with (folder / "steps.bin").open("wb") as file:
        for timelines in batches:
            file.write(_noted(timelines, lexicon).tobytes())
            records.append(timelines.records)
        file.write(_CLOSING.tobytes())
    np.save(folder / "records.npy", concatenate_rows(records))


def open_corpus(folder: Path) -> Corpus:
    return Corpus(np.memmap(folder / "steps.bin", NOTED, "r"), np.load(folder / "records.npy"))
