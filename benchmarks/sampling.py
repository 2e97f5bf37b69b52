"""Sampling speed against transformers' `generate` and an uncached loop, on models of one shape with random weights.

    python -m benchmarks.sampling [--device cuda] [--json FILE]

Needs torch, numpy, safetensors and transformers only. Speeds count the tokens that end up in the cohort.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from benchmarks.toy import GAPS, toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, batch_size, sample
from synthehr.generate.sample.step import SamplingParams
from synthehr.model.device import has_bfloat16, pick_device
from synthehr.model.transformer import ModelConfig

BINS, TOKENS_AN_EVENT = 10, 2.15
SETUPS = {
    "cpu": {"layers": 4, "width": 128, "heads": 4, "vocabulary": 200, "patients": 1024, "batches": [64, 256]},
    "cuda": {"layers": 3, "width": 768, "heads": 12, "vocabulary": 4367, "patients": 65536, "batches": [4096, 8192]},
}


def timed(work, device):
    began = time.perf_counter()
    result = work()
    torch.accelerator.synchronize() if device.type == "cuda" else None
    return result, time.perf_counter() - began


def ours(model, events, compiled):
    """From prompts to whole timelines in the host's memory, with graph capture and refills."""
    prompts = Prompts(toy_prompts(len(events)), max_steps=np.sort(events)[::-1].copy())
    counts, seconds = timed(
        lambda: [
            (s.timelines.tokens + len(s.timelines), len(s.timelines.steps))
            for s in sample(model, [prompts], SamplingParams(), 0, compiled=compiled)
        ],
        model.device,
    )
    tokens, steps = np.sum(counts, 0) / seconds
    return {"tokens_per_second": tokens, "steps_per_second": steps, "seconds": seconds, "batch": batch_size(model)}


def llama(setup, tokens, device):
    """Every row runs the same length, so this baseline wastes nothing on padding."""
    config = LlamaConfig(
        vocab_size=setup["vocabulary"],
        hidden_size=setup["width"],
        intermediate_size=8 * setup["width"] // 3 // 16 * 16,  # three matrices with as many weights as our two
        num_hidden_layers=setup["layers"],
        num_attention_heads=setup["heads"],
        num_key_value_heads=1,
        max_position_embeddings=tokens + 1,
        eos_token_id=None,
    )
    trials = []
    for dtype in [torch.bfloat16] * has_bfloat16(device) + [torch.float32] * (device.type == "cpu"):
        model = LlamaForCausalLM(config).to(device, dtype).eval()
        for batch in setup["batches"]:
            start = torch.ones(batch, 1, dtype=torch.long, device=device)

            def run(count, model=model, start=start):
                return model.generate(
                    start, attention_mask=start, do_sample=True, top_k=0, max_new_tokens=count, pad_token_id=0
                )

            run(4)
            seconds = timed(lambda: run(tokens), device)[1]
            trials.append({"tokens_per_second": batch * tokens / seconds, "batch": batch, "dtype": str(dtype)})
    return max(trials, key=lambda trial: trial["tokens_per_second"]) | {"trials": trials}


@torch.no_grad()
def uncached(setup, tokens, device):
    """Reread the whole timeline for each token, as ETHOS does. Timed at 16 evenly spread lengths."""
    sizes = {"n_embd": setup["width"], "n_layer": setup["layers"], "n_head": setup["heads"], "n_positions": tokens}
    config = GPT2Config(vocab_size=setup["vocabulary"], bos_token_id=0, eos_token_id=0, **sizes)
    model = GPT2LMHeadModel(config).to(device, torch.bfloat16 if has_bfloat16(device) else torch.float32).eval()
    batch, lengths = 64 if device.type == "cuda" else 4, ((np.arange(16) + 0.5) * tokens / 16).astype(int)

    def run():
        for length in lengths:
            timeline = torch.ones(batch, length, dtype=torch.long, device=device)
            model(timeline, use_cache=False, logits_to_keep=1).logits[:, -1].float().softmax(-1).multinomial(1)

    run()
    return {"tokens_per_second": batch * len(lengths) / timed(run, device)[1], "batch": batch}


def cache_limit(shape, device):
    """Return the steps a second at which merely reading the cache would use all the memory's bandwidth."""
    block = torch.ones(2**28, device=device)
    bandwidth = block.nbytes / min(timed(block.sum, device)[1] for _ in range(5))
    cache = 2 * shape.layers * shape.context * shape.head_width * (2 if has_bfloat16(device) else 4)
    return {"bytes_per_second": bandwidth, "cache_bytes_per_step": cache, "steps_per_second": bandwidth / cache}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=1024, help="mean tokens a patient")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = pick_device(args.device)
    setup, events = SETUPS[device.type], round(args.tokens / TOKENS_AN_EVENT)
    # Our attention covers a whole timeline of the mean length, as the baselines' does.
    shape = ModelConfig(setup["layers"], setup["width"], setup["heads"], context=2 ** round(np.log2(events)))
    model = toy_generator(shape, setup["vocabulary"] - GAPS - BINS, BINS).to_device(device)
    uneven = np.random.default_rng(0).lognormal(np.log(events) - 0.08, 0.4, setup["patients"]).astype(int)

    results = {}

    def measured(name, result):
        results[name] = result
        print(f"{name:24}{result['tokens_per_second']:14,.0f} tokens/s at batch {result['batch']}", flush=True)
        torch.cuda.empty_cache()

    measured("synthehr", ours(model, uneven, compiled=False))
    measured("transformers generate", llama(setup, args.tokens, device))
    measured("uncached loop", uncached(setup, args.tokens, device))
    if device.type == "cuda":
        measured("synthehr, compiling", ours(model, uneven, compiled=True))
        measured("synthehr, compiled", ours(model, uneven, compiled=True))
    best = max((result for name, result in results.items() if "synthehr" in name), key=lambda r: r["tokens_per_second"])
    for name, result in results.items():
        result["our_best_over_this"] = best["tokens_per_second"] / result["tokens_per_second"]
        print(f"Our best is {result['our_best_over_this']:.1f} times {name}.")
    limit = cache_limit(shape, device)
    limit["reached"] = best["steps_per_second"] / limit["steps_per_second"]
    print(f"{best['steps_per_second']:,.0f} steps/s is {limit['reached']:.0%} of what reading the cache allows.")
    report = json.dumps(
        {"device": str(device), "threads": torch.get_num_threads(), "setup": setup, "results": results, "limit": limit}
    )
    args.json.write_text(report) if args.json else print(report)


if __name__ == "__main__":
    main()
