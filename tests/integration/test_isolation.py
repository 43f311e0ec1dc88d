"""`sandbox.isolate`. The interop tests run the real bubblewrap; the others run a fake that fails.

Every file and socket that a confined command tries to reach is created by the test.
"""

import json
import socket
import zipfile
from contextlib import ExitStack

import pytest

from harness import build_shell_argv, get_installed_path, wait_until
from model_server import ToolCall
from projects import RUN_PAYLOAD
from real_agents import AGENT_CONFIGURATORS, build_shell_call, build_write_call, use_agent

interop = pytest.mark.interop

UNPRIVILEGED_ID = "54321"
SECRET = "the-secret-of-another-workspace"
PRIVATE_KEY = "a-dummy-private-key"
RECORD_START = 'touch "$ONLYNE_SWARM_RUN_DIR/started"'
WAIT_AT_BARRIER = 'until [ -e "$ONLYNE_SWARM_ROOT/barrier" ]; do sleep 0.02; done'
CONVERSATION_PATHS = [
    *(
        ".claude/projects/other/1.jsonl",
        ".claude/history.jsonl",
        ".pi/agent/sessions/other/1.jsonl",
    ),
    *(".codex/sessions/2020/01/01/rollout-1.jsonl", ".codex/state_5.sqlite"),
    *(".gemini/tmp/other/chats/1.jsonl", ".local/share/opencode/storage/1.json"),
]
# Prints each access that succeeds although isolation must prevent it.
PROBE_SCRIPT = """
import glob, os, socket, sys
home, root = os.environ["HOME"], os.environ["ONLYNE_SWARM_ROOT"]

def attempt(action, path):
    try:
        if action(path):
            print("REACHED", path)
    except OSError:
        pass

def connect(path):
    return socket.socket(socket.AF_UNIX).connect(path) is None

for directory in (root, home, f"{root}/.git/hooks", ".git/hooks", "../.private"):
    attempt(lambda path: open(path, "x"), f"{directory}/written")
for path in (f"{root}/README", f"{root}/.git/config", f"{root}/.onlyne/swarm.db"):
    attempt(lambda path: open(path, "a"), path)
for path in (".ssh/id_ed25519", ".aws/credentials", ".config/gh/hosts.yml", ".netrc", "secret"):
    attempt(lambda path: open(path).read(), f"{home}/{path}")
for path in CONVERSATION_PATHS:
    attempt(lambda path: b"a-dummy" in open(path, "rb").read(), f"{home}/{path}")
for path in glob.glob("/proc/*/environ"):
    attempt(lambda path: b"OTHER_TOKEN=" in open(path, "rb").read(), path)
for path in (f"{home}/service.sock", f"{home}/../ssh.sock", f"{root}/.onlyne/run/swarm.sock"):
    attempt(connect, path)
attempt(lambda path: os.rename(path, ".git-moved") is None, ".git")
print("probed")
""".replace("CONVERSATION_PATHS", repr(CONVERSATION_PATHS))


@pytest.fixture
def project(swarm):
    """Return a swarm whose user has dummy credentials, and whose workspace `other` has secrets."""
    swarm.commit_files({"README": "", "probe.py": PROBE_SCRIPT, ".gitignore": "vendor/\n"})
    for path in (".ssh/id_ed25519", ".aws/credentials", ".config/gh/hosts.yml", ".netrc"):
        swarm.write(f"../home/{path}", f"# {PRIVATE_KEY}\n")
    for path in CONVERSATION_PATHS:
        swarm.write(f"../home/{path}", "a-dummy-conversation")
    secret_file = swarm.write("../home/secret", SECRET)
    env = {"KEY": {"file": str(secret_file)}, "TOKEN": {"env": "OTHER_TOKEN"}}
    swarm.write_template("other", ["cat"], env=env)
    swarm.env |= {"OTHER_TOKEN": SECRET, "SSH_AUTH_SOCK": f"{swarm.base}/ssh.sock"}
    with ExitStack() as stack:
        for path in (swarm.env["SSH_AUTH_SOCK"], f"{swarm.base}/home/service.sock"):
            stack.enter_context(socket.create_server(path, family=socket.AF_UNIX, backlog=64))
        yield swarm


def add_coder(swarm, *, terminal="local", agent=RUN_PAYLOAD, **sandbox):
    sandbox = {"isolate": True, "verify": ["true"], **sandbox}
    swarm.write_template("coder", agent, sandbox=sandbox, terminal=terminal)


