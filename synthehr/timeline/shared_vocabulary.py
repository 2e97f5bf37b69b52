"""Adapt a tokenizer that was made elsewhere to a site's own data, by restricting it or by extending it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
import polars as pl

from synthehr.cohort.read import VALUE, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.messages import as_json, checksum
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.layout import WITHHELD, look_up_entries
from synthehr.timeline.records import matches, read_codes
from synthehr.timeline.rules.code_counts import CodeCounts, count_codes
from synthehr.timeline.rules.learn import exact_thresholds, sex_constraints
from synthehr.timeline.tokenizer import MEDS_KINDS, Entry, StayRules, Tokenizer
from synthehr.timeline.vocabulary import arrange_vocabulary


def tokenizer_id(tokenizer: Tokenizer) -> str:
    """Return a hash of everything in the tokenizer but its descriptions.

    Packs quote the id. The default `min_people` is left out, so that a file that does not state it keeps its id.
    """
    content = as_json(replace(tokenizer, descriptions={}))
    if tokenizer.min_people == MIN_PEOPLE:
        del content["min_people"]
    return checksum(content)


def restrict_to_site(
    shared: Tokenizer, train: Cohort, conditions: Sequence[str] = (), min_people: int = MIN_PEOPLE
) -> Tokenizer:
    """Return `shared` without the codes, values and endings that too few of the site's own people have.

    The threshold is the higher of the site's `min_people` and the shared tokenizer's. Summaries hide small counts, so
    a shared tokenizer lacks most sex constraints; the site adds those that its own data shows.
    """
    min_people = max(min_people, shared.min_people)
    counts = count_codes(train, shared.profile, min_people)
    common = {(row["kind"], row["name"]): row for row in counts.common_codes().iter_rows(named=True)}
    endings = counts.common_endings()
    entries = []
    for entry, site_sexes in zip(shared.entries, _site_sex_constraints(shared, counts), strict=True):
        if entry.key in common:
            row = common[entry.key]
            bins = entry.bins if row["people_with_value"] >= min_people else None
            may_lack_value = entry.may_lack_value or bins is None or row["people_without_value"] >= min_people
            sexes = entry.never_in_sexes or site_sexes
            entries.append(replace(entry, bins=bins, may_lack_value=may_lack_value, never_in_sexes=sexes))
        elif entry.kind == "ending":
            if entry.name in endings:
                entries.append(entry)
        elif entry.kind not in MEDS_KINDS:
            entries.append(entry)
    if not any(entry.kind == "event" for entry in entries):
        raise InputError(f"No timed code of the shared tokenizer is shared by {min_people} of this site's people.")
    restricted = _with_entries(replace(shared, min_people=min_people), entries, conditions)
    descriptions = {code: text for code, text in train.descriptions().items() if code in restricted.codes}
    return replace(restricted, descriptions=descriptions).with_birth(counts.birth_code())


def _site_sex_constraints(shared: Tokenizer, counts: CodeCounts) -> list[tuple[int, ...]]:
    """Return, for each entry, the sexes that it does not come in at this site. These leave the site in its pack.

    A missing constraint reveals that the other sex has more than `common_share` of the code's people, and the site's
    summary may reveal that it has fewer than `min_people`. Where those two bounds would lie close enough to give the
    count away, the count is taken to be zero.
    """
    thresholds = exact_thresholds(counts.min_people)
    in_sex = counts.in_sex(shared.names)
    lower_bound = thresholds.common_share * in_sex.at_risk
    is_revealing = (in_sex.observed < counts.min_people) & (lower_bound > counts.min_people / 2)
    suppressed = replace(in_sex, observed=np.where(is_revealing, 0, in_sex.observed))
    return sex_constraints(shared, suppressed, thresholds)


def with_agreed_sex_constraints(shared: Tokenizer, sites: Sequence[Tokenizer]) -> Tokenizer:
    """Give each code of `shared` the sex constraint that all the sites with that code agree on, if they agree."""

    def with_agreed(entry: Entry) -> Entry:
        at_sites = {site.entries[site.index[entry.key]].never_in_sexes for site in sites if entry.key in site.index}
        return replace(entry, never_in_sexes=at_sites.pop()) if len(at_sites) == 1 else entry

    return replace(shared, entries=[with_agreed(entry) for entry in shared.entries])


@dataclass(frozen=True)
class ExtendedTokenizer:
    """A pretrained model's tokenizer with a site's own common codes added."""

    tokenizer: Tokenizer  # the extended one
    local: Tokenizer  # fitted to the site alone, so it says what is common there

    def withhold_rare(self, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield the site's events without the codes and values that are rare there, even if `tokenizer` has them."""
        profile = self.tokenizer.profile
        local = {entry.key: entry for entry in self.local.entries}
        keys = [entry.key for entry in self.tokenizer.entries]
        has_common_code = np.array([key in local for key in keys])
        has_common_values = np.array([key in local and local[key].bins is not None for key in keys])
        for events in batches:
            names, code, static = read_codes(events, profile)
            entry, _ = look_up_entries(names, code, static, self.tokenizer)
            # Encoding leaves out births and unknown codes by itself, once it has read their times.
            keep = has_common_code[entry] | (entry == WITHHELD) | matches(profile.birth, names)[code]
            value_or_null = pl.when(pl.Series(has_common_values[entry])).then(VALUE)
            yield events.with_columns(value_or_null).filter(keep)


