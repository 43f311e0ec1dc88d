"""The terminals `tmux` and `orca`, which run each hop in a window that another program owns.

The window runs a launcher script, which claims the hop by deleting itself. The scheduler withdraws
a launch by deleting the same file, so only one of them succeeds. The scheduler then watches the
launcher's process, and never relies on the window's owner to report an exit.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import gevent
from gevent.event import Event
from gevent.lock import Semaphore

from swarm_errors import SwarmError, UnavailableError, iterate_backoff, log
from swarm_paths import TMUX_SOCKET_PATH, Root, read_file, remove_file, write_file
from swarm_process import (
    CommandResult,
    LaunchSpec,
    Process,
    adopt_process,
    build_launch_script,
    find_task_process,
    get_program_version,
    locate_program,
    run_command,
)
from swarm_task import Task, TerminalAddress
from swarm_terminal import Terminal, TerminalContext, TerminalSession, generate_process_marker
from swarm_text import format_short_id, format_single_line

# These describe the scheduler's terminal or shell, or a shell cannot export them.
_EXCLUDED_VARIABLE = re.compile(
    r"(TERM|TMUX|ORCA_(?!CLI_COMMAND|DEV_)|BASH).*|COLORTERM|LINES|COLUMNS|(OLD)?PWD|SHLVL|SHELLOPTS"
    r"|E?UID|PPID|_|.*[^A-Za-z0-9_].*|[0-9].*"
)
_EPILOGUE = "[ $? != 0 ] || kill -KILL 0"  # once the exit is recorded, kill the rest of the group


class WindowTerminal(Terminal):
    """A terminal whose sessions are `WindowSession`s."""

    has_screen = True

    @abstractmethod
    def open_window(
        self, address: TerminalAddress, launcher_path: str, title: str
    ) -> TerminalAddress:
        """Open a window that runs `launcher_path`, and return `address` with the window's ids."""

    def close_window(self, address: TerminalAddress) -> None:
        """Close the window at `address`, unless it closes by itself when its launcher exits."""


class LauncherClaim(NamedTuple):
    """What a launcher writes just before it deletes itself."""

    pid: int
    handle: str | None  # of its terminal, in Orca


