"""Pair kernels for each instruction set, outside JAX and between unreadable pages."""

import functools
from unittest import mock

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near
from jax_ops._kernels.chains import pairs as chains_of_pairs
from jax_ops._kernels.cpu.pairs import call
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.xla.pairs import replay
from jax_ops._kernels.xla.replay import over_columns
from tests.support import guarded, pairs

pytestmark = pytest.mark.usefixtures("kernels_at_any_cost")
FUNCTIONS = {
    **{name: pairs.FORMULAS[name] for name in ("stokeslet", "batches", "shifted", "network")},
    "argmin": pairs.INDICES["argmin"],
    "gradient": pairs.gradients(pairs.FORMULAS["product"]),
    "returned": lambda x, y, w: (pairs.gaussian(x, y), pairs.gaussian(x, y).max(0)),
}
# Lanes that overlap, a ragged tile, lanes along the swept axis, and coordinates in a loop.
SIZES = [(38, 70, 3), (270, 22, 3), (8, 2310, 3), (34, 66, 131)]
CASES = [(n, s) for n in FUNCTIONS for s in SIZES if s[2] == 3 or n not in ("stokeslet", "network")]


def kernels_of(function, types):
    """The layout and the operands' dtypes of each."""
    with (
        mock.patch.object(chains_of_pairs, "FEWEST_ELEMENTS", 0),
        mock.patch.object(call, "build", wraps=call.build) as build,
    ):
        ops.fuse(lambda *arrays: function(*arrays)).lower(*types)
    return [own.args[:2] for own in build.call_args_list]


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "sizes"), CASES, ids=str)
def test_a_kernel_stays_in_its_buffers_and_has_the_same_bits_on_any_threads(
    rng, target, name, sizes
):
    kernels = kernels_of(FUNCTIONS[name], pairs.types(*sizes))
    assert kernels
    for layout, dtypes in kernels:
        drawn = (rng.uniform(0.5, 1.5, shape) / sizes[2] ** 0.5 for shape in layout.shapes)
        operands = list(map(np.asarray, drawn, dtypes))
        alone, shared = guarded.run_image(call.build(layout, dtypes, target), operands, target)
        assert_same(shared, alone)
        finish = functools.partial(over_columns, place=Place(None), axes=layout.chunked)
        results = [finish(r, x=x) for r, x in zip(layout.program.results, alone, strict=True)]
        assert_near(results, replay(layout.program, Place(None), *operands))
