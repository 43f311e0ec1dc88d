"""Compares `TaskStore`, on a real `swarm.db` and `ledger.jsonl`, with an in-memory model."""

import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, multiple, rule

from harness import generate_id
from swarm_events import EventBus
from swarm_ledger import Ledger
from swarm_paths import Root
from swarm_proto import Message
from swarm_secrets import Redactor
from swarm_store import TaskStore
from swarm_task import LIFECYCLE, OUTCOMES, InvalidTransitionError, Outcome, TerminalAddress

# "start" appears twice, because most other events require it first.
EVENTS = ["start", "start", "requeue", "reclaim", *OUTCOMES]


class TaskStoreStateMachine(RuleBasedStateMachine):
    task_ids = Bundle("task_ids")

    def __init__(self):
        super().__init__()
        self.root = Root(tempfile.mkdtemp())
        Path(self.root.state_directory).mkdir()
        self.expected_states = {}
        self.expected_outcomes = {}
        self.successor_ids = {}  # the children and retries of each task
        self.blocked_ids = set()  # the tasks whose new children are cancelled
        self.open_store()

    def open_store(self):
        self.ledger = Ledger(self.root.database_file, writable=True)
        self.store = TaskStore(self.root, self.ledger, EventBus(self.ledger), Redactor({}))
        self.store.ledger_file.append_missing_rows()

    def teardown(self):
        self.ledger.close()
        shutil.rmtree(self.root.path)

    def expect_state(self, task_id, state):
        self.expected_states[task_id] = state
        self.successor_ids.setdefault(task_id, [])
        if state in OUTCOMES:
            self.expected_outcomes.setdefault(task_id, state)

    def apply_event(self, task, event):
        match event:
            case "start":
                return self.store.start_task(task, "argv", TerminalAddress(kind="local"), "handle")
            case "requeue":
                return self.store.requeue_task(task)
            case "reclaim":
                return self.store.reclaim_task(task)
            case _:
                return self.store.end_task(task, Outcome(event))

    @rule(target=task_ids, parent_id=st.just("") | task_ids)
    def create_task(self, parent_id):
        message = Message(generate_id(), ".", parent_id, 1, b"x")
        assert self.store.create_task("a", message)
        assert self.store.create_task("a", message) is None
        if parent_id:
            self.successor_ids[parent_id].append(message.task_id)
        if parent_id in self.blocked_ids:
            self.blocked_ids.add(message.task_id)
            self.expect_state(message.task_id, "cancelled")
        else:
            self.expect_state(message.task_id, "pending")
        return message.task_id

    @rule(task_id=task_ids, event=st.sampled_from(EVENTS))
    def attempt_transition(self, task_id, event):
        task = self.ledger.get_task(task_id)
        if event in LIFECYCLE[self.expected_states[task_id]]:
            self.expect_state(task_id, self.apply_event(task, event).state)
        else:
            with pytest.raises(InvalidTransitionError):
                self.apply_event(task, event)

    @rule(task_id=task_ids)
    def cancel_lineage(self, task_id):
        lineage_ids = [task_id]
        for member_id in lineage_ids:
            successor_ids = self.successor_ids[member_id]
            lineage_ids += [other_id for other_id in successor_ids if other_id not in lineage_ids]
        expected_ids = set(lineage_ids) - self.expected_outcomes.keys()
        cancelled_ids = self.store.cancel_lineage(self.ledger.get_task(task_id), "reason")
        assert set(cancelled_ids) == expected_ids
        self.blocked_ids.update(lineage_ids)
        for member_id in expected_ids:
            self.expect_state(member_id, "cancelled")

    @rule(target=task_ids, task_id=task_ids)
    def retry_task(self, task_id):
        task = self.ledger.get_task(task_id)
        if task.state not in ("failed", "cancelled") or task.retried_as:
            return multiple()
        retry = self.store.retry_task(task, task.attempt + 1)
        assert retry.family == task.family
        self.successor_ids[task_id].append(retry.task_id)
        if task.transfer_send_to:
            self.successor_ids[task.transfer_send_to].append(retry.task_id)
        self.expect_state(retry.task_id, "pending")
        return retry.task_id

    @rule(lost_bytes=st.integers(0, 300))
    def simulate_crash(self, lost_bytes):
        """Reopen the store after the end of `ledger.jsonl` was lost."""
        self.ledger.close()
        ledger_file = Path(self.root.ledger_file)
        ledger_file.write_bytes(ledger_file.read_bytes()[: -lost_bytes or None])
        self.open_store()

    @rule(task_id=task_ids)
    def roll_back_cancel(self, task_id):
        with pytest.raises(OSError, match="full"), self.ledger.transaction():
            self.store.cancel_lineage(self.ledger.get_task(task_id), "rolled back")
            raise OSError("full")

    @invariant()
    def assert_store_matches_model(self):
        tasks = self.ledger.list_newest_tasks(-1)
        assert {task.task_id: task.state for task in tasks} == self.expected_states
        outcomes = {task.task_id: task.ledger_state for task in tasks if task.ledger_state}
        assert outcomes == self.expected_outcomes
        assert self.ledger.count_tasks_by_state() == Counter(self.expected_states.values())
        records = map(json.loads, Path(self.root.ledger_file).read_text().splitlines())
        logged_outcomes = [(record["task_id"], record["state"]) for record in records]
        assert sorted(logged_outcomes) == sorted(self.expected_outcomes.items())


TestTaskStoreMatchesModel = TaskStoreStateMachine.TestCase
TestTaskStoreMatchesModel.settings = settings(max_examples=40, stateful_step_count=40)
