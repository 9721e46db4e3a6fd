"""`unfreeze grad`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import GradientError
from unfreeze.cli.options import data_options, engine_options, save_option
from unfreeze.cli.output import json_option, note, print_json, say, status
from unfreeze.cli.sources import load_model, signature_option

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph
    from unfreeze.core.variable import Variable
    from unfreeze.engine.choice import Engine

_MOST_VALUES_SHOWN = 200


@click.command(short_help="Compute gradients with respect to inputs, weights or inner tensors.")
@click.argument("model")
@data_options
@click.option(
    "--of", multiple=True, metavar="NAME", help="A tensor to differentiate. By default the float outputs. Repeatable."
)
@click.option(
    "--wrt",
    multiple=True,
    metavar="NAME",
    help="With respect to this tensor, or to the weights that match a pattern such as '*'. Repeatable.",
)
@click.option("--target", metavar="CLASS", help="Differentiate only this class: a label, or an index of the last axis.")
@click.option(
    "--cotangent",
    "cotangents",
    multiple=True,
    metavar="NAME=DATA",
    help="Multiply an output by these values before it is summed. Repeatable.",
)
@save_option((".npz", ".npy"), "Write the gradients to .npz, or one to .npy.")
@engine_options
@signature_option
@json_option
def command(
    model: str,
    of: tuple[str, ...],
    wrt: tuple[str, ...],
    target: str | None,
    cotangents: tuple[str, ...],
    save: Path | None,
    engine: Engine,
    device: str,
    signature: str | None,
    as_json: bool,
    **data: Any,
) -> None:
    """Differentiate the sum of the outputs of MODEL, and print statistics of the gradients.

    They are taken with respect to the float inputs, or if there are none, to all weights. INPUTS are as for `run`;
    examples go in as one batch.

    \b
    Example:
      unfreeze grad model.onnx x=x.npy --target 3 --wrt x --wrt 'encoder.*' --save gradients.npz
    """
    from unfreeze.cli import arrays
    from unfreeze.cli.inputs import Inputs, class_index

    if target is not None and cotangents:
        raise click.UsageError("expected either --target or --cotangent")
    graph, inputs = load_model(model, signature, of), Inputs(**data)
    seeds = arrays.read_feeds(graph, cotangents)
    outputs = list(dict.fromkeys(graph[name] for name in (*of, *seeds))) or _floats(graph.outputs)
    if not outputs:
        raise GradientError("the model has no float output; name an inner tensor with --of")
    if target is not None:
        outputs = [_class_score(graph, outputs, class_index(graph, target))]
    elif not seeds:
        _warn_of_constant_sums(outputs)
    sources = _sources(graph, wrt)
    graph.outputs = outputs  # examples need only feed what these depend on
    examples = inputs.examples(graph, model)
    feeds = inputs.feeds(graph, outputs) if examples is None else examples.feeds(range(len(examples)))
    if not wrt:
        sources = [item for item in sources if item.name in feeds] or _weights(graph, [])
    given = [seeds.get(item.name) for item in outputs] if seeds else None
    with status("Differentiating"):
        results = graph.gradients(feeds, outputs, sources, given, engine, device=device)
    if save is not None:
        arrays.save(save, results)
        note(f"Wrote {save}")
    found = arrays.tensors(results)
    shown = found if save is None and sum(array.size for array in found.values()) <= _MOST_VALUES_SHOWN else {}
    if as_json:
        entries = {name: arrays.statistics(x) | ({"values": x} if shown else {}) for name, x in found.items()}
        print_json({"gradients": entries})
        return
    arrays.print_statistics(found)
    for name, array in shown.items():
        say("", f"{name} =", *arrays.shown_values(array))


def _floats(variables: list[Variable]) -> list[Variable]:
    from unfreeze.core import dtypes
    from unfreeze.core.variable import type_of

    return [item for item in variables if dtypes.is_float(item.dtype) and type_of(item).is_plain]


def _weights(graph: Graph, patterns: list[str]) -> list[Variable]:
    from unfreeze.api.graph import data_of
    from unfreeze.passes.weights import WeightFinder

    finder = WeightFinder(data_of(graph))
    weights = list(filter(finder.is_weight, graph.variables))
    if not weights and not patterns:
        raise GradientError("the model has neither float inputs nor weights; name a float tensor with --wrt")
    return finder.matching(patterns, weights, "weights")


def _sources(graph: Graph, wrt: tuple[str, ...]) -> list[Variable]:
    found = [] if wrt else _floats(graph.inputs)
    for key in wrt:
        found += _weights(graph, [key]) if key not in graph and set(key) & set("*?[") else [graph[key]]
    return list(dict.fromkeys(found))


def _class_score(graph: Graph, outputs: list[Variable], index: int) -> Variable:
    from unfreeze.finetune.description import Description

    if len(outputs) != 1:
        raise GradientError(f"--target needs one output; choose among {[item.name for item in outputs]} with --of")
    (scores,), stored = outputs, Description.of(graph)
    classes = (scores.shape or (None,))[-1]
    if stored is not None and len(stored.labels) == 2 and (classes == 1 or len(scores.shape or ()) == 1):
        return scores if index else -scores  # the one score is that of the second label
    if isinstance(classes, int) and index >= classes:
        raise GradientError(f"expected a target among the {classes} classes of {scores.name!r}, got {index}")
    return scores[..., index]


def _warn_of_constant_sums(outputs: list[Variable]) -> None:
    from unfreeze.passes.scores import final_activation

    for output in outputs:
        if (found := final_activation(output)) and found[0].kind == "softmax":
            note(f"Warning: {output.name!r} is a softmax, whose sum has no gradient; choose a class with --target")
