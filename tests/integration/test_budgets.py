"""Limits that stop running hops, holds and fallbacks, with a fake pi that reports its usage."""

import json
import threading

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv, wait_until
from model_server import ToolCall


def format_message(stop_reason, text="x", cost=1.0, **fields):
    """Return a shell line that prints one model call as pi does."""
    usage = {"input": 1000, "cost": {"total": cost}} if cost else {}
    content = [{"type": "text", "text": text}]
    message = {"role": "assistant", "content": content, "stopReason": stop_reason, "usage": usage}
    return f"echo '{json.dumps({'type': 'message_end', 'message': message | fields})}'"


TOOL_CALL = format_message("toolUse")
FINAL_ANSWER = format_message("stop", "finished")
# What a preset's hook does after a tool call.
CHECKPOINT = (
    'cd "$ONLYNE_SWARM_HOP_DIR"; : >checkpoint.wait; printf x >checkpoint\n'
    "while [ -e checkpoint.wait ]; do sleep 0.01; done"
)


def install_fake_pi(swarm, *lines):
    """Each start appends its stdin to `prompts`."""
    record_prompt = 'cat >>"$ONLYNE_SWARM_ROOT/prompts"'
    swarm.install_shell_program("pi", record_prompt, RECORD_START, *lines)


def install_spending_pi(swarm):
    """It makes calls at $1 each until the barrier is released."""
    install_fake_pi(
        swarm,
        'until [ -e "$ONLYNE_SWARM_ROOT/barrier" ]; do',
        'echo call >>"$ONLYNE_SWARM_ROOT/calls"',
        TOOL_CALL,
        CHECKPOINT,
        "done",
        FINAL_ANSWER,
    )


def write_priced_template(swarm, path="a", **values):
    swarm.write_template(path, "pi", model={"price": {"input": 1000, "output": 0}}, **values)


@pytest.mark.parametrize("limit", [{"max_cost_usd": 2.5}, {"max_tokens": 2500}])
@pytest.mark.slow
def test_limit_suspends_a_running_hop_and_resume_continues_it(swarm, limit):
    install_spending_pi(swarm)
    write_priced_template(swarm)
    task_id = swarm.start().submit("a", "the request", **limit)
    swarm.run_cli("wait", task_id, status=1)
    task = swarm.get_task(task_id)
    assert (task["state"], task["tokens"], task["cost_usd"]) == ("pending", 3000, 3)
    assert len(swarm.read_lines("calls")) == 3

    swarm.kill()
    swarm.release_barrier()
    swarm.start().run_cli("resume", task_id, "--max-cost", "9", "--max-tokens", "9000")
    swarm.run_cli("wait", task_id)
    assert (swarm.get_task(task_id)["tokens"], len(swarm.list_tasks())) == (4000, 1)
    assert "\n".join(swarm.read_lines("prompts")).count("the request") == 1


def test_concurrent_hops_share_what_remains(swarm):
    install_spending_pi(swarm)
    write_priced_template(swarm)
    task_id = swarm.start().submit("a", max_cost_usd=10, count=3)
    swarm.run_cli("wait", task_id, status=1)
    assert {task["state"] for task in swarm.list_tasks()} == {"pending"}
    assert 10 <= sum(task["cost_usd"] or 0 for task in swarm.list_tasks()) <= 12


def use_blocked_model(swarm, model):
    """Script a send and then a final answer. Return the event that lets the model respond."""
    is_released = threading.Event()

    def script(turn):
        is_released.wait(60)
        return "finished" if turn.step else ToolCall("swarm_send", {"to": "b", "text": "go"})

    model.script = script
    swarm.env |= {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "none"}
    return is_released


@pytest.mark.slow
def test_llm_waits_for_a_scheduler_and_continues_after_its_limit_is_removed(swarm, model):
    is_killed = use_blocked_model(swarm, model)
    swarm.write_template("a", "llm", model={"model": "small"})
    swarm.write_template("b", ["cat"])
    swarm.write(".onlyne/config.toml", "[swarm]\ndaily_budget = { tokens = 9000 }\n")
    task_id = swarm.start().submit("a")
    wait_until(lambda: model.turns)
    swarm.kill()
    is_killed.set()
    wait_until((swarm.get_hop_directory(task_id) / "checkpoint.wait").exists)
    assert len(model.turns) == 1
    swarm.write(".onlyne/config.toml", "[swarm]\n")
    assert swarm.start().wait(task_id)["outcomes"] == {"done": 2}


