"""A model of XLA on CPU: which steps it runs as one loop, what it stores, and how long that takes.

It is read off the optimised programs of the supported versions of jax. Where they differ it takes
the better one, so that a kernel has to beat that.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax.numpy as jnp

from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.ir.facts import Kind, Trait
from jax_ops._kernels.ir.steps import JobStep, Step, Value
from jax_ops._kernels.passes import costs

# Steps that no chain holds, and that XLA still merges with their neighbours.
_MERGED = ("dynamic_slice", "dynamic_update_slice", "reduce_precision", "reduce_window_sum")
# From so many elements on, a reduction of floats runs in the vector library.
_TILED_ELEMENTS = 4096
# There each step has its own loop: the time for each element, and for each run of the last axis.
_IN_TILE, _FOR_RUN = 0.04, 2.5
_TILED_REDUCING, _TILED_LAUNCH = 0.1, 2000.0  # more for each element, and for each fusion
_MATMUL_REUSE = 8  # of each factor
# For each element of any other reduction, of a search in a long row, and of one of our operators.
_REDUCING, _SEARCHING, _LONG_SEARCH, _JOB = 0.3, 4.0, 32, 0.15
# A step that takes longer is not repeated in several loops. Nor is any in more than so many.
_CHEAP, _MOST_REPEATS = 0.05, 4


@dataclass(eq=False)
class Fusion:
    """Steps that run together and make the results of their `root`, from the values in `reads`.
    Those come with the steps that read them.

    In "tiles" that is a reduction with its neighbours. A step "alone" is a library call, control
    flow or a kernel. A loop `shifts` if it reads at other positions than it writes.
    """

    root: Step
    kind: Literal["loop", "tiles", "alone"]
    reads: dict[Value, set[Step]] = field(default_factory=dict)
    shifts: bool = False


def is_view(step: Step) -> bool:
    """Whether the result is the operand's own memory."""
    if step.name == "convert_element_type":
        return step.operands[0].dtype == step.result.dtype
    if step.name == "transpose":
        order = [axis for axis in step.params["permutation"] if step.operands[0].shape[axis] > 1]
        return order == sorted(order)
    return step.rearranges and step.result.size == step.operands[0].size


def bytes_of(value: Value) -> int:
    return nbytes(value) if value.dtype is not None else 0


def _is_float(x: Value) -> bool:
    return x.dtype is not None and jnp.issubdtype(x.dtype, jnp.floating)


def _is_tiled_reduction(step: Step) -> bool:
    x = step.operands[0] if step.reduces and step.has(Trait.TILED) else None
    return not isinstance(step, JobStep) and bool(x and _is_float(x) and x.size >= _TILED_ELEMENTS)


def _is_alone(step: Step) -> bool:
    is_foreign = step.kind is Kind.FOREIGN and step.name not in _MERGED
    return is_foreign or isinstance(step, JobStep) or step.name.startswith("scatter")


def _folded(steps: Sequence[Step]) -> Iterator[Step]:
    """The transposes of a matmul's result, for which XLA swaps its operands."""
    uses = Counter(x for step in steps for x in step.operands)
    products = {s.result for s in steps if s.name == "dot_general" and len(s.result.shape) == 2}
    for step in steps:
        if (
            step.name == "transpose"
            and step.operands[0] in products
            and uses[step.operands[0]] == 1
        ):
            yield step