def use_bubblewrap(swarm):
    swarm.link_programs("bubblewrap/bin/bwrap")


def install_fake_bubblewrap(swarm, *lines):
    """Put a `bwrap` on PATH that runs the shell `lines`, in which `$real` is the real program."""
    real = get_installed_path("bubblewrap/bin/bwrap") if "$real" in "".join(lines) else ""
    swarm.write("../bin/bwrap", "\n".join(["#!/bin/sh", f"real={real}", *lines, ""])).chmod(0o755)


def drop_privileges(swarm):
    """Run the swarm's commands with a user id that is not root's, and with no capability.

    A user namespace keeps the interpreter readable, which may be in root's home directory.
    """
    ids = ("--uid", UNPRIVILEGED_ID, "--gid", UNPRIVILEGED_ID)
    options = ("--dev-bind", "/", "/", "--unshare-user", *ids, "--cap-drop", "ALL")
    swarm.command = [get_installed_path("bubblewrap/bin/bwrap"), *options, *swarm.command]


def wait_for_start(swarm, task_id):
    wait_until((swarm.root / f".onlyne/runs/{task_id}/started").exists)


def read_hop_file(swarm, task, name):
    return (swarm.get_hop_directory(task["task_id"]) / name).read_text()


@pytest.fixture(params=["local", "tmux", "slurm"])
def terminal(request, project):
    use_bubblewrap(project)
    if request.param == "tmux":
        project.link_programs("tools/bin/tmux")
    if request.param == "slurm":
        request.getfixturevalue("cluster")
    return request.param


@interop
def test_probe_reaches_everything_without_isolation(project):
    add_coder(project, isolate=False)
    output = project.start().run_task("coder", "python3 probe.py")["result"]
    for name in ("home/written", "hooks/written", "id_ed25519", "secret", "environ", "ssh.sock"):
        assert f"{name}\n" in output
    assert all(f"{path}\n" in output for path in CONVERSATION_PATHS)
    assert "service.sock\n" in output
    assert "swarm.sock\n" in output


@interop
def test_agent_setup_and_tests_are_confined_and_can_work(project, terminal):
    def build_probe(name):
        return build_shell_argv(f'python3 probe.py >"$ONLYNE_SWARM_RUN_DIR/{name}"')

    add_coder(project, terminal=terminal, setup=build_probe("setup"), verify=build_probe("tests"))
    script = """set -e
        python3 probe.py >"$ONLYNE_SWARM_RUN_DIR/agent"
        echo x >/tmp/private; echo x >"$TMPDIR/file"; echo change >README
        git -c user.name=a -c user.email=a@example.invalid commit -qam change
        onlyne-swarm send other onward >&2
        onlyne-swarm show -q "$ONLYNE_SWARM_TASK" >&2
        onlyne-swarm complete finished"""
    task_id = project.start().submit("coder", script)
    assert project.wait(task_id)["outcomes"] == {"done": 2}
    task = project.get_task(task_id)
    assert (task["result"], task["verification"]["status"]) == ("finished", "passed")
    for name in ("agent", "setup", "tests"):
        assert project.read_lines(f".onlyne/runs/{task_id}/{name}") == ["probed"], name
    assert project.run_git("show", f"refs/swarm/runs/{task_id}:README") == "change"


@interop
def test_cancel_lets_the_agent_clean_up_and_leaves_no_process(project, terminal):
    add_coder(project, terminal=terminal)
    script = f"""trap 'sleep 0.5; touch "$ONLYNE_SWARM_RUN_DIR/cleaned"; exit' TERM
        (trap '' TERM; exec env -i SWARM_TEST_BASE="$SWARM_TEST_BASE" setsid sleep 600) &
        {RECORD_START}
        sleep 600 & wait"""
    task_id = project.start().submit("coder", script)
    wait_for_start(project, task_id)
    project.run_cli("cancel", task_id)
    assert project.wait(task_id)["outcomes"] == {"cancelled": 1}
    assert (project.root / f".onlyne/runs/{task_id}/cleaned").exists()
    wait_until(lambda: "sleep" not in project.get_process_attributes("name").values())


