"""Holds, capacity, joins and budgets, on a real ledger and tree, with no running hop."""

import json
import math
from contextlib import closing
from types import SimpleNamespace

import pytest

from swarm_admission import (
    Admission,
    CapacityTracker,
    HoldRegistry,
    compute_retry_time,
    get_queue_key,
    iterate_cgroup_headroom,
)
from swarm_config import Settings
from swarm_errors import SwarmError
from swarm_events import EventBus, Notifier
from swarm_ledger import Ledger
from swarm_paths import Root, generate_id
from swarm_process import InheritedEnvironment
from swarm_proto import Message
from swarm_secrets import Redactor
from swarm_store import TaskStore
from swarm_task import (
    DONE,
    FAILED,
    BacklogMember,
    Outcome,
    PauseKind,
    ProviderErrorKind,
    TerminalAddress,
    WaitReason,
    WorkerPool,
)
from swarm_tree import Tree
from swarm_workspaces import WorkspaceRegistry

TEMPLATES = {
    "coder": {"agent": ["true"], "limits": {"concurrency": 2}},
    "planner": {"agent": ["true"], "budget": {"hops": 1}},
}


class AdmissionFixture:
    def __init__(self, root, ledger):
        self.ledger = ledger
        self.events = EventBus(ledger)
        self.store = TaskStore(root, ledger, self.events, Redactor({}))
        self.hops = {}
        settings = Settings(workers=3)
        self.workspaces = WorkspaceRegistry(
            Tree(root), settings, self.store, InheritedEnvironment({}, 0o022, 1024), self.hops
        )
        self.workspaces.apply_tree(self.workspaces.tree)
        self.notifier = Notifier((), {}, root.path, ledger, self.events)
        self.holds = HoldRegistry(self.store, self.notifier)
        pools = {"steps": WorkerPool("steps", 1, counts_as_worker=False)}
        self.capacity = CapacityTracker(settings, self.events, self.workspaces, self.holds, pools)
        self.admission = Admission(
            self.store, self.workspaces, self.hops, self.notifier, self.holds, {}
        )
        self.unblocked_ids = []
        self.admission.task_unblocked.connect(lambda task: self.unblocked_ids.append(task.task_id))

    def create_task(self, workspace="coder", *, parent=None, after=(), job=""):
        message = Message(generate_id(), ".", parent.task_id if parent else "", 1, b"payload")
        return self.store.create_task(workspace, message, [task.task_id for task in after], job=job)

    def run_task(self, task, state=DONE, **fields):
        task = self.store.start_task(task, "argv", TerminalAddress(kind="local"), "handle")
        return self.store.end_task(task, Outcome(state, **fields))

    def fail_with_provider_error(self, kind):
        task = self.run_task(self.create_task(), FAILED, reason="refused", fault=kind)
        self.holds.handle_provider_error("argv", task, Outcome(FAILED, fault=kind))
        return self.ledger.resolve_task(task.task_id)

    def acquire_slot(self, task):
        self.capacity.acquire_slot(task, self.workspaces[task.to_ws], is_adopted=False)

    def get_wait_reason(self, task):
        status = self.capacity.get_wait_reason(get_queue_key(task))
        return status and status.reason


@pytest.fixture
def core(tmp_path):
    root = Root(str(tmp_path))
    for name, template in TEMPLATES.items():
        directory = tmp_path / root.schedule_directory / name
        directory.mkdir(parents=True)
        (directory / "template.workspace.jsonc").write_text(json.dumps(template))
    with closing(Ledger(str(tmp_path / "swarm.db"), writable=True)) as ledger:
        fixture = AdmissionFixture(root, ledger)
        yield fixture
        fixture.workspaces.close()
        fixture.events.kill_greenlets()


@pytest.mark.parametrize(
    ("failure_count", "reset_at", "expected_delay_s"),
    [(1, None, 5), (3, None, 20), (50, None, 600), (1, 1100, 101), (2, 900, 10), (1, 1e9, 691200)],
)
def test_retry_time_follows_the_reset_time_or_a_bounded_backoff(
    failure_count, reset_at, expected_delay_s
):
    assert compute_retry_time(failure_count, reset_at, 1000) == 1000 + expected_delay_s


def test_rate_limit_holds_the_provider_and_retries_the_same_attempt(core):
    task = core.fail_with_provider_error(ProviderErrorKind.QUOTA)
    retry = core.ledger.resolve_task(task.retried_as)
    assert retry.attempt == task.attempt
    assert core.get_wait_reason(retry) is WaitReason.HOLD
    assert core.holds.release_all() == ["argv"]
    assert core.get_wait_reason(retry) is None


def test_authentication_error_holds_indefinitely_with_a_pending_retry(core):
    assert core.fail_with_provider_error(ProviderErrorKind.AUTH).retried_as
    core.fail_with_provider_error(ProviderErrorKind.QUOTA)
    assert [hold.expires_at for hold in HoldRegistry(core.store, core.notifier).list_active()] == [
        math.inf
    ]


def test_rate_limit_that_never_ends_is_handed_to_a_person(core):
    task = core.create_task()
    expiry_times = []
    while math.inf not in expiry_times:
        task = core.run_task(task, FAILED, fault=ProviderErrorKind.QUOTA)
        outcome = Outcome(FAILED, fault=ProviderErrorKind.QUOTA)
        task = core.holds.handle_provider_error("argv", task, outcome)
        expiry_times.append(core.holds.list_active()[0].expires_at)
        assert len(expiry_times) <= 40
    assert [alert.kind for alert in core.events.alerts] == ["hold"]


