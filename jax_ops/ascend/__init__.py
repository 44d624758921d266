"""The calling conventions of `aclnnMaxV2` and ATB, run on JAX. Independent of Huawei.

Phase 1 keeps the compiled code of the 256 most recent signatures. Phase 2 reads the inputs, and a
NumPy input may be overwritten as soon as it returns. Where C destroys an object, drop it.

64-bit dtypes work with JAX's 64-bit mode off, except as arguments of your own `jit`, which narrows
them first. A plan with a product holds a call to that product as well as to the call's own.
"""

from jax_ops.ascend import aclnn, atb
from jax_ops.ascend._data_type import DataType
from jax_ops.ascend._runtime import Stream, Workspace
from jax_ops.ascend._tensor import Tensor

__all__ = ["DataType", "Stream", "Tensor", "Workspace", "aclnn", "atb"]
