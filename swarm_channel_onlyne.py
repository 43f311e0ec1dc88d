"""The `onlyne` channel, and the onlyne daemon that it supervises for each workspace.

The daemon's events can be lost, so they only trigger a read. Messages are read from the daemon's
database, from a cursor that is committed in the same transaction as their effects. No message is
lost or applied twice, whichever side restarts.
"""

import json
import os
import re
import sqlite3
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cache
from typing import Any, NamedTuple
lazy from urllib.parse import quote

import gevent
from gevent import socket
from gevent.event import Event
from gevent.lock import Semaphore

from swarm_channel import (
    AGENT_READY,
    AGENT_RECYCLED,
    AGENT_SIGNALS,
    OUTBOUND,
    ChannelListener,
    has_header_marker,
)
from swarm_config import has_external_adapter
from swarm_errors import StorageError, SwarmError, UnavailableError, compute_backoff, log
from swarm_ledger import DaemonCursor, HistoryMessage
from swarm_paths import CHANNEL_SOCKET_PATH, DAEMON_FIFO_PATH, read_tail
from swarm_process import Process, locate_program, run_command, spawn_process
from swarm_proto import MAX_HEADER_BYTES, HeaderError, Message, parse_message
from swarm_rpc import BadRequestError, decode_request, encode_json_line, use_socket_path
from swarm_store import TaskStore
from swarm_task import AlertKind
from swarm_text import format_single_line
from swarm_tree import Workspace

# The daemon

START_TIMEOUT_S = 20
STOP_TIMEOUT_S = 3
RESPONSE_TIMEOUT_S = 10
DATABASE_LOCK_TIMEOUT_S = 5

_SUPPORTED_VERSION = re.compile(r"\b0\.[56]\.\d+")
_VERSION_HINT = "install onlyne 0.5 or 0.6 (`cargo install --locked onlyne@0.5.2`)"
# The unary plus keeps SQLite from choosing an index on `channel_id` over the rowid range.
_SELECT_MESSAGES = """
    SELECT rowid, message_id, conversation_id, trim(direction, '"'),
        CAST(coalesce(text, '') AS BLOB)
    FROM messages WHERE rowid >= ? AND +channel_id = 'loopback' ORDER BY rowid LIMIT ?"""


class DaemonMessage(NamedTuple):
    """A loopback message in the daemon's database."""

    row_id: int
    message_id: str
    conversation_id: str
    direction: str
    text: bytes


def locate_daemon(env: Mapping[str, str]) -> str:
    """Return the path of the onlyne program. Raise `SwarmError` if missing or unsupported."""
    hint = f"set ONLYNE_BIN to its path, pass --channel embedded, or {_VERSION_HINT}"
    program = locate_program(env.get("ONLYNE_BIN") or "onlyne", env, hint)
    version = _read_version(program, tuple(env.items()))
    if not _SUPPORTED_VERSION.search(version):
        raise SwarmError(
            f"{program} ({version or 'unknown version'}) uses an unsupported protocol version; "
            f"{_VERSION_HINT}"
        )
    return program


@cache
def _read_version(program: str, env_items: tuple[tuple[str, str], ...]) -> str:
    return format_single_line(run_command([program, "--version"], dict(env_items)).stdout, 60)


