"""The vendor's status codes, and how errors get them."""

import enum
from collections.abc import Mapping
from typing import TypeVar

import jax

from jax_ops._chips.check import RankRefusal
from jax_ops._errors import DTypeError, JaxOpsError, ShapeError

_Error = TypeVar("_Error", bound=JaxOpsError)


class Status(enum.IntEnum):
    """`aclnnStatus`.

    - 161001: `x`, `dims`, `out` or the executor is None.
    - 161002: any other bad argument, a spent or destroyed executor, or too small a workspace. Also
      a view that leaves its storage, or an output that overlaps itself.
    - 361001: XLA failed.
    - 561103: `set_repeatable` on a null or destroyed executor.
    """

    ACLNN_SUCCESS = 0
    ACLNN_ERR_PARAM_NULLPTR = 161001
    ACLNN_ERR_PARAM_INVALID = 161002
    ACLNN_ERR_RUNTIME_ERROR = 361001
    ACLNN_ERR_INNER = 561000
    ACLNN_ERR_INNER_INFERSHAPE_ERROR = 561001
    ACLNN_ERR_INNER_TILING_ERROR = 561002
    ACLNN_ERR_INNER_FIND_KERNEL_ERROR = 561003
    ACLNN_ERR_INNER_CREATE_EXECUTOR = 561101
    ACLNN_ERR_INNER_NOT_TRANS_EXECUTOR = 561102
    ACLNN_ERR_INNER_NULLPTR = 561103


class ErrorType(enum.IntEnum):
    """`atb::ErrorType`.

    - 1: a bad parameter, UNDEFINED or TYPE_MAX, an operation that the product lacks, `execute`
      without `setup`, or an output that overlaps itself or another.
    - 2: a malformed graph.
    - 4: XLA failed.
    - 5: the number of inputs, or a graph's counts of tensors.
    - 6: a dtype.
    - 8: lengths, broadcasting, alignment, limits on the last axis, or the shape of an output.
    - 11: `infer_shape_func` raised, or contradicts the nodes.
    - 15: the number of outputs.
    - 16: the rank of an input.
    - 18: a reshape function raised, or changed the size.
    - 22: too small a workspace.
    """

    NO_ERROR = 0
    ERROR_INVALID_PARAM = 1
    ERROR_INVALID_GRAPH = 2
    ERROR_INTERNAL_ERROR = 3
    ERROR_RT_FAIL = 4
    ERROR_INVALID_IN_TENSOR_NUM = 5
    ERROR_INVALID_TENSOR_DTYPE = 6
    ERROR_INVALID_TENSOR_FORMAT = 7
    ERROR_INVALID_TENSOR_DIM = 8
    ERROR_INVALID_TENSOR_SIZE = 9
    ERROR_OPERATION_NULL_RUNNER = 10
    ERROR_GRAPH_INFERSHAPE_FUNC_FAIL = 11
    ERROR_CANN_ERROR = 12
    ERROR_INVALID_TENSOR_INI_MATCH = 13
    ERROR_INVALID_TENSOR_ADDR = 14
    ERROR_INVALID_TENSOR_NUM = 15
    ERROR_INVALID_TENSOR_DIM_NUM = 16
    ERROR_INVALID_SINGLE_OPERATION_PARAM = 17
    ERROR_GRAPH_NODE_RESHAPE_FUNC_FAIL = 18
    ERROR_INVALID_GRAPH_NODE_CHUNK = 19
    ERROR_INVALID_CONTEXT_ADDR = 20
    ERROR_INVALID_STREAM = 21
    ERROR_INVALID_WORKSPACE_SIZE = 22
    ERROR_INVALID_WORKSPACE_ADDR = 23
    ERROR_INVALID_OPERATION_ADDR = 24
    ERROR_HCCL_FAIL = 25
    ERROR_OUT_OF_DEVICE_MEMORY = 26
    ERROR_OUT_OF_HOST_MEMORY = 27
    ERROR_COMM_EMPTY = 28
    ERROR_COPY_HOST_MEMORY_FAIL = 29


def with_status(error: _Error, status: int) -> _Error:
    error.status = status
    return error


class Statuses:
    """A context that gives errors without a status that of the first class that they belong to.

    `runtime` is the status for a failure inside XLA.
    """

    def __init__(self, by_class: Mapping[type[JaxOpsError], int], runtime: int) -> None:
        self._by_class, self._runtime = by_class, runtime

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, JaxOpsError) and error.status is None:
            error.status = next(s for cls, s in self._by_class.items() if isinstance(error, cls))
        elif isinstance(error, jax.errors.JaxRuntimeError):
            raise with_status(JaxOpsError(f"XLA failed: {error}"), self._runtime) from error


ACLNN = Statuses({JaxOpsError: Status.ACLNN_ERR_PARAM_INVALID}, Status.ACLNN_ERR_RUNTIME_ERROR)
ATB = Statuses(
    {
        RankRefusal: ErrorType.ERROR_INVALID_TENSOR_DIM_NUM,
        ShapeError: ErrorType.ERROR_INVALID_TENSOR_DIM,
        DTypeError: ErrorType.ERROR_INVALID_TENSOR_DTYPE,
        JaxOpsError: ErrorType.ERROR_INVALID_PARAM,
    },
    ErrorType.ERROR_RT_FAIL,
)
