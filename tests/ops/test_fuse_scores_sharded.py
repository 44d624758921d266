"""With the rows of the scores on four devices, each runs the kernels for its own."""

import jax
import jax.numpy as jnp
import pytest

import jax_ops as ops
from tests.support import scores
from tests.support.meshes import on
from tests.support.programs import Program, temporaries
from tests.support.scores import FORMULAS, assert_within, in_float64

pytestmark = pytest.mark.usefixtures("native")


def with_gradients(function):
    return jax.value_and_grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2))


@on("automatic", "explicit", "manual", "part-manual", "automatic 2x2")
@pytest.mark.parametrize("name", ["softmax", "likeliest"])
@pytest.mark.thorough
def test_rows_and_their_gradients_need_only_sums_over_the_devices(devices, name):
    def placed(q, k, v):
        return devices.by_rows(q), devices.put(k), devices.put(v)

    arrays = scores.operands(1024, 600)
    function = with_gradients(devices.mapped(ops.fuse(FORMULAS[name]), *arrays[1:]))
    with jax.set_mesh(devices.mesh):
        program = Program.run(function, *placed(*arrays))
        many = jax.jit(function).lower(*placed(*scores.operands(16384, 8192))).compile()
    assert_within(program.result, in_float64(with_gradients(FORMULAS[name]), *arrays), 1e-5)
    assert set(program.collectives) == {"all-reduce"}
    assert temporaries(many) < 0.15 * 16384 * 8192 * (2 if devices.manual else 1)


@on("manual and automatic", "explicit and automatic")
@pytest.mark.parametrize("depth", [3, 24])
@pytest.mark.sampled
def test_xla_serves_a_mesh_whose_shards_no_kernel_can_address(devices, depth):
    q, k, v = arrays = scores.operands(2048, 2048, depth)
    function = devices.mapped(ops.fuse(FORMULAS["likeliest"]), k, v)
    with jax.set_mesh(devices.mesh):
        result = jax.jit(function)(devices.by_rows(q), devices.put(k), devices.put(v))
    assert_within(result, in_float64(FORMULAS["likeliest"], *arrays), 1e-5)


@on("automatic")
@pytest.mark.thorough
def test_a_device_may_get_a_single_row(devices, kernels_at_any_cost):
    def function(q, k, v):
        return jax.nn.softmax(jnp.einsum("abd,jd->baj", q, k)) @ v

    q, k, v = scores.operands(8, 200)
    q, own = q.reshape(4, 2, -1), ops.fuse(with_gradients(function))
    placed = devices.by_rows(q), devices.put(k), devices.put(v)
    assert scores.layouts_of(own, *placed)
    assert_within(own(*placed), in_float64(with_gradients(function), q, k, v), 1e-5)


@on("automatic", "explicit")
@pytest.mark.thorough
def test_a_batch_of_causal_attention_needs_only_the_sum_of_its_loss(devices):
    def attention(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    arrays = [jnp.reshape(x, (4, 256, 2, 24)) for x in scores.operands(2048, 2048)]
    function = ops.fuse(with_gradients(attention))
    with jax.set_mesh(devices.mesh):
        placed = list(map(devices.by_rows, arrays))
        assert scores.layouts_of(function, *placed)
        program = Program.run(function, *placed)
    assert_within(program.result, jax.jit(with_gradients(attention))(*arrays), 1e-5)
    assert program.only_all_reduces(1)
