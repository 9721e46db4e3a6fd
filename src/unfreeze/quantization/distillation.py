"""Trains a graph to give what another one gives, on examples without labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from unfreeze import ops, optim, schedules
from unfreeze._util.errors import DataError, GraphError
from unfreeze.api.graph import Graph, data_of
from unfreeze.callbacks import Callback, EarlyStopping, History, Run
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.program import value_of
from unfreeze.core.variable import Variable, array_of, rank, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.passes import masters, scores
from unfreeze.passes.activation_ranges import free_ranges
from unfreeze.passes.quantized_weights import QuantizedWeight, quantized_weights
from unfreeze.passes.reals import real
from unfreeze.passes.surgery import store
from unfreeze.quantization import calibration, damping, rounding
from unfreeze.train.trainer import Trainer

_CACHED_BYTES = 2**30
_MOST_DAMPED_BITS = 4
_ROUNDING_BATCHES, _FEWEST_ROWS = 32, 16
_LEVELS_A_STEP, _STRETCH_A_STEP, _SHARE_A_STEP = 5e-3, 3e-4, 2e-3
"""How far one step of Adam moves a master in levels, and a scale or a float weight relative to its size."""


@dataclass(frozen=True)
class Closeness:
    error: float
    """The mean squared difference of the scores, as a share of the variance of the teacher's."""
    agreement: float | None
    """The share of rows whose highest score is the same. None for single scores."""

    def __str__(self) -> str:
        return f"error {self.error:.3g}" + ("" if self.agreement is None else f", agreement {self.agreement:.1%}")


class _Lessons:
    """The student's batches, each with the teacher's scores. Those are kept as far as memory allows."""

    def __init__(self, distillation: Distillation, batches: Sequence[Feeds]) -> None:
        self._distillation, self._batches = distillation, batches
        self._known: dict[int, dict[str, Array]] = {}
        self._bytes = 0
        self.order = np.arange(len(batches))

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, place: int) -> dict[Any, Array]:
        feeds = self._batches[place := int(self.order[place])]
        if (targets := self._known.get(place)) is None:
            targets = self._distillation.targets(feeds)
            self._bytes += sum(array.nbytes for array in targets.values())
            if self._bytes <= _CACHED_BYTES:
                self._known[place] = targets
        return {**feeds, **targets}


class _ClosestEpoch(EarlyStopping):
    """It never stops a run, but has its checkpoints hold the closest weights so far."""

    def __init__(self, results: Sequence[Closeness], epochs: int) -> None:
        super().__init__("error", epochs + 1, mode="min")
        self._results = results

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        super().on_epoch(run, {"error": self._results[-1].error})


