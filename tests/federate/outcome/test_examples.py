from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.federate.outcome.examples import build_examples
from synthehr.federate.outcome.features import SPANS, FeatureLayout, pool_timelines
from synthehr.predict.task import code_task
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of


def pooled_step_by_step(steps, vocab):
    """Return one timeline's row of features, by plain loops over its steps."""
    layout = FeatureLayout.from_vocab(vocab)
    steps = [step for step in steps if step["code"] > 1 and not vocab.is_control(step["code"])]
    slots = {code: slot for slot, code in enumerate(layout.valued_codes)}

    def describe(part):
        counts = np.bincount([step["code"] for step in part], minlength=layout.codes)
        levels = {code: [vocab.bin_middle[s["bin"]] for s in part if s["code"] == code and s["bin"]] for code in slots}
        return counts, {slots[code]: np.array(found) for code, found in levels.items() if found}

    counts, levels = describe(steps)
    values = np.zeros((4, len(slots)))
    for slot, level in levels.items():
        middle = (level[-1] + level.mean()) / 2
        values[:, slot] = middle, (level[-1] - level.mean()) / 2, abs(middle) - 0.7, np.ptp(level) / 2
    row = [counts > 0, np.log1p(counts) / 2, values.ravel()]
    for span in range(SPANS):
        part = [step for at, step in enumerate(steps) if at * SPANS // len(steps) == span]
        counts, levels = describe(part)
        means = [levels[slot].mean() if slot in levels else 0 for slot in range(len(slots))]
        hours = (steps[-1]["clock"] - part[-1]["clock"]) / 3600 if part else 0
        row += [np.log1p(counts) / 2, means, [np.log1p(hours) / 4]]
    return np.concatenate(row)


def test_pooling_equals_a_step_by_step_version(hospital, shared_tokenizer):
    events, vocab = open_cohort(hospital).sample(12).frame(), vocab_arrays_of(shared_tokenizer)
    brief = events.head(2).with_columns(subject_id=pl.lit(10**9, pl.Int64))  # fewer steps than spans
    timelines = encode(pl.concat([events, brief]), shared_tokenizer)
    expected = [pooled_step_by_step(steps, vocab) for steps in np.split(timelines.steps, timelines.offsets[1:-1])]
    assert pool_timelines(timelines, vocab).toarray() == pytest.approx(np.array(expected), abs=1e-5)


def test_nothing_after_the_prediction_time_reaches_the_features(hospital, shared_tokenizer, tmp_path):
    cohort, task = open_cohort(hospital).sample(300), code_task("MEDS_DEATH", "1y")
    whole = build_examples(cohort, shared_tokenizer, task)
    known = pl.col("time").is_null() | (pl.col("time") <= pl.col("prediction_time"))
    cut = cohort.frame().join(whole.table, on="subject_id", maintain_order="left").filter(known)
    write_cohort(tmp_path, [cut], {}, {})
    blind = build_examples(open_cohort(tmp_path), shared_tokenizer, task)
    assert whole.labels.any() and not blind.labels.any()
    assert (whole.features != blind.features).nnz == 0


def test_a_history_with_no_value_and_no_known_code_is_still_an_example(shared_tokenizer, tmp_path):
    times = [datetime(2020, 1, 1) + timedelta(days=day) for day in (0, 5)]
    events = pl.DataFrame({"subject_id": 1, "time": times, "code": ["UNKNOWN", "OUTCOME"]})
    write_cohort(tmp_path, [events.with_columns(numeric_value=pl.lit(None, pl.Float32))], {}, {})
    examples = build_examples(open_cohort(tmp_path), shared_tokenizer, code_task("OUTCOME", "1d"))
    assert examples.labels.tolist() == [True] and np.isfinite(examples.features.data).all()


def test_an_excluded_code_leaves_no_trace(hospital, shared_tokenizer):
    cohort, task = open_cohort(hospital).sample(50), code_task("MEDS_DEATH", "1y")
    labs = np.flatnonzero([name.startswith("LAB") for name in shared_tokenizer.names])
    with_labs, without = (build_examples(cohort, shared_tokenizer, task, prefixes) for prefixes in ([], ["LAB"]))
    assert with_labs.features[:, labs].nnz and not without.features[:, labs].nnz


def test_rare_features_are_counted_in_people(visits):
    few = visits.where(pl.col("person") <= 120)
    dense, kept = few.features.toarray(), few.without_rare_features().features.toarray()
    people = np.array([len(set(few.people[column != 0])) for column in dense.T])
    assert ((people < 11) & ((dense != 0).sum(0) >= 11)).any()
    assert np.array_equal(kept, dense * (people >= 11))
