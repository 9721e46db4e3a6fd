"""Small models that cover every layer. `record.py` saves them with Keras 2 and 3, and notes what Keras computes.

A case is a function of `keras` and its major version, which gives a model. An input named "ids" is fed small whole
numbers with zeros among them, and one named "gappy" has steps of zeros.
"""

import numpy as np

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def fan(keras, shape, *layers, name="x", dtype="float32"):
    """Each layer, or each list of them in turn, on one input."""
    x, outputs = keras.Input(shape, name=name, dtype=dtype), []
    for chain in layers:
        y = x
        for layer in chain if isinstance(chain, list) else [chain]:
            y = layer(y)
        outputs += list(y) if isinstance(y, list | tuple) else [y]
    return keras.Model(x, outputs)


@case
def activations(keras, major):
    kl = keras.layers
    names = "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus softsign swish tanh"
    if major == 3:
        names += " celu glu hard_shrink hard_silu hard_tanh leaky_relu log_sigmoid log_softmax relu6 soft_shrink"
        names += " sparse_plus sparse_sigmoid sparsemax squareplus tanh_shrink"
    layers = [kl.ReLU(6.0), kl.ReLU(1.0, 0.2, 0.3), kl.LeakyReLU(0.1), kl.ELU(0.7), kl.PReLU(shared_axes=[1])]
    layers += [kl.Softmax(1), kl.Softmax([1, 2]), kl.Identity(), *([kl.ThresholdedReLU(0.4)] if major == 2 else [])]
    return fan(keras, (3, 4), *map(kl.Activation, names.split()), *layers)


@case
def dense(keras, major):
    kl = keras.layers
    noise = [kl.Dropout(0.3, (None, 1, 4)), kl.SpatialDropout1D(0.2), kl.GaussianNoise(1.0), kl.GaussianDropout(0.2)]
    return fan(
        keras,
        (3, 4),
        kl.Dense(2, "tanh"),
        kl.Dense(2, kl.LeakyReLU(), use_bias=False),
        kl.EinsumDense("abc,cde->abde", (3, 2, 2), "relu", bias_axes="d"),
        [*noise, kl.AlphaDropout(0.1), kl.ActivityRegularization(0.1, 0.2), kl.Dense(1, trainable=False)],
    )


def convolutions(keras, major, layout):
    kl, inputs, outputs = keras.layers, [], []
    for rank in (
        (1, 2) if (major, layout) == (2, "channels_first") else (1, 2, 3)
    ):  # TensorFlow's CPU kernels fall short
        inputs.append(x := keras.Input((4, *[5, 6, 4][:rank])[:: 1 if layout == "channels_first" else -1]))

        def make(kind, *arguments, rank=rank, **options):
            return getattr(kl, kind.format(rank))(*arguments, data_format=layout, **options)

        layers = [
            make("Conv{}D", 2, 2, strides=2, padding="same", activation="tanh"),
            make("Conv{}DTranspose", 2, 3, strides=2, padding="same"),
            # With a stride beyond the kernel, tf-keras's gradient for the kernel does not fit its own outputs.
            make("Conv{}DTranspose", 1, 1, strides=2, use_bias=False, trainable=major == 3),
            make("GlobalMaxPooling{}D"),
            make("GlobalAveragePooling{}D", keepdims=True),
            kl.Flatten(layout),
        ]
        if (major, layout) != (2, "channels_first"):  # TensorFlow has no gradients for these on a CPU
            layers += [make("MaxPooling{}D", 3, 2, "same"), make("AveragePooling{}D", 2, 1, "same")]
        if rank > 1:
            layers += [make("ZeroPadding{}D", [(1, 0)] * rank), make("Cropping{}D", [(0, 1), (2, 1), (1, 0)][:rank])]
            layers += [make("UpSampling{}D", (2, 1, 2)[:rank]), make("SpatialDropout{}D", 0.5)]
        if rank < 3 and layout == "channels_last":
            layers += [make("Conv{}D", 2, 2, dilation_rate=2, use_bias=False), make("Conv{}D", 4, 3, groups=2)]
            layers += [make("DepthwiseConv{}D", 3, depth_multiplier=2, padding="same", strides=2)]
            layers += [make("SeparableConv{}D", 3, 2, depth_multiplier=2)]
            layers += [make("Conv{}DTranspose", 2, taps, 3, "same", output_padding=1) for taps in (3, 4)]
            layers += [make("Conv{}DTranspose", 2, 3, 2, output_padding=1)]
        if rank < 3 and major == 2:
            layers += [make("LocallyConnected{}D", 2, 2, strides=2, implementation=kind) for kind in (1, 2, 3)]
            layers += [make("LocallyConnected{}D", 1, 3, padding="same", implementation=2)]
        if major == 3:
            layers += [make("AdaptiveAveragePooling{}D", 3), make("AdaptiveMaxPooling{}D", 2)]
        outputs += [layer(x) for layer in layers]
    return keras.Model(inputs, outputs)


