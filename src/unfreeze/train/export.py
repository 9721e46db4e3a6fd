"""A training step as a plain ONNX model, which takes the weights and the optimiser's state and gives new ones."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from unfreeze import formats, ops
from unfreeze._util.errors import TrainingError
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array
from unfreeze.core.training import TrainingConfig
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, array_of, graph_of, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.formats import as_path
from unfreeze.optim import Optimizer
from unfreeze.passes.copying import copy_between
from unfreeze.train.step import prepare_step, step_numbers

NEXT = "next/"


def export_step(
    path: str | os.PathLike[str],
    config: TrainingConfig,
    parameters: Sequence[Variable],
    groups: Mapping[Optimizer, Sequence[Variable]],
    scalar_only: bool,
    steps: int,
    steps_per_epoch: int | None,
    opset: int | None,
) -> dict[str, Array]:
    if as_path(path).suffix.lower() != ".onnx":
        raise TrainingError(f"cannot export a step to {str(path)!r}: expected the extension .onnx")
    for name, count in {"steps": steps, "steps_per_epoch": 1 if steps_per_epoch is None else steps_per_epoch}.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise TrainingError(f"expected {name} to be an int of at least 1, got {count!r}")
    source = graph_of(config.losses[0])
    fed = [item for item in leaves(nodes_between((), config.losses), config.losses) if item.kind == "placeholder"]
    fed += [] if source.run_counter is None or source.run_counter in fed else [source.run_counter]
    prepared = prepare_step({item: _stand_in(item) for item in fed}, config, parameters, groups, scalar_only)
    program = prepared.runner.program
    *batch, numbers = program.inputs
    inputs = {twin: type_of(item) for item, twin in zip(prepared.fed, batch, strict=True)}
    graph, twins = copy_between(inputs | {item: type_of(item) for item in (numbers, *program.updates)}, program.roots)
    for item, twin in zip(prepared.fed, batch, strict=True):
        if item is source.run_counter:
            graph.run_counter = twins[twin]
    graph.literals = {item for item in graph.of_kind("constant") if array_of(item).size <= 1}

    # Schedules are Python, so their values go into the file as a table.
    counter = graph.add_placeholder(graph.fresh_name("step"), TensorType(dtypes.INT64, ()))
    table = graph.add_stored(graph.fresh_name("schedule"), "constant", _table(config, groups, steps, steps_per_epoch))
    editing.replace(graph, twins[numbers], ops.take(table, counter))

    loss, gate = (twins[item] for item in program.outputs[:2])
    updates = {twins[old]: twins[new] for old, new in program.updates.items()} | {counter: counter + 1}
    results = {"loss": ops.identity(loss), "updated": ops.identity(gate)}
    results |= {NEXT + old.name: ops.where(gate, new, old) for old, new in updates.items()}
    for name, result in results.items():
        if (other := graph.variables.get(name)) is not None:
            if other.kind == "placeholder":
                raise TrainingError(f"the exported step gives {name!r}, which is also an input; rename that")
            other.rename(graph.fresh_name(name))
        result.rename(name)
    formats.save(graph, list(results.values()), path, opset=opset)
    return {old.name: np.array(array_of(old)) for old in program.updates} | {counter.name: np.array(0, np.int64)}


def _stand_in(placeholder: Variable) -> Array:
    if placeholder.shape is None or type_of(placeholder).containers:
        raise TrainingError(f"expected tensors of known rank, got {placeholder!r}; declare one with set_shape")
    shape = [size if isinstance(size, int) else 1 for size in placeholder.shape]
    return np.broadcast_to(np.zeros((), placeholder.dtype), shape)


def _table(
    config: TrainingConfig, groups: Mapping[Optimizer, Sequence[Variable]], steps: int, steps_per_epoch: int | None
) -> Array:
    moment, rows = replace(config), []
    for step in range(steps):
        updates, moment.pending = divmod(config.pending + step, config.accumulate)
        moment.steps = config.steps + updates
        moment.epochs = config.epochs + (step // steps_per_epoch if steps_per_epoch else 0)
        rows.append(step_numbers(moment, groups))
    return np.stack(rows)
