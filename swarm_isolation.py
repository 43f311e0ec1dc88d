"""Confinement of agents and checks with bubblewrap.

An `IsolationSpec` names paths and variables, and holds no secret. `build_wrapper` turns it into an
argv prefix on the host where the command runs, since only that host knows which paths exist.
`main` does that on a cluster node.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache, lru_cache, partial
from glob import escape, glob
from typing import TYPE_CHECKING, NamedTuple

from swarm_errors import SwarmError
from swarm_paths import Root, iterate_ancestors, read_file, replace_file, write_file
from swarm_process import (
    Check,
    CheckResult,
    build_python_command,
    list_code_directories,
    run_check,
    run_command,
)
from swarm_text import format_single_line

if TYPE_CHECKING:
    from swarm_agents import Agent
    from swarm_config import ModelConfig, SandboxConfig
    from swarm_sandbox import Sandbox
    from swarm_task import AgentSession
    from swarm_tree import Tree

# What is confined

# For each placeholder in the paths below: the variable that relocates it, and its default.
_BASE_DIRECTORIES = {
    "config": ("XDG_CONFIG_HOME", ".config"),
    "data": ("XDG_DATA_HOME", ".local/share"),
    "cache": ("XDG_CACHE_HOME", ".cache"),
    "cargo": ("CARGO_HOME", ".cargo"),
    "huggingface": ("HF_HOME", ".cache/huggingface"),
    "claude": ("CLAUDE_CONFIG_DIR", ".claude"),
    "codex": ("CODEX_HOME", ".codex"),
    "gemini": ("GEMINI_CLI_HOME", "."),
    "pi": ("PI_CODING_AGENT_DIR", ".pi/agent"),
}
# Relative to the home directory.
_CREDENTIAL_STORES = """
    .ssh .gnupg .netrc .git-credentials .git-credential-cache .pypirc .pgpass .password-store
    .1password .vault-token .aws .azure .oci .kube .docker .colima .lima .Xauthority
    .terraform.d/credentials.tfrc.json {cargo}/credentials {cargo}/credentials.toml .gem/credentials
    {huggingface}/token {huggingface}/stored_tokens {cache}/huggingface/token .mozilla .thunderbird
    .claude.json {claude}/.claude.json {claude}/.credentials.json {pi}/auth.json
    {gemini}/.gemini/oauth_creds.json {gemini}/.gemini/gemini-credentials.json
    {gemini}/.gemini/mcp-oauth-tokens.json {gemini}/.gemini/.env
    {config}/gcloud {config}/gh {config}/glab-cli {config}/hub {config}/git/credentials
    {config}/doctl {config}/op {config}/rclone {config}/sops {config}/containers/auth.json
    {config}/google-chrome {config}/chromium {config}/BraveSoftware
    {data}/keyrings {data}/kwalletd
"""
# The last two are hidden whole, because the files of their databases come and go.
_CONVERSATION_STORES = """
    {claude}/projects {claude}/history.jsonl {claude}/file-history {claude}/paste-cache
    {claude}/plans {claude}/tasks {claude}/todos {claude}/debug {gemini}/.gemini/tmp
    {gemini}/.gemini/history {pi}/sessions {codex} {data}/opencode
