"""Float programs to run on quantised weights, and random ones."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as ops

PICKS = np.array([[2, 0], [1, 1], [3, 2]], np.int32)
FORMATS = {
    "int8": {},
    "nvfp4": {"dtype": "nvfp4"},
    "short uint4": {"dtype": "uint4", "group_size": 24, "asymmetric": True},
    "mxfp8": {"dtype": "mxfp8"},
}


class Program(NamedTuple):
    """A function of a weight and an input of these shapes, and the axis that it contracts."""

    fn: Any
    weight: tuple
    x: tuple
    axis: Any


def _einsum(subscripts, weight, x, axis):
    return Program(lambda w, x: jnp.einsum(subscripts, x, w), weight, x, axis)


def _layer(x, w):
    return jnp.tanh(x @ w / 8)


def _stack(fn):
    return Program(fn, (3, 64, 64), (5, 64), 1)


def _dense(fn):
    return Program(fn, (64, 96), (5, 64), 0)


def _experts(fn, x=(3, 64)):
    return Program(fn, (4, 64, 48), x, 1)


def _until_three(w, x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, _layer(c[1], w[c[0]])), (0, x))[
        1
    ]


def _until_small(w, x):
    def step(state):
        return state[0] - 1, _layer(state[1], w[0])

    counts = jnp.arange(len(x))
    return jax.vmap(lambda *own: lax.while_loop(lambda c: c[0] > 0, step, own)[1])(counts, x)


@jax.custom_vjp
def _with_twice_the_gradient(w, x):
    return x @ w


_with_twice_the_gradient.defvjp(
    lambda w, x: (x @ w, w), lambda w, y: (jnp.zeros_like(w), 2 * y @ w.T)
)

PROGRAMS = {
    "dense": _dense(lambda w, x: x @ w),
    "matrix by vector": Program(lambda w, x: w @ x, (96, 64), (64,), 1),
    "heads": _einsum("btk,khd->bthd", (64, 3, 32), (2, 5, 64), 0),
    "two contracted axes": _einsum("bthd,hdn->btn", (3, 32, 64), (2, 5, 3, 32), (0, 1)),
    "heads first": _einsum("btk,hkd->bthd", (3, 64, 32), (2, 5, 64), 1),
    "contracted apart": _einsum("thd,hnd->tn", (3, 64, 32), (5, 3, 32), (0, 2)),
    "batch": _einsum("ecd,edh->ech", (3, 64, 40), (3, 5, 64), 1),
    "batch inside": _einsum("bhts,bshd->bthd", (2, 40, 3, 32), (2, 3, 5, 40), 1),
    "both ways": _dense(lambda w, x: _layer(x, w) @ w.T),
    "pieces": _dense(lambda w, x: sum(x @ part for part in jnp.split(w, 2, 1))),
    "reshaped": _dense(lambda w, x: jnp.einsum("tk,khd->thd", x, w.reshape(64, 2, 48))),
    "tied": Program(lambda w, x: jnp.tanh(jnp.take(w, PICKS, 0) + x) @ w.T, (100, 64), (64,), 1),
    "scan": _stack(lambda w, x: lax.scan(lambda x, w: (_layer(x, w), x), x, w, reverse=True)[1]),
    "unrolled": _stack(lambda w, x: _layer(_layer(x, w[0]), list(w)[2])),
    "fori_loop": _stack(lambda w, x: lax.fori_loop(0, 3, lambda i, x: _layer(x, w[i]), x)),
    "while_loop": _stack(_until_three),
    "batched while_loop": _stack(_until_small),
    "picked": _experts(lambda w, x: jnp.einsum("td,tkdh->tkh", x, w[PICKS])),
    "picked and summed": _experts(
        lambda w, x: jnp.einsum("tkh,tkhd->td", x, jnp.take(w, PICKS, 0)), (3, 2, 64)
    ),
    "picked out of range": _experts(
        lambda w, x: jnp.einsum("td,tkdh->tkh", x, jnp.take(w, PICKS + 1, 0))
    ),
    "picked under vmap": _experts(lambda w, x: jax.vmap(lambda i, x: x @ w[i])(PICKS[:, 0], x)),
    "picked in a scan": Program(
        lambda w, x: lax.scan(
            lambda x, w: (jnp.einsum("td,tkdh->tkh", x, w[PICKS]).sum(1) / 16, None), x, w
        )[0],
        (2, 4, 64, 64),
        (3, 64),
        2,
    ),
    "ragged": _experts(lambda w, x: lax.ragged_dot(x, w, jnp.array([2, 0, 4, 1])), (8, 64)),
    "cond": _dense(lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: _layer(x, w))),
    "remat": _dense(jax.checkpoint(lambda w, x: _layer(x, lax.stop_gradient(w)))),
    "jit": _dense(jax.jit(lambda w, x: _layer(x, w))),
    "fuse": _dense(ops.fuse(lambda w, x: jax.nn.softmax(x @ w / 8))),
    "custom_vjp": _dense(_with_twice_the_gradient),
}


def normal(rng, shape, dtype=np.float32):
    return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)


def in_floats(tree, dtype=np.float32):
    def is_coded(x):
        return isinstance(x, ops.QuantizedArray)

    return jax.tree.map(lambda x: x.dequantize(dtype) if is_coded(x) else x, tree, is_leaf=is_coded)


def assert_near(actual, expected, tolerance=1e-5):
    """Relative to the largest finite magnitude, with NaN in the same places."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def dequantised(fn, *args):
    """The lines in which a plan names dequantised weights."""
    text = str(ops.plan(fn, *args)).partition("  dequantised")[2].partition("  workspace")[0]
    return [" ".join(line.split()) for line in text.splitlines()]


