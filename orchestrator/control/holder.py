"""Who holds a run folder, and whether that process is alive, as seen from any machine that has the folder."""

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

#: After a status has stood still for this long, in units of the store's `poll_s`, its writer counts as silent.
_SILENT = 60

#: `ended`: it said so. `gone`: its process is known not to exist.
#: `silent`: its status stands still, and no more is known.
Liveness = Literal["alive", "ended", "gone", "silent"]


@dataclass(frozen=True)
class LeaseHolder:
    """The driver or editor that claimed a run folder last."""

    number: int
    claim: dict[str, Any]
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
        """Only a holder that has ended is sure not to have deleted a checkpoint since it wrote its status."""
        written = self.status.get("inventory", {})
        last = written.get("last_committed")
        points = written.get("points", ()) if self.has_ended else ()
        return Inventory(Point(*last) if last else None, tuple(Point(*point) for point in points))

    def public_status(self) -> dict[str, Any]:
        """The status as `shardwise status` shows it."""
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
    with suppress(ValueError):  # a power cut can leave a status empty
        return json.loads(read_optional(store, control_key(number, name)) or b"null")
    return None


def latest_number(store: Store) -> int:
    """The number of the newest claim, or 0."""
    matches = (re.fullmatch(r"control/(\d{6,})\.driver\.json", key) for key in store.list("control", deep=False))
    return max((int(match[1]) for match in matches if match), default=0)


def process_table() -> str:
    """This is equal for two processes exactly when each can look up the other's pid."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def look(store: Store) -> LeaseHolder | None:
    """Find the newest holder. Clocks differ between machines, so life shows as a status that changes."""
    if (newest := _newest_claim(store)) is None:
        return None
    number, claim = newest
    first = status = read_control(store, number, "status") or {
        "state": "starting",
        "step": 0,
        "workers": [],
        "time": claim["time"],
    }
    deadline = time.monotonic() + _SILENT * store.poll_s
    while status["state"] not in ("finished", "stopped", "failed"):
        if status != first:
            return LeaseHolder(number, claim, status, "alive")
        is_gone = _is_gone(claim)
        if is_gone or time.monotonic() > deadline:
            if (read_control(store, number, "status") or status) != status:  # it wrote once more meanwhile
                return look(store)
            return LeaseHolder(number, claim, status, "gone" if is_gone else "silent")
        time.sleep(store.poll_s)
        status = read_control(store, number, "status") or status
    return LeaseHolder(number, claim, status, "ended")


def _newest_claim(store: Store) -> tuple[int, dict[str, Any]] | None:
    deadline = time.monotonic() + storage.VISIBLE_WITHIN_S
    while number := latest_number(store):
        if claim := read_control(store, number, "driver"):
            return number, claim
        # Either it has not shown yet, or a later editor has just removed it.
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
