"""JSON-lines RPC over a Unix socket: framing, responses, and a server.

Every client command imports this module, so whatever only the server needs is imported lazily.
A slow or broken client does not affect the server's other connections.
"""

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, TypedDict
lazy import struct
lazy import tempfile
lazy from contextlib import ExitStack, suppress

lazy import gevent
lazy from gevent import socket
lazy from gevent.event import Event

from swarm_errors import SwarmError, UnavailableError, UsageError
from swarm_paths import FileId, get_file_id, remove_file
lazy from swarm_errors import log

if TYPE_CHECKING:  # creating a TypedDict at run time would slow every client command

    class ResponseError(TypedDict):
        message: str
        code: str

    class Response(TypedDict):
        id: object
        ok: bool
        data: object
        error: ResponseError | None


MAX_PAYLOAD_BYTES = 16 * 2**20
MAX_REQUEST_BYTES = 100 * 2**20  # JSON escaping can expand one payload byte to six
MAX_NESTING = 200
MAX_REQUEST_VALUES = 100_000  # a parsed value can need 30 times the bytes of its text
MAX_SOCKET_PATH_BYTES = 103

_CHUNK_BYTES = 2**18
_MAX_BACKLOG_BYTES = 8 * 2**20
_LISTEN_QUEUE_LENGTH = 1024
_ACCEPT_RETRY_DELAY_S = 0.2
_FLUSH_TIMEOUT_S = 1
_MACOS_PEER_PID_OPTION = (0, 2)  # SOL_LOCAL, LOCAL_PEERPID
_PEER_CREDENTIALS_BYTES = 12  # struct ucred, whose first member is the pid
_READ_EVENT = 1  # the event mask of a gevent I/O watcher

type Request = dict[str, Any]
type RequestHandler = Callable[[ClientConnection, bytes], object]


class BadRequestError(ValueError):
    """A request line is too long, or is not a JSON object."""


def encode_json_line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _has_too_many_values(data: bytes, max_values: int) -> bool:
    """Count the arrays, objects and commas outside strings in the JSON `data`, without parsing."""
    value_count = 0
    is_in_string = False
    offset = 0
    while offset < len(data) and value_count <= max_values:
        chunk = data[offset : offset + _CHUNK_BYTES]
        offset += _CHUNK_BYTES
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            offset += chunk.endswith(b"\\")  # skips the character that it escapes
        parts = chunk.split(b'"')
        structure = b"".join(parts[is_in_string::2])
        value_count += structure.count(b",") + structure.count(b"[") + structure.count(b"{")
        is_in_string ^= len(parts) % 2 == 0
    return value_count > max_values


def validate_value_count(data: bytes, max_values: int) -> None:
    """Raise ValueError if the JSON `data` has more than `max_values` values."""
    if len(data) > max_values and _has_too_many_values(data, max_values):
        raise ValueError(f"it has more than {max_values:,} values")


def decode_json(
    data: bytes | str, max_depth: int = MAX_NESTING, max_values: int | None = None
) -> Any:
    """Parse JSON from another program.

    Raise ValueError if `data` is invalid, nests more than `max_depth` levels, or has more than
    `max_values` values. `json.loads` alone accepts values that are too deep to be serialized again.
    """
    if max_values:
        encoded = data.encode(errors="replace") if isinstance(data, str) else data
        validate_value_count(encoded, max_values)
    depth_message = f"the value is nested more than {max_depth} levels deep"
    try:
        value = json.loads(data)
    except RecursionError:
        raise ValueError(depth_message) from None
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [*(item.values() if type(item) is dict else item) for item in containers]
    raise ValueError(depth_message)


def decode_request(line: bytes) -> Request:
    """Parse one request line, or raise BadRequestError."""
    if len(line) > MAX_REQUEST_BYTES:
        raise BadRequestError(
            f"the request line exceeds {MAX_REQUEST_BYTES >> 20} MiB; "
            "write the text to a file and send its path"
        )
    try:
        request = decode_json(line, max_values=MAX_REQUEST_VALUES)
    except ValueError as error:
        raise BadRequestError(
            f"the request is not valid JSON ({error}); send one object per line"
        ) from None
    if not isinstance(request, dict):
        raise BadRequestError('the request must be a JSON object, such as {"op": "status"}')
    return request


def build_response(
    request_id: object, data: object = None, error: SwarmError | None = None
) -> Response:
    if error is None:
        return {"id": request_id, "ok": True, "data": data, "error": None}
    response_error: ResponseError = {"message": str(error), "code": error.code}
    return {"id": request_id, "ok": False, "data": data, "error": response_error}


def unwrap_response(response: Mapping[str, Any]) -> Any:
    """Return the data of `response`, or raise its error as the class that has its code."""
    if response["ok"]:
        return response["data"]
    error_classes = {UnavailableError.code: UnavailableError, UsageError.code: UsageError}
    error_class = error_classes.get(response["error"].get("code"), SwarmError)
    raise error_class(response["error"]["message"])


