"""Which values are secrets, and the forms in which they are redacted."""

import base64
import binascii
import json
import re
import shlex
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarm_secrets import Redactor

SECRET = "sk-é'\"/+&0123456789?>~"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("ANTHROPIC_API_KEY", "sk-ant-0123", "[secret]"),
        ("CLAUDE_CODE_OAUTH_TOKEN", "a" * 20, "[secret]"),
        ("npm_config__authToken", "npm_01234567", "[secret]"),
        ("PGPASSWORD", "Hunter2222", "[secret]"),
        ("DATABASE_URL", "postgres://me:p%40ssw0rd-1@db/x", "postgres://me:[secret]@db/x"),
        ("EXTRA_HEADERS", "Authorization: Bearer abc123def", "Authorization: Bearer [secret]"),
        ("POSTGRES_PASSWORD", "postgres", "postgres"),
        ("GIT_CONFIG_KEY_0", "safe.directory", "safe.directory"),
        ("MAX_THINKING_TOKENS", "10000000", "10000000"),
        ("SSH_PRIVATE_KEY", __file__, __file__),
        ("TOKEN_URL", "https://id.example/1", "https://id.example/1"),
    ],
)
def test_inherited_variable_is_redacted_only_if_it_is_a_credential(name, value, expected):
    assert Redactor({name: value}).redact_text(value) == expected


@pytest.mark.parametrize(
    "encode",
    [json.dumps, lambda text: json.dumps(json.dumps(text)), shlex.quote, repr, quote],
)
def test_quoted_secret_is_found_and_redacted(encode):
    redactor = Redactor({"A_TOKEN": SECRET, "B_TOKEN": "other-0123"})
    assert redactor.find_secrets(encode(SECRET)) == ["A_TOKEN"]
    assert redactor.redact_text(encode(SECRET)).strip("'\"\\") == "[secret]"


@given(st.binary(max_size=8), st.binary(max_size=8), st.sampled_from([None, b"-_"]))
def test_secret_is_found_at_any_offset_in_base64(prefix, suffix, alphabet):
    encoded = base64.b64encode(prefix + SECRET.encode() + suffix, alphabet).decode()
    assert Redactor({"A_TOKEN": SECRET}).find_secrets(encoded) == ["A_TOKEN"]


def test_key_file_is_identified_by_its_key_material_and_not_its_delimiter():
    delimiter = "-----BEGIN PRIVATE KEY-----"
    redactor = Redactor({"PRIVATE_KEY": f"{delimiter}\nMIIEvQIBADANBgkqhkiG9w0B\n"})
    assert redactor.find_secrets(delimiter) == []
    assert redactor.find_secrets("key = MIIEvQIBADANBgkqhkiG9w0B") == ["PRIVATE_KEY"]


def test_file_is_redacted_across_chunks_but_not_through_a_link(tmp_path):
    redactor = Redactor({"A_TOKEN": SECRET})
    log = tmp_path / "log"
    log.write_text("x" * (2**20 - 5) + SECRET)
    (tmp_path / "link").symlink_to(log)
    list(redactor.redact_file(str(tmp_path / "link")))
    assert log.read_text().endswith(SECRET)
    list(redactor.redact_file(str(log)))
    assert log.read_text().strip("x*") == "[secret]"


@given(
    st.binary(max_size=8),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, binascii.hexlify]),
    st.integers(4, 24),
    st.sampled_from(["\n", "\r\n", "\n    ", "\n+", "\\n", "\\\\n"]),
)
def test_secret_is_redacted_in_a_wrapped_encoding(prefix, encode, line_width, separator):
    encoded = encode(prefix + SECRET.encode()).decode()
    text = "é\udcff: " + separator.join(re.findall(f".{{1,{line_width}}}", encoded))
    redactor = Redactor({"A_TOKEN": SECRET})
    assert redactor.find_secrets(text) == ["A_TOKEN"]
    redacted = redactor.redact_text(text)
    assert redacted.startswith("é\udcff: ") and "[secret]" in redacted
    assert redactor.find_secrets(redacted) == []


def test_wrapped_secret_in_a_json_log_is_masked_in_place(tmp_path):
    secret = "sk-" + "0123456789" * 12
    line = json.dumps({"output": base64.encodebytes(secret.encode()).decode()})
    path = tmp_path / "stdout"
    path.write_text(line)
    list(Redactor({"A_TOKEN": secret}).redact_file(str(path)))
    assert path.stat().st_size == len(line)
    assert json.loads(path.read_text())["output"].rstrip("*\n") == "[secret]"
