"""What a traced function does: its calls of our operators, and the `jnp` primitives around them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jax_ops._chips.call import Call, Operand
from jax_ops._chips.mark import mark_p
from jax_ops._chips.product import Product
from jax_ops._kernels import compat
from jax_ops._kernels.ir import source
from jax_ops._kernels.ir.jaxprs import BODIES, CALLS, HI_CALL, bodies_of, body_of

# The operators that would serve each primitive, for floats, integers and bool.
_FOR_NUMBERS = {
    **{name: (name,) for name in ("reduce_max", "add", "sub", "mul", "neg")},
    **{"add_any": ("add",), "square": ("mul",), "convert_element_type": ("cast",)},
    **{"lt": ("less",), "gt": ("greater",), "eq": ("equal",), "ne": ("equal", "logical_not")},
    **{"le": ("less", "equal", "logical_or"), "ge": ("greater", "equal", "logical_or")},
}
_FOR_FLOATS = {"div": ("realdiv",), **{name: (name,) for name in ("sin", "cos", "tanh")}}
_FOR_BOOL = {"reduce_or": ("reduce_max",), **{n: (f"logical_{n}",) for n in ("and", "or", "not")}}


class Marked(NamedTuple):
    """A call as it runs, the same as the operator saw it, and the target that was active then."""

    call: Call
    made_as: Call
    product: Product | None


def _equations(jaxpr: Any, caller: Any = None) -> Iterator[tuple[Any, Any]]:
    """Every equation that holds no others, with the stack that made it.

    JAX traces its own jitted functions once for all callers, so theirs get that of the `caller`.
    """
    for equation in compat.open_jaxpr(jaxpr)[0].eqns:
        made_by, name = caller or equation.source_info, equation.primitive.name
        is_call = name in (*CALLS, HI_CALL)
        if not is_call and name not in BODIES:
            yield equation, made_by
        for body in [body_of(equation)] if is_call else bodies_of(name, equation.params):
            is_shared = is_call and source.is_jax(_file_of(body))
            is_backward = _is_backward(made_by)
            yield from _equations(body, made_by if caller or is_shared or is_backward else None)


def _file_of(jaxpr: Any) -> str | None:
    return compat.open_jaxpr(jaxpr)[0].debug_info.func_filename


def _is_backward(made_by: Any) -> bool:
    return "transpose(" in str(made_by.name_stack)


def marks(jaxpr: Any) -> list[Marked]:
    found = (e.params for e, _ in _equations(jaxpr) if e.primitive is mark_p)
    return [Marked(*map(params.get, Marked._fields)) for params in found]


def repeat_marks(jaxpr: Any, *operands: Any) -> list[Any]:
    """Bind a jaxpr for its marks alone. Calls are opened, as JAX drops an unused one whole."""
    jaxpr, constants = compat.open_jaxpr(jaxpr)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

    def read(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        if equation.primitive.name in CALLS:
            results = repeat_marks(body_of(equation), *read(equation.invars))
        else:
            stack = equation.source_info.traceback
            results = compat.bind_again(equation, read(equation.invars), stack)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def calls(recorded: Iterable[Call], jaxpr: Any) -> list[Call]:
    """The distinct calls of operators, on whole arrays. JAX may have dropped a call's mark."""
    whole = defaultdict(list)
    for mark in marks(jaxpr):
        whole[mark.made_as].append(mark.call)
    return list(dict.fromkeys(call for seen in recorded for call in whole[seen] or [seen]))


def plain_jnp(jaxpr: Any, as_calls: bool) -> tuple[list[Call], list[str]]:
    """The primitives outside our operators: those that are taken `as_calls`, and the others.

    The tables do not speak of an operator's backward pass, so that is among the others.
    """
    served, others = list[Call](), set[str]()
    for equation, made_by in _equations(jaxpr):
        name, is_ours = equation.primitive.name, source.called_by_us(made_by.traceback)
        if equation.primitive is mark_p or (is_ours and not _is_backward(made_by)):
            continue
        found = _as_calls(equation, made_by.traceback) if as_calls and not is_ours else None
        served += found or ()
        others |= {name} if found is None else set()
    return list(dict.fromkeys(served)), sorted(others)


def _as_calls(equation: Any, stack: Any) -> list[Call] | None:
    """The calls that do what a primitive does, or None if neither vendor operator would."""
    name, params = equation.primitive.name, equation.params
    inputs = [atom.aval for atom in equation.invars]
    if name == "integer_pow" and params["y"] == 2:
        name = "square"
    if name in ("broadcast_in_dim", "convert_element_type"):
        (result,), x = (atom.aval for atom in equation.outvars), inputs[0]
        if (x.size, x.dtype) == (result.size, result.dtype):  # as `x + bias` and `keepdims` do
            return []
    if not (inputs and hasattr(inputs[0], "dtype")):
        return None
    dtype = str(inputs[0].dtype)
    own = _FOR_BOOL if dtype == "bool" else _FOR_FLOATS if "float" in dtype else {}
    operators = own.get(name) or _FOR_NUMBERS.get(name)
    # Arithmetic on scalars alone, such as a loop's counter, would be the host's.
    if not operators or not any(x.shape for x in inputs):
        return None
    where = source.in_application(stack)
    operands = tuple(Operand(str(x.dtype), x.shape) for x in inputs * (1 + (name == "square")))
    truth = Operand("bool", equation.outvars[0].aval.shape)
    options: tuple[Any, ...] = (("axes", tuple(params["axes"])),) if "axes" in params else ()
    options += (("dtype", str(params["new_dtype"])),) if "new_dtype" in params else ()
    logical = {"logical_not": (truth,), "logical_or": (truth, truth)} if operators[1:] else {}
    return [Call(op, logical.get(op, operands), options, source=where) for op in operators]
