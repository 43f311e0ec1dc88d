"""`swarm.db`: its schema, its migrations, the encoding of its JSON columns, and every query.

Format 0 is the Rust scheduler's single table. All greenlets share one connection, so no code may
yield inside a transaction. A failed query raises `StorageError`.
"""

import json
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypedDict, Unpack
lazy from urllib.parse import quote

lazy import psutil
lazy from gevent.lock import Semaphore
lazy from gevent.threadpool import ThreadPool

from swarm_errors import StorageError, SwarmError, convert_storage_errors
from swarm_paths import (
    FileId,
    Root,
    get_file_id,
    is_networked,
    move_aside,
    reject_other_host,
    remove_file,
)
from swarm_task import (
    CANCELLED,
    CLOSED,
    DONE,
    FAILED,
    PENDING,
    RUNNING,
    AgentSession,
    Alert,
    AlertKind,
    BoardEntry,
    ChallengeEntry,
    FailureKind,
    Family,
    FamilyOrigin,
    GatePhase,
    GoalEntry,
    GraveyardEntry,
    Hold,
    LockEntry,
    MessageEntry,
    ProposalEntry,
    ProviderErrorKind,
    Question,
    ReadReceiptEntry,
    ReleaseEntry,
    SandboxState,
    Spend,
    StakeEntry,
    StoredRecord,
    Task,
    TerminalAddress,
    Verification,
    VerificationStatus,
    VerifiedEntry,
    decode_pause_reason,
    encode_failure_reason,
)
from swarm_text import replace_surrogates
lazy from swarm_config import JobSpec, SandboxConfig
lazy from swarm_runner import sync_file

# Schema

FORMAT_VERSION = 2

_VERSION_0 = """
CREATE TABLE IF NOT EXISTS tasks (
    task_id TEXT PRIMARY KEY,
    from_ws TEXT NOT NULL,
    to_ws TEXT NOT NULL,
    transfer_send_to TEXT NOT NULL DEFAULT '',
    attempt INTEGER NOT NULL DEFAULT 1,
    state TEXT NOT NULL DEFAULT 'pending',
    terminal TEXT NOT NULL DEFAULT '',
    payload TEXT NOT NULL DEFAULT '',
    out_head TEXT NOT NULL DEFAULT '',
    reason TEXT NOT NULL DEFAULT '',
    ledger_state TEXT NOT NULL DEFAULT '',
    created_at INTEGER NOT NULL DEFAULT (strftime('%s', 'now'))
);
"""

_VERSION_1 = """
ALTER TABLE tasks ADD family TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD agent TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD place TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD reclaimed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD retry_of TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD retried_as TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD false_starts INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD depth INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD joins INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD notice INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD job TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD fault TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD denied TEXT NOT NULL DEFAULT '';
ALTER TABLE tasks ADD queued_at REAL NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD started_at REAL;
ALTER TABLE tasks ADD ended_at REAL;
ALTER TABLE tasks ADD ended_seq INTEGER;  -- its line in ledger.jsonl; below 0 if Rust wrote it
ALTER TABLE tasks ADD tokens INTEGER;
ALTER TABLE tasks ADD cost_usd REAL;

CREATE INDEX swarm_by_family ON tasks (family);
CREATE INDEX swarm_by_parent ON tasks (transfer_send_to);
CREATE INDEX swarm_by_workspace ON tasks (to_ws);
CREATE INDEX swarm_open ON tasks (family) WHERE reclaimed = 0;
CREATE INDEX swarm_not_done ON tasks (state) WHERE state IN ('failed', 'cancelled');
CREATE INDEX swarm_by_end ON tasks (ended_seq) WHERE ended_seq IS NOT NULL;

-- Payloads too long for `tasks.payload`, which then holds only their beginning.
CREATE TABLE payloads (task_id TEXT PRIMARY KEY, body BLOB NOT NULL);

-- Rows of `tasks` that a cancel has blocked from creating tasks. Marking the rows themselves
-- would rewrite every payload of the family.
CREATE TABLE barred (task_row INTEGER PRIMARY KEY);

-- The dependencies of each join.
CREATE TABLE awaits (task_id TEXT NOT NULL, awaited TEXT NOT NULL);
CREATE INDEX swarm_awaits ON awaits (task_id);
CREATE INDEX swarm_awaited ON awaits (awaited);

-- Only families that have a budget, or were ever paused.
CREATE TABLE families (
    family TEXT PRIMARY KEY,
    budget TEXT NOT NULL,
    paused TEXT NOT NULL,
    hops INTEGER NOT NULL,
    began_at REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX swarm_paused ON families (family) WHERE paused != '';

-- By workspace and by family. A task's spend is set when its agent has exited.
CREATE TABLE spend (
    scope TEXT, name TEXT, tokens INTEGER NOT NULL, cost_usd REAL, unpriced INTEGER NOT NULL,
    PRIMARY KEY (scope, name)
) WITHOUT ROWID;
CREATE TRIGGER swarm_spent AFTER UPDATE OF tokens ON tasks BEGIN
    INSERT INTO spend
    SELECT scope, name, new.tokens - coalesce(old.tokens, 0), new.cost_usd - coalesce(old.cost_usd, 0),
        new.cost_usd IS NULL AND old.tokens IS NULL
    FROM (SELECT 'workspace' AS scope, new.to_ws AS name UNION ALL SELECT 'family', new.family) WHERE 1
    ON CONFLICT (scope, name) DO UPDATE SET
        tokens = tokens + excluded.tokens,
        cost_usd = coalesce(cost_usd + excluded.cost_usd, cost_usd, excluded.cost_usd),
        unpriced = unpriced + excluded.unpriced;
END;

-- `folder` is the job directory, if the job was submitted through the file protocol.
CREATE TABLE jobs (task_id TEXT PRIMARY KEY, spec TEXT NOT NULL, folder BLOB NOT NULL);

CREATE TABLE sandboxes (task_id TEXT PRIMARY KEY, family TEXT NOT NULL, facts TEXT NOT NULL);
CREATE INDEX swarm_sandboxes ON sandboxes (family);

-- The blackboard, as an append-only log.
CREATE TABLE board (
    seq INTEGER PRIMARY KEY, kind TEXT NOT NULL, addressee TEXT NOT NULL, entry TEXT NOT NULL,
    request_id TEXT UNIQUE
);
CREATE INDEX swarm_board ON board (kind, addressee);

-- Messages that started no task.
CREATE TABLE history (
    workspace TEXT NOT NULL, direction TEXT NOT NULL, body BLOB NOT NULL, at REAL NOT NULL
);
CREATE INDEX swarm_history ON history (workspace);

CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- Counts of reclaimed tasks, which never change again, so that `status` counts only open tasks.
CREATE TABLE totals (state TEXT PRIMARY KEY, tasks INTEGER NOT NULL) WITHOUT ROWID;
CREATE TRIGGER swarm_reclaimed AFTER UPDATE OF reclaimed ON tasks
WHEN new.reclaimed AND NOT old.reclaimed BEGIN
    INSERT INTO totals VALUES (new.state, 1) ON CONFLICT (state) DO UPDATE SET tasks = tasks + 1;
END;
"""

