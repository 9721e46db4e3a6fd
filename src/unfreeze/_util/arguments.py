"""Checks and conversions of what callers pass."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unfreeze._util.errors import TrainingError


def require_count(name: str, count: object) -> None:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise TrainingError(f"expected {name} to be a positive integer, got {count!r}")


def as_array(value: Any, transposed: bool = False) -> NDArray[Any]:
    """PyTorch's default collation turns each example's list into a list of batches, which is `transposed`."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    elif transposed and isinstance(value, list) and value and not isinstance(value[0], str | bytes):
        value = np.stack([as_array(item, transposed) for item in value], axis=1)
    array: NDArray[Any] = np.asanyarray(value)
    return array
