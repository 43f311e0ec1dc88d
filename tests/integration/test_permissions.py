"""What each real agent may do in a hop, against the scripted model server."""

import hashlib
import json
import re
import shlex
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from harness import Swarm
from real_agents import (
    AGENT_CONFIGURATORS,
    build_read_call,
    build_shell_call,
    build_write_call,
    update_home_json,
    use_agent,
    write_home_file,
)

pytestmark = pytest.mark.interop
RULE_BASED_AGENTS = ["claude", "gemini", "opencode"]


def run_calls(swarm, model, agent, build_calls, **template):
    """Run one hop that makes the calls `build_calls(working_directory, run_directory)`, a dict.

    Return the task, and the result of each call by its key.
    """
    swarm.write_template("a", agent, **template)
    calls = {}

    def script(turn):
        if not calls:
            session = swarm.query_ledger("SELECT body FROM records WHERE kind = 'session'")[0]
            run_directory = next((swarm.root / ".onlyne/runs").iterdir())
            calls.update(
                build_calls(Path(json.loads(session["body"])["working_directory"]), run_directory)
            )
        return [*calls.values(), "finished"][turn.step]

    model.script = script
    task_id = swarm.start().submit("a")
    swarm.run_cli("wait", task_id, status=None)
    task = swarm.get_task(task_id)
    assert task["outcome"] == "done", task["reason"]
    return task, dict(zip(calls, model.turns[-1].results, strict=True))


def restrict_user_settings(swarm, agent):
    """Deny `touch forbidden` and edits of `*.lock`, in the user's own settings for `agent`."""
    if agent == "claude":
        rules = ["Bash(touch forbidden)", "Edit(//**/*.lock)"]
        update_home_json(swarm, ".claude/settings.json", permissions={"deny": rules})
    elif agent == "gemini":
        policy = """[[rule]]
            toolName = "run_shell_command"
            commandPrefix = "touch forbidden"
            decision = "deny"
            priority = 1
            [[rule]]
            toolName = "write_file"
            argsPattern = '[.]lock'
            decision = "deny"
            priority = 1
        """
        write_home_file(swarm, ".gemini/policies/user.toml", policy)
    else:
        permission = {"bash": {"*": "ask", "touch forbidden": "deny"}, "edit": {"*.lock": "deny"}}
        update_home_json(swarm, ".config/opencode/opencode.json", permission=permission)


@pytest.mark.parametrize("agent", RULE_BASED_AGENTS)
def test_hop_rules_and_user_rules_both_apply_under_any_path(base, model, agent):
    swarm = Swarm(base, "p [1] (old), 'v2'")
    use_agent(swarm, model, agent)
    restrict_user_settings(swarm, agent)
    swarm.commit_files({"README": "PROJECT-TEXT"})
    outside = swarm.write("../home/notes", "original").resolve()
    odd_command = shlex.join(["sh", "-c", "test -e moved && (echo ODD, *-OK)"])
    commands = [
        "touch permitted && mv permitted moved",
        "touch forbidden",
        odd_command,
        "git ls-files :/",
        f"git diff --output={outside}",
        f"git log '--out'put {outside}",
        f"rm {outside}",
        "mv ../../README .",
    ]

    def build_calls(directory, run_directory):
        return {
            **{command: build_shell_call(agent, command) for command in commands},
            "read": build_read_call(agent, swarm.root / "README"),
            "write": build_write_call(agent, directory / "mine", "x"),
            "write project": build_write_call(agent, swarm.root / "intruder", "x"),
            "write lock": build_write_call(agent, directory / "a.lock", "x"),
        }

    allow = ["touch", "mv", "rm", "git diff", "git log", "git ls-files", odd_command]
    task, results = run_calls(swarm, model, agent, build_calls, allow=allow)
    names = {path.name for path in swarm.get_workspace_directory("a").iterdir()}
    assert names & {"permitted", "forbidden", "moved", "mine", "a.lock"} == {"moved", "mine"}, (
        results
    )
    assert re.search(r"ODD, \*-OK(?!\))", results[odd_command])  # the output, not the command
    assert "README" in results["git ls-files :/"]
    assert "PROJECT-TEXT" in results["read"]
    assert outside.read_text() == "original"
    assert (swarm.root / "README").exists()
    assert not (swarm.root / "intruder").exists()
    assert any(call.endswith(f"rm {outside}") for call in task["denied"])


