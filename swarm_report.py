"""`report`: collect the outcome of one request, a backlog or a period, and format it.

`build_report` returns a `Report`, which is also the output of `report --json`. The formatting
functions read only that value and do no I/O.
"""

import math
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property, reduce
from textwrap import wrap
from typing import NamedTuple, TypedDict

from tabulate import tabulate

from swarm_agents import get_agent
from swarm_backlog import Backlog, BacklogItem, ItemState, find_backlog, list_items
from swarm_client import query_swarm
from swarm_errors import SwarmError, UsageError
from swarm_format import format_idle_time
from swarm_git import Repository
from swarm_ledger import Ledger, open_readonly_ledger
from swarm_merge import (
    MergeState,
    disable_closing_keywords,
    list_family_commits,
    read_merge_states,
    read_partial_merge,
)
from swarm_output import read_log_tail, read_stored_result
from swarm_paths import ROOT_WORKSPACE, Root
from swarm_queries import (
    LastResult,
    Queries,
    SpendRow,
    Status,
    TaskSummary,
    build_spend_row,
    build_task_summary,
    describe_hold,
    describe_question,
    describe_work,
    is_usage_unknown,
    list_blockers,
)
from swarm_review import Review, ReviewJson, ReviewStatus, get_review, is_family_unchanged
from swarm_task import (
    CANCELLED,
    DEFAULT_CANCEL_REASON,
    DONE,
    FAILED,
    ORCHESTRATOR,
    PENDING,
    RUNNING,
    AlertKind,
    BacklogMember,
    Budget,
    FailureKind,
    HopHistory,
    LimitRecord,
    SandboxState,
    Spend,
    Task,
    VerificationStatus,
    VerificationSummary,
    WaitReason,
    format_amount,
)
from swarm_text import (
    format_count,
    format_duration,
    format_short_id,
    format_single_line,
    strip_control_characters,
)
from swarm_tree import Tree, Workspace

_MAX_REQUEST_CHARS = 2000
_MAX_TITLE_CHARS = 100
_STDERR_TAIL_LINES = 5
_MAX_FAILURES_WITH_STDERR = 200
_MAX_RETRY_SUGGESTIONS = 3
# A report with no id also checks this many other families, from the day before the newest task.
_MAX_OTHER_FAMILIES = 1000
_OTHER_FAMILY_PERIOD_S = 86400
_MAX_SCANNED_TASKS = 5000

# The totals count a superseded task under one of these, instead of under its state.
_RETRIED = "retried"
_WITHDRAWN = "withdrawn"

_WORKSPACE_WAIT_REASONS = (WaitReason.WORKSPACE_MISSING, WaitReason.WORKSPACE_DISABLED)
_LOST_MESSAGE_ALERTS = (AlertKind.BAD_HEADER, AlertKind.SPOOL)


class Scope(StrEnum):
    FAMILY = auto()
    BACKLOG = auto()
    PERIOD = auto()


class RequestState(StrEnum):
    QUEUED = auto()  # a backlog item that has no family yet
    RUNNING = auto()
    WAITING = auto()
    QUESTION = auto()
    PAUSED = auto()
    DONE = auto()
    UNCHANGED = auto()  # a backlog item that ended without an error, and changed no file
    FAILED = auto()
    CANCELLED = auto()
    SKIPPED = auto()  # an earlier backlog has the same item


class MergeStatus(StrEnum):
    NO_CHANGES = auto()
    IN_PROGRESS = auto()
    READY = auto()
    NEEDS_FORCE = auto()
    EXCLUDED = auto()  # a backlog item whose work is not on the backlog's ref
    MERGED = auto()


class Totals(SpendRow):
    """The sums over a set of tasks."""

    tasks: int
    states: dict[str, int]
    busy_s: float
    agents: list[str]


# The number of tasks that one workspace sent to another, excluding retries.
SendCount = TypedDict("SendCount", {"from": str, "to": str, "tasks": int})


class ReportTask(TaskSummary):
    fallback_from: str | None  # the held provider that `agent` replaced
    resume_count: int
    resume_failure: str | None
    isolated: bool | None  # None unless `sandbox.isolate` is set
    state: str
    verification: VerificationSummary | None
    title: str  # the start of the payload; empty if the task has a result


class ReportFailure(TypedDict):
    task_id: str
    to_ws: str
    reason: str
    retried_as: str
    stderr: list[str]


class DeniedCall(TypedDict):
    task_id: str
    to_ws: str
    call: str
    permission: str | None  # the template's key and value that permit it


class HopWork(TypedDict):
    """The changes that one sandboxed hop made, and the gate's decision on them."""

    task_id: str
    to_ws: str
    verdict: str
    verification: VerificationSummary | None
    log: str | None
    retried: bool
    merged: bool  # integrated into the family's ref
    checks: list[list[str]]
    stat: str
    tests_edited: list[str]
    saved: str | None
    unsubmitted: list[str]
    ignored: list[str]
    ignored_directory: str
    extra_refs: list[str]


class FamilyWork(TypedDict):
    """The changes of all the sandboxed hops of a family."""

    hops: list[HopWork]
    diffstat: str
    unmerged_commits: int
    verification: VerificationSummary | None  # of the last integrated commit
    baseline_failure: str | None


class RequestRow(TypedDict):
    """What became of one request: a family, or a backlog item that has none."""

    family: str | None
    title: str
    request: str  # the start of the first task's payload
    backlog_id: str | None
    issue_number: int | None
    closes_issue: bool
    omitted: bool  # the latest `merge` of its backlog left it out, with `--only` or `--skip`
    state: RequestState
    review: ReviewJson | None
    verification: VerificationSummary | None
    shortstat: str
    unchanged: bool  # it has ended, and its sandboxes have no accepted change
    merge: MergeStatus
    totals: Totals
    needs_a_person: list[str]


class LimitRow(TypedDict):
    family: str  # or a backlog's id
    name: str
    limit: float
    used: float
    reached_at: float
    daily: bool


class Report(TypedDict):
    """`request`, `work`, `budget` and `last` are empty unless the scope is one family."""

    scope: Scope
    family: str  # or a backlog's id; for a period, the newest family
    ids: list[str]  # `family`, or for a period every family
    title: str
    request: str
    ended: bool
    why: str  # the outcome, as a sentence
    needs_a_person: list[str]  # required actions
    requests: list[RequestRow]
    others: list[RequestRow]  # with no id: the other recent requests that need an action
    others_since_s: float  # the period that covers `others`
    work: FamilyWork | None
    # These two describe what `merge` takes, or what it took with `--only` or `--skip`.
    diffstat: str
    verification: VerificationSummary | None
    began_at: float
    seconds: float
    budget: Budget
    limits: list[LimitRow]
    totals: Totals
    workspaces: dict[str, Totals]
    sends: list[SendCount]
    failures: list[ReportFailure]
    denied: list[DeniedCall]
    last: LastResult | None
    tasks: list[ReportTask]


# Report data


def build_report(root: Root, identifier: str | None, since_s: float | None = None) -> Report:
    """Collect the report on a task's family or a backlog, or on the last `since_s` seconds.

    With neither, report on the family or backlog of the newest task. Raise `SwarmError` if there
    is no such task.
    """
    if identifier and since_s is not None:
        raise UsageError("--since covers every request of that period; omit it, or omit the id")
    status: Status = query_swarm(root, "status")
    with open_readonly_ledger(root) as ledger:
        builder = _ReportBuilder(root, ledger, status)
        if since_s is not None:
            return builder.build_period_report(since_s)
        if not identifier:
            return builder.build_latest_report()
        if backlog := find_backlog(ledger, identifier):
            return builder.build_backlog_report(backlog)
        return builder.build_family_report(ledger.resolve_task(identifier).family)


class _Request(NamedTuple):
    row: RequestRow
    tasks: list[Task]
    why: str = ""


