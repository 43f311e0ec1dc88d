"""The event bus, alerts, retries after a storage error, and the user's `notify` command."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypedDict

import gevent
from gevent.event import Event
from gevent.pool import Group
from gevent.queue import JoinableQueue

from swarm_errors import StorageError, SwarmError, iterate_backoff, log
from swarm_ledger import Ledger
from swarm_paths import generate_id
from swarm_process import run_command
from swarm_task import FAILED, Alert, AlertKind, StoredRecord, Task
from swarm_text import format_short_id, format_single_line, map_strings

_MAX_ALERTS = 100
_MAX_ALERT_CHARS = 600
_ALERT_REPEAT_INTERVAL_S = 60
_ALERT_SAVE_DELAY_S = 0.2
_GREENLET_KILL_TIMEOUT_S = 5
_TREE_EVENT_TYPES = ("tree_changed", "swarm_toggled", "daemon_changed")

_MAX_QUEUED_NOTIFICATIONS = 1000
_MAX_NOTIFICATION_CHARS = 400
_NOTIFY_TIMEOUT_S = 30
_FLUSH_TIMEOUT_S = 10


class ClientEvent(TypedDict):
    """An event as it is sent to a subscribed client."""

    event: bool
    type: str
    data: dict[str, object]


type Subscriber = Callable[[ClientEvent], object]


def compute_tick_delay(interval_s: float) -> float:
    """Return the time until the next multiple of `interval_s`, skipping one that is imminent.

    Polling loops that use this wake up together, which costs an idle scheduler less.
    """
    margin_s = interval_s / 10  # a timer may fire early
    return interval_s + margin_s - (time.monotonic() + margin_s) % interval_s


class Signal[*Arguments]:
    """Calls its listeners synchronously, in the order in which they connected."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[*Arguments], object]] = []

    def connect(self, listener: Callable[[*Arguments], object]) -> None:
        self._listeners.append(listener)

    def disconnect(self, listener: Callable[[*Arguments], object]) -> None:
        self._listeners.remove(listener)

    def emit(self, *arguments: *Arguments) -> None:
        for listener in self._listeners.copy():  # a listener may connect or disconnect
            listener(*arguments)


