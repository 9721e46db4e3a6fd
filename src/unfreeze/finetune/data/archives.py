"""Reads NumPy's files, and gives the arrays of an .npz file to a model's inputs."""

from __future__ import annotations

import math
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data import imputing
from unfreeze.finetune.data.examples import Arrays, Examples, Say, inputs_of
from unfreeze.finetune.data.features import choose_features, encode_for_training
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.spool import Names
from unfreeze.finetune.data.table import Table, tidied
from unfreeze.finetune.description import Description
from unfreeze.passes.reals import levels_of

OPTIONS = ("impute",)
_GAPS_TRIED = 100


def read_numpy(path: str | Path) -> Array | dict[str, Array]:
    """The content of a .npy or .npz file."""
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("expected a file that numpy.save or numpy.savez wrote")
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else {key: np.asarray(content[key]) for key in content}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        objects = "it holds Python objects, which are never loaded; save texts as array.astype(str)"
        cause = objects if "allow_pickle" in str(error) else error
        raise DataError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or cause}") from None


def read_arrays(path: Path) -> dict[str, Array]:
    if not isinstance(content := read_numpy(path), dict):
        raise DataError(f"cannot read {str(path)!r}: expected a file that numpy.savez wrote")
    return content


def _fitted(array: Array, variable: Variable, where: str) -> Array:
    if array.dtype.kind == "f" and array.ndim and np.isinf(array).any():
        raise DataError(f"{where}, index {np.argwhere(np.isinf(array))[0, 0]}: a value is infinite")
    if variable.shape and array.ndim:
        wanted, got = variable.shape[1:], array.shape[1:]
        known = [size for size in wanted if isinstance(size, int)]
        # Axes of size 1 and flattening leave the order of the values alone; any other difference would not.
        is_same = [size for size in known if size != 1] == [size for size in got if size != 1]
        if (
            len(known) == len(wanted)
            and math.prod(known) == math.prod(got)
            and (is_same or 1 in (len(got), len(known)))
        ):
            array = array.reshape(len(array), *known)
        elif len(got) != len(wanted) or any(a != b for a, b in zip(wanted, got, strict=True) if isinstance(a, int)):
            raise DataError(f"{where}: expected examples of shape {wanted} for {variable.name!r}, got {got}")
    if array.dtype.kind == "f" and (levels := levels_of(variable)) and not np.isnan(array).any():
        return levels.of(array)
    try:
        return dtypes.convert(array, variable.dtype)
    except ValueError as error:
        raise DataError(f"{where}: {error}") from None


def _add_imputer(graph: Graph, arrays: Mapping[str, Array], say: Say) -> None:
    fills = {}
    for name, array in arrays.items():
        if array.dtype.kind == "f" and array.ndim:
            # An axis whose length is open shares one value.
            declared = graph[name].shape or (None,) * array.ndim
            axes = tuple(axis for axis, size in enumerate(declared) if not axis or not isinstance(size, int))
            with warnings.catch_warnings(action="ignore"):  # of a feature that is always missing
                fills[graph[name]] = np.nanmedian(array, axes, keepdims=True)[0]
    imputing.add_imputer(graph, fills)
    say("Added an imputer: the model replaces NaN by the feature's median.")


def _require_filled_in(graph: Graph, examples: Arrays, array: Array, where: str) -> None:
    gaps = np.isnan(array).reshape(len(array), -1)
    for row in np.unique(gaps.argmax(axis=0)[gaps.any(axis=0)])[:_GAPS_TRIED].tolist():
        if not (imputing.has_imputer(graph) and imputing.fills_in(graph, examples, row)):
            raise DataError(f"{where}, index {row}: a value is missing; {imputing.REMEDY}")


