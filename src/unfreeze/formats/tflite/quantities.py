"""A tensor of the file while it is translated: what is stored, and the real numbers that this stands for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.variable import Variable, array_of, open_body
from unfreeze.ops.quantized.quantization import dequantize, differentiable, quantize


@contextmanager
def outside_bodies() -> Iterator[None]:
    """Weights are decoded in the outermost graph, where training looks for them."""
    token = open_body.set(None)
    try:
        yield
    finally:
        open_body.reset(token)


@dataclass(frozen=True, eq=False)
class Scaling:
    scale: Variable
    zero: Variable | None
    axis: int = 0
    block_size: int = 0

    def to_real(self, levels: Any) -> Any:
        return dequantize(levels, self.scale, self.zero, dtype=dtypes.FLOAT32, **self.layout())

    def to_levels(self, x: Any, dtype: DType) -> Any:
        return quantize(x, self.scale, self.zero, dtype=dtype, **self.layout())[0]

    def layout(self) -> dict[str, Any]:
        return {"axis": self.axis, "block_size": self.block_size}

    def equals(self, other: Scaling | None) -> bool:
        if other is None or self.zero is None or other.zero is None or self.layout() != other.layout():
            return other is self
        pairs = (self.scale, other.scale), (self.zero, other.zero)
        return all(a.dtype == b.dtype and np.array_equal(array_of(a), array_of(b)) for a, b in pairs)


@dataclass(frozen=True, eq=False)
class Quantity:
    raw: Variable
    """In the file's dtype."""
    scaling: Scaling | None = None
    is_stored: bool = False
    pattern: Array | None = None
    """Of a sparse tensor, the elements that the file has room for. Training leaves the others at 0."""

    @functools.cached_property
    def real(self) -> Any:
        with outside_bodies() if self.is_stored else nullcontext():
            return self._masked(self.raw if self.scaling is None else self.scaling.to_real(differentiable(self.raw)))

    def _masked(self, x: Any) -> Any:
        return x if self.pattern is None else ops.where(self.pattern, x, np.zeros((), x.dtype))

    @functools.cached_property
    def wide(self) -> Any:
        """`real`, with float16 as float32."""
        if not dtypes.is_narrow_float(self.raw.dtype):
            return self.real
        with outside_bodies() if self.is_stored else nullcontext():
            return self._masked(ops.cast(self.raw, dtypes.FLOAT32))

    def moved(self, move: Callable[[Any], Any]) -> Any:
        """`move(real)`. Levels are moved before they are decoded, so that a layer reads them as integers."""
        if self.is_stored or self.scaling is None or self.scaling.scale.shape != ():
            return move(self.real)
        return replace(self, raw=move(self.raw)).real
