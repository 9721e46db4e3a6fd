"""Small conversions that the rules of every format need."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.formats.importing.nodes import ForeignNode

Meaning = TypeVar("Meaning")


def as_dtype(x: Any, dtype: Any) -> Any:
    """`ops.cast`, without a node where nothing changes. A dtype of None is that of `x`."""
    is_ready = dtype is None or (hasattr(x, "dtype") and x.dtype == dtypes.as_dtype(dtype))
    return x if is_ready else ops.cast(x, dtype)


def int64(x: Any) -> Any:
    return as_dtype(x, dtypes.INT64)


def as_scalar(x: Any) -> Any:
    """Where an op asks for a scalar, files often hold a vector of one element."""
    return x if x.shape == () else ops.reshape(x, ())


def choice(node: ForeignNode, name: str, meanings: Mapping[Any, Meaning], default: Any = None) -> Meaning:
    """What an attribute with one of a few values stands for. Without a default, the node must have it."""
    value = node.require(name) if default is None else node.get(name, default)
    if value not in meanings:
        raise OpError(f"expected {name} to be one of {list(meanings)}, got {value!r}")
    return meanings[value]
