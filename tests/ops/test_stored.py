"""Stored `QuantizedArray`s open whole: those of each release, and those of every format."""

import dataclasses
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import NEWER_FORMATS, assert_same, named, sample
from benchmarks.reference.oracle import exactly
from tests.data.version_2 import write
from tests.support.documented import documented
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
        plain = checkpointer.restore(FOLDER / "orbax")
    check_version_1({name: ops.QuantizedArray(**fields) for name, fields in plain.items()})


@pytest.fixture
def version_2():
    return pickle.loads((write.FOLDER / "arrays.pickle").read_bytes())


def each_of_other_leaves(change, arrays):
    """The docs name these two kinds of array. All others need no change."""
    return arrays | {name: change(arrays[name]) for name in ("nvfp4_stack", "square_same_counts")}


def as_in_0_2(arrays):
    return each_of_other_leaves(documented("formats.md", "as_in_0_2"), arrays)


def check_version_2(arrays, today):
    """In NumPy, as a program for each format would take seconds to compile."""
    floats = np.load(write.FOLDER / "floats.npz")
    assert {*arrays, "x", "layer"} == set(floats)
    assert jax.tree.structure(arrays) == jax.tree.structure(today)
    assert arrays["nvfp4_stack"].divisor.shape == (3, 1, 1)
    for name, q in arrays.items():
        np.testing.assert_allclose(exactly(q), floats[name], 3 * 2.0**-24)


def test_a_pickle_of_version_2(version_2):
    check_version_2(version_2, version_2)
    square = version_2["square_same_counts"]
    assert (square.group_size, jax.tree.map(np.transpose, square).group_size) == ((8, 6), (6, 8))


@pytest.mark.thorough
def test_the_arrays_and_floats_of_version_2_keep_their_bits(version_2):
    today, floats = jax.jit(write.quantized)(), np.load(write.FOLDER / "floats.npz")
    assert jax.tree.structure(version_2) == jax.tree.structure(today)
    assert_same(version_2, today)
    restored = jax.jit(lambda: {name: q.dequantize() for name, q in version_2.items()})()
    assert_same(restored, {name: floats[name] for name in version_2})


def test_a_checkpoint_of_version_2(version_2):
    today = jax.tree.map(lambda x: x.astype("uint8") if x.dtype == "uint4" else x, version_2)
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(write.FOLDER / "orbax", abstract(as_in_0_2(today)))
        plain = checkpointer.restore(write.FOLDER / "orbax")
    assert restored["square_same_counts"].group_size == (8, 6)
    check_version_2(each_of_other_leaves(dataclasses.replace, restored), today)
    check_version_2({name: ops.QuantizedArray(**fields) for name, fields in plain.items()}, today)


@pytest.mark.thorough
def test_exports_of_version_2(version_2):
    identity, layer = (
        jax.export.deserialize(bytearray((write.FOLDER / f"{name}.export").read_bytes()))
        for name in ("identity", "layer")
    )
    returned = identity.call(as_in_0_2(version_2))
    check_version_2(each_of_other_leaves(dataclasses.replace, returned), version_2)
    floats = np.load(write.FOLDER / "floats.npz")
    for function in (layer.call, write.layer):
        assert_same(function(floats["x"], version_2["nvfp4_short"]), floats["layer"])


def test_tensors_of_version_2_still_share_their_storage():
    tensors = pickle.loads((write.FOLDER / "tensors.pickle").read_bytes())
    assert_same(tensors["int64"], np.int64([2**40 + 1, 5]))
    assert_same(tensors["bfloat16"], np.array([1.5, -3], "bfloat16"))
    assert_same(tensors["view"], np.int16([[1, 5], [2, 6]]))
    tensors["reversed"].array = np.int16([80, 40, -1])
    assert_same(tensors["whole"], np.int16([[-1, 1, 2, 3], [40, 5, 6, 7], [80, 9, 10, 11]]))


def test_the_classes_of_version_2_that_name_a_product():
    stored, today = pickle.loads((write.FOLDER / "classes.pickle").read_bytes()), write.classes()
    assert stored == today
    assert stored["report"].refusals(stored["product"])


@pytest.fixture(scope="module")
def arrays():
    """Groups of 32 in 48, which the shapes alone would make groups of 24."""
    x = sample(np.random.default_rng(0), (3, 48), "float32")
    sizes = {"nvfp4": None}
    return {
        named(o): ops.dynamic_quantize(x, group_size=sizes.get(o["dtype"], 32), **o)
        for o in NEWER_FORMATS
    } | {"square": ops.dynamic_quantize(x.reshape(12, 12), None, group_size=(8, 6))}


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
