"""Jacobians and their products with vectors, as variables. All are built from reverse mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import GradientError
from unfreeze.api.differentiation import as_seeds, check_request, deriving, find_request
from unfreeze.autodiff import reverse
from unfreeze.core.variable import Variable, graph_of


def _like(request: Any, results: list[Variable]) -> Any:
    return results[0] if isinstance(request, Variable | str) else results


def _tangents(given: Any, wrt: Any, inputs: Sequence[Variable]) -> list[Variable | None]:
    listed = isinstance(given, list | tuple) and not isinstance(wrt, Variable | str)
    items = list(given) if listed else [given]
    if len(items) != len(inputs) or any(item is None for item in items):
        raise GradientError(f"expected one tangent for each of the {len(inputs)} variables in wrt")
    return as_seeds(items, inputs, "tangent")


def jvp(of: Any, wrt: Any, tangents: Any) -> Any:
    """How `of` changes as `wrt` moves along `tangents`: one variable shaped like each of `of`.

    `tangents` holds an array or variable shaped like each of `wrt`. Returns one for one, and a list for a list.
    """
    outputs, inputs = find_request(of, wrt)
    check_request(outputs, inputs, None)
    results: list[Variable] = []
    with deriving(outputs, inputs), graph_of(outputs[0]).keeping_only(results):
        # A gradient is linear in its cotangent, so differentiating it by that transposes it, whatever the value.
        cotangents = [ops.zeros_like(output) for output in outputs]
        pulled_back = reverse.gradients(outputs, inputs, cotangents)
        results.extend(reverse.gradients(pulled_back, cotangents, _tangents(tangents, wrt, inputs)))
    return _like(of, results)


def hvp(of: Any, wrt: Any, tangents: Any) -> Any:
    """The Hessian of the sum of `of`, times `tangents`: one variable shaped like each of `wrt`."""
    outputs, inputs = find_request(of, wrt)
    ones = check_request(outputs, inputs, None)
    results: list[Variable] = []
    with deriving(outputs, inputs), graph_of(outputs[0]).keeping_only(results):
        slopes = reverse.gradients(outputs, inputs, ones)
        results.extend(reverse.gradients(slopes, inputs, _tangents(tangents, wrt, inputs)))
    return _like(wrt, results)


def jacobian(of: Variable | str, wrt: Any) -> Any:
    """The derivative of each element of `of` by each of `wrt`, with shape `of.shape + wrt.shape`.

    It runs one backward pass for each element of `of`. Returns one for one, and a list for a list.
    """
    if not isinstance(of, Variable | str):
        raise GradientError(f"expected one variable to differentiate, got {type(of).__name__}")
    (output,), inputs = find_request(of, wrt)
    check_request([output], inputs, None)
    graph = graph_of(output)
    results: list[Variable] = []
    with deriving([output], inputs), graph.keeping_only(results):
        positions = ops.iota(ops.size(output))
        grid = ops.reshape(positions, ops.shape(output))

        def row(carry: Variable, position: Variable) -> tuple[Variable, tuple[Variable, ...]]:
            found = reverse.backpropagate([(output, ops.cast(ops.equal(grid, position), output.dtype))], inputs)
            return carry, tuple(found[item] if item in found else ops.zeros_like(item) for item in inputs)

        _, stacks = ops.scan(row, ops.size(output), positions)
        for stack, item in zip(stacks, inputs, strict=True):
            results.append(ops.reshape(stack, ops.concatenate([ops.shape(output), ops.shape(item)])))
    graph.relies_on_ranks = True
    return _like(wrt, results)
