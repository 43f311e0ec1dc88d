"""The gate, and the hop extension that puts a sandbox around a hop and the gate at its end.

Every step can be repeated from the stored `SandboxState`. A hop's commit is stored before the
family's ref moves to it, so after a crash the ref alone says whether the work is integrated.
"""

import errno
import os
import shlex
import shutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import gevent
from gevent.lock import Semaphore

from swarm_agents import AgentContext
from swarm_board import Board
from swarm_config import MergeMode, SandboxConfig, resolve_env
from swarm_errors import (
    StorageError,
    SwarmError,
    UnavailableError,
    describe_internal_error,
    iterate_backoff,
    log,
)
from swarm_events import Notifier
from swarm_hop import ExitDecision, Hop, HopContext, HopExtension
from swarm_isolation import (
    add_agent_access,
    build_wrapper,
    list_writable_directories,
    should_isolate,
)
from swarm_output import read_stored_result
from swarm_paths import remove_file
from swarm_process import Check, CheckResult, run_in_background
from swarm_prompt import LaunchOverrides, build_path_env, format_sandbox_note, list_referenced_paths
from swarm_review import (
    ReviewStatus,
    ReviewTask,
    format_follow_up_note,
    format_review_note,
    format_stored_text,
    get_review,
    is_final_review,
    is_review_task,
    list_accepted_work,
    quote_text,
    register_review_task,
)
from swarm_store import TaskStore
from swarm_task import (
    DONE,
    MAX_GATE_ATTEMPTS,
    PENDING,
    RESULT_CHARS,
    RUNNING,
    AlertKind,
    FamilyOrigin,
    GatePhase,
    HopHistory,
    Outcome,
    PoolRecord,
    SandboxState,
    Task,
    Verification,
    VerificationStatus,
    make_failure,
)
from swarm_text import format_count, format_short_id, format_single_line, strip_control_characters
from swarm_tree import Workspace
from swarm_workspaces import ActiveWorkspace
lazy from swarm_git import PATCH_ARGUMENTS, Git, get_run_ref
lazy from swarm_merge import (
    TASK_TRAILER,
    FamilyRefs,
    MergeQueue,
    Merger,
    MergeRequest,
    MergeSource,
    QueueEntry,
    QueueOutcome,
    format_commit_message,
)
lazy from swarm_sandbox import SandboxPool, SlotState, TaskSandbox, redact_file
lazy from swarm_test_detection import is_test_path
lazy from swarm_test_results import extract_failure_output
lazy from swarm_verification import (
    TestContext,
    TestPlan,
    Verifier,
    describe_baseline_failure,
    format_names,
)

_FIRST_TEST_PORT_INDEX = 200
_FEEDBACK_OUTPUT_BYTES = 12000
_MAX_EDITED_TESTS = 50
_MAX_FAULT_COUNT = 5  # unless the fault is transient
_INITIAL_BACKOFF_S = 0.2
_MAX_BACKOFF_S = 5.0
_TRANSIENT_ERRNOS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EMFILE,
    errno.ENFILE,
    errno.EAGAIN,
    errno.ENOMEM,
)
_CANCELLED_SENDS_NOTE = (
    "\n\n## Your sends\n\nTasks that you sent before were cancelled; send them again.\n"
)
_VERDICT_COMMANDS = "`onlyne-swarm complete --verdict approve TEXT`, or with `--verdict reject`"
_VERDICT_TOOL = 'the tool swarm_complete, with `verdict` set to "approve" or "reject"'
_EXIT_REQUEST = "exit"  # the request id of an agent that exits without `complete`


