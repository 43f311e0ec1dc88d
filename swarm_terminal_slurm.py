"""The terminal `slurm`, which runs each hop as one Slurm job. `main` is the job's check runner.

Slurm receives only a stub script, so it never stores a secret. The stub executes a launcher script
in the hop's directory. The launcher claims the hop by deleting itself, so a hop runs at most once,
whatever happened to its `sbatch`. It appends its progress to a report file, and announces each
addition with an empty file in `Root.notification_directory`. The terminal polls those files, and
makes one `squeue` call for all jobs.

A gated hop's job also starts a check runner, which only files can reach. The scheduler writes a
request file, outside every directory that an isolated agent can write, and the check runner writes
the result beside it. Removing or replacing the request stops the check. The check runner exits when
the report file is removed or the launcher exits.

A process may exit 0 on Slurm's SIGTERM. The controller changes a job's state before it sends a
signal, so an exit or a check result counts only after a later `squeue` call shows no such state.

A job outlives its scheduler, so the names and formats of these files must stay compatible.
"""

import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import batched, count
from typing import Any, NamedTuple, TypedDict

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from gevent.pool import Group

from swarm_errors import SwarmError, UnavailableError, convert_storage_errors
from swarm_isolation import IsolationSpec, run_confined_check
from swarm_paths import (
    REMOTE_VARIABLE,
    Root,
    generate_id,
    is_networked,
    read_shared_file,
    remove_file,
    replace_file,
    write_file,
)
from swarm_process import (
    Check,
    CheckResult,
    InheritedEnvironment,
    LaunchSpec,
    build_launch_script,
    build_python_command,
    invalidate_file_cache,
    locate_program,
    run_command,
)
from swarm_task import (
    EXITED_UNOBSERVED_REASON,
    MAX_HOP_ATTEMPTS,
    AlertKind,
    FailureKind,
    Outcome,
    Task,
    TerminalAddress,
    make_failure,
)
from swarm_terminal import (
    RemoteJob,
    Terminal,
    TerminalContext,
    TerminalSession,
    generate_process_marker,
    is_process_marker,
)
from swarm_text import encode_text, format_single_line

# Slurm's commands

_PROGRAMS = ("sbatch", "squeue", "scancel")
# These would hide jobs, change what sbatch submits, or describe a job that the scheduler runs in.
_EXCLUDED_VARIABLE = re.compile(
    r"(SQUEUE|SCANCEL)_.*|SBATCH_(ARRAY_INX|CLUSTERS|WAIT)|SLURM_(?!CONF|JWT).*|SLURMD_NODENAME"
)
# --array, --clusters, --wait, --wrap and --test-only. sbatch accepts a prefix of a long option.
_UNSUPPORTED_OPTION = re.compile(r"-[aMW].*|--(ar|cl|wr|te).*|--wait")
_TRANSIENT_ERROR = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes|standby mode"
    r"|Communication connection failure|Connection (refused|reset)|try again|queue full"
    r"|temporarily|(Assoc|QOS)\w*SubmitJob",
    re.IGNORECASE,
)
_QUEUE_FULL_TEXT = "sleeping and retrying"  # after this, sbatch would retry for two minutes
_SQUEUE_FIELDS = ("JobID", "State", "exit_code", "BatchHost", "Reason", "Name", "WorkDir")
# The exit code is a wait status through 22.05, and later `status:signal` or empty.
_SQUEUE_ROW = re.compile(
    r"(?P<job_id>\d[^|\s]*)\|(?P<state>[A-Z_]+)\|(?:(?P<status>-?\d+)(?::(?P<signal>\d+))?)?"
    r"\|(?P<node>[^|\s]*)\|(?P<reason>[^|]*)\|(?P<name>[^|]*)(?P<tail>\|.*\|)",
    re.DOTALL,
)
_CLUSTER_HEADING = re.compile(r"(?m)^CLUSTER: \S+\n")
_MAX_WAIT_STATUS = 0xFFFF
_NO_NODE = "n/a"
_SCANCEL_BATCH_SIZE = 1000

_EXITED_STATES = frozenset({"COMPLETED", "FAILED"})  # the launcher ended, not Slurm
_OUT_OF_MEMORY = make_failure(
    "the Slurm job exceeded its memory limit; raise --mem in terminal_args"
)
_FAILURE_BY_STATE = {
    "TIMEOUT": make_failure(
        "its Slurm time limit; raise --time in terminal_args", FailureKind.TIMED_OUT
    ),
    "DEADLINE": make_failure(
        "its Slurm deadline; see --deadline in terminal_args", FailureKind.TIMED_OUT
    ),
    "OUT_OF_MEMORY": _OUT_OF_MEMORY,
    "CANCELLED": make_failure("the Slurm job was cancelled outside onlyne-swarm"),
}
_INTERRUPTED_STATES = frozenset({"NODE_FAIL", "BOOT_FAIL", "PREEMPTED"})  # the hop is retried
_ALLOCATED_STATES = frozenset({"RUNNING", "SUSPENDED", "STOPPED"})
_FINAL_STATES = _EXITED_STATES | _INTERRUPTED_STATES | _FAILURE_BY_STATE.keys()


