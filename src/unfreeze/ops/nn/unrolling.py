"""What all recurrent layers share: named activations, sequence lengths, directions, and the loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.schema import Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops.control.control_flow import scan
from unfreeze.ops.elementwise import activations as _activations
from unfreeze.ops.elementwise.arithmetic import maximum, minimum
from unfreeze.ops.elementwise.logic import where
from unfreeze.ops.elementwise.transcendental import tanh
from unfreeze.ops.indexing.indexing import check_indices, concatenate, stack
from unfreeze.ops.shapes.creation import cast, iota, shape, size, zeros_like
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims, reshape

Direction: TypeAlias = Literal["forward", "reverse", "both"]
Activation: TypeAlias = str | Sequence[str | float]
"""A name, or a name followed by its parameters."""
Function: TypeAlias = Callable[[Tensor], Tensor]
Tensors: TypeAlias = tuple[Tensor, ...]

_NAMED = ("elu", "hard_sigmoid", "leaky_relu", "relu", "sigmoid", "softplus", "softsign", "thresholded_relu")
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(_activations, name) for name in _NAMED},
    "tanh": tanh,
    "affine": lambda x, slope=1.0, offset=0.0: x * slope + offset,
    "scaled_tanh": lambda x, outer=1.0, inner=1.0: tanh(x * inner) * outer,
}


def clipped(x: Tensor, limit: float | None) -> Tensor:
    if limit is not None and limit <= 0:
        raise OpError(f"expected a clipping limit above 0 or None, got {limit}")
    return x if limit is None else minimum(maximum(x, -limit), limit)


def activation_function(activation: Activation, clip: float | None = None) -> Function:
    name, *parameters = [activation] if isinstance(activation, str) else activation or [""]
    if name not in _ACTIVATIONS or len(parameters) > 2:
        raise OpError(f"expected one of {sorted(_ACTIVATIONS)}, alone or with its parameters, got {activation!r}")
    return lambda x: _ACTIVATIONS[str(name)](clipped(x, clip), *parameters)


def require_shapes(**operands: tuple[Tensor | None, Sequence[Size]]) -> None:
    for name, (operand, wanted) in operands.items():
        if operand is not None and (
            rank(operand) != len(wanted) or False in map(assumptions.are_equal, sizes_of(operand), wanted)
        ):
            shown = assumptions.shown_shape
            raise OpError(f"expected {name} of shape {shown(wanted)}, got {shown(sizes_of(operand))}")


def checked_extent(x: Tensor, ndim: int, axis: int, name: str) -> Size:
    assumptions.require_equal(rank(x), ndim, f"the rank of {name} and {ndim}")
    extent: Size = sizes_of(x)[axis]
    return extent


def ranked(x: Tensor | None, ndim: int) -> Any:
    """Gives an operand of unknown rank the one it must have, as the loop's body needs it."""
    return x if x is None or x.shape is not None else reshape(x, reshape(shape(x), [ndim]))


def pieces(x: Tensor, count: int) -> list[Tensor]:
    """Equal parts of the last axis."""
    width = size(x, -1) // count
    return [x[..., width * part : width * (part + 1)] for part in range(count)]


def zero_state(x: Tensor, width: Tensor) -> Tensor:
    return zeros_like(broadcast_to(0, [size(x, 1), width]), x.dtype)


def live_steps(x: Tensor, lengths: Tensor) -> Tensor:
    """A (time, batch, 1) mask of the steps within each sequence. A length outside 0 to `time` is an error."""
    require_shapes(lengths=(lengths, sizes_of(x)[1:2]))
    lengths = cast(check_indices(lengths, iota(size(x, 0) + 1)), "int64")
    return expand_dims(expand_dims(iota(size(x, 0)), 1) < lengths, 2)


def unroll(
    step: Callable[..., tuple[Tensor, Tensors]], states: Tensors, inputs: Tensors, live: Tensor | None, reverse: bool
) -> Tensors:
    """The outputs and last states of `step(*inputs, *states)`. Outside `live`, states stand still and outputs are 0."""

    def advance(old: Tensors, now: Tensors) -> tuple[Tensors, Tensor]:
        output, new = step(*now[: len(inputs)], *old)
        new = tuple(reshape(after, [size(before, 0), size(before, 1)]) for after, before in zip(new, old, strict=True))
        if live is None:
            return new, output
        return tuple(where(now[-1], *pair) for pair in zip(new, old, strict=True)), where(now[-1], output, 0)

    states, outputs = scan(advance, states, inputs if live is None else (*inputs, live), reverse=reverse)
    return outputs, *states


def run_layer(
    run: Callable[..., Tensors],
    x: Tensor,
    lengths: Tensor | None,
    operands: Sequence[Tensor | None],
    ranks: Sequence[int],
    direction: Direction,
    activations: Sequence[Activation],
    count: int,
) -> Tensors:
    """Calls `run(x, live, reverse, activations, *operands)` for each direction, and joins the results."""
    x, lengths = ranked(x, 3), ranked(lengths, 1)
    operands = [ranked(item, ndim + (direction == "both")) for item, ndim in zip(operands, ranks, strict=True)]
    checked_extent(x, 3, 0, "x")
    if len(activations) not in ((count, 2 * count) if direction == "both" else (count,)):
        raise OpError(f"expected {count} activations, or as many for each direction, got {len(activations)}")
    live = None if lengths is None else live_steps(x, lengths)
    x = x if live is None else where(live, x, 0)  # NaN in the padding must not reach the gradients
    if direction != "both":
        return run(x, live, direction == "reverse", activations, *operands)
    for operand in operands:
        if operand is not None:
            assumptions.require_at_least(rank(operand), 2, "the rank of an operand that holds both directions")
            assumptions.require_equal(sizes_of(operand)[0], 2, "the first size of each weight and state and 2")
    forward, backward = (
        run(x, live, side == 1, chosen, *(None if operand is None else operand[side] for operand in operands))
        for side, chosen in enumerate((activations[:count], activations[-count:]))
    )
    outputs, *states = zip(forward, backward, strict=True)
    return concatenate(outputs, -1), *map(stack, states)