class SandboxService:
    """What the sandboxed hops of one scheduler share.

    Its parts are created on first use, so that a swarm with no sandbox does not load their modules.
    """

    def __init__(self, hop_context: HopContext, board: Board, notifier: Notifier) -> None:
        self.hop_context = hop_context
        self.board = board
        self.store = hop_context.store
        self.events = hop_context.events
        self.active_task_ids: set[str] = set()  # of the hops that have a `SandboxExtension`
        self.closing_lock = Semaphore()
        self._notifier = notifier
        self._baseline_runners: dict[str, list[tuple[TestPlan, gevent.Greenlet[[], object]]]] = {}
        self._reported_programs: set[str] = set()
        self.events.task_changed.connect(self._on_task_changed)

    @cached_property
    def pool(self) -> SandboxPool:
        context = self.hop_context
        pool = SandboxPool(
            context.root,
            context.inherited,
            context.settings.sandbox_directory,
            lambda: context.workspaces.tree,
            first_test_port_index=_FIRST_TEST_PORT_INDEX,
        )
        ledger = self.store.ledger
        record = PoolRecord(swarm_id=context.root.swarm_id)
        records = ledger.list_records(PoolRecord)
        for directory in records:
            if records[directory] == record:
                pool.add_former_directory(directory)
        if records.get(pool.local_directory) != record:
            with suppress(StorageError):
                ledger.set_record(pool.local_directory, "", record)
        self.events.spawn(pool.enforce_disk_limit)
        return pool

    @cached_property
    def refs(self) -> FamilyRefs:
        return FamilyRefs(self.pool, self.store)

    @cached_property
    def verifier(self) -> Verifier:
        return Verifier(self.pool, self.store.redactor, self.hop_context.settings.test_workers)

    @cached_property
    def queue(self) -> MergeQueue:
        return MergeQueue(self.pool, self.store, self.refs, self.verifier)

    @property
    def _has_sandbox_template(self) -> bool:
        workspaces = self.hop_context.workspaces.tree.workspaces.values()
        return any(workspace.config.sandbox is not None for workspace in workspaces)

    def create_extension(self, hop: Hop) -> HopExtension | None:
        """Return the extension for `hop`, or None if the hop has no sandbox."""
        ledger = self.store.ledger
        task = hop.task
        if task.state != PENDING:
            state = ledger.get_sandbox(task.task_id)
            return SandboxExtension(self, hop, state) if state else None
        config = hop.active_workspace.workspace.config.sandbox if hop.active_workspace else None
        if config is None:
            return None
        state = ledger.get_sandbox(task.task_id) or SandboxState(config)
        return SandboxExtension(self, hop, replace(state, config=config))

    def create_review_extension(self, hop: Hop) -> HopExtension | None:
        """Return the extension for a reviewer's hop or a follow-up's first hop, or None."""
        task = hop.task
        if is_review_task(self.hop_context.workspaces, task):
            return ReviewExtension(self, hop)
        if task.state == PENDING and not (task.transfer_send_to or task.job):
            return FollowUpExtension(self.store, hop)
        return None

    def resolve_origin(self, base: str | None) -> FamilyOrigin | None:
        """Return where a new family's sandboxes start, or None if no workspace has a sandbox."""
        if self._has_sandbox_template:
            return self.refs.resolve_origin(base)
        if base:
            raise SwarmError(
                f'--base {base[:80]} requires a template with "sandbox", and none has it; omit --base'
            )
        return None

    def recover(self, running_task_ids: set[str]) -> None:
        """Save and release the sandboxes that no running or suspended task uses."""
        if not (self._has_sandbox_template or self.store.ledger.has_sandboxes()):
            return
        try:
            for directory, task_id in self.pool.reclaim_abandoned().items():
                if task := self.store.ledger.get_task(task_id):
                    self._recover_sandbox(directory, task, running_task_ids)
        except (SwarmError, OSError) as error:
            message = f"cannot clean up earlier sandboxes: {error}"
            self.events.raise_alert(AlertKind.SANDBOX, "", message)

    def _recover_sandbox(self, directory: str, task: Task, running_task_ids: set[str]) -> None:
        ledger = self.store.ledger
        state = ledger.get_sandbox(task.task_id)
        if state and not state.path and task.retried_as:  # its retry took the sandbox over
            self._recover_sandbox(directory, ledger.resolve_task(task.retried_as), running_task_ids)
        elif task.task_id in running_task_ids:
            return
        elif not state or state.directory not in (None, directory):  # acquired, and never opened
            self.pool.release(self.pool.get_sandbox(directory), SlotState.IDLE)
        elif not self.is_kept(task, state):
            TaskSandbox(self.pool, self.store, task, state).close()

    # Suspended tasks

    def is_kept(self, task: Task, state: SandboxState) -> bool:
        """Return whether a pending task will continue in the sandbox of `task`."""
        if not (state.is_open and state.is_suspended):
            return False
        latest = self.store.ledger.get_latest_attempt(task.task_id)
        return latest is not None and latest.state == PENDING

    def close_suspended(self, task: Task) -> None:
        """Release a sandbox that was kept for `task`, if that has ended without using it."""
        ledger = self.store.ledger
        with self.closing_lock:
            if task.task_id in self.active_task_ids:
                return
            for attempt in ledger.list_attempts(task):
                state = ledger.get_sandbox(attempt.task_id)
                is_idle = attempt.task_id not in self.active_task_ids
                if is_idle and state and state.is_open and state.is_suspended:
                    latest = ledger.get_latest_attempt(attempt.task_id) or attempt
                    if latest.has_ended:
                        TaskSandbox(self.pool, self.store, attempt, state).close()

    def withdraw_sends(self, task: Task) -> int:
        """Cancel the tasks that wait for the gate's verdict on `task`, and return their number."""
        store = self.store
        children = [
            child
            for attempt in store.ledger.list_attempts(task)
            for child in store.ledger.list_children(attempt.task_id)
            if child.state == PENDING and not (child.notice or child.retry_of)
        ]
        waiting = [child for child in children if not is_final_review(store.ledger, child)]
        for child in waiting:
            store.withdraw_lineage(child)
        return len(waiting)

    def _handle_unstarted_end(self, task: Task) -> None:
        """Clean up after the earlier launches of a task that ended while it was pending."""
        ledger = self.store.ledger
        states = (ledger.get_sandbox(attempt.task_id) for attempt in ledger.list_attempts(task))
        suspended = [state for state in states if state and state.is_suspended]
        if any(not state.config.read_only for state in suspended) and not task.retried_as:
            self.withdraw_sends(task)
        if suspended:
            close = partial(self.close_suspended, task)
            self.events.spawn(partial(self.events.retry_on_storage_error, close))

    # The user's checkout

    def merge_into_checkout(self, source: MergeSource, family: str) -> None:
        """Merge `source` if a hop of `family` has `"merge": "checkout"`. A failure is an alert."""
        if not self._is_due_for_checkout(source.family, family):
            return
        merger = Merger(self.pool, self.verifier, self.store.ledger)
        try:
            merger.merge(MergeRequest(source, is_automatic=True))
            self.events.clear_alerts(AlertKind.MERGE, source.family)
        except (SwarmError, OSError) as error:
            self._report_unmerged(source.family, str(error))

    def _is_due_for_checkout(self, source_id: str, family: str) -> bool:
        """Work waits for its reviewer's approval, and that of a backlog's item until it has joined."""
        ledger = self.store.ledger
        states = list_accepted_work(ledger, family).values()
        if not any(state.config.merge is MergeMode.CHECKOUT for state in states):
            return False
        origin = ledger.get_origin(source_id)
        review = get_review(ledger, source_id)
        is_approved = review is None or review.status is ReviewStatus.APPROVED
        return is_approved and not (origin and origin.backlog)

    def merge_after_hop(self, hop: Hop) -> None:
        """Call `merge_into_checkout` for the hop's family, until a cancel or a stop."""
        family = hop.task.family
        if not self._is_due_for_checkout(family, family):
            return
        first_task = self.store.ledger.resolve_task(family)
        try:
            hop.run_interruptibly(partial(self.merge_into_checkout, first_task, family))
        except InterruptedError:
            self._report_unmerged(family, "the merge was interrupted")

    def _report_unmerged(self, family: str, cause: str) -> None:
        message = f"{format_short_id(family)} is not merged into your branch: {cause}"
        self.events.raise_alert(AlertKind.MERGE, family, message)

    def locate_tests(self, context: TestContext, workspace_path: str) -> TestContext:
        """Return `context` for a run where the hops of the workspace run, if that is a cluster."""
        active = self.hop_context.workspaces.get(workspace_path)
        if active is None or not active.is_remote:
            return context
        plan = replace(context.plan, is_remote=True)
        return replace(context, plan=plan, run_check=self.bind_check_runner(active))

    def bind_check_runner(self, active: ActiveWorkspace) -> Callable[[Check], CheckResult]:
        """Return a function that runs a check in the workspace's terminal, outside any hop."""
        terminal = self.hop_context.get_terminal(active.terminal_name)
        return partial(terminal.run_check, terminal_args=active.workspace.config.terminal_args)

    def report_missing_program(self, task: Task, program: str, message: str) -> None:
        if program not in self._reported_programs:
            self._reported_programs.add(program)
            self._notifier.notify_hop_held(task, message)

    # Baselines

    def start_baseline(self, context: TestContext) -> None:
        """Run the plan on the family's base commit in the background, once."""
        runners = self._baseline_runners.setdefault(context.family, [])
        if all(plan != context.plan for plan, _ in runners):
            runner = self.events.spawn(partial(self._run_baseline, context))
            runners.append((context.plan, runner))

    def _run_baseline(self, context: TestContext) -> None:
        store = self.store
        # The gate repeats the run, and reports a fault.
        with suppress(SwarmError, OSError, StorageError):
            if base_commit := store.ledger.get_base_commit(context.family):
                baseline = self.verifier.run_baseline(context, base_commit)
                failure = describe_baseline_failure(baseline)
                if not baseline.is_program_missing:
                    failure = failure and store.redactor.redact_text(failure)
                    store.ledger.set_baseline_failure(context.family, failure)

    def stop_unneeded_baselines(self, family: str) -> None:
        """Kill the family's baseline runs if all its tasks have ended."""
        if family in self._baseline_runners and not self.store.ledger.has_unended_tasks(family):
            runners = [runner for _, runner in self._baseline_runners.pop(family)]
            gevent.killall(runners)

    def _on_task_changed(self, task: Task) -> None:
        register_review_task(self.store, self.hop_context.workspaces, task)
        if task.reclaimed and not task.started_at and (task.agent or task.retry_of):
            try:  # at once, because the tasks that it sent are no longer blocked
                self._handle_unstarted_end(task)
            except StorageError:
                handle = partial(self._handle_unstarted_end, task)
                self.events.spawn(partial(self.events.retry_on_storage_error, handle))
        if task.reclaimed and task.family in self._baseline_runners:
            stop = partial(self.stop_unneeded_baselines, task.family)
            self.events.spawn(partial(self.events.retry_on_storage_error, stop))