def use_socket_path(path: str, bind_or_connect: Callable[[str], None]) -> None:
    """Call `bind_or_connect` with `path`, through a temporary symlink if `path` is too long."""
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES:
        bind_or_connect(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        link_path = f"{temporary_directory}/at"
        os.symlink(os.path.dirname(path), link_path)
        bind_or_connect(f"{link_path}/{os.path.basename(path)}")


def _read_request_line(reader: BinaryIO) -> bytes:
    """Read one line, or a little more than `MAX_REQUEST_BYTES` of it."""
    chunks = [reader.readline(_CHUNK_BYTES)]
    while len(chunks[-1]) == _CHUNK_BYTES and not chunks[-1].endswith(b"\n"):
        if len(chunks) * _CHUNK_BYTES > MAX_REQUEST_BYTES:
            break
        gevent.sleep(0)  # a fast client never makes the read wait
        chunks.append(reader.readline(_CHUNK_BYTES))
    return b"".join(chunks)


class ClientConnection:
    """An accepted connection, with one writer greenlet and a bounded output backlog."""

    def __init__(self, client_socket: socket.socket) -> None:
        self.closed = Event()
        self._socket = client_socket
        self._is_subscribed = False
        self._on_close: Callable[[], object] | None = None
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._writer: gevent.Greenlet[[], None] | None = None

    @property
    def pid(self) -> int:
        """The process id of the client."""
        if sys.platform == "linux":
            level, option = socket.SOL_SOCKET, socket.SO_PEERCRED
        else:
            level, option = _MACOS_PEER_PID_OPTION
        credentials = self._socket.getsockopt(level, option, _PEER_CREDENTIALS_BYTES)
        return int(struct.unpack_from("i", credentials)[0])

    def set_subscription(self, *, is_subscribed: bool, on_close: Callable[[], object]) -> None:
        """Record whether the client receives events, and replace the close callback.

        A subscribed connection stays open after the client has shut down its writing side.
        """
        self._is_subscribed = is_subscribed
        self._on_close = on_close

    def send(self, value: object) -> None:
        """Queue `value` without yielding, or close the connection if its backlog is full."""
        if self._backlog_bytes > _MAX_BACKLOG_BYTES:
            self.close()
        if self.closed.is_set():
            return
        line = encode_json_line(value)
        self._backlog.append(line)
        self._backlog_bytes += len(line)
        if not self._writer:  # a finished greenlet is false
            self._writer = gevent.spawn(self._write_backlog)

    def flush(self) -> None:
        """Wait until the backlog is written, or the connection has failed."""
        if self._writer:
            self._writer.join()

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._backlog.clear()
        if self._on_close:
            self._on_close()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def serve_requests(self, handler: RequestHandler) -> None:
        """Respond to each request line with the result of `handler`, until the client leaves."""
        with self._socket, self._socket.makefile("rb") as reader:
            try:
                while line := _read_request_line(reader):
                    if not line.isspace():
                        self.send(handler(self, line))
                        self.flush()
                    else:
                        gevent.sleep(0)
                    if len(line) > MAX_REQUEST_BYTES:
                        return
                if self._is_subscribed:  # `echo ... | nc` closes only its writing side
                    self._socket.send(b"")  # fails if the client has closed both sides
                    self.closed.wait()
            except OSError:
                pass
            finally:
                self.close()

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                data = b"".join(self._backlog)
                self._backlog.clear()
                self._backlog_bytes = 0
                self._socket.sendall(data)
        except OSError:
            self.close()


class RpcServer:
    """Listens on the Unix socket `path`, and serves each connection in its own greenlet."""

    def __init__(self, path: str, handler: RequestHandler) -> None:
        self._path = path
        self._handler = handler
        self._connections: set[ClientConnection] = set()
        self._file_id: FileId | None = None
        self._start_listening()

    def repair(self) -> None:
        """Recreate the socket file if it was deleted or replaced."""
        if self._file_id is None or get_file_id(self._path) != self._file_id:
            self._stop_listening()
            self._start_listening()

    def close(self) -> None:
        """Remove the socket, flush pending output for a limited time, and disconnect clients."""
        self._stop_listening()
        remove_file(self._path)
        with gevent.Timeout(_FLUSH_TIMEOUT_S, False):
            for connection in list(self._connections):
                connection.flush()
        for connection in list(self._connections):
            connection.close()

    def _start_listening(self) -> None:
        self._file_id = None
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        remove_file(self._path)
        with ExitStack() as cleanup:
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            use_socket_path(self._path, self._listener.bind)
            self._file_id = get_file_id(self._path)
            os.chmod(self._path, 0o600)
            cleanup.pop_all()
        self._listener.listen(_LISTEN_QUEUE_LENGTH)
        self._listener.setblocking(False)
        self._watcher = gevent.get_hub().loop.io(self._listener.fileno(), _READ_EVENT)
        self._watcher.start(self._accept_connection)

    def _stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self._watcher.close()
            self._listener.close()

    def _accept_connection(self) -> None:
        try:
            client_socket, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:  # no file descriptor is free; the client waits in the listen queue
            self._watcher.stop()
            gevent.spawn_later(_ACCEPT_RETRY_DELAY_S, self._resume_accepting, self._watcher)
            return
        client_socket.setblocking(True)
        gevent.spawn(self._serve_connection, ClientConnection(client_socket))

    def _resume_accepting(self, stopped_watcher: object) -> None:
        if stopped_watcher is self._watcher and self._listener.fileno() >= 0:
            self._watcher.start(self._accept_connection)

    def _serve_connection(self, connection: ClientConnection) -> None:
        self._connections.add(connection)
        try:
            connection.serve_requests(self._handler)
        except Exception:
            log.exception("a connection to %s raised an internal error", self._path)
        finally:
            self._connections.discard(connection)
