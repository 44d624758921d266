"""`fuse` on CPU gives the results of the function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, bfloat16, sample
from benchmarks.reference.chains import CHAINS, assert_close
from tests.support.fusing import as_one_job, centre, every_implementation, jobs, whole_numbers

f32 = np.float32


@pytest.mark.sampled
@every_implementation
@pytest.mark.parametrize("name", CHAINS)
def test_chain(rng, name, implementation):
    chain = CHAINS[name]
    args = chain.sample(rng, 6, 200)
    fused = ops.fuse(chain.function, implementation=implementation)
    assert_close(fused(*args), chain.reference(*args))


@as_one_job
def test_a_chain_of_our_operators_is_bit_exact(rng, implementation):
    x, y, z = (sample(rng, (16, 300), f32) for _ in range(3))

    @ops.fuse(implementation=implementation)
    def chain(x, y, z):
        total = ops.realdiv(ops.add(ops.mul(x, y), z), 7.0)
        return total, ops.dynamic_quantize(total, asymmetric=True), ops.reduce_min(total, -1)

    total = (x * y + z) / f32(7)
    expected = total, oracle.dynamic_quantize(total, asymmetric=True), total.min(-1)
    assert_same(chain(x, y, z), expected)


@as_one_job
def test_rows_that_threads_share(rng, implementation):
    x, gain = whole_numbers(rng, 3, 701, 1001), whole_numbers(rng, 3, 1, 1001)
    assert_same(ops.fuse(centre, implementation=implementation)(x, gain), centre(x, gain))


@as_one_job
def test_groups(rng, implementation):
    x, gain = sample(rng, (5, 96), f32), sample(rng, (96,), f32)

    @ops.fuse(implementation=implementation)
    def chain(x, gain):
        coded = ops.dynamic_quantize(ops.mul(x, gain), group_size=32)
        return coded, ops.add(coded.dequantize(), x)

    values, scale, _ = oracle.dynamic_quantize(x * gain, group_size=32)
    operators, results = jobs(chain, x, gain)
    assert operators[0] == "fuse"
    assert_same(results, (values, scale, values * scale.repeat(32, -1) + x))


@every_implementation
def test_pytrees_keywords_scalars_and_closures(rng, implementation):
    x, gain, bias = whole_numbers(rng, 4, 4), whole_numbers(rng, 4), whole_numbers(rng, 4, 1)

    def function(inputs, shift, *, factor, unused=None):
        y = (inputs["x"] + shift) * inputs["more"][0] * factor + bias
        return {"y": y, "top": [y.max(-1), None], "same": inputs["x"], "small": -inputs["more"][0]}

    args = {"x": x, "more": (gain,)}, 2
    fused = ops.fuse(function, implementation=implementation)
    results, expected = fused(*args, factor=0.5), function(*args, factor=0.5)
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    assert_same(results, expected)


def test_as_a_decorator_it_keeps_the_name_and_the_docstring():
    @ops.fuse
    def double(x):
        """Twice x."""
        return x * 2

    assert (double.__name__, double.__doc__, double(3)) == ("double", "Twice x.", 6)


@as_one_job
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4, 5), (4, 1)],
        [(3, 1, 5), (1, 4, 5)],
        [(5,), (5,)],
        [(4, 1), (1,)],
        [(1, 1), ()],
    ],
    ids=str,
)
def test_broadcasting(rng, shapes, implementation):
    def function(x, y):
        return (x + y) * (x * y).sum(-1, keepdims=True)

    args = [whole_numbers(rng, *shape) for shape in shapes]
    assert_same(ops.fuse(function, implementation=implementation)(*args), function(*args))


@as_one_job
def test_rows_of_length_one_are_quantised(rng, implementation):
    x = sample(rng, (5, 1), f32)
    fused = ops.fuse(ops.dynamic_quantize, implementation=implementation)
    assert_same(fused(x), oracle.dynamic_quantize(x))


@as_one_job
def test_a_weakly_typed_result_stays_weak(implementation):
    mask = ops.fuse(lambda x: jnp.where(x > 0, 1.0, 0.0), implementation=implementation)
    x = jnp.ones((2, 3), bfloat16)
    assert (mask(x) * x).dtype == bfloat16


@as_one_job
def test_an_array_captured_by_a_jitted_function(rng, implementation):
    x, floor = whole_numbers(rng, 4, 4), jnp.asarray(whole_numbers(rng, 4))
    fused = ops.fuse(jax.jit(lambda x: jnp.maximum(x, floor)), implementation=implementation)
    assert_same(fused(x), np.maximum(x, np.asarray(floor)))


@as_one_job
@pytest.mark.parametrize("shape", [(3, 50), (2, 4096), (4096, 2), (8192,), (8192, 1)], ids=str)
def test_max_and_min_keep_every_nan_that_they_keep_unfused(shape, implementation):
    """Before jax 0.12.1, whether XLA:CPU keeps NaN depends on the shape."""
    axis = 0 if shape[-1] == 1 else -1

    def function(x):
        return jnp.max(x, axis), jnp.min(x * 2, axis), ops.reduce_max(x, axis)

    x = np.ones(shape, f32)
    x.flat[1] = np.nan
    *fused, ours = ops.fuse(function, implementation=implementation)(x)
    for got, unfused in zip(fused, jax.jit(function)(x), strict=False):
        assert np.all(np.isnan(got) >= np.isnan(unfused))
    assert_same(ours, x.max(axis))


def test_nested_functions_are_one_job_whichever_was_traced_first(rng, kernels_at_any_cost):
    x, gain = whole_numbers(rng, 4, 4), whole_numbers(rng, 4)
    first, second = jax.jit(ops.fuse(centre)), jax.jit(ops.fuse(centre))
    first(x, gain)
    outer = ops.fuse(lambda x, gain: second(first(x, gain)[0] + 1, gain))
    operators, results = jobs(outer, x, gain)
    assert operators == ["fuse"]
    assert_same(results, centre(centre(x, gain)[0] + 1, gain))
    assert jobs(second, x, gain)[0] == ["fuse"]


def test_an_inner_implementation_is_never_replaced():
    inner = ops.fuse(lambda x: x * 2, implementation="pallas")
    x = np.ones((2, 3), f32)
    with pytest.raises(ops.UnsupportedError, match="'pallas' cannot run"):
        ops.fuse(lambda x: inner(x) + 1)(x)
    on_xla = functools.partial(ops.dynamic_quantize, implementation="xla")
    with pytest.raises(ops.UnsupportedError, match=r"dynamic_quantize that asks for .* 'xla'"):
        ops.fuse(on_xla, implementation="pallas")(x)


@every_implementation
def test_64_bit_mode(x64, implementation):
    x, gain = np.array([[2**40 + 1, 3], [5, 2**50]]), np.array([1 + 2.0**-40, 2])
    assert_same(ops.fuse(centre, implementation=implementation)(x, gain), centre(x, gain))


@as_one_job
def test_64_bit_steps_between_32_bit_ends(implementation):
    """Traced in 64-bit mode, and lowered after it was left."""

    @jax.jit
    def outer(x):
        with jax.enable_x64(True):
            return ops.fuse(
                lambda x: (x.astype(np.int64) * 2**33 >> 34).astype(np.int32),
                implementation=implementation,
            )(x)

    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert_same(outer(x), x // 2)


def test_64_bit_input_is_never_narrowed():
    with pytest.raises(ops.DTypeError, match="64-bit"):
        ops.fuse(lambda x: x + 1)(np.array([2**40]))


@as_one_job
def test_strict_promotion(rng, implementation):
    chain = CHAINS["dequantize_add_tanh"]
    args = chain.sample(rng, 3, 40)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = ops.fuse(chain.function, implementation=implementation)(*args)
    assert_close(results, chain.reference(*args))


@pytest.mark.filterwarnings("error")
def test_complex_numbers_and_random_keys(rng):
    x, key = whole_numbers(rng, 2, 3), jax.random.key(0)
    assert_same(ops.fuse(lambda z: z * z)(x * np.complex64(1j)), (-x * x).astype(np.complex64))
    doubled, same_key = ops.fuse(lambda x, key: (x * 2, key))(x, key)
    assert_same(doubled, x * 2)
    assert same_key == key


INEXPRESSIBLE = {
    "dot_general": lambda x: x @ x,
    "cumsum": lambda x: x.cumsum(-1),
    "reduce_max over other axes than the row": lambda x: x - x.max(0),
    "unrelated axes": lambda x: x - x.max(-1),
    r"\(4, 4\) on unrelated axes": lambda x: x + x.T,
    "splits an axis in two ways": lambda x: (x[:3] + 1).reshape(4, 3) + 1,
    "more than 16 equal parts": lambda x: jnp.tile(x, 5)[:, ::-1] + 1,
    "gather": lambda x: x[np.array([1, 1, 2])] + 1,
    "computes nothing": lambda x: x,
}


@pytest.mark.parametrize("obstacle", INEXPRESSIBLE)
def test_an_inexpressible_function_is_named_by_pallas_and_run_by_default(rng, obstacle):
    function, x = INEXPRESSIBLE[obstacle], whole_numbers(rng, 4, 4)
    with pytest.raises(ops.UnsupportedError, match=f"fuse: .*'pallas'.*{obstacle}"):
        ops.fuse(function, implementation="pallas")(x)
    assert_same(ops.fuse(function)(x), function(x))


def test_empty_arrays():
    x = np.ones((0, 4), f32)
    assert_same(ops.fuse(centre)(x, f32(2)), centre(x, f32(2)))


def test_side_effects_happen_once():
    seen = []

    def function(x):
        jax.debug.callback(seen.append, x.sum())
        return x + 1

    ops.fuse(function)(np.ones(3, f32))
    jax.effects_barrier()
    assert seen == [3]
    with pytest.raises(ops.UnsupportedError, match="side effects"):
        ops.fuse(function, implementation="pallas")(np.ones(3, f32))


def test_bad_arguments():
    with pytest.raises(ops.ArgumentError, match="must be a function"):
        ops.fuse(3)
    with pytest.raises(ops.ArgumentError, match="implementation"):
        ops.fuse(centre, implementation="triton")


def scaled(x, mode, factor=2.0, *, axis=-1):
    return (x.max(axis, keepdims=True) if mode == "max" else x) * factor


@every_implementation
@pytest.mark.parametrize(
    "static",
    [
        {"static_argnums": 1, "static_argnames": "axis"},
        {"static_argnums": [np.int8(1)], "static_argnames": ["axis"]},
        {"static_argnames": ("mode", "axis")},
    ],
    ids=str,
)
def test_static_arguments_by_position_or_by_name(rng, static, implementation):
    x = whole_numbers(rng, 3, 5)
    fused = ops.fuse(implementation=implementation, **static)(scaled)
    assert_same(fused(x, "max", axis=1), scaled(x, "max"))
    assert_same(fused(x, mode="same", factor=3.0), x * 3)
    assert_same(jax.grad(lambda x: fused(x, "same").sum())(x), np.full_like(x, 2))


def test_static_arguments_of_a_function_that_has_no_signature():
    assert ops.fuse(getattr, static_argnums=1)(np.ones((2, 3), f32), "T").shape == (3, 2)


def test_a_static_argument_is_passed_untouched_and_traced_once_for_each_value():
    seen = []
    fused = ops.fuse(lambda x, kind: seen.append(kind) or x.astype(type(kind)), static_argnums=-1)
    for kind in (np.int8(1), np.int8(1), np.float16(2)):
        assert fused(np.ones(3, f32), kind).dtype == kind.dtype
    assert [type(kind) for kind in seen] == [np.int8, np.float16]


@pytest.mark.parametrize(
    ("static", "words"),
    [
        ({"static_argnums": 7}, "static_argnums"),
        ({"static_argnums": "mode"}, "static_argnums"),
        ({"static_argnames": "modes"}, "modes"),
        ({"static_argnames": [1]}, "must be strings"),
    ],
)
def test_static_arguments_that_the_function_lacks(static, words):
    with pytest.raises(ops.ArgumentError, match=words):
        ops.fuse(scaled, **static)
