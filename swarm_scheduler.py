"""Dispatches pending tasks fairly, and cancels, adopts and stops their hops.

Signal handlers only record a change and wake the dispatcher, whose loop is safe to repeat.
"""

import math
import os
import shutil
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from itertools import count, islice

import gevent
from gevent.event import AsyncResult, Event
from gevent.lock import Semaphore

from swarm_admission import Admission, CapacityTracker, HoldRegistry, get_queue_key
from swarm_config import load_terminal_class
from swarm_continuation import USER_SENDER, add_note
from swarm_errors import StorageError, SwarmError, log
from swarm_hop import ExtensionFactory, Hop, HopContext, HopPolicy
from swarm_paths import generate_id
from swarm_process import spawn_process
from swarm_prompt import format_failure_notice
from swarm_proto import Message
from swarm_store import TaskStore
from swarm_task import (
    CANCELLED,
    FAILED,
    KILL_FILE_REASON,
    PENDING,
    RUNNING,
    AlertKind,
    FailureKind,
    Question,
    QueueKey,
    SuspensionKind,
    Task,
    WaitReason,
    WaitStatus,
    make_failure,
)
from swarm_terminal import Terminal, TerminalContext, list_terminals_with_leftovers
from swarm_text import format_short_id
from swarm_workspaces import ActiveWorkspace, WorkspaceRegistry

_INHIBITOR_ARGUMENTS = {
    "caffeinate": ["-i"],
    "systemd-inhibit": ["--what=idle", "--who=onlyne-swarm", "--why=Agents are working"],
}
_INHIBITOR_RELEASE_DELAY_S = 2.0
_RETRY_INTERVAL_S = 1.0
_WORKER_IDLE_TIMEOUT_S = 0.3  # longer than the interval at which a hop polls for usage
_MAX_CACHED_TASKS = 2000
_MAX_LISTED_DEPENDENCIES = 5
_FINAL_SWEEP_TIMEOUT_S = 10
_CAPACITY_WAITS = (
    WaitReason.CONCURRENCY,
    WaitReason.WORKER,
    WaitReason.JOB_WORKER,
    WaitReason.SUBMIT_TURN,
)


class FairQueue:
    """The ids of pending tasks, in an order in which families take turns.

    A key without capacity is closed until it is reopened, so its tasks cost `pop` nothing. The
    caller skips a task that was cancelled while it was queued.
    """

    def __init__(self) -> None:
        self._task_ids: dict[QueueKey, OrderedDict[str, deque[str]]] = {}  # by key, then family
        self._open_keys: dict[str, OrderedDict[QueueKey, None]] = {}  # by each key's first family
        self._family_heap: list[tuple[int, str]] = []  # the families in `_open_keys`, by turn
        self._task_counts: Counter[str] = Counter()
        self._turns: dict[str, int] = {}
        self._turn_counter = count()

    def __bool__(self) -> bool:
        return bool(self._task_ids)

    def has_family(self, family: str) -> bool:
        return family in self._task_counts

    def push(self, key: QueueKey, family: str, task_id: str, *, at_front: bool = False) -> None:
        task_ids = self._task_ids.setdefault(key, OrderedDict()).setdefault(family, deque())
        if at_front:
            task_ids.appendleft(task_id)
        else:
            task_ids.append(task_id)
        self._task_counts[family] += 1
        self._turns.setdefault(family, next(self._turn_counter))
        self.reopen(key)

    def reopen(self, key: QueueKey) -> None:
        if task_ids_by_family := self._task_ids.get(key):
            family = next(iter(task_ids_by_family))
            if family not in self._open_keys:
                self._open_keys[family] = OrderedDict()
                heappush(self._family_heap, (self._turns[family], family))
            self._open_keys[family][key] = None

    def reopen_all(self) -> None:
        for key in self._task_ids:
            self.reopen(key)

    def pop(self, has_capacity: Callable[[QueueKey], bool]) -> str | None:
        """Return the oldest task with capacity of the family that has waited longest, or None."""
        while self._family_heap:
            _, family = heappop(self._family_heap)
            keys = self._open_keys[family]
            task_id = None
            while keys and task_id is None:
                key, _ = keys.popitem(last=False)
                if has_capacity(key):
                    task_id = self._remove_first(key)
            if keys:
                heappush(self._family_heap, (self._turns[family], family))
            else:
                del self._open_keys[family]
            if task_id is not None:
                self.reopen(key)  # at the back, so that one family's workspaces take turns
                return task_id
        return None

    def _remove_first(self, key: QueueKey) -> str:
        task_ids_by_family = self._task_ids[key]
        family, task_ids = task_ids_by_family.popitem(last=False)
        task_id = task_ids.popleft()
        if task_ids:
            task_ids_by_family[family] = task_ids
        if not task_ids_by_family:
            del self._task_ids[key]
        self._turns[family] = next(self._turn_counter)
        self._task_counts[family] -= 1
        if self._task_counts[family] == 0:
            del self._task_counts[family]
            del self._turns[family]
        return task_id