class WindowSession(TerminalSession):
    """One hop in a window."""

    needs_start_timeout = True

    def __init__(self, terminal: WindowTerminal, task: Task, address: TerminalAddress) -> None:
        super().__init__(terminal.root.get_hop_directory(task.task_id), address)
        self._terminal = terminal
        self._task_id = task.task_id
        self._launcher_path = f"{self.hop_directory}/{address.process_marker}.sh"
        self._process: Process | None = None
        self._claim_watcher: gevent.Greenlet[[], None] | None = None
        self._withdrawn = Event()
        self._is_window_closed = False

    def matches_handle(self, handle: str) -> bool:
        if handle in (self.handle, self.address.process_marker):
            return True
        claim = self._read_claim()
        return claim is not None and handle == claim.handle

    def launch(self, launch: LaunchSpec) -> None:
        write_file(self._launcher_path, self._build_launcher(launch))
        self._claim_watcher = gevent.spawn(self._wait_for_claim)
        self._set_address(
            self._terminal.open_window(self.address, self._launcher_path, launch.title)
        )

    def adopt(self, process: Process | None = None) -> None:
        """Take over from an earlier scheduler, withdrawing a launch that has not started.

        `process` is the agent of a hop that has no launcher.
        """
        self.withdraw()
        self._watch_process(process or self._find_launcher_process())

    def withdraw(self) -> bool:
        if remove_file(self._launcher_path) or self._read_claim() is None:
            self._withdrawn.set()
        return self._withdrawn.is_set()

    def terminate(self, grace_s: float) -> None:
        self.withdraw()
        if self._claim_watcher:
            self._claim_watcher.join()
        if self._process:
            self._process.terminate(grace_s)
        self.exited.set()
        if not self._is_window_closed:
            self._is_window_closed = True
            self._close_window()

    def _close_window(self) -> None:
        address = self.address
        if not address.handle:  # the window may have opened although the command failed
            claim = self._read_claim()
            if claim is None or claim.handle is None:
                return
            address = replace(address, handle=claim.handle)
        self._terminal.close_window(address)

    def _build_launcher(self, launch: LaunchSpec) -> bytes:
        root = self._terminal.root
        inherited = self._terminal.inherited
        prologue = [
            'echo "$$ $ORCA_TERMINAL_HANDLE" >"$0.pid" && rm -- "$0" || exit',
            "exec 8>&1",  # the window hangs up as soon as no process has its terminal open
            "unset TMUX TMUX_PANE",  # a tmux client of the agent must not reach other hops
        ]
        if launch.stdin:
            program = f"{root.bin_directory}/onlyne-swarm"
            prologue += [
                # No user answers prompts, so a read of the terminal must return at once.
                # The window only shows a log, so Ctrl-C in it must not interrupt the agent.
                "stty -icanon -isig min 0 time 0 2>/dev/null",
                "echo '[Read-only log of this hop. In tmux, Ctrl-b d detaches.]'",
                shlex.join([program, "logs", "-f", "--root", root.path, self._task_id]) + " &",
            ]
        inherited_env = {
            name: value
            for name, value in inherited.env.items()
            if not _EXCLUDED_VARIABLE.fullmatch(name)
        }
        launch = launch._replace(env=inherited_env | launch.env)
        return build_launch_script(launch, inherited, "\n".join(prologue), _EPILOGUE)

    def _read_claim(self) -> LauncherClaim | None:
        fields = os.fsdecode(read_file(f"{self._launcher_path}.pid") or b"").split()
        if not fields:
            return None
        return LauncherClaim(int(fields[0]), fields[1] if len(fields) > 1 else None)

    def _wait_for_claim(self) -> None:
        intervals_s = iterate_backoff(initial_s=0.0025, max_s=0.25, factor=1.3)
        while os.path.exists(self._launcher_path):
            self._withdrawn.wait(next(intervals_s))
        self._watch_process(self._find_launcher_process())

    def _find_launcher_process(self) -> Process | None:
        claim = self._read_claim()
        return adopt_process(claim.pid, self.address.process_marker) if claim else None

    def _watch_process(self, process: Process | None) -> None:
        self._process = process
        if process:
            self._track_descendants(process.pid)
            process.exited.rawlink(lambda _: self.exited.set())
        else:
            self.exited.set()


# The terminal `tmux`

_TMUX_INSTALL_HINT = "install it, or use the terminal local"
_MAX_OPEN_ATTEMPTS = 3  # the server of the previous scheduler may be exiting
_CLIENT_POLL_INTERVAL_S = 0.05


class TmuxTerminal(WindowTerminal):
    """Uses a private tmux server that reads no user configuration.

    Each window has its own tmux session, so two users can watch different hops.
    """

    def __init__(self, context: TerminalContext) -> None:
        super().__init__(context)
        self._env = {
            name: value for name, value in self.inherited.env.items() if not name.startswith("TMUX")
        }

    @classmethod
    def attach(cls, root: Root, task: Task) -> None:
        """Run a tmux client on this process's terminal until the user detaches."""
        short_id = format_short_id(task.task_id)
        if not sys.stdin.isatty():
            raise SwarmError(
                f"attach requires a terminal on stdin; use `onlyne-swarm logs -f {short_id}`"
            )
        env = {name: value for name, value in os.environ.items() if name != "TMUX"}
        argv = ["tmux", "-S", TMUX_SOCKET_PATH, "attach-session", "-t", f"={task.terminal}"]
        client = subprocess.Popen(argv, cwd=root.path, env=env)
        while client.poll() is None:  # `wait` would block a scheduler in this process
            gevent.sleep(_CLIENT_POLL_INTERVAL_S)
        if client.returncode:
            raise SwarmError(
                f"the tmux window of task {short_id} is closed; see `onlyne-swarm logs {short_id}`"
            )

    @classmethod
    def diagnose(cls, env: Mapping[str, str], terminal_args: Sequence[str]) -> str:
        return get_program_version("tmux", env, _TMUX_INSTALL_HINT, "-V")

    @classmethod
    def has_leftovers(cls, root: Root) -> bool:
        """Check for the socket of a tmux server, which stays until `close` lets it exit."""
        return os.path.exists(f"{root.path}/{TMUX_SOCKET_PATH}")

    def reserve(self, task: Task, terminal_args: Sequence[str]) -> TerminalSession:
        locate_program("tmux", self._env, _TMUX_INSTALL_HINT)
        process_marker = generate_process_marker()
        session_name = f"{format_short_id(task.task_id)}-{process_marker[-6:]}"
        address = TerminalAddress(process_marker=process_marker, handle=session_name)
        return WindowSession(self, task, address)

    def recover(self, task: Task, address: TerminalAddress) -> TerminalSession:
        session = WindowSession(self, task, address)
        session.adopt()
        return session

    def open_window(
        self, address: TerminalAddress, launcher_path: str, title: str
    ) -> TerminalAddress:
        # tmux would expand `#(command)`, and version 3.7 rejects its target separators in a name.
        window_name = re.sub(r"[:.]", "_", title).replace("#", "##")
        for _ in range(_MAX_OPEN_ATTEMPTS):
            result = self._run_tmux(
                *("start-server", ";", "set-option", "-s", "exit-empty", "off", ";"),
                *("new-session", "-d", "-s", address.handle, "-n", window_name),
                *("-x", "160", "-y", "48", "--", "/bin/sh", launcher_path),
            )
            if result.exit_status == 0:
                return address
        raise SwarmError(
            f"`tmux new-session` failed ({format_single_line(result.stderr)}); "
            "check that tmux works"
        )

    def close(self) -> None:
        """Let the tmux server exit after its last window closes."""
        with suppress(SwarmError, OSError):
            self._run_tmux("set-option", "-s", "exit-empty", "on")

    def _run_tmux(self, *arguments: str) -> CommandResult:
        argv = ["tmux", "-u", "-S", TMUX_SOCKET_PATH, "-f", "/dev/null", *arguments]
        return run_command(argv, self._env)


