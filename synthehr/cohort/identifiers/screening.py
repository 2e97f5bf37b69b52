"""What to withhold from a cohort and what to pool, and a view of the cohort with that done."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import polars as pl
from pydantic import BaseModel, ConfigDict

from synthehr.cohort.identifiers.spelling import code_families
from synthehr.cohort.read import CODE, ID, VALUE, Cohort

# The changes other than withholding a code, in the words of logs and reports.
POOLED_VALUES = "ages over 89 as values"
POOLED_CODES = "ages over 89 in the code"
IN_DESCRIPTION = "an identifier in the description"
_MAX_LISTED = 8  # codes or families in one line of the log


class Reason(StrEnum):
    """Why a code is withheld. A run's manifest stores these texts."""

    NAME = "a person's name in the code"
    CONTACT = "a phone number, or an e-mail or web address, in the code"
    PLACE = "a postcode or an address in the code"
    DATE = "a calendar date in the code"
    NUMBER = "a record number or a postcode in the code"
    AGE = "a number that tracks age in the code"
    SUSPECT = "what may be a date, a record number or a postcode in the code"  # the DP vote cannot tell which
    DATE_VALUES = "calendar dates or years as values"
    NUMBER_VALUES = "record numbers or postcodes as values"
    AGE_VALUES = "values that track age in no known unit"
    SUSPECT_VALUES = "values that may be dates, record numbers or postcodes"

    @property
    def in_values(self) -> bool:
        """Whether the values identify, and not the code itself."""
        return self.name.endswith("_VALUES")


class Screening(BaseModel):
    """The changes that take the identifiers out of a cohort. It names them, so it must stay in private/."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    withheld: dict[str, Reason] = {}
    capped: dict[str, float] = {}  # the value that stands for every age over 89, in the code's own unit
    # These events stay, under the new code and without their values. They are ages over 89, and withheld codes whose
    # events a record cannot do without, such as an admission under a doctor's name.
    renamed: dict[str, str] = {}
    dropped_descriptions: tuple[str, ...] = ()  # codes
    allowed: tuple[str, ...] = ()

    @property
    def removed(self) -> list[str]:
        """The codes whose events are left out."""
        return [code for code in self.withheld if code not in self.renamed]

    @property
    def pooled(self) -> dict[str, str]:
        """The codes that hold an age over 89, each with the code that pools it."""
        return {code: new for code, new in self.renamed.items() if code not in self.withheld}

    def apply(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return the events without their identifiers, in the same order."""
        if removed := self.removed:
            events = events.filter(~CODE.is_in(removed))
        if self.capped:
            cap = CODE.replace_strict(self.capped, default=None, return_dtype=pl.Float32)
            events = events.with_columns(numeric_value=pl.when(VALUE > cap).then(cap).otherwise(VALUE))
        if self.renamed:
            kept_value = pl.when(~CODE.is_in(list(self.renamed))).then(VALUE)
            events = events.with_columns(CODE.replace(self.renamed), numeric_value=kept_value)
        return events

    def reasons(self) -> list[str]:
        """Return why codes are changed. This names no code, and counts none: a code may stand for one person."""
        changes = {POOLED_VALUES: self.capped, POOLED_CODES: self.pooled, IN_DESCRIPTION: self.dropped_descriptions}
        withheld = {reason.value for reason in self.withheld.values()}
        return sorted(withheld | {reason for reason, codes in changes.items() if codes})

    def log_lines(self) -> list[str]:
        """Say what was changed and why. A code that is itself an identifier is named only by its family."""
        lines = []
        for reason in Reason:
            codes = [code for code, why in self.withheld.items() if why is reason]
            if codes:
                names = codes if reason.in_values else _counted_families(codes)
                lines.append(f"Withheld for {reason}: {_listed(names)}.")
        replacements = sorted({new for code, new in self.renamed.items() if code in self.withheld})
        if replacements:
            lines.append(f"The events of some withheld codes stay, without values, as {_listed(replacements)}.")
        if self.capped:
            caps = [f"{code} at {cap:,.0f}" for code, cap in self.capped.items()]
            lines.append(f"Pooled {POOLED_VALUES}: {_listed(caps)}.")
        if pooled := self.pooled:
            lines.append(f"Pooled {POOLED_CODES}, as {_listed(sorted(set(pooled.values())))}.")
        if self.dropped_descriptions:
            lines.append(f"Dropped descriptions that hold an identifier: {_listed(self.dropped_descriptions)}.")
        if lines:
            lines.append("To keep a code or a family of codes as it is, train with --allow-code CODE.")
        if self.allowed:
            lines.append(f"Allowed, and so not screened: {_listed(list(_family_sizes(self.allowed)))}.")
        return lines


def _family_sizes(codes: Sequence[str]) -> dict[str, int]:
    """Count the codes of each family, largest first. Families that may not be named count as `other`."""
    return dict(Counter(family or "other" for family in code_families(codes)).most_common())


def _counted_families(codes: Sequence[str]) -> list[str]:
    """Describe codes without naming them, as in `ATTENDING (2 codes)`."""
    return [f"{family} ({size:,} {'code' if size == 1 else 'codes'})" for family, size in _family_sizes(codes).items()]


def _listed(names: Sequence[str]) -> str:
    """Join the first few names with commas, and count the rest."""
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more:,} more" if more > 0 else "")


@dataclass(frozen=True)
class ScreenedCohort(Cohort):
    """A cohort that is read through screenings. Its files still hold everything."""

    screenings: tuple[Screening, ...]

    def frame(self) -> pl.DataFrame:
        events = super().frame()
        for screening in self.screenings:
            events = screening.apply(events)
        return events

    def codes(self) -> pl.Series:
        codes = super().codes()
        for screening in self.screenings:
            codes = codes.filter(~codes.is_in(screening.removed)).replace(screening.renamed)
        return codes.unique().sort()

    def descriptions(self) -> dict[str, str]:
        hidden = set[str]()
        for screening in self.screenings:
            hidden.update(screening.withheld, screening.renamed, screening.dropped_descriptions)
        return {code: text for code, text in super().descriptions().items() if code not in hidden}


def screened(cohort: Cohort, screening: Screening) -> Cohort:
    """Return a view of the cohort with the screening applied. A subject with no event left is not in it."""
    earlier = cohort.screenings if isinstance(cohort, ScreenedCohort) else ()
    view = ScreenedCohort(cohort.root, cohort.files, cohort.subjects, (*earlier, screening))
    if not screening.removed or not len(cohort):
        return view
    events_left = pl.concat(events.group_by(ID).agg(events=pl.len().cast(pl.Int64)) for events in view.batches())
    subjects = cohort.subjects.drop("events").join(events_left, on="subject_id", maintain_order="left")
    return replace(view, subjects=subjects.select(cohort.subjects.columns))