class _ReportBuilder:
    def __init__(self, root: Root, ledger: Ledger, status: Status) -> None:
        self._root = root
        self._ledger = ledger
        self._status = status
        self._queries = Queries(root, ledger)
        self._merge_states: dict[str, MergeState | None] = {}
        self._items_by_backlog: dict[str, dict[str, BacklogItem]] = {}  # then by family
        self._joined_families: dict[str, set[str]] = {}  # by backlog

    def build_latest_report(self) -> Report:
        recent_tasks = self._ledger.list_newest_tasks(_MAX_SCANNED_TASKS)
        if not recent_tasks:
            raise SwarmError(
                "the ledger has no tasks to report on; create one with `onlyne-swarm submit`"
            )
        newest_task = recent_tasks[0]
        if backlog := self._find_backlog_of(newest_task.family):
            report = self.build_backlog_report(backlog)
        else:
            report = self.build_family_report(newest_task.family)

        start_time = newest_task.queued_at - _OTHER_FAMILY_PERIOD_S
        candidates = [
            *(question["family"] for question in self._status["questions"]),
            *filter(self._ledger.get_task, self._status["paused_families"]),
            *(task.family for task in recent_tasks if _get_last_time(task) >= start_time),
        ]
        reported_families = {row["family"] for row in report["requests"]}
        families = [
            family for family in dict.fromkeys(candidates) if family not in reported_families
        ]
        for request in self._build_requests(families[:_MAX_OTHER_FAMILIES]):
            if set(request.row["needs_a_person"]) - set(report["needs_a_person"]):
                report["others"].append(request.row)
                age_s = time.time() - max(map(_get_last_time, request.tasks))
                report["others_since_s"] = max(report["others_since_s"], age_s)
        return report

    def build_family_report(self, family: str) -> Report:
        [request] = self._build_requests([family])
        row = request.row
        report = self._combine(Scope.FAMILY, family, row["title"], [request])
        family_record = self._ledger.get_family(family)
        last_done_task = self._ledger.get_last_done_task(request.tasks[0])
        report["why"] = request.why
        report["request"] = row["request"]
        report["needs_a_person"] = row["needs_a_person"]
        report["work"] = _build_family_work(
            self._root, self._ledger, family, self._get_merge_state(family), report["diffstat"]
        )
        report["budget"] = family_record.budget if family_record else {}
        report["last"] = _read_last_result(self._root, last_done_task) if last_done_task else None
        return self._apply_partial_merge(report)

    def build_backlog_report(self, backlog: Backlog) -> Report:
        items = list_items(self._ledger, backlog)
        self._load_merge_states([backlog.backlog_id, *(i.family for i in items if i.family)])
        requests = [
            self._build_request(item.family)
            if item.family and item.state is not ItemState.SKIPPED
            else self._build_unstarted_request(backlog, item)
            for item in items
        ]
        title = f"Backlog {format_single_line(backlog.name, _MAX_TITLE_CHARS)}".rstrip()
        report = self._combine(Scope.BACKLOG, backlog.backlog_id, title, requests)
        return self._apply_partial_merge(report, items)

    def _apply_partial_merge(self, report: Report, items: Sequence[BacklogItem] = ()) -> Report:
        """Describe only the work that the latest `merge` took, if that left some out."""
        partial_merge = read_partial_merge(self._root, report["family"])
        merge_state = self._get_merge_state(report["family"])
        if partial_merge and merge_state and merge_state.unmerged_count:
            report["diffstat"] = partial_merge["diffstat"]
            report["verification"] = partial_merge["verification"]
            included_families = set(partial_merge["families"])
            for item, row in zip(items, report["requests"], strict=False):
                if row["merge"] is MergeStatus.READY and item.family not in included_families:
                    row["omitted"] = True
                    row["closes_issue"] = False
        return report

    def build_period_report(self, since_s: float) -> Report:
        requests = self._build_requests(_list_families_since(self._ledger, time.time() - since_s))
        requests.sort(key=lambda request: request.tasks[0].queued_at)
        families = [request.tasks[0].family for request in requests]
        title = f"The last {format_duration(since_s)}"
        report = self._combine(Scope.PERIOD, families[-1] if families else "", title, requests)
        report["ids"] = families
        return report

    def _combine(
        self, scope: Scope, identifier: str, title: str, requests: list[_Request]
    ) -> Report:
        """Return the parts of a report that every scope has."""
        rows = [request.row for request in requests]
        tasks = [task for request in requests for task in request.tasks]
        has_ended = all(row["state"] in _ENDED_REQUEST_STATES for row in rows)
        now = time.time()
        started_at = min((task.queued_at for task in tasks), default=now)
        ended_at = max(map(_get_last_time, tasks), default=now) if has_ended else now
        merge_state = None if scope is Scope.PERIOD else self._get_merge_state(identifier)
        return {
            "scope": scope,
            "family": identifier,
            "ids": [identifier],
            "title": title,
            "request": "",
            "ended": has_ended,
            "why": describe_requests(rows),
            "needs_a_person": combine_actions(rows, self._list_backlog_actions(rows)),
            "requests": rows,
            "others": [],
            "others_since_s": 0,
            "work": None,
            "diffstat": (
                self._repository.git.format_diffstat(*merge_state.revisions) if merge_state else ""
            ),
            "verification": _summarize_verification(merge_state),
            "began_at": started_at,
            "seconds": ended_at - started_at,
            "budget": {},
            "limits": self._list_limits(rows),
            "totals": compute_totals(tasks),
            "workspaces": _compute_workspace_totals(tasks),
            "sends": _count_sends(tasks),
            "failures": _list_failures(self._root, tasks, self._queries.redact_text),
            "denied": [
                call for task in tasks if task.denied for call in self._list_denied_calls(task)
            ],
            "last": None,
            "tasks": [row for request in requests for row in self._build_task_rows(request.tasks)],
        }

    # One request

    def _build_requests(self, families: Collection[str]) -> list[_Request]:
        backlog_ids = {item.backlog_id for item in map(self._find_item, families) if item}
        self._load_merge_states([*backlog_ids, *families])
        return list(map(self._build_request, families))

    def _build_request(self, family: str) -> _Request:
        tasks = self._ledger.list_family_tasks(family)
        item = self._find_item(family)
        backlog_id = item.backlog_id if item else None
        current_tasks = [task for task in tasks if not task.is_superseded]
        if item and (item.is_complete or item.state is ItemState.UNCHANGED):
            # Its reviewer has accepted any failure, so there is nothing to retry.
            current_tasks = [
                task for task in current_tasks if task.state not in (FAILED, CANCELLED)
            ]
        status = self._select_status(family, backlog_id)
        review = get_review(self._ledger, family)
        merge_state = self._get_merge_state(family)
        payload = self._queries.redact_text(self._ledger.get_display_payload(family))
        request = payload[:_MAX_REQUEST_CHARS].lstrip("\ufeff")

        state = get_request_state(current_tasks, status, item)
        has_ended = state in _ENDED_REQUEST_STATES
        merge_status = self._get_merge_status(merge_state, item, backlog_id, has_ended=has_ended)
        ended_at = max(map(_get_last_time, tasks)) if has_ended else time.time()
        row: RequestRow = {
            "family": family,
            "title": _extract_title(self._queries.redact_text(item.title) if item else request),
            "request": request,
            "backlog_id": backlog_id,
            "issue_number": item.issue_number if item else None,
            "closes_issue": bool(item and item.issue_number and item.is_complete),
            "omitted": False,
            "state": state,
            "review": review.serialize() if review else None,
            "verification": _summarize_verification(merge_state)
            or self._find_failed_verification(current_tasks),
            "shortstat": merge_state.shortstat if merge_state else "",
            "unchanged": state is RequestState.UNCHANGED
            or (
                state is RequestState.DONE
                and not merge_state
                and is_family_unchanged(self._ledger, family)
            ),
            "merge": merge_status,
            "totals": compute_totals(tasks),
            "needs_a_person": list_required_actions(
                current_tasks, status, tasks[0].queued_at, ended_at, tasks
            ),
        }
        row["needs_a_person"] += _iterate_decisions(row, tasks[0], review, merge_state, item)
        why = describe_family_status(current_tasks, status)
        if review and has_ended:
            why = describe_verdict(review) + ("" if state in _SUCCESSFUL_STATES else f" {why}")
        if row["unchanged"]:
            why += " No file was changed."
        return _Request(row, tasks, why)

    def _build_unstarted_request(self, backlog: Backlog, item: BacklogItem) -> _Request:
        state = _STATES_BY_ITEM_STATE.get(item.state, RequestState.QUEUED)
        row: RequestRow = {
            "family": None,
            "title": _extract_title(self._queries.redact_text(item.title)),
            "request": "",
            "backlog_id": backlog.backlog_id,
            "issue_number": item.issue_number,
            "closes_issue": False,
            "omitted": False,
            "state": state,
            "review": None,
            "verification": None,
            "shortstat": "",
            "unchanged": False,
            "merge": MergeStatus.NO_CHANGES,
            "totals": compute_totals([]),
            "needs_a_person": [],
        }
        if item.family and item.family in self._list_joined_families(backlog):
            # The backlog continues an earlier one, so its merge takes this item's work too.
            earlier_row = self._build_request(item.family).row
            row["shortstat"] = earlier_row["shortstat"]
            row["merge"] = earlier_row["merge"]
            row["closes_issue"] = earlier_row["closes_issue"]
        elif state is RequestState.FAILED:
            row["needs_a_person"].append(format_single_line(item.reason))
        return _Request(row, [])

    def _select_status(self, family: str, backlog_id: str | None) -> Status:
        """Return the swarm's status without the pauses, questions and messages of other families."""
        status = self._status
        return {
            **status,
            "paused_families": {
                key: reason
                for key, reason in status["paused_families"].items()
                if key in (family, backlog_id)
            },
            "questions": self._queries.list_questions(family),
            "messages": [message for message in status["messages"] if message["family"] == family],
        }

    def _find_failed_verification(self, tasks: list[Task]) -> VerificationSummary | None:
        for task in reversed(tasks):
            state = self._ledger.get_sandbox(task.task_id) if task.state == FAILED else None
            if state and state.verification:
                return state.verification.summarize()
        return None

    def _build_task_rows(self, tasks: list[Task]) -> list[ReportTask]:
        if not tasks:
            return []
        sandboxes = self._ledger.list_sandboxes(tasks[0].family)
        histories = self._ledger.list_records(HopHistory, tasks[0].family)
        rows = []
        for task in tasks:
            payload_head = "" if task.out_head else self._ledger.get_payload_head(task.task_id)
            title = format_single_line(self._queries.redact_text(payload_head))
            history = histories.get(task.task_id) or HopHistory()
            rows.append(_build_task_row(task, title, history, sandboxes.get(task.task_id)))
        return rows

    @cached_property
    def _workspaces(self) -> dict[str, Workspace]:
        with suppress(SwarmError):  # an invalid template must not hide the report
            return Tree(self._root).workspaces
        return {}

    def _list_denied_calls(self, task: Task) -> list[DeniedCall]:
        agent = get_agent(task.agent)
        workspace = self._workspaces.get(task.to_ws)
        allowed_commands = workspace.config.allowed_commands if workspace else ()
        sandbox = self._ledger.get_sandbox(task.task_id)
        is_read_only = sandbox is not None and sandbox.config.read_only
        history = self._ledger.get_record(HopHistory, task.task_id)
        is_isolated = bool(history and history.is_isolated)
        return [
            {
                "task_id": task.task_id,
                "to_ws": task.to_ws,
                "call": call,
                "permission": agent.suggest_permission(
                    call, allowed_commands, is_read_only=is_read_only, is_isolated=is_isolated
                ),
            }
            for call in task.denied.splitlines()
        ]

    def _list_limits(self, rows: list[RequestRow]) -> list[LimitRow]:
        scope_ids = dict.fromkeys(
            key for row in rows for key in (row["backlog_id"], row["family"]) if key
        )
        return [
            {
                "family": scope_id,
                "name": record.name,
                "limit": record.limit,
                "used": record.used,
                "reached_at": record.reached_at,
                "daily": record.is_daily,
            }
            for scope_id in scope_ids
            for record in self._ledger.list_records(LimitRecord, scope_id).values()
        ]

    # Merging

    @cached_property
    def _repository(self) -> Repository:
        return Repository(self._root.path, os.environ)

    def _load_merge_states(self, identifiers: Iterable[str]) -> None:
        """Read the states of many families and backlogs at once, which saves git processes."""
        missing_ids = [key for key in identifiers if key not in self._merge_states]
        ledger = self._ledger
        states = {}
        if any(ledger.get_base_commit(key) for key in missing_ids):
            try:
                states = read_merge_states(self._repository, ledger, missing_ids)
            except SwarmError:  # the repository was deleted, or one family's commits were
                if len(missing_ids) > 1:
                    return
        self._merge_states |= {key: states.get(key) for key in missing_ids}

    def _get_merge_state(self, identifier: str) -> MergeState | None:
        """Return None if the family or backlog `identifier` has no integrated work."""
        self._load_merge_states([identifier])
        return self._merge_states[identifier]

    def _get_merge_status(
        self,
        merge_state: MergeState | None,
        item: BacklogItem | None,
        backlog_id: str | None,
        *,
        has_ended: bool,
    ) -> MergeStatus:
        if merge_state is None:
            return MergeStatus.NO_CHANGES
        if not merge_state.unmerged_count:
            return MergeStatus.MERGED
        if not has_ended:
            return MergeStatus.IN_PROGRESS
        if item and backlog_id:
            if item.state not in (ItemState.INTEGRATED, ItemState.DONE):
                return MergeStatus.EXCLUDED
            backlog_state = self._get_merge_state(backlog_id)
            is_unmerged = backlog_state is not None and backlog_state.unmerged_count > 0
            return MergeStatus.READY if is_unmerged else MergeStatus.MERGED
        return MergeStatus.NEEDS_FORCE if merge_state.force_reason else MergeStatus.READY

    # Backlogs

    def _find_backlog_of(self, family: str) -> Backlog | None:
        member = self._ledger.get_record(BacklogMember, family)
        return self._ledger.get_record(Backlog, member.backlog_id) if member else None

    def _find_item(self, family: str) -> BacklogItem | None:
        backlog = self._find_backlog_of(family)
        if backlog is None:
            return None
        if backlog.backlog_id not in self._items_by_backlog:
            items = list_items(self._ledger, backlog)
            self._items_by_backlog[backlog.backlog_id] = {i.family: i for i in items if i.family}
        return self._items_by_backlog[backlog.backlog_id].get(family)

    def _list_joined_families(self, backlog: Backlog) -> set[str]:
        """Return the families whose work is on the ref of `backlog`."""
        key = backlog.backlog_id
        if key not in self._joined_families:
            commits = []
            if self._get_merge_state(key):
                commits = list_family_commits(self._repository.git, self._ledger, key)
            tasks = self._ledger.get_tasks([commit.task_id for commit in commits])
            self._joined_families[key] = {task.family for task in tasks}
        return self._joined_families[key]

    def _list_backlog_actions(self, rows: list[RequestRow]) -> list[str]:
        """Return the actions that concern a whole backlog, even while none of its families is open."""
        actions: list[str] = []
        queued_ids = {row["backlog_id"] for row in rows if row["state"] is RequestState.QUEUED}
        for backlog_id in filter(None, queued_ids):
            pauses = {k: v for k, v in self._status["paused_families"].items() if k == backlog_id}
            actions += _iterate_swarm_blockers(
                {**self._status, "paused_families": pauses, "holds": []}
            )
        ready_ids = {row["backlog_id"] for row in rows if row["merge"] is MergeStatus.READY}
        return actions + [
            _describe_backlog_merge(backlog_id) for backlog_id in filter(None, ready_ids)
        ]


