"""JSONC parsing, value validators and object schemas."""

import pytest

from swarm_errors import SwarmError, UsageError
from swarm_validation import (
    BOOLEAN,
    POSITIVE_INTEGER,
    POSITIVE_NUMBER,
    STRING,
    STRING_LIST,
    JsoncDocument,
    ValidationError,
    build_range_validator,
    build_type_validator,
    validate_object,
)

SCHEMA = {"name": STRING, "limits": {"concurrency": POSITIVE_INTEGER, "strict": BOOLEAN}}


@pytest.mark.parametrize(
    ("validator", "accepted", "rejected"),
    [
        (STRING, ["", "é"], [1, None, "a\0"]),
        (STRING_LIST, [[], ["a"]], ["a", [1], ["\0"]]),
        (BOOLEAN, [True, False], [0, "true"]),
        (POSITIVE_NUMBER, [0.5, 3], [0, -1, True, "1", float("nan"), float("inf"), 2**62]),
        (POSITIVE_INTEGER, [1, 2.0], [0, 1.5, True, float("nan"), 10**400]),
        (build_range_validator(0, 2), [0, 2.0], [-0.1, 2.1, False, float("nan")]),
        (build_type_validator(int), [-1, 0], [1.0, True, "1", 2**62]),
        (build_type_validator(float | None), [0, 1.5], [-1, True, float("nan")]),
        (build_type_validator(list[str] | None), [[], ["a"]], ["a", [1]]),
        (build_type_validator(dict[str, object]), [{}], [[]]),
    ],
)
def test_validator_accepts_only_valid_values(validator, accepted, rejected):
    assert [value for value in accepted + rejected if validator.accepts(value)] == accepted


def test_array_json_schema_includes_item_type():
    schema = build_type_validator(list[int] | None).build_json_schema()
    assert schema == {"type": "array", "items": {"type": "integer"}}


def test_violation_names_parameter_and_value():
    with pytest.raises(UsageError, match=r"--workers.* -3"):
        POSITIVE_INTEGER.validate("--workers", -3, UsageError)


def test_violation_omits_sensitive_value():
    validator = STRING._replace(is_sensitive=True)
    assert "token-123" not in validator.format_violation("env", ["token-123"])


def test_validate_object_drops_unset_keys_at_every_level():
    values = {"name": "", "limits": {"concurrency": None, "strict": False}}
    assert validate_object(values, SCHEMA, unset_values=(None, "")) == {"limits": {"strict": False}}


@pytest.mark.parametrize(
    ("values", "key_path"),
    [
        ({"name": "a", "nme": None}, ("nme",)),
        ({"name": 1}, ("name",)),
        ({"name": None}, ("name",)),
        ({"name": "a", "limits": 3}, ("limits",)),
        ({"name": "a", "limits": {"concurrency": 0}}, ("limits", "concurrency")),
        ({"name": "a", "limits": {"other": 1}}, ("limits", "other")),
    ],
)
def test_validation_error_locates_key(values, key_path):
    with pytest.raises(ValidationError) as caught:
        validate_object(values, SCHEMA, required=["name"])
    assert caught.value.key_path == key_path


def test_document_records_line_of_nested_key():
    document = JsoncDocument(b'{/* b:\n */ a: {\n"b": 1},\n"b": "c:"}', "file")
    assert str(document.build_error(("a", "b"), "x")) == "file:3: x"
    assert str(document.build_error(("b",), "x")) == "file:4: x"


def test_document_allows_same_key_in_different_array_elements():
    document = JsoncDocument(b'{"steps": [{"a": 1}, {"a": 2}]}', "file")
    assert document.value == {"steps": [{"a": 1}, {"a": 2}]}


@pytest.mark.parametrize(
    ("content", "location"),
    [
        (b"{\"a\": 1,\n'a': 2}", "file:2:"),
        (b'{\n\n"a": "C:\\dir"}', "file:3:"),
        (b'{"a": 1\r\n "b": 2}', "file:2:2:"),
        (b'{\n"a": "\xff"}', "file:2:"),
    ],
    ids=["duplicate key", "invalid escape", "syntax error", "invalid UTF-8"],
)
def test_document_error_begins_with_location(content, location):
    with pytest.raises(SwarmError, match=f"^{location} "):
        JsoncDocument(content, "file")
