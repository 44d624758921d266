"""Positions in arrays as sums of loop variables, and where a rearrangement takes them from."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from jax_ops._kernels.frontend.moves import MOST_PARTS
from jax_ops._kernels.ir.steps import Step, Value


class Variable(NamedTuple):
    """It counts up to `length`. Loops that look alike get one name, and so share their work."""

    role: Literal["swept", "point", "inner"]
    length: int
    number: int = 0


class Index(NamedTuple):
    """`offset`, plus each variable times its factor."""

    offset: int = 0
    terms: tuple[tuple[Variable, int], ...] = ()

    def scaled(self, factor: int, offset: int = 0) -> "Index":
        terms = tuple((variable, own * factor) for variable, own in self.terms)
        return Index(int(self.offset * factor + offset), terms)

    @property
    def ends(self) -> tuple[int, int]:
        """The least and the greatest position."""
        reaches = [(variable.length - 1) * factor for variable, factor in self.terms]
        low, high = sum(min(n, 0) for n in reaches), sum(max(n, 0) for n in reaches)
        return self.offset + low, self.offset + high


Indices = tuple[Index, ...]


class Cut(Exception):
    """A variable must become two, of which the second counts to `inner`. For 1, it is unrolled."""

    def __init__(self, variable: Variable, inner: int = 1) -> None:
        self.variable, self.inner = variable, inner


def variables_in(indices: Iterable[Index]) -> list[Variable]:
    return list(dict.fromkeys(variable for index in indices for variable, _ in index.terms))


def flat(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """The position in some neighbouring axes, taken as one."""
    offset, terms = 0, Counter[Variable]()
    for axis, index in enumerate(indices):
        own = index.scaled(math.prod(shape[axis + 1 :]))
        offset += own.offset
        terms.update(dict(own.terms))
    return Index(offset, tuple(terms.items()))


def _divided(index: Index, length: int) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    whole = tuple((x, factor // length) for x, factor in index.terms if not factor % length)
    rest = Index(index.offset, tuple(term for term in index.terms if term[1] % length))
    low, high = rest.ends
    if low // length == high // length:
        return Index(low // length, whole), rest.scaled(1, -(low // length) * length)
    variable, factor = max(rest.terms, key=lambda term: term[0].length * abs(term[1]))
    inner = length // abs(factor)
    splits = not length % factor and inner < variable.length and not variable.length % inner
    raise Cut(variable, inner if splits else 1)


def digits_of(index: Index) -> tuple[Variable, ...] | None:
    """The variables, slowest first, if the index counts up by one as they run."""
    terms, step = sorted(index.terms, key=lambda term: term[1]), 1
    for variable, factor in terms:
        if factor != step:
            return None
        step *= variable.length
    return tuple(variable for variable, _ in reversed(terms))


def groups(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements. None has length 1."""
    ours, theirs = ([i for i, n in enumerate(shape) if n != 1] for shape in (first, second))
    while ours:
        one, other = [ours.pop(0)], [theirs.pop(0)]
        while excess := math.prod(first[i] for i in one) - math.prod(second[i] for i in other):
            (other if excess > 0 else one).append((theirs if excess > 0 else ours).pop(0))
        yield one, other


def runs(step: Step, operand: Value, result: Value) -> list[tuple[list[int], list[int]]]:
    """Which axes of an operand become which of a result, in a map, a move or a rearrangement."""
    long = [axis for axis, length in enumerate(operand.shape) if length != 1]
    if step.name == "broadcast_in_dim":
        return [([i], [int(step.params["broadcast_dimensions"][i])]) for i in long]
    if step.name == "stack":
        return [([i], [i + (i >= step.params["axis"])]) for i in long]
    if step.name == "unstack":
        return [([i], [i - (i > step.params["axis"])]) for i in long if i != step.params["axis"]]
    if not step.rearranges:
        return [([i], [i]) for i in long if result.shape[i] != 1]
    is_permuted = step.name in ("transpose", "reshape")
    order = is_permuted and (step.params.get("permutation") or step.params.get("dimensions"))
    order = list(map(int, order or range(len(operand.shape))))
    found = groups([operand.shape[i] for i in order], result.shape)
    return [([order[i] for i in own], other) for own, other in found]


