"""The table of layers: for each, how it computes, which weights it has, and what becomes of a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from unfreeze.formats.importing.nodes import RuleTable
from unfreeze.formats.keras.model import Layer

Function: TypeAlias = Callable[..., Any]


class Slot(NamedTuple):
    """A weight that a layer has."""

    name: str
    is_learned: bool = True
    folder: str = ""
    """Where a .keras archive has it, from the layer's own folder."""


Slots: TypeAlias = Callable[[Layer, int], Sequence[Slot]]
"""From a layer and the major version of Keras to its own weights, in the order in which it makes them."""


@dataclass(frozen=True)
class Rule:
    apply: Function
    """`(call, *arguments, **keywords)` -> a variable, or a list of them."""
    slots: Slots = lambda layer, major: ()
    passes_mask: bool = False
    """Whether its first result has the mask of its first input."""
    casts: bool = True
    """Whether float inputs are given the layer's dtype."""


RULES: RuleTable[str, Rule] = RuleTable(f"{__package__}.layers")
"""By the layer's class. An operation of Keras 3 has "ops." in front, and a function of TensorFlow "tf."."""
USER_RULES: dict[str, Function] = {}
"""What `unfreeze.keras.register` was given, by the name of a class, a layer or an activation."""


def rule(*kinds: str, **facts: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.register(*kinds)(Rule(function, **facts))
        return function

    return register


def each_rank(pattern: str, ranks: Sequence[int] = (1, 2, 3)) -> list[str]:
    return [pattern.format(rank) for rank in ranks]


def always(*names: str) -> Slots:
    return lambda layer, major: [Slot(name) for name in names]


def with_bias(*names: str) -> Slots:
    return lambda layer, major: [Slot(name) for name in (*names, *["bias"] * bool(layer.config.get("use_bias", True)))]


def key_of(layer: Layer) -> str:
    if layer.family == "operation":
        return f"ops.{layer.kind}"
    if layer.kind in ("TFOpLambda", "SlicingOpLambda"):
        return "tf." + str(layer.config.get("function")).rpartition(".")[2]
    if layer.kind in ("InstanceMethod", "InstanceProperty"):
        return f"tf.{layer.config.get('attr_name')}"
    return layer.kind


def user_rule(layer: Layer) -> Function | None:
    names = layer.name, key_of(layer), layer.kind.rpartition(">")[2], layer.record.get("registered_name")
    return next((USER_RULES[name] for name in names if isinstance(name, str) and name in USER_RULES), None)


def built_in_rule(layer: Layer) -> Rule | None:
    return None if layer.family == "custom" else RULES.get(key_of(layer))
