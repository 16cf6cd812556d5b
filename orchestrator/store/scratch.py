"""Chooses and checks the scratch folder on this machine's own disk, for tables that are kept in files."""

import os
import socket
import tempfile

from orchestrator.errors import UserError


def default_scratch_folder() -> str:
    """Returns `$TMPDIR`, or else /var/tmp. The default is not /tmp, because that is often held in memory."""
    return os.environ.get("TMPDIR") or "/var/tmp"


def scratch_folder(stated: str | None, setting: str = "workers.disk_dir") -> str:
    """Creates the stated or default folder, checks that it is writable, and returns it. An error names `setting`."""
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
