import json
import shutil
from unittest import mock

import numpy as np
import polars as pl
import pytest

from synthehr.cohort.hospital import GLUCOSE
from synthehr.conventions import DAY
from synthehr.errors import InputError
from synthehr.model.corpus import build_corpus
from synthehr.pipeline.predict import predict_outcomes
from synthehr.pipeline.query import embed_codes, embed_patients, query
from synthehr.predict.estimates import RISK
from synthehr.predict.labels import true_labels
from synthehr.predict.query import pretrain
from synthehr.predict.query.examples import Queries, draw_times, label_queries
from synthehr.predict.query.model import QueryModelConfig
from synthehr.predict.task import code_task
from synthehr.run.folder import Run
from synthehr.stats.auc import auc
from synthehr.timeline.encode import encode

HOME, DIED = "HOSPITAL_DISCHARGE//HOME", "HOSPITAL_DISCHARGE//DIED"


def test_labels_made_on_the_fly_are_the_true_labels(checkpoint, few_patients):
    tokenizer = checkpoint.tokenizer
    corpus = build_corpus(encode(few_patients, tokenizer), checkpoint.model.vocab)
    times = draw_times(corpus, tokenizer.of_kind("event") * 1.0, 400 * DAY, 300, np.random.default_rng(0))
    records = corpus.records[np.searchsorted(corpus.offsets, times.firsts)]
    at = pl.DataFrame({"subject_id": records["id"].copy(), "prediction_time": (records["origin"] + times.now) * 10**6})
    at = at.cast({"prediction_time": pl.Datetime("us")}).with_columns(start_time="prediction_time")
    codes = np.array([tokenizer.index["event", code] for code in (GLUCOSE, HOME)])
    queries = Queries(codes, members=np.array([[0, 1]]), horizons=np.array([2.0 * DAY]))
    occurs, ends = label_queries(times, queries, stay_ends=np.zeros((0, 1), bool))
    for column, names in enumerate([GLUCOSE, HOME, [GLUCOSE, HOME]]):
        truth = true_labels(few_patients, at, code_task(names, within="2d"), tokenizer.profile)
        assert 0 < truth["boolean_value"].mean() < 1
        assert occurs[:, column, 0].tolist() == truth["boolean_value"].to_list()
        assert (ends[:, 0, 0] & ~occurs[:, column, 0]).tolist() == truth["censored"].to_list()


def test_a_horizon_covers_whole_intervals_and_then_a_share_of_one():
    config = QueryModelConfig(knots=[10, 30], stays=["icu"], detailed=[])
    exposure = config.exposure(np.array([5, 25, 99]))
    assert exposure.tolist() == [[0.5, 1, 1, 0], [0, 0.75, 1, 0], [0, 0, 0, 1]]


def test_risk_rises_with_the_horizon_and_a_set_lies_between_its_likeliest_member_and_their_sum(query_run):
    found = query(
        query_run, codes=[HOME, DIED, [HOME, DIED]], within=["1m", "5h", "3d", "40d", "1y", "99y"], after="60d"
    )
    risk, given, censored = (
        found[c].to_numpy().reshape(-1, 3, 6) for c in (RISK, "given_follow_up", "censoring_probability")
    )
    assert (np.diff(risk) >= 0).all() and (np.diff(given) >= -1e-5).all()
    assert risk[..., 0].mean() < 0.01 < 0.2 < risk[:, 0, -1].mean()
    assert (risk[:, :2].max(1) <= risk[:, 2] + 1e-6).all() and (risk[:, 2] <= risk[:, :2].sum(1) + 1e-6).all()
    assert (given >= risk).all() and censored[..., 0].mean() < 0.05 < 0.3 < censored[:, 1, -1].mean()


def test_queries_beat_chance_at_a_horizon_and_until_a_stay_ends_and_skip_what_is_no_query(query_run):
    result = predict_outcomes(query_run, task="all", method="query", score=False)
    for name in ("ed-admission", "hospital-mortality", "icu-admission"):
        table = result.tables[name]
        assert auc(table["boolean_value"].to_numpy(), table[RISK].to_numpy()) > 0.65
    assert any("`sofa` is no query" in note for note in result.report.notes)
    with pytest.raises(InputError, match="--method futures"):
        predict_outcomes(query_run, task="drg", method="query")


def test_the_embeddings_that_predict_writes_are_those_of_embed_patients(query_run, tmp_path):
    options = {"after": "60d", "method": "query", "score": False}
    predict_outcomes(query_run, code=HOME, within="1y", embeddings=tmp_path / "e.parquet", **options)
    written = pl.read_parquet(tmp_path / "e.parquet")
    returned = embed_patients(query_run, after="60d")
    assert written["embedding"].to_numpy() == pytest.approx(returned["embedding"].to_numpy(), abs=1e-4)
    assert returned["embedding"].n_unique() == returned.height > 300
    assert embed_codes(query_run).filter(code=HOME).height == 1


def test_the_stored_model_is_tied_to_its_generator_budget_and_bytes(query_run, tmp_path):
    run = Run(shutil.copytree(query_run, tmp_path / "run"))
    options = {"task": "ed-admission", "method": "query", "score": False}
    with pytest.raises(InputError, match="--retrain"):
        predict_outcomes(run.path, train_minutes=5, **options)
    (run.private / "query/model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="damaged"):
        predict_outcomes(run.path, **options)
    run.record(model={"id": "another"})
    with mock.patch.multiple(pretrain, _TUNING_BATCHES=1, _BASE_RATE_TIMES=256):
        predict_outcomes(run.path, train_minutes=0.001, **options)
    assert json.loads((run.private / "query/config.json").read_text())["generator"] == "another"
    run.record(privacy={"epsilon": 3, "delta": 1e-5, "unit": "subject"})
    with pytest.raises(InputError, match="differentially private"):
        predict_outcomes(run.path, **options)
