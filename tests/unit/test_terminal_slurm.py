"""Slurm's output and job states, and how a session applies them. No Slurm command runs."""

import subprocess
import time
from unittest.mock import create_autospec

import pytest

from swarm_errors import SwarmError, UnavailableError
from swarm_process import CheckResult
from swarm_task import FailureKind, TerminalAddress, decode_failure_kind
from swarm_terminal_slurm import (
    AgentExit,
    JobResult,
    SlurmJob,
    SlurmSession,
    SlurmTerminal,
    build_command_error,
    build_oom_query,
    decode_check_result,
    determine_job_result,
    determine_purged_job_result,
    parse_squeue_output,
)

JOB_NAME = "swarm-hop-0123456789ab-0"
START_LINE = "began 12 n1\n"
SIGNALLED_SUCCESS = AgentExit(0, was_signalled=True)


def make_job(state, *, wait_status=0, node="n1", reason="None"):
    return SlurmJob("12", state, wait_status, node, reason, JOB_NAME, is_in_root=True)


def determine_result(job, agent_exit=None, *, is_withdrawn=False, is_cancel_requested=False):
    return determine_job_result(
        job, agent_exit, is_withdrawn=is_withdrawn, is_cancel_requested=is_cancel_requested
    )


def apply_status(session, job):
    session.apply_job_status(job, time.monotonic())


@pytest.fixture
def terminal():
    mock_terminal = create_autospec(SlurmTerminal, instance=True)
    mock_terminal.is_networked = False
    mock_terminal.checks_directory = "checks"
    return mock_terminal


@pytest.fixture
def session(terminal, tmp_path):
    """Return an adopted session whose job was queued when the previous scheduler exited."""
    address = TerminalAddress(process_marker=JOB_NAME, job_id="12", is_queued=True)
    return SlurmSession(terminal, str(tmp_path), address, is_adopted=True)


@pytest.fixture
def report_file(tmp_path):
    return tmp_path / f"{JOB_NAME}.report"


def test_squeue_parser_reads_rows_with_separators_and_newlines_in_paths():
    output = (
        "CLUSTER: test\n"
        f"12|FAILED|1792|n1|NonZeroExitCode|{JOB_NAME}|/work/a|b|\n"
        "13|PENDING|0|n/a|Resources|other|/else\nwhere|\n"
    )
    assert parse_squeue_output(output, "/work/a|b") == [
        SlurmJob("12", "FAILED", 1792, "n1", "NonZeroExitCode", JOB_NAME, is_in_root=True),
        SlurmJob("13", "PENDING", 0, "n/a", "Resources", "other", is_in_root=False),
    ]


@pytest.mark.parametrize(
    ("exit_code", "expected_status"),
    [("1792", 7), ("7:0", 7), ("0:0", 0), ("0:9", None), ("9", None), ("", None), ("-2", None)],
)
def test_squeue_parser_reads_each_format_of_the_exit_code(exit_code, expected_status):
    [job] = parse_squeue_output(f"12|FAILED|{exit_code}|n1|None|name|/work|\n", "/work")
    assert job.exit_status == expected_status


@pytest.mark.parametrize(
    "output",
    [
        "12 RUNNING 0:0 n1 None name /work\n",
        "12|RUNNING|0:0|n1|None|name|/work|\n13|RUNNING|0/0|n1|None|name|/work|\n",
        "12|RUNNING|0:0|n1|None|name|/work|\n13|RUNN",
        "squeue is disabled during maintenance\n",
    ],
)
def test_squeue_parser_rejects_output_with_an_unreadable_row(output):
    with pytest.raises(SwarmError, match="cannot parse"):
        parse_squeue_output(output, "/work")


