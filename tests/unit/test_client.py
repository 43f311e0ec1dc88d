"""Socket responses, and the spool that a hop uses when it cannot reach the scheduler."""

import json
import os
import time
from pathlib import Path

import pytest

from swarm_client import Client, call_as_hop, get_current_task_id, is_scheduler_running
from swarm_errors import NotRunningError, SwarmError, UnavailableError
from swarm_paths import REMOTE_VARIABLE, Root

TASK_ID = "12345678-0000-4000-8000-000000000000"


class FakeSocket:
    """Returns each of `chunks` from `recv`, or raises it if it is an exception."""

    def __init__(self, chunks):
        self.chunks = list(chunks)
        self.requests = []

    def connect(self, path):
        pass

    def settimeout(self, timeout_s):
        pass

    def sendall(self, line):
        self.requests.append(json.loads(line))

    def recv(self, size_bytes):
        chunk = self.chunks.pop(0)
        if isinstance(chunk, Exception):
            raise chunk
        return chunk


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A swarm with the workspace `coder` and no scheduler, as the hop of `TASK_ID` sees it."""
    root = Root(str(tmp_path))
    os.makedirs(root.spool_directory)
    os.makedirs(root.get_template_directory("coder"))
    monkeypatch.setenv("ONLYNE_SWARM_ROOT", root.path)
    monkeypatch.setenv("ONLYNE_SWARM_TASK", TASK_ID)
    monkeypatch.delenv("ONLYNE_SWARM_GATE", raising=False)
    return root


def connect_fake_socket(root, *chunks):
    return Client(root, lambda _: FakeSocket(chunks))


def list_spooled_requests(root):
    paths = sorted(Path(root.spool_directory).glob("*.request"))
    return [json.loads(path.read_text()) for path in paths]


def test_call_joins_a_response_that_arrives_in_chunks(root):
    client = connect_fake_socket(root, b'{"ok": true,', b' "data": 7}\n')
    assert client.call("wait", task_id="a", timeout_s=1) == 7
    assert client.socket.requests == [{"id": "cli", "op": "wait", "task_id": "a", "timeout_s": 1}]


def test_subscribe_delivers_events_that_precede_a_response(root):
    client = connect_fake_socket(
        root, b'{"ok": true, "data": null}\n{"event": true}\n{"ok": true, "data": 7}\n'
    )
    events = []
    client.subscribe(events.append)
    assert client.call("status") == 7
    assert events == [{"event": True}]


@pytest.mark.parametrize(
    ("chunk", "expected_error"),
    [
        (b"", NotRunningError),
        (ConnectionResetError(), NotRunningError),
        (TimeoutError(), UnavailableError),
    ],
)
def test_call_converts_connection_failures(root, chunk, expected_error):
    with pytest.raises(expected_error):
        connect_fake_socket(root, chunk).call("status")


def test_current_task_id_is_none_in_a_hop_of_another_swarm(root, tmp_path):
    assert get_current_task_id(root) == TASK_ID
    assert get_current_task_id(Root(str(tmp_path / "other"))) is None


def test_deferrable_request_is_spooled_with_its_idempotency_key(root):
    result = call_as_hop(root, "send", to="coder", text="x")
    assert result["spooled"] is True
    assert list_spooled_requests(root) == [
        {"op": "send", "to": "coder", "text": "x", "task_id": TASK_ID, "new_id": result["task_id"]}
    ]


def test_other_request_fails_without_a_scheduler(root):
    with pytest.raises(NotRunningError):
        call_as_hop(root, "board_heartbeat")
    assert list_spooled_requests(root) == []


def test_send_to_an_unknown_workspace_is_not_spooled(root):
    with pytest.raises(SwarmError, match="did you mean coder"):
        call_as_hop(root, "send", to="codr", text="x")
    assert list_spooled_requests(root) == []


@pytest.mark.parametrize(("heartbeat_age_s", "expected"), [(0, True), (60, False)])
def test_remote_hop_detects_the_scheduler_by_its_heartbeat(
    root, monkeypatch, heartbeat_age_s, expected
):
    monkeypatch.setenv(REMOTE_VARIABLE, root.path)
    Path(root.heartbeat_file).touch()
    modified_at = time.time() - heartbeat_age_s
    os.utime(root.heartbeat_file, (modified_at, modified_at))
    assert is_scheduler_running(root) is expected
