"""Time a function, and take its peak memory, in a process of its own."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor


def _measured(function, *arguments):
    began, result = time.perf_counter(), function(*arguments) or {}
    seconds = time.perf_counter() - began
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {"seconds": round(seconds, 2), "peak_gib": round(peak / 2**20, 2), **result}


def measure(function, *arguments):
    """Return `seconds`, `peak_gib` and the function's own entries. The peak is at least the caller's size."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()
