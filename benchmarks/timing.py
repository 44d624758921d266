"""The one timing loop of the benchmarks, and the state of the machine that it needs."""

import contextlib
import ctypes
import math
import os
import statistics
import sys
import time
from pathlib import Path

import jax

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
SHORTEST_SAMPLE = 0.004  # seconds
KEEP_MEMORY = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1"
)


def keep_freed_memory():
    """Without this, a large result's time is mostly that of its page faults.

    It starts the command again, as glibc reads the setting only when a process starts.
    """
    if "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": KEEP_MEMORY})


def release_freed_memory():
    """glibc often fails to reuse a kept block of gigabytes, so those would pile up."""
    wait_until_quiet()
    ctypes.CDLL(None).malloc_trim(0)


def wait_until_quiet():
    """Let the last contender's threads stop spinning, so that they do not slow the next.

    This reads their states from Linux. Their CPU time is only brought up to date at each tick.
    """
    for _ in range(500):
        time.sleep(0.001)
        running = 0
        for thread in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):  # it has just ended
                running += (thread / "stat").read_text().rpartition(") ")[2].startswith("R")
        if running <= 1:
            return


def timed(call, repeats=1, wait=jax.block_until_ready):
    """The seconds for each of so many calls, and the last result. Only that one is waited for."""
    start = time.perf_counter()
    for _ in range(repeats - 1):
        call()
    wait(result := call())
    return (time.perf_counter() - start) / repeats, result


def samples(calls, rounds, *, repeats=None, warm=True, wait=jax.block_until_ready, goes_on=None):
    """The seconds of each named call in each round. Rounds interleave them, and rotate their order.

    A `warm` sample follows an untimed call, and has so many `repeats`, or enough to be long.
    Otherwise it is one call, which pays for the memory that the last one freed. After a round,
    `goes_on` may pick from the samples so far the names that stay in the race.
    """
    found, running = {name: [] for name in calls}, list(calls)
    for number in range(rounds):
        shift = number % len(running)
        for name in running[shift:] + running[:shift]:
            wait_until_quiet()
            seconds = timed(calls[name], 1, wait)[0]
            if warm:
                count = repeats or 1 + int(SHORTEST_SAMPLE / min([seconds, *found[name]]))
                seconds = timed(calls[name], count, wait)[0]
            found[name].append(seconds)
        running = goes_on({name: found[name] for name in running}) if goes_on else running
    return found


def race(calls, rounds, **options):
    """The median of each call's `samples`. Of a list of ways to make a call, the fastest counts."""
    ways = {
        (name, way): call
        for name, own in calls.items()
        for way, call in enumerate(own if isinstance(own, list) else [own])
    }
    medians = {}
    for (name, _), times in samples(ways, rounds, **options).items():
        medians[name] = min(statistics.median(times), medians.get(name, math.inf))
    return medians
