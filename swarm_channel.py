"""The channel interface, and the `embedded` channel.

A channel serves a workspace's socket `.onlyne/run/s`, to which agents and onlyne's tools connect.
The embedded channel implements the onlyne daemon's loopback protocol inside the scheduler.

Agents open a connection for each request and do not identify themselves, so the embedded channel
distinguishes them by process id. An agent receives every ordinary message, but only its own
deliveries and control messages.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any, Protocol, TypedDict

import gevent
from gevent.os import make_nonblocking, nb_write

from swarm_errors import StorageError, SwarmError
from swarm_ledger import HistoryMessage
from swarm_paths import CHANNEL_SOCKET_PATH, INPUT_FIFO_PATH, OUTPUT_FIFO_PATH
from swarm_proto import HEADER_MARKER
from swarm_rpc import BadRequestError, ClientConnection, Request, RpcServer, decode_request
from swarm_store import TaskStore
from swarm_tree import Workspace

# The directions of a message.
INBOUND = "inbound"
OUTBOUND = "outbound"
# The operations with which an agent signals the scheduler.
AGENT_READY = "swarm_ready"
AGENT_RECYCLED = "swarm_recycled"
AGENT_BUSY = "swarm_busy"  # pi-onlyne 0.9 sends these two at the start and the end of a turn
AGENT_IDLE = "swarm_idle"
AGENT_SIGNALS = (AGENT_READY, AGENT_RECYCLED, AGENT_BUSY, AGENT_IDLE)

DEFAULT_HISTORY_LIMIT = 100
MAX_HISTORY_LIMIT = 500
_MESSAGE_ID_PREFIX = "loopback-"
_MAX_ROW_ID_DIGITS = 17  # the id of a transient message, a time in nanoseconds, has more


class ChannelListener(Protocol):
    """Receives what arrives on a channel. No method yields; each may raise `StorageError`."""

    def handle_inbound(self, workspace_path: str, data: bytes) -> bool:
        """Apply a message to the workspace. Return False if it is an ordinary message."""

    def handle_outbound(self, workspace_path: str, data: bytes) -> bool:
        """Apply a message from an agent. Return False if it is an ordinary message."""

    def handle_signal(self, workspace_path: str, operation: str, body: dict[str, Any]) -> None:
        """Apply an agent's signal. `operation` is one of `AGENT_SIGNALS`."""

    def handle_disconnect(self, workspace_path: str, handle: str) -> None:
        """Handle the disconnection of the agent `handle`. Not every channel detects one."""


class Channel(Protocol):
    """The transport between the scheduler and the agents of one workspace."""

    kind: str
    is_broadcast: bool  # every agent in the workspace receives every message
    fifo_path: str  # the FIFO from which the scheduler reads tasks

    @property
    def is_online(self) -> bool: ...

    @property
    def needs_redelivery(self) -> bool:
        """Whether so many messages follow the last delivery that an agent may not find it."""

    def start(self) -> None:
        """Begin to accept connections and to call the listener."""

    def check_health(self) -> None:
        """Recreate any file of the channel that was deleted. Called periodically."""

    def read_backlog(self) -> None:
        """Pass the listener every message that has arrived so far."""

    def publish(self, message: HistoryMessage) -> None:
        """Forward an ordinary message from the FIFO to the agents, without yielding."""

    def send_to_agent(self, handle: str, data: bytes, *, is_external: bool = False) -> None:
        """Send a delivery or a control message to the agent `handle`.

        `is_external` means that the scheduler did not start the agent. Raise `UnavailableError`
        while the channel is offline.
        """

    def forget_agent(self, handle: str) -> None:
        """Discard the state that is kept for the agent `handle`."""

    def stop(self, *, permanently: bool) -> None:
        """Stop the channel. Unless `permanently`, keep the processes that running hops need."""


def has_header_marker(data: bytes) -> bool:
    """Return whether pi-onlyne would treat `data` as a task or a control message.

    Its parser accepts headers that ours rejects, so such a message must not be sent to agents.
    """
    return data.startswith(HEADER_MARKER)


