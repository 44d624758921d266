"""The operators on four devices: NumPy's results, kernels on the shards, and nothing gathered."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, mode_for, sample
from benchmarks.reference.oracle import round_trip
from tests.support.gpu import compiler
from tests.support.matmul import E4M3, UINT8
from tests.support.meshes import (
    MESHES,
    SHAPE,
    SHARD,
    automatic,
    explicit,
    on,
    on_every_kind,
    on_splitting_kinds,
)
from tests.support.programs import Program

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32
NATIVE = {"implementation": "native"}
REDUCTIONS = {"max": ops.reduce_max, "min": ops.reduce_min, "absmax": ops.reduce_absmax}


def reductions(x, **options):
    return [reduce(x, -1, **options) for reduce in REDUCTIONS.values()]


def quantizations(x, **options):
    return ops.dynamic_quantize(x, **UINT8, **options), ops.fake_quantize(x, **options)


def everything(x, **options):
    return reductions(x, **options), quantizations(x, **options)


def expected(x):
    return [oracle.reduce(kind, x, -1) for kind in REDUCTIONS], expected_quantizations(x)


def expected_quantizations(x, **options):
    return oracle.dynamic_quantize(x, **UINT8, **options), round_trip(x, **options)


def test_a_gather_and_a_kernel_on_the_whole_array_are_noticed(x):
    def gathering(x):
        whole = lax.with_sharding_constraint(x, NamedSharding(automatic.mesh, P()))
        return ops.reduce_max(whole, 1, **NATIVE)

    program = Program.run(gathering, automatic.by_rows(x))
    assert program.collectives == {"all-gather": x.size}
    assert program.kernel_inputs == {x.size}


@on_every_kind
def test_rows_run_the_kernel_on_each_shard_with_no_collective(devices, faulty):
    def compute(x):
        return everything(x, **NATIVE), quantizations(x, group_size=16, **NATIVE)

    program = Program.run(devices.mapped(compute), devices.by_rows(faulty))
    assert_same(program.result, (expected(faulty), expected_quantizations(faulty, group_size=16)))
    assert (program.collectives, program.kernel_inputs) == ({}, {SHARD})


@pytest.mark.sampled
@on_splitting_kinds
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_split_reduced_axis_costs_only_small_all_reduces(devices, backend, faulty):
    compute = functools.partial(everything, implementation=backend)
    program = Program.run(devices.mapped(compute), devices.by_columns(faulty))
    assert_same(program.result, expected(faulty))
    assert program.only_all_reduces(len(faulty))
    assert program.kernel_inputs == ({SHARD} if backend == "native" else set())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "int8", "uint64", "bool"])
def test_every_kind_of_dtype_crosses_devices(dtype, rng, faulty):
    x = faulty.astype(dtype) if oracle.is_float(dtype) else sample(rng, SHAPE, dtype)

    def extremes(x):
        return ops.reduce_max(x, 1, **NATIVE), ops.reduce_min(x, 1, **NATIVE)

    with mode_for(dtype):
        result = jax.jit(extremes)(automatic.by_columns(x))
    assert_same(result, (oracle.reduce("max", x, 1), oracle.reduce("min", x, 1)))


@on("automatic 2x2", "explicit")
@pytest.mark.parametrize("axis", [0, None])
def test_other_axes_and_fp8(devices, axis, x):
    x = x.reshape(8, 2, 32)
    spec = ("a", None, "b") if len(devices.types) == 2 else ("b",)
    compute = functools.partial(ops.dynamic_quantize, axis=axis, dtype=E4M3, **NATIVE)
    program = Program.run(compute, devices.put(x, *spec))
    assert_same(program.result, oracle.dynamic_quantize(x, axis, dtype=E4M3))
    assert program.only_all_reduces(program.result.scale.size)
    assert program.kernel_inputs == {SHARD}


@on("automatic", "explicit")
def test_scalars_empty_and_replicated_arrays(devices, x):
    def compute(scalar, empty, whole):
        arrays = (scalar, None), (empty, 1), (whole, 1)
        return [ops.reduce_max(array, axis, **NATIVE) for array, axis in arrays]

    program = Program.run(compute, devices.put(x[0, 0]), devices.by_columns(x[:0]), devices.put(x))
    assert_same(program.result, [x[0, 0], x[:0].max(1), x.max(1)])
    assert "all-gather" not in program.collectives


@on_splitting_kinds
def test_groups_within_a_shard_need_no_collective(devices, faulty):
    compute = functools.partial(quantizations, group_size=8, **NATIVE)
    program = Program.run(devices.mapped(compute), devices.by_columns(faulty))
    assert_same(program.result, expected_quantizations(faulty, group_size=8))
    assert (program.collectives, program.kernel_inputs) == ({}, {SHARD})


def test_an_explicit_mesh_refuses_a_group_that_spans_two_devices(x):
    with pytest.raises(ops.ShapeError, match="group_size 32 does not divide the 16 elements"):
        ops.dynamic_quantize(explicit.by_columns(x), group_size=32)


def test_a_group_that_spans_two_devices_splits_the_mesh_axis(faulty):
    compute = functools.partial(ops.fake_quantize, group_size=32, **NATIVE)
    program = Program.run(compute, automatic.by_columns(faulty))
    assert_same(program.result, round_trip(faulty, group_size=32))
    assert program.only_all_reduces(len(faulty))
    assert program.kernel_inputs == {SHARD}


@pytest.mark.parametrize(
    "spec", [("b", "a"), (None, ("b", "a")), (("b", "a"),), (None, "a")], ids=str
)
def test_mesh_axes_in_any_order(spec, faulty):
    x = MESHES["automatic 2x2"].put(faulty, *spec)
    program = Program.run(functools.partial(ops.fake_quantize, **NATIVE), x)
    assert_same(program.result, round_trip(faulty))
    assert set(program.collectives) <= {"all-reduce"}
    assert program.kernel_inputs == {x.addressable_shards[0].data.size}


def test_shardings_that_only_jit_knows(faulty):
    columns = NamedSharding(automatic.mesh, P(None, "b"))
    program = Program.run(functools.partial(everything, **NATIVE), faulty, in_shardings=columns)
    assert_same(program.result, expected(faulty))
    assert program.only_all_reduces(len(faulty))
    assert program.kernel_inputs == {SHARD}


def test_a_part_manual_mesh_runs_the_kernel_on_every_jax_version(faulty):
    devices = MESHES["part-manual"]
    compute = devices.mapped(functools.partial(ops.fake_quantize, **NATIVE))
    program = Program.run(compute, devices.by_columns(faulty))
    assert_same(program.result, round_trip(faulty))
    assert program.kernel_inputs == {SHARD}


@pytest.mark.thorough
@on("manual and automatic", "explicit and automatic")
def test_xla_serves_a_partly_automatic_mesh(devices, faulty):
    rows = Program.run(devices.mapped(quantizations), devices.by_rows(faulty))
    columns = Program.run(devices.mapped(everything), devices.by_columns(faulty))
    assert_same([rows.result, columns.result], [expected_quantizations(faulty), expected(faulty)])
    assert not rows.collectives
    assert columns.only_all_reduces(len(faulty))
    with pytest.raises(ops.UnsupportedError, match=r"reduce_max: .*'native'.*mesh"):
        jax.jit(devices.mapped(functools.partial(reductions, **NATIVE)))(devices.by_rows(faulty))


@on("automatic", "explicit")
@pytest.mark.parametrize("split", ["by_rows", "by_columns"])
def test_eager_calls_leave_the_result_sharded(devices, split, faulty):
    x = getattr(devices, split)(faulty)
    with jax.transfer_guard_device_to_host("disallow"):
        q = ops.dynamic_quantize(x, **NATIVE)
        with jax.disable_jit():
            largest = ops.reduce_max(x, 1, **NATIVE)
    assert_same((q, largest), (oracle.dynamic_quantize(faulty), oracle.reduce("max", faulty, 1)))
    assert q.values.sharding.is_equivalent_to(x.sharding, 2)
    assert largest.addressable_shards[0].data.size == (2 if split == "by_rows" else 8)


def test_a_result_of_one_shard_cannot_pass_for_that_of_all(x):
    def largest(combine):
        def compute(x):
            return combine(ops.reduce_max(x, **NATIVE))

        return jax.shard_map(compute, mesh=automatic.mesh, in_specs=P("b"), out_specs=P())

    assert_same(jax.jit(largest(lambda part: lax.pmax(part, "b")))(x), x.max())
    with pytest.raises(ValueError, match="out_specs"):
        largest(lambda part: part)(x)


def unevenly(fn, *spec):
    """Only a value inside a jitted function can have shards of different sizes."""
    return lambda x: fn(lax.with_sharding_constraint(x, NamedSharding(automatic.mesh, P(*spec))))


@pytest.mark.thorough
@pytest.mark.parametrize(("width", "dtype"), [(61, "float32"), (5, "bfloat16"), (7, "float64")])
def test_the_padding_of_uneven_shards_enters_no_result(width, dtype, faulty):
    x = faulty[:, :width].astype(dtype)

    def compute(x):
        # A result of an odd width could not leave the function without being gathered.
        q = ops.dynamic_quantize(x, asymmetric=True, **NATIVE)
        return reductions(x, **NATIVE), q.values.sum(1, jnp.int32), q.scale, q.offset

    with mode_for(dtype):
        program = Program.run(unevenly(compute, None, "b"), x)
    codes, scale, offset = oracle.dynamic_quantize(x, asymmetric=True)
    assert_same(program.result, (expected(x)[0], codes.sum(1, np.int32), scale, offset))
    assert program.only_all_reduces(len(x))
    assert program.kernel_inputs == {len(x) * math.ceil(width / 4)}


def test_uneven_rows(faulty):
    x = faulty[:7]
    program = Program.run(unevenly(functools.partial(reductions, **NATIVE), "b"), x)
    assert_same(program.result, expected(x)[0])
    assert program.kernel_inputs == {SHARD}
    assert max(program.collectives.values()) <= 8


def test_a_fused_sum_does_not_count_the_padding():
    total = ops.fuse(lambda x: (x + 1).sum(-1), **NATIVE)
    result = jax.jit(unevenly(total, None, "b"))(np.ones((8, 61), f32))
    assert_same(result, np.full(8, 122, f32))


@on_every_kind
def test_vmap_over_a_sharded_axis(devices, faulty):
    x = faulty.reshape(4, 2, 64)
    compute = jax.vmap(jax.vmap(functools.partial(everything, **NATIVE)), 1, 1)
    program = Program.run(devices.mapped(compute), devices.by_rows(x))
    assert_same(program.result, expected(x))
    assert (program.collectives, program.kernel_inputs) == ({}, {SHARD})


@on_splitting_kinds
def test_vmap_beside_a_split_reduced_axis(devices, faulty):
    x = faulty.reshape(2, 4, 64)
    compute = jax.vmap(functools.partial(everything, **NATIVE), 1, 1)
    program = Program.run(devices.mapped(compute), devices.by_columns(x))
    assert_same(program.result, expected(x))
    assert program.only_all_reduces(8)
    assert program.kernel_inputs == {SHARD}


def check_gradients(devices, split, x):
    x[:, 5], x[:4, 50] = -20, 20  # in half of the rows, a tie between two devices

    def compute(x):
        return ops.reduce_absmax(x, 1, **NATIVE), ops.fake_quantize(x, **NATIVE) ** 2 / 2

    gradients = [jax.grad(lambda x, i=i: devices.mapped(compute)(x)[i].sum()) for i in range(2)]
    program = Program.run(lambda x: [gradient(x) for gradient in gradients], split(x))
    ties = np.sign(x) * (abs(x) == 20)
    assert_same(program.result, [ties / abs(ties).sum(1, keepdims=True), round_trip(x)])
    assert program.kernel_inputs == {SHARD}
    return program


@on_every_kind
def test_gradients_of_rows_need_no_collective(devices, x):
    assert not check_gradients(devices, devices.by_rows, x).collectives


@on_splitting_kinds
def test_ties_on_different_devices_share_the_gradient(devices, x):
    assert check_gradients(devices, devices.by_columns, x).only_all_reduces(len(x))


def test_the_persistent_cache_tells_operators_apart(x, tmp_path):
    options = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": True,
    }
    before = {name: getattr(jax.config, name) for name in options}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(options)
    try:
        rows = automatic.by_rows(x[:, :9])
        results = ops.reduce_max(rows, 1, **NATIVE), ops.reduce_min(rows, 1, **NATIVE)
    finally:
        configure(before)
    assert_same(results, (x[:, :9].max(1), x[:, :9].min(1)))
    assert any(tmp_path.iterdir())


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs Mosaic GPU")
@pytest.mark.parametrize(
    ("name", "split", "shard", "all_reduces"),
    [
        ("explicit", "by_rows", "16x2048", 0),
        ("explicit", "by_columns", "64x512", 1),
        ("manual", "by_rows", "16x2048", 0),
        ("part-manual", "by_columns", "32x1024", 1),
    ],
)
def test_a_sharded_pallas_reduction_lowers_for_cuda(name, split, shard, all_reduces):
    devices = MESHES[name]
    x = getattr(devices, split)(np.zeros((64, 2048), f32))
    reduce = devices.mapped(lambda x: ops.reduce_max(x, 1, implementation="pallas"))
    text = compiler.lower(reduce, x)
    assert re.search(rf"custom_call @mosaic_gpu.*: \(tensor<{shard}xf32>", text)
    assert text.count("stablehlo.all_reduce") == all_reduces
    assert "all_gather" not in text


@pytest.mark.thorough
def test_a_kernel_runs_inside_auto_axes(rng):
    x = sample(rng, SHAPE, f32)
    maxima = functools.partial(ops.reduce_max, axis=1, **NATIVE)
    with jax.set_mesh(explicit.mesh):
        found = jax.jit(jax.sharding.auto_axes(maxima, out_sharding=P("b")))(explicit.by_rows(x))
    assert_same(found, x.max(1))
