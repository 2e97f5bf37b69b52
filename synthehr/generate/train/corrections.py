"""The update rule of calibration: from the gap between a sample's moments and the data's, to a change of each bias.

Every moment has one bias, and a change is a damped Newton step, (target - sampled) / slope. Arrays are
[outcomes, columns], with the columns of `MomentLayout`, unless they say otherwise.
"""

import numpy as np
from scipy import sparse

from synthehr.generate.train.moments import MomentLayout, TargetMoments
from synthehr.timeline.vocab_arrays import SAME_INSTANT

_MIN_SAMPLED_RECORDS = 5  # behind a moment; the variance of fewer cannot be estimated
_MIN_DENOMINATOR_SIGMAS = 3  # a target is dropped unless its denominator is this far above the DP noise
_MAX_CORRECTION = 1  # in logits or quantile scores. The slopes are local, so a longer step would overshoot.

# A relative error of this size in the share of records with a code is treated as noise. The few real records that lack
# a near-universal code are almost empty, and making the code rarer in every record would not produce such records.
_PREVALENCE_TOLERANCE = 0.025

# A probability's slope vanishes near 0 or 1. These floors keep the steps there small, at the cost of more rounds.
_MIN_SHARE_LACKING_CODE = 0.05
_MIN_CONTINUATION_SLOPE = 0.02
# Each value is drawn around the earlier ones, so a bias on later values builds up along a record. A higher gain
# takes shorter steps.
_LATER_VALUE_GAIN = 1.2

# Step sizes, as multiples of the Newton step. Larger ones converge in fewer rounds, and amplify a sample's noise.
_FIRST_STEP_SIZE = 0.7
_MAX_STEP_SIZE = 1.2
_STEP_GROWTH = 1.25
_STEP_SHRINKAGE = 0.6
_BURN_IN = 0.6  # the share of the iterates left out of the final average: the early ones are still far off


