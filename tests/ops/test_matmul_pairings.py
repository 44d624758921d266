"""The product of each form of `x` with each form of `w`, on each back end, against float64."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, mode_for, sample
from benchmarks.reference.oracle import exactly
from tests.support.matmul import ACTIVATIONS, E4M3, E5M2, as_multiplied
from tests.support.pairings import CODES, DEPTH, crossed, operands

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32
# The kernel takes only these rows, and offsets only beside integer weights.
ROWS_OF_THE_KERNEL = {"x": ["int8", E4M3, E5M2], "x_offset": [None]}
FORMATS = [*CODES, *oracle.BLOCK_FORMATS]


def transposed(q):
    """In NumPy, which compiles nothing."""
    return jax.tree.map(np.transpose, q)


def kernel_takes(x, w):
    is_coded = isinstance(x, ops.QuantizedArray)
    takes_x = not is_coded or (x.offset is None and x.dtype.name in ROWS_OF_THE_KERNEL["x"])
    return takes_x and (w.offset is None or "int" in w.dtype.name)


def check(x, w, activations, is_transposed):
    """`w` is [N, K].

    A term is rounded at most 3 times for each operand (the offset, the divisor and the scale), once
    as a product, and once for each of the K - 1 additions. So the error is within K + 6 roundings
    of the sum of the terms' magnitudes. In integers, only the at most 5 chunks' sums are added, and
    taking off the offsets rounds 5 more times, on terms of at most 4 times that sum.
    """
    product = functools.partial(
        ops.quantized_matmul, activations=activations, transposed=is_transposed
    )
    stored = w if is_transposed else transposed(w)
    backends = ["xla", None, "native"][: 2 + kernel_takes(x, w)]
    results = jax.jit(lambda *a: [product(*a, implementation=b) for b in backends])(x, stored)
    if "native" not in backends:
        with pytest.raises(ops.UnsupportedError, match="offset"):
            product(x, stored, implementation="native")

    rows = x if isinstance(x, ops.QuantizedArray) else as_multiplied(x, transposed(w), activations)
    in_integers = all("int" in q.dtype.name or "float4" in q.dtype.name for q in (rows, w))
    left, right = exactly(rows), exactly(w).T
    bound = (4 + 4 + 4 * 5 if in_integers else DEPTH + 6) * 2.0**-24 * (abs(left) @ abs(right))
    for backend, result in zip(backends, results, strict=True):
        assert (result.shape, result.dtype) == (bound.shape, f32)
        assert np.all(abs(np.asarray(result) - left @ right) <= bound), backend
        if in_integers:
            assert_same(result, results[0])


def check_case(rng, case):
    activations = case["x"] if case["x"] in ACTIVATIONS else "per_row"
    with mode_for(case["x_scale"], case["w_scale"]):
        check(*operands(rng, case), activations, case["transposed"])


def each(cases):
    ids = ["-".join(map(str, case.values())) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


@pytest.mark.sampled
@each(
    crossed(["x"])
    + crossed(["w", "transposed"], x=["int8", E5M2, *ACTIVATIONS], x_offset=[None])
    + crossed(["x_scale"], **ROWS_OF_THE_KERNEL, x_divisor=["one", "each"], w_offset=[None])
)
def test_a_sample_with_every_value_of_each_factor(rng, case):
    check_case(rng, case)


@pytest.mark.slow
@each(
    crossed(
        ["x", "x_offset", "w", "w_offset", "transposed"],
        x=CODES,
        x_offset=[None, "float32"],
        w_offset=[None, "float32"],
    )
    + crossed(["x", "w", "w_offset", "transposed"], x=ACTIVATIONS)
)
def test_every_pair_of_codes_and_offsets(rng, case):
    check_case(rng, case)


@pytest.mark.slow
@each(
    crossed(
        ["x_scale", "x_divisor", "w_scale", "w_divisor"],
        **ROWS_OF_THE_KERNEL,
        w_offset=[None, None, None, "bfloat16", "int8"],
    )
)
def test_every_pair_of_scales_and_divisors(rng, case):
    check_case(rng, case)


@pytest.mark.parametrize(
    ("left", "right", "is_transposed"),
    [
        pytest.param(*case, marks=() if case == ("mxfp8", "mxfp8", False) else pytest.mark.slow)
        for case in itertools.product(FORMATS, FORMATS, [False, True])
    ],
)
def test_every_pair_of_formats(rng, left, right, is_transposed):
    def quantized(rows, name):
        x = sample(rng, (rows, DEPTH), f32)
        q = ops.dynamic_quantize(x, dtype=name, asymmetric=name.startswith("uint"))
        return jax.tree.map(np.asarray, q)

    check(quantized(4, left), quantized(64, right), "per_row", is_transposed)


def test_the_kernel_divides_by_the_divisor_of_x():
    ones = np.ones((1, 1), f32)
    x = ops.QuantizedArray(np.ones((1, 4), np.int8), ones, divisor=2 * ones)
    w = ops.QuantizedArray(np.ones((4, 64), np.int8), ones)
    assert_same(ops.quantized_matmul(x, w, implementation="native"), np.full((1, 64), 2, f32))
