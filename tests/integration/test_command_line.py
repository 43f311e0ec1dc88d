"""Help, errors, output formats, `init`, `demo` and shell completion."""

import json
import os
import pty
import re
import subprocess
import venv
from contextlib import suppress

import pytest

import swarm_commands  # noqa: F401 (registers the commands)
from harness import WAIT_AT_BARRIER, build_message, build_shell_argv, get_installed_path, wait_until
from real_agents import AGENT_CONFIGURATORS, build_shell_call, use_agent
from swarm_cli import COMMANDS
from swarm_config import TERMINALS

CLIENT_MODULES = {
    *("swarm_commands", "swarm_cli", "swarm_client", "swarm_operations"),
    *("swarm_rpc", "swarm_paths", "swarm_errors", "swarm_text"),
}
COMPLETION_SCRIPTS = {
    "bash": (
        "source ./completion; COMP_WORDS=(x cancel --fo); COMP_CWORD=2; "
        '_onlyne_swarm; echo "$COMPREPLY"'
    ),
    "fish": "source ./completion; complete -C 'onlyne-swarm cancel --fo'",
    "zsh": (
        "compdef() { :; }; compadd() { echo $@; }; "
        "source ./completion; words=(x cancel); CURRENT=3; _onlyne-swarm"
    ),
}


def run_cli_in_pty(swarm, *arguments, barrier_text=None):
    """Return the combined stdout and stderr of a command whose output is a terminal.

    The barrier is released once the output contains `barrier_text`.
    """
    master_fd, slave_fd = pty.openpty()
    process = swarm.popen(*arguments, stdout=slave_fd, stderr=slave_fd)
    os.close(slave_fd)
    output = b""
    with suppress(OSError):  # Linux reports the end of the output as EIO
        while chunk := os.read(master_fd, 4096):
            output += chunk
            if barrier_text and barrier_text.encode() in output:
                swarm.release_barrier()
    os.close(master_fd)
    process.wait()
    return output.decode()


@pytest.mark.slow
def test_help_exists_for_every_command(swarm):
    overview = swarm.run_cli("--help").stdout
    assert len(COMMANDS) > 30
    for name in COMMANDS:
        assert f"\n  {name} " in overview
        assert f"Usage:\n  onlyne-swarm {name} " in swarm.run_cli(name, "--help").stdout


def test_help_of_run_lists_the_registered_terminals(swarm):
    help_text = " ".join(swarm.run_cli("help", "run").stdout.split())
    assert ", ".join(TERMINALS) in help_text


def test_commands_work_when_python_strips_docstrings(swarm):
    swarm.write_template("a")
    env = {"PYTHONOPTIMIZE": "2", "PYTHONDONTWRITEBYTECODE": "1"}
    assert swarm.run_cli("list", "--what", "workspaces", "-q", env=env).stdout.split() == [".", "a"]


def test_hop_commands_import_only_the_client_modules(swarm):
    swarm.write_template("b", ["true"])
    commands = ["send b x", "submit --to b x", "status", "complete"]
    script = [
        f'python3 -X importtime "$0" {command} 2>>"$ONLYNE_SWARM_ROOT/imports"'
        for command in commands
    ]
    swarm.write_template("a", [*build_shell_argv("set -e", *script), swarm.command[1]])
    assert swarm.start().wait(swarm.submit("a"))["all_done"]
    wait_until(lambda: not swarm.list_hop_processes())
    modules = set(re.findall(r"(?m)\| +(\w+)$", (swarm.root / "imports").read_text()))
    assert {name for name in modules if name.startswith("swarm_")} == CLIENT_MODULES
    assert not modules & {"dataclasses", "gevent", "inspect", "pathlib", "socket", "sqlite3"}


