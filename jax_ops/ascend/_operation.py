"""The life cycle of an ATB operation: create, infer shapes, set up, execute."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

from jax_ops._chips.call import describe
from jax_ops._chips.product import Product
from jax_ops._errors import ArgumentError
from jax_ops._executor import arrays, phases
from jax_ops._executor.trace import trace
from jax_ops._kernels import x64
from jax_ops.ascend import _elewise, _graph, _runtime, _tensor
from jax_ops.ascend._params import ElewiseParam, GraphParam, VariantPack
from jax_ops.ascend._runtime import Stream, Workspace
from jax_ops.ascend._status import ATB, ErrorType, with_status
from jax_ops.ascend.aclnn import MaxV2


def create_operation(
    param: ElewiseParam | GraphParam, product: Product | str = Product.A2
) -> "Operation":
    """The operation that `param` describes now; later changes to `param` do not reach it."""
    with ATB:
        if isinstance(param, ElewiseParam):
            return Operation(_elewise.from_param(param, Product(product)))
        if isinstance(param, GraphParam):
            return Operation(_graph.from_param(param, Product(product), _function_of))
        raise ArgumentError(
            "create_operation: param must be an ElewiseParam or a GraphParam, but got "
            f"{type(param).__name__}."
        )


def _function_of(operation: Any) -> _graph.Function | None:
    if isinstance(operation, MaxV2):
        return _graph.Maximum(operation, operation.product)
    return operation._function if isinstance(operation, Operation) else None


_Types = tuple[tuple[tuple[int, ...], Any], ...]


def _types(inputs: Sequence[Any]) -> _Types:
    return tuple((x.shape, x.dtype) for x in inputs)


class Operation:
    """`atb::Operation`, as `create_operation` returns it."""

    name: str
    product: Product
    input_num: int
    output_num: int

    def __init__(self, function: _elewise.Elewise | _graph.Graph) -> None:
        self.name, self.product = function.name, function.product
        self.input_num, self.output_num = function.input_num, function.output_num
        self._function = function
        # The workspace size for each signature. A write may move a tensor, so placement is no part.
        self._set_up: dict[_Types, int] = {}

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        """The outputs for these inputs, as a function that JAX can trace."""
        with ATB:
            given = self._read(inputs, concrete=False)
            with x64.mode_for(given):
                return self._function(*map(_as_tensor, given))

    def infer_shape(self, specs: Sequence[Any]) -> list[ShapeDtypeStruct]:
        """The specs of the outputs, for inputs given as specs, tensors or arrays."""
        with ATB:
            self._check_count("inputs", specs, self.input_num)
            given = [
                x if isinstance(x, ShapeDtypeStruct) else _tensor.read(self._input(i), x)
                for i, x in enumerate(specs)
            ]
            types = tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in given)
            with x64.mode(_elewise.widens(self._function, types)):
                return list(trace(self.name, self._function, types).outputs)

    def setup(self, pack: VariantPack) -> int:
        """Check the call, compile it unless its signature is known, and give the workspace size."""
        with ATB:
            inputs = self._inputs_of(pack)
            size = self._prepare(pack, inputs).workspace_size
        self._set_up[_types(inputs)] = size
        return size

    def execute(
        self,
        pack: VariantPack,
        workspace: Workspace | None,
        workspace_size: int,
        stream: Stream | None = None,
    ) -> ErrorType:
        """Start computing the outputs of `pack`, after a `setup` with such shapes and dtypes."""
        with ATB:
            inputs = self._inputs_of(pack)
            needed = self._set_up.get(_types(inputs))
            if needed is None:
                raise ArgumentError(
                    f"{self._subject}: execute needs an earlier setup for inputs "
                    f"{describe(inputs)}."
                )
            prepared = self._prepare(pack, inputs)
            too_small = ErrorType.ERROR_INVALID_WORKSPACE_SIZE
            _runtime.check_launch(
                self._subject, needed, workspace, workspace_size, stream, too_small
            )
            _runtime.launch(prepared, inputs, pack.out_tensors, stream)
        return ErrorType.NO_ERROR

    def __repr__(self) -> str:
        return f"Operation({self._subject}, product={self.product})"

    @property
    def _subject(self) -> str:
        return f"graph {self.name!r}" if isinstance(self._function, _graph.Graph) else self.name

    def _input(self, position: int) -> str:
        return f"{self._subject}: input {position}"

    def _check_count(self, what: str, tensors: Any, count: int) -> None:
        if not isinstance(tensors, list | tuple):
            raise ArgumentError(
                f"{self._subject}: the {what} must be a list, but got {type(tensors).__name__}."
            )
        if len(tensors) != count:
            error = ArgumentError(f"{self._subject} has {count} {what}, but got {len(tensors)}.")
            raise with_status(error, _COUNT_STATUSES[what])

    def _read(self, tensors: Sequence[Any], concrete: bool) -> list[Any]:
        self._check_count("inputs", tensors, self.input_num)
        return [_tensor.read(self._input(i), x, concrete=concrete) for i, x in enumerate(tensors)]

    def _inputs_of(self, pack: Any) -> list[Any]:
        if not isinstance(pack, VariantPack):
            raise ArgumentError(
                f"{self._subject}: pack must be a VariantPack, but got {type(pack).__name__}."
            )
        inputs = self._read(pack.in_tensors, concrete=True)
        self._check_count("outputs", pack.out_tensors, self.output_num)
        return inputs

    def _prepare(self, pack: VariantPack, inputs: list[Any]) -> phases.Prepared:
        prepared = phases.prepare(
            self._function, phases.key_of(inputs), _elewise.widens(self._function, inputs)
        )
        for i, (out, spec) in enumerate(zip(pack.out_tensors, prepared.out_specs, strict=True)):
            _tensor.check_out(f"{self._subject}: output {i}", out, spec)
            if any(_tensor.overlap(out, other) for other in pack.out_tensors[:i]):
                raise ArgumentError(
                    f"{self._subject}: output {i} is also an earlier output, or overlaps one."
                )
        return prepared


_COUNT_STATUSES = {
    "inputs": ErrorType.ERROR_INVALID_IN_TENSOR_NUM,
    "outputs": ErrorType.ERROR_INVALID_TENSOR_NUM,
}


def _as_tensor(x: Any) -> Any:
    """`x` with a dtype of its own. The operators let `jnp.full(4, 1.0)` take its partner's."""
    if getattr(x, "weak_type", False):
        return jax.lax.convert_element_type(x, x.dtype)
    return arrays.private(x)
