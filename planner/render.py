"""Render the report of `shardwise plan` as plain text, or as one HTML page that opens offline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from planner.report import Report
from planner.units import counted, show_bytes, show_seconds


@dataclass(frozen=True)
class Section:
    """One table of the report."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The indices of the columns that hold words. They are aligned to the left, and numbers to the right.
    words: Sequence[int] = ()


def as_text(report: Report) -> str:
    summary = "\n".join(_summary(report))
    sections = [_section_as_text(section) for section in _sections(report).values()]
    assumptions = "\n".join(["Assumptions", *(f"  - {_printable(line)}" for line in _assumptions(report))])
    return "\n\n".join([summary, *sections, assumptions])


def _section_as_text(section: Section) -> str:
    rows = [[_printable(cell) for cell in row] for row in (section.header, *section.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [section.title]
    for row in rows:
        cells = [
            cell.ljust(widths[column]) if column in section.words else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def as_html(report: Report) -> str:
    import jinja2  # imported here because only the HTML needs it, and `plan` should start quickly

    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page.filters.update(bytes=show_bytes, seconds=show_seconds, count="{:,.0f}".format)
    template = page.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(
        report=report, summary=_summary(report), sections=_sections(report), assumptions=_assumptions(report)
    )


def _summary(report: Report) -> list[str]:
    bottleneck = report["bottleneck"]
    sizes = [size for size in report["sizes"] if size["fits"]]
    fastest = next(size for size in sizes if size["workers"] == report["fastest"])
    lines = [f"{_speed(fastest)}."]
    if len(report["sizes"]) > 1:
        fewest = counted(report["smallest_fit"], "worker")
        lines.append(f"That is the fastest size in the range. The smallest size that fits is {fewest}.")
    if fastest["workers"] != report["workers"]:
        lines.append(f"`train` uses as many workers as it is allowed, so set workers.max to {fastest['workers']}.")
        lines.append(f"The details below are for the largest size, {_speed(report)}.")
    lines.append(
        f"The bottleneck is {bottleneck['part']} on worker {bottleneck['rank']}: {bottleneck['share']:.0%} of its step."
    )
    if microbatches := report["microbatches"]:
        even_sizes = ", ".join(map(str, microbatches["even_sizes"]))
        lines.append(f"train.microbatches is {microbatches['count']}. These sizes share them evenly: {even_sizes}.")
        if report["workers"] > microbatches["count"]:
            lines.append(f"Only {microbatches['count']} workers can run the model. The others just hold tables.")
    if any(report["disk_bytes"]):
        lines.append(f"A worker keeps up to {show_bytes(max(report['disk_bytes']))} on its local disk.")
    if len(report["sizes"]) == 1:
        outcome = "still fit" if sizes[0]["survives_node_loss"] else "not fit"
        lines.append(f"After the loss of a node, the model would {outcome}.")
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
    """The report's tables by name, without those that have nothing to show."""
    table_header = ["table", "rows", "dim", "size", "ids/sample", "rows/batch", "sharding", "exchange", "worker", "why"]
    size_header = [
        "workers",
        "nodes",
        "samples/s",
        "step",
        "fullest worker",
        "survives a node's loss",
        "moved to grow to it",
    ]
    spilled_header = ["table", "stored in", "cached", "hit rate", "most time added to a step, summed over workers"]
    table_rows = [_table_row(name, table) for name, table in report["tables"].items()]
    spilled_rows = [
        _spilled_row(name, table) for name, table in report["tables"].items() if table["storage"] != "memory"
    ]

    sections = {}
    if len(report["sizes"]) > 1:
        sections["sizes"] = Section("Sizes", size_header, [_size_row(size) for size in report["sizes"]])
    sections["tables"] = Section("Tables", table_header, table_rows, words=(0, 6, 7, 9))
    if spilled_rows:
        sections["spilled"] = Section("Tables outside memory", spilled_header, spilled_rows, words=(0, 1))
    sections["time"] = _by_worker("Time of a step", report["time_parts_seconds"], show_seconds)
    sections["memory"] = _by_worker(
        "Memory", report["memory_parts_bytes"], show_bytes, limit=report["memory_limit_bytes"]
    )
    return sections


def _by_worker(title: str, parts: Report, show: Callable[[float], str], **more_columns: Sequence[float]) -> Section:
    """A section with a row for each worker. It has a column for each part, then their total, then `more_columns`."""
    totals = [sum(values) for values in zip(*parts.values(), strict=True)]
    columns = parts | {"total": totals} | more_columns
    values_by_rank = zip(*columns.values(), strict=True)
    rows = [[str(rank), *map(show, values)] for rank, values in enumerate(values_by_rank)]
    return Section(title, ["worker", *columns], rows)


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
        table["exchange"],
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
    """Escape control characters, so that a name from the job cannot send commands to the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
