"""The plans: what is computed as a whole, and not element by element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from unfreeze.core import sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.sizes import Size
from unfreeze.core.variable import Attributes, Node, Operands, flatten
from unfreeze.engine.compiler.ir.loops import Buffer, Expr, Index
from unfreeze.engine.compiler.ir.values import Plan, Read, Shape

PrepareCall: TypeAlias = Callable[[Op, Sequence[Array | None], Attributes], Attributes]
"""Lets the engine replace the attributes of a `KernelCall` as it is loaded, given the operands that are constant."""


@dataclass
class Panels(Plan):
    """`(..., depth, columns)` is stored as `(..., panel, depth, width)`, padded with zeros."""

    kind = "pack"
    width: int


class Contraction(Plan):
    """A product of matrices, whose kernel can apply element-wise work to the result as it stores it."""

    kind = "product"
    needs_addresses = True

    columns: Size


@dataclass
class Product(Contraction):
    """`(*batch, rows, taps * depth)` times `(*batch, taps * depth, columns)`.

    A row of the left operand is contiguous within one tap only, which lets a convolution read its input in place.
    """

    batch: Shape
    rows: Size
    taps: Size
    depth: Size
    columns: Size
    height: int
    width: int
    left: Callable[[Read, Index, Size, Size], list[Expr]]
    """`(read, batch index, tile, k)` -> element `k` of each row of that tile."""
    right: Callable[[Read, Index, Size, Size], Expr]
    """`(read, batch index, k, place)` -> where row `k` of panel `place` starts, or if unpacked, that element."""
    right_is_packed: bool
    widen: Callable[[Read, Index, Size, Size], Expr] | None = None
    """`(read, batch index, k, column)` -> the element that the tile multiplies by, if the panels are narrow."""
    run: int = 1
    """An unpacked right operand is best read so many rows at a time, down each panel."""
    word: int = 1
    """How many integers each step of the depth multiplies and adds."""

    @property
    def operations(self) -> Size:
        return 2 * self.word * self.taps * self.depth * sizes.product((*self.batch, self.rows, self.columns))


@dataclass
class FieldProduct(Contraction):
    """A few rows of floats times fields of `bits` bits. The inputs start with those rows and the fields' bytes."""

    rows: Size
    depth: int
    columns: Size
    bits: int
    block_size: int
    scale: Callable[[Read, Size, Size], Expr]
    """`(read, k, column)` -> a float32 that serves a whole block, as `zero` does."""
    zero: Callable[[Read, Size, Size], Expr]
    zero_is_whole: bool

    @property
    def operations(self) -> Size:
        return 2 * self.rows * self.depth * self.columns


@dataclass
class ScatterAdd(Plan):
    """The inputs are the start value, checked indices and the updates."""

    kind = "scatter"
    axis: int


class RowScatter(ScatterAdd):
    """Only the rows that the indices name need to get their start value, as no other is read."""


class ScatterSet(ScatterAdd):
    """Each update replaces what was there, so that the last one stays."""


@dataclass
class Running(Plan):
    """Running sums or products of the input along `axis`."""

    kind = "running total"
    function: Literal["add", "multiply"]
    axis: int
    exclusive: bool
    reverse: bool


@dataclass
class IndexCheck(Plan):
    """The input as int64 positions from the front, or a failure."""

    kind = "index check"
    can_fail = True

    extent: Size
    from_end: bool
    node: Node


@dataclass(eq=False)
class KernelCall(Plan):
    """The results of `op`, computed by its NumPy kernel. Each is a value whose only input is the call."""

    kind = "numpy"
    needs_addresses = can_fail = True

    op: Op
    operands: Operands
    attributes: Attributes
    constants: list[Array | None]
    """The value of each operand that cannot change."""
    node: Node
    results: list[Buffer]


@dataclass
class Fallback:
    """The step that makes a `call`, with the buffers of its operands."""

    call: KernelCall
    operands: Operands

    @property
    def buffers(self) -> list[Buffer]:
        return [*flatten(self.operands), *self.call.results]


class StageBreakError(Exception):
    """The size of a result of `node` depends on data, so a compiled stage has to end before it."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.node = node