"""
_SHARED_AGENT_FILES = ("{codex}/packages", "{codex}/skills", "{codex}/AGENTS.md")
# The agent's own directory is visible, so these globs are hidden in it.
_OWN_CONVERSATION_PATTERNS = """
    {codex}/sessions {codex}/archived_sessions {codex}/*.jsonl {codex}/*.sqlite* {codex}/log
    {data}/opencode/*.db* {data}/opencode/storage {data}/opencode/tool-output
"""
# Each names credential files or sockets, separated as in PATH.
_CREDENTIAL_PATH_VARIABLES = """
    SSH_AUTH_SOCK GNUPGHOME KUBECONFIG DOCKER_CONFIG GH_CONFIG_DIR AZURE_CONFIG_DIR XAUTHORITY
    AWS_SHARED_CREDENTIALS_FILE CLOUDSDK_CONFIG GOOGLE_APPLICATION_CREDENTIALS
"""
_CREDENTIAL_VARIABLES = """
    SSH_AGENT_PID DBUS_SESSION_BUS_ADDRESS GH_TOKEN GH_ENTERPRISE_TOKEN GITHUB_TOKEN GITLAB_TOKEN
    AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AZURE_CLIENT_SECRET VAULT_TOKEN
    SLURM_JWT TWINE_PASSWORD UV_PUBLISH_TOKEN POETRY_PYPI_TOKEN_PYPI CARGO_REGISTRY_TOKEN
    GEM_HOST_API_KEY
"""
# Every program needs these, even if a template's `env` reads one.
_ESSENTIAL_VARIABLES = frozenset(("HOME", "PATH", "USER", "LOGNAME", "SHELL", "TMPDIR", "LANG"))
_CONTAINER_SOCKETS = (
    "/var/lib/lxd/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
    "/var/lib/incus/unix.socket",
)
_MAX_SETTINGS_BYTES = 2**16
_REGISTRY_VARIABLE = re.compile(r"(?i)npm_config_(.*:)?registry|yarn_npm_registry_server")
_SHELL_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class CloudLogin(NamedTuple):
    """A cloud login that an agent keeps, if its configuration matches `service_pattern`."""

    service_pattern: str  # a regular expression, which a project's name must not match
    paths: tuple[str, ...]
    variable_prefixes: tuple[str, ...]


_ENABLED_PATTERN = r"""["']?\s*[:=]\s*["']?(1|true|yes|on)\b"""  # follows a variable's name
_CLOUD_LOGINS = (
    CloudLogin(f"use_bedrock{_ENABLED_PATTERN}|amazon-bedrock", (".aws",), ("AWS_",)),
    CloudLogin(
        f'use_vertex(ai)?{_ENABLED_PATTERN}|google-vertex|"vertex-ai"',
        ("{config}/gcloud",),
        ("GOOGLE_", "CLOUDSDK_"),
    ),
    CloudLogin(f"use_foundry{_ENABLED_PATTERN}", (".azure",), ("AZURE_",)),
)
# For each program that writes outside the project: its directories, relative to the home directory.
_CACHES_BY_PROGRAM = {
    "sh": ("{cache}",),
    "npm": (".npm",),
    "pnpm": ("{data}/pnpm",),
    "yarn": (".yarn",),
    "bun": (".bun/install/cache",),
    "uv": ("{data}/uv",),
    "pipenv": ("{data}/virtualenvs",),
    "hatch": ("{data}/hatch",),
    "cargo": (".cargo",),
    "rustup": (".rustup",),
    "go": ("go/pkg",),
    "mvn": (".m2",),
    "java": (".m2", ".gradle"),
    "dotnet": (".nuget", ".dotnet"),
    "bundle": (".bundle",),
}
_CACHE_VARIABLES = """
    PIP_CACHE_DIR UV_CACHE_DIR POETRY_CACHE_DIR npm_config_cache NPM_CONFIG_CACHE YARN_CACHE_FOLDER
    CARGO_HOME RUSTUP_HOME GOCACHE GOMODCACHE GRADLE_USER_HOME CCACHE_DIR
"""


class IsolationSpec(NamedTuple):
    """What one command may use. A path that does not exist is ignored, unless noted."""

    isolate: bool | str  # True or "auto"
    search_path: str  # the scheduler's PATH, which no sandbox can write, for finding bwrap
    home_directory: str
    cache_storage: str  # holds the writes to `caches`
    writable: list[str]
    read_only: list[str]  # if absent inside a writable directory, it is created empty
    required: list[str]  # stays visible if it is inside a directory that is replaced, such as /tmp
    caches: list[str]
    hidden: list[str]  # appears empty
    secret_files: list[str]  # cannot be opened
    hidden_variables: list[str]
    project_directories: list[str]  # in the checkout; their settings may select a package registry
    npm_config_path: str
    selected_registries: list[str]  # the hosts in variables, such as `npm_config_registry`
    replaced: dict[str, str]  # for each directory, the one that is mounted over it

    def add_writable(self, *paths: str) -> IsolationSpec:
        """Return this spec with `paths` writable too."""
        return self._replace(writable=[*self.writable, *paths])


@lru_cache(maxsize=1)
def _get_secret_variables(tree: Tree) -> frozenset[str]:
    """Return the scheduler's variables that the `env` of any workspace reads."""
    sources = (s for workspace in tree.workspaces.values() for s in workspace.config.env.values())
    return frozenset(s.variable for s in sources if s.variable) - _ESSENTIAL_VARIABLES


def list_foreign_variables(
    tree: Tree, inherited_env: Mapping[str, str], command_env: Mapping[str, str]
) -> list[str]:
    """Return the variables in `inherited_env` that only other workspaces' `env` reads.

    `command_env` includes the resolved `env` of the command's own workspace.
    """
    return sorted(
        name
        for name in _get_secret_variables(tree)
        if name in inherited_env
        and name not in command_env
        and inherited_env[name] not in command_env.values()
    )


def create_isolation_spec(
    root: Root,
    tree: Tree,
    config: SandboxConfig,
    sandbox: Sandbox,
    inherited_env: Mapping[str, str],
    command_env: Mapping[str, str],
) -> IsolationSpec | None:
    """Return the spec of a command in `sandbox`, or None if `config.isolate` is false.

    `command_env` is what the command gets on top of `inherited_env`, with the `ONLYNE_SWARM_*` path
    variables. None of its variables is removed.
    """
    if not config.isolate:
        return None
    env = {**inherited_env, **command_env}
    repository = sandbox.worktree.repository
    private_directory = sandbox.private_directory
    git_directory = f"{sandbox.top}/.git"
    sources = [s for workspace in tree.workspaces.values() for s in workspace.config.env.values()]
    path_variables = [n for n in _CREDENTIAL_PATH_VARIABLES.split() if n not in command_env]
    variables = {*path_variables, *_CREDENTIAL_VARIABLES.split(), *_get_secret_variables(tree)}
    secret_files = {os.path.abspath(os.path.expanduser(s.file)) for s in sources if s.file}
    npm_config_paths = _list_variable_paths(("npm_config_userconfig", "NPM_CONFIG_USERCONFIG"), env)
    outputs = [
        f"{private_directory}/cargo",
        f"{private_directory}/git",  # for `git config --global`
        *_list_variable_paths(("ONLYNE_SWARM_HOP_DIR", "ONLYNE_SWARM_RUN_DIR"), env),
        *(_expand_user_path(path, root, env) for path in config.writable),
    ]
    for path in outputs:
        with suppress(OSError):  # it is a file, or the confined command could not create it either
            os.makedirs(path, exist_ok=True)
    return IsolationSpec(
        isolate=config.isolate,
        search_path=inherited_env.get("PATH", os.defpath),
        home_directory=_expand_home_path("", env),
        cache_storage=f"{private_directory}/caches",
        writable=[
            sandbox.top,
            git_directory,  # as a mount point, it cannot be replaced
            sandbox.temporary_directory,
            f"{private_directory}/python",
            *(os.path.join(root.path, path) for path in config.link),
            *outputs,
        ],
        read_only=[
            repository.top,
            sandbox.directory,
            f"{git_directory}/hooks",  # its config is writable, since install scripts set keys
            f"{repository.common_directory}/hooks",
            f"{repository.common_directory}/config",
            *filter(os.path.exists, _list_home_paths(_SHARED_AGENT_FILES, inherited_env, env)),
        ],
        required=[
            *(root.path, repository.common_directory, sys.prefix, sys.base_prefix),
            *list_code_directories(),
            *_list_variable_paths(("HOME", "PATH"), env),
        ],
        caches=[
            *_list_caches(env),
            *filter(
                os.path.isdir, [f"{repository.common_directory}/lfs"]
            ),  # `git status` writes it
        ],
        hidden=[
            os.path.dirname(root.socket_path),
            os.path.dirname(sandbox.directory),
            root.hops_directory,
            f"{root.state_directory}/sessions",
            *_list_home_paths(_CREDENTIAL_STORES.split(), inherited_env, env),
            *_list_home_paths(_CONVERSATION_STORES.split(), inherited_env, env),
            *_list_variable_paths(path_variables, env),
            *_CONTAINER_SOCKETS,
        ],
        secret_files=sorted(secret_files),
        hidden_variables=sorted(n for n in variables if n in env and n not in command_env),
        project_directories=[repository.top, root.path],
        npm_config_path=next(iter(npm_config_paths), _expand_home_path(".npmrc", env)),
        selected_registries=[
            _parse_host(value) for name, value in env.items() if _REGISTRY_VARIABLE.fullmatch(name)
        ],
        replaced={},
    )


def add_agent_access(
    spec: IsolationSpec,
    root: Root,
    agent: Agent,
    model: ModelConfig,
    env: Mapping[str, str],
    readable_paths: Sequence[str] = (),
    session: AgentSession | None = None,
) -> IsolationSpec:
    """Return `spec` with what `agent` needs: the spool, its login and its `session`.

    `env` is the agent's whole environment. `readable_paths` are files of other hops.
    """
    settings = agent.list_protected_settings(env)
    state_paths = [*agent.list_writable_state(env), *([session.directory] if session else [])]
    os.makedirs(root.spool_directory, 0o700, exist_ok=True)
    for path in state_paths:
        _create_placeholder(path)
    # Claude Code keeps a part of its login in ~/.claude.json, beside its state directory.
    own_paths = [*state_paths, *(f"{path}.json" for path in state_paths), *settings]
    spec = spec._replace(
        writable=[*spec.writable, root.spool_directory, *state_paths],
        read_only=[*spec.read_only, *settings, *readable_paths],
        hidden=[path for path in spec.hidden if not _is_inside(path, own_paths)],
    )
    if not agent.is_preset:
        return spec
    if session and not agent.is_built_in:
        spec = _hide_own_conversations(spec, agent, session, env)
    variables = (f"{name}={value}" for name, value in env.items() if "_USE_" in name)
    configuration = "\n".join(
        [model.provider, model.model, *variables, *map(_read_settings, settings)]
    ).lower()
    for login in _CLOUD_LOGINS:
        if re.search(login.service_pattern, configuration):
            spec = _reveal_login(spec, login, env)
    return spec


def _hide_own_conversations(
    spec: IsolationSpec, agent: Agent, session: AgentSession, env: Mapping[str, str]
) -> IsolationSpec:
    """Hide the conversations in the agent's state directory, and redirect new ones to `session`."""
    state_directory = agent.get_state_directory(env)
    if state_directory not in spec.writable:
        return spec
    if agent.conversation_directory_name:
        _create_placeholder(f"{state_directory}/{agent.conversation_directory_name}")
    patterns = [
        os.path.basename(template)
        for template in (*_CONVERSATION_STORES.split(), *_OWN_CONVERSATION_PATTERNS.split())
        if os.path.dirname(_expand_home_path(template, env)) == state_directory
    ]
    # opencode's session links to the user's database if that holds a login.
    shared_paths = tuple(map(os.path.realpath, glob(f"{escape(session.directory)}/*.db")))
    hidden = []
    replaced = {}
    for name in (name for pattern in patterns for name in glob(pattern, root_dir=state_directory)):
        path = f"{state_directory}/{name}"
        if os.path.isdir(path):
            replaced[path] = f"{session.directory}/{name}"
            if os.path.islink(replaced[path]):  # an earlier launch could redirect the mount
                os.unlink(replaced[path])
            os.makedirs(replaced[path], 0o700, exist_ok=True)
        elif not os.path.realpath(path).startswith(shared_paths):
            hidden.append(path)
    return spec._replace(hidden=[*spec.hidden, *hidden], replaced=replaced)


def list_writable_directories(spec: IsolationSpec) -> list[str]:
    """Return the directories that `spec` lets a command write, for an agent's own sandbox."""
    paths = [*spec.writable, *spec.caches, *_TEMPORARY_DIRECTORIES]
    return [path for path in dict.fromkeys(paths) if not os.path.isfile(path)]


def _read_settings(path: str) -> str:
    if not path.endswith((".json", ".jsonc", ".toml", ".env")):
        return ""
    return _read_text(path)


def _read_text(path: str) -> str:
    try:
        return os.fsdecode(read_file(path, _MAX_SETTINGS_BYTES) or b"")
    except OSError:
        return ""


def _reveal_login(spec: IsolationSpec, login: CloudLogin, env: Mapping[str, str]) -> IsolationSpec:
    variables = [name for name in spec.hidden_variables if name.startswith(login.variable_prefixes)]
    directories = [_expand_home_path(path, env) for path in login.paths]
    revealed = {*directories, *_list_variable_paths(variables, env)}
    return spec._replace(
        writable=[*spec.writable, *directories],  # the vendor's SDK caches refreshed tokens there
        hidden=[path for path in spec.hidden if path not in revealed],
        hidden_variables=[name for name in spec.hidden_variables if name not in variables],
    )


def _list_home_paths(
    templates: Iterable[str], inherited_env: Mapping[str, str], env: Mapping[str, str]
) -> list[str]:
    """Return each template's path for the scheduler, for a command with `env`, and by default."""
    default_env = {"HOME": inherited_env.get("HOME", "")}
    paths = {
        _expand_home_path(template, variables)
        for template in templates
        for variables in (default_env, inherited_env, env)
    }
    return sorted(paths)


def _expand_home_path(template: str, env: Mapping[str, str]) -> str:
    home = env.get("HOME") or os.path.expanduser("~")
    directories = {
        placeholder: (env.get(variable) or default).removeprefix("~/")
        for placeholder, (variable, default) in _BASE_DIRECTORIES.items()
    }
    return os.path.normpath(os.path.join(home, template.format_map(directories)))


def _expand_user_path(path: str, root: Root, env: Mapping[str, str]) -> str:
    """Resolve an entry of `sandbox.writable`, which is relative to the root or begins with `~`."""
    if path == "~" or path.startswith("~/"):
        return _expand_home_path("", env) + path.removeprefix("~")
    return os.path.join(root.path, path)


def _list_variable_paths(names: Iterable[str], env: Mapping[str, str]) -> list[str]:
    paths = (path for name in names for path in env.get(name, "").split(os.pathsep))
    return list(filter(os.path.isabs, paths))


def _list_caches(env: Mapping[str, str]) -> list[str]:
    caches = [
        _expand_home_path(template, env)
        for program, templates in _CACHES_BY_PROGRAM.items()
        if shutil.which(program, path=env.get("PATH", os.defpath))
        for template in templates
    ]
    caches += _list_variable_paths(_CACHE_VARIABLES.split(), env)
    caches += (f"{path}/pkg" for path in _list_variable_paths(["GOPATH"], env)[:1])
    return list(dict.fromkeys(caches))


def _is_inside(path: str, directories: Iterable[str]) -> bool:
    """Return whether `path` is one of `directories`, or under one."""
    return any(f"{path}/".startswith(f"{directory.rstrip('/')}/") for directory in directories)


def _create_placeholder(path: str) -> None:
    """Create `path` empty if it is absent: a file if its name has an extension, else a directory."""
    if os.path.lexists(path):
        return
    name = os.path.basename(path)
    extension = name if name == ".env" else os.path.splitext(name)[1]
    with suppress(OSError):  # then the confined command cannot create it either
        os.makedirs(os.path.dirname(path) if extension else path, 0o700, exist_ok=True)
        if extension:
            content = b"{}\n" if extension in (".json", ".jsonc") else b""
            write_file(path, content, flags=os.O_CREAT | os.O_EXCL)


# What this host supports

_PROBLEM_TTL_S = 10  # so that a running scheduler notices a repair
_PROBE_TIMEOUT_S = 30
_BASE_OPTIONS = (
    *("--unshare-user-try", "--unshare-pid", "--unshare-ipc", "--die-with-parent"),
    *("--cap-drop", "ALL", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
    # A nested sandbox, such as that of Codex, needs this capability to map the user id 0.
    *(("--cap-add", "CAP_SETFCAP") if os.geteuid() == 0 else ()),
)
# bwrap would exit on these, and take the command with it, before the command has cleaned up.
_GROUP_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
# Each restores the default actions, and executes its arguments. The first needs coreutils 8.31.
_SIGNAL_RESET_COMMANDS = (
    ("/usr/bin/env", "--default-signal", "/bin/sh", "-c", 'exec "$@"', "sh"),
    (
        *(sys.executable, "-ISc"),
        "import os, signal, sys\n"
        f"for name in {(*_GROUP_SIGNALS, 'PIPE', 'XFSZ')}:\n"
        "    signal.signal(signal.Signals['SIG' + name], signal.SIG_DFL)\n"
        "os.execvp(sys.argv[1], sys.argv[1:])",
    ),
)
# A file in /proc/sys, the value with which it blocks user namespaces, and the fix.
_BLOCKING_SETTINGS = (
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        b"1",
        "as root, load an AppArmor profile that gives bwrap the permission `userns`",
    ),
    (
        "kernel/unprivileged_userns_clone",
        b"0",
        "as root, run `sysctl kernel.unprivileged_userns_clone=1`",
    ),
    ("user/max_user_namespaces", b"0", "as root, run `sysctl user.max_user_namespaces=10000`"),
)


class Bubblewrap(NamedTuple):
    """A `bwrap` that works on this host."""

    program: str
    signal_reset_command: Sequence[str]


_recent_problems: dict[str, tuple[float, str]] = {}  # by PATH: the expiry time, and the problem


def find_isolation_problem(env: Mapping[str, str]) -> str | None:
    """Return why this host cannot isolate, with the fix, or None if it can. The result is cached."""
    search_path = env.get("PATH", os.defpath)
    expires_at, problem = _recent_problems.get(search_path, (0.0, ""))
    if time.monotonic() < expires_at:
        return problem
    try:
        _probe_bubblewrap(search_path)
    except _UnsupportedError as error:
        _recent_problems[search_path] = (time.monotonic() + _PROBLEM_TTL_S, str(error))
        return str(error)
    return None


def should_isolate(isolate: bool | str, problem: str | None) -> bool:
    """Apply the setting `isolate` on a host with `problem`. Raise `SwarmError` if it cannot hold."""
    if isolate is True and problem:
        raise SwarmError(f"sandbox.isolate is true, but {problem}")
    return bool(isolate) and problem is None


class _UnsupportedError(SwarmError):
    """The host cannot isolate. A temporary failure, such as a timeout, is a different error."""


@cache
def _probe_bubblewrap(search_path: str) -> Bubblewrap:
    if sys.platform != "linux":
        raise _UnsupportedError("isolation needs Linux; set sandbox.isolate to false")
    program = shutil.which("bwrap", path=search_path)
    if program is None:
        raise _UnsupportedError("bwrap is not on PATH; install the package bubblewrap")
    for command in _SIGNAL_RESET_COMMANDS:
        argv = [program, *_BASE_OPTIONS, *command, "/bin/sh", "-c", ":"]
        result = run_command(argv, {}, timeout_s=_PROBE_TIMEOUT_S)
        if result.exit_status == 0:
            return Bubblewrap(os.path.abspath(program), command)
    cause = format_single_line(result.stderr, 160) or f"exit status {result.exit_status}"
    raise _UnsupportedError(f"bwrap cannot create a namespace ({cause}); {_suggest_fix()}")


def _suggest_fix() -> str:
    for name, blocking_value, fix in _BLOCKING_SETTINGS:
        with suppress(OSError):
            if (read_file(f"/proc/sys/{name}") or b"").strip() == blocking_value:
                return fix
    return (
        "allow unprivileged user namespaces; a container needs a seccomp profile that permits "
        "them, and an unmasked /proc"
    )


_overlay_support: dict[tuple[str, int, int], bool] = {}  # by program and the two device numbers


def _can_overlay(program: str, lower: str, storage: str) -> bool:
    """Return whether writes to the directory `lower` can be redirected into `storage`.

    That needs bubblewrap 0.11, Linux 5.11, and a `storage` that is neither networked nor an overlay.
    """
    key = (program, os.stat(lower).st_dev, os.stat(storage).st_dev)
    if key not in _overlay_support:
        with tempfile.TemporaryDirectory(dir=storage, ignore_cleanup_errors=True) as directory:
            options = _build_overlay_options(lower, directory)
            argv = [program, *_BASE_OPTIONS, *options, "/bin/sh", "-c", ":"]
            result = run_command(argv, {}, timeout_s=_PROBE_TIMEOUT_S)
        _overlay_support[key] = result.exit_status == 0
    return _overlay_support[key]


def _build_overlay_options(lower: str, storage: str) -> list[str]:
    directories = [f"{storage}/upper", f"{storage}/work"]
    for directory in directories:
        os.makedirs(directory, exist_ok=True)
    return ["--overlay-src", lower, "--overlay", *directories, lower]


# The command line

# Each is replaced with an empty one, because sockets in it lead out of the confinement.
_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp")
_RUNTIME_DIRECTORY = "/run"
# Name resolution, the programs of NixOS and Guix, removable media, and local databases.
_RUNTIME_ENTRIES = """
    systemd/resolve systemd/userdb nscd current-system opengl-driver media postgresql mysqld
"""
_DEVICE_PATTERNS = ("nvidia*", "dri", "kfd", "kvm", "dxg", "infiniband")
# With no overlay, these entries of a cache start empty, and the others are read-only.
_DOWNLOAD_DIRECTORY_NAMES = frozenset(
    """
    pip uv pypoetry virtualenv pre-commit go-build golangci-lint staticcheck mod sumdb yarn berry
    pnpm store node node-gyp deno _cacache _logs _npx registry git ccache sccache repository wrapper
    caches daemon native packages tmp
    """.split()  # noqa: SIM905
)
_PUBLIC_NPM_HOST = "registry.npmjs.org"
_NPM_REGISTRY = re.compile(r"""(?m)^[ \t]*(@[^:\s]+:)?registry[ \t]*=[ \t]*["']?([^\s"']+)""")
_NPM_LOGIN = re.compile(r"""(?m)^[ \t;#"']*//([^/\s]+)\S*:_(?:authToken|auth|password)\b.*""")
_YARN_LOGIN = re.compile(r"(npmAuth(?:Token|Ident):)[ \t]+[^\s,}]+")
_SOCKET_PATH = re.compile(r"(?m)^\w+: (?:\w+ +){6}(/.*)$")  # in /proc/net/unix
_MOUNT_POINT = re.compile(r"(?m)^(?:\S+ ){4}(\S+)")  # in /proc/self/mountinfo


class Access(Enum):
    WRITABLE = auto()
    READ_ONLY = auto()
    TEMPORARY = auto()  # empty and writable
    CACHE = auto()  # its writes go elsewhere
    HIDDEN = auto()
    SECRET = auto()


class MountTable:
    """The access to each real path. That of the longest enclosing path applies."""

    def __init__(self) -> None:
        self.entries: dict[str, Access] = {}

    def set_access(self, paths: Iterable[str], access: Access) -> None:
        for path in filter(os.path.exists, paths):
            self.entries[os.path.realpath(path)] = access

    def find_enclosing(self, path: str) -> tuple[str, Access]:
        """Return the entry that would apply to `path` if it had none of its own."""
        for ancestor in iterate_ancestors(path):
            if ancestor in self.entries:
                return ancestor, self.entries[ancestor]
        return "/", Access.READ_ONLY

    def get_access(self, path: str) -> Access:
        return self.entries.get(path) or self.find_enclosing(path)[1]


def build_wrapper(spec: IsolationSpec, *, is_remote: bool = False) -> list[str]:
    """Return the argv prefix that confines a command, or raise `SwarmError` if that cannot work.

    With `is_remote`, the prefix is for another host, where it fails if that host cannot isolate.
    """
    if is_remote:
        return [*build_python_command(__name__), json.dumps(spec)]
    bubblewrap = _probe_bubblewrap(spec.search_path)
    # bwrap's own process is visible inside, so a variable must be removed before bwrap starts.
    names = filter(_SHELL_VARIABLE_NAME.fullmatch, spec.hidden_variables)
    script = f"unset _ {' '.join(names)}; trap '' {' '.join(_GROUP_SIGNALS)}; exec \"$@\""
    options = _iterate_mount_options(spec, bubblewrap.program)
    return [
        *("/bin/sh", "-c", script, "sh", bubblewrap.program, *_BASE_OPTIONS, *options, "--"),
        *bubblewrap.signal_reset_command,
    ]


def run_confined_check(check: Check, inherited_env: Mapping[str, str], umask: int) -> CheckResult:
    """Run `check` on this host, confined as `check.isolation` requires."""
    spec = check.isolation
    if spec and should_isolate(spec.isolate, find_isolation_problem({"PATH": spec.search_path})):
        return run_check(check, inherited_env, umask, partial(build_wrapper, spec))
    return run_check(check._replace(isolation=None), inherited_env, umask)


def _plan_mounts(spec: IsolationSpec) -> MountTable:
    """Decide each path's access. Of several for one path, the one that is set last applies."""
    table = MountTable()
    table.set_access(_TEMPORARY_DIRECTORIES, Access.TEMPORARY)
    table.set_access([_RUNTIME_DIRECTORY], Access.HIDDEN)
    runtime_entries = (f"{_RUNTIME_DIRECTORY}/{name}" for name in _RUNTIME_ENTRIES.split())
    for path in map(os.path.realpath, [*spec.required, *runtime_entries, "/etc/resolv.conf"]):
        directory, access = table.find_enclosing(path)
        if access is Access.TEMPORARY:  # a project or a toolchain needs the files beside it too
            top_name = os.path.relpath(path, directory).partition("/")[0]
            table.set_access([f"{directory}/{top_name}"], Access.READ_ONLY)
        elif access is Access.HIDDEN:
            table.set_access([path], Access.READ_ONLY)
    writable = list(map(os.path.realpath, spec.writable))
    caches = list(map(os.path.realpath, spec.caches))
    for path in caches:
        is_nested = _is_inside(os.path.dirname(path), caches)
        if not is_nested and not _is_inside(path, writable):
            with suppress(OSError):  # its program would create it too
                os.makedirs(path, exist_ok=True)
            table.set_access(filter(os.path.isdir, [path]), Access.CACHE)
    table.set_access([*spec.hidden, *_list_user_sockets(spec, writable)], Access.HIDDEN)
    table.set_access(writable, Access.WRITABLE)
    for path in spec.read_only:
        if table.get_access(os.path.realpath(os.path.dirname(path))) is Access.WRITABLE:
            _create_placeholder(path)
        # An earlier command may have replaced the file with a symlink to a hidden one.
        if (
            not os.path.islink(path)
            or table.get_access(os.path.realpath(path)) is not Access.HIDDEN
        ):
            table.set_access([path], Access.READ_ONLY)
    table.set_access(spec.secret_files, Access.SECRET)
    return table


