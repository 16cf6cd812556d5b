"""However a command ends, it leaves no temporary file for good, and loses no earlier output or file of the user's."""

import os
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import shardwise
from orchestrator import cli
from orchestrator.checkpoint.scan import WeightScan
from orchestrator.cluster import connection
from orchestrator.data import vectors
from orchestrator.parallel import run_locally
from orchestrator.serving import scoring
from orchestrator.store import FolderStore, open_store
from shardwise import UserError
from tests.support.runs import ROOT
from tests.test_object_stores import bucket  # noqa: F401 - it is a fixture

FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"
COMMANDS = {
    "export": lambda: shardwise.export("run", "model"),
    "quantize": lambda: shardwise.export("run", "model", quantize="int8", eval_data="clicks.parquet"),
    "eval": lambda: shardwise.evaluate("run", "clicks.parquet"),
    "predict": lambda: shardwise.predict("run", "clicks.parquet", "out.parquet"),
    "predict on a cluster": lambda: shardwise.predict("run", "clicks.parquet", "out.parquet", address="auto"),
    "rows save": lambda: shardwise.RowStore("run").save("user", "out.parquet"),
}
#: Calls during which a command has temporary files.
WRITING_A_TABLE = (WeightScan, "read")
SCORING = (scoring.IdCounts, "add")
WRITING_THE_OUTPUT = (pq, "ParquetWriter")
PHASES = [
    ("export", WRITING_A_TABLE),
    ("quantize", WRITING_A_TABLE),
    ("eval", WRITING_A_TABLE),
    ("eval", SCORING),
    ("predict", SCORING),
    ("predict", WRITING_THE_OUTPUT),
    ("predict on a cluster", SCORING),
    ("rows save", (vectors, "as_batch")),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has a run, an earlier export and an earlier output. A cluster's tasks run in the calling process."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for name in ("scratch", "run/cache"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setattr(connection, "ray_tasks", contextmanager(lambda *_: (yield run_locally)))
    shardwise.export("run", "model", step=12)
    shardwise.load("model")  # This imports torch once, and not in every child.
    (tmp_path / "out.parquet").write_text("earlier")
    return tmp_path


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def before_call(patch, place, action, number=1):
    """Runs `action` before the call with that number of a function, which is given as its owner and its name."""
    original = getattr(*place)
    calls = []

    def patched(*args, **kwargs):
        calls.append(args)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    patch.setattr(*place, patched)


def signalled(command, place, number, call=1):
    """Runs a command in a child process that signals itself at a call. Returns the child's exit code."""
    child = os.fork()
    if child == 0:
        code = 1
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for default in (signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
                signal.signal(default, signal.SIG_DFL)
            signal.alarm(60)
            before_call(pytest.MonkeyPatch(), place, lambda: signal.raise_signal(number), call)
            command()
            code = 0
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """A forked child would wait for the threads of its parent's OpenMP pool."""
    import fbgemm_gpu  # noqa: F401
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("command", "place"), PHASES)
def test_a_signal_leaves_everything_as_it_was(folder, command, place):
    before = contents(folder)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        assert signalled(COMMANDS[command], place, number) == -number
        assert contents(folder) == before


@pytest.mark.parametrize(("command", "place"), PHASES)
def test_the_next_command_clears_what_a_killed_one_left(folder, command, place):
    before = contents(folder)
    assert signalled(COMMANDS[command], place, signal.SIGKILL) == -signal.SIGKILL
    assert before.items() < contents(folder).items()
    COMMANDS[command]()
    # The killed reader's hold on its checkpoint runs out by itself.
    assert {name for name in contents(folder) if "checkpoints/reader-" not in name} == before.keys()


def test_a_temporary_export_on_object_storage_is_cleared_too(folder, bucket):  # noqa: F811
    run = open_store(f"{bucket}/killed")
    for key in open_store("run").list(""):
        run.put(key, [Path("run", key).read_bytes()])

    def predict():
        shardwise.predict(run.location, "clicks.parquet", "out.parquet", address="auto")

    assert signalled(predict, SCORING, signal.SIGKILL) == -signal.SIGKILL
    assert run.list("cache")
    predict()
    assert (run.list("cache"), os.listdir("scratch")) == ({}, [])


def test_a_command_leaves_the_files_of_one_that_is_running(folder, monkeypatch):
    before = contents(folder)
    before_call(monkeypatch, WRITING_THE_OUTPUT, COMMANDS["predict"])
    rows = COMMANDS["predict"]()
    assert len(pq.read_table("out.parquet")) == rows == len(pq.read_table("clicks.parquet"))
    assert contents(folder).keys() == before.keys()


@pytest.mark.parametrize("ending", ["error", "SIGKILL", "SIGTERM"])
def test_an_export_that_is_cut_while_its_files_change_places_loses_nothing(folder, ending):
    def fail():
        raise OSError("the disk failed")

    earlier = contents(folder / "model")
    names = contents(folder).keys()
    # The new export is moved into the folder, and then each earlier file out and each new file in.
    last = 1 + 2 * len(earlier)
    for call in (1, 2, 3, len(earlier) + 2, len(earlier) + 3, last):
        if ending == "error":
            with pytest.MonkeyPatch.context() as patch, suppress(OSError):
                before_call(patch, (Path, "rename"), fail, min(call, last - 1))
                COMMANDS["export"]()
        else:
            number = getattr(signal, ending)
            assert signalled(COMMANDS["export"], (os, "rename"), number, call) == -number
        if ending == "SIGKILL":
            with pytest.raises(UserError, match="has no checkpoint of step 1"):
                shardwise.export("run", "model", step=1)
        assert contents(folder).keys() == names
        if ending == "SIGTERM" and call > 1:
            assert shardwise.load("model").step == 14
        else:
            assert contents(folder / "model") == earlier


def test_an_export_never_deletes_a_file_of_the_users(folder, monkeypatch):
    (own := folder / "own").mkdir()
    (own / "shardwise.json").write_text('{"files": ["data.csv"]}')
    (own / "data.csv").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        shardwise.export("run", "own")
    assert (own / "data.csv").read_text() == "mine"

    (late := folder / "late").mkdir()
    before_call(monkeypatch, WRITING_A_TABLE, lambda: (late / "dense.safetensors").write_text("mine"))
    with pytest.raises(UserError, match="holds other files"):
        shardwise.export("run", "late")
    assert contents(late) == {"dense.safetensors": b"mine"}


def test_an_output_does_not_take_the_place_of_a_pipe(folder):
    os.mkfifo("pipe")
    with pytest.raises(UserError, match="Name a regular file"):
        shardwise.predict("run", "clicks.parquet", "pipe")
    with pytest.raises(UserError, match="Name a regular file"):
        shardwise.RowStore("run").save("user", "pipe")


@pytest.mark.parametrize("changed", ["job.yaml", "events.csv", "run/notes.txt", "report.html"])
def test_a_demo_replaces_only_what_a_demo_wrote(tmp_path, monkeypatch, changed):
    def train(job_file, run):
        Path(run).mkdir()
        Path(run, "result.json").write_text("{}")

    def demo():
        return CliRunner().invoke(cli.app, ["demo", str(tmp_path)], catch_exceptions=False).exit_code

    monkeypatch.setattr("orchestrator.demo.ROWS", 100)
    monkeypatch.setattr(cli, "plan", lambda _: None)
    monkeypatch.setattr(cli, "train", train)
    monkeypatch.setattr(cli.api, "report", lambda _: "a page")
    assert [demo(), demo()] == [0, 0]
    (tmp_path / changed).write_text("my own")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=changed):
        demo()
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shardwise.evaluate("run", "absent.csv"), "matches no file"),
        (lambda: shardwise.predict("run", "clicks.parquet", "p", keep="absent"), "has no column absent"),
        (lambda: shardwise.predict("run", "clicks.parquet", "absent/p"), "cannot be written"),
        (lambda: shardwise.predict("run", "clicks.parquet", "clicks.parquet"), "one of the input's files"),
    ],
)
def test_the_data_and_the_output_are_checked_before_any_table_is_read(folder, monkeypatch, call, message):
    before_call(monkeypatch, WRITING_A_TABLE, lambda: pytest.fail("A table was read."))
    with pytest.raises(UserError, match=message):
        call()


