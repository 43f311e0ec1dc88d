"""Reviewers' verdicts: what a reviewer is shown, whether its verdict is current, and follow-ups.

A verdict covers the work that was integrated when the reviewer's task started.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from swarm_errors import StorageError, SwarmError
from swarm_ledger import Ledger
from swarm_paths import ROOT_WORKSPACE, generate_id
from swarm_task import (
    DONE,
    PENDING,
    FailureKind,
    SandboxState,
    StoredRecord,
    Task,
    VerificationStatus,
)
from swarm_text import format_short_id, format_single_line, replace_surrogates
lazy from swarm_proto import Message

if TYPE_CHECKING:
    from swarm_store import TaskStore
    from swarm_workspaces import WorkspaceRegistry

_MAX_TEXT_CHARS = 8000
_MAX_LISTED_HOPS = 50
_FINAL_REVIEW_REQUEST = (
    "Review the work of this run before it ends.\n\n"
    "No verdict covers all of it: work was integrated after the last review began, or that review "
    "gave no verdict. Compare the work with the request, and give your verdict.\n"
)


class ReviewStatus(StrEnum):
    """Ordered from the status that takes precedence, where a family has several reviewers."""

    REJECTED = "rejected"
    UNREVIEWED = "unreviewed"
    APPROVED = "approved"


_STATUS_BY_VERDICT = {"approve": ReviewStatus.APPROVED, "reject": ReviewStatus.REJECTED}


@dataclass(frozen=True, kw_only=True)
class ReviewTask(StoredRecord):
    """A task that was sent to a reviewer. The key is the task's id."""

    kind = "review"

    covered_task_ids: list[str] | None = None  # the accepted hops at its start
    verdict: str | None = None
    text: str = ""  # until there is a verdict, the result that lacked one
    reminded_request_id: str | None = None  # of the result that lacked a verdict
    is_final: bool = False  # the scheduler sent it
    requested_task_ids: list[str] = field(default_factory=list)  # if final: the accepted hops then


class ReviewJson(TypedDict):
    status: ReviewStatus
    text: str
    task_id: str | None
    workspace: str


class Review(NamedTuple):
    """`text` and `task_id` are those of the last verdict, even if it is no longer current."""

    status: ReviewStatus
    text: str
    task_id: str | None
    workspace: str

    def serialize(self) -> ReviewJson:
        return {
            "status": self.status,
            "text": self.text,
            "task_id": self.task_id,
            "workspace": self.workspace,
        }

    def describe(self) -> str:
        if self.status is ReviewStatus.UNREVIEWED:
            return f"no verdict of {self.workspace} covers all of the work"
        text = format_single_line(self.text, 300)
        return f"{self.workspace} {self.status} the work: {text}".removesuffix(": ")


def list_accepted_work(ledger: Ledger, family_id: str) -> dict[str, SandboxState]:
    """Return the family's hops whose changes passed the gate, by task id and oldest first."""
    states = ledger.list_sandboxes(family_id)
    return {key: s for key, s in states.items() if s.is_integrated or s.accepted_commit}


def is_family_unchanged(ledger: Ledger, family_id: str) -> bool:
    """Return whether the family's changes would be in its sandboxes, and none was accepted.

    The changes of a hop that has no sandbox cannot be observed.
    """
    states = ledger.list_sandboxes(family_id)
    if not states or list_accepted_work(ledger, family_id):
        return False
    if not all(state.config.read_only for state in states.values()):
        return True
    started_ids = {task.task_id for task in ledger.list_family_tasks(family_id) if task.started_at}
    return started_ids <= states.keys()


def record_verdict(store: TaskStore, task: Task, verdict: str, text: str) -> None:
    """Store the verdict of `task`, which counts once the task is done. Safe to repeat."""
    if verdict not in _STATUS_BY_VERDICT:
        raise SwarmError(f"--verdict must be approve or reject, not {verdict[:40]!r}")
    record = store.ledger.get_record(ReviewTask, task.task_id)
    if record is None:
        raise SwarmError(
            f'--verdict needs "reviewer": true in the template of {task.to_ws}; omit --verdict'
        )
    if not task.has_ended:
        record = replace(record, verdict=verdict, text=format_stored_text(store, text))
        store.ledger.set_record(task.task_id, task.family, record)


