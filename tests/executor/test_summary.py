"""A printed plan says what ran for each fused function, and what stood in the way of a kernel."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_ops as ops

pytestmark = pytest.mark.usefixtures("native", "kernels_at_any_cost")
X = jax.ShapeDtypeStruct((256, 1024), np.float32)
TITLE = "fuse(float32[256,1024]) of"


def operators(function, *specs):
    """The lines of that section, with single spaces."""
    text = str(ops.plan(function, *(specs or [X])))
    section = re.search(r"\n  operators(.*)\n  workspace", text, re.DOTALL)[1]
    return [" ".join(line.split()) for line in section.splitlines()]


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def centred(x):
    return ops.sub(x, ops.reduce_max(x, -1, keepdims=True))


def tangled(x):
    y = jnp.cumsum(x, -1)
    y = ops.add(y, jnp.sort(x))
    return y - y.max(-1, keepdims=True) + y[::-1]


def test_a_kernel_and_the_operators_in_it():
    lines = operators(ops.fuse(centred))
    assert lines[0] == f"{TITLE} centred native, one generated kernel"
    assert [line.partition("(")[0] for line in lines[1:]] == ["reduce_max", "sub"]
    assert all(line.endswith("in that kernel") for line in lines[1:])


def test_every_obstacle_with_its_line():
    lines = operators(ops.fuse(tangled))
    assert lines[0].startswith(f"{TITLE} tangled native, one generated kernel")
    assert lines[1] == f"{TITLE} tangled xla, for the rest"
    obstacles = [line for line in lines if line.startswith("obstacle: ")]
    assert len(obstacles) == 3
    for offset, name in enumerate(["cumsum", "sort", "a rev that cuts an axis"], 1):
        assert obstacles[offset - 1].startswith(f"obstacle: {name}")
        assert obstacles[offset - 1].endswith(f", at {line_of(tangled, offset)}")


def test_a_named_back_end_raises_with_the_same_obstacles():
    with pytest.raises(ops.UnsupportedError, match=r"cumsum.*sort.*rev") as error:
        ops.plan(ops.fuse(tangled, implementation="native"), X)
    assert line_of(tangled, 2) in str(error.value)


def test_each_of_several_functions_gets_its_own_lines_also_the_second_time():
    first, second = jax.jit(ops.fuse(centred)), ops.fuse(tangled)
    for _ in range(2):
        lines = operators(lambda x: second(first(x)))
        assert [line.removeprefix(TITLE) for line in lines if line.startswith("fuse")] == [
            " centred native, one generated kernel",
            " tangled native, one generated kernel, 2 times",
            " tangled xla, for the rest",
        ]


def test_native_by_name_does_not_claim_a_kernel_that_did_not_run():
    def rotated(x):
        return x * np.complex64(1j)

    lines = operators(ops.fuse(rotated, implementation="native"))
    assert lines[0] == f"{TITLE} rotated xla, step by step"
    assert lines[1].startswith("obstacle:")
    assert lines[1].endswith(f" of complex64, at {line_of(rotated, 1)}")


def test_a_row_that_is_split_over_devices():
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,))
    split = X.update(sharding=jax.NamedSharding(mesh, jax.P(None, "a")))
    lines = operators(ops.fuse(centred), split)
    assert lines[0].endswith("xla, step by step") and "split over devices" in lines[1]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (ops.fuse(centred, implementation="xla"), "obstacle: implementation is 'xla'"),
        (jax.grad(lambda x: ops.fuse(centred)(x).sum()), "generated kernel (backward)"),
        (ops.fuse(lambda x: ops.fuse(centred)(x) * 2), "centred part of that chain"),
        (ops.fuse(ops.dynamic_quantize), "obstacle: nothing but a dynamic_quantize"),
        (lambda x: (ops.fuse(centred)(x), x)[1], "nothing uses its results"),
    ],
    ids=["xla", "grad", "nested", "one job", "unused"],
)
def test_other_outcomes(function, words):
    assert any(words in line for line in operators(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.fuse(lambda x, g: (x + g, ops.tanh(g)), implementation="native")(x, x[0]),
        ops.fuse(lambda x: ops.tanh(jnp.sort(x)) * 2),
    ],
    ids=["a result beside the kernel", "partly a chain"],
)
def test_an_operator_that_xla_may_run_is_not_said_to_be_in_the_kernel(function):
    (line,) = (line for line in operators(function) if line.startswith("tanh"))
    assert line.endswith("in the kernel or in xla")


def test_complex_numbers_are_listed_beside_other_obstacles():
    text = " ".join(operators(ops.fuse(lambda x: (jnp.sort(x), x.astype(np.complex64)))))
    assert "obstacle: sort" in text and "obstacle: convert_element_type of complex64" in text


def test_an_operator_alone_that_is_no_chain_has_no_obstacle():
    assert [line.split()[-1] for line in operators(lambda x: ops.cast(x, x.dtype))] == ["xla"]


def two_directions(x):
    return jnp.tanh(x).sum(0), jnp.exp(x).sum(1)


def test_a_plan_gives_the_size_of_what_xla_reduces_after_a_kernel():
    cube = jax.ShapeDtypeStruct((64, 256, 2048), np.float32)
    assert operators(ops.fuse(two_directions), cube)[1:] == [
        "xla, after it: reduce_sum of float32[64,256,2048] (134,217,728 bytes)"
    ]


def turned(x, angles):
    table = ops.sin(angles)
    return (x * table).mean()


def test_what_xla_does_on_either_side_of_a_kernel_has_its_line():
    lines = operators(ops.fuse(turned), X, X.update(shape=(1024,)))
    assert lines[1:] == [
        f"xla, before it: sin of float32[1024] (4,096 bytes), at {line_of(turned, 1)}",
        "xla, after it: reduce_sum of float32[256,1] (1,024 bytes)",
        f"xla, after it: div of float32[] (4 bytes), at {line_of(turned, 2)}",
        "sin(float32[1024]) in the kernel or in xla",
    ]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: jax.nn.softmax(x.T), "xla, before it: transpose of float32"),
        (lambda x: (x * 2, jnp.ones(x.shape)), "obstacle: results that only copy or repeat"),
        (lambda x: (x * 2).astype(jnp.int2), "xla, after it: a conversion of int8"),
        (lambda x: x * x[0] + 1, "xla, before it: slice of float32[1,1024]"),
        (lambda x: ops.reduce_max(jnp.sort(x), 0) @ x.T, "obstacle: nothing but a reduce_max"),
        (lambda x: (jnp.tanh(y := x @ x.T) * y.T[::-1]) @ x, "obstacle: a rev that cuts"),
    ],
    ids=[
        "transpose",
        "broadcast",
        "int2",
        "slice",
        "one job",
        "inexpressible",
    ],
)
def test_a_plan_says_whenever_xla_does_a_part(function, words):
    assert any(line.startswith(words) for line in operators(ops.fuse(function)))


def test_checkify_is_not_taken_for_a_function_that_is_unused():
    lines = operators(checkify.checkify(ops.fuse(jax.nn.softmax), checkify.nan_checks))
    assert lines[1].startswith("obstacle: checkify")


def test_an_obstacle_among_the_tangents_counts_only_if_they_are_computed():
    @jax.custom_jvp
    def with_sorted_slope(x):
        return x * 2 + 1

    with_sorted_slope.defjvps(lambda tangent, _result, _x: jnp.cumsum(tangent, -1))
    fused = ops.fuse(with_sorted_slope)
    forward = " ".join(operators(lambda x: jax.jvp(fused, (x,), (x,))))
    backward = " ".join(operators(lambda x: jax.vjp(fused, x)[1](x)))
    assert re.search(r"obstacle: cumsum.* \(tangents\)", forward)
    assert "(tangents)" not in backward and "obstacle: cumsum" in backward


def test_a_reduction_across_devices_is_xlas():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a"))
    lines = operators(ops.fuse(lambda x: (x * x).sum(0)), X.update(sharding=rows))
    assert lines[-1] == "xla, after it: reduce_sum across the devices"


def test_a_function_that_is_cut_into_kernels_alone_has_no_rest():
    lines = operators(ops.fuse(lambda x: jax.nn.softmax(jax.nn.softmax(x), 0)))
    assert lines[0].endswith("2 times") and lines[1].endswith("cut into those")


def test_a_fused_function_in_a_loop_keeps_its_obstacles():
    body = ops.fuse(lambda x: jnp.cumsum(x, -1))
    lines = operators(ops.fuse(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: body(x), centred(x))))
    assert any(line.startswith("obstacle: cumsum") for line in lines)
