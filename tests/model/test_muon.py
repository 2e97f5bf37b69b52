"""Our Muon against torch's, with and without bfloat16 instructions."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from synthehr.model.training import muon

SHAPES = [(32, 96), (96, 32), (32, 32), (32, 32)]


def change_after_three_steps(optimiser_class):
    torch.manual_seed(0)
    matrices = [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    before = nn.utils.parameters_to_vector(matrices).detach().clone()
    optimiser = optimiser_class(matrices, lr=0.01, weight_decay=0.1)
    for _ in range(3):
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        optimiser.step()
    return nn.utils.parameters_to_vector(matrices).detach() - before


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_updates_are_those_of_torchs_muon(bfloat16, monkeypatch):
    monkeypatch.setattr(muon, "has_bfloat16", lambda device: bfloat16)
    ours = change_after_three_steps(muon.Muon)
    expected = change_after_three_steps(torch.optim.Muon)
    assert (ours - expected).norm() < 0.05 * expected.norm()  # bfloat16 has two or three digits


def test_nothing_is_computed_in_bfloat16_when_torch_is_held_to_avx2():
    program = "import torch, synthehr.model.training.muon as m; print(m.orthogonalise(torch.eye(2)[None]).dtype)"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "torch.float32\n"
