"""Each way to run the model. An engine has `nbytes`, `logits`, `prefill` and `decode`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks.llama import checkpoint, model, onnx_graph

CONTEXT = 160  # the length of the cache
WINDOW = 256  # tokens in a sequence that is scored
STRIDE = 8  # tokens that one call decodes


class InJax:
    def __init__(self, config, weights):
        self.config, self.weights = config, weights
        self.nbytes = sum(
            w.nbytes for w in jax.tree.leaves(weights, lambda w: isinstance(w, ops.QuantizedArray))
        )
        self.empty = model.empty_cache(config, weights, CONTEXT)
        decode = functools.partial(model.decode, config, STRIDE)
        self.plan = ops.plan(decode, weights, np.zeros(1, np.int32), self.empty, np.int32(0))
        self.tokens = jnp.zeros(STRIDE, jnp.int32)

    def logits(self, tokens):
        cache = model.empty_cache(self.config, self.weights, len(tokens))
        x, _ = model.hidden_states(self.config, self.weights, tokens, cache, 0)
        return np.asarray(model.logits(self.config, self.weights, x))

    def prefill(self, tokens):
        """Start a sequence, and give its next token."""
        self.state = model.next_token(self.config, self.weights, tokens, self.empty, 0)
        return self.state[0].item()

    def decode(self, position):
        """Take the last token as the one at this position, and give the next `STRIDE`."""
        out = self.state, self.tokens
        self.state, self.tokens = self.plan(self.weights, *self.state, jnp.int32(position), out=out)
        return self.tokens.tolist()


def _is_coded(w):
    return isinstance(w, ops.QuantizedArray)


def is_quantized(weights):
    return any(map(_is_coded, jax.tree.leaves(weights, _is_coded)))


def in_floats(weights):
    weights = jax.tree.map(
        lambda w: w.dequantize() if _is_coded(w) else w, weights, is_leaf=_is_coded
    )
    blocks = [
        {key: checkpoint.joined(x) if isinstance(x, list) else x for key, x in block.items()}
        for block in weights["blocks"]
    ]
    return weights | {"blocks": blocks}


def _matrices(change, weights):
    return jax.tree.map(lambda w: change(w) if w.ndim == 2 else w, weights)


def ours(config, weights, activations, **options):
    """Every matrix is quantised, the embedding too."""
    if options:
        weights = _matrices(functools.partial(ops.dynamic_quantize, **options), weights)
    return InJax(dataclasses.replace(config, matmul=model.quantized(activations)), weights)


def in_float32(config, weights):
    """XLA multiplies faster by [K, N], so the matrices are stored that way."""
    return _by_columns(config, weights, jnp.transpose, jnp.matmul)


def _by_columns(config, weights, store, matmul):
    rest = {"head": weights["embedding"]} | weights
    embedding = rest.pop("embedding")
    stored = _matrices(store, rest) | {"embedding": embedding}
    engine = InJax(dataclasses.replace(config, matmul=matmul), stored)
    engine.nbytes -= embedding.nbytes * ("head" not in weights)  # decoding reads one of its rows
    return engine


def in_qwix(config, weights):
    import qwix

    def matmul(x, w):
        rows = qwix.quantize(x, jnp.int8, channelwise_axes=[0])
        return qwix.dot_general(rows, w, (((1,), (0,)), ((), ())))

    return _by_columns(
        config, weights, lambda w: qwix.quantize(w.T, jnp.int8, channelwise_axes=[1]), matmul
    )


_in_onnx = functools.partial(onnx_graph.Session, context=WINDOW, stride=STRIDE)
ENGINES = {
    "float32": in_float32,
    "W8A8": functools.partial(ours, activations="per_row", dtype="int8"),
    "W8A8, per group": functools.partial(ours, activations="per_group", dtype="int8"),
    "int8, weight-only": functools.partial(ours, activations="float", dtype="int8"),
    "int4 in 32s": functools.partial(ours, activations="per_group", dtype="int4", group_size=32),
    "MXFP4": functools.partial(ours, activations="per_group", dtype="mxfp4"),
    "Qwix W8A8": in_qwix,
    "ONNX Runtime W8A8": functools.partial(_in_onnx, bits=None),
    "ONNX Runtime int8 in 32s": functools.partial(_in_onnx, bits=8),
    "ONNX Runtime int4 in 32s": functools.partial(_in_onnx, bits=4),
}
