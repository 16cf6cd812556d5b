"""Read a job file, apply the command line's overrides, and say exactly what is wrong with it."""

import codecs
import json
import os
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from orchestrator.errors import UserError, suggest
from orchestrator.job import strict_yaml
from orchestrator.job.devices import check_device
from orchestrator.job.schema import Job
from orchestrator.job.strict_yaml import Place
from planner.profiles import BUILT_IN

MAX_FILE_BYTES = 16 * 2**20


def load_job(source: Path | Mapping[str, Any], overrides: Sequence[str] = (), workers: str | None = None) -> Job:
    """The job with absolute paths. `overrides` are KEY=VALUE, and `workers` is N or MIN:MAX."""
    path = source if isinstance(source, Path) else Path("job")
    document, lines = strict_yaml.parse(read_text(path), str(path)) if source is path else (_copied(source), {})
    if not isinstance(document, dict):
        raise UserError(f"{path}: a job file is a mapping that holds at least `tables`.")
    origins: dict[Place, str] = {place: f"{path}:{line}" for place, line in lines.items()}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"--set {override}: write KEY=VALUE, such as train.epochs=3.")
        value, _ = strict_yaml.parse(text, f"--set {key}")
        place = _assign(document, key, value)
        origins = {known: at for known, at in origins.items() if known[: len(place)] != place}
        origins[place] = f"--set {override}"
    if workers is not None:
        for key, count in zip(("workers.min", "workers.max"), parse_range(workers), strict=True):
            _assign(document, key, count)

    def origin(place: Place) -> str:
        outward = (place[:length] for length in range(len(place), 0, -1))
        inward = (known for known in origins if place and known[: len(place)] == place)
        return next((origins[known] for known in (*outward, *inward) if known in origins), str(path))

    job = _anchored(validated(Job, document, origin), path.absolute().parent)
    try:
        check_device(job, job.workers.device)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return job


def _copied(document: Any) -> Any:
    try:
        return json.loads(
            json.dumps(
                dict(document), default=lambda value: value.item() if hasattr(value, "item") else os.fspath(value)
            )
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"job: it holds a value that a job file could not ({error}).") from None


def parse_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise UserError(f"--workers {text}: write a count such as 4, or a range such as 2:8.")
    return int(match[1]), int(match[2] or match[1])


def read_text(path: Path) -> str:
    """A small text file of the user's, in UTF-8 or UTF-16."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than 16 MiB. Is it the right file?")
        return raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{path}:{line}: not UTF-8 text. Check the path, or save it as UTF-8.") from None


Checked = typing.TypeVar("Checked", bound=BaseModel)


def validated(schema: type[Checked], value: Any, origin: Callable[[Place], str], at: Place = ()) -> Checked:
    """`value` as a `schema`, or one error that lists each fault with its place."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        faults = error.errors()
        # A misspelt key also shows as a missing one, and the spelling is the news.
        faults = [fault for fault in faults if fault["type"] == "extra_forbidden"] or faults
        lines = [f"{origin((*at, *fault['loc']))}: {_explain(schema, fault, at)}" for fault in faults[:10]]
        raise UserError("\n".join(lines)) from None


def _explain(schema: type[BaseModel], fault: Mapping[str, Any], at: Place) -> str:
    place = fault["loc"]
    key = ".".join(map(str, (*at, *place)))
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key}. {suggest(str(place[-1]), _keys_at(schema, place[:-1]), 'keys run_locally')}"
    if fault["type"] == "missing":
        return f"{key} is missing."
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if fault["type"] in ("model_type", "dict_type"):
        message = "it should be a mapping of keys to values"
    if isinstance(fault["input"], dict) or (fault["input"] is None and fault["type"] == "value_error"):
        return f"{key}: {message}." if key else f"{message}."
    return f"{key} is {fault['input']!r:.80}: {message}."


def _keys_at(schema: Any, place: Place) -> list[str]:
    for key in place:
        if typing.get_origin(schema) is dict:
            schema = typing.get_args(schema)[1]
        elif key in schema.model_fields:
            schema = schema.model_fields[key].annotation
        while typing.get_origin(schema) not in (None, dict):  # an optional section, or a list of them
            schema = next(one for one in typing.get_args(schema) if typing.get_origin(one) is not typing.Literal)
    return list(schema.model_fields)


def _assign(document: dict[str, Any], key: str, value: Any) -> Place:
    parts, place, section = key.split("."), [], document
    while True:
        # A table's name may hold dots of its own.
        length = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in section), 1)
        name, parts = ".".join(parts[:length]), parts[length:]
        place.append(name)
        if not parts:
            section[name] = value
            return tuple(place)
        if section.get(name) is None:
            section[name] = {}
        if not isinstance(section[name], dict):
            raise UserError(f"--set {key}: {'.'.join(place)} is a single value, with no keys inside.")
        section = section[name]


def _anchored(job: Job, folder: Path) -> Job:
    def anchor(path: str) -> str:
        return path if "://" in path else os.path.normpath(folder.resolve() / os.path.expanduser(path))

    paths = {key: anchor(path) for key in ("train", "eval") if (path := getattr(job.data, key))}
    file, _, name = job.model.use.rpartition(":")
    use = f"{anchor(file)}:{name}" if file.endswith(".py") else job.model.use
    profile = job.workers.profile
    changed: dict[str, dict[str, Any]] = {
        "data": paths,
        "model": {"use": use},
        "train": {"start_from": job.train.start_from and anchor(job.train.start_from)},
        "workers": {} if profile is None or profile in BUILT_IN else {"profile": anchor(profile)},
    }
    changed["workers"]["disk_dir"] = job.workers.disk_dir and anchor(job.workers.disk_dir)
    tables = dict(job.tables)
    for name, table in job.tables.items():
        if table.init:
            paths = {key: anchor(path) for key in ("file", "run") if (path := getattr(table.init, key))}
            tables[name] = table.model_copy(update={"init": table.init.model_copy(update=paths)})
    sections = {name: getattr(job, name).model_copy(update=keys) for name, keys in changed.items()}
    return job.model_copy(update=sections | {"tables": tables})