class OutputFifo:
    """The embedded channel's `out` FIFO. Each reader gets the oldest unread inbound message."""

    def __init__(self, path: str, workspace_path: str, store: TaskStore) -> None:
        self._path = path
        self._workspace_path = workspace_path
        self._ledger = store.ledger
        self._events = store.events
        self._is_offering = False
        self._is_closed = False

    def open(self) -> None:
        with suppress(FileExistsError):
            os.mkfifo(self._path, 0o600)
        self.offer_next_message()

    def close(self) -> None:
        self._is_closed = True
        if self._is_offering:  # unblock the thread in `_wait_for_reader`
            with suppress(OSError):
                os.close(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK))

    def advance_cursor(self, row_id: int) -> None:
        """Mark the messages up to and including `row_id` as read."""
        if row_id > self._ledger.get_output_cursor(self._workspace_path):
            self._ledger.set_output_cursor(self._workspace_path, row_id)

    def offer_next_message(self) -> None:
        """Start to wait for a reader, if a message is unread."""
        if self._is_offering or self._is_closed or not self._get_next_message():
            return
        self._is_offering = True
        # Only a blocking `open` can wait for a FIFO's reader, so this needs a thread.
        loop = gevent.get_hub().loop
        threading.Thread(target=self._wait_for_reader, args=[loop], daemon=True).start()

    def _get_next_message(self) -> HistoryMessage | None:
        cursor = self._ledger.get_output_cursor(self._workspace_path)
        return self._ledger.get_next_inbound(self._workspace_path, cursor)

    def _wait_for_reader(self, loop: Any) -> None:
        with suppress(OSError):
            fd = os.open(self._path, os.O_WRONLY)
            loop.run_callback_threadsafe(gevent.spawn, self._serve_reader, fd)

    def _serve_reader(self, fd: int) -> None:
        try:
            with suppress(OSError):  # the reader closed early, and the message stays unread
                self._write_next_message(fd)
        finally:
            os.close(fd)
            self._is_offering = False
            self.offer_next_message()

    def _write_next_message(self, fd: int) -> None:
        message = None if self._is_closed else self._get_next_message()
        if message is None:
            return
        # Replace the FIFO, or this reader could get the next message too, with no EOF between.
        temporary_path = f"{self._path}.next"
        os.mkfifo(temporary_path, 0o600)
        os.replace(temporary_path, self._path)
        make_nonblocking(fd)
        data = message.body + b"\n"
        while data:
            written_bytes = nb_write(fd, data)
            data = data[written_bytes:]
        self._events.retry_on_storage_error(partial(self.advance_cursor, message.row_id))


class Envelope(TypedDict):
    """A message in the onlyne daemon's JSON format."""

    channel_id: str
    conversation_id: str
    message_id: str
    direction: str
    sender_id: str
    sender_name: str
    text: str
    format: str
    attachments: list[object]
    delivery_state: str
    timestamp: str
    platform_metadata: dict[str, str]


