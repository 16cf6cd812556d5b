"""The one state machine: ask the policy what to do, do it, and fall back when the group fails."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.checkpoint.manifest import DamagedError
from orchestrator.control.desk import Desk
from orchestrator.data.cache import CacheDamagedError
from orchestrator.driver import policy
from orchestrator.driver.clerk import Clerk
from orchestrator.driver.journal import Journal
from orchestrator.driver.judge import Judge
from orchestrator.driver.messages import Group
from orchestrator.driver.planning import Planning
from orchestrator.driver.policy import Decision, Ids
from orchestrator.driver.roster import LOST_CONNECTION, GroupFailedError, Roster
from orchestrator.driver.saver import Saver
from orchestrator.driver.seating import Seating
from orchestrator.driver.stop_signals import StoppedError
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.worker.protocol import Assignment, Pulse
from orchestrator.worker.score import summarize
from planner.units import counted

#: What `status` shows during each call.
_STATES = {
    "train": "training",
    "save": "training",
    "read_rows": "training",
    "write_rows": "training",
    "reshard": "resizing",
    "evaluate": "evaluating",
}


class Controller:
    def __init__(
        self,
        work: Assignment,
        planning: Planning,
        saver: Saver,
        clerk: Clerk,
        group: Group,
        desk: Desk,
        journal: Journal,
        rebuild_cache: Callable[[CacheDamagedError], None],
    ) -> None:
        self._rebuild_cache = rebuild_cache
        self._cache_damage: CacheDamagedError | None = None
        self._work, self._limits, self._planning, self._saver = work, work.job.workers, planning, saver
        self._now, self._clerk, self._desk, self._journal = group.now, clerk, desk, journal
        self._roster = Roster(group, self._limits, self._on_pulse)
        self._seating, self._judge = Seating(work, planning, self._roster, self._call), Judge(work)
        #: Steps finished by the present or last group, and the most that any group has.
        self._step = self._furthest = saver.start()[1]
        self._stepped_at = self._alone_since = self._now()
        self._failures = self._commits_seen = 0

    def run(self) -> dict[str, Any] | None:
        """The run's result, or None when it was stopped."""
        while True:
            try:
                self._repair_cache()
                self._tend()
                if (decision := self._decide()).action == "finish":
                    return self._finish()
                if decision.action == "stop":
                    break
                self._carry_out(decision)
            except GroupFailedError as failure:
                self._fall_back(str(failure))
            except DamagedError as damage:
                self._disband()
                self._saver.reject(damage)
            except CacheDamagedError as damage:
                self._cache_damage = damage
            except StoppedError:
                break
        if self._roster.refusal:
            raise self._roster.refusal
        self._journal.stopped(self._saver.checkpoint.step if self._saver.checkpoint else None)
        return None

    def _carry_out(self, decision: Decision) -> None:
        match decision.action:
            case "train":
                self._train()
            case "evaluate":
                self._judge.take(self._step, self._evaluate())
            case "serve":
                self._serve()
            case "save":
                self._save()
            case "flush":
                self._flush()
            case "resize":
                self._resize(decision.workers)
            case "restore":
                self._restore(decision.workers)
            case "release":
                self._journal.say("Too few workers are staying. The run is saved, and waits for more.")
                self._disband()
            case "wait":
                self._wait()

    def _decide(self) -> Decision:
        roster, saver = self._roster, self._saver
        situation = policy.Situation(
            members=roster.members,
            draining=roster.draining() & set(roster.members),
            spares=roster.spares(),
            warming=roster.warming(),
            target=self._target,
            minimum=self._limits.min,
            recent_node_losses=roster.recent_node_losses(),
            stop_requested=self._desk.stop_requested or roster.refusal is not None,
            started=self._seating.seated is not None,
            finished=self._finished,
            saved=self._saved,
            saving=saver.in_flight,
            save_due=saver.due(self._step),
            asked=self._clerk.asked,
            evaluation_due=self._judge.due(self._step),
            unsecured=bool(self._clerk.held) or self._judge.unsaved(saver.checkpoint),
        )
        return policy.decide(situation, self._seating.fits)

    def _train(self) -> None:
        def halt_if_needed() -> None:
            decision = self._decide()
            if decision.action == "resize":
                self._seating.plan(decision.workers, self._step)  # while the workers still train
            if decision.action != "train":
                self._roster.halt()

        job = self._work.job
        periods = filter(None, (job.checkpoint.every_steps, job.evaluation.every_steps))
        until = min([self._work.last_step, *((self._step // every + 1) * every for every in periods)])
        stints = self._call("train", dict.fromkeys(self._roster.members, (until,)), halt_if_needed)
        self._step, self._stepped_at = stints[0].step, self._now()
        self._journal.trained(stints)

    def _evaluate(self) -> dict[str, Any]:
        began_at = self._now()
        metrics = summarize(self._work.job, self._call("evaluate", dict.fromkeys(self._roster.members, ())))
        self._stepped_at = self._now()
        self._journal.evaluated(self._step, metrics, self._now() - began_at)
        return metrics

    def _serve(self) -> None:
        assert self._seating.seated is not None
        self._clerk.serve(self._seating.seated, self._call, self._step, self._saver.checkpoint)

    def _save(self) -> None:
        members, began_at = self._roster.members, self._now()
        last = self._finished or self._desk.stop_requested
        order = self._saver.begin(
            self._step, members, self._stepped_at, last, list(self._clerk.held), self._judge.standing
        )
        self._call("save", dict.fromkeys(members, (order,)), lambda: self._saver.check_patience(self._now() - began_at))
        self._saver.set_aside()

    def _flush(self) -> None:
        """Wait for the save that is in flight, for as long as nothing else is called for."""
        began_at = self._now()
        while self._decide().action == "flush":
            self._saver.check_patience(self._now() - began_at)
            self._saver.check_progress(self._now() - began_at)
            self._roster.poll(eagerly=True)
            self._tend()

    def _resize(self, workers: Ids) -> None:
        began_at, leavers = self._now(), set(self._roster.members) - set(workers)
        self._saver.regroup(failed=False)
        estimate, moved_bytes = self._seating.move(workers, self._step)
        self._publish("training")
        self._journal.resized(self._step, estimate, self._now() - began_at, moved_bytes)
        self._stepped_at = self._now()
        for worker in leavers:
            self._roster.dismiss(worker)

    def _restore(self, workers: Ids) -> None:
        """Start, resume or recover."""
        first, (source, step) = self._seating.seated is None, self._saver.start()
        remembered_from = math.inf if self._saver.went_back else max(step, self._clerk.edited_step + 1)
        rescued = self._seating.rescue(workers, remembered_from)
        estimate, step = rescued or (self._seating.load(workers, source, step, step >= remembered_from), step)
        self._saver.restored(not rescued, step)
        self._judge.go_back(self._saver.checkpoint)
        lost_steps, self._step = self._step - step, step
        self._publish("training")
        if first:
            self._journal.started(step, estimate, self._planning.workload, self._roster.profiles(workers)[0])
        else:
            self._journal.recovered(step, estimate, self._now() - self._stepped_at, lost_steps, bool(rescued))
        self._stepped_at = self._now()

    def _wait(self) -> None:
        ready = self._roster.profiles(tuple(spare.worker for spare in self._roster.spares()))
        present, waited_s = self._roster.present(), self._now() - self._alone_since
        if len(ready) >= self._limits.max:
            raise UserError(self._planning.why_no_fit(ready))
        if present > len(ready) and present >= self._limits.min:  # enough are on their way
            self._publish(None)
        elif waited_s <= self._limits.wait_s:
            self._publish("waiting")
            self._journal.waiting(present, waited_s)
        else:
            why = self._planning.why_no_fit(ready) if len(ready) >= self._limits.min else "that is below workers.min."
            raise ShardwiseError(
                f"After {self._limits.wait_s:g} s (workers.wait_s) the run has {counted(len(ready), 'worker')}: {why}\n"
                f"  Add nodes and run the same command again: it carries on from step {self._saver.start()[1]}."
            )
        self._roster.poll()

    def _finish(self) -> dict[str, Any]:
        result: dict[str, Any] = {"steps": self._step, "samples": self._work.order.samples_before(self._step)}
        if self._work.eval:
            result |= (self._judge.metrics_at(self._step) or self._evaluate()) | self._judge.verdict()
        if self._work.job.data.skip_bad_rows:
            datasets = {split.dataset for split in (self._work.train, self._work.eval) if split}
            result["skipped_rows"] = sum(dataset.skipped_rows for dataset in datasets)
        self._journal.finished(result)
        return result

    def _fall_back(self, cause: str) -> None:
        self._disband()
        # A death is the better explanation for the broken connection that the others report first.
        deaths, self._roster.mishaps = self._roster.mishaps, []
        self._count_failure(deaths[0] if deaths and LOST_CONNECTION in cause else cause)

    def _repair_cache(self) -> None:
        """Rebuild what a worker found damaged. All workers are replaced, since each may have a copy of the file."""
        damage = self._cache_damage
        if damage is None:
            return
        self._cache_damage = None
        for worker in list(self._roster.hires):
            self._roster.dismiss(worker)
        self._disband()
        self._count_failure(str(damage))
        self._desk.publish("preparing", self._step, [])
        self._journal.persist(lambda: self._rebuild_cache(damage))
        self._alone_since = self._now()

    def _disband(self) -> None:
        self._alone_since = self._now()
        self._roster.disband()
        self._saver.tend(self._roster.hires)  # a save that was complete still counts
        self._clerk.acknowledge(self._saver.checkpoint)
        self._clerk.held.clear()  # the others are served again
        self._saver.regroup(failed=True)

    def _count_failure(self, cause: str) -> None:
        self._failures = 1 + (self._failures if self._saver.commits == self._commits_seen else 0)
        self._commits_seen = self._saver.commits
        self._journal.failed(cause)
        if self._failures > self._limits.max_failures:
            raise ShardwiseError(
                f"Giving up after {counted(self._failures, 'failure')} without progress (workers.max_failures).\n"
                f"  The last: {cause}\n  The same command carries on from the last checkpoint."
            )

    def _call(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], also: Callable[[], None] = lambda: None
    ) -> list[Any]:
        def meanwhile() -> None:
            self._publish(_STATES.get(method))
            self._tend()
            if self._desk.stop_requested and (method == "restore" or (method == "evaluate" and self._saved)):
                raise StoppedError  # nothing is unsaved
            also()

        self._publish(_STATES.get(method))
        return self._roster.run(method, arguments, meanwhile)

    def _tend(self) -> None:
        """What must go on whatever else does."""
        self._desk.check()
        self._saver.tend(self._roster.hires)
        self._clerk.acknowledge(self._saver.checkpoint)
        mishaps, self._roster.mishaps = self._roster.mishaps, []
        if mishaps and self._roster.members:
            self._journal.say(f"Training goes on, but {mishaps[0].splitlines()[0]}.")
        elif mishaps:
            self._count_failure(mishaps[0])
        if self._roster.refusal is None:
            self._roster.staff(self._target)

    @property
    def _saved(self) -> bool:
        return self._saver.checkpoint is not None and self._saver.checkpoint.step == self._step

    @property
    def _finished(self) -> bool:
        return self._step >= self._work.last_step or self._judge.gave_up

    @property
    def _target(self) -> int:
        """A wish for fewer workers than the model fits on gives way while there is no group."""
        wish = self._desk.target
        if self._roster.members:
            return wish
        warm = tuple(worker for worker, hire in self._roster.hires.items() if hire.profile)[:wish]
        return wish if len(warm) < wish or self._seating.fits(warm) else self._limits.max

    def _on_pulse(self, worker: int, pulse: Pulse) -> None:
        self._journal.pulse(pulse)
        self._saver.hear(worker, pulse)
        if self._roster.hires[worker].stepping and pulse.step > self._step and pulse.since_step_s is not None:
            self._step, self._stepped_at = pulse.step, self._now() - pulse.since_step_s
            if pulse.step > self._furthest:
                self._furthest, self._failures = pulse.step, 0

    def _publish(self, state: str | None) -> None:
        hires = [self._roster.hires.get(worker) for worker in self._roster.members]
        workers = [{"rank": n, "pid": h.pulse.pid, "node": h.pulse.node} for n, h in enumerate(hires) if h and h.pulse]
        self._desk.publish(state or ("recovering" if self._seating.seated else "starting"), self._step, workers)