class Daemon:
    """The process, socket and database of the onlyne daemon in a workspace's `directory`."""

    def __init__(self, directory: str, env: Mapping[str, str]) -> None:
        self._directory = directory
        self._env = env
        self._database_path = f"{directory}/.onlyne/state.db"
        self._process: Process | None = None  # stays None for an adopted daemon

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            use_socket_path(f"{self._directory}/{CHANNEL_SOCKET_PATH}", connection.connect)
        except OSError:
            connection.close()
            raise
        return connection

    def is_listening(self) -> bool:
        with suppress(OSError), self.connect():
            return True
        return False

    def send_request(self, operation: str, **fields: object) -> Any:
        """Return the response's data. Raise `UnavailableError` for an error or no response."""
        request = encode_json_line({"id": operation, "op": operation, **fields})
        try:
            with self.connect() as connection, connection.makefile("rb") as reader:
                connection.settimeout(RESPONSE_TIMEOUT_S)
                connection.sendall(request)
                line = reader.readline()
        except OSError as error:
            raise UnavailableError(
                f"the request {operation} to the daemon in {self._directory} failed: {error}"
            ) from None
        with suppress(ValueError, LookupError, TypeError):
            response = json.loads(line)
            if response["ok"]:
                return response["data"]
        raise UnavailableError(
            f"the daemon in {self._directory} rejected the request {operation}: "
            f"{format_single_line(repr(line))}"
        )

    def ensure_running(self) -> None:
        """Adopt the daemon that listens on the socket, or start one."""
        if not self.is_listening():
            self._start()
        self.check_protocol()

    def check_protocol(self) -> None:
        """Raise `SwarmError` unless the daemon responds to `ping` as a supported version does."""
        try:
            if self.send_request("ping") == {"pong": True}:
                return
        except UnavailableError:
            if not self.is_listening():
                raise
        raise SwarmError(
            f"the daemon in {self._directory} uses an unsupported protocol version, or is "
            f"unresponsive; stop it, and {_VERSION_HINT}"
        )

    def stop(self) -> None:
        """Request a shutdown. Then terminate the process, unless the daemon was adopted."""
        with suppress(UnavailableError), gevent.Timeout(STOP_TIMEOUT_S, False):
            self.send_request("shutdown")
            while self.is_listening():
                gevent.sleep(0.01)
        if self._process:
            self._process.terminate(grace_s=1)

    def get_database_fingerprint(self) -> tuple[int, int]:
        """Return a value that changes whenever the daemon writes to its database."""
        try:
            status = os.stat(self._database_path)
        except FileNotFoundError:
            return 0, 0
        return status.st_mtime_ns, status.st_size

    def read_messages(self, first_row_id: int, limit: int) -> list[DaemonMessage]:
        """Return up to `limit` messages from `first_row_id` on, or raise `StorageError`.

        This reads the database directly, because the daemon's history operation has no paging.
        """
        deadline = time.monotonic() + DATABASE_LOCK_TIMEOUT_S
        while os.path.exists(self._database_path):
            try:
                return self._select_messages(first_row_id, limit)
            except sqlite3.DatabaseError as error:
                if not _is_lock_error(error) or time.monotonic() > deadline:
                    raise StorageError(f"{self._database_path}: {error}") from error
            gevent.sleep(0.001)  # SQLite's own busy timeout would block every greenlet
        return []

    def _select_messages(self, first_row_id: int, limit: int) -> list[DaemonMessage]:
        # Writable, so that SQLite can roll back the transaction of a killed daemon.
        uri = f"file:{quote(os.fsencode(self._database_path))}?mode=rw"
        with closing(sqlite3.connect(uri, timeout=0, uri=True)) as database:
            if not database.execute("PRAGMA table_info(messages)").fetchall():
                return []  # the daemon has not created its schema yet
            rows = database.execute(_SELECT_MESSAGES, (first_row_id, limit))
            return list(map(DaemonMessage._make, rows))

    def _start(self) -> None:
        program = locate_daemon(self._env)
        if self._process:
            self._process.terminate(grace_s=0)
        stderr_path = f"{self._directory}/.onlyne/logs/daemon.stderr"
        os.makedirs(os.path.dirname(stderr_path), exist_ok=True)
        # A relative `--workspace` keeps the daemon's socket path short in a deep directory.
        script = 'cd "$1" && exec "$2" --workspace . run'
        argv = ["/bin/sh", "-c", script, "sh", self._directory, program]
        with open(stderr_path, "wb") as stderr_file:
            process = spawn_process(argv, self._env, (None, None, stderr_file.fileno()))
        self._process = process
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.is_listening():
            if process.exited.wait(0.005) or time.monotonic() > deadline:
                error_text = format_single_line(read_tail(stderr_path, 1000), 400)
                raise SwarmError(
                    f"the daemon in {self._directory} failed to start "
                    f"({error_text or 'no output on stderr'}); see {stderr_path}"
                )


def _is_lock_error(error: sqlite3.DatabaseError) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


# The channel