def _list_user_sockets(spec: IsolationSpec, writable: Sequence[str]) -> list[str]:
    """Return the bound sockets in the home directory. A read-only mount permits `connect`."""
    paths = set(_SOCKET_PATH.findall(os.fsdecode(read_file("/proc/net/unix") or b"")))
    return [
        path
        for path in paths
        if _is_inside(path, [spec.home_directory]) and not _is_inside(path, writable)
    ]


def _iterate_mount_options(spec: IsolationSpec, program: str) -> Iterator[str]:
    table = _plan_mounts(spec)
    for pattern in _DEVICE_PATTERNS:
        for path in glob(f"/dev/{pattern}"):
            yield from ("--dev-bind", path, path)
    hidden_directories = []
    for path, access in sorted(table.entries.items()):  # a directory precedes its content
        _, enclosing_access = table.find_enclosing(path)
        is_visible = enclosing_access not in (Access.HIDDEN, Access.TEMPORARY)
        match access:
            case Access.WRITABLE:
                yield from ("--bind", path, path)
            case Access.READ_ONLY if enclosing_access is not Access.READ_ONLY:
                yield from ("--ro-bind", path, path)
            case Access.TEMPORARY:
                yield from ("--tmpfs", path)
            case Access.CACHE:
                yield from _iterate_cache_options(path, spec.cache_storage, program)
            case Access.HIDDEN | Access.SECRET if is_visible and os.path.isdir(path):
                hidden_directories.append(path)
                yield from ("--tmpfs", path)
            case Access.HIDDEN if is_visible:  # programs parse these, and fail on a read error
                yield from ("--dev-bind", "/dev/null", path)
            case Access.SECRET if is_visible:  # a device cannot be opened through this mount
                yield from ("--ro-bind", "/dev/null", path)
    yield from _iterate_replacement_options(spec, table)
    yield from _iterate_registry_options(spec, table)
    for link, target in _list_replaced_symlinks(spec, table).items():
        yield from ("--symlink", target, link)
    for path in hidden_directories:
        yield from ("--remount-ro", path)


