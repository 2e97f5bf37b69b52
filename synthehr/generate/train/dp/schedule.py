"""Choose DP-SGD's sampling rate and number of steps: from a noisy count of people, and any cap on time.

The tuning loss cannot end a DP training, since ε does not cover it. Nor do the timings read a real record.
"""

import copy
import math
import time

import numpy as np
import torch

from synthehr.generate.train.dp.dp_sgd import CLIP_NORM, people_at_once, sum_clipped_gradients
from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.dp.person_windows import PersonWindows
from synthehr.model.corpus import build_corpus
from synthehr.model.generator import Generator
from synthehr.model.training.optimise import seconds_per_step
from synthehr.privacy.accounting import SampledGaussian
from synthehr.privacy.clipping import DPGradients
from synthehr.timeline.tokens import RECORD, STEP, Timelines
from synthehr.timeline.vocab_arrays import END, START

# The share of the time that the plan fills. Every planned step is taken, so the rest is room for real people to be
# slower than made-up ones; more would learn more, and overrun more often.
_PLANNED_TIME_SHARE = 0.8
_MAX_EPOCHS = 100  # every further pass over the people needs more noise for the same ε
_USUAL_GRADIENTS = 150_000  # without a cap; about six minutes on two cores, with a small vocabulary

# G gradients are spread over this many times sqrt(G) steps. More steps make smaller batches, whose mean is noisier.
_STEPS_PER_ROOT_GRADIENTS = 1.3
_MIN_STEPS = 10
_MAX_STEPS = 3_000
_TIMINGS = 6  # of which the first only warms up


def _made_up_person(model: Generator, windows: int) -> PersonWindows:
    """Return one person whose timeline fills `windows` windows with the same event."""
    steps = np.zeros(windows * model.config.context, STEP)
    steps["code"] = model.vocab.first_event
    steps["code"][0] = START
    steps["gap"][0] = END
    records = np.zeros(1, RECORD)
    records["steps"] = len(steps)
    records["length"] = len(steps)
    corpus = build_corpus(Timelines(steps, records), model.vocab)
    return PersonWindows(model, corpus, person=np.zeros(1), windows=windows)


def _seconds_per_gradient(loss: PersonLoss, windows: int) -> float:
    """Time one person's clipped gradient. The person is made up, so that the schedule depends on no real one."""
    people = _made_up_person(loss.model, windows)
    sampled = np.zeros(people_at_once(people), int)  # the same person, as many times as are computed together
    timings = []
    for _ in range(_TIMINGS):
        began = time.monotonic()
        totals = sum_clipped_gradients(loss, people, sampled, CLIP_NORM)
        totals[0].sum().item()  # waits for a GPU
        timings.append(time.monotonic() - began)
    return float(np.median(timings[1:])) / len(sampled)


def _seconds_per_update(loss: PersonLoss) -> float:
    """Time the part of a step that does not grow with its batch: drawing the noise, and updating the weights."""
    model = copy.deepcopy(loss.model)
    zeros = [torch.zeros_like(parameter) for parameter in model.parameters()]
    mechanism = SampledGaussian(noise=1.0, steps=_MAX_STEPS)
    noise_alone = DPGradients(list(model.parameters()), lambda *_: zeros, 0, mechanism, batch=1)
    return seconds_per_step(model, noise_alone)


def plan_schedule(loss: PersonLoss, windows: int, people: int, seconds: float) -> tuple[float, int, float | None]:
    """Return the sampling rate, the number of steps, and `SGDPlan.cut_short_at`. `people` is a noisy count.

    A finite number of `seconds` is filled, with fewer gradients than usual or with more.
    """
    max_gradients = _MAX_EPOCHS * people
    usual_gradients = min(_USUAL_GRADIENTS, max_gradients)
    if seconds < math.inf:
        gradients, steps = _fill_time(loss, windows, max_gradients, _PLANNED_TIME_SHARE * seconds)
    else:
        gradients, steps = usual_gradients, _steps_for(usual_gradients)
    batch = max(gradients / steps, 1)
    share = math.floor(100 * batch * steps / usual_gradients) / 100
    return min(batch / people, 1), steps, share if gradients < usual_gradients else None


def _steps_for(gradients: float, affordable_steps: float = math.inf) -> int:
    wanted_steps = _STEPS_PER_ROOT_GRADIENTS * math.sqrt(gradients)
    return int(np.clip(min(wanted_steps, affordable_steps), _MIN_STEPS, _MAX_STEPS))


def _fill_time(loss: PersonLoss, windows: int, max_gradients: int, seconds: float) -> tuple[float, int]:
    """Return the numbers of gradients and of steps that take about `seconds`."""
    per_gradient = _seconds_per_gradient(loss, windows)
    per_update = _seconds_per_update(loss)
    affordable_steps = seconds / 2 / per_update  # at least half the time goes to the gradients
    steps = _steps_for(min(seconds / per_gradient, max_gradients), affordable_steps)
    return min((seconds - steps * per_update) / per_gradient, max_gradients), steps
