"""Running the tasks of gpu_check.py in child processes.

A compiler can abort, a kernel can hang, and after a fault CUDA refuses all further work. So a child
is replaced after anything worse than a wrong result.
"""

import collections
import faulthandler
import multiprocessing
import time
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, ProcessPoolExecutor, wait
from dataclasses import dataclass

SECONDS_PER_TASK = 90


@dataclass(frozen=True)
class Failure:
    reason: str


def _within(seconds, task, case):
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return task(case)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _child():
    """Its process starts with its first task."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _outcome(future, seconds):
    if (error := future.exception()) is None:
        return future.result()
    if isinstance(error, BrokenExecutor):
        return Failure(f"the process crashed, or was ended after {seconds:.0f} s")
    return Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")


def isolated(task, cases, deadline, jobs=1):
    """Each case with the result of `task` or a `Failure`, as each of `jobs` children ends one."""
    waiting, idle, running = collections.deque(cases), [_child() for _ in range(jobs)], {}
    while True:
        seconds = min(deadline - time.monotonic(), SECONDS_PER_TASK)
        while waiting and idle and seconds > 0:
            case, child = waiting.popleft(), idle.pop()
            running[child.submit(_within, seconds, task, case)] = case, child, seconds
        if not running:
            break
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            case, child, allowed = running.pop(future)
            yield case, _outcome(future, allowed)
            if not isinstance(future.exception(), AssertionError | None):
                child.shutdown()
                child = _child()
            idle.append(child)
    for case in waiting:
        yield case, Failure("not run: out of time")
    for child in idle:
        child.shutdown()
