"""TensorBoard's event files: protocol buffers in TFRecord frames."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping

import numpy as np


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _event(step: int, what: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + what
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def opening(step: int) -> bytes:
    """The format's version, and a session's start, at which TensorBoard drops older events from `step` on."""
    return _event(0, _field(3, b"brain.Event:2")) + _event(step, _field(7, b"\x08\x01"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    with np.errstate(over="ignore"):
        entries = [_field(1, tag.encode()) + b"\x15" + np.array(item, "<f4").tobytes() for tag, item in values.items()]
    return _event(step, _field(5, b"".join(_field(1, entry) for entry in entries)))
