"""A temporary swarm, driven as a user would: by its command line, socket, FIFOs and files."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

import psutil

from swarm_rpc import use_socket_path

PROJECT = Path(__file__).parents[2]
FIXTURES = PROJECT / "fixtures"
INTEROP = PROJECT / ".interop"
COMMAND = [sys.executable, str(PROJECT / "onlyne_swarm.py")]

# Shell lines for test agents.
WAIT_AT_BARRIER = 'until [ -e "$ONLYNE_SWARM_ROOT/barrier" ]; do sleep 0.02; done'
RECORD_START = 'echo "$ONLYNE_SWARM_TASK" >>"$ONLYNE_SWARM_ROOT/starts"'


def build_shell_argv(*lines):
    return ["sh", "-c", "\n".join(lines)]


def wait_until(condition, timeout=40):
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met in {timeout} s"
        time.sleep(0.02)
    return value


def generate_id():
    return str(uuid.uuid4())


def build_message(payload="", task_id=None, sender=".", parent="", attempt=1):
    fields = f"task_id: {task_id or generate_id()}\nfrom: {sender}\ntransfer_send_to: {parent}"
    return f"---swarm\n{fields}\nattempt: {attempt}\n---\n{payload}"


def format_fifo_send(link, payload="x"):
    """A shell line that sends a task straight to a FIFO. Its id comes from `$$` and `$n`."""
    text = build_message(
        "%s\n", "%08x-0000-4000-8000-%012x", "$ONLYNE_SWARM_WORKSPACE", "$ONLYNE_SWARM_TASK"
    )
    return f'printf -- "{text}" $$ $n "{payload}" >"$ONLYNE_SWARM_ROOT/onlyne_in/{link}"'


def get_installed_path(name):
    """A real outside program. Without it the test fails: it is never skipped."""
    path = INTEROP / name
    assert path.exists(), f"{path} is missing; run `make interop`"
    return path


def is_alive(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Connection:
    """JSON lines on a Unix socket."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        use_socket_path(str(path), self.socket.connect)
        self.lines = self.socket.makefile("rb")
        self.events = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lines.close()
        self.socket.close()

    def request_raw(self, line):
        self.socket.sendall(line + b"\n")
        while (response := json.loads(self.lines.readline())).get("event"):
            self.events.append(response)
        return response

    def request(self, op, **fields):
        return self.request_raw(json.dumps({"id": "t", "op": op, **fields}).encode())

    def wait_for_event(self, expected):
        """Read until an event for which `expected` is true, and return it."""
        while not (matches := [event for event in self.events if expected(event)]):
            self.events.append(json.loads(self.lines.readline()))
        return matches[0]