_STATES_BY_ITEM_STATE = {
    ItemState.SKIPPED: RequestState.SKIPPED,
    ItemState.CANCELLED: RequestState.CANCELLED,
    ItemState.FAILED: RequestState.FAILED,
    ItemState.UNCHANGED: RequestState.UNCHANGED,
}
_SUCCESSFUL_STATES = (RequestState.DONE, RequestState.UNCHANGED)
_ENDED_REQUEST_STATES = (RequestState.DONE, *_STATES_BY_ITEM_STATE.values())


def _get_last_time(task: Task) -> float:
    return task.ended_at or task.queued_at


def _list_families_since(ledger: Ledger, start_time: float) -> set[str]:
    """Return the families that are open, or that had a task end after `start_time`."""
    limit = _MAX_SCANNED_TASKS
    ended_tasks = ledger.list_last_ended(limit)
    while len(ended_tasks) == limit and _get_last_time(ended_tasks[-1]) >= start_time:
        limit *= 4
        ended_tasks = ledger.list_last_ended(limit)
    recent_tasks = [task for task in ended_tasks if _get_last_time(task) >= start_time]
    return {task.family for task in recent_tasks + ledger.list_open_tasks()}


def _extract_title(request: str) -> str:
    first_line = next((line for line in request.splitlines() if line.strip()), "")
    return format_single_line(re.sub(r"^#+ ", "", first_line), _MAX_TITLE_CHARS)


def _summarize_verification(merge_state: MergeState | None) -> VerificationSummary | None:
    return (
        merge_state.verification.summarize() if merge_state and merge_state.verification else None
    )


def _get_state(task: Task) -> str:
    """Return the outcome of `task` if it has ended, and otherwise its state."""
    return task.ledger_state or task.state


def _get_counted_state(task: Task) -> str:
    if task.retried_as:
        return _RETRIED
    return _WITHDRAWN if task.is_superseded else _get_state(task)


def _build_task_row(
    task: Task, title: str, history: HopHistory, sandbox: SandboxState | None
) -> ReportTask:
    verification = sandbox.verification if sandbox else None
    return {
        **build_task_summary(task),
        "fallback_from": history.fallback_from or None,
        "resume_count": history.resume_count,
        "resume_failure": history.resume_failure or None,
        "isolated": history.is_isolated,
        "state": _get_state(task),
        "verification": verification.summarize() if verification else None,
        "title": title,
    }


def _read_last_result(root: Root, task: Task) -> LastResult:
    return {"task_id": task.task_id, "to_ws": task.to_ws, **read_stored_result(root, task)}


