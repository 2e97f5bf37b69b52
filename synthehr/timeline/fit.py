"""Fit a tokenizer to the training split: first the vocabulary, then the bins."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.timeline.bins import Bins, fit_bins
from synthehr.timeline.clock import PERIODS, units_in_gap
from synthehr.timeline.encode import lay_out
from synthehr.timeline.habits import Habits
from synthehr.timeline.published import INTERVAL_SECONDS, QUANTILES
from synthehr.timeline.tokenizer import Entry, Scheme, Tokenizer
from synthehr.timeline.vocabulary import choose_entries, stay_rules, survey, tidy_batches

log = logging.getLogger(__name__)

VALUE_BINS, GAP_BINS = 128, 24
_MOST_VALUES, _MOST_GAPS = 8_000_000, 4_000_000  # bins are fitted on about this many, taken from random people
_FEWEST_PEOPLE = 2_000


def _lottery(person: np.ndarray) -> np.ndarray:
    """Give each person a fixed number in [0, 1)."""
    return pl.Series(person).hash().to_numpy() / 2.0**64


def _enough(person: np.ndarray, draft: Tokenizer) -> bool:
    return len(np.unique(person)) >= draft.min_people


def _with_bins(entry: Entry, values: np.ndarray, person: np.ndarray, draft: Tokenizer) -> Entry:
    if not _enough(person, draft):
        return replace(entry, may_lack_value=True)
    if draft.scheme == "published" and entry.kind in ("static", "event"):
        deciles = np.quantile(values, np.arange(1, QUANTILES) / QUANTILES)
        bins = fit_bins(values, person, QUANTILES, deciles, means=True, min_people=draft.min_people)
    else:
        bins = fit_bins(values, person, VALUE_BINS, min_people=draft.min_people)
    return replace(entry, bins=bins)


def _gap_bins(seconds: np.ndarray, person: np.ndarray, lies_on: np.ndarray, draft: Tokenizer) -> list[Bins | None]:
    fitted: list[Bins | None] = [None] * len(PERIODS)
    left, published = np.ones(len(seconds), bool), draft.scheme == "published"
    for grid in range(len(PERIODS))[-1 if published else 0 :]:
        if _enough(person[own := left & lies_on[grid]], draft):
            edges = np.array(INTERVAL_SECONDS) if published else None
            points = units_in_gap(seconds[own], grid)
            fitted[grid] = fit_bins(points, person[own], GAP_BINS, edges, min_people=draft.min_people)
            left &= ~own
    return fitted


def fit_tokenizer(
    train: Cohort,
    profile: Profile,
    conditions: Sequence[str] = (),
    scheme: Scheme = "fitted",
    min_people: int = MIN_PEOPLE,
) -> Tokenizer:
    """Fit a tokenizer in which every code, bin, remembered value and rule rests on `min_people` people or more."""
    found = survey(train, profile, min_people)
    entries = choose_entries(found, profile, train.people, conditions)
    draft = Tokenizer(profile, scheme, entries, [], stay_rules(found), min_people=found.min_people)

    # Frequent codes are thinned to whole people, so that memory stays bounded and rare codes keep all of theirs.
    odds = np.ones(len(draft.entries))
    valued = found.codes.filter(pl.col("valued") >= draft.min_people)
    for name, static, values, people in valued.select("name", "static", "values", "valued").iter_rows():
        share = max(_MOST_VALUES / valued.height / values, _FEWEST_PEOPLE / people)
        odds[draft.index["static" if static else "event", name]] = share
    parts, gaps, habits = [], [], Habits(draft)
    withheld = outside_life = 0
    for records, person in tidy_batches(train, profile):
        layout = lay_out(records, draft)
        withheld, outside_life = withheld + layout.withheld, outside_life + records.outside_life
        lot, missing = _lottery(person)[layout.owner], np.isnan(layout.value)
        habits.add(layout, person)
        rows = np.flatnonzero(~missing & ~layout.repeat & (lot < odds[layout.code]))
        parts.append(
            pl.DataFrame({"code": layout.code[rows], "value": layout.value[rows], "person": person[layout.owner[rows]]})
        )
        after, seconds, lies_on = layout.gaps()
        kept = lot[after] < max(4 * _MOST_GAPS / train.events, _FEWEST_PEOPLE / train.people)
        gaps.append((seconds[kept], person[layout.owner[after[kept]]], np.stack(lies_on)[:, kept]))

    draft = habits.learned()
    entries = list(draft.entries)
    samples = pl.concat(parts).partition_by("code", as_dict=True)
    for code, entry in enumerate(entries):
        sample = samples.get((code,), parts[0].clear())
        entries[code] = _with_bins(entry, sample["value"].to_numpy(), sample["person"].to_numpy(), draft)
    seconds, person, lies = (np.concatenate(column, axis=-1) for column in zip(*gaps, strict=True))

    rare = int((found.codes["people"] < draft.min_people).sum())
    log.info(
        f"Vocabulary: {int(draft.of_kind('static', 'event').sum()):,} codes. {rare:,} more belong to fewer than "
        f"{draft.min_people} training people; {withheld / train.events:.2%} of events are withheld for that, and "
        f"{outside_life / train.events:.2%} for lying before birth or after death."
    )
    if found.births and found.birth is None:
        log.info(f"No code for birth belongs to {draft.min_people} training people, so ages are withheld.")
    descriptions = {code: text for code, text in train.descriptions().items() if code in draft.codes}
    fitted = replace(draft, entries=entries, gaps=_gap_bins(seconds, person, lies, draft), descriptions=descriptions)
    return fitted.with_birth(found.birth)
