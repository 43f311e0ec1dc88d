"""A hop's prompts, the input files in its directory, and the command that starts its agent."""

import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from string import Template
from typing import TYPE_CHECKING

from swarm_agents import Agent, AgentContext
from swarm_config import isolate_api_credentials, resolve_env
from swarm_isolation import list_foreign_variables
from swarm_ledger import Ledger
from swarm_output import read_log_tail, read_stored_result
from swarm_paths import ROOT_WORKSPACE, Root, write_file
from swarm_process import LaunchSpec, locate_package_file, locate_program, reset_hop_directory
from swarm_runner import read_input_version
from swarm_task import AgentSession, SandboxState, Task
from swarm_text import format_short_id, format_single_line
from swarm_tree import Tree, Workspace, get_link_name

if TYPE_CHECKING:
    from swarm_continuation import Continuation
    from swarm_hop import HopContext
    from swarm_workspaces import ActiveWorkspace

_MAX_REQUEST_BYTES = 4000
_MAX_JOINED_RESULT_BYTES = 4096
_MAX_LISTED_TARGETS = 40
_MAX_LISTED_SENDS = 200
_NOTICE_LOG_LINES = 30
_RESUME_FILE = "resume.md"
_RESUME_INSTRUCTION = (
    "Continue your task. Your files are as you left them; a command that was running was "
    "interrupted."
)


@cache
def load_prompt_template(name: str) -> Template:
    with open(locate_package_file(f"swarm_data/prompts/{name}.md"), encoding="utf-8") as file:
        return Template(file.read())


def _encode_text(text: str) -> bytes:
    return text.encode(errors="replace")


# The task text


def list_sent_tasks(ledger: Ledger, attempts: Iterable[Task]) -> list[Task]:
    """Return the latest attempt of each task that one of `attempts` sent."""
    return [
        child
        for task in attempts
        for child in ledger.list_children(task.task_id)
        if not child.retried_as
    ]


def _format_joined_results(root: Root, ledger: Ledger, task: Task) -> str:
    if not task.joins:
        return ""
    parts = ["\n\n## The tasks that you waited for\n"]
    for task_id in ledger.list_dependencies(task.task_id):
        latest = ledger.get_latest_attempt(task_id) or ledger.resolve_task(task_id)
        stored = read_stored_result(root, latest)
        result = (stored["result"] or "").encode()
        parts.append(f"### {latest.to_ws}, task {latest.task_id}: {latest.ledger_state}\n")
        if latest.reason:
            parts.append(f"Reason: {latest.reason}\n")
        if result:
            parts.append(result[:_MAX_JOINED_RESULT_BYTES].decode(errors="ignore").rstrip() + "\n")
        if len(result) > _MAX_JOINED_RESULT_BYTES:
            path = stored["result_file"] or f"{root.get_hop_directory(latest.task_id)}/result.json"
            parts.append(f"[truncated; all of it is in {path}]\n")
    return "\n".join(parts)


def list_referenced_paths(root: Root, ledger: Ledger, task: Task) -> list[str]:
    """Return the files and directories of other hops that the prompt of `task` may name."""
    paths = [f"{root.get_hop_directory(task.family)}/prompt.md"]
    for task_id in ledger.list_dependencies(task.task_id) if task.joins else ():
        latest = ledger.get_latest_attempt(task_id) or ledger.resolve_task(task_id)
        result_file = read_stored_result(root, latest)["result_file"]
        paths.append(result_file or f"{root.get_hop_directory(latest.task_id)}/result.json")
    if task.notice and task.transfer_send_to:
        paths.append(root.get_hop_directory(task.transfer_send_to))
    return paths


def _format_earlier_sends(ledger: Ledger, task: Task, *, was_suspended: bool) -> str:
    attempts = ledger.list_attempts(task)
    sent_tasks = list_sent_tasks(ledger, attempts if was_suspended else attempts[:-1])
    if not sent_tasks:
        return ""
    lines = [
        "\n\n## Already sent\n",
        "An earlier attempt at this task sent these. "
        "Send one again only if it failed or was cancelled.\n",
    ]
    for sent in sent_tasks[:_MAX_LISTED_SENDS]:
        summary = format_single_line(ledger.get_payload_head(sent.task_id), 120)
        state = sent.ledger_state or sent.state
        lines.append(f"- {sent.task_id} to {sent.to_ws} ({state}): {summary}")
    if len(sent_tasks) > _MAX_LISTED_SENDS:
        lines.append(f"- and {len(sent_tasks) - _MAX_LISTED_SENDS} more")
    return "\n".join([*lines, ""])


def _prepend_role(workspace: Workspace, text: bytes) -> bytes:
    if not workspace.role:
        return text
    return _encode_text(f"## role: {workspace.name}\n\n{workspace.role}\n\n") + text


