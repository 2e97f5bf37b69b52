"""Everything that the checks measure, each part computed once and only when a check asks for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from synthehr.audit import canaries
from synthehr.audit.code_stats import AUDIT_BATCH_EVENTS, real_code_stats
from synthehr.audit.features import PatientFeatures, rank_features
from synthehr.audit.overlap.measure import NgramOverlap, measure_overlap
from synthehr.audit.policy import Policy, load_policy
from synthehr.audit.release import earlier_releases
from synthehr.audit.verdict import min_reported_count
from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import CODE, HELD_OUT, ID, TRAIN, Cohort, open_cohort
from synthehr.cohort.strata import match_steering
from synthehr.errors import InputError
from synthehr.run.folder import Run

# The sets of synthetic patients that an attack can be run on. A parameter called `release` is one of these.
CANDIDATE = "candidate"
WITH_EARLIER = "with earlier releases"  # the candidate and every earlier release; the names of checks end in this
WITH_CANARIES = "with canaries"  # the candidate and whole copies of some members, for the positive controls

_CARRIERS = 200


def sampling_metadata(synthetic: Cohort) -> dict[str, Any]:
    """Return what a cohort's dataset.json says of how synthehr sampled it, or nothing for another generator's."""
    sampling = synthetic.metadata().get("synthehr", {})
    if not isinstance(sampling, dict):
        raise InputError(f"The `synthehr` entry in the dataset.json of {synthetic.root} is not ours; remove it.")
    return sampling


def _distinct_codes(cohort: Cohort) -> pl.Series:
    return pl.concat(events["code"].unique() for events in cohort.batches(AUDIT_BATCH_EVENTS)).unique().sort()


@dataclass(frozen=True)
class Evidence:
    """A synthetic cohort, the real data behind it, and all that the checks compute from the two.

    Members are the `train` split of `real`, and non-members its `held_out` split. An array or mask over people has an
    entry for each row of `people`.
    """

    real: Cohort
    synthetic: Cohort  # the candidate
    profile: Profile = field(default_factory=load_profile)
    policy: Policy = field(default_factory=load_policy)
    earlier: Sequence[Cohort] = ()  # earlier releases, which an attacker may hold too
    scratch: Path | None = None  # a private folder for hashes that outgrow memory; by default, the system's own
    # Codes that count as common however few members have them, such as those that came from another site's people.
    rare_code_allow_list: Sequence[str] = ()
    _release_ranks: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not len(self.real.split(TRAIN)):
            raise InputError(f"{self.real.root} has no `train` split; mark the patients that the generator saw.")
        sampling_metadata(self.synthetic)  # refuses bad metadata before any work

    def is_computed(self, name: str) -> bool:
        """Say whether a cached property has its value. After all checks have run, one that has none has crashed."""
        return name in vars(self)

    # Codes

    @cached_property
    def code_stats(self) -> pl.DataFrame:
        return real_code_stats(self.real, self.profile)

    @cached_property
    def common_codes(self) -> pl.Series:
        """The codes that may be released: those that `min_people` members have, and those on the allow-list."""
        common = self.code_stats.filter(pl.col("people") >= self.policy.min_people)["code"]
        allowed = pl.Series("code", self.rare_code_allow_list, pl.String)
        return pl.concat([common, allowed]).unique(maintain_order=True)

    @cached_property
    def synthetic_codes(self) -> pl.Series:
        return _distinct_codes(self.synthetic)

    @cached_property
    def released_codes(self) -> pl.Series:
        """The codes of the candidate and of earlier releases.

        Records are compared on these alone, since a generator that withholds codes closes up the gaps they leave.
        """
        return pl.concat([self.synthetic_codes, *map(_distinct_codes, self.earlier)]).unique()

    # Real people

    @property
    def steered(self) -> bool:
        """Whether the candidate was sampled for chosen strata, with --where or --mix."""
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
        """One row for each real person, or one for each of their splits if they are in several.

        It is the row of `subjects` (number `row`) that stands for them: their longest record, a comparable one if any.
        """
        best_first = self.subjects.with_row_index("row").sort("comparable", "events", ID, descending=True)
        return best_first.unique("owner", keep="first").sort("owner")

    @property
    def is_member(self) -> np.ndarray:
        return self.people["member"].to_numpy()

    @property
    def is_non_member(self) -> np.ndarray:
        """Mark the held-out people. Those of other splits, such as `tuning`, are neither members nor non-members."""
        return self.people["non_member"].to_numpy()

    @property
    def releases(self) -> list[str]:
        """What an attacker could hold: the candidate, and the candidate with earlier releases if there are any."""
        return [CANDIDATE, WITH_EARLIER] if self.earlier else [CANDIDATE]

    def targets(self, release: str) -> np.ndarray:
        """Mark the members and non-members that an attack on a release tries to tell apart."""
        if release == WITH_EARLIER:
            return self.is_member | self.is_non_member
        is_comparable = self.people["comparable"].to_numpy()
        if release == CANDIDATE:
            return is_comparable
        copied = self.canary_copies.subjects.filter(kind=canaries.WHOLE)["target"].to_numpy()
        is_copied = np.isin(self.people["owner"].to_numpy(), copied)
        return is_copied | (is_comparable & self.is_non_member)

    def too_few_to_compare(self, targets: np.ndarray) -> bool:
        """Say whether the marked people include too few members, or too few others, for a report to compare them."""
        is_member = self.is_member[targets]
        return bool(min(is_member.sum(), (~is_member).sum()) < min_reported_count(self.policy))

    # Canaries

    @cached_property
    def carriers(self) -> pl.DataFrame:
        """The events of a few synthetic patients, for the positive controls to insert canaries into."""
        return canaries.sample_subjects(self.synthetic, _CARRIERS).frame()

    @cached_property
    def canary_copies(self) -> canaries.CanaryCopies:
        """Copies of a few members, comparable ones if there are any, with only the released codes."""
        members = self.people.filter("member")
        eligible = members.filter("comparable") if members["comparable"].any() else members
        targets = canaries.sample_subjects(self.real.only(eligible["subject_id"]), canaries.MAX_TARGETS).frame()
        targets = targets.filter(CODE.is_in(self.released_codes.implode()))
        return canaries.make_canary_copies(targets, self.carriers, members.select(ID, target="owner"), self.profile)

    # N-gram overlap

    @cached_property
    def owners(self) -> pl.DataFrame:
        """A row for everyone whose n-grams are indexed: real people, the candidate, earlier releases, then canaries.

        `source` says which. A canary's row has the columns of `CanaryCopies.subjects`, and any other has a subject_id.
        """
        parts = [self.people.select(ID, source=pl.lit("real"))]
        parts.append(self.synthetic.subjects.sort(ID).select(ID, source=pl.lit("candidate")))
        parts += [cohort.subjects.sort(ID).select(ID, source=pl.lit("earlier")) for cohort in self.earlier]
        parts.append(self.canary_copies.subjects.with_columns(source=pl.lit("canary")))
        return pl.concat(parts, how="diagonal")

    def _batches_with_owners(self) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        """Yield everyone's events with released codes in batches, with each subject's row in `owners`."""
        cohorts = [(self.real, self.subjects["owner"].to_numpy())]
        next_owner = self.people.height
        for cohort in (self.synthetic, *self.earlier):
            cohorts.append((cohort, next_owner + np.arange(len(cohort))))
            next_owner += len(cohort)

        for cohort, owners in cohorts:
            all_ids = cohort.subjects["subject_id"].sort()
            for batch in cohort.batches(AUDIT_BATCH_EVENTS):
                events = batch.filter(CODE.is_in(self.released_codes.implode()))
                if events.height:
                    positions = all_ids.search_sorted(events["subject_id"].unique().sort()).to_numpy()
                    yield events, owners[positions]
        if self.canary_copies.events.height:
            yield self.canary_copies.events, next_owner + np.arange(self.canary_copies.subjects.height)

    def _release_masks(self) -> dict[str, np.ndarray]:
        """Mark the `owners` in each of the `releases`, and in the candidate with canaries."""
        source = self.owners["source"].to_numpy()
        in_candidate = source == "candidate"
        masks = {CANDIDATE: in_candidate}
        if self.earlier:
            masks[WITH_EARLIER] = in_candidate | (source == "earlier")
        masks[WITH_CANARIES] = in_candidate | self.owners["kind"].eq_missing(canaries.WHOLE).to_numpy()
        return masks

    @cached_property
    def overlap(self) -> NgramOverlap:
        """What each real person shares with the releases. Computing it reads every record."""
        events = sum(cohort.events for cohort in (self.real, self.synthetic, *self.earlier))
        return measure_overlap(
            self._batches_with_owners(),
            events=events + self.canary_copies.events.height,
            code_stats=self.code_stats,
            owners=self.owners,
            is_member=self.is_member,
            releases=self._release_masks(),
            max_holders=max(self.policy.min_people - 1, 1),
            scratch=self.scratch,
        )

    # One row of features for each patient

    @cached_property
    def _features(self) -> PatientFeatures:
        return PatientFeatures(self.code_stats, self.profile, self.policy.sensitive_codes)

    @cached_property
    def subject_features(self) -> pl.DataFrame:
        """One row for each of `subjects`."""
        return self._features.of(self.real)

    @cached_property
    def person_features(self) -> pl.DataFrame:
        """One row for each of `people`."""
        return self.subject_features[self.people["row"]]

    @cached_property
    def person_ranks(self) -> np.ndarray:
        """[people, features]: `person_features` as ranks among the real people."""
        return rank_features(self.person_features, self.person_features)

    @cached_property
    def synthetic_features(self) -> pl.DataFrame:
        return self._features.of(self.synthetic)

    @cached_property
    def _features_with_earlier(self) -> pl.DataFrame:
        return pl.concat([self.synthetic_features, *map(self._features.of, self.earlier)])

    def release_features(self, release: str) -> pl.DataFrame:
        """Return a row for each patient of a release. A canary's row is that of its target."""
        if release == WITH_EARLIER:
            return self._features_with_earlier
        if release == CANDIDATE:
            return self.synthetic_features
        is_copied = self.targets(WITH_CANARIES) & self.is_member
        return pl.concat([self.synthetic_features, self.person_features.filter(is_copied)])

    def release_ranks(self, release: str) -> np.ndarray:
        """Return [patients, features]: `release_features` as ranks among the real people."""
        if release not in self._release_ranks:
            self._release_ranks[release] = rank_features(self.release_features(release), self.person_features)
        return self._release_ranks[release]


def evidence_for_run(run: Run, synthetic: Cohort, policy: Policy, files: Mapping[str, str] | None = None) -> Evidence:
    """Set a synthetic cohort against a run's real people, with identifiers screened as they were for training.

    Given the hashes of the cohort's `files`, the run's other releases are attacked together with it.
    """
    manifest = run.manifest()
    real = open_cohort(run.real)
    # A differentially private run may not look for one person under many ids, and one of format version 1 did not.
    if manifest.options.epsilon is not None or manifest.source.shares is None:
        real = merge_duplicates(real, run.profile(), move_splits=False)
    evidence = Evidence(
        screened(real, manifest.screening),
        synthetic,
        run.profile(),
        policy,
        scratch=run.private,
        rare_code_allow_list=manifest.sources.codes,
    )
    if files is None:
        return evidence
    earlier = [open_cohort(folder, use_splits=False) for folder in earlier_releases(run, files)]
    return replace(evidence, earlier=earlier)
