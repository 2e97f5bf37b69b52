"""Compare a synthetic cohort with the training patients, beside what unseen real patients score. Writes nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np

from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import HOUR, MIN_PEOPLE
from synthehr.durations import parse_duration
from synthehr.errors import InputError
from synthehr.fidelity.cohort_stats import CohortStats, FittedMetrics, fit_metrics
from synthehr.fidelity.metrics.classifier import MIN_PEOPLE_A_SIDE, TwoSampleTest, feature_importances, two_sample_test
from synthehr.fidelity.metrics.frequencies import bootstrap_figure, code_shares, frequency_figures, token_groups
from synthehr.fidelity.metrics.histograms import record_histograms, value_histograms
from synthehr.fidelity.metrics.ks import ks_distances
from synthehr.fidelity.metrics.survival import survival_curves
from synthehr.fidelity.metrics.usefulness import auc_loss, fit_and_score
from synthehr.fidelity.result import (
    FIGURES,
    TOO_FEW,
    ClassifierFindings,
    FidelityReport,
    Figure,
    OutcomeTest,
    StratumFigures,
    ValueDistance,
    rounded_count,
)
from synthehr.progress import track
from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import Estimate, bootstrap_interval

DEFAULT_AFTER = "24h"
STRATUM_METRICS = ("unigram_r2", "dimwise_r2", "value_ks", "change_ks", "events_ks")
MIN_UNSEEN_FOR_CLASSIFIER = 200  # with fewer unseen people, the training patients give the classifier more to go on
_SUSPICIOUS_MARGIN = 0.02  # an AUC figure this much better than a perfect generator's suggests copies


@dataclass(frozen=True)
class Reference:
    """The real side of a comparison. Prepare it once to score several cohorts."""

    fitted: FittedMetrics
    training: CohortStats
    unseen: CohortStats | None
    outcome: str  # its name in the report

    @cached_property
    def control_test(self) -> TwoSampleTest | None:
        """The classifier's attempt to tell unseen patients from training patients, which shows what chance gives."""
        return _two_sample_test(self.training, self.unseen) if self.unseen else None

    @cached_property
    def real_risks(self) -> np.ndarray | None:
        """The unseen patients' risk scores, from a model of the training patients. None if there is no outcome test."""
        if self.unseen is None or not self.unseen.cases.has_enough_people:
            return None
        return fit_and_score(self.training.cases, self.unseen.cases)

    @property
    def classifier_real_side(self) -> CohortStats:
        """The real patients that the classifier tells synthetic ones from.

        They are the unseen ones if there are enough, since against those a generator earns nothing by copying.
        """
        if self.unseen and self.unseen.cohort.people >= MIN_UNSEEN_FOR_CLASSIFIER:
            return self.unseen
        return self.training


def prepare_reference(
    training: Cohort,
    unseen: Cohort | None,
    *,
    outcome: str | None = None,
    after: str | timedelta = DEFAULT_AFTER,
    profile: Profile | None = None,
    conditions: Sequence[str] = (),
) -> Reference:
    """Read the real patients. `outcome` (default: death) is predicted from the first `after` of each record."""
    profile = profile or load_profile()
    fitted, training_stats = fit_metrics(training, profile, outcome, parse_duration(after), conditions)
    unseen_stats = fitted.read_cohort(unseen, "unseen") if unseen and unseen.people >= MIN_PEOPLE else None
    return Reference(fitted, training_stats, unseen_stats, outcome or "death")


def _two_sample_test(first: CohortStats, second: CohortStats) -> TwoSampleTest | None:
    return two_sample_test([first.features.to_numpy(), second.features.to_numpy()], [first.people, second.people])


def _synthetic_risks(reference: Reference, synthetic: CohortStats) -> np.ndarray | None:
    """Return the unseen patients' risk scores from a model of the synthetic patients, if there is an outcome test."""
    if reference.unseen is None or reference.real_risks is None:
        return None
    return fit_and_score(synthetic.cases, reference.unseen.cases)


def _ks_by_code(metric: str, training: CohortStats, other: CohortStats, other_is_real: bool) -> dict[str, float]:
    """Return each measured code's KS distance for `value_ks` or `change_ks`, between the training patients and `other`.

    A code is left out if too few people of a real cohort have an observation of it.
    """
    if metric not in training.amounts:
        return {}
    distances = ks_distances(training.amounts[metric].sum(axis=0), other.amounts[metric].sum(axis=0))
    enough_people = training.people_by_code(metric) >= MIN_PEOPLE
    if other_is_real:
        enough_people &= other.people_by_code(metric) >= MIN_PEOPLE
    codes = training.arrays.codes.measured
    return {code: round(float(ks), 3) for code, ks, shown in zip(codes, distances, enough_people, strict=True) if shown}


