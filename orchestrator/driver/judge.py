"""Evaluations during a run: when one is due, which was the best, and when to stop. A checkpoint follows each."""

from typing import Any

import xxhash

from orchestrator.checkpoint.manifest import Manifest, Standing
from orchestrator.worker.protocol import Assignment


class Judge:
    def __init__(self, work: Assignment) -> None:
        job, self._last_step = work.job, work.last_step
        self._settings = job.evaluation
        self.metric = job.evaluation.metric or ("auc" if job.data.label[0].type == "binary" else "rmse")
        data = work.eval and (work.eval.dataset.fingerprint, work.eval.rows)
        self._basis = xxhash.xxh3_64_hexdigest(repr((self.metric, job.evaluation.user_column, data)).encode())
        self.standing: Standing | None = None

    def go_back(self, checkpoint: Manifest | None) -> None:
        """What no checkpoint has is forgotten, and will be evaluated again."""
        found = checkpoint and checkpoint.standing
        self.standing = found if found and found.basis == self._basis else None

    def due(self, step: int) -> bool:
        every = self._settings.every_steps
        scheduled = every is not None and ((step > 0 and step % every == 0) or step >= self._last_step)
        return scheduled and self.metrics_at(step) is None

    def metrics_at(self, step: int) -> dict[str, Any] | None:
        return self.standing.metrics if self.standing and self.standing.step == step else None

    def unsaved(self, checkpoint: Manifest | None) -> bool:
        return self.standing is not None and (checkpoint is None or checkpoint.standing != self.standing)

    @property
    def gave_up(self) -> bool:
        return bool(self._settings.patience and self.standing and self.standing.stale >= self._settings.patience)

    def take(self, step: int, metrics: dict[str, Any]) -> None:
        old, merit = self.standing, self._merit(metrics)
        stale, to_beat = (old.stale, old.to_beat) if old else (0, None)
        # The evaluation at the end of a run does not count, so that one that is extended stops where it would have.
        # Nor does one whose metric is undefined, which says nothing about whether the model still improves.
        if merit is not None and step % (self._settings.every_steps or 1) == 0:
            gained = to_beat is None or merit > to_beat + self._settings.min_delta
            stale, to_beat = (0, merit) if gained else (stale + 1, to_beat)
        record = self._merit(old.best_metrics) if old else None
        better = record is None or (merit is not None and merit > record)
        best = (step, metrics) if better or old is None else (old.best_step, old.best_metrics)
        self.standing = Standing(
            basis=self._basis,
            step=step,
            metrics=metrics,
            best_step=best[0],
            best_metrics=best[1],
            stale=stale,
            to_beat=to_beat,
        )

    def verdict(self) -> dict[str, Any]:
        """Its part of a run's result."""
        if self.standing is None:
            return {}
        return {"best": {"step": self.standing.best_step, **self.standing.best_metrics}, "stopped_early": self.gave_up}

    def _merit(self, metrics: dict[str, Any]) -> float | None:
        value = metrics.get(self.metric)
        return value if value is None or self.metric.endswith("auc") else -value
