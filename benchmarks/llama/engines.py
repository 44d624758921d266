"""Each way to run the model. An engine has `nbytes`, `logits`, `prefill` and `decode`."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks.llama import in_llama_cpp, model, onnx_graph

CONTEXT = 160  # the length of the cache
WINDOW = 256  # tokens in a sequence that is scored
STRIDE = 8  # tokens that one call decodes


def ours(config, weights, batch, activations, **options):
    """The float model, and two calls. `batch` has the windows of tokens that GPTQ calibrates on."""
    logits = functools.partial(model.logits, config)
    cache = model.empty_cache(config, weights, WINDOW)
    on_batch = jax.vmap(lambda weights, tokens: logits(weights, tokens, cache, 0), (None, 0))
    weights = ops.quantize_weights(on_batch, weights, batch, **options)
    return as_stored(config, weights, activations)


def as_stored(config, weights, activations):
    logits = functools.partial(model.logits, config)
    return InJax(config, weights, ops.with_quantized_weights(logits, activations=activations))


class InJax:
    def __init__(self, config, weights, logits):
        self.config, self.weights = config, weights
        leaves = jax.tree.leaves(weights, lambda w: isinstance(w, ops.QuantizedArray))
        self.nbytes = sum(w.nbytes for w in leaves)

        def next_token(weights, tokens, cache, start):
            scores, cache = logits(weights, tokens, cache, start, last=1)
            return ops.reduce_argmax(scores, -1), cache

        def decode(weights, token, cache, start):
            def step(state, position):
                state = next_token(weights, *state, position)
                return state, state[0][0]

            return jax.lax.scan(step, (token, cache), start + jnp.arange(STRIDE))

        self.forward, self.next_token = jax.jit(logits), jax.jit(next_token)
        self.empty, self.tokens = (
            model.empty_cache(config, weights, CONTEXT),
            jnp.zeros(STRIDE, int),
        )
        self.plan = ops.plan(decode, weights, np.zeros(1, np.int32), self.empty, np.int32(0))

    def logits(self, tokens):
        cache = model.empty_cache(self.config, self.weights, len(tokens))
        return np.asarray(self.forward(self.weights, tokens, cache, 0)[0])

    def prefill(self, tokens):
        """Start a sequence, and give its next token."""
        self.state = self.next_token(self.weights, tokens, self.empty, 0)
        return self.state[0].item()

    def decode(self, position):
        """Take the last token as the one at this position, and give the next `STRIDE`."""
        out = self.state, self.tokens
        self.state, self.tokens = self.plan(self.weights, *self.state, jnp.int32(position), out=out)
        return self.tokens.tolist()


@jax.tree_util.register_dataclass
@dataclass
class _ByColumns:
    """A matrix that is stored as its transpose, by which XLA multiplies faster."""

    T: object


@jax.tree_util.register_dataclass
@dataclass
class _InQwix:
    codes: object

    def __rmatmul__(self, x):
        import qwix

        rows = qwix.quantize(x, jnp.int8, channelwise_axes=[0])
        return qwix.dot_general(rows, self.codes, (((1,), (0,)), ((), ())))


def by_columns(config, weights, _batch=None, store=lambda w: w):
    rest = {"head": weights["embedding"]} | weights
    embedding = rest.pop("embedding")
    stored = jax.tree.map(lambda w: _ByColumns(store(w.T)) if w.ndim == 2 else w, rest)
    engine = InJax(
        config, stored | {"embedding": embedding}, functools.partial(model.logits, config)
    )
    engine.nbytes -= embedding.nbytes * ("head" not in weights)  # decoding reads one of its rows
    return engine


def _for_qwix(w):
    import qwix

    return _InQwix(qwix.quantize(w, jnp.int8, channelwise_axes=[1]))


def _in_onnx(config, weights, _batch, bits):
    return onnx_graph.Session(config, weights, WINDOW, STRIDE, bits)


def _in_llama_cpp(config, weights, _batch, codes):
    return in_llama_cpp.Session(config, weights, WINDOW, STRIDE, codes)


_grouped = functools.partial(ours, activations="per_group")
_int4 = functools.partial(_grouped, dtype="int4", group_size=32, scale_dtype="float16")
ENGINES = {
    "float32": by_columns,
    "W8A8": functools.partial(ours, activations="per_row"),
    "W8A8, per group": _grouped,
    "int8, weight-only": functools.partial(ours, activations="float"),
    "int4 in 32s": _int4,
    "int4 in 32s, mse": functools.partial(_int4, method="mse"),
    "int4 in 32s, gptq": functools.partial(_int4, method="gptq"),
    "MXFP4": functools.partial(_grouped, dtype="mxfp4"),
    "Qwix W8A8": functools.partial(by_columns, store=_for_qwix),
    "ONNX Runtime W8A8": functools.partial(_in_onnx, bits=None),
    "ONNX Runtime int8 in 32s": functools.partial(_in_onnx, bits=8),
    "ONNX Runtime int4 in 32s": functools.partial(_in_onnx, bits=4),
    "llama.cpp Q8_0": functools.partial(_in_llama_cpp, codes="Q8_0"),
    "llama.cpp Q4_0": functools.partial(_in_llama_cpp, codes="Q4_0"),
}
