"""Running statistics of each code's values within one timeline, which reach further back than attention does.

Values are measured as quantile scores: the logit of a value's quantile among its code's values, scaled to a standard
deviation of about 1. The statistics of one code are a vector of `SLOTS` numbers:

    the last value's bin, the number of values, a fast and a slow average of the score,
    the average size of a change in the score, and how often the bin stayed the same
"""

import torch
from torch import Tensor

from synthehr.conventions import HOUR
from synthehr.timeline.vocab_arrays import NO_BIN, VocabArrays

SLOTS = 6
LAST_BIN = 0  # the slot of the last value's bin
# The share of each of the four averages that survives a new value. More is smoother, and slower to follow a trend.
_DECAYS = (0.7, 0.95, 0.9, 0.8)

FEATURES = 10  # returned by `value_features`
SCORE_FEATURES = 3  # the first features are quantile scores: the last value, the fast average and the slow average
LAST_SCORE = 0  # the feature that is the last value's score


def update_stats(stats: Tensor, bin: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
    """Return a code's statistics [..., SLOTS] after one more event of it. An event without a value changes nothing."""
    last_bin, count, *averages = stats.unbind(-1)
    score = vocab.bin_middle[bin]
    change = (score - vocab.bin_middle[last_bin.long()]).abs() * (count > 0)
    is_same_bin = (bin == last_bin).float()
    # Each average is a plain mean of the first few values, and an exponential moving average from then on.
    share_of_mean = 1 / (count + 1)
    new_averages = [
        torch.lerp(average, observed, share_of_mean.clamp(min=1 - decay))
        for average, observed, decay in zip(averages, (score, score, change, is_same_bin), _DECAYS, strict=True)
    ]
    updated = torch.stack([bin.float(), count + 1, *new_averages], -1)
    has_value = bin != NO_BIN
    return torch.where(has_value[..., None], updated, stats)


def value_features(stats: Tensor, seconds_since: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
    """Turn a code's statistics [..., SLOTS] into the network's inputs [..., FEATURES], scaled to a size of about 1.

    `seconds_since` is the time since the code's last event, and infinite for a code that the timeline has not had.
    """
    last_bin, count, fast_average, slow_average, average_change, same_bin_share = stats.unbind(-1)
    seen = seconds_since < torch.inf
    hours_since = torch.where(seen, seconds_since / HOUR, 0).clamp(min=0)
    features = [
        vocab.bin_middle[last_bin.long()],
        fast_average,
        slow_average,
        average_change,
        same_bin_share,
        count.log1p() / 3,
        (count > 0).float(),
        seen.float(),
        hours_since.log1p() / 3,
        (-2 * hours_since).exp() * seen,  # near 1 only in the first minutes after the last event
    ]
    return torch.stack(features, -1)
