"""Adds layers to a file for a head that was put on top of its model: a dense layer, perhaps after a mean."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, producer, rank
from unfreeze.formats.keras import reader
from unfreeze.formats.keras.calls import Translation
from unfreeze.formats.keras.heads import ending_of
from unfreeze.formats.keras.matching import behind_identities
from unfreeze.formats.keras.model import flattened
from unfreeze.formats.keras.source import LAYER_GROUPS, Source
from unfreeze.formats.keras.weights import plain_path


class AddedHead(NamedTuple):
    features: Variable
    """What it reads, which should be the file's output."""
    layers: list[tuple[str, dict[str, Any], Variable]]
    """The class, the config and the input of each."""


def find(translation: Translation, output: Variable) -> AddedHead | None:
    activation, node = "linear", producer(behind_identities(output))
    if node is not None and node.op in (ops.softmax, ops.sigmoid):
        activation, node = ending_of(output), producer(behind_identities(node.inputs[0]))
    paths = {layer.path for layer in translation.weights.model.with_parts() if layer.path}
    if node is None or node.op is not ops.linear or node.name in paths or translation.source.version[0] == 1:
        return None
    x, weight = node.inputs[:2]
    dense = {"units": (weight.shape or (0,))[-1], "activation": activation, "use_bias": len(node.inputs) > 2}
    head = AddedHead(x, [("Dense", dense, x)])
    mean = producer(behind_identities(x))
    if mean is None or mean.op is not ops.mean or mean.name in paths or not 3 <= rank(mean.inputs[0]) <= 5:
        return head
    image = mean.inputs[0]
    layout = "channels_last" if 1 in np.atleast_1d(mean.attributes["axis"]) else "channels_first"
    return AddedHead(image, [(f"GlobalAveragePooling{rank(image) - 2}D", {"data_format": layout}, image), *head.layers])


def append(source: Source, head: AddedHead) -> None:
    """The weights are zeros, until the writer fills them in."""
    for kind, settings, x in head.layers:
        _, wiring = reader.model_of(source)
        stem = "head" if kind == "Dense" else "head_pooling"
        name = next(name for n in itertools.count() if (name := f"{stem}_{n}" if n else stem) not in wiring.layers)
        shape = [None, *(size if isinstance(size, int) else None for size in (x.shape or ())[1:])]
        own = {"name": name, "trainable": True, "dtype": x.dtype.name, **settings}
        record: dict[str, Any] = {"class_name": kind, "config": own}
        if source.packing == "keras":
            record |= {"module": "keras.layers", "build_config": {"input_shape": shape}}
        config = source.document["config"]
        (config if isinstance(config, list) else config["layers"]).append(record)
        if "output_layers" in config:
            (link,) = flattened(wiring.outputs)
            tensor = {"shape": shape, "dtype": x.dtype.name, "keras_history": [link.layer, link.call, link.result]}
            call = {"args": [{"class_name": "__keras_tensor__", "config": tensor}], "kwargs": {}}
            older: Any = [[*flattened(config["output_layers"])[:3], {}]]
            record |= {"name": name, "inbound_nodes": [call if source.version[0] == 3 else older]}
            config["output_layers"] = [[name, 0, 0]]
        units = settings.get("units")
        shapes = {"kernel": (shape[-1], units), "bias": (units,)} if units else {}
        _add_weights(source, name, list(shapes.items())[: 1 + settings.get("use_bias", 0)], x.dtype)


def _add_weights(source: Source, name: str, shapes: list[tuple[str, Any]], dtype: np.dtype[Any]) -> None:
    if source.packing == "h5":
        paths = source.groups[name] = [f"{LAYER_GROUPS}/{name}/{name}/{weight}:0" for weight, _ in shapes]
    else:
        root = next((path for path in source.arrays if plain_path(path).startswith("layers/")), "layers").split("/")[0]
        folder = list(reader.model_of(source)[0].parts)[-1].partition("/")[2]
        paths = [f"{root}/{folder}/vars/{place}" for place in range(len(shapes))]
    source.arrays |= {path: np.zeros(shape, dtype) for path, (_, shape) in zip(paths, shapes, strict=True)}