def _iterate_replacement_options(spec: IsolationSpec, table: MountTable) -> Iterator[str]:
    """A directory that `sandbox.writable` names is not replaced."""
    for path, replacement in spec.replaced.items():
        if table.entries.get(os.path.realpath(path)) is not Access.WRITABLE:
            yield from ("--bind", replacement, os.path.realpath(path))


def _parse_host(url: str) -> str:
    """Return the host and port of `url`, which may have no scheme."""
    return url.rpartition("//")[2].partition("/")[0].rpartition("@")[2].lower()


def _remove_unused_npm_logins(text: str, other_text: str, selected_hosts: Sequence[str]) -> str:
    """Return the .npmrc `text` with only the logins that installing from its registries needs."""
    hosts = set(selected_hosts) - {_PUBLIC_NPM_HOST}
    for scope, url in _NPM_REGISTRY.findall(f"{text}\n{other_text}"):
        if "${" in url:  # any login may be that registry's
            return text
        if scope or _parse_host(url) != _PUBLIC_NPM_HOST:  # only a scope has private packages there
            hosts.add(_parse_host(url))
    return _NPM_LOGIN.sub(lambda match: match[0] if match[1].lower() in hosts else "", text)


def _remove_unused_yarn_logins(text: str, other_text: str, selected_hosts: Sequence[str]) -> str:
    """Return the .yarnrc.yml `text` without its logins, unless a registry or a scope is selected."""
    if selected_hosts or re.search("npmRegistryServer|npmScopes", text + other_text):
        return text
    return _YARN_LOGIN.sub(r'\1 ""', text)


