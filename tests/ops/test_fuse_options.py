"""`fuse` takes the options of `jax.jit`, and gives its methods and its warm calls."""

import copy
import dataclasses
import gc
import inspect
import pickle
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from jax_ops._kernels import compat
from tests.support.fusing import every_implementation

f32 = np.float32
SHAPE = jax.ShapeDtypeStruct((4, 8), f32)


def ones():
    return jnp.ones((4, 8), f32)


def update(x, mode, y):
    return x * 2 + y, y + len(mode)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Layer:
    gain: jax.Array

    def __call__(self, x, mode, y):
        return update(x * self.gain, mode, y)

    @ops.fuse(donate_argnames="x")
    def scaled(self, x):
        return x * self.gain + 1


@ops.fuse
def double(x):
    return x * 2


KINDS = {
    "function": lambda: update,
    "module": lambda: Layer(jnp.ones(8, f32)),
    "method": lambda: Layer(jnp.ones(8, f32)).__call__,
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def rows():
    return NamedSharding(Mesh(jax.devices("cpu")[:2], "i"), P("i"))


@every_kind
@every_implementation
def test_a_donated_argument_is_deleted(kind, implementation):
    fuse = ops.fuse(implementation=implementation, static_argnums=1, donate_argnames="y")
    fused = fuse(KINDS[kind]())
    for _ in range(2):
        x, y = ones(), ones()
        assert_same(fused(x, "ab", y), [np.full((4, 8), 3, f32)] * 2)
        assert (x.is_deleted(), y.is_deleted()) == (False, True)


@every_kind
@pytest.mark.parametrize(
    "donation",
    [
        {"donate_argnums": 0},
        {"donate_argnums": [0, 2]},
        {"donate_argnames": "y"},
        {"donate_argnums": 0, "donate_argnames": "y"},
    ],
    ids=str,
)
def test_numbers_and_names_are_inferred_as_by_jit(kind, donation):
    def donated(wrap, fn):
        wrapped = wrap(fn, static_argnames="mode", **donation)
        stages = wrapped.lower(SHAPE, "a", SHAPE), wrapped.lower(x=SHAPE, mode="a", y=SHAPE)
        return [(stage.donate_argnums, stage.in_tree) for stage in stages]

    assert donated(ops.fuse, KINDS[kind]()) == donated(jax.jit, update)


def test_a_decorated_method_donates():
    layer, x = Layer(jnp.ones(8, f32)), ones()
    assert Layer.scaled.lower(layer, x).donate_argnums == (1,)
    assert_same(layer.scaled(x), np.full((4, 8), 2, f32))
    assert (x.is_deleted(), layer.gain.is_deleted()) == (True, False)


@every_kind
@pytest.mark.sampled
@every_implementation
@pytest.mark.parametrize("form", ["one", "each", "specs", "none"])
def test_shardings(rows, kind, form, implementation):
    into, out = {
        "one": (rows, rows),
        "each": ([None, rows], (rows, None)),
        "specs": (P("i"), P(None, "i")),
        "none": (None, None),
    }[form]
    options = {"static_argnums": 1, "in_shardings": into, "out_shardings": out}
    fused = ops.fuse(KINDS[kind](), implementation=implementation, **options)
    args = np.ones((4, 8), f32), "a", np.ones((4, 8), f32)
    with jax.set_mesh(rows.mesh):
        plain = jax.jit(update, **options)
        ours, theirs = (f.lower(*args).compile() for f in (fused, plain))
        assert ours.input_shardings == theirs.input_shardings
        assert ours.output_shardings == theirs.output_shardings
        assert_same(fused(*args), plain(*args))


def test_one_sharding_does_not_reach_the_weights(rows):
    fused = ops.fuse(Layer(jnp.ones((), f32)), static_argnums=1, in_shardings=rows)
    assert fused(ones(), "a", ones())[0].sharding == rows
    with pytest.raises(ops.ArgumentError, match="1 entries, but the call has 2"):
        ops.fuse(Layer(ones()), static_argnums=1, in_shardings=(rows,))(ones(), "a", ones())


@every_kind
def test_stages(kind):
    fused, expected = ops.fuse(KINDS[kind](), static_argnums=1), update(ones(), "a", ones())
    args = SHAPE, "a", SHAPE
    assert [(x.shape, x.dtype) for x in fused.eval_shape(*args)] == [((4, 8), f32)] * 2
    assert len(fused.trace(*args).jaxpr.in_avals) == 2
    assert_same(fused.lower(*args).compile()(ones(), ones()), expected)
    assert_same(jax.export.export(fused)(*args).call(ones(), ones()), expected)
    with pytest.raises(ops.DTypeError, match="64-bit"):
        fused.lower(np.ones((4, 8)), "a", SHAPE)


def test_a_compiled_module_reads_its_weights_at_each_call():
    layer = Layer(jnp.ones(8, f32))
    compiled = ops.fuse(layer, static_argnums=1).lower(SHAPE, "a", SHAPE).compile()
    layer.gain *= 3
    assert_same(compiled(ones(), ones()), layer(ones(), "a", ones()))


def test_the_other_options():
    def first(x, y):
        return x * 2

    for keep in (False, True):
        assert ("%arg1" in ops.fuse(first, keep_unused=keep).lower(SHAPE, SHAPE).as_text()) == keep
    for ours, theirs in (({}, compat.INLINE_WHEN_TRACED), ({"inline": False}, False)):
        pair = ops.fuse(first, implementation="xla", **ours), jax.jit(first, inline=theirs)
        assert len({str(jax.make_jaxpr(f)(SHAPE, SHAPE)) for f in pair}) == 1
    with pytest.raises(Exception, match="no_such_flag"):
        ops.fuse(first, compiler_options={"no_such_flag": 1})(ones(), ones())


def test_an_outer_jit_keeps_its_own_methods():
    assert jax.jit(double, donate_argnums=0).lower(SHAPE).donate_argnums == (0,)


@every_kind
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"donate_argnums": 7}, "donate_argnums"),
        ({"donate_argnums": "x"}, "donate_argnums must be an integer"),
        ({"donate_argnames": "z"}, "'z'.* donate_argnames"),
        ({"donate_argnames": [0]}, "donate_argnames must be strings"),
        ({"donate_argnums": 1, "static_argnames": "mode"}, "1 is static"),
        ({"donate_argnames": "mode", "static_argnums": 1}, "cannot intersect"),
        ({"in_shardings": "rows"}, "in_shardings"),
        ({"out_shardings": 3}, "out_shardings"),
        ({"keep_unused": "no"}, "keep_unused"),
        ({"compiler_options": ["fast"]}, "compiler_options"),
    ],
)
def test_bad_options(kind, options, words):
    with pytest.raises(ops.ArgumentError, match=f"fuse: .*{words}"):
        ops.fuse(KINDS[kind](), **options)