def compute_totals(tasks: list[Task]) -> Totals:
    """Sum the states, run times and spend of `tasks`. A running task counts until now."""
    now = time.time()
    spends = (Spend(unpriced=1) if is_usage_unknown(task) else task.spend for task in tasks)
    spend = reduce(Spend.add, spends, Spend())
    return {
        "tasks": len(tasks),
        "states": dict(Counter(map(_get_counted_state, tasks))),
        "busy_s": sum(
            (task.ended_at or now) - task.started_at for task in tasks if task.started_at
        ),
        **build_spend_row(spend),
        "agents": list(filter(_is_preset, dict.fromkeys(task.agent for task in tasks))),
    }


def _is_preset(agent_name: str) -> bool:
    return bool(agent_name) and get_agent(agent_name).is_preset


def _compute_workspace_totals(tasks: list[Task]) -> dict[str, Totals]:
    tasks_by_workspace = defaultdict(list)
    for task in tasks:
        tasks_by_workspace[task.to_ws].append(task)
    return {path: compute_totals(group) for path, group in tasks_by_workspace.items()}


def _count_sends(tasks: list[Task]) -> list[SendCount]:
    task_counts = Counter((task.from_ws, task.to_ws) for task in tasks if not task.retry_of)
    return [
        {"from": sender, "to": recipient, "tasks": task_count}
        for (sender, recipient), task_count in task_counts.items()
    ]


def _list_failures(
    root: Root, tasks: list[Task], redact: Callable[[str], str]
) -> list[ReportFailure]:
    """Return the failed tasks, with those that were not retried first."""
    failed_tasks = [task for task in tasks if task.state == FAILED]
    failed_tasks.sort(key=lambda task: bool(task.retried_as))
    failures: list[ReportFailure] = []
    for index, task in enumerate(failed_tasks):
        stderr_lines = []
        # Secrets are redacted from a hop's logs only when it is reclaimed.
        if index < _MAX_FAILURES_WITH_STDERR and task.reclaimed:
            hop_directory = root.get_hop_directory(task.task_id)
            stderr_lines = read_log_tail(task.agent, hop_directory, _STDERR_TAIL_LINES, redact)
        failures.append(
            {
                "task_id": task.task_id,
                "to_ws": task.to_ws,
                "reason": task.reason,
                "retried_as": task.retried_as,
                "stderr": stderr_lines,
            }
        )
    return failures


def _build_family_work(
    root: Root, ledger: Ledger, family: str, merge_state: MergeState | None, diffstat: str
) -> FamilyWork | None:
    """Return None if no hop of `family` was gated or changed a read-only sandbox."""
    states = {
        task_id: state
        for task_id, state in ledger.list_sandboxes(family).items()
        if not state.config.read_only or state.unsubmitted_paths or state.ignored_paths
    }
    if not states:
        return None

    verifications = [state.verification for state in states.values() if state.verification]
    if verifications:
        baseline_failure = verifications[-1].baseline_failure
    else:
        baseline_failure = ledger.get_baseline_failure(family)
    return {
        "hops": [
            _build_hop_work(root, ledger.resolve_task(task_id), state)
            for task_id, state in states.items()
        ],
        "diffstat": diffstat,
        "unmerged_commits": merge_state.unmerged_count if merge_state else 0,
        "verification": _summarize_verification(merge_state),
        "baseline_failure": baseline_failure,
    }


def _build_hop_work(root: Root, task: Task, state: SandboxState) -> HopWork:
    verification = state.verification
    hop_directory = root.get_hop_directory(task.task_id)
    log_path = f"{hop_directory}/verify.log"
    return {
        "task_id": task.task_id,
        "to_ws": task.to_ws,
        "verdict": "read-only" if state.config.read_only else describe_work(state),
        "verification": verification.summarize() if verification else None,
        "log": log_path if os.path.exists(log_path) else None,
        "retried": bool(task.retried_as),
        "merged": state.is_integrated,
        "checks": verification.commands if verification else [],
        "stat": state.diffstat,
        "tests_edited": state.edited_tests,
        "saved": state.saved_commit,
        "unsubmitted": state.unsubmitted_paths,
        "ignored": state.ignored_paths,
        "ignored_directory": state.saved_files_directory or f"{hop_directory}/ignored",
        "extra_refs": state.extra_refs,
    }


# Status and required actions. `tasks` excludes superseded tasks, and `status` contains no pause,
# question or message of another family.


def _find_cancelled_task(tasks: list[Task]) -> Task | None:
    """Return a cancelled task, except one that was cancelled because its orchestrator failed."""
    failed_ids = {
        task.task_id for task in tasks if task.job == ORCHESTRATOR and task.state == FAILED
    }
    cancelled_tasks = (task for task in tasks if task.state == CANCELLED)
    return next((task for task in cancelled_tasks if task.transfer_send_to not in failed_ids), None)


def get_request_state(tasks: list[Task], status: Status, item: BacklogItem | None) -> RequestState:
    states = set(map(_get_state, tasks))
    if status["questions"]:
        return RequestState.QUESTION
    if RUNNING in states:
        return RequestState.RUNNING
    if PENDING in states:
        is_paused = status["paused_families"] or status["paused"]
        return RequestState.PAUSED if is_paused else RequestState.WAITING
    if item and item.state is ItemState.ACTIVE:  # its work is being tested with the other items'
        return RequestState.RUNNING
    if item and item.state in _STATES_BY_ITEM_STATE:
        return _STATES_BY_ITEM_STATE[item.state]
    if _find_cancelled_task(tasks):
        return RequestState.CANCELLED
    return RequestState.FAILED if FAILED in states else RequestState.DONE


def _get_outcome(row: RequestRow) -> str:
    """Return the verdict on a request that is done, if it has a reviewer, or else its state."""
    if row["review"] and row["state"] == RequestState.DONE:
        return row["review"]["status"]
    return row["state"]


def describe_requests(rows: list[RequestRow]) -> str:
    if not rows:
        return "No requests."
    labels = {RequestState.QUESTION.value: "waiting for your answer"}
    counts = Counter(map(_get_outcome, rows)).most_common()
    outcomes = ", ".join(f"{count:,} {labels.get(outcome, outcome)}" for outcome, count in counts)
    return f"{format_count(len(rows), 'request')}: {outcomes}."


def describe_verdict(review: Review) -> str:
    if review.status is ReviewStatus.UNREVIEWED:
        return f"Unreviewed: {review.describe()}."
    return f"{review.status.capitalize()} by {review.workspace}."


def describe_family_status(tasks: list[Task], status: Status) -> str:
    """Return one sentence on why the family of `tasks` ended, or on why it has not."""
    state_counts = Counter(map(_get_state, tasks))
    if state_counts[RUNNING] or state_counts[PENDING]:
        open_counts = f"{state_counts[RUNNING]:,} running and {state_counts[PENDING]:,} pending"
        if status["scheduler"]["state"] == "stopped":
            return f"Interrupted: no scheduler is running, with {open_counts}."
        if status["questions"]:
            return f"Waiting for your answer, with {open_counts}."
        if status["paused_families"] or status["paused"]:
            return f"Paused, with {open_counts}."
        if state_counts[RUNNING]:
            return f"Still running, with {open_counts}."
        return f"Waiting, with {open_counts}."
    # Reclaiming a failed task can create its `on_failure` notice.
    if any(task.state == FAILED and not task.reclaimed for task in tasks):
        if status["scheduler"]["state"] == "stopped":
            return "Interrupted: no scheduler is running, and a failed hop is not cleaned up."
        return "Still running: a failed hop is being cleaned up."

    if cancelled_task := _find_cancelled_task(tasks):
        if cancelled_task.reason == DEFAULT_CANCEL_REASON:
            return "Cancelled."
        return f"Cancelled: {format_single_line(cancelled_task.reason)}."
    if any(task.failure_kind is FailureKind.STOPPED for task in tasks):
        return "Stopped: its running hops were terminated by `stop --now`, a signal or `toggle`."
    if state_counts[FAILED]:
        failed_count = format_count(state_counts[FAILED], "failed task")
        return f"Ended with {failed_count}: no task is pending or running."
    return "Finished: every task is done."


def list_required_actions(
    tasks: list[Task],
    status: Status,
    started_at: float,
    ended_at: float,
    attempts: Iterable[Task] = (),
) -> list[str]:
    """Return what the user must do for the family of `tasks`, without duplicates.

    An alert for a lost message names no family, so it is included if it was raised between
    `started_at` and one second after `ended_at`. `attempts` also has the retried tasks, whose
    agent may still be held.
    """
    actions = [
        *map(describe_question, status["questions"]),
        *(
            f"{format_short_id(message['by'])} wrote to you: {format_single_line(message['text'])}; "
            "read it with `onlyne-swarm inbox`"
            for message in status["messages"]
        ),
        *_iterate_blockers(tasks, status, attempts),
        *_iterate_stalled_tasks(tasks, status),
        *_iterate_failure_actions(tasks),
        *(
            alert["message"]
            for alert in status["alerts"]
            if alert["kind"] in _LOST_MESSAGE_ALERTS and started_at <= alert["at"] <= ended_at + 1
        ),
    ]
    return list(dict.fromkeys(actions))


