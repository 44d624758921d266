"""The order of work in a row kernel: one sweep along the row for each round of reductions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import Step, Value


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass along the row.

    `prologue` computes the values that are single numbers and have just become known. The sweep
    itself runs `steps` on the wide values that it `reads`, for its `reductions`, its `outputs` and
    the values that it `keeps` for later sweeps. The reductions `over_groups` need no pass.
    """

    prologue: list[Step] = field(default_factory=list)
    reads: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    reductions: list[Step] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    keeps: list[Value] = field(default_factory=list)
    over_groups: list[Step] = field(default_factory=list)


def rounds_of(program: RowProgram) -> dict[Value, int]:
    """How many reductions, one after another, each value waits for."""
    rounds: dict[Value, int] = defaultdict(int)
    for step in program.steps:
        rounds[step.result] = max(rounds[x] for x in step.operands) + step.reduces
    return rounds


def _output_rounds(program: RowProgram, rounds: Mapping[Value, int]) -> list[int]:
    """The sweep that writes each output. Those that take turns in memory are stored as one."""
    latest: dict[int, int] = defaultdict(int)
    pairs = list(zip(program.outputs, program.places, strict=True))
    for value, place in pairs:
        latest[place.array] = max(latest[place.array], rounds[value])
    return [latest[p.array] if program.ndim - 1 in p.slices else rounds[x] for x, p in pairs]


def _needs(
    program: RowProgram,
    targets: Iterable[Value],
    wide: Collection[Value],
    given: Callable[[Value], bool] = lambda _: False,
) -> tuple[list[Value], list[Step]]:
    """The wide inputs and `given` values that `targets` come from, and the steps between."""
    reads, positions, seen = [], [], set()
    pending = list(targets)
    while pending:
        value = pending.pop()
        if value in seen or value not in wide:
            continue
        seen.add(value)
        if value in program.positions and not given(value):
            positions.append(program.positions[value])
            pending += program.steps[positions[-1]].operands
        else:
            reads.append(value)
    return reads, [program.steps[position] for position in sorted(positions)]


def bytes_per_column(values: Iterable[Value]) -> int:
    return sum(value.dtype.itemsize for value in values)


def worth_keeping(program: RowProgram, wide: set[Value], streamed: Sequence[Value]) -> list[Value]:
    """The values of the first sweep from which later sweeps can do without the `streamed` inputs.

    Either the last values before any reduction is used, such as a residual sum, or the inputs
    themselves if those are smaller. A gain that every row shares is read again, from the cache.
    """
    rounds, fresh = rounds_of(program), set(streamed)
    for step in program.steps:
        if not step.reduces and not fresh.isdisjoint(step.operands):
            fresh.add(step.result)

    def before_widening(value: Value) -> Value:
        step = program.steps[program.positions[value]] if value in program.positions else None
        if step is None or step.name != "convert_element_type":
            return value
        (source,) = step.operands
        return before_widening(source) if source.dtype.itemsize < value.dtype.itemsize else value

    later = [s for s in program.steps if s.result in wide and rounds[s.result]]
    used = [x for step in later for x in step.operands if x in fresh and not rounds[x]]
    latest = list(dict.fromkeys(map(before_widening, used)))
    inputs = [x for x in _needs(program, latest, wide)[0] if x in streamed]
    return min(latest, inputs, key=bytes_per_column)


def shared_by_sweeps(
    program: RowProgram, wide: set[Value], wide_outputs: Collection[int]
) -> dict[Value, int]:
    """What to keep so that no step runs twice, and the first sweep that needs each such value."""
    rounds = rounds_of(program)
    needed_in: dict[Value, set[int]] = defaultdict(set)
    written = _output_rounds(program, rounds)
    for i in wide_outputs:
        needed_in[program.outputs[i]].add(written[i])
    kept = {}
    for step in reversed(program.steps):
        sweeps = needed_in[step.result]
        if step.reduces:
            needed_in[step.operands[0]].add(rounds[step.operands[0]])
        elif step.result in wide:
            for value in step.operands:
                needed_in[value].add(min(sweeps))
            if len(sweeps) > 1:
                kept[step.result] = min(sweeps)
    return kept


def schedule(
    program: RowProgram, wide: set[Value], wide_outputs: Collection[int], kept: Mapping[Value, int]
) -> list[Sweep]:
    """The sweeps of a program. `kept` numbers the sweep that leaves each value for later ones."""
    rounds = rounds_of(program)
    sweeps = [Sweep() for _ in range(max(rounds[value] for value in program.outputs) + 1)]
    for step in program.steps:
        if step.over_groups:
            sweeps[rounds[step.operands[0]]].over_groups.append(step)
        elif step.reduces:
            sweeps[rounds[step.operands[0]]].reductions.append(step)
        elif step.result not in wide:
            sweeps[rounds[step.result]].prologue.append(step)
    written = _output_rounds(program, rounds)
    for i in wide_outputs:
        sweeps[written[i]].outputs.append(i)
    for value, n in kept.items():
        sweeps[n].keeps.append(value)
    earlier: set[Value] = set()
    for sweep in sweeps:
        reduced = (step.operands[0] for step in sweep.reductions)
        targets = [*reduced, *(program.outputs[i] for i in sweep.outputs), *sweep.keeps]
        sweep.reads[:], sweep.steps[:] = _needs(program, targets, wide, earlier.__contains__)
        earlier.update(sweep.keeps)
    return sweeps
