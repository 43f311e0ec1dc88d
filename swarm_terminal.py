"""The terminal interface, and the terminals `none` and `local`.

A terminal decides where a hop's agent runs, and creates a `TerminalSession` for each hop. To add
one, subclass `Terminal` and register the class in `swarm_config.TERMINALS`. Other modules use its
capabilities, never its name.
"""

import errno
import marshal
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from socket import send_fds, socket, socketpair
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypedDict

import gevent
from gevent.event import Event
from gevent.os import nb_read, nb_write

from swarm_config import TERMINALS, load_terminal_class
from swarm_errors import SwarmError
from swarm_isolation import find_isolation_problem, run_confined_check
from swarm_ledger import open_readonly_ledger
from swarm_paths import Root
from swarm_process import (
    Check,
    CheckResult,
    DescendantTracker,
    InheritedEnvironment,
    LaunchSpec,
    Process,
    adopt_process,
    build_python_command,
    locate_package_file,
    read_exit_status,
    spawn_process,
)
from swarm_task import Outcome, Task, TerminalAddress
from swarm_text import format_short_id

if TYPE_CHECKING:
    from swarm_events import EventBus

# The interface

_PROCESS_MARKER_PREFIX = "swarm-hop-"
_descendant_tracker = DescendantTracker() if sys.platform == "darwin" else None


class TerminalContext(NamedTuple):
    """The parts of the scheduler that a terminal may use."""

    root: Root
    inherited: InheritedEnvironment
    events: EventBus
    drain_spool: Callable[[], None]


class RemoteJob(TypedDict):
    """Where a remote terminal runs a hop. `job` and `node` are None until they are assigned."""

    job: str | None
    node: str | None
    queued: bool


class TerminalSession:
    """One hop's use of a terminal. Subclasses override at least `launch` and `terminate`."""

    needs_start_timeout: ClassVar[bool] = False  # whether a launch can be lost without an error
    can_sync: ClassVar[bool] = False  # whether `launch` honours `LaunchSpec.unsynced_path`

    def __init__(self, hop_directory: str, address: TerminalAddress) -> None:
        self.hop_directory = hop_directory
        self.address = address  # stored before the launch, so the next scheduler can adopt the hop
        self.exited = Event()  # set only when the hop's process has certainly exited
        # What the terminal knows about the exit that the exit status does not show:
        self.launch_error: str | None = None  # a transient error kept the agent from starting
        self.failure: Outcome | None = None  # the hop failed, and must not be restarted
        self.termination_cause: str | None = None  # why the terminal itself died
        self._change_callbacks: list[Callable[[], object]] = []

    @property
    def handle(self) -> str:
        """The name of this session that users and agents see."""
        return self.address.handle or self.address.process_marker

    @property
    def is_queued(self) -> bool:
        """Whether the hop is launched, but waits for an allocation."""
        return self.address.is_queued

    def on_change(self, callback: Callable[[], object]) -> None:
        """Register `callback` to be called whenever `address` or `handle` changes."""
        self._change_callbacks.append(callback)

    def merge_address(self, stored_address: TerminalAddress) -> TerminalAddress:
        """Return `stored_address` with this session's current handle and address fields."""
        return stored_address.merge_terminal_fields(replace(self.address, handle=self.handle))

    def launch(self, launch: LaunchSpec) -> None:
        """Start the agent. After an exception, `withdraw` tells whether it may still start."""

    def withdraw(self) -> bool:
        """Cancel a launch that has not started. Return True if it now never will."""
        return False

    def matches_handle(self, handle: str) -> bool:
        """Return whether an agent that reports `handle` belongs to this session."""
        return handle == self.handle

    def get_exit_status(self) -> int | None:
        """Return the agent's exit status, or None if none was recorded."""
        return read_exit_status(self.hop_directory)

    def run_check(self, check: Check, inherited: InheritedEnvironment) -> CheckResult:
        """Run `check` on the host where the agent runs or ran."""
        return run_confined_check(check, inherited.env, inherited.umask)

    def terminate(self, grace_s: float) -> None:
        """Stop the agent, killing it after `grace_s`, and wait for `exited`. Idempotent."""
        self.exited.set()

    def close(self) -> None:
        """Release the session's resources. Call this after the hop's outcome is stored."""

    def _track_descendants(self, pid: int) -> None:
        """Where a sweep can miss an orphan, kill the descendants of `pid` when the hop exits."""
        if tracker := _descendant_tracker:
            tracker.watch(pid)
            self.exited.rawlink(lambda _: tracker.kill_descendants(pid))

    def _set_address(self, address: TerminalAddress) -> None:
        if address != self.address:
            self.address = address
            self._notify_change()

    def _notify_change(self) -> None:
        for callback in self._change_callbacks:
            callback()


