"""Running a function, and reading from its compiled program what each device does."""

import dataclasses
import math
import re
from typing import Any

import jax

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\("
)
_KERNEL = re.compile(r'custom_call_target="jax_ops_\w+", operand_layout_constraints=\{(\S+)')


def _elements(types):
    """The size of the largest array in text such as `(f32[8,1]{1,0}, s32[8]{0})`."""
    shapes = re.findall(r"\[([\d,]*)\]", types)
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


@dataclasses.dataclass(frozen=True)
class Program:
    result: Any
    collectives: dict[str, int]  # for each kind, the elements of its largest result
    kernel_inputs: set[int]  # the elements that the native kernels read on one device

    @classmethod
    def run(cls, fn, *args, **jit_options):
        # A new function, so that no cached lowering is used.
        jitted = jax.jit(lambda *args: fn(*args), **jit_options)
        text = jitted.lower(*args).compile().as_text()
        sizes = sorted((_elements(types), kind) for types, kind in _COLLECTIVE.findall(text))
        return cls(
            jax.block_until_ready(jitted(*args)),
            {kind: size for size, kind in sizes},
            set(map(_elements, _KERNEL.findall(text))),
        )

    def only_all_reduces(self, elements):
        """Whether the devices talk, and only by all-reduces of at most so many elements."""
        return (
            set(self.collectives) == {"all-reduce"} and self.collectives["all-reduce"] <= elements
        )


def generated_kernels(compiled):
    """How many calls of generated CPU kernels an executable holds."""
    return compiled.as_text().count('custom_call_target="jax_ops_rows"')


def temporaries(compiled):
    """The bytes that XLA sets aside for an executable, beyond its arguments and results."""
    return compiled.memory_analysis().temp_size_in_bytes
