"""`aclDataType`."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._errors import DTypeError
from jax_ops._ops import arguments


class DataType(enum.IntEnum):
    """The `aclDataType` numbers. Wherever one is taken, so is its name or number, or a dtype.

    A name may have any letter case and may lack `ACL_`, so "FLOAT" is float32.
    """

    ACL_DT_UNDEFINED = -1
    ACL_FLOAT = 0
    ACL_FLOAT16 = 1
    ACL_INT8 = 2
    ACL_INT32 = 3
    ACL_UINT8 = 4
    ACL_INT16 = 6
    ACL_UINT16 = 7
    ACL_UINT32 = 8
    ACL_INT64 = 9
    ACL_UINT64 = 10
    ACL_DOUBLE = 11
    ACL_BOOL = 12
    ACL_STRING = 13
    ACL_COMPLEX64 = 16
    ACL_COMPLEX128 = 17
    ACL_BF16 = 27
    ACL_INT4 = 29
    ACL_UINT1 = 30
    ACL_COMPLEX32 = 33


_RENAMED = {"ACL_FLOAT": "float32", "ACL_DOUBLE": "float64", "ACL_BF16": "bfloat16"}
_WITHOUT_DTYPE = ("ACL_DT_UNDEFINED", "ACL_STRING", "ACL_UINT1", "ACL_COMPLEX32")
_DTYPES = {
    member: jnp.dtype(_RENAMED.get(name, name.removeprefix("ACL_").lower()))
    for name, member in DataType.__members__.items()
    if name not in _WITHOUT_DTYPE
}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _named(value: Any) -> Any:
    """The `DataType` that a name of the manual means. To NumPy "float" would be float64."""
    if not isinstance(value, str):
        return value
    return DataType.__members__.get("ACL_" + value.upper().removeprefix("ACL_"), value)


def is_undefined(value: Any) -> bool:
    value = _named(value)
    return value is None or (_is_number(value) and value == DataType.ACL_DT_UNDEFINED)


def as_dtype(subject: str, value: Any) -> np.dtype:
    """The dtype that a `DataType`, its number or name, or any spelling of a dtype stands for."""
    value = _named(value)
    if not _is_number(value):
        with jax.enable_x64(True):
            return arguments.as_dtype(subject, value, _DTYPES.values())
    if value not in _DTYPES:
        usable = ", ".join(member.name for member in _DTYPES)
        raise DTypeError(f"{subject}: aclDataType {value!r} has no JAX dtype; use one of {usable}.")
    return _DTYPES[value]
