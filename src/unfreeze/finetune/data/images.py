"""Reads image files in the size, layout and range that a model takes."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.images import opened, pillow
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data import folders
from unfreeze.finetune.data.examples import Examples, Say, inputs_of, stored_count
from unfreeze.finetune.data.folders import SUFFIXES, image_files, is_visible
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.spool import Spool
from unfreeze.finetune.description import Description, ImageFormat
from unfreeze.finetune.explaining import Explainer, Explanation
from unfreeze.formats.tflite import MEAN_KEY, STD_KEY
from unfreeze.passes.reals import Levels, levels_of

OPTIONS = ("pixels", "flip", "crop")
PIXELS = {
    "0..1": ([0.0], [1.0]),
    "-1..1": ([0.5], [0.5]),
    "0..255": ([0.0], [1 / 255]),
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}
"""The mean and the deviation by which values from 0 to 1 come into each range."""
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_USUAL_SIDE, _PRETRAINED_WEIGHTS, _CACHED_BYTES = 224, 10**6, 2**31
_SMALLEST_CROP = 0.75
"""Of each side."""


def _usual_size(files: Sequence[Path]) -> tuple[int, int]:
    sizes: Counter[tuple[int, int]] = Counter()
    for path in files[:: len(files) // 50 + 1]:
        with opened(path) as image:
            sizes[image.height, image.width] += 1
    size = max(sizes, key=lambda size: (sizes[size], size))
    return size if max(size) <= _USUAL_SIDE else (_USUAL_SIDE, _USUAL_SIDE)


def _layout(shape: Sequence[Any], usual: tuple[int, int]) -> tuple[str, Any, Any, Any] | None:
    """The layout, channels, height and width of one example."""
    match shape:
        case (first, second, last):
            names_channels = isinstance(last, str) and last.lower().startswith(("c", "num_c")) and first not in _MODES
            if (last in _MODES and (first not in _MODES or (first == second != last))) or names_channels:
                return "hwc", last, first, second
            return ("chw", first, second, last) if first in _MODES or not isinstance(first, int) else None
        case (height, width):
            return "hw", 1, height, width
        case (int(count),):
            for channels in (1, 3):
                side = math.isqrt(count // channels)
                for size in (usual, (side, side)):
                    if channels * math.prod(size) == count:
                        return "flat", channels, *size
    return None


def _range_of(levels: Levels, channels: int) -> str:
    """The levels of a quantised input usually are the 256 of a pixel. ImageNet's range differs between channels."""
    is_imagenet = channels == 3 and np.allclose(levels.span, (-2.12, 2.64), atol=0.1)
    if is_imagenet or levels.dtype.itemsize > 1:
        return "imagenet" if is_imagenet else "-1..1" if levels.span[0] < 0 and levels.span[1] < 2 else "0..1"
    return "0..255"


def _stated_range(graph: Graph, x: Variable, channels: int) -> tuple[list[float], list[float]] | None:
    """The mean and deviation in a TensorFlow Lite file's metadata. Apps give a uint8 input the pixels as they are."""
    if x.dtype == np.uint8 or not (dtypes.is_float(x.dtype) or levels_of(x)):
        return None
    with suppress(KeyError, TypeError, ValueError):
        mean, std = ([value / 255 for value in json.loads(graph.metadata[key])] for key in (MEAN_KEY, STD_KEY))
        if {len(mean), len(std)} <= {1, channels} and all(std):
            return mean, std
    return None


