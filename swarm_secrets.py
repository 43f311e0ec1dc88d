"""Secret redaction: which values are secrets, the forms in which they appear, and their mask."""

import json
import os
import re
from binascii import b2a_base64
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from io import BytesIO
from typing import TYPE_CHECKING, Self
lazy from urllib.parse import quote, quote_plus, unquote

from swarm_config import API_KEY_VARIABLES, resolve_variable
from swarm_errors import SwarmError
from swarm_text import encode_text

if TYPE_CHECKING:
    from swarm_tree import Workspace

MASK = "[secret]"
_PADDED_MASK = re.compile(re.escape(MASK) + r"\*+")
_MIN_SECRET_CHARS = len(MASK)  # redacting a shorter value would corrupt ordinary words
_MIN_WORD_SECRET_CHARS = 20  # a shorter lowercase word, such as "postgres", is a placeholder
_REDACTION_CHUNK_BYTES = 2**20
_FRAGMENT_CHUNK_BYTES = 2**18

# Between the lines of wrapped base64 or hex: line breaks, also escaped as in JSON, indentation, and
# the markers of a diff. Two of these are base64 digits too, and are ignored in the secret as well.
_SEPARATOR_BYTES = b"\n\r\t \\+-"
_SEPARATORS_PATTERN = rb"(?:\\[nr]|[\n\r\t \\+-])*+"
_WRAPPED_PREFIX_DIGITS = 12
_MAX_WRAPPED_SIZE_RATIO = 4  # of wrapped text to its digits, where it spans two chunks of a file

_CREDENTIAL_NAME_PATTERN = (
    r"(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(?:API|ACCESS|PRIVATE)_?KEY)(?:_|$)"
    r"|_(?:KEY|PAT|PASS|PWD|AUTH|CREDENTIALS?)$"
)
# These variables describe a credential without containing it.
_METADATA_NAME_PATTERN = (
    r"_(?:FILE|PATH|DIR|URL|URI|ENDPOINT|NAME|TYPE|HEADER|HELPER|COMMAND|LIMIT|TTL|MS|PROVIDER)$"
)
# A password in a URL, or the value of an Authorization header, in a variable of any name.
_EMBEDDED_CREDENTIAL_PATTERN = r"://[^/\s:@]*:([^/\s]+)@|(?i:\bbearer) ([\w.~+/=-]+)"
# In a key file of several lines, this distinguishes key material from its delimiters and fields.
_KEY_MATERIAL_PATTERN = r"(?=[A-Za-z+/]{0,64}\d)[A-Za-z0-9+/]{16}"


def strip_mask_padding(text: str) -> str:
    """Remove the padding that `Redactor.redact_file` adds, which reveals a secret's length."""
    return _PADDED_MASK.sub(MASK, text) if MASK in text else text


def list_credentials(name: str, value: str) -> list[str]:
    """Return the credentials in the variable `name`, which no template declares as a secret."""
    if name in API_KEY_VARIABLES:
        return [value]
    candidates = [
        decoded
        for password, token in re.findall(_EMBEDDED_CREDENTIAL_PATTERN, value)
        for decoded in (password or token, unquote(password or token))
    ]
    upper_name = name.upper()
    if re.search(_CREDENTIAL_NAME_PATTERN, upper_name) and not (
        re.search(_METADATA_NAME_PATTERN, upper_name) or _is_existing_path(value)
    ):
        candidates.append(value)
    return [
        candidate
        for candidate in candidates
        if len(candidate) >= _MIN_WORD_SECRET_CHARS or not re.fullmatch("[a-z_-]*", candidate)
    ]


def _is_existing_path(value: str) -> bool:
    return value.startswith(("/", "~/")) and os.path.lexists(os.path.expanduser(value))


def _list_encoded_forms(secret: str) -> set[str]:
    """Return `secret` as programs print it: plain, quoted, percent-encoded, base64 and hex."""
    data = encode_text(secret)
    forms = {secret, secret.replace("'", "'\\''"), secret.replace("'", "'\"'\"'")}
    forms |= {repr(secret)[1:-1], quote(data), quote(data, safe=""), quote_plus(data)}
    # An agent's stream is JSON, and a tool's output inside it may be JSON too.
    for _ in range(2):
        forms |= {
            json.dumps(form, ensure_ascii=is_ascii)[1:-1]
            for form in forms
            for is_ascii in (True, False)
        }
    return forms | _list_wrappable_forms(secret)