class EventBus:
    """Signals within the scheduler, events for its clients, and alerts.

    `redact_text` removes secrets from alerts and notifications.
    """

    def __init__(self, ledger: Ledger, redact_text: Callable[[str], str] = str) -> None:
        self.redact_text = redact_text
        # After the commit that created or changed the task.
        self.task_changed = Signal[Task]()
        # The terminal has accepted the task's hop.
        self.hop_launched = Signal[Task]()
        # The hop has released its resources. Its task has ended or was requeued.
        self.hop_finished = Signal[Task]()
        # A pending task that could not start may be able to start now.
        self.capacity_changed = Signal[*tuple[()]]()

        self.subscribers: set[Subscriber] = set()
        self.crashed = Event()
        self.is_closed = False  # the essential greenlets were killed, and none may start
        self.change_count = 0
        self.tree_version = 0  # so that a viewer lists the workspaces only when they changed
        self._next_change: Event | None = None
        self._ledger = ledger
        self._greenlets = Group()
        # Ordered from the least to the most recently raised.
        self._alerts = {(alert.kind, alert.subject): alert for alert in ledger.list_alerts()}
        self._is_save_scheduled = False

    # Events for clients

    def record_change(self) -> None:
        """Wake the callers of `wait_for_change`. This is cheaper than emitting an event."""
        self.change_count += 1
        if self._next_change:
            self._next_change.set()
            self._next_change = None

    def wait_for_change(self, known_change_count: int, timeout_s: float) -> None:
        """Block until `change_count` differs from `known_change_count`, or for `timeout_s`."""
        if self.change_count != known_change_count:
            return
        if self._next_change is None:
            self._next_change = Event()
        self._next_change.wait(timeout_s)

    def emit(self, event_type: str, /, **data: object) -> None:
        """Send an event to every subscribed client. `data` must be JSON-serializable."""
        self.record_change()
        if event_type in _TREE_EVENT_TYPES:
            self.tree_version += 1
        for subscriber in list(self.subscribers):
            subscriber({"event": True, "type": event_type, "data": data})

    # Alerts

    @property
    def alerts(self) -> list[Alert]:
        return list(self._alerts.values())

    def raise_alert(self, kind: AlertKind, subject: str, message: str) -> None:
        """Add an alert, or increment the count of the one with this `kind` and `subject`."""
        subject = self.redact_text(subject)
        previous = self._alerts.pop((kind, subject), None)
        alert = Alert(
            kind,
            subject,
            format_single_line(self.redact_text(message), _MAX_ALERT_CHARS),
            raised_at=time.time(),
            count=previous.count + 1 if previous else 1,
        )
        self._alerts[kind, subject] = alert
        if len(self._alerts) > _MAX_ALERTS:
            del self._alerts[next(iter(self._alerts))]
        is_repetition = (
            previous is not None
            and previous.message == alert.message
            and alert.raised_at - previous.raised_at <= _ALERT_REPEAT_INTERVAL_S
        )
        if not is_repetition:
            log.warning("%s", alert.message)
            self.emit(
                "alert", kind=kind, subject=subject, message=alert.message, at=alert.raised_at
            )
        self._schedule_save()

    def clear_alerts(self, kind: AlertKind, subject: str | None = None) -> None:
        """Remove the alert of `kind` about `subject`; if `subject` is None, all of that kind."""
        for alert in self.alerts:
            if alert.kind == kind and subject in (None, alert.subject):
                del self._alerts[alert.kind, alert.subject]
                self.emit("alert_cleared", kind=kind, subject=alert.subject)
                self._schedule_save()

    def save_alerts(self) -> None:
        """Store the alerts in the ledger, if it is writable."""
        self._is_save_scheduled = False
        with suppress(StorageError):  # an alert may be reporting this very error
            self._ledger.set_alerts(self.alerts)

    def _schedule_save(self) -> None:
        if not self._is_save_scheduled:
            self._is_save_scheduled = True
            self._greenlets.add(gevent.spawn_later(_ALERT_SAVE_DELAY_S, self.save_alerts))

    # Storage errors

    def report_storage_error(self, error: StorageError) -> str:
        """Raise the storage alert for `error`, and return its message."""
        advice = "another process has locked swarm.db" if error.is_locked else "check the disk"
        message = f"cannot store the swarm's records ({error}); {advice}"
        self.raise_alert(AlertKind.STORAGE, "", message)
        return message

    def check_storage(self) -> None:
        """Mark the storage alert, if any, as resolved. Raise `StorageError` if writes still fail."""
        if alert := self._alerts.get((AlertKind.STORAGE, "")):
            self._ledger.set_alerts(self.alerts)
            self.clear_alerts(AlertKind.STORAGE)
            message = f"resolved with no data loss: {alert.message}"
            self.raise_alert(AlertKind.STORAGE_RESOLVED, "", message)

    def retry_on_storage_error[T](self, function: Callable[[], T]) -> T:
        """Call `function` until it raises no `StorageError`, and return its result."""
        delays_s = iterate_backoff(initial_s=0.05, max_s=1)
        while True:
            try:
                return function()
            except StorageError as error:
                self.report_storage_error(error)
            gevent.sleep(next(delays_s))

    # Greenlets

    def spawn(self, function: Callable[[], object]) -> gevent.Greenlet[[], object]:
        """Start an essential greenlet: its exception sets `crashed`, which stops the scheduler."""
        greenlet = self._greenlets.spawn(function)
        greenlet.link_exception(lambda _: self.crashed.set())
        return greenlet

    def kill_greenlets(self) -> None:
        self.is_closed = True
        self._greenlets.kill(timeout=_GREENLET_KILL_TIMEOUT_S)


@dataclass(frozen=True, kw_only=True)
class PendingNotification(StoredRecord):
    """A notification whose command has not finished. The key is random."""

    kind = "notification"

    fields: dict[str, object]


