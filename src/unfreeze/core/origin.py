"""What a format remembers about the file that a graph came from."""

from __future__ import annotations

import copy
from typing import Self


class Origin:
    """Only its own format knows what it holds. Every other layer keeps to these methods."""

    def for_copy(self) -> Self:
        """What still holds for a graph whose nodes were built anew."""
        return copy.copy(self)