_VERSION_2 = """
ALTER TABLE tasks ADD cost_estimated INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD cost_partial INTEGER NOT NULL DEFAULT 0;
-- The number of tasks whose cost is an estimate.
ALTER TABLE spend ADD cost_estimated INTEGER NOT NULL DEFAULT 0;

-- The spend of all families in each minute since the epoch, for `daily_budget`.
CREATE TABLE spend_by_minute (
    minute INTEGER PRIMARY KEY, tokens INTEGER NOT NULL, cost_usd REAL NOT NULL,
    unpriced_tokens INTEGER NOT NULL DEFAULT 0
);
INSERT INTO spend_by_minute (minute, tokens, cost_usd)
SELECT CAST(ended_at / 60 AS INTEGER), sum(tokens), total(cost_usd) FROM tasks
WHERE tokens IS NOT NULL AND ended_at > strftime('%s', 'now') - 86400 GROUP BY 1;

-- A task's spend now changes while it runs.
DROP TRIGGER swarm_spent;
CREATE TRIGGER swarm_spent AFTER UPDATE OF tokens ON tasks BEGIN
    INSERT INTO spend
    SELECT scope, name, new.tokens - coalesce(old.tokens, 0),
        coalesce(new.cost_usd - coalesce(old.cost_usd, 0), -old.cost_usd),
        (new.cost_usd IS NULL OR new.cost_partial)
            - ((old.cost_usd IS NULL OR old.cost_partial) AND old.tokens IS NOT NULL),
        new.cost_estimated - old.cost_estimated
    FROM (SELECT 'workspace' AS scope, new.to_ws AS name UNION ALL SELECT 'family', new.family) WHERE 1
    ON CONFLICT (scope, name) DO UPDATE SET
        tokens = tokens + excluded.tokens,
        cost_usd = coalesce(cost_usd + excluded.cost_usd, cost_usd, excluded.cost_usd),
        unpriced = unpriced + excluded.unpriced,
        cost_estimated = cost_estimated + excluded.cost_estimated;
    INSERT INTO spend_by_minute VALUES (
        strftime('%s', 'now') / 60, new.tokens - coalesce(old.tokens, 0),
        coalesce(new.cost_usd, 0) - coalesce(old.cost_usd, 0),
        new.tokens * (new.cost_usd IS NULL OR new.cost_partial)
            - coalesce(old.tokens, 0) * (old.cost_usd IS NULL OR old.cost_partial)
    ) ON CONFLICT (minute) DO UPDATE SET
        tokens = tokens + excluded.tokens, cost_usd = cost_usd + excluded.cost_usd,
        unpriced_tokens = unpriced_tokens + excluded.unpriced_tokens;
END;

-- Each `StoredRecord`, as JSON.
CREATE TABLE records (
    kind TEXT NOT NULL, key TEXT NOT NULL, family TEXT NOT NULL, body TEXT NOT NULL,
    UNIQUE (kind, key)
);
CREATE INDEX swarm_records ON records (kind, family);

-- For a retry or a peer, the task that stores its payload.
CREATE TABLE shared_payloads (task_id TEXT PRIMARY KEY, source_id TEXT NOT NULL) WITHOUT ROWID;

-- The redacted beginning of each payload that has a secret there.
CREATE TABLE display_payloads (task_id TEXT PRIMARY KEY, body BLOB NOT NULL);

CREATE INDEX swarm_job_directories ON jobs (folder, task_id) WHERE folder != x'';

-- These keep the cost of `inbox` independent of the number of messages that were read.
CREATE INDEX swarm_receipts ON board (addressee, json_extract(entry, '$.up_to'))
WHERE kind = 'read';
CREATE INDEX swarm_receipts_by_reader ON board (addressee, json_extract(entry, '$.by'))
WHERE kind = 'read';
CREATE INDEX swarm_broadcasts ON board (seq) WHERE kind = 'message' AND addressee GLOB '#*';
"""

# The script at index n upgrades format n to n + 1.
_MIGRATIONS = [_VERSION_0 + _VERSION_1, _VERSION_2]

# Opening the database

_MAX_CHECKED_BYTES = 16 * 2**20  # checking a larger file would slow every start
_OPEN_TIMEOUT_S = 2
_LOCK_ERROR_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
_DISK_ERROR_CODES = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
)
_STATEMENT_ERROR_CODES = (
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_RANGE,
    sqlite3.SQLITE_TOOBIG,
)


def _open_for_writing(path: str) -> sqlite3.Connection:
    """Open the database, creating or upgrading it if necessary."""
    connection = sqlite3.connect(path, isolation_level=None, timeout=_OPEN_TIMEOUT_S)
    try:
        connection.execute("PRAGMA page_size = 2048")  # a commit changes a few bytes of many pages
        version = _read_format_version(connection, path)
        _check_integrity(connection, path)
        _upgrade_format(connection, version)
        is_on_network = is_networked(os.path.dirname(path))  # WAL requires shared memory
        connection.execute(f"PRAGMA journal_mode = {'DELETE' if is_on_network else 'WAL'}")
        _read_format_version(connection, path)  # any read creates the WAL file
    except sqlite3.DatabaseError as error:
        connection.close()
        raise _build_open_error(path, error) from None
    connection.execute(f"PRAGMA synchronous = {'FULL' if is_on_network else 'NORMAL'}")
    # On macOS, `fsync` leaves data in the drive's cache.
    connection.execute("PRAGMA fullfsync = ON")
    connection.execute("PRAGMA wal_autocheckpoint = 2000")
    # Waiting for a lock blocks every greenlet. But without WAL, readers also take locks.
    connection.execute(f"PRAGMA busy_timeout = {1000 if is_on_network else 20}")
    return connection


def _open_for_reading(path: str) -> sqlite3.Connection:
    """Open the database without changing it. A missing or older one is upgraded in memory."""
    memory_copy = sqlite3.connect(":memory:", isolation_level=None)
    version = 0
    try:
        if os.path.exists(path):
            # On closing, a writable connection checkpoints an existing WAL file, and a read-only
            # connection leaves behind a WAL file that it created.
            mode = "ro" if os.path.exists(f"{path}-wal") else "rw"
            uri = f"file:{quote(os.fsencode(path))}?mode={mode}"
            connection = sqlite3.connect(
                uri, isolation_level=None, timeout=_OPEN_TIMEOUT_S, uri=True
            )
            connection.execute("PRAGMA query_only = ON")
            version = _read_format_version(connection, path)
            if version == FORMAT_VERSION:
                memory_copy.close()
                return connection
            connection.backup(memory_copy)
            connection.close()
        _upgrade_format(memory_copy, version)
    except sqlite3.DatabaseError as error:
        raise _build_open_error(path, error) from None
    return memory_copy


def _register_functions(connection: sqlite3.Connection) -> None:
    """Define `casefold`, whose argument is a BLOB because a payload may not be valid UTF-8."""
    connection.create_function(
        "casefold", 1, lambda data: data.decode(errors="replace").casefold(), deterministic=True
    )


