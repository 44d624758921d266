"""The job behind matmuls inside chains."""

import dataclasses

from jax import Array

from jax_ops._kernels.cpu.scores import call as native
from jax_ops._kernels.dispatch.job import Kernel, Place
from jax_ops._kernels.ir.scores import ScoreProgram
from jax_ops._kernels.jobs.pairs import AllPairs


def _natively(job: "Scores", place: Place, *operands: Array) -> list[Array]:
    return native.run(job.simplified, place, *operands)


@dataclasses.dataclass(frozen=True)
class Scores(AllPairs):
    """Run a score program."""

    program: ScoreProgram

    kernels = (
        Kernel(
            "native",
            "native, a generated kernel with matmuls",
            _natively,
            AllPairs.kernels[0].refusal,
        ),
        AllPairs.kernels[-1],
    )

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(sorted({axis for result in self.program.results for axis in result.reduced}))
