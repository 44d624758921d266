"""The forms that the two operands of a product can have, and choices among their combinations."""

import itertools
import random

import numpy as np

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import sample
from tests.support.matmul import ACTIVATIONS

f32 = np.float32
CODES = list(oracle.CODE_RANGES)
SCALES = ["float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e8m0fnu"]
DEPTH = 80


def _side(name, codes):
    return {
        name: codes,
        f"{name}_scale": SCALES,
        f"{name}_offset": [None, "float32", "bfloat16", "int8", "uint4"],
        f"{name}_divisor": [None, "one", "each"],
        f"{name}_group": [None, 16, 32],  # the last group of 32 is short
    }


FACTORS = {
    **_side("x", [*CODES, *ACTIVATIONS]),
    **_side("w", CODES),
    "transposed": [False, True],
    "rows": [1, 7, 26],  # one band, several, and enough to dequantise the weights first
    "columns": [64, 21],
    "w_block": [1, 16],
}


def _pairs(case):
    """A float `x` has no parameters, so those of its case count for nothing."""
    is_float = case["x"] in ACTIVATIONS
    used = [(name, case[name]) for name in FACTORS if not (is_float and name.startswith("x_"))]
    return set(itertools.combinations(used, 2))


def _completed(fixed, seen, draw, levels):
    """Of some random cases with these `fixed` factors, the one with most pairs not yet `seen`."""
    cases = ({n: draw.choice(own) for n, own in levels.items()} | fixed for _ in range(10))
    best = max(cases, key=lambda case: len(_pairs(case) - seen))
    seen |= _pairs(best)
    return best


def crossed(factors, **narrowed):
    """Every combination of these `factors`. The others vary, over their `narrowed` levels."""
    draw, seen, levels = random.Random(0), set(), FACTORS | narrowed
    combinations = itertools.product(*(levels[name] for name in factors))
    fixed = (dict(zip(factors, each, strict=True)) for each in combinations)
    return [_completed(each, seen, draw, levels) for each in fixed]


def _operand(rng, case, name, shape, block):
    """Quantised along its last axis, with any code that is finite."""
    codes = oracle.code(rng.uniform(*oracle.CODE_RANGES[case[name]], shape).astype(f32), case[name])
    blocks = block, case[f"{name}_group"] or DEPTH
    counts = tuple(-(-n // size) for n, size in zip(shape, blocks, strict=True))
    scale = rng.uniform(0.1, 4, counts).astype(f32).astype(case[f"{name}_scale"])
    offset, divisor = case[f"{name}_offset"], case[f"{name}_divisor"]
    offset = offset and rng.uniform(0, 15, counts).astype(f32).astype(offset)
    divisor = divisor and rng.uniform(2, 9, counts if divisor == "each" else ()).astype(f32)
    return ops.QuantizedArray(codes, scale, offset, group_size=blocks, divisor=divisor)


def operands(rng, case):
    """`x` as [rows, K], and `w` as [columns, K]."""
    w = _operand(rng, case, "w", (case["columns"], DEPTH), case["w_block"])
    if case["x"] in ACTIVATIONS:
        return sample(rng, (case["rows"], DEPTH), f32), w
    return _operand(rng, case, "x", (case["rows"], DEPTH), 1), w
