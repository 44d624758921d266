"""`fuse(f)` works wherever `jax.jit(f)` does, with the same result."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from jax_ops._kernels.frontend.axes import Axis
from tests.support.fusing import as_one_job, jobs, whole_numbers

f32 = np.float32
X = np.ones((2, 4), f32)

thrice_backward = jax.custom_vjp(lambda x: x * x)
thrice_backward.defvjp(lambda x: (x * x, x), lambda x, cotangent: (3 * x * cotangent,))
five_times_forward = jax.custom_jvp(lambda x: x * x)
five_times_forward.defjvps(lambda tangent, _result, x: 5 * x * tangent)

# All are exact on small whole numbers, so no order of sums changes a bit.
FUNCTIONS = {
    "rows": lambda x: x * x.sum(-1, keepdims=True) + lax.stop_gradient(x),
    "linear": lambda x: 2 * x - x.sum(-1, keepdims=True),
    "custom_vjp": lambda x: thrice_backward(x) + x,
    "custom_jvp": lambda x: five_times_forward(x) + x,
    "operators": lambda x: ops.mul(x, ops.reduce_max(x + f32([0, 64, 0, 0]), -1, keepdims=True)),
}


def checked(f, x):
    error, result = checkify.checkify(f, checkify.all_checks)(x)
    return result + sum(jnp.asarray(failed, f32) for failed in error._pred.values())


def on_shards(f, x):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    both = jax.shard_map(f, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    return both(jnp.concatenate([x, x + 1]))[2:]


def through_a_ref(f, x):
    ref = jax.new_ref(jnp.asarray(x))
    ref[...] = f(ref[...])
    return jax.freeze(ref)


def with_jit_off(f, x):
    with jax.disable_jit():
        return f(x)


def evaluated(f, x):
    traced = jax.make_jaxpr(f)(x)
    return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, x)[0]


# Each makes of a function from a [2, 4] array to one like it another such function.
TRANSFORMATIONS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x, x + 1])).sum(0),
    "vmap of the last axis": lambda f, x: jax.vmap(f, 2, 1)(jnp.stack([x, -x, x], 2)).sum(1),
    "vmap of nothing": lambda f, x: jax.vmap(lambda _: f(x), out_axes=None)(X),
    "jvp": lambda f, x: sum(jax.jvp(f, (x,), (x + 1,))),
    "grad": lambda f, x: jax.grad(lambda x: (f(x) * x).sum())(x),
    "jacrev": lambda f, x: jax.jacrev(f)(x)[0, 1],
    "linearize": lambda f, x: jax.linearize(f, x)[1](x + 1),
    "linear_transpose": lambda f, x: jax.linear_transpose(f, x)(x + 1)[0],
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: lax.scan(lambda c, row: (c + f(row), None), x, jnp.stack([x, -x]))[0],
    "while": lambda f, x: lax.while_loop(lambda c: c[0], lambda c: (~c[0], f(c[1])), (True, x))[1],
    "cond": lambda f, x: lax.cond(x[0, 0] > -99, f, jnp.negative, x),
    "checkify": checked,
    "shard_map": on_shards,
    "ref": through_a_ref,
    "disable_jit": with_jit_off,
    "make_jaxpr": evaluated,
    "export": lambda f, x: export.export(jax.jit(f))(X).call(x),
}


def transformed(f, names):
    for name in reversed(names):
        f = functools.partial(TRANSFORMATIONS[name], f)
    return f


# JAX itself cannot do these, outer one first.
IMPOSSIBLE = {
    *((outer, "export") for outer in ("vmap", "vmap of the last axis", "jacrev")),
    *((outer, "export") for outer in ("jvp", "linearize", "linear_transpose")),
    *((outer, "while") for outer in ("grad", "jacrev", "linear_transpose")),
    *(("linear_transpose", inner) for inner in ("cond", "checkify")),
    *((outer, "ref") for outer in ("vmap of the last axis", "vmap of nothing", "shard_map")),
    *((outer, "shard_map") for outer in ("checkify", "shard_map", "ref", "export")),
}


def functions_for(names):
    """The labels of the functions that JAX can transform so."""
    forward, reverse = {"jvp", "linearize"}, {"grad", "jacrev"}
    if tuple(names) in IMPOSSIBLE:
        return []
    if "linear_transpose" in names:
        return ["linear"]
    if names[-1] == "checkify" and names[0] in forward | reverse:
        return [label for label in FUNCTIONS if not label.startswith("custom")]
    needs_jvp = forward.intersection(names) and names[-1] not in reverse
    return [label for label in FUNCTIONS if label != "custom_vjp" or not needs_jvp]


def compare(rng, names, implementation, labels):
    x = jnp.asarray(whole_numbers(rng, 2, 4))
    for label in labels:
        wraps = ops.fuse(implementation=implementation), jax.jit
        result, expected = (transformed(wrap(FUNCTIONS[label]), names)(x) for wrap in wraps)
        np.testing.assert_array_equal(result, expected, f"{names} of {label}", strict=True)


COMMON = ("vmap", "jvp", "grad", "remat", "shard_map")


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(name, own, marks=() if name in COMMON and not own else pytest.mark.sampled)
        for name in TRANSFORMATIONS
        for own in (None, "native")
    ],
    indirect=["implementation"],
)
def test_each_transformation(rng, name, implementation):
    compare(rng, [name], implementation, functions_for([name]))


@pytest.mark.sampled
@as_one_job
@pytest.mark.parametrize("names", ["grad of vmap", "grad of grad", "vmap of linear_transpose"])
def test_pairs_that_a_custom_rule_gets_wrong(rng, names, implementation):
    compare(rng, names.split(" of "), implementation, functions_for(names.split(" of ")))


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param(range(1), marks=pytest.mark.thorough, id="one function"),
        pytest.param(range(1, len(FUNCTIONS)), marks=pytest.mark.slow, id="the others"),
    ],
)
@pytest.mark.parametrize("outer", TRANSFORMATIONS)
def test_each_pair_of_transformations(rng, outer, turns, native):
    """The functions take turns, as do the default and the named back end, which share the rules."""
    for i, inner in enumerate(TRANSFORMATIONS, list(TRANSFORMATIONS).index(outer)):
        labels = functions_for([outer, inner])
        own = [labels[(i + turn) % len(labels)] for turn in turns if turn < len(labels)]
        compare(rng, [outer, inner], "native" if i % 2 else None, own)


@as_one_job
def test_checkify_sees_inside(implementation):
    fused = ops.fuse(lambda a: jnp.log(a) * 2, implementation=implementation)
    check = checkify.checkify(fused, checkify.float_checks)
    assert check(X)[0].get() is None
    assert "nan generated by primitive: log" in check(-X)[0].get()


@as_one_job
def test_a_result_that_no_batch_reaches_stays_unbatched(rng, implementation):
    x, y = whole_numbers(rng, 3, 2, 4), whole_numbers(rng, 2, 4)
    fused = ops.fuse(lambda x, y: (x * y, y + 1), implementation=implementation)
    operators, results = jobs(jax.vmap(fused, (0, None), (0, None)), x, y)
    assert set(operators) == {"fuse"}
    assert_same(results, (x * y, y + 1))


def test_a_named_implementation_runs_under_grad(native, rng):
    x = whole_numbers(rng, 2, 4)
    fused = ops.fuse(lambda x: (x * x).sum(-1), implementation="native")
    compiled = jax.jit(jax.value_and_grad(lambda x: fused(x).sum())).lower(x).compile()
    assert "jax_ops_rows" in compiled.as_text()
    assert_same(compiled(x), ((x * x).sum(), 2 * x))


def test_a_named_implementation_that_cannot_run_raises_under_grad():
    fused = ops.fuse(lambda x: (x * x).sum(), implementation="pallas")
    with pytest.raises(ops.UnsupportedError, match="pallas"):
        jax.value_and_grad(fused)(X[0])


@pytest.mark.parametrize(
    "other",
    [np.sqrt(2.0), np.prod(X.shape), np.True_, 3, 2.5, True, np.float16(2), np.array(2, np.int8)],
    ids=repr,
)
def test_numbers_are_taken_as_jit_takes_them(other):
    result, expected = (wrap(jnp.multiply)(X, other) for wrap in (ops.fuse, jax.jit))
    assert jax.typeof(result) == jax.typeof(expected)
    assert_same(result, expected)


def test_random_keys_pass_through():
    keys = [jax.random.split(jax.random.key(seed), 4) for seed in (0, 1)]
    mask = np.array([True, False, False, True])
    assert (ops.fuse(jnp.where)(mask, *keys) == jnp.where(mask, *keys)).all()
    noisy = lambda key, x: x + jax.random.normal(key, x.shape)  # noqa: E731
    assert_same(ops.fuse(noisy)(keys[0][0], X), jax.jit(noisy)(keys[0][0], X))


def test_a_function_that_writes_a_ref_writes_it():
    def count(ref, x):
        ref[...] += x
        return x * 2

    ref = jax.new_ref(jnp.zeros_like(X))
    assert_same(ops.fuse(count)(ref, X), 2 * X)
    assert_same(ref[...], X)


def test_the_work_of_reading_a_chain_grows_linearly(monkeypatch):
    def counted(axis, name):
        next(lookups)
        return object.__getattribute__(axis, name)

    monkeypatch.setattr(Axis, "__getattribute__", counted, raising=False)
    lookups, marks = itertools.count(), [0]
    for length in (50, 400):
        chain = lambda x, n=length: functools.reduce(jnp.add, [x] * n)  # noqa: E731
        jax.eval_shape(ops.fuse(chain, implementation="native"), X)
        marks.append(next(lookups))
    short, long = np.diff(marks)
    assert 0 < long < 12 * short


@pytest.mark.parametrize("implementation", [None, "native"], indirect=True)
def test_no_cotangent_is_not_a_cotangent_of_zeros(implementation):
    stop = jax.custom_vjp(lambda x: x * 2)
    stop.defvjp(lambda x: (x * 2, None), lambda *_: (None,))
    fused = ops.fuse(stop, implementation=implementation)
    assert_same(jax.grad(lambda x: fused(jnp.sqrt(x)).sum())(X * 0), X * 0)


def test_with_jit_off_python_sees_the_values():
    with jax.disable_jit():
        assert_same(ops.fuse(lambda x: x if x.sum() < 0 else -x)(X), -X)


def test_a_token_passes_through():
    fused = ops.fuse(lambda x, token: (x + 1, lax.after_all(token)))
    assert_same(jax.jit(lambda x: fused(x, lax.create_token())[0])(X), X + 1)