@pytest.mark.slow
def test_llm_keeps_its_limit_and_its_result_when_the_root_is_moved(swarm, model):
    is_moved = use_blocked_model(swarm, model)
    swarm.write_template("a", "llm", model={"model": "small"}, budget={"tokens": 10**6})
    swarm.write_template("b", ["cat"])
    task_id = swarm.start().submit("a")
    wait_until(lambda: model.turns)
    swarm.kill()
    swarm.root = swarm.root.rename(swarm.base / "moved")
    is_moved.set()
    wait_until((swarm.get_hop_directory(task_id) / "checkpoint.wait").exists)
    assert len(model.turns) == 1
    swarm.start().wait(task_id)
    assert swarm.get_task(task_id)["result"] == "finished"


def test_limit_holds_if_the_fifo_is_unreachable_as_on_another_host(swarm):
    record_call = 'echo call >>"$ONLYNE_SWARM_ROOT/calls"'
    checkpoint = CHECKPOINT.replace("printf x >checkpoint", "test -p checkpoint || exit")
    install_fake_pi(swarm, "while true; do", record_call, TOOL_CALL, checkpoint, "done")
    write_priced_template(swarm)
    swarm.run_cli("wait", swarm.start().submit("a", max_tokens=2500), status=1)
    assert len(swarm.read_lines("calls")) == 3


def test_call_that_asks_is_counted_and_no_call_follows_it(swarm):
    """The fake reports a call after its tool has run, as opencode does."""
    install_fake_pi(swarm, "onlyne-swarm ask continue", TOOL_CALL, CHECKPOINT, FINAL_ANSWER)
    write_priced_template(swarm)
    task_id = swarm.start().submit("a")
    swarm.run_cli("wait", task_id, status=1)
    task = swarm.get_task(task_id)
    assert (task["state"], task["tokens"]) == ("pending", 1000)


def test_final_answer_that_passes_the_limit_still_counts(swarm):
    install_fake_pi(swarm, FINAL_ANSWER, "sleep 0.3")
    write_priced_template(swarm)
    task_id = swarm.start().submit("a", max_cost_usd=0.5)
    swarm.run_cli("wait", task_id)
    assert swarm.get_task(task_id)["out_head"] == "finished"


@pytest.mark.slow
def test_gate_restarts_no_agent_past_the_limit(swarm):
    install_fake_pi(swarm, "date +%N >edit.txt", FINAL_ANSWER)
    write_priced_template(swarm, sandbox={"verify": ["test", "!", "-e", "edit.txt"]})
    swarm.commit_files({"a.txt": "a\n"})
    task_id = swarm.start().submit("a", max_cost_usd=1)
    swarm.run_cli("wait", task_id, status=1)
    assert (swarm.get_task(task_id)["state"], len(swarm.read_lines("starts"))) == ("pending", 1)


@pytest.mark.slow
def test_daily_budget_stops_every_family_but_no_plain_command(swarm):
    install_spending_pi(swarm)
    write_priced_template(swarm)
    swarm.write_template("plain", ["cat"])
    swarm.write(".onlyne/config.toml", "[swarm]\ndaily_budget = { cost_usd = 2 }\n")
    swarm.run_cli("wait", swarm.start().submit("a"), status=1)
    swarm.kill()
    second_id = swarm.start().submit("a")
    swarm.run_cli("wait", second_id, status=1)
    assert swarm.get_task(second_id)["wait_reason"] == "daily_budget"
    assert len(swarm.read_lines("calls")) == 2
    assert swarm.wait_for_alert("budget")
    swarm.run_cli("wait", swarm.submit("plain"))