def _format_preset_task(task: Task, text: bytes) -> bytes:
    """Add a heading, so that a task that is empty or begins with `/` is not read as a command."""
    body = text.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    is_from_root = task.from_ws == ROOT_WORKSPACE
    sender = "the root workspace (.)" if is_from_root else format_single_line(task.from_ws)
    return f"## Task from {sender}\n\n{body}".encode()


def format_failure_notice(root: Root, ledger: Ledger, task: Task) -> str:
    """Return the payload that tells the `on_failure` workspace about `task`."""
    hop_directory = root.get_hop_directory(task.task_id)
    lines = [
        f"The task {task.task_id} failed in {task.to_ws}, and will not be tried again.",
        f"\nReason: {task.reason}",
        f"\nIt was asked: {format_single_line(ledger.get_payload_head(task.task_id), 400)}",
    ]
    log_lines = []
    with suppress(OSError):  # the agent may have replaced its log with a special file
        log_lines = read_log_tail(task.agent, hop_directory, _NOTICE_LOG_LINES)
    if log_lines:
        lines.append(f"\nThe end of its log, from {hop_directory}:\n")
        lines += (f"> {line}" for line in log_lines)
    return "\n".join([*lines, ""])


def format_sandbox_note(
    state: SandboxState,
    family_base: str,
    diffstat: str,
    baseline_failure: str | None,
    *,
    is_for_model: bool,
) -> str:
    """Return the text that follows a sandboxed hop's payload.

    An argv agent reads its payload byte for byte, so it gets only what it cannot know.
    """
    parts = []
    if state.config.read_only:
        parts.append(
            f"Your directory is a view of the work so far, at {state.base_commit}; changes to it "
            f"are not merged. The run began at {family_base}, and has changed:\n\n"
            f"{diffstat or 'nothing yet'}"
        )
    elif is_for_model:
        commands = [
            f"`{shlex.join(argv)}`" for argv in (*state.test_commands, *state.config.checks)
        ]
        check = " and ".join(commands) or "the project's tests"
        parts.append(load_prompt_template("sandbox").substitute(check=check).strip())
    feedback = (state.feedback or "") if state.was_restarted else ""
    if is_for_model and baseline_failure and baseline_failure not in feedback:
        parts.append(f"Note that {baseline_failure}.")
    if is_for_model and state.install_failure:
        parts.append(f"Installing the dependencies failed: {state.install_failure}")
    if state.was_restarted:
        parts.append(
            f"You were started again, with your files as you left them, because {feedback}"
        )
    elif state.conflicted_paths and is_for_model:
        parts.append(f"An earlier attempt met conflicts in: {', '.join(state.conflicted_paths)}.")
    return "\n\n".join(["\n\n## Your sandbox", *parts]) + "\n" if parts else ""


# The system prompt


def _format_allowed_commands(commands: Iterable[str]) -> str:
    items = "".join(f"- `{command}`\n" for command in dict.fromkeys(commands))
    rule = "Besides `onlyne-swarm`, only shell commands that begin exactly like these are allowed:"
    return f"\n## Commands\n\n{rule}\n\n{items or '- none'}"


def _format_targets(tree: Tree, workspace: Workspace, agent: Agent) -> str:
    def format_name(path: str) -> str:
        return f"`{get_link_name(tree, path) if agent.uses_channel else path}`"

    lines = []
    for path in workspace.back_edges[:_MAX_LISTED_TARGETS]:
        target = tree.workspaces[path]
        lines.append(
            f"- {format_name(path)}: {format_single_line(target.role, 160) or target.name}"
        )
    listed_paths = {ROOT_WORKSPACE, *workspace.back_edges}
    if other_paths := [path for path in tree.workspaces if path not in listed_paths]:
        names = [format_name(path) for path in other_paths[:_MAX_LISTED_TARGETS]]
        if len(other_paths) > _MAX_LISTED_TARGETS:
            names.append("...")
        label = "Also in this swarm" if lines else "In this swarm"
        lines.append(f"- {label}: {', '.join(names)}")
    return "\n".join(lines) or "- There is no other workspace."


def _format_family_request(root: Root, ledger: Ledger, task: Task) -> str:
    if not task.transfer_send_to or task.task_id == task.family:
        return "Your task is the request that started this run."
    request = ledger.get_payload(task.family)
    text = request[:_MAX_REQUEST_BYTES].decode("utf-8-sig", errors="replace").strip()
    if len(request) > _MAX_REQUEST_BYTES:
        text += f"\n[truncated; the rest is in {root.get_hop_directory(task.family)}/prompt.md]"
    quote = "\n".join(f"> {line}" for line in text.splitlines())
    return f"This run began with the request below. Your own task is one step toward it.\n\n{quote}"


