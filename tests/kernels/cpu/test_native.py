"""The C++ kernels through JAX: each instruction set, the threaded paths, and the FFI's checks."""

import platform
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import DTYPES, FLOATS, SCHEMES, assert_same, mode_for, sample
from jax_ops._kernels.cpu import library

pytestmark = pytest.mark.usefixtures("native")

# Rows, short rows, columns, narrow columns and several axes, each with a ragged end.
PATTERNS = [((9, 1076), 1), ((301, 16), 1), ((70, 333), 0), ((999, 3), 0), ((4, 5, 6, 70), (0, 2))]
# Large enough to be shared between threads.
THREADED = [((515, 1031), 1), ((515, 1031), 0), ((515, 1031), None), ((40, 16, 9, 99), (0, 2))]


def reduced(x, axis=None, kind="max"):
    return getattr(ops, f"reduce_{kind}")(x, axis, implementation="native")


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions(rng, instruction_set, dtype):
    kinds = ("max", "min", "absmax") if dtype in FLOATS else ("max", "min")
    cases = [(axis, kind) for _, axis in PATTERNS for kind in kinds]
    arrays = [sample(rng, shape, dtype) for shape, _ in PATTERNS for _ in kinds]
    if dtype in FLOATS:
        for x in arrays:
            x.flat[[5, -1]] = np.nan, -np.array(np.nan, dtype)
    with mode_for(dtype):
        results = jax.jit(lambda xs: [reduced(x, *c) for x, c in zip(xs, cases, strict=True)])(
            arrays
        )
    for result, x, (axis, kind) in zip(results, arrays, cases, strict=True):
        assert_same(result, oracle.reduce(kind, x, axis))


