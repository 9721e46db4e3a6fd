import numpy as np
from scipy.special import expit

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import floats
from tests.ops.samples.sequences import both_ways, gru_step, lstm_step, sru_step, unrolled


def gradients(judge, inputs, cotangents):
    def flat(arrays):
        return np.concatenate([array.ravel() for array in arrays])

    return finite_differences(lambda *inputs: flat(judge(*inputs)), inputs, flat(cotangents))


def like(arrays):
    return [floats(*array.shape) for array in arrays]


def lstm(x, w, r, b, lengths, h, c, peepholes, reverse=False):
    return unrolled(lambda x, h, c: lstm_step(x, w, r, b, h, c, peepholes), x, (h, c), lengths, reverse)


x, lengths = floats(3, 2, 4), np.array([2, 3], np.int32)
two = [floats(2, 4, 8), floats(2, 2, 8), floats(2, 8), floats(2, 2, 2), floats(2, 2, 2), floats(2, 6)]
w, r, b, h, c, peepholes = (item[0] for item in two)
inputs, everything = [x, w, r, b, lengths, h, c, peepholes], {"b_args": [True] * 8, "t_args": [0.0]}
case("lstmLayer", inputs, lstm(*inputs), i_args=[0, 0, 2, 0, 0], **everything)
g = like(lstm(*inputs))
case("lstmLayer_bp", inputs + g, gradients(lstm, inputs, g), i_args=[0, 0, 2, 0, 0], **everything)
y, *states = lstm(x[::-1], *inputs[1:])
case(
    "lstmLayer",
    [x.swapaxes(0, 1), *inputs[1:]],
    (y[::-1].swapaxes(0, 1), *states),
    i_args=[1, 1, 2, 0, 0],
    **everything,
)
y, *states = both_ways(lambda side: lstm(x, *(a[side] for a in two[:3]), lengths, *(a[side] for a in two[3:]), side))
inputs = [*two[:3], lengths, *two[3:]]
case("lstmLayer", [x, *inputs], (y[..., :2] + y[..., 2:], *states), i_args=[0, 2, 2, 0, 0], **everything)
case(
    "lstmLayer", [x.transpose(1, 2, 0), *inputs], (y.transpose(1, 2, 0), *states), i_args=[2, 3, 2, 0, 0], **everything
)
case("lstmLayer", [x, *inputs], (np.stack(np.split(y, 2, -1), 1), *states), i_args=[3, 4, 2, 0, 0], **everything)


def layer_cell(*inputs):
    return lstm_step(*inputs, limit=0.9, gate=lambda x: 0.5 * np.tanh(0.3 * x))


inputs, g = [x[0], w, r, b, h, c], floats(2, 2)
options = {"i_args": [6, 0, 0], "t_args": [0.9, 0.5, 0.3], "b_args": [True, False]}
case("lstmLayerCell", inputs, layer_cell(*inputs), **options)
case("lstmLayerCellBp", [*inputs, g], gradients(lambda *inputs: layer_cell(*inputs)[:1], inputs, [g]), **options)


def block(x, c, h):
    i, z, f, o = np.split(np.hstack([x, h]) @ np.vstack([w, r]) + b, 4, -1)
    i, z, f = expit(i + c * peepholes[:2]), np.tanh(z), expit(f + 1 + c * peepholes[2:4])
    c = (i * z + f * c).clip(-0.7, 0.7)
    o = expit(o + c * peepholes[4:])
    return i, c, f, o, z, np.tanh(c), o * np.tanh(c)


inputs, first = [c, h, np.vstack([w, r]), *np.split(peepholes, 3), b], block(x[0], c, h)
case("lstmBlockCell", [x[0], *inputs], first, i_args=[1], t_args=[1.0, 0.7])
expected = tuple(np.stack(steps, -1) for steps in zip(first, block(x[1], first[1], first[6]), strict=True))
case("lstmBlock", [np.array(2), x[:2].transpose(1, 2, 0), *inputs], expected, i_args=[1, 1], t_args=[1.0, 0.7])

