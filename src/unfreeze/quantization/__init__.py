"""Quantised tensors as floats, and float graphs as quantised ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from unfreeze.api.graph import Graph, data_of
from unfreeze.passes.reals import real
from unfreeze.quantization import recipe
from unfreeze.train.batches import Batches

__all__ = ["quantize", "real"]

_HELD_OUT_SHARE = 10


def quantize(
    graph: Graph,
    data: Any,
    weights: Literal["int8", "int4"] = "int8",
    activations: Literal["uint8", "int8", "float"] | None = "uint8",
    *,
    skip: str | Sequence[str] = (),
    block_size: int = 32,
    reduce_range: bool = False,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Graph:
    """Quantises the graph's dense layers, convolutions and embeddings in place, and returns the graph.

    `data` holds examples without labels, in any form that `Trainer.fit` takes. The graph is calibrated on them, and
    then trained for `epochs` to give what it gave in float. Layers that match a pattern in `skip` stay in float.

    Each output of a layer has its own scale. With int4 weights and float activations, so has each `block_size` of its
    inputs. `reduce_range` keeps int8 weights within 7 bits, for processors whose products of bytes saturate.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    settings = recipe.Settings(weights, activations or "float", patterns, block_size, reduce_range, epochs, seed)
    source = Batches(data_of(graph), graph.outputs, data, batch_size=batch_size, columns=None, shuffle=True, seed=seed)
    batches = [{item.name: array for item, array in batch.items()} for batch in source.epoch(0)]
    held = -(-len(batches) // _HELD_OUT_SHARE) if len(batches) > 2 else 0
    recipe.quantize_graph(graph, batches[held:], batches[:held], settings, say=lambda line: None)
    return graph
