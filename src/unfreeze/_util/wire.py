"""The numbers and checksums that protocol buffers, TFRecords and LevelDB's tables are made of."""

from typing import BinaryIO

import google_crc32c


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("expected a whole number, found damaged or cut-off data")


def masked_crc32c(content: bytes) -> int:
    checksum: int = google_crc32c.value(content)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
