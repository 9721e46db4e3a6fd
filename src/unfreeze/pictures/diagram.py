"""Nodes as SVG: a box for each, and the bodies of branches and loops inside theirs."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from unfreeze._util.text import counted
from unfreeze.core.body import Body
from unfreeze.core.graph import GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, is_stored, producer
from unfreeze.pictures import cards, layout, markup, parts
from unfreeze.pictures.cards import Card, Fragment
from unfreeze.pictures.layout import Link, Place

_LONGEST_LINE = 32
"""In rows. A longer one could not be followed by eye, so its reader names the variable instead."""
_MARGIN, _BETWEEN_PORTS = 16, 22


@dataclass(frozen=True, repr=False)
class Diagram:
    """A picture of a graph, which needs no other file and runs no script."""

    svg: str

    def save(self, path: str | os.PathLike[str]) -> None:
        markup.write(path, self.svg)

    def _repr_html_(self) -> str:
        return markup.embedded(self.svg)

    def __repr__(self) -> str:
        return f"<Diagram of {len(self.svg):,} characters of SVG>"


class _Sheet:
    """The boxes of one graph or body, and the links between them."""

    def __init__(self, details: bool, focus: Variable | None = None) -> None:
        self._details, self._focus = details, focus
        self._boxes: list[Card | Node] = []
        self._links: list[Link] = []
        self._carried: list[Variable] = []
        self._origins: dict[Variable, tuple[int, int]] = {}

    def add_start(self, variable: Variable, title: str = "") -> None:
        if variable not in self._origins:
            style = ("cut" if producer(variable) else "end") + " focus" * (variable is self._focus)
            title = title or {"result": "from", "placeholder": "input"}.get(variable.kind, variable.kind)
            self._origins[variable] = len(self._boxes), 0
            self._boxes.append(cards.variable_card(variable, title, style))

    def add(self, box: Card | Node, inputs: Sequence[Variable]) -> None:
        for variable in inputs:
            self.add_start(variable)
        self._links += [Link(*self._origins[variable], len(self._boxes)) for variable in inputs]
        self._carried += inputs
        self._boxes.append(box)

    def add_nodes(self, nodes: Sequence[Node], minor: Collection[Node]) -> None:
        def is_wired(item: Variable) -> bool:
            return item in self._origins or (not is_stored(item) and producer(item) not in minor)

        for node in nodes:
            self.add(node, list(filter(is_wired, node.inputs)))
            self._origins |= {item: (len(self._boxes) - 1, port) for port, item in enumerate(node.outputs)}

    def drawn(self) -> Fragment:
        if not self._boxes:
            return Fragment("", 60, 0)
        rows = layout.rows_of(len(self._boxes), self._links)
        wired: dict[int, set[Variable]] = defaultdict(set)
        far: dict[int, set[Variable]] = defaultdict(set)
        links = []
        for link, variable in zip(self._links, self._carried, strict=True):
            is_near = rows[link.target] - rows[link.source] <= _LONGEST_LINE
            (wired if is_near else far)[link.target].add(variable)
            links += [link] * is_near
        made = {at: self._card(box, wired[at], far[at]) for at, box in enumerate(self._boxes) if isinstance(box, Node)}
        widths = sorted(card.text_width for card in made.values()) or [0]
        usual = widths[len(widths) * 9 // 10]  # most boxes get one width, which looks calmer
        shapes = [
            box.drawn(0) if isinstance(box, Card) else made[at].drawn(usual) for at, box in enumerate(self._boxes)
        ]
        places = [Place(row, shape.width, shape.height) for row, shape in zip(rows, shapes, strict=True)]
        routes, width, height = layout.arrange(places, links)
        boxes = (
            f'<g transform="translate({place.x - place.width / 2:.0f} {place.y:.0f})">{shape.svg}</g>'
            for place, shape in zip(places, shapes, strict=True)
        )
        return Fragment(self._wires(places, links, routes) + "\n".join(boxes), width, height)

    def _card(self, node: Node, wired: set[Variable], far: set[Variable]) -> Card:
        card = cards.node_card(node, wired, far)
        card.style += " focus" * any(item is self._focus for item in node.outputs)
        card.bodies = [(name, _body(node, body, self._details)) for name, body in cards.bodies_of(node).items()]
        return card

    def _wires(self, places: list[Place], links: list[Link], routes: list[list[Place]]) -> str:
        arrivals = defaultdict(list)
        paths: dict[str, None] = {}  # links that share a line write the same pieces
        for link, route in zip(links, routes, strict=True):
            box, source = self._boxes[link.source], places[link.source]
            x = _port(source, link.port, len(box.outputs) if isinstance(box, Node) else 1)
            paths[f"M{x:.0f} {source.y + source.height:.0f}V{source.floor:.0f}"] = None
            y = source.floor
            for stop in route:
                paths[f"{_curve(x, y, stop.x, stop.y)}V{stop.floor:.0f}"] = None
                x, y = stop.x, stop.floor
            arrivals[link.target].append((x, y, link))
        tips, labels = [], []
        for target, arriving in arrivals.items():
            box, place = self._boxes[target], places[target]
            numbers = self._operand_numbers(box) if isinstance(box, Node) and len(arriving) > 1 else {}
            ordered = sorted(arriving)
            straight = next((slot for slot, (x, _, _) in enumerate(ordered) if abs(x - place.x) < 1), None)
            for slot, (x, y, link) in enumerate(ordered):
                end = _port(place, slot, len(ordered), straight)
                paths[f"{_curve(x, y, end, place.y - 10)}v4"] = None
                tips.append(f"M{end:.0f} {place.y:.0f}l-3.5 -7h7z")
                if number := numbers.get(link[:2]):
                    labels.append(f'<text class="faint" x="{end + 5:.0f}" y="{place.y - 2:.0f}">{number.pop(0)}</text>')
        return f'<path class="wire" d="{"".join(paths)}"/><path class="tip" d="{"".join(tips)}"/>{"".join(labels)}'

    def _operand_numbers(self, node: Node) -> dict[tuple[int, ...], list[int]]:
        """Lines arrive in whichever order crosses least, so they are numbered where that matters."""
        numbers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        if not node.op.has(Trait.COMMUTATIVE) and len(node.inputs) < 10:
            for number, item in enumerate(node.inputs, 1):
                numbers[self._origins.get(item, ())].append(number)
        return numbers


def _port(place: Place, slot: int, count: int, central: int | None = None) -> float:
    middle = (count - 1) / 2 if central is None else central
    return place.x + (slot - middle) * min(_BETWEEN_PORTS, (place.width / 2 - 12) / max(middle, count - 1 - middle, 1))


def _curve(x: float, y: float, to_x: float, to_y: float) -> str:
    middle = (y + to_y) / 2
    return f"M{x:.0f} {y:.0f}C{x:.0f} {middle:.0f} {to_x:.0f} {middle:.0f} {to_x:.0f} {to_y:.0f}"


def _body(node: Node, body: Body, details: bool) -> Fragment:
    program, sheet = body.program, _Sheet(details)
    minor = set() if details else parts.minor_nodes(program.nodes, program.outputs)
    nodes = [item for item in program.nodes if item not in minor]
    read = {item for inner in nodes for item in inner.inputs}.union(program.outputs)
    for number, variable in enumerate(program.inputs, len(node.inputs) - len(program.inputs) + 1):
        if variable in read:
            sheet.add_start(variable, f"input {number}")
    sheet.add_nodes(nodes, minor)
    for number, variable in enumerate(program.outputs, 1):
        sheet.add(Card(f"result {number}", "", "end", ""), [variable])
    return sheet.drawn()


def draw(
    graph: GraphData,
    chosen: Collection[Node] | None,
    minor: Collection[Node],
    focus: Variable | None = None,
    details: bool = False,
) -> Diagram:
    """The `chosen` nodes, or all. Those that are `minor` get no box."""
    sheet = _Sheet(details, focus)
    nodes = [node for node in graph.nodes if (chosen is None or node in chosen) and node not in minor]
    shown, outputs = set(nodes), graph.default_outputs()
    starts = [item for item in graph.of_kind("placeholder") if chosen is None and item is not graph.run_counter]
    starts += [focus] if focus is not None and producer(focus) not in shown else []
    for variable in starts:
        sheet.add_start(variable)
    sheet.add_nodes(nodes, minor)
    for variable in outputs:
        if chosen is None or producer(variable) in shown or variable in starts:
            sheet.add(Card("output", "", "end", markup.text(variable.name)), [variable])
    for variable in () if chosen is None else (*starts, *(item for node in nodes for item in node.outputs)):
        if others := [node for node in graph.readers(variable) if node not in shown and node not in minor]:
            sheet.add(cards.exit_card(others), [variable])

    total = counted(len(graph.nodes), "node")
    notes = [total if len(nodes) == len(graph.nodes) else f"{len(nodes):,} of {total}"]
    if folded := sum(chosen is None or node in chosen for node in minor):
        notes.append(f"not drawn: {folded:,} for sizes and the layout of weights")
    picture = sheet.drawn()
    return _framed(picture, "; ".join(notes), 'class="trained"' in picture.svg)


def _framed(picture: Fragment, caption: str, has_parameters: bool) -> Diagram:
    key = '  <tspan class="trained">●</tspan> trainable' * has_parameters
    width = round(max(picture.width, (len(caption) + 13 * has_parameters) * cards.LETTER) + 2 * _MARGIN)
    height = round(picture.height + 2 * _MARGIN + 24)
    return Diagram(
        f'<svg xmlns="http://www.w3.org/2000/svg" class="unfreeze-graph" role="img" aria-label="A graph of {caption}" '
        f'width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
        f"<style>{markup.standalone(':root.unfreeze-graph')}{cards.STYLE}</style>"
        f'<text class="faint" x="{_MARGIN}" y="{_MARGIN + 6}">{caption}{key}</text>'
        f'<g transform="translate({(width - picture.width) // 2 + 0.5} {_MARGIN + 24.5})">{picture.svg}</g></svg>\n'
    )
