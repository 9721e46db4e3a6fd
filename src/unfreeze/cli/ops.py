"""`unfreeze ops`."""

from __future__ import annotations

import difflib
import itertools
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from unfreeze._util.errors import OpError
from unfreeze.cli.output import json_option, print_json, print_table, say, status

if TYPE_CHECKING:
    from unfreeze.analysis.catalogue import ForeignOp, OwnOp

_FRAMEWORKS = {"onnx": "ONNX", "tensorflow": "TensorFlow", "nd4j": "ND4J"}


@click.command(short_help="List, search and describe ops, by foreign names too.")
@click.argument("name", required=False)
@click.option("--search", is_flag=True, help="List all that mention NAME, even if it is the name of an op.")
@click.option("--from", "source", type=click.Choice(list(_FRAMEWORKS), case_sensitive=False), help="Only its ops.")
@json_option
def command(name: str | None, search: bool, source: str | None, as_json: bool) -> None:
    """List the ops, or describe the one that is called NAME here, in ONNX, in TensorFlow or in ND4J.

    If none is, search their names and descriptions for NAME.

    \b
    Example:
      unfreeze ops layer_norm
      unfreeze ops FusedBatchNormV3
      unfreeze ops --from onnx
    """
    from unfreeze.analysis import catalogue

    with status("Reading the import rules"):
        own = [] if source else catalogue.own_ops()
        every = catalogue.foreign_ops() if name or source else []
        foreign = [op for op in every if source is None or op.framework == _FRAMEWORKS[source]]
        is_exact = False
        if name:
            own, foreign, is_exact = _matching(name, own, foreign, search)
        ours = [vars(op) | ({"foreign_names": _foreign_names(op, every)} if is_exact else {}) for op in own]
        theirs = [vars(op).copy() | ({"built_from": op.built_from} if name else {}) for op in foreign]
    if as_json:
        print_json({"ops": ours, "foreign_ops": theirs})
    elif is_exact:
        _describe(ours, theirs)
    elif name:
        print_table([*(("unfreeze", op.name, op.doc.split("\n")[0]) for op in own), *map(_foreign_row, theirs)])
    else:
        for family, members in itertools.groupby(sorted(own, key=lambda op: op.family), lambda op: op.family):
            _print_names(family.capitalize(), (op.name for op in members))
        _print_names("Supported", (op.name for op in foreign if op.supported))
        _print_names("Not supported", (op.name for op in foreign if not op.supported))


def _matching(
    name: str, own: list[OwnOp], foreign: list[ForeignOp], search: bool
) -> tuple[list[OwnOp], list[ForeignOp], bool]:
    key = name.lower()
    spellings = {op: [item.lower() for item in (op.name, op.name.rpartition(".")[2], *op.aliases)] for op in foreign}
    exact = [op for op in own if op.name == key], [op for op in foreign if key in spellings[op]]
    if any(exact) and not search:
        return *exact, True
    own_found = [op for op in own if key in f"{op.name} {op.family} {op.doc}".lower()]
    foreign_found = [op for op in foreign if any(key in item for item in spellings[op])]
    if not own_found and not foreign_found:
        known = {item.lower(): item for item in (*(op.name for op in foreign), *(op.name for op in own))}
        near = [known[item] for item in difflib.get_close_matches(key, known, 3)]
        raise OpError(f"no supported op matches {name!r}" + (f"; did you mean {' or '.join(near)}?" if near else ""))
    return own_found, foreign_found, False


def _foreign_names(op: OwnOp, foreign: list[ForeignOp]) -> dict[str, list[str]]:
    found = [other for other in foreign if other.stands_for(op.name)]
    return {name: [other.name for other in found if other.framework == name] for name in _FRAMEWORKS.values()}


def _foreign_row(op: dict[str, Any]) -> tuple[str, str, str]:
    supported = f"read with {', '.join(op['built_from'])}" if op["built_from"] else "supported"
    return op["framework"], op["name"], supported if op["supported"] else "not supported"


def _describe(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
    for op in ours:
        say(f"unfreeze.ops.{op['signature']}", "", *textwrap.indent(op["doc"], "  ").split("\n"), "")
        print_table([(key, ", ".join(names)) for key, names in op["foreign_names"].items() if names], indent=2)
    listed = {(key, name) for op in ours for key, names in op["foreign_names"].items() for name in names}
    print_table([_foreign_row(op) for op in theirs if (op["framework"], op["name"]) not in listed])


def _print_names(title: str, names: Iterable[str]) -> None:
    if listed := ", ".join(names):
        say(title, *textwrap.wrap(listed, 100, initial_indent="  ", subsequent_indent="  "))
