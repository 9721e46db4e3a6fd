"""How ND4J identifies its ops. `catalogue.tsv` holds the names, least counts and legacy numbers of January 2021."""

from __future__ import annotations

import csv
import functools
from dataclasses import dataclass
from importlib import resources

CUSTOM = 21
_WORD = 2**64


@functools.cache
def _hash_table() -> list[int]:
    table, state = [], 0x544B2FBACAAF1684
    for _ in range(256):
        for _ in range(31):
            state ^= state >> 7
            state ^= (state << 11) % _WORD
            state ^= state >> 10
        table.append(state)
    return table


def op_hash(name: str) -> int:
    table, state = _hash_table(), 0xBB40E64DA205B064
    for byte in name.encode():
        for entry in (byte, 0):
            state = (state * 7664345821815920749) % _WORD ^ table[entry]
    return (state + _WORD // 2) % _WORD - _WORD // 2


@dataclass(frozen=True)
class Entry:
    name: str
    inputs: int
    """The least number; negative where it varies. The same goes for `outputs`."""
    outputs: int
    op_type: int
    legacy_number: int | None
    tier: int
    """1 for an op that a SameDiff namespace or import rule reaches, and 2 for other useful ones."""
    aliases: tuple[str, ...]
    tensorflow_names: tuple[str, ...]
    """The names that ND4J itself gives, in an import rule or the op's class. The same goes for `onnx_names`."""
    onnx_names: tuple[str, ...]

    @property
    def is_legacy(self) -> bool:
        return self.op_type != CUSTOM

    @property
    def number(self) -> int:
        """What identifies the op in a file, beside `op_type`."""
        return op_hash(self.name) if self.legacy_number is None else self.legacy_number


@functools.cache
def entries() -> list[Entry]:
    lines = resources.files(__package__).joinpath("catalogue.tsv").read_text().splitlines()
    return [
        Entry(
            name,
            int(inputs or -1),
            int(outputs or -1),
            int(op_type),
            int(number) if number else None,
            int(tier),
            *(tuple(filter(None, names.split(","))) for names in others),
        )
        for name, inputs, outputs, op_type, number, tier, *others in csv.reader(lines[1:], delimiter="\t")
    ]


@functools.cache
def _by_name(legacy: bool) -> dict[str, Entry]:
    """Later keys win: a name beats an alias, exact case beats lower case, and the wanted kind beats the other."""
    ordered = sorted(entries(), key=lambda entry: entry.is_legacy == legacy)
    lowered = {name.lower(): entry for entry in ordered for name in (*entry.aliases, entry.name)}
    return (
        lowered
        | {alias: entry for entry in ordered for alias in entry.aliases}
        | {entry.name: entry for entry in ordered}
    )


def find(name: str, legacy: bool = False) -> Entry | None:
    """Some names belong to a custom op and to a legacy one; `legacy` says which is meant."""
    return _by_name(legacy).get(name) or _by_name(legacy).get(name.lower())
