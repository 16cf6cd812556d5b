"""An error names the argument in Python, and the flag on the command line."""

import ast
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import shardwise
from orchestrator.cli import app
from shardwise import RowStore, UserError
from tests.support.runs import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"
FLAG = re.compile(r"(?<![\w-])(--[a-z]|-o\b)")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def error_of(call):
    with pytest.raises(UserError) as caught:
        call()
    return str(caught.value)


def error_of_command(command):
    return error_of(lambda: CliRunner().invoke(app, command.split(), catch_exceptions=False))


@pytest.mark.parametrize(
    ("call", "argument", "command", "flag"),
    [
        (lambda: shardwise.export("none", "m"), "the run_dir of", "export none -o m", "the --run-dir of"),
        (lambda: shardwise.report("none"), "as run_dir", "report none -o r.html", "as --run-dir"),
        (lambda: RowStore("none", step=1), "the run_dir of", "rows read none t --step 1", "the --run-dir of"),
        (lambda: shardwise.export("run", "."), "as the folder argument", "export run -o .", "folder to -o"),
        (lambda: shardwise.plan("job.yaml", "0"), "workers 0:", "plan job.yaml --workers 0", "--workers 0:"),
        (
            lambda: shardwise.train("job.yaml", "new", overrides={"train.epochs": 0}),
            "overrides train.epochs=0:",
            "train job.yaml --run-dir new --set train.epochs=0",
            "--set train.epochs=0:",
        ),
        (
            lambda: shardwise.export("run", "m", eval_data="x"),
            "eval_data measures what quantize costs",
            "export run -o m --eval x",
            "--eval measures what --quantize costs",
        ),
        (
            lambda: shardwise.predict("run", "clicks.parquet", "p", keep="prediction"),
            "keep prediction:",
            "predict run clicks.parquet -o p --keep prediction",
            "--keep prediction:",
        ),
    ],
)
def test_one_error_has_the_names_of_its_caller(folder, call, argument, command, flag):
    assert flag in error_of_command(command)
    message = error_of(call)
    assert argument in message
    assert not FLAG.search(message)


def test_the_rows_commands_name_flags(folder):
    store = RowStore("run")
    store.create("extra", 5, 2)
    pq.write_table(pa.table({"a": [1], "b": [2], "vector": [[1.0, 2.0]]}), "vectors.parquet")
    assert error_of(lambda: RowStore("run", step=14).read("extra", [1])).endswith("Leave out step.")
    assert error_of_command("rows read run extra 1 --step 14").endswith("Leave out --step.")
    assert error_of(lambda: store.load("extra", "vectors.parquet")).endswith("name it as id_column.")
    assert error_of_command("rows load run extra vectors.parquet").endswith("name it as --id-column.")


def test_load_names_its_arguments(folder):
    assert "`shardwise.export`" in error_of(lambda: shardwise.load("run"))


def test_the_users_own_values_are_not_rewritten(folder):
    odd = "the --run-dir use --best x"
    assert f"{folder / odd} holds no checkpoint. Give the run_dir" in error_of(lambda: shardwise.export(odd, "m"))
    assert f"{folder / odd} has no table" in error_of(lambda: RowStore(odd).read("t", [1]))
    assert error_of(lambda: shardwise.plan("--set x")).startswith("--set x: No such file")
    message = error_of(lambda: shardwise.plan("job.yaml", overrides={"train.epochs": odd}))
    assert message.startswith(f"overrides train.epochs=\"{odd}\": train.epochs is '{odd}'")
    (folder / "odd.yaml").write_text(f"tables: {{t: {{rows: {odd}}}}}")
    assert f"rows is '{odd}'" in error_of(lambda: shardwise.plan("odd.yaml"))


def messages_in(file):
    """Yields the file's strings but for its docstrings, with X for each value that is filled in."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.value


def test_every_flag_in_a_message_has_a_python_name():
    from orchestrator.argument_names import translated

    files = [file for package in ("orchestrator", "planner") for file in (ROOT / package).rglob("*.py")]
    # Python has no function for the check, for the spot watcher or for the server's socket.
    files = [file for file in files if file.parent.name not in ("cli", "check")]
    files = [file for file in files if file.name not in ("argument_names.py", "spot_notice.py", "listen.py")]
    messages = [message for file in files for message in messages_in(file) if FLAG.search(message)]
    assert len(messages) > 20
    # These are lines of the plan, which is the same in Python as in `plan --json`.
    of_the_plan = "--cluster reads the real nodes", "--gpus-per-node changes that", "give --network", "give --samples"
    messages = [message for message in messages if not any(line in message for line in of_the_plan)]
    # This one names a whole command, which Python has no function for.
    messages = [message for message in messages if "`shardwise stop --force" not in message]
    # To mend a failure, add the message's phrase to orchestrator/argument_names.py.
    assert [message for message in messages if FLAG.search(translated(message))] == []