class Fusions:
    """The fusions of live steps, in their order. Every value here is the `owner` of its memory."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Value]) -> None:
        self._owners: dict[Value, Value] = {}
        self.folded = set(_folded(steps))
        for step in steps:
            if is_view(step) or step in self.folded:
                self._owners[step.result] = self.owner(step.operands[0])
        work = [step for step in steps if step.results[0] not in self._owners]
        self.outputs = set(map(self.owner, outputs))
        self.makers = {x: step for step in work for x in step.results}
        self.users: dict[Value, dict[Step, None]] = defaultdict(dict)
        for step in work:
            for value in self.operands(step):
                self.users[value][step] = None
        # A kernel counts along its rows itself.
        work = [s for s in work if s.kind is not Kind.IOTA or self._users_of(s) != []]
        self.of: dict[Step, set[Fusion]] = {}
        self._find_tiles(work)
        self._find_loops(work)
        self.roots = {f.root: f for step in work for f in self.of[step] if f.root is step}
        self.stored = {x for root in self.roots for x in root.results}
        for step in work:
            for fusion in self.of[step]:
                for value in self._reads(step, fusion):
                    fusion.reads.setdefault(value, set()).add(step)
                fusion.shifts |= step.kind is not Kind.ELEMENTWISE and not _spreads(step)

    def owner(self, value: Value) -> Value:
        return self._owners.get(value, value)

    def operands(self, step: Step) -> list[Value]:
        program = getattr(step.params.get("job"), "program", None)
        read = (x for i, x in enumerate(step.operands) if not program or i != program.unread)
        return [self.owner(x) for x in read if not x.is_number]

    def _reads(self, step: Step, fusion: Fusion) -> Iterator[Value]:
        """The operands that a step takes from memory when it runs in this fusion."""
        made = ((x, self.makers.get(x)) for x in dict.fromkeys(self.operands(step)))
        return (x for x, maker in made if not maker or fusion not in self.of[maker])

    def is_stored(self, value: Value) -> bool:
        return value in self.stored or value not in self.makers

    def _users_of(self, step: Step) -> list[Step] | None:
        """None for a step that makes an output."""
        if self.outputs.isdisjoint(step.results):
            return [user for x in step.results for user in self.users[x]]
        return None

    def _find_tiles(self, work: Sequence[Step]) -> None:
        """Such a fusion ends in a reduction, or in a softmax and any matmul after it. A step that
        the library has, be it a matmul, joins its users if those are all in one.
        """
        for step in reversed(work):
            fits = step.has(Trait.TILED) or step.name in ("broadcast_in_dim", "dot_general")
            # XLA reduces the parts of a concatenation one by one.
            fits |= step.name == "concatenate" and all(u.reduces for u in self.users[step.result])
            if not fits or isinstance(step, JobStep) or not all(map(_is_float, step.values)):
                continue
            found = {f for user in self._users_of(step) or () for f in self.of.get(user, [None])}
            if len(found) == 1 and (home := found.pop()):
                self.of[step] = {home}
            elif _is_tiled_reduction(step) or self._normalises(step):
                self.of[step] = {Fusion(step, "tiles")}

    def _normalises(self, step: Step) -> bool:
        """Whether a step divides by a sum or its root, or is a cast or a matmul of the quotient."""
        makers = [self.makers.get(self._source(x)) for x in self.operands(step)]
        if step.name in ("dot_general", "convert_element_type"):
            alone = (m for m in makers if m and len(self._users_of(m) or ()) == 1)
            return any(m.name != "dot_general" and self._normalises(m) for m in alone)
        total = makers[1] if step.name == "div" and makers[1:] else None
        while total and total.name in ("sqrt", "convert_element_type") and self.operands(total):
            total = self.makers.get(self._source(self.operands(total)[0]))
        return bool(total and total.name == "reduce_sum" and _is_tiled_reduction(total))

    def _source(self, value: Value) -> Value:
        """A value before any broadcast."""
        while (step := self.makers.get(value)) and step.name == "broadcast_in_dim":
            value = self.owner(step.operands[0])
        return value

    def _find_loops(self, work: Sequence[Step]) -> None:
        for step in reversed(work):
            users = [user for x in step.results for user in self.users[x]]
            found = {fusion for user in users for fusion in self.of[user]}
            loops = {fusion for fusion in found if fusion.kind == "loop"}
            is_inner = users and self.outputs.isdisjoint(step.results)
            if (
                is_inner
                and step.name == "broadcast_in_dim"
                and all(f.kind != "alone" for f in found)
            ):
                self.of[step] = found
            elif step in self.of:
                continue
            elif _is_alone(step):
                self.of[step] = {Fusion(step, "alone")}
            elif not _merges(step, users, len(loops)):
                self.of[step] = {Fusion(step, "loop")}
            elif is_inner and loops == found:
                self.of[step] = loops
            else:
                self.of[step] = {Fusion(step, "loop"), *(loops if self._is_unary(step) else ())}

    def _is_unary(self, step: Step) -> bool:
        """Whether a loop reads no more if it repeats a cheap step that is stored anyway."""
        sizes = (self._source(x).size for x in self.operands(step))
        is_cheap = step.facts.time.xla <= _CHEAP and not step.reduces
        return is_cheap and sum(n >= step.results[0].size for n in sizes) < 2

    def time(self, steps: Collection[Step], launch: float) -> float:
        """Of some of the steps: their arithmetic, what they read and store, and their launches.

        A matmul or any other step that only XLA can run counts for its memory alone.
        """
        work = dict.fromkeys(step for step in steps if step in self.of).keys()
        reads: dict[tuple[Fusion, Value], float] = defaultdict(float)
        for step in work:
            for fusion, x in ((f, x) for f in self.of[step] for x in self._reads(step, f)):
                is_part = step.kind in (Kind.MOVE, Kind.PICK) or step.name == "dynamic_slice"
                share = sum(y.size for y in step.results) / max(x.size, 1) if is_part else 1
                reads[fusion, x] += share
        # XLA would still read what other steps of the same fusion need.
        alone = ((x, n) for (f, x), n in reads.items() if f.reads[x] <= work or f.root in work)
        time = sum(costs.to_read(bytes_of(x)) * min(n, 1) for x, n in alone)
        for step in work:
            time += sum(self._arithmetic(step, fusion) for fusion in self.of[step])
            if step in self.roots:
                time += _TILED_LAUNCH if self.roots[step].kind == "tiles" else launch
                time += sum(costs.to_write(bytes_of(x)) for x in step.results)
        return time

    def _arithmetic(self, step: Step, fusion: Fusion) -> float:
        if isinstance(step, JobStep):
            return _JOB * step.operands[0].size
        if step.kind is Kind.FOREIGN or step.name == "broadcast_in_dim":
            return 0
        searches = step.kind is Kind.ARG_REDUCTION
        x = step.operands[0] if step.reduces or searches else step.results[0]
        if searches and x.shape[step.params["axes"][0]] >= _LONG_SEARCH:
            return x.size * _SEARCHING
        if fusion.kind != "tiles":
            return x.size * (
                costs.for_each_element(step).xla + _REDUCING * (step.reduces or searches)
            )
        run = next((length for length in reversed(x.shape) if length > 1), 1)
        each = step.facts.time.xla * max(x.dtype.itemsize / 4, 1) + _FOR_RUN / run
        if not (product := self._dot_product(step)):
            return x.size * (each + _IN_TILE + _TILED_REDUCING * step.reduces)
        # With `(a[:, :, None] * b).sum(1)` it runs a matmul.
        factors = [self._source(y).size for y in self.operands(product)]
        is_matmul = len(set(self.operands(product))) == 2 and max(factors) * _MATMUL_REUSE < x.size
        return 0 if is_matmul else x.size * each

    def _dot_product(self, step: Step) -> Step | None:
        """The product in `(a * b).sum()`, if the step is either of the two. They run as one."""
        if step.name == "reduce_sum":
            product = self.makers.get(self.owner(step.operands[0]))
            if product and product.name == "convert_element_type":
                product = self.makers.get(self.owner(product.operands[0]))
            return (
                product if product and _multiplies(product) and product not in self.roots else None
            )
        users = self._users_of(step) or ()
        return step if _multiplies(step) and all(u.name == "reduce_sum" for u in users) else None


def _multiplies(step: Step) -> bool:
    return step.name in ("mul", "square") or (step.name == "integer_pow" and step.params["y"] == 2)


def _spreads(step: Step) -> bool:
    return step.name in ("broadcast_in_dim", "iota", "dynamic_update_slice")


def _merges(step: Step, users: Sequence[Step], loops: int) -> bool:
    """Whether the loops of its users compute a step's result, each for itself."""
    if step.kind is Kind.IOTA:
        return True
    if step.name == "dynamic_update_slice" or step.kind is Kind.ARG_REDUCTION:
        return False
    rereads = len(users) > 1 and any(user.kind is Kind.MOVE for user in users)
    if step.reduces or step.facts.time.xla > _CHEAP:
        return loops == 1 and not rereads and all(u.name != "broadcast_in_dim" for u in users)
    return loops <= _MOST_REPEATS and not (rereads and step.kind is Kind.ELEMENTWISE)
