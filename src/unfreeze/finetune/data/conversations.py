"""Chats, prompts with completions, and plain text, as tokens of which some are to be learnt."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data import records
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.data.table_files import explaining_failure, read_table, text_lines
from unfreeze.language.vocabulary import Vocabulary, shared_start

_PAIRS = (("prompt", "completion"), ("question", "answer"), ("instruction", "response"))
_TEXT_WINDOW = 256


class Sequenced(NamedTuple):
    ids: Array
    is_learnt: Array
    """For each token. The first never is, as nothing comes before it."""


def _records(path: Path, source: Source, say: Say) -> Iterator[tuple[int, Mapping[str, Any]]]:
    name = path.name.lower().removesuffix(".gz")
    if not name.endswith((".txt", ".md", ".json", ".jsonl", ".ndjson", ".parquet")):
        wanted = [*source.texts, "messages", "text", *(column for pair in _PAIRS for column in pair)]
        table = read_table(path, wanted, say, has_header=source.has_header)
        for line, *cells in zip(table.lines, *table.columns.values(), strict=True):
            yield line, dict(zip(table.columns, cells, strict=True))
        return
    with explaining_failure(path):
        if name.endswith(".parquet"):
            with path.open("rb") as file:
                yield from records.parquet_records(file)
        elif name.endswith((".txt", ".md")):
            yield 1, {"text": "".join(text_lines(path, say)())}
        else:
            yield from records.json_records(text_lines(path, say)())


def _columns(record: Mapping[str, Any], named: Sequence[str]) -> list[str]:
    spelled = {key.strip().lower(): key for key in record}
    choices = [[name.lower() for name in named]] if named else [["messages"], *map(list, _PAIRS), ["text"]]
    for choice in choices:
        if all(name in spelled for name in choice) and len(choice) <= 2:
            return [spelled[name] for name in choice]
    wanted = listed(named) if named else "'messages', or 'prompt' and 'completion', or 'text'"
    raise DataError(f"expected {wanted}, got {listed(record)}; --text names a column, or a prompt's and an answer's")


def _encoded(cells: Sequence[Any], is_chat: bool, vocabulary: Vocabulary) -> tuple[list[int], list[range]]:
    if is_chat:
        try:
            return vocabulary.of_chat(json.loads(cells[0]) if isinstance(cells[0], str) else cells[0])
        except json.JSONDecodeError as error:
            raise DataError(f"the messages are not JSON: {error.msg}") from None
    if all(isinstance(cell, list) for cell in cells):
        return vocabulary.of_chat([message for cell in cells for message in cell])
    if any(cell is None or isinstance(cell, list | dict) or not str(cell).strip() for cell in cells):
        raise DataError("expected a text, but it is empty or is not one")
    *prompt, answer = map(str, cells)
    if prompt and vocabulary.has_template:
        return vocabulary.of_chat([{"role": "user", "content": prompt[0]}, {"role": "assistant", "content": answer}])
    ids = vocabulary.of_text("".join([*prompt, answer]))
    start = shared_start(ids, vocabulary.of_text(prompt[0])) if prompt else 0
    ids += vocabulary.stops[:1] * (not set(ids[-1:]) & set(vocabulary.stops))
    return ids, [range(start, len(ids))]


def read(path: Path, source: Source, vocabulary: Vocabulary, limit: int, say: Say) -> list[Sequenced]:
    """Plain text is split into pieces, and anything else is cut, at `limit` tokens."""
    found, cut, kinds = [], 0, dict[str, None]()
    for line, record in _records(path, source, say):
        try:
            columns = _columns(record, source.texts)
            cells = [record[column] for column in columns]
            is_chat = len(cells) == 1 and (columns[0].strip().lower() == "messages" or isinstance(cells[0], list))
            ids, answers = _encoded(cells, is_chat, vocabulary)
            is_learnt, is_plain = np.zeros(len(ids), bool), len(cells) == 1 and not is_chat
            for answer in answers:
                is_learnt[max(answer.start, 1) : answer.stop] = True
            if not is_learnt[:limit].any():
                raise DataError(f"nothing is left to learn within the first {limit:,} tokens; shorten it")
        except DataError as error:
            raise DataError(f"{str(path)!r}, line {line}: {error}") from None
        end = int(np.flatnonzero(is_learnt)[-1]) + 1
        size = min(limit, _TEXT_WINDOW) if is_plain else limit
        cut += end > size and not is_plain
        for start in range(0, end - 1, size - 1) if is_plain else [0]:
            piece = slice(start, min(start + size, end))
            found.append(Sequenced(np.array(ids[piece], np.int32), np.append(False, is_learnt[piece][1:])))
        kinds[f"plain text in {columns[0]!r}" if is_plain else f"the answers in {listed(columns)}"] = None
    if not found:
        raise DataError(f"{str(path)!r} has no examples")
    say(f"Learning {' and '.join(kinds)}: {sum(int(item.is_learnt.sum()) for item in found):,} tokens.")
    if cut:
        say(f"Warning: {cut:,} of the {len(found):,} examples are longer than {limit:,} tokens, and are cut there.")
    return found
