from pathlib import Path
from types import SimpleNamespace

import polars as pl

from synthehr.cohort.read import ID, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.pipeline.federate import join
from synthehr.pipeline.federate.keygen import make_site_key


def test_under_dp_one_patient_changes_nothing_that_a_site_learns_from_the_others(
    hospital, plan_for, tmp_path, monkeypatch
):
    invited = SimpleNamespace(plan=plan_for(3, epsilon=3), study="study", address=None, certificate=None)
    trained_on = []
    monkeypatch.setattr(join, "load_invitation", lambda path: invited)
    monkeypatch.setattr(join, "SiteClient", lambda plan, train, ledger: trained_on.append(train))
    monkeypatch.setattr(join, "build_client_app", lambda *_: None)
    monkeypatch.setattr(join, "SuperNode", lambda *_: SimpleNamespace(serve=lambda wait: None))
    monkeypatch.setattr(join, "read_versioned", lambda *_: {})
    make_site_key(tmp_path / "site")
    events = open_cohort(hospital).only(range(300)).frame()

    def learned_without(subject):
        write_cohort(tmp_path / "meds", [events.filter(subject != ID)], {})
        join.join_outcomes(Path("invitation.json"), tmp_path / "meds", tmp_path / "site")
        return trained_on[-1]

    everyone = learned_without(-1)
    leaving = int(everyone.people[0])
    others = everyone.where(pl.col("person") != leaving)
    after = learned_without(leaving)
    assert after.table.equals(others.table) and (after.features != others.features).nnz == 0