CASES["channels_last"] = lambda keras, major: convolutions(keras, major, "channels_last")
CASES["channels_first"] = lambda keras, major: convolutions(keras, major, "channels_first")


@case
def reshaping(keras, major):
    kl = keras.layers
    return fan(
        keras,
        (5, 4),
        kl.Conv1D(2, 3, padding="causal", dilation_rate=2),
        *(kl.Reshape((-1, 2)), kl.Permute((2, 1)), [kl.Flatten(), kl.RepeatVector(2)]),
        *(kl.ZeroPadding1D((1, 2)), kl.Cropping1D((1, 0)), kl.UpSampling1D(3)),
    )


@case
def norms(keras, major):
    kl = keras.layers
    layers = [kl.BatchNormalization(), kl.BatchNormalization(1, scale=False, center=False), kl.UnitNormalization()]
    layers += [kl.LayerNormalization(), kl.LayerNormalization([1, 3], center=False), kl.LayerNormalization([2, 3])]
    layers += [kl.GroupNormalization(2), kl.GroupNormalization(-1, axis=1, scale=False)]
    layers += (
        [kl.RMSNormalization(), kl.SpectralNormalization(kl.Dense(2))]
        if major == 3
        else [kl.BatchNormalization([1, 2]), kl.BatchNormalization(renorm=True)]
    )
    return fan(keras, (2, 3, 4), *layers)


@case
def preprocessing(keras, major):
    kl = keras.layers
    methods = ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")
    layers = [kl.Resizing(4, 9, method) for method in methods + ("gaussian", "mitchellcubic") * (major == 2)]
    layers += [kl.Resizing(3, 5, crop_to_aspect_ratio=True), kl.CenterCrop(3, 2), kl.CenterCrop(8, 4)]
    layers += [kl.UpSampling2D(2, interpolation="bilinear"), kl.Rescaling([1.0, 2.0, 3.0], -1.0), kl.Normalization()]
    layers += [kl.Normalization(mean=[1.0, 2.0, 3.0], variance=[4.0, 1.0, 2.0], invert=True)]
    layers += [[kl.RandomFlip(), kl.RandomRotation(0.2), kl.RandomZoom(0.1), kl.RandomTranslation(0.1, 0.1)]]
    if major == 3:
        layers += [kl.Resizing(3, 3, antialias=True), kl.Resizing(4, 9, pad_to_aspect_ratio=True), kl.AutoContrast()]
        layers += [kl.Pipeline([kl.Rescaling(2.0), kl.CenterCrop(2, 2)])]
    return fan(keras, (6, 5, 3), *layers, *([kl.RandomCrop(3, 3)] if major == 2 else []))


