"""How folders of images are laid out: by class, into splits, and with masks."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from unfreeze._util.errors import DataError
from unfreeze.finetune.data.examples import Say, quiet

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_TRAINING, _VALIDATION, _TEST = ("train", "training"), ("val", "valid", "validation", "dev"), ("test", "testing")
_IMAGES = ("images", "image", "imgs", "img", "jpegimages")
_MASKS = ("masks", "mask", "segmentationclass", "annotations", "labels", "label", "gt")


def is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def image_files(folder: Path) -> list[Path]:
    """At any depth, in order."""
    files = []
    for path in sorted(filter(is_visible, folder.iterdir())):
        files += image_files(path) if path.is_dir() else [path] * (path.suffix.lower() in SUFFIXES)
    return files


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and is_visible(path))


def _named(folder: Path, names: Collection[str]) -> Path | None:
    found = {path.name.lower(): path for path in subfolders(folder)}
    return next((found[name] for name in names if name in found), None)


def splits(folder: Path, validation: Path | None, say: Say) -> tuple[Path, Path | None]:
    """The folder to train on and the one to hold out. The user's `validation` wins over a folder such as val/."""
    if validation is not None and not validation.is_dir():
        raise DataError(f"expected a folder of images as --validation-data, got the file {str(validation)!r}")
    names = {path.name.lower() for path in subfolders(folder)}
    if (training := _named(folder, _TRAINING)) is None:
        return folder, validation
    if not names <= {*_TRAINING, *_VALIDATION, *_TEST} and not (_named(folder, _VALIDATION) and subfolders(training)):
        return folder, validation  # a train may well be a class, beside a bus
    validation = validation or _named(folder, _VALIDATION)
    say(f"Training on {str(training)!r}" + (f", and holding out {str(validation)!r}." if validation else "."))
    for path in subfolders(folder):
        if path not in (training, validation):
            say(f"Left out {str(path)!r}.")
    return training, validation


def are_images_and_labels(folder: Path) -> bool:
    return bool(_named(folder, _IMAGES) and _named(folder, _MASKS))


def images_and_masks(folder: Path) -> tuple[Path, Path] | None:
    images, masks = _named(folder, _IMAGES), _named(folder, _MASKS)
    return (images, masks) if images and masks and image_files(masks) else None


def has_masks(folder: Path) -> bool:
    return folder.is_dir() and images_and_masks(splits(folder, None, quiet)[0]) is not None