def test_a_shared_export_needs_no_scratch_folder(folder, monkeypatch):
    found = []
    before_call(monkeypatch, SCORING, lambda: found.extend(os.listdir(name) for name in ("scratch", "run/cache")))
    COMMANDS["predict on a cluster"]()
    assert [len(names) for names in found] == [0, 1]


def test_quantizing_reads_the_checkpoint_once(folder, monkeypatch):
    tables = len(shardwise.load("model").job.tables)
    expected = shardwise.evaluate("run", "clicks.parquet")
    before_call(monkeypatch, WRITING_A_TABLE, lambda: pytest.fail("A table was read again."), tables + 1)
    assert COMMANDS["quantize"]()["unquantized_metrics"] == expected


def test_a_row_store_looks_a_table_up_once_and_reads_a_file_once(folder, monkeypatch):
    store = shardwise.RowStore("run")
    store.save("user", "out.parquet")
    listed = []
    list_folder = FolderStore.list
    monkeypatch.setattr(FolderStore, "list", lambda s, key, **more: listed.append(key) or list_folder(s, key, **more))
    before_call(monkeypatch, (vectors, "read_vectors"), lambda: pytest.fail("The file was opened again."), 2)
    store.load("user", "out.parquet")
    store.read("user", [1])
    assert listed and "tables" not in listed


def test_a_row_store_notices_that_a_table_was_replaced(tmp_path):
    store = shardwise.RowStore(tmp_path)
    store.create("t", 5, 2)
    store.write("t", [1], [[1, 2]])
    shutil.rmtree(tmp_path / "tables")
    shardwise.RowStore(tmp_path).create("t", 5, 3)
    with pytest.raises(UserError, match="has been replaced"):
        store.write("t", [1], [[1, 2]])
    store.write("t", [1], [[1, 2, 3]])
    assert store.read("t", [1]).tolist() == [[1, 2, 3]]