class SlurmJob(NamedTuple):
    """One row of `squeue`."""

    job_id: str
    state: str
    wait_status: int | None  # None if Slurm has no exit code
    node: str
    reason: str
    name: str
    is_in_root: bool  # its working directory is the swarm's root

    @property
    def has_ended(self) -> bool:
        return self.state in _FINAL_STATES

    @property
    def exit_status(self) -> int | None:
        """The launcher's exit status, or None unless it exited by itself."""
        if self.state not in _EXITED_STATES or self.wait_status is None:
            return None
        return os.WEXITSTATUS(self.wait_status) if os.WIFEXITED(self.wait_status) else None


def parse_squeue_output(output: str, root_path: str) -> list[SlurmJob]:
    """Parse rows of `_SQUEUE_FIELDS`. A name or a directory may contain the separator or a newline.

    Raise `SwarmError` for any other output, since a skipped row would mean that its job is gone.
    """
    jobs = []
    for text in filter(None, re.split(r"(?<=\|)\n", _CLUSTER_HEADING.sub("", output).strip())):
        row = _SQUEUE_ROW.fullmatch(text)
        if row is None:
            raise SwarmError(
                f"cannot parse the output of squeue ({format_single_line(text, 160)}); "
                "use Slurm 22.05 or later, and put its own squeue first on PATH"
            )
        job = SlurmJob(
            job_id=row["job_id"],
            state=row["state"],
            wait_status=_decode_exit_code(row["status"], row["signal"]),
            node=row["node"],
            reason=row["reason"],
            name=row["name"],
            is_in_root=row["tail"].endswith(f"|{root_path}|"),
        )
        jobs.append(job)
    return jobs


def _decode_exit_code(status: str | None, signal_number: str | None) -> int | None:
    """Return the wait status for the two parts of an `exit_code` field."""
    if status is None:
        return None
    wait_status = int(status) if signal_number is None else int(signal_number) or int(status) << 8
    return wait_status if 0 <= wait_status <= _MAX_WAIT_STATUS else None


def build_command_error(program: str, stderr: str) -> SwarmError:
    """Return the error for a failed Slurm command: an `UnavailableError` if a retry may succeed."""
    lines = stderr.replace(f"{program}: error: ", "").strip().splitlines()
    error_text = format_single_line("; ".join(lines), 400)
    if program == "sbatch" and not _TRANSIENT_ERROR.search(stderr):
        return SwarmError(f"sbatch rejected the job ({error_text}); check terminal_args")
    if _QUEUE_FULL_TEXT in stderr:
        return UnavailableError(f"the Slurm queue is full ({error_text})")
    return UnavailableError(f"{program} failed ({error_text})")


class SlurmClient:
    """Runs `sbatch`, `squeue` and `scancel`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = {
            name: value for name, value in env.items() if not _EXCLUDED_VARIABLE.fullmatch(name)
        }

    def validate_arguments(self, terminal_args: Sequence[str]) -> None:
        """Raise `SwarmError` if a command is missing, or `terminal_args` has an unsupported option."""
        for program in _PROGRAMS:
            locate_program(program, self._env, "start the scheduler on a Slurm submit host")
        for argument in terminal_args:
            if _UNSUPPORTED_OPTION.fullmatch(argument):
                raise SwarmError(
                    f"terminal_args has the unsupported option {argument}: a hop must be one job "
                    "on the local cluster; remove the option"
                )

    def validate_submission(self, terminal_args: Sequence[str]) -> None:
        """Raise what `submit_job` would raise, without creating a job."""
        self.validate_arguments(terminal_args)
        self._run_command("sbatch", *terminal_args, "--test-only", stdin=b"#!/bin/sh\n")

    def submit_job(
        self, name: str, script: str, cwd: str, terminal_args: Sequence[str]
    ) -> str | None:
        """Submit `script`, and return the job id, or None if `--quiet` suppresses it.

        After an `UnavailableError`, the job may exist nevertheless.
        """
        fixed_options = ["--parsable", "--no-requeue", f"--job-name={name}", f"--chdir={cwd}"]
        argv = ["sbatch", "--output=/dev/null", *terminal_args, *fixed_options]
        match = re.search(r"(?m)^\d+", self._run_command(*argv, stdin=encode_text(script)))
        return match[0] if match else None

    def list_jobs(self, root_path: str, *, of_all_users: bool = False) -> list[SlurmJob]:
        """Return this user's jobs. Slurm purges a job some minutes after it ends."""
        row_format = ",".join(f"{field}:|" for field in _SQUEUE_FIELDS)
        options = ["--all", "--noheader", "--states=all", "-O", row_format]
        if not of_all_users:
            options.append("--me")
        return parse_squeue_output(self._run_command("squeue", *options), root_path)

    def get_version(self) -> str:
        return format_single_line(self._run_command("squeue", "--version"), 40)

    def cancel_jobs(self, job_ids: Sequence[str]) -> None:
        for batch in batched(job_ids, _SCANCEL_BATCH_SIZE, strict=False):
            self._run_command("scancel", "--quiet", *batch)

    def _run_command(self, *argv: str, stdin: bytes = b"") -> str:
        result = run_command(
            argv, self._env, stdin=stdin, abort_on_stderr=_QUEUE_FULL_TEXT.encode()
        )
        # An empty list of jobs is valid, so it must not be mistaken for a failed query.
        has_failed_query = "slurm_load_jobs error" in result.stderr
        if result.exit_status or has_failed_query:
            raise build_command_error(argv[0], result.stderr)
        return result.stdout


# One job

