import math
from itertools import product

import pytest

from swarm_task import (
    LIFECYCLE,
    FailureKind,
    Hold,
    InvalidTransitionError,
    ProviderErrorKind,
    ReachedLimit,
    Spend,
    Task,
    TerminalAddress,
    decode_failure_kind,
    encode_failure_reason,
    find_reached_limit,
    get_next_state,
    make_failure,
)

VALID_TRANSITIONS = {
    ("pending", "start"): "running",
    ("pending", "failed"): "failed",
    ("pending", "cancelled"): "cancelled",
    ("running", "requeue"): "pending",
    ("running", "done"): "done",
    ("running", "failed"): "failed",
    ("running", "cancelled"): "cancelled",
    ("done", "reclaim"): "closed",
    ("failed", "reclaim"): "failed",
    ("cancelled", "reclaim"): "cancelled",
}
EVENTS = sorted({event for _, event in VALID_TRANSITIONS})
INVALID_TRANSITIONS = [pair for pair in product(LIFECYCLE, EVENTS) if pair not in VALID_TRANSITIONS]


def build_task(**fields):
    return Task(task_id="t", from_ws=".", to_ws="a", family="t", **fields)


@pytest.mark.parametrize(("state", "event"), VALID_TRANSITIONS)
def test_valid_transition_returns_next_state(state, event):
    assert get_next_state(state, event) == VALID_TRANSITIONS[state, event]


@pytest.mark.parametrize(("state", "event"), INVALID_TRANSITIONS)
def test_invalid_transition_raises(state, event):
    with pytest.raises(InvalidTransitionError):
        get_next_state(state, event)


@pytest.mark.parametrize("kind", [*FailureKind, None])
def test_failure_kind_round_trips_through_reason(kind):
    outcome = make_failure("detail", kind)
    assert outcome.failure_kind is kind
    assert build_task(reason=outcome.reason).failure_kind is kind


@pytest.mark.parametrize(
    ("stored_reason", "expected_kind"),
    [
        ("stopped", FailureKind.STOPPED),
        ("it ran past limits.timeout_s (5 s)", FailureKind.TIMED_OUT),
        (
            "unfinished at its context budget; `onlyne-swarm retry 1a2b3c4d` continues it",
            FailureKind.HANDED_OFF,
        ),
        ("its sender's work did not pass the gate", FailureKind.WITHDRAWN),
        ("stopped by the agent", None),
        ("", None),
    ],
)
def test_format_1_reason_decodes_to_failure_kind(stored_reason, expected_kind):
    assert decode_failure_kind(stored_reason) is expected_kind


def test_task_is_superseded_only_if_retried_or_withdrawn():
    withdrawn_reason = encode_failure_reason(kind=FailureKind.WITHDRAWN)
    assert build_task(state="failed", retried_as="u").is_superseded
    assert build_task(state="cancelled", reason=withdrawn_reason).is_superseded
    assert not build_task(state="failed", reason=withdrawn_reason).is_superseded
    assert not build_task(state="cancelled", reason="cancelled").is_superseded


def test_task_is_queued_only_while_running():
    address = TerminalAddress(is_queued=True)
    assert build_task(state="running", terminal_address=address).is_queued
    assert not build_task(state="cancelled", terminal_address=address).is_queued
    assert not build_task(state="pending").is_queued


def test_merge_terminal_fields_preserves_hop_fields():
    hop_fields = {"kind": "slurm", "started_uptime_s": 2, "ready_handle": "r", "is_delivered": True}
    stored = TerminalAddress(**hop_fields, is_queued=True)
    merged = stored.merge_terminal_fields(TerminalAddress(job_id="7", node="n1"))
    assert merged == TerminalAddress(**hop_fields, job_id="7", node="n1")


@pytest.mark.parametrize(
    ("budget", "spend", "expected_limit"),
    [
        ({}, Spend(100, 1.0), None),
        ({"hops": 4, "tokens": 101, "time_s": 61}, Spend(100), None),
        ({"hops": 3}, Spend(), ReachedLimit("hops", 3, 3)),
        ({"tokens": 50}, Spend(100), ReachedLimit("tokens", 100, 50)),
        ({"cost_usd": 1}, Spend(100, 1.5), ReachedLimit("cost_usd", 1.5, 1)),
        ({"time_s": 60}, Spend(), ReachedLimit("time_s", 60, 60)),
        ({"cost_usd": 1}, Spend(100, unpriced=1), ReachedLimit("cost_usd", None, 1)),
        ({"cost_usd": 1, "tokens": 200}, Spend(100, unpriced=1), None),
    ],
)
def test_find_reached_limit_returns_limit_and_usage(budget, spend, expected_limit):
    assert find_reached_limit(budget, hop_count=3, spend=spend, elapsed_s=60) == expected_limit


def test_spend_without_cost_is_counted_as_unpriced():
    unpriced = Spend.from_hop(10, None)
    assert unpriced.add(unpriced) == Spend(20, None, 2)
    assert unpriced.add(Spend.from_hop(5, 0.5)) == Spend(15, 0.5, 1)
    assert Spend.from_hop(None, None) == Spend()


def test_indefinite_hold_stays_active():
    assert Hold("claude", ProviderErrorKind.AUTH, "", math.inf).is_active(now=1e18)
    assert not Hold("claude", ProviderErrorKind.QUOTA, "", 10).is_active(now=10)
