"""The boxes of a diagram: what each says, how large it is, and its SVG."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from unfreeze._util.text import columns, printable
from unfreeze.core import sizes
from unfreeze.core.body import Body
from unfreeze.core.variable import Node, Variable, producer, stored_value, type_of
from unfreeze.pictures import markup
from unfreeze.pictures.markup import shortened, text

_FAMILIES = {
    "layer": "convolution einsum layers linalg recurrent",
    "curve": "activations normalization losses transcendental",
    "pool": "pooling reductions statistics resize",
    "flow": "flow_nodes lists",
}
_FAMILY_OF_FILE = {file: family for family, files in _FAMILIES.items() for file in files.split()}
_FAMILY_OF_OP = {"matmul": "layer", "max_pool": "pool", "avg_pool": "pool"}
_COLOURS = {
    "plain": markup.GREY,
    "layer": markup.BLUE,
    "curve": markup.GREEN,
    "pool": markup.ORANGE,
    "flow": markup.PURPLE,
}
_RULES = {
    "text": f"fill:currentColor;font:10px {markup.MONO};white-space:pre;text-anchor:start",
    ".title": "font-size:12px;font-weight:700",
    ".faint": "opacity:.68",
    ".type": "text-anchor:end",
    ".trained": f"fill:{markup.ORANGE}",
    **{f".{family}": f"fill:{colour}1c;stroke:{colour}99" for family, colour in _COLOURS.items()},
    ".end": "fill:none;stroke:currentColor;stroke-width:1.3",
    ".cut": f"fill:none;stroke:{markup.GREY};stroke-dasharray:4 3",
    ".frame": f"fill:none;stroke:{markup.PURPLE}55",
    ".focus": f"stroke:{markup.RED};stroke-width:2.2",
    ".wire": f"fill:none;stroke:{markup.GREY};stroke-width:1.3",
    ".tip": f"fill:{markup.GREY}",
}
STYLE = "".join(f".unfreeze-graph {selector}{{{rules}}}" for selector, rules in _RULES.items())

LETTER, _TITLE_LETTER, _LINE, _PADDING = 6.05, 7.25, 13, 10
"""A monospaced letter is 0.6 of the font's size wide, so text can be measured without the font."""
_COLUMNS = 44
_MOST_ENTRIES = 8


class Fragment(NamedTuple):
    svg: str
    width: float
    height: float


class Line(NamedTuple):
    words: str
    style: str = ""
    is_trained: bool = False


@dataclass
class Card:
    title: str
    type: str
    style: str
    hint: str
    lines: list[Line] = field(default_factory=list)
    bodies: list[tuple[str, Fragment]] = field(default_factory=list)

    @property
    def text_width(self) -> float:
        heading = columns(self.title) * _TITLE_LETTER + (columns(self.type) + 2) * LETTER * bool(self.type)
        widths = [(columns(line.words) + 2 * line.is_trained) * LETTER for line in self.lines]
        return max([heading, *widths])

    def drawn(self, least_width: float) -> Fragment:
        frames = sum(body.width + 3 * _PADDING for _, body in self.bodies) - _PADDING
        width = round(max(self.text_width, frames, least_width) + 2 * _PADDING)
        height = 26.0 + _LINE * len(self.lines)
        parts = [f'<text class="title" x="{_PADDING}" y="17">{text(self.title)}</text>']
        if self.type:
            parts.append(f'<text class="type" x="{width - _PADDING}" y="17">{text(self.type)}</text>')
        for number, line in enumerate(self.lines):
            mark = ' <tspan class="trained">●</tspan>' * line.is_trained
            place = f'x="{_PADDING}" y="{31 + _LINE * number}"'
            parts.append(f'<text class="{line.style}" {place}>{text(line.words)}{mark}</text>')
        left, tall = (width - frames) / 2, max((body.height + 36 for _, body in self.bodies), default=0)
        for name, body in self.bodies:
            parts.append(
                f'<g transform="translate({left:.0f} {height:.0f})"><rect class="frame" rx="5" '
                f'width="{body.width + 2 * _PADDING:.0f}" height="{tall:.0f}"/><text class="faint" x="{_PADDING}" '
                f'y="16">{text(name)}</text><g transform="translate({_PADDING} 26)">{body.svg}</g></g>'
            )
            left += body.width + 3 * _PADDING
        height = round(height + tall + _PADDING * bool(self.bodies))
        corner = 13 if self.style.startswith(("end", "cut")) else 6
        outline = f'<rect class="{self.style}" width="{width}" height="{height}" rx="{corner}"/>'
        return Fragment(f"<title>{self.hint}</title>{outline}{''.join(parts)}", width, height)


def _type(variable: Variable) -> str:
    return shortened(type_of(variable), _COLUMNS)


