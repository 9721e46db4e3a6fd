"""The ops by which float masters stand in for a file's integers and scales while they are trained."""

from __future__ import annotations

from typing import Any

from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Like, Statistic, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Variable, producer
from unfreeze.ops.elementwise.logic import equal, one_for_zero, where
from unfreeze.ops.elementwise.rounding import clip, round
from unfreeze.ops.elementwise.transcendental import exp
from unfreeze.ops.quantized.quantization import Encoded, spread
from unfreeze.ops.shapes.creation import identity

__all__: list[str] = []


@composite(lambda g, out, original, value: (None, g))
def trained(original: Like, value: Float) -> Tensor:
    """`value`, in the place of `original`. Saving writes it into the stored tensor behind that, and takes this out."""
    return identity(value)


def as_in_file(x: Variable) -> Variable:
    """What `x` stands in for, or else `x`."""
    node = producer(x)
    return node.inputs[0] if node is not None and node.op is trained else x


def _nearest_gradient(g: Tensor, out: Tensor, x: Tensor, step: Tensor, zero: Tensor, low: float, high: float) -> Any:
    # Straight through for the master, even beyond the range, from where it could never return otherwise.
    # For the step, as in learned step size quantisation: a level at a limit does not move with it.
    ratio, by_master = x / step, g / step
    return by_master, where(equal(out, round(ratio) + zero), -by_master * ratio, 0)


@composite(_nearest_gradient, broadcasts=True)
def nearest_level(x: Float, step: Statistic, zero: Statistic, low: float, high: float) -> Tensor:
    """`x / step + zero`, rounded to a whole number from `low` to `high`."""
    return clip(round(x / step) + zero, low, high)


@composite(traits=Trait.HOLDS_WEIGHTS)
def master_levels(
    master: Float,
    scale: Encoded,
    zero: Encoded | None = None,
    *,
    low: float,
    high: float,
    axis: int | None = None,
    block_size: int = 0,
) -> Tensor:
    """The levels that `master` rounds to, as floats. The scales lie as in `quantize`."""
    step, shift = (
        0 if item is None else spread(item, master, master.dtype, axis, block_size) for item in (scale, zero)
    )
    return nearest_level(master, one_for_zero(step), shift, low, high)


@composite(traits=Trait.HOLDS_WEIGHTS)
def stretched_scale(stretch: Float, scale: Statistic, reach: float) -> Tensor:
    """`scale`, changed so that the level `reach` stands for about `stretch` more. It never changes its sign.

    So the parameter has the unit of the weights, and one learning rate suits both.
    """
    return scale * exp(clip(stretch / one_for_zero(abs(scale) * reach), -4, 4))
