"""Score how much real people share with released patients: with all of them together, and with any one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synthehr.audit.overlap.index import BUCKET_BITS, Holdings, SortedKeys
from synthehr.audit.overlap.ngrams import run_starts

Releases = Mapping[str, np.ndarray]  # for each set of released patients, one Boolean for every owner


class Shared(NamedTuple):
    """For each real person: how many n-grams they hold, and what each release shows of those."""

    held: np.ndarray
    found: dict[str, np.ndarray]


def rare_grams(parts: Iterable[Holdings], is_real: np.ndarray, releases: Releases, most: int) -> Shared:
    """Count each person's n-grams that at most `most` real people have, and those of them in each release."""
    people = int(is_real.sum())
    shared = Shared(np.zeros(people), {name: np.zeros(people) for name in releases})
    for part in parts:
        rare = is_real[part.owner] & (part.count(is_real) <= most)[part.gram]
        gram, owner = part.gram[rare], part.owner[rare]
        shared.held[:] += np.bincount(owner, minlength=people)
        for name, released in releases.items():
            shared.found[name] += np.bincount(owner, part.count(released)[gram] > 0, people)
    return shared


def log_ratios(parts: Iterable[Holdings], is_real: np.ndarray, releases: Releases) -> Shared:
    """Sum, over each person's n-grams, the log of their frequency in a release over that in the other real people."""
    people = int(is_real.sum())
    shared = Shared(np.zeros(people), {name: np.zeros(people) for name in releases})
    for part in parts:
        gram, owner = part.gram[is_real[part.owner]], part.owner[is_real[part.owner]]
        others = part.count(is_real)[gram] - 1
        shared.held[:] += np.bincount(owner, minlength=people)
        for name, released in releases.items():
            seen = part.count(released)[gram] * people / released.sum()
            shared.found[name] += np.bincount(owner, np.log((seen + 1) / (others + 1)), people)
    return shared


class Pairs(NamedTuple):
    """Pairs of a real person and a higher-numbered owner who share rare n-grams."""

    person: np.ndarray
    other: np.ndarray
    score: np.ndarray


@dataclass(frozen=True)
class Closest:
    """Each real person's best match among some owners."""

    score: np.ndarray
    other: np.ndarray

    @classmethod
    def none(cls, people: int) -> "Closest":
        return cls(np.zeros(people), np.full(people, -1))

    def update(self, person: np.ndarray, other: np.ndarray, score: np.ndarray) -> None:
        np.maximum.at(self.score, person, score)
        best = score == self.score[person]
        self.other[person[best]] = other[best]


def pairs_in(part: Holdings, is_real: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Pair each owner of a rare n-gram with its real owners.

    An n-gram that `n` real people (other than that owner) have is used with probability 1 / `n`. That weights it by
    rarity, and keeps the pairs fewer than the entries.
    """
    place = np.arange(len(part.owner)) - part.first[part.gram]
    entries = np.flatnonzero(place)
    gram = part.gram[entries]
    real_owners = part.count(is_real)[gram]
    rivals = real_owners - is_real[part.owner[entries]]
    used = (rivals <= most) & (rivals * part.luck[gram] < 1)
    partners = np.minimum(place[entries], real_owners)[used]  # real owners come first
    steps = np.arange(partners.sum()) - np.repeat(np.cumsum(partners) - partners, partners)
    person = part.owner[np.repeat(part.first[gram[used]], partners) + steps]
    return person, np.repeat(part.owner[entries[used]], partners)


def scored_pairs(parts: Iterable[Holdings], is_real: np.ndarray, most: int, scratch: Path | None) -> Iterator[Pairs]:
    """Score every pair that shares a rare n-gram.

    The score is -log P(so many shared), were the count geometric with the mean that two real records of these lengths
    show. Chance matches come in runs, so a Poisson count would make every long pair look like a copy.
    """
    bits = max(len(is_real).bit_length(), BUCKET_BITS)
    keys, sizes, by_chance = SortedKeys(scratch), np.zeros(len(is_real)), 1
    for part in parts:
        sizes += np.bincount(part.owner, minlength=len(is_real))
        person, other = pairs_in(part, is_real, most)
        by_chance += int(is_real[other].sum())
        keys.add((person << bits | other).astype(np.uint64) << np.uint64(64 - 2 * bits))
    rate = by_chance / max(sizes[is_real].sum() ** 2 / 2, 1)
    for ordered in keys.parts():
        first = np.flatnonzero(run_starts(ordered))
        person, other = np.divmod((ordered[first] >> np.uint64(64 - 2 * bits)).view(np.int64), 2**bits)
        shared = np.diff(first, append=len(ordered))
        yield Pairs(person, other, shared * np.log1p(1 / (rate * sizes[person] * sizes[other])))
