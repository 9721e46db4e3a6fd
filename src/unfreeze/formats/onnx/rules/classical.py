"""The domain ai.onnx.ml, but for its trees: encoders, scalers, linear models and support vector machines."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import assumptions, dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.ops.draws.quantiles import normal_quantile

ml_rule = functools.partial(rule, domain="ai.onnx.ml")

_LIST_DTYPES = {"strings": "object", "int64s": "int64", "ints": "int64", "floats": "float32"}


def table(node: Source, prefix: str) -> Array:
    """The one attribute among `<prefix>_strings`, `<prefix>_int64s` and so on that is given."""
    given = [np.array(items, dtype) for kind, dtype in _LIST_DTYPES.items() if (items := node.get(f"{prefix}_{kind}"))]
    if (tensor := node.get(f"{prefix}_tensor")) is not None:
        given.append(tensor)
    if len(given) != 1:
        raise ValueError(f"expected one of the attributes {prefix}_*, got {len(given)}")
    return given[0]


def as_rows(x: Variable) -> Any:
    return ops.expand_dims(x, 0) if rank(x) == 1 else x


def _softmax_of_nonzero(scores: Variable) -> Any:
    is_zero = abs(scores) <= 1e-7
    return ops.where(is_zero, 0, ops.softmax(ops.where(is_zero & ops.any(~is_zero, -1, True), -np.inf, scores)))


TRANSFORMS: dict[str, Any] = {
    "NONE": ops.identity,
    "SOFTMAX": ops.softmax,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": normal_quantile,
}


def transformed(node: Source, scores: Variable) -> Any:
    return choice(node, "post_transform", TRANSFORMS, "NONE")(scores)


def _mapped(node: Source, x: Variable, keys: Array, values: Array) -> Any:
    if len(keys) != len(values):
        raise ValueError(f"expected as many values as keys, got {len(values)} and {len(keys)}")
    defaults = {
        "T": node.get("default_string", "_Unused"),
        "i": node.get("default_int64", -1),
        "f": node.get("default_float", -0.0),
    }
    default = np.array(node.get("default_tensor", defaults[dtypes.kind(values.dtype)]), values.dtype)
    return ops.take(np.append(values, default), ops.index_of(x, keys))


def _either_way(node: Source, x: Variable, strings: Array, numbers: Array) -> Any:
    return _mapped(node, x, *((strings, numbers) if x.dtype == dtypes.STRING else (numbers, strings)))


@ml_rule("LabelEncoder")
def _label_encoder(node: Source, x: Variable) -> Any:
    if node.opset >= 2:
        return _mapped(node, x, table(node, "keys"), table(node, "values"))
    classes = table(node, "classes")
    return _either_way(node, x, classes, np.arange(len(classes)))


@ml_rule("CategoryMapper")
def _category_mapper(node: Source, x: Variable) -> Any:
    return _either_way(node, x, np.array(node.require("cats_strings"), object), np.array(node.require("cats_int64s")))


@ml_rule("OneHotEncoder")
def _one_hot_encoder(node: Source, x: Variable) -> Any:
    categories = table(node, "cats")
    places = ops.index_of(as_dtype(x, categories.dtype), categories)
    if not node.get("zeros", 1):  # an unknown category is an error
        places = ops.take(np.arange(len(categories)), ops.where(places < 0, len(categories), places))
    return ops.one_hot(places, len(categories))


@ml_rule("ZipMap")
def _zip_map(node: Source, scores: Variable) -> Any:
    """A list of maps has no gradient, so this gives the matrix behind it, with a column for each label."""
    labels = table(node, "classlabels")
    assumptions.require_at_least(rank(scores), 1, "the rank of the scores")
    assumptions.require_equal(sizes_of(scores)[-1], len(labels), "the numbers of scores and of labels")
    return ops.identity(as_rows(scores))


@ml_rule("ArrayFeatureExtractor")
def _extract_features(node: Source, x: Variable, indices: Variable) -> Any:
    return ops.take(as_rows(x), ops.reshape(indices, [ops.size(indices)]), -1)


@ml_rule("FeatureVectorizer")
def _join_features(node: Source, *inputs: Variable) -> Any:
    parts = []
    for x, width in zip(inputs, node.require("inputdimensions"), strict=True):
        rows = ops.flatten(as_dtype(as_rows(x), dtypes.FLOAT32))
        parts.append(ops.pad(rows, [(0, width - ops.size(rows, 1))], axes=[1]))
    return ops.concatenate(parts, 1)


@ml_rule("Binarizer")
def _binarizer(node: Source, x: Variable) -> Any:
    return ops.cast(as_dtype(x, dtypes.FLOAT64) > node.get("threshold", 0.0), x.dtype)


@ml_rule("Imputer")
def _imputer(node: Source, x: Variable) -> Any:
    missing = {"f": node.get("replaced_value_float", 0.0), "i": node.get("replaced_value_int64", 0)}[x.dtype.kind]
    return ops.where(ops.isnan(x) if np.isnan(missing) else ops.equal(x, missing), table(node, "imputed_value"), x)


@ml_rule("Scaler")
def _scaler(node: Source, x: Variable) -> Any:
    wide = x if x.dtype == dtypes.FLOAT64 else as_dtype(x, dtypes.FLOAT32)
    return as_dtype((wide - np.array(node.get("offset", 0.0))) * np.array(node.get("scale", 1.0)), dtypes.FLOAT32)


@ml_rule("Normalizer")
def _normalizer(node: Source, x: Variable) -> Any:
    measures: dict[str, Any] = {"MAX": ops.max, "L1": functools.partial(ops.norm, ord=1), "L2": ops.norm}
    x = as_dtype(x, dtypes.FLOAT32)
    scale = choice(node, "norm", measures, "MAX")(x, -1, True)
    return x / ops.where(ops.equal(scale, 0), 1, scale)


def _linear(node: Source, x: Variable, targets: int) -> Any:
    weights = np.reshape(node.require("coefficients"), (targets, -1)).T
    return as_dtype(as_rows(x), dtypes.FLOAT32) @ weights + np.array(node.get("intercepts") or 0.0)


@ml_rule("LinearRegressor")
def _linear_regressor(node: Source, x: Variable) -> Any:
    return transformed(node, _linear(node, x, node.get("targets", 1)))


@ml_rule("LinearClassifier")
def _linear_classifier(node: Source, x: Variable) -> Any:
    node.ignore("multi_class")  # it says how the model was fitted
    labels = table(node, "classlabels")
    scores = _linear(node, x, len(node.get("intercepts") or labels))
    if len(labels) == 2 and scores.shape[-1] == 1:
        raise NotImplementedError("one score for two classes is not supported, as ONNX does not define the other")
    return ops.take(labels, ops.argmax(scores, 1)), transformed(node, scores)


def _kernel_values(node: Source, x: Variable, count: int) -> Any:
    """The kernel between each row and each of `count` support vectors."""
    x, vectors = as_dtype(as_rows(x), dtypes.FLOAT32), np.reshape(node.require("support_vectors"), (count, -1))
    gamma, offset, degree = node.get("kernel_params") or (0.0, 0.0, 0.0)
    kernels: dict[str, Any] = {
        "LINEAR": lambda: x @ vectors.T,
        "POLY": lambda: (gamma * (x @ vectors.T) + offset) ** degree,
        "RBF": lambda: ops.exp(-gamma * ops.sum(ops.square(ops.expand_dims(x, 1) - vectors), -1)),
        "SIGMOID": lambda: ops.tanh(gamma * (x @ vectors.T) + offset),
    }
    return choice(node, "kernel_type", kernels, "LINEAR")()


@ml_rule("SVMRegressor")
def _svm_regressor(node: Source, x: Variable) -> Any:
    if count := node.get("n_supports", 0):
        x = _kernel_values(node, x, count)
    else:  # the coefficients weigh the features themselves
        node.ignore("kernel_type", "kernel_params")
    scores = _linear(node, x, 1) + node.require("rho")[0]
    return (
        ops.cast(ops.where(scores > 0, 1, -1), scores.dtype) if node.get("one_class", 0) else transformed(node, scores)
    )


@ml_rule("SVMClassifier")
def _svm_classifier(node: Source, x: Variable) -> Any:
    """Each pair of classes has a score, which votes for the first of the two if it is positive."""
    labels, counts = table(node, "classlabels"), node.get("vectors_per_class")
    if node.get("prob_a") or node.get("prob_b") or not counts:
        raise NotImplementedError("only models with support vectors and without probability estimates are supported")
    owners, (first, second) = np.repeat(np.arange(len(labels)), counts)[:, None], np.triu_indices(len(labels), 1)
    coefficients = np.reshape(node.require("coefficients"), (len(labels) - 1, len(owners))).T
    weights = coefficients[:, second - 1] * (owners == first) + coefficients[:, first] * (owners == second)
    scores = _kernel_values(node, x, len(owners)) @ weights + np.array(node.require("rho"))
    votes = ops.sum(ops.one_hot(ops.where(scores > 0, first, second), len(labels)), 1)
    reported = ops.concatenate([-scores, scores], 1) if len(labels) == 2 else scores
    return ops.take(labels, ops.argmax(votes, 1)), transformed(node, reported)
