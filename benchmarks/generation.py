"""Training and sampling speed through the commands, beside transformers' `generate` and an earlier commit.

    python -m benchmarks.generation [MEDS ...] [--codes 50 16000 64000] [--before ce07632] [--minutes 0.85]

Each version trains a model of its own, of one --size, and samples from it. Sampling is timed from the loaded model to
MEDS on disk. transformers writes tokens to memory, from a model of our model's shape with random weights.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.sampling import time_transformers_generate
from benchmarks.vocabularies import write_vocabulary_cohort

ROOT = Path(__file__).parents[1]
BATCHES = [256, 512]  # that transformers is tried at
LARGE_VOCABULARY = 4000  # tokens, above which its logits take nearly all the time, and a short trial is enough
# Versions that do not ask torch which instructions it may use are told, so that they act as on a CPU without bfloat16.
COMMAND = """
import sys, torch
if torch.backends.cpu.get_cpu_capability() == "AVX2":
    torch.cpu._is_avx512_bf16_supported = lambda: False
from synthehr.cli.main import main
sys.exit(main())
"""


def check_out(commit, folder):
    """Write this commit's source into `folder`, so that it can be imported from there."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    (folder / "synthehr/cli").symlink_to("../cli")
    return folder


def run_command(source, *arguments, timeout):
    """Run `synthehr` from this source tree, and return what it prints with --json."""
    command = [sys.executable, "-c", COMMAND, *map(str, arguments), "--json"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, cwd=source, env=environment, capture_output=True, check=True, timeout=timeout)
    return json.loads(done.stdout)


def time_version(source, data, run, args):
    """Train and sample with one version. Return its figures, or say which command gave no result in time."""
    try:
        training = ["--data", data, "--size", args.size, "--train-minutes", args.minutes]
        run_command(source, "train", "--run", run, *training, timeout=args.timeout)
        sampled = run_command(source, "generate", "--run", run, "--patients", args.patients, timeout=args.timeout)
    except subprocess.TimeoutExpired as error:
        return {"unfinished": f"`{error.cmd[3]}` after {args.timeout} s"}
    model = json.loads((run / "private/manifest.json").read_text())["model"]
    stepping_seconds = model["seconds"] - model.get("check_seconds", 0)
    return {
        "trained_events_per_second": round(model["examples"] / stepping_seconds) if "examples" in model else None,
        "vocabulary": json.loads((run / "private/model/config.json").read_text())["vocab_size"],
        "tuning_loss": round(model["best_loss"], 3),
        "events_per_second": round(sampled["events"] / sampled["sample_seconds"]),
        "tokens_per_second": round(sampled["tokens"] / sampled["sample_seconds"]),
    }


def time_transformers(run, tokens_an_event):
    """Time a model of the run's shape, whose attention reaches over as many events as ours."""
    config = json.loads((run / "private/model/config.json").read_text())
    window = round(config["context"] * tokens_an_event)
    is_small = config["vocab_size"] < LARGE_VOCABULARY
    setup = config | {"vocabulary": config["vocab_size"], "window": window, "batches": BATCHES if is_small else [64]}
    best = time_transformers_generate(setup, 2 * window if is_small else window, torch.device("cpu"))
    tokens = best["tokens_per_second"]
    return {"events_per_second": round(tokens / tokens_an_event), "tokens_per_second": round(tokens)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", type=Path, help="MEDS folders, besides the made-up cohorts")
    parser.add_argument("--codes", nargs="*", type=int, default=[50, 16_000, 64_000], help="of the made-up cohorts")
    parser.add_argument("--before", default="ce07632", help="the commit to compare with; '' for none")
    parser.add_argument("--minutes", type=float, default=0.85, help="of training; under 0.9, none goes to calibration")
    parser.add_argument("--size", default="3")
    parser.add_argument("--patients", type=int, default=2500, help="to sample")
    parser.add_argument("--timeout", type=int, default=130, help="seconds for one command")
    args = parser.parse_args()

    with TemporaryDirectory() as name:
        scratch = Path(name)
        before = check_out(args.before, scratch / "before") if args.before else None
        cohorts = {folder.name: folder.resolve() for folder in args.data}
        for codes in args.codes:
            cohorts[f"{codes} codes"] = scratch / f"cohort-{codes}"
            write_vocabulary_cohort(cohorts[f"{codes} codes"], codes)

        for number, (title, data) in enumerate(cohorts.items()):
            run = scratch / f"run-{number}"
            ours = time_version(ROOT, data, run, args)
            results = {"synthehr": ours}
            if "unfinished" not in ours:
                results["transformers"] = time_transformers(run, ours["tokens_per_second"] / ours["events_per_second"])
            if before:
                results[args.before] = time_version(before, data, scratch / f"before-{number}", args)
                if "unfinished" in results[args.before] and title.endswith(" codes"):
                    before = None  # a larger vocabulary would only take longer
            for system, figures in results.items():
                print(f"{title:20} {system:13} {json.dumps(figures)}", flush=True)


if __name__ == "__main__":
    main()
