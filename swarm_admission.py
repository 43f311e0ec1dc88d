"""Decides whether a task may start or continue: budgets, holds, capacity and joins.

A *scope* has a budget and a pause state: a family, or the backlog that it belongs to. The daily
budget applies to all families, and pauses none, because it frees itself as its window moves.
"""

import math
import os
import resource
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import gevent
import psutil

from swarm_agents import get_agent
from swarm_continuation import list_agent_choices
from swarm_errors import SwarmError, compute_backoff
from swarm_events import EventBus, Notifier, Signal
from swarm_output import can_price
from swarm_paths import read_file
from swarm_task import (
    PENDING,
    STEPS,
    AlertKind,
    BacklogMember,
    Budget,
    Family,
    Hold,
    LimitRecord,
    Outcome,
    PauseKind,
    ProviderErrorKind,
    Question,
    QueueKey,
    ReachedLimit,
    Spend,
    StoredRecord,
    SuspensionKind,
    Task,
    WaitReason,
    WaitStatus,
    WorkerPool,
    find_reached_limit,
)
from swarm_text import format_short_id, format_single_line

if TYPE_CHECKING:
    from swarm_config import LimitsConfig, Settings
    from swarm_hop import Hop
    from swarm_store import TaskStore
    from swarm_streams import QuotaStatus
    from swarm_workspaces import ActiveWorkspace, WorkspaceRegistry


# Budgets

_DAY_S = 86400
_USAGE_LIMITS = ("tokens", "cost_usd")


@dataclass(frozen=True, kw_only=True)
class BudgetClock(StoredRecord):
    """The time that counts toward a scope's `time_s`. The key is the scope's id."""

    kind = "clock"

    elapsed_s: float  # before `running_since`
    running_since: float | None

    def read(self, now: float) -> float:
        if self.running_since is None:
            return self.elapsed_s
        return self.elapsed_s + max(now - self.running_since, 0)


class Allowance(NamedTuple):
    """What a family's running hops may still use together."""

    cost_usd: float = math.inf
    deadline: float = math.inf  # the Unix time at which a time limit is reached
    limits_usage: bool = False  # a token or cost limit applies


