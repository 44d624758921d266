"""LLVM values of several lanes, whose operators append instructions to their function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jax_ops._kernels.maths.lanes import Lanes

if TYPE_CHECKING:
    from jax_ops._kernels.cpu.llvm.function import Function

BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.uint64)
# For floats, signed integers, and unsigned ones and bool. A dot marks an intrinsic.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "max": (".maximum", ".smax", ".umax"),
    "min": (".minimum", ".smin", ".umin"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{
        name: (f"fcmp o{name}", f"icmp s{name}", f"icmp u{name}")
        for name in ("lt", "le", "gt", "ge")
    },
    **{name: (name,) * 3 for name in ("and", "or", "xor")},
    "shift_left": ("shl",) * 3,
    "shift_right_logical": ("lshr",) * 3,
    "shift_right_arithmetic": ("ashr",) * 3,
    **{name: (f".{name}",) * 3 for name in ("sqrt", "floor", "ceil", "trunc", "roundeven", "fabs")},
}
_FLOATS = {2: "half", 4: "float", 8: "double"}


def element_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


@dataclass(eq=False)
class Vector(Lanes):
    """An LLVM value of `count` numbers. It prints as an operand.

    One number is a scalar, as LLVM 20 aborts on some vectors of one lane for aarch64.
    """

    code: "Function"
    dtype: np.dtype
    count: int
    name: str
    # What it was made from by `splat` and by `nearest`. No copy inherits these.
    scalar: "Vector | None" = field(default=None, init=False)
    unrounded: "Vector | None" = field(default=None, init=False)

    @property
    def type(self) -> str:
        element = element_type(self.dtype)
        return element if self.count == 1 else f"<{self.count} x {element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def of(self, instruction: str, dtype: np.dtype | None = None) -> Self:
        """The result of an instruction that has as many lanes."""
        dtype = self.dtype if dtype is None else dtype
        return type(self)(self.code, dtype, self.count, self.code.value(instruction))

    def like(self, number: Any, dtype: Any = None) -> Any:
        return self.code.constant(number, self.dtype if dtype is None else dtype, self.count)

    def _beside(self, other: Any) -> Self:
        return other if isinstance(other, Vector) else self.like(other)  # type: ignore[return-value]

    def intrinsic(self, name: str, *others: Any) -> Self:
        operands = [self, *map(self._beside, others)]
        kind = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return self.call(f"{name}.{'' if self.count == 1 else f'v{self.count}'}{kind}", *operands)

    def call(self, name: str, *operands: "Vector") -> Self:
        """The result, of this type, of the intrinsic with this full name."""
        callee = f"{self.type} @llvm.{name}"
        self.code.declarations[f"declare {callee}({', '.join(x.type for x in operands)})"] = None
        return self.of(f"call {callee}({', '.join(map(str, operands))})")

    def apply(self, name: str, *others: Any) -> Self:
        kind = self.dtype.kind
        if name == "neg":
            return self.of(f"fneg {self}") if kind == "f" else 0 - self
        if name == "abs":
            if kind == "f":
                return self.apply("fabs")
            return self.apply("max", -self) if kind == "i" else self
        if name == "not":
            return self ^ -1
        if name in ("max", "min") and kind == "b":
            name = "or" if name == "max" else "and"
        instruction = _INSTRUCTIONS[name]["fiu".find(kind)]
        if instruction.startswith("."):
            return self.intrinsic(instruction[1:], *others)
        (other,) = map(self._beside, others)
        return self.of(
            f"{instruction} {self}, {other.name}", BOOL if "cmp" in instruction else None
        )

    def nearest(self) -> Self:
        """Rounded to even."""
        result = self.apply("roundeven")
        result.unrounded = self
        return result

    def splat(self, count: int) -> Self:
        """This one number in so many lanes."""
        result = self.shuffle([0] * count)
        result.scalar = self
        return result

    def multiply_add(self, factor: Any, term: Any) -> Self:
        return self.intrinsic("fmuladd", factor, term)

    def scaled(self, exponent: Self) -> Self:
        """AVX-512 has one instruction for this, which LLVM offers only on whole registers."""
        lanes, count = 64 // self.dtype.itemsize, self.count
        if self.code.target.instruction_set != "avx512" or count < lanes:
            return super().scaled(exponent)
        if count > lanes:
            halves = range(count // 2), range(count // 2, count)
            low, high = (self.shuffle(half).scaled(exponent.shuffle(half)) for half in halves)
            return low.shuffle(range(count), high)
        callee = f"{self.type} @llvm.x86.avx512.mask.scalef.p{'s' if lanes == 16 else 'd'}.512"
        self.code.declarations[f"declare {callee}({f'{self.type}, ' * 3}i{lanes}, i32)"] = None
        return self.of(f"call {callee}({self}, {exponent}, {self}, i{lanes} -1, i32 4)")

    def select(self, yes: Any, no: Any) -> "Vector":
        """Where all lanes agree this is a branch, which costs nothing along a row."""
        model = yes if isinstance(yes, Vector) else no
        return model.of(f"select {self.scalar or self}, {model._beside(yes)}, {model._beside(no)}")

    def but_rarely(self, where: Self, other: Callable[[], Self]) -> Any:
        return self.code.changed_when(
            where.any(), [self], lambda: [where.select(other(), self)], True
        )[0]

    def astype(self, dtype: Any) -> Self:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.apply("ne", 0)
        signed, wider = self.dtype.kind == "i", dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if wider else "fptrunc"
        elif self.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            instruction = "sitofp" if signed else "uitofp"
        elif wider or self.dtype == BOOL:
            instruction = "sext" if signed else "zext"
        elif dtype.itemsize == self.dtype.itemsize:
            return replace(self, dtype=dtype)
        else:
            instruction = "trunc"
        return self.of(f"{instruction} {self} to {replace(self, dtype=dtype).type}", dtype)

    def view(self, dtype: Any) -> Self:
        result = replace(self, dtype=np.dtype(dtype))
        return result if result.type == self.type else result.of(f"bitcast {self} to {result.type}")

    def shuffle(self, lanes: Sequence[int], other: Any = 0) -> Self:
        """The numbered lanes of `self` followed by `other`."""
        if list(lanes) == list(range(self.count)):
            return self
        if len(lanes) == 1:
            return replace(self, count=1).of(f"extractelement {self}, i32 {lanes[0]}")
        if self.count == 1:
            pair = replace(self, count=2).like(other)
            return pair.of(f"insertelement {pair}, {self}, i32 0").shuffle(lanes)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        shuffled = f"shufflevector {self}, {self._beside(other)}, {mask}"
        return replace(self, count=len(lanes)).of(shuffled)

    def resized(self, count: int, filling: Any = 0) -> Self:
        """The first `count` lanes, with `filling` in any new ones."""
        return self.shuffle([min(lane, self.count) for lane in range(count)], filling)

    def halved(self, combine: Callable[[Self, Self], Self], lanes: int = 1) -> Self:
        """So many lanes, from combining the lower half with the upper one again and again."""
        x = self
        while (half := x.count // 2) >= lanes:
            x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
        return x

    def counting(self, count: int) -> Self:
        """This one integer, and those that follow it."""
        steps = ", ".join(f"{self.type} {lane}" for lane in range(count))
        repeated = self.splat(count)
        return repeated + replace(repeated, name=f"<{steps}>") if count > 1 else self

    def any(self) -> "Vector":
        """Whether any lane is true, as a scalar."""
        mask = self.code.value(f"bitcast {self} to i{self.count}")
        return Vector(self.code, BOOL, 1, self.code.value(f"icmp ne i{self.count} {mask}, 0"))

    def __floordiv__(self, other: int) -> Self:
        return self.apply("div", other)

    def __mod__(self, other: int) -> Self:
        return self.apply("rem", other)
