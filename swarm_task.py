"""Tasks, their lifecycle, and the other records that the scheduler stores. No I/O.

- A task starts pending and runs at most once. It is requeued only if its agent never received it,
  if the gate restarts its agent, or if its hop is suspended.
- The first outcome is final: there is no transition from one outcome to another.
- Reclaiming a hop's resources sets `reclaimed`. A done task then becomes `closed`; a failed or
  cancelled task keeps its state, as scripts written for the Rust scheduler expect.
"""

import math
import time
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypedDict

from swarm_text import format_duration

if TYPE_CHECKING:
    from swarm_config import SandboxConfig


# Lifecycle

PENDING = "pending"
RUNNING = "running"
DONE = "done"
FAILED = "failed"
CANCELLED = "cancelled"
CLOSED = "closed"

# state -> event -> next state
LIFECYCLE: dict[str, dict[str, str]] = {
    PENDING: {"start": RUNNING, FAILED: FAILED, CANCELLED: CANCELLED},
    RUNNING: {"requeue": PENDING, DONE: DONE, FAILED: FAILED, CANCELLED: CANCELLED},
    DONE: {"reclaim": CLOSED},
    FAILED: {"reclaim": FAILED},
    CANCELLED: {"reclaim": CANCELLED},
    CLOSED: {},
}
OUTCOMES = (DONE, FAILED, CANCELLED)
TERMINAL_STATES = frozenset({*OUTCOMES, CLOSED})

EXITED_UNOBSERVED_REASON = "exited while no scheduler was running, with no exit status recorded"
KILL_FILE_REASON = "a kill file was created"
DEFAULT_CANCEL_REASON = "cancelled"
MAX_HOP_ATTEMPTS = 3
HEAD_CHARS = 200  # of a result, in `Task.out_head`
RESULT_CHARS = 65536  # of a result, in result.json

# The job kinds. `llm` and `steps` are also the built-in agents; `llm` runs an orchestrator.
LLM = "llm"
STEPS = "steps"
ORCHESTRATOR = "orchestrator"
BUILT_IN_AGENTS = (LLM, STEPS)


class InvalidTransitionError(Exception):
    """The code requested a transition that is not in `LIFECYCLE`."""


def get_next_state(state: str, event: str) -> str:
    """Return the state that `event` leads to from `state`, or raise `InvalidTransitionError`."""
    try:
        return LIFECYCLE[state][event]
    except KeyError:
        raise InvalidTransitionError(f"event {event!r} is invalid in state {state!r}") from None


# Failures


class FailureKind(StrEnum):
    """The causes of an unsuccessful outcome that change what happens next."""

    STOPPED = auto()  # by the user's `stop --now` or `toggle`
    TIMED_OUT = auto()
    HANDED_OFF = auto()  # the job reached its context budget; a retry continues it
    WITHDRAWN = auto()  # cancelled by the gate; the outcome of its sender counts instead


class SuspensionKind(StrEnum):
    """Why an agent was stopped before its task ended, so that a later launch continues it."""

    BUDGET = auto()
    QUESTION = auto()
    NOTE = auto()
    HOLD = auto()
    SHUTDOWN = auto()
    CRASH = auto()


class ProviderErrorKind(StrEnum):
    """An error of the agent's model provider, as opposed to a failure of the task."""

    QUOTA = auto()  # hold until the reset
    OUTAGE = auto()  # transient: back off
    AUTH = auto()  # hold until a person has logged in
    BILLING = auto()  # an empty balance or a spend cap: hold until a person has raised it

    @property
    def needs_person(self) -> bool:
        return self in (ProviderErrorKind.AUTH, ProviderErrorKind.BILLING)


# Format 1 has no column for the kind: it is encoded in `reason`. Existing rows contain these
# strings, so they must not be reworded.
_EXACT_REASONS = {
    FailureKind.STOPPED: "stopped",
    FailureKind.WITHDRAWN: "its sender's work did not pass the gate",
}
_REASON_PREFIXES = {
    FailureKind.TIMED_OUT: "it ran past ",
    FailureKind.HANDED_OFF: "unfinished at its context budget; ",
}


