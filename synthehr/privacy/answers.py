"""Keep the answer to every noisy query, so that a training which is refused and tried again spends nothing twice."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synthehr.errors import InputError
from synthehr.privacy.counts import GaussianMechanism
from synthehr.storage import atomic_file


class Cost(NamedTuple):
    noise: float  # the standard deviation of the query's Gaussian mechanism
    delta: float  # the chance that its threshold names a key at the edge of being rare


class AnswerStore:
    """A folder with one file an answer. `keys` identifies, for each query, the options under which it is asked now."""

    def __init__(self, folder: Path, keys: Mapping[str, str]) -> None:
        self._files = {query: folder / f"{query}-{key[:16]}.npz" for query, key in keys.items()}
        others = sorted(set(folder.glob("*.npz")) - set(self._files.values()))
        # These were given under other options. They are of no use now, but what they cost is spent.
        self.abandoned = [Cost(*np.load(file)["cost"].tolist()) for file in others]

    def get(self, query: str) -> np.ndarray | None:
        file = self._files[query]
        return np.load(file)["answer"] if file.exists() else None

    def put(self, query: str, answer: np.ndarray, cost: Cost) -> None:
        with atomic_file(self._files[query]) as partial, partial.open("wb") as file:
            np.savez(file, answer=answer, cost=np.array(cost))


class CachedGaussianMechanism(GaussianMechanism):
    """Answers a query that was asked before, under the same options, as it did then."""

    def __init__(
        self, noise: float, shares: Mapping[str, float], delta: float, answers: AnswerStore, min_people: int
    ) -> None:
        super().__init__(noise, shares, delta, min_people=min_people)
        self._answers = answers
        self._delta_of_each = delta / len(shares)

    def noised(self, query: str, sums: np.ndarray) -> np.ndarray:
        fresh = super().noised(query, sums)
        earlier = self._answers.get(query)
        if earlier is None:
            self._answers.put(query, fresh, Cost(self.noise[query], self._delta_of_each))
            return fresh
        if earlier.shape != fresh.shape:
            raise InputError("The run's data has changed since its first noisy answers; use a new --run folder.")
        return earlier
