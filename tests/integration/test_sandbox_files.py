"""The synchronization of untracked files, run as a process on real repositories."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from swarm_process import build_python_command
from swarm_sandbox_files import (
    MAX_ENTRY_BYTES,
    is_dependency_or_cache,
    list_oversized_entries,
    redirect_argv,
    remove_tree,
)

BASE_PYTHON = os.path.realpath(sys.executable)
TOOLCHAIN_PREFIXES = ("VIRTUAL_ENV", "PYTHON", "PYTEST", "CARGO_TARGET", "CARGO_BUILD", "GIT_")


def write_files(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        if content.startswith("#!"):
            path.chmod(0o755)


def read_tree(directory):
    """Return the mode and the content or link target of each path, except under `.git`."""
    tree = {}
    for parent, directories, files in directory.walk():
        if parent == directory and ".git" in directories:
            directories.remove(".git")
        for path in (parent / name for name in directories + files):
            mode = path.lstat().st_mode
            content = path.readlink() if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                content = path.read_bytes()
            tree[str(path.relative_to(directory))] = (mode, content)
    return tree


class Checkout:
    """A user's repository in `base`, and the environment of the user's shell."""

    def __init__(self, base):
        self.base = base
        self.path = base / "user/project"
        self.path.mkdir(parents=True)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(TOOLCHAIN_PREFIXES)
        }
        directories = [
            path for path in os.environ["PATH"].split(":") if path != f"{sys.prefix}/bin"
        ]
        self.env["PATH"] = ":".join([os.path.dirname(BASE_PYTHON), *directories])
        self.env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        self.run("git", "init", "-q")

    def run(self, *argv, cwd=None, env=None):
        """Run `argv`, assert that it succeeds, and return its stdout."""
        process = subprocess.run(
            list(map(str, argv)),
            cwd=cwd or self.path,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
        assert process.returncode == 0, f"{argv}: {process.stdout}{process.stderr}"
        return process.stdout.strip()

    def commit(self, files):
        write_files(self.path, files)
        self.run("git", "add", "-A")
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        self.run("git", *identity, "commit", "-q", "--allow-empty", "-m", "Add files")

    def list_files(self, *options, cwd=None):
        return self.run("git", "ls-files", "-z", *options, cwd=cwd).split("\0")[:-1]

    def create_sandbox(self, changes=None, slot="slot"):
        """Return a sandbox whose tree is the checkout's HEAD with the files of `changes`."""
        sandbox = Sandbox(self, self.base / slot / self.path.name)
        self.run("git", "clone", "-q", self.path, sandbox.path)
        sandbox.track(changes or {})
        return sandbox


class Sandbox:
    def __init__(self, checkout, path):
        self.checkout = checkout
        self.path = path
        self.private_directory = path.parent / ".private"
        self.result = None

    def track(self, files):
        write_files(self.path, files)
        self.checkout.run("git", "add", "-f", "--", *files, cwd=self.path)

    def build_request(self, **overrides):
        request = {
            "checkout": str(self.checkout.path),
            "sandbox": str(self.path),
            "project_prefix": "",
            "tracked": self.checkout.list_files(cwd=self.path),
            "changed": [],
            "ignored": self.checkout.list_files("-o", "-i", "--exclude-standard", "--directory"),
            "included": [],
            "copy": None,
            "link": [],
            "excluded": [],
            "commands": [],
            "env": self.checkout.env,
        }
        return json.dumps(request | overrides, default=str)

    def build_argv(self, scope=None):
        scope = scope or os.urandom(4).hex()
        return [*build_python_command("swarm_sandbox_files"), self.private_directory, scope]

    def run_main(self, scope=None, **overrides):
        argv = self.build_argv(scope)
        request = self.build_request(**overrides)
        return subprocess.run(argv, input=request, capture_output=True, text=True)

    def synchronize(self, **overrides):
        process = self.run_main(**overrides)
        assert process.returncode == 0, process.stderr
        self.result = json.loads(process.stdout)
        return self.result

    def run(self, *argv):
        return self.checkout.run(*argv, cwd=self.path, env=self.result["env"])

    def install(self):
        assert self.result["install_commands"]
        for argv in self.result["install_commands"]:
            self.run(*argv)


