"""Every built-in op, by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unfreeze.core.op import Op

OPS: dict[str, Op] = {}


def built_in(name: str) -> Op:
    return OPS[name]