def encode_failure_reason(detail: str = "", kind: FailureKind | None = None) -> str:
    """Return the `reason` text that stores `kind`. STOPPED and WITHDRAWN store no `detail`.

    A `detail` with no `kind` is quoted if it would otherwise be decoded as one.
    """
    if kind is None:
        return f'"{detail}"' if decode_failure_kind(detail) else detail
    if kind in _EXACT_REASONS:
        return _EXACT_REASONS[kind]
    return _REASON_PREFIXES[kind] + detail


def decode_failure_kind(reason: str) -> FailureKind | None:
    """Return the kind that `encode_failure_reason` stored in `reason`, or None."""
    if not reason:
        return None
    for kind, exact_reason in _EXACT_REASONS.items():
        if reason == exact_reason:
            return kind
    for kind, prefix in _REASON_PREFIXES.items():
        if reason.startswith(prefix):
            return kind
    return None


class Outcome(NamedTuple):
    """How a task ended. For a long result, `file` has the full text and `result` its beginning."""

    state: str
    reason: str = ""
    result: str = ""
    file: str = ""
    fault: ProviderErrorKind | None = None
    reset_at: float | None = None  # when the provider's rate limit resets, if it reported that

    @property
    def failure_kind(self) -> FailureKind | None:
        return decode_failure_kind(self.reason)


def make_failure(detail: str = "", kind: FailureKind | None = None, *, result: str = "") -> Outcome:
    """Return a failed outcome. For TIMED_OUT, `detail` names the limit: "timeout_s (5 s)"."""
    return Outcome(FAILED, encode_failure_reason(detail, kind), result)


# Tasks


@dataclass(frozen=True, slots=True, kw_only=True)
class TerminalAddress:
    """What a later scheduler needs to adopt a running hop."""

    # Set by the hop.
    kind: str = ""  # the terminal's name
    started_uptime_s: float | None = None  # the reading of the uptime clock at the start
    ready_handle: str | None = None  # the handle with which the agent signalled ready
    is_delivered: bool = False  # the task was delivered, and must not be delivered again

    # Set by the ledger: the Rust scheduler started the hop, so it has no launcher or hop directory.
    is_from_rust: bool = False

    # Set by the terminal.
    handle: str = ""
    process_marker: str = ""
    pid: int | None = None
    tab_id: str = ""
    job_id: str = ""
    node: str = ""
    is_queued: bool = False  # submitted to a cluster, which has not started it yet
    queue_reason: str = ""
    terminal_args: tuple[str, ...] = ()

    def merge_terminal_fields(self, other: TerminalAddress) -> TerminalAddress:
        """Return a copy in which the fields that the terminal sets are those of `other`."""
        return replace(
            other,
            kind=self.kind,
            started_uptime_s=self.started_uptime_s,
            ready_handle=self.ready_handle,
            is_delivered=self.is_delivered,
            is_from_rust=self.is_from_rust,
        )


class Task(NamedTuple):
    """One row of the table `tasks`, without its payload.

    The field names are those of the columns and of the JSON output, except `terminal_address`,
    which is decoded from the column `place`.
    """

    task_id: str
    from_ws: str
    to_ws: str
    family: str
    transfer_send_to: str = ""  # the parent's id
    attempt: int = 1
    state: str = PENDING
    ledger_state: str = ""  # the outcome; unlike `state`, reclaiming does not change it
    out_head: str = ""
    reason: str = ""
    terminal: str = ""  # the terminal session's handle
    agent: str = ""
    terminal_address: TerminalAddress | None = None  # None until the task starts
    reclaimed: int = 0
    retry_of: str = ""
    retried_as: str = ""
    false_starts: int = 0  # the number of launches in which the agent never received the task
    depth: int = 0
    joins: int = 0  # the number of tasks that it depends on
    notice: int = 0  # 1 if it is the `on_failure` notification of another task
    job: str = ""  # the job kind, if the task has a spec
    fault: str = ""  # a `ProviderErrorKind` value, or empty
    denied: str = ""  # the agent's denied tool calls, one on each line
    queued_at: float = 0
    started_at: float | None = None
    ended_at: float | None = None
    ended_seq: int | None = None
    tokens: int | None = None
    cost_usd: float | None = None
    cost_estimated: int = 0  # 1 if part of `cost_usd` comes from a price table
    cost_partial: int = 0  # 1 if `cost_usd` omits the calls of a model with no price

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_STATES

    @property
    def spend(self) -> Spend:
        return Spend.from_hop(
            self.tokens, self.cost_usd, bool(self.cost_estimated), bool(self.cost_partial)
        )

    @property
    def failure_kind(self) -> FailureKind | None:
        return decode_failure_kind(self.reason)

    @property
    def is_superseded(self) -> bool:
        """Whether the outcome of another task, its retry or its sender, counts instead."""
        if self.retried_as:
            return True
        return self.state == CANCELLED and self.failure_kind is FailureKind.WITHDRAWN

    @property
    def is_queued(self) -> bool:
        """Whether the task was submitted to a cluster that has not started it yet."""
        address = self.terminal_address
        return self.state == RUNNING and address is not None and address.is_queued


