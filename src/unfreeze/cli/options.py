"""Options that mean the same in several commands."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
Sizes: TypeAlias = dict[str, int | tuple[int, ...]]
PIXEL_RANGES = ("0..1", "-1..1", "0..255", "imagenet")


def _sizes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Sizes:
    sizes: Sizes = {}
    for value in values:
        name, _, text = value.rpartition("=")
        if not name or not re.fullmatch(r"([0-9]{1,12}([x,][0-9]{1,12})*)?", text):
            raise click.BadParameter(f"expected a size such as batch=8 or a shape such as x=8x3x224x224, got {value!r}")
        shape = tuple(map(int, re.findall("[0-9]+", text)))
        sizes[name] = shape[0] if len(shape) == 1 else shape
    return sizes


size_option = click.option(
    "-s",
    "--size",
    "sizes",
    multiple=True,
    metavar="NAME=N",
    callback=_sizes,
    help="A named size, as in batch=8, or the shape of an input, as in x=8x3x224x224. Repeatable.",
)
seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for generated inputs."
)
outputs_option = click.option(
    "--output",
    "outputs",
    multiple=True,
    metavar="NAME",
    help="A tensor to use instead of the model's outputs; inner ones too. Repeatable.",
)


header_option = click.option(
    "--header/--no-header",
    "has_header",
    default=None,
    help="Whether a table's first row names its columns. By default this is guessed. Unnamed columns count from 1.",
)


def engine_options(command: F) -> F:
    engines = click.Choice(["auto", "compiled", "reference"])
    command = click.option("--device", default="cpu", metavar="NAME", help="cpu (default), cuda or cuda:N.")(command)
    return click.option(
        "--engine",
        type=engines,
        default="auto",
        help="reference runs each op in NumPy. The default, auto, compiles once that pays.",
    )(command)


def save_option(suffixes: tuple[str, ...], help: str) -> Callable[[F], F]:
    def check(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
        if path is not None and path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"expected the extension {' or '.join(suffixes)}")
        if path is not None and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {str(path.parent)!r}")
        return path

    return click.option("--save", type=click.Path(dir_okay=False, path_type=Path), callback=check, help=help)


def data_options(command: F) -> F:
    """The fields of `inputs.Inputs`."""
    text = "A text to run on; repeatable. With a table, the column that holds the texts."
    options = [
        click.argument("inputs", nargs=-1),
        click.option("--text", "texts", multiple=True, metavar="TEXT", help=text),
        click.option(
            "--tokenizer", metavar="FILE", help="A tokenizer.json. By default the one in or beside the model."
        ),
        click.option("--ignore", multiple=True, metavar="COLUMN", help="A column to leave out. Repeatable."),
        header_option,
        click.option("--pixels", type=click.Choice(PIXEL_RANGES), help="The range that the model expects of images."),
        click.option("--random", is_flag=True, help="Generate the inputs that are not given; --size does so too."),
        size_option,
        seed_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command
