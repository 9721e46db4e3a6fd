"""`unfreeze bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from unfreeze._util.text import counted
from unfreeze.cli.options import Sizes, engine_options, outputs_option, seed_option, size_option
from unfreeze.cli.output import json_option, note, print_json, print_table, progress_bar, say
from unfreeze.cli.sources import load_model, signature_option


@click.command(short_help="Time a model, and show where the time goes.")
@click.argument("model")
@click.argument("inputs", nargs=-1)
@outputs_option
@size_option
@seed_option
@click.option(
    "--runs",
    type=click.IntRange(1),
    metavar="N",
    help="How many runs to time. By default, as many as fit in two seconds.",
)
@click.option("--threads", type=click.IntRange(1), metavar="N", help="How many threads the compiled engine uses.")
@click.option("--profile", "with_profile", is_flag=True, help="List the costliest kernels and their nodes.")
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Write a Chrome trace of one run.")
@engine_options
@signature_option
@json_option
def command(
    model: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    sizes: Sizes,
    seed: int,
    runs: int | None,
    threads: int | None,
    with_profile: bool,
    trace: Path | None,
    signature: str | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Measure the latency of MODEL. The first run, which compiles, is timed apart.

    INPUTS are NAME=FILE.npy, NAME=VALUES or FILE.npz; those that are left out are generated.

    \b
    Example:
      unfreeze bench model.onnx --size batch=8 --profile --trace trace.json
    """
    import numpy as np

    from unfreeze import analysis, get_threads, profile, set_threads
    from unfreeze.cli import arrays

    if threads is not None:
        set_threads(threads)
    graph = load_model(model, signature, outputs)
    given = arrays.read_feeds(graph, inputs)
    feeds = analysis.sample_feeds(graph, sizes, given=given, outputs=outputs or None, seed=seed)
    arrays.note_generated(feeds, given)
    feeds = arrays.converted(graph, feeds)
    with progress_bar("Timing") as report:
        latency = analysis.benchmark(graph, feeds, outputs or None, runs=runs, progress=report, **where)
    figures = {"median": latency.median, "min": min(latency.runs), "p90": latency.percentile(90)}
    figures |= {"max": max(latency.runs), "first_run": latency.first_run}
    data: dict[str, Any] = {f"{name}_ms": 1e3 * seconds for name, seconds in figures.items()}
    data |= {"runs": len(latency.runs), "threads": get_threads(), **where}
    data["inputs"] = {name: np.shape(array) for name, array in arrays.tensors(feeds).items()}
    with profile() as recorded:
        if with_profile or trace is not None:
            graph.run(feeds, outputs or None, **where)
    if trace is not None:
        recorded.save_trace(trace)
        note(f"Wrote {trace}; open it in Perfetto or chrome://tracing")
    if as_json:
        events = [
            {"kind": event.kind, "nodes": event.nodes, "ms": 1e3 * event.seconds, "flops": event.operations}
            for event in recorded.events
        ]
        print_json(data | ({"profile": events} if with_profile else {}))
        return
    say(f"{counted(data['runs'], 'run')} on {where['device']}, with {counted(data['threads'], 'thread')}")
    print_table([(name.replace("_", " "), f"{1e3 * x:,.3f} ms") for name, x in figures.items()], "<>", indent=2)
    if with_profile:
        say("", *recorded.table().split("\n"))
