"""Tables whose columns are features, and what all modalities that read a table share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.examples import Examples, Say, inputs_of
from unfreeze.finetune.data.features import choose_features, describe_features, encode_features, encode_for_training
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.data.table_files import read_table
from unfreeze.finetune.description import Description

OPTIONS = ("impute",)


def table_of(source: Source, named: Sequence[str], say: Say, hints: Sequence[str] = ()) -> Table:
    """With any validation data at its end, and without the ignored columns.

    `named` are the columns of labels and texts, and `hints` other names by which to know the header.
    """
    wanted = [*named, *hints, *source.ignore]
    table = read_table(source.path, wanted, say, has_header=source.has_header, whole=named)
    for column in set(map(table.require, source.ignore)).difference(map(table.find, named)):
        del table.columns[column]
    if source.validation_data is None:
        return table
    has_header = source.has_header if table.has_header else False
    held_out = read_table(source.validation_data, wanted, say, has_header=has_header, whole=named)
    is_needed = [name for name in table.columns if not source.texts or name in map(table.find, named)]
    return table.followed_by(held_out, is_needed)


def distinct_columns(table: Table, names: Sequence[str], option: str) -> list[str]:
    columns = list(map(table.require, names))
    if len(set(columns)) < len(columns):
        raise DataError(f"{option} names the column {max(columns, key=columns.count)!r} twice; give each once")
    return columns


class LabelledTable(NamedTuple):
    table: Table
    columns: list[str]
    """Those of the labels."""
    labels: Array
    others: list[str]
    """The columns that are left to learn from."""


def labelled_table(
    source: Source, labels: Sequence[str], texts: Sequence[str], reader: LabelReader, say: Say
) -> LabelledTable:
    table = table_of(source, [*labels, *texts], say)
    if not labels:
        raise DataError(f"say with --label which column holds the labels; the columns are {listed(table.columns)}")
    columns = distinct_columns(table, labels, "--label")
    others = [column for column in table.columns if column not in columns]
    return LabelledTable(table, columns, reader.read_columns(table, columns, say), others)


def take_in_order(table: Table, columns: Sequence[str]) -> None:
    """New examples without a header may lack the labels, which moves the other columns up."""
    if not table.has_header and len(table.columns) == len(columns):
        numbered = all(column.startswith("column ") for column in columns)
        names = sorted(columns, key=lambda name: (len(name), name)) if numbered else columns
        table.columns = dict(zip(names, table.columns.values(), strict=True))


def recognises(source: Source, stored: Description) -> bool:
    return True


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    features = stored.features
    recorded = [item.column for item in features]
    table = table_of(source, (), say, recorded or [item.name for item in graph.inputs])
    if features:
        take_in_order(table, recorded)
    else:
        features = choose_features(table, inputs_of(graph), (), say)
        for feature in features:
            if feature.categories:  # codes that were made up now would mean nothing to the model
                cell = table.cells(feature.column)[0]
                raise table.error(0, feature.column, f"expected a number, got {cell!r}")
        describe_features(features, say)
    return encode_features(graph, table, features)


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    table, columns, labels, others = labelled_table(source, source.labels or stored.label_columns, (), reader, say)
    features = stored.features
    if not features or any(table.find(feature.column) not in others for feature in features):
        features = choose_features(table, inputs_of(graph), columns, say)
    examples = encode_for_training(graph, table, features, source.impute, say)
    description = Description(features=features)
    description.label_columns = columns
    return Labelled(examples, labels, description, table.held_out)