class BudgetTracker:
    """`hops` is the scheduler's mapping of running hops. Its methods never yield."""

    def __init__(
        self,
        store: TaskStore,
        workspaces: WorkspaceRegistry,
        hops: Mapping[str, Hop],
        notifier: Notifier,
        daily_budget: Budget,
    ) -> None:
        self.scope_resumed = Signal[str]()
        self.daily_limit: ReachedLimit | None = None  # as of the last `check_daily_budget`
        self._ledger = store.ledger
        self._events = store.events
        self._workspaces = workspaces
        self._hops = hops
        self._notifier = notifier
        self._daily_budget = daily_budget
        self._events.clear_alerts(AlertKind.BUDGET)  # raised again if it is still true

    # Scopes

    def get_scopes(self, family_id: str) -> dict[str, Family]:
        """Return the family and its backlog by id, if they have a budget or were ever paused."""
        scope_ids = [family_id]
        if member := self._ledger.get_record(BacklogMember, family_id):
            scope_ids.append(member.backlog_id)
        return {
            scope_id: scope
            for scope_id in scope_ids
            if (scope := self._ledger.get_family(scope_id))
        }

    def _list_families(self, scope_id: str) -> list[str]:
        return list(self._ledger.list_records(BacklogMember, scope_id)) or [scope_id]

    def _list_hops(self, family_ids: list[str]) -> list[Hop]:
        families = set(family_ids)
        return [hop for hop in self._hops.values() if hop.task.family in families]

    def _get_or_build_scope(self, scope_id: str) -> Family:
        if scope := self._ledger.get_family(scope_id):
            return scope
        first_task = self._ledger.get_task(scope_id)
        if first_task is None:  # a backlog
            return Family({}, 0, time.time())
        hop_count = self._ledger.count_started_hops(scope_id)
        started_at = first_task.started_at or first_task.queued_at
        return Family(self._get_template_budget(first_task), hop_count, started_at)

    def _get_template_budget(self, task: Task) -> Budget:
        workspace = self._workspaces.tree.workspaces.get(task.to_ws)
        return dict(workspace.config.budget) if workspace else {}

    def set_budget(self, scope_id: str, limits: Budget) -> Family:
        """Add `limits` to the scope's budget. A family's budget begins as its template's."""
        scope = self._get_or_build_scope(scope_id)
        scope = scope._replace(budget={**scope.budget, **limits})
        self._ledger.set_family(scope_id, scope)
        if limits and self._hops:
            for hop in self._list_hops(self._list_families(scope_id)):
                hop.recheck_budgets()
        return scope

    def pause_scope(self, scope_id: str) -> None:
        """Pause a family or a backlog for the user. Its running hops finish."""
        scope = self._get_or_build_scope(scope_id)
        self._store_pause(scope_id, scope._replace(pause_kind=PauseKind.USER, pause_detail=""))

    def resume_scope(self, scope_id: str, limits: Budget) -> None:
        """Raise `SwarmError` if the scope has reached its budget even with `limits`."""
        with self._ledger.transaction():
            scope = self.set_budget(scope_id, limits)
            if limit := self._find_reached_limit(scope_id, scope, counts_hops=True):
                short_id = format_short_id(scope_id)
                raise SwarmError(f"{short_id} would pause again: {limit.describe()}")
            self._ledger.set_family(scope_id, scope._replace(pause_kind=None, pause_detail=""))
        self._events.emit("family_resumed", family=scope_id)
        self.scope_resumed.emit(scope_id)

    def _store_pause(self, scope_id: str, paused: Family) -> None:
        self._ledger.set_family(scope_id, paused)
        self._events.emit("family_paused", family=scope_id, reason=paused.pause_reason)
        self._notifier.notify_family_paused(scope_id, paused.pause_reason)

    # Enforcement

    def find_paused_scope(self, task: Task) -> str | None:
        """Return the paused scope that keeps `task` from starting. Pause one at its budget."""
        scopes = self.get_scopes(task.family)
        # The first task, its peers and their retries have depth 0.
        if (
            task.family not in scopes
            and not task.depth
            and (scopes or self._get_template_budget(task))
        ):
            scopes[task.family] = self.set_budget(task.family, {})
        for scope_id, scope in scopes.items():
            if scope.pause_kind:
                return scope_id
            if limit := self._find_reached_limit(scope_id, scope, counts_hops=True):
                self._pause_at_limit(scope_id, scope, limit)
                return scope_id
        return None

    def enforce_limits(self, hop: Hop) -> bool:
        """Return whether a token, cost or time limit forbids `hop` to continue.

        Every hop that the limit applies to is then suspended. The scope pauses when the first of
        them is pending. Call this when the usage of `hop` has changed, and before a restart.
        """
        is_reached = False
        for scope_id, scope in self.get_scopes(hop.task.family).items():
            limit = self._find_reached_limit(scope_id, scope, counts_hops=False)
            if limit is None:
                continue
            affected_hops = [
                other
                for other in self._list_hops(self._list_families(scope_id))
                if other.uses_model or limit.name == "time_s"
            ]
            is_reached |= hop in affected_hops
            for other in affected_hops:
                other.suspend(SuspensionKind.BUDGET)
            self._record_limit(scope_id, limit)
            if scope.pause_kind is PauseKind.BUDGET:  # the usage may have grown since
                self._ledger.set_family(scope_id, scope._replace(pause_detail=limit.describe()))
        return is_reached | bool(hop.uses_model and self.check_daily_budget())

    def _pause_at_limit(self, scope_id: str, scope: Family, limit: ReachedLimit) -> None:
        self._record_limit(scope_id, limit)
        paused = scope._replace(pause_kind=PauseKind.BUDGET, pause_detail=limit.describe())
        self._store_pause(scope_id, paused)

    def _record_limit(self, scope_id: str, limit: ReachedLimit) -> None:
        if limit.used is None:
            return
        key = f"{scope_id}:{limit.name}:{limit.limit}:{limit.is_daily}"
        record = self._ledger.get_record(LimitRecord, key) or LimitRecord(
            name=limit.name,
            used=limit.used,
            limit=limit.limit,
            reached_at=time.time(),
            is_daily=limit.is_daily,
        )
        self._ledger.set_record(key, scope_id, replace(record, used=max(record.used, limit.used)))

    def _find_reached_limit(
        self, scope_id: str, scope: Family, *, counts_hops: bool
    ) -> ReachedLimit | None:
        budget = {
            name: limit for name, limit in scope.budget.items() if counts_hops or name != "hops"
        }
        if not budget:
            return None
        family_ids = self._list_families(scope_id)
        hops = self._list_hops(family_ids)
        hop_count = scope.hop_count
        if "hops" in budget and family_ids != [scope_id]:
            families = filter(None, map(self._ledger.get_family, family_ids))
            hop_count = sum(family.hop_count for family in families)
        # These are dispatched, but not counted in the ledger yet.
        hop_count += sum(hop.task.started_at is None for hop in hops)
        spend = self._sum_spend(family_ids)
        spend = spend._replace(unpriced=spend.unpriced - len(_list_awaiting_cost(hops)))
        return find_reached_limit(budget, hop_count, spend, self._get_elapsed_s(scope_id, scope))

    def _sum_spend(self, family_ids: list[str]) -> Spend:
        spend = Spend()
        for family_id in family_ids:
            spend = spend.add(self._ledger.get_spend("family", family_id))
        return spend

    def get_allowance(self, family_id: str) -> Allowance:
        """Return what remains of every budget that applies to the family."""
        remaining_cost_usd = math.inf
        remaining_s = math.inf
        limits_usage = bool(self._daily_budget)
        if limit := self._daily_budget.get("cost_usd"):
            remaining_cost_usd = limit - (self._get_daily_spend().cost_usd or 0)
        for scope_id, scope in self.get_scopes(family_id).items():
            limits_usage |= any(name in scope.budget for name in _USAGE_LIMITS)
            if limit := scope.budget.get("cost_usd"):
                used = self._sum_spend(self._list_families(scope_id)).cost_usd or 0
                remaining_cost_usd = min(remaining_cost_usd, limit - used)
            if limit := scope.budget.get("time_s"):
                remaining_s = min(remaining_s, limit - self._get_elapsed_s(scope_id, scope))
        return Allowance(remaining_cost_usd, time.time() + remaining_s, limits_usage)

    # The daily budget

    def _get_daily_spend(self) -> Spend:
        start_time = time.time() - _DAY_S
        spend = self._ledger.get_spend_since(start_time)
        if "tokens" in self._daily_budget:  # it limits the hops that have no price
            return spend
        awaited_tokens = sum(task.spend.tokens for task in _list_awaiting_cost(self._hops.values()))
        has_unpriced_hop = self._ledger.count_unpriced_tokens(start_time) > awaited_tokens
        return spend._replace(unpriced=int(has_unpriced_hop))

    def check_daily_budget(self) -> ReachedLimit | None:
        """Update and return `daily_limit`. If it is reached, suspend every hop that uses a model."""
        if not self._daily_budget:
            return None
        was_reached = self.daily_limit is not None
        limit = find_reached_limit(self._daily_budget, 0, self._get_daily_spend(), 0)
        self.daily_limit = limit._replace(is_daily=True) if limit else None
        if self.daily_limit:
            hops = [hop for hop in self._hops.values() if hop.uses_model]
            for hop in hops:
                hop.suspend(SuspensionKind.BUDGET)
                self._record_limit(hop.task.family, self.daily_limit)
            if not was_reached:
                message = self.daily_limit.describe()
                self._events.raise_alert(AlertKind.BUDGET, "", message)
                self._notifier.notify("daily_budget_reached", "", message)
        elif was_reached:
            self._events.clear_alerts(AlertKind.BUDGET)
        if was_reached != (self.daily_limit is not None):
            self._events.capacity_changed.emit()
        return self.daily_limit

    # Time

    def _get_elapsed_s(self, scope_id: str, scope: Family) -> float:
        if clock := self._ledger.get_record(BudgetClock, scope_id):
            return clock.read(time.time())
        # It started before it had a budget, or before format 2.
        return time.time() - scope.started_at if scope.hop_count else 0

    def start_clocks(self, family_id: str) -> None:
        """Count time for the family's scopes. Call this before a start is charged to them."""
        for scope_id, scope in self.get_scopes(family_id).items():
            clock = self._ledger.get_record(BudgetClock, scope_id)
            if clock is None or clock.running_since is None:
                elapsed_s = self._get_elapsed_s(scope_id, scope)
                clock = BudgetClock(elapsed_s=elapsed_s, running_since=time.time())
                self._ledger.set_record(scope_id, scope_id, clock)

    def stop_clocks(self, family_id: str, stopped_at: float) -> None:
        """Stop counting time, as of `stopped_at`, for each scope that has no running hop."""
        for scope_id in self.get_scopes(family_id):
            clock = self._ledger.get_record(BudgetClock, scope_id)
            if clock and not self._list_hops(self._list_families(scope_id)):
                stopped = BudgetClock(elapsed_s=clock.read(stopped_at), running_since=None)
                self._ledger.set_record(scope_id, scope_id, stopped)


