"""Goes through a model's layers in an order in which they can run."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, TypeAlias

from unfreeze.formats.keras.calls import Translation
from unfreeze.formats.keras.model import Link, Wiring, flattened, links_in, mapped

Key: TypeAlias = tuple[str, int]
"""A layer's name, and which of its calls is meant."""


def key_of(link: Link) -> Key:
    return link.layer, link.call


def calls_behind(wiring: Wiring, ends: Iterable[Link], given: Container[Key]) -> list[Key]:
    order: dict[Key, None] = {}
    pending, entered = [key_of(link) for link in ends][::-1], set()
    while pending:
        key = pending[-1]
        if key in given or key in order:
            pending.pop()
            continue
        if key not in wiring.calls:
            raise ValueError(f"expected the layer {key[0]!r} to be an input or to be called {key[1] + 1} times")
        keys = map(key_of, links_in(wiring.calls[key]))
        if not (waiting := [other for other in keys if other not in given and other not in order]):
            order[key] = None
        elif key in entered:
            raise ValueError(f"the layer {key[0]!r} depends on its own result")
        entered.add(key)
        pending += waiting[::-1]
    return list(order)


def _deepest_first(wiring: Wiring, order: list[Key]) -> list[Key]:
    """Keras's own order. It matters, as one layer takes the masks off its inputs for all that read them later."""
    depths: dict[Key, int] = {}
    layer_depths: dict[str, int] = {}
    for key in reversed(order):
        depths[key] = layer_depths[key[0]] = max(depths.get(key, 0), layer_depths.get(key[0], 0))
        for source in map(key_of, links_in(wiring.calls[key])):
            depths[source] = max(depths[key] + 1, depths.get(source, 0))
    wanted = set(order)
    return sorted((key for key in depths if key in wanted), key=lambda key: -depths[key])


def evaluate(translation: Translation, wiring: Wiring, ends: Any, given: dict[Key, Any], training: bool | None) -> Any:
    """The tensors that `ends` link to. Each layer's result is named after it."""
    results = dict(given)

    def tensor(link: Any) -> Any:
        if not isinstance(link, Link):
            return link
        return results[key_of(link)] if link.result is None else flattened(results[key_of(link)])[link.result]

    for key in _deepest_first(wiring, calls_behind(wiring, links_in(ends), given)):
        layer = wiring.layers[key[0]]
        arguments, keywords = mapped(tensor, wiring.calls[key])
        made = flattened(translation.call(layer, arguments, keywords, training))
        stem = f"{layer.path}/call_{key[1]}" if key[1] else layer.path
        with translation.graph.naming_nodes(layer.path):
            named = [translation.publish(item, f"{stem}:{n}" if n else stem) for n, item in enumerate(made)]
        results[key] = named if len(named) > 1 else named[0]
    return mapped(tensor, ends)
