"""Products of floats with a narrow weight, which is never widened as a whole.

| the weight | a few rows | many rows |
|---|---|---|
| fields of a few bits | dot products, straight from the stored bytes | each task widens its panels from them |
| bytes | widened in the tile, from panels of bytes | each task widens its panels from those |
| float16 and bfloat16 | widened in the tile, from narrow panels | likewise |
"""

from __future__ import annotations

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import FLOAT32
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Bounds, Const, Expr, Index, guarded
from unfreeze.engine.compiler.ir.plans import FieldProduct
from unfreeze.engine.compiler.ir.scalar_math import converted
from unfreeze.engine.compiler.ir.values import Cost, Encoded, Read, Shape, Value
from unfreeze.engine.compiler.rules import products
from unfreeze.engine.compiler.rules.decoding import WORD, decoded, encoded, has_whole_words, inlined
from unfreeze.engine.compiler.rules.products import Right
from unfreeze.engine.compiler.rules.registry import Tiling

_MOST_DOTTED_ROWS = 4
_MOST_ROWS_WIDENED_IN_TILES = 18


def matmul(x: Value, y: Value, batch: Shape, tiling: Tiling) -> Value | None:
    """None unless an operand is narrow."""
    if (parts := encoded(y)) is None or parts.levels.dtype.itemsize > 2:
        if len(x.shape) == len(y.shape) == 2 and _is_stored_weight(encoded(x)):
            turned = matmul(products.swapped(y), products.swapped(x), batch, tiling)
            return turned and products.swapped(turned)
        return None
    rows, columns = x.shape[-2], y.shape[-1]
    tile = tiling.tile(x.dtype, rows, columns)
    if parts.levels.constant is not None:
        in_tile = dtypes.is_float(parts.levels.dtype) or _is_at_most(rows, _MOST_ROWS_WIDENED_IN_TILES)
        panels = products.panels(parts.levels, tile[1])
        levels = unpanelled(panels)
        settings = parts.map(lambda part: levels if part is parts.levels else widened_to(part, levels.shape[-1]))
        right = from_panels(panels, decoded(settings, x.dtype), batch, in_tile)
        return products.product(x, right, batch, columns, tile, x.dtype)

    fields = parts.levels.source("transpose")
    run = 1
    if fields and fields.view and (packed := fields.source("fields")) and has_whole_words(packed):
        run = 8 * WORD.itemsize // fields.view[1]
        block = _block_size(parts, run)
        if block and x.dtype == FLOAT32 and not batch and _is_at_most(rows, _MOST_DOTTED_ROWS):
            return _dotted(x, parts, packed, fields.view[1], block, tiling.lanes)
    element, sources = inlined(values.broadcast(y, (*batch, *y.shape[-2:])))
    right = Right(lambda read, at, k, column: element(read, (*at, k, column)), sources, run=run)
    return products.product(x, right, batch, columns, tile, x.dtype)


def _is_stored_weight(parts: Encoded | None) -> bool:
    if parts is None or parts.levels.dtype.itemsize > 2:
        return False
    return products.views(parts.levels)[-1].constant is not None


def _is_at_most(rows: Size, limit: int) -> bool:
    """Feeds on the other side of the limit get a plan of their own."""
    return bool(assumptions.is_nonnegative(limit - rows))


def unpanelled(panels: Value) -> Value:
    """The matrices that `panels` hold, with the columns that fill the last panel."""
    *batch, count, depth, width = panels.shape

    def locate(index: Index) -> tuple[Index, Bounds]:
        return (*index[:-2], index[-1] // width, index[-2], index[-1] % width), ()

    return values.view(panels, (*batch, depth, count * width), ("unpanelled", None), locate)


def widened_to(setting: Value, columns: Size) -> Value:
    """A scale or zero point that can be read in the columns that fill the last panel too."""
    if setting.shape[-1] in (1, columns):
        return setting
    shape = (*setting.shape[:-1], columns)
    return values.view(setting, shape, ("filled", None), lambda index: (index, ((index[-1], setting.shape[-1]),)))


def from_panels(panels: Value, wide: Value, batch: Shape, in_tile: bool) -> Right:
    """`wide` is the right operand, as free work on `unpanelled(panels)`."""
    element, sources = inlined(values.broadcast(wide, (*batch, *wide.shape[-2:])))

    def widen(read: Read, at: Index, k: Size, column: Size) -> Expr:
        return element(read, (*at, k, column))

    if not in_tile:
        return Right(widen, sources, run=2)
    return products.packed_right(panels, batch)._replace(sources=sources, widen=widen)


def _block_size(parts: Encoded, run: int) -> int | None:
    """How many fields share their settings, if that is a power of two and whole words."""
    found = set()
    for setting in (parts.scale, parts.zero):
        if setting is not None and setting.shape[0] != 1:
            view = products.swapped(setting).view
            found.add(view[1][1] if view and view[0] == "blocks" and view[1][0] == 1 else 1)
    block = min(found, default=1024)
    return block if all(size >= run and size & (size - 1) == 0 for size in found) else None


def _dotted(x: Value, parts: Encoded, packed: Value, bits: int, block: int, lanes: int) -> Value:
    (rows, depth), columns = x.shape, parts.levels.shape[1]
    spread = _in_word_order(x, 8 * WORD.itemsize // bits, lanes)
    (scale, scales), (zero, zeros) = (
        inlined(values.broadcast(setting or values.constant(FLOAT32.type(neutral).reshape(())), parts.levels.shape))
        for setting, neutral in ((parts.scale, 1), (parts.zero, 0))
    )
    plan = FieldProduct(
        rows=rows,
        depth=assumptions.fixed(depth),
        columns=columns,
        bits=bits,
        block_size=block,
        scale=lambda read, k, column: converted(scale(read, (k, column)), FLOAT32),
        zero=lambda read, k, column: converted(zero(read, (k, column)), FLOAT32),
        zero_is_whole=parts.zero is None or (parts.zero.dtype.itemsize == 1 and parts.zero.dtype.kind in "iu"),
    )
    return Value(FLOAT32, (rows, columns), (spread, packed, *scales, *zeros), plan=plan)


def _in_word_order(x: Value, per_word: int, lanes: int) -> Value:
    """`(rows, vectors of words, field, lane)`, so that a vector of `x` meets the same field of neighbouring words."""
    rows, depth = x.shape

    def element(read: Read, index: Index) -> Expr:
        row, vector, field, lane = index
        k = (vector * lanes + lane) * per_word + field
        return guarded(((k, depth),), read(x, (row, k)), Const(x.dtype, 0))

    shape = (rows, sizes.ceildiv(depth, per_word * lanes), per_word, lanes)
    return x.derived.setdefault(("word order", per_word), Value(x.dtype, shape, (x,), element, Cost.STORED, "repeated"))
