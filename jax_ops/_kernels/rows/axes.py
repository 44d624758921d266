"""Which axes of which values run together, going by how a function's steps use them."""

import itertools
import math
from collections.abc import Iterable, Sequence

from jax_ops._kernels.rows.program import RESHAPES, Step, Value

ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "one_minus_square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan", "atan2"),
    *("round", "floor", "ceil", "is_finite", "eq", "ne", "lt", "le", "gt", "ge", "select_n"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("convert_element_type", "bitcast_convert_type", "jax_ops_opaque"),
    *("real", "imag", "complex", "conj"),
}

Axis = tuple[Value, int]


def long_axes(value: Value, without: Sequence[int] = ()) -> list[Axis]:
    return [(value, i) for i, length in enumerate(value.shape) if length != 1 and i not in without]


def lengths(axes: Iterable[Axis]) -> list[int]:
    return [value.shape[i] for value, i in axes]


class Axes:
    """Classes of axes that run together (a union-find). Axes of length 1 belong to none."""

    def __init__(self) -> None:
        self._parent: dict[Axis, Axis] = {}
        self._splits: list[tuple[Step, Axis, list[Axis]]] = []
        self._parts: dict[Axis, list[Axis]] = {}  # of a class that is split

    def _find(self, axis: Axis) -> Axis:
        while (parent := self._parent.get(axis)) is not None:
            self._parent[axis] = self._parent.get(parent, parent)  # halves the path
            axis = self._parent[axis]
        return axis

    def join(self, first: Iterable[Axis], second: Iterable[Axis]) -> None:
        for one, other in zip(map(self._find, first), map(self._find, second), strict=True):
            if one != other:
                self._parent[other] = one
                if parts := self._parts.pop(other, None):
                    self._parts.setdefault(one, parts)

    def classes(self, axes: Iterable[Axis]) -> list[Axis]:
        """The class of each axis, or the classes of its parts."""
        found = []
        for root in map(self._find, axes):
            found += self.classes(self._parts[root]) if root in self._parts else [root]
        return found

    def of(self, value: Value) -> list[Axis]:
        return self.classes(long_axes(value))

    def link(self, step: Step) -> str | None:
        """Join the axes of a step's operands to those of its results, or say why not."""
        name = step.name
        if name not in ELEMENTWISE and name not in RESHAPES and not step.reduces:
            return f"{name}, which is neither element-wise nor a reduction of rows"
        if name == "reshape":
            return self._link_reshape(step)
        for x, result in itertools.product(step.operands, step.results):
            source = long_axes(x)
            if name == "broadcast_in_dim":
                targets = step.params["broadcast_dimensions"]
                self.join(source, [(result, targets[i]) for _, i in source])
            elif name == "bitcast_convert_type" and x.shape != result.shape:
                return f"a bitcast from {x.dtype} to {result.dtype}"
            elif name in ELEMENTWISE:
                self.join(source, [(result, i) for _, i in source])
            else:
                kept = source if x.shape == result.shape else long_axes(x, step.reduced_axes)
                self.join(kept, long_axes(result))
        return None

    def _link_reshape(self, step: Step) -> str | None:
        """Each axis must stay, be split, or be merged from whole axes."""
        (x,), (result,) = step.operands, step.results
        if step.params.get("dimensions") is not None:
            return "a reshape that transposes"
        sides = [long_axes(x), long_axes(result)]
        while all(sides):
            fine, coarse = sorted(sides, key=lambda side: lengths(side)[0])
            whole, parts = coarse.pop(0), [fine.pop(0)]
            (length,) = lengths([whole])
            while fine and math.prod(lengths(parts)) < length:
                parts.append(fine.pop(0))
            if math.prod(lengths(parts)) != length:
                break
            if len(parts) == 1:
                self.join([whole], parts)
            else:
                self._splits.append((step, whole, parts))
        else:
            if not any(sides):
                return None
        return f"a reshape from {x.shape} to {result.shape}"

    def match_splits(self) -> list[str]:
        """Join the parts of the splits of each axis, once every step is linked. Gives obstacles."""
        for _, whole, parts in self._splits:
            first = self._parts.setdefault(self._find(whole), parts)
            if lengths(first) == lengths(parts):
                self.join(first, parts)
        return [
            step.at_source(f"an axis of {lengths([whole])[0]} that is split in two ways")
            for step, whole, parts in self._splits
            if self.classes([whole]) != self.classes(parts)
        ]
