"""Brings a regression's head into the unit of its labels, where the file has no room for nodes that scale it."""

from __future__ import annotations

import numpy as np

from unfreeze.api.graph import data_of
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node
from unfreeze.finetune.batching import some_rows
from unfreeze.finetune.data.examples import fixed_batch_size
from unfreeze.finetune.heads import Ending, Head
from unfreeze.ops.quantized.quantization import dequantize, straight_through
from unfreeze.passes import quantized_heads
from unfreeze.passes.activation_ranges import free_ranges, rescaled, within_reach
from unfreeze.passes.masters import add_masters
from unfreeze.passes.matching import made_by
from unfreeze.passes.reals import Levels, levels_of
from unfreeze.passes.surgery import store

_TRIED_ROWS, _FAR = 32, 2.5
"""Predictions that are off by so many of the labels' deviations are in another unit."""
_MARGIN = 1.2
"""On a range, as a prediction beyond that has no gradient by which to return."""


def is_in_another_unit(ending: Ending, labels: Array) -> bool:
    size = fixed_batch_size(ending.graph) or _TRIED_ROWS
    rows = some_rows(ending.examples, size * -(-_TRIED_ROWS // size))
    results = (ending.graph.run(ending.examples.feeds(part)) for part in rows.reshape(-1, size))
    given = np.concatenate([result[ending.output.name].reshape(size, -1) for result in results])
    return bool(np.mean(np.square(given - labels[rows])) > _FAR**2 * labels.var(0).mean() > 0)


def start_at(ending: Ending, head: Head, labels: Array) -> None:
    """Gives a new head the labels' mean and spread, and a quantised one their range."""
    graph = data_of(ending.graph)
    quantized = quantized_heads.find(graph, head.output)
    weight = head.weights[0] if quantized is None or quantized.weight.master is None else quantized.weight.master
    bias = next((item for item in head.weights if item is not weight), None)
    mean = np.zeros(1) if bias is None else labels.mean(0)
    head.unit = float(np.sqrt(np.mean(np.square(labels - mean)))) or 1.0
    weight.value = weight.value * head.unit
    if bias is not None:
        bias.value = mean.reshape(bias.value.shape)
    if quantized is not None:
        reached = _MARGIN * np.stack([labels, labels - mean])  # a file may also round the product before its bias
        store(graph, quantized_heads.ranges_spanning(quantized, reached.min(initial=0), reached.max(initial=head.unit)))
    if found := _rounding(ending):
        levels = found[1]
        ending.say(f"The output now goes {_span(levels)}, with a scale of {levels.scale:.7g} and 0 at {levels.zero:g}.")


def make_room(ending: Ending, labels: Array) -> None:
    """Widens the range of a quantised output that cannot reach the labels, or else warns of it."""
    if (found := _rounding(ending)) is None or not _share_outside(found[1], labels):
        return
    graph, (decoder, levels) = data_of(ending.graph), found
    if item := next((item for item in free_ranges(graph, ending.interface) if decoder in item.decoders), None):
        scale, zero = item.covering(_MARGIN * labels.min(initial=0), _MARGIN * labels.max(initial=0))
        if scale := within_reach({item: max(scale, item.scale)}).get(item, 0):
            store(graph, rescaled(item, scale, zero))
            levels = levels._replace(scale=scale, zero=zero)
            ending.say(f"Widened the output's range for the labels: it goes {_span(levels)}.")
            if not ending.settings.lora and (head := quantized_heads.find(graph, ending.output)):
                add_masters(graph, [head.weight], fits_range=True)
    if share := _share_outside(levels, labels):
        ending.say(
            f"Warning: the quantised output only goes {_span(levels)}, and {share:.1%} of the labels lie outside. "
            "Scale the labels to fit."
        )


def _rounding(ending: Ending) -> tuple[Node, Levels] | None:
    """The node that decodes the output, if that is quantised, and its levels."""
    decoder = made_by(ending.output, dequantize, Trait.ARRANGES | Trait.CONVERTS)
    passing = decoder and made_by(decoder.inputs[0], straight_through)
    return (decoder, levels) if decoder and passing and (levels := levels_of(passing.inputs[0])) else None


def _share_outside(levels: Levels, labels: Array) -> float:
    low, high = levels.span
    return float(np.mean((labels < low - levels.scale) | (labels > high + levels.scale)))


def _span(levels: Levels) -> str:
    return "from {:.4g} to {:.4g}".format(*levels.span)
