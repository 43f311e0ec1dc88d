"""The workspaces of a running scheduler: their FIFO readers, message routing and enabled state.

`InputFifo` splits a workspace's FIFO into messages. `MessageRouter` turns those messages, and the
ones from the workspace's channel, into task transitions. `WorkspaceRegistry` keeps one
`ActiveWorkspace` for each workspace in the tree.
"""

import fcntl
import os
import selectors
import stat
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from socket import send_fds, socket, socketpair
from typing import TYPE_CHECKING, Any

import gevent
from gevent.event import Event
from gevent.lock import RLock

from swarm_agents import Agent, resolve_agent
from swarm_channel import (
    AGENT_BUSY,
    AGENT_IDLE,
    AGENT_READY,
    AGENT_RECYCLED,
    INBOUND,
    Channel,
    EmbeddedChannel,
)
from swarm_channel_onlyne import OnlyneChannel, needs_daemon
from swarm_config import Settings, is_enabled, is_valid_config, load_terminal_class, set_enabled
from swarm_errors import StorageError, SwarmError, UnavailableError, convert_storage_errors, log
from swarm_events import EventBus
from swarm_paths import (
    CONFIG_PATH,
    ROOT_WORKSPACE,
    FileId,
    Root,
    generate_id,
    get_file_id,
    normalize_workspace_path,
    read_file,
)
from swarm_process import InheritedEnvironment, locate_package_file, spawn_process
from swarm_proto import (
    ALL_TASKS,
    ControlMessage,
    HeaderError,
    Message,
    MessageSplitter,
    format_control,
    has_stray_header,
    parse_message,
)
from swarm_rpc import MAX_PAYLOAD_BYTES
from swarm_runner import (
    JOURNAL_COMPLETE,
    JOURNAL_HEADER_BYTES,
    JOURNAL_NAME,
    JOURNAL_OPEN,
    JOURNAL_STATE_FIELD,
    JOURNAL_STORED_FIELD,
    count_unread_bytes,
    open_journal,
)
from swarm_store import TaskStore
from swarm_task import (
    CANCELLED,
    DONE,
    LLM,
    ORCHESTRATOR,
    RUNNING,
    AlertKind,
    FailureKind,
    Outcome,
    Task,
    make_failure,
)
from swarm_text import decode_text, format_short_id, replace_surrogates
from swarm_tree import (
    ChangeTracker,
    SyncReport,
    TemplateWatcher,
    Tree,
    Workspace,
    link_fifo,
    protect_from_git_clean,
    sync_workspaces,
)

if TYPE_CHECKING:
    from swarm_hop import Hop
    from swarm_terminal import Terminal

READ_SIZE_BYTES = 2**16
MAX_READS_PER_CALL = 17  # 17 * READ_SIZE_BYTES exceeds the largest pipe capacity, 1 MiB
# A reader greenlet is slow to start, but an idle one occupies over 16 KB.
READER_IDLE_TIMEOUT_S = 1
_READ_EVENT = 1  # the event mask of a gevent I/O watcher
_MAX_JOURNAL_BYTES = 4 * MAX_PAYLOAD_BYTES
_JOURNAL_RESET_BYTES = 2**20
_REOPEN_DELAY_S = 0.001
_GUARD_TIMEOUT_S = 10
_GUARD_POLL_INTERVAL_S = 0.005

_FAILURE_PREFIX = "> hop-failed:"
_HOP_HANDLE_PREFIXES = ("local-", "swarm-hop-")
_STUB_HANDLE_PREFIX = "stub-"
_DELETED_TEMPLATE_SUBJECT = "deleted"
_MAX_SIGNAL_FIELD_CHARS = 4096
_MAX_RELOAD_SLICE_S = 0.02

_get_terminal_class = cache(load_terminal_class)  # admission calls this for every task


# FIFO readers


class FifoRegistry:
    """All open input FIFOs, so that one call can read what was written to any of them."""

    def __init__(self, events: EventBus) -> None:
        self.events = events
        self.selector = selectors.DefaultSelector()
        self.buffering_fifos: set[InputFifo] = set()  # these hold data that is not yet stored
        self._guard_socket: socket | None = None
        self._root_path = ""

    def start_guard(self, root: Root, env: Mapping[str, str]) -> None:
        """Start the process that saves unread bytes if this one is killed: see `guard_fifos`.

        Call this before a FIFO is opened. It waits until the previous scheduler's guard has written
        its journals, which that guard signals by releasing the lock on `root.state_directory`.
        """
        self._root_path = root.path
        argv = [sys.executable, "-ISB", locate_package_file("swarm_runner.py"), "fifos"]
        self._guard_socket, guard_end = socketpair()
        self._guard_socket.settimeout(_GUARD_TIMEOUT_S)
        with guard_end:
            spawn_process(argv, env, (guard_end.fileno(), None, None))
        lock_fd = os.open(root.state_directory, os.O_RDONLY)
        try:
            _wait_for_lock(lock_fd)
            self.set_guarded_fd("", lock_fd)
        finally:
            os.close(lock_fd)

    def set_guarded_fd(self, fifo_path: str, fd: int | None) -> None:
        """Make the guard hold a duplicate of `fd` for `fifo_path`, or no descriptor if it is None."""
        if self._guard_socket is None:
            return
        # The guard's working directory is the root, so a relative path follows a move.
        path = os.fsencode(fifo_path.removeprefix(f"{self._root_path}/"))
        request = len(path).to_bytes(4) + path
        try:
            if fd is None:
                self._guard_socket.sendall(request)
            else:
                send_fds(self._guard_socket, [request], [fd])
        except OSError as error:
            log.warning("a kill of this scheduler may lose unread FIFO messages: %s", error)

    def stop_guard(self) -> None:
        """Let the guard save what was written after the last read, and exit."""
        if self._guard_socket:
            self._guard_socket.close()
            self._guard_socket = None

    def drain(self, sender_task_id: str) -> None:
        """Store every message from `sender_task_id`, even if another writer has the FIFO open."""
        for key, _ in self.selector.select(0):
            key.data.read_available()
        for fifo in list(self.buffering_fifos):
            fifo.finish_message_from(sender_task_id)


