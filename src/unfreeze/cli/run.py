"""`unfreeze run`."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import DataError
from unfreeze.cli.options import data_options, engine_options, outputs_option, save_option
from unfreeze.cli.output import json_option, note, print_json, print_table, progress, say, status, write_csv
from unfreeze.cli.sources import load_model, signature_option

if TYPE_CHECKING:
    from unfreeze.core.dtypes import Array
    from unfreeze.engine.choice import Engine

_LONGEST_TEXT = 60


@click.command(short_help="Run a model on arrays, texts, a table or images.")
@click.argument("model")
@data_options
@outputs_option
@click.option("--top", type=click.IntRange(1), metavar="K", help="List the K highest classes of each example.")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=32,
    metavar="N",
    help="How many examples to run at once. By default 32.",
)
@save_option(
    (".npz", ".npy", ".csv", ".png"),
    "Write the outputs to .npz or .npy, a row for each example to .csv, or masks to .png.",
)
@engine_options
@signature_option
@json_option
def command(
    model: str,
    outputs: tuple[str, ...],
    top: int | None,
    batch_size: int,
    save: Path | None,
    engine: Engine,
    device: str,
    signature: str | None,
    as_json: bool,
    **data: Any,
) -> None:
    """Run MODEL, and print its outputs, or the label names if `unfreeze finetune` wrote it.

    INPUTS are NAME=FILE.npy, NAME=VALUES and FILE.npz, or else a table, or images and folders of them.

    \b
    Example:
      unfreeze run model.onnx 'x=[[1, 2, 3]]' mask=mask.npy --save outputs.npz
      unfreeze run tuned.onnx --text 'Where is my parcel?'
    """
    from unfreeze.cli import arrays
    from unfreeze.cli.inputs import Inputs
    from unfreeze.finetune.description import Description
    from unfreeze.finetune.running import file_labels, ranked, run_examples, score_rows
    from unfreeze.finetune.tasks.task import Task, task_named
    from unfreeze.passes.reals import levels_of

    graph, inputs = load_model(model, signature, outputs), Inputs(**data)
    wanted = [graph[name].name for name in outputs or graph.outputs]
    if not wanted:
        raise DataError("the model has no outputs; name a tensor with --output")
    stored = Description.of(graph)
    described = stored.scores_of(graph) if stored else None
    if described is None or described.name not in (wanted[:1] if outputs else wanted):
        stored = None
    scores = described.name if stored and described is not None else wanted[0]
    task = task_named(stored.task) if stored else Task
    graph.outputs = wanted  # examples need only feed what these depend on

    def run(feeds: Mapping[str, Any]) -> dict[str, Array]:
        return graph.run(feeds, wanted, engine, device=device)

    if (examples := inputs.examples(graph, model)) is None:
        feeds, names = inputs.feeds(graph, wanted), None
        with status("Running"):
            results = run(feeds)
    else:
        results = run_examples(graph, examples, run, batch_size, lambda starts: progress(starts, "Running"))
        names = examples.names
    found = arrays.tensors(results)
    predictions, levels = None, levels_of(graph[scores])
    values = levels.reals(results[scores]) if levels else results[scores]
    if stored is not None:
        predictions = task.predictions(stored, values, examples, top)
    elif top:
        predictions = ranked(*score_rows(values, names, is_batch=False), top, classes=file_labels(graph))
    if save is not None and save.suffix.lower() == ".png":
        _save_pictures(save, task.pictures(stored or Description(), values, examples), names, len(values))
    elif save is not None:
        if save.suffix.lower() == ".csv":
            _save_csv(save, _prediction_rows(predictions) if predictions else _value_rows(found, names))
        else:
            arrays.save(save, results)
        note(f"Wrote {save}")
    if as_json:
        entries = {name: arrays.statistics(x) | ({} if save else {"values": x}) for name, x in found.items()}
        print_json({"outputs": entries} | ({} if predictions is None else {"predictions": predictions}))
    elif predictions is None:
        arrays.print_statistics(found)
        for name, array in () if save else found.items():
            say("", f"{name} =", *arrays.shown_values(array))
    elif save is None:
        print_table([[_shortened(_cell(row[0])), *map(_cell, row[1:])] for row in _prediction_rows(predictions)])


def _prediction_rows(predictions: list[dict[str, Any]]) -> list[list[Any]]:
    header = [key for key in next(iter(predictions), ()) if key != "top"]
    return [header, *([(row | entry)[key] for key in header] for row in predictions for entry in row.get("top", [{}]))]


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value)) or "none"
    if getattr(value, "ndim", 0):
        return f"{', '.join(f'{number:.3f}' for number in value[:3])}, ... ({len(value)} numbers)"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:30]}...{text[-27:]}"


def _save_pictures(path: Path, pictures: Iterable[Any], names: Sequence[str] | None, count: int) -> None:
    """With several examples, each file gets its example's name after that of `path`."""
    from unfreeze._util.atomic import replacing

    stems = [Path(name).stem for name in names or ()]
    if len(set(stems)) < count:
        stems = [str(place + 1) for place in range(count)]
    for stem, picture in zip(stems, pictures, strict=True):
        target = path if count == 1 else path.with_stem(f"{path.stem}-{stem}")
        with replacing(target) as file:
            picture.save(file, "PNG")
        note(f"Wrote {target}")


def _value_rows(found: Mapping[str, Array], names: Sequence[str] | None) -> list[list[Any]]:
    counts = {array.shape[:1] for array in found.values()} | ({(len(names),)} if names else set())
    if len(counts) != 1 or not all(counts) or not all(array.size for array in found.values()):
        raise DataError("a .csv file needs outputs with a row for each example; use .npz")
    names = names or [f"index {row}" for row in range(*counts.pop())]
    flat = {name: array.reshape(len(array), -1).tolist() for name, array in found.items()}
    header = [f"{name}[{k}]" if rows[0][1:] else name for name, rows in flat.items() for k in range(len(rows[0]))]
    lines = ([name, *(cell for rows in flat.values() for cell in rows[row])] for row, name in enumerate(names))
    return [["example", *header], *lines]


def _save_csv(path: Path, rows: list[list[Any]]) -> None:
    from unfreeze._util.atomic import replacing

    cells = ([cell.tolist() if getattr(cell, "ndim", 0) else cell for cell in row] for row in rows)
    write_csv(text := io.StringIO(), cells)
    with replacing(path) as file:
        file.write(text.getvalue().encode())