def _iterate_blockers(tasks: list[Task], status: Status, attempts: Iterable[Task]) -> Iterator[str]:
    failed_agents = {task.agent for task in (*tasks, *attempts) if task.fault}
    awaited_providers = {
        row.get("wait_subject")
        for row in status["pending"]
        if row["family"] == tasks[0].family and row.get("wait_reason") == WaitReason.HOLD
    }
    # A hold's `agent` has the form "name" or "name (model provider)".
    holds = [
        hold
        for hold in status["holds"]
        if hold["agent"].partition(" ")[0] in failed_agents or hold["agent"] in awaited_providers
    ]
    if all(task.has_ended for task in tasks):
        yield from map(describe_hold, holds)
    else:
        yield from _iterate_swarm_blockers({**status, "holds": holds})


def _iterate_swarm_blockers(status: Status) -> Iterator[str]:
    if status["scheduler"]["state"] == "stopped":
        yield "start the scheduler with `onlyne-swarm run`"
    yield from list_blockers(status)


def _iterate_stalled_tasks(tasks: list[Task], status: Status) -> Iterator[str]:
    open_task_ids = {task.task_id for task in tasks if not task.has_ended}
    for row in status["running"] + status["pending"]:
        if row["task_id"] not in open_task_ids:
            continue
        if idle_time := format_idle_time(row):
            short_id = format_short_id(row["task_id"])
            yield f"{short_id} in {row['to_ws']} has been {idle_time}; see its `logs`"
        elif row.get("wait_reason") in _WORKSPACE_WAIT_REASONS:
            yield f"tasks for {row['to_ws']} wait for {row['waiting_for']}"
        elif row.get("wait_reason") == WaitReason.DAILY_BUDGET:
            yield (
                "the daily budget is spent; wait, or raise daily_budget in .onlyne/config.toml "
                "and restart the scheduler"
            )


def _iterate_failure_actions(tasks: list[Task]) -> Iterator[str]:
    failed_tasks = [task for task in tasks if task.state == FAILED]
    for task in failed_tasks[:_MAX_RETRY_SUGGESTIONS]:
        if task.failure_kind is FailureKind.HANDED_OFF:  # its reason contains the command
            yield f"{task.to_ws} is {format_single_line(task.reason, _MAX_DETAIL_LENGTH)}"
            continue
        yield (
            f"{task.to_ws} failed ({format_single_line(task.reason, 80)}); "
            f"retry it with `onlyne-swarm retry {format_short_id(task.task_id)}`"
        )
    omitted_count = len(failed_tasks) - _MAX_RETRY_SUGGESTIONS
    if omitted_count > 0:
        yield f"{format_count(omitted_count, 'more failure')}, listed below"
    if denied_count := sum(len(task.denied.splitlines()) for task in tasks):
        # The id keeps `combine_actions` from merging the actions of different requests.
        short_id = format_short_id(next(task.task_id for task in tasks if task.denied))
        yield (
            f"{format_count(denied_count, 'tool call')} denied, listed below; "
            f"see `onlyne-swarm logs {short_id}`"
        )


def _iterate_decisions(
    row: RequestRow,
    first_task: Task,
    review: Review | None,
    merge_state: MergeState | None,
    item: BacklogItem | None,
) -> Iterator[str]:
    """Yield what the user must decide about the work of a request that has ended."""
    if row["state"] not in _ENDED_REQUEST_STATES or row["merge"] is MergeStatus.MERGED:
        return
    short_id = format_short_id(first_task.family)
    if row["state"] is RequestState.UNCHANGED:
        yield (
            "no file was changed, so the next submit of the file starts it again; "
            f"see the cause with `onlyne-swarm report {short_id}`"
        )
    elif row["merge"] is MergeStatus.READY and row["backlog_id"]:
        yield _describe_backlog_merge(row["backlog_id"])
    elif merge_state and row["merge"] is MergeStatus.READY:
        yield (
            f"your branch is missing {format_count(merge_state.unmerged_count, 'commit')}; "
            f"see `onlyne-swarm diff {short_id}`, then `onlyne-swarm merge {short_id}`"
        )
    elif row["state"] is RequestState.CANCELLED:
        return
    elif merge_state:
        cause = merge_state.force_reason or (item.reason if item else "")
        yield (
            f"{format_single_line(cause, 300).rstrip('.')}; continue with "
            f"`onlyne-swarm submit --to {first_task.to_ws} --base {short_id} TEXT`, "
            f"or `onlyne-swarm merge {short_id} --force`"
        )
    elif review and review.status is not ReviewStatus.APPROVED:
        review_id = format_short_id(review.task_id or short_id)
        yield f"{review.describe().rstrip('.')}; see `onlyne-swarm show {review_id}`"
    match row["verification"]:
        case {"status": VerificationStatus.TESTS_CHANGED, "reason": reason} if (
            row["merge"] is MergeStatus.READY
        ):
            yield f"the work changes tests, which the reviewer approved: {reason}"
        case {"status": VerificationStatus.UNVERIFIED, "reason": reason}:
            yield f"the work is unverified: {reason}"


def _describe_backlog_merge(backlog_id: str) -> str:
    short_id = format_short_id(backlog_id)
    return (
        f"the finished items are ready; see `onlyne-swarm diff {short_id}`, "
        f"then `onlyne-swarm merge {short_id}`"
    )


def combine_actions(rows: list[RequestRow], shared_actions: list[str]) -> list[str]:
    """Return each action once, and questions first. One for a single request gets its title."""
    request_counts = Counter(action for row in rows for action in row["needs_a_person"])
    actions = []
    for row in sorted(rows, key=lambda row: row["state"] is not RequestState.QUESTION):
        for action in row["needs_a_person"]:
            if request_counts[action] > 1 and action not in shared_actions:
                actions.append(action)
            elif action not in shared_actions:
                actions.append(f"{_format_title(row, _MAX_TITLE_COLUMNS)}: {action}")
    return list(dict.fromkeys(actions + shared_actions))


# Diagrams

_MAX_UNFOLDED_TASKS = 24
_MAX_TREE_LINES = 24
_MAX_BACK_EDGE_LABELS = 4
_MAX_TIMELINE_ROWS = 12
_TIMELINE_WIDTH = 50
_SHADES = " ░▒▓█"
_MIN_CELL_COVERAGE = 1e-6  # makes a hop of any duration visible
_MAX_MERMAID_EDGES = 60


@dataclass
class _TreeNode:
    """One line of the family tree.

    In a folded tree, it holds every task that reached `workspace` along the same path.
    """

    workspace: str
    path: dict[str, _TreeNode]  # its ancestors and itself, by workspace
    tasks: list[ReportTask] = field(default_factory=list)
    children: dict[str, _TreeNode] = field(default_factory=dict)
    back_edge_counts: Counter[str] = field(default_factory=Counter)

    def get_or_add_child(self, key: str, workspace: str) -> _TreeNode:
        if key not in self.children:
            child = _TreeNode(workspace, dict(self.path))
            child.path[workspace] = child
            self.children[key] = child
        return self.children[key]


def render_family_tree(tasks: list[ReportTask]) -> list[str]:
    """Draw `tasks`, which lists each parent before its children, as a tree.

    Up to `_MAX_UNFOLDED_TASKS` tasks get one line each. A larger tree is folded: tasks with the
    same path share a line, and a task sent to an ancestor's workspace joins that ancestor's line.
    """
    is_folded = len(tasks) > _MAX_UNFOLDED_TASKS
    root_node = _TreeNode("", {})
    nodes_by_task_id: dict[str, _TreeNode] = {}
    for task in tasks:
        parent = nodes_by_task_id.get(task["transfer_send_to"], root_node)
        workspace = task["to_ws"]
        if is_folded and workspace in parent.path:
            parent.back_edge_counts[workspace] += 1
            node = parent.path[workspace]
        elif len(parent.path) >= _MAX_TREE_LINES:  # deeper than any line that is displayed
            node = parent
        else:
            node = parent.get_or_add_child(workspace if is_folded else task["task_id"], workspace)
        node.tasks.append(task)
        nodes_by_task_id[task["task_id"]] = node
    lines = [*_render_subtree(node, "", "") for node in root_node.children.values()]
    return _limit_lines(lines, _MAX_TREE_LINES, "branches")


