"""Runs a project's commands on one commit in a sandbox, and decides the `Verification`.

Each run's logs and result are stored in `.onlyne/tests/<key>/<scope>/`. The key covers the tree,
the commands and the dependencies, so an unchanged tree is not tested again.
"""

import glob
import json
import os
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cache, partial
from typing import Any, Self
from weakref import WeakValueDictionary
lazy import hashlib

import gevent
from gevent.lock import Semaphore

from swarm_config import SandboxConfig
from swarm_errors import UnavailableError
from swarm_paths import read_file, read_tail, remove_file, replace_file
from swarm_process import Check, CheckResult
from swarm_sandbox import Sandbox, SandboxKind, SandboxPool, SlotState, format_scope, redact_file
from swarm_sandbox_files import remove_tree
from swarm_secrets import Redactor
from swarm_task import Verification, VerificationStatus
from swarm_test_detection import plan_base_tests
from swarm_test_results import TestReport, instrument_command, read_test_report
from swarm_text import format_count, format_single_line

_NO_TESTS_EXIT_STATUS = 5  # of pytest and unittest
_MAX_LISTED_TESTS = 100
_MAX_CACHED_RUNS = 32
_LOW_DISK_BYTES = 256 * 2**20


class CommandKind(StrEnum):
    SETUP = "setup"
    TEST = "test"
    GOAL = "goal"  # the check of a blackboard goal, which the base commit need not pass
    CHECK = "check"


@dataclass(frozen=True)
class CommandRun:
    argv: list[str]
    kind: CommandKind
    result: CheckResult
    log_path: str
    report: TestReport | None = None
    flaky_tests: list[str] = field(default_factory=list)

    @property
    def is_success(self) -> bool:
        """Whether it exited 0 with no failed test, since a pipeline can hide the exit status."""
        return self.result.exit_status == 0 and not self.failed_tests

    @property
    def has_no_tests(self) -> bool:
        """Whether a known runner finished and executed no test."""
        return self.report is not None and self.report.is_complete and not self.report.run_count

    @property
    def has_complete_results(self) -> bool:
        report = self.report
        has_exited = self.result.exit_status is not None
        return has_exited and report is not None and report.is_complete and report.has_all_names

    @property
    def passed_tests(self) -> frozenset[str]:
        return self.report.passed if self.report else frozenset()

    @property
    def failed_tests(self) -> frozenset[str]:
        return self.report.failed if self.report else frozenset()

    def describe_failure(self) -> str:
        description = self.result.describe(self.argv)
        if self.failed_tests:
            return f"{description}; failing: {format_names(self.failed_tests)}"
        return description


@dataclass(frozen=True)
class TreeRun:
    """The commands that ran on one tree, in order. A failed setup command is the last."""

    commands: list[CommandRun]
    foreign_code_reason: str | None = None
    is_program_missing: bool = False  # such a run is never reused
    needs_install: bool = False
    duration_s: float = 0
    # Generated files that the run lacked, because their source has changed; and that source
    missing_outputs: dict[str, str] = field(default_factory=dict)

    @property
    def success_counts(self) -> tuple[int, int]:
        """The successful commands and the passed tests, by which two runs of a tree compare."""
        commands = self.commands
        return sum(c.is_success for c in commands), sum(len(c.passed_tests) for c in commands)

    @property
    def is_success(self) -> bool:
        return all(command.is_success for command in self.commands)

    def select(self, *kinds: CommandKind) -> list[CommandRun]:
        return [command for command in self.commands if command.kind in kinds]

    def find(self, argv: list[str]) -> CommandRun | None:
        return next((command for command in self.commands if command.argv == argv), None)

    def encode(self) -> bytes:
        return json.dumps(asdict(self), default=sorted).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        def decode_command(fields: dict[str, Any]) -> CommandRun:
            if report := fields["report"]:
                names = {key: frozenset(report[key]) for key in ("passed", "failed")}
                fields["report"] = TestReport(**report | names)
            fields["kind"] = CommandKind(fields["kind"])
            fields["result"] = CheckResult(*fields["result"])
            return CommandRun(**fields)

        fields = json.loads(content)
        return cls(**fields | {"commands": list(map(decode_command, fields["commands"]))})


# Decisions


