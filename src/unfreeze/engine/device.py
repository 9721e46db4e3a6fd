"""Where a program runs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

from unfreeze._util.errors import EngineError

Precision: TypeAlias = Literal["float32", "tf32", "bfloat16"]


@dataclass(frozen=True)
class Device:
    """The "cpu", or an NVIDIA GPU such as "cuda" or "cuda:1". Wherever a device is asked for, its name will do.

    On a GPU, `precision` lets float32 products round their operands to "tf32" or "bfloat16". Sums, parameters and all
    other arithmetic keep their dtypes.
    """

    name: str
    _: KW_ONLY
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch("cpu|cuda(:[0-9]+)?", self.name):
            raise EngineError(f"expected device to be 'cpu', 'cuda' or the like of 'cuda:1', got {self.name!r}")
        if self.precision not in get_args(Precision):
            raise EngineError(f"expected precision to be 'float32', 'tf32' or 'bfloat16', got {self.precision!r}")
        if self.name == "cpu" and self.precision != "float32":
            raise EngineError(f"precision {self.precision!r} needs the device 'cuda'")


CPU = Device("cpu")


def gpu_number(device: Device) -> int | None:
    """None for the CPU."""
    return None if device.name == "cpu" else int(device.name.partition(":")[2] or 0)


def lent_to(device: Device, data: Any) -> Any:
    """Feeds or one array, with all that already lies on `device` wrapped to be read in place."""
    if (number := gpu_number(device)) is None:
        return data
    from unfreeze.engine.cuda.memory import borrowed

    if isinstance(data, Mapping):
        return {key: borrowed(item, number) for key, item in data.items()}
    return borrowed(data, number)