def _render_subtree(node: _TreeNode, prefix: str, child_indent: str) -> Iterator[str]:
    label = _format_node_label(node.tasks, summary_width=max(70 - len(prefix), 20))
    back_edges = "".join(
        f"  ↺ {workspace} ×{task_count:,}"
        for workspace, task_count in node.back_edge_counts.most_common(_MAX_BACK_EDGE_LABELS)
    )
    yield f"{prefix}{node.workspace} {label}{back_edges}".rstrip()
    children = list(node.children.values())
    for child in children:
        if child is children[-1]:
            yield from _render_subtree(child, child_indent + "└ ", child_indent + "  ")
        else:
            yield from _render_subtree(child, child_indent + "├ ", child_indent + "│ ")


def _format_node_label(tasks: list[ReportTask], summary_width: int) -> str:
    if len(tasks) == 1:
        task = tasks[0]
        summary = task["reason"] or task["out_head"] or task["title"]
        short_id = format_short_id(task["task_id"])
        agent = f" ({task['agent']})" if _is_preset(task["agent"]) else ""
        return f"{short_id} {task['state']}{agent}  {format_single_line(summary, summary_width)}"
    state_counts = Counter(task["state"] for task in tasks)
    counts_text = ", ".join(f"{count:,} {state}" for state, count in state_counts.items())
    return f"×{len(tasks):,}: {counts_text}"


def render_timeline(tasks: list[ReportTask], started_at: float, duration_s: float) -> list[str]:
    """Draw one bar for each started task, above an axis of `duration_s` from `started_at`.

    With more than `_MAX_TIMELINE_ROWS` such tasks, draw one bar for each workspace, shaded by its
    utilization. Return no lines if no task has started.
    """
    started_count = sum(1 for task in tasks if task["started_at"])
    if not started_count:
        return []
    cells_per_second = _TIMELINE_WIDTH / max(duration_s, 1e-3)
    coverage_by_label: dict[str, list[float]] = defaultdict(lambda: [0.0] * _TIMELINE_WIDTH)
    for task in tasks:
        if not task["started_at"]:
            continue
        label = format_single_line(task["to_ws"], 20)
        if started_count <= _MAX_TIMELINE_ROWS:
            label += f" {format_short_id(task['task_id'])}"
        start_s = max(task["started_at"] - started_at, 0)
        end_s = task["ended_at"] - started_at if task["ended_at"] else duration_s
        _add_coverage(
            coverage_by_label[label], start_s * cells_per_second, end_s * cells_per_second
        )
    # The label follows the bar, so that a wide character in it cannot misalign the bars.
    bars = [
        f"│{''.join(map(_select_shade, coverage))}│ {label}"
        for label, coverage in coverage_by_label.items()
    ]
    axis = f"0{format_duration(duration_s):>{_TIMELINE_WIDTH + 1}}"
    return [*_limit_lines(bars, _MAX_TIMELINE_ROWS, "workspaces"), axis]


def _add_coverage(coverage: list[float], start: float, end: float) -> None:
    """Add to each cell of `coverage` its overlap with the interval from `start` to `end`."""
    end = max(end, start + _MIN_CELL_COVERAGE)
    first_cell = min(int(start), len(coverage) - 1)
    for cell in range(first_cell, min(int(end) + 1, len(coverage))):
        overlap = min(end, cell + 1) - max(start, cell)
        coverage[cell] += max(overlap, _MIN_CELL_COVERAGE)


def _select_shade(coverage: float) -> str:
    if not coverage:
        return _SHADES[0]
    return _SHADES[min(1 + int(coverage * 3.3), len(_SHADES) - 1)]


def _limit_lines(lines: list[str], max_lines: int, plural_noun: str) -> list[str]:
    if len(lines) <= max_lines:
        return lines
    return [*lines[:max_lines], f"... and {len(lines) - max_lines:,} more {plural_noun}"]


def render_mermaid_graph(sends: list[SendCount]) -> str:
    """Return a Mermaid flowchart of the `_MAX_MERMAID_EDGES` entries with the most tasks."""
    edges = sorted(sends, key=lambda send: -send["tasks"])[:_MAX_MERMAID_EDGES]
    workspaces = dict.fromkeys(path for edge in edges for path in (edge["from"], edge["to"]))
    node_ids = {path: f"n{index}" for index, path in enumerate(workspaces)}
    lines = ["flowchart LR"]
    for path, node_id in node_ids.items():
        lines.append(f'  {node_id}["{_format_mermaid_label(path)}"]')
    for edge in edges:
        lines.append(f"  {node_ids[edge['from']]} -->|{edge['tasks']}| {node_ids[edge['to']]}")
    return "\n".join(lines)


def _format_mermaid_label(workspace: str) -> str:
    label = format_single_line(workspace, 40)
    if label == ROOT_WORKSPACE:
        return "root"
    return re.sub(r"[^\w /-]", lambda match: f"#{ord(match[0])};", label)


# Sections

_MAX_TABLE_ROWS = 12
_MAX_REQUEST_ROWS = 40
_MAX_ACTIONS = 20
_MAX_NOTES = 12
_MAX_OTHER_REQUESTS = 5
_MAX_LISTED_HOPS = 5
_MAX_TITLE_COLUMNS = 32
_MAX_FAILURE_GROUPS = 6
_MAX_REASON_COLUMNS = 200
_MAX_LINE_LENGTH = 400
_MAX_UNBROKEN_LENGTH = 110
_MAX_DETAIL_LENGTH = 390  # leaves space for a label within `_MAX_LINE_LENGTH`
_MAX_DIFFSTAT_LINES = 13
_STATE_COLUMNS = (DONE, FAILED, _RETRIED, _WITHDRAWN, CANCELLED, RUNNING, PENDING)


class _ListSection(NamedTuple):
    title: str
    rows: list[str]


class _TableSection(NamedTuple):
    title: str
    rows: list[list[str]]  # the first row is the header
    is_numeric: bool = True


class _PreformattedSection(NamedTuple):
    """A diagram, or text from an agent."""

    title: str
    rows: list[str]


type _Section = _ListSection | _TableSection | _PreformattedSection


def _list_sections(report: Report) -> list[_Section]:
    """Return the sections that have content, in page order."""
    is_family = report["scope"] == Scope.FAMILY
    notes = [*map(_describe_limit, report["limits"]), *_iterate_hop_notes(report["tasks"])]
    sections: list[_Section] = [
        _ListSection(
            "Action required", _limit_lines(report["needs_a_person"], _MAX_ACTIONS, "actions")
        ),
        _ListSection("Other requests that need attention", _list_other_requests(report)),
        _TableSection(
            "Outcome" if is_family else "Requests",
            _build_request_table(report["requests"]),
            is_numeric=False,
        ),
        _ListSection("Notes", _limit_lines(notes, _MAX_NOTES, "notes")),
    ]
    if is_family:
        sections += _list_family_sections(report)
    failures = [failure for failure in report["failures"] if is_family or not failure["retried_as"]]
    denied_calls = dict.fromkeys(map(_describe_denied_call, report["denied"]))
    sections += [
        _PreformattedSection("Failures", list(_iterate_failure_lines(failures))),
        _PreformattedSection(
            "Denied tool calls", _truncate_text("\n".join(denied_calls), max_lines=8)
        ),
    ]
    if last := report["last"]:
        result_lines = _truncate_text(last["result"] or "", max_lines=12)
        sections.append(_PreformattedSection(f"Last result, from {last['to_ws']}", result_lines))
    return [section for section in sections if section.rows]


def _list_family_sections(report: Report) -> list[_Section]:
    sections: list[_Section] = []
    if report["request"].strip() != report["title"]:
        sections.append(
            _PreformattedSection("Request", _truncate_text(report["request"], max_lines=4))
        )
    if work := report["work"]:
        sections += [
            _PreformattedSection("Work", _truncate_text(_format_work(work), max_lines=20)),
            _PreformattedSection("Integrated changes", _list_diffstat_lines(work["diffstat"])),
        ]
    timeline = render_timeline(report["tasks"], report["began_at"], report["seconds"])
    return [
        *sections,
        _TableSection("Totals", _build_totals_table(report)),
        _PreformattedSection("Family tree", render_family_tree(report["tasks"])),
        _PreformattedSection("Timeline", timeline),
    ]


def _list_diffstat_lines(diffstat: str) -> list[str]:
    return [line.strip() for line in diffstat.splitlines()[-_MAX_DIFFSTAT_LINES:]]


def _list_other_requests(report: Report) -> list[str]:
    if not report["others"]:
        return []
    lines = [
        f"{format_short_id(row['family'] or '')} {_get_outcome(row)}: {_format_title(row, 60)}"
        for row in report["others"]
    ]
    hours = (
        math.floor(report["others_since_s"] / 3600) + 2
    )  # a margin, for a command that is run later
    return [
        *_limit_lines(lines, _MAX_OTHER_REQUESTS, "requests"),
        f"see `onlyne-swarm report --since {hours}h`",
    ]


