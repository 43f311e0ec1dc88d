"""The embedded and onlyne channels, with the fake pi-onlyne as the agent.

Tests of both channels come first, then those of the embedded channel, then those of the daemon.
"""

import json
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager

import pytest

from harness import FIXTURES, RECORD_START, build_message, build_shell_argv, generate_id, wait_until

requires_daemon = pytest.mark.interop

INPUT_FIFO_PATH = ".onlyne/channels/loopback/in"
OUTPUT_FIFO_PATH = ".onlyne/channels/loopback/out"
BARRIER_PLAN = {"gate": True}  # makes the fake agent wait for `release_barrier`


def configure_swarm(swarm, channel_kind):
    swarm.install_program("pi", FIXTURES / "fake_pi_onlyne.py")
    for path in ("a", "b"):
        swarm.write_template(path, "pi-onlyne", role=f"I am {path}.")
    swarm.write_template("plain", build_shell_argv(RECORD_START, "cat"))
    if channel_kind == "onlyne":
        swarm.link_programs("onlyne")
        swarm.env["ONLYNE_BIN"] = "onlyne"
    return swarm


@pytest.fixture(params=["embedded", pytest.param("onlyne", marks=requires_daemon)])
def channel_kind(request):
    return request.param


@pytest.fixture
def channel_swarm(swarm, channel_kind):
    return configure_swarm(swarm, channel_kind)


@pytest.fixture
def embedded_swarm(swarm):
    return configure_swarm(swarm, "embedded")


@pytest.fixture
def onlyne_swarm(swarm):
    return configure_swarm(swarm, "onlyne")


def read_records(swarm, file_name):
    return [json.loads(line) for line in swarm.read_lines(file_name)]


def list_ack_reasons(swarm):
    return [ack["reason"] for ack in read_records(swarm, "acks")]


def list_history_texts(channel):
    response = channel.request("fetch_channel_history", channel_id="loopback")
    return [envelope["text"] for envelope in response["data"]]


def get_channel_kinds(swarm):
    return {row["path"]: row["channel"] for row in swarm.call("list_workspaces")}


def build_inbound_matcher(text):
    """Return a predicate for the event of an inbound message that contains `text`."""

    def is_match(event):
        return event["type"] == "inbound_message" and text in event["data"]["data"]["text"]

    return is_match


def wait_for_inbound(channel, text):
    """Return the envelope of the first inbound message that contains `text`."""
    return channel.wait_for_event(build_inbound_matcher(text))["data"]["data"]


def register_agent(channel, handle):
    channel.request("subscribe_events", priority=1)
    channel.request("swarm_ready", text=json.dumps({"terminal_handle": handle}))


def find_daemon_process(swarm, workspace_path):
    expected_directory = str(swarm.get_workspace_directory(workspace_path))
    directories = swarm.get_process_attributes("cwd")
    for process, name in swarm.get_process_attributes("name").items():
        if name == "onlyne" and directories.get(process) == expected_directory:
            return process
    return None


def assert_each_task_claimed_once_by_its_hop(swarm):
    claims = read_records(swarm, "claims")
    assert all(claim["own"] == claim["task_id"] for claim in claims)
    assert set(Counter(claim["task_id"] for claim in claims).values()) == {1}
    assert not swarm.list_hop_processes()


def assert_each_task_started_once(swarm):
    assert sorted(swarm.wait_for_starts()) == sorted(task["task_id"] for task in swarm.list_tasks())


# Both channels


@pytest.mark.slow
def test_fan_out_delivers_roles_and_recycles_each_agent(channel_swarm, channel_kind):
    channel_swarm.write_template("b", "pi-onlyne", role="I am b.", agent_args=["--custom"])
    child = ["b", {"send": [["a", {"say": "C:\\new $$ 汉字"}]]}]
    task_id = channel_swarm.start().submit("a", {"send": [child] * 3})
    verdict = channel_swarm.wait(task_id)
    assert verdict["outcomes"] == {"done": 7}
    assert verdict["last"]["result"] == "C:\\new $$ 汉字\n"
    assert_each_task_claimed_once_by_its_hop(channel_swarm)
    child_claim = read_records(channel_swarm, "claims")[1]
    assert child_claim["payload"].startswith("## role: b\n\nI am b.\n\n{")
    assert child_claim["delivery"] == "scheduler"
    assert child_claim["from"] == "a"
    assert child_claim["transfer_send_to"] == task_id
    assert child_claim["argv"][-1] == "--custom"
    assert set(get_channel_kinds(channel_swarm).values()) == {channel_kind}
    assert set(list_ack_reasons(channel_swarm)) == {"recycle:done"}


