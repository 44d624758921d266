"""ATB's structs. Like those in C++ they can be filled field by field, and are checked when used."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_ops._chips.tables import VENDOR_NAMES
from jax_ops.ascend._data_type import DataType

# The operator behind each number.
OPERATORS = dict(
    enumerate(
        (
            *("cast", "muls", "cos", "sin", "neg", "quant", "logical_not", "add", "mul", "realdiv"),
            *("logical_and", "logical_or", "less", "greater", "sub", "equal"),
            *("quantize", "dequantize", "dynamic_quantize", "tanh"),
        ),
        start=1,
    )
)

ElewiseType: Any = enum.IntEnum(  # type: ignore[misc]
    "ElewiseType",
    {
        "ELEWISE_UNDEFINED": 0,
        **{VENDOR_NAMES[OPERATORS[number]]: number for number in sorted(OPERATORS)},
        "ELEWISE_TYPE_MAX": len(OPERATORS) + 1,
    },
    module=__name__,
)


@dataclass(slots=True)
class QuantParam:
    """QUANT gives `x * input_scale + input_offset`; `asymmetric` is for DYNAMIC_QUANT."""

    input_scale: float = 1.0
    asymmetric: bool = False
    input_offset: int = 0
    rsv: bytes = bytes(20)


@dataclass(slots=True)
class MulsParam:
    """MULS gives `x * var_attr`."""

    var_attr: float = 0.0
    rsv: bytes = bytes(12)


@dataclass(slots=True)
class ElewiseParam:
    """One element-wise operation. A field that it does not use has no effect."""

    elewise_type: int = ElewiseType["ELEWISE_UNDEFINED"]
    quant_param: QuantParam = field(default_factory=QuantParam)
    muls_param: MulsParam = field(default_factory=MulsParam)
    out_tensor_type: Any = DataType.ACL_DT_UNDEFINED
    rsv: bytes = bytes(8)


@dataclass(slots=True)
class Node:
    """One step of a graph. A reshape function maps its input's shape to another, or is None."""

    operation: Any = None
    in_tensor_ids: Sequence[int] = field(default_factory=list)
    out_tensor_ids: Sequence[int] = field(default_factory=list)
    in_tensor_reshape_funcs: Sequence[Callable[..., Any] | None] = field(default_factory=list)


@dataclass(slots=True)
class GraphParam:
    """Nodes in execution order. Tensor ids count the inputs, the outputs, then the internal ones.

    `infer_shape_func` maps the specs of the inputs to those of the outputs, and may reshape them.

    It and the nodes' reshape functions must depend on their argument alone. A graph has up to 256
    tensors of each kind, and 1,023 nodes.
    """

    name: str = ""
    in_tensor_num: int = 0
    out_tensor_num: int = 0
    internal_tensor_num: int = 0
    nodes: Sequence[Node] = field(default_factory=list)
    infer_shape_func: Callable[..., Any] | None = None


@dataclass(slots=True)
class VariantPack:
    """The tensors of one call. Inputs may also be plain arrays; outputs are `Tensor`s."""

    in_tensors: Sequence[Any] = field(default_factory=list)
    out_tensors: Sequence[Any] = field(default_factory=list)
