"""`quantize_weights`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from tqdm.auto import tqdm

from jax_ops._errors import ArgumentError
from jax_ops._kernels import compat
from jax_ops._kernels.formats import FLOAT32
from jax_ops._ops import arguments, dynamic
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.quantized_array import QuantizedArray, standing_for
from jax_ops._ops.weights import gptq, tracing
from jax_ops._ops.weights.calibration import Moments, calibrate
from jax_ops._ops.weights.options import Choice, choose, most_used
from jax_ops._ops.weights.survey import Uses, survey
from jax_ops._ops.weights.tracing import Call, Place, is_array
from jax_ops._ops.weights.view import View

_NAME = "quantize_weights"
_FEWEST_ELEMENTS = 2**16
_PARAMS = 1  # among the parts of the call


def quantize_weights(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    rule: Callable[[KeyPath, Any], Mapping[str, Any] | None] | None = None,
    **options: Any,
) -> Any:
    """`params`, with a `QuantizedArray` for each large leaf that a product or a lookup uses.

    Such a leaf has 2^16 elements or more. It keeps its shape, and is grouped along the axes that
    are contracted. A table that is looked up keeps 8 bits unless `rule` names its dtype.

    Several contracted axes count as one: over heads of 16, a group of 32 is two heads. A leaf that
    is contracted in two ways is grouped for the commoner one, and is right in both. `axis` among
    the options overrides this.

    Args:
        fn: It is traced as `fn(params, *args)`. Run it as `with_quantized_weights(fn)`.
        params: Any pytree, such as a dict or a module.
        args: The other arguments. Their arrays may be `ShapeDtypeStruct`s, unless the method is
            "gptq", for which they are the calibration batch.
        rule: Takes the key path of such a leaf and the leaf. It gives a dict of the options that
            differ for it, or None to leave it in floats.
        options: Those of `dynamic_quantize`. `method` may also be "gptq", which rounds so that
            the products with the calibration batch change least.

    >>> params = {"w": jnp.ones((256, 256)), "b": jnp.ones(256)}
    >>> quantize_weights(lambda p, x: x @ p["w"] + p["b"], params, params["b"], dtype="int4")["w"]
    QuantizedArray(values=int4[256,256], scale=float32[1,256])
    """
    arguments.require_callable(_NAME, fn)
    if rule is not None and not callable(rule):
        raise ArgumentError(f"{_NAME}: rule must be a function or None, but got {rule!r}.")
    _check_early(options)
    call = Call.of(_NAME, fn, (params, *args), {})
    given = call.operands(_PARAMS)
    types = {at: tracing.type_of(x) for at, x in given.items()}
    jaxpr, _ = call.trace(given, keeps_state=False)
    leaves = list(call.leaves[_PARAMS])
    large = {j for j, x in enumerate(leaves) if _is_large(x)}

    def stand_ins() -> list[Any]:
        return [
            _stand_in(aval, j) if i == _PARAMS and j in large else compat.zeros_like_aval(aval)
            for (i, j), aval in types.items()
        ]

    uses = survey(jaxpr, stand_ins, len(leaves))
    paths = call.paths(_PARAMS)
    choices: dict[int, Choice] = {}
    for j in (j for j in sorted(large) if uses[j].contracted or uses[j].rows):
        if (ruled := rule(paths[j], leaves[j]) if rule else {}) is not None:
            name = f"{_NAME}: params{jax.tree_util.keystr(paths[j])}"
            choices[j] = choose(name, leaves[j], uses[j], options, ruled)

    moments = {j: _moments(leaves[j], uses[j]) for j, own in choices.items() if own.is_calibrated}
    if moments:
        _calibrate(jaxpr, given, moments, paths)
    dtypes = {aval.dtype for (i, _), aval in types.items() if i == _PARAMS and aval.dtype in FLOATS}
    made: dict[Any, Any] = {}  # an array that stands in two places is stored once
    with _progress("rounding", sum(math.prod(leaves[j].shape) for j in moments)) as progress:
        for j, (scheme, backend, _) in choices.items():
            x = _concrete(leaves[j])
            dynamic.admit_scheme(x, scheme)
            if j in moments:
                array = gptq.quantized(x, scheme, backend, moments.pop(j), progress.update)
            elif (key := (id(leaves[j]), scheme)) in made:
                array = made[key]
            else:
                array = made[key] = dynamic.quantized(x, scheme, backend)
            leaves[j] = standing_for(x.dtype.name if dtypes != {FLOAT32} else None, array)
    return call.structures[_PARAMS].unflatten(leaves)


def _check_early(options: Mapping[str, Any]) -> None:
    """Before the model is traced, and even if it has no large leaf."""
    if "axis" not in options and not arguments.is_several(options.get("group_size")):
        choose(_NAME, np.zeros(1, FLOAT32), Uses(contracted=[(0,)]), options, {})


def _is_large(x: Any) -> bool:
    return is_array(x) and x.dtype in FLOATS and math.prod(x.shape) >= _FEWEST_ELEMENTS


def _stand_in(aval: Any, leaf: int) -> View:
    codes = compat.zeros_like_aval(aval.update(dtype=np.dtype(np.int8), weak_type=False))
    return View.of(QuantizedArray(codes, jnp.ones((1,) * aval.ndim, FLOAT32)), aval.dtype, leaf)


def _concrete(x: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        raise ArgumentError(
            f"{_NAME}: params, and for method 'gptq' the other arguments too, must be arrays, but "
            f"one is {x}. For the shapes of the result, use jax.eval_shape."
        )
    return x if isinstance(x, View) else jnp.asarray(x)


def _moments(leaf: Any, uses: Uses) -> Moments:
    stack = tuple(axis for axis in range(leaf.ndim) if axis not in uses.inner)
    return Moments(leaf.shape, most_used(uses), stack)


def _progress(stage: str, weights: int) -> Any:
    options = {"unit": " weights", "unit_scale": True, "disable": not weights}
    return tqdm(desc=f"{_NAME}: {stage}", total=weights, **options)


def _calibrate(jaxpr: Any, given: dict[Place, Any], moments: Any, paths: list[KeyPath]) -> None:
    """The model runs on int8 weights, which are views and so show where they are multiplied."""
    if not compat.trace_state_clean():
        raise ArgumentError(f"{_NAME}: method 'gptq' runs the model, so it cannot be traced.")
    operands = {at: _concrete(x) for at, x in given.items()}
    for j, own in moments.items():
        x = operands[_PARAMS, j]
        operands[_PARAMS, j] = View.of(dynamic.dynamic_quantize(x, own.contracted), x.dtype, j)
    waiting = {j: math.prod(own.shape) for j, own in moments.items()}
    with _progress("calibrating", sum(waiting.values())) as progress:
        calibrate(
            jaxpr, list(operands.values()), moments, lambda j: progress.update(waiting.pop(j, 0))
        )
        progress.update(sum(waiting.values()))
    for j, own in moments.items():
        if not all(np.isfinite(np.trace(sums)) for sums in own.sums.values()):
            raise ArgumentError(
                f"{_NAME}: on the calibration batch, params{jax.tree_util.keystr(paths[j])} meets "
                "a NaN, an infinity, or values whose squares overflow float32."
            )
