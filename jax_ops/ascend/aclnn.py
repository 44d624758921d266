"""`aclnnMaxV2`: its two phases, and the same operator as a traceable function.

A call that C would answer with an error code raises a `JaxOpsError` with that code as `.status`.
"""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ops._chips import target
from jax_ops._chips.product import Product
from jax_ops._errors import ArgumentError
from jax_ops._executor import arrays, phases
from jax_ops._kernels import x64
from jax_ops._ops import arguments
from jax_ops._ops.reduce import reduce_max
from jax_ops._record import admit, unobserved
from jax_ops.ascend import _runtime, _tensor
from jax_ops.ascend._runtime import Stream, Workspace
from jax_ops.ascend._status import ACLNN, Status, with_status
from jax_ops.ascend._tensor import Tensor

__all__ = ["Executor", "MaxV2", "Status", "max_v2", "max_v2_get_workspace_size"]

_NAME = "aclnnMaxV2"


@dataclass(frozen=True, init=False)
class MaxV2:
    """The maximum over `dims`, as a function that JAX can trace and differentiate.

    Empty `dims` reduce every axis, or none if `noop_with_empty_dims` is set.
    """

    dims: tuple[int, ...]
    keep_dims: bool
    noop_with_empty_dims: bool
    product: Product

    def __init__(
        self,
        dims: Any,
        keep_dims: bool = False,
        noop_with_empty_dims: bool = False,
        product: Product | str = Product.A2,
    ) -> None:
        _refuse_null(dims=dims)
        with ACLNN:
            listed = dims if np.iterable(dims) else [dims]
            noop = arguments.as_flag(_NAME, "noop_with_empty_dims", noop_with_empty_dims)
            vars(self).update(
                dims=tuple(arguments.as_integer(_NAME, "each of dims", dim) for dim in listed),
                keep_dims=arguments.as_flag(_NAME, "keep_dims", keep_dims),
                noop_with_empty_dims=noop,
                product=Product(product),
            )

    def __call__(self, x: Any) -> jax.Array:
        _refuse_null(x=x)
        with ACLNN:
            array = _tensor.read(f"{_NAME}: x", x)
            listed = self.dims if self.dims or self.noop_with_empty_dims else None
            axes = arguments.as_axes(_NAME, listed, array.shape)
            with target.target(self.product):
                admit("reduce_max", array, literal=True, axes=axes)
            with unobserved(), x64.mode_for([array]):
                return reduce_max(arrays.private(array), axes, keepdims=self.keep_dims)


@dataclass(frozen=True)
class _WithOneResult:
    operator: MaxV2

    def __call__(self, x: jax.Array) -> tuple[jax.Array]:
        return (self.operator(x),)


class _Call(NamedTuple):
    function: _WithOneResult
    prepared: phases.Prepared
    key: phases.Key
    x: Any
    out: Tensor


class Executor:
    """`aclOpExecutor`: a prepared call and the tensors that it was made for. It runs once."""

    def __init__(self, call: _Call) -> None:
        self._call: _Call | None = call
        self._repeatable = self._destroyed = False
        self._lock = threading.Lock()

    def set_repeatable(self) -> Status:
        """Permit any number of runs. Each reads what the tensors hold by then."""
        if self is None or self._destroyed:
            error = ArgumentError(f"{_NAME}: a null or destroyed executor cannot be repeatable.")
            raise with_status(error, Status.ACLNN_ERR_INNER_NULLPTR)
        with self._lock, ACLNN:
            self._pending()
            self._repeatable = True
        return Status.ACLNN_SUCCESS

    def destroy(self) -> Status:
        """Let go of the tensors and the compiled code."""
        with self._lock:
            self._call, self._destroyed = None, True
        return Status.ACLNN_SUCCESS

    def _pending(self) -> _Call:
        if self._call is None:
            state = "been destroyed" if self._destroyed else "already run"
            raise ArgumentError(
                f"{_NAME}: the executor has {state}. Repeat phase 1, and call set_repeatable() "
                "straight after it to run more than once."
            )
        return self._call

    def _run(self, workspace: Any, size: Any, stream: Stream | None) -> None:
        with self._lock:
            function, prepared, key, x, out = self._pending()
            invalid = Status.ACLNN_ERR_PARAM_INVALID
            _runtime.check_launch(_NAME, prepared.workspace_size, workspace, size, stream, invalid)
            array = _tensor.read(f"{_NAME}: x", x)
            now = phases.key_of([array])
            if now[0][:2] != key[0][:2]:
                raise ArgumentError(
                    f"{_NAME}: the shape and dtype of x are {now[0][:2]}, but the executor was "
                    f"made for {key[0][:2]}."
                )
            if now != key:  # a write may have moved it
                prepared = phases.prepare(function, now, False)
            _tensor.check_out(f"{_NAME}: out", out, prepared.out_specs[0])
            _runtime.launch(prepared, [array], [out], stream)
            if not self._repeatable:
                self._call = None


def max_v2_get_workspace_size(
    x: Any,
    dims: Any,
    keep_dims: bool,
    noop_with_empty_dims: bool,
    out: Tensor,
    product: Product | str = Product.A2,
) -> tuple[int, Executor]:
    """Phase 1: check the call and compile it, unless its signature is known. `x` is not read."""
    _refuse_null(x=x, dims=dims, out=out)
    with ACLNN:
        operator = MaxV2(dims, keep_dims, noop_with_empty_dims, product)
        key = phases.key_of([_tensor.read(f"{_NAME}: x", x, concrete=True)])
        function = _WithOneResult(operator)
        prepared = phases.prepare(function, key, False)
        _tensor.check_out(f"{_NAME}: out", out, prepared.out_specs[0])
    return prepared.workspace_size, Executor(_Call(function, prepared, key, x, out))


def max_v2(
    workspace: Workspace | None,
    workspace_size: int,
    executor: Executor,
    stream: Stream | None = None,
) -> Status:
    """Phase 2: start computing `out` from what `x` holds now. A refused call spends nothing."""
    _refuse_null(executor=executor)
    with ACLNN:
        if not isinstance(executor, Executor):
            raise ArgumentError(
                f"{_NAME}: executor must come from phase 1, but got {type(executor).__name__}."
            )
        executor._run(workspace, workspace_size, stream)
    return Status.ACLNN_SUCCESS


def _refuse_null(**pointers: Any) -> None:
    for name, value in pointers.items():
        if value is None:
            hint = " Pass [] for no dims." if name == "dims" else ""
            error = ArgumentError(f"{_NAME}: {name} is None.{hint}")
            raise with_status(error, Status.ACLNN_ERR_PARAM_NULLPTR)
