"""From the JSON that any version of Keras wrote to the records of `model.py`."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from unfreeze._util import limits
from unfreeze.formats.keras import keras1
from unfreeze.formats.keras.model import MODEL, Layer, Link, Wiring, decoded, links_in, mapped
from unfreeze.formats.keras.rules import RULES

_OWN_PACKAGES = ("keras", "tf_keras", "tensorflow")
_INNER = ("layers", "layer", "backward_layer", "cell", "cells", "input_layers", "output_layers")
_CONSTANT = "_CONSTANT_VALUE"


def parse(document: dict[str, Any], version: tuple[int, ...]) -> Layer:
    model = _Parser(version).layer(document, path="")
    if version[0] == 1:
        keras1.complete_layouts(list(model.with_parts()))
    return model


def _snake_case(kind: str) -> str:
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", kind)).lower()


def _within(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


class _Parser:
    def __init__(self, version: tuple[int, ...]) -> None:
        self._major = version[0]
        self._shared: dict[Any, Layer] = {}
        self._count = 0

    def layer(self, record: Any, path: str | None = None, within: str = "") -> Layer:
        """Its path is `path`, or else its name `within` a model."""
        if not (isinstance(record, dict) and isinstance(record.get("class_name"), str) and "config" in record):
            raise ValueError(f"expected a layer with a class_name and a config, got {record!r:.60}")
        identity = record.get("shared_object_id")
        if identity is not None and identity in self._shared:
            return self._shared[identity]
        self._count += 1
        limits.require_nodes(self._count, "layers")
        kind, stored = record["class_name"], record["config"]
        stored = {"layers": stored} if isinstance(stored, list) else stored  # a Sequential before Keras 2.2.3
        name = str(record.get("name") or stored.get("name") or _snake_case(kind))
        config = {key: decoded(value) for key, value in stored.items() if key not in _INNER}
        layer = Layer(kind, name, _within(within, name) if path is None else path, config, record)
        if (record.get("module") or "keras").partition(".")[0] not in _OWN_PACKAGES or ">" in kind:
            layer.family = "custom"
        elif self._major == 3 and "trainable" not in config and "layers" not in stored:
            layer.family = "operation" if f"ops.{kind}" in RULES or kind not in RULES else "layer"
        elif self._major == 1 or kind == "Merge":
            layer.kind, layer.config = keras1.upgraded(kind, config)
        with limits.nested():
            self._add_parts(layer, stored)
        if identity is not None:
            self._shared[identity] = layer
        return layer

    def _add_parts(self, layer: Layer, stored: dict[str, Any]) -> None:
        path = layer.path
        if "output_layers" in stored:  # also a subclass that was built from inputs and outputs
            self._make_model(layer, self._functional(stored, path))
        elif layer.family == "custom":
            return
        elif layer.kind == "Sequential":
            self._make_model(layer, self._sequential(layer, stored["layers"]))
        elif layer.kind == "Pipeline":
            self._make_model(layer, self._sequential(layer, stored["layers"]), "pipeline_layers")
        elif layer.kind == "Bidirectional":
            backward = self.layer(stored.get("backward_layer") or stored["layer"], f"{path}/backward")
            if not stored.get("backward_layer"):
                backward.config["go_backwards"] = not backward.config.get("go_backwards")
            layer.parts = {"forward_layer": self.layer(stored["layer"], f"{path}/forward"), "backward_layer": backward}
        elif "cells" in stored:
            cells = [self.layer(cell, f"{path}/cell_{place}") for place, cell in enumerate(stored["cells"])]
            layer.parts = self._in_folder("cells", cells)
        else:
            layer.parts = {key: self.layer(stored[key], path) for key in ("layer", "cell") if key in stored}
        activation = stored.get("activation")
        if isinstance(activation, dict) and activation.get("class_name") != "function":
            layer.parts["activation"] = self.layer(activation, f"{path}/activation")

    def _make_model(self, layer: Layer, wiring: Wiring, folder: str = "layers") -> None:
        layer.kind, layer.family, layer.wiring = MODEL, "layer", wiring
        layer.parts = self._in_folder(folder, list(wiring.layers.values()))

    def _in_folder(self, folder: str, layers: list[Layer]) -> dict[str, Layer]:
        """An archive numbers the layers of each class, whatever their names."""
        counts, parts = Counter[str](), {}
        for layer in layers:
            stem = _snake_case(layer.record["class_name"].rpartition(">")[2])
            stem = f"operation {stem}" if layer.family == "operation" else stem
            parts[f"{folder}/{stem}_{counts[stem]}" if counts[stem] else f"{folder}/{stem}"] = layer
            counts[stem] += 1
        return parts

    def _sequential(self, model: Layer, records: list[Any]) -> Wiring:
        wiring = Wiring(inputs=[])
        wiring.outputs = self._chain(wiring, model, records)
        return wiring

    def _chain(self, wiring: Wiring, model: Layer, records: list[Any]) -> Link:
        """Adds layers that each read the one before, and gives the last one's results."""
        last: Link | list[Link] | None = None
        for record in records:
            layer = self.layer(record, within=model.path)
            if last is None and layer.kind == "Merge":  # Keras 1 could start with the merger of other models
                branches = [branch["config"] for branch in record["config"]["layers"]]
                with limits.nested():
                    last = [self._chain(wiring, model, branch) for branch in branches]
            elif last is None:
                entry = layer if layer.kind == "InputLayer" else _input_of(model, layer)
                _add(wiring, entry)
                wiring.inputs.append(last := Link(entry.name, result=None))
                if entry is layer:
                    continue
            if wiring.layers.get(layer.name) is not layer:
                _add(wiring, layer)
            call = sum(name == layer.name for name, _ in wiring.calls)
            wiring.calls[layer.name, call] = [last], {}
            last = Link(layer.name, call, None)
        if not isinstance(last, Link):
            raise ValueError(f"expected the model {model.name!r} to have layers")
        return last

    def _functional(self, stored: dict[str, Any], path: str) -> Wiring:
        wiring = Wiring(inputs=_with_links(stored["input_layers"]), outputs=_with_links(stored["output_layers"]))
        for record in stored["layers"]:
            layer = self.layer(record, within=path)
            _add(wiring, layer)
            for call, node in enumerate(record.get("inbound_nodes") or ()):
                wiring.calls[layer.name, call] = _arguments(decoded(node), layer)
        self._number_calls_from_zero(wiring)
        return wiring

    def _number_calls_from_zero(self, wiring: Wiring) -> None:
        """Versions differ on whether the making of an inner model counts as its first call."""
        functional = {name for name, layer in wiring.layers.items() if "output_layers" in layer.record["config"]}
        if self._major == 3:  # it counts among the outputs, and not among the arguments
            wiring.outputs = _shifted(wiring.outputs, dict.fromkeys(functional, 1))
        firsts: dict[str, int] = {}
        for link in links_in([wiring.outputs, list(wiring.calls.values())]):
            if link.layer not in wiring.layers:
                raise ValueError(f"expected a layer named {link.layer!r}, as it is referred to")
            if wiring.layers[link.layer].kind == MODEL:
                firsts[link.layer] = min(link.call, firsts.get(link.layer, link.call))
        wiring.outputs = _shifted(wiring.outputs, firsts)
        wiring.calls = {key: _shifted(arguments, firsts) for key, arguments in wiring.calls.items()}


