"""The parser of request lines."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

import swarm_rpc
from swarm_rpc import BadRequestError, decode_json, decode_request

TEXT = st.text('\\"[{,é', max_size=8)
JSON_VALUES = st.recursive(
    TEXT | st.none(), lambda values: st.lists(values) | st.dictionaries(TEXT, values), max_leaves=12
)


def count_delimiters(value):
    """Return the number of brackets, braces and commas that open or separate the parts of `value`."""
    if not isinstance(value, list | dict):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return max(len(items), 1) + sum(map(count_delimiters, items))


@given(st.lists(JSON_VALUES, min_size=2), st.integers(1, 9))
def test_value_limit_ignores_strings_at_any_chunk_boundary(value, chunk_bytes):
    data = json.dumps(value).encode()
    with patch.object(swarm_rpc, "_CHUNK_BYTES", chunk_bytes):
        assert decode_json(data, max_values=count_delimiters(value)) == value
        with pytest.raises(ValueError, match="more than"):
            decode_json(data, max_values=count_delimiters(value) - 1)


@given(st.binary() | st.text('{}[]":,\\u0d8 9e-').map(str.encode))
def test_any_line_is_a_request_or_a_bad_request(line):
    try:
        request = decode_request(line)
    except BadRequestError as error:
        request = {"error": str(error)}
    assert isinstance(request, dict)
