"""What streaming costs as the data grows, what it reads from S3, and what it learns. About 12 minutes."""

import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import fsspec
import psutil
import pyarrow.parquet as pq

from benchmarks import click_log
from benchmarks.harness import publish, quietly, spread, table
from tests.support import object_stores
from tests.support.nodes import free_port
from tests.support.runs import ROOT, Case

ROUNDS = 3
BATCH = 16_384
SMALL_FILES, TIMES = 2, 50


def case_for(folder: Path, job: dict) -> Case:
    shutil.rmtree(folder, ignore_errors=True)
    case = Case(folder, rows=1)
    case.file.write_text(json.dumps(job))
    return case


def first_step_s_and_peak_bytes(case: Case, *settings: str) -> tuple[float, int]:
    """Run `shardwise train` on two workers. The peak is the most memory that a worker or the driver had."""
    began_at, peak_bytes = time.time(), 0
    with subprocess.Popen(case.command(2, *settings), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [root := psutil.Process(driver.pid), *root.children(recursive=True)]
                peak_bytes = max(peak_bytes, *(one.memory_info().rss for one in processes))
            time.sleep(0.5)
    assert driver.returncode == 0
    return case.events("step")[0]["time"] - began_at, peak_bytes


def growth(folder: Path) -> None:
    logs = {files: click_log.write_log(folder / str(files), files) for files in (SMALL_FILES, SMALL_FILES * TIMES)}

    def run(files: int, stream: bool, *settings: str) -> tuple[float, int]:
        job = click_log.job_for(logs[files], BATCH, 4, stream=stream)
        return first_step_s_and_peak_bytes(case_for(folder / "case", job), *settings)

    one_step = "--set", "train.max_steps=1"
    rounds = [[run(files, True, *one_step)[0] for files in logs] for _ in range(ROUNDS)]
    first_s = list(zip(*rounds, strict=True))
    cached_s = [run(files, False, *one_step)[0] for files in logs]
    peaks = [run(files, True)[1] for files in logs]
    publish(
        "Streaming as the data grows",
        "streaming",
        f"`shardwise train` with a small DLRM at batch {BATCH:,}, on two workers of a private Ray, whose start is "
        f"included. {click_log.DESCRIPTION} Memory is the largest resident size of any process over a whole epoch.",
        table(
            ["", *(f"{files * click_log.FILE_ROWS:,} rows" for files in logs), "Ratio"],
            [
                (
                    "First step, streamed",
                    *map(spread, first_s),
                    f"{statistics.median(first_s[1]) / statistics.median(first_s[0]):.2f}",
                ),
                ("First step, cached", *(f"{one:.3g} s" for one in cached_s), f"{cached_s[1] / cached_s[0]:.2f}"),
                ("Memory, streamed", *(f"{one / 1e6:,.0f} MB" for one in peaks), f"{peaks[1] / peaks[0]:.2f}"),
            ],
        ),
    )


@contextmanager
def counting_proxy() -> Iterator[list[int]]:
    """Send S3's traffic through a proxy. Yields the sizes of all that the server has sent."""
    sizes: list[int] = []
    server_port, port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]), free_port()

    async def pass_on(source: asyncio.StreamReader, target: asyncio.StreamWriter, counted: list[int]) -> None:
        with suppress(ConnectionError):
            while content := await source.read(2**20):
                counted.append(len(content))
                target.write(content)
                await target.drain()
        target.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server_port)
        await asyncio.gather(pass_on(reader, to_server, []), pass_on(from_server, writer, sizes))

    loop = asyncio.new_event_loop()
    loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", port))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}"):
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield sizes


def bytes_from_s3(folder: Path) -> None:
    rows = []
    with object_stores.s3() as bucket, counting_proxy() as sizes:
        for suffix, files in (("parquet", 24), ("tsv", 6)):
            log = click_log.write_log(folder / suffix, files, suffix)
            fsspec.filesystem("s3").put(f"{log}/", f"{bucket}/{suffix}/", recursive=True)
            data_bytes = sum(file.stat().st_size for file in log.iterdir())
            for microbatches in (4, 16):
                job = click_log.job_for(f"{bucket}/{suffix}", BATCH, microbatches, stream=True)
                sizes.clear()
                quietly(case := case_for(folder / "case", job), 4, backend=object_stores.with_environment)
                assert case.events("finished")[0]["samples"] == files * click_log.FILE_ROWS
                data = f"{files} {suffix} files, {data_bytes / 1e6:,.0f} MB"
                rows.append((data, microbatches, f"{sum(sizes) / data_bytes:.2f}"))
    publish(
        "Bytes streamed from S3",
        "streaming",
        "All bytes that the driver and four workers receive from moto's server in one epoch, counted by a proxy, over "
        "the size of the files. The data is that of the section above, and the job reads every column.",
        table(["Data", "Microbatches", "Times the data's bytes"], rows),
    )


def quality(folder: Path, likes: Path) -> None:
    whole = pq.read_table(likes)
    pq.write_table(whole[90_000:], folder / "eval.parquet")
    rows = []
    for name, train in (("in time order", whole[:90_000]), ("sorted by label", whole[:90_000].sort_by("label"))):
        pq.write_table(train, folder / "train.parquet", row_group_size=5000)
        data = {"train": folder / "train.parquet", "eval": folder / "eval.parquet", "eval_fraction": "null"}
        cells = []
        for how in ({}, {"stream": True}, {"stream": True, "shuffle_window": 4096}):
            settings = {f"data__{key}": value for key, value in (data | how).items()} | {"train__microbatches": 4}
            aucs = []
            for seed in range(ROUNDS):
                case = case_for(folder / "case", {})
                case.file = ROOT / "jobs" / "movietweetings.yaml"
                quietly(case, 1, train__seed=seed, **settings)
                aucs.append(case.events("evaluated")[-1]["auc"])
            warned = ", with a warning" * ("sorted or grouped by its label" in case.said)
            cells.append(f"{statistics.median(aucs):.4f} ({min(aucs):.4f} to {max(aucs):.4f}){warned}")
        rows.append((name, *cells))
    publish(
        "Streaming beside the full shuffle",
        "streaming",
        "The AUC of `jobs/movietweetings.yaml` with 4 microbatches, over 3 seeds. It trains on the first 90,000 rows, "
        "in row groups of 5,000, and is scored on the last 10,000. The default window holds all of these rows.",
        table(["The rows are", "Full shuffle", "Streamed", "Streamed with `shuffle_window: 4096`"], rows),
    )


def main() -> None:
    likes = Path(sys.argv[1])
    parts = {"growth": growth, "s3": bytes_from_s3, "quality": lambda folder: quality(folder, likes)}
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
