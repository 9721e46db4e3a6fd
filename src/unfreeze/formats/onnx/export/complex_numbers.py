"""Complex numbers, which runtimes lack, as pairs of real ones along an extra last axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.registry import OPS
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import Variable, map_operands, rank, type_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.export import flow  # noqa: F401  # its rules are reused below
from unfreeze.formats.onnx.export.target import COMPLEX_RULES, RULES, Target, is_complex, rule, stored_type

complex_rule = functools.partial(rule, table=COMPLEX_RULES)

_PART_BY_PART = """
    add broadcast_to check check_shape concatenate cumsum expand_dims fill_like identity negative overlap_add
    pad_constant reshape scatter_add shape size slice squeeze stop_gradient subtract sum sum_like take transpose unslice
    where
"""


def _pairs(target: Target, z: Variable) -> Variable:
    return target.retyped(z, stored_type(type_of(z)))


def _parts(target: Target, z: Variable) -> tuple[Any, Any]:
    if not is_complex(z):
        return z, ops.zeros_like(z)
    pairs = _pairs(target, z)
    return ops.take(pairs, np.int64(0), -1), ops.take(pairs, np.int64(1), -1)


def _joined(target: Target, real: Any, imag: Any) -> Variable:
    type = target.results[0]
    parts = [ops.expand_dims(as_dtype(part, stored_type(type).dtype), -1) for part in (real, imag)]
    return target.retyped(ops.concatenate(parts, -1), type)


def _linear(name: str, target: Target, *operands: Any, **attributes: Any) -> Any:
    def side(part: int) -> Any:
        split = map_operands(lambda item: _parts(target, item)[part] if is_complex(item) else item, operands)
        return target.apply(OPS[name], split, attributes)[0]

    return _joined(target, side(0), side(1)) if is_complex(target.results[0]) else side(0)


COMPLEX_RULES.update({name: functools.partial(_linear, name) for name in _PART_BY_PART.split()})
COMPLEX_RULES.update({name: RULES[name] for name in ("cond", "while_loop", "scan")})


@complex_rule("complex")
def _complex(target: Target, real: Variable, imag: Variable) -> Any:
    shape = ops.shape(real + imag)
    return _joined(target, ops.broadcast_to(real, shape), ops.broadcast_to(imag, shape))


@complex_rule("imag_of_complex")
def _imag(target: Target, z: Variable) -> Any:
    return _parts(target, z)[1]


@complex_rule("cast")
def _cast(target: Target, z: Variable, dtype: DType) -> Any:
    real, imag = _parts(target, z)
    if dtype == dtypes.BOOL:
        return ops.not_equal(real, 0) | ops.not_equal(imag, 0)
    return _joined(target, real, imag) if dtype.kind == "c" else as_dtype(real, dtype)


def _product(times: Callable[..., Any], target: Target, x: Variable, y: Variable) -> Any:
    (a, b), (c, d) = _parts(target, x), _parts(target, y)
    return _joined(target, times(a, c) - times(b, d), times(a, d) + times(b, c))


COMPLEX_RULES.update(multiply=functools.partial(_product, ops.multiply), matmul=functools.partial(_product, ops.matmul))


@complex_rule("divide")
def _divide(target: Target, x: Variable, y: Variable) -> Any:
    (a, b), (c, d) = _parts(target, x), _parts(target, y)
    size = ops.hypot(c, d)
    c, d = c / size, d / size
    return _joined(target, (a * c + b * d) / size, (b * c - a * d) / size)


@complex_rule("equal")
def _equal(target: Target, x: Variable, y: Variable) -> Any:
    (a, b), (c, d) = _parts(target, x), _parts(target, y)
    return ops.equal(a, c) & ops.equal(b, d)


@complex_rule("abs")
def _abs(target: Target, z: Variable) -> Any:
    return ops.hypot(*_parts(target, z))


@complex_rule("exp")
def _exp(target: Target, z: Variable) -> Any:
    real, imag = _parts(target, z)
    return _joined(target, ops.exp(real) * ops.cos(imag), ops.exp(real) * ops.sin(imag))


@complex_rule("log")
def _log(target: Target, z: Variable) -> Any:
    real, imag = _parts(target, z)
    return _joined(target, ops.log(ops.hypot(real, imag)), ops.atan2(imag, real))


@complex_rule("fourier_transform")
def _fourier_transform(target: Target, z: Variable, axis: int, inverse: bool) -> Any:
    # In float64, as ONNX Runtime loses several digits on lengths that are no power of two.
    pairs = ops.expand_dims(as_dtype(_pairs(target, z), dtypes.FLOAT64), 0)
    axis = normalize_axis(axis, rank(z)) + 1
    if target.opset >= 20:
        result = target.emit("DFT", pairs, None, np.int64(axis), type=type_of(pairs), inverse=int(inverse))
    else:
        result = target.emit("DFT", pairs, type=type_of(pairs), axis=axis, inverse=int(inverse))
    return target.retyped(as_dtype(ops.squeeze(result, 0), stored_type(type_of(z)).dtype), type_of(z))