def format_stored_text(store: TaskStore, text: str) -> str:
    return replace_surrogates(store.redactor.redact_text(text)[:_MAX_TEXT_CHARS])


def get_verdict(ledger: Ledger, task_id: str) -> str | None:
    """Return "approve" or "reject" if the task gave a verdict."""
    record = ledger.get_record(ReviewTask, task_id)
    return record.verdict if record else None


def get_review(ledger: Ledger, family_id: str) -> Review | None:
    """Return None if the family has sent no task to a reviewer. Every reviewer must approve."""
    reviews = _iterate_reviews(ledger, family_id)
    return min(reviews, key=lambda review: list(ReviewStatus).index(review.status), default=None)


def _iterate_reviews(ledger: Ledger, family_id: str) -> Iterator[Review]:
    """Yield the review of each reviewer workspace that the family has sent a task."""
    records = ledger.list_records(ReviewTask, family_id)
    if not records:
        return
    accepted_ids = list_accepted_work(ledger, family_id).keys()
    tasks_by_workspace = defaultdict(list)
    for task in ledger.get_tasks(list(records)):
        tasks_by_workspace[task.to_ws].append(task)
    for workspace, tasks in tasks_by_workspace.items():
        decided = [t for t in tasks if t.ledger_state == DONE and records[t.task_id].verdict]
        if not decided:
            yield Review(ReviewStatus.UNREVIEWED, "", None, workspace)
            continue
        current = [
            task
            for task in decided
            if accepted_ids <= {task.task_id, *(records[task.task_id].covered_task_ids or ())}
        ]
        last_task = max(current or decided, key=lambda task: task.ended_seq or 0)
        record = records[last_task.task_id]
        status = _STATUS_BY_VERDICT[str(record.verdict)] if current else ReviewStatus.UNREVIEWED
        yield Review(status, record.text, last_task.task_id, workspace)


def is_review_task(workspaces: WorkspaceRegistry, task: Task) -> bool:
    workspace = workspaces.tree.workspaces.get(task.to_ws)
    return workspace is not None and workspace.config.reviewer and not task.job


def is_final_review(ledger: Ledger, task: Task) -> bool:
    """Return whether the scheduler sent `task`, and not its parent."""
    record = ledger.get_record(ReviewTask, task.task_id)
    return record is not None and record.is_final


def register_review_task(store: TaskStore, workspaces: WorkspaceRegistry, task: Task) -> None:
    """Record that the pending `task` is for a reviewer, if it is. Its hop repeats a failed write."""
    if task.state == PENDING and is_review_task(workspaces, task):
        with suppress(StorageError):
            if store.ledger.get_record(ReviewTask, task.task_id) is None:
                store.ledger.set_record(task.task_id, task.family, ReviewTask())


def request_final_review(store: TaskStore, workspaces: WorkspaceRegistry, task: Task) -> None:
    """Send a reviewer one more task, if reclaiming `task` would end its family unreviewed.

    Call this in the transaction that reclaims `task`. The same work is sent only once.
    """
    ledger = store.ledger
    if ledger.is_family_open(task.family):
        return
    records = ledger.list_records(ReviewTask, task.family)
    context = ledger.get_child_context(task.task_id) if records else None
    if context is None or context.is_blocked or task.failure_kind is FailureKind.STOPPED:
        return
    accepted_ids = list_accepted_work(ledger, task.family).keys()
    if not accepted_ids and all(record.covered_task_ids is None for record in records.values()):
        return  # the sender failed the gate, so there is nothing to review
    already_asked = {
        final_task.to_ws
        for final_task in ledger.get_tasks([key for key, r in records.items() if r.is_final])
        if accepted_ids - records.keys() <= set(records[final_task.task_id].requested_task_ids)
    }
    for review in list(_iterate_reviews(ledger, task.family)):
        workspace = workspaces.tree.workspaces.get(review.workspace)
        is_available = workspace is not None and workspace.config.reviewer
        is_due = review.status is ReviewStatus.UNREVIEWED and review.workspace not in already_asked
        if is_available and is_due:
            payload = _FINAL_REVIEW_REQUEST.encode()
            message = Message(generate_id(), ROOT_WORKSPACE, task.task_id, 1, payload)
            store.create_task(review.workspace, message)
            record = ReviewTask(is_final=True, requested_task_ids=list(accepted_ids))
            ledger.set_record(message.task_id, task.family, record)