class EmbeddedChannel:
    """The `Channel` that the scheduler serves itself, with the ledger as its history."""

    kind = "embedded"
    is_broadcast = False
    is_online = True
    needs_redelivery = False

    def __init__(self, workspace: Workspace, store: TaskStore, listener: ChannelListener) -> None:
        self.fifo_path = f"{workspace.directory}/{INPUT_FIFO_PATH}"
        self._workspace_path = workspace.path
        self._directory = workspace.directory
        self._socket_path = f"{workspace.directory}/{CHANNEL_SOCKET_PATH}"
        self._ledger = store.ledger
        self._events = store.events
        self._listener = listener
        self._output_fifo = OutputFifo(
            f"{workspace.directory}/{OUTPUT_FIFO_PATH}", workspace.path, store
        )
        self._server: RpcServer | None = None
        self._subscriber_pids: dict[ClientConnection, int] = {}
        self._agent_pids: dict[str, int] = {}  # by handle
        self._pending_deliveries: dict[str, Envelope] = {}  # the latest message to each handle
        self._event_sequence = count(1)

    def start(self) -> None:
        self._server = RpcServer(self._socket_path, self._handle_request)
        self._output_fifo.open()

    def check_health(self) -> None:
        if self._server:
            self._server.repair()

    def read_backlog(self) -> None:
        """Do nothing: a message is stored before its request is answered."""

    def publish(self, message: HistoryMessage) -> None:
        self._output_fifo.offer_next_message()
        if not has_header_marker(message.body):
            self._emit_message(_build_envelope(message), lambda _: True)

    def send_to_agent(self, handle: str, data: bytes, *, is_external: bool = False) -> None:
        agent_pid = self._agent_pids.get(handle)
        envelope = _build_envelope(self._build_transient_message(INBOUND, data))
        self._pending_deliveries[handle] = envelope
        if is_external and agent_pid and agent_pid not in self._subscriber_pids.values():
            # A script may signal from one process, and then subscribe from another or read `out`.
            self._events.retry_on_storage_error(partial(self._append_history, INBOUND, data))
            self._emit_message(envelope, lambda pid: pid not in self._agent_pids.values())
        else:
            self._emit_message(envelope, lambda pid: pid == agent_pid)

    def forget_agent(self, handle: str) -> None:
        self._agent_pids.pop(handle, None)
        self._pending_deliveries.pop(handle, None)

    def stop(self, *, permanently: bool) -> None:
        self._output_fifo.close()
        if self._server:
            self._server.close()

    # Messages

    def _emit_message(self, envelope: Envelope, is_recipient: Callable[[int], bool]) -> None:
        """Send the events of `envelope` to each subscriber whose pid satisfies `is_recipient`."""
        history_entry = {"channel_id": envelope["channel_id"], "message_id": envelope["message_id"]}
        for event_type, data in (
            ("history_appended", history_entry),
            (f"{envelope['direction']}_message", envelope),
        ):
            event = {
                "event": True,
                "type": event_type,
                "event_seq": next(self._event_sequence),
                "data": {"type": event_type, "data": data},
            }
            for connection, pid in list(self._subscriber_pids.items()):
                if is_recipient(pid):
                    connection.send(event)

    def _build_transient_message(self, direction: str, data: bytes) -> HistoryMessage:
        """Return a message with a unique id that is not stored in the history."""
        return HistoryMessage(time.time_ns(), self._workspace_path, direction, data, time.time())

    def _append_history(self, direction: str, data: bytes) -> HistoryMessage:
        """Store a message, and publish it after the commit."""
        with self._ledger.transaction():
            message = self._ledger.append_history(self._workspace_path, direction, data)
            self._ledger.after_commit(partial(self.publish, message))
        return message

    # Requests

    def _handle_request(self, connection: ClientConnection, line: bytes) -> dict[str, object]:
        request: Request = {}
        try:
            request = decode_request(line)
            data = self._dispatch_request(connection, request)
        except BadRequestError as error:
            return _build_error_response(request, "bad_json", str(error))
        except StorageError as error:
            return _build_error_response(request, "error", self._events.report_storage_error(error))
        except (SwarmError, OSError) as error:
            return _build_error_response(request, "error", str(error))
        return {"id": request.get("id"), "ok": True, "data": data}

    def _dispatch_request(self, connection: ClientConnection, request: Request) -> object:
        operation = _get_field(request, "op", "")
        channel_id = _get_field(request, "channel_id", "loopback")
        if channel_id != "loopback":
            raise SwarmError(
                f"channel_id must be 'loopback' on the embedded channel, not {channel_id[:80]!r}; "
                "enable that adapter in config.toml"
            )
        channels = [["loopback", "ready"]]
        match operation:
            case "ping":
                return {"pong": True}
            case "status":
                return {
                    "workspace": self._directory,
                    "socket": self._socket_path,
                    "channels": channels,
                }
            case "list_channels":
                return channels
            case "subscribe_events" | "unsubscribe_events":
                is_subscribed = operation == "subscribe_events"
                self._set_subscription(connection, is_subscribed=is_subscribed)
                return {"subscribed": is_subscribed}
            case "consume":
                return {"consumed": _get_field(request, "event_seq", 0)}
            case "loopback":
                return self._receive_message(INBOUND, request)
            case "send_message" | "reply_message":
                self._discard_completed_delivery(_get_field(request, "text", ""))
                return self._receive_message(OUTBOUND, request)
            case "fetch_channel_history" | "fetch_history" | "fetch_all_history":
                limit = _get_field(request, "limit", DEFAULT_HISTORY_LIMIT)
                return self._list_history(connection.pid, limit)
            case "mark_io_consumed":
                self._output_fifo.advance_cursor(_parse_row_id(request))
                return {"consumed": True}
            case _ if operation in AGENT_SIGNALS:
                return self._receive_signal(connection.pid, operation, request)
            case "shutdown":  # an agent's tool may send this while other hops need the channel
                return {"shutting_down": True}
        raise SwarmError(f"unknown op {operation[:80]!r}")

    def _set_subscription(self, connection: ClientConnection, *, is_subscribed: bool) -> None:
        connection.set_subscription(
            is_subscribed=is_subscribed, on_close=partial(self._handle_close, connection)
        )
        self._subscriber_pids.pop(connection, None)
        if is_subscribed:
            self._subscriber_pids[connection] = connection.pid

    def _handle_close(self, connection: ClientConnection) -> None:
        """Report a process's agents as disconnected if `connection` was its last subscription."""
        pid = self._subscriber_pids.pop(connection, None)
        if pid is None or pid in self._subscriber_pids.values():
            return
        for handle in self._list_handles(pid):
            self._listener.handle_disconnect(self._workspace_path, handle)

    def _list_handles(self, pid: int) -> list[str]:
        return [handle for handle, agent_pid in self._agent_pids.items() if agent_pid == pid]

    def _receive_message(self, direction: str, request: Request) -> Envelope:
        """Pass the request's text to the listener. Store it unless it is an inbound task."""
        data = _get_field(request, "text", "loopback activation").encode(errors="replace")
        with self._ledger.transaction():
            if direction == OUTBOUND:
                self._listener.handle_outbound(self._workspace_path, data)
                message = self._append_history(direction, data)
            elif self._listener.handle_inbound(self._workspace_path, data):
                message = self._build_transient_message(direction, data)
            else:
                message = self._append_history(direction, data)
        return _build_envelope(message, "plain" if request.get("raw_text") else "markdown")

    def _discard_completed_delivery(self, result_text: str) -> None:
        """Discard the delivery that `result_text` completes, or pi-onlyne would run it again.

        A result and its delivery have the same first two lines: the marker and the `task_id`.
        """
        first_lines = result_text.split("\n", 2)[:2]
        for handle, envelope in list(self._pending_deliveries.items()):
            if envelope["text"][:100].split("\n", 2)[:2] == first_lines:
                del self._pending_deliveries[handle]

    def _list_history(self, pid: int, limit: int) -> list[Envelope]:
        """Return the pending deliveries of the process `pid`, and then the stored messages."""
        limit = max(0, min(limit, MAX_HISTORY_LIMIT))
        messages = self._ledger.list_history(self._workspace_path, limit)
        handles = self._list_handles(pid)
        if handles:
            messages = [message for message in messages if not has_header_marker(message.body)]
        deliveries = [
            self._pending_deliveries[handle]
            for handle in handles
            if handle in self._pending_deliveries
        ]
        return [*deliveries, *map(_build_envelope, messages)][:limit]

    def _receive_signal(self, pid: int, operation: str, request: Request) -> dict[str, object]:
        body = _decode_signal(operation, request)
        handle = str(body.get("terminal_handle") or f"pid-{pid}")
        self._listener.handle_signal(
            self._workspace_path, operation, {**body, "terminal_handle": handle}
        )
        if operation in (AGENT_BUSY, AGENT_IDLE):
            return {"activity": operation, "body": body}
        if operation == AGENT_RECYCLED:
            return {"recycled": True, "body": body}
        self._register_agent(handle, pid)
        return {"ready": True, "body": body}

    def _register_agent(self, handle: str, pid: int) -> None:
        was_registered = handle in self._agent_pids
        self._agent_pids[handle] = pid
        if not was_registered and handle in self._pending_deliveries:
            # The message was sent before the agent reconnected, when its pid was unknown.
            envelope = self._pending_deliveries[handle]
            self._emit_message(envelope, lambda subscriber_pid: subscriber_pid == pid)


