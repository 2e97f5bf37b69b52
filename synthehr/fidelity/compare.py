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
from synthehr.fidelity.cohort_stats import CohortStats, FittedMetrics, fit_yardstick
from synthehr.fidelity.metrics import curves, frequencies
from synthehr.fidelity.metrics.classifier import FEWEST_A_SIDE, Contest, contest, reliance
from synthehr.fidelity.metrics.distances import each_ks
from synthehr.fidelity.metrics.usefulness import auc_loss, trained_scores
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
STRATUM_MEASURES = ("unigram_r2", "dimwise_r2", "value_ks", "change_ks", "events_ks")
UNSEEN_TO_CONTEST = 200  # with fewer unseen people, the training patients give the classifier more to go on
_TOO_GOOD = 0.02  # AUC beyond what a perfect generator scores


@dataclass(frozen=True)
class Reference:
    """The real side of a comparison. Prepare it once to score several cohorts."""

    yardstick: FittedMetrics
    training: CohortStats
    unseen: CohortStats | None
    outcome: str

    @cached_property
    def control(self) -> Contest | None:
        """The classifier's attempt on two sets of real patients."""
        return _contest(self.training, self.unseen) if self.unseen else None

    @cached_property
    def real_scores(self) -> np.ndarray | None:
        """The unseen patients' risks, from a model of the training patients."""
        testable = self.unseen and self.unseen.cases.enough
        return trained_scores(self.training.cases, self.unseen.cases) if self.unseen and testable else None

    @property
    def opponent(self) -> CohortStats:
        """Whom the classifier tells synthetic patients from. Copying earns nothing against unseen patients."""
        return self.unseen if self.unseen and self.unseen.cohort.people >= UNSEEN_TO_CONTEST else self.training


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
    yardstick, portrait = fit_yardstick(training, profile or load_profile(), outcome, parse_duration(after), conditions)
    others = yardstick.portray(unseen, "unseen") if unseen and unseen.people >= MIN_PEOPLE else None
    return Reference(yardstick, portrait, others, outcome or "death")


def _contest(first: CohortStats, second: CohortStats) -> Contest | None:
    return contest([side.features.to_numpy() for side in (first, second)], [first.people, second.people])


@dataclass(frozen=True)
class _Comparison:
    reference: Reference
    synthetic: CohortStats
    played: Contest | None
    scores: np.ndarray | None  # the unseen patients' risks, from a model of the synthetic patients

    def figures(self, measures: Iterable[str], stratum: str | None = None) -> dict[str, Figure]:
        reference, figures = self.reference, {}
        training, unseen = reference.training, reference.unseen
        for name in measures:
            if (measure := reference.yardstick.measures.get(name)) and (real := training.totals(name, stratum)):
                made = self.synthetic.totals(name, stratum, real=False)
                held = unseen.totals(name, stratum) if unseen else None
                ours, theirs = ((real, other) if other else None for other in (made, held))
                figures[name] = frequencies.figure(measure.statistic, ours, theirs, measure.floor)
        if self.played:
            told = self.played.auc(reference.opponent.strata[stratum], self.synthetic.strata[stratum])
            control = reference.control
            chance = control.auc(training.strata[stratum], unseen.strata[stratum]) if control and unseen else None
            figures["distinguish_auc"] = Figure(told, chance)
        if unseen and reference.real_scores is not None and self.scores is not None:
            lost = auc_loss(unseen.cases, reference.real_scores, self.scores, unseen.strata[stratum])
            figures["auc_loss"] = Figure(lost, None)
        return figures

    def stratum(self, name: str) -> StratumFigures:
        real, synthetic = self.reference.training.strata[name], self.synthetic.strata[name]
        shares = rounded_count(real.sum()) / rounded_count(len(real)), float(synthetic.mean())
        return StratumFigures(name, round(shares[0], 2), round(shares[1], 2), self.figures(STRATUM_MEASURES, name))

    def classifier(self, figure: Figure | None) -> ClassifierFindings | None:
        if not (self.played and figure):
            return None
        names = self.synthetic.features.columns
        kinds, sources = zip(*(name.split(": ", 1) for name in names), strict=True)
        side = "training" if self.reference.opponent is self.reference.training else "unseen"
        if not figure.synthetic or figure.synthetic.low <= 0.5:  # a classifier that is guessing relies on noise
            return ClassifierFindings(side, [], [])
        return ClassifierFindings(side, reliance(self.played, names, kinds), reliance(self.played, names, sources))

    def usefulness(self) -> OutcomeTest | None:
        reference = self.reference
        if not reference.unseen or reference.real_scores is None:
            return None
        test = reference.unseen.cases

        def tested(scores: np.ndarray) -> Estimate:
            return bootstrap_interval(auc, test.labels, scores, people=test.people)

        hours = reference.yardstick.after.total_seconds() / HOUR
        synthetic = None if self.scores is None else tested(self.scores)
        return OutcomeTest(reference.outcome, hours, tested(reference.real_scores), synthetic)

    def values(self) -> list[ValueDistance]:
        training, unseen = self.reference.training, self.reference.unseen
        columns = []
        for name in ("value_ks", "change_ks"):
            columns += [_ks_by_code(name, training, self.synthetic, [training])]
            columns += [_ks_by_code(name, training, unseen, [training, unseen]) if unseen else {}]
        rows = [
            ValueDistance(code, ks, *(column.get(code) for column in columns[1:])) for code, ks in columns[0].items()
        ]
        return sorted(rows, key=lambda row: -row.value_ks)


