"""A folder on this machine's own disk."""

import os
import socket
import tempfile

from orchestrator.errors import UserError


def default_scratch_folder() -> str:
    """It is not /tmp, which is often in memory."""
    return os.environ.get("TMPDIR") or "/var/tmp"


def scratch_folder(stated: str | None, setting: str = "workers.disk_dir") -> str:
    """Creates the folder and checks that it takes files. `setting` is what the user changes if it does not."""
    folder = stated or default_scratch_folder()
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"{folder} on {socket.gethostname()} cannot hold tables: {error.strerror}. "
            f"Set {setting} to a folder on each node's own disk."
        ) from None
    return folder