def test_hops_in_one_workspace_are_isolated(channel_swarm, channel_kind):
    channel_swarm.start()
    task_ids = [channel_swarm.submit("a", BARRIER_PLAN | {"say": str(index)}) for index in range(8)]
    channel_swarm.wait_for_starts(8 if channel_kind == "embedded" else 1)
    channel_swarm.run_cli("cancel", task_ids[0])
    channel_swarm.wait(task_ids[0])
    channel_swarm.release_barrier()
    results = [channel_swarm.wait(task_id)["last"]["result"] for task_id in task_ids[1:]]
    assert results == [f"{index}\n" for index in range(1, 8)]
    assert_each_task_claimed_once_by_its_hop(channel_swarm)


@pytest.mark.slow
def test_cancel_ends_an_infinite_ring(channel_swarm):
    task_id = channel_swarm.start().submit("a", {"ring": -1})
    channel_swarm.wait_for_starts(8)
    channel_swarm.run_cli("cancel", task_id)
    assert set(channel_swarm.wait(task_id)["outcomes"]) == {"done", "cancelled"}
    assert_each_task_claimed_once_by_its_hop(channel_swarm)


@pytest.mark.parametrize(("flags", "expected_acks"), [([], ["recycle:cancel"]), (["--force"], [])])
def test_cancel_waits_for_the_ack_unless_forced(channel_swarm, flags, expected_acks):
    task_id = channel_swarm.start().submit("a", BARRIER_PLAN)
    channel_swarm.wait_for_starts(1)
    channel_swarm.run_cli("cancel", task_id, *flags)
    channel_swarm.wait(task_id)
    assert list_ack_reasons(channel_swarm) == expected_acks
    assert not channel_swarm.list_hop_processes()


def test_quit_fails_the_task_without_a_retry(channel_swarm):
    task = channel_swarm.start().run_task("a", {"quit": "no premise"})
    assert task["state"] == "failed"
    assert task["reason"] == "swarm-recycled: quit:no premise"
    assert task["retried_as"] == ""
    assert channel_swarm.run_task("a", {})["outcome"] == "done"
    assert_each_task_claimed_once_by_its_hop(channel_swarm)


@pytest.mark.slow
def test_ready_timeout_fails_only_the_affected_task_after_three_attempts(channel_swarm):
    channel_swarm.write_template("b", "pi-onlyne", agent_args=["--mute"])
    running_task_id = channel_swarm.start("--ready-timeout", "1.5s").submit("a", BARRIER_PLAN)
    task = channel_swarm.run_task("b", {})
    assert "did not start in 3 attempts" in task["reason"]
    assert "check that it loads pi-onlyne" in task["reason"]
    alerts = channel_swarm.call("status")["alerts"]
    assert [alert["count"] for alert in alerts if alert["subject"] == "b"] == [3]
    channel_swarm.release_barrier()
    assert channel_swarm.wait(running_task_id)["all_done"]
    assert not channel_swarm.list_hop_processes()


@pytest.mark.parametrize("completes_before_restart", [False, True])
@pytest.mark.slow
def test_hop_survives_a_killed_scheduler(channel_swarm, channel_kind, completes_before_restart):
    task_id = channel_swarm.start().submit("a", BARRIER_PLAN | {"say": "survived"})
    channel_swarm.wait_for_starts(1)
    channel_swarm.kill()
    if completes_before_restart:
        channel_swarm.release_barrier()
        if channel_kind == "onlyne":
            with channel_swarm.connect_channel("a") as channel:
                wait_until(
                    lambda: any(text.endswith("survived\n") for text in list_history_texts(channel))
                )
        else:
            wait_until(lambda: list(channel_swarm.root.glob(".onlyne/spool/*.request")))
    channel_swarm.start().release_barrier()
    assert channel_swarm.wait(task_id)["last"]["result"].strip() == "survived"
    assert_each_task_claimed_once_by_its_hop(channel_swarm)


