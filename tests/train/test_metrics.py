import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import pearsonr
from sklearn import metrics as judge
from sklearn.calibration import calibration_curve

import unfreeze as uf
from unfreeze.metrics import ROC, Binary, Calibration, Classification, Mean, Regression

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 4, 200)
LOGITS = RANDOM.normal(size=(200, 4)) + np.eye(4)[LABELS]
FLAGS = (LOGITS + RANDOM.normal(size=(200, 4)) > 0).astype(int)


def fed(metric, *arrays):
    for rows in np.split(np.arange(len(arrays[0])), [1, 1, 70]):
        metric.update(*(array[rows] for array in arrays))
    return metric


def close(expected):
    return pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_classification(average):
    # Class 4 is predicted but never right, class 5 never occurs, and class 0 is never predicted.
    logits = np.hstack([LOGITS - [99, 0, 0, 0], LOGITS[::-1, :1], np.full((200, 1), -np.inf)])
    metric, said = fed(Classification(top=2, average=average), logits, LABELS), logits.argmax(1)
    scores = metric.result()
    expected = judge.precision_recall_fscore_support(LABELS, said, average=average, zero_division=0)
    assert [scores["precision"], scores["recall"], scores["f1"]] == close(list(expected[:3]))
    assert scores["accuracy"] == close(judge.accuracy_score(LABELS, said))
    assert scores["mcc"] == close(judge.matthews_corrcoef(LABELS, said))
    assert scores["top_2_accuracy"] == close(judge.top_k_accuracy_score(LABELS, logits[:, :5], labels=range(5)))
    assert metric.confusion.tolist() == judge.confusion_matrix(LABELS, said, labels=range(6)).tolist()
    precision, recall, *_ = judge.precision_recall_fscore_support(LABELS, said, labels=range(6), zero_division=0)
    assert metric.per_class()["g_measure"] == close(np.sqrt(precision * recall))


def test_sequences_masks_and_one_hot_labels():
    kept = FLAGS[:, 0] == 1
    expected = fed(Classification(), LOGITS[kept], LABELS[kept]).result()
    logits, labels = LOGITS.reshape(100, 2, 4), LABELS.reshape(100, 2)
    assert fed(Classification(), logits, np.eye(4)[labels], kept.reshape(100, 2)).result() == expected
    assert fed(Classification(ignore_index=-100), LOGITS, np.where(kept, LABELS, -100)).result() == expected


def test_binary():
    metric, said = fed(Binary(threshold=0.6, logits=True), LOGITS, FLAGS), expit(LOGITS) > 0.6
    assert metric.confusion.tolist() == judge.multilabel_confusion_matrix(FLAGS, said).tolist()
    scores, expected = metric.result(), judge.precision_recall_fscore_support(FLAGS, said, average="macro")
    assert [scores["precision"], scores["recall"], scores["f1"]] == close(list(expected[:3]))
    assert scores["accuracy"] == close(1 - judge.hamming_loss(FLAGS, said))
    assert metric.per_class()["mcc"] == close(list(map(judge.matthews_corrcoef, FLAGS.T, said.T)))


def test_roc():
    tied = LOGITS.round(1)
    for scores, labels in [(tied, FLAGS), (tied[:, 0], FLAGS[:, 0])]:
        expected = {
            "auroc": judge.roc_auc_score(labels, scores),
            "auprc": judge.average_precision_score(labels, scores),
        }
        assert fed(ROC(), scores, labels).result() == close(expected)
    curve = fed(ROC(), tied, FLAGS).curve(1)
    expected = judge.roc_curve(FLAGS[:, 1], tied[:, 1], drop_intermediate=False)
    assert np.array([curve["false_positive_rate"], curve["recall"], curve["thresholds"]]) == close(np.array(expected))
    chances = softmax(LOGITS, 1)
    expected = judge.roc_auc_score(LABELS, chances, multi_class="ovr")
    assert fed(ROC(logits=True), LOGITS, LABELS).result()["auroc"] == close(expected)
    expected = judge.average_precision_score(np.eye(4)[LABELS], np.floor(chances * 20))
    assert fed(ROC(bins=20), chances, LABELS).result()["auprc"] == close(expected)
    assert np.isnan(fed(ROC(), tied[:, 0], np.ones(200)).result()["auroc"])


def test_calibration():
    chances = softmax(LOGITS, 1)
    metric = fed(Calibration(logits=True), LOGITS, LABELS)
    assert metric.result()["log_loss"] == close(judge.log_loss(LABELS, chances))
    assert metric.result()["brier"] == close(judge.brier_score_loss(LABELS, chances))
    for column, truth, said in [(2, LABELS == 2, chances[:, 2]), (None, chances.argmax(1) == LABELS, chances.max(1))]:
        observed, predicted = calibration_curve(truth, said, n_bins=10)
        curve, counts = metric.curve(column), np.histogram(said, 10, (0, 1))[0]
        assert curve["observed"][counts > 0] == close(observed)
        assert curve["predicted"][counts > 0] == close(predicted)
    assert metric.result()["ece"] == close(np.average(abs(observed - predicted), weights=counts[counts > 0]))
    single = fed(Calibration(), chances[:, 0], FLAGS[:, 0]).result()
    assert single["brier"] == close(judge.brier_score_loss(FLAGS[:, 0], chances[:, 0]))
    assert single["log_loss"] == close(judge.log_loss(FLAGS[:, 0], chances[:, 0]))


