"""The names and dtypes of an op's outputs, which files leave to TensorFlow's registry.

`signatures.tsv` lists each op whose outputs are not just one tensor of dtype `T`, as `name:dtype*count`. `@` marks a
dtype that an attribute gives, and `=` its default.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from importlib import resources
from typing import Any

from unfreeze.core.dtypes import DType
from unfreeze.core.types import TensorType
from unfreeze.formats.tensorflow import tensors


@functools.cache
def _table() -> dict[str, list[str]]:
    rows = resources.files(__package__).joinpath("signatures.tsv").read_text().splitlines()[1:]
    return {op: outputs.strip("-").split() for op, outputs in (row.split("\t") for row in rows)}


def _outputs(node: Any) -> Iterator[tuple[str, str | None]]:
    """The argument that each output belongs to, and the name of its dtype unless the node leaves that out."""
    for entry in _table().get(node.op, ["output:@T"]):
        argument, _, type = entry.partition(":")
        type, _, count = type.partition("*")
        attribute, _, default = type.removeprefix("@").partition("=")
        names: list[str | None] = [default or None if type.startswith("@") else type]
        if type.startswith("@") and attribute in node.attr:
            value = node.attr[attribute]
            names = list(map(tensors.type_name, [value.type] if value.type else value.list.type))
        for name in names * (node.attr[count].i if count in node.attr else 1):
            yield argument, name


def output_index(node: Any, argument: str, index: int) -> int:
    """In a function, an output is known as `node:argument:index`."""
    if len(_table().get(node.op, ())) < 2:
        return index
    arguments = [name for name, _ in _outputs(node)]
    if argument not in arguments:
        raise ValueError(f"expected {node.name!r} to have an output named {argument!r}")
    return arguments.index(argument) + index


def output_types(node: Any, fallback: DType) -> tuple[TensorType, ...]:
    """Only their dtypes. A variant is a list of `fallback`, unless the node names the dtype of its elements."""
    element = tensors.dtype_of(node.attr["element_dtype"].type) if "element_dtype" in node.attr else fallback
    return tuple(
        TensorType(element, None, containers=("list",))
        if name == "variant"
        else TensorType(fallback if name is None else tensors.dtype_named(name), None)
        for _, name in _outputs(node)
    )


def first_dtype(node: Any) -> DType | None:
    """None if neither the table nor the node tells."""
    name = next((name for _, name in _outputs(node)), None)
    return None if name is None else tensors.dtype_named(name)
