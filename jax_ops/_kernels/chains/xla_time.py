"""How long XLA's fusions take on CPU, in the nanoseconds of `passes/costs.py`."""

from collections import defaultdict
from collections.abc import Collection

from jax_ops._kernels.chains.fusions import Fusion, Fusions, bytes_of
from jax_ops._kernels.ir.facts import Kind, Time
from jax_ops._kernels.ir.steps import JobStep, Step, Value
from jax_ops._kernels.passes import costs

# In tiles each step has its own loop: the time for each element, and for each run of the last axis.
_IN_TILE, _FOR_RUN = 0.04, 2.5
_TILED_REDUCING, _TILED_LAUNCH = 0.1, 2000.0  # more for each element, and for each fusion
_MATMUL_REUSE = 8  # of each factor
# For each element of any other reduction, of a search in a long row, and of one of our operators.
_REDUCING, _SEARCHING, _LONG_SEARCH, _JOB = 0.3, 4.0, 32, 0.15


def of(fusions: Fusions, steps: Collection[Step], launch: float) -> float:
    """Of some of the steps: their arithmetic, what they read and store, and their launches.

    A matmul or any other step that only XLA can run counts for its memory alone.
    """
    known = [step for step in steps if step in fusions.of]
    # Beside the work of every round of a loop, what runs once takes no time.
    work = dict.fromkeys([step for step in known if step not in fusions.once] or known).keys()
    reads: dict[tuple[Fusion, Value], float] = defaultdict(float)
    for step in work:
        for fusion, x in ((f, x) for f in fusions.of[step] for x in fusions.reads(step, f)):
            is_part = step.kind in (Kind.MOVE, Kind.PICK) or step.name == "dynamic_slice"
            share = sum(y.size for y in step.results) / max(x.size, 1) if is_part else 1
            reads[fusion, x] += share
    # XLA would still read what other steps of the same fusion need.
    alone = ((x, n) for (f, x), n in reads.items() if f.reads[x] <= work or f.root in work)
    time = sum(costs.to_read(bytes_of(x)) * min(n, 1) for x, n in alone)
    for step in work:
        time += sum(_arithmetic(fusions, step, fusion) for fusion in fusions.of[step])
        if step in fusions.roots:
            time += _TILED_LAUNCH if fusions.roots[step].kind == "tiles" else launch
            time += sum(costs.to_write(bytes_of(x)) for x in step.results)
    return time


def _arithmetic(fusions: Fusions, step: Step, fusion: Fusion) -> float:
    if isinstance(step, JobStep):
        return _JOB * step.operands[0].size
    if step.kind is Kind.FOREIGN or step.name == "broadcast_in_dim":
        return 0
    searches = step.kind is Kind.ARG_REDUCTION
    x = step.operands[0] if step.reduces or searches else step.results[0]
    if searches and x.shape[step.params["axes"][0]] >= _LONG_SEARCH:
        return x.size * _SEARCHING
    if fusion.kind != "tiles":
        return x.size * (costs.for_each_element(step).xla + _REDUCING * (step.reduces or searches))
    run = next((length for length in reversed(x.shape) if length > 1), 1)
    each = step.facts.time.xla * max(x.dtype.itemsize / 4, 1) + _FOR_RUN / run
    # XLA multiplies by the reciprocal. Outside a loop the cost of its fresh results hides that.
    if step.name == "div" and fusions.in_loop and _is_shared(fusions, step.operands[1], x.size):
        each = Time().xla + _FOR_RUN / run
    if not (product := _dot_product(fusions, step)):
        return x.size * (each + _IN_TILE + _TILED_REDUCING * step.reduces)
    # With `(a[:, :, None] * b).sum(1)` it runs a matmul.
    factors = [fusions.source(y).size for y in fusions.operands(product)]
    is_matmul = len(set(fusions.operands(product))) == 2 and max(factors) * _MATMUL_REUSE < x.size
    return 0 if is_matmul else x.size * each


def _is_shared(fusions: Fusions, value: Value, size: int) -> bool:
    return fusions.source(fusions.owner(value)).size < size


def _dot_product(fusions: Fusions, step: Step) -> Step | None:
    """The product in `(a * b).sum()`, if the step is either of the two. They run as one."""
    if step.name == "reduce_sum":
        product = fusions.makers.get(fusions.owner(step.operands[0]))
        if product and product.name == "convert_element_type":
            product = fusions.makers.get(fusions.owner(product.operands[0]))
        return (
            product if product and _multiplies(product) and product not in fusions.roots else None
        )
    users = fusions.users_of(step) or ()
    return step if _multiplies(step) and all(u.name == "reduce_sum" for u in users) else None


def _multiplies(step: Step) -> bool:
    return step.name in ("mul", "square") or (step.name == "integer_pow" and step.params["y"] == 2)
