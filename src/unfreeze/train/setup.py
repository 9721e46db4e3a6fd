"""From a trainer's arguments to a training config, and from a config to optimisers and their state."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from unfreeze._util.configurable import Settings, from_settings, settings_of
from unfreeze._util.errors import TrainingError
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.training import MASTER, TrainingConfig
from unfreeze.core.variable import Variable, stored_value, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.ops.nn.tuning import statistics_in
from unfreeze.optim import Optimizer, rule_of
from unfreeze.passes.casts import working_dtype
from unfreeze.passes.weights import WeightFinder
from unfreeze.train.step import ACCUMULATED

Groups: TypeAlias = Mapping[Any, Optimizer | Mapping[str, Any]]


def resolve_groups(graph: GraphData, default: Optimizer, groups: Groups) -> list[tuple[list[Variable], Settings]]:
    """A parameter goes to the first pattern that matches it."""
    if not isinstance(groups, Mapping):
        raise TrainingError(f"expected groups such as {{'head.*': {{'lr': 0.01}}}}, got {groups!r}")
    finder, parameters = WeightFinder(graph), graph.of_kind("parameter")
    free, resolved = set(parameters), []
    for key, choice in groups.items():
        matched = finder.matching(key if isinstance(key, tuple) else [key], parameters, "parameters")
        if not (members := [item for item in matched if item in free]):
            raise TrainingError(f"the group {key!r} is empty: what it matches is frozen or in an earlier group")
        free.difference_update(members)
        if isinstance(choice, Mapping):
            known = [field.name for field in dataclasses.fields(default)]
            if unknown := [name for name in choice if name not in known]:
                raise TrainingError(f"the group {key!r}: expected settings among {known}, got {unknown}")
            choice = dataclasses.replace(default, **choice)
        if not isinstance(choice, Optimizer):
            raise TrainingError(f"the group {key!r}: expected an optimiser or a mapping of settings, got {choice!r}")
        resolved.append((members, settings_of(choice)))
    return resolved


def checked(config: TrainingConfig) -> TrainingConfig:
    """A copy whose numbers are Python's."""
    limits: dict[str, Any] = {"clip_value": config.clip_value, "clip_norm": config.clip_norm}
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, Real) and 0 < float(limit) < math.inf):
            raise TrainingError(f"expected {name} to be a positive number or None, got {limit!r}")
        limits[name] = None if limit is None else float(limit)
    if not isinstance(config.accumulate, Integral) or config.accumulate < 1:
        raise TrainingError(f"expected accumulate to be a positive integer, got {config.accumulate!r}")
    return dataclasses.replace(config, accumulate=int(config.accumulate), maximize=bool(config.maximize), **limits)


def _optimizer(settings: Settings) -> Optimizer:
    return from_settings(Optimizer, settings)  # type: ignore[type-abstract]


def optimizers_of(config: TrainingConfig, parameters: Sequence[Variable]) -> dict[Optimizer, list[Variable]]:
    default, chosen = _optimizer(config.optimizer), {}
    for members, settings in config.groups:
        chosen.update(dict.fromkeys(members, _optimizer(settings)))
    groups: dict[Optimizer, list[Variable]] = {}
    for parameter in parameters:
        groups.setdefault(chosen.get(parameter, default), []).append(parameter)
    return groups


def own_state(
    config: TrainingConfig, groups: Mapping[Optimizer, Sequence[Variable]]
) -> dict[Variable, dict[str, Array]]:
    """A copy of the config's optimiser state, or a fresh one if it has none."""
    state: dict[Variable, dict[str, Array]] = {}
    for optimizer, members in groups.items():
        starts = rule_of(optimizer).slots() | ({ACCUMULATED: 0} if config.accumulate > 1 else {})
        for item in members:
            shape, dtype = type_of(item).static_shape or (), working_dtype(item.dtype)
            if not config.state:
                # Zeros take no memory until the first step.
                state[item] = {
                    slot: np.full(shape, start, dtype) if start else np.zeros(shape, dtype)
                    for slot, start in starts.items()
                }
                continue
            stored = {slot: array for slot, array in config.state.get(item, {}).items() if slot != MASTER}
            if (found := {slot: array.shape for slot, array in stored.items()}) != dict.fromkeys(starts, shape):
                raise TrainingError(
                    f"expected the optimiser state of {item.name!r} to be {list(starts)} of shape {shape}, got "
                    f"{found or 'none'}; after unfreezing more weights, make a new trainer instead of resuming"
                )
            state[item] = {slot: np.array(array, dtype, order="C") for slot, array in stored.items()}
    statistics = statistics_in(nodes_between((), config.losses)) if "batch_norm" in config.training_mode else []
    for item in [*state, *statistics]:
        if item.kind == "parameter" and (dtype := working_dtype(item.dtype)) != item.dtype:
            master = config.state.get(item, {}).get(MASTER, stored_value(item))
            state.setdefault(item, {})[MASTER] = np.array(master, dtype, order="C")
    return state
