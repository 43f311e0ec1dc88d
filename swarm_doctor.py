"""`doctor`: checks a swarm's setup and diagnoses blocked tasks, without changing the swarm."""

import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum, auto
from functools import partial
from typing import NamedTuple, TypedDict

from swarm_agents import PI_ONLYNE_AGENT, Agent, resolve_agent
from swarm_channel_onlyne import Daemon, locate_daemon, needs_daemon
from swarm_client import Client, query_ledger
from swarm_config import (
    SandboxConfig,
    Settings,
    isolate_api_credentials,
    load_settings,
    load_terminal_class,
    resolve_env,
)
from swarm_errors import NotRunningError, SwarmError, UnavailableError, require_extra
from swarm_format import format_alert, format_idle_time
from swarm_git import Repository
from swarm_isolation import find_isolation_problem, should_isolate
from swarm_jobs import describe_capabilities, describe_model_endpoint, validate_builtin_template
from swarm_ledger import open_readonly_ledger
from swarm_paths import ROOT_WORKSPACE, Root, is_locked, iterate_ancestors
from swarm_process import get_program_version, locate_program
from swarm_queries import Status, describe_question, list_blockers
from swarm_sandbox import open_client_pool
from swarm_sandbox_files import list_oversized_entries
from swarm_secrets import Redactor
from swarm_task import LLM, ORCHESTRATOR, AlertKind, Verification, VerificationStatus, WaitReason
from swarm_terminal import Terminal
from swarm_test_detection import detect_test_commands, find_missing_program
from swarm_text import format_count, format_short_id
from swarm_tree import Tree, Workspace, find_orphans_and_dangling_links
from swarm_validation import JsoncDocument
from swarm_verification import TestPlan, Verifier

_RESPONSE_TIMEOUT_S = 3
_LOW_DISK_SPACE_BYTES = 500 * 2**20
_MAX_ALERT_AGE_S = 24 * 3600
_MAX_LISTED_WORKSPACES = 4
_RECENT_TASK_COUNT = 200  # whose job kinds show which features the swarm uses
_UNAVAILABLE_PREFIX = "not available"  # of a description in `can_execute`
_PLUGIN_VERSION = re.compile(r"[@#][v^~=]?(\d+\.\d+[\w.-]*)$")
_SUPPORTED_PLUGIN_VERSION = re.compile(r"0\.[789]\b")
# Replaces a variable's value that only the scheduler knows. It is valid as a key and as a URL.
_UNKNOWN_VALUE = "http://unknown"
# The reasons for which a task stays pending until the user acts.
_FIXES_BY_WAIT_REASON: dict[str, str] = {
    WaitReason.WORKSPACE_DISABLED: "run `onlyne-swarm toggle {workspace} on`",
    WaitReason.WORKSPACE_MISSING: "restore the template of {workspace}, or cancel them",
    WaitReason.NO_SCHEDULER: "`onlyne-swarm run` starts them",
}


class Severity(StrEnum):
    OK = auto()
    WARNING = auto()
    PROBLEM = auto()


class Finding(TypedDict):
    level: Severity
    subject: str
    text: str  # for a warning or a problem, it ends with the fix


class _Warning(NamedTuple):
    text: str


type _Check = Callable[[], str | _Warning | None]  # raises SwarmError or OSError for a problem


class _Requirement(NamedTuple):
    """Something that a workspace needs in order to run a hop."""

    subject: str
    check: _Check


class _SchedulerState(NamedTuple):
    """What a running scheduler reports."""

    pid: int
    env: dict[str, str]  # a value is empty unless this process has the same variable
    settings: Settings
    capabilities: dict[str, str]
    channels_by_workspace: dict[str, str]
    status: Status


