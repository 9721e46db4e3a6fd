"""Arrays from the command line and from files, and back."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import DataError, FeedError
from unfreeze.api.graph import Graph, data_of
from unfreeze.cli.output import note, print_table, shown_shape
from unfreeze.core import dtypes
from unfreeze.core.boxes import unbox
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import checked_feeds, converted_feed
from unfreeze.core.variable import Variable, type_of
from unfreeze.finetune.data.archives import read_numpy

ARRAY_FILES = (".npy", ".npz")


def _value(variable: Variable, text: str) -> Any:
    if text.lower().endswith(ARRAY_FILES):
        content = read_numpy(text)
        if not isinstance(content, dict):
            return content
        if variable.name in content or len(content) == 1:
            return content.get(variable.name, next(iter(content.values())))
        raise DataError(f"expected {text!r} to hold one array, or one named {variable.name!r}; it has {list(content)}")
    if variable.dtype == dtypes.STRING and not text.startswith("["):
        return np.full((1,) * len(variable.shape or ()), text, object)
    for spelling in (text, f"[{text}]"):
        try:
            value = json.loads(
                spelling.replace("nan", "NaN").replace("inf", "Infinity") if '"' not in text else spelling
            )
        except (ValueError, RecursionError):
            continue
        # The brackets of leading axes of size 1 may be left out.
        while not type_of(variable).containers and _depth(value) < len(variable.shape or ()):
            value = [value]
        return value
    raise FeedError(f"expected a .npy or .npz file, or values such as [[1, 2]], for {variable.name!r}; got {text!r}")


def _depth(value: Any) -> int:
    return 1 + (_depth(value[0]) if value else 0) if isinstance(value, list) else 0


def named_part(graph: Graph, argument: str) -> tuple[str, str] | None:
    """Splits NAME=VALUE, where either side may hold an equals sign too. None for the path of a file."""
    splits = [(argument[:place], argument[place + 1 :]) for place, item in enumerate(argument) if item == "="]
    known = [split for split in splits if split[0] in graph]
    if known or (splits and not argument.startswith("hf://") and not exists(argument)):
        return (known or splits)[0]
    return None


def exists(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:
        return False


def _entries(graph: Graph, argument: str) -> Iterator[tuple[str, Any]]:
    if (split := named_part(graph, argument)) is not None:
        if split[0] not in graph:
            checked_feeds(data_of(graph), {split[0]: None})  # which refuses it, and names the inputs
        yield split[0], _value(graph[split[0]], split[1])
    elif not argument.lower().endswith(ARRAY_FILES):
        raise FeedError(f"expected NAME=FILE.npy, NAME=VALUES or a .npy or .npz file as an input, got {argument!r}")
    elif isinstance(content := read_numpy(argument), dict):
        if graph.inputs and not any(name in graph for name in content):
            inputs = [item.name for item in graph.inputs]
            raise FeedError(f"expected arrays named {inputs} in {argument!r}, got {list(content)}")
        if others := [name for name in content if name not in graph]:
            note(f"Warning: the model has no tensors for {others} of {argument!r}")
        yield from ((name, array) for name, array in content.items() if name in graph)
    elif len(graph.inputs) == 1:
        yield graph.inputs[0].name, content
    else:
        raise FeedError(f"expected NAME={argument}, with one of the inputs {[item.name for item in graph.inputs]}")


def read_feeds(graph: Graph, arguments: Sequence[str]) -> dict[str, Any]:
    feeds: dict[str, Any] = {}
    for argument in arguments:
        for key, value in _entries(graph, argument):
            if (name := graph[key].name) in feeds:
                raise FeedError(f"{name!r} is given twice")
            feeds[name] = value
    return feeds


def converted(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """In the dtypes of their variables."""
    return {name: unbox(converted_feed(graph[name], data)) for name, data in feeds.items()}


def note_generated(feeds: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if made := [f"{name} {shown_shape(np.shape(data))}" for name, data in feeds.items() if name not in given]:
        note(f"Generated inputs: {', '.join(made)}")


def tensors(values: Mapping[str, Any]) -> dict[str, Array]:
    """The items of a list go by `name[0]` and so on, and an empty optional is left out."""
    found: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, list):
            found |= tensors({f"{name}[{place}]": item for place, item in enumerate(value)})
        elif value is not None:
            found[name] = value
    return found


def _standard(array: Array) -> Array:
    """In a dtype that NumPy reads back without pickles or plug-ins."""
    if array.dtype == dtypes.STRING:
        is_text = all(isinstance(item, str) for item in array.flat)
        items = [item if is_text or isinstance(item, bytes) else item.encode() for item in array.flat]
        return np.array(items, str if is_text else bytes).reshape(array.shape)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        return array.astype(np.float32 if dtypes.is_float(array.dtype) else np.int8)
    return array


def save(path: Path, values: Mapping[str, Any]) -> None:
    arrays = {name: _standard(array) for name, array in tensors(values).items()}
    if path.suffix.lower() == ".npy" and len(arrays) != 1:
        raise DataError(f"a .npy file holds one array, and there are {len(arrays)}; use .npz")
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
        else:
            with zipfile.ZipFile(file, "w") as archive:  # numpy.savez takes names as keywords, so not "file"
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)


def statistics(array: Array) -> dict[str, Any]:
    """The figures are those of the finite values, and of their magnitudes if they are complex."""
    result: dict[str, Any] = {"dtype": "string" if array.dtype == object else array.dtype.name, "shape": array.shape}
    if array.dtype != dtypes.STRING:
        values = (np.abs(array) if array.dtype.kind == "c" else array).astype(float)
        finite = values[np.isfinite(values)]
        if finite.size:
            peak = float(np.abs(finite).max()) or 1.0  # squares must not overflow
            scaled = finite / peak
            result |= {"min": float(finite.min()), "max": float(finite.max()), "mean": peak * float(scaled.mean())}
            result |= {"std": peak * float(scaled.std()), "norm": peak * math.sqrt(np.vdot(scaled, scaled))}
        result["not_finite"] = values.size - finite.size
    return result


def print_statistics(arrays: Mapping[str, Array]) -> None:
    figures, rows = ("min", "max", "mean", "std", "norm"), []
    for name, array in arrays.items():
        found = statistics(array)
        numbers = (f"{found[key]:.4g}" if key in found else "" for key in figures)
        remark = f"{found['not_finite']:,} not finite" if found.get("not_finite") else ""
        rows.append((name, found["dtype"], shown_shape(array.shape), *numbers, remark))
    print_table([("name", "dtype", "shape", *figures, ""), *rows], "<<<>>>>>")


def shown_values(array: Array) -> list[str]:
    return np.array2string(_standard(array), 116, 6, separator=", ").splitlines()
