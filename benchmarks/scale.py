"""The real controller and planner over up to 512 pretend workers. About a minute."""

import contextlib
import io
import tempfile
from pathlib import Path

from benchmarks.harness import publish, table
from tests.support.runs import Case
from tests.support.simulated import at_scale

TABLES = 200


def main() -> None:
    rows = []
    for workers in (8, 64, 512):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            found = at_scale(Case(Path(folder)), workers, TABLES)
            saves = len(found.case.events("checkpoint"))
        busy_s = found.busy_s
        rows.append(
            [
                workers,
                f"{busy_s['train'] / found.training_s:.1%}",
                f"{found.pings / found.clock:.0f}",
                f"{1e3 * busy_s['checkpoint'] / saves:.0f} ms",
                f"{1e3 * busy_s['plan'] / 2:.0f} ms",
                f"{1e3 * busy_s['resize'] / 2:.0f} ms",
                f"{found.files_a_checkpoint}",
                f"{found.manifest_bytes / 1e3:.0f} kB",
            ]
        )
    header = ["Workers", "Of a core, while they train", "Pings a second", "A checkpoint", "Planning a resize"]
    publish(
        "The driver at scale (simulated)",
        "scale",
        f"The table shows the driver's processor time, with the real controller and planner, {TABLES} tables and "
        "simulated workers. A step costs the driver nothing, since it sends no message for one. The resizes remove "
        "and then add an eighth of the workers, and are planned while the workers still train. The times include "
        "pickling each call, but not Ray's own work to deliver it. A worker writes one more file for every 64 MiB "
        "that it saves.",
        table([*header, "The resize's pause", "Files a checkpoint", "Its manifest"], rows),
    )


if __name__ == "__main__":
    main()
