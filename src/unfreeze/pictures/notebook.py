"""What a notebook shows for a graph or a variable. The size does not grow with the graph's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from unfreeze._util.errors import UnfreezeError
from unfreeze._util.text import counted
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, array_of, is_stored, trace_of, type_of
from unfreeze.pictures import cards, diagram, parts
from unfreeze.pictures.markup import embedded, styled, table, text

_MOST_BOXES, _MOST_OPEN, _MOST_NEIGHBOURS = 400, 30, 10
_MOST_ROWS, _MOST_OPS = 12, 16


def _size(nodes: Iterable[Node]) -> int:
    """With the nodes in bodies, and the inputs of a node that has very many. Counting stops at the limit."""
    count, pending = 0, list(nodes)
    while pending and count <= _MOST_BOXES:
        node = pending.pop()
        count += 1 + (len(node.inputs) + len(node.outputs)) // 8
        pending += [inner for body in cards.bodies_of(node).values() for inner in body.program.nodes]
    return count


def _figure(picture: diagram.Diagram, is_open: bool) -> str:
    return (
        f"<details{' open' * is_open}><summary>Diagram</summary>"
        f'<div class="scroll" style="max-height:720px">{picture.svg}</div></details>'
    )


def _rows(role: str, variables: Sequence[Variable]) -> list[Sequence[object]]:
    rows: list[Sequence[object]] = [(role, item.name, type_of(item)) for item in variables[:_MOST_ROWS]]
    return rows + [(role, f"and {len(variables) - _MOST_ROWS:,} more", "")] * (len(variables) > _MOST_ROWS)


def graph_html(graph: GraphData) -> str:
    outputs = graph.default_outputs()
    inputs = [item for item in graph.of_kind("placeholder") if item is not graph.run_counter]
    trained, fixed = (
        sum(array_of(item).size for item in graph.of_kind(kind) if is_stored(item) and type_of(item).is_plain)
        for kind in ("parameter", "constant")
    )
    ops = Counter(map(cards.op_name, graph.nodes)).most_common()
    chips = [f"<span>{text(name)} <b>{count:,}</b></span>" for name, count in ops[:_MOST_OPS]]
    chips += [f"<span>and {len(ops) - _MOST_OPS} more</span>"] * (len(ops) > _MOST_OPS)
    ends = _rows("input", inputs) + _rows("output", outputs)
    html = (
        f'<div><b>Graph</b> <span class="note">{counted(len(graph.nodes), "node")}; {counted(trained, "value")} in '
        f"parameters and {fixed:,} in constants</span></div>{table(['', 'name', 'type'], ends) if ends else ''}"
        f'<div class="chips">{"".join(chips)}</div>'
    )
    minor = parts.minor_nodes(graph.nodes, set(outputs)) if len(graph.nodes) <= 10 * _MOST_BOXES else set()
    size = _size(node for node in graph.nodes if node not in minor) + len(inputs)
    if size > _MOST_BOXES:
        html += '<p class="note">Draw a part of it with <code>uf.pictures.graph(graph, pattern)</code>.</p>'
    elif size:
        html += _figure(diagram.draw(graph, None, minor), size <= _MOST_OPEN)
    return embedded(styled(html))


def _values(variable: Variable) -> str:
    try:
        array = variable.value if not is_stored(variable) else array_of(variable)
    except UnfreezeError:  # only an eager graph has values for all
        return ""
    if not type_of(variable).is_plain or not array.size:
        return ""
    facts = {}
    if array.size > 1 and (dtypes.is_float(array.dtype) or array.dtype.kind in "iu"):
        numbers = array.astype(np.float64, copy=False)  # the sums of a mask's huge values overflow float32
        finite = numbers if (is_finite := np.isfinite(numbers)).all() else numbers[is_finite]
        if finite.size:
            with np.errstate(all="ignore"):
                found = {"min": finite.min(), "max": finite.max(), "mean": finite.mean(), "std": finite.std()}
            facts = {name: f"{value:.4g}" for name, value in found.items()}
        facts |= {"not finite": f"{array.size - finite.size:,}"} if finite.size < array.size else {}
    listed = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in facts.items())
    lines = np.array2string(array, precision=4, threshold=64, edgeitems=3 if array.ndim < 3 else 1).splitlines()
    preview = "\n".join(map(text, lines[:_MOST_ROWS] + ["…"] * (len(lines) > _MOST_ROWS)))
    return f"{listed and f'<dl>{listed}</dl>'}<pre>{preview}</pre>"


def variable_html(variable: Variable) -> str | None:
    """None, for the plain `repr`, if it is in no graph."""
    graph = trace_of(variable)
    if not isinstance(graph, GraphData) or graph.variables.get(variable.name) is not variable:
        return None
    values = _values(variable)
    html = (
        f'<div><b><bdi>{text(variable.name)}</bdi></b> <span class="note">{variable.kind}, '
        f"<bdi>{text(type_of(variable))}</bdi></span></div>{values}"
    )
    minor = parts.minor_nodes(graph.nodes, ())
    near = parts.around(variable, 1, minor, _MOST_NEIGHBOURS)
    if near and _size(near) <= _MOST_BOXES:
        html += _figure(diagram.draw(graph, near, minor - near, variable), not values)
    return embedded(styled(html))
