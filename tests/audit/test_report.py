"""The page that a steward passes on."""

import os
import re
import shutil
import subprocess
from dataclasses import replace

import polars as pl
import pytest

from synthehr.audit import canaries
from synthehr.audit.policy import load_policy
from synthehr.cohort.read import ID
from synthehr.pipeline.audit import audit_cohort
from synthehr.report.audit import smallest_leaks

MARKUP = "<script>document.title='ran'</script>"
RARE = "DIAGNOSIS//ONE_OF_A_KIND"


@pytest.fixture(scope="module")
def failed_run(case, tmp_path_factory):
    """An audit of a cohort with one copied patient, who has a rare code. Every patient has a code that is markup."""
    target = canaries.with_event(case.long_record(case.members), RARE)
    first = 7_654_321_000
    events = canaries.with_event(pl.concat([case.real.frame(), target]).unique(), MARKUP).with_columns(
        ID % 10**6 + first
    )
    real = case.write(events, splits=case.splits.with_columns(ID % 10**6 + first))
    synthetic = case.write(canaries.with_event(pl.concat([case.stand_in, target.with_columns(-ID - 1)]), MARKUP))
    policy = load_policy().model_copy(update={"sensitive_codes": [MARKUP, RARE]})
    run = tmp_path_factory.mktemp("runs") / "run"
    audit_cohort(run, real=real.root, synthetic=synthetic.root, policy=policy)
    return run


def test_a_fail_names_no_patient_rare_code_or_small_count(failed_run):
    for name in ("audit.json", "audit.html"):
        text = (failed_run / "report" / name).read_text(encoding="utf-8")
        assert "whole or in part: fewer than 11" in text
        assert not re.search(f"{RARE}|7654[0-9]{{6}}", text)
    assert (failed_run / "private/rare_codes.txt").read_text().count(RARE) == 1
    assert re.search("7654[0-9]{6}", (failed_run / "private/matches.csv").read_text())


def test_the_page_renders_in_a_browser_with_codes_as_text(failed_run, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    page = (failed_run / "report/audit.html").as_uri()
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path}", page]
    shown = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout
    assert '<strong id="verdict">FAIL</strong>' in shown
    assert "&lt;script&gt;" in shown
    assert "<script" not in shown
    assert re.findall(r'(?:src|href)="(.{14})', shown) == ["data:image/png"]


def test_the_smallest_leak_is_not_claimed_for_records_on_which_it_was_missed(released):
    sensitivity = released[1].sensitivity | {"copies_caught": {canaries.WHOLE_SHORT: 0.3}}
    assert "about 30% were found" in " ".join(smallest_leaks(replace(released[1], sensitivity=sensitivity)))
