"""`unfreeze explain`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze.cli.options import data_options, engine_options, save_option
from unfreeze.cli.output import json_option, note, print_json, print_table, progress, say, status
from unfreeze.cli.sources import load_model, signature_option

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph
    from unfreeze.finetune.explaining import Explanation

_MOST_PARTS = 10


@click.command(short_help="Show which pixels, tokens or columns a prediction comes from.")
@click.argument("model")
@data_options
@click.option(
    "--method",
    type=click.Choice(["integrated-gradients", "saliency", "grad-cam"]),
    help="How to explain. By default Grad-CAM for images if the model allows it, or else integrated gradients.",
)
@click.option(
    "--target",
    metavar="CLASS",
    help="The class to explain: a label, an index, or indices such as 3,17. By default the predicted one.",
)
@click.option(
    "--of", metavar="NAME", help="The tensor that holds the scores. By default the output, before a final softmax."
)
@click.option("--wrt", metavar="NAME", help="The tensor to attribute to. By default the input, or the last layer.")
@click.option(
    "--steps", type=click.IntRange(1), default=50, metavar="N", help="The steps of integrated gradients. By default 50."
)
@click.option(
    "--baseline",
    multiple=True,
    metavar="NAME=DATA",
    help="Where integrated gradients start. By default zeros, padding for a text, or a table's mean row.",
)
@save_option((".png", ".jpg", ".html", ".npz"), "An overlay as .png or .jpg, tokens as .html, or the numbers as .npz.")
@engine_options
@signature_option
@json_option
def command(
    model: str,
    method: str | None,
    target: str | None,
    of: str | None,
    wrt: str | None,
    steps: int,
    baseline: tuple[str, ...],
    save: Path | None,
    engine: str,
    device: str,
    signature: str | None,
    as_json: bool,
    **data: Any,
) -> None:
    """Explain what MODEL predicts: as an overlay on an image, as highlighted tokens, or by the columns of a table.

    INPUTS are as for `run`. Without --save, the overlay for NAME.jpg goes to NAME.METHOD.png in the current folder.

    \b
    Example:
      unfreeze explain resnet.onnx cat.jpg --method grad-cam --save cat.png
      unfreeze explain tuned.onnx --text 'Where is my parcel?' --target delivery
    """
    from unfreeze.cli import arrays
    from unfreeze.cli.inputs import Inputs
    from unfreeze.finetune.explaining import Explainer
    from unfreeze.finetune.running import explain_example

    graph, inputs = load_model(model, signature, [of] if of else ()), Inputs(**data)
    index = _target(graph, target)
    start = arrays.read_feeds(graph, baseline)
    explainer = Explainer(graph, method, index, of, steps, start, {"wrt": wrt, "engine": engine, "device": device})
    graph.outputs = [explainer.scores]  # examples need only feed what these depend on
    if (examples := inputs.examples(graph, model)) is None:
        feeds = arrays.converted(graph, inputs.feeds(graph, graph.outputs))
        with status("Explaining"):
            found = explainer.of_arrays(feeds)
    else:
        _require_one(len(examples), save)
        with status("Explaining"):
            rows = progress(range(len(examples)), "Explaining") if len(examples) > 1 else [0]
            found = [explain_example(explainer, examples, row) for row in rows]
    _require_one(len(found), save)
    files = [save] * len(found) if save or as_json else _default_files(found)
    if save is not None and save.suffix.lower() == ".npz":
        arrays.save(save, _numbers(found))
    for entry, path in zip(found, files, strict=True):
        if path is not None and path.suffix.lower() != ".npz":
            entry.save(path)
        if not entry.heat.any():
            note(f"Warning: {entry.method} gives zero everywhere for {entry.name}; try another --method or --wrt")
        if entry.is_incomplete:
            note(f"Warning: the attributions for {entry.name} miss the score's change by over 5%; raise --steps")
    if as_json:
        print_json({"explanations": [entry.summary() for entry in found]})
    else:
        for entry in found:
            _print(entry)
    for path in dict.fromkeys(filter(None, files)):
        note(f"Wrote {path}")


def _target(graph: Graph, text: str | None) -> int | tuple[int, ...] | None:
    from unfreeze.cli.inputs import class_index
    from unfreeze.finetune.description import Description

    if text is not None and re.fullmatch("-?[0-9]+(,-?[0-9]+)+", text) and Description.of(graph) is None:
        return tuple(map(int, text.split(",")))
    return None if text is None else class_index(graph, text)


def _require_one(count: int, save: Path | None) -> None:
    if save is not None and save.suffix.lower() != ".npz" and count != 1:
        raise click.UsageError(f"a {save.suffix} file shows one example, and there are {count}")


def _default_files(found: list[Explanation]) -> list[Path | None]:
    stems = [Path(entry.name).stem.replace(" ", "-") for entry in found]
    stems = [f"{stem}-{place + 1}" if stems.count(stem) > 1 else stem for place, stem in enumerate(stems)]
    return [Path(f"{stem}.{x.method}.png") if x.has_overlay else None for stem, x in zip(stems, found, strict=True)]


def _numbers(found: list[Explanation]) -> dict[str, Any]:
    if len(found) == 1:
        return {"heat": found[0].heat, "values": found[0].values}
    return {"heat": [entry.heat for entry in found], "values": [entry.values for entry in found]}


def _print(entry: Explanation) -> None:
    import numpy as np

    from unfreeze.pictures.heat import highlight

    chosen = f"class {entry.target}" if entry.label is None else entry.label
    say(f"{entry.name}: {chosen}, score {entry.score:.4g}; {entry.method} on {entry.wrt}")
    if entry.completeness_error is not None:
        say(f"  from {entry.baseline_score:.4g} at the baseline; completeness error {entry.completeness_error:.2g}")
    if entry.tokens is not None:
        click.echo(f"  {highlight(entry.tokens, entry.heat).ansi}")
    if not entry.has_overlay:
        heat, names = entry.heat.ravel(), entry.tokens or entry.columns
        strongest = np.argsort(-np.abs(heat), kind="stable")[:_MOST_PARTS]
        places = (names[k] if names else list(map(int, np.unravel_index(k, entry.heat.shape))) for k in strongest)
        print_table([(f"{heat[k]:+.4g}", place) for k, place in zip(strongest, places, strict=True)], ">", indent=2)
