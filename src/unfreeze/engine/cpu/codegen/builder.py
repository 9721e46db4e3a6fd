"""Writes the text of one LLVM function. llvmlite's own builder is many times slower, and start-up waits on this."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from unfreeze.core.dtypes import DType


class Register(NamedTuple):
    """A value in the generated code. `str` gives it with its type, as most instructions want it."""

    scalar: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return vector_type(self.scalar, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@functools.cache
def scalar_type(dtype: DType) -> str:
    """A dtype that has no arithmetic here is moved about as plain bits."""
    return {"bool": "i1", "float32": "float", "float64": "double"}.get(dtype.name, f"i{8 * dtype.itemsize}")


def memory_type(dtype: DType) -> str:
    return "i8" if dtype.kind == "b" else scalar_type(dtype)


def constant(scalar: str, value: Any, lanes: int = 1) -> Register:
    is_float = scalar in ("float", "double")
    text = "0x" + struct.pack(">d", float(value)).hex() if is_float else str(int(value))
    return Register(scalar, lanes, text if lanes == 1 else f"splat ({scalar} {text})")


def integer(value: int) -> Register:
    return constant("i64", value)


def mangled(register: Register) -> str:
    scalar = {"float": "f32", "double": "f64", "ptr": "p0"}.get(register.scalar, register.scalar)
    return scalar if register.lanes == 1 else f"v{register.lanes}{scalar}"


class Builder:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._gaps: dict[int, list[str]] = {}
        self._numbers = itertools.count()

    def text(self) -> str:
        lines = list(self._lines)
        for place, gap in self._gaps.items():
            lines[place] = "\n".join(gap)
        return "\n".join((*self._entry, *filter(None, lines)))

    def gap(self) -> list[str]:
        """A place where instructions can be put later, by `filling`."""
        self._lines.append("")
        return self._gaps.setdefault(len(self._lines) - 1, [])

    @contextmanager
    def filling(self, gap: list[str]) -> Iterator[None]:
        lines, self._lines = self._lines, gap
        yield
        self._lines = lines

    def opaque(self, x: Register) -> Register:
        """The same value, but LLVM cannot see how it was made, and so cannot make it again inside a loop."""
        return self.value(x.scalar, 1, f'call {x.type} asm "", "=r,0"({x}) nounwind willreturn memory(none)')

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, scalar: str, lanes: int, instruction: str) -> Register:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Register(scalar, lanes, name)

    def binary(self, opcode: str, x: Register, y: Register) -> Register:
        return self.value("i1" if "cmp" in opcode else x.scalar, x.lanes, f"{opcode} {x}, {y.name}")

    def convert(self, opcode: str, x: Register, scalar: str) -> Register:
        return self.value(scalar, x.lanes, f"{opcode} {x} to {vector_type(scalar, x.lanes)}")

    def select(self, condition: Register, then: Register, otherwise: Register) -> Register:
        return self.value(then.scalar, then.lanes, f"select {condition}, {then}, {otherwise}")

    def call(self, function: str, scalar: str, lanes: int, *args: Register) -> Register:
        result = vector_type(scalar, lanes)
        self.declarations[f"declare {result} @{function}({', '.join(arg.type for arg in args)})"] = None
        instruction = f"call {result} @{function}({', '.join(map(str, args))})"
        if scalar != "void":
            return self.value(scalar, lanes, instruction)
        self.do(instruction)
        return Register(scalar, lanes, "")

    def intrinsic(self, name: str, *args: Register) -> Register:
        return self.call(f"llvm.{name}.{mangled(args[0])}", args[0].scalar, args[0].lanes, *args)

    def splat(self, x: Register, lanes: int) -> Register:
        if x.lanes == lanes:
            return x
        type = vector_type(x.scalar, lanes)
        first = self.value(x.scalar, lanes, f"insertelement {type} poison, {x}, i64 0")
        return self.value(x.scalar, lanes, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def gather_lanes(self, items: Sequence[Register]) -> Register:
        result = Register(items[0].scalar, len(items), "poison")
        for lane, item in enumerate(items):
            result = self.value(item.scalar, len(items), f"insertelement {result}, {item}, i64 {lane}")
        return result

    def lane(self, x: Register, number: int) -> Register:
        return x if x.lanes == 1 else self.value(x.scalar, 1, f"extractelement {x}, i64 {number}")

    def shuffle(self, x: Register, picks: Sequence[int], more: Register | None = None) -> Register:
        """Those lanes of `x`, after which the lanes of `more` count on."""
        if x.lanes == 1 or len(picks) == 1:
            return self.splat(self.lane(x, picks[0]), len(picks))
        numbers = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.value(x.scalar, len(picks), f"shufflevector {x}, {more or f'{x.type} poison'}, {numbers}")

    def address(self, scalar: str, base: Register, offset: Register) -> Register:
        # Not `inbounds`: a masked access may start outside its buffer.
        return self.value("ptr", offset.lanes, f"getelementptr {scalar}, {base}, {offset}")

    def first_lanes(self, count: Register, lanes: int) -> Register:
        """A mask. `count` must fit in 32 bits."""
        numbers = Register("i32", lanes, f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")
        return self.binary("icmp slt", numbers, self.splat(self.convert("trunc", count, "i32"), lanes))

    def load(self, scalar: str, lanes: int, address: Register, mask: Register | None = None) -> Register:
        """Lanes that the mask leaves out read no memory, and are 0."""
        if mask is not None:
            zeros = constant(scalar, 0, lanes)
            return self.call(
                f"llvm.masked.load.{mangled(zeros)}.p0", scalar, lanes, address, constant("i32", 1), mask, zeros
            )
        return self.value(scalar, lanes, f"load {vector_type(scalar, lanes)}, {address}, align 1")

    def store(self, x: Register, address: Register) -> None:
        self.do(f"store {x}, {address}, align 1")

    def prefetch(self, address: Register, near: bool = False) -> None:
        """Into the second-level cache, or if `near` the first."""
        self.call("llvm.prefetch.p0", "void", 1, address, *(constant("i32", flag) for flag in (0, 3 if near else 2, 1)))

    def cell(self, type: str) -> Register:
        """Stack memory, which the optimiser turns into a register where it can."""
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = alloca {type}")
        return Register("ptr", 1, name)

    def variable(self, initial: Register) -> Register:
        cell = self.cell(initial.type)
        self.store(initial, cell)
        return cell

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        self.do(f"br {condition}, label %{label}.then, label %{label}.end\n{label}.then:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    def leave_if(self, condition: Register, result: str) -> None:
        label = f"b{next(self._numbers)}"
        self.do(f"br {condition}, label %{label}.exit, label %{label}.on\n{label}.exit:\nret {result}\n{label}.on:")

    @contextmanager
    def loop(self, start: Register, stop: Register, step: int = 1) -> Iterator[Register]:
        label, cell = f"b{next(self._numbers)}", self.variable(start)
        self.do(f"br label %{label}.test\n{label}.test:")
        counter = self.load("i64", 1, cell)
        self.do(f"br {self.binary('icmp slt', counter, stop)}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield counter
        self.store(self.binary("add nsw", counter, integer(step)), cell)
        self.do(f"br label %{label}.test\n{label}.end:")
