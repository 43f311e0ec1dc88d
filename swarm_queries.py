"""Read-only views of a swarm, and their result types. They work with or without a scheduler.

`OperationContext` is defined here rather than with the operations, because every client command
imports `swarm_operations`, and creating a dataclass takes over 1 ms.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, Literal, NotRequired, Self, TypedDict, cast

lazy import gevent
lazy from gevent.util import wrap_errors

from swarm_errors import SwarmError, UsageError, build_unknown_workspace_error, format_suggestion
from swarm_ledger import open_readonly_ledger
from swarm_output import get_last_activity_time, read_job_result, read_stored_result
from swarm_paths import ROOT_WORKSPACE, Root, normalize_workspace_path
from swarm_task import (
    BUILT_IN_AGENTS,
    DONE,
    FIRST_PORT,
    FIRST_TEST_PORT,
    LIFECYCLE,
    MAX_GATE_ATTEMPTS,
    PENDING,
    RUNNING,
    STEPS,
    AlertJson,
    AlertKind,
    BacklogMember,
    FailureKind,
    GatePhase,
    HoldJson,
    HopHistory,
    PauseKind,
    ProviderErrorKind,
    Question,
    SandboxState,
    Spend,
    Task,
    VerificationSummary,
    WaitReason,
    WaitStatus,
    decode_pause_reason,
)
from swarm_text import format_duration, format_short_id, format_single_line, map_strings
lazy from swarm_agents import get_agent, resolve_agent
lazy from swarm_backlog import Backlog, find_backlog, get_backlog_status, list_items
lazy from swarm_board import USER, BoardState
lazy from swarm_config import is_enabled
lazy from swarm_continuation import list_notes
lazy from swarm_review import get_review
lazy from swarm_secrets import Redactor
lazy from swarm_terminal import describe_remote_job
lazy from swarm_tree import Tree

if TYPE_CHECKING:
    from swarm_admission import Admission, HoldRegistry
    from swarm_backlog import BacklogService, ItemRow
    from swarm_board import Board, BoardJson
    from swarm_config import Settings
    from swarm_events import EventBus
    from swarm_gate import SandboxService
    from swarm_jobs import JobManager
    from swarm_ledger import Ledger
    from swarm_process import InheritedEnvironment
    from swarm_review import ReviewJson
    from swarm_scheduler import Scheduler
    from swarm_store import TaskStore
    from swarm_terminal import RemoteJob
    from swarm_tree import Workspace
    from swarm_workspaces import WorkspaceRegistry

_SUMMARY_ROW_COUNT = 20
_MAX_ROW_COUNT = 100_000
_MAX_PEER_COUNT = 1000
_MAX_CHILD_COUNT = 200
_MAX_WORKSPACE_COUNT = 200
_MAX_TEXT_CHARS = 65536
_MAX_MESSAGE_BYTES = 4 * _MAX_TEXT_CHARS  # redacted before it is truncated further
_ROWS_PER_YIELD = 100
_ACTIVE = "active"  # as a filter: pending or running
_STATE_FILTERS = (*LIFECYCLE, _ACTIVE, "all")
_MAX_TITLE_CHARS = 100
_MAX_QUESTION_CHARS = 500
_OVERVIEW_FIELDS = (
    "task_id",
    "family",
    "to_ws",
    "state",
    "outcome",
    "title",
    "out_head",
    "reason",
    "waiting_for",
    "handoff_ready",
    "retried_as",
)
# The fields of a job's result file that duplicate fields of its task.
_DUPLICATE_JOB_FIELDS = ("task_id", "state", "reason", "result", "result_file", "content")
_WAIT_DESCRIPTIONS = {
    WaitReason.QUESTION: "your answer to its question",
    WaitReason.DAILY_BUDGET: "the daily budget",
    WaitReason.SENDER: "the work of {short_id} to be integrated",
    WaitReason.DEPENDENCIES: "the end of {subject}",
    WaitReason.FAMILY_PAUSED: "`resume {short_id}`",
    WaitReason.SWARM_PAUSED: "`resume`",
    WaitReason.STOPPING: "the next scheduler",
    WaitReason.WORKSPACE_MISSING: "its workspace to be restored",
    WaitReason.WORKSPACE_DISABLED: "its workspace to be enabled",
    WaitReason.HOLD: "the hold on {subject}",
    WaitReason.ALERT: "an alert to clear",
    WaitReason.SUBMIT_TURN: "earlier submissions to the cluster",
    WaitReason.JOB_WORKER: "a free job worker",
    WaitReason.CONCURRENCY: "a hop of its workspace to end",
    WaitReason.WORKER: "a free worker",
    WaitReason.NO_SCHEDULER: "a scheduler",
}
_VERIFICATION_LABELS = {
    "passed": "tests passed",
    "no_new_failures": "no new test failures",
    "tests_changed": "tests changed",
    "unverified": "unverified",
}


@dataclass(frozen=True, kw_only=True)
class OperationContext:
    """The objects of a running scheduler that operations use."""

    root: Root
    settings: Settings
    inherited: InheritedEnvironment
    ledger: Ledger
    store: TaskStore
    events: EventBus
    scheduler: Scheduler
    workspaces: WorkspaceRegistry
    admission: Admission
    holds: HoldRegistry
    board: Board
    jobs: JobManager
    sandboxes: SandboxService
    backlogs: BacklogService


class SpendRow(TypedDict):
    tokens: int
    cost_usd: float | None
    unpriced: int  # the number of hops that used tokens and reported no cost
    cost_estimated: bool


type HoldRow = HoldJson
type AlertRow = AlertJson


class TaskSummary(TypedDict):
    """The fields that a task has in both `list` and `report`."""

    task_id: str
    from_ws: str
    to_ws: str
    transfer_send_to: str  # the parent's task id
    attempt: int
    out_head: str
    reason: str
    agent: str
    retried_as: str
    queued_at: float
    started_at: float | None
    ended_at: float | None
    tokens: int | None
    cost_usd: float | None
    cost_estimated: bool
    unpriced: int  # 1 if `cost_usd` omits tokens that have no price
    usage_unknown: bool  # a model ran, and reported no token count


class TaskRow(TaskSummary):
    family: str
    state: str
    terminal: str
    retry_of: str
    notice: int
    job: str
    fault: str
    denied: list[str]
    created_at: int  # `queued_at` as the Rust client reads it
    isolated: bool | None  # None unless it has started with `sandbox.isolate` set
    outcome: str | None
    title: str
    failure_kind: str | None  # a `FailureKind`
    handoff_ready: NotRequired[bool]
    slurm: NotRequired[RemoteJob]
    last_activity: NotRequired[float | None]  # only while running
    # These are present only while the task is pending.
    waiting_for: NotRequired[str]
    wait_reason: NotRequired[str]  # a `WaitReason`
    wait_subject: NotRequired[str]


class TaskPage(TypedDict):
    rows: list[TaskRow]
    total: int  # the number of matching tasks on all pages


class QuestionRow(TypedDict):
    task_id: str
    family: str
    to_ws: str
    text: str
    options: list[str]
    asked_at: float
    answer: str | None


class NoteRow(TypedDict):
    text: str
    sender: str
    sent_at: float
    delivered: bool


class UnreadMessageRow(TypedDict):
    by: str  # the sender's task id
    family: str
    at: float
    text: str


class IsolationSummary(TypedDict):
    """The ids of the running and last ended tasks whose template sets `sandbox.isolate`."""

    isolated: list[str]
    not_isolated: list[str]


class StateCount(TypedDict):
    ws: str
    state: str
    n: int


EdgeCount = TypedDict("EdgeCount", {"from": str, "to": str, "n": int})


class Graph(TypedDict):
    """The keys are those of the Rust scheduler."""

    by_ws: list[StateCount]
    edges: list[EdgeCount]


class SandboxFields(TypedDict):
    sandbox: str | None
    port: int | None
    test_port: int | None
    tries_left: int | None
    conflict_tries_left: int | None
    work: str | None
    verification: VerificationSummary | None
    baseline_failure: str | None


class TaskDetail(TaskRow, SandboxFields):
    payload: NotRequired[str]  # `status_self` omits both payload fields
    payload_bytes: NotRequired[int]
    result: str | None
    result_file: str | None
    job_result: dict[str, object] | None
    hop_dir: str | None
    after: list[str]
    family_spend: SpendRow
    lease_left_s: float | None  # only `status_self` sets it
    run_dir: str
    sent: list[TaskRow]
    questions: list[QuestionRow]
    notes: list[NoteRow]
    review: ReviewJson | None  # of its family


class OutcomeRow(TypedDict):
    task_id: str
    transfer_send_to: str
    from_ws: str
    to_ws: str
    out_head: str
    reason: str
    ended_at: float | None
    state: str


class SchedulerInfo(TypedDict):
    """A stopped scheduler has only `state`."""

    state: Literal["running", "stopping", "stopped"]
    pid: NotRequired[int]
    started_at: NotRequired[float]
    terminal: NotRequired[str]
    tree_version: NotRequired[int]
    workers: NotRequired[int | None]


class Status(TypedDict):
    root: str
    workspaces: int
    tasks_by_state: dict[str, int]
    ledger_tail: list[OutcomeRow]
    scheduler: SchedulerInfo
    running: list[TaskRow]
    pending: list[TaskRow]
    paused: bool
    paused_families: dict[str, str]  # the reason, by family id
    holds: list[HoldRow]
    spend: SpendRow
    spend_by_workspace: dict[str, SpendRow]
    spend_by_family: dict[str, SpendRow]
    questions: list[QuestionRow]
    messages: list[UnreadMessageRow]
    isolation: IsolationSummary
    alerts: list[AlertRow]
    orphans: list[str]
    dangling: list[str]


class WorkspaceRow(TypedDict):
    path: str
    name: str
    model: dict[str, str]
    back_edges: list[str]
    agent: str
    swarm: str  # the toggle state
    terminal: str | None
    channel: str | None
    daemon: Literal["ready", "offline"]
    live: int  # the number of running hops


class MessageRow(TypedDict):
    workspace: str
    direction: str
    at: float
    text: str


class PeerRow(TypedDict):
    task_id: str
    to_ws: str
    family: str
    title: str
    goals: list[str]


class Overview(TypedDict):
    scheduler: str
    held_up: list[str]
    questions: list[QuestionRow]
    messages: list[UnreadMessageRow]
    workspaces: list[str]
    tasks: list[dict[str, object]]  # the `_OVERVIEW_FIELDS` of each task that are not empty


class LastResult(TypedDict):
    task_id: str
    to_ws: str
    result: str | None
    result_file: str | None


class OpenVerdict(TypedDict):
    task_id: str
    family: str
    ended: Literal[False]
    open: int
    paused: str | None  # the reason, if the family's budget blocks every open task
    needs_person: list[str]  # if nothing can run until a person acts, each cause with its command


class EndedVerdict(TypedDict):
    task_id: str
    ended: Literal[True]
    all_done: bool
    outcomes: dict[str, int]
    not_done: list[TaskRow]
    last: LastResult | None
    review: ReviewJson | None  # only for a whole family that has a reviewer


class BacklogVerdict(TypedDict):
    task_id: str  # the backlog's id
    ended: bool
    all_done: bool
    items: list[ItemRow]
    needs_person: list[str]


type TaskVerdict = OpenVerdict | EndedVerdict
type Verdict = TaskVerdict | BacklogVerdict


class Queries:
    """Builds results from `ledger`, and from a running scheduler if `context` is not None.

    With `may_yield`, a long query lets the scheduler's other greenlets run.
    """

    def __init__(
        self,
        root: Root,
        ledger: Ledger,
        context: OperationContext | None = None,
        *,
        may_yield: bool = False,
    ) -> None:
        self.root = root
        self.ledger = ledger
        self._context = context
        self._may_yield = may_yield

    @classmethod
    def from_context(cls, context: OperationContext, *, may_yield: bool = False) -> Self:
        return cls(context.root, context.ledger, context, may_yield=may_yield)

    def get_status(self) -> Status:
        ledger = self.ledger
        if self._context:
            alerts = self._context.events.alerts
            workspace_count = len(self._context.workspaces.tree.workspaces)
        else:
            alerts = ledger.list_alerts()
            workspace_count = len(self.root.list_workspace_paths())
        spend_by_workspace = ledger.get_spend_by_workspace()
        ended_tasks = ledger.list_last_ended(_SUMMARY_ROW_COUNT)
        running_rows = self.list_tasks(state=RUNNING, limit=_SUMMARY_ROW_COUNT)
        recent_families = [row["family"] for row in running_rows]
        recent_families += [task.family for task in ended_tasks]
        now = time.time()
        return {
            "root": self.root.path,
            "workspaces": workspace_count,
            "tasks_by_state": ledger.count_tasks_by_state(),
            "ledger_tail": [_build_outcome_row(task) for task in ended_tasks],
            "scheduler": self._get_scheduler_info(),
            "running": running_rows,
            "pending": self.list_tasks(state=PENDING, limit=_SUMMARY_ROW_COUNT),
            "paused": ledger.is_swarm_paused(),
            "paused_families": list_pause_reasons(ledger),
            "holds": [hold.serialize() for hold in ledger.list_holds() if hold.is_active(now)],
            "spend": build_spend_row(reduce(Spend.add, spend_by_workspace.values(), Spend())),
            "spend_by_workspace": {
                path: build_spend_row(spend) for path, spend in spend_by_workspace.items()
            },
            "spend_by_family": {
                family: self._get_family_spend(family) for family in dict.fromkeys(recent_families)
            },
            "questions": self.list_questions(limit=_SUMMARY_ROW_COUNT),
            "messages": list_unread_messages(ledger),
            "isolation": self._summarize_isolation(
                [*(row["task_id"] for row in running_rows), *(task.task_id for task in ended_tasks)]
            ),
            "alerts": [alert.serialize() for alert in alerts],
            "orphans": [
                alert.subject for alert in alerts if alert.kind == AlertKind.ORPHAN_INSTANCE
            ],
            "dangling": [
                alert.subject for alert in alerts if alert.kind == AlertKind.DANGLING_LINK
            ],
        }

    def list_workspaces(self) -> list[WorkspaceRow]:
        """List every workspace, parents first."""
        tree = self._context.workspaces.tree if self._context else Tree(self.root)
        return [self._build_workspace_row(workspace) for workspace in tree.workspaces.values()]

    def list_tasks(
        self,
        state: str | None = None,
        to: str | None = None,
        family: str | None = None,
        limit: int = 50,
    ) -> list[TaskRow]:
        """List tasks, newest first. See `build_filters` for the parameters."""
        return self.list_matching_tasks(
            self.build_filters(state=state, to=to, family=family), limit
        )

    def build_filters(
        self,
        *,
        state: str | None = None,
        to: str | None = None,
        sender: str | None = None,
        family: str | None = None,
        text: str | None = None,
        since: float | None = None,
        retries_only: bool = False,
    ) -> dict[str, Any]:
        """Validate the filters, and return those that are set as arguments for the ledger.

        `family` is the id of any task in the family. `to` may name a workspace that was removed,
        if the ledger has tasks for it.
        """
        if state and state not in _STATE_FILTERS:
            suggestion = format_suggestion(state, _STATE_FILTERS)
            raise UsageError(f"unknown state: {state[:40]}; {suggestion}")
        workspace_path = normalize_workspace_path(to) if to else None
        if to and not self.ledger.list_newest_tasks(1, to=workspace_path):
            known_paths = self.root.list_workspace_paths()
            if workspace_path not in known_paths:
                raise build_unknown_workspace_error(to, known_paths)
        filters = {
            "state": None if state == "all" else state,
            "to": workspace_path,
            "sender": normalize_workspace_path(sender) if sender else None,
            "family": self.ledger.resolve_task(family).family if family else None,
            "text": text,
            "since": since,
            "retries_only": retries_only,
        }
        return {name: value for name, value in filters.items() if value}

    def list_matching_tasks(
        self, filters: dict[str, Any], limit: int, offset: int = 0
    ) -> list[TaskRow]:
        """List the tasks that match `filters`, newest first, after skipping `offset` of them."""

        def list_tasks(ledger: Ledger) -> list[Task]:
            return ledger.list_newest_tasks(_clamp_limit(limit), offset=max(offset, 0), **filters)

        is_indexed = (
            filters.keys() <= {"state", "to", "family"} and offset + limit <= _ROWS_PER_YIELD
        )
        rows = []
        for task in list_tasks(self.ledger) if is_indexed else self._scan_ledger(list_tasks):
            rows.append(self._build_task_row(task))
            if self._may_yield and len(rows) % _ROWS_PER_YIELD == 0:
                gevent.sleep(0)
        return rows

    def get_task_page(self, filters: dict[str, Any], limit: int, offset: int) -> TaskPage:
        return {
            "rows": self.list_matching_tasks(filters, limit, offset),
            "total": self._scan_ledger(lambda ledger: ledger.count_tasks(**filters)),
        }

    def get_graph(self) -> Graph:
        """Count the tasks of each workspace by state, and those between each pair of workspaces."""
        state_counts: Counter[tuple[str, str]] = Counter()
        edge_counts: Counter[tuple[str, str]] = Counter()
        routes = self._scan_ledger(lambda ledger: ledger.count_tasks_by_route())
        for sender, recipient, state, count in routes:
            state_counts[recipient, state] += count
            if sender != recipient:
                edge_counts[sender, recipient] += count
        return {
            "by_ws": [
                {"ws": path, "state": state, "n": count}
                for (path, state), count in sorted(state_counts.items())
            ],
            "edges": [
                {"from": sender, "to": recipient, "n": count}
                for (sender, recipient), count in sorted(edge_counts.items())
            ],
        }

    def list_questions(self, family: str | None = None, limit: int = 50) -> list[QuestionRow]:
        """List the unanswered questions, oldest first. `family` is the id of any task in one."""
        family_id = self.ledger.resolve_task(family).family if family else None
        questions = self.ledger.list_open_questions(family_id)[: _clamp_limit(limit)]
        return list(map(self._build_question_row, questions))

    def list_messages(self, to: str | None = None, limit: int = 50) -> list[MessageRow]:
        """List the messages that started no task, newest first."""
        workspace_path = normalize_workspace_path(to) if to else None
        return [
            {
                "workspace": message.workspace,
                "direction": message.direction,
                "at": message.created_at,
                "text": self.redact_text(
                    message.body[:_MAX_MESSAGE_BYTES].decode(errors="replace")
                ),
            }
            for message in self.ledger.list_history(workspace_path, _clamp_limit(limit))
        ]

    def get_task_detail(self, task_id: str) -> TaskDetail:
        """Return the task whose id is or begins with `task_id`, or raise SwarmError."""
        task = resolve_target(self.ledger, task_id)
        if not isinstance(task, Task):
            short_id = format_short_id(task.backlog_id)
            raise SwarmError(f"{short_id} is a backlog; see `onlyne-swarm report {short_id}`")
        hop_directory = self.root.get_hop_directory(task.task_id)
        payload = self.ledger.get_payload(task.task_id)
        stored_result = read_stored_result(self.root, task)
        has_job_result = task.has_ended and task.agent in BUILT_IN_AGENTS
        children = self.ledger.list_children(task.task_id, _MAX_CHILD_COUNT)
        return {
            **self._build_task_row(task),
            "payload": self.redact_text(self.ledger.get_display_payload(task.task_id)),
            "payload_bytes": len(payload),
            "result": stored_result["result"],
            "result_file": stored_result["result_file"],
            "job_result": _read_job_fields(hop_directory) if has_job_result else None,
            "hop_dir": hop_directory if os.path.isdir(hop_directory) else None,
            "after": self.ledger.list_dependencies(task.task_id),
            "family_spend": self._get_family_spend(task.family),
            **self._get_sandbox_fields(task),
            "lease_left_s": None,
            "run_dir": self.root.get_run_directory(task.family),
            "sent": [self._build_task_row(child) for child in children],
            "questions": [
                self._build_question_row(question)
                for question in self.ledger.list_records(Question, task.family).values()
                if question.task_id == task.task_id
            ],
            "notes": [
                {
                    "text": self.redact_text(note.text),
                    "sender": note.sender,
                    "sent_at": note.sent_at,
                    "delivered": note.is_delivered,
                }
                for note in list_notes(self.root, task.task_id)
            ],
            "review": self._get_review(task.family),
        }

    def get_board(self) -> BoardJson:
        return self._get_board_state().serialize()

    def list_peers(self, goal: str | None = None) -> list[PeerRow]:
        """List the running hops and the goals that each holds; with `goal`, only its holder."""
        stakes = self._get_board_state().list_stakes()
        peers: list[PeerRow] = [
            {
                "task_id": task.task_id,
                "to_ws": task.to_ws,
                "family": task.family,
                "title": self._get_title(task),
                "goals": [stake.goal for stake in stakes if stake.author == task.task_id],
            }
            for task in self.ledger.list_newest_tasks(_MAX_PEER_COUNT, state=RUNNING)
        ]
        return [peer for peer in peers if not goal or goal in peer["goals"]]

    def get_overview(self, family: str | None, limit: int) -> Overview:
        """Return a summary that is short enough for a model's context."""
        status = self.get_status()
        return {
            "scheduler": status["scheduler"]["state"],
            "held_up": list_blockers(status),
            "questions": status["questions"],
            "messages": status["messages"],
            "workspaces": self.root.list_workspace_paths()[:_MAX_WORKSPACE_COUNT],
            "tasks": [
                {name: row.get(name) for name in _OVERVIEW_FIELDS if row.get(name)}
                for row in self.list_tasks(family=family, limit=limit)
            ],
        }

    def get_verdict(self, task_id: str) -> Verdict:
        """Return whether a task and all its descendants have ended, and their outcomes."""
        task = resolve_target(self.ledger, task_id)
        if not isinstance(task, Task):
            return self.get_backlog_verdict(task, is_blocked=False)
        if open_tasks := self.ledger.list_open_lineage(task):
            return self._build_open_verdict(task, open_tasks)
        outcome_counts = self.ledger.count_lineage_outcomes(task)
        unsuccessful_tasks = self.ledger.list_unsuccessful_tasks(task, _SUMMARY_ROW_COUNT)
        is_whole_family = self.ledger.list_attempts(task)[0].task_id == task.family
        return {
            "task_id": task.task_id,
            "ended": True,
            "all_done": set(outcome_counts) == {DONE},
            "outcomes": outcome_counts,
            "not_done": [self._build_task_row(member) for member in unsuccessful_tasks],
            "last": self._get_last_result(task),
            "review": self._get_review(task.family) if is_whole_family else None,
        }

    def get_backlog_verdict(self, backlog: Backlog, *, is_blocked: bool) -> BacklogVerdict:
        """Return the state of each item. `is_blocked` says that only a person can continue them."""
        status = get_backlog_status(self.ledger, backlog)
        actions = []
        if is_blocked and not status["ended"]:
            if pause_reason := self._get_budget_pause_reason(backlog.backlog_id):
                actions.append(describe_pause(backlog.backlog_id, pause_reason))
            for item in list_items(self.ledger, backlog):
                if item.family and self.ledger.has_unended_tasks(item.family):
                    if pause_reason := self._get_budget_pause_reason(item.family):
                        actions.append(describe_pause(item.family, pause_reason))
                    actions += map(describe_question, self.list_questions(item.family))
            actions += self._describe_swarm_blockers()
        return {
            "task_id": backlog.backlog_id,
            "ended": status["ended"],
            "all_done": status["all_done"],
            "items": cast("list[ItemRow]", map_strings(self.redact_text, status["items"])),
            "needs_person": actions,
        }

    def _get_budget_pause_reason(self, family_id: str) -> str | None:
        family = self.ledger.get_family(family_id)
        return family.pause_reason if family and family.pause_kind is PauseKind.BUDGET else None

    def _describe_swarm_blockers(self) -> list[str]:
        """Describe the holds that need a person, and the daily budget if it is exhausted."""
        if self._context is None:
            return []
        holds = self._context.holds.list_active()
        blockers = [describe_hold(hold.serialize()) for hold in holds if hold.kind.needs_person]
        if self._context.admission.budgets.daily_limit:
            blockers.append(
                "the swarm has reached [swarm] daily_budget; raise it in .onlyne/config.toml and "
                "restart the scheduler, or wait until earlier spend is 24 hours old"
            )
        return blockers

    def _build_open_verdict(self, task: Task, open_tasks: list[Task]) -> OpenVerdict:
        pause_reason = None
        actions = []
        if all(open_task.state == PENDING for open_task in open_tasks):
            member = self.ledger.get_record(BacklogMember, task.family)
            for budget_id in (task.family, member.backlog_id) if member else (task.family,):
                if reason := self._get_budget_pause_reason(budget_id):
                    pause_reason = reason
                    actions.append(describe_pause(budget_id, reason))
            if self._is_waiting_for_person(task.family, open_tasks):
                actions += map(describe_question, self.list_questions(task.family))
                actions += self._describe_swarm_blockers()
        return {
            "task_id": task.task_id,
            "family": task.family,
            "ended": False,
            "open": len(open_tasks),
            "paused": pause_reason,
            "needs_person": actions,
        }

    def _is_waiting_for_person(self, family: str, pending_tasks: list[Task]) -> bool:
        if self._context:
            return self._context.admission.is_waiting_for_person(family, counts_user_pause=False)
        asking_ids = {question.task_id for question in self.ledger.list_open_questions(family)}
        return all(task.joins or task.task_id in asking_ids for task in pending_tasks)

    def _get_review(self, family: str) -> ReviewJson | None:
        review = get_review(self.ledger, family)
        return review._replace(text=self.redact_text(review.text)).serialize() if review else None

    def redact_text(self, text: str) -> str:
        """Redact `text`, and then truncate it to `_MAX_TEXT_CHARS`."""
        context = self._context
        redactor = context.store.redactor if context else _load_redactor(self.root.path)
        return redactor.redact_text(text)[:_MAX_TEXT_CHARS]

    def _scan_ledger[T](self, query: Callable[[Ledger], T]) -> T:
        """Run `query`, which may read every task, in a thread if the scheduler must stay responsive."""
        if not self._may_yield:
            return query(self.ledger)

        def run_query() -> T:
            with open_readonly_ledger(self.root) as ledger:
                return query(ledger)

        # The pool would print a traceback for an exception that it sees.
        result: T | Exception = gevent.get_hub().threadpool.apply(
            wrap_errors((Exception,), run_query)
        )
        if isinstance(result, Exception):
            raise result
        return result

    def _is_isolated(self, task_id: str) -> bool | None:
        history = self.ledger.get_record(HopHistory, task_id)
        return history.is_isolated if history else None

    def _summarize_isolation(self, task_ids: Iterable[str]) -> IsolationSummary:
        summary: IsolationSummary = {"isolated": [], "not_isolated": []}
        for task_id in task_ids:
            is_isolated = self._is_isolated(task_id)
            if is_isolated is not None:
                summary["isolated" if is_isolated else "not_isolated"].append(task_id)
        return summary

    def _build_question_row(self, question: Question) -> QuestionRow:
        task = self.ledger.resolve_task(question.task_id)
        return {
            "task_id": task.task_id,
            "family": task.family,
            "to_ws": task.to_ws,
            "text": self.redact_text(question.text),
            "options": list(map(self.redact_text, question.options)),
            "asked_at": question.asked_at,
            "answer": None if question.answer is None else self.redact_text(question.answer),
        }

    def _get_last_result(self, ancestor: Task) -> LastResult | None:
        task = self.ledger.get_last_done_task(ancestor)
        if task is None:
            return None
        stored_result = read_stored_result(self.root, task)
        return {
            "task_id": task.task_id,
            "to_ws": task.to_ws,
            "result": stored_result["result"],
            "result_file": stored_result["result_file"],
        }

    def _get_board_state(self) -> BoardState:
        if self._context:
            return self._context.board.state
        return BoardState(self.ledger.iterate_board_events())

    def _get_family_spend(self, family: str) -> SpendRow:
        return build_spend_row(self.ledger.get_spend("family", family))

    def _get_title(self, task: Task) -> str:
        return format_single_line(
            self.redact_text(self.ledger.get_payload_head(task.task_id)), _MAX_TITLE_CHARS
        )

    def _get_scheduler_info(self) -> SchedulerInfo:
        context = self._context
        if context is None:
            return {"state": "stopped"}
        return {
            "state": "stopping" if context.scheduler.is_stopping else "running",
            "pid": os.getpid(),
            "started_at": context.scheduler.started_at,
            "terminal": context.settings.terminal,
            "tree_version": context.events.tree_version,
            "workers": context.settings.workers,
        }

    def _get_wait_status(self, task: Task) -> WaitStatus:
        if self._context:
            return self._context.scheduler.get_wait_reason(task)
        return WaitStatus(WaitReason.NO_SCHEDULER)

    def _get_sandbox_fields(self, task: Task) -> SandboxFields:
        fields: SandboxFields = {
            "sandbox": None,
            "port": None,
            "test_port": None,
            "tries_left": None,
            "conflict_tries_left": None,
            "work": None,
            "verification": None,
            "baseline_failure": None,
        }
        state = self.ledger.get_sandbox(task.task_id)
        if state is None:
            return fields
        if not task.has_ended:
            fields["sandbox"] = state.path
            fields["port"] = FIRST_PORT + state.port_index
            fields["test_port"] = FIRST_TEST_PORT + state.port_index
        if not state.config.read_only:
            fields["tries_left"] = MAX_GATE_ATTEMPTS - state.failure_count
            fields["conflict_tries_left"] = MAX_GATE_ATTEMPTS - state.conflict_count
            fields["work"] = describe_work(state)
        if state.verification:
            fields["verification"] = state.verification.summarize()
            fields["baseline_failure"] = state.verification.baseline_failure
        else:
            fields["baseline_failure"] = self.ledger.get_baseline_failure(task.family)
        return fields

    def _build_workspace_row(self, workspace: Workspace) -> WorkspaceRow:
        active = self._context.workspaces.get(workspace.path) if self._context else None
        model = workspace.config.model
        return {
            "path": workspace.path,
            "name": workspace.name,
            "model": {"provider": model.provider, "model": model.model, "effort": model.effort},
            "back_edges": workspace.back_edges,
            "agent": (active.agent if active else resolve_agent(workspace)).name,
            "swarm": active.toggle_state if active else _read_toggle_state(workspace),
            "terminal": active.terminal_name if active else None,
            "channel": active.channel.kind if active else None,
            "daemon": "ready" if active and active.channel.is_online else "offline",
            "live": len(active.active_task_ids) if active else 0,
        }

    def _build_task_row(self, task: Task) -> TaskRow:
        row: TaskRow = {
            **build_task_summary(task),  # type: ignore[typeddict-item]  # it has no optional key
            "family": task.family,
            "state": task.state,
            "terminal": task.terminal,
            "retry_of": task.retry_of,
            "notice": task.notice,
            "job": task.job,
            "fault": task.fault,
            "denied": task.denied.splitlines(),
            "created_at": int(task.queued_at),
            "isolated": self._is_isolated(task.task_id) if task.agent else None,
            "outcome": task.ledger_state or None,
            "title": self._get_title(task),
            "failure_kind": task.failure_kind,
        }
        if task.failure_kind is FailureKind.HANDED_OFF:
            row["handoff_ready"] = not task.retried_as
        if remote_job := describe_remote_job(task):
            row["slurm"] = remote_job
        if task.state == RUNNING:
            hop_directory = self.root.get_hop_directory(task.task_id)
            row["last_activity"] = get_last_activity_time(task.agent, hop_directory)
        elif task.state == PENDING:
            wait_status = self._get_wait_status(task)
            row["waiting_for"] = describe_wait(wait_status)
            row["wait_reason"] = wait_status.reason
            row["wait_subject"] = wait_status.subject
        return row


