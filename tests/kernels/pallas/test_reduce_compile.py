"""The reductions lowered for CUDA and compiled to machine code."""

import functools
import itertools
import re

import jax
import pytest

import jax_ops as ops
from benchmarks.gpu import offline
from benchmarks.gpu.offline import spec
from benchmarks.reference import arrays as support
from jax_ops._kernels.pallas.reduce import tiling as reduce_tiling
from jax_ops._kernels.pallas.reduce.tiling import LONGEST_AXIS
from tests.support.gpu import compiler


def reduction(axis, kind="max", implementation="pallas"):
    operator = getattr(ops, f"reduce_{kind}")
    return functools.partial(operator, axis=axis, implementation=implementation)


def one_shape_of_each_class(itemsize):
    """Shapes for every way in which a block's threads and vectors lie on the three axes."""
    lengths = [1, 2, 3, 4, 6, 8, 16, 24, 33, 64, 100, 256, 768, 1076, 8192, 50257]
    classes = {}
    for shape in itertools.product(lengths, lengths[1:], lengths):
        if not reduce_tiling.refusal(shape):
            tiling = reduce_tiling.choose(shape, itemsize)
            axes = (tiling.outer, tiling.reduced, tiling.inner)
            lanes = [(axis.threads > 1, axis.vector > 1) for axis in axes]
            threads = tiling.outer.threads * tiling.reduced.threads * tiling.inner.threads
            # The warps are spare, or lie along the reduced axis, or along a kept one.
            below = tiling.reduced.threads * tiling.inner.threads
            warps = (threads < 32, threads < 128, tiling.inner.threads < below > 32)
            classes[(*lanes, *warps, tiling.realigned)] = shape
    return list(classes.values())


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        ("bfloat16", "max"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("int8", "min"), ("float32", "absmax"), ("uint64", "max")]
        ),
    ],
)
def test_every_class_of_shape_lowers(dtype, kind):
    for shape in one_shape_of_each_class(spec((), dtype).dtype.itemsize):
        stablehlo = compiler.lower(reduction(1, kind), spec(shape, dtype))
        assert compiler.mosaic_calls(stablehlo) in (1, 2), shape
        assert "stablehlo.pad" not in stablehlo, shape


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, LONGEST_AXIS + 1), 0), ((LONGEST_AXIS + 1, 2), 1), ((2**31 - 1,), 0), ((2**19,) * 2, 1)],
    ids=["wide", "tall", "prime", "large"],
)
def test_a_shape_beyond_32_bit_indices_is_refused(shape, axis):
    with pytest.raises(ops.UnsupportedError, match=r"reduce_max: .* 32-bit .* Pass implementation"):
        compiler.lower(reduction(axis), spec(shape, "int8"))


def test_a_batch_that_takes_a_shape_beyond_reach_is_refused():
    with pytest.raises(ops.UnsupportedError, match="32-bit"):
        compiler.lower(jax.vmap(reduction(1)), spec((2**15, 2**15, 2), "int8"))


def test_a_reduced_axis_past_2_to_the_31_lowers_in_pieces():
    assert compiler.mosaic_calls(compiler.lower(reduction(None), spec((2**33,), "int8"))) == 3


@pytest.mark.parametrize("split", [("x", None), (None, "x")], ids=["rows", "columns"])
def test_each_shard_runs_the_kernel_and_nothing_is_gathered(split):
    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    sharding = jax.NamedSharding(mesh, jax.P(*split))
    x = jax.ShapeDtypeStruct((64, 4096), "float32", sharding=sharding)
    stablehlo = compiler.lower(reduction(1), x)
    assert compiler.mosaic_calls(stablehlo) == 1
    assert "all_gather" not in stablehlo
    assert stablehlo.count("stablehlo.all_reduce") == (split[1] is not None)