@pytest.mark.parametrize("offset", [0, 1e6])
def test_regression(offset):
    said, truth = LOGITS + offset, FLAGS + offset
    expected = {
        "mse": judge.mean_squared_error(truth, said),
        "mae": judge.mean_absolute_error(truth, said),
        "rmse": judge.root_mean_squared_error(truth, said),
        "rse": 1 - judge.r2_score(truth, said),
        "pearson": pearsonr(truth, said).statistic.mean(),
        "r2": judge.r2_score(truth, said),
    }
    assert fed(Regression(), said, truth).result() == close(expected)


def test_a_function_as_a_metric():
    def worst(predictions, labels):
        return abs(predictions - labels).max(axis=1)

    assert fed(Mean(worst), LOGITS, FLAGS).result() == close({"worst": worst(LOGITS, FLAGS).mean()})


@pytest.mark.parametrize(
    ("metric", "predictions", "labels", "message"),
    [
        (Classification(), LOGITS, LABELS - 1, "labels from 0 to 3, got -1"),
        (Classification(), LOGITS[:, 0], LABELS, "Binary"),
        (Classification(), LOGITS, LABELS[1:], "same examples"),
        (Classification(), LOGITS * np.nan, LABELS, "NaN"),
        (Calibration(), LOGITS, LABELS, "logits=True"),
        (Regression(), LOGITS, LABELS, "4 labels"),
    ],
)
def test_what_would_give_a_meaningless_score_is_refused(metric, predictions, labels, message):
    with pytest.raises(uf.TrainingError, match=message):
        metric.update(predictions, labels)
    with pytest.raises(uf.TrainingError, match="at least one example"):
        metric.result()


def test_roc_ranks_logits_whose_probabilities_round_to_one():
    sure = 100 + LOGITS
    auroc = fed(ROC(logits=True), sure, FLAGS).result()["auroc"]
    assert auroc == close(judge.roc_auc_score(FLAGS, LOGITS))
    # With two classes, a softmax ranks examples by the difference of their logits.
    pair, labels = LOGITS[:, :2] + [0, 100], FLAGS[:, 1]
    auroc = fed(ROC(logits=True), pair, labels).result()["auroc"]
    assert auroc == close(judge.roc_auc_score(labels, pair[:, 1] - pair[:, 0]))


@pytest.mark.parametrize("logits", [LOGITS, np.where(LOGITS.min(1, keepdims=True) == LOGITS, -np.inf, LOGITS)])
def test_the_thresholds_of_logits_are_probabilities(logits):
    thresholds = fed(ROC(logits=True), logits, LABELS).curve(2)["thresholds"]
    assert thresholds[1:] == close(np.unique(softmax(logits, axis=1)[:, 2])[::-1])


def test_a_constant_that_floats_cannot_average_has_no_variance():
    constant = np.full(200, 0.1)
    of_labels = fed(Regression(), LOGITS[:, 0], constant).result()
    assert np.isnan([of_labels["r2"], of_labels["rse"], of_labels["pearson"]]).all()
    assert np.isnan(fed(Regression(), constant, LOGITS[:, 0]).result()["pearson"])


@pytest.mark.parametrize("kind", [Classification, Calibration])
@pytest.mark.parametrize(("row", "words"), [([0, 0, 0], "0 ones.*mask="), ([1, 0, 1], "2 ones.*Binary")])
def test_a_row_that_names_no_single_class_is_not_taken_for_the_first(kind, row, words):
    predictions, labels = [[0.8, 0.1, 0.1]] * 2, [[0.1, 0.8, 0.1], row]
    warned, masked = kind(), kind()
    with pytest.warns(RuntimeWarning, match=words):
        warned.update(predictions, labels)
    masked.update(predictions, labels, mask=[1, 0])
    assert warned.result() == masked.result()


@pytest.mark.parametrize("kind", [Binary, ROC, Calibration, Regression])
@pytest.mark.parametrize("widths", [(1, 3), (3, 1)])
def test_batches_with_other_columns_are_not_broadcast(kind, widths):
    metric, (first, second) = kind(), (np.eye(3)[:, :width] for width in widths)
    metric.update(first, first)
    with pytest.raises(uf.TrainingError, match="as before"):
        metric.update(second, second)


@pytest.mark.parametrize("make", [Classification, lambda **common: Calibration(logits=True, **common)])
@pytest.mark.parametrize("ignored", [0, 2])
def test_ignore_index_names_a_class_of_one_hot_labels(make, ignored):
    kept = np.not_equal(LABELS, ignored)
    expected = fed(make(), LOGITS[kept], LABELS[kept]).result()
    assert fed(make(ignore_index=ignored), LOGITS, np.eye(4)[LABELS]).result() == close(expected)


def test_dropping_the_other_labels_of_an_example_is_not_silent():
    with pytest.warns(RuntimeWarning, match="left out whole"):
        Binary(ignore_index=-100).update([[0.9, 0.9], [0.1, 0.1]], [[1, 1], [1, -100]])
