"""A `GraphParam` as one fused function."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array

from jax_ops._chips.call import describe
from jax_ops._chips.product import Product
from jax_ops._errors import ArgumentError, JaxOpsError
from jax_ops._kernels import x64
from jax_ops._ops import arguments
from jax_ops._ops.fuse import fuse
from jax_ops.ascend._elewise import Elewise, widens
from jax_ops.ascend._params import GraphParam, Node
from jax_ops.ascend._status import ATB, ErrorType, with_status

_MOST_TENSORS, _MOST_NODES, _LONGEST_NAME = 256, 1023, 128
# Comparing or pickling a deeper graph would reach Python's limit on recursion.
_DEEPEST = 100


@dataclass(frozen=True)
class Maximum:
    """An `aclnn.MaxV2` as a node."""

    operator: Callable[[Any], Array]
    product: Product

    input_num = output_num = 1
    casts = False

    def __call__(self, x: Any) -> tuple[Array]:
        with ATB:
            try:
                return (self.operator(x),)
            except JaxOpsError as error:
                error.status = None  # a graph answers with ATB's
                raise


@dataclass(frozen=True)
class _Step:
    operation: "Function"
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    reshapes: tuple[Callable[..., Any] | None, ...]


@dataclass(frozen=True)
class Graph:
    """A checked graph. Equal ones share code."""

    name: str
    product: Product
    input_num: int
    output_num: int
    steps: tuple[_Step, ...]
    infer_shape: Callable[..., Any] | None
    depth: int

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the compiled code.
        return Graph, tuple(getattr(self, field.name) for field in fields(self))

    def __deepcopy__(self, _memo: Any) -> "Graph":
        return self

    def __hash__(self) -> int:
        # Every setup and execute hashes the graph, which may have a thousand nodes.
        return hash((self.name, len(self.steps)))

    @functools.cached_property
    def casts(self) -> bool:
        return any(step.operation.casts for step in self.steps)

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        with x64.mode(x64.needed_for(inputs) or widens(self, inputs)):
            return self._fused(*inputs)

    @functools.cached_property
    def _fused(self) -> Callable[..., tuple[Array, ...]]:
        return fuse(self._evaluate)

    def _evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        tensors = dict(enumerate(inputs))
        for position, step in enumerate(self.steps):
            try:
                operands = map(_reshaped, [tensors[i] for i in step.reads], step.reshapes)
                node = step.operation
                # A graph inside this one is part of its chain, and needs no `fuse` of its own.
                run = node._evaluate if isinstance(node, Graph) else node
                tensors.update(zip(step.writes, run(*operands), strict=True))
            except JaxOpsError as error:
                error.args = (f"graph {self.name!r}, node {position}: {error}",)
                raise
        outputs = tuple(tensors[self.input_num + i] for i in range(self.output_num))
        return self._as_inferred(inputs, outputs) if self.infer_shape else outputs

    def _as_inferred(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, ...]:
        assert self.infer_shape
        try:
            specs = list(self.infer_shape([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]))
            if [(math.prod(x.shape), x.dtype) for x in specs] != [
                (x.size, x.dtype) for x in outputs
            ]:
                raise ValueError(f"it gives {describe(specs)}, and the nodes {describe(outputs)}")
            return tuple(x.reshape(spec.shape) for x, spec in zip(outputs, specs, strict=True))
        except Exception as cause:
            error = ArgumentError(f"graph {self.name!r}: infer_shape_func failed: {cause}.")
            raise with_status(error, ErrorType.ERROR_GRAPH_INFERSHAPE_FUNC_FAIL) from cause


def _reshaped(x: Array, function: Callable[..., Any] | None) -> Array:
    try:
        return x if function is None else x.reshape(tuple(function(x.shape)))
    except Exception as cause:
        error = ArgumentError(f"the reshape function failed for shape {x.shape}: {cause}")
        raise with_status(error, ErrorType.ERROR_GRAPH_NODE_RESHAPE_FUNC_FAIL) from cause


Function = Elewise | Graph | Maximum
# Gives what a node's `operation` stands for, or None if it is no operation.
_Resolve = Callable[[Any], Function | None]


def from_param(param: GraphParam, product: Product, resolve: _Resolve) -> Graph:
    """Check `param` and take a copy of what it says now."""
    if not isinstance(param.name, str) or not re.fullmatch(
        rf"\w{{0,{_LONGEST_NAME}}}", param.name, re.ASCII
    ):
        raise ArgumentError(
            f"GraphParam: name must be at most {_LONGEST_NAME} letters, digits and underscores, "
            f"but is {param.name!r}."
        )
    subject = f"graph {param.name!r}"
    inputs = _count(subject, "in_tensor_num", param.in_tensor_num, 1)
    outputs = _count(subject, "out_tensor_num", param.out_tensor_num, 1)
    internal = _count(subject, "internal_tensor_num", param.internal_tensor_num, 0)
    if not isinstance(param.nodes, Sequence) or not 1 <= len(param.nodes) <= _MOST_NODES:
        _malformed(f"{subject}: nodes must be a list of 1 to {_MOST_NODES} Nodes.")
    if param.infer_shape_func is not None and not callable(param.infer_shape_func):
        _malformed(f"{subject}: infer_shape_func must be a function or None.")
    steps = tuple(
        _step(f"{subject}, node {position}", node, product, resolve)
        for position, node in enumerate(param.nodes)
    )
    _check_wiring(subject, steps, inputs, inputs + outputs + internal)
    nested = (step.operation.depth for step in steps if isinstance(step.operation, Graph))
    depth = 1 + max(nested, default=0)
    if depth > _DEEPEST:
        _malformed(f"{subject}: graphs nest at most {_DEEPEST} deep.")
    return Graph(param.name, product, inputs, outputs, steps, param.infer_shape_func, depth)


def _malformed(message: str, status: ErrorType = ErrorType.ERROR_INVALID_GRAPH) -> NoReturn:
    raise with_status(ArgumentError(message), status)


def _count(subject: str, field: str, value: Any, fewest: int) -> int:
    count = arguments.as_integer(subject, field, value)
    if not fewest <= count <= _MOST_TENSORS:
        message = f"{subject}: {field} is {count}, but must be {fewest} to {_MOST_TENSORS}."
        _malformed(message, ErrorType.ERROR_INVALID_IN_TENSOR_NUM)
    return count


def _step(subject: str, node: Any, product: Product, resolve: _Resolve) -> _Step:
    if not isinstance(node, Node):
        _malformed(f"{subject} must be a Node, but got {type(node).__name__}.")
    operation = resolve(node.operation)
    if operation is None:
        _malformed(
            f"{subject}: operation must come from create_operation or be an aclnn.MaxV2, but got "
            f"{type(node.operation).__name__}."
        )
    if operation.product != product:
        _malformed(
            f"{subject} was created for product {operation.product}, but the graph for {product}. "
            "Pass the same product to each create_operation."
        )
    reads = _ids(subject, "in_tensor_ids", node.in_tensor_ids, operation.input_num)
    writes = _ids(subject, "out_tensor_ids", node.out_tensor_ids, operation.output_num)
    reshapes = node.in_tensor_reshape_funcs
    if (
        not isinstance(reshapes, Sequence)
        or len(reshapes) > len(reads)
        or not all(function is None or callable(function) for function in reshapes)
    ):
        _malformed(
            f"{subject}: in_tensor_reshape_funcs must list a function or None for up to "
            f"{len(reads)} inputs, but is {reshapes!r}."
        )
    return _Step(operation, reads, writes, (*reshapes, *[None] * (len(reads) - len(reshapes))))


def _ids(subject: str, field: str, ids: Any, count: int) -> tuple[int, ...]:
    listed = list(ids) if np.iterable(ids) else []
    if len(listed) != count or not all(isinstance(i, int | np.integer) for i in listed):
        _malformed(f"{subject}: its operation needs {count} {field}, but they are {ids!r}.")
    return tuple(map(int, listed))


def _check_wiring(subject: str, steps: Sequence[_Step], inputs: int, total: int) -> None:
    """Every tensor but the inputs is written exactly once, and before it is read."""
    used = {*range(inputs), *(i for step in steps for i in (*step.reads, *step.writes))}
    if used == set(range(len(used))) and len(used) != total:
        _malformed(
            f"{subject}: the counts of tensors add up to {total}, but the nodes use {len(used)}.",
            ErrorType.ERROR_INVALID_IN_TENSOR_NUM,
        )
    written = set(range(inputs))
    for position, step in enumerate(steps):
        node = f"{subject}, node {position}"
        for i in (*step.reads, *step.writes):
            if not 0 <= i < total:
                _malformed(f"{node} uses tensor {i}, but the ids are 0 to {total - 1}.")
        for i in step.reads:
            if i not in written:
                _malformed(f"{node} reads tensor {i}, which no earlier node writes.")
        for i in step.writes:
            if i in written:
                state = "an input of the graph" if i < inputs else "already written"
                _malformed(f"{node} writes tensor {i}, which is {state}.")
            written.add(i)
    if missing := sorted(set(range(total)) - written):
        _malformed(f"{subject}: no node writes tensor {missing[0]}.")