FILE_VISIBILITY_TIMEOUT_S = 60  # how long NFS, with default options, may hide a new file
_RESULT_POLL_INTERVAL_S = 0.2
# Slurm signals a job's processes one at a time, so a child can exit before its parent is signalled.
_SIGNAL_DELIVERY_DELAY_S = 0.1
_EXIT_POLLING_PERIOD_S = 5  # after an exit, `squeue` runs at its highest rate for this long
_NO_CHECKS_LINE = "no checks\n"  # the job ends with its agent
_OOM_KILL_LINE = re.compile(r"(?m)^oom_kill [1-9]")
# Release 0.8.0 put no swarm id in a job's name, and its check requests in the hop's directory.
_LEGACY_JOB_NAME = re.compile(r"swarm-hop-[0-9a-f]{12}-\d+")
_START_LINE = re.compile(r"began (\d+) (\S+)\n")
_EXIT_LINE = re.compile(r"ended (\d+) (signalled)?\n")
_FILE_SIZE_LINE = re.compile(r"(?m)^ *(\d+) (stdout|progress\.jsonl|result\.json)$")


class AgentExit(NamedTuple):
    """The agent's exit, as the launcher reported it."""

    exit_status: int
    was_signalled: bool  # the launcher received SIGTERM, as it does when Slurm ends the job
    was_out_of_memory: bool = False  # the kernel killed a process of the job


class JobResult(NamedTuple):
    """What a job's end means for its hop. With no status and no failure, the terminal died."""

    exit_status: int | None = None
    failure: Outcome | None = None
    termination_cause: str | None = None


def determine_job_result(
    job: SlurmJob,
    agent_exit: AgentExit | None,
    *,
    is_withdrawn: bool,
    is_cancel_requested: bool,
) -> JobResult:
    """Return the result of `job`, which has ended. `is_withdrawn`: its launcher never ran."""
    if job.state == "CANCELLED" and is_withdrawn and job.node != _NO_NODE:
        return JobResult()  # allocated but never started, as after a failed prolog: a false start
    if job.state in _FAILURE_BY_STATE:
        return JobResult(failure=None if is_cancel_requested else _FAILURE_BY_STATE[job.state])
    if job.state in _INTERRUPTED_STATES:
        return JobResult(termination_cause=f"Slurm job state {job.state}")
    if agent_exit and agent_exit.was_out_of_memory and not is_cancel_requested:
        return JobResult(failure=_OUT_OF_MEMORY)
    if is_withdrawn and not is_cancel_requested:
        return JobResult(
            failure=make_failure(
                f"the node {job.node} did not run the launcher script ({job.reason}); "
                "check terminal_args, and that the node mounts the swarm's root at the same path"
            )
        )
    return JobResult(agent_exit.exit_status if agent_exit else job.exit_status)


def determine_purged_job_result(
    agent_exit: AgentExit | None, *, exited_before_adoption: bool
) -> JobResult:
    """Return the result of a job that `squeue` no longer lists."""
    if agent_exit and agent_exit.was_out_of_memory:
        return JobResult(failure=_OUT_OF_MEMORY)
    if agent_exit and agent_exit.was_signalled:
        detail = "the Slurm job received SIGTERM, and squeue no longer lists it; see sacct"
        return JobResult(failure=make_failure(detail))
    if agent_exit:
        return JobResult(agent_exit.exit_status)
    if exited_before_adoption:
        return JobResult(failure=make_failure(EXITED_UNOBSERVED_REASON))
    return JobResult()


def build_oom_query(membership_path: str, cgroup_mount: str) -> str:
    """Return a shell command that prints the `oom_kill` counters of the job that it runs in.

    In cgroup v2 the job's counter includes all its steps. In v1 only the batch step's can be read.
    """
    script = (
        rf"s|^0::\(.*\)/step_batch.*|{cgroup_mount}\1/memory.events|p;"
        rf"s|^[0-9]*:memory:\(.*/step_batch.*\)|{cgroup_mount}/memory\1/memory.oom_control|p"
    )
    paths = f"$(sed -n {shlex.quote(script)} {shlex.quote(membership_path)})"
    return f"grep -hs '^oom_kill ' /dev/null {paths}"


class CheckRequest(TypedDict):
    """The content of a request file."""

    id: str
    to: str  # the report file of the job that must run the check
    check: Sequence[Any]  # the fields of a `Check`
    umask: int


