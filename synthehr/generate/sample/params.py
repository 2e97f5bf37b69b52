"""The settings of one call to the sampler."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SamplingParams:
    """How to decode. The arrays are Boolean masks over the vocabulary's codes."""

    temperature: float = 1.0
    max_steps: int = 100_000  # new steps in one timeline
    grammar: bool = True  # without it the model may break the rules about stays, sex, age and conditions
    stop: np.ndarray | None = None  # [codes] a row ends right after one of these
    stop_after_timestamp: np.ndarray | None = None  # [codes] after one of these, a row finishes its instant and ends
    avoid: np.ndarray | None = None  # [codes] are not written unless the grammar leaves nothing else
    watch: np.ndarray | None = None  # [codes, sets] each step reports each set's probability, before `avoid` applies
    exact: bool = False  # compute in float32 even where bfloat16 is faster
    keyed: bool = False  # draw from `Prompts.keys`, so that a row does not depend on the others in its batch