def _get_primary_error_code(error: sqlite3.DatabaseError) -> int:
    """Return the SQLite result code without its extended bits; 0 if SQLite did not raise it."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _build_open_error(path: str, error: sqlite3.DatabaseError) -> SwarmError:
    error_code = _get_primary_error_code(error)
    if error_code in _LOCK_ERROR_CODES:
        return SwarmError(f"{path} is locked by another process; close that process and retry")
    if error_code in _DISK_ERROR_CODES:
        return SwarmError(f"cannot access {path} ({error}); check the disk and the permissions")
    return SwarmError(
        f"{path} is corrupt ({error}) and was not modified; restore a backup, or rename the file"
    )


def _convert_database_error(error: sqlite3.DatabaseError) -> Exception:
    """Return a `StorageError`, or a `RuntimeError` if the statement would fail again on any disk."""
    error_code = _get_primary_error_code(error)
    if error_code in _STATEMENT_ERROR_CODES or isinstance(error, sqlite3.ProgrammingError):
        return RuntimeError(f"swarm.db rejected a statement: {error}")
    return StorageError(str(error), is_locked=error_code in _LOCK_ERROR_CODES)


def _read_format_version(connection: sqlite3.Connection, path: str) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise SwarmError(
            f"{path} has format {version}, but this release supports formats up to {FORMAT_VERSION}; "
            "upgrade onlyne-swarm"
        )
    return version


def _check_integrity(connection: sqlite3.Connection, path: str) -> None:
    if not os.path.exists(path) or os.path.getsize(path) >= _MAX_CHECKED_BYTES:
        return
    report = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
    if report != "ok":
        raise sqlite3.DatabaseError(report.splitlines()[-1])


def _upgrade_format(connection: sqlite3.Connection, version: int) -> None:
    script = "".join(_MIGRATIONS[version:])
    connection.executescript(f"BEGIN IMMEDIATE; {script}")
    with connection:
        if script:
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        _backfill_rust_rows(connection)


def _backfill_rust_rows(connection: sqlite3.Connection) -> None:
    """Fill in the format 1 columns of rows that the Rust scheduler wrote, parents first."""
    for (row_id,) in connection.execute(
        "SELECT rowid FROM tasks WHERE family = '' ORDER BY 1"
    ).fetchall():
        connection.execute(
            """UPDATE tasks AS t SET
                family = coalesce(
                    (SELECT nullif(family, '') FROM tasks WHERE task_id = t.transfer_send_to),
                    task_id),
                to_ws = CASE to_ws WHEN '' THEN '.' ELSE to_ws END,
                queued_at = created_at,
                reclaimed = state NOT IN ('pending', 'running', 'done'),
                ended_seq = CASE WHEN state NOT IN ('pending', 'running')
                    THEN rowid - (1 << 62) END,
                ledger_state = CASE
                    WHEN state IN ('pending', 'running') THEN ''
                    WHEN state != 'closed' THEN state
                    ELSE coalesce(nullif(ledger_state, ''), 'done') END
            WHERE rowid = ?""",
            (row_id,),
        )


# Encoding of columns

_RUST_TERMINAL = "orca"
_RUST_AGENT = "pi-onlyne"
_ADDRESS_INDEX = Task._fields.index("terminal_address")
_AGENT_INDEX = Task._fields.index("agent")
_STATE_INDEX = Task._fields.index("state")
_HANDLE_INDEX = Task._fields.index("terminal")

# Field of `TerminalAddress` -> key in the column `place`
_ADDRESS_KEYS = {
    "kind": "kind",
    "started_uptime_s": "began",
    "ready_handle": "ready",
    "is_delivered": "delivered",
    "handle": "handle",
    "process_marker": "mark",
    "pid": "pid",
    "tab_id": "tab",
    "job_id": "job",
    "node": "node",
    "is_queued": "queued",
    "queue_reason": "reason",
    "terminal_args": "args",
}
_ADDRESS_DEFAULTS = asdict(TerminalAddress())

_BOARD_ENTRY_CLASSES: dict[str, type[BoardEntry]] = {
    entry_class.kind: entry_class
    for entry_class in (
        GoalEntry,
        StakeEntry,
        ReleaseEntry,
        ProposalEntry,
        ChallengeEntry,
        VerifiedEntry,
        GraveyardEntry,
        LockEntry,
        MessageEntry,
        ReadReceiptEntry,
    )
}
# Field of a `BoardEntry` -> JSON key, where they differ
_BOARD_KEYS = {"author": "by", "created_at": "at", "summary": "gist", "last_seq": "up_to"}
_BOARD_FIELDS = {key: name for name, key in _BOARD_KEYS.items()}


def _encode_terminal_address(address: TerminalAddress | None) -> str:
    if address is None:
        return ""
    stored = {
        key: value
        for name, key in _ADDRESS_KEYS.items()
        if (value := getattr(address, name)) != _ADDRESS_DEFAULTS[name]
    }
    if address.is_queued or address.job_id:  # in format 1, a cluster job always has these keys
        stored |= {"queued": address.is_queued, "args": address.terminal_args}
    return json.dumps(stored)


def _decode_terminal_address(text: str) -> TerminalAddress:
    stored = json.loads(text)
    fields = {
        name: stored[key] for name, key in _ADDRESS_KEYS.items() if stored.get(key) is not None
    }
    if "terminal_args" in fields:
        fields["terminal_args"] = tuple(fields["terminal_args"])
    # Only a launcher of ours has a process marker. An adopted Rust hop is stored without one.
    is_from_rust = stored.get("kind") == _RUST_TERMINAL and "mark" not in stored
    return TerminalAddress(**fields, is_from_rust=is_from_rust)


def _build_rust_address(handle: str) -> TerminalAddress:
    """Return the address of a hop that the Rust scheduler started, and delivered its task to."""
    return TerminalAddress(
        kind=_RUST_TERMINAL,
        handle=handle,
        ready_handle=handle,
        is_delivered=True,
        is_from_rust=True,
    )


def _encode_task(task: Task) -> list[object]:
    values: list[object] = list(task)
    values[_ADDRESS_INDEX] = _encode_terminal_address(task.terminal_address)
    return values


def _decode_task(row: Sequence[Any]) -> Task:
    """Decode the columns `_TASK_COLUMNS`. Only the Rust scheduler stores no address or agent."""
    values = list(row)
    state = row[_STATE_INDEX]
    handle = row[_HANDLE_INDEX]
    if row[_ADDRESS_INDEX]:
        address = _decode_terminal_address(row[_ADDRESS_INDEX])
    elif state == RUNNING or (handle and state != PENDING):
        address = _build_rust_address(handle)
    else:
        address = None
    values[_ADDRESS_INDEX] = address
    if address and not row[_AGENT_INDEX]:
        values[_AGENT_INDEX] = _RUST_AGENT
    return Task._make(values)


def _decode_spend(tokens: int, cost_usd: float | None, unpriced: int, estimated: int) -> Spend:
    return Spend(tokens, cost_usd, unpriced, bool(estimated))


def _decode_record[T: StoredRecord](record_class: type[T], text: str) -> T:
    names = record_class.__dataclass_fields__
    return record_class(**{key: value for key, value in json.loads(text).items() if key in names})


def _decode_family(budget: str, pause_reason: str, hop_count: int, started_at: float) -> Family:
    return Family(json.loads(budget), hop_count, started_at, *decode_pause_reason(pause_reason))


def serialize_board_entry(entry: BoardEntry) -> dict[str, Any]:
    """Return the JSON form of `entry`, which is both stored and sent to clients."""
    return asdict(
        entry,
        dict_factory=lambda items: {_BOARD_KEYS.get(name, name): value for name, value in items},
    )


def _deserialize_board_entry[T: BoardEntry](entry_class: type[T], stored: Mapping[str, Any]) -> T:
    fields = {_BOARD_FIELDS.get(key, key): value for key, value in stored.items()}
    if "messages" in fields:
        fields["messages"] = [
            _deserialize_board_entry(MessageEntry, message) for message in fields["messages"]
        ]
    return entry_class(**fields)


def _decode_board_entry(kind: str, text: str) -> BoardEntry:
    return _deserialize_board_entry(_BOARD_ENTRY_CLASSES[kind], json.loads(text))


def _decode_sandbox_state(text: str) -> SandboxState:
    fields = json.loads(text)
    if "settings" in fields:
        return _decode_legacy_sandbox_state(fields)
    fields["config"] = SandboxConfig.from_template(fields["config"])
    fields["phase"] = GatePhase(fields["phase"])
    if verification := fields["verification"]:
        verification["status"] = VerificationStatus(verification["status"])
        fields["verification"] = Verification(**verification)
    return SandboxState(**fields)


def _decode_legacy_sandbox_state(fields: dict[str, Any]) -> SandboxState:
    """Decode the keys that release 0.8.0 stored."""
    settings = fields["settings"]
    if settings["link"] == ["node_modules"]:  # that release's default, not the template's choice
        settings["link"] = []
    result, result_file = fields.get("asked") or ("", "")
    commands = fields.get("checks", [])
    verification = None
    phase = GatePhase.VERIFYING if fields.get("asked") else GatePhase.WORKING
    if fields.get("passed") or fields.get("landing"):
        verification = Verification(VerificationStatus.UNVERIFIED, "there is no test command")
        if commands:
            reason = "every command exited 0"
            verification = Verification(VerificationStatus.PASSED, reason, commands=commands)
    elif fields.get("feedback"):
        verification = Verification(
            VerificationStatus.FAILED, fields["feedback"].partition("\n")[0]
        )
    has_changes = fields.get("merged") or fields.get("stat")
    return SandboxState(
        SandboxConfig.from_template(settings),
        path=fields["path"],
        is_open="verify" in fields,  # the last key that opening stored
        port_index=fields["slot"],
        base_commit=fields["base"],
        linked_paths=fields["links"],
        generated_files=fields.get("leavings", {}),
        test_commands=[fields["verify"]] if fields.get("verify") else [],
        phase=GatePhase.ACCEPTED if fields.get("passed") else phase,
        result=result,
        result_file=result_file,
        waiting_requests=fields.get("waiting", []),
        answered_requests=fields.get("answered", []),
        feedback=fields.get("feedback"),
        failure_count=fields.get("failures", 0),
        conflict_count=fields.get("conflicts", 0),
        conflicted_paths=fields.get("conflicted") or [],
        markerless_paths=fields.get("markerless") or [],
        goals=fields.get("goals", []),
        verification=verification,
        was_restarted=fields.get("restarted", False),
        earlier_spend=fields.get("spent", []),
        saved_commit=fields.get("saved"),
        candidate_commit=fields.get("landing"),
        accepted_commit=fields.get("passed") if has_changes else None,
        is_integrated=fields.get("merged", False),
        diffstat=fields.get("stat", ""),
        edited_tests=fields.get("tests_edited", []),
        ignored_paths=fields.get("ignored", []),
    )


# Queries

type _Parameters = Sequence[object] | Mapping[str, object]

DISPLAY_PAYLOAD_BYTES = 2**16
_MAX_MESSAGES_PER_READ = 100
_MAX_ABSENT_ROWS = 1000
_MAX_INLINE_PAYLOAD_BYTES = 8192
_PAYLOAD_HEAD_BYTES = 400
_MAX_BOOT_TIME_DRIFT_S = 5
_PROGRESS_INTERVAL_INSTRUCTIONS = 5000
_NESTED_TRANSACTION = nullcontext()
_WITHDRAWN_REASON = encode_failure_reason(kind=FailureKind.WITHDRAWN)

_SPEND_COLUMNS = "tokens, cost_usd, unpriced, cost_estimated"
_TASK_COLUMNS = ", ".join(Task._fields).replace("terminal_address", "place")
_INSERT_TASK = (
    f"INSERT INTO tasks ({_TASK_COLUMNS}, created_at, payload) "
    f"VALUES ({', '.join('?' * len(Task._fields))}, ?, CAST(? AS TEXT)) ON CONFLICT DO NOTHING"
)
_IS_DESCENDANT = """task_id IN (
    WITH RECURSIVE lineage(id) AS (
        VALUES (:id)
        UNION SELECT task_id FROM lineage JOIN tasks ON transfer_send_to = id
        UNION SELECT retried_as FROM lineage JOIN tasks ON task_id = id WHERE retried_as != ''
    ) SELECT id FROM lineage)"""
# These two repeat the condition of a partial index; otherwise SQLite would not use the index.
_IS_OPEN = "rowid IN (SELECT rowid FROM tasks INDEXED BY swarm_open WHERE reclaimed = 0)"
_IS_UNSUCCESSFUL = "state IN ('failed', 'cancelled')"
_IS_NOT_SUPERSEDED = "retried_as = '' AND NOT (state = 'cancelled' AND reason = :withdrawn)"
_SEARCHED_TEXT = f"""printf('%s %s %s %s %s %s',
    task_id, from_ws, to_ws, reason, out_head, substr(payload, 1, {_PAYLOAD_HEAD_BYTES}))"""
# `lower` is faster than a Python function, but converts only ASCII.
_CONTAINS_ASCII_TEXT = f"instr(lower({_SEARCHED_TEXT}), lower(:text))"
_CONTAINS_TEXT = f"instr(casefold(CAST({_SEARCHED_TEXT} AS BLOB)), casefold(CAST(:text AS BLOB)))"
_STATE_CONDITIONS = {
    "active": f"{_IS_OPEN} AND state IN ('pending', 'running')",
    PENDING: f"{_IS_OPEN} AND state = 'pending'",
    RUNNING: f"{_IS_OPEN} AND state = 'running'",
    DONE: "ledger_state = 'done'",
    CLOSED: "state = 'closed'",
    FAILED: f"{_IS_UNSUCCESSFUL} AND state = 'failed'",
    CANCELLED: f"{_IS_UNSUCCESSFUL} AND state = 'cancelled'",
}
_FILTER_CONDITIONS = {
    "to": "to_ws = :to",
    "sender": "from_ws = :sender",
    "family": "family = :family",
    "since": "queued_at >= :since",
    "retries_only": "attempt > 1",
}
_PAYLOAD_SOURCE = "coalesce((SELECT source_id FROM shared_payloads WHERE task_id = :id), :id)"
_PAYLOAD_BODY = f"""coalesce(
    (SELECT body FROM payloads WHERE task_id = {_PAYLOAD_SOURCE}),
    (SELECT CAST(payload AS BLOB) FROM tasks WHERE task_id = :id))"""
_DISPLAY_BODY = f"(SELECT body FROM display_payloads WHERE task_id = {_PAYLOAD_SOURCE})"


class TaskFilter(TypedDict, total=False):
    """Conditions that a task must all meet. A false value is no condition."""

    state: str | None  # a state, or "active" for pending and running
    to: str | None
    sender: str | None
    family: str | None
    since: float | None  # the earliest `queued_at`
    retries_only: bool
    # Searched for, ignoring case, in the id, the workspaces, the reason, and the beginning of the
    # result and of the payload.
    text: str | None


def _build_filter_condition(task_filter: TaskFilter) -> str:
    conditions = [sql for name, sql in _FILTER_CONDITIONS.items() if task_filter.get(name)]
    if text := task_filter.get("text"):
        conditions.append(_CONTAINS_ASCII_TEXT if text.isascii() else _CONTAINS_TEXT)
    if state := task_filter.get("state"):
        conditions.append(_STATE_CONDITIONS[state])
    return " AND ".join(conditions) or "TRUE"


def _get_lineage_condition(task: Task) -> str:
    """Return the SQL that selects the lineage of `task`, whose id must be bound to `:id`."""
    return "family = :id" if task.task_id == task.family else _IS_DESCENDANT


class ChildContext(NamedTuple):
    """What a new task inherits from its parent."""

    family: str
    child_depth: int
    is_blocked: bool  # a cancel has blocked the parent from creating tasks


class ReadPositions(NamedTuple):
    """The `seq` of the last blackboard message that a reader has received."""

    direct_seq: int  # of the messages to its task id
    shared_seq: int  # of the messages to its workspace or to a channel


class DaemonCursor(NamedTuple):
    """The last message that was read from the database of a workspace's daemon."""

    row_id: int
    message_id: str


