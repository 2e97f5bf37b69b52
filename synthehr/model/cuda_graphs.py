"""CUDA graphs. Our models are small, so without one a GPU mostly waits for Python to launch kernels."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def capture_graph(work: Callable[[], T], rehearse: Callable[[], object]) -> Callable[[], T]:
    """Return a function that repeats `work` on the same tensors, and returns the same tensors refilled.

    `rehearse` runs the same operations first, so that compilers and libraries set themselves up outside the graph.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        rehearse()
    with torch.cuda.graph(graph, stream=stream):
        result = work()

    def replay() -> T:
        graph.replay()
        return result

    return replay
