"""What `finetune` and `quantize` share: their data, their run, and the file that they write."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import click

from unfreeze._util.errors import ModelFileError, UnfreezeError
from unfreeze._util.interrupts import uninterrupted
from unfreeze.cli.options import PIXEL_RANGES, F, header_option
from unfreeze.cli.output import note, print_json, say, status
from unfreeze.cli.sources import local_path

if TYPE_CHECKING:
    from unfreeze.api.graph import Graph
    from unfreeze.finetune.data.modality import Source
    from unfreeze.quantization.distillation import Distillation
    from unfreeze.train.trainer import Trainer

T_co = TypeVar("T_co", covariant=True)
COUNT, FILE = click.IntRange(min=1), click.Path(dir_okay=False, path_type=Path)


class Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not finite.", param, ctx)
        return number


def example_options(command: F) -> F:
    """How the examples are read."""
    options = [
        click.option(
            "--text", "texts", multiple=True, metavar="COLUMN", help="The column of texts. Repeat it for pairs."
        ),
        click.option(
            "--tokenizer", metavar="FILE", help="The model's tokenizer.json. By default the one in or beside it."
        ),
        click.option("--ignore", metavar="COLUMN", multiple=True, help="A column to leave out. Repeatable."),
        header_option,
        click.option("--pixels", type=click.Choice(PIXEL_RANGES), help="The range of pixels that the model expects."),
        click.option(
            "--batch-size",
            type=COUNT,
            metavar="N",
            help="Examples in a step. By default 16, or 32 if there are 1,000 or more.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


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


def require_savable(save_as: Callable[[Path], None], out: Path) -> None:
    """Tries it beside `out`, as the format may lack one of the model's ops, or the disk the room."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        status("Checking that the model can be saved"),
        tempfile.TemporaryDirectory("", ".unfreeze-", out.parent) as folder,
    ):
        try:
            save_as(trial := Path(folder) / out.name)
        except UnfreezeError as error:
            error.args = (str(error).replace(repr(str(trial)), repr(str(out))),)
            raise


class _Job(Protocol[T_co]):
    graph: Graph

    def fit(self, checkpoint: Path | None, spare: Path) -> T_co: ...

    def finish(self) -> None: ...


def _unused_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in range(1, sys.maxsize))
    return next(name for name in names if not name.exists())


def model_after(trainer: Trainer) -> str | None:
    return f"the model after {trainer.steps} steps" if trainer.steps else None


def fit(job: _Job[T_co], out: Path, checkpoint: Path | None, work_so_far: Callable[[], str | None]) -> T_co:
    """Ctrl-C saves the work, if there is any to name. What is half done replaces no file."""
    spare = _unused_name(out.with_suffix(".checkpoint.ufz"))
    try:
        return job.fit(checkpoint, spare)
    except KeyboardInterrupt:
        if work := work_so_far():
            with uninterrupted():
                job.finish()
                job.graph.save(partial := _unused_name(out))
                note(f"Saved {work} as {str(partial)!r}.")
                if (kept := checkpoint or spare).exists():
                    note(f"To go on, run the same command with --checkpoint {str(kept)!r}.")
        raise


def where_judged(holds_out: bool) -> str:
    return "held out" if holds_out else "on training examples"


def print_closeness(result: Distillation, out: Path, as_json: bool) -> None:
    if as_json:
        print_json({"out": out, **result.figures()})
    else:
        say(f"Saved {out}; {where_judged(result.holds_out)}: {result.best}")


def save(graph: Graph, out: Path) -> None:
    """If `out` fails after all, the work goes to a temporary folder."""
    try:
        graph.save(out)
    except ModelFileError:
        with suppress(OSError, UnfreezeError):
            graph.save(spare := Path(tempfile.mkdtemp(prefix="unfreeze-")) / out.name)
            note(f"Saved the model as {str(spare)!r} instead.")
        raise
