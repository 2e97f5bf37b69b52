import pytest
import torch

from synthehr.cohort.read import open_cohort
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.timeline.encode import encode


@pytest.fixture
def checkpoint(trained_run):
    """A fresh copy of the simulated hospital's model, which a test may change."""
    return load_checkpoint(trained_run / "private/model", torch.device("cpu"))


@pytest.fixture
def timelines(trained_run, checkpoint):
    """The timelines that `checkpoint` was trained on."""
    return encode(open_cohort(trained_run / "private/real").split("train").frame(), checkpoint.tokenizer)
