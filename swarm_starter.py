"""`init` and `demo`, which create a swarm from the templates in the package data."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from glob import escape, glob
from string import Template
from typing import NamedTuple

lazy import gevent
lazy from gevent import socket

from swarm_agents import READ_ONLY_GIT, get_agent, list_starter_agents
from swarm_cli import Invocation
from swarm_client import Client, call_operation, start_detached
from swarm_config import generate_config, load_settings, write_setting
from swarm_errors import SwarmError, UsageError, format_suggestion
from swarm_paths import (
    CONFIG_PATH,
    DATA_DIRECTORY,
    TEMPLATE_NAME,
    Root,
    iterate_ancestors,
    read_file,
    wait_for_unlock,
    write_file,
)
lazy from swarm_board import format_board
lazy from swarm_doctor import prepend_project_venv
lazy from swarm_format import build_verdict_error, wait_for_verdict
lazy from swarm_git import Git, Repository
lazy from swarm_isolation import find_isolation_problem
lazy from swarm_report import build_report, format_text_report
lazy from swarm_test_detection import (
    detect_check_commands,
    detect_command_prefixes,
    detect_test_commands,
    find_missing_program,
)
lazy from swarm_tui import Tui


def copy_package_data(source: str, target_directory: str) -> None:
    """Copy the directory `swarm_data/<source>`, without the installed files' modes."""
    source_directory = f"{DATA_DIRECTORY}/{source}"
    for directory, subdirectories, file_names in os.walk(source_directory):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        output_directory = target_directory + directory.removeprefix(source_directory)
        os.makedirs(output_directory, exist_ok=True)
        for name in file_names:
            shutil.copyfile(f"{directory}/{name}", f"{output_directory}/{name}")


# init

_FAMILY_BUDGET = {"hops": 30, "time_s": 8 * 3600, "cost_usd": 50, "tokens": 50_000_000}
_DAILY_BUDGET = {"cost_usd": 200, "tokens": 200_000_000}
_FILE_COMMANDS = ("mkdir", "cp", "mv", "rm", "git mv", "git rm")
_TEMPLATE_LINE_CHARS = 96


class _Project(NamedTuple):
    """What `init` detected in the user's project."""

    test_commands: list[list[str]]
    check_commands: list[list[str]]
    unavailable_check_commands: list[list[str]]  # configured, but their program is not installed
    command_prefixes: list[str]
    is_git_repository: bool


def write_starter_templates(root: Root, requested_agent: str | None) -> list[str]:
    """Write the starter templates unless `root` has templates, and return notes for the user.

    Without `requested_agent`, use the first starter agent that is installed.
    """
    agent_names = [agent.name for agent in list_starter_agents()]
    if requested_agent and requested_agent not in agent_names:
        raise UsageError(
            f"unsupported value for --agent: {requested_agent}; "
            f"{format_suggestion(requested_agent, agent_names)}"
        )
    schedule_path = root.make_relative(root.schedule_directory)
    if os.path.isdir(root.schedule_directory) and os.listdir(root.schedule_directory):
        return [f'Kept the templates in {schedule_path}; their "agent" key selects the agent.']

    installed_agents = [name for name in agent_names if shutil.which(get_agent(name).program)]
    agent_name = requested_agent or next(iter(installed_agents), "pi")
    project = _inspect_project(root)
    substitutions = _build_substitutions(agent_name, project)
    copy_package_data("starter", root.schedule_directory)
    for path in glob(f"{escape(root.schedule_directory)}/**/{TEMPLATE_NAME}", recursive=True):
        template = Template((read_file(path) or b"").decode())
        write_file(path, template.substitute(substitutions).encode())
    return [
        _describe_agent(agent_name, installed_agents, is_requested=bool(requested_agent)),
        *_describe_project(project, f"{schedule_path}/{TEMPLATE_NAME}"),
        *_describe_budgets(_write_daily_budget(root), f"{schedule_path}/{TEMPLATE_NAME}"),
        f"Wrote a planner, a coder and a reviewer in {schedule_path}.",
    ]


def _write_daily_budget(root: Root) -> Mapping[str, float]:
    """Set `daily_budget` unless the root has one, and return the one in effect."""
    if daily_budget := load_settings(root, {}).daily_budget:
        return daily_budget
    config_path = f"{root.path}/{CONFIG_PATH}"
    if not os.path.exists(config_path):
        os.makedirs(os.path.dirname(config_path), 0o700, exist_ok=True)
        write_file(config_path, generate_config("swarm-root"))
    write_setting(root.path, "daily_budget", _DAILY_BUDGET)
    return _DAILY_BUDGET


