"""The outputs that a model came with: the classes that they name, and how to give them back after training."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, UnfreezeError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable
from unfreeze.core.walk import nodes_between
from unfreeze.finetune import heads
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.description import Description
from unfreeze.finetune.running import file_labels
from unfreeze.finetune.settings import Settings
from unfreeze.formats import tflite
from unfreeze.formats.onnx import maps
from unfreeze.passes.reals import levels_of, real

_NAMING_KEYS = ("id2label", "names", "labels", "classes", "class_names", "class_labels", "classlabels")
_WHOLE = re.compile(r"-?(0|[1-9][0-9]*)")


def _names_in(value: Any) -> list[str]:
    """Of a list or a mapping from indices, also as JSON, as Python prints it, or with commas between the names."""
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            value = [name.strip() for name in value.strip().split("\n" if "\n" in value.strip() else ",")]
    if isinstance(value, dict):
        indexed = {str(index): name for index, name in value.items()}
        value = [indexed.get(str(index)) for index in range(len(indexed))]
    return list(map(str, value)) if isinstance(value, list | tuple) and None not in value else []


def classes_beside(model: Path) -> list[str]:
    """Those in the config.json that Hugging Face's exporters leave beside a model, or above its onnx/ folder."""
    for folder in [model.parent, *([model.parent.parent] if model.parent.name == "onnx" else [])]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return _names_in(json.loads((folder / "config.json").read_bytes())["id2label"])
    return []


def _choice_behind(output: Variable) -> Node | None:
    """The argmax, if the output is the class that it picks."""
    nodes = [] if dtypes.is_float(output.dtype) else nodes_between((), [output])
    return next((node for node in reversed(nodes) if node.op is ops.argmax), None)


def _looked_up(graph: Graph, output: Variable, choice: Node) -> list[str]:
    """Asks the model what it calls each index, which works however it looks them up."""
    index, count = choice.outputs[0], (choice.inputs[0].shape or (None,))[choice.attributes["axis"] or 0]
    shape = [size if isinstance(size, int) else 1 for size in index.shape or (1,)]
    with suppress(UnfreezeError):
        if isinstance(count, int) and len(shape) <= 2:
            runs = (graph.run({index: np.full(shape, k, index.dtype)}, [output]) for k in range(count))
            names = [str(results[output.name].flat[0]) for results in runs]
            return [] if names == list(map(str, range(count))) else names
    return []


def _reals(output: Variable, scores: Variable) -> bool:
    return levels_of(output) is not None and real(output) is scores


class _Label(NamedTuple):
    dtype: dtypes.DType
    rank: int
    is_index: bool
    """Whether it gives the place of the class, and not its name."""