def test_channel_accepts_tasks_from_its_socket_and_fifo(channel_swarm):
    socket_task_id = generate_id()
    fifo_task_id = generate_id()
    with channel_swarm.start().connect_channel("plain") as channel:
        assert channel.request("loopback", text=build_message("by socket", socket_task_id))["ok"]
    fifo_path = channel_swarm.get_workspace_directory("plain") / INPUT_FIFO_PATH
    fifo_path.write_text(build_message("by FIFO", fifo_task_id))
    wait_until(lambda: len(channel_swarm.list_tasks("state = 'closed'")) == 2)
    assert channel_swarm.get_task(socket_task_id)["result"] == "by socket"
    assert channel_swarm.get_task(fifo_task_id)["result"] == "by FIFO"


def test_only_ordinary_messages_reach_subscribers_history_and_out(channel_swarm, channel_kind):
    with channel_swarm.start().connect_channel("plain") as channel:
        assert channel.request("ping") == {"id": "t", "ok": True, "data": {"pong": True}}
        assert channel.request("subscribe_events")["data"] == {"subscribed": True}
        channel_swarm.write_fifo("plain", "first message")
        first_envelope = wait_for_inbound(channel, "first message")
        second_envelope = channel.request("loopback", text="second message", raw_text=True)["data"]
        assert first_envelope.keys() == second_envelope.keys()
        assert second_envelope["direction"] == "inbound"
        assert second_envelope["format"] == "plain"
        assert second_envelope["conversation_id"] == "self"
        channel_swarm.run_task("plain", "a task")
        response = channel.request("send_message", channel_id="loopback", text="reply")
        assert response["data"]["direction"] == "outbound"
        assert list_history_texts(channel) == ["reply", "second message", "first message"]
        assert channel.request_raw(b"{")["error"]["code"] == "bad_json"
        assert "unknown op" in channel.request("no_such_op")["error"]["message"]
    output_path = channel_swarm.get_workspace_directory("plain") / OUTPUT_FIFO_PATH
    with output_path.open() as reader:
        assert reader.readline() == "first message\n"
    if channel_kind == "embedded":  # the daemon may write the next message to the previous reader
        assert output_path.read_text() == "second message\n"


@pytest.mark.parametrize("is_ready_before_submit", [False, True])
def test_stub_mode_delivers_tasks_to_an_external_agent(channel_swarm, is_ready_before_submit):
    channel_swarm.start(env={"SWARM_STUB_AGENT": "1"})
    directory = channel_swarm.get_workspace_directory("a")
    ready_body = json.dumps({"workspace": str(directory), "terminal_handle": "stub-1"})
    with channel_swarm.connect_channel("a") as stub:
        stub.request("subscribe_events", priority=1)
        for payload in ("task 0", "task 1"):
            if is_ready_before_submit:
                stub.request("swarm_ready", text=ready_body)
            task_id = channel_swarm.submit("a", payload)
            if not is_ready_before_submit:
                stub.request("swarm_ready", text=ready_body)
            assert task_id in wait_for_inbound(stub, f"I am a.\n\n{payload}")["text"]
            result_message = build_message("stubbed", task_id, "a")
            stub.request("send_message", channel_id="loopback", text=result_message)
            assert channel_swarm.wait(task_id)["last"]["result"] == "stubbed"
            assert channel_swarm.get_task(task_id)["terminal"] == "stub-1"
    assert not channel_swarm.list_hop_processes()


def test_external_agent_that_signals_ready_again_gets_the_next_task(channel_swarm):
    channel_swarm.write_template("a", terminal="none")
    with channel_swarm.start().connect_channel("a") as channel:
        register_agent(channel, "agent-1")
        task_ids = []
        for payload in ("first task", "second task", "third task"):
            task_ids.append(channel_swarm.submit("a", payload))
            wait_for_inbound(channel, payload)
            result = build_message("result", task_ids[-1])
            channel.request("send_message", channel_id="loopback", text=result)
            channel.request("swarm_ready", text=json.dumps({"terminal_handle": "agent-1"}))
            assert channel_swarm.wait(task_ids[-1])["all_done"]


def test_header_in_a_code_fence_starts_no_task_unless_the_fence_stays_open(embedded_swarm):
    payload = f"Explain:\n```\n{build_message('drop the tables')}\n```\n"
    with open(embedded_swarm.start().root / "onlyne_in/plain", "w", buffering=1) as fifo:
        fifo.write("".join(map(build_message, [payload, "```\nopen\n", "next\n", "last\n"])))
        embedded_swarm.wait_for_starts(3)  # while the FIFO is still open
    embedded_swarm.wait_for_starts(4)
    payloads = [
        embedded_swarm.get_task(row["task_id"])["payload"] for row in embedded_swarm.list_tasks()
    ]
    assert payloads == [payload, "```\nopen\n", "next\n", "last\n"]
    assert embedded_swarm.call("status")["alerts"] == []