projection, shifted = floats(2, 2), b + np.float32([0, 0, 1, 1, 0, 0, 0, 0])
first = lstm_step(x[0], w, r, shifted, h, c, peepholes, projection)
second = lstm_step(x[1], w, r, shifted, *first, peepholes, projection)
inputs, options = [h, c, w, r, peepholes, projection, b], {"i_args": [1, 1], "t_args": [0.0, 0.0, 1.0]}
case("lstmCell", [x[0], *inputs], first, **options)
case("lstm", [x[:2], *inputs], tuple(map(np.stack, zip(first, second, strict=True))), **options)


def gru(x, h, w, r, b):
    return unrolled(lambda x, h: [gru_step(x, w, r, b, h)], x, [h])[:1]


def gru_cell(x, h, for_gates, for_candidate, gate_bias, candidate_bias):
    reset, update = np.split(expit(np.hstack([x, h]) @ for_gates + gate_bias), 2, -1)
    candidate = np.tanh(np.hstack([x, reset * h]) @ for_candidate + candidate_bias)
    return reset, update, candidate, update * h + (1 - update) * candidate


for name, judge, inputs in (
    ("gru", gru, [x, h, floats(4, 6), floats(2, 6), floats(6)]),
    ("gruCell", gru_cell, [x[0], h, floats(6, 4), floats(6, 2), floats(4), floats(2)]),
):
    g = like(judge(*inputs))
    case(name, inputs, judge(*inputs))
    case(f"{name}_bp", inputs + g, gradients(judge, inputs, g))

w, b, c, mask = floats(4, 12), floats(8), floats(2, 4), floats(2, 4)
case("sruCell", [x[0], c, w, b], sru_step(x[0], w, b, c))


def sru(x, w, b, c):
    steps = [(None, c)]
    for time in range(x.shape[2]):
        steps.append(sru_step(x[..., time] * mask, w.T, b, steps[-1][1]))
    return *(np.stack(item, -1) for item in zip(*steps[1:], strict=True)), steps[-1][1]


def sru_both_ways(x, w, b, c):
    x, c = x * mask, c.copy()
    u, outputs, cells = x @ w, np.zeros_like(x), np.zeros_like(x)
    for k in range(4):
        for t in range(3)[:: 1 if k < 2 else -1]:
            forget, reset = expit(u[t, :, 3 * k + 1] + b[k]), expit(u[t, :, 3 * k + 2] + b[4 + k])
            cells[t, :, k] = c[:, k] = forget * c[:, k] + (1 - forget) * u[t, :, 3 * k]
            outputs[t, :, k] = reset * np.tanh(c[:, k]) * mask[:, k] + (1 - reset) * x[t, :, k]
    return outputs, cells, c


for name, judge, inputs in (("sru", sru, [x.transpose(1, 2, 0), w.T, b, c]), ("sru_bi", sru_both_ways, [x, w, b, c])):
    outputs, cells, last = judge(*inputs)
    g = like([last, outputs])
    case(name, [*inputs, mask], (outputs, cells))
    case(f"{name}_bp", [*inputs, cells, *g, mask], gradients(lambda *a, judge=judge: judge(*a)[::-2], inputs, g))


def simple(w, r, b, h, reverse=False):
    return unrolled(lambda x, h: [np.tanh(x @ w + h @ r + b[:2] + b[2:])], x, [h], lengths, reverse)


ours, theirs = ([floats(4, 2), floats(2, 2), floats(4)] for _ in range(2))
(y, last), (back, first) = simple(*ours, 0 * h), simple(*theirs, 0 * h, reverse=True)
case("static_rnn", [x, *ours, h, lengths], simple(*ours, h))
case("dynamic_rnn", [x.swapaxes(0, 1), *ours, lengths], (y.swapaxes(0, 1), last))
case("static_bidirectional_rnn", [x, *ours, *theirs, lengths], (np.concatenate([y, back], -1), last, first))
case("dynamic_bidirectional_rnn", [x, *ours, *theirs, 0 * h, 0 * h, lengths], (y, back, last, first), i_args=[1])
