"""`shardwise train`: check everything that can be checked, take the run folder, and hand over to the controller."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from rich.console import Console

from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.holds import held
from orchestrator.checkpoint.retention import Inventory, Retention
from orchestrator.control.desk import Desk
from orchestrator.driver import briefing, run_folder, warm_start
from orchestrator.driver.briefing import Survey
from orchestrator.driver.clerk import Clerk
from orchestrator.driver.controller import Controller
from orchestrator.driver.journal import Journal
from orchestrator.driver.messages import Group
from orchestrator.driver.planning import Planning
from orchestrator.driver.preparing import Crew, rebuild_cache
from orchestrator.driver.progress import Progress
from orchestrator.driver.resume import check_resume
from orchestrator.driver.saver import Saver
from orchestrator.driver.stop_signals import StoppedError, StopSignals
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.events import append_event
from orchestrator.job.schema import Job
from orchestrator.store import open_store

OpenGroup = Callable[[Job], AbstractContextManager[Group]]


def train(job: Job, run_dir: str, open_group: OpenGroup, console: Console) -> dict[str, Any] | None:
    """Start or resume a run. Returns its result, or None when it was stopped on request."""
    progress = Progress(console)
    signals = StopSignals()
    try:
        with signals.installed():
            return _train(job, run_dir, open_group, progress, signals)
    except StoppedError:
        progress.say("Stopped before the run began. Nothing was changed.")
        return None
    except OSError as error:
        raise ShardwiseError(
            f"{error.filename or run_dir}: {str(error.strerror or error).rstrip('.')}. "
            "Once that is mended, run the same command again."
        ) from error


def _train(
    job: Job, run_dir: str, open_group: OpenGroup, progress: Progress, signals: StopSignals
) -> dict[str, Any] | None:
    store = run_folder.open_run_folder(run_dir)
    history = History(store, progress.say)
    found = briefing.survey(job, history)
    signals.deliver_to(lambda: None)  # a claim that was cut short would leave the folder looking interrupted
    try:
        desk = Desk(store, job.workers, warn=progress.say)
    except OSError as error:
        raise UserError(f"{store.location} cannot be written: {error.strerror}. Choose another --run-dir.") from None
    signals.deliver_to(desk.request_stop)

    with desk.attended(), progress, ExitStack() as parent_hold:
        history.expect(desk.inventory.last_committed)
        checkpoint = history.newest()  # anew: the driver before may have saved once more
        if checkpoint and found.is_new:
            found = briefing.survey(job, history)
        if found.borrowed:  # that run may be going on, and would soon delete the checkpoint that this one starts from
            parent = found.borrowed[0]
            parent_hold.enter_context(held(open_store(parent.location), parent.manifest))
        run_folder.write_description(desk.store, found.origin)
        for change in check_resume(store.location, checkpoint.origin, found.origin) if checkpoint else ():
            progress.say(f"New learning rate, {change}")
            append_event(desk.store, "changed", key=change.key, old=change.old, new=change.new)

        def announce(inventory: Inventory) -> None:
            desk.publish_inventory(inventory)
            if inventory.last_committed is not None:
                parent_hold.close()

        retention = Retention(desk.store, history, desk.inventory, announce)
        try:
            with open_group(job) as group:
                result = _conduct(found, history, retention, group, desk, progress)
        finally:
            retention.clear_unfinished()  # once the workers are gone, however the run ends
        saved = desk.inventory.last_committed or checkpoint
        desk.publish("stopped" if result is None else "finished", saved.step if saved else 0, [])
    return result


def _conduct(
    found: Survey, history: History, retention: Retention, group: Group, desk: Desk, progress: Progress
) -> dict[str, Any] | None:
    crew = Crew(group, desk, progress, found.is_small)
    desk.publish("preparing", 0, [])
    try:
        found, splits = briefing.prepare(found, crew)
    except StoppedError:
        progress.say("Stopped while reading the data. The same command carries on.")
        return None
    work = briefing.assignment(found, splits, desk.store.location, desk.claim_key)
    group.brief(work)
    journal = Journal(desk.store, work, progress, group)
    saver = Saver(work, found.origin, history, retention, found.borrowed, desk.store, journal, group.now)
    clerk = Clerk(journal.persist(lambda: desk.open_mailbox(found.origin)), found.origin, journal)
    planning = Planning(work.job, found.workload)
    repair = partial(rebuild_cache, found.sources, splits, crew)
    result = Controller(work, planning, saver, clerk, group, desk, journal, repair).run()
    warm_start.clear(crew)
    return result
