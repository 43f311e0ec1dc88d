"""The built-in agent `steps`, and the job directory API that both built-in agents use.

`steps` runs the commands of a spec in order, then checks the spec's expectations. Each job starts
a new interpreter, so this module loads only base modules at first, and does not import `typing`.
"""

import json
import mmap
import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
lazy import fcntl

lazy import psutil

from swarm_errors import SwarmError
from swarm_paths import Root, open_private, read_file, read_tail, remove_file, replace_file
lazy from swarm_secrets import Redactor
lazy from swarm_tree import Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NotRequired, TypedDict

    class StepSpec(TypedDict):
        """One element of the spec's `commands`."""

        label: str
        command: list[str]
        cwd: NotRequired[str]
        timeout_step_s: NotRequired[float]

    class StepResult(TypedDict):
        """One element of `steps` in `result.json`."""

        label: str
        command: list[str]
        cwd: str
        ok: bool
        exit_code: int | None
        error: NotRequired[str]
        duration_s: float
        stdout_path: str
        stdout_head: str
        stdout_truncated: NotRequired[bool]
        stderr_path: str
        stderr_head: str
        stderr_truncated: NotRequired[bool]


EXIT_STATUS_ERROR = 3
MAX_ERROR_CHARS = 2000
OUTPUT_HEAD_CHARS = 4000
OUTPUT_TAIL_CHARS = 1500
OUTPUT_TAIL_LINES = 20
REDACTION_MARGIN_CHARS = 2**16  # read past a truncation point, so that it splits no secret
FORWARD_INTERVAL_S = 0.2
MAX_FORWARDED_BYTES = 2**14  # of each output file, in each interval
MIN_TIMER_S = 0.001  # 0 would disable the timer
SECRET_NAMES_VARIABLE = "ONLYNE_SWARM_SECRET_NAMES"  # lists the template's secret variables
STEP_MARKER_VARIABLE = "ONLYNE_SWARM_STEP"  # identifies the orphaned processes of a step