@pytest.mark.parametrize(
    ("arguments", "exit_status", "expected_text"),
    [
        (["stauts"], 2, "did you mean status?"),
        (["list", "--stat3", "x"], 2, "did you mean --state?"),
        (["list", "--limit", "many"], 2, "--limit must be an integer of at least 0"),
        (["submit", "hello"], 2, "usage: `onlyne-swarm submit --to WORKSPACE"),
        (["submit", "--to", "a"], 2, "submit requires <text> or --payload"),
        (["run", "--terminal", "xterm"], 2, "--terminal must be one of"),
        (["run", "--detach", "--workers", "0"], 2, "--workers must be"),
        (["run", "--ready-timeout", "0"], 2, "--ready-timeout must be"),
        (["submit", "--to", "a", "x"], 1, "start one with `onlyne-swarm run`"),
        (["submit", "--to", "a", "--payload", "missing"], 1, "cannot read missing"),
        (["show", "abc"], 1, "unknown task: 'abc'"),
        (["list", "--state", "faild"], 2, "did you mean failed?"),
        (["list", "--to", "aa"], 1, "unknown workspace: aa; use one of ., a"),
        (["send", "a", "x"], 1, "only inside a hop"),
        (["status", "--root", "/"], 1, "there is no swarm in /"),
        (["demo", "."], 1, "is not empty"),
    ],
)
def test_error_is_one_line_with_the_expected_exit_status(
    swarm, arguments, exit_status, expected_text
):
    swarm.write_template("a")
    [line] = swarm.run_cli_expecting_error(*arguments, status=exit_status).splitlines()
    assert expected_text in line
    response = json.loads(swarm.run_cli(*arguments, "--json", status=exit_status).stdout)
    assert response["ok"] is False
    assert (response["error"]["code"] == "usage") == (exit_status == 2)
    assert expected_text in response["error"]["message"]


@pytest.mark.parametrize("is_scheduler_running", [True, False])
@pytest.mark.slow
def test_output_is_json_when_piped_and_sanitized_on_a_terminal(swarm, is_scheduler_running):
    swarm.write_template(
        "a", build_shell_argv("cat", "printf '\\033[2J\\033]0;title\\007 tail'", "echo warning >&2")
    )
    task_id = "12345e12-0000-4000-8000-000000000000"  # its prefix is also a valid float
    swarm.start().write_fifo("a", build_message("汉字", task_id))
    wait_until(lambda: swarm.list_tasks("state = 'closed'"))
    if not is_scheduler_running:
        swarm.stop()

    exit_status = 0 if is_scheduler_running else 1
    assert json.loads(swarm.run_cli("list").stdout)["data"][0]["task_id"] == task_id
    assert (
        json.loads(
            swarm.run_cli("--root", swarm.root, "status", cwd="/", status=exit_status).stdout
        )["id"]
        == "cli"
    )
    assert swarm.run_cli("list", "-q", "--state", "done", "--to", "a").stdout == task_id + "\n"
    for arguments in (["list"], ["status"], ["show", "123"], ["logs", "123"], ["wait", "123"]):
        output = run_cli_in_pty(swarm, *arguments).replace("\x1b[K", "")
        assert "汉字 tail" in output
        assert "\x1b" not in output
    assert "12345e12" in run_cli_in_pty(swarm, "list")
    raw_logs = swarm.run_cli("logs", "123", "--raw")
    assert "\x1b[2J" in raw_logs.stdout
    assert raw_logs.stderr == "warning\n"
    assert swarm.run_cli_json("stop") == {"stopped": True}


def test_output_is_escaped_in_a_non_utf8_locale(swarm):
    swarm.write_template("planner", ["cat"], role="café")
    ascii_env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "caf\\xe9" in swarm.run_cli("workspace", "show", "planner", env=ascii_env).stdout


@pytest.mark.slow
def test_wait_shows_progress_on_a_terminal_and_exits_1_after_a_failure(swarm):
    swarm.write_template("a", build_shell_argv("onlyne-swarm send b x"))
    swarm.write_template("b", build_shell_argv(WAIT_AT_BARRIER, "echo error >&2; exit 1"))
    swarm.start()
    arguments = ("submit", "--to", "a", "go", "--wait")
    output = run_cli_in_pty(swarm, *arguments, barrier_text="running (b)")
    assert "running (b)" in output
    assert "1 done, 1 failed" in output
    task_id = swarm.list_tasks()[0]["task_id"]
    assert "exit 1: error" in swarm.run_cli("wait", task_id, status=1).stdout


