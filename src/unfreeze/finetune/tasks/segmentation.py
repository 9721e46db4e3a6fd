"""A class for each pixel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unfreeze import metrics, ops
from unfreeze._util.errors import DataError, GraphError
from unfreeze._util.images import pillow, upright
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, producer
from unfreeze.core.walk import nodes_between
from unfreeze.finetune.data import folders, masks
from unfreeze.finetune.data.examples import Examples, Say, fixed_batch_size, widened
from unfreeze.finetune.data.images import Images
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, rename_output
from unfreeze.finetune.running import Prediction
from unfreeze.finetune.tasks.classification import MEANINGS, chosen_classes, numbered_classes
from unfreeze.finetune.tasks.labels import (
    balancing,
    class_weights,
)
from unfreeze.finetune.tasks.task import Context, Objective, Review, Shown, Task
from unfreeze.passes.matching import is_a
from unfreeze.passes.scores import activation_of
from unfreeze.passes.scores import logits as logits_of
from unfreeze.passes.surgery import data_dependent
from unfreeze.pictures import review as sections

_BORDER = 255
"""Among small indices, it marks pixels that have no label."""
_AFTER_LAYER = (Trait.KEEPS_VALUES, Trait.PERMUTES, Trait.RESHAPES, ops.resize, ops.add)


def _last_convolution(output: Variable) -> tuple[Node, bool] | None:
    """The layer that makes the scores, and whether they are resized after it."""
    data, x, is_resized = data_dependent(nodes_between((), [output])), output, False
    while (node := producer(x)) is not None:
        live = [item for item in node.inputs if item in data and dtypes.is_float(item.dtype)]
        if node.op in (ops.conv, ops.conv_transpose):
            return (node, is_resized) if node.attributes["groups"] == 1 else None
        if activation := activation_of(x):
            x = activation.logits
        elif is_a(node, _AFTER_LAYER) and live and (node.op is not ops.add or len(live) == 1):
            x, is_resized = live[0], is_resized or node.op is ops.resize
        else:
            break
    return None


@dataclass
class Segmentation(Task):
    """The masks stay with the images. Each value counts an example's pixels of each class."""

    names: list[str]
    images: masks.MaskedImages
    class_axis: int = 1
    weights: Array | None = None

    watched = "iou"
    fewest_to_judge = 5
    pretrained_from = 3 * 10**5  # they have no wide dense layers
    boldness = 5  # each step learns from many pixels, and costs too much to take many

    @classmethod
    def asked_by(cls, source: Source) -> bool:
        return folders.has_masks(source.path)

    @classmethod
    def read(cls, graph: Graph, source: Source, say: Say) -> Labelled:
        return masks.read_labelled(graph, source, say)

    @classmethod
    def of(cls, data: Labelled, context: Context) -> Self:
        images, say = data.examples, context.ending.say
        assert isinstance(images, masks.MaskedImages)
        codes = sorted(set[int]().union(*images.counts))
        if not images.are_colours and codes[-1] == _BORDER and len(codes) > 2 and codes[-2] < 2 * len(codes) + 20:
            say(f"Pixels with the value {_BORDER} count as unlabelled.")
            codes.pop()
        present = usual = [f"#{code:06x}" if images.are_colours else str(code) for code in codes]
        if not images.are_colours:
            shape = context.ending.shape
            head = shape[_class_axis(shape, images) - 1] if len(shape) == 3 else None
            usual = list(map(str, numbered_classes(list(codes), head)))
        spelled, names = chosen_classes(present, usual, context)
        if len(names) < 2:
            raise DataError(f"expected at least two classes in the masks, but every pixel is {present[0]}")
        say(f"Task: one of {len(names)} classes for each pixel, in this order: {listed(names)}.")
        images.classes = {code: names.index(name) for code, name in zip(codes, spelled, strict=True)}
        values = np.zeros((len(images), len(names)), np.int64)
        values[:, list(images.classes.values())] = [[counts[code] for code in codes] for counts in images.counts]
        return cls(values, names, images)

    def weigh(self, wanted: str, rows: Array, say: Say) -> None:
        self.weights = class_weights(wanted, self.names, balancing(self.values[rows].sum(axis=0)), say)

    def fit_head(self, ending: Ending) -> Head:
        output, shape, width = ending.output, ending.shape, len(self.names)
        has_places = sum(size > 1 for size in shape) >= 2
        layer = _last_convolution(output) if has_places else None
        if len(shape) == 3 and has_places:
            self.class_axis = _class_axis(shape, self.images)
        count = shape[self.class_axis - 1] if len(shape) == 3 else 1
        is_single = (count, width) == (1, 2) and ending.activation in (None, "sigmoid")
        is_final = layer is not None or ending.activation is not None
        if has_places and is_final and (is_single or (count == width and ending.activation != "sigmoid")):
            ending.say(f"Head: kept, as {output.name!r} has the right number of scores for each pixel.")
            logits = logits_of(output)
            logits = logits if len(shape) == 3 else ops.expand_dims(logits, 1)
            return Head("kept", output, ops.moveaxis(logits, self.class_axis, 1), ending.activation)
        return self._added(ending) if layer is None else self._replaced(ending, *layer, count)

    def _new_weights(self, graph: Graph, shape: Sequence[int], like: Variable) -> list[Variable]:
        """They start at zero, so that their first errors do not disturb what the layers below have learnt."""
        shapes = {"head.weight": shape, "head.bias": (len(self.names),)}
        return [graph.parameter(data_of(graph).fresh_name(key), np.zeros(shapes[key], like.dtype)) for key in shapes]

    def _replaced(self, ending: Ending, layer: Node, is_resized: bool, count: int) -> Head:
        x, shape, activation = layer.inputs[0], list(ending.shape_of(layer.inputs[1])), ending.activation and "softmax"
        shape[layer.op is ops.conv_transpose] = len(self.names)
        weights = self._new_weights(ending.graph, shape, x)
        (logits,) = data_of(ending.graph).apply(layer.op, (x, *weights, *layer.operands[3:]), layer.attributes)
        if is_resized:
            resizing = next(node for node in reversed(nodes_between((), [ending.output])) if node.op is ops.resize)
            logits = self._in_image_size(ending.graph, logits, resizing.attributes["coordinates"])
        scores = ops.softmax(logits, 1) if activation else logits
        scores = scores if self.class_axis == 1 else ops.moveaxis(scores, 1, -1)
        name = ending.output.name
        ending.say(f"Head: replaced, as {name!r} had {count} scores for each pixel and needs {len(self.names)}.")
        return Head("replaced", rename_output(ending.graph, ending.output, scores), logits, activation, weights)

    def _added(self, ending: Ending) -> Head:
        found = ending.last_with(4, lambda shape: sum(size > 1 for size in shape[1:]) == 3)
        if found is None:
            raise GraphError("found no map of features; name a (batch, channels, height, width) variable with --scores")
        shape = ending.shape_of(found)[1:]
        axis = _class_axis(shape, self.images)
        weights = self._new_weights(ending.graph, (len(self.names), shape[axis - 1], 1, 1), found)
        logits = self._in_image_size(ending.graph, ops.conv(ops.moveaxis(found, axis, 1), *weights))
        ending.say(f"Head: added, a 1 x 1 convolution on {found.name!r}, enlarged to the size of the image.")
        self.class_axis = 1
        return Head("added", ending.add_output(logits, "logits"), logits, None, weights)

    def _in_image_size(self, graph: Graph, x: Variable, coordinates: Any = "half_pixel") -> Any:
        """`x` has its channels first. Where the model takes images of any size, so does the result."""
        format = self.images.format
        size: Any = [format.height, format.width]
        image, first = graph[format.input], 2 if format.layout == "chw" else 1
        if format.layout != "flat" and list((image.shape or ())[first : first + 2]) != size:
            size = [ops.size(image, first), ops.size(image, first + 1)]
        return ops.resize(x, size, axes=(2, 3), coordinates=coordinates)

    def objective(self, graph: Graph, head: Head) -> Objective:
        logits, size = widened(head.logits), (self.images.format.height, self.images.format.width)
        feeds = self.images.feeds([0] * (fixed_batch_size(graph) or 1))
        _, count, *own_size = graph.run(feeds, [logits])[logits.name].shape
        if tuple(own_size) != size:
            logits = ops.resize(logits, list(size), axes=(2, 3))
        if count == 1:
            logits = ops.concatenate([ops.zeros_like(logits), logits], axis=1)
        logits = ops.moveaxis(logits, 1, -1)
        labels = graph.placeholder(data_of(graph).fresh_name("labels"), dtypes.INT64, (None, *size))
        weights = None if self.weights is None else data_of(graph).literal(self.weights.astype(logits.dtype))
        loss = ops.cross_entropy(logits, labels, None, weights, ignore_index=masks.UNLABELLED)
        metric = metrics.IoU(logits, labels, ignore_index=masks.UNLABELLED)
        return Objective(loss, "cross-entropy of each pixel", metric, {labels: self.images.masks})

    def guessing_loss(self) -> float:
        shares = (counts := self.values.sum(axis=0))[counts > 0] / counts.sum()
        return float(-shares @ np.log(shares))

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = self.names, MEANINGS.get(head.activation or "", "logits")
        description.details["segmentation"] = {"class_axis": self.class_axis}

    def shown(self) -> Mapping[str, Shown]:
        return {"iou": Shown("IoU"), "accuracy": Shown("pixel accuracy", "{:.1%}")}

    def report(self, review: Review) -> list[str]:
        assert isinstance(review.metric, metrics.IoU)
        colours, found = sections.palette(self.names), list[tuple[float, sections.Case]]()
        for rows, logits, labels in review.batches:
            for row, scores, wanted in zip(rows.tolist(), logits, labels, strict=True):
                if (wanted >= 0).any():
                    (metric := metrics.IoU(ignore_index=masks.UNLABELLED)).update(scores, wanted)
                    pictures = {"image": self.images.image(row), "actual": colours[wanted.clip(-1)]}
                    pictures["predicted"] = colours[scores.argmax(axis=-1)]
                    iou = metric.result()["iou"]
                    found.append((iou, sections.Case(self.images.names[row], {"IoU": f"{iou:.3f}"}, "", pictures)))
            found = sorted(found, key=lambda entry: entry[0])[: sections.MOST_CASES // 2]
        each = zip(self.names, review.metric.per_class()["iou"], review.metric.confusion.sum(axis=1), strict=True)
        table = [[name, "" if math.isnan(iou) else f"{iou:.3f}", f"{pixels:,}"] for name, iou, pixels in each]
        worst = sections.worst([case for _, case in found], sections.legend(self.names))
        return [worst, sections.scores("Each class", ["class", "IoU", "pixels"], table)]

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, examples: Examples | None, top: int | None
    ) -> list[Prediction]:
        """The share of the pixels that each class takes, the largest first."""
        found: list[Prediction] = []
        for row, mask in enumerate(_masks(stored, scores)):
            shares = np.bincount(mask.ravel(), minlength=len(stored.labels)) / mask.size
            order = np.argsort(-shares, kind="stable")[:top]
            best = [{"label": stored.labels[k], "share of pixels": float(shares[k])} for k in order if shares[k]]
            found.append({"example": examples.names[row] if examples else f"index {row}", **best[0], "top": best})
        return found

    @classmethod
    def pictures(cls, stored: Description, scores: Any, examples: Examples | None) -> Iterator[Any]:
        """In the size of each image, with the values or colours that the training masks had."""
        colours = sections.palette(stored.labels)[:-1]
        are_numbers = all(name.isdecimal() for name in stored.labels)
        codes = np.array(list(map(int, stored.labels))) if are_numbers else np.arange(len(colours))
        for row, mask in enumerate(_masks(stored, scores)):
            if stored.labels[0].startswith("#"):
                picture = pillow().fromarray(colours[mask])
            elif codes.max() > _BORDER:
                picture = pillow().fromarray(codes[mask].astype(np.uint16))
            else:
                picture, shades = pillow().fromarray(codes[mask].astype(np.uint8)), np.zeros((256, 3), np.uint8)
                shades[codes] = colours
                picture.putpalette(shades.tobytes())
            is_file = isinstance(examples, Images)
            yield (
                picture.resize(upright(examples.names[row]).size, pillow().NEAREST) if examples and is_file else picture
            )


def _class_axis(shape: Sequence[int], images: masks.MaskedImages) -> int:
    """1 or 3, with the batch as 0. The other two axes have the proportions of the image."""
    format = images.format
    if_first, if_last = (abs(math.log(shape[k] / shape[k + 1] * format.width / format.height)) for k in (1, 0))
    if if_first == if_last:
        return 3 if format.layout == "hwc" else 1
    return 1 if if_first < if_last else 3


def _masks(stored: Description, scores: Array) -> Array:
    axis = stored.details["segmentation"]["class_axis"]
    scores = np.moveaxis(scores, axis, -1) if scores.ndim == 4 else scores[..., None]
    if scores.shape[-1] == 1:
        return (scores[..., 0] > (0.5 if stored.scores == "probabilities" else 0)).astype(np.int64)
    return np.asarray(scores.argmax(axis=-1))
