"""What a format tells the rest of the library about itself."""

from __future__ import annotations

import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from unfreeze.core.graph import GraphData
from unfreeze.core.origin import Origin
from unfreeze.core.training import TrainingConfig
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable

Sniffer: TypeAlias = Callable[[Path, bytes], object]


@dataclass
class Outline:
    """What a model file declares, read without translating its ops, so that it works where `load` refuses."""

    format: str
    details: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, TensorType | None] = field(default_factory=dict)
    """None where the file gives no type that we know. The same goes for `outputs`."""
    outputs: dict[str, TensorType | None] = field(default_factory=dict)
    stored: dict[str, TensorType] = field(default_factory=dict)
    ops: Counter[str] = field(default_factory=Counter)
    """Under the format's own names, with the nodes of branches, loops and functions."""


@dataclass(frozen=True)
class Format:
    """A format's package declares one, with `lazy` functions, so that its libraries load only when it is used."""

    name: str
    """What `.ufz` files call it, so it never changes."""
    title: str
    """For messages, such as "a SavedModel"."""
    sniff: Sniffer
    """Whether a path with these first bytes is of this format. A folder has none."""
    read: Callable[..., GraphData]
    """`(path, **options)`."""
    outline: Callable[..., Outline]
    """`(path, **options)`, with the options of `read`."""
    read_options: tuple[str, ...] = ()
    cuts: bool = False
    """Whether `read` takes a `cut` of `cutting.py`. If not, the whole file is read, and then cut."""
    data_files: Callable[[Path], list[str]] | None = None
    """The other files that a model names, relative to its folder. A download fetches them too."""

    write: Callable[..., None] | None = None
    """`(graph, outputs, path, **options)`. What the reader kept of the graph's file is in `graph.origin`."""
    extensions: tuple[str, ...] = ()
    """Those that choose `write`. Reading goes by content."""
    write_options: tuple[str, ...] = ()
    holds_whole_graphs: bool = False
    """If so, `write` gets None for `outputs` where the user named none."""
    holds_training_mode: bool = False
    """If not, `write` gets the graph as it is for inference."""
    keeps_structure: bool = False
    """Whether `write` only puts new weights and heads into the file that was read. `finetune` then adds no node."""

    origin: Callable[[Mapping[str, Any]], Origin] | None = None
    """`restored` of its subclass of `Origin`, with which a `.ufz` file gives that back."""
    training: Callable[[GraphData], TrainingConfig | None] | None = None
    """For `Trainer.from_config`, where the file names a loss that `read` leaves out of the graph."""
    translate_deferred: Callable[[bytes, list[Variable]], Sequence[Variable]] | None = None
    """Translates the payload of a `deferred.Recipe`, given its operands."""


def lazy(reference: str) -> Callable[..., Any]:
    """The function or class `"module:name"`, whose module is imported by the first call."""
    return lambda *arguments, **options: pkgutil.resolve_name(reference)(*arguments, **options)


def starts(pattern: bytes) -> Sniffer:
    return lambda path, head: re.match(pattern, head, re.DOTALL)
