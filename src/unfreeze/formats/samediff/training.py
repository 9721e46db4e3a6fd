"""SameDiff's training config and updater state, to and from ours."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from unfreeze._util.configurable import Settings
from unfreeze.core.graph import GraphData
from unfreeze.core.training import MASTER, TrainingConfig
from unfreeze.core.variable import type_of
from unfreeze.formats.samediff import arrays
from unfreeze.formats.samediff.records import UpdaterState

_UPDATERS, _REGULARIZERS = "org.nd4j.linalg.learning.config.", "org.nd4j.linalg.learning.regularization."
_SCHEDULES = "org.nd4j.linalg.schedule."
_MOMENTS = {"M": "mean", "V": "mean_square"}
_ADAM = {"learningRate": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_OPTIMIZERS: dict[str, tuple[str, dict[str, float], dict[str, str]]] = {
    "Sgd": ("SGD", {"learningRate": 1e-3}, {}),
    "NoOp": ("SGD", {"learningRate": 1.0}, {}),
    "Nesterovs": ("SGD", {"learningRate": 0.1, "momentum": 0.9}, {"V": "velocity"}),
    "Adam": ("Adam", _ADAM, _MOMENTS),
    "Nadam": ("Nadam", _ADAM, _MOMENTS),
    "AMSGrad": ("AMSGrad", _ADAM, _MOMENTS | {"V_HAT": "peak"}),
    "AdaMax": ("AdaMax", _ADAM, {"M": "mean", "V": "peak"}),
    "AdaBelief": ("AdaBelief", _ADAM | {"epsilon": 1e-14}, {"M": "mean", "S": "mean_square"}),
    "AdaGrad": ("AdaGrad", {"learningRate": 0.1, "epsilon": 1e-6}, {"grad": "sum_square"}),
    "RmsProp": ("RMSProp", {"learningRate": 0.1, "rmsDecay": 0.95, "epsilon": 1e-8}, {"G": "mean_square"}),
    "AdaDelta": ("AdaDelta", {"rho": 0.95, "epsilon": 1e-6}, {"msg": "mean_square", "msdx": "move_square"}),
}
"""For each updater: our optimiser, the updater's fields with their defaults, and our names for its state."""
_FIELDS = {"learningRate": "lr", "epsilon": "eps", "rmsDecay": "alpha"}
_SCHEDULED = {"learningRate": "learningRateSchedule", "momentum": "momentumISchedule"}
_SCHEDULE_FIELDS = {
    "ExponentialSchedule": ("Exponential", {"initialValue": "start", "gamma": "gamma"}),
    "InverseSchedule": ("Inverse", {"initialValue": "start", "gamma": "gamma", "power": "power"}),
    "StepSchedule": ("Step", {"initialValue": "start", "decayRate": "gamma", "step": "every"}),
    "SigmoidSchedule": ("Sigmoid", {"initialValue": "peak", "gamma": "gamma", "stepSize": "midpoint"}),
    "PolySchedule": ("Polynomial", {"initialValue": "start", "power": "power", "maxIter": "length"}),
    "MapSchedule": ("Piecewise", {"values": "values"}),
    "RampSchedule": ("Warmup", {"baseSchedule": "base", "numIter": "length"}),
    "CycleSchedule": (
        "Cycle",
        {"initialLearningRate": "start", "maxLearningRate": "peak", "cycleLength": "length"}
        | {"annealingLength": "annealing", "annealingDecay": "gamma"},
    ),
}
_PENALTIES = {
    "L1Regularization": ("l1", "l1"),
    "L2Regularization": ("l2", "l2"),
    "WeightDecay": ("coeff", "weight_decay"),
}
_MAPPINGS = {"features": "dataSetFeatureMapping", "labels": "dataSetLabelMapping"}
_MAPPINGS |= {"feature_masks": "dataSetFeatureMaskMapping", "label_masks": "dataSetLabelMaskMapping"}
_EVALUATIONS = ("trainEvaluations", "trainEvaluationLabels", "validationEvaluations", "validationEvaluationLabels")


class NoEquivalentError(Exception):
    """One side's setting that the other does not have."""