def _ks_by_code(name: str, training: CohortStats, other: CohortStats, real: Sequence[CohortStats]) -> dict[str, float]:
    """Leave out a code that too few people of a `real` cohort bear on."""
    if name not in training.amounts:
        return {}
    distances = each_ks(training.amounts[name].sum(axis=0), other.amounts[name].sum(axis=0))
    enough = np.all([side.people_by_code(name) >= MIN_PEOPLE for side in real], axis=0)
    codes = training.records.codes.measured
    return {code: round(float(ks), 3) for code, ks, shown in zip(codes, distances, enough, strict=True) if shown}


def _notes(comparison: _Comparison, figures: dict[str, Figure]) -> list[str]:
    reference, notes = comparison.reference, []
    if not reference.unseen:
        notes.append(
            f"There are {TOO_FEW} unseen real people, so no figure has a real one beside it or an outcome test."
        )
    elif reference.real_scores is None:
        notes.append(
            f"No outcome test: among training or unseen people still followed at the prediction time, {TOO_FEW} go on to "
            f"have the outcome ({reference.outcome}), or to lack it. Try another --outcome or --after."
        )
    elif comparison.scores is None:
        notes.append(
            f"No outcome model can be learnt from the synthetic cohort: {TOO_FEW} have the outcome, or lack it."
        )
    if not comparison.played:
        notes.append(f"No real-or-synthetic classifier: it needs {FEWEST_A_SIDE} people on each side.")
    for name in ("distinguish_auc", "auc_loss"):
        label, ideal = FIGURES[name]
        if name in figures and (found := figures[name].synthetic) and found.high < ideal - _TOO_GOOD:
            notes.append(f"{label} is well under {ideal:g}. Does the cohort hold copies of real patients? Audit it.")
    if any(len(side.records) < len(side.cohort) for side in (reference.training, comparison.synthetic)):
        notes.append("Code and token counts cover every patient; the other figures come from a random sample of them.")
    return notes


def compare(reference: Reference, cohort: Cohort, brief: bool = False) -> FidelityReport:
    """Score a synthetic cohort. `brief` leaves out the strata, and what the classifier relies on."""
    if len(cohort) < MIN_PEOPLE:
        raise InputError(f"Fidelity needs at least {MIN_PEOPLE} synthetic patients, and {cohort.root} has fewer.")
    training, unseen, yardstick = reference.training, reference.unseen, reference.yardstick
    synthetic = yardstick.portray(cohort, "synthetic")
    with track("Comparing the cohorts", 5) as update:
        testable = unseen and reference.real_scores is not None
        scores = trained_scores(synthetic.cases, unseen.cases) if unseen and testable else None
        update(1)
        comparison = _Comparison(reference, synthetic, _contest(reference.opponent, synthetic), scores)
        update(2)
        exact = frequencies.frequency_figures(training.census, synthetic.census, unseen.census if unseen else None)
        figures = exact | comparison.figures(name for name in yardstick.measures if name not in exact)
        update(3)
        by_stratum = [] if brief else [comparison.stratum(name) for name in yardstick.strata]
        update(4)
        classifier = None if brief else comparison.classifier(figures.get("distinguish_auc"))
    unigram, dimwise = (exact[name].synthetic for name in ("unigram_r2", "dimwise_r2"))
    assert unigram and dimwise
    drawn = training.records, synthetic.records, training.people
    return FidelityReport(
        unigram_r2=unigram.value,
        dimwise_r2=dimwise.value,
        token_groups=frequencies.token_groups(training.census.tokens, synthetic.census.tokens),
        figures={name: figures[name] for name in FIGURES if name in figures},
        patients={
            "training": rounded_count(len(training.cohort)),
            "unseen": rounded_count(len(unseen.cohort)) if unseen else TOO_FEW,
            "synthetic": len(cohort),
        },
        unit=training.cohort.unit,
        codes=frequencies.code_shares(training.census.codes, synthetic.census.codes),
        values=comparison.values(),
        distributions=curves.distributions(*drawn),
        value_distributions=curves.value_distributions(*drawn),
        survival=curves.survival(*drawn),
        classifier=classifier,
        usefulness=comparison.usefulness(),
        strata=by_stratum,
        notes=_notes(comparison, figures),
    )
