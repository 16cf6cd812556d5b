"""Evaluation metrics in bounded memory, from parts that can be added in any order."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from orchestrator.data.batches import Batch
from orchestrator.data.layout import NO_USER
from orchestrator.job.schema import Job

_MOST_BINS = 2**18


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


@dataclass
class BinaryMetrics:
    """Counts labels by logit. Exact until there are too many different logits; then neighbours share a bin."""

    samples: int = 0
    loss_sum: float = 0.0
    probability_sum: float = 0.0
    #: Low bits dropped from the keys so far.
    _shift: int = 0
    #: Keys in the order of their logits, with counts of [negatives, positives]; merged lazily.
    _parts: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    _entries: int = 0
    #: Only with users, and then not bounded: for each sample, its user, its logit's key and its label in 9 bytes.
    _by_user: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)

    def add(self, logits: np.ndarray, labels: np.ndarray, users: np.ndarray | None = None) -> None:
        self.samples += len(logits)
        self.probability_sum += float(probabilities(logits).sum())
        self.loss_sum += float(np.logaddexp(0, np.where(labels == 1, -logits, logits).astype(np.float64)).sum())
        bits = logits.astype(np.float32).view(np.int32).astype(np.int64)
        keys = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        if users is not None:
            known = users != NO_USER
            self._by_user.append((users[known], keys[known].astype(np.int32), labels[known] == 1))
        self._include(keys >> self._shift, np.stack([labels != 1, labels == 1]).astype(np.float64))

    def merge(self, other: Self) -> None:
        self.samples += other.samples
        self.loss_sum += other.loss_sum
        self.probability_sum += other.probability_sum
        self._by_user += other._by_user
        self._parts = [(keys >> max(0, other._shift - self._shift), counts) for keys, counts in self._parts]
        self._shift = max(self._shift, other._shift)
        for keys, counts in other._parts:
            self._include(keys >> (self._shift - other._shift), counts)

    def metrics(self) -> dict[str, float | None]:
        found, positives = {"auc": self.auc, "logloss": self.logloss}, self._parts[0][1][1].sum()
        found["calibration"] = float(self.probability_sum / positives) if positives else None
        return found | ({"user_auc": self.user_auc} if self._by_user else {})

    @property
    def user_auc(self) -> float | None:
        """The mean of each user's own AUC, weighted by samples, over the users who have both labels."""
        users, keys, labels = map(np.concatenate, zip(*self._by_user, strict=True))
        ties, places = np.unique(
            users.astype(np.uint64) << 32 | (keys + np.int64(2**31)).astype(np.uint64), return_inverse=True
        )
        positives, negatives = (np.bincount(places, side, len(ties)) for side in (labels, ~labels))
        _, firsts, owners = np.unique(ties >> 32, return_index=True, return_inverse=True)
        before = np.cumsum(negatives) - negatives
        won = positives * (before - before[firsts][owners] + negatives / 2)
        wins, ones, zeros = (np.bincount(owners, values) for values in (won, positives, negatives))
        both = (ones > 0) & (zeros > 0)
        if not both.any():
            return None
        return float(np.average(wins[both] / (ones * zeros)[both], weights=(ones + zeros)[both]))

    @property
    def logloss(self) -> float:
        return self.loss_sum / self.samples

    @property
    def auc(self) -> float | None:
        """None unless both labels occur."""
        self._compact()
        negatives, positives = self._parts[0][1]
        pairs = negatives.sum() * positives.sum()
        return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs) if pairs else None

    def _include(self, keys: np.ndarray, counts: np.ndarray) -> None:
        self._parts.append((keys, counts))
        self._entries += len(keys)
        if self._entries > 2 * _MOST_BINS:
            self._compact()

    def _compact(self) -> None:
        keys = np.concatenate([keys for keys, _ in self._parts])
        counts = np.concatenate([counts for _, counts in self._parts], axis=1)
        order = np.argsort(keys)
        keys = keys[order]
        while np.count_nonzero(np.diff(keys)) >= _MOST_BINS:
            keys, self._shift = keys >> 1, self._shift + 1
        firsts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        self._parts = [(keys[firsts], np.add.reduceat(counts[:, order], firsts, axis=1))]
        self._entries = len(firsts)


@dataclass
class RegressionMetrics:
    """For a regression."""

    samples: int = 0
    squares_sum: float = 0.0
    distance_sum: float = 0.0

    def add(self, predictions: np.ndarray, labels: np.ndarray, users: np.ndarray | None = None) -> None:
        errors = predictions.astype(np.float64) - labels
        self.merge(RegressionMetrics(len(errors), float(errors @ errors), float(np.abs(errors).sum())))

    def merge(self, other: "RegressionMetrics") -> None:
        self.samples += other.samples
        self.squares_sum += other.squares_sum
        self.distance_sum += other.distance_sum

    def metrics(self) -> dict[str, float | None]:
        return {"rmse": (self.squares_sum / self.samples) ** 0.5, "mae": self.distance_sum / self.samples}


#: The metrics of one label.
LabelMetrics = BinaryMetrics | RegressionMetrics


def new_metrics(job: Job) -> list[LabelMetrics]:
    return [BinaryMetrics() if label.type == "binary" else RegressionMetrics() for label in job.data.label]


def add_batch(scores: list[LabelMetrics], logits: np.ndarray, batch: Batch) -> None:
    for score, own, labels in zip(scores, logits.T, batch.labels.T, strict=True):
        score.add(own, labels, batch.users)


def summarize(job: Job, by_worker: list[list[Any]]) -> dict[str, Any]:
    """The evaluation's part of a result: the first label's metrics, and each label's if there are several."""
    totals = new_metrics(job)
    for scores in by_worker:
        for total, score in zip(totals, scores, strict=True):
            total.merge(score)
    tasks = {label.name: total.metrics() for label, total in zip(job.data.label, totals, strict=True)}
    return {"eval_samples": totals[0].samples, **totals[0].metrics(), **({"tasks": tasks} if len(tasks) > 1 else {})}
