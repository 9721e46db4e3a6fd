"""The IR as text, for people to read."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence

from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, counters_over
from unfreeze.engine.compiler.ir.loops import Buffer, Expr, Kernel, Statement
from unfreeze.engine.compiler.ir.values import Value


def _sizes(*items: Size) -> str:
    text = re.sub(r"#(\w+)<[^<>]*>", r"\1", ", ".join(map(str, items)))  # a counter, without its extent
    return re.sub(r"@0*(\d+)", r"b\1", text)  # an index that is loaded from a buffer


def declared(*buffers: Buffer) -> str:
    return ", ".join(f"b{buffer.number}: {buffer.dtype}[{_sizes(*buffer.shape)}]" for buffer in buffers)


class _Speller:
    """Spells expressions. One that is used twice gets a name where it first appears."""

    def __init__(self) -> None:
        self._names: dict[Expr, str] = {}

    def __call__(self, root: Expr) -> str:
        uses = collections.Counter(child for expr in loops.walk(root) for child in loops.children(expr))

        def spell(expr: Expr) -> str:
            if expr in self._names:
                return self._names[expr]
            text = self._spell(expr, list(map(spell, loops.children(expr))))
            return f"({self._name(expr)} := {text})" if uses[expr] > 1 and loops.children(expr) else text

        return spell(root)

    def _name(self, expr: Expr) -> str:
        return self._names.setdefault(expr, f"t{len(self._names)}")

    def _spell(self, expr: Expr, parts: list[str]) -> str:
        match expr:
            case loops.Const():
                return str(expr.value)
            case loops.Position():
                return _sizes(expr.index)
            case loops.Load():
                return f"b{expr.buffer.number}[{_sizes(expr.offset)}]"
            case loops.Apply():
                return f"{expr.dtype if expr.function == 'cast' else expr.function}({', '.join(parts)})"
            case loops.Guard():
                bounds = " and ".join(f"0 <= {_sizes(index)} < {_sizes(extent)}" for index, extent in expr.bounds)
                return f"({parts[0]} if {bounds} else {parts[1]})"
            case loops.Reduce():
                ranges = "".join(f" for {_sizes(item.size())} < {_sizes(item.extent)}" for item in expr.counters)
                return f"{expr.function}({parts[0]}{ranges})"
        return self._name(expr)


def value_lines(ordered: Sequence[Value], homes: Mapping[Value, Buffer]) -> Iterator[str]:
    buffers = {value: homes.get(value) or Buffer(value.dtype, value.shape) for value in ordered}

    def read(value: Value, index: loops.Index) -> Expr:
        return loops.Load(value.dtype, buffers[value], loops.flat_offset(index, value.shape))

    for value in ordered:
        if value.element is not None:
            work = _Speller()(value.element(read, counters_over(value.shape)[1]))
        else:
            source = value.plan.kind if value.plan else (value.buffer or buffers[value]).home
            work = f"{source}({', '.join(f'b{buffers[x].number}' for x in value.inputs)})"
        cost = "stored" if value in homes else value.cost.name.lower()
        yield f"{declared(buffers[value])} = {work}  # {cost}" + (f", {value.origin}" if value.origin else "")


def group_lines(group: Group) -> Iterator[str]:
    reads, writes = (sorted(buffers, key=lambda buffer: buffer.number) for buffers in (group.reads, group.writes))
    yield f"{group.kind} reads {declared(*(item for item in reads if item not in writes))}; writes {declared(*writes)}"
    for stage in group.stages:
        yield f"  b{stage.buffer.number}[{_sizes(stage.offset)}] = {_Speller()(stage.expr)}"


def kernel_lines(kernel: Kernel) -> Iterator[str]:
    return _statement_lines([loops.Loop(kernel.task, kernel.body)], _Speller(), "  ")


def _statement_lines(body: Sequence[Statement], spell: _Speller, indent: str) -> Iterator[str]:
    for item in body:
        match item:
            case loops.Let():
                yield f"{indent}{spell(item.temp)} = {spell(item.value)}"
            case loops.Store():
                yield f"{indent}b{item.buffer.number}[{_sizes(item.offset)}] = {spell(item.value)}"
            case loops.StoreRow():
                yield f"{indent}b{item.buffer.number}[{_sizes(item.offset)}:] = {', '.join(map(spell, item.values))}"
            case loops.Require():
                yield f"{indent}require {spell(item.condition)}"
            case loops.Prefetch():
                yield f"{indent}prefetch b{item.buffer.number}[{_sizes(item.offset)}]"
            case loops.Tile():
                operands = f"{spell(item.rows[0])} @ {spell(item.panel)}"
                yield f"{indent}{spell(item.target)} += {len(item.rows)}x{item.width} tile of {operands}"
            case loops.FieldDots():
                operands = f"{spell(item.row)} @ {item.bits}-bit fields of {spell(item.columns[0])}"
                yield f"{indent}{spell(item.target)} = {len(item.columns)} dots of {operands}"
            case loops.Transpose():
                yield f"{indent}{spell(item.target)} = {_sizes(item.rows, item.columns)} across {spell(item.source)}"
            case loops.Loop():
                stop = item.counter.extent if item.stop is None else item.stop
                yield f"{indent}for {_sizes(item.counter.size())} in range({_sizes(item.start, stop, item.lanes)}):"
                yield from _statement_lines(item.body, spell, indent + "  ")
