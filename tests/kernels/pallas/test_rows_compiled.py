"""The map and row kernels lower for every class of shape, and compile to good machine code."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import Case, spec
from benchmarks.reference.arrays import NEWER_FORMATS, SCHEMES, named
from benchmarks.reference.chains import CHAINS
from tests.support.fusing import read
from tests.support.gpu import compiler
from tests.support.rows import (
    WIDTHS,
    in_one_kernel,
    on_each_architecture,
    slow_unless,
    specs,
    with_reductions,
)

f32 = np.float32
quantize = functools.partial(ops.dynamic_quantize, implementation="pallas")


def without_reductions(x, gain, shift):
    return (x.astype(f32) * gain + shift).astype(x.dtype), shift * 2


def kernels(function, *specs):
    return compiler.mosaic_calls(compiler.lower(function, *specs))


def planned(function, *specs):
    from jax_ops._kernels.pallas.rows import schedule as rows

    schedules = []

    def schedule_of(*arrays):
        reading, _, operands = read(function, *arrays)
        schedules.append(rows.schedule_for(reading.program, [x.shape for x in operands]))

    jax.eval_shape(schedule_of, *specs)
    return schedules[0]


SHAPES = itertools.product([1, 2, 3, 8, 24, 33, 128, 136, 257, 2056, *WIDTHS], [1, 3, 1001])
DTYPES = itertools.cycle(["bfloat16", "float32", "int8", "float8_e4m3fn", "float64"])


@pytest.mark.parametrize("function", [with_reductions, without_reductions])
@pytest.mark.parametrize(
    ("width", "rows", "dtype"),
    [slow_unless(i % 4 == 0, *shape, next(DTYPES)) for i, shape in enumerate(SHAPES)],
)
def test_lowers(function, rows, width, dtype):
    assert kernels(in_one_kernel(function), *specs(rows, width, dtype)) == 1


def test_one_fp8_number_is_stored():
    assert kernels(in_one_kernel(with_reductions), *specs(2, 4097, "float8_e4m3fn")) == 1


@pytest.mark.parametrize("per_thread", [4, 16, 64])
@pytest.mark.parametrize("vector", [1, 4])
@pytest.mark.parametrize("ragged_end", [False, True])
def test_every_width_is_covered_by_aligned_pieces(per_thread, vector, ragged_end):
    """The interpreter does not mind a misaligned vector, which is a fault on a GPU."""
    from jax_ops._kernels.pallas.rows import tiles as row_tiles

    for width in [*range(1, 2200), *range(2200, 60000, 97)]:
        tiling = row_tiles.tile(1 if ragged_end else 1000, width, vector, per_thread, ragged_end)
        assert tiling.spans and tiling.span % (tiling.lanes * tiling.vector) == 0
        assert ragged_end or width % tiling.vector == 0
        end = tiling.spans * tiling.span
        for piece in tiling.rest:
            assert 0 <= piece.start == end - piece.overlap
            assert piece.start % piece.vector == piece.columns % (tiling.lanes * piece.vector) == 0
            end = piece.start + piece.columns
        assert end == width


@pytest.mark.parametrize(("codes", "asymmetric"), SCHEMES)
@pytest.mark.parametrize("group_size", [None, 128])
def test_dynamic_quantize_lowers(codes, asymmetric, group_size):
    function = functools.partial(
        quantize, dtype=codes, asymmetric=asymmetric, group_size=group_size
    )
    assert kernels(function, spec((8, 1000, 11008), "bfloat16")) == 1


def test_lowers_in_64_bit_mode(x64):
    chain = CHAINS["add_norm_quantize"]
    assert kernels(in_one_kernel(chain.function), *chain.specs(1001, 11000)) == 1


@pytest.mark.parametrize("function", [with_reductions, lambda x, gain, shift: x * x])
def test_no_axis_of_a_huge_array_is_counted_past_32_bits(function):
    arrays = specs(2**20, 2**13, "bfloat16")
    assert max(planned(function, *arrays).geometry.shape) < 2**31
    assert kernels(in_one_kernel(function), *arrays) == 1


@pytest.mark.parametrize("shape", [(2**31,), (2**16, 2**16, 4096)], ids=["axis", "blocks"])
def test_what_32_bits_cannot_count_is_refused(shape):
    with pytest.raises(ops.UnsupportedError, match="32 bits"):
        compiler.lower(in_one_kernel(lambda x: x.max(-1)), spec(shape, "bfloat16"))


CASES = {
    f"{name}-{width}": Case(in_one_kernel(chain.function), chain.specs(8192, width))
    for name, chain in CHAINS.items()
    for width in WIDTHS[1:]
}
CASES |= {
    f"int8-{dtype}-{width}": Case(quantize, [spec((8192, width), dtype)])
    for dtype, widths in [("bfloat16", [*WIDTHS, 128, 16384, 131072]), ("float32", [4096, 16384])]
    for width in widths
}
CASES |= {
    f"{codes}-asymmetric={asymmetric}-groups={size}-4096": Case(
        functools.partial(quantize, dtype=codes, asymmetric=asymmetric, group_size=size),
        [spec((8192, 4096), "float16")],
    )
    for (codes, asymmetric), size in zip(SCHEMES, [32, None, 64, 128, None], strict=True)
}
CASES["vmap-4096"] = Case(
    jax.vmap(in_one_kernel(lambda x, gain: (x * gain).sum(-1))),
    [spec((70000, 300, 4096), f32), spec((70000, 4096), f32)],
)
CASES["compared-4096"] = Case(in_one_kernel(ops.less), [spec((8192, 4096), f32)] * 2)
QUICK = [f"{name}-4096" for name in [*CHAINS, "int8-bfloat16", "vmap", "compared"]]
QUICK += ["add_norm_quantize-14336", "silu_gate_quantize-14336"]
FOR_SM_80 = [n for n in CASES if n.endswith(("4096", "14336")) and not re.search("float8|silu", n)]


@on_each_architecture(CASES, QUICK, FOR_SM_80)
def test_compiles_to_one_kernel_with_wide_loads_and_no_spills(architecture, names):
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:CASES", architecture, names)
    for name in names:
        code = batch[name]
        # A bool leaves the kernel as int8, and XLA converts it.
        launches = 2 if name.startswith("compared") else 1
        assert (code.kernels, code.mosaic_kernels, code.spill_bytes) == (launches, 1, 0), name
        if int(name.rsplit("-", 1)[1]) % 8 == 0:
            assert code.wide_loads, name
        # CUDA allows 65535 blocks along y and z, and Mosaic does not check.
        assert set(re.findall(r"%ctaid\.(.)", code.ptx)) == {"x"}, name
        assert not re.search(r"\b(max|min)\.(ftz\.)?b?f(16|32)", code.ptx), f"{name} drops NaN"


FORMATS = {
    f"{operator.__name__}-{named(options)}": Case(
        functools.partial(operator, implementation="pallas", **groups, **options),
        [spec((8192, 4096), "bfloat16")],
    )
    for operator in (ops.dynamic_quantize, ops.fake_quantize)
    for options in NEWER_FORMATS
    for groups in [{"group_size": 128} if "int" in options["dtype"] else {}]
}


@pytest.mark.slow
def test_each_format_compiles_to_a_row_kernel():
    """NVFP4 first finds the largest magnitude of each row, and then of all."""
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:FORMATS", "sm_90a")
    for name in FORMATS:
        code = batch[name]
        assert "jax_ops_rows" in code.ptx and code.wide_loads and not code.spill_bytes, name
        assert code.mosaic_kernels == (3 if "nvfp4" in name else 1), name


DETAILS = {
    "reduction": Case(in_one_kernel(lambda x: x.max(-1)), [spec((64, 4096), f32)]),
    "product": Case(in_one_kernel(lambda x: ops.add(ops.mul(x, x), 1.0)), [spec((512,), f32)]),
}


def test_what_only_the_machine_code_shows():
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:DETAILS", "sm_90a")
    # Each thread reads the partial maxima of all four warps.
    loads = re.findall(r"ld\.shared(?:\.v(\d))?\.[bf](\d+)", batch["reduction"].ptx)
    assert sum(int(count or 1) * int(bits) for count, bits in loads) == 4 * 32
    # The product is rounded before the sum.
    assert "mul.f32" in batch["product"].ptx
    assert "fma" not in batch["product"].ptx


@pytest.mark.slow
def test_fp8_is_refused_before_sm_89():
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:CASES", "sm_80", ["silu_gate_quantize-768"])
    with pytest.raises(compiler.CompileError, match=r"UnsupportedError.*capability 8\.9"):
        batch["silu_gate_quantize-768"]