def _list_awaiting_cost(hops: Iterable[Hop]) -> list[Task]:
    """Return the unpriced tasks whose agent enforces a cost cap, and reports its cost at exit."""
    tasks = (hop.task for hop in hops)
    return [task for task in tasks if task.spend.unpriced and get_agent(task.agent).has_cost_cap]


def _iterate_reachable_paths(workspaces: WorkspaceRegistry, path: str) -> Iterator[str]:
    """Yield `path`, and each workspace that its back edges and `on_failure` lead to."""
    paths = [path]
    seen = {path}
    for current in paths:
        if current in workspaces:
            yield current
            config = workspaces[current].workspace.config
            for target in (*config.back_edges, config.on_failure):
                if target and target not in seen:
                    seen.add(target)
                    paths.append(target)


def check_cost_limit(
    workspaces: WorkspaceRegistry,
    path: str,
    budget: Budget,
    env: Mapping[str, str],
    daily_budget: Mapping[str, float],
) -> str | None:
    """Check that the cost limits of a family that starts in the workspace `path` can be enforced.

    `budget` has the limits that the user passed, and `env` is the scheduler's environment. Raise
    `SwarmError` if an agent has no known price and no token limit replaces the cost limit. Return
    a notice if one does. This may yield.
    """
    merged = {**workspaces[path].workspace.config.budget, **budget}
    if "cost_usd" not in merged and "cost_usd" not in daily_budget:
        return None
    candidates = [
        candidate
        for reachable_path in _iterate_reachable_paths(workspaces, path)
        for candidate in list_agent_choices(workspaces[reachable_path])
        if candidate.agent.uses_model
    ]
    if not candidates and set(merged) == {"cost_usd"}:
        raise SwarmError(
            f"the agent of {path} reports no cost, so a cost limit alone would never apply; "
            "add --max-hops or --max-time"
        )
    for active in candidates:
        config = active.workspace.config
        if can_price(active.agent.name, config.model, env):
            continue
        model_name = f"the model {config.model.model}" if config.model.model else "its model"
        cause = f"{active.agent.name} in {active.workspace.path} has no price for {model_name}"
        fix = 'or set "model" or "model.price" in the template'
        if "cost_usd" in budget and "tokens" not in budget:
            raise SwarmError(f"--max-cost cannot be enforced: {cause}; add --max-tokens, {fix}")
        for key, limits in (("budget", merged), ("daily_budget", daily_budget)):
            if "cost_usd" in limits and "tokens" not in limits:
                raise SwarmError(
                    f"{key}.cost_usd cannot be enforced: {cause}; add {key}.tokens, {fix}"
                )
        token_limit = merged.get("tokens") or daily_budget["tokens"]
        return f"{cause}, so only the limit of {token_limit:,.0f} tokens applies to its hops"
    return None


# Holds

_INITIAL_HOLD_S = 5
_MAX_HOLD_S = 600
_RESET_MARGIN_S = 1
_MAX_RESET_DELAY_S = 8 * 86400
_MAX_OUTAGE_S = 3600
_MAX_CONSECUTIVE_FAILURES = 40  # over five hours of backoff, the length of a subscription window
_DEFAULT_QUOTA_HOLD_S = 3600


def compute_retry_time(failure_count: int, reset_at: float | None, now: float) -> float:
    """Return `reset_at` if it is in the future, or else an exponential backoff from `now`."""
    if reset_at is not None and reset_at > now:
        return min(reset_at + _RESET_MARGIN_S, now + _MAX_RESET_DELAY_S)
    return now + compute_backoff(failure_count - 1, initial_s=_INITIAL_HOLD_S, max_s=_MAX_HOLD_S)


