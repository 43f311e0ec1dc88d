"""The protocol of swarm.sock, whose responses and events match the Rust scheduler's."""

import socket

import pytest

from harness import build_message, generate_id, wait_until

MAX_PAYLOAD_BYTES = 16 * 2**20


@pytest.fixture
def running_swarm(swarm):
    swarm.write_template("a", ["cat"], back_edges=["."], model={"model": "m"})
    return swarm.start()


def test_subscriber_receives_task_lifecycle_events(running_swarm):
    with running_swarm.connect() as subscriber:
        response = subscriber.request("subscribe")
        assert response == {"id": "t", "ok": True, "data": {"subscribed": True}, "error": None}
        task_id = running_swarm.submit("a", "hi", **{"from": "supervisor"})
        subscriber.wait_for_event(lambda event: event["type"] == "task_closed")

    event_types = [event["type"] for event in subscriber.events]
    assert event_types == ["task_created", "task_running", "task_done", "task_closed"]
    created, running, done, closed = (event["data"] for event in subscriber.events)
    assert created.items() >= {"task_id": task_id, "from": "supervisor", "to": "a"}.items()
    assert running["terminal_handle"]
    assert done["from"] == "a"
    assert "reason" not in closed


def test_task_operations_return_rust_scheduler_fields(running_swarm):
    task_id = running_swarm.run_task("a", "hi", **{"from": "supervisor"})["task_id"]
    route = {"task_id": task_id, "transfer_send_to": "", "from_ws": "supervisor", "to_ws": "a"}

    status = running_swarm.call("status")
    assert status["root"] == str(running_swarm.root)
    assert status["workspaces"] == 2
    assert status["tasks_by_state"] == {"closed": 1}
    assert status["ledger_tail"][0].items() >= {**route, "state": "done", "out_head": "hi"}.items()

    [row] = running_swarm.call("list_tasks", state="closed", limit=1)
    assert row.items() >= {**route, "attempt": 1}.items()
    assert running_swarm.call("list_tasks", state="failed") == []
    assert running_swarm.call("cancel", task_id=task_id, reason=None) == {"cancelled": []}


def test_workspace_operations_return_rust_scheduler_fields(running_swarm):
    workspace = running_swarm.call("list_workspaces")[1]
    assert workspace["path"] == "a"
    assert workspace["model"] == {"provider": "", "model": "m", "effort": ""}
    assert workspace["back_edges"] == ["."]
    assert running_swarm.call("toggle_swarm", workspace="a", enabled=False)["enabled"] is False


def test_invalid_request_returns_error_and_keeps_connection_open(running_swarm):
    expected_errors = {
        b"{nope": "not valid JSON",
        b"\xff\xfe": "not valid JSON",
        b"[" * 100_000: "200 levels",
        b'{"op":"ping","id":%b}' % (b"[" * 50_000 + b"]" * 50_000): "200 levels",
        b'{"op":"ping","id":%b}' % (b"[" * 200 + b"]" * 200): "200 levels",
        b"[1]": "must be a JSON object",
        b'{"op": "stats"}': "did you mean status?",
        b'{"op": ["x"]}': "unknown op",
        b'{"op": "submit", "to": "a"}': "argument payload_markdown",
        b'{"op": "submit", "to": "../a", "payload_markdown": ""}': "unknown workspace: ../a",
        b'{"op": "submit", "to": "a", "payload_markdown": "\\ud800"}': "surrogate",
        b'{"op": "list_tasks", "limit": "9"}': "must be of type integer",
        b'{"op": "list_tasks", "limt": 9}': "did you mean limit?",
        b'{"op": "cancel", "task_id": ""}': "unknown task",
        b'{"op": "cancel", "task_id": "%"}': "unknown task",
    }
    with running_swarm.connect() as client:
        for line, expected in expected_errors.items():
            response = client.request_raw(line)
            assert response["ok"] is False
            assert response["data"] is None
            assert response["error"]["code"] == "error"
            assert expected in response["error"]["message"]
        assert client.request("status")["ok"]


@pytest.mark.slow
def test_acknowledged_submit_survives_sigkill(running_swarm):
    running_swarm.run_cli("toggle", "a", "off")
    task_id = running_swarm.submit("a", "payload")
    running_swarm.kill()
    running_swarm.start().run_cli("toggle", "a", "on")
    assert running_swarm.wait(task_id)["last"]["result"] == "payload"


@pytest.mark.slow
def test_stalled_subscriber_is_disconnected_without_blocking_others(running_swarm):
    event_count = 12
    event_bytes = 2**21
    with running_swarm.connect() as subscriber, running_swarm.connect() as stalled_client:
        subscriber.request("subscribe")
        stalled_client.socket.sendall(b'{"op": "sta')
        running_swarm.run_cli("toggle", "a", "off")
        for _ in range(event_count):
            running_swarm.submit("a", "", **{"from": "x" * event_bytes})
        running_swarm.run_cli("toggle", "a", "on")
        assert running_swarm.run_task("a")["outcome"] == "done"
        assert len(subscriber.lines.read()) < event_count * event_bytes


def test_half_closed_subscriber_receives_events(running_swarm):
    with running_swarm.connect() as subscriber:
        subscriber.request("subscribe")
        subscriber.socket.shutdown(socket.SHUT_WR)
        running_swarm.run_task("a")
        assert subscriber.wait_for_event(lambda event: event["type"] == "task_done")


def test_socket_rejects_payload_only_above_limit(running_swarm):
    payload = "x" * MAX_PAYLOAD_BYTES
    with running_swarm.connect() as client:
        response = client.request("submit", to="a", payload_markdown=payload + "x")
        assert "16 MiB" in response["error"]["message"]
        assert client.request("submit", to="a", payload_markdown=payload)["ok"]


def test_cli_rejects_payload_above_limit(running_swarm):
    error = running_swarm.run_cli_expecting_error("submit", "--to", "a", "--payload", "/dev/zero")
    assert "16 MiB" in error


@pytest.mark.slow
def test_fifo_rejects_payload_above_limit_and_reads_next_message(running_swarm):
    next_id = generate_id()
    running_swarm.write_fifo(
        "a", build_message("x" * (MAX_PAYLOAD_BYTES + 1)) + build_message("next", next_id)
    )
    assert "16 MiB" in running_swarm.wait_for_alert("bad_header")["message"]
    wait_until(lambda: running_swarm.list_tasks("task_id = ?", next_id))
