import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import SCHEMA, fault, random_batch

from slotrec.metrics import ClickMetrics, Mean
from slotrec.metrics.auc import AUC, MAX_BUCKETS


def auc_of(scores, labels, parts=1):
    auc = AUC()
    for part in np.array_split(np.arange(len(labels)), parts):
        auc.add(np.asarray(scores, np.float32)[part], np.asarray(labels)[part])
    return auc


def test_auc_is_exact_with_few_distinct_scores_and_ties_count_half():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=2000).round(1).astype(np.float32), rng.integers(2, size=2000)
    assert auc_of(scores, labels, 7).value() == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert auc_of([-0.0, 0.0], [0, 1]).value() == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("centre", "spread"), [(-1.5, 1), (-7.4, 1), (-6.9, 0.05), (0, 30)])
def test_auc_of_many_rows_is_close_in_bounded_memory(centre, spread):
    """The second and third have a click rate of 0.1%."""
    rng = np.random.default_rng(0)
    logits = rng.normal(centre, spread, 1_200_000).astype(np.float32)
    labels = rng.random(logits.size) < 1 / (1 + np.exp(-logits.astype(float)))
    auc = auc_of(logits, labels, 50)
    assert auc.value() == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)
    assert auc.state()["keys"].size <= 2 * MAX_BUCKETS


@fault(24)
@pytest.mark.parametrize("labels", [[], [0, 0], [1, 1]])
def test_auc_is_undefined_without_both_classes(labels):
    assert auc_of(range(len(labels)), labels).value() is None


@pytest.mark.parametrize("rows", [100, pytest.param(1_200_000, marks=pytest.mark.slow)])
def test_a_worker_of_positives_and_one_of_negatives_merge_to_the_whole(rows):
    rng = np.random.default_rng(0)
    labels = rng.random(rows) < 0.2
    scores = rng.normal(labels, 1)
    merged = auc_of(scores[labels], labels[labels])
    merged.merge(auc_of(scores[~labels], labels[~labels], 3).state())
    assert merged.value() == auc_of(scores, labels).value()


@fault(23)
def test_means_weigh_every_row_alike_across_batches_and_workers():
    rng = np.random.default_rng(0)
    batches = [random_batch(SCHEMA, rows, rng) for rows in (200, 1)]
    logits = [rng.normal(0, 3, len(batch)).astype(np.float32) for batch in batches]
    labels = np.concatenate([batch.labels[:, 0] for batch in batches])
    chances = 1 / (1 + np.exp(-np.concatenate(logits).astype(float)))
    results = {}
    for one, other in ((ClickMetrics(), ClickMetrics()), (Mean("logit"), Mean("logit"))):
        one.update({"logit": logits[0]}, batches[0])
        other.update({"logit": logits[1]}, batches[1])
        one.merge(other.state())
        results |= one.result()
    assert results == pytest.approx({
        "auc": roc_auc_score(labels, chances), "logloss": log_loss(labels, chances),
        "predicted_ctr": chances.mean(), "actual_ctr": labels.mean(), "logit": np.concatenate(logits).mean(),
    }, rel=1e-5)  # fmt: skip


def test_a_weighted_auc_survives_its_state_with_rows_of_weight_zero():
    rng, auc, copy = np.random.default_rng(0), AUC(), AUC()
    scores, labels = rng.normal(size=500).round(2).astype(np.float32), rng.integers(2, size=500)
    auc.add(scores, labels, weights := rng.integers(3, size=500) / 2)
    copy.merge(auc.state())
    assert copy.value() == auc.value() == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))
    assert copy.scores().tolist() == np.unique(scores).tolist()
