"""One hop: start or adopt its agent, monitor it, and record its outcome.

Other code ends a hop by ending its task in the ledger. The hop observes that and cleans up.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from glob import glob
from typing import TYPE_CHECKING, NamedTuple

import gevent
import psutil
from gevent.event import Event

from swarm_agents import Agent, get_agent
from swarm_config import LimitsConfig, Settings
from swarm_continuation import (
    MAX_CRASH_COUNT,
    USER_SENDER,
    Continuation,
    list_agent_choices,
    list_notes,
)
from swarm_errors import (
    StorageError,
    SwarmError,
    UnavailableError,
    convert_storage_errors,
    describe_internal_error,
    log,
)
from swarm_events import EventBus
from swarm_output import OutputSummary, determine_outcome, get_last_activity_time
from swarm_paths import FileId, Root, get_file_id, read_file
from swarm_process import InheritedEnvironment, LaunchSpec, Sweeper, has_never_started
from swarm_prompt import LaunchOverrides, prepare_launch
from swarm_proto import ControlMessage, Message, format_control, format_message
from swarm_store import TaskStore
from swarm_streams import EventKind, create_parser
from swarm_task import (
    CANCELLED,
    DONE,
    EXITED_UNOBSERVED_REASON,
    MAX_HOP_ATTEMPTS,
    PENDING,
    RUNNING,
    AgentSession,
    AlertKind,
    FailureKind,
    Outcome,
    SuspensionKind,
    Task,
    TerminalAddress,
    make_failure,
)
from swarm_terminal import Terminal, TerminalSession
from swarm_text import format_short_id

if TYPE_CHECKING:
    from swarm_admission import Admission, Allowance, HoldRegistry
    from swarm_workspaces import ActiveWorkspace, WorkspaceRegistry

EXIT_GRACE_PERIOD_S = 5.0  # how long an agent may run after its task has ended
_LAST_CALL_TIMEOUT_S = 120.0  # the same for a model call, whose usage would otherwise be lost
_LAST_CALL_MIN_S = 1.0  # usage that appears sooner may be that of the call that ended the task
_USAGE_POLL_INTERVAL_S = 0.25
_LIMITED_USAGE_POLL_INTERVAL_S = 0.025  # under a token or cost limit, with no hook
_MAX_DEADLINE_DELAY_S = 10.0
_CRASH_EXIT_STATUSES = [128 + number for number in (signal.SIGHUP, signal.SIGKILL, signal.SIGTERM)]
TERMINATION_GRACE_PERIOD_S = 2.0  # between SIGTERM and SIGKILL
ACKNOWLEDGEMENT_TIMEOUT_S = 5.0
_SYNC_TIMEOUT_S = 10.0
_MAX_FALSE_STARTS = 3
_CLOCK_TICK_S = 0.5
_MAX_CLOCK_STEP_S = 1.0  # a longer gap means that the machine slept or the process was stopped
_CHECKS_PER_IDLE_TIMEOUT = 10
_MIN_CHECK_DELAY_S = 0.02
_DELIVERY_RETRY_INTERVAL_S = 0.1
_OUTPUT_PATTERNS = ("std*", "*.jsonl", "*.log", "step_*", "partial.json", "session/*")
_NO_OUTPUT = OutputSummary("", "")  # only a preset's summary is refreshed, so this one stays empty


class UptimeClock:
    """Measures timeouts in the time during which a scheduler was running and not suspended.

    `uptime_s` is the reading that the previous scheduler stored.
    """

    def __init__(self, uptime_s: float) -> None:
        self._uptime_s = uptime_s
        self._read_at = time.monotonic()
        self._user_count = 0
        self._timer = gevent.get_hub().loop.timer(_CLOCK_TICK_S, _CLOCK_TICK_S)

    @property
    def is_needed(self) -> bool:
        return self._user_count > 0

    def now(self) -> float:
        monotonic_now = time.monotonic()
        self._uptime_s += min(monotonic_now - self._read_at, _MAX_CLOCK_STEP_S)
        self._read_at = monotonic_now
        return self._uptime_s

    @contextmanager
    def keep_running(self) -> Iterator[None]:
        """Tick for the duration of the block. Otherwise an idle scheduler does not wake up."""
        self._user_count += 1
        if self._user_count == 1:
            self._timer.start(self.now)
        try:
            yield
        finally:
            self._user_count -= 1
            if self._user_count == 0:
                self._timer.stop()


class HopTimeouts:
    """A running hop's `timeout_s` and `silence_s`. Times are readings of the `UptimeClock`."""

    def __init__(
        self, limits: LimitsConfig, hop_directory: str, started_at: float, now: float
    ) -> None:
        self._timeout_s = limits.timeout_s or math.inf
        self._idle_timeout_s = limits.silence_s or math.inf
        self._hop_directory = hop_directory
        self._started_at = min(started_at, now)
        self._active_at = now
        self._output_mtime: float | None = None

    def find_exceeded_limit(self, task: Task, now: float) -> Outcome | None:
        """Return the failure for a timeout that has expired, or None."""
        if now - self._started_at >= self._timeout_s:
            key = "timeout_s" if task.job else "limits.timeout_s"
            return make_failure(f"{key} ({self._timeout_s:g} s)", FailureKind.TIMED_OUT)
        if self._idle_timeout_s == math.inf:
            return None
        output_mtime = get_last_activity_time(task.agent, self._hop_directory)
        if output_mtime != self._output_mtime:
            self._output_mtime = output_mtime
            self._active_at = now
        elif now - self._active_at >= self._idle_timeout_s:
            return make_failure(
                f"the agent produced no output for limits.silence_s ({self._idle_timeout_s:g} s)"
            )
        return None

    def get_next_check_delay(self, now: float) -> float:
        remaining_s = self._started_at + self._timeout_s - now
        return min(remaining_s, self._idle_timeout_s / _CHECKS_PER_IDLE_TIMEOUT)


