"""What ND4J knows about an op without running it."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import Any

from unfreeze._util.errors import OpError
from unfreeze.formats.samediff import catalogue, table


def resolve(name: str, legacy: bool = False) -> tuple[catalogue.Entry, table.Kernel]:
    entry = catalogue.find(name, legacy) if isinstance(name, str) else None
    if entry is None:
        near = difflib.get_close_matches(str(name), [entry.name for entry in catalogue.entries()], 3)
        raise OpError(f"expected the name of an ND4J op, got {name!r}" + (f"; did you mean {near}?" if near else ""))
    if (kernel := table.lookup(entry)) is None:
        raise OpError(f"the ND4J op {entry.name!r} is not supported")
    return entry, kernel


@dataclass(frozen=True)
class OpDescription:
    name: str
    aliases: tuple[str, ...]
    op_type: int
    op_hash: int
    op_num: int
    """A legacy op's number; for a custom op, the low 32 bits of its hash."""
    num_inputs: int
    """The least number; negative where it varies. The same goes for `num_outputs`."""
    num_outputs: int
    i_args: tuple[str, ...]
    """The names by position. One that ends in `...` takes any number of values."""
    t_args: tuple[str, ...]
    b_args: tuple[str, ...]
    d_args: tuple[str, ...]
    s_args: tuple[str, ...]
    tensorflow_names: tuple[str, ...]
    onnx_names: tuple[str, ...]


def describe(name: str) -> OpDescription:
    """Describes an op by its ND4J name or alias."""
    entry, kernel = resolve(name)
    arguments: dict[str, Any] = {
        f"{letter}_args": tuple(slot.name + "..." * slot.takes_rest for slot in kernel.slots if slot.letter == letter)
        for letter in "itbds"
    }
    number = (entry.number + 2**31) % 2**32 - 2**31
    identity = entry.name, entry.aliases, entry.op_type, catalogue.op_hash(entry.name), number
    return OpDescription(
        *identity,
        entry.inputs,
        entry.outputs,
        **arguments,
        tensorflow_names=entry.tensorflow_names,
        onnx_names=entry.onnx_names,
    )