POLL_INTERVAL_S = 1.0
SUBSCRIBE_TIMEOUT_S = 5
RELAY_TIMEOUT_S = 4.0
INITIAL_RESTART_DELAY_S = 0.02
MAX_RESTART_DELAY_S = 5
STABLE_UPTIME_S = 5  # a daemon that ran for longer resets the restart backoff
BATCH_SIZE = 200
MAX_ROWS_AFTER_DELIVERY = 10  # pi-onlyne searches only the last 30 rows for its task

_SUBSCRIBE_REQUEST_ID = "swarm"
_HIGHEST_PRIORITY = 2**32 - 1
# The daemon's relay sleeps this long for each event and priority. A late `consume` is harmless.
_CONSUME_TIMEOUT_MS = 3
_SIGNAL_CONVERSATION_ID = "swarm-ready"


def needs_daemon(
    workspace: Workspace, channel_setting: str | None, fallback_config: bytes | None = None
) -> bool:
    """Return whether `workspace` uses the `onlyne` channel instead of the embedded one.

    A running daemon overrides `channel_setting`, because it already owns the workspace's socket.
    `fallback_config` is used instead of an invalid config.toml.
    """
    if channel_setting == "onlyne" or Daemon(workspace.directory, {}).is_listening():
        return True
    return channel_setting is None and has_external_adapter(workspace.directory, fallback_config)