class ChannelSession:
    """Delivers a task to an agent through its workspace's channel, and recycles the agent.

    An external agent is one that the scheduler did not start.
    """

    def __init__(
        self,
        active: ActiveWorkspace,
        store: TaskStore,
        get_task: Callable[[], Task],
        *,
        is_external: bool,
    ) -> None:
        self.channel = active.channel
        self.is_external = is_external
        self.acknowledged = Event()
        self._idle_agents = active.idle_agents
        self._store = store
        self._get_task = get_task
        self._has_seen_ready = False
        # Otherwise the delivery is repeated after a restart of the scheduler.
        self._is_delivery_durable = active.channel.is_broadcast or is_external
        task = get_task()
        # The hop's directory may be deleted before the agent is ready.
        prompt = read_file(f"{store.root.get_hop_directory(task.task_id)}/prompt.md")
        self._prompt = prompt or store.ledger.get_payload(task.task_id)
        address = task.terminal_address
        self._is_delivered = (
            address is not None
            and address.is_delivered
            and (self._is_delivery_durable or address.is_from_rust)
        )

    @property
    def ready_handle(self) -> str | None:
        """The handle with which the agent signalled ready."""
        address = self._get_task().terminal_address
        return address.ready_handle if address else None

    def register_agent(self, handle: str) -> None:
        task = self._get_task()
        if task.terminal_address and self.ready_handle != handle:
            address = replace(task.terminal_address, ready_handle=handle)
            if self.is_external:
                address = replace(address, handle=handle)
            self._store.update_terminal_address(task, address)

    def deliver_early(self, handle: str) -> None:
        """Deliver before the launch on a broadcast channel, or the agent would take an older task."""
        if self.channel.is_broadcast and not self.is_external:
            while not self._try_deliver(handle):
                gevent.sleep(_DELIVERY_RETRY_INTERVAL_S)

    def deliver_task(self) -> float:
        """Deliver to the agent if it is ready. Return the delay before the next call, or infinity."""
        if self.is_external and self.ready_handle is None and self._idle_agents:
            handle = next(iter(self._idle_agents))
            del self._idle_agents[handle]
            self._store.events.retry_on_storage_error(partial(self.register_agent, handle))
        ready_handle = self.ready_handle
        if ready_handle is None:
            return math.inf
        if not self._has_seen_ready and self.channel.needs_redelivery and not self.is_external:
            self._is_delivered = False
        self._has_seen_ready = True
        return math.inf if self._try_deliver(ready_handle) else _DELIVERY_RETRY_INTERVAL_S

    def _try_deliver(self, handle: str) -> bool:
        """Return False while the channel is unavailable."""
        task = self._get_task()
        if self._is_delivered or task.has_ended:
            return True
        header = (task.task_id, task.from_ws, task.transfer_send_to, task.attempt)
        message = Message(*header, self._prompt, delivery=True)
        try:
            self.channel.send_to_agent(
                handle, format_message(message), is_external=self.is_external
            )
        except UnavailableError:
            return False
        self._is_delivered = True
        if self._is_delivery_durable:
            self._store.events.retry_on_storage_error(self._record_delivery)
        return True

    def _record_delivery(self) -> None:
        task = self._get_task()
        if task.terminal_address:
            address = replace(task.terminal_address, is_delivered=True)
            self._store.update_terminal_address(task, address)

    def recycle_agent(self, interrupts: list[Event]) -> None:
        """Tell the agent that its task has ended, and wait for that or for one of `interrupts`."""
        task = self._get_task()
        handle = self.ready_handle
        events = [self.acknowledged, *interrupts]
        if handle is None or handle.startswith("stub-") or any(event.is_set() for event in events):
            return
        reason = "cancel" if task.state == CANCELLED else task.ledger_state
        line = format_control(ControlMessage(task.task_id, reason))
        with suppress(UnavailableError), gevent.Timeout(ACKNOWLEDGEMENT_TIMEOUT_S, False):
            self.channel.send_to_agent(handle, line, is_external=self.is_external)
            gevent.wait(events, count=1)

    def close(self) -> None:
        if self.ready_handle is not None:
            self.channel.forget_agent(self.ready_handle)


class ExitDecision(Enum):
    FINISH = auto()
    RESTART = auto()  # requeue the task, and start its agent again at once
    SUSPEND = auto()  # requeue the task; a later hop continues it


class HopExtension:
    """The points at which a feature takes part in a hop. These defaults change nothing."""

    @property
    def blocks_children(self) -> bool:
        """Whether the tasks that the hop sends wait until it has ended."""
        return False

    @property
    def is_deciding(self) -> bool:
        """Whether the agent's result is being evaluated."""
        return False

    @property
    def excluded_seconds(self) -> float:
        """The time that counts toward no timeout of the hop."""
        return 0

    def resume(self) -> None:
        """Continue the work that an earlier scheduler began for a running task."""

    def prepare_launch(self, overrides: LaunchOverrides) -> None:
        """Change `overrides` before each start of the agent."""

    def intercept_result(self, outcome: Outcome, request_id: str) -> bool:
        """Return True if the extension, not `outcome`, decides when the task is done."""
        return False

    def handle_exit(self, outcome: Outcome | None, *, can_restart: bool) -> ExitDecision:
        """Decide what follows the agent's exit. `outcome` is None if no exit was recorded."""
        return ExitDecision.FINISH

    def record_decision(self, decision: ExitDecision) -> None:
        """Take part in the transaction that applies `decision`."""

    def release_resources(self) -> None:
        """Clean up, after the hop's last process has ended."""


type ExtensionFactory = Callable[[Hop], HopExtension | None]


@dataclass(frozen=True, kw_only=True)
class HopContext:
    """What all hops of one scheduler use."""

    root: Root
    settings: Settings
    inherited: InheritedEnvironment
    store: TaskStore
    events: EventBus
    clock: UptimeClock
    sweeper: Sweeper
    workspaces: WorkspaceRegistry
    get_terminal: Callable[[str], Terminal]
    drain_spool: Callable[[], None]