def _measure_outage_s(failures: list[Task], now: float) -> float:
    """Return the duration of the outage that `failures`, which is newest first, ends with.

    The time in which a retry ran and used tokens is excluded, because the provider worked then.
    """
    outages = list(takewhile(lambda task: task.fault == ProviderErrorKind.OUTAGE, failures))
    if not outages:
        return 0
    *retries, first = outages
    working_s = sum(
        (task.ended_at or now) - (task.started_at or now) for task in retries if task.tokens
    )
    return now - (first.ended_at or now) - working_s


class HoldRegistry:
    """Holds a provider's queue after it reported a rate limit, an outage or a failed login."""

    def __init__(self, store: TaskStore, notifier: Notifier) -> None:
        self.changed = Signal[()]()
        self._store = store
        self._notifier = notifier
        self._ledger = store.ledger
        self._holds = {hold.provider: hold for hold in store.ledger.list_holds()}

    def list_active(self) -> list[Hold]:
        now = time.time()
        return [hold for hold in self._holds.values() if hold.is_active(now)]

    def is_held(self, provider: str) -> bool:
        return provider in self._holds and self._holds[provider].is_active(time.time())

    def needs_person(self, provider: str) -> bool:
        """Return whether `provider` is held until `resume`."""
        return provider in self._holds and self._holds[provider].expires_at == math.inf

    def choose_agent(self, active: ActiveWorkspace, preferred_name: str = "") -> ActiveWorkspace:
        """Return the first of `active` and its fallbacks that is not held, or else `active`.

        One whose agent is named `preferred_name` comes first.
        """
        choices = [
            choice
            for choice in list_agent_choices(active)
            if not self.is_held(choice.get_provider(""))
        ]
        preferred = [choice for choice in choices if choice.agent.name == preferred_name]
        return next(iter(preferred or choices), active)

    def release_all(self) -> list[str]:
        """Release every hold, and return the providers that were held."""
        providers = [hold.provider for hold in self.list_active()]
        self._save({})
        self._store.events.clear_alerts(AlertKind.HOLD)
        return providers

    def handle_provider_error(self, provider: str, task: Task, outcome: Outcome) -> Task | None:
        """Hold the queue of `provider`, and return the retry of `task`, if it gets one.

        Call this in the transaction that marks `task` as failed. An error that needs a person, or
        `_MAX_CONSECUTIVE_FAILURES` errors of any kinds, hold the queue until `resume`. An
        outage longer than `_MAX_OUTAGE_S` is not retried, nor is a job that needs a person.
        """
        assert outcome.fault
        now = time.time()
        failures = self._list_consecutive_failures(task)
        if _measure_outage_s(failures, now) > _MAX_OUTAGE_S:
            return None
        expires_at = compute_retry_time(len(failures), outcome.reset_at, now)
        if outcome.fault is ProviderErrorKind.OUTAGE:
            expires_at = min(expires_at, now + _MAX_HOLD_S)
        is_indefinite = outcome.fault.needs_person and not outcome.reset_at
        if is_indefinite or len(failures) >= _MAX_CONSECUTIVE_FAILURES:
            expires_at = math.inf
        hold = Hold(provider, outcome.fault, format_single_line(task.reason), expires_at)
        self._extend_hold(hold, task)
        if task.job and outcome.fault.needs_person:
            return None
        self._ledger.adjust_hop_count(task.family, -1)  # the budget does not pay for this hop
        return self._store.retry_task(task, task.attempt)

    def enforce_quota(
        self, provider: str, task: Task, quota: QuotaStatus, limits: LimitsConfig
    ) -> bool:
        """Hold `provider` until its window resets, if `quota` exceeds `limits`. Return whether it does."""
        now = time.time()
        if quota.reset_at is not None and quota.reset_at <= now:
            return False
        if quota.is_overage and not limits.allow_overage:
            reason = "the subscription is on paid extra usage; limits.allow_overage permits that"
        elif limits.quota_percent and (quota.percent or 0) >= limits.quota_percent:
            reason = (
                f"{quota.percent:.0f}% of the subscription's window is used; "
                f"limits.quota_percent is {limits.quota_percent:g}"
            )
        else:
            return False
        expires_at = compute_retry_time(1, quota.reset_at or now + _DEFAULT_QUOTA_HOLD_S, now)
        self._extend_hold(Hold(provider, ProviderErrorKind.QUOTA, reason, expires_at), task)
        return True

    def _extend_hold(self, hold: Hold, task: Task) -> None:
        provider = hold.provider
        if self.is_held(provider) and hold.expires_at <= self._holds[provider].expires_at:
            return
        with self._ledger.transaction():
            self._save({**self._holds, provider: hold})
            if hold.kind.needs_person or hold.expires_at == math.inf:
                self._ledger.after_commit(partial(self._report_hold, hold, task))

    def _report_hold(self, hold: Hold, task: Task) -> None:
        message = f"{hold.provider} is held: {hold.reason}; fix that, and run `onlyne-swarm resume`"
        self._store.events.raise_alert(AlertKind.HOLD, hold.provider, message)
        self._notifier.notify(
            "provider_needs_person", task.family, message, agent=hold.provider, kind=hold.kind
        )

    def _list_consecutive_failures(self, task: Task) -> list[Task]:
        """Return `task` and the attempts before it with any provider error, newest first."""
        failures = [task]
        while len(failures) < _MAX_CONSECUTIVE_FAILURES:
            earlier = self._ledger.get_task(failures[-1].retry_of)
            # The user's `retry` increments `attempt`, and so resets the count.
            if earlier is None or not earlier.fault or earlier.attempt != task.attempt:
                break
            failures.append(earlier)
        return failures

    def _save(self, holds: dict[str, Hold]) -> None:
        with self._ledger.transaction():
            self._ledger.set_holds(holds.values())
            self._ledger.after_commit(partial(self._apply, holds))

    def _apply(self, holds: dict[str, Hold]) -> None:
        self._holds = holds
        events = self._store.events
        events.emit("holds_changed", holds=[hold.serialize() for hold in self.list_active()])
        events.capacity_changed.emit()
        self.changed.emit()


