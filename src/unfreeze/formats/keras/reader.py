"""Reads a Keras model into a graph whose weights and results are named after their layers."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.errors import UnsupportedOpError
from unfreeze.core import dtypes, editing, sizes
from unfreeze.core.graph import GraphData
from unfreeze.core.origin import Standing
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, trace_of
from unfreeze.formats.cutting import Cut
from unfreeze.formats.files import as_path
from unfreeze.formats.importing.errors import explaining
from unfreeze.formats.keras import architecture, rules, wiring
from unfreeze.formats.keras.calls import Translation
from unfreeze.formats.keras.model import Layer, Link, Wiring, flattened
from unfreeze.formats.keras.origin import KerasOrigin
from unfreeze.formats.keras.source import Source, parse, whole_model
from unfreeze.formats.keras.weights import Weight, Weights

_BACKENDS = ("tensorflow", "theano")


def read(
    path: Path, cut: Cut | None = None, weights: str | os.PathLike[str] | None = None, backend: str | None = None
) -> GraphData:
    with explaining(repr(str(path))):
        if backend not in (None, *_BACKENDS):
            raise ValueError(f"expected the backend {' or '.join(map(repr, _BACKENDS))}, got {backend!r}")
        content = whole_model(path, None if weights is None else as_path(weights))
        source = parse(content)
        is_guess = not (backend or source.backend) and source.version[0] == 1
        source.backend = backend or (_likely_backend(source) if is_guess else source.backend)
        translation = translate(source, cut)
    if is_guess and translation.convolves:
        warnings.warn(
            f"Keras 1 did not record its back end, and Theano flipped kernels. By its dim_ordering, {path.name!r} is "
            f"taken to be from {source.backend}; state the other with unfreeze.keras.load(path, backend=...)",
            stacklevel=2,
        )
    graph = translation.graph
    graph.metadata, graph.origin = source.metadata, _origin(translation, content)
    return graph


def _likely_backend(source: Source) -> str:
    layers = architecture.parse(source.document, source.version).with_parts()
    return "theano" if any(layer.config.get("data_format") == "channels_first" for layer in layers) else "tensorflow"


def model_of(source: Source) -> tuple[Layer, Wiring]:
    model = architecture.parse(source.document, source.version)
    if model.wiring is None:
        raise ValueError(
            f"its model is the Python class {model.kind!r}, whose code the file does not hold; "
            "in Keras, write a SavedModel with model.export('folder'), and load that folder"
        )
    return model, model.wiring


def translate(source: Source, cut: Cut | None = None) -> Translation:
    model, wired = model_of(source)
    cut = cut or Cut()
    given = {(name, 0): name for name in cut.inputs if name in wired.layers}
    given = {wiring.key_of(link): name for name, link in named(wired.inputs)} | given
    ends = _ends_of(cut, wired) or wired.outputs
    needed = {wired.layers[name]: None for name, _ in wiring.calls_behind(wired, flattened(ends), given)}
    _require_support(needed)
    translation = Translation(source, Weights(source, model, needed))
    graph = translation.graph
    graph.relies_on_ranks = True
    graph.reserved_names = {layer.path for layer in model.with_parts()}
    is_free = not any(map(_may_fix_batch, model.with_parts()))
    inputs = {
        key: graph.add_placeholder(name, _input_type(wired.layers[key[0]], name, cut, is_free))
        for key, name in given.items()
    }
    results = wiring.evaluate(translation, wired, ends, inputs, None)
    graph.outputs = outputs = flattened(results)
    if isinstance(results, dict) and len(results) == len(outputs):
        for key, result in results.items():
            if result.kind == "result" and key not in graph.variables:
                result.rename(key)
    graph.reserved_names = ()
    masks = [translation.masks[output] for output in outputs if output in translation.masks]
    editing.prune(graph, [*outputs, *inputs.values(), *masks, *(result for result, _ in translation.activities)])
    graph.outputs = outputs
    return translation


def named(links: Any) -> list[tuple[str, Link]]:
    """A model's inputs or outputs go by the keys of their dict, or else by their layers."""
    if isinstance(links, dict) and all(isinstance(link, Link) for link in links.values()):
        return sorted(links.items())
    return [(link.layer, link) for link in flattened(links)]


def _ends_of(cut: Cut, wired: Wiring) -> list[Link]:
    """The outermost layers that hold the outputs of a cut. There are none if it names something else."""
    holders = [name if name in wired.layers else name.partition("/")[0].partition(":")[0] for name in cut.outputs]
    if not all(name in wired.layers for name in holders):
        return []
    return [Link(name, call, None) for name, call in wired.calls if name in holders]


