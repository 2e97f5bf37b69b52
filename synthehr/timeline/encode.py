"""Turn MEDS events into timelines: tidy them, lay them out, and bin their values and gaps."""

import numpy as np
import polars as pl

from synthehr.timeline.clock import units_in_gap
from synthehr.timeline.layout import TimelineLayout, lay_out
from synthehr.timeline.records import tidy
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import STEP, Timelines
from synthehr.timeline.vocab_arrays import END, NO_BIN, SAME_INSTANT, START


def encode(events: pl.DataFrame, tokenizer: Tokenizer) -> Timelines:
    """Encode one of `Cohort.batches`. Time spanned by a withheld event stays in the next gap."""
    layout = lay_out(tidy(events, tokenizer.profile), tokenizer)
    value_tokens = _value_tokens(layout, tokenizer)
    steps = np.zeros(len(layout.code), STEP)
    steps["gap"] = _gap_tokens(layout, tokenizer)
    steps["code"] = layout.code
    steps["bin"] = value_tokens
    steps["repeat"] = layout.repeat & (value_tokens != NO_BIN)
    steps["clock"] = layout.clock
    return Timelines(steps, layout.records)


def _value_tokens(layout: TimelineLayout, tokenizer: Tokenizer) -> np.ndarray:
    """Return each step's bin. It is NO_BIN if the step has no value, or its code has no bins."""
    code_has_bins = np.array([entry.bins is not None for entry in tokenizer.entries])
    has_value = code_has_bins[layout.code] & ~np.isnan(layout.value)
    tokens = np.full(len(layout.code), NO_BIN, np.int32)
    tokens[has_value] = tokenizer.value_bins.locate(layout.code[has_value], layout.value[has_value])
    return tokens


def _gap_tokens(layout: TimelineLayout, tokenizer: Tokenizer) -> np.ndarray:
    """Return the gap before each step.

    A gap is binned at the first resolution that has bins and that it ends on, or else at the finest that has bins.
    """
    tokens = np.where(layout.code == START, END, SAME_INSTANT)
    with_bins = [resolution for resolution, bins in enumerate(tokenizer.gaps) if bins]
    if with_bins:
        gaps = layout.gaps()
        resolution = np.select([gaps.on_resolution[each] for each in with_bins], with_bins, default=with_bins[-1])
        tokens[gaps.step] = tokenizer.gap_bins.locate(resolution, units_in_gap(gaps.seconds, resolution))
    return tokens
