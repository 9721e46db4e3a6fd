"""The weight that each kind of interpolation gives a pixel, by its distance from the place that is sampled."""

from __future__ import annotations

import math

from unfreeze.core.schema import Tensor
from unfreeze.ops.elementwise.arithmetic import maximum
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.elementwise.transcendental import exp
from unfreeze.ops.elementwise.trigonometry import sin

DIAMETERS = {"linear": 2, "cubic": 4, "mitchell": 4, "gaussian": 3, "lanczos3": 6, "lanczos5": 10}
BLURRING = ("mitchell", "gaussian")
"""These change an image even where they sample it at its own pixels."""


def _cubic(distance: Tensor, b: float, c: float) -> Tensor:
    """Mitchell and Netravali's family of splines. Those with `b = 0` are Keys's, with the coefficient `-c`."""
    near = ((2 - 1.5 * b - c) * distance + (2 * b + c - 3)) * distance * distance + (1 - b / 3)
    far = (((-b / 6 - c) * distance + (b + 5 * c)) * distance - (2 * b + 8 * c)) * distance + (4 * b / 3 + 4 * c)
    return where(distance < 1, near, far)


def _lanczos(distance: Tensor, lobes: float) -> Tensor:
    central = equal(distance, 0)
    angle = where(central, 1, distance) * math.pi
    return where(central, 1, lobes * sin(angle) * sin(angle / lobes) / (angle * angle))


def filter_weights(method: str, offset: Tensor, cubic_coefficient: float) -> Tensor:
    distance, radius = abs(offset), DIAMETERS[method] / 2
    match method:
        case "linear":
            return maximum(1 - distance, 0)
        case "cubic":
            weights = _cubic(distance, 0, -cubic_coefficient)
        case "mitchell":
            weights = _cubic(distance, 1 / 3, 1 / 3)
        case "gaussian":
            weights = exp(-2 * distance * distance)
        case _:
            weights = _lanczos(distance, radius)
    return where(distance >= radius, 0, weights)
