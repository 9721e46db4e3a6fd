"""`unfreeze finetune`: from a model file and a file of examples to a tuned model."""

from __future__ import annotations

import csv
import dataclasses
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import ModelFileError, UnfreezeError
from unfreeze.cli.options import PIXEL_RANGES, header_option
from unfreeze.cli.output import json_option, note, print_json, say, status
from unfreeze.cli.sources import load_model, local_path, signature_option
from unfreeze.finetune.tasks import TASKS

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph
    from unfreeze.callbacks import History
    from unfreeze.finetune.data.modality import Source
    from unfreeze.finetune.recipe import Finetuning

_COUNT, _FILE = click.IntRange(min=1), click.Path(dir_okay=False, path_type=Path)


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not finite.", param, ctx)
        return number


def _require_writable(option: str, path: Path, suffixes: tuple[str, ...], others: Iterable[Path | None]) -> None:
    def refusal(cause: str) -> click.BadParameter:
        return click.BadParameter(cause, param_hint=option)

    for other in filter(None, others):
        if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
            raise refusal(f"{str(path)!r} would overwrite {str(other)!r}, which this command needs; name another file.")
    if path.suffix.lower() not in suffixes:
        raise refusal(f"expected a name that ends in {' or '.join(suffixes)}, got {str(path)!r}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise refusal(f"cannot write to {str(folder)!r}.")


def _tell(line: str) -> None:
    from tqdm import tqdm

    with tqdm.external_write_mode(sys.stderr):
        note(line)


def _unused_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in range(1, sys.maxsize))
    return next(name for name in names if not name.exists())


def _keep_work(job: Finetuning, out: Path, checkpoint: Path) -> None:
    """After Ctrl-C. What is half done replaces no file."""
    job.finish()
    job.graph.save(partial := _unused_name(out))
    note(f"Saved the model after {job.trainer.steps} steps as {str(partial)!r}.")
    if checkpoint.exists():
        note(f"To go on, run the same command with --checkpoint {str(checkpoint)!r}.")


def _save(job: Finetuning, out: Path) -> None:
    job.finish()
    try:
        job.graph.save(out)
    except ModelFileError:
        import tempfile

        with suppress(OSError, UnfreezeError):
            job.graph.save(spare := Path(tempfile.mkdtemp(prefix="unfreeze-")) / out.name)
            note(f"Saved the model as {str(spare)!r} instead.")
        raise


def _write_report(
    job: Finetuning,
    history: History,
    scores: Sequence[Mapping[str, float]],
    sections: list[str],
    path: Path,
    **details: object,
) -> None:
    from unfreeze.finetune.recipe import shown_scores
    from unfreeze.pictures.training_report import tuning_report

    before, after = (shown_scores(job.task, each) for each in scores)
    titles = sorted(after, key=lambda title: title == "loss")
    judged = f"{len(job.judged_rows):,} {'held-out' if len(job.held_out) else 'training'} examples"
    lead = f"Before training, and as saved (epoch {job.kept_epoch} of {job.trainer.epochs}), on {judged}."
    details |= {"Task": job.description.task, "Head": job.head.action, "Loss": job.objective.name}
    details |= {"Rate": job.pace.lr, "Batch size": job.batch_size}
    path.parent.mkdir(parents=True, exist_ok=True)
    changes = {title: (before.get(title, "?"), after[title]) for title in titles}
    tuning_report(history, changes, lead, details, sections).save(path)


