"""Headers: who a patient is and how the record turns out. They are sampled first, so that quotas can choose them."""

import numpy as np
import polars as pl

from synthehr.conventions import MIN_PEOPLE, MINUTE
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.step import SamplingParams
from synthehr.model.corpus import Corpus, corpus_of
from synthehr.model.generator import Generator
from synthehr.timeline.tokenizer import LENGTH_BASE, Tokenizer
from synthehr.timeline.tokens import RECORD, STEP, Timelines
from synthehr.timeline.vocab_arrays import AGE_BANDS, END, MAX_CONDITIONS, NO_BIN, OWED_BIT, SEX_BIT, VocabArrays

POOLED = -1  # the cell that stands for all the small ones
_AN_OUTCOME = 2**MAX_CONDITIONS * (AGE_BANDS + 1) * 4  # the cells below this hold any outcome


def sample_headers(model: Generator, tokenizer: Tokenizer, count: int, temperature: float, seed: int) -> Timelines:
    """Return prompts that are whole but for their ids and origins."""
    steps, records = np.zeros(count, STEP), np.zeros(count, RECORD)
    steps["gap"], records["steps"] = END, 1
    rules = SamplingParams(temperature, stop=tokenizer.of_kind("length"))
    headers, rng = sample_all(model, Prompts(Timelines(steps, records)), rules, seed), np.random.default_rng(seed)

    def drawn(kind: str) -> np.ndarray:
        bins, values = headers.steps["bin"][headers.steps["code"] == tokenizer.index[kind, ""]], np.full(count, np.nan)
        values[bins != NO_BIN] = tokenizer.values.draw(bins[bins != NO_BIN], rng.random(np.count_nonzero(bins)))
        return values

    headers.records["age"], headers.records["length"] = drawn("age").round(2), LENGTH_BASE ** drawn("length")
    headers.steps["clock"] = (np.nan_to_num(drawn("clock")).astype(np.int64) * MINUTE)[headers.owners]
    return headers


def cells_of(corpus: Corpus, lexicon: VocabArrays[np.ndarray]) -> np.ndarray:
    """Number each timeline's cell: its sex, its decade of age at the start, its conditions and its outcome."""
    steps = np.asarray(corpus.steps)
    state = steps["state"][steps["code"] == lexicon.first_event - 1]  # the header's last step
    decade = np.nan_to_num(corpus.records["age"] // 10, nan=AGE_BANDS).astype(np.int64)
    conditions = state >> OWED_BIT & 2**MAX_CONDITIONS - 1
    outcome = Timelines(corpus.steps, corpus.records).outcomes(lexicon)
    return outcome * _AN_OUTCOME + (conditions * (AGE_BANDS + 1) + decade) * 4 + (state >> SEX_BIT & 3)


def cell_shares(cells: np.ndarray, person: np.ndarray, min_people: int = MIN_PEOPLE) -> dict[int, float]:
    """Return the training set's mix. A cell of too few people loses its outcome, and then is pooled.

    A pool of too few joins the largest cell. Were it left out, the other cells would give its count by subtraction.
    """
    cell = pl.col("cell")
    enough = pl.col("person").n_unique().over("cell") >= min_people
    table = pl.DataFrame({"cell": cells, "person": person})
    without_outcome = cell % _AN_OUTCOME
    largest = cell.filter("enough").mode().min().fill_null(POOLED)
    for instead in (without_outcome, POOLED, largest):
        table = table.with_columns(enough=enough).with_columns(cell=pl.when("enough").then(cell).otherwise(instead))
    return dict(table["cell"].value_counts(normalize=True).sort("cell").iter_rows())


def header_weights(headers: Timelines, lexicon: VocabArrays[np.ndarray], shares: dict[int, float]) -> np.ndarray:
    """Weight sampled headers so that they have the training set's mix."""
    cells = cells_of(corpus_of(headers, lexicon), lexicon)
    choices = [cells, cells % _AN_OUTCOME]
    cells = np.select([np.isin(choice, list(shares)) for choice in choices], choices, POOLED)
    cells, inverse, counts = np.unique(cells, return_inverse=True, return_counts=True)
    return (np.array([shares.get(cell, 1e-9) for cell in cells]) / counts)[inverse]