@case
def categories(keras, major):
    kl = keras.layers
    layers = [kl.CategoryEncoding(6, mode) for mode in ("multi_hot", "count")]
    layers += [[kl.Rescaling(0.5), kl.Discretization([0.5, 1.2], output_mode=mode)] for mode in ("int", "count")]
    layers += [[kl.Reshape((5, 1)), kl.GlobalMaxPooling1D(dtype="int32"), kl.CategoryEncoding(6, "one_hot")]]
    layers += [[kl.Reshape((5, 1, 1)), kl.Resizing(3, 2, "area")]] if major == 2 else []
    return fan(keras, (5,), *layers, name="ids", dtype="int32")


@case
def merges(keras, major):
    kl = keras.layers
    a, b, c = keras.Input((3, 4)), keras.Input((3, 4)), keras.Input((4,))
    outputs = [kind()([a, b]) for kind in (kl.Add, kl.Subtract, kl.Multiply, kl.Average, kl.Maximum, kl.Minimum)]
    outputs += [
        kl.Add()([a, c, b]),
        kl.Concatenate(1)([a, b]),
        kl.Dot(2)([a, b]),
        kl.Dot((2, 1), normalize=True)([a, c]),
    ]
    return keras.Model([a, b, c], [*outputs, kl.Dot(1)([c, c])])


def recurrent_layers(kl):
    return [
        kl.SimpleRNN(2, "relu", return_sequences=True),
        kl.GRU(2, return_sequences=True, return_state=True),
        kl.GRU(2, recurrent_activation="hard_sigmoid", reset_after=False, go_backwards=True),
        kl.GRU(2, "selu", use_bias=False, dropout=0.2, recurrent_dropout=0.2),
        kl.LSTM(2, return_state=True),
        kl.LSTM(2, recurrent_activation="hard_sigmoid", return_sequences=True, go_backwards=True),
        kl.RNN([kl.GRUCell(3), kl.LSTMCell(2), kl.SimpleRNNCell(2)], return_sequences=True),
        kl.Bidirectional(kl.LSTM(2, return_sequences=True)),
        kl.Bidirectional(kl.GRU(2, return_state=True), "ave"),
        kl.Bidirectional(kl.SimpleRNN(2), None, backward_layer=kl.GRU(2, go_backwards=True)),
        [kl.TimeDistributed(kl.Dense(3)), kl.SimpleRNN(2)],
    ]


@case
def recurrent(keras, major):
    return fan(keras, (None, 3), *recurrent_layers(keras.layers))


@case
def masked_recurrent(keras, major):
    chains = [item if isinstance(item, list) else [item] for item in recurrent_layers(keras.layers)]
    return fan(keras, (5, 3), *([keras.layers.Masking(), *chain] for chain in chains), name="gappy")


@case
def given_states(keras, major):
    kl = keras.layers
    x, h, c = keras.Input((4, 3), name="gappy"), keras.Input((2,)), keras.Input((2,))
    outputs = [kl.LSTM(2)(x, initial_state=[h, c]), kl.Bidirectional(kl.GRU(2))(x, initial_state=[h, c])]
    outputs += [kl.GRU(2, return_sequences=True)(kl.Masking()(x), initial_state=h)]
    return keras.Model([x, h, c], outputs)


@case
def stateful(keras, major):
    kl = keras.layers
    layers = [kl.LSTM(3, stateful=True, return_sequences=True), kl.GRU(2, stateful=True)]
    return keras.Sequential([keras.Input((4, 2), batch_size=3), *layers])


@case
def convolutional_recurrent(keras, major):
    kl = keras.layers
    inner = keras.Sequential([keras.Input((4, 4, 2)), kl.Conv2D(2, 3), kl.BatchNormalization(), kl.Flatten()])
    return fan(
        keras,
        (3, 4, 4, 2),
        kl.ConvLSTM2D(2, 2, strides=2, return_sequences=True, return_state=True),
        [kl.Reshape((3, 16, 2)), kl.ConvLSTM1D(1, 3, padding="same", go_backwards=True)],
        [kl.Reshape((3, 4, 2, 2, 2)), kl.ConvLSTM3D(1, 2)],
        kl.TimeDistributed(inner),
    )


