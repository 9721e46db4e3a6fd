"""Ops on tensors of strings, element by element."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.op import no_gradient, primitive
from unfreeze.core.schema import DTypeLike, Real, Tensor, Text
from unfreeze.core.types import TensorType
from unfreeze.ops._rules import broadcast, same

__all__ = [
    "number_to_string",
    "regex_full_match",
    "string_concat",
    "string_length",
    "string_lower",
    "string_split",
    "string_to_number",
    "string_upper",
]


def _each(function: Callable[..., Any], *arrays: Tensor) -> Tensor:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def encoded(item: str | bytes) -> bytes:
    return item.encode() if isinstance(item, str) else item


def _like(text: str, item: str | bytes) -> Any:
    return text if isinstance(item, str) else text.encode()


@primitive(broadcast)
def string_concat(x: Text, y: Text) -> Tensor:
    """Each string of `x`, followed by that of `y`. Shapes broadcast."""
    return _each(lambda a, b: a + b if isinstance(a, str) and isinstance(b, str) else encoded(a) + encoded(b), x, y)


@primitive(same)
def string_lower(x: Text) -> Tensor:
    """In lower case, by Unicode's rules."""
    return _each(lambda item: item.lower(), x)


@primitive(same)
def string_upper(x: Text) -> Tensor:
    """In upper case, by Unicode's rules."""
    return _each(lambda item: item.upper(), x)


@primitive(lambda x, unit: TensorType(dtypes.INT64, x.shape))
def string_length(x: Text, unit: Literal["characters", "bytes"] = "characters") -> Tensor:
    """The int64 number of Unicode code points, or of bytes in UTF-8."""
    return _each(len, _each(encoded, x) if unit == "bytes" else x)


def _split_type(x: TensorType, separator: str | None, max_splits: int) -> tuple[TensorType, ...]:
    if separator == "":
        raise OpError("expected a separator that is not empty, or None for white space")
    return x.with_shape((*x.shape, assumptions.unknown())), TensorType(dtypes.INT64, x.shape)


@primitive(_split_type)
def string_split(x: Text, separator: str | None = None, max_splits: int = -1) -> tuple[Tensor, Tensor]:
    """The pieces that Python's `split` gives, along a new last axis that is padded with "", and their int64 counts."""
    pieces = [item.split(separator and _like(separator, item), max_splits) for item in x.flat]
    width = max(map(len, pieces), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in pieces], object)
    return padded.reshape(*x.shape, width), np.reshape([len(row) for row in pieces], x.shape)


def _match_type(x: TensorType, pattern: str) -> TensorType:
    try:
        re.compile(pattern)
    except re.error as error:
        raise OpError(f"expected a regular expression, got {pattern!r}: {error}") from None
    return TensorType(dtypes.BOOL, x.shape)


@primitive(_match_type)
def regex_full_match(x: Text, pattern: str) -> Tensor:
    """Whether the whole string matches `pattern`, in the syntax of Python's `re`."""
    return _each(lambda item: re.fullmatch(_like(pattern, item), item) is not None, x)


def _number_type(x: TensorType, dtype: DType) -> TensorType:
    if dtypes.kind(dtype) not in "iuf":
        raise OpError(f"expected an integer or float dtype, got {dtype}")
    return TensorType(dtype, x.shape)


@primitive(_number_type)
def string_to_number(x: Text, dtype: DTypeLike = "float32") -> Tensor:
    """Reads decimal numbers, "inf" and "nan". Other text is an error, as is an integer that `dtype` cannot hold."""

    def parse(item: str | bytes) -> float:
        try:
            if _like("_", item) not in item:  # which only Python takes for part of a number
                if dtypes.is_float(dtype):
                    return float(item)
                low, high = dtypes.integer_limits(dtype)
                if low <= int(item) <= high:
                    return int(item)
        except ValueError:
            pass
        raise OpError(f"expected a number of dtype {dtype}, got {item!r}")

    return np.array([parse(item) for item in x.flat], np.float64 if dtypes.is_float(dtype) else dtype).reshape(x.shape)


def _string_type(x: TensorType, spec: str) -> TensorType:
    try:
        format(0.0 if dtypes.is_float(x.dtype) else 0, spec)
    except ValueError:
        raise OpError(f"expected a format specification for {x.dtype}, got {spec!r}") from None
    return TensorType(dtypes.STRING, x.shape)


@primitive(_string_type, no_gradient)
def number_to_string(x: Real, spec: str = "") -> Tensor:
    """Numbers as Python's `format` writes them with `spec`; by default, with just enough digits to read them back."""
    return np.array([format(item.item(), spec) if spec else str(item) for item in x.flat], object).reshape(x.shape)