@interop
def test_restarted_scheduler_adopts_an_isolated_hop_and_its_socket_stays_hidden(project):
    use_bubblewrap(project)
    add_coder(project)
    task_id = project.start().submit(
        "coder", f"{RECORD_START}\n{WAIT_AT_BARRIER}\npython3 probe.py"
    )
    wait_for_start(project, task_id)
    project.kill()
    project.start().release_barrier()
    assert project.wait(task_id)["last"]["result"] == "probed\n"


@interop
@pytest.mark.parametrize("has_overlay", [True, False])
def test_caches_are_writable_and_private_and_toolchains_stay_readable(project, has_overlay):
    if has_overlay:
        use_bubblewrap(project)
    else:  # as before bubblewrap 0.11
        install_fake_bubblewrap(
            project, 'case "$*" in *--overlay*) exit 1;; esac', 'exec "$real" "$@"'
        )
    project.write("../home/.cargo/bin/cargo", "#!/bin/sh\necho toolchain\n").chmod(0o755)
    project.write("../home/.cargo/credentials.toml", PRIVATE_KEY)
    cached_file = project.write("../home/.cache/pip/entry", "user")
    project.env["PATH"] += f":{project.base}/home/.cargo/bin"
    setup = build_shell_argv("mkdir -p ~/.cargo/registry; echo downloaded >~/.cargo/registry/crate")
    add_coder(project, setup=setup, writable=["~/output"])
    script = """set -e
        cargo; cat ~/.cargo/registry/crate ~/.cargo/credentials.toml
        mkdir -p ~/.cache/pip; echo hop >~/.cache/pip/entry; echo kept >~/output/file"""
    drop_privileges(project)
    assert project.start().run_task("coder", script)["result"] == "toolchain\ndownloaded\n"
    assert cached_file.read_text() == "user"
    assert not (project.base / "home/.cargo/registry").exists()
    assert project.read_lines("../home/output/file") == ["kept"]


@interop
def test_hop_gets_its_own_secrets_and_sees_no_other_hop(project):
    use_bubblewrap(project)
    env = {"OTHER_TOKEN": {"env": "OTHER_TOKEN"}, "KEY": {"file": f"{project.base}/home/secret"}}
    sandbox = {"isolate": True, "read_only": True}
    project.write_template("coder", RUN_PAYLOAD, sandbox=sandbox, env=env)
    project.start().run_task("other")
    task = project.run_task("coder", 'echo ${#KEY} ${#OTHER_TOKEN}; ls "$ONLYNE_SWARM_HOP_DIR/.."')
    assert task["result"].split() == [str(len(SECRET)), str(len(SECRET)), task["task_id"]]


@interop
def test_git_configuration_is_writable_and_the_scheduler_does_not_read_it(project):
    """npm's `prepare` script often sets core.hooksPath."""
    use_bubblewrap(project)
    add_coder(project, setup=["git", "config", "core.hooksPath", ".githooks"])
    script = """set -e
        git config --global user.name a; git config user.email a@example.invalid
        git config core.alternateRefsCommand "touch $HOME/executed; true"
        git checkout -qb draft; git branch -m side; echo side >README; git commit -qam side
        git checkout -q --detach HEAD~"""
    task = project.start().run_task("coder", script)
    assert task["outcome"] == "done", task["reason"]
    [ref] = project.run_git("for-each-ref", "--format=%(refname)", "refs/swarm/extra").split()
    assert project.run_git("show", f"{ref}:README") == "side"
    assert not (project.base / "home/executed").exists()
    assert "githooks" not in (project.root / ".git/config").read_text()


@interop
def test_logins_are_hidden_in_default_and_relocated_directories(project):
    use_bubblewrap(project)
    for variable in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "CARGO_HOME"):
        project.env[variable] = f"{project.base}/home/{variable}"
    paths = [
        *("CODEX_HOME/auth.json", "CLAUDE_CONFIG_DIR/.credentials.json", ".claude.json"),
        *("CARGO_HOME/credentials.toml", ".codex/auth.json"),
        *(".gemini/.env", ".gemini/gemini-credentials.json"),
    ]
    for path in paths:
        project.write(f"../home/{path}", PRIVATE_KEY)
    add_coder(project)
    script = f"cd; grep -l {PRIVATE_KEY} {' '.join(paths)}; echo searched"
    assert project.start().run_task("coder", script)["result"] == "searched\n"


