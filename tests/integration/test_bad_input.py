"""Invalid requests on the socket and in the spool, and special files, cost one request each."""

import json
import os
import random
import shutil

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv, generate_id, wait_until
from swarm_operations import OPERATIONS

# These wait, or would end the test's scheduler or its hop.
SKIPPED_OPERATIONS = {"stop", "abort", "wait", "await_change", "complete", "quit", "cancel", "ask"}
FUZZ_VALUES = [
    *(None, True, 0, -1, 1.5, 2**63, 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "a", "\0", "\ud800", "\udc80", "../x", "%", "x" * 5000),
    *([], [None], [""], ["\0"], [[]], {}, {"": None}, {"command": [1]}),
]


@pytest.fixture
def running_swarm(swarm):
    swarm.write_template("a", ["cat"])
    return swarm.start()


def write_spool_file(swarm, name, request):
    content = request if isinstance(request, bytes) else json.dumps(request)
    swarm.write("request.tmp", content).rename(swarm.root / ".onlyne/spool" / name)


def list_spool_suffixes(swarm):
    return sorted(filter(None, (path.suffix for path in (swarm.root / ".onlyne/spool").iterdir())))


@pytest.mark.slow
def test_bad_spool_files_are_set_aside_and_block_no_hop(running_swarm):
    swarm = running_swarm
    spool = swarm.root / ".onlyne/spool"
    swarm.stop()
    os.mkfifo(spool / "fifo.request")
    (spool / "directory.request").mkdir()
    (spool / "link.request").symlink_to("/dev/zero")
    (spool / "taken.request.damaged/child").mkdir(parents=True)
    write_spool_file(swarm, "taken.request", b"[")
    write_spool_file(swarm, f"{'n' * 247}.request", b"\xff")
    (spool / "blocked.reply").mkdir()
    write_spool_file(swarm, "blocked.request", {"op": "status", "awaited": True})
    write_spool_file(swarm, "control.request", {"op": "stop"})
    write_spool_file(swarm, "overflow.request", {"op": "list_tasks", "limit": "x"})
    for index in range(2):
        tell = {"op": "tell", "to": "a", "text": "hello", "request_id": ""}
        write_spool_file(swarm, f"tell{index}.request", tell)
    (spool / "bell").unlink()
    (spool / "bell").mkdir()

    assert swarm.start().run_task("a", "runs")["result"] == "runs"
    assert list_spool_suffixes(swarm) == [*[".damaged"] * 8, *[".refused"] * 2, ".reply"]
    alerts = swarm.call("status")["alerts"]
    assert [alert["kind"] for alert in alerts] == ["spool"] * 8


def test_file_in_place_of_the_spool_or_the_ledger_file_blocks_no_hop(running_swarm):
    swarm = running_swarm
    shutil.rmtree((swarm.root / ".onlyne/spool").rename(swarm.base / "spool"))
    (swarm.root / ".onlyne/spool").touch()
    os.mkfifo(swarm.root / "fifo")
    (swarm.root / "fifo").rename(swarm.root / ".onlyne/ledger.jsonl")
    task = swarm.run_task("a", "runs")
    assert [line["task_id"] for line in swarm.read_ledger_file()] == [task["task_id"]]


@pytest.mark.parametrize("command", ["mkdir", "mkfifo"])
def test_special_file_in_place_of_the_result_does_not_block_the_outcome(swarm, command):
    script = f'{command} "$ONLYNE_SWARM_HOP_DIR/result.json"; echo result'
    swarm.write_template("a", build_shell_argv(script))
    assert swarm.start().run_task("a")["result"] == "result\n"


def test_request_with_too_many_values_is_rejected_but_a_payload_of_json_is_not(running_swarm):
    arrays = json.dumps([[]] * 200_000)
    with running_swarm.connect() as client:
        response = client.request_raw(b'{"op": "ping", "id": %b}' % arrays.encode())
        assert "more than 100,000 values" in response["error"]["message"]
        assert client.request("submit", to="a", payload_markdown=f'\\"{arrays}')["ok"]


def generate_requests(generator, valid_values):
    """Yield requests of each operation in which one argument is replaced by a value to fuzz."""
    for name, operation in sorted(OPERATIONS.items()):
        if name in SKIPPED_OPERATIONS:
            continue
        parameters = operation.parameters
        valid = {key: valid_values.get(key, "a") for key in parameters.required}
        for parameter in parameters.validators:
            for value in generator.sample(FUZZ_VALUES, int(os.environ.get("FUZZ_COUNT", "8"))):
                yield {"op": name, **valid, parameter: value}


@pytest.mark.slow
def test_no_argument_causes_an_internal_error(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.start("--workers", "1")
    task_id = swarm.submit("a")
    swarm.wait_for_starts(1)
    valid_values = {
        "task_id": task_id,
        "spec": {"command": ["true"]},
        "enabled": True,
        "request_id": generate_id(),
    }
    failures = []
    with swarm.connect() as client:
        for request in generate_requests(random.Random(17), valid_values):
            error = client.request_raw(json.dumps(request).encode())["error"]
            if error and ("internal error" in error["message"] or error["code"] == "unavailable"):
                failures.append(f"{request!r:.200}: {error['message']}")
        assert failures == []
        assert client.request("status")["ok"]
    swarm.stop("--now")
    wait_until(lambda: not swarm.list_processes())


def test_socket_request_of_a_hop_does_not_overtake_its_spooled_one(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    spooled_id = generate_id()
    send = {"task_id": swarm.first, "to": "b", "text": "x"}
    write_spool_file(swarm, "first.request", {"op": "send", "new_id": spooled_id, **send})
    join_id = swarm.call("send", after=["sent"], **send)["task_id"]
    rows = swarm.query_ledger("SELECT awaited FROM awaits WHERE task_id = ?", join_id)
    assert rows == [{"awaited": spooled_id}]
