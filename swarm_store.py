"""Task transitions, and `ledger.jsonl`.

`TaskStore` is the only code that changes a task. It validates the transition, commits it, and then
notifies the listeners.
"""

import json
import logging
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from swarm_errors import StorageError, SwarmError, convert_storage_errors, is_transient_error, log
from swarm_events import EventBus
from swarm_ledger import DISPLAY_PAYLOAD_BYTES, Ledger
from swarm_output import write_result
from swarm_paths import (
    Root,
    ensure_private_directory,
    generate_id,
    move_aside,
    open_nonblocking,
    stat_regular_file,
    write_file,
)
from swarm_proto import Message
from swarm_rpc import MAX_PAYLOAD_BYTES
from swarm_secrets import Redactor
from swarm_task import (
    CANCELLED,
    DONE,
    FAILED,
    HEAD_CHARS,
    OUTCOMES,
    PENDING,
    AlertKind,
    FailureKind,
    Outcome,
    Task,
    TerminalAddress,
    encode_failure_reason,
    get_next_state,
)
from swarm_text import (
    decode_text,
    encode_text,
    format_short_id,
    format_single_line,
    replace_surrogates,
)

_BATCH_ROWS = 1000
_MAX_REASON_CHARS = 2000
_REDACTION_MARGIN_CHARS = 2**14  # the longest secret that may span the end of a displayed payload
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)
# Some readers also split lines at these.
_ESCAPED_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class LedgerFile:
    """`ledger.jsonl`: exactly one line for each ended task, even if the scheduler was killed.

    A failed write raises `StorageError`.
    """

    def __init__(self, path: str, ledger: Ledger) -> None:
        self._path = path
        self._ledger = ledger
        self._last_seq: int | None = None  # the last line's `ended_seq`; None if unknown
        self._size_bytes = 0  # another size means that the file was deleted or replaced
        self._checked_change_count = -1  # the ledger's, when no line was last missing

    def append_task(self, task: Task) -> None:
        """Append the line of `task`, after those of any earlier tasks that are missing."""
        is_next = self._last_seq is not None and task.ended_seq == self._last_seq + 1
        if is_next and self._read_size() == self._size_bytes:
            self._write_lines([task])
        else:
            self.append_missing_rows()

    def append_missing_rows(self) -> None:
        """Append a line for each task that ended after the task on the last line."""
        if self._last_seq is None or self._read_size() != self._size_bytes:
            self._checked_change_count = -1
            with convert_storage_errors():
                self._last_seq = self._repair_file()
        elif self._ledger.change_count == self._checked_change_count:
            return
        while tasks := self._ledger.list_ended_after(self._last_seq, _BATCH_ROWS):
            self._write_lines(tasks)
        self._checked_change_count = self._ledger.change_count

    def _read_size(self) -> int | None:
        status = stat_regular_file(self._path)
        return status.st_size if status else None

    def _write_lines(self, tasks: list[Task]) -> None:
        self._last_seq = None  # a failed write may leave a partial line
        data = b"".join(map(_format_line, tasks))
        with convert_storage_errors():
            write_file(self._path, data, flags=os.O_APPEND)
        self._size_bytes += len(data)
        self._last_seq = tasks[-1].ended_seq

    def _repair_file(self) -> int:
        """Truncate invalid last lines. Return the `ended_seq` of the last valid line, or 0."""
        if os.path.lexists(self._path) and not os.path.isfile(self._path):
            move_aside(self._path, "damaged")
        with open(self._path, "a+b", opener=open_nonblocking) as file:
            self._size_bytes = os.fstat(file.fileno()).st_size
            if not self._size_bytes:
                return 0
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                self._size_bytes, last_seq = self._find_valid_end(content)
            file.truncate(self._size_bytes)
        return max(last_seq, 0)  # a line that the Rust scheduler wrote has a negative one

    def _find_valid_end(self, content: mmap.mmap) -> tuple[int, int]:
        """Return the size of the valid part of `content`, and the last `ended_seq` in it.

        A line is invalid if it is partial, or if a power loss undid the commit that ended its task.
        """
        valid_size_bytes = content.rfind(b"\n") + 1
        line_end = valid_size_bytes
        while line_end:
            line_start = content.rfind(b"\n", 0, line_end - 1) + 1
            if task := self._find_line_task(content[line_start:line_end]):
                if task.ended_seq is not None:
                    return valid_size_bytes, task.ended_seq
                valid_size_bytes = line_start
            line_end = line_start
        return valid_size_bytes, 0

    def _find_line_task(self, line: bytes) -> Task | None:
        try:
            return self._ledger.get_task(str(json.loads(line)["task_id"]))
        except ValueError, KeyError, TypeError, RecursionError:
            return None


