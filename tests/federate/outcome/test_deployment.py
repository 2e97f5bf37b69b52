"""Real servers and sites, all on loopback."""

import json
import re
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import polars as pl
import pytest

from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.federate.outcome.client import SiteClient, build_client_app
from synthehr.federate.outcome.invitation import load_invitation
from synthehr.federate.outcome.plan import Federation, load_classifier
from synthehr.federate.outcome.state import load_round_state
from synthehr.federate.outcome.transport.keys import load_private_key, load_public_key, make_certificate
from synthehr.federate.outcome.transport.superlink import run_superlink
from synthehr.federate.outcome.transport.supernode import SuperNode
from synthehr.pipeline.federate.coordinate import coordinate_outcomes
from synthehr.pipeline.federate.join import join_outcomes
from synthehr.pipeline.federate.keygen import make_site_key
from synthehr.predict.task import load_task

SITES = ("a", "b", "c")


@pytest.fixture
def folder(tmp_path, hospital, shared_tokenizer, monkeypatch):
    """Three hospitals with their keys, a stranger with a key, and the shared tokenizer."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    cohort = open_cohort(hospital)
    events = cohort.frame()
    for number, name in enumerate(SITES):
        own = pl.col("subject_id") % 3 == number
        write_cohort(tmp_path / f"{name}-meds", [events.filter(own)], {}, {}, cohort.subjects.filter(own))
    for name in (*SITES, "stranger"):
        make_site_key(tmp_path / name)
    shared_tokenizer.save(tmp_path / "tokenizer.json")
    return tmp_path


def coordinate(folder, sites=SITES, federation=None, **options):
    options = {"tokenizer": folder / "tokenizer.json", "listen": "127.0.0.1:0", "wait": 0} | options
    keys = [folder / name / "site.pub" for name in sites]
    return coordinate_outcomes(load_task("ed-admission"), keys, folder / "out", federation, **options)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_port_serves_registered_sites_and_nothing_else(folder, plan_for, visits):
    certificate, other = (make_certificate(folder / name, "127.0.0.1") for name in ("tls.pem", "other.pem"))
    app = build_client_app(SiteClient(plan_for(3), visits))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        run_superlink(listener, folder / "tls.pem", {"a": load_public_key(folder / "a/site.pub")}) as grid,
    ):
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(InputError, match="not registered"):
            SuperNode(address, certificate, load_private_key(folder / "stranger"), app).serve(10)
        with pytest.raises(InputError, match="lacks the invitation's certificate"):
            SuperNode(address, other, load_private_key(folder / "a"), app).serve(10)
        with httpx.Client(base_url=f"https://{address}", verify=ssl.create_default_context(cadata=certificate)) as web:
            for path in ("/v1/control/register-node", "/v1/control/start-run", "/v1/runtime/acquire-task", "/docs"):
                assert web.post(path).status_code == 404
        assert not list(grid.get_node_ids())


def test_sites_and_coordinator_end_with_the_same_model(folder):
    federation, invitation = Federation(rounds=1, local_steps=5, secure=False), folder / "out/invitation.json"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(coordinate, folder, SITES[:2], federation, wait=60, timeout=60)
        wait_for(lambda: invitation.exists() or running.done())
        joined = [pool.submit(join_outcomes, invitation, folder / f"{n}-meds", folder / n, wait=5) for n in SITES[:2]]
        own, report = joined[0].result(), running.result()
    assert report["sites"][str(folder / "a/site.pub")]["auc"] == round(own["scores"]["auc"]["value"], 3) > 0.7
    models = (
        load_classifier(path)[1].weights() for path in (folder / "out" / report["model"], folder / "a" / own["model"])
    )
    assert (next(models) == next(models)).all()
    assert coordinate(folder, SITES[:2], federation) == report


def test_a_study_keeps_its_invitation_and_its_options(folder):
    invitations = []
    for _ in range(2):
        with pytest.raises(InputError, match="Only 0 of 3 sites"):
            coordinate(folder, listen=invitations[0].address if invitations else "127.0.0.1:0")
        invitations.append(load_invitation(folder / "out/invitation.json"))
    assert invitations[0] == invitations[1] and invitations[0].plan.task == load_task("ed-admission")
    assert all(
        path.stat().st_mode & 0o077 == 0 for path in (folder / "out/private/tls.pem", folder / "a/private/site.key")
    )
    with pytest.raises(InputError, match="other options"):
        coordinate(folder, federation=Federation(rounds=7))
    with pytest.raises(InputError, match="exceeds --epsilon 3"):
        join_outcomes(folder / "out/invitation.json", folder / "a-meds", folder / "a", epsilon=3, wait=0)


def test_a_larger_delta_does_not_slip_under_a_sites_epsilon(folder):
    with pytest.raises(InputError, match="Only 0 of 3 sites"):
        coordinate(folder, federation=Federation(epsilon=3, delta=1e-3, rounds=1, local_steps=1))
    with pytest.raises(InputError, match="exceeds --epsilon 3"):
        join_outcomes(folder / "out/invitation.json", folder / "a-meds", folder / "a", epsilon=3, wait=0)


def test_a_bad_setting_stops_the_coordinator_before_it_listens(folder, trained_run):
    with pytest.raises(InputError, match="same key"):
        coordinate(folder, ("a", "b", "a"))
    with pytest.raises(InputError, match="no address"):
        coordinate(folder, listen="127.0.0.1")
    with pytest.raises(InputError, match="without DP"):
        coordinate(folder, federation=Federation(network="transformer"), tokenizer=None, pretrained=trained_run)
    with pytest.raises(InputError, match="no site's public key"):
        load_public_key(folder / "a/private/site.key")
    assert not (folder / "out/invitation.json").exists()


@pytest.fixture
def start(folder):
    """Start a `synthehr federate` command as a process of its own."""
    started = []

    def launch(name, *arguments):
        with (folder / f"{name}.log").open("w") as log:
            command = [Path(sys.executable).with_name("synthehr"), "federate", *arguments]
            started.append(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_three_site_processes_outlast_a_stranger_a_killed_site_and_a_killed_coordinator(folder, start):
    def log(name):
        return (folder / f"{name}.log").read_text()

    def join(name, data):
        return start(
            name, "join", "out/invitation.json", "--data", f"{data}-meds", "--site-folder", name, "--epsilon", "8"
        )

    def latest_round(name):
        ledgers = list((folder / name).glob("private/*/ledger.safetensors"))
        return load_round_state(ledgers[0])[1]["round"] if ledgers else -1

    options = ["--task", "ed-admission", "--tokenizer", "tokenizer.json", "--out", "out", "--rounds", "6"]
    options += ["--epsilon", "8", *(f"--site-key={name}/site.pub" for name in SITES)]
    options += ["--timeout", "60"]  # if site c dies while it uploads a reply, the coordinator waits this long for it
    coordinator = start("first", "coordinate", *options, "--listen", "127.0.0.1:0")
    wait_for((folder / "out/invitation.json").exists)
    sites, stranger = {name: join(name, name) for name in SITES}, join("stranger", "a")

    # Site c has shared its keys for round 1 once any site has final_weights for it, so it dies in mid-round.
    wait_for(lambda: any(latest_round(name) >= 1 for name in SITES))
    sites["c"].kill()
    assert stranger.wait(180) == 2 and "not registered" in log("stranger")
    wait_for(lambda: "Round 3 of 6" in log("first"))
    assert "c/site.pub gave no usable answer" in log("first")

    coordinator.kill()
    assert coordinator.wait() != 0
    address = load_invitation(folder / "out/invitation.json").address
    assert start("second", "coordinate", *options, "--listen", address).wait(180) == 0, log("second")
    assert re.search("Resuming after round [3-5]", log("second")) and "Round 2 of" not in log("second")
    assert [sites[name].wait(60) for name in "ab"] == [0, 0]

    report = json.loads((folder / "out/outcome.json").read_text())
    assert report["rounds"] == 6 and 7.9 < report["epsilon"] <= 8 and report["megabytes"] > 0
    assert report["sites"] == {"a/site.pub": {}, "b/site.pub": {}, "c/site.pub": None}  # under DP, no scores are sent
    own = json.loads(next((folder / "a").glob("outcome-*.json")).read_text())
    assert own["scores"]["auc"]["value"] > 0.7 and own["epsilon"] == report["epsilon"]