class SlurmSession(TerminalSession):
    """One job. `exited` is the agent's exit; `job_ended` can be later, if the job stays for checks.

    A job that only runs checks has no agent, and a directory of its own as `hop_directory`.
    """

    def __init__(
        self,
        terminal: SlurmTerminal,
        hop_directory: str,
        address: TerminalAddress,
        *,
        is_adopted: bool = False,
    ) -> None:
        super().__init__(hop_directory, address)
        self.job_name = address.process_marker
        self.job_ended = Event()
        self.is_cancel_requested = False
        self._terminal = terminal
        self._launcher_path = f"{hop_directory}/{self.job_name}.sh"
        self._report_path = f"{hop_directory}/{self.job_name}.report"
        self._request_path = f"{terminal.checks_directory}/{self.job_name}.json"
        if _LEGACY_JOB_NAME.fullmatch(self.job_name):
            self._request_path = f"{hop_directory}/check.json"
        self._exit_status: int | None = None
        self._is_launched = is_adopted
        self._is_unconfirmed = is_adopted  # `squeue` has not listed the job as active since
        self._is_withdrawn = False
        self._is_exit_announced = False
        self._was_unlisted = False  # in the previous output of `squeue`
        self._report_deadline: float | None = None
        self._agent_exit: AgentExit | None = None
        self._exit_seen_at = math.inf
        self._stays_for_checks = True
        self._was_ended_by_slurm = False
        self._running_at = -math.inf  # the start of the last `squeue` call that showed RUNNING
        self._status_applied = Event()
        self._check_jobs = CheckJobs(terminal, address.terminal_args)  # once this job has ended
        self._is_check_running = False

    @property
    def handle(self) -> str:
        address = self.address
        if not address.job_id:
            return "Slurm, being submitted"
        if not address.is_queued:
            return f"Slurm job {address.job_id} on {address.node}"
        if self.is_cancel_requested:
            return f"Slurm job {address.job_id}"
        if address.queue_reason:
            return f"Slurm job {address.job_id}, queued ({address.queue_reason})"
        return f"Slurm job {address.job_id}, queued"

    def get_exit_status(self) -> int | None:
        return self._exit_status

    # Start and stop

    def launch(self, launch: LaunchSpec) -> None:
        terminal = self._terminal
        replace_file(self._launcher_path, self._build_launcher(launch))
        self._is_launched = True
        try:
            job_id = terminal.client.submit_job(
                self.job_name, self._build_stub(), terminal.root.path, self.address.terminal_args
            )
        except UnavailableError, gevent.GreenletExit:
            terminal.add_session(self)  # the job may exist, and must then be cancelled
            raise
        self._set_address(replace(self.address, job_id=job_id or ""))
        terminal.add_session(self)

    def _build_stub(self) -> str:
        root = self._terminal.root
        launcher = shlex.quote(self._launcher_path)
        return f"""#!/bin/sh
export {REMOTE_VARIABLE}={shlex.quote(root.path)}
until [ -e {launcher} ]; do
    [ $((waited += 1)) -le {FILE_VISIBILITY_TIMEOUT_S} ] || exit
    sleep 1
    # Opening the directories invalidates the lookup cache of NFS.
    true <{shlex.quote(os.path.dirname(self.hop_directory))} <{shlex.quote(self.hop_directory)}
done
exec /bin/sh {launcher}
"""

    def _build_launcher(self, launch: LaunchSpec) -> bytes:
        inherited = self._terminal.inherited
        report = shlex.quote(f"{self.job_name}.report")  # relative, in case the root is moved
        notification = shlex.quote(f"{self._terminal.root.notification_directory}/{self.job_name}")
        prologue = f"""trap signalled=signalled TERM
signalled=
rm -- "$0" || exit
echo "began $SLURM_JOB_ID $SLURMD_NODENAME" >{report}
true >{notification}.began
export PATH={shlex.quote(inherited.env["PATH"])}
"""
        if "ONLYNE_SWARM_GATE" in launch.env:
            argv = [*build_python_command(__name__), self._report_path, self._request_path]
            prologue += f"trap '' TERM\n{shlex.join(argv)} &\ntrap signalled=signalled TERM\n"
        else:
            prologue += f"echo {_NO_CHECKS_LINE.strip()} >>{report}\n"
        cleanup = ""
        if "ONLYNE_SWARM_SANDBOX" in launch.env:  # its TMPDIR is local to each host
            prologue += f"mkdir -p {shlex.quote(launch.env['TMPDIR'])}\n"
            cleanup = f"rm -rf {shlex.quote(launch.env['TMPDIR'])}"
        # If no scheduler runs until the job is purged, only the launcher's own signal shows that
        # Slurm ended it, so the launcher waits for that.
        epilogue = f"""[ $status != 0 ] || sleep {_SIGNAL_DELIVERY_DELAY_S} 2>/dev/null
trap '' TERM
kill -TERM 0
{cleanup}
trap - TERM
{{
{build_oom_query("/proc/self/cgroup", "/sys/fs/cgroup")}
wc -c stdout progress.jsonl result.json
}} >>{report} 2>/dev/null
echo "ended $status $signalled" >>{report}
true 2>/dev/null >{notification}.ended
[ "$status$signalled" != 0 ] || wait
"""
        return build_launch_script(launch, inherited, prologue, epilogue)

    def withdraw(self) -> bool:
        if remove_file(self._launcher_path):
            self._is_withdrawn = True
        return self._is_withdrawn

    def terminate(self, grace_s: float) -> None:
        """Cancel the job. `grace_s` is ignored, because Slurm applies its own, `KillWait`."""
        if not self.exited.is_set():
            self._request_cancel()
            self.exited.wait()

    def _request_cancel(self) -> None:
        self.is_cancel_requested = True
        self._terminal.request_poll()
        self._notify_change()
        if self.withdraw() or not self._is_launched:
            self.exited.set()

    def close(self) -> None:
        self._check_jobs.close()
        if self._is_check_running:  # an interrupted check must not write to a released sandbox
            self._request_cancel()
            if not self._is_withdrawn:
                self.job_ended.wait()
        remove_file(self._report_path)
        if not self.is_cancel_requested:
            self._terminal.remove_session(self)

    # Status from the launcher and from Slurm

    def expect_exit_report(self) -> None:
        """Record that the launcher announced the agent's exit, which the report may not show yet."""
        self._is_exit_announced = True

    def poll_report_file(self) -> bool:
        """Apply the report file. Return False if an announced exit is not fully visible yet."""
        return self._read_report_file() is not None or not self._is_exit_announced

    def _read_report_file(self) -> AgentExit | None:
        """Apply the report file, and return the agent's exit once all its output is visible."""
        report = os.fsdecode(read_shared_file(self._report_path) or b"")
        if start_line := _START_LINE.search(report):
            self._record_allocation(job_id=start_line[1], node=start_line[2])
        exit_line = _EXIT_LINE.search(report)
        if exit_line is None:
            return None
        self._is_exit_announced = True
        if not self._is_output_visible(report):
            return None
        if self._agent_exit is None:
            self._exit_seen_at = time.monotonic()
            self._stays_for_checks = _NO_CHECKS_LINE not in report
            self._agent_exit = AgentExit(
                int(exit_line[1]),
                was_signalled=bool(exit_line[2]),
                was_out_of_memory=bool(_OOM_KILL_LINE.search(report)),
            )
            self._terminal.request_poll()  # only Slurm knows if a limit or a lost node caused it
        return self._agent_exit

    def _is_output_visible(self, report: str) -> bool:
        for size_bytes, name in _FILE_SIZE_LINE.findall(report):
            try:
                visible_bytes = os.path.getsize(f"{self.hop_directory}/{name}")
            except FileNotFoundError:
                return False
            # `result.json` is replaced as a whole, so its existence is enough.
            if visible_bytes < int(size_bytes) and name != "result.json":
                return False
        return True

    def _record_allocation(self, job_id: str, node: str) -> None:
        self._set_address(replace(self.address, job_id=job_id, node=node, is_queued=False))

    def apply_job_status(self, job: SlurmJob | None, requested_at: float) -> None:
        """Apply a successful `squeue` call, which began at the monotonic time `requested_at`.

        `job` is None if it did not list this session's job.
        """
        self._status_applied.set()
        if job and not job.has_ended:
            self._apply_active_job(job)
            if job.state in _ALLOCATED_STATES:
                self._running_at = requested_at
            self._confirm_exit()
        elif job is None and not self._was_unlisted:
            # An earlier scheduler's sbatch may still be in flight, so wait for a second call.
            self._was_unlisted = True
            self.withdraw()
            self._terminal.request_poll()
        else:
            self._apply_ended_job(job)

    def _confirm_exit(self) -> None:
        """Accept the agent's exit if the job was still allocated afterwards, for its checks."""
        agent_exit = self._agent_exit
        if agent_exit is None or self.exited.is_set():
            return
        has_succeeded = agent_exit.exit_status == 0 and not agent_exit.was_signalled
        if has_succeeded and self._stays_for_checks and self._running_at >= self._exit_seen_at:
            if agent_exit.was_out_of_memory:
                self.failure = _OUT_OF_MEMORY
            else:
                self._exit_status = 0
            self.exited.set()
        elif time.monotonic() < self._exit_seen_at + _EXIT_POLLING_PERIOD_S:
            self._terminal.request_poll()

    def _apply_active_job(self, job: SlurmJob) -> None:
        self._is_unconfirmed = False
        self._was_unlisted = False
        if not self.is_queued:
            return
        if job.state == "RUNNING":
            self._record_allocation(job.job_id, job.node)
        else:
            queue_reason = "" if job.reason == "None" else job.reason
            self._set_address(replace(self.address, job_id=job.job_id, queue_reason=queue_reason))

    def _apply_ended_job(self, job: SlurmJob | None) -> None:
        agent_exit = self._read_report_file()
        if not self.exited.is_set():
            if agent_exit is None and not self.is_cancel_requested:
                has_started = not self.withdraw()
                if has_started and self._should_wait_for_report(job):
                    return
            self._record_result(job, agent_exit)
        self._was_ended_by_slurm = job is None or job.state not in _EXITED_STATES
        self._terminal.remove_session(self)
        self.exited.set()
        self.job_ended.set()

    def _should_wait_for_report(self, job: SlurmJob | None) -> bool:
        """Return whether the end of the report may still become visible on this host."""
        if self._report_deadline is None:
            self._report_deadline = time.monotonic() + FILE_VISIBILITY_TIMEOUT_S
        if job and job.state in _FAILURE_BY_STATE:
            return False
        has_launcher_exited = job is not None and job.exit_status is not None
        is_expected = has_launcher_exited or self._terminal.is_networked
        return is_expected and time.monotonic() < self._report_deadline

    def _record_result(self, job: SlurmJob | None, agent_exit: AgentExit | None) -> None:
        if job:
            result = determine_job_result(
                job,
                agent_exit,
                is_withdrawn=self._is_withdrawn,
                is_cancel_requested=self.is_cancel_requested,
            )
        else:
            result = determine_purged_job_result(
                agent_exit, exited_before_adoption=self._is_unconfirmed and not self.is_queued
            )
        self._exit_status = result.exit_status
        self.failure = result.failure
        self.termination_cause = result.termination_cause

    # Checks

    def run_check(self, check: Check, inherited: InheritedEnvironment) -> CheckResult:
        """Run `check` in the hop's job or, if that has ended, in a new job with the same arguments."""
        result = None
        if not (self.failure or self.job_ended.is_set()):
            result = self.request_check(check)
        if result:
            return result
        if self.failure:
            raise SwarmError(self.failure.reason)
        return self._check_jobs.run_check(check)

    def request_check(self, check: Check) -> CheckResult | None:
        """Have this job's check runner run `check`. Return None if Slurm ends the job first."""
        spec = check.isolation
        if spec and self._terminal.is_isolation_expected(self.address.terminal_args):
            check = check._replace(isolation=spec._replace(isolate=True))
        request = CheckRequest(
            id=generate_id(),
            to=self._report_path,
            check=check if spec else check[:-1],  # an earlier release rejects the last field
            umask=self._terminal.inherited.umask,
        )
        os.makedirs(os.path.dirname(self._request_path), exist_ok=True)
        result_path = _get_result_path(self._request_path, request)
        replace_file(self._request_path, json.dumps(request).encode())
        self._is_check_running = True  # stays set if this greenlet is killed, for `close`
        try:
            while True:
                content = read_shared_file(result_path)
                if content or self.job_ended.wait(_RESULT_POLL_INTERVAL_S):
                    break
        finally:
            with suppress(OSError):
                remove_file(self._request_path)
                remove_file(result_path)
        self._is_check_running = False
        if not content or self._query_interruption():
            return None
        return decode_check_result(content)

    def _query_interruption(self) -> bool:
        """Return whether Slurm has ended the job, according to a `squeue` call that begins later."""
        now = time.monotonic()
        while self._running_at < now and not self.job_ended.is_set():
            self._status_applied.clear()
            self._terminal.request_poll()
            self._status_applied.wait()
        return self._was_ended_by_slurm


