"""What a function called while it was traced."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jax_ops._chips import mark, target
from jax_ops._chips.call import Call, Operand
from jax_ops._kernels.chains.log import Log

# It is part of JAX's cache keys, so a function that was traced before is seen to make its calls.
_record = jax.make_user_context(None)


@dataclass(eq=False)
class Record:
    """The distinct operator calls and the fused functions of one function, in order.

    A fused function has a `title` and a `log`. `for_report`, it is left as written. `dequantized`
    has the name of each weight that was turned into floats, and why.
    """

    title: str = ""
    entries: "dict[Call | Record, None]" = field(default_factory=dict)
    log: Log = field(default_factory=Log)
    for_report: bool = False
    dequantized: dict[tuple[str, str], None] = field(default_factory=dict)

    def calls(self) -> Iterator[Call]:
        """The calls, with those inside fused functions."""
        for entry in self.entries:
            yield from entry.calls() if isinstance(entry, Record) else [entry]


@contextlib.contextmanager
def recording(for_report: bool = False) -> Iterator[Record]:
    """Collect what is traced inside. A record is hashed by identity, so no cache hides a call."""
    record = Record(for_report=for_report)
    with _record(record):
        yield record


@contextlib.contextmanager
def chain(title: str) -> Iterator[Record]:
    """The record of a fused function, as part of the active one if there is any."""
    record, outer = Record(title), _record.value
    if outer is not None:
        outer.entries[record], record.for_report = None, outer.for_report
        record.dequantized = outer.dequantized
    with _record(outer and record):
        yield record


def current() -> Record | None:
    return _record.value


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the operators that make up a call which was admitted as a whole."""
    with target.target(None), _record(None):
        yield


def admit(operator: str, *operands: Any, literal: bool = False, **options: Any) -> None:
    """Show one operator call, already well formed, to the active target and record."""
    product, record = target.current(), _record.value
    if product is None and record is None:
        return
    arrays = [x for x in operands if x is not None]
    call = Call(
        operator,
        tuple(Operand(str(x.dtype), x.shape) for x in arrays),
        tuple((k, str(v) if isinstance(v, np.dtype) else v) for k, v in options.items()),
        literal,
    )
    if record is not None:
        record.entries[call] = None
    mark.require_so_far(call, product)
    if record is not None or any(isinstance(x, jax.core.Tracer) for x in arrays):
        mark.bind(call, product, arrays)
