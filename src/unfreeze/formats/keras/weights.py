"""Finds each layer's weights in a file. Like Keras, this goes by their order, and by their names only as a check."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.rules import Slot, built_in_rule, user_rule
from unfreeze.formats.keras.source import Source

_TELLING_NAMES = {"kernel", "recurrent_kernel", "bias", "embeddings", "gamma", "beta", "moving_mean", "moving_variance"}
_LISTS_OF_LAYERS = ("layer_checkpoint_dependencies", "self_tracked_trackables", "operations")
"""What early archives have in the place of "layers"."""


@dataclass(eq=False)
class Weight:
    layer: Layer
    slot: Slot
    is_frozen: bool
    """Whether its layer, or one around that, is not trainable."""
    paths: list[str] = field(default_factory=list)
    """An .h5 file holds a copy for each outermost layer that shares it."""

    @property
    def name(self) -> str:
        return f"{self.layer.path}/{self.slot.name}"

    @property
    def is_trained(self) -> bool:
        return self.slot.is_learned and not self.is_frozen


def plain_path(path: str) -> str:
    """As today's Keras would spell a path in an archive."""
    parts = (part.lstrip("_") for part in re.split(r"[/\\]", path))
    return "/".join("layers" if part in _LISTS_OF_LAYERS else part for part in parts)


def _stem(path: str) -> str:
    return re.sub(r"(_\d+)?(:\d+)?$", "", path.rpartition("/")[2])


class Weights:
    """Of `model`, which is the outermost, only the layers that are `needed` have to be known."""

    def __init__(self, source: Source, model: Layer, needed: Collection[Layer]) -> None:
        self._source, self.model = source, model
        self._own: dict[Layer, list[Weight]] = {}
        self._firsts: dict[tuple[str, str], Layer] = {}
        """By name and kind. The marks that Keras puts on shared layers are not complete."""
        self._folders: defaultdict[str, list[str]] = defaultdict(list)
        if source.packing == "h5":
            self._find_in_groups([layer for layer in model.parts.values() if layer in needed])
            return
        for path in sorted(source.arrays, key=lambda path: (len(path), path)):
            self._folders[plain_path(path).rpartition("vars/")[0]].append(path)
        self._find_in_folder(model, "", False, needed)

    def of(self, layer: Layer) -> list[Weight]:
        """Those that the layer has itself, and not through its parts."""
        return self._own.get(layer, [])

    def trained(self) -> list[Weight]:
        """In the order in which an optimiser keeps its state."""
        weights = (weight for layer in self.model.with_parts() for weight in self.of(layer))
        return [weight for weight in dict.fromkeys(weights) if weight.is_trained]

    def _slots(self, layer: Layer) -> list[Slot] | None:
        """None for a layer whose weights only the file can tell."""
        rule = built_in_rule(layer)
        return None if rule is None or user_rule(layer) else list(rule.slots(layer, self._source.version[0]))

    # In a .keras archive

    def _find_in_folder(self, layer: Layer, folder: str, is_frozen: bool, needed: Collection[Layer]) -> None:
        is_frozen |= not layer.is_trainable
        if (slots := self._slots(layer)) is None:
            paths = [path for key in sorted(self._folders) if key.startswith(folder) for path in self._folders[key]]
            self._own[layer] = [Weight(layer, Slot(f"weight_{n}"), is_frozen, [path]) for n, path in enumerate(paths)]
            return
        self._own[layer] = []
        copies: list[str] = []
        if layer.kind == "SpectralNormalization":  # it also stores the kernel of the layer that it wraps
            copies, self._folders[folder] = self._folders[folder][:-1], self._folders[folder][-1:]
        for inner, count in (Counter({"": 0}) | Counter(slot.folder for slot in slots)).items():
            paths = self._folders.get(f"{folder}{inner}/" if inner else folder, [])
            if len(paths) != count:
                raise _miscounted(layer, count, len(paths))
            own = (slot for slot in slots if slot.folder == inner)
            self._own[layer] += [Weight(layer, slot, is_frozen, [path]) for slot, path in zip(own, paths, strict=True)]
        self._own[layer].sort(key=lambda weight: slots.index(weight.slot))
        self._firsts.setdefault((layer.name, layer.kind), layer)
        for key, part in self._unvisited_parts(layer, folder):
            if layer is not self.model or part in needed:
                self._find_in_folder(part, f"{folder}{key}/", is_frozen, needed)
        if copies:
            self.of(layer.parts["layer"])[0].paths += copies

    def _unvisited_parts(self, layer: Layer, folder: str) -> Iterator[tuple[str, Layer]]:
        """A layer that models share is stored where it comes first. Keras 2 then leaves it out of the numbering."""
        renumbers = self._source.version[0] == 2 and layer.wiring is not None
        keys = defaultdict(list)
        for key, part in layer.parts.items():
            keys[part.record["class_name"], part.family].append(key)
        for key, part in layer.parts.items():
            free, first = keys[part.record["class_name"], part.family], self._firsts.get((part.name, part.kind))
            if first is not None and layer.wiring and not self._holds(f"{folder}{free[-1] if renumbers else key}/"):
                pairs = zip(part.with_parts(), first.with_parts(), strict=False)
                self._own |= {ours: self.of(theirs) for ours, theirs in pairs}
            if part not in self._own:
                yield free.pop(0) if renumbers else key, part

    def _holds(self, folder: str) -> bool:
        return any(key.startswith(folder) for key in self._folders)

    # In an .h5 file

    def _find_in_groups(self, layers: list[Layer]) -> None:
        groups = self._groups_by_layer()
        for layer in layers:
            paths = groups.get(layer.name, [])
            weights = list(dict.fromkeys(self._declared(layer, paths, not self.model.is_trainable, layer)))
            if len(weights) != len(paths):
                raise _miscounted(layer, len(weights), len(paths))
            for weight, path in zip(_in_stored_order(layer, weights, paths), paths, strict=True):
                weight.paths.append(path)

    def _groups_by_layer(self) -> dict[str, list[str]]:
        """Weights that were saved apart may have other names than the layers."""
        groups = self._source.groups
        filled = [paths for paths in groups.values() if paths]
        layers = self.model.parts.values()
        holders = [layer.name for layer in layers if any(map(self._slots, layer.with_parts()))]
        return dict(zip(holders, filled, strict=True)) if len(holders) == len(filled) else groups

    def _declared(self, layer: Layer, paths: list[str], is_frozen: bool, outermost: Layer) -> Iterator[Weight]:
        is_frozen |= not layer.is_trainable
        slots = self._slots(layer)
        if layer not in self._own:
            own = _own_slots(layer, paths, outermost) if slots is None else slots
            self._own[layer] = [Weight(layer, slot, is_frozen) for slot in own]
        yield from self._own[layer]
        for part in layer.parts.values() if slots is not None else ():
            yield from self._declared(part, paths, is_frozen, outermost)


