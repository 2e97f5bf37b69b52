"""Headers: who a patient is and how the record turns out. They are sampled first, so that quotas can choose them."""

import numpy as np
import polars as pl

from synthehr.cohort.read import MIN_PEOPLE
from synthehr.conventions import MINUTE
from synthehr.generate.sampler import Prompts, sample_all
from synthehr.generate.step import Rules
from synthehr.model.corpus import Corpus, corpus_of
from synthehr.model.generator import Generator
from synthehr.model.lexicon import AGE_BANDS, END, MAX_CONDITIONS, NO_BIN, OWED_BIT, SEX_BIT
from synthehr.model.tokens import RECORD, STEP, Timelines
from synthehr.timeline.tokenizer import LENGTH_BASE, Tokenizer

POOLED = -1  # the cell that stands for all the small ones


def sample_headers(model: Generator, tokenizer: Tokenizer, count: int, temperature: float, seed: int) -> Timelines:
    """Return prompts that are whole but for their ids and origins."""
    steps, records = np.zeros(count, STEP), np.zeros(count, RECORD)
    steps["gap"], records["steps"] = END, 1
    rules = Rules(temperature, stop=tokenizer.of_kind("length"))
    headers, rng = sample_all(model, Prompts(Timelines(steps, records)), rules, seed), np.random.default_rng(seed)

    def drawn(kind: str) -> np.ndarray:
        bins, values = headers.steps["bin"][headers.steps["code"] == tokenizer.index[kind, ""]], np.full(count, np.nan)
        values[bins != NO_BIN] = tokenizer.values.draw(bins[bins != NO_BIN], rng.random(np.count_nonzero(bins)))
        return values

    headers.records["age"], headers.records["length"] = drawn("age").round(2), LENGTH_BASE ** drawn("length")
    headers.steps["clock"] = (np.nan_to_num(drawn("clock")).astype(np.int64) * MINUTE)[headers.owners]
    return headers


def cells_of(corpus: Corpus, tokenizer: Tokenizer) -> np.ndarray:
    """Number each timeline's cell: its sex, its decade of age at the start, and its conditions."""
    steps = np.asarray(corpus.steps)
    state = steps["state"][steps["code"] == tokenizer.index["length", ""]]
    decade = np.nan_to_num(corpus.records["age"] // 10, nan=AGE_BANDS).astype(np.int64)
    conditions = state >> OWED_BIT & 2**MAX_CONDITIONS - 1
    return (conditions * (AGE_BANDS + 1) + decade) * 4 + (state >> SEX_BIT & 3)


def cell_shares(cells: np.ndarray, person: np.ndarray) -> dict[int, float]:
    """Return the training set's mix, with cells of too few people pooled, and the pool left out if it has too few."""
    enough = pl.col("person").n_unique().over("cell") >= MIN_PEOPLE
    table = pl.DataFrame({"cell": cells, "person": person})
    table = table.with_columns(cell=pl.when(enough).then("cell").otherwise(POOLED)).filter(enough)
    return dict(table["cell"].value_counts(normalize=True).sort("cell").iter_rows())


def header_weights(headers: Timelines, model: Generator, tokenizer: Tokenizer, shares: dict[int, float]) -> np.ndarray:
    """Weight sampled headers so that they have the training set's mix."""
    cells = cells_of(corpus_of(headers, model.lexicon), tokenizer)
    cells, inverse, counts = np.unique(
        np.where(np.isin(cells, list(shares)), cells, POOLED), return_inverse=True, return_counts=True
    )
    return (np.array([shares.get(cell, 1e-9) for cell in cells]) / counts)[inverse]