def encode_arrays(graph: Graph, source: str, arrays: Mapping[str, Array], say: Say, impute: bool = False) -> Arrays:
    """By name, except that a single array that is left feeds a single input that is."""
    inputs = inputs_of(graph)
    keys = {item.name: key for item in inputs for key in (item.name.removesuffix(":0"), item.name) if key in arrays}
    missing, spare = [item.name for item in inputs if item.name not in keys], sorted(arrays.keys() - keys.values())
    if len(missing) == len(spare) == 1:
        keys[missing[0]] = spare[0]
        say(f"Input {missing[0]!r}: the array {spare[0]!r}.")
    elif missing:
        raise DataError(f"{source} has no array for the input {listed(missing)}; it has {listed(arrays)}")
    elif spare:
        say(f"Left out {listed(spare)}, for which the model has no input.")
    fitted = {item.name: _fitted(arrays[keys[item.name]], item, f"{source}, {keys[item.name]!r}") for item in inputs}
    lengths = {keys[name]: len(array) for name, array in fitted.items() if array.ndim}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise DataError(f"{source}: expected arrays with the same number of examples, at least one, got {lengths}")
    examples = Arrays(fitted, Names(max(lengths.values()), "index {}".format))
    if impute:
        _add_imputer(graph, fitted, say)
    for name, array in fitted.items():
        if array.dtype.kind == "f" and array.ndim:
            _require_filled_in(graph, examples, array, f"{source}, {keys[name]!r}")
    return examples


def recognises(source: Source, stored: Description) -> bool:
    return source.path.suffix.lower() == ".npz"


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    ignored = (*stored.label_columns, *source.ignore)
    arrays = {name: array for name, array in read_arrays(source.path).items() if name not in ignored}
    return encode_arrays(graph, repr(str(source.path)), arrays, say)


def _followed_by(arrays: dict[str, Array], path: Path) -> dict[str, Array]:
    more = read_arrays(path)
    for name, array in arrays.items():
        if name not in more:
            raise DataError(f"{str(path)!r} has no array {name!r}, as the training data has; it has {listed(more)}")
        if (more[name].ndim, more[name].shape[1:]) != (array.ndim, array.shape[1:]):
            raise DataError(
                f"{str(path)!r}, {name!r}: expected examples of shape {array.shape[1:]} as in the training data, "
                f"got {more[name].shape[1:]}"
            )
    return {name: np.concatenate([array, more[name]]) if array.ndim else array for name, array in arrays.items()}


def _labels(arrays: Mapping[str, Array], names: Sequence[str], where: str, reader: LabelReader, say: Say) -> Array:
    if len(names) == 1:
        return reader.read_array(arrays[names[0]], f"{where}, {names[0]!r}")
    shapes = {name: arrays[name].shape for name in names}
    if len(set(shapes.values())) > 1 or any(not shape or math.prod(shape[1:]) != 1 for shape in shapes.values()):
        raise DataError(f"{where}: expected one label for each example in each array, got the shapes {shapes}")
    return reader.read_columns(_as_table(where, {name: arrays[name].ravel() for name in names}), names, say)


def _as_table(where: str, arrays: Mapping[str, Array]) -> Table:
    columns: dict[str, Sequence[Any]] = {name: list(map(tidied, array.tolist())) for name, array in arrays.items()}
    return Table(where, columns, range(max(map(len, columns.values()))))


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    arrays, where = read_arrays(source.path), repr(str(source.path))
    names = list(dict.fromkeys(source.labels or stored.label_columns))
    if not names or any(name not in arrays for name in names):
        raise DataError(f"say with --label which array of {where} holds the labels; it has {listed(arrays)}")
    if unknown := [name for name in source.ignore if name not in arrays]:
        raise DataError(f"{where} has no array {listed(unknown)}; it has {listed(arrays)}")
    arrays = {name: array for name, array in arrays.items() if name in names or name not in source.ignore}
    own_count = len(np.atleast_1d(arrays[names[0]]))
    if source.validation_data is not None:
        arrays = _followed_by(arrays, source.validation_data)
        where += f" followed by {str(source.validation_data)!r}"
    labels = _labels(arrays, names, where, reader, say)
    arrays = {name: array for name, array in arrays.items() if name not in names}
    inputs, stored.label_columns = inputs_of(graph), names
    if len(arrays) > len(inputs) and all(array.shape == labels.shape[:1] for array in arrays.values()):
        table = _as_table(where, arrays)
        stored.features = choose_features(table, inputs, (), say)
        examples = encode_for_training(graph, table, stored.features, source.impute, say)
    else:
        examples = encode_arrays(graph, where, arrays, say, source.impute)
    if len(examples) != len(labels):
        raise DataError(f"{where} has {len(examples)} examples, but {len(labels)} labels")
    return Labelled(examples, labels, stored, len(labels) - own_count)