# Queues


class QueueKey(NamedTuple):
    """Identifies the pending tasks to which the same capacity limits apply."""

    workspace: str
    job: str


class WorkerPool(NamedTuple):
    """A limit of `size` running hops, shared by the job kinds that map to the pool."""

    name: str
    size: int
    counts_as_worker: bool  # whether its hops also count toward `[swarm] workers`


class WaitReason(StrEnum):
    """What a pending task is waiting for."""

    SENDER = auto()
    DEPENDENCIES = auto()
    FAMILY_PAUSED = auto()
    SWARM_PAUSED = auto()
    STOPPING = auto()
    WORKSPACE_MISSING = auto()
    WORKSPACE_DISABLED = auto()
    HOLD = auto()
    QUESTION = auto()
    DAILY_BUDGET = auto()
    ALERT = auto()
    SUBMIT_TURN = auto()
    JOB_WORKER = auto()
    CONCURRENCY = auto()
    WORKER = auto()
    NO_SCHEDULER = auto()


class WaitStatus(NamedTuple):
    reason: WaitReason
    subject: str = ""  # the task, family or provider that `reason` refers to


# Budgets

type Budget = dict[str, float]

BUDGET_FLAGS = {
    "hops": "--max-hops",
    "tokens": "--max-tokens",
    "cost_usd": "--max-cost",
    "time_s": "--max-time",
}


class Spend(NamedTuple):
    """The model usage of one or more hops."""

    tokens: int = 0
    cost_usd: float | None = None  # the sum over the hops that reported a cost
    unpriced: int = 0  # the number of hops that have no cost for some or all of their tokens
    cost_estimated: bool = False  # part of `cost_usd` comes from a price table

    @classmethod
    def from_hop(
        cls,
        tokens: int | None,
        cost_usd: float | None,
        cost_estimated: bool = False,
        cost_partial: bool = False,
    ) -> Spend:
        is_unpriced = bool(tokens) and (cost_usd is None or cost_partial)
        return cls(tokens or 0, cost_usd, int(is_unpriced), cost_estimated)

    def add(self, other: Spend) -> Spend:
        costs = [spend.cost_usd for spend in (self, other) if spend.cost_usd is not None]
        return Spend(
            self.tokens + other.tokens,
            sum(costs) if costs else None,
            self.unpriced + other.unpriced,
            self.cost_estimated or other.cost_estimated,
        )

    @property
    def cost_text(self) -> str:
        """The formatted cost. An unknown cost is never shown as zero."""
        if self.cost_usd is None:
            return "unknown"
        prefix = "~" if self.cost_estimated else ""
        known_cost = f"{prefix}${self.cost_usd:,.2f}" if self.cost_usd >= 0.01 else "<$0.01"
        return f"{known_cost} + unknown" if self.unpriced else known_cost

    @property
    def text(self) -> str:
        """The formatted token count and cost; empty if no tokens were used."""
        return f"{self.tokens:,} tokens, cost {self.cost_text}" if self.tokens else ""


