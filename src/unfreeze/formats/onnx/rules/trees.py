"""Ensembles of decision trees. All rows walk down all trees at once, one level at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules.classical import TRANSFORMS, as_rows, ml_rule, table, transformed

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_COMPARISONS = (ops.less_equal, ops.less, ops.greater_equal, ops.greater, ops.equal, ops.not_equal)
_MEMBER = _MODES.index("BRANCH_MEMBER")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


@dataclass(frozen=True)
class _Forest:
    """The arrays run over the branches. A node's number is that of its branch, or else `~leaf`."""

    roots: Array
    children: Array
    """The nodes for false and for true."""
    features: Array
    modes: Array
    splits: Array
    true_if_missing: Array
    members: Array
    """The sets of the branches that test membership, each ended by NaN."""

    def depth(self) -> int:
        level = self.roots
        for depth in range(len(self.children) + 1):
            if not (level := np.unique(level[level >= 0])).size:
                return depth
            if level[-1] >= len(self.children):
                raise ValueError(f"expected nodes below {len(self.children)}, got {level[-1]}")
            level = self.children[level].ravel()
        raise ValueError("expected trees, got nodes that form a cycle")

    def _is_member(self, values: Variable, branches: Variable) -> Any:
        ends = np.isnan(self.members)
        owners = np.flatnonzero(self.modes == _MEMBER)[np.cumsum(ends)[~ends]]
        distinct, numbers = np.unique(self.members[~ends], return_inverse=True)
        base = len(distinct) + 1
        return ops.index_of(branches * base + ops.index_of(values, distinct), owners * base + numbers) >= 0

    def _holds(self, values: Variable, branches: Variable) -> Any:
        holds, splits = None, ops.take(self.splits, branches)
        for mode in np.unique(self.modes).tolist():
            test = self._is_member(values, branches) if mode == _MEMBER else _COMPARISONS[mode](values, splits)
            holds = test if holds is None else ops.where(ops.take(self.modes == mode, branches), test, holds)
        if self.true_if_missing.any():
            return holds | (ops.isnan(values) & ops.take(self.true_if_missing, branches))
        return holds

    def leaves(self, x: Variable) -> Any:
        """The leaf that each row reaches in each tree."""
        x = as_dtype(as_rows(x), dtypes.FLOAT64 if dtypes.FLOAT64 in (x.dtype, self.splits.dtype) else dtypes.FLOAT32)
        nodes = ops.broadcast_to(self.roots, [ops.size(x, 0), len(self.roots)])
        forest = _Forest(**vars(self) | {"splits": self.splits.astype(x.dtype)})
        for _ in range(self.depth()):
            branches = ops.maximum(nodes, 0)
            holds = forest._holds(ops.take_along_axis(x, ops.take(self.features, branches), 1), branches)
            below = ops.take(self.children.ravel(), 2 * branches + ops.cast(holds, dtypes.INT64))
            nodes = ops.where(nodes < 0, nodes, below)
        return -1 - nodes


def _aggregated(leaves: Variable, shape: tuple[int, int], places: Any, weights: Array, aggregate: str) -> Any:
    """`places` holds the leaf and the target of each weight. A target that no leaf votes for is 0."""
    if any(((place < 0) | (place >= limit)).any() for place, limit in zip(places, shape, strict=True)):
        raise ValueError(f"expected weights for {shape[0]} leaves and {shape[1]} targets")
    blank = {"MIN": np.inf, "MAX": -np.inf}.get(aggregate, 0.0)
    votes = np.full(shape, blank, weights.dtype)
    {"MIN": np.minimum, "MAX": np.maximum}.get(aggregate, np.add).at(votes, places, weights)
    reduce = {"AVERAGE": ops.mean, "SUM": ops.sum, "MIN": ops.min, "MAX": ops.max}[aggregate]
    scores = reduce(ops.take(votes, leaves), 1)
    return ops.where(ops.equal(scores, blank), 0, scores) if blank else scores


def _integers(node: Source, name: str) -> Array:
    return np.array(node.require(name), np.int64)


def _true_if_missing(node: Source, count: int) -> Array:
    return np.array(node.get("nodes_missing_value_tracks_true") or [0] * count, bool)


