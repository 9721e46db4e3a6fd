"""Gradients as variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast, overload

from unfreeze._util.errors import GradientError
from unfreeze.autodiff import reverse
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Derivation
from unfreeze.core.residency import Lent
from unfreeze.core.variable import Variable, graph_of
from unfreeze.core.walk import nodes_between


def as_list(items: Any) -> list[Any]:
    """A single name or variable counts as a list of one."""
    return [items] if isinstance(items, str | Variable) else list(items)


def check_request(of: Sequence[Variable], wrt: Sequence[Variable], cotangents: Any) -> list[Any]:
    """One cotangent or None for each of `of`."""
    if not of:
        raise GradientError("expected at least one variable to differentiate")
    reverse.require_differentiable(of, "of")
    reverse.require_differentiable(wrt, "wrt")
    if cotangents is None:
        return [None] * len(of)
    given = list(cotangents) if isinstance(cotangents, list | tuple) else [cotangents]
    if len(given) != len(of):
        raise GradientError(
            f"expected a list with one cotangent for each of the {len(of)} variables in of, got {len(given)}"
        )
    return given


def cotangent_array(data: Any, output: Variable, what: str = "cotangent") -> Array:
    if isinstance(data, Lent) and data.dtype == output.dtype:
        return cast(Array, data)
    try:
        return dtypes.convert(data, output.dtype)
    except ValueError as error:
        raise GradientError(f"the {what} of {output.name!r}: {error}") from None


@overload
def grad(of: Variable | Sequence[Variable | str], wrt: Variable | str, cotangents: Any = None) -> Variable: ...  # type: ignore[overload-overlap]
@overload
def grad(
    of: Variable | str | Sequence[Variable | str], wrt: Sequence[Variable | str], cotangents: Any = None
) -> list[Variable]: ...
def grad(of: Any, wrt: Any, cotangents: Any = None) -> Variable | list[Variable]:
    """Adds the gradients of `of` with respect to `wrt` to their graph. Returns one for one, and a list for a list.

    `cotangents` holds an array or variable shaped like each of `of`; without it, the outputs are summed.
    A variable that `of` does not depend on gets zeros.
    """
    outputs, inputs = find_request(of, wrt)
    given = check_request(outputs, inputs, cotangents)
    with deriving(outputs, inputs):
        results = reverse.gradients(outputs, inputs, as_seeds(given, outputs, "cotangent"))
    return results[0] if isinstance(wrt, Variable | str) else results


def find_request(of: Any, wrt: Any) -> tuple[list[Variable], list[Variable]]:
    outputs, inputs = as_list(of), as_list(wrt)
    anchor = next((item for item in (*outputs, *inputs) if isinstance(item, Variable)), None)
    if anchor is None:
        raise GradientError("expected at least one variable, as names alone do not tell the graph")
    return list(map(graph_of(anchor).find, outputs)), list(map(graph_of(anchor).find, inputs))


def as_seeds(given: Sequence[Any], variables: Sequence[Variable], what: str) -> list[Variable | None]:
    """Arrays, names and variables as variables with the dtypes of `variables`. None stays."""
    seeds = []
    for variable, seed in zip(variables, given, strict=True):
        if isinstance(seed, Variable | str):
            seed = graph_of(variable).find(seed)
            if seed.dtype != variable.dtype:
                raise GradientError(f"the {what} of {variable.name!r}: expected {variable.dtype}, got {seed!r}")
        elif seed is not None:
            seed = graph_of(variable).literal(cotangent_array(seed, variable, what))
        seeds.append(seed)
    return seeds


@contextmanager
def deriving(of: Sequence[Variable], wrt: Sequence[Variable]) -> Iterator[None]:
    """Records the nodes added meanwhile as derivatives, so that no edit can leave them stale."""
    graph = graph_of(of[0])
    first = len(graph.nodes)
    with graph.undoing_on_error():
        yield
    added, sources = set(graph.nodes[first:]), set(nodes_between((), of))
    for earlier in graph.derivations:
        if not earlier.nodes.isdisjoint(sources):
            earlier.nodes |= added
    graph.derivations.append(Derivation(added, sources, set(wrt)))
