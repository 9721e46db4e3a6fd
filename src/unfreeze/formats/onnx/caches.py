"""Pairs the inputs and outputs of a decoder's key-value cache, by the names that exporters give them."""

from __future__ import annotations

import re

from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable

_PAST, _PRESENT = re.compile(r"^past(_key_values)?"), re.compile(r"^present(_key_values)?")


def cache_pairs(graph: GraphData) -> dict[Variable, Variable]:
    presents = {_PRESENT.sub("", item.name): item for item in graph.outputs or () if _PRESENT.match(item.name)}
    pasts = {_PAST.sub("", item.name): item for item in graph.of_kind("placeholder") if _PAST.match(item.name)}
    return {past: presents[key] for key, past in pasts.items() if key in presents and past.dtype == presents[key].dtype}
