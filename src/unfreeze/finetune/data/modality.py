"""What a kind of data provides. Each is a module, which `reading.MODALITIES` lists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.examples import Examples, Say
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.description import Description


@dataclass(frozen=True)
class Source:
    """The data, and what the user said about it."""

    paths: Sequence[Path]
    """Several only for images that are not learnt from."""
    is_labelled: bool = False
    labels: Sequence[str] = ()
    """The columns or arrays to learn."""
    texts: Sequence[str] = ()
    """The columns of texts."""
    tokenizer: Path | None = None
    ignore: Sequence[str] = ()
    pixels: str | None = None
    validation_data: Path | None = None
    """Examples to hold out, in the same form."""
    has_header: bool | None = None
    impute: bool = False
    pooling: str | None = None
    flip: bool = False
    crop: bool = False

    @property
    def path(self) -> Path:
        if len(self.paths) != 1:
            raise DataError(
                "expected one table, one .npz file, or images, but got several files that are not all images"
            )
        return self.paths[0]


class Labelled(NamedTuple):
    examples: Examples
    labels: Array
    """One entry for each example, which only the task interprets."""
    description: Description
    """Says how the examples were encoded."""
    held_out: int = 0
    """How many examples at the end the user gave for validation."""


class LabelReader(Protocol):
    """The part of a task that takes its labels out of the data."""

    def read_columns(self, table: Table, columns: Sequence[str], say: Say) -> Array: ...

    def read_array(self, array: Array, where: str) -> Array: ...


class Modality(Protocol):
    """`stored` is what the model records, and empty unless it was tuned before."""

    @property
    def OPTIONS(self) -> tuple[str, ...]:  # noqa: N802
        """Which of the fields in `reading.RESTRICTED` mean something for this data."""

    def recognises(self, source: Source, stored: Description) -> bool: ...

    def read(self, graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
        """Encodes as `stored` says, or else as the model's inputs suggest."""

    def read_labelled(
        self, graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say
    ) -> Labelled: ...