def extend_with_site(
    pretrained: Tokenizer, train: Cohort, conditions: Sequence[str] = (), min_people: int = MIN_PEOPLE
) -> ExtendedTokenizer:
    """Add a site's common codes to a pretrained model's tokenizer, and allow whatever either side's data has.

    The higher of the two thresholds holds. If the site's is the higher, a pretrained code stays only if enough of the
    site's own people have it.
    """
    if pretrained.min_people < min_people:
        pretrained = restrict_to_site(pretrained, train, min_people=min_people)
    local = fit_tokenizer(train, pretrained.profile, min_people=pretrained.min_people)
    entries = {entry.key: entry for entry in pretrained.entries}
    for entry in local.entries:
        entries[entry.key] = _union_of_entries(entries[entry.key], entry) if entry.key in entries else entry
    extended = replace(
        _with_entries(pretrained, entries.values(), conditions),
        stays={name: _union_of_stay_rules(rules, local.stays[name]) for name, rules in pretrained.stays.items()},
        one_discharge=pretrained.one_discharge and local.one_discharge,
        descriptions=local.descriptions,
    )
    return ExtendedTokenizer(extended.with_birth(local.birth if local.has_ages else None), local)


def _union_of_entries(pretrained: Entry, local: Entry) -> Entry:
    """Return an entry that allows whatever either does. The pretrained bins stay, since the weights know them."""
    return replace(
        pretrained,
        may_lack_value=pretrained.may_lack_value or local.may_lack_value,
        bins=pretrained.bins or local.bins,
        group=pretrained.group if local.group else None,
        twice=pretrained.twice or local.twice,
        implies=tuple(name for name in pretrained.implies if name in local.implies),
        never_in_sexes=tuple(sex for sex in pretrained.never_in_sexes if sex in local.never_in_sexes),
        never_at_ages=tuple(decade for decade in pretrained.never_at_ages if decade in local.never_at_ages),
    )


def _union_of_stay_rules(pretrained: StayRules, local: StayRules) -> StayRules:
    """Return rules that allow every irregularity that either does."""
    return StayRules(*(theirs or ours for theirs, ours in zip(astuple(pretrained), astuple(local), strict=True)))


def _with_entries(tokenizer: Tokenizer, entries: Iterable[Entry], new_conditions: Sequence[str]) -> Tokenizer:
    """Return the tokenizer with these entries, put in order under a header that fits them.

    Any of the tokenizer's conditions that no event meets any longer is dropped, and `new_conditions` are added.
    """
    given = {entry.key: entry for entry in entries}
    codes = [entry for entry in given.values() if entry.kind in MEDS_KINDS]
    endings = [name for kind, name in given if kind == "ending"]
    event_names = [name for kind, name in given if kind == "event"]
    still_met = [prefix for prefix in tokenizer.conditions if any(name.startswith(prefix) for name in event_names)]
    arranged = arrange_vocabulary(
        tokenizer.profile, codes, endings, [*still_met, *new_conditions], tokenizer.min_people
    )
    # The header's entries come back blank, so those that were given keep their bins and constraints.
    return replace(tokenizer, entries=[given.get(entry.key, entry) for entry in arranged])