class HistoryMessage(NamedTuple):
    """A message in a workspace's history."""

    row_id: int
    workspace: str
    direction: str
    body: bytes
    created_at: float


class RootOrigin(Enum):
    """How a root directory relates to the one in which a scheduler last opened its ledger."""

    SAME = auto()  # possibly at a new path
    COPY = auto()  # the original is still at its path
    UNKNOWN = auto()  # a move between filesystems, or a copy whose original may be anywhere


@dataclass(frozen=True, kw_only=True)
class SwarmIdentity(StoredRecord):
    """The swarm's id, and its root directory when a scheduler last opened the ledger."""

    kind = "identity"

    swarm_id: str
    path: str
    device: int
    inode: int
    boot_time: float

    @classmethod
    def from_root(cls, root: Root) -> SwarmIdentity:
        """Return the identity of a new swarm at `root`."""
        status = os.stat(root.path)
        return cls(
            swarm_id=os.urandom(8).hex(),
            path=root.path,
            device=status.st_dev,
            inode=status.st_ino,
            boot_time=psutil.boot_time(),
        )

    def classify_root(self, root: Root) -> RootOrigin:
        status = os.stat(root.path)
        if (status.st_dev, status.st_ino) == (self.device, self.inode):
            return RootOrigin.SAME
        if root.path == self.path:
            # A reboot can change the device, and on some filesystems the inode.
            if abs(psutil.boot_time() - self.boot_time) > _MAX_BOOT_TIME_DRIFT_S:
                return RootOrigin.SAME
        elif os.path.exists(Root(self.path).database_file):
            return RootOrigin.COPY
        return RootOrigin.SAME if status.st_ino == self.inode else RootOrigin.UNKNOWN


