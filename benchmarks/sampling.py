"""Sampling speed against transformers' `generate` and an uncached loop, on models of one size with random weights.

    python -m benchmarks.sampling [--device cuda] [--json FILE]

Needs torch, numpy, safetensors and transformers only. Speeds count the tokens that end up in the cohort.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel, MistralConfig, MistralForCausalLM

from benchmarks.toy import GAPS, toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, batch_size, sample
from synthehr.generate.sample.params import SamplingParams
from synthehr.model.device import has_bfloat16, pick_device
from synthehr.model.transformer import ModelConfig

BINS = 10
TOKENS_AN_EVENT = 2.15  # a code, and often a gap and a value
LENGTH_SIGMA = 0.4  # of the logarithm of a timeline's length
UNCACHED_LENGTHS = 16
SETUPS = {
    "cpu": {"layers": 4, "width": 128, "heads": 4, "vocabulary": 200, "patients": 1024, "batches": [64, 256]},
    "cuda": {"layers": 3, "width": 768, "heads": 12, "vocabulary": 4367, "patients": 65536, "batches": [4096, 8192]},
}


def timed(work, device):
    """Return the result of `work()`, and the seconds until the device had finished it."""
    began = time.perf_counter()
    result = work()
    if device.type == "cuda":
        torch.accelerator.synchronize()
    return result, time.perf_counter() - began


def time_synthehr(model, lengths, compiled):
    """Time our sampler from prompts to whole timelines in the host's memory, with graph capture and refills."""
    longest_first = np.sort(lengths)[::-1].copy()
    prompts = Prompts(toy_prompts(len(lengths)), max_steps=longest_first)

    def count_tokens_and_steps():
        tokens = steps = 0
        for shard in sample(model, [prompts], SamplingParams(), 0, compiled=compiled):
            # `tokens` takes off one for each timeline's START step, which a continuation does not have.
            tokens += shard.timelines.tokens + len(shard.timelines)
            steps += len(shard.timelines.steps)
        return tokens, steps

    (tokens, steps), seconds = timed(count_tokens_and_steps, model.device)
    return {
        "tokens_per_second": tokens / seconds,
        "steps_per_second": steps / seconds,
        "seconds": seconds,
        "batch": batch_size(model),
    }


def time_transformers_generate(setup, tokens, device):
    """Time `generate` at its best batch size and precision. Its rows have one length, so none is padded.

    A Mistral is a Llama whose attention can be held to a `window` of tokens, as ours is.
    """
    hidden = setup.get("expansion", ModelConfig.expansion) * setup["width"]
    config = MistralConfig(
        vocab_size=setup["vocabulary"],
        hidden_size=setup["width"],
        intermediate_size=hidden * 2 // 3 // 16 * 16,  # three matrices with as many weights as our two
        num_hidden_layers=setup["layers"],
        num_attention_heads=setup["heads"],
        num_key_value_heads=1,
        max_position_embeddings=tokens + 1,
        sliding_window=setup.get("window"),
        eos_token_id=None,
    )
    dtypes = []
    if has_bfloat16(device):
        dtypes.append(torch.bfloat16)
    if device.type == "cpu":
        dtypes.append(torch.float32)
    trials = []
    for dtype in dtypes:
        model = MistralForCausalLM(config).to(device, dtype).eval()
        for batch in setup["batches"]:
            start = torch.ones(batch, 1, dtype=torch.long, device=device)
            generate = partial(model.generate, start, attention_mask=start, do_sample=True, top_k=0, pad_token_id=0)
            generate(max_new_tokens=4)  # warm up
            _, seconds = timed(partial(generate, max_new_tokens=tokens), device)
            trials.append({"tokens_per_second": batch * tokens / seconds, "batch": batch, "dtype": str(dtype)})
    return fastest(trials) | {"trials": trials}


@torch.no_grad()
def time_uncached_loop(setup, tokens, device):
    """Time a GPT-2 that rereads the whole timeline for each token, as ETHOS does, at evenly spread lengths."""
    config = GPT2Config(
        vocab_size=setup["vocabulary"],
        n_embd=setup["width"],
        n_layer=setup["layers"],
        n_head=setup["heads"],
        n_positions=tokens,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config).to(device, torch.bfloat16 if has_bfloat16(device) else torch.float32).eval()
    batch = 64 if device.type == "cuda" else 4
    lengths = ((np.arange(UNCACHED_LENGTHS) + 0.5) * tokens / UNCACHED_LENGTHS).astype(int)

    def draw_one_token_at_each_length():
        for length in lengths:
            timeline = torch.ones(batch, length, dtype=torch.long, device=device)
            logits = model(timeline, use_cache=False, logits_to_keep=1).logits[:, -1]
            logits.float().softmax(-1).multinomial(1)

    draw_one_token_at_each_length()  # warm up
    _, seconds = timed(draw_one_token_at_each_length, device)
    return {"tokens_per_second": batch * len(lengths) / seconds, "batch": batch}


def bandwidth_limit(config, device):
    """Return the steps a second at which merely reading the KV cache would use all the memory's bandwidth."""
    block = torch.ones(2**28, device=device)
    bandwidth = block.nbytes / min(timed(block.sum, device)[1] for _ in range(5))
    bytes_per_number = 2 if has_bfloat16(device) else 4
    cache = 2 * config.layers * config.context * config.head_width * bytes_per_number
    return {"bytes_per_second": bandwidth, "cache_bytes_per_step": cache, "steps_per_second": bandwidth / cache}


def fastest(results):
    return max(results, key=lambda result: result["tokens_per_second"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=1024, help="mean tokens a patient")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = pick_device(args.device)
    setup = SETUPS[device.type]
    mean_events = round(args.tokens / TOKENS_AN_EVENT)
    # Our attention covers a whole timeline of the mean length, as the baselines' does.
    config = ModelConfig(setup["layers"], setup["width"], setup["heads"], context=2 ** round(np.log2(mean_events)))
    model = toy_generator(config, setup["vocabulary"] - GAPS - BINS, BINS).to_device(device)
    log_median = np.log(mean_events) - LENGTH_SIGMA**2 / 2
    lengths = np.random.default_rng(0).lognormal(log_median, LENGTH_SIGMA, setup["patients"]).astype(int)

    results = {}

    def record(name, result):
        results[name] = result
        print(f"{name:24}{result['tokens_per_second']:14,.0f} tokens/s at batch {result['batch']}", flush=True)
        torch.cuda.empty_cache()

    record("synthehr", time_synthehr(model, lengths, compiled=False))
    record("transformers generate", time_transformers_generate(setup, args.tokens, device))
    record("uncached loop", time_uncached_loop(setup, args.tokens, device))
    if device.type == "cuda":
        record("synthehr, compiling", time_synthehr(model, lengths, compiled=True))
        record("synthehr, compiled", time_synthehr(model, lengths, compiled=True))

    our_best = fastest(result for name, result in results.items() if "synthehr" in name)
    for name, result in results.items():
        result["our_best_over_this"] = our_best["tokens_per_second"] / result["tokens_per_second"]
        print(f"Our best is {result['our_best_over_this']:.1f} times {name}.")
    limit = bandwidth_limit(config, device)
    limit["reached"] = our_best["steps_per_second"] / limit["steps_per_second"]
    print(f"{our_best['steps_per_second']:,.0f} steps/s is {limit['reached']:.0%} of what reading the cache allows.")

    report = json.dumps(
        {"device": str(device), "threads": torch.get_num_threads(), "setup": setup, "results": results, "limit": limit}
    )
    if args.json:
        args.json.write_text(report)
    else:
        print(report)


if __name__ == "__main__":
    main()
