"""Headers: who a patient is and how the record turns out. They are sampled first, so that quotas can choose them."""

import numpy as np

from synthehr.conventions import MINUTE
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.step import SamplingParams
from synthehr.model.generator import Generator
from synthehr.timeline.tokenizer import LENGTH_BASE, Tokenizer
from synthehr.timeline.tokens import RECORD, STEP, Timelines
from synthehr.timeline.vocab_arrays import END, NO_BIN


def sample_headers(model: Generator, tokenizer: Tokenizer, count: int, temperature: float, seed: int) -> Timelines:
    """Return prompts that are whole but for their ids and origins."""
    steps, records = np.zeros(count, STEP), np.zeros(count, RECORD)
    steps["gap"], records["steps"] = END, 1
    rules = SamplingParams(temperature, stop=tokenizer.of_kind("length"))
    headers, rng = sample_all(model, Prompts(Timelines(steps, records)), rules, seed), np.random.default_rng(seed)

    def drawn(kind: str) -> np.ndarray:
        bins, values = headers.steps["bin"][headers.steps["code"] == tokenizer.index[kind, ""]], np.full(count, np.nan)
        values[bins != NO_BIN] = tokenizer.value_bins.draw(bins[bins != NO_BIN], rng.random(np.count_nonzero(bins)))
        return values

    headers.records["age"], headers.records["length"] = drawn("age").round(2), LENGTH_BASE ** drawn("length")
    headers.steps["clock"] = (np.nan_to_num(drawn("clock")).astype(np.int64) * MINUTE)[headers.owners]
    return headers