# The terminal `orca`

_TRANSIENT_ERROR_CODES = ("runtime_unavailable", "runtime_timeout", "runtime_busy")
_MAX_CONCURRENT_CALLS = 8


def resolve_orca_command(env: Mapping[str, str]) -> list[str]:
    """Return the argv prefix of Orca's CLI."""
    if command := env.get("ORCA_CLI_COMMAND"):
        return [command] if os.path.exists(command) else shlex.split(command)
    if env.get("ORCA_DEV_REPO_ROOT"):
        return ["orca-dev"]
    if sys.platform == "linux" and env.get("TERM_PROGRAM") != "Orca":
        return ["orca-ide"]  # outside the app, `orca` is the GNOME screen reader
    return ["orca"]


class OrcaClient:
    """Runs Orca's CLI."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.command = resolve_orca_command(env)
        self._env = env
        self._call_slots = Semaphore(_MAX_CONCURRENT_CALLS)

    def call(self, *arguments: str) -> dict[str, Any]:
        """Run a command and return its `result`. Raise `UnavailableError` if the app is down."""
        with self._call_slots:
            output = run_command([*self.command, *arguments, "--json"], self._env)
        try:
            response = dict(json.loads(output.stdout))
        except ValueError, TypeError:
            response = {"error": {"message": output.stderr or output.stdout}}
        if response.get("ok"):
            return dict(response.get("result") or {})
        error = response.get("error") or {}
        error_text = format_single_line(f"{error.get('code', '')} {error.get('message', '')}")
        if error.get("code") in _TRANSIENT_ERROR_CODES:
            raise UnavailableError(f"Orca is unavailable ({error_text}); start the app")
        if error.get("code") == "selector_not_found":
            raise SwarmError(
                f"the swarm's root is not in an Orca worktree ({error_text}); add the project to Orca"
            )
        subcommand = " ".join(arguments[:2])
        raise SwarmError(f"Orca rejected `{subcommand}` ({error_text}); check the app")

    def is_reachable(self) -> bool:
        """Return whether the app runs. The command `status` succeeds even if it does not."""
        return bool(self.call("status").get("runtime", {}).get("reachable"))

    def run_tab_command(self, verb: str, address: TerminalAddress, *flags: str) -> None:
        """Run `terminal <verb>` on the tab at `address`, even if an app restart changed its handle."""
        try:
            self.call("terminal", verb, "--terminal", address.handle, *flags)
        except UnavailableError:
            raise
        except SwarmError:
            current_handle = self._find_tab_handle(address.tab_id)
            if current_handle is None:
                raise
            self.call("terminal", verb, "--terminal", current_handle, *flags)

    def _find_tab_handle(self, tab_id: str) -> str | None:
        for tab in self.call("terminal", "list", "--limit", "10000").get("terminals", []):
            if tab_id and tab.get("tabId") == tab_id:
                return str(tab["handle"])
        return None


class OrcaTerminal(WindowTerminal):
    """Opens a tab for each hop in the root's worktree."""

    def __init__(self, context: TerminalContext) -> None:
        super().__init__(context)
        self._client = OrcaClient(self.inherited.env)

    @classmethod
    def attach(cls, root: Root, task: Task) -> str:
        """Switch the app to the hop's tab."""
        address = replace(task.terminal_address or TerminalAddress(), handle=task.terminal)
        OrcaClient(os.environ).run_tab_command("switch", address)
        return f"Switched Orca to the tab of task {format_short_id(task.task_id)}."

    @classmethod
    def diagnose(cls, env: Mapping[str, str], terminal_args: Sequence[str]) -> str:
        if not OrcaClient(env).is_reachable():
            raise SwarmError("Orca is not running; start the app, or use the terminal local")
        return "the app is reachable"

    @classmethod
    def remove_stale_setups(cls, root: Root, env: Mapping[str, str]) -> list[str]:
        """Unregister the `folder` setups that early schedulers created in `.ws/`, which hide tabs."""
        client = OrcaClient(env)
        removed_paths: list[str] = []
        with suppress(SwarmError):
            if not client.is_reachable():
                return []
            for setup in client.call("project", "setups").get("setups", []):
                path = os.path.realpath(setup.get("path") or "/")
                if setup.get("kind") == "folder" and _is_instance_path(root, path):
                    client.call("project", "setup-delete", "--setup", str(setup["id"]))
                    removed_paths.append(root.make_relative(path))
        return removed_paths

    def reserve(self, task: Task, terminal_args: Sequence[str]) -> TerminalSession:
        hint = "set ORCA_CLI_COMMAND to Orca's CLI"
        locate_program(self._client.command[0], self.inherited.env, hint)
        return WindowSession(self, task, TerminalAddress(process_marker=generate_process_marker()))

    def recover(self, task: Task, address: TerminalAddress) -> TerminalSession:
        if address.is_from_rust:
            return self._recover_rust_hop(task, address)
        session = WindowSession(self, task, address)
        session.adopt()
        return session

    def _recover_rust_hop(self, task: Task, address: TerminalAddress) -> TerminalSession:
        """Adopt a hop of the Rust scheduler, which has no launcher, by its environment."""
        address = replace(address, process_marker=generate_process_marker())
        session = WindowSession(self, task, address)
        pid = find_task_process(task.task_id)
        session.adopt(Process(pid, is_child=False) if pid else None)
        return session

    def open_window(
        self, address: TerminalAddress, launcher_path: str, title: str
    ) -> TerminalAddress:
        # Orca types the command into the user's shell, in the worktree that contains our cwd.
        # Without a selector, Orca would choose any worktree if there is no such one.
        flags = ["--worktree", "current", "--title", title]
        if self.inherited.env.get("SWARM_FOCUS", "").lower() in ("all", "new"):
            flags.append("--focus")
        flags += ["--command", f"exec /bin/sh {shlex.quote(launcher_path)}"]
        tab = self._client.call("terminal", "create", *flags).get("terminal", {})
        return replace(address, handle=tab.get("handle") or "", tab_id=tab.get("tabId") or "")

    def close_window(self, address: TerminalAddress) -> None:
        for flags in ((), ("--tab",)):  # Orca may reject a handle that it accepts with `--tab`
            try:
                self._client.run_tab_command("close", address, *flags)
            except (SwarmError, OSError) as error:
                log.debug("cannot close the Orca tab %s: %s", address.handle, error)
            else:
                return


def _is_instance_path(root: Root, path: str) -> bool:
    """Return whether `path` is an existing or deleted workspace instance, and not a git checkout."""
    if not path.startswith(f"{root.instances_directory}/") or os.path.exists(f"{path}/.git"):
        return False
    return os.path.isdir(f"{path}/.onlyne") or not os.path.exists(path)
