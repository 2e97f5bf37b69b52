"""The decoding engine, with continuous batching: when a row of the batch finishes, the next prompt takes its place.

Each continuation that is asked for has a request id: its place, counted from 0, among all the copies of all prompts.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.generate.sample.draws import KEY_STRIDE
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.rows import (
    RUNNING,
    Rows,
    bytes_per_row,
    concatenate_batches,
    prefill,
    receptive_field,
)
from synthehr.generate.sample.step import StepOutput, Stepper
from synthehr.model.corpus import build_corpus
from synthehr.model.cuda_graphs import capture_graph
from synthehr.model.device import free_memory, mixed_precision
from synthehr.model.generator import Generator
from synthehr.timeline.clock import MAX_CLOCK
from synthehr.timeline.tokens import RECORD, STEP, Timelines, concatenate, concatenate_rows, take_rows
from synthehr.torch_internals import mark_dynamic, tree_leaves, tree_map

# Steps between two checks for finished rows. More means fewer waits for the device, but finished rows idle for longer.
DECODE_STEPS = 16
SHARD_STEPS = 1_000_000  # steps to buffer before a shard is yielded, which bounds the host's memory

_MAX_GPU_BATCH = 16_384  # speed levels off here
_CPU_BATCH_RANGE = (64, 1024)
_CPU_LOGITS = 2**20  # rows times clusters: about what stays in a CPU's caches
_MEMORY_HEADROOM = 3  # free memory must be this many times what the batch takes
# For each row of the batch, how many prompt steps, and pairs of steps in attention, one prefill may hold at a time.
_PREFILL_STEPS_PER_ROW = 32
_PREFILL_PAIRS_PER_ROW = 2**13

_IDLE = -1  # the request id of a row that has finished and has not been refilled
_NO_HORIZON = 2 * MAX_CLOCK


@dataclass(frozen=True)
class Prompts:
    """Timelines to continue. Each optional array has one entry a timeline."""

    timelines: Timelines
    copies: int = 1  # continuations of each prompt; they share one prefill
    drop_controls: bool = False  # read the prompts with their control tokens blanked
    after: np.ndarray | None = None  # a clock up to which it is known that nothing more happened
    horizon: np.ndarray | None = None  # a clock after which nothing is written
    max_steps: np.ndarray | None = None  # in place of `SamplingParams.max_steps`
    keys: np.ndarray | None = None  # for `SamplingParams.keyed`; copy n counts from key + n * KEY_STRIDE


@dataclass(frozen=True)
class Continuations:
    """A shard of finished continuations, without their prompts. Each record's id is its request id; these ascend."""

    timelines: Timelines
    status: np.ndarray  # [timelines] why each finished: see `rows.ENDED` and the constants beside it
    state: np.ndarray  # [timelines] the grammar's bits at the end
    chances: np.ndarray  # [steps, sets] for `SamplingParams.watch`


