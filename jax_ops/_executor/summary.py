"""What a plan prints."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jax_ops._chips.call import describe
from jax_ops._executor.trace import Trace
from jax_ops._executor.tuning import Trial
from jax_ops._kernels.dispatch.routing import Route
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.jobs.fusion import STEPWISE, Fusion
from jax_ops._record import Record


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


def _operators(trace: Trace, routes: Sequence[Route]) -> Iterator[tuple[str, str]]:
    """The calls and fused functions in order, then the other jobs that got a back end."""
    yield from _entries(trace.record, routes, None)
    for route in routes:
        if not route.job.composite:
            yield f"{route.operator}({describe(route.operands)})", route.ran


def _entries(
    record: Record, routes: Sequence[Route], around: str | None
) -> Iterator[tuple[str, str]]:
    """What a function called. `around` says where that ran, if it has become a part of a job."""
    routed = {route.operator for route in routes}
    for entry in record.entries:
        if isinstance(entry, Record):
            yield from _chain(entry, routes, around)
        elif around not in (None, "xla") or entry.operator not in routed:
            yield str(entry), around or "xla"


def _chain(chain: Record, routes: Sequence[Route], around: str | None) -> Iterator[tuple[str, str]]:
    """What ran for a fused function, with its obstacles and its calls indented below."""
    uses = Counter[Any](chain.jobs)
    own = [route for route in routes if route.job in uses]
    counted = Counter[tuple[str, str, str]]()
    for route in own:
        counted[route.ran, _role(route), route.obstacles or ""] += uses[route.job]
    outcomes = [
        (ran + role + f", {count} times" * (count > 1), tuple(obstacles.splitlines()))
        for (ran, role, obstacles), count in counted.items()
    ]
    if not own and around:
        outcomes.append(("part of that chain", ()))
    elif chain.obstacles:
        rest = "xla, for the rest" if own else "xla"
        outcomes.append((rest, tuple(dict.fromkeys(chain.obstacles))))
    for ran, obstacles in outcomes or [("nothing uses its results", ())]:
        yield chain.title, ran
        yield from ((f"  obstacle: {obstacle}", "") for obstacle in obstacles)
    if own:
        kernels = [route.ran != STEPWISE for route in own]
        alone = all(kernels) and not chain.obstacles and not chain.partial
        around = "in that kernel" if alone else "in the kernel or in xla" if any(kernels) else "xla"
    yield from ((f"  {left}", right) for left, right in _entries(chain, routes, around))


def _role(route: Route) -> str:
    return (
        f" ({route.job.role})" if isinstance(route.job, Fusion) and route.job.is_derivative else ""
    )


def _typed(spec: Any) -> str:
    partition = getattr(spec.sharding, "spec", None)
    return describe([spec]) + (f" {partition}" if partition else "")


def _size(specs: Iterable[Any]) -> int:
    return sum(map(nbytes, specs))


def _bytes(count: int) -> str:
    return f"{count:,} bytes"


def _columns(rows: Iterable[tuple[str, str]]) -> list[str]:
    rows = list(rows)
    width = max((len(left) for left, right in rows if right), default=0)
    return [f"{left:{width}}  {right}".rstrip() for left, right in rows]