class Terminal(ABC):
    """A way to run hops. A scheduler creates at most one instance; class methods need none."""

    is_remote: ClassVar[bool] = False  # hops run on other hosts, and share only files with this one
    has_screen: ClassVar[bool] = False  # an interactive agent can run, and a user can attach
    starts_agent: ClassVar[bool] = True  # False if another program has to start the agent

    def __init__(self, context: TerminalContext) -> None:
        self.root = context.root
        self.inherited = context.inherited

    @abstractmethod
    def reserve(self, task: Task, terminal_args: Sequence[str]) -> TerminalSession:
        """Return a session for `task` in which nothing runs yet."""

    @abstractmethod
    def recover(self, task: Task, address: TerminalAddress) -> TerminalSession:
        """Return the session of a hop that an earlier scheduler started at `address`."""

    def run_check(self, check: Check, terminal_args: Sequence[str]) -> CheckResult:
        """Run `check` on a host where a hop with `terminal_args` would run."""
        return run_confined_check(check, self.inherited.env, self.inherited.umask)

    def find_isolation_problem(self, terminal_args: Sequence[str]) -> str | None:
        """Return why a hop with `terminal_args` cannot be isolated, or None if it can."""
        return find_isolation_problem(self.inherited.env)

    def close(self) -> None:  # noqa: B027
        """Release the terminal's resources. Hops that are running continue."""

    @classmethod
    def attach(cls, root: Root, task: Task) -> str | None:
        """Show the screen of the running hop `task`, and return a message for the user, if any."""
        short_id = format_short_id(task.task_id)
        raise SwarmError(
            f"task {short_id} runs in a terminal with no screen; "
            f"follow its output with `onlyne-swarm logs -f {short_id}`"
        )

    @classmethod
    def describe(cls, address: TerminalAddress) -> RemoteJob | None:
        """Return the job at `address`, or None if the hop runs on the scheduler's host."""
        return None

    @classmethod
    def diagnose(cls, env: Mapping[str, str], terminal_args: Sequence[str]) -> str:
        """Return a status line for `doctor`, or raise `SwarmError` if the terminal cannot work."""
        return "built in"

    @classmethod
    def has_leftovers(cls, root: Root) -> bool:
        """Return whether a killed scheduler may have left resources that an instance releases."""
        return False

    @classmethod
    def remove_stale_setups(cls, root: Root, env: Mapping[str, str]) -> list[str]:
        """Unregister obsolete workspace entries from the terminal program, and return their paths."""
        return []


def list_terminals_with_leftovers(root: Root) -> list[str]:
    """Return the names of the terminals that a starting scheduler must create to clean up."""
    return [name for name in TERMINALS if load_terminal_class(name).has_leftovers(root)]


def describe_remote_job(task: Task) -> RemoteJob | None:
    """Return the job of `task`, or None unless a remote terminal started it.

    For such a task, `task.terminal` is a description of the job that users can read.
    """
    address = task.terminal_address
    if address is None or not task.terminal or address.kind not in TERMINALS:
        return None
    return load_terminal_class(address.kind).describe(address)


def attach_terminal(root: Root, task_id: str) -> str | None:
    """Show the screen of a running hop. When the user is back, return a message for them, if any."""
    with open_readonly_ledger(root) as ledger:
        task = ledger.resolve_task(task_id)
    if task.reclaimed or not task.terminal or task.terminal_address is None:
        short_id = format_short_id(task.task_id)
        state = task.ledger_state or task.state
        raise SwarmError(
            f"task {short_id} is {state} and has no terminal; see `onlyne-swarm show {short_id}`"
        )
    return load_terminal_class(task.terminal_address.kind).attach(root, task)


def generate_process_marker() -> str:
    """Return a unique argument that distinguishes a hop's process from a later one with its pid."""
    return _PROCESS_MARKER_PREFIX + os.urandom(6).hex()


def is_process_marker(text: str) -> bool:
    return text.startswith(_PROCESS_MARKER_PREFIX)


# The terminal `none`


class NoTerminal(Terminal):
    """Another program starts the agent, which is known only by its messages on the channel."""

    starts_agent = False

    def reserve(self, task: Task, terminal_args: Sequence[str]) -> TerminalSession:
        return self._create_session(task, handle=None)

    def recover(self, task: Task, address: TerminalAddress) -> TerminalSession:
        return self._create_session(task, task.terminal)

    def _create_session(self, task: Task, handle: str | None) -> TerminalSession:
        address = TerminalAddress(handle=handle or f"stub-{format_short_id(task.task_id)}")
        return TerminalSession(self.root.get_hop_directory(task.task_id), address)


# The terminal `local`

_RUNNER_IDLE_TIMEOUT_S = 5.0
_MAX_IDLE_RUNNERS = 16
_KILL_RETRY_INTERVAL_S = 0.1
_RUNNER_KILL_TIMEOUT_S = 2.0


