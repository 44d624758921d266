"""What a plan prints."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jax_ops._executor.trace import Trace
from jax_ops._executor.tuning import Trial
from jax_ops._kernels.dispatch.routing import Route
from jax_ops._products.call import describe


def describe_plan(
    trace: Trace, routes: Sequence[Route], workspace_size: int, trials: Sequence[Trial]
) -> str:
    inputs = jax.tree.leaves(trace.inputs)
    outputs = jax.tree.leaves_with_path(trace.outputs)
    read, written = _size(inputs), _size(spec for _, spec in outputs)
    sections = {
        "arguments": _columns(zip(trace.input_names, map(_typed, inputs), strict=True)),
        "results": _columns((f"out{jax.tree_util.keystr(p)}", _typed(x)) for p, x in outputs),
        "operators": _columns(_operators(trace, routes)),
        "workspace": [_bytes(workspace_size)],
        "bytes moved": [f"at least {_bytes(read)} read and {_bytes(written)} written"],
        "autotune": _columns((trial.change, trial.outcome) for trial in trials),
    }
    lines = [f"Plan of {trace.name}" + (f" for product {trace.product}" if trace.product else "")]
    for title, entries in sections.items():
        lines += [f"  {'' if i else title:13}{entry}" for i, entry in enumerate(entries)]
    return "\n".join(lines)


def _operators(trace: Trace, routes: Sequence[Route]) -> list[tuple[str, str]]:
    """The operators that XLA fuses as it likes, then those for which a back end was chosen."""
    routed = {route.operator for route in routes}
    in_kernel = any(route.operator == "fuse" and route.backend == "pallas" for route in routes)
    plain = "xla, or pallas inside fuse" if in_kernel else "xla"
    return [
        *((str(call), plain) for call in trace.calls if call.operator not in routed),
        *((f"{route.operator}({describe(route.operands)})", route.backend) for route in routes),
    ]


def _typed(spec: Any) -> str:
    partition = getattr(spec.sharding, "spec", None)
    return describe([spec]) + (f" {partition}" if partition else "")


def _size(specs: Iterable[Any]) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def _bytes(count: int) -> str:
    return f"{count:,} bytes"


def _columns(rows: Iterable[tuple[str, str]]) -> list[str]:
    rows = list(rows)
    width = max((len(left) for left, _ in rows), default=0)
    return [f"{left:{width}}  {right}" for left, right in rows]