def batch_size(model: Generator) -> int:
    """Return the default number of rows: the largest power of two that suits the device and fits in its memory."""
    if model.device.type == "cuda":
        most_useful = _MAX_GPU_BATCH
    else:
        most_useful = int(np.clip(_CPU_LOGITS // model.vocab.clusters.count, *_CPU_BATCH_RANGE))
    most_that_fit = free_memory(model.device) // (_MEMORY_HEADROOM * bytes_per_row(model))
    return 2 ** int(np.log2(np.clip(most_that_fit, 1, most_useful)))


class _PrefilledPrompts(NamedTuple):
    """Prompts that the model has read, with one row each."""

    rows: Rows
    after: Tensor | None
    copies: int


class _PromptQueue:
    """Prefills prompts a chunk at a time, and hands out their copies as rows of the batch fall free."""

    def __init__(self, stepper: Stepper, prompts: Iterable[Prompts], batch: int) -> None:
        self.stepper = stepper
        self.batch = batch
        self.next_request_id = 0
        self.chunks = (chunk for group in prompts for chunk in self._prefill_in_chunks(group))
        self.chunk: _PrefilledPrompts | None = None
        # For each copy of the present chunk that is still waiting: its prompt's row, and which copy it is.
        self.waiting_prompt = torch.empty(0, dtype=torch.long)
        self.waiting_copy = torch.empty(0, dtype=torch.long)

    def _chunk_size(self, prompts: Prompts) -> int:
        """Return how many prompts to prefill at once: fewer if they are long, so that memory stays bounded."""
        longest = int(prompts.timelines.records["steps"].max(initial=1))
        window = min(longest, receptive_field(self.stepper.model))
        by_steps = _PREFILL_STEPS_PER_ROW * self.batch // window
        by_attention = _PREFILL_PAIRS_PER_ROW * self.batch // window**2
        return int(np.clip(min(by_steps, by_attention), 1, self.batch))

    def _prefill_in_chunks(self, prompts: Prompts) -> Iterator[_PrefilledPrompts]:
        """Prefill the prompts a chunk at a time, to bound memory, and give each row its limits from `Prompts`."""
        model = self.stepper.model
        corpus = build_corpus(prompts.timelines, model.vocab)
        count = len(prompts.timelines)
        size = self._chunk_size(prompts)
        for first in range(0, count, size):
            chosen = np.arange(first, min(first + size, count))
            rows = prefill(model, corpus, chosen, prompts.drop_controls)
            max_steps = self.stepper.params.max_steps if prompts.max_steps is None else prompts.max_steps[chosen]
            rows.last_position.copy_(rows.step_state.position + torch.as_tensor(max_steps, device=model.device))
            rows.horizon.copy_(torch.as_tensor(_NO_HORIZON if prompts.horizon is None else prompts.horizon[chosen]))
            # Keys seed a row's own random numbers, and are read only under `SamplingParams.keyed`.
            rows.key.copy_(torch.as_tensor(0 if prompts.keys is None else prompts.keys[chosen]))
            after = None if prompts.after is None else torch.as_tensor(prompts.after[chosen], device=model.device)
            yield _PrefilledPrompts(rows, after, prompts.copies)

    def _queue_copies(self, chunk: _PrefilledPrompts) -> None:
        """Make `chunk` the present one, with all the copies of each of its prompts waiting."""
        prompts = len(chunk.rows.gap)
        device = chunk.rows.gap.device
        self.chunk = chunk
        self.waiting_prompt = torch.arange(prompts, device=device).repeat_interleave(chunk.copies)
        self.waiting_copy = torch.arange(chunk.copies, device=device).repeat(prompts)

    def pop(self, wanted: int) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield up to `wanted` new rows in all, in groups, with their request ids. Their first gaps are drawn."""
        while wanted:
            if not len(self.waiting_prompt):
                chunk = next(self.chunks, None)
                if chunk is None:
                    return
                self._queue_copies(chunk)
            assert self.chunk is not None
            prompt = self.waiting_prompt[:wanted]
            copy = self.waiting_copy[:wanted]
            self.waiting_prompt = self.waiting_prompt[wanted:]
            self.waiting_copy = self.waiting_copy[wanted:]

            rows = self.chunk.rows.select(prompt)
            rows.key.add_(copy * KEY_STRIDE)
            self.stepper.draw_gap(rows, None if self.chunk.after is None else self.chunk.after[prompt])

            request_ids = self.next_request_id + np.arange(len(prompt))
            self.next_request_id += len(prompt)
            wanted -= len(prompt)
            yield rows, request_ids


class _DecodedBlock(NamedTuple):
    """DECODE_STEPS steps for each of some requests, on the host."""

    request_ids: np.ndarray  # [rows]
    live: np.ndarray  # [rows, DECODE_STEPS] false once the row has finished
    steps: np.ndarray  # [rows, DECODE_STEPS] of dtype STEP
    chances: np.ndarray  # [rows, DECODE_STEPS, sets]

    def select(self, index: np.ndarray) -> "_DecodedBlock":
        return _DecodedBlock(
            self.request_ids[index], self.live[index], take_rows(self.steps, index), self.chances[index]
        )


class _OutputBuffer:
    """Holds decoded steps on the host until their timelines have finished, and then hands those back whole."""

    def __init__(self) -> None:
        self.blocks: list[_DecodedBlock] = []
        self.finished: list[np.ndarray] = []  # each [rows, 3]: request id, status, grammar state
        self.added_steps = 0  # since the last `pop_finished`; watched chances count too, by their memory

    def add(self, request_ids: np.ndarray, output: StepOutput, finished: np.ndarray) -> None:
        """Store a multi-step decode of the rows with these request ids, and note those that `finished` in it."""
        self.finished.append(finished)
        busy = request_ids != _IDLE
        live, *tokens, chances = (column.numpy()[busy] for column in output)
        steps = np.empty(live.shape, STEP)
        for name, column in zip(STEP.names or (), tokens, strict=True):
            steps[name] = column
        self.blocks.append(_DecodedBlock(request_ids[busy], live, steps, chances))
        self.added_steps += live.size + chances.size // 8

    def pop_finished(self) -> Continuations:
        """Remove and return the timelines that have finished. The steps of the others stay in the buffer."""
        finished = np.concatenate(self.finished)
        finished_ids, status, state = finished[np.argsort(finished[:, 0])].T
        buffered = _DecodedBlock(
            request_ids=np.concatenate([block.request_ids for block in self.blocks]),
            live=np.concatenate([block.live for block in self.blocks]),
            steps=concatenate_rows([block.steps for block in self.blocks]),
            chances=np.concatenate([block.chances for block in self.blocks]),
        )
        is_finished = np.isin(buffered.request_ids, finished_ids)
        self.blocks = [buffered.select(~is_finished)]
        self.finished = []
        self.added_steps = 0

        # A stable sort keeps each request's blocks in the order in which they were decoded.
        by_request = np.argsort(buffered.request_ids[is_finished], kind="stable")
        done = buffered.select(np.flatnonzero(is_finished)[by_request])
        timeline_of_block = np.searchsorted(finished_ids, done.request_ids)
        records = np.zeros(len(finished_ids), RECORD)
        records["id"] = finished_ids
        records["steps"] = np.bincount(timeline_of_block, weights=done.live.sum(1), minlength=len(records))
        timelines = Timelines(take_rows(done.steps, done.live), records)
        return Continuations(timelines, status, state, done.chances[done.live])


def _multi_step_decoder(step: Callable[[Rows], StepOutput], rows: Rows) -> Callable[[], StepOutput]:
    """Return a function that advances `rows` by DECODE_STEPS steps, and returns [rows, DECODE_STEPS] tensors.

    On a GPU it replays a CUDA graph, so each call overwrites the tensors that the last one returned.
    """

    def decode() -> StepOutput:
        outputs = [step(rows)]
        # A CPU can afford to look, and skips the steps that no row needs. Headers are finished after a few.
        while len(outputs) < DECODE_STEPS and (rows.gap.is_cuda or (rows.status == RUNNING).any()):
            outputs.append(step(rows))
        skipped = outputs[0]._replace(live=torch.zeros_like(outputs[0].live))
        outputs += [skipped] * (DECODE_STEPS - len(outputs))
        return StepOutput(*(torch.stack(column, 1) for column in zip(*outputs, strict=True)))

    if not rows.gap.is_cuda:
        return decode
    warm_up_rows = tree_map(torch.clone, rows)
    for tensor in tree_leaves([rows, warm_up_rows]):
        mark_dynamic(tensor, 0)  # one compilation then serves a batch that shrinks
    return capture_graph(decode, lambda: step(warm_up_rows))


def _worth_shrinking(busy: int, rows: int, device: torch.device) -> bool:
    """Say whether to drop the batch's idle rows, which it has only once no prompts are left.

    On a GPU that costs a new graph, so it is done less often, and never for a batch that is small anyway.
    """
    if device.type == "cuda":
        return 64 < busy <= rows / 2
    return busy <= 0.9 * rows


def _retire_finished(rows: Rows, request_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mark the newly finished rows as idle in `request_ids`.

    Return their places in the batch, and [finished, 3]: each one's request id, status and grammar state.
    """
    status = rows.status.cpu().numpy()
    state = rows.step_state.state.cpu().numpy()
    places = np.flatnonzero((status != RUNNING) & (request_ids != _IDLE))
    finished = np.column_stack([request_ids[places], status[places], state[places]])
    request_ids[places] = _IDLE
    return places, finished


def _refill(rows: Rows, request_ids: np.ndarray, free_places: np.ndarray, queue: _PromptQueue) -> None:
    """Put waiting prompts in the batch's free places, for as long as the queue has any."""
    for new_rows, new_ids in queue.pop(len(free_places)):
        places = free_places[: len(new_ids)]
        free_places = free_places[len(new_ids) :]
        rows.overwrite(torch.as_tensor(places, device=rows.gap.device), new_rows)
        request_ids[places] = new_ids


def _decode_all(
    stepper: Stepper, queue: _PromptQueue, compiled: bool, on_progress: Callable[[int], object]
) -> Iterator[Continuations]:
    """Decode until the queue is empty and every row has finished. A shard that is yielded may be empty."""
    first_groups = list(queue.pop(queue.batch))
    if not first_groups:
        return
    rows = concatenate_batches([rows for rows, _ in first_groups])
    request_ids = np.concatenate([ids for _, ids in first_groups])
    del first_groups  # frees a second copy of the batch
    device = rows.gap.device
    step = torch.compile(stepper.step, fullgraph=True) if compiled else stepper.step
    decode = _multi_step_decoder(step, rows)
    buffer = _OutputBuffer()
    finished_count = 0

    output = decode()
    all_finished = False
    while not all_finished:
        host_output = StepOutput(*(column.cpu() for column in output))
        decoded_ids = request_ids.copy()
        free_places, finished = _retire_finished(rows, request_ids)
        _refill(rows, request_ids, free_places, queue)

        busy = np.flatnonzero(request_ids != _IDLE)
        all_finished = len(busy) == 0
        if not all_finished:
            if _worth_shrinking(len(busy), len(request_ids), device):
                rows = rows.select(torch.as_tensor(busy, device=device))
                request_ids = request_ids[busy]
                decode = _multi_step_decoder(step, rows)
            output = decode()  # a GPU works on these steps while the host stores the previous ones

        buffer.add(decoded_ids, host_output, finished)
        finished_count += len(finished)
        on_progress(finished_count)
        if all_finished or buffer.added_steps >= SHARD_STEPS:
            yield buffer.pop_finished()


def sample(
    model: Generator,
    prompts: Iterable[Prompts],
    params: SamplingParams,
    seed: int,
    batch: int | None = None,
    compiled: bool = False,
    on_progress: Callable[[int], object] = lambda finished: None,
) -> Iterator[Continuations]:
    """Continue the prompts, and yield the continuations in shards as they finish. `prompts` is read lazily.

    `compiled` uses `torch.compile`, which pays off only for very long jobs. `on_progress` is told how many
    continuations have finished.
    """
    stepper = Stepper(model, params)
    queue = _PromptQueue(stepper, prompts, batch or batch_size(model))
    shards = _decode_all(stepper, queue, compiled, on_progress)
    shard_seeds = np.random.default_rng(seed)
    gpus = [model.device] if model.device.type == "cuda" else []
    while True:
        # The caller's code runs between shards, and must neither see nor disturb the random state or the precision.
        # Inference mode would spoil a GPU's random state for the graphs that a later training captures.
        with torch.random.fork_rng(gpus), torch.inference_mode(not gpus), torch.no_grad():
            torch.manual_seed(int(shard_seeds.integers(2**63)))
            with mixed_precision(model.device, not params.exact):
                shard = next(shards, None)
        if shard is None:
            return
        if len(shard.timelines):
            yield shard


def sample_all(
    model: Generator, prompts: Prompts, params: SamplingParams, seed: int, batch: int | None = None
) -> Timelines:
    """Return each prompt followed by its one continuation, in the prompts' order. For jobs that fit in memory."""
    continuations = concatenate([shard.timelines for shard in sample(model, [prompts], params, seed, batch)])
    in_prompt_order = continuations[np.argsort(continuations.records["id"])]
    return prompts.timelines.followed_by(in_prompt_order)
