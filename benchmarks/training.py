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
from synthehr.model.training.optimise import ValidationScore
from synthehr.timeline.encode import encode
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.vocab_arrays import NO_BIN, SAME_INSTANT, START

CPU = torch.device("cpu")
TUNING_PATIENTS = 200
MODEL_SIZE = 3  # synthehr's; the recipe's model is matched to its number of parameters

# The published recipe.
CONTEXT = 256  # tokens
BATCH = 16
WIDTHS = range(96, 208, 16)  # to choose from
WARM_UP_SHARE = 0.02
LAST_RATE = 1e-5
RATE_RANGE = 5.9e-4  # the peak, less the last rate


def flat_tokens(timelines, vocab):
    """Spell steps out as one token after another: the gap if any, the code, and the value's rank if any."""
    gap, code, bin = (timelines.steps[name].astype(np.int64) for name in ("gap", "code", "bin"))
    rank = bin - np.searchsorted(vocab.bin_code, code)  # among the bins of its code
    tokens = np.column_stack([gap, vocab.gaps + code, vocab.gaps + vocab.codes + rank])
    is_spelled = np.column_stack([gap != SAME_INSTANT, code != START, bin != NO_BIN])
    return torch.as_tensor(tokens[is_spelled])


def build_gpt2(width, vocab_size):
    config = GPT2Config(
        n_embd=width,
        n_layer=3,
        n_head=4,
        n_positions=CONTEXT,
        vocab_size=vocab_size,
        # Under one epoch, dropout only hurts.
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return GPT2LMHeadModel(config)


def next_token_loss(model, windows):
    """Return GPT-2's mean loss for each token of `windows` [rows, CONTEXT + 1] but the first."""
    with mixed_precision(CPU):
        logits = model(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def recipe_learning_rate(progress):
    """Return the rate at this share of the time: a linear warm-up and a cosine decay."""
    cosine = LAST_RATE + RATE_RANGE * (1 + math.cos(math.pi * progress)) / 2
    return min(progress / WARM_UP_SHARE, 1) * cosine


def train_recipe(tokens, parameters, seconds):
    """Train, for so many seconds, the GPT-2 whose number of parameters is nearest to `parameters`."""
    candidates = (build_gpt2(width, int(tokens.max()) + 1) for width in WIDTHS)
    model = min(candidates, key=lambda model: abs(model.num_parameters() - parameters))
    model.set_attn_implementation("eager")  # the faster one on a CPU
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    windows = tokens.unfold(0, CONTEXT + 1, 1)
    began = time.monotonic()
    while (progress := (time.monotonic() - began) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = recipe_learning_rate(progress)
        batch = windows[torch.randint(len(windows), (BATCH,))]
        next_token_loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    return model


@torch.no_grad()
def total_recipe_loss(model, tokens):
    """Return GPT-2's summed loss on these tokens, from its mean over the full windows that they fill."""
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    mean = sum(next_token_loss(model, batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)
    return mean * len(tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=90)
    args = parser.parse_args()

    cohort = open_cohort(args.data)
    tokenizer = fit_tokenizer(cohort.split(TRAIN), load_profile(), scheme="published")
    vocab = vocab_arrays_of(tokenizer)
    train = encode(cohort.split(TRAIN).frame(), tokenizer)
    tuning = encode(cohort.split(TUNING).sample(TUNING_PATIENTS).frame(), tokenizer)

    torch.manual_seed(0)
    our_seconds = args.seconds / 3
    model = Generator(vocab, config_of_size(MODEL_SIZE))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    pretrain(model, build_corpus(train, vocab), lambda: ValidationScore(0.0), our_seconds)
    losses, steps = timeline_losses(model, build_corpus(tuning, vocab), np.arange(len(tuning)), max_windows=10**6)

    gpt2 = train_recipe(flat_tokens(train, vocab), parameters, args.seconds)
    gpt2_loss = total_recipe_loss(gpt2, flat_tokens(tuning, vocab))
    results = {
        "synthehr": {
            "seconds": our_seconds,
            "parameters": parameters,
            "loss_an_event": np.average(losses, weights=steps),
        },
        "published recipe": {
            "seconds": args.seconds,
            "parameters": gpt2.num_parameters(),
            "loss_an_event": gpt2_loss / steps.sum(),
        },
    }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