def _existing(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is not None and not local_path(name).exists():
        raise click.BadParameter(f"{name!r} does not exist.")
    return name


def _names(ctx: click.Context, param: click.Parameter, value: str | None) -> list[str]:
    names = [name.strip() for name in next(csv.reader([value], skipinitialspace=True))] if value else []
    if len(set(names)) < len(names) or not all(names):
        raise click.BadParameter(f"expected different names with commas between them, got {value!r}.")
    return names


def _source(model: str, graph: Graph, data: str, options: dict[str, Any]) -> Source:
    """Takes its own out of the `options`."""
    from unfreeze.cli.inputs import tokenizer_file
    from unfreeze.finetune.data.modality import Source
    from unfreeze.finetune.data.words import is_conll

    own = {field.name: options.pop(field.name) for field in dataclasses.fields(Source) if field.name in options}
    has_texts = bool(own["texts"]) or options["task"] == "tokens" or is_conll(Path(data))
    own["tokenizer"] = tokenizer_file(graph, model, own["tokenizer"], has_texts)
    own["validation_data"] = own["validation_data"] and local_path(own["validation_data"])
    return Source([local_path(data)], is_labelled=True, **own)


@click.command("finetune", short_help="Fine-tune a model on a table, texts, arrays or images.")
@click.argument("model")
@click.option(
    "--data",
    required=True,
    callback=_existing,
    metavar="DATA",
    help="A table, an .npz file, or a folder of images.",
)
@click.option(
    "--label", "labels", multiple=True, metavar="COLUMN", help="The column or array to learn. Repeat it for several."
)
@click.option("--out", required=True, type=_FILE, help="The tuned model: .onnx, .ufz or .fb.")
@click.option("--task", type=click.Choice(list(TASKS)), help="By default told from the data.")
@click.option("--text", "texts", multiple=True, metavar="COLUMN", help="The column of texts. Repeat it for pairs.")
@click.option("--tokenizer", metavar="FILE", help="The model's tokenizer.json. By default that in or beside it.")
@click.option("--ignore", metavar="COLUMN", multiple=True, help="A column that is no feature. May be repeated.")
@header_option
@click.option("--impute", is_flag=True, help="Let the model fill in missing features, in training and afterwards.")
@click.option("--classes", metavar="A,B,C", callback=_names, help="The classes in the order of the model's scores.")
@click.option("--class-weights", metavar="WEIGHTS", help="'balanced', or weights such as 'cat=2,dog=0.5'.")
@click.option("--pooling", type=click.Choice(["mean", "first"]), help="Which tokens stand for a text; by default mean.")
@click.option("--flip", is_flag=True, help="Mirror training images left to right, at random.")
@click.option("--crop", is_flag=True, help="Crop training images at random.")
@click.option("--pixels", type=click.Choice(PIXEL_RANGES), help="The range of pixels that the model expects.")
@click.option("--scores", metavar="NAME", help="The variable that holds the model's scores or features.")
@click.option("--epochs", type=_COUNT, metavar="N", help="By default chosen from the sizes of the model and the data.")
@click.option("--lr", type=_Number(min=0), metavar="RATE", help="The learning rate; by default chosen likewise.")
@click.option("--optimizer", type=click.Choice(["adamw", "adam", "rmsprop", "sgd"]), default="adamw", show_default=True)
@click.option("--batch-size", type=_COUNT, metavar="N", help="By default 16, or 32 from 1,000 examples on.")
@click.option(
    "--validation",
    type=_Number(0, 1, max_open=True),
    metavar="SHARE",
    help="The share to hold out; by default 0.1 from 50 examples on.",
)
@click.option(
    "--validation-data",
    callback=_existing,
    metavar="DATA",
    help="Examples to hold out, in the form of --data.",
)
@click.option("--keep-outputs", is_flag=True, help="Save all of the model's outputs, and not only its scores.")
@click.option("--keep-sparse", is_flag=True, help="Keep the weights that are zero at zero.")
@click.option(
    "--train",
    metavar="PATTERN",
    multiple=True,
    help="Train only these weights, and a new head. 'head' is the last layer.",
)
@click.option("--lora", type=_COUNT, metavar="RANK", help="Train low-rank updates of the matrices, merged on saving.")
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For the split, order and new weights."
)
@click.option("--checkpoint", type=_FILE, help="A .ufz file to keep the run in. If it exists, the run goes on from it.")
@click.option("--report", type=_FILE, help="An .html file for the scores, the worst examples and the curves.")
@click.option("--device", default="cpu", metavar="NAME", help="cpu (the default), cuda or cuda:N.")
@click.option("--workers", type=_COUNT, metavar="N", help="Split each batch over N processes of a Ray cluster.")
@signature_option
@json_option
def command(
    model: str,
    data: str,
    out: Path,
    checkpoint: Path | None,
    report: Path | None,
    signature: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Fine-tune MODEL on labelled examples, and save it with the names of its labels.

    A table is CSV, TSV, JSON Lines, Parquet or .xlsx, and its other columns are the features. The head, the loss
    and any scaling of features are chosen to fit, and each choice is printed. Ctrl-C keeps the work.

    \b
    Examples:
      unfreeze finetune mlp.onnx --data flowers.csv --label species --out tuned.onnx
      unfreeze finetune resnet.onnx --data photos/ --out tuned.onnx
      unfreeze finetune bert.onnx --data mail.tsv --label topic --text body --tokenizer tokenizer.json --out tuned.onnx
    """
    from unfreeze.formats import writers

    files = data, options["tokenizer"], options["validation_data"]
    given = [Path(model), *(local_path(name) for name in files if name)]
    _require_writable("--out", out, tuple(writers()), given)
    if checkpoint is not None:
        _require_writable("--checkpoint", checkpoint, (".ufz",), [*given, out])
    if report is not None:
        _require_writable("--report", report, (".html", ".htm"), given)

    from unfreeze._util.interrupts import uninterrupted
    from unfreeze.finetune.outputs import classes_beside
    from unfreeze.finetune.recipe import Finetuning, describe_scores
    from unfreeze.finetune.settings import Settings

    graph = load_model(model, signature)
    source = _source(model, graph, data, options)
    job = Finetuning(graph, source, Settings(**options, classes_beside=classes_beside(local_path(model))), _tell)
    where = "held out" if len(job.held_out) else "on training examples"
    with status("Checking that the model can be saved"):
        out.parent.mkdir(parents=True, exist_ok=True)
        job.require_savable(out)
    note(f"Before training, {where}: {describe_scores(job.task, before := job.measure())}")
    job.task.remark(job.objective.metric, note)
    spare = _unused_name(out.with_suffix(".checkpoint.ufz"))
    try:
        history = job.fit(checkpoint, spare)
    except KeyboardInterrupt:
        if job.trainer.steps:
            with uninterrupted():
                _keep_work(job, out, checkpoint or spare)
        raise
    with uninterrupted():
        after = job.measure()
        try:
            sections = [] if report is None else job.review()
        finally:
            _save(job, out)
    if not (after["loss"] <= before["loss"] or after.get("accuracy", -1) >= before.get("accuracy", 0)):
        note("Warning: the loss is higher than before training. Try a lower --lr or fewer --epochs.")
    if report is not None:
        _write_report(job, history, (before, after), sections, report, Model=model, Data=data)
    if not as_json:
        say(f"Saved {out}; {where}: {describe_scores(job.task, after)}")
        return
    description = job.description
    print_json(
        {"out": out, "task": description.task, "labels": description.labels, "head": job.head.action}
        | {"output": job.head.output.name, "scores": description.scores, "loss": job.objective.name}
        | {"epochs": job.pace.epochs, "lr": job.pace.lr, "batch_size": job.batch_size, "steps": job.trainer.steps}
        | {"examples": {"training": len(job.training), "validation": len(job.held_out)}}
        | {"kept_epoch": job.kept_epoch}
        | {"before": before, "after": after, "epoch_losses": history.epoch_losses, "validation": history.validation}
    )
