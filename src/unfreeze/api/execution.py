"""Turns requests for values and gradients into programs, and keeps those until the graph changes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unfreeze._util.building import building
from unfreeze.autodiff import reverse
from unfreeze.core import sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import feed_type, needed_feeds
from unfreeze.core.graph import GraphData
from unfreeze.core.op import remembering_types
from unfreeze.core.program import Program
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.engine.choice import Runner
from unfreeze.ops.nn.tuning import low_rank_update
from unfreeze.passes.copying import copy_between
from unfreeze.passes.lora import factor_adapters

_KEPT_PROGRAMS = 16
"""Each may hold its own packed copy of the weights."""


@dataclass
class Prepared:
    """`runner` takes the arrays of `fed` in that order, and then any extra inputs."""

    fed: list[Variable]
    runner: Runner
    last_use: int = 0

    def inputs(self, feeds: Mapping[Variable, Array]) -> list[Array]:
        return [feeds[variable] for variable in self.fed]


class ProgramCache:
    def __init__(self, graph: GraphData) -> None:
        self._graph = graph
        self._entries: dict[tuple[int, Hashable], Prepared] = {}
        """Replaced and never changed, so that a thread can look a program up while another makes one."""
        self._uses = itertools.count()

    def get(self, request: Hashable, feeds: Mapping[Variable, Array], prepare: Callable[[], Prepared]) -> Prepared:
        revision = self._graph.revision
        key = (revision, (request, frozenset([(variable, array.ndim) for variable, array in feeds.items()])))
        if (prepared := self._entries.get(key)) is None:
            with building:
                if (prepared := self._entries.get(key)) is None:
                    current = [entry for entry in self._entries.items() if entry[0][0] == revision]
                    current.sort(key=lambda entry: -entry[1].last_use)
                    with remembering_types():
                        prepared = prepare()
                    self._entries = dict([*current[: _KEPT_PROGRAMS - 1], (key, prepared)])
        prepared.last_use = next(self._uses)
        return prepared


def cut_out(
    feeds: Mapping[Variable, Array], outputs: Sequence[Variable]
) -> tuple[list[Variable], GraphData, dict[Variable, Variable]]:
    """The feeds that `outputs` need, a private graph with those as placeholders, and its twin of each variable."""
    fed = needed_feeds(feeds, outputs)
    return fed, *copy_between({variable: feed_type(variable, feeds[variable]) for variable in fed}, outputs)


def prepare_values(feeds: Mapping[Variable, Array], outputs: Sequence[Variable]) -> Prepared:
    fed = needed_feeds(feeds, outputs)
    has_adapters = any(node.op is low_rank_update for node in nodes_between(fed, outputs))
    if not has_adapters and all(variable.kind == "placeholder" for variable in fed):
        return Prepared(fed, Runner(Program(fed, outputs)))
    # Types downstream may rest on the value of what is now fed, so they are inferred again.
    fed, graph, twins = cut_out(feeds, outputs)
    factor_adapters(graph)
    return Prepared(
        fed, Runner(Program([twins[variable] for variable in fed], [twins[variable] for variable in outputs]))
    )


def prepare_gradients(
    feeds: Mapping[Variable, Array],
    of: Sequence[Variable],
    wrt: Sequence[Variable],
    cotangent_ranks: Sequence[int | None],
) -> Prepared:
    """The extra inputs are the cotangents that have a rank."""
    reached = {variable for node in Program(list(feeds), of).nodes for variable in (*node.inputs, *node.outputs)}.union(
        of
    )
    # A variable that is neither reached nor fed gets zeros, and needs no feeds for that if its shape is known.
    blank = {
        item for item in wrt if item not in reached and item not in feeds and type_of(item).static_shape is not None
    }
    fed, graph, twins = cut_out(feeds, [*of, *(item for item in wrt if item not in blank)])
    twins |= {
        item: graph.adopt(graph.literal(np.zeros(type_of(item).static_shape or (), item.dtype))) for item in blank
    }
    cotangents = [
        None
        if rank is None
        else graph.add_placeholder(
            graph.fresh_name(f"cotangent of {output.name}"),
            TensorType(output.dtype, tuple(sizes.symbol() for _ in range(rank))),
        )
        for output, rank in zip(of, cotangent_ranks, strict=True)
    ]
    results = reverse.gradients([twins[item] for item in of], [twins[item] for item in wrt], cotangents)
    inputs = [*(twins[variable] for variable in fed), *(item for item in cotangents if item is not None)]
    return Prepared(fed, Runner(Program(inputs, results)))
