"""Finds the logits behind probabilities, however the softmax or sigmoid was spelled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, array_of, is_stored, producer, trace_of, type_of

KEEPS_VALUES = {"identity", "cast", "dropout_site"}
RESHAPES = {"reshape", "flatten", "squeeze", "expand_dims"}
PERMUTES = {"transpose", "moveaxis"}
SELECTS = {"slice", "take", "gather", "take_along_axis", "gather_nd"}
MOVES_VALUES = KEEPS_VALUES | RESHAPES | PERMUTES | SELECTS


@dataclass(frozen=True)
class Activation:
    kind: Literal["softmax", "log_softmax", "sigmoid"]
    logits: Variable
    axis: int | None = None
    """Counted from the end. None for a sigmoid, and for a softmax over several axes."""


def _made_by(x: Variable, *names: str) -> Node | None:
    node = producer(_plain(x))
    return node if node is not None and node.op.name in names else None


def _plain(x: Variable, also: Sequence[str] = ()) -> Variable:
    while producer(x) is not None and producer(x).op.name in ("identity", *also):
        x = producer(x).inputs[0]
    return x


def _is_number(x: Variable, number: float) -> bool:
    x = _plain(x, ["cast"])
    return x.kind == "constant" and is_stored(x) and array_of(x).size == 1 and bool(array_of(x).flat[0] == number)


def from_end(axis: Any, x: Variable) -> int | None:
    if isinstance(axis, tuple) and len(axis) == 1:
        axis = axis[0]
    if axis is None and x.shape is not None and len(x.shape) == 1:
        return -1
    if not isinstance(axis, int):
        return None
    return axis if axis < 0 else None if x.shape is None else axis - len(x.shape)


def _row_total(total: Variable, name: str, of: Variable) -> Node | None:
    """The reduction `name` of `of`, if `total` is that and lines up with its rows."""
    reduced = _plain(total, ["stop_gradient", "broadcast_to", *RESHAPES])
    node = _made_by(reduced, name)
    if node is None or _plain(node.inputs[0]) is not _plain(of):
        return None
    lined_up, axis = _plain(total, ["stop_gradient", "broadcast_to"]), from_end(node.attributes["axis"], of)
    if lined_up is reduced and node.attributes["keepdims"]:
        return node
    if axis is None or of.shape is None or lined_up.shape is None:
        return None
    wanted = list(of.shape)
    wanted[axis] = 1
    return node if [1] * (len(wanted) - len(lined_up.shape)) + list(lined_up.shape) == wanted else None


def _normalising(kind: Literal["softmax", "log_softmax"], x: Variable, reduction: Node) -> Activation:
    axis, shift = from_end(reduction.attributes["axis"], x), _made_by(x, "subtract")
    if shift and (peak := _row_total(shift.inputs[1], "max", shift.inputs[0])):
        x = shift.inputs[0] if from_end(peak.attributes["axis"], x) == axis else x
    return Activation(kind, x, axis)


def _quotient(node: Node) -> tuple[Variable | None, Variable] | None:
    """The numerator, which is None for 1, and the denominator."""
    if node.op.name == "reciprocal":
        return None, node.inputs[0]
    if node.op.name == "divide":
        return None if _is_number(node.inputs[0], 1) else node.inputs[0], node.inputs[1]
    for a, b in (node.inputs, node.inputs[::-1]) if node.op.name == "multiply" else ():
        if (inverse := _made_by(b, "reciprocal", "divide")) and (parts := _quotient(inverse)) and parts[0] is None:
            return a, parts[1]
    return None


def _negated(x: Variable) -> Variable | None:
    if node := _made_by(x, "negative"):
        return node.inputs[0]
    pairs = (node.inputs, node.inputs[::-1]) if (node := _made_by(x, "multiply")) else ()
    return next((a for a, b in pairs if _is_number(b, -1)), None)


def _as_quotient(above: Variable | None, below: Variable) -> Activation | None:
    power = None if above is None else _made_by(above, "exp")
    if above is not None and power and (total := _row_total(below, "sum", above)):
        return _normalising("softmax", power.inputs[0], total)
    for one, other in (node.inputs, node.inputs[::-1]) if (node := _made_by(below, "add")) else ():
        if _is_number(one, 1) and (term := _made_by(other, "exp")):
            x = _negated(term.inputs[0]) if above is None else term.inputs[0] if term is power else None
            return None if x is None else Activation("sigmoid", x)
    return None


def _as_difference(x: Variable, offset: Variable) -> Activation | None:
    if total := _row_total(offset, "logsumexp", x):
        return _normalising("log_softmax", x, total)
    if log := _made_by(offset, "log"):
        total = _made_by(_plain(log.inputs[0], list(RESHAPES)), "sum")
        power = total and _made_by(total.inputs[0], "exp")
        if (
            total
            and power
            and _plain(power.inputs[0]) is _plain(x)
            and _row_total(log.inputs[0], "sum", *power.outputs)
        ):
            return _normalising("log_softmax", x, total)
    return None


def activation_of(result: Variable) -> Activation | None:
    """The activation whose last step makes `result`."""
    if (node := producer(result)) is None:
        return None
    name: Any = node.op.name
    if name in ("softmax", "log_softmax"):
        return Activation(name, node.inputs[0], from_end(node.attributes["axis"], result))
    if name == "sigmoid":
        return Activation(name, node.inputs[0])
    if name in ("log", "exp"):
        source = _plain(node.inputs[0])
        inner = None if _made_by(source, "log", "exp") else activation_of(source)
        if inner and inner.kind == ("softmax" if name == "log" else "log_softmax"):
            return Activation("log_softmax" if name == "log" else "softmax", inner.logits, inner.axis)
    if name == "subtract":
        return _as_difference(*node.inputs)
    return _as_quotient(*parts) if (parts := _quotient(node)) else None


def axis_after(node: Node, axis: int | None) -> int | None:
    """Where an axis of the first input is in the result, if it gets there whole. Both count from the end."""
    name, before, after = node.op.name, type_of(node.inputs[0]).sizes, type_of(node.outputs[0]).sizes
    if axis is None or name in KEEPS_VALUES:
        return axis
    if before is None or after is None:
        return None
    if name in PERMUTES:
        # The op itself shows what it does, on a stand-in whose sizes tell its axes apart.
        marked = type_of(node.inputs[0]).with_shape(range(2, len(before) + 2))
        return node.op.infer((marked,), node.attributes)[0].shape.index(marked.shape[axis]) - len(after)
    if name == "take" and from_end(node.attributes["axis"], node.inputs[0]) == axis:
        return None
    places = [place - len(after) for place, size in enumerate(after) if size == before[axis]]
    if name in RESHAPES:
        behind: Any = math.prod(before[axis:])
        return next((place for place in places if math.prod(after[place:]) == behind), None)
    return next((place for place in (axis, axis + len(before) - len(after)) if place in places), None)


def final_activation(variable: Variable) -> tuple[Activation, list[Node], int | None] | None:
    """The final activation, the nodes that pass its result on, and where they leave its axis."""
    path: list[Node] = []
    while (found := activation_of(variable)) is None:
        node = producer(variable)
        if node is None or node.op.name not in MOVES_VALUES or not dtypes.is_float(variable.dtype):
            return None
        path.insert(0, node)
        variable = node.inputs[0]
    axis = found.axis
    for node in path:
        axis = axis_after(node, axis)
        if axis is None and found.kind != "sigmoid" and node.op.name in SELECTS:
            return None  # some of a softmax's classes say nothing without the others
    return found, path, axis


def _passed_on(x: Variable, path: Sequence[Node], like: Variable) -> Variable:
    """`x` after the nodes of `path`, which give it the type of `like`."""
    path = [node for node in path if node.op.name != "identity"]
    if all(node.op.name in KEEPS_VALUES | RESHAPES for node in path):
        earlier = x
        while type_of(earlier) != type_of(like) and (node := _made_by(earlier, *KEEPS_VALUES, *RESHAPES)):
            earlier = node.inputs[0]
        if type_of(earlier) == type_of(like) and (like.shape is not None or not path):
            return earlier
    for node in path:
        (x,) = trace_of(x).apply(node.op, (x, *node.operands[1:]), node.attributes)
    if path and isinstance(trace_of(x), GraphData):
        trace_of(x).cut_loose.add(x)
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
