"""Writing one LLVM function as text, which is several times faster than `llvmlite.ir`."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import INDEX, Vector, element_type

_RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'
_Branch = Callable[[], Sequence[Vector] | None]

# `Entry` in src/rows.h.
_HEADER = """\
define void @rows(ptr noalias %buffers, ptr noalias %scratch, i64 %stage, i64 %begin, i64 %end,
                  ptr %library, i1 %aligned) nounwind "min-legal-vector-width"="512" {
entry:"""


class Stage(NamedTuple):
    """Units of work that threads may share. `work` is their time, as bytes read from memory.

    A thread takes a `run` of so many units at a time, if that leaves some for every thread.
    """

    units: int
    work: int
    run: int = 1


def _literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return str(int(number))
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", dtype.type(number)).hex()


def _merged(xs: Sequence[Vector], x_block: str, ys: Sequence[Vector], y_block: str) -> list[Vector]:
    """The values of whichever block came last."""
    return [
        x.of(f"phi {x.type} [{x.name}, %{x_block}], [{y.name}, %{y_block}]")
        for x, y in zip(xs, ys, strict=True)
    ]


class Function:
    """The body of a function, and the declarations that it needs."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.reserved: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._block = "entry"

    def module(self) -> str:
        return "\n".join(
            [*self.declarations, _HEADER, *self.reserved, *self.lines, "ret void", "}"]
        )

    def argument(self, name: str) -> Vector:
        """The "stage", or the "begin" or "end" of its units."""
        return Vector(self, INDEX, 1, f"%{name}")

    def buffer(self, position: int) -> str:
        return self.value(f"load ptr, ptr {self.address('%buffers', 8 * position)}")

    def value(self, instruction: str) -> str:
        """Append an instruction, and give the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def constant(self, number: Any, dtype: Any, count: int = 1) -> Vector:
        dtype = np.dtype(dtype)
        literal = _literal(number, dtype)
        text = literal if count == 1 else f"splat ({element_type(dtype)} {literal})"
        return Vector(self, dtype, count, text)

    def index(self, x: Vector | int) -> Vector:
        return x if isinstance(x, Vector) else self.constant(x, INDEX)

    def address(self, base: str, offset: Vector | int) -> str:
        """`base` plus a number of bytes. It may lie outside any buffer."""
        return self.value(f"getelementptr i8, ptr {base}, {self.index(offset)}")

    def number(self, address: str) -> Vector:
        return Vector(self, INDEX, 1, self.value(f"ptrtoint ptr {address} to i64"))

    def reserve(self, size: int) -> str:
        """The address of this many bytes on the stack."""
        name = f"%v{next(self._numbers)}"
        self.reserved.append(f"{name} = alloca [{size} x i8], align 8")
        return name

    def load(self, address: str, dtype: np.dtype, count: int) -> Vector:
        """Read exactly `count` elements, at any alignment."""
        vector = Vector(self, dtype, count, "")
        return vector.of(f"load {vector.type}, ptr {address}, align 1")

    def store(self, address: str, x: Vector) -> None:
        self.lines.append(f"store {x}, ptr {address}, align 1")

    def stream(self, address: str, x: Vector, alignment: int) -> None:
        """Store without reading the cache line first."""
        self.lines.append(f"store {x}, ptr {address}, align {alignment}, !nontemporal !{{i32 1}}")

    def fence(self) -> None:
        """Let other threads see what was streamed. On Arm the handler's own atomics do that."""
        if self.target.architecture == "x86_64":
            self.declarations["declare void @llvm.x86.sse.sfence()"] = None
            self.lines.append("call void @llvm.x86.sse.sfence()")

    def prefetch(self, address: str, level: int = 2) -> None:
        """Fetch a line into the cache of this level."""
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        call = f"@llvm.prefetch.p0(ptr {address}, i32 0, i32 {4 - level}, i32 1)"
        self.lines.append(f"call void {call}")

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _start(self, label: str, branch: str) -> None:
        self.lines += [branch, f"{label}:"]
        self._block = label

    def loop(
        self,
        begin: Vector | int,
        end: Vector | int,
        step: int,
        body: Callable[..., Sequence[Vector] | None],
        carried: Sequence[Vector] = (),
    ) -> list[Vector]:
        """Run `carried = body(index, *carried)` over a range that is not empty."""
        if isinstance(begin, int) and isinstance(end, int) and end - begin <= step:
            return list(body(self.index(begin), *carried) or ())
        before, (top, after) = self._block, self._labels(2)
        self._start(top, f"br label %{top}")
        initial, at = [self.index(begin), *carried], len(self.lines)
        index, *current = phis = [x.of("") for x in initial]
        results = list(body(index, *current) or ())
        following = index + step
        for i, (phi, first, later) in enumerate(
            zip(phis, initial, [following, *results], strict=True)
        ):
            sources = f"[{first.name}, %{before}], [{later.name}, %{self._block}]"
            self.lines[at + i] += f"phi {phi.type} {sources}"
        self._start(after, f"br {following < self.index(end)}, label %{top}, label %{after}")
        return results

    @contextlib.contextmanager
    def when(self, condition: Vector, rare: bool = False) -> Iterator[None]:
        inside, after = self._labels(2)
        weights = _RARELY if rare else ""
        self._start(inside, f"br {condition}, label %{inside}, label %{after}{weights}")
        yield
        self._start(after, f"br label %{after}")

    def either(self, condition: Vector, usual: _Branch, rare: _Branch) -> list[Vector]:
        """What the first gives if the condition holds, and else what the second gives."""
        yes, no, after = self._labels(3)
        self._start(no, f"br {~condition}, label %{no}, label %{yes}{_RARELY}")
        seconds, no = rare() or (), self._block
        self._start(yes, f"br label %{after}")
        firsts, yes = usual() or (), self._block
        self._start(after, f"br label %{after}")
        return _merged(firsts, yes, seconds, no)

    def changed_when(
        self,
        condition: Vector,
        values: Sequence[Vector],
        change: Callable[[], Sequence[Vector]],
        rare: bool = False,
    ) -> list[Vector]:
        """`change()` if the condition holds, and else `values`."""
        before = self._block
        with self.when(condition, rare):
            changed, inside = change(), self._block
        return _merged(values, before, changed, inside)