def _clamp_limit(limit: int) -> int:
    return max(0, min(limit, _MAX_ROW_COUNT))


@cache
def _load_redactor(root_path: str) -> Redactor:
    """Return a redactor of the secrets that this process can read without a scheduler."""
    redactor = Redactor(os.environ)
    with suppress(SwarmError):  # an invalid template must not hide the ledger
        redactor.add_secrets(Tree(Root(root_path)).workspaces.values())
    return redactor


def is_usage_unknown(task: Task) -> bool:
    """Return whether a model ran for `task`, and its agent exited without a token count.

    After a provider error, no token count means that the provider refused the first model call.
    """
    if (
        task.tokens is not None
        or task.fault
        or not (task.reclaimed and task.started_at and task.agent)
    ):
        return False
    return task.agent != STEPS and get_agent(task.agent).is_preset


def _read_toggle_state(workspace: Workspace) -> str:
    return "on" if is_enabled(workspace.directory) else "off"


def _read_job_fields(hop_directory: str) -> dict[str, object]:
    job_result = read_job_result(hop_directory)
    return {name: value for name, value in job_result.items() if name not in _DUPLICATE_JOB_FIELDS}


def build_task_summary(task: Task) -> TaskSummary:
    return {
        "task_id": task.task_id,
        "from_ws": task.from_ws,
        "to_ws": task.to_ws,
        "transfer_send_to": task.transfer_send_to,
        "attempt": task.attempt,
        "out_head": task.out_head,
        "reason": task.reason,
        "agent": task.agent,
        "retried_as": task.retried_as,
        "queued_at": task.queued_at,
        "started_at": task.started_at,
        "ended_at": task.ended_at,
        "tokens": task.tokens,
        "cost_usd": task.cost_usd,
        "cost_estimated": bool(task.cost_estimated),
        "unpriced": task.spend.unpriced,
        "usage_unknown": is_usage_unknown(task),
    }


