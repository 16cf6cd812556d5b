"""The manual says what the product does."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import jsonschema
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import typer
import yaml

from orchestrator import cli
from orchestrator.demo import clicks, events, write_demo
from orchestrator.job.schema import Job
from scripts import reference
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
#: A guide puts this line before a block of commands that cannot run on one machine. Such commands are only parsed.
NEEDS_CLUSTER = "<!-- needs a cluster -->"


def page_name(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def parse(command):
    """Raises if the command line would not be taken."""
    group, (name, *arguments) = typer.main.get_command(cli.app), shlex.split(command, comments=True)[1:]
    group.commands[name].make_context(name, arguments)


def run_script(script, folder):
    """Runs shell commands in a folder, and fails at the first one that fails."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    log = folder / "script.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["sh", "-exc", script], cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        assert shell.wait() == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):  # a script that failed may have left a run in the background
            os.killpg(shell.pid, signal.SIGTERM)


def scripts_of(guide):
    """Returns a shell script for each block of a guide that can run on one machine, in order."""
    scripts = []
    for line_before, language, text in re.findall(r"([^\n]*)\n```(\w+)\n(.*?)```", guide.read_text(), re.DOTALL):
        if language == "sh" and line_before != NEEDS_CLUSTER:
            scripts.append(text)
        elif language == "python":
            scripts.append(f"python - <<'END'\n{text}END\n")
    return scripts


def job_files_of(guide):
    """Returns the job files that a guide asks its reader to save. Each has its name in a comment on its first line."""
    return {text.splitlines()[0].removeprefix("# "): text for text in blocks(guide, "yaml")}


def set_up_folder(guide, folder):
    """Adds the files that a guide takes from the repository, and its own job files."""
    shutil.copytree(ROOT / "jobs", folder / "jobs")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "cluster.yaml", folder)
    for name, text in job_files_of(guide).items():
        (folder / name).write_text(text)


def check_first_model(folder):
    scores = pq.read_table(folder / "scores.parquet")
    assert len(scores) == len(clicks())
    assert set(scores.column_names) == {"prediction", "user_id"}


def check_resize_and_recover(folder):
    logged = [json.loads(line) for line in (folder / "elastic" / "events.jsonl").read_text().splitlines()]
    assert {"resized", "failure", "recovered", "stopped", "finished"} <= {event["event"] for event in logged}
    elastic = json.loads((folder / "elastic" / "result.json").read_text())
    undisturbed = json.loads((folder / "undisturbed" / "result.json").read_text())
    assert elastic["samples"] == undisturbed["samples"]
    assert elastic == undisturbed and "fingerprint" in elastic


def check_plan_a_cluster(folder):
    assert json.loads((folder / "plan.json").read_text())["smallest_fit"] == 4


def check_daily_training(folder):
    logged = [json.loads(line) for line in (folder / "live" / "events.jsonl").read_text().splitlines()]
    scored = [event["file"] for event in logged if event["event"] == "scored"]
    assert scored == ["dt=2026-12-03/clicks.parquet", "dt=2026-12-04/clicks.parquet"]
    assert [event["samples"] for event in logged if event["event"] == "caught_up"][-1] == len(clicks()) // 2


def check_serve(folder):
    first, second, graph = (json.loads((folder / f"{name}.json").read_text()) for name in ("first", "second", "onnx"))
    assert second["step"] > first["step"] and second["predictions"] != first["predictions"]
    assert graph[0] == pytest.approx(second["predictions"][:1], abs=1e-5)


def check_recommendations(run, output, folder):
    result = json.loads((folder / run / "result.json").read_text())
    assert result["recall@10"] > 3 * result["popular_recall@10"]
    rows = pq.read_table(folder / output).to_pylist()
    assert {row["user_id"] for row in rows} == set(events()["user_id"].to_pylist())
    assert {len(row["items"]) for row in rows} == {10}


