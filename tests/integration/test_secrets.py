"""The `env` key of templates, secret redaction, and the variables that a hop does not inherit."""

import base64
import re
import subprocess

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv
from model_server import ErrorResponse, Reply
from real_agents import build_shell_call, use_agent

KEY = "key-$(x)'-0123456789"
TOKEN = "token-9876543210"


@pytest.mark.parametrize("terminal", ["local", pytest.param("tmux", marks=pytest.mark.interop)])
def test_secrets_reach_only_their_hop(swarm, terminal):
    if terminal == "tmux":
        swarm.link_programs("tools/bin/tmux")
    swarm.write("../home/.token", f"\ufeff{TOKEN}\r\n")
    swarm.env["MY_KEY"] = KEY
    env = {
        "MODE": "ci",
        "KEY": {"env": "MY_KEY"},
        "TOKEN": {"file": "~/.token"},
        "PATH": "/usr/bin:/bin",
    }
    lines = [
        'echo "$MODE $MY_KEY $KEY $TOKEN." >"$HOME/received"',
        RECORD_START,
        WAIT_AT_BARRIER,
        "onlyne-swarm send b x",
    ]
    swarm.write_template("a", build_shell_argv(*lines), env=env, terminal=terminal)
    swarm.write_template(
        "b", build_shell_argv('echo "[$KEY$TOKEN${MY_KEY+set}]"'), terminal=terminal
    )
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    assert swarm.read_lines("../home/received") == [f"ci {KEY} {KEY} {TOKEN}."]
    visible_texts = [
        " ".join(arguments) for arguments in swarm.get_process_attributes("cmdline").values()
    ]
    visible_texts += [
        swarm.run_cli(*arguments).stdout
        for arguments in (["workspace", "show", "a"], ["doctor"], ["status"])
    ]
    assert not any(secret in text for secret in (KEY, TOKEN) for text in visible_texts)
    grep = subprocess.run(["grep", "-rqF", "-D", "skip", "-e", KEY, "-e", TOKEN, swarm.root])
    assert grep.returncode == 1  # no match
    swarm.release_barrier()
    assert swarm.wait(task_id)["last"]["result"] == "[]\n"


@pytest.mark.slow
def test_printed_secret_is_redacted_in_ledger_report_and_logs(swarm):
    swarm.write(".agents/.schedule/a/token", TOKEN)
    swarm.write_template(
        "a",
        build_shell_argv('echo "bad key $T" >&2', "exit 1"),
        env={"T": {"file": "token"}},
        on_failure="b",
    )
    swarm.write_template("b", ["cat"])
    task = swarm.start().run_task("a")
    assert task["reason"] == "exit 1: bad key [secret]"
    assert (
        TOKEN
        not in str(swarm.list_tasks())
        + swarm.run_cli("report").stdout
        + swarm.run_cli("logs", task["task_id"]).stderr
    )


def test_missing_env_source_fails_hop_and_names_variable(swarm):
    swarm.write_template("a", ["true"], env={"KEY": {"env": "UNSET"}})
    reason = swarm.start().run_task("a")["reason"]
    assert "env.KEY in workspace a" in reason
    assert "UNSET" in reason


def test_reserved_variable_name_is_rejected(swarm):
    swarm.write_template("a", env={"ONLYNE_SWARM_TASK": "x"})
    assert "env must be" in swarm.run_cli_expecting_error("workspace", "sync")


def test_hop_inherits_agent_settings_but_not_session_variables(swarm):
    swarm.write_template("a", ["env"])
    session_variables = dict.fromkeys(
        ("CLAUDECODE", "CLAUDE_CODE_SESSION_ID", "CODEX_SANDBOX", "GEMINI_CLI"), "OTHERS"
    )
    hop_env = swarm.start(
        env={**session_variables, "CLAUDE_CODE_USE_BEDROCK": "1", "CODEX_HOME": "/x"}
    ).run_task("a")["result"]
    assert "OTHERS" not in hop_env
    assert {"CLAUDE_CODE_USE_BEDROCK=1", "CODEX_HOME=/x"} <= set(hop_env.splitlines())


