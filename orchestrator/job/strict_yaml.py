"""A strict YAML parser that also records the line of each key.

Scalars follow YAML 1.2, so `no` and `010` stay text. Keys are always text, and a repeated key is an error.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from orchestrator.errors import UserError

#: The path to a value in a document: the keys and list indices that lead to it.
Place = tuple[str | int, ...]
MAX_DEPTH = 32
MAX_VALUES = 2_000_000
#: The limit on the length of all keys and values together. An alias counts as the text that it stands for.
MAX_CHARACTERS = 16 * 2**20
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][\d_]*)")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def parse(text: str, source: str) -> tuple[Any, dict[Place, int]]:
    """Return the document, and the line of each key in it. `source` names the text in error messages."""
    lines: dict[Place, int] = {}

    def build(node: yaml.Node, place: Place) -> Any:
        if len(place) > MAX_DEPTH:
            raise UserError(f"{source}:{node.start_mark.line + 1}: over {MAX_DEPTH} levels. Check its aliases.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*place, index)) for index, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{source}:{line}: a key must be a name, not a list or a mapping.")
            if key.value in own:
                first = lines[*place, key.value]
                raise UserError(f"{source}:{line}: {key.value} is given twice, first on line {first}.")
            if key.value == "<<" and isinstance(value, yaml.MappingNode):
                merged |= build(value, (*place, "<<"))
            else:
                lines[*place, key.value] = line
                own[key.value] = build(value, (*place, key.value))
        return merged | own

    try:
        _check_size(text, source)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        line_text = "".join(text.splitlines()[line - 1 : line])
        hint = " Indent with spaces, not tabs." if "\t" in line_text else ""
        raise UserError(f"{source}:{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML: {error}") from None
    return (None if root is None else build(root, ())), lines


@dataclass
class _Collection:
    """A list or mapping that is being parsed."""

    anchor: str | None
    is_mapping: bool
    #: The document's totals at the point where this collection began.
    values_before: int
    characters_before: int
    children: int = 0


def _check_size(text: str, source: str) -> None:
    """Refuse a document that is too deep, or too large once its aliases are expanded, before any of it is built.

    libyaml composes by recursion, and a deep enough document overflows its stack.
    """
    values = 0
    characters = 0
    #: The values and the characters that each anchor stands for.
    anchors: dict[str | None, tuple[int, int]] = {}
    parents: list[_Collection] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            ended = parents.pop()
            anchors[ended.anchor] = (values - ended.values_before, characters - ended.characters_before)
        if not isinstance(event, yaml.NodeEvent):
            continue
        where = f"{source}:{event.start_mark.line + 1}" if event.start_mark else source
        is_key = bool(parents) and parents[-1].is_mapping and parents[-1].children % 2 == 0
        if parents:
            parents[-1].children += 1

        if isinstance(event, yaml.AliasEvent):
            if any(parent.anchor == event.anchor for parent in parents):
                raise UserError(f"{where}: *{event.anchor} lies inside its own anchor, which makes endless levels.")
            more_values, more_characters = anchors.get(event.anchor, (0, 0))
            values += more_values
            characters += more_characters
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1, len(event.value))
            values += 0 if is_key else 1
            characters += len(event.value)
        else:
            parents.append(_Collection(event.anchor, isinstance(event, yaml.MappingStartEvent), values, characters))
            values += 1

        if len(parents) > MAX_DEPTH:
            raise UserError(f"{source}: nested over {MAX_DEPTH} levels deep. Check its brackets.")
        if values > MAX_VALUES:
            raise UserError(f"{where}: over {MAX_VALUES:,} values. Check its aliases.")
        if characters > MAX_CHARACTERS:
            raise UserError(f"{where}: over {MAX_CHARACTERS // 2**20} MiB of text. Check its aliases.")


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _FLOAT.fullmatch(text) else text
