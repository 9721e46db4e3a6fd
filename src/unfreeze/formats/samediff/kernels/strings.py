"""Ops on strings."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.samediff.table import kernel


@kernel("split_string")
def split_string(text: Variable, delimiter: Variable) -> Any:
    """The pieces of one string, as a vector."""
    return ops.string_split(ops.reshape(text, ()), constant_scalar(delimiter))[0]
