"""The types that a user's rule sees and gives: a dtype, and a shape whose sizes behave like ints."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import DType
from unfreeze.core.types import TensorType


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[OpenSize, Any], Any]:
    def method(self: OpenSize, other: Any) -> Any:
        if isinstance(other, float):
            return function(other, int(self)) if reflected else function(int(self), other)
        return _shown(function(_size(other), self.size) if reflected else function(self.size, _size(other)))

    return method


def _by_number(function: Callable[[int, Any], Any]) -> Callable[[OpenSize, Any], Any]:
    return lambda self, other: function(int(self), int(other) if isinstance(other, OpenSize) else other)


class OpenSize:
    """A size that is not known yet. Arithmetic stays symbolic; a rule that asks anything else waits for the feeds."""

    def __init__(self, size: sizes.Size) -> None:
        self.size = size

    def __index__(self) -> int:
        return assumptions.fixed(self.size)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OpenSize | int):
            return int(self) == other
        if (answer := assumptions.are_equal(self.size, _size(other))) is None:
            raise assumptions.UndecidedError
        return answer

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return str(assumptions.shown(self.size))

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __lt__, __le__, __gt__, __ge__ = map(_by_number, (operator.lt, operator.le, operator.gt, operator.ge))
    __truediv__, __pow__ = _by_number(operator.truediv), _by_number(operator.pow)


def _shown(size: sizes.Size) -> int | OpenSize:
    return size if isinstance(size, int) else OpenSize(size)


def _size(size: Any) -> sizes.Size:
    return size.size if isinstance(size, OpenSize) else operator.index(size)


@dataclass(frozen=True)
class Described:
    """An operand without its data."""

    _type: TensorType

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def shape(self) -> tuple[int | OpenSize, ...]:
        return tuple(map(_shown, self._type.shape))

    @property
    def ndim(self) -> int:
        return self._type.ndim


def declared_type(answer: Any) -> TensorType:
    """What a rule returned for one result."""
    if isinstance(answer, Described):
        return TensorType(answer.dtype, answer._type.sizes)  # noqa: SLF001  # users' rules see only the properties
    try:
        dtype, shape = answer
        return TensorType(
            dtypes.as_dtype(dtype), tuple(assumptions.unknown() if size is None else _size(size) for size in shape)
        )
    except (TypeError, ValueError):
        raise OpError(f"expected returns to give one of its arguments or (dtype, shape), got {answer!r}") from None
