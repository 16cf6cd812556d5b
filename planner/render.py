"""A report for people: as plain text, or as one page that opens offline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from planner.report import Report
from planner.units import counted, show_bytes, show_seconds


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The columns that hold words, and so are not aligned to the right.
    words: Sequence[int] = ()


def as_text(report: Report) -> str:
    blocks = ["\n".join(_summary(report))]
    for section in _sections(report).values():
        lines = [[_printable(cell) for cell in line] for line in (section.header, *section.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.ljust if number in section.words else str.rjust for number in range(len(widths))]
        aligned = (zip(pads, line, widths, strict=True) for line in lines)
        body = ("  " + "  ".join(pad(cell, width) for pad, cell, width in line).rstrip() for line in aligned)
        blocks.append("\n".join([section.title, *body]))
    blocks.append("\n".join(["Assumptions", *(f"  - {_printable(line)}" for line in _assumptions(report))]))
    return "\n\n".join(blocks)


def as_html(report: Report) -> str:
    import jinja2  # only this path needs it, and `plan` should start quickly

    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page.filters.update(bytes=show_bytes, seconds=show_seconds, count="{:,.0f}".format)
    template = page.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(
        report=report, summary=_summary(report), sections=_sections(report), assumptions=_assumptions(report)
    )


def _summary(report: Report) -> list[str]:
    neck = report["bottleneck"]
    sizes = [size for size in report["sizes"] if size["fits"]]
    fastest = next(size for size in sizes if size["workers"] == report["fastest"])
    lines = [f"{_speed(fastest)}."]
    if len(report["sizes"]) > 1:
        lines.append(
            f"That is the fastest size of the range. It fits from {counted(report['smallest_fit'], 'worker')}."
        )
    if fastest["workers"] != report["workers"]:
        lines.append(f"`train` takes as many workers as it may, so set workers.max to {fastest['workers']}.")
        lines.append(f"The details below are for the largest size, {_speed(report)}.")
    lines.append(f"The bottleneck is {neck['part']} on worker {neck['rank']}: {neck['share']:.0%} of its step.")
    if any(report["disk_bytes"]):
        lines.append(f"A worker keeps up to {show_bytes(max(report['disk_bytes']))} on its local disk.")
    if len(report["sizes"]) == 1:
        lines.append(f"After the loss of a node it would {'still' if sizes[0]['survives_node_loss'] else 'not'} fit.")
    return lines


def _speed(size: Report) -> str:
    return (
        f"{counted(size['workers'], 'worker')}: about {show_seconds(size['step_seconds'])} a step, "
        f"{size['samples_per_second']:,.0f} samples/s"
    )


def _assumptions(report: Report) -> list[str]:
    return [
        f"Times are for the profile {report['hardware']['name']}, {report['hardware']['source']}.",
        *report["assumptions"],
    ]


def _sections(report: Report) -> dict[str, Section]:
    def by_worker(title: str, parts: Report, show: Callable[[float], str], **more: Sequence[float]) -> Section:
        columns = parts | {"total": [sum(values) for values in zip(*parts.values(), strict=True)]} | more
        rows = [[str(rank), *map(show, values)] for rank, values in enumerate(zip(*columns.values(), strict=True))]
        return Section(title, ["worker", *columns], rows)

    table_header = ["table", "rows", "dim", "size", "ids/sample", "rows/batch", "sharding", "worker", "why"]
    size_header = [
        "workers",
        "nodes",
        "samples/s",
        "step",
        "fullest worker",
        "survives a node's loss",
        "moved to get here",
    ]
    sections = {
        "sizes": Section("Sizes", size_header, [_size_row(size) for size in report["sizes"]]),
        "tables": Section("Tables", table_header, [_table_row(*item) for item in report["tables"].items()], (0, 6, 8)),
        "spilled": Section(
            "Tables outside memory",
            ["table", "is in", "cached", "hit rate", "adds to a step, at most, over all workers"],
            [_spilled_row(*item) for item in report["tables"].items() if item[1]["storage"] != "memory"],
            (0, 1),
        ),
        "time": by_worker("Time of a step", report["time_parts_seconds"], show_seconds),
        "memory": by_worker("Memory", report["memory_parts_bytes"], show_bytes, limit=report["memory_limit_bytes"]),
    }
    return {name: section for name, section in sections.items() if len(section.rows) > (name == "sizes")}


def _table_row(name: str, table: Report) -> list[str]:
    mark = "" if table["measured"] else "*"
    return [
        name,
        f"{table['rows']:,}",
        str(table["dim"]),
        show_bytes(table["bytes"]),
        f"{round(table['ids_per_sample'], 2):g}{mark}",
        f"{table['distinct_per_batch']:,.0f}{mark}",
        table["sharding"].replace("_", "-"),
        "all" if table["sharding"] == "row_wise" else str(table["shards"][0]["rank"]),
        table["why"],
    ]


def _spilled_row(name: str, table: Report) -> list[str]:
    cached = f"{table['cache_fraction']:.1%} ({show_bytes(table['cache_fraction'] * table['bytes'])})"
    return [name, table["storage"], cached, f"{table['cache_hit_rate']:.0%}", show_seconds(table["storage_seconds"])]


def _size_row(size: Report) -> list[str]:
    if not size["fits"]:
        return [str(size["workers"]), "", "does not fit", "", "", "", ""]
    return [
        str(size["workers"]),
        str(size["nodes"]),
        f"{size['samples_per_second']:,.0f}",
        show_seconds(size["step_seconds"]),
        show_bytes(size["peak_memory_bytes"]),
        "yes" if size["survives_node_loss"] else "no",
        "" if size["bytes_moved"] is None else show_bytes(size["bytes_moved"]),
    ]


def _printable(text: str) -> str:
    """A name must not be able to steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