def _class_of(item: Mapping[str, Any], package: str, known: Any) -> str:
    if (name := item["@class"].removeprefix(package)) not in known:
        raise NoEquivalentError(item["@class"])
    return str(name)


def _read_schedule(item: Mapping[str, Any]) -> float | Settings:
    if (name := _class_of(item, _SCHEDULES, {"FixedSchedule", *_SCHEDULE_FIELDS})) == "FixedSchedule":
        return float(item["value"])
    ours, fields = _SCHEDULE_FIELDS[name]
    settings: Settings = {"type": ours, "by": "epoch" if item.get("scheduleType") == "EPOCH" else "step"}
    settings |= {field: item[key] for key, field in fields.items()}
    if ours == "Piecewise":
        settings["values"] = sorted([int(key), value] for key, value in settings["values"].items())
    elif ours == "Warmup":
        settings["base"] = _read_schedule(settings["base"])
    return settings | ({"rising": True} if ours == "Polynomial" else {})


def _read_optimizer(config: Mapping[str, Any]) -> tuple[Settings, dict[str, str]]:
    """The settings, and our names for the keys of the state."""
    updater = config["updater"]
    ours, defaults, slots = _OPTIMIZERS[_class_of(updater, _UPDATERS, _OPTIMIZERS)]
    settings: Settings = {"type": ours, "variant": "samediff"}
    for key, default in defaults.items():
        schedule = updater.get(_SCHEDULED.get(key))
        settings[_FIELDS.get(key, key)] = _read_schedule(schedule) if schedule else float(updater.get(key, default))
    if "beta1" in settings:
        settings["betas"] = [settings.pop("beta1"), settings.pop("beta2")]
    if "momentum" in settings:
        settings["nesterov"], slots = bool(settings["momentum"]), slots if settings["momentum"] else {}
    for penalty in config.get("regularization") or ():
        key, field = _PENALTIES[_class_of(penalty, _REGULARIZERS, _PENALTIES)]
        if field in settings:
            raise NoEquivalentError(f"a second {penalty['@class']}")
        settings[field] = _read_schedule(penalty[key])
        if field == "weight_decay":
            settings["decay_mode"] = "decoupled" if penalty.get("applyLR") else "unscaled"
    return settings, slots


def read(graph: GraphData, text: str, losses: Sequence[str], states: Sequence[UpdaterState]) -> TrainingConfig:
    """An updater or schedule that we lack does not stop the model from loading: `Trainer.from_config` names it."""
    try:
        config = json.loads(text)
        try:
            optimizer, slots = _read_optimizer(config)
        except NoEquivalentError as error:
            optimizer, slots = {"type": str(error)}, {}
        training = TrainingConfig(
            optimizer,
            [graph.find(name) for name in config.get("lossVariables") or losses],
            maximize=not config.get("minimize", True),
            steps=int(config.get("iterationCount", 0)),
            epochs=int(config.get("epochCount", 0)),
            mappings={ours: list(config[key]) for ours, key in _MAPPINGS.items() if config.get(key)},
        )
        for state in states if slots else ():
            parameter = graph.find(state.parameter)
            training.state[parameter] = {
                slots[key]: arrays.from_flat(value)
                .astype(parameter.dtype)
                .reshape(type_of(parameter).static_shape or ())
                for key, value in zip(state.keys, state.values, strict=True)
            }
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"its training config or updater state is malformed ({type(error).__name__}: {error})"
        ) from None
    return training


def _warmup_as_table(warmup: Settings) -> Settings:
    """SameDiff cannot load a file that holds its own RampSchedule."""
    base, length = warmup["base"], warmup["length"]
    if isinstance(base, dict) and (base["type"] != "Piecewise" or base.get("by") == "epoch"):
        raise NoEquivalentError(f"a warm-up of this {base['type']} schedule")
    table = dict(base["values"]) if isinstance(base, dict) else {0: base}
    ramp = {step: table[max(key for key in table if key <= step)] * (step + 1) / length for step in range(length)}
    return {"type": "Piecewise", "values": sorted((table | ramp).items())}


