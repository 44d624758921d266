"""Kernels overwrite what is donated, carried or dead, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support.fusing import whole_numbers
from tests.support.programs import generated_kernels, temporaries

pytestmark = pytest.mark.usefixtures("native")
f32 = np.float32
SHAPE = 256, 512


def adam(p, m, v, g):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    return p - 0.1 * m / (jnp.sqrt(v) + 1e-8), m, v


def donating(where, function, numbers, **options):
    if where == "fuse":
        return ops.fuse(function, donate_argnums=numbers, **options)
    fused = ops.fuse(function, **options)
    return jax.jit(lambda *xs: fused(*xs), donate_argnums=numbers)


@pytest.mark.parametrize("implementation", [None, "native"])
@pytest.mark.parametrize("where", ["fuse", "jit"])
def test_an_update_takes_the_donated_buffers(rng, where, implementation):
    arrays = [rng.uniform(1, 2, SHAPE).astype(f32) for _ in range(4)]
    given = list(map(jnp.array, arrays))
    program = (
        donating(where, adam, (0, 1, 2), implementation=implementation).lower(*given).compile()
    )
    assert generated_kernels(program) == 1 and " copy(" not in program.as_text()
    assert temporaries(program) < 1024
    addresses = [x.unsafe_buffer_pointer() for x in given[:3]]
    results = program(*given)
    assert [x.unsafe_buffer_pointer() for x in results] == addresses
    assert_near(results, in_float64(adam, *arrays))
    assert_same(given[3], arrays[3])


@pytest.mark.parametrize("whole", [True, False], ids=["seen", "the user's own"])
def test_a_loop_updates_what_it_carries(rng, whole):
    def loop(step):
        return lambda x: lax.fori_loop(0, 3, lambda _, x: step(x), x)

    x, softmax = jnp.asarray(rng.standard_normal(SHAPE, f32)), lambda x: jax.nn.softmax(x) * 99
    before = np.array(x)
    function = ops.fuse(loop(softmax)) if whole else jax.jit(loop(ops.fuse(softmax)))
    program = function.lower(x).compile()
    assert generated_kernels(program) == 1 and temporaries(program) < 1024
    assert_near(program(x), in_float64(loop(softmax), before))
    assert_same(x, before)


def test_a_kernel_takes_the_place_of_a_matmuls_result_of_another_shape():
    def function(x, w):
        scores = (x @ w).reshape(1, 256, 16, 64)
        return (
            jnp.where(scores > 0, scores - scores.max(-1, keepdims=True), 0).reshape(256, -1) @ w.T
        )

    program = ops.fuse(function).lower(np.ones((256, 8), f32), np.ones((8, 1024), f32)).compile()
    assert generated_kernels(program) == 1 and temporaries(program) < 1.1 * 256 * 1024 * 4


# Each would read an element that it has overwritten, if its first result took the place of `x`.
HAZARDS = {
    "an offset": lambda x, y: (jnp.roll(x, 1, 1) + jnp.roll(x, 1, 0) + y,),
    "a later sweep": lambda x, y: (x + y, x - (x + y).max(-1, keepdims=True)),
    "swapped halves": lambda x, y: (jnp.concatenate([x[:, 256:] + 1, x[:, :256] * 2], -1) + y,),
    "interleaving": lambda x, y: (jnp.stack([x[:, 1::2], -x[:, ::2]], -1).reshape(SHAPE) + y,),
    "swapped results": lambda x, y: (y - y.max(-1, keepdims=True), x + y),
    "strided rows": lambda x, y: (x + y, x - (x + y).max(0)),
    "a passed input": lambda x, y: (x - x.max(-1, keepdims=True), x),
    "the other at an offset": lambda x, y: (x + jnp.roll(y, 1, 0),),
}


@pytest.mark.parametrize("same", [False, True], ids=["two arrays", "one array twice"])
@pytest.mark.parametrize("name", HAZARDS)
def test_no_element_is_read_after_it_is_overwritten(rng, name, same):
    x, y = whole_numbers(rng, 2, *SHAPE)
    fused = ops.fuse(HAZARDS[name], implementation="native")
    call = jax.jit(lambda x, y: fused(x, x if same else y), donate_argnums=0)
    assert_same(call(jnp.array(x), y), HAZARDS[name](jnp.array(x), jnp.array(x if same else y)))


def test_a_donated_argument_that_is_used_afterwards_is_whole(rng):
    x, fused = whole_numbers(rng, *SHAPE), ops.fuse(lambda x: x - x.max(-1, keepdims=True))
    result = jax.jit(lambda x: fused(x) + x[::-1], donate_argnums=0)(jnp.array(x))
    assert_same(result, x - x.max(-1, keepdims=True) + x[::-1])


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("btd,de->bte", [(4, 128, 16), (16, 512)]),
        ("btd,dhe->bthe", [(1, 512, 16), (16, 4, 128)]),
        ("bhqd,bhkd->bhqk", [(1, 4, 256, 16), (1, 4, 256, 16)]),
    ],
)
def test_xla_copies_no_matmuls_result_for_a_kernel_to_overwrite(formula, shapes):
    def function(x, y):
        z = jnp.einsum(formula, x, y)
        return jnp.sort(jax.nn.softmax(jnp.where(z > 0, z, -9)))

    text = ops.fuse(function).lower(*(np.ones(shape, f32) for shape in shapes)).compile().as_text()
    assert "output_to_operand_aliasing" in text and " copy(" not in text
