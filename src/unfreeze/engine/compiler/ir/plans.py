"""The plans: what is computed as a whole, and not element by element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from unfreeze.core import sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.sizes import Size
from unfreeze.core.variable import Attributes, Node, Operands, flatten
from unfreeze.engine.compiler.ir.encodings import Encoding
from unfreeze.engine.compiler.ir.loops import Buffer, Expr, Index
from unfreeze.engine.compiler.ir.values import Plan, Read, Shape

PrepareCall: TypeAlias = Callable[[Op, Sequence[Array | None], Attributes], Attributes]
"""Lets the engine replace the attributes of a `KernelCall` as it is loaded, given the operands that are constant."""


@dataclass
class Panels(Plan):
    """`(..., depth, columns)` is stored as `(..., panel, depth, width)`, padded with zeros."""

    kind = "pack"
    width: int


@dataclass
class Product(Plan):
    """`(*batch, rows, taps * depth)` times `(*batch, taps * depth, columns)`.

    A row of the left operand is contiguous within one tap only, which lets a convolution read its input in place.
    """

    kind = "product"
    needs_addresses = True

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
    encodings: tuple[Encoding, Encoding]
    """Of what `left` and `right` read."""

    @property
    def operations(self) -> Size:
        return 2 * self.taps * self.depth * sizes.product((*self.batch, self.rows, self.columns))


@dataclass
class ScatterAdd(Plan):
    """The inputs are the start value, checked indices and the updates."""

    kind = "scatter"
    axis: int


class RowScatter(ScatterAdd):
    """Only the rows that the indices name need to get their start value, as no other is read."""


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
