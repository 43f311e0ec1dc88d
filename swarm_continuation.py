"""What a task keeps between two launches of its agent: its session, spend, notes and answers.

A task is launched again under the same id after a rejection by the gate or a suspension, and
under a new id after a hold. If its agent is then held, a `fallback` agent takes over.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple
lazy from urllib.parse import quote, unquote

from swarm_agents import Agent, get_agent
from swarm_errors import convert_storage_errors
from swarm_paths import Root, generate_id, read_file, replace_file
from swarm_task import (
    AgentSession,
    HopHistory,
    Question,
    Spend,
    StoredRecord,
    SuspensionKind,
    Task,
)
from swarm_text import encode_text, format_single_line

if TYPE_CHECKING:
    from swarm_output import OutputSummary
    from swarm_store import TaskStore
    from swarm_workspaces import ActiveWorkspace


# Fallback agents


def list_agent_choices(active: ActiveWorkspace) -> list[ActiveWorkspace]:
    """Return `active`, and then a copy of it for each entry of its `fallback`."""
    choices = [active]
    workspace = active.workspace
    for entry in workspace.config.fallback:
        config = replace(
            workspace.config, agent=entry.agent, model=entry.model, agent_args=entry.agent_args
        )
        fallback_workspace = replace(workspace, config=config)
        choices.append(replace(active, workspace=fallback_workspace, agent=get_agent(entry.agent)))
    return choices


# Notes
#
# A note is the file `notes/TIME_NS-SENDER.pending` in the hop directory: a heading line, and then
# the text. Whatever gives it to the agent, the launch or the agent's hook, renames it.

USER_SENDER = "user"
_PENDING_SUFFIX = ".pending"
_DELIVERED_SUFFIX = ".delivered"
_MAX_NOTE_BYTES = 2**20
_MAX_SENDER_CHARS = 100


class Note(NamedTuple):
    text: str
    sender: str
    sent_at: float
    is_delivered: bool
    path: str

    def format_for_agent(self) -> str:
        return _format_note(self.text, self.sender)


def _format_note(text: str, sender: str) -> str:
    name = "the user" if sender == USER_SENDER else format_single_line(sender)
    return f"A note from {name}:\n{text}"


def _get_notes_directory(root: Root, task_id: str) -> str:
    return f"{root.get_hop_directory(task_id)}/notes"


def add_note(root: Root, task_id: str, text: str, sender: str = USER_SENDER) -> None:
    """Leave a note for the task's agent. The caller redacts `text`. Raise `StorageError` on failure."""
    directory = _get_notes_directory(root, task_id)
    name = f"{time.time_ns()}-{quote(sender, safe='')[:_MAX_SENDER_CHARS]}{_PENDING_SUFFIX}"
    with convert_storage_errors():
        os.makedirs(directory, exist_ok=True)
        replace_file(f"{directory}/{name}", encode_text(_format_note(text, sender) + "\n"))


def list_notes(root: Root, task_id: str) -> list[Note]:
    """Return the notes for the task, oldest first."""
    directory = _get_notes_directory(root, task_id)
    if not os.path.isdir(directory):
        return []
    notes = []
    for name in sorted(os.listdir(directory)):
        stem, suffix = os.path.splitext(name)
        time_ns, _, sender = stem.partition("-")
        path = f"{directory}/{name}"
        if suffix not in (_PENDING_SUFFIX, _DELIVERED_SUFFIX) or not time_ns.isdecimal():
            continue
        if not os.path.isfile(path):  # the hook may have renamed it just now
            suffix = _DELIVERED_SUFFIX
            path = f"{directory}/{stem}{suffix}"
        if os.path.isfile(path):
            content = (read_file(path, _MAX_NOTE_BYTES) or b"").decode(errors="replace")
            text = content.partition("\n")[2].removesuffix("\n")
            is_delivered = suffix == _DELIVERED_SUFFIX
            notes.append(Note(text, unquote(sender), int(time_ns) / 1e9, is_delivered, path))
    return notes


# Continuations

MAX_CRASH_COUNT = 3
_CAUSE_DESCRIPTIONS = {
    SuspensionKind.BUDGET: "You were stopped at a budget limit, which now allows more.",
    SuspensionKind.QUESTION: "You were stopped to wait for an answer.",
    SuspensionKind.NOTE: "You were stopped so that you can read a note.",
    SuspensionKind.HOLD: "You were stopped because your model provider was unavailable.",
    SuspensionKind.SHUTDOWN: "You were stopped because the scheduler or the machine shut down.",
    SuspensionKind.CRASH: "Your process was killed.",
}