@case
def masks(keras, major):
    kl = keras.layers
    ids, gappy = keras.Input((5,), name="ids", dtype="int32"), keras.Input((5, 4), name="gappy")
    a, b = kl.Embedding(6, 4, mask_zero=True)(ids), kl.Masking()(gappy)
    inner = keras.Sequential([keras.Input((5, 4)), kl.Dense(4), kl.LayerNormalization(), kl.Dropout(0.1)])
    carriers = [kind()([a, b]) for kind in (kl.Add, kl.Multiply, kl.Maximum, kl.Concatenate)]
    carriers += [kl.Add()([a, gappy]), kl.Concatenate()([a, gappy]), inner(a), kl.Conv1D(4, 1)(a), kl.ReLU()(b)]
    carriers += [
        kl.MultiHeadAttention(2, 2)(a, b),
        kl.MultiHeadAttention(1, 2, dropout=0.1)(a, a, use_causal_mask=True),
    ]
    carriers += [
        kl.Attention()([a, b]),
        kl.AdditiveAttention()([b, a]),
        kl.Rescaling(2.0)(a),
        kl.BatchNormalization()(a),
    ]
    return keras.Model([ids, gappy], [*carriers, *(kl.GlobalAveragePooling1D()(x) for x in carriers)])


@case
def attention(keras, major):
    kl = keras.layers
    a, b, image = keras.Input((3, 4)), keras.Input((5, 4)), keras.Input((2, 3, 4))
    outputs = [
        *kl.MultiHeadAttention(2, 3, value_dim=2, output_shape=5)(a, b, return_attention_scores=True),
        kl.MultiHeadAttention(2, 2, use_bias=False)(b, b, use_causal_mask=True),
        kl.MultiHeadAttention(2, 2)(image, image),
        kl.MultiHeadAttention(2, 2, attention_axes=2)(image, image),
        kl.Attention(use_scale=True)([b, b], use_causal_mask=True),
        kl.Attention(use_scale=True, score_mode="concat")([a, b, kl.Dense(4)(b)]),
        *kl.AdditiveAttention()([a, b], return_attention_scores=True),
    ]
    if major == 3:
        outputs += [
            kl.GroupQueryAttention(2, 4, 2)(a, b),
            kl.MultiHeadAttention(2, 2, use_gate=True, sliding_window=2)(b, b),
        ]
    return keras.Model([a, b, image], outputs)


@case
def nested(keras, major):
    kl = keras.layers
    frozen = keras.Sequential([keras.Input((3,)), kl.Dense(3), kl.BatchNormalization(), kl.Dense(3)], name="frozen")
    frozen.trainable = False
    p, q = keras.Input((3,)), keras.Input((3,))
    mixed = kl.BatchNormalization()(kl.Dense(3, trainable=False)(frozen(p)))
    pair = keras.Model([p, q], [kl.Dense(3)(mixed), kl.Add()([mixed, q])], name="pair")
    a, b, shared = keras.Input((3,), name="a"), keras.Input((3,), name="b"), kl.Dense(3, name="shared")
    first, second = pair(pair([shared(a), shared(b)]))
    return keras.Model({"b": b, "a": a}, {"second": second, "first": first})


@case
def shared_between_models(keras, major):
    kl = keras.layers
    shared, x, inner = kl.Dense(3, name="shared"), keras.Input((3,)), keras.Input((3,))
    first = keras.Sequential([keras.Input((3,)), shared, kl.Dense(3)])
    second = keras.Model(inner, kl.Dense(3)(shared(inner)))
    return keras.Model(x, kl.Dense(2)(shared(second(first(x)))))


