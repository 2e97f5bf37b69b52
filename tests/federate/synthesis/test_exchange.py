import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from synthehr.audit.checks.sites import check_sites
from synthehr.audit.release import verify_release
from synthehr.audit.verdict import Verdict
from synthehr.cohort.read import CODE, ID, TRAIN, open_cohort, sort_events
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis import pack_audit
from synthehr.federate.synthesis.site_verdict import SiteVerdictMessage
from synthehr.generate.pack import read_label, read_pack
from synthehr.generate.settings import Training
from synthehr.generate.train import train_and_calibrate
from synthehr.generate.train.initial_model import continued_generator
from synthehr.messages import read_message, write_message
from synthehr.model.corpus import build_corpus
from synthehr.model.training.optimise import ValidationScore
from synthehr.model.windows import read_windows
from synthehr.pipeline.audit import audit_cohort
from synthehr.pipeline.federate.accept import accept_clearances
from synthehr.pipeline.federate.clear import clear_cohort
from synthehr.pipeline.federate.distil import distil
from synthehr.pipeline.federate.merge import merge_summaries
from synthehr.pipeline.federate.pack import pack_generator
from synthehr.pipeline.federate.summarise import summarise_site
from synthehr.pipeline.generate import train_generator
from synthehr.run.folder import Run
from synthehr.run.manifest import Manifest
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.shared_vocabulary import extend_with_site
from synthehr.timeline.tokenizer import load_tokenizer

CPU = torch.device("cpu")


def read_json(path):
    return json.loads(path.read_text())


def checks_not_passed(report):
    return {check.name: check for check in report.checks if check.verdict is not Verdict.PASS}


def test_a_global_cohort_is_released_only_while_every_site_passes_it(exchange, tmp_path):
    north, south = exchange.north, exchange.south
    run = south.folder / "joint"
    north_verdict = south.folder / "north-verdict.json"
    south.run("generate --data data --run joint --generator global --patients 700")
    assert "COMMON_IN_NORTH" in open_cohort(run / "private/candidate").frame()["code"]
    for site in (north, south):
        shutil.copytree(run / "private/candidate", site.folder / "cohort")
    exchange.at_both_sites("federate clear cohort --out {0}-verdict.json")
    north.send("north-verdict.json", south)

    # With one site's PASS missing, that alone holds the release back.
    south.run("federate accept south-verdict.json --run joint")
    report = audit_cohort(run)
    assert report.verdict is Verdict.INCONCLUSIVE and not (run / "release").exists()
    assert list(checks_not_passed(report)) == ["contributing sites"]
    assert checks_not_passed(report)["contributing sites"].finding.endswith(": north.")

    # With both, every check and control passes under the default policy.
    assert accept_clearances([north_verdict], run) == []
    report = audit_cohort(run)
    assert report.verdict is Verdict.PASS and checks_not_passed(report) == {}
    assert "contributing sites" in {check.name for check in report.checks}
    assert verify_release(run / "release").problems == []
    assert open_cohort(run / "release").frame().equals(open_cohort(north.folder / "cohort").frame())

    # A later FAIL from a site bars the model and withdraws the release, without another audit.
    failed_run = shutil.copytree(run, tmp_path / "failed")
    passed = read_message(north_verdict, SiteVerdictMessage, "clearance")
    write_message(tmp_path / "fail.json", replace(passed, verdict=Verdict.FAIL))
    accept_clearances([tmp_path / "fail.json"], failed_run)
    assert passed.model in Run(failed_run).manifest().barred
    assert not (failed_run / "release").exists()

    # A PASS does not carry over to another sample.
    south.run("generate --run joint --patients 50 --seed 1")
    with pytest.raises(InputError, match=r"site north .* not about the present candidate"):
        accept_clearances([north_verdict], run)


def test_pack_audits_a_sample_ten_times_the_training_split(exchange, tmp_path, monkeypatch):
    def report_size(run, folder, request):
        raise InputError(f"asked for {request.patients} patients")

    run = shutil.copytree(exchange.north.folder / "synthehr-run", tmp_path / "run")
    monkeypatch.setattr(pack_audit, "write_synthetic", report_size)
    with pytest.raises(InputError, match="asked for 7000 patients"):
        pack_generator(tmp_path / "pack", run)


