"""Builds one training step as a single program: forward, backward and the update, gated on finite gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from unfreeze import ops
from unfreeze.api.execution import Prepared, cut_out
from unfreeze.autodiff.reverse import backpropagate
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.errors import TrainingError
from unfreeze.core.program import Program
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable
from unfreeze.engine.choice import Runner
from unfreeze.train.optim import Optimizer


def prepare_step(
    feeds: Mapping[Variable, Array],
    loss: Variable,
    parameters: Sequence[Variable],
    optimizer: Optimizer,
    state: dict[tuple[Variable, str], Array],
) -> Prepared:
    """Takes the optimiser's scalars last. Gives the loss, whether it updated, and which gradients were finite."""
    fed, graph, twins = cut_out(feeds, [loss])
    if twins[loss].shape != ():
        raise TrainingError(f"expected a scalar loss, got {twins[loss]!r}; reduce it with ops.mean")
    present = {twins[item]: item for item in parameters if item in twins and item not in feeds}
    gradients = backpropagate([(twins[loss], ops.ones_like(twins[loss]))], present)
    if cut_off := [item.name for item in parameters if twins.get(item) not in gradients]:
        raise TrainingError(
            f"the feeds cut the loss off from the parameters {cut_off}; freeze those, or do not feed past them"
        )

    names = list(optimizer._scalars(1))
    numbers = graph.add_placeholder(graph.fresh_name("optimizer"), TensorType(dtypes.FLOAT64, (len(names),)))
    scalars = {
        dtype: {name: ops.cast(numbers[position], dtype) for position, name in enumerate(names)}
        for dtype in dict.fromkeys(item.dtype for item in parameters)
    }
    finite = ops.stack([ops.all(ops.isfinite(gradient)) for gradient in gradients.values()])
    gate = ops.all(finite) & ops.isfinite(twins[loss])
    updates: dict[Variable, Variable] = {}
    for weight, gradient in gradients.items():
        slots = {}
        for slot in optimizer._slots():
            key = present[weight], slot
            if key not in state:
                state[key] = np.zeros_like(weight._array)
            slots[slot] = graph.add_stored(graph.fresh_name(f"{weight.name}/{slot}"), "parameter", state[key])
        new_weight, new_slots = optimizer._update(weight, gradient, slots, scalars[weight.dtype])
        updates |= {weight: new_weight} | {slots[slot]: new for slot, new in new_slots.items()}
    program = Program([*(twins[variable] for variable in fed), numbers], [twins[loss], gate, finite], updates, gate)
    return Prepared(fed, Runner(program))
