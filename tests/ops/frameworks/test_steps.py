"""Whole steps of Flax, Equinox and optax give under `fuse` what they give under `jax.jit`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ops as ops
from tests.support.flax import require_flax

require_flax()
from flax import linen, nnx  # noqa: E402

WIDTH = 64


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.gelu(self.norm(x) + self.linear(x)))

    def loss(self, x):
        return (self(x) ** 2).mean()


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(WIDTH)(x))
        return linen.Dropout(0.5, deterministic=not train)(linen.gelu(x))


def loss(model, x):
    return model.loss(x)


def stack(make):
    return nnx.vmap(lambda _: make())(jnp.arange(2))


def scanned(layers, x):
    return nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(
        layers, x
    )


def training(wrap, x):
    def step(model, optimiser, x):
        value, gradients = nnx.value_and_grad(loss)(model, x)
        optimiser.update(model, gradients)
        return value, model, optimiser

    model, step = Model(), wrap(step, donate_argnums=(0, 1))
    optimiser = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    for _ in range(2):
        kernel = model.linear.kernel[...]
        value, model, optimiser = step(model, optimiser, x)
    return value, model, optimiser, kernel.is_deleted()


def split_and_merged(wrap, x):
    def step(definition, state, x):
        model = nnx.merge(definition, state)
        return nnx.grad(loss)(model, x), nnx.state(model)

    return wrap(step)(*nnx.split(Model()), x)


def in_a_decorated_method(transform):
    def case(wrap, x):
        class Stack(nnx.Module):
            def __init__(self):
                self.layers = stack(lambda: nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(0)))

            @wrap
            def __call__(self, x):
                return transform(self.layers, x)

        return Stack()(x)

    return case


def linen_apply(wrap, x):
    model, key = Linen(), jax.random.key(0)
    variables = model.init(key, x, train=False)
    apply = wrap(model.apply, static_argnames=("train", "mutable"))
    trained = apply(variables, x, train=True, mutable=("batch_stats",), rngs={"dropout": key})
    return trained, apply(variables, x, train=False)


def equinox_step(wrap, x):
    def step(model, state, x):
        gradients = eqx.filter_grad(lambda model: jnp.tanh(jax.vmap(model)(x)).mean())(model)
        updates, state = optimiser.update(gradients, state)
        return eqx.apply_updates(model, updates), state

    model, optimiser = eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0)), optax.sgd(0.1, 0.9)
    return wrap(step, donate_argnames="state")(model, optimiser.init(model), x)


mapped = nnx.vmap(lambda layer, x: layer(x), in_axes=(0, None))
STEPS = {
    "grad of a method": lambda wrap, x: wrap(nnx.grad(Model.loss))(Model(), x),
    "grad": lambda wrap, x: wrap(nnx.grad(loss))(Model(), x),
    "grad outside": lambda wrap, x: nnx.grad(wrap(loss))(Model(), x),
    "training": training,
    "split and merge": split_and_merged,
    "remat": lambda wrap, x: wrap(nnx.grad(nnx.remat(loss)))(Model(), x),
    "scan": lambda wrap, x: wrap(lambda m, x: (scanned(m, x), m))(stack(Model), x),
    "vmap": lambda wrap, x: wrap(mapped)(stack(Model), x),
    "in nnx.jit": lambda wrap, x: nnx.jit(wrap(nnx.grad(loss)))(Model(), x),
    "of nnx.jit": lambda wrap, x: wrap(nnx.jit(loss))(Model(), x),
    "scan in a method": in_a_decorated_method(scanned),
    "vmap in a method": in_a_decorated_method(mapped),
    "remat in a method": in_a_decorated_method(nnx.remat(scanned)),
    "jit in a method": in_a_decorated_method(nnx.jit(scanned)),
    "linen": linen_apply,
    "equinox": equinox_step,
}
QUICK = ("remat in a method",)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.thorough) for x in STEPS]
)
def test_a_step_gives_what_it_gives_under_jit(rng, name):
    x = jnp.asarray(rng.standard_normal((128, WIDTH), np.float32))
    fused, plain = (jax.tree.leaves(STEPS[name](wrap, x)) for wrap in (ops.fuse, jax.jit))
    for pair in zip(fused, plain, strict=True):
        is_key = jnp.issubdtype(jax.typeof(pair[0]).dtype, jax.dtypes.prng_key)
        np.testing.assert_allclose(
            *(map(jax.random.key_data, pair) if is_key else pair), 1e-4, 1e-5
        )


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_a_change_inside_a_transformation_is_still_refused(transform):
    class Counting(nnx.Module):
        def __init__(self):
            self.count = nnx.Variable(jnp.zeros(()))

        def add(self, x):
            self.count[...] += x

        def __call__(self, x):
            return transform(Counting.add)(self, x)

    with pytest.raises(ops.UnsupportedError, match="changes its own state"):
        ops.fuse(Counting())(1.0)