def _iterate_registry_options(spec: IsolationSpec, table: MountTable) -> Iterator[str]:
    """Mount a copy of each package manager's settings, without the logins that no install uses."""
    node_path = os.path.realpath(shutil.which("node", path=spec.search_path) or "/usr/bin/node")
    global_npm_paths = [f"{os.path.dirname(node_path)}/../etc/npmrc", "/etc/npmrc"]
    for name, path, global_paths, remove_logins in (
        (".npmrc", spec.npm_config_path, global_npm_paths, _remove_unused_npm_logins),
        (".yarnrc.yml", f"{spec.home_directory}/.yarnrc.yml", [], _remove_unused_yarn_logins),
    ):
        real_path = os.path.realpath(path)
        if not os.path.isfile(real_path) or table.get_access(real_path) is not Access.READ_ONLY:
            continue
        text = _read_text(real_path)
        project_paths = [f"{directory}/{name}" for directory in spec.project_directories]
        other_text = "\n".join(map(_read_text, [*project_paths, *global_paths]))
        content = os.fsencode(remove_logins(text, other_text, spec.selected_registries))
        if content != os.fsencode(text):
            copy_path = f"{spec.cache_storage}/{name}"
            if read_file(copy_path) != content:
                os.makedirs(spec.cache_storage, exist_ok=True)
                replace_file(copy_path, content)
            yield from ("--ro-bind", copy_path, real_path)


