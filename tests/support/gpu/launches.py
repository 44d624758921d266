"""Running a whole function with each of its row kernels compiled, and then emulated."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu import offline
from jax_ops._kernels.dispatch import routing
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.dispatch.primitive import kernel_p
from tests.support.gpu import emulator


@contextlib.contextmanager
def _launched_by(launch):
    def on_gpu(*operands, job, implementation):
        route = routing.choose(job, implementation, Place("cuda"), operands)
        return route.run(Place("cuda"), *operands)

    with (
        jax.disable_jit(),
        mock.patch.object(kernel_p, "impl", on_gpu),
        mock.patch("jax_ops._kernels.pallas.rows.kernel.on_own_buffers", launch),
    ):
        yield


def _blank(kernel, *buffers):
    """Results that hold a large number in every type, until they are written."""
    specs = jax.eval_shape(kernel, *buffers)
    return [
        np.full((*x.shape, x.dtype.itemsize), 0x7B, np.uint8).view(x.dtype)[..., 0] for x in specs
    ]


class Launches:
    """A table for `compile_cases` of the kernels of `calls`, which are functions of no arguments.

    The kernels of the call "norm" are named "norm#0", "norm#1" and so on.
    """

    def __init__(self, calls):
        self.calls, self.cases = calls, functools.cache(self._cases)

    def _cases(self, call):
        cases = {}

        def note(kernel, *buffers):
            specs = [offline.spec(x.shape, x.dtype) for x in buffers]
            cases[f"{call}#{len(cases)}"] = offline.Case(kernel, specs)
            return list(map(jnp.asarray, _blank(kernel, *buffers)))

        with _launched_by(note):
            self.calls[call]()
        return cases

    def __iter__(self):
        return (name for call in self.calls for name in self.cases(call))

    def __getitem__(self, name):
        return self.cases(name.rpartition("#")[0])[name]

    def emulate(self, batch, call):
        """The result of a call, given the `batch` that this table compiled to."""
        names = iter(self.cases(call))

        def launch(kernel, *buffers):
            code, results = batch[next(names)], _blank(kernel, *buffers)
            operands = [np.array(buffers[i]) for i in code.operands]
            emulator.run(code, range(code.launches[0]["blocks"]), *operands, *results)
            return list(map(jnp.asarray, results))

        with _launched_by(launch):
            return self.calls[call]()
