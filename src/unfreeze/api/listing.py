"""A graph as a table."""

from __future__ import annotations

from unfreeze._util.text import table_lines
from unfreeze.core import mapped
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, array_of, is_stored, producer, stored_value, type_of

_LONGEST_ATTRIBUTE = 40


def summary(graph: GraphData) -> str:
    mapped.require_unchanged(stored_value(variable) for variable in graph.literals)
    outputs = set(graph.default_outputs())

    def shown(variable: Variable) -> str:
        array = stored_value(variable)
        is_number = array is not None and variable in graph.literals and type_of(variable).is_plain and array.ndim == 0
        return str(array) if is_number else variable.name

    def call(node: Node) -> str:
        attributes = [f"{key}={str(value)[:_LONGEST_ATTRIBUTE]}" for key, value in node.attributes.items()]
        return f"{node.op.name}({', '.join([*map(shown, node.inputs), *attributes])})"

    listed = [item for item in graph.variables.values() if producer(item) is None and shown(item) == item.name]
    listed += [item for node in graph.nodes for item in node.outputs]
    rows = [("name", "kind", "type", "computed by")] + [
        (
            item.name,
            "output" if item in outputs and producer(item) else item.kind,
            str(type_of(item)),
            call(node) if (node := producer(item)) else "",
        )
        for item in listed
    ]
    trained, fixed = (
        sum(array_of(item).size for item in listed if is_stored(item) and item.kind == kind)
        for kind in ("parameter", "constant")
    )
    return "\n".join(
        [*table_lines(rows), f"{len(graph.nodes):,} nodes; {trained:,} values in parameters and {fixed:,} in constants"]
    )
