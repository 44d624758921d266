"""The calling conventions of `aclnnMaxV2` and ATB, run on JAX. Independent of Huawei."""

from jax_ops.ascend import aclnn, atb
from jax_ops.ascend._data_type import DataType
from jax_ops.ascend._runtime import Stream, Workspace
from jax_ops.ascend._tensor import Tensor

__all__ = ["DataType", "Stream", "Tensor", "Workspace", "aclnn", "atb"]
