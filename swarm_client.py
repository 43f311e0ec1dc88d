"""The client side of a swarm: socket and spool requests, detached start, and log following.

A request uses the scheduler's socket if it can. A hop that cannot reach the socket, because it runs
on another host or in its agent's sandbox, writes a request file to the spool directory instead.

Every client command imports this module, so it uses `_socket`, which loads faster than `socket`.
"""

import _socket
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
lazy import subprocess
lazy from typing import Any, BinaryIO, Self

from swarm_errors import (
    NotRunningError,
    SwarmError,
    UnavailableError,
    build_unknown_workspace_error,
)
from swarm_paths import (
    CODE_DIRECTORY,
    Root,
    find_root,
    generate_id,
    is_locked,
    is_remote,
    normalize_workspace_path,
    open_private,
    read_shared_file,
    reject_older_scheduler,
    reject_other_host,
    remove_file,
    replace_file,
)
from swarm_rpc import encode_json_line, unwrap_response, use_socket_path
from swarm_text import decode_text, encode_text, format_short_id
lazy from swarm_ledger import open_readonly_ledger
lazy from swarm_operations import OPERATIONS, run_offline_query
lazy from swarm_output import LogReader, get_stream_path
lazy from swarm_secrets import Redactor
lazy from swarm_task import PENDING, Task
lazy from swarm_terminal import describe_remote_job
lazy from swarm_tree import Tree

RESPONSE_TIMEOUT_S = 120
_LOCAL_SPOOL_TIMEOUT_S = 5
_HEARTBEAT_TIMEOUT_S = 10
_PING_TIMEOUT_S = 20
_REPAIR_TIMEOUT_S = 10
_REPAIR_POLL_INTERVAL_S = 0.01
_RELAY_OUTPUT_TIMEOUT_S = 120
_RELAY_POLL_INTERVAL_S = 0.1
_LOG_POLL_INTERVAL_S = 0.2
_READ_SIZE_BYTES = 2**16
# An earlier release's responses to these lack fields. Its other operations remain usable.
_VERSIONED_OPERATIONS = ("status", "task_detail", "list_tasks", "poll", "wait", "verdict")

# A request, a response, an event or a result, as it is encoded on the socket and in the spool.
type JsonObject = dict[str, Any]


class Client:
    """One connection to the scheduler's socket.

    The constructor raises `NotRunningError` if it cannot connect. In a greenlet, pass gevent's
    socket class as `socket_factory`.
    """

    def __init__(self, root: Root, socket_factory: Callable[[int], Any] = _socket.socket) -> None:
        if is_remote(root):
            raise _build_not_running_error(root)
        try:
            self.socket = socket_factory(_socket.AF_UNIX)
        except OSError:  # an agent's sandbox may forbid creating a socket
            raise _build_not_running_error(root) from None
        try:
            use_socket_path(root.socket_path, self.socket.connect)
        except OSError as error:
            self.socket.close()
            if os.path.exists(root.host_file):
                reject_other_host(root)
            raise _build_not_running_error(root, error) from error
        self._root = root
        self._receive_buffer = b""
        self._event_listener: Callable[[Any], object] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def call(
        self, operation: str, /, *, response_timeout_s: float = RESPONSE_TIMEOUT_S, **arguments: Any
    ) -> Any:
        """Send one request, and return the data of its response or raise its error.

        Raise `UnavailableError` if the scheduler sends nothing for `response_timeout_s` seconds,
        and `NotRunningError` if it closes the connection.
        """
        if operation in _VERSIONED_OPERATIONS:
            reject_older_scheduler(self._root)
        try:
            self.socket.settimeout(response_timeout_s)
            self.socket.sendall(encode_json_line({"id": "cli", "op": operation, **arguments}))
            while line := self._read_line():
                message = json.loads(line)
                if not message.get("event"):
                    return unwrap_response(message)
                if self._event_listener:
                    self._event_listener(message)
        except TimeoutError:
            raise UnavailableError(
                f"the request {operation} timed out after {response_timeout_s:g} s; "
                "check whether the scheduler is suspended"
            ) from None
        except OSError:
            pass  # a reset connection is equivalent to the end of the stream
        raise NotRunningError(
            f"the scheduler exited or restarted before it responded to {operation}, which may have "
            "taken effect; check `onlyne-swarm status` and `list` before you repeat it"
        )

    def subscribe(self, listener: Callable[[Any], object]) -> None:
        """Subscribe to events. `listener` receives them while `call` waits for a response."""
        self._event_listener = listener
        self.call("subscribe")

    def _read_line(self) -> bytes:
        """Return the next line without its newline, or b"" at the end of the stream."""
        chunks = [self._receive_buffer]
        while b"\n" not in chunks[-1]:
            chunk = self.socket.recv(_READ_SIZE_BYTES)
            if not chunk:
                return b""
            chunks.append(chunk)
        line, _, self._receive_buffer = b"".join(chunks).partition(b"\n")
        return line