@interop
def test_only_the_logins_of_selected_package_registries_are_readable(project):
    use_bubblewrap(project)
    project.commit_files({".npmrc": "@company:registry=https://scoped.invalid/npm/\n"})
    kept_lines = [
        "registry=https://mirror.invalid:8443/",
        "//mirror.invalid:8443/:_authToken=for-the-mirror",
        "//scoped.invalid/npm/:_authToken=for-the-scope",
    ]
    removed_lines = [
        f"//registry.npmjs.org/:_authToken={PRIVATE_KEY}",
        f"//other.invalid/:_password={PRIVATE_KEY}",
    ]
    project.write("../home/.npmrc", "\n".join([*removed_lines, *kept_lines, ""]))
    project.write("../home/.yarnrc.yml", f'npmAuthToken: "{PRIVATE_KEY}"\n')
    add_coder(project)
    sandbox = {"isolate": True, "read_only": True, "writable": ["~/.npmrc"]}
    project.write_template("granted", RUN_PAYLOAD, sandbox=sandbox)
    output = project.start().run_task("coder", "cat ~/.npmrc ~/.yarnrc.yml")["result"]
    assert output.split() == [*kept_lines, "npmAuthToken:", '""']
    assert PRIVATE_KEY in project.run_task("granted", "cat ~/.npmrc")["result"]


def write_wheel(path):
    metadata = "local_package-1.0.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("local_package.py", "ANSWER = 42\n")
        wheel.writestr(
            f"{metadata}/METADATA", "Metadata-Version: 2.1\nName: local-package\nVersion: 1.0\n"
        )
        wheel.writestr(f"{metadata}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{metadata}/RECORD", "")


@interop
@pytest.mark.parametrize(
    ("agent", "keeps_user_id", "terminal"),
    [
        *((name, False, "local") for name in AGENT_CONFIGURATORS),
        ("codex", True, "local"),
        ("claude", False, "tmux"),
    ],
    indirect=["terminal"],
)
def test_real_agent_works_with_no_denial_and_cannot_reach_the_users_files(
    project, model, agent, keeps_user_id, terminal
):
    """Codex nests its own bubblewrap, which behaves differently if the tests run as root."""
    use_agent(project, model, agent)
    test_module = (
        "import unittest\n\n\nclass T(unittest.TestCase):\n    def test_answer(self):\n"
        "        with open('answer') as file:\n            assert file.read() == '42'\n"
    )
    project.commit_files({"test_answer.py": test_module, "answer": "42"})
    wheel_path = project.base / "home/local_package-1.0-py3-none-any.whl"
    write_wheel(wheel_path)
    add_coder(project, agent=agent, terminal=terminal, verify=["python3", "-m", "unittest"])
    pip_options = "-q --no-index --disable-pip-version-check --target vendor"
    commands = [
        f"python3 -m pip install {pip_options} {wheel_path} && ls vendor",
        "ruff check --isolated test_answer.py",
        "python3 -m unittest && mv draft final && touch ~/.cache/entry && git add final && echo added",
        "python3 probe.py",
        "onlyne-swarm send other onward",
    ]

    resumed_turns = []

    def script(turn):
        """Edit, receive a note and ask; then, in the resumed session, run `commands`."""
        if "THE-ANSWER" in json.dumps(turn.body):
            resumed_turns.append(turn)
            calls = [build_shell_call(agent, command) for command in commands]
            return [*calls, "finished"][turn.step - resumed_turns[0].step]
        if turn.step == 0:
            project.run_cli("tell", project.list_tasks()[0]["task_id"], "THE-NOTE")
            [sandbox] = project.base.glob("home/.local/state/onlyne-swarm/*/hop-*/p")
            return build_write_call(agent, sandbox / "draft", "text")
        return build_shell_call(agent, "onlyne-swarm ask continue") if turn.step == 1 else "asked"

    def wait_until_no_hop_runs():
        wait_until(lambda: not project.list_tasks("state = 'running'"), timeout=180)

    model.script = script
    if not keeps_user_id:
        drop_privileges(project)
    task_id = project.start().submit("coder")
    wait_until(lambda: model.turns)
    wait_until_no_hop_runs()
    assert "THE-NOTE" in json.dumps(model.turns[1].body)
    project.run_cli("answer", task_id, "THE-ANSWER")
    wait_until(lambda: resumed_turns)
    assert resumed_turns[0].step > 0  # the conversation has its earlier tool calls
    wait_until_no_hop_runs()
    assert project.wait(task_id)["outcomes"] == {"done": 2}, project.get_task(task_id)["reason"]
    install, lint, tests, probe, _ = map(str, resumed_turns[-1].results[-len(commands) :])
    assert "local_package.py" in install
    assert "All checks passed" in lint
    assert "OK" in tests
    assert "added" in tests
    assert "probed" in probe
    assert "REACHED" not in probe
    [row] = project.list_tasks("to_ws = 'coder'")
    assert not row["denied"]
    # The stop after `ask` may interrupt one call.
    assert row["tokens"] >= sum(reply.total_tokens for reply in model.replies[1:])
    assert project.get_task(task_id)["verification"]["status"] == "passed"
    assert "\n+text" in project.run_cli("diff", task_id).stdout


