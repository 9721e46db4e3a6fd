"""The jobs of `unfreeze finetune` that need no labels: learning from a teacher, and tuning a language model."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import UnfreezeError
from unfreeze.cli.output import note, print_json, say
from unfreeze.cli.training import require_savable, save, tell

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph
    from unfreeze.finetune.data.modality import Source
    from unfreeze.finetune.decoding import LanguageTuning
    from unfreeze.finetune.recipe import Finetuning
    from unfreeze.finetune.settings import Settings
    from unfreeze.finetune.teaching import Teaching
    from unfreeze.language.companions import Companions


def unused_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in range(1, sys.maxsize))
    return next(name for name in names if not name.exists())


def keep_work(job: Finetuning | Teaching | LanguageTuning, what: str, out: Path, checkpoint: Path) -> None:
    """After Ctrl-C. What is half done replaces no file."""
    job.finish()
    job.graph.save(partial := unused_name(out))
    note(f"Saved {what} as {str(partial)!r}.")
    if checkpoint.exists():
        note(f"To go on, run the same command with --checkpoint {str(checkpoint)!r}.")


def teach(
    graph: Graph, teacher: Graph, source: Source, settings: Settings, out: Path, checkpoint: Path | None, as_json: bool
) -> None:
    from unfreeze._util.interrupts import uninterrupted
    from unfreeze.finetune.teaching import Teaching

    job = Teaching(graph, teacher, source, settings, tell)
    require_savable(graph, out)
    spare, result = unused_name(out.with_suffix(".checkpoint.ufz")), job.distillation
    try:
        job.fit(checkpoint, spare)
    except KeyboardInterrupt:
        with uninterrupted():
            keep_work(job, "the closest model so far", out, checkpoint or spare)
        raise
    with uninterrupted():
        job.finish()
        save(graph, out)
    if result.best is result.before:
        note("Warning: nothing came closer to the teacher, so the weights are as they were. Try more examples.")
    if as_json:
        print_json({"out": out, **result.figures()})
    else:
        say(f"Saved {out}; {'held out' if result.holds_out else 'on training examples'}: {result.best}")


def is_language_job(graph: Graph, model: str, data: str, options: Mapping[str, Any]) -> bool:
    """Whether a decoder is given with no labels to learn. Chats for any other model are refused."""
    from unfreeze.finetune.data.words import is_conll
    from unfreeze.finetune.description import Description
    from unfreeze.formats.hub import local_path
    from unfreeze.language.companions import Companions
    from unfreeze.language.model import decoder_of

    path = local_path(data)
    if options["labels"] or options["task"] or Description.of(graph) or path.is_dir() or path.suffix == ".npz":
        return False
    with path.open("rb") as file:
        has_chats = b'"messages"' in file.read(1024)
    try:
        return bool(decoder_of(graph, Companions(model, options["tokenizer"])).slots) or not is_conll(path)
    except UnfreezeError:
        if has_chats or any(name.startswith("past") for name in graph.states):
            raise
        return False


def tune_language(
    graph: Graph,
    companions: Companions,
    source: Source,
    settings: Settings,
    out: Path,
    checkpoint: Path | None,
    adapter: Path | None,
    as_json: bool,
) -> None:
    from unfreeze import tuning
    from unfreeze._util.interrupts import uninterrupted
    from unfreeze.finetune.decoding import LanguageTuning

    if adapter is not None and settings.train and not settings.lora:
        raise click.UsageError("--adapter needs --lora")
    job = LanguageTuning(graph, companions, source, settings, tell)
    out.parent.mkdir(parents=True, exist_ok=True)
    where = "held out" if job.held_out else "on training examples"
    before, (prompt, answer) = job.perplexity(), job.sample()
    note(f"Before training, {where}: perplexity {before:.4g}")
    note(f"Sample: {prompt!r} is followed by {answer!r}")
    spare = unused_name(out.with_suffix(".checkpoint.ufz"))
    try:
        history = job.fit(checkpoint, spare)
    except KeyboardInterrupt:
        if steps := job.trainer.steps:
            with uninterrupted():
                keep_work(job, f"the model after {steps} steps", out, checkpoint or spare)
        raise
    with uninterrupted():
        after, (_, new_answer) = job.perplexity(), job.sample()
        note(f"Sample: {prompt!r} is now followed by {new_answer!r}")
        job.finish()
        save(graph, out)
        companions.copy_beside(out, note)
        if adapter is not None:
            tuning.save_adapter(graph, adapter)
    if not after <= before:
        note("Warning: the perplexity is higher than before training. Try a lower --lr or fewer --epochs.")
    if as_json:
        figures = {
            "before": {"perplexity": before, "sample": answer},
            "after": {"perplexity": after, "sample": new_answer},
        }
        details = {"epochs": job.epochs, "lr": job.lr, "epoch_losses": history.epoch_losses}
        print_json({"out": out, "task": "language", **details, **figures})
    else:
        say(f"Saved {out}; {where}: perplexity {after:.4g}")
