"""Validation of external input: JSONC documents, value validators and object schemas.

`validate_object` is the one validator for templates, job specs, settings and operation arguments.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import NoneType
from typing import Any, NamedTuple, Self, get_args, get_origin

lazy import pyjson5

from swarm_errors import SwarmError, format_suggestion
from swarm_paths import read_file

MAX_DOCUMENT_BYTES = 2**20
MAX_DEPTH = 16
MAX_NUMBER = 2**62  # exclusive; SQLite stores 64-bit integers

_TOKEN_PATTERN = (
    r"""(?s)//[^\n]*|/\*.*?\*/|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
    r"""|[{}\[\]:,\n]|[^\s{}\[\]:,"'/]+"""
)
# The group matches only in an invalid escape sequence.
_ESCAPE_PATTERN = r"""\\(?:["'\\/bfnrtuvx0\n]|(.))"""
_MAX_QUOTED_CHARS = 80

type KeyPath = tuple[str, ...]


# JSONC documents


class JsoncDocument:
    """A JSONC object, with the line number of each key. `label` names the file in errors.

    Unless `is_strict`, as for another program's file, keys may repeat and have no line numbers.
    """

    def __init__(
        self,
        data: bytes,
        label: str,
        max_bytes: int = MAX_DOCUMENT_BYTES,
        *,
        is_strict: bool = True,
    ) -> None:
        if len(data) > max_bytes:
            raise SwarmError(
                f"{label} exceeds {max_bytes >> 20} MiB; move long text to a separate file"
            )
        self.label = label
        self.data = data
        self._line_numbers: dict[KeyPath, int] = {}
        text = self._decode_text(data)
        self.value = self._parse_object(text)
        if is_strict:
            self._index_keys(text)

    @classmethod
    def read(cls, path: str, label: str) -> Self | None:
        """Parse the file at `path`, or return None if it does not exist."""
        data = read_file(path, MAX_DOCUMENT_BYTES + 1)
        return None if data is None else cls(data, label)

    def build_error(self, key_path: KeyPath, problem: str) -> SwarmError:
        """Return an error that prefixes `problem` with the file and line of `key_path`."""
        return SwarmError(f"{self.label}:{self._line_numbers.get(key_path, 1)}: {problem}")

    def _decode_text(self, data: bytes) -> str:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line_number = data.count(b"\n", 0, error.start) + 1
            raise SwarmError(
                f"{self.label}:{line_number}: invalid UTF-8; save the file as UTF-8"
            ) from None
        if "\0" in text:
            raise SwarmError(
                f"{self.label} contains NUL bytes and may be UTF-16; save the file as UTF-8"
            )
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _parse_object(self, text: str) -> dict[str, Any]:
        try:
            value = pyjson5.decode(text, maxdepth=MAX_DEPTH)
        except pyjson5.Json5NestingTooDeep:
            raise SwarmError(
                f"{self.label} exceeds {MAX_DEPTH} levels of nesting; flatten it"
            ) from None
        except pyjson5.Json5DecoderException as error:
            raise self._build_syntax_error(text, error.message or "") from None
        if not isinstance(value, dict):
            raise SwarmError(f"{self.label}:1: the top-level value must be an object, {{...}}")
        return value

    def _build_syntax_error(self, text: str, parser_message: str) -> SwarmError:
        """Convert the parser's 1-based character offset to a line and a column."""
        preceding_text = text
        if match := re.search(r" near (\d+)", parser_message):
            preceding_text = text[: max(int(match[1]) - 1, 0)]
            parser_message = parser_message.replace(match[0], "")
        line_number = preceding_text.count("\n") + 1
        column = len(preceding_text) - preceding_text.rfind("\n")
        return SwarmError(
            f"{self.label}:{line_number}:{column}: "
            f"invalid JSONC ({_format_parser_message(parser_message)}); fix the syntax"
        )

    def _index_keys(self, text: str) -> None:
        """Record the line of each key in `text`, which must be valid JSONC.

        Reject duplicate keys and invalid escape sequences, which the parser accepts silently.
        """
        path: list[str] = []
        line_number = 1
        previous_literal = ""
        element_count = 0  # makes the key path of each container in an array unique
        for token in re.findall(_TOKEN_PATTERN, text):
            line_number += token.count("\n")
            if token in ("{", "["):
                if path and path[-1].startswith("["):
                    element_count += 1
                    path[-1] = f"[{element_count}"
                path.append(token)
            elif token in ("}", "]"):
                path.pop()
            elif token == ":":
                [path[-1]] = pyjson5.decode(f"{{{previous_literal}:0}}")
                self._record_key(tuple(path), line_number)
            elif token[0] not in "/,\n":
                self._reject_invalid_escape(token, line_number)
                previous_literal = token

    def _record_key(self, key_path: KeyPath, line_number: int) -> None:
        is_duplicate = key_path in self._line_numbers
        self._line_numbers[key_path] = line_number
        if is_duplicate:
            raise self.build_error(key_path, f"duplicate key {key_path[-1]}; remove one")

    def _reject_invalid_escape(self, literal: str, line_number: int) -> None:
        if "\\" not in literal:
            return
        for character in re.findall(_ESCAPE_PATTERN, literal):
            if character:
                raise SwarmError(
                    f"{self.label}:{line_number}: invalid escape sequence \\{character}; "
                    f"write \\\\{character} for a literal backslash"
                )


