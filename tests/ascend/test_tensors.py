"""`Tensor`, `Workspace` and `DataType`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.reference.arrays import assert_same
from benchmarks.reference.compilations import compilations
from jax_ops._executor import arrays
from jax_ops.ascend import DataType, Tensor, Workspace

NUMBERS = {
    "FLOAT": (0, "float32"),
    "FLOAT16": (1, "float16"),
    "INT8": (2, "int8"),
    "INT32": (3, "int32"),
    "UINT8": (4, "uint8"),
    "INT16": (6, "int16"),
    "UINT16": (7, "uint16"),
    "UINT32": (8, "uint32"),
    "INT64": (9, "int64"),
    "UINT64": (10, "uint64"),
    "DOUBLE": (11, "float64"),
    "BOOL": (12, "bool"),
    "COMPLEX64": (16, "complex64"),
    "COMPLEX128": (17, "complex128"),
    "BF16": (27, "bfloat16"),
    "INT4": (29, "int4"),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_dtype_in_every_spelling(name):
    number, dtype = NUMBERS[name]
    assert DataType[f"ACL_{name}"] == number
    spellings = [
        DataType(number),
        number,
        dtype,
        dtype.upper(),
        *(spelling for own in (name, f"ACL_{name}") for spelling in (own, own.lower())),
        np.dtype(dtype),
        getattr(jnp, dtype),
    ]
    with compilations() as compiled:
        assert {Tensor.empty((2, 3), form).dtype for form in spellings} == {np.dtype(dtype)}
    assert not compiled


@pytest.mark.parametrize(
    ("name", "number"), [("DT_UNDEFINED", -1), ("STRING", 13), ("UINT1", 30), ("COMPLEX32", 33)]
)
def test_types_that_jax_lacks(name, number, refused):
    assert DataType[f"ACL_{name}"] == number
    with refused(161002, "has no JAX dtype"):
        Tensor.empty((2,), DataType(number))


def test_bad_sizes_and_dtypes(refused):
    with refused(161002, "cannot be negative"):
        Tensor.empty((2, -1), "float32")
    with refused(161002, "not a dtype"):
        Tensor.empty((2,), None)
    with refused(161002, "cannot be negative"):
        Workspace(-1)
    with refused(161002, "must be an integer"):
        Workspace(1.5)


def test_a_tensor_keeps_64_bits_and_its_own_copy():
    memory = np.full(4096 + 8, 2**40 + 1)
    x = memory[-memory.ctypes.data % 64 // 8 :][:4096]
    tensor = Tensor(x)
    x[:] = 0
    assert_same(tensor.array, np.full(4096, 2**40 + 1))


def test_every_empty_buffer_can_be_written_in_place():
    write = jax.jit(lambda x: x + 1, donate_argnums=0)
    buffers = [arrays.zeros((64, 64), np.dtype("f4")) for _ in range(32)]
    before = [x.unsafe_buffer_pointer() for x in buffers]
    assert [write(x).unsafe_buffer_pointer() for x in buffers] == before
