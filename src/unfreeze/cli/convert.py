"""`unfreeze convert`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import GraphError
from unfreeze._util.text import counted
from unfreeze.cli.options import Sizes, outputs_option, size_option
from unfreeze.cli.output import json_option, note, print_json, print_table, say, shown_shape, status
from unfreeze.cli.sources import load_model, local_path, signature_option

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph


def _types(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    types = {}
    for value in values:
        if (found := re.fullmatch(r"(.+)=(\w+)(?::([0-9]+(?:x[0-9]+)*))?", value)) is None:
            raise click.BadParameter(
                f"expected a name, a dtype and perhaps a shape, as in ids=int64:1x8, got {value!r}"
            )
        name, dtype, shape = found.groups()
        types[name] = dtype, shape and tuple(map(int, shape.split("x")))
    return types


@click.command(short_help="Save a model in another format, cut, resized or in another dtype.")
@click.argument("model")
@click.argument("target", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME", help="Cut here: this tensor becomes an input. Repeatable."
)
@click.option(
    "--input-type",
    "types",
    multiple=True,
    metavar="NAME=TYPE",
    callback=_types,
    help="Like --input, with the new input's dtype and shape, as in ids=int64:1x8.",
)
@outputs_option
@size_option
@click.option(
    "--dynamic-batch",
    is_flag=True,
    help="Let a model made for one example take any batch. The result is checked against the original.",
)
@click.option("--dequantize", is_flag=True, help="Give a quantised model float weights and activations.")
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32", "float64"]),
    help="Convert every float tensor to this dtype.",
)
@click.option("--opset", type=int, metavar="N", help="The ONNX opset to write. By default that of MODEL, or else 21.")
@click.option(
    "--external-data", is_flag=True, help="For ONNX: put the weights in a second file, as happens above 2 GB."
)
@signature_option
@json_option
def command(
    model: str,
    target: Path,
    inputs: tuple[str, ...],
    types: dict[str, Any],
    outputs: tuple[str, ...],
    sizes: Sizes,
    dynamic_batch: bool,
    dequantize: bool,
    dtype: str | None,
    opset: int | None,
    external_data: bool,
    signature: str | None,
    as_json: bool,
) -> None:
    """Save MODEL as TARGET, whose extension gives the format: .onnx, .ufz or .fb.

    A TensorFlow Lite or Keras model can also be saved in its own format.

    Changes are made in the order of the options below. If one fails, nothing is written.

    \b
    Example:
      unfreeze convert frozen.pb features.onnx --output pool --dynamic-batch --dtype float16
    """
    from unfreeze.analysis.overview import tensor_info
    from unfreeze.api.graph import data_of, load
    from unfreeze.core.dtypes import as_dtype
    from unfreeze.core.variable import type_of
    from unfreeze.formats import writers
    from unfreeze.passes.casts import saturated

    if target.suffix.lower() not in writers():
        raise click.BadParameter(f"expected the extension {' or '.join(writers())}", param_hint="TARGET")
    stated = dict.fromkeys(inputs) | types
    inputs = tuple(stated)
    if types:
        graph = load(local_path(model), signature=signature, inputs=stated, outputs=outputs)
    else:
        graph = load_model(model, signature, outputs, inputs)
    with status("Converting"):
        if inputs or outputs:
            graph = _cut(graph, inputs, outputs)
        _fix_sizes(graph, sizes)
        if dynamic_batch:
            _free_batch(graph)
        if dequantize:
            graph.dequantize()
        if dtype is not None:
            if moved := [item.name for item in saturated(data_of(graph), lambda _: as_dtype(dtype))]:
                count = counted(len(moved), "constant")
                note(f"Warning: {count}, such as {moved[0]!r}, became the nearest value that {dtype} holds")
            graph = graph.astype(dtype)
        graph.save(target, opset=opset, external_data=external_data or None)
    ends = {"inputs": graph.inputs, "outputs": graph.outputs}
    infos = {side: [tensor_info(item.name, type_of(item)) for item in items] for side, items in ends.items()}
    if as_json:
        print_json({"path": target, "bytes": target.stat().st_size, **infos})
    else:
        say(f"Wrote {target} ({counted(target.stat().st_size, 'byte')})")
        rows = [(side[:-1], x.name, x.dtype, shown_shape(x.shape)) for side, items in infos.items() for x in items]
        print_table(rows, indent=2)


def _cut(graph: Graph, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Graph:
    from unfreeze.finetune import description

    part = graph.extract(dict.fromkeys(outputs).keys() or graph.outputs, inputs)
    if idle := [name for name in inputs if not part[name].readers and part[name] not in part.outputs]:
        raise GraphError(f"the outputs {[item.name for item in part.outputs]} do not depend on the inputs {idle}")
    if inputs or [item.name for item in part.outputs[:1]] != [item.name for item in graph.outputs[:1]]:
        if part.metadata.pop(description.LABELS_KEY, None):
            note("Left out the names of the labels, which describe the whole model.")
        part.metadata.pop(description.TASK_KEY, None)
    return part


def _fix_sizes(graph: Graph, sizes: Sizes) -> None:
    from unfreeze.analysis.samples import Shapes

    named = Shapes(graph, sizes, {}).named
    for item in graph.inputs:
        whole = next((value for name, value in sizes.items() if name not in named and graph[name] is item), None)
        if whole is not None:
            graph.set_shape(item, (whole,) if isinstance(whole, int) else whole)
        elif item.shape is not None and not named.keys().isdisjoint(item.shape):
            graph.set_shape(item, [named.get(size, size) if isinstance(size, str) else size for size in item.shape])


def _free_batch(graph: Graph) -> None:
    firsts = [item.shape[0] for item in graph.inputs if item.shape]
    if not firsts or any(isinstance(size, int) for size in firsts):  # otherwise it is free already
        graph.make_batch_dynamic()
