"""Write `format-1/`: what synthehr 0.1.0 stored, and the figures that it computed from those files.

This runs under commit ce07632, not under the present code. With that commit unpacked in OLD:

    ln -s ../cli OLD/synthehr/cli
    PYTHONPATH=OLD python tests/stored/make_format_1.py NEW_FOLDER

Never make the fixtures again to mend a test: users hold files like them. A new format gets a folder of its own.

All the records are of the simulated hospital. To save room the HTML reports are left out, and a large file that occurs
several times is kept once: `copies.json` says where else it belongs.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import synthehr
from synthehr.generate.trained import load_trained
from synthehr.model.corpus import corpus_of
from synthehr.model.likelihood import timeline_losses
from synthehr.timeline.encode import encode

EXCLUDED = ["DRG", "MEDICATION", "PROCEDURE"]  # fewer codes make smaller weights
QUERY = {"codes": ["MEDS_DEATH", ["SOFA", "ICU_ADMISSION"]], "within": ["30d", "1y"], "after": "24h", "split": "train"}


def make() -> None:
    synthehr.write_hospital(Path("meds"), 1200)
    synthehr.write_hospital(Path("patients"), 20, seed=1)

    synthehr.summarise_site("north", "north.json", "run", synthehr.Training(data="meds", exclude_code=EXCLUDED))
    synthehr.merge_summaries(["north.json"], "shared.json")
    synthehr.train_generator("run", synthehr.Training(tokenizer="shared.json", size=1, train_minutes=0.5))
    packed = synthehr.pack_generator("pack", "run")
    assert packed.path, packed.checks
    synthehr.generate_cohort("run", request=synthehr.Request(patients=150))
    report = synthehr.audit_cohort("run")
    assert report.release, report.checks
    synthehr.embed_codes("run", train_minutes=0.1)  # trains the query model

    private = synthehr.Training(data="meds", exclude_code=EXCLUDED, epsilon=20, size=1, train_minutes=0.9)
    synthehr.train_generator("private-run", private)

    task = synthehr.outcome_task(code=["ICU_ADMISSION"], after="24h")
    federation = synthehr.Federation(rounds=3)
    synthehr.simulate_outcomes("meds", task, "study", 3, federation, tokenizer="shared.json", exclude_code=EXCLUDED)
    shutil.move("study/private/fedavg", "outcome-model")
    for folder in ("meds", "study"):
        shutil.rmtree(folder)


def losses(run: str) -> list[float]:
    trained = load_trained(Path(run, "private/model"), torch.device("cpu"))
    corpus = corpus_of(encode(synthehr.open_cohort("patients").frame(), trained.tokenizer), trained.model.lexicon)
    return timeline_losses(trained.model, corpus, np.arange(len(corpus)), 100)[0].round(6).tolist()


def record() -> None:
    answers = synthehr.query("run", data="patients", **QUERY)
    scores = synthehr.score_outcomes("outcome-model", "patients", "risks.parquet")
    Path("risks.parquet").unlink()
    recorded = {
        "losses": {run: losses(run) for run in ("run", "private-run")},
        "epsilon": json.loads(Path("private-run/private/manifest.json").read_text())["privacy"]["epsilon"],
        "query": QUERY,
        "answers": answers.drop("prediction_time", "within").to_dict(as_series=False),
        "scores": scores.select("subject_id", "predicted_boolean_probability").to_dict(as_series=False),
    }
    Path("recorded.json").write_text(json.dumps(recorded) + "\n")


def shrink() -> None:
    for unread in [*Path().rglob("*.html"), *Path().rglob("*.lock")]:
        unread.unlink()
    first: dict[bytes, str] = {}
    copies = {}
    for file in sorted(file for file in Path().rglob("*") if file.is_file() and file.stat().st_size > 5000):
        name = file.as_posix()
        if (original := first.setdefault(file.read_bytes(), name)) != name:
            copies[name] = original
            file.unlink()
    Path("copies.json").write_text(json.dumps(copies, indent=1) + "\n")


if __name__ == "__main__":
    torch.cpu._is_avx512_bf16_supported = lambda: False  # float32 gives the same figures on every CPU
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        make()
        record()
        shrink()