def choose_format(graph: Graph, files: Sequence[Path], pixels: str | None = None) -> ImageFormat:
    """Without `pixels`, a large colour model is taken to follow the custom of its layout's framework."""
    inputs, usual = inputs_of(graph), _usual_size(files)
    found = _layout((inputs[0].shape or ())[1:], usual) if len(inputs) == 1 else None
    if found is None:
        raise DataError(f"for images, expected one input such as (batch, 3, 224, 224); the model has {listed(inputs)}")
    layout, *declared = found
    channels, height, width = (a if isinstance(a, int) else b for a, b in zip(declared, (3, *usual), strict=True))
    if pixels is None and (stated := _stated_range(graph, inputs[0], channels)):
        return ImageFormat(inputs[0].name, height, width, channels, layout, *stated)
    if levels := levels_of(inputs[0]):
        pixels = pixels or _range_of(levels, channels)
    elif not dtypes.is_float(inputs[0].dtype):
        if pixels not in (None, "0..255"):
            raise DataError(f"{inputs[0].name!r} is {inputs[0].dtype}, which cannot hold pixels in the range {pixels}")
        pixels = "0..255"
    elif pixels is None and channels == 3 and stored_count(graph) >= _PRETRAINED_WEIGHTS:
        pixels = {"chw": "imagenet", "hwc": "-1..1"}.get(layout)
    mean, std = PIXELS[pixels or "0..1"]
    if len(mean) not in (1, channels):
        raise DataError(f"the range {pixels} is for 3 channels, but the model takes {channels}")
    return ImageFormat(inputs[0].name, height, width, channels, layout, mean, std)


def _pixels(path: Path, format: ImageFormat) -> Array:
    """Bytes of shape (height, width, channels): upright, and with white behind what is transparent."""
    with opened(path) as stored:
        image = pillow("ImageOps").exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is not known")
        if image.mode.startswith("I"):  # converting 16 bits would clip them
            image = pillow().fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data and format.channels != 4:
            image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert(_MODES[format.channels]).resize((format.width, format.height), pillow().BILINEAR)
        return np.asarray(image).reshape(format.height, format.width, format.channels)


class Images(Examples):
    """Files are read when they are asked for. Up to 2 GB of their pixels are kept, in a temporary file."""

    def __init__(self, graph: Graph, files: Sequence[Path], stored: ImageFormat | None, source: Source) -> None:
        self.names = list(map(str, files))
        self.format = stored if stored and not source.pixels else choose_format(graph, files, source.pixels)
        self._files, self._dtype = files, graph[self.format.input].dtype
        self._levels = levels_of(graph[self.format.input])
        self._range_is_open = not (source.pixels or stored or MEAN_KEY in graph.metadata) and self._dtype.kind == "f"
        self._flips, self._crops, self.can_vary = source.flip, source.crop, source.flip or source.crop
        self._spool, self._places = Spool(), dict[Path, int]()

    def _decoded(self, path: Path, decode: Callable[[Path, ImageFormat], Array]) -> Array:
        if path in self._places:
            return np.asarray(self._spool[self._places[path]])
        pixels = decode(path, self.format)
        if self._spool.nbytes < _CACHED_BYTES:
            self._places[path] = self._spool.add(pixels)
        return pixels

    def _changed(self, pixels: Array, row: int, is_mask: bool = False) -> Array:
        """Flipped and cropped for training, in the same way for an image and its mask."""
        if self._variation is None or not self.can_vary:
            return pixels
        coin, share, across, down = np.random.default_rng([*self._variation, row]).random(4)
        if self._crops:
            (height, width), side = pixels.shape[:2], 1 - share * (1 - _SMALLEST_CROP)
            left, top = across * (1 - side) * width, down * (1 - side) * height
            box = left, top, min(left + side * width, width), min(top + side * height, height)
            image = pillow().fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
            method = pillow().NEAREST if is_mask else pillow().BILINEAR
            pixels = np.asarray(image.resize((width, height), method, box)).reshape(pixels.shape)
        return pixels[:, ::-1] if self._flips and coin < 0.5 else pixels

    def image(self, row: int) -> Array:
        return self._changed(self._decoded(self._files[row], _pixels), row)

    def preview(self, row: int) -> Array:
        return self.image(row)

    def feeds(self, rows: Sequence[int] | Array) -> dict[str, Array]:
        format = self.format
        batch = np.stack([self.image(int(row)) for row in rows]) / np.float32(255)
        batch = (batch - np.array(format.mean, np.float32)) / np.array(format.std, np.float32)
        if format.layout == "chw":
            batch = batch.transpose(0, 3, 1, 2)
        elif format.layout != "hwc":
            batch = batch[..., 0] if format.layout == "hw" else batch.reshape(len(batch), -1)
        return {format.input: np.ascontiguousarray(self._as_input(batch), self._dtype)}

    def _as_input(self, batch: Array) -> Array:
        if dtypes.is_float(self._dtype):
            return batch
        if self._levels and (self.format.mean, self.format.std) != PIXELS["0..255"]:
            return self._levels.of(batch)
        return batch.round() - 128 * (self._dtype == np.int8)

    def _has_channels_first(self, graph: Graph, x: Variable, shape: tuple[int, ...]) -> bool:
        return self.format.layout == "chw" and len(shape) > 2

    def calibrate(self, loss: Callable[[], float] | None, informed: float, say: Say) -> None:
        """A head that knows these classes already shows which range it was trained on."""
        format = self.format
        ranges = {name: pair for name, pair in PIXELS.items() if len(pair[0]) in (1, format.channels)}
        name = next((name for name, pair in ranges.items() if pair == (format.mean, format.std)), "that it records")
        if self._range_is_open and loss is not None:
            losses = {}
            for other, (format.mean, format.std) in ranges.items():
                losses[other] = loss()
            best = min(losses, key=lambda other: np.nan_to_num(losses[other], nan=np.inf))
            name = best if losses[best] < informed and 2 * losses[best] < losses[name] else name
            format.mean, format.std = ranges[name]
        colour = "grey" if format.channels == 1 else "colour"
        say(f"Images: {colour}, {format.width} x {format.height}, with pixels in the range {name} (see --pixels).")

    def explain(self, explainer: Explainer, row: int, feeds: dict[str, Array]) -> Explanation:
        entry = explainer.explain(feeds, is_image=True)[0]
        entry.image, pixels = self._files[row], self.image(row)
        if self.format.layout == "flat" and entry.heat.shape == (pixels.size,):
            entry.heat = entry.heat.reshape(pixels.shape).sum(axis=-1)
        return entry