def _format_line(task: Task) -> bytes:
    state = task.ledger_state
    record = {
        "ts": int(task.ended_at or 0),
        "task_id": task.task_id,
        "transfer_send_to": task.transfer_send_to,
        "from": task.from_ws,
        "to": task.to_ws,
        "state": state,
        "out_head": task.out_head,
        "reason": task.reason if state == DONE else f"swarm-{state}: {task.reason}",
    }
    line = _JSON_ENCODER.encode(record)
    return (line if line.isascii() else line.translate(_ESCAPED_SEPARATORS)).encode() + b"\n"


class TaskStore:
    """Each method joins the open transaction, if there is one, and returns the changed task."""

    def __init__(self, root: Root, ledger: Ledger, events: EventBus, redactor: Redactor) -> None:
        self.root = root
        self.ledger = ledger
        self.events = events
        self.redactor = redactor
        self.ledger_file = LedgerFile(root.ledger_file, ledger)

    # Creating tasks

    def create_task(
        self,
        workspace: str,
        message: Message,
        after: Sequence[str] = (),
        *,
        job: str = "",
        notice: int = 0,
        family: str | None = None,
        retry_of: str = "",
        payload_of: str = "",
    ) -> Task | None:
        """Create a pending task that depends on the tasks `after`. Return None if its id exists.

        `family` defaults to the parent's, or else to the task's own id. The child of a cancelled
        task is created as cancelled, unless it is a retry. `payload_of` is the id of a task with
        the same payload, which is then neither stored nor redacted again.
        """
        if len(message.payload) > MAX_PAYLOAD_BYTES:
            raise SwarmError(
                f"the payload exceeds 16 MiB ({len(message.payload):,} bytes); "
                "write it to a file and send the path"
            )
        with self.ledger.transaction():
            parent = self.ledger.get_child_context(message.parent) if message.parent else None
            default_family = parent.family if parent else message.task_id
            task = Task(
                task_id=message.task_id,
                from_ws=replace_surrogates(message.sender),
                to_ws=workspace,
                family=family or default_family,
                transfer_send_to=message.parent,
                attempt=message.attempt,
                retry_of=retry_of,
                depth=parent.child_depth if parent else 0,
                joins=len(after),
                notice=notice,
                job=job,
                queued_at=time.time(),
            )
            if not self.ledger.add_task(task, message.payload, payload_of):
                return None
            if self.redactor and not payload_of:
                self._store_display_payload(task.task_id, message.payload)
            self.ledger.add_dependencies(task.task_id, after)
            self._publish_after_commit(task, "create")
            if parent and parent.is_blocked and not retry_of:
                self.ledger.block_new_children(task)
                task = self.end_task(task, Outcome(CANCELLED, "its sender was cancelled"))
        return task

    def _store_display_payload(self, task_id: str, payload: bytes) -> None:
        """Redact the beginning of `payload` now, because a later reader may not know the secrets."""
        prefix = payload[: DISPLAY_PAYLOAD_BYTES + _REDACTION_MARGIN_CHARS]
        text = decode_text(prefix)
        redacted = self.redactor.redact_text(text)
        if redacted == text:
            return
        if len(prefix) < len(payload):  # the end may be part of a secret
            redacted = redacted[:-_REDACTION_MARGIN_CHARS]
        self.ledger.set_display_payload(task_id, encode_text(redacted))

    def retry_task(self, task: Task, attempt: int) -> Task:
        """Create and return a task with the payload, dependencies and job spec of `task`."""
        payload = self.ledger.get_payload(task.task_id)
        dependency_ids = self.ledger.list_dependencies(task.task_id)
        message = Message(generate_id(), task.from_ws, task.transfer_send_to, attempt, payload)
        with self.ledger.transaction():
            self.update_task(task, retried_as=message.task_id)
            retry = self.create_task(
                task.to_ws,
                message,
                dependency_ids,
                job=task.job,
                notice=task.notice,
                family=task.family,
                retry_of=task.task_id,
                payload_of=task.task_id,
            )
            if task.job:
                self.ledger.copy_job(task.task_id, message.task_id)
        assert retry  # its id is new
        return retry

    # Transitions

    def start_task(
        self,
        task: Task,
        agent_name: str,
        address: TerminalAddress,
        handle: str,
        started_at: float | None = None,
    ) -> Task:
        """Mark `task` as running since `started_at` or now, and charge its family for one hop."""
        with self.ledger.transaction():
            self.ledger.adjust_hop_count(task.family, 1)
            return self._apply_transition(
                task,
                "start",
                agent=agent_name,
                terminal=handle,
                terminal_address=address,
                started_at=started_at or time.time(),
            )

    def requeue_task(self, task: Task, false_starts: int | None = None) -> Task:
        """Mark a running task as pending, and refund its hop.

        Pass `false_starts` if the agent never received the task; this also clears `agent`.
        """
        changes = {} if false_starts is None else {"false_starts": false_starts, "agent": ""}
        with self.ledger.transaction():
            self.ledger.adjust_hop_count(task.family, -1)
            return self._apply_transition(
                task, "requeue", terminal="", terminal_address=None, started_at=None, **changes
            )

    def end_task(self, task: Task, outcome: Outcome) -> Task:
        """Record `outcome`, with secrets redacted, and write the result file if `task` started."""
        if self.redactor:
            outcome = outcome._replace(
                reason=self.redactor.redact_text(outcome.reason),
                result=self.redactor.redact_text(outcome.result),
            )
        # A cancelled pending task has no resources. Otherwise omit `reclaimed`, because assigning
        # even its current value rewrites an index.
        is_reclaimed = task.state == PENDING and outcome.state == CANCELLED
        changes = {"reclaimed": 1} if is_reclaimed else {}
        with self.ledger.transaction():
            if task.state != PENDING:
                self.write_result(task, outcome)
            return self._apply_transition(
                task,
                outcome.state,
                ledger_state=outcome.state,
                out_head=replace_surrogates(outcome.result[:HEAD_CHARS]),
                reason=replace_surrogates(outcome.reason[:_MAX_REASON_CHARS]),
                ended_at=time.time(),
                ended_seq=self.ledger.get_next_ended_seq(),
                fault=outcome.fault or "",
                **changes,
            )

    def reclaim_task(self, task: Task) -> Task:
        """Record that the resources of an ended task have been released."""
        return self._apply_transition(task, "reclaim", reclaimed=1)

    def cancel_lineage(self, task: Task, reason: str, kind: FailureKind | None = None) -> list[str]:
        """Cancel the unended tasks in the lineage of `task`, and return their ids.

        Every task in the lineage is also blocked from creating tasks.
        """
        outcome = Outcome(CANCELLED, encode_failure_reason(reason, kind))
        with self.ledger.transaction(synced=True):
            self.ledger.block_new_children(task)
            return [
                self.end_task(member, outcome).task_id
                for member in self.ledger.list_open_lineage(task)
                if not member.has_ended
            ]

    def withdraw_lineage(self, task: Task) -> list[str]:
        """Cancel the lineage of `task` as `FailureKind.WITHDRAWN`: its sender failed the gate."""
        return self.cancel_lineage(task, "", FailureKind.WITHDRAWN)

    # Other changes

    def update_task(self, task: Task, **changes: Any) -> Task:
        """Change fields of `task` other than its state."""
        return self._store_changes(task, "update", changes)

    def update_terminal_address(self, task: Task, address: TerminalAddress) -> Task:
        """Replace the stored address. `address.handle`, if set, also replaces `task.terminal`."""
        task = self.ledger.get_task(task.task_id) or task  # listeners must not get a stale state
        handle = address.handle or task.terminal
        return self.update_task(task, terminal_address=address, terminal=handle)

    def write_result(self, task: Task, outcome: Outcome) -> None:
        """Write result.json in the hop directory. Raise `StorageError` if a retry can succeed.

        The agent controls that directory, and must not be able to keep its task from ending.
        """
        hop_directory = self.root.get_hop_directory(task.task_id)
        for is_last_attempt in (False, True):
            try:
                with convert_storage_errors():
                    if is_last_attempt:
                        _clear_result_paths(hop_directory)
                    write_result(self.root, task, outcome, self.redactor.redact_text)
                return
            except StorageError as error:
                if is_transient_error(error.__cause__):
                    raise
                if is_last_attempt:
                    short_id = format_short_id(task.task_id)
                    message = f"cannot write the result file of {short_id}: {error}"
                    self.events.raise_alert(AlertKind.HOP_DIRECTORY, short_id, message)

    def disown_tasks(self, reason: str, *, keeps_pending: bool) -> None:
        """Cancel and reclaim the open tasks that were copied from another swarm's ledger.

        Their addresses are cleared, so that none of that swarm's processes is adopted or signalled.
        """
        with self.ledger.transaction():
            for task in self.ledger.list_open_tasks():
                if task.state == PENDING and keeps_pending:
                    continue
                if not keeps_pending:  # the copy includes the spool, which may hold its sends
                    self.ledger.block_task(task.task_id)
                ended = task if task.has_ended else self.end_task(task, Outcome(CANCELLED, reason))
                ended = self.update_task(ended, terminal="", terminal_address=None)
                if not ended.reclaimed:
                    self.reclaim_task(ended)

    def repair(self) -> None:
        """Restore `swarm.db` if it was deleted or replaced, and bring `ledger.jsonl` up to date."""
        if self.ledger.has_lost_files:
            message = "swarm.db was deleted, and has been recreated with all its records"
            if kept_path := self.ledger.restore_files():
                message = (
                    "swarm.db was replaced, and has been restored with all its records; "
                    f"the replacement is now {self.root.make_relative(kept_path)}"
                )
            self.events.raise_alert(AlertKind.REPAIRED, "swarm.db", message)
        self.ledger_file.append_missing_rows()

    def notify_listeners(self, task: Task) -> None:
        """Emit `task_changed` for a task whose row did not change."""
        self._publish_change(task, "update")

    def _apply_transition(self, task: Task, event: str, **changes: Any) -> Task:
        state = get_next_state(task.state, event)
        return self._store_changes(task, event, {"state": state, **changes})

    def _store_changes(self, task: Task, event: str, changes: dict[str, Any]) -> Task:
        changed_task = task._replace(**changes)
        with self.ledger.transaction():
            self.ledger.update_task(task.task_id, changes)
            self._publish_after_commit(changed_task, event)
        return changed_task

    # Notification

    def _publish_after_commit(self, task: Task, event: str) -> None:
        self.ledger.after_commit(lambda: self._publish_change(task, event))

    def _publish_change(self, task: Task, event: str) -> None:
        if event in OUTCOMES:
            self._log_outcome(task)
        self.events.record_change()
        self.events.task_changed.emit(task)
        if self.events.subscribers:
            for event_type, data in _iterate_client_events(task, event):
                self.events.emit(
                    event_type, task_id=task.task_id, family=task.family, **data, to=task.to_ws
                )

    def _log_outcome(self, task: Task) -> None:
        try:
            self.ledger_file.append_task(task)
        except StorageError as error:  # the maintenance loop appends the line later
            self.events.report_storage_error(error)
        if log.isEnabledFor(logging.INFO):
            detail = format_single_line(task.reason or task.out_head, 120)
            short_id = format_short_id(task.task_id)
            log.info("%s %s %s  %s", short_id, task.to_ws, task.ledger_state, detail)


def _clear_result_paths(hop_directory: str) -> None:
    ensure_private_directory(hop_directory)
    for name in ("result.json", "result.md", "partial.json"):
        path = f"{hop_directory}/{name}"
        if os.path.lexists(path) and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            move_aside(path, "damaged")


def _iterate_client_events(task: Task, event: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the type and fields of each client event: a superset of the Rust scheduler's."""
    if event == "create":
        yield "task_created", {"from": task.from_ws, "transfer_send_to": task.transfer_send_to}
        if task.retry_of:
            yield "task_retried", {"from_failed": task.retry_of, "attempt": task.attempt}
    elif event == "start":
        yield "task_running", {"terminal_handle": task.terminal}
    elif event == "requeue":
        yield "task_requeued", {}
    elif event == DONE:
        yield "task_done", {"from": task.to_ws, "out_head": task.out_head}
    elif event == FAILED:
        yield "task_failed", {"reason": task.reason}
    elif event == CANCELLED:
        yield "task_closed", {"reason": CANCELLED}
    elif event == "reclaim" and task.ledger_state == DONE:
        yield "task_closed", {}
