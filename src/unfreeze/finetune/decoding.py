"""Tunes a language model on chats or text, saying each choice on the way."""

from __future__ import annotations

import dataclasses
import gc
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError, TrainingError
from unfreeze._util.text import counted
from unfreeze.api.graph import Graph, data_of, forget_programs
from unfreeze.callbacks import Callback, History, Run
from unfreeze.core.dtypes import Array
from unfreeze.finetune import batching, checkpoints, pace, quantized
from unfreeze.finetune.data import conversations
from unfreeze.finetune.data.conversations import Sequenced
from unfreeze.finetune.data.examples import Say, quiet
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.data.reading import require_options
from unfreeze.finetune.settings import Settings
from unfreeze.language.companions import Companions
from unfreeze.language.model import decoder_of
from unfreeze.language.objective import Objective
from unfreeze.language.vocabulary import Vocabulary
from unfreeze.passes import lora
from unfreeze.train.trainer import Trainer

_FOR_LABELS = ("classes", "class_weights", "scores", "keep_sparse", "workers")
_RANK, _LORA_RATE, _FULL_RATE = 8, 5e-4, 5e-5
_MOST_TOKENS, _BATCH_SIZE = 1024, 4
_TOKENS_AT_ONCE = 128
"""A step's memory grows with them, so a batch of more is taken in parts, whose gradients add up."""
_FEWEST_TO_JUDGE, _JUDGED_BATCHES, _SAMPLE_TOKENS = 10, 4, 24


