"""Job states, `status.json`, the worker count and the specs that templates imply."""

import json
from types import SimpleNamespace

import gevent
import pytest

from swarm_agents import LLM_AGENT, STEPS_AGENT
from swarm_config import JobSpec, WorkspaceConfig
from swarm_errors import SwarmError
from swarm_jobs import (
    DEFAULT_WORKER_COUNT,
    PROMPT_CHUNK_BYTES,
    TEMPLATE_MAX_TOOL_ROUNDS,
    JobState,
    build_job_status,
    build_template_spec,
    encode_spec_file,
    get_job_state,
    get_worker_count,
)
from swarm_task import (
    CANCELLED,
    CLOSED,
    DONE,
    FAILED,
    RUNNING,
    STEPS,
    FailureKind,
    Task,
    encode_failure_reason,
)

PENDING_JOB = Task("job", ".", ".", "job", job=STEPS, queued_at=100)
SPEC = JobSpec.from_json({"model": "cmd", "timeout_s": 30})


def build_failed_job(kind):
    reason = encode_failure_reason("detail", kind)
    return PENDING_JOB._replace(state=FAILED, ledger_state=FAILED, reason=reason)


def build_workspace(**template):
    return SimpleNamespace(path="worker", config=WorkspaceConfig.from_template(template))


@pytest.mark.parametrize(
    ("task", "expected_state"),
    [
        (PENDING_JOB, "pending"),
        (PENDING_JOB._replace(state=RUNNING), "running"),
        (PENDING_JOB._replace(state=CLOSED, ledger_state=DONE), "done"),
        (PENDING_JOB._replace(state=CANCELLED, ledger_state=CANCELLED), "killed"),
        (build_failed_job(None), "error"),
        (build_failed_job(FailureKind.STOPPED), "killed"),
        (build_failed_job(FailureKind.TIMED_OUT), "timeout"),
        (build_failed_job(FailureKind.HANDED_OFF), "done"),
    ],
)
def test_job_state_uses_hive_values(task, expected_state):
    assert get_job_state(task) == expected_state


def test_status_of_pending_job_has_no_start_time():
    status = build_job_status(PENDING_JOB, SPEC, pid=None)
    assert (status["started_ts"], status["heartbeat_ts"], status["elapsed_s"]) == (None, None, 0)


def test_status_of_failed_job_has_millisecond_timestamps_and_error():
    task = build_failed_job(None)._replace(started_at=101, ended_at=103.5, retried_as="retry")
    assert build_job_status(task, SPEC, pid=None) == {
        "job_id": "job",
        "task_id": "job",
        "state": JobState.ERROR,
        "created_ts": 100_000,
        "started_ts": 101_000,
        "heartbeat_ts": 103_500,
        "elapsed_s": 2.5,
        "timeout_s": 30,
        "model": "cmd",
        "pid": None,
        "error": "detail",
        "retried_as": "retry",
    }


def test_status_of_handed_off_job_has_no_error():
    status = build_job_status(build_failed_job(FailureKind.HANDED_OFF), SPEC, pid=None)
    assert status["error"] is None


@pytest.mark.parametrize(
    ("env", "expected_count"),
    [
        ({}, DEFAULT_WORKER_COUNT),
        ({"HIVE_WORKERS": " "}, DEFAULT_WORKER_COUNT),
        ({"HIVE_WORKERS": " 12 "}, 12),
    ],
)
def test_worker_count_is_read_from_environment(env, expected_count):
    assert get_worker_count(env) == expected_count


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "many"])
def test_worker_count_must_be_positive_integer(value):
    with pytest.raises(SwarmError, match="HIVE_WORKERS"):
        get_worker_count({"HIVE_WORKERS": value})


def test_llm_template_spec_has_default_tools_and_model():
    workspace = build_workspace(
        model={"model": "m", "effort": "low"},
        mcp={"memory": {"command": ["server"], "tools": ["recall"]}},
    )
    assert build_template_spec(workspace, LLM_AGENT, "/project", "system").to_json() == {
        "workdir": "/project",
        "model": "m",
        "reasoning_effort": "low",
        "system_prompt": "system",
        "tools": ["read_file", "board", "memory"],
        "max_tool_rounds": TEMPLATE_MAX_TOOL_ROUNDS,
    }


def test_template_spec_key_overrides_defaults():
    workspace = build_workspace(model={"model": "m"}, spec={"tools": [], "max_tool_rounds": 2})
    spec = build_template_spec(workspace, LLM_AGENT, "/project", "system")
    assert (spec.tools, spec.max_tool_rounds, spec.reasoning_effort) == ([], 2, None)


@pytest.mark.parametrize(("agent", "missing_key"), [(LLM_AGENT, "model"), (STEPS_AGENT, "command")])
def test_template_without_required_key_is_rejected(agent, missing_key):
    with pytest.raises(SwarmError, match=f'"{missing_key}"'):
        build_template_spec(build_workspace(), agent, "/project", "")


@pytest.mark.parametrize("prompt", [b"", b"\xef", b'\xef\xbb\xbf"a\\\n', b"\xff\xf0\x9f"])
def test_spec_file_has_the_decoded_prompt(prompt):
    spec = JobSpec.from_json({"user_prompt": "replaced", "model": "cmd"})
    expected = {"model": "cmd", "user_prompt": prompt.decode("utf-8-sig", errors="replace")}
    assert json.loads(encode_spec_file(spec, prompt)) == expected


def test_spec_file_encoding_yields_and_keeps_a_character_that_spans_two_chunks():
    prompt = "a" * (PROMPT_CHUNK_BYTES - 2) + "😀 end"
    other_greenlet = gevent.spawn(lambda: None)
    assert json.loads(encode_spec_file(SPEC, prompt.encode()))["user_prompt"] == prompt
    assert other_greenlet.ready()