class OnlyneChannel:
    """The `Channel` that an onlyne daemon serves.

    One greenlet keeps the daemon running and subscribed to. Another reads its database, and
    restarts it if its relay, which forwards events to subscribers, has stopped.
    """

    kind = "onlyne"
    is_broadcast = True

    def __init__(
        self,
        workspace: Workspace,
        store: TaskStore,
        listener: ChannelListener,
        env: Mapping[str, str],
    ) -> None:
        self.fifo_path = f"{workspace.directory}/{DAEMON_FIFO_PATH}"
        self._workspace_path = workspace.path
        self._ledger = store.ledger
        self._events = store.events
        self._listener = listener
        self._daemon = Daemon(workspace.directory, env)
        self._subscribed = Event()
        self._subscription_count = 0
        self._poll_requested = Event()
        self._backlog_lock = Semaphore()
        self._outbox: deque[bytes] = deque()
        self._relayed_message_ids: deque[str] = deque(maxlen=2048)
        self._event_received = Event()  # also set when the subscription ends
        self._last_event_at = 0.0
        self._event_expected_since: float | None = None
        self._rows_since_delivery = 0
        self._greenlets: list[gevent.Greenlet[[], object]] = []

    @property
    def is_online(self) -> bool:
        return self._subscribed.is_set()

    @property
    def needs_redelivery(self) -> bool:
        return self._rows_since_delivery > MAX_ROWS_AFTER_DELIVERY

    def start(self) -> None:
        try:
            self._daemon.ensure_running()
            self._events.retry_on_storage_error(self.read_backlog)
        finally:  # a scheduler that survives the error keeps retrying
            self._greenlets = [
                self._events.spawn(self._supervise_daemon),
                self._events.spawn(self._poll_database),
            ]
        # Subscribe before any agent does: the first subscriber's consume timeout applies to all.
        self._subscribed.wait(SUBSCRIBE_TIMEOUT_S)

    def check_health(self) -> None:
        """Do nothing: `_supervise_daemon` runs continuously."""

    def read_backlog(self) -> None:
        with self._backlog_lock:
            stored_cursor = self._ledger.get_daemon_cursor(self._workspace_path)
            # Tasks that were stored before any scheduler subscribed may have run long ago.
            is_first_read = stored_cursor is None
            cursor = stored_cursor or DaemonCursor(0, "")
            while messages := self._read_messages_after(cursor):
                cursor = DaemonCursor(messages[-1].row_id, messages[-1].message_id)
                with self._ledger.transaction():
                    for message in messages:
                        self._dispatch_message(message, outcomes_only=is_first_read)
                    if not is_first_read:
                        self._ledger.set_daemon_cursor(self._workspace_path, cursor)
                self._rows_since_delivery += len(messages)
                if time.monotonic() - self._last_event_at > POLL_INTERVAL_S / 2:
                    self._start_event_timeout()  # the relay has not announced these messages
                if len(messages) < BATCH_SIZE - 1:  # a full batch includes the cursor's row
                    break
            if is_first_read:
                self._ledger.set_daemon_cursor(self._workspace_path, cursor)

    def publish(self, message: HistoryMessage) -> None:
        if not has_header_marker(message.body):
            self._outbox.append(message.body)
            self._poll_requested.set()

    def send_to_agent(self, handle: str, data: bytes, *, is_external: bool = False) -> None:
        """Broadcast `data`, and wait until it is relayed or the subscription ends.

        By then the relay has also forwarded every control message that was meant for earlier hops.
        """
        if not self.is_online:
            raise UnavailableError(f"the daemon of workspace {self._workspace_path} is offline")
        self._start_event_timeout()  # before the request, in case the daemon hangs
        self._rows_since_delivery = 0
        subscription_count = self._subscription_count
        message_id = self._send_loopback(data)
        while (
            self.is_online
            and self._subscription_count == subscription_count
            and message_id not in self._relayed_message_ids
        ):
            self._start_event_timeout()
            self._event_received.clear()
            self._event_received.wait()

    def forget_agent(self, handle: str) -> None:
        """Do nothing: this channel keeps no state for an agent."""

    def stop(self, *, permanently: bool) -> None:
        gevent.killall(self._greenlets)
        self._flush_outbox()
        was_started = bool(self._greenlets)
        if permanently and was_started:
            self._daemon.stop()

    def _send_loopback(self, data: bytes) -> str:
        """Send `data` as an inbound message, and return its message id."""
        text = data.decode(errors="replace")
        envelope = self._daemon.send_request("loopback", text=text, raw_text=True)
        return str(envelope["message_id"])

    def _flush_outbox(self) -> None:
        with suppress(UnavailableError):
            while self._outbox:
                self._send_loopback(self._outbox[0])
                self._outbox.popleft()

    # The subscription

    def _supervise_daemon(self) -> None:
        retry_index = 0
        while True:
            started_at = time.monotonic()
            try:
                self._daemon.ensure_running()
                self._receive_events()
            except (SwarmError, OSError, ValueError) as error:
                self._set_offline(AlertKind.DAEMON_DOWN, f"is offline: {error}")
            else:
                self._set_offline(AlertKind.DAEMON, "exited; restarting it")
            if time.monotonic() - started_at > STABLE_UPTIME_S:
                retry_index = 0
            delay_s = compute_backoff(
                retry_index, initial_s=INITIAL_RESTART_DELAY_S, max_s=MAX_RESTART_DELAY_S
            )
            gevent.sleep(delay_s)
            retry_index += 1

    def _receive_events(self) -> None:
        """Subscribe, and handle events until the daemon closes the connection."""
        request = {
            "id": _SUBSCRIBE_REQUEST_ID,
            "op": "subscribe_events",
            "priority": _HIGHEST_PRIORITY,
            "consume_timeout_ms": _CONSUME_TIMEOUT_MS,
        }
        with self._daemon.connect() as connection, connection.makefile("rb") as reader:
            connection.sendall(encode_json_line(request))
            for record in map(decode_request, reader):
                if record.get("event"):
                    self._handle_event(record, connection)
                elif record.get("id") == _SUBSCRIBE_REQUEST_ID:
                    self._set_online()

    def _set_online(self) -> None:
        self._event_expected_since = None
        self._subscription_count += 1
        self._subscribed.set()
        self._poll_requested.set()
        self._events.clear_alerts(AlertKind.DAEMON_DOWN, self._workspace_path)
        self._events.emit("daemon_changed", workspace=self._workspace_path, online=True)

    def _set_offline(self, alert_kind: AlertKind, problem: str) -> None:
        self._subscribed.clear()
        self._event_received.set()
        self._raise_alert(alert_kind, problem)
        self._events.emit("daemon_changed", workspace=self._workspace_path, online=False)

    def _raise_alert(self, kind: AlertKind, problem: str) -> None:
        path = self._workspace_path
        self._events.raise_alert(kind, path, f"the daemon of workspace {path} {problem}")

    def _handle_event(self, event: dict[str, Any], connection: socket.socket) -> None:
        event_type = event.get("type")
        data = event.get("data", {}).get("data") or {}
        if _is_for_scheduler_only(event_type, data):
            request = {"id": "c", "op": "consume", "event_seq": event["event_seq"]}
            connection.sendall(encode_json_line(request))
        if event_type == "inbound_message":
            self._relayed_message_ids.append(data.get("message_id", ""))
        self._last_event_at = time.monotonic()
        self._event_expected_since = None
        self._event_received.set()
        if event_type != "history_appended":
            self._poll_requested.set()

    def _start_event_timeout(self) -> None:
        """Start the relay timeout, unless it is already running."""
        if self._event_expected_since is None:
            self._event_expected_since = time.monotonic()

    # The database

    def _poll_database(self) -> None:
        """Read new messages after each event, and periodically: a burst can stop the relay."""
        read_version = None
        while True:
            is_requested = self._poll_requested.wait(POLL_INTERVAL_S)
            self._poll_requested.clear()
            self._flush_outbox()
            version = self._daemon.get_database_fingerprint()
            if is_requested or version != read_version:
                read_version = version
                self._events.retry_on_storage_error(self.read_backlog)
            if self.is_online and self._is_event_overdue() and not self._probe_relay():
                self._raise_alert(AlertKind.RELAY, "stopped relaying events; restarting it")
                self._daemon.stop()

    def _is_event_overdue(self) -> bool:
        expected_since = self._event_expected_since
        return expected_since is not None and time.monotonic() - expected_since > RELAY_TIMEOUT_S

    def _probe_relay(self) -> bool:
        """Return whether the relay forwards events.

        `start_adapter` serves as the probe, because it publishes a warning and stores nothing.
        """
        self._event_received.clear()
        with suppress(UnavailableError), gevent.Timeout(RELAY_TIMEOUT_S / 2, False):
            self._daemon.send_request("start_adapter", channel_id="loopback")
        return bool(self._event_received.wait(RELAY_TIMEOUT_S / 2))

    def _read_messages_after(self, cursor: DaemonCursor) -> list[DaemonMessage]:
        """Return the next batch after `cursor`, whose `row_id` is 0 before the first message."""
        messages = self._daemon.read_messages(cursor.row_id, BATCH_SIZE)
        if messages and messages[0].message_id == cursor.message_id:
            return messages[1:]
        if cursor.row_id == 0:
            return messages
        return self._daemon.read_messages(0, BATCH_SIZE)  # the database was recreated

    def _dispatch_message(self, message: DaemonMessage, *, outcomes_only: bool) -> None:
        """Pass `message` to the listener; with `outcomes_only`, only if it can end a task."""
        if message.direction == OUTBOUND:
            self._listener.handle_outbound(self._workspace_path, message.text)
        elif message.conversation_id == _SIGNAL_CONVERSATION_ID:
            self._dispatch_signal(message.text, outcomes_only=outcomes_only)
        elif not outcomes_only:
            self._listener.handle_inbound(self._workspace_path, message.text)

    def _dispatch_signal(self, text: bytes, *, outcomes_only: bool) -> None:
        """Pass the listener the signal that the daemon stored as `OPERATION JSON`."""
        operation, _, body_text = text.decode(errors="replace").partition(" ")
        if operation not in ((AGENT_RECYCLED,) if outcomes_only else AGENT_SIGNALS):
            return
        try:
            body = decode_request(body_text.encode())
        except BadRequestError as error:
            log.warning("ignored %s in workspace %s: %s", operation, self._workspace_path, error)
            return
        self._listener.handle_signal(self._workspace_path, operation, body)


def _is_for_scheduler_only(event_type: str | None, data: dict[str, Any]) -> bool:
    """Return whether an event is a new task, a result or a signal, which agents must not receive.

    Deliveries, control messages and ordinary messages are relayed to the other subscribers.
    """
    if event_type == "workspace_state_changed":
        return str(data.get("message")).startswith((AGENT_READY, AGENT_RECYCLED))
    is_message = event_type in ("inbound_message", "outbound_message")
    if not is_message or data.get("channel_id") != "loopback":
        return False
    prefix = str(data.get("text"))[: 2 * MAX_HEADER_BYTES]
    try:
        message = parse_message(prefix.encode(errors="replace"))
    except HeaderError:
        return False
    return isinstance(message, Message) and not message.delivery
