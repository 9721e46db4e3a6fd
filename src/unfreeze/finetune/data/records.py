"""Reads the files whose cells have types: JSON Lines, Parquet and Excel's workbooks."""

from __future__ import annotations

import itertools
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any, TypeAlias

from unfreeze._util.errors import DataError
from unfreeze._util.extras import import_extra
from unfreeze._util.text import listed
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.data.headers import ROWS_SAMPLED, Row, folded, holds

Records: TypeAlias = Iterator[tuple[int, dict[str, Any]]]
"""The number and the cells of each row."""

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_PARQUET_ROWS_AT_ONCE = 2048


def require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"more than one column is named {listed(repeated)}")


def spread(records: Records, whole: Collection[str]) -> Records:
    """Lists and objects become columns such as `vector[0]` and `size.width`, except the lists named in `whole`."""

    def cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from cells(f"{name}.{key}", item)
        elif isinstance(value, list) and folded(name) not in whole:
            for index, item in enumerate(value):
                yield from cells(f"{name}[{index}]", item)
        else:
            yield name, value

    for line, record in records:
        yield line, dict(cell for name, value in record.items() for cell in cells(name.strip(), value))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        require_distinct(key for key, _ in pairs)
    return record


def _json_values(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Line by line, until a value spans several. The rest is then read at once."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique)
    for line, text in enumerate(lines, 1):
        try:
            values = [(line, decoder.decode(text))] if text.strip() else []
        except (ValueError, RecursionError):
            yield from _json_values_in(text + "".join(lines), line, decoder)
        else:
            yield from values


def _json_values_in(text: str, line: int, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    start = end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise DataError(f"row {line} is not valid JSON: {getattr(error, 'msg', error)}") from None
        yield line, value


def json_records(lines: Iterator[str]) -> Records:
    count = 0
    for line, value in _json_values(lines):
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise DataError(f"row {line} is not an object with a key for each column")
            count += 1
            yield count if isinstance(value, list) else line, record


def parquet_records(file: IO[bytes]) -> Records:
    arrow, parquet = (import_extra(name, "parquet", "reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        table = parquet.ParquetFile(file)
        require_distinct(table.schema_arrow.names)
        batches = table.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except arrow.ArrowException as error:
        raise DataError(str(error)) from None


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    """Those that are not empty."""
    sheet.reset_dimensions()  # some programs note a wrong size, at which reading would stop
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if (row := Row(line, ["" if value is None else str(value) for value in values])).filled:
            yield row


def workbook_rows(file: IO[bytes], wanted: Collection[str], say: Say) -> Iterator[Row]:
    """Of the first visible sheet that has a `wanted` name, or else of the first. A formula gives its saved value."""
    openpyxl = import_extra("openpyxl", "excel", "reading a workbook")
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        names = [name for name in wanted if not name.isdecimal()]
        openings = ((sheet, itertools.islice(_sheet_rows(sheet), ROWS_SAMPLED)) for sheet in sheets)
        chosen = next((sheet for sheet, rows in openings if any(holds(row, names) for row in rows)), sheets[0])
        if others := [sheet.title for sheet in sheets if sheet is not chosen]:
            say(f"Read the sheet {chosen.title!r}, and left out {listed(others)}.")
        yield from _sheet_rows(chosen)
    except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError):
        raise DataError("it is a zip archive, but not a whole .xlsx workbook; unpack it, or save it as CSV") from None
