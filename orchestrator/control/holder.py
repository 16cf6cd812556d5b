"""Find which process holds a run's lease and whether it is alive, from any machine that has the run folder."""

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from orchestrator import store as storage
from orchestrator.checkpoint.manifest import Point
from orchestrator.checkpoint.retention import Inventory
from orchestrator.store import Store, read_optional

#: A holder counts as silent once its status has not changed for this long, in units of the store's `poll_s`.
_SILENT_AFTER_POLLS = 60

#: A holder is `alive` if its status keeps changing, and `ended` if its status says so. It is `gone` if its process is
#: known not to exist, and `silent` if its status does not change and nothing more is known.
Liveness = Literal["alive", "ended", "gone", "silent"]


@dataclass(frozen=True)
class LeaseHolder:
    """The process that claimed a run folder last: a driver, or an editor, which only changes a checkpoint's rows."""

    #: Each claim of the folder takes the next number.
    number: int
    #: The content of its claim file, which says what process it is.
    claim: dict[str, Any]
    #: The content of its status file, which it rewrites as its heartbeat.
    status: dict[str, Any]
    liveness: Liveness

    def __str__(self) -> str:
        role = "a process that edits its rows" if self.is_editor else "a running driver"
        return f"{role} (pid {self.claim['pid']} on {self.claim['host']})"

    @property
    def is_editor(self) -> bool:
        return bool(self.claim.get("editor"))

    @property
    def is_alive(self) -> bool:
        return self.liveness == "alive"

    @property
    def may_be_alive(self) -> bool:
        """A silent process may only be paused, cut off, or unable to write."""
        return self.liveness in ("alive", "silent")

    @property
    def has_ended(self) -> bool:
        return self.liveness == "ended"

    @property
    def inventory(self) -> Inventory:
        """The checkpoints that the holder's status names.

        The full list is trusted only if the holder has ended. Any other may have deleted a checkpoint since it wrote
        its status.
        """
        written = self.status.get("inventory", {})
        last = written.get("last_committed")
        points = written.get("points", ()) if self.has_ended else ()
        return Inventory(Point(*last) if last else None, tuple(Point(*point) for point in points))

    def public_status(self) -> dict[str, Any]:
        """Return the status as `shardwise status` shows it."""
        status = {key: value for key, value in self.status.items() if key != "inventory"}
        if self.liveness == "silent" and _is_on_this_machine(self.claim):
            return status | {"state": "unresponsive"}
        if self.liveness in ("gone", "silent"):
            return status | {"state": "interrupted", "workers": []}
        return status

    def describe_silence(self) -> str:
        return f"The driver (pid {self.claim['pid']} on {self.claim['host']}) is silent, and may still be alive."


def control_key(number: int, name: str) -> str:
    return f"control/{number:06}.{name}.json"


def read_control(store: Store, number: int, name: str) -> dict[str, Any] | None:
    """Read the JSON file `name` of the lease `number`. Returns None if it is missing or is not valid JSON."""
    with suppress(ValueError):  # a power cut can leave a status empty
        return json.loads(read_optional(store, control_key(number, name)) or b"null")
    return None


def latest_number(store: Store) -> int:
    """Return the number of the newest claim, or 0 if there is none."""
    matches = (re.fullmatch(r"control/(\d{6,})\.driver\.json", key) for key in store.list("control", deep=False))
    return max((int(match[1]) for match in matches if match), default=0)


def process_table() -> str:
    """Identify this boot and pid namespace. Two processes get the same text exactly if they share their pids."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def find_holder(store: Store) -> LeaseHolder | None:
    """Return the newest lease holder, or None if the folder was never claimed.

    Clocks differ between machines, so a timestamp cannot show that a holder is alive. This waits for its status to
    change instead.
    """
    if (newest := _newest_claim(store)) is None:
        return None
    number, claim = newest
    unwritten_status = {"state": "starting", "step": 0, "workers": [], "time": claim["time"]}
    status = read_control(store, number, "status") or unwritten_status
    first_status = status
    deadline = time.monotonic() + _SILENT_AFTER_POLLS * store.poll_s
    while status["state"] not in ("finished", "stopped", "failed"):
        if status != first_status:
            return LeaseHolder(number, claim, status, "alive")
        is_gone = _is_gone(claim)
        if is_gone or time.monotonic() > deadline:
            has_written_again = (read_control(store, number, "status") or status) != status
            if has_written_again or latest_number(store) > number:
                return find_holder(store)
            return LeaseHolder(number, claim, status, "gone" if is_gone else "silent")
        time.sleep(store.poll_s)
        written = read_control(store, number, "status")
        if written is None and latest_number(store) > number:  # later editors may have removed its files
            return find_holder(store)
        status = written or status
    return LeaseHolder(number, claim, status, "ended")


def _newest_claim(store: Store) -> tuple[int, dict[str, Any]] | None:
    deadline = time.monotonic() + storage.VISIBLE_WITHIN_S
    while number := latest_number(store):
        if claim := read_control(store, number, "driver"):
            return number, claim
        # Either the claim is not visible yet, or a later editor has just removed it.
        if time.monotonic() > deadline:
            raise OSError(f"{store.location}/{control_key(number, 'driver')} cannot be read.")
        time.sleep(store.poll_s)
    return None


def _is_on_this_machine(claim: dict[str, Any]) -> bool:
    return claim["process_table"] == process_table()


def _is_gone(claim: dict[str, Any]) -> bool:
    if not _is_on_this_machine(claim):
        return False
    try:
        return psutil.Process(claim["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