def diagnose_swarm(root: Root, *, run_tests: bool = False) -> list[Finding]:
    """Run every check. With `run_tests`, also run each sandboxed workspace's tests on HEAD."""
    is_root_locked = is_locked(root)
    scheduler = None
    try:
        scheduler = _query_scheduler(root)
        finding = _create_finding(Severity.OK, "scheduler", f"running as process {scheduler.pid}")
    except SwarmError as error:
        finding = _diagnose_scheduler_error(error, is_root_locked=is_root_locked)
    doctor = _Doctor(root, scheduler, is_root_locked=is_root_locked, run_tests=run_tests)
    return [finding, *doctor.run_checks()]


def prepend_project_venv(root: Root, env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the project's virtual environment first on PATH, as in a sandbox."""
    venv_directories = [f"{root.path}/{name}/bin" for name in (".venv", "venv")]
    return {**env, "PATH": os.pathsep.join([*venv_directories, env.get("PATH", "")])}


def _query_scheduler(root: Root) -> _SchedulerState:
    with Client(root) as client:
        ping_result = client.call("ping", response_timeout_s=_RESPONSE_TIMEOUT_S)
        status = client.call("status", response_timeout_s=_RESPONSE_TIMEOUT_S)
        workspace_rows = client.call("list_workspaces")
    # Hops inherit the scheduler's environment. It reports its PATH, and only the names of the rest.
    env = {name: os.environ.get(name, "") for name in ping_result["variables"]}
    return _SchedulerState(
        pid=ping_result["pid"],
        env=env | {"PATH": ping_result["path"]},
        settings=Settings(**ping_result["settings"]),
        capabilities=ping_result["can_execute"],
        channels_by_workspace={row["path"]: row["channel"] for row in workspace_rows},
        status=status,
    )


def _diagnose_scheduler_error(error: SwarmError, *, is_root_locked: bool) -> Finding:
    if not isinstance(error, NotRunningError | UnavailableError):
        text = "another program is listening on swarm.sock; stop that program"
        if is_root_locked:  # only our scheduler takes the lock, so this is another release
            text = str(error)
        return _create_finding(Severity.PROBLEM, "scheduler", text)
    if is_root_locked:
        text = (
            "holds the lock but does not respond; `kill -CONT` it if it is suspended, or "
            "terminate it (`lsof .onlyne/swarm.lock` shows its process id)"
        )
        return _create_finding(Severity.PROBLEM, "scheduler", text)
    text = "not running; `onlyne-swarm run --detach` starts it"
    return _create_finding(Severity.WARNING, "scheduler", text)


class _Doctor:
    """Checks a swarm in the environment of its `scheduler`, or of this process if none responds."""

    def __init__(
        self,
        root: Root,
        scheduler: _SchedulerState | None,
        *,
        is_root_locked: bool,
        run_tests: bool,
    ) -> None:
        self._root = root
        self._scheduler = scheduler
        self._is_root_locked = is_root_locked
        self._run_tests = run_tests
        self._status = scheduler.status if scheduler else None
        self._job_kinds: set[str] = set()  # of the templates and of recent tasks
        self._uses_web_search = False
        if scheduler:
            self._env = scheduler.env
            self._capabilities = scheduler.capabilities
        else:
            self._env = {name: value for name, value in os.environ.items() if value}
            self._capabilities = describe_capabilities(self._env)

    def run_checks(self) -> Iterator[Finding]:
        yield _run_check("ledger", self._check_ledger)
        yield from self._check_workspaces()
        yield from self._check_capabilities()
        free_bytes = shutil.disk_usage(self._root.path).free
        if free_bytes < _LOW_DISK_SPACE_BYTES:
            text = f"{free_bytes // 2**20} MB is free; `onlyne-swarm prune` frees more"
            yield _create_finding(Severity.WARNING, "disk", text)
        if self._status:
            yield from diagnose_status(self._status)

    def _check_capabilities(self) -> Iterator[Finding]:
        """Describe each kind of job that the templates, recent tasks or hive's variables use."""
        hive_variables = {name for name in self._env if name.startswith("HIVE_")}
        is_used = {
            "jobs": bool(self._job_kinds or hive_variables),
            "model jobs": not self._job_kinds.isdisjoint((LLM, ORCHESTRATOR))
            or any(name.startswith("HIVE_API_") for name in hive_variables),
            "web search": self._uses_web_search
            or any(name.startswith("HIVE_WEB_SEARCH") for name in hive_variables),
        }
        qualifier = "" if self._scheduler else " (if started from this shell)"
        for name, text in self._capabilities.items():
            if is_used.get(name, True):
                level = Severity.WARNING if text.startswith(_UNAVAILABLE_PREFIX) else Severity.OK
                yield _create_finding(level, name + qualifier, text)

    def _check_ledger(self) -> str:
        with open_readonly_ledger(self._root) as ledger:
            ledger.check_integrity()
            for task in ledger.list_newest_tasks(_RECENT_TASK_COUNT):
                if task.job:
                    self._job_kinds.add(task.job)
                    self._uses_web_search |= "web_search" in ledger.get_job(task.task_id)[0].tools
        if self._status is None:
            self._status = query_ledger(self._root, "status")
        return format_count(sum(self._status["tasks_by_state"].values()), "task")

    def _check_workspaces(self) -> Iterator[Finding]:
        try:
            tree = Tree(self._root)
            stored_settings = load_settings(self._root, {})
        except SwarmError as error:
            yield _create_finding(Severity.PROBLEM, "templates", str(error))
            return
        text = f"{format_count(len(tree.workspaces), 'workspace')}, all valid"
        yield _create_finding(Severity.OK, "templates", text)
        settings = self._scheduler.settings if self._scheduler else stored_settings
        yield from self._check_requirements(tree, settings)
        if settings.notify:
            hint = "fix notify in config.toml"
            yield _run_check("notify", partial(locate_program, settings.notify[0], self._env, hint))
        yield from self._check_sandboxes(tree)
        yield from _check_orphans(tree)

    def _check_requirements(self, tree: Tree, settings: Settings) -> Iterator[Finding]:
        """Check each requirement once, however many workspaces have it."""
        uses_by_subject: dict[str, list[tuple[str, _Requirement]]] = defaultdict(list)
        for workspace in tree.workspaces.values():
            try:
                for requirement in self._list_requirements(tree, workspace, settings):
                    uses_by_subject[requirement.subject].append((workspace.path, requirement))
            except SwarmError as error:  # its pi settings or its config.toml are invalid
                yield _create_finding(Severity.PROBLEM, f"settings of {workspace.path}", str(error))
        for subject, uses in uses_by_subject.items():
            workspace_paths, requirements = zip(*uses, strict=True)
            label = f"{subject} ({_format_workspace_paths(workspace_paths)})"
            yield _run_check(label, requirements[0].check)

    def _list_requirements(
        self, tree: Tree, workspace: Workspace, settings: Settings
    ) -> Iterator[_Requirement]:
        config = workspace.config
        terminal_name = settings.get_terminal_name(workspace)
        terminal_class = load_terminal_class(terminal_name)
        if resolve_agent(workspace).uses_channel or not _is_container_workspace(tree, workspace):
            yield from self._list_agent_requirements(workspace, terminal_class)
        for fallback in config.fallback:
            fallback_config = replace(config, agent=fallback.agent, agent_args=fallback.agent_args)
            fallback_workspace = replace(workspace, config=fallback_config)
            yield from self._list_agent_requirements(fallback_workspace, terminal_class)
        if config.sandbox and config.sandbox.isolate:
            yield self._get_isolation_requirement(config.sandbox.isolate, terminal_class)
        if config.sandbox:
            yield _Requirement("git", self._check_repository)
        if config.sandbox and not config.sandbox.read_only:
            check_tests = partial(self._check_test_commands, config.sandbox)
            yield _Requirement(f"tests of {workspace.path}", check_tests)
        for name, server in config.mcp.items():
            check_server = partial(self._check_mcp_server, server["command"][0])
            yield _Requirement(f"MCP server {name}", check_server)
        if config.env:
            yield _Requirement(f"env of {workspace.path}", partial(self._check_env, workspace))
        yield _Requirement(
            " ".join(["terminal", terminal_name, *config.terminal_args]),
            partial(terminal_class.diagnose, self._env, config.terminal_args),
        )
        if channel_requirement := self._get_channel_requirement(workspace, settings):
            yield channel_requirement

    def _list_agent_requirements(
        self, workspace: Workspace, terminal_class: type[Terminal]
    ) -> Iterator[_Requirement]:
        agent = resolve_agent(workspace)
        if agent.is_built_in:
            self._job_kinds.add(agent.name)
            self._uses_web_search |= "web_search" in workspace.config.spec.tools
            check_agent = partial(self._check_built_in_agent, workspace, agent)
            yield _Requirement(f"agent {agent.name} of {workspace.path}", check_agent)
        elif terminal_class.starts_agent and agent.is_preset:
            yield _Requirement(
                f"agent {agent.name}",
                partial(get_program_version, agent.program, self._env, agent.install_hint),
            )
        elif terminal_class.starts_agent:
            program = agent.get_program(workspace, workspace.get_working_directory(self._root))
            yield _Requirement(
                f"agent {self._root.make_relative(program)}",
                partial(locate_program, program, self._env, agent.install_hint),
            )
        if agent.uses_channel:
            yield _Requirement(
                f"{agent.name} in {workspace.path}",
                partial(agent.validate_workspace, workspace, is_remote=terminal_class.is_remote),
            )
        if agent is PI_ONLYNE_AGENT and terminal_class.starts_agent:
            source = PI_ONLYNE_AGENT.find_plugin_source(workspace) or PI_ONLYNE_AGENT.plugin_source
            pi_directories = [f"{workspace.directory}/.pi", agent.get_state_directory(self._env)]
            yield _Requirement(f"plugin {source}", partial(_check_plugin, source, pi_directories))

    def _get_isolation_requirement(
        self, isolate: bool | str, terminal_class: type[Terminal]
    ) -> _Requirement:
        def check_isolation() -> str | _Warning:
            problem = find_isolation_problem(self._env)
            if should_isolate(isolate, problem):
                return "hops are isolated with bubblewrap"
            return _Warning(f"hops are not isolated: {problem}")

        if terminal_class.is_remote:
            return _Requirement("isolation on nodes", lambda: "tested before the first hop")
        return _Requirement(
            "isolation required" if isolate is True else "isolation", check_isolation
        )

    def _get_channel_requirement(
        self, workspace: Workspace, settings: Settings
    ) -> _Requirement | None:
        """Return None if a scheduler has the lock, but reports no channel for `workspace`."""
        embedded_requirement = _Requirement("channel embedded", lambda: "built in")
        if self._is_root_locked:
            channels = self._scheduler.channels_by_workspace if self._scheduler else {}
            if workspace.path not in channels:
                return None
            if channels[workspace.path] != "onlyne":
                return embedded_requirement
        if not needs_daemon(workspace, settings.channel):
            return embedded_requirement
        daemon = Daemon(workspace.directory, self._env)
        if daemon.is_listening():
            return _Requirement(f"daemon of {workspace.path}", daemon.check_protocol)
        return _Requirement("channel onlyne", partial(locate_daemon, self._env))

    def _check_built_in_agent(self, workspace: Workspace, agent: Agent) -> str:
        validate_builtin_template(workspace, agent)
        workspace_env = resolve_env(workspace, self._env)
        # The capability is absent if the user's executor replaces the built-in agents.
        if agent.uses_model_api and "model jobs" in self._capabilities:
            credentials = isolate_api_credentials(_replace_unknown_values(workspace_env))
            describe_model_endpoint(_replace_unknown_values(self._env) | credentials)
        return "built in"

    def _check_env(self, workspace: Workspace) -> None:
        resolve_env(workspace, self._env)

    def _check_mcp_server(self, program: str) -> str:
        require_extra("mcp")
        return locate_program(program, self._env, 'fix "mcp" in the template')

    def _check_repository(self) -> str:
        return f"HEAD is {format_short_id(Repository(self._root.path, self._env).get_head())}"

    def _check_test_commands(self, config: SandboxConfig) -> str | _Warning:
        env = prepend_project_venv(self._root, self._env)
        commands = [config.verify] if config.verify else detect_test_commands(self._root.path, env)
        if not commands:
            return _Warning('none found, so work will be unverified; set "verify" in the sandbox')
        if not config.setup:  # a setup command may install the missing program
            for argv in commands:
                if program := find_missing_program(argv, self._root.path, env):
                    raise SwarmError(
                        f"`{shlex.join(argv)}` needs {program}, which is not installed; "
                        'install it, or set "verify" in the sandbox'
                    )
        return "; ".join(map(shlex.join, commands))

    def _check_sandboxes(self, tree: Tree) -> Iterator[Finding]:
        if not any(workspace.config.sandbox for workspace in tree.workspaces.values()):
            return
        try:
            repository = Repository(self._root.path, self._env)
            head_commit = repository.get_head()
        except SwarmError:
            return  # the requirement `git` reports this error
        for entry in list_oversized_entries(repository.top, repository.list_ignored_entries()):
            text = (
                f"{entry} exceeds 2 GiB, so it is not copied to sandboxes; "
                'if tests need it, add it to "link"'
            )
            yield _create_finding(Severity.WARNING, "sandbox", text)
        if self._run_tests:
            yield from self._run_baseline_tests(tree, head_commit)

    def _run_baseline_tests(self, tree: Tree, commit: str) -> Iterator[Finding]:
        """Run each distinct test plan once on `commit`."""
        pool = open_client_pool(self._root, tree)
        redactor = Redactor(pool.inherited.env).add_secrets(tree.workspaces.values())
        verifier = Verifier(pool, redactor)
        tested_plans = []
        for workspace in tree.workspaces.values():
            config = workspace.config.sandbox
            if config is None:
                continue
            subject = f"baseline of {workspace.path}"
            try:
                plan = TestPlan(config, resolve_env(workspace, pool.inherited.env))
                if config.read_only or plan in tested_plans:
                    continue
                tested_plans.append(plan)
                verification = verifier.verify_base(plan, workspace.path, commit)
            except (SwarmError, OSError) as error:
                yield _create_finding(Severity.PROBLEM, subject, str(error))
            else:
                yield _diagnose_baseline(subject, verification)


def _create_finding(level: Severity, subject: str, text: str) -> Finding:
    return {"level": level, "subject": subject, "text": text}


def _run_check(subject: str, check: _Check) -> Finding:
    try:
        status_text = check()
    except (SwarmError, OSError) as error:
        return _create_finding(Severity.PROBLEM, subject, str(error))
    if isinstance(status_text, _Warning):
        return _create_finding(Severity.WARNING, subject, status_text.text)
    return _create_finding(Severity.OK, subject, "valid" if status_text is None else status_text)


def _check_plugin(source: str, pi_directories: Sequence[str]) -> str | _Warning:
    """Check the version of pi-onlyne that the package entry or path `source` selects."""
    fix = f"use {PI_ONLYNE_AGENT.plugin_source} in the pi settings"
    version = _find_plugin_version(source, pi_directories)
    if version is None:
        return _Warning(f"the version is not pinned, and only 0.7 to 0.9 can work; {fix}")
    if not _SUPPORTED_PLUGIN_VERSION.match(version):
        raise SwarmError(f"version {version} would never signal ready, unlike 0.7 to 0.9; {fix}")
    return f"version {version}"


def _find_plugin_version(source: str, pi_directories: Sequence[str]) -> str | None:
    """Return the version that `source` pins, or else the one that is installed, if any."""
    name = PI_ONLYNE_AGENT.name
    if os.path.exists(source):
        package_directories = [source, *iterate_ancestors(os.path.abspath(source))]
    elif match := _PLUGIN_VERSION.search(source):
        return match[1]
    else:
        package_directories = [f"{path}/npm/node_modules/{name}" for path in pi_directories]
    for directory in filter(os.path.isdir, package_directories):
        manifest_path = f"{directory}/package.json"
        manifest = JsoncDocument.read(manifest_path, manifest_path)
        if manifest and manifest.value.get("name") == name:
            return str(manifest.value.get("version"))
    return None


def _is_container_workspace(tree: Tree, workspace: Workspace) -> bool:
    """Return whether `workspace` only groups others. It has a default agent, but rarely a task."""
    if workspace.config.agent is not None:
        return False
    has_children = workspace.path in tree.parents
    return workspace.path == ROOT_WORKSPACE or (has_children and not workspace.role)


def _replace_unknown_values(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value or _UNKNOWN_VALUE for name, value in env.items()}


def _format_workspace_paths(paths: Sequence[str]) -> str:
    text = ", ".join(paths[:_MAX_LISTED_WORKSPACES])
    if len(paths) > _MAX_LISTED_WORKSPACES:
        text += f" and {len(paths) - _MAX_LISTED_WORKSPACES} more"
    return text


def _diagnose_baseline(subject: str, verification: Verification) -> Finding:
    if verification.baseline_failure:
        has_failed = verification.status is VerificationStatus.FAILED
        level = Severity.PROBLEM if has_failed else Severity.WARNING
        return _create_finding(level, subject, verification.baseline_failure)
    level = Severity.OK if verification.status is VerificationStatus.PASSED else Severity.WARNING
    return _create_finding(level, subject, verification.reason)


def _check_orphans(tree: Tree) -> Iterator[Finding]:
    report = find_orphans_and_dangling_links(tree)
    for path in report["orphans"]:
        text = f".ws/{path} has no template; restore the template, or delete the directory"
        yield _create_finding(Severity.WARNING, "orphan", text)
    for path in report["dangling"]:
        text = f"onlyne_in/{path} is a dangling symlink; run `workspace sync`, or delete it"
        yield _create_finding(Severity.WARNING, "link", text)


def diagnose_status(status: Status) -> Iterator[Finding]:
    """Yield a warning for each question, pause, hold, idle hop, blocked queue and recent alert."""
    for question in status["questions"]:
        yield _create_finding(Severity.WARNING, "question", describe_question(question))

    for text in list_blockers(status):
        yield _create_finding(Severity.WARNING, "blocked", text)

    for row in status["running"]:
        if idle_time := format_idle_time(row):
            short_id = format_short_id(row["task_id"])
            text = (
                f"{short_id} in {row['to_ws']} is {idle_time}; "
                f"see `logs {short_id}`, or `cancel` it"
            )
            yield _create_finding(Severity.WARNING, "stuck", text)

    rows_by_queue = {(row["to_ws"], row["wait_reason"]): row for row in status["pending"]}
    for (workspace, wait_reason), row in rows_by_queue.items():
        if wait_reason in _FIXES_BY_WAIT_REASON:
            fix = _FIXES_BY_WAIT_REASON[wait_reason].format(workspace=workspace)
            text = f"tasks for {workspace} wait for {row['waiting_for']}; {fix}"
            yield _create_finding(Severity.WARNING, "stuck", text)

    for alert in status["alerts"]:
        # `_check_orphans` reports the current state of these two kinds.
        is_duplicate = alert["kind"] in (AlertKind.ORPHAN_INSTANCE, AlertKind.DANGLING_LINK)
        if not is_duplicate and time.time() - alert["at"] < _MAX_ALERT_AGE_S:
            text = f"{format_alert(alert)}; see docs/troubleshooting.md"
            yield _create_finding(Severity.WARNING, "alert", text)
