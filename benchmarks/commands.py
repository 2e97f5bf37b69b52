"""Time every command and its Python call, with peak memory, on a small input and on one ten times as large.

    python -m benchmarks.commands
    python -m benchmarks.commands --commands audit query --patients 1000 --interfaces cli
    python -m benchmarks.commands --data MEDS --code MEDS_DEATH

The input is a CSV of the simulated hospital, or of a tenth and all of `--data`. Every step runs in a fresh process,
after the steps that it needs. A command's time includes start-up; a call's leaves out the import, which stands beside
it. "Not fitting" is the time less the optimisation loop, which `--train-minutes` caps. The federation has one site.
"""

import argparse
import contextlib
import logging
import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import measure

SEED = 20_271  # no test, demo or other benchmark uses it
LOG = "messages.txt"
INTERFACES = ("cli", "python")
VERDICTS = {0: "", 1: "FAIL", 3: "INCONCLUSIVE"}
COLUMNS = ("Step", "Patients", "Through", "Seconds", "Import", "Not fitting", "Peak GiB", "Note")


@dataclass(frozen=True)
class Step:
    command: str
    call: str
    needs: str | None = None


_RISK = "--code {code} --after 24h --within 365d --out risks.parquet"
_RISK_CALL = "predict_outcomes(code=[code], after='24h', within='365d', out='risks.parquet'"
STEPS = {
    "help": Step("--help", "None"),
    "import": Step("import ../extract.csv --out meds", "import_tables('../extract.csv', 'meds')"),
    "train": Step(
        "train --data meds --train-minutes {minutes}",
        "train_generator(training=Training(data='meds', train_minutes=minutes))",
        "import",
    ),
    "generate": Step("generate", "generate_cohort()", "train"),
    "fidelity": Step("fidelity", "score_fidelity()", "generate"),
    "audit": Step("audit", "audit_cohort()", "generate"),
    "verify": Step("verify synthehr-run/release", "verify_release('synthehr-run/release')", "audit"),
    "sweep": Step("sweep", "sweep_temperatures()", "train"),
    "futures": Step(f"predict {_RISK}", f"{_RISK_CALL})", "train"),
    "query": Step(
        f"predict {_RISK} --method query --train-minutes {{minutes}}",
        f"{_RISK_CALL}, method='query', train_minutes=minutes)",
        "train",
    ),
    "query-again": Step(f"predict {_RISK} --method query", f"{_RISK_CALL}, method='query')", "query"),
    "explain": Step(
        "explain --subject {subject} --code {code} --within 30d --out patient.html",
        "explain(subject=subject, code=[code], within='30d', out='patient.html')",
        "train",
    ),
    "summarise": Step(
        "federate summarise --data meds --run site --site north --out north.json",
        "summarise_site('north', 'north.json', 'site', Training(data='meds'))",
        "import",
    ),
    "merge": Step(
        "federate merge north.json --out shared.json", "merge_summaries(['north.json'], 'shared.json')", "summarise"
    ),
    "site-train": Step(
        "train --run site --tokenizer shared.json --train-minutes {minutes}",
        "train_generator('site', Training(tokenizer='shared.json', train_minutes=minutes))",
        "merge",
    ),
    "pack": Step("federate pack --run site --out pack", "pack_generator('pack', 'site')", "site-train"),
    "distil": Step(
        "federate distil pack --tokenizer shared.json --out global --train-minutes {minutes}",
        "distil(['pack'], 'shared.json', 'global', train_minutes=minutes)",
        "pack",
    ),
    "global-generate": Step(
        "generate --data meds --run joint --generator global",
        "generate_cohort('joint', Training(data='meds', generator='global'))",
        "distil",
    ),
    "clear": Step(
        "federate clear joint/private/candidate --run site --out verdict.json",
        "clear_cohort('joint/private/candidate', 'verdict.json', 'site')[0]",
        "global-generate",
    ),
    "accept": Step("federate accept verdict.json --run joint", "accept_clearances(['verdict.json'], 'joint')", "clear"),
    "simulate": Step(
        "federate simulate --data meds --code {code} --after 24h --out outcomes",
        "simulate_outcomes('meds', outcome_task(code=[code], after='24h'), 'outcomes')",
        "import",
    ),
    "score": Step(
        "federate score outcomes/private/fedavg --data meds --out scores.parquet",
        "score_outcomes('outcomes/private/fedavg', 'meds', 'scores.parquet')",
        "simulate",
    ),
    "study": Step(
        "federate study --data meds --code {code} --after 24h --futures 4 --train-minutes {minutes} --out study",
        "study('study', Training(data='meds', train_minutes=minutes), code=[code], after='24h', futures=4)",
        "import",
    ),
}