def _build_not_running_error(root: Root, cause: OSError | None = None) -> NotRunningError:
    if isinstance(cause, PermissionError):
        return NotRunningError(
            f"permission denied for {root.socket_path}; run this command as its owner"
        )
    return NotRunningError(
        f"no scheduler is running at {root.path}; start one with `onlyne-swarm run`"
    )


def _connect_after_repair(root: Root) -> Client:
    """Connect, waiting for a scheduler that is starting or is recreating its deleted files.

    Raise `UnavailableError` if it holds the lock and does not listen in time.
    """
    deadline = time.monotonic() + _REPAIR_TIMEOUT_S
    while True:
        try:
            return Client(root)
        except NotRunningError as error:
            has_no_listener = isinstance(
                error.__cause__, FileNotFoundError | ConnectionRefusedError
            )
            if not has_no_listener or not is_locked(root) or _can_use_spool(root):
                raise
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"a scheduler has locked {root.path}, but has had no socket for "
                f"{_REPAIR_TIMEOUT_S} s; check whether it is suspended"
            )
        time.sleep(_REPAIR_POLL_INTERVAL_S)


def _can_use_spool(root: Root) -> bool:
    """Return whether this process is in a hop, whose sandbox may hide a running scheduler's socket."""
    is_in_hop = get_current_task_id(root) is not None
    return is_in_hop and os.access(root.spool_directory, os.W_OK) and is_scheduler_running(root)


def call_operation(root: Root, operation: str, /, **arguments: Any) -> Any:
    """Run `operation` in the scheduler, through the spool in a hop that cannot reach the socket."""
    try:
        client = _connect_after_repair(root)
    except NotRunningError:
        if not (is_remote(root) or _can_use_spool(root)):
            raise
    else:
        with client:
            return client.call(operation, **arguments)
    if is_scheduler_running(root):
        response = _send_through_spool(root, operation, arguments)
        if response is not None:
            return unwrap_response(response)
    raise UnavailableError(
        f"no scheduler responded to {operation} through the spool; retry when one is running"
    )


def require_responsive_scheduler(root: Root) -> None:
    """Raise `UnavailableError` if a scheduler accepts connections, but does not respond.

    A suspended one would apply a request when it continues, after its client has reported an error.
    """
    with suppress(NotRunningError), Client(root) as client:
        client.call("ping", response_timeout_s=_PING_TIMEOUT_S)


def query_swarm(root: Root, operation: str, /, **arguments: Any) -> Any:
    """Run a read-only `operation` in the scheduler, or on the ledger if none is running."""
    with suppress(NotRunningError):
        return call_operation(root, operation, **arguments)
    if is_locked(root):  # a scheduler closes its connections when it restarts after a move
        with suppress(NotRunningError):
            return call_operation(root, operation, **arguments)
    return query_ledger(root, operation, **arguments)


def query_ledger(root: Root, operation: str, /, **arguments: Any) -> Any:
    """Run a read-only `operation` on the ledger. An argument of None selects its default."""
    present_arguments = {name: value for name, value in arguments.items() if value is not None}
    with open_readonly_ledger(root) as ledger:
        return run_offline_query(root, ledger, operation, **present_arguments)


def get_current_task_id(root: Root) -> str | None:
    """Return the id of this process's task, or None if it is not in a hop of the swarm `root`."""
    hop_root_path = os.environ.get("ONLYNE_SWARM_ROOT")
    if hop_root_path and os.path.realpath(hop_root_path) != root.path:
        return None
    return os.environ.get("ONLYNE_SWARM_TASK") or None


def reject_inside_hop(root: Root, action: str) -> None:
    """Raise `SwarmError` if this process is in a hop. `action` is a verb phrase for the message."""
    if get_current_task_id(root):
        raise SwarmError(f"a hop cannot {action}; send any further tasks and exit")


