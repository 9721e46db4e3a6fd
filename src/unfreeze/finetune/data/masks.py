"""Images with a mask each, whose pixels are the indices or the colours of classes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.images import pillow, upright
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data import folders, images
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.data.reading import require_options
from unfreeze.finetune.description import Description, ImageFormat

UNLABELLED = -100
_MOST_CLASSES, _MOST_SHADES = 256, 32
_MASK_ENDING = re.compile(r"[-_.](mask|seg|segmentation|label|gt)$", re.IGNORECASE)


def _pairs_in(image_folder: Path, mask_folder: Path) -> list[tuple[Path, Path]]:
    def key(path: Path, folder: Path) -> str:
        return str(path.relative_to(folder).with_suffix("")).casefold()

    pictures = folders.image_files(image_folder)
    if not pictures:
        raise DataError(f"there are no images in {str(image_folder)!r}")
    keys, masks = {key(path, image_folder) for path in pictures}, dict[str, Path]()
    for path in folders.image_files(mask_folder):
        name = key(path, mask_folder)
        if (name := name if name in keys else _MASK_ENDING.sub("", name)) not in keys:
            raise DataError(f"the mask {str(path)!r} has no image of its name; add the image or delete the mask")
        if masks.setdefault(name, path) != path:
            raise DataError(f"{str(masks[name])!r} and {str(path)!r} are masks of the same image; delete one")
    for path in pictures:
        if key(path, image_folder) not in masks:
            raise DataError(f"{str(path)!r} has no mask of its name in {str(mask_folder)!r}; add one or delete it")
    return [(path, masks[key(path, image_folder)]) for path in pictures]


def _pairs(source: Source, say: Say) -> list[list[tuple[Path, Path]]]:
    """Those to train on, and those to hold out. The splits may lie above or below images/ and masks/."""

    def parts(folder: Path) -> tuple[Path, Path]:
        if (found := folders.images_and_masks(folder)) is None:
            raise DataError(f"for segmentation, expected the folders images/ and masks/ in {str(folder)!r}")
        return found

    if not source.path.is_dir():
        raise DataError(f"for segmentation, expected a folder with images/ and masks/, got {str(source.path)!r}")
    training, validation = folders.splits(source.path, source.validation_data, say)
    pictures, masks = parts(training)
    own, held_out = folders.splits(pictures, None, say)
    pairs = _pairs_in(own, _counterpart(own, pictures, masks))
    if validation is not None:
        return [pairs, _pairs_in(*parts(validation))]
    return [pairs, [] if held_out is None else _pairs_in(held_out, _counterpart(held_out, pictures, masks))]


def _counterpart(folder: Path, pictures: Path, masks: Path) -> Path:
    if not (found := masks / folder.relative_to(pictures)).is_dir():
        raise DataError(f"expected the masks of {str(folder)!r} in {str(found)!r}")
    return found


def _codes(path: Path, as_colours: bool) -> Array | None:
    """An index, or a colour as 0xRRGGBB, for each pixel. None for colours unless `as_colours`."""
    image = upright(path)
    if image.mode in ("P", "I", "I;16") and not as_colours:
        return np.asarray(image).astype(np.int32)
    if image.mode in ("RGBA", "LA"):  # what is transparent is background
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "black"), image.convert("RGBA"))
    red, green, blue = np.moveaxis(np.asarray(image.convert("RGB")).astype(np.int32), -1, 0)
    is_lossy, is_grey = path.suffix.lower() in (".jpg", ".jpeg"), (red == green).all() and (green == blue).all()
    is_soft = is_grey and (is_lossy or np.count_nonzero(np.bincount(red.ravel())) > _MOST_SHADES)
    if is_soft and np.mean((red < 32) | (red > 223)) > 0.9 and (red.max() > 223 or not red.any()):
        red = green = blue = np.where(red > 127, 255, 0).astype(np.int32)  # black and white, with soft edges
        is_lossy = False
    if is_lossy:
        raise DataError(f"the mask {str(path)!r} is a JPEG, which blurs its classes; save the masks as PNG")
    return np.asarray(red << 16 | green << 8 | blue) if as_colours else np.asarray(red) if is_grey else None


class MaskedImages(images.Images):
    def __init__(self, graph: Graph, pairs: Sequence[tuple[Path, Path]], stored: Description, source: Source) -> None:
        super().__init__(graph, [image for image, _ in pairs], stored.image, source)
        self._masks = [mask for _, mask in pairs]
        self.are_colours = any(name.startswith("#") for name in stored.labels)
        self.classes: Mapping[int, int] = {}
        """From the code of a pixel to its class. The task sets it."""
        self.counts = self._counted(pairs)
        """The pixels of each code, for each mask."""

    def _counted(self, pairs: Sequence[tuple[Path, Path]]) -> list[Counter[int]]:
        counts, seen = [], set[int]()
        for image, mask in pairs:
            if (codes := _codes(mask, self.are_colours)) is None:
                self.are_colours = True
                return self._counted(pairs)
            if (size := upright(image).size) != codes.shape[::-1]:
                raise DataError(
                    f"the mask {str(mask)!r} is {codes.shape[1]} x {codes.shape[0]}, but its image is "
                    f"{size[0]} x {size[1]}; give both the same size"
                )
            values, pixels = np.unique(codes, return_counts=True)
            counts.append(Counter(dict(zip(values.tolist(), pixels.tolist(), strict=True))))
            if len(seen := seen | counts[-1].keys()) > (_MOST_CLASSES if self.are_colours else 2**12):
                raise DataError(
                    f"with {str(mask)!r}, the masks have {len(seen)} colours, too many for classes; "
                    "draw and resize masks without smoothing"
                )
        return counts

    def _classes_in(self, path: Path, format: ImageFormat) -> Array:
        image = pillow().fromarray(_codes(path, self.are_colours))
        codes = np.asarray(image.resize((format.width, format.height), pillow().NEAREST))
        values, places = np.unique(codes, return_inverse=True)
        return np.array([self.classes.get(code, UNLABELLED) for code in values.tolist()], np.int32)[places].reshape(
            codes.shape
        )

    def masks(self, rows: Array) -> Array:
        masks = [self._changed(self._decoded(self._masks[row], self._classes_in), row, True) for row in rows.tolist()]
        return np.stack(masks).astype(np.int64)


def read_labelled(graph: Graph, source: Source, say: Say) -> Labelled:
    """The labels are only the examples' numbers, as the masks stay in their files."""
    training, held_out = _pairs(source, say)
    require_options(source, images.OPTIONS)
    examples = MaskedImages(graph, training + held_out, Description.of(graph) or Description(), source)
    return Labelled(examples, np.arange(len(examples)), Description(image=examples.format), len(held_out))
