"""Released projects, each installed in a test's directory as its developers would install it.

`fixtures/install_interop.sh` downloads their sources. A release has no git history, and most have
no ignore file, so each gets one commit and the ignore rules that its tools need.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import INTEROP, Swarm, get_installed_path

BASE_PYTHON = Path(sys.executable).resolve()
PYTHON_IGNORE_RULES = "__pycache__/\n*.egg-info/\n.pytest_cache/\n"
SWARM_ENTRIES = {".agents", ".onlyne", ".ws", "onlyne_in", "BLACKBOARD.md"}
REGISTRY_VARIABLE_PREFIXES = ("PIP_", "UV_", "NPM_CONFIG_", "SSL_CERT_")
REGISTRY_VARIABLE_SUFFIXES = ("_CA_BUNDLE", "_CA_CERTS", "_PROXY")


@dataclass(frozen=True)
class Project:
    """A project, with a defect that its tests detect."""

    install: Callable[[Swarm], None]
    test_command: str  # what a developer types in the project's root
    source_path: str
    comment_prefix: str
    correct_code: str  # occurs once in `source_path`
    defective_code: str
    failing_test: str  # part of the name of a test that `defective_code` fails


def run_shell(swarm, command):
    """Run `command` in the checkout as the user, and return its output. It must exit 0."""
    process = subprocess.run(
        ["sh", "-ec", command],
        cwd=swarm.root,
        env=swarm.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, f"`{command}` exited {process.returncode}:\n{process.stdout}"
    return process.stdout


def prepend_path(swarm, directory):
    swarm.env["PATH"] = f"{directory}:{swarm.env['PATH']}"


def find_program_directory(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; install it"
    return Path(path).parent


def copy_sources(swarm, name, destination="."):
    shutil.copytree(
        get_installed_path(f"projects/{name}"), swarm.root / destination, dirs_exist_ok=True
    )


def commit_all(swarm):
    swarm.run_git("init", "-q", "-b", "main")
    swarm.run_git("add", "-A")
    swarm.run_git("commit", "-qm", "Import the release")


def copy_python_sources(swarm, name):
    """Copy the sdist `name`, without the metadata that its repository does not have."""
    copy_sources(swarm, name)
    (swarm.root / "PKG-INFO").unlink()
    (swarm.bin / "python3").symlink_to(BASE_PYTHON)


def install_humanize(swarm):
    """Install with pip into `.venv`, which generates the git-ignored `_version.py` from a tag."""
    copy_python_sources(swarm, "humanize")
    version_file = swarm.root / "src/humanize/_version.py"
    version_file.unlink()
    commit_all(swarm)
    swarm.run_git("tag", "4.17.0")
    swarm.env["PYTEST_ADDOPTS"] = "--benchmark-disable"  # each benchmark runs once, not for 1 s
    run_shell(swarm, "python3 -m venv .venv; .venv/bin/pip install -q -e '.[tests]'")
    assert version_file.exists()


def install_itsdangerous(swarm):
    """Install with uv, with the release's test requirements as development dependencies."""
    copy_python_sources(swarm, "itsdangerous")
    swarm.link_programs("uv/bin/uv")
    swarm.env["UV_PYTHON_DOWNLOADS"] = "never"
    swarm.write(".gitignore", PYTHON_IGNORE_RULES)
    run_shell(swarm, "uv add -q --dev -r requirements/tests.in")
    commit_all(swarm)


def install_toolz(swarm):
    """Install into an activated environment outside the project.

    For a flat layout, setuptools' editable install is an import hook and not a path entry.
    """
    copy_python_sources(swarm, "toolz")
    shutil.rmtree(swarm.root / "toolz.egg-info")
    swarm.write(".gitignore", PYTHON_IGNORE_RULES)
    commit_all(swarm)
    swarm.run_git("tag", "1.2.0")
    environment = swarm.base / "home/environments/toolz"
    run_shell(swarm, f"python3 -m venv {environment}")
    swarm.env["VIRTUAL_ENV"] = str(environment)
    prepend_path(swarm, environment / "bin")
    run_shell(swarm, "pip install -q -e . --group test")


def install_npm_workspace(swarm):
    """Assemble a workspace from `@fastify/proxy-addr` and its dependency `@fastify/forwarded`.

    npm distributes packages and no workspaces. These two include their tests. Their linters,
    benchmarks and type tests are removed, because those take most of the installation time.
    """
    swarm.link_programs("tools/bin/node", "tools/bin/npm", "tools/bin/npx")
    swarm.env |= {f"npm_config_{name}": "false" for name in ("audit", "fund", "update_notifier")}
    for name in ("forwarded", "proxy-addr"):
        copy_sources(swarm, name, f"packages/{name}")
        (swarm.root / f"packages/{name}/eslint.config.js").unlink()
        manifest_path = swarm.root / f"packages/{name}/package.json"
        manifest = json.loads(manifest_path.read_text())
        manifest["scripts"] = {"test": manifest["scripts"]["test:unit"]}
        manifest["devDependencies"] = {"c8": manifest["devDependencies"]["c8"]}
        manifest_path.write_text(json.dumps(manifest, indent=2) + "\n")
    root_manifest = {
        "name": "addresses",
        "private": True,
        "workspaces": ["packages/*"],
        "scripts": {"test": "npm test --workspaces"},
    }
    swarm.write("package.json", json.dumps(root_manifest, indent=2) + "\n")
    swarm.write(".gitignore", "node_modules/\ncoverage/\n")
    run_shell(swarm, "npm install")
    assert (swarm.root / "node_modules/@fastify/forwarded").is_symlink()
    commit_all(swarm)


