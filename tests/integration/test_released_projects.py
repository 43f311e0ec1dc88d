"""The gate on released projects, with no configuration other than what `init` writes."""

import json
import re

import pytest

from harness import build_shell_argv, wait_until
from model_server import ToolCall
from real_agents import build_shell_call, build_write_call, use_agent
from released_projects import (
    PROJECTS,
    install_project,
    list_checkout_changes,
    run_shell,
    snapshot_checkout,
)

pytestmark = [pytest.mark.interop, pytest.mark.timeout(600)]

TASK_TIMEOUT_S = 300
RUN_NAMED_SCRIPT = build_shell_argv(
    'script=$(sed -n "s/^Script: //p" "$ONLYNE_SWARM_HOP_DIR/prompt.md" | head -n 1)',
    'exec sh -e "$script"',
)


def start_with_scripted_coder(swarm):
    """Run `init`, replace the coder's agent with `RUN_NAMED_SCRIPT`, and start the scheduler."""
    swarm.run_cli("init")
    template_path = swarm.root / ".agents/.schedule/coder/template.workspace.jsonc"
    head, brace, tail = template_path.read_text().partition("{\n")
    template_path.write_text(f'{head}{brace}  "agent": {json.dumps(RUN_NAMED_SCRIPT)},\n{tail}')
    swarm.start()


def write_payload(swarm, name, script):
    """Return the path of a payload that makes the coder run `script`."""
    script_path = swarm.write(f"../{name}.sh", script)
    return swarm.write(f"../{name}.md", f"{name}\n\nScript: {script_path}\n")


def wait_for_task(swarm, task_id):
    """Return the details of `task_id` once its hop has ended and released its sandbox."""
    wait_until(lambda: swarm.list_tasks("task_id = ? AND reclaimed", task_id), TASK_TIMEOUT_S)
    return swarm.run_cli_json("show", task_id)


def run_coder(swarm, name, script):
    payload = write_payload(swarm, name, script).read_text()
    return wait_for_task(swarm, swarm.submit("coder", payload))


def assert_passed(task):
    assert task["outcome"] == "done", task["reason"]
    assert task["verification"]["status"] == "passed", task["verification"]
    assert task["verification"]["tests_run"] > 0


@pytest.mark.parametrize("name", PROJECTS)
def test_gate_fails_a_harmful_change_and_passes_a_harmless_one(swarm, name):
    project = install_project(swarm, name)
    source = (swarm.root / project.source_path).read_text()
    assert source.count(project.correct_code) == 1
    harmful = swarm.write(
        "../harmful", source.replace(project.correct_code, project.defective_code)
    )
    harmless = swarm.write("../harmless", f"{project.comment_prefix} A comment.\n{source}")
    snapshot = snapshot_checkout(swarm)
    start_with_scripted_coder(swarm)

    rejected = run_coder(swarm, "harmful", f"cp {harmful} {project.source_path}")
    verification = rejected["verification"]
    assert (rejected["outcome"], verification["status"]) == ("failed", "failed"), verification
    assert any(project.failing_test in test for test in verification["failing_tests"]), verification
    swarm.run_cli("merge", rejected["task_id"], status=1)

    script = f"cp {harmless} {project.source_path}\n{project.test_command}"
    accepted = run_coder(swarm, "harmless", script)
    assert_passed(accepted)
    assert list_checkout_changes(swarm, snapshot) == []

    base_commit = swarm.run_git("rev-parse", "HEAD")
    swarm.run_cli("merge", accepted["task_id"])
    assert swarm.run_git("diff", "--name-only", base_commit, "main") == project.source_path
    assert (swarm.root / project.source_path).read_text() == harmless.read_text()
    assert swarm.run_git("status", "--porcelain") == "?? .agents/"


