"""Rules of the grammar that only show once timelines are laid out. Every count is of people."""

from dataclasses import replace

import numpy as np
import polars as pl

from synthehr.timeline.encode import Layout
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import START
from synthehr.timeline.vocabulary import SURPRISE, is_ordinary


class Habits:
    """Counts, batch by batch, how each code is used."""

    def __init__(self, draft: Tokenizer) -> None:
        self.draft, codes = draft, len(draft.entries)
        self.holders, self.bare, self.twice = np.zeros((3, codes), np.int64)
        self.lacking = np.zeros((len(draft.conditions), codes), np.int64)  # holders without each condition
        self.discharged_again = 0

    def add(self, layout: Layout, person: np.ndarray) -> None:
        draft, code = self.draft, layout.code
        again = np.append((np.diff(code) == 0) & (np.diff(layout.clock) == 0), False)
        steps = pl.DataFrame({"owner": layout.owner, "code": code, "bare": np.isnan(layout.value), "again": again})
        held = steps.group_by("owner", "code").agg(pl.col("bare", "again").any())
        owner = held["owner"].to_numpy()
        held = held.with_columns(person=person[owner])

        def people(rows: pl.DataFrame) -> np.ndarray:
            return np.bincount(rows.select("code", "person").unique()["code"], minlength=len(self.holders))

        self.holders += people(held)
        self.bare += people(held.filter("bare"))
        self.twice += people(held.filter("again"))
        for lacking, name in zip(self.lacking, draft.conditions, strict=True):
            lacking += people(held.filter(np.isin(owner, layout.owner[code == draft.index["lacks", name]])))
        discharges = np.bincount(layout.owner[draft.with_role(draft.profile.stays["hospital"].end)[code]])
        self.discharged_again += len(np.unique(person[np.flatnonzero(discharges > 1)]))

    def learned(self) -> Tokenizer:
        entries, everyone = [], self.holders[START]
        min_people = self.draft.min_people
        for code, entry in enumerate(self.draft.entries):
            holders = self.holders[code]
            implies = tuple(
                name
                for name, lacking in zip(self.draft.conditions, self.lacking, strict=True)
                if entry.kind in ("event", "ending")
                and holders * lacking[START] / everyone >= SURPRISE
                and not is_ordinary(lacking[code], holders, min_people)
            )
            twice = is_ordinary(self.twice[code], holders, min_people)
            entries.append(replace(entry, may_lack_value=bool(self.bare[code]), twice=twice, implies=implies))
        one_discharge = not is_ordinary(self.discharged_again, everyone, min_people)
        return replace(self.draft, entries=entries, one_discharge=one_discharge)