@case
def operations(keras, major):
    x, y = keras.Input((3, 4)), keras.Input((4,))
    outputs = [2 - x, x * np.arange(4, dtype="float32"), x[:, 1:, ::2] / 3, x[:, 0] + y, -(abs(x) ** 2), x[:, None, -1]]
    if major == 3:
        op = keras.ops
        outputs += [
            op.mean(x, 1, keepdims=True),
            op.max(x, (1, 2)),
            op.concatenate([x, x], -1),
            op.transpose(x, (0, 2, 1)),
        ]
        outputs += [
            op.reshape(x, (-1, 12)),
            op.einsum("bij,bj->bi", x, y),
            op.where(x > 0, x, 0.5),
            *op.split(x, [1], 2),
        ]
        outputs += [
            op.pad(y, ((0, 0), (1, 2))),
            op.clip(x, -0.5, 0.5),
            op.softmax(x, 1),
            op.expand_dims(y, 1),
            op.exp(y),
        ]
        outputs += [
            op.cast(op.argmax(x, -1), "float32"),
            op.matmul(x, op.swapaxes(x, 1, 2)),
            op.normalize(y),
            op.gelu(y),
        ]
    else:
        import tensorflow as tf

        outputs += [tf.reduce_mean(x, 1, keepdims=True), tf.concat([x, x], -1), tf.transpose(x, (0, 2, 1)), tf.exp(y)]
        outputs += [
            tf.reshape(x, (tf.shape(x)[0], 12)),
            tf.where(x > 0, x, 0.5),
            *tf.split(x, [1, 3], 2),
            tf.nn.gelu(y),
        ]
        outputs += [
            tf.pad(y, [[0, 0], [1, 2]]),
            tf.clip_by_value(x, -0.5, 0.5),
            tf.nn.softmax(x, 1),
            tf.stack([y, y], 1),
        ]
        outputs += [
            tf.cast(tf.argmax(x, -1), "float32"),
            tf.matmul(x, x, transpose_b=True),
            tf.math.l2_normalize(y, -1),
        ]
    return keras.Model([x, y], outputs)


@case
def audio(keras, major):
    kl = keras.layers
    if major == 2:  # it has no spectrograms
        return fan(keras, (40,), kl.Dense(1))
    layers = [kl.MelSpectrogram(16, 4, 12, num_mel_bins=3, sampling_rate=8000, mag_exp=2.0)]
    layers += [[kl.Reshape((20, 2)), kl.STFTSpectrogram(mode, 6, 3, 8)] for mode in ("log", "psd", "real")]
    return fan(
        keras, (40,), *layers, [kl.Reshape((20, 2)), kl.STFTSpectrogram("stft", 8, padding="same", expand_dims=True)]
    )


TRAINED = {
    "adam": ("sparse_categorical_crossentropy", lambda o: o.Adam(0.01, clipnorm=0.1)),
    "rmsprop": ("categorical_crossentropy", lambda o: o.RMSprop(o.schedules.ExponentialDecay(0.01, 2, 0.5))),
    "sgd": ("mse", lambda o: o.SGD(0.1, momentum=0.9, nesterov=True)),
    "adamw": ("binary_crossentropy", lambda o: o.AdamW(0.01, weight_decay=0.1)),
    "adagrad": ("huber", lambda o: o.Adagrad(0.1)),
}
"""Each is saved after two steps, and then takes two more."""


def classifier(keras):
    kl = keras.layers
    bound = keras.constraints.MaxNorm(0.8)
    return keras.Sequential(
        [
            keras.Input((4, 4, 2), name="x"),
            kl.Conv2D(3, 3, kernel_regularizer=keras.regularizers.L1L2(0.01, 0.02), activation="tanh", name="conv"),
            kl.BatchNormalization(momentum=0.8, name="moving"),
            kl.BatchNormalization(trainable=False, name="still"),
            kl.Flatten(),
            kl.Dense(4, "tanh", kernel_constraint=bound, activity_regularizer="l2", name="hidden"),
            kl.Dense(3, "softmax", name="scores"),
        ]
    )
