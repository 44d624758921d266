"""The quantised layers of the docs are updated, saved and loaded."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.oracle import BLOCK_FORMATS, CODE_RANGES, dynamic_quantize
from tests.support.documented import documented
from tests.support.flax import require_flax
from tests.support.matmul import coded, symmetric_matmul


@pytest.fixture
def nnx():
    require_flax()
    from flax import nnx

    return nnx


def test_nnx_updates_a_layer_and_no_other_that_shares_its_weights(nnx, x, weights, bias):
    linear = documented("models.md", "NnxLinear", nnx=nnx)
    layer, other = linear(0 * weights, bias), linear(0 * weights, bias)
    other.w8.set_value(layer.w8.get_value())
    nnx.update(layer, nnx.state(layer))
    nnx.update(layer, nnx.state(linear(weights, bias)))
    assert_same(layer(x), symmetric_matmul(x, coded(weights, 0), bias))
    assert_same(other(x), np.tile(bias, (len(x), 1)))


def test_the_nnx_layer_loads_a_checkpoint_of_bare_data(nnx, x, weights, bias, tmp_path):
    linear = documented("models.md", "NnxLinear", nnx=nnx)
    layer, bare = linear(0 * weights, bias), nnx.Module()
    bare.w8 = nnx.data(ops.dynamic_quantize(weights, 0))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(bare))
        checkpointer.wait_until_finished()
        fields = checkpointer.restore(tmp_path / "layer")["w8"]
    layer.w8.set_value(dataclasses.replace(layer.w8.get_value(), **fields))
    assert_same(layer(x), symmetric_matmul(x, coded(weights, 0), bias))


@pytest.mark.parametrize("name", [*CODE_RANGES, *BLOCK_FORMATS])
def test_equinox_saves_and_loads_every_format(name, weights, bias, tmp_path):
    linear, save, load = (
        documented("models.md", each, eqx=eqx)
        for each in ("EquinoxLinear", "save_leaf", "load_leaf")
    )
    values, scale, offset, *divisor = dynamic_quantize(weights, 0, name.startswith("uint"), name)
    w = ops.QuantizedArray(values, scale, offset, divisor=divisor[0] if divisor else None)
    layer = jax.device_put(linear(w, bias.astype("bfloat16")))
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", (layer, 3), save)
    for like in (jax.device_put(jax.tree.map(np.zeros_like, layer)), jax.eval_shape(lambda: layer)):
        assert_same(
            eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", (like, 0), load), (layer, 3)
        )