def call_as_hop(root: Root, operation: str, /, **arguments: Any) -> JsonObject:
    """Run `operation` on behalf of this process's task, and return its result.

    If no scheduler is running, a deferrable operation stays in the spool for the next one, and the
    result has `"spooled": true`. `complete` blocks until the gate, if there is one, has decided.
    """
    task_id = get_current_task_id(root)
    if not task_id:
        raise _build_outside_hop_error(operation)
    arguments.setdefault("task_id", task_id)
    if idempotency_parameter := OPERATIONS[operation].idempotency_parameter:
        arguments.setdefault(idempotency_parameter, generate_id())
    result = _send_hop_request(root, operation, arguments)
    if operation == "complete":
        return _wait_for_gate(root, arguments, result)
    return result


def _build_outside_hop_error(operation: str) -> SwarmError:
    command_name = "status --self" if operation == "status_self" else operation.replace("_", " ")
    message = f"{command_name} works only inside a hop, where ONLYNE_SWARM_TASK is set"
    if operation == "send":
        message += "; outside a hop, use `onlyne-swarm submit`"
    return SwarmError(message)


def _wait_for_gate(root: Root, arguments: JsonObject, result: JsonObject) -> JsonObject:
    """Repeat a `complete` request until its `result` is final, across scheduler restarts too."""
    is_gated = "ONLYNE_SWARM_GATE" in os.environ
    delay_s = 0.02
    while result.get("state") == "running" or (is_gated and result.get("spooled")):
        delay_s = min(delay_s * 1.2, 1)
        time.sleep(delay_s)
        root = _follow_root(root)
        if is_scheduler_running(root):
            result = _send_hop_request(root, "complete", arguments)
    return result


def _follow_root(root: Root) -> Root:
    """Return `root`, or the new root of this hop's swarm if it was moved."""
    return root if root.exists else find_root(None)


def _send_hop_request(root: Root, operation: str, arguments: JsonObject) -> JsonObject:
    """Send a request, and repeat it if the swarm was moved or the spool deleted meanwhile."""
    while True:
        try:
            return _try_hop_request(root, operation, arguments)
        except SwarmError, OSError:
            if not root.exists:
                root = _follow_root(root)
            elif os.path.isdir(root.spool_directory) or is_remote(root):
                raise
            else:
                os.makedirs(root.spool_directory, 0o700, exist_ok=True)


def _try_hop_request(root: Root, operation: str, arguments: JsonObject) -> JsonObject:
    """Send a request through the socket, or through the spool if that fails."""
    try:
        with _connect_after_repair(root) as client:
            return dict(client.call(operation, **arguments))
    except (NotRunningError, UnavailableError) as error:
        socket_error = error

    if operation == "send":  # report a wrong name now, while the agent can still correct it
        _require_workspace(root, arguments["to"])
    has_scheduler = is_scheduler_running(root)
    if operation == "status_self" and not (has_scheduler or is_remote(root)):
        return dict(query_ledger(root, "task_detail", task_id=arguments["task_id"]))
    is_deferrable = OPERATIONS[operation].deferrable
    if is_deferrable or has_scheduler:
        response = _send_through_spool(root, operation, arguments)
        if response is not None:
            return dict(unwrap_response(response))
    if not is_deferrable:
        raise socket_error
    return {"task_id": arguments.get("new_id", arguments["task_id"]), "spooled": True}


def _require_workspace(root: Root, name: str) -> None:
    workspace_paths = root.list_workspace_paths()
    if normalize_workspace_path(name) not in workspace_paths:
        raise build_unknown_workspace_error(name, workspace_paths)


def _send_through_spool(root: Root, operation: str, arguments: JsonObject) -> Any | None:
    """Write a request file and return the response, or None if no scheduler responds.

    Without a response, the file stays for the next scheduler only if `operation` is deferrable.
    """
    request = {"op": operation, **arguments}
    path_prefix = f"{root.spool_directory}/{time.time_ns():020}-{generate_id()}"
    request_path = f"{path_prefix}.request"
    if is_scheduler_running(root):
        replace_file(request_path, encode_json_line({**request, "awaited": True}))
        if content := _wait_for_response_file(root, f"{path_prefix}.reply"):
            return json.loads(content)
    if OPERATIONS[operation].deferrable:
        replace_file(request_path, encode_json_line(request))
    else:
        remove_file(request_path)
    return None


