"""Jobs that run commands, and hive's file protocol."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv, is_alive, wait_until
from swarm_config import JobSpec

BLOCKING_SPEC = {"command": build_shell_argv(RECORD_START, WAIT_AT_BARRIER)}
PENDING_STATUS = '{"state":"pending"}'
FAILING_STEPS = [
    build_shell_argv("yes | head -c 9000; exit 7"),
    ["no-such-program"],
    build_shell_argv("echo $A $PYTHONUTF8; pwd"),
]


def write_job_directory(
    swarm, name, spec, file_order=("spec", "status"), jobs_directory=".onlyne/jobs"
):
    """Submit `spec`, an object or raw text, through the file protocol. Return the directory."""
    contents = {
        "spec": spec if isinstance(spec, str) else json.dumps(spec),
        "status": PENDING_STATUS,
    }
    for file_name in file_order:
        swarm.write(f"{jobs_directory}/{name}/{file_name}.json", contents[file_name])
    return swarm.root / jobs_directory / name


def read_json(path):
    return json.loads(path.read_text())


def wait_for_job_state(job_directory, expected_state):
    """Return the content of `status.json` once its state is `expected_state`."""
    status_path = job_directory / "status.json"

    def read_matching_status():
        status = read_json(status_path) if status_path.exists() else {}
        return status if status.get("state") == expected_state else None

    return wait_until(read_matching_status)


# Specs and the agent `steps`


@pytest.mark.slow
def test_hive_example_spec_produces_hive_fields(swarm):
    swarm.write("pkg/check.py", "print('3 passed, 0 failed')")
    spec = {
        "_note": "A comment, as in hive's own specs.",
        "model": "cmd",
        "user_prompt": "回归套件",
        "cwd": str(swarm.root),
        "env": {"PYTHONPATH": str(swarm.root)},
        "commands": [{"command": ["python", "-m", "pkg.check"], "label": "cond_match"}],
        "expect_stdout_contains": ["0 failed"],
    }
    windows_text = "\ufeff" + json.dumps(spec, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    swarm.start()
    verdict = swarm.run_cli_json("submit", "--spec", "-", "--wait", stdin=windows_text.encode())
    task_id = verdict["task_id"]

    result = swarm.read_job_file(task_id, "result")
    assert (result["ok"], result["model"], result["exit_code"]) == (True, "cmd", 0)
    assert "error" not in result
    assert result["steps"][0]["stdout_head"] == "3 passed, 0 failed\n"
    status = swarm.read_job_file(task_id, "status")
    assert (status["state"], status["timeout_s"], status["error"]) == ("done", 300, None)
    assert swarm.read_job_file(task_id, "spec")["user_prompt"] == "回归套件"
    progress_lines = swarm.read_lines(f".onlyne/hops/{task_id}/progress.jsonl")
    progress_kinds = [json.loads(line)["kind"] for line in progress_lines]
    assert (progress_kinds[0], progress_kinds[-1]) == ("start", "final")
    assert "0 failed" in swarm.run_cli("logs", task_id).stdout
    assert swarm.get_task(task_id)["title"] == "回归套件"


@pytest.mark.parametrize(
    ("spec", "expected_fragments"),
    [
        ({"command": "ls -l"}, ["command in the spec", "argv array"]),
        ({"commands": [{"command": ["ls"], "lable": "x"}]}, ["step 1", "unknown field lable"]),
        ({"command": ["ls"], "comand": 1}, ["unknown field comand", "did you mean command?"]),
        ({"command": ["ls"], "commands": [["ls"]]}, ["command and commands"]),
        ({"command": ["ls"], "timeout_s": 4}, ["timeout_s in the spec", "from 5 to"]),
        ({"command": ["ls"], "env": {"ONLYNE_SWARM_TASK": "x"}}, ["env in the spec"]),
        ({"command": ["ls"], "workdir": "nowhere"}, ["workdir", "nowhere is not a directory"]),
        ({"command": ["true"], "context_files": ["none"]}, ["none does not exist"]),
        ({"user_prompt": "x"}, ["no model"]),
        ({"model": "m", "user_prompt": " "}, ["user_prompt in the spec must be"]),
        ({"model": "m", "user_prompt": "x", "expect_files": ["a"]}, ["expect_files in the spec"]),
        (
            {"model": "m", "user_prompt": "x", "context_files": ["missing.md"]},
            ["missing.md does not exist"],
        ),
        ({"model": "m", "user_prompt": "x", "tools": ["lingshu_cg"]}, ["tool lingshu_cg", "MCP"]),
        ([], ["must be an object"]),
        (r'{"command": ["grep", "\d+"]}', [r"invalid escape sequence \d"]),
    ],
)
def test_invalid_spec_is_rejected_with_the_field_name(swarm, spec, expected_fragments):
    spec_text = spec if isinstance(spec, str) else json.dumps(spec)
    swarm.start()
    error_text = swarm.run_cli_expecting_error("submit", "--spec", "-", stdin=spec_text.encode())
    for fragment in expected_fragments:
        assert fragment in error_text
    assert not swarm.list_tasks()


def test_steps_stop_at_first_failure_by_default(swarm):
    result = swarm.start().run_job({"commands": FAILING_STEPS})
    assert (result["status"], result["exit_code"]) == ("error", 7)
    assert result["error"] == "step 1: exit 7"
    [step] = result["steps"]
    assert (len(step["stdout_head"]), step["stdout_truncated"]) == (4000, True)
    stdout_path = swarm.get_hop_directory(result["task_id"]) / "step_1_stdout.txt"
    assert stdout_path.stat().st_size == 9000


def test_steps_without_fail_fast_report_every_failure_and_unmet_expectation(swarm):
    spec = {
        "commands": FAILING_STEPS,
        "fail_fast": False,
        "env": {"A": "$(x)"},
        "cwd": ".onlyne",
        "expect_files": ["artifact", "."],
        "expect_stdout_contains": ["$(x) 1", "absent"],
    }
    result = swarm.start().run_job(spec)
    assert [step["exit_code"] for step in result["steps"]] == [7, None, 0]
    assert result["steps"][2]["stdout_head"] == f"$(x) 1\n{swarm.root}/.onlyne\n"
    assert result["error"].split("; ") == [
        "step 1: exit 7",
        "step 2: cannot start the command: no-such-program: No such file or directory",
        "expect_files: artifact does not exist",
        "expect_stdout_contains: no step printed 'absent'",
    ]


@pytest.mark.slow
def test_step_timeout_and_job_timeout_kill_the_process_tree(swarm):
    ignore_sigterm = build_shell_argv("trap '' TERM; setsid sleep 600 & echo $! >child; sleep 600")
    steps = [
        {"command": ignore_sigterm, "timeout_step_s": 1},
        build_shell_argv("ps -o stat= -p $(cat child) | grep S"),  # fails if the child was killed
        ignore_sigterm,
    ]
    result = swarm.start().run_job({"commands": steps, "fail_fast": False, "timeout_s": 5})
    assert (result["status"], result["ok"]) == ("timeout", False)
    log_text = swarm.run_cli("logs", result["task_id"]).stdout
    assert "step 1: exceeded timeout_step_s" in log_text
    assert "step 2: exit 1" in log_text
    assert not swarm.list_hop_processes()


@pytest.mark.slow
def test_step_timeout_kills_orphans_and_cancel_keeps_partial_steps(swarm):
    orphan_step = {
        "command": build_shell_argv("(sleep 600 & echo $! >orphan)", "sleep 600"),
        "timeout_step_s": 1,
    }
    blocking_step = BLOCKING_SPEC | {"label": "blocking", "cwd": None}
    swarm.start()
    task_id = swarm.submit_job({"commands": [orphan_step, blocking_step], "fail_fast": False})
    swarm.wait_for_starts(1)
    orphan_pid = int(swarm.read_lines("orphan")[0])
    wait_until(lambda: not is_alive(orphan_pid))

    swarm.run_cli("cancel", task_id)
    steps = swarm.read_job_file(task_id, "result")["steps"]
    assert [step["label"] for step in steps] == ["step 1", "blocking"]


@pytest.mark.slow
def test_worker_pool_is_independent_of_workspace_limits_and_survives_a_crash(swarm):
    swarm.write_template("w", ["cat"], limits={"concurrency": 1}, env={"WHO": "w"})
    swarm.start(env={"HIVE_WORKERS": "2"})
    spec = {"command": build_shell_argv(RECORD_START, WAIT_AT_BARRIER, "echo $WHO")}
    job_ids = [swarm.submit_job(spec, to="w") for _ in range(3)]
    swarm.wait_for_starts(2)
    assert swarm.run_task("w")["outcome"] == "done"
    states = [swarm.read_job_file(job_id, "status")["state"] for job_id in job_ids]
    assert states == ["running", "running", "pending"]

    swarm.kill()
    swarm.release_barrier()
    exit_files = [swarm.get_hop_directory(job_id) / "exit" for job_id in job_ids[:2]]
    wait_until(lambda: all(path.exists() for path in exit_files))
    swarm.start()
    for job_id in job_ids:
        assert swarm.wait(job_id)["all_done"]
        assert swarm.read_job_file(job_id, "status")["state"] == "done"
        assert swarm.read_job_file(job_id, "result")["steps"][0]["stdout_head"] == "w\n"
    assert sorted(swarm.wait_for_starts()) == sorted(job_ids)


@pytest.mark.slow
def test_custom_executor_result_determines_the_outcome(swarm):
    executor_path = swarm.write(
        "executor.py",
        "import json, sys\n"
        "spec = json.load(open(sys.argv[1] + '/spec.json'))\n"
        "open(sys.argv[1] + '/result.json', 'w').write(spec['user_prompt'])\n",
    )
    swarm.start(env={"HIVE_EXEC_PY": "executor.py", "HIVE_PYTHON": sys.executable})

    def run_job_writing(result_text):
        return swarm.run_job({"model": "m", "user_prompt": result_text, "tools": ["lingshu_cg"]})

    result = run_job_writing(
        '{"ok": true, "content": "fine", "usage": {"total_tokens": 9}, "custom": 1}'
    )
    assert (result["status"], result["result"], result["custom"]) == ("done", "fine", 1)
    assert swarm.get_task(result["task_id"])["tokens"] == 9
    assert run_job_writing('{"error": "no"}')["error"] == "no"
    assert run_job_writing("not JSON")["status"] == "error"
    deeply_nested_result = '{"ok": true, "custom": ' + "[" * 200 + "]" * 200 + "}"
    assert "200 levels" in run_job_writing(deeply_nested_result)["error"]
    assert f"all run by {executor_path}" in swarm.run_cli("doctor").stdout


def test_steps_template_runs_its_commands_and_redacts_secrets(swarm):
    swarm.write(".agents/.schedule/check/check.sh", "echo checked $TOKEN")
    env = {"TOKEN": {"file": str(swarm.write("token", 'a "long" secret'))}}
    swarm.write_template("check", "steps", spec={"commands": [["sh", "./check.sh"]]}, env=env)
    task = swarm.start().run_task("check")
    assert "checked [secret]" in task["result"]
    assert "long" not in (swarm.get_hop_directory(task["task_id"]) / "result.json").read_text()


def test_truncated_step_output_has_no_partial_secret(swarm):
    secret = "correct horse battery"
    swarm.write_template("w", ["cat"], env={"PHRASE": {"file": str(swarm.write("token", secret))}})
    command = build_shell_argv('printf "%3990s$PHRASE\\n$PHRASE%1490s"')
    result = swarm.start().run_job({"command": command}, to="w")
    assert result["steps"][0]["stdout_head"].endswith("[secret]\n[")
    assert not any(word in json.dumps(result) for word in secret.split())


@pytest.mark.slow
def test_logs_follow_shows_the_output_of_a_running_step_once(swarm):
    command = build_shell_argv("echo out$A; echo err$A >&2", WAIT_AT_BARRIER, "printf end$A")
    task_id = swarm.start().submit_job({"command": command, "env": {"A": "put"}})
    with swarm.popen("logs", "-f", task_id, stdout=subprocess.PIPE, text=True) as process:
        assert "errput\n" in iter(process.stdout.readline, "")
        swarm.release_barrier()
        assert process.stdout.read().startswith("endput\nstep 1: ok")
    assert swarm.run_cli("logs", task_id).stdout.count("output") == 1


def test_command_spec_from_a_hop_is_rejected(swarm):
    swarm.write_template(
        "a", build_shell_argv("""echo '{"command": ["ls"]}' | onlyne-swarm submit --spec -""")
    )
    assert "a hop cannot submit a spec with command" in swarm.start().run_task("a")["reason"]
    assert len(swarm.list_tasks()) == 1


# The file protocol


@pytest.mark.parametrize("file_order", [("spec", "status"), ("status", "spec"), ("spec",)])
@pytest.mark.slow
def test_job_directory_is_claimed_run_once_and_receives_the_result(swarm, file_order):
    jobs_directory = swarm.base / "jobs"
    swarm.start(env={"HIVE_JOBS_DIR": str(jobs_directory)})
    spec = {"command": build_shell_argv(RECORD_START, "pwd")}
    for _ in range(2):  # a name can be reused
        job_directory = write_job_directory(swarm, "h1_a", spec, file_order, jobs_directory)
        assert wait_for_job_state(job_directory, "done")["job_id"] == "h1_a"
        assert read_json(job_directory / "result.json")["steps"][0]["cwd"] == str(job_directory)
        assert (job_directory / "claimed.lock").exists()
        assert '"final"' in (job_directory / "progress.jsonl").read_text()
        shutil.rmtree(job_directory)
    assert len(swarm.wait_for_starts()) == 2
    heartbeat = read_json(jobs_directory / "_serve.json")
    assert (heartbeat["pid"], heartbeat["workers"]) == (swarm.process.pid, 4)
    wait_until(lambda: read_json(jobs_directory / "_serve.json")["ts"] > heartbeat["ts"])


@pytest.mark.slow
def test_kill_file_cancels_running_and_pending_jobs_but_not_a_retry(swarm):
    swarm.start(env={"HIVE_WORKERS": "1"})
    ignore_sigterm = build_shell_argv("trap '' TERM; setsid sleep 600 &", RECORD_START, "wait")
    running_directory = write_job_directory(swarm, "a", {"command": ignore_sigterm})
    swarm.wait_for_starts(1)
    pending_directory = write_job_directory(swarm, "b", BLOCKING_SPEC)
    wait_until(lambda: "task_id" in read_json(pending_directory / "status.json"))

    for job_directory in (pending_directory, running_directory):
        (job_directory / "kill").touch()
    for job_directory in (pending_directory, running_directory):
        swarm.wait(wait_for_job_state(job_directory, "killed")["task_id"])
        assert read_json(job_directory / "result.json")["ok"] is False
        assert not (job_directory / "kill").exists()
    assert len(swarm.wait_for_starts()) == 1
    assert not swarm.list_hop_processes()

    swarm.release_barrier()
    swarm.run_cli("retry", read_json(pending_directory / "status.json")["task_id"])
    assert wait_for_job_state(pending_directory, "done")["error"] is None


@pytest.mark.slow
def test_invalid_job_directory_gets_an_error_and_a_foreign_claim_is_ignored(swarm):
    swarm.write(".onlyne/jobs/foreign/claimed.lock", "")
    foreign_directory = write_job_directory(swarm, "foreign", BLOCKING_SPEC)
    swarm.start()
    misspelled_directory = write_job_directory(swarm, "a", {"comand": []})
    assert "did you mean command?" in wait_for_job_state(misspelled_directory, "error")["error"]
    malformed_directory = write_job_directory(swarm, "b", '{"command": [')
    assert "spec.json:1:" in wait_for_job_state(malformed_directory, "error")["error"]
    assert (foreign_directory / "status.json").read_text() == PENDING_STATUS
    assert not swarm.list_tasks()


@pytest.mark.slow
def test_job_directory_runs_once_after_a_crash_at_any_stage(swarm):
    swarm.start()
    running_directory = write_job_directory(swarm, "running", BLOCKING_SPEC)
    swarm.wait_for_starts(1)
    swarm.kill()
    unclaimed_directory = write_job_directory(swarm, "unclaimed", BLOCKING_SPEC)
    # Claimed under a new task id, but absent from the ledger.
    claimed_directory = write_job_directory(swarm, "claimed", BLOCKING_SPEC)
    claim = (running_directory / "claimed.lock").read_text().replace("running", "claimed")
    (claimed_directory / "claimed.lock").write_text("00000000" + claim[8:])

    swarm.release_barrier()
    swarm.start()
    for job_directory in (running_directory, unclaimed_directory, claimed_directory):
        wait_for_job_state(job_directory, "done")
    assert len(swarm.wait_for_starts()) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="macOS requires UTF-8 file names")
@pytest.mark.slow
def test_job_directory_with_non_utf8_name_runs_and_is_killed(swarm):
    swarm.start()
    job_directory = write_job_directory(swarm, os.fsdecode(b"caf\xe9"), BLOCKING_SPEC)
    swarm.wait_for_starts(1)
    (job_directory / "kill").touch()
    assert wait_for_job_state(job_directory, "killed")["job_id"] == job_directory.name


@pytest.mark.slow
def test_rejected_job_directory_can_be_resubmitted(swarm):
    swarm.start()
    job_directory = write_job_directory(swarm, "job", {"comand": ["pwd"]})
    wait_for_job_state(job_directory, "error")
    write_job_directory(swarm, "job", {"command": ["pwd"], "cwd": None})
    wait_for_job_state(job_directory, "done")
    assert read_json(job_directory / "result.json")["steps"][0]["cwd"] == str(job_directory)


def test_copied_job_directory_raises_an_alert(swarm):
    swarm.start()
    original_directory = write_job_directory(swarm, "original", {"command": ["pwd"]})
    wait_for_job_state(original_directory, "done")
    claim = (original_directory / "claimed.lock").read_bytes()
    swarm.write(".onlyne/jobs/copy/claimed.lock", claim)
    write_job_directory(swarm, "copy", {"command": ["pwd"]})
    alert = swarm.wait_for_alert("jobs")
    assert alert["subject"] == "copy"
    assert "claimed.lock" in alert["message"]
    assert len(swarm.list_tasks()) == 1


@pytest.mark.slow
def test_special_files_in_a_job_directory_affect_only_that_job(swarm):
    jobs_directory = swarm.root / ".onlyne/jobs"
    for file_name in ("status.json", "spec.json", "claimed.lock", "result.json", "progress.jsonl"):
        for kind, create in (("fifo", os.mkfifo), ("directory", os.mkdir)):
            job_directory = write_job_directory(swarm, f"{kind}-{file_name}", {"command": ["true"]})
            (job_directory / file_name).unlink(missing_ok=True)
            create(job_directory / file_name)
    os.mkfifo(jobs_directory / "_serve.json")
    swarm.start()
    wait_for_job_state(write_job_directory(swarm, "valid", {"command": ["true"]}), "done")
    wait_for_job_state(jobs_directory / "fifo-result.json", "done")
    for name in ("fifo-spec.json", "directory-spec.json"):
        assert f"{name}/spec.json" in wait_for_job_state(jobs_directory / name, "error")["error"]
    alerts = swarm.call("status")["alerts"]
    assert [alert["count"] for alert in alerts if alert["subject"] == "fifo-spec.json"] == [1]
    swarm.stop()


@pytest.mark.slow
def test_large_spec_runs_and_one_with_too_many_values_is_rejected(swarm):
    swarm.start()
    wide_directory = write_job_directory(swarm, "wide", {"commands": [["true"]] * 100_000})
    prompt = "long\n" * 400_000
    long_directory = write_job_directory(
        swarm, "long", {"command": ["true"], "user_prompt": prompt}
    )
    task_id = wait_for_job_state(long_directory, "done")["task_id"]
    assert swarm.read_job_file(task_id, "spec")["user_prompt"] == prompt
    spec = {"command": ["true"], "system_prompt": prompt}
    options_directory = write_job_directory(swarm, "options", spec)
    assert "other than user_prompt" in wait_for_job_state(options_directory, "error")["error"]
    assert "20,000 values" in wait_for_job_state(wide_directory, "error")["error"]


def test_job_directory_waits_for_depends_on_across_a_restart(swarm):
    swarm.start()
    first_directory = write_job_directory(swarm, "h2", BLOCKING_SPEC)
    spec = {"command": ["true"], "depends_on": ["h2"], "rerun_on_recover": True}
    waiting_directory = write_job_directory(swarm, "h1", spec)
    killed_directory = write_job_directory(swarm, "h3", spec)
    wait_for_job_state(first_directory, "running")
    swarm.kill()
    swarm.start()
    (killed_directory / "kill").touch()
    assert wait_for_job_state(killed_directory, "killed")["started_ts"] is None
    assert read_json(waiting_directory / "status.json")["state"] == "pending"
    swarm.release_barrier()
    started_ms = wait_for_job_state(waiting_directory, "done")["started_ts"]
    assert started_ms >= read_json(first_directory / "status.json")["heartbeat_ts"]


def test_job_directory_with_a_failed_or_invalid_dependency_does_not_run(swarm):
    write_job_directory(swarm, "failing", {"command": ["false"]})
    cases = {
        "a": (["b"], "'b', whose state is error"),
        "b": (["failing"], "'failing', whose state is error"),
        "c": (["missing"], "not another job directory"),
        "d": (["d"], "not another job directory"),
        "e": (["../jobs/failing"], "not another job directory"),
        "f": ("failing", "must be an array"),
    }
    for name, (dependencies, _) in cases.items():
        write_job_directory(swarm, name, {"command": ["true"], "depends_on": dependencies})
    swarm.start()
    for name, (_, expected_error) in cases.items():
        status = wait_for_job_state(swarm.root / ".onlyne/jobs" / name, "error")
        assert expected_error in status["error"]
    assert len(swarm.list_tasks()) == 1


def test_partial_spec_with_an_old_timestamp_gets_its_grace_period(swarm):
    partial_directory = write_job_directory(swarm, "a", '{"command": [')
    os.utime(partial_directory / "spec.json", (0, 0))
    swarm.start()
    wait_for_job_state(write_job_directory(swarm, "b", {"command": ["true"]}), "done")
    (partial_directory / "spec.json").write_text('{"command": ["true"]}')
    wait_for_job_state(partial_directory, "done")


@pytest.mark.slow
def test_restored_job_directory_does_not_run_again(swarm):
    job_directory = write_job_directory(swarm, "h1_a", {"command": build_shell_argv(RECORD_START)})
    backup_directory = shutil.copytree(job_directory, swarm.base / "backup")
    swarm.start()
    task_id = wait_for_job_state(job_directory, "done")["task_id"]
    shutil.rmtree(job_directory)
    backup_directory.rename(job_directory)
    assert wait_for_job_state(job_directory, "done")["task_id"] == task_id
    assert "already run" in swarm.wait_for_alert("jobs")["message"]
    assert swarm.call("task_detail", job_id="h1_a")["task_id"] == task_id


@pytest.mark.slow
def test_second_server_is_reported_and_its_final_state_is_not_reverted(swarm):
    """The test acts as a fake `hive serve`, which marks each running job as failed at its start."""
    swarm.start()
    job_directory = write_job_directory(swarm, "h1_a", BLOCKING_SPEC)
    status = wait_for_job_state(job_directory, "running")
    swarm.wait_for_starts(1)

    def act_as_server_until_reported():
        heartbeat = {"pid": os.getpid(), "ts": int(time.time() * 1000)}
        swarm.write(".onlyne/jobs/_next", json.dumps(heartbeat)).rename(
            job_directory.with_name("_serve.json")
        )
        return swarm.call("status")["alerts"]

    [alert] = wait_until(act_as_server_until_reported)
    assert f"kill {os.getpid()}" in alert["message"]
    assert f"HIVE_EXE={sys.executable}" in alert["message"]

    swarm.write(".onlyne/jobs/h1_a/status.json", json.dumps(status | {"state": "error"}))
    failed_at_ms = time.time() * 1000
    wait_until(
        lambda: swarm.read_job_file(status["task_id"], "status")["heartbeat_ts"] > failed_at_ms
    )
    swarm.call("ping")  # the scheduler has finished that update
    assert read_json(job_directory / "status.json")["state"] == "error"
    swarm.release_barrier()
    assert wait_for_job_state(job_directory, "done")["error"] is None


def test_job_directory_stays_running_while_its_job_waits_for_a_retry(swarm):
    swarm.start()
    job_directory = write_job_directory(swarm, "job", BLOCKING_SPEC)
    task_id = wait_for_job_state(job_directory, "running")["task_id"]
    swarm.wait_for_starts(1)
    swarm.call("pause")
    swarm.kill_wrapper(task_id)
    wait_until(lambda: read_json(job_directory / "status.json")["task_id"] != task_id)
    assert read_json(job_directory / "status.json")["state"] == "running"
    assert len(swarm.list_tasks("state = 'pending'")) == 1


@pytest.mark.slow
def test_spec_with_any_field_of_any_type_gets_a_final_state(swarm):
    generator = random.Random(1)
    values = [None, True, -1, 1e400, 10**30, "", "\0", "\ud800", [], [[]], [{}], {}, {"a": []}]
    names = [*JobSpec.__annotations__, "_note", ""]
    job_directories = []
    for index in range(60):
        fields = {generator.choice(names): generator.choice(values)}
        spec = {"command": ["true"]} | fields
        job_directories.append(write_job_directory(swarm, f"job{index}", spec))
    swarm.start()

    def have_all_ended():
        states = {read_json(directory / "status.json")["state"] for directory in job_directories}
        return states == {"done", "error"}

    wait_until(have_all_ended)
    assert swarm.call("status")["alerts"] == []
    assert not [task for task in swarm.list_tasks() if "Error" in task["reason"]]