def test_what_leaves_a_site_holds_no_patient_and_no_rare_code(exchange):
    coordinator = exchange.coordinator.folder
    assert {file.name for file in (coordinator / "south-pack").iterdir()} == {
        "model.safetensors", "tokenizer.json", "config.json", "pack.json",
    }  # fmt: skip
    assert not any("RARE_EVERYWHERE" in file.read_text() for file in coordinator.rglob("*.json"))
    knows = {
        name: "COMMON_IN_NORTH" in (coordinator / name).read_text()
        for name in ("north.json", "shared.json", "south.json", "south-pack/tokenizer.json")
    }
    assert list(knows.values()) == [True, True, False, False]
    (own,) = read_label(coordinator / "south-pack").contributions
    assert own.verdict is Verdict.PASS and {"calibrated loss", "copied records"} <= {c["name"] for c in own.checks}
    assert read_json(coordinator / "global/config.json")["patients"] == 2 * 693  # 700, down to a multiple of 11


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def relabel(pack, **changes):
    write_message(pack / "pack.json", replace(read_label(pack), **changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda pack: flip_a_bit(pack / "model.safetensors"), r"site south .* damaged model\.safetensors"),
        (lambda pack: (pack / "config.json").unlink(), r"site south .* damaged config\.json"),
        (lambda pack: flip_a_bit(pack / "pack.json"), r"site south .* damaged"),
        (lambda pack: (pack / "pack.json").write_text("{"), r"south-pack.* damaged"),
        (lambda pack: (pack / "pack.json").write_text('{"format_version": 99}'), "newer"),
        (lambda pack: relabel(pack, tokenizer="another"), r"site south .* another tokenizer"),
        (lambda pack: relabel(pack, contributions=[]), r"site south .* passed no audit"),
        (lambda pack: relabel(pack, site="north"), "north has two packs"),
    ],
)
def test_a_bad_pack_is_refused_by_name(exchange, tmp_path, spoil, message):
    coordinator = exchange.coordinator.folder
    pack = shutil.copytree(coordinator / "south-pack", tmp_path / "south-pack")
    spoil(pack)
    with pytest.raises(InputError, match=message):
        distil([coordinator / "north-pack", pack], coordinator / "shared.json", tmp_path / "global")
    assert not (tmp_path / "global").exists()


def test_merging_survives_other_line_endings_and_overwrites_nothing(exchange, tmp_path):
    coordinator = exchange.coordinator.folder
    (tmp_path / "north.json").write_bytes((coordinator / "north.json").read_bytes().replace(b"\n", b"\r\n"))
    summaries = [coordinator / "south.json", tmp_path / "north.json"]
    assert (
        merge_summaries(summaries, tmp_path / "again.json").read_bytes() == (coordinator / "shared.json").read_bytes()
    )
    with pytest.raises(InputError, match="already exists"):
        merge_summaries(summaries, tmp_path / "north.json")
    with pytest.raises(InputError, match="is no summary"):
        merge_summaries([coordinator / "shared.json"], tmp_path / "other.json")


def test_an_overfitted_generator_cannot_be_packed(exchange, tmp_path, monkeypatch):
    class Blind(train_and_calibrate.MemorisationWatch):
        def __call__(self):
            return ValidationScore(0.0) if self.reference_losses else super().__call__()

    real = open_cohort(exchange.north.folder / "data")
    few = pl.concat([real.split(TRAIN).subjects.head(100), real.split("tuning", "held_out").subjects.head(250)])
    write_cohort(tmp_path / "data", [real.only(few["subject_id"]).frame()], {}, splits=few.select(ID, "split"))
    pretrain = train_and_calibrate.pretrain
    monkeypatch.setattr(train_and_calibrate, "MemorisationWatch", Blind)
    monkeypatch.setattr(train_and_calibrate, "pretrain", lambda *given: pretrain(*given[:4], epochs=40))
    shared = exchange.north.folder / "shared.json"
    train_generator(
        tmp_path / "run", Training(tmp_path / "data", tokenizer=shared, size=1, train_minutes=1), device="cpu"
    )
    packed = pack_generator(tmp_path / "pack", tmp_path / "run", site="careless")
    assert packed.verdict is Verdict.FAIL and packed.path is None and not (tmp_path / "pack").exists()


