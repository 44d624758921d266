"""The memory of a call as Linux sees it, which includes the scratch that XLA does not count."""

import concurrent.futures
import multiprocessing
import re
from pathlib import Path

from benchmarks import timing

# Linux counts resident pages in batches, so smaller figures mean nothing.
LEAST_BYTES = 2**18


def _peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _forget_the_peak():
    """Hand freed memory back, so that the next call cannot use it unseen, and count anew."""
    timing.release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")


def peak_growth(call):
    """The bytes by which one call raises the process's peak, its seconds, and its result."""
    _forget_the_peak()
    before = _peak_bytes()
    seconds, result = timing.timed(call)
    return _peak_bytes() - before, seconds, result


def in_a_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