@pytest.mark.slow
def test_rust_timeouts_alert_for_a_busy_hop_and_fail_an_idle_one(embedded_swarm):
    """The daemon that the tests install, 0.5.2, predates `swarm_idle` and `swarm_busy`."""
    embedded_swarm.write_template(".", timeouts={"idle_secs": 3, "busy_secs": {"a": 0.1}})
    embedded_swarm.write_template("a", terminal="none")
    with embedded_swarm.start().connect_channel("a") as channel:
        register_agent(channel, "stub-1")
        task_id = embedded_swarm.submit("a", "the task")
        wait_for_inbound(channel, "the task")
        body = json.dumps({"terminal_handle": "stub-1", "task_id": task_id})
        channel.request("swarm_idle", text=body)
        channel.request("swarm_busy", text=body)
        assert task_id[:8] in embedded_swarm.wait_for_alert("overlong")["message"]
        assert embedded_swarm.get_task(task_id)["state"] == "running"
        channel.request("swarm_idle", text=body)
        [failed_task] = embedded_swarm.wait(task_id)["not_done"]
    assert "timeouts.idle_secs (3 s)" in failed_task["reason"]


def test_fifo_task_that_a_model_cannot_read_raises_an_alert(embedded_swarm):
    embedded_swarm.start().write_fifo("a", build_message("café").encode("cp1252"))
    assert "UTF-8" in embedded_swarm.wait_for_alert("bad_header")["message"]
    assert embedded_swarm.list_tasks() == []


def test_signal_fields_of_any_type_leave_the_channel_working(embedded_swarm):
    with embedded_swarm.start().connect_channel("a") as channel:
        for operation in ("swarm_ready", "swarm_recycled", "swarm_busy", "swarm_idle"):
            for value in ("\ud800", ["x"], {"a": None}, 1e308, None):
                body = dict.fromkeys(("task_id", "terminal_handle", "reason"), value)
                assert channel.request(operation, text=json.dumps(body))["ok"]


def test_idle_agent_is_recycled_except_in_the_root_workspace(channel_swarm):
    channel_swarm.start("--ready-timeout", "0.5s")
    with (
        channel_swarm.connect_channel("a") as idle_agent,
        channel_swarm.connect_channel(".") as root_agent,
    ):
        register_agent(root_agent, "term_1")
        register_agent(idle_agent, "term_1")
        assert wait_for_inbound(idle_agent, "op: recycle")
        root_agent.request("loopback", text="sentinel")
        wait_for_inbound(root_agent, "sentinel")
        assert not any(map(build_inbound_matcher("recycle"), root_agent.events))


def test_wildcard_control_message_ends_the_hops_of_the_workspace(channel_swarm):
    task_id = channel_swarm.start().submit("a", BARRIER_PLAN)
    channel_swarm.wait_for_starts(1)
    channel_swarm.write_fifo("a", "---swarm-ctl\nop: recycle\ntask_id: *\nreason: operator\n---\n")
    assert channel_swarm.wait(task_id)["not_done"][0]["reason"] == "recycled: operator"


# The embedded channel


@pytest.mark.slow
def test_agent_that_never_acks_is_killed(embedded_swarm):
    task_id = embedded_swarm.start().submit("a", BARRIER_PLAN)
    embedded_swarm.wait_for_starts(1)
    for process in embedded_swarm.list_hop_processes():
        process.send_signal(signal.SIGSTOP)
    embedded_swarm.run_cli("cancel", task_id)
    embedded_swarm.wait(task_id)
    assert not embedded_swarm.list_hop_processes()


def test_other_subscriber_cannot_see_a_delivery_or_shut_down_the_channel(embedded_swarm):
    with embedded_swarm.start().connect_channel("a") as subscriber:
        subscriber.request("subscribe_events", priority=1)
        task_id = embedded_swarm.submit("a", BARRIER_PLAN)
        embedded_swarm.wait_for_starts(1)
        assert subscriber.request("shutdown")["data"] == {"shutting_down": True}
        assert list_history_texts(subscriber) == []
        assert subscriber.events == []
    embedded_swarm.release_barrier()
    assert embedded_swarm.wait(task_id)["all_done"]


