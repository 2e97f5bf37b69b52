"""Sample headers: the static and control tokens that say who a patient is and how the record turns out.

They are sampled apart from the events, so that a cohort's quotas can be met by choosing among them.
"""

import numpy as np

from synthehr.conventions import MINUTE
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.model.generator import Generator
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import RECORD, STEP, Timelines
from synthehr.timeline.vocab_arrays import END, LENGTH_BASE, NO_BIN


def _empty_timelines(count: int) -> Timelines:
    """Return timelines that hold only their START step."""
    steps = np.zeros(count, STEP)
    steps["gap"] = END  # a START step closes the timeline before it
    records = np.zeros(count, RECORD)
    records["steps"] = 1
    return Timelines(steps, records)


def _draw_header_values(headers: Timelines, kind: str, tokenizer: Tokenizer, rng: np.random.Generator) -> np.ndarray:
    """Draw a number from the bin of each header's one step of this `kind`; NaN where that step has no value."""
    bins = headers.steps["bin"][headers.steps["code"] == tokenizer.index[kind, ""]]
    has_value = bins != NO_BIN
    values = np.full(len(headers), np.nan)
    values[has_value] = tokenizer.value_bins.draw(bins[has_value], rng.random(np.count_nonzero(has_value)))
    return values


def sample_headers(model: Generator, tokenizer: Tokenizer, count: int, temperature: float, seed: int) -> Timelines:
    """Return `count` headers, with their ages, lengths and starting clocks filled in. Ids and origins are left 0."""
    params = SamplingParams(temperature, stop=tokenizer.of_kind("length"))  # the length token ends a header
    headers = sample_all(model, Prompts(_empty_timelines(count)), params, seed)

    rng = np.random.default_rng(seed)
    headers.records["age"] = _draw_header_values(headers, "age", tokenizer, rng).round(2)
    headers.records["length"] = LENGTH_BASE ** _draw_header_values(headers, "length", tokenizer, rng)
    start_minute = np.nan_to_num(_draw_header_values(headers, "clock", tokenizer, rng)).astype(np.int64)
    headers.steps["clock"] = (start_minute * MINUTE)[headers.owners]
    return headers