def _own_slots(layer: Layer, paths: list[str], outermost: Layer) -> list[Slot]:
    """Of a user's layer. Inside a model, its weights are those whose paths name it."""
    if layer.path != outermost.path:
        paths = [path for path in paths if layer.name in path.split("/")[2:-1]]
    names = [_stem(path) for path in paths]
    return [Slot(name if names.count(name) == 1 else f"{name}_{place}") for place, name in enumerate(names)]


def _in_stored_order(layer: Layer, weights: list[Weight], paths: list[str]) -> list[Weight]:
    """The trained ones come first. What counts as such in a frozen model depends on the version that wrote it."""
    orders = [
        sorted(weights, key=lambda weight: not weight.is_trained),
        sorted(weights, key=lambda weight: not (weight.slot.is_learned and weight.layer.is_trainable)),
        sorted(weights, key=lambda weight: not weight.slot.is_learned),
        weights,
    ]
    for order in orders:
        pairs = ((_stem(weight.slot.name), _stem(path)) for weight, path in zip(order, paths, strict=True))
        if all(ours == theirs or not {ours, theirs} <= _TELLING_NAMES for ours, theirs in pairs):
            return order
    raise ValueError(f"the weights that the file has for {layer.name!r} are those of other kinds of layer")


def _miscounted(layer: Layer, expected: int, found: int) -> ValueError:
    return ValueError(
        f"expected {expected} weights for the {layer.kind} layer {layer.path!r}, but the file has {found}"
    )