class _LineageWatcher:
    """Shared by the clients that wait for one task, so that each change costs one query at most."""

    def __init__(self) -> None:
        self.client_count = 0
        self.open_task_ids: set[str] = set()
        self.is_stale = True
        self.is_settled = False
        self.changed = Event()

    def invalidate(self) -> None:
        if not self.is_stale:
            self.is_stale = True
            self.changed.set()
            self.changed = Event()

    def track_task(self, task: Task) -> None:
        if task.reclaimed:
            self.open_task_ids.discard(task.task_id)
        elif not self.open_task_ids.isdisjoint((task.transfer_send_to, task.retry_of)):
            self.open_task_ids.add(task.task_id)


class SleepInhibitor:
    """Keeps the machine from sleeping when idle, where `caffeinate` or `systemd-inhibit` exists.

    The inhibitor runs `cat` on a pipe, so that it also ends if the scheduler crashes.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._argv = _find_inhibitor_argv(env)
        self._pipe_fd: int | None = None
        self._release_timer: gevent.Greenlet[[], None] | None = None

    def update(self, *, is_needed: bool) -> None:
        """Inhibit sleep, or allow it after a delay that bridges the gaps between hops."""
        if not is_needed:
            if self._pipe_fd is not None and self._release_timer is None:
                self._release_timer = gevent.spawn_later(_INHIBITOR_RELEASE_DELAY_S, self.release)
            return
        if self._release_timer is not None:
            self._release_timer.kill(block=False)
            self._release_timer = None
        if self._argv and self._pipe_fd is None:
            with suppress(OSError):
                read_fd, self._pipe_fd = os.pipe()
                with open(read_fd, "rb"):
                    spawn_process([*self._argv, "cat"], self._env, (read_fd, None, None))

    def release(self) -> None:
        self._release_timer = None
        if self._pipe_fd is not None:
            os.close(self._pipe_fd)
            self._pipe_fd = None


def _find_inhibitor_argv(env: Mapping[str, str]) -> list[str]:
    for name, arguments in _INHIBITOR_ARGUMENTS.items():
        if program := shutil.which(name, path=env.get("PATH")):
            return [program, *arguments]
    return []


class TerminalCache:
    """Creates each terminal on its first use."""

    def __init__(self, context: TerminalContext) -> None:
        self._context = context
        self._terminals: dict[str, Terminal] = {}

    def get_terminal(self, name: str) -> Terminal:
        if name not in self._terminals:
            self._terminals[name] = load_terminal_class(name)(self._context)
        return self._terminals[name]

    def close(self) -> None:
        for terminal in self._terminals.values():
            terminal.close()


class Scheduler:
    """`hops` is the mapping by task id that the scheduler fills, and other objects read.

    `resolve_workspace` returns the workspace that a job runs in, and `is_kill_requested` whether
    a pending task must be cancelled instead of started.
    """

    def __init__(
        self,
        context: HopContext,
        hops: dict[str, Hop],
        *,
        admission: Admission,
        capacity: CapacityTracker,
        holds: HoldRegistry,
        extension_factories: Sequence[ExtensionFactory],
        resolve_workspace: Callable[[Task, ActiveWorkspace], ActiveWorkspace],
        is_kill_requested: Callable[[Task], bool],
        is_stopping: bool = False,
    ) -> None:
        self.hops = hops
        self.events = context.events
        self.workspaces = context.workspaces
        self.started_at = time.time()
        self.is_stopping = is_stopping
        self.is_paused = context.store.ledger.is_swarm_paused()
        self.stopped = Event()
        self._context = context
        self._store = context.store
        self._ledger = context.store.ledger
        self._admission = admission
        self._capacity = capacity
        self._holds = holds
        self._extension_factories = extension_factories
        self._resolve_workspace = resolve_workspace
        self._is_kill_requested = is_kill_requested
        self._is_shutdown = False
        self._queue = FairQueue()
        self._task_cache: dict[str, Task] = {}  # queued tasks, which then need no query
        self._wakeup = Event()
        self._spare_worker: AsyncResult[Hop] | None = None  # on which an idle greenlet waits
        self._selection_lock = Semaphore()
        self.events.task_changed.connect(self._handle_task_change)
        self.events.capacity_changed.connect(self._wake_dispatcher)
        self._watchers: dict[str, dict[str, _LineageWatcher]] = {}  # by family, then task id
        self._sleep_inhibitor = SleepInhibitor(context.inherited.env)
        admission.task_unblocked.connect(self._enqueue)
        holds.changed.connect(self._invalidate_watchers)

    def recover(self) -> None:
        """Queue the pending tasks, and adopt the hops that the previous scheduler left."""
        for task in self._ledger.list_open_tasks():
            if task.state == PENDING:
                self._handle_task_change(task)
            else:
                self._create_hop(task)
        self.workspaces.start_listening()  # only now, so that each message finds its hop
        for name in list_terminals_with_leftovers(self._context.root):
            self._context.get_terminal(name)

    def start(self) -> None:
        """Run the adopted hops and the dispatcher. Call this after `recover`."""
        for hop in self.hops.values():
            self._start_hop(hop)
        self.events.spawn(self._context.sweeper.run)
        self.events.spawn(self._dispatch_forever)

    # Dispatching

    def _handle_task_change(self, task: Task) -> None:
        self._task_cache.pop(task.task_id, None)
        self._update_watchers(task)
        if hop := self.hops.get(task.task_id):
            hop.update_task(task)
        elif task.state == PENDING:
            if not self._admission.is_blocked(task):
                self._enqueue(task)
                if len(self._task_cache) < _MAX_CACHED_TASKS:
                    self._task_cache[task.task_id] = task
        elif task.reclaimed:
            self._admission.forget_task(task)

    def _enqueue(self, task: Task, *, at_front: bool = False) -> None:
        if task.to_ws not in self.workspaces.tree.workspaces:
            message = (
                f"tasks wait for {task.to_ws}, which has no template; restore it or cancel them"
            )
            self.events.raise_alert(AlertKind.NO_WORKSPACE, task.to_ws, message)
        self._queue.push(get_queue_key(task), task.family, task.task_id, at_front=at_front)
        self._wakeup.set()

    def _wake_dispatcher(self) -> None:
        self._queue.reopen_all()
        self._wakeup.set()

    def _dispatch_forever(self) -> None:
        has_holds = False
        while True:
            self._wakeup.clear()
            if has_holds:
                self._queue.reopen_all()
            self.events.retry_on_storage_error(self._admission.recheck_daily_budget)
            has_holds = bool(self._holds.list_active())  # first, since one may expire at any time
            while hop := self._select_next_hop():
                self._start_hop(hop)
                gevent.sleep(0)
            self._capacity.update_shortage_alert()
            self._sleep_inhibitor.update(is_needed=bool(self.hops or (self._queue and has_holds)))
            if self.is_stopping and all(map(self._may_leave, self.hops.values())):
                self.stopped.set()
            # No signal reports the end of a shortage, of a hold or of the daily limit.
            must_poll = (
                self._capacity.exhausted_resource
                or (self._queue and has_holds)
                or self._admission.budgets.daily_limit
                or self._is_shutdown
            )
            self._wakeup.wait(_RETRY_INTERVAL_S if must_poll else None)

    def _may_leave(self, hop: Hop) -> bool:
        """At a shutdown, the next scheduler repeats the evaluation of an agent that has exited."""
        session = hop.terminal_session
        has_exited = session is not None and session.exited.is_set()
        return self._is_shutdown and hop.is_deciding and has_exited and hop.can_resume

    def _start_hop(self, hop: Hop) -> None:
        if (spare_worker := self._spare_worker) is not None:
            self._spare_worker = None
            spare_worker.set(hop)
        else:
            self.events.spawn(partial(self._run_hops, hop, hop.run()))

    def _run_hops(self, hop: Hop, delays: Iterator[float]) -> None:
        """Continue `hop`, whose `run` returned `delays`, and then run further ones.

        That is faster than a new greenlet for each. For the same reason, one greenlet stays when
        nothing is left to run.
        """
        while self._continue_hop(hop, delays):
            self._finish_hop(hop)
            if hop.terminal_session is None:  # so it may never have yielded
                gevent.sleep(0)
            next_hop = self._select_next_hop()
            if next_hop is None:
                self._wakeup.set()
                if self._spare_worker is not None:
                    return
                self._spare_worker = AsyncResult()
                next_hop = self._spare_worker.get()
            assert next_hop
            hop = next_hop
            delays = hop.run()

    def _continue_hop(self, hop: Hop, delays: Iterator[float]) -> bool:
        """Return True once `hop` has finished, or False if a later greenlet will continue it."""
        for delay_s in delays:
            if not hop.wakeup.wait(min(delay_s, _WORKER_IDLE_TIMEOUT_S)) and (
                delay_s > _WORKER_IDLE_TIMEOUT_S
            ):
                self._continue_later(hop, delays, delay_s - _WORKER_IDLE_TIMEOUT_S)
                return False
        return True

    def _continue_later(self, hop: Hop, delays: Iterator[float], delay_s: float) -> None:
        timer = gevent.get_hub().loop.timer(delay_s) if delay_s < math.inf else None

        def start_worker(_: object) -> None:
            hop.wakeup.unlink(start_worker)
            if timer is not None:
                timer.close()
            if not self.events.is_closed:
                self.events.spawn(partial(self._run_hops, hop, delays))

        hop.wakeup.rawlink(start_worker)
        if timer is not None:
            timer.start(hop.wakeup.set)

    def _select_next_hop(self) -> Hop | None:
        capacity = self._capacity
        with self._selection_lock:  # a selection that waits for the disk must stay valid
            while not (self.is_stopping or self.is_paused) and capacity.has_free_worker:
                capacity.forget_exhausted_resource()
                task_id = self._queue.pop(capacity.has_capacity)
                if task_id is None:
                    break
                if hop := self.events.retry_on_storage_error(partial(self._try_dispatch, task_id)):
                    return hop
                if capacity.exhausted_resource:
                    break
                gevent.sleep(0)
        return None

    def _try_dispatch(self, task_id: str) -> Hop | None:
        task = self._task_cache.pop(task_id, None) or self._ledger.get_task(task_id)
        if task is None or task.state != PENDING or task_id in self.hops:
            return None
        if self.workspaces.refresh_templates(task.to_ws):  # other requests were served meanwhile
            task = self._ledger.get_task(task_id)
            if task is None or task.state != PENDING:
                return None
            if self.is_stopping or self.is_paused:
                self._queue.push(get_queue_key(task), task.family, task_id, at_front=True)
                return None
        if self._is_kill_requested(task):
            self.cancel(task, KILL_FILE_REASON, force=True)
            return None
        if not self._capacity.check_resources(self.workspaces[task.to_ws]):
            self._queue.push(get_queue_key(task), task.family, task_id, at_front=True)
            return None
        return self._create_hop(task) if self._admission.admit_task(task) else None

    def _create_hop(self, task: Task) -> Hop:
        active = self.workspaces.get(task.to_ws)
        if active and task.job:
            active = self._resolve_workspace(task, active)
        policy = HopPolicy(self._admission, self._holds, self._capacity.release_worker)
        hop = Hop(task, active, self._context, policy, self._extension_factories)
        self.hops[task.task_id] = hop
        if active:
            active.active_task_ids.add(task.task_id)
        self._capacity.acquire_slot(task, active, is_adopted=task.state != PENDING)
        return hop

    def _finish_hop(self, hop: Hop) -> None:
        task = hop.task
        sweeper = self._context.sweeper
        active = self.workspaces.get(task.to_ws)
        del self.hops[task.task_id]
        self._capacity.release_slot(task, hop.deferral_reason)
        self._queue.reopen(get_queue_key(task))
        if active:
            active.active_task_ids.discard(task.task_id)
        hop.finished.set()
        self._update_watchers(task)
        if task.state == PENDING:
            self._enqueue(task, at_front=True)
        elif not task.reclaimed:
            sweeper.add(task.task_id)
        family = task.family
        is_last = not (self._queue.has_family(family) or self._capacity.has_running_hops(family))
        if is_last or task.reason:  # a client may wait for the family, or a notice may be due
            sweeper.request_sweep()
        self.events.retry_on_storage_error(partial(self._stop_idle_clocks, hop))
        self.events.hop_finished.emit(task)
        if active:
            self.workspaces.update_state(active)

    def _stop_idle_clocks(self, hop: Hop) -> None:
        """Stop counting toward `time_s`, unless a task of the family waits only for its turn."""
        budgets = self._admission.budgets
        family = hop.task.family
        if self._capacity.has_running_hops(family) or not budgets.get_scopes(family):
            return
        open_tasks = self._ledger.list_open_lineage(self._ledger.resolve_task(family))
        is_queued = hop.inactive_since is None and any(
            task.state == PENDING and self.get_wait_reason(task).reason in _CAPACITY_WAITS
            for task in open_tasks
        )
        if not is_queued:
            budgets.stop_clocks(family, hop.inactive_since or time.time())

    # Waiting

    def get_wait_reason(self, task: Task) -> WaitStatus:
        """Return why the pending `task` has not started."""
        if sender := self._admission.find_blocking_task(task):
            return WaitStatus(WaitReason.SENDER, sender.task_id)
        unfinished = self._admission.iterate_unfinished_dependencies(task)
        if dependencies := list(islice(unfinished, _MAX_LISTED_DEPENDENCIES + 1)):
            return WaitStatus(WaitReason.DEPENDENCIES, _format_dependencies(dependencies))
        if status := self._admission.find_person_wait(task):
            return status
        if self.is_paused:
            return WaitStatus(WaitReason.SWARM_PAUSED)
        if self.is_stopping:
            return WaitStatus(WaitReason.STOPPING)
        if status := self._capacity.get_wait_reason(get_queue_key(task)):
            return status
        return WaitStatus(
            WaitReason.ALERT if self._capacity.exhausted_resource else WaitReason.WORKER
        )

    def wait_for_lineage(self, task: Task, timeout_s: float | None) -> None:
        """Wait until `task` and its descendants are reclaimed, or until only a person can help.

        A pause by the user does not end the wait.
        """
        watchers = self._watchers.setdefault(task.family, {})
        watcher = watchers.setdefault(task.task_id, _LineageWatcher())
        watcher.client_count += 1
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        try:
            while not self._is_settled(task, watcher):
                remaining_s = None if deadline is None else max(deadline - time.monotonic(), 0)
                if not watcher.changed.wait(remaining_s):
                    return
        finally:
            watcher.client_count -= 1
            if not watcher.client_count:
                del watchers[task.task_id]
            if not watchers:
                del self._watchers[task.family]

    def _is_settled(self, task: Task, watcher: _LineageWatcher) -> bool:
        if watcher.is_stale or watcher.is_settled:
            members = self._ledger.list_open_lineage(task)
            watcher.open_task_ids = {member.task_id for member in members}
            watcher.is_settled = not members or self._admission.is_waiting_for_person(
                task.family, counts_user_pause=False
            )
            watcher.is_stale = False
        return watcher.is_settled

    def _update_watchers(self, task: Task) -> None:
        """Wake the clients whose wait may have ended with this change of `task`."""
        if task.family not in self._watchers:
            return
        may_be_waiting = not self._capacity.has_running_hops(
            task.family
        ) and self._admission.may_wait_for_person(task.family)
        for watcher in self._watchers[task.family].values():
            watcher.track_task(task)
            if may_be_waiting or not watcher.open_task_ids:
                watcher.invalidate()

    def _invalidate_watchers(self) -> None:
        for watchers in self._watchers.values():
            for watcher in watchers.values():
                watcher.invalidate()

    # Control

    def cancel(self, task: Task, reason: str, *, force: bool) -> list[str]:
        """Cancel `task` and its descendants, and return the ids of those that had not ended."""
        self._context.drain_spool()
        self.workspaces.fifos.drain(task.task_id)
        cancelled_ids = self._store.cancel_lineage(task, reason)
        for member in self._ledger.list_open_lineage(task):
            if hop := self.hops.get(member.task_id):
                hop.request_termination(force=force)
        return cancelled_ids

    def set_paused(self, *, paused: bool) -> None:
        self._ledger.set_swarm_paused(paused)
        self.is_paused = paused
        self.events.emit("swarm_paused" if paused else "swarm_resumed")
        self._wakeup.set()

    def toggle_workspace(self, active: ActiveWorkspace, *, enabled: bool) -> int:
        """Disabling lets running hops finish. Disabling again terminates them; return their number."""
        hops = []
        if not enabled and not active.is_enabled:
            hops = [self.hops[task_id] for task_id in active.active_task_ids]
            self._stop_hops(hops)
        self.workspaces.set_enabled(active, enabled=enabled)
        return len(hops)

    def ask_question(self, task: Task, text: str, options: Sequence[str]) -> Question:
        """Suspend the running hop of `task` until `answer_question`."""
        hop = self.hops.get(task.task_id)
        if hop is None or hop.task.state != RUNNING:
            state = task.ledger_state or task.state
            raise SwarmError(
                f"task {format_short_id(task.task_id)} is {state}; only a running hop can ask"
            )
        question = self._admission.add_question(task, text, options)
        hop.suspend(SuspensionKind.QUESTION)
        return question

    def answer_question(self, task: Task, text: str) -> Question:
        return self._admission.answer_question(task, text)

    def send_note(self, task: Task, text: str, sender: str = USER_SENDER) -> None:
        """Give `text` to the agent of `task` at its next model call, or at its next launch."""
        add_note(self._store.root, task.task_id, self._store.redactor.redact_text(text), sender)

    def stop(self, *, now: bool, is_shutdown: bool = False) -> None:
        """Start no more hops, and set `stopped` when none is left. `now` terminates them.

        With `is_shutdown`, a hop that can resume its session is suspended instead of failed.
        """
        if self.hops and not (now or self.is_stopping):
            log.info(
                "stopping after %d running hops finish; `stop --now` terminates them",
                len(self.hops),
            )
        self.is_stopping = True
        self.events.emit("stopping", now=now)
        self._wakeup.set()
        if not now:
            return
        self._is_shutdown |= is_shutdown
        suspended = [hop for hop in self.hops.values() if is_shutdown and hop.can_resume]
        for hop in suspended:
            hop.suspend(SuspensionKind.SHUTDOWN)
        self._stop_hops(hop for hop in self.hops.values() if hop not in suspended)

    def _stop_hops(self, hops: Iterable[Hop]) -> None:
        hops = list(hops)
        self._context.drain_spool()
        with self._ledger.transaction():
            for hop in hops:
                session = hop.terminal_session
                if session is None or hop.task.has_ended:
                    continue
                # A hop whose agent has exited has an outcome of its own.
                if hop.is_deciding or not session.exited.is_set():
                    self._store.end_task(hop.task, make_failure(kind=FailureKind.STOPPED))
        for hop in hops:
            hop.request_termination()

    def close(self) -> None:
        """Finish the pending sweep, and leave any running hops to the next scheduler."""
        self.is_stopping = True
        self._sleep_inhibitor.release()
        self._context.sweeper.request_sweep()
        self._context.sweeper.idle.wait(_FINAL_SWEEP_TIMEOUT_S)
        with suppress(StorageError):
            self._store.repair()


def _format_dependencies(dependencies: Sequence[Task]) -> str:
    listed = dependencies[:_MAX_LISTED_DEPENDENCIES]
    names = ", ".join(f"{format_short_id(task.task_id)} ({task.to_ws})" for task in listed)
    return f"{names} and more" if len(dependencies) > len(listed) else names


def reclaim_tasks(
    store: TaskStore,
    workspaces: WorkspaceRegistry,
    task_ids: list[str],
    on_reclaimed: Callable[[Task], None],
) -> None:
    """Close the ended tasks whose processes have been swept.

    An `on_failure` notice is created in the same transaction, so that it is sent once, and the
    family never appears to have ended before it. `on_reclaimed` is called in it too.
    """

    def reclaim() -> None:
        with store.ledger.transaction():
            for task in store.ledger.get_tasks(task_ids):
                if task.has_ended and not task.reclaimed:
                    _send_failure_notice(store, workspaces, task)
                    on_reclaimed(store.reclaim_task(task))

    store.events.retry_on_storage_error(reclaim)


def _send_failure_notice(store: TaskStore, workspaces: WorkspaceRegistry, task: Task) -> None:
    if task.state != FAILED or task.retried_as or task.notice:
        return
    workspace = workspaces.tree.workspaces.get(task.to_ws)
    target = workspace.config.on_failure if workspace else None
    if target is None or task.failure_kind is FailureKind.STOPPED:
        return
    if all(join.state == CANCELLED for join in store.ledger.list_dependent_joins(task)):
        text = format_failure_notice(store.root, store.ledger, task).encode()
        message = Message(generate_id(), task.to_ws, task.task_id, 1, text)
        store.create_task(target, message, notice=1)