class RunnerReport(NamedTuple):
    """How a launch ended. Both codes are None if the runner process itself was killed."""

    exit_status: int | None = None
    launch_errno: int | None = None
    is_reusable: bool = False


def parse_runner_report(line: bytes) -> RunnerReport:
    """Parse a line that `swarm_runner` sent. An empty `line` is the end of the connection."""
    match line.split():
        case [b"error", error_number]:
            return RunnerReport(launch_errno=int(error_number))
        case [b"final", exit_status]:
            return RunnerReport(int(exit_status))
        case [b"exited", exit_status]:
            return RunnerReport(int(exit_status), is_reusable=True)
        case _:
            return RunnerReport()


class RunnerConnection:
    """The scheduler's end of the socket to one runner process."""

    def __init__(self, connection: socket, process_marker: str) -> None:
        self.process_marker = process_marker
        self._socket = connection
        self._report_handler: Callable[[RunnerReport], None] | None = None
        connection.setblocking(False)
        pid_line = nb_read(connection.fileno(), 32)
        if not pid_line:
            connection.close()
            raise OSError(errno.EAGAIN, "cannot fork a runner process")
        self.pid = int(pid_line)
        self._watcher = gevent.get_hub().loop.io(connection.fileno(), 1)
        self._watcher.start(self._read_report)

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def set_report_handler(self, handler: Callable[[RunnerReport], None] | None) -> None:
        """Pass reports to `handler`. With None, a report closes the connection."""
        self._report_handler = handler

    def send_request(self, payload: bytes) -> None:
        """Send `payload` with a length prefix. A killed runner is reported by EOF, not raised."""
        remaining = len(payload).to_bytes(4, "big") + payload
        with suppress(OSError):
            while remaining and self.is_open:
                remaining = remaining[nb_write(self._socket.fileno(), remaining) :]

    def close(self) -> None:
        if self.is_open:
            self._watcher.close()
            self._socket.close()

    def _read_report(self) -> None:
        try:
            line = self._socket.recv(64)
        except BlockingIOError:
            return
        except OSError:
            line = b""
        if self._report_handler:
            self._report_handler(parse_runner_report(line))
        else:
            self.close()


def _format_local_handle(pid: int | None, hop_directory: str) -> str:
    return f"local-{pid}-{format_short_id(os.path.basename(hop_directory))}"


class LocalSession(TerminalSession):
    """A local hop that this scheduler started."""

    can_sync = True

    def __init__(
        self, hop_directory: str, runner: RunnerConnection, terminal: LocalTerminal
    ) -> None:
        address = TerminalAddress(pid=runner.pid, process_marker=runner.process_marker)
        super().__init__(hop_directory, address)
        self._handle = _format_local_handle(runner.pid, hop_directory)
        self._runner = runner
        self._terminal = terminal
        self._exit_status: int | None = None
        self._is_exit_recorded = False
        self._is_launched = False
        self._was_signalled = False
        runner.set_report_handler(self._handle_report)

    @property
    def handle(self) -> str:
        return self._handle

    def launch(self, launch: LaunchSpec) -> None:
        env = {**self._terminal.inherited.env, **launch.env, "PWD": launch.cwd}
        inputs = (launch.hop_directory, launch.stdin, launch.input_version, launch.unsynced_path)
        request = (launch.argv, env, launch.cwd, *inputs)
        self._track_descendants(self._runner.pid)
        self._is_launched = True
        self._runner.send_request(marshal.dumps(request))

    def get_exit_status(self) -> int | None:
        """Prefer the runner's report, which arrives even if the disk is too full to record it.

        Return None if the recorded status was deleted since, because the output was deleted too.
        """
        if self._is_exit_recorded and not os.path.exists(f"{self.hop_directory}/exit"):
            return None
        return super().get_exit_status() if self._exit_status is None else self._exit_status

    def terminate(self, grace_s: float) -> None:
        if grace_s:
            self._signal_group(signal.SIGTERM)
            self.exited.wait(grace_s)
        if self._is_launched and not self.exited.is_set():
            self._was_signalled = True
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._runner.pid, signal.SIGALRM)
            self.exited.wait(_RUNNER_KILL_TIMEOUT_S)
        while not self.exited.is_set():  # between two hops, a runner is briefly outside its group
            self._signal_group(signal.SIGKILL)
            self.exited.wait(_KILL_RETRY_INTERVAL_S)

    def _signal_group(self, signal_number: int) -> None:
        if not self.exited.is_set():
            self._was_signalled = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._runner.pid, signal_number)

    def _handle_report(self, report: RunnerReport) -> None:
        if report.launch_errno is not None:
            if not (self._was_signalled and report.launch_errno == errno.ECANCELED):
                self.launch_error = os.strerror(report.launch_errno)
        elif report.exit_status is not None:
            self._exit_status = report.exit_status
            self._is_exit_recorded = report.is_reusable
        else:  # the runner was killed, and its agent must not continue unmonitored
            self._signal_group(signal.SIGKILL)
        if report.is_reusable and not self._was_signalled:
            self._terminal.release_runner(self._runner)
        else:
            self._runner.close()
        self.exited.set()


