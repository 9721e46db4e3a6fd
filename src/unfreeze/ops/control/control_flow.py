"""Branches, loops and sub-graphs, written as Python functions that may use outer variables freely."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.body import BodyGraph, close, trace_body
from unfreeze.core.boxes import Box, box, unbox
from unfreeze.core.coercion import find_trace
from unfreeze.core.dtypes import DType
from unfreeze.core.op import EagerTrace, owned
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Trace, Variable, stored_value, type_of
from unfreeze.ops.control.flow_nodes import call_node, cond_node, scan_node, settle, step_type, while_loop_node

__all__ = ["call", "cond", "scan", "while_loop"]


def _parts(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, tuple | list) else [values]


def _shaped_like(model: Any, parts: Sequence[Any]) -> Any:
    return None if model is None else tuple(parts) if isinstance(model, tuple | list) else parts[0]


def _data(item: Any, dtype: DType | None = None) -> Any:
    """A variable as it is, and anything else as an array or a list of tensors."""
    if isinstance(item, Variable | Box):
        return item
    try:
        if isinstance(item, list) and all(isinstance(part, np.ndarray) for part in item):
            return box(item, item[0].dtype if item else dtype or dtypes.FLOAT32, ("list",))
        return dtypes.as_array(item) if dtype is None else dtypes.convert(item, dtype)
    except ValueError as error:
        raise OpError(f"a value of a branch or loop: {error}") from None


def _type(item: Any) -> TensorType:
    return replace(type_of(item) if isinstance(item, Variable) else TensorType.of(item), contents=None)


def _variables(trace: Trace, items: Sequence[Any], like: Sequence[TensorType] = ()) -> list[Variable]:
    """Numbers and arrays take the dtype of their counterpart in `like`."""
    found = [_data(item, like[place].dtype if place < len(like) else None) for place, item in enumerate(items)]
    return [item if isinstance(item, Variable) else trace.literal(item) for item in found]


def _apply(op: Callable[..., Any], *operands: Any, **attributes: Any) -> Sequence[Any]:
    """Adds the node, or runs it if nothing is a variable."""
    *others, values = operands
    trace = find_trace(operands)
    results: Sequence[Any] = op(*others, _variables(trace or EagerTrace(), values), **attributes)
    return results if trace else [_value_of(result) for result in results]


def _value_of(variable: Variable) -> Any:
    return unbox(owned(stored_value(variable), [stored_value(variable)]))


def cond(predicate: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """`then(*operands)` if the bool `predicate` holds, else `otherwise(*operands)`. Only that branch runs.

    Both give a tensor or a tuple of tensors, with the same dtypes.
    """
    if not isinstance(predicate, Variable):
        if np.size(predicate) != 1 or np.asarray(predicate).dtype != bool:
            raise OpError(f"cond: expected the predicate to be one bool, got {predicate!r}")
        return (then if predicate else otherwise)(*operands)
    returned: list[Any] = []

    def branch(function: Callable[..., Any]) -> BodyGraph:
        def run(graph: BodyGraph) -> list[Variable]:
            returned.append(function(*operands))
            return []

        return trace_body(run, ())

    graphs = [branch(then), branch(otherwise)]
    for graph, own, other in zip(graphs, returned, reversed(returned), strict=True):
        pairs = zip(_parts(own), [*_parts(other), *[None] * len(_parts(own))], strict=False)
        items = [_data(item, twin.dtype if isinstance(twin, Variable) else None) for item, twin in pairs]
        graph.results = [graph.adopt(graph.lift(item)) for item in _variables(graph, items)]
    (first, second), outer = close(*graphs)
    return _shaped_like(returned[0], cond_node(predicate, outer, then=first, otherwise=second, captured=len(outer)))


def while_loop(
    condition: Callable[..., Any], body: Callable[..., Any], init: Any, *, max_iterations: int | None = None
) -> Any:
    """Replaces `values`, at first `init`, with `body(*values)` while `condition(*values)` holds; gives the last ones.

    `init` is a tensor or a tuple of tensors and tensor lists. They keep their dtypes, but their shapes may change.
    Running past `max_iterations` is an error. The functions may be traced more than once.
    """
    start = [_data(item) for item in _parts(init)]
    if not start:
        raise OpError("while_loop: expected at least one carried value")
    traced: list[BodyGraph] = []

    def step(types: list[TensorType]) -> list[TensorType]:
        traced.append(trace_body(lambda graph, *values: _variables(graph, _parts(body(*values)), types), types))
        return [type_of(result) for result in traced[-1].results]

    types = settle(list(map(_type, start)), step)
    test = trace_body(lambda graph, *values: _variables(graph, [condition(*values)]), types)
    (closed_test, closed_body), outer = close(test, traced[-1])
    attributes = {
        "condition": closed_test,
        "body": closed_body,
        "captured": len(outer),
        "max_iterations": max_iterations,
    }
    return _shaped_like(init, _apply(while_loop_node, [*start, *outer], **attributes))


def scan(
    function: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `carry, y = function(carry, x)` for each row `x` of `xs`, and gives the last carry and the stacked `y`.

    `init`, `xs` and `y` are each a tensor or a tuple of them; `init` and `y` may be None. The carry keeps its shapes.
    With `reverse` the rows are visited from the last, and each `y` stays at the place of its `x`.
    """
    start, sequences = ([_data(item) for item in _parts(values)] for values in (init, xs))
    if not sequences:
        raise OpError("scan: expected at least one sequence; use ops.arange(n) to count steps")
    types = [t.without_shape() if t.containers else t for t in map(_type, start)]
    outputs = None

    def step(graph: BodyGraph, *values: Variable) -> list[Variable]:
        nonlocal outputs
        result = function(_shaped_like(init, values[: len(start)]), _shaped_like(xs, values[len(start) :]))
        if not (isinstance(result, tuple | list) and len(result) == 2 and len(_parts(result[0])) == len(start)):
            raise OpError(f"scan: expected the function to give a pair: {len(start)} carried values, and the outputs")
        outputs = result[1]
        return _variables(graph, [*_parts(result[0]), *_parts(outputs)], types)

    (body,), outer = close(trace_body(step, [*types, *(step_type(_type(item)) for item in sequences)]))
    results = _apply(
        scan_node, [*start, *sequences, *outer], body=body, carried=len(start), captured=len(outer), reverse=reverse
    )
    return _shaped_like(init, results[: len(start)]), _shaped_like(outputs, results[len(start) :])


def call(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` as a single node that holds a sub-graph. It gives a tensor or a tuple of tensors."""
    returned = None

    def run(graph: BodyGraph) -> list[Variable]:
        nonlocal returned
        return _variables(graph, _parts(returned := function(*operands)))

    (body,), outer = close(trace_body(run, ()))
    return _shaped_like(returned, call_node(outer, body=body)) if outer else returned
