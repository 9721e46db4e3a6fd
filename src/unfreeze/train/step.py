"""Builds one training step as a single program: forward, backward and the update, gated on finite gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import TrainingError
from unfreeze.api.execution import Prepared
from unfreeze.autodiff.recompute import backpropagate_recomputing
from unfreeze.autodiff.reverse import backpropagate
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.training import MASTER, TrainingConfig
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, graph_of
from unfreeze.engine.choice import Runner
from unfreeze.optim import Optimizer, rule_of
from unfreeze.train.forward import Forward

ACCUMULATED = "accumulated"


class Split(Protocol):
    """What a worker that sees only a part of each batch puts in place of the loss and of the gradients."""

    def share(self, loss: Variable, trained: Collection[Variable]) -> Variable: ...

    def exchange(self, gradients: Mapping[Variable, Variable]) -> dict[Variable, Variable]: ...


def step_numbers(config: TrainingConfig, optimizers: Iterable[Optimizer]) -> Array:
    """The step's last input: whether this batch completes an update, and then the scalars of each optimiser."""
    numbers: list[float] = [config.pending + 1 == config.accumulate]
    for optimizer in optimizers:
        numbers += rule_of(optimizer).scalars(config.steps, config.epochs).values()
    return np.array(numbers, np.float64)


def prepare_step(
    feeds: Mapping[Variable, Array],
    config: TrainingConfig,
    parameters: Sequence[Variable],
    groups: Mapping[Optimizer, Sequence[Variable]],
    scalar_only: bool,
    split: Split | None = None,
) -> Prepared:
    """Takes `step_numbers` last. Gives the loss, whether it updated, and which parameters' gradients were finite."""
    forward = Forward(feeds, config, parameters)
    fed, graph, twins = forward.fed, forward.graph, forward.twins
    losses = [twins[loss] for loss in config.losses]
    if scalar_only and losses[0].shape != ():
        raise TrainingError(f"expected a scalar loss, got {losses[0]!r}; reduce it with ops.mean")
    loss = _total([item if item.shape == () else ops.sum(item) for item in losses])
    loss = split.share(loss, [twins[item] for item in parameters if item in twins]) if split else loss
    seed = -ops.ones_like(loss) if config.maximize else ops.ones_like(loss)
    differentiate = backpropagate_recomputing if config.recompute else backpropagate
    found = differentiate([(loss, seed)], [twins[item] for item in parameters if item in twins and item not in feeds])
    if cut_off := [item.name for item in parameters if twins.get(item) not in found]:
        raise TrainingError(
            f"the feeds cut the loss off from the parameters {cut_off}; freeze those, or do not feed past them"
        )
    gradients = {item: found[twins[item]] for item in parameters}
    state = {
        item: {
            slot: graph.add_stored(graph.fresh_name(f"{item.name}/{slot}"), "parameter", array)
            for slot, array in config.state[item].items()
            if slot != MASTER
        }
        for item in parameters
    }
    shape = step_numbers(config, groups).shape
    numbers = graph.add_placeholder(graph.fresh_name("optimizer"), TensorType(dtypes.FLOAT64, shape))
    completes = numbers[0] > 0

    gradients = split.exchange(gradients) if split else gradients
    updates: dict[Variable, Variable] = {}
    if config.accumulate > 1:
        for item in parameters:
            gradients[item] = state[item][ACCUMULATED] + gradients[item] / config.accumulate
            updates[state[item][ACCUMULATED]] = ops.where(completes, 0, gradients[item])
    finite = ops.stack([ops.all(ops.isfinite(gradient)) for gradient in gradients.values()])
    gate = ops.all(finite) & ops.isfinite(loss)
    gradients = _clipped(gradients, config)

    first = 1
    for optimizer, members in groups.items():
        rule = rule_of(optimizer)
        names = list(rule.scalars(0, 0))
        scalars = {
            dtype: {name: ops.cast(numbers[position], dtype) for position, name in enumerate(names, first)}
            for dtype in dict.fromkeys(twins[item].dtype for item in members)
        }
        first += len(names)
        for item in members:
            weight, slots = rule.update(twins[item], gradients[item], state[item], scalars[twins[item].dtype])
            weight = graph_of(item).origin.constrained(item.name, weight)
            for old, new in [(twins[item], weight), *((state[item][slot], value) for slot, value in slots.items())]:
                updates[old] = ops.where(completes, new, old) if config.accumulate > 1 else new
    updates = forward.writes(updates)
    program = Program([*(twins[variable] for variable in fed), numbers], [loss, gate, finite], updates, gate)
    return Prepared(fed, Runner(program))


def _total(terms: Sequence[Variable]) -> Variable:
    widest = max((term.dtype for term in terms), key=lambda dtype: dtype.itemsize)
    return functools.reduce(operator.add, (term if term.dtype == widest else ops.cast(term, widest) for term in terms))


def _clipped(gradients: dict[Variable, Variable], config: TrainingConfig) -> dict[Variable, Variable]:
    if (limit := config.clip_value) is not None:
        gradients = {item: ops.minimum(ops.maximum(gradient, -limit), limit) for item, gradient in gradients.items()}
    if config.clip_norm is not None and config.clips_each:
        return {item: ops.clip_by_norm(gradient, config.clip_norm) for item, gradient in gradients.items()}
    if config.clip_norm is not None:
        # In float64, as the squares of the very gradients that need clipping can overflow.
        wide = [ops.cast(gradient, dtypes.FLOAT64) for gradient in gradients.values()]
        norm = ops.sqrt(_total([ops.sum(gradient * gradient) for gradient in wide]))
        factor = ops.minimum(config.clip_norm / (norm + 1e-6), 1)
        factors = {dtype: ops.cast(factor, dtype) for dtype in dict.fromkeys(g.dtype for g in gradients.values())}
        gradients = {item: gradient * factors[gradient.dtype] for item, gradient in gradients.items()}
    return gradients
