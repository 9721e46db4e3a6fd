"""What `finetune` and `quantize` share: their data, and the file that they write."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import ModelFileError, UnfreezeError
from unfreeze.cli.output import note, status
from unfreeze.cli.sources import local_path

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph
    from unfreeze.finetune.data.modality import Source

COUNT, FILE = click.IntRange(min=1), click.Path(dir_okay=False, path_type=Path)


class Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not finite.", param, ctx)
        return number


def require_writable(option: str, path: Path, suffixes: tuple[str, ...], others: Iterable[Path | None]) -> None:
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


def tell(line: str) -> None:
    from tqdm import tqdm

    with tqdm.external_write_mode(sys.stderr):
        note(line)


def existing(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is not None and not local_path(name).exists():
        raise click.BadParameter(f"{name!r} does not exist.")
    return name


def data_source(model: str, graph: Graph, data: str, options: dict[str, Any], is_labelled: bool = True) -> Source:
    """Takes its own out of the `options`."""
    from unfreeze.cli.inputs import tokenizer_file
    from unfreeze.finetune.data.modality import Source
    from unfreeze.finetune.data.words import is_conll
    from unfreeze.finetune.unlabelled import has_lines

    own = {field.name: options.pop(field.name) for field in dataclasses.fields(Source) if field.name in options}
    has_texts = bool(own["texts"]) or options.get("task") == "tokens" or is_conll(Path(data))
    has_texts |= not is_labelled and has_lines(graph, Path(data))
    own["tokenizer"] = tokenizer_file(graph, model, own["tokenizer"], has_texts)
    if own.get("validation_data"):
        own["validation_data"] = local_path(own["validation_data"])
    return Source([local_path(data)], is_labelled=is_labelled, **own)


def require_savable(graph: Graph, out: Path) -> None:
    """Tries it beside `out`, as the format may lack one of the model's ops, or the disk the room."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        status("Checking that the model can be saved"),
        tempfile.TemporaryDirectory("", ".unfreeze-", out.parent) as folder,
    ):
        graph.save(Path(folder) / out.name)


def save(graph: Graph, out: Path) -> None:
    """If `out` fails after all, the work goes to a temporary folder."""
    try:
        graph.save(out)
    except ModelFileError:
        with suppress(OSError, UnfreezeError):
            graph.save(spare := Path(tempfile.mkdtemp(prefix="unfreeze-")) / out.name)
            note(f"Saved the model as {str(spare)!r} instead.")
        raise
