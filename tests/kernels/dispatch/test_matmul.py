"""`quantized_matmul` on four devices, with each of its axes split in turn."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.oracle import exactly
from tests.support.matmul import UINT8, as_multiplied, assert_matmul, coded
from tests.support.meshes import MESHES, SHARD, explicit, on, on_every_kind
from tests.support.programs import Program, generated_kernels

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32


@pytest.fixture(params=[{}, {"group_size": 8, **UINT8}], ids=["columns", "groups"])
def w(request, rng):
    return coded(sample(rng, (64, 12), f32), 0, **request.param)


def split_contraction(devices, w):
    return jax.tree.map(lambda array: devices.put(array, "b" if len(array) > 1 else None), w)


def with_gradient(layer):
    """The result of `layer`, and the gradient of its sum."""

    def compute(x, w):
        result, pull_back = jax.vjp(lambda x: layer(x, w), x)
        return result, *pull_back(0 * result + 1)

    return compute


def assert_matmul_and_gradient(program, x, w):
    result, gradient = program.result
    assert_matmul(result, coded(x, -1), w)
    np.testing.assert_allclose(gradient, np.broadcast_to(exactly(w).sum(1), x.shape), atol=1e-5)


@pytest.mark.sampled
@on_every_kind
def test_a_product_of_sharded_rows_needs_no_collective(devices, x, w):
    layer = devices.mapped(jax.vmap(ops.quantized_matmul, (0, None)), w)
    program = Program.run(with_gradient(layer), devices.by_rows(x), devices.put(w))
    assert_matmul_and_gradient(program, x, w)
    of_gradient = program.result[0].size // 4
    assert (program.collectives, program.kernel_inputs) == ({}, {SHARD, of_gradient})


@pytest.mark.sampled
@on("automatic", "explicit", "part-manual", "manual and automatic")
def test_a_split_contraction_costs_all_reduces_of_the_result(devices, x, w):
    layer = with_gradient(devices.mapped(lambda x, w: ops.quantized_matmul(x, w, 0.0), w))
    program = Program.run(layer, devices.by_columns(x), split_contraction(devices, w))
    assert_matmul_and_gradient(program, x, w)
    assert program.only_all_reduces(8 * 12)


@on("automatic", "explicit")
def test_an_eager_product_with_a_split_contraction_has_the_bits_of_one_device(devices, rng, faulty):
    weights = sample(rng, (64, 12), f32)
    w = ops.dynamic_quantize(devices.put(weights, "b"), 0)
    result = ops.quantized_matmul(devices.by_columns(faulty), w)
    assert_same(result, ops.quantized_matmul(faulty, coded(weights, 0)))
    assert np.isnan(np.asarray(result)[:5]).all()


@on("automatic", "explicit")
def test_a_product_with_sharded_weight_columns_needs_no_collective(devices, x, w):
    bias = devices.put(np.zeros(12, f32), "b")
    program = Program.run(ops.quantized_matmul, devices.put(x), devices.put(w, None, "b"), bias)
    assert_matmul(program.result, coded(x, -1), w)
    assert not program.collectives
    assert program.result.addressable_shards[0].data.shape == (8, 3)


def test_a_product_with_every_operand_sharded_over_one_explicit_axis(rng, x):
    devices, w = explicit, coded(sample(rng, (64, 12), f32), 0)
    layer = with_gradient(lambda x, weights: ops.quantized_matmul(x, *weights))
    weights = devices.put(w, None, "b"), devices.put(np.zeros(12, f32), "b")
    program = Program.run(layer, devices.by_rows(x), weights)
    assert_matmul_and_gradient(program, x, w)


@on("automatic", "explicit")
def test_a_product_with_groups_that_span_two_devices(devices, rng, x):
    w = coded(sample(rng, (64, 12), f32), 0, group_size=32)
    placed = ops.QuantizedArray(devices.put(w.values, "b"), devices.put(w.scale))
    program = Program.run(with_gradient(ops.quantized_matmul), devices.by_columns(x), placed)
    assert_matmul_and_gradient(program, x, w)
    assert set(program.collectives) == {"all-reduce"}


def test_a_manual_product_with_rows_and_columns_on_different_mesh_axes(x, w):
    mesh = MESHES["automatic 2x2"].mesh
    specs = {"in_specs": (P("a"), P(None, "b")), "out_specs": P("a", "b")}
    program = Program.run(
        with_gradient(jax.shard_map(ops.quantized_matmul, mesh=mesh, **specs)), x, w
    )
    assert_matmul_and_gradient(program, x, w)
    assert program.only_all_reduces(x.size // 2)


def wide(rng, **options):
    """[128, 256], whose shards are wide enough for the kernel."""
    return ops.dynamic_quantize(sample(rng, (128, 256), f32), 0, **options)


def placed(devices, w, axis):
    """Each array split along this axis, if its length allows that."""
    spec = [None] * axis + ["b"]
    return jax.tree.map(lambda a: devices.put(a, *spec * (a.shape[axis] % 4 == 0)), w)


@on("automatic", "explicit")
@pytest.mark.parametrize("transposed", [False, True], ids=["KN", "NK"])
@pytest.mark.parametrize("split", ["rows", "columns", "K"])
@pytest.mark.parametrize(
    ("options", "activations"),
    [
        ({"dtype": "nvfp4"}, "per_group"),
        ({"dtype": "uint4", "asymmetric": True, "group_size": 64}, "float"),
        ({"dtype": "float8_e4m3fn", "axis": (0, 1), "group_size": (32, 128)}, "per_row"),
    ],
    ids=["nvfp4", "groups across devices", "blocks across devices"],
)
@pytest.mark.sampled
def test_the_kernel_runs_on_each_shard(rng, devices, transposed, split, options, activations):
    x = sample(rng, (8, 128), f32)
    w = ops.dynamic_quantize(sample(rng, (128, 256), f32), **{"axis": 0, **options})
    stored, axis = w.T if transposed else w, (split == "K") == transposed
    stored = devices.put(stored) if split == "rows" else placed(devices, stored, axis)
    rows = devices.put(x, *{"rows": ["b"], "columns": [], "K": [None, "b"]}[split])
    layer = functools.partial(ops.quantized_matmul, activations=activations, transposed=transposed)
    program = Program.run(layer, rows, stored)
    assert_matmul(program.result, as_multiplied(x, w, activations), w)
    assert program.only_all_reduces(8 * 256) if split == "K" else not program.collectives
    assert generated_kernels(jax.jit(layer).lower(rows, stored).compile())


@pytest.mark.thorough
@on("automatic", "explicit")
@pytest.mark.parametrize("options", [{}, UINT8], ids=["int8", "uint8"])
def test_a_split_integer_sum_keeps_the_bits_of_the_kernel(rng, devices, options):
    x, w = sample(rng, (8, 128), f32), wide(rng, **options)
    result = ops.quantized_matmul(devices.by_columns(x), placed(devices, w, 0))
    assert_same(result, ops.quantized_matmul(x, w, implementation="native"))


@on("automatic", "explicit")
def test_a_short_last_group_is_not_split(rng, devices):
    x, w = sample(rng, (8, 128), f32), wide(rng, group_size=40)
    result = ops.quantized_matmul(devices.by_columns(x), placed(devices, w, 0))
    assert_matmul(result, coded(x, -1), w)


@on_every_kind
def test_the_gradient_of_a_weight_only_product(devices, rng):
    x, w = sample(rng, (8, 128), f32), wide(rng, group_size=32)
    layer = devices.mapped(functools.partial(ops.quantized_matmul, activations="float"), w)
    program = Program.run(with_gradient(layer), devices.by_rows(x), devices.put(w))
    result, gradient = program.result
    assert_matmul(result, as_multiplied(x, w, "float"), w)
    np.testing.assert_allclose(gradient, np.broadcast_to(exactly(w).sum(1), x.shape), atol=1e-4)
    assert not program.collectives
