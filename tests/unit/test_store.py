"""Payloads as they are stored and displayed, and `ledger.jsonl` after a power loss."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest

from harness import generate_id
from swarm_events import EventBus
from swarm_ledger import DISPLAY_PAYLOAD_BYTES, Ledger
from swarm_paths import Root
from swarm_proto import Message
from swarm_secrets import Redactor
from swarm_store import LedgerFile, TaskStore
from swarm_task import CANCELLED, AlertKind, Outcome

SECRET = "sk-0123456789ABCDEFGHIJ0123456789"


@pytest.fixture
def store(tmp_path):
    root = Root(str(tmp_path))
    os.mkdir(root.state_directory)
    redactor = Redactor({"SERVICE_TOKEN": SECRET})
    with closing(Ledger(root.database_file, writable=True)) as ledger:
        events = EventBus(ledger, redactor.redact_text)
        yield TaskStore(root, ledger, events, redactor)
        events.kill_greenlets()


def create_task(store, payload=""):
    return store.create_task("a", Message(generate_id(), ".", "", 1, payload.encode()))


@pytest.mark.parametrize(
    "payload",
    [SECRET, "x" * 385 + SECRET, "x" * (DISPLAY_PAYLOAD_BYTES - 15) + SECRET, SECRET * 9000],
    ids=["alone", "across the head's end", "across the display's end", "repeated"],
)
def test_payload_is_exact_for_the_agent_and_redacted_for_display(store, payload):
    first = create_task(store, payload)
    second = store.retry_task(first, 2)
    for task in (first, second, store.retry_task(second, 3)):
        assert store.ledger.get_payload(task.task_id) == payload.encode()
        assert "[secret]" in store.ledger.get_display_payload(task.task_id)
        assert "sk-" not in store.ledger.get_display_payload(task.task_id)
        assert "sk-" not in store.ledger.get_payload_head(task.task_id)


def test_alert_is_redacted_before_it_is_truncated(store):
    store.events.raise_alert(AlertKind.SPOOL, SECRET, "x" * 585 + SECRET)
    assert "sk-" not in repr(store.events.alerts)


def test_line_of_an_outcome_that_a_power_loss_undid_is_replaced(store):
    ended = store.end_task(create_task(store), Outcome(CANCELLED, "first"))
    undone = create_task(store)
    path = Path(store.root.ledger_file)
    path.write_text(path.read_text() + json.dumps({"task_id": undone.task_id}) + '\n{"task_id": "')
    store.ledger_file = LedgerFile(str(path), store.ledger)
    store.ledger_file.append_missing_rows()
    store.end_task(undone, Outcome(CANCELLED, "second"))
    lines = map(json.loads, path.read_text().splitlines())
    assert [line["task_id"] for line in lines] == [ended.task_id, undone.task_id]