def test_jax_knows_the_names():
    text = double.lower(SHAPE).as_text(debug_info=True)
    assert "jit_double" in text
    assert 'loc("x")' in text
    assert list(inspect.signature(double).parameters) == ["x"]
    with pytest.raises(TypeError, match="at path mode"):
        ops.fuse(update)(ones(), "a", ones())


def test_it_is_pickled_copied_and_freed_as_a_function_is():
    assert pickle.loads(pickle.dumps(double)) is copy.deepcopy(double) is double
    module = ops.fuse(Layer(ones()))
    assert jax.tree.structure(copy.deepcopy(module)) == jax.tree.structure(module)
    fused = ops.fuse(lambda x: x + 1, implementation="xla")
    fused(ones())
    references = weakref.ref(fused), weakref.ref(fused.__wrapped__)
    del fused
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_clear_cache():
    traces = []
    fused = ops.fuse(lambda x: traces.append(1) or x, implementation="xla")
    for count in (1, 2):
        fused(ones()), fused(ones())
        assert len(traces) == count
        fused.clear_cache()


def python_calls(function, *args, **kwargs):
    function(*args, **kwargs)
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_a_warm_call_runs_no_python_for_its_leaves():
    fused = ops.fuse(lambda tree, mode, y: y + 1, static_argnames="mode")
    for tree in (2.0, np.ones(2, f32), f32(2), {str(i): [ones()] for i in range(200)}):
        assert python_calls(fused, tree, "a", y=ones()) <= 2


@pytest.mark.parametrize(
    "call",
    [lambda f, x: f(x), lambda f, x: f(tree=x), lambda f, x: f({"x": [x]})],
    ids=["by position", "by name", "in a pytree"],
)
def test_a_warm_call_checks_what_a_first_call_does(call):
    fused = ops.fuse(lambda tree: jax.tree.leaves(tree)[0] + 1, implementation="xla")
    x = np.arange(4, dtype=np.int32)
    for form in 2 * [jnp.asarray(x), x, x.astype(">i4"), memoryview(x), x.repeat(2)[::2]]:
        assert_same(call(fused, form), x + 1)
    for number in 2 * [1, np.int32(1), np.int64(1), jnp.int32(1)]:
        assert call(fused, number) == 2
    for wide in (x.astype(np.int64), np.array(1), np.int64(2**40)):
        with pytest.raises(ops.DTypeError, match="64-bit"):
            call(fused, wide)
    with pytest.raises(ops.DTypeError, match="masked"):
        call(fused, np.ma.array(x))


def test_arguments_are_checked_without_jit_too():
    fused = ops.fuse(lambda tree: tree[0] + 1, implementation="xla")
    with jax.disable_jit():
        assert fused([np.ones(2, ">f4")]).tolist() == [2, 2]
        with pytest.raises(ops.DTypeError, match="64-bit"):
            fused([np.ones(2)])
