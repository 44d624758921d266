"""What a plan prints."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jax_ops._chips.call import describe
from jax_ops._executor.trace import Trace
from jax_ops._executor.tuning import Trial
from jax_ops._kernels.chains import log
from jax_ops._kernels.chains.kernel import Kernel
from jax_ops._kernels.dispatch.routing import Route
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.jobs.fusion import STEPWISE, Fusion
from jax_ops._record import Record

_IN_KERNEL = "in that kernel"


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
        "dequantised": _columns(trace.record.dequantized),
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
    """What ran for a fused function, with its obstacles, XLA's share and its calls below."""
    uses = Counter[Hashable](kernel.job.program for kernel in chain.log.kernels)
    kernels: dict[Hashable, Kernel] = {kernel.job.program: kernel for kernel in chain.log.kernels}
    own = [route for route in routes if route.work in kernels]
    beside = {route.work: log.beside(kernels[route.work]) for route in own}
    alike = defaultdict[tuple[str, str | None], list[Route]](list)
    for route in own:
        alike[_outcome(route), route.obstacles].append(route)
    outcomes = []
    for (ran, obstacles), group in alike.items():
        count = sum(uses[route.work] for route in group)
        shares = [line for route in group for line in _shares_of_xla(route, *beside[route.work])]
        lines = [*_obstacles((obstacles or "").splitlines()), *shares]
        outcomes.append((ran + f", {count} times" * (count > 1), lines))
    if not own and around and (around == _IN_KERNEL or not chain.log.obstacles):
        outcomes.append(("part of that chain", []))
    elif chain.log.obstacles:
        rest = "xla, for the rest" if chain.log.has_rest else "cut into those"
        outcomes.append((rest if own else around or "xla", _obstacles(chain.log.obstacles)))
    otherwise = "xla" if chain.log.decisions else "nothing uses its results"
    for ran, lines in outcomes or [(otherwise, [])]:
        yield chain.title, ran
        yield from ((f"  {line}", "") for line in dict.fromkeys(lines))
    yield from ((f"  {line}", "") for line in chain.log.blocks)
    if own:
        ran_one = [route.ran != STEPWISE for route in own]
        alone = all(ran_one) and not chain.log.obstacles and not any(map(any, beside.values()))
        around = _IN_KERNEL if alone else "in the kernel or in xla" if any(ran_one) else "xla"
    yield from ((f"  {left}", right) for left, right in _entries(chain, routes, around))


def _obstacles(texts: Iterable[str]) -> list[str]:
    return [f"obstacle: {text}" for text in texts]


def _shares_of_xla(route: Route, before: list[str], after: list[str]) -> Iterator[str]:
    if route.ran != STEPWISE:
        yield from (f"xla, before it: {work}" for work in (*before, *route.noted.before))
        yield from (f"xla, after it: {work}" for work in (*route.noted.after, *after))


def _outcome(route: Route) -> str:
    job = route.job
    return route.ran + (f" ({job.role})" if isinstance(job, Fusion) and job.is_derivative else "")


def listings(record: Record, routes: Sequence[Route]) -> Iterator[str]:
    """A paragraph for each row program of a plan."""
    titles = dict(_titles(record))
    for route in routes:
        texts = [listing() for listing in route.noted.listings]
        if isinstance(route.job, Fusion) and not texts:
            texts = ["row program\n" + textwrap.indent(str(route.job.program), "  ")]
        title = titles.get(route.work) or f"{route.operator}({describe(route.operands)})"
        yield from (f"{title}: {_outcome(route)}\n{textwrap.indent(x, '  ')}" for x in texts)


def _titles(record: Record) -> Iterator[tuple[Hashable, str]]:
    yield from ((kernel.job.program, record.title) for kernel in record.log.kernels)
    for entry in record.entries:
        yield from _titles(entry) if isinstance(entry, Record) else ()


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
