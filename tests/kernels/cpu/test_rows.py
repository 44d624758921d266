"""`fuse` on CPU is one call of a generated kernel, whatever the shapes, the batch and the mesh."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import SCHEMES, assert_same, bfloat16, mode_for, sample
from benchmarks.reference.chains import CHAINS, assert_close
from jax_ops._kernels.cpu.llvm.targets import TARGETS, architecture
from jax_ops._kernels.cpu.rows import call, layout, loops
from jax_ops._kernels.passes.elementary import trace_rows
from jax_ops._kernels.passes.shapes import Geometry
from tests.support.programs import generated_kernels
from tests.support.random_chains import random_chain
from tests.support.rows import awkward_rows

pytestmark = pytest.mark.usefixtures("native")
f32 = np.float32
BASELINE = TARGETS.get((architecture(), "baseline"))


def in_one_call(function, *operands):
    compiled = jax.jit(function).lower(*operands).compile()
    assert generated_kernels(compiled) == 1
    return compiled(*operands)


def native(function):
    return ops.fuse(function, implementation="native")


def chain(x, y):
    return ops.less(x, y), ops.dynamic_quantize(ops.mul(x, y), asymmetric=True)


def expected(x, y):
    product = oracle.elementwise("mul", x, y)
    return oracle.elementwise("less", x, y), oracle.dynamic_quantize(product, asymmetric=True)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(1000, 1012))
def test_random_chains(x64, seed):
    random = random_chain(seed)
    assert_same(in_one_call(native(random.function), *random.operands), random.expected)


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ((2, 13, 30), (2, 1, 30), "float32"),
        ((13, 2, 30), (30,), "float16"),
        ((3, 500), (3, 1), "float64"),
        ((2, 1_000_003), (1_000_003,), "bfloat16"),
    ],
)
def test_broadcasting_and_long_rows(rng, first, second, dtype):
    x, y = sample(rng, first, dtype), sample(rng, second, dtype)
    with mode_for(dtype):
        assert_same(in_one_call(native(chain), x, y), expected(x, y))


@pytest.mark.sampled
@pytest.mark.parametrize(("codes", "asymmetric"), SCHEMES)
@pytest.mark.parametrize("group_size", [None, 4, 32])
def test_quantisation_of_awkward_rows(rng, instruction_set, codes, asymmetric, group_size):
    x = awkward_rows(rng, 96, "bfloat16")
    options = {"dtype": codes, "asymmetric": asymmetric, "group_size": group_size}
    result = in_one_call(native(lambda x: ops.dynamic_quantize(ops.neg(x), **options)), x)
    assert_same(result, oracle.dynamic_quantize(-x, **options))


@pytest.mark.parametrize("how", ["vmap", "manual", "automatic", "explicit"])
def test_under_vmap_and_on_meshes(rng, how):
    x, y = sample(rng, (2, 4, 11, 30), "float32")
    fused, placed = native(chain), (x, y)
    if how == "vmap":
        fused = jax.vmap(fused, 1, 1)
    else:
        kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
        mesh = jax.make_mesh((4,), ("rows",), (kind,))
        placed = jax.device_put(placed, jax.NamedSharding(mesh, jax.P("rows")))
    if how == "manual":
        fused = jax.shard_map(fused, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    assert_same(in_one_call(fused, *placed), expected(x, y))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0), (2, 0, 7), (0, 2**18)], ids=str)
def test_empty_arrays(shape):
    def function(x, gain):
        return x * gain, (x * gain).sum(-1) + 1, (x > gain).all(-1)

    operands = np.ones(shape, f32), np.ones(shape[-1], f32)
    assert_same(native(function)(*operands), function(*operands))


def test_empty_arrays_in_our_operators():
    assert native(lambda x: ops.add(x, 1.0) * 2)(np.ones((0, 4), f32)).shape == (0, 4)


@pytest.mark.parametrize("width", [5, 4099, 2**17 + 1])
def test_a_constant_condition_leaves_a_reduction_the_same_number_in_every_column(width):
    def function(xp, x, each):
        return xp.where(False, x, f32(2)).sum(-1), x / xp.where(False, x, each).max(-1)[:, None]

    operands = np.ones((2, width), f32), f32([[2], [4]])
    assert_same(native(lambda *xs: function(jnp, *xs))(*operands), function(np, *operands))


@pytest.mark.parametrize("width", [8, 4096, 2**18])
def test_the_maximum_keeps_nan_when_it_is_written_in_jnp(width):
    x = np.ones((3, width), f32)
    x[0, 0], x[1, -1] = np.nan, -np.nan
    results = in_one_call(native(lambda x: (x.max(-1), x.min(-1), abs(x).max(-1))), x)
    assert_same(results, [x.max(-1)] * 3)


def test_nan_becomes_the_integer_0_unless_a_select_has_replaced_it():
    def function(x, y):
        replaced = jnp.where(x != x, 3, x), jnp.where(y != y, 3, x), jnp.where(x != x, np.nan, x)
        return [jnp.clip(value.round(), -9, 9).astype(np.int32) for value in replaced]

    results = in_one_call(native(function), np.full(40, np.nan, f32), np.ones(40, f32))
    assert [set(result.tolist()) for result in results] == [{3}, {0}, {0}]


def test_each_step_rounds_to_its_own_dtype():
    """XLA makes an FMA of the first, and keeps the second in float32."""
    x = np.full(64, 25, f32)
    assert_same(in_one_call(native(lambda x: jnp.round(x * 0.1 - 2)), x), x * 0)
    x = x.astype(bfloat16)
    assert_same(in_one_call(native(lambda x: x + 8192 - 8192), x), x * 0)


def test_every_thread_treats_subnormal_numbers_alike():
    x = np.full((2048, 1024), 1e-30, f32)
    assert len(np.unique(in_one_call(native(lambda x: x * 1e-10), x).view(np.int32))) == 1


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(8192, 4096), (16, 4096), (2, 2**24), (64, 2**19)], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_the_chains_of_models_get_a_kernel_by_default_and_next_to_no_workspace(name, shape):
    compiled = jax.jit(ops.fuse(CHAINS[name].function)).lower(*CHAINS[name].specs(*shape)).compile()
    assert generated_kernels(compiled) == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * np.prod(shape) / 100


@pytest.mark.parametrize("function", [jax.nn.softmax, jnp.tanh], ids=["softmax", "tanh"])
def test_one_long_row_is_work_for_many_threads(function):
    program = trace_rows(function, jax.ShapeDtypeStruct((1, 2**22), f32))
    _, stages = loops.write(layout.lay_out(Geometry(program, [(1, 2**22)]), 16), BASELINE)
    assert {stage.units for stage in stages if stage.work} == {1024}


@pytest.mark.parametrize(("width", "kept"), [(2**17, True), (2**17 + 1, False)])
def test_a_row_waits_between_sweeps_only_while_it_fits_the_cache(width, kept):
    shape = (4096, width)
    program = trace_rows(jax.nn.softmax, jax.ShapeDtypeStruct(shape, f32))
    assert (layout.lay_out(Geometry(program, [shape]), 16).size >= 4 * width) == kept


@pytest.mark.parametrize("shape", [(64, 4096), (1, 2**20)], ids=["kept", "split"])
def test_code_grows_linearly_with_the_number_of_reductions(shape):
    def lines(rounds):
        def function(x):
            for _ in range(rounds):
                x = x - x.max(-1, keepdims=True) * 0.5
            return x

        program = trace_rows(function, jax.ShapeDtypeStruct(shape, f32))
        return (
            loops.write(layout.lay_out(Geometry(program, [shape]), 16), BASELINE)[0]
            .module()
            .count("\n")
        )

    assert lines(80) < 2.1 * lines(40)


def test_many_rounds_of_reductions_on_a_row_that_threads_share(rng):
    def function(x):
        for _ in range(9):
            x = abs(x - x.max(-1, keepdims=True) * f32(0.5))
        return x

    x = sample(rng, (2, 2**17 + 77), f32)
    assert_same(in_one_call(native(function), x), function(x))


def test_complex_numbers_still_run_under_the_name(rng):
    z = (rng.integers(-9, 9, (3, 8)) * (1 + 2j)).astype(np.complex64)
    assert_same(native(lambda z: (z * z).sum(-1))(z), (z * z).sum(-1))


def test_an_exported_function_holds_no_kernel(rng):
    operands = CHAINS["softmax"].sample(rng, 64, 1024)
    exported = jax.export.export(jax.jit(ops.fuse(CHAINS["softmax"].function)))(*operands)
    assert "jax_ops" not in exported.mlir_module().partition("#loc")[0]
    assert_close(exported.call(*operands), CHAINS["softmax"].reference(*operands))


@pytest.mark.parametrize("function", [native(lambda x: x * x + 1), ops.dynamic_quantize])
def test_results_keep_their_axes_because_xla_transposes_a_flat_one_slowly(function):
    text = jax.jit(function).lower(np.ones((64, 1024), f32)).compile().as_text()
    assert re.search(r"= \(?\w+\[64,1024\].* custom-call\(", text)


def flat(dtype, length):
    return jax.ShapeDtypeStruct((length,), np.dtype(dtype))


EIGHT = (flat(f32, 8),)


def call_directly(edit=bytes, inputs=EIGHT, results=EIGHT):
    program = trace_rows(jnp.negative, jax.ShapeDtypeStruct((1, 8), f32))
    kernel = edit(call.build(Geometry(program, [(1, 8)]), BASELINE).content)
    arrays = (np.ones(x.shape, x.dtype) for x in inputs)
    return jax.device_get(jax.ffi.ffi_call("jax_ops_rows", results)(*arrays, kernel=kernel))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"inputs": [flat(f32, 7)]}, "as long as"),
        ({"inputs": [jax.ShapeDtypeStruct((8, 4), f32)]}, "as long as"),
        ({"inputs": [flat("int32", 8)]}, "another dtype"),
        ({"inputs": [flat(f32, 8)] * 2}, "another number"),
        ({"results": [flat(f32, 7)]}, "as long as"),
        ({"results": [flat("float16", 8)]}, "another dtype"),
        ({"results": [flat(f32, 8)] * 2}, "another number"),
        ({"edit": lambda kernel: kernel[:-1]}, "not as long as its header says"),
        ({"edit": lambda kernel: kernel[:78]}, "not as long as its header says"),
        ({"edit": lambda kernel: kernel[:20]}, "not made by this version"),
        ({"edit": lambda kernel: b"jaxrows0" + kernel[8:]}, "not made by this version"),
        ({"edit": lambda kernel: kernel.replace(b"baseline", b"avx1024\0")}, "instruction set"),
        pytest.param(
            {"edit": lambda kernel: kernel[:24] + b"\1" + kernel[25:]},
            "instruction set",
            marks=pytest.mark.skipif(architecture() != "x86_64", reason="SSE has no integer dot"),
        ),
        ({"edit": lambda kernel: kernel[:8] + b"riscv64\0" + kernel[16:]}, "instruction set"),
    ],
)
def test_the_handler_checks_the_kernel_and_its_buffers(change, words):
    assert_same(call_directly(), -np.ones(8, f32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        call_directly(**change)
