"""What PyTorch and JAX both need of a graph: its inputs in order, and a pure function of them and its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from unfreeze._util.errors import FeedError, GraphError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, Keys, data_of, find_all
from unfreeze.core import sizes
from unfreeze.core.feeds import check_shapes
from unfreeze.core.types import TensorType
from unfreeze.core.variable import type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.engine.choice import Engine, require_engine
from unfreeze.interop.functions import Function, Shapes, registered
from unfreeze.passes.copying import copy_between


class Bridge:
    """The arguments of its functions are the inputs, the parameters, and a seed if the graph draws random numbers."""

    def __init__(self, graph: Graph, outputs: Keys | None, engine: Engine) -> None:
        require_engine(engine)
        counter, results = data_of(graph).run_counter, find_all(graph, outputs)
        if not results:
            raise GraphError("the graph has no outputs; name some with outputs=")
        read = set(leaves(nodes_between((), results), results))
        inputs = [item for item in graph.inputs if item in read]
        parameters = [item for item in graph.parameters.values() if item in read]
        if odd := [item.name for item in (*inputs, *results) if not type_of(item).is_plain]:
            raise GraphError(f"a tensor cannot hold the strings or lists in {listed(odd)}; cut them off with extract")
        self.graph, self._engine = graph, engine
        self.declared = tuple(item.name for item in graph.inputs)
        self.inputs, self.parameters = tuple(x.name for x in inputs), tuple(x.name for x in parameters)
        self.is_random = counter is not None and counter in read
        sources = [*inputs, *parameters, *([counter] if counter is not None and self.is_random else [])]
        _, twins = copy_between({item: type_of(item) for item in sources}, results)
        self._sources, self._results = [twins[item] for item in sources], [twins[item] for item in results]
        self._output_names = [item.name for item in results]
        self._functions: dict[tuple[int, ...], Function] = {}
        self.dtypes = [item.dtype for item in sources]
        self.key = registered(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Bridge, (self.graph, self._output_names, self._engine)

    def name_of(self, place: int) -> str:
        return self._sources[place].name

    def function_for(self, shapes: Shapes) -> Function:
        """Raises unless the graph takes arguments of these shapes."""
        check_shapes({x: np.broadcast_to(False, shape) for x, shape in zip(self._sources, shapes, strict=True)})
        ranks = tuple(map(len, shapes))
        if ranks not in self._functions:
            types = {
                item: TensorType(item.dtype, type_of(item).sizes or tuple(sizes.symbol() for _ in range(rank)))
                for item, rank in zip(self._sources, ranks, strict=True)
            }
            _, twins = copy_between(types, self._results)
            inputs, outputs = ([twins[item] for item in side] for side in (self._sources, self._results))
            self._functions.setdefault(ranks, Function(inputs, outputs, self._engine))
        return self._functions[ranks]


def in_order(
    declared: Sequence[str], needed: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    """The values of the `needed` inputs. Those that are `declared` and never read may be given too."""
    order = needed if len(args) + len(named) <= len(needed) and all(name in needed for name in named) else declared
    if len(args) > len(order):
        raise FeedError(f"expected the inputs {list(needed)}, got {len(args)} values")
    given = dict(zip(order, args, strict=False))
    for name, value in named.items():
        if name not in declared or name in given:
            cause = "is given twice" if name in given else "is no input"
            raise FeedError(f"{name!r} {cause}; the inputs are {list(needed)}")
        given[name] = value
    missing = [name for name in needed if name not in given]
    if missing:
        raise FeedError(f"missing the inputs {missing}; give them by position or by name")
    return [given[name] for name in needed]
