"""`max_temporary` as an option, under transformations, in control flow, on meshes and platforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near
from jax_ops._kernels.dispatch import devices as machine
from tests.support import meshes
from tests.support.blocks import LIMIT, PROGRAMS, M, N, in_xla, lowered, specs
from tests.support.fusing import whole_numbers

SMALL = specs((N, 3), (M, 3))


def best(x, y):
    return lax.top_k(x @ y.T, 3)[0]


@pytest.fixture
def points(rng):
    return whole_numbers(rng, N, 3), whole_numbers(rng, M, 3)


@pytest.mark.parametrize("limit", [LIMIT, 2e4, np.int16(LIMIT), np.float32(LIMIT)], ids=repr)
def test_a_limit_is_any_whole_number(limit):
    decorated = ops.fuse(max_temporary=limit)(best)
    assert lowered(decorated, *SMALL) == lowered(in_xla(best), *SMALL)
    assert f"{N}x{M}" not in lowered(decorated, *SMALL)


@pytest.mark.parametrize("limit", [0, -1, 0.5, np.inf, np.nan, True, "1GB", [1], 1j], ids=repr)
def test_any_other_is_refused(limit):
    with pytest.raises(ops.ArgumentError, match="max_temporary must be a positive whole number"):
        ops.fuse(max_temporary=limit)


@pytest.mark.parametrize("name", ["native", "pallas"])
def test_a_named_kernel_refuses_a_limit(name):
    with pytest.raises(ops.ArgumentError, match="takes no max_temporary"):
        ops.fuse(best, implementation=name, max_temporary=LIMIT)


def test_a_module_takes_a_limit(points):
    x, y = points
    layer = ops.fuse(jax.tree_util.Partial(best, y=jnp.asarray(y)), max_temporary=LIMIT)
    assert layer.lower(x).compile().memory_analysis().temp_size_in_bytes < LIMIT
    assert_same(layer(x), best(x, y))


def test_an_inner_function_keeps_its_own_limit():
    def outer(x, y):
        return in_xla(best)(x, y), best(y, x)

    text = lowered(ops.fuse(outer), *SMALL)
    assert f"{N}x{M}" not in text
    assert f"{M}x{N}" in text


def test_by_default_the_limit_is_a_quarter_of_the_memory():
    def has_loop(share, **options):
        rows = int(share * machine.memory("cpu")) // (4 * 2**16)
        traced = ops.fuse(lambda x, y: jnp.sort(x @ y.T)[:, 0], **options)
        return "stablehlo.while" in traced.lower(*specs((rows, 32), (2**16, 32))).as_text()

    assert has_loop(0.26)
    assert not has_loop(0.24)
    assert not has_loop(0.26, implementation="xla")


@pytest.mark.parametrize("platform", ["cuda", "tpu", "export"])
def test_a_device_that_is_not_here_has_a_limit_of_4_gib(platform):
    def has_loop(rows):
        arguments = specs((rows, 32), (2**15, 32))
        if platform == "export":
            return "while" in jax.export.export(ops.fuse(best))(*arguments).mlir_module()
        return "while" in lowered(ops.fuse(best), *arguments, platform=platform)

    assert has_loop(2**15 + 1)
    assert not has_loop(2**15)


def test_an_export_holds_its_blocks_unless_a_shape_is_symbolic(points):
    fused, (x, y) = ops.fuse(best, max_temporary=LIMIT), SMALL
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), x.dtype)
    for first in (x, symbolic):
        exported = jax.export.export(fused)(first, y)
        assert ("while" in exported.mlir_module()) == (first is x)
        assert_same(exported.call(*points), best(*points))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["attention", "sinkhorn", "chamfer"])
def test_below_the_limit_a_gpu_gets_the_function_as_it_was_written(name, monkeypatch):
    program = PROGRAMS[name]

    def text():
        return lowered(ops.fuse(program.gradient()), *specs(*program.shapes))

    ours = text()
    monkeypatch.setattr("jax_ops._kernels.chains.call.compiled", lambda *_: None)
    assert ours == text()


def test_element_wise_steps_on_large_arrays_get_no_blocks():
    def update(w, g):
        return (w - 0.1 * g / jnp.sqrt(g * g + 1)).astype(jnp.bfloat16)

    assert "while" not in lowered(in_xla(update), *specs((N, M), (N, M)))


def _in_scan(f):
    return lambda x, y: lax.scan(lambda own, k: (own + f(x * k, y), None), x, jnp.arange(2.0))[0]


def _in_while(f):
    def run(x, y):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(x + s[0], y)), (0, x))[1]

    return run


AROUND = {
    "vmap": lambda f: lambda x, y: jax.vmap(f, (0, None))(jnp.stack([x, -x]), y),
    "jvp": lambda f: lambda x, y: jax.jvp(f, (x, y), (x, -y)),
    "scan": _in_scan,
    "while": _in_while,
    "cond": lambda f: lambda x, y: lax.cond(x[0, 0] < 99, f, lambda x, _: x, x, y),
    "checkpoint": lambda f: jax.grad(lambda x, y: (jax.checkpoint(f)(x, y) ** 2).sum()),
    "grad of scan": lambda f: jax.grad(lambda x, y: _in_scan(jax.checkpoint(f))(x, y).sum()),
}


@pytest.mark.sampled
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("name", AROUND)
def test_a_transformation_or_a_body_keeps_to_the_limit(points, name, inside, implementation):
    fuse = functools.partial(ops.fuse, implementation=implementation, max_temporary=LIMIT)
    plan = ops.plan(fuse(AROUND[name](best)) if inside else AROUND[name](fuse(best)), *points)
    assert plan.workspace_size < 2 * LIMIT
    assert_same(plan(*points), jax.jit(AROUND[name](best))(*points))


def test_side_effects_run_once_and_in_order(points):
    seen = []

    def noisy(x, y):
        scores = x @ y.T
        for value in (jnp.sort(scores)[:, 0], x, (scores - scores.mean()).argmax(0)):
            io_callback(lambda own: seen.append(np.asarray(own)), None, value, ordered=True)
        return best(x, y)

    for wrap in (jax.jit, functools.partial(ops.fuse, max_temporary=LIMIT)):
        wrap(noisy)(*points)
        jax.effects_barrier()
    assert_same(seen[3:], seen[:3])
    assert f"{N}x{M}" not in lowered(in_xla(noisy), *points, platform="cpu")


@meshes.on("automatic", "explicit")
def test_a_sharded_function_is_left_alone(rng, devices):
    def sums(x, y):
        return jnp.cumsum(x @ y.T, 1).sum(1)

    x, y = devices.by_rows(whole_numbers(rng, 256, 3)), devices.put(whole_numbers(rng, M, 3))
    plan = ops.plan(in_xla(sums), x, y)
    assert "blocks on a mesh need a shard_map" in str(plan)
    assert "all-gather" not in in_xla(sums).lower(x, y).compile().as_text()
    assert_same(plan(x, y), sums(x, y))


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("name", ["neighbours", "chamfer", "indexed, with a batch of 2"])
def test_each_device_makes_blocks_in_a_shard_map(rng, name, inside, implementation):
    program, devices = PROGRAMS[name], meshes.MESHES["manual"]
    x, y = program.arrays(rng)
    arrays = devices.by_rows(np.concatenate([x, -x, 2 * x, x + 1])), devices.put(y)

    def own(x, y):
        return jax.grad(program.loss)(x, y)

    fuse = functools.partial(ops.fuse, implementation=implementation, max_temporary=LIMIT)
    ours = fuse(devices.mapped(own, y)) if inside else jax.jit(devices.mapped(fuse(own), y))
    compiled = ours.lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * LIMIT
    assert_near(compiled(*arrays), jax.jit(devices.mapped(own, y))(*arrays))