class ReachedLimit(NamedTuple):
    """The budget limit that stops a family from starting more hops."""

    name: str  # a key of `BUDGET_FLAGS`
    used: float | None  # None if the usage cannot be measured, because a hop reported no cost
    limit: float
    is_daily: bool = False

    def describe(self) -> str:
        """Return the cause and the fix, for `Family.pause_detail`."""
        if self.used is None and self.is_daily:
            return (
                "a hop reported no cost, so daily_budget.cost_usd cannot be enforced; "
                "add daily_budget.tokens and restart the scheduler"
            )
        if self.used is None:
            return "a hop reported no cost, so --max-cost cannot be enforced; add --max-tokens"
        used = format_amount(self.name, self.used)
        limit = format_amount(self.name, self.limit)
        if self.is_daily:
            return (
                f"the swarm has used {used} of {limit} (daily_budget.{self.name}) in 24 hours; "
                "work continues as that window moves, or raise it and restart the scheduler"
            )
        flag = BUDGET_FLAGS[self.name]
        return f"the family has used {used} of {limit} ({self.name}); raise it with {flag}"


def format_amount(limit_name: str, value: float) -> str:
    """Return `value` in the unit of the budget key `limit_name`."""
    match limit_name:
        case "cost_usd":
            return f"${value:,.2f}"
        case "time_s":
            return format_duration(value)
        case _:
            return f"{value:,.0f}"


def find_reached_limit(
    budget: Budget, hop_count: int, spend: Spend, elapsed_s: float
) -> ReachedLimit | None:
    """Return the first limit in `budget` that the usage has reached, or None."""
    usage = {
        "hops": hop_count,
        "tokens": spend.tokens,
        "cost_usd": spend.cost_usd or 0,
        "time_s": elapsed_s,
    }
    for name, limit in budget.items():
        if usage[name] >= limit:
            return ReachedLimit(name, usage[name], limit)
    if spend.unpriced and "cost_usd" in budget and "tokens" not in budget:
        return ReachedLimit("cost_usd", None, budget["cost_usd"])
    return None


class PauseKind(StrEnum):
    USER = auto()
    BUDGET = auto()


# Format 1 encodes the kind in the column `paused`, so these must not be reworded either.
_USER_PAUSE_REASON = "paused by you"
_BUDGET_PAUSE_PREFIX = "budget: "


class Family(NamedTuple):
    """The budget and pause state of a family."""

    budget: Budget
    hop_count: int
    started_at: float
    pause_kind: PauseKind | None = None  # None unless the family is paused
    pause_detail: str = ""  # for BUDGET, the result of `ReachedLimit.describe`

    @property
    def pause_reason(self) -> str:
        """The text that is stored and shown for the pause; empty if the family is not paused."""
        match self.pause_kind:
            case PauseKind.USER:
                return _USER_PAUSE_REASON
            case PauseKind.BUDGET:
                return _BUDGET_PAUSE_PREFIX + self.pause_detail
            case None:
                return ""


def decode_pause_reason(reason: str) -> tuple[PauseKind | None, str]:
    """Return the `pause_kind` and `pause_detail` that `Family.pause_reason` encoded."""
    if reason.startswith(_BUDGET_PAUSE_PREFIX):
        return PauseKind.BUDGET, reason.removeprefix(_BUDGET_PAUSE_PREFIX)
    return (PauseKind.USER if reason else None), ""


# Holds and alerts


class HoldJson(TypedDict):
    agent: str
    kind: str
    reason: str
    until: float | None


@dataclass(frozen=True, slots=True)
class Hold:
    """Blocks the pending tasks that use `provider`, after it reported an error."""

    provider: str
    kind: ProviderErrorKind
    reason: str
    expires_at: float  # `math.inf` if it lasts until `resume`

    def is_active(self, now: float) -> bool:
        return self.expires_at > now

    def serialize(self) -> HoldJson:
        """Return the form that is stored, and that `status` and events contain."""
        return {
            "agent": self.provider,
            "kind": self.kind.value,
            "reason": self.reason,
            "until": None if self.expires_at == math.inf else self.expires_at,
        }


