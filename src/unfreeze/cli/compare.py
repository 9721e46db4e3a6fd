"""`unfreeze compare`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click

from unfreeze.cli.options import Sizes, engine_options, outputs_option, seed_option, size_option
from unfreeze.cli.output import json_option, note, print_json, print_table, say, shown_shape, status
from unfreeze.cli.sources import has_signatures, load_model, signature_option

if TYPE_CHECKING:
    from unfreeze.analysis.comparison import Comparison
    from unfreeze.analysis.difference import Difference

_LAYERS_SHOWN = 10
_DIFFERENT = 3
"""The exit status, apart from 1 for a failure and 2 for wrong usage."""


@click.command(short_help="Run two models, and find the first tensor that differs.")
@click.argument("first")
@click.argument("second")
@click.argument("inputs", nargs=-1)
@outputs_option
@click.option(
    "--pair",
    "pairs",
    multiple=True,
    metavar="A=B",
    help="Compare tensor A of FIRST with tensor B of SECOND. Repeatable.",
)
@size_option
@seed_option
@click.option(
    "--rtol",
    type=click.FloatRange(0),
    metavar="X",
    help="The relative tolerance. By default 1e-4 for float32 and 2e-2 for float16.",
)
@click.option(
    "--atol",
    type=click.FloatRange(0),
    metavar="X",
    help="The absolute tolerance. By default rtol times a tensor's median magnitude.",
)
@engine_options
@signature_option
@json_option
def command(
    first: str,
    second: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    pairs: tuple[str, ...],
    signature: str | None,
    as_json: bool,
    sizes: Sizes,
    **settings: Any,
) -> None:
    """Run the models FIRST and SECOND, which may be of different formats, on the same inputs.

    If their outputs differ, name the first tensor in running order that does, and exit with status 3. INPUTS are
    NAME=FILE.npy, NAME=VALUES or FILE.npz, under the names of FIRST; those that are left out are generated.

    \b
    Example:
      unfreeze compare frozen.pb converted.onnx --size batch=4
    """
    from unfreeze.analysis.comparison import compare
    from unfreeze.cli import arrays

    takers = [source for source in (first, second) if signature and has_signatures(source)] or [first]
    ours, theirs = (load_model(source, signature if source in takers else None, outputs) for source in (first, second))
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("expected a name in FIRST, an equals sign, and a name in SECOND", param_hint="--pair")
    settings["pairs"] = dict(arrays.named_part(ours, pair) or ("", "") for pair in pairs)
    for_second = [item for item in inputs if (name := item.partition("=")[0]) not in ours and name in theirs]
    given = arrays.read_feeds(theirs, for_second) | arrays.read_feeds(ours, [x for x in inputs if x not in for_second])
    with status("Comparing"):
        result = compare(ours, theirs, given, outputs or None, sizes=sizes, **settings)
    arrays.note_generated(result.feeds, given)
    for entry in result.outputs:
        if entry.nans:
            note(f"Warning: {entry.nans:,} values of {entry.name!r} are NaN in both models, and so prove nothing")
    if as_json:
        print_json({"agrees": result.agrees} | {key: value for key, value in vars(result).items() if key != "feeds"})
    else:
        _print(result)
    click.get_current_context().exit(0 if result.agrees else _DIFFERENT)


def _names(name: str, other: str) -> str:
    return name if name == other else f"{name} ~ {other}"


def _verdict(entry: Difference) -> str:
    if entry.agrees:
        return "agrees" if entry.max_error else "equal"
    if entry.index is None:
        same = entry.shape == entry.other_shape
        return "differs in type" if same else f"the second has shape {shown_shape(entry.other_shape)}"
    return f"{entry.differing:,} of {math.prod(entry.shape):,} values differ"


def _print(result: Comparison) -> None:
    if renamed := [_names(*pair) for pair in result.inputs.items() if pair[0] != pair[1]]:
        say(f"Paired inputs: {', '.join(renamed)}")
    rows = [
        (
            _names(x.name, x.other_name),
            shown_shape(x.shape),
            f"{x.max_error:.3g}",
            f"{x.rtol:.3g}",
            f"{x.atol:.3g}",
            _verdict(x),
        )
        for x in result.outputs
    ]
    rows += [(name, "", "", "", "", "only in one model") for name in result.unpaired]
    print_table([("output", "shape", "max error", "rtol", "atol", ""), *rows], "<<>>>")
    if (entry := result.first) is not None:
        say("", f"First difference: {_names(entry.name, entry.other_name)} {shown_shape(entry.shape)}")
        details = [("computed by", entry.node or "no node"), ("extent", _verdict(entry))]
        if entry.index is not None and entry.values is not None:
            a, b = (f"{value:.8g}" if isinstance(value, float) else repr(value) for value in entry.values)
            details.append(("worst", f"{a} against {b}, at {list(entry.index)}"))
        if entry.stored_operands:
            details.append(("stored operands that differ", ", ".join(entry.stored_operands)))
        print_table(details, indent=2)
    if result.layers:
        say("", "Layers by the error that each adds, if it alone is quantised (squared, and relative):")
        ranked = [(x.layer, f"{x.output_error:.2e}", f"{x.own_error:.2e}") for x in result.layers[:_LAYERS_SHOWN]]
        print_table([("layer", "in the outputs", "in its result"), *ranked], "<>>", indent=2)
        rest = len(result.layers) - len(ranked)
        say(f"{f'--json lists the other {rest}. ' * bool(rest)}`unfreeze quantize --skip LAYER` leaves one in float.")
    say("", "The models agree." if result.agrees else "The models differ.")