class RejectionKind(Enum):
    """Each kind has its own `MAX_GATE_ATTEMPTS`."""

    FAILURE = auto()
    CONFLICT = auto()


class RejectionError(Exception):
    """The agent must change its work. `details` follows the verification's reason in its feedback."""

    def __init__(self, kind: RejectionKind, verification: Verification, details: str = "") -> None:
        super().__init__(verification.reason)
        self.kind = kind
        self.verification = verification
        self.details = details


def _reject_untested(kind: RejectionKind, reason: str) -> RejectionError:
    return RejectionError(kind, Verification(VerificationStatus.FAILED, reason))


class Gate:
    """Decides whether the work in one hop's sandbox makes its task done."""

    def __init__(
        self, service: SandboxService, hop: Hop, work: TaskSandbox, context: TestContext
    ) -> None:
        self._service = service
        self._store = service.store
        self._hop = hop
        self._work = work
        self._context = context
        self._task_id = hop.task.task_id
        self._family = hop.task.family
        self._hop_directory = service.store.root.get_hop_directory(self._task_id)
        self._runner: gevent.Greenlet[[], object] | None = None
        self._is_resubmitted = False
        self._elapsed_s = 0.0
        self._started_at = 0.0

    @property
    def elapsed_s(self) -> float:
        running_s = self._service.hop_context.clock.now() - self._started_at if self._runner else 0
        return self._elapsed_s + running_s

    @property
    def _git(self) -> Git:
        return self._service.pool.repository.git

    def request_verification(self, outcome: Outcome, request_id: str) -> None:
        """Start the gate, or join its run. Raise the feedback if `request_id` was rejected.

        A new request during a run submits the files as they are now.
        """
        state = self._work.state
        if request_id and request_id in state.answered_requests:
            raise SwarmError(state.feedback)
        if not state.is_submitted or request_id not in state.waiting_requests:
            keeps_result = state.is_submitted and request_id == _EXIT_REQUEST
            result = self._store.redactor.redact_text(outcome.result)[:RESULT_CHARS]
            self._work.store_state(
                phase=state.phase if state.is_submitted else GatePhase.VERIFYING,
                result=state.result if keeps_result else result,
                result_file=state.result_file if keeps_result else outcome.file,
                waiting_requests=[*state.waiting_requests, request_id],
            )
            self._is_resubmitted = True
        self.resume()

    def resume(self) -> None:
        if self._work.state.is_submitted and not self._runner:
            self._started_at = self._service.hop_context.clock.now()
            self._runner = self._store.events.spawn(self._run)
            self._runner.rawlink(lambda _: self._hop.wakeup.set())

    def wait_for_verdict(self) -> None:
        """Also return if the task ends in another way."""
        while self._runner and not self._hop.task.has_ended:
            self._hop.wakeup.clear()
            self._hop.wakeup.wait()

    def cancel_verification(self) -> None:
        if self._runner:
            self._runner.kill()
            self._runner = None
        with suppress(SwarmError, OSError):
            self._detect_integration()

    def _run(self) -> None:
        retry = self._store.events.retry_on_storage_error
        try:
            self._verify_with_retries()
            retry(self._accept)
        except RejectionError as rejection:
            retry(partial(self._reject, rejection))
        except (SwarmError, OSError) as error:
            self._hop.end_task(
                make_failure(f"the gate cannot run, and counted no attempt: {error}")
            )
        except Exception as error:  # an internal error fails one hop, not the scheduler
            log.exception("the gate of %s raised an internal error", self._task_id)
            self._hop.end_task(make_failure(describe_internal_error(error)))
        finally:
            self._elapsed_s = self.elapsed_s
            self._runner = None

    def _verify_with_retries(self) -> None:
        """A fault of git, the disk or the ledger says nothing about the work."""
        events = self._store.events
        fault_count = 0
        for delay_s in iterate_backoff(initial_s=_INITIAL_BACKOFF_S, max_s=_MAX_BACKOFF_S):
            try:
                self._verify_and_integrate()
            except RejectionError:
                events.clear_alerts(AlertKind.GATE, self._task_id)
                raise
            except (SwarmError, OSError, StorageError) as error:
                if not self._is_transient(error):
                    fault_count += 1
                if fault_count >= _MAX_FAULT_COUNT:
                    raise SwarmError(str(error)) from error
                message = f"the gate of {format_short_id(self._task_id)} will retry: {error}"
                events.raise_alert(AlertKind.GATE, self._task_id, message)
            else:
                events.clear_alerts(AlertKind.GATE, self._task_id)
                return
            gevent.sleep(delay_s)

    def _is_transient(self, error: Exception) -> bool:
        if isinstance(error, UnavailableError | StorageError):
            return True
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
            return True
        return self._service.pool.is_disk_full()

    def _verify_and_integrate(self) -> None:
        if self._work.state.directory is None:  # release 0.8.0 ran the tests in this sandbox
            self._work.sandbox.kill_check_processes()
        while not self._detect_integration() and not self._hop.task.has_ended:
            self._is_resubmitted = False
            # Checking the copied files is the slow part of a reset, and can overlap the snapshot.
            has_copies = bool(self._work.sandbox.sync_result["copied"])
            prepare = self._service.verifier.prepare_sandbox
            with prepare(self._context) if has_copies else nullcontext():
                entry = self._submit()
            if entry.outcome is QueueOutcome.INTEGRATED:
                break
            if entry.outcome and not self._is_resubmitted:
                raise self._build_rejection(entry)
        self._describe_work()

    def _submit(self) -> QueueEntry:
        """Save the work, and wait for its outcome in the merge queue."""
        work = self._work
        goals = self._service.board.list_held_goals(self._task_id)
        goal_commands = [list(goal.verify) for goal in goals if goal.verify]
        if goals or not work.state.goals:  # after a restart, the leases may have expired
            work.update_state(goals=[goal.name for goal in goals], goal_commands=goal_commands)
        commit, snapshot = work.save(has_agent_exited=_EXIT_REQUEST in work.state.waiting_requests)
        if secrets := work.find_added_secrets(commit):
            names = format_names({name for names in secrets.values() for name in names})
            reason = (
                f"your work adds the secret value of {names} to {format_names(secrets)}; remove it, "
                "and read it from the environment at run time"
            )
            raise _reject_untested(RejectionKind.FAILURE, reason)
        if unresolved := work.list_unresolved_paths():
            reason = f"conflicts are still in: {', '.join(unresolved)}"
            raise _reject_untested(RejectionKind.CONFLICT, reason)
        if snapshot.nested_repositories:
            reason = (
                f"{snapshot.nested_repositories[0]} is a submodule or a repository of its own, "
                "so changes in it cannot be merged"
            )
            raise _reject_untested(RejectionKind.FAILURE, reason)
        plan = replace(self._context.plan, goal_commands=work.state.goal_commands)
        entry = QueueEntry(
            self._task_id,
            replace(self._context, plan=plan),
            commit,
            self._format_commit_message,
            self._record_candidate,
            is_active=lambda: not (self._hop.task.has_ended or self._is_resubmitted),
        )
        if plan.config.merge is MergeMode.NONE:
            self._verify_patch(entry)
        else:
            self._service.queue.integrate(entry)
            if entry.outcome is QueueOutcome.INTEGRATED and work.state.candidate_commit:
                work.update_state(is_integrated=True)
        return entry

    def _verify_alone(self, entry: QueueEntry, *, confirms_failure: bool) -> Verification:
        base_commit = self._store.ledger.get_base_commit(self._family)
        return self._service.verifier.verify(
            entry.context,
            entry.work_commit,
            base_commit or self._work.state.base_commit,
            confirms_failure=confirms_failure,
        )

    def _verify_patch(self, entry: QueueEntry) -> None:
        """Test work that is never integrated, and keep its commit under `refs/swarm/patches/`."""
        git = self._git
        entry.verification = self._verify_alone(entry, confirms_failure=True)
        if entry.verification.status is VerificationStatus.FAILED:
            entry.outcome = QueueOutcome.FAILED
        elif entry.is_active():
            parent = f"{entry.work_commit}^"
            commit = None
            if git.list_changed_paths(parent, entry.work_commit):
                message = self._format_commit_message(entry.verification)
                commit = git.create_commit(git.resolve_tree(entry.work_commit), parent, message)
                git.run("update-ref", f"refs/swarm/patches/{self._task_id}", commit)
            self._record_candidate(commit, entry.verification)
            entry.outcome = QueueOutcome.INTEGRATED

    def _record_candidate(self, commit: str | None, verification: Verification) -> None:
        self._work.update_state(
            phase=GatePhase.INTEGRATING, candidate_commit=commit, verification=verification
        )

    def _detect_integration(self) -> bool:
        """Ask the ref, since a kill or a cancel may have come while it moved."""
        state = self._work.state
        if state.is_integrated or not state.candidate_commit:
            return state.is_integrated
        if self._git.is_ancestor(state.candidate_commit, get_run_ref(self._family)):
            self._work.update_state(is_integrated=True, accepted_commit=state.candidate_commit)
        return self._work.state.is_integrated

    def _format_commit_message(self, verification: Verification) -> str:
        task = self._hop.task
        store = self._store
        commands = "; ".join(
            shlex.join(map(store.root.make_relative, argv)) for argv in verification.commands
        )
        trailers = [
            f"Swarm-Workspace: {task.to_ws}",
            f"Swarm-Verification: {verification.status}",
            f"Swarm-Verified: {format_single_line(store.redactor.redact_text(commands)) or 'no'}",
            f"{TASK_TRAILER}: {self._task_id}",
        ]
        origin = store.ledger.get_origin(self._family)
        return format_commit_message(
            store.redactor,
            store.ledger.get_display_payload(self._task_id),
            self._work.state.result,
            trailers,
            default_subject=f"Work of {task.to_ws}",
            is_from_issue=origin is not None and origin.issue_number is not None,
        )

    # Rejection

    def _build_rejection(self, entry: QueueEntry) -> RejectionError:
        """Describe the outcome of `entry`, and give the agent the work integrated since it began."""
        work = self._work
        unsaved_paths = work.sandbox.list_unsaved_files(work.state)
        tip = self._service.refs.get_tip(self._family)
        is_behind = work.state.config.merge is not MergeMode.NONE and tip != work.state.base_commit
        if entry.outcome is QueueOutcome.CONFLICT:
            reason = "your work conflicts with work that was integrated since you began"
            if not work.rebase(tip):
                reason += ", and its files changed while the gate ran; finish again"
            else:
                reason += self._describe_conflicts()
            return _reject_untested(RejectionKind.CONFLICT, reason)
        verification = entry.verification
        assert verification
        if is_behind:
            alone = self._verify_alone(entry, confirms_failure=False)
            if alone.status is not VerificationStatus.FAILED:
                cause = "your work passes alone, but with the work integrated since you began"
                verification = replace(verification, reason=f"{cause}, {verification.reason}")
        self._write_log(verification)
        log_path = verification.log_paths[0]
        details = [
            strip_control_characters(
                extract_failure_output(log_path, _FEEDBACK_OUTPUT_BYTES)
            ).strip(),
            f"The full log is {self._hop_directory}/verify.log.",
        ]
        if outside_paths := [path for path in unsaved_paths if path.startswith("../")]:
            details.append(
                f"The tests ran without your edits of {format_names(outside_paths)}, "
                "because no commit can hold a file outside the repository."
            )
        if ignored_paths := [path for path in unsaved_paths if not path.startswith("../")]:
            details.append(
                f"The tests ran without {format_names(ignored_paths)}, which git ignores. "
                "`git add -f` includes a file."
            )
        if verification.baseline_failure:
            details.append(f"Note that {verification.baseline_failure}.")
        if is_behind and work.rebase(tip):
            details.append(f"Your sandbox now has the integrated work{self._describe_conflicts()}.")
        return RejectionError(
            RejectionKind.FAILURE, verification, "\n\n".join(filter(None, details))
        )

    def _describe_conflicts(self) -> str:
        state = self._work.state
        text = ""
        if marked := [
            path for path in state.conflicted_paths if path not in state.markerless_paths
        ]:
            text += f". Resolve the markers in: {', '.join(marked)}"
        if state.markerless_paths:
            text += (
                ". These can have no markers, so write, touch or delete each: "
                f"{', '.join(state.markerless_paths)}. `git show {str(state.saved_commit)[:12]}:PATH` "
                "gives your version, and `git show HEAD:PATH` the integrated one"
            )
        return text

    def _write_log(self, verification: Verification) -> None:
        os.makedirs(self._hop_directory, exist_ok=True)
        remove_file(f"{self._hop_directory}/verify.log")  # the agent may have left a symlink
        with open(f"{self._hop_directory}/verify.log", "wb") as destination:
            for log_path in verification.log_paths:
                with suppress(FileNotFoundError), open(log_path, "rb") as source:
                    shutil.copyfileobj(source, destination)

    def _reject(self, rejection: RejectionError) -> None:
        state = self._work.state
        counter = "conflict_count" if rejection.kind is RejectionKind.CONFLICT else "failure_count"
        attempt_count = getattr(state, counter) + 1
        remaining_count = MAX_GATE_ATTEMPTS - attempt_count
        redact = self._store.redactor.redact_text
        evidence = redact("\n\n".join(filter(None, (str(rejection), rejection.details))))
        advice = "No attempts are left; stop working."
        if remaining_count > 0:
            advice = f"{format_count(remaining_count, 'attempt')} left: fix this, and finish again."
        with self._store.ledger.transaction():
            task = self._store.ledger.resolve_task(self._task_id)
            if remaining_count <= 0 and not task.has_ended:
                summary = redact(self._summarize(rejection))
                reason = f"the gate rejected it {format_count(attempt_count, 'time')}: {summary}"
                task = self._store.end_task(task, make_failure(reason))
                self._service.board.add_graveyard_entry(task, state.goals, summary, evidence)
            self._work.store_state(
                phase=GatePhase.WORKING,
                candidate_commit=None,
                verification=replace(rejection.verification, reason=redact(str(rejection))),
                answered_requests=[r for r in state.waiting_requests if r != _EXIT_REQUEST],
                is_exit_rejected=_EXIT_REQUEST in state.waiting_requests,
                waiting_requests=[],
                feedback=f"the gate rejected your work: {evidence}\n\n{advice}",
                **{counter: attempt_count},
            )

    def _summarize(self, rejection: RejectionError) -> str:
        """Return the reason, with the last line of output if no failing test has a name."""
        verification = rejection.verification
        if verification.failing_tests or not verification.log_paths:
            return format_single_line(verification.reason, 1000)
        output = extract_failure_output(verification.log_paths[0], 2000).strip()
        last_line = format_single_line(output.rpartition("\n")[2])
        return format_single_line(f"{verification.reason}: {last_line}".removesuffix(": "), 1000)

    # Acceptance

    def _describe_work(self) -> None:
        """Write `work.patch` and `verify.log`, and store the diffstat."""
        state = self._work.state
        git = self._git
        if state.verification:
            self._write_log(state.verification)
        commit = state.candidate_commit
        if commit is None or self._hop.task.has_ended:
            return
        revisions = (f"{commit}^", commit)
        patch_path = f"{self._hop_directory}/work.patch"
        os.makedirs(self._hop_directory, exist_ok=True)
        remove_file(patch_path)
        with run_in_background(partial(git.format_shortstat, *revisions)) as get_diffstat:
            git.run(*PATCH_ARGUMENTS, "--binary", f"--output={patch_path}", *revisions)
            redact_file(self._store.redactor, patch_path)  # its context is the user's own lines
            fields = git.list_fields("diff-tree", "-r", "--name-status", *revisions)
            diffstat = get_diffstat()
        edited_tests = [
            f"{change} {path}"
            for change, path in zip(fields[::2], fields[1::2], strict=True)
            if is_test_path(path)
        ]
        self._work.update_state(diffstat=diffstat, edited_tests=edited_tests[:_MAX_EDITED_TESTS])

    def _accept(self) -> None:
        state = self._work.state
        verification = state.verification
        with self._store.ledger.transaction():
            task = self._store.ledger.resolve_task(self._task_id)
            if task.has_ended:
                return
            self._work.store_state(
                phase=GatePhase.ACCEPTED,
                accepted_commit=state.candidate_commit,
                needs_checkout_merge=state.is_integrated
                and state.config.merge is MergeMode.CHECKOUT,
            )
            task = self._store.end_task(
                task, Outcome(DONE, result=state.result, file=state.result_file)
            )
            if (
                verification
                and verification.status is VerificationStatus.PASSED
                and not verification.has_new_flaky_tests
            ):
                self._service.board.add_verified_entry(
                    task, state.goals, f"{self._hop_directory}/work.patch"
                )