class AlertKind(StrEnum):
    """The values are part of the JSON output."""

    BACKLOG = "backlog"
    BAD_HEADER = "bad_header"
    BLACKBOARD = "blackboard"
    BUDGET = "budget"
    CONFIG = "config"
    DAEMON = "daemon"
    DAEMON_DOWN = "daemon_down"
    DANGLING_LINK = "dangling-link"
    FAST_LOOP = "fast_loop"
    GATE = "gate"
    HOLD = "hold"
    HOP_DIRECTORY = "hop_folder"
    IDENTITY = "identity"
    ISOLATION = "isolation"
    JOB_FILES = "job_files"
    JOBS = "jobs"
    MERGE = "merge"
    NO_WORKSPACE = "no_workspace"
    NOTIFY = "notify"
    OVERLONG = "overlong"
    ORPHAN_INSTANCE = "orphan-instance"
    POSTPONED = "postponed"
    READY_TIMEOUT = "ready_timeout"
    RELAY = "relay"
    REPAIRED = "repaired"
    SANDBOX = "sandbox"
    SHORTAGE = "shortage"
    SLURM = "slurm"
    SPOOL = "spool"
    STORAGE = "storage"
    STORAGE_RESOLVED = "storage_was"
    TEMPLATE = "template"


class AlertJson(TypedDict):
    kind: str
    subject: str
    message: str
    at: float
    count: int


@dataclass(frozen=True, slots=True)
class Alert:
    """A problem that `status` reports. `kind` and `subject` identify it."""

    kind: AlertKind
    subject: str
    message: str
    raised_at: float  # the time of the latest occurrence
    count: int

    def serialize(self) -> AlertJson:
        """Return the form that is stored, and that `status` contains."""
        return {
            "kind": self.kind.value,
            "subject": self.subject,
            "message": self.message,
            "at": self.raised_at,
            "count": self.count,
        }


# Records of features


@dataclass(frozen=True, kw_only=True)
class StoredRecord:
    """A row of the table `records`. Its fields are plain JSON values; a new one needs a default."""

    kind: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class AgentSession(StoredRecord):
    """A preset's conversation, which a later start can resume. The key is the task's id."""

    kind = "session"

    agent: str
    session_id: str  # ours at first; replaced if the agent's stream reports another
    directory: str  # private to this session, for an agent that can be told where to store it
    state_directory: str  # where the agent keeps its own files, such as `$CODEX_HOME`
    working_directory: str
    started_at: float  # of the current launch
    is_resumed: bool = False  # the current launch continues an earlier one
    # `OutputSummary.session_totals` at the end of the previous launch.
    earlier_totals: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Question(StoredRecord):
    """What an agent asked a person. The key is `key`."""

    kind = "question"

    task_id: str
    text: str
    options: list[str]
    asked_at: float
    answer: str | None = None
    answered_at: float | None = None

    @property
    def key(self) -> str:
        return f"{self.task_id}:{self.asked_at}"


@dataclass(frozen=True, kw_only=True)
class LimitRecord(StoredRecord):
    """A budget limit that a family reached. `used` includes what its stopped hops spent."""

    kind = "limit"

    name: str  # a key of `BUDGET_FLAGS`
    used: float
    limit: float
    reached_at: float
    is_daily: bool = False  # the limit is `[swarm] daily_budget`


@dataclass(frozen=True, kw_only=True)
class HopHistory(StoredRecord):
    """What happened to a task between its launches. The key is the task's id."""

    kind = "history"

    resume_count: int = 0  # the launches that continued the agent's session
    resume_failure: str = ""  # why the agent had to start from scratch
    fallback_from: str = ""  # the held provider that another agent replaced
    is_isolated: bool | None = None  # None unless `sandbox.isolate` is set


@dataclass(frozen=True, kw_only=True)
class BacklogMember(StoredRecord):
    """Makes a family share a backlog's budget and pause. The key is the family's id.

    Store it with the backlog's id as its `family`.
    """

    kind = "member"

    family: str
    backlog_id: str


# Blackboard entries