# The machine

_STARTUP_PERIOD_S = 3  # a younger hop has not allocated its memory yet
_MEASUREMENT_INTERVAL_S = 0.1
_RESERVED_FILE_COUNT = 64  # so that `cancel` can always connect
_CGROUP_DIRECTORY = "/sys/fs/cgroup"


class _MemoryReservation(NamedTuple):
    started_at: float
    size_mb: int


class ResourceMonitor:
    """Checks whether the machine has the memory and the file descriptors for another hop."""

    def __init__(self, min_free_mb: float) -> None:
        self._min_free_mb = min_free_mb
        self._reservations: dict[str, _MemoryReservation] = {}  # by task id, oldest first
        self._reserved_mb = 0
        self._free_mb = 0.0
        self._measured_at = 0.0
        self._max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def reserve_memory(self, task_id: str, size_mb: int) -> None:
        """Count `size_mb` as used while the task's hop starts."""
        self._reservations[task_id] = _MemoryReservation(time.monotonic(), size_mb)
        self._reserved_mb += size_mb

    def release_memory(self, task_id: str) -> None:
        if reservation := self._reservations.pop(task_id, None):
            self._reserved_mb -= reservation.size_mb

    def find_exhausted_resource(self, hop_count: int, workspace_count: int) -> str | None:
        """Describe the resource that is low, or return None. One hop may always run."""
        if hop_count == 0:
            return None
        if 0 < self._max_file_count < hop_count + 2 * workspace_count + _RESERVED_FILE_COUNT:
            return f"the open file limit ({self._max_file_count}) is nearly reached; raise `ulimit -Hn`"
        now = time.monotonic()
        while self._reservations:
            task_id, reservation = next(iter(self._reservations.items()))
            if now - reservation.started_at <= _STARTUP_PERIOD_S:
                break
            self.release_memory(task_id)
        if now - self._measured_at > _MEASUREMENT_INTERVAL_S:
            with suppress(OSError, ValueError):
                self._free_mb = _measure_available_bytes() / 2**20
                self._measured_at = now
        if self._free_mb - self._reserved_mb < self._min_free_mb:
            return f"free memory is below min_free_mb ({self._min_free_mb:g})"
        return None


def _measure_available_bytes() -> int:
    """Return the machine's available memory, or a control group's if that is less."""
    membership = os.fsdecode(read_file("/proc/self/cgroup") or b"")
    available_bytes: int = psutil.virtual_memory().available
    return min([available_bytes, *iterate_cgroup_headroom(membership, _CGROUP_DIRECTORY)])


def iterate_cgroup_headroom(membership: str, mount_directory: str) -> Iterator[int]:
    """Yield the free bytes under each memory limit of a process's control group and its ancestors.

    `membership` is the content of `/proc/PID/cgroup`.
    """
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            hierarchy = mount_directory
            limit_name = "memory.max"
            usage_keys = (b"anon", b"shmem")
        elif "memory" in controllers.split(","):  # version 1
            hierarchy = f"{mount_directory}/memory"
            limit_name = "memory.limit_in_bytes"
            usage_keys = (b"total_rss", b"total_shmem")
        else:
            continue
        names = path.rstrip("/").split("/")
        for depth in range(len(names), 0, -1):
            directory = hierarchy + "/".join(names[:depth])
            limit = (read_file(f"{directory}/{limit_name}") or b"").strip()
            if limit.isdigit():
                lines = (read_file(f"{directory}/memory.stat") or b"").splitlines()
                usage = dict(line.split() for line in lines)
                yield int(limit) - sum(int(usage.get(key, 0)) for key in usage_keys)


# Capacity

_INITIAL_DEFERRAL_S = 1.0
_MAX_DEFERRAL_S = 30.0
_MAX_CONCURRENT_SUBMITS = 8  # the rest stay pending, which costs nothing if the cluster is full


def get_queue_key(task: Task) -> QueueKey:
    return QueueKey(task.to_ws, task.job)


