"""Between texts or chats, and token ids."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from unfreeze._util.errors import DataError, MissingExtraError, ModelFileError
from unfreeze._util.extras import import_extra
from unfreeze._util.tokenizing import encoder_for
from unfreeze.language.companions import Companions

Chat: TypeAlias = Sequence[Mapping[str, Any]]
_MARK = "\ue000\ue001"
"""Characters for private use, which show where a template puts the answers."""
_STOP_WITHIN = 3
"""Tokens after an answer."""


def checked_chat(messages: Any) -> Chat:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence) or not messages:
        raise DataError('expected a list of messages such as {"role": "user", "content": "Hello"}')
    for number, message in enumerate(messages, 1):
        for key in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise DataError(f'message {number} needs a text under "{key}"')
    return messages


class Vocabulary:
    def __init__(self, companions: Companions) -> None:
        if not (settings := companions.settings("tokenizer.json")):
            raise ModelFileError(
                "found no tokenizer.json beside the model or above it; put it there, or name it with --tokenizer"
            )
        try:
            self._encoder = encoder_for(settings | {"padding": None, "truncation": None})
        except MissingExtraError:
            raise
        except Exception as error:  # the library raises plain exceptions
            raise ModelFileError(f"cannot use {str(companions.path('tokenizer.json'))!r}: {error}") from None
        config = companions.settings("special_tokens_map.json") | companions.settings("tokenizer_config.json")
        tokens = {key: item.get("content") if isinstance(item, dict) else item for key, item in config.items()}
        self._special = {key: item for key, item in tokens.items() if key.endswith("_token") and isinstance(item, str)}
        source = companions.text("chat_template.jinja") or config.get("chat_template")
        if isinstance(source, list):
            source = next((item["template"] for item in source if item["name"] == "default"), None)
        self._source: str | None = source
        named = [self._encoder.token_to_id(self._special["eos_token"])] if "eos_token" in self._special else []
        listed = [config.get("eos_token_id") for config in companions.configs]
        found = [token for item in named + listed for token in (item if isinstance(item, list) else [item])]
        self.stops = [token for token in dict.fromkeys(found) if isinstance(token, int)]

    @property
    def has_template(self) -> bool:
        return bool(self._source)

    @cached_property
    def _template(self) -> Any:
        if not self._source:
            raise DataError("the model has no chat template, so it only continues plain text; give it a text")
        sandbox = import_extra("jinja2.sandbox", "language", "rendering a chat template")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = datetime.datetime.now().strftime
        # Transformers marks answers with a tag of its own, which adds no text.
        source = re.sub(r"\{%(-?)\s*generation\s*(-?)%\}", r"{%\1 if true \2%}", self._source)
        return environment.from_string(re.sub(r"\{%(-?)\s*endgeneration\s*(-?)%\}", r"{%\1 endif \2%}", source))

    def _rendered(self, messages: Chat, asks: bool) -> str:
        jinja = import_extra("jinja2", "language", "rendering a chat template")
        try:
            return str(self._template.render(messages=messages, add_generation_prompt=asks, **self._special))
        except (jinja.TemplateError, TypeError, OverflowError) as error:
            raise DataError(f"the model's chat template failed: {error}") from None

    def of_text(self, text: str, *, is_whole: bool = True) -> list[int]:
        """A whole text gets the tokens that the model expects around one."""
        return list(self._encoder.encode(text, add_special_tokens=is_whole).ids)

    def of_question(self, messages: Chat) -> list[int]:
        return self.of_text(self._rendered(checked_chat(messages), asks=True), is_whole=False)

    def of_chat(self, messages: Chat) -> tuple[list[int], list[range]]:
        """The ids, and the places of each answer with the token that ends it."""
        marked = [
            {**item, "content": _marked(item["content"])} if item["role"] == "assistant" else item
            for item in checked_chat(messages)
        ]
        parts = self._rendered(marked, asks=False).split(_MARK)
        if len(parts) == 1:
            raise DataError('the chat has no answer to learn; expected a message with the role "assistant"')
        ids = self.of_text("".join(parts), is_whole=False)
        ends = [
            shared_start(ids, self.of_text("".join(parts[:count]), is_whole=False)) for count in range(1, len(parts))
        ]
        answers = []
        for start, end in zip(ends[::2], ends[1::2], strict=False):
            after = range(end, min(end + _STOP_WITHIN, len(ids)))
            answers.append(range(start, next((place + 1 for place in after if ids[place] in self.stops), end + 1)))
        return ids, answers

    def text_of(self, ids: Sequence[int]) -> str:
        return str(self._encoder.decode(list(ids), skip_special_tokens=True))

    def pieces(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """The text as it comes. A token may be part of a character, and reads differently at the start of a text."""
        ids = list(before[-4:])
        known = len(ids)
        for token in tokens:
            ids.append(token)
            old, new = self.text_of(ids[:known]), self.text_of(ids)
            if len(new) > len(old) and not new.endswith("\ufffd"):
                yield new[len(old) :]
                ids = ids[known:]
                known = len(ids)
        if rest := self.text_of(ids)[len(self.text_of(ids[:known])) :]:
            yield rest


def _marked(answer: str) -> str:
    """Inside its spaces, which a template may trim."""
    return answer.replace(answer.strip(), f"{_MARK}{answer.strip()}{_MARK}", 1)


def shared_start(a: Sequence[int], b: Sequence[int]) -> int:
    return next((place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _refuse(message: str) -> None:
    raise DataError(f"the model's chat template refuses this chat: {message}")