@pytest.mark.parametrize(("codes", "asymmetric"), SCHEMES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.sampled
def test_quantisation(rng, instruction_set, dtype, codes, asymmetric):
    options = {"dtype": codes, "asymmetric": asymmetric}
    for shape, axis in (((300, 1076), 1), ((130, 5), 1), ((300, 1076), 0), ((3, 9, 5), 1)):
        x = sample(rng, shape, dtype) * rng.choice([1, 1e-4], shape).astype(dtype)
        x.flat[[5, -1]] = np.nan, np.inf
        result = ops.dynamic_quantize(x, axis, implementation="native", **options)
        assert_same(result, oracle.dynamic_quantize(x, axis, **options))


def test_codes_that_are_written_past_the_cache(rng):
    x = np.resize(sample(rng, 100_003, "float16"), (4097, 4096))
    x[5], x[4096, 7] = 0, np.nan
    assert_same(ops.dynamic_quantize(x, implementation="native"), oracle.dynamic_quantize(x))


@pytest.mark.parametrize(("shape", "axis"), THREADED)
def test_threaded_reductions(rng, shape, axis):
    x = sample(rng, shape, "float32")
    assert_same(reduced(x, axis), x.max(axis))


@pytest.mark.parametrize(
    ("function", "axis", "kernel"),
    [
        (ops.reduce_max, 0, "reduce"),
        (ops.reduce_max, 1, "reduce"),
        (ops.dynamic_quantize, 0, "reduce rows"),
        (ops.dynamic_quantize, 1, "rows"),
    ],
)
def test_large_arrays_take_the_kernels_and_need_no_temporary(function, axis, kernel):
    x = jax.ShapeDtypeStruct((8192, 4096), jax.numpy.bfloat16)
    compiled = jax.jit(lambda x: function(x, axis)).lower(x).compile()
    assert re.findall(r'custom_call_target="jax_ops_(\w+)', compiled.as_text()) == kernel.split()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * x.size / 100


def test_the_named_instruction_set_is_the_one_called(instruction_set):
    assert f'isa = "{instruction_set}"' in jax.jit(reduced).lower(np.ones(8, np.int8)).as_text()
    fused = jax.jit(ops.fuse(lambda x: x + 1, implementation="native"))
    assert instruction_set in fused.lower(np.ones(8, np.int8)).as_text()


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("JAX_OPS_ISA", "mmx")
    with pytest.raises(ops.ArgumentError, match=r"JAX_OPS_ISA is 'mmx'.*baseline"):
        reduced(np.ones(12345, np.int8))


@pytest.mark.arm
@pytest.mark.skipif(platform.machine() != "x86_64", reason="It emulates this machine's Python.")
@pytest.mark.parametrize("hidden", ["", "fma", "f16c", "bmi2", "movbe", "abm"])
def test_a_processor_that_hides_a_part_of_avx2_gets_the_baseline(hidden):
    program = f"""
import ctypes
name = ctypes.CDLL({library._load()._name!r}).jax_ops_instruction_set
name.restype = ctypes.c_char_p
print(name(0).decode())
"""
    command = ["qemu-x86_64", "-cpu", f"Haswell,-{hidden or 'hle'}", sys.executable, "-Sc", program]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert found.strip() == ("baseline" if hidden else "avx2")


def flat(dtype, length):
    return jax.ShapeDtypeStruct((length,), np.dtype(dtype))


FLOATS8, CODES, SCALES = flat("float32", 8), flat("int8", 8), flat("float32", 2)
GOOD_CALLS = {
    "reduce": {"x": FLOATS8, "results": [SCALES], "shape": [2, 4, 1], "kind": "max", "isa": ""},
}
GOOD_CALLS["locate"] = GOOD_CALLS["reduce"] | {"results": [flat("int32", 2)]}


def call_directly(target, x, results, shape, **attributes):
    call = jax.ffi.ffi_call(f"jax_ops_{target}", results)
    counts = np.arange(1, x.size + 1).astype(x.dtype).reshape(x.shape)
    return jax.device_get(call(counts, shape=np.array(shape), **attributes))


@pytest.mark.parametrize(
    ("target", "change", "words"),
    [
        ("reduce", {"isa": "mmx"}, "instruction set"),
        ("reduce", {"kind": "sum"}, "kind must be"),
        ("reduce", {"other": "attribute"}, "attributes"),
        ("reduce", {"results": [FLOATS8]}, "even axes"),
        ("reduce", {"results": [flat("int8", 2)]}, "another dtype"),
        ("reduce", {"results": [SCALES, SCALES]}, "results"),
        ("reduce", {"shape": [2, 4]}, "3 or 5 axes"),
        ("reduce", {"shape": [2, 5, 1]}, "fill the shape"),
        ("reduce", {"shape": [-2, 4, -1]}, "fill the shape"),
        ("reduce", {"shape": [2, 2**63 - 1, 1]}, "fill the shape"),
        ("reduce", {"x": jax.ShapeDtypeStruct((8, 4), np.float32)}, "fill the shape"),
        ("reduce", {"x": flat("float32", 0), "shape": [2, 0, 1]}, "length 0"),
        ("reduce", {"x": flat("complex64", 8)}, "no order"),
        ("reduce", {"x": CODES, "kind": "absmax"}, "takes floats"),
        ("locate", {"isa": "mmx"}, "instruction set"),
        ("locate", {"kind": "absmax"}, "kind must be"),
        ("locate", {"x": flat("complex64", 8)}, "no order"),
        ("locate", {"results": [SCALES]}, "int32 or int64"),
        ("locate", {"results": [flat("int32", 3)]}, "even axes"),
        ("locate", {"shape": [2, 4]}, "3 axes"),
        ("locate", {"shape": [2, 5, 1]}, "fill the shape"),
        ("locate", {"x": flat("float32", 0), "shape": [2, 0, 1]}, "length 0"),
    ],
)
def test_the_handlers_check_their_own_arguments(target, change, words):
    assert call_directly(target, **GOOD_CALLS[target])[0].all()
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        call_directly(target, **GOOD_CALLS[target] | change)
