"""From a float graph to a quantised one: round, calibrate, round better, and train what is left."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unfreeze._util.errors import DataError, GraphError
from unfreeze._util.text import counted, listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.callbacks import Callback, Run
from unfreeze.core import dtypes
from unfreeze.core.feeds import Feeds
from unfreeze.core.variable import array_of
from unfreeze.passes import masters, quantizing
from unfreeze.passes.layers import Layer, float_layers, fold_into_convolutions
from unfreeze.passes.weights import WeightFinder, dotted
from unfreeze.quantization import calibration
from unfreeze.quantization.distillation import Distillation, first_batches, paired_scores

Say = Callable[[str], None]
WEIGHTS, ACTIVATIONS = ("int8", "int4"), ("uint8", "int8", "float")
_STEPS = 255
_LARGE = 10**6
"""Weights. From here on a step is dear, and the model has less to gain from many."""


@dataclass(frozen=True)
class Settings:
    weights: str = "int8"
    activations: str = "uint8"
    skip: Sequence[str] = ()
    block_size: int = 32
    reduce_range: bool = False
    epochs: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in {"weights": WEIGHTS, "activations": ACTIVATIONS}.items():
            if getattr(self, name) not in choices:
                raise GraphError(
                    f"expected {name} to be {' or '.join(map(repr, choices))}, got {getattr(self, name)!r}"
                )
        if self.block_size not in (16, 32, 64, 128, 256):
            raise GraphError(f"expected block_size to be 16, 32, 64, 128 or 256, got {self.block_size!r}")
        if self.epochs is not None and not (isinstance(self.epochs, int) and self.epochs >= 0):
            raise GraphError(f"expected epochs to be an integer that is not negative, or None, got {self.epochs!r}")


def quantize_graph(
    graph: Graph, training: Sequence[Feeds], held_out: Sequence[Feeds], settings: Settings, say: Say
) -> Distillation:
    data = data_of(graph)
    if not len(training):
        raise DataError("expected at least one example to calibrate on")
    graph.run(training[0])  # bad data is refused while the graph is whole
    _chosen_layers(graph, settings.skip)
    data.outputs, data.training = graph.outputs, None
    for item in graph.parameters.values():
        data.set_kind(item, "constant")
    fold_into_convolutions(data)
    teacher, layers = graph.copy(), _chosen_layers(graph, settings.skip)

    if settings.activations != "float":
        sites = quantizing.activation_sites(data, layers)
        owners = list(dict.fromkeys(quantizing.range_owner(item, sites) for item in sites))
        scores, batches = list(paired_scores(graph, teacher)), first_batches(training, calibration.BATCHES)
        found = calibration.samples(data, owners, scores, batches)
        ranges = {item: sample.best_range(_STEPS) for item, sample in found.items()}
        quantizing.quantize_activations(data, sites, ranges, dtypes.as_dtype(settings.activations))
        say(f"Activations: {counted(len(owners), 'range')} in {settings.activations}.")
    is_blocked = settings.weights == "int4" and settings.activations == "float"
    highest = 7 if settings.weights == "int4" else 64 if settings.reduce_range else 127
    quantizing.quantize_weights(
        data, layers, dtypes.as_dtype(settings.weights), settings.block_size * is_blocked, highest
    )
    scales = f"each block of {settings.block_size} inputs" if is_blocked else "each output"
    count = counted(len({layer.weight for layer in layers}), "tensor")
    say(f"Weights: {count} in {settings.weights}, with a scale for {scales}.")

    own = set(graph.unfreeze(quantized=True))
    skipped = [layer.weight for layer in float_layers(data) if layer.weight in own]
    if skipped:
        graph.freeze(*skipped)
    distillation = Distillation(graph, teacher, training, held_out)
    begin(distillation, say)
    recover(distillation, say, settings.epochs, seed=settings.seed)
    distillation.finish()
    masters.write_back(data)
    for item in graph.parameters.values():
        data.set_kind(item, "constant")
    quantizing.quantize_biases(data)
    return distillation


def _chosen_layers(graph: Graph, skip: Sequence[str]) -> list[Layer]:
    layers, finder = float_layers(data_of(graph)), WeightFinder(data_of(graph))
    if narrow := [layer.weight for layer in layers if layer.weight.dtype != dtypes.FLOAT32]:
        raise GraphError(f"expected float32 weights, got {narrow[0]!r}; convert the model to float32 first")
    left = set()
    for pattern in skip:
        matched = {
            layer.weight
            for layer in layers
            if any(
                fnmatch.fnmatchcase(path, dotted(pattern)) for path in {*finder.paths(layer.weight), dotted(layer.name)}
            )
        }
        if not matched:
            raise GraphError(
                f"{pattern!r} matches no layer; the layers include {listed((layer.name for layer in layers), 4)}"
            )
        left |= matched
    if not (chosen := [layer for layer in layers if layer.weight not in left]):
        raise GraphError("the graph has no float dense layer, convolution or embedding to quantise")
    return chosen


class _Log(Callback):
    def __init__(self, distillation: Distillation, epochs: int, say: Say) -> None:
        self._distillation, self._epochs, self._say = distillation, epochs, say

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        if (epoch := run.trainer.epochs) == self._epochs or epoch % math.ceil(self._epochs / 10) == 0:
            self._say(f"Epoch {epoch}/{self._epochs}: {self._distillation.epochs[-1]}")


def begin(distillation: Distillation, say: Say, calibrates: bool = False) -> None:
    say(f"Before: {distillation.before}, on {'held-out' if distillation.holds_out else 'training'} examples.")
    if calibrates and (found := distillation.calibrate_again()):
        verdict = "" if found[1] is distillation.best else ", so the file's own stay"
        say(f"Measured {counted(found[0], 'range')} of activations anew: {found[1]}{verdict}")


def recover(
    distillation: Distillation,
    say: Say,
    epochs: int | None = None,
    rate: float | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> None:
    """Brings the student's parameters as close to the teacher as it can, and says how far it has come."""
    student = distillation.student
    reached = reached_by_gradient(distillation.loss)
    if idle := [item for item in student.parameters.values() if item not in reached]:
        student.freeze(*idle)
    if rounded := distillation.round_again():
        say(f"Rounded {counted(rounded[0], 'tensor')} of the float model anew: {rounded[1]}")
    count = sum(array_of(item).size for item in student.parameters.values())
    if rate is None and not rounded:
        rate = 1e-3 if count < _LARGE else 1e-4  # the student is a model of its own, with far to go
    if epochs is None:
        steps, most = (1200, 100) if count < _LARGE else (80, 5)
        epochs = min(math.ceil(steps / distillation.epoch_steps), most)
    if epochs and student.parameters:
        say(f"Training {count:,} weights for {counted(epochs, 'epoch')}.")
        # A large model gets too few steps for a weight to flip, and workers keep the weights to themselves.
        damps = count < _LARGE and rate is None and not options.get("workers")
        distillation.history = distillation.fit(
            epochs, rate, callbacks=[_Log(distillation, epochs, say), *callbacks], damps=damps, **options
        )
        if count < _LARGE:
            distillation.settle(math.ceil(epochs / 4), options.get("seed", 0))
    say(f"After: {distillation.best}, with {distillation.kept}.")
