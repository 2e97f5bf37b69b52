"""Build a tokenizer from summaries, with no look at any record. `timeline.fit` builds one from records instead."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import SCHEMA
from synthehr.cohort.strata import pool_ages
from synthehr.timeline.clock import PERIODS
from synthehr.timeline.rules.learn import exclusive_group, learn_constraints, summary_thresholds
from synthehr.timeline.summary.constraint_counts import PooledFacts
from synthehr.timeline.summary.histogram_bins import LARGEST_VALUE, fit_bins_to_histograms
from synthehr.timeline.summary.summarise import GAP, Summary
from synthehr.timeline.summary.values import Distribution
from synthehr.timeline.tokenizer import Entry, Tokenizer
from synthehr.timeline.vocabulary import arrange_vocabulary, validate_stay_count


def tokenizer_from_summaries(summaries: Sequence[Summary], conditions: Sequence[str] = ()) -> Tokenizer:
    """Merge summaries that share a profile into one tokenizer.

    A code is in the vocabulary if any summary has it, so the tokenizer can claim only the lowest of their thresholds.
    """
    profile = summaries[0].profile
    validate_stay_count(profile)
    min_people = min(summary.min_people for summary in summaries)
    people = sum(summary.people for summary in summaries)
    facts = PooledFacts(fact for summary in summaries for fact in summary.facts)
    # Each summary may hide a count up to its own floor, so the floors add up.
    thresholds = summary_thresholds(min_people, floor=sum(summary.floor for summary in summaries))

    with_several = facts.by_name("several")
    codes = []
    for kind, name in {code for summary in summaries for code in summary.codes}:
        if kind == "static":
            codes.append(Entry("static", name, group=exclusive_group(name, profile, with_several, people, thresholds)))
        else:
            codes.append(Entry("event", name))
    entries = arrange_vocabulary(profile, codes, facts.by_name("ending"), conditions, min_people)
    draft = Tokenizer(profile, "fitted", entries, gaps=[], stays={}, min_people=min_people)

    draft = learn_constraints(draft, facts.constraint_counts(draft), thresholds)
    return _with_bins(draft, summaries).with_birth(_birth_code(summaries))


def _with_bins(draft: Tokenizer, summaries: Sequence[Summary]) -> Tokenizer:
    """Return the tokenizer with bins for its values and gaps, fitted to the summaries' histograms."""
    histograms: dict[tuple[str, str], list[Distribution]] = defaultdict(list)
    for summary in summaries:
        for kind, name, histogram in summary.series:
            histograms[kind, name].append(histogram)
    ceilings = _value_ceilings(list(draft.codes), draft.profile)

    entries = []
    for entry in draft.entries:
        own = histograms[entry.key]
        bins = fit_bins_to_histograms(entry.kind, own, ceilings.get(entry.name, LARGEST_VALUE))
        may_lack_value = not own or any(histogram.bare for histogram in own)
        entries.append(replace(entry, bins=bins, may_lack_value=may_lack_value))
    gaps = [fit_bins_to_histograms(GAP, histograms[GAP, str(resolution)]) for resolution in range(len(PERIODS))]
    return replace(draft, entries=entries, gaps=gaps)


def _value_ceilings(codes: Sequence[str], profile: Profile) -> dict[str, float]:
    """Return the highest value that each code may have: the pooled age for a code that states an age, or no limit.

    The real ages were pooled, but the histogram's cell that holds the pooled age reaches beyond it.
    """
    highest = pl.DataFrame({"code": codes, "numeric_value": LARGEST_VALUE})
    highest = highest.cast({"numeric_value": SCHEMA["numeric_value"]})
    return dict(pool_ages(highest, profile).select("code", "numeric_value").iter_rows())


def _birth_code(summaries: Sequence[Summary]) -> str | None:
    """Return the code for birth of the largest site that names one."""
    named = [(summary.people, summary.birth) for summary in summaries if summary.birth is not None]
    if not named:
        return None
    _, code = max(named)
    return code
