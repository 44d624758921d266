"""Seeded random chains of exact steps, each with the bits that NumPy gives for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import DTYPES, SCHEMES, sample

f32 = np.float32
# Around a vector, a block, a segment, the longest row that is kept, and rows that threads share.
WIDTHS = (1, 2, 3, 7, 16, 31, 33, 64, 100, 257, 1000, 4096, 8191, 8200, 20_001, 2**17 + 5)
LEADING = (1, 2, 3, 5, 17, 40, 130)
MOST_ELEMENTS = 1_500_000


def flushed(x):
    """`x` with zeros for the subnormal numbers that a processor set up by XLA drops."""
    wide = oracle.widen(x)
    if not oracle.is_float(x.dtype) or x.dtype == np.float16:
        return x
    return np.where(abs(wide) < np.finfo(wide.dtype).tiny, wide * 0, wide).astype(x.dtype)


def documented_sum(x):
    """The sum of each row, in the order that docs/numerics.md gives."""
    if not oracle.is_float(x.dtype):
        return x.sum(-1, x.dtype, keepdims=True)
    wide, total = oracle.widen(x), np.float64(0)
    for segment in np.split(wide, range(4096, x.shape[-1] - 4095, 4096), -1):
        partial = np.zeros((*x.shape[:-1], 32), wide.dtype)
        for start in range(0, segment.shape[-1], 32):
            part = segment[..., start : start + 32]
            partial[..., : part.shape[-1]] += part
        while half := partial.shape[-1] // 2:
            partial = partial[..., :half] + partial[..., half:]
        total = total + partial
    return total.astype(wide.dtype).astype(x.dtype)


def _rounded_once(function):
    def step(*xs):
        result = function(*map(oracle.widen, xs))
        return result if result.dtype == bool else flushed(result).astype(xs[0].dtype)

    return step


def _with_ordered_zeros(pick, negative):
    def step(x, y):
        tie = np.where(np.signbit(x) == negative, x, y) if x.dtype.kind == "f" else x
        return np.where(x == y, tie, pick(x, y))

    return step


def _extreme(name):
    """Which zero it gives is unspecified, and a later division would show it."""

    def step(xp, x):
        result = getattr(xp, name)(x, -1, keepdims=True)
        return xp.where(result == 0, xp.zeros((), x.dtype), result)

    return lambda x: step(jnp, x), lambda x: step(np, x)


class Operation(NamedTuple):
    """`kinds` are those of the dtypes that it takes: f, i, u or b."""

    arity: int
    kinds: str
    in_jax: Callable
    in_numpy: Callable


OPERATIONS = [
    Operation(arity, kinds, in_jax, _rounded_once(in_numpy))
    for arity, kinds, in_jax, in_numpy in [
        *[(2, "fiu", jnp.add, np.add), (2, "fiu", jnp.multiply, np.multiply)] * 2,
        (2, "fiu", ops.sub, np.subtract),
        (2, "fiu", ops.mul, np.multiply),
        (2, "f", ops.realdiv, np.divide),
        (2, "fiu", jnp.maximum, _with_ordered_zeros(np.maximum, False)),
        (2, "fiu", jnp.minimum, _with_ordered_zeros(np.minimum, True)),
        (2, "fiu", jnp.less, np.less),
        (2, "fiub", jnp.equal, np.equal),
        (2, "iub", jnp.bitwise_xor, np.bitwise_xor),
        (3, "fiub", lambda x, y, z: jnp.where(x > y, x, z), lambda x, y, z: np.where(x > y, x, z)),
        (1, "fi", jnp.abs, np.abs),
        (1, "fiu", jnp.negative, np.negative),
        (1, "f", jnp.floor, np.floor),
        (1, "f", jnp.round, np.rint),
        (1, "f", lambda x: jnp.sqrt(abs(x)), lambda x: np.sqrt(abs(x))),
        (1, "fiub", *_extreme("max")),
        (1, "fiub", *_extreme("min")),
    ]
]
OPERATIONS += [
    Operation(1, "fiu", lambda x: lax.reduce_sum(x, [x.ndim - 1])[..., None], documented_sum)
] * 2


def _cast(rng):
    dtype = rng.choice(DTYPES, p=[0.3, 0.1, 0.15, 0.09, *[0.04] * 9])

    def in_numpy(x):
        distinct, positions = np.unique(x, return_inverse=True)
        slow = oracle.is_float(x.dtype) and np.dtype(dtype).kind in "iu"
        return oracle.cast(distinct, dtype)[positions] if slow else oracle.cast(x, dtype)

    return Operation(1, "fiub", lambda x: ops.cast(x, dtype), lambda x: flushed(in_numpy(x)))


def _round_trip(rng):
    options = dict(zip(("dtype", "asymmetric"), SCHEMES[rng.integers(len(SCHEMES))], strict=True))
    return Operation(
        1,
        "f",
        lambda x: ops.dynamic_quantize(x.astype(f32), **options).dequantize() + 0.5,
        lambda x: oracle.round_trip(x.astype(f32), **options) + f32(0.5),
    )


@dataclass(frozen=True)
class RandomChain:
    function: Callable
    operands: list
    expected: list


def _operands(rng):
    width = int(rng.choice(WIDTHS))
    shape = [*rng.choice(LEADING, rng.integers(1, 4)).tolist(), width]
    while math.prod(shape) > MOST_ELEMENTS:
        shape[np.argmax(shape[:-1])] //= 2
    dtype = rng.choice(DTYPES, p=[0.3, 0.1, 0.25, 0.08, *[0.03] * 9])
    shapes = [shape] + [[n if rng.random() < 0.6 else 1 for n in shape] for _ in range(3)]
    operands = [sample(rng, own, dtype) for own in shapes]
    if oracle.is_float(dtype) and rng.random() < 0.4:
        spoiled = operands[0].reshape(-1)
        spoiled[rng.integers(spoiled.size, size=4)] = np.nan, np.inf, -np.inf, -0.0
    return operands


@oracle.quietly
def random_chain(seed):
    """Each step starts from a value that has every row. The chain needs 64-bit mode."""
    rng = np.random.default_rng(seed)
    values = _operands(rng)
    count, steps = len(values), []
    while len(steps) < 3 + seed % 12:
        draw = rng.random()
        operation = OPERATIONS[rng.integers(len(OPERATIONS))]
        operation = _cast(rng) if draw < 0.15 else operation
        operation = _round_trip(rng) if draw > 0.94 else operation
        first = rng.choice([0, *range(count, len(values))][-3:])
        x = values[first]
        if ("f" if oracle.is_float(x.dtype) else x.dtype.kind) in operation.kinds:
            alike = [i for i, other in enumerate(values) if other.dtype == x.dtype]
            positions = [first, *rng.choice(alike, operation.arity - 1)]
            steps.append((operation, positions))
            values.append(operation.in_numpy(*(values[i] for i in positions)))
    outputs = sorted({len(values) - 1, *rng.integers(count, len(values), 3).tolist()})

    def function(*arrays):
        arrays = list(arrays)
        for operation, positions in steps:
            arrays.append(operation.in_jax(*(arrays[i] for i in positions)))
        return [arrays[0] == arrays[0], *(arrays[i] for i in outputs)]

    expected = [values[0] == values[0], *(values[i] for i in outputs)]
    return RandomChain(function, values[:count], expected)
