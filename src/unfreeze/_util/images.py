"""Opens image files, by Pillow."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unfreeze._util.errors import DataError
from unfreeze._util.extras import import_extra


def pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "images", "working with images")


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Pillow decodes late, so what fails inside the block is put down to the file too."""
    try:
        with pillow().open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, pillow().DecompressionBombError) as error:
        raise DataError(f"cannot read the image {str(path)!r}: {getattr(error, 'strerror', None) or error}") from None


def upright(path: str | os.PathLike[str]) -> Any:
    """Decoded, and turned as its camera noted."""
    with opened(path) as image:
        return pillow("ImageOps").exif_transpose(image)