class Distillation(Callback):
    """Making one refuses a teacher that does not match, and adds the loss to the student. `finish` takes that out.

    It keeps the weights that were closest on the held-out batches, be they those that the student came with.
    """

    def __init__(
        self, student: Graph, teacher: Graph, training: Sequence[Feeds], held_out: Sequence[Feeds], device: str = "cpu"
    ) -> None:
        self.student, self._teacher, self._training = student, teacher.copy(), training
        self._device, self.holds_out = device, bool(held_out)
        rows = max(len(np.atleast_1d(array)) for array in training[0].values())
        is_fixed = any(isinstance((item.shape or (None,))[0], int) for item in student.inputs)
        self._accumulate = max(min(_FEWEST_ROWS // rows, len(training)), 1) if is_fixed else 1
        self.epoch_steps = math.ceil(len(training) / self._accumulate)
        data_of(student).outputs = student.outputs
        self._own = set(student.variables)
        self._inputs = _paired_inputs(student, self._teacher)
        self._scores = paired_scores(student, self._teacher)
        self._placeholders = {
            ours: student.placeholder(
                data_of(student).fresh_name(f"teacher/{ours.name}"), "float32", (None,) * len(array.shape)
            )
            for ours, array in zip(self._scores, self._first_scores(training[0]), strict=True)
        }
        self._lessons, self._held_out = (
            _Lessons(self, training),
            _Lessons(self, held_out or training[: 4 * self._accumulate]),
        )
        self._counted = {ours: self._mask_for(ours, training[0]) for ours in self._scores}
        self._variances = self._teachers_variances()
        self.loss = self._add_loss()
        self.before = self.best = self.measure()
        self._weights: dict[Variable, Array] = {}
        self.kept = "the weights that it had"
        self.epochs: list[Closeness] = []
        self.history: History | None = None

    def _teachers_feeds(self, feeds: Feeds) -> dict[Variable, Array]:
        given = {self.student[key]: array for key, array in feeds.items()}
        computed = [ours for ours in self._inputs.values() if ours not in given]
        values = self.student.run(feeds, computed) if computed else {}
        return {theirs: given[ours] if ours in given else values[ours.name] for theirs, ours in self._inputs.items()}

    def _first_scores(self, feeds: Feeds) -> list[Array]:
        ours = self.student.run(feeds, list(self._scores))
        theirs = self._teacher.run(self._teachers_feeds(feeds), list(self._scores.values()))
        for a, b in self._scores.items():
            if ours[a.name].shape != theirs[b.name].shape:
                raise GraphError(
                    f"the teacher does not match: its {b.name!r} has shape {theirs[b.name].shape}, "
                    f"and the model's {a.name!r} has shape {ours[a.name].shape}"
                )
        return [ours[item.name] for item in self._scores]

    def targets(self, feeds: Feeds) -> dict[str, Array]:
        results = self._teacher.run(self._teachers_feeds(feeds), list(self._scores.values()), device=self._device)
        return {self._placeholders[a].name: results[b.name].astype(np.float32) for a, b in self._scores.items()}

    def _mask_for(self, ours: Variable, feeds: Feeds) -> Variable | None:
        """The input that says which tokens are no padding, if the scores have a row for each token."""
        shape = self._lessons[0][self._placeholders[ours].name].shape
        masks = [self.student[key] for key, array in feeds.items() if len(shape) == 3 and np.shape(array) == shape[:2]]
        return next((item for item in masks if "mask" in item.name.lower()), None)

    def _rows(self, lessons: _Lessons, ours: Variable, place: int, array: Array) -> Array:
        """The scores of a batch that count, with a row for each example or token."""
        if (mask := self._counted[ours]) is None:
            if array.ndim < 3:
                return array.reshape(len(array), -1)
            return np.moveaxis(array, 1, -1) if array.ndim > 3 else array  # an image has its channels first
        feeds = {self.student[key]: value for key, value in lessons[place].items()}
        return array[np.asarray(feeds[mask]) != 0]  # type: ignore[no-any-return]

    def _teachers_variances(self) -> dict[Variable, float]:
        places = range(min(len(self._lessons), 4 * self._accumulate))
        found = {}
        for ours, target in self._placeholders.items():
            rows = [
                self._rows(self._lessons, ours, place, self._lessons[place][target.name]).ravel() for place in places
            ]
            found[ours] = float(np.concatenate(rows).var()) or 1.0
        return found

    def _add_loss(self) -> Variable:
        terms = []
        for ours, target in self._placeholders.items():
            squares = ops.square(ops.cast(ours, "float32") - target)
            if (mask := self._counted[ours]) is None:
                error = ops.mean(squares)
            else:
                counts = ops.cast(ops.not_equal(mask, ops.zeros_like(mask)), "float32")
                error = ops.sum(ops.mean(squares, -1) * counts) / ops.maximum(ops.sum(counts), 1)
            terms.append(error / (self._variances[ours] * len(self._placeholders)))
        return sum(terms[1:], terms[0])

    def measure(self) -> Closeness:
        lessons, agreeing = self._held_out, []
        squares, counts = dict.fromkeys(self._scores, 0.0), dict.fromkeys(self._scores, 0)
        for place in range(len(lessons)):
            results = self.student.run(lessons[place], list(self._scores), device=self._device)
            for ours, target in self._placeholders.items():
                got, want = (
                    self._rows(lessons, ours, place, x) for x in (results[ours.name], lessons[place][target.name])
                )
                squares[ours] += float(np.square(got.astype(np.float64) - want).sum())
                counts[ours] += want.size
                if ours is next(iter(self._scores)) and want.shape[-1] > 1:
                    agreeing.append((got.argmax(-1) == want.argmax(-1)).ravel())
        errors = [squares[ours] / max(counts[ours], 1) / self._variances[ours] for ours in self._scores]
        return Closeness(float(np.mean(errors)), float(np.concatenate(agreeing).mean()) if agreeing else None)

    def figures(self) -> dict[str, Any]:
        return {"before": asdict(self.before), "after": asdict(self.best), "epochs": list(map(asdict, self.epochs))}

    def _keep_if_closer(self, what: str) -> Closeness:
        if (now := self.measure()).error < self.best.error:
            self.best, self.kept = now, what
            self._remember()
        return now

    def _remember(self) -> None:
        self._weights = {item: np.array(array_of(item)) for item in self.student.parameters.values()}

    def _restore(self) -> None:
        for item, array in self._weights.items():
            item.value = array

    def calibrate_again(self) -> tuple[int, Closeness] | None:
        """Measures the ranges of the activations anew, before there are masters. Gives their number and the result."""
        graph = data_of(self.student)
        if not (ranges := free_ranges(graph, self.student.outputs)):
            return None
        batches = first_batches(self._training, calibration.BATCHES * self._accumulate)
        try:
            arrays = calibration.measured_again(graph, ranges, list(self._scores), batches)
        except DataError:  # only its ranges keep the model finite
            return None
        former = {item: array_of(item) for item in arrays}
        store(graph, arrays)
        if (result := self._keep_if_closer("the ranges that were measured anew")) is not self.best:
            store(graph, former)
        return len(ranges), result

    def round_again(self) -> tuple[int, Closeness] | None:
        """Rounds the teacher's own weights anew, if the student was made of them. Gives their number and the result."""
        self._remember()
        batches = [
            {item.name: array for item, array in self._teachers_feeds(feeds).items()}
            for feeds in first_batches(self._training, _ROUNDING_BATCHES * self._accumulate)
        ]
        if not (count := rounding.round_again(data_of(self.student), data_of(self._teacher), batches)):
            return None
        result = self._keep_if_closer("the weights that were rounded anew")
        self._restore()
        return count, result

    def rates(self) -> dict[Variable, float]:
        """For a quantised student that is near its teacher: a learning rate for each parameter, in its own unit."""
        found = {}
        for item in self.student.parameters.values():
            size = float(np.sqrt(np.mean(np.square(array_of(item), dtype=np.float64))))
            found[item] = _SHARE_A_STEP * max(size, 0.01) * (1 if array_of(item).squeeze().ndim < 2 else 0.1)
        for weight in quantized_weights(data_of(self.student)):
            if weight.master in found and weight.scale is not None and not weight.is_bias:
                step = float(np.median(np.abs(value_of(weight.scale).astype(np.float32))))
                master, *stretch = masters.parameters_of(weight)
                found[master] = _LEVELS_A_STEP * step
                found |= {item: _STRETCH_A_STEP * step * masters.reach_of(weight) for item in stretch if item in found}
        return found

    def _coarse_weights(self) -> list[QuantizedWeight]:
        return [
            weight
            for weight in quantized_weights(data_of(self.student))
            if weight.bits <= _MOST_DAMPED_BITS and weight.scale is not None
            if weight.master is not None and weight.master.kind == "parameter"
        ]

    def fit(
        self,
        epochs: int,
        rate: float | None = None,
        seed: int = 0,
        *,
        optimizer: Callable[[Any], optim.Optimizer] | None = None,
        callbacks: Sequence[Callback] = (),
        damps: bool = False,
        **options: Any,
    ) -> History:
        """Without a `rate`, each parameter has its own. `options` are those of `Trainer.fit`."""
        self._remember()
        self._seed, steps = seed, epochs * self.epoch_steps

        def schedule(start: float) -> schedules.Schedule:
            return schedules.Warmup(schedules.Cosine(start, steps), max(steps // 20, 1))

        damped = self._coarse_weights() if damps else []
        bold, by_rate = {weight.master for weight in damped}, dict[float, list[str]]()
        for item, usual in self.rates().items() if rate is None else ():
            own = usual * damping.BOLDNESS if item in bold else usual
            by_rate.setdefault(2.0 ** (round(2 * math.log2(own or 1e-12)) / 2), []).append(item.name)
        groups = {tuple(names): {"lr": schedule(own)} for own, names in by_rate.items()}
        stepper = (optimizer or optim.Adam)(schedule(rate or 1e-3))
        trainer = Trainer(self.loss, stepper, groups=groups, accumulate=self._accumulate, device=self._device)
        closest = _ClosestEpoch(self.epochs, epochs)
        try:
            history = trainer.fit(
                self._lessons, epochs, callbacks=[damping.Damping(damped, steps), self, closest, *callbacks], **options
            )
            if closest.best is not None and closest.best < self.best.error:  # from before an interruption
                self._keep_if_closer(f"the weights of epoch {closest.best_epoch}")
            return history
        finally:
            self._restore()

    def settle(self, epochs: int, seed: int) -> None:
        """Weights near the middle of two levels flip to the last step. With all held, the biases catch up."""
        weights = [item for item in quantized_weights(data_of(self.student)) if not item.is_bias]
        held = [item for weight in weights for item in masters.parameters_of(weight) if item.kind == "parameter"]
        if not held or len(held) == len(self.student.parameters):
            return
        for item in held:
            data_of(self.student).set_kind(item, "constant")
        kept, best, count = self.kept, self.best, len(self.epochs)
        self.fit(epochs, None, seed)
        self.kept = kept if self.best is best else f"{kept}, and then new biases"
        del self.epochs[count:]

    def on_start(self, run: Run) -> None:
        if run.trainer.steps:
            self._keep_if_closer("the weights of the checkpoint")
        self._shuffle(run)

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        self.epochs.append(self._keep_if_closer(f"the weights of epoch {run.trainer.epochs}"))
        self._shuffle(run)

    def _shuffle(self, run: Run) -> None:
        self._lessons.order = np.random.default_rng([self._seed, run.trainer.epochs]).permutation(len(self._lessons))

    def finish(self) -> None:
        graph = data_of(self.student)
        needed = {
            item
            for node in nodes_between((), self._own & set(graph.variables.values()))
            for item in (*node.inputs, *node.outputs)
        }
        editing.remove(
            graph, [item for item in graph.variables.values() if item not in self._own and item not in needed]
        )
        graph.training = None


def first_batches(batches: Sequence[Feeds], most: int) -> list[Feeds]:
    return [batches[place] for place in range(min(len(batches), most))]


def _paired(ours: Sequence[Variable], theirs: Sequence[Variable], what: str) -> Iterator[tuple[Variable, Variable]]:
    """By name, or else by position."""
    by_name = {item.name: item for item in theirs}
    shared = [item for item in ours if item.name in by_name]
    if shared and (what == "outputs" or len(shared) == len(theirs)):
        return ((item, by_name[item.name]) for item in shared)
    if len(ours) != len(theirs):
        names = [[item.name for item in side] for side in (theirs, ours)]
        raise GraphError(f"the teacher does not match: it has the {what} {names[0]}, and the model has {names[1]}")
    return zip(ours, theirs, strict=True)


def _paired_inputs(student: Graph, teacher: Graph) -> dict[Variable, Variable]:
    """For each input that the teacher reads, what stands for it in the student."""
    read = set(leaves(nodes_between((), teacher.outputs), teacher.outputs))
    pairs = {}
    for ours, theirs in _paired(student.inputs, [item for item in teacher.inputs if item in read], "inputs"):
        is_in_bytes = dtypes.is_float(theirs.dtype) and ours.dtype.kind in "iu" and ours.dtype.itemsize <= 2
        sizes = zip(ours.shape or (), theirs.shape or (), strict=False)
        clashes = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        if None not in (ours.shape, theirs.shape):
            clashes |= rank(ours) != rank(theirs)
        if clashes or not (is_in_bytes or dtypes.is_float(ours.dtype) == dtypes.is_float(theirs.dtype)):
            raise GraphError(f"the teacher does not match: it takes {theirs!r}, and the model takes {ours!r}")
        pairs[theirs] = real(ours) if is_in_bytes else ours
    return pairs


def paired_scores(student: Graph, teacher: Graph) -> dict[Variable, Variable]:
    """The outputs that are real numbers; in front of their softmax or sigmoid, where both have one."""
    pairs = {}
    for ours, theirs in _paired(student.outputs, teacher.outputs, "outputs"):
        if type_of(theirs).is_plain and dtypes.is_float(theirs.dtype):
            both = real(ours), theirs
            if all(scores.final_activation(item) for item in both):
                both = scores.logits(both[0]), scores.logits(both[1])
            pairs[both[0]] = both[1]
    if not pairs:
        raise GraphError(f"expected a teacher with float scores to learn from, got the outputs {teacher.outputs}")
    return pairs
