"""Keeps a run of `finetune` in a file, and goes on only from one of the same run."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from unfreeze import formats
from unfreeze._util.errors import TrainingError
from unfreeze.api.graph import Graph
from unfreeze.callbacks import Checkpoint, Run
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.examples import Say

RUN_KEY = "unfreeze.run"
"""In a checkpoint, what tells its run from others."""
_LARGE, _SECONDS = 10**6, 300


class _OnCtrlC(Checkpoint):
    def on_end(self, run: Run) -> None:
        if isinstance(sys.exception(), KeyboardInterrupt):
            super().on_end(run)


def mark_run(graph: Graph, arrays: Sequence[Array], task: str) -> None:
    checksum = zlib.crc32(repr([array.tolist() for array in arrays if array.size < _LARGE]).encode())
    graph.metadata[RUN_KEY] = str(zlib.crc32(task.encode(), checksum))


def keeping(graph: Graph, checkpoint: Path | None, spare: Path, say: Say, each_epoch: bool = True) -> Checkpoint:
    """Without a `checkpoint`, Ctrl-C writes one to `spare`."""
    if checkpoint is None:
        return _OnCtrlC(spare, epochs=None)
    if checkpoint.exists():
        saved = formats.load(checkpoint)
        if saved.metadata.get(RUN_KEY) != graph.metadata[RUN_KEY] or saved.training is None:
            raise TrainingError(
                f"{str(checkpoint)!r} is not a checkpoint of this data, split, batch size and seed; "
                "delete it or name another file to start anew"
            )
        say(f"Going on from step {saved.training.steps} of {str(checkpoint)!r}.")
    return Checkpoint(checkpoint, epochs=1 if each_epoch else None, seconds=_SECONDS)