def _list_replaced_symlinks(spec: IsolationSpec, table: MountTable) -> dict[str, str]:
    """Return the target of each symlink that a needed path contains, and an empty mount covers."""
    paths = [*spec.required, *spec.writable, f"{_RUNTIME_DIRECTORY}/current-system"]
    components = {part for path in paths for part in (path, *iterate_ancestors(path))}
    links = {}
    for path in filter(os.path.islink, components):
        link = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if table.find_enclosing(link)[1] in (Access.HIDDEN, Access.TEMPORARY):
            links[link] = os.path.realpath(link)
    return links


def _iterate_cache_options(path: str, cache_storage: str, program: str) -> Iterator[str]:
    storage = f"{cache_storage}/{path.replace('/', '%')}"
    os.makedirs(storage, exist_ok=True)
    # The kernel rejects a lower directory that contains the upper one, or another mount.
    mount_points = _MOUNT_POINT.findall(os.fsdecode(read_file("/proc/self/mountinfo") or b""))
    mount_points = [mount_point.replace("\\040", " ") for mount_point in mount_points]
    is_self_contained = not any(
        other.startswith(f"{path}/") for other in [os.path.realpath(storage), *mount_points]
    )
    if is_self_contained and _can_overlay(program, path, storage):
        yield from _build_overlay_options(path, storage)
        return
    os.makedirs(f"{storage}/private", exist_ok=True)
    yield from ("--bind", f"{storage}/private", path)
    if os.path.basename(path) not in _DOWNLOAD_DIRECTORY_NAMES:
        for name in sorted(set(os.listdir(path)) - _DOWNLOAD_DIRECTORY_NAMES):
            yield from ("--ro-bind-try", f"{path}/{name}", f"{path}/{name}")


def main() -> int:
    """Execute `sys.argv[2:]`, confined by the spec in `sys.argv[1]`.

    With no argument, print this host's problem and return 1, if it has one.
    """
    if len(sys.argv) == 1:
        if problem := find_isolation_problem(os.environ):
            print(f"on the node {os.uname().nodename}, {problem}")
        return 1 if problem else 0
    try:
        wrapper = build_wrapper(IsolationSpec(*json.loads(sys.argv[1])))
        os.execv(wrapper[0], [*wrapper, *sys.argv[2:]])
    except (SwarmError, OSError) as error:
        print(f"cannot isolate on the node {os.uname().nodename}: {error}", file=sys.stderr)
        return 1
