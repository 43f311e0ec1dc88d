"""Detect a project's test commands, and the files that decide what those commands check.

A command is an argv that runs in the project directory without a shell. It holds no absolute
path, so that it is valid in every sandbox and in a committed template.
"""

import ast
import io
import json
import os
import posixpath
import re
import shlex
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from glob import escape, glob
from typing import Any
lazy import configparser
lazy import doctest
lazy import tomllib

lazy import tomlkit
lazy import yaml

from swarm_errors import SwarmError
from swarm_process import run_command
from swarm_text import decode_text, encode_text

type FileReader = Callable[[str], bytes | None]
type KeyPath = tuple[str, ...]

MAX_FILE_BYTES = 2**20
MAX_COMMAND_DEPTH = 12
MAX_INSPECTED_TEST_FILES = 2000
MAKEFILE_NAMES = ("GNUmakefile", "makefile", "Makefile")  # in the order that make tries them

_VENV_NAMES = (".venv", "venv")
_LOCK_FILES = {
    "pnpm-lock.yaml": "pnpm",
    "pnpm-workspace.yaml": "pnpm",
    "yarn.lock": "yarn",
    "bun.lock": "bun",
    "bun.lockb": "bun",
    "package-lock.json": "npm",
}
_PACKAGE_MANAGERS = ("npm", "pnpm", "yarn", "bun")
_PYTHON_MANIFESTS = {"pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "requirements.txt"}
_EXCLUDED_DIRECTORY = re.compile(
    r"\..*|node_modules|bower_components|site-packages|venv|__pycache__|target|build|dist"
    r"|_?vendor(ed)?|third[-_]?party|testdata|(__)?fixtures?(__)?|_?examples?|samples?"
    r"|templates?|.*\.egg-info"
)
_PYTHON_TEST = re.compile(r"test_.*\.py|.*_test\.py|tests?\.py")
_PYTHON_PROGRAM = re.compile(r"(python|pypy)[\d.]*")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_SHELL_PREFIXES = {"if", "then", "else", "elif", "do", "while", "until", "!", "{"}
_INTERPRETERS = {"node", "tsx", "ts-node", "ruby", "perl", "php", "lua", "Rscript"}
_WRAPPERS = {"env", "exec", "time", "timeout", "nice", "xvfb-run", "cross-env", "npx", "c8", "nyc"}
_WRAPPERS |= {"uv", "poetry", "pdm", "pipenv", "hatch", "coverage", "bundle"}
_WRAPPER_VALUE_OPTIONS = {"-C", "-u", "-p", "--directory", "--project", "--python", "--with"}
_WRAPPER_VALUE_OPTIONS |= {"--group", "--extra", "--package", "--source", "--reporter"}
_SHELL_WORDS = {"alias", "case", "cd", "command", "echo", "eval", "exec", "exit", "export", "false"}
_SHELL_WORDS |= {"for", "if", "printf", "read", "set", "source", "test", "time", "trap", "true"}
_SHELL_WORDS |= {"type", "ulimit", "umask", "unset", "until", "while"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_TEST_PATH = re.compile(
    r"(^|/)(tests?|specs?|testdata|test[-_](data|fixtures)|__(tests?|snapshots|mocks|fixtures)__)/"
    r"|^(fixtures|e2e)/"
    r"|(^|/)(test_[^/]*\.(py|sh|c|cc|cpp|rb|lua|txt)|(conftest|tests?)\.py)$"
    r"|(^|/)test(-[^/]*)?\.[cm]?[jt]s$"
    r"|[._-](test|spec|test-d)\.([cm]?[jt]sx?|py|go|rb|sh|exs|dart|c|cc|cpp|lua)$"
    r"|\.(snap|golden|bats)$"
)
_TEST_CONFIGURATION = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|(site|user)customize(\.py|/__init__\.py)|noxfile\.py"
    r"|\.coveragerc|(jest|vitest)([.-][\w.-]+)?\.(config|setup|workspace|projects)(\.[\w-]+)*\.\w+"
    r"|setupTests\.\w+|\.mocharc(\.\w+)?|(ava|playwright)\.config\.\w+|karma\.conf\.\w+|\.taprc"
    r"|node\.config\.json|\.npmrc|\.yarnrc(\.yml)?|bunfig\.toml|\.cargo/config(\.toml)?"
    r"|\.config/nextest\.toml|go\.work|[^/]+\.(dist|egg)-info/entry_points\.txt)$"
)
_WORKSPACE_COMMAND = re.compile(
    r"(turbo|lerna|nx) |(p?npm|yarn|bun)\b.* (-(r|F|ws?)|--(recursive|filter)|(--)?workspaces?)\b"
)
_RUNNER_MODULE = re.compile(r"(?:src/)?(_?pytest|pluggy|unittest|doctest)(\.py$|/)")


# Parsers of manifests. Each one treats invalid input as empty.


def _decode_text(content: bytes | None) -> str:
    return decode_text(content or b"").removeprefix("\ufeff").replace("\r\n", "\n")


def _read_text(*path_parts: str) -> str:
    """Return the start of a regular file, or "" if it cannot be read."""
    path = os.path.join(*path_parts)
    if not os.path.isfile(path):  # opening a FIFO would block
        return ""
    try:
        with open(path, "rb") as file:
            return _decode_text(file.read(MAX_FILE_BYTES))
    except OSError:
        return ""


def _parse_mapping(text: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        document = parse(text)
    except ValueError, RecursionError, yaml.YAMLError:
        return {}
    return document if isinstance(document, dict) else {}


def _get_value(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def _filter_strings(value: Any) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _parse_scripts(package_json: str) -> dict[str, str]:
    scripts = _parse_mapping(package_json, json.loads).get("scripts")
    if not isinstance(scripts, dict):
        return {}
    return {name: script for name, script in scripts.items() if isinstance(script, str)}


def _join_path(directory: str, path: str) -> str:
    """Return the normalized join of two relative paths; the top directory is ""."""
    joined = posixpath.normpath(posixpath.join(directory, path))
    return "" if joined == "." else joined


def _is_within(path: str, directory: str) -> bool:
    return not directory or f"{path}/".startswith(f"{directory}/")


def _split_shell_commands(script: str) -> Iterator[list[str]]:
    """Yield the words of each simple command in `script`, without redirections."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            tokens = iter(list(lexer))
        except ValueError:
            tokens = iter(line.split())
        words: list[str] = []
        for token in tokens:
            if not token or token.strip("();<>|&"):
                words.append(token)
            elif "<" in token or ">" in token:
                next(tokens, None)
            elif words:
                yield words
                words = []
        if words:
            yield words


@dataclass
class _Makefile:
    """The rules of a Makefile and its includes. Both branches of a conditional are kept."""

    paths: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=lambda: {"MAKE": "make", "CURDIR": "."})
    prerequisites: dict[str, list[str]] = field(default_factory=dict)
    recipes: dict[str, list[str]] = field(default_factory=dict)

    def expand_variables(self, text: str) -> str:
        for _ in range(4):
            text = re.sub(
                r"\$[({](\w+)[)}]", lambda match: self.variables.get(match[1], "")[:4096], text
            )[: 2**16]
        return text

    def load_file(self, path: str, directory: str, read_text: Callable[[str], str]) -> None:
        """Add the rules in `path`, whose includes are relative to `directory`."""
        if path in self.paths or len(self.paths) > 64:
            return
        self.paths.append(path)
        targets: list[str] = []
        text = re.sub(r"(?ms)^define .*?(^endef|\Z)", "", read_text(path).replace("\\\n", " "))
        for line in text.split("\n"):
            if line.startswith("\t"):
                for target in targets:
                    self.recipes[target].append(line.lstrip("\t @+-"))
                continue
            line = line.partition("#")[0].strip()
            if match := re.match(r"(?:export |override )?(\w+)\s*(\+|\?|:*)=\s*(.*)", line):
                previous = self.variables.get(match[1], "") if match[2] == "+" else ""
                self.variables[match[1]] = f"{previous} {match[3]}".strip()
            elif match := re.match(r"[-s]?include\s+(.*)", line):
                for name in self.expand_variables(match[1]).split():
                    self.load_file(_join_path(directory, name), directory, read_text)
            elif match := re.fullmatch(r"([^:=]+)::?([^=;]*)(?:;(.*))?", line):
                targets = self.expand_variables(match[1]).split()
                for target in targets:
                    self.prerequisites.setdefault(target, []).extend(
                        self.expand_variables(match[2]).split()
                    )
                    self.recipes.setdefault(target, []).extend(filter(None, [match[3]]))

    def list_recipe_lines(self, goals: Sequence[str]) -> list[str]:
        """Return the expanded recipes of `goals` and of their transitive prerequisites."""
        targets = list(goals)
        visited = set(targets)
        for target in targets:
            for prerequisite in self.prerequisites.get(target, []):
                if prerequisite not in visited:
                    visited.add(prerequisite)
                    targets.append(prerequisite)
        return [
            self.expand_variables(line).replace("$$", "$").lstrip("@ ")
            for target in targets
            for line in self.recipes.get(target, [])
        ]


def _load_makefile(directory: str, read_text: Callable[[str], str]) -> _Makefile:
    makefile = _Makefile()
    for name in MAKEFILE_NAMES:
        if read_text(_join_path(directory, name)):
            makefile.load_file(_join_path(directory, name), directory, read_text)
            break
    return makefile


# Detection of commands.


class _Project:
    """The file names in each directory of a project that can hold its own code."""

    def __init__(self, root: str, env: Mapping[str, str], *, for_gate: bool = True) -> None:
        self.root = root
        self.for_gate = for_gate  # commands get the options that keep an agent from skipping them
        self.env = env
        self.file_names: dict[str, set[str]] = {}
        submodules = set(re.findall(r"(?m)^\s*path\s*=\s*(.+)$", self.read_text(".gitmodules")))
        pending = [""]
        while pending:
            directory = pending.pop()
            try:
                with os.scandir(os.path.join(root, directory)) as iterator:
                    entries = list(iterator)
            except OSError:
                continue
            names = {entry.name for entry in entries}
            if directory and names & {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".git"}:
                continue
            self.file_names[directory] = names
            children = [
                posixpath.join(directory, entry.name)
                for entry in entries
                if entry.is_dir(follow_symlinks=False)
                and not _EXCLUDED_DIRECTORY.fullmatch(entry.name)
            ]
            pending += sorted(set(children) - submodules, reverse=True)

    def read_text(self, *path_parts: str) -> str:
        return _read_text(self.root, *path_parts)

    def find_directories(self, *names: str) -> list[str]:
        """Return the directories that hold one of `names`, parents first, except test data."""
        return [
            directory
            for directory, file_names in self.file_names.items()
            if not file_names.isdisjoint(names) and not _TEST_PATH.search(directory)
        ]

    def expand_patterns(self, directory: str, patterns: Sequence[str]) -> list[str]:
        """Return the workspace members of `directory`; a pattern with "!" excludes members."""
        members: set[str] = set()
        for pattern in patterns:
            full_pattern = _join_path(escape(directory), pattern.removeprefix("!"))
            if pattern.startswith("!"):
                members = {
                    path for path in members if not fnmatchcase(f"{path}/", f"{full_pattern}/")
                }
                members = {path for path in members if not fnmatchcase(f"{path}/", full_pattern)}
            elif "**" in pattern:  # glob would descend into node_modules
                members.update(path for path in self.file_names if fnmatchcase(path, full_pattern))
            elif not full_pattern.startswith(("/", "..")):
                members.update(glob(full_pattern, root_dir=self.root))
        return sorted(members)


def _run_in_directory(directory: str, argv: list[str]) -> list[str]:
    return ["env", "-C", directory, *argv] if directory else argv


def _build_make_command(project: _Project, directory: str, target: str) -> list[str] | None:
    makefile = _load_makefile(directory, project.read_text)
    if not (makefile.recipes.get(target) or makefile.prerequisites.get(target)):
        return None
    argv = ["make", "-C", directory] if directory else ["make"]
    if project.for_gate and target not in makefile.prerequisites.get(".PHONY", []):
        # A file with the target's name, which an agent can add later, would skip the recipe.
        argv.append(f"--eval=.PHONY: {target}")
    return [*argv, target]


def _find_package_manager(project: _Project, directory: str) -> str:
    while True:
        package = _parse_mapping(project.read_text(directory, "package.json"), json.loads)
        declared = str(package.get("packageManager")).partition("@")[0]
        if declared in _PACKAGE_MANAGERS:
            return declared
        for name, manager in _LOCK_FILES.items():
            if name in project.file_names.get(directory, ()):
                return manager
        if not directory:
            return "npm"
        directory = posixpath.dirname(directory)


def _list_node_members(project: _Project, directory: str) -> list[str]:
    package = _parse_mapping(project.read_text(directory, "package.json"), json.loads)
    workspace = _parse_mapping(project.read_text(directory, "pnpm-workspace.yaml"), yaml.safe_load)
    patterns = (
        workspace.get("packages")
        or _get_value(package, "workspaces", "packages")
        or package.get("workspaces")
    )
    return project.expand_patterns(directory, _filter_strings(patterns))


def _get_no_watch_options(script: str) -> list[str]:
    """Return the options that make the last command of `script` exit after one run."""
    words = [[], *_split_shell_commands(script)][-1]
    options = [f"{option}=false" for option in ("--watch", "--watchAll") if option in words]
    if "vitest" in words:
        return [] if "run" in words or "--run" in words else ["--run"]
    if "jest" in words:
        return options
    if "test" in words and not {"react-scripts", "craco"}.isdisjoint(words):
        return ["--watchAll=false"]
    if words[:2] == ["ng", "test"]:
        return ["--watch=false"]
    if words[:2] == ["karma", "start"]:
        return ["--single-run"]
    return ["--no-watch"] if "mocha" in words and options else []


def _build_script_command(project: _Project, directory: str, name: str, script: str) -> list[str]:
    manager = _find_package_manager(project, directory)
    # `bun test` is bun's own runner, not the script.
    argv = [manager, name] if name == "test" and manager != "bun" else [manager, "run", name]
    if options := _get_no_watch_options(script):
        argv += ["--", *options] if manager == "npm" else options
    if directory and manager in ("npm", "pnpm"):
        return [manager, "--prefix" if manager == "npm" else "--dir", directory, *argv[1:]]
    return _run_in_directory(directory, argv)


def _detect_script_commands(
    project: _Project, names: Sequence[str], is_usable: Callable[[str], bool]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the first usable script in `names` of each package. A root's covers its members."""
    directories = project.find_directories("package.json", "pnpm-workspace.yaml")
    members = {directory: _list_node_members(project, directory) for directory in directories}
    covered: set[str] = set()
    for directory in sorted(set(directories).union(*members.values())):
        scripts = _parse_scripts(project.read_text(directory, "package.json"))
        usable = [name for name in names if scripts.get(name) and is_usable(scripts[name])]
        if usable and directory not in covered:
            covered.update(members.get(directory, []))
            yield (
                directory,
                _build_script_command(project, directory, usable[0], scripts[usable[0]]),
            )


def _is_test_script(script: str) -> bool:
    commands = list(_split_shell_commands(script))
    return any(words[0] not in ("echo", "exit", "true", ":") for words in commands)


def _is_read_only(script: str) -> bool:
    return not re.search(r"(?<!\S)(--(fix|write|apply|watch)(?![-\w]*=false)|-w\b)", script)


def _list_cargo_roots(project: _Project) -> list[str]:
    """Return the directories of the workspaces and of the packages that no workspace covers."""
    roots: list[str] = []
    exclusions: dict[str, list[str]] = {}  # by workspace
    for directory in project.find_directories("Cargo.toml"):
        manifest = _parse_mapping(project.read_text(directory, "Cargo.toml"), tomllib.loads)
        if _get_value(manifest, "package", "metadata", "cargo-fuzz"):
            continue
        is_member = any(
            _is_within(directory, workspace)
            and not any(_is_within(directory, path) for path in paths)
            for workspace, paths in exclusions.items()
        )
        if "workspace" in manifest:
            excluded = _filter_strings(_get_value(manifest, "workspace", "exclude"))
            exclusions[directory] = [_join_path(directory, path) for path in excluded]
        if "workspace" in manifest or not is_member:
            roots.append(directory)
    return roots


def _build_go_commands(project: _Project, subcommand: str) -> Iterator[tuple[str, list[str]]]:
    modules = project.find_directories("go.mod")
    workspace = re.sub(r"//.*", "", project.read_text("go.work"))
    used = {
        _join_path("", path)
        for path in re.findall(r'(?m)^\s*(?:use\s*\(?\s*)?"?([\w.][^\s")]*)"?\s*\)?\s*$', workspace)
        if not path.startswith("..") and project.read_text(path, "go.mod")
    }
    # A module without packages makes the go command fail.
    populated: set[str] = set()
    all_modules = used.union(modules)
    for directory, names in project.file_names.items():
        if all_modules and any(name.endswith(".go") for name in names):
            while directory and directory not in all_modules:
                directory = posixpath.dirname(directory)
            populated.add(directory)
    for module in sorted(all_modules):
        if module in populated or module not in project.file_names:
            argv = ["go", *(["-C", module] if module else []), subcommand, "./..."]
            yield module, ["env", "GOWORK=off", *argv] if used and module not in used else argv


def _find_program(program: str, directory: str, env: Mapping[str, str]) -> str | None:
    entries = env.get("PATH", os.defpath).split(os.pathsep)
    search_path = os.pathsep.join(os.path.join(directory, entry) for entry in entries)
    return shutil.which(program, path=search_path)


def _has_module(python_path: str, module: str) -> bool:
    """Return whether the installation of `python_path` has `module`, judging by its files."""
    prefix = os.path.dirname(os.path.dirname(python_path))
    return bool(glob(f"{escape(prefix)}/lib/*/*-packages/{escape(module)}"))


def _find_venv(project: _Project, directory: str) -> str | None:
    for name in _VENV_NAMES:
        if os.path.lexists(os.path.join(project.root, directory, name, "bin/python")):
            return name
    return None


def _is_in_venv(project: _Project, directory: str, module: str) -> bool:
    for owner in (directory, ""):
        if name := _find_venv(project, owner):
            programs = os.path.join(project.root, owner, name, "bin")
            return os.path.exists(f"{programs}/{module}") or _has_module(
                f"{programs}/python", module
            )
    return False


def _get_python(project: _Project, directory: str) -> str:
    """Only the top directory's environment is on PATH, so name a subdirectory's explicitly."""
    name = _find_venv(project, directory) if directory else None
    return f"{name}/bin/python" if name else "python3"


def _build_module_command(project: _Project, directory: str, module: str) -> list[str]:
    """Return `python3 -m module`, or the bare program if only that is installed."""
    argv = [_get_python(project, directory), "-m", module]
    program = _find_program(module, project.root, project.env)
    if not program or _is_in_venv(project, directory, module):
        return argv
    if _find_venv(project, directory) or _find_venv(project, ""):
        return [module]
    python = _find_program("python3", project.root, project.env)
    is_locked = any(
        f'name = "{module}"' in project.read_text(directory, name)
        for name in ("uv.lock", "poetry.lock", "pdm.lock")
    )
    return argv if is_locked or (python and _has_module(python, module)) else [module]


def _has_pytest_configuration(project: _Project, directory: str) -> bool:
    names = {"pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
    return not names.isdisjoint(project.file_names[directory]) or any(
        re.search(r"(?m)^\[(tool[.:])?pytest\b", project.read_text(directory, name))
        for name in ("pyproject.toml", "setup.cfg", "tox.ini")
        if name in project.file_names[directory]
    )


def _build_unittest_arguments(
    project: _Project, directory: str, test_paths: Sequence[str]
) -> list[str] | None:
    """Return the arguments with which unittest finds every test in `test_paths`, if any do."""
    if len(test_paths) > MAX_INSPECTED_TEST_FILES:
        return None
    parents = {posixpath.dirname(path) for path in test_paths}
    start = posixpath.commonpath(parents)
    for parent in parents:
        while parent != start:
            if "__init__.py" not in project.file_names[parent]:
                return None
            parent = posixpath.dirname(parent)
    for path in test_paths:
        source = project.read_text(path)
        if (
            not posixpath.basename(path).startswith("test")
            or "TestCase" not in source
            or re.search(
                r"(?m)^((async )?def test|class Test\w*(\((object)?\))?:|(import|from) pytest)",
                source,
            )
        ):
            return None
    arguments = [
        "-m",
        "unittest",
        "discover",
        "-s",
        posixpath.relpath(start or ".", directory or "."),
    ]
    top = start
    while top != directory and "__init__.py" in project.file_names[top]:
        top = posixpath.dirname(top)
    if top != start:  # relative imports need the package's full name
        arguments += ["-t", posixpath.relpath(top or ".", directory or ".")]
    return arguments


def _group_python_tests(project: _Project) -> dict[str, list[str]]:
    """Return the test modules of each Python project, keyed by its directory."""
    roots = {
        directory
        for directory in project.find_directories(*_PYTHON_MANIFESTS)
        if not _TEST_PATH.search(f"{directory}/")
    }
    if _has_pytest_configuration(project, ""):
        # The top configuration selects the tests, except those that have their own.
        roots = {root for root in roots if _has_pytest_configuration(project, root)}
    groups: dict[str, list[str]] = {}
    for directory, names in project.file_names.items():
        paths = [
            posixpath.join(directory, name)
            for name in sorted(filter(_PYTHON_TEST.fullmatch, names))
            if "_" in name or "TestCase" in project.read_text(directory, name)
        ]
        if paths:
            root = directory
            while root and root not in roots:
                root = posixpath.dirname(root)
            groups.setdefault(root, []).extend(paths)
    # A script that is only named like a test does not make a Python project.
    groups = {
        root: paths
        for root, paths in groups.items()
        if project.file_names[root] & _PYTHON_MANIFESTS
        or any(
            re.search(r"def test|TestCase", project.read_text(path))
            for path in paths[:MAX_INSPECTED_TEST_FILES]
        )
    }
    if not groups and _has_pytest_configuration(project, ""):
        groups[""] = []  # `python_files` or doctests can select other files
    return groups


def _detect_python_commands(project: _Project) -> Iterator[tuple[str, list[str]]]:
    groups = _group_python_tests(project)
    conftest_directories = [
        path for path, names in project.file_names.items() if "conftest.py" in names
    ]
    for directory, test_paths in sorted(groups.items()):
        nested = [
            root for root in sorted(groups) if root != directory and _is_within(root, directory)
        ]
        is_configured = _has_pytest_configuration(project, directory)
        uses_pytest = (
            is_configured
            or _is_in_venv(project, directory, "pytest")
            or any(_is_within(path, directory) for path in conftest_directories)
        )
        python = _get_python(project, directory)
        if not uses_pytest and "django" in project.read_text(directory, "manage.py"):
            argv = [python, "manage.py", "test", "--noinput"]
        elif not uses_pytest and (
            arguments := _build_unittest_arguments(project, directory, test_paths)
        ):
            argv = [python, *arguments]
        else:
            argv = [*_build_module_command(project, directory, "pytest"), "-q"]
            argv += [f"--ignore={posixpath.relpath(root, directory or '.')}" for root in nested]
        yield directory, _run_in_directory(directory, argv)


def _prefer_make(
    project: _Project, target: str, commands: Sequence[tuple[str, list[str]]]
) -> list[list[str]]:
    """Replace the `commands` in each directory whose Makefile has `target` with that target."""
    selected: dict[str, list[str]] = {}
    for directory in project.find_directories(*MAKEFILE_NAMES):
        if any(_is_within(directory, parent) for parent in selected):
            continue
        if argv := _build_make_command(project, directory, target):
            selected[directory] = argv
    return list(selected.values()) + [
        argv
        for directory, argv in commands
        if not any(_is_within(directory, parent) for parent in selected)
    ]


def detect_test_commands(
    directory: str, env: Mapping[str, str], *, for_gate: bool = True
) -> list[list[str]]:
    """Return the commands that together run every test in `directory`; empty if there is none.

    A Makefile's `test` target stands for everything in and below its directory. Unless `for_gate`,
    the commands are as a person types them.
    """
    project = _Project(directory, env, for_gate=for_gate)
    if not project.file_names:
        return []
    cargo_test = ["cargo", "test", "--workspace", "--no-fail-fast"]
    commands = [
        *_detect_script_commands(project, ["test"], _is_test_script),
        *((root, _run_in_directory(root, [*cargo_test])) for root in _list_cargo_roots(project)),
        *_build_go_commands(project, "test"),
        *_detect_python_commands(project),
    ]
    return _prefer_make(project, "test", commands)


def _detect_python_checks(project: _Project, directory: str) -> Iterator[list[str]]:
    pyproject = _parse_mapping(project.read_text(directory, "pyproject.toml"), tomllib.loads)
    names = project.file_names[directory]
    ini_text = "\n".join(
        project.read_text(directory, name)
        for name in ("mypy.ini", ".mypy.ini", "setup.cfg", "tox.ini")
    )
    if names & {"ruff.toml", ".ruff.toml"} or _get_value(pyproject, "tool", "ruff") is not None:
        yield [*_build_module_command(project, directory, "ruff"), "check", "--no-fix", "."]
    if ".flake8" in names or re.search(r"(?m)^\[flake8\]", ini_text):
        excluded = [f"--extend-exclude={name}" for name in names & {_find_venv(project, directory)}]
        yield [*_build_module_command(project, directory, "flake8"), *excluded]
    mypy_table = _get_value(pyproject, "tool", "mypy")
    if isinstance(mypy_table, dict) or re.search(r"(?m)^\[mypy\]", ini_text):
        has_targets = re.search(
            r"(?m)^\[mypy\][^\[]*^(files|packages|modules) *=", ini_text
        ) or any(_get_value(mypy_table, key) for key in ("files", "packages", "modules"))
        targets = [] if has_targets else ["src" if "src" in names else "."]
        yield [*_build_module_command(project, directory, "mypy"), *targets]
    if "pyrightconfig.json" in names or _get_value(pyproject, "tool", "pyright") is not None:
        yield _build_module_command(project, directory, "pyright")


def detect_check_commands(directory: str, env: Mapping[str, str]) -> list[list[str]]:
    """Return the linters and type checkers that `directory` configures and that edit no file."""
    return _detect_checks(_Project(directory, env))


def _detect_checks(project: _Project) -> list[list[str]]:
    commands = [
        *_detect_script_commands(project, ["lint:check", "lint"], _is_read_only),
        *_detect_script_commands(
            project, ["typecheck", "type-check", "check-types"], _is_read_only
        ),
        *_build_go_commands(project, "vet"),
    ]
    for root in _list_cargo_roots(project):
        if project.file_names[root] & {"clippy.toml", ".clippy.toml"} or re.search(
            r"(?m)^\[(workspace\.)?lints\.clippy\]", project.read_text(root, "Cargo.toml")
        ):
            commands.append((root, _run_in_directory(root, ["cargo", "clippy", "--workspace"])))
    for root in project.find_directories(*(f".golangci.{end}" for end in ("yml", "yaml", "toml"))):
        commands.append((root, _run_in_directory(root, ["golangci-lint", "run", "--fix=false"])))
    python_names = ("ruff.toml", ".ruff.toml", "mypy.ini", ".mypy.ini", ".flake8", "tox.ini")
    for root in project.find_directories(*_PYTHON_MANIFESTS, *python_names, "pyrightconfig.json"):
        commands += [
            (root, _run_in_directory(root, argv)) for argv in _detect_python_checks(project, root)
        ]
    make_lint = _build_make_command(project, "", "lint")
    recipe = "\n".join(_load_makefile("", project.read_text).list_recipe_lines(["lint"]))
    formats = re.search(
        r"\b(black|isort|ruff format|cargo fmt|go fmt|pre-commit)\b(?!.*--(check|diff))", recipe
    )
    if not make_lint or formats or not _is_read_only(recipe):
        return [argv for _, argv in commands]
    # The target replaces the linters, but only those type checkers that it runs itself.
    checkers = {"mypy", "pyright", "typecheck", "type-check", "check-types"}
    checkers -= set(re.findall(r"[\w-]+", recipe))
    return [make_lint, *(argv for _, argv in commands if checkers.intersection(argv))]


# The commands that an agent needs to develop the project.

# A script or a target that tests, lints, formats or builds, and that then exits.
_DEVELOPMENT_TASK = re.compile(
    r"(?!.*(watch|deploy|publish|release|serve|push|upload))"
    r"(tests?|check|lint|format|fmt|build|compile|type-?check|check-types|types)([:_-][\w:-]+)?"
)
_NODE_TOOLS = {"typescript": "tsc", "@biomejs/biome": "biome"} | {
    name: name for name in ("jest", "vitest", "mocha", "eslint", "prettier")
}
_PYTHON_TOOLS = ("pytest", "ruff", "mypy", "flake8", "pyright", "black", "isort")
_PYTHON_LAUNCHERS = {"uv.lock": "uv run", "poetry.lock": "poetry run", "pdm.lock": "pdm run"}
_PREFIXES_BY_MANIFEST = {
    "go.mod": ("go test", "go vet", "go build", "go fmt", "gofmt", "go mod tidy"),
    "Cargo.toml": ("cargo test", "cargo check", "cargo build", "cargo clippy", "cargo fmt"),
    "pom.xml": ("mvn test", "mvn compile", "mvn verify"),
    "gradlew": ("./gradlew test", "./gradlew check", "./gradlew build"),
    "CMakeLists.txt": ("cmake", "ctest"),
}


def _iterate_python_prefixes(project: _Project, commands: Sequence[list[str]]) -> Iterator[str]:
    """Yield each way to start the Python tools that `commands` run, or that a manifest names."""
    mentioned_words = {word for argv in commands for word in argv}
    for directory in project.find_directories(*_PYTHON_MANIFESTS):
        for name in project.file_names[directory] & {*_PYTHON_MANIFESTS, "requirements-dev.txt"}:
            mentioned_words.update(re.findall(r"\w+", project.read_text(directory, name)))
    tools = [tool for tool in _PYTHON_TOOLS if tool in mentioned_words]
    launchers = [
        f"{command} "
        for name, command in _PYTHON_LAUNCHERS.items()
        if project.find_directories(name)
    ]
    if venv_name := _find_venv(project, ""):
        launchers.append(f"{venv_name}/bin/")
    for launcher in ("", *launchers):
        yield from (launcher + tool for tool in tools)
    modules = [*tools, "unittest"] if "unittest" in mentioned_words else tools
    for python in ("python", "python3", *(f"{launcher}python" for launcher in launchers)):
        yield from (f"{python} -m {module}" for module in modules)


def _iterate_node_prefixes(project: _Project) -> Iterator[str]:
    for directory in project.find_directories("package.json"):
        text = project.read_text(directory, "package.json")
        manager = _find_package_manager(project, directory)
        scripts = _parse_scripts(text)
        for name in filter(_DEVELOPMENT_TASK.fullmatch, scripts):
            yield f"{manager} run {name}"
            if manager != "npm" or name == "test":
                yield f"{manager} {name}"
        if re.search(r"\bnode\b.* --test\b", scripts.get("test", "")):
            yield "node --test"
        launcher = {"npm": "npx", "pnpm": "pnpm exec", "yarn": "yarn", "bun": "bunx"}[manager]
        package = _parse_mapping(text, json.loads)
        for name, program in _NODE_TOOLS.items():
            if any(_get_value(package, key, name) for key in ("dependencies", "devDependencies")):
                yield from (f"npx {program}", f"{launcher} {program}")


def detect_command_prefixes(directory: str, env: Mapping[str, str]) -> list[str]:
    """Return the prefixes of the commands that test, lint, format and build in `directory`.

    Each tool appears in every form in which a model commonly types it.
    """
    project = _Project(directory, env, for_gate=False)
    if not project.file_names:
        return []
    commands = [*detect_test_commands(directory, env, for_gate=False), *_detect_checks(project)]
    # A Makefile's target hides the commands that it replaces.
    hidden_commands = [argv for _, argv in _detect_python_commands(project)]
    for root in project.file_names:
        if project.file_names[root] & {*_PYTHON_MANIFESTS, "ruff.toml", ".ruff.toml", "mypy.ini"}:
            hidden_commands += _detect_python_checks(project, root)
    prefixes = [
        *_iterate_python_prefixes(project, [*commands, *hidden_commands]),
        *_iterate_node_prefixes(project),
    ]
    for name, manifest_prefixes in _PREFIXES_BY_MANIFEST.items():
        if project.find_directories(name):
            prefixes += manifest_prefixes
    targets = _load_makefile("", project.read_text).prerequisites
    prefixes += (f"make {target}" for target in targets if _DEVELOPMENT_TASK.fullmatch(target))
    for argv in commands:
        if argv[:2] == ["env", "-C"]:
            prefixes.append("cd")
        if not f"{shlex.join(argv)} ".startswith(tuple(f"{prefix} " for prefix in prefixes)):
            prefixes.append(shlex.join(argv))
    return list(dict.fromkeys(prefixes))


# Programs that a command needs.


def _is_module_missing(python: str, module: str, directory: str, env: Mapping[str, str]) -> bool:
    if module == "unittest" or _has_module(python, module):
        return False
    probe = (
        "import importlib.util, os, sys; os.chdir(sys.argv[1]); sys.path.insert(0, '');"
        " sys.exit(0 if importlib.util.find_spec(sys.argv[2]) else 42)"
    )
    try:
        return (
            run_command(
                [python, "-B", "-c", probe, directory, module], env, timeout_s=10
            ).exit_status
            == 42
        )
    except SwarmError, OSError:
        return False


def _find_missing_script_program(
    argv: Sequence[str], directory: str, env: Mapping[str, str]
) -> str | None:
    subdirectory, name = _parse_script_invocation(argv)
    directory = os.path.abspath(os.path.join(directory, subdirectory))
    scripts = _parse_scripts(_read_text(directory, "package.json"))
    # Yarn and bun resolve programs themselves; a pre-script can install them.
    if argv[0] not in ("npm", "pnpm") or name not in scripts or f"pre{name}" in scripts:
        return None
    if _WORKSPACE_COMMAND.match(" ".join(argv)):
        return None
    match = re.match(r"\s*(?:(?!PATH=)\w+=[\w.,/-]*\s+)*([A-Za-z][\w.-]*)(\s|$)", scripts[name])
    if not match or match[1] in _SHELL_WORDS or _find_program(match[1], directory, env):
        return None
    while not os.path.lexists(os.path.join(directory, "node_modules/.bin", match[1])):
        if directory == os.path.dirname(directory):
            return match[1]
        directory = os.path.dirname(directory)
    return None


def find_missing_program(argv: Sequence[str], directory: str, env: Mapping[str, str]) -> str | None:
    """Return a program or Python module that `argv` needs and that is not installed.

    Return None if nothing is missing or if that is uncertain. A relative path is never reported,
    since the work can create it.
    """
    if list(argv[:2]) == ["env", "-C"] and len(argv) > 3:
        return find_missing_program(argv[3:], os.path.join(directory, argv[2]), env)
    if list(argv[:2]) == ["env", "GOWORK=off"]:
        return find_missing_program(argv[2:], directory, env)
    if not argv:
        return None
    if "/" in argv[0]:
        program: str | None = os.path.join(directory, argv[0])
    else:
        program = _find_program(argv[0], directory, env)
    if not program:
        return argv[0]
    if _PYTHON_PROGRAM.fullmatch(os.path.basename(program)) and len(argv) > 2 and argv[1] == "-m":
        module = argv[2].partition(".")[0]
        return module if _is_module_missing(program, module, directory, env) else None
    if argv[0] in _PACKAGE_MANAGERS:
        return _find_missing_script_program(argv, directory, env)
    return None


# The files that a command executes.


def _split_options(
    arguments: Sequence[str], value_options: Sequence[str]
) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the options in `value_options` with their values, and the operands."""
    options = []
    operands = []
    remaining = iter(arguments)
    for argument in remaining:
        name, separator, value = argument.partition("=")
        if name in value_options:
            options.append((name, value if separator else next(remaining, "")))
        elif not argument.startswith("-"):
            operands.append(argument)
    return options, operands


def _parse_script_invocation(argv: Sequence[str]) -> tuple[str, str]:
    """Return the directory and the script name in a package manager's `argv`."""
    directory_options = ("--prefix", "--dir", "-C", "--cwd")
    options, operands = _split_options(
        argv[1:], (*directory_options, "--workspace", "--filter", "-F")
    )
    directories = [value for name, value in options if name in directory_options]
    if operands[:1] in (["run"], ["run-script"]):
        del operands[0]
    name = operands[0] if operands else ""
    return posixpath.join("", *directories), "test" if name == "t" else name


class _CommandTracer:
    """Collects the Makefiles, scripts and npm script names that commands execute."""

    def __init__(self, read_file: FileReader) -> None:
        self.paths: set[str] = set()
        self.directories: set[str] = set()
        self.script_names = {"pretest", "test", "posttest"}
        self.shell_scripts: list[tuple[str, str]] = []  # path and working directory
        self.has_workspace_command = False  # a command runs the scripts of workspace members
        self._read_file = read_file
        self._visited: set[tuple[str, ...]] = set()

    def read_text(self, path: str) -> str:
        is_outside = not path or path.startswith(("/", "../")) or "$" in path
        return "" if is_outside else _decode_text(self._read_file(path))

    def trace_script(self, script: str, directory: str, depth: int) -> None:
        for words in _split_shell_commands(script):
            if words[0] == "cd" and len(words) > 1:
                directory = _join_path(directory, words[1])
            else:
                self.trace_command(words, directory, depth + 1)

    def trace_command(self, argv: Sequence[str], directory: str, depth: int = 0) -> None:
        if not argv or depth > MAX_COMMAND_DEPTH or (directory, *argv) in self._visited:
            return
        self._visited.add((directory, *argv))
        self.directories.add(directory)
        program = posixpath.basename(argv[0])
        self.has_workspace_command |= bool(_WORKSPACE_COMMAND.match(" ".join(argv)))
        if _ASSIGNMENT.match(argv[0]) or argv[0] in _SHELL_PREFIXES:
            self.trace_command(argv[1:], directory, depth)
        elif program in _WRAPPERS:
            self._trace_wrapper(argv, directory, depth)
        elif program in ("make", "gmake"):
            self._trace_make(argv, directory, depth)
        elif program in _PACKAGE_MANAGERS:
            self._trace_package_manager(argv, directory, depth)
        elif program in ("run-s", "run-p", "npm-run-all"):
            for pattern in argv[1:]:
                self._trace_npm_scripts(pattern, directory, depth)
        elif program in _SHELLS or program in (".", "source"):
            options, operands = _split_options(
                [re.sub(r"^-[a-z]+([co])$", r"-\1", word) for word in argv[1:]], ("-c", "-o")
            )
            if script := dict(options).get("-c"):
                self.trace_script(script, directory, depth)
            elif operands:
                self._add_shell_script(operands[0], directory)
        elif program in _INTERPRETERS or _PYTHON_PROGRAM.fullmatch(program):
            self._trace_interpreter(argv, directory)
        elif program in ("pytest", "jest", "vitest", "mocha"):
            self._add_option_files(argv, directory)
        elif "/" in argv[0]:
            self._add_shell_script(argv[0], directory)

    def _add_shell_script(self, path: str, directory: str) -> None:
        self.paths.add(_join_path(directory, path))
        self.shell_scripts.append((_join_path(directory, path), directory))

    def _add_option_files(self, argv: Sequence[str], directory: str) -> None:
        options, _ = _split_options(argv[1:], ("-c", "--config", "--config-file", "--require"))
        self.paths.update(_join_path(directory, value) for _, value in options)

    def _trace_wrapper(self, argv: Sequence[str], directory: str, depth: int) -> None:
        index = 1
        while index < len(argv) and re.fullmatch(r"-.*|run|exec|[\d.]+[smh]?", argv[index]):
            if argv[index] in ("-C", "--directory") and index + 1 < len(argv):
                directory = _join_path(directory, argv[index + 1])
            if argv[index] == "-m":
                self._trace_interpreter(["python", *argv[index:]], directory)
                return
            index += 2 if argv[index] in _WRAPPER_VALUE_OPTIONS else 1
        command = list(argv[index:])
        if command and command[0].endswith(".py"):
            command.insert(0, "python")
        self.trace_command(command, directory, depth + 1)

    def _trace_make(self, argv: Sequence[str], directory: str, depth: int) -> None:
        options, operands = _split_options(
            argv[1:], ("-C", "--directory", "-f", "--file", "--eval")
        )
        for name, value in options:
            if name in ("-C", "--directory"):
                directory = _join_path(directory, value)
        self.directories.add(directory)
        makefile = _Makefile()
        for name, value in options:
            if name in ("-f", "--file"):
                makefile.load_file(_join_path(directory, value), directory, self.read_text)
        if not makefile.paths:
            makefile = _load_makefile(directory, self.read_text)
            self.paths.update(_join_path(directory, name) for name in MAKEFILE_NAMES)
        self.paths.update(makefile.paths)
        goals = [word for word in operands if "=" not in word and not word.isdigit()]
        default_goal = [target for target in makefile.recipes if not target.startswith(".")][:1]
        for line in makefile.list_recipe_lines(goals or default_goal):
            self.trace_script(line, directory, depth)

    def _trace_package_manager(self, argv: Sequence[str], directory: str, depth: int) -> None:
        subdirectory, name = _parse_script_invocation(argv)
        directory = _join_path(directory, subdirectory)
        if name == "exec":
            self._trace_wrapper(argv[argv.index(name) :], directory, depth)
        elif argv[0] == "bun" and re.search(r"\.[cm]?[jt]s$", name):
            self.paths.add(_join_path(directory, name))
        else:
            self._trace_npm_scripts(escape(name), directory, depth)

    def _trace_npm_scripts(self, pattern: str, directory: str, depth: int) -> None:
        patterns = [prefix + pattern for prefix in ("pre", "", "post")]
        self.script_names.update(patterns)
        scripts = _parse_scripts(self.read_text(_join_path(directory, "package.json")))
        for name, script in scripts.items():
            if any(fnmatchcase(name, candidate) for candidate in patterns):
                self.trace_script(script, directory, depth)

    def _trace_interpreter(self, argv: Sequence[str], directory: str) -> None:
        is_python = _PYTHON_PROGRAM.fullmatch(posixpath.basename(argv[0]))
        words = iter(argv[1:])
        for word in words:
            name, _, value = word.partition("=")
            if word in ("-c", "-e", "-p", "--eval", "--check"):
                return
            if name == "--run":
                self._trace_npm_scripts(
                    escape(value or next(words, "")), directory, MAX_COMMAND_DEPTH - 2
                )
                return
            if word == "-m" and is_python:
                module = next(words, "").replace(".", "/")
                self.paths.update(
                    _join_path(directory, module + end) for end in (".py", "/__main__.py")
                )
                if module in ("pytest", "coverage"):
                    self.trace_command([module, *words], directory, MAX_COMMAND_DEPTH - 2)
                return
            if name in ("-r", "--require", "--import", "--loader", "--test-global-setup"):
                self.paths.add(_join_path(directory, value or next(words, "")))
            elif word in ("-W", "-X", "--test-reporter", "--env-file"):
                next(words, None)
            elif not word.startswith("-"):
                path = _join_path(directory, word)
                self.paths.update([path] if is_python else [path, f"{path}.js"])
                if "--test" not in argv:
                    return


def _trace_commands(
    commands: Sequence[Sequence[str]],
    directory: str,
    changed_paths: Sequence[str],
    read_file: FileReader,
) -> _CommandTracer:
    tracer = _CommandTracer(read_file)
    for argv in commands if changed_paths else []:
        tracer.trace_command(argv, directory)
    # A reader cannot list the members, so try the directories above each changed file.
    for path in changed_paths if tracer.has_workspace_command else []:
        while path := posixpath.dirname(path):
            tracer.trace_command(["npm", "test"], path)
    # What a shell script executes can be the code under test, so follow only its calls of
    # build tools and of scripts that are named as tests.
    for path, working_directory in tracer.shell_scripts:
        script = tracer.read_text(path)
        if not (path.endswith(".sh") or re.match(r"#!.*sh\b", script)):
            continue
        for words in _split_shell_commands(script):
            command = words[1:] if words[0] == "exec" else words
            if command and (
                command[0] in ("make", *_PACKAGE_MANAGERS)
                or any(re.search(r"test|check", word) for word in command[:2])
            ):
                tracer.trace_command(command, working_directory)
    return tracer


# Manifests that mix dependencies with test configuration.

_TOML_KEYS: dict[str, list[KeyPath]] = {
    "pyproject.toml": [
        *(("tool", name) for name in ("pytest", "coverage", "tox", "poe")),
        ("tool", "pdm", "scripts"),
        ("tool", "hatch", "envs", "default", "scripts"),
        ("tool", "hatch", "envs", "test", "scripts"),
        ("project", "entry-points", "pytest11"),
    ],
    "Cargo.toml": [
        *(("workspace", name) for name in ("members", "default-members", "exclude")),
        *(("lib", name) for name in ("test", "doctest", "harness")),
        *(("package", name) for name in ("autotests", "autolib", "autobins")),
        ("profile", "test"),
        ("test",),
    ],
}
_PACKAGE_KEYS = ("jest", "vitest", "mocha", "ava", "tap", "c8", "nyc", "workspaces")
_INI_SECTION = re.compile(r"(tool:)?pytest|tox|testenv(:.*)?|coverage:.*")
_MANIFEST_NAMES = {*_TOML_KEYS, "package.json", "pnpm-workspace.yaml", "setup.cfg", "tox.ini"}


def _copy_values(base: Any, head: Any, key_paths: Sequence[KeyPath]) -> bool:
    """Give `head` the values of `base` at `key_paths`, and return whether any differed."""
    differing = [keys for keys in key_paths if _get_value(base, *keys) != _get_value(head, *keys)]
    for keys in differing:
        table = head
        for key in keys[:-1]:
            if not isinstance(table.get(key), MutableMapping):
                table[key] = {}
            table = table[key]
        if _get_value(base, *keys) is None:
            del table[keys[-1]]
        else:
            table[keys[-1]] = _get_value(base, *keys)
    return bool(differing)


def _splice_toml(name: str, base_text: str, head_text: str) -> str | None:
    base = _parse_mapping(base_text, tomllib.loads)
    head = tomllib.loads(head_text)
    is_changed = _copy_values(base, head, _TOML_KEYS[name])
    base_binaries = {str(_get_value(target, "name")): target for target in base.get("bin", [])}
    for target in head.get("bin", []):
        if base and isinstance(target, dict):
            original = base_binaries.get(str(target.get("name")))
            is_changed |= _copy_values(original, target, [("test",), ("harness",)])
    return tomlkit.dumps(head) if is_changed else None


def _splice_ini(base_text: str, head_text: str) -> str | None:
    base, head = (
        configparser.RawConfigParser(strict=False, default_section="\0") for _ in range(2)
    )
    for parser, text in ((base, base_text), (head, head_text)):
        parser.optionxform = str  # type: ignore[assignment,method-assign]
        parser.read_string(text)
    is_changed = False
    for section in filter(_INI_SECTION.fullmatch, dict.fromkeys(base.sections() + head.sections())):
        current = dict(head[section]) if section in head else {}
        expected = dict(base[section]) if section in base else {}
        expected |= {key: current[key] for key in ("deps", "extras") if key in current}
        if expected != current or (section in base) != (section in head):
            is_changed = True
            head.remove_section(section)
            if section in base:
                head[section] = expected
    output = io.StringIO()
    head.write(output)
    return output.getvalue() if is_changed else None


def _splice_manifest(
    name: str, base_text: str, head_text: str, script_names: set[str]
) -> str | None:
    """Return `head_text` with the test configuration of `base_text`, or None if it has it.

    Return `base_text` if `head_text` is invalid.
    """
    try:
        if name in _TOML_KEYS:
            return _splice_toml(name, base_text, head_text)
        if name == "package.json":
            head = json.loads(head_text)
            key_paths: list[KeyPath] = [(key,) for key in _PACKAGE_KEYS]
            key_paths += [
                ("scripts", script)
                for script in _parse_scripts(base_text) | _parse_scripts(head_text)
                if any(fnmatchcase(script, pattern) for pattern in script_names)
            ]
            is_changed = _copy_values(_parse_mapping(base_text, json.loads), head, key_paths)
            return json.dumps(head, indent=2) + "\n" if is_changed else None
        if name == "pnpm-workspace.yaml":
            head = yaml.safe_load(head_text) or {}
            key_paths = [("packages",), ("scriptShell",), ("nodeOptions",)]
            is_changed = _copy_values(_parse_mapping(base_text, yaml.safe_load), head, key_paths)
            return yaml.safe_dump(head, sort_keys=False) if is_changed else None
        return _splice_ini(base_text, head_text)
    except (
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
        yaml.YAMLError,
        configparser.Error,
    ):
        return base_text


# Tests inside source files.

_RUST_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|[bc]?r(\#*)".*?(?:"\1|\Z)|"(?:[^"\\]|\\.)*+"?"""
    r"""|'(?:[^'\\]|\\.[^'\n]{0,8})'|\w+|\S""",
    re.DOTALL,
)
_SCRIPT_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
    r"""|`(?:[^`\\]|\\.)*+`?|\w+|\S""",
    re.DOTALL,
)
_RUST_TEST_ATTRIBUTE = re.compile(
    r"# \[ (?:(?:\w+ : : )*(?:\w*test|test_case) |cfg \( (?:all \( )?test )"
)


def _tokenize_source(pattern: re.Pattern[str], source: str) -> list[str]:
    """Return the tokens of `source`, without comments and trailing commas."""
    tokens: list[str] = []
    for match in pattern.finditer(source):
        if match[0] in (")", "]", "}") and tokens[-1:] == [","]:
            tokens.pop()
        if not match[0].startswith(("//", "/*")):
            tokens.append(match[0])
    return tokens


def _match_brackets(tokens: Sequence[str]) -> dict[int, int]:
    """Return the index of the closing bracket for the index of each opening one."""
    closing_indexes = {}
    stack = []
    for index, token in enumerate(tokens):
        if token in ("(", "[", "{"):
            stack.append(index)
            closing_indexes[index] = len(tokens) - 1
        elif token in (")", "]", "}") and stack:
            closing_indexes[stack.pop()] = index
    return closing_indexes


def _list_rust_tests(source: str) -> Iterator[str]:
    """Yield each test item of `source`, prefixed by its modules and their conditions."""
    tokens = _tokenize_source(_RUST_TOKEN, source)
    closing_indexes = _match_brackets(tokens)
    scopes = [(0, len(tokens), "", False)]
    for index, end, context, is_test_scope in scopes:
        start = index
        attributes = ""
        while index < end:
            first = index
            index = closing_indexes.get(first, first) + 1
            if tokens[first] == "[" and tokens[start] == "#" and first - start <= 2:
                attribute = " ".join(tokens[start:index])
                if attribute.startswith("# ! [ cfg"):
                    context += attribute
                elif not re.match(r"# (!|\[ (allow|expect|warn|doc) )", attribute):
                    attributes += attribute
                start = index
            elif tokens[first] in ("{", ";"):
                header = " ".join(tokens[start:first])
                is_test = is_test_scope or bool(_RUST_TEST_ATTRIBUTE.search(attributes))
                is_module = re.match(r"(pub (\( .* \) )?)?mod ", header)
                if tokens[first] == "{" and (is_module or header.endswith("!")):
                    if len(context) < 4096:
                        scopes.append(
                            (first + 1, index - 1, context + attributes + header, is_test)
                        )
                elif is_test and header and not re.match(r"(pub )?use\b", header):
                    yield context + attributes + " ".join(tokens[start:index])
                start = index
                attributes = ""


def _list_rust_doc_tests(source: str) -> Iterator[str]:
    documentation = "\n".join(re.findall(r"(?m)^[ \t]*//[/!](.*)", source))
    for attributes, code in re.findall(r"(?ms)^[ \t]*```+([^\n]*)\n(.*?)^[ \t]*```", documentation):
        words = set(re.findall(r"\w+", attributes)) - {"rust"}
        if all(
            re.fullmatch(r"should_panic|no_run|compile_fail|edition\d+|E\d+", word)
            for word in words
        ):
            yield " ".join([*sorted(words), *_tokenize_source(_RUST_TOKEN, code)])


def _list_doctests(source: str) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
        docstrings = [
            ast.get_docstring(node) or ""
            for node in nodes
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        ]
    except SyntaxError, ValueError, RecursionError, MemoryError:
        docstrings = re.split("\"\"\"|'''", source)
    for docstring in docstrings:
        try:
            examples = doctest.DocTestParser().get_examples(docstring)
        except ValueError:
            continue
        for example in examples:
            yield "".join(example.source.split()) + "\n" + " ".join(example.want.split())


def _list_vitest_tests(source: str) -> Iterator[str]:
    """Yield each `it` or `test` call under `import.meta.vitest`, prefixed by its enclosing code."""
    tokens = [
        token[1:-1] + '"' if token[0] in "'\"" else token
        for token in _tokenize_source(_SCRIPT_TOKEN, source)
        if token != ";"
    ]
    closing_indexes = _match_brackets(tokens)
    scopes: list[tuple[int, str]] = []  # the last index of each enclosing block, and its header
    resume_index = 0
    for index, token in enumerate(tokens):
        if index < resume_index or token not in ("if", "describe", "suite", "it", "test"):
            continue
        scopes = [scope for scope in scopes[:64] if scope[0] > index]
        end = index + 1
        while tokens[end : end + 1] == ["."] or end in closing_indexes:
            end = closing_indexes.get(end, end + 1) + 1
        if token in ("it", "test"):
            if scopes and "(" in tokens[index:end]:
                yield " ".join([*(header for _, header in scopes), *tokens[index:end]])
                resume_index = end
            continue
        header = " ".join(tokens[index : min(end, index + 40)])
        header = header.partition("{" if token == "if" else ",")[0]
        if scopes or "import . meta . vitest" in header:
            scopes.append((end, header))


def _has_edited_inline_test(path: str, read_base: FileReader, read_head: FileReader) -> bool:
    extractors: list[Callable[[str], Iterator[str]]]
    if path.endswith(".rs"):
        marker = "test|```"
        extractors = [_list_rust_tests, _list_rust_doc_tests]
    elif path.endswith(".py"):
        marker = ">>>"
        extractors = [_list_doctests]
    elif re.search(r"\.[cm]?[jt]sx?$", path):
        marker = r"import\.meta\.vitest"
        extractors = [_list_vitest_tests]
    else:
        return False
    base = _decode_text(read_base(path))
    if not re.search(marker, base):
        return False
    for list_tests in extractors:
        base_tests = Counter(list_tests(base))
        if base_tests and base_tests - Counter(list_tests(_decode_text(read_head(path)))):
            return True
    return False


# The hybrid tree.


def is_test_path(path: str) -> bool:
    """Return whether the repository-relative `path` is a test module, fixture or snapshot."""
    return _TEST_PATH.search(path) is not None


@dataclass(frozen=True)
class BaseTestPlan:
    """How to turn an agent's tree into one with its code and the base commit's tests."""

    restored_paths: list[str]  # take the base's version, or delete if the base lacks it
    spliced_files: dict[str, bytes]  # manifests with the base's test configuration
    needs_run: bool  # False if tests were only added
    edited_inline_tests: list[str]  # source files, whose tests cannot be restored


def _is_test_configuration(
    path: str, tracer: _CommandTracer, read_base: FileReader, read_head: FileReader
) -> bool:
    if path in tracer.paths or _TEST_CONFIGURATION.search(path):
        return True
    if re.search(r"(^|/)vite\.config\.\w+$", path):
        return any(re.search(rb"\btest\b", read(path) or b"") for read in (read_base, read_head))
    if path.endswith("_test.go") and read_base(path) is None:
        return re.search(rb"\bfunc\s+(TestMain|init)\s*\(", read_head(path) or b"") is not None
    for directory in tracer.directories:
        prefix = f"{directory}/" if directory else ""
        if path.startswith(prefix) and (match := _RUNNER_MODULE.match(path, len(prefix))):
            # If the base has the module, it is the project's own code.
            return (
                read_base(path if match[2] == ".py" else f"{path[: match.end()]}__init__.py")
                is None
            )
    return False


def plan_base_tests(
    changed_paths: Sequence[str],
    read_base: FileReader,
    read_head: FileReader,
    commands: Sequence[Sequence[str]],
    project_prefix: str,
) -> BaseTestPlan:
    """Classify `changed_paths`, which differ between the base commit and the agent's tree.

    `read_base` and `read_head` return a file's content, or None if it is absent; each is called
    at most once for a path. `commands` are the base's test commands, which run in
    `project_prefix`. All paths are relative to the repository.
    """
    read_base = cache(read_base)
    read_head = cache(read_head)
    tracer = _trace_commands(commands, _join_path("", project_prefix), changed_paths, read_base)
    restored_paths = []
    spliced_files = {}
    edited_inline_tests = []
    needs_run = False
    has_added_tests = False
    has_code_changes = False
    for path in sorted(set(changed_paths)):
        name = posixpath.basename(path)
        # A Rust module is declared by its parent, so it cannot be restored or deleted alone.
        is_rust_module = re.search(r"(^|/)src/.*\.rs$", path)
        is_test = is_test_path(path.removeprefix(project_prefix)) and not is_rust_module
        if name in _MANIFEST_NAMES and not is_test:
            base = read_base(path)
            head = read_head(path)
            if base is None and name in ("package.json", "Cargo.toml", "pnpm-workspace.yaml"):
                continue  # a new package has no tests in the base
            spliced = _splice_manifest(
                name, _decode_text(base), _decode_text(head), tracer.script_names
            )
            if spliced is not None and head is None:
                restored_paths.append(path)
            elif spliced is not None:
                spliced_files[path] = encode_text(spliced)
            needs_run |= spliced is not None
        elif _is_test_configuration(path, tracer, read_base, read_head):
            restored_paths.append(path)
            needs_run = True
        elif is_test:
            restored_paths.append(path)
            needs_run = needs_run or read_base(path) is not None
            has_added_tests = True
        else:
            has_code_changes = True
            if _has_edited_inline_test(path, read_base, read_head):
                edited_inline_tests.append(path)
    # An added test file can hide a defect from the others, by a leaked mock or a shadowed module.
    needs_run |= has_added_tests and has_code_changes
    return BaseTestPlan(restored_paths, spliced_files, needs_run, edited_inline_tests)