@dataclass(frozen=True, kw_only=True)
class BoardEntry:
    """One event in the blackboard's append-only log."""

    kind: ClassVar[str]  # the value of the column `kind`

    author: str  # a task id, or "user"
    created_at: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class GoalEntry(BoardEntry):
    kind = "goal"

    goal: str
    text: str
    verify: list[str]  # the argv of the goal's check
    after: list[str]  # the goals that must be met first


@dataclass(frozen=True, kw_only=True)
class StakeEntry(BoardEntry):
    kind = "stake"

    goal: str
    text: str  # the hypothesis
    ttl_s: float
    workspace: str


@dataclass(frozen=True, kw_only=True)
class ReleaseEntry(BoardEntry):
    kind = "release"

    goal: str


@dataclass(frozen=True, kw_only=True)
class ArgumentEntry(BoardEntry):
    """The base class of a proposal and a challenge."""

    goal: str
    text: str


class ProposalEntry(ArgumentEntry):
    kind = "propose"


class ChallengeEntry(ArgumentEntry):
    kind = "challenge"


@dataclass(frozen=True, kw_only=True)
class VerifiedEntry(BoardEntry):
    kind = "verified"

    goals: list[str]
    text: str  # the approach
    patch: str


@dataclass(frozen=True, kw_only=True)
class GraveyardEntry(BoardEntry):
    kind = "buried"

    goals: list[str]
    text: str  # the approach
    summary: str
    evidence: str


@dataclass(frozen=True, kw_only=True)
class LockEntry(BoardEntry):
    kind = "lock"

    text: str  # the reason; empty to unlock the board


@dataclass(frozen=True, kw_only=True)
class MessageEntry(BoardEntry):
    kind = "message"

    to: str  # a task id, a workspace or a #channel
    text: str


@dataclass(frozen=True, kw_only=True)
class ReadReceiptEntry(BoardEntry):
    kind = "read"

    to: str  # the reader's workspace
    last_seq: int
    messages: list[MessageEntry]  # so that a retried request returns the same messages


# Sandboxes and the gate

MAX_GATE_ATTEMPTS = 3
FIRST_PORT = 3100  # a sandbox adds its port index to both
FIRST_TEST_PORT = 3200


class VerificationStatus(StrEnum):
    """Ordered from the worst status to the best."""

    FAILED = "failed"
    TESTS_CHANGED = "tests_changed"
    UNVERIFIED = "unverified"
    NO_NEW_FAILURES = "no_new_failures"
    PASSED = "passed"


class VerificationSummary(TypedDict):
    status: VerificationStatus
    reason: str
    tests_run: int | None
    tests_skipped: int | None
    failing_tests: list[str]
    flaky_tests: list[str]


@dataclass(frozen=True)
class Verification:
    """The result of running `commands` on exactly `tree`."""

    status: VerificationStatus
    reason: str
    tests_run: int | None = None
    tests_skipped: int | None = None
    failing_tests: list[str] = field(default_factory=list)
    flaky_tests: list[str] = field(default_factory=list)
    has_new_flaky_tests: bool = False
    tree: str | None = None
    base_commit: str | None = None  # whose tests `tree` was compared with
    commands: list[list[str]] = field(default_factory=list)
    log_paths: list[str] = field(default_factory=list)
    needs_install: bool = False  # the checkout lacks dependencies that `tree` declares
    baseline_failure: str | None = None  # describes the commands that fail on the base commit

    @property
    def allows_automatic_merge(self) -> bool:
        accepted = (VerificationStatus.PASSED, VerificationStatus.NO_NEW_FAILURES)
        return self.status in accepted and not self.has_new_flaky_tests

    def summarize(self) -> VerificationSummary:
        """Return the public `verification` object."""
        return {
            "status": self.status,
            "reason": self.reason,
            "tests_run": self.tests_run,
            "tests_skipped": self.tests_skipped,
            "failing_tests": self.failing_tests,
            "flaky_tests": self.flaky_tests,
        }


class GatePhase(StrEnum):
    WORKING = "working"  # no submission is pending; a rejection returns here
    VERIFYING = "verifying"
    INTEGRATING = "integrating"  # the family's ref may already contain `candidate_commit`
    ACCEPTED = "accepted"


