"""Run each kind of native kernel in an installed jax_ops. It fails if any is missing or wrong."""

import jax.numpy as jnp
import numpy as np

import jax_ops as ops

x = np.random.default_rng(0).standard_normal((300, 1076), np.float32)

# The C++ kernels.
np.testing.assert_array_equal(ops.reduce_max(x, 0, implementation="native"), x.max(0))
np.testing.assert_array_equal(ops.reduce_argmax(x, 1, implementation="native"), x.argmax(1))

# Generated code, which here calls back into the C library.
fused = ops.fuse(lambda x: jnp.arctan(x - x.max(1, keepdims=True)), implementation="native")
np.testing.assert_allclose(fused(x), np.arctan(x - x.max(1, keepdims=True)), rtol=1e-6)

# This one takes scratch memory, and the integer dot product if the processor has it.
codes = ops.dynamic_quantize(x, implementation="native")
ours, xlas = (
    ops.quantized_matmul(codes, codes, transposed=True, implementation=name)
    for name in ("native", "xla")
)
np.testing.assert_array_equal(ours, xlas)
print("The native kernels run.")
