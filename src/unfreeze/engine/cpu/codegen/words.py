"""Arithmetic on 32-bit words that hold two int16 or four bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from unfreeze.core.dtypes import DType
from unfreeze.engine.cpu.codegen.builder import Builder, Register, constant, vector_type
from unfreeze.engine.cpu.codegen.target import Target

_PAIR_PRODUCTS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_BYTE_PRODUCTS = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


def as_lanes(code: Builder, x: Register, scalar: str) -> Register:
    """The same bits as integers of another width."""
    lanes = x.lanes * int(x.scalar[1:]) // int(scalar[1:])
    return code.value(scalar, lanes, f"bitcast {x} to {vector_type(scalar, lanes)}")


def widen_pairs(code: Builder, pairs: Register) -> Register:
    """From two int8 in each lane to two int16."""
    return as_lanes(code, code.convert("sext", as_lanes(code, pairs, "i8"), "i16"), "i32")


def subtract_from_pairs(code: Builder, pairs: Register, amount: Register) -> Register:
    twice = code.shuffle(amount, [lane // 2 for lane in range(2 * amount.lanes)])
    return as_lanes(code, code.binary("sub", as_lanes(code, pairs, "i16"), twice), "i32")


def sum_of_products(code: Builder, target: Target, terms: Sequence[tuple[Register, Register]]) -> Register:
    """In int32, for terms of int16 lanes. Two terms at a time are interleaved into words."""
    lanes, step = terms[0][0].lanes, 2 * target.lanes
    if target.family != "x86" or lanes % step or lanes & (lanes - 1):
        wide = [code.binary("mul", *(code.convert("sext", x, "i32") for x in term)) for term in terms]
        return functools.reduce(functools.partial(code.binary, "add"), wide)
    padded = [*terms, (terms[-1][0], constant("i16", 0, lanes))]
    # x86 interleaves the lower or the upper half of every 16 bytes.
    orders = [
        [lane for lane in range(start, start + step) if lane % 8 // 4 == half]
        for start in range(0, lanes, step)
        for half in (0, 1)
    ]
    sums = [constant("i32", 0, target.lanes)] * len(orders)
    for first, second in zip(padded[::2], padded[1::2], strict=False):
        for number, order in enumerate(orders):
            picks = [lane + side for lane in order for side in (0, lanes)]
            x, y = (code.shuffle(a, picks, b) for a, b in zip(first, second, strict=True))
            sums[number] = code.binary(
                "add", sums[number], code.call(_PAIR_PRODUCTS[step // 2], "i32", step // 2, x, y)
            )
    while len(sums) > 1:
        sums = [code.shuffle(a, range(2 * a.lanes), b) for a, b in zip(sums[::2], sums[1::2], strict=True)]
    places = [lane for order in orders for lane in order]
    return code.shuffle(sums[0], [places.index(lane) for lane in range(lanes)])


def _in_order(code: Builder, total: Register) -> Register:
    """Keeps LLVM from regrouping integer sums, for which it needs more registers than x86 has."""
    registers = "v" if total.lanes == 16 else "x"
    call = f'call {total.type} asm sideeffect "", "={registers},0"({total}) nounwind memory(inaccessiblemem: readwrite)'
    return code.value(total.scalar, total.lanes, call)


def add_dot(code: Builder, target: Target, dtype: DType, total: Register, x: Register, y: Register) -> Register:
    """`total` plus the dot product of the words in each lane. Those of `x` hold `dtype`; those of `y` are signed."""
    lanes, part = total.lanes, f"i{8 * dtype.itemsize}"
    if target.family == "x86" and part == "i8" and target.byte_dot is not None:
        return code.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", "i32", lanes, total, x, y)
    x, y = as_lanes(code, x, part), as_lanes(code, y, part)
    if target.family == "x86" and part == "i8":
        x, y = code.call(_BYTE_PRODUCTS[lanes], "i16", 2 * lanes, x, y), constant("i16", 1, 2 * lanes)
    if target.family == "x86":  # with VNNI, LLVM makes one instruction of these two
        return _in_order(code, code.binary("add", total, code.call(_PAIR_PRODUCTS[lanes], "i32", lanes, x, y)))
    if target.family == "arm" and part == "i8":
        return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", "i32", lanes, total, y, x)
    wide = code.convert("sext" if dtype.kind == "i" else "zext", x, "i32"), code.convert("sext", y, "i32")
    terms, count = code.binary("mul", *wide), x.lanes // lanes
    parts = [code.shuffle(terms, range(place, terms.lanes, count)) for place in range(count)]
    for other in parts[1:]:
        parts[0] = code.binary("add", parts[0], other)
    return code.binary("add", total, parts[0])
