"""Decides whether a quantised model is trained as it is, or as floats."""

from __future__ import annotations

from contextlib import suppress

from unfreeze._util.errors import GraphError, TrainingError
from unfreeze._util.text import counted
from unfreeze.api.graph import Graph, data_of
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.settings import Settings
from unfreeze.passes.dense_layers import quantized_layers
from unfreeze.passes.quantized_weights import quantized_weights, unwritable


def is_quantized(graph: Graph) -> bool:
    return bool(quantized_weights(data_of(graph)))


def prepare(graph: Graph, settings: Settings, say: Say) -> bool:
    """Refuses what could not stay quantised, or else dequantises. Returns whether the model was quantised."""
    weights = quantized_weights(data_of(graph))
    if not settings.keep_quantized:
        with suppress(GraphError):  # which says that there is nothing quantised
            if restored := graph.dequantize(keep_limits=False):  # the old logits' range must not bound new ones
                advice = " --keep-quantized keeps the file's own form and size." * bool(weights)
                say(f"Gave the quantised model {len(restored)} float weights, which it is saved with.{advice}")
                return True
        return False
    if settings.lora and quantized_layers(data_of(graph)):
        return True  # no integer changes
    for cause, nodes in unwritable(data_of(graph)).items():
        raise TrainingError(
            f"the quantised weights of the {nodes[0]} cannot be written back, as {cause}; "
            "leave out --keep-quantized to train and save them as floats"
        )
    if not weights:
        raise TrainingError("the model has no quantised weights; leave out --keep-quantized, or see unfreeze quantize")
    if settings.keep_sparse:
        raise TrainingError("--keep-sparse is for float weights; leave out either it or --keep-quantized")
    say(f"Quantised: {counted(len(weights), 'tensor')}, rounded in each step as in the file, and saved so.")
    return True


def lora_line(rank: int, settings: Settings) -> str:
    fate = "saved beside the quantised weights" if settings.keep_quantized else "merged into their matrices on saving"
    return f"LoRA: adapters of rank {rank}, which are {fate}."