class SandboxExtension(HopExtension):
    """Runs a hop in a sandbox. Unless that is read-only, the gate decides its outcome."""

    def __init__(self, service: SandboxService, hop: Hop, state: SandboxState) -> None:
        task = hop.task
        self._service = service
        self._store = service.store
        self._hop = hop
        if task.state == RUNNING and state.phase is GatePhase.ACCEPTED:
            state = replace(state, phase=GatePhase.INTEGRATING)  # 0.8.0 stored these separately
        self._work = TaskSandbox(service.pool, self._store, task, state)
        self._is_open = task.state != PENDING
        self._is_isolated: bool | None = None  # None until the first launch of this hop
        self._has_rejected_exit = False
        service.active_task_ids.add(task.task_id)
        active = hop.active_workspace
        self._context = self._build_context(
            active.workspace if active else None,
            state.config,
            is_remote=active is not None and active.is_remote,
        )
        self._gate = None
        if not state.config.read_only:
            self._gate = Gate(service, hop, self._work, self._context)
            service.queue.add_hop(task, lambda: self._work.state.phase)
        if self._is_open:
            self._work.adopt()

    def _build_context(
        self, workspace: Workspace | None, config: SandboxConfig, *, is_remote: bool
    ) -> TestContext:
        task = self._hop.task
        workspace_env: Mapping[str, str] = {}
        if workspace:
            with suppress(SwarmError):  # the hop's start reports this
                workspace_env = resolve_env(workspace, self._service.hop_context.inherited.env)
        plan = TestPlan(config, workspace_env, is_remote=is_remote)
        path_env = build_path_env(self._store.root, task)
        return TestContext(plan, task.family, str(task.attempt), path_env, self._run_check)

    def _run_check(self, check: Check) -> CheckResult:
        """Run `check` on the host where the hop runs."""
        assert self._hop.terminal_session
        return self._hop.terminal_session.run_check(check, self._service.hop_context.inherited)

    @property
    def blocks_children(self) -> bool:
        return self._gate is not None

    @property
    def is_deciding(self) -> bool:
        return self._work.state.is_submitted

    @property
    def excluded_seconds(self) -> float:
        return self._gate.elapsed_s if self._gate else 0

    def resume(self) -> None:
        with suppress(SwarmError, OSError):  # the gate reports a fault of git
            self._work.sandbox.worktree.relink_agent_repository()
        if self._gate:
            self._gate.resume()

    def prepare_launch(self, overrides: LaunchOverrides) -> None:
        active = self._hop.active_workspace
        assert active is not None  # only an adopted hop has none
        if active.uses_channel:
            raise SwarmError(
                f"workspace {active.workspace.path}: a sandbox supports neither the agent "
                'pi-onlyne nor the terminal none; use "agent": "pi", and another terminal'
            )
        if self._is_isolated is None:
            self._hop.run_interruptibly(partial(self._decide_isolation, active))
        if not self._is_open:
            self._hop.run_interruptibly(partial(self._open, active))
            self._is_open = True
        if self._gate and not self._hop.resumes_session:
            self._store.events.retry_on_storage_error(self._withdraw_earlier_sends)
        ledger = self._store.ledger
        family = self._hop.task.family
        state = self._work.state
        sandbox = self._work.sandbox
        base_commit = ledger.get_base_commit(family) or state.base_commit
        diffstat = ""
        if state.config.read_only and base_commit != state.base_commit:
            git = self._service.pool.repository.git
            base_commit = git.run("merge-base", base_commit, state.base_commit)
            diffstat = git.format_diffstat(base_commit, state.base_commit)
        note = format_sandbox_note(
            state,
            base_commit,
            diffstat,
            ledger.get_baseline_failure(family),
            is_for_model=active.agent.is_preset,
        )
        env = sandbox.build_env(self._context.plan.workspace_env, state.port_index)
        env |= sandbox.prepare_agent(self._service.hop_context.inherited.env | env)
        if self._gate:
            env["ONLYNE_SWARM_GATE"] = "1"
        overrides.directory = sandbox.path
        overrides.env |= env
        overrides.task_notes.append(note)
        if state.cancelled_send_count:
            overrides.task_notes.append(_CANCELLED_SENDS_NOTE)
        if state.is_feedback_pending:
            overrides.resume_notes.append(f"You were started again because {state.feedback}")
        overrides.is_read_only = state.config.read_only
        if self._is_isolated:
            overrides.wrap_argv = partial(self._isolate_argv, active, env)
        overrides.allowed_commands += [*state.test_commands, *state.config.checks]
        overrides.redirect_argv = sandbox.redirect_argv

    def _withdraw_earlier_sends(self) -> None:
        """An agent that starts from scratch will send its tasks again."""
        with self._store.ledger.transaction():
            if withdrawn_count := self._service.withdraw_sends(self._hop.task):
                self._work.store_state(cancelled_send_count=withdrawn_count)

    def _decide_isolation(self, active: ActiveWorkspace) -> None:
        isolate = self._work.state.config.isolate
        if not isolate:
            self._is_isolated = False
            return
        terminal = self._service.hop_context.get_terminal(active.terminal_name)
        problem = terminal.find_isolation_problem(active.workspace.config.terminal_args)
        self._is_isolated = should_isolate(isolate, problem)
        ledger = self._store.ledger
        task = self._hop.task
        history = ledger.get_record(HopHistory, task.task_id) or HopHistory()
        is_isolated = self._is_isolated and history.is_isolated is not False  # in every launch
        ledger.set_record(task.task_id, task.family, replace(history, is_isolated=is_isolated))

    def _isolate_argv(
        self,
        active: ActiveWorkspace,
        env: Mapping[str, str],
        argv: list[str],
        agent_context: AgentContext,
    ) -> list[str]:
        root = self._store.root
        command_env = {**env, **self._context.path_env}
        spec = self._work.sandbox.create_isolation_spec(self._work.state.config, command_env)
        assert spec
        argv = active.agent.permit_directories(argv, list_writable_directories(spec))
        spec = add_agent_access(
            spec,
            root,
            active.agent,
            active.workspace.config.model,
            self._service.hop_context.inherited.env | command_env,
            list_referenced_paths(root, self._store.ledger, self._hop.task),
            agent_context.session,
        )
        return [*build_wrapper(spec, is_remote=active.is_remote), *argv]

    def _open_new(self, active: ActiveWorkspace) -> None:
        context = self._context
        plan = context.plan
        tip, work = self._service.refs.get_start(context.family, is_read_only=not self._gate)
        self._work.open(
            tip,
            plan.workspace_env,
            context.path_env,
            self._service.bind_check_runner(active),
            is_remote=plan.is_remote,
            uncombined_work=work,
        )

    def _open(self, active: ActiveWorkspace) -> None:
        self._service.closing_lock.wait()  # an earlier attempt's sandbox may be closing
        try:
            if not self._work.reopen(is_remote=active.is_remote):
                self._open_new(active)
        except SwarmError as error:
            if self._service.pool.is_disk_full():
                raise UnavailableError(f"the disk is full: {error}") from error
            raise
        if self._gate:
            self._require_test_programs()
        self._start_baselines(active)

    def _require_test_programs(self) -> None:
        """Hold the hop, before its agent spends anything, while its tests cannot run."""
        state = self._work.state
        sandbox = self._work.sandbox
        env = sandbox.build_env(self._context.plan.workspace_env, state.port_index)
        for argv in state.test_commands:
            if program := sandbox.find_missing_program(
                argv, self._service.hop_context.inherited.env | env
            ):
                message = (
                    f"the test command `{shlex.join(argv)}` needs {program}, which is not "
                    'installed; install it, or set "verify" in the sandbox'
                )
                self._service.report_missing_program(self._hop.task, program, message)
                raise UnavailableError(message)

    def _start_baselines(self, active: ActiveWorkspace) -> None:
        """A read-only hop starts those of its targets. A remote one must wait for its node."""
        targets = [active]
        if not self._gate:
            registry = self._service.hop_context.workspaces
            targets = [registry[path] for path in active.workspace.back_edges if path in registry]
        for target in targets:
            config = target.workspace.config.sandbox
            if config and not config.read_only and not target.is_remote:
                context = self._build_context(target.workspace, config, is_remote=False)
                self._service.start_baseline(
                    replace(context, run_check=self._service.pool.run_check)
                )

    def intercept_result(self, outcome: Outcome, request_id: str) -> bool:
        if self._gate is None:
            return False
        if self._hop.task.state == RUNNING or request_id in self._work.state.answered_requests:
            self._gate.request_verification(outcome, request_id)
        return True

    def handle_exit(self, outcome: Outcome | None, *, can_restart: bool) -> ExitDecision:
        """Gate an agent that exits without `complete`, and restart one whose work is rejected."""
        gate = self._gate
        if gate is None:
            return ExitDecision.FINISH
        hop = self._hop
        # After a kill of the scheduler, the same exit must not cost a second attempt.
        is_rejected = self._work.state.is_exit_rejected
        if hop.task.state == RUNNING and outcome and outcome.state == DONE and not is_rejected:
            self._store.events.retry_on_storage_error(
                partial(gate.request_verification, outcome, _EXIT_REQUEST)
            )
        waits = (self._work.state.is_submitted or is_rejected) and can_restart
        if waits:
            gate.wait_for_verdict()
        gate.cancel_verification()
        if not waits or hop.task.state != RUNNING:
            return ExitDecision.FINISH
        # Two agents must never share a sandbox.
        self._service.hop_context.sweeper.sweep({hop.task.task_id})
        self._has_rejected_exit = True
        return ExitDecision.RESTART

    def record_decision(self, decision: ExitDecision) -> None:
        """Keep the sandbox of a task that will continue, and withdraw the sends of one that failed."""
        task = self._store.ledger.resolve_task(self._hop.task.task_id)
        is_requeued = task.state == PENDING and decision is not ExitDecision.FINISH
        if is_requeued or (task.fault and task.retried_as):
            self._work.store_state(
                is_suspended=True,
                is_exit_rejected=False,
                was_restarted=self._work.state.was_restarted or self._has_rejected_exit,
                # A launch that met a hold may have ended before the model read the feedback.
                is_feedback_pending=self._has_rejected_exit
                or (self._work.state.is_feedback_pending and not is_requeued),
                cancelled_send_count=0,
            )
            self._store.ledger.after_commit(partial(setattr, self, "_has_rejected_exit", False))
        elif self._gate and task.has_ended and task.ledger_state != DONE:
            self._service.withdraw_sends(task)

    def release_resources(self) -> None:
        service = self._service
        task = self._hop.task
        retry = self._store.events.retry_on_storage_error
        try:
            if self._gate and self._is_open:
                self._gate.cancel_verification()
            if retry(partial(service.is_kept, task, self._work.state)):
                self._work.suspend()
            else:
                self._work.close()
        finally:
            service.active_task_ids.discard(task.task_id)
            if self._gate:
                service.queue.remove_hop(task)
        if self._work.state.is_suspended or task.retry_of:  # a cancel may have come meanwhile
            retry(partial(service.close_suspended, task))
        self._hop.redact_output()
        if self._work.state.needs_checkout_merge:
            service.merge_after_hop(self._hop)
            self._work.update_state(needs_checkout_merge=False)
        retry(partial(service.stop_unneeded_baselines, task.family))