@pytest.fixture
def checkout(tmp_path):
    checkout = Checkout(tmp_path.resolve())
    ignored = "node_modules\n.env\nout\n*.o\n.coverage\n__pycache__/\n"
    checkout.commit({".gitignore": ignored, "src/main.c": "int main;\n"})
    write_files(
        checkout.path,
        {
            "node_modules/a/index.js": "a",
            "node_modules/b/index.js": "b",
            "node_modules/c/index.js": "c",
            ".env": "KEY=1\n",
            "out/data": "data",
        },
    )
    return checkout


def test_sync_copies_ignored_files_without_hard_links(checkout):
    sandbox = checkout.create_sandbox()
    assert sandbox.synchronize()["copied"] == [".env", "node_modules", "out"]
    assert read_tree(sandbox.path) == read_tree(checkout.path)
    assert (sandbox.path / "node_modules/a/index.js").stat().st_nlink == 1


def test_sync_resets_a_used_sandbox(checkout):
    outside = checkout.base / "outside"
    write_files(outside, {"index.js": "outside"})
    expected = read_tree(checkout.path)
    sandbox = checkout.create_sandbox()
    sandbox.synchronize()
    sandbox.run(
        "sh",
        "-ec",
        f"""mkfifo fifo; git init -q nested; mkdir -p locked/inner src/__pycache__
        touch locked/inner/file node_modules/new; chmod 0 locked/inner locked
        cp -p node_modules/a/index.js original; printf x >node_modules/a/index.js
        touch -r original node_modules/a/index.js; chmod 500 node_modules/a
        rm -r node_modules/b node_modules/c .env out/data; mkdir .env
        ln -s {outside} node_modules/b; ln -s {outside} link; ln -s {outside}/index.js out/data""",
    )
    sandbox.synchronize()
    assert read_tree(sandbox.path) == expected
    assert (outside / "index.js").read_text() == "outside"
    assert read_tree(checkout.path) == expected


def test_sync_copies_only_what_changed(checkout):
    sandbox = checkout.create_sandbox()
    sandbox.synchronize()
    unchanged = sandbox.path / "node_modules/a/index.js"
    ctime_ns = unchanged.stat().st_ctime_ns
    write_files(checkout.path, {"node_modules/b/index.js": "new"})
    shutil.rmtree(checkout.path / "node_modules/c")
    sandbox.synchronize()
    assert read_tree(sandbox.path) == read_tree(checkout.path)
    assert unchanged.stat().st_ctime_ns == ctime_ns


PACKAGE_FILES = {"node_modules/p/lib/a.js": "one", "node_modules/p/b.js": "one"}


@pytest.mark.parametrize(
    "script",
    [
        "cp -p p/lib/a.js ../../a && echo -n two >p/lib/a.js && touch -r ../../a p/lib/a.js",
        "touch p/lib/new.js",
        "mv p/lib/a.js p/lib/c.js",
        "chmod +x p/b.js",
        "mv p ../../.moved && ln -s ../../.moved p",
        "cd .. && mv node_modules ../.moved && ln -s ../.moved node_modules",
    ],
)
def test_sync_undoes_any_change_to_a_copied_package(checkout, script):
    write_files(checkout.path, PACKAGE_FILES)
    sandbox = checkout.create_sandbox()
    fingerprint = sandbox.synchronize(scope="family")["fingerprint"]
    assert sandbox.synchronize(scope="family")["fingerprint"] == fingerprint
    checkout.run("sh", "-c", script, cwd=sandbox.path / "node_modules")
    assert sandbox.synchronize(scope="family")["fingerprint"] == fingerprint
    assert read_tree(sandbox.path) == read_tree(checkout.path)


def test_sync_restores_each_changed_package_among_many(checkout):
    names = [f"node_modules/p{index}/index.js" for index in range(60)]
    write_files(checkout.path, dict.fromkeys(names, "one"))
    sandbox = checkout.create_sandbox()
    sandbox.synchronize(scope="family")
    write_files(sandbox.path, dict.fromkeys(names[::3], "two"))
    sandbox.synchronize(scope="family")
    assert read_tree(sandbox.path) == read_tree(checkout.path)