def _format_title(row: RequestRow, width: int) -> str:
    issue = f"#{row['issue_number']} " if row["issue_number"] else ""
    return format_single_line(issue + row["title"], width)


def _build_request_table(rows: list[RequestRow]) -> list[list[str]]:
    """Return a header and a row for each request, without the columns that are empty."""
    omitted_count = len(rows) - _MAX_REQUEST_ROWS
    if omitted_count > 0:
        newest_first = rows[::-1]
        newest_first.sort(key=lambda row: not row["needs_a_person"])
        rows = newest_first[:_MAX_REQUEST_ROWS]
    body = [
        [
            format_short_id(row["family"] or ""),
            _format_title(row, _MAX_TITLE_COLUMNS),
            _get_outcome(row),
            _format_verification(row["verification"]),
            "none" if row["unchanged"] else _format_shortstat(row["shortstat"]),
            _get_spend(row["totals"]).cost_text if _has_usage(row["totals"]) else "",
            _MERGE_LABELS[row["merge"]],
        ]
        for row in rows
    ]
    header = ["id", "request", "outcome", "tests", "changes", "cost", "merge"]
    if omitted_count > 0:
        body.append(["", f"... and {omitted_count:,} more", *("" for _ in header[2:])])
    columns = [column for column in zip(header, *body, strict=True) if any(column[1:])]
    return list(map(list, zip(*columns, strict=True)))


_MERGE_LABELS = {
    MergeStatus.NO_CHANGES: "",
    MergeStatus.IN_PROGRESS: "not yet",
    MergeStatus.READY: "ready",
    MergeStatus.NEEDS_FORCE: "needs --force",
    MergeStatus.EXCLUDED: "left out",
    MergeStatus.MERGED: "merged",
}


def _format_verification(verification: VerificationSummary | None) -> str:
    if verification is None:
        return ""
    if verification["status"] == VerificationStatus.PASSED and verification["tests_run"]:
        return f"{verification['tests_run']:,} passed"
    return verification["status"].replace("_", " ")


def _format_shortstat(shortstat: str) -> str:
    """Abbreviate git's "2 files changed, 5 insertions(+)" to "2 files +5"."""
    if not shortstat:
        return ""
    file_count = format_count(int(shortstat.split()[0]), "file")
    line_counts = re.findall(r"(\d+) \w+\(([+-])\)", shortstat)
    return " ".join([file_count, *(sign + count for count, sign in line_counts if count != "0")])


def _describe_limit(limit: LimitRow) -> str:
    name = limit["name"]
    kind = "the daily budget" if limit["daily"] else "its limit"
    reached_at = time.strftime("%Y-%m-%d %H:%M", time.localtime(limit["reached_at"]))
    excess = limit["used"] - limit["limit"]
    overshoot = f"passed it by {format_amount(name, excess)}" if excess > 0 else "did not pass it"
    return (
        f"{format_short_id(limit['family'])} reached {kind} of {format_amount(name, limit['limit'])} "
        f"({name}) at {reached_at}, and {overshoot}"
    )


def _iterate_hop_notes(tasks: list[ReportTask]) -> Iterator[str]:
    """Describe the hops that were not isolated, changed agents, lost a session or lack usage."""
    tasks_by_note: dict[str, list[ReportTask]] = defaultdict(list)
    for task in tasks:
        if task["isolated"] is False:
            tasks_by_note["not isolated; `onlyne-swarm doctor` gives the cause"].append(task)
        if task["fallback_from"]:
            tasks_by_note[f"run by {task['agent']} while {task['fallback_from']} was held"].append(
                task
            )
        if task["resume_failure"]:
            cause = format_single_line(task["resume_failure"], 100)
            tasks_by_note[
                f"started from scratch, as the session could not be resumed ({cause})"
            ].append(task)
        if task["usage_unknown"]:
            tasks_by_note["no usage reported, so the totals are too low"].append(task)
    if isolated_count := sum(bool(task["isolated"]) for task in tasks):
        yield f"{format_count(isolated_count, 'hop')} ran isolated"
    for note, group in tasks_by_note.items():
        yield f"{_format_hop_names(group)}: {note}"


def _format_hop_names(tasks: Sequence[ReportTask]) -> str:
    names = [f"{task['to_ws']} {format_short_id(task['task_id'])}" for task in tasks]
    return ", ".join(_limit_lines(names, _MAX_LISTED_HOPS, "hops"))


def _describe_denied_call(call: DeniedCall) -> str:
    text = f"{call['to_ws']}: {format_single_line(call['call'])}"
    if call["permission"]:
        return f"{text}  (to permit it: {call['permission']})"
    return text


def _truncate_text(text: str, max_lines: int) -> list[str]:
    """Return up to `max_lines` printable lines of `text`, and a count of the omitted lines."""
    all_lines = strip_control_characters(text).strip().splitlines()
    lines = [
        line if len(line) < _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + "…"
        for line in all_lines[:max_lines]
    ]
    if len(all_lines) > max_lines:
        lines.append(f"[{format_count(len(all_lines) - max_lines, 'more line')}]")
    return lines


def _get_spend(totals: Totals) -> Spend:
    return Spend(totals["tokens"], totals["cost_usd"], totals["unpriced"], totals["cost_estimated"])


def _has_usage(totals: Totals) -> bool:
    return bool(totals["tokens"] or totals["unpriced"] or totals["cost_usd"])


def _build_totals_table(report: Report) -> list[list[str]]:
    """Return a header, one row for each of the busiest workspaces, and a row for the family."""
    states = [state for state in _STATE_COLUMNS if state in report["totals"]["states"]]
    has_spend = _has_usage(report["totals"])
    has_agents = bool(report["totals"]["agents"])

    def build_row(label: str, totals: Totals) -> list[str]:
        row = [format_single_line(label, 40), f"{totals['tasks']:,}"]
        row += [f"{totals['states'].get(state, 0):,}" for state in states]
        row.append(format_duration(totals["busy_s"]))
        if has_spend:
            is_unknown = totals["unpriced"] and not totals["tokens"]
            row.append("unknown" if is_unknown else f"{totals['tokens']:,}")
            row.append(_get_spend(totals).cost_text if _has_usage(totals) else "")
        if has_agents:
            row.append(", ".join(totals["agents"]))
        return row

    header = ["workspace", "tasks", *states, "busy"]
    if has_spend:
        header += ["tokens", "cost"]
    if has_agents:
        header.append("agent")
    workspaces = list(report["workspaces"].items())
    total_label = "all"
    if len(workspaces) > _MAX_TABLE_ROWS:
        total_label = f"all {len(workspaces)}"
        workspaces = sorted(workspaces, key=lambda item: -item[1]["busy_s"])[:_MAX_TABLE_ROWS]
    rows = [build_row(path, totals) for path, totals in workspaces]
    return [header, *rows, build_row(total_label, report["totals"])]


def _format_work(work: FamilyWork) -> str:
    lines = []
    if baseline_failure := work["baseline_failure"]:
        lines.append(f"Baseline: {format_single_line(baseline_failure, _MAX_DETAIL_LENGTH)}")
    entries = [list(_iterate_hop_lines(hop)) for hop in work["hops"]]
    if len(entries) > _MAX_TABLE_ROWS:
        entries.sort(key=len, reverse=True)  # the section is truncated; keep the hops with details
    for entry in entries:
        lines += entry
    return "\n".join(lines)


def _iterate_hop_lines(hop: HopWork) -> Iterator[str]:
    diffstat = f": {hop['stat']}" if hop["stat"] else ""
    yield f"{hop['to_ws']} {format_short_id(hop['task_id'])} {hop['verdict']}{diffstat}"
    verification = hop["verification"]
    if verification and not hop["retried"]:
        if verification["status"] != VerificationStatus.PASSED:
            yield f"  {format_single_line(verification['reason'], _MAX_DETAIL_LENGTH)}"
            if verification["status"] != VerificationStatus.UNVERIFIED and hop["log"]:
                yield f"  log: {hop['log']}"
        if verification["flaky_tests"]:
            yield f"  flaky: {_format_names(verification['flaky_tests'])}"
    if hop["tests_edited"]:
        yield f"  edited tests: {_format_names(hop['tests_edited'])}"
    if hop["unsubmitted"]:
        paths = _format_names(hop["unsubmitted"])
        ref = f"refs/swarm/hops/{hop['task_id']}"
        yield f"  edits that were not gated or integrated: {paths} ({ref})"
    if hop["ignored"]:
        paths = _format_names(hop["ignored"])
        yield (
            "  not committed, because they are ignored or outside the repository: "
            f"{paths} (in {hop['ignored_directory']})"
        )
    if hop["extra_refs"]:
        yield f"  stashes and other branches: {_format_names(hop['extra_refs'])}"