@dataclass(frozen=True)
class _Comparison:
    """One synthetic cohort beside the reference, with the models trained. Its methods make the parts of the report."""

    reference: Reference
    synthetic: CohortStats
    classifier_test: TwoSampleTest | None
    synthetic_risks: np.ndarray | None

    def figures(self, metrics: Iterable[str], stratum: str | None = None) -> dict[str, Figure]:
        """Return these sample metrics and both AUC figures within a stratum, leaving out any that lack the data."""
        figures = {name: self._metric_figure(name, stratum) for name in metrics}
        figures["distinguish_auc"] = self._distinguish_auc(stratum)
        figures["auc_loss"] = self._auc_loss(stratum)
        return {name: figure for name, figure in figures.items() if figure}

    def _metric_figure(self, name: str, stratum: str | None) -> Figure | None:
        reference = self.reference
        metric = reference.fitted.metrics.get(name)
        if metric is None:
            return None
        training = reference.training.totals(name, stratum)
        if training is None:
            return None
        synthetic = self.synthetic.totals(name, stratum, real=False)
        unseen = reference.unseen.totals(name, stratum) if reference.unseen else None
        return bootstrap_figure(
            metric.statistic,
            synthetic_pair=(training, synthetic) if synthetic else None,
            unseen_pair=(training, unseen) if unseen else None,
            floor=metric.floor,
        )

    def _distinguish_auc(self, stratum: str | None) -> Figure | None:
        if self.classifier_test is None:
            return None
        reference = self.reference
        real_rows = reference.classifier_real_side.strata[stratum]
        synthetic_auc = self.classifier_test.auc(real_rows, self.synthetic.strata[stratum])
        control_auc = None
        if reference.unseen and reference.control_test:
            control_auc = reference.control_test.auc(
                reference.training.strata[stratum], reference.unseen.strata[stratum]
            )
        return Figure(synthetic_auc, control_auc)

    def _auc_loss(self, stratum: str | None) -> Figure | None:
        unseen = self.reference.unseen
        real_risks = self.reference.real_risks
        if unseen is None or real_risks is None or self.synthetic_risks is None:
            return None
        return Figure(auc_loss(unseen.cases, real_risks, self.synthetic_risks, unseen.strata[stratum]), None)

    def stratum_figures(self, stratum: str) -> StratumFigures:
        in_training = self.reference.training.strata[stratum]
        real_share = rounded_count(in_training.sum()) / rounded_count(len(in_training))
        synthetic_share = float(self.synthetic.strata[stratum].mean())
        figures = self.figures(STRATUM_METRICS, stratum)
        return StratumFigures(stratum, round(real_share, 2), round(synthetic_share, 2), figures)

    def classifier_findings(self, distinguish_auc: Figure | None) -> ClassifierFindings | None:
        """Rank the features that give the synthetic patients away, by kind and by source, if the AUC beats chance."""
        test = self.classifier_test
        if test is None or distinguish_auc is None:
            return None
        real_side = "training" if self.reference.classifier_real_side is self.reference.training else "unseen"
        if not distinguish_auc.synthetic or distinguish_auc.synthetic.low <= 0.5:
            return ClassifierFindings(real_side, [], [])  # a classifier that is guessing relies on noise
        names = self.synthetic.features.columns
        kinds, sources = zip(*(name.split(": ", 1) for name in names), strict=True)
        by_kind = feature_importances(test, names, kinds)
        by_source = feature_importances(test, names, sources)
        return ClassifierFindings(real_side, by_kind, by_source)

    def outcome_test(self) -> OutcomeTest | None:
        """Return the AUCs on unseen patients of the models trained on real and on synthetic patients."""
        reference = self.reference
        if reference.unseen is None or reference.real_risks is None:
            return None
        cases = reference.unseen.cases

        def auc_of(risks: np.ndarray) -> Estimate:
            return bootstrap_interval(auc, cases.labels, risks, people=cases.people)

        return OutcomeTest(
            outcome=reference.outcome,
            after_hours=reference.fitted.after.total_seconds() / HOUR,
            trained_on_real=auc_of(reference.real_risks),
            trained_on_synthetic=None if self.synthetic_risks is None else auc_of(self.synthetic_risks),
        )

    def value_distances(self) -> list[ValueDistance]:
        """Return the KS distances of each measured code, the code whose synthetic values are furthest off first."""
        training = self.reference.training
        unseen = self.reference.unseen
        values = _ks_by_code("value_ks", training, self.synthetic, other_is_real=False)
        changes = _ks_by_code("change_ks", training, self.synthetic, other_is_real=False)
        unseen_values = _ks_by_code("value_ks", training, unseen, other_is_real=True) if unseen else {}
        unseen_changes = _ks_by_code("change_ks", training, unseen, other_is_real=True) if unseen else {}
        rows = [
            ValueDistance(code, ks, unseen_values.get(code), changes.get(code), unseen_changes.get(code))
            for code, ks in values.items()
        ]
        return sorted(rows, key=lambda row: -row.value_ks)

    def notes(self, figures: dict[str, Figure]) -> list[str]:
        """Explain each part that the report lacks, and warn of figures that are too good to be true."""
        reference = self.reference
        notes = []
        if not reference.unseen:
            notes.append(
                f"There are {TOO_FEW} unseen real people, so no figure has a real one beside it or an outcome test."
            )
        elif reference.real_risks is None:
            notes.append(
                "No outcome test: among training or unseen people still followed at the prediction time, "
                f"{TOO_FEW} go on to have the outcome ({reference.outcome}), or to lack it. "
                "Try another --outcome or --after."
            )
        elif self.synthetic_risks is None:
            notes.append(
                f"No outcome model can be learnt from the synthetic cohort: {TOO_FEW} have the outcome, or lack it."
            )
        if not self.classifier_test:
            notes.append(f"No real-or-synthetic classifier: it needs {MIN_PEOPLE_A_SIDE} people on each side.")
        for name in ("distinguish_auc", "auc_loss"):
            label, ideal = FIGURES[name]
            estimate = figures[name].synthetic if name in figures else None
            if estimate and estimate.high < ideal - _SUSPICIOUS_MARGIN:
                notes.append(
                    f"{label} is well under {ideal:g}. Does the cohort hold copies of real patients? Audit it."
                )
        if any(len(side.arrays) < len(side.cohort) for side in (reference.training, self.synthetic)):
            notes.append(
                "Code and token counts cover every patient; the other figures come from a random sample of them."
            )
        return notes