@ml_rule("TreeEnsemble")
def _tree_ensemble(node: Source, x: Variable) -> Any:
    node.ignore("nodes_hitrates")
    children = []
    for side in ("false", "true"):
        numbers = _integers(node, f"nodes_{side}nodeids")
        children.append(np.where(_integers(node, f"nodes_{side}leafs"), ~numbers, numbers))
    if (modes := _integers(node, "nodes_modes")).max(initial=0) > _MEMBER:
        raise ValueError(f"expected nodes_modes up to {_MEMBER}, got {modes.max()}")
    forest = _Forest(
        _integers(node, "tree_roots"),
        np.stack(children, 1),
        _integers(node, "nodes_featureids"),
        modes,
        node.require("nodes_splits"),
        _true_if_missing(node, len(modes)),
        node.get("membership_values", np.zeros(0)).astype(np.float64),
    )
    targets, weights = _integers(node, "leaf_targetids"), node.require("leaf_weights")
    shape = len(targets), node.get("n_targets", int(targets.max(initial=0)) + 1)
    aggregate = choice(node, "aggregate_function", dict(enumerate(_AGGREGATES)), 1)
    scores = _aggregated(forest.leaves(x), shape, (np.arange(len(targets)), targets), weights, aggregate)
    return choice(node, "post_transform", dict(enumerate(TRANSFORMS.values())), 0)(scores)


def _floats(node: Source, name: str) -> Array:
    tensor = node.get(f"{name}_as_tensor")
    return np.array(node.get(name, []), np.float32) if tensor is None else tensor


def _older_scores(node: Source, x: Variable, prefix: str, targets: int, aggregate: str) -> Any:
    """For the ops that list branches and leaves together, each named by its tree and a number within it."""
    node.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    trees, kinds = node.require("nodes_treeids"), np.array(node.require("nodes_modes"))
    if unknown := set(kinds.tolist()) - {"LEAF", *_MODES[:_MEMBER]}:
        raise ValueError(f"expected known nodes_modes, got {sorted(unknown)}")
    is_branch = kinds != "LEAF"
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    by_name = dict(zip(zip(trees, node.require("nodes_nodeids"), strict=True), numbers.tolist(), strict=True))

    def numbered(of_trees: Array, names: Array) -> Array:
        try:
            return np.array([by_name[key] for key in zip(of_trees.tolist(), names.tolist(), strict=True)], np.int64)
        except KeyError as error:
            raise ValueError(f"expected a node for the (tree, node) {error}") from None

    sides = (_integers(node, f"nodes_{side}nodeids")[is_branch] for side in ("false", "true"))
    children = np.stack([numbered(np.array(trees)[is_branch], side) for side in sides], 1)
    forest = _Forest(
        numbers[np.unique(trees, return_index=True)[1]],
        children,
        _integers(node, "nodes_featureids")[is_branch],
        np.array([_MODES.index(kind) for kind in kinds[is_branch]], np.int64),
        _floats(node, "nodes_values")[is_branch],
        _true_if_missing(node, len(kinds))[is_branch],
        np.zeros(0),
    )
    leaves = ~numbered(_integers(node, f"{prefix}_treeids"), _integers(node, f"{prefix}_nodeids"))
    places, shape = (leaves, _integers(node, f"{prefix}_ids")), (int((~is_branch).sum()), targets)
    return _aggregated(forest.leaves(x), shape, places, _floats(node, f"{prefix}_weights"), aggregate)


def _with_base(node: Source, scores: Variable) -> Any:
    base = _floats(node, "base_values")
    return as_dtype(scores + base if base.size else scores, dtypes.FLOAT32)


@ml_rule("TreeEnsembleRegressor")
def _tree_regressor(node: Source, x: Variable) -> Any:
    aggregate = choice(node, "aggregate_function", {name: name for name in _AGGREGATES}, "SUM")
    return transformed(node, _with_base(node, _older_scores(node, x, "target", node.require("n_targets"), aggregate)))


@ml_rule("TreeEnsembleClassifier")
def _tree_classifier(node: Source, x: Variable) -> Any:
    labels, scored = table(node, "classlabels"), set(node.require("class_ids"))
    scores = _older_scores(node, x, "class", len(labels), "SUM")
    if len(labels) != 2 or len(scored) != 1:
        scores = _with_base(node, scores)
    else:  # converters give two classes one score, which is the second's probability or else its margin
        transform = node.get("post_transform", "NONE")
        if transform not in ("NONE", "LOGISTIC") or _floats(node, "base_values").size > 1:
            raise NotImplementedError("one score for two classes needs one base value at most, and NONE or LOGISTIC")
        second = _with_base(node, ops.take(scores, list(scored), 1))
        is_probability = transform == "NONE" and (_floats(node, "class_weights") >= 0).all()
        scores = ops.concatenate([1 - second if is_probability else -second, second], 1)
    return ops.take(labels, ops.argmax(scores, 1)), transformed(node, scores)
