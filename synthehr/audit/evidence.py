"""Everything that the checks measure, each part computed once and only when a check asks for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from synthehr.audit import canaries, release
from synthehr.audit.codebook import BATCH_EVENTS, read_codebook
from synthehr.audit.overlap.measure import Sharing, measure_sharing
from synthehr.audit.policy import Policy, load_policy
from synthehr.audit.table import Tabulator, ranked
from synthehr.audit.verdict import min_reported_count
from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import CODE, HELD_OUT, ID, TRAIN, Cohort, open_cohort
from synthehr.cohort.strata import match_steering
from synthehr.errors import InputError
from synthehr.run.folder import Run

CANDIDATE, TOGETHER, PLANTED = "candidate", "with earlier releases", "planted"
_HOSTS = 200


def sampling_metadata(synthetic: Cohort) -> dict[str, Any]:
    """Return how synthehr sampled a cohort, or nothing for another generator's."""
    sampling = synthetic.metadata().get("synthehr", {})
    if not isinstance(sampling, dict):
        raise InputError(f"The `synthehr` entry in the dataset.json of {synthetic.root} is not ours; remove it.")
    return sampling


def _codes(cohort: Cohort) -> pl.Series:
    return pl.concat(events["code"].unique() for events in cohort.batches(BATCH_EVENTS)).unique().sort()