class CheckJobs:
    """Runs checks in jobs that have no agent. A job is reused until it ends, or until `close`."""

    def __init__(self, terminal: SlurmTerminal, terminal_args: Sequence[str]) -> None:
        self._terminal = terminal
        self._terminal_args = terminal_args
        self._session: SlurmSession | None = None

    def run_check(self, check: Check) -> CheckResult:
        for _ in range(MAX_HOP_ATTEMPTS):
            session = self._session
            if session is None or session.job_ended.is_set():
                session = self._submit_job()
            if result := session.request_check(check):
                return result
            if session.failure:
                raise SwarmError(session.failure.reason)
        return CheckResult(
            None, f"did not finish in {MAX_HOP_ATTEMPTS} Slurm jobs; see sacct for the cause"
        )

    def close(self) -> None:
        if session := self._session:
            session.terminate(0)
            session.close()
            shutil.rmtree(session.hop_directory, ignore_errors=True)
            self._session = None

    def _submit_job(self) -> SlurmSession:
        """Replace the job, retrying while Slurm is unavailable."""
        while True:
            self.close()
            address = self._terminal.allocate_address(self._terminal_args)
            directory = f"{self._terminal.checks_directory}/{address.process_marker}"
            os.makedirs(directory)
            session = self._session = SlurmSession(self._terminal, directory, address)
            env = {"ONLYNE_SWARM_GATE": "1"}
            try:
                session.launch(LaunchSpec(["true"], directory, env, directory, title="", stdin=""))
            except UnavailableError:
                session.terminate(0)
                session.job_ended.wait()  # which also waits until the controller responds
            else:
                return session


