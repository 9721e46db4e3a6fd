"""Picks the kernel of each product and convolution: integers, then a narrow weight, then plain floats."""

from __future__ import annotations

from typing import Any

from unfreeze.core import dtypes, sizes
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.values import Shape, Value
from unfreeze.engine.compiler.rules import (
    depthwise,
    few_filters,
    integer_convolutions,
    integer_products,
    narrow_products,
    products,
    winograd,
)
from unfreeze.engine.compiler.rules.registry import Site, rule


@rule("matmul")
def _matmul(site: Site, x: Value, y: Value) -> Value:
    def multiply(x: Value, y: Value, batch: Shape) -> Value:
        if len(y.shape) == 2 and len(x.shape) > 2:
            tall = values.reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))
            return values.reshape(multiply(tall, y, ()), (*x.shape[:-1], y.shape[-1]))
        for lower in (integer_products.matmul, narrow_products.matmul) if dtypes.is_float(x.dtype) else ():
            if result := lower(x, y, batch, site.tiling):
                return result
        return products.matmul(x, y, batch, site.tiling)

    return products.lower_matmul(site, x, y, multiply)


@rule("conv")
def _conv(site: Site, *operands: Any, **attributes: Any) -> Value | None:
    """Without a result, the convolution becomes its body, which is a product with a view of windows."""
    for lower in (integer_convolutions.conv, winograd.conv, depthwise.conv, few_filters.conv):
        if result := lower(site, *operands, **attributes):
            return result
    return None
