"""How type rules ask questions about sizes that are not known yet.

While a graph is built, a question that the algebra cannot settle stays open and is asked again when data arrives.
While a plan is compiled, the sizes of the first feeds answer it, and the answer becomes a guard that each call checks.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from unfreeze._util.errors import EngineError, OpError
from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Size

_LARGEST_COUNT = 2**56
"""Of elements. It leaves room in 64 bits for their bytes, and for sums of offsets."""


class DataDependentSizeError(Exception):
    """A plan met a size that follows from the contents of a tensor, not from the shapes of its inputs."""


class UndecidedError(Exception):
    """A rule needed a rank or a size that only the first feeds will tell."""


class Assumptions:
    """The example sizes that a plan is compiled for, and what it took for granted about them."""

    def __init__(self, examples: Mapping[Atom, int]) -> None:
        self.examples = examples
        self.zero: dict[Size, None] = {}
        self.nonnegative: dict[Size, None] = {}
        self.countable: set[tuple[Size, ...]] = set()

    def example(self, size: Size) -> int:
        value = sizes.substitute(size, self.examples)
        assert isinstance(value, int), f"{size} has no example"
        return value

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


def are_recorded() -> bool:
    """Whether a plan is being compiled, so that a question leaves a guard behind."""
    return _current.get() is not None


def unknown() -> Size:
    """A size that only the data can tell."""
    if _current.get() is not None:
        raise DataDependentSizeError
    return sizes.symbol()


def fixed(size: Size) -> int:
    """`size` as a number, for rules that cannot work with a symbol. A plan then serves that number only."""
    if isinstance(size, int):
        return size
    if (plan := _current.get()) is None:
        raise UndecidedError
    plan.zero[size - plan.example(size)] = None
    return plan.example(size)


def example(size: Size) -> int:
    """What `size` is for the feeds being compiled for. It sets no guard, so only speed may depend on it."""
    current = _current.get()
    assert current is not None
    return current.example(size)


def shown(size: Size) -> int | str:
    """A size for an error message: the number where there is one."""
    plan = _current.get()
    public = sizes.public_size(size if plan is None else plan.example(size))
    return "?" if public is None else public


def shown_shape(shape: Sequence[Size]) -> str:
    return f"({', '.join(str(shown(size)) for size in shape)}{',' if len(shape) == 1 else ''})"


def is_nonnegative(size: Size) -> bool | None:
    """Whether `size >= 0`, or None if that has to wait for data."""
    if isinstance(size, int):
        return size >= 0
    if sizes.is_nonnegative(size):
        return True
    if sizes.is_nonnegative(-1 - size):
        return False
    if (plan := _current.get()) is None:
        return None
    answer = plan.example(size) >= 0
    plan.nonnegative[size if answer else -1 - size] = None
    return answer


def are_equal(a: Size, b: Size) -> bool | None:
    """Whether `a == b`, or None if that has to wait for data."""
    if a == b:
        return True
    difference = a - b
    if sizes.is_nonnegative(difference - 1) or sizes.is_nonnegative(-1 - difference):
        return False
    if (plan := _current.get()) is None:
        return None
    example = plan.example(difference)
    if example == 0:
        plan.zero[difference] = None
    else:
        plan.nonnegative[(difference if example > 0 else -difference) - 1] = None
    return example == 0


def _simpler(a: Size, b: Size) -> Size:
    return min(a, b, key=lambda size: (len(sizes.atoms(size)), sizes.public_size(size) is None, str(size)))


def require_equal(a: Size, b: Size, what: str) -> Size:
    if a == b:
        return a
    if are_equal(a, b) is False:
        raise OpError(f"expected {what} to be equal, got {shown(a)} and {shown(b)}")
    return _simpler(a, b)


def require_at_least(size: Size, least: Size, what: str) -> None:
    if is_nonnegative(size - least) is False:
        raise OpError(f"expected {what} to be at least {shown(least)}, got {shown(size)}")


def require_countable(shape: tuple[Size, ...]) -> None:
    """A view takes no memory, so nothing else would keep its sizes and indices from wrapping round in a plan."""
    if (plan := _current.get()) is None or shape in plan.countable:
        return
    for count in (sizes.product(shape), *shape):
        if max([plan.example(count), *(abs(factor) for _, factor in sizes.terms(count))]) > _LARGEST_COUNT:
            raise EngineError(f"expected tensors that fit in memory, got one of shape {shown_shape(shape)}")
        if not isinstance(count, int):
            plan.nonnegative[_LARGEST_COUNT - count] = None
    plan.countable.add(shape)


def stretches(size: Size, target: Size) -> bool | None:
    """Whether an axis of `size` is repeated to reach `target`, or None if that has to wait for data."""
    if size == target:
        return False
    if size == 1:
        return True
    if (plan := _current.get()) is not None:
        repeated = plan.example(size) == 1 and plan.example(target) != 1
        require_equal(size, 1 if repeated else target, "sizes that do not broadcast")
        return repeated
    if isinstance(size, int):
        require_equal(size, target, "sizes that do not broadcast")
        return False
    return None


def _broadcast_size(a: Size, b: Size) -> Size | None:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if (plan := _current.get()) is None:
        return None if isinstance(a, int) and isinstance(b, int) else sizes.broadcast_of((a, b))
    if plan.example(a) == plan.example(b):
        return require_equal(a, b, "sizes")
    for one, other in ((a, b), (b, a)):
        if plan.example(one) == 1:
            require_equal(one, 1, "sizes")
            return other
    return None


def broadcast_shapes(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if (merged := _broadcast_size(result[axis], size)) is None:
                raise OpError(f"expected shapes that broadcast, got {' and '.join(map(shown_shape, shapes))}")
            result[axis] = merged
    return tuple(result)
