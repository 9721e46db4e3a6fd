"""How the operands of products lie in memory. To multiply by a narrow dtype as it is stored, add to `DECODERS`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from unfreeze.core.dtypes import DType

if TYPE_CHECKING:
    from unfreeze.engine.compiler.ir.loops import Expr


Decoder: TypeAlias = Callable[["Expr"], "Expr"]
DECODERS: dict[tuple[DType, DType], Decoder] = {}
"""By stored and compute dtype. Such a cast is never folded, and a product does it in registers."""


@dataclass(frozen=True)
class Encoding:
    """An operand is packed and loaded as `stored`, and `decode` turns each element into `compute`."""

    stored: DType
    compute: DType
    decode: Decoder = lambda element: element

    @staticmethod
    def plain(dtype: DType) -> Encoding:
        return Encoding(dtype, dtype)
