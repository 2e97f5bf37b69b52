from datetime import timedelta

import polars as pl
import pytest
from typer.testing import CliRunner

from synthehr.cli.main import app
from synthehr.cohort.profile import is_code, load_profile
from synthehr.cohort.read import ID, TIME
from synthehr.errors import InputError
from synthehr.pipeline.explain import explain
from synthehr.pipeline.what_if import what_if
from synthehr.predict.labels import task_labels
from synthehr.predict.task import load_task


@pytest.fixture(scope="module")
def stay(held_out):
    """A first stay that reaches intensive care after half a day."""
    labels = task_labels(held_out.frame(), load_task("icu-admission"), load_profile()).unique(
        "subject_id", keep="first"
    )
    return (
        labels.filter(pl.col("outcome_time") > pl.col("start_time") + timedelta(hours=12)).sort(ID).row(0, named=True)
    )


def test_a_risk_is_retired_when_its_event_happens_while_others_go_on(run, stay):
    found = explain(run, subject=stay["subject_id"], task=["hospital-mortality", "icu-admission"], stay=1, futures=4)
    mortality, icu = found.courses
    assert found.began == stay["start_time"] == icu.risks["prediction_time"].min()
    assert icu.risks["prediction_time"].max() < icu.happened == stay["outcome_time"]
    assert mortality.risks["prediction_time"].max() >= icu.happened
    assert icu.influences.height and (icu.influences["latest"] <= icu.peak).all()


def test_the_page_is_private_and_keeps_the_users_text_as_text(run, stay, tmp_path):
    (tmp_path / "t.toml").write_text('name = "<b>$x$"\nstart = "@hospital.start"\noutcome = "SOFA"\nwithin = "2d"')
    options = ["--subject", str(stay["subject_id"]), "--task", str(tmp_path / "t.toml"), "--futures", "3"]
    out = tmp_path / "page.html"
    assert not CliRunner().invoke(app, ["explain", "--run", str(run), *options, "--out", str(out)]).exit_code
    page = out.read_text()
    assert "&lt;b&gt;$x$" in page and "<b>$x$" not in page and "associations" in page
    assert out.stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="passed on"):
        explain(run, subject=stay["subject_id"], out=run / "report/page.html")


def test_what_if_equals_really_deleting_the_events_as_the_random_numbers_are_the_same(run, stay, held_out, as_meds):
    options = {"subject": stay["subject_id"], "at": stay["start_time"], "task": "icu-admission", "futures": 10}
    found = what_if(run, without="LAB", **options)
    events = held_out.only([stay["subject_id"]]).frame()
    deleted = what_if(run, data=as_meds(events.filter(~is_code("LAB"))), without="GENDER", **options)
    assert found.events == events.filter(is_code("LAB"), stay["start_time"] >= TIME).height
    assert found.risk != found.risk_without == pytest.approx(deleted.risk, abs=1e-4)
    assert found.low < found.effect == pytest.approx(found.risk - found.risk_without, abs=1e-4)
    with pytest.raises(InputError, match="selects no event"):
        what_if(run, without=stay["start_time"] < TIME, **options)


def test_an_unknown_subject_or_stay_is_refused(run, stay):
    for options in ({"subject": -5}, {"subject": 10**30}, {"subject": stay["subject_id"], "stay": 99}):
        with pytest.raises(InputError, match=r"subject_id|--stay"):
            explain(run, **options)