def _format_instructions(
    tree: Tree, ledger: Ledger, task: Task, agent: Agent, project_directory: str
) -> str:
    workspace = tree.workspaces[task.to_ws]
    has_role = workspace.role and not agent.uses_channel  # the delivery contains the role
    hand_off_template = "hand_off_tools" if agent.hands_off_with_tools else "hand_off_commands"
    return load_prompt_template("hop").substitute(
        name=workspace.name,
        path=workspace.path,
        role=f"\n## Your role\n\n{workspace.role}\n" if has_role else "",
        root=project_directory,
        run_directory=tree.root.get_run_directory(task.family),
        targets=_format_targets(tree, workspace, agent),
        hand_off=load_prompt_template(hand_off_template).template.strip(),
        request=_format_family_request(tree.root, ledger, task),
    )


# The launch


@dataclass
class LaunchOverrides:
    """What the hop's extensions change about its start."""

    directory: str | None = None  # replaces the working directory and the project directory
    env: dict[str, str] = field(default_factory=dict)
    task_notes: list[str] = field(default_factory=list)  # follow the payload
    # Replace the payload and `task_notes` for an agent that resumes its session.
    resume_notes: list[str] = field(default_factory=list)
    system_notes: list[str] = field(default_factory=list)  # follow the system prompt
    allowed_commands: list[list[str]] = field(default_factory=list)
    redirect_argv: Callable[[Sequence[str]], list[str]] = list
    wrap_argv: Callable[[list[str], AgentContext], list[str]] | None = None  # isolates the agent
    is_read_only: bool = False
    session: AgentSession | None = None  # set before `prompt_writers` are called
    # For a built-in agent, each is called with the project directory, system prompt and task text.
    prompt_writers: list[Callable[[str, bytes, bytes], None]] = field(default_factory=list)


def build_path_env(root: Root, task: Task) -> dict[str, str]:
    """Return the variables that tell a process where the files of `task` are."""
    return {
        "ONLYNE_SWARM_ROOT": root.path,
        "ONLYNE_SWARM_WORKSPACE": task.to_ws,
        "ONLYNE_SWARM_HOP_DIR": root.get_hop_directory(task.task_id),
        "ONLYNE_SWARM_RUN_DIR": root.get_run_directory(task.family),
    }


def prepare_launch(
    context: HopContext,
    task: Task,
    active: ActiveWorkspace,
    overrides: LaunchOverrides,
    continuation: Continuation,
    max_cost_usd: float | None,
) -> tuple[LaunchSpec, AgentSession | None]:
    """Write the hop's input files. Return how its terminal starts the agent, and in which session."""
    root = context.root
    workspace = active.workspace
    working_directory = overrides.directory or workspace.get_working_directory(root)
    if not os.path.isdir(working_directory):
        raise FileNotFoundError(f"the directory of the workspace {workspace.path} does not exist")
    workspace_env = _resolve_workspace_env(context, active)
    env = workspace_env | overrides.env | build_path_env(root, task)
    env["ONLYNE_SWARM_TASK"] = task.task_id
    env["ONLYNE_SWARM_ID"] = root.swarm_id
    agent = active.agent
    agent_env = context.inherited.env | env if agent.is_preset else {}
    session = continuation.prepare_session(agent, working_directory, agent_env)
    overrides.session = session
    agent_context = AgentContext(
        root=root,
        workspace=workspace,
        working_directory=working_directory,
        hop_directory=root.get_hop_directory(task.task_id),
        run_directory=root.get_run_directory(task.family),
        allowed_commands=[
            *workspace.config.allowed_commands,
            *map(shlex.join, overrides.allowed_commands),
        ],
        has_screen=active.terminal_class.has_screen,
        session=session,
        max_cost_usd=max_cost_usd,
        is_isolated=overrides.wrap_argv is not None,
        is_read_only=overrides.is_read_only,
        env=agent_env,
    )
    hop_directory = agent_context.hop_directory
    _create_directories(hop_directory, agent_context.run_directory)
    directory_inode = os.stat(hop_directory).st_ino
    texts = continuation.format_texts()
    earlier_sends = _format_earlier_sends(
        context.store.ledger, task, was_suspended=bool(texts.cause)
    )
    overrides.task_notes[:] = [earlier_sends, *overrides.task_notes, *texts.task_notes]
    overrides.resume_notes[:] = [*texts.resume_notes, *overrides.resume_notes]
    _write_prompts(context, task, active, overrides, agent_context)
    if session and session.is_resumed:
        parts = map(str.strip, [texts.cause, *overrides.resume_notes, _RESUME_INSTRUCTION])
        resume_text = "\n\n".join(filter(None, parts)) + "\n"
        write_file(f"{hop_directory}/{_RESUME_FILE}", _encode_text(resume_text))
    title = f"swarm:{task.to_ws}:{format_short_id(task.task_id)}"
    if not active.terminal_class.starts_agent:
        return LaunchSpec([], working_directory, env, hop_directory, title, ""), None

    command = agent.build_command(agent_context)
    for name, content in command.files.items():
        write_file(f"{hop_directory}/{name}", os.fsencode(content))
    # The agent is the program that the scheduler's PATH names, even if a sandbox has another.
    search_env = context.inherited.env | workspace_env
    program = locate_program(command.argv[0], search_env, agent.install_hint)
    argv = [*overrides.redirect_argv([program]), *command.argv[1:], *workspace.config.agent_args]
    argv += command.final_arguments
    agent.validate_workspace(workspace, is_remote=active.is_remote)
    stdin = _prepare_stdin(agent, agent_context)
    if overrides.wrap_argv:
        argv = overrides.wrap_argv(argv, agent_context)
    elif not agent.uses_model_api:  # `llm` runs no command, and must know each secret to redact it
        names = list_foreign_variables(context.workspaces.tree, context.inherited.env, env)
        argv = _unset_variables([name for name in names if name not in command.env], argv)
    env = {**env, **command.env}
    # The earlier inode also reveals a replacement while the input files were written.
    version = (directory_inode, *read_input_version(hop_directory)[1:])
    return LaunchSpec(argv, working_directory, env, hop_directory, title, stdin, version), session