def test_sync_sees_an_install_at_once_and_an_edited_package_in_the_next_scope(checkout):
    write_files(checkout.path, PACKAGE_FILES)
    sandbox = checkout.create_sandbox()
    fingerprints = {sandbox.synchronize(scope="first")["fingerprint"]}
    for scope, name in (("first", "new.js"), ("second", "a.js")):
        write_files(checkout.path, {f"node_modules/p/lib/{name}": "other"})
        fingerprints.add(sandbox.synchronize(scope=scope)["fingerprint"])
        assert read_tree(sandbox.path) == read_tree(checkout.path)
    assert len(fingerprints) == 3


def test_sync_follows_new_settings_and_tracked_files_in_an_unchanged_package(checkout):
    write_files(checkout.path, PACKAGE_FILES)
    sandbox = checkout.create_sandbox()
    package = sandbox.path / "node_modules/p"
    sandbox.synchronize()
    sandbox.synchronize(excluded=[checkout.path / "node_modules/p/b.js"])
    assert os.listdir(package) == ["lib"]
    for _ in range(2):
        sandbox.synchronize(link=["node_modules/p/b.js"])
        assert (package / "b.js").is_symlink()
        assert (package / "lib/a.js").read_text() == "one"
    sandbox.synchronize()
    sandbox.track({"node_modules/p/b.js": "tracked"})
    sandbox.synchronize()
    assert (package / "b.js").read_text() == "tracked"


@pytest.mark.parametrize(
    ("output", "header", "source", "is_stale"),
    [
        ("out/api_pb2.py", "", "proto/api.proto", True),
        ("out/parser.tab.c", "", "parser.y", True),
        ("out/lib.js", "", "lib.js", True),
        ("out/table.json", "// Generated from data/words.txt.", "data/words.txt", True),
        ("out/settings_local.py", "", "settings.py", False),
        ("out/config.json", "", "config.ts", False),
        ("out/rapid_pb2.py", "# Generated from rapid.proto", "api.proto", False),
    ],
)
def test_sync_names_the_outputs_of_a_changed_source(checkout, output, header, source, is_stale):
    checkout.commit({".gitignore": "out\n"})
    write_files(checkout.path, {output: header})
    result = checkout.create_sandbox().synchronize(changed=[source])
    assert result["stale_outputs"] == ({output: source} if is_stale else {})


@pytest.mark.parametrize(
    "parent", ["node_modules", "node_modules/.pnpm/@prisma+client@6/node_modules"]
)
def test_sync_names_a_copied_prisma_client_but_not_a_shared_one(checkout, parent):
    path = f"{parent}/.prisma/client/index.js"
    write_files(checkout.path, {path: "a fake client"})
    sandbox = checkout.create_sandbox()
    schema = "prisma/schema.prisma"
    assert sandbox.synchronize(changed=[schema])["stale_outputs"] == {path: schema}
    assert sandbox.synchronize(changed=[schema], link=["node_modules"])["stale_outputs"] == {}


def test_sync_recovers_after_a_kill(checkout):
    write_files(checkout.path, {f"node_modules/many/{index}": "x" for index in range(2000)})
    sandbox = checkout.create_sandbox()
    request_path = checkout.base / "request.json"
    request_path.write_text(sandbox.build_request())
    with request_path.open() as request:
        process = subprocess.Popen(sandbox.build_argv(), stdin=request, stdout=subprocess.DEVNULL)
    while process.poll() is None and not any(sandbox.path.glob("node_modules/many/*")):
        os.sched_yield()
    process.kill()
    process.wait()
    (sandbox.private_directory / "index").write_bytes(b"truncated")
    sandbox.synchronize()
    assert read_tree(sandbox.path) == read_tree(checkout.path)


def test_sync_leaves_tracked_files_and_submodules_alone(checkout):
    changes = {"out/data": "tracked", ".env/file": "tracked", "node_modules/a": "tracked"}
    sandbox = checkout.create_sandbox(changes)
    write_files(sandbox.path, {"module/file": "submodule"})
    sandbox.synchronize(tracked=[*checkout.list_files(cwd=sandbox.path), "module"])
    assert {(sandbox.path / name).read_text() for name in changes} == {"tracked"}
    assert (sandbox.path / "module/file").read_text() == "submodule"
    assert (sandbox.path / "node_modules/b/index.js").exists()


