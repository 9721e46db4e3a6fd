"""The loss and the optimiser that a model was compiled with. They enter the graph only when a trainer asks."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import TrainingError
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.training import TrainingConfig
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, array_of, sizes_of
from unfreeze.core.walk import nodes_between
from unfreeze.formats.keras import optimizers, penalties, reader
from unfreeze.formats.keras.calls import Translation
from unfreeze.formats.keras.losses import LOSSES, SPARSE
from unfreeze.formats.keras.model import decoded
from unfreeze.formats.keras.origin import KerasOrigin
from unfreeze.formats.keras.rules import USER_RULES
from unfreeze.formats.keras.source import parse
from unfreeze.ops.nn.tuning import dropout_site, noise_site


def total_penalty(graph: GraphData) -> Variable:
    """The sum of the regularisers of the weights and results that the graph still has."""
    origin, found = graph.origin, graph.variables
    if not isinstance(origin, KerasOrigin):
        raise TrainingError("expected a graph that was read from a Keras file")
    terms = [penalties.penalty(found[name], item) for name, item in origin.regularizers.items() if name in found]
    for name, item in origin.activities:
        if name in found:
            terms.append(penalties.penalty(found[name], item) / ops.cast(ops.size(found[name], 0), found[name].dtype))
    total: Variable = sum(terms[1:], terms[0]) if terms else ops.identity(graph.literal(np.zeros((), np.float32)))
    return total


def stored_config(graph: GraphData) -> TrainingConfig | None:
    """Adds the loss, with a placeholder `<output>/target` for each output. Unfreezes, if nothing is unfrozen yet."""
    origin = graph.origin
    assert isinstance(origin, KerasOrigin)
    source = parse(origin.file.tobytes(), with_optimizer=True)
    if not source.compilation.get("loss"):
        return None
    source.backend = origin.backend
    translation = reader.translate(source)
    config, inputs = optimizers.configured(source, []), graph.of_kind("placeholder")
    with graph.undoing_on_error():
        terms = _loss_terms(graph, origin, translation)
        penalty = [total_penalty(graph)] if origin.regularizers or origin.activities else []
        loss = ops.identity(sum([*terms[1:], *(ops.cast(item, terms[0].dtype) for item in penalty)], terms[0]))
        config.losses = [loss.rename(graph.fresh_name("loss"))]
    config.mappings = {
        "features": [item.name for item in inputs if item is not graph.run_counter],
        "labels": [item.name for item in graph.of_kind("placeholder") if item not in inputs],
    }
    if not graph.of_kind("parameter"):
        for item in [item for name, item in graph.variables.items() if origin.standing(name) == "trained"]:
            graph.set_kind(item, "parameter")
    config.training_mode = _modes(graph, config.losses)
    _resume(graph, config, translation)
    if translation.idle_in_training:
        warnings.warn(f"unlike in Keras, a step leaves out {', '.join(translation.idle_in_training)}", stacklevel=4)
    return config


def _modes(graph: GraphData, losses: list[Variable]) -> tuple[str, ...]:
    drops = any(node.op in (dropout_site, noise_site) for node in nodes_between((), losses))
    moves = any(graph.origin.standing(name) in ("biased", "unbiased") for name in graph.variables)
    return ("batch_norm",) * moves + ("dropout",) * drops


def _resume(graph: GraphData, config: TrainingConfig, translation: Translation) -> None:
    """The stored state suits only the very weights that it was saved with."""
    weights = translation.weights.trained()
    arrays = [translation.source.arrays[weight.paths[0]] for weight in weights]
    ours = [graph.variables.get(weight.name) for weight in weights]
    if set(ours) != set(graph.of_kind("parameter")):
        return
    if not all(item is not None and np.array_equal(array_of(item), a) for item, a in zip(ours, arrays, strict=True)):
        return
    if (found := optimizers.stored_state(translation.source, config.optimizer, arrays)) and config.accumulate == 1:
        config.steps = found[0]
        config.state = {item: slots for item, slots in zip(ours, found[1], strict=True) if item is not None}


def _for_output(stored: Any, place: int, name: str) -> Any:
    """`compile` takes one for all outputs, a list, or a dict by their names."""
    if isinstance(stored, list):
        return stored[place if len(stored) > 1 else 0]
    return stored.get(name) if isinstance(stored, dict) and "class_name" not in stored else stored


def _loss_terms(graph: GraphData, origin: KerasOrigin, translation: Translation) -> list[Any]:
    compilation, terms = decoded(translation.source.compilation), []
    names = [output.name for output in translation.graph.default_outputs()]
    if missing := [name for name in names if name not in graph.variables]:
        raise TrainingError(f"the file's loss is for the outputs {missing}, which are gone; make a Trainer instead")
    for place, name in enumerate(names):
        if stored := _for_output(compilation["loss"], place, name):
            mask = graph.variables.get(origin.masks.get(name, ""))
            term = _loss(graph, graph.variables[name], stored, mask, translation)
            weight = _for_output(compilation.get("loss_weights"), place, name)
            terms.append(term if weight is None else term * float(weight))
    if not terms:
        raise TrainingError(f"the file's losses name none of the outputs {names}; make a Trainer instead")
    return terms


def _loss(graph: GraphData, output: Variable, stored: Any, mask: Any, translation: Translation) -> Any:
    config = stored.get("config") if isinstance(stored, dict) else stored
    name, settings = (stored["class_name"], config) if isinstance(config, dict) else (str(config), {})
    name = name.rpartition(">")[2]
    key = name.lower().replace("_", "")
    if (function := USER_RULES.get(name) or LOSSES.get(key)) is None:
        raise TrainingError(
            f"the file's loss {name!r} is not built in; give its meaning with @unfreeze.keras.register({name!r}) "
            "on a function of the target and the output, or make a Trainer(loss, optimizer) instead"
        )
    shape = list(sizes_of(output))
    if key == SPARSE:
        del shape[settings.get("axis", -1)]
    kind = TensorType(dtypes.INT64 if key == SPARSE else output.dtype, tuple(shape))
    target = graph.add_placeholder(graph.fresh_name(f"{output.name}/target"), kind)
    taken = inspect.signature(function).parameters
    losses = function(target, output, **{key: value for key, value in settings.items() if key in taken})
    if settings.get("ignore_class") is not None:
        counted = ops.not_equal(target, settings["ignore_class"])
        mask = counted if mask is None else mask & counted
    is_sum = settings.get("reduction") == "sum"
    if mask is None:
        return ops.sum(losses) if is_sum else ops.mean(losses)
    total, source = ops.sum(ops.where(mask, losses, 0)), translation.source
    counts_masked = not source.is_multi_backend and source.version < (2, 10)  # as TensorFlow's Keras did for a while
    count = ops.size(losses) if counts_masked else ops.maximum(ops.count_nonzero(mask), 1)
    return total if is_sum else total / ops.cast(count, total.dtype)