def _get_result_path(request_path: str, request: CheckRequest) -> str:
    return f"{request_path}.{request['id']}"


def decode_check_result(content: bytes) -> CheckResult:
    """Parse a result file. Raise `SwarmError` if the check runner could not start the check."""
    match json.loads(content):
        case str(failure_output):  # from a job of release 0.8.0; empty for success
            return CheckResult(1 if failure_output else 0)
        case {"fault": cause}:
            raise SwarmError(f"the check could not start on the node: {cause}")
        case fields:
            return CheckResult(*fields)


# All jobs of a scheduler

_FILE_POLL_INTERVAL_S = 0.1
_HEARTBEAT_INTERVAL_S = 1.0
_MIN_SQUEUE_INTERVAL_S = 0.5
_MAX_SQUEUE_INTERVAL_S = 10.0
_SQUEUE_RETRY_DELAY_S = 2.0
_SQUEUE_DELAY_FACTOR = 10  # times the duration of the last call, to spare a slow controller
_SESSIONS_PER_YIELD = 256
_ISOLATION_PROBE_TIMEOUT_S = 120
_ISOLATION_PROBLEM_TTL_S = 600  # each probe is a job


class SlurmTerminal(Terminal):
    """Monitors all jobs with two greenlets: one polls files, and one polls `squeue`."""

    is_remote = True

    def __init__(self, context: TerminalContext) -> None:
        super().__init__(context)
        self.client = SlurmClient(self.inherited.env)
        self.is_networked = is_networked(self.root.state_directory)
        self._events = context.events
        self._drain_spool = context.drain_spool
        self.checks_directory = f"{self.root.state_directory}/checks"
        self._job_name_prefix = f"{generate_process_marker()}-{self.root.swarm_id}"
        # By `terminal_args`: the monotonic time at which the result expires, and the problem.
        self._isolation_probes: dict[tuple[str, ...], tuple[float, str | None]] = {}
        self._isolation_locks: dict[tuple[str, ...], Semaphore] = defaultdict(Semaphore)
        self._job_numbers = count()
        self._sessions: dict[str, SlurmSession] = {}  # by job name
        self._adopted_job_names: set[str] = set()
        self._unread_job_names: set[str] = set()  # jobs whose report file may have grown
        self._last_heartbeat_at = 0.0
        self._has_polled_jobs = False  # the first poll finds the jobs of earlier schedulers
        self._polling_enabled = Event()
        self._polling_enabled.set()
        self._poll_requested = Event()
        self._poll_requested.set()
        self._events.spawn(self._run_file_poll_loop)
        self._events.spawn(self._run_job_poll_loop)

    @classmethod
    def describe(cls, address: TerminalAddress) -> RemoteJob:
        return RemoteJob(
            job=address.job_id or None, node=address.node or None, queued=address.is_queued
        )

    @classmethod
    def diagnose(cls, env: Mapping[str, str], terminal_args: Sequence[str]) -> str:
        client = SlurmClient({name: value for name, value in env.items() if value})
        client.validate_submission(terminal_args)
        client.list_jobs(root_path="", of_all_users=True)  # this user may have no row to parse
        return (
            f"{client.get_version()} accepts terminal_args; "
            "each node must mount the root at the same path"
        )

    @classmethod
    def has_leftovers(cls, root: Root) -> bool:
        """Check for the notification directory, which `close` removes only if no job is left."""
        return os.path.exists(root.notification_directory)

    def reserve(self, task: Task, terminal_args: Sequence[str]) -> TerminalSession:
        self._prepare_submission(terminal_args)
        hop_directory = self.root.get_hop_directory(task.task_id)
        return SlurmSession(self, hop_directory, self.allocate_address(terminal_args))

    def recover(self, task: Task, address: TerminalAddress) -> TerminalSession:
        hop_directory = self.root.get_hop_directory(task.task_id)
        session = SlurmSession(self, hop_directory, address, is_adopted=True)
        self._adopted_job_names.add(session.job_name)
        self.add_session(session)
        self.request_poll()
        return session

    def run_check(self, check: Check, terminal_args: Sequence[str]) -> CheckResult:
        """Run `check` in a job of its own."""
        self._prepare_submission(terminal_args)
        with closing(CheckJobs(self, terminal_args)) as jobs:
            result = jobs.run_check(check)
        read_shared_file(check.log_path)  # makes the node's file visible on this host
        return result

    def find_isolation_problem(self, terminal_args: Sequence[str]) -> str | None:
        """Ask one node. A hop that is then allocated a node which cannot isolate fails."""
        key = tuple(terminal_args)
        with self._isolation_locks[key]:
            expires_at, problem = self._isolation_probes.get(key, (-math.inf, None))
            if time.monotonic() >= expires_at:
                problem = self._probe_isolation(terminal_args)
                lifetime_s = _ISOLATION_PROBLEM_TTL_S if problem else math.inf
                self._isolation_probes[key] = (time.monotonic() + lifetime_s, problem)
            return problem

    def _probe_isolation(self, terminal_args: Sequence[str]) -> str | None:
        argv = build_python_command("swarm_isolation")
        log_path = f"{self.checks_directory}/{generate_id()}.log"
        check = Check(argv, self.checks_directory, {}, log_path, _ISOLATION_PROBE_TIMEOUT_S)
        result = self.run_check(check, terminal_args)
        output = format_single_line(os.fsdecode(read_shared_file(log_path) or b""), 400)
        remove_file(log_path)
        if result.exit_status is None:
            raise UnavailableError(f"the test of isolation on a Slurm node {result.error}")
        return output or f"exit status {result.exit_status}" if result.exit_status else None

    def _prepare_submission(self, terminal_args: Sequence[str]) -> None:
        self.client.validate_arguments(terminal_args)
        self._write_heartbeat()

    def close(self) -> None:
        with suppress(SwarmError, OSError):
            remove_file(self.root.heartbeat_file)
            sessions = self._sessions.values()
            if not self._has_polled_jobs or any(
                session.is_cancel_requested for session in sessions
            ):
                self._poll_jobs()
            if not self._sessions:
                shutil.rmtree(self.checks_directory, ignore_errors=True)
                shutil.rmtree(self.root.notification_directory)

    # For sessions

    def allocate_address(self, terminal_args: Sequence[str]) -> TerminalAddress:
        """Return the address of a new job. Its process marker is the job's name."""
        return TerminalAddress(
            process_marker=f"{self._job_name_prefix}-{next(self._job_numbers)}",
            terminal_args=tuple(terminal_args),
            is_queued=True,
        )

    def is_isolation_expected(self, terminal_args: Sequence[str]) -> bool:
        """Return whether hops with `terminal_args` were reported as isolated."""
        return self._isolation_probes.get(tuple(terminal_args)) == (math.inf, None)

    def add_session(self, session: SlurmSession) -> None:
        """Start monitoring the job of `session`."""
        self._sessions[session.job_name] = session
        self._unread_job_names.add(session.job_name)  # its notification may have arrived already
        self._polling_enabled.set()

    def remove_session(self, session: SlurmSession) -> None:
        """Stop monitoring the job of `session`."""
        self._sessions.pop(session.job_name, None)
        self._disable_polling_if_idle()

    def request_poll(self) -> None:
        """Call `squeue` as soon as the rate limit allows."""
        self._poll_requested.set()

    def _disable_polling_if_idle(self) -> None:
        if self._has_polled_jobs and not self._sessions:
            self._polling_enabled.clear()

    # Polling files

    def _run_file_poll_loop(self) -> None:
        while self._polling_enabled.wait():
            self._events.retry_on_storage_error(self._poll_files)
            gevent.sleep(_FILE_POLL_INTERVAL_S)

    def _poll_files(self) -> None:
        with convert_storage_errors():
            self._write_heartbeat()
            self._drain_spool()
            self._consume_notifications()
            for job_name in list(self._unread_job_names):
                session = self._sessions.get(job_name)
                if session is None or session.poll_report_file():
                    self._unread_job_names.discard(job_name)

    def _consume_notifications(self) -> None:
        directory = self.root.notification_directory
        for file_name in os.listdir(directory):
            job_name, _, suffix = file_name.partition(".")
            if session := self._sessions.get(job_name):
                self._unread_job_names.add(job_name)
                if suffix == "ended":
                    session.expect_exit_report()
            remove_file(f"{directory}/{file_name}")

    def _write_heartbeat(self) -> None:
        """Show hops on other hosts that a scheduler serves the spool."""
        is_due = time.monotonic() - self._last_heartbeat_at > _HEARTBEAT_INTERVAL_S
        if is_due or not os.path.isdir(self.root.notification_directory):
            os.makedirs(self.root.notification_directory, exist_ok=True)
            write_file(self.root.heartbeat_file, b".")
            self._last_heartbeat_at = time.monotonic()

    # Polling Slurm

    def _run_job_poll_loop(self) -> None:
        while self._polling_enabled.wait():
            self._poll_requested.wait(_MAX_SQUEUE_INTERVAL_S)
            self._poll_requested.clear()
            started_at = time.monotonic()
            try:
                self._poll_jobs()
                self._events.clear_alerts(AlertKind.SLURM)
            except (SwarmError, OSError) as error:
                message = f"cannot monitor or cancel Slurm jobs: {error}"
                self._events.raise_alert(AlertKind.SLURM, "", message)
                self.request_poll()
                gevent.sleep(_SQUEUE_RETRY_DELAY_S)
            delay_s = (time.monotonic() - started_at) * _SQUEUE_DELAY_FACTOR
            gevent.sleep(min(max(delay_s, _MIN_SQUEUE_INTERVAL_S), _MAX_SQUEUE_INTERVAL_S))

    def _poll_jobs(self) -> None:
        """Apply one `squeue` call to every session, and cancel the jobs that no hop needs."""
        sessions = list(self._sessions.values())  # one added during the call may not be listed
        needs_jobs = bool(sessions) or not self._has_polled_jobs
        requested_at = time.monotonic()
        jobs = self.client.list_jobs(self.root.path) if needs_jobs else []
        jobs_by_name = {job.name: job for job in jobs}
        # An id alone does not identify a job, because Slurm reuses ids.
        renamed_jobs_by_id = {
            job.job_id: job for job in jobs if job.is_in_root and not is_process_marker(job.name)
        }
        jobs_to_cancel = [job for job in jobs if self._is_abandoned(job)]
        for number, session in enumerate(sessions, start=1):
            job = jobs_by_name.get(session.job_name) or renamed_jobs_by_id.get(
                session.address.job_id
            )
            session.apply_job_status(job, requested_at)
            if job and not job.has_ended and session.is_cancel_requested:
                jobs_to_cancel.append(job)
                self.request_poll()
            if number % _SESSIONS_PER_YIELD == 0:
                gevent.sleep(0)
        self.client.cancel_jobs([job.job_id for job in jobs_to_cancel if job.state != "COMPLETING"])
        self._has_polled_jobs = True
        self._disable_polling_if_idle()

    def _is_abandoned(self, job: SlurmJob) -> bool:
        """Return whether an earlier scheduler of this swarm submitted `job`, and no hop adopted it."""
        is_legacy_job = job.is_in_root and _LEGACY_JOB_NAME.fullmatch(job.name) is not None
        return (
            (is_legacy_job or f"-{self.root.swarm_id}-" in job.name)
            and not job.has_ended
            and is_process_marker(job.name)
            and not job.name.startswith(self._job_name_prefix)
            and job.name not in self._adopted_job_names
        )


