"""Adds to `tests/data/keras_old.zip` what Keras 1.2.2 or 2.1.3 computes on Theano 1.0.5, with Python 3.7 and h5py 2.

Run it once for each, with KERAS_BACKEND=theano THEANO_FLAGS=cxx=,optimizer=None.
"""

import io
import os
import tempfile
import zipfile

import keras
import numpy as np
import theano.ifelse  # noqa: F401  # Keras 1 takes it for imported
from keras import layers as kl


def fan(shape, *layers):
    x = kl.Input(shape)
    return keras.models.Model(x, [layer(x) for layer in layers])


def first_version():
    from keras.layers.advanced_activations import ParametricSoftplus, PReLU, SReLU

    images = [
        *(kl.Convolution2D(2, 3, 2, border_mode="same", dim_ordering=order) for order in ("th", "tf")),
        kl.Convolution2D(2, 2, 2, subsample=(2, 1), border_mode="full", dim_ordering="th"),
        kl.AtrousConvolution2D(2, 2, 2, atrous_rate=(2, 1), dim_ordering="th"),
        kl.Deconvolution2D(2, 3, 3, (None, 2, 9, 11), subsample=(2, 2), dim_ordering="th"),
        kl.ZeroPadding2D((1, 2, 0, 1), dim_ordering="th"),
        kl.UpSampling2D((1, 2), dim_ordering="th"),
        kl.BatchNormalization(axis=1),
        kl.MaxPooling2D((2, 2), dim_ordering="th"),
    ]
    yield "images", fan((3, 4, 5), *images)
    sequences = [kl.LSTM(2), kl.GRU(2, return_sequences=True), kl.SimpleRNN(2), kl.Bidirectional(kl.LSTM(2))]
    yield "sequences", fan((4, 3), *sequences, kl.Convolution1D(2, 3), kl.TimeDistributed(kl.Dense(2)))
    vectors = [kl.Highway(activation="tanh"), kl.MaxoutDense(2, 3), PReLU(), SReLU(), ParametricSoftplus()]
    yield "vectors", fan((3,), *vectors, lambda x: kl.merge([x, kl.Dense(3)(x)], "cos", dot_axes=1))
    branches = [keras.models.Sequential([kl.Dense(2, input_dim=width, activation="hard_sigmoid")]) for width in (2, 3)]
    yield "branches", keras.models.Sequential([kl.Merge(branches, "concat"), kl.Dropout(0.5), kl.Dense(2)])


def second_version():
    images = [kl.Conv2D(2, (3, 2), strides=steps, padding="same") for steps in (1, 2)]
    images += [kl.Conv2DTranspose(2, 3, strides=2), kl.Conv2DTranspose(2, 3, padding="same")]
    images += [kl.MaxPooling2D(2, 1, "same"), kl.MaxPooling2D(3, 2, "same"), kl.AveragePooling2D(3, 1, "same")]
    yield "images", fan((4, 5, 3), *images)
    yield "sequences", fan((4, 3), kl.Conv1D(2, 3, padding="causal"), kl.GRU(2), kl.Bidirectional(kl.LSTM(2)))
    yield "frames", fan((2, 3, 3, 2), kl.ConvLSTM2D(2, 2))


def main():
    major, random = int(keras.__version__[0]), np.random.RandomState(0)
    target = os.path.join(os.path.dirname(__file__), "../../data/keras_old.zip")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(target, "a", zipfile.ZIP_LZMA) as archive:
        for name, model in first_version() if major == 1 else second_version():
            model.set_weights([random.uniform(-0.7 * (item.ndim > 1), 0.7, item.shape) for item in model.get_weights()])
            shapes = model.input_shape if isinstance(model.input_shape, list) else [model.input_shape]
            inputs = [random.normal(size=(2, *shape[1:])).astype("float32") for shape in shapes]
            outputs = model.predict(inputs)
            groups = {"in": inputs, "out": outputs if isinstance(outputs, list) else [outputs]}
            content = io.BytesIO()
            np.savez(content, **{f"{key}{n}": x for key, group in groups.items() for n, x in enumerate(group)})
            model.save(f"{folder}/model.h5")
            archive.write(f"{folder}/model.h5", f"{name}_{major}.h5")
            archive.writestr(f"{name}_{major}.npz", content.getvalue())


if __name__ == "__main__":
    main()
