"""A Keras optimiser, its schedule and its state, as ours."""

from __future__ import annotations

from typing import Any

from unfreeze._util.configurable import Settings
from unfreeze._util.errors import TrainingError
from unfreeze.core.dtypes import Array
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import Variable
from unfreeze.formats.keras.penalties import EPSILON
from unfreeze.formats.keras.source import Source

_OURS = {name.lower(): name for name in ("SGD", "Adam", "AdamW", "AdaMax", "Nadam", "AdaGrad", "RMSProp", "AdaDelta")}
_SLOTS = {
    **dict.fromkeys(("Adam", "AdamW", "Nadam"), ("mean", "mean_square")),
    "AdaMax": ("mean", "peak"),
    "AdaGrad": ("sum_square",),
    "RMSProp": ("mean_square",),
    "AdaDelta": ("mean_square", "move_square"),
    "SGD": ("velocity",),
}


def _lacking(what: str) -> TrainingError:
    return TrainingError(f"the file's {what} has no equivalent here; make a Trainer(loss, optimizer) instead")


def _schedule(stored: Any) -> float | Settings:
    if not isinstance(stored, dict):
        return float(stored)
    kind, config = stored["class_name"], stored["config"]
    start, length = config.get("initial_learning_rate"), config.get("decay_steps")
    if kind == "ExponentialDecay" and config.get("staircase"):
        return {"type": "Step", "start": start, "gamma": config["decay_rate"], "every": length}
    if kind == "ExponentialDecay":
        return {"type": "Exponential", "start": start, "gamma": config["decay_rate"] ** (1 / length)}
    if kind == "InverseTimeDecay" and not config.get("staircase"):
        return {"type": "Inverse", "start": start, "gamma": config["decay_rate"] / length}
    if kind == "CosineDecay" and config.get("warmup_target") is None:
        return {"type": "Cosine", "start": start, "length": int(length), "end": start * config.get("alpha", 0)}
    if kind == "PolynomialDecay" and not config.get("cycle") and not config.get("end_learning_rate"):
        return {"type": "Polynomial", "start": start, "length": int(length), "power": config["power"]}
    if kind == "PiecewiseConstantDecay":
        firsts = [0, *(int(bound) + 1 for bound in config["boundaries"])]
        return {"type": "Piecewise", "values": list(map(list, zip(firsts, config["values"], strict=True)))}
    raise _lacking(f"schedule {kind}, with these settings,")


def _settings(kind: str, config: dict[str, Any], is_modern: bool) -> Settings:
    rate = _schedule(config.get("learning_rate", config.get("lr")))
    if config.get("decay") and isinstance(rate, float) and kind != "Nadam":
        rate = {"type": "Inverse", "start": rate, "gamma": config["decay"]}
    settings: Settings = {"type": kind, "lr": rate, "variant": "keras"}
    settings |= {"weight_decay": config.get("weight_decay") or 0.0, "decay_mode": "decoupled"}
    if kind == "SGD":
        momentum = config.get("momentum", 0.0)
        return settings | {"momentum": momentum, "nesterov": bool(momentum and config.get("nesterov"))}
    settings["eps"] = config.get("epsilon") or EPSILON
    if "beta_1" in config:
        settings["betas"] = [config["beta_1"], config["beta_2"]]
    if config.get("amsgrad"):
        settings["type"] = "AMSGrad"
    if kind == "Nadam":
        settings["momentum_decay"] = 1.0 if is_modern else config.get("schedule_decay", config.get("decay", 0.004))
    if kind == "AdaDelta":
        settings["rho"] = config["rho"]
    if kind == "AdaGrad":
        settings["initial_accumulator_value"] = config.get("initial_accumulator_value", 0.0)
    if kind == "RMSProp":
        settings |= {"alpha": config["rho"], "momentum": config.get("momentum", 0.0)}
        settings["centered"] = bool(config.get("centered"))
    if kind in ("AdaGrad", "RMSProp") and not is_modern and not config.get("momentum"):
        settings["variant"] = "pytorch"  # epsilon was outside the root then
    return settings


def configured(source: Source, losses: list[Variable]) -> TrainingConfig:
    stored = source.compilation.get("optimizer_config") or source.compilation.get("optimizer")
    if isinstance(stored, dict) and "inner_optimizer" in stored["config"]:  # its loss scaling is for float16
        stored = stored["config"]["inner_optimizer"]
    name = str(stored["class_name"] if isinstance(stored, dict) else stored).rpartition(">")[2]
    if name.lower() not in _OURS or not isinstance(stored, dict):
        raise _lacking(f"optimiser {name}")
    config = stored["config"]
    if config.get("use_ema"):
        raise _lacking("moving average of the weights")
    training = TrainingConfig(_settings(_OURS[name.lower()], config, "use_ema" in config), losses)
    training.clip_value = config.get("clipvalue")
    training.clip_norm = config.get("global_clipnorm") or config.get("clipnorm")
    training.clips_each = bool(config.get("clipnorm")) and not source.is_multi_backend
    training.accumulate = config.get("gradient_accumulation_steps") or 1
    return training


def stored_state(source: Source, settings: Settings, weights: list[Array]) -> tuple[int, list[dict[str, Array]]] | None:
    """The count of updates, and the slots of each weight. None unless the file has just those, in their shapes."""
    slots = _SLOTS.get(settings["type"])
    if slots is None or settings.get("centered") or (settings["type"] == "RMSProp" and settings["momentum"]):
        return None
    slots = () if settings.get("momentum") == 0 and settings["type"] == "SGD" else slots
    arrays, count = source.optimizer_state, len(slots) * len(weights)
    steps = next((int(item) for item in arrays[:1] if item.shape == ()), 0)
    if source.is_multi_backend and len(arrays) == 1 + 3 * len(weights) and len(slots) == 2:
        arrays = arrays[: 1 + count]  # Adam had stand-ins for AMSGrad's slots
    scalars = len(arrays) - count
    if not arrays or scalars < 0 or any(item.shape != () for item in arrays[:scalars]):
        return None
    stored = source.compilation.get("optimizer_config") or source.compilation["optimizer"]
    by_weight = "use_ema" in stored["config"]  # before, all of one slot came first
    state = [
        {
            slot: arrays[scalars + (place * len(slots) + kind if by_weight else kind * len(weights) + place)]
            for kind, slot in enumerate(slots)
        }
        for place in range(len(weights))
    ]
    fits = all(item.shape == weight.shape for own, weight in zip(state, weights, strict=True) for item in own.values())
    return (steps, state) if fits else None
