"""What optimisers and schedules share: checked arguments, and a form as JSON."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import numpy as np

from unfreeze._util.errors import TrainingError

Settings: TypeAlias = dict[str, Any]
"""An optimiser or schedule as JSON: its class under "type", and its arguments. Those left out have their defaults.

For example `{"type": "Adam", "variant": "samediff", "lr": {"type": "Exponential", "start": 0.1, "gamma": 0.9}}`.
"""

_Kind = TypeVar("_Kind", bound="Configurable")
_TYPES: dict[str, type[Configurable]] = {}


@dataclasses.dataclass(frozen=True)
class Configurable:
    def __init_subclass__(cls) -> None:
        _TYPES.setdefault(cls.__name__, cls)

    def _refuse(self, expected: str, value: Any) -> TrainingError:
        return TrainingError(f"{type(self).__name__}: expected {expected}, got {value!r}")

    def _require_number(self, name: str, value: Any, below: float = math.inf) -> None:
        if not (isinstance(value, Real) and 0 <= float(value) < below):
            raise self._refuse(f"0 <= {name} < {below}", value)

    def _require_numbers(self, *names: str, below: float = math.inf) -> None:
        for name in names:
            self._require_number(name, getattr(self, name), below)

    def _require_count(self, name: str, value: Any, least: int = 1) -> None:
        if not (isinstance(value, Integral) and int(value) >= least):
            raise self._refuse(f"{name} to be an integer of at least {least}", value)

    def _require_choice(self, name: str, *choices: str) -> None:
        if getattr(self, name) not in choices:
            raise self._refuse(f"{name} to be {' or '.join(map(repr, choices))}", getattr(self, name))


def settings_of(item: Configurable) -> Settings:
    arguments = {field.name: _as_json(getattr(item, field.name)) for field in dataclasses.fields(item)}
    return {"type": type(item).__name__, **arguments}


def from_settings(base: type[_Kind], settings: Settings) -> _Kind:
    arguments = {name: _from_json(value) for name, value in settings.items() if name != "type"}
    chosen = _TYPES.get(str(settings.get("type")))
    if chosen is None or not issubclass(chosen, base):
        raise TrainingError(f"the training config names {settings.get('type')!r}, which this release does not have")
    try:
        return chosen(**arguments)
    except TypeError as error:
        raise TrainingError(f"the training config does not fit this release: {error}") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Configurable):
        return settings_of(value)
    if isinstance(value, tuple | list):
        return [_as_json(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return from_settings(Configurable, dict(value))
    return tuple(map(_from_json, value)) if isinstance(value, list) else value