def _name_lines(name: str) -> list[Line]:
    """A long path is broken in two after a separator."""
    whole = shortened(name, 2 * _COLUMNS)
    if columns(whole) <= _COLUMNS:
        return [Line(whole, "faint")]
    breaks = [at + 1 for at, letter in enumerate(whole[:-1]) if letter in "/._"]
    middle = len(whole) // 2
    at = min(breaks, key=lambda at: abs(at - middle) + 6 * (whole[at - 1] != "/"), default=middle)
    at = at if abs(at - middle) < 10 else middle
    return [Line(whole[:at], "faint"), Line(whole[at:], "faint")]


def _hint(*lines: object) -> str:
    return "\n".join(map(text, lines))


def variable_card(variable: Variable, title: str, style: str) -> Card:
    return Card(title, _type(variable), style, _hint(variable.name, type_of(variable)), _name_lines(variable.name))


def exit_card(readers: Sequence[Node]) -> Card:
    """Stands for the readers of a variable that are not in the picture."""
    ops = shortened(", ".join(dict.fromkeys(node.op.name for node in readers)), _COLUMNS - 10)
    names = (node.outputs[0].name for node in readers[:_MOST_ENTRIES])
    return Card("to", ops if len(readers) == 1 else f"{len(readers):,} nodes: {ops}", "cut", _hint(*names))


def op_name(node: Node) -> str:
    return node.op.name.removesuffix("_node")


def bodies_of(node: Node) -> dict[str, Body]:
    return {key: value for key, value in node.attributes.items() if isinstance(value, Body)}


def settings(node: Node) -> list[str]:
    """The attributes that differ from their defaults."""

    def brief(value: object) -> str:
        while isinstance(value, tuple) and len(value) > 1 and len(set(map(repr, value))) == 1:
            value = value[0]
        return f"{value:.6g}" if isinstance(value, float) else str(value).replace(" ", "")

    defaults = node.op.schema.defaults
    return [
        f"{key}={brief(value)}"
        for key, value in node.attributes.items()
        if not isinstance(value, Body) and key != "captured" and value is not None
        if key not in defaults or brief(defaults[key]) != brief(value)
    ]


def _operand_line(role: str, variable: Variable) -> Line:
    """Of a weight, a number, or the result of a minor node."""
    type, array, source = type_of(variable), stored_value(variable), variable
    while (node := producer(source)) is not None and node.inputs:
        source = node.inputs[0]
    if type.contents is not None and len(type.contents) <= _MOST_ENTRIES and type.ndim <= 1 and type.dtype.kind != "b":
        entries = ", ".join("?" if size is None else str(size) for size in map(sizes.public_size, type.contents))
        value = f"[{entries}]" if type.ndim else entries
    elif array is not None and type.is_plain and array.size == 1:
        number = f"{array.flat[0]:.6g}" if type.dtype.kind == "f" else str(array.flat[0])
        value = "[" * array.ndim + number + "]" * array.ndim
    else:
        value = str(type)
    is_trained = source.kind == "parameter" and variable.dtype.kind not in "biu"
    return Line(shortened(f"{role}: {value}", _COLUMNS), is_trained=is_trained)


def _capped(lines: list[Line], noun: str) -> list[Line]:
    extra = len(lines) - _MOST_ENTRIES
    return lines if extra <= 1 else [*lines[:_MOST_ENTRIES], Line(f"and {extra:,} more {noun}", "faint")]


def node_card(node: Node, wired: Collection[Variable], far: Collection[Variable]) -> Card:
    """Lines bring the inputs that are `wired`. Those that come from too `far` are named, and the rest described."""
    first, is_single = node.outputs[0], len(node.outputs) == 1
    if not is_single:
        lines = _capped(
            [Line(f"→ {shortened(item.name, 28)}: {_type(item)}", "faint") for item in node.outputs], "outputs"
        )
    else:
        lines = [] if first.name == node.op.name else _name_lines(first.name)
    packed: list[str] = []
    for setting in (shortened(item, _COLUMNS) for item in settings(node)):
        is_room = packed and columns(packed[-1] + setting) < _COLUMNS
        packed.append(f"{packed.pop()} {setting}" if is_room else setting)
    paired = enumerate(node.op.schema.paired(node.operands), 1)
    operands = [(f"input {number}" if role.many else role.name, item) for number, (role, item) in paired]
    described = [
        Line(f"{role} ← {shortened(item.name, _COLUMNS - 8)}") if item in far else _operand_line(role, item)
        for role, item in operands
        if item not in wired
    ]
    hint = _hint(
        *([node.name] if node.name else []),
        *(f"{role} = {item.name}: {type_of(item)}" for role, item in operands),
        *settings(node),
        *(f"→ {item.name}: {type_of(item)}" for item in node.outputs),
    )
    family = _FAMILY_OF_OP.get(node.op.name) or _FAMILY_OF_FILE.get(node.op.family, "plain")
    lines += [*map(Line, packed), *_capped(described, "inputs")]
    return Card(printable(op_name(node)), _type(first) if is_single else "", family, hint, lines)