def _list_wrappable_forms(secret: str) -> set[str]:
    """Return `secret` in hex and base64, which programs wrap over lines."""
    data = encode_text(secret)
    forms = {data.hex()}
    # Inside longer data the secret has one of three alignments. The first and last characters
    # also depend on the neighbouring bytes, so they are omitted.
    for offset in range(3):
        encoded = b2a_base64(bytes(offset) + data, newline=False).decode()
        stable_part = encoded[(offset * 8 + 5) // 6 : (offset + len(data)) * 8 // 6]
        forms |= {stable_part, stable_part.replace("+", "-").replace("/", "_")}
    return forms


def _remove_separators(data: bytes) -> bytes:
    return data.replace(b"\\n", b"").replace(b"\\r", b"").translate(None, _SEPARATOR_BYTES)


def _iterate_wrapped_spans(data: bytes, digits: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each part of `data` that is `digits` with any separators."""
    # A pattern with all the digits of a long secret would be slow to compile.
    prefix = digits[:_WRAPPED_PREFIX_DIGITS]
    pattern = re.compile(
        _SEPARATORS_PATTERN.join(b"%c" % digit for digit in prefix)
        + rb"(?:%b[\w/]){%d}+" % (_SEPARATORS_PATTERN, len(digits) - len(prefix))
    )
    offset = 0
    while match := pattern.search(data, offset):
        offset = match.start() + 1
        if _remove_separators(match[0]) == digits:
            offset = match.end()
            yield match.span()


class Redactor:
    """Masks the secrets of every workspace, because one may pass its own to another.

    A secret is a credential in `inherited_env` (see `list_credentials`), or a value that a
    template's `env` takes from a variable or a file. An instance is false while it has no secrets.
    """

    def __init__(self, inherited_env: Mapping[str, str]) -> None:
        self._inherited_env = inherited_env
        self._known_values: set[str] = set()
        self._forms: list[str] = []  # longest first
        self._variable_names: dict[str, str] = {}  # by each form that identifies a secret
        self._wrapped_forms: set[bytes] = set()  # wrappable forms, without separators
        self._wrapped_variable_names: dict[bytes, str] = {}
        for name, value in inherited_env.items():
            self._add_values(name, list_credentials(name, value))

    def __bool__(self) -> bool:
        return bool(self._forms)

    def add_secrets(self, workspaces: Iterable[Workspace]) -> Self:
        """Add the secrets of `workspaces`, skipping those that this process cannot read."""
        for workspace in workspaces:
            for name, source in workspace.config.env.items():
                with suppress(SwarmError):
                    value = resolve_variable(workspace, name, self._inherited_env)
                    declared_values = [value] if source.is_secret else []
                    self._add_values(name, [*declared_values, *list_credentials(name, value)])
        return self

    def add_variables(self, names: Iterable[str]) -> Self:
        """Add the values of the inherited variables `names`, as if a template declared them."""
        for name in names:
            self._add_values(name, [self._inherited_env.get(name, "")])
        return self

    def _add_values(self, name: str, values: Iterable[str]) -> None:
        """Add each line of `values`, so that no secret spans two lines of a log."""
        for value in set(values) - self._known_values:
            self._known_values.add(value)
            all_forms = set(self._forms)
            lines = [line.strip() for line in value.strip().splitlines()]
            for line in lines:
                if len(line) < _MIN_SECRET_CHARS:
                    continue
                forms = _list_encoded_forms(line)
                all_forms |= forms
                wrapped_forms = {
                    digits
                    for form in _list_wrappable_forms(line)
                    if len(digits := _remove_separators(form.encode())) >= _MIN_SECRET_CHARS
                }
                self._wrapped_forms |= wrapped_forms
                if len(lines) == 1 or re.search(_KEY_MATERIAL_PATTERN, line):
                    self._variable_names |= dict.fromkeys(forms, name)
                    self._wrapped_variable_names |= dict.fromkeys(wrapped_forms, name)
            self._forms = sorted(all_forms, key=len, reverse=True)

    def find_secrets(self, text: str) -> list[str]:
        """Return the sorted names of the variables whose secret is in `text`, in any form."""
        names = {name for form, name in self._variable_names.items() if form in text}
        digits = _remove_separators(text.encode(errors="surrogatepass"))
        names |= {name for form, name in self._wrapped_variable_names.items() if form in digits}
        return sorted(names)

    def redact_text(self, text: str) -> str:
        """Replace each secret in `text` with `MASK`. Call this before truncating `text`."""
        for form in self._forms:
            text = text.replace(form, MASK)
        if self._wrapped_forms and ("\n" in text or "\\n" in text):
            data = self._mask_wrapped_forms(text.encode(errors="surrogatepass"))
            text = data.decode(errors="surrogatepass")
        return strip_mask_padding(text)

    def _mask_wrapped_forms(self, data: bytes) -> bytes:
        """Replace each wrapped secret, with its line breaks, by a mask of the same length."""
        digits = _remove_separators(data)
        found_forms = [form for form in self._wrapped_forms if form in digits]
        if not found_forms:
            return data
        masked = bytearray(data)
        for form in sorted(found_forms, key=len, reverse=True):
            for start, end in _iterate_wrapped_spans(bytes(masked), form):
                masked[start:end] = MASK.encode().ljust(end - start, b"*")
        return bytes(masked)

    def _mask_secrets(self, data: bytes, secrets: Iterable[bytes]) -> bytes:
        for secret in secrets:
            data = data.replace(secret, MASK.encode().ljust(len(secret), b"*"))
        return self._mask_wrapped_forms(data)

    def redact_file(self, path: str) -> Iterator[None]:
        """Overwrite each secret in the file at `path` with a mask of the same length.

        Yield after each chunk, so that the caller can run other work. Ignore I/O errors.
        """
        secrets = list(map(encode_text, self._forms))
        overlap_bytes = max(map(len, secrets), default=0) * _MAX_WRAPPED_SIZE_RATIO
        with suppress(OSError), open(path, "r+b", opener=_open_without_following) as file:
            for offset in range(0, os.fstat(file.fileno()).st_size, _REDACTION_CHUNK_BYTES):
                chunk = os.pread(file.fileno(), _REDACTION_CHUNK_BYTES + overlap_bytes, offset)
                redacted = self._mask_secrets(chunk, secrets)
                if redacted != chunk:
                    os.pwrite(file.fileno(), redacted, offset)
                yield

    def redact_fragments(self, path: str, prefix_pattern: bytes) -> Iterator[None]:
        """Like `redact_file`, for a secret that is divided between consecutive JSON strings.

        `prefix_pattern` matches the text before the opening quote of each such string.
        """
        secrets = list(map(encode_text, self._forms))
        overlap_bytes = max(map(len, secrets), default=0) * _MAX_WRAPPED_SIZE_RATIO
        pattern = re.compile(prefix_pattern + rb'"((?:[^"\\\n]++|\\.)++)"')
        fragments: deque[tuple[int, bytes]] = deque()  # each one's offset in the file, and its text
        with suppress(OSError), open(path, "r+b", opener=_open_without_following) as file:
            size_bytes = os.fstat(file.fileno()).st_size
            while (offset := file.tell()) < size_bytes:
                chunk = file.read(_FRAGMENT_CHUNK_BYTES) + file.readline(_REDACTION_CHUNK_BYTES)
                if not chunk:  # the file was truncated
                    return
                fragments += ((offset + m.start(1), m[1]) for m in pattern.finditer(chunk))
                joined = b"".join(text for _, text in fragments)
                redacted = self._mask_secrets(joined, secrets)
                if redacted != joined:
                    fragments = _overwrite_fragments(file.fileno(), fragments, redacted)
                remaining_bytes = len(joined)
                while fragments and remaining_bytes - len(fragments[0][1]) >= overlap_bytes:
                    remaining_bytes -= len(fragments.popleft()[1])
                yield


def _overwrite_fragments(
    fd: int, fragments: Iterable[tuple[int, bytes]], joined_text: bytes
) -> deque[tuple[int, bytes]]:
    """Divide `joined_text` between `fragments`, write the changed ones, and return all."""
    reader = BytesIO(joined_text)
    new_fragments: deque[tuple[int, bytes]] = deque()
    for offset, old_text in fragments:
        new_text = reader.read(len(old_text))
        if new_text != old_text:
            os.pwrite(fd, new_text, offset)
        new_fragments.append((offset, new_text))
    return new_fragments


def _open_without_following(path: str, flags: int) -> int:
    """An agent may replace its log with a FIFO, or with a link to the file of the secret itself."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