def test_a_site_fails_a_cohort_that_copies_its_patients_and_that_bars_the_model(exchange, tmp_path):
    run = shutil.copytree(exchange.north.folder / "synthehr-run", tmp_path / "run")
    (pack,) = read_json(run / "private/manifest.json")["packed"]
    copied = open_cohort(run / "private/real").split(TRAIN).sample(200).frame().with_columns(ID + 10**12)
    write_cohort(tmp_path / "cohort", [copied], {"synthehr": {"model": "joint", "packs": [pack]}})
    clearance, _ = clear_cohort(tmp_path / "cohort", tmp_path / "verdict.json", run)
    assert clearance.verdict is Verdict.FAIL
    assert "joint" in Run(run).manifest().barred
    manifest = Manifest(model={"id": "joint"}, sources={"packs": {pack: "north"}}, clearances=[vars(clearance)])
    assert [check.verdict for check in check_sites(manifest, {}, {"another": "cohort"})] == [Verdict.FAIL]
    assert [check.verdict for check in check_sites(Manifest(), {"packs": [pack]}, {})] == [Verdict.INCONCLUSIVE]


@pytest.fixture(scope="module")
def newcomer(exchange, tmp_path_factory):
    """South's patients, some with a code that the federation has never seen."""
    real = open_cohort(exchange.south.folder / "data")
    folder = tmp_path_factory.mktemp("newcomer")
    events = real.frame()
    lasts = events.unique("subject_id", keep="last", maintain_order=True).head(50)
    events = sort_events(pl.concat([events, lasts.with_columns(code=pl.lit("A//LOCAL//CODE"))]))
    write_cohort(folder, [events], {}, splits=real.subjects.select(ID, "split"))
    return folder


def test_adding_local_codes_changes_no_forecast_and_rare_codes_stay_out(exchange, newcomer):
    start = read_pack(exchange.south.folder / "global", CPU)
    own = open_cohort(newcomer).split(TRAIN)
    extension = extend_with_site(start.tokenizer, own)
    assert {"A//LOCAL//CODE", "COMMON_IN_NORTH"} <= set(extension.tokenizer.names)
    (kept,) = extension.withhold_rare(own.batches())
    assert "COMMON_IN_NORTH" in own.frame()["code"] and "COMMON_IN_NORTH" not in kept["code"]
    assert kept.filter(CODE == "MEDS_BIRTH").height == len(own)

    events = kept.filter(CODE.is_in([*start.tokenizer.names, "MEDS_BIRTH"])).filter(ID == ID.max())
    forecasts = []
    train = build_corpus(encode(kept, extension.tokenizer), vocab_arrays_of(extension.tokenizer))
    for model, tokenizer in (
        (start.model, start.tokenizer),
        (continued_generator(start, extension.tokenizer, train), extension.tokenizer),
    ):
        corpus = build_corpus(encode(events, tokenizer), model.vocab)
        windows = read_windows(corpus, np.array([0]), corpus.offsets[1:] - 1, np.array([False]), model.vocab, CPU)
        logits = model.eval().forecast(windows).code.logits
        forecasts.append(logits[..., [tokenizer.index[key] for key in start.tokenizer.index]].clamp(min=-99))
    assert torch.allclose(*forecasts, atol=1e-3)


def test_training_mixes_cohorts_and_remembers_who_is_behind_them(exchange, newcomer, tmp_path):
    south, run = exchange.south.folder, tmp_path / "run"
    strangers = (
        open_cohort(south / "data").sample(100).frame().with_columns(CODE.replace("GENDER//F", "SYNTHETIC_ONLY"))
    )
    write_cohort(tmp_path / "unaudited", [strangers], {})
    synthetic = [tmp_path / "unaudited", south / "south-pack"]
    train_generator(
        run, Training(newcomer, start_from=south / "global", synthetic=synthetic, train_minutes=0.005), device="cpu"
    )
    names = load_tokenizer(run / "private/model/tokenizer.json").names
    manifest = Run(run).manifest()
    assert "A//LOCAL//CODE" in names and "SYNTHETIC_ONLY" not in names
    assert read_json(run / "private/model/config.json")["patients"] == 700
    verdicts = {check.name: check.verdict for check in check_sites(manifest, {}, {})}
    assert verdicts == {"contributing sites": Verdict.INCONCLUSIVE, "synthetic training data": Verdict.INCONCLUSIVE}
    with pytest.raises(InputError, match="no generator of a shared tokenizer"):
        pack_generator(tmp_path / "pack", run, site="south")


def test_a_site_that_sent_a_summary_cannot_claim_a_privacy_budget(exchange, tmp_path):
    summarise_site("south", tmp_path / "summary.json", tmp_path / "run", Training(exchange.south.folder / "data"))
    with pytest.raises(InputError, match="no privacy budget"):
        train_generator(tmp_path / "run", Training(epsilon=8))