@pytest.mark.slow
def test_time_limit_suspends_a_hop_and_excludes_the_pause(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    task_id = swarm.start().submit("a", max_time_s=0.5)
    swarm.run_cli("wait", task_id, status=1)
    assert swarm.get_task(task_id)["state"] == "pending"
    [clock] = swarm.query_ledger("SELECT body FROM records WHERE kind = 'clock'")
    assert json.loads(clock["body"])["running_since"] is None
    swarm.release_barrier()
    swarm.run_cli("resume", task_id, "--max-time", "1m")
    swarm.run_cli("wait", task_id)


def test_cost_flag_needs_a_price_or_a_token_limit(swarm):
    swarm.install_shell_program("codex", "cat >/dev/null")
    swarm.write_template("a", "codex", model={"model": "no-such-model"}, budget={"tokens": 9})
    swarm.start()
    submit = ("submit", "--to", "a", "go", "--max-cost", "1")
    assert "--max-tokens" in swarm.run_cli_expecting_error(*submit)
    swarm.run_cli(*submit, "--max-tokens", "5")


@pytest.mark.slow
def test_empty_balance_holds_notifies_and_continues_after_resume(swarm):
    error = format_message("error", cost=0, errorMessage="402 Insufficient Balance")
    install_fake_pi(
        swarm, f'if [ -e "$ONLYNE_SWARM_ROOT/barrier" ]; then {FINAL_ANSWER}; else {error}; fi'
    )
    swarm.write_template("a", "pi")
    swarm.write(".onlyne/config.toml", '[swarm]\nnotify = ["sh", "-c", "cat >>events"]\n')
    task_id = swarm.start().submit("a")
    swarm.run_cli("wait", task_id, status=1)
    assert swarm.wait_for_alert("hold")
    [event] = map(json.loads, wait_until(lambda: swarm.read_lines("events")))
    assert (event["event"], event["kind"]) == ("provider_needs_person", "billing")
    swarm.release_barrier()
    swarm.run_cli("resume")
    swarm.run_cli("wait", task_id)


@pytest.mark.slow
def test_sleep_is_inhibited_only_while_hops_run(swarm):
    """With a fake `caffeinate`."""
    marker = swarm.root / "awake"
    swarm.install_shell_program("caffeinate", f'shift; touch {marker}; "$@"; rm {marker}')
    swarm.write_template("a", build_shell_argv(WAIT_AT_BARRIER))
    swarm.start().submit("a")
    wait_until(marker.exists)
    swarm.release_barrier()
    wait_until(lambda: not marker.exists())


UNPRICED_CALL = format_message("toolUse", cost=0, model="no-such-model", usage={"input": 500})


@pytest.mark.slow
def test_hop_with_one_unpriced_model_has_a_partial_cost_and_pauses_a_cost_limit(swarm):
    install_fake_pi(
        swarm,
        f'if [ -e "$ONLYNE_SWARM_ROOT/barrier" ]; then {FINAL_ANSWER}; exit; fi',
        TOOL_CALL,
        UNPRICED_CALL,
        CHECKPOINT,
    )
    swarm.write_template("a", "pi", model={"model": "gpt-4o"})
    task_id = swarm.start().submit("a", max_cost_usd=9)
    assert "--max-tokens" in swarm.run_cli("wait", task_id, status=1).stderr
    swarm.release_barrier()
    swarm.run_cli("resume", task_id, "--max-tokens", "9000")
    swarm.run_cli("wait", task_id)
    for arguments in (["report"], ["show", task_id]):
        output = swarm.run_cli(*arguments).stdout
        assert (
            output.count("2,500 tokens, cost ~$2.00 + unknown") == output.count("2,500 tokens") > 0
        )
    assert swarm.call("status")["spend"]["unpriced"] == 1


@pytest.mark.slow
def test_daily_cost_limit_stops_an_unpriced_agent_that_no_back_edge_names(swarm):
    install_fake_pi(swarm, UNPRICED_CALL, CHECKPOINT, FINAL_ANSWER)
    swarm.write_template("a", ["onlyne-swarm", "send", "b", "go"])
    swarm.write_template("b", "pi")
    swarm.write(".onlyne/config.toml", "[swarm]\ndaily_budget = { cost_usd = 9 }\n")
    swarm.run_cli("wait", swarm.start().submit("a"), status=1)
    assert "add daily_budget.tokens" in swarm.wait_for_alert("budget")["message"]
    assert swarm.list_tasks("to_ws = 'b'")[0]["tokens"] == 500


@pytest.mark.slow
def test_report_names_a_hold_that_needs_a_person_after_a_fallback_has_finished(swarm):
    error = format_message("error", cost=0, errorMessage="402 Insufficient Balance")
    install_fake_pi(swarm, f'case "$*" in *spare*) {FINAL_ANSWER} ;; *) {error} ;; esac')
    fallback = [{"agent": "pi", "model": {"provider": "spare", "model": "small"}}]
    swarm.write_template("a", "pi", fallback=fallback)
    swarm.run_cli("wait", swarm.start().submit("a"))
    assert "pi is held until you add credit" in swarm.run_cli("report").stdout
