"""Fuse, reduce and quantise on a model's activations, check them against NumPy, and time them."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.dispatch import routing
from jax_ops._kernels.jobs.fusion import STEPWISE
from jax_ops._ops.dynamic import dynamic_quantize
from jax_ops._ops.elementwise import add
from jax_ops._ops.fuse import fuse
from jax_ops._ops.reduce import reduce_max

# Four sequences of 2048 tokens in a model of width 4096.
_SEQUENCES, _TOKENS, _WIDTH = 4, 2048, 4096
_ROUNDS = 9
_ROW = "{:<27} {:<9} {:>8} {:>8} {:>9} {:>9} {:>12}  {}".format
KEEP_MEMORY = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1"
)


def _plain_quantize(xp: Any, x: Any) -> tuple[Any, Any]:
    """Per-row int8 quantisation as one writes it in `jnp`, or in NumPy."""
    x = x.astype(np.float32)
    largest = xp.abs(x).max(-1, keepdims=True)
    return xp.round(x * (127 / largest)).astype(np.int8), largest / 127


def _norm(xp: Any, h: Any, gain: Any) -> Any:
    f = h.astype(np.float32)
    return f * (1 / xp.sqrt(xp.mean(f * f, -1, keepdims=True) + 1e-6)) * gain


def _chain(x: Any, residual: Any, gain: Any) -> tuple[Any, Any]:
    h = add(x, residual)  # where XLA serves, it would take the norm of an unrounded `x + residual`
    return h, dynamic_quantize(_norm(jnp, h, gain))


def _plain_chain(xp: Any, x: Any, residual: Any, gain: Any) -> tuple[Any, Any]:
    h = x + residual
    return h, _plain_quantize(xp, _norm(xp, h, gain))


def _plain_max(xp: Any, x: Any, axis: int) -> Any:
    return xp.max(x.astype(np.float32) if xp is np else x, axis)  # slow in NumPy's bfloat16


def _milliseconds(functions: list[Callable[..., Any]], arrays: Sequence[jax.Array]) -> list[float]:
    """The median time of each function straight after the other, and then after itself."""

    def once(function: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*arrays))
        return 1000 * (time.perf_counter() - start)

    rounds = [[once(f) for f in functions for _ in range(2)] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _show(
    label: str,
    ours: Callable[..., Any],
    plain: Callable[..., Any],
    *arrays: jax.Array,
    sums: bool = False,
) -> bool:
    """Print one line, and return whether our result is NumPy's."""
    with routing.watch() as routes:  # a cached lowering has no routes, so the function is new
        compiled = jax.jit(lambda *xs: ours(*xs)).lower(*arrays).compile()
    expected = plain(np, *map(np.asarray, arrays))
    pairs = zip(jax.tree.leaves(compiled(*arrays)), jax.tree.leaves(expected), strict=True)
    # A sum's last bits depend on its order, and a GPU's division may be 2 ULP off.
    ulp = 16 if sums else 0 if jax.default_backend() == "cpu" else 2
    verdicts = {_compare(np.asarray(got, np.float32), want, ulp) for got, want in pairs}
    verdict = next(word for word in ("WRONG", "close", "exact") if word in verdicts)
    times = _milliseconds([compiled, jax.jit(functools.partial(plain, jnp))], arrays)
    mine, mine_again, theirs, theirs_again = times
    memory = compiled.memory_analysis()
    assert memory is not None
    gains = f"{theirs / mine:.1f}x", f"{theirs_again / mine_again:.1f}x"
    figures = f"{mine:.2f}", f"{theirs:.2f}", *gains
    temporary = f"{memory.temp_size_in_bytes / arrays[0].nbytes:.2%}"
    backend = "xla" if routes[0].ran == STEPWISE else routes[0].backend
    print(_ROW(label, backend, *figures, temporary, verdict), flush=True)
    return verdict != "WRONG"


def _compare(got: np.ndarray, want: np.ndarray, ulp: int) -> str:
    """An error of a few `ulp` in float32 moves the rare code that is next to a tie."""
    if np.array_equal(got, want.astype(np.float32)):
        return "exact"
    if want.dtype == np.int8:
        close = ulp and np.all(abs(got - want) <= 1) and np.mean(got != want) < 1e-3
    else:
        close = np.all(abs(got - want) <= ulp * np.spacing(abs(got)))
    return "close" if close else "WRONG"


def main() -> int:
    normal = np.random.default_rng(0).standard_normal((_SEQUENCES, _TOKENS, _WIDTH), np.float32)
    batch = jnp.asarray(normal.astype(jnp.bfloat16))
    matrix = batch.reshape(-1, _WIDTH)
    print(f"bfloat16 {list(matrix.shape)}, jax {jax.__version__} on {jax.devices()[0].device_kind}")
    titles = "ours ms", "jnp ms", "in turns", "repeated", "temporaries", "NumPy"
    print(_ROW("under jit", "back end", *titles))
    rows, columns = (functools.partial(_plain_max, axis=axis) for axis in (-1, 0))
    others = matrix[::-1], jnp.linspace(0.5, 1.5, _WIDTH, dtype=np.float32)
    results = [
        _show("fuse: add, norm, quantise", fuse(_chain), _plain_chain, matrix, *others, sums=True),
        _show("reduce_max of rows", functools.partial(reduce_max, axis=-1), rows, matrix),
        _show("reduce_max of columns", functools.partial(reduce_max, axis=0), columns, matrix),
        _show("dynamic_quantize", dynamic_quantize, _plain_quantize, matrix),
        _show("vmap of reduce_max", jax.vmap(functools.partial(reduce_max, axis=-1)), rows, batch),
        _show("vmap of dynamic_quantize", jax.vmap(dynamic_quantize), _plain_quantize, batch),
        _show("reduce_max of one row", functools.partial(reduce_max, axis=-1), rows, matrix[:1]),
    ]
    print(
        "\nThe times are of the two taking turns, as in a model. Large results then mostly wait for"
        f"\nfresh pages. With glibc this keeps freed memory:\n  export GLIBC_TUNABLES={KEEP_MEMORY}"
    )
    return 0 if all(results) else 1
