"""Quotes inside quoted values. Standard CSV doubles them, and Spark puts a backslash before them.

Arrow's own escape character would also act outside quotes, where Spark writes a backslash as it is. So text in
Spark's style is rewritten in the standard one before it is parsed.
"""

import re

_DOUBLED = r'"(?:[^"]|"")*+"'
_BACKSLASHED = r'"(?:[^"\\]|\\.)*+"'
_ESCAPE = re.compile(r'\\(["\\])')
_LINE = re.compile(r"[^\r\n]+")


def uses_backslashes(sample: str, separator: str) -> bool | None:
    """Tell which style fits more of the sample. None means that the sample does not show it."""
    if '\\"' not in sample:
        return None
    doubled = _valid_length(sample, separator, _DOUBLED)
    backslashed = _valid_length(sample, separator, _BACKSLASHED)
    return None if doubled == backslashed else backslashed > doubled


def with_doubled_quotes(text: str, separator: str, backslashes: bool | None, multiline: bool) -> str:
    """Rewrite text in the standard style.

    If the file's style is not known, only the lines that are valid in Spark's style and in no other are rewritten.
    """
    if backslashes:
        return _rewritten(text, separator, multiline) if "\\" in text else text
    if backslashes is False or multiline or '\\"' not in text:
        return text

    def rewrite_line(match: re.Match[str]) -> str:
        line = match[0]
        if '\\"' not in line or _valid_length(line, separator, _DOUBLED) == len(line):
            return line
        is_valid = _valid_length(line, separator, _BACKSLASHED) == len(line)
        return _rewritten(line, separator, multiline=False) if is_valid else line

    return _LINE.sub(rewrite_line, text)


def count_quotes(content: bytes, backslashes: bool | None) -> int:
    """Count the quotes so that their number is odd exactly if a value is still open at the end."""
    if backslashes:
        content = re.sub(rb'\\["\\]', b"", content)
    return content.count(b'"')


def _valid_length(text: str, separator: str, quoted_field: str) -> int:
    """Return the length of the start of the text in which every quote belongs to such a quoted field."""
    between = re.escape(separator)
    field = rf'(?:{quoted_field}|(?:(?!{between})[^"\r\n])*+)'
    match = re.match(rf"(?:{field}(?:{between}|[\r\n]|\Z))*+", text, re.DOTALL)
    return match.end() if match else 0


def _rewritten(text: str, separator: str, multiline: bool) -> str:
    def rewrite_field(match: re.Match[str]) -> str:
        return _ESCAPE.sub(lambda escape: '""' if escape[1] == '"' else "\\", match[0])

    field = _BACKSLASHED if multiline else r'"(?:[^"\\\r\n]|\\[^\r\n])*+"'
    field_start = rf"(?:\A|(?<=[\r\n])|(?<={re.escape(separator)}))"
    return re.sub(field_start + field, rewrite_field, text, flags=re.DOTALL)