@pytest.mark.parametrize(
    ("membership", "counter_path"),
    [
        ("0::/slurm/job_12/step_batch/user/task_0", "slurm/job_12/memory.events"),
        ("4:memory:/slurm/job_12/step_batch", "memory/slurm/job_12/step_batch/memory.oom_control"),
        ("0::/system.slice/slurmd.service", None),
    ],
)
def test_oom_query_prints_the_counter_of_a_fake_cgroup(tmp_path, membership, counter_path):
    (tmp_path / "cgroup").write_text(f"9:cpu:/slurm/job_12/step_batch\n{membership}\n")
    counter_file = tmp_path / (counter_path or "system.slice/slurmd.service/memory.events")
    counter_file.parent.mkdir(parents=True)
    counter_file.write_text("oom_kill_disable 1\noom_kill 2\n")
    command = build_oom_query(f"{tmp_path}/cgroup", str(tmp_path))
    output = subprocess.run(["sh", "-c", command], capture_output=True, text=True).stdout
    assert output == ("oom_kill 2\n" if counter_path else "")


@pytest.mark.parametrize(
    ("program", "stderr", "expected_type"),
    [
        ("sbatch", "sbatch: error: invalid partition specified: x", SwarmError),
        ("sbatch", "sbatch: error: QOSMaxSubmitJobPerUserLimit", UnavailableError),
        ("sbatch", "Unable to contact slurm controller (connect failure)", UnavailableError),
        ("sbatch", "Slurm job queue full, sleeping and retrying", UnavailableError),
        ("squeue", "an unknown error", UnavailableError),
    ],
)
def test_command_error_is_permanent_only_for_a_rejected_submission(program, stderr, expected_type):
    assert type(build_command_error(program, stderr)) is expected_type


@pytest.mark.parametrize(
    ("state", "expected_kind"),
    [
        ("TIMEOUT", FailureKind.TIMED_OUT),
        ("DEADLINE", FailureKind.TIMED_OUT),
        ("OUT_OF_MEMORY", None),
        ("CANCELLED", None),
    ],
)
def test_limit_or_external_cancel_fails_the_hop_despite_exit_status_0(state, expected_kind):
    result = determine_result(make_job(state), SIGNALLED_SUCCESS)
    assert result.exit_status is None
    assert decode_failure_kind(result.failure.reason) is expected_kind


@pytest.mark.parametrize("state", ["NODE_FAIL", "BOOT_FAIL", "PREEMPTED"])
def test_interrupted_job_has_only_a_termination_cause(state):
    result = determine_result(make_job(state), SIGNALLED_SUCCESS)
    assert (result.exit_status, result.failure) == (None, None)
    assert state in result.termination_cause


def test_requested_cancel_is_not_a_failure():
    assert determine_result(make_job("CANCELLED"), is_cancel_requested=True) == JobResult()


def test_cancel_before_the_launcher_runs_is_a_failure_only_without_a_node():
    assert determine_result(make_job("CANCELLED"), is_withdrawn=True) == JobResult()
    assert determine_result(make_job("CANCELLED", node="n/a"), is_withdrawn=True).failure


def test_job_that_exits_without_running_the_launcher_fails_the_hop():
    result = determine_result(make_job("FAILED", wait_status=1 << 8), is_withdrawn=True)
    assert result.exit_status is None
    assert "n1" in result.failure.reason


@pytest.mark.parametrize(
    ("agent_exit", "wait_status", "expected_status"),
    [(AgentExit(3, was_signalled=False), 7 << 8, 3), (None, 7 << 8, 7), (None, 9, None)],
)
def test_exit_status_comes_from_the_report_or_else_from_slurm(
    agent_exit, wait_status, expected_status
):
    job = make_job("FAILED", wait_status=wait_status)
    assert determine_result(job, agent_exit) == JobResult(expected_status)


def test_purged_job_keeps_its_exit_status_unless_it_was_signalled():
    agent_exit = AgentExit(7, was_signalled=False)
    assert determine_purged_job_result(agent_exit, exited_before_adoption=True) == JobResult(7)
    assert determine_purged_job_result(SIGNALLED_SUCCESS, exited_before_adoption=False).failure


def test_purged_job_without_a_report_fails_only_if_it_exited_before_adoption():
    assert determine_purged_job_result(None, exited_before_adoption=True).failure
    assert determine_purged_job_result(None, exited_before_adoption=False) == JobResult()


