"""The code of a reduction: along a row with vectors of its own, or in each lane of the loop around it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from unfreeze.core import dtypes
from unfreeze.engine.compiler.ir.loops import Apply, Counter, Reduce
from unfreeze.engine.cpu.codegen import arithmetic, words
from unfreeze.engine.cpu.codegen.builder import Register, constant, integer, scalar_type

if TYPE_CHECKING:
    from unfreeze.engine.cpu.codegen.emitter import Emitter


_SHORT_REDUCTION = 64
_UNROLLED_REDUCTION = 9
_UNROLLED_PRODUCTS = 25


def _window_of_products(emitter: Emitter, counters: Sequence[Counter], term: Apply) -> Register:
    """What a depthwise convolution of integers adds up."""
    terms = []
    for point in itertools.product(*(range(counter.extent) for counter in counters)):  # type: ignore[arg-type]
        with emitter.scope():
            emitter.bind(zip(counters, map(integer, point), strict=True))
            terms.append((emitter.expr(term.args[0]), emitter.expr(term.args[1])))
    return words.sum_of_products(emitter.code, emitter.target, terms)


def emit_reduction(emitter: Emitter, reduction: Reduce) -> Register:
    term, is_window = reduction.term, reduction.terms in range(1, _UNROLLED_PRODUCTS + 1)
    if is_window and reduction.function == "add" and isinstance(term, Apply) and term.function == "multiply_wide":
        return _window_of_products(emitter, reduction.counters, term)
    code, function, last = emitter.code, reduction.function, reduction.counters[-1]
    is_short = isinstance(reduction.terms, int) and 0 < reduction.terms <= _SHORT_REDUCTION
    widens = function == "add" and dtypes.is_float(reduction.dtype) and not is_short
    dtype = dtypes.FLOAT64 if widens else reduction.dtype
    scalar = scalar_type(dtype)
    neutral = reduction.neutral.value
    along_row = emitter.vector.lanes == 1 and not (isinstance(last.extent, int) and last.extent < emitter.native_lanes)
    lanes = 2 * emitter.native_lanes if along_row else emitter.vector.lanes  # two vectors overlap their additions
    total = code.variable(constant(scalar, neutral, lanes))

    def combine(x: Register, y: Register) -> Register:
        return emitter.applied(lambda *terms: Apply(dtype, function, terms), dtype, x, y)

    def accumulate() -> None:
        term = arithmetic.cast(code, emitter.expr(reduction.term), reduction.dtype, dtype)
        if along_row and emitter.vector.mask is not None:
            term = code.select(emitter.vector.mask, term, constant(scalar, neutral, lanes))
        code.store(combine(code.load(scalar, lanes, total), term), total)

    def nest(counters: Sequence[Counter]) -> None:
        extents: list[Any] = [counter.extent for counter in counters]  # numbers, if it is short
        if is_short and not along_row and math.prod(extents) <= _UNROLLED_REDUCTION:
            for point in itertools.product(*map(range, extents)):
                with emitter.scope():  # the window's index arithmetic folds away
                    emitter.bind(zip(counters, map(integer, point), strict=True))
                    accumulate()
        elif len(counters) > 1:
            emitter.loop(counters[0], 0, extents[0], 1, lambda: nest(counters[1:]))
        else:
            emitter.loop(last, 0, last.extent, lanes if along_row else 1, accumulate, narrow_tail=False)

    nest(reduction.counters)
    result = code.load(scalar, lanes, total)
    while along_row and result.lanes > 1:
        half = result.lanes // 2
        result = combine(*(code.shuffle(result, range(start, start + half)) for start in (0, half)))
    return arithmetic.cast(code, result, dtype, reduction.dtype)
