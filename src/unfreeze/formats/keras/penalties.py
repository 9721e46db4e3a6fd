"""Keras's regularisers and constraints."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze._util.errors import TrainingError

EPSILON = 1e-7
"""Keras's default, which its files do not record."""


def _parsed(stored: Any) -> tuple[str, dict[str, Any]]:
    """The class in lower case, and its settings. Keras 1 has both in one dict."""
    if isinstance(stored, str):
        return stored.replace("_", "").lower(), {}
    settings = stored.get("config", stored)
    name = str(stored.get("class_name") or stored.get("name"))
    return (name.lower(), settings) if isinstance(settings, dict) else (str(settings), {})


def _unknown(what: str, stored: Any, name: str) -> TrainingError:
    shown = stored.get("class_name", stored) if isinstance(stored, dict) else stored
    return TrainingError(
        f"the file gives {name!r} the {what} {shown!r}, which is not one of Keras's; freeze that layer"
    )


def penalty(x: Any, stored: Any) -> Any:
    kind, settings = _parsed(stored)
    if kind == "orthogonalregularizer":
        rows = x if settings.get("mode", "rows") == "rows" else ops.transpose(x)
        rows = rows / ops.maximum(ops.norm(rows, 1, keepdims=True), EPSILON)
        count = rows.shape[0]
        overlaps = (rows @ ops.transpose(rows)) * (1 - ops.eye(count, dtype=x.dtype))
        return ops.sum(abs(overlaps)) * (settings["factor"] / (count * (count - 1)))
    if kind not in ("l1", "l2", "l1l2", "l1l2regularizer", "weightregularizer", "activityregularizer"):
        raise _unknown("regulariser", stored, x.name)
    l1, l2 = (float(settings.get(key, 0.01 if isinstance(stored, str) and key in kind else 0)) for key in ("l1", "l2"))
    if not l1:
        return l2 * ops.sum(x * x)
    return l1 * ops.sum(abs(x)) + l2 * ops.sum(x * x) if l2 else l1 * ops.sum(abs(x))


def constrained(weight: Any, stored: Any) -> Any:
    kind, settings = _parsed(stored)
    if kind == "nonneg":
        return ops.maximum(weight, 0)
    if kind not in ("maxnorm", "unitnorm", "minmaxnorm"):
        raise _unknown("constraint", stored, "a weight")
    norms = ops.sqrt(ops.sum(weight * weight, settings.get("axis", 0), keepdims=True))
    if kind == "unitnorm":
        return weight / (EPSILON + norms)
    limited = ops.clip(norms, settings.get("min_value", 0), settings.get("max_value", settings.get("m", 2)))
    rate = settings.get("rate", 1)
    return weight * ((rate * limited + (1 - rate) * norms) / (EPSILON + norms))