class _Stop(NamedTuple):
    """Why a launch did not end its task."""

    cause: SuspensionKind | None
    resume_failure: str = ""  # the agent could not load its session, and starts from scratch


class HopPolicy(NamedTuple):
    """The parts of the scheduler that may stop a running hop, or that it must inform."""

    admission: Admission
    holds: HoldRegistry
    release_worker: Callable[[Task], None]


class Checkpoint:
    """Lets the scheduler check its limits between an agent's tool call and its next model call.

    If the FIFO `checkpoint` exists, the agent's hook creates `checkpoint.wait`, writes to the FIFO,
    and waits until either file is deleted. The FIFO outlives the scheduler, so that the agent spends
    nothing until the next one adopts it. A write on another host does not arrive, and is polled for.
    """

    def __init__(self, hop_directory: str, on_request: Callable[[], object]) -> None:
        self.has_hook = False  # the agent has written to the FIFO
        self._hop_directory = hop_directory
        self._on_request = on_request
        path = f"{hop_directory}/checkpoint"
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        self._watcher = gevent.get_hub().loop.io(self._fd, 1)
        self._watcher.start(self._read_request)

    def _read_request(self) -> None:
        with suppress(BlockingIOError):
            if not os.read(self._fd, 2**12):  # it was replaced by a regular file
                self._watcher.stop()
        self.has_hook = True
        self._on_request()

    def is_agent_waiting(self) -> bool:
        """Unlike `stat`, listing the directory revalidates a network file system's cache."""
        try:
            return "checkpoint.wait" in os.listdir(self._hop_directory)
        except OSError:
            return False

    def release_agent(self) -> None:
        with suppress(OSError):
            os.unlink(f"{self._hop_directory}/checkpoint.wait")

    def close(self) -> None:
        self._watcher.close()
        os.close(self._fd)

    @staticmethod
    def remove_files(hop_directory: str) -> None:
        for name in ("checkpoint", "checkpoint.wait"):
            with suppress(OSError):
                os.unlink(f"{hop_directory}/{name}")


