"""Compile one program in three ways, check that they agree, and time them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import timing

KERNEL = 'custom_call_target="jax_ops_rows"'


class Mismatch(Exception):
    """A contender's results are not those of `jit`."""


@dataclasses.dataclass(frozen=True)
class Figures:
    seconds: float
    temporary_bytes: int
    compile_seconds: float
    kernels: int


def contenders(builder):
    """Each is built anew, so that none finds another's trace in a cache."""
    ways = {
        "jit": (jax.jit, builder()),
        "whole": (ops.fuse, builder()),
        "by hand": (jax.jit, builder(piece=ops.fuse)),
    }
    return {
        name: wrap(program.function, donate_argnums=program.donate_argnums)
        for name, (wrap, program) in ways.items()
    }


def warm_up():
    """Start both compilers, so that the first program does not pay for it."""
    jax.block_until_ready(ops.fuse(lambda x: x / jnp.exp(x).sum(-1)[:, None])(jnp.ones((512, 512))))


def compiled(function, arguments):
    """The seconds to trace, lower and compile, and the executable."""
    return timing.timed(lambda: function.lower(*arguments).compile(), wait=lambda _: None)


def caller(function, arguments, donated):
    """A call without arguments. It owns what it donates, and passes the results to the next."""
    own = [jax.tree.map(jnp.copy, x) if i in donated else x for i, x in enumerate(arguments)]

    def call():
        results = function(*own)
        for place, number in enumerate(donated):
            own[number] = results[place]
        return results

    return call


def allowed_error(expected, before, tolerance):
    """An update is judged by the size of its step, which that of the weights would hide."""
    size = np.abs(expected - before)
    rounding = 4 * np.finfo(np.float32).eps * np.abs(expected)
    return tolerance * (size + np.sqrt(np.mean(size**2))) + rounding


def check(name, results, expected, program, arguments):
    if jax.tree.map(_type, results) != jax.tree.map(_type, expected):
        raise Mismatch(f"{name}: the results have other shapes or types than jit's")
    donated = jax.tree.leaves([arguments[number] for number in program.donate_argnums])
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    for number, (result, wanted) in enumerate(pairs):
        allowed, is_float = 0, jnp.issubdtype(wanted.dtype, jnp.floating)
        result, wanted = np.asarray(result, np.float64), np.asarray(wanted, np.float64)
        if not np.isfinite(wanted).all():
            raise Mismatch(f"jit: result {number} is not finite, so it proves nothing")
        if is_float:
            before = np.asarray(donated[number]) if number < len(donated) else 0
            allowed = allowed_error(wanted, before, program.tolerance)
        error = np.abs(result - wanted)
        wrong = np.count_nonzero(~(error <= allowed))  # This way round, a NaN is wrong.
        if wrong > program.outliers * wanted.size:
            raise Mismatch(
                f"{name}: result {number} differs from jit's in {wrong} of {wanted.size} elements,"
                f" by up to {error.max():.3g}"
            )


def _type(array):
    return array.shape, array.dtype


def measure(builder, rounds):
    """The `Figures` of each contender. A call goes through its Python wrapper, as a user's does."""
    program = builder()
    arguments = program.arguments()
    # JAX's library functions are traced once, which would count against the first contender.
    jax.eval_shape(program.function, *arguments)
    functions = contenders(builder)
    builds = {name: compiled(function, arguments) for name, function in functions.items()}
    calls = {name: caller(f, arguments, program.donate_argnums) for name, f in functions.items()}
    # A view of a result would keep it from being donated.
    expected = jax.tree.map(np.array, calls["jit"]())
    for name in ("whole", "by hand"):
        check(name, jax.tree.map(np.array, calls[name]()), expected, program, arguments)
    seconds = timing.race(calls, rounds)
    return {
        name: Figures(
            seconds=seconds[name],
            temporary_bytes=executable.memory_analysis().temp_size_in_bytes,
            compile_seconds=compile_seconds,
            kernels=executable.as_text().count(KERNEL),
        )
        for name, (compile_seconds, executable) in builds.items()
    }
