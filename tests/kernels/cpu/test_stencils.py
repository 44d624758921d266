"""A stencil's kernel has a second loop body for the interior of each row."""

import functools
import operator
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.reference.arrays import assert_same
from jax_ops._kernels.cpu.rows import loops
from tests.support import guarded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the GNU linker's --wrap")


def periodic(xp, u):
    return sum(xp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * u


def padded(xp, u):
    v = xp.pad(u, 1, mode="edge")
    return v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:]


def reduced(xp, u):
    change = xp.roll(u, 3, 1) - xp.roll(u, -1, 0)
    return change - change.max(1, keepdims=True), change.sum(1), change.sum(0)


@pytest.fixture
def interiors(monkeypatch):
    """The columns of the second body, for each sweep that has one."""
    found, safe_length = [], loops.Cursor.safe_length

    def record(cursor, begin, end):
        found.append(range(begin, end))
        return safe_length(cursor, begin, end)

    monkeypatch.setattr(loops.Cursor, "safe_length", record)
    return found


def check(function, u, target):
    assert_same(guarded.run(functools.partial(function, jnp), [u], target), function(np, u))


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(5, 256), (37, 301), (3, 8200), (2, 2**17 + 9)], ids=str)
@pytest.mark.parametrize("function", [periodic, padded, reduced])
def test_all_but_the_ends_of_a_row_are_interior(rng, target, interiors, function, shape):
    check(function, rng.integers(-9, 10, shape).astype(np.float32), target)
    assert interiors
    assert all(len(columns) >= shape[1] - 64 for columns in interiors)


@pytest.mark.sampled
@pytest.mark.parametrize("edge", [63, 64, 65, 447, 448])
@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_test_of_the_position_that_changes_beside_a_vectors_end(
    rng, target, interiors, name, edge
):
    compare = getattr(operator, name)

    def function(xp, u):
        i, shifted = xp.arange(u.shape[1]), xp.roll(u, 1, 1)
        return xp.where(compare(i + 5, edge + 5), shifted, u), xp.where(compare(edge, i), u, -u)

    check(function, rng.integers(1, 99, (3, 512)).astype(np.float32), target)
    assert interiors