# The check runner, a process in the job

_REQUEST_POLL_INTERVAL_S = 0.3
_IDLE_TIMEOUT_S = 600  # after the agent's exit: a scheduler that is down must not hold a node


def main() -> int:
    """Serve check requests. The arguments are the paths of the report file and the request file."""
    report_path, request_path = sys.argv[1:]
    os.setpgid(0, 0)  # the launcher signals its own group, so from now on a signal is from Slurm
    termination_requested = Event()
    gevent.signal_handler(signal.SIGTERM, termination_requested.set)
    launcher_pid = os.getppid()
    last_active_at = time.monotonic()
    current_request: bytes | None = None
    workers = Group()
    while os.getppid() == launcher_pid:
        report = read_shared_file(report_path)
        if report is None:
            break
        latest_request = read_shared_file(request_path)
        if latest_request != current_request:
            current_request = latest_request
            workers.kill()
            if latest_request:
                workers.spawn(_serve_request, latest_request, request_path, report_path)
        if len(workers) > 0 or b"ended" not in report:
            last_active_at = time.monotonic()
        elif time.monotonic() - last_active_at > _IDLE_TIMEOUT_S:
            break
        if termination_requested.wait(_REQUEST_POLL_INTERVAL_S):
            break
    workers.kill()
    return 0


def _serve_request(content: bytes, request_path: str, report_path: str) -> None:
    request: CheckRequest = json.loads(content)
    if request["to"] != report_path:  # it is for another job of the same hop
        return
    check = Check(*request["check"])
    if check.isolation:
        check = check._replace(isolation=IsolationSpec(*check.isolation))
    result: CheckResult | dict[str, str]
    try:
        invalidate_file_cache(check.cwd, os.environ)
        result = run_confined_check(check, os.environ, request["umask"])
    except (SwarmError, OSError) as error:
        result = {"fault": str(error)}
    finally:
        if "TMPDIR" in check.env:
            shutil.rmtree(check.env["TMPDIR"], ignore_errors=True)
    replace_file(_get_result_path(request_path, request), json.dumps(result).encode())