def _wait_for_lock(fd: int) -> None:
    """Lock `fd`. Return without the lock after `_GUARD_TIMEOUT_S`, or if locks are unsupported."""
    deadline = time.monotonic() + _GUARD_TIMEOUT_S
    with suppress(OSError):
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(_GUARD_POLL_INTERVAL_S)


class FifoJournal:
    """Keeps the bytes that were read from a FIFO in a file, until they are in the ledger.

    The file exists only while the FIFO is in use. If it cannot be written, reading continues.
    """

    def __init__(self, fifo_path: str) -> None:
        self._path = f"{os.path.dirname(fifo_path)}/{JOURNAL_NAME}"
        self._fd: int | None = None
        self._size_bytes = 0
        self._has_gap = False  # the beginning of the unstored bytes is only in memory

    def load(self) -> tuple[bytes, bytes]:
        """Return the bytes that an earlier scheduler did not store, and the journal's state."""
        with suppress(OSError):
            if os.path.exists(self._path):
                fd = self._open_file()
                header = os.pread(fd, JOURNAL_HEADER_BYTES, 0)
                offset = JOURNAL_HEADER_BYTES + int.from_bytes(header[JOURNAL_STORED_FIELD])
                if 0 < self._size_bytes - offset <= _MAX_JOURNAL_BYTES:
                    data = os.pread(fd, self._size_bytes - offset, offset)
                    return data, header[JOURNAL_STATE_FIELD]
                self.delete_file()
        return b"", JOURNAL_COMPLETE

    def read_fifo(self, fifo_fd: int) -> bytes:
        """Like `os.read`, but the returned bytes are in the journal too."""
        fd = self._fd
        if fd is None and not self._has_gap and count_unread_bytes(fifo_fd):
            with suppress(OSError):
                fd = self._open_file()
        if fd is not None and sys.platform == "linux" and hasattr(os, "splice"):
            offset = self._size_bytes
            try:  # one system call, so a kill leaves each byte in the FIFO or in the journal
                size_bytes = os.splice(
                    fifo_fd, fd, READ_SIZE_BYTES, offset_dst=offset, flags=os.SPLICE_F_NONBLOCK
                )
            except BlockingIOError:
                raise
            except OSError:
                pass  # the filesystem is full, or does not support this call
            else:
                self._size_bytes += size_bytes
                return os.pread(fd, size_bytes, offset) if size_bytes else b""
        data = os.read(fifo_fd, READ_SIZE_BYTES)
        if data and not self._has_gap and not self._try_append(data):
            self._abandon_message()
        return data

    def mark_stored(self, unstored_bytes: int, *, has_new_message: bool) -> None:
        """Record that only the last `unstored_bytes` are not in the ledger."""
        self._has_gap &= unstored_bytes > 0
        if self._fd is None:
            return
        if not unstored_bytes and self._size_bytes > _JOURNAL_RESET_BYTES:
            self.delete_file()
        elif self._size_bytes > _MAX_JOURNAL_BYTES:
            self._abandon_message()
        elif has_new_message:
            stored_bytes = self._size_bytes - JOURNAL_HEADER_BYTES - unstored_bytes
            with suppress(OSError):  # a repeated task is dropped by its id
                fields = max(stored_bytes, 0).to_bytes(8) + JOURNAL_OPEN
                os.pwrite(self._fd, fields, JOURNAL_STORED_FIELD.start)

    def delete_file(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                os.unlink(self._path)
            self.close()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _open_file(self) -> int:
        self._fd = open_journal(self._path)
        self._size_bytes = os.fstat(self._fd).st_size
        return self._fd

    def _try_append(self, data: bytes) -> bool:
        with suppress(OSError):
            fd = self._open_file() if self._fd is None else self._fd
            written_bytes = os.pwrite(fd, data, self._size_bytes)
            self._size_bytes += written_bytes
            return written_bytes == len(data)
        return False

    def _abandon_message(self) -> None:
        """Write no journal until every byte that was read is stored."""
        self.delete_file()
        self._has_gap = True


class InputFifo:
    """Reads one FIFO and passes complete messages to `store_messages`.

    A reader greenlet exists only while the FIFO is in use. If `store_messages` raises
    `StorageError`, the same messages are passed again on the next read.
    """

    def __init__(
        self, path: str, registry: FifoRegistry, store_messages: Callable[[list[bytes]], None]
    ) -> None:
        self._path = path
        self._registry = registry
        self._events = registry.events
        self._store_messages = store_messages
        self._splitter = MessageSplitter()
        self._journal = FifoJournal(path)
        self._file_id: FileId | None = None  # of the open FIFO
        self._pending_messages: list[bytes] = []
        self._readable = Event()
        self._fd = -1
        self._is_at_eof = False
        self._is_closing = False
        self._reader: gevent.Greenlet[[], object] | None = None
        self._reopen()

    def replay_journal(self, store_truncated_message: Callable[[bytes], None]) -> None:
        """Queue the messages that a killed scheduler did not store. Call this before any read.

        A last message whose writer did not close the FIFO is treated as in `close`.
        """
        data, state = self._journal.load()
        if not data:
            return
        splitter = MessageSplitter()
        messages = []
        for offset in range(0, len(data), READ_SIZE_BYTES):
            messages += splitter.feed(data[offset : offset + READ_SIZE_BYTES])
        messages += splitter.finish()
        if state == JOURNAL_OPEN and data.endswith(b"\n"):
            self._report_unterminated_task(messages[-1])
        elif state != JOURNAL_COMPLETE:
            with suppress(StorageError):
                store_truncated_message(messages[-1])
            messages[-1] = b""  # no message, but storing it marks the journal as stored
        self._pending_messages += messages
        self._registry.buffering_fifos.add(self)
        self._start_reader()

    def close(
        self, store_truncated_message: Callable[[bytes], None], *, is_removed: bool = False
    ) -> None:
        """Store the remaining messages and close the FIFO.

        If a writer still has the FIFO open, the last message may be incomplete. Unless it ends
        with a newline, it is passed to `store_truncated_message` instead. Unless the workspace
        `is_removed`, the guard saves a message that is written during this call.
        """
        self._is_closing = True
        if self._reader:
            self._reader.kill()
        try:
            self.read_available()
            self._pending_messages += self._splitter.finish()
            if self._pending_messages and not self._pending_messages[-1].endswith(b"\n"):
                store_truncated_message(self._pending_messages.pop())
            elif self._pending_messages:
                self._report_unterminated_task(self._pending_messages[-1])
            self._dispatch_messages()
            self._journal.delete_file()
        finally:
            if is_removed or not self._is_at_eof:
                self._registry.set_guarded_fd(self._path, None)
            self._journal.close()
            self._close_descriptor()
            self._registry.buffering_fifos.discard(self)

    def repair(self) -> bool:
        """Recreate the FIFO if it was deleted or replaced, and return whether it was."""
        if get_file_id(self._path) == self._file_id:
            return False
        self.read_available()
        self._reopen()
        self.read_available()
        return True

    def read_available(self) -> None:
        """Read the buffered bytes and store the complete messages, without yielding."""
        self._dispatch_messages()
        self._is_at_eof = False
        for _ in range(MAX_READS_PER_CALL):
            try:
                data = self._journal.read_fifo(self._fd)
            except BlockingIOError:
                break
            if not data:
                self._pending_messages += self._splitter.finish()
                self._is_at_eof = True
                break
            self._pending_messages += self._splitter.feed(data)
        self._dispatch_messages()

    def finish_message_from(self, sender_task_id: str) -> None:
        """Treat the unterminated message as complete if `sender_task_id` is its parent."""
        if self._splitter.has_undecided_text(sender_task_id.encode()):
            self._pending_messages += self._splitter.split_undecided()
        with suppress(HeaderError):
            message = parse_message(self._splitter.unterminated_prefix)
            if isinstance(message, Message) and message.parent == sender_task_id:
                self._pending_messages += self._splitter.finish()
        self._dispatch_messages()

    def _report_unterminated_task(self, data: bytes) -> None:
        """Raise an alert if `data`, whose writer did not close the FIFO, is a task's message."""
        with suppress(HeaderError):
            if isinstance(message := parse_message(data), Message):
                short_id = format_short_id(message.task_id)
                self._events.raise_alert(
                    AlertKind.BAD_HEADER,
                    short_id,
                    f"the payload of {short_id} may be incomplete: its writer still had the FIFO "
                    f"open when the scheduler exited; see `show {short_id}`",
                )

    def _dispatch_messages(self) -> None:
        self._registry.buffering_fifos.add(self)  # first, because storing may raise
        has_new_message = bool(self._pending_messages)
        if has_new_message:
            self._store_messages(self._pending_messages)
            self._pending_messages = []
        self._journal.mark_stored(self._splitter.buffered_bytes, has_new_message=has_new_message)
        if not self._splitter.buffered_bytes:
            self._registry.buffering_fifos.discard(self)

    def _read_until_idle(self) -> None:
        while self._wait_for_data():
            self._readable.clear()
            self._events.retry_on_storage_error(self.read_available)
            if self._is_at_eof:
                gevent.sleep(_REOPEN_DELAY_S)  # lets the hops of the new tasks start first
            if self._is_at_eof:  # a drain during the sleep may have found a new writer
                self._events.retry_on_storage_error(self._reopen_after_eof)
            self._watcher.start(self._handle_readable)
        if not self._splitter.buffered_bytes:
            self._journal.delete_file()

    def _wait_for_data(self) -> bool:
        """Return False if the FIFO stays idle for `READER_IDLE_TIMEOUT_S`."""
        if self._readable.wait(READER_IDLE_TIMEOUT_S) or self._readable.is_set():
            return True
        # A writer that keeps the FIFO open has finished its write, and left a code fence open.
        self._pending_messages += self._splitter.split_undecided()
        return bool(self._pending_messages)

    def _handle_readable(self) -> None:
        self._watcher.stop()
        self._start_reader()

    def _start_reader(self) -> None:
        self._readable.set()
        if not (self._reader or self._is_closing):  # a finished greenlet is falsy too
            self._reader = self._events.spawn(self._read_until_idle)

    def _reopen_after_eof(self) -> None:
        """Reopen the FIFO, because a descriptor at EOF polls as readable forever."""
        # The FIFO buffers tasks, so a full disk or descriptor table is retried, and is not fatal.
        with convert_storage_errors():
            self._reopen()

    def _reopen(self) -> None:
        """Open a new descriptor before closing the old one, so that no written bytes are lost."""
        self._ensure_fifo_exists()
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        if (file_id := get_file_id(fd)) != self._file_id:
            self._file_id = file_id
            self._registry.set_guarded_fd(self._path, fd)
        if self._fd >= 0:
            self._close_descriptor()
        self._fd = fd
        self._is_at_eof = False
        self._registry.selector.register(fd, selectors.EVENT_READ, self)
        self._watcher = gevent.get_hub().loop.io(fd, _READ_EVENT)
        self._watcher.start(self._handle_readable)
        if self._pending_messages:
            self._start_reader()

    def _close_descriptor(self) -> None:
        self._watcher.close()
        self._registry.selector.unregister(self._fd)
        os.close(self._fd)

    def _ensure_fifo_exists(self) -> None:
        with suppress(FileNotFoundError):
            if stat.S_ISFIFO(os.stat(self._path).st_mode):
                return
            # While the FIFO was missing, a sender's `>` wrote its message to a regular file.
            splitter = MessageSplitter()
            self._pending_messages += splitter.feed(read_file(self._path) or b"")
            self._pending_messages += splitter.finish()
            os.unlink(self._path)
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        os.mkfifo(self._path, 0o600)


# Active workspaces


@dataclass(slots=True)
class ActiveWorkspace:
    """A workspace, with the state that a running scheduler keeps for it."""

    workspace: Workspace
    agent: Agent
    terminal_name: str
    is_enabled: bool
    channel: Channel
    fifo: InputFifo
    active_task_ids: set[str] = field(default_factory=set)  # the tasks that have a hop
    # The handle of each external agent that has no task, and the monotonic time it became ready.
    idle_agents: dict[str, float] = field(default_factory=dict)
    # By task id, the monotonic time at which a hop's agent ended a turn without a result.
    idle_hops: dict[str, float] = field(default_factory=dict)
    overlong_task_ids: set[str] = field(default_factory=set)  # each has an alert

    @property
    def terminal_class(self) -> type[Terminal]:
        return _get_terminal_class(self.terminal_name)

    @property
    def is_remote(self) -> bool:
        return self.terminal_class.is_remote

    @property
    def uses_channel(self) -> bool:
        """Whether a hop's task is delivered, and its result returned, through the channel."""
        return self.agent.uses_channel or not self.terminal_class.starts_agent

    @property
    def toggle_state(self) -> str:
        """`on`, `off`, or `draining` while a disabled workspace has running hops."""
        if self.is_enabled:
            return "on"
        return "draining" if self.active_task_ids else "off"

    def get_provider(self, job_kind: str) -> str:
        """Return the name under which a provider error holds tasks of `job_kind` ("" if no job).

        The name includes the model's provider, because one agent may use several.
        """
        if job_kind:
            return LLM if job_kind == ORCHESTRATOR else job_kind
        provider = self.workspace.config.model.provider
        return f"{self.agent.name} ({provider})" if provider else self.agent.name

    def reconfigure(self, workspace: Workspace, agent: Agent, terminal_name: str) -> None:
        """Apply a reloaded template. The channel and the FIFO stay open."""
        self.workspace = workspace
        self.agent = agent
        self.terminal_name = terminal_name


# Message routing


class MessageRouter:
    """Applies the messages and signals from FIFOs and channels. Implements `ChannelListener`."""

    def __init__(
        self, store: TaskStore, workspaces: Mapping[str, ActiveWorkspace], hops: Mapping[str, Hop]
    ) -> None:
        self._store = store
        self._ledger = store.ledger
        self._workspaces = workspaces
        self._hops = hops

    def route_fifo_messages(self, workspace_path: str, messages: list[bytes]) -> None:
        """Apply `messages` in one transaction, and publish the ordinary ones on the channel."""
        with self._ledger.transaction():
            for data in messages:
                if has_stray_header(data):
                    self._raise_header_alert(
                        workspace_path,
                        f"a message to {workspace_path} contains a second header that is "
                        "malformed or follows an unclosed code fence; if that is a separate "
                        "message, resend it",
                    )
                if data.strip() and not self.handle_inbound(workspace_path, data):
                    message = self._ledger.append_history(workspace_path, INBOUND, data)
                    channel = self._workspaces[workspace_path].channel
                    self._ledger.after_commit(partial(channel.publish, message))

    def store_truncated_message(self, workspace_path: str, data: bytes) -> None:
        """Append `data` to the history and raise an alert, without creating a task."""
        self._ledger.append_history(workspace_path, INBOUND, data)
        self._raise_header_alert(
            workspace_path,
            f"a message to {workspace_path} started no task: it was incomplete when the FIFO "
            "was closed",
        )

    def handle_inbound(self, workspace_path: str, data: bytes) -> bool:
        """Create a task or apply a control message. Return False if `data` is neither."""
        try:
            message = parse_message(data)
            if isinstance(message, ControlMessage):
                self._apply_control_message(workspace_path, message)
            elif message:
                self._create_task(workspace_path, message)
        except (HeaderError, SwarmError) as error:
            self._raise_header_alert(
                workspace_path, f"a message to {workspace_path} started no task: {error}"
            )
            return False
        return message is not None

    def handle_outbound(self, workspace_path: str, data: bytes) -> bool:
        """End the running task that `data` names. Return False if `data` has no task header."""
        try:
            message = parse_message(data)
        except HeaderError as error:
            self._raise_header_alert(
                workspace_path, f"an outbound message from {workspace_path} ended no task: {error}"
            )
            return False
        if not isinstance(message, Message):
            return False
        if task := self._find_running_task(workspace_path, message.task_id):
            self._apply_result(task, decode_text(message.payload))
        return True

    def handle_signal(self, workspace_path: str, operation: str, body: dict[str, Any]) -> None:
        """Apply an agent's signal. `operation` is one of `AGENT_SIGNALS`."""
        active = self._workspaces.get(workspace_path)
        if not active:
            return
        handle = _get_signal_field(body, "terminal_handle")
        task_id = _get_signal_field(body, "task_id")
        if operation in (AGENT_BUSY, AGENT_IDLE):
            _record_activity(active, task_id, is_idle=operation == AGENT_IDLE)
            return
        hops = [self._hops[hop_task_id] for hop_task_id in active.active_task_ids]
        if operation == AGENT_READY:
            hops = [hop for hop in hops if not self._release_reused_agent(hop, handle)]
        owner = next((hop for hop in hops if hop.matches_handle(handle)), None)
        if operation == AGENT_RECYCLED:
            active.idle_agents.pop(handle, None)
            self._handle_recycled(workspace_path, owner, task_id, _get_signal_field(body, "reason"))
        elif owner:
            owner.register_agent(handle)
        elif not handle.startswith(_HOP_HANDLE_PREFIXES):  # else a late signal from an ended hop
            active.idle_agents[handle] = time.monotonic()
            for hop in hops:
                hop.wakeup.set()

    def _release_reused_agent(self, hop: Hop, handle: str) -> bool:
        """Detach the external agent `handle` from `hop` if it has completed that task.

        The agent has signalled ready again, so `hop` must neither recycle nor forget it.
        """
        session = hop.channel_session
        if not (session and session.is_external and session.ready_handle == handle):
            return False
        task = self._ledger.get_task(hop.task.task_id)  # this transaction may have ended it
        if not (task and task.has_ended and task.terminal_address):
            return False
        self._store.update_terminal_address(task, replace(task.terminal_address, ready_handle=None))
        session.channel.forget_agent(handle)
        session.acknowledged.set()
        return True

    def handle_disconnect(self, workspace_path: str, handle: str) -> None:
        """Forget the agent `handle` if it is idle, so that it is not given the next task."""
        active = self._workspaces.get(workspace_path)
        if active and handle in active.idle_agents:
            del active.idle_agents[handle]
            active.channel.forget_agent(handle)

    def check_agents(self, active: ActiveWorkspace, ready_timeout_s: float) -> None:
        """Apply the `timeouts` of `active`, and recycle its idle agents. Call this periodically."""
        self._fail_idle_hops(active)
        self._report_overlong_hops(active)
        self._recycle_idle_agents(active, ready_timeout_s)

    def _fail_idle_hops(self, active: ActiveWorkspace) -> None:
        timeout_s = active.workspace.config.timeouts.idle_secs
        for task_id, idle_since in list(active.idle_hops.items()):
            hop = self._hops.get(task_id)
            if hop is None or hop.task.state != RUNNING:
                del active.idle_hops[task_id]
            elif timeout_s and time.monotonic() - idle_since > timeout_s:
                failure = make_failure(
                    f"timeouts.idle_secs ({timeout_s:g} s)", FailureKind.TIMED_OUT
                )
                with suppress(StorageError):  # the next call repeats this
                    self._store.end_task(hop.task, failure)

    def _report_overlong_hops(self, active: ActiveWorkspace) -> None:
        workspace = active.workspace
        limits_s = workspace.config.timeouts.busy_secs
        limit_s = limits_s.get(workspace.path) or limits_s.get(workspace.name)
        overlong_ids = set()
        if limit_s:
            now = time.time()
            for task_id in active.active_task_ids:
                task = self._hops[task_id].task
                if task.state == RUNNING and now - (task.started_at or now) > limit_s:
                    overlong_ids.add(task_id)
        for task_id in overlong_ids - active.overlong_task_ids:
            short_id = format_short_id(task_id)
            message = (
                f"{short_id} in {workspace.path} has run for more than timeouts.busy_secs "
                f"({limit_s:g} s); see `logs {short_id}`, or `cancel` it"
            )
            self._store.events.raise_alert(AlertKind.OVERLONG, task_id, message)
        for task_id in active.overlong_task_ids - overlong_ids:
            self._store.events.clear_alerts(AlertKind.OVERLONG, task_id)
        active.overlong_task_ids = overlong_ids

    def _recycle_idle_agents(self, active: ActiveWorkspace, timeout_s: float) -> None:
        """Recycle the external agents that have had no task for more than `timeout_s`."""
        if active.active_task_ids and active.channel.is_broadcast:
            return  # the agents of the running hops would obey the control message too
        for handle, ready_at in list(active.idle_agents.items()):
            if time.monotonic() - ready_at <= timeout_s:
                continue
            del active.idle_agents[handle]
            # An agent in the root workspace may be the user's own interactive session.
            if active.workspace.path == ROOT_WORKSPACE or handle.startswith(_STUB_HANDLE_PREFIX):
                active.channel.forget_agent(handle)
            else:
                gevent.spawn(_recycle_idle_agent, active.channel, handle)

    def _create_task(self, workspace_path: str, message: Message) -> None:
        if not message.delivery:
            self._workspaces[workspace_path].agent.validate_payload(message.payload)
        is_created = self._store.create_task(workspace_path, message)
        if not is_created and not message.delivery:
            log.warning(
                "ignored duplicate task %s, sent to workspace %s", message.task_id, workspace_path
            )

    def _apply_result(self, task: Task, text: str) -> None:
        if text.startswith(_FAILURE_PREFIX):
            self._store.end_task(task, make_failure(text.removeprefix(_FAILURE_PREFIX).strip()))
            return
        outcome = Outcome(DONE, result=text)
        hop = self._hops.get(task.task_id)
        is_intercepted = hop is not None and hop.intercept_result(outcome)
        if not is_intercepted:
            self._store.end_task(task, outcome)

    def _apply_control_message(self, workspace_path: str, control: ControlMessage) -> None:
        """Cancel the running tasks that an operator's `control` names.

        The scheduler's own control messages arrive here too, but they name ended tasks.
        """
        if control.task_id == ALL_TASKS:
            task_ids = list(self._workspaces[workspace_path].active_task_ids)
        else:
            task_ids = [control.task_id]
        for task_id in task_ids:
            if task := self._find_running_task(workspace_path, task_id):
                self._store.end_task(task, Outcome(CANCELLED, f"recycled: {control.reason}"))

    def _handle_recycled(
        self, workspace_path: str, owner: Hop | None, task_id: str, reason: str
    ) -> None:
        """Handle the exit of an agent that was recycled for `task_id`; `owner` is its hop."""
        if (
            owner
            and owner.task.task_id != task_id
            and owner.channel_session
            and not owner.channel_session.is_external
        ):
            owner.report_launch_failure("the agent exited on a control message for another task")
            return
        if task := self._find_running_task(workspace_path, task_id):
            self._store.end_task(task, make_failure(f"swarm-recycled: {reason}"))
        hop = self._hops.get(task_id)
        if hop and hop.channel_session:
            hop.channel_session.acknowledged.set()

    def _find_running_task(self, workspace_path: str, task_id: str) -> Task | None:
        task = self._ledger.get_task(task_id)
        return task if task and task.state == RUNNING and task.to_ws == workspace_path else None

    def _raise_header_alert(self, workspace_path: str, message: str) -> None:
        """Raise the alert after the commit, so that a retried transaction counts it once."""
        events = self._store.events
        with self._ledger.transaction():
            self._ledger.after_commit(
                partial(events.raise_alert, AlertKind.BAD_HEADER, workspace_path, message)
            )


def _get_signal_field(body: dict[str, Any], name: str) -> str:
    return replace_surrogates(str(body.get(name) or ""))[:_MAX_SIGNAL_FIELD_CHARS]


def _record_activity(active: ActiveWorkspace, task_id: str, *, is_idle: bool) -> None:
    if is_idle and task_id in active.active_task_ids:
        active.idle_hops.setdefault(task_id, time.monotonic())
    else:
        active.idle_hops.pop(task_id, None)


def _recycle_idle_agent(channel: Channel, handle: str) -> None:
    with suppress(UnavailableError):
        channel.send_to_agent(handle, format_control(ControlMessage(generate_id(), "operator")))
    channel.forget_agent(handle)


# The registry


def _get_config_path(workspace: Workspace) -> str:
    return f"{workspace.directory}/{CONFIG_PATH}"


class WorkspaceRegistry(dict[str, ActiveWorkspace]):
    """The active workspaces by path, and the `tree` that they were last loaded from.

    The registry is empty until the first `apply_tree`. A workspace whose template was removed
    stays until its hops have ended. `hops` is the scheduler's mapping by task id.

    `saved_configs` has the last valid content of each `config.toml`, by workspace path. Entries
    that exist at the first `apply_tree` come from the scheduler that ran before the root was moved.
    """

    def __init__(
        self,
        tree: Tree,
        settings: Settings,
        store: TaskStore,
        inherited: InheritedEnvironment,
        hops: Mapping[str, Hop],
    ) -> None:
        super().__init__()
        self.tree = tree
        self.template_error: str | None = None  # why the latest edit of a template is not applied
        self._watcher = TemplateWatcher(tree)
        self._is_reload_due = False
        self._reload_lock = RLock()  # a reload of many workspaces yields
        self._slice_end = 0.0
        self._is_open = False  # other greenlets may run during a reload
        self.saved_configs: dict[str, bytes] = {}
        self._config_tracker = ChangeTracker()
        self._repair_tracker = ChangeTracker()  # the same files, while `template_error` is set
        self.fifos = FifoRegistry(store.events)
        self.router = MessageRouter(store, self, hops)
        self._settings = settings
        self._store = store
        self._events = store.events
        self._ledger = store.ledger
        self._inherited = inherited
        self._hops = hops
        # The workspaces that were toggled, but whose `config.toml` is not yet updated.
        self._draining_paths = self._ledger.get_draining_workspaces()

    def start_listening(self) -> None:
        """Start every channel. Call this once the running hops are adopted."""
        for active in list(self.values()):
            active.channel.start()
            self._save_enabled_state(active)
        self._is_open = True

    def find_workspace(self, name: str) -> Workspace:
        """Return the current version of the workspace that a user calls `name`.

        Raise `SwarmError` if there is none. This yields like `refresh_templates`.
        """
        path = normalize_workspace_path(name)
        if path in self:
            self.refresh_templates(path)
        else:
            self.refresh_templates(*self._watcher.workspace_paths)
            if self.template_error and path in self._watcher.workspace_paths and path not in self:
                raise SwarmError(self.template_error)
        return self.tree.find_workspace(name)

    def refresh_templates(self, *workspace_paths: str) -> bool:
        """Reload the tree if a template or overlay of one of `workspace_paths` was edited.

        An edit that cannot be applied raises an alert, and the current tree stays. Without an edit,
        this costs only a few `stat` calls for each path. Return whether it may have yielded, which
        a slow reload does: call it outside a transaction.
        """
        if self.tree.is_bare:
            return False
        started_at = time.monotonic()
        is_reloading = not self._reload_lock.acquire(blocking=False)
        if is_reloading:
            self._reload_lock.acquire()
        try:
            self._slice_end = started_at + _MAX_RELOAD_SLICE_S
            self._check_templates(workspace_paths)
        finally:
            self._reload_lock.release()
        return is_reloading or time.monotonic() > started_at + _MAX_RELOAD_SLICE_S

    def _yield_after_slice(self) -> None:
        """Let other greenlets run if a reload has used its time slice."""
        if self._is_open and time.monotonic() > self._slice_end:
            gevent.sleep(1e-6)  # unlike 0, this lets the event loop poll for I/O
            self._ledger.run_transaction_guard()  # the root may have moved
            self._slice_end = time.monotonic() + _MAX_RELOAD_SLICE_S

    def _check_templates(self, workspace_paths: Iterable[str]) -> None:
        watcher = self._watcher
        reported_paths = set(watcher.deleted_template_paths)
        # The invalid template may belong to any workspace, and it blocks the edits of all.
        paths = list(watcher.workspace_paths) if self.template_error else workspace_paths
        if self.template_error:  # an invalid `config.toml` blocks them too
            for active in self.values():
                config_path = _get_config_path(active.workspace)
                self._is_reload_due |= self._repair_tracker.has_changed(config_path)
        if watcher.detect_edits(paths, self._yield_after_slice) or self._is_reload_due:
            self._apply_edits()
        elif watcher.deleted_template_paths != reported_paths:
            self._report_deleted_templates()

    def _apply_edits(self) -> None:
        self._is_reload_due = False
        previous_paths = set(self)
        try:
            tree = Tree(self.tree.root, previous=self.tree, on_progress=self._yield_after_slice)
            self._apply_tree(tree)
        except (SwarmError, StorageError, OSError) as error:
            self._is_reload_due = not isinstance(error, SwarmError)  # such as a full disk
            self.template_error = str(error)
            message = f"{error}. Hops use the previous templates until this is fixed"
            self._events.raise_alert(AlertKind.TEMPLATE, "", message)
        self._events.spawn(partial(self._start_channels, self.keys() - previous_paths))

    def _report_deleted_templates(self) -> None:
        self._events.clear_alerts(AlertKind.TEMPLATE, _DELETED_TEMPLATE_SUBJECT)
        if deleted_paths := self._watcher.deleted_template_paths:
            message = (
                f"{self.tree.root.make_relative(min(deleted_paths))} was deleted; its last version "
                "applies until you restore it or run `onlyne-swarm workspace sync`"
            )
            self._events.raise_alert(AlertKind.TEMPLATE, _DELETED_TEMPLATE_SUBJECT, message)

    def reload_tree(self) -> dict[str, object]:
        """Load and apply the templates, deletions included, and return the sync report.

        If a template is invalid, raise `SwarmError` and keep the current tree.
        """
        with self._reload_lock:
            previous_paths = set(self)
            try:
                return self.apply_tree(Tree(self.tree.root, on_progress=self._yield_after_slice))
            finally:
                self._start_channels(self.keys() - previous_paths)

    def restore_files(self) -> None:
        """Recreate deleted files from the loaded tree, because the templates may be deleted too."""
        with self._reload_lock:
            self.apply_tree(self.tree)

    def _start_channels(self, paths: set[str]) -> None:
        for path in paths:
            if active := self.get(path):
                with suppress(SwarmError):  # the channel retries, and raises its own alert
                    active.channel.start()
                with suppress(StorageError):
                    self._yield_after_slice()
        self._events.capacity_changed.emit()

    def apply_tree(self, tree: Tree) -> dict[str, object]:
        """Sync the instances with `tree`, open and close workspaces, and return the sync report.

        The channels of new workspaces are not started.
        """
        return {**self._apply_tree(tree), "hierarchy": self._clean_up_terminals()}

    def _apply_tree(self, tree: Tree) -> SyncReport:
        is_first_sync = not self
        report = sync_workspaces(
            tree,
            self.saved_configs,
            allows_invalid_configs=is_first_sync,
            on_progress=self._yield_after_slice,
        )
        self._store.redactor.add_secrets(tree.workspaces.values())
        for workspace in tree.workspaces.values():
            self._yield_after_slice()
            fallback_config = self.saved_configs.get(workspace.path) if is_first_sync else None
            self._activate_workspace(tree, workspace, fallback_config)
            self._save_config(workspace)
        self.tree = tree
        self.template_error = None
        self._watcher = TemplateWatcher(tree)
        for active in list(self.values()):
            self._close_if_removed(active)
        self._replace_alerts(AlertKind.ORPHAN_INSTANCE, report["orphans"])
        self._replace_alerts(AlertKind.DANGLING_LINK, report["dangling"])
        self._events.clear_alerts(AlertKind.NO_WORKSPACE)
        if not tree.is_bare:
            self._events.clear_alerts(AlertKind.TEMPLATE)
        self._events.emit("tree_changed")
        return report

    def check_config(self, active: ActiveWorkspace) -> bool:
        """Handle an edit of the `config.toml` of `active`. Return False if the file was deleted."""
        path = _get_config_path(active.workspace)
        tracker = self._config_tracker
        if tracker.has_changed(path) and self._save_config(active.workspace):
            is_toggled = active.workspace.path in self._draining_paths
            if is_toggled and (active.is_enabled or not self._has_channel_session(active)):
                self._write_enabled_flag(active)  # that failed while the file was invalid
        return not tracker.is_missing(path) or os.path.lexists(path)

    def _save_config(self, workspace: Workspace) -> bool:
        """Return whether `config.toml` is valid. If so, keep it in memory for a sync to restore."""
        path = _get_config_path(workspace)
        try:
            content = read_file(path)
        except OSError:
            self._config_tracker.forget(path)
            return False
        is_saved = content == self.saved_configs.get(workspace.path)
        if not (content and (is_saved or is_valid_config(content))):
            return False
        self.saved_configs[workspace.path] = content
        return True

    def set_enabled(self, active: ActiveWorkspace, *, enabled: bool) -> None:
        """Enable or disable `active`. Its running hops continue."""
        path = active.workspace.path
        self._ledger.set_draining_workspaces(self._draining_paths | {path})
        self._draining_paths.add(path)
        active.is_enabled = enabled
        self._save_enabled_state(active)
        self._events.capacity_changed.emit()

    def update_state(self, active: ActiveWorkspace) -> None:
        """Complete a toggle or removal of `active` that waited for a hop. Call after each hop."""
        self._save_enabled_state(active)
        self._close_if_removed(active)

    def close(self) -> None:
        """Close every FIFO and channel. A daemon that running hops depend on keeps running."""
        with self._reload_lock:
            self._is_open = False
        protect_from_git_clean(self.tree)  # the repository may be newer than the last sync
        for active in self.values():
            self._close_fifo(active)
        self.fifos.stop_guard()
        gevent.joinall(
            [
                gevent.spawn(active.channel.stop, permanently=not active.active_task_ids)
                for active in self.values()
            ]
        )

    def _activate_workspace(
        self, tree: Tree, workspace: Workspace, fallback_config: bytes | None
    ) -> None:
        path = workspace.path
        agent = resolve_agent(workspace)
        terminal_name = self._settings.get_terminal_name(workspace)
        enabled = (
            is_enabled(workspace.directory, fallback_config) and path not in self._draining_paths
        )
        if active := self.get(path):
            active.reconfigure(workspace, agent, terminal_name)
            active.is_enabled = enabled
        else:
            channel = self._create_channel(workspace, fallback_config)
            store_messages = partial(self.router.route_fifo_messages, path)
            fifo = InputFifo(channel.fifo_path, self.fifos, store_messages)
            active = ActiveWorkspace(workspace, agent, terminal_name, enabled, channel, fifo)
            self[path] = active
            fifo.replay_journal(partial(self.router.store_truncated_message, path))
        link_fifo(tree, workspace, active.channel.fifo_path)

    def _create_channel(self, workspace: Workspace, fallback_config: bytes | None) -> Channel:
        if needs_daemon(workspace, self._settings.channel, fallback_config):
            return OnlyneChannel(workspace, self._store, self.router, self._inherited.env)
        return EmbeddedChannel(workspace, self._store, self.router)

    def _replace_alerts(self, kind: AlertKind, subjects: list[str]) -> None:
        self._events.clear_alerts(kind)
        for subject in subjects:
            self._events.raise_alert(kind, subject, f"{kind}: {subject}")

    def _clean_up_terminals(self) -> list[str]:
        """Remove the stale entries of each terminal in use, and return their paths."""
        terminal_classes = dict.fromkeys(active.terminal_class for active in self.values())
        return [
            path
            for terminal_class in terminal_classes
            for path in terminal_class.remove_stale_setups(self.tree.root, self._inherited.env)
        ]

    def _save_enabled_state(self, active: ActiveWorkspace) -> None:
        """Write a pending toggle to `config.toml` if that is safe, and emit `swarm_toggled`.

        pi-onlyne leaves swarm mode when it reads `enabled = false`, so that value is written only
        once no hop of the workspace uses the channel.
        """
        path = active.workspace.path
        if path in self._draining_paths:
            if active.is_enabled or not self._has_channel_session(active):
                self._write_enabled_flag(active)
        elif active.is_enabled or active.active_task_ids:
            return
        self._events.emit("swarm_toggled", workspace=path, enabled=active.is_enabled)

    def _has_channel_session(self, active: ActiveWorkspace) -> bool:
        return any(self._hops[task_id].channel_session for task_id in active.active_task_ids)

    def _write_enabled_flag(self, active: ActiveWorkspace) -> None:
        path = active.workspace.path
        try:
            set_enabled(active.workspace.directory, active.is_enabled)
            self._save_config(active.workspace)
            self._ledger.set_draining_workspaces(self._draining_paths - {path})
        except (SwarmError, StorageError, OSError) as error:
            self._events.raise_alert(
                AlertKind.CONFIG, path, f"the enabled state of {path} is not saved: {error}"
            )
        else:
            self._draining_paths.discard(path)
            self._events.clear_alerts(AlertKind.CONFIG, path)

    def _close_if_removed(self, active: ActiveWorkspace) -> None:
        if active.workspace.path not in self.tree.workspaces and not active.active_task_ids:
            self._close_fifo(active, is_removed=True)
            del self[active.workspace.path]
            self.saved_configs.pop(active.workspace.path, None)
            active.channel.stop(permanently=True)

    def _close_fifo(self, active: ActiveWorkspace, *, is_removed: bool = False) -> None:
        store_truncated = partial(self.router.store_truncated_message, active.workspace.path)
        try:
            active.fifo.close(store_truncated, is_removed=is_removed)
        except StorageError as error:
            self._events.report_storage_error(error)
