"""A Keras model as plain records: layers, the layers inside them, and how a model's layers are called."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from unfreeze._util import limits
from unfreeze.core import dtypes

MODEL = "Model"
"""The kind of every Sequential and functional model."""


@dataclass(frozen=True)
class Link:
    """A result of one of a layer's calls."""

    layer: str
    call: int = 0
    result: int | None = 0
    """None stands for all of them."""


@dataclass
class Wiring:
    layers: dict[str, Layer] = field(default_factory=dict)
    calls: dict[tuple[str, int], tuple[list[Any], dict[str, Any]]] = field(default_factory=dict)
    """The arguments and keywords of each call of each layer, with a `Link` for each tensor."""
    inputs: Any = None
    """A link, or lists and dicts of them. The same goes for `outputs`."""
    outputs: Any = None


@dataclass(eq=False)
class Layer:
    kind: str
    """Its class, by today's name."""
    name: str
    path: str
    """The names of the models around it, and its own. Its weights' names start with this."""
    config: dict[str, Any]
    record: dict[str, Any]
    """The file's own entry, which a writer edits."""
    family: Literal["layer", "operation", "custom"] = "layer"
    """Keras 3 has a layer and an operation called Add, and users have layers of their own called Attention."""
    parts: dict[str, Layer] = field(default_factory=dict)
    """The layers inside it, by their folders in a .keras archive."""
    wiring: Wiring | None = None

    @property
    def is_trainable(self) -> bool:
        return bool(self.config.get("trainable", True))

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """That of its weights and arithmetic, if it states a float. A mixed policy computes in float32 here."""
        policy = self.config.get("dtype")
        policy = policy.get("config", {}) if isinstance(policy, dict) else {"name": policy}
        name = policy.get("name")
        if policy.get("mode") or "_from_" in str(name):
            raise NotImplementedError("weights that Keras quantised are not supported; save the model before that")
        if name in ("mixed_float16", "mixed_bfloat16"):
            return dtypes.FLOAT32
        return dtypes.as_dtype(name) if name in ("float16", "bfloat16", "float32", "float64") else None

    def with_parts(self, seen: set[Layer] | None = None) -> Iterator[Layer]:
        """It, and every layer inside it, each once."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            yield self
            for part in self.parts.values():
                yield from part.with_parts(seen)


def flattened(nest: Any) -> list[Any]:
    """The leaves of lists and dicts in Keras's order, which sorts a dict's keys."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    return [leaf for item in nest for leaf in flattened(item)] if isinstance(nest, list | tuple) else [nest]


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: mapped(function, item) for key, item in nest.items()}
    if isinstance(nest, slice):
        return slice(*mapped(function, [nest.start, nest.stop, nest.step]))
    return [mapped(function, item) for item in nest] if isinstance(nest, list | tuple) else function(nest)


def links_in(nest: Any) -> list[Link]:
    leaves: list[Any] = []
    mapped(leaves.append, nest)
    return [leaf for leaf in leaves if isinstance(leaf, Link)]


def decoded(value: Any) -> Any:
    """Undoes the wrappings in which Keras stores what JSON has no form for."""
    match value:
        case list():
            return list(map(decoded, value))
        case {"class_name": "__tuple__" | "TensorShape", "items": items}:
            return decoded(items)
        case {"class_name": "__tuple__", "config": {"value": items}} | {"class_name": "__tuple__", "config": items}:
            return decoded(items)
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": items, "dtype": dtype}}:
            array = np.array(items, dtypes.as_dtype(dtype))
            limits.reserve(array.nbytes, "its constants")
            return array
        case {"type": "ndarray", "value": items}:
            return items
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": bounds} | ({"start": _, "stop": _, "step": _} as bounds):
            return slice(*(decoded(bounds.get(key)) for key in ("start", "stop", "step")))
        case {"class_name": "__keras_tensor__", "config": {"keras_history": [str(name), int(call), int(result)]}}:
            return Link(name, call, result)
        case dict():
            return {key: decoded(item) for key, item in value.items()}
    return value