def _describe_budgets(daily_budget: Mapping[str, float], template_path: str) -> list[str]:
    def format_limits(budget: Mapping[str, float]) -> str:
        formats = {"cost_usd": "${:,g}", "tokens": "{:,.0f} tokens", "hops": "{} hops"}
        limits = [text.format(budget[key]) for key, text in formats.items() if key in budget]
        if "time_s" in budget:
            limits.append(f"{budget['time_s'] / 3600:g} hours")
        return " or ".join(limits)

    return [
        f'Each request pauses at {format_limits(_FAMILY_BUDGET)} ("budget" in {template_path}).',
        f"All work pauses at {format_limits(daily_budget)} in 24 hours "
        f"(daily_budget in {CONFIG_PATH}).",
    ]


def _inspect_project(root: Root) -> _Project:
    # A check whose program is missing would fail the gate of every hop.
    env = prepend_project_venv(root, os.environ)
    check_commands = []
    unavailable_check_commands = []
    for argv in detect_check_commands(root.path, os.environ):
        if find_missing_program(argv, root.path, env):
            unavailable_check_commands.append(argv)
        else:
            check_commands.append(argv)
    directories = [root.path, *iterate_ancestors(root.path)]
    return _Project(
        detect_test_commands(root.path, os.environ, for_gate=False),
        check_commands,
        unavailable_check_commands,
        detect_command_prefixes(root.path, os.environ),
        is_git_repository=any(os.path.exists(f"{directory}/.git") for directory in directories),
    )


def _format_string_array(items: list[str]) -> str:
    """Return `items` as a JSON array that is wrapped between items, for a top-level key."""
    lines = [""]
    for item in items:
        literal = f" {json.dumps(item, ensure_ascii=False)},"
        if len(lines[-1]) + len(literal) > _TEMPLATE_LINE_CHARS:
            lines.append("")
        lines[-1] += literal
    return "[\n" + "".join(f"   {line}\n" for line in lines if line) + "  ]"


def _build_substitutions(agent_name: str, project: _Project) -> dict[str, str]:
    """Return the value of each placeholder in the starter templates."""
    # Outside a sandbox, these would move and delete the user's own files.
    file_commands = _FILE_COMMANDS if project.is_git_repository else ()
    substitutions = {
        "agent": agent_name,
        "allow": _format_string_array([*READ_ONLY_GIT, *file_commands, *project.command_prefixes]),
        "budget": json.dumps(_FAMILY_BUDGET),
    }
    if project.is_git_repository:
        return substitutions | {
            "shared_settings": (
                "// Work must pass the tests and these checks. "
                '"verify": [...] replaces the detected tests.\n'
                '  // "isolate": "auto" confines agents and tests where bubblewrap works.\n'
                f'  "sandbox": {{ "checks": {json.dumps(project.check_commands)}, '
                '"isolate": "auto" },'
            ),
            "viewer_settings": '"sandbox": { "read_only": true }, // a read-only copy of the integrated work',
            "sharing": "Other coders work at the same time",
        }
    return substitutions | {
        "shared_settings": '"cwd": "root", // in a git repository, "sandbox": {} adds a test gate',
        "viewer_settings": "// It runs in the project directory, and should not modify files.",
        "sharing": "Other coders are editing this same directory",
    }


def _describe_agent(agent_name: str, installed_agents: list[str], *, is_requested: bool) -> str:
    if agent_name not in installed_agents:
        return f"The agent is {agent_name}; {get_agent(agent_name).install_hint}."
    alternatives = ", ".join(name for name in installed_agents if name != agent_name)
    if alternatives and not is_requested:
        return f"The agent is {agent_name} (also installed: {alternatives}; choose with --agent)."
    return f"The agent is {agent_name}."


def _describe_project(project: _Project, template_path: str) -> list[str]:
    if project.test_commands:
        notes = [f"The tests are {_format_commands(project.test_commands)}."]
    else:
        notes = [f'Found no test command: add yours to "allow" in {template_path}.']
    if not project.is_git_repository:
        return [*notes, "This is not a git repository, so coders edit this directory directly."]
    if project.check_commands:
        notes.append(f"The other checks are {_format_commands(project.check_commands)}.")
    if project.unavailable_check_commands:
        notes.append(
            "Skipped checks whose program is not installed: "
            f"{_format_commands(project.unavailable_check_commands)}. "
            f'After installing the programs, add them to "checks" and "allow" in {template_path}.'
        )
    if problem := find_isolation_problem(os.environ):
        notes.append(f"Agents are not isolated: {problem}.")
    else:
        notes.append("Agents and tests are isolated with bubblewrap.")
    notes.append(
        "Coders work in sandboxes, and `onlyne-swarm merge` merges the work that passes the tests."
    )
    return notes