def test_backlog_budget_counts_the_hops_of_all_its_families(core):
    tasks = [core.create_task() for _ in range(3)]
    for task in tasks:
        member = BacklogMember(family=task.family, backlog_id="backlog")
        core.ledger.set_record(task.family, "backlog", member)
    core.admission.budgets.set_budget("backlog", {"hops": 2})
    for task in tasks[:2]:
        assert core.admission.admit_task(task)
        core.run_task(task)
    assert not core.admission.admit_task(tasks[2])
    core.admission.budgets.resume_scope("backlog", {"hops": 3})
    assert core.unblocked_ids == [tasks[2].task_id]


@pytest.mark.parametrize(
    ("membership", "directory", "limit_name", "usage"),
    [
        ("0::/user.slice/app.scope", "user.slice", "memory.max", "anon 300\nshmem 100\nfile 9"),
        ("3:cpu:/\n2:memory:/a/b", "memory/a/b", "memory.limit_in_bytes", "total_rss 400"),
    ],
)
def test_memory_limit_is_found_in_the_own_control_group_or_an_ancestor(
    tmp_path, membership, directory, limit_name, usage
):
    (tmp_path / directory).mkdir(parents=True)
    (tmp_path / directory / limit_name).write_text("1000\n")
    (tmp_path / directory / "memory.stat").write_text(usage)
    assert list(iterate_cgroup_headroom(membership, str(tmp_path))) == [600]


def test_concurrency_limit_applies_only_to_its_workspace(core):
    tasks = [core.create_task() for _ in range(3)]
    core.acquire_slot(tasks[0])
    core.acquire_slot(tasks[1])
    assert core.get_wait_reason(tasks[2]) is WaitReason.CONCURRENCY
    assert core.get_wait_reason(core.create_task("planner")) is None
    core.capacity.release_slot(tasks[0], None)
    assert core.get_wait_reason(tasks[2]) is None


def test_job_pool_is_separate_from_the_worker_limit(core):
    core.acquire_slot(core.create_task(job="steps"))
    assert core.get_wait_reason(core.create_task("planner", job="steps")) is WaitReason.JOB_WORKER
    for _ in range(3):
        assert core.capacity.has_free_worker
        core.acquire_slot(core.create_task("planner"))
    assert not core.capacity.has_free_worker


def test_task_for_an_unknown_workspace_waits(core):
    assert core.get_wait_reason(core.create_task("absent")) is WaitReason.WORKSPACE_MISSING


def test_join_is_admitted_only_after_its_last_dependency_ends(core):
    first, second = core.create_task(), core.create_task()
    join = core.create_task(after=[first, second])
    for dependency in (second, first):
        assert not core.admission.admit_task(join)
        core.events.hop_finished.emit(core.run_task(dependency))
    assert core.unblocked_ids == [join.task_id, join.task_id]
    assert core.admission.admit_task(join)


@pytest.mark.parametrize("blocks_children", [True, False])
def test_child_waits_only_for_a_sender_that_blocks_children(core, blocks_children):
    parent = core.create_task()
    core.hops[parent.task_id] = SimpleNamespace(task=parent, blocks_children=blocks_children)
    assert core.admission.admit_task(core.create_task(parent=parent)) is not blocks_children


def test_family_pauses_at_its_budget_and_resumes_only_with_a_larger_one(core):
    parent = core.create_task("planner")
    assert core.admission.admit_task(parent)
    child = core.create_task(parent=core.store.reclaim_task(core.run_task(parent)))
    assert not core.admission.admit_task(child)
    assert core.ledger.get_family(parent.family).pause_kind is PauseKind.BUDGET
    with pytest.raises(SwarmError):
        core.admission.budgets.resume_scope(parent.family, {})
    assert core.admission.is_waiting_for_person(parent.family)
    core.admission.budgets.resume_scope(parent.family, {"hops": 2})
    assert core.unblocked_ids == [child.task_id]
    assert core.admission.admit_task(child)


def test_alternating_provider_errors_are_bounded_too(core):
    task = core.create_task()
    for kind in [ProviderErrorKind.OUTAGE, ProviderErrorKind.QUOTA] * 20:
        task = core.run_task(task, FAILED, fault=kind)
        task = core.holds.handle_provider_error("argv", task, Outcome(FAILED, fault=kind))
    assert core.holds.needs_person("argv")


def test_total_is_no_estimate_once_the_agent_reports_its_own_cost(core):
    task = core.create_task()
    for is_estimated in (True, False):
        task = core.store.update_task(task, tokens=9, cost_usd=1.0, cost_estimated=is_estimated)
        assert core.ledger.get_spend("family", task.family).cost_estimated is is_estimated


@pytest.mark.parametrize(("tokens", "is_retried"), [(9, True), (None, False)])
def test_outage_excludes_the_time_in_which_a_retry_worked(core, tokens, is_retried):
    first = core.fail_with_provider_error(ProviderErrorKind.OUTAGE)
    two_hours_ago = first.ended_at - 7200
    core.store.update_task(first, ended_at=two_hours_ago)
    retry = core.ledger.resolve_task(first.retried_as)
    retry = core.run_task(retry, FAILED, fault=ProviderErrorKind.OUTAGE)
    retry = core.store.update_task(retry, started_at=two_hours_ago + 5)
    if tokens:
        retry = core.store.update_task(retry, tokens=tokens)
    outcome = Outcome(FAILED, fault=ProviderErrorKind.OUTAGE)
    assert bool(core.holds.handle_provider_error("argv", retry, outcome)) is is_retried