class AdoptedSession(TerminalSession):
    """A local hop of an earlier scheduler. Its runner, `process`, exits when the agent does."""

    def __init__(
        self, hop_directory: str, address: TerminalAddress, process: Process | None
    ) -> None:
        super().__init__(hop_directory, address)
        self._process = process
        if process:
            self.exited = process.exited
            self._track_descendants(process.pid)
        else:
            self.exited.set()

    @property
    def handle(self) -> str:
        return _format_local_handle(self.address.pid, self.hop_directory)

    def terminate(self, grace_s: float) -> None:
        if self._process is None:
            return
        if grace_s:
            self._process.send_signal(signal.SIGTERM)
            self.exited.wait(grace_s)
        if not self.exited.is_set():
            with suppress(ProcessLookupError, PermissionError):  # the runner also kills orphans
                os.kill(self._process.pid, signal.SIGALRM)
            self.exited.wait(_RUNNER_KILL_TIMEOUT_S)
        self._process.terminate(0)


class ForkServer(NamedTuple):
    """The process that forks runners, and the socket on which it receives their connections."""

    process: Process
    control_socket: socket
    process_marker: str


class LocalTerminal(Terminal):
    """Runs each hop as a child of a runner process (`swarm_runner`), and reuses idle runners."""

    def __init__(self, context: TerminalContext) -> None:
        super().__init__(context)
        self._idle_runners: list[RunnerConnection] = []
        self._fork_server: ForkServer | None = None
        self._idle_timer = gevent.get_hub().loop.timer(
            _RUNNER_IDLE_TIMEOUT_S, _RUNNER_IDLE_TIMEOUT_S
        )

    def reserve(self, task: Task, terminal_args: Sequence[str]) -> TerminalSession:
        hop_directory = self.root.get_hop_directory(task.task_id)
        return LocalSession(hop_directory, self._acquire_runner(), self)

    def recover(self, task: Task, address: TerminalAddress) -> TerminalSession:
        hop_directory = self.root.get_hop_directory(task.task_id)
        # Once the exit is recorded, the runner may be running another hop.
        has_exited = read_exit_status(hop_directory) is not None
        was_pruned = task.has_ended and not os.path.isdir(hop_directory)
        if has_exited or was_pruned or address.pid is None:
            return AdoptedSession(hop_directory, address, None)
        process = adopt_process(address.pid, address.process_marker)
        return AdoptedSession(hop_directory, address, process)

    def release_runner(self, runner: RunnerConnection) -> None:
        """Return `runner`, whose hop has exited, to the idle pool."""
        runner.set_report_handler(None)
        self._idle_runners.append(runner)
        if len(self._idle_runners) > _MAX_IDLE_RUNNERS:
            self._idle_runners.pop(0).close()
        self._restart_idle_timer()

    def close(self) -> None:
        """Disconnect the idle runners and the fork server, each of which exits at EOF."""
        self._idle_timer.stop()
        while self._idle_runners:
            self._idle_runners.pop().close()
        if self._fork_server:
            self._fork_server.control_socket.close()
            self._fork_server = None

    def _restart_idle_timer(self) -> None:
        self._idle_timer.again(self.close)  # `start` would resume with the remaining time

    def _acquire_runner(self) -> RunnerConnection:
        self._restart_idle_timer()
        while self._idle_runners:
            runner = self._idle_runners.pop()
            if runner.is_open:
                return runner
        return self._fork_runner()

    def _fork_runner(self) -> RunnerConnection:
        if self._fork_server is None or self._fork_server.process.exited.is_set():
            self.close()
            self._restart_idle_timer()
            self._fork_server = self._start_fork_server()
        scheduler_end, runner_end = socketpair()
        with runner_end:
            try:
                send_fds(self._fork_server.control_socket, [b"k"], [runner_end.fileno()])
            except OSError:
                scheduler_end.close()
                raise
        return RunnerConnection(scheduler_end, self._fork_server.process_marker)

    def _start_fork_server(self) -> ForkServer:
        process_marker = generate_process_marker()
        argv = [
            sys.executable,
            "-ISB",
            locate_package_file("swarm_runner.py"),
            str(self.inherited.umask),
            str(self.inherited.open_file_limit),
            process_marker,
            *build_python_command("swarm_process"),
        ]
        scheduler_end, server_end = socketpair()
        with server_end, scheduler_end:
            process = spawn_process(argv, self.inherited.env, (server_end.fileno(), None, None))
            return ForkServer(process, scheduler_end.dup(), process_marker)
