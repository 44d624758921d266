"""Backward kernels, cut rows and argmax on four devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import PIECES, assert_near
from tests.support.meshes import MESHES, SHAPE, automatic, on, on_splitting_kinds
from tests.support.programs import Program

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32
natively = functools.partial(ops.fuse, implementation="native")


def placed(devices, arrays, put):
    return [put(x) if len(x) == SHAPE[0] else devices.put(x) for x in arrays]


@pytest.mark.sampled
@on("automatic", "explicit", "automatic 2x2")
@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy", "rope", "gelu_pooling"])
def test_sharded_rows_cost_only_the_sum_of_the_parameters_gradients(rng, devices, name):
    piece = PIECES[name]
    arrays = piece.sample(rng, *SHAPE, f32)
    with jax.set_mesh(devices.mesh):
        program = Program.run(piece.both_ways(natively), *placed(devices, arrays, devices.by_rows))
    assert_near(program.result, piece.reference(*arrays))
    assert program.only_all_reduces(2 * SHAPE[1]) if piece.parameters else not program.collectives
    assert program.kernel_inputs and max(program.kernel_inputs) < arrays[0].size


def test_the_gradient_of_a_shared_parameter_through_shard_map(rng):
    piece, rows, whole = PIECES["rms_norm"], jax.P("b"), jax.P()
    arrays = piece.sample(rng, *SHAPE, f32)
    mapped = jax.shard_map(
        natively(piece.function), mesh=automatic.mesh, in_specs=(rows, whole), out_specs=rows
    )
    program = Program.run(piece.both_ways(lambda _: mapped), *arrays)
    assert_near(program.result, piece.reference(*arrays))
    assert program.only_all_reduces(SHAPE[1])
    assert program.kernel_inputs


@pytest.mark.sampled
@pytest.mark.parametrize("name", PIECES)
def test_rows_that_are_split_or_shared_out_unevenly(rng, name):
    piece = PIECES[name]
    arrays = piece.sample(rng, 5, 64, f32)

    def both(spec, x, *others):
        x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(automatic.mesh, spec))
        return piece.both_ways(natively)(x, *others)

    for spec in (jax.P("b"), jax.P(None, "b")):
        assert_near(jax.jit(functools.partial(both, spec))(*arrays), piece.reference(*arrays))


def searches(x, axis, **options):
    return [search(x, axis, **options) for search in (ops.reduce_argmax, ops.reduce_argmin)]


def found(x, axis):
    return [oracle.locate(kind, x, axis).astype(np.int32) for kind in ("max", "min")]


@on_splitting_kinds
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_argmax_across_shards_takes_the_first(devices, backend, faulty):
    x = faulty.round()
    x[1, 60] = np.nan
    search = functools.partial(searches, axis=-1, implementation=backend)
    program = Program.run(devices.mapped(search), devices.by_columns(x))
    assert_same(program.result, found(x, -1))
    assert program.only_all_reduces(len(x))
    assert bool(program.kernel_inputs) == (backend == "native")


@on("automatic 2x2", "explicit")
def test_argmax_of_a_whole_sharded_array(devices, x):
    x = np.clip(x, -6, 6)
    program = Program.run(functools.partial(searches, axis=None), devices.by_columns(x))
    assert_same(program.result, found(x, None))
    assert program.only_all_reduces(1)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_argmax_never_finds_the_padding_of_uneven_shards(axis):
    x = -np.float32([[3, 2, 5, 5, 9], [4, 4, 4, 2, 1], [7, 8, 9, 9, 1]])
    sharding = jax.NamedSharding(MESHES["automatic 2x2"].mesh, jax.P("a", "b"))
    search = jax.jit(lambda x: searches(jax.lax.with_sharding_constraint(x, sharding), axis))
    assert_same(search(jnp.asarray(x)), found(x, axis))
