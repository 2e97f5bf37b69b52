"""How realistic default cohorts are, beside the published preset.

python -m benchmarks.realism MEDS [--outcome CODE] [--minutes M] [--seeds 3] [--presets default published]
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from synthehr.generate.settings import Request, Training
from synthehr.pipeline.audit import audit_cohort
from synthehr.pipeline.fidelity import score_fidelity
from synthehr.pipeline.generate import generate_cohort

PRESETS = {"default": {}, "published": {"bins": "published", "size": "published"}}
FIGURES = ("distinguish_auc", "auc_loss", "unigram_r2", "dimwise_r2")


def measure(run, training, args):
    """Train once, and return the mean figures of one cohort a seed, with the audit's verdict on the last."""
    cohorts = []
    for seed in range(args.seeds):
        sampled = generate_cohort(run, training, Request(seed=seed, device=args.device))
        report = score_fidelity(run, outcome=args.outcome)
        estimates = {name: report.figures[name].synthetic for name in FIGURES if name in report.figures}
        figures = {name: estimate.value for name, estimate in estimates.items() if estimate}
        cohorts.append(figures | {"tokens_per_second": sampled.tokens / sampled.sample_seconds})
    means = {name: round(float(np.mean([cohort[name] for cohort in cohorts])), 4) for name in cohorts[0]}
    return means | {"verdict": audit_cohort(run).verdict.name}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--outcome")
    parser.add_argument("--minutes", type=float, help="a cap on each training")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for preset in args.presets:
            training = Training(data=args.data, train_minutes=args.minutes, **PRESETS[preset])
            run = (args.keep or Path(scratch)) / preset
            print(preset, json.dumps(measure(run, training, args)), flush=True)


if __name__ == "__main__":
    main()
