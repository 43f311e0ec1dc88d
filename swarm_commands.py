"""Every command: its handler, and the docstring that is its help text and its grammar.

`swarm_cli` describes the docstring format. Help lists groups and commands in definition order.

Agents run `send` and `complete` in every hop, so start-up time matters: use `lazy import` for any
module that those commands, `submit` and piped `status` do not need.
"""

import json
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any
lazy import signal

from swarm_cli import (
    COMPLETION_BUILDERS,
    Invocation,
    command,
    print_diagnostic,
    print_json,
)
from swarm_client import (
    JsonObject,
    StreamRedactor,
    call_as_hop,
    call_operation,
    ensure_scheduler,
    get_current_task_id,
    is_scheduler_running,
    query_ledger,
    query_swarm,
    reject_inside_hop,
    require_responsive_scheduler,
    start_detached,
    stream_hop_output,
)
from swarm_errors import NotRunningError, SwarmError, UsageError, format_suggestion, require_extra
from swarm_paths import DATA_DIRECTORY, Root, read_file, replace_file, wait_for_unlock
from swarm_rpc import MAX_PAYLOAD_BYTES
from swarm_text import (
    decode_text,
    encode_text,
    format_count,
    format_short_id,
    format_single_line,
    map_strings,
    parse_duration,
    strip_control_characters,
)
lazy from swarm_agents import list_starter_agents, resolve_agent
lazy from swarm_board import format_board, format_saved_work, read_snapshot
lazy from swarm_config import TERMINALS, load_settings, load_terminal_class
lazy from swarm_doctor import Severity, diagnose_swarm
lazy from swarm_format import (
    build_verdict_error,
    format_graph,
    format_merge_result,
    format_message_table,
    format_questions,
    format_status,
    format_task_detail,
    format_task_table,
    format_verdict,
    format_workspace_table,
    wait_for_verdict,
)
lazy from swarm_git import PATCH_ARGUMENTS
lazy from swarm_ledger import open_readonly_ledger
lazy from swarm_merge import Merger, MergeRequest, resolve_diff_range
lazy from swarm_prune import prune
lazy from swarm_queries import describe_pause, is_final, resolve_target
lazy from swarm_report import REPORT_FORMATTERS, build_report
lazy from swarm_sandbox import open_client_pool
lazy from swarm_secrets import Redactor
lazy from swarm_server import dispatch_offline, open_scheduler, wait_until_stopped
lazy from swarm_starter import run_demo, write_starter_templates
lazy from swarm_terminal import attach_terminal
lazy from swarm_tools import serve_mcp
lazy from swarm_tree import Tree, flatten_values, sync_workspaces
lazy from swarm_tui import Tui
lazy from swarm_validation import JsoncDocument
lazy from swarm_verification import Verifier

if TYPE_CHECKING:
    from swarm_doctor import Finding
    from swarm_prune import PruneResult
    from swarm_queries import Verdict
    from swarm_scheduler import Scheduler
    from swarm_task import Verification

_SETUP_GROUP = "Setup"
_SCHEDULER_GROUP = "Scheduler"
_SUBMISSION_GROUP = "Task submission"
_MONITORING_GROUP = "Monitoring"
_CONTROL_GROUP = "Task control"
_HOP_GROUP = "For agents, inside a hop"
_BLACKBOARD_GROUP = "Blackboard"

_PAYLOAD_OPTION = """
  --payload FILE  Read the text from FILE (- for stdin). With neither this nor <text>, a pipe or
    here-document is read."""
_AFTER_OPTION = """
  --after IDS  Start after these tasks (comma-separated) have ended, and receive their results."""
_BUDGET_OPTIONS = """
  --max-hops N  Pause the family after N hops.
  --max-tokens N  Pause the family after N tokens.
  --max-cost USD  Pause the family when its cost reaches USD.
  --max-time DURATION  Pause the family this long after its first start. Time spent waiting for a
    person or on a hold does not count."""
_BACKLOG_OPTIONS = """
  --backlog FILE  Submit each unchecked item of a Markdown checklist, or each issue in the output of
    `gh issue list --json number,title,body`. Use - for stdin.
  --parallel N  With --backlog: run N items at once. The default is 3."""
_WAIT_OPTIONS = """
  --timeout DURATION  Stop waiting after this long, and exit 1."""

# The value of `list --what` -> the filters that apply to it
_LIST_FILTERS = {
    "tasks": (
        "--state",
        "--to",
        "--from",
        "--family",
        "--text",
        "--since",
        "--retries",
        "--offset",
    ),
    "questions": ("--family",),
    "workspaces": (),
    "messages": ("--to",),
}
_MAX_LISTED_UNCOMMITTED_PATHS = 5
_MAX_LISTED_PRUNED_HOPS = 20


def _parse_budget(invocation: Invocation) -> dict[str, float]:
    """Return the `_BUDGET_OPTIONS` that are present, as operation arguments."""
    return _omit_none_values(
        {
            "max_hops": invocation.parse_integer("--max-hops"),
            "max_tokens": invocation.parse_integer("--max-tokens"),
            "max_cost_usd": invocation.parse_float("--max-cost"),
            "max_time_s": invocation.parse_duration_s("--max-time"),
        }
    )


