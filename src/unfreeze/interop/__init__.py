"""A graph as one part of a model that PyTorch or JAX trains. It runs on our engine, and shares their arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unfreeze.api.graph import Graph, Keys
from unfreeze.engine.choice import Engine
from unfreeze.interop.bridge import Bridge

__all__ = ["to_jax", "to_torch"]


def to_torch(graph: Graph, outputs: Keys | None = None, *, engine: Engine = "auto") -> Any:
    """A `torch.nn.Module` whose parameters are copies of `graph.parameters`, under their names.

    It takes the inputs by position or name, and gives a tensor, or a tuple for several `outputs`. Its method
    `write_back()` copies the parameters into the graph. Later changes to the graph do not reach the module.
    """
    from unfreeze.interop.torch_layer import GraphModule

    return GraphModule(Bridge(graph, outputs, engine))


def to_jax(
    graph: Graph, outputs: Keys | None = None, *, engine: Engine = "auto"
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A pure `function(parameters, *inputs, **inputs)`, and copies of `graph.parameters` to call it with.

    It gives an array, or a tuple for several `outputs`. Later changes to the graph do not reach the function.
    """
    from unfreeze.interop.jax_function import function_of

    return function_of(Bridge(graph, outputs, engine))
