"""HDF5 files in memory. One that reaches for other files, or for a filter's plug-in, is refused."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from unfreeze._util import limits
from unfreeze._util.extras import import_extra
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array

_BUILT_IN_FILTERS = {1: "gzip", 2: "shuffle", 3: "fletcher32", 32000: "lzf"}
_SELF_CONTAINED = "expected a file that holds everything itself, as Keras writes them"


def library() -> Any:
    return import_extra("h5py", "keras", "reading and writing Keras files")


@contextmanager
def opened(content: bytes | io.BytesIO, mode: str = "r") -> Iterator[Any]:
    h5py = library()
    try:
        with h5py.File(io.BytesIO(content) if isinstance(content, bytes) else content, mode) as file:
            yield file
    except (OSError, RuntimeError, KeyError, OverflowError) as error:
        if isinstance(error, NotImplementedError | RecursionError):
            raise
        raise ValueError(f"expected a whole HDF5 file, found a damaged or cut-off one ({error})") from None


def contents(file: Any) -> dict[str, Any]:
    """Every group and dataset by its path. This is the only safe way in, as a look-up by name follows links."""
    h5py, found = library(), {}
    pending, seen = [("", file["/"])], {file["/"].id}
    while pending:
        folder, group = pending.pop()
        for name in group:
            path, link = folder + text(name), group.get(name, getlink=True)
            if not isinstance(link, h5py.HardLink):
                target = getattr(link, "filename", None) or getattr(link, "path", "")
                raise ValueError(f"{_SELF_CONTAINED}, but {path!r} is a link to {target!r}")
            found[path] = item = group[name]
            limits.require_nodes(len(found), "groups and datasets")
            if isinstance(item, h5py.Dataset):
                _require_own_storage(path, item)
            elif isinstance(item, h5py.Group) and item.id not in seen:
                seen.add(item.id)
                limits.require_depth(path.count("/"))
                pending.append((f"{path}/", item))
    return found


def _require_own_storage(path: str, dataset: Any) -> None:
    settings = dataset.id.get_create_plist()
    if settings.get_external_count() or settings.get_layout() == library().h5d.VIRTUAL:
        raise ValueError(f"{_SELF_CONTAINED}, but the values of {path!r} are in another file")
    for place in range(settings.get_nfilters()):
        if (number := settings.get_filter(place)[0]) not in _BUILT_IN_FILTERS:
            raise ValueError(f"{path!r} needs HDF5's filter {number}, a plug-in; repack the file with gzip")


def is_dataset(item: Any) -> bool:
    return isinstance(item, library().Dataset)


def _is_bfloat16(dataset: Any) -> bool:
    return bool(dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2)


def array_of(dataset: Any) -> Array:
    if dataset.shape is None or not (dataset.dtype.kind in "biuf" or _is_bfloat16(dataset)):
        raise ValueError(f"expected {dataset.name!r} to hold numbers, got {dataset.dtype}")
    limits.reserve(dataset.nbytes, f"reading {dataset.name!r}")
    array = np.asarray(dataset[()])
    if _is_bfloat16(dataset):
        return array.view(dtypes.as_dtype("bfloat16"))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def store(file: Any, path: str, array: Array) -> None:
    """Keeps the dtype, compression and attributes of the dataset that is there."""
    if (old := file.get(path)) is None:
        file.create_dataset(path, data=array)
        return
    array = array.astype(dtypes.as_dtype("bfloat16")).view(old.dtype) if _is_bfloat16(old) else array.astype(old.dtype)
    if old.shape == array.shape:
        old[()] = array
        return
    attributes, compression = dict(old.attrs), old.compression
    del file[path]
    file.create_dataset(path, data=array, compression=compression).attrs.update(attributes)


def copy_into(source: Any, target: Any) -> None:
    """All of a group. A copy also leaves behind the holes that deleting makes in a file."""
    for key, value in source.attrs.items():
        target.attrs.create(key, value, dtype=source.attrs.get_id(key).dtype)
    for name in source:
        source.copy(name, target)


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def names(group: Any, key: str) -> list[str]:
    """An attribute that lists names. Keras splits a long one into numbered parts."""
    if key in group.attrs:
        parts = [key]
    else:
        parts = list(itertools.takewhile(group.attrs.__contains__, (f"{key}{n}" for n in itertools.count())))
    return [text(name) for part in parts for name in group.attrs[part]]
