"""Running `implementation="pallas"` through the public API on a machine with no GPU."""

import contextlib
from unittest import mock

import jax

from jax_ops._kernels.dispatch import routing
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.dispatch.primitive import kernel_p
from jax_ops._kernels.xla import rounding


def _subtract(x, y):
    return jax.lax.sub(jax.lax.optimization_barrier(x), y)


@contextlib.contextmanager
def interpreted():
    """Evaluate eagerly, with the GPU kernels in Mosaic's race- and bounds-checking interpreter.

    vmap and differentiation go through the primitive's real rules. On a GPU this changes nothing,
    so the same tests run the real kernels there.
    """
    if jax.default_backend() == "gpu":
        yield
        return
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jax_ops._kernels.pallas.rows import steps

    eager = kernel_p.impl
    new_detector = gpu_callbacks.GPURaceDetectionState

    def interpret(*operands, job, implementation):
        if implementation != "pallas":
            return eager(*operands, job=job, implementation=implementation)
        route = routing.choose(job, "pallas", Place("cuda"), operands)
        run = jax.jit(lambda *arrays: route.run(Place("cuda"), *arrays))
        parameters = plgpu.InterpretGPUParams(detect_races=True)
        detectors = []

        def remembered(**options):
            detectors.append(new_detector(**options))
            return detectors[-1]

        with (
            jax.disable_jit(False),
            plgpu.force_gpu_interpret_mode(parameters),
            mock.patch.object(gpu_callbacks, "GPURaceDetectionState", remembered),
            # The interpreter is XLA:CPU, which unlike Mosaic multiplies by a constant's reciprocal,
            # and on jax 0.11.2 takes `x + 2**23 - 2**23` for `x`.
            mock.patch.dict(steps.RULES, div=rounding.divide, sub=_subtract),
        ):
            try:
                results = jax.block_until_ready(run(*operands))
            except Exception:
                gpu_callbacks.reset_gpu_interpret_mode_state()
                jax._src.dispatch.runtime_tokens.clear()
                raise
        # jax 0.11.2 prints a race and carries on, and the next kernel gets a new detector.
        assert not any(detector.races_found for detector in detectors), "race between blocks"
        return results

    with jax.disable_jit(), mock.patch.object(kernel_p, "impl", interpret):
        yield