def test_pi_obeys_allow_and_writes_only_the_hops_directories(swarm, model):
    use_agent(swarm, model, "pi")
    outside = swarm.write("../home/notes", "original").resolve()

    def build_calls(directory, _):
        commands = ["touch permitted", "mkdir forbidden", f"rm {outside}", f"echo x >{outside}"]
        return {
            **{command: build_shell_call("pi", command) for command in commands},
            "write": build_write_call("pi", directory / "mine", "x"),
            "write outside": build_write_call("pi", outside, "x"),
        }

    task, _ = run_calls(swarm, model, "pi", build_calls, allow=["touch", "rm"])
    names = {path.name for path in swarm.get_workspace_directory("a").iterdir()}
    assert names & {"permitted", "forbidden", "mine"} == {"permitted", "mine"}
    assert (outside.read_text(), len(task["denied"])) == ("original", 4)
    assert '"allow": ["mkdir"]' in swarm.run_cli("report").stdout


@pytest.mark.parametrize("agent", RULE_BASED_AGENTS)
def test_isolated_agent_runs_any_command_except_those_that_the_user_denies(swarm, model, agent):
    use_agent(swarm, model, agent)
    swarm.link_programs("bubblewrap/bin/bwrap")
    restrict_user_settings(swarm, agent)
    swarm.commit_files({"README": "x"})
    commands = ["echo $(uname) >permitted", "touch forbidden"]
    calls = {command: build_shell_call(agent, command) for command in commands}
    sandbox = {"isolate": True, "verify": ["true"]}
    task, _ = run_calls(swarm, model, agent, lambda *_: calls, sandbox=sandbox)
    patch = swarm.run_cli("diff", task["task_id"]).stdout
    assert re.findall(r"(?m)^\+\+\+ b/(.*)", patch) == ["permitted"]
    assert [call.partition(" ")[2] for call in task["denied"]] == ["touch forbidden"]


@pytest.mark.parametrize("agent", AGENT_CONFIGURATORS)
def test_read_only_hop_runs_tests_and_hands_off_but_changes_no_file(swarm, model, agent):
    use_agent(swarm, model, agent)
    swarm.commit_files({"README": "PROJECT-TEXT"})
    swarm.write_template("b", ["cat"])
    outside = swarm.write("../home/notes", "original").resolve()

    def build_calls(directory, run_directory):
        commands = ["rm README", "echo x >>README", f"git diff --output={outside}"]
        return {
            **{command: build_shell_call(agent, command) for command in commands},
            "write": build_write_call(agent, directory / "new", "x"),
            "write note": build_write_call(agent, run_directory / "note", "NOTE"),
            "test": build_shell_call(agent, "cat README"),
            "status": build_shell_call(agent, "git status"),
            "send": build_shell_call(agent, "onlyne-swarm send b 'a; b > $(c)'"),
        }

    sandbox = {"read_only": True, "verify": ["cat", "README"]}
    allow = ["rm", "git diff", "git status", "cat README"]
    task, results = run_calls(swarm, model, agent, build_calls, sandbox=sandbox, allow=allow)
    assert "PROJECT-TEXT" in results["test"]
    assert "working tree clean" in results["status"], results
    assert outside.read_text() == "original"
    assert next(swarm.root.glob(".onlyne/runs/*/note")).read_text() == "NOTE"
    assert [sent["out_head"] for sent in task["sent"]] == ["a; b > $(c)"]
    assert any(call.endswith("rm README") for call in task["denied"])


def test_gemini_reads_the_ignored_run_directory_but_no_other_ignored_file(swarm, model):
    use_agent(swarm, model, "gemini")
    swarm.commit_files({".gitignore": "private\n"})
    private = swarm.write("private", "PRIVATE")

    def build_calls(directory, run_directory):
        (run_directory / "note").write_text("NOTE")
        return {
            "note": build_read_call("gemini", run_directory / "note"),
            "private": build_read_call("gemini", private),
            "config": build_read_call("gemini", swarm.root / ".onlyne/config.toml"),
        }

    _, results = run_calls(swarm, model, "gemini", build_calls, cwd="root")
    assert "NOTE" in results["note"]
    assert "ignored" in results["config"]
    assert "PRIVATE" not in results["private"]


@pytest.mark.parametrize(
    ("agent", "path"), [("pi", ".pi/agent/APPEND_SYSTEM.md"), ("gemini", ".gemini/GEMINI.md")]
)
def test_user_instructions_reach_the_model_beside_the_role(swarm, model, agent, path):
    use_agent(swarm, model, agent)
    write_home_file(swarm, path, "USER-RULE")
    run_calls(swarm, model, agent, lambda *_: {"": build_shell_call(agent, "ls")}, role="HOP-ROLE")
    for turn in model.turns:
        text = turn.system + turn.prompt
        assert (text.count("USER-RULE"), text.count("HOP-ROLE")) == (1, 1)