def install_uuid(swarm):
    copy_sources(swarm, "uuid")
    prepend_path(swarm, find_program_directory("go"))
    # With an empty build cache, each test would compile the standard library.
    swarm.env |= {"GOCACHE": str(INTEROP / "go-build"), "GOTOOLCHAIN": "local"}
    run_shell(swarm, "go telemetry off")
    commit_all(swarm)


def install_cargo_workspace(swarm):
    """Assemble a workspace from `form_urlencoded` and its dependency `percent-encoding`.

    Cargo distributes crates and no workspaces. These two are members of one upstream, and their
    original manifests still have the path dependency.
    """
    members = ["form_urlencoded", "percent_encoding"]
    for name in members:
        copy_sources(swarm, name, name)
        (swarm.root / name / "Cargo.toml.orig").replace(swarm.root / name / "Cargo.toml")
        (swarm.root / name / "Cargo.lock").unlink()
    swarm.write("Cargo.toml", f'[workspace]\nresolver = "3"\nmembers = {json.dumps(members)}\n')
    swarm.write(".gitignore", "/target/\n")
    prepend_path(swarm, find_program_directory("cargo"))
    swarm.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))
    run_shell(swarm, "cargo generate-lockfile --offline")
    commit_all(swarm)


PROJECTS = {
    "humanize": Project(
        install=install_humanize,
        test_command=".venv/bin/pytest -q",
        source_path="src/humanize/lists.py",
        comment_prefix="#",
        correct_code="{item_list[0]} and {item_list[1]}",
        defective_code="{item_list[0]} or {item_list[1]}",
        failing_test="test_natural_list",
    ),
    "itsdangerous": Project(
        install=install_itsdangerous,
        test_command="uv run pytest -q",
        source_path="src/itsdangerous/encoding.py",
        comment_prefix="#",
        correct_code='.lstrip(b"\\x00")',
        defective_code="",
        failing_test="test_int_bytes",
    ),
    "toolz": Project(
        install=install_toolz,
        test_command="pytest -q",
        source_path="toolz/itertoolz.py",
        comment_prefix="#",
        correct_code="return next(iter(seq))",
        defective_code="return None",
        failing_test="test_first",
    ),
    "npm_workspace": Project(
        install=install_npm_workspace,
        test_command="npm test",
        source_path="packages/forwarded/index.js",
        comment_prefix="//",
        correct_code="return parse(header, socketAddr)",
        defective_code="return parse(header, socketAddr).slice(0, 1)",
        # A test of the other package, which imports the defect through `node_modules`.
        failing_test="with all trusted should return furthest header value",
    ),
    "uuid": Project(
        install=install_uuid,
        test_command="go test ./...",
        source_path="uuid.go",
        comment_prefix="//",
        correct_code="Version(uuid[6] >> 4)",
        defective_code="Version(uuid[6] >> 5)",
        failing_test="TestRandomUUID",
    ),
    "cargo_workspace": Project(
        install=install_cargo_workspace,
        test_command="cargo test",
        source_path="percent_encoding/src/lib.rs",
        comment_prefix="//",
        correct_code="%10%11%12",
        defective_code="%11%10%12",
        failing_test="percent_encode_byte",
    ),
}


def install_project(swarm, name):
    """Make `swarm.root` a clean checkout of `PROJECTS[name]`, run its tests, and return it."""
    swarm.env |= {
        variable: value
        for variable, value in os.environ.items()
        if variable.upper().startswith(REGISTRY_VARIABLE_PREFIXES)
        or variable.upper().endswith(REGISTRY_VARIABLE_SUFFIXES)
    }
    # The harness's PATH has our own pytest, which must not replace a project's.
    swarm.env["PATH"] = f"{swarm.bin}:/usr/bin:/bin"
    project = PROJECTS[name]
    project.install(swarm)
    run_shell(swarm, project.test_command)
    assert swarm.run_git("status", "--porcelain") == ""
    return project


def describe_file(path):
    """Return the mode of `path`, with its link target or the digest of its content."""
    mode = path.lstat().st_mode
    if path.is_symlink():
        return mode, os.readlink(path)
    return mode, hashlib.sha256(path.read_bytes()).hexdigest()


def snapshot_checkout(swarm):
    """Return the state that only `merge` may change: files, dependencies and git's own state."""
    snapshot = {
        "HEAD": swarm.run_git("symbolic-ref", "HEAD"),
        "refs": swarm.run_git("for-each-ref", "refs/heads", "refs/tags", "refs/stash"),
        "index": swarm.run_git("ls-files", "--stage"),
        "configuration": describe_file(swarm.root / ".git/config"),
    }
    for top in filter(None, [swarm.root, swarm.env.get("VIRTUAL_ENV")]):
        for directory, subdirectories, names in Path(top).walk():
            if directory == swarm.root:
                subdirectories[:] = set(subdirectories) - SWARM_ENTRIES - {".git"}
                names[:] = set(names) - SWARM_ENTRIES
            snapshot |= {str(directory / name): describe_file(directory / name) for name in names}
    return snapshot


def list_checkout_changes(swarm, snapshot):
    """Return the keys of `snapshot_checkout` whose values differ from those in `snapshot`."""
    return sorted({key for key, _ in snapshot.items() ^ snapshot_checkout(swarm).items()})
