"""Takes a call of `Graph.run` that is just like an earlier one straight to its machine code.

Checking the feeds and finding the plan take several times longer than a small model does.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from unfreeze.api.execution import Prepared
from unfreeze.core import dtypes, residency
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable

_KEPT_CALLS = 8


class Repeats:
    def __init__(self, graph: GraphData) -> None:
        self._graph = graph
        self._calls: dict[Hashable, Callable[[Sequence[Array]], list[Array]]] = {}
        self._latest: tuple[Hashable, ...] = ()

    def request(self, feeds: Any, outputs: Sequence[Any], engine: str) -> Hashable:
        """All that the checks of a call depend on, or None if that is not plain to see."""
        if type(feeds) is not dict or engine == "reference" or residency.mirrors:
            return None
        find = self._graph.variables.get
        try:
            parts: list[Any] = [engine, self._graph.revision, len(feeds)]
            for key, array in feeds.items():
                if type(array) is not np.ndarray:
                    return None
                parts += find(key, key), array.dtype, array.shape
            for key in outputs:
                parts.append(find(key, key))
        except TypeError:  # no name at all, which the checks will say
            return None
        return tuple(parts)

    def run(self, request: Hashable, feeds: Any) -> list[Array] | None:
        call = self._calls.get(request)
        return None if call is None else call([*feeds.values()])

    def remember(self, request: Hashable, feeds: Any, prepared: Prepared, inputs: Sequence[Array]) -> None:
        """Is called after a run with `inputs` went well."""
        if request not in self._latest:  # it may have pushed out a plan, which a call would keep alive
            self._calls, self._latest = {}, (*self._latest[1 - _KEPT_CALLS :], request)
            return
        if not isinstance(request, tuple) or any(isinstance(part, str) for part in request[1:]):
            return  # an old name of a variable may come to mean another
        given: list[Variable] = list(map(self._graph.find, feeds))
        is_as_given = all(
            array.dtype == variable.dtype != dtypes.STRING
            for variable, array in zip(given, feeds.values(), strict=True)
        )
        places = {variable: place for place, variable in enumerate(given)}
        if not is_as_given or self._graph.run_counter is not None:
            return
        if call := prepared.runner.direct_call(inputs, [places[variable] for variable in prepared.fed]):
            self._calls[request] = call