def compare(reference: Reference, cohort: Cohort, brief: bool = False) -> FidelityReport:
    """Score a synthetic cohort. `brief` leaves out the strata and the classifier's feature importances."""
    if len(cohort) < MIN_PEOPLE:
        raise InputError(f"Fidelity needs at least {MIN_PEOPLE} synthetic patients, and {cohort.root} has fewer.")
    training = reference.training
    unseen = reference.unseen
    synthetic = reference.fitted.read_cohort(cohort, "synthetic")

    with track("Comparing the cohorts", 5) as update:
        synthetic_risks = _synthetic_risks(reference, synthetic)
        update(1)
        classifier_test = _two_sample_test(reference.classifier_real_side, synthetic)
        comparison = _Comparison(reference, synthetic, classifier_test, synthetic_risks)
        update(2)
        exact = frequency_figures(training.counts, synthetic.counts, unseen.counts if unseen else None)
        figures = exact | comparison.figures(name for name in reference.fitted.metrics if name not in exact)
        update(3)
        strata = [] if brief else [comparison.stratum_figures(stratum) for stratum in reference.fitted.strata]
        update(4)
        classifier = None if brief else comparison.classifier_findings(figures.get("distinguish_auc"))

    unigram = exact["unigram_r2"].synthetic
    dimwise = exact["dimwise_r2"].synthetic
    assert unigram and dimwise
    return FidelityReport(
        unigram_r2=unigram.value,
        dimwise_r2=dimwise.value,
        token_groups=token_groups(training.counts.tokens, synthetic.counts.tokens),
        figures={name: figures[name] for name in FIGURES if name in figures},
        patients={
            "training": rounded_count(len(training.cohort)),
            "unseen": rounded_count(len(unseen.cohort)) if unseen else TOO_FEW,
            "synthetic": len(cohort),
        },
        unit=training.cohort.unit,
        codes=code_shares(training.counts.codes, synthetic.counts.codes),
        values=comparison.value_distances(),
        distributions=record_histograms(training.arrays, synthetic.arrays, training.people),
        value_distributions=value_histograms(training.arrays, synthetic.arrays, training.people),
        survival=survival_curves(training.arrays, synthetic.arrays, training.people),
        classifier=classifier,
        usefulness=comparison.outcome_test(),
        strata=strata,
        notes=comparison.notes(figures),
    )
