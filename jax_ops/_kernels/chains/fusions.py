"""A model of XLA on CPU: which steps it runs as one loop, and what it stores.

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

# Steps that no chain holds, and that XLA still merges with their neighbours.
_MERGED = ("dynamic_slice", "dynamic_update_slice", "reduce_precision", "reduce_window_sum")
# From so many elements on, a reduction of floats runs in the vector library.
_TILED_ELEMENTS = 4096
# A step that takes longer is not repeated in several loops. Nor is any in more than so many.
_CHEAP, _MOST_REPEATS = 0.07, 4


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
    """The transposes of a matmul's result. XLA swaps its operands, or reduces other axes."""
    uses = Counter(x for step in steps for x in step.operands)
    reductions = Counter(step.operands[0] for step in steps if step.reduces)
    products = {step.result for step in steps if step.name == "dot_general"}
    for step in (s for s in steps if s.name == "transpose" and s.operands[0] in products):
        is_reduced = uses[step.result] == reductions[step.result] == 1
        if uses[step.operands[0]] == 1 and (len(step.result.shape) == 2 or is_reduced):
            yield step


class Fusions:
    """The fusions of live steps, in their order. Every value here is the `owner` of its memory.

    In a loop some inputs are `invariant`. The steps that need no others run `once`, before it, and
    the values that they hand to the rest are `hoisted`. Those count as outputs.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Value],
        invariant: Collection[Value] | None = None,
    ) -> None:
        self.in_loop = invariant is not None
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
        self.once = set(self._invariant(work, invariant or ()))
        handed = (x for step in work if step not in self.once for x in self.operands(step))
        self.hoisted = {x for x in map(self.source, handed) if self.makers.get(x) in self.once}
        self.outputs |= self.hoisted
        # A kernel counts along its rows itself.
        work = [s for s in work if s.kind is not Kind.IOTA or self.users_of(s) != []]
        self.of: dict[Step, set[Fusion]] = {}
        self._find_tiles(work)
        self._find_loops(work)
        self.roots = {f.root: f for step in work for f in self.of[step] if f.root is step}
        self.stored = {x for root in self.roots for x in root.results}
        for step in work:
            for fusion in self.of[step]:
                for value in self.reads(step, fusion):
                    fusion.reads.setdefault(value, set()).add(step)
                fusion.shifts |= step.kind is not Kind.ELEMENTWISE and not _spreads(step)

    def _invariant(self, work: Sequence[Step], inputs: Collection[Value]) -> Iterator[Step]:
        """What comes from constants and positions alone stays in the loop."""
        known, fixed = set(inputs), set[Value]()
        for step in work if inputs else ():
            others = [x for x in self.operands(step) if x.constant is None and x not in fixed]
            if not others and not step.acts:
                fixed.update(step.results)
            elif known.issuperset(others) and not step.acts:
                known.update(step.results)
                yield step

    @property
    def distinct(self) -> int:
        """How many loops XLA compiles. It compiles equal ones once."""
        names: dict[Fusion, list[str]] = defaultdict(list)
        for step, fusions in self.of.items():
            for fusion in fusions:
                names[fusion].append(step.name)
        loops = (fusion for fusion in names if fusion.kind == "loop")
        return len({(loop.root.results[0].shape, *names[loop]) for loop in loops})

    def owner(self, value: Value) -> Value:
        return self._owners.get(value, value)

    def operands(self, step: Step) -> list[Value]:
        program = getattr(step.params.get("job"), "program", None)
        read = (x for i, x in enumerate(step.operands) if not program or i != program.unread)
        return [self.owner(x) for x in read if not x.is_number]

    def reads(self, step: Step, fusion: Fusion) -> Iterator[Value]:
        """The operands that a step takes from memory when it runs in this fusion."""
        made = ((x, self.makers.get(x)) for x in dict.fromkeys(self.operands(step)))
        return (x for x, maker in made if not maker or fusion not in self.of[maker])

    def is_stored(self, value: Value) -> bool:
        return value in self.stored or value not in self.makers

    def users_of(self, step: Step) -> list[Step] | None:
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
            found = {f for user in self.users_of(step) or () for f in self.of.get(user, [None])}
            if len(found) == 1 and (home := found.pop()):
                self.of[step] = {home}
            elif _is_tiled_reduction(step) or self._normalises(step):
                self.of[step] = {Fusion(step, "tiles")}

    def _normalises(self, step: Step) -> bool:
        """Whether a step divides by a sum or its root, or is a cast or a matmul of the quotient."""
        makers = [self.makers.get(self.source(x)) for x in self.operands(step)]
        if step.name in ("dot_general", "convert_element_type"):
            alone = (m for m in makers if m and len(self.users_of(m) or ()) == 1)
            return any(m.name != "dot_general" and self._normalises(m) for m in alone)
        total = makers[1] if step.name == "div" and makers[1:] else None
        while total and total.name in ("sqrt", "convert_element_type") and self.operands(total):
            total = self.makers.get(self.source(self.operands(total)[0]))
        return bool(total and total.name == "reduce_sum" and _is_tiled_reduction(total))

    def source(self, value: Value) -> Value:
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
        sizes = (self.source(x).size for x in self.operands(step))
        is_cheap = step.facts.time.xla <= _CHEAP and not step.reduces
        return is_cheap and sum(n >= step.results[0].size for n in sizes) < 2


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
