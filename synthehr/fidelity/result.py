"""What a fidelity report holds. Everything here is safe to pass on."""

from dataclasses import asdict, dataclass
from typing import Any

from synthehr.conventions import MIN_PEOPLE
from synthehr.stats.bootstrap import Estimate

FORMAT_VERSION = 1
COUNT_STEP = 20
TOO_FEW = f"fewer than {MIN_PEOPLE}"
OUTSIDE_BUDGET = "These figures are computed from real patients, outside the run's privacy budget."

# name: (label, the value for a perfect match)
FIGURES = {
    "unigram_r2": ("Unigram R²", 1.0),
    "dimwise_r2": ("DimWise R²", 1.0),
    "token_unigram_r2": ("Unigram R², tokens", 1.0),
    "token_dimwise_r2": ("DimWise R², tokens", 1.0),
    "prevalence_r2": ("Prevalence R²", 1.0),
    "bigram_r2": ("Bigram R²", 1.0),
    "cooccurrence_r2": ("Co-occurrence R²", 1.0),
    "rare_code_coverage": ("Rarer codes covered", 1.0),
    "value_ks": ("Values (KS)", 0.0),
    "change_ks": ("Value changes (KS)", 0.0),
    "gap_ks": ("Gaps (KS)", 0.0),
    "events_ks": ("Record length (KS)", 0.0),
    "span_ks": ("Record duration (KS)", 0.0),
    "age_ks": ("Age (KS)", 0.0),
    "start_hour_ks": ("Starting hour (KS)", 0.0),
    "survival_gap": ("Survival gap", 0.0),
    "distinguish_auc": ("Real-or-synthetic AUC", 0.5),
    "auc_loss": ("Outcome AUC lost", 0.0),
}


def rounded_count(count: float) -> int:
    """Round a real count, so that subtracting one published count from another cannot give a small one."""
    return max(COUNT_STEP, COUNT_STEP * round(count / COUNT_STEP))


@dataclass(frozen=True)
class Figure:
    """One comparison with the training patients. A part is None where too few people stand behind it."""

    synthetic: Estimate | None
    unseen: Estimate | None
    at_unseen_size: float | None = None  # the synthetic figure, had the cohort been as small as the unseen one

    def falls_short(self, ideal: float) -> bool:
        """Say whether the synthetic interval, at the unseen cohort's size, is wholly worse than the unseen one."""
        if not self.synthetic:
            return False
        shift = 0 if self.at_unseen_size is None else self.at_unseen_size - self.synthetic.value
        bar = self.unseen or Estimate(ideal, ideal, ideal)
        return self.synthetic.high + shift < bar.low if ideal == 1 else self.synthetic.low + shift > bar.high


@dataclass(frozen=True)
class TokenGroup:
    group: str
    real: int | None  # blurred
    real_distinct: int | None  # of the tokens that are common in training
    real_share: float | None
    synthetic: int
    synthetic_distinct: int | None
    synthetic_share: float


@dataclass(frozen=True)
class CodeShare:
    code: str
    real_share: float  # of events
    synthetic_share: float
    real_prevalence: float  # share of patients
    synthetic_prevalence: float


@dataclass(frozen=True)
class Histogram:
    """Shares of the bins that are shown; a bin that too few training people fall in is None."""

    name: str
    logarithmic: bool
    edges: list[float]
    real: list[float | None]
    synthetic: list[float | None]


@dataclass(frozen=True)
class ValueDistance:
    code: str
    value_ks: float
    unseen_value_ks: float | None
    change_ks: float | None
    unseen_change_ks: float | None


@dataclass(frozen=True)
class SurvivalCurves:
    days: list[float]
    real: list[float]
    synthetic: list[float]


@dataclass(frozen=True)
class FeatureImportance:
    """Features that the real-or-synthetic classifier uses, and the one of them that tells most by itself."""

    name: str
    share: float
    feature: str
    auc_alone: float
    synthetic_is: str  # "higher" or "lower"


@dataclass(frozen=True)
class ClassifierFindings:
    real_side: str  # "unseen" or "training"
    by_kind: list[FeatureImportance]
    by_source: list[FeatureImportance]


@dataclass(frozen=True)
class OutcomeTest:
    outcome: str
    after_hours: float
    trained_on_real: Estimate
    trained_on_synthetic: Estimate | None


@dataclass(frozen=True)
class StratumFigures:
    name: str
    real_share: float  # from blurred counts
    synthetic_share: float
    figures: dict[str, Figure]


@dataclass(frozen=True)
class FidelityReport:
    unigram_r2: float
    dimwise_r2: float
    token_groups: list[TokenGroup]
    figures: dict[str, Figure]
    patients: dict[str, int | str]  # training and unseen (blurred), synthetic
    unit: str
    codes: list[CodeShare]
    values: list[ValueDistance]
    distributions: list[Histogram]
    value_distributions: list[Histogram]
    survival: SurvivalCurves | None
    classifier: ClassifierFindings | None
    usefulness: OutcomeTest | None
    strata: list[StratumFigures]
    notes: list[str]
    demo: bool = False
    released: bool = False  # these very bytes have passed the audit

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}