def _format_commands(commands: list[list[str]]) -> str:
    return ", ".join(f"`{shlex.join(argv)}`" for argv in commands)


# demo

_INTERACTIVE_AGENT_DELAY_S = 0.7  # slows the scripted agents, so that a user can follow them
_FINAL_SCREEN_DELAY_S = 1.5


class _Example(NamedTuple):
    data_directory_name: str
    submit_task: Callable[[Root], str]  # returns the id of a family or a backlog
    needs_person: bool = False  # by design, it ends with a rejection and an open question


def _submit_team_task(root: Root) -> str:
    payload = "Write the textstats package, so that test_textstats.py passes."
    return str(call_operation(root, "submit", to="planner", payload_markdown=payload)["task_id"])


def _commit_project(root: Root) -> None:
    git = Git(["-C", root.path], os.environ)
    git.run("init", "-q")
    git.run("add", "-A")
    Repository(root.path, os.environ).git.run("commit", "-qm", "Add the project")


def _submit_night_backlog(root: Root) -> str:
    _commit_project(root)
    backlog = os.fsdecode(read_file(f"{root.path}/TODO.md") or b"")
    result = call_operation(root, "submit_backlog", to="planner", backlog=backlog, name="TODO.md")
    return str(result["backlog_id"])


def _submit_peer_tasks(root: Root) -> str:
    _commit_project(root)
    prerequisites_by_module = {"prime": [], "fib": [], "both": ["g1", "g2"]}
    for module, prerequisites in prerequisites_by_module.items():
        call_operation(
            root,
            "board_goal",
            text=f"Write {module}.py",
            verify=f"python3 -m unittest test_numbers.{module.title()}",
            after=prerequisites,
        )
    result = call_operation(root, "submit", to="peer", payload_markdown="Meet a goal.", count=4)
    return str(result["task_id"])


_EXAMPLES = {
    "night": _Example("demo/night", _submit_night_backlog, needs_person=True),
    "team": _Example("demo", _submit_team_task),
    "peers": _Example("peers", _submit_peer_tasks),
}


def run_demo(invocation: Invocation) -> int:
    """Run an example in a real scheduler, print its report, and return the exit status."""
    example = _EXAMPLES.get(invocation["--example"])
    if example is None:
        raise UsageError(
            f"--example must be one of {', '.join(_EXAMPLES)}, not {invocation['--example']!r}"
        )
    directory = invocation["<dir>"] or invocation["--root"]
    root = Root(directory or tempfile.mkdtemp(prefix="onlyne-swarm-demo-"))
    if os.path.isdir(root.path) and os.listdir(root.path):
        raise SwarmError(f"{root.path} is not empty; pass a new or empty directory as <dir>")
    copy_package_data(f"{example.data_directory_name}/project", root.path)
    copy_package_data(f"{example.data_directory_name}/schedule", root.schedule_directory)

    # The agents are Python scripts, and the user's PATH may have no suitable python3.
    os.environ["PATH"] = os.pathsep.join(
        [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
    )
    os.environ["DEMO_PACE"] = str(_INTERACTIVE_AGENT_DELAY_S if invocation.is_interactive else 0)
    start_detached(root, ["--force", "--terminal=local", "--channel=embedded"])
    try:
        task_id = example.submit_task(root)
        if invocation.is_interactive:
            _run_tui_until_finished(root, task_id)
        verdict = wait_for_verdict(root, task_id, progress=False)
        board = call_operation(root, "board")
        report = build_report(root, task_id)
    finally:
        call_operation(root, "stop", now=True)
        wait_for_unlock(root)

    sections = [format_text_report(report)]
    if board["goals"]:
        sections.append(format_board(board))
    sections.append(
        f"The agents are in {root.schedule_directory}.\n"
        f"To inspect or continue the run: cd {shlex.quote(root.path)} && onlyne-swarm run --tui"
    )
    # One peer fails by design, so the goals decide whether that example succeeded.
    are_goals_met = board["goals"] and all(goal["met"] for goal in board["goals"])
    is_as_planned = example.needs_person and not report["failures"]
    error = None if are_goals_met or is_as_planned else build_verdict_error(verdict)
    data = {"root": root.path, **verdict, "report": report}
    return invocation.print_result(data, "\n\n".join(sections), [task_id], error)


def _run_tui_until_finished(root: Root, task_id: str) -> None:
    tui = Tui(root)

    def exit_when_finished() -> None:
        with suppress(SwarmError), Client(root, socket.socket) as client:
            client.call("wait", task_id=task_id)
        gevent.sleep(_FINAL_SCREEN_DELAY_S)
        tui.request_exit()

    gevent.spawn(exit_when_finished)
    tui.run()
