"""Encoding, sanitizing and formatting of text for display."""

import re
from collections.abc import Callable

from swarm_errors import UsageError

SHORT_ID_CHARS = 8

_ESCAPE_SEQUENCE_PATTERN = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
# Control characters other than tab and newline, line separators and bidirectional overrides.
_CONTROL_CHARACTER_PATTERN = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
_DURATION_PART_PATTERN = r"(\d+(?:\.\d+)?)([smhdw]|$)"
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, restoring the invalid bytes that `decode_text` escaped."""
    return text.encode(errors="surrogateescape")


def decode_text(data: bytes) -> str:
    """Decode UTF-8. Invalid bytes become lone surrogates, which JSON and argv preserve."""
    return data.decode(errors="surrogateescape")


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with "?", so that `text` is valid UTF-8."""
    return text.encode(errors="replace").decode()


def map_strings(function: Callable[[str], str], value: object) -> object:
    """Return the JSON value `value` with `function` applied to each string in it, except keys."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {key: map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(function, item) for item in value]
    return value


def strip_control_characters(text: str) -> str:
    """Remove the escape sequences and control characters that a terminal would interpret."""
    pattern = f"{_ESCAPE_SEQUENCE_PATTERN}|{_CONTROL_CHARACTER_PATTERN}"
    return re.sub(pattern, "", replace_surrogates(text))


def format_single_line(text: str, width: int = 200) -> str:
    """Sanitize `text`, collapse its whitespace, and truncate it to `width` characters."""
    prefix = text[: width * 8]  # bounds the cost for a large payload
    line = " ".join(strip_control_characters(prefix).lstrip("\ufeff").split())
    return line if len(line) <= width else line[: width - 1] + "…"


def format_short_id(identifier: str) -> str:
    """Abbreviate a task id, a family id or a commit hash."""
    return identifier[:SHORT_ID_CHARS]


def format_count(count: int, noun: str) -> str:
    """Return "1 task" or "1,200 tasks"."""
    plural_suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural_suffix}"


def format_duration(seconds: float) -> str:
    """Return the two most significant units: "4.2s", "3m05s", "1h30m" or "2d04h"."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, remaining_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{remaining_s:02}s" if minutes else f"{remaining_s}s"


def parse_duration(flag: str, text: str) -> float:
    """Return the seconds in a duration such as "90", "1h30m" or "7d", or raise `UsageError`."""
    if not re.fullmatch(f"(?:{_DURATION_PART_PATTERN})+", text):
        raise UsageError(f"{flag} must be a duration such as 90s, 30m, 1h30m or 7d, not {text!r}")
    parts = re.findall(_DURATION_PART_PATTERN, text)
    return sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in parts)