def test_session_notifies_once_for_each_address_change(session):
    addresses = []
    session.on_change(lambda: addresses.append(session.address))
    for state in ("PENDING", "PENDING", "RUNNING", "RUNNING"):
        apply_status(session, make_job(state, reason="Resources"))
    assert [SlurmTerminal.describe(address) for address in addresses] == [
        {"job": "12", "node": None, "queued": True},
        {"job": "12", "node": "n1", "queued": False},
    ]
    assert addresses[0].queue_reason == "Resources"


def test_unlisted_job_is_withdrawn_at_once_and_ends_after_a_second_poll(session, tmp_path):
    launcher_file = tmp_path / f"{JOB_NAME}.sh"
    launcher_file.touch()
    apply_status(session, None)
    assert not launcher_file.exists()
    assert not session.exited.is_set()
    apply_status(session, None)
    assert session.exited.is_set()
    assert session.failure is None


def test_exit_0_counts_once_a_later_query_shows_the_job_running(session, report_file):
    earlier_query_at = time.monotonic() - 1
    report_file.write_text(f"{START_LINE}oom_kill 0\nended 0 \n")
    assert session.poll_report_file()
    session.apply_job_status(make_job("RUNNING"), earlier_query_at)
    assert not session.exited.is_set()
    apply_status(session, make_job("RUNNING"))
    assert session.exited.is_set()
    assert not session.job_ended.is_set()
    assert session.get_exit_status() == 0


@pytest.mark.parametrize(
    ("report_line", "states", "expected_cause"),
    [
        ("", ["COMPLETING", "NODE_FAIL"], "NODE_FAIL"),
        ("", ["TIMEOUT"], "time limit"),
        ("no checks\n", ["RUNNING", "OUT_OF_MEMORY"], "--mem"),
        ("oom_kill 1\n", ["RUNNING"], "--mem"),
        ("no checks\noom_kill 10\n", ["COMPLETED"], "--mem"),
    ],
)
def test_exit_0_is_discarded_if_slurm_or_the_kernel_ended_a_process(
    session, report_file, report_line, states, expected_cause
):
    report_file.write_text(f"{START_LINE}{report_line}ended 0 \n")
    session.poll_report_file()
    for state in states:
        assert not session.exited.is_set()
        apply_status(session, make_job(state))
    assert session.exited.is_set()
    assert session.get_exit_status() is None
    assert expected_cause in (session.termination_cause or session.failure.reason)


def test_nonzero_exit_waits_for_the_job_state(session, terminal, report_file):
    report_file.write_text(f"{START_LINE}ended 7 \n")
    session.poll_report_file()
    assert not session.exited.is_set()
    terminal.request_poll.assert_called_once()
    apply_status(session, make_job("FAILED", wait_status=7 << 8))
    assert session.exited.is_set()
    assert session.get_exit_status() == 7


def test_exit_waits_until_all_output_is_visible(session, report_file, tmp_path):
    report_file.write_text(f"{START_LINE}6 stdout\nended 0 \n")
    (tmp_path / "stdout").write_text("hel")
    assert not session.poll_report_file()
    apply_status(session, make_job("COMPLETED"))
    assert not session.exited.is_set()
    (tmp_path / "stdout").write_text("hello\n")
    assert session.poll_report_file()
    apply_status(session, make_job("COMPLETED"))
    assert session.exited.is_set()


@pytest.mark.parametrize("is_networked", [False, True])
def test_lost_node_waits_for_a_report_only_on_a_network_filesystem(session, terminal, is_networked):
    terminal.is_networked = is_networked
    apply_status(session, make_job("NODE_FAIL"))
    assert session.exited.is_set() is not is_networked


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"[2, null]", CheckResult(2)),
        (b'[null, "timed out"]', CheckResult(None, "timed out")),
        (b'""', CheckResult(0)),  # this and the next are the format of release 0.8.0
        (b'"`make test` exited 2"', CheckResult(1)),
    ],
)
def test_check_result_is_decoded_from_both_formats(content, expected):
    assert decode_check_result(content) == expected


def test_check_runner_error_is_raised():
    with pytest.raises(SwarmError, match="No space left"):
        decode_check_result(b'{"fault": "No space left on device"}')
