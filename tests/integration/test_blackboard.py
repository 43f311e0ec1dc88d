"""The blackboard. The tests run commands on behalf of hops that wait at the barrier."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, Screen, build_shell_argv, wait_until

PEER_COUNT = 12


@pytest.fixture
def peer_ids(swarm):
    """Start `PEER_COUNT` hops of one family in the workspace `peer`, and return their ids."""
    swarm.write_template("peer", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.start().submit("peer", count=PEER_COUNT)
    return swarm.wait_for_starts(PEER_COUNT)


def run_cli_as_hop(swarm, task_id, *arguments, **options):
    return swarm.run_cli(*arguments, env={"ONLYNE_SWARM_TASK": task_id}, **options)


def read_inbox_texts(swarm, task_id):
    return [message["text"] for message in swarm.call("inbox", task_id=task_id)["messages"]]


@pytest.mark.slow
def test_concurrent_stakes_have_one_winner_that_the_errors_name(swarm, peer_ids):
    def stake_goal(task_id):
        return run_cli_as_hop(swarm, task_id, "board", "stake", "g1", "hypothesis", status=None)

    assert swarm.run_cli("board", "goal", "Make it fast").stdout == "g1\n"
    with ThreadPoolExecutor(PEER_COUNT) as pool:
        results = dict(zip(peer_ids, pool.map(stake_goal, peer_ids), strict=True))
    [winner_id] = [task_id for task_id, result in results.items() if result.returncode == 0]
    rejection_count = sum(
        f"held by {winner_id[:8]}" in result.stderr for result in results.values()
    )
    assert rejection_count == PEER_COUNT - 1


@pytest.mark.slow
def test_lease_survives_scheduler_restart(swarm, peer_ids):
    holder_id = peer_ids[0]
    swarm.run_cli("board", "goal", "Make it fast")
    run_cli_as_hop(swarm, holder_id, "board", "stake", "g1", "hypothesis")
    swarm.kill()
    swarm.start()
    assert swarm.run_cli("peers", "--goal", "g1", "-q").stdout.split() == [holder_id]
    output = run_cli_as_hop(swarm, holder_id, "status", "--self", "--json").stdout
    status = json.loads(output)["data"]
    assert 250 < status["lease_left_s"] <= 300
    assert (status["sandbox"], status["port"], status["tries_left"]) == (None, None, None)


@pytest.mark.slow
def test_lease_ends_on_release_and_when_the_hop_ends(swarm, peer_ids):
    swarm.run_cli("board", "goal", "Make it fast")
    run_cli_as_hop(swarm, peer_ids[0], "board", "stake", "g1", "first hypothesis")
    run_cli_as_hop(swarm, peer_ids[0], "board", "release")
    run_cli_as_hop(swarm, peer_ids[1], "board", "stake", "g1", "second hypothesis")
    assert [stake["by"] for stake in swarm.call("board")["stakes"]] == [peer_ids[1]]
    swarm.release_barrier()
    wait_until(lambda: not swarm.call("board")["stakes"])


@pytest.mark.slow
def test_lease_expires_without_output_or_heartbeat(swarm, peer_ids):
    idle_id, heartbeat_id, active_id = peer_ids[:3]
    for task_id in (idle_id, heartbeat_id, active_id):
        goal = swarm.call("board_goal", text="goal")["goal"]
        swarm.call("board_stake", task_id=task_id, goal=goal, text="x", ttl_s=1.5)

    def renew_leases_and_check_expiry():
        swarm.call("board_heartbeat", task_id=heartbeat_id)
        (swarm.get_hop_directory(active_id) / "stdout").write_text("working")
        return len(swarm.call("board")["stakes"]) < 3

    wait_until(renew_leases_and_check_expiry)
    assert [stake["goal"] for stake in swarm.call("board")["stakes"]] == ["g2", "g3"]
    assert (
        "lease has expired" in run_cli_as_hop(swarm, idle_id, "board", "heartbeat", status=1).stderr
    )


@pytest.mark.slow
def test_lease_is_independent_of_the_timestamps_of_output(swarm, peer_ids):
    """After a step of the system clock, new output has a time far in the past or the future."""
    active_id, idle_id = peer_ids[:2]
    os.utime(swarm.get_hop_directory(idle_id) / "stdout", (time.time() + 86400,) * 2)
    for task_id in (active_id, idle_id):
        goal = swarm.call("board_goal", text="goal")["goal"]
        swarm.call("board_stake", task_id=task_id, goal=goal, text="x", ttl_s=1.5)

    def write_output_and_check_expiry():
        for name in ("stdout", "stderr"):
            os.utime(swarm.get_hop_directory(active_id) / name, (time.time() - 86400,) * 2)
        return len(swarm.call("board")["stakes"]) < 2

    wait_until(write_output_and_check_expiry)
    assert [stake["by"] for stake in swarm.call("board")["stakes"]] == [active_id]


def test_board_redacts_secrets_before_it_truncates_them(swarm):
    secret = "sk-board-0123456789abcdef"
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    task_id = swarm.start(env={"SERVICE_API_KEY": secret}).submit("a")
    swarm.wait_for_starts(1)
    text = "x" * 80 + secret
    swarm.call("board_goal", text=text)
    swarm.call("board_stake", task_id=task_id, goal="g1", text=text)
    swarm.call("board_propose", goal="g1", text=text)
    swarm.call("tell", to=f"#{secret}", text=text)
    error = swarm.run_cli_expecting_error("board", "goal", "t", "--verify", f"check {secret}")
    assert "SERVICE_API_KEY" in error
    outputs = [
        error,
        (swarm.root / "BLACKBOARD.md").read_text(),
        str(swarm.query_ledger("SELECT * FROM board")),
    ]
    assert not [output for output in outputs if secret[:10] in output]
    assert swarm.call("board")["goals"][0]["text"] == "x" * 80 + "[secret]"


@pytest.mark.slow
def test_refuted_hypothesis_is_rejected_with_its_evidence(swarm):
    failing_agent = build_shell_argv(
        "onlyne-swarm board stake g1 'Use a linked list.'",
        "for attempt in 1 2 3; do echo $attempt >change; onlyne-swarm complete done; done",
    )
    verify = build_shell_argv("! test -e change || { echo eviction is wrong; exit 1; }")
    swarm.write_template("first", failing_agent, sandbox={"verify": verify})
    swarm.write_template("second", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.commit_files({"README": "text"})
    swarm.start()
    for text in ("Implement the cache", "Implement the queue", "implement the  cache"):
        swarm.call("board_goal", text=text)
    assert swarm.run_task("first")["outcome"] == "failed"
    swarm.kill()
    task_id = swarm.start().submit("second")
    swarm.wait_for_starts(1)

    with swarm.connect() as connection:
        for goal, text in (("g1", " USE a\nlinked list"), ("g3", "'use a linked list'")):
            response = connection.request("board_stake", task_id=task_id, goal=goal, text=text)
            assert "in the graveyard" in response["error"]["message"]
            assert "eviction is wrong" in response["error"]["message"]
    other_stake = swarm.call("board_stake", task_id=task_id, goal="g1", text="use a hash map")
    assert other_stake["saved_work"] is None
    assert swarm.call("board_stake", task_id=task_id, goal="g2", text="use a linked list")


@pytest.mark.slow
def test_next_holder_is_offered_the_work_of_a_peer_that_died(swarm):
    sandbox = {"verify": ["true"]}
    stake = "onlyne-swarm board stake g1"
    swarm.write_template(
        "first",
        build_shell_argv(f"{stake} 'a trie'", "echo half >trie.py", "kill -9 $$"),
        sandbox=sandbox,
    )
    swarm.write_template("idle", build_shell_argv(f"{stake} nothing", "exit 1"), sandbox=sandbox)
    apply_offer = 'eval "$(grep -o \'git cherry-pick[^`]*\' "$TMPDIR/offer")"'
    swarm.write_template(
        "next",
        build_shell_argv(f'{stake} finish | tee "$TMPDIR/offer"', apply_offer, "cat trie.py"),
        sandbox=sandbox,
    )
    swarm.commit_files({"README": "text"})
    swarm.start().call("board_goal", text="Index the words")
    first_id = swarm.run_task("first")["task_id"]
    swarm.run_task("idle")
    result = swarm.run_task("next")["result"]
    assert f"`onlyne-swarm diff {first_id[:8]}`" in result
    assert "a trie" in result
    assert result.endswith("half\n")
    assert "+half" in swarm.run_cli("diff", first_id[:8]).stdout


@pytest.mark.slow
def test_snapshot_of_multibyte_text_is_bounded_and_explain_is_read_only(swarm, peer_ids):
    assert swarm.run_cli("board", "explain").stdout.startswith("unknown")
    for _ in range(300):
        swarm.call("board_goal", text="🐝汉字" * 500)
    run_cli_as_hop(swarm, peer_ids[0], "board", "stake", "g7", "一个想法")
    run_cli_as_hop(swarm, peer_ids[1], "board", "challenge", "g7", "it will not scale")
    rows_before = swarm.query_ledger("SELECT * FROM board")

    explanation = swarm.run_cli("board", "explain").stdout
    assert (swarm.root / "BLACKBOARD.md").stat().st_size < 1000
    assert len(explanation.encode()) < 1000
    assert f"g7 by {peer_ids[0][:8]}: 一个想法" in explanation
    assert "[truncated]" in explanation
    assert swarm.query_ledger("SELECT * FROM board") == rows_before

    swarm.stop("--now")
    assert "g7 challenge: it will not scale" in swarm.run_cli("board", "show").stdout


def test_snapshot_does_not_overwrite_a_user_file(swarm):
    swarm.write_template("a", ["cat"])
    swarm.start()
    user_file = swarm.write("BLACKBOARD.md", "my notes")
    swarm.run_cli("board", "goal", "x")
    assert swarm.wait_for_alert("blackboard")["count"] == 1
    assert user_file.read_text() == "my notes"


def test_messages_reach_each_recipient_once_and_create_no_task(swarm, peer_ids):
    sender_id, recipient_id, other_id = peer_ids[:3]
    run_cli_as_hop(swarm, sender_id, "tell", recipient_id[:8], "to one")
    run_cli_as_hop(swarm, sender_id, "tell", "peer", "to all peers")
    run_cli_as_hop(swarm, sender_id, "tell", "#api", "to a channel")
    assert "did you mean peer?" in swarm.run_cli_expecting_error("tell", "pere", "x")
    assert "to one" in run_cli_as_hop(swarm, recipient_id, "inbox").stdout
    assert read_inbox_texts(swarm, recipient_id) == []
    assert read_inbox_texts(swarm, other_id) == ["to all peers", "to a channel"]

    swarm.run_cli("tell", "peer", "to a later hop")
    later_id = swarm.submit("peer")
    swarm.wait_for_starts(PEER_COUNT + 1)
    assert read_inbox_texts(swarm, later_id) == ["to a later hop"]
    assert len(swarm.list_tasks()) == PEER_COUNT + 1


def test_request_id_is_idempotent_and_bound_to_its_operation(swarm):
    swarm.write_template("a", ["cat"])
    swarm.start()
    goals = [swarm.call("board_goal", text="x", request_id="r1")["goal"] for _ in range(2)]
    assert goals == ["g1", "g1"]
    with swarm.connect() as connection:
        response = connection.request("inbox", request_id="r1")
    assert not response["ok"]
    assert "request_id" in response["error"]["message"]


@pytest.mark.slow
def test_abort_cancels_every_hop_and_locks_the_board_until_resume(swarm, peer_ids):
    swarm.run_cli("board", "goal", "existing")
    assert len(swarm.run_cli_json("abort", "--reason", "enough")["cancelled"]) == PEER_COUNT
    swarm.wait(peer_ids[0])
    wait_until(lambda: not swarm.list_hop_processes())
    swarm.kill()
    swarm.start()
    assert "locked (enough)" in swarm.run_cli_expecting_error("board", "goal", "rejected")

    swarm.run_cli("resume")
    assert swarm.run_cli("board", "goal", "accepted", "--after", "g1").stdout == "g2\n"
    swarm.submit("peer")
    new_id = swarm.wait_for_starts(PEER_COUNT + 1)[-1]
    result = run_cli_as_hop(swarm, new_id, "board", "stake", "g2", "x", status=1)
    assert "g2 has unmet prerequisites: g1" in result.stderr


@pytest.mark.interop
def test_tui_shows_the_board(swarm, peer_ids):
    swarm.run_cli("board", "goal", "Make it fast")
    with Screen(swarm, "attach") as screen:
        screen.wait_for_text(f"{PEER_COUNT} running")
        screen.press_keys("b")
        run_cli_as_hop(swarm, peer_ids[0], "board", "stake", "g1", "a cache")
        screen.wait_for_text("Blackboard", "g1: Make it fast", "a cache")


@pytest.mark.slow
def test_peers_demo_verifies_each_goal_and_records_a_failed_approach(swarm):
    task_id = swarm.run_cli_json("demo", swarm.root, "--example", "peers")["task_id"]
    board = swarm.run_cli_json("board")
    assert board["verified"][-1]["goals"] == ["g3"]
    assert [entry["text"] for entry in board["graveyard"]] == ["odd numbers are prime"]
    patch_lines = [*swarm.read_lines(entry["patch"]) for entry in board["verified"]]
    assert any("def is_prime" in line for line in patch_lines)
    swarm.run_cli("merge", task_id)
    assert swarm.run_git("status", "-s") == ""
    assert (swarm.root / "both.py").exists()


def test_goal_check_with_shell_syntax_is_rejected(swarm):
    swarm.write_template("a", ["cat"])
    swarm.start()
    error = swarm.run_cli_expecting_error("board", "goal", "t", "--verify", "true && false")
    assert "sh -c" in error
    assert swarm.run_cli("board", "goal", "t", "--verify", "sh -c 'true && false'").stdout == "g1\n"