class FollowUpExtension(HopExtension):
    """Tells a hop about the family that its own continues through `submit --base`."""

    def __init__(self, store: TaskStore, hop: Hop) -> None:
        self._store = store
        self._hop = hop

    def prepare_launch(self, overrides: LaunchOverrides) -> None:
        ledger = self._store.ledger
        origin = ledger.get_origin(self._hop.task.family)
        if origin and origin.family and (earlier_task := ledger.get_task(origin.family)):
            last_task = ledger.get_last_done_task(earlier_task)
            result = read_stored_result(self._store.root, last_task)["result"] if last_task else ""
            note = format_follow_up_note(self._store, earlier_task, result or "")
            overrides.task_notes.append(note)


class ReviewExtension(FollowUpExtension):
    """Shows a reviewer the gate's results, and asks a preset once more for a missing verdict.

    It must precede the `SandboxExtension`, so that the reviewer's view has all the covered work.
    """

    def __init__(self, service: SandboxService, hop: Hop) -> None:
        super().__init__(service.store, hop)
        self._service = service
        self._result_without_verdict: str | None = None

    def _get_record(self) -> ReviewTask:
        return self._store.ledger.get_record(ReviewTask, self._hop.task.task_id) or ReviewTask()

    def _store_record(self, **changes: Any) -> None:
        task = self._hop.task
        record = replace(self._get_record(), **changes)
        self._store.ledger.set_record(task.task_id, task.family, record)

    def _format_instruction(self) -> str:
        """Return how to give a verdict. An argv agent is a program, and gets no instruction."""
        active = self._hop.active_workspace
        if active is None or not active.agent.is_preset:
            return ""
        means = _VERDICT_TOOL if active.agent.hands_off_with_tools else _VERDICT_COMMANDS
        return (
            f"End with {means}. The text gives your reasons, for the user. Approve only if the "
            "work can be merged as it is; if you send any of it back, reject."
        )

    def _can_remind(self, record: ReviewTask) -> bool:
        active = self._hop.active_workspace
        is_model = active is not None and active.agent.uses_model and not active.uses_channel
        return is_model and self._hop.task.state == RUNNING and record.verdict is None

    def prepare_launch(self, overrides: LaunchOverrides) -> None:
        super().prepare_launch(overrides)
        ledger = self._store.ledger
        task = self._hop.task
        record = self._get_record()
        if record.covered_task_ids is None:
            continued = ledger.get_record(ReviewTask, self._hop.continues_task_id or "")
            covered_ids = continued.covered_task_ids if continued else None
            if covered_ids is None:
                covered_ids = list(list_accepted_work(ledger, task.family))
            self._store_record(covered_task_ids=covered_ids)
        instruction = self._format_instruction()
        overrides.task_notes.append(format_review_note(ledger, task, instruction))
        if record.reminded_request_id is not None and record.verdict is None:
            reminder = f"You gave no verdict. Do not send any task again. {instruction}"
            overrides.resume_notes.append(reminder)
            result = quote_text(record.text)
            overrides.task_notes.append(
                f"\nYou have reviewed this once:\n\n{result}\n\n{reminder}\n"
            )

    def intercept_result(self, outcome: Outcome, request_id: str) -> bool:
        record = self._get_record()
        is_first = record.reminded_request_id in (None, request_id)
        if request_id and is_first and self._can_remind(record):
            text = format_stored_text(self._store, outcome.result)
            self._store_record(reminded_request_id=request_id, text=text)
            raise SwarmError(f"a reviewer must give a verdict. {self._format_instruction()}")
        return False

    def handle_exit(self, outcome: Outcome | None, *, can_restart: bool) -> ExitDecision:
        record = self._store.events.retry_on_storage_error(self._get_record)
        is_first = record.reminded_request_id is None
        if not (outcome and outcome.state == DONE and is_first and self._can_remind(record)):
            return ExitDecision.FINISH
        self._result_without_verdict = format_stored_text(self._store, outcome.result)
        self._service.hop_context.sweeper.sweep({self._hop.task.task_id})
        return ExitDecision.RESTART

    def record_decision(self, decision: ExitDecision) -> None:
        if self._result_without_verdict is not None and self._get_record().verdict is None:
            self._store_record(reminded_request_id=_EXIT_REQUEST, text=self._result_without_verdict)

    def release_resources(self) -> None:
        if self._hop.task.ledger_state == DONE:
            self._service.merge_after_hop(self._hop)
