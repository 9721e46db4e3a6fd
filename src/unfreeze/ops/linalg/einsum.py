"""Contractions over labelled axes, as matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Number, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.linalg.diagonals import diagonal
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import size
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims, reshape, transpose

__all__ = ["einsum", "tensordot"]

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_GUESSED_SIZE = 64


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def extent(self, label: str) -> Size:
        extent: Size = sizes_of(self.tensor)[self.labels.index(label)]
        return extent

    def size(self, *labels: str) -> Tensor:
        return size(self.tensor, [self.labels.index(label) for label in labels])

    def ordered(self, labels: Sequence[str]) -> Tensor:
        order = [self.labels.index(label) for label in labels]
        return self.tensor if order == sorted(order) else transpose(self.tensor, order)


def _labels(term: str, ndim: int | None, dotted: int = 0) -> list[str]:
    """A label for each axis. Those of an ellipsis are numbered from the right, as broadcasting aligns them."""
    if (match := _TERM.fullmatch(term)) is None:
        raise OpError(f"expected letters and at most one '...' for each tensor, got {term!r}")
    before, dots, after = match.groups()
    if ndim is not None:
        dotted = ndim - len(before + after)
    if dotted < 0 or (dotted and not dots):
        raise OpError(f"expected labels for all {len(before + after) + dotted} axes, got {term!r}")
    return [*before, *(f"...{number}" for number in reversed(range(dotted))), *after]


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(tensors):
        raise OpError(f"expected {len(texts)} operands for {equation!r}, got {len(tensors)}")
    terms = [_Term(tensor, _labels(text, rank(tensor))) for text, tensor in zip(texts, tensors, strict=True)]
    used = [label for term in terms for label in term.labels]
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    output = _labels(right, None, len({label for label in used if not label.isalpha()}))
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise OpError(f"expected output labels that the operands have, each once, got {right!r}")
    return terms, output


def _without_repeats(term: _Term) -> _Term:
    for first, second in itertools.combinations(range(len(term.labels)), 2):
        if (label := term.labels[first]) == term.labels[second]:
            extents = sizes_of(term.tensor)
            assumptions.require_equal(extents[first], extents[second], f"the sizes labelled {label!r}")
            rest = [other for axis, other in enumerate(term.labels) if axis not in (first, second)]
            return _without_repeats(_Term(diagonal(term.tensor, 0, first, second), [*rest, label]))
    return term


def _summed(term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return (
        _Term(reductions.sum(term.tensor, axes), [label for label in term.labels if label in needed]) if axes else term
    )


def _stretched(term: _Term, other: _Term, labels: Collection[str]) -> _Term:
    """`term` with those of these axes that have size 1 repeated to the size they have in `other`."""
    unsure = [label for label in labels if not assumptions.are_equal(term.extent(label), other.extent(label))]
    if not unsure:
        return term
    own = {label: term.size(label) for label in term.labels}
    wanted = own | {label: where(equal(own[label], 1), other.size(label), own[label]) for label in unsure}
    return _Term(broadcast_to(term.tensor, list(wanted.values())), term.labels)


def _product(x: _Term, y: _Term, needed: Collection[str]) -> _Term:
    x, y = _summed(x, {*needed, *y.labels}), _summed(y, {*needed, *x.labels})
    batch = [label for label in x.labels if label in y.labels and label in needed]
    inner = [label for label in x.labels if label not in needed]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        left = expand_dims(x.ordered([*batch, *rows]), range(-len(columns), 0))
        return _Term(left * expand_dims(y.ordered([*batch, *columns]), range(len(batch), len(batch + rows))), labels)

    def matrices(term: _Term, down: list[str], across: list[str]) -> Tensor:
        sizes = [*map(term.size, batch), term.size(*down), term.size(*across)]
        return reshape(term.ordered([*batch, *down, *across]), sizes)

    x, y = _stretched(x, y, inner), _stretched(y, x, inner)
    product = matrices(x, rows, inner) @ matrices(y, inner, columns)
    leading = [size(product, axis) for axis in range(len(batch))]
    return _Term(reshape(product, [*leading, *map(x.size, rows), *map(y.size, columns)]), labels)


def _contracted(terms: list[_Term], output: list[str]) -> Tensor:
    """Multiplies first the pair whose product is smallest."""
    guesses: dict[str, int] = {}
    for term in terms:
        for label in term.labels:
            extent = term.extent(label)
            guesses[label] = max(guesses.get(label, 1), extent if isinstance(extent, int) else _GUESSED_SIZE)
    for x, y in itertools.combinations(terms, 2):
        for label in (label for label in x.labels if label in y.labels):
            try:
                assumptions.broadcast_shapes([x.extent(label)], [y.extent(label)])
            except OpError:
                assumptions.require_equal(x.extent(label), y.extent(label), f"the sizes labelled {label!r}")

    def needed_after(pair: tuple[int, int]) -> set[str]:
        return {*output, *(label for number, term in enumerate(terms) if number not in pair for label in term.labels)}

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(
            guesses[label] for label in needed_after(pair) & {*terms[pair[0]].labels, *terms[pair[1]].labels}
        )

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        product = _product(terms[pair[0]], terms[pair[1]], needed_after(pair))
        terms = [product, *(term for number, term in enumerate(terms) if number not in pair)]
    return _summed(terms[0], output).ordered(output)


@composite(traits=Trait.CONTRACTS)
def einstein_sum(operands: Sequence[Number], equation: str) -> Tensor:
    """`einsum` with its operands first, as an op has them."""
    terms, output = _parse(equation, operands)
    return _contracted([_without_repeats(term) for term in terms], output)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sums of products in NumPy's notation, such as `"bij,bjk->bik"`, with ellipses and repeated labels."""
    return einstein_sum(operands, equation)


@composite(traits=Trait.CONTRACTS)
def tensordot(x: Number, y: Number, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """Sums products over a pair of lists of axes, or over the last `axes` of `x` and the first of `y`."""
    if (axes < 0) if isinstance(axes, int) else len(axes) != 2:
        raise OpError(f"expected axes to be a count or a pair, got {axes}")
    of_x, of_y = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    of_x, of_y = normalize_axes(of_x, rank(x)), normalize_axes(of_y, rank(y))
    assumptions.require_equal(len(of_x), len(of_y), "the numbers of axes of x and of y")
    left, right = [f"x{axis}" for axis in range(rank(x))], [f"y{axis}" for axis in range(rank(y))]
    for a, b in zip(of_x, of_y, strict=True):
        assumptions.require_equal(sizes_of(x)[a], sizes_of(y)[b], f"the sizes of axis {a} of x and axis {b} of y")
        right[b] = left[a]
    return _product(_Term(x, left), _Term(y, right), set(left) ^ set(right)).tensor