class JobDirectory:
    """The files of the running job: its spec, progress log and result."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd = os.open(path, os.O_RDONLY)
        self.spec: dict[str, Any] = json.loads(read_file(f"{path}/spec.json") or b"")
        self._model: str | None = self.spec.get("model")
        self._started_at = time.monotonic()
        self._redactor: Redactor | None = None
        self.append_progress("start", model=self._model)

    @property
    def path(self) -> str:
        """The directory's current path, which changes if the swarm's root is moved."""
        if not os.path.isdir(self._path) and os.fstat(self._fd).st_nlink:
            if sys.platform == "darwin":
                path = fcntl.fcntl(self._fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
                self._path = os.fsdecode(path)
            else:
                self._path = os.readlink(f"/proc/self/fd/{self._fd}")
        return self._path

    def redact_text(self, text: str) -> str:
        """Mask the secrets of this process and of every template. The first call is slow.

        The scheduler redacts the job's files, but it cannot recognize a truncated secret, and it
        does not see what is sent to a model.
        """
        if self._redactor is None:
            self._redactor = Redactor(os.environ)
            self._redactor.add_variables(os.environ.get(SECRET_NAMES_VARIABLE, "").split())
            with suppress(SwarmError, OSError):  # a broken or hidden template
                tree = Tree(Root(os.environ["ONLYNE_SWARM_ROOT"]))
                self._redactor.add_secrets(tree.workspaces.values())
        return self._redactor.redact_text(text)

    def truncate_text(self, text: str, max_chars: int) -> str:
        """Return the first `max_chars` characters of `text`, without a partial secret."""
        return text if len(text) <= max_chars else self.redact_text(text)[:max_chars]

    def append_progress(self, kind: str, **fields: object) -> None:
        """Append a record to `progress.jsonl`. A write error is printed, and does not fail the job."""
        line = json.dumps({"ts": time.time(), "kind": kind, **fields})
        try:
            with open(f"{self.path}/progress.jsonl", "a", opener=open_private) as file:
                file.write(line + "\n")
        except OSError as error:
            print(f"cannot write progress.jsonl: {error}", file=sys.stderr)

    def write_partial_result(self, fields: Mapping[str, object]) -> None:
        """Store the `fields` that the scheduler puts in `result.json` if the job is killed."""
        partial_result = {"model": self._model, **fields}
        with suppress(OSError):
            replace_file(f"{self.path}/partial.json", json.dumps(partial_result).encode())

    def write_result(self, fields: Mapping[str, object]) -> int:
        """Write `result.json`, and return the exit status. The job failed if `fields` has `error`.

        If the task has already ended, the scheduler's `result.json` is kept.
        """
        has_failed = "error" in fields
        result = {
            "ok": not has_failed,
            "model": self._model,
            **fields,
            "duration_s": round(time.monotonic() - self._started_at, 3),
            "finished_ts": time.time(),
        }
        if not os.path.exists(f"{self.path}/result.json"):
            replace_file(f"{self.path}/result.json", json.dumps(result).encode())
        remove_file(f"{self.path}/partial.json")
        return EXIT_STATUS_ERROR if has_failed else 0


def main() -> int:
    """Run the job in the directory `sys.argv[1]`, and return the exit status."""
    job = JobDirectory(sys.argv[1])
    os.environ.update({name: str(value) for name, value in job.spec.get("env", {}).items()})
    os.environ["PYTHONUTF8"] = "1"
    cwd = os.path.join(job.spec["workdir"], job.spec.get("cwd", ""))
    results = _run_steps(job, cwd)

    failures = [result for result in results if not result["ok"]]
    errors = [f"{failure['label']}: {failure['error']}" for failure in failures]
    errors += _list_unmet_expectations(job, cwd, results)
    fields = {
        "content": "\n".join(_format_step_summary(job, result) for result in results),
        "steps": results,
        "exit_code": 0,
        "usage": {},
    }
    if not errors:
        job.append_progress("final")
        return job.write_result(fields)

    error = job.truncate_text("; ".join(errors), MAX_ERROR_CHARS)
    first_exit_code = failures[0]["exit_code"] if failures else None
    job.append_progress("error", error=error)
    return job.write_result({"error": error, **fields, "exit_code": first_exit_code or 1})


def _run_steps(job: JobDirectory, base_cwd: str) -> list[StepResult]:
    results: list[StepResult] = []
    for number, raw_step in enumerate(job.spec.get("commands") or [job.spec["command"]], 1):
        step = _parse_step(raw_step, number)
        interrupted_step = {**step, "ok": False, "error": "the job was terminated during this step"}
        job.write_partial_result({"steps": [*results, interrupted_step]})
        result = _run_step(job, step, number, base_cwd)
        results.append(result)
        if not result["ok"] and job.spec.get("fail_fast", True):
            break
    return results


def _parse_step(raw_step: list[str] | dict[str, Any], number: int) -> StepSpec:
    """Convert an argv array or a step object. A null or empty field counts as absent."""
    if isinstance(raw_step, list):
        raw_step = {"command": raw_step}
    step: StepSpec = {
        "label": raw_step.get("label") or f"step {number}",
        "command": raw_step["command"],
    }
    if cwd := raw_step.get("cwd"):
        step["cwd"] = cwd
    if timeout_s := raw_step.get("timeout_step_s"):
        step["timeout_step_s"] = timeout_s
    return step


def _run_step(job: JobDirectory, step: StepSpec, number: int, base_cwd: str) -> StepResult:
    started_at = time.monotonic()
    cwd = os.path.normpath(os.path.join(base_cwd, step.get("cwd", "")))
    stdout_path = f"{job.path}/step_{number}_stdout.txt"
    stderr_path = f"{job.path}/step_{number}_stderr.txt"
    timeout_s = step.get("timeout_step_s") or job.spec.get("timeout_step_s") or float("inf")
    process_marker = f"{job.path} {number}"
    job.append_progress("step", label=step["label"], command=step["command"])
    forwarders = [OutputForwarder(job, path) for path in (stdout_path, stderr_path)]

    exit_code = None
    try:
        pid = _spawn_process(step["command"], cwd, [stdout_path, stderr_path], process_marker)
        exit_code = _wait_for_exit(pid, timeout_s, process_marker, forwarders)
        error = f"exit {exit_code}" if exit_code else None
    except TimeoutError:
        error = f"exceeded timeout_step_s ({timeout_s:g} s)"
    except OSError as cause:
        error = f"cannot start the command: {cause.filename}: {cause.strerror}"
    duration_s = round(time.monotonic() - started_at, 3)
    for forwarder in forwarders:
        forwarder.forward_lines(is_final=True)

    stdout_head, is_stdout_truncated = _read_output_head(job, stdout_path)
    stderr_head, is_stderr_truncated = _read_output_head(job, stderr_path)
    result: StepResult = {
        "label": step["label"],
        "command": step["command"],
        "cwd": cwd,
        "ok": error is None,
        "exit_code": exit_code,
        "duration_s": duration_s,
        "stdout_path": stdout_path,
        "stdout_head": stdout_head,
        "stderr_path": stderr_path,
        "stderr_head": stderr_head,
    }
    if error is not None:
        result["error"] = error
    if is_stdout_truncated:
        result["stdout_truncated"] = True
    if is_stderr_truncated:
        result["stderr_truncated"] = True
    job.append_progress("output", text=_format_step_status(result))
    return result


class OutputForwarder:
    """Copies the lines of a step's output file to `progress.jsonl`, where `logs` shows them."""

    def __init__(self, job: JobDirectory, path: str) -> None:
        self._job = job
        self._path = path
        self._offset = 0  # the start of the first line that is neither forwarded nor skipped

    def forward_lines(self, *, is_final: bool = False) -> None:
        """Forward the new lines, up to the last `MAX_FORWARDED_BYTES`.

        Only whole lines are forwarded, so that a secret is never split. With `is_final`, the last
        line needs no newline.
        """
        with suppress(OSError), open(self._path, "rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            start_offset = file.seek(max(self._offset, size_bytes - MAX_FORWARDED_BYTES))
            data = file.read(max(size_bytes - start_offset, 0))
            if not is_final:
                data = data[: data.rfind(b"\n") + 1]
            if not data:
                return
            lines = data
            if start_offset > self._offset:
                marker = f"[output omitted; see {os.path.basename(self._path)}]\n"
                lines = marker.encode() + data.partition(b"\n")[2]
            self._offset = start_offset + len(data)
            self._job.append_progress("output", text=lines.decode(errors="replace"))


def _read_output_head(job: JobDirectory, path: str) -> tuple[str, bool]:
    """Return the first `OUTPUT_HEAD_CHARS` characters of `path`, and whether more follow."""
    max_bytes = 4 * OUTPUT_HEAD_CHARS + REDACTION_MARGIN_CHARS  # up to 4 bytes for a character
    text = (read_file(path, max_bytes) or b"").decode(errors="replace")
    return job.truncate_text(text, OUTPUT_HEAD_CHARS), len(text) > OUTPUT_HEAD_CHARS


def _spawn_process(argv: list[str], cwd: str, output_paths: list[str], process_marker: str) -> int:
    """Start `argv` with stdout and stderr redirected to `output_paths`, and return its pid.

    The child stays in this process group, so a signal that kills the job also kills the step.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    output_fds = [open_private(path, flags) for path in output_paths]
    try:
        os.chdir(cwd)
        return os.posix_spawnp(
            argv[0],
            argv,
            {**os.environ, "PWD": cwd, STEP_MARKER_VARIABLE: process_marker},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, fd, target_fd) for target_fd, fd in enumerate(output_fds, 1)
            ],
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    finally:
        for fd in output_fds:
            os.close(fd)


def _wait_for_exit(
    pid: int, timeout_s: float, process_marker: str, forwarders: list[OutputForwarder]
) -> int:
    """Return the exit code of `pid`, or 128 plus the number of the signal that killed it.

    After `timeout_s` seconds, kill its process tree and raise `TimeoutError`.
    """
    deadline = time.monotonic() + timeout_s

    def handle_alarm(*_: object) -> None:
        if time.monotonic() >= deadline:
            raise TimeoutError
        for forwarder in forwarders:
            forwarder.forward_lines()
        start_timer()

    def start_timer() -> None:
        delay_s = min(deadline - time.monotonic(), FORWARD_INTERVAL_S)
        signal.setitimer(signal.ITIMER_REAL, max(delay_s, MIN_TIMER_S))

    signal.signal(signal.SIGALRM, handle_alarm)
    start_timer()
    try:
        _, wait_status = os.waitpid(pid, 0)
    except TimeoutError:
        _kill_process_tree(pid, process_marker)
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    return exit_code if exit_code >= 0 else 128 - exit_code


def _kill_process_tree(pid: int, process_marker: str) -> None:
    """Kill `pid`, its descendants, and every process that inherited `process_marker`."""
    with suppress(psutil.Error):
        step_process = psutil.Process(pid)
        step_process.suspend()  # prevents a fork while the tree is listed
        marked_processes = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(STEP_MARKER_VARIABLE) == process_marker
        ]
        for process in [*step_process.children(recursive=True), step_process, *marked_processes]:
            with suppress(psutil.Error):
                process.kill()
        step_process.wait()


def _list_unmet_expectations(job: JobDirectory, cwd: str, results: list[StepResult]) -> list[str]:
    errors = [
        f"expect_files: {name} does not exist"
        for name in job.spec.get("expect_files", ())
        if not os.path.exists(os.path.join(cwd, name))
    ]
    for text in job.spec.get("expect_stdout_contains", ()):
        if text and not any(_has_text(result["stdout_path"], text) for result in results):
            errors.append(f"expect_stdout_contains: no step printed {text!r}")
    return errors


def _has_text(path: str, text: str) -> bool:
    if not os.path.getsize(path):  # an empty file cannot be mapped
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode(errors="replace")) >= 0


def _format_step_status(result: StepResult) -> str:
    return f"{result['label']}: {result.get('error', 'ok')} ({result['duration_s']:g} s)"


def _format_step_summary(job: JobDirectory, result: StepResult) -> str:
    """Format the status of a step and the tail of its output, where a test runner prints totals."""
    lines = [_format_step_status(result)]
    for path in (result["stdout_path"], result["stderr_path"]):
        tail = read_tail(path, OUTPUT_TAIL_CHARS + REDACTION_MARGIN_CHARS)
        tail = "\n".join(tail.splitlines()[-OUTPUT_TAIL_LINES:])
        if len(tail) > OUTPUT_TAIL_CHARS:
            tail = job.redact_text(tail)[-OUTPUT_TAIL_CHARS:]
        lines += (f"  {line}" for line in tail.splitlines())
    return "\n".join(lines)