class Hop:
    """`active_workspace` is None for an adopted hop whose workspace was removed."""

    def __init__(
        self,
        task: Task,
        active_workspace: ActiveWorkspace | None,
        context: HopContext,
        policy: HopPolicy,
        extension_factories: Sequence[ExtensionFactory],
    ) -> None:
        self.task = task
        self._continuation = Continuation(context.store, task)
        self._policy = policy
        self._budgets = policy.admission.budgets
        self._fallback_from = ""
        self.active_workspace = active_workspace and self._choose_agent(active_workspace)
        self.inactive_since: float | None = None  # set if the agent died while no scheduler ran
        self.terminal_session: TerminalSession | None = None
        self.channel_session: ChannelSession | None = None
        self.wakeup = Event()
        self.finished = Event()
        self.deferral_reason: str | None = None  # why the task cannot start for now
        self._context = context
        self._store = context.store
        self._retry = context.events.retry_on_storage_error
        self._directory = context.root.get_hop_directory(task.task_id)
        self._termination_requested = Event()
        self._kill_requested = Event()
        self._launch_failure: str | None = None  # why the agent never received the task
        self._has_unstored_address = False
        self._exited_before_adoption = False
        self._first_started_at: float | None = None  # set once the agent is restarted
        self._suspension: SuspensionKind | None = None
        self._was_interrupted = False  # the agent was terminated for `_suspension`
        self._checkpoint: Checkpoint | None = None
        self._allowance: Allowance | None = None  # None if it must be read again
        self._directory_id: FileId | None = None  # at the launch or the adoption
        self._extensions = [
            extension for create in extension_factories if (extension := create(self))
        ]
        self._adopted_address = task.terminal_address if task.state != PENDING else None
        self._output = _NO_OUTPUT
        if self._adopted_address:
            self._adopt(self._adopted_address)

    def _choose_agent(self, active: ActiveWorkspace) -> ActiveWorkspace:
        """Return `active`, or its copy for the fallback agent that runs this hop."""
        task = self.task
        if task.job or not active.workspace.config.fallback:
            return active
        if task.state == PENDING:
            session = self._continuation.session
            is_resumable = session and self._continuation.record.is_resumable
            preferred_name = session.agent if session and is_resumable else ""
            chosen = self._policy.holds.choose_agent(active, preferred_name)
        else:
            choices = list_agent_choices(active)
            if self._continuation.get_history().fallback_from:
                del choices[0]
            chosen = next((choice for choice in choices if choice.agent.name == task.agent), active)
        if chosen is not active:
            self._fallback_from = active.get_provider("")
        return chosen

    @property
    def _agent(self) -> Agent:
        if self.task.state == PENDING and self.active_workspace:
            return self.active_workspace.agent
        return get_agent(self.task.agent)

    # Called from other greenlets

    @property
    def blocks_children(self) -> bool:
        return any(extension.blocks_children for extension in self._extensions)

    @property
    def is_deciding(self) -> bool:
        return any(extension.is_deciding for extension in self._extensions)

    @property
    def uses_model(self) -> bool:
        return self._agent.uses_model

    @property
    def can_resume(self) -> bool:
        """Whether the agent keeps a session that a later launch can continue."""
        return self._agent.can_resume and not self.task.has_ended

    def update_task(self, task: Task) -> None:
        """Replace `task` with its newly committed row."""
        self.task = task
        self.wakeup.set()

    def intercept_result(self, outcome: Outcome, request_id: str = "") -> bool:
        """Return True if an extension, not `outcome`, decides when the task is done."""
        return any(
            extension.intercept_result(outcome, request_id) for extension in self._extensions
        )

    def recheck_budgets(self) -> None:
        self._allowance = None
        self.wakeup.set()

    def suspend(self, cause: SuspensionKind) -> None:
        """Stop the agent and requeue the task, unless the agent finishes first."""
        is_external = self.channel_session is not None and self.channel_session.is_external
        session = self.terminal_session
        if cause is SuspensionKind.QUESTION and session and self._is_running(session):
            self._open_checkpoint()  # before `ask` returns, so that no model call follows it
        if cause is SuspensionKind.QUESTION or not (self._suspension or is_external):
            self._suspension = cause
            self.wakeup.set()
        if cause is SuspensionKind.SHUTDOWN:
            self._termination_requested.set()

    def request_termination(self, *, force: bool = False) -> None:
        """Skip the grace period after the task's end; with `force`, SIGTERM too."""
        self._termination_requested.set()
        if force or self.task.job:
            self._kill_requested.set()

    def report_launch_failure(self, cause: str) -> None:
        """Report that the agent exited without receiving its task."""
        self._launch_failure = cause
        self.wakeup.set()

    def matches_handle(self, handle: str) -> bool:
        """Return whether the agent that reports `handle` is this hop's."""
        if self.terminal_session is None:
            return False
        if channel_session := self.channel_session:
            if self.task.has_ended and channel_session.is_external:
                return False
            if handle == channel_session.ready_handle:
                return True
        return self.terminal_session.matches_handle(handle)

    def register_agent(self, handle: str) -> None:
        """Handle a ready signal. An argv agent may use the channel too; a headless preset may not."""
        if self.channel_session is None and get_agent(self.task.agent).may_use_channel:
            self._open_channel_session(is_external=False)
        if self.channel_session:
            self.channel_session.register_agent(handle)

    # For extensions

    @property
    def continues_task_id(self) -> str | None:
        """The attempt that met a hold, and whose sandbox and session this task takes over."""
        return self._continuation.previous_task_id

    @property
    def resumes_session(self) -> bool:
        """Whether the next launch, or the one that is running, continues the agent's conversation."""
        return self._continuation.can_resume(self._agent)

    def end_task(self, outcome: Outcome) -> None:
        """Record `outcome`, unless the task has ended."""
        self._retry(partial(self._end_unless_ended, outcome))

    def _end_unless_ended(self, outcome: Outcome) -> None:
        if not self.task.has_ended:
            self._store.end_task(self.task, outcome)

    def run_interruptibly(self, function: Callable[[], object]) -> None:
        """Call `function`, but raise `InterruptedError` at once on a cancel or a stop."""

        def capture_error() -> Exception | None:
            try:
                function()
            except Exception as error:
                return error
            return None

        had_ended = self.task.has_ended
        runner = gevent.spawn(capture_error)
        runner.rawlink(self._wake)
        self._termination_requested.rawlink(self._wake)
        try:
            while not (
                runner.dead
                or self.task.has_ended != had_ended
                or self._termination_requested.is_set()
            ):
                self.wakeup.clear()
                self.wakeup.wait()
        finally:
            runner.kill()
        if error := runner.get():
            raise error if isinstance(error, Exception) else InterruptedError

    def redact_output(self) -> None:
        """Redact secrets in the hop's output files, before they are parsed, truncated or shown."""
        redactor = self._store.redactor
        if not redactor:
            return
        for pattern in _OUTPUT_PATTERNS:
            for name in glob(pattern, root_dir=self._directory):
                if os.path.isfile(f"{self._directory}/{name}"):
                    for _ in redactor.redact_file(f"{self._directory}/{name}"):
                        gevent.sleep(0)

    def _wake(self, _: object) -> None:
        self.wakeup.set()

    # The lifecycle

    def run(self) -> Iterator[float]:
        """Run the hop until its task has ended or is pending again, and release its resources.

        While the agent runs, this yields a delay. Continue it after that delay, or when `wakeup` is
        set, in any greenlet. So a quiet hop needs no greenlet, which would occupy over 16 KB.
        """
        try:
            yield from self._run_lifecycle()
        except Exception as error:  # an internal error fails one hop, not the scheduler
            log.exception("the hop %s raised an internal error", self.task.task_id)
            self.end_task(make_failure(describe_internal_error(error)))
            if self.terminal_session:
                self.terminal_session.terminate(0)
                self.terminal_session.close()
        for extension in self._extensions:
            try:
                extension.release_resources()
            except Exception:
                log.exception("cannot release the resources of the hop %s", self.task.task_id)

    def _run_lifecycle(self) -> Iterator[float]:
        if self.task.state == RUNNING:
            for extension in self._extensions:
                extension.resume()
        while (yield from self._run_agent()) is ExitDecision.RESTART and self.task.state == PENDING:
            self.terminal_session = None
            self.channel_session = None
            self._adopted_address = None
            self._exited_before_adoption = False
            self._suspension = None
            self._was_interrupted = False
            self.inactive_since = None
            if self.active_workspace is None or not self._may_restart(self.active_workspace):
                return

    def _may_restart(self, active: ActiveWorkspace) -> bool:
        """If not, the task stays pending, and the scheduler admits it later."""
        if self._policy.holds.is_held(active.get_provider(self.task.job)):
            return False
        return not self._retry(partial(self._budgets.enforce_limits, self))

    def _run_agent(self) -> Generator[float, None, ExitDecision]:
        if self.task.state == PENDING and self.active_workspace:
            self._start(self.active_workspace)
        session = self.terminal_session
        if session is None:
            return ExitDecision.FINISH
        session.exited.rawlink(self._wake)
        session.on_change(self._handle_address_change)
        self._wait_for_allocation(session)
        try:
            yield from self._monitor(session)
            self._stop_agent(session)
        finally:
            self._close_checkpoint()
        if self.uses_model:
            Checkpoint.remove_files(self._directory)
        self._collect_output(session)
        decision = self._handle_exit(session)
        session.close()
        return decision

    # Starting and adopting

    def _open_channel_session(self, *, is_external: bool) -> None:
        if self.active_workspace:
            self.channel_session = ChannelSession(
                self.active_workspace, self._store, lambda: self.task, is_external=is_external
            )

    def _start(self, active: ActiveWorkspace) -> None:
        context = self._context
        try:
            overrides = LaunchOverrides()
            for extension in self._extensions:
                extension.prepare_launch(overrides)
            allowance = self._budgets.get_allowance(self.task.family)
            max_cost_usd = allowance.cost_usd if allowance.cost_usd < math.inf else None
            launch, agent_session = prepare_launch(
                context, self.task, active, overrides, self._continuation, max_cost_usd
            )
            self._directory_id = get_file_id(self._directory)
            terminal = context.get_terminal(active.terminal_name)
            session = terminal.reserve(self.task, active.workspace.config.terminal_args)
        except InterruptedError:
            return
        except (OSError, StorageError, UnavailableError) as error:
            self.deferral_reason = str(error)
            return
        except SwarmError as error:
            self.end_task(make_failure(str(error)))
            return
        # A stop or a limit came after the dispatch.
        if self._termination_requested.is_set() or self._suspension:
            session.terminate(0)
            return
        self.terminal_session = session
        if active.uses_channel:
            self._open_channel_session(is_external=not terminal.starts_agent)
        self._retry(partial(self._record_start, active, session, agent_session))
        # The start is synced before the agent gets the task, so that a power loss cannot repeat it.
        # A delivery and the marks of notes precede the launch, so they cannot wait for a later sync.
        if session.can_sync and not (self.channel_session or self._continuation.has_new_notes):
            launch = launch._replace(unsynced_path=self._store.ledger.unsynced_path)
        else:
            self._retry(self._store.ledger.sync)
        self._continuation.mark_notes_delivered()
        self._output = self._create_output_summary(agent_session)
        self._allowance = allowance
        if allowance.limits_usage:
            self._open_checkpoint()
        if self.channel_session:
            self.channel_session.deliver_early(session.handle)
        if self.task.has_ended:
            session.terminate(0)
        else:
            self._launch(session, launch)

    def _record_start(
        self, active: ActiveWorkspace, session: TerminalSession, agent_session: AgentSession | None
    ) -> None:
        if self.task.has_ended:
            return
        uptime_s = self._context.clock.now()
        address = replace(session.address, kind=active.terminal_name, started_uptime_s=uptime_s)
        with self._store.ledger.transaction():
            self._budgets.start_clocks(self.task.family)
            self._continuation.record_launch(self.task, active.agent, agent_session)
            if active.workspace.config.fallback:
                self._continuation.update_history(fallback_from=self._fallback_from)
            self._store.start_task(
                self.task, active.agent.name, address, session.handle, self._first_started_at
            )

    def _create_output_summary(self, agent_session: AgentSession | None) -> OutputSummary:
        if not self._agent.is_preset:
            return _NO_OUTPUT
        model = self.active_workspace.workspace.config.model if self.active_workspace else None
        redact = self._store.redactor.redact_text
        return OutputSummary(self.task.agent, self._directory, agent_session, model, redact=redact)

    def _open_checkpoint(self) -> None:
        if self._checkpoint is None and self.uses_model:
            try:
                self._checkpoint = Checkpoint(self._directory, self.wakeup.set)
            except OSError:  # polling still enforces the limit
                Checkpoint.remove_files(self._directory)

    def _close_checkpoint(self) -> None:
        if self._checkpoint:
            self._checkpoint.close()
            self._checkpoint = None

    def _launch(self, session: TerminalSession, launch: LaunchSpec) -> None:
        handle = session.handle
        launch.env["ONLYNE_TERMINAL_HANDLE"] = handle
        try:
            session.launch(launch)
        except (OSError, UnavailableError) as error:
            if session.withdraw():
                self.deferral_reason = str(error)
        except SwarmError as error:
            if session.withdraw():
                self.end_task(make_failure(str(error)))
        if not self.deferral_reason:
            self._context.events.hop_launched.emit(self.task)
        self._has_unstored_address = session.handle != handle
        self._store_address(session)

    def _adopt(self, address: TerminalAddress) -> None:
        self._directory_id = get_file_id(self._directory)
        terminal = self._context.get_terminal(address.kind)
        self.terminal_session = terminal.recover(self.task, address)
        self._exited_before_adoption = self.terminal_session.exited.is_set()
        self._output = self._create_output_summary(self._continuation.session)
        if self._exited_before_adoption:
            self.inactive_since = get_last_activity_time(self.task.agent, self._directory)
        if os.path.lexists(f"{self._directory}/checkpoint"):  # even if its limit was removed since
            self._open_checkpoint()
        if self.uses_model and not self._continuation.is_stored:  # it started with format 1
            self._retry(partial(self._continuation.record_earlier_spend, self.task))
        if self._policy.admission.has_open_question(self.task):
            self._suspension = SuspensionKind.QUESTION
        if (
            get_agent(self.task.agent).uses_channel
            or not terminal.starts_agent
            or address.ready_handle is not None
        ):
            self._open_channel_session(is_external=not terminal.starts_agent)

    def _handle_address_change(self) -> None:
        self._has_unstored_address = True
        self.wakeup.set()

    def _store_address(self, session: TerminalSession) -> None:
        def store() -> None:
            if address := self.task.terminal_address:
                self._store.update_terminal_address(self.task, session.merge_address(address))

        if self._has_unstored_address:
            self._has_unstored_address = False
            self._retry(store)

    # Monitoring

    def _is_running(self, session: TerminalSession) -> bool:
        """Return False once the task has ended, the process has exited, or the launch has failed."""
        has_ended = self.task.has_ended or session.exited.is_set()
        return not (has_ended or self._suspension or self._launch_failure or self.deferral_reason)

    def _wait_for_allocation(self, session: TerminalSession) -> None:
        """Wait in a cluster's queue. The hop's start time is when it leaves that queue."""
        if not self.task.is_queued:
            return
        while session.is_queued and self._is_running(session):
            self.wakeup.clear()
            self._store_address(session)
            self.wakeup.wait()
        if not session.is_queued:
            self._retry(partial(self._record_allocation, session))

    def _record_allocation(self, session: TerminalSession) -> None:
        if address := self.task.terminal_address:
            address = replace(address, started_uptime_s=self._context.clock.now())
            with self._store.ledger.transaction():
                started_at = self._first_started_at or time.time()
                task = self._store.update_task(self.task, started_at=started_at)
                self._store.update_terminal_address(task, session.merge_address(address))

    def _get_excluded_seconds(self) -> float:
        return sum(extension.excluded_seconds for extension in self._extensions)

    @property
    def _ready_timeout_s(self) -> float:
        active = self.active_workspace
        timeout_s = active.workspace.config.timeouts.dispatched_secs if active else None
        return timeout_s or self._context.settings.ready_timeout_s

    def _wait_for_sync(self, session: TerminalSession) -> Iterator[float]:
        """Wait until the agent has started, so that a slow disk counts toward no timeout."""
        deadline = time.monotonic() + _SYNC_TIMEOUT_S
        while self._is_running(session) and has_never_started(self._directory):
            if time.monotonic() > deadline:  # or the agent has deleted its `stderr`
                return
            self.wakeup.clear()
            yield _MIN_CHECK_DELAY_S

    def _monitor(self, session: TerminalSession) -> Iterator[float]:
        active = self.active_workspace
        limits = active.workspace.config.limits if active else LimitsConfig()
        if session.can_sync and (limits.timeout_s or limits.silence_s):
            yield from self._wait_for_sync(session)
        clock = self._context.clock
        now = clock.now()
        start_deadline = math.inf
        if self.channel_session or session.needs_start_timeout:
            start_deadline = now + self._ready_timeout_s
        started_at = now
        address = self.task.terminal_address
        if self._adopted_address and address and address.started_uptime_s is not None:
            started_at = address.started_uptime_s
        timeouts = HopTimeouts(limits, self._directory, started_at, now)
        has_deadline = min(start_deadline, timeouts.get_next_check_delay(now)) < math.inf
        with clock.keep_running() if has_deadline else nullcontext():
            yield from self._enforce_deadlines(session, timeouts, start_deadline)

    def _enforce_deadlines(
        self, session: TerminalSession, timeouts: HopTimeouts, start_deadline: float
    ) -> Iterator[float]:
        initial_excluded_s = self._get_excluded_seconds()
        while self._is_running(session):
            self.wakeup.clear()
            delay_s = self.channel_session.deliver_task() if self.channel_session else math.inf
            delay_s = min(delay_s, self._enforce_budgets())
            now = self._context.clock.now()
            agent_now = now - (self._get_excluded_seconds() - initial_excluded_s)
            if failure := timeouts.find_exceeded_limit(self.task, agent_now):
                self.end_task(failure)
                self.request_termination()
            elif now >= start_deadline:
                self._handle_start_timeout(session)
                start_deadline = math.inf
            else:
                check_delay_s = max(timeouts.get_next_check_delay(agent_now), _MIN_CHECK_DELAY_S)
                yield min(delay_s, start_deadline - now, check_delay_s)

    def _enforce_budgets(self) -> float:
        """Store new usage, and suspend the hop at a limit. Return the delay until the next check."""
        checkpoint = self._checkpoint
        is_agent_waiting = checkpoint is not None and checkpoint.is_agent_waiting()
        has_new_usage = self.uses_model and self._update_usage()
        if self._allowance is None or time.time() >= self._allowance.deadline:
            self._allowance = self._retry(partial(self._budgets.get_allowance, self.task.family))
        allowance = self._allowance
        remaining_s = allowance.deadline - time.time()
        if has_new_usage or remaining_s <= 0 or allowance.cost_usd <= 0:
            self._retry(partial(self._budgets.enforce_limits, self))
        if checkpoint and is_agent_waiting and not self._suspension:
            checkpoint.release_agent()
        # A wall clock also advances while the machine sleeps, which a timer does not.
        delay_s = max(min(remaining_s, _MAX_DEADLINE_DELAY_S), _MIN_CHECK_DELAY_S)
        if not self.uses_model:
            return delay_s if remaining_s < math.inf else math.inf
        if not allowance.limits_usage or (checkpoint and checkpoint.has_hook):
            return min(delay_s, _USAGE_POLL_INTERVAL_S)
        self._open_checkpoint()
        return min(delay_s, _LIMITED_USAGE_POLL_INTERVAL_S)

    def _update_usage(self) -> bool:
        """Read the agent's new output, and store its usage. Return whether that has changed."""
        if not self._retry_file_access(self._output.refresh):
            return False
        return self._retry(self._record_usage)

    def _record_usage(self) -> bool:
        task = self.task
        output = self._output
        active = self.active_workspace
        if output.quota and active:
            provider = active.get_provider(task.job)
            limits = active.workspace.config.limits
            if self._policy.holds.enforce_quota(provider, task, output.quota, limits):
                self.suspend(SuspensionKind.HOLD)
        changes: dict[str, object] = {}
        if output.denied_calls:
            calls = map(self._store.redactor.redact_text, output.denied_calls)
            denied = "\n".join(dict.fromkeys([*task.denied.splitlines(), *calls]))
            if denied != task.denied:
                changes["denied"] = denied
        spend = self._continuation.earlier_spend.add(output.spend)
        spend = spend._replace(unpriced=min(spend.unpriced, 1))  # the launches are one hop
        has_new_usage = bool(output.spend.tokens) and spend != task.spend
        if has_new_usage:
            changes["tokens"] = spend.tokens  # the ledger's totals follow updates of this column
            changes["cost_usd"] = spend.cost_usd
            changes["cost_estimated"] = int(spend.cost_estimated)
            changes["cost_partial"] = int(spend.cost_usd is not None and spend.unpriced > 0)
        if changes:
            self._store.update_task(task, **changes)
        return has_new_usage

    def _handle_start_timeout(self, session: TerminalSession) -> None:
        channel_session = self.channel_session
        if channel_session:
            self._retry_file_access(channel_session.channel.read_backlog)
        if channel_session and channel_session.is_external:
            cause = "no agent signalled ready; with the terminal none, start the agent yourself"
        elif session.withdraw():
            cause = "the terminal never ran the command; check that the terminal program works"
        else:
            cause = (
                "pi did not signal ready; check that it loads pi-onlyne 0.8, and shows no dialog"
            )
        if channel_session:
            has_failed = channel_session.ready_handle is None
        else:
            has_failed = has_never_started(self._directory) and session.withdraw()
        if has_failed:
            self._launch_failure = f"in {self._ready_timeout_s:g} s, {cause}"
            self._context.events.emit("task_stalled_ready_timeout", task_id=self.task.task_id)

    # Ending

    def _retry_file_access[T](self, function: Callable[[], T]) -> T:
        """Call `function`, which reads the hop's results, until it raises no transient `OSError`."""

        def call() -> T:
            with convert_storage_errors(transient_only=True):
                return function()

        return self._retry(call)

    def _stop_agent(self, session: TerminalSession) -> None:
        if self.task.has_ended and self.channel_session:
            self.channel_session.recycle_agent([session.exited, self._kill_requested])
        elif self.task.has_ended and self.task.state != CANCELLED:
            self._wait_for_exit(session)
        elif self._suspension and not self.task.has_ended:
            self._wait_for_final_exit(session)
        if not session.exited.is_set():
            self._was_interrupted = self._suspension is not None
            graceful_termination = gevent.spawn(session.terminate, TERMINATION_GRACE_PERIOD_S)
            events = [session.exited, self._kill_requested]
            gevent.wait(events, timeout=TERMINATION_GRACE_PERIOD_S, count=1)
            session.terminate(0)
            graceful_termination.get()
        session.terminate(0)

    def _wait_for_exit(self, session: TerminalSession) -> None:
        """Give the agent of an ended task time to exit, and to report its last model call."""
        events = [session.exited, self._termination_requested]
        if not self.uses_model:
            gevent.wait(events, timeout=EXIT_GRACE_PERIOD_S, count=1)
            return
        started_at = time.monotonic()
        timeout_s = _LAST_CALL_TIMEOUT_S
        has_worker = True
        while not gevent.wait(events, timeout=_LIMITED_USAGE_POLL_INTERVAL_S, count=1):
            tokens = self.task.tokens
            self._enforce_budgets()
            elapsed_s = time.monotonic() - started_at
            if self.task.tokens != tokens and elapsed_s > _LAST_CALL_MIN_S:
                timeout_s = min(timeout_s, elapsed_s + EXIT_GRACE_PERIOD_S)
            if elapsed_s > timeout_s or (self._suspension and not self._has_final_message):
                return
            if has_worker and elapsed_s > EXIT_GRACE_PERIOD_S:
                has_worker = False
                self._policy.release_worker(self.task)

    @property
    def _has_final_message(self) -> bool:
        event = self._output.final_event
        return event is not None and event.kind is EventKind.FINAL_MESSAGE

    def _wait_for_final_exit(self, session: TerminalSession) -> None:
        """Before a suspension, wait for an agent that is about to exit, or to reach its checkpoint."""
        events = [session.exited, self._termination_requested]
        if self._suspension is SuspensionKind.QUESTION and not self.uses_model:
            gevent.wait(events, timeout=EXIT_GRACE_PERIOD_S, count=1)
            return
        deadline = time.monotonic() + EXIT_GRACE_PERIOD_S
        while self._is_finishing() and time.monotonic() < deadline:
            if gevent.wait(events, timeout=_LIMITED_USAGE_POLL_INTERVAL_S, count=1):
                return
            self._update_usage()

    def _is_finishing(self) -> bool:
        """Return whether a suspended agent has yet to exit, or to record the call that asked."""
        if self._suspension is SuspensionKind.QUESTION:
            return self._checkpoint is not None and not self._checkpoint.is_agent_waiting()
        is_limited = self._suspension in (SuspensionKind.BUDGET, SuspensionKind.HOLD)
        return is_limited and self._has_final_message

    def _collect_output(self, session: TerminalSession) -> None:
        self._store_address(session)
        self._retry_file_access(self._drain_pending_messages)
        if self.channel_session:
            self.channel_session.close()
        self.redact_output()
        if self._agent.is_preset:
            self._retry_file_access(self._output.refresh)
            if self._retry(self._record_usage):
                self._retry(partial(self._budgets.enforce_limits, self))
            self._redact_fragments()
        self.deferral_reason = self.deferral_reason or session.launch_error
        if self._launch_failure:  # a later sweep would kill the next start
            self._context.sweeper.sweep({self.task.task_id})

    def _redact_fragments(self) -> None:
        """Call this after the last `refresh`, which must join either all fragments or all masks."""
        pattern = create_parser(self.task.agent).fragment_prefix_pattern
        if pattern and self._store.redactor:
            for _ in self._store.redactor.redact_fragments(f"{self._directory}/stdout", pattern):
                gevent.sleep(0)

    def _drain_pending_messages(self) -> None:
        """Apply what the agent sent, which takes precedence over its exit."""
        self._context.drain_spool()
        self._context.workspaces.fifos.drain(self.task.task_id)
        if self.active_workspace:
            self.active_workspace.channel.read_backlog()

    def _handle_exit(self, session: TerminalSession) -> ExitDecision:
        outcome = None
        if self.task.state == RUNNING:
            outcome = self._retry_file_access(partial(self._determine_outcome, session))
        stop = self._find_stop(session, outcome) if self.task.state == RUNNING else None
        decision = ExitDecision.FINISH
        if stop is None or self.is_deciding:
            for extension in self._extensions:
                requested = extension.handle_exit(
                    None if stop else outcome, can_restart=session.failure is None
                )
                if requested is ExitDecision.RESTART:
                    decision = requested
        if stop and self.task.state == RUNNING:
            self._context.sweeper.sweep({self.task.task_id})  # two agents must never overlap
            decision = ExitDecision.RESTART if stop.resume_failure else ExitDecision.SUSPEND
        self._retry(partial(self._record_exit, session, outcome, decision, stop))
        if self._is_directory_lost():
            short_id = format_short_id(self.task.task_id)
            message = f"the hop directory of {short_id} was deleted while it ran"
            self._context.events.raise_alert(AlertKind.HOP_DIRECTORY, short_id, message)
        return decision

    def _is_directory_lost(self) -> bool:
        address = self.task.terminal_address
        if address is None or address.is_from_rust:
            return False
        is_replaced = get_file_id(self._directory) != self._directory_id
        return is_replaced or not os.path.exists(f"{self._directory}/prompt.md")

    def _has_never_started(self) -> bool:
        """A power loss may have lost the evidence of a start before this boot."""
        if self._exited_before_adoption and (self.task.started_at or 0) < psutil.boot_time():
            return False
        return has_never_started(self._directory)

    def _find_stop(self, session: TerminalSession, outcome: Outcome | None) -> _Stop | None:
        """Return why the task continues in another launch, or None if `outcome` stands."""
        if self._suspension is SuspensionKind.QUESTION or self._was_interrupted:
            return _Stop(self._suspension)
        if self._launch_failure or self.deferral_reason or session.failure:
            return None
        if self._output.has_reached_cost_cap and self._output.spend.tokens:
            return _Stop(SuspensionKind.BUDGET)  # admission decides whether any is left
        if not self.can_resume or self._has_never_started() or (outcome and outcome.fault):
            return None
        if outcome and outcome.state == DONE:
            notes = list_notes(self._context.root, self.task.task_id)
            is_unread = any(note.sender == USER_SENDER and not note.is_delivered for note in notes)
            return _Stop(SuspensionKind.NOTE) if is_unread else None
        if self._suspension is SuspensionKind.SHUTDOWN:  # the agent got the signal too
            return _Stop(self._suspension)
        exit_status = session.get_exit_status()
        if exit_status is None or exit_status in _CRASH_EXIT_STATUSES:
            may_continue = self._continuation.record.crash_count < MAX_CRASH_COUNT
            return _Stop(SuspensionKind.CRASH) if may_continue else None
        agent_session = self._continuation.session
        is_resumed = agent_session is not None and agent_session.is_resumed
        if outcome and is_resumed and self._output.has_resume_failed(exit_status):
            return _Stop(None, resume_failure=outcome.reason)
        return None

    def _determine_outcome(self, session: TerminalSession) -> Outcome | None:
        """Return None unless the agent received its task and its exit was recorded."""
        if self._launch_failure or self.deferral_reason:
            return None
        if session.failure:
            return session.failure
        exit_status = session.get_exit_status()
        if exit_status is None:
            return None
        return determine_outcome(self.task.agent, self._directory, exit_status, self._output)

    def _record_exit(
        self,
        session: TerminalSession,
        outcome: Outcome | None,
        decision: ExitDecision,
        stop: _Stop | None,
    ) -> None:
        task = self.task
        stop = stop or _Stop(None)
        with self._store.ledger.transaction():
            if self.uses_model or stop.cause:
                self._continuation.record_stop(
                    self._output, stop.cause, has_resume_failed=bool(stop.resume_failure)
                )
            if stop.resume_failure:
                resume_failure = self._store.redactor.redact_text(stop.resume_failure)
                self._continuation.update_history(resume_failure=resume_failure)
            if task.state == RUNNING:
                if decision is ExitDecision.FINISH:
                    self._record_outcome(task, session, outcome)
                else:
                    self._first_started_at = task.started_at
                    self._store.requeue_task(task)
            for extension in self._extensions:
                extension.record_decision(decision)

    def _record_outcome(
        self, task: Task, session: TerminalSession, outcome: Outcome | None
    ) -> None:
        store = self._store
        if outcome:
            task = store.end_task(task, outcome)
            if outcome.fault:
                active = self.active_workspace
                provider = active.get_provider(task.job) if active else task.agent
                if retry := self._policy.holds.handle_provider_error(provider, task, outcome):
                    self._continuation.transfer_to(retry)
        elif self._launch_failure or self.deferral_reason:
            self._requeue_or_fail(task)
        elif self._is_directory_lost() and not self._exited_before_adoption:
            reason = "the hop directory was deleted or replaced before the exit status was read"
            store.end_task(task, make_failure(reason))
        elif self._has_never_started():
            self._requeue_or_fail(task)
        elif self._exited_before_adoption:
            store.end_task(task, make_failure(EXITED_UNOBSERVED_REASON))
        else:
            cause = f" ({session.termination_cause})" if session.termination_cause else ""
            task = store.end_task(
                task, make_failure(f"the terminal closed with no exit status recorded{cause}")
            )
            active = self.active_workspace
            max_attempts = (
                active.workspace.config.retry.max_attempts if active else MAX_HOP_ATTEMPTS
            )
            has_attempts = not max_attempts or task.attempt < max_attempts
            if has_attempts and not self._continuation.record.crash_count:
                store.retry_task(task, task.attempt + 1)

    def _requeue_or_fail(self, task: Task) -> None:
        """Requeue a task that its agent never received, up to `_MAX_FALSE_STARTS` times."""
        if self.deferral_reason or self._exited_before_adoption:
            self._store.requeue_task(task, task.false_starts)
            return
        false_start_count = task.false_starts + 1
        cause = self._launch_failure or "the terminal closed before the agent started"
        if self._launch_failure:
            message = f"{task.to_ws}: {cause}"
            self._context.events.raise_alert(AlertKind.READY_TIMEOUT, task.to_ws, message)
        if false_start_count < _MAX_FALSE_STARTS:
            self._store.requeue_task(task, false_start_count)
        else:
            reason = f"the agent did not start in {false_start_count} attempts: {cause}"
            self._store.end_task(task, make_failure(reason))