def _add(wiring: Wiring, layer: Layer) -> None:
    if wiring.layers.setdefault(layer.name, layer) is not layer:
        raise ValueError(f"expected each layer of a model to have a name of its own, got {layer.name!r} twice")


def _shifted(nest: Any, firsts: dict[str, int]) -> Any:
    def shift(leaf: Any) -> Any:
        return replace(leaf, call=leaf.call - firsts.get(leaf.layer, 0)) if isinstance(leaf, Link) else leaf

    return mapped(shift, nest)


def _input_of(model: Layer, first: Layer) -> Layer:
    """The input of a Sequential model that lists none. It has no shape if the model was never built."""
    inner = first
    while "batch_input_shape" not in inner.config and inner.parts:
        inner = next(iter(inner.parts.values()))
    shapes = (
        inner.config.get("batch_input_shape") or inner.config.get("batch_shape"),
        model.config.get("build_input_shape"),
        decoded(model.record.get("build_config") or {}).get("input_shape"),
    )
    dtype = inner.config.get("input_dtype") or inner.config.get("dtype")
    config = {"batch_shape": next(filter(None, shapes), None), "dtype": dtype if isinstance(dtype, str) else None}
    name = f"{first.name}_input"
    return Layer("InputLayer", name, _within(model.path, name), config, {"class_name": "InputLayer", "config": {}})


def _with_links(nest: Any) -> Any:
    """Before Keras 3, and for a model's inputs and outputs still, a tensor is a list of a name and two numbers."""
    match nest:
        case [str(name), -1, constant, *_] if name == _CONSTANT:
            return constant
        case [str(name), int(call), int(result)] | [str(name), int(call), int(result), dict()]:
            return Link(name, call, result)
        case list():
            return list(map(_with_links, nest))
        case {"class_name": "__tuple__"}:
            return _with_links(decoded(nest))
        case dict():
            return {key: _with_links(item) for key, item in nest.items()}
        case slice():
            return slice(*_with_links([nest.start, nest.stop, nest.step]))
    return nest


def _keywords(nest: Any) -> dict[str, Any]:
    """Each tensor among the first argument has a copy of them."""
    match nest:
        case [str(), int(), _, dict(keywords)]:
            return dict(_with_links(keywords))
        case [list() | dict() as first, *_]:
            return _keywords(first)
        case dict() if nest:
            return _keywords(next(iter(nest.values())))
    return {}


def _arguments(node: Any, layer: Layer) -> tuple[list[Any], dict[str, Any]]:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return list(node["args"]), dict(node["kwargs"])
    first = _with_links(node)
    if isinstance(node, list) and len(node) == 1 and layer.kind != "TFOpLambda":  # which may take a list of one
        first = first[0]
    return [first], _keywords(node)