@dataclass(frozen=True, kw_only=True)
class ContinuationRecord(StoredRecord):
    """The key is the task's id. A task that no model ran and that was never stopped has none."""

    kind = "continuation"

    # The spend of the launches before the current one.
    earlier_tokens: int = 0
    earlier_cost_usd: float | None = None
    is_cost_estimated: bool = False
    is_cost_partial: bool = False
    # About the previous launch.
    cause: str = ""  # a `SuspensionKind`; empty if an extension restarted the agent
    is_resumable: bool = False
    work_summary: str = ""
    crash_count: int = 0
    earlier_task_ids: list[str] = field(default_factory=list)  # the attempts that met a hold


_NO_CONTINUATION = ContinuationRecord()


class ContinuationTexts(NamedTuple):
    """What follows the payload of an agent that starts from scratch, and what a resumed one gets."""

    task_notes: list[str]
    resume_notes: list[str]
    cause: str  # why it was stopped; empty unless its hop was suspended


class Continuation:
    """The stored state of one task's launches. Methods that store join the open transaction."""

    def __init__(self, store: TaskStore, task: Task) -> None:
        self._store = store
        self._ledger = store.ledger
        self._task_id = task.task_id
        self._family = task.family
        self._included_notes: list[Note] = []

    @property
    def is_stored(self) -> bool:
        return self._ledger.get_record(ContinuationRecord, self._task_id) is not None

    @property
    def record(self) -> ContinuationRecord:
        return self._ledger.get_record(ContinuationRecord, self._task_id) or _NO_CONTINUATION

    @property
    def session(self) -> AgentSession | None:
        return self._ledger.get_record(AgentSession, self._task_id)

    @property
    def earlier_spend(self) -> Spend:
        record = self.record
        return Spend.from_hop(
            record.earlier_tokens,
            record.earlier_cost_usd,
            record.is_cost_estimated,
            record.is_cost_partial,
        )

    @property
    def previous_task_id(self) -> str | None:
        """The attempt that met a hold, and whose sandbox and session this task takes over."""
        return self.record.earlier_task_ids[-1] if self.record.earlier_task_ids else None

    def can_resume(self, agent: Agent) -> bool:
        """Return whether `agent` can continue the conversation of the previous launch."""
        session = self.session if agent.can_resume else None
        return session is not None and session.agent == agent.name and self.record.is_resumable

    # Before a launch

    def prepare_session(
        self, agent: Agent, working_directory: str, env: Mapping[str, str]
    ) -> AgentSession | None:
        """Return the session for the next launch, or None for an agent that has no sessions."""
        if not agent.can_resume:
            return None
        session = self.session
        if session and self.can_resume(agent) and session.working_directory == working_directory:
            session = replace(session, is_resumed=True, started_at=time.time())
        else:
            session_id = generate_id()
            session = AgentSession(
                agent=agent.name,
                session_id=session_id,
                directory=f"{self._store.root.state_directory}/sessions/{session_id}",
                state_directory=agent.get_state_directory(env),
                working_directory=working_directory,
                started_at=time.time(),
            )
        os.makedirs(session.directory, exist_ok=True)
        return session

    def format_texts(self) -> ContinuationTexts:
        """Return the cause of the stop, the answers and the notes, for the next launch's prompt."""
        notes = list_notes(self._store.root, self._task_id)
        self._included_notes = [note for note in notes if not note.is_delivered]
        if not (notes or self.is_stored):
            return ContinuationTexts([], [], "")
        questions = self._list_answered_questions()
        session = self.session
        previous_launch_at = session.started_at if session else 0
        resume_notes = [
            _format_answer(question)
            for question in questions
            if (question.answered_at or 0) >= previous_launch_at
        ]
        resume_notes += [note.format_for_agent() for note in self._included_notes]
        cause = _CAUSE_DESCRIPTIONS[SuspensionKind(self.record.cause)] if self.record.cause else ""
        sections = {
            "Work so far": self._format_work_summary(),
            "Your questions": "\n\n".join(map(_format_answer, questions)),
            "Notes": "\n\n".join(note.format_for_agent() for note in notes),
        }
        task_notes = [f"\n\n## {title}\n\n{text}\n" for title, text in sections.items() if text]
        return ContinuationTexts(task_notes, resume_notes, cause)

    def _list_answered_questions(self) -> list[Question]:
        task_ids = {self._task_id, *self.record.earlier_task_ids}
        return [
            question
            for question in self._ledger.list_records(Question, self._family).values()
            if question.task_id in task_ids and question.answer is not None
        ]

    def _format_work_summary(self) -> str:
        if not self.record.work_summary:
            return ""
        transcript = "\n".join(f"> {line}" for line in self.record.work_summary.splitlines())
        return (
            "An agent began this task and was stopped. You do not have its conversation, but the "
            f"files are as it left them. Continue from there. Its transcript ends:\n\n{transcript}"
        )

    def record_launch(self, task: Task, agent: Agent, session: AgentSession | None) -> None:
        """Store what a later scheduler needs to measure and resume this launch."""
        if not agent.uses_model:
            return
        previous = self.session
        if previous and (session is None or session.directory != previous.directory):
            # Keep the replaced session under another key, so that `prune` deletes its files.
            key = f"{self._task_id}:{previous.session_id}"
            self._ledger.set_record(key, self._family, previous)
            self._ledger.delete_record(AgentSession, self._task_id)
        is_resumed = session is not None and session.is_resumed
        if is_resumed:
            self.update_history(resume_count=self.get_history().resume_count + 1)
        self._store_session(session)
        self.record_earlier_spend(task, is_resumable=is_resumed)

    def record_earlier_spend(self, task: Task, *, is_resumable: bool = False) -> None:
        """Store the spend in the row of `task` as that of the launches before the current one."""
        record = replace(
            self.record,
            earlier_tokens=task.tokens or 0,
            earlier_cost_usd=task.cost_usd,
            is_cost_estimated=bool(task.cost_estimated),
            is_cost_partial=bool(task.cost_partial),
            is_resumable=is_resumable,
        )
        self._store_record(record)

    @property
    def has_new_notes(self) -> bool:
        """Whether `format_texts` included a note that is not yet marked as delivered."""
        return bool(self._included_notes)

    def mark_notes_delivered(self) -> None:
        """Mark the notes that `format_texts` included."""
        for note in self._included_notes:
            with suppress(FileNotFoundError):
                os.replace(note.path, note.path.removesuffix(_PENDING_SUFFIX) + _DELIVERED_SUFFIX)
        self._included_notes = []

    # After a launch

    def record_stop(
        self,
        output: OutputSummary,
        cause: SuspensionKind | None,
        *,
        has_resume_failed: bool = False,
    ) -> None:
        """Store what the next launch needs. `output` is that of the launch that has just ended."""
        record = self.record
        if session := self.session:
            session_id = output.session_id or session.session_id
            totals = {**session.earlier_totals, **output.session_totals}
            self._store_session(replace(session, session_id=session_id, earlier_totals=totals))
        has_worked = bool(output.spend.tokens)
        summary = self._store.redactor.redact_text(output.summarize_work()) if has_worked else ""
        self._store_record(
            replace(
                record,
                cause=record.cause if has_resume_failed else cause or "",
                is_resumable=(record.is_resumable or has_worked) and not has_resume_failed,
                work_summary=summary or record.work_summary,
                crash_count=record.crash_count + (cause is SuspensionKind.CRASH),
            )
        )

    def transfer_to(self, retry: Task) -> None:
        """Let `retry`, which follows a hold, continue this task. Call `record_stop` first."""
        record = ContinuationRecord(
            cause=SuspensionKind.HOLD,
            is_resumable=self.record.is_resumable,
            work_summary=self.record.work_summary,
            earlier_task_ids=[*self.record.earlier_task_ids, self._task_id],
        )
        self._ledger.set_record(retry.task_id, self._family, record)
        if session := self.session:
            self._ledger.set_record(retry.task_id, self._family, session)
            self._ledger.delete_record(AgentSession, self._task_id)
        root = self._store.root
        directory = _get_notes_directory(root, retry.task_id)
        with convert_storage_errors():
            for note in list_notes(root, self._task_id):
                os.makedirs(directory, exist_ok=True)
                replace_file(
                    f"{directory}/{os.path.basename(note.path)}", read_file(note.path) or b""
                )

    def get_history(self) -> HopHistory:
        return self._ledger.get_record(HopHistory, self._task_id) or HopHistory()

    def update_history(self, **changes: Any) -> None:
        history = replace(self.get_history(), **changes)
        self._ledger.set_record(self._task_id, self._family, history)

    def _store_record(self, record: ContinuationRecord) -> None:
        self._ledger.set_record(self._task_id, self._family, record)

    def _store_session(self, session: AgentSession | None) -> None:
        if session:
            self._ledger.set_record(self._task_id, self._family, session)


def _format_answer(question: Question) -> str:
    return f"You asked: {question.text}\n\nThe user answered: {question.answer}"