def _random_move(rng, shape):
    axis = int(rng.integers(len(shape)))
    n, kind = shape[axis], rng.integers(8)
    if kind == 0:
        order = rng.permutation(len(shape)).tolist()
        return lambda w: w.transpose(order)
    if kind == 1:
        rest, lengths = math.prod(shape), []
        for _ in range(rng.integers(1, 4)):
            lengths.append(
                int(rng.choice([d for d in range(1, min(rest, 96) + 1) if not rest % d]))
            )
            rest //= lengths[-1]
        return lambda w: w.reshape(*lengths, rest)
    if kind == 2:
        start, step = int(rng.integers(n)), int(rng.choice([1, 1, 2]))
        stop = int(rng.integers(start, n)) + 1
        return lambda w: lax.slice_in_dim(w, start, stop, step, axis)
    if kind == 3:
        start, size = int(rng.integers(n + 2)), int(rng.integers(n)) + 1
        return lambda w: lax.dynamic_slice_in_dim(w, jnp.asarray(start), size, axis)
    if kind == 4:
        at = rng.integers(-n, n + 1, rng.integers(1, 4, rng.integers(3)))
        options = [{}, {"mode": "clip"}, {"fill_value": 0}][rng.integers(3)]
        return lambda w: jnp.take(w, at, axis, **options)
    if kind == 5:
        return lambda w: jnp.broadcast_to(
            jnp.expand_dims(w, axis), (*shape[:axis], 2, *shape[axis:])
        )
    if kind == 6 and len(shape) > 1:
        at = rng.integers(shape[1], size=shape[0])
        return lambda w: jax.vmap(lambda w, i: w[i])(w, at)
    parts = int(rng.choice([d for d in range(1, n + 1) if not n % d]))
    return lambda w: w.reshape(*shape[:axis], parts, n // parts, *shape[axis + 1 :])


def random_program(rng):
    """A function, a weight in a random scheme and an input. It moves the weight and multiplies."""
    shape = tuple(rng.choice([1, 2, 3, 6, 32, 40], rng.integers(2, 4)).tolist())
    axes = rng.permutation(len(shape))[: rng.integers(1, 3)].tolist()
    options = list(FORMATS.values())[rng.integers(len(FORMATS))]
    if len(axes) > 1:
        options = {"group_size": rng.choice([1, 2, 4, 16, 24], 2).tolist()}
    weight = ops.dynamic_quantize(normal(rng, shape), axes, **options)
    moves = []
    for _ in range(rng.integers(4)):
        move = _random_move(rng, shape)
        if new := jax.eval_shape(move, jax.ShapeDtypeStruct(shape, np.float32)).shape:
            moves, shape = [*moves, move], new
    roles, order = rng.choice(list("KKNNB"), len(shape)), rng.permutation(len(shape)).tolist()
    own = [[axis for axis in order if roles[axis] == role] for role in "KB"]
    shared = rng.permutation([*own[0], *own[1], *[-1] * rng.integers(3)]).astype(int).tolist()
    theirs = [[shared.index(axis) for axis in axes] for axes in own]
    is_first = rng.random() < 0.5

    def fn(w, x):
        for move in moves:
            w = move(w)
        if is_first:
            return lax.dot_general(w, x, tuple(zip(own, theirs, strict=True))), w + 1
        return lax.dot_general(x, w, tuple(zip(theirs, own, strict=True))), w + 1

    return fn, weight, normal(rng, [3 if axis < 0 else shape[axis] for axis in shared])