@dataclass(frozen=True)
class SandboxState:
    """What a later scheduler needs to continue a sandboxed hop, and what `report` shows."""

    config: SandboxConfig
    # The sandbox
    directory: str | None = None  # None for release 0.8.0, which derived it from the task id
    path: str = ""  # the agent's working directory
    is_open: bool = False  # the sandbox may hold work that is not saved
    is_suspended: bool = False  # it stays open while the task, or its retry, is pending
    port_index: int = 0
    base_commit: str = ""  # the sandbox's HEAD
    linked_paths: list[str] = field(default_factory=list)
    generated_files: dict[str, int] = field(default_factory=dict)  # by `setup`; mtime_ns by path
    test_commands: list[list[str]] = field(default_factory=list)
    install_failure: str | None = None
    # The gate
    phase: GatePhase = GatePhase.WORKING
    result: str = ""
    result_file: str = ""
    waiting_requests: list[str] = field(default_factory=list)
    answered_requests: list[str] = field(default_factory=list)
    feedback: str | None = None
    failure_count: int = 0
    conflict_count: int = 0
    conflicted_paths: list[str] = field(default_factory=list)
    markerless_paths: list[str] = field(default_factory=list)
    # While the files are rebased: the integrated commit, and the trees before and after the merge
    pending_rebase: list[str] = field(default_factory=list)
    goals: list[str] = field(default_factory=list)
    goal_commands: list[list[str]] = field(default_factory=list)
    verification: Verification | None = None
    # Restarts of the agent
    is_exit_rejected: bool = False  # the work of an agent that has exited; a restart is due
    was_restarted: bool = False
    is_feedback_pending: bool = False  # no launch of the agent has received `feedback`
    cancelled_send_count: int = 0
    earlier_spend: list[Any] = field(default_factory=list)  # stored by earlier releases only
    # The work
    saved_commit: str | None = None  # its parent is the commit that the agent worked from
    has_saved_changes: bool = True  # `saved_commit` differs from its parent
    candidate_commit: str | None = None
    accepted_commit: str | None = None  # None if accepted work changes nothing
    is_integrated: bool = False
    needs_checkout_merge: bool = False
    diffstat: str = ""
    edited_tests: list[str] = field(default_factory=list)
    unsubmitted_paths: list[str] = field(default_factory=list)  # saved, but never gated
    ignored_paths: list[str] = field(default_factory=list)
    saved_files_directory: str | None = None  # holds `ignored_paths`
    extra_refs: list[str] = field(default_factory=list)  # the agent's stashes and other branches

    @property
    def is_submitted(self) -> bool:
        return self.phase in (GatePhase.VERIFYING, GatePhase.INTEGRATING)


@dataclass(frozen=True)
class FamilyOrigin:
    """Where a family's work starts: at `commit`, or at the work of `family` or of `backlog`.

    A backlog has an origin and a ref too, under its own id.
    """

    branch: str | None = None  # the user's branch at the submit
    commit: str | None = None
    family: str | None = None
    backlog: str | None = None  # the family is an item of this backlog
    issue_number: int | None = None  # the request is the text of this issue, and not the user's
    base_name: str | None = None  # the git revision given as `--base`
    # Set by `retry` when the base has moved. While the family's ref is at `replaced_tip`, new
    # work starts from `updated_tip`, which combines that ref with the new base.
    first_base: str | None = None
    replaced_tip: str | None = None
    updated_tip: str | None = None
    # The family's work as one commit, if `updated_tip` lacks it. An agent must combine the two.
    uncombined_work: str | None = None


@dataclass(frozen=True, kw_only=True)
class PoolRecord(StoredRecord):
    """A pool that a swarm has used. The key is its directory, which changes if the root moves."""

    kind = "pool"

    swarm_id: str


@dataclass(frozen=True, kw_only=True)
class JoinedWork(StoredRecord):
    """A commit on a backlog's ref, which has the work of one item. The key is the commit.

    It is stored before the ref moves, so only the ref says whether the work has joined.
    """

    kind = "joined"

    family: str
    family_tip: str  # the commit of the family's ref
    task_ids: list[str]  # the hops that wrote the work