@pytest.mark.slow
def test_multiline_and_truncated_secrets_are_redacted_for_other_clients(swarm):
    pem = "-----BEGIN-----\nfirstline0123456789\nsecondline0123456789"
    script_lines = [
        'echo "$K" >&2',
        RECORD_START,
        WAIT_AT_BARRIER,
        'onlyne-swarm send b "pass on: $T"',
    ]
    truncated_error = 'printf "%0390d%s" 0 "$T" >&2; exit 1'
    swarm.write_template(
        "a",
        build_shell_argv(*script_lines, truncated_error),
        env={"K": {"env": "PEM"}, "T": {"env": "TOKEN"}},
    )
    swarm.write_template("b", ["cat"])
    task_id = swarm.start(env={"PEM": pem, "TOKEN": TOKEN}).submit("a")
    swarm.wait_for_starts(1)
    output = swarm.run_cli("logs", task_id).stderr
    swarm.release_barrier()
    swarm.wait(task_id)
    swarm.stop()
    output += (
        swarm.run_cli("logs", task_id).stderr
        + swarm.run_cli("report").stdout
        + str(swarm.read_ledger_file())
    )
    assert output.startswith("[secret]\n")
    assert "line0123" not in output
    assert TOKEN[:8] not in output


# Each agent passes $S, an inherited key, through every input that it controls.
PLANTING_SCRIPTS = {
    "coder": [
        'if [ -e "$ONLYNE_SWARM_RUN_DIR/rejected" ]; then',
        '  grep -q SERVICE_TOKEN && rm "leak" "$S" && echo clean >work && echo "result $S"; exit',
        "fi",
        'echo "$S" >leak; touch "$S" "$ONLYNE_SWARM_RUN_DIR/rejected"',
        'printf "x:%s" "$S" | base64; echo "stderr $S" >&2',
        'onlyne-swarm board stake g1 "stake $S"',
        'onlyne-swarm board propose g1 "proposal $S"',
        'onlyne-swarm tell . "message $S"',
    ],
    "sender": [
        'onlyne-swarm send coder "payload $S"',
        'onlyne-swarm send reviewer "$(printf %0190d 0)$S" --after sent',
        'onlyne-swarm send quitter "$S"',
        'onlyne-swarm send asker "$S"',
        'onlyne-swarm complete "$(printf %0990d 0)$S"',
    ],
    "reviewer": ['onlyne-swarm complete --verdict approve "verdict $S"'],
    "quitter": ['onlyne-swarm quit "reason $S"'],
    "asker": ['grep -q the-answer || onlyne-swarm ask "question $S" --option "option $S"'],
}


def read_payload(swarm, task):
    rows = swarm.query_ledger("SELECT body FROM payloads WHERE task_id = ?", task["task_id"])
    return rows[0]["body"].decode() if rows else task["payload"]


def list_stored_texts(swarm, *excluded_patterns):
    """Return every file, ledger table and commit of `swarm` by name, except for stored payloads."""
    excluded_pattern = "|".join([r"/swarm\.db", "/objects/", *excluded_patterns])
    texts = {
        str(path): path.read_bytes().decode(errors="replace")
        for path in swarm.base.rglob("*")
        if path.is_file() and not re.search(excluded_pattern, str(path))
    }
    for task in swarm.list_tasks():  # a prompt may have the secret only inside its payload
        prompt_path = str(swarm.get_hop_directory(task["task_id"]) / "prompt.md")
        if prompt_path in texts:
            texts[prompt_path] = texts[prompt_path].replace(read_payload(swarm, task), "", 1)
    texts["file names"] = " ".join(map(str, swarm.base.rglob("*")))
    for table in swarm.query_ledger("SELECT name FROM sqlite_schema WHERE type = 'table'"):
        rows = swarm.query_ledger(f"SELECT * FROM {table['name']}")
        if table["name"] != "payloads":
            texts[f"table {table['name']}"] = str([row | {"payload": ""} for row in rows])
    texts["git log"] = swarm.run_git("log", "-p", "--exclude=refs/swarm/hops/*", "--all")
    return texts


def find_leaks(texts, fragments):
    return {
        name: text[max(text.find(fragment) - 60, 0) :][:90]
        for name, text in texts.items()
        for fragment in fragments
        if fragment in text
    }


