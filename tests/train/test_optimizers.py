"""Optimisers and schedules against their published formulas, written out in NumPy."""

import collections
import json
import pickle

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches
from tests.train.test_training import batch, regression
from unfreeze import optim, schedules
from unfreeze._util.configurable import from_settings, settings_of

START = np.array([0.5, -1, 2, 0.25])
engines = pytest.mark.parametrize("engine", ENGINES)


def weights_of(graph):
    return np.append(graph["w"].value, graph["b"].value)


def gradient(weights, feeds):
    rows = np.column_stack([feeds["x"], np.ones(len(feeds["y"]))])
    return 2 * rows.T @ (rows @ weights - feeds["y"]) / len(rows)


def average(s, key, value, decay):
    s[key] = decay * s[key] + (1 - decay) * value
    return s[key]


# Each gives what is subtracted from the weights, for gradient g, state s and step t from 1.
def sgd(g, s, t, lr=1e-3, momentum=0, dampening=0, nesterov=False):
    s["v"] = g if t == 1 else momentum * s["v"] + (1 - dampening) * g
    return lr * (g + momentum * s["v"] if nesterov else s["v"])


def adam(g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    m, v = average(s, "m", g, betas[0]), average(s, "v", g**2, betas[1])
    return lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


def amsgrad(g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    m, s["top"] = average(s, "m", g, betas[0]), np.maximum(s["top"], average(s, "v", g**2, betas[1]))
    return lr * m / (1 - betas[0] ** t) / (np.sqrt(s["top"] / (1 - betas[1] ** t)) + eps)


def adabelief(g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-16):
    m = average(s, "m", g, betas[0])
    s["v"] = average(s, "v", (g - m) ** 2, betas[1]) + eps
    return lr * m / (1 - betas[0] ** t) / (np.sqrt(s["v"] / (1 - betas[1] ** t)) + eps)


def adamax(g, s, t, lr=2e-3, betas=(0.9, 0.999), eps=1e-8):
    s["u"] = np.maximum(betas[1] * s["u"], abs(g) + eps)
    return lr / (1 - betas[0] ** t) * average(s, "m", g, betas[0]) / s["u"]


def nadam(g, s, t, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, momentum_decay=4e-3):
    mu = betas[0] * (1 - 0.5 * 0.96 ** (np.arange(1, t + 2) * momentum_decay))
    m = mu[-1] * average(s, "m", g, betas[0]) / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return lr * m / (np.sqrt(average(s, "v", g**2, betas[1]) / (1 - betas[1] ** t)) + eps)


def adagrad(g, s, t, lr=1e-2, lr_decay=0, initial_accumulator_value=0, eps=1e-10):
    s["sum"] = s["sum"] + g**2
    return lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(s["sum"] + initial_accumulator_value) + eps)


def rmsprop(g, s, t, lr=1e-2, alpha=0.99, eps=1e-8, momentum=0, centered=False):
    spread = average(s, "v", g**2, alpha) - centered * average(s, "m", g, alpha) ** 2
    s["b"] = momentum * s["b"] + g / (np.sqrt(spread) + eps)
    return lr * s["b"]


def adadelta(g, s, t, lr=1, rho=0.9, eps=1e-6):
    move = g * np.sqrt((s["u"] + eps) / (average(s, "v", g**2, rho) + eps))
    average(s, "u", move**2, rho)
    return lr * move


def follow(optimizer, move, engine="reference", **options):
    """`move(w, g, state, t)` is the judge."""
    graph, loss = regression()
    trainer, weights = uf.Trainer(loss, optimizer, engine, **options), START
    state = collections.defaultdict(float)
    for t in range(1, 7):
        feeds = batch(t, size=t + 1)
        trainer.step(feeds)
        weights = weights - move(weights, gradient(weights, feeds), state, t)
    np.testing.assert_allclose(weights_of(graph), weights, rtol=1e-11)


ADAM = {"lr": 0.05, "betas": (0.5, 0.6), "eps": 0.1}
FORMULAS = [
    (optim.SGD, sgd, {"lr": 0.05, "momentum": 0.9, "dampening": 0.2}),
    (optim.SGD, sgd, {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    (optim.Adam, adam, ADAM),
    (optim.AMSGrad, amsgrad, ADAM),
    (optim.AdaBelief, adabelief, ADAM),
    (optim.AdaMax, adamax, ADAM),
    (optim.Nadam, nadam, ADAM | {"momentum_decay": 0.5}),
    (optim.AdaGrad, adagrad, {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "eps": 0.1}),
    (optim.RMSProp, rmsprop, {"lr": 0.05, "alpha": 0.7, "eps": 0.1, "momentum": 0.5, "centered": True}),
    (optim.AdaDelta, adadelta, {"lr": 0.5, "rho": 0.6, "eps": 0.01}),
]


@pytest.mark.parametrize(("optimizer", "formula", "settings"), FORMULAS)
def test_optimizers_follow_their_formulas(optimizer, formula, settings):
    follow(optimizer(), lambda w, *rest: formula(*rest))
    follow(optimizer(**settings), lambda w, *rest: formula(*rest, **settings), "compiled")


@pytest.mark.parametrize(
    ("optimizer", "op", "starts", "numbers"),
    [
        (optim.Adam(**ADAM), "adam", [0, 0], [0.5, 0.6, 0.1]),
        (optim.AMSGrad(**ADAM), "ams_grad", [0, 0, 0], [0.5, 0.6, 0.1]),
        (optim.AdaBelief(**ADAM), "adabelief", [0, 0], [0.5, 0.6, 0.1]),
        (optim.AdaMax(**ADAM), "ada_max", [0, 0], [0.5, 0.6, 0.1]),
        (optim.Nadam(**ADAM), "nadam", [0, 0], [0.5, 0.6, 0.1]),
        (optim.SGD(momentum=0.7, nesterov=True), "nesterovs", [0], [0.7]),
        (optim.AdaGrad(eps=0.1), "ada_grad", [0.1], [0.1]),
        (optim.RMSProp(alpha=0.8, eps=0.1), "rms_prop", [0.1], [0.8, 0.1]),
    ],
)
def test_samediff_variants_follow_nd4js_updater_ops(optimizer, op, starts, numbers):
    def move(w, g, s, t):
        slots = s.get("slots") or [np.full(4, start, float) for start in starts]
        call = uf.nd4j.DynamicCustomOp(f"{op}_updater", [g, *slots], t_args=[0.1 / t, *numbers], i_args=[t - 1])
        update, *s["slots"] = call.execute()
        return update

    follow(type(optimizer)(**vars(optimizer) | {"lr": schedules.Inverse(0.1, 1), "variant": "samediff"}), move)


@pytest.mark.parametrize(
    ("optimizer", "move"),
    [
        (optim.AdamW(), lambda w, g, s, t: adam(g, s, t) + 1e-5 * w),
        (
            optim.AdamW(0.1, (0.5, 0.6), 0.2, weight_decay=0.3),
            lambda w, g, s, t: adam(g, s, t, 0.1, (0.5, 0.6), 0.2) + 0.03 * w,
        ),
        (optim.Adam(l1=0.2, l2=0.3, weight_decay=0.1), lambda w, g, s, t: adam(g + 0.2 * np.sign(w) + 0.4 * w, s, t)),
        (
            optim.SGD(0.1, weight_decay=schedules.Exponential(0.2, 0.5), decay_mode="unscaled"),
            lambda w, g, s, t: 0.1 * g + 0.2 * 0.5 ** (t - 1) * w,
        ),
    ],
)
def test_regularisers(optimizer, move):
    follow(optimizer, move)


@engines
def test_clipping_and_maximising(engine):
    def move(w, g, s, t):
        g = np.clip(-g, -3, 3)
        return 0.05 * (g * min(1, 4.5 / (np.linalg.norm(g) + 1e-6)) + 0.1 * w)

    follow(optim.SGD(0.05, l2=0.1), move, engine, clip_value=3, clip_norm=4.5, maximize=True)


@engines
def test_a_norm_beyond_float32_is_clipped(engine):
    w = uf.Graph().parameter("w", np.zeros(2, "f4"))
    uf.Trainer(uf.ops.sum(w * np.float32([3e30, 4e30])), optim.SGD(1), engine, clip_norm=1).step({})
    assert_matches(w.value, np.float32([-0.6, -0.8]))


@engines
def test_accumulating_equals_larger_batches(engine):
    (graph, loss), (twin, twin_loss) = regression(), regression()
    optimizer = optim.AdamW(schedules.Exponential(0.1, 0.5), eps=0.1)
    parts = uf.Trainer(loss, optimizer, engine, accumulate=3, clip_norm=2)
    whole = uf.Trainer(twin_loss, optimizer, "reference", clip_norm=2)
    for first in (0, 3, 6):
        batches = [batch(first + index) for index in range(3)]
        for feeds in batches:
            assert_matches(weights_of(graph), weights_of(twin))
            parts.step(feeds)
        whole.step({name: np.concatenate([feeds[name] for feeds in batches]) for name in "xy"})
    assert_matches(weights_of(graph), weights_of(twin))
    assert parts.steps == 3


def test_groups_have_their_own_settings():
    def move(w, g, s, t):
        return np.append(adam(g[:3], s, t, lr=0.2), 0.1 * g[3])

    follow(optim.Adam(), move, groups={"b": optim.SGD(0.1), "*": {"lr": 0.2}})


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (schedules.Exponential(8, 0.5), [8, 4, 2]),
        (schedules.Inverse(36, 1, 2), [36, 9, 4]),
        (schedules.Step(4, 0.5, 2), [4, 4, 2, 2, 1]),
        (schedules.Sigmoid(4, -np.log(3), 1), [3, 2, 1]),
        (schedules.Piecewise({3: 1, 0: 5, 1: 2}), [5, 2, 2, 1, 1]),
        (schedules.Polynomial(16, 4, 2), [16, 9, 4, 1, 0, 0]),
        (schedules.Polynomial(4, 2, 2, rising=True), [4, 9, 0]),
        (schedules.Cosine(5, 3, end=1), [5, 4, 2, 1, 1]),
        (schedules.Cycle(4, 8, 7, annealing=3, gamma=0.5), [4, 6, 8, 6, 4, 2, 1, 4, 6]),
        (schedules.Warmup(schedules.Step(6, 0.5, 4), 3), [2, 4, 6, 6, 3]),
    ],
)
def test_schedules(schedule, values):
    assert [schedule(step) for step in range(len(values))] == pytest.approx(values)
    assert from_settings(schedules.Schedule, json.loads(json.dumps(settings_of(schedule)))) == schedule


def test_a_schedule_by_epoch_needs_one_program(monkeypatch):
    built, build = [], uf.train.session.prepare_step
    monkeypatch.setattr(uf.train.session, "prepare_step", lambda *given: built.append(given) or build(*given))
    w = uf.Graph().parameter("w", 0.0)
    trainer = uf.Trainer(w * 1, optim.SGD(schedules.Exponential(1, 0.5, by="epoch")))
    assert trainer.fit([{}, {}], epochs=3).step_losses == [0, -1, -2, -2.5, -3, -3.25]
    assert (trainer.steps, trainer.epochs, len(built)) == (6, 3, 1)


def test_a_copy_resumes_on_the_same_path():
    (graph, loss), data = regression(), batch(0, size=10)
    trainer = uf.Trainer(loss, optim.Nadam(schedules.Cosine(0.1, 9)), accumulate=2, groups={"b": {"l1": 0.1}})
    trainer.fit(data, batch_size=4)
    twin = pickle.loads(pickle.dumps(graph))
    assert uf.Trainer.from_config(twin).fit(data, 2, batch_size=4) == trainer.fit(data, 2, batch_size=4)
    assert weights_of(twin).tolist() == weights_of(graph).tolist()


def test_resuming_needs_a_config_that_fits():
    graph, loss = regression()
    with pytest.raises(uf.TrainingError, match="no training config"):
        uf.Trainer.from_config(graph)
    graph.freeze("b")
    uf.Trainer(loss, optim.Adam())
    graph.unfreeze("b")
    with pytest.raises(uf.TrainingError, match="state of 'b'"):
        uf.Trainer.from_config(graph)
    graph.freeze("w")
    with pytest.raises(uf.TrainingError, match="no parameter left"):
        uf.Trainer.from_config(graph)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda loss: optim.Adam(lr=-1), "0 <= lr"),
        (lambda loss: optim.Adam(betas=(0.9, 1)), "beta < 1"),
        (lambda loss: optim.SGD(variant="flax"), "'pytorch' or 'samediff'"),
        (lambda loss: schedules.Piecewise({5: 0.1}), "a value for 0"),
        (lambda loss: schedules.Cosine(0.1, 0), "length"),
        (lambda loss: uf.Trainer(loss, optim.SGD(), accumulate=0), "accumulate"),
        (lambda loss: uf.Trainer(loss, optim.SGD(), clip_norm=0), "clip_norm"),
        (lambda loss: uf.Trainer(loss, optim.SGD(), groups={"w": {"rate": 1}}), "got ..rate"),
        (lambda loss: uf.Trainer(loss, optim.SGD(), groups={"*": {}, "w": {}}), "earlier group"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(uf.TrainingError, match=message):
        make(regression()[1])
