"""The row-wise functions of Flax, optax and `jax.nn`, unchanged, forward and backward."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import nn

import jax_ops as ops
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support.flax import require_flax
from tests.support.gpu import compiler
from tests.support.programs import generated_kernels
from tests.support.rows import slow_unless

f32 = np.float32
ROWS, WIDTH = 6, 64


def layer(name, *args, **options):
    """A layer of Flax NNX with `y` in its weights."""

    def apply(x, y, _):
        from flax import nnx

        make = functools.partial(getattr(nnx, name), *args, param_dtype=x.dtype, **options)
        definition, weights = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
        leaves, structure = jax.tree.flatten(weights)
        return nnx.merge(definition, structure.unflatten(y[: len(leaves)]))(x)

    return apply


def of_x(function, *args, **options):
    return lambda x, y, labels: function(x, *args, **options)


def of_pair(function, target=lambda y: y):
    return lambda x, y, labels: function(x, target(y[0] * x[:, :1]))


ACTIVATIONS = "celu elu gelu glu hard_silu leaky_relu log_sigmoid log_softmax mish relu6 selu"
ACTIVATIONS += " silu soft_sign softmax softplus squareplus standardize"
FUNCTIONS = {
    **{f"nn.{name}": of_x(getattr(nn, name)) for name in ACTIVATIONS.split()},
    "nn.gelu, exact": of_x(nn.gelu, approximate=False),
    "nn.logsumexp": of_x(nn.logsumexp, -1),
    "nn.softmax, causal": lambda x, *_: nn.softmax(x, where=jnp.tri(*x.shape, dtype=bool)),
    "nn.one_hot": lambda x, y, labels: x * nn.one_hot(labels, WIDTH),
    "nnx.RMSNorm": layer("RMSNorm", WIDTH),
    "nnx.LayerNorm": layer("LayerNorm", WIDTH),
    "nnx.LayerNorm, two passes": layer("LayerNorm", WIDTH, use_fast_variance=False),
    "optax, integer labels": lambda x, y, labels: optax.softmax_cross_entropy_with_integer_labels(
        x, labels
    ),
    "optax, smoothed labels": lambda x, y, labels: optax.softmax_cross_entropy(
        x, optax.smooth_labels(nn.one_hot(labels, WIDTH), 0.1)
    ),
    "optax.sigmoid_binary": of_pair(optax.sigmoid_binary_cross_entropy, nn.sigmoid),
    "optax.sigmoid_focal_loss": of_pair(optax.sigmoid_focal_loss, nn.sigmoid),
    "optax.huber_loss": of_pair(optax.huber_loss),
    "optax.log_cosh": of_pair(optax.log_cosh),
    "optax.cosine_similarity": of_pair(optax.cosine_similarity),
    "optax.kl_divergence": lambda x, y, _: optax.kl_divergence(
        nn.log_softmax(x), nn.softmax(x * y[0])
    ),
}
QUICK_ON_GPU = ("nnx", "optax, integer", "nn.gelu, exact")


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *((name, "native") for name in FUNCTIONS),
        *(slow_unless(name.startswith(QUICK_ON_GPU), name, "pallas") for name in FUNCTIONS),
    ],
    indirect=["implementation"],
)
@pytest.mark.sampled
def test_values_and_gradients(rng, name, implementation):
    if name.startswith("nnx"):
        require_flax()
    x, y = 2 * rng.standard_normal((ROWS, WIDTH), f32), list(rng.standard_normal((2, WIDTH), f32))
    labels = rng.integers(WIDTH, size=ROWS, dtype=np.int32)

    def both(function, x, y, labels):
        result, back = jax.vjp(lambda x, y: function(x, y, labels), x, y)
        return result, back(jnp.cos(jnp.arange(result.size, dtype=x.dtype)).reshape(result.shape))

    ours = functools.partial(both, ops.fuse(FUNCTIONS[name], implementation=implementation))
    with jax.disable_jit(False):
        if implementation == "native":
            ours = jax.jit(ours).lower(x, y, labels).compile()
            assert generated_kernels(ours) == 2
        else:
            assert compiler.mosaic_calls(compiler.lower(lambda: ours(x, y, labels))) == 2
        exact = in_float64(functools.partial(both, FUNCTIONS[name]), x, y, labels)
    assert_near(ours(x, y, labels), exact)


@pytest.mark.usefixtures("native")
def test_an_optimiser_step_is_one_kernel_for_each_large_weight(rng):
    optimiser = optax.adamw(0.01)

    def step(weights, gradients, state):
        for _ in range(2):
            updates, state = optimiser.update(gradients, state, weights)
            weights = optax.apply_updates(weights, updates)
        return weights, state

    shapes = [(270, 290), (270, 290), (290, 280), (90,)]
    trees = [[rng.standard_normal(shape, f32) for shape in shapes] for _ in range(2)]
    trees.append(jax.device_get(optimiser.init(trees[0])))
    program = jax.jit(ops.fuse(step)).lower(*trees).compile()
    assert generated_kernels(program) == 3
    assert_near(program(*trees), in_float64(step, *trees))
