"""Pieces of a transformer that are trained through, and their results and gradients in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

import jax_ops as ops
from benchmarks.reference import oracle

f32 = np.float32
_HEAD = 128


def in_float64(function, *arrays):
    """What XLA makes of `function`, with no kernel of ours, if all its floats have 64 bits."""
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: x.astype(float) if oracle.is_float(x.dtype) else x, arrays)
        return jax.device_get(jax.jit(lambda *arrays: function(*arrays))(*wide))


def assert_near(actual, exact):
    """Each float is within its last place, plus 1e-5 of the largest, which may have cancelled."""
    leaves = [map(np.asarray, jax.tree.leaves(tree)) for tree in (actual, exact)]
    for got, want in zip(*leaves, strict=True):
        assert got.shape == want.shape
        if not oracle.is_float(got.dtype):
            np.testing.assert_array_equal(got, want)
            continue
        want, last_place = want.astype(float), float(ml_dtypes.finfo(got.dtype).eps)
        largest = abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got.astype(float), want, last_place, 1e-5 * largest)


def with_gradients(function, trained, vjp=jax.vjp):
    """Takes a cotangent after the operands. Also gives the gradients of the first `trained`."""

    def both(*arrays):
        *operands, cotangent = arrays
        result, back = vjp(lambda *xs: function(*xs, *operands[trained:]), *operands[:trained])
        return result, *back(cotangent)

    return both


@dataclass(frozen=True)
class Piece:
    """A function of a matrix, some `parameters` of one float32 a column, and then `others`.

    Those are "labels", or a "table" with a number for each pair of elements of a head.
    """

    function: Callable
    parameters: int = 0
    others: tuple[str, ...] = ()

    @property
    def trained(self):
        return 1 + self.parameters

    def specs(self, rows, width, dtype=ml_dtypes.bfloat16):
        """The operands, and last the cotangent."""
        kinds = {"labels": ((rows,), np.int32), "table": ((rows, math.gcd(width, _HEAD) // 2), f32)}
        types = [((rows, width), dtype), *[((width,), f32)] * self.parameters]
        specs = [jax.ShapeDtypeStruct(*t) for t in (*types, *map(kinds.get, self.others))]
        return [*specs, jax.eval_shape(self.function, *specs)]

    def sample(self, rng, rows, width, dtype=ml_dtypes.bfloat16):
        def draw(spec):
            if spec.dtype == np.int32:
                return rng.integers(width, size=spec.shape, dtype=np.int32)
            return (0.5 + 2 * rng.standard_normal(spec.shape, f32)).astype(spec.dtype)

        return list(map(draw, self.specs(rows, width, dtype)))

    def both_ways(self, wrap=lambda function: function):
        return with_gradients(wrap(self.function), self.trained)

    def reference(self, *arrays):
        return in_float64(self.both_ways(), *arrays)


def _wide(x):
    return x.astype(f32) if x.dtype.itemsize < 4 else x


def rms_norm(x, gain):
    f = _wide(x)
    return (f * lax.rsqrt(jnp.mean(f * f, -1, keepdims=True) + 1e-6) * gain[None]).astype(x.dtype)


def layer_norm(x, gain, bias):
    normed = jax.nn.standardize(_wide(x), epsilon=1e-6)
    return (normed * gain[None] + bias[None]).astype(x.dtype)


def cross_entropy(logits, labels):
    f = _wide(logits)
    return jax.nn.logsumexp(f, -1) - jnp.take_along_axis(f, labels[:, None], -1)[:, 0]


def swiglu(x):
    gate, up = jnp.split(_wide(x), 2, -1)
    return (jax.nn.silu(gate) * up).astype(x.dtype)


def rope(x, cos, sin):
    first, second = jnp.split(_wide(x).reshape(len(x), -1, 2 * cos.shape[-1]), 2, -1)
    cos, sin = cos[:, None], sin[:, None]
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.reshape(x.shape).astype(x.dtype)


def interleaved_rope(x, cos, sin):
    heads, cos, sin = _wide(x).reshape(len(x), -1, 2 * cos.shape[-1]), cos[:, None], sin[:, None]
    even, odd = heads[..., ::2], heads[..., 1::2]
    turned = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return turned.reshape(x.shape).astype(x.dtype)


def causal_softmax(x):
    seen = jnp.arange(x.shape[0])[:, None] >= jnp.arange(x.shape[1])[None]
    return jax.nn.softmax(jnp.where(seen, _wide(x), -jnp.inf)).astype(x.dtype)


def gelu_pooling(x, gain):
    return jax.nn.gelu(_wide(x) * gain[None], approximate=False).mean(0)


def shifted_gate(x):
    """Slices that leave no equal parts."""
    f = _wide(x)
    return (jax.nn.softplus(f[:, 2:]) * jax.nn.elu(f[:, :-2])).astype(x.dtype)


def norm_in_groups(x, gain):
    return ops.dynamic_quantize(rms_norm(_wide(x), gain), group_size=32)


def expected_in_groups(x, gain):
    return oracle.dynamic_quantize(in_float64(rms_norm, x, gain).astype(f32), group_size=32)


PIECES = {
    piece.function.__name__: piece
    for piece in [
        Piece(rms_norm, 1),
        Piece(layer_norm, 2),
        Piece(cross_entropy, others=("labels",)),
        Piece(swiglu),
        Piece(rope, others=("table", "table")),
        Piece(interleaved_rope, others=("table", "table")),
        Piece(causal_softmax),
        Piece(gelu_pooling, 1),
        Piece(shifted_gate),
    ]
}
# The GPU kernel takes no strided slice.
ON_GPU = {name: piece for name, piece in PIECES.items() if name != "interleaved_rope"}