def build_spend_row(spend: Spend) -> SpendRow:
    return {
        "tokens": spend.tokens,
        "cost_usd": spend.cost_usd,
        "unpriced": spend.unpriced,
        "cost_estimated": spend.cost_estimated,
    }


def _build_outcome_row(task: Task) -> OutcomeRow:
    return {
        "task_id": task.task_id,
        "transfer_send_to": task.transfer_send_to,
        "from_ws": task.from_ws,
        "to_ws": task.to_ws,
        "out_head": task.out_head,
        "reason": task.reason,
        "ended_at": task.ended_at,
        "state": task.ledger_state,
    }


def resolve_target(ledger: Ledger, prefix: str) -> Task | Backlog:
    """Return the task or backlog whose id uniquely begins with `prefix`, or raise SwarmError."""
    return find_backlog(ledger, prefix) or ledger.resolve_task(prefix)


def list_pause_reasons(ledger: Ledger) -> dict[str, str]:
    """Return the reason of each paused family or backlog that has not ended, by its id."""
    reasons = {}
    for key, family in ledger.list_paused_families(include_ended=True).items():
        backlog = ledger.get_record(Backlog, key)
        has_ended = (
            get_backlog_status(ledger, backlog)["ended"]
            if backlog
            else not ledger.is_family_open(key)
        )
        if not has_ended:
            reasons[key] = family.pause_reason
    return reasons