def before(step: Step, operand: Value, at: Indices) -> Indices:
    """Where the element of a map or a rearrangement comes from."""
    found = [Index()] * len(operand.shape)
    for own, other in runs(step, operand, step.result):
        index = flat([at[i] for i in other], [step.result.shape[i] for i in other])
        for axis in own[:0:-1]:
            index, found[axis] = _divided(index, operand.shape[axis])
        found[own[0]] = index
    return tuple(found)


class Source(NamedTuple):
    """An operand, and a position in it. It holds from the `first` `along` an axis on."""

    operand: Value
    at: Indices
    along: Index = Index()
    first: int = 0


def _with(at: Indices, axis: int, *indices: Index) -> Indices:
    return *at[:axis], *indices, *at[axis + 1 :]


def _unroll(index: Index) -> None:
    """Ask for a constant, if the variables are short enough."""
    if all(variable.length <= MOST_PARTS for variable, _ in index.terms) and index.terms:
        raise Cut(index.terms[0][0])


def _among(index: Index, pieces: Sequence[tuple[int, Value, Indices]]) -> list[Source]:
    """Those of some pieces, each with its length, that an index can reach."""
    ends = list(itertools.accumulate((length for length, *_ in pieces), initial=0))
    low, high = (min(max(end, 0), ends[-1] - 1) for end in index.ends)
    found = [
        Source(x, at, index, first)
        for (_, x, at), first, end in zip(pieces, ends, ends[1:], strict=False)
        if first <= high and low < end and first < end
    ]
    if found[1:]:
        _unroll(index)
    return found


def moved(step: Step, result: Value, at: Indices) -> list[Source]:
    """Where the element of a move other than `pad` comes from. The last source that holds wins."""
    params, x = step.params, step.operands[0]
    if step.name == "slice":
        strides = params["strides"] or [1] * len(at)
        return [Source(x, tuple(map(Index.scaled, at, strides, params["start_indices"])))]
    if step.name == "rev":
        turned = {i: at[i].scaled(-1, x.shape[i] - 1) for i in params["dimensions"]}
        return [Source(x, tuple(turned.get(i, index) for i, index in enumerate(at)))]
    if step.name == "tile":
        return [Source(x, tuple(_divided(*pair)[1] for pair in zip(at, x.shape, strict=True)))]
    axis = params["dimension" if step.name == "concatenate" else "axis"]
    if step.name == "unstack":
        return [Source(x, (*at[:axis], Index(step.results.index(result)), *at[axis:]))]
    if step.name == "split":
        first = sum(params["sizes"][: step.results.index(result)])
        return [Source(x, _with(at, axis, at[axis].scaled(1, first)))]
    if step.name == "stack":
        return _among(at[axis], [(1, y, _with(at, axis)) for y in step.operands])
    firsts = itertools.accumulate((y.shape[axis] for y in step.operands), initial=0)
    pieces = zip(step.operands, firsts, strict=False)
    return _among(
        at[axis], [(y.shape[axis], y, _with(at, axis, at[axis].scaled(1, -n))) for y, n in pieces]
    )


def padded(step: Step, at: Indices) -> tuple[Indices, list[tuple[Index, int]]] | None:
    """Where the element of a `pad` comes from, or None for padding.

    It is padding too unless each of some indices lies between 0 and a length.
    """
    found, tests = [], []
    configs = step.params["padding_config"]
    for index, length, (low, _, gap) in zip(at, step.operands[0].shape, configs, strict=True):
        index = index.scaled(1, -low)
        if gap:
            index, rest = _divided(index, int(gap) + 1)
            if rest.terms:
                raise Cut(rest.terms[0][0])
            if rest.offset:
                return None
        first, last = index.ends
        if last < 0 or first >= length:
            return None
        if first < 0 or last >= length:
            _unroll(index)
            tests.append((index, length))
        found.append(index)
    return tuple(found), tests
