"""The order of work in a row kernel: one sweep along the row for each round of reductions."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from jax_ops._kernels.rows.program import RowProgram, Step, Value


@dataclass(frozen=True)
class Sweep:
    """One pass along the row.

    `prologue` computes the values that are single numbers and have just become known. The sweep
    itself runs `steps` on the wide values that it `reads`, for its `reductions` and `outputs`.
    """

    prologue: list[Step]
    reads: list[Value]
    steps: list[Step]
    reductions: list[Step]
    outputs: list[int]


def _following(program: RowProgram, wide_inputs: Iterable[Value]) -> set[Value]:
    """These inputs, and what follows from them without a reduction."""
    wide = set(wide_inputs)
    for step in program.steps:
        if not step.reduces and not wide.isdisjoint(step.operands):
            wide.update(step.results)
    return wide


def _rounds(program: RowProgram) -> dict[Value, int]:
    """How many reductions, one after another, each value waits for."""
    rounds: dict[Value, int] = defaultdict(int)
    for step in program.steps:
        rounds[step.result] = max(rounds[x] for x in step.operands) + step.reduces
    return rounds


def _needs(
    program: RowProgram, targets: Iterable[Value], wide: Collection[Value], given: Collection[Value]
) -> tuple[list[Value], list[Step]]:
    """The wide inputs and `given` values that `targets` come from, and the steps between."""
    needed, steps = dict.fromkeys(targets), []
    for step in reversed(program.steps):
        (result,) = step.results
        if result in needed and result in wide and result not in given:
            del needed[result]
            needed.update(dict.fromkeys(step.operands))
            steps.append(step)
    return [value for value in needed if value in wide], steps[::-1]


def bytes_per_column(values: Iterable[Value]) -> int:
    return sum(value.dtype.itemsize for value in values)


def worth_keeping(program: RowProgram, wide: set[Value], streamed: Sequence[Value]) -> list[Value]:
    """The values of the first sweep from which later sweeps can do without the `streamed` inputs.

    Either the last values before any reduction is used, such as a residual sum, or the inputs
    themselves if those are smaller. A gain that every row shares is read again, from the cache.
    """
    rounds = _rounds(program)
    fresh = _following(program, streamed)
    producers = {step.result: step for step in program.steps}

    def before_widening(value: Value) -> Value:
        step = producers.get(value)
        if step is None or step.name != "convert_element_type":
            return value
        (source,) = step.operands
        return before_widening(source) if source.dtype.itemsize < value.dtype.itemsize else value

    later = [s for s in program.steps if s.result in wide and rounds[s.result]]
    used = [x for step in later for x in step.operands if x in fresh and not rounds[x]]
    latest = list(dict.fromkeys(map(before_widening, used)))
    inputs = [x for x in _needs(program, latest, wide, ())[0] if x in streamed]
    return min(latest, inputs, key=bytes_per_column)


def schedule(
    program: RowProgram, wide: set[Value], wide_outputs: Collection[int], kept: Sequence[Value]
) -> list[Sweep]:
    """The sweeps of a program. The first also computes `kept`, and the others read it."""
    rounds = _rounds(program)
    sweeps = []
    for n in range(max(rounds[value] for value in program.outputs) + 1):
        ready = [step for step in program.steps if rounds[step.result] == n]
        prologue = [s for s in ready if not s.reduces and s.result not in wide]
        reductions = [s for s in program.steps if s.reduces and rounds[s.operands[0]] == n]
        outputs = [i for i in wide_outputs if rounds[program.outputs[i]] == n]
        targets = [*(s.operands[0] for s in reductions), *(program.outputs[i] for i in outputs)]
        given, extra = (kept, ()) if n else ((), kept)
        reads, steps = _needs(program, [*targets, *extra], wide, given)
        sweeps.append(Sweep(prologue, reads, steps, reductions, outputs))
    return sweeps