def recognises(source: Source, stored: Description) -> bool:
    suffixes = () if source.is_labelled else SUFFIXES  # only a folder's name gives a label
    return all(path.is_dir() or path.suffix.lower() in suffixes for path in source.paths)


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    if not (files := [file for path in source.paths for file in (image_files(path) if path.is_dir() else [path])]):
        raise DataError(f"there are no images in {', '.join(repr(str(path)) for path in source.paths)}")
    return Images(graph, files, stored.image, source)


def _class_files(folder: Path, source: Source, fewest: int, say: Say) -> dict[str, list[Path]]:
    subfolders = folders.subfolders(folder)
    found = {path.name: image_files(path) for path in subfolders if path.name not in source.ignore}
    if len(classes := {name: files for name, files in found.items() if files}) < fewest:
        if folders.are_images_and_labels(folder):
            raise DataError(f"{str(folder)!r} has no images of masks beside its images; boxes cannot be learnt")
        raise DataError(f"expected a folder of images for each class in {str(folder)!r}, found {len(classes)}")
    taken = {file for files in classes.values() for file in files}
    others = (path for item in (folder, *subfolders) for path in sorted(item.iterdir()) if path.is_file())
    if left := [path.name for path in others if is_visible(path) and path not in taken]:
        say(f"Left out {listed(left)}: not images, or not in the folder of a class.")
    if empty := sorted(found.keys() - classes.keys()):
        say(f"Left out the folders without images: {listed(empty)}.")
    return classes


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    training, validation = folders.splits(source.path, source.validation_data, say)
    parts = [_class_files(training, source, 1 if stored.labels else 2, say)]
    parts.append({} if validation is None else _class_files(validation, source, 1, say))
    named = [(name, file) for classes in parts for name, files in classes.items() for file in files]
    examples = Images(graph, [file for _, file in named], stored.image, source)
    for row in range(len(examples)):  # a damaged file should stop the run now, and not in the middle
        examples.image(row)
    labels = np.array([name for name, _ in named])
    if all(name.isdecimal() and name.isascii() and name == str(int(name)) for classes in parts for name in classes):
        labels = labels.astype(np.int64)
    labels = reader.read_array(labels, repr(str(training)))
    return Labelled(examples, labels, Description(image=examples.format), sum(map(len, parts[1].values())))
