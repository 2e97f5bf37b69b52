"""Keep the answer to every noisy query, so that a training which is refused and tried again spends nothing twice."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synthehr.errors import InputError
from synthehr.privacy.counts import GaussianMechanism
from synthehr.storage import atomic_file

_KEY_CHARACTERS = 16  # of a query's key, in its file's name


class AnswerCost(NamedTuple):
    """What one noisy answer took from the privacy budget."""

    noise: float  # the standard deviation of the query's Gaussian mechanism
    delta: float  # the chance that its threshold names a key at the edge of being rare


class AnswerStore:
    """A folder with one file for each noisy answer, which also records the answer's cost.

    `keys` gives each query a hash of the options under which it is asked now. Answers that were given under other
    options are of no use any more, but their budget is spent, so `abandoned` lists their costs.
    """

    def __init__(self, folder: Path, keys: Mapping[str, str]) -> None:
        self._files = {query: folder / f"{query}-{key[:_KEY_CHARACTERS]}.npz" for query, key in keys.items()}
        other_files = sorted(set(folder.glob("*.npz")) - set(self._files.values()))
        self.abandoned = [AnswerCost(*np.load(file)["cost"].tolist()) for file in other_files]

    def get(self, query: str) -> np.ndarray | None:
        """Return the answer that the query got under the present options, if it has been asked."""
        file = self._files[query]
        return np.load(file)["answer"] if file.exists() else None

    def put(self, query: str, answer: np.ndarray, cost: AnswerCost) -> None:
        with atomic_file(self._files[query]) as partial, partial.open("wb") as file:
            np.savez(file, answer=answer, cost=np.array(cost))


class CachedGaussianMechanism(GaussianMechanism):
    """A Gaussian mechanism that repeats its stored answer to a query that was asked before under the same options."""

    def __init__(
        self, noise: float, shares: Mapping[str, float], delta: float, answers: AnswerStore, min_people: int
    ) -> None:
        super().__init__(noise, shares, delta, min_people=min_people)
        self._answers = answers
        self._delta_per_query = delta / len(shares)

    def noised(self, query: str, sums: np.ndarray) -> np.ndarray:
        """Return the stored answer if there is one. Otherwise add noise to `sums`, and store that before it is used."""
        new_answer = super().noised(query, sums)  # even if it is not needed, this marks the query as asked
        stored_answer = self._answers.get(query)
        if stored_answer is None:
            self._answers.put(query, new_answer, AnswerCost(self.noise[query], self._delta_per_query))
            return new_answer
        if stored_answer.shape != new_answer.shape:
            raise InputError("The run's data has changed since its first noisy answers; use a new --run folder.")
        return stored_answer