def format_names(names: Iterable[str], limit: int = 5) -> str:
    ordered = sorted(names)
    text = ", ".join(format_single_line(name, 120) for name in ordered[:limit])
    return f"{text} and {len(ordered) - limit:,} more" if len(ordered) > limit else text


def combine_reruns(first: TreeRun, second: TreeRun) -> TreeRun:
    """Return `second`, with the tests that failed in only one of the two runs marked as flaky."""
    commands = []
    for command in second.commands:
        earlier = first.find(command.argv)
        flaky_tests: Iterable[str] = []
        if earlier and not earlier.is_success:
            if command.is_success and command.kind is not CommandKind.SETUP:
                flaky_tests = earlier.failed_tests or [shlex.join(command.argv)]
            else:
                flaky_tests = earlier.failed_tests & command.passed_tests
        elif earlier and not command.is_success:
            flaky_tests = command.failed_tests or [shlex.join(command.argv)]
            command = earlier
        commands.append(replace(command, flaky_tests=sorted(flaky_tests)))
    return replace(second, commands=commands)


def _list_missing_tests(command: CommandRun, base_command: CommandRun) -> frozenset[str]:
    """Return the tests that passed reliably in `base_command`, and did not run in `command`."""
    expected = base_command.passed_tests - set(base_command.flaky_tests)
    report = command.report
    base_report = base_command.report
    if report and base_report and not report.has_all_names:
        return expected if report.run_count < base_report.run_count else frozenset()
    executed = command.passed_tests | command.failed_tests
    # Parameters in a name may differ between runs, so a new case replaces a missing one.
    new_cases = executed - base_command.passed_tests - base_command.failed_tests
    new_counts = Counter(map(_strip_parameters, new_cases))
    missing_counts = Counter(map(_strip_parameters, expected - executed))
    return frozenset(
        name
        for name in expected - executed
        if missing_counts[_strip_parameters(name)] > new_counts[_strip_parameters(name)]
    )


def _strip_parameters(test_name: str) -> str:
    return test_name.partition("[")[0] if test_name.endswith("]") else test_name


def _fails_as_expected(command: CommandRun, reference: CommandRun | None) -> bool:
    """Return whether each failure of `command` is also one of `reference`, by name."""
    if reference is None or not (command.has_complete_results and reference.has_complete_results):
        return False
    return bool(command.failed_tests) and command.failed_tests <= reference.failed_tests


def _is_empty_run(command: CommandRun, base_command: CommandRun | None) -> bool:
    """Return whether `command` exited non-zero only because its runner found no test."""
    if not command.has_no_tests:
        return False
    if command.result.exit_status == _NO_TESTS_EXIT_STATUS:
        return True
    return bool(
        base_command and base_command.has_no_tests and base_command.result == command.result
    )


def find_blocking_failure(run: TreeRun, baseline: TreeRun) -> CommandRun | None:
    """Return the first failed command of `run` that `baseline` does not excuse."""
    for command in run.commands:
        base_command = baseline.find(command.argv)
        if command.is_success:
            continue
        if command.kind is CommandKind.CHECK and base_command and not base_command.is_success:
            continue
        if command.kind is CommandKind.TEST:
            if _is_empty_run(command, base_command):
                continue
            if (
                base_command
                and _fails_as_expected(command, base_command)
                and not _list_missing_tests(command, base_command)
            ):
                continue
        return command
    return None


def describe_baseline_failure(baseline: TreeRun) -> str | None:
    failed = [c for c in baseline.commands if not c.is_success and not _is_empty_run(c, None)]
    if not failed:
        return None
    descriptions = "; ".join(command.describe_failure() for command in failed)
    return f"the base commit already fails: {descriptions} (log: {failed[0].log_path})"


