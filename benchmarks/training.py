"""Training speed against the published recipe: GPT-2 blocks and AdamW, on the same tokens, at the same size.

    python -m benchmarks.training MEDS [--seconds 90]

The recipe gets `--seconds`, and synthehr a third of that. Both use the published bins, whose likelihoods compare.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import TRAIN, TUNING, open_cohort
from synthehr.generate.train.model_size import config_of_size
from synthehr.generate.train.next_event import pretrain
from synthehr.model.corpus import build_corpus
from synthehr.model.device import mixed_precision
from synthehr.model.generator import Generator
from synthehr.model.likelihood import timeline_losses
from synthehr.model.optimise import ValidationScore
from synthehr.timeline.encode import encode
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.grammar import vocab_arrays_of

CPU, CONTEXT, BATCH, PATIENTS = torch.device("cpu"), 256, 16, 200


def flattened(timelines, lexicon):
    """Spell steps out as one token after another: the gap if any, the code, the value's rank if any."""
    gap, code, bin = (timelines.steps[name].astype(np.int64) for name in ("gap", "code", "bin"))
    rank = bin - np.searchsorted(lexicon.bin_code, code)
    tokens = np.column_stack([gap, lexicon.gaps + code, lexicon.gaps + lexicon.codes + rank])
    return torch.as_tensor(tokens[np.column_stack([gap > 0, code > 0, bin > 0])])


def recipe(train, tuning, parameters, seconds):
    """Return the summed loss on `tuning`, and the model's size."""

    def build(width):
        sizes = {"n_embd": width, "n_layer": 3, "n_head": 4, "n_positions": CONTEXT, "vocab_size": int(train.max()) + 1}
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)  # under one epoch it only hurts
        return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False))

    def loss(windows):
        with mixed_precision(CPU):
            logits = model(windows[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())

    model = min(map(build, range(96, 208, 16)), key=lambda model: abs(model.num_parameters() - parameters))
    model.set_attn_implementation("eager")  # the faster one on a CPU
    optimiser, began = torch.optim.AdamW(model.parameters(), fused=True), time.monotonic()
    while (done := (time.monotonic() - began) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = min(done / 0.02, 1) * (1e-5 + 5.9e-4 * (1 + math.cos(math.pi * done)) / 2)
        loss(train.unfold(0, CONTEXT + 1, 1)[torch.randint(len(train) - CONTEXT, (BATCH,))]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    with torch.no_grad():
        windows = tuning.unfold(0, CONTEXT + 1, CONTEXT)
        mean = sum(loss(part).item() * len(part) for part in windows.split(BATCH)) / len(windows)
    return mean * len(tuning), model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=90)
    args = parser.parse_args()
    cohort = open_cohort(args.data)
    tokenizer = fit_tokenizer(cohort.split(TRAIN), load_profile(), scheme="published")
    lexicon = vocab_arrays_of(tokenizer)
    train, tuning = (
        encode(part.frame(), tokenizer) for part in (cohort.split(TRAIN), cohort.split(TUNING).sample(PATIENTS))
    )
    torch.manual_seed(0)
    model = Generator(lexicon, config_of_size(3))
    size = sum(parameter.numel() for parameter in model.parameters())
    pretrain(model, build_corpus(train, lexicon), lambda: ValidationScore(0.0), args.seconds / 3 / 60)
    losses, steps = timeline_losses(model, build_corpus(tuning, lexicon), np.arange(len(tuning)), max_windows=10**6)
    theirs, their_size = recipe(flattened(train, lexicon), flattened(tuning, lexicon), size, args.seconds)
    results = {
        "synthehr": {
            "seconds": args.seconds / 3,
            "parameters": size,
            "loss_an_event": np.average(losses, weights=steps),
        },
        "published recipe": {"seconds": args.seconds, "parameters": their_size, "loss_an_event": theirs / steps.sum()},
    }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
