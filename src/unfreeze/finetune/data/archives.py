"""Reads NumPy's files, and gives the arrays of an .npz file to a model's inputs."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data.examples import Arrays, Examples, Say, inputs_of
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.table_files import Table
from unfreeze.finetune.data.tables import choose_features, encode_for_training
from unfreeze.finetune.description import Description

OPTIONS = ()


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
    if array.dtype.kind == "f" and array.ndim and not np.isfinite(array).all():
        raise DataError(f"{where}, index {np.argwhere(~np.isfinite(array))[0, 0]}: a value is missing or infinite")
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
    try:
        return dtypes.convert(array, variable.dtype)
    except ValueError as error:
        raise DataError(f"{where}: {error}") from None


def encode_arrays(source: str, arrays: Mapping[str, Array], inputs: Sequence[Variable], say: Say) -> Arrays:
    """By name, except that a single array that is left feeds a single input that is."""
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
    return Arrays(fitted, [f"index {row}" for row in range(max(lengths.values()))])


def recognises(source: Source, stored: Description) -> bool:
    return source.path.suffix.lower() == ".npz"


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    ignored = (stored.label, *source.ignore)
    arrays = {name: array for name, array in read_arrays(source.path).items() if name not in ignored}
    return encode_arrays(repr(str(source.path)), arrays, inputs_of(graph), say)


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    arrays, where, label = read_arrays(source.path), repr(str(source.path)), source.label or stored.label
    if label is None or label not in arrays:
        raise DataError(f"say with --label which array of {where} holds the labels; it has {listed(arrays)}")
    if unknown := [name for name in source.ignore if name not in arrays]:
        raise DataError(f"{where} has no array {listed(unknown)}; it has {listed(arrays)}")
    labels = reader.read_array(arrays.pop(label), f"{where}, {label!r}")
    arrays = {name: array for name, array in arrays.items() if name not in source.ignore}
    inputs = inputs_of(graph)
    stored.label = label
    if len(arrays) > len(inputs) and all(array.shape == labels.shape[:1] for array in arrays.values()):
        table = Table(where, {name: array.tolist() for name, array in arrays.items()}, range(len(labels)))
        stored.features = choose_features(table, inputs, (), say)
        return Labelled(encode_for_training(table, stored.features, inputs, say), labels, stored)
    examples = encode_arrays(where, arrays, inputs, say)
    if len(examples) != len(labels):
        raise DataError(f"{where} has {len(examples)} examples, but {len(labels)} labels")
    return Labelled(examples, labels, stored)