class CapacityTracker:
    """Counts running hops against the limits of their workspace, pool, terminal and machine.

    `worker_pools` maps a job kind to its pool.
    """

    def __init__(
        self,
        settings: Settings,
        events: EventBus,
        workspaces: WorkspaceRegistry,
        holds: HoldRegistry,
        worker_pools: Mapping[str, WorkerPool],
    ) -> None:
        self.exhausted_resource: str | None = None
        self._reported_resource: str | None = None
        self._max_worker_count = settings.workers
        self._events = events
        self._workspaces = workspaces
        self._holds = holds
        self._worker_pools = worker_pools
        self._monitor = ResourceMonitor(settings.min_free_mb)
        self._worker_count = 0
        self._counts_by_key = Counter[QueueKey]()
        self._counts_by_pool = Counter[str]()
        self._counts_by_family = Counter[str]()
        self._remote_task_ids: set[str] = set()
        self._exiting_task_ids: set[str] = set()
        self._submitting_task_ids: set[str] = set()
        self._deferred_workspaces: set[str] = set()
        self._deferral_counts: dict[str, int] = {}  # consecutive, by workspace
        events.hop_launched.connect(self._handle_launch)
        for kind in (AlertKind.SHORTAGE, AlertKind.POSTPONED):  # raised again if still true
            events.clear_alerts(kind)

    @property
    def has_free_worker(self) -> bool:
        return not self._max_worker_count or self._worker_count < self._max_worker_count

    def has_running_hops(self, family: str) -> bool:
        return family in self._counts_by_family

    def has_capacity(self, key: QueueKey) -> bool:
        return self.get_wait_reason(key) is None

    def get_wait_reason(self, key: QueueKey) -> WaitStatus | None:
        """Return what the tasks with `key` wait for, or None if one may start."""
        active = self._workspaces.get(key.workspace)
        if active is None or key.workspace not in self._workspaces.tree.workspaces:
            return WaitStatus(WaitReason.WORKSPACE_MISSING)
        if not active.is_enabled:
            return WaitStatus(WaitReason.WORKSPACE_DISABLED)
        if key.job or not active.workspace.config.fallback:
            provider = active.get_provider(key.job)
        else:
            provider = self._holds.choose_agent(active).get_provider("")
        if self._holds.is_held(provider):
            return WaitStatus(WaitReason.HOLD, provider)
        if key.workspace in self._deferred_workspaces:
            return WaitStatus(WaitReason.ALERT)
        if len(self._submitting_task_ids) >= _MAX_CONCURRENT_SUBMITS and active.is_remote:
            return WaitStatus(WaitReason.SUBMIT_TURN)
        if pool := self._worker_pools.get(key.job):
            is_full = self._counts_by_pool[pool.name] >= pool.size
            return WaitStatus(WaitReason.JOB_WORKER) if is_full else None
        limit = active.workspace.config.limits.concurrency
        if active.channel.is_broadcast and active.uses_channel:
            limit = 1  # these agents would receive each other's tasks
        if limit and self._counts_by_key[key] >= limit:
            return WaitStatus(WaitReason.CONCURRENCY)
        return None

    def check_resources(self, active: ActiveWorkspace) -> bool:
        """Return whether the machine can run a hop of `active`, and set `exhausted_resource`."""
        self.exhausted_resource = None
        if not active.is_remote:
            local_count = self._worker_count - len(self._remote_task_ids)
            self.exhausted_resource = self._monitor.find_exhausted_resource(
                local_count, len(self._workspaces)
            )
        return self.exhausted_resource is None

    def forget_exhausted_resource(self) -> None:
        self.exhausted_resource = None

    def update_shortage_alert(self) -> None:
        if self.exhausted_resource == self._reported_resource:
            return
        if self.exhausted_resource:
            message = f"tasks are deferred: {self.exhausted_resource}"
            self._events.raise_alert(AlertKind.SHORTAGE, "", message)
        else:
            self._events.clear_alerts(AlertKind.SHORTAGE)
        self._reported_resource = self.exhausted_resource

    def acquire_slot(self, task: Task, active: ActiveWorkspace | None, *, is_adopted: bool) -> None:
        self._adjust_counts(task, 1)
        if active is None:
            return
        if active.is_remote:
            self._remote_task_ids.add(task.task_id)
            if not is_adopted:
                self._submitting_task_ids.add(task.task_id)
        elif not is_adopted:
            self._monitor.reserve_memory(task.task_id, active.agent.memory_estimate_mb)

    def release_worker(self, task: Task) -> None:
        """Let another hop start, while the agent of the ended `task` finishes its last call."""
        self._exiting_task_ids.add(task.task_id)
        self._adjust_counts(task, -1)
        self._events.capacity_changed.emit()

    def release_slot(self, task: Task, deferral_reason: str | None) -> None:
        """Release the slot. With a `deferral_reason`, the workspace starts no hop for a while."""
        if task.task_id in self._exiting_task_ids:
            self._exiting_task_ids.remove(task.task_id)
        else:
            self._adjust_counts(task, -1)
        self._remote_task_ids.discard(task.task_id)
        if task.job or task.task_id in self._submitting_task_ids:  # these limits span queue keys
            self._submitting_task_ids.discard(task.task_id)
            self._events.capacity_changed.emit()
        self._monitor.release_memory(task.task_id)
        if deferral_reason:
            self._defer_workspace(task.to_ws, deferral_reason)
        elif task.has_ended:
            self._reset_deferrals(task.to_ws)

    def _handle_launch(self, task: Task) -> None:
        if task.task_id in self._submitting_task_ids:
            self._submitting_task_ids.remove(task.task_id)
            self._reset_deferrals(task.to_ws)
            self._events.capacity_changed.emit()

    def _adjust_counts(self, task: Task, delta: int) -> None:
        self._counts_by_key[get_queue_key(task)] += delta
        pool = self._worker_pools.get(task.job)
        if pool:
            self._counts_by_pool[pool.name] += delta
        if pool is None or pool.counts_as_worker:
            self._worker_count += delta
        self._counts_by_family[task.family] += delta
        if self._counts_by_family[task.family] == 0:
            del self._counts_by_family[task.family]

    def _defer_workspace(self, path: str, cause: str) -> None:
        message = f"tasks for {path} are deferred: {cause}"
        self._events.raise_alert(AlertKind.POSTPONED, path, message)
        if path in self._deferred_workspaces:
            return
        self._deferred_workspaces.add(path)
        deferral_count = self._deferral_counts.get(path, 0)
        self._deferral_counts[path] = deferral_count + 1
        delay_s = compute_backoff(
            deferral_count, initial_s=_INITIAL_DEFERRAL_S, max_s=_MAX_DEFERRAL_S, factor=1.5
        )
        gevent.spawn_later(delay_s, self._end_deferral, path)

    def _end_deferral(self, path: str) -> None:
        self._deferred_workspaces.discard(path)
        self._events.capacity_changed.emit()

    def _reset_deferrals(self, path: str) -> None:
        if path in self._deferral_counts and path not in self._deferred_workspaces:
            del self._deferral_counts[path]
            self._events.clear_alerts(AlertKind.POSTPONED, path)


