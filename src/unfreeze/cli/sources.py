"""Opens the model that a command names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unfreeze._util.errors import UnsupportedOpError
from unfreeze.cli.output import status

if TYPE_CHECKING:
    from unfreeze.api.graph import CutInputs, Graph

signature_option = click.option(
    "--signature", metavar="NAME", help="Which signature of a SavedModel or .tflite to open."
)


def local_path(source: str) -> Path:
    from unfreeze.formats import hub  # too slow to load for --help

    return hub.local_path(source)


def load_model(source: str, signature: str | None = None, outputs: Sequence[str] = (), inputs: CutInputs = ()) -> Graph:
    """The whole model, or if that has unsupported ops, its part between `inputs` and `outputs`."""
    path = local_path(source)
    with status(f"Loading {path.name}"):
        from unfreeze.api.graph import load
        from unfreeze.finetune import description

        try:
            return load(path, signature=signature)
        except UnsupportedOpError:
            if not inputs and not outputs:
                raise
        graph = load(path, signature=signature, inputs=inputs, outputs=outputs)
        for key in (description.LABELS_KEY, description.TASK_KEY):  # they describe the whole model
            graph.metadata.pop(key, None)
        return graph


def has_signatures(source: str) -> bool:
    from unfreeze.formats import format_of

    return "signature" in format_of(local_path(source)).read_options
