"""A decoder with its tokenizer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from unfreeze import tuning
from unfreeze._util.errors import DataError
from unfreeze.api import graph as graphs
from unfreeze.formats.hub import local_path
from unfreeze.language.companions import Companions
from unfreeze.language.decoder import Decoder
from unfreeze.language.sampling import Sampler
from unfreeze.language.stepping import Context, Stepper
from unfreeze.language.vocabulary import Chat, Vocabulary


def decoder_of(graph: graphs.Graph, companions: Companions) -> Decoder:
    return Decoder(graphs.data_of(graph), companions.number("head_size", "head_dim"))


class Model:
    """What `load` gives. Edits of its `graph`, such as adapters or training, show in the next text."""

    def __init__(self, graph: graphs.Graph, companions: Companions) -> None:
        self.graph, self._companions = graph, companions
        self._stepper = Stepper(decoder_of(graph, companions))
        self._vocabulary = Vocabulary(companions)

    def generate(
        self,
        prompt: str | Chat,
        max_tokens: int = 256,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        raw: bool = False,
    ) -> str:
        """The answer to a prompt or to a list of messages, without the prompt.

        A text is a user's message if the model has a chat template, and is continued if it has none, or with `raw`.
        At a `temperature` of 0 the likeliest token is taken. Above, tokens are drawn from the `top_k` likeliest, and
        among those from the fewest whose probabilities reach `top_p`.
        """
        return "".join(self.stream(prompt, max_tokens, temperature, top_k=top_k, top_p=top_p, seed=seed, raw=raw))

    def stream(
        self,
        prompt: str | Chat,
        max_tokens: int = 256,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """Yields the text of `generate` in pieces, as it is made."""
        sampler, vocabulary = Sampler(temperature, top_k, top_p, seed), self._vocabulary
        if not (isinstance(max_tokens, int | np.integer) and max_tokens >= 1):
            raise DataError(f"expected max_tokens to be a positive integer, got {max_tokens!r}")
        if isinstance(prompt, str) and (raw or not vocabulary.has_template):
            ids = before = vocabulary.of_text(prompt)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids, before = vocabulary.of_question(messages), []
        if not ids:
            raise DataError("the prompt has no tokens; give some text to continue")
        if (context := self._companions.context) is not None and len(ids) >= context:
            raise DataError(
                f"the prompt has {len(ids):,} tokens, and the model's context holds {context:,}; shorten it"
            )
        return vocabulary.pieces(self._tokens(ids, max_tokens, sampler), before)

    def _tokens(self, ids: Sequence[int], count: int, sampler: Sampler) -> Iterator[int]:
        if self._stepper.revision != graphs.data_of(self.graph).revision:
            self._stepper = Stepper(decoder_of(self.graph, self._companions))
        context, limit = Context(self._stepper), self._companions.context
        for length in range(len(ids), len(ids) + count):
            if length == limit:
                warnings.warn(f"the text is cut where it fills the model's context of {limit:,} tokens", stacklevel=4)
                return
            if (token := sampler(context.read(ids))) in self._vocabulary.stops:
                return
            yield token
            ids = [token]


def load(
    path: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
) -> Model:
    """Opens a decoder, with the tokenizer, chat template and stop tokens that lie beside it or above it.

    `path` may be `hf://owner/repo/file`. `adapter` is as for `tuning.load_adapter`, and `tokenizer` names a
    tokenizer.json, or its folder, in another place.
    """
    source = os.fspath(path)
    graph = graphs.load(local_path(source))
    if adapter is not None:
        tuning.load_adapter(graph, adapter)
    return Model(graph, Companions(source, None if tokenizer is None else os.fspath(tokenizer)))
