"""Run two programs under fuse and some operators, check them against NumPy, and time them."""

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
_HEADS, _HEAD_WIDTH = 4, 64
_ROUNDS = 7
_ROW = "{:<27} {:<9} {:>8} {:>8} {:>9} {:>9} {:>9} {:>8}  {}".format
KEEP_MEMORY = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1"
)


def _soft_minimum(xp: Any, x: Any, y: Any) -> Any:
    squares = ((x[:, None] - y) ** 2).sum(-1)
    least = squares.min(1)
    return least - xp.log(xp.exp(least[:, None] - squares).sum(1))


def _attention(xp: Any, q: Any, k: Any, v: Any) -> Any:
    position = xp.arange(q.shape[1])
    scores = xp.where(position[:, None] >= position, q @ k.mT / q.shape[2] ** 0.5, -np.inf)
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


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
    ulp: int = 0,
) -> bool:
    """Print one line, and return whether our result is within so many `ulp` of NumPy's."""
    with routing.watch() as routes:  # a cached lowering has no routes, so the function is new
        compiled = jax.jit(lambda *xs: ours(*xs)).lower(*arrays).compile()
    expected = plain(np, *map(np.asarray, arrays))
    pairs = zip(jax.tree.leaves(compiled(*arrays)), jax.tree.leaves(expected), strict=True)
    ulp = ulp or 2 * (jax.default_backend() != "cpu")  # a GPU's division may be so far off
    verdicts = {_compare(np.asarray(got, np.float32), want, ulp) for got, want in pairs}
    verdict = next(word for word in ("WRONG", "close", "exact") if word in verdicts)
    both: list[Any] = [compiled, jax.jit(functools.partial(plain, jnp)).lower(*arrays).compile()]
    mine, mine_again, theirs, theirs_again = _milliseconds(both, arrays)
    gains = f"{theirs / mine:.1f}x", f"{theirs_again / mine_again:.1f}x"
    figures = f"{mine:.2f}", f"{theirs:.2f}", *gains
    temporaries = (f"{own.memory_analysis().temp_size_in_bytes / 2**20:.1f}" for own in both)
    backend = routes[0].backend if routes and routes[0].ran != STEPWISE else "xla"
    print(_ROW(label, backend, *figures, *temporaries, verdict), flush=True)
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


def _programs(rng: np.random.Generator) -> list[bool]:
    """A long sum's last bits depend on its order. No result here is near 0."""
    points = jnp.asarray(rng.random((2, 2 * _TOKENS, 3), np.float32))
    q, k, v = jnp.asarray(rng.random((3, _HEADS, _TOKENS, _HEAD_WIDTH), np.float32))
    print(f"\nPlain jnp under fuse and under jit: {list(points[0].shape)} and {list(q.shape)}")
    with jax.default_matmul_precision("float32"):
        return [
            _show(label, fuse(functools.partial(plain, jnp)), plain, *arrays, ulp=64)
            for label, plain, arrays in (
                ("fuse: all pairs of points", _soft_minimum, points),
                ("fuse: causal attention", _attention, (q, k, v)),
            )
        ]


def _operators(rng: np.random.Generator) -> list[bool]:
    normal = rng.standard_normal((_SEQUENCES, _TOKENS, _WIDTH), np.float32)
    batch = jnp.asarray(normal.astype(jnp.bfloat16))
    matrix = batch.reshape(-1, _WIDTH)
    print(f"\nThe operators and plain jnp, under jit: bfloat16 {list(matrix.shape)}")
    rows, columns = (functools.partial(_plain_max, axis=axis) for axis in (-1, 0))
    others = matrix[::-1], jnp.linspace(0.5, 1.5, _WIDTH, dtype=np.float32)
    return [
        _show("fuse: add, norm, quantise", fuse(_chain), _plain_chain, matrix, *others, ulp=16),
        _show("reduce_max of rows", functools.partial(reduce_max, axis=-1), rows, matrix),
        _show("reduce_max of columns", functools.partial(reduce_max, axis=0), columns, matrix),
        _show("dynamic_quantize", dynamic_quantize, _plain_quantize, matrix),
        _show("vmap of reduce_max", jax.vmap(functools.partial(reduce_max, axis=-1)), rows, batch),
        _show("vmap of dynamic_quantize", jax.vmap(dynamic_quantize), _plain_quantize, batch),
        _show("reduce_max of one row", functools.partial(reduce_max, axis=-1), rows, matrix[:1]),
    ]


def main() -> int:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    titles = "ours ms", "jnp ms", "in turns", "repeated", "ours MiB", "jnp MiB", "NumPy"
    print(_ROW("", "back end", *titles))
    rng = np.random.default_rng(0)
    results = _programs(rng) + _operators(rng)
    print(
        "\nMiB are XLA's temporaries. The times are of the two taking turns, as in a model, so"
        "\nlarge arrays mostly wait for fresh pages. With glibc this keeps freed memory:"
        f"\n  export GLIBC_TUNABLES={KEEP_MEMORY}"
    )
    return 0 if all(results) else 1