def _unset_variables(names: Sequence[str], argv: list[str]) -> list[str]:
    """Return a command that executes `argv` without the variables `names`, in any terminal."""
    if not names:
        return argv
    if "=" in argv[0]:  # `env` would parse it as an assignment
        argv = ["/bin/sh", "-c", 'exec "$@"', "sh", *argv]
    return ["/usr/bin/env", *(f"-u{name}" for name in names), *argv]


def _resolve_workspace_env(context: HopContext, active: ActiveWorkspace) -> dict[str, str]:
    env = resolve_env(active.workspace, context.inherited.env)
    if env:  # a secret's file may have changed since the tree was loaded
        context.store.redactor.add_secrets([active.workspace])
    if active.agent.uses_model_api:
        env = isolate_api_credentials(env)
    if "PATH" in env:
        env["PATH"] = os.pathsep.join([context.root.bin_directory, env["PATH"]])
    return env


def _create_directories(hop_directory: str, run_directory: str) -> None:
    try:
        os.mkdir(hop_directory)
    except FileExistsError:
        reset_hop_directory(hop_directory)
    except FileNotFoundError:
        os.makedirs(hop_directory)
    if not os.path.isdir(run_directory):
        os.makedirs(run_directory)


def _write_prompts(
    context: HopContext,
    task: Task,
    active: ActiveWorkspace,
    overrides: LaunchOverrides,
    agent_context: AgentContext,
) -> None:
    """Write `prompt.md`, which contains the payload, and the system prompt if there is one."""
    agent = active.agent
    ledger = context.store.ledger
    project_directory = overrides.directory or context.root.path
    notes = [_format_joined_results(context.root, ledger, task), *overrides.task_notes]
    text = ledger.get_payload(task.task_id) + _encode_text("".join(notes))
    system_text = ""
    if agent.is_preset and (not agent.is_built_in or (agent.uses_model_api and not task.job)):
        tree = context.workspaces.tree
        system_text = _format_instructions(tree, ledger, task, agent, project_directory)
        system_text += "".join(overrides.system_notes)
    if agent.is_built_in:
        for write_input_files in overrides.prompt_writers:
            write_input_files(project_directory, _encode_text(system_text), text)
    elif not agent.is_preset or active.uses_channel:
        text = _prepend_role(active.workspace, text)
    else:
        text = _format_preset_task(task, text)
    if agent.is_preset and not agent.is_built_in:
        if agent.enforces_allow(active.workspace) and not agent_context.is_isolated:
            system_text += _format_allowed_commands(agent_context.allowed_commands)
        system_prompt = _encode_text(system_text)
        write_file(agent_context.system_prompt_path, system_prompt)
        if not agent.takes_system_prompt:
            text = system_prompt + b"\n" + text
    write_file(f"{agent_context.hop_directory}/prompt.md", text)


def _prepare_stdin(agent: Agent, context: AgentContext) -> str:
    """Return the value of `LaunchSpec.stdin`."""
    if context.session and context.session.is_resumed:
        return _RESUME_FILE
    if not agent.uses_channel:
        return "prompt.md"
    if context.has_screen:
        return ""
    with suppress(FileExistsError):  # the agent exits at end of file, which this FIFO never reaches
        os.mkfifo(f"{context.hop_directory}/stdin")
    return "stdin"