def _omit_none_values[T](mapping: Mapping[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in mapping.items() if value is not None}


def _call_control_operation(root: Root, operation: str, /, **arguments: object) -> Any:
    """Run `operation` in the scheduler, or else in a temporary one that starts no hop.

    The fallback lets a user cancel a runaway family before `run` resumes it.
    """
    require_responsive_scheduler(root)
    try:
        return call_operation(root, operation, **arguments)
    except NotRunningError:
        return dispatch_offline(root, {"op": operation, **arguments})


# Setup

_AGENT_CHOICES = {"--agent": lambda: [agent.name for agent in list_starter_agents()]}


@command(
    "start",
    group=_SETUP_GROUP,
    shared_options=[_PAYLOAD_OPTION, _BACKLOG_OPTIONS, _BUDGET_OPTIONS, _WAIT_OPTIONS],
    choices=_AGENT_CHOICES,
)
def handle_start(invocation: Invocation) -> int:
    """Set up a team if necessary, and give it a request.

    Runs `init` and the checks of `doctor`, starts the scheduler, submits <text> or
    a backlog if there is one, and opens the terminal UI.

    Example:
      onlyne-swarm start 'Add a --verbose flag'
      onlyne-swarm start --backlog TODO.md --max-cost 20 --wait

    Usage:
      onlyne-swarm start [options] [--] [<text>]

    Options:
      --wait  Wait instead of opening the UI, print the report, and stop the scheduler if this
        command started it. The exit status is that of `wait`.
      --to WORKSPACE  Workspace that receives the request [default: planner].
      --agent NAME  Coding agent for a new team. The default is the first one that is installed.
      --base BASE  Start from this git ref, or from the integrated work of this task's family.
    """
    root = _find_root_or_current(invocation)
    reject_inside_hop(root, "start a swarm")
    request = _parse_request(
        invocation, required=invocation["--wait"], reads_stdin=invocation["--wait"]
    )
    deadline = _parse_deadline(invocation)
    _prepare_swarm(invocation, root)
    was_running = is_scheduler_running(root)
    stops_scheduler = invocation["--wait"] and not was_running
    if stops_scheduler:  # a cancelled CI job must not leave agents running
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    result: JsonObject = {"root": root.path}
    verdict = None
    try:
        ensure_scheduler(root)
        if request:
            result |= _submit_request(invocation, root, request)
            invocation.print_progress(_describe_submission(invocation, result))
        if invocation["--wait"]:
            verdict = wait_for_verdict(
                root, result["task_id"], progress=not invocation.is_quiet, deadline=deadline
            )
    finally:
        if stops_scheduler:
            with suppress(NotRunningError):
                call_operation(root, "stop", now=not (verdict and is_final(verdict)))
                wait_for_unlock(root)
    if verdict:
        report = build_report(root, result["task_id"])
        return invocation.print_result(
            result | {"verdict": verdict, "report": report},
            lambda: REPORT_FORMATTERS["text"](report),
            [result["task_id"]],
            build_verdict_error(verdict),
        )
    if invocation.is_interactive:
        Tui(root).run()
    text = "The scheduler is running; see `onlyne-swarm attach`, `report` and `stop`."
    return invocation.print_result(result, text, [result["task_id"]] if request else [])


def _find_root_or_current(invocation: Invocation) -> Root:
    try:
        return invocation.find_root()
    except SwarmError:
        return invocation.get_current_root()


def _prepare_swarm(invocation: Invocation, root: Root) -> None:
    """Run `init` if `root` has no templates, and raise SwarmError if `doctor` finds a problem."""
    _require_directory(root)
    has_templates = os.path.isdir(root.schedule_directory) and os.listdir(root.schedule_directory)
    if invocation["--agent"] or not has_templates:
        invocation.print_progress("\n".join(write_starter_templates(root, invocation["--agent"])))
    _sync_swarm(root)
    findings = [finding for finding in diagnose_swarm(root) if finding["level"] is not Severity.OK]
    if problems := [finding for finding in findings if finding["level"] is Severity.PROBLEM]:
        lines = [f"found {format_count(len(problems), 'problem')}, and submitted nothing:"]
        raise SwarmError("\n".join([*lines, *map(_format_finding, problems)]))
    for finding in findings:
        if finding["subject"] != "scheduler":  # it is started next
            print_diagnostic(f"warning: {finding['subject']}: {finding['text']}")


def _require_directory(root: Root) -> None:
    if not os.path.isdir(root.path):
        raise SwarmError(f"{root.path} is not a directory; check --root")


@command("init", group=_SETUP_GROUP, choices=_AGENT_CHOICES)
def handle_init(invocation: Invocation) -> int:
    """Create a planner, a coder and a reviewer in this directory.

    Writes their templates to .agents/.schedule, detects the project's test
    commands, and generates the workspaces. Existing templates are not modified.

    Usage:
      onlyne-swarm init [options]

    Options:
      --agent NAME  Coding agent to use. The default is the first one that is installed.
    """
    root = invocation.get_current_root()
    notes = write_starter_templates(root, invocation["--agent"])
    sync_report = _sync_swarm(root)
    next_step = "Next: onlyne-swarm start 'describe the task'"
    text = "\n".join([f"initialized swarm root at {root.path}", *notes, next_step])
    return invocation.print_result({"root": root.path, **sync_report}, text)


@command("demo", group=_SETUP_GROUP)
def handle_demo(invocation: Invocation) -> int:
    """Run an example swarm without an API key or a network.

    The agents are scripts. The example is created in <dir>, which must be empty
    (default: a new temporary directory), and is kept for you to read and copy.

    Usage:
      onlyne-swarm demo [<dir>] [options]

    Options:
      --example NAME  night (a backlog with a question and a review), team (a planner, coders and a
        reviewer) or peers (agents that compete for goals in a git repository) [default: night].
    """
    return run_demo(invocation)


@command("workspace", group=_SETUP_GROUP)
def handle_workspace(invocation: Invocation) -> int:
    """Generate workspaces from templates, or show their settings.

    `sync` generates a workspace in .ws for each template in .agents/.schedule. A
    running scheduler applies the changes immediately. `create` is an alias of it.
    `show` prints a workspace's effective settings and the file that sets each one.

    Usage:
      onlyne-swarm workspace (create | sync) [options]
      onlyne-swarm workspace show <workspace> [options]
    """
    root = invocation.find_root()
    if invocation["show"]:
        return _show_workspace(invocation, root)
    sync_report = _sync_swarm(root)
    if invocation.is_piped and not invocation.is_json:
        print_json(sync_report)  # without the response envelope, as in the Rust implementation
        return 0
    labels = {
        "created": "created",
        "orphans": "orphan-instance",
        "dangling": "dangling-link",
        "hierarchy": "removed from Orca",
    }
    lines = [f"{sync_report['workspaces']} workspaces are in sync."]
    lines += (f"{label}: {name}" for key, label in labels.items() for name in sync_report[key])
    return invocation.print_result(sync_report, "\n".join(lines), sync_report["created"])


def _sync_swarm(root: Root) -> JsonObject:
    """Generate the workspaces, in the scheduler if one is running, and return the sync report."""
    with suppress(NotRunningError):
        return dict(call_operation(root, "sync"))
    tree = Tree(root)
    settings = load_settings(root, {})
    user_umask = os.umask(0o077)
    try:
        sync_report = sync_workspaces(tree)
    finally:
        os.umask(user_umask)  # the scheduler that `start` launches passes it to the agents
    terminal_names = dict.fromkeys(map(settings.get_terminal_name, tree.workspaces.values()))
    removed_setups = [
        path
        for name in terminal_names
        for path in load_terminal_class(name).remove_stale_setups(root, os.environ)
    ]
    return {**sync_report, "hierarchy": removed_setups}


def _show_workspace(invocation: Invocation, root: Root) -> int:
    tree = Tree(root)
    workspace = tree.find_workspace(invocation["<workspace>"])
    redactor = Redactor(os.environ).add_secrets(tree.workspaces.values())
    values = {"agent": resolve_agent(workspace).name, **workspace.values}
    settings: Any = map_strings(redactor.redact_text, values)  # `env` may have a literal API key
    sources = workspace.list_sources()
    lines_by_source: dict[str, list[str]] = {}
    for key, value in flatten_values(settings):
        source = sources.setdefault(key, "default")
        line = f"  {key.partition('[')[0]}: {json.dumps(value, ensure_ascii=False)}"
        lines_by_source.setdefault(source, []).append(line)

    headings = {source: f"From {source}" for source, _ in workspace.layers}
    headings["default"] = "By default"
    lines = [f"{workspace.path}, in {root.make_relative(workspace.directory)}"]
    for source, heading in headings.items():
        if source in lines_by_source:
            lines += ["", heading, *lines_by_source[source]]
    data = {
        "path": workspace.path,
        "folder": workspace.directory,
        "settings": settings,
        "sources": sources,
    }
    return invocation.print_result(data, "\n".join(lines), [workspace.path])


@command("doctor", group=_SETUP_GROUP)
def handle_doctor(invocation: Invocation) -> int:
    """Check the setup, and diagnose tasks that make no progress.

    Checks the scheduler, the ledger, the templates and the programs that they
    use. Each warning and problem states its fix. Exits 1 if there is a problem.

    Usage:
      onlyne-swarm doctor [options]

    Options:
      --run-tests  Also run the tests of each sandboxed workspace on HEAD, in a sandbox.
    """
    findings = diagnose_swarm(invocation.find_root(), run_tests=invocation["--run-tests"])
    lines = map(_format_finding, findings)
    error = None
    if problem_count := sum(finding["level"] is Severity.PROBLEM for finding in findings):
        error = SwarmError(
            f"found {format_count(problem_count, 'problem')}; each line above states the fix"
        )
    return invocation.print_result({"findings": findings}, "\n".join(lines), error=error)


def _format_finding(finding: Finding) -> str:
    return f"{finding['level']:8} {finding['subject']}: {finding['text']}"


@command("export-skill", group=_SETUP_GROUP)
def handle_export_skill(invocation: Invocation) -> int:
    """Write a skill file that lets an agent supervise the swarm.

    The file is .agents/skills/onlyne-swarm/SKILL.md. It describes these commands.

    Usage:
      onlyne-swarm export-skill [options]
    """
    root = _find_root_or_current(invocation)  # a supervisor may need it before the swarm exists
    skill_path = f"{root.path}/.agents/skills/onlyne-swarm/SKILL.md"
    os.makedirs(os.path.dirname(skill_path), exist_ok=True)
    replace_file(skill_path, read_file(f"{DATA_DIRECTORY}/skill/SKILL.md") or b"", 0o666)
    return invocation.print_result({"path": skill_path}, f"exported skill {skill_path}")


@command("shell-completions", group=_SETUP_GROUP)
def handle_shell_completions(invocation: Invocation) -> int:
    """Print a completion script for bash, zsh or fish.

    Example:
      source <(onlyne-swarm shell-completions bash)

    Usage:
      onlyne-swarm shell-completions (bash | zsh | fish) [options]
    """
    [shell] = (name for name in COMPLETION_BUILDERS if invocation[name])
    script = COMPLETION_BUILDERS[shell]()
    return invocation.print_result({"script": script}, script)


# Scheduler


@command("run", group=_SCHEDULER_GROUP, choices={"--terminal": lambda: TERMINALS})
def handle_run(invocation: Invocation) -> int:
    """Start the scheduler, which runs an agent for each task.

    Generates the workspaces first. Agents inherit the environment of this command.
    The first Ctrl-C waits for running hops to finish; the second terminates them.

    Usage:
      onlyne-swarm run [options]

    Options:
      --detach  Run in the background, and log to .onlyne/logs/swarm.log.
      --tui  Show the terminal UI. Quitting it stops the scheduler.
      --force  Start even if this directory is inside another swarm.
      --workers N  Run at most N hops concurrently.
      --terminal NAME  Where hops run, unless their template sets a terminal.
      --channel NAME  What serves each workspace's socket: embedded (built in) or onlyne (the
        onlyne daemon).
      --ready-timeout DURATION  Maximum time for an agent to start. The default is 2m.
    """
    root = invocation.get_current_root()
    _require_directory(root)
    overrides = _omit_none_values(
        {
            "workers": invocation.parse_integer("--workers"),
            "terminal": invocation["--terminal"],
            "channel": invocation["--channel"],
            "ready_timeout_s": invocation.parse_duration_s("--ready-timeout"),
        }
    )
    if not invocation["--force"]:
        root.reject_nested()
    if invocation["--detach"] and invocation["--tui"]:
        raise UsageError(
            "--tui and --detach are mutually exclusive; use `run --detach` and then `attach`"
        )
    if invocation["--tui"]:
        invocation.require_terminal()
    if invocation["--detach"]:
        load_settings(root, overrides)  # report an invalid option here, as a usage error
        return _run_detached(invocation, root)

    user_umask = os.umask(0o077)
    os.umask(user_umask)  # `open_scheduler` records it for the agents
    with open_scheduler(root, overrides, quiet=invocation["--tui"]) as (scheduler, sync_report):
        text = _format_start_message(root, sync_report)
        invocation.print_result({"root": root.path, **sync_report}, text)
        print(end="", flush=True)
        if invocation["--tui"]:
            _run_tui_until_stopped(root, scheduler, user_umask)
        wait_until_stopped(scheduler)
    return 0


def _run_detached(invocation: Invocation, root: Root) -> int:
    forwarded_options = [
        f"{option.long_flag}={invocation[option.long_flag]}"
        for option in invocation.command.list_options()
        if option.takes_value
        and option.long_flag != "--root"
        and invocation[option.long_flag] is not None
    ]
    pid, output = start_detached(root, ["--force", *forwarded_options])
    text = f"{output}\nDetached as process {pid}; stop it with `onlyne-swarm stop`."
    data = {"root": root.path, "pid": pid, "log": root.log_file}
    return invocation.print_result(data, text, [str(pid)])


def _format_start_message(root: Root, sync_report: Mapping[str, Any]) -> str:
    orphans = sync_report["orphans"]
    dangling_links = sync_report["dangling"]
    lines = [
        f"sync: +{len(sync_report['created'])} created, {len(orphans)} orphans, "
        f"{len(dangling_links)} dangling links"
    ]
    lines += (f"orphan-instance: {name}" for name in orphans)
    lines += (f"dangling-link: {name}" for name in dangling_links)
    lines.append(f"onlyne-swarm scheduler running at {root.path}")
    return "\n".join(lines)


def _run_tui_until_stopped(root: Root, scheduler: Scheduler, user_umask: int) -> None:
    def stop_scheduler() -> str:
        scheduler.stop(now=scheduler.is_stopping)
        return "Stopping after running hops finish; press q again to terminate them."

    tui = Tui(root, on_quit=stop_scheduler, umask=user_umask)
    for event in (scheduler.stopped, scheduler.events.crashed):
        event.rawlink(lambda _: tui.request_exit())
    tui.run()


@command("stop", group=_SCHEDULER_GROUP)
def handle_stop(invocation: Invocation) -> int:
    """Stop the scheduler after its running hops finish.

    Pending tasks stay in the ledger, and start at the next `run`.

    Usage:
      onlyne-swarm stop [options]

    Options:
      --now  Terminate the running hops. Their tasks fail with the reason "stopped".
    """
    root = invocation.find_root()
    try:
        running_count = call_operation(root, "stop", now=invocation["--now"])["live"]
    except NotRunningError:
        return _stop_without_scheduler(invocation, root)
    if get_current_task_id(root):  # waiting would deadlock: the scheduler waits for this hop
        data = {"stopped": False, "live": running_count}
        return invocation.print_result(data, "The scheduler is stopping.")
    if running_count:
        if invocation["--now"]:
            hint = "to terminate; `status` shows the cause of any delay"
        else:
            hint = "to finish; `stop --now` terminates them"
        hops = format_count(running_count, "running hop")
        invocation.print_progress(f"Waiting for {hops} {hint}.")
    wait_for_unlock(root)
    return invocation.print_result({"stopped": True}, "The scheduler has stopped.")


def _stop_without_scheduler(invocation: Invocation, root: Root) -> int:
    """Clean up after a killed scheduler. Only a scheduler can terminate its hops correctly."""
    running_count = query_ledger(root, "status")["tasks_by_state"].get("running", 0)
    # A stale socket means that daemons or a tmux server may also remain.
    needs_cleanup = invocation["--now"] if running_count else os.path.exists(root.socket_path)
    hops = format_count(running_count, "hop")
    text = "No scheduler is running."
    if needs_cleanup:
        with open_scheduler(root, {}, only_to_stop=True) as (scheduler, _):
            scheduler.stop(now=True)
            wait_until_stopped(scheduler)
        text += f" Cleaned up after the previous one, and terminated {hops}."
    elif running_count:
        text += f" The previous one left {hops}, which `run` adopts and `stop --now` terminates."
    return invocation.print_result({"stopped": True}, text)


@command("mcp", group=_SCHEDULER_GROUP)
def handle_mcp(invocation: Invocation) -> int:
    """Serve the swarm's operations as MCP tools on stdio.

    Add this command to the MCP configuration of a supervising agent. Inside a hop,
    it serves that hop's tools instead. Requires the Python extra [mcp].

    Usage:
      onlyne-swarm mcp [options]
    """
    require_extra("mcp")
    serve_mcp(invocation["--root"])
    return 0


@command("toggle", group=_SCHEDULER_GROUP)
def handle_toggle(invocation: Invocation) -> int:
    """Enable or disable a workspace.

    The tasks of a disabled workspace stay pending. Its running hops may finish; a
    second `off` terminates them.

    Usage:
      onlyne-swarm toggle <workspace> (on | off) [options]
    """
    result = _call_control_operation(
        invocation.find_root(),
        "toggle_swarm",
        workspace=invocation["<workspace>"],
        enabled=invocation["on"],
    )
    text = f"{result['workspace']} is {result['swarm']}."
    if terminated_count := result.get("terminated"):
        text = f"{result['workspace']} is off. Terminating {format_count(terminated_count, 'hop')}."
    elif result["swarm"] == "draining":
        text += " Its running hops may finish; a second `off` terminates them."
    return invocation.print_result(result, text)


# Task submission


@command(
    "submit",
    group=_SUBMISSION_GROUP,
    shared_options=[
        _PAYLOAD_OPTION,
        _BACKLOG_OPTIONS,
        _AFTER_OPTION,
        _BUDGET_OPTIONS,
        _WAIT_OPTIONS,
    ],
    json_when_piped=True,
)
def handle_submit(invocation: Invocation) -> int:
    """Submit a task or a backlog, or run a job from a spec.

    The task starts a new family: itself and every task that descends from it.
    Requires a running scheduler. `resume` continues a family that has reached one
    of the --max limits. A backlog has one id, one budget and one family per item.

    Example:
      onlyne-swarm submit --to planner 'Add a --verbose flag' --max-hops 30 --wait
      onlyne-swarm submit --to planner --backlog TODO.md --max-cost 20

    Usage:
      onlyne-swarm submit --to WORKSPACE [options] [--] [<text>]
      onlyne-swarm submit --spec FILE [--to WORKSPACE] [options]

    Options:
      --to WORKSPACE  Path of the workspace, such as planner. The root workspace is ".".
      --spec FILE  Run the job (a model call or a list of commands) that the JSON file FILE
        describes. Use - for stdin.
      --wait  Wait until the task and all its descendants have ended.
      --count N  Create N identical tasks in one family.
      --base BASE  Create the family's sandboxes from this git ref, or from the integrated work of
        this task's family.
    """
    root = invocation.find_root()
    if invocation["--wait"]:
        reject_inside_hop(root, "wait")
    if _parse_budget(invocation) or invocation["--base"] or invocation["--count"]:
        reject_inside_hop(root, "set a budget, base or count")
    deadline = _parse_deadline(invocation)
    if invocation["--spec"]:
        result = _submit_job(invocation, root)
    else:
        if invocation["--backlog"]:
            reject_inside_hop(root, "submit a backlog")
            _reject_options(invocation, "--backlog", "--after", "--count")
        request = _parse_request(invocation, required=True, reads_stdin=True)
        request |= _omit_none_values(
            {"after": invocation.parse_ids("--after"), "count": invocation.parse_integer("--count")}
        )
        result = _submit_request(invocation, root, request)
    task_id = result["task_id"]
    if invocation["--wait"]:
        return _wait_for_tasks(invocation, root, [task_id], deadline)
    text = (
        f"{_describe_submission(invocation, result)}\n"
        f"Follow it with `onlyne-swarm wait {format_short_id(task_id)}` or `onlyne-swarm attach`."
    )
    return invocation.print_result(result, text, result.get("task_ids", [task_id]))


def _reject_options(invocation: Invocation, flag: str, *other_names: str) -> None:
    """Raise UsageError if one of the options or arguments `other_names` is present."""
    for name in other_names:
        if invocation[name] is not None:
            raise UsageError(f"{flag} cannot be combined with {name}")


def _parse_deadline(invocation: Invocation) -> float:
    """Return the `time.monotonic` value at which `--timeout` expires, or infinity."""
    timeout_s = invocation.parse_duration_s("--timeout")
    if timeout_s is None:
        return float("inf")
    if invocation.command.name != "wait" and not invocation["--wait"]:
        raise UsageError("--timeout requires --wait; to limit the work itself, use --max-time")
    return time.monotonic() + timeout_s


def _parse_request(invocation: Invocation, *, required: bool, reads_stdin: bool) -> JsonObject:
    """Return the arguments of `submit` or `submit_backlog`, or none if there is no request."""
    arguments = {
        "to": invocation["--to"],
        "base": invocation["--base"],
        **_parse_budget(invocation),
    }
    if invocation["--backlog"]:
        _reject_options(invocation, "--backlog", "<text>", "--payload")
        return arguments | {
            "backlog": decode_text(invocation.read_input_file("--backlog")),
            "name": ""
            if invocation["--backlog"] == "-"
            else os.path.basename(invocation["--backlog"]),
            "parallel": invocation.parse_integer("--parallel"),
        }
    if invocation["--parallel"]:
        raise UsageError("--parallel requires --backlog; `run --workers` limits all hops")
    has_text = invocation["<text>"] is not None or invocation["--payload"] is not None
    if required or has_text or invocation["--base"] or _parse_budget(invocation):
        return arguments | {"payload_markdown": invocation.read_payload(reads_stdin=reads_stdin)}
    return {}


def _submit_request(invocation: Invocation, root: Root, request: JsonObject) -> Any:
    if get_current_task_id(root):
        text = request["payload_markdown"]
        return call_as_hop(root, "send", to=request["to"], text=text, after=request.get("after"))
    result = call_operation(
        root, "submit_backlog" if invocation["--backlog"] else "submit", **request
    )
    if uncommitted_paths := result.get("uncommitted"):
        _warn_about_uncommitted_paths(uncommitted_paths)
    for warning in result.get("warnings", ()):
        print_diagnostic(f"note: {warning}")
    return result


def _describe_submission(invocation: Invocation, result: JsonObject) -> str:
    text = f"Submitted {result['task_id']} to {invocation['--to'] or 'the root'}"
    if "items" not in result:
        return f"{text}."
    text += f": a backlog of {format_count(result['items'], 'item')}."
    if result["skipped"]:
        text += f" Skipped {result['skipped']} that are done or in progress."
    return text


def _submit_job(invocation: Invocation, root: Root) -> Any:
    _reject_options(
        invocation, "--spec", "--payload", "--count", "--base", "--backlog", "--parallel"
    )
    label = "the spec" if invocation["--spec"] == "-" else invocation["--spec"]
    raw_spec = JsoncDocument(invocation.read_input_file("--spec"), label, MAX_PAYLOAD_BYTES).value
    working_directory = raw_spec.get("workdir") or ""
    if isinstance(working_directory, str):  # the scheduler rejects any other type
        raw_spec["workdir"] = os.path.abspath(working_directory)
    if invocation["--after"]:
        reject_inside_hop(root, "use --after with --spec")
    if get_current_task_id(root):
        return call_as_hop(root, "spawn", spec=raw_spec, to=invocation["--to"])
    return call_operation(
        root,
        "submit_job",
        spec=raw_spec,
        to=invocation["--to"],
        after=invocation.parse_ids("--after"),
        **_parse_budget(invocation),
    )


def _warn_about_uncommitted_paths(paths: list[str]) -> None:
    names = ", ".join(paths[:_MAX_LISTED_UNCOMMITTED_PATHS])
    if len(paths) > _MAX_LISTED_UNCOMMITTED_PATHS:
        names += ", ..."
    print_diagnostic(
        f"note: sandboxes start from a commit, so they exclude your uncommitted changes in {names}"
    )


# Monitoring


@command("attach", group=_MONITORING_GROUP, json_when_piped=True)
def handle_attach(invocation: Invocation) -> int:
    """Monitor the running scheduler, or enter a hop's terminal.

    Without <id>, opens the terminal UI, or prints the status if stdout is not a
    terminal. With <id>, attaches to the tmux window or Orca tab of that task.

    Usage:
      onlyne-swarm attach [<id>] [options]
    """
    root = invocation.find_root()
    if invocation["<id>"]:
        return invocation.print_result(None, attach_terminal(root, invocation["<id>"]) or "")
    status = call_operation(root, "status")
    if invocation.is_interactive:
        return handle_tui(invocation)
    return invocation.print_result(status, lambda: format_status(status))


@command("tui", group=_MONITORING_GROUP)
def handle_tui(invocation: Invocation) -> int:
    """Open the terminal UI, with or without a running scheduler.

    Press ? for the key bindings. Quitting does not stop the scheduler.

    Usage:
      onlyne-swarm tui [options]
    """
    invocation.require_terminal()
    Tui(invocation.find_root()).run()
    return 0


@command("report", group=_MONITORING_GROUP)
def handle_report(invocation: Invocation) -> int:
    """Show what you must decide, and the result of each request.

    Reports on the family or backlog <id>, or on the most recent one.

    Example:
      onlyne-swarm report --since 12h
      onlyne-swarm report 3f2a --format pr

    Usage:
      onlyne-swarm report [<id>] [options]

    Options:
      --format FORMAT  text, md (Markdown with a Mermaid graph) or pr (a pull request description,
        for `gh pr create --body-file -`) [default: text].
      --since DURATION  Report on every family that was active in this period.
    """
    format_name = invocation["--format"]
    if format_name not in REPORT_FORMATTERS:
        raise UsageError(
            f"--format must be one of {', '.join(REPORT_FORMATTERS)}, not {format_name!r}; "
            "for JSON, use --json"
        )
    if invocation["--since"]:
        _reject_options(invocation, "--since", "<id>")
    report = build_report(
        invocation.find_root(), invocation["<id>"], invocation.parse_duration_s("--since")
    )
    return invocation.print_result(
        report, lambda: REPORT_FORMATTERS[format_name](report), report["ids"]
    )


@command("status", group=_MONITORING_GROUP, json_when_piped=True)
def handle_status(invocation: Invocation) -> int:
    """Show running and pending tasks, alerts and recent results.

    Each pending task is listed with the reason that it has not started. Exits 1 if
    no scheduler is running.

    Usage:
      onlyne-swarm status [options]

    Options:
      --self  Inside a hop, show the current task and the tasks that it has sent.
    """
    root = invocation.find_root()
    if invocation["--self"]:
        detail: Any = call_as_hop(root, "status_self")
        return invocation.print_result(
            detail, lambda: format_task_detail(detail), [detail["task_id"]]
        )
    status = query_swarm(root, "status")
    task_ids = [row["task_id"] for row in status["running"] + status["pending"]]
    invocation.print_result(status, lambda: format_status(status), task_ids)
    # In an agent's sandbox, the socket of a running scheduler may be unreachable.
    is_stopped = status["scheduler"]["state"] == "stopped" and not is_scheduler_running(root)
    return int(is_stopped)


@command("list", group=_MONITORING_GROUP, json_when_piped=True)
def handle_list(invocation: Invocation) -> int:
    """List tasks, questions, workspaces or messages.

    Tasks are listed newest first. Questions are those that wait for your `answer`.
    Messages are writes to a workspace's FIFO that did not create a task.

    Example:
      onlyne-swarm list --state failed --to coder --since 12h

    Usage:
      onlyne-swarm list [options]

    Options:
      --what KIND  tasks, questions, workspaces or messages [default: tasks].
      --state STATE  Only tasks in this state: pending, running, active (either), done, closed,
        failed or cancelled.
      --to WORKSPACE  Only tasks or messages that were sent to this workspace.
      --from WORKSPACE  Only tasks that this workspace sent.
      --family ID  Only tasks or questions in the family of this task.
      --text TEXT  Only tasks with TEXT in their id, workspaces or reason, or at the beginning of
        their payload or result. Case is ignored.
      --since DURATION  Only tasks that were created in this period.
      --retries  Only tasks that retry an earlier attempt.
      --limit N  Maximum number of rows [default: 50].
      --offset N  Skip this many tasks.
    """
    kind = invocation["--what"]
    if kind not in _LIST_FILTERS:
        raise UsageError(
            f"unknown value for --what: {kind}; {format_suggestion(kind, _LIST_FILTERS)}"
        )
    for flag in _LIST_FILTERS["tasks"]:
        if invocation[flag] and flag not in _LIST_FILTERS[kind]:
            raise UsageError(f"{flag} does not apply to --what {kind}")
    root = invocation.find_root()
    limit = invocation.parse_integer("--limit", minimum=0)
    match kind:
        case "tasks":
            rows = _list_tasks(invocation, root, limit)
            task_ids = [row["task_id"] for row in rows]
            return invocation.print_result(rows, lambda: format_task_table(rows), task_ids)
        case "questions":
            rows = query_swarm(root, "list_questions", family=invocation["--family"], limit=limit)
            task_ids = [row["task_id"] for row in rows]
            return invocation.print_result(rows, lambda: format_questions(rows), task_ids)
        case "workspaces":
            rows = query_swarm(root, "list_workspaces")
            paths = [row["path"] for row in rows]
            return invocation.print_result(rows, lambda: format_workspace_table(rows), paths)
        case _:
            rows = query_swarm(root, "list_messages", to=invocation["--to"], limit=limit)
            return invocation.print_result(rows, lambda: format_message_table(rows))


def _list_tasks(invocation: Invocation, root: Root, limit: int | None) -> Any:
    period_s = invocation.parse_duration_s("--since")
    offset = invocation.parse_integer("--offset", minimum=0)
    result = query_swarm(
        root,
        "list_tasks",
        state=invocation["--state"],
        to=invocation["--to"],
        from_ws=invocation["--from"],
        family=invocation["--family"],
        text=invocation["--text"],
        since=None if period_s is None else max(time.time() - period_s, 0),
        retry_only=invocation["--retries"],
        limit=limit,
        offset=offset,
    )
    return result if offset is None else result["rows"]


@command("graph", group=_MONITORING_GROUP, json_when_piped=True)
def handle_graph(invocation: Invocation) -> int:
    """Count the tasks in each workspace, and between workspaces.

    Usage:
      onlyne-swarm graph [options]
    """
    graph = query_swarm(invocation.find_root(), "graph")
    paths = dict.fromkeys(entry["ws"] for entry in graph["by_ws"])
    return invocation.print_result(graph, lambda: format_graph(graph), paths)


@command("show", group=_MONITORING_GROUP)
def handle_show(invocation: Invocation) -> int:
    """Show a task's state, payload, result and child tasks.

    Usage:
      onlyne-swarm show <id> [options]
    """
    detail = query_swarm(invocation.find_root(), "task_detail", task_id=invocation["<id>"])
    return invocation.print_result(detail, lambda: format_task_detail(detail), [detail["task_id"]])


@command("logs", group=_MONITORING_GROUP)
def handle_logs(invocation: Invocation) -> int:
    """Print the output of a task's agent.

    An agent's JSON event stream is converted to text. Secrets are redacted.

    Usage:
      onlyne-swarm logs <id> [options]

    Options:
      -f, --follow  Keep printing new output until the hop ends.
      --raw  Print the stored bytes, including terminal escape sequences and, while the hop is
        running, secrets.
    """
    chunks = stream_hop_output(
        invocation.find_root(),
        invocation["<id>"],
        raw=invocation["--raw"],
        follow=invocation["--follow"],
    )
    if invocation.is_json:
        buffers = {"stdout": bytearray(), "stderr": bytearray()}
        for stream_name, chunk in chunks:
            buffers[stream_name] += chunk
        return invocation.print_result(
            {name: buffer.decode(errors="replace") for name, buffer in buffers.items()}
        )
    for stream_name, chunk in chunks:
        stream = sys.stdout.buffer if stream_name == "stdout" else sys.stderr.buffer
        stream.write(chunk)
        stream.flush()
    return 0


@command("diff", group=_MONITORING_GROUP)
def handle_diff(invocation: Invocation) -> int:
    """Show the code changes of a task, a family or a backlog.

    For a backlog or the first task of a family, shows all integrated work. For any
    other task, shows the changes in its sandbox. Piped output suits `git apply`.
    Secrets are redacted.

    Usage:
      onlyne-swarm diff <id> [options]

    Options:
      --stat  Show only the changed files and their line counts.
    """
    root = invocation.find_root()
    pool = open_client_pool(root, Tree(root, bare=True))
    with open_readonly_ledger(root) as ledger:
        source = resolve_target(ledger, invocation["<id>"])
        old_commit, new_commit = resolve_diff_range(pool, ledger, source)
    patch_option = "--binary" if invocation.is_piped else "--patch"
    format_option = "--stat" if invocation["--stat"] else patch_option
    git = pool.repository.git
    result = git.try_run(*PATCH_ARGUMENTS, format_option, old_commit, new_commit)
    if result.exit_status:
        raise SwarmError(f"git diff failed: {result.stderr.strip()}")
    patch = decode_text(StreamRedactor(root)(encode_text(result.stdout)))
    if patch != result.stdout:
        print_diagnostic("note: secrets were redacted, so this patch differs from the files")
    if invocation.is_json or invocation.is_quiet:
        data = {"from": old_commit, "to": new_commit, "diff": patch}
        return invocation.print_result(data, ids=git.list_changed_paths(old_commit, new_commit))
    if not invocation.is_piped:  # a pipe may lead to `git apply`, which needs every byte
        patch = strip_control_characters(patch)
    sys.stdout.buffer.write(encode_text(patch))
    return 0


@command("wait", group=_MONITORING_GROUP, shared_options=[_WAIT_OPTIONS])
def handle_wait(invocation: Invocation) -> int:
    """Wait until tasks and all their descendants have ended.

    <id> is a task or a backlog. Prints the last result. Exits 1 if a task failed or
    was cancelled, if a reviewer has not approved the work, if a backlog's item
    changed no file, or if nothing can run until you answer a question, raise a
    budget or log in.

    Usage:
      onlyne-swarm wait <id>... [options]
    """
    root = invocation.find_root()
    reject_inside_hop(root, "wait")
    deadline = _parse_deadline(invocation)
    # An unknown id is reported before any waiting.
    task_ids = [
        query_swarm(root, "verdict", task_id=name)["task_id"] for name in invocation["<id>"]
    ]
    return _wait_for_tasks(invocation, root, task_ids, deadline)


def _wait_for_tasks(
    invocation: Invocation, root: Root, task_ids: list[str], deadline: float
) -> int:
    """Print one verdict, or a list of them if there are several `task_ids`."""
    verdicts: list[Verdict] = [
        wait_for_verdict(root, task_id, progress=not invocation.is_quiet, deadline=deadline)
        for task_id in task_ids
    ]
    errors = [str(error) for error in map(build_verdict_error, verdicts) if error]
    return invocation.print_result(
        verdicts if len(verdicts) > 1 else verdicts[0],
        "\n\n".join(map(format_verdict, verdicts)),
        task_ids,
        SwarmError("\n  ".join(errors)) if errors else None,
    )


# Task control


@command("cancel", group=_CONTROL_GROUP, json_when_piped=True)
def handle_cancel(invocation: Invocation) -> int:
    """Cancel a task and all its descendants, or a backlog.

    Usage:
      onlyne-swarm cancel <id> [options]

    Options:
      --reason TEXT  Reason to record in the ledger.
      --force  Kill running agents immediately, without a grace period.
    """
    result = _call_control_operation(
        invocation.find_root(),
        "cancel",
        task_id=invocation["<id>"],
        reason=invocation["--reason"],
        force=invocation["--force"],
    )
    if cancelled_ids := result["cancelled"]:
        text = f"Cancelled {format_count(len(cancelled_ids), 'task')}."
    else:
        text = "No pending or running task to cancel."
    return invocation.print_result(result, text, cancelled_ids)


@command("pause", group=_CONTROL_GROUP)
def handle_pause(invocation: Invocation) -> int:
    """Pause a task's family, a backlog or the whole swarm.

    Running hops finish. No new hop starts until `resume`.

    Usage:
      onlyne-swarm pause [<id>] [options]
    """
    result = _call_control_operation(invocation.find_root(), "pause", task_id=invocation["<id>"])
    subject = "the swarm"
    resume_command = "onlyne-swarm resume"
    if result["family"]:
        subject = format_short_id(result["family"])
        resume_command += f" {subject}"
    text = f"Paused {subject}: running hops finish, and new hops wait for `{resume_command}`."
    return invocation.print_result(result, text)


@command("resume", group=_CONTROL_GROUP, shared_options=[_BUDGET_OPTIONS])
def handle_resume(invocation: Invocation) -> int:
    """Resume a task's family, a backlog or the whole swarm.

    A family that has reached its budget needs a higher limit. Also releases every
    hold: the block on an agent's tasks after a rate limit, outage or login error.

    Example:
      onlyne-swarm resume 3f2a --max-cost 10

    Usage:
      onlyne-swarm resume [<id>] [options]
    """
    root = invocation.find_root()
    reject_inside_hop(root, "resume")
    result = _call_control_operation(
        root, "resume", task_id=invocation["<id>"], **_parse_budget(invocation)
    )
    subject = format_short_id(result["family"]) if result["family"] else "the swarm"
    lines = [f"Resumed {subject}."]
    lines += (f"Released the hold on {provider}." for provider in result["released"])
    if result["swarm_paused"]:
        lines.append("The whole swarm is still paused; run `onlyne-swarm resume` without an id.")
    lines += (
        describe_pause(family, reason) for family, reason in result["paused_families"].items()
    )
    return invocation.print_result(result, "\n".join(lines))


@command("answer", group=_CONTROL_GROUP, shared_options=[_PAYLOAD_OPTION])
def handle_answer(invocation: Invocation) -> int:
    """Answer an agent's question, so that its task continues.

    `list --what questions` shows the questions. <id> may also be that of a family
    or a backlog with one open question.

    Usage:
      onlyne-swarm answer <id> [options] [--] [<text>]
    """
    root = invocation.find_root()
    reject_inside_hop(root, "answer a question")
    text = invocation.read_text(required=True)
    result = _call_control_operation(root, "answer", task_id=invocation["<id>"], text=text)
    message = f"Answered {format_short_id(result['task_id'])}."
    if not is_scheduler_running(root):
        message += " It continues at the next `onlyne-swarm run`."
    return invocation.print_result(result, message, [result["task_id"]])


@command("retry", group=_CONTROL_GROUP)
def handle_retry(invocation: Invocation) -> int:
    """Retry a failed or cancelled task in the same family.

    The new attempt has a new id, and its agent gets <text> as a note. If the branch
    that the family started from has new commits, they become the family's base.

    Usage:
      onlyne-swarm retry <id> [options] [--] [<text>]
    """
    root = invocation.find_root()
    reject_inside_hop(root, "retry")
    result = _call_control_operation(
        root, "retry", task_id=invocation["<id>"], text=invocation["<text>"]
    )
    lines = [f"Retried {format_short_id(result['retry_of'])} as {result['task_id']}."]
    if "base" in result:
        lines.append(f"Its family's base is now your commit {format_short_id(result['base'])}.")
    if "base_error" in result:
        lines.append(f"Its family keeps the old base: {result['base_error']}.")
    return invocation.print_result(result, "\n".join(lines), [result["task_id"]])


@command("merge", group=_CONTROL_GROUP)
def handle_merge(invocation: Invocation) -> int:
    """Merge the changes that `diff` shows into your branch.

    Creates one commit for each hop. If the merged tree has not been tested yet, the
    tests run first.

    Usage:
      onlyne-swarm merge <id> [options]

    Options:
      --only IDS  Merge only the changes of these tasks (comma-separated).
      --skip IDS  Exclude the changes of these tasks (comma-separated).
      --squash  Create a single commit.
      --force  Merge work that a reviewer has not approved, or that modifies existing tests.
      --branch NAME  Create or update the branch NAME instead, for example for a pull request.
    """
    root = invocation.find_root()
    reject_inside_hop(root, "merge")
    tree = Tree(root)
    pool = open_client_pool(root, tree)
    verifier = Verifier(pool, Redactor(pool.inherited.env).add_secrets(tree.workspaces.values()))
    with open_readonly_ledger(root) as ledger:
        request = MergeRequest(
            resolve_target(ledger, invocation["<id>"]),
            only=[ledger.resolve_task(task_id) for task_id in invocation.parse_ids("--only") or ()],
            skip=[ledger.resolve_task(task_id) for task_id in invocation.parse_ids("--skip") or ()],
            branch=invocation["--branch"],
            squash=invocation["--squash"],
            force=invocation["--force"],
            confirm=_confirm_test_changes,
        )
        result = Merger(pool, verifier, ledger).merge(request)
    return invocation.print_result(result, format_merge_result(result), [result["head"]])


def _confirm_test_changes(verification: Verification) -> bool:
    """Ask whether to merge work that modifies existing tests. Without a terminal, decline."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print_diagnostic(f"the work changes tests: {verification.reason}")
    print("Merge it anyway? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@command("abort", group=_CONTROL_GROUP)
def handle_abort(invocation: Invocation) -> int:
    """Kill every running hop, and pause the swarm.

    Cancels the running tasks and their descendants, and saves the work in their
    sandboxes. The swarm stays paused and the blackboard locked until `resume`.

    Usage:
      onlyne-swarm abort [options]

    Options:
      --reason TEXT  Reason to record in the ledger.
    """
    root = invocation.find_root()
    reject_inside_hop(root, "abort")
    result = _call_control_operation(root, "abort", reason=invocation["--reason"])
    text = (
        f"Cancelled {format_count(len(result['cancelled']), 'task')}. "
        "The swarm is paused and the board locked until `onlyne-swarm resume`."
    )
    return invocation.print_result(result, text, result["cancelled"])


@command("prune", group=_CONTROL_GROUP)
def handle_prune(invocation: Invocation) -> int:
    """Delete old logs, sessions, merged refs and idle sandboxes.

    Deletes the directories of ended hops in .onlyne/hops, unless an unfinished task
    still needs them. Every task stays in the ledger.

    Usage:
      onlyne-swarm prune --older-than DURATION [options]

    Options:
      --older-than DURATION  Minimum time since a hop ended, with a unit, such as 7d or 12h.
      --force  Also delete work that has no other copy: unmerged commits and ignored files.
    """
    minimum_age = invocation["--older-than"]
    if not minimum_age[-1:].isalpha():
        raise UsageError(f"--older-than requires a unit, as in 7d or 12h, but is {minimum_age!r}")
    result = prune(
        invocation.find_root(),
        parse_duration("--older-than", minimum_age),
        force=invocation["--force"],
    )
    return invocation.print_result(result, _format_prune_result(result), result["removed"])


def _format_prune_result(result: PruneResult) -> str:
    removed_ids = result["removed"]
    lines = [f"removed .onlyne/hops/{task_id}" for task_id in removed_ids[:_MAX_LISTED_PRUNED_HOPS]]
    if len(removed_ids) > _MAX_LISTED_PRUNED_HOPS:
        lines.append(f"and {len(removed_ids) - _MAX_LISTED_PRUNED_HOPS:,} more")
    lines.append(
        f"Freed {result['bytes'] / 1e6:,.1f} MB, and pruned {format_count(len(removed_ids), 'hop')}."
    )
    if result["refs"] or result["sandboxes"]:
        lines.append(
            f"Git refs removed: {len(result['refs'])}. Idle sandboxes: {result['sandboxes']}."
        )
    if session_count := result["sessions"]:
        lines.append(f"Deleted {format_count(session_count, 'agent session')}.")
    if kept_ids := result["kept"]:
        short_ids = ", ".join(map(format_short_id, kept_ids[:_MAX_LISTED_PRUNED_HOPS]))
        lines.append(
            f"Kept the only copy of the work of {format_count(len(kept_ids), 'hop')} "
            f"({short_ids}); --force deletes it."
        )
    return "\n".join(lines)


# Inside a hop


@command("send", group=_HOP_GROUP, shared_options=[_PAYLOAD_OPTION, _AFTER_OPTION])
def handle_send(invocation: Invocation) -> int:
    """Send a task to a workspace, and print its id.

    The new task belongs to the current family. The command does not wait for it.
    `--after sent` stands for every task that this hop has sent so far.

    Example:
      onlyne-swarm send coder 'Implement the parser'
      onlyne-swarm send reviewer 'Review the parser' --after sent

    Usage:
      onlyne-swarm send <workspace> [options] [--] [<text>]
    """
    result = call_as_hop(
        invocation.find_root(),
        "send",
        to=invocation["<workspace>"],
        text=invocation.read_payload(),
        after=invocation.parse_ids("--after"),
    )
    return invocation.print_result(result, result["task_id"], [result["task_id"]])


@command("complete", group=_HOP_GROUP, shared_options=[_PAYLOAD_OPTION])
def handle_complete(invocation: Invocation) -> int:
    """Mark the current task as done, with <text> as its result.

    Send any further tasks first. In a sandbox, the tests run before the task ends.
    If they fail, the command prints their output and exits 1, and can be repeated.

    Usage:
      onlyne-swarm complete [options] [--] [<text>]

    Options:
      --verdict VERDICT  For a reviewer: approve or reject. <text> gives the reasons.
    """
    verdict = invocation["--verdict"]
    if verdict not in (None, "approve", "reject"):  # a spooled request cannot report this
        raise UsageError(f"--verdict must be approve or reject, not {verdict!r}")
    root = invocation.find_root()
    result = call_as_hop(
        root, "complete", text=invocation.read_text(required=False), verdict=verdict
    )
    return invocation.print_result(result)


@command("ask", group=_HOP_GROUP, shared_options=[_PAYLOAD_OPTION])
def handle_ask(invocation: Invocation) -> int:
    """Ask the user a question, and stop until it is answered.

    The hop ends. After `answer`, the task continues with its files and its session.
    Ask only if a wrong guess would be costly.

    Example:
      onlyne-swarm ask 'Drop the old column?' --option drop --option keep

    Usage:
      onlyne-swarm ask [--option TEXT]... [options] [--] [<text>]

    Options:
      --option TEXT  A suggested answer. Repeat it for each one.
    """
    root = invocation.find_root()
    text = invocation.read_text(required=True)
    result = call_as_hop(root, "ask", text=text, options=invocation["--option"])
    return invocation.print_result(result, "Asked. Stop now; you continue with the answer.")


@command("quit", group=_HOP_GROUP, shared_options=[_PAYLOAD_OPTION])
def handle_quit(invocation: Invocation) -> int:
    """Mark the current task as failed, with <text> as the reason.

    The task is not retried automatically.

    Usage:
      onlyne-swarm quit [options] [--] [<text>]
    """
    root = invocation.find_root()
    result = call_as_hop(root, "quit", text=invocation.read_text(required=False))
    return invocation.print_result(result)


# Blackboard


def _call_board_operation(root: Root, operation: str, /, **arguments: object) -> Any:
    """Run `operation` as the current hop, or as the user outside a hop."""
    if get_current_task_id(root):
        return call_as_hop(root, operation, **arguments)
    return _call_control_operation(root, operation, **arguments)


@command("board", group=_BLACKBOARD_GROUP)
def handle_board(invocation: Invocation) -> int:
    """Show or update the blackboard, the goals that hops share.

    Subcommands:
      show       Print the goals, stakes and failed approaches (the default).
      explain    Print the short snapshot in BLACKBOARD.md.
      goal       Add a goal, and print its name.
      stake      Take an exclusive lease on a goal; <text> is your approach.
      heartbeat  Renew your leases.
      release    Release your lease on <goal>, or all your leases.
      propose    Attach a suggested approach to a goal.
      challenge  Attach an objection to a goal.

    `stake`, `heartbeat` and `release` work only inside a hop.

    Usage:
      onlyne-swarm board [show | explain] [options]
      onlyne-swarm board goal [options] [--] <text>
      onlyne-swarm board (stake | propose | challenge) <goal> [options] [--] <text>
      onlyne-swarm board heartbeat [options]
      onlyne-swarm board release [<goal>] [options]

    Options:
      --verify COMMAND  For `goal`: a command that must pass, along with the tests, for the goal to
        be met.
      --after GOALS  For `goal`: the goals (comma-separated) that must be met before it can be
        staked.
      --ttl DURATION  For `stake`: the lease expires after this long without a heartbeat or output
        [default: 300s].
    """
    root = invocation.find_root()
    goal_name = invocation["<goal>"]
    text = invocation["<text>"]
    if invocation["goal"]:
        prerequisites = invocation.parse_ids("--after")
        goal_name = _call_board_operation(
            root, "board_goal", text=text, verify=invocation["--verify"], after=prerequisites
        )["goal"]
        return invocation.print_result({"goal": goal_name}, goal_name, [goal_name])
    if invocation["stake"]:
        ttl_s = invocation.parse_duration_s("--ttl")
        result = _call_board_operation(root, "board_stake", goal=goal_name, text=text, ttl_s=ttl_s)
        message = f"You hold {goal_name}."
        if saved_work := result["saved_work"]:
            message += f"\n{format_saved_work(saved_work)}"
        return invocation.print_result(result, message, [goal_name])
    if invocation["heartbeat"]:
        result = _call_board_operation(root, "board_heartbeat")
        return invocation.print_result(result, ids=result["goals"])
    if invocation["release"]:
        result = _call_board_operation(root, "board_release", goal=goal_name)
        return invocation.print_result(result, ids=result["goals"])
    if invocation["propose"] or invocation["challenge"]:
        operation = "board_propose" if invocation["propose"] else "board_challenge"
        result = _call_board_operation(root, operation, goal=goal_name, text=text)
        return invocation.print_result(result)
    if invocation["explain"]:
        snapshot = read_snapshot(root)
        if snapshot is None:
            snapshot = "unknown: there is no snapshot of the board yet"
        return invocation.print_result({"text": snapshot}, snapshot)
    board = query_swarm(root, "board")
    open_goal_names = [goal["name"] for goal in board["goals"] if not goal["met"]]
    return invocation.print_result(board, lambda: format_board(board), open_goal_names)


@command("peers", group=_BLACKBOARD_GROUP)
def handle_peers(invocation: Invocation) -> int:
    """List the other running hops and the goals that they hold.

    Usage:
      onlyne-swarm peers [options]

    Options:
      --goal NAME  List only the hop that holds this goal.
    """
    root = invocation.find_root()
    current_task_id = get_current_task_id(root)
    rows = query_swarm(root, "peers", goal=invocation["--goal"])
    peers = [row for row in rows if row["task_id"] != current_task_id]
    lines = (
        f"{format_short_id(peer['task_id'])}  {peer['to_ws']}  "
        f"{' '.join(peer['goals']) or '-'}  {peer['title']}"
        for peer in peers
    )
    text = "\n".join(lines) or "No other hop is running."
    return invocation.print_result(peers, text, [peer["task_id"] for peer in peers])


@command("tell", group=_CONTROL_GROUP, shared_options=[_PAYLOAD_OPTION])
def handle_tell(invocation: Invocation) -> int:
    """Steer a task's agent, or post a message.

    <recipient> is a task id, a workspace or a #channel (quote it in the shell). A
    task's agent gets the text at its next model call, and `show` says when it has.
    If the task has ended, its pending and running descendants get it; for a
    backlog's id, all such tasks and each later item do. The other recipients read
    it with `inbox`.

    Usage:
      onlyne-swarm tell <recipient> [options] [--] [<text>]
    """
    text = invocation.read_text(required=True)
    root = invocation.find_root()
    result = _call_board_operation(root, "tell", to=invocation["<recipient>"], text=text)
    task_ids = result.get("notified", [])
    message = f"Sent to {', '.join(map(format_short_id, task_ids))}." if task_ids else ""
    return invocation.print_result(result, message, task_ids)


@command("inbox", group=_BLACKBOARD_GROUP)
def handle_inbox(invocation: Invocation) -> int:
    """Print your unread messages, and mark them as read.

    These are the messages to the current task, to its workspace and to any channel.
    Outside a hop, your workspace is the root.

    Usage:
      onlyne-swarm inbox [options]
    """
    result = _call_board_operation(invocation.find_root(), "inbox")
    lines = (
        f"From {format_short_id(message['by'])} to {format_single_line(message['to'], 40)}: "
        f"{message['text']}"
        for message in result["messages"]
    )
    return invocation.print_result(result, "\n".join(lines) or "No messages.")
