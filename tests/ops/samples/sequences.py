"""Recurrent layers, judged one example and one step at a time, and CTC, judged by listing every alignment."""

import collections
import itertools

import numpy as np
import scipy.special
from scipy.special import expit

from tests.ops.samples import f32, floats, sample
from unfreeze import ops


def lstm_step(x, w, r, b, h, c, peepholes=None, projection=None, limit=np.inf, gate=expit):
    i, f, z, o = np.split(x @ w + h @ r + b, 4, -1)
    by_i, by_f, by_o = (0, 0, 0) if peepholes is None else np.split(peepholes, 3)
    c = (gate(f + by_f * c) * c + gate(i + by_i * c) * np.tanh(z)).clip(-limit, limit)
    h = gate(o + by_o * c) * np.tanh(c)
    return h if projection is None else h @ projection, c


def gru_step(x, w, r, b, h, recurrent_bias=0, reset_after=True):
    (xr, xu, xc), (hr, hu, hc) = np.split(x @ w + b, 3, -1), np.split(h @ r + recurrent_bias, 3, -1)
    reset, update = expit(xr + hr), expit(xu + hu)
    recalled = reset * hc if reset_after else np.split((reset * h) @ r + recurrent_bias, 3, -1)[2]
    return update * h + (1 - update) * np.tanh(xc + recalled)


def sru_step(x, w, b, c):
    z, f, r = np.split(x @ w, 3, -1)
    f, r = (expit(gate + shift) for gate, shift in zip((f, r), np.split(b, 2), strict=True))
    c = f * c + (1 - f) * z
    return r * np.tanh(c) + (1 - r) * x, c


def unrolled(step, x, states, lengths=None, reverse=False):
    """`step(x, *states)` gives the states, after the output if that is not the first of them."""
    outputs, last = np.zeros((*x.shape[:2], states[0].shape[1]), x.dtype), [state.copy() for state in states]
    for row in range(x.shape[1]):
        for time in range(len(x) if lengths is None else lengths[row])[:: -1 if reverse else 1]:
            results = step(x[time, row], *(state[row] for state in last))
            outputs[time, row] = results[0]
            for state, value in zip(last, results[-len(last) :], strict=True):
                state[row] = value
    return outputs, *last


def both_ways(run):
    outputs, *states = zip(run(0), run(1), strict=True)
    return np.concatenate(outputs, -1), *map(np.stack, states)


x, lengths = floats(3, 3, 4), np.array([2, 3, 0], np.int32)
w, r, b, h, c, peepholes = (
    floats(2, 4, 8),
    floats(2, 2, 8),
    floats(2, 8),
    floats(2, 3, 2),
    floats(2, 3, 2),
    floats(2, 6),
)


def lstm_side(side):
    def step(x, h, c):
        return lstm_step(x, w[side], r[side], b[side], h, c, peepholes[side], limit=0.6)

    return unrolled(step, x, (h[side], c[side]), lengths, reverse=side)


operands = x, w, r, b, h, c, lengths, peepholes
sample(ops.lstm, both_ways(lstm_side), *operands, direction="both", cell_clip=0.6, smooth=False)
expected = unrolled(lambda x, h, c: lstm_step(x, w[0], r[0], 0, h, c), x[:2], (0 * h[0], 0 * c[0]))
sample(ops.lstm, expected, x[:2], w[0], r[0])
sample(ops.lstm, (x[:0, :, :2], 0 * h[0], 0 * c[0]), x[:0], w[0], r[0], smooth=False)
operands = x[0], w[0], floats(5, 8), b[0], floats(3, 5), c[0], None, floats(2, 5)
expected = lstm_step(*operands, gate=lambda x: (0.2 * x + 0.5).clip(0, 1))
sample(ops.lstm_cell, expected, *operands, activations=(("hard_sigmoid", 0.2), "tanh", "tanh"))

w, r, b, recurrent_bias, h = floats(4, 6), floats(2, 6), floats(6), floats(6), h[0]
expected = unrolled(lambda x, h: [gru_step(x, w, r, b, h, recurrent_bias)], x, [h], lengths, reverse=True)
sample(ops.gru, expected, x, w, r, b, h, lengths, recurrent_bias, direction="reverse")
sample(ops.gru_cell, gru_step, x[0], w, r, b, h, recurrent_bias, reset_after=False)

w, r, b = floats(4, 2), floats(2, 2), floats(2)
sample(ops.rnn, unrolled(lambda x, h: [np.tanh((x @ w + h @ r + b).clip(-2, 2))], x, [0 * h]), x, w, r, b, gate_clip=2)
sample(ops.rnn_cell, (x[0] @ w + h @ r).clip(0), x[0], w, r, None, h, activation="relu")

w, b, c = floats(4, 12), floats(8), floats(3, 4)
sample(ops.sru, unrolled(lambda x, c: sru_step(x, w, b, c), x, [c], lengths), x, w, b, c, lengths)
sample(ops.sru_cell, sru_step, x[0], w, b, c)


def spellings(logits, blank):
    """The probability of each label sequence, likeliest first."""
    chances, totals = scipy.special.softmax(logits, -1), collections.Counter()
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        spelled = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        totals[spelled] += chances[range(len(path)), path].prod()
    return dict(totals.most_common())


def beams(logits, lengths, blank, paths):
    best = [list(spellings(row[:n], blank).items())[:paths] for row, n in zip(logits, lengths, strict=True)]
    labels = np.array([[[*found, *[-1] * (logits.shape[1] - len(found))] for found, _ in row] for row in best])
    return labels, (labels >= 0).sum(-1), f32([[np.log(chance) for _, chance in row] for row in best])


logits, frames = floats(3, 4, 3), np.array([4, 3, 2])
chances = [spellings(logits[row, : frames[row]], 2)[said] for row, said in enumerate([(1, 1, 0), (0, 1), ()])]
labels = np.array([[1, 1, 0], [0, 1, -1], [7, 7, 7]])
sample(ops.ctc_loss, -np.log(f32(chances)), logits, labels, frames, np.array([3, 2, 0]), blank=-1, reduction="none")
sample(ops.ctc_loss, f32(np.inf), logits[:1, :2], np.array([[1, 1]]), smooth=False)
sample(ops.ctc_beam_search, beams, logits, frames, blank=1, paths=3, smooth=False)
chances = np.eye(3, dtype=np.float32)[[[1, 1, 0, 1, 2], [0, 2, 2, 1, 1]]] * 0.7 + 0.1
expected = np.array([[1, 1, 2, -1, -1], [2, -1, -1, -1, -1]]), np.array([3, 1]), f32(np.log(0.8) * np.array([5, 3]))
sample(ops.ctc_greedy_decode, expected, np.log(chances), np.array([5, 3]), smooth=False)