def _format_parser_message(message: str) -> str:
    """Replace the code points and bytes literals in a pyjson5 message with characters."""
    message = re.sub(r"U\+([0-9a-fA-F]{4,6})", lambda match: repr(chr(int(match[1], 16))), message)
    return re.sub(r"b'(\w[\w ]*)'", r"\1", message)


# Value validators


class Validator(NamedTuple):
    """A constraint on one JSON value."""

    expected: str  # completes the sentence "<name> must be ..."
    accepts: Callable[[Any], bool]
    json_type: str = "string"
    item_validator: Validator | None = None  # describes the items of an array
    is_sensitive: bool = False  # the value may contain a secret, so errors omit it

    def build_json_schema(self) -> dict[str, Any]:
        """Return the JSON Schema of the value's type. It omits all other constraints."""
        if self.item_validator is None:
            return {"type": self.json_type}
        return {"type": self.json_type, "items": self.item_validator.build_json_schema()}

    def format_violation(self, name: str, value: object) -> str:
        """Return the error message for the rejected `value` of the parameter `name`."""
        message = f"{name} must be {self.expected}"
        if self.is_sensitive:
            return message
        # TOML has dates, which JSON lacks.
        return f"{message}, not {json.dumps(value, default=str)[:_MAX_QUOTED_CHARS]}"

    def validate(self, name: str, value: object, error_type: type[SwarmError] = SwarmError) -> None:
        """Raise `error_type`, naming the parameter `name`, if `value` is not accepted."""
        if not self.accepts(value):
            raise error_type(self.format_violation(name, value))


def is_text(value: object) -> bool:
    """Return whether `value` is a string that can be an argument or a variable's value."""
    return isinstance(value, str) and "\0" not in value


def is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(map(is_text, value))


def is_argv(value: Any) -> bool:
    """Return whether `value` is a list of strings whose first item is not empty."""
    return is_string_list(value) and bool(value) and bool(value[0])


def is_number(value: object) -> bool:
    """Return whether `value` is an integer or a float. A boolean is neither."""
    return type(value) in (int, float)


def is_positive_number(value: Any) -> bool:
    return is_number(value) and 0 < value < MAX_NUMBER and math.isfinite(value)


def is_variable_name(name: str) -> bool:
    """Return whether a user may set the environment variable `name`."""
    return name.isidentifier() and name.isascii() and not name.startswith("ONLYNE_SWARM_")


def is_comment_key(key: str) -> bool:
    return key.startswith("_")


def build_choice_validator(*choices: str) -> Validator:
    return Validator("one of " + ", ".join(choices), lambda value: value in choices)


def build_object_validator(expected: str, schema: Schema, required: Collection[str]) -> Validator:
    """Return a validator for objects that `validate_object` accepts."""

    def accepts(value: object) -> bool:
        if not isinstance(value, dict):
            return False
        try:
            validate_object(value, schema, required=required)
        except ValidationError:
            return False
        return True

    return Validator(expected, accepts, "object")


def build_range_validator(minimum: float, maximum: float) -> Validator:
    """Return a validator for numbers from `minimum` to `maximum`, inclusive."""
    return Validator(
        f"a number from {minimum} to {maximum}",
        lambda value: is_number(value) and minimum <= value <= maximum,
        "number",
    )


