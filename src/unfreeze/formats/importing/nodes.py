"""What an import rule sees of a file's node, and the table that holds a format's rules."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from unfreeze.core.variable import Variable

Rule: TypeAlias = Callable[..., Any]
"""`(node, *inputs)` -> a variable or an array, or a tuple or list with one for each of the op's outputs.

A rule reads an input that must be a constant with `importing.constants`, and a rank with `rank`. Where those are not
known yet, it is called again once they are.
"""
Key = TypeVar("Key")
Entry = TypeVar("Entry")

_signature = functools.cache(inspect.signature)


class ForeignNode(ABC):
    """It records which attributes were read, because one that was not may change the meaning."""

    def __init__(self, op_type: str, attributes: Mapping[str, Any]) -> None:
        self.op_type, self.attributes = op_type, attributes
        self._read: set[str] = set()

    @abstractmethod
    def literal(self, value: Any, dtype: Any = None) -> Variable:
        """`value` as a variable, for an op that would otherwise have none among its operands and compute at once."""

    def _value(self, name: str) -> Any:
        """An attribute that is present, as rules see it."""
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._value(name) if name in self.attributes else default

    def require(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"expected the attribute {name!r}")
        return self.get(name)

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def unread(self) -> list[str]:
        return sorted(set(self.attributes) - self._read)

    def apply(self, rule: Rule, inputs: Sequence[Any]) -> Any:
        """What the rule gives, if it takes this many inputs and reads every attribute."""
        try:
            _signature(rule).bind(self, *inputs)
        except TypeError:
            raise ValueError(f"expected another number of inputs than {len(inputs)}") from None
        results = rule(self, *inputs)
        if results is not NotImplemented and (unread := self.unread()):
            raise NotImplementedError(f"the attributes {unread} are not supported")
        return results


class RuleTable(Mapping[Key, Entry]):
    """The first look into it imports every module of `package`, so a new file of rules needs no other line."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._entries: dict[Key, Entry] = {}

    def register(self, *keys: Key) -> Callable[[Entry], Entry]:
        def decorate(entry: Entry) -> Entry:
            assert self._entries.keys().isdisjoint(keys), f"two rules for one of {keys}"
            self._entries.update(dict.fromkeys(keys, entry))
            return entry

        return decorate

    @functools.cached_property
    def _filled(self) -> dict[Key, Entry]:
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return self._entries

    def __getitem__(self, key: Key) -> Entry:
        return self._filled[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._filled)

    def __len__(self) -> int:
        return len(self._filled)
