"""Large files of a checkpoint bypass the page cache, on a local disk that allows it."""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
from itertools import pairwise

import numpy as np
import pytest

from orchestrator.checkpoint.writer import new_folder, write_file
from orchestrator.store import direct_write, open_store
from orchestrator.store.direct_write import BUFFER_BYTES

MIB = 2**20


def random_bytes(size):
    return np.random.default_rng(size).bytes(size)


def cached_share(file):
    """The share of a file's pages that are in the page cache."""
    with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
        pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), ctypes.c_void_p(pages.ctypes.data)) == 0
    return (pages & 1).mean()


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


@pytest.fixture
def with_direct_writes(tmp_path):
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("the temporary folder is not on a local disk")
    try:
        os.close(os.open(tmp_path / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no O_DIRECT")


@pytest.mark.parametrize("size", [0, 1, 4096, 4097, BUFFER_BYTES - 1, BUFFER_BYTES, 2 * BUFFER_BYTES + 5000])
def test_a_file_has_the_bytes_of_its_chunks_wherever_they_are_cut(store, size):
    content = random_bytes(size)
    cuts = [0, *np.sort(np.random.default_rng(0).integers(size + 1, size=5)), size]
    store.put("file", (content[start:stop] for start, stop in pairwise(cuts)), cached=False)
    assert store.get("file") == content


def test_chunks_may_be_arrays_of_any_shape_and_type(store):
    arrays = [np.arange(3000, dtype=np.float32).reshape(-1, 3), np.empty((0, 4), np.int32), np.ones(7, np.float16)]
    store.put("file", [b"header", *(array.data for array in arrays)], cached=False)
    assert store.get("file") == b"header" + b"".join(array.tobytes() for array in arrays)


@pytest.mark.usefixtures("with_direct_writes")
def test_only_a_large_file_of_a_checkpoint_stays_out_of_the_page_cache(store):
    small = write_file(store, f"{new_folder(1)}/small", [random_bytes(MIB)])
    large = write_file(store, f"{new_folder(1)}/large", [random_bytes(11 * MIB + 1)])
    assert cached_share(store.local_path(small.key)) > 0.5
    assert cached_share(store.local_path(large.key)) < 0.05


def test_a_file_that_is_not_on_a_local_disk_gets_ordinary_writes(monkeypatch):
    monkeypatch.setattr(direct_write.fcntl, "fcntl", lambda *_: pytest.fail("it tried to set the flag"))
    content = random_bytes(BUFFER_BYTES + 5000)
    with open(os.memfd_create("file"), "w+b") as file:
        direct_write.write_direct(file, [content])
        file.seek(0)
        assert file.read() == content


@pytest.mark.usefixtures("with_direct_writes")
def test_a_file_system_that_refuses_the_flag_gets_ordinary_writes(store, monkeypatch):
    real, refusals = fcntl.fcntl, []

    def refusing(descriptor, command, flags=0):
        if command == fcntl.F_SETFL:
            refusals.append(flags)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, command, flags)

    monkeypatch.setattr(direct_write.fcntl, "fcntl", refusing)
    content = random_bytes(BUFFER_BYTES + 5000)
    store.put("file", [content], cached=False)
    assert refusals
    assert store.get("file") == content


@pytest.mark.usefixtures("with_direct_writes")
def test_a_file_system_that_refuses_a_later_direct_write_gets_the_rest_as_ordinary_writes(store, monkeypatch):
    real, refusals = os.write, []

    def refusing(descriptor, data):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT and os.fstat(descriptor).st_size:
            refusals.append(len(data))
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, data[:MIB])

    monkeypatch.setattr(direct_write.os, "write", refusing)
    content = random_bytes(BUFFER_BYTES + 5000)
    store.put("file", [content], cached=False)
    assert refusals == [BUFFER_BYTES - MIB]
    assert store.get("file") == content


def test_a_write_that_runs_out_of_room_fails_and_keeps_the_old_file(store):
    store.put("file", [b"old"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BUFFER_BYTES + 100, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            store.put("file", [random_bytes(2 * BUFFER_BYTES)], cached=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.list("") == {"file": 3}
    assert store.get("file") == b"old"
