"""TensorBoard's event files: protocol buffers in TFRecord frames."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping

import numpy as np

from unfreeze._util.wire import masked_crc32c, varint


def _masked_crc(content: bytes) -> bytes:
    return struct.pack("<I", masked_crc32c(content))


def _field(number: int, content: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(content)) + content


def _event(step: int, what: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + varint(step) + what
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def opening(step: int) -> bytes:
    """The format's version, and a session's start, at which TensorBoard drops older events from `step` on."""
    return _event(0, _field(3, b"brain.Event:2")) + _event(step, _field(7, b"\x08\x01"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    with np.errstate(over="ignore"):
        entries = [_field(1, tag.encode()) + b"\x15" + np.array(item, "<f4").tobytes() for tag, item in values.items()]
    return _event(step, _field(5, b"".join(_field(1, entry) for entry in entries)))
