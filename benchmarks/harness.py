"""Made-up jobs of a chosen size, and the page that the figures go to."""

import contextlib
import html
import io
import os
import re
import shutil
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.support.runs import Case

PAGE = Path(__file__).parent.parent / "docs" / "figures.md"
DLRM = {"use": "dlrm", "args": {"bottom": [512, 256], "top": [512, 256]}}
ZIPF_EXPONENT = 1.05
BATCH = 2048


@dataclass(frozen=True)
class Shape:
    """A table, and the ids that a sample looks up in it."""

    rows: int
    dim: int = 16
    ids: int = 1
    zipf: bool = False

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        if not self.zipf:
            return random.integers(self.rows, size=count)
        power = 1 - ZIPF_EXPONENT
        ranks = ((1 + random.random(count) * ((self.rows + 1) ** power - 1)) ** (1 / power)).astype(np.int64) - 1
        return np.minimum(ranks, self.rows - 1) * 2_654_435_761 % self.rows  # hot rows lie anywhere, as if hashed


def tables_of(megabytes: float, **options: Any) -> list[Shape]:
    """26 tables of dim 16 whose sizes span a factor of ten."""
    spread = np.linspace(1, 10, 26)
    return [Shape(int(rows), **options) for rows in spread / spread.sum() * megabytes * 1e6 / 64]


def write_job(folder: Path, shapes: Sequence[Shape], samples: int, **sections: Any) -> Path:
    random = np.random.default_rng(0)
    columns: dict[str, Any] = {f"I{n}": random.random(samples, np.float32) for n in range(13)}
    dense, columns["label"] = list(columns), (random.random(samples) < columns["I0"]).astype(np.int8)
    for number, shape in enumerate(shapes):
        ids = shape.draw(random, samples * shape.ids).astype(np.int32)
        bags = pa.ListArray.from_arrays(np.arange(samples + 1) * shape.ids, ids)
        columns[f"C{number}"] = ids if shape.ids == 1 else bags
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), folder / "clicks.parquet", row_group_size=20_000)
    job = {
        "data": {"train": "clicks.parquet", "label": "label", "dense": dense},
        "tables": {f"C{n}": {"rows": shape.rows, "dim": shape.dim, "ids": "index"} for n, shape in enumerate(shapes)},
        "model": DLRM,
        "train": {"global_batch": BATCH, "epochs": 10**6, "log_every": 1},
    }
    for name, section in sections.items():
        job[name] = job.get(name, {}) | section
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def clear_run(case: Case) -> None:
    """Empty the run folder but for its cache of the data, so that the next run starts from step 0."""
    for folder in ("checkpoints", "control"):
        shutil.rmtree(case.run_dir / folder, ignore_errors=True)
    for file in filter(Path.is_file, case.run_dir.glob("*")):
        file.unlink()


def quietly(case: Case, workers: int, **settings: Any) -> None:
    """Train on real worker processes, without Ray, which takes no part in a step."""
    with contextlib.redirect_stdout(io.StringIO()):
        case.train(workers, **settings)


def samples_per_s(case: Case, from_step: int) -> float:
    """Over all of the time since a step, with whatever stalls it had."""
    first, *_, last = (event for event in case.events("step") if event["step"] >= from_step)
    return (last["samples"] - first["samples"]) / (last["time"] - first["time"])


def spread(values: Sequence[float], unit: str = "s") -> str:
    middle, least, most = (f"{float(f'{pick(values):.3g}'):,.12g}" for pick in (statistics.median, min, max))
    return f"{middle} {unit} ({least} to {most}, n={len(values)})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def bars(name: str, title: str, values: Mapping[str, float], form: str) -> str:
    """Draw a chart beside the page, and return what shows it there."""
    marks = [f'<text x="12" y="22" font-weight="600">{html.escape(title)}</text>']
    for number, (label, value) in enumerate(values.items()):
        y, width = 36 + 22 * number, 400 * value / max(values.values())
        marks += [
            f'<text x="250" y="{y + 13}" text-anchor="end">{html.escape(label)}</text>',
            f'<rect x="258" y="{y}" width="{width:.0f}" height="16" fill="#0072b2"/>',
            f'<text x="{264 + width:.0f}" y="{y + 13}">{form.format(value)}</text>',
        ]
    frame = f'width="720" height="{44 + 22 * len(values)}" font-family="sans-serif" font-size="13"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>',
        '<rect width="100%" height="100%" fill="#fff"/>',
        *marks,
    ]
    (file := PAGE.parent / "images" / f"{name}.svg").parent.mkdir(exist_ok=True)
    file.write_text("\n".join([*lines, "</svg>\n"]))
    return f"![{title}](images/{name}.svg)"


def _processor() -> str:
    """A virtual machine may give only the processor's brand, and matrix products are twice as fast with AVX-512."""
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    return (name[1] if name else os.uname().machine) + (" with AVX-512" if "avx512f" in info else "")


def publish(title: str, module: str, *paragraphs: str) -> None:
    """Print a section, and put it on the page in place of the one with the same title."""
    machine = f"{os.cpu_count()} cores ({_processor()}), no GPU"
    section = "\n\n".join([f"## {title}", *paragraphs, f"`python -m benchmarks.{module}` on {machine}."]) + "\n"
    print(section, flush=True)
    head, *sections = re.split(r"\n(?=## )", PAGE.read_text())
    by_title = {text.splitlines()[0]: text for text in sections} | {f"## {title}": section}
    PAGE.write_text("\n".join([head, *by_title.values()]))
