"""The one sampler: continue prompts in a batch that is refilled as its rows finish."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from synthehr.generate.sample.rows import RUNNING, Rows, bytes_per_row, prefill, reach
from synthehr.generate.sample.step import SamplingParams, StepOutput, Stepper
from synthehr.model.corpus import build_corpus
from synthehr.model.cuda_graphs import capture_graph
from synthehr.model.device import free_memory, mixed_precision
from synthehr.model.generator import Generator
from synthehr.timeline.clock import MAX_CLOCK
from synthehr.timeline.tokens import RECORD, STEP, Timelines, concatenate, concatenate_rows, take_rows

BURST = 16  # steps between two looks at which rows have finished
SHARD_STEPS = 1_000_000
KEY_STRIDE = 2**32
_IDLE = -1


@dataclass(frozen=True)
class Prompts:
    timelines: Timelines
    copies: int = 1  # continuations of each prompt, which is read once
    drop_controls: bool = False  # read the prompts without their hindsight
    after: np.ndarray | None = None  # a clock up to which nothing more happened
    horizon: np.ndarray | None = None  # a clock at which to stop
    max_steps: np.ndarray | None = None  # in place of Rules.max_steps
    keys: np.ndarray | None = None  # for Rules.keyed; copy n counts from key + n * KEY_STRIDE


@dataclass(frozen=True)
class Continuations:
    """Continuations, without their prompts. A record's id is its ticket: its place among all prompts' copies."""

    timelines: Timelines
    status: np.ndarray  # see rows.py
    state: np.ndarray  # the grammar's bits at the end
    chances: np.ndarray  # [steps, sets] for Rules.watch


def batch_size(model: Generator) -> int:
    """Fill a GPU's free memory, up to where speed levels off; on a CPU, stay near the caches."""
    most = 16384 if model.device.type == "cuda" else int(np.clip(2**20 // model.vocab.codes, 64, 2048))
    return 2 ** int(np.log2(np.clip(free_memory(model.device) // (3 * bytes_per_row(model)), 1, most)))


class _Queue:
    """Prompts that wait for a row."""

    def __init__(self, stepper: Stepper, prompts: Iterable[Prompts], batch: int) -> None:
        self.stepper, self.batch, self.issued = stepper, batch, 0
        self.groups = (group for some in prompts for group in self._read(some))
        self.rows: Rows | None = None
        self.waiting = torch.empty(0, dtype=torch.long)
        self.after: Tensor | None = None
        self.copy = self.waiting  # which of its prompt's copies each waiting row is

    def _read(self, prompts: Prompts) -> Iterator[tuple[Rows, Tensor, Tensor | None]]:
        model, count = self.stepper.model, len(prompts.timelines)
        corpus = build_corpus(prompts.timelines, model.vocab)
        longest = min(int(corpus.records["steps"].max(initial=1)), reach(model))
        size = int(np.clip(min(32 * self.batch // longest, 2**13 * self.batch // longest**2), 1, self.batch))
        for chosen in np.split(np.arange(count), range(size, count, size)) if count else []:
            rows = prefill(model, corpus, chosen, prompts.drop_controls)
            steps = self.stepper.rules.max_steps if prompts.max_steps is None else prompts.max_steps[chosen]
            rows.last_position.copy_(rows.moment.position + torch.as_tensor(steps, device=model.device))
            rows.horizon.copy_(torch.as_tensor(2 * MAX_CLOCK if prompts.horizon is None else prompts.horizon[chosen]))
            rows.key.copy_(torch.as_tensor(0 if prompts.keys is None else prompts.keys[chosen]))
            after = None if prompts.after is None else torch.as_tensor(prompts.after[chosen], device=model.device)
            yield rows, torch.arange(len(chosen), device=model.device).repeat_interleave(prompts.copies), after

    def pop(self, most: int) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield up to `most` rows that are ready to step, with their tickets."""
        while most:
            if self.rows is None or not len(self.waiting):
                if (group := next(self.groups, None)) is None:
                    return
                self.rows, self.waiting, self.after = group
                self.copy = torch.arange(len(self.waiting), device=self.waiting.device)
                self.copy -= torch.searchsorted(self.waiting, self.waiting)
            index, self.waiting = self.waiting[:most], self.waiting[most:]
            rows = self.rows.take(index)
            rows.key.add_(self.copy[:most] * KEY_STRIDE)
            self.copy = self.copy[most:]
            self.stepper.draw_gap(rows, None if self.after is None else self.after[index])
            most, self.issued = most - len(index), self.issued + len(index)
            yield rows, np.arange(self.issued - len(index), self.issued)


class _Outbox:
    """Collects bursts of steps, and hands whole timelines back."""

    def __init__(self) -> None:
        self.bursts: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []  # tickets, live, steps, chances
        self.done: list[np.ndarray] = []  # [rows, 3] ticket, status, state
        self.fresh = 0

    def add(self, tickets: np.ndarray, written: StepOutput, done: np.ndarray) -> None:
        self.done.append(done)
        busy = tickets != _IDLE
        live, *tokens, chances = (column.numpy()[busy] for column in written)
        steps = np.empty(live.shape, STEP)
        for name, column in zip(STEP.names or (), tokens, strict=True):
            steps[name] = column
        self.bursts.append((tickets[busy], live, steps, chances))
        self.fresh += live.size + chances.size // 8

    def collect(self) -> Continuations:
        done = np.concatenate(self.done)
        done = done[np.argsort(done[:, 0])]
        tickets, live, chances = (np.concatenate([burst[part] for burst in self.bursts]) for part in (0, 1, 3))
        steps = concatenate_rows([burst[2] for burst in self.bursts])
        whole = np.isin(tickets, done[:, 0])
        order = np.flatnonzero(whole)[np.argsort(tickets[whole], kind="stable")]
        self.bursts, self.done, self.fresh = (
            [(tickets[~whole], live[~whole], take_rows(steps, ~whole), chances[~whole])],
            [],
            0,
        )
        records, live = np.zeros(len(done), RECORD), live[order]
        records["id"] = done[:, 0]
        records["steps"] = np.bincount(np.searchsorted(done[:, 0], tickets[order]), live.sum(1), len(done))
        return Continuations(
            Timelines(take_rows(take_rows(steps, order), live), records), done[:, 1], done[:, 2], chances[order][live]
        )


def _bursts(step: Callable[[Rows], StepOutput], rows: Rows) -> Callable[[], StepOutput]:
    """Return a function that takes BURST steps and gives [rows, BURST] arrays. On a GPU it replays a graph."""

    def burst() -> StepOutput:
        return StepOutput(*(torch.stack(column, 1) for column in zip(*[step(rows) for _ in range(BURST)], strict=True)))

    if not rows.gap.is_cuda:
        return burst
    spare = tree_map(torch.clone, rows)
    for tensor in tree_leaves([rows, spare]):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)  # one compilation serves a batch that shrinks
    return capture_graph(burst, lambda: step(spare))


def _worth_shrinking(busy: int, rows: int, device: torch.device) -> bool:
    """With no prompts left, idle rows are dropped. On a GPU that costs a new graph, so it is done less often."""
    return 64 < busy <= rows / 2 if device.type == "cuda" else busy <= 0.9 * rows


def _run(
    stepper: Stepper, queue: _Queue, compiled: bool, on_progress: Callable[[int], object]
) -> Iterator[Continuations]:
    first = list(queue.pop(queue.batch))
    if not first:
        return
    rows: Rows = tree_map(lambda *parts: torch.cat(parts), *(rows for rows, _ in first))
    tickets, outbox, device = np.concatenate([tickets for _, tickets in first]), _Outbox(), rows.gap.device
    del first
    step = torch.compile(stepper.step, fullgraph=True) if compiled else stepper.step
    burst, finished = _bursts(step, rows), 0
    written = burst()
    while len(tickets):
        landed, owners = StepOutput(*(column.cpu() for column in written)), tickets.copy()
        status, state = rows.status.cpu().numpy(), rows.moment.state.cpu().numpy()
        free = np.flatnonzero((status != RUNNING) & (tickets != _IDLE))
        done = np.column_stack([tickets[free], status[free], state[free]])
        tickets[free], finished = _IDLE, finished + len(free)
        for new, issued in queue.pop(len(free)):
            places, free = free[: len(issued)], free[len(issued) :]
            rows.put(torch.as_tensor(places, device=device), new)
            tickets[places] = issued
        busy = np.flatnonzero(tickets != _IDLE)
        if not len(busy):
            tickets = tickets[busy]
        elif _worth_shrinking(len(busy), len(tickets), device):
            rows, tickets = rows.take(torch.as_tensor(busy, device=device)), tickets[busy]
            burst = _bursts(step, rows)
        if len(tickets):
            written = burst()  # a GPU works on it while the host files the last one
        outbox.add(owners, landed, done)
        on_progress(finished)
        if not len(tickets) or outbox.fresh >= SHARD_STEPS:
            yield outbox.collect()


def sample(
    model: Generator,
    prompts: Iterable[Prompts],
    rules: SamplingParams,
    seed: int,
    batch: int | None = None,
    compiled: bool = False,
    on_progress: Callable[[int], object] = lambda finished: None,
) -> Iterator[Continuations]:
    """Yield continuations in shards, as they finish. `compiled` pays off only for very long jobs."""
    stepper, device = Stepper(model, rules), model.device
    shards = _run(stepper, _Queue(stepper, prompts, batch or batch_size(model)), compiled, on_progress)
    seeds = np.random.default_rng(seed)
    while True:
        # The caller's code runs between shards, and must neither see nor disturb these settings.
        # Inference mode would spoil a GPU's random state for the graphs that a later training captures.
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.inference_mode(not gpus), torch.no_grad():
            torch.manual_seed(int(seeds.integers(2**63)))
            with mixed_precision(device, not rules.exact):
                shard = next(shards, None)
        if shard is None:
            return
        if len(shard.timelines):
            yield shard


def sample_all(
    model: Generator, prompts: Prompts, rules: SamplingParams, seed: int, batch: int | None = None
) -> Timelines:
    """Return each prompt with its one continuation, for jobs that fit in memory."""
    shards = [shard.timelines for shard in sample(model, [prompts], rules, seed, batch)]
    rest = concatenate(shards)
    return prompts.timelines.followed_by(rest[np.argsort(rest.records["id"])])
