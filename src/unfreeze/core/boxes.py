"""Lists and optionals of tensors while a graph runs. Users see Python lists, and None for an empty optional."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias

from unfreeze._util.building import lazy
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType

Containers: TypeAlias = tuple[Literal["list", "optional"], ...]
"""What a tensor is wrapped in, outermost first."""


class _Prefix(Sequence[Any]):
    """The first items of a list that only ever grows, and that longer prefixes share."""

    def __init__(self, shared: list[Any], length: int) -> None:
        self.shared, self._length = shared, length

    @staticmethod
    def extending(items: Sequence[Any], item: Any) -> _Prefix:
        length = len(items)
        if isinstance(items, _Prefix) and len(items.shared) == length:
            items.shared.append(item)
            if items.shared[length] is item:  # or else another thread came first
                return _Prefix(items.shared, length + 1)
        return _Prefix([*items, item], length + 1)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, place: Any) -> Any:
        return tuple(self)[place] if isinstance(place, slice) else self.shared[range(self._length)[place]]

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.shared, self._length)


def _rank(item: Any) -> int | None:
    return item.item_rank if isinstance(item, Box) else item.ndim


@dataclass(frozen=True, eq=False)
class Box:
    """An optional has one item or none. In a list, None is a slot that nothing was written to."""

    dtype: DType
    containers: Containers
    items: Sequence[Any]

    # So that code which sorts feeds by rank or size needs no special case.
    shape: ClassVar[tuple[int, ...]] = ()
    ndim: ClassVar[int] = 0
    size: ClassVar[int] = 0

    @lazy
    def _ranks(self) -> frozenset[int | None]:
        return frozenset(_rank(item) for item in self.items if item is not None)

    @property
    def item_rank(self) -> int | None:
        """The rank of the tensors inside, if there are any and they agree."""
        return next(iter(self._ranks)) if len(self._ranks) == 1 else None

    def appended(self, item: Any) -> Box:
        """In constant time, so that a loop which collects its values takes linear time."""
        longer = replace(self, items=_Prefix.extending(self.items, item))
        vars(longer)["_ranks"] = self._ranks if item is None else self._ranks | {_rank(item)}
        return longer

    def holding(self, items: Any) -> Box:
        return replace(self, items=tuple(items))


def box(data: Any, dtype: DType, containers: Containers, convert: Callable[..., Any] = dtypes.convert) -> Any:
    """Converts what a user gives. Raises ValueError if it does not fit."""
    if not containers:
        return convert(data, dtype)
    if isinstance(data, Box):
        return data
    if containers[0] == "optional":
        data = [] if data is None else [data]
    elif not isinstance(data, list | tuple):
        raise ValueError(f"expected a list of arrays, got {type(data).__name__}")
    return Box(
        dtype, containers, tuple(None if item is None else box(item, dtype, containers[1:], convert) for item in data)
    )


def unbox(value: Any) -> Any:
    if not isinstance(value, Box):
        return value
    items = [unbox(item) for item in value.items]
    return items if value.containers[0] == "list" else items[0] if items else None