def _input_type(layer: Layer, name: str, cut: Cut, is_free: bool) -> TensorType:
    if (stated := cut.inputs.get(name)) is not None:
        return stated
    if layer.kind != "InputLayer":
        raise ValueError(f"state the type of {name!r}, as in inputs={{{name!r}: ('float32', ('batch', 8))}}")
    declared = declared_type(layer)
    return declared.with_shape((sizes.symbol("batch"), *declared.shape[1:])) if is_free else declared


def _may_fix_batch(layer: Layer) -> bool:
    """Without such a layer, Keras takes any batch, whatever the file declares."""
    is_op = layer.kind == "TensorFlowOpLayer" or rules.key_of(layer) != layer.kind
    return is_op or bool(layer.config.get("stateful"))


def declared_type(layer: Layer) -> TensorType:
    config = layer.config
    if config.get("ragged"):
        raise NotImplementedError(f"the input {layer.name!r} is ragged, which is not supported; pad it and use a mask")
    shape = config.get("batch_shape") or config.get("batch_input_shape")
    if not (isinstance(shape, list) and all(size is None or (type(size) is int and size >= 0) for size in shape)):
        raise ValueError(f"expected a shape for the input {layer.name!r}, got {shape!r}; build the model, then save it")
    extents = [sizes.symbol(None if axis else "batch") if size is None else size for axis, size in enumerate(shape)]
    dtype = layer.dtype or dtypes.as_dtype(config.get("dtype") or config.get("input_dtype") or "float32")
    return TensorType(dtype, tuple(extents))


def _unsupported(layer: Layer, seen: set[Layer]) -> Iterable[Layer]:
    if layer in seen or rules.user_rule(layer) is not None:
        return
    seen.add(layer)
    if rules.built_in_rule(layer) is None:
        yield layer
        return
    for part in layer.parts.values():
        yield from _unsupported(part, seen)


def _require_support(layers: Iterable[Layer]) -> None:
    seen: set[Layer] = set()
    missing = [item for layer in layers for item in _unsupported(layer, seen)]
    if not missing:
        return
    keys = {layer.name if layer.kind == "Lambda" else rules.key_of(layer): layer for layer in reversed(missing)}
    lines = "".join(f"\n  {rules.key_of(layer)} layer {layer.path!r}" for _, layer in sorted(keys.items()))
    raise UnsupportedOpError(
        f"these layers are not built in, and no code from a file is ever run:{lines}\n"
        "Give the meaning of each in unfreeze.ops, and load the file again:\n"
        f"  @unfreeze.keras.register({min(keys)!r})\n"
        "  def layer(x, *weights):\n"
        "      return unfreeze.ops.tanh(x)  # what the layer computes",
        tuple(sorted({rules.key_of(layer) for layer in missing})),
    )


def _standing(weight: Weight, variable: Variable, translation: Translation) -> Standing:
    if weight.slot.is_learned:
        return "frozen" if weight.is_frozen else "trained"
    if weight.is_frozen or variable in translation.fixed_statistics or not weight.slot.name.startswith("moving_"):
        return "fixed"
    return "unbiased" if variable in translation.unbiased_variances else "biased"


def _origin(translation: Translation, content: bytes) -> KerasOrigin:
    graph = translation.graph
    kept = {weight: item for weight, item in translation.variables.items() if trace_of(item) is graph}

    def settings(ending: str) -> dict[str, Any]:
        found = {item.name: _setting(weight, ending) for weight, item in kept.items() if weight.slot.is_learned}
        return {name: setting for name, setting in found.items() if setting}

    return KerasOrigin(
        np.frombuffer(content, np.uint8),
        translation.source.backend,
        {item.name: _standing(weight, item, translation) for weight, item in kept.items()},
        settings("constraint"),
        settings("regularizer"),
        [(result.name, regularizer) for result, regularizer in translation.activities],
        {item.name: translation.masks[item].name for item in graph.outputs or () if item in translation.masks},
    )


def _setting(weight: Weight, ending: str) -> Any:
    """Such as the `recurrent_regularizer` of a `recurrent_kernel`."""
    name = weight.slot.name.rpartition("/")[2].removesuffix("_kernel")
    name = {"W": "kernel", "U": "recurrent", "b": "bias"}.get(name.partition("_")[0], name)  # Keras 1's gates
    return weight.layer.config.get(f"{name}_{ending}")
