import json

import polars as pl
import pytest

from synthehr.cohort.hospital import write_hospital
from synthehr.cohort.read import TRAIN, open_cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis.study_arms import ARMS
from synthehr.federate.synthesis.study_score import TaskMetric, overall_scores
from synthehr.federate.synthesis.study_sites import split_into_sites
from synthehr.federate.synthesis.study_tasks import choose_study_tasks
from synthehr.generate.settings import Training
from synthehr.pipeline.federate.study import study
from synthehr.stats.bootstrap import Estimate


def around(value, error):
    return Estimate(value, value - 1.96 * error, value + 1.96 * error)


def test_the_overall_score_follows_a_worked_example():
    """Rescaled, a scores 1 with σ = 0.1 and 0 with σ = 0.2: weights of 100 and 25."""
    metrics = [
        TaskMetric("death", "auroc", {"a": around(0.9, 0.02), "b": around(0.7, 0.02)}, None),
        TaskMetric("stay", "mae", {"a": around(3, 0.2), "b": around(2, 0.2)}, None),
        TaskMetric("tie", "auroc", {"a": around(0.5, 0.1), "b": around(0.5, 0.1)}, None),
    ]
    scores = overall_scores(metrics)
    assert (scores["a"].value, scores["b"].value) == (0.8, 0.2)
    assert scores["a"].high - scores["a"].value == pytest.approx(1.96 / 125**0.5, abs=1e-4)


def test_random_sites_have_the_published_sizes(hospital):
    cohort = open_cohort(hospital)
    sites = {
        name: set(site.split(TRAIN).subjects["person"]) for name, site in split_into_sites(cohort, None, 0).items()
    }
    assert [len(site) / cohort.split(TRAIN).people for site in sites.values()] == pytest.approx(
        [0.8, 0.2, 0.1], abs=0.002
    )
    assert sites["little"] < sites["small"] and not sites["big"] & sites["small"]


def test_sites_split_by_a_code_share_none_of_its_groups(hospital):
    sites = split_into_sites(open_cohort(hospital), "GENDER//", 0)
    big, small = ({code for code in sites[n].frame()["code"].unique() if "GENDER" in code} for n in ("big", "small"))
    assert big and small and not big & small
    with pytest.raises(InputError, match="two different codes"):
        split_into_sites(open_cohort(hospital), "GENDER//F", 0)


def test_a_study_takes_named_tasks_and_one_task_for_each_code():
    def names(task=(), code=(), after=None, within=None):
        return [chosen.name for chosen in choose_study_tasks(task, code, after, within)]

    assert {"drg", "hospital-mortality"} < set(names())
    assert names(["drg"]) == ["drg"]
    assert len(names(code=["A", "B", "A"], after="1d")) == 2
    assert names(["drg"], ["A"], "1d") == ["drg", *names(code=["A"], after="1d")]
    for incomplete in ({"code": ["A"]}, {"after": "1d"}, {"within": "1d"}):
        with pytest.raises(InputError, match="go together"):
            names(**incomplete)


@pytest.mark.slow
def test_a_study_writes_its_table_and_chart(tmp_path):
    write_hospital(tmp_path / "data", 1500)
    training = Training(tmp_path / "data", size=1, train_minutes=0.2)
    report = study(tmp_path / "out", training, task=["hospital-mortality", "icu-admission", "drg", "sofa"], futures=2)
    assert {file.name for file in tmp_path.iterdir()} == {"data", "out"}
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {".json", ".csv", ".png", ".html"}
    table = pl.read_csv(tmp_path / "out/study.csv")
    assert set(table["arm"]) == set(ARMS) and set(table["model"]) == {"futures", "boosting"}
    assert table.filter(model="boosting", arm="big", figure="AUC: icu-admission")["value"].item() > 0.55
    assert json.loads((tmp_path / "out/study.json").read_text())["bytes_sent"] == report.bytes_sent
    assert report.bytes_sent["big"]["pack"] > report.bytes_sent["big"]["summary"] > 0
