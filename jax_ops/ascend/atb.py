"""ATB's `ElewiseOperation` and graph operations.

A call that C++ would answer with an `ErrorType` raises a `JaxOpsError` with it as `.status`.
"""

from jax_ops.ascend._operation import Operation, create_operation
from jax_ops.ascend._params import (
    ElewiseParam,
    ElewiseType,
    GraphParam,
    MulsParam,
    Node,
    QuantParam,
    VariantPack,
)
from jax_ops.ascend._status import ErrorType

__all__ = [
    "ElewiseParam",
    "ElewiseType",
    "ErrorType",
    "GraphParam",
    "MulsParam",
    "Node",
    "Operation",
    "QuantParam",
    "VariantPack",
    "create_operation",
]