# Prompts


def quote_text(text: str) -> str:
    """Return `text` as a Markdown block quote, so that none of its lines is read as ours."""
    return "\n".join(f"> {line}".rstrip() for line in text.strip().splitlines())


def format_review_note(ledger: Ledger, task: Task, instruction: str) -> str:
    """Return the text that tells a reviewer the gate's results, and the last verdict."""
    parts = ["\n\n## Your review"]
    accepted = list_accepted_work(ledger, task.family)
    if accepted:
        parts += [
            "The gate's verification of each change:",
            _format_verifications(ledger, accepted),
        ]
    statuses = {state.verification.status for state in accepted.values() if state.verification}
    if VerificationStatus.TESTS_CHANGED in statuses:
        parts.append(
            "`tests_changed` means that the project's original tests do not pass on this work. "
            "Your approval lets it be merged, so approve only if the request needs those changes."
        )
    review = get_review(ledger, task.family)
    if review and review.task_id:
        verdict = get_verdict(ledger, review.task_id)
        parts += [f"The last verdict, by {review.workspace}: {verdict}.", quote_text(review.text)]
    parts = list(filter(None, [*parts, instruction]))
    return "\n\n".join(parts) + "\n" if len(parts) > 1 else ""


def _format_verifications(ledger: Ledger, accepted: dict[str, SandboxState]) -> str:
    lines = []
    # The hops that changed tests come first, so that the limit never omits them.
    ordered = sorted(accepted.items(), key=lambda pair: not pair[1].edited_tests)
    for task_id, state in ordered[:_MAX_LISTED_HOPS]:
        workspace = ledger.resolve_task(task_id).to_ws
        lines.append(f"- {format_short_id(task_id)} ({workspace}): {state.diffstat}")
        if verification := state.verification:
            reason = format_single_line(verification.reason, 1000)
            lines.append(f"  - verification: {verification.status}; {reason}")
            lines += _format_list("failing tests", verification.failing_tests)
            lines += _format_list("flaky tests", verification.flaky_tests)
        lines += _format_list("changed test files", state.edited_tests)
    if len(ordered) > _MAX_LISTED_HOPS:
        lines.append(f"- and {len(ordered) - _MAX_LISTED_HOPS} more; see `onlyne-swarm report`")
    return "\n".join(lines)


def _format_list(label: str, names: Iterable[str]) -> list[str]:
    text = ", ".join(map(format_single_line, names))
    return [f"  - {label}: {text}"] if text else []


def format_follow_up_note(store: TaskStore, earlier_task: Task, result: str) -> str:
    """Return the request, `result` and verdict of the family that `submit --base` continues."""
    request = store.ledger.get_display_payload(earlier_task.family).lstrip("\ufeff")
    review = get_review(store.ledger, earlier_task.family)
    parts = [
        "\n\n## The earlier run",
        f"This run continues the work of {format_short_id(earlier_task.family)}. Its request:",
        quote_text(format_stored_text(store, request)),
        "Its result:" if result else "It has no result.",
        quote_text(format_stored_text(store, result)),
    ]
    if review:
        parts += [f"Its verdict: {review.status}.", quote_text(review.text)]
    return "\n\n".join(filter(None, parts)) + "\n"
