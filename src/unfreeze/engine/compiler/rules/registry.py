"""A rule turns an op's lowered operands into its lowered result.

Without a rule, or where it gives None, a primitive runs by its NumPy kernel and a composite becomes its body.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from unfreeze.core.dtypes import DType
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node
from unfreeze.engine.compiler.ir.values import Value


class Tiling(Protocol):
    """What rules need to know of the processor."""

    @property
    def lanes(self) -> int:
        """Of float32 in a vector."""

    @property
    def byte_dot(self) -> DType | None:
        """If an instruction adds four products of bytes, the dtype that it multiplies int8 by."""

    @property
    def has_saturating_dot(self) -> bool:
        """Whether an instruction multiplies uint8 by int8, and adds pairs of those in 16 bits."""

    def tile(self, dtype: DType, rows: Size, columns: Size, spare: int = 0) -> tuple[int, int]:
        """The rows and columns of the result that one register tile should hold, with `spare` registers left."""


@dataclass
class Site:
    """What a rule knows beside its operands."""

    result: TensorType
    types: tuple[Any, ...]
    node: Node
    """The user's node that is being lowered, for error messages."""
    tiling: Tiling


Rule: TypeAlias = Callable[..., Value | None]
RULES: dict[str, Rule] = {}
NARROW_RULES: set[str] = set()
"""The ops whose rules also take the dtypes of `scalar_math.NARROW`."""


def rule(*names: str, narrow: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        NARROW_RULES.update(names if narrow else ())
        return function

    return register