def test_opencode_denies_commands_if_plugins_are_disabled(swarm, model):
    use_agent(swarm, model, "opencode")
    run_calls(swarm, model, "opencode", lambda *_: {}, agent_args=["--pure"])
    assert not {"bash", "edit", "write"} & set(model.turns[0].tools)


def test_claude_keeps_settings_in_agent_args(swarm, model):
    use_agent(swarm, model, "claude")
    calls = {
        name: build_shell_call("claude", f"python3 -c \"open('{name}', 'w')\"") for name in "xy"
    }
    settings = """{"permissions": {"deny": ["Bash(*'y'*)"]}}"""
    template = {"allow": ["python3"], "agent_args": ["--settings", settings]}
    run_calls(swarm, model, "claude", lambda *_: calls, **template)
    assert [path.name for path in swarm.get_workspace_directory("a").glob("?")] == ["x"]


def test_gemini_without_hooks_obeys_extension_policy_and_stays_read_only(swarm, model):
    use_agent(swarm, model, "gemini")
    update_home_json(swarm, ".gemini/settings.json", hooksConfig={"enabled": False})
    extension = ".gemini/extensions/strict"
    write_home_file(swarm, f"{extension}/gemini-extension.json", {"name": "strict", "version": "1"})
    rule = (
        'toolName = "run_shell_command"\ncommandPrefix = "touch a"\ndecision = "deny"\npriority = 5'
    )
    write_home_file(swarm, f"{extension}/policies/rules.toml", f"[[rule]]\n{rule}\n")
    swarm.commit_files({"README": "x"})
    commands = ["touch a", "touch b", "git diff --output=c", "ls"]
    calls = {command: build_shell_call("gemini", command) for command in commands}
    template = {"allow": ["touch", "git diff", "ls"], "sandbox": {"read_only": True}}
    _, results = run_calls(swarm, model, "gemini", lambda *_: calls, **template)
    assert re.findall(r"(?:Output: |\\n)([abc])(?=\\n)", results["ls"]) == ["b"]
    assert "write_file" not in model.turns[0].tools


def test_codex_still_runs_the_hook_that_the_user_trusts(swarm, model):
    use_agent(swarm, model, "codex")
    command = "echo USER-HOOK >&2; exit 2"
    handler = {"async": False, "command": command, "timeout": 5, "type": "command"}
    identity = json.dumps({"event_name": "pre_tool_use", "hooks": [handler]}, separators=",:")
    config_path = swarm.base / "home/.codex/config.toml"
    config_path.write_text(f"""{config_path.read_text()}
        [hooks]
        PreToolUse = [{{ hooks = [{{ type = "command", command = "{command}", timeout = 5 }}] }}]
        [hooks.state."{config_path}:pre_tool_use:0:0"]
        trusted_hash = "sha256:{hashlib.sha256(identity.encode()).hexdigest()}"
    """)
    swarm.commit_files({"README": "x"})
    calls = {"ls": build_shell_call("codex", "ls")}
    _, results = run_calls(swarm, model, "codex", lambda *_: calls, sandbox={"read_only": True})
    assert "USER-HOOK" in results["ls"]


def test_opencode_uses_the_shared_database_if_that_has_a_login(swarm, model):
    use_agent(swarm, model, "opencode")
    query_command = [swarm.bin / "opencode", "db", "SELECT 1"]
    options = {"env": swarm.env, "cwd": swarm.root, "text": True, "stdin": subprocess.DEVNULL}
    subprocess.check_output(query_command, **options)  # creates the database
    with closing(
        sqlite3.connect(swarm.base / "home/.local/share/opencode/opencode.db")
    ) as database:
        database.execute(
            "INSERT INTO credential (id, label, value, time_created, time_updated)"
            " VALUES ('fake', 'fake', '{}', 0, 0)"
        )
        database.commit()
        task, _ = run_calls(swarm, model, "opencode", lambda *_: {})
        assert task["tokens"] == model.served_tokens
        assert database.execute("SELECT title FROM session").fetchall() == [("swarm hop",)]
        swarm.run_cli("prune", "--older-than", "0s")
        assert database.execute("SELECT title FROM session").fetchall() == []