def _write_schedule(value: float | Settings) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"@class": f"{_SCHEDULES}FixedSchedule", "value": float(value)}
    name = next((name for name, (ours, _) in _SCHEDULE_FIELDS.items() if ours == value["type"]), None)
    if name is None or not value.get("rising", True) or (name == "RampSchedule" and value.get("by") == "epoch"):
        raise NoEquivalentError(f"this {value['type']} schedule")
    if name == "RampSchedule":
        return _write_schedule(_warmup_as_table(value))
    item = {"@class": _SCHEDULES + name} | {key: value[field] for key, field in _SCHEDULE_FIELDS[name][1].items()}
    if name == "MapSchedule":
        item["values"] = {str(key): number for key, number in value["values"]}
    return item | {"scheduleType": "EPOCH" if value.get("by") == "epoch" else "ITERATION"}


def _updater_name(settings: Settings) -> str:
    ours = "Adam" if settings["type"] == "AdamW" else settings["type"]
    name = next((name for name, (other, _, _) in _OPTIMIZERS.items() if other == ours), None)
    extras = ["dampening", "lr_decay", "initial_accumulator_value", "centered", "momentum"]
    if name == "Sgd" and settings.get("nesterov"):
        name, extras = "Nesterovs", []
    if name is None:
        raise NoEquivalentError(ours)
    if used := [key for key in extras if settings.get(key)] or (
        ["lr"] if name == "AdaDelta" and settings.get("lr", 1) != 1 else []
    ):
        raise NoEquivalentError(f"{ours} with this {' and '.join(used)}")
    if name not in ("Sgd", "AdaDelta") and settings.get("variant") != "samediff":
        raise NoEquivalentError(f"PyTorch's formula for {ours} (use variant='samediff')")
    return name


def _write_penalties(settings: Settings) -> list[dict[str, Any]]:
    penalties = []
    for name, (key, field) in _PENALTIES.items():
        if value := settings.get(field):
            more = {"applyLR": settings["decay_mode"] == "decoupled"} if field == "weight_decay" else {}
            if more and settings["decay_mode"] == "coupled":
                if settings.get("l2"):
                    raise NoEquivalentError("both l2 and coupled weight decay")
                name, key, more = "L2Regularization", "l2", {}
            penalties.append({"@class": _REGULARIZERS + name, key: _write_schedule(value), **more})
    return penalties


def write(training: TrainingConfig, placeholders: Sequence[str]) -> tuple[str, list[UpdaterState]]:
    """Raises NoEquivalentError unless SameDiff would make the same updates."""
    extras: dict[str, Any] = {"groups": training.groups, "clipping": training.clip_value or training.clip_norm}
    extras |= {"master weights": any(MASTER in slots for slots in training.state.values())}
    extras |= {"a training mode": bool(training.training_mode)}
    if used := [name for name, value in (extras | {"accumulation": training.accumulate > 1}).items() if value]:
        raise NoEquivalentError(" or ".join(used))
    settings = training.optimizer | dict(zip(("beta1", "beta2"), training.optimizer.get("betas", ()), strict=False))
    _, defaults, slots = _OPTIMIZERS[name := _updater_name(settings)]
    updater: dict[str, Any] = {"@class": _UPDATERS + name}
    for key, default in defaults.items():
        value = settings[_FIELDS.get(key, key)]
        updater |= {key: default, _SCHEDULED[key]: _write_schedule(value)} if isinstance(value, dict) else {key: value}
    # Without a mapping, SameDiff's `fit` would not know where a data set's arrays go.
    mappings = training.mappings or {"features": list(placeholders), "labels": []}
    config = {
        "updater": updater,
        "regularization": _write_penalties(settings),
        "minimize": not training.maximize,
        **{key: mappings.get(ours) for ours, key in _MAPPINGS.items()},
        "lossVariables": None,
        "iterationCount": training.steps,
        "epochCount": training.epochs,
        **{key: {} for key in _EVALUATIONS},
    }
    states = [
        UpdaterState(parameter.name, list(slots), [arrays.to_flat(state[slot]) for slot in slots.values()])
        for parameter, state in training.state.items()
    ]
    return json.dumps(config, indent=2), states