class Swarm:
    def __init__(self, base, name="p"):
        self.base = Path(base)
        self.root = self.base / name
        self.bin = self.base / "bin"
        for directory in (self.root, self.bin, self.base / "home"):
            directory.mkdir(parents=True, exist_ok=True)
        self.command = COMMAND
        self.process = None
        self.env = {
            "PATH": f"{self.bin}:{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(self.base / "home"),
            "LANG": "C.UTF-8",
            "SWARM_TEST_BASE": str(self.base),  # marks every process that this test starts
        }

    # Setting up

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    def write_template(self, path, agent=None, **values):
        values = {"agent": agent, **values} if agent else values
        return self.write(f".agents/.schedule/{path}/template.workspace.jsonc", json.dumps(values))

    def install_program(self, name, script):
        """Put a Python script on the swarm's PATH under `name`."""
        (self.bin / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
        (self.bin / name).chmod(0o755)

    def install_shell_program(self, name, *lines):
        """Put a shell script on the swarm's PATH under `name`."""
        (self.bin / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
        (self.bin / name).chmod(0o755)

    def link_programs(self, *names):
        for name in names:
            (self.bin / Path(name).name).symlink_to(get_installed_path(name))

    def run_git(self, *arguments):
        """As the user, who has an identity of their own; the scheduler has none."""
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        argv = ["/usr/bin/env", "-i", f"PATH={os.defpath}", "git", *identity, *arguments]
        return subprocess.check_output(argv, cwd=self.root, text=True).strip()

    def commit_files(self, files):
        if not (self.root / ".git").exists():
            self.run_git("init", "-q", "-b", "main")
        for path, text in files.items():
            self.write(path, text)
        self.run_git("add", "--", *files)
        self.run_git("commit", "-qm", "the user's own")

    def release_barrier(self):
        self.write("barrier", "")

    # Driving

    def popen(self, *arguments, env=None, cwd=None, **options):
        options = {"stdin": subprocess.DEVNULL, **options}
        argv = [*self.command, *map(str, arguments)]
        return subprocess.Popen(argv, env=self.env | (env or {}), cwd=cwd or self.root, **options)

    def run_cli(self, *arguments, status=0, stdin=b"", **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.popen(*arguments, **pipes, **options)
        out, err = (data.decode(errors="replace") for data in process.communicate(stdin))
        assert "Traceback" not in err, err
        assert status in (None, process.returncode), f"exit {process.returncode}: {out}{err}"
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def run_cli_json(self, *arguments, **options):
        return json.loads(self.run_cli(arguments[0], "--json", *arguments[1:], **options).stdout)[
            "data"
        ]

    def run_cli_expecting_error(self, *arguments, status=1, **options):
        return self.run_cli(*arguments, status=status, **options).stderr

    def start(self, *flags, **options):
        with open(self.base / "stderr", "ab") as errors:
            self.process = self.popen(
                "run", *flags, stdout=subprocess.PIPE, stderr=errors, **options
            )
        self.printed = ""
        with self.process.stdout as lines:
            for line in lines:
                self.printed += line.decode()
                if b"scheduler running at" in line:
                    return self
        raise AssertionError((self.base / "stderr").read_text())

    def send_signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.process.wait()

    def stop(self, *flags):
        self.run_cli("stop", *flags)
        assert self.process.wait() == 0

    def connect(self):
        return Connection(self.root / ".onlyne/run/swarm.sock")

    def connect_channel(self, workspace):
        return Connection(self.get_workspace_directory(workspace) / ".onlyne/run/s")

    def call(self, op, **fields):
        with self.connect() as connection:
            response = connection.request(op, **fields)
        assert response["ok"], response
        return response["data"]

    def submit(self, to, text="go", **fields):
        text = text if isinstance(text, str) else json.dumps(text)
        return self.call("submit", to=to, payload_markdown=text, **fields)["task_id"]

    def submit_job(self, spec, **fields):
        return self.call("submit_job", spec=spec, **fields)["task_id"]

    def read_job_file(self, task_id, name):
        return json.loads((self.get_hop_directory(task_id) / f"{name}.json").read_text())

    def run_job(self, spec, **fields):
        """Its result, with the state in its status."""
        self.wait(task_id := self.submit_job(spec, **fields))
        return self.read_job_file(task_id, "result") | {
            "status": self.read_job_file(task_id, "status")["state"]
        }

    def wait(self, task_id):
        verdict = self.call("wait", task_id=task_id, timeout_s=55)
        assert verdict["ended"], self.call("status")
        return verdict

    def run_task(self, to, text="go", **fields):
        """Submit, wait for the family, and return the detail of its first task."""
        task_id = self.submit(to, text, **fields)
        self.wait(task_id)
        return self.get_task(task_id)

    def write_fifo(self, link, text):
        with open(self.root / "onlyne_in" / link, "wb") as fifo:
            fifo.write(text if isinstance(text, bytes) else text.encode())

    # Inspecting

    def get_workspace_directory(self, workspace):
        return self.root if workspace == "." else self.root / ".ws" / workspace

    def get_hop_directory(self, task_id):
        return self.root / ".onlyne/hops" / task_id

    def get_task(self, task_id):
        return self.call("task_detail", task_id=task_id)

    def query_ledger(self, query, *values):
        with closing(sqlite3.connect(self.root / ".onlyne/swarm.db", timeout=20)) as db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(query, values)]

    def list_tasks(self, where="1", *values):
        return self.query_ledger(f"SELECT * FROM tasks WHERE {where} ORDER BY rowid", *values)

    def read_lines(self, path):
        file = self.root / path
        return file.read_text().splitlines() if file.exists() else []

    def read_ledger_file(self):
        return [json.loads(line) for line in self.read_lines(".onlyne/ledger.jsonl")]

    def wait_for_starts(self, at_least=0):
        wait_until(lambda: len(self.read_lines("starts")) >= at_least)
        return self.read_lines("starts")

    def wait_for_alert(self, kind):
        return wait_until(lambda: [a for a in self.call("status")["alerts"] if a["kind"] == kind])[
            -1
        ]

    def list_processes(self):
        """Return every running process that this test started, directly or not."""
        matches = psutil.process_iter(["environ"])
        return [
            p for p in matches if (p.info["environ"] or {}).get("SWARM_TEST_BASE") == str(self.base)
        ]

    def get_process_attributes(self, name):
        """Each process with its `name`, such as "cmdline", but for those that end meanwhile."""
        matches = {}
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                matches[process] = getattr(process, name)()
        return matches

    def list_hop_processes(self):
        return [p for p in self.list_processes() if "ONLYNE_SWARM_TASK" in p.info["environ"]]

    def kill_wrapper(self, task_id):
        """Kill the hop's process group, as closing its terminal does, so no exit is recorded."""
        address = json.loads(self.list_tasks("task_id = ?", task_id)[0]["place"])
        if address["kind"] == "slurm":
            running = (
                p
                for p, arguments in self.get_process_attributes("cmdline").items()
                if address["mark"] in " ".join(arguments)
            )
            address["pid"] = os.getpgid(next(running).pid)
        pid = (
            address.get("pid")
            or (self.get_hop_directory(task_id) / f"{address['mark']}.sh.pid")
            .read_text()
            .split()[0]
        )
        os.killpg(int(pid), signal.SIGKILL)

    def close(self):
        while remaining := self.list_processes():
            for process in remaining:
                with suppress(psutil.Error):
                    process.kill()
        if self.process:
            self.process.wait()


class Screen:
    """A command of ours in a real tmux of the test's own, as a person would see it."""

    def __init__(self, swarm, *arguments, size=(120, 36), env=None):
        self.env = swarm.env | (env or {})
        socket_path = swarm.base / f"screen-{generate_id()[:8]}"
        self.prefix = [
            get_installed_path("tools/bin/tmux"),
            "-u",
            "-S",
            socket_path,
            "-f",
            "/dev/null",
        ]
        script = 'was=$(stty -g); "$@"; echo "exit $?"; [ "$(stty -g)" = "$was" ] && echo sane; sleep 600'
        shape = ["-x", size[0], "-y", size[1], "-c", swarm.root]
        self.run_tmux(
            "new-session",
            "-d",
            *shape,
            "--",
            "sh",
            "-c",
            "trap : INT; " + script,
            "sh",
            *swarm.command,
            *arguments,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run_tmux("kill-server")

    def run_tmux(self, *arguments):
        return subprocess.check_output(
            [*self.prefix, *map(str, arguments)], env=self.env, text=True
        )

    def capture_text(self, *flags):
        return self.run_tmux("capture-pane", "-p", *flags)

    def press_keys(self, *keys):
        self.run_tmux("send-keys", *keys)

    def wait_for_text(self, *expected, without=()):
        def find_match():
            text = self.capture_text()
            return all(w in text for w in expected) and not any(w in text for w in without) and text

        try:
            return wait_until(find_match, 20)
        except AssertionError:
            raise AssertionError(
                f"expected {expected} without {without}:\n{self.capture_text()}"
            ) from None
