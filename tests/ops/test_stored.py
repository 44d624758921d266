"""Stored `QuantizedArray`s open whole: those of the first release, and those of every format."""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_ops as ops
from tests.support import oracle
from tests.support.arrays import NEWER_FORMATS, assert_same, named, sample
from tests.support.processes import ROOT

FOLDER = ROOT / "tests/data/version_1"
X = (np.arange(8 * 12, dtype=np.float32).reshape(8, 12) % 29 - 9) / 4
OPTIONS = {
    "int8": {},
    "groups": {"axis": 0, "asymmetric": True, "dtype": "uint8", "group_size": 4},
    "fp8": {"dtype": "float8_e4m3fn"},
}


def abstract(tree):
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def check_version_1(arrays):
    for name, options in OPTIONS.items():
        q, today = arrays[name], ops.dynamic_quantize(X, **options)
        assert jax.tree.structure(q) == jax.tree.structure(today)
        assert_same(q, oracle.dynamic_quantize(X, **options))
        assert_same(q.T[1:].dequantize(), oracle.round_trip(X, **options).T[1:])
        assert (q.group_size, q.divisor, repr(q)) == (None, None, repr(today))


def test_a_pickle_of_version_1():
    check_version_1(pickle.loads((FOLDER / "arrays.pickle").read_bytes()))


def test_a_checkpoint_of_version_1():
    target = {name: ops.dynamic_quantize(0 * X, **options) for name, options in OPTIONS.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        check_version_1(checkpointer.restore(FOLDER / "orbax", abstract(target)))


@pytest.fixture(scope="module")
def arrays():
    """Groups of 32 in 48, which the shapes alone would make groups of 24."""
    x = sample(np.random.default_rng(0), (3, 48), "float32")
    sizes = {"nvfp4": None}
    return {
        named(o): ops.dynamic_quantize(x, group_size=sizes.get(o["dtype"], 32), **o)
        for o in NEWER_FORMATS
    }


def check_whole(restored, arrays):
    assert jax.tree.structure(restored) == jax.tree.structure(arrays)
    assert_same(restored, arrays)
    for name, q in arrays.items():
        assert_same(restored[name].dequantize(), q.dequantize())


@pytest.mark.thorough
def test_every_format_survives_a_pickle(arrays):
    check_whole(pickle.loads(pickle.dumps(arrays)), arrays)


def test_every_format_survives_a_checkpoint_with_or_without_a_target(arrays, tmp_path):
    """Orbax's storage lacks uint4, so those codes go as bytes, as the docs say."""
    stored = jax.tree.map(lambda x: x.astype("uint8") if x.dtype == "uint4" else x, arrays)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", stored)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", abstract(stored))
        plain = checkpointer.restore(tmp_path / "model")
    check_whole(jax.tree.map(lambda x, own: x.astype(own.dtype), restored, arrays), arrays)
    for name, q in arrays.items():
        assert_same(ops.QuantizedArray(**plain[name]).dequantize(), q.dequantize())


def test_every_format_crosses_an_export(arrays):
    exported = jax.export.export(jax.jit(lambda arrays: arrays))(arrays)
    check_whole(jax.export.deserialize(exported.serialize()).call(arrays), arrays)