@dataclass(frozen=True)
class Evidence:
    """Members are the `train` split of `real`, and non-members its `held_out` split.

    `scratch` is a private folder for hashes that outgrow memory; the default is the system's temporary folder.
    """

    real: Cohort
    synthetic: Cohort
    profile: Profile = field(default_factory=load_profile)
    policy: Policy = field(default_factory=load_policy)
    earlier: Sequence[Cohort] = ()
    scratch: Path | None = None
    rare_code_allow_list: Sequence[
        str
    ] = ()  # codes that enough of another site's people have, and that ours did not teach
    _ranks: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)  # by release

    def __post_init__(self) -> None:
        if not len(self.real.split(TRAIN)):
            raise InputError(f"{self.real.root} has no `train` split; mark the patients that the generator saw.")
        sampling_metadata(self.synthetic)  # refuses bad metadata before any work

    def measured(self, part: str) -> bool:
        """Say whether a part has been computed; after all checks have run, one that has not been has crashed."""
        return part in vars(self)

    @cached_property
    def codebook(self) -> pl.DataFrame:
        return read_codebook(self.real, self.profile)

    @cached_property
    def common_codes(self) -> pl.Series:
        own = self.codebook.filter(pl.col("people") >= self.policy.min_people)["code"]
        return pl.concat([own, pl.Series("code", self.rare_code_allow_list, pl.String)]).unique(maintain_order=True)

    @cached_property
    def synthetic_codes(self) -> pl.Series:
        return _codes(self.synthetic)

    @cached_property
    def released_codes(self) -> pl.Series:
        """Records are compared on these alone, since a generator that withholds codes closes up the gaps they leave."""
        return pl.concat([self.synthetic_codes, *map(_codes, self.earlier)]).unique()

    @property
    def steered(self) -> bool:
        sampling = sampling_metadata(self.synthetic)
        return bool(sampling.get("where") or sampling.get("mix"))

    @cached_property
    def comparable(self) -> Cohort:
        """The members and non-members that the candidate should resemble: all of them, unless it was steered."""
        return match_steering(self.real.split(TRAIN, HELD_OUT), self.synthetic, self.profile)

    @cached_property
    def subjects(self) -> pl.DataFrame:
        """The real subjects in order of id, with `owner`: their person's row in `people`."""
        split = pl.col("split")
        return self.real.subjects.sort(ID).select(
            ID,
            "events",
            owner=pl.struct("person", split.fill_null("")).rank("dense").cast(pl.Int64) - 1,
            member=split.eq_missing(TRAIN),
            non_member=split.eq_missing(HELD_OUT),
            comparable=ID.is_in(self.comparable.subjects["subject_id"].implode()),
        )

    @cached_property
    def people(self) -> pl.DataFrame:
        """One row for each real person. `row` and `subject_id` give the subject that stands for them in tables."""
        longest_first = self.subjects.with_row_index("row").sort("comparable", "events", ID, descending=True)
        return longest_first.unique("owner", keep="first").sort("owner")

    def mask(self, column: str) -> np.ndarray:
        return self.people[column].to_numpy()

    def targets(self, release: str) -> np.ndarray:
        """Mark the members and non-members that an attack on a release tries to tell apart."""
        if release == TOGETHER:
            return self.mask("member") | self.mask("non_member")
        if release == CANDIDATE:
            return self.mask("comparable")
        copied = self.plants.owners.filter(kind=canaries.WHOLE)["victim"].to_numpy()
        return np.isin(self.mask("owner"), copied) | self.mask("comparable") & self.mask("non_member")

    def too_few(self, targets: np.ndarray) -> bool:
        """Say whether a comparison of these people would rest on too few members or non-members to be shown."""
        members = self.mask("member")[targets]
        return bool(min(members.sum(), (~members).sum()) < min_reported_count(self.policy))

    @property
    def releases(self) -> list[str]:
        """What an attacker could hold."""
        return [CANDIDATE, TOGETHER] if self.earlier else [CANDIDATE]

    @cached_property
    def hosts(self) -> pl.DataFrame:
        """The events of a few synthetic patients, for controls to spoil."""
        return canaries.a_few(self.synthetic, _HOSTS).frame()

    @cached_property
    def plants(self) -> canaries.Plants:
        members = self.people.filter("member")
        chosen = members.filter("comparable") if (members["comparable"]).any() else members
        victims = canaries.a_few(self.real.only(chosen["subject_id"]), canaries.VICTIMS).frame()
        releasable = victims.filter(CODE.is_in(self.released_codes.implode()))
        return canaries.leaks(releasable, self.hosts, members.select(ID, victim="owner"), self.profile)

    @cached_property
    def owners(self) -> pl.DataFrame:
        """Everyone who owns n-grams, in order: real people, the candidate, earlier releases, planted patients."""
        real = self.people.select(ID, source=pl.lit("real"))
        sources = [(CANDIDATE, self.synthetic), *((TOGETHER, cohort) for cohort in self.earlier)]
        released = (c.subjects.sort(ID).select(ID, source=pl.lit(name)) for name, c in sources)
        return pl.concat([real, *released, self.plants.owners.with_columns(source=pl.lit(PLANTED))], how="diagonal")

    def _owned_batches(self) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        """Yield every batch of events, with the owner of each of its subjects."""
        start = self.people.height
        numbered = [(self.real, self.subjects["owner"].to_numpy())]
        for cohort in (self.synthetic, *self.earlier):
            numbered.append((cohort, start + np.arange(len(cohort))))
            start += len(cohort)
        for cohort, owners in numbered:
            ids = cohort.subjects["subject_id"].sort()
            for batch in cohort.batches(BATCH_EVENTS):
                if (events := batch.filter(CODE.is_in(self.released_codes.implode()))).height:
                    yield events, owners[ids.search_sorted(events["subject_id"].unique().sort()).to_numpy()]
        if self.plants.events.height:
            yield self.plants.events, start + np.arange(self.plants.owners.height)

    @cached_property
    def sharing(self) -> Sharing:
        source, whole = self.owners["source"].to_numpy(), self.owners["kind"].eq_missing(canaries.WHOLE).to_numpy()
        held = {CANDIDATE: source == CANDIDATE, TOGETHER: np.isin(source, [CANDIDATE, TOGETHER])}
        releases = {name: held[name] for name in self.releases} | {PLANTED: held[CANDIDATE] | whole}
        events = sum(cohort.events for cohort in (self.real, self.synthetic, *self.earlier))
        return measure_sharing(
            self._owned_batches(),
            events=events + self.plants.events.height,
            codebook=self.codebook,
            owners=self.owners,
            is_member=self.mask("member"),
            releases=releases,
            most=max(self.policy.min_people - 1, 1),
            scratch=self.scratch,
        )

    @cached_property
    def tabulate(self) -> Tabulator:
        return Tabulator(self.codebook, self.profile, self.policy.sensitive_codes)

    @cached_property
    def subject_table(self) -> pl.DataFrame:
        """One row for each of `subjects`."""
        return self.tabulate.of(self.real)

    @cached_property
    def person_table(self) -> pl.DataFrame:
        """One row for each of `people`."""
        return self.subject_table[self.people["row"]]

    @cached_property
    def person_ranks(self) -> np.ndarray:
        return ranked(self.person_table, self.person_table)

    @cached_property
    def synthetic_table(self) -> pl.DataFrame:
        return self.tabulate.of(self.synthetic)

    def release_table(self, release: str) -> pl.DataFrame:
        if release == TOGETHER:
            return self._together_table
        if release == CANDIDATE:
            return self.synthetic_table
        copied = self.targets(PLANTED) & self.mask("member")
        return pl.concat([self.synthetic_table, self.person_table.filter(copied)])

    def release_ranks(self, release: str) -> np.ndarray:
        if release not in self._ranks:
            self._ranks[release] = ranked(self.release_table(release), self.person_table)
        return self._ranks[release]

    @cached_property
    def _together_table(self) -> pl.DataFrame:
        return pl.concat([self.synthetic_table, *map(self.tabulate.of, self.earlier)])


def evidence_for_run(run: Run, synthetic: Cohort, policy: Policy, files: Mapping[str, str] | None = None) -> Evidence:
    """Set a cohort against the run's real people. Given its `files`, earlier releases are attacked together with it."""
    manifest = run.manifest()
    people = open_cohort(run.real)
    # A private intake may not look for one person under many ids, and that of format version 1 did not.
    if manifest.options.epsilon is not None or manifest.source.shares is None:
        people = merge_duplicates(people, run.profile(), move_splits=False)
    real = screened(people, manifest.screening)
    evidence = Evidence(
        real, synthetic, run.profile(), policy, scratch=run.private, rare_code_allow_list=manifest.sources.codes
    )
    if files is None:
        return evidence
    earlier = [open_cohort(folder, use_splits=False) for folder in release.earlier_releases(run, files)]
    return replace(evidence, earlier=earlier)
