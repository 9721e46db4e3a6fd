"""`unfreeze finetune`: from a model file and a file of examples to a tuned model."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import ModelFileError, UnfreezeError
from unfreeze.cli.options import PIXEL_RANGES
from unfreeze.cli.output import json_option, note, print_json, say, status
from unfreeze.cli.sources import load_model, local_path, signature_option
from unfreeze.finetune.tasks import TASKS

if TYPE_CHECKING:
    from unfreeze.callbacks import History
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


def _write_report(job: Finetuning, history: History, path: Path, details: dict[str, object]) -> None:
    from unfreeze.pictures import report

    details |= {"Head": job.head.action, "Loss": job.loss_name, "Rate": job.lr, "Batch size": job.batch_size}
    details["Saved epoch"] = job.kept_epoch
    path.parent.mkdir(parents=True, exist_ok=True)
    report(history, details=details, **job.task.report(job.metric)).save(path)


@click.command("finetune", short_help="Fine-tune a model on a table, texts, arrays or images.")
@click.argument("model")
@click.option("--data", required=True, metavar="DATA", help="A table, an .npz file, or a folder of images by class.")
@click.option("--label", metavar="COLUMN", help="The column or array to learn. Images need none.")
@click.option("--out", required=True, type=_FILE, help="The tuned model: .onnx, .ufz or .fb.")
@click.option("--task", type=click.Choice(list(TASKS)), help="By default told from the labels.")
@click.option("--text", metavar="COLUMN", help="The column of texts, in place of features.")
@click.option("--tokenizer", metavar="FILE", help="The model's tokenizer.json, or hf://owner/repo/tokenizer.json.")
@click.option("--ignore", metavar="COLUMN", multiple=True, help="A column that is no feature. May be repeated.")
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
@click.option("--report", type=_FILE, help="An .html file for the loss curves and the confusion matrix.")
@click.option("--device", default="cpu", metavar="NAME", help="cpu (the default), cuda or cuda:N.")
@click.option("--workers", type=_COUNT, metavar="N", help="Split each batch over N processes of a Ray cluster.")
@signature_option
@json_option
def command(
    model: str,
    data: str,
    label: str | None,
    out: Path,
    text: str | None,
    tokenizer: str | None,
    ignore: tuple[str, ...],
    pixels: str | None,
    checkpoint: Path | None,
    report: Path | None,
    signature: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fine-tune MODEL on labelled examples, and save it with the names of its labels.

    A table is CSV, TSV, JSON Lines or Parquet, and its other columns are the features. The head, the loss and any
    scaling of features are chosen to fit, and each choice is printed. Ctrl-C keeps the work.

    \b
    Examples:
      unfreeze finetune mlp.onnx --data flowers.csv --label species --out tuned.onnx
      unfreeze finetune resnet.onnx --data photos/ --out tuned.onnx
      unfreeze finetune bert.onnx --data mail.tsv --label topic --text body --tokenizer tokenizer.json --out tuned.onnx
    """
    from unfreeze.formats import writers

    if not local_path(data).exists():
        raise click.BadParameter(f"{data!r} does not exist.", param_hint="--data")
    given = [Path(model), local_path(data), None if tokenizer is None else local_path(tokenizer)]
    _require_writable("--out", out, tuple(writers()), given)
    if checkpoint is not None:
        _require_writable("--checkpoint", checkpoint, (".ufz",), [*given, out])
    if report is not None:
        _require_writable("--report", report, (".html", ".htm"), given)

    from unfreeze._util.interrupts import uninterrupted
    from unfreeze.finetune.data.modality import Source
    from unfreeze.finetune.recipe import Finetuning, Settings, describe_scores

    source = Source([local_path(data)], True, label, text, given[2], ignore, pixels)
    job = Finetuning(load_model(model, signature), source, Settings(**settings), _tell)
    where = "held out" if len(job.held_out) else "on training examples"
    with status("Checking that the model can be saved"):
        out.parent.mkdir(parents=True, exist_ok=True)
        job.require_savable(out)
    note(f"Before training, {where}: {describe_scores(job.task, before := job.measure())}")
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
        _save(job, out)
    if not (after["loss"] <= before["loss"] or after.get("accuracy", -1) >= before.get("accuracy", 0)):
        note("Warning: the loss is higher than before training. Try a lower --lr or fewer --epochs.")
    if report is not None:
        _write_report(job, history, report, {"Model": model, "Data": data, "Scores": where})
    if not as_json:
        say(f"Saved {out}; {where}: {describe_scores(job.task, after)}")
        return
    description = job.description
    print_json(
        {"out": out, "task": description.task, "labels": description.labels, "head": job.head.action}
        | {"output": job.head.output.name, "scores": description.scores, "loss": job.loss_name}
        | {"epochs": job.epochs, "lr": job.lr, "batch_size": job.batch_size, "steps": job.trainer.steps}
        | {"examples": {"training": len(job.training), "validation": len(job.held_out)}}
        | {"kept_epoch": job.kept_epoch}
        | {"before": before, "after": after, "epoch_losses": history.epoch_losses, "validation": history.validation}
    )
