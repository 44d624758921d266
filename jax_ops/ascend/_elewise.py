"""An `ElewiseParam` in terms of this package's operators."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array
from jax.core import Tracer

from jax_ops._chips import check, target
from jax_ops._chips.product import Product
from jax_ops._chips.tables import VENDOR_NAMES
from jax_ops._errors import ArgumentError, DTypeError
from jax_ops._kernels import x64
from jax_ops._ops import arguments, eager
from jax_ops._ops.dynamic import dynamic_quantize
from jax_ops._ops.elementwise import TABLE, cast, muls
from jax_ops._ops.fuse import fuse
from jax_ops._ops.quantize import dequantize, quantize
from jax_ops._record import admit, unobserved
from jax_ops.ascend import _data_type
from jax_ops.ascend._params import OPERATORS, ElewiseParam, MulsParam, QuantParam
from jax_ops.ascend._status import ATB

# What CAST gives when `out_tensor_type` is undefined.
_DEFAULT_CASTS = {
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float16",
    "int32": "int64",
    "int64": "int32",
}


@dataclass(frozen=True)
class Elewise:
    """A checked parameter, with only the fields that its operator uses. Equal ones share code."""

    operator: str
    product: Product
    # The bytes of a C float, so that -0.0 differs from 0.0 and NaN equals itself.
    factor: bytes = b""
    offset: int = 0
    asymmetric: bool = False
    result: str | None = None

    @property
    def name(self) -> str:
        return VENDOR_NAMES[self.operator]

    @property
    def input_num(self) -> int:
        if self.operator in TABLE:
            return TABLE[self.operator].arity
        return 3 if self.operator in ("quantize", "dequantize") else 1

    @property
    def output_num(self) -> int:
        return 2 + self.asymmetric if self.operator == "dynamic_quantize" else 1

    @property
    def casts(self) -> bool:
        return self.operator == "cast"

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        with ATB:
            with target.target(self.product):
                admit(self.operator, *inputs, literal=True, **self._options(inputs))
            with unobserved(), x64.mode(x64.needed_for(inputs) or widens(self, inputs)):
                has_kernel = self.operator == "dynamic_quantize"
                fused = not has_kernel and eager.runs_alone(inputs)
                return (_translate_as_one if fused else _translate)(self, *inputs)

    def _options(self, inputs: Sequence[Any]) -> dict[str, Any]:
        if self.operator == "cast":
            return {"dtype": _cast_result(self, inputs[0])}
        if self.operator == "dynamic_quantize":
            return {"asymmetric": self.asymmetric}
        return {"dtype": inputs[1].dtype} if self.operator == "dequantize" else {}

    @property
    def scalar(self) -> float:
        return np.frombuffer(self.factor, np.float32).item()


def widens(operation: Any, inputs: Sequence[Any]) -> bool:
    """Whether an operation or a graph may make 64-bit values from these narrower ones."""
    return operation.casts and any(x.dtype == np.int32 for x in inputs)


def _cast_result(op: Elewise, x: Any) -> np.dtype:
    return np.dtype(op.result or _DEFAULT_CASTS.get(x.dtype.name, x.dtype))


def _plain(op: Elewise, *inputs: Array) -> tuple[Array, ...]:
    result = TABLE[op.operator].function(*inputs)
    return (cast(result, np.int8) if result.dtype == np.bool_ else result,)


def _quant(op: Elewise, x: Array) -> tuple[Array, ...]:
    """QUANT multiplies by its scale, where `quantize` divides."""
    return (quantize(muls(cast(x, np.float32), op.scalar), 1.0, op.offset),)


def _dynamic_quant(op: Elewise, x: Array) -> tuple[Array, ...]:
    coded = dynamic_quantize(x, asymmetric=op.asymmetric)
    return coded.values, *(p.squeeze(-1) for p in (coded.scale, coded.offset) if p is not None)


_TRANSLATIONS: dict[str, Callable[..., tuple[Array, ...]]] = {
    "cast": lambda op, x: (cast(x, _cast_result(op, x)),),
    "muls": lambda op, x: (muls(x, op.scalar),),
    "quant": _quant,
    "quantize": lambda _, *inputs: (quantize(*inputs),),
    "dequantize": lambda _, *inputs: (dequantize(*inputs),),
    "dynamic_quantize": _dynamic_quant,
}


def _translate(op: Elewise, *inputs: Array) -> tuple[Array, ...]:
    return _TRANSLATIONS.get(op.operator, _plain)(op, *inputs)


_translate_as_one = fuse(_translate, static_argnums=0)


def from_param(param: ElewiseParam, product: Product) -> Elewise:
    """Check `param` and take a copy of what it says now."""
    number = arguments.as_integer("ElewiseParam", "elewise_type", param.elewise_type)
    if number not in OPERATORS:
        raise ArgumentError(
            f"ElewiseParam: elewise_type is {param.elewise_type!r}, which names no operation. Use "
            f"an ElewiseType from {min(OPERATORS)} to {max(OPERATORS)}, such as ELEWISE_ADD."
        )
    operator = OPERATORS[number]
    name, quant = VENDOR_NAMES[operator], param.quant_param
    _check_struct(name, "the parameter", param, ElewiseParam)
    _check_struct(name, "quant_param", quant, QuantParam)
    _check_struct(name, "muls_param", param.muls_param, MulsParam)
    check.require_operator(operator, product)

    fields: dict[str, Any] = {}
    if operator == "cast":
        fields["result"] = _out_tensor_type(name, param)
    elif operator == "muls":
        fields["factor"] = _c_float(name, "var_attr", param.muls_param.var_attr)
    elif operator == "quant":
        fields["factor"] = _c_float(name, "input_scale", quant.input_scale)
        fields["offset"] = _c_int(name, "input_offset", quant.input_offset)
    elif operator == "dynamic_quantize":
        fields["asymmetric"] = arguments.as_flag(name, "asymmetric", quant.asymmetric)
        if (result := _out_tensor_type(name, param)) not in (None, "int8"):
            raise ArgumentError(f"{name}: out_tensor_type is {result}; leave it unset or use int8.")
    return Elewise(operator, product, **fields)


def _check_struct(name: str, field: str, struct: Any, cls: Any) -> None:
    if not isinstance(struct, cls):
        raise ArgumentError(
            f"{name}: {field} must be a {cls.__name__}, but got {type(struct).__name__}."
        )
    default = cls().rsv
    if not np.iterable(struct.rsv) or list(struct.rsv) != list(default):
        raise ArgumentError(
            f"{name}: rsv of {field} is reserved and must stay {len(default)} zero bytes, but is "
            f"{struct.rsv!r}."
        )


def _out_tensor_type(name: str, param: ElewiseParam) -> str | None:
    if _data_type.is_undefined(param.out_tensor_type):
        return None
    try:
        return _data_type.as_dtype(f"{name}: out_tensor_type", param.out_tensor_type).name
    except DTypeError as error:
        raise ArgumentError(str(error)) from None


def _c_float(name: str, field: str, value: Any) -> bytes:
    concrete = isinstance(value, np.generic | np.ndarray | Array) and not isinstance(value, Tracer)
    number = value.item() if concrete and not value.shape else value
    if not isinstance(number, numbers.Real):
        raise ArgumentError(
            f"{name}: {field} must be a real number that is known while tracing, but got {value!r}."
        )
    with np.errstate(over="ignore"):
        return np.float32(float(number)).tobytes()


def _c_int(name: str, field: str, value: Any) -> int:
    number = arguments.as_integer(name, field, value)
    if not np.iinfo(np.int32).min <= number <= np.iinfo(np.int32).max:
        raise ArgumentError(f"{name}: {field} is {number}, which a 32-bit int cannot hold.")
    return number