@pytest.mark.slow
def test_planted_secret_is_in_no_output_file_or_commit(swarm):
    secret = "sk-planted-4f9c2b7e1a"
    swarm.commit_files({"a.txt": "a\n"})
    swarm.write(".onlyne/config.toml", '[swarm]\nnotify = ["sh", "-c", "cat >>$HOME/events"]\n')
    settings = {
        "coder": {"sandbox": {"verify": build_shell_argv("echo test output $SERVICE_TOKEN")}},
        "reviewer": {"reviewer": True},
    }
    for name, lines in PLANTING_SCRIPTS.items():
        argv = build_shell_argv("S=$SERVICE_TOKEN", *lines)
        swarm.write_template(name, argv, **settings.get(name, {}))
    swarm.start(env={"SERVICE_TOKEN": secret}).call("board_goal", text=f"goal {secret}")
    family_id = swarm.submit("sender")
    outputs = {}

    def record_outputs(*command_lines):
        # The clients do not have the variable, so only the scheduler knows the secret.
        for arguments in command_lines:
            result = swarm.run_cli(*arguments, status=None)
            outputs[f"{len(outputs)}: {arguments}"] = result.stdout + result.stderr

    record_outputs(["wait", family_id], ["list", "--what", "questions"], ["status"], ["report"])
    [asker] = swarm.list_tasks("to_ws = 'asker'")
    swarm.run_cli("answer", asker["task_id"], "the-answer")
    record_outputs(["wait", family_id], ["diff", family_id], ["merge", family_id], ["board"])
    record_outputs(["list", "--what", "messages"], ["report", "--format", "pr"], ["graph"])
    assert swarm.read_lines("work") == ["clean"], outputs
    swarm.stop()
    record_outputs(["list", "--json"], ["report", "--json"], ["board", "--json"])
    for task in swarm.list_tasks():
        record_outputs(["show", task["task_id"], "--json"], ["logs", task["task_id"]])

    texts = outputs | list_stored_texts(swarm)
    fragments = (secret[:8], base64.b64encode(f"x:{secret}".encode()).decode()[4:20])
    assert find_leaks(texts, fragments) == {}
    for label in ("goal", "proposal", "message", "payload", "verdict", "reason", "question"):
        assert f"{label} [secret]" in "".join(texts.values())


@pytest.mark.interop
@pytest.mark.parametrize("agent", ["claude", "codex", "gemini", "opencode", "pi"])
def test_secret_from_a_real_agent_is_only_in_its_own_session(swarm, model, agent):
    """It is in a tool call, its output, a rejected file, a provider's error and the answer."""
    secret = "sk-planted-4f9c2b7e1a"

    def reply(turn):
        if not turn.tools:  # a title or a summary
            return "text"
        if "fail now" in turn.prompt:
            return ErrorResponse(400, f"invalid value {secret}")
        if not turn.step:
            return build_shell_call(agent, f"echo output {secret} | tee leak")
        if turn.step == 1 and "SERVICE_TOKEN" in turn.prompt:  # the gate's rejection
            return build_shell_call(agent, "rm leak; echo clean | tee work")
        return Reply(f"result {secret}", is_fragmented=True)

    model.script = reply
    use_agent(swarm, model, agent)
    swarm.commit_files({"a.txt": "a\n"})
    sandbox = {"verify": ["test", "-e", "a.txt"]}
    swarm.write_template("a", agent, allow=["echo", "tee", "rm"], sandbox=sandbox)
    swarm.start(env={"SERVICE_TOKEN": secret})
    task_ids = [swarm.submit("a"), swarm.submit("a", "fail now")]
    for task_id in task_ids:
        swarm.run_cli("wait", task_id, status=None)
    done_task, failed_task = map(swarm.get_task, task_ids)
    assert done_task["result"].endswith("result [secret]")
    assert "invalid value [secret]" in failed_task["reason"]
    swarm.run_cli("merge", done_task["task_id"])
    assert swarm.read_lines("work") == ["clean"]
    swarm.stop()

    command_lines = [["report"], ["diff", done_task["task_id"]]]
    command_lines += [["logs", task["task_id"]] for task in (done_task, failed_task)]
    outputs = {str(line): str(swarm.run_cli(*line, status=None)) for line in command_lines}
    texts = list_stored_texts(swarm, f"^{swarm.base}/(home|bin)/", "/.onlyne/sessions/")
    assert find_leaks(outputs | texts, [secret[:8], "t sk-", '"plant"', '"9c2b7"']) == {}
