"""Every built-in op, by name."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unfreeze.core.op import Op

OPS: dict[str, Op] = {}
USER_OPS: dict[str, Op] = {}
"""The latest op that a user defined under each name, which is what that name means in a file."""


def built_in(name: str) -> Op:
    """A graph may be unpickled in a process that has not loaded the modules which define its ops."""
    for module in ("unfreeze.ops", "unfreeze.ops.quantized.masters", "unfreeze.formats.importing.deferred"):
        if name not in OPS:
            importlib.import_module(module)
    return OPS[name]
