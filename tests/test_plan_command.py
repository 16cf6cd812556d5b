import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.errors import UserError
from orchestrator.job.load import load_job
from orchestrator.sizing.dry_run import Options, dry_run
from planner import render
from tests.support.runs import ROOT, Case, shardwise

MLPERF = ROOT / "jobs" / "mlperf_dlrm_dcnv2.yaml"


def report_of(file, *overrides, workers=None, cluster=None, **options):
    return dry_run(file, load_job(file, overrides, workers), Options(cluster, **options))


def test_a_gpu_has_no_more_memory_because_the_job_says_so():
    with pytest.raises(UserError, match=r"no plan fits 4 workers of 1\d\.\d GiB(?s:.*)larger GPUs"):
        report_of(MLPERF, "workers.profile=t4", workers="4")


def test_help_imports_no_large_library():
    script = "import atexit, sys; from orchestrator.cli import main\n"
    script += "atexit.register(lambda: print({'numpy', 'torch', 'ray'} & set(sys.modules), file=sys.stderr)); main()"
    done = subprocess.run([sys.executable, "-c", script, "plan", "--help"], capture_output=True, text=True, timeout=99)
    assert "--workers" in done.stdout
    assert done.stderr == "set()\n"


def test_it_imports_neither_torch_nor_ray_even_with_data_and_ones_own_model(case):
    script = "import atexit, sys; from orchestrator.cli import main\n"
    script += "atexit.register(lambda: print({'torch', 'ray'} & set(sys.modules), file=sys.stderr)); main()"
    command = [sys.executable, "-c", script, "plan", case.file, "--workers", "3", "--json"]
    done = subprocess.run(
        [*command, "--set", "tables.flag.sharding=row_wise"], capture_output=True, text=True, timeout=99
    )
    report = json.loads(done.stdout)
    assert done.stderr == "set()\n"
    assert (report["workers"], len(report["memory_bytes"])) == (3, 3)
    assert report["tables"]["user"]["shards"][2] == {"rank": 2, "row_start": 68, "row_stop": 101}
    assert report["tables"]["flag"]["why"].startswith("stays whole, although pinned row-wise")
    assert report["memory_parts_bytes"]["dense model"][0] > 4 * 5 * 16 * 25


def test_the_demo_uses_both_shardings():
    tables = report_of(ROOT / "orchestrator" / "demo" / "job.yaml")["tables"]
    assert {table["sharding"] for table in tables.values()} == {"table_wise", "row_wise"}
    assert tables["user_id"]["why"] == "too large for one worker"


def test_costs_come_from_the_data_and_are_marked_without_it(tmp_path):
    ids = np.random.default_rng(0).integers(100, size=3 * 5000)
    pq.write_table(pa.table({"early": pa.ListArray.from_arrays(np.arange(5001) * 3, ids)}), tmp_path / "a", 500)
    job = tmp_path / "job.yaml"
    job.write_text("data: {train: a}\ntables: {early: {rows: 100000, ids: index, sharding: row_wise}}")
    report = report_of(job, workers="2")
    table = report["tables"]["early"]
    assert (table["ids_per_sample"], table["distinct_per_batch"], table["measured"]) == (3, 100, True)
    assert report["time_parts_seconds"]["update"][1] == 0 < report["time_parts_seconds"]["update"][0]
    assert "1*" in render.as_text(assumed := report_of(job, "data.train=gone"))
    assert any("There is no data at" in line for line in assumed["assumptions"])


def test_a_range_answers_capacity_questions():
    report = report_of(MLPERF, "workers.profile=a100-80g", workers="1:6")
    assert (report["smallest_fit"], report["workers"]) == (4, 6)
    assert [size.get("survives_node_loss") for size in report["sizes"]] == [None, None, None, False, True, True]
    assert [bool(size.get("bytes_moved")) for size in report["sizes"]] == [False] * 4 + [True] * 2


def test_the_projects_cluster_file_sets_the_gpus_and_the_limits(case):
    report = report_of(case.file, "model.use=dlrm", cluster=ROOT / "cluster.yaml")
    assert (report["hardware"]["name"], len(report["sizes"]), report["memory_limit_bytes"][0]) == (
        "a10g",
        8,
        216 * 10**8,
    )
    with pytest.raises(UserError, match="has room for 8 workers"):
        report_of(MLPERF, workers="9", cluster=ROOT / "cluster.yaml")
    with pytest.raises(UserError, match="available_node_types"):
        report_of(MLPERF, cluster=MLPERF)


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    (tmp_path / "job.yaml").write_text('tables: {"<script>": {rows: 9}, "[red]": {rows: 9}, "\\e[2J": {rows: 9}}')
    done = shardwise("plan", tmp_path / "job.yaml", "--workers", "1:2", "--html", tmp_path / "plan.html")
    assert all(name in done.stdout for name in ("<script>", "[red]", "\\x1b[2J"))
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.extend([tag, *dict(attributes)]),
        texts.append,
    )
    parser.feed((tmp_path / "plan.html").read_text())
    assert ("<script>" in texts, tags.count("svg")) == (True, 3)
    assert not {"script", "src", "href"} & set(tags)


@pytest.mark.parametrize(("text", "message"), [("{}", "not a profile"), ('{"version": 9}', "format version 9")])
def test_a_bad_profile_is_named(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(UserError, match=message):
        report_of(MLPERF, f"workers.profile={tmp_path}/p.json")


@pytest.mark.soak
def test_plan_and_train_use_what_calibrate_measures(tmp_path):
    script = "from orchestrator.sizing import calibrate as c; c._BUDGETS_S, c._LEAST_PROBES = (0, 0), 3\n"
    script += "from orchestrator.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "calibrate", "-o", tmp_path / "p.json"], check=True, timeout=200)
    case = Case(tmp_path, workers={"profile": "p.json"}, model={"use": "dlrm"})
    report = report_of(case.file)
    assert report["hardware"]["source"].startswith("measured")
    case.train(1)
    (measured,) = case.events("measured")
    assert measured["predicted_step_s"] == pytest.approx(report["step_seconds"])
    assert measured["predicted_memory_bytes"] == report["memory_bytes"]
    assert min(measured["measured_step_s"], *measured["measured_memory_bytes"]) > 0