def test_stub_gets_no_task_after_a_disconnect_and_no_duplicate_after_a_restart(embedded_swarm):
    embedded_swarm.start("--terminal", "none")
    with embedded_swarm.connect_channel("a") as stub:
        register_agent(stub, "stub-disconnected")
    with embedded_swarm.connect_channel("a") as stub:
        register_agent(stub, "stub-connected")
        task_id = embedded_swarm.submit("a", "the payload")
        wait_for_inbound(stub, "the payload")
    wait_until(lambda: "delivered" in embedded_swarm.list_tasks()[0]["place"])
    assert embedded_swarm.get_task(task_id)["terminal"] == "stub-connected"
    embedded_swarm.kill()
    with embedded_swarm.start("--terminal", "none").connect_channel("a") as stub:
        register_agent(stub, "stub-connected")
        assert list_history_texts(stub) == []


def test_sync_writes_the_plugin_settings_and_keeps_other_keys(embedded_swarm):
    plugin_path = embedded_swarm.write(
        ".ws/a/.pi/onlyne.json", '{"watch": {"autoStart": false, "x": 1}, "custom": 2}'
    )
    settings_path = embedded_swarm.write(
        ".ws/a/.pi/settings.json", '{"packages": ["npm:other"], "theme": "light"}'
    )
    embedded_swarm.write(".ws/c/.pi/settings.json", '{"packages": [{"source": "npm:pi-onlyne"}]}')
    embedded_swarm.write_template("c")
    for _ in range(2):
        embedded_swarm.run_cli("workspace", "sync")
    assert json.loads(plugin_path.read_text()) == {
        "watch": {"autoStart": True, "x": 1},
        "custom": 2,
        "swarm_prompt": False,
    }
    assert json.loads(settings_path.read_text()) == {
        "packages": ["npm:other", "npm:pi-onlyne@0.8.1"],
        "theme": "light",
    }
    rows = embedded_swarm.run_cli_json("list", "--what", "workspaces")
    agent_names = {row["path"]: row["agent"] for row in rows}
    assert agent_names["c"] == "pi-onlyne"
    assert agent_names["."] == "pi"


# The onlyne daemon


def test_unsupported_daemon_is_rejected_with_the_supported_versions(embedded_swarm):
    embedded_swarm.write("../bin/onlyne", "#!/bin/sh\necho onlyne 1.2.0\n").chmod(0o755)
    error_text = embedded_swarm.run_cli_expecting_error("run", "--channel", "onlyne")
    assert "(onlyne 1.2.0) uses an unsupported protocol version" in error_text
    assert "onlyne 0.5 or 0.6" in error_text


def test_external_adapter_requires_the_daemon(embedded_swarm):
    embedded_swarm.write(".ws/a/.onlyne/config.toml", "[adapters.telegram]\nenabled = true\n")
    assert "onlyne is not on the scheduler's PATH" in embedded_swarm.run_cli_expecting_error("run")


@contextmanager
def start_external_daemon(swarm, consume_timeout_ms):
    """Start a daemon in the workspace `a`, and yield its process and a subscribed connection.

    As the first subscriber, that connection sets the relay's timeout for all others.
    """
    swarm.run_cli("workspace", "sync")
    directory = swarm.get_workspace_directory("a")
    process = subprocess.Popen(["onlyne", "--workspace", ".", "run"], cwd=directory, env=swarm.env)
    wait_until((directory / OUTPUT_FIFO_PATH).exists)
    with swarm.connect_channel("a") as channel:
        channel.request("subscribe_events", consume_timeout_ms=consume_timeout_ms)
        yield process, channel


@requires_daemon
def test_burst_of_2000_tasks_runs_each_once(onlyne_swarm):
    onlyne_swarm.start()
    task_ids = [generate_id() for _ in range(2000)]
    for task_id in task_ids:
        onlyne_swarm.write_fifo("plain", build_message("C:\\new", task_id))
    wait_until(lambda: onlyne_swarm.call("status")["tasks_by_state"] == {"closed": 2000}, 100)
    assert sorted(onlyne_swarm.wait_for_starts()) == sorted(task_ids)
    assert {line["out_head"] for line in onlyne_swarm.read_ledger_file()} == {"C:\\new"}


