"""Decoding GGML's block formats. Each decoder takes a (blocks, bytes) array, and gives (blocks, ...) floats."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.op import primitive
from unfreeze.core.schema import Integer, Tensor
from unfreeze.core.types import TensorType

__all__: list[str] = []

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int16)
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int16)


def _number(blocks: Array, start: int, dtype: str = "<f2") -> Array:
    field = blocks[:, start : start + np.dtype(dtype).itemsize]
    return np.ascontiguousarray(field).view(dtype).astype(np.float32)


def _fields(data: Array, bits: int, run: int = 1) -> Array:
    """Each `run` of bytes gives the lowest field of them all, then the next field, and so on."""
    planes = data.reshape(len(data), -1, 1, run) >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (planes & (2**bits - 1)).reshape(len(data), -1).astype(np.int16)  # type: ignore[no-any-return]


def _scaled(levels: Array, scales: Array, offsets: Array | None = None) -> Any:
    """The levels of a block fall into as many equal groups as it has scales."""
    values = levels.reshape(*scales.shape, -1) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _five_bits(data: Array) -> Any:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1) << 4


def _q2_k(b: Array) -> Any:
    return _scaled(_fields(b[:, 16:80], 2, 32), _number(b, 80) * (b[:, :16] & 15), -_number(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Array) -> Any:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    return _scaled((_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4, _number(b, 108) * scales)


def _q4_or_5_k(b: Array) -> Any:
    levels, tails = _fields(b[:, -128:], 4, 32), b[:, 12:16]
    if b.shape[1] > 144:
        levels |= _fields(b[:, 16:48], 1, 32) << 4
    scales, floors = (
        np.hstack([heads & 63, low | heads >> 6 << 4])
        for heads, low in ((b[:, 4:8], tails & 15), (b[:, 8:12], tails >> 4))
    )
    return _scaled(levels, _number(b, 0) * scales, -_number(b, 2) * floors)


def _q6_k(b: Array) -> Any:
    levels = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return _scaled(levels, _number(b, 208) * b[:, 192:208].astype(np.int8))


def _iq4_xs(b: Array) -> Any:
    scales = (_fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4) - 32
    return _scaled(_NONLINEAR[_fields(b[:, 8:], 4, 16)], _number(b, 0) * scales)


def _tq1_0(b: Array) -> Any:
    """A byte is a fraction of 256 whose first digits in base 3 are the levels."""
    runs = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    fractions = np.hstack([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)])
    return _scaled((fractions.astype(np.int16) * 3 >> 8) - 1, _number(b, 52))


def _mxfp4(b: Array) -> Any:
    return _scaled(_DOUBLED_FLOAT4[_fields(b[:, 1:], 4, 16)], np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128))


def _nvfp4(b: Array) -> Any:
    codes = b[:, :4].astype(np.int32)
    exponents = codes >> 3 & 15
    halves = np.ldexp(((codes & 7) + 8 * (exponents > 0)).astype(np.float32), np.maximum(exponents, 1) - 11)
    return _scaled(_DOUBLED_FLOAT4[_fields(b[:, 4:], 4, 8)], halves * (codes != 127))


def _bytes(b: Array, start: int, count: int = 32, scale: str = "<f2") -> Any:
    return _scaled(b[:, start : start + count].astype(np.int8), _number(b, 0, scale))


class BlockFormat(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Array], Array]


FORMATS = {
    "q1_0": BlockFormat(128, 18, lambda b: _scaled(2 * _fields(b[:, 2:], 1) - 1, _number(b, 0))),
    "q2_0": BlockFormat(64, 18, lambda b: _scaled(_fields(b[:, 2:], 2) - 1, _number(b, 0))),
    "q4_0": BlockFormat(32, 18, lambda b: _scaled(_fields(b[:, 2:], 4, 16) - 8, _number(b, 0))),
    "q4_1": BlockFormat(32, 20, lambda b: _scaled(_fields(b[:, 4:], 4, 16), _number(b, 0), _number(b, 2))),
    "q5_0": BlockFormat(32, 22, lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _number(b, 0))),
    "q5_1": BlockFormat(32, 24, lambda b: _scaled(_five_bits(b[:, 4:]), _number(b, 0), _number(b, 2))),
    "q8_0": BlockFormat(32, 34, functools.partial(_bytes, start=2)),
    "q8_1": BlockFormat(32, 36, functools.partial(_bytes, start=4)),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, _q4_or_5_k),
    "q5_k": BlockFormat(256, 176, _q4_or_5_k),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, functools.partial(_bytes, start=4, count=256, scale="<f4")),
    "iq4_nl": BlockFormat(32, 18, lambda b: _scaled(_NONLINEAR[_fields(b[:, 2:], 4, 16)], _number(b, 0))),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "tq2_0": BlockFormat(256, 66, lambda b: _scaled(_fields(b[:, :64], 2, 32) - 1, _number(b, 64))),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
}


def _decoded_type(data: TensorType, format: str, shape: Sequence[int]) -> TensorType:
    if data.dtype != np.uint8 or data.ndim != 1:
        raise OpError(f"expected a vector of uint8, got {data}")
    elements, size, _ = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise OpError(f"expected a shape whose last size is a multiple of {elements}, got {shape}")
    assumptions.require_equal(data.shape[0], math.prod(shape) // elements * size, "the bytes given and those needed")
    return TensorType(dtypes.FLOAT32, tuple(shape))


@primitive(_decoded_type)
def decode_blocks(data: Integer, format: str, shape: Sequence[int]) -> Tensor:
    """The float32 tensor of this `shape` that the bytes hold in one of the `FORMATS`."""
    _, size, decode = FORMATS[format]
    return decode(data.reshape(-1, size)).reshape(shape) if data.size else np.zeros(shape)