def _describe_test_change(
    run: TreeRun, baseline: TreeRun, restored_run: TreeRun | None, edited_inline_tests: list[str]
) -> str | None:
    """Return why `run` does not show that the base commit's tests pass, or None if it does."""
    for command in restored_run.commands if restored_run else ():
        is_excused = _fails_as_expected(command, run.find(command.argv))
        base_command = baseline.find(command.argv)
        is_empty_on_base = bool(base_command and base_command.has_no_tests and command.has_no_tests)
        if not (command.is_success or is_excused or is_empty_on_base):
            return f"with the base commit's tests, {command.describe_failure()}"
    for base_command in baseline.select(CommandKind.TEST):
        if command_run := run.find(base_command.argv):
            if missing := _list_missing_tests(command_run, base_command):
                return (
                    f"tests that passed on the base commit no longer run: {format_names(missing)}"
                )
        elif (_count_tests(run, "run_count") or 0) < len(base_command.passed_tests):
            return (
                f"the base commit's test command `{shlex.join(base_command.argv)}` no longer runs"
            )
    if edited_inline_tests:
        return f"tests inside source files were edited: {format_names(edited_inline_tests)}"
    return None


def _count_tests(run: TreeRun, attribute: str) -> int | None:
    reports = [c.report for c in run.select(CommandKind.TEST, CommandKind.GOAL) if c.report]
    return sum(getattr(report, attribute) for report in reports) if reports else None


def _describe_missing_evidence(run: TreeRun, restored_run: TreeRun | None) -> str | None:
    """Return why `run` or `restored_run` says nothing about the tree's code, or None."""
    tests = run.select(CommandKind.TEST, CommandKind.GOAL)
    if not tests:
        return 'there is no test command; set "verify" in the sandbox'
    if all(command.report and not command.report.run_count for command in tests):
        skipped_count = _count_tests(run, "skipped_count")
        skipped = f" ({skipped_count:,} skipped)" if skipped_count else ""
        return f"`{shlex.join(tests[0].argv)}` executed no test{skipped}"
    for command in tests:
        if command.report and not command.report.is_complete:
            return f"`{shlex.join(command.argv)}` exited 0 before its tests had finished"
    return run.foreign_code_reason or (restored_run.foreign_code_reason if restored_run else None)


def decide_verification(
    run: TreeRun,
    baseline: TreeRun,
    restored_run: TreeRun | None = None,
    edited_inline_tests: Sequence[str] = (),
) -> Verification:
    """Return the first status that applies, in the order of `VerificationStatus`.

    `restored_run` is the base commit's tests on the code of `run`, if those tests were changed.
    """
    tests = run.select(CommandKind.TEST, CommandKind.GOAL)
    failing_tests = {name for command in tests for name in command.failed_tests}
    logs = [command.log_path for command in run.commands]
    run_count = _count_tests(run, "run_count")
    if failure := find_blocking_failure(run, baseline):
        status = VerificationStatus.FAILED
        reason = failure.describe_failure()
        base_command = baseline.find(failure.argv)
        if base_command and _fails_as_expected(failure, base_command):
            missing = format_names(_list_missing_tests(failure, base_command))
            reason += f"; tests that passed on the base commit no longer run: {missing}"
        logs = [failure.log_path]
    elif change := _describe_test_change(run, baseline, restored_run, list(edited_inline_tests)):
        status = VerificationStatus.TESTS_CHANGED
        reason = change
        for command in restored_run.commands if restored_run else ():
            failing_tests |= command.failed_tests
            logs.append(command.log_path)
    elif missing_evidence := _describe_missing_evidence(run, restored_run):
        status = VerificationStatus.UNVERIFIED
        reason = missing_evidence
    elif failing_tests and not all(command.is_success for command in tests):
        status = VerificationStatus.NO_NEW_FAILURES
        reason = f"these fail on the base commit too: {format_names(failing_tests)}"
    else:
        status = VerificationStatus.PASSED
        failing_tests = set()
        reason = (
            f"{format_count(run_count, 'test')} passed" if run_count else "every command exited 0"
        )
    flaky_tests = {name for command in run.commands for name in command.flaky_tests}
    base_flaky_tests = {name for command in baseline.commands for name in command.flaky_tests}
    return Verification(
        status,
        reason,
        tests_run=run_count,
        tests_skipped=_count_tests(run, "skipped_count"),
        failing_tests=sorted(failing_tests)[:_MAX_LISTED_TESTS],
        flaky_tests=sorted(flaky_tests)[:_MAX_LISTED_TESTS],
        has_new_flaky_tests=bool(flaky_tests - base_flaky_tests),
        commands=[command.argv for command in tests],
        log_paths=logs,
        baseline_failure=describe_baseline_failure(baseline),
    )


# Running


