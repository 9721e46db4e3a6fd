"""`unfreeze quantize`: from a float model and examples without labels to a small model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from unfreeze.cli.output import json_option
from unfreeze.cli.sources import load_model, local_path, signature_option
from unfreeze.cli.training import (
    COUNT,
    FILE,
    data_source,
    example_options,
    existing,
    print_closeness,
    require_savable,
    require_writable,
    save,
    tell,
)


@click.command("quantize", short_help="Make a float model an int8 or int4 one, and win its accuracy back.")
@click.argument("model")
@click.option(
    "--data",
    required=True,
    callback=existing,
    metavar="DATA",
    help="A table, an .npz file, a folder of images, or a .txt file with a text on each line.",
)
@click.option("--out", required=True, type=FILE, help="The quantised model: .onnx or .ufz.")
@click.option("--weights", type=click.Choice(["int8", "int4"]), default="int8", show_default=True)
@click.option("--activations", type=click.Choice(["uint8", "int8", "float"]), default="uint8", show_default=True)
@click.option("--skip", metavar="PATTERN", multiple=True, help="Layers to leave in float. Repeatable.")
@click.option(
    "--block-size",
    type=COUNT,
    default=32,
    metavar="N",
    help="Inputs that share a scale, with int4 weights and float activations; by default 32.",
)
@click.option("--reduce-range", is_flag=True, help="Use 7 bits of int8, for processors whose byte products saturate.")
@click.option(
    "--epochs", type=click.IntRange(min=0), metavar="N", help="Epochs of training after the rounding; 0 for none."
)
@example_options
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="The random seed for the split and the order."
)
@signature_option
@json_option
def command(
    model: str, data: str, out: Path, batch_size: int | None, signature: str | None, as_json: bool, **options: Any
) -> None:
    """Quantise MODEL's dense layers, convolutions and embeddings, and train it to give what it gave in float.

    The examples need no labels. A tenth of them is held out, to measure the error and to keep the best weights.

    \b
    Examples:
      unfreeze quantize resnet.onnx --data photos/ --out int8.onnx
      unfreeze quantize bert.onnx --data sentences.txt --weights int4 --activations float --out int4.onnx
    """
    given = [Path(model), *(local_path(name) for name in (data, options["tokenizer"]) if name)]
    require_writable("--out", out, (".onnx", ".ufz"), given)

    from unfreeze._util.interrupts import uninterrupted
    from unfreeze.finetune import unlabelled
    from unfreeze.quantization.recipe import Settings, quantize_graph

    graph = load_model(model, signature)
    source = data_source(model, graph, data, options, is_labelled=False)
    settings = Settings(**options)
    training, held_out, _ = unlabelled.read(graph, source, batch_size, None, settings.seed, tell)
    require_savable(graph.save, out)
    result = quantize_graph(graph, training, held_out, settings, tell)
    with uninterrupted():
        save(graph, out)
    print_closeness(result, out, as_json)
