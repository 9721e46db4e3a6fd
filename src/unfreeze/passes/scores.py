"""Finds the logits behind probabilities, however the softmax or sigmoid was spelled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from unfreeze import ops
from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, producer, rank, trace_of, type_of
from unfreeze.ops.quantized.quantization import dequantize, quantize, straight_through
from unfreeze.passes.matching import Either, Kind, Pattern, made_by, match, number, source_of

MOVES_VALUES = Trait.KEEPS_VALUES | Trait.RESHAPES | Trait.PERMUTES | Trait.SELECTS
_KEEPS_ORDER = Trait.KEEPS_VALUES | Trait.RESHAPES


@dataclass(frozen=True)
class Activation:
    kind: Literal["softmax", "log_softmax", "sigmoid"]
    logits: Variable
    axis: int | None = None
    """Counted from the end. None for a sigmoid, and for a softmax over several axes."""


def _op(kind: Kind, *operands: Pattern | Either, name: str | None = None) -> Pattern:
    return Pattern(kind, operands, name, through=ops.identity)


def _inverse(x: Pattern) -> Either:
    return Either(_op(ops.reciprocal, x), _op(ops.divide, number(1), x))


def _quotient(above: Pattern, below: Pattern) -> Either:
    return Either(_op(ops.divide, above, below), _op(ops.multiply, above, _inverse(below)))


_X, _TOTAL = Pattern(name="x"), Pattern(name="total")
_POWER = _op(ops.exp, _X, name="power")
_NEGATED = Either(_op(ops.negative, _X), _op(ops.multiply, _X, number(-1)))
_SIGMOID = Either(
    _inverse(_op(ops.add, number(1), _op(ops.exp, _NEGATED))), _quotient(_POWER, _op(ops.add, number(1), _POWER))
)
_SOFTMAX = _quotient(_POWER, _TOTAL)
_ROUNDED = Pattern(dequantize, [Pattern(straight_through, [Pattern(quantize, [_X], through=Trait.FORWARDS)])])
_LOG_OF_TOTAL = _op(ops.log, _TOTAL)
_SUM_OF_POWERS = Pattern(ops.sum, [_POWER], through=(ops.identity, Trait.RESHAPES))


def _plain(x: Variable, *also: Kind) -> Variable:
    return source_of(x, (ops.identity, *also))


def from_end(axis: Any, x: Variable) -> int | None:
    if isinstance(axis, tuple) and len(axis) == 1:
        axis = axis[0]
    if axis is None and x.shape is not None and len(x.shape) == 1:
        return -1
    if not isinstance(axis, int):
        return None
    return axis if axis < 0 else None if x.shape is None else axis - len(x.shape)


def _row_total(total: Variable, kind: Kind, of: Variable) -> Node | None:
    """The reduction `kind` of `of`, if `total` is that and lines up with its rows."""
    reduced = _plain(total, ops.stop_gradient, ops.broadcast_to, Trait.RESHAPES)
    node = made_by(reduced, kind)
    if node is None or _plain(node.inputs[0]) is not _plain(of):
        return None
    lined_up, axis = _plain(total, ops.stop_gradient, ops.broadcast_to), from_end(node.attributes["axis"], of)
    if lined_up is reduced and node.attributes["keepdims"]:
        return node
    if axis is None or of.shape is None or lined_up.shape is None:
        return None
    wanted = list(of.shape)
    wanted[axis] = 1
    return node if [1] * (len(wanted) - len(lined_up.shape)) + list(lined_up.shape) == wanted else None


def _normalising(kind: Literal["softmax", "log_softmax"], x: Variable, reduction: Node) -> Activation:
    axis, shift = from_end(reduction.attributes["axis"], x), made_by(x, ops.subtract, ops.identity)
    if shift and (peak := _row_total(shift.inputs[1], ops.max, shift.inputs[0])):
        x = shift.inputs[0] if from_end(peak.attributes["axis"], x) == axis else x
    return Activation(kind, x, axis)


def _as_quotient(result: Variable) -> Activation | None:
    for found in _SOFTMAX.matches(result):
        if total := _row_total(found["total"], ops.sum, found["power"]):
            return _normalising("softmax", found["x"], total)
    return None if (sigmoid := match(_SIGMOID, result)) is None else Activation("sigmoid", sigmoid["x"])


def _as_difference(x: Variable, offset: Variable) -> Activation | None:
    if total := _row_total(offset, ops.logsumexp, x):
        return _normalising("log_softmax", x, total)
    log = match(_LOG_OF_TOTAL, offset)
    terms = log and match(_SUM_OF_POWERS, log["total"])
    if log and terms and _plain(terms["x"]) is _plain(x):
        total = _row_total(log["total"], ops.sum, terms["power"])
    return None if total is None else _normalising("log_softmax", x, total)


def activation_of(result: Variable) -> Activation | None:
    """The activation whose last step makes `result`."""
    if (node := producer(result)) is None or node.op is ops.identity:
        return None
    name: Any = node.op.name
    if name in ("softmax", "log_softmax"):
        return Activation(name, node.inputs[0], from_end(node.attributes["axis"], result))
    if name == "sigmoid":
        return Activation(name, node.inputs[0])
    if name in ("log", "exp"):
        source = _plain(node.inputs[0])
        inner = None if made_by(source, (ops.log, ops.exp)) else activation_of(source)
        if inner and inner.kind == ("softmax" if name == "log" else "log_softmax"):
            return Activation("log_softmax" if name == "log" else "softmax", inner.logits, inner.axis)
    return _as_difference(*node.inputs) if name == "subtract" else _as_quotient(result)


def permutation(node: Node) -> list[int]:
    """For each axis of the result, the axis of the operand that it was."""
    # The op itself shows what it does, on a stand-in whose sizes tell its axes apart.
    marked = type_of(node.inputs[0]).with_shape(range(2, rank(node.inputs[0]) + 2))
    return [marked.shape.index(size) for size in node.op.infer((marked,), node.attributes)[0].shape]


def axis_after(node: Node, axis: int | None) -> int | None:
    """Where an axis of the first input is in the result, if it gets there whole. Both count from the end."""
    name, before, after = node.op.name, type_of(node.inputs[0]).sizes, type_of(node.outputs[0]).sizes
    if axis is None or node.op.has(Trait.KEEPS_VALUES):
        return axis
    if before is None or after is None:
        return None
    if node.op.has(Trait.PERMUTES):
        return permutation(node).index(len(before) + axis) - len(after)
    if name == "take" and from_end(node.attributes["axis"], node.inputs[0]) == axis:
        return None
    places = [place - len(after) for place, size in enumerate(after) if size == before[axis]]
    if node.op.has(Trait.RESHAPES):
        behind: Any = math.prod(before[axis:])
        return next((place for place in places if math.prod(after[place:]) == behind), None)
    return next((place for place in (axis, axis + len(before) - len(after)) if place in places), None)


def before_rounding(x: Variable) -> Variable:
    """What was quantised, if `x` is only that dequantised again; or else `x`."""
    found = match(_ROUNDED, x)
    return found["x"] if found and found["x"].shape == x.shape and found["x"].dtype == x.dtype else x


def final_activation(variable: Variable) -> tuple[Activation, list[Node], int | None] | None:
    """The final activation, the nodes that pass its result on, and where they leave its axis."""
    path: list[Node] = []
    while (found := activation_of(variable)) is None:
        node = producer(variable)
        if (exact := before_rounding(variable)) is not variable:
            variable = exact
            continue
        if node is None or not node.op.has(MOVES_VALUES) or not dtypes.is_float(variable.dtype):
            return None
        path.insert(0, node)
        variable = node.inputs[0]
    axis = found.axis
    for node in path:
        axis = axis_after(node, axis)
        if axis is None and found.kind != "sigmoid" and node.op.has(Trait.SELECTS):
            return None  # some of a softmax's classes say nothing without the others
    return found, path, axis


def _passed_on(x: Variable, path: Sequence[Node], like: Variable) -> Variable:
    """`x` after the nodes of `path`, which give it the type of `like`."""
    path = [node for node in path if node.op.name != "identity"]
    if all(node.op.has(_KEEPS_ORDER) for node in path):
        earlier = x
        while type_of(earlier) != type_of(like) and (node := made_by(earlier, _KEEPS_ORDER, ops.identity)):
            earlier = node.inputs[0]
        if type_of(earlier) == type_of(like) and (like.shape is not None or not path):
            return earlier
    for node in path:
        (x,) = trace_of(x).apply(node.op, (x, *node.operands[1:]), node.attributes)
    if path and isinstance(graph := trace_of(x), GraphData):
        graph.cut_loose.add(x)
    return x


def logits(variable: Variable) -> Variable:
    """The value in front of the softmax, log-softmax or sigmoid that `variable` ends in, or else `variable` itself.

    Identities, casts, reshapes, transposes and selections of rows may follow the activation, which may be written out
    in simpler ops. The result has the shape and dtype of `variable`.
    """
    if not isinstance(variable, Variable):
        raise GraphError(f"expected a variable, such as graph.outputs[0], got {variable!r}")
    found = final_activation(variable)
    return variable if found is None else _passed_on(found[0].logits, found[1], variable)


def undone(scores: Any, kind: Literal["softmax", "sigmoid"], axis: Any = None) -> Any:
    """The logits of `scores` if it comes from this very activation, along this `axis`; otherwise `scores`."""
    if not isinstance(scores, Variable) or (found := final_activation(scores)) is None or found[0].kind != kind:
        return scores
    if kind == "softmax" and (found[2] is None or found[2] != from_end(axis, scores)):
        return scores
    return _passed_on(found[0].logits, found[1], scores)