@dataclass(frozen=True)
class TestPlan:
    """What to run. Hops with equal plans can be tested together."""

    config: SandboxConfig
    workspace_env: Mapping[str, str]
    goal_commands: list[list[str]] = field(default_factory=list)
    is_remote: bool = False


@dataclass(frozen=True)
class TestContext:
    """For whom, and where, a plan runs."""

    plan: TestPlan
    family: str
    attempt: str  # a failure is reused only within one attempt, since its cause may be outside
    path_env: Mapping[str, str]  # the `ONLYNE_SWARM_*` variables
    run_check: Callable[[Check], CheckResult]

    @property
    def scope(self) -> str:
        return format_scope(self.family, self.attempt)


class Verifier:
    """At most `worker_count` runs on this host execute at once; None derives it from the cores."""

    def __init__(
        self, pool: SandboxPool, redactor: Redactor, worker_count: int | None = None
    ) -> None:
        self.last_duration_s = 0.0  # of the latest run
        self._pool = pool
        # Most runners use several cores. A second worker keeps a baseline from delaying the gate.
        self._workers = Semaphore(worker_count or max((os.process_cpu_count() or 1) // 2, 2))
        self.redactor = redactor
        self._recent_runs: dict[str, TreeRun] = {}
        self._prepared_sandbox: Sandbox | None = None
        self._locks: WeakValueDictionary[str, Semaphore] = WeakValueDictionary()

    def run_baseline(self, context: TestContext, base_commit: str) -> TreeRun:
        """Run the commands on `base_commit`, unless any family has seen them pass there."""
        context = replace(context, plan=replace(context.plan, goal_commands=[]))
        run = partial(self._run, context, base_commit, is_baseline=True)
        first = run()
        return first if first.is_success else combine_reruns(first, run(is_rerun=True))

    def verify(
        self, context: TestContext, commit: str, base_commit: str, *, confirms_failure: bool = True
    ) -> Verification:
        """Test `commit`, and compare the result with that of `base_commit`.

        A failure is run once more if `confirms_failure`. Raise `SwarmError` or `OSError` for a
        fault of git or the disk, which says nothing about the commit.
        """
        git = self._pool.repository.git
        tree = git.resolve_tree(commit)
        is_unchanged = tree == git.resolve_tree(base_commit) and not context.plan.goal_commands
        run = None if is_unchanged else self._run(context, commit)
        baseline = self.run_baseline(context, base_commit)
        if run is None:
            verification = decide_verification(baseline, baseline)
            return self._redact(replace(verification, tree=tree, base_commit=base_commit))
        if confirms_failure and find_blocking_failure(run, baseline):
            run = combine_reruns(run, self._run(context, commit, is_rerun=True))
        restored_run = None
        edited_inline_tests: list[str] = []
        if not find_blocking_failure(run, baseline):
            restored_run, edited_inline_tests = self._run_base_tests(
                context, commit, base_commit, run, baseline
            )
        verification = decide_verification(run, baseline, restored_run, edited_inline_tests)
        verification = replace(verification, tree=tree, base_commit=base_commit)
        return self._redact(replace(verification, needs_install=run.needs_install))

    def verify_base(self, plan: TestPlan, workspace_path: str, commit: str) -> Verification:
        """Run `plan` on `commit` now, on this host and for no task."""
        root = self._pool.root
        run_id = os.urandom(4).hex()
        directory = f"{root.tests_directory}/{run_id}"
        os.makedirs(directory)
        path_env = {
            "ONLYNE_SWARM_ROOT": root.path,
            "ONLYNE_SWARM_WORKSPACE": workspace_path,
            "ONLYNE_SWARM_HOP_DIR": directory,
            "ONLYNE_SWARM_RUN_DIR": directory,
        }
        context = TestContext(plan, run_id, "1", path_env, self._pool.run_check)
        self._run(context, commit)  # unlike a baseline, this reuses no other family's run
        return self.verify(context, commit, commit)

    def _redact(self, verification: Verification) -> Verification:
        """Remove secrets from the text that test output can influence."""
        redact = self.redactor.redact_text
        return replace(
            verification,
            reason=redact(verification.reason),
            baseline_failure=verification.baseline_failure
            and redact(verification.baseline_failure),
            failing_tests=list(map(redact, verification.failing_tests)),
            flaky_tests=list(map(redact, verification.flaky_tests)),
        )

    def _run_base_tests(
        self, context: TestContext, commit: str, base_commit: str, run: TreeRun, baseline: TreeRun
    ) -> tuple[TreeRun | None, list[str]]:
        """Run the base commit's tests on the code of `commit`, if `run` did not already.

        Also return the source files whose inline tests were edited.
        """
        repository = self._pool.repository
        git = repository.git
        commands = [command.argv for command in baseline.select(CommandKind.TEST)]
        if not baseline.commands or baseline.commands[-1].kind is not CommandKind.SETUP:
            has_same_commands = all(map(run.find, commands))
        else:  # the base commit's setup failed, so its commands were never detected
            commands = [command.argv for command in run.select(CommandKind.TEST)]
            has_same_commands = True
        if not commands:
            return None, []
        plan = plan_base_tests(
            git.list_changed_paths(base_commit, commit),
            cache(partial(git.read_blob, base_commit)),
            cache(partial(git.read_blob, commit)),
            commands,
            repository.prefix,
        )
        if has_same_commands and not plan.needs_run:
            return None, plan.edited_inline_tests
        index_path = f"{self._pool.local_directory}-{os.urandom(4).hex()}.index"
        os.makedirs(self._pool.local_directory, exist_ok=True)
        tree = repository.build_tree(
            commit, base_commit, plan.restored_paths, plan.spliced_files, index_path
        )
        restored_commit = git.create_commit(tree, commit, "Restore the base commit's tests\n")
        config = replace(context.plan.config, checks=[])
        context = replace(context, plan=replace(context.plan, config=config, goal_commands=[]))
        restored_run = self._run(context, restored_commit, commands)
        if not restored_run.is_success:
            rerun = self._run(context, restored_commit, commands, is_rerun=True)
            restored_run = combine_reruns(restored_run, rerun)
        return restored_run, plan.edited_inline_tests

    @contextmanager
    def prepare_sandbox(self, context: TestContext) -> Iterator[None]:
        """Begin to reset an idle sandbox for the next run, whose commit the block has yet to make."""
        pool = self._pool
        sandbox = None
        if not (self._prepared_sandbox or context.plan.is_remote):
            sandbox = pool.claim_idle(SandboxKind.TEST, SlotState.TESTING, pool.local_directory)
        if sandbox:
            self._prepared_sandbox = sandbox
            sandbox.begin_reset(context.scope)
        try:
            yield
        finally:
            if sandbox and self._prepared_sandbox is sandbox:
                self._prepared_sandbox = None
                try:
                    sandbox.cancel_reset()
                finally:
                    pool.release(sandbox)

    def _run(
        self,
        context: TestContext,
        commit: str,
        test_commands: list[list[str]] | None = None,
        *,
        is_rerun: bool = False,
        is_baseline: bool = False,
    ) -> TreeRun:
        """Return a stored run of the tree of `commit`, or make one.

        `test_commands` replaces the configured or detected ones. The tests run without the
        checkout's generated files whose source has changed. If they need such a file, they run
        with it, and so prove nothing about that source.
        """
        run_tree = partial(self._run_once, context, commit, test_commands, is_rerun, is_baseline)
        run = run_tree(keeps_stale_outputs=is_baseline)
        if run.is_success or not run.missing_outputs:
            return run
        stale_run = run_tree(keeps_stale_outputs=True)
        if stale_run.success_counts <= run.success_counts:
            return run
        reason = (
            f"the tests need {format_names(run.missing_outputs)}, generated in your checkout from "
            f"another version of {format_names(set(run.missing_outputs.values()))}; "
            'regenerate it in the sandbox\'s "setup"'
        )
        return replace(stale_run, foreign_code_reason=reason)

    def _run_once(
        self,
        context: TestContext,
        commit: str,
        test_commands: list[list[str]] | None,
        is_rerun: bool,
        is_baseline: bool,
        *,
        keeps_stale_outputs: bool,
    ) -> TreeRun:
        plan = context.plan
        config = plan.config
        arguments = (arg for argv in (config.verify, config.setup, *config.checks) for arg in argv)
        key = _hash(
            self._pool.repository.git.resolve_tree(commit),
            asdict(plan),
            test_commands,
            is_rerun,
            keeps_stale_outputs and not is_baseline,
            [_read_mtime(argument) for argument in arguments if argument.startswith("/")],
        )
        scoped_key = f"{key}/{context.scope}"
        with self._locks.setdefault(scoped_key, Semaphore()):
            run = self._recent_runs.pop(scoped_key, None)
            if run is None:
                with nullcontext() if plan.is_remote else self._workers:
                    run = self._run_in_sandbox(
                        context, commit, test_commands, key, is_baseline, keeps_stale_outputs
                    )
                self.last_duration_s = run.duration_s
            if not run.is_program_missing:
                self._recent_runs[scoped_key] = run
            if len(self._recent_runs) > _MAX_CACHED_RUNS:
                del self._recent_runs[next(iter(self._recent_runs))]
        return run

    def _run_in_sandbox(
        self,
        context: TestContext,
        commit: str,
        test_commands: list[list[str]] | None,
        key: str,
        is_baseline: bool,
        keeps_stale_outputs: bool,
    ) -> TreeRun:
        pool = self._pool
        plan = context.plan
        if self._prepared_sandbox and not plan.is_remote:
            sandbox = self._prepared_sandbox
            self._prepared_sandbox = None
        else:
            sandbox = pool.acquire(SandboxKind.TEST, SlotState.TESTING, is_remote=plan.is_remote)
        port_index = pool.allocate_port_index(SandboxKind.TEST)
        reset = partial(
            sandbox.reset,
            *(commit, commit, plan.config, plan.workspace_env, context.scope),
            finds_stale_outputs=not keeps_stale_outputs,
        )
        is_reusable = False
        try:
            reset()
            is_reusable = not plan.is_remote  # an interrupted remote command may still run
            directory = (
                f"{pool.root.tests_directory}/{_hash(key, sandbox.sync_result['fingerprint'])}"
            )
            run = _find_stored_run(directory, context, is_baseline=is_baseline)
            if run is None:
                directory = f"{directory}/{context.scope}"
                session = _TestSession(pool, sandbox, context, reset, directory, port_index)
                run = session.run_all(test_commands, self.redactor)
                if not run.is_program_missing:
                    replace_file(f"{directory}/run.json", run.encode())
            is_reusable = True
            return run
        finally:
            pool.release_port_index(port_index)
            sandbox.cancel_reset()
            sandbox.kill_check_processes()
            if is_reusable:
                pool.release(sandbox)
            else:
                pool.delete(sandbox)


@dataclass
class _TestSession:
    """One run of a plan's commands in a sandbox that has been reset."""

    pool: SandboxPool
    sandbox: Sandbox
    context: TestContext
    reset_sandbox: Callable[[], None]
    log_directory: str
    port_index: int

    def run_all(self, test_commands: list[list[str]] | None, redactor: Redactor) -> TreeRun:
        plan = self.context.plan
        config = plan.config
        sandbox = self.sandbox
        remove_tree(self.log_directory)
        os.makedirs(self.log_directory)
        started_at = time.monotonic()
        runs = self._run_setup(redactor)
        if not all(run.is_success for run in runs):
            return TreeRun(runs, missing_outputs=self._list_missing_outputs())
        env = self.pool.inherited.env | self._build_env()
        if test_commands is None:
            test_commands = sandbox.list_test_commands(config, env)
        commands: dict[tuple[str, ...], CommandKind] = {}
        for kind, argvs in (
            (CommandKind.TEST, test_commands),
            (CommandKind.GOAL, plan.goal_commands),
            (CommandKind.CHECK, config.checks),
        ):
            for argv in argvs:
                commands.setdefault(tuple(argv), kind)
        modified_by_setup = sandbox.worktree.list_modified_paths() if len(commands) > 1 else []
        for index, (command, kind) in enumerate(commands.items()):
            if index and sandbox.worktree.list_modified_paths() != modified_by_setup:
                self.reset_sandbox()
                self._run_setup(redactor)
            runs.append(self._run_command(list(command), kind, f"{kind}-{index + 1}", redactor))
        is_program_missing = any(
            sandbox.find_missing_program(run.argv, env)
            for run in runs
            if run.kind is CommandKind.TEST and not run.is_success
        )
        return TreeRun(
            runs,
            sandbox.sync_result["foreign_code_reason"],
            is_program_missing,
            bool(sandbox.sync_result["install_commands"]),
            time.monotonic() - started_at,
            self._list_missing_outputs(),
        )

    def _list_missing_outputs(self) -> dict[str, str]:
        outputs = self.sandbox.sync_result["stale_outputs"]
        regenerated = self.sandbox.read_mtimes(outputs)
        return {path: source for path, source in outputs.items() if path not in regenerated}

    def _build_env(self) -> dict[str, str]:
        env = self.sandbox.build_env(self.context.plan.workspace_env, self.port_index)
        return {**env, **self.context.path_env}

    def _run_setup(self, redactor: Redactor) -> list[CommandRun]:
        for path in self.sandbox.sync_result["stale_outputs"]:
            remove_file(f"{self.sandbox.top}/{path}")
        runs: list[CommandRun] = []
        for argv in self.sandbox.list_setup_commands(self.context.plan.config):
            runs.append(
                self._run_command(argv, CommandKind.SETUP, f"setup-{len(runs) + 1}", redactor)
            )
            if not runs[-1].is_success:
                break
        return runs

    def _run_command(
        self, argv: list[str], kind: CommandKind, name: str, redactor: Redactor
    ) -> CommandRun:
        config = self.context.plan.config
        directory = self.sandbox.path
        log_path = f"{self.log_directory}/{name}.log"
        report_directory = f"{self.log_directory}/{name}"
        check = self.sandbox.build_check(argv, self._build_env(), log_path, config)
        runs_tests = kind in (CommandKind.TEST, CommandKind.GOAL)
        if runs_tests:
            os.makedirs(report_directory)
            for pattern in config.results:
                for path in glob.glob(pattern, root_dir=directory, recursive=True):
                    if os.path.realpath(f"{directory}/{path}").startswith(self.sandbox.top):
                        remove_file(f"{directory}/{path}")
            env = self.pool.inherited.env | check.env
            instrumented, overrides = instrument_command(
                check.argv, directory, env, report_directory
            )
            isolation = check.isolation and check.isolation.add_writable(report_directory)
            check = check._replace(
                argv=instrumented, env=check.env | overrides, isolation=isolation
            )
        try:
            result = self.context.run_check(check)
        except BaseException:  # nothing will read the partial output, which may hold a secret
            remove_file(log_path)
            remove_tree(report_directory)
            raise
        if result.exit_status != 0:
            self._require_disk_space(log_path)
        report = None
        if runs_tests:
            arguments = (log_path, report_directory, directory, config.results)
            report = gevent.get_hub().threadpool.apply(read_test_report, arguments)
            remove_tree(report_directory)
        redact_file(redactor, log_path)
        if report and redactor:
            passed, failed = (_redact_names(redactor, n) for n in (report.passed, report.failed))
            report = replace(report, passed=passed, failed=failed)
        return CommandRun(argv, kind, result, log_path, report)

    def _require_disk_space(self, log_path: str) -> None:
        """Raise `UnavailableError` if a full disk may have caused the failure in `log_path`."""
        mentions_full_disk = "No space left on device" in read_tail(log_path, 2**16)
        if self.pool.is_disk_full() or (
            mentions_full_disk and self.pool.is_disk_full(_LOW_DISK_BYTES)
        ):
            raise UnavailableError("the disk is full")


def _redact_names(redactor: Redactor, names: frozenset[str]) -> frozenset[str]:
    """Test names may contain their parameters. One pass over all names finds most runs clean."""
    text = "\n".join(names)
    if redactor.redact_text(text) == text:
        return names
    return frozenset(map(redactor.redact_text, names))


def _find_stored_run(directory: str, context: TestContext, *, is_baseline: bool) -> TreeRun | None:
    """Return this attempt's run, or a successful one of this family (for a baseline: any family)."""
    with suppress(FileNotFoundError):
        for scope in os.listdir(directory):
            if is_baseline or scope.startswith(context.family):
                content = read_file(f"{directory}/{scope}/run.json")
                run = TreeRun.decode(content) if content else None
                if run and (run.is_success or scope == context.scope):
                    return run
    return None


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def _read_mtime(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.isfile(path) else None
