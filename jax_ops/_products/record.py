"""What a function called while it was traced."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from jax_ops._products.call import Call


@dataclass(eq=False)
class Record:
    """The distinct operator calls and the fused functions of one function, in order.

    A fused function adds the `jobs` that it became, and the `obstacles` that left it to XLA. It is
    `partial` if XLA computes some results beside its job. `for_report`, it is left as written.
    """

    title: str = ""
    entries: "dict[Call | Record, None]" = field(default_factory=dict)
    jobs: list[Hashable] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    partial: bool = False
    for_report: bool = False

    def calls(self) -> Iterator[Call]:
        """The calls, with those inside fused functions."""
        for entry in self.entries:
            yield from entry.calls() if isinstance(entry, Record) else [entry]
