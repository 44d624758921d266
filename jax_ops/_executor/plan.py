"""`plan`: a function compiled for one signature."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import keystr, tree_leaves

from jax_ops._chips import target
from jax_ops._chips.product import Product
from jax_ops._errors import UnsupportedError
from jax_ops._executor import executable, summary, tuning
from jax_ops._executor.lone_operator import fused_if_alone
from jax_ops._executor.signature import Signature
from jax_ops._executor.trace import Trace, trace
from jax_ops._kernels import x64
from jax_ops._ops import arguments


def plan(
    fn: Callable[..., Any], *args: Any, product: Product | str | None = None, autotune: bool = False
) -> "Plan":
    """Compile a function for one signature, as a `Plan` that can reuse buffers and says what runs.

    Args:
        fn: Any function that JAX can trace.
        args: Arrays or `ShapeDtypeStruct`s, with their shardings, in pytrees.
        product: The Ascend product to trace under; None leaves the active target.
        autotune: Whether to time each back end that could serve an operator on `args`, with random
            data for specs, and keep the fastest that agrees with XLA. Otherwise nothing runs.

    >>> x = jnp.ones(2)
    >>> double = plan(lambda x: 2 * x, x)
    >>> double(x, out=double(x)).tolist()
    [2.0, 2.0]
    """
    autotune = arguments.as_flag("plan", "autotune", autotune)
    with target.target(target.current() if product is None else product):
        traced = trace("plan", fn, args)
        if any(isinstance(constant, jax.Ref) for constant in traced.constants):
            raise UnsupportedError(
                f"plan: {traced.name} closes over a jax.Ref, but a plan keeps no state. Pass the "
                "array as an argument and return its new value, or use jax.jit."
            )
        traced.require_products()
        traced = fused_if_alone(traced)
    if autotune:
        return Plan(traced, *tuning.tune(traced, args))
    return Plan(traced, executable.allocating(traced), ())


@functools.cache
def _array_type() -> type:
    """The class of concrete arrays, which JAX does not export."""
    with jax.ensure_compile_time_eval():
        return type(jax.device_put(False))


class Plan:
    """What `plan` returns. Any number of threads may call it.

    A call compiles nothing, unless it is the first to update its set of arguments in place.

    `workspace_size` is the scratch memory, in bytes per device, that XLA needs beyond arguments and
    results. `out_specs` are the results as `ShapeDtypeStruct`s.
    """

    workspace_size: int
    out_specs: Any

    def __init__(
        self, traced: Trace, allocating: executable.Executable, trials: tuple[tuning.Trial, ...]
    ) -> None:
        compiled = allocating.compiled
        in_shardings, out_shardings = compiled.input_shardings[0], compiled.output_shardings
        # Naming a device would bind the results to it, which those of `allocating` are not.
        placed = any(spec.sharding for spec in tree_leaves(traced.inputs)) or any(
            isinstance(s, jax.NamedSharding) or s.num_devices > 1
            for s in tree_leaves(out_shardings)
        )
        steering = {r: r.backend for r in allocating.routes}.get if trials else None
        mesh, device = jax.sharding.get_mesh(), jax.default_device.value

        @functools.cache
        def reusing(updated: executable.Updated) -> executable.Executable:
            with jax.set_mesh(mesh), jax.default_device(device):
                shardings = out_shardings if placed else None
                return executable.reusing(traced, steering, shardings, updated)

        self.workspace_size = max(allocating.workspace_size, reusing(()).workspace_size)
        self.out_specs = jax.tree.map(
            lambda spec, sharding: spec.update(sharding=sharding), traced.outputs, out_shardings
        )
        self._allocating, self._reusing = compiled, reusing
        self._wide, self._array_type = traced.wide, _array_type()
        self._flat = all(isinstance(spec, jax.ShapeDtypeStruct) for spec in traced.inputs)
        self._text = summary.describe_plan(traced, allocating.routes, self.workspace_size, trials)
        self._listings = functools.partial(summary.listings, traced.record, allocating.routes)

        title = f"plan of {traced.name}:"
        names = [f"{title} argument {name}" for name in traced.input_names]
        self._arguments = Signature(f"{title} the arguments", traced.inputs, names, in_shardings)
        names = [f"{title} out{keystr(p)}" for p, _ in jax.tree.leaves_with_path(traced.outputs)]
        self._out = Signature(f"{title} out", traced.outputs, names, out_shardings)

    def __call__(self, *args: Any, out: Any = None) -> Any:
        """Run the plan. `out`, shaped like the results, gives its buffers up to hold them.

        An array in `out` may be an argument too, which is then updated in place.
        """
        # JAX checks concrete arrays in C++. They meet the checks here only if it refuses them.
        failure = None
        leaves: Sequence[Any]
        if out is not None:
            leaves = self._arguments.leaves(args)
        else:
            leaves = args if self._flat else tree_leaves(args)
        for x in leaves:
            if type(x) is not self._array_type:
                break
        else:
            try:
                return self._allocating(*args) if out is None else self._into(out, leaves)
            except (TypeError, ValueError, RuntimeError) as error:
                failure = error
        with x64.mode(self._wide):
            taken = self._arguments.take(args)
            if failure and all(map(operator.is_, tree_leaves(taken), leaves)):
                raise failure
            return self._allocating(*taken) if out is None else self._into(out, tree_leaves(taken))

    def _into(self, out: Any, leaves: Sequence[Any]) -> Any:
        updated = self._out.check_out(out, leaves)
        with x64.mode(self._wide):
            return self._reusing(updated).compiled(out, *executable.without(updated, leaves))

    def explain(self) -> str:
        """The printed plan, and then each row program with its source lines and its sweeps.

        The text is for people, and its form may change.

        >>> centre = fuse(lambda x: x - x.max(-1, keepdims=True))
        >>> "reduce_max(v0)" in plan(centre, jnp.ones((64, 512))).explain()
        True
        """
        return "\n\n".join([self._text, *self._listings()])

    def __repr__(self) -> str:
        return self._text