def _format_names(names: list[str]) -> str:
    return format_single_line(", ".join(names), 200)


def _iterate_failure_lines(failures: list[ReportFailure]) -> Iterator[str]:
    """Yield one entry for each group of failures with the same workspace, reason and retry flag."""
    failures_by_key = defaultdict(list)
    for failure in failures:
        key = (failure["to_ws"], failure["reason"], bool(failure["retried_as"]))
        failures_by_key[key].append(failure)
    groups = list(failures_by_key.values())
    for first, *duplicates in groups[:_MAX_FAILURE_GROUPS]:
        label = f"{first['to_ws']} {format_short_id(first['task_id'])}"
        if duplicates:
            label += f" and {len(duplicates):,} more with the same reason"
        if first["retried_as"]:
            label += ", retried"
        # A reason may quote a program's stderr, whose end has the cause.
        text = f"{label}: {' '.join(strip_control_characters(first['reason']).split())}"
        yield from wrap(text, _MAX_REASON_COLUMNS, subsequent_indent="    ", break_on_hyphens=False)
        for line in first["stderr"]:
            yield f"  | {format_single_line(line, _MAX_DETAIL_LENGTH)}"
    if omitted_count := sum(map(len, groups[_MAX_FAILURE_GROUPS:])):
        yield f"... and {omitted_count:,} more; `onlyne-swarm list --state failed` and --json list all"


# Output formats


def format_text_report(report: Report) -> str:
    """Format `report` as plain text that contains no control characters."""
    paragraphs = [f"{_format_heading(report)}\n{report['why']}\n{_format_summary(report)}".rstrip()]
    for section in _list_sections(report):
        match section:
            case _ListSection():
                lines = [f"- {_break_before_command(row)}" for row in section.rows]
            case _TableSection():
                lines = _format_table(section, "plain").splitlines()
            case _PreformattedSection():
                lines = section.rows
        paragraphs.append("\n  ".join([section.title, *lines]))
    return strip_control_characters("\n\n".join(paragraphs))


def _break_before_command(line: str) -> str:
    """Move the clause with the first command of a long `line` to a line of its own."""
    description, separator, _ = line.partition("`onlyne-swarm ")[0].rpartition("; ")
    if len(line) <= _MAX_UNBROKEN_LENGTH or not separator or "`onlyne-swarm " not in line:
        return line
    return f"{description}\n    {line.removeprefix(description + separator)}"


def format_markdown_report(report: Report) -> str:
    """Format `report` as Markdown, which ends with a Mermaid graph of the sends."""
    blocks = [
        f"# {_escape_markdown(_format_heading(report))}",
        f"**{_escape_markdown(report['why'])}** {_escape_markdown(_format_summary(report))}",
    ]
    for section in _list_sections(report):
        blocks.append(f"## {_escape_markdown(section.title)}")
        match section:
            case _ListSection():
                blocks.append("\n".join(f"- {_escape_markdown(row)}" for row in section.rows))
            case _TableSection():
                rows = [[_escape_markdown(cell) for cell in row] for row in section.rows]
                blocks.append(_format_table(section._replace(rows=rows), "pipe"))
            case _PreformattedSection():
                blocks.append(_format_code_block("\n".join(section.rows), "text"))
    if report["sends"]:
        blocks += [
            "## Task flow",
            _format_code_block(render_mermaid_graph(report["sends"]), "mermaid"),
        ]
    return strip_control_characters("\n\n".join(blocks))


def _format_heading(report: Report) -> str:
    if report["scope"] == Scope.PERIOD:
        return report["title"]
    return f"{report['title']} ({format_short_id(report['family'])})".lstrip()


def _format_summary(report: Report) -> str:
    if not report["tasks"]:
        return ""
    task_count = format_count(report["totals"]["tasks"], "task")
    start_time = time.strftime("%Y-%m-%d %H:%M", time.localtime(report["began_at"]))
    summary = f"{task_count} in {format_duration(report['seconds'])}, from {start_time}"
    if spend_text := _get_spend(report["totals"]).text:
        summary += f"; {spend_text}"
    return f"{summary}."


def _format_table(section: _TableSection, table_format: str) -> str:
    header, *body = section.rows
    alignments = ["left", *("right" if section.is_numeric else "left" for _ in header[1:])]
    return tabulate(body, header, table_format, disable_numparse=True, colalign=alignments)


def _format_code_block(text: str, language: str) -> str:
    """Enclose `text` in a fence that is longer than any run of backticks in it."""
    fence = "`" * max(_count_longest_backtick_run(text) + 1, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _count_longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _escape_markdown(text: str) -> str:
    """Escape all markup in `text`, except code spans that contain an `onlyne-swarm` command."""
    pattern = r"(?P<command>`onlyne-swarm [\w -]+`)|[\\`*_\[\]<>|&!#~$]"
    return re.sub(pattern, lambda match: match["command"] or f"\\{match[0]}", text)


# Pull request descriptions

_MAX_DESCRIPTION_CHARS = 60_000  # GitHub's limit is 65,536


def format_pull_request(report: Report) -> str:
    """Describe the work that `merge` takes, for `gh pr create --body-file -`.

    Text from a request or an agent can neither close an issue nor mention a user.
    """
    if report["scope"] == Scope.PERIOD:
        raise UsageError("--format pr describes one family or backlog; pass its id, not --since")
    rows = [
        row
        for row in report["requests"]
        if row["state"] != RequestState.SKIPPED or row["shortstat"]
    ]
    if report["scope"] == Scope.FAMILY:
        blocks = list(_iterate_family_blocks(rows[0]))
    else:
        included: list[RequestRow] = []
        excluded: list[RequestRow] = []
        for row in rows:
            has_work = row["merge"] in (MergeStatus.READY, MergeStatus.MERGED)
            (included if has_work and not row["omitted"] else excluded).append(row)
        blocks = _format_request_list("Changes", included) + _format_request_list(
            "Not included", excluded
        )
    if verification := report["verification"]:
        blocks += ["## Verification", _describe_verification(verification)]
    if report["diffstat"]:
        blocks.append(
            _format_code_block("\n".join(_list_diffstat_lines(report["diffstat"])), "text")
        )
    text = disable_closing_keywords(strip_control_characters("\n\n".join(blocks)))
    closing_lines = "\n".join(
        f"Closes #{row['issue_number']}" for row in rows if row["closes_issue"]
    )
    return f"{text}\n\n{closing_lines}".strip()


def _iterate_family_blocks(row: RequestRow) -> Iterator[str]:
    yield "## Request"
    yield _format_code_block("\n".join(_truncate_text(row["request"], max_lines=40)), "text")
    if row["state"] != RequestState.DONE:
        yield f"**The work is incomplete (state: {row['state']}).**"
    if review := row["review"]:
        yield f"## Review: {review['status']}"
        if review["text"].strip():
            yield _format_code_block(
                "\n".join(_truncate_text(review["text"], max_lines=40)), "text"
            )


def _format_request_list(heading: str, rows: list[RequestRow]) -> list[str]:
    lines = []
    for row in rows:
        issue = f" (#{row['issue_number']})" if row["issue_number"] else ""
        outcome = "done earlier" if row["state"] == RequestState.SKIPPED else _get_outcome(row)
        details = [outcome, _format_shortstat(row["shortstat"])]
        lines.append(
            f"- {_format_inert_text(row['title'])}{issue}: {', '.join(filter(None, details))}"
        )
    max_lines = _MAX_DESCRIPTION_CHARS // 3 // max(map(len, lines), default=1)
    return [f"## {heading}", "\n".join(_limit_lines(lines, max_lines, "requests"))] if rows else []


def _describe_verification(verification: VerificationSummary) -> str:
    lines = [f"- Tests: {_format_verification(verification)}"]
    if verification["status"] != VerificationStatus.PASSED:
        lines.append(
            f"- {_format_inert_text(format_single_line(verification['reason'], _MAX_DETAIL_LENGTH))}"
        )
    if verification["flaky_tests"]:
        lines.append(f"- Flaky: {_format_inert_text(_format_names(verification['flaky_tests']))}")
    return "\n".join(lines)


def _format_inert_text(line: str) -> str:
    """Escape `line`. One with a mention, a reference or a link becomes code, which forges ignore."""
    if not re.search(r"(?i)[@#]|gh-\d|://|www\.", line):
        return _escape_markdown(line)
    delimiter = "`" * (_count_longest_backtick_run(line) + 1)
    return f"{delimiter} {line} {delimiter}"


REPORT_FORMATTERS: dict[str, Callable[[Report], str]] = {
    "text": format_text_report,
    "md": format_markdown_report,
    "pr": format_pull_request,
}