# Joins and budgets

_HOP_RATE_WINDOW_S = 60
_MAX_DEPTH_PER_WINDOW = 60


class _Blocker(NamedTuple):
    """What blocked tasks wait for."""

    reason: WaitReason  # DEPENDENCIES stands for the end of any task
    subject: str = ""  # a task's id, or a paused family's or backlog's


class Admission:
    """Blocks a task for its sender, its dependencies, its question, a pause or a budget."""

    def __init__(
        self,
        store: TaskStore,
        workspaces: WorkspaceRegistry,
        hops: Mapping[str, Hop],
        notifier: Notifier,
        holds: HoldRegistry,
        daily_budget: Budget,
    ) -> None:
        self.budgets = BudgetTracker(store, workspaces, hops, notifier, daily_budget)
        self.task_unblocked = Signal[Task]()
        self._holds = holds
        self._store = store
        self._ledger = store.ledger
        self._events = store.events
        self._workspaces = workspaces
        self._hops = hops
        self._notifier = notifier
        self._blocked_tasks: dict[_Blocker, dict[str, Task]] = {}
        self._blockers: dict[str, _Blocker] = {}  # by the blocked task's id
        self._initial_depths: dict[str, float] = {}  # of each family, in the current window
        self._window_started_at = time.monotonic()
        self._asking_task_ids = {
            question.task_id for question in self._ledger.list_open_questions()
        }
        self._events.hop_finished.connect(self._handle_finished_hop)
        self.budgets.scope_resumed.connect(self._unblock_scope)

    def admit_task(self, task: Task) -> bool:
        """Return whether `task` may start. If not, `task_unblocked` is emitted when it might."""
        if self.is_blocked(task):
            return False
        blocking_task = self.find_blocking_task(task) or next(
            self.iterate_unfinished_dependencies(task), None
        )
        if blocking_task:
            self._block(task, _Blocker(WaitReason.DEPENDENCIES, blocking_task.task_id))
            return False
        if blocker := self._find_person_blocker(task):
            self.budgets.stop_clocks(task.family, time.time())
            self._block(task, blocker)
            self._store.notify_listeners(task)  # `wait` may return now
            return False
        self._check_hop_rate(task)
        return True

    def _find_person_blocker(self, task: Task) -> _Blocker | None:
        if self.has_open_question(task):
            return _Blocker(WaitReason.QUESTION, task.task_id)
        if scope_id := self.budgets.find_paused_scope(task):
            return _Blocker(WaitReason.FAMILY_PAUSED, scope_id)
        if self._uses_model(task) and self.budgets.check_daily_budget():
            return _Blocker(WaitReason.DAILY_BUDGET)
        return None

    def _uses_model(self, task: Task) -> bool:
        if task.job:
            return task.job != STEPS
        active = self._workspaces.get(task.to_ws)
        return active is not None and active.agent.uses_model

    def find_person_wait(self, task: Task) -> WaitStatus | None:
        """Return the question, the pause or the daily budget that the pending `task` waits for."""
        if self.has_open_question(task):
            return WaitStatus(WaitReason.QUESTION, task.task_id)
        for scope_id, scope in self.budgets.get_scopes(task.family).items():
            if scope.pause_kind:
                return WaitStatus(WaitReason.FAMILY_PAUSED, scope_id)
        if self.budgets.daily_limit and self._uses_model(task):
            return WaitStatus(WaitReason.DAILY_BUDGET)
        return None

    def recheck_daily_budget(self) -> None:
        """Unblock the tasks that wait for the daily budget, if it allows."""
        if not (self.budgets.daily_limit and self.budgets.check_daily_budget()):
            self._unblock(_Blocker(WaitReason.DAILY_BUDGET))

    def find_blocking_task(self, task: Task) -> Task | None:
        """Return a sender that blocks its children, or an earlier attempt that is cleaning up."""
        sender_hop = self._hops.get(task.transfer_send_to)
        if sender_hop and sender_hop.blocks_children:
            return sender_hop.task
        if earlier_hop := self._hops.get(task.retry_of):
            return earlier_hop.task
        if sender_hop or not task.transfer_send_to:
            return None
        # A gated sender that is suspended, or that met a hold, has no verdict yet.
        sandbox = self._ledger.get_sandbox(task.transfer_send_to)
        if sandbox is None or sandbox.config.read_only:
            return None
        sender = self._ledger.get_latest_attempt(task.transfer_send_to)
        return sender if sender and (not sender.has_ended or sender.task_id in self._hops) else None

    def iterate_unfinished_dependencies(self, task: Task) -> Iterator[Task]:
        """Yield what a join still waits for, newest first, since that usually ends last."""
        if not task.joins:
            return
        for task_id in reversed(self._ledger.list_dependencies(task.task_id)):
            attempt = self._ledger.get_latest_attempt(task_id)
            if attempt and (not attempt.has_ended or attempt.task_id in self._hops):
                yield attempt

    def is_blocked(self, task: Task) -> bool:
        return task.task_id in self._blockers

    def is_waiting_for_person(self, family_id: str, *, counts_user_pause: bool = True) -> bool:
        """Return whether the family has open tasks, and none of them can run until a person acts.

        The daily budget counts as such a wait, and a hold that expires does not.
        """
        if not self.may_wait_for_person(family_id):
            return False
        if any(hop.task.family == family_id for hop in self._hops.values()):
            return False
        is_waiting = False
        for task in self._ledger.list_open_lineage(self._ledger.resolve_task(family_id)):
            if task.state != PENDING:
                return False
            if self._needs_person(task, counts_user_pause=counts_user_pause):
                is_waiting = True
            elif not self._depends_on_own_family(task):
                return False
        return is_waiting

    def may_wait_for_person(self, family_id: str) -> bool:
        """A cheap necessary condition of `is_waiting_for_person`."""
        return bool(
            self._asking_task_ids
            or self.budgets.daily_limit
            or any(hold.expires_at == math.inf for hold in self._holds.list_active())
            or any(scope.pause_kind for scope in self.budgets.get_scopes(family_id).values())
        )

    def _needs_person(self, task: Task, *, counts_user_pause: bool) -> bool:
        if status := self.find_person_wait(task):
            if counts_user_pause or status.reason is not WaitReason.FAMILY_PAUSED:
                return True
            scope = self._ledger.get_family(status.subject)
            return scope is not None and scope.pause_kind is PauseKind.BUDGET
        active = self._workspaces.get(task.to_ws)
        if active is None:
            return False
        choices = [active] if task.job else list_agent_choices(active)
        return all(self._holds.needs_person(choice.get_provider(task.job)) for choice in choices)

    def _depends_on_own_family(self, task: Task) -> bool:
        if self.find_blocking_task(task):
            return True
        dependencies = self.iterate_unfinished_dependencies(task)
        return any(dependency.family == task.family for dependency in dependencies)

    def forget_task(self, task: Task) -> None:
        """Handle the end of `task`, which may never have started."""
        self._asking_task_ids.discard(task.task_id)
        if blocker := self._blockers.pop(task.task_id, None):
            del self._blocked_tasks[blocker][task.task_id]
            if not self._blocked_tasks[blocker]:
                del self._blocked_tasks[blocker]
        self._unblock(_Blocker(WaitReason.DEPENDENCIES, task.task_id))

    def _handle_finished_hop(self, task: Task) -> None:
        if task.has_ended:
            self._unblock(_Blocker(WaitReason.DEPENDENCIES, task.task_id))

    def _block(self, task: Task, blocker: _Blocker) -> None:
        self._blocked_tasks.setdefault(blocker, {})[task.task_id] = task
        self._blockers[task.task_id] = blocker

    def _unblock(self, blocker: _Blocker) -> None:
        for task in self._blocked_tasks.pop(blocker, {}).values():
            del self._blockers[task.task_id]
            self.task_unblocked.emit(task)

    def _unblock_scope(self, scope_id: str) -> None:
        self._unblock(_Blocker(WaitReason.FAMILY_PAUSED, scope_id))

    # Questions

    def has_open_question(self, task: Task) -> bool:
        return task.task_id in self._asking_task_ids

    def _find_open_question(self, task: Task) -> Question | None:
        questions = self._ledger.list_open_questions(task.family)
        return next((question for question in questions if question.task_id == task.task_id), None)

    def add_question(self, task: Task, text: str, options: Sequence[str]) -> Question:
        """Block `task` until its question is answered. A repeated call returns the open question."""
        if question := self._find_open_question(task):
            return question
        redact = self._store.redactor.redact_text
        question = Question(
            task_id=task.task_id,
            text=redact(text),
            options=[redact(option) for option in options],
            asked_at=time.time(),
        )
        with self._ledger.transaction(synced=True):
            self._ledger.set_record(question.key, task.family, question)
        self._asking_task_ids.add(task.task_id)
        short_id = format_short_id(task.task_id)
        fields = {"task_id": task.task_id, "question": question.text, "options": question.options}
        self._events.emit("question_asked", family=task.family, **fields)
        summary = f"{task.to_ws} asks in {short_id}: {format_single_line(question.text, 300)}"
        self._notifier.notify("question", task.family, summary, **fields)
        return question

    def answer_question(self, task: Task, text: str) -> Question:
        """Unblock `task`. Raise `SwarmError` if it has no open question."""
        question = self._find_open_question(task)
        if question is None:
            raise SwarmError(
                f"task {format_short_id(task.task_id)} has no open question; "
                "`onlyne-swarm list --what questions` shows those that do"
            )
        answer = self._store.redactor.redact_text(text)
        question = replace(question, answer=answer, answered_at=time.time())
        with self._ledger.transaction(synced=True):
            self._ledger.set_record(question.key, task.family, question)
        self._asking_task_ids.discard(task.task_id)
        self._events.emit("question_answered", family=task.family, task_id=task.task_id)
        self._unblock(_Blocker(WaitReason.QUESTION, task.task_id))
        self._events.record_change()
        return question

    def _check_hop_rate(self, task: Task) -> None:
        """Raise an alert, once in each window, for a family whose chain of hops grows quickly."""
        now = time.monotonic()
        if now - self._window_started_at > _HOP_RATE_WINDOW_S:
            self._initial_depths = {}
            self._window_started_at = now
        if task.depth == 0:
            return
        initial_depth = self._initial_depths.setdefault(task.family, task.depth)
        if task.depth - initial_depth >= _MAX_DEPTH_PER_WINDOW:
            self._initial_depths[task.family] = math.inf
            short_id = format_short_id(task.family)
            message = (
                f"{short_id} has a high hop rate through {task.to_ws}; "
                f"to stop it, run `onlyne-swarm cancel {short_id}`"
            )
            self._events.raise_alert(AlertKind.FAST_LOOP, task.family, message)
