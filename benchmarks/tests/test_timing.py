"""benchmarks/timing.py, on a clock that only the calls move."""

import types

import pytest

from benchmarks import timing
from jax_ops._cli import demo


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(timing, "wait_until_quiet", lambda: None)
    return now


def test_a_timing_includes_queued_work_and_leaves_out_compilation(now):
    queue = [100.0]

    def wait(_):
        now[0] += sum(queue)
        queue.clear()

    calls = {"queued": lambda: queue.append(0.25)}
    assert timing.samples(calls, 2, repeats=4, wait=wait) == {"queued": [0.25, 0.25]}


def test_rounds_rotate_and_the_fastest_way_counts(now):
    order = []

    def taking(seconds):
        return lambda: (order.append(seconds), now.insert(0, now[0] + seconds))

    calls = {"one": taking(1), "other": [taking(3), taking(2)]}
    assert timing.race(calls, 2, warm=False) == {"one": 1, "other": 2}
    assert order == [1, 3, 2, 3, 2, 1]


def test_the_demo_recommends_the_allocator_that_the_figures_have():
    assert demo.KEEP_MEMORY == timing.KEEP_MEMORY
