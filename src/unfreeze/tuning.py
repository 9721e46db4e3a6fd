"""Edits that prepare a loaded model for fine-tuning."""

from __future__ import annotations

import math
import os
from numbers import Integral, Real
from pathlib import Path

from unfreeze._util.errors import GraphError
from unfreeze.api.differentiation import as_list
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.feeds import Key
from unfreeze.core.variable import Variable
from unfreeze.formats import peft
from unfreeze.passes import adapter_fitting, heads, lora
from unfreeze.passes.scores import logits

__all__ = ["add_lora", "load_adapter", "logits", "merge_lora", "replace_head", "save_adapter"]


def replace_head(
    graph: Graph,
    classes: int,
    *,
    output: Key | None = None,
    name: str = "head",
    seed: int | None = 0,
    quantized: bool | None = None,
) -> Variable:
    """Gives the last dense layer or 1x1 convolution `classes` outputs and new weights, and returns its logits.

    The new parameters are `<name>.weight` and `<name>.bias`, and no other weight is frozen or unfrozen. Outputs keep
    their names and any softmax or sigmoid. The logits have the classes on their last axis, which a single score
    that was squeezed gets back. `output` says which head is meant, if there are several. If there is none, this raises
    `GraphError` and changes nothing.

    With `quantized`, a quantised layer keeps its form, and the new weights are trained through masters. By default that
    happens if the layer's result is quantised too, if the layer was unfrozen with `quantized=True`, and in a .tflite.
    """
    inner = data_of(graph)
    if not isinstance(classes, Integral) or isinstance(classes, bool) or classes < 1:
        raise GraphError(f"expected classes to be a positive integer, got {classes!r}")
    if not isinstance(name, str) or not name:
        raise GraphError(f"expected a name that is a non-empty string, got {name!r}")
    return heads.replace_head(
        inner, graph.outputs if output is None else [graph[output]], int(classes), name, seed, quantized
    )


def add_lora(
    graph: Graph, *patterns: Key, rank: int = 8, alpha: float | None = None, seed: int | None = 0
) -> list[Variable]:
    """Freezes the matmul weights that match, gives each a trainable adapter, and returns the new parameters.

    Patterns are those of `Graph.unfreeze`. A weight `W` then acts as `W + alpha / rank * BA` wherever it is read, with
    the parameters `<W>.lora_A` and `<W>.lora_B`. `B` starts at zero, and `alpha` is by default `rank`. Saving adds the
    adapters to the weights in the file, except in a .ufz file, which keeps them apart.

    Quantised weights stay untouched. Their adapters are saved as two thin products beside each layer, as adding them
    would round them away.
    """
    inner = data_of(graph)
    if not isinstance(rank, Integral) or isinstance(rank, bool) or rank < 1:
        raise GraphError(f"expected rank to be a positive integer, got {rank!r}")
    if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) < math.inf):
        raise GraphError(f"expected alpha to be a positive number or None, got {alpha!r}")
    if not (seed is None or (isinstance(seed, Integral) and seed >= 0)):
        raise GraphError(f"expected seed to be an integer that is not negative, or None, got {seed!r}")
    if not (flat := [pattern for entry in patterns for pattern in as_list(entry)]):
        raise GraphError("expected at least one pattern, such as '*.attention.*', or '*' for every matmul weight")
    scale = float(rank if alpha is None else alpha) / int(rank)
    return lora.add_adapters(inner, lora.chosen_sites(inner, flat), int(rank), scale, seed)


def save_adapter(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the graph's adapters alone, under the names of their layers.

    A name that ends in .safetensors gives one file. Any other gives a folder, which PEFT opens too.
    """
    found = lora.adapters(data_of(graph))
    if not (named := {site.name: adapter for site, adapter in found.items()}):
        raise GraphError("the graph has no adapter to save; add some with add_lora")
    if len(named) < len(found):
        raise GraphError("several layers with adapters have the same name; save the whole graph instead")
    peft.write(named, Path(path))


def load_adapter(graph: Graph, path: str | os.PathLike[str]) -> list[Variable]:
    """Gives the graph the adapters that `save_adapter` or PEFT wrote, and returns their parameters.

    They fit by the names of the layers, so those of a float model also serve its quantised copies.
    """
    inner = data_of(graph)
    return lora.attach(inner, adapter_fitting.fitted(peft.read(Path(path)), lora.sites(inner)))


def merge_lora(graph: Graph) -> list[Variable]:
    """Adds every adapter to its weight and removes it, which saving does by itself. Returns the weights."""
    if not (weights := lora.merge_adapters(data_of(graph))):
        raise GraphError("the graph has no adapter to merge; those of quantised weights always stay apart")
    return weights