def _get_field[T](request: Request, name: str, default: T) -> T:
    """Return the field `name`, which must have the type of `default`, or `default` if null."""
    value: T | None = request.get(name)
    if value is None:
        return default
    if type(value) is not type(default):
        raise BadRequestError(
            f"{name} must be of type {type(default).__name__}, not {type(value).__name__}"
        )
    return value


def _decode_signal(operation: str, request: Request) -> dict[str, Any]:
    text = _get_field(request, "text", "")
    try:
        return decode_request(text.encode(errors="replace"))
    except BadRequestError:
        raise SwarmError(f"text in {operation} must be a JSON-encoded object") from None


def _parse_row_id(request: Request) -> int:
    """Return the history row of the request's `message_id`, or 0 if the message is not stored."""
    digits = _get_field(request, "message_id", "").removeprefix(_MESSAGE_ID_PREFIX)
    return int(digits) if digits.isdecimal() and len(digits) <= _MAX_ROW_ID_DIGITS else 0


def _build_error_response(request: Request, code: str, message: str) -> dict[str, object]:
    return {"id": request.get("id"), "ok": False, "error": {"code": code, "message": message}}


def _build_envelope(message: HistoryMessage, text_format: str = "markdown") -> Envelope:
    return {
        "channel_id": "loopback",
        "conversation_id": "self",
        "message_id": f"{_MESSAGE_ID_PREFIX}{message.row_id}",
        "direction": message.direction,
        "sender_id": "local",
        "sender_name": "Onlyne Loopback",
        "text": message.body.decode(errors="replace"),
        "format": text_format,
        "attachments": [],
        "delivery_state": "delivered",
        "timestamp": datetime.fromtimestamp(message.created_at, UTC).isoformat(),
        "platform_metadata": {"source": "loopback"},
    }
