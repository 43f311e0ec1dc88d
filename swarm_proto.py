"""The wire format: task headers, control messages, and splitting a byte stream into messages.

A task is a `---swarm` header followed by its payload. A control message is a `---swarm-ctl` header
alone. Anything else is an ordinary message. This module does no I/O.
"""

import json
import re
from typing import NamedTuple

lazy import yaml

from swarm_rpc import MAX_PAYLOAD_BYTES
from swarm_text import replace_surrogates

MAX_HEADER_BYTES = 4096
HEADER_MARKER = b"---swarm"
ALL_TASKS = "*"  # as a control message's `task_id`: every running task of the workspace

_BOM = b"\xef\xbb\xbf"
_OPENING_LINE = re.compile(rb"(?:\xef\xbb\xbf)?---swarm(?P<control>-ctl)?\r?\n")
_CLOSING_LINE = re.compile(rb"\n---(?:\r?\n|\r?\Z)")
_MALFORMED_OPENING = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe)?\s*-{2,4} ?swarm", re.IGNORECASE)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ATTEMPT = re.compile(r"[1-9][0-9]{0,8}")
_PLAIN_SCALAR = re.compile(r"[\w.][\w./-]*")
_PLAIN_FIELD = re.compile(r"([a-z_]+):(?: +([\w.][\w./-]*))? *\r?")
_UNQUOTED_WILDCARD = re.compile(r"^task_id: \*(?=\s*$)", re.MULTILINE)
_NESTED_HEADER = re.compile(rb"---swarm(?:-ctl)?\r?\n(?:task_id|op|from):")
_NESTED_HEADER_OFFSET = 4  # skips the message's own header, which may follow a 3-byte BOM
# A Markdown code fence, and its info string. The bounds keep the cost of a search linear.
_FENCE_LINE = re.compile(rb"(?m)^[ \t]{0,16}(`{3,16}|~{3,16})([^`\n]*+)$")
_MAX_CLOSING_FENCE_BYTES = 128


class HeaderError(ValueError):
    """A message begins with a malformed header."""


class Message(NamedTuple):
    """A task on the wire, or an agent's result for it."""

    task_id: str
    sender: str  # the header's `from`
    parent: str  # the header's `transfer_send_to`; "" for the first task of a family
    attempt: int
    payload: bytes
    delivery: bool = False  # written by a scheduler for an agent, so not a new task


class ControlMessage(NamedTuple):
    """A request to recycle the agent that runs a task."""

    task_id: str  # or `ALL_TASKS`
    reason: str


def is_uuid(text: str) -> bool:
    """Return whether `text` is a lowercase, hyphenated UUID."""
    return _UUID.fullmatch(text) is not None


# Parsing


def parse_message(data: bytes) -> Message | ControlMessage | None:
    """Parse `data`. Return None if it has no header; raise `HeaderError` if that is malformed."""
    opening = _OPENING_LINE.match(data)
    if not opening:
        _reject_malformed_opening(data)
        return None
    closing = _CLOSING_LINE.search(data, opening.end() - 1, MAX_HEADER_BYTES + 1)
    if not closing or closing.end() > MAX_HEADER_BYTES:
        raise HeaderError(f"the header has no closing line `---` within {MAX_HEADER_BYTES} bytes")
    fields = _parse_fields(data[opening.end() : closing.start()])
    if opening["control"]:
        return _build_control_message(fields)
    return _build_message(fields, data[closing.end() :])


def _reject_malformed_opening(data: bytes) -> None:
    if _MALFORMED_OPENING.match(data):
        raise HeaderError("the first line must be exactly `---swarm`")
    if _MALFORMED_OPENING.match(data[:64].replace(b"\0", b"")):
        raise HeaderError("the message is encoded as UTF-16; encode it as UTF-8")


def _parse_fields(header_body: bytes) -> dict[str, str]:
    try:
        text = header_body.decode()
    except UnicodeDecodeError:
        raise HeaderError("the header is not valid UTF-8") from None
    fields: dict[str, str] = {}
    for key, value in _parse_pairs(text):
        if key in fields:
            raise HeaderError(f"the header has a duplicate field {key}")
        fields[key] = value
    return fields