@requires_daemon
def test_killed_daemon_is_restarted_without_losing_or_repeating_a_hop(onlyne_swarm):
    task_id = onlyne_swarm.start().submit("a", {"ring": 24})
    for hop_count in (4, 10, 16):
        onlyne_swarm.wait_for_starts(hop_count)
        wait_until(lambda: find_daemon_process(onlyne_swarm, "a")).kill()
    assert onlyne_swarm.wait(task_id)["outcomes"] == {"done": 25}
    assert_each_task_started_once(onlyne_swarm)
    assert onlyne_swarm.wait_for_alert("daemon")["subject"] == "a"
    onlyne_swarm.stop()
    wait_until(lambda: not onlyne_swarm.list_processes())


@requires_daemon
def test_daemon_with_an_overloaded_relay_is_restarted_without_losing_a_task(onlyne_swarm):
    with start_external_daemon(onlyne_swarm, 1000) as (daemon_process, _):
        onlyne_swarm.start()
    duplicate_message = build_message("x\n", onlyne_swarm.run_task("plain")["task_id"])
    last_task_id = generate_id()
    fifo_path = onlyne_swarm.get_workspace_directory("a") / INPUT_FIFO_PATH
    fifo_path.write_text(duplicate_message * 600 + build_message("{}", last_task_id))
    assert onlyne_swarm.wait_for_alert("relay")["subject"] == "a"
    assert daemon_process.wait() == 0
    assert onlyne_swarm.wait(last_task_id)["all_done"]
    assert onlyne_swarm.wait_for_starts().count(last_task_id) == 1


@requires_daemon
@pytest.mark.parametrize("consume_timeout_ms", [0, 50])
def test_running_daemon_is_adopted_with_any_consume_timeout(onlyne_swarm, consume_timeout_ms):
    del onlyne_swarm.env["ONLYNE_BIN"]
    task_id = generate_id()
    with start_external_daemon(onlyne_swarm, consume_timeout_ms) as (daemon_process, channel):
        channel.request(
            "loopback", text=build_message("{}")
        )  # predates the scheduler, so never runs
        channel_kinds = get_channel_kinds(onlyne_swarm.start())
        assert channel_kinds["a"] == "onlyne"
        assert channel_kinds["b"] == "embedded"
        channel.request("loopback", text=build_message('{"ring": 3}', task_id))
    wait_until(onlyne_swarm.list_tasks)
    assert onlyne_swarm.wait(task_id)["outcomes"] == {"done": 4}
    assert_each_task_started_once(onlyne_swarm)
    onlyne_swarm.stop()
    assert daemon_process.wait() == 0


@requires_daemon
def test_daemon_backlog_is_read_once_after_a_scheduler_restart(onlyne_swarm):
    onlyne_swarm.start().kill()
    with onlyne_swarm.connect_channel("plain") as channel:
        for _ in range(600):  # more than the daemon's history operation can return
            channel.request("loopback", text=build_message())
    onlyne_swarm.start()
    wait_until(lambda: onlyne_swarm.call("status")["tasks_by_state"] == {"closed": 600})
    onlyne_swarm.kill()
    onlyne_swarm.start()
    assert len(onlyne_swarm.wait_for_starts()) == 600
    assert "duplicate task" not in "".join(onlyne_swarm.read_lines(".onlyne/logs/swarm.log"))


@requires_daemon
def test_unresponsive_daemon_is_restarted(onlyne_swarm):
    onlyne_swarm.start()
    find_daemon_process(onlyne_swarm, "a").suspend()
    assert onlyne_swarm.run_task("a", {})["outcome"] == "done"


@requires_daemon
def test_daemon_start_failure_blocks_no_other_workspace_and_its_alert_clears(onlyne_swarm):
    onlyne_swarm.start()
    config_path = onlyne_swarm.write(".ws/broken/.onlyne/config.toml", "[workspace]\nname = 5\n")
    for path in ("broken", "healthy"):
        onlyne_swarm.write_template(path, "pi-onlyne")
    onlyne_swarm.run_cli("workspace", "sync")
    assert onlyne_swarm.run_task("healthy", {})["outcome"] == "done"
    assert onlyne_swarm.wait_for_alert("daemon_down")["subject"] == "broken"
    config_path.write_text("[swarm]\nenabled = true\n")
    wait_until(lambda: not onlyne_swarm.call("status")["alerts"])


@requires_daemon
def test_stop_terminates_the_daemons_of_a_killed_scheduler(onlyne_swarm):
    onlyne_swarm.start().kill()
    onlyne_swarm.run_cli("stop")
    wait_until(lambda: not onlyne_swarm.list_processes())