class Outputs:
    """Making one leaves the graph with one output, `scores`. `restore` brings the others back, if wanted."""

    def __init__(self, graph: Graph, scores: Variable, settings: Settings, say: Say) -> None:
        keeps = settings.keep_outputs or settings.keeps_structure
        self._graph, self._keeps, former = graph, keeps, graph.outputs
        self._order = [item.name for item in former]
        self._labels: dict[str, _Label] = {}
        self._maps: dict[str, bool] = {}
        """Whether the keys of each are numbers."""
        self.classes = self._read_classes()
        """Those that the file names, in the order of its scores."""
        if found := maps.zipped(data_of(graph), scores):
            name = scores.name
            scores.rename(data_of(graph).fresh_name(f"{name}_maps"))
            scores = ops.identity(found[0]).rename(data_of(graph).fresh_name(f"{name}_scores") if keeps else name)
            former = [item for item in former if maps.zipped(data_of(graph), item) is None]
        if settings.keeps_structure:  # an argmax follows a new head by itself
            self._labels = {name: label for name, label in self._labels.items() if not label.is_index}
        self._levels = next((item for item in former if settings.keep_quantized and _reals(item, scores)), None)
        """The quantised output that `scores` are the floats of."""
        self._scores = scores
        self._head_takes_over = settings.keeps_structure and not (settings.keep_outputs or settings.keep_quantized)
        """Whether an added head stands in for `scores`, as such a file has no room for one more output."""
        rebuilt = {*self._labels, *self._maps}
        self._others = {item.name: item for item in former if keeps and item.name not in rebuilt}
        if not keeps and (dropped := [item.name for item in former if item is not scores]):
            say(f"Output: {scores.name!r}. Left out {listed(dropped)}; --keep-outputs saves all outputs.")
        heads.keep_only(graph, scores, [*graph.inputs, *self._others.values()])

    def _read_classes(self) -> list[str]:
        graph, found = self._graph, []
        for output in graph.outputs:
            if zipped := maps.zipped(data_of(graph), output):
                found.append(list(map(str, zipped[1])))
                self._maps[output.name] = all(isinstance(key, int) for key in zipped[1])
            elif (choice := _choice_behind(output)) is not None:
                found.append(names := _looked_up(graph, output, choice))
                # A table of names may happen to hold 0, 1 and so on.
                has_table = any(node.op.has(Trait.LOOKS_UP) for node in nodes_between(choice.outputs, [output]))
                self._labels[output.name] = _Label(output.dtype, len(output.shape or (1,)), not (names or has_table))
        found += [_names_in(value) for key, value in graph.metadata.items() if key.lower() in _NAMING_KEYS]
        return next((names for names in found if 1 < len(names) == len(set(names))), [])

    def _kept(self, head: heads.Head) -> dict[str, Variable]:
        """Those that are still computed as they were. The head's output may have taken the name of the scores."""
        kept = {name: head.output if name == head.output.name else item for name, item in self._others.items()}
        is_replaced = self._head_takes_over and head.action == "added"
        return {name: item for name, item in kept.items() if not (is_replaced and item is self._scores)}

    def check(self, head: heads.Head, description: Description, feeds: dict[str, Any], say: Say) -> None:
        """Refuses before training what could not be restored, and records which output has the scores."""
        if not self._keeps:
            return
        if (self._labels or self._maps) and description.task not in ("classification", "tokens", "segmentation"):
            raise GraphError(
                f"{listed([*self._labels, *self._maps])} give one class for each example, which the task "
                f"{description.task!r} does not; leave out --keep-outputs"
            )
        kept = self._kept(head)
        try:
            self._graph.run(feeds, list(kept.values()))
        except UnfreezeError as error:
            cause = str(error).splitlines()[0]
            raise GraphError(f"the other outputs no longer work ({cause}); leave out --keep-outputs") from None
        if others := [name for name, item in kept.items() if item is not self._described(head)]:
            say(f"Also saved: {listed(others)}. The loss does not cover them, so training may change what they give.")
        name = self._described(head).name
        description.output = name if name in kept or not self._maps else next(iter(self._maps))

    def name_classes(self, head: heads.Head, description: Description) -> None:
        """In the label file of a TensorFlow Lite model. A single score is that of the second of two classes."""
        if file_labels(self._graph) and description.labels:
            names = description.labels[-1:] if (head.logits.shape or ())[1:] == (1,) else description.labels
            self._graph.metadata[tflite.LABEL_FILE_KEY] = "\n".join(" ".join(name.splitlines()) for name in names)

    def _described(self, head: heads.Head) -> Variable:
        return self._levels if self._levels is not None and head.output is self._scores else head.output

    def so_far(self, head: heads.Head) -> list[Variable]:
        """What `restore` will give, but for the outputs that it builds."""
        kept = self._kept(head)
        return list(dict.fromkeys([*(kept[name] for name in self._order if name in kept), self._described(head)]))

    def restore(self, head: heads.Head, description: Description) -> list[Variable]:
        """What to save, in the file's order. Outputs of labels and maps are built anew, with the new classes."""
        if not self._keeps:
            return [head.output]
        outputs, names = self._kept(head), description.labels
        are_numbers = all(map(_WHOLE.fullmatch, names))
        for name, kind in self._labels.items():
            outputs[name] = self._label(head, description, kind, are_numbers)
        for name, has_numbers in self._maps.items():
            keys: Sequence[str | int] = list(map(int, names)) if has_numbers and are_numbers else names
            self._free(name)
            outputs[name] = maps.zip_map(data_of(self._graph), head.output, keys, name)
        for name, item in outputs.items():
            if item.name != name:
                self._free(name)
                item.rename(name)
        found = [outputs[name] for name in self._order if name in outputs]
        return found if self._maps or self._described(head) in found else [*found, head.output]

    def _free(self, name: str) -> None:
        if name in self._graph:
            self._graph[name].rename(data_of(self._graph).fresh_name(f"{name}_inner"))

    def _label(self, head: heads.Head, description: Description, kind: _Label, are_numbers: bool) -> Variable:
        scores: Any = head.output
        axis = description.details.get("segmentation", {}).get("class_axis", -1)
        if (scores.shape or (0, 0))[axis] == 1:
            scores = ops.concatenate([1 - scores if description.scores == "probabilities" else -scores, scores], axis)
        label = ops.argmax(scores, axis, keepdims=kind.rank == len(scores.shape or ()))
        if not kind.is_index:
            is_text = kind.dtype == dtypes.STRING or not are_numbers
            names = (
                np.array(description.labels, dtypes.STRING)
                if is_text
                else np.array(description.labels).astype(kind.dtype)
            )
            label = ops.take(data_of(self._graph).literal(names), label)
        result: Variable = ops.cast(label, kind.dtype) if kind.is_index and label.dtype != kind.dtype else label
        return result
