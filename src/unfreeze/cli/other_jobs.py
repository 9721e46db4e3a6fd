"""The jobs of `unfreeze finetune` that need no labels: learning from a teacher, and tuning a language model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import UnfreezeError
from unfreeze.cli.output import note, print_json, say
from unfreeze.cli.training import (
    fit,
    model_after,
    print_closeness,
    require_savable,
    require_writable,
    save,
    tell,
    where_judged,
)

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph
    from unfreeze.finetune.data.modality import Source
    from unfreeze.finetune.settings import Settings
    from unfreeze.language.companions import Companions


def teach(
    graph: Graph, teacher: Graph, source: Source, settings: Settings, out: Path, checkpoint: Path | None, as_json: bool
) -> None:
    from unfreeze._util.interrupts import uninterrupted
    from unfreeze.finetune.teaching import Teaching

    job = Teaching(graph, teacher, source, settings, tell)
    require_savable(graph.save, out)
    result = job.distillation
    fit(job, out, checkpoint, lambda: "the closest model so far")
    with uninterrupted():
        job.finish()
        save(graph, out)
    if result.best is result.before:
        note("Warning: nothing came closer to the teacher, so the weights are as they were. Try more examples.")
    print_closeness(result, out, as_json)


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

    require_writable("--out", out, (".onnx", ".ufz"), [])  # a trial save would take a large model too long
    if adapter is not None and settings.train and not settings.lora:
        raise click.UsageError("--adapter needs --lora")
    job = LanguageTuning(graph, companions, source, settings, tell)
    out.parent.mkdir(parents=True, exist_ok=True)
    where = where_judged(bool(job.held_out))
    before, (prompt, answer) = job.perplexity(), job.sample()
    note(f"Before training, {where}: perplexity {before:.4g}")
    note(f"Sample: {prompt!r} is followed by {answer!r}")
    history = fit(job, out, checkpoint, lambda: model_after(job.trainer))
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