@pytest.mark.slow
def test_logs_follow_prints_output_until_the_hop_ends(swarm):
    swarm.write_template("a", build_shell_argv("echo one", WAIT_AT_BARRIER, "echo two"))
    process = swarm.popen("logs", "-f", swarm.start().submit("a"), stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"one\n"
    swarm.release_barrier()
    assert process.communicate()[0] == b"two\n"


@pytest.mark.slow
def test_demo_produces_passing_code_through_a_cycle_and_exits(swarm):
    assert "Sent lines back" in swarm.run_cli("demo", swarm.root, "--example", "team").stdout
    edges = [(row["from"], row["to"]) for row in swarm.read_ledger_file()]
    assert ("reviewer", "coder") in edges
    subprocess.run(["python3", "-m", "unittest", "-q"], cwd=swarm.root, env=swarm.env, check=True)
    wait_until(lambda: not swarm.list_processes())


def test_init_creates_the_starter_workspaces(swarm):
    assert f"initialized swarm root at {swarm.root}" in swarm.run_cli("init").stdout
    paths = swarm.run_cli("list", "--what", "workspaces", "-q").stdout.split()
    assert paths == [".", "coder", "planner", "reviewer"]


def test_init_keeps_existing_templates(swarm):
    swarm.run_cli("init")
    template_path = swarm.write_template("planner", role="custom")
    swarm.run_cli("init")
    assert json.loads(template_path.read_text()) == {"role": "custom"}


@pytest.mark.parametrize("location", [None, "PATH", "venv"])
def test_init_adds_a_check_only_if_its_program_is_installed(swarm, location):
    swarm.commit_files({"ruff.toml": "", "main.py": ""})
    swarm.env["PATH"] = f"{swarm.bin}:/usr/bin:/bin"
    if location == "PATH":
        swarm.write(swarm.bin / "ruff", "#!/bin/sh\n").chmod(0o755)
    elif location == "venv":
        venv.create(swarm.root / ".venv", symlinks=True)
        [site_packages] = swarm.root.glob(".venv/lib/*/site-packages")
        swarm.write(site_packages / "ruff/__init__.py", "")
    output = swarm.run_cli("init").stdout
    settings = swarm.run_cli_json("workspace", "show", "coder")["settings"]
    is_installed = location is not None
    assert any("ruff" in argv for argv in settings["sandbox"]["checks"]) == is_installed
    assert any("ruff" in command for command in settings["allow"])  # an agent may install it
    assert ("Skipped checks" in output) != is_installed


def test_exported_skill_uses_only_existing_commands(swarm):
    skill_path = swarm.root / ".agents/skills/onlyne-swarm/SKILL.md"
    assert swarm.run_cli("export-skill").stdout == f"exported skill {skill_path}\n"
    command_names = set(re.findall(r"(?m)^onlyne-swarm (\S+)", skill_path.read_text()))
    assert {"submit", "wait"} <= command_names <= set(COMMANDS)


@pytest.mark.parametrize(
    "shell",
    [
        "bash",
        pytest.param("zsh", marks=pytest.mark.interop),
        pytest.param("fish", marks=pytest.mark.interop),
    ],
)
def test_completion_offers_only_the_options_of_the_command(swarm, shell):
    swarm.write("completion", swarm.run_cli("shell-completions", shell).stdout)
    program = shell if shell == "bash" else get_installed_path(f"tools/bin/{shell}")
    candidates = subprocess.check_output(
        [program, "-c", COMPLETION_SCRIPTS[shell]], cwd=swarm.root, env=swarm.env
    )
    assert b"--force" in candidates
    assert b"--detach" not in candidates


@pytest.mark.slow
def test_text_is_read_from_redirected_stdin_but_never_from_the_prompt(swarm):
    swarm.write_template("b", build_shell_argv("onlyne-swarm complete"))
    script = build_shell_argv(
        "onlyne-swarm send b 2>/dev/null && exit 1",
        "echo 'from a pipe' | onlyne-swarm send b",
        "onlyne-swarm send b --payload -",
        "onlyne-swarm complete <<END\nfrom a here-document\nEND",
    )
    swarm.write_template("a", script)
    verdict = swarm.start().run_cli_json("submit", "--to", "a", "--wait", stdin=b"the prompt")
    detail = swarm.get_task(verdict["task_id"])
    assert detail["result"] == "from a here-document\n"
    sent = [(row["title"], row["out_head"]) for row in detail["sent"]]
    assert sent == [("from a pipe", ""), ("the prompt", "")]


@pytest.mark.interop
@pytest.mark.parametrize("agent", AGENT_CONFIGURATORS)
def test_complete_without_text_neither_blocks_nor_reads_in_a_real_shell_tool(swarm, model, agent):
    use_agent(swarm, model, agent)
    swarm.write_template("a", agent)
    model.script = lambda turn: [build_shell_call(agent, "onlyne-swarm complete"), "late"][
        turn.step
    ]
    detail = swarm.start().run_task("a")
    assert (detail["outcome"], detail["result"]) == ("done", "")


def test_show_reports_missing_usage_as_unknown_only_for_a_model(swarm):
    swarm.write(swarm.bin / "claude", "#!/bin/sh\nexit 3\n").chmod(
        0o755
    )  # a fake that reports nothing
    swarm.write_template("model", "claude")
    swarm.write_template("argv", ["false"])
    task_id = swarm.start().run_task("model")["task_id"]
    assert re.search(r"(?m)^Spend +unknown$", swarm.run_cli("show", task_id).stdout)
    assert not swarm.run_task("argv")["usage_unknown"]


@pytest.mark.slow
def test_status_names_a_hop_that_auto_could_not_isolate(swarm):
    swarm.write(swarm.bin / "bwrap", "#!/bin/sh\nexit 1\n").chmod(
        0o755
    )  # a fake that cannot isolate
    swarm.write_template("a", ["true"], sandbox={"verify": ["true"], "isolate": "auto"})
    swarm.commit_files({"README": "x\n"})
    detail = swarm.start().run_task("a")
    assert detail["isolated"] is False
    assert f"not isolated ({detail['task_id'][:8]})" in run_cli_in_pty(swarm, "status")


@pytest.mark.slow
def test_invalid_payload_is_rejected_for_a_model_but_not_for_an_argv_agent(swarm):
    swarm.write_template("model", "claude")
    swarm.write_template("argv", ["od", "-An", "-tx1"])
    swarm.start()
    for payload, cause in [
        (b"caf\xe9", "not UTF-8"),
        ("a".encode("utf-16"), "UTF-16"),
        (b" \n", "empty"),
    ]:
        assert cause in swarm.run_cli_expecting_error("submit", "--to", "model", stdin=payload)
        verdict = swarm.run_cli_json("submit", "--to", "argv", "--wait", stdin=payload)
        assert bytes.fromhex(verdict["last"]["result"]) == payload
    assert swarm.list_tasks("to_ws = 'model'") == []


@pytest.mark.slow
def test_list_filters_and_graph_serve_our_client_and_the_rust_client(swarm):
    swarm.write_template(
        "a", build_shell_argv("onlyne-swarm send b one", "onlyne-swarm send b two")
    )
    swarm.write_template("b", ["grep", "two"])
    swarm.start().run_task("a", "Été")
    [failed_task] = swarm.list_tasks("state = 'failed'")
    swarm.wait(swarm.call("retry", job_id=failed_task["task_id"])["task_id"])

    def list_titles(*options):
        return [row["title"] for row in swarm.run_cli_json("list", *options)]

    assert list_titles("--from", "a", "--text", "ONE", "--since", "1h") == ["one", "one"]
    assert list_titles("--text", "éTÉ") == ["Été"]
    assert list_titles("--retries") == ["one"]
    assert list_titles("--offset", "1", "--limit", "1") == ["two"]
    assert len(swarm.call("list_workspaces", state=None, limit=1)) == 3
    page = swarm.call("list_tasks", state="all", to_ws="b", from_ws="", since=0, limit=1, offset=0)
    assert (len(page["rows"]), page["total"]) == (1, 3)
    assert swarm.call("list_tasks", state="active") == []
    assert swarm.call("list_tasks", since=2**40) == []
    with swarm.connect() as connection:
        assert "surrogate" in connection.request("list_tasks", text="\udc80")["error"]["message"]
    graph = swarm.call("graph")
    assert graph["edges"] == [{"from": ".", "to": "a", "n": 1}, {"from": "a", "to": "b", "n": 3}]
    assert {"ws": "b", "state": "failed", "n": 2} in graph["by_ws"]
    swarm.stop()
    assert re.search(r"b +1 done, 2 failed", run_cli_in_pty(swarm, "graph"))


@pytest.mark.slow
def test_status_shows_a_message_to_the_root_until_it_is_read(swarm):
    script = build_shell_argv(
        "onlyne-swarm tell . 'key order?'", "onlyne-swarm tell '#all' chatter"
    )
    swarm.write_template("a", script)
    swarm.start().run_task("a")
    output = run_cli_in_pty(swarm, "status")
    assert "key order?" in output
    assert "chatter" not in output
    swarm.run_cli("inbox")
    assert swarm.call("status")["messages"] == []


@pytest.mark.slow
def test_payload_question_and_diff_are_redacted_with_or_without_a_scheduler(swarm):
    secret = "fake-0123456789abcdefghijklmnopqrstuvwxyz"
    swarm.write("../home/token", secret)
    script = build_shell_argv('echo "key=$TOKEN" >settings', 'onlyne-swarm ask "use $TOKEN?"')
    swarm.write_template(
        "a", script, env={"TOKEN": {"file": "~/token"}}, sandbox={"verify": ["true"]}
    )
    swarm.commit_files({"README": "x\n"})
    task_id = swarm.start().submit("a", "x" * 80 + secret)  # a title ends within the secret
    swarm.run_cli("wait", task_id, status=1)
    for exit_status in (0, 1):
        outputs = [
            swarm.run_cli("status", status=exit_status).stdout,
            swarm.run_cli("show", task_id, "--json").stdout,
            swarm.run_cli("diff", task_id).stdout,
        ]
        assert "+key=" in outputs[-1]
        assert not any(secret[:12] in output for output in outputs)
        swarm.run_cli("stop")


def test_workspace_show_redacts_a_literal_api_key(swarm):
    swarm.write_template("a", env={"HIVE_API_KEY": "fake-0123456789abcdef", "MODE": "fast"})
    output = swarm.run_cli("workspace", "show", "a").stdout
    assert "fast" in output
    assert "0123456789" not in output


@pytest.mark.slow
def test_model_job_needs_a_price_or_a_token_limit_for_a_cost_limit(swarm):
    swarm.write_template(".", name="root")
    swarm.start(env={"HIVE_API_KEY": "fake"}).call("pause")

    def submit_job(model_name, *options, status):
        spec = json.dumps({"model": model_name, "user_prompt": "hi"}).encode()
        arguments = ("submit", "--spec", "-", "--max-cost", "1", *options)
        return swarm.run_cli(*arguments, stdin=spec, status=status)

    assert "add --max-tokens" in submit_job("unlisted-model", status=1).stderr
    submit_job("unlisted-model", "--max-tokens", "1000", status=0)
    submit_job("gpt-4o", status=0)
    assert len(swarm.list_tasks()) == 2


def test_peers_share_one_stored_payload(swarm):
    swarm.write_template("a", ["wc", "-c"])
    task_id = swarm.start().submit("a", "x" * 2**20, count=3)
    swarm.wait(task_id)
    assert [int(task["out_head"]) for task in swarm.list_tasks()] == [2**20] * 3
    [row] = swarm.query_ledger("SELECT sum(length(body)) AS size_bytes FROM payloads")
    assert row["size_bytes"] < 2 * 2**20
