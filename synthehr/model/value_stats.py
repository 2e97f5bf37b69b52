"""What a timeline remembers of each code's values, however long ago they were measured."""

import torch
from torch import Tensor

from synthehr.timeline.vocab_arrays import NO_BIN, VocabArrays

# A memory holds the latest bin, the number of values, and four running averages: the level (fast and slow),
# the size of a change, and how often the bin stayed the same.
LAST_BIN, COUNT, SLOTS = 0, 1, 6
_KEEP = (0.7, 0.95, 0.9, 0.8)
FEATURES = 10


def update_stats(memory: Tensor, bin: Tensor, lexicon: VocabArrays[Tensor]) -> Tensor:
    """Return [..., SLOTS] after one more event of the code."""
    last, count, *averages = memory.unbind(-1)
    level = lexicon.bin_middle[bin]
    change = (level - lexicon.bin_middle[last.long()]).abs() * (count > 0)
    news = (level, level, change, (bin == last).float())
    moved = [
        torch.lerp(average, new, (1 / (count + 1)).clamp(min=1 - keep))
        for average, new, keep in zip(averages, news, _KEEP, strict=True)
    ]
    return torch.where((bin != NO_BIN)[..., None], torch.stack([bin.float(), count + 1, *moved], -1), memory)


def value_features(memory: Tensor, since: Tensor, lexicon: VocabArrays[Tensor]) -> Tensor:
    """Return [..., FEATURES], led by the last, recent and usual level. `since` is infinite for a new code."""
    last, count, fast, slow, change, same = memory.unbind(-1)
    seen = since < torch.inf
    wait = torch.where(seen, since / 3600, 0).clamp(min=0)
    history = (count.log1p() / 3, (count > 0).float(), seen.float(), wait.log1p() / 3, (-2 * wait).exp() * seen)
    return torch.stack([lexicon.bin_middle[last.long()], fast, slow, change, same, *history], -1)
