"""All that commands print. Data goes to stdout, and the rest to stderr. Names from a file stay text."""

from __future__ import annotations

import csv
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, TextIO, TypeVar

import click

from unfreeze._util.text import columns, spreadsheet_text, table_lines
from unfreeze._util.text import printable as printable

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def shown_shape(shape: Sequence[int | str | None] | None) -> str:
    return "of unknown rank" if shape is None else f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def say(*lines: object) -> None:
    """Prints each argument as one line of stdout."""
    click.echo("\n".join(map(printable, lines)))


def note(line: object) -> None:
    """Prints one line that is not data."""
    click.echo(printable(line), err=True)


def print_table(rows: Iterable[Sequence[object]], align: str = "", indent: int = 0) -> None:
    for line in table_lines(rows, align):
        click.echo(" " * indent + line)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, complex):
        return {"real": _plain(value.real), "imag": _plain(value.imag)}
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def print_json(data: object) -> None:
    """Takes arrays and dataclasses too. JSON has no NaN, so it becomes "NaN", as do "Infinity" and "-Infinity"."""
    click.echo(json.dumps(_plain(data), indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    cells = ([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(file, lineterminator="\n").writerows(cells)


def progress(items: Iterable[T], action: str, total: int | None = None) -> Iterable[T]:
    """Shows a bar in a terminal, once the work has taken a second."""
    from tqdm import tqdm

    return tqdm(items, printable(action), total, leave=False, disable=None, delay=1)


@contextmanager
def progress_bar(action: str) -> Iterator[Callable[[float], object]]:
    """Like `progress`, for work that reports the share that is done."""
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc=action, total=100, bar_format=layout, leave=False, disable=None, delay=1) as bar:
        yield lambda share: bar.update(int(100 * share) - bar.n)


@contextmanager
def status(action: str) -> Iterator[None]:
    """Says in a terminal what goes on meanwhile, for work that has no steps to count."""
    shown = printable(action)[:70] + "..." if sys.stderr.isatty() else ""
    click.echo(shown and shown + "\r", err=True, nl=False)
    try:
        yield
    finally:
        click.echo(shown and " " * columns(shown) + "\r", err=True, nl=False)