def test_sync_skips_excluded_special_and_nested_entries(checkout):
    write_files(checkout.path, {"out/deep/secret": "x", "node_modules/a/.git/HEAD": "x"})
    os.mkfifo(checkout.path / "out/fifo")
    checkout.run("git", "worktree", "add", "-q", "--detach", "out/worktree")
    sandbox = checkout.create_sandbox()
    sandbox.synchronize(excluded=[checkout.path / "out/deep/secret", checkout.path / ".env"])
    assert sorted(read_tree(sandbox.path / "out")) == ["data", "deep"]
    assert not (sandbox.path / ".env").exists()
    assert (sandbox.path / "node_modules/a/.git/HEAD").exists()


def test_copied_entries_omit_a_directory_that_is_not_ignored(checkout):
    write_files(checkout.path, {"new/deep/a.o": "", "new/b.o": "", "old/__pycache__/a.pyc": ""})
    sandbox = checkout.create_sandbox({".env/file": ""})
    assert sandbox.synchronize()["copied"] == ["new/b.o", "new/deep/a.o", "node_modules", "out"]
    assert not (sandbox.path / "old").exists()


def test_sync_skips_an_oversized_entry(checkout):
    os.truncate(checkout.path / "out/data", MAX_ENTRY_BYTES + 1)
    assert checkout.create_sandbox().synchronize()["copied"] == [".env", "node_modules"]


def test_oversized_entries_omit_dependency_directories(checkout):
    for name in ("out/data", "node_modules/a/index.js"):
        os.truncate(checkout.path / name, MAX_ENTRY_BYTES + 1)
    ignored = [".env", "node_modules/", "out/"]
    assert list_oversized_entries(str(checkout.path), ignored) == ["out/"]


def test_copy_globs_replace_the_default_selection(checkout):
    write_files(checkout.path, {"src/a.o": "x", "src/uncommitted.c": "x", "notes": "x"})
    result = checkout.create_sandbox().synchronize(
        project_prefix="src/", copy=["*", "../node_modules/a", "../../*"], included=["notes"]
    )
    assert result["copied"] == ["node_modules/a", "notes", "src/a.o"]


def test_link_shares_a_path_until_it_is_removed(checkout):
    expected = read_tree(checkout.path)
    sandbox = checkout.create_sandbox()
    sandbox.synchronize()
    sandbox.synchronize(link=["node_modules", "missing", "src"])
    assert (sandbox.path / "node_modules").readlink() == checkout.path / "node_modules"
    sandbox.synchronize()
    assert read_tree(sandbox.path) == read_tree(checkout.path) == expected


def test_symlinked_node_modules_becomes_a_copy(checkout):
    (checkout.path / "node_modules").rename(checkout.base / "modules")
    (checkout.path / "node_modules").symlink_to(checkout.base / "modules")
    (checkout.base / "modules/alias").symlink_to("a")
    sandbox = checkout.create_sandbox()
    sandbox.synchronize()
    assert (sandbox.path / "node_modules/alias").resolve() == sandbox.path / "node_modules/a"


def test_symlinks_are_redirected(checkout):
    targets = {"absolute": checkout.path / "src", "inner": "../src", "outer": "../../sibling"}
    for name, target in targets.items():
        (checkout.path / "out" / name).symlink_to(target)
    sandbox = checkout.create_sandbox()
    sandbox.synchronize()
    assert [(sandbox.path / "out" / name).readlink() for name in targets] == [
        sandbox.path / "src",
        Path("../src"),
        checkout.path.parent / "sibling",
    ]


def test_text_files_are_redirected_at_path_boundaries(checkout):
    template = "A={0}/db\nB=sqlite:///{0}\nC=-I{0}\nD={1}-old\nE=/mnt{1}\nF={1}/secret\n"
    write_files(checkout.path, {".env": template.format(checkout.path, checkout.path)})
    (checkout.path / "out/data").write_bytes(b"\0" + bytes(checkout.path))
    sandbox = checkout.create_sandbox()
    sandbox.synchronize(excluded=[checkout.path / "secret"])
    assert (sandbox.path / ".env").read_text() == template.format(sandbox.path, checkout.path)
    assert (sandbox.path / "out/data").read_bytes() == b"\0" + bytes(checkout.path)


def test_sync_accepts_undecodable_names(checkout):
    write_files(checkout.path, {"\udcff.o": "x"})
    sandbox = checkout.create_sandbox()
    assert "\udcff.o" in sandbox.synchronize()["copied"]