def list_unread_messages(ledger: Ledger) -> list[UnreadMessageRow]:
    """Return the messages that hops sent to the root and `inbox` has not shown, oldest first."""
    positions = ledger.get_read_positions(USER, ROOT_WORKSPACE, 0)
    messages = ledger.list_messages_after(positions, ROOT_WORKSPACE, (), with_channels=False)
    return [
        {"by": sender.task_id, "family": sender.family, "at": entry.created_at, "text": entry.text}
        for entry in messages.values()
        if (sender := ledger.get_task(entry.author))
    ]


def is_final(verdict: Verdict) -> bool:
    """Return whether `wait` returns with `verdict`."""
    return verdict["ended"] is True or bool(verdict["needs_person"])


def describe_question(question: QuestionRow) -> str:
    """Return one line with the question, its options and the command that answers it."""
    short_id = format_short_id(question["task_id"])
    text = format_single_line(question["text"], _MAX_QUESTION_CHARS)
    if options := question["options"]:
        text += f" (options: {format_single_line(' | '.join(options), _MAX_QUESTION_CHARS)})"
    return (
        f"{short_id} in {question['to_ws']} asks: {text}; run `onlyne-swarm answer {short_id} TEXT`"
    )


def describe_wait(wait_status: WaitStatus) -> str:
    """Return the phrase that follows "waits for" in the description of a pending task."""
    subject = wait_status.subject
    template = _WAIT_DESCRIPTIONS[wait_status.reason]
    return template.format(subject=subject, short_id=format_short_id(subject))


