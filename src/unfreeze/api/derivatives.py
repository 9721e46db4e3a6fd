"""Jacobians and their products with vectors, as variables. All are built from reverse mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import GradientError
from unfreeze.api.differentiation import as_seeds, check_request, deriving, find_request
from unfreeze.autodiff import reverse
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable, graph_of, rank, type_of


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


def _require_one_batch(output: Variable, inputs: Sequence[Variable]) -> None:
    for item in inputs:
        batches: list[Any] = [(type_of(x).sizes or (None,))[0] for x in (output, item)]
        if None in batches or item.kind == "parameter" or assumptions.are_equal(*batches) is False:
            raise GradientError(
                f"expected {output.name!r} and {item.name!r} to start with the same batch axis, got shapes "
                f"{output.shape} and {item.shape}; leave out per_example"
            )


def jacobian(of: Variable | str, wrt: Any, *, per_example: bool = False) -> Any:
    """The derivative of each element of `of` by each of `wrt`, with shape `of.shape + wrt.shape`.

    It runs one backward pass for each element of `of`. Returns one for one, and a list for a list.
    `per_example` is for a batch along the first axis of both, whose examples do not affect each other. It gives each
    example its own Jacobian, with shape `of.shape + wrt.shape[1:]`, in the passes that one example takes.
    """
    if not isinstance(of, Variable | str):
        raise GradientError(f"expected one variable to differentiate, got {type(of).__name__}")
    (output,), inputs = find_request(of, wrt)
    check_request([output], inputs, None)
    if per_example:
        _require_one_batch(output, inputs)
    graph = graph_of(output)
    results: list[Variable] = []
    with deriving([output], inputs), graph.keeping_only(results):
        own = ops.shape(output)[1:] if per_example else ops.shape(output)
        positions = ops.iota(ops.size(output, range(1, rank(output))) if per_example else ops.size(output))
        grid = ops.broadcast_to(ops.reshape(positions, own), ops.shape(output))

        def row(carry: Variable, position: Variable) -> tuple[Variable, tuple[Variable, ...]]:
            found = reverse.backpropagate([(output, ops.cast(ops.equal(grid, position), output.dtype))], inputs)
            return carry, tuple(found[item] if item in found else ops.zeros_like(item) for item in inputs)

        _, stacks = ops.scan(row, ops.size(output), positions)
        for stack, item in zip(stacks, inputs, strict=True):
            by_position = ops.moveaxis(stack, 0, 1) if per_example else stack
            across = ops.shape(item)[1:] if per_example else ops.shape(item)
            results.append(ops.reshape(by_position, ops.concatenate([ops.shape(output), across])))
    graph.relies_on_ranks = True
    return _like(wrt, results)
