"""Count exactly what shows only once timelines are laid out, with rare codes replaced by their ancestors."""

import numpy as np
import polars as pl

from synthehr.timeline.layout import TimelineLayout
from synthehr.timeline.rules.code_counts import CodeCounts
from synthehr.timeline.rules.learn import BreachCounts, ConstraintCounts
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import START


class TimelineCounts:
    """Running counts of people, for each entry of a draft tokenizer. Everyone has START, so its count is the total."""

    def __init__(self, draft: Tokenizer) -> None:
        self.draft = draft
        codes = len(draft.entries)
        self.people = np.zeros(codes, np.int64)  # who have the code
        self.without_value = np.zeros(codes, np.int64)  # who have it with no value
        self.twice = np.zeros(codes, np.int64)  # who have it twice in one instant
        # Who have it in a record that lacks the condition.
        self.without_condition = {name: np.zeros(codes, np.int64) for name in draft.conditions}
        self.discharged_again = 0  # who have several hospital discharges in one record

    def add(self, layout: TimelineLayout, person: np.ndarray) -> None:
        """Count one batch. `person` holds each timeline's person, and no person may be in two batches."""
        same_as_next = np.append((np.diff(layout.code) == 0) & (np.diff(layout.clock) == 0), False)
        steps = pl.DataFrame(
            {"owner": layout.owner, "code": layout.code, "no_value": np.isnan(layout.value), "twice": same_as_next}
        )
        by_timeline = steps.group_by("owner", "code").agg(pl.col("no_value", "twice").any())
        owner = by_timeline["owner"].to_numpy()
        by_timeline = by_timeline.with_columns(person=person[owner])

        self.people += self._people_by_code(by_timeline)
        self.without_value += self._people_by_code(by_timeline.filter("no_value"))
        self.twice += self._people_by_code(by_timeline.filter("twice"))
        for name, counts in self.without_condition.items():
            lacking = layout.owner[layout.code == self.draft.index["lacks", name]]
            counts += self._people_by_code(by_timeline.filter(np.isin(owner, lacking)))

        is_discharge = self.draft.with_role(self.draft.profile.stays["hospital"].end)[layout.code]
        with_several = np.flatnonzero(np.bincount(layout.owner[is_discharge]) > 1)
        self.discharged_again += len(np.unique(person[with_several]))

    def _people_by_code(self, rows: pl.DataFrame) -> np.ndarray:
        return np.bincount(rows.select("code", "person").unique()["code"], minlength=len(self.people))

    def constraint_counts(self, code_counts: CodeCounts) -> ConstraintCounts:
        """Put these counts together with those that were taken before there was a vocabulary."""
        everyone = self.people[START]
        without_condition = {
            name: BreachCounts(observed=counts, at_risk=self.people, expected=self.people * counts[START] / everyone)
            for name, counts in self.without_condition.items()
        }
        return ConstraintCounts(
            in_sex=code_counts.in_sex(self.draft.names),
            in_decade=code_counts.in_decade(self.draft.names),
            without_condition=without_condition,
            twice=BreachCounts(observed=self.twice, at_risk=self.people),
            stays=code_counts.stays,
            discharged_again=BreachCounts(observed=self.discharged_again, at_risk=everyone),
        )
