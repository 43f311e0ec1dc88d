"""Sandboxes, which are private working copies of the project: their pool, and a task's use of one.

A sandbox's directory holds the working tree under the project's name, and beside it:

    .state     a symlink whose target is a `SlotState`, or the id of the task that owns it
    .lock      locked by the process that uses it
    .private/  the scheduler's index, cloned environments, and the result of the last reset
"""

import fcntl
import json
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from enum import StrEnum
from functools import cache, cached_property, partial
from glob import glob
from itertools import accumulate, count
from typing import Any, NamedTuple
lazy import hashlib

import gevent
from gevent.event import AsyncResult, Event
from gevent.lock import Semaphore

from swarm_config import SandboxConfig, load_settings
from swarm_errors import SwarmError, UnavailableError
from swarm_git import Git, Repository, Snapshot, Worktree, format_git_config, get_hop_ref
from swarm_isolation import (
    IsolationSpec,
    create_isolation_spec,
    list_foreign_variables,
    run_confined_check,
)
from swarm_paths import (
    Root,
    get_user_state_directory,
    is_networked,
    iterate_ancestors,
    read_file,
    read_tail,
    remove_file,
    replace_file,
)
from swarm_process import (
    Check,
    CheckResult,
    CommandResult,
    InheritedEnvironment,
    Sweeper,
    build_python_command,
    create_private_directory,
    reset_inherited_signals,
    run_command,
    run_in_background,
)
from swarm_sandbox_files import (
    SyncRequest,
    SyncResult,
    is_created_by_tool,
    is_dependency_or_cache,
    read_sibling_names,
    redirect_argv,
    remove_tree,
)
from swarm_secrets import Redactor
from swarm_store import TaskStore
from swarm_task import FIRST_PORT, FIRST_TEST_PORT, AlertKind, GatePhase, SandboxState, Task
from swarm_test_detection import detect_test_commands, find_missing_program
from swarm_text import format_short_id, format_single_line, strip_control_characters
from swarm_tree import Tree

_MAX_TEMPORARY_ROOT_LENGTH = 16  # a Unix socket's path has about 100 bytes
_PORTS_PER_BLOCK = FIRST_TEST_PORT - FIRST_PORT
_CLIENT_PORT_INDEX = 299
_MIN_FREE_BYTES = 2**20
_PATHS_PER_YIELD = 500
_MAX_IDLE_DISK_SHARE = 0.25  # of the space that would be free without idle sandboxes
_DISK_CHECK_INTERVAL_S = 60
_MAX_PACKAGE_CHECK_AGE_S = 2  # the user may install a package while work waits in the merge queue


class SandboxKind(StrEnum):
    """Tests never run in a sandbox that an agent has used, whose build cache it could alter."""

    HOP = "hop"
    TEST = "test"


class SlotState(StrEnum):
    IDLE = "idle"
    RESERVED = "reserved"  # idle, but kept for a retry of the task that last used it
    TESTING = "testing"


_MAX_IDLE_COUNT = {SandboxKind.HOP: 8, SandboxKind.TEST: 4}


def format_scope(family: str, attempt: str) -> str:
    """Name one attempt of a family, within which test failures and package checks are reused."""
    return f"{family}-{attempt}"


class _SyncProcess(NamedTuple):
    """A process of `swarm_sandbox_files`, which checks the copied packages until `request` is set."""

    scope: str
    started_at: float
    request: AsyncResult[bytes]
    get_result: Callable[[], CommandResult]
    resources: ExitStack


