"""Move between the shared vocabulary and a site's own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import polars as pl

from synthehr.cohort.profile import has_role
from synthehr.cohort.read import CODE, MIN_PEOPLE, VALUE, Cohort
from synthehr.errors import InputError
from synthehr.messages import as_json, checksum
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.summary.facts import arrange
from synthehr.timeline.tokenizer import Entry, StayRules, Tokenizer
from synthehr.timeline.vocabulary import code_entries, survey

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


def restricted(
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
    _, own = code_entries(found, shared.profile, train.people)
    ties, entries = {entry.name: entry.never_in_sexes for entry in own}, []
    for entry in shared.entries:
        if row := local.get((entry.kind, entry.name)):
            bins = entry.bins if row["valued"] >= min_people else None
            entry = replace(entry, bins=bins, bare=entry.bare or not bins or row["bare"] >= min_people)
            tied = ties[entry.name] if entry.kind == "event" else ()
            entries.append(replace(entry, never_in_sexes=entry.never_in_sexes or tied))
        elif entry.kind not in _CODES and (entry.kind != "ending" or found.endings.get(entry.name, 0) >= min_people):
            entries.append(entry)
    if not any(entry.kind == "event" for entry in entries):
        raise InputError(f"No timed code of the shared tokenizer is shared by {min_people} of this site's people.")
    known = {entry.name for entry in entries}
    descriptions = {code: text for code, text in train.descriptions().items() if code in known}
    return _with_entries(replace(shared, descriptions=descriptions, min_people=min_people), entries, conditions)


def with_ties(shared: Tokenizer, sites: Sequence[Tokenizer]) -> Tokenizer:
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
        bare=theirs.bare or ours.bare,
        bins=theirs.bins or ours.bins,
        group=theirs.group if ours.group else None,
        twice=theirs.twice or ours.twice,
        implies=tuple(name for name in theirs.implies if name in ours.implies),
        never_in_sexes=tuple(sex for sex in theirs.never_in_sexes if sex in ours.never_in_sexes),
        never_at_ages=tuple(age for age in theirs.never_at_ages if age in ours.never_at_ages),
    )


@dataclass(frozen=True)
class Extension:
    """Another's tokenizer with a site's own common codes added."""

    tokenizer: Tokenizer
    local: Tokenizer

    def own(self, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Withhold the site's rare codes and values from its events, though the tokenizer may know them."""
        profile = self.tokenizer.profile
        foreign = {entry.name for entry in self.tokenizer.entries if (entry.kind, entry.name) not in self.local.index}
        known = set(self.tokenizer.names)
        valued = [entry.name for entry in self.local.entries if entry.bins]
        for events in batches:
            names = events.select(CODE.unique()).filter(~has_role(profile.birth))["code"]
            read_as = (next((code for code in profile.lineage(name)[::-1] if code in known), None) for name in names)
            rare = [name for name, code in zip(names, read_as, strict=True) if code in foreign]
            yield events.filter(~CODE.is_in(rare)).with_columns(pl.when(CODE.is_in(valued)).then(VALUE))


def extended(
    theirs: Tokenizer, train: Cohort, conditions: Sequence[str] = (), min_people: int = MIN_PEOPLE
) -> Extension:
    """Add a site's common codes to another's tokenizer. The higher of the two thresholds holds.

    Codes that were chosen under a lower threshold than the site's stay only if enough of its own people have them.
    """
    if theirs.min_people < min_people:
        theirs = restricted(theirs, train, min_people=min_people)
    ours = fit_tokenizer(train, theirs.profile, min_people=theirs.min_people)
    entries = {(entry.kind, entry.name): entry for entry in theirs.entries}
    for entry in ours.entries:
        key = entry.kind, entry.name
        entries[key] = _either(entries[key], entry) if key in entries else entry
    stays = {
        name: StayRules(*map(max, astuple(rules), astuple(ours.stays[name]))) for name, rules in theirs.stays.items()
    }
    joined = _with_entries(theirs, entries.values(), conditions)
    one_discharge = theirs.one_discharge and ours.one_discharge
    return Extension(replace(joined, stays=stays, one_discharge=one_discharge, descriptions=ours.descriptions), ours)
