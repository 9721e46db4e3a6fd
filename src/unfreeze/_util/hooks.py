"""What a low layer offers but only a higher one can do, such as a variable's picture in a notebook."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

_targets: dict[str, str] = {}


def register(**targets: str) -> None:
    """Each target is `module:attribute`, and is imported when it is first used."""
    _targets.update(targets)


@functools.cache
def hook(name: str) -> Any:
    return pkgutil.resolve_name(_targets[name])