def describe_hold(hold: HoldRow) -> str:
    if hold["until"] is None:
        duration = "until you log in again and run `onlyne-swarm resume`"
        if hold["kind"] == ProviderErrorKind.BILLING:
            duration = "until you add credit or raise the spend cap, and run `onlyne-swarm resume`"
    else:
        duration = f"for {format_duration(hold['until'] - time.time())} more"
    return f"{hold['agent']} is held {duration}: {hold['reason']}"


def describe_pause(family: str, reason: str) -> str:
    """Return why `family` is paused and how to resume it, from its stored pause `reason`."""
    short_id = format_short_id(family)
    command = f"`onlyne-swarm resume {short_id}`"
    pause_kind, _ = decode_pause_reason(reason)
    if pause_kind is PauseKind.BUDGET:
        return f"{short_id} is paused at its {reason}, as an option of {command}"
    return f"{short_id} is {reason}; run {command} to resume it"


def list_blockers(status: Status) -> list[str]:
    """Describe each pause and hold that keeps tasks from starting."""
    blockers = []
    if status["paused"]:
        blockers.append("the swarm is paused; run `onlyne-swarm resume` to resume it")
    blockers += map(describe_hold, status["holds"])
    for family, reason in status["paused_families"].items():
        blockers.append(describe_pause(family, reason))
    return blockers


def describe_work(state: SandboxState) -> str:
    """Return the gate's result for a hop's work, with the number of rejected attempts."""
    counts = {"failed": state.failure_count, "in conflict": state.conflict_count}
    rejections = [f"{count} {label}" for label, count in counts.items() if count]
    attempts = f" (gate attempts: {', '.join(rejections)})" if rejections else ""
    if not state.verification or not (state.phase is GatePhase.ACCEPTED or state.is_integrated):
        return ("at the gate" if state.is_submitted else "not passed") + attempts
    outcome = "no changes"
    if state.is_integrated:
        outcome = "integrated"
    elif state.accepted_commit:
        outcome = "not integrated"
    return f"{outcome}, {_VERIFICATION_LABELS[state.verification.status]}{attempts}"