def _garrote(estimate: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Shrink estimates by the non-negative garrote, x (1 - variance / x²). One within a standard error becomes 0."""
    return np.nan_to_num(estimate * (1 - variance / estimate**2).clip(min=0))


def _slopes(moments: np.ndarray, sums: np.ndarray, layout: MomentLayout) -> np.ndarray:
    """Return roughly how far each moment moves for each unit of its bias, around the given moments.

    `sums` are the sample's statistics, which give the events of each code in a record.
    """
    # A rate r per step is proportional to exp(bias), so its slope is r. That covers later events and gaps.
    slopes = moments.copy()
    # A first event is a hazard: the share of records without one is q = exp(-H exp(bias)), so the slope is -q log q.
    lacking = (1 - moments[:, layout.has_code]).clip(min=_MIN_SHARE_LACKING_CODE)
    slopes[:, layout.has_code] = -lacking * np.log(lacking)
    # Whether an instant continues is a logistic choice, with slope p (1 - p).
    continues = moments[:, layout.instant_continues]
    slopes[:, layout.instant_continues] = (continues * (1 - continues)).clip(min=_MIN_CONTINUATION_SLOPE)
    # A value's bias is added to its quantile score.
    slopes[:, layout.first_score] = 1
    events_per_record = 1 + sums[:, layout.later_events] / sums[:, layout.has_code]
    slopes[:, layout.mean_score] = _LATER_VALUE_GAIN * np.sqrt(events_per_record)
    return slopes


def _variance_of_difference(
    sums: np.ndarray, squares: np.ndarray, target: TargetMoments, layout: MomentLayout
) -> np.ndarray:
    """Return the variance of (target moment - sampled moment), given the sample's sums and sums of squares.

    It has three parts: the sample's own error, the data's (taken to vary as much for each record), and the DP noise.
    """
    denominators = layout.denominators(sums)
    target_denominators = layout.denominators(target.sums)
    # The 1 keeps a statistic that the sample never shows from looking exact.
    squared_deviations = squares - sums**2 / layout.records_behind(sums) + 1
    sample_variance = squared_deviations / denominators**2
    noise_variance = (target.noise / target_denominators) ** 2
    return sample_variance * (1 + denominators / target_denominators) + noise_variance


def _shrink_across_outcomes(corrections: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Split each column's corrections into their precision-weighted mean and each outcome's rest, and shrink both.

    So a rare outcome gets the correction that all outcomes share, and more only where its own sample is clear.
    """
    total_precision = precision.sum(0)
    common = _garrote((corrections * precision).sum(0) / total_precision, 1 / total_precision)
    return common + _garrote(corrections - common, 1 / precision)


@np.errstate(all="ignore")  # empty columns give NaN and infinity, which are masked at the end
def estimate_corrections(
    sample: sparse.csr_array, target: TargetMoments, layout: MomentLayout
) -> tuple[np.ndarray, np.ndarray]:
    """Return the change of each bias that would bring its moment to the target, and that estimate's precision.

    `sample` is [timelines, outcomes * columns] of statistics. A precision is 1 / variance, and 0 where a moment is
    unusable or could not be measured.
    """
    sums = sample.sum(0).reshape(target.sums.shape)
    squares = sample.power(2).sum(0).reshape(target.sums.shape)
    sampled_moments = sums / layout.denominators(sums)
    target_denominators = layout.denominators(target.sums)
    above_noise = target_denominators > _MIN_DENOMINATOR_SIGMAS * layout.denominators(target.noise)
    target_moments = target.sums / np.where(above_noise, target_denominators, np.nan)

    variance = _variance_of_difference(sums, squares, target, layout)
    variance[:, layout.has_code] += (_PREVALENCE_TOLERANCE * sampled_moments[:, layout.has_code]) ** 2
    midway = (sampled_moments + target_moments.clip(min=0)) / 2  # noise can make a target rate negative
    slopes = _slopes(midway, sums, layout)
    corrections = ((target_moments - sampled_moments) / slopes).clip(-_MAX_CORRECTION, _MAX_CORRECTION)
    precision = slopes**2 / variance

    well_sampled = layout.records_behind(sums) >= _MIN_SAMPLED_RECORDS
    known = target.usable & well_sampled & np.isfinite(corrections) & np.isfinite(precision)
    known[:, layout.gap[SAME_INSTANT]] = False  # the `instant_continues` biases set that gap's share
    corrections = np.where(known, corrections, 0)
    precision = np.where(known, precision, 0)
    return _shrink_across_outcomes(corrections, precision), precision


def _suffix_sums(array: np.ndarray) -> np.ndarray:
    """Return the sum from each position of the last axis to its end."""
    return np.cumsum(array[..., ::-1], -1)[..., ::-1]


def _continuation_changes(code_changes: np.ndarray, code_counts: np.ndarray) -> np.ndarray:
    """Return [outcomes, codes - 1]: what to add to the logit that an instant continues after each code but the last.

    Codes ascend within an instant, so after a code only higher ones compete, and a change that they all share cancels
    in the softmax. They become rarer only if the instant ends sooner. So each code passes on the mean change of the
    higher codes, less that of all codes. `code_changes` is [outcomes, codes], and `code_counts` weights the means.
    """
    weights = code_counts + 1e-9
    mean_from_code_on = _suffix_sums(weights * code_changes) / _suffix_sums(weights)
    return mean_from_code_on[:, 1:] - mean_from_code_on[:, :1]


class BiasOptimiser:
    """Updates the calibration biases from one sample at a time. They start at zero.

    The slopes are only rough, so each column adapts its step size as in Rprop: it grows while successive corrections
    agree in sign, and shrinks when they flip. `adjustable` marks the biases that follow their own moment.
    """

    def __init__(self, target: TargetMoments, layout: MomentLayout, adjustable: np.ndarray) -> None:
        self._target = target
        self._layout = layout
        self._adjustable = adjustable
        self._step_sizes = np.full(len(layout), _FIRST_STEP_SIZE)
        self._last_corrections = np.zeros(target.sums.shape)
        self._iterates = [np.zeros(target.sums.shape)]

    def step(self, sample: sparse.csr_array) -> np.ndarray:
        """Return the next biases, given the statistics of a sample that was drawn with the last ones."""
        layout = self._layout
        corrections, precision = estimate_corrections(sample, self._target, layout)
        self._adapt_step_sizes(corrections, precision)
        changes = self._step_sizes * corrections * self._adjustable

        totals = sample.sum(0).reshape(changes.shape).sum(0)  # [columns] over all outcomes
        continuation = _continuation_changes(changes[:, layout.later_events], totals[layout.later_events])
        changes[:, layout.instant_continues[:-1]] += continuation

        self._iterates.append(self._iterates[-1] + changes)
        return self._iterates[-1]

    def _adapt_step_sizes(self, corrections: np.ndarray, precision: np.ndarray) -> None:
        """Grow the step of each column whose corrections point the same way as last time, and shrink it if not."""
        agreement = (corrections * self._last_corrections * precision).sum(0)
        factors = np.select([agreement > 0, agreement < 0], [_STEP_GROWTH, _STEP_SHRINKAGE], 1)
        self._step_sizes = (self._step_sizes * factors).clip(max=_MAX_STEP_SIZE)
        self._last_corrections = corrections

    def averaged_biases(self) -> np.ndarray:
        """Return the mean of the late iterates, each of which carries its own sample's noise."""
        first = int(_BURN_IN * len(self._iterates))
        return np.mean(self._iterates[first:], axis=0)
