"""Padding, pooling, and the losses and metrics of the tasks that need them."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.metrics import jaccard_score

import unfreeze as uf

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pooling_leaves_the_padding_out(side):
    rows = [RANDOM.normal(size=(length, 2)) for length in (3, 1, 2)]
    padded, mask = uf.sequences.pad(rows, 9, side=side)
    assert uf.sequences.mean_pool(padded, mask) == pytest.approx(np.array([row.mean(axis=0) for row in rows]))
    assert uf.sequences.first_pool(padded, mask) == pytest.approx(np.array([row[0] for row in rows]))


def test_padded_batches_feed_an_evaluation():
    graph = uf.Graph()
    ids, mask = (graph.placeholder(name, "int64", ("n", "length")) for name in ("ids", "mask"))
    loss = uf.ops.mean(uf.ops.cast(uf.ops.sum(ids * mask, 1), "float32"))
    batches = uf.sequences.PaddedBatches({"ids": [[1, 2], [3], [4, 5, 6]]}, {"ids": 99}, mask="mask", batch_size=2)
    assert uf.evaluate(graph, batches, loss=loss) == {"loss": 7}


def test_the_contrastive_loss():
    queries, candidates = RANDOM.normal(size=(3, 4)), RANDOM.normal(size=(5, 4))
    logs = log_softmax(2 * queries @ candidates.T, axis=1)
    assert uf.losses.contrastive_loss(queries, candidates, scale=2) == pytest.approx(-logs.diagonal().mean())
    matches = np.eye(3, 5, dtype=bool) | np.eye(3, 5, 2, dtype=bool)
    wanted = -np.log((np.exp(logs) * matches).sum(axis=1)).mean()
    assert uf.losses.contrastive_loss(queries, candidates, matches, scale=2) == pytest.approx(wanted)


def test_iou():
    scores, labels = RANDOM.normal(size=(2, 5, 5, 3)), RANDOM.integers(-1, 3, (2, 5, 5))
    (metric := uf.metrics.IoU(ignore_index=-1)).update(scores, labels)
    wanted = jaccard_score(labels[labels >= 0], scores.argmax(-1)[labels >= 0], average="macro")
    assert metric.result()["iou"] == pytest.approx(wanted)


def test_an_entity_counts_only_if_it_is_whole():
    metric = uf.metrics.Entities(tags=["O", "B-A", "I-A", "B-B"])
    metric.update(np.eye(4)[[[1, 0, 2, 0, 3], [1, 1, 0, 0, 0]]], [[1, -100, 2, 0, 3], [1, 2, 0, -100, -100]])
    assert metric.result() == pytest.approx({"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7, "accuracy": 6 / 7})


def test_retrieval_searches_all_batches():
    metric = uf.metrics.Retrieval(k=(1, 2))
    metric.update([[[1, 0], [0.6, 0.8]]], [[0, 1]])
    metric.update([[[1, 0.1], [1, 0]]], [[2, 3]])
    assert metric.result() == {"recall@1": 0.5, "recall@2": 1, "mrr": 0.75}
