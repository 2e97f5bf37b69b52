"""What a fidelity report holds. Everything here is safe to pass on, and the field names are its JSON keys."""

from dataclasses import asdict, dataclass
from typing import Any

from synthehr.conventions import MIN_PEOPLE
from synthehr.stats.bootstrap import Estimate

FORMAT_VERSION = 1
COUNT_STEP = 20  # real counts are published as multiples of this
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
    """Round a real count to the nearest multiple of COUNT_STEP, but never to 0.

    Subtracting one published count from another then cannot reveal a small one.
    """
    return max(COUNT_STEP, COUNT_STEP * round(count / COUNT_STEP))


@dataclass(frozen=True)
class Figure:
    """One comparison with the training patients. A part is None where too few people stand behind it."""

    synthetic: Estimate | None
    unseen: Estimate | None
    at_unseen_size: float | None = None  # the synthetic figure, had the cohort been as small as the unseen one

    def falls_short(self, ideal: float) -> bool:
        """Say whether the synthetic interval, at the unseen cohort's size, is wholly worse than the unseen one.

        With no unseen figure, it is held against `ideal`.
        """
        if not self.synthetic:
            return False
        shift = 0 if self.at_unseen_size is None else self.at_unseen_size - self.synthetic.value
        benchmark = self.unseen or Estimate(ideal, ideal, ideal)
        higher_is_better = ideal == 1
        if higher_is_better:
            return self.synthetic.high + shift < benchmark.low
        return self.synthetic.low + shift > benchmark.high


@dataclass(frozen=True)
class TokenGroup:
    """How many tokens of one group of the published scheme each cohort has. A number that is withheld is None."""

    group: str
    real: int | None  # rounded
    real_distinct: int | None  # of the tokens that are common in training
    real_share: float | None
    synthetic: int
    synthetic_distinct: int | None
    synthetic_share: float


@dataclass(frozen=True)
class CodeShare:
    """How frequent one common code is in each cohort. The real figures come from rounded counts."""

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
    """One code's KS distances from the training patients: of its values, and of the changes between them."""

    code: str
    value_ks: float
    unseen_value_ks: float | None
    change_ks: float | None
    unseen_change_ks: float | None


@dataclass(frozen=True)
class SurvivalCurves:
    """Each cohort's Kaplan-Meier share alive, at these numbers of days from the start of a record."""

    days: list[float]
    real: list[float]
    synthetic: list[float]


@dataclass(frozen=True)
class FeatureImportance:
    """A family of features that the real-or-synthetic classifier uses, and the one that separates best by itself."""

    name: str
    share: float  # of the rises in log loss when each family is shuffled
    feature: str
    auc_alone: float  # of that feature, turned to be at least 0.5
    synthetic_is: str  # "higher" or "lower"


@dataclass(frozen=True)
class ClassifierFindings:
    """What the real-or-synthetic classifier relies on. The lists are empty if it does no better than chance."""

    real_side: str  # "unseen" or "training"
    by_kind: list[FeatureImportance]  # such as "mean value"
    by_source: list[FeatureImportance]  # a code, or "record"


@dataclass(frozen=True)
class OutcomeTest:
    """The AUCs on unseen real patients of outcome models trained on real and on synthetic patients."""

    outcome: str
    after_hours: float
    trained_on_real: Estimate
    trained_on_synthetic: Estimate | None


@dataclass(frozen=True)
class StratumFigures:
    """The main figures within one stratum, and that stratum's share of each cohort."""

    name: str
    real_share: float  # from rounded counts
    synthetic_share: float
    figures: dict[str, Figure]


@dataclass(frozen=True)
class FidelityReport:
    """How like the training patients a synthetic cohort is. docs/fidelity.md explains each figure."""

    unigram_r2: float
    dimwise_r2: float
    token_groups: list[TokenGroup]
    figures: dict[str, Figure]
    patients: dict[str, int | str]  # training and unseen (rounded), synthetic
    unit: str  # what counts as one person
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
