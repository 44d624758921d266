"""The element-wise operators. Under jit they are `jnp`, which XLA fuses with its neighbours.

Each definition at the end is a row of `TABLE`, which also feeds the ATB operations and the tests.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import ShapeError
from jax_ops._kernels.formats import working_dtype
from jax_ops._kernels.xla import rounding
from jax_ops._kernels.xla.rounding import convert, rounded
from jax_ops._ops import arguments, eager, scalars
from jax_ops._ops.arguments import FLOAT8S, FLOATS, NUMBERS, ORDERED
from jax_ops._record import admit

_Function = TypeVar("_Function", bound=Callable[..., Array])


@dataclass(frozen=True)
class Row:
    """One operator. `arity` counts array operands."""

    name: str
    arity: int
    dtypes: tuple[np.dtype, ...]
    function: Callable[..., Array]


TABLE: dict[str, Row] = {}


class Unary(Protocol):
    def __call__(self, x: ArrayLike) -> Array: ...


class Binary(Protocol):
    def __call__(self, x: ArrayLike, y: ArrayLike) -> Array: ...


def _row(arity: int, dtypes: tuple[np.dtype, ...]) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        TABLE[function.__name__] = Row(function.__name__, arity, dtypes, function)
        return function

    return register


_KINDS = {FLOATS: "Floats", NUMBERS: "Floats or integers", ORDERED: "Floats, integers or bool"}
_SECOND = "\n    y: An array of the same dtype, or a scalar. The two broadcast."


def _documented(
    function: _Function, name: str, arity: int, dtypes: tuple[np.dtype, ...], doc: str
) -> _Function:
    """A row of the table. `doc` is a summary, and after " -> " what the example gives."""
    summary, result = doc.split(" -> ")
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"{summary}\n\nArgs:\n    x: {_KINDS[dtypes]}.{_SECOND * (arity - 1)}\n\n"
        f">>> print({name}(jnp.array([0.0, 2]){', 2' * (arity - 1)}))\n{result}\n"
    )
    return _row(arity, dtypes)(function)


@eager.jit(0, 1)
def _compute(formula: Callable[..., Array], dtype: np.dtype, *operands: Array) -> Array:
    """Apply `formula` in the working dtype and round its result once."""
    rank = max(x.ndim for x in operands)
    operands = tuple(arguments.with_rank(x, rank) for x in operands)
    result = formula(*(convert(x, working_dtype(dtype)) for x in operands))
    if result.dtype == jnp.bool_:
        return _despite_wrapping(formula, dtype, operands, result)
    return convert(rounded(result), dtype) if dtype in FLOATS else result


def _despite_wrapping(
    predicate: Callable[..., Array], dtype: np.dtype, operands: tuple[Array, ...], result: Array
) -> Array:
    """Correct a predicate whose traced scalar did not fit `dtype`: int8 `100 < 300` is true.

    Such a scalar lies on the same side of every element as it does of 0.
    """
    for position, scalar in enumerate(operands):
        if scalar.dtype != dtype and dtype not in FLOATS and scalar.dtype != jnp.bool_:
            own, limits = jnp.iinfo(scalar.dtype), jnp.iinfo(dtype)
            fits = (scalar >= max(own.min, limits.min)) & (scalar <= min(own.max, limits.max))
            stand_ins = [(operands[1 - position] != 0).astype(scalar.dtype)] * 2
            stand_ins[position] = scalar
            result = jnp.where(fits, result, predicate(*stand_ins))
    return result


def _unary(
    name: str, dtypes: tuple[np.dtype, ...], formula: Callable[..., Array], doc: str
) -> Unary:
    def function(x: ArrayLike) -> Array:
        array = arguments.as_array(name, "x", x, dtypes)
        admit(name, array)
        return _compute(formula, array.dtype, array)

    return _documented(function, name, 1, dtypes, doc)


def _binary(
    name: str, dtypes: tuple[np.dtype, ...], formula: Callable[..., Array], doc: str
) -> Binary:
    def function(x: ArrayLike, y: ArrayLike) -> Array:
        first, second, dtype = scalars.as_pair(name, x, y, dtypes)
        arguments.broadcast_shape(name, x=first, y=second)
        admit(name, first, second, dtype=dtype)
        result = _compute(formula, dtype, first, second)
        if result.dtype != jnp.bool_:  # a predicate is right whatever the scalars hold
            scalars.refuse_wrapping(name, dtype, x=first, y=second)
        return result

    return _documented(function, name, 2, dtypes, doc)


_convert = eager.jit(1)(convert)


@_row(1, ORDERED + FLOAT8S)
def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """`x` in another dtype, rounded once. Floats become integers by truncating and saturating.

    Args:
        x: Floats, integers, bool or fp8.
        dtype: Any of those.

    >>> cast(jnp.array([-1.9, 300]), "int8").tolist()
    [-1, 127]
    """
    array = arguments.as_array("cast", "x", x, TABLE["cast"].dtypes)
    target = arguments.as_dtype("cast", dtype, TABLE["cast"].dtypes)
    admit("cast", array, dtype=target)
    return _convert(array, target)


@_row(1, NUMBERS)
def muls(x: ArrayLike, scalar: ArrayLike) -> Array:
    """`x * scalar`.

    Args:
        x: Floats or integers.
        scalar: One number. Beside a 16-bit `x` it keeps float32 precision.

    >>> muls(jnp.array([2**-10], "float16"), 2**20).tolist()
    [1024.0]
    """
    array = arguments.as_array("muls", "x", x, TABLE["muls"].dtypes)
    factor: Any = scalars.as_scalar("muls", "scalar", scalar, array.dtype)
    if factor.ndim:
        raise ShapeError(f"muls: scalar has shape {factor.shape}; use mul for two arrays.")
    admit("muls", array)
    return _compute(rounding.multiply, array.dtype, array, factor)


cos = _unary("cos", FLOATS, jnp.cos, "The cosine of `x`. -> [ 1. -0.416...]")
sin = _unary("sin", FLOATS, jnp.sin, "The sine of `x`. -> [0. 0.909...]")
neg = _unary("neg", NUMBERS, jnp.negative, "`-x`. -> [-0. -2.]")
logical_not = _unary("logical_not", ORDERED, jnp.logical_not, "`x == 0`, as bool. -> [ True False]")
add = _binary("add", NUMBERS, rounding.add, "`x + y`. -> [2. 4.]")
mul = _binary("mul", NUMBERS, rounding.multiply, "`x * y`. -> [0. 4.]")
realdiv = _binary("realdiv", FLOATS, rounding.divide, "`x / y`, a true division. -> [0. 1.]")
logical_and = _binary(
    "logical_and", ORDERED, jnp.logical_and, "Both are non-zero, as bool. -> [False True]"
)
logical_or = _binary(
    "logical_or", ORDERED, jnp.logical_or, "Either is non-zero, as bool. -> [ True True]"
)
less = _binary("less", ORDERED, jnp.less, "`x < y`, as bool. -> [ True False]")
greater = _binary("greater", ORDERED, jnp.greater, "`x > y`, as bool. -> [False False]")
sub = _binary("sub", NUMBERS, rounding.subtract, "`x - y`. -> [-2. 0.]")
equal = _binary("equal", ORDERED, jnp.equal, "`x == y`, as bool. -> [False True]")
tanh = _unary("tanh", FLOATS, jnp.tanh, "The hyperbolic tangent of `x`. -> [0. 0.964...]")