STRING = Validator("a string", is_text)
STRING_LIST = Validator("an array of strings", is_string_list, "array", STRING)
BOOLEAN = Validator("true or false", lambda value: isinstance(value, bool), "boolean")
POSITIVE_NUMBER = Validator("a positive number", is_positive_number, "number")
POSITIVE_INTEGER = Validator(
    "a positive integer",
    lambda value: is_positive_number(value) and value == int(value),
    "integer",
)
NON_NEGATIVE_INTEGER = Validator(
    "0 or a positive integer",
    lambda value: (is_number(value) and value == 0) or POSITIVE_INTEGER.accepts(value),
    "integer",
)

_TYPE_PREDICATES: dict[type, tuple[str, Callable[[Any], bool]]] = {
    str: ("string", lambda value: isinstance(value, str)),
    int: ("integer", lambda value: type(value) is int and abs(value) < MAX_NUMBER),
    float: ("number", lambda value: is_number(value) and 0 <= value < MAX_NUMBER),
    bool: ("boolean", lambda value: isinstance(value, bool)),
    dict: ("object", lambda value: isinstance(value, dict)),
}


def build_type_validator(annotation: Any) -> Validator:
    """Return the validator for a parameter's type `annotation`.

    Supported are `str`, `int`, `float` (not negative), `bool`, `dict`, `list[T]` and `T | None`.
    """
    type_arguments = get_args(annotation)
    if NoneType in type_arguments:
        return build_type_validator(type_arguments[0])
    if get_origin(annotation) is list:
        item_validator = build_type_validator(type_arguments[0])
        accepts = partial(_is_list_of, item_validator)
        return Validator("of type array", accepts, "array", item_validator)
    json_type, predicate = _TYPE_PREDICATES[get_origin(annotation) or annotation]
    return Validator(f"of type {json_type}", predicate, json_type)


def _is_list_of(item_validator: Validator, value: object) -> bool:
    return isinstance(value, list) and all(map(item_validator.accepts, value))


# Objects

type Schema = Mapping[str, Validator | Schema]


class ValidationError(SwarmError):
    """The key at `key_path` of an object is unknown, is missing or has an invalid value."""

    def __init__(self, message: str, key_path: KeyPath) -> None:
        super().__init__(message)
        self.key_path = key_path


def validate_object(
    values: Mapping[str, Any],
    schema: Schema,
    *,
    subject: str | None = None,
    noun: str = "key",
    required: Collection[str] = (),
    unset_values: tuple[object, ...] = (None,),
    parent_path: KeyPath = (),
) -> dict[str, Any]:
    """Check `values` against `schema`, and return a copy without the keys that are unset.

    A key is unset if its value is in `unset_values`, or if it is a comment: an unknown key that
    begins with an underscore. Raise `ValidationError` for the first other key that is unknown or
    invalid, or that is in `required` and unset. Its message calls the object
    `subject` ("the spec") and a key `noun` ("field"). `parent_path` locates a nested object.
    """
    validated: dict[str, Any] = {}
    location = f" in {subject}" if subject else ""
    for key, value in values.items():
        key_path = (*parent_path, key)
        if key not in schema:
            if is_comment_key(key):
                continue
            problem = f"unknown {noun} {'.'.join(key_path)[:_MAX_QUOTED_CHARS]}"
            if subject:
                problem = f"{subject} has an {problem}"
            raise ValidationError(f"{problem}; {format_suggestion(key, schema)}", key_path)
        if value in unset_values:
            continue
        constraint = schema[key]
        if isinstance(constraint, Validator):
            if not constraint.accepts(value):
                message = constraint.format_violation(".".join(key_path) + location, value)
                raise ValidationError(message, key_path)
            validated[key] = value
        elif isinstance(value, dict):
            validated[key] = validate_object(
                value,
                constraint,
                subject=subject,
                noun=noun,
                unset_values=unset_values,
                parent_path=key_path,
            )
        else:
            raise ValidationError(
                f"{'.'.join(key_path)}{location} must be an object with {', '.join(constraint)}",
                key_path,
            )
    for key in required:
        if key not in validated:
            raise ValidationError(
                f"{subject or 'the object'} needs the {noun} {key}", (*parent_path, key)
            )
    return validated