# name: (shape, axis, launches, the narrowest load in bits), for bfloat16.
SHAPES = {
    **{f"rows of {n}": ((8192, n), 1, 1, 128) for n in (64, 768, 4096, 11008, 16384)},
    "rows of 7": ((8192, 7), 1, 1, 16),
    "rows of 1076": ((8192, 1076), 1, 1, 64),
    "rows of 50257": ((8192, 50257), 1, 1, 16),
    "few rows": ((8, 2**22), 1, 2, 128),
    "columns of 1076": ((8192, 1076), 0, 2, 64),
    "everything": ((8192, 4096), None, 2, 16),
    "several axes": ((32, 64, 8, 4096), (1, 3), 2, 128),
}
KINDS = [
    (dtype, kind, axis)
    for number, dtype in enumerate(support.DTYPES)
    for axis, kind in enumerate(["max", "min"] if number % 2 else ["min", "max"])
] + [(dtype, "absmax", 1) for dtype in support.FLOATS]
CASES = {
    **{
        name: offline.Case(reduction(axis), [spec(shape, "bfloat16")])
        for name, (shape, axis, *_) in SHAPES.items()
    },
    **{
        str((dtype, kind, axis)): offline.Case(reduction(axis, kind), [spec((256, 8192), dtype)])
        for dtype, kind, axis in KINDS
    },
    "vmap": offline.Case(jax.vmap(jax.vmap(reduction(0))), [spec((70_000, 2, 4096), "bfloat16")]),
}


@pytest.fixture(scope="module", params=offline.ARCHITECTURES)
def compiled(request):
    compiler.require()
    return compiler.compile_cases(f"{__name__}:CASES", request.param)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_compile_to_one_pass_with_no_copy_and_no_spills(compiled, name):
    _, _, launches, narrowest = SHAPES[name]
    code = compiled[name]
    assert (code.kernels, code.mosaic_kernels, code.passes) == (launches, launches, 1)
    assert code.spill_bytes == 0
    assert code.temporary_bytes < CASES[name].specs[0].size * 2 // 50
    assert min(code.load_bits) >= narrowest
    assert not re.search(r"\b(atom|red)\.", code.ptx)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows of 50257", "everything"])
def test_most_loads_are_wide_although_some_are_not(compiled, name):
    bits = compiled[name].load_bits
    assert 128 * bits.count(128) > 0.75 * sum(bits)


@pytest.mark.slow
@pytest.mark.parametrize("case", KINDS, ids=str)
def test_dtypes_compile_to_wide_loads_and_no_spills(compiled, case):
    dtype, _, _ = case
    code = compiled[str(case)]
    assert code.spill_bytes == 0
    if dtype == "bool":  # XLA converts it to bytes and back
        assert code.wide_loads > 0
    else:
        assert (code.kernels, set(code.load_bits)) == (1, {128})
    if dtype in support.FLOATS:
        assert_keeps_nan(code.ptx)


@pytest.mark.slow
def test_vmap_adds_no_grid_axis(compiled):
    """CUDA allows 65535 blocks along y and z, and Mosaic does not check."""
    assert set(re.findall(r"%ctaid\.(.)", compiled["vmap"].ptx)) == {"x"}


def assert_keeps_nan(ptx):
    """Every float max and min has the .NaN modifier. float64 has none, and needs a test each."""
    found = re.findall(r"\b(?:max|min)((?:\.\w+)*)\.(b?f\d+)", ptx)
    assert found
    assert all(".NaN" in modifiers for modifiers, dtype in found if dtype != "f64")
    assert sum(dtype == "f64" for _, dtype in found) <= ptx.count("setp.nan.f64")
    assert not re.search(r"\b(atom|red|redux)\.", ptx)


XLA_CASES = {
    str((dtype, kind, axis)): offline.Case(
        reduction(axis, kind, "xla"), [spec((2048, 4096), dtype)]
    )
    for dtype in support.FLOATS
    for kind, axis in [("max", 1), ("min", 0), ("absmax", None)]
}


@pytest.mark.slow
def test_xlas_own_reductions_keep_nan_on_a_gpu():
    """The XLA back end looks for NaN separately on every platform but this one."""
    compiler.require()
    compiled = compiler.compile_cases(f"{__name__}:XLA_CASES", "sm_90a")
    for name in XLA_CASES:
        assert_keeps_nan(compiled[name].ptx)
