"""Temporary folders go when their owners end, however they do, and nothing else ever goes with them."""

import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from orchestrator.signals import defer_signals
from orchestrator.store.temporary import MARKER, clear_abandoned, temporary_folder

OWNER = """
import signal, sys
from orchestrator.signals import unwind_on_signals
from orchestrator.store.temporary import temporary_folder

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[2]))
with unwind_on_signals(), temporary_folder(sys.argv[1], "sw-") as folder:
    (folder / "logs").mkdir()
    (folder / "logs" / "file").write_text("content")
    print(folder, flush=True)
    sys.stdin.read()
"""


@contextmanager
def owner(parent, on_hangup="SIG_DFL"):
    """Yields a process that holds a temporary folder until its input ends, and that folder."""
    command = [sys.executable, "-c", OWNER, parent, on_hangup]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process, Path(process.stdout.readline().strip())


def abandoned(parent):
    with owner(parent) as (process, folder):
        process.kill()
    return folder


def test_a_folder_is_private_has_a_short_name_and_goes_after_an_error(tmp_path):
    with pytest.raises(ZeroDivisionError), temporary_folder(tmp_path, "sw-") as folder:
        assert folder.stat().st_mode & 0o777 == 0o700
        assert len(folder.name) == len("sw-") + 8
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_removes_the_folder_and_still_ends_the_process(tmp_path, number):
    with owner(tmp_path) as (process, _):
        process.send_signal(number)
        assert process.wait(30) == -number
    assert list(tmp_path.iterdir()) == []


def test_a_hangup_that_is_ignored_stays_ignored(tmp_path):
    with owner(tmp_path, on_hangup="SIG_IGN") as (process, _):
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0


def test_a_deferred_signal_takes_effect_after_the_block():
    happened = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: happened.append("signal"))
    try:
        with defer_signals():
            signal.raise_signal(signal.SIGTERM)
            happened.append("block")
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert happened == ["block", "signal"]


def test_the_next_folder_clears_that_of_a_killed_owner_and_nothing_else(tmp_path):
    with owner(tmp_path) as (_, live), temporary_folder(tmp_path, "sw-") as own:
        dead = abandoned(tmp_path)
        copied = shutil.copytree(dead, tmp_path / "sw-copy")
        (unmarked := tmp_path / "sw-12345678").mkdir()
        (starting := tmp_path / "sw-starting").mkdir()
        (starting / MARKER).touch()
        (link := tmp_path / "sw-link").symlink_to(dead)
        (dead / "shortcut").symlink_to(copied)
        with temporary_folder(tmp_path, "sw-"):
            pass
        assert set(tmp_path.iterdir()) == {live, own, copied, unmarked, starting, link}
        assert (live / "logs" / "file").exists()
        assert (copied / "logs" / "file").exists()


def test_the_folder_of_another_machine_stays(tmp_path, monkeypatch):
    folder = abandoned(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "another-machine")
    clear_abandoned(tmp_path, "sw-")
    assert (folder / "logs" / "file").exists()


def test_a_folder_stays_until_the_work_before_its_removal_succeeds(tmp_path):
    def fail(_):
        raise OSError("the storage is down")

    with temporary_folder(tmp_path, "sw-", fail) as folder:
        pass
    seen = []
    clear_abandoned(tmp_path, "sw-", seen.append)
    assert seen == [folder]
    assert not folder.exists()