class Notifier:
    """Runs the user's `notify` command for the events that a person may have to act on.

    Commands run one at a time, in order. A slow or failing command never delays a hop. The queue
    is also stored, so a notification is repeated rather than lost if the scheduler is killed.
    """

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        root_path: str,
        ledger: Ledger,
        events: EventBus,
    ) -> None:
        self._argv = argv
        self._env = env
        self._root_path = root_path
        self._ledger = ledger
        self._events = events
        self._queue: JoinableQueue[tuple[str, PendingNotification]] = JoinableQueue()
        self._families_to_check: set[str] = set()
        if argv:
            for item in ledger.list_records(PendingNotification).items():
                self._queue.put(item)
            events.task_changed.connect(self._handle_task_change)

    def notify(self, event: str, family: str, text: str, **fields: object) -> None:
        """Queue the notification `event`. `family` is empty if it concerns the whole swarm.

        Secrets are redacted in `text` and `fields`, and only then is `text` shortened to one line.
        """
        if not self._argv:
            return
        redact_text = self._events.redact_text
        line = format_single_line(redact_text(text), _MAX_NOTIFICATION_CHARS)
        redacted_fields = {name: map_strings(redact_text, value) for name, value in fields.items()}
        metadata = {"root": self._root_path, "ts": int(time.time()), "text": line}
        notification = PendingNotification(
            fields={"event": event, "family": family, **redacted_fields, **metadata}
        )
        key = generate_id()
        is_nested = self._ledger.is_in_transaction
        try:
            with self._ledger.transaction():
                self._ledger.set_record(key, family, notification)
                self._ledger.after_commit(lambda: self._queue.put((key, notification)))
        except StorageError:
            if is_nested:  # the caller repeats its transaction
                raise
            self._queue.put((key, notification))

    def notify_family_paused(self, family: str, reason: str) -> None:
        text = f"{format_short_id(family)} is paused: {reason}"
        self.notify("family_paused", family, text, reason=reason)

    def notify_hop_held(self, task: Task, reason: str) -> None:
        text = f"{task.to_ws} is held in {format_short_id(task.family)}: {reason}"
        self._enqueue_hop_event("hop_held", task, reason, text)

    def run(self) -> None:
        """Run the command for each queued notification, until the greenlet is killed."""
        for key, notification in self._queue:
            self._run_notify_command(notification.fields)
            with suppress(StorageError):
                self._ledger.delete_record(PendingNotification, key)
            self._queue.task_done()

    def flush(self) -> None:
        """Wait until the queue is empty, for at most `_FLUSH_TIMEOUT_S`."""
        gevent.sleep(0)  # let a spawned `_notify_ended_families` run
        self._queue.join(_FLUSH_TIMEOUT_S)

    def _handle_task_change(self, task: Task) -> None:
        if not task.reclaimed or task.retried_as:
            return
        if task.state == FAILED:
            self._notify_hop_failed(task)
        if not self._families_to_check:  # one commit may reclaim many tasks of a family
            gevent.spawn(self._events.retry_on_storage_error, self._notify_ended_families)
        self._families_to_check.add(task.family)

    def _notify_hop_failed(self, task: Task) -> None:
        if self._queue.qsize() >= _MAX_QUEUED_NOTIFICATIONS:
            message = (
                f"the notify command has a backlog of {_MAX_QUEUED_NOTIFICATIONS} events, "
                "so hop_failed events are dropped"
            )
            self._events.raise_alert(AlertKind.NOTIFY, "behind", message)
            return
        text = f"{task.to_ws} failed in {format_short_id(task.family)}: {task.reason}"
        self._enqueue_hop_event("hop_failed", task, task.reason, text)

    def _notify_ended_families(self) -> None:
        for family in list(self._families_to_check):
            if not self._ledger.is_family_open(family):
                outcomes = self._ledger.count_lineage_outcomes(self._ledger.resolve_task(family))
                spend = self._ledger.get_spend("family", family)
                counts = ", ".join(f"{count} {state}" for state, count in outcomes.items())
                text = f"{format_short_id(family)} has ended: {counts}"
                self.notify("family_ended", family, text, outcomes=outcomes, **spend._asdict())
            self._families_to_check.discard(family)

    def _enqueue_hop_event(self, event: str, task: Task, reason: str, text: str) -> None:
        self.notify(event, task.family, text, task_id=task.task_id, to=task.to_ws, reason=reason)

    def _run_notify_command(self, notification: Mapping[str, object]) -> None:
        stdin = json.dumps(notification).encode() + b"\n"
        try:
            result = run_command(self._argv, self._env, stdin=stdin, timeout_s=_NOTIFY_TIMEOUT_S)
        except (SwarmError, OSError) as error:
            self._report_failure(str(error))
            return
        if result.exit_status:
            self._report_failure(f"exit {result.exit_status}: {result.stderr}")

    def _report_failure(self, cause: str) -> None:
        self._events.raise_alert(AlertKind.NOTIFY, "", f"the notify command failed: {cause}")
