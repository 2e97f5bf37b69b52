"""Time and peak memory of each stage on the simulated hospital, at one size and at ten times that.

    python -m benchmarks.scale [--events 50e6] [--stages tokenize fidelity audit] [--run TRAINED_RUN]

Each stage runs in a process of its own. With `--run`, sampling is measured too, at 3,000 and 30,000 patients.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import measure

EVENTS_A_PATIENT = 71


def simulate(folder, patients):
    from synthehr.cohort.hospital import simulate, write_hospital
    from synthehr.cohort.write import write_cohort

    write_hospital(folder / "real", patients)
    size = 7000
    parts = (simulate(size, 10**6 + part, 10**12 + part * size) for part in range(max(1, patients // 10_000)))
    write_cohort(folder / "synthetic", parts, {})


def tokenize(folder, patients):
    import numpy as np

    from synthehr.cohort.profile import load_profile
    from synthehr.cohort.read import TRAIN, open_cohort
    from synthehr.model.corpus import write_corpus
    from synthehr.timeline.decode import decode
    from synthehr.timeline.encode import encode
    from synthehr.timeline.fit import fit_tokenizer
    from synthehr.timeline.grammar import vocab_arrays_of

    real, seconds = open_cohort(folder / "real"), np.zeros(2)
    tokenizer = fit_tokenizer(real.split(TRAIN), load_profile())

    def timelines():
        for events in real.batches():
            began = time.perf_counter()
            encoded = encode(events, tokenizer)
            between = time.perf_counter()
            decode(encoded, tokenizer, np.random.default_rng(0))
            seconds[:] += between - began, time.perf_counter() - between
            yield encoded

    write_corpus(folder / "corpus", timelines(), vocab_arrays_of(tokenizer))
    rates = (real.events / seconds).round().tolist()
    return {"events": real.events, "encoded_a_second": rates[0], "decoded_a_second": rates[1]}


def fidelity(folder, patients):
    from synthehr.pipeline.fidelity import score_fidelity

    score_fidelity(folder / "run", real=folder / "real", synthetic=folder / "synthetic")


def audit(folder, patients):
    from synthehr.pipeline.audit import audit_cohort

    return {"verdict": audit_cohort(folder / "run", real=folder / "real", synthetic=folder / "synthetic").verdict}


def sample(folder, patients, run):
    from synthehr.generate.sample.cohort import write_synthetic
    from synthehr.generate.settings import Request
    from synthehr.run.folder import Run

    sampled = write_synthetic(Run(run), folder / f"sample{patients}", Request(patients=patients))
    return {"tokens_a_second": round(sampled.tokens / sampled.sample_seconds)}


def report(stage, folder, patients, *more):
    measured = measure(stage, folder, patients, *more)
    print(json.dumps({"stage": stage.__name__, "patients": patients, **measured}), flush=True)


def main():
    stages = {stage.__name__: stage for stage in (tokenize, fidelity, audit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=float, default=50e6)
    parser.add_argument("--stages", nargs="*", choices=stages, default=list(stages))
    parser.add_argument("--run", type=Path)
    args = parser.parse_args()
    for share in (0.1, 1):
        with TemporaryDirectory() as scratch:
            for stage in [simulate] * bool(args.stages) + [stages[name] for name in args.stages]:
                report(stage, Path(scratch), round(share * args.events / EVENTS_A_PATIENT))
            if args.run:
                report(sample, Path(scratch), round(share * 30_000), args.run)


if __name__ == "__main__":
    main()
