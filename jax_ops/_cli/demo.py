"""Reduce and quantise a model's activations, check them against NumPy, and time them."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.dispatch import routing
from jax_ops._ops.quantize import dynamic_quantize
from jax_ops._ops.reduce import reduce_max

# Four sequences of 2048 tokens in a model of width 4096.
_SEQUENCES, _TOKENS, _WIDTH = 4, 2048, 4096
_ROUNDS = 9
_ROW = "{:<30} {:<9} {:>8} {:>8} {:>9} {:>12}  {}".format


def _plain_quantize(xp: Any, x: Any) -> tuple[Any, Any]:
    """Per-row int8 quantisation as one writes it in `jnp`, or in NumPy."""
    x = x.astype(np.float32)
    largest = xp.abs(x).max(-1, keepdims=True)
    return xp.round(x * (127 / largest)).astype(np.int8), largest / 127


def _plain_max(xp: Any, x: Any, axis: int) -> Any:
    return xp.max(x, axis)


def _milliseconds(functions: list[Callable[..., Any]], x: jax.Array) -> list[float]:
    """The median time of each function, over interleaved rounds that each warm it up."""

    def once(function: Callable[..., Any]) -> float:
        jax.block_until_ready(function(x))  # or it would pay for the state that the other left
        start = time.perf_counter()
        jax.block_until_ready(function(x))
        return 1000 * (time.perf_counter() - start)

    rounds = [[once(function) for function in functions] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _show(label: str, ours: Callable[..., Any], plain: Callable[..., Any], x: jax.Array) -> bool:
    """Print one line, and return whether our result is NumPy's."""
    with routing.watch() as routes:
        compiled = jax.jit(lambda x: ours(x)).lower(x).compile()  # a cached lowering has no routes
    expected = plain(np, np.asarray(x, np.float32))
    pairs = zip(jax.tree.leaves(compiled(x)), jax.tree.leaves(expected), strict=True)
    verdicts = {_compare(np.asarray(got, np.float32), want) for got, want in pairs}
    verdict = next(word for word in ("WRONG", "close", "exact") if word in verdicts)
    mine, theirs = _milliseconds([compiled, jax.jit(functools.partial(plain, jnp))], x)
    memory = compiled.memory_analysis()
    assert memory is not None
    figures = f"{mine:.2f}", f"{theirs:.2f}", f"{theirs / mine:.1f}x"
    temporary = f"{memory.temp_size_in_bytes / x.nbytes:.2%}"
    print(_ROW(label, routes[0].backend, *figures, temporary, verdict), flush=True)
    return verdict != "WRONG"


def _compare(got: np.ndarray, want: np.ndarray) -> str:
    """A GPU's division may be 2 ULP off, which moves a code that is next to a tie."""
    if np.array_equal(got, want):
        return "exact"
    allowed = 1 if want.dtype == np.int8 else 2 * np.spacing(want)
    close = jax.default_backend() != "cpu" and np.all(abs(got - want) <= allowed)
    return "close" if close else "WRONG"


def main() -> int:
    normal = np.random.default_rng(0).standard_normal((_SEQUENCES, _TOKENS, _WIDTH), np.float32)
    batch = jnp.asarray(normal.astype(jnp.bfloat16))
    matrix = batch.reshape(-1, _WIDTH)
    print(f"bfloat16 {list(matrix.shape)}, jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print(_ROW("under jit", "back end", "ours ms", "jnp ms", "speed-up", "temporaries", "NumPy"))
    rows, columns = (functools.partial(_plain_max, axis=axis) for axis in (-1, 0))
    results = [
        _show("reduce_max of rows", functools.partial(reduce_max, axis=-1), rows, matrix),
        _show("reduce_max of columns", functools.partial(reduce_max, axis=0), columns, matrix),
        _show("dynamic_quantize", dynamic_quantize, _plain_quantize, matrix),
        _show("vmap of reduce_max", jax.vmap(functools.partial(reduce_max, axis=-1)), rows, batch),
        _show("vmap of dynamic_quantize", jax.vmap(dynamic_quantize), _plain_quantize, batch),
    ]
    return 0 if all(results) else 1
