"""A few rows of floats times a matrix of packed fields, read once and as it is stored. This is how a token is decoded.

A lane holds one 32-bit word of a column. With all its exponent bits set, one `and` both picks a field and makes a float
of it: a power of two plus the field. Subtracting that power and the zero point is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unfreeze.core import sizes
from unfreeze.core.dtypes import FLOAT32
from unfreeze.core.sizes import Atom, Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Placement, Stage
from unfreeze.engine.compiler.ir.loops import Buffer, Counter, Expr, FieldDots, Kernel, Load, Loop
from unfreeze.engine.compiler.ir.plans import FieldProduct
from unfreeze.engine.compiler.ir.values import Read, Value
from unfreeze.engine.compiler.passes import nests
from unfreeze.engine.cpu.codegen.builder import Register, constant, integer
from unfreeze.engine.cpu.codegen.target import CACHE_LINE
from unfreeze.engine.cpu.codegen.vectors import Vector

if TYPE_CHECKING:
    from unfreeze.engine.cpu.codegen.emitter import Emitter

_COLUMNS_PER_TASK = 32
_COLUMNS_AT_ONCE = 4
_BYTES_AHEAD = 2048
_EXPONENT, _MANTISSA_BITS, _BIAS = 0x7F800000, 23, 127


def field_kernel(
    value: Value, fused: Sequence[Stage], result: Buffer, read: Read, placement: Placement, lanes: int
) -> Kernel:
    plan, (spread, packed, *_) = value.plan, value.inputs
    assert isinstance(plan, FieldProduct)
    task, (number,) = nests.grid(sizes.ceildiv(plan.columns, _COLUMNS_PER_TASK))
    start = number * _COLUMNS_PER_TASK
    stop = start + _COLUMNS_PER_TASK
    stop = stop if plan.columns % _COLUMNS_PER_TASK == 0 else sizes.minimum(stop, plan.columns)
    row, column, group = Counter("row", plan.rows), Counter("j", plan.columns), Counter("group", _COLUMNS_PER_TASK)
    block = Counter("block", sizes.ceildiv(plan.depth, plan.block_size))
    sums, first = loops.scratch(FLOAT32, _COLUMNS_PER_TASK)

    # A group that overhangs the matrix computes its last column again.
    wanted = [start + group.size() * _COLUMNS_AT_ONCE + place for place in range(_COLUMNS_AT_ONCE)]
    columns = [sizes.minimum(n, plan.columns - 1) if plan.columns % _COLUMNS_AT_ONCE != 0 else n for n in wanted]
    dots = FieldDots(
        row=read(spread, (row.size(), 0, 0, 0)),
        columns=[read(packed, (n, 0)) for n in columns],
        scales=[plan.scale(read, block.size() * plan.block_size, n) for n in columns],
        zeros=[plan.zero(read, block.size() * plan.block_size, n) for n in columns],
        zero_is_whole=plan.zero_is_whole,
        block=block,
        block_size=plan.block_size,
        bits=plan.bits,
        depth=plan.depth,
        target=Load(FLOAT32, sums, first + group.size() * _COLUMNS_AT_ONCE),
    )
    offset = row.size() * plan.columns + column.size()
    product = Stage(result, (Counter("flat", value.size),), Load(FLOAT32, sums, first + column.size() - start))

    def bind(stage: Stage) -> dict[Atom, Size]:
        return dict(zip(stage.counters, loops.unflatten(offset, stage.shape), strict=True))

    element = nests.pointwise_body([product, *fused], bind, placement)
    epilogue = Loop(column, element, start, stop, 1 if plan.columns == 1 else 2 * lanes)
    each_group = Loop(group, [dots], 0, sizes.ceildiv(stop - start, _COLUMNS_AT_ONCE))
    return Kernel(task, [Loop(row, [each_group, epilogue])], plan.rows * _COLUMNS_PER_TASK * plan.depth)


def emit_field_dots(emitter: Emitter, dots: FieldDots) -> None:
    _Dots(emitter, dots).emit()


class _Dots:
    def __init__(self, emitter: Emitter, dots: FieldDots) -> None:
        self.emitter, self.code, self.dots, self.lanes = emitter, emitter.code, dots, emitter.native_lanes
        self.per_word = 32 // dots.bits
        self.row, *self.columns = map(self._address, (dots.row, *dots.columns))
        self.totals = [self.code.variable(constant("float", 0, self.lanes)) for _ in dots.columns]
        # Hidden from LLVM, which would otherwise set the exponent again for each field.
        self.exponent = self.code.splat(self.code.opaque(constant("i32", _EXPONENT)), self.lanes)

    def _address(self, load: Expr) -> Register:
        assert isinstance(load, Load)
        return self.emitter.address(load.buffer, self.emitter.index(load.offset))

    def emit(self) -> None:
        code = self.code
        vectors, rest = divmod(self.dots.depth, self.per_word * self.lanes)
        with code.loop(integer(0), integer(vectors)) as vector:
            self._prefetch(vector)
            self._add(vector, self.lanes)
        if rest:
            self._prefetch(integer(vectors))
            self._add(integer(vectors), -(-rest // self.per_word))
        totals = [code.load("float", self.lanes, cell) for cell in self.totals]
        code.store(self._sums_across(totals), self._address(self.dots.target))

    def _prefetch(self, vector: Register) -> None:
        """The columns follow each other in memory, so later ones are fetched in one even stream."""
        nbytes = 4 * self.lanes * len(self.columns)
        distance = max(_BYTES_AHEAD, len(self.columns) * self.dots.depth * self.dots.bits // 8)
        moving = self.code.address("i8", self.columns[0], self.code.binary("mul", vector, integer(nbytes)))
        for line in range(0, nbytes, CACHE_LINE):
            self.code.prefetch(self.code.address("i8", moving, integer(distance + line)), near=True)

    def _setting(self, setting: Expr, vector: Register, words: int) -> Register:
        """The scale or zero point of each word's block."""
        code, dots, emitter = self.code, self.dots, self.emitter
        words_per_block = dots.block_size // self.per_word
        first = code.binary("udiv", code.binary("mul nuw", vector, integer(self.lanes)), integer(words_per_block))
        with emitter.scope(Vector(dots.block, -(-words // words_per_block), 0), (dots.block, first)):
            blocks = emitter.expr(setting)
        return code.shuffle(blocks, [min(lane, words - 1) // words_per_block for lane in range(self.lanes)])

    def _add(self, vector: Register, count: int) -> None:
        """Adds the products of one vector of words from each column, of which `count` lanes exist."""
        code, lanes, bits = self.code, self.lanes, self.dots.bits
        first_word = code.binary("mul", vector, integer(lanes))
        factors = code.address("float", self.row, code.binary("mul", first_word, integer(self.per_word)))
        loaded = [code.load("i32", count, code.address("i32", column, first_word)) for column in self.columns]
        words = [code.shuffle(item, [min(lane, count - 1) for lane in range(lanes)]) for item in loaded]
        zeros = [self._setting(zero, vector, count) for zero in self.dots.zeros]
        sums: dict[int, Register] = {}
        for half in (0, 16):  # only the low bits lie in the mantissa
            halves = [
                code.binary("or", code.binary("lshr", w, constant("i32", half, lanes)), self.exponent) for w in words
            ]
            for shift in range(0, 16, bits):
                factor = code.load(
                    "float", lanes, code.address("float", factors, integer((half + shift) // bits * lanes))
                )
                for number, (word, zero) in enumerate(zip(halves, zeros, strict=True)):
                    level = self._centred_field(word, shift, zero)
                    sums[number] = (
                        code.intrinsic("fmuladd", level, factor, sums[number])
                        if number in sums
                        else code.binary("fmul", level, factor)
                    )
        for total, cell, scale in zip(sums.values(), self.totals, self.dots.scales, strict=True):
            before = code.load("float", lanes, cell)
            code.store(code.intrinsic("fmuladd", total, self._setting(scale, vector, count), before), cell)

    def _centred_field(self, word: Register, shift: int, zero: Register) -> Register:
        code, power = self.code, _MANTISSA_BITS - shift
        mask = (2**self.dots.bits - 1) << shift | (_BIAS + power) << _MANTISSA_BITS
        raised = code.convert("bitcast", code.binary("and", word, constant("i32", mask, self.lanes)), "float")
        base = constant("float", 2**power, self.lanes)
        if self.dots.zero_is_whole:
            return code.binary("fsub", raised, code.binary("fadd", zero, base))
        return code.binary("fsub", code.binary("fsub", raised, base), zero)

    def _sums_across(self, totals: Sequence[Register]) -> Register:
        """One lane for the sum of each vector."""
        code, sums = self.code, []
        for total in totals:
            while (half := total.lanes // 2) >= len(totals):
                total = code.binary("fadd", *(code.shuffle(total, range(at, at + half)) for at in (0, half)))
            sums.append(total)
        while len(sums) > 1:
            picks = [range(start, 2 * len(totals), 2) for start in (0, 1)]
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [code.binary("fadd", *(code.shuffle(a, pick, b) for pick in picks)) for a, b in pairs]
        return sums[0]
