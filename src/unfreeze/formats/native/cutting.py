"""Cuts the document of a .ufz file down to the part that is wanted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from unfreeze.formats.cutting import Cut

CUT_INPUT = "cut input"
"""A kind of variable that no file holds."""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def cut_document(document: Any, cut: Cut) -> Any:
    """Without what describes the whole graph: its training, derivatives and examples. Every body stays."""
    makers = {name: node for node in document["nodes"] for name in node["outputs"]}
    read = set(_strings([node["operands"] for node in document["nodes"]]))
    outputs = list(cut.outputs) or document["outputs"] or [name for name in makers if name not in read]
    stored = {entry["name"] for entry in document["variables"] if entry["kind"] == "constant"}
    states = document.get("states", {})

    def reads(name: str) -> Iterator[str]:
        """A state that the graph stores brings its next value along."""
        if name in makers:
            return _strings(makers[name]["operands"])
        return _strings(states.get(name) if name in stored else None)

    needed = cut.needed(outputs, reads)
    nodes = [node for node in document["nodes"] if (needed - cut.inputs.keys()).intersection(node["outputs"])]
    computed = {name for node in nodes for name in node["outputs"]}
    kept = {*needed, *computed, *cut.inputs, document["random"]["counter"]}
    variables = [
        entry | {"kind": CUT_INPUT} if entry["name"] in cut.inputs.keys() - computed else entry
        for entry in document["variables"]
        if entry["name"] in kept
    ]
    names = {entry["name"] for entry in variables}
    marks = {key: [name for name in document[key] if name in names] for key in ("literals", "baked", "cut_loose")}
    part = {"nodes": nodes, "variables": variables, "outputs": [name for name in outputs if name in names], **marks}
    states = {old: new for old, new in states.items() if {old, new} <= names and old not in cut.inputs}
    return document | part | {"derivations": [], "examples": None, "training": None, "states": states}