def count_patients(data):
    from synthehr import open_cohort

    return {"patients": len(open_cohort(data, use_splits=False))}


def write_extract(folder, patients, data):
    """Write the CSV, and name a patient whose record is of median length."""
    from synthehr import open_cohort, write_hospital

    if data is None:
        write_hospital(data := folder / "hospital", patients, SEED)
    cohort = open_cohort(data, use_splits=False).sample(patients, SEED)
    with (folder / "extract.csv").open("wb") as file:
        for number, events in enumerate(cohort.batches()):
            events.write_csv(file, include_header=not number)
    return {"subject": cohort.subjects.sort("events", "subject_id")["subject_id"][len(cohort) // 2]}


def through_cli(step, folder, values):
    words = [word.format(**values) for word in shlex.split(step.command)]
    with (folder / LOG).open("w") as log:
        ended = subprocess.run([sys.executable, "-m", "synthehr.cli", *words], cwd=folder, stdout=log, stderr=log)
    return {"note": VERDICTS.get(ended.returncode, f"exit {ended.returncode}: {_last_line(folder)}")}


def through_python(step, folder, values):
    os.chdir(folder)
    logging.basicConfig(filename=LOG, filemode="w", level=logging.INFO)
    began = time.perf_counter()
    import synthehr

    names = {name: getattr(synthehr, name) for name in re.findall(r"(\w+)\(", step.call)}
    imported = {"import": time.perf_counter() - began}
    try:
        verdict = str(getattr(eval(step.call, names | values), "verdict", "PASS"))
    except Exception as error:  # the other steps are still worth timing
        return imported | {"note": repr(error)}
    return imported | {"note": "" if verdict == "PASS" else verdict}


def _last_line(folder):
    return (folder / LOG).read_text().strip().rpartition("\n")[2]


def timed(step, interface, folder, values):
    """Run one step. Return its cells from Seconds on; the last is empty if it went well."""
    found = measure(through_cli if interface == "cli" else through_python, step, folder, values)
    seconds, rest = max(0.0, found["seconds"] - found.get("import", 0)), ""
    if fits := re.findall(r"Trained for (\d+) s", (folder / LOG).read_text()):
        rest = f"{seconds - sum(map(int, fits)):.0f}"
    imported = f"{found['import']:.2f}" if "import" in found else ""
    return f"{seconds:.2f}", imported, rest, f"{found['peak_gib']:.2f}", found["note"]


def with_needs(names):
    wanted = set(names)
    for name in reversed(STEPS):
        if name in wanted:
            wanted.add(STEPS[name].needs)
    return [name for name in STEPS if name in wanted]


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def run_size(folder, patients, args):
    folder.mkdir(parents=True)
    subject = measure(write_extract, folder, patients, args.data)["subject"]
    values, stopped = {"code": args.code, "minutes": args.train_minutes, "subject": subject}, set()
    for name in with_needs(args.commands):
        for interface in args.interfaces:
            (folder / interface).mkdir(exist_ok=True)
            if (STEPS[name].needs, interface) in stopped:
                cells = "", "", "", "", f"needs {STEPS[name].needs}"
            else:
                cells = timed(STEPS[name], interface, folder / interface, values)
                (folder / interface / LOG).rename(folder / f"{name}.{interface}.txt")
            if cells[-1]:
                stopped.add((name, interface))
            show(name, f"{patients:,}", interface, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = [name for name in STEPS if name != "study"]
    parser.add_argument("--commands", nargs="+", choices=STEPS, default=usual, help="default: all but study")
    parser.add_argument("--patients", nargs="+", type=int, help="default: 1000 10000, or a tenth and all of --data")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--data", type=Path, metavar="MEDS")
    parser.add_argument("--code", default="MEDS_DEATH", help="the outcome to predict")
    parser.add_argument("--train-minutes", type=float, default=0.25)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder to leave every output and message in")
    args = parser.parse_args()
    most = measure(count_patients, args.data)["patients"] if args.data else 10_000
    show(*COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    with contextlib.nullcontext(args.keep) if args.keep else TemporaryDirectory() as scratch:
        for patients in args.patients or (most // 10, most):
            run_size(Path(scratch).resolve() / str(patients), min(patients, most) if args.data else patients, args)


if __name__ == "__main__":
    main()