def test_copied_artifacts_are_older_than_sources_and_keep_their_order(checkout):
    sandbox = checkout.create_sandbox()
    write_files(checkout.path, {"first.o": "x", "second.o": "x"})
    os.utime(checkout.path / "second.o", (0, (checkout.path / "first.o").stat().st_mtime + 60))
    sandbox.synchronize()
    names = ("first.o", "second.o", "src/main.c")
    first, second, source = ((sandbox.path / name).stat().st_mtime for name in names)
    assert first < second < source


def test_variables_are_redirected_if_the_path_exists(checkout):
    path = checkout.path
    checkout.env |= {
        "NODE_PATH": f"/usr/lib:{path}/node_modules",
        "NODE_OPTIONS": f"--require {path}/node_modules/a/index.js",
        "MISSING": f"{path}/missing",
        "EXCLUDED": f"{path}/src",
        "HOME": str(path),
        "ONLYNE_SWARM_ROOT": str(path),
    }
    sandbox = checkout.create_sandbox()
    assert sandbox.synchronize(excluded=[path / "src"])["env"] == {
        "NODE_PATH": f"/usr/lib:{sandbox.path}/node_modules",
        "NODE_OPTIONS": f"--require {sandbox.path}/node_modules/a/index.js",
    }


def test_fingerprint_ignores_the_slot_and_caches(checkout):
    checkout.commit({"tool.py": ""})
    expected = checkout.create_sandbox().synchronize()["fingerprint"]
    caches = (".coverage", "src/__pycache__/a.pyc", "node_modules/.cache/a", "out/run.log")
    write_files(checkout.path, dict.fromkeys(caches, "x"))
    assert checkout.create_sandbox(slot="other").synchronize()["fingerprint"] == expected


def test_fingerprint_changes_with_inputs(checkout):
    sandbox = checkout.create_sandbox()
    fingerprints = {sandbox.synchronize()["fingerprint"]}
    for name in (".env", "node_modules/a/index.js"):
        write_files(checkout.path, {name: "changed"})
        fingerprints.add(sandbox.synchronize()["fingerprint"])
    checkout.env["GOFLAGS"] = "-tags=other"
    fingerprints.add(sandbox.synchronize()["fingerprint"])
    assert len(fingerprints) == 4


def test_main_reports_an_os_error(checkout):
    sandbox = checkout.create_sandbox()
    sandbox.private_directory.write_text("not a directory")
    process = sandbox.run_main()
    assert process.returncode == 1
    assert str(sandbox.private_directory) in process.stderr
    assert "Traceback" not in process.stderr


def test_redirect_argv_translates_existing_paths(tmp_path):
    write_files(tmp_path, {"new/a": "", "new/state/b": ""})
    old = f"{tmp_path}/old"
    new = f"{tmp_path}/new"
    unchanged = [f"{old}/missing", f"{old}/state/b", f"{old}er/a", "a"]
    argv = [f"{old}/a", f"--root={old}/", f"{old}/a::test", *unchanged]
    expected = [f"{new}/a", f"--root={new}/", f"{new}/a::test", *unchanged]
    assert redirect_argv(argv, {old: new}, [f"{old}/state"]) == expected


def test_is_derived_rejects_ambiguous_names(tmp_path):
    write_files(tmp_path, {"env/pyvenv.cfg": "", "cache/CACHEDIR.TAG": "", "venv/source.py": ""})
    derived = ["env", "cache", "node_modules", "__pycache__", "a.egg-info", ".coverage"]
    names = [*derived, "venv", "build", "dist", "target", ".coveragerc", "user_cache", ".yarn"]
    assert [name for name in names if is_dependency_or_cache(f"{tmp_path}/{name}")] == derived


def test_remove_tree_does_not_follow_symlinks(tmp_path):
    write_files(tmp_path, {"kept/file": "", "tree/locked/file": ""})
    (tmp_path / "link").symlink_to("kept")
    (tmp_path / "tree/link").symlink_to("../kept")
    (tmp_path / "tree/locked").chmod(0)
    for name in ("link/", "tree", "missing"):
        remove_tree(f"{tmp_path}/{name}")
    assert sorted(read_tree(tmp_path)) == ["kept", "kept/file"]
