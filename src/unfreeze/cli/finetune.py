"""`unfreeze finetune`: from a model file and a file of examples to a tuned model."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze.cli.other_jobs import is_language_job, teach, tune_language
from unfreeze.cli.output import json_option, note, print_json, say
from unfreeze.cli.sources import load_model, local_path, signature_option
from unfreeze.cli.training import (
    COUNT,
    FILE,
    Number,
    data_source,
    example_options,
    existing,
    fit,
    model_after,
    require_savable,
    require_writable,
    save,
    tell,
    where_judged,
)
from unfreeze.finetune.tasks import TASKS

if TYPE_CHECKING:
    from unfreeze.callbacks import History
    from unfreeze.finetune.recipe import Finetuning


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


def _names(ctx: click.Context, param: click.Parameter, value: str | None) -> list[str]:
    names = [name.strip() for name in next(csv.reader([value], skipinitialspace=True))] if value else []
    if len(set(names)) < len(names) or not all(names):
        raise click.BadParameter(f"expected different names with commas between them, got {value!r}.")
    return names


@click.command("finetune", short_help="Fine-tune a model on a table, texts, arrays or images.")
@click.argument("model")
@click.option(
    "--data",
    required=True,
    callback=existing,
    metavar="DATA",
    help="A table, an .npz file, or a folder of images.",
)
@click.option(
    "--label", "labels", multiple=True, metavar="COLUMN", help="The column or array to learn. Repeat it for several."
)
@click.option("--out", required=True, type=FILE, help="The tuned model. Its ending chooses the format.")
@click.option("--task", type=click.Choice(list(TASKS)), help="What to learn. By default it is chosen from the data.")
@example_options
@click.option("--impute", is_flag=True, help="Let the model fill in missing features, in training and afterwards.")
@click.option("--classes", metavar="A,B,C", callback=_names, help="The classes in the order of the model's scores.")
@click.option("--class-weights", metavar="WEIGHTS", help="'balanced', or weights such as 'cat=2,dog=0.5'.")
@click.option("--pooling", type=click.Choice(["mean", "first"]), help="Which tokens stand for a text; by default mean.")
@click.option("--flip", is_flag=True, help="Mirror training images left to right, at random.")
@click.option("--crop", is_flag=True, help="Crop training images at random.")
@click.option("--scores", metavar="NAME", help="The variable that holds the model's scores or features.")
@click.option(
    "--epochs",
    type=COUNT,
    metavar="N",
    help="Passes over the data. By default chosen from the sizes of the model and the data.",
)
@click.option(
    "--lr", type=Number(min=0), metavar="RATE", help="The learning rate. By default one is chosen, and printed."
)
@click.option("--optimizer", type=click.Choice(["adamw", "adam", "rmsprop", "sgd"]), default="adamw", show_default=True)
@click.option(
    "--validation",
    type=Number(0, 1, max_open=True),
    metavar="SHARE",
    help="The share of examples to hold out. By default 0.1 if there are 50 or more.",
)
@click.option(
    "--validation-data",
    callback=existing,
    metavar="DATA",
    help="Examples to hold out, in the form of --data.",
)
@click.option("--keep-outputs", is_flag=True, help="Save all of the model's outputs, and not only its scores.")
@click.option("--keep-quantized", is_flag=True, help="Train a quantised model as it is, and save it in that form.")
@click.option("--teacher", metavar="MODEL", help="Learn what this model gives, from data without labels.")
@click.option("--keep-sparse", is_flag=True, help="Keep the weights that are zero at zero.")
@click.option(
    "--train",
    metavar="PATTERN",
    multiple=True,
    help="Train only these weights, and a new head. 'head' is the last layer.",
)
@click.option("--lora", type=COUNT, metavar="RANK", help="Train low-rank updates of the matrices, merged on saving.")
@click.option(
    "--adapter",
    type=click.Path(path_type=Path),
    help="Also save a language model's adapters alone: a .safetensors file, or a folder for PEFT.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="The random seed for the split, the order and new weights.",
)
@click.option("--checkpoint", type=FILE, help="A .ufz file to keep the run in. If it exists, the run goes on from it.")
@click.option("--report", type=FILE, help="An .html file for the scores, the worst examples and the curves.")
@click.option("--device", default="cpu", metavar="NAME", help="cpu (the default), cuda or cuda:N.")
@click.option("--workers", type=COUNT, metavar="N", help="Split each batch over N processes of a Ray cluster.")
@signature_option
@json_option
def command(
    model: str,
    data: str,
    out: Path,
    checkpoint: Path | None,
    report: Path | None,
    teacher: str | None,
    adapter: Path | None,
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
      unfreeze finetune int8.onnx --teacher float.onnx --data photos/ --keep-quantized --out better.onnx
      unfreeze finetune smollm2/model.onnx --data chats.jsonl --lora 8 --out tuned/model.onnx
      unfreeze finetune bert.onnx --data mail.tsv --label topic --text body --tokenizer tokenizer.json --out tuned.onnx
    """
    from unfreeze.formats import writers

    files = data, teacher, options["tokenizer"], options["validation_data"]
    given = [Path(model), *(local_path(name) for name in files if name)]
    require_writable("--out", out, tuple(writers()), given)
    if checkpoint is not None:
        require_writable("--checkpoint", checkpoint, (".ufz",), [*given, out])
    if report is not None:
        require_writable("--report", report, (".html", ".htm"), given)

    from unfreeze._util.interrupts import uninterrupted
    from unfreeze.finetune.outputs import classes_beside
    from unfreeze.finetune.quantized import is_quantized
    from unfreeze.finetune.recipe import Finetuning, describe_scores
    from unfreeze.finetune.settings import Settings
    from unfreeze.language.companions import Companions

    graph = load_model(model, signature)
    tokenizer = options["tokenizer"]
    is_language = teacher is None and is_language_job(graph, model, data, options)
    if report is not None and (is_language or teacher is not None):
        raise click.UsageError("--report is for learning labels; leave it out")
    source = data_source(model, graph, data, options, is_labelled=teacher is None)
    keeps_structure = writers()[out.suffix.lower()].keeps_structure
    options["keep_quantized"] |= keeps_structure and is_quantized(graph)  # such a format has no other way
    options["keeps_structure"] = keeps_structure or options["keep_quantized"]
    settings = Settings(**options, classes_beside=classes_beside(local_path(model)))
    if teacher is not None:
        return teach(graph, load_model(teacher), source, settings, out, checkpoint, as_json)
    if adapter is not None and not is_language:
        raise click.UsageError("--adapter is for language models; in Python, uf.tuning.save_adapter serves any")
    if is_language:
        companions = Companions(model, tokenizer)
        return tune_language(graph, companions, source, settings, out, checkpoint, adapter, as_json)
    job = Finetuning(graph, source, settings, tell)
    where = where_judged(len(job.held_out) > 0)
    require_savable(job.save_so_far, out)
    note(f"Before training, {where}: {describe_scores(job.task, before := job.measure())}")
    job.task.remark(job.objective.metric, note)
    history = fit(job, out, checkpoint, lambda: model_after(job.trainer))
    with uninterrupted():
        after = job.measure()
        try:
            sections = [] if report is None else job.review()
        finally:
            job.finish()
            save(graph, out)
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