def _wait_for_response_file(root: Root, path: str) -> bytes | None:
    """Read and delete `path`. Return None after a timeout, or once the scheduler has exited."""
    timeout_s = RESPONSE_TIMEOUT_S if is_remote(root) else _LOCAL_SPOOL_TIMEOUT_S
    deadline = time.monotonic() + timeout_s
    delay_s = 0.001
    while True:
        # Evaluated before the read, so that a response written just before an exit is found.
        is_last_poll = not is_scheduler_running(root) or time.monotonic() >= deadline
        delay_s = min(delay_s * 1.5, 0.2)
        time.sleep(delay_s)
        if content := read_shared_file(path):
            remove_file(path)
            return content
        if is_last_poll:
            return None


def is_scheduler_running(root: Root) -> bool:
    """Detect a scheduler without its socket. On its own host, this also makes it read the spool."""
    if is_remote(root):
        return _has_recent_heartbeat(root)
    try:  # opening a FIFO for writing fails unless it has a reader
        wakeup_fd = os.open(root.wakeup_fifo, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(wakeup_fd, b".")
    finally:
        os.close(wakeup_fd)
    return True


def _has_recent_heartbeat(root: Root) -> bool:
    try:
        with open(root.heartbeat_file, "rb") as file:  # `open` bypasses the NFS attribute cache
            return time.time() - os.fstat(file.fileno()).st_mtime < _HEARTBEAT_TIMEOUT_S
    except FileNotFoundError:
        return False


def start_detached(root: Root, options: list[str]) -> tuple[int, str]:
    """Start `onlyne-swarm run` with `options` in a new session, and wait until it responds.

    Return its process id and its output so far. If it exits, raise its last line as `SwarmError`.
    """
    os.makedirs(root.state_directory, 0o700, exist_ok=True)
    os.makedirs(os.path.dirname(root.log_file), 0o700, exist_ok=True)
    env = {
        name: value for name, value in os.environ.items() if not name.startswith("ONLYNE_SWARM_")
    }
    entry_point = f"{CODE_DIRECTORY}/onlyne_swarm.py"
    with open(root.log_file, "a+b", opener=open_private) as log_file:
        start_offset = log_file.seek(0, os.SEEK_END)
        process = subprocess.Popen(
            [sys.executable, entry_point, "run", "--root", root.path, *options],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env=env,
            start_new_session=True,
        )
        while process.poll() is None and _get_scheduler_pid(root) != process.pid:
            time.sleep(0.01)
        output_bytes = os.pread(log_file.fileno(), _READ_SIZE_BYTES, start_offset)
    output = output_bytes.decode(errors="replace").strip()
    if process.returncode is not None:
        error_text = output.rpartition("\n")[2].removeprefix("onlyne-swarm: ")
        raise SwarmError(error_text or f"the scheduler exited during start-up; see {root.log_file}")
    process.returncode = 0  # it outlives this process, so suppress Popen's ResourceWarning
    return process.pid, output


def ensure_scheduler(root: Root) -> None:
    """Start a detached scheduler unless one responds. Concurrent callers are safe."""
    if _get_scheduler_pid(root) is not None:
        return
    try:
        start_detached(root, [])
    except SwarmError:
        if _get_scheduler_pid(root) is None:  # another caller's scheduler may hold the lock
            raise


def _get_scheduler_pid(root: Root) -> int | None:
    """Return the process id of the scheduler, or None if it does not respond."""
    try:
        return int(call_operation(root, "ping")["pid"])
    except SwarmError:
        return None


def follow_relayed_command(root: Root, argv: list[str]) -> int:
    """Run the command `argv` on the scheduler's host, print its output, and return its exit status.

    The command writes the files `<prefix>.1`, `<prefix>.2` and `<prefix>.exit`.
    """
    path_prefix = call_as_hop(root, "relay", words=argv)["stem"]
    exit_status_path = f"{path_prefix}.exit"
    streams = {f"{path_prefix}.1": sys.stdout.buffer, f"{path_prefix}.2": sys.stderr.buffer}
    offsets = dict.fromkeys(streams, 0)
    deadline = time.monotonic() + _RELAY_OUTPUT_TIMEOUT_S
    while True:
        # Read before the output, which is therefore complete if there is an exit status.
        exit_status = (read_shared_file(exit_status_path) or b"").strip()
        for path, stream in streams.items():
            with suppress(FileNotFoundError):
                offsets[path] += _copy_file_from_offset(path, offsets[path], stream)
                deadline = time.monotonic() + _RELAY_OUTPUT_TIMEOUT_S
        if exit_status.isdigit():
            break
        if time.monotonic() > deadline:
            raise SwarmError(
                f"the output of {argv[0]} did not reach this host within "
                f"{_RELAY_OUTPUT_TIMEOUT_S} s; retry the command"
            )
        time.sleep(_RELAY_POLL_INTERVAL_S)
    for path in (*streams, exit_status_path):
        with suppress(OSError):  # an agent's sandbox may forbid deleting it
            os.unlink(path)
    return int(exit_status)


def _copy_file_from_offset(path: str, offset: int, stream: BinaryIO) -> int:
    """Write the content of `path` after `offset` to `stream`, and return the byte count."""
    with open(path, "rb") as file:
        file.seek(offset)
        byte_count = stream.write(file.read())
    stream.flush()
    return byte_count


class StreamRedactor:
    """Redacts secrets in a running hop's output, whose files are redacted only when it ends.

    Only the scheduler knows the secrets in its own environment, so it is asked first. The fallback
    uses the environment of this process.
    """

    def __init__(self, root: Root, connect: Callable[[], Client] | None = None) -> None:
        self._root = root
        self._connect = connect or (lambda: Client(root))
        self._local_redactor: Redactor | None = None

    def __call__(self, data: bytes) -> bytes:
        text = decode_text(data)
        try:
            with self._connect() as client:
                return encode_text(client.call("hide", text=text)["text"] or text)
        except SwarmError:
            return encode_text(self._get_local_redactor().redact_text(text))

    def _get_local_redactor(self) -> Redactor:
        if self._local_redactor is None:
            self._local_redactor = Redactor(os.environ)
            with suppress(SwarmError):
                self._local_redactor.add_secrets(Tree(self._root).workspaces.values())
        return self._local_redactor


def stream_hop_output(
    root: Root, task_id: str, *, raw: bool, follow: bool
) -> Iterator[tuple[str, bytes]]:
    """Yield a hop's output as ("stdout" or "stderr", chunk). With `follow`, continue until it ends.

    Unless `raw` is set, an agent's event stream is converted to readable text.
    """
    with open_readonly_ledger(root) as ledger:
        task = ledger.resolve_task(task_id)
        hop_directory = root.get_hop_directory(task.task_id)
        if not os.path.isdir(hop_directory) and (task.has_ended or not follow):
            cause = "has not started" if task.state == PENDING else "never started, or was pruned"
            raise SwarmError(
                f"{format_short_id(task.task_id)} {cause}, so it has no output; "
                "see `onlyne-swarm show`"
            )
        redactor = StreamRedactor(root)
        readers: dict[str, LogReader] = {}
        reported_location = ""
        while True:
            has_new_location = follow and not raw and task.terminal != reported_location
            if has_new_location and describe_remote_job(task):
                reported_location = task.terminal
                yield "stderr", f"[{reported_location}]\n".encode()
            has_exit_status = os.path.exists(f"{hop_directory}/exit") and not task.is_queued
            is_finished = task.reclaimed or has_exit_status
            is_start_pending = follow and not is_finished and _is_start_pending(root, task)
            has_started = task.state != PENDING or has_exit_status  # or it is suspended
            if has_started and not is_start_pending:
                _update_log_readers(readers, task, hop_directory, raw=raw)
                for stream_name, reader in readers.items():
                    for chunk in reader.read(redactor, has_ended=bool(is_finished)):
                        yield stream_name, chunk
            if is_finished or not follow:
                return
            time.sleep(_LOG_POLL_INTERVAL_S)
            task = ledger.resolve_task(task.task_id)


def _update_log_readers(
    readers: dict[str, LogReader], task: Task, hop_directory: str, *, raw: bool
) -> None:
    """Open the missing `readers`. The path of stdout depends on the agent, which can change."""
    stdout_path = get_stream_path(task.agent, hop_directory)
    if "stdout" not in readers or readers["stdout"].path != stdout_path:
        readers["stdout"] = LogReader(stdout_path, task.agent, raw=raw)
    if "stderr" not in readers:
        readers["stderr"] = LogReader(f"{hop_directory}/stderr", "", raw=raw)


def _is_start_pending(root: Root, task: Task) -> bool:
    """Return whether the scheduler will still record that the hop left its terminal's queue.

    A cluster job can print before then, and its output must follow the line with its location.
    """
    if not task.is_queued:
        return False
    has_output = os.path.exists(f"{root.get_hop_directory(task.task_id)}/stderr")
    return not has_output or is_scheduler_running(root)
