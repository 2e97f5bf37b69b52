"""Move between the shared vocabulary and a site's own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import VALUE, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.messages import as_json, checksum
from synthehr.timeline.encode import WITHHELD, entries_of
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.records import matches, read_codes
from synthehr.timeline.summary.summarise import arrange
from synthehr.timeline.tokenizer import Entry, StayRules, Tokenizer
from synthehr.timeline.vocabulary import ORDINARY_SHARE, Survey, code_entries, survey

_CODES = ("static", "event")


def tokenizer_id(tokenizer: Tokenizer) -> str:
    """Hash all but the descriptions. Packs quote the id, so a file with no `min_people` must keep the one it had."""
    content = as_json(replace(tokenizer, descriptions={}))
    if tokenizer.min_people == MIN_PEOPLE:
        del content["min_people"]
    return checksum(content)


def _with_entries(tokenizer: Tokenizer, entries: Iterable[Entry], conditions: Sequence[str]) -> Tokenizer:
    """Put these entries in order, under a header that fits them. A condition that no code meets is dropped."""
    given = {(entry.kind, entry.name): entry for entry in entries}
    codes, endings = [key for key in given if key[0] in _CODES], [name for kind, name in given if kind == "ending"]
    events = [name for kind, name in codes if kind == "event"]
    met = [prefix for prefix in tokenizer.conditions if any(name.startswith(prefix) for name in events)]
    ordered = arrange(tokenizer.profile, [*codes], endings, [*met, *conditions], [], tokenizer.min_people)
    ordered = [given.get((entry.kind, entry.name), entry) for entry in ordered]
    statics = iter(sorted((e for e in ordered if e.kind == "static"), key=lambda e: (e.group or "", e.name)))
    return replace(tokenizer, entries=[next(statics) if entry.kind == "static" else entry for entry in ordered])


def _sex_ties(found: Survey, profile: Profile, people: int) -> dict[str, tuple[int, ...]]:
    """Return the sexes that each timed code does not come in at a site. These leave the site in its pack.

    A missing tie says that the other sex has over ORDINARY_SHARE of the code's people, and the summary may say that it
    has under `min_people`. Where those bounds would lie close enough to give the count away, it is taken for none.
    """
    in_a_sex = pl.col("band0", "band1")
    telling = (in_a_sex < found.min_people) & (ORDINARY_SHARE * pl.col("people") > found.min_people / 2)
    blurred = found.codes.with_columns(pl.when(~telling).then(in_a_sex).otherwise(0))
    _, events = code_entries(replace(found, codes=blurred), profile, people)
    return {entry.name: entry.never_in_sexes for entry in events}


def restrict_to_site(
    shared: Tokenizer, train: Cohort, conditions: Sequence[str] = (), min_people: int = MIN_PEOPLE
) -> Tokenizer:
    """Leave out the codes, and the codes' values, that too few of a site's own people have.

    The threshold is the higher of the site's `min_people` and the shared tokenizer's.
    A summary hides small counts, so it misses most ties of a code to one sex. The site adds those that it sees.
    """
    min_people = max(min_people, shared.min_people)
    found = survey(train, shared.profile, min_people)
    common = found.codes.filter(pl.col("people") >= min_people).iter_rows(named=True)
    local = {("static" if row["static"] else "event", row["name"]): row for row in common}
    ties = _sex_ties(found, shared.profile, train.people)
    entries = []
    for entry in shared.entries:
        if row := local.get((entry.kind, entry.name)):
            bins = entry.bins if row["valued"] >= min_people else None
            entry = replace(
                entry, bins=bins, may_lack_value=entry.may_lack_value or not bins or row["bare"] >= min_people
            )
            tied = ties[entry.name] if entry.kind == "event" else ()
            entries.append(replace(entry, never_in_sexes=entry.never_in_sexes or tied))
        elif entry.kind not in _CODES and (entry.kind != "ending" or found.endings.get(entry.name, 0) >= min_people):
            entries.append(entry)
    if not any(entry.kind == "event" for entry in entries):
        raise InputError(f"No timed code of the shared tokenizer is shared by {min_people} of this site's people.")
    kept = _with_entries(replace(shared, min_people=min_people), entries, conditions).with_birth(found.birth)
    descriptions = {code: text for code, text in train.descriptions().items() if code in kept.codes}
    return replace(kept, descriptions=descriptions)


def with_agreed_sex_constraints(shared: Tokenizer, sites: Sequence[Tokenizer]) -> Tokenizer:
    """Tie a code to one sex where all the sites that have it do."""

    def tied(entry: Entry) -> Entry:
        key = entry.kind, entry.name
        ties = {site.entries[site.index[key]].never_in_sexes for site in sites if key in site.index}
        return replace(entry, never_in_sexes=ties.pop()) if len(ties) == 1 else entry

    return replace(shared, entries=[tied(entry) for entry in shared.entries])


def _either(theirs: Entry, ours: Entry) -> Entry:
    """Allow whatever either allows. Their bins stay, since the weights have learned them."""
    return replace(
        theirs,
        may_lack_value=theirs.may_lack_value or ours.may_lack_value,
        bins=theirs.bins or ours.bins,
        group=theirs.group if ours.group else None,
        twice=theirs.twice or ours.twice,
        implies=tuple(name for name in theirs.implies if name in ours.implies),
        never_in_sexes=tuple(sex for sex in theirs.never_in_sexes if sex in ours.never_in_sexes),
        never_at_ages=tuple(age for age in theirs.never_at_ages if age in ours.never_at_ages),
    )


@dataclass(frozen=True)
class ExtendedTokenizer:
    """Another's tokenizer with a site's own common codes added."""

    tokenizer: Tokenizer
    local: Tokenizer

    def withhold_rare(self, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Withhold the site's rare codes and values from its events, though the tokenizer may know them."""
        profile = self.tokenizer.profile
        local = {(entry.kind, entry.name): entry for entry in self.local.entries}
        keys = [(entry.kind, entry.name) for entry in self.tokenizer.entries]
        common = np.array([key in local for key in keys])
        valued = np.array([key in local and local[key].bins is not None for key in keys])
        for events in batches:
            names, code, static = read_codes(events, profile)
            entry, _ = entries_of(names, code, static, self.tokenizer)
            # Encoding leaves out births and unknown codes by itself, once it has read their times.
            keep = common[entry] | (entry == WITHHELD) | matches(profile.birth, names)[code]
            yield events.with_columns(pl.when(pl.Series(valued[entry])).then(VALUE)).filter(keep)


def extend_with_site(
    theirs: Tokenizer, train: Cohort, conditions: Sequence[str] = (), min_people: int = MIN_PEOPLE
) -> ExtendedTokenizer:
    """Add a site's common codes to another's tokenizer. The higher of the two thresholds holds.

    Codes that were chosen under a lower threshold than the site's stay only if enough of its own people have them.
    """
    if theirs.min_people < min_people:
        theirs = restrict_to_site(theirs, train, min_people=min_people)
    ours = fit_tokenizer(train, theirs.profile, min_people=theirs.min_people)
    entries = {(entry.kind, entry.name): entry for entry in theirs.entries}
    for entry in ours.entries:
        key = entry.kind, entry.name
        entries[key] = _either(entries[key], entry) if key in entries else entry
    stays = {
        name: StayRules(*map(max, astuple(rules), astuple(ours.stays[name]))) for name, rules in theirs.stays.items()
    }
    joined = _with_entries(theirs, entries.values(), conditions).with_birth(ours.birth if ours.has_ages else None)
    one_discharge = theirs.one_discharge and ours.one_discharge
    return ExtendedTokenizer(
        replace(joined, stays=stays, one_discharge=one_discharge, descriptions=ours.descriptions), ours
    )
