"""Makes a file's architecture agree with a graph that has a new head. The writer then fills its weights in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Node, Variable, producer
from unfreeze.core.walk import downstream, nodes_between
from unfreeze.formats.keras.activations import name_of
from unfreeze.formats.keras.calls import Translation
from unfreeze.formats.keras.matching import behind_identities
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.source import LAYER_GROUPS, Source

_WIDTHS = ("units", "filters", "output_dim", "nb_filter")
_ENDINGS = ("softmax", "sigmoid", "log_softmax")
_HEADS = (ops.linear, ops.conv)


def adapt(translation: Translation, outputs: Sequence[Variable]) -> bool:
    """Edits the translation's source, and says if there was anything to edit."""
    source, nodes = translation.source, nodes_between((), outputs)
    layers = {layer.path: layer for layer in translation.weights.model.with_parts()}
    before = {node.name: node for node in translation.graph.nodes if node.op in _HEADS}
    changed = False
    for node in nodes:
        layer, old = layers.get(node.name), before.get(node.name)
        if old is None or layer is None or node.op is not old.op or not layer.kind.startswith(("Dense", "Conv")):
            continue
        if _width(node) != _width(old) or len(node.inputs) > len(old.inputs):
            _resize(translation, layer, _width(node), has_bias=len(node.inputs) > 2)
            later = {item.name for item in downstream(translation.graph.nodes, old.outputs)}
            for other in (layers[name] for name in later & layers.keys()):
                _follow(other, _width(old), _width(node))
            changed = True
    for theirs, ours in zip(translation.graph.outputs or (), outputs, strict=True):
        changed |= _end_like(source, layers, theirs, ours)
    return changed


def _width(node: Node) -> int:
    return int((node.inputs[1].shape or (0, 0))[1 if node.op is ops.linear else 0] or 0)


def _resize(translation: Translation, layer: Layer, width: int, has_bias: bool) -> None:
    source, config = translation.source, layer.record["config"]
    config[next(key for key in _WIDTHS if key in config)] = width
    kernel, *biases = translation.weights.of(layer)
    for weight in (kernel, *biases):
        for path in weight.paths:
            shape, axis = list(source.arrays[path].shape), -1
            if source.version[0] == 1 and layer.config.get("data_format") == "channels_first":
                axis = 0
            shape[axis] = width
            source.arrays[path] = np.zeros(shape, source.arrays[path].dtype)
    if has_bias and not biases:
        config["bias" if source.version[0] == 1 else "use_bias"] = True
        for path in kernel.paths:
            _add_bias(source, path, width)


def _add_bias(source: Source, kernel: str, width: int) -> None:
    folder, _, name = kernel.rpartition("/")
    path = f"{folder}/1" if source.packing == "keras" else f"{folder}/{name.replace('kernel', 'bias')}"
    path += "_bias" * (path == kernel)
    source.arrays[path] = np.zeros(width, source.arrays[kernel].dtype)
    for name, paths in source.groups.items():
        if kernel in paths and kernel.startswith(f"{LAYER_GROUPS}/{name}/"):
            paths.insert(paths.index(kernel) + 1, path)


def _follow(layer: Layer, old: int, new: int) -> None:
    """A layer behind the head may spell its width out, and an archive records the shape that each was built for."""
    shapes = [(layer.record.get("build_config") or {}).get("input_shape"), layer.record["config"].get("target_shape")]
    for shape in (items for stored in shapes for items in _lists_in(stored)):
        if old in shape:
            shape[-1 if shape[-1] == old else shape.index(old)] = new


def _lists_in(stored: Any) -> Iterator[list[Any]]:
    if isinstance(stored, list):
        yield stored
    for item in stored.values() if isinstance(stored, dict) else ():
        yield from _lists_in(item)


def ending_of(output: Variable) -> str:
    node = producer(behind_identities(output))
    return node.op.name if node is not None and node.op.name in _ENDINGS else "linear"


def _end_like(source: Source, layers: dict[str, Layer], theirs: Variable, ours: Variable) -> bool:
    """Gives the last layer the softmax or sigmoid that the graph now ends in, or takes it away."""
    last = producer(behind_identities(theirs))
    layer = None if last is None else layers.get(last.name)
    if layer is None or (wanted := ending_of(ours)) == ending_of(theirs):
        return False
    config = layer.record["config"]
    if layer.kind == "Softmax" and source.packing == "h5":
        layer.record["class_name"] = "Activation"
        for key in ("axis", "robust_masking"):
            config.pop(key, None)
    elif "activation" not in config or name_of(config["activation"]) != ending_of(theirs):
        return False
    config["activation"] = wanted
    return True