class _Batches(Sequence[dict[str, Array]]):
    """Examples of like length go together. Long ones come in smaller batches than `size`."""

    def __init__(self, examples: Sequence[Sequenced], size: int, objective: Objective) -> None:
        self._examples, self._size, self._objective = examples, size, objective
        self.deal(0, 0)

    def deal(self, seed: int, epoch: int) -> None:
        random, self._batches = np.random.default_rng([seed, epoch]), [list[Sequenced]()]
        shuffled = [self._examples[row] for row in random.permutation(len(self._examples))]
        for example in sorted(shuffled, key=lambda item: len(item.ids)):
            room = min(max(2 * _TOKENS_AT_ONCE // len(example.ids), 1), self._size)
            self._batches += [[]] * (len(self._batches[-1]) >= room)
            self._batches[-1].append(example)
        random.shuffle(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, place: Any) -> Any:
        return self._objective.feeds(self._batches[place])


class LanguageTuning(Callback):
    """Making one reads the data and adds the adapters. The graph keeps its inputs and outputs throughout."""

    def __init__(self, graph: Graph, companions: Companions, source: Source, settings: Settings, say: Say) -> None:
        for name in (name for name in _FOR_LABELS if getattr(settings, name)):
            raise TrainingError(f"--{name.replace('_', '-')} is not for a language model; leave it out")
        require_options(source, ("texts", "tokenizer"))
        if not settings.lora and not settings.train:
            say(f"Chose --lora {_RANK}; --train '*' trains all weights instead.")
            settings = dataclasses.replace(settings, lora=_RANK)
        self.graph, self._settings, self._say = graph, settings, say
        self._vocabulary = Vocabulary(companions)
        self._limit = min(companions.context or _MOST_TOKENS, _MOST_TOKENS)
        training, self.held_out = self._read(source)
        quantized.prepare(graph, settings, say)
        self._choose_weights(decoder_of(graph, companions).logits.shape)
        self._objective = Objective(decoder_of(graph, companions))
        size, length = settings.batch_size or _BATCH_SIZE, np.median([len(item.ids) for item in training])
        rows = max(n for n in range(1, size + 1) if n == 1 or (size % n == 0 and n * length <= _TOKENS_AT_ONCE))
        self._training, self._asked = (
            _Batches(training, rows, self._objective),
            (self.held_out or training)[0],
        )
        judged = _Batches(self.held_out or training, rows, self._objective)
        self._judged = [
            judged[place] for place in range(len(judged) if self.held_out else min(len(judged), _JUDGED_BATCHES))
        ]
        self.epochs = settings.epochs or min(max(math.ceil(100 * size / len(training)), 1), 10)
        self.lr = (_LORA_RATE if settings.lora else _FULL_RATE) if settings.lr is None else settings.lr
        optimizer = pace.OPTIMIZERS[settings.optimizer](self.lr)
        self.trainer = Trainer(self._objective.loss, optimizer, accumulate=size // rows, device=settings.device)
        self._best: tuple[float, int, dict[str, Array]] | None = None
        count = sum(item.value.size for item in graph.parameters.values())
        say(f"Examples: {len(training)} to train on, and {len(self.held_out)} held out.")
        say(f"Training {count:,} weights for {counted(self.epochs, 'epoch')} in batches of {size}.")
        say(f"Optimiser: {type(optimizer).__name__}, at a rate of {self.lr:g}.")

    def _read(self, source: Source) -> tuple[list[Sequenced], list[Sequenced]]:
        examples = conversations.read(source.path, source, self._vocabulary, self._limit, self._say)
        if source.validation_data is None:
            rows = batching.split(np.zeros(len(examples), int), self._settings.validation, self._settings.seed, 1)
            return [examples[row] for row in rows[0]], [examples[row] for row in rows[1]]
        if self._settings.validation is not None:
            raise DataError("the data has its own examples for validation, so leave out --validation")
        return examples, conversations.read(source.validation_data, source, self._vocabulary, self._limit, quiet)

    def _choose_weights(self, logits: Sequence[Any] | None) -> None:
        graph, settings = self.graph, self._settings
        if graph.parameters:
            graph.freeze(*graph.parameters.values())
        if not settings.lora:
            graph.unfreeze(*settings.train, quantized=settings.keep_quantized)
            return
        sites = lora.chosen_sites(data_of(graph), settings.train or ["*"])
        if not settings.train:  # the head is as large as many layers, and is often the embedding too
            widest = (
                (logits or [None])[-1] if isinstance((logits or [None])[-1], int) else max(max(x.shape) for x in sites)
            )
            sites = [site for site in sites if widest not in site.shape and ".lora_" not in site.weight.name] or sites
        lora.add_adapters(data_of(graph), sites, settings.lora, 1.0, settings.seed)
        self._say(quantized.lora_line(settings.lora, settings))

    def perplexity(self) -> float:
        return math.exp(min(self._objective.mean_loss(self._judged, self._settings.device), 700))

    def sample(self) -> tuple[str, str]:
        """The end of an example's prompt, and what the model makes of it."""
        ids, is_learnt = self._asked
        start = int(is_learnt.argmax()) if not is_learnt[1] else min(max(len(ids) // 2, 1), 16)
        vocabulary, prompt = self._vocabulary, ids[:start].tolist()
        count = min(_SAMPLE_TOKENS, self._limit - start)
        answer = self._objective.continuation(prompt, count, vocabulary.stops, self._settings.device)
        return " ".join(vocabulary.text_of(prompt).split())[-80:], "".join(vocabulary.pieces(answer, prompt))

    def fit(self, checkpoint: Path | None, spare: Path) -> History:
        inner, settings = self._objective.graph, self._settings
        counts = np.array([len(self._training), settings.seed, settings.lora or 0])
        checkpoints.mark_run(inner, [counts, self._judged[0]["ids"]], "language")
        keeping = checkpoints.keeping(inner, checkpoint, spare, self._say)
        forget_programs(inner)
        self.trainer.explain(self._training[0])
        gc.collect()  # compiling leaves much behind, which should go before the first step takes its memory
        history = self.trainer.fit(self._training, self.epochs, callbacks=[self, keeping], resume=checkpoint or False)
        if self._best is not None and self._best[1] != self.trainer.epochs:
            for name, array in self._best[2].items():
                inner[name].value = array
            self._say(f"Kept the weights of epoch {self._best[1]}, which had the best held-out perplexity.")
        del self.trainer
        gc.collect()  # the step's memory is not to add to that of the last evaluation
        return history

    def on_start(self, run: Run) -> None:
        self._training.deal(self._settings.seed, run.trainer.epochs)

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        epoch, held = run.trainer.epochs, self.perplexity() if self.held_out else None
        if held and len(self.held_out) >= _FEWEST_TO_JUDGE and (self._best is None or held <= self._best[0]):
            self._best = held, epoch, {name: np.array(item.value) for name, item in run.graph.parameters.items()}
        if epoch in (1, self.epochs) or epoch % math.ceil(self.epochs / 20) == 0:
            more = f"; held out: perplexity {held:.4g}" if held else ""
            self._say(f"Epoch {epoch}/{self.epochs}: loss {scores['loss']:.4g}{more}")
        self.on_start(run)

    def finish(self) -> None:
        """Lets go of the programs, whose packed weights would otherwise add to the memory that saving takes."""
        del self._objective
        gc.collect()
