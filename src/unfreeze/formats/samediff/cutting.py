"""Cuts a parsed graph down to the part that is wanted."""

from __future__ import annotations

from dataclasses import replace

from unfreeze.formats.cutting import Cut
from unfreeze.formats.samediff import records
from unfreeze.formats.samediff.records import FlatGraph, FlatNode


def cut_graph(flat: FlatGraph, cut: Cut, outputs: list[str] | None) -> tuple[FlatGraph, list[str]]:
    """The part and its outputs. It is not the model that was being trained, so it has no training config."""
    names = {variable.id: variable.name for variable in flat.variables}

    def results(node: FlatNode) -> list[str]:
        return list(node.output_names) or [name for id, name in names.items() if id and id.first == node.id]

    makers = {name: node for node in flat.nodes for name in results(node)}
    controls = {variable.name: variable.control_deps for variable in flat.variables}
    by_name = {node.name: node for node in flat.nodes}

    def reads(name: str) -> list[str]:
        if (node := makers.get(name) or by_name.get(name)) is None:
            return list(controls.get(name, ()))
        waits = *node.control_deps, *node.variable_control_deps, *controls.get(name, ())
        return [*(names.get(pair, "") for pair in node.inputs), *waits, *results(node)]

    read = {names.get(pair) for node in flat.nodes for pair in node.inputs}
    wanted = list(cut.outputs) or outputs or [name for name in makers if name not in read]
    needed = cut.needed(wanted, reads)
    nodes = [node for node in flat.nodes if (needed - cut.inputs.keys()).intersection(results(node))]
    computed = {name for node in nodes for name in results(node)}
    variables = [
        replace(item, kind=records.PLACEHOLDER, array=None) if item.name in cut.inputs.keys() - computed else item
        for item in flat.variables
        if item.name in needed or item.name in cut.inputs
    ]
    return replace(flat, nodes=nodes, variables=variables, losses=(), training_config=""), wanted
