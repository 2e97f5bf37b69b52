"""Fit a tokenizer to the records of the training split. `summary.merge` fits one to summaries instead."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.timeline.bins import GAP_BINS, VALUE_BINS, Bins, fit_bins
from synthehr.timeline.clock import PERIODS, units_in_gap
from synthehr.timeline.layout import TimelineLayout, lay_out
from synthehr.timeline.published import INTERVAL_SECONDS, QUANTILES
from synthehr.timeline.records import tidy_batches
from synthehr.timeline.rules.code_counts import CodeCounts, count_codes
from synthehr.timeline.rules.learn import exact_thresholds, exclusive_group, learn_constraints
from synthehr.timeline.rules.timeline_counts import TimelineCounts
from synthehr.timeline.tokenizer import MEDS_KINDS, Entry, Scheme, Tokenizer
from synthehr.timeline.vocabulary import arrange_vocabulary, validate_stay_count

log = logging.getLogger(__name__)

# Bins are fitted to a sample of about this size. A larger one gives more exact bins, and takes more memory.
_SAMPLED_VALUES = 8_000_000  # shared equally among the codes that have values
_SAMPLED_GAPS = 4_000_000
_EVENTS_PER_GAP = 4  # a guess, since the gaps have not been counted when the sample is sized
_MIN_SAMPLED_PEOPLE = 2_000  # for each code, and for the gaps, however many values they bring


def fit_tokenizer(
    train: Cohort,
    profile: Profile,
    conditions: Sequence[str] = (),
    scheme: Scheme = "fitted",
    min_people: int = MIN_PEOPLE,
) -> Tokenizer:
    """Fit a tokenizer in which every code, bin, stored value and constraint rests on `min_people` people or more.

    This reads `train` twice: once to choose the vocabulary, and once, laid out as timelines, for the rest.
    """
    code_counts = count_codes(train, profile, min_people)
    draft = _draft_tokenizer(code_counts, profile, conditions, scheme)

    timeline_counts = TimelineCounts(draft)
    sample = _BinningSample(draft, code_counts, train.events)
    withheld = 0
    outside_life = 0
    for events, person in tidy_batches(train, profile):
        layout = lay_out(events, draft)
        timeline_counts.add(layout, person)
        sample.add(layout, person)
        withheld += layout.withheld
        outside_life += events.outside_life

    draft = learn_constraints(draft, timeline_counts.constraint_counts(code_counts), exact_thresholds(draft.min_people))
    entries = [
        replace(entry, bins=bins, may_lack_value=bins is None or bool(without_value))
        for entry, bins, without_value in zip(
            draft.entries, sample.fit_value_bins(), timeline_counts.without_value, strict=True
        )
    ]
    descriptions = {code: text for code, text in train.descriptions().items() if code in draft.codes}
    tokenizer = replace(draft, entries=entries, gaps=sample.fit_gap_bins(), descriptions=descriptions)
    _log_what_is_withheld(code_counts, withheld / train.events, outside_life / train.events)
    return tokenizer.with_birth(code_counts.birth_code())


def _draft_tokenizer(counts: CodeCounts, profile: Profile, conditions: Sequence[str], scheme: Scheme) -> Tokenizer:
    """Return a tokenizer that has the common codes, and enough else to lay timelines out with, but no bins."""
    thresholds = exact_thresholds(counts.min_people)
    codes = []
    for row in counts.common_codes().iter_rows(named=True):
        may_lack_value = row["people_without_value"] > 0 or row["people_with_value"] < counts.min_people
        group = None
        if row["kind"] == "static":
            group = exclusive_group(row["name"], profile, counts.with_several, counts.people, thresholds)
        codes.append(Entry(row["kind"], row["name"], may_lack_value=may_lack_value, group=group))
    entries = arrange_vocabulary(profile, codes, counts.common_endings(), conditions, counts.min_people)
    validate_stay_count(profile)
    return Tokenizer(profile, scheme, entries, gaps=[], stays={}, min_people=counts.min_people)


class _BinningSample:
    """Collects, batch by batch, the values and gaps that bins are fitted to.

    Frequent codes are sampled by whole people, so that memory stays bounded while rare codes keep all their values.
    """

    def __init__(self, draft: Tokenizer, counts: CodeCounts, events: int) -> None:
        self._draft = draft
        # The shares of people to sample. One of 1 or more takes everyone.
        self._gap_share = max(_EVENTS_PER_GAP * _SAMPLED_GAPS / events, _MIN_SAMPLED_PEOPLE / counts.people)
        self._share_by_code = np.ones(len(draft.entries))
        with_values = counts.codes.filter(pl.col("people_with_value") >= draft.min_people)
        for kind, name, values, people in with_values.select("kind", "name", "values", "people_with_value").iter_rows():
            share = max(_SAMPLED_VALUES / with_values.height / values, _MIN_SAMPLED_PEOPLE / people)
            self._share_by_code[draft.index[kind, name]] = share
        self._values: list[pl.DataFrame] = []
        self._gap_seconds: list[np.ndarray] = []
        self._gap_person: list[np.ndarray] = []
        self._gap_on_resolution: list[np.ndarray] = []

    def add(self, layout: TimelineLayout, person: np.ndarray) -> None:
        """Take the sampled people's new values and gaps from one batch. `person` holds each timeline's person."""
        uniform = _hash_uniform(person)[layout.owner]  # [steps]
        is_new_value = ~np.isnan(layout.value) & ~layout.repeat
        rows = np.flatnonzero(is_new_value & (uniform < self._share_by_code[layout.code]))
        self._values.append(
            pl.DataFrame({"code": layout.code[rows], "value": layout.value[rows], "person": person[layout.owner[rows]]})
        )
        gaps = layout.gaps()
        sampled = uniform[gaps.step] < self._gap_share
        self._gap_seconds.append(gaps.seconds[sampled])
        self._gap_person.append(person[layout.owner[gaps.step[sampled]]])
        self._gap_on_resolution.append(gaps.on_resolution[:, sampled])

    def fit_value_bins(self) -> list[Bins | None]:
        """Return the bins of each entry, or None where too few people have a value."""
        all_bins: list[Bins | None] = [None] * len(self._draft.entries)
        for rows in pl.concat(self._values).partition_by("code"):
            code = rows["code"][0]
            person = rows["person"].to_numpy()
            if self._has_enough_people(person):
                all_bins[code] = self._fit_entry(self._draft.entries[code], rows["value"].to_numpy(), person)
        return all_bins

    def _fit_entry(self, entry: Entry, values: np.ndarray, person: np.ndarray) -> Bins:
        """Fit one entry's bins. The published scheme's deciles are for MEDS codes, not for the header's values."""
        min_people = self._draft.min_people
        if self._draft.scheme == "published" and entry.kind in MEDS_KINDS:
            deciles = np.quantile(values, np.arange(1, QUANTILES) / QUANTILES)
            return fit_bins(values, person, QUANTILES, deciles, means=True, min_people=min_people)
        return fit_bins(values, person, VALUE_BINS, min_people=min_people)

    def fit_gap_bins(self) -> list[Bins | None]:
        """Return the bins of each time resolution, or None where too few people have a gap that ends on it.

        A gap goes to the first resolution with bins that it ends on. The published scheme uses seconds alone.
        """
        seconds = np.concatenate(self._gap_seconds)
        person = np.concatenate(self._gap_person)
        on_resolution = np.concatenate(self._gap_on_resolution, axis=1)
        is_published = self._draft.scheme == "published"
        resolutions = [PERIODS.index(1)] if is_published else list(range(len(PERIODS)))
        edges = np.array(INTERVAL_SECONDS) if is_published else None

        all_bins: list[Bins | None] = [None] * len(PERIODS)
        unassigned = np.ones(len(seconds), bool)
        for resolution in resolutions:
            taken = unassigned & on_resolution[resolution]
            if self._has_enough_people(person[taken]):
                units = units_in_gap(seconds[taken], resolution)
                all_bins[resolution] = fit_bins(
                    units, person[taken], GAP_BINS, edges, min_people=self._draft.min_people
                )
                unassigned &= ~taken
        return all_bins

    def _has_enough_people(self, person: np.ndarray) -> bool:
        return len(np.unique(person)) >= self._draft.min_people


def _hash_uniform(person: np.ndarray) -> np.ndarray:
    """Give each person a fixed pseudo-random number in [0, 1)."""
    return pl.Series(person).hash().to_numpy() / 2.0**64


def _log_what_is_withheld(counts: CodeCounts, rare_share: float, outside_life_share: float) -> None:
    """Tell the user how many codes, and what shares of the events, the tokenizer leaves out."""
    common = counts.common_codes().height
    rare = counts.codes.height - common
    log.info(
        f"Vocabulary: {common:,} codes. {rare:,} more belong to fewer than "
        f"{counts.min_people} training people; {rare_share:.2%} of events are withheld for that, and "
        f"{outside_life_share:.2%} for lying before birth or after death."
    )
    if counts.births and counts.birth_code() is None:
        log.info(f"No code for birth belongs to {counts.min_people} training people, so ages are withheld.")
