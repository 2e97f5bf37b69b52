"""CUDA graphs. Our models are small, so without one a GPU mostly waits for Python to launch kernels."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def capture_graph(work: Callable[[], T], warm_up: Callable[[], object]) -> Callable[[], T]:
    """Record the GPU kernels that `work` launches, and return a function that replays them.

    A replay reads the same input tensors and returns the same output tensors, refilled; so new inputs must be copied in
    place. `warm_up` runs the same operations first, so that compilers and libraries are set up outside the graph.
    It really runs, so where `work` changes state, give it a copy to change.
    """
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm_up()
    with torch.cuda.graph(graph, stream=stream):
        result = work()

    def replay() -> T:
        graph.replay()
        return result

    return replay