#: What a guide says of its results, beyond that its commands succeed.
CHECKS = {
    "first-model": check_first_model,
    "resize-and-recover": check_resize_and_recover,
    "plan-a-cluster": check_plan_a_cluster,
    "daily-training": check_daily_training,
    "serve": check_serve,
    "next-item": partial(check_recommendations, "next", "recommended.parquet"),
    "retrieval": partial(check_recommendations, "towers", "candidates.parquet"),
}


def test_the_readmes_commands_run(tmp_path):
    make, own = blocks(ROOT / "README.md", "sh")
    subprocess.run(["sh", "-ec", make.replace("make ", "make --dry-run ")], cwd=ROOT, check=True, capture_output=True)
    pyarrow.csv.write_csv(clicks().drop(["recent_items"])[:3000], tmp_path / "clicks.csv")
    run_script(own, tmp_path)
    assert len(pq.read_table(tmp_path / "scores.parquet")) == 3000
    assert (tmp_path / "model" / "shardwise.json").exists() and "AUC" in (tmp_path / "report.html").read_text()


#: The others need Ray to make the data for their job files.
GUIDES_WITH_DATA = [guide for guide in GUIDES if "shardwise sequences" not in guide.read_text()]


@pytest.mark.parametrize("guide", GUIDES_WITH_DATA, ids=lambda guide: guide.stem)
def test_a_guides_job_files_and_its_commands_that_need_no_ray_work(guide, tmp_path):
    set_up_folder(guide, tmp_path)
    write_demo(tmp_path / "demo")  # the files that `shardwise demo demo` writes before it trains
    quick = ("shardwise init ", "shardwise plan ")
    scripts = [script for script in scripts_of(guide) if all(line.startswith(quick) for line in script.splitlines())]
    unplanned = [name for name in job_files_of(guide) if f"shardwise plan {name}" not in "".join(scripts)]
    scripts += [f"shardwise plan {name} --profile h100 --workers 1:2\n" for name in unplanned]
    assert scripts
    run_script("".join(scripts), tmp_path)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_from_start_to_end(guide, tmp_path):
    set_up_folder(guide, tmp_path)
    run_script("".join(scripts_of(guide)), tmp_path)
    if guide.stem in CHECKS:
        CHECKS[guide.stem](tmp_path)


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    linked = {index.parent / link for link in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(PAGES) - linked == {ROOT / "README.md", index}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`(\w[\w/]*/\w+\.py)`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "orchestrator" / path).exists(), path


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere_and_commands_parse(page):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    script = "".join(blocks(page, "sh")).replace("\\\n", "")
    # A command starts a line or follows the `--` of `ray job submit`, and ends before any redirection or `||`.
    for command in re.findall(r"(?:^| -- )(shardwise .*?)(?= 2?> | \|\| |$)", script, re.MULTILINE):
        parse(re.sub(r"\$\(\(.*?\)\)", "1", command))  # the shell's arithmetic stands for any number


def test_the_reference_is_current_and_its_schema_takes_the_examples():
    assert {path: path.read_text() for path in reference.files()} == reference.files(), "run `make docs`"
    assert all(reference.meanings(model).keys() == model.model_fields.keys() for _, model in reference.sections(Job))
    checker = jsonschema.Draft202012Validator(json.loads((ROOT / "docs" / "job.schema.json").read_text()))
    examples = [file.read_text() for file in (ROOT / "jobs").glob("*.yaml")]
    examples += [text for page in PAGES for text in blocks(page, "yaml") if not text.startswith("label")]
    for example in examples:
        job = {"tables": {"t": {"rows": "1_000"}}} | yaml.safe_load(example)
        checker.validate(job)
        if job.get("model", {}).get("use", "").endswith(":build"):  # a TorchRec model gives its tables their sizes
            job["tables"] = {name: {"rows": 1} | table for name, table in job["tables"].items()}
        Job.model_validate(job)
    for wrong in ({"tabels": {}}, {"tables": {"t": {"rows": 0}}}, {"tables": {"t": {"rows": 1, "ids": "exactly"}}}):
        assert not checker.is_valid(wrong)