def _parse_pairs(text: str) -> list[tuple[str, str]]:
    matches = [_PLAIN_FIELD.fullmatch(line) for line in text.split("\n")]
    if all(matches):  # the fast path for nearly every header: ten times faster than YAML
        return [(match[1], match[2] or "") for match in matches if match]
    # The protocol does not quote its wildcard, which YAML would parse as an alias.
    text = _UNQUOTED_WILDCARD.sub("task_id: '*'", text)
    # A base loader resolves no types, so `no`, `007` and `1.10` remain strings.
    loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
    try:
        node = yaml.compose(text, loader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        problem = getattr(error, "problem", None) or "parsing failed"
        raise HeaderError(
            f"the header is not valid YAML ({problem}); "
            "quote values that contain special characters"
        ) from None
    if not isinstance(node, yaml.MappingNode):
        raise HeaderError("the header must be a mapping of `key: value` lines")
    return [(_get_scalar_text(key), _get_scalar_text(value)) for key, value in node.value]


def _get_scalar_text(node: yaml.Node) -> str:
    return replace_surrogates(node.value) if isinstance(node, yaml.ScalarNode) else ""


def _get_required_field(fields: dict[str, str], key: str) -> str:
    if not fields.get(key):
        raise HeaderError(f"the required field {key} is missing or empty")
    return fields[key]


def _parse_uuid(key: str, value: str) -> str:
    uuid = value.lower()
    if not is_uuid(uuid):
        raise HeaderError(f"{key} must be a UUID, not {value[:60]!r}")
    return uuid


def _build_message(fields: dict[str, str], payload: bytes) -> Message:
    if "reply_to" in fields:
        raise HeaderError("the field reply_to is not supported; use transfer_send_to")
    task_id = _parse_uuid("task_id", _get_required_field(fields, "task_id"))
    sender = _get_required_field(fields, "from")
    attempt = _get_required_field(fields, "attempt")
    if not _ATTEMPT.fullmatch(attempt):
        raise HeaderError(
            f"attempt must be a positive integer of at most 9 digits, not {attempt[:60]!r}"
        )
    parent = fields.get("transfer_send_to", "")
    if parent:
        parent = _parse_uuid("transfer_send_to", parent)
    is_delivery = fields.get("delivery") == "scheduler"
    return Message(task_id, sender, parent, int(attempt), payload, is_delivery)


def _build_control_message(fields: dict[str, str]) -> ControlMessage:
    operation = _get_required_field(fields, "op")
    if operation != "recycle":
        raise HeaderError(f"op must be 'recycle', not {operation[:60]!r}")
    task_id = _get_required_field(fields, "task_id")
    if task_id != ALL_TASKS:
        task_id = _parse_uuid("task_id", task_id)
    return ControlMessage(task_id, fields.get("reason", ""))


# Formatting


def format_message(message: Message) -> bytes:
    lines = [
        "---swarm",
        f"task_id: {message.task_id}",
        f"from: {_format_yaml_scalar(message.sender)}",
        f"transfer_send_to: {message.parent}".rstrip(),
        f"attempt: {message.attempt}",
    ]
    if message.delivery:
        lines.append("delivery: scheduler")
    lines.append("---\n")
    return "\n".join(lines).encode() + message.payload


def format_control(control: ControlMessage) -> bytes:
    fields = f"op: recycle\ntask_id: {control.task_id}\nreason: {control.reason}"
    return f"---swarm-ctl\n{fields}\n---\n".encode()


def _format_yaml_scalar(text: str) -> str:
    if _PLAIN_SCALAR.fullmatch(text):
        return text
    return "".join(
        character if character.isprintable() else f"\\U{ord(character):08x}"
        for character in json.dumps(text, ensure_ascii=False)
    )


# Splitting a stream


def _apply_fence_line(open_fence: bytes | None, line: re.Match[bytes]) -> bytes | None:
    """Return the fence that is open after `line`, which matches `_FENCE_LINE`."""
    fence, info_string = line.groups()
    if open_fence is None:
        return bytes(fence)
    return None if fence.startswith(open_fence) and not info_string.strip() else open_fence


def has_stray_header(message: bytes) -> bool:
    """Return whether `message` contains a header that may have been meant as another message.

    A header is merely quoted if it is inside a code fence, and every fence line has a partner.
    """
    header = _NESTED_HEADER.search(message, _NESTED_HEADER_OFFSET)
    if not header:
        return False
    open_fence = None
    for line in _FENCE_LINE.finditer(message):
        if header and line.start() > header.start():
            if open_fence is None:
                return True
            header = _NESTED_HEADER.search(message, line.start())
        if open_fence and line[1].startswith(open_fence) and line[2].strip():
            return True  # a block of a later message begins, so the fence was never closed
        open_fence = _apply_fence_line(open_fence, line)
    return header is not None or open_fence is not None


class MessageSplitter:
    """Splits the byte stream of a FIFO into messages.

    A message ends where the next complete, valid task header begins, even in the middle of a line,
    or at the end of the stream. A header inside a closed code fence is part of the payload, so
    one that follows an open fence is *undecided* until the fence closes or the stream ends.

    An oversized message is truncated to a size that is still over the limit, so that it is
    rejected without being buffered in full.
    """

    _MAX_BUFFERED_BYTES = MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES + 1

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._scan_offset = 1  # no message begins before this offset, except the one at 0
        self._fence_offset = 0
        self._open_fence: bytes | None = None  # at `_fence_offset`
        self._removed_bytes = 0  # the position of `_buffer` in the stream
        # For each fence, the position in the stream up to which no line closes it.
        self._unclosed_positions: dict[bytes, int] = {}

    @property
    def unterminated_prefix(self) -> bytes:
        """The first `MAX_HEADER_BYTES` of the message that has not ended yet."""
        return bytes(self._buffer[:MAX_HEADER_BYTES])

    @property
    def buffered_bytes(self) -> int:
        """The size of the input that is in no returned message yet."""
        return len(self._buffer)

    def has_undecided_text(self, text: bytes) -> bool:
        """Return whether `text` occurs in or after an undecided header."""
        return self._open_fence is not None and self._buffer.find(text, self._scan_offset) >= 0

    def feed(self, data: bytes) -> list[bytes]:
        """Append `data` to the stream, and return the messages that it terminates."""
        self._buffer += data
        is_oversized = len(self._buffer) > self._MAX_BUFFERED_BYTES
        messages = self._split_buffer(is_final=False, may_fence_close=not is_oversized)
        self._track_fences(self._buffer.rfind(b"\n", self._fence_offset, self._scan_offset))
        scanned_bytes = self._scan_offset - len(_BOM)  # a BOM may precede the next header
        if scanned_bytes > self._MAX_BUFFERED_BYTES:
            del self._buffer[self._MAX_BUFFERED_BYTES : scanned_bytes]
            self._removed_bytes += scanned_bytes - self._MAX_BUFFERED_BYTES
            self._scan_offset = self._MAX_BUFFERED_BYTES + len(_BOM)
            self._fence_offset = self._scan_offset
        return messages

    def split_undecided(self) -> list[bytes]:
        """Treat the open fence as never closed, and return the messages that this terminates."""
        return self._split_buffer(is_final=False, may_fence_close=False)

    def finish(self) -> list[bytes]:
        """End the stream, and return the remaining messages. The splitter can then be reused."""
        messages = self._split_buffer(is_final=True, may_fence_close=False)
        if self._buffer:
            messages.append(self._take_message(len(self._buffer)))
        self._scan_offset = 1
        return messages

    def _take_message(self, size_bytes: int) -> bytes:
        message = bytes(self._buffer[:size_bytes])
        del self._buffer[:size_bytes]
        self._removed_bytes += size_bytes
        self._scan_offset -= size_bytes
        self._fence_offset = 0
        self._open_fence = None
        return message

    def _split_buffer(self, *, is_final: bool, may_fence_close: bool) -> list[bytes]:
        buffer = self._buffer
        messages: list[bytes] = []
        while True:
            marker_offset = buffer.find(HEADER_MARKER, self._scan_offset)
            if marker_offset < 0:  # but the buffer may end with part of a marker
                self._scan_offset = max(self._scan_offset, len(buffer) - len(HEADER_MARKER) + 1)
                return messages
            self._scan_offset = marker_offset
            is_header = self._is_task_header_at(marker_offset, is_final=is_final)
            if is_header is None:
                return messages
            message_offset = marker_offset
            if buffer.endswith(_BOM, 0, marker_offset):
                message_offset -= len(_BOM)
            if is_header:
                self._track_fences(message_offset)
            if is_header and self._open_fence:
                if self._skip_fenced_block(self._open_fence, is_final=is_final):
                    continue
                if may_fence_close:
                    return messages
            self._scan_offset += 1
            if is_header and message_offset > 0:
                messages.append(self._take_message(message_offset))

    def _track_fences(self, end_offset: int) -> None:
        if end_offset > self._fence_offset:
            for line in _FENCE_LINE.finditer(self._buffer, self._fence_offset, end_offset):
                self._open_fence = _apply_fence_line(self._open_fence, line)
            self._fence_offset = end_offset

    def _skip_fenced_block(self, fence: bytes, *, is_final: bool) -> bool:
        """Continue the scan after the line that closes `fence`. Return False if there is none."""
        line_end = rb"\n|(?:%b)?---swarm\r?\n" % _BOM + (rb"|\Z" if is_final else b"")
        pattern = re.compile(rb"\n[ \t]{0,16}%b{1,16}[ \t\r]{0,64}(?=%b)" % (fence, line_end))
        searched_offset = self._unclosed_positions.get(fence, 0) - self._removed_bytes
        closing = pattern.search(self._buffer, max(self._scan_offset, searched_offset))
        if not closing:
            end_position = self._removed_bytes + len(self._buffer)
            self._unclosed_positions[fence] = end_position - _MAX_CLOSING_FENCE_BYTES
            return False
        self._scan_offset = closing.end()
        self._fence_offset = closing.end()
        self._open_fence = None
        return True

    def _is_task_header_at(self, offset: int, *, is_final: bool) -> bool | None:
        """Return whether a valid task header begins at `offset`, or None if more data is needed."""
        buffer = self._buffer
        # A header contains no second opening line. Stopping at one keeps the total cost linear.
        next_offset = buffer.find(HEADER_MARKER + b"\n", offset + 1, offset + MAX_HEADER_BYTES)
        end_offset = next_offset if next_offset >= 0 else offset + MAX_HEADER_BYTES + 1
        candidate = bytes(buffer[offset:end_offset])
        can_grow = not is_final and next_offset < 0 and len(candidate) <= MAX_HEADER_BYTES
        if not _OPENING_LINE.match(candidate):
            is_partial_line = len(candidate) < len(HEADER_MARKER + b"\r\n")
            return None if can_grow and is_partial_line else False
        closing = _CLOSING_LINE.search(candidate)
        if can_grow and not (closing and closing[0].endswith(b"\n")):
            return None
        try:
            return isinstance(parse_message(candidate), Message)
        except HeaderError:
            return False