class Sandbox:
    """One sandbox. `path` is the swarm root's counterpart in it, where commands start."""

    def __init__(self, pool: SandboxPool, directory: str, tree_name: str) -> None:
        self.directory = directory
        self.name = os.path.basename(directory)
        self.private_directory = f"{directory}/.private"
        self.worktree = Worktree(
            pool.repository,
            f"{directory}/{tree_name}",
            f"{self.private_directory}/git-index",
            is_networked=pool.is_networked(os.path.dirname(directory)),
        )
        self.top = self.worktree.top
        self.path = os.path.normpath(f"{self.top}/{pool.repository.prefix}")
        self.temporary_directory = f"{pool.temporary_root}/{self.name}"
        # Replaces the task id for `setup` and tests: a sweep finds them, but they cannot act as a hop.
        self.process_marker = f"{self.name}-check"
        self._pool = pool
        self._lock_fd: int | None = None
        self._sync_process: _SyncProcess | None = None

    # The slot

    def read_state(self) -> str | None:
        return _read_slot_state(self.directory)

    def write_state(self, state: str) -> None:
        """Replace the state atomically. A short symlink needs no free disk block."""
        temporary_path = f"{self.directory}/.state.new"
        remove_file(temporary_path)
        os.symlink(state, temporary_path)
        os.replace(temporary_path, f"{self.directory}/.state")

    def try_lock(self) -> bool:
        """Return whether this object now holds the sandbox's lock."""
        if self._lock_fd is None:
            try:
                fd = os.open(f"{self.directory}/.lock", os.O_RDWR | os.O_CREAT, 0o600)
            except FileNotFoundError:
                return False
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                return False
            self._lock_fd = fd
        return True

    def unlock(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    # Preparing

    def begin_reset(self, scope: str) -> _SyncProcess:
        """Start the part of `reset` that needs no commit. Follow it with `reset` or `cancel_reset`."""
        if earlier := self._sync_process:
            is_outdated = time.monotonic() - earlier.started_at > _MAX_PACKAGE_CHECK_AGE_S
            if is_outdated or earlier.scope != scope:
                self.cancel_reset()
        if self._sync_process is None:
            inherited = self._pool.inherited
            request: AsyncResult[bytes] = AsyncResult()
            run_process = partial(
                run_command,
                [*build_python_command("swarm_sandbox_files"), self.private_directory, scope],
                inherited.env | {"ONLYNE_SWARM_TASK": self.process_marker},
                stdin=lambda: request.get() or b"",
                timeout_s=None,
                umask=inherited.umask,
            )
            resources = ExitStack()
            get_result = resources.enter_context(run_in_background(run_process))
            self._sync_process = _SyncProcess(
                scope, time.monotonic(), request, get_result, resources
            )
        return self._sync_process

    def cancel_reset(self) -> None:
        if sync_process := self._sync_process:
            self._sync_process = None
            sync_process.resources.close()

    def reset(
        self,
        head: str,
        content: str,
        config: SandboxConfig,
        workspace_env: Mapping[str, str],
        scope: str,
        *,
        finds_stale_outputs: bool = False,
    ) -> None:
        """Make the files those of the commit `content`, plus the checkout's ignored files.

        `scope` is the result of `format_scope`.
        """
        pool = self._pool
        repository = pool.repository
        os.makedirs(self.private_directory, exist_ok=True)
        remove_tree(self.temporary_directory)

        def list_checkout_paths() -> tuple[list[str], list[str], list[str]]:
            ignored = repository.list_ignored_entries()
            changed = []
            if finds_stale_outputs and ignored:
                arguments = ("-z", "-r", "--name-only", "HEAD", content, "--")
                changed = repository.git.try_run("diff-tree", *arguments).stdout.split("\0")[:-1]
            return ignored, repository.list_included_entries(), changed

        def check_out() -> bytes:
            with run_in_background(list_checkout_paths) as get_checkout_paths:
                tracked = self.worktree.check_out(head, content)
                ignored, included, changed = get_checkout_paths()
            request: SyncRequest = {
                "checkout": repository.top,
                "sandbox": self.top,
                "project_prefix": repository.prefix,
                "tracked": tracked,
                "changed": changed,
                "ignored": ignored,
                "included": included,
                "copy": config.copy,
                "link": config.link,
                "excluded": pool.list_excluded_paths(),
                "commands": [a for a in (config.verify, config.setup, *config.checks) if a],
                "env": {**pool.inherited.env, **workspace_env},
            }
            return json.dumps(request).encode()

        # The process starts, and checks the copied packages, while git writes the tracked files.
        sync_process = self.begin_reset(scope)
        try:
            sync_process.request.set(check_out())
            result = sync_process.get_result()
        finally:
            self.cancel_reset()
        if result.exit_status:
            cause = format_single_line(result.stderr.strip().rpartition("\n")[2], 400)
            raise SwarmError(f"cannot copy the checkout's ignored files to {self.top}: {cause}")
        replace_file(f"{self.private_directory}/sync.json", result.stdout.encode())
        vars(self).pop("sync_result", None)
        os.makedirs(self.path, exist_ok=True)  # the commit may have no file in the swarm root

    @cached_property
    def sync_result(self) -> SyncResult:
        """The result of the last reset; empty for a sandbox of release 0.8.0."""
        if content := read_file(f"{self.private_directory}/sync.json"):
            result: SyncResult = json.loads(content)
            return result
        return {
            "copied": [],
            "env": {},
            "path_map": {},
            "install_commands": [],
            "build_commands": [],
            "stale_outputs": {},
            "foreign_code_reason": None,
            "fingerprint": "",
        }

    def list_setup_commands(self, config: SandboxConfig) -> list[list[str]]:
        commands = [config.setup] if config.setup else self.sync_result["install_commands"]
        return [*commands, *self.sync_result["build_commands"]]

    def list_test_commands(self, config: SandboxConfig, env: Mapping[str, str]) -> list[list[str]]:
        return [config.verify] if config.verify else detect_test_commands(self.path, env)

    def find_missing_program(self, argv: Sequence[str], env: Mapping[str, str]) -> str | None:
        return find_missing_program(self.redirect_argv(argv), self.path, env)

    def redirect_argv(self, argv: Sequence[str]) -> list[str]:
        """Replace the paths of the user's checkout and environments with the sandbox's."""
        return redirect_argv(argv, self.sync_result["path_map"], self._pool.list_excluded_paths())

    def build_env(self, workspace_env: Mapping[str, str], port_index: int) -> dict[str, str]:
        """Return the variables that a process in the sandbox gets on top of the inherited ones."""
        env = {
            **workspace_env,
            **self.sync_result["env"],
            "ONLYNE_SWARM_SANDBOX": self.path,
            "TMPDIR": self.temporary_directory,
            "PORT": str(FIRST_PORT + port_index),
            "TEST_PORT": str(FIRST_TEST_PORT + port_index),
            "PYTHONDONTWRITEBYTECODE": "1",
            "GIT_CEILING_DIRECTORIES": self.directory,
        }
        if "PATH" in env:
            env["PATH"] = os.pathsep.join([self._pool.root.bin_directory, env["PATH"]])
        return env

    def build_check(
        self, argv: Sequence[str], env: Mapping[str, str], log_path: str, config: SandboxConfig
    ) -> Check:
        check_env = {**env, "ONLYNE_SWARM_TASK": self.process_marker}
        isolation = self.create_isolation_spec(
            config, check_env
        )  # which unsets the variables below
        pool = self._pool
        foreign_variables = list_foreign_variables(pool.get_tree(), pool.inherited.env, check_env)
        return Check(
            self.redirect_argv(argv),
            self.path,
            check_env | dict.fromkeys(foreign_variables, ""),
            log_path,
            config.verify_timeout_s,
            isolation=isolation,
        )

    def create_isolation_spec(
        self, config: SandboxConfig, env: Mapping[str, str]
    ) -> IsolationSpec | None:
        """Return what a command with the variables `env` may use; None unless `config.isolate`."""
        pool = self._pool
        return create_isolation_spec(
            pool.root, pool.get_tree(), config, self, pool.inherited.env, env
        )

    def prepare_agent(self, env: Mapping[str, str]) -> dict[str, str]:
        """Create the agent's `TMPDIR`, and return a variable that redirects `git config --global`."""
        create_private_directory(self.temporary_directory)
        home = env.get("HOME", os.path.expanduser("~"))
        config_home = env.get("XDG_CONFIG_HOME") or f"{home}/.config"
        user_files = [f"{config_home}/git/config", f"{home}/.gitconfig"]
        if "GIT_CONFIG_GLOBAL" in env:
            user_files = [env["GIT_CONFIG_GLOBAL"]]
        path = f"{self.private_directory}/git/config"  # isolation leaves that directory writable
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_file(path, os.fsencode(format_git_config(("include.path", f) for f in user_files)))
        return {"GIT_CONFIG_GLOBAL": path}

    def kill_check_processes(self) -> None:
        self._pool.sweeper.sweep({self.process_marker})

    # The agent's work

    def mark_opened(self) -> None:
        """Record the time after which a write is the agent's."""
        replace_file(f"{self.private_directory}/opened", b"")

    def _read_opened_ns(self) -> int:
        try:
            return os.stat(f"{self.private_directory}/opened").st_mtime_ns
        except FileNotFoundError:
            return 0

    def read_mtimes(self, paths: Iterable[str]) -> dict[str, int]:
        """Return `st_mtime_ns` for each of `paths` that exists."""
        mtimes = {}
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                mtimes[path] = os.lstat(f"{self.top}/{path}").st_mtime_ns
        return mtimes

    def list_generated_paths(self, state: SandboxState) -> set[str]:
        """Return the files that `setup` wrote and the agent has not."""
        mtimes = self.read_mtimes(state.generated_files)
        return {path for path, mtime in mtimes.items() if mtime == state.generated_files[path]}

    def list_siblings(self) -> list[str]:
        """Return the names of the path dependencies that were copied beside `top`."""
        return read_sibling_names(self.private_directory)

    def _list_copied_entries(self) -> set[str]:
        return {entry.removesuffix("/") for entry in self.sync_result["copied"]}

    def take_snapshot(self, state: SandboxState) -> Snapshot:
        """Write a tree of the agent's work, without what the sandbox itself provided."""
        if not os.path.isdir(self.top):
            raise SwarmError(f"the sandbox {self.top} was deleted")
        os.makedirs(self.private_directory, exist_ok=True)
        copied = self._list_copied_entries()
        excluded = {*state.linked_paths, *self.list_generated_paths(state)}
        opened_ns = self._read_opened_ns()

        @cache
        def is_new_installation(path: str) -> bool:
            if not path or not is_created_by_tool(f"{self.top}/{path}"):
                return False
            git = self.worktree.repository.git
            return git.try_run("cat-file", "-e", f"{state.base_commit}:{path}").exit_status != 0

        def is_excluded(path: str) -> bool:
            parents = list(iterate_ancestors(path))
            if path in excluded or path in copied or any(map(is_new_installation, parents)):
                return True
            if copied.isdisjoint(parents):
                return False
            return os.lstat(f"{self.top}/{path}").st_ctime_ns < opened_ns

        return self.worktree.take_snapshot(state.base_commit, is_excluded)

    def list_unsaved_files(self, state: SandboxState) -> list[str]:
        """Return the files that the agent wrote and the last snapshot lacks, except caches.

        The paths are relative to `top`, so those in a path dependency start with `../`.
        """
        opened_ns = self._read_opened_ns()
        entries = {*self.worktree.list_ignored_entries(), *self._list_copied_entries()}
        entries -= set(state.linked_paths)
        entries |= {f"../{name}" for name in self.list_siblings()}
        outermost = (
            entry for entry in sorted(entries) if entries.isdisjoint(iterate_ancestors(entry))
        )
        written = []
        for index, path in enumerate(path for entry in outermost for path in self._walk(entry)):
            if index % _PATHS_PER_YIELD == 0:
                gevent.sleep(0)
            if os.lstat(f"{self.top}/{path}").st_ctime_ns >= opened_ns:
                written.append(path)
        if not written:
            return []
        saved = set(self.worktree.list_snapshot_paths())
        return [path for path in written if path not in saved]

    def _walk(self, path: str) -> Iterator[str]:
        """Yield the regular files and symlinks at or under `path`, except derived ones."""
        full_path = f"{self.top}/{path}"
        if is_dependency_or_cache(full_path):
            return
        if os.path.islink(full_path) or os.path.isfile(full_path):
            yield path
        elif os.path.isdir(full_path):
            for name in sorted(os.listdir(full_path)):
                yield from self._walk(f"{path}/{name}")

    def is_missing_or_empty(self, path: str) -> bool:
        try:
            return os.lstat(f"{self.top}/{path}").st_size == 0
        except FileNotFoundError, NotADirectoryError:
            return True

    def has_conflict_markers(self, path: str) -> bool:
        with suppress(OSError), open(f"{self.top}/{path}", "rb") as file:
            return any(line.startswith((b"<<<<<<< ", b">>>>>>> ")) for line in file)
        return False


class SandboxPool:
    """The sandboxes of one swarm. The scheduler and client commands may use it at the same time."""

    def __init__(
        self,
        root: Root,
        inherited: InheritedEnvironment,
        sandbox_directory: str | None,
        get_tree: Callable[[], Tree],
        *,
        first_test_port_index: int,
    ) -> None:
        self.root = root
        self.inherited = inherited
        self.sweeper = Sweeper(root, lambda task_ids: None)
        self.temporary_root = tempfile.gettempdir()
        if len(self.temporary_root) > _MAX_TEMPORARY_ROOT_LENGTH:
            self.temporary_root = "/tmp"
        self.is_networked = cache(is_networked)
        self.get_tree = get_tree
        self._first_port_indexes = {SandboxKind.HOP: 0, SandboxKind.TEST: first_test_port_index}
        self._port_indexes: set[int] = set()
        self._repository: Repository | None = None
        self._repository_lock = Semaphore()
        self.local_directory = _get_pool_directory(root, sandbox_directory, inherited.env)
        self._remote_directory = (
            self.local_directory if sandbox_directory else root.sandboxes_directory
        )
        self._parent_directories = {self.local_directory, root.sandboxes_directory}
        self._former_directories: set[str] = set()
        self._released = Event()

    @property
    def repository(self) -> Repository:
        with self._repository_lock:
            if self._repository is None:
                inherited = self.inherited
                self._repository = Repository(self.root.path, inherited.env, inherited.umask)
        return self._repository

    def list_excluded_paths(self) -> list[str]:
        """Return the paths that no sandbox gets: the swarm's own, and declared secrets."""
        root = self.root
        paths = {
            root.state_directory,
            root.instances_directory,
            root.links_directory,
            root.schedule_directory,
            root.blackboard_file,
        }
        paths.add(os.path.dirname(self.local_directory))
        for workspace in self.get_tree().workspaces.values():
            for source in workspace.config.env.values():
                if source.file:
                    path = os.path.abspath(os.path.expanduser(source.file))
                    paths |= {path, os.path.realpath(path)}
        return sorted(paths)

    def run_check(self, check: Check) -> CheckResult:
        """Run `check` on this host."""
        return run_confined_check(check, self.inherited.env, self.inherited.umask)

    # Ports

    def allocate_port_index(self, kind: SandboxKind) -> int:
        """Return an unused index. In every second block, `PORT` would be another's `TEST_PORT`."""
        index = next(
            index
            for index in count(self._first_port_indexes[kind])
            if index // _PORTS_PER_BLOCK % 2 == 0 and index not in self._port_indexes
        )
        self.reserve_port_index(index)
        return index

    def reserve_port_index(self, index: int) -> None:
        self._port_indexes.add(index)

    def release_port_index(self, index: int) -> None:
        self._port_indexes.discard(index)

    # Sandboxes

    def get_sandbox(self, directory: str) -> Sandbox:
        return Sandbox(self, directory, os.path.basename(self.repository.top) or "project")

    def get_task_sandbox(self, task_id: str, state: SandboxState) -> Sandbox:
        """Return the sandbox that `state` describes."""
        if state.directory is None:
            return Sandbox(self, f"{self.root.sandboxes_directory}/{task_id}", task_id)
        if state.path:  # the project may have been renamed since
            tree_name = os.path.relpath(state.path, state.directory).partition("/")[0]
            return Sandbox(self, state.directory, tree_name)
        return self.get_sandbox(state.directory)

    def is_shared_with_nodes(self, sandbox: Sandbox) -> bool:
        return os.path.dirname(sandbox.directory) == self._remote_directory

    def add_former_directory(self, directory: str) -> None:
        """Include the sandboxes of the pool in `directory`, which are deleted once they are idle."""
        self._former_directories.add(directory)

    def list_directories(self) -> list[str]:
        """Return the directory of every sandbox, the most recently used first."""
        entries = []
        for parent in self._parent_directories | self._former_directories:
            with suppress(FileNotFoundError):
                for entry in os.scandir(parent):
                    if entry.name != "saved":
                        with suppress(FileNotFoundError):
                            entries.append((entry.stat().st_mtime_ns, entry.path))
        return [path for _, path in sorted(entries, reverse=True)]

    def _list_unused(self, kind: SandboxKind, *states: SlotState) -> Iterator[Sandbox]:
        for directory in self.list_directories():
            has_kind = os.path.basename(directory).startswith(f"{kind}-")
            if has_kind and _read_slot_state(directory) in states:
                yield self.get_sandbox(directory)

    def acquire(
        self, kind: SandboxKind, owner: str, *, is_remote: bool, directory: str | None = None
    ) -> Sandbox:
        """Return a locked sandbox with the state `owner`. The caller must reset it.

        `directory` is that of an earlier attempt. It is used unless another task has taken it.
        """
        parent = self._remote_directory if is_remote else self.local_directory
        os.makedirs(parent, 0o700, exist_ok=True)
        if directory and os.path.dirname(directory) == parent:
            os.makedirs(directory, 0o700, exist_ok=True)
            sandbox = self.get_sandbox(directory)
            if self._claim(sandbox, owner, (None, SlotState.IDLE, SlotState.RESERVED, owner)):
                return sandbox
        if idle_sandbox := self.claim_idle(kind, owner, parent):
            return idle_sandbox
        sandbox = self.get_sandbox(f"{parent}/{kind}-{os.urandom(4).hex()}")
        os.mkdir(sandbox.directory, 0o700)
        self._claim(sandbox, owner, (None,))
        return sandbox

    def claim_idle(self, kind: SandboxKind, owner: str, parent: str) -> Sandbox | None:
        """Like `acquire`, but return None unless the directory `parent` has an idle sandbox."""
        for sandbox in self._list_unused(kind, SlotState.IDLE):
            is_in_parent = os.path.dirname(sandbox.directory) == parent
            if is_in_parent and self._claim(sandbox, owner, (SlotState.IDLE,)):
                return sandbox
        return None

    def _claim(self, sandbox: Sandbox, owner: str, allowed_states: Sequence[str | None]) -> bool:
        if not sandbox.try_lock():
            return False
        try:
            if sandbox.read_state() in allowed_states:
                sandbox.write_state(owner)
                return True
        except OSError:
            sandbox.unlock()
            raise
        sandbox.unlock()
        return False

    def release(self, sandbox: Sandbox, state: SlotState = SlotState.IDLE) -> None:
        """Return `sandbox`, which must hold no unsaved work, and delete the excess idle ones."""
        if os.path.dirname(sandbox.directory) not in self._parent_directories:
            self.delete(sandbox)  # the root has been moved, and has another pool
            return
        try:
            remove_tree(sandbox.temporary_directory)
            with suppress(FileNotFoundError):
                sandbox.write_state(state)
        finally:
            sandbox.unlock()
        kind = SandboxKind(sandbox.name.partition("-")[0])
        unused = list(self._list_unused(kind, SlotState.IDLE, SlotState.RESERVED))
        self._delete_unused(unused[_MAX_IDLE_COUNT[kind] :])
        self._released.set()

    def enforce_disk_limit(self) -> None:
        """After releases, delete the idle sandboxes that exceed the limit. This never returns."""
        while self._released.wait():
            self._released.clear()
            with suppress(SwarmError, OSError):  # the next release tries again
                for parent in self._parent_directories:
                    self._delete_unused(self._list_excess_sandboxes(parent))
            gevent.sleep(_DISK_CHECK_INTERVAL_S)

    def _list_excess_sandboxes(self, parent: str) -> list[Sandbox]:
        """Return the least recently used idle sandboxes in `parent` that exceed the disk limit."""
        sizes_bytes = {}
        for directory in self.list_directories():
            is_unused = _read_slot_state(directory) in (SlotState.IDLE, SlotState.RESERVED)
            if is_unused and os.path.dirname(directory) == parent:
                result = run_command(["du", "-sk", directory], self.inherited.env, timeout_s=None)
                sizes_bytes[directory] = 1024 * int(result.stdout.partition("\t")[0] or 0)
        if not sizes_bytes:
            return []
        available_bytes = shutil.disk_usage(parent).free + sum(sizes_bytes.values())
        totals = zip(sizes_bytes, accumulate(sizes_bytes.values()), strict=True)
        return [
            self.get_sandbox(directory)
            for directory, total_bytes in totals
            if total_bytes > available_bytes * _MAX_IDLE_DISK_SHARE
        ]

    def delete_idle(self) -> int:
        """Delete every sandbox that is not in use, and return their number."""
        states = (SlotState.IDLE, SlotState.RESERVED)
        return self._delete_unused([s for k in SandboxKind for s in self._list_unused(k, *states)])

    def _delete_unused(self, sandboxes: Iterable[Sandbox]) -> int:
        deleted_count = 0
        for sandbox in sandboxes:
            if self._claim(sandbox, SlotState.TESTING, (SlotState.IDLE, SlotState.RESERVED)):
                self.delete(sandbox)
                deleted_count += 1
        return deleted_count

    def delete(self, sandbox: Sandbox) -> None:
        """Delete `sandbox`, which must hold no unsaved work."""
        trash_directory = f"{os.path.dirname(sandbox.directory)}/trash-{os.urandom(4).hex()}"
        try:
            with suppress(FileNotFoundError):
                os.rename(sandbox.directory, trash_directory)
        finally:
            sandbox.unlock()
        # In this order, because a retry can reuse the name while the large directory is deleted.
        self._remove_directories(sandbox.temporary_directory, trash_directory)

    def _remove_directories(self, *directories: str) -> None:
        """Remove them in another process, so that the event loop does not stall."""
        if run_command(
            ["rm", "-rf", "--", *directories], self.inherited.env, timeout_s=None
        ).exit_status:
            for directory in directories:
                remove_tree(directory)

    def reclaim_abandoned(self) -> dict[str, str]:
        """Clean up after killed test runs and deletions.

        Return the task id for the directory of each sandbox that a task owns.
        """
        owners = {}
        for directory in self.list_directories():
            name = os.path.basename(directory)
            state = _read_slot_state(directory)
            is_former = os.path.dirname(directory) not in self._parent_directories
            if name.startswith("trash-"):
                self._remove_directories(directory)
            elif state == SlotState.TESTING or (is_former and state in SlotState):
                sandbox = self.get_sandbox(directory)
                if self._claim(sandbox, SlotState.TESTING, (state,)):
                    sandbox.kill_check_processes()
                    self.delete(sandbox)
            elif state not in SlotState:
                owners[directory] = state or name  # release 0.8.0 named a sandbox after its task
        return owners

    def get_saved_files_directory(self, task_id: str) -> str:
        """Return where the files that git cannot save are kept; `git clean` does not reach it."""
        return f"{self.local_directory}/saved/{task_id}"

    def is_disk_full(self, min_free_bytes: int = _MIN_FREE_BYTES) -> bool:
        directories = (self.root.path, self.local_directory, self.temporary_root)
        return any(
            shutil.disk_usage(directory).free < min_free_bytes
            for directory in directories
            if os.path.isdir(directory)
        )


def open_client_pool(root: Root, tree: Tree) -> SandboxPool:
    """Return the pool for a command that runs outside the scheduler, and set a private umask."""
    reset_inherited_signals()  # tests must run as they do under the scheduler
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, which kills the running tests
        signal.signal(number, signal.default_int_handler)
    inherited = InheritedEnvironment.capture(root.bin_directory)
    os.umask(0o077)
    sandbox_directory = load_settings(root, {}).sandbox_directory
    return SandboxPool(
        root,
        inherited,
        sandbox_directory,
        lambda: tree,
        first_test_port_index=_CLIENT_PORT_INDEX,
    )


def redact_file(redactor: Redactor, path: str) -> None:
    """Mask the secrets in the file at `path`, and let other greenlets run meanwhile."""
    for _ in redactor.redact_file(path) if redactor else ():
        gevent.sleep(0)


def _read_slot_state(directory: str) -> str | None:
    try:
        return os.readlink(f"{directory}/.state")
    except OSError:
        return None


def _get_pool_directory(root: Root, sandbox_directory: str | None, env: Mapping[str, str]) -> str:
    if sandbox_directory:
        parent = os.path.join(root.path, os.path.expanduser(sandbox_directory))
    else:
        parent = get_user_state_directory(env)
    digest = hashlib.sha256(os.fsencode(root.path)).hexdigest()[:10]
    return f"{os.path.realpath(parent)}/{digest}"


# One task's use of a sandbox: opening it, saving the agent's work, and returning it to the pool

_UNRESOLVED_MTIME_NS = 10**9  # marks a conflict in a file that can have no conflict markers
_MAX_LISTED_PATHS = 50
_SAVED_SIBLINGS_NAME = "onlyne-path-dependencies"  # stands for `..` in a directory of saved files
_MAX_GENERATED_FILES = 2000
_SETUP_OUTPUT_BYTES = 1500
_SCAN_CHUNK_CHARS = 2**20
_SCAN_OVERLAP_CHARS = 2**17  # at least the longest form of a secret
_PREPARATION_KEYS = ("read_only", "setup", "copy", "link")
_CLOCK_TICK_S = 0.011  # file timestamps advance at least this often


class TaskSandbox:
    """`state` is stored in the ledger, so that the next scheduler can continue from it."""

    def __init__(
        self, pool: SandboxPool, store: TaskStore, task: Task, state: SandboxState
    ) -> None:
        self.state = state
        self._pool = pool
        self._store = store
        self._task = task
        self._hop_directory = store.root.get_hop_directory(task.task_id)
        self._sandbox: Sandbox | None = None
        self._port_index: int | None = None
        self._final_work: tuple[str, Snapshot] | None = None  # saved when no process was left

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = self._pool.get_task_sandbox(self._task.task_id, self.state)
        return self._sandbox

    @property
    def _git(self) -> Git:
        return self._pool.repository.git

    def store_state(self, **changes: Any) -> None:
        """Change `state` when the enclosing transaction commits."""
        state = replace(self.state, **changes)
        ledger = self._store.ledger
        with ledger.transaction():
            ledger.set_sandbox(self._task.task_id, self._task.family, state)
            ledger.after_commit(partial(setattr, self, "state", state))

    def update_state(self, **changes: Any) -> None:
        """Change `state`, and retry until the ledger accepts the write."""
        self._store.events.retry_on_storage_error(partial(self.store_state, **changes))

    # Opening

    def adopt(self) -> None:
        """Continue with the sandbox that an earlier scheduler opened."""
        self._port_index = self.state.port_index
        self._pool.reserve_port_index(self._port_index)

    def reopen(self, *, is_remote: bool) -> bool:
        """Take over the untouched sandbox of this suspended task, or of the attempt before it.

        Return False if there is none, or if the template now needs it to be set up differently.
        """
        ledger = self._store.ledger
        task = self._task
        config = self.state.config
        attempts = reversed(ledger.list_attempts(task))
        states = ((attempt.task_id, ledger.get_sandbox(attempt.task_id)) for attempt in attempts)
        holder_id, state = next((pair for pair in states if pair[1]), ("", None))
        if not (state and state.is_open and state.is_suspended) or state.directory is None:
            return False
        sandbox = self._pool.get_task_sandbox(holder_id, state)
        if (
            any(getattr(config, key) != getattr(state.config, key) for key in _PREPARATION_KEYS)
            or (is_remote and not self._pool.is_shared_with_nodes(sandbox))
            or not (os.path.isdir(sandbox.top) and sandbox.try_lock())
        ):
            return False
        self._sandbox = sandbox
        self._port_index = self._pool.allocate_port_index(SandboxKind.HOP)
        changes = vars(state) | {"config": config, "port_index": self._port_index}
        if config.verify:
            changes["test_commands"] = [config.verify]

        def transfer_state() -> None:
            with ledger.transaction():
                ledger.set_sandbox(holder_id, task.family, replace(state, is_open=False, path=""))
                self.store_state(**changes)

        self._store.events.retry_on_storage_error(transfer_state)
        sandbox.write_state(task.task_id)
        sandbox.worktree.relink_agent_repository()
        return True

    def open(
        self,
        tip: str,
        workspace_env: Mapping[str, str],
        path_env: Mapping[str, str],
        run_check: Callable[[Check], CheckResult],
        *,
        is_remote: bool,
        uncombined_work: str | None = None,
    ) -> None:
        """Start from `tip`, with the saved work of the task's latest attempt, and run `setup`.

        Without saved work, the commit `uncombined_work` is applied, with conflict markers.
        """
        config = self.state.config
        attempts = self._close_earlier_attempts()
        self._port_index = self._pool.allocate_port_index(SandboxKind.HOP)
        directory = attempts[-1].directory if attempts else None
        sandbox = self._sandbox = self._pool.acquire(
            SandboxKind.HOP, self._task.task_id, is_remote=is_remote, directory=directory
        )
        self.update_state(
            directory=sandbox.directory,
            path=sandbox.path,
            port_index=self._port_index,
            is_suspended=False,
        )
        attempts = [] if config.read_only else attempts
        saved = next((state for state in reversed(attempts) if state.saved_commit), None)
        head, content = self._choose_start(tip, saved)
        conflicted_paths = saved.conflicted_paths if saved else []
        markerless_paths = saved.markerless_paths if saved and head != tip else []
        if uncombined_work and content == tip:
            merge = self._git.apply_commit(uncombined_work, self._git.resolve_tree(tip))
            content = self._git.create_commit(merge.tree, tip, "Work to combine\n")
            conflicted_paths = merge.conflicted_paths
        sandbox.reset(
            head,
            content,
            config,
            workspace_env,
            format_scope(self._task.family, str(self._task.attempt)),
        )
        if uncombined_work and not saved:
            markerless_paths = [p for p in conflicted_paths if not sandbox.has_conflict_markers(p)]
        for state in attempts:
            if state.saved_files_directory and os.path.isdir(state.saved_files_directory):
                self._restore_saved_files(state.saved_files_directory)
        self.update_state(
            base_commit=head,
            conflicted_paths=conflicted_paths,
            markerless_paths=markerless_paths,
            linked_paths=[],
            generated_files={},
            pending_rebase=[],
        )
        self._mark_unresolved(self.state.markerless_paths)
        env = {**sandbox.build_env(workspace_env, self._port_index), **path_env}
        self._run_setup(config, content, env, run_check)
        test_commands = sandbox.list_test_commands(config, self._pool.inherited.env | env)
        sandbox.mark_opened()
        self.update_state(is_open=True, test_commands=test_commands)

    def _close_earlier_attempts(self) -> list[SandboxState]:
        """Save what earlier starts of this task left in a sandbox, and return their states."""
        ledger = self._store.ledger
        states = []
        for attempt in ledger.list_attempts(self._task):
            state = ledger.get_sandbox(attempt.task_id)
            if state is None:
                continue
            is_self = attempt.task_id == self._task.task_id
            earlier = self if is_self else TaskSandbox(self._pool, self._store, attempt, state)
            if state.is_open and not earlier.close():
                raise UnavailableError(f"the work in {state.path} is not saved yet")
            states.append(earlier.state)
        return states

    def _choose_start(self, tip: str, saved: SandboxState | None) -> tuple[str, str]:
        """Return the commit for HEAD, and the commit whose files the agent gets."""
        git = self._git
        if not saved or saved.is_integrated or not git.resolve_commit(str(saved.saved_commit)):
            return tip, tip
        work = str(saved.saved_commit)
        merge = git.apply_commit(work, git.resolve_tree(tip))
        if merge.is_clean and not saved.markerless_paths:
            return tip, git.create_commit(merge.tree, tip, "Saved work\n")
        return git.resolve_parent(work), work

    def _run_setup(
        self,
        config: SandboxConfig,
        content: str,
        env: Mapping[str, str],
        run_check: Callable[[Check], CheckResult],
    ) -> None:
        """Run `setup`, or the detected install commands, and record the files that they write.

        A failed install does not stop the hop, whose task may be to repair the manifest.
        """
        sandbox = self.sandbox
        commands = sandbox.list_setup_commands(config)
        if not commands:
            return
        log_path = f"{self._hop_directory}/setup.log"
        install_failure = None
        for argv in commands:
            result = run_check(sandbox.build_check(argv, env, log_path, config))
            redact_file(self._store.redactor, log_path)
            if result.exit_status == 0:
                continue
            if self._pool.is_disk_full():
                raise UnavailableError("the disk is full")
            output = strip_control_characters(read_tail(log_path, _SETUP_OUTPUT_BYTES)).strip()
            failure = self._store.redactor.redact_text(f"{result.describe(argv)}:\n{output}")
            if argv == config.setup:
                raise SwarmError(f"the sandbox's setup failed: {failure}")
            install_failure = failure
            break
        tree = sandbox.take_snapshot(self.state).tree
        paths = self._git.list_changed_paths(content, tree)[:_MAX_GENERATED_FILES]
        gevent.sleep(_CLOCK_TICK_S)  # so that the agent's writes get a later timestamp
        self.update_state(
            generated_files=sandbox.read_mtimes(paths), install_failure=install_failure
        )

    def _restore_saved_files(self, directory: str) -> None:
        """Copy an earlier attempt's saved files in `directory` to where the agent wrote them."""
        sandbox = self.sandbox
        self._copy_directory(directory, sandbox.top)
        staging_directory = f"{sandbox.top}/{_SAVED_SIBLINGS_NAME}"
        if os.path.isdir(f"{directory}/{_SAVED_SIBLINGS_NAME}"):
            for name in set(os.listdir(staging_directory)).difference(sandbox.list_siblings()):
                remove_tree(f"{staging_directory}/{name}")  # no longer a dependency
            self._copy_directory(staging_directory, os.path.dirname(sandbox.top))
            remove_tree(staging_directory)

    def _copy_directory(self, source: str, destination: str) -> None:
        os.makedirs(destination, exist_ok=True)
        argv = ["cp", "-pRf", "--", f"{source}/.", destination]
        if (result := run_command(argv, self._pool.inherited.env, timeout_s=None)).exit_status:
            raise SwarmError(
                f"cannot copy {source} to {destination}: {format_single_line(result.stderr)}"
            )

    # Saving

    def save(self, *, has_agent_exited: bool = False) -> tuple[str, Snapshot]:
        """Commit the agent's work under the hop's ref. Return the commit and its snapshot."""
        self._final_work = None
        if has_agent_exited:
            self._kill_processes()
        commit, snapshot = self._commit_work()
        self.update_state(**self._describe_saved(commit))
        if has_agent_exited:
            self._final_work = commit, snapshot
        return commit, snapshot

    def _kill_processes(self) -> None:
        self._pool.sweeper.sweep({self._task.task_id, self.sandbox.process_marker})

    def _describe_saved(self, commit: str) -> dict[str, Any]:
        git = self._git
        has_changes = git.resolve_tree(commit) != git.resolve_tree(git.resolve_parent(commit))
        return {"saved_commit": commit, "has_saved_changes": has_changes}

    def _commit_work(self) -> tuple[str, Snapshot]:
        if self.state.directory is None:
            _restore_hidden_files(self.sandbox)
        task_id = self._task.task_id
        if self.state.pending_rebase:
            self._resume_rebase()
        snapshot = self.sandbox.take_snapshot(self.state)
        parent = self.sandbox.worktree.find_work_parent(self.state.base_commit, snapshot.tree)
        commit = self._git.create_commit(snapshot.tree, parent, f"Work of the task {task_id}\n")
        self._git.run("update-ref", get_hop_ref(task_id), commit)
        return commit, snapshot

    def find_added_secrets(self, commit: str) -> dict[str, list[str]]:
        """Return the variables whose secret `commit` adds, by path.

        A secret that the commit also removes was in the repository already.
        """
        redactor = self._store.redactor
        if not redactor:
            return {}
        names_by_path = {}
        removed_names = set()
        for path, added, removed in self._git.iterate_file_patches(f"{commit}^", commit):
            names_by_path[path] = self._find_secrets(added)
            removed_names.update(self._find_secrets(removed))
        new_names = {path: sorted(names - removed_names) for path, names in names_by_path.items()}
        return {redactor.redact_text(path): names for path, names in new_names.items() if names}

    def _find_secrets(self, text: str) -> set[str]:
        names = set()
        for start in range(0, len(text), _SCAN_CHUNK_CHARS):
            chunk = text[start : start + _SCAN_CHUNK_CHARS + _SCAN_OVERLAP_CHARS]
            names.update(self._store.redactor.find_secrets(chunk))
            gevent.sleep(0)
        return names

    def rebase(self, tip: str) -> bool:
        """Merge the work that is integrated at `tip` into the sandbox, with conflict markers.

        Return False if the agent is editing a file that the merge changes.
        """
        git = self._git
        commit, _ = self.save()
        if self.find_added_secrets(commit):  # it was written while the gate ran
            return False
        merge = git.apply_commit(commit, git.resolve_tree(tip))
        self.update_state(
            conflicted_paths=merge.conflicted_paths,
            markerless_paths=[],
            pending_rebase=[tip, git.resolve_tree(commit), merge.tree],
        )
        return self._finish_rebase()

    def _resume_rebase(self) -> None:
        """Finish a rebase that a kill, a cancel or a reboot interrupted.

        git deletes a file before it writes the new content, so one can be missing or empty.
        """
        sandbox = self.sandbox
        _, old_tree, new_tree = self.state.pending_rebase
        tree = sandbox.take_snapshot(self.state).tree
        differing_paths = set(self._git.list_changed_paths(old_tree, tree))
        differing_paths &= set(self._git.list_changed_paths(new_tree, tree))
        self._finish_rebase(filter(sandbox.is_missing_or_empty, differing_paths))

    def _finish_rebase(self, unwritten_paths: Iterable[str] = ()) -> bool:
        """Apply `pending_rebase` to the files of the last snapshot. This can be repeated.

        The current content of `unwritten_paths` is not the agent's, and may be replaced.
        """
        state = self.state
        sandbox = self.sandbox
        tip, old_tree, tree = state.pending_rebase
        overwritable_paths = {*sandbox.list_generated_paths(state), *unwritten_paths}
        if not sandbox.worktree.move_to(old_tree, tree, tip, overwritable_paths):
            self.update_state(pending_rebase=[])
            return False
        markerless_paths = [
            path for path in state.conflicted_paths if not sandbox.has_conflict_markers(path)
        ]
        self._mark_unresolved(markerless_paths)
        if markerless_paths:  # the merge replaced the agent's version of these
            commit = str(state.saved_commit)
            ref = f"refs/swarm/conflicts/{self._task.task_id}-{commit[:8]}"
            self._git.run("update-ref", ref, commit)
        self.update_state(base_commit=tip, markerless_paths=markerless_paths, pending_rebase=[])
        return True

    def _mark_unresolved(self, paths: Iterable[str]) -> None:
        times = (_UNRESOLVED_MTIME_NS, _UNRESOLVED_MTIME_NS)
        for path in self.sandbox.read_mtimes(paths):
            os.utime(f"{self.sandbox.top}/{path}", ns=times, follow_symlinks=False)

    def list_unresolved_paths(self) -> list[str]:
        mtimes = self.sandbox.read_mtimes(self.state.conflicted_paths)
        return [
            path
            for path, mtime_ns in mtimes.items()
            if mtime_ns == _UNRESOLVED_MTIME_NS or self.sandbox.has_conflict_markers(path)
        ]

    # Closing

    def suspend(self) -> None:
        """Leave the sandbox as it is for `reopen`. A copy of the work is saved if possible."""
        try:
            self._kill_processes()
            with suppress(SwarmError, OSError):  # the sandbox still has it
                self.save()
                self.sandbox.worktree.discard_snapshot()
        finally:
            self._release_handles()

    def _release_handles(self) -> None:
        if self._sandbox:
            self._sandbox.unlock()
        if self._port_index is not None:
            self._pool.release_port_index(self._port_index)
            self._port_index = None

    def close(self) -> bool:
        """Save all work, and then return the sandbox to the pool.

        Return False, and keep the sandbox with an alert, if the work cannot be saved.
        """
        task_id = self._task.task_id
        events = self._store.events
        try:
            if self.state.path:
                self._save_and_release()
            events.clear_alerts(AlertKind.SANDBOX, task_id)
        except (SwarmError, OSError) as error:
            message = (
                f"the sandbox of {format_short_id(task_id)} is kept in {self.state.path}: {error}"
            )
            events.raise_alert(AlertKind.SANDBOX, task_id, message)
            return False
        finally:
            self._release_handles()
        return True

    def _save_and_release(self) -> None:
        sandbox = self.sandbox
        task_id = self._task.task_id
        owner = sandbox.read_state()
        if not self.state.is_open and owner != task_id and self.state.directory:
            return  # it was released already
        if self.state.phase is not GatePhase.ACCEPTED:
            self._final_work = None  # the agent may have been started again
        if not self._final_work:
            self._kill_processes()
        # Release 0.8.0 renamed `tmp` after it had saved the work, and then deleted the files.
        is_partly_deleted = self.state.directory is None and glob(
            "tmp-*", root_dir=sandbox.directory
        )
        if self.state.is_open and os.path.isdir(sandbox.top) and not is_partly_deleted:
            self._save_all()
        self.update_state(is_open=False)
        if self.state.directory and self._has_saved_secret():
            self._pool.delete(sandbox)  # an idle sandbox would keep it on the disk
            return
        if self.state.directory is None:
            remove_tree(f"{self._pool.repository.common_directory}/worktrees/{task_id}")
            self._pool.delete(sandbox)
            return
        is_view = self.state.config.read_only and not self.state.is_suspended
        is_finished = self.state.phase is GatePhase.ACCEPTED or is_view
        self._pool.release(sandbox, SlotState.IDLE if is_finished else SlotState.RESERVED)

    def _has_saved_secret(self) -> bool:
        """An accepted commit has none, so only other work is searched."""
        state = self.state
        is_gated = state.phase is GatePhase.ACCEPTED or state.config.read_only
        if not state.saved_commit or (is_gated and not state.unsubmitted_paths):
            return False
        return bool(self.find_added_secrets(state.saved_commit))

    def _get_extra_ref_prefix(self, revisions: list[str]) -> str:
        """Only the refs of a hop's saved work may hold a secret."""
        task_id = self._task.task_id
        if self._store.redactor:
            options = ("--stdin", "-p", "-m", "--text", "--no-textconv", "--no-ext-diff")
            history = self._git.run("log", *options, "--format=%B", stdin="\n".join(revisions))
            if self._find_secrets(history):
                return get_hop_ref(task_id)
        return f"refs/swarm/extra/{task_id}"

    def _save_all(self) -> None:
        """Save the files, the agent's other commits, and the files that no commit can hold."""
        git = self._git
        state = self.state
        sandbox = self.sandbox
        task_id = self._task.task_id
        commit, snapshot = self._final_work or self._commit_work()
        changes = self._describe_saved(commit)
        if state.config.read_only:
            changes["unsubmitted_paths"] = git.list_changed_paths(f"{commit}^", commit)
        elif state.phase is GatePhase.ACCEPTED and commit != state.saved_commit:
            accepted = filter(None, {state.saved_commit, state.accepted_commit})
            edits = [set(git.list_changed_paths(old, commit)) for old in accepted]
            late_edits = sorted(set.intersection(*edits)) if edits else []
            changes["unsubmitted_paths"] = late_edits or state.unsubmitted_paths
        if "unsubmitted_paths" in changes:
            unsubmitted_paths = changes["unsubmitted_paths"][:_MAX_LISTED_PATHS]
            changes["unsubmitted_paths"] = list(
                map(self._store.redactor.redact_text, unsubmitted_paths)
            )
        changes["extra_refs"] = sandbox.worktree.save_agent_commits(self._get_extra_ref_prefix)
        paths = [*snapshot.nested_repositories, *sandbox.list_unsaved_files(state)]
        sandbox.worktree.discard_snapshot()
        if not paths:
            self.update_state(**changes)
            return
        directory = self._pool.get_saved_files_directory(task_id)
        redact = self._store.redactor.redact_text
        all_paths = dict.fromkeys([*state.ignored_paths, *map(redact, paths)])
        listed_paths = list(all_paths)[:_MAX_LISTED_PATHS]
        self.update_state(**changes, saved_files_directory=directory, ignored_paths=listed_paths)
        for path in sandbox.read_mtimes(paths):
            destination = f"{directory}/{path}"
            if path.startswith("../"):
                destination = f"{directory}/{_SAVED_SIBLINGS_NAME}/{path.removeprefix('../')}"
            if os.path.lexists(f"{sandbox.top}/{path}"):  # unless a repository took it along
                remove_tree(destination)
                os.makedirs(os.path.dirname(destination), exist_ok=True)
                shutil.move(f"{sandbox.top}/{path}", destination)
        for parent, _, names in os.walk(directory):
            for path in (f"{parent}/{name}" for name in names):
                if os.lstat(path).st_nlink == 1:  # another link may be the secret's own file
                    redact_file(self._store.redactor, path)
        self._copy_directory(directory, f"{self._hop_directory}/ignored")


def _restore_hidden_files(sandbox: Sandbox) -> None:
    """Restore the files that release 0.8.0 moved out of a sandbox while its tests ran."""
    list_path = f"{sandbox.directory}/aside.list"
    if content := read_file(list_path):
        for path in os.fsdecode(content).split("\0"):
            source = f"{sandbox.directory}/aside/{path}"
            if os.path.lexists(source):
                remove_tree(f"{sandbox.top}/{path}")
                os.renames(source, f"{sandbox.top}/{path}")
        os.unlink(list_path)