@pytest.mark.parametrize(
    ("name", "add_command", "import_command", "test_path", "test_source", "manifest_paths"),
    [
        pytest.param(
            "itsdangerous",
            "uv add six",
            ".venv/bin/python -c 'import six'",  # `uv run` would install it
            "tests/test_dependency.py",
            "import six\n\n\ndef test_dependency():\n    assert six.PY3\n",
            ["pyproject.toml", "uv.lock"],
            id="itsdangerous",
        ),
        pytest.param(
            "npm_workspace",
            "npm install --workspace packages/forwarded is-number",
            "(cd packages/forwarded && node -e 'require(\"is-number\")')",
            "packages/forwarded/test/dependency.test.js",
            "require('node:test')('dependency', (t) => t.assert.ok(require('is-number')(1)))\n",
            ["package-lock.json", "packages/forwarded/package.json"],
            id="npm_workspace",
        ),
    ],
)
def test_added_dependency_reaches_the_gate_and_later_hops_of_its_family_only(
    swarm, name, add_command, import_command, test_path, test_source, manifest_paths
):
    install_project(swarm, name)
    snapshot = snapshot_checkout(swarm)
    start_with_scripted_coder(swarm)
    test_file = swarm.write("../new_test", test_source)
    probe = f"if {import_command}; then echo importable; else echo missing; fi"
    script = f"""{add_command}
        cp {test_file} {test_path}
        onlyne-swarm send coder --payload {write_payload(swarm, "probe", probe)}"""

    first = run_coder(swarm, "add", script)
    assert_passed(first)
    [sent] = first["sent"]
    assert wait_for_task(swarm, sent["task_id"])["result"].strip() == "importable"
    assert run_coder(swarm, "unrelated", probe)["result"].strip() == "missing"
    assert list_checkout_changes(swarm, snapshot) == []

    # With a new commit on the branch, `merge` has to test a tree that needs the dependency.
    swarm.commit_files({"NOTES.txt": "a later commit\n"})
    base_commit = swarm.run_git("rev-parse", "HEAD")
    swarm.run_cli("merge", first["task_id"])
    merged_paths = swarm.run_git("diff", "--name-only", base_commit, "main").splitlines()
    assert sorted(merged_paths) == sorted([test_path, *manifest_paths])


def test_starter_team_plans_codes_reviews_and_merges_with_claude_code(swarm, model):
    project = install_project(swarm, "itsdangerous")
    use_agent(swarm, model, "claude")
    snapshot = snapshot_checkout(swarm)
    test_command = re.search(r"The tests are `(.+?)`", swarm.run_cli("init").stdout)[1]

    def write_module(name, value):
        return build_write_call("claude", f"src/itsdangerous/{name}.py", f"VALUE = {value}\n")

    def write_test(name):
        source = f"from itsdangerous import {name}\n\n\ndef test_{name}_value():\n"
        return build_write_call(
            "claude", f"tests/test_{name}.py", f"{source}    assert {name}.VALUE == 1\n"
        )

    responses = {
        ("planner", "REQUEST"): [
            build_shell_call("claude", "onlyne-swarm send coder ADD-ALPHA"),
            build_shell_call("claude", "onlyne-swarm send coder ADD-BETA"),
            build_shell_call("claude", "onlyne-swarm send reviewer REVIEW --after sent"),
            "planned",
        ],
        ("coder", "ADD-ALPHA"): [write_module("alpha", 1), write_test("alpha"), "added alpha"],
        ("coder", "ADD-BETA"): [
            write_module("beta", 2),
            write_test("beta"),
            "added beta",
            # The gate has rejected that attempt.
            ToolCall("Read", {"file_path": "src/itsdangerous/beta.py"}),
            write_module("beta", 1),
            "corrected beta",
        ],
        ("reviewer", "REVIEW"): [
            build_shell_call("claude", test_command),
            build_shell_call("claude", "onlyne-swarm complete --verdict approve approved"),
            "reviewed",
        ],
    }

    def get_next_response(turn):
        # Whole lines are compared, since the prompt also lists the subjects of recent commits.
        [remaining] = [
            remaining
            for (workspace, payload), remaining in responses.items()
            if f"# You are {workspace}" in turn.system and payload in turn.prompt.splitlines()
        ]
        return remaining.pop(0)

    model.script = get_next_response
    swarm.run_cli("run", "--detach")
    verdict = swarm.run_cli_json("submit", "--to", "planner", "REQUEST", "--wait")
    assert (verdict["outcomes"], verdict["last"]["result"]) == ({"done": 4}, "approved")
    assert not any(responses.values())
    assert any("test_beta_value" in turn.prompt for turn in model.turns)
    for coder in swarm.list_tasks("to_ws = 'coder'"):
        assert_passed(swarm.get_task(coder["task_id"]))
    assert list_checkout_changes(swarm, snapshot) == []

    base_commit = swarm.run_git("rev-parse", "HEAD")
    swarm.run_cli("merge", verdict["task_id"])
    assert swarm.run_git("diff", "--name-only", base_commit, "main").splitlines() == [
        "src/itsdangerous/alpha.py",
        "src/itsdangerous/beta.py",
        "tests/test_alpha.py",
        "tests/test_beta.py",
    ]
    # The reviewer ran the same tests as the user now does.
    summary = re.search(r"\b\d+ passed", run_shell(swarm, project.test_command))[0]
    assert summary in model.turns[-1].results[0]