class Ledger:
    """A connection to `swarm.db`. Only the scheduler opens a writable one."""

    def __init__(self, path: str, *, writable: bool) -> None:
        self._connection = _open_for_writing(path) if writable else _open_for_reading(path)
        _register_functions(self._connection)
        self._path = path
        self._commit_callbacks: list[Callable[[], object]] = []
        self._transaction_guard: Callable[[], object] | None = None
        uses_wal = writable and self._fetch_value("PRAGMA journal_mode") == "wal"
        # Any process can flush this file instead of calling `sync`. It is "" if each commit is synced.
        self.unsynced_path = f"{path}-wal" if uses_wal else ""
        self._file_ids = self._read_file_ids()
        self._started_sync_count = 0
        self._last_finished_sync = 0
        # The kind and key of rows that do not exist. Each hop asks for the same ones many times.
        self._absent_rows: set[tuple[str, str]] = set()
        self._max_absent_row_count = _MAX_ABSENT_ROWS if writable else 0

    def close(self) -> None:
        self._connection.close()

    @property
    def is_in_transaction(self) -> bool:
        return self._connection.in_transaction

    def check_integrity(self) -> None:
        """Raise `StorageError` if the file is corrupt. A large file is not checked."""
        try:
            _check_integrity(self._connection, self._path)
        except sqlite3.DatabaseError as error:
            raise _convert_database_error(error) from error

    # The files

    def _read_file_ids(self) -> tuple[FileId | None, ...]:
        if self.unsynced_path:
            return get_file_id(self._path), get_file_id(self.unsynced_path)
        return (get_file_id(self._path),)

    @property
    def has_lost_files(self) -> bool:
        """Whether the open files were deleted, replaced or moved, so that a restart loses commits."""
        try:
            return None in self._file_ids or self._read_file_ids() != self._file_ids
        except OSError:  # a network filesystem is unavailable, and the next query reports that
            return False

    def restore_files(self) -> str | None:
        """Write the database to its path again, from the open connection.

        If another database is there, keep it under a new name, and return that path. After a
        `StorageError` the connection is unchanged, and the call can be repeated.
        """
        temporary_path = f"{self._path}.restored"
        kept_path = None
        try:
            with convert_storage_errors():
                os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
                remove_file(temporary_path)
                with closing(sqlite3.connect(temporary_path)) as backup:
                    self._connection.backup(backup)
                restored_id = get_file_id(temporary_path)
                if get_file_id(self._path) not in (None, self._file_ids[0]):
                    kept_path = move_aside(self._path, "replaced")
                    with suppress(FileNotFoundError):
                        os.replace(f"{self._path}-wal", f"{kept_path}-wal")
                for suffix in ("-wal", "-shm", "-journal"):
                    remove_file(self._path + suffix)
                os.replace(temporary_path, self._path)
                connection = _open_for_writing(self._path)
                file_ids = self._read_file_ids()
        except (sqlite3.DatabaseError, SwarmError) as error:
            raise StorageError(str(error)) from error
        if file_ids[0] != restored_id:  # `connection` has created an empty database
            connection.close()
            raise StorageError("swarm.db was deleted again while it was being restored")
        # A checkpoint at close would delete the WAL file of the new connection.
        self._connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        self._connection.close()
        _register_functions(connection)
        self._connection = connection
        self._file_ids = file_ids
        return kept_path

    def set_transaction_guard(self, guard: Callable[[], object]) -> None:
        """Call `guard` before each transaction begins, and again if the file is gone at its commit."""
        self._transaction_guard = guard

    def run_transaction_guard(self) -> None:
        """Call the guard now, as before other changes to the swarm's files."""
        if self._transaction_guard:
            self._transaction_guard()

    # Identity

    def is_copied(self, root: Root) -> bool:
        """Return whether the records name another swarm's processes, sandboxes and sessions.

        They do in a copy of a swarm's directory, until a scheduler starts there.
        """
        identity = self.get_record(SwarmIdentity, "")
        return identity is not None and identity.classify_root(root) is not RootOrigin.SAME

    def replace_root_path(self, old_path: str, new_path: str) -> None:
        """Rewrite the stored paths that are in the directory `old_path`."""
        parameters = {"old": json.dumps(old_path)[:-1], "new": json.dumps(new_path)[:-1]}
        for table, column in (("sandboxes", "facts"), ("records", "body"), ("jobs", "spec")):
            sql = f"""UPDATE {table} SET {column} = replace(
                    replace({column}, :old || '/', :new || '/'), :old || '"', :new || '"')
                WHERE instr({column}, :old)"""
            self._execute(sql, parameters)
        sql = """UPDATE jobs SET folder = CAST(:new || substr(folder, length(:old) + 1) AS BLOB)
            WHERE substr(folder, 1, length(:old)) = :old"""
        self._execute(sql, {"old": os.fsencode(f"{old_path}/"), "new": os.fsencode(f"{new_path}/")})

    def forget_external_resources(self, root_path: str) -> None:
        """Delete the references to sandboxes, sessions and job directories of another swarm."""
        sql = """UPDATE sandboxes SET facts = json_replace(
            facts, '$.directory', NULL, '$.path', '', '$.is_open', json('false'))"""
        self._execute(sql)
        self._execute("DELETE FROM records WHERE kind = ?", (AgentSession.kind,))
        sql = "UPDATE jobs SET folder = x'' WHERE substr(folder, 1, length(:root)) != :root"
        self._execute(sql, {"root": os.fsencode(f"{root_path}/")})

    def set_progress_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` periodically in a long query. Only one greenlet may use this ledger."""
        self._connection.set_progress_handler(callback, _PROGRESS_INTERVAL_INSTRUCTIONS)

    # Transactions

    def transaction(self, *, synced: bool = False) -> AbstractContextManager[None]:
        """Begin a transaction, or join the open one. With `synced`, it survives a power loss."""
        if self._connection.in_transaction:
            return _NESTED_TRANSACTION
        return self._run_transaction(synced=synced)

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` after the open transaction commits. A rollback discards it."""
        self._commit_callbacks.append(callback)

    @property
    def change_count(self) -> int:
        """A counter that each changed row increments."""
        return self._connection.total_changes

    def sync(self) -> None:
        """Wait until every earlier commit survives a power loss, or raise `StorageError`.

        This yields. All callers that arrive during one flush share the next one.
        """
        if not self.unsynced_path:
            return
        required_sync = self._started_sync_count + 1
        lock, thread_pool = self._sync_worker
        with lock:
            if self._last_finished_sync >= required_sync:
                return
            self._started_sync_count += 1
            if error := thread_pool.apply(sync_file, (self.unsynced_path,)):
                raise StorageError(str(error)) from error
            self._last_finished_sync = self._started_sync_count

    @cached_property
    def _sync_worker(self) -> tuple[Semaphore, ThreadPool]:
        """The thread is private, so that a flush never queues behind a file copy."""
        return Semaphore(), ThreadPool(1)

    @contextmanager
    def _run_transaction(self, *, synced: bool) -> Iterator[None]:
        if self._transaction_guard:
            self._transaction_guard()
        if synced:
            previous_sync_level = self._fetch_value("PRAGMA synchronous")
            self._execute("PRAGMA synchronous = FULL")
        try:
            self._execute("BEGIN IMMEDIATE")
            yield
            if self._transaction_guard and not os.access(self._path, os.F_OK):
                self._transaction_guard()
            self._execute("COMMIT")
        except BaseException:
            self._absent_rows.clear()
            if self._connection.in_transaction:  # some errors roll back automatically
                self._execute("ROLLBACK")
            raise
        finally:
            callbacks = self._commit_callbacks
            self._commit_callbacks = []
            if synced:
                self._execute(f"PRAGMA synchronous = {previous_sync_level}")
        for callback in callbacks:
            callback()

    def _execute(self, sql: str, parameters: _Parameters = ()) -> sqlite3.Cursor:
        try:
            return self._connection.execute(sql, parameters)
        except sqlite3.DatabaseError as error:
            raise _convert_database_error(error) from error

    def _fetch_rows(self, sql: str, parameters: _Parameters = ()) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise _convert_database_error(error) from error

    def _fetch_value(self, sql: str, parameters: _Parameters = ()) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self._fetch_rows(sql, parameters)
        return rows[0][0] if rows else None

    def _fetch_optional_row(self, kind: str, key: str, sql: str) -> Any:
        """Return the row that `sql` selects by `:kind` and `:key`, or None, which is remembered."""
        if (kind, key) in self._absent_rows:
            return None
        if rows := self._fetch_rows(sql, {"kind": kind, "key": key}):
            return rows[0]
        self._absent_rows.add((kind, key))
        if len(self._absent_rows) > self._max_absent_row_count:
            self._absent_rows.clear()
        return None

    def _fetch_tasks(self, clause: str, parameters: _Parameters = ()) -> list[Task]:
        rows = self._fetch_rows(f"SELECT {_TASK_COLUMNS} FROM tasks {clause}", parameters)
        return list(map(_decode_task, rows))

    # Single tasks

    def add_task(self, task: Task, payload: bytes, payload_of: str = "") -> bool:
        """Insert `task`. Return False if a task with its id exists.

        `payload_of` is the id of a task with the same `payload`, whose storage `task` shares.
        """
        is_inline = len(payload) <= _MAX_INLINE_PAYLOAD_BYTES
        inline_payload = payload
        if not is_inline:
            inline_payload = payload[:_PAYLOAD_HEAD_BYTES].decode(errors="ignore").encode()
        row = (*_encode_task(task), int(task.queued_at), inline_payload)
        if not self._execute(_INSERT_TASK, row).rowcount:
            return False
        if payload_of:
            sql = f"INSERT INTO shared_payloads VALUES (:new_id, {_PAYLOAD_SOURCE})"
            self._execute(sql, {"new_id": task.task_id, "id": payload_of})
        elif not is_inline:
            self._execute("INSERT INTO payloads VALUES (?, ?)", (task.task_id, payload))
        return True

    def set_display_payload(self, task_id: str, redacted_prefix: bytes) -> None:
        self._execute("INSERT INTO display_payloads VALUES (?, ?)", (task_id, redacted_prefix))

    def update_task(self, task_id: str, changes: Mapping[str, Any]) -> None:
        """Store `changes`, which maps fields of `Task` to their new values."""
        columns = dict(changes)
        if "terminal_address" in columns:
            columns["place"] = _encode_terminal_address(columns.pop("terminal_address"))
        sql = f"UPDATE tasks SET {' = ?, '.join(columns)} = ? WHERE task_id = ?"
        self._execute(sql, (*columns.values(), task_id))

    def get_task(self, task_id: str) -> Task | None:
        tasks = self._fetch_tasks("WHERE task_id = ?", (task_id,))
        return tasks[0] if tasks else None

    def get_tasks(self, task_ids: Sequence[str]) -> list[Task]:
        """Return those of the tasks that exist, oldest first."""
        clause = "WHERE task_id IN (SELECT value FROM json_each(?)) ORDER BY rowid"
        return self._fetch_tasks(clause, (json.dumps(task_ids),))

    def resolve_task(self, prefix: str) -> Task:
        """Return the task whose id is, or uniquely begins with, `prefix`; or raise `SwarmError`.

        The name of a job directory takes precedence over a prefix, and means its latest attempt.
        """
        name = replace_surrogates(prefix)
        prefix = name.lower()
        clause = "WHERE task_id BETWEEN ? AND ? ORDER BY task_id LIMIT 2"
        matches = self._fetch_tasks(clause, (prefix, prefix + "\uffff"))
        if not matches or matches[0].task_id != prefix:
            matches = self._find_job_tasks(name) or matches
        if not matches or not prefix:
            raise SwarmError(f"unknown task: {prefix[:80]!r}; `onlyne-swarm list` shows the ids")
        if len(matches) > 1 and matches[0].task_id != prefix:
            raise SwarmError(f"task id prefix {prefix} is ambiguous; use a longer prefix")
        return matches[0]

    def _find_job_tasks(self, directory_name: str) -> list[Task]:
        clause = """WHERE task_id IN (SELECT task_id FROM jobs INDEXED BY swarm_job_directories
                WHERE folder != x'' AND substr(folder, -length(:suffix)) = :suffix)
            ORDER BY rowid DESC LIMIT 1"""
        return self._fetch_tasks(clause, {"suffix": f"/{directory_name}".encode()})

    def get_payload(self, task_id: str) -> bytes:
        """Return the exact payload, which only the task's agent may see."""
        return bytes(self._fetch_value(f"SELECT {_PAYLOAD_BODY}", {"id": task_id}) or b"")

    def get_display_payload(self, task_id: str) -> str:
        """Return the first `DISPLAY_PAYLOAD_BYTES` of the payload, with secrets redacted."""
        sql = f"SELECT substr(coalesce({_DISPLAY_BODY}, {_PAYLOAD_BODY}), 1, :size)"
        prefix = self._fetch_value(sql, {"id": task_id, "size": DISPLAY_PAYLOAD_BYTES})
        return bytes(prefix or b"").decode(errors="replace")

    def get_payload_head(self, task_id: str) -> str:
        """Return the first `_PAYLOAD_HEAD_BYTES` of the payload, redacted and as valid UTF-8."""
        sql = f"""SELECT substr(coalesce({_DISPLAY_BODY}, CAST(payload AS BLOB)), 1, :size)
            FROM tasks WHERE task_id = :id"""
        head = self._fetch_value(sql, {"id": task_id, "size": _PAYLOAD_HEAD_BYTES})
        return bytes(head or b"").decode(errors="ignore")

    def list_children(self, task_id: str, limit: int = -1) -> list[Task]:
        """Return the oldest `limit` children of a task; by default, all."""
        clause = "WHERE transfer_send_to = ? ORDER BY rowid LIMIT ?"
        return self._fetch_tasks(clause, (task_id, limit))

    # Lineages. The lineage of a task is the task, its retries, and all their descendants.

    def list_open_lineage(self, task: Task) -> list[Task]:
        """Return the tasks in the lineage that are not reclaimed."""
        clause = f"""INDEXED BY swarm_open
            WHERE reclaimed = 0 AND family = :family AND {_get_lineage_condition(task)}"""
        return self._fetch_tasks(clause, {"id": task.task_id, "family": task.family})

    def count_lineage_outcomes(self, task: Task) -> dict[str, int]:
        """Count the lineage's tasks by outcome, or by state if unended, except superseded ones."""
        sql = f"""SELECT coalesce(nullif(ledger_state, ''), state), count(*) FROM tasks
            WHERE {_get_lineage_condition(task)} AND {_IS_NOT_SUPERSEDED} GROUP BY 1"""
        return dict(self._fetch_rows(sql, {"id": task.task_id, "withdrawn": _WITHDRAWN_REASON}))

    def list_unsuccessful_tasks(self, task: Task, limit: int) -> list[Task]:
        """Return the lineage's failed and then its cancelled tasks, except superseded ones."""
        clause = f"""WHERE {_get_lineage_condition(task)}
            AND {_IS_NOT_SUPERSEDED} AND {_IS_UNSUCCESSFUL}
            ORDER BY state DESC, rowid LIMIT :limit"""
        parameters = {"id": task.task_id, "limit": limit, "withdrawn": _WITHDRAWN_REASON}
        return self._fetch_tasks(clause, parameters)

    def get_last_done_task(self, task: Task) -> Task | None:
        """Return the done task whose result represents the lineage, or None if none is done.

        This is the last one to start, because a sender often ends after a short child. The
        subtasks of an orchestrator have the lowest priority.
        """
        clause = f"""AS t WHERE {_get_lineage_condition(task)} AND ledger_state = 'done'
            ORDER BY
                job != '' AND EXISTS (
                    SELECT 1 FROM tasks WHERE task_id = t.transfer_send_to AND job = 'orchestrator'
                ),
                started_at DESC
            LIMIT 1"""
        tasks = self._fetch_tasks(clause, {"id": task.task_id})
        return tasks[0] if tasks else None

    def block_new_children(self, task: Task) -> None:
        """Block every task in the lineage from creating tasks."""
        condition = _get_lineage_condition(task)
        sql = f"INSERT OR IGNORE INTO barred SELECT rowid FROM tasks WHERE {condition}"
        self._execute(sql, {"id": task.task_id})

    def block_task(self, task_id: str) -> None:
        """Block one task from creating tasks."""
        sql = "INSERT OR IGNORE INTO barred SELECT rowid FROM tasks WHERE task_id = ?"
        self._execute(sql, (task_id,))

    def get_child_context(self, parent_id: str) -> ChildContext | None:
        sql = """SELECT family, depth + 1, task_row IS NOT NULL
            FROM tasks LEFT JOIN barred ON task_row = tasks.rowid WHERE task_id = ?"""
        rows = self._fetch_rows(sql, (parent_id,))
        return ChildContext._make(rows[0]) if rows else None

    # Retries and joins

    def get_latest_attempt(self, task_id: str) -> Task | None:
        """Return the last retry of a task, or the task itself if it was not retried."""
        task = self.get_task(task_id)
        while task and task.retried_as:
            task = self.get_task(task.retried_as)
        return task

    def list_attempts(self, task: Task) -> list[Task]:
        """Return the earlier attempts of `task`, oldest first, followed by `task`."""
        attempts = [task]
        while attempts[-1].retry_of:
            previous = self.get_task(attempts[-1].retry_of)
            if previous is None:
                break
            attempts.append(previous)
        return attempts[::-1]

    def add_dependencies(self, task_id: str, dependency_ids: Sequence[str]) -> None:
        for dependency_id in dependency_ids:
            self._execute("INSERT INTO awaits VALUES (?, ?)", (task_id, dependency_id))

    def list_dependencies(self, task_id: str) -> list[str]:
        """Return the ids of the tasks that a join waits for, in the order of submission."""
        sql = "SELECT awaited FROM awaits WHERE task_id = ? ORDER BY rowid"
        return [dependency_id for (dependency_id,) in self._fetch_rows(sql, (task_id,))]

    def list_dependent_joins(self, task: Task) -> list[Task]:
        """Return the joins that depend on `task` or on an earlier attempt of it."""
        clause = "WHERE task_id IN (SELECT task_id FROM awaits WHERE awaited = ?)"
        attempts = self.list_attempts(task)
        return [*self._fetch_tasks(clause, (attempt.task_id,)) for attempt in attempts]

    # Families and spend

    def get_family(self, family_id: str) -> Family | None:
        """Return None unless the family has a budget or was ever paused."""
        sql = "SELECT budget, paused, hops, began_at FROM families WHERE family = :key"
        row = self._fetch_optional_row("families", family_id, sql)
        return _decode_family(*row) if row else None

    def set_family(self, family_id: str, family: Family) -> None:
        budget = json.dumps(family.budget)
        row = (family_id, budget, family.pause_reason, family.hop_count, family.started_at)
        self._absent_rows.discard(("families", family_id))
        self._execute("INSERT OR REPLACE INTO families VALUES (?, ?, ?, ?, ?)", row)

    def adjust_hop_count(self, family_id: str, delta: int) -> None:
        if ("families", family_id) not in self._absent_rows:
            sql = "UPDATE families SET hops = hops + ? WHERE family = ?"
            self._execute(sql, (delta, family_id))

    def count_started_hops(self, family_id: str) -> int:
        sql = "SELECT count(started_at) FROM tasks WHERE family = ?"
        return int(self._fetch_value(sql, (family_id,)))

    def list_paused_families(self, *, include_ended: bool = False) -> dict[str, Family]:
        """Return the paused families by id; unless `include_ended`, only those with open tasks."""
        sql = "SELECT family, budget, paused, hops, began_at FROM families WHERE paused != ''"
        return {
            family_id: _decode_family(*columns)
            for family_id, *columns in self._fetch_rows(sql)
            if include_ended or self.is_family_open(family_id)
        }

    def is_family_open(self, family_id: str) -> bool:
        """Return whether any task of the family is not reclaimed."""
        sql = "SELECT 1 FROM tasks INDEXED BY swarm_open WHERE reclaimed = 0 AND family = ? LIMIT 1"
        return bool(self._fetch_value(sql, (family_id,)))

    def has_unended_tasks(self, family_id: str) -> bool:
        sql = """SELECT 1 FROM tasks INDEXED BY swarm_open
            WHERE reclaimed = 0 AND family = ? AND state IN ('pending', 'running') LIMIT 1"""
        return bool(self._fetch_value(sql, (family_id,)))

    def list_family_tasks(self, family_id: str, limit: int = -1) -> list[Task]:
        """Return the newest `limit` tasks of the family, oldest first; by default, all."""
        clause = "WHERE family = ? ORDER BY rowid DESC LIMIT ?"
        return self._fetch_tasks(clause, (family_id, limit))[::-1]

    def get_spend(self, scope: Literal["family", "workspace"], name: str) -> Spend:
        """Return the total spend of a family, by id, or of a workspace, by path."""
        sql = f"SELECT {_SPEND_COLUMNS} FROM spend WHERE scope = ? AND name = ?"
        rows = self._fetch_rows(sql, (scope, name))
        return _decode_spend(*rows[0]) if rows else Spend()

    def get_spend_by_workspace(self) -> dict[str, Spend]:
        sql = f"SELECT name, {_SPEND_COLUMNS} FROM spend WHERE scope = 'workspace'"
        return {name: _decode_spend(*columns) for name, *columns in self._fetch_rows(sql)}

    def get_spend_since(self, start_time: float) -> Spend:
        """Return the spend of all families since the minute of `start_time`."""
        sql = "SELECT total(tokens), total(cost_usd) FROM spend_by_minute WHERE minute >= ?"
        tokens, cost_usd = self._fetch_rows(sql, (start_time // 60,))[0]
        return Spend(int(tokens), cost_usd)

    def count_unpriced_tokens(self, start_time: float) -> int:
        """Return the tokens since the minute of `start_time` of hops whose cost is incomplete."""
        sql = "SELECT total(unpriced_tokens) FROM spend_by_minute WHERE minute >= ?"
        return int(self._fetch_value(sql, (start_time // 60,)))

    # Records of features

    def set_record(self, key: str, family_id: str, record: StoredRecord) -> None:
        """Store `record`, replacing the one of its kind with that `key`."""
        sql = """INSERT INTO records VALUES (?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET family = excluded.family, body = excluded.body"""
        self._absent_rows.discard((record.kind, key))
        self._execute(sql, (record.kind, key, family_id, json.dumps(asdict(record))))

    def get_record[T: StoredRecord](self, record_class: type[T], key: str) -> T | None:
        sql = "SELECT body FROM records WHERE kind = :kind AND key = :key"
        row = self._fetch_optional_row(record_class.kind, key, sql)
        return _decode_record(record_class, row[0]) if row else None

    def list_records[T: StoredRecord](
        self, record_class: type[T], family_id: str | None = None
    ) -> dict[str, T]:
        """Return the records of one family, or of all, by key and oldest first."""
        condition = "" if family_id is None else "AND family = :family"
        sql = f"SELECT key, body FROM records WHERE kind = :kind {condition} ORDER BY rowid"
        rows = self._fetch_rows(sql, {"kind": record_class.kind, "family": family_id})
        return {key: _decode_record(record_class, text) for key, text in rows}

    def find_records[T: StoredRecord](
        self, record_class: type[T], field_name: str, values: Iterable[str]
    ) -> list[T]:
        """Return the records whose field `field_name` has one of `values`, oldest first."""
        sql = """SELECT body FROM records WHERE kind = ?
            AND json_extract(body, ?) IN (SELECT value FROM json_each(?)) ORDER BY rowid"""
        rows = self._fetch_rows(sql, (record_class.kind, f"$.{field_name}", json.dumps([*values])))
        return [_decode_record(record_class, text) for (text,) in rows]

    def delete_record(self, record_class: type[StoredRecord], key: str) -> None:
        self._execute("DELETE FROM records WHERE kind = ? AND key = ?", (record_class.kind, key))

    def list_open_questions(self, family_id: str | None = None) -> list[Question]:
        """Return the unanswered questions of tasks that have not ended, oldest first."""
        condition = "" if family_id is None else "AND family = :family"
        sql = f"""SELECT body FROM records WHERE kind = :kind {condition}
            AND json_extract(body, '$.answer') IS NULL
            AND (SELECT state FROM tasks WHERE task_id = json_extract(body, '$.task_id'))
                IN ('pending', 'running')
            ORDER BY rowid"""
        rows = self._fetch_rows(sql, {"kind": Question.kind, "family": family_id})
        return [_decode_record(Question, text) for (text,) in rows]

    # Lists of tasks

    def list_open_tasks(self) -> list[Task]:
        """Return the tasks that are not reclaimed, oldest first."""
        return self._fetch_tasks(f"WHERE {_IS_OPEN} ORDER BY rowid")

    def list_newest_tasks(
        self, limit: int, *, offset: int = 0, **task_filter: Unpack[TaskFilter]
    ) -> list[Task]:
        """Return up to `limit` tasks that match `task_filter`, newest first, skipping `offset`."""
        condition = _build_filter_condition(task_filter)
        clause = f"WHERE {condition} ORDER BY rowid DESC LIMIT :limit OFFSET :offset"
        return self._fetch_tasks(clause, {**task_filter, "limit": limit, "offset": offset})

    def count_tasks(self, **task_filter: Unpack[TaskFilter]) -> int:
        sql = f"SELECT count(*) FROM tasks WHERE {_build_filter_condition(task_filter)}"
        return int(self._fetch_value(sql, task_filter))

    def count_tasks_by_route(self) -> list[tuple[str, str, str, int]]:
        """Return (sender, workspace, state, task count) for each combination. This scans all rows."""
        return self._fetch_rows(
            "SELECT from_ws, to_ws, state, count(*) FROM tasks GROUP BY 1, 2, 3"
        )

    def list_last_ended(self, limit: int) -> list[Task]:
        """Return the `limit` tasks that ended most recently, latest first."""
        clause = "WHERE ended_seq IS NOT NULL ORDER BY ended_seq DESC LIMIT ?"
        return self._fetch_tasks(clause, (limit,))

    def list_ended_after(self, ended_seq: int, limit: int) -> list[Task]:
        clause = "WHERE ended_seq > ? ORDER BY ended_seq LIMIT ?"
        return self._fetch_tasks(clause, (ended_seq, limit))

    def get_next_ended_seq(self) -> int:
        last_seq = self._fetch_value("SELECT max(ended_seq) FROM tasks WHERE ended_seq > 0")
        return int(last_seq or 0) + 1

    def count_tasks_by_state(self) -> dict[str, int]:
        sql = """SELECT state, sum(tasks) FROM (
                SELECT state, tasks FROM totals UNION ALL
                SELECT state, 1 FROM tasks INDEXED BY swarm_open WHERE reclaimed = 0
            ) GROUP BY state"""
        return dict(self._fetch_rows(sql))

    # Jobs

    def add_job(self, task_id: str, spec: JobSpec, job_directory: str) -> None:
        """Store a job. `job_directory` is empty unless the job came through the file protocol."""
        row = (task_id, json.dumps(spec.to_json()), os.fsencode(job_directory))
        self._execute("INSERT INTO jobs VALUES (?, ?, ?)", row)

    def get_job(self, task_id: str) -> tuple[JobSpec, str]:
        """Return the spec and the job directory of a task that is a job."""
        sql = "SELECT spec, folder FROM jobs WHERE task_id = ?"
        spec, job_directory = self._fetch_rows(sql, (task_id,))[0]
        return JobSpec.from_json(json.loads(spec)), os.fsdecode(job_directory)

    def copy_job(self, source_task_id: str, target_task_id: str) -> None:
        sql = "INSERT INTO jobs SELECT ?, spec, folder FROM jobs WHERE task_id = ?"
        self._execute(sql, (target_task_id, source_task_id))

    # Sandboxes

    def get_sandbox(self, task_id: str) -> SandboxState | None:
        text = self._fetch_value("SELECT facts FROM sandboxes WHERE task_id = ?", (task_id,))
        return _decode_sandbox_state(text) if text else None

    def has_sandboxes(self) -> bool:
        """Return whether any task ever had a sandbox."""
        return bool(self._fetch_value("SELECT 1 FROM sandboxes LIMIT 1"))

    def list_sandboxes(self, family_id: str) -> dict[str, SandboxState]:
        """Return the family's sandboxes by task id, oldest first."""
        sql = "SELECT task_id, facts FROM sandboxes WHERE family = ? ORDER BY rowid"
        rows = self._fetch_rows(sql, (family_id,))
        return {task_id: _decode_sandbox_state(text) for task_id, text in rows}

    def set_sandbox(self, task_id: str, family_id: str, state: SandboxState) -> None:
        sql = """INSERT INTO sandboxes VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET facts = excluded.facts"""
        self._execute(sql, (task_id, family_id, json.dumps(asdict(state))))

    def get_origin(self, family_id: str) -> FamilyOrigin | None:
        fields = self._get_note(f"origin:{family_id}")
        return FamilyOrigin(**fields) if fields else None

    def set_origin(self, family_id: str, origin: FamilyOrigin) -> None:
        self._set_note(f"origin:{family_id}", asdict(origin))

    def get_base_commit(self, family_id: str) -> str | None:
        """Return the commit that the family's work is tested against, once it has a ref."""
        commit: str | None = self._get_note(f"base:{family_id}")
        return commit

    def set_base_commit(self, family_id: str, commit: str) -> None:
        """Store `commit`, and delete the baseline failure of the previous base commit."""
        self._set_note(f"base:{family_id}", commit)
        self._execute("DELETE FROM notes WHERE key = ?", (f"baseline:{family_id}",))

    def get_baseline_failure(self, family_id: str) -> str | None:
        description: str | None = self._get_note(f"baseline:{family_id}")
        return description

    def set_baseline_failure(self, family_id: str, description: str | None) -> None:
        self._set_note(f"baseline:{family_id}", description)

    # The blackboard

    def add_board_entry(self, entry: BoardEntry, request_id: str | None) -> None:
        addressee = entry.to if isinstance(entry, MessageEntry | ReadReceiptEntry) else ""
        row = (entry.kind, addressee, json.dumps(serialize_board_entry(entry)), request_id or None)
        self._execute("INSERT INTO board VALUES (NULL, ?, ?, ?, ?)", row)

    def get_board_entry(self, request_id: str) -> BoardEntry | None:
        """Return the entry that the request added, or None."""
        rows = self._fetch_rows("SELECT kind, entry FROM board WHERE request_id = ?", (request_id,))
        return _decode_board_entry(*rows[0]) if rows else None

    def iterate_board_events(self) -> Iterator[BoardEntry]:
        """Yield the entries that change the board's state, oldest first."""
        sql = "SELECT kind, entry FROM board WHERE kind NOT IN ('message', 'read') ORDER BY seq"
        return (_decode_board_entry(kind, text) for kind, text in self._fetch_rows(sql))

    def get_read_positions(self, reader: str, workspace: str, started_at: float) -> ReadPositions:
        """Return where `reader` resumes. It skips what `workspace` had read before `started_at`."""
        parameters: dict[str, object] = {"reader": reader, "to": workspace, "at": started_at}
        sql = """SELECT json_extract(entry, '$.up_to') FROM board INDEXED BY swarm_receipts_by_reader
            WHERE kind = 'read' AND addressee = :to AND json_extract(entry, '$.by') = :reader
            ORDER BY seq DESC LIMIT 1"""
        reader_seq = self._fetch_value(sql, parameters) or 0
        if not started_at:
            return ReadPositions(reader_seq, reader_seq)
        sql = """SELECT json_extract(entry, '$.up_to') FROM board INDEXED BY swarm_receipts
            WHERE kind = 'read' AND addressee = :to AND json_extract(entry, '$.up_to') > :seq
                AND json_extract(entry, '$.at') < :at
            ORDER BY 1 DESC LIMIT 1"""
        workspace_seq = self._fetch_value(sql, {**parameters, "seq": reader_seq})
        return ReadPositions(reader_seq, workspace_seq or reader_seq)

    def list_messages_after(
        self,
        positions: ReadPositions,
        workspace: str,
        task_ids: Sequence[str],
        *,
        with_channels: bool = True,
    ) -> dict[int, MessageEntry]:
        """Return the next messages to `task_ids`, to `workspace` or to any channel, by `seq`."""
        order = f"ORDER BY seq LIMIT {_MAX_MESSAGES_PER_READ}"
        sql = f"""SELECT seq, entry FROM board WHERE seq IN (
                SELECT * FROM (SELECT seq FROM board INDEXED BY swarm_board
                    WHERE kind = 'message' AND addressee IN (SELECT value FROM json_each(:ids))
                        AND seq > :direct_seq {order})
                UNION ALL SELECT * FROM (SELECT seq FROM board INDEXED BY swarm_board
                    WHERE kind = 'message' AND addressee = :to AND seq > :shared_seq {order})
                UNION ALL SELECT * FROM (SELECT seq FROM board INDEXED BY swarm_broadcasts
                    WHERE kind = 'message' AND addressee GLOB '#*' AND seq > :shared_seq
                        AND :with_channels {order})
            ) {order}"""
        parameters = {
            **positions._asdict(),
            "ids": json.dumps(task_ids),
            "to": workspace,
            "with_channels": with_channels,
        }
        return {
            seq: _deserialize_board_entry(MessageEntry, json.loads(text))
            for seq, text in self._fetch_rows(sql, parameters)
        }

    # History

    def append_history(self, workspace: str, direction: str, body: bytes) -> HistoryMessage:
        columns = (workspace, direction, body, time.time())
        row_id = self._execute("INSERT INTO history VALUES (?, ?, ?, ?)", columns).lastrowid
        return HistoryMessage(row_id or 0, *columns)

    def list_history(self, workspace: str | None, limit: int) -> list[HistoryMessage]:
        """Return the messages of `workspace`, or of all workspaces if it is None, newest first."""
        condition = "workspace = :workspace" if workspace else "TRUE"
        sql = f"SELECT rowid, * FROM history WHERE {condition} ORDER BY rowid DESC LIMIT :limit"
        rows = self._fetch_rows(sql, {"workspace": workspace, "limit": limit})
        return list(map(HistoryMessage._make, rows))

    def get_next_inbound(self, workspace: str, after_row_id: int) -> HistoryMessage | None:
        sql = """SELECT rowid, * FROM history
            WHERE workspace = ? AND rowid > ? AND direction = 'inbound' ORDER BY rowid LIMIT 1"""
        rows = self._fetch_rows(sql, (workspace, after_row_id))
        return HistoryMessage._make(rows[0]) if rows else None

    # Scheduler state that persists across restarts

    def list_alerts(self) -> list[Alert]:
        """Return the stored alerts, except those of a kind that this release does not have."""
        return [
            Alert(
                AlertKind(alert["kind"]),
                alert["subject"],
                alert["message"],
                alert["at"],
                alert["count"],
            )
            for alert in self._get_note("alerts", [])
            if alert["kind"] in AlertKind
        ]

    def set_alerts(self, alerts: Iterable[Alert]) -> None:
        self._set_note("alerts", [alert.serialize() for alert in alerts])

    def list_holds(self) -> list[Hold]:
        """Return the stored holds, including those that have expired."""
        return [
            Hold(
                provider=hold["agent"],
                kind=ProviderErrorKind(hold["kind"]),
                reason=hold["reason"],
                expires_at=math.inf if hold["until"] is None else hold["until"],
            )
            for hold in self._get_note("holds", [])
        ]

    def set_holds(self, holds: Iterable[Hold]) -> None:
        self._set_note("holds", [hold.serialize() for hold in holds])

    def is_swarm_paused(self) -> bool:
        return bool(self._get_note("paused", False))

    def set_swarm_paused(self, is_paused: bool) -> None:
        self._set_note("paused", is_paused)

    def get_uptime_s(self) -> float:
        """Return the last stored reading of the uptime clock."""
        return float(self._get_note("clock", 0))

    def set_uptime_s(self, uptime_s: float) -> None:
        self._set_note("clock", uptime_s)

    def get_draining_workspaces(self) -> set[str]:
        """Return the paths of the workspaces that are disabled once their hops have ended."""
        return set(self._get_note("draining", []))

    def set_draining_workspaces(self, paths: Iterable[str]) -> None:
        self._set_note("draining", sorted(paths))

    def get_output_cursor(self, workspace: str) -> int:
        """Return the row id of the last history message written to the output FIFO, or 0."""
        return int(self._get_note(f"out:{workspace}", 0))

    def set_output_cursor(self, workspace: str, row_id: int) -> None:
        self._set_note(f"out:{workspace}", row_id)

    def get_daemon_cursor(self, workspace: str) -> DaemonCursor | None:
        """Return None if no scheduler has read from the workspace's daemon yet."""
        cursor = self._get_note(f"daemon:{workspace}")
        return None if cursor is None else DaemonCursor._make(cursor)

    def set_daemon_cursor(self, workspace: str, cursor: DaemonCursor) -> None:
        self._set_note(f"daemon:{workspace}", cursor)

    def _get_note(self, key: str, default: object = None) -> Any:
        text = self._fetch_value("SELECT value FROM notes WHERE key = ?", (key,))
        return default if text is None else json.loads(text)

    def _set_note(self, key: str, value: object) -> None:
        self._execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (key, json.dumps(value)))


@contextmanager
def open_readonly_ledger(root: Root) -> Iterator[Ledger]:
    """Open the ledger for a client. A failed query in the block raises `SwarmError`."""
    if os.path.isdir(root.state_directory) and not os.access(root.state_directory, os.X_OK):
        raise SwarmError(f"permission denied: {root.state_directory}; run the command as its owner")
    reject_other_host(root)
    with closing(Ledger(root.database_file, writable=False)) as ledger:
        try:
            identity = ledger.get_record(SwarmIdentity, "")
            if identity and not ledger.is_copied(root):
                root.swarm_id = identity.swarm_id
            yield ledger
        except StorageError as error:
            if isinstance(error.__cause__, sqlite3.DatabaseError):
                raise _build_open_error(root.database_file, error.__cause__) from None
            raise
