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

from orchestrator.checkpoint.fill import read_range
from orchestrator.checkpoint.manifest import CheckpointRef, read_manifest
from orchestrator.checkpoint.records import LEAST_UNCACHED_BYTES
from orchestrator.checkpoint.writer import new_folder, write_file
from orchestrator.errors import ShardwiseError
from orchestrator.job.workload import table_specs
from orchestrator.store import direct_io, open_store
from orchestrator.store.direct_io import BUFFER_BYTES
from planner.plan import Rows
from planner.specs import Workload
from tests.support.reference import Reference
from tests.support.runs import Case, assert_same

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
def with_direct_io(tmp_path):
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
    assert store.get_uncached("file") == content
    assert store.get("file") == content


def test_chunks_may_be_arrays_of_any_shape_and_type(store):
    arrays = [np.arange(3000, dtype=np.float32).reshape(-1, 3), np.empty((0, 4), np.int32), np.ones(7, np.float16)]
    store.put("file", [b"header", *(array.data for array in arrays)], cached=False)
    assert store.get("file") == b"header" + b"".join(array.tobytes() for array in arrays)


@pytest.mark.usefixtures("with_direct_io")
def test_only_a_large_file_of_a_checkpoint_stays_out_of_the_page_cache(store):
    small = write_file(store, f"{new_folder(1)}/small", [random_bytes(MIB)])
    large = write_file(store, f"{new_folder(1)}/large", [random_bytes(11 * MIB + 1)])
    assert cached_share(store.local_path(small.key)) > 0.5
    assert cached_share(store.local_path(large.key)) < 0.05


def test_a_file_that_is_not_on_a_local_disk_gets_ordinary_writes_and_reads(monkeypatch):
    monkeypatch.setattr(direct_io.fcntl, "fcntl", lambda *_: pytest.fail("it tried to set the flag"))
    content = random_bytes(BUFFER_BYTES + 5000)
    with open(os.memfd_create("file"), "w+b") as file:
        direct_io.write_direct(file, [content])
        file.seek(0)
        assert file.read() == content
        file.seek(0)
        assert direct_io.read_direct(file) == content


@pytest.mark.usefixtures("with_direct_io")
def test_a_file_system_that_refuses_the_flag_gets_ordinary_writes_and_reads(store, monkeypatch):
    real, refusals = fcntl.fcntl, []

    def refusing(descriptor, command, flags=0):
        if command == fcntl.F_SETFL:
            refusals.append(flags)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, command, flags)

    monkeypatch.setattr(direct_io.fcntl, "fcntl", refusing)
    content = random_bytes(BUFFER_BYTES + 5000)
    store.put("file", [content], cached=False)
    assert store.get_uncached("file") == content
    assert len(refusals) == 2


@pytest.mark.usefixtures("with_direct_io")
def test_a_file_system_that_refuses_a_later_direct_write_gets_the_rest_as_ordinary_writes(store, monkeypatch):
    real, refusals = os.writev, []

    def refusing(descriptor, buffers):
        (data,) = buffers
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT and os.fstat(descriptor).st_size:
            refusals.append(len(data))
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, [data[:MIB]])

    monkeypatch.setattr(direct_io.os, "writev", refusing)
    content = random_bytes(BUFFER_BYTES + 5000)
    store.put("file", [content], cached=False)
    assert refusals == [BUFFER_BYTES - MIB]
    assert store.get("file") == content


@pytest.mark.usefixtures("with_direct_io")
def test_a_file_system_that_refuses_a_later_direct_read_gives_the_rest_by_ordinary_reads(store, monkeypatch):
    real, refusals = os.readv, []

    def refusing(descriptor, buffers):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT and os.lseek(descriptor, 0, os.SEEK_CUR):
            refusals.append(os.lseek(descriptor, 0, os.SEEK_CUR))
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, [buffers[0][:MIB]])

    content = random_bytes(3 * MIB + 5000)
    store.put("file", [content], cached=False)
    monkeypatch.setattr(direct_io.os, "readv", refusing)
    assert store.get_uncached("file") == content
    assert refusals == [MIB]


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


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A run with one checkpoint, and that checkpoint's one file of rows, which is large."""
    monkeypatch.setattr(Workload, "chunk_bytes", 64 * MIB)  # as for tables of several gigabytes
    case = Case(tmp_path, tables={"tags": {"rows": 1000, "dim": 1536}}, optimizer={"sparse": {"eps": 1e-5}})
    case.update(checkpoint={"every_steps": 1000}).train(1)
    (file,) = case.run_dir.glob("checkpoints/*/rows-*")
    assert file.stat().st_size >= LEAST_UNCACHED_BYTES
    return case.update(train={"max_steps": 22}), file


@pytest.mark.usefixtures("with_direct_io")
@pytest.mark.parametrize(("workers", "share"), [(2, 0), (3, 1)])
def test_a_resume_reads_a_large_file_past_the_page_cache_unless_many_workers_need_it(saved, workers, share):
    case, file = saved
    case.train(workers)
    assert cached_share(file) == pytest.approx(share, abs=0.2)
    assert_same(case.weights(), Reference(case.job()).train(22).weights())


@pytest.mark.usefixtures("with_direct_io")
def test_reading_a_table_range_by_range_keeps_its_files_in_the_page_cache(saved):
    case, file = saved
    source = CheckpointRef(case.store.location, read_manifest(case.store, 20))
    table = next(spec for spec in table_specs(source.manifest.origin.job) if spec.name == "tags")
    read_range(source, table, Rows("tags", 0, 10), ["weight"])
    assert cached_share(file) > 0.5


@pytest.mark.parametrize("problem", ["is damaged", "is missing"])
def test_a_resume_names_a_large_file_that_is_damaged_or_missing(saved, problem):
    case, file = saved
    if problem == "is missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-MIB] + random_bytes(MIB))
    with pytest.raises(ShardwiseError, match=f"{file.name} {problem}"):
        case.train(1)