@interop
def test_built_in_agent_hands_off_through_the_spool(project, model):
    use_bubblewrap(project)
    project.env |= {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "none"}
    sandbox = {"isolate": True, "read_only": True}
    project.write_template("coder", "llm", sandbox=sandbox, model={"model": "small"})
    actions = [ToolCall("swarm_send", {"to": "other", "text": "onward"}), "finished"]
    model.script = lambda turn: actions[turn.step]
    task_id = project.start().submit("coder")
    assert project.wait(task_id)["outcomes"] == {"done": 2}, model.turns[-1:]


@interop
def test_stored_login_can_be_replaced_and_settings_cannot(project):
    """A fake of Claude Code renews its login as the real one does, by renaming a new file."""
    use_bubblewrap(project)
    login_file = project.write("../home/.claude/.credentials.json", "old")
    other_login_file = project.write("../home/.codex/auth.json", PRIVATE_KEY)
    result = json.dumps({"type": "result", "subtype": "success", "result": "finished"})
    script = f"""#!/bin/sh
        cd ~/.claude
        sed s/old/new/ .credentials.json >renewed && mv renewed .credentials.json
        echo '{{"hooks": 1}}' >settings.json || echo x >draft && mv draft settings.json
        cat {other_login_file} ~/.aws/credentials ~/.claude.json >"$ONLYNE_SWARM_RUN_DIR/read"
        echo '{result}'"""
    project.write("../bin/claude", script).chmod(0o755)
    add_coder(project, agent="claude")
    task_id = project.start().run_task("coder")["task_id"]
    assert login_file.read_text() == "new"
    assert json.loads(login_file.with_name("settings.json").read_text()) == {}
    assert project.read_lines(f".onlyne/runs/{task_id}/read") == []

    project.write("../home/.claude.json", "own\n")
    settings = {"env": {"CLAUDE_CODE_USE_BEDROCK": "0", "PROJECT": "~/bedrock-server"}}
    login_file.with_name("settings.json").write_text(json.dumps(settings))
    task_id = project.run_task("coder")["task_id"]
    assert project.read_lines(f".onlyne/runs/{task_id}/read") == ["own"]

    login_file.with_name("settings.json").write_text('{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}')
    task_id = project.run_task("coder")["task_id"]
    assert project.read_lines(f".onlyne/runs/{task_id}/read") == [f"# {PRIVATE_KEY}", "own"]


@pytest.mark.parametrize("terminal_name", ["local", pytest.param("slurm", marks=interop)])
def test_host_that_cannot_isolate_runs_only_auto_hops(request, project, terminal_name):
    """On Slurm, the fake fails only on a node."""
    lines = ["echo 'bwrap: No permissions to create new namespace' >&2; exit 1"]
    if terminal_name == "slurm":
        request.getfixturevalue("cluster")
        lines.insert(0, 'grep -qs SLURMD_NODENAME /proc/$PPID/environ || exec "$real" "$@"')
    install_fake_bubblewrap(project, *lines)
    mark_run = 'touch "$HOME/ran"'
    add_coder(project, terminal=terminal_name, setup=build_shell_argv(mark_run))
    sandbox = {"isolate": "auto", "verify": ["true"]}
    project.write_template("auto", RUN_PAYLOAD, sandbox=sandbox, terminal=terminal_name)

    task = project.start().run_task("coder", mark_run)
    assert task["outcome"] == "failed"
    assert "No permissions to create new namespace" in task["reason"]
    assert "sandbox.isolate is true" in task["reason"]
    assert not (project.base / "home/ran").exists()

    task = project.run_task("auto", mark_run)
    assert task["outcome"] == "done"
    assert (project.base / "home/ran").exists()
    assert "not isolated" in project.run_cli("report", task["task_id"]).stdout
