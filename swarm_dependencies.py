"""Python environments, build caches and install commands of a sandbox.

`swarm_sandbox_files` calls `plan_python` before it writes any file, and the other functions
afterwards. Nothing here writes outside the sandbox's slot.
"""

import json
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
lazy import ast
lazy import base64
lazy import configparser
lazy import glob
lazy import hashlib
lazy import shlex
lazy import subprocess
lazy import tomllib
lazy from urllib.parse import unquote

MAX_SHEBANG_BYTES = 127
SCRIPT_HEADER_BYTES = 1024
PROBE_TIMEOUT_S = 30
MAX_TIMESTAMP_SKEW_NS = 20_000_000

_PYTHON_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "Pipfile")
_PYTHON_PROGRAM = re.compile(r"(python|pypy)[\d.]*t?|pytest|py\.test")
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".pyx", ".pxd", ".rs", "Cargo.toml")
_TEST_GROUPS = frozenset({"test", "tests", "testing"})
_DEVELOPMENT_GROUPS = _TEST_GROUPS | {"dev", "develop", "development"}
_NODE_LOCKS = {
    "pnpm-lock.yaml": "pnpm",
    "yarn.lock": "yarn",
    "bun.lock": "bun",
    "npm-shrinkwrap.json": "npm",
    "package-lock.json": "npm",
}
_NODE_DECLARATIONS = (
    *("dependencies", "devDependencies", "optionalDependencies", "peerDependencies"),
    *("overrides", "resolutions", "workspaces", "pnpm"),
)
_TOOLCHAIN_PROGRAMS = ("python3", "python", "node", "go", "cargo", "rustc", "cc", "make", "java")
_TOOLCHAIN_VARIABLES = re.compile(
    r"(PYTHON|PYTEST_|PYENV_VERSION|NODE_|CARGO_|RUST|CGO_|UV_|PIP_|CONDA_PREFIX).*|GO[A-Z0-9]+"
    r"|CC|CXX|(C|CXX|CPP|LD)FLAGS|LD_LIBRARY_PATH|JAVA_HOME|VIRTUAL_ENV|CI|TZ|LANG|LC_ALL"
)
# The probed interpreter can be much older than this one.
_PROBE_SCRIPT = """
import sys
sys.path[:] = [path for path in sys.path if path]
import json, os, site, sysconfig
sites = site.getsitepackages()
scripts = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
if site.ENABLE_USER_SITE:
    sites.insert(0, site.getusersitepackages())
    scripts.insert(0, os.path.join(site.getuserbase(), "bin"))
version = "%d.%d" % sys.version_info[:2]
name = "pypy" if sys.implementation.name == "pypy" else "python"
suffix = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
print(json.dumps([os.path.realpath(sys.executable), "%d.%d.%d" % sys.version_info[:3],
                  "lib/" + name + version + suffix + "/site-packages", sites, scripts]))
"""


class Project:
    """The user's checkout and one sandbox of it. `prefix`, `tracked` and `linked` are relative."""

    def __init__(
        self,
        *,
        checkout: str,
        sandbox: str,
        private_directory: str,
        prefix: str,
        tracked: Sequence[str],
        linked: Sequence[str],
        commands: Sequence[Sequence[str]],
        env: Mapping[str, str],
    ) -> None:
        self.checkout = checkout
        self.sandbox = sandbox
        self.private_directory = private_directory
        self.prefix = prefix
        self.tracked = tracked
        self.linked = linked
        self.commands = commands
        self.env = env
        self.checkout_directory = f"{checkout}/{prefix}".rstrip("/")
        self.sandbox_directory = f"{sandbox}/{prefix}".rstrip("/")
        self.home = env.get("HOME") or os.path.expanduser("~")
        self._paths_by_name: dict[str, list[str]] = {}
        for path in tracked:
            self._paths_by_name.setdefault(path.rpartition("/")[2], []).append(path)

    def list_tracked(self, *names: str) -> list[str]:
        """Return the tracked paths whose last component is one of `names`."""
        return [path for name in names for path in self._paths_by_name.get(name, ())]

    def map_to_sandbox(self, path: str) -> str:
        """Return the sandbox's counterpart of `path`, which is in the checkout."""
        return self.sandbox + path.removeprefix(self.checkout)

    def map_to_checkout(self, path: str) -> str:
        """Return the checkout's counterpart of `path`, which is in the sandbox."""
        return self.checkout + path.removeprefix(self.sandbox)

    def is_modified(self, path: str) -> bool:
        """Return whether the sandbox's file `path` exists and differs from the checkout's."""
        return os.path.exists(path) and _read_bytes(path) != _read_bytes(self.map_to_checkout(path))

    def find_program(self, name: str) -> str | None:
        """Return the path of the executable `name` on the inherited PATH, or None."""
        for directory in self.env.get("PATH", os.defpath).split(":"):
            path = f"{directory}/{name}"
            if directory.startswith("/") and os.path.isfile(path) and os.access(path, os.X_OK):
                return path
        return None


def _is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(f"{directory}/")


def _list_upwards(directory: str, top: str = "") -> Iterator[str]:
    """Yield `directory` and its ancestors, up to and including `top`."""
    while directory and _is_within(directory, top):
        yield directory
        directory = directory.rpartition("/")[0]


def _list_names(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def _read_bytes(path: str, size_bytes: int = -1) -> bytes:
    """Return the content of `path`, or b"" unless it is a readable regular file."""
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                return file.read(size_bytes)
    return b""


def _read_text(path: str) -> str:
    return os.fsdecode(_read_bytes(path))


def _read_json(path: str) -> dict[str, Any]:
    try:
        return _get_table(json.loads(_read_bytes(path)))
    except ValueError:
        return {}


def _read_toml(path: str) -> dict[str, Any]:
    text = _read_text(path)
    try:
        return tomllib.loads(text) if text else {}
    except ValueError:
        return {}


def _get_table(value: object, *keys: str) -> dict[str, Any]:
    """Return the table at `keys` in `value`, or an empty one if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _get_strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _get_mtime_ns(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


# Python environments


class GeneratedFile(NamedTuple):
    """A file or symlink of an environment that is not a plain copy."""

    content: bytes = b""
    symlink_target: str | None = None
    needs_redirect: bool = False


class _Interpreter(NamedTuple):
    executable: str
    version: str
    relative_site_directory: str
    site_directories: list[str]
    script_directories: list[str]


class _LocalInstall(NamedTuple):
    """A distribution that was installed from the checkout."""

    metadata_directory: str
    source_directory: str
    is_editable: bool


class Environment(NamedTuple):
    """A virtual environment of the sandbox."""

    directory: str
    site_directory: str
    user_site_directories: list[str]  # where its packages come from
    manifest_directory: str  # in the sandbox
    is_overlay: bool

    def read_versions(self) -> dict[str, str]:
        """Return the version of each installed distribution, by normalized name."""
        versions = {}
        for directory in reversed(self.user_site_directories):
            for entry in _list_names(directory):
                stem, _, suffix = entry.rpartition(".")
                if suffix in ("dist-info", "egg-info", "egg-link"):
                    name, _, version = (
                        stem.partition("-") if suffix != "egg-link" else (stem, "", "")
                    )
                    versions[_normalize_name(name)] = version.partition("-")[0]
        return versions


class PythonPlan:
    """The Python environments of a sandbox, and the files that make them up."""

    def __init__(self) -> None:
        self.environments: list[Environment] = []  # the first one is activated
        self.clones: dict[str, str] = {}  # destinations of the venvs outside the checkout
        self.path_map: dict[str, str] = {}
        self.executable_map: dict[str, str] = {}  # programs that an overlay replaces
        self.generated: dict[str, GeneratedFile] = {}
        self.omitted: list[str] = []  # destinations that are not copied
        self.import_directories: list[str] = []
        self.foreign_code_reason: str | None = None


def is_import_hook(name: str) -> bool:
    """Return whether the file `name` in site-packages can point at a source directory."""
    return name.endswith((".pth", ".egg-link", ".start")) or (
        "editable" in name and name.endswith(".py")
    )


def format_shebang(interpreter: str, options: bytes = b"") -> bytes:
    """Return the header of a script that `interpreter` runs with `options` (such as b" -E")."""
    line = b"#!" + os.fsencode(interpreter) + options
    if len(line) <= MAX_SHEBANG_BYTES and " " not in interpreter:
        return line + b"\n"
    # The shell runs the second line, and Python reads the last two as a string literal.
    quoted = os.fsencode(shlex.quote(interpreter))
    return b"#!/bin/sh\n'''exec' " + quoted + options + b' "$0" "$@"\n' + b"' '''\n"


def _is_venv(directory: str) -> bool:
    return os.path.isfile(f"{directory}/pyvenv.cfg")


def _list_site_directories(venv: str) -> list[str]:
    paths = [f"{venv}/lib/{name}/site-packages" for name in _list_names(f"{venv}/lib")]
    return [path for path in paths if os.path.isdir(path)]


def _list_hook_paths(site_directory: str) -> Iterator[str]:
    """Yield the absolute paths that the import hooks in `site_directory` mention."""
    for name in filter(is_import_hook, _list_names(site_directory)):
        text = _read_text(f"{site_directory}/{name}")
        yield from (line.rstrip() for line in text.splitlines() if line.startswith("/"))
        yield from re.findall(r"""['"](/[^'"\n]+)['"]""", text)


def _list_local_installs(project: Project, site_directory: str) -> Iterator[_LocalInstall]:
    pyproject = _read_toml(f"{project.sandbox_directory}/pyproject.toml")
    project_name = _normalize_name(str(_get_table(pyproject, "project").get("name", "")))
    for name in _list_names(site_directory):
        if not name.endswith(".dist-info"):
            continue
        directory = f"{site_directory}/{name}"
        origin = _read_json(f"{directory}/direct_url.json")
        url = str(origin.get("url", ""))
        is_editable = bool(_get_table(origin, "dir_info").get("editable"))
        if url.startswith("file://") and "dir_info" in origin:
            source = os.path.realpath(
                unquote(url.removeprefix("file://"), errors="surrogateescape")
            )
            if _is_within(source, project.checkout):
                yield _LocalInstall(directory, source, is_editable)
                continue
        if _normalize_name(name.partition("-")[0]) == project_name:
            yield _LocalInstall(directory, project.checkout_directory, is_editable=False)


def _has_checkout_install(project: Project, venv: str) -> bool:
    return any(
        any(_is_within(os.path.realpath(p), project.checkout) for p in _list_hook_paths(directory))
        or any(_list_local_installs(project, directory))
        for directory in _list_site_directories(venv)
    )


def _list_managed_venvs(project: Project) -> Iterator[str]:
    """Yield the venvs that Poetry and Pipenv keep for the project, the newest first."""
    env = project.env
    directory = project.checkout_directory
    searches = []
    if os.path.exists(f"{directory}/poetry.lock") or b"[tool.poetry" in _read_bytes(
        f"{directory}/pyproject.toml"
    ):
        cache = env.get("XDG_CACHE_HOME") or f"{project.home}/.cache"
        configuration = env.get("XDG_CONFIG_HOME") or f"{project.home}/.config"
        settings = _read_toml(f"{configuration}/pypoetry/config.toml")
        caches = [env.get("POETRY_CACHE_DIR"), settings.get("cache-dir"), f"{cache}/pypoetry"]
        caches.append(f"{project.home}/Library/Caches/pypoetry")
        parents = [
            env.get("POETRY_VIRTUALENVS_PATH"),
            _get_table(settings, "virtualenvs").get("path"),
        ]
        parents += [f"{path}/virtualenvs" for path in caches if path]
        searches.append((parents, directory))
    if os.path.exists(f"{directory}/Pipfile"):
        data = env.get("XDG_DATA_HOME") or f"{project.home}/.local/share"
        searches.append(([env.get("WORKON_HOME"), f"{data}/virtualenvs"], f"{directory}/Pipfile"))
    for parents, hashed_path in searches:
        digest = base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(hashed_path)).digest())
        marker = f"-{digest[:8].decode()}"
        paths = [f"{p}/{name}" for p in parents if p for name in _list_names(p) if marker in name]
        yield from sorted(paths, key=_get_mtime_ns, reverse=True)


def _list_named_programs(project: Project) -> list[str]:
    """Return the arguments of the commands that are paths in a `bin` directory, made absolute."""
    return [
        os.path.normpath(os.path.join(project.checkout_directory, argument))
        for argv in project.commands
        for argument in argv
        if os.path.dirname(argument).endswith("/bin") and "\0" not in argument
    ]


def _is_python_program(path: str) -> bool:
    return _PYTHON_PROGRAM.fullmatch(os.path.basename(path)) is not None


def _get_prefix(program: str) -> str:
    return os.path.dirname(os.path.dirname(program))


def _find_active_venv(project: Project, copied_venvs: Sequence[str]) -> str | None:
    """Return the venv that the project's commands are meant to use, or None."""
    env = project.env
    named = [path for path in _list_named_programs(project) if _is_python_program(path)]
    activated = [env["VIRTUAL_ENV"]] if env.get("VIRTUAL_ENV") else []
    python = project.find_program("python3") or project.find_program("python")
    on_path = [_get_prefix(python)] if python else []

    def list_candidates() -> Iterator[str]:
        yield from map(_get_prefix, named)
        for venv in filter(_is_venv, dict.fromkeys(activated + on_path)):
            is_local = _is_within(os.path.realpath(venv), project.checkout)
            if is_local or _has_checkout_install(project, venv):
                yield venv
        if env.get("UV_PROJECT_ENVIRONMENT"):
            yield os.path.join(project.checkout_directory, env["UV_PROJECT_ENVIRONMENT"])
        for directory in _list_upwards(project.checkout_directory, project.checkout):
            yield from (f"{directory}/.venv", f"{directory}/venv")
        yield from _list_managed_venvs(project)
        yield from activated
        local_venvs = [
            venv for venv in copied_venvs if _is_within(venv, project.checkout_directory)
        ]
        yield from sorted(local_venvs, key=lambda venv: (venv.count("/"), venv))

    return next(filter(_is_venv, list_candidates()), None)


def _probe_interpreter(project: Project, program: str) -> _Interpreter | None:
    """Return the directories of the interpreter `program`, or None if it does not run."""
    env = {
        name: value
        for name, value in project.env.items()
        if name not in ("PYTHONPATH", "PYTHONINSPECT")
    }
    # A version manager's shim selects the interpreter from these files and variables.
    version_files = [
        f"{directory}/{name}"
        for directory in (*_list_upwards(project.checkout_directory), project.home)
        for name in (".python-version", ".tool-versions", "mise.toml", ".config/mise/config.toml")
    ]
    version_files.append(f"{_get_prefix(program)}/version")
    key = ascii(
        [
            program,
            os.path.realpath(program),
            project.home,
            [_get_mtime_ns(path) for path in (program, *version_files)],
            sorted(item for item in env.items() if re.match("PYTHON|PYENV|ASDF|PATH$", item[0])),
        ]
    )
    cache_path = f"{project.private_directory}/interpreter.json"
    fields = _read_json(cache_path).get(key)
    if fields is None or not os.path.exists(fields[0]):
        try:
            output = subprocess.check_output(
                [program, "-B", "-c", _PROBE_SCRIPT],
                cwd=project.checkout_directory
                if os.path.isdir(project.checkout_directory)
                else "/",
                env=env,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=PROBE_TIMEOUT_S,
            )
            fields = json.loads(output.splitlines()[-1])
        except OSError, subprocess.SubprocessError, ValueError, IndexError:
            return None
        with open(cache_path, "w") as file:
            json.dump({key: fields}, file)
    return _Interpreter(*fields)


def _list_scripts(interpreter: _Interpreter) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the body of each script that `interpreter` runs."""
    header = re.compile(
        rb"""#!(/\S+)( -\w+)?\n|#!/bin/sh\n'''exec' ['"]?(/.+?)['"]? "\$0" "\$@"\n' '''\n"""
    )
    for directory in dict.fromkeys(interpreter.script_directories):
        for name in _list_names(directory):
            path = f"{directory}/{name}"
            match = header.match(_read_bytes(path, SCRIPT_HEADER_BYTES))
            if match is None:
                continue
            program = os.fsdecode(match[1] or match[3])
            if (
                os.path.dirname(program) in interpreter.script_directories
                and _is_python_program(program)
                and os.path.realpath(program) == interpreter.executable
            ):
                yield path, _read_bytes(path)[match.end() :]


def _plan_overlay(project: Project, plan: PythonPlan, program: str, directory: str) -> None:
    """Plan a venv in `directory` that sees the packages and scripts of the interpreter `program`."""
    interpreter = _probe_interpreter(project, program)
    if interpreter is None:
        return
    files = plan.generated
    site_directory = f"{directory}/{interpreter.relative_site_directory}"
    user_sites = [path for path in interpreter.site_directories if os.path.isdir(path)]
    files[f"{directory}/pyvenv.cfg"] = GeneratedFile(
        os.fsencode(
            f"home = {os.path.dirname(interpreter.executable)}\n"
            f"include-system-site-packages = false\nversion = {interpreter.version}\n"
        )
    )
    for name in ("python", "python3", f"python{interpreter.version.rpartition('.')[0]}"):
        files[f"{directory}/bin/{name}"] = GeneratedFile(symlink_target=interpreter.executable)
    shebang = format_shebang(f"{directory}/bin/python")
    for path, body in _list_scripts(interpreter):
        files.setdefault(f"{directory}/bin/{os.path.basename(path)}", GeneratedFile(shebang + body))
    # Python does not process the hooks of a directory that a .pth file adds. Their copies run
    # instead, with the checkout's paths redirected.
    files[f"{site_directory}/01-base-interpreter.pth"] = _format_path_file(user_sites)
    for user_site in user_sites:
        for name in filter(is_import_hook, _list_names(user_site)):
            content = _read_bytes(f"{user_site}/{name}")
            if name.endswith(".pth"):
                lines = [
                    line if re.match(r"import\s|#|\s*$", line) else os.path.join(user_site, line)
                    for line in os.fsdecode(content).splitlines()
                ]
                content = _format_path_file(lines).content
            files.setdefault(
                f"{site_directory}/{name}", GeneratedFile(content, needs_redirect=True)
            )
    for path in _list_named_programs(project):
        replacement = f"{directory}/bin/{os.path.basename(path)}"
        is_provided = path == program or os.path.dirname(path) in interpreter.script_directories
        if is_provided and replacement in files:
            plan.executable_map[path] = replacement
    plan.environments.insert(
        0, Environment(directory, site_directory, user_sites, project.sandbox_directory, True)
    )


def _format_path_file(lines: Iterable[str]) -> GeneratedFile:
    return GeneratedFile(os.fsencode("".join(f"{line}\n" for line in lines)))


def _plan_venv(project: Project, plan: PythonPlan, venv: str, clone_directory: str) -> None:
    """Add `venv` to `plan`. If it is outside the checkout, clone it into `clone_directory`."""
    source = os.path.realpath(venv)
    if _is_within(source, project.checkout):
        destination = project.map_to_sandbox(source)
    else:
        digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:8]
        destination = f"{clone_directory}/{digest}"
        plan.clones[source] = destination
        plan.path_map[source] = destination
    # Scripts contain the path that the venv was created with, which may differ from its real path.
    activate_script = _read_text(f"{source}/bin/activate")
    recorded = re.findall(r"""(?m)^\s*(?:export )?VIRTUAL_ENV=['"]?(/[^'"\n]+)""", activate_script)
    for alias in (os.path.normpath(venv), *recorded):
        if not _is_within(alias, project.checkout):
            plan.path_map[alias] = destination
    user_sites = _list_site_directories(source)
    if not user_sites or any(known.directory == destination for known in plan.environments):
        return
    manifest_directory = project.sandbox_directory
    parent = os.path.dirname(venv)
    if _is_within(parent, project.checkout) and any(
        os.path.exists(f"{parent}/{name}") for name in _PYTHON_MANIFESTS
    ):
        manifest_directory = project.map_to_sandbox(parent)
    site_directory = destination + user_sites[-1].removeprefix(source)
    plan.environments.append(
        Environment(destination, site_directory, user_sites[-1:], manifest_directory, False)
    )
    plan.omitted += [
        f"{site_directory}/__pycache__/{name}"
        for name in _list_names(f"{user_sites[-1]}/__pycache__")
        if "editable" in name
    ]


def _find_import_directory(project: Project, source_directory: str, module: str) -> str | None:
    """Return the sandbox directory under `source_directory` that provides `module`, or None."""
    top = project.map_to_sandbox(source_directory)
    for directory in (f"{top}/src", top):
        if os.path.isfile(f"{directory}/{module}") or os.path.isfile(
            f"{directory}/{module}/__init__.py"
        ):
            return directory
    directories = set()
    for path in project.tracked:
        if module in path and path.endswith(".py"):
            directory, separator, _ = f"{project.sandbox}/{path}/"[len(top) :].partition(
                f"/{module}/"
            )
            if separator and _is_within(f"{project.sandbox}/{path}", top):
                directories.add(top + directory)
    importable = [path for path in directories if not os.path.exists(f"{path}/__init__.py")]
    return min(importable, key=lambda path: (path.count("/"), path), default=None)


def _replace_installed_copy(
    project: Project, plan: PythonPlan, environment: Environment, install: _LocalInstall
) -> list[str]:
    """Omit the modules of a non-editable `install`; return the directories that replace them."""
    record = _read_text(f"{install.metadata_directory}/RECORD")
    paths = [line.rsplit(",", 2)[0] for line in record.splitlines()]
    code_paths = [path for path in paths if path.endswith((".py", ".so")) and path[0] not in "./"]
    directories = []
    for module in sorted({path.split("/")[0] for path in code_paths}):
        if is_import_hook(module):
            continue
        files = [path for path in paths if _is_within(path, module)]
        directory = _find_import_directory(project, install.source_directory, module)
        if directory is None or any(
            path.endswith(".so") and not os.path.exists(f"{directory}/{path}") for path in files
        ):
            plan.foreign_code_reason = (
                f"{module} is imported from a non-editable install in "
                f"{os.path.dirname(install.metadata_directory)}, which this tree cannot replace; "
                "install the project with `pip install -e`"
            )
            continue
        directories.append(directory)
        # Other distributions can have files in a namespace package.
        is_namespace = not module.endswith(".py") and f"{module}/__init__.py" not in files
        plan.omitted += [
            f"{environment.site_directory}/{p}" for p in (files if is_namespace else [module])
        ]
    return directories


def _plan_imports(project: Project, plan: PythonPlan, environment: Environment) -> None:
    """Make `environment` import the sandbox's code wherever the user's imports the checkout's."""
    directories: list[str] = []
    for user_site in environment.user_site_directories:
        for path in _list_hook_paths(user_site):
            real_path = os.path.realpath(path)
            if not _is_within(real_path, project.checkout):
                continue
            alias = path.removesuffix(real_path.removeprefix(project.checkout))
            if not _is_within(path, project.checkout):
                if os.path.realpath(alias) == project.checkout:
                    plan.path_map[alias] = project.sandbox
                else:
                    plan.path_map[path] = project.map_to_sandbox(real_path)
            if os.path.basename(path).startswith("__editable__."):
                # The link tree of a strict editable install lacks modules that were added later.
                source = _get_prefix(real_path)
                found = (
                    _find_import_directory(project, source, name) for name in _list_names(path)
                )
                directories += filter(None, found)
        for install in _list_local_installs(project, user_site):
            if not install.is_editable:
                directories += _replace_installed_copy(project, plan, environment, install)
    if directories:
        plan.generated[f"{environment.site_directory}/00-sandbox.pth"] = _format_path_file(
            directories
        )
    if environment is plan.environments[0]:
        plan.import_directories = directories


def _plan_pip_scripts(project: Project, plan: PythonPlan, environment: Environment) -> None:
    """Give `environment` a `pip`, so that the next one on PATH cannot install elsewhere."""
    python = shlex.quote(f"{environment.directory}/bin/python")
    outer_pip = project.find_program("pip3") or project.find_program("pip")
    if "pip" in environment.read_versions():
        command = f"{python} -m pip"
    elif outer_pip is not None:
        command = f"{shlex.quote(outer_pip)} --python {python}"
    else:
        return
    script = GeneratedFile(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
    version = environment.site_directory.split("/")[-2].removeprefix("python")
    for name in ("pip", "pip3", f"pip{version}"):
        if environment.is_overlay or not os.path.exists(
            f"{environment.user_site_directories[0]}/../../../bin/{name}"
        ):
            plan.generated.setdefault(f"{environment.directory}/bin/{name}", script)


def plan_python(project: Project, copied_venvs: Sequence[str], directory: str) -> PythonPlan:
    """Plan the Python environments of the sandbox. The plan is empty if there is no Python.

    `copied_venvs` are the venvs, and symlinks to venvs, that are copied from the checkout. Clones
    of other venvs and the overlay are located in `directory`.
    """
    plan = PythonPlan()
    has_python = (
        copied_venvs
        or project.list_tracked("pyproject.toml", "requirements.txt", "Pipfile")
        or any(path.endswith(".py") for path in project.tracked)
        or any(_is_python_program(argv[0]) for argv in project.commands if argv)
    )
    if not has_python:
        return plan
    named = _list_named_programs(project)
    active = _find_active_venv(project, copied_venvs)
    others = [
        *map(_get_prefix, named),
        project.env.get("UV_PROJECT_ENVIRONMENT", ""),
        *copied_venvs,
    ]
    copied = set(map(os.path.realpath, copied_venvs))

    def is_available(venv: str) -> bool:
        source = os.path.realpath(venv)
        is_linked = any(venv == f"{project.checkout}/{path}" for path in project.linked)
        return not is_linked and (source in copied or not _is_within(source, project.checkout))

    for venv in dict.fromkeys([active or "", *others]):
        if venv.startswith("/") and _is_venv(venv) and is_available(venv):
            _plan_venv(project, plan, venv, directory)
    if active is None or not is_available(active):
        interpreters = [f"{active}/bin/python"] if active else []
        interpreters += [path for path in named if os.path.basename(path).startswith("python")]
        interpreters += filter(None, map(project.find_program, ("python3", "python")))
        if interpreters:
            _plan_overlay(project, plan, interpreters[0], f"{directory}/overlay")
    for environment in plan.environments:
        _plan_imports(project, plan, environment)
    if plan.environments:
        _plan_pip_scripts(project, plan, plan.environments[0])
    return plan


def _build_python_env(project: Project, plan: PythonPlan, env: Mapping[str, str]) -> dict[str, str]:
    active = plan.environments[0]
    path_file_lines = [
        line
        for directory in active.user_site_directories
        for name in _list_names(directory)
        if name.endswith(".pth")
        for line in _read_text(f"{directory}/{name}").splitlines()
        if _is_within(line, project.checkout) and "/__editable__." not in line
    ]
    inherited = [entry for entry in env.get("PYTHONPATH", "").split(":") if entry]
    candidates = [
        *(entry for entry in inherited if _is_within(entry, project.sandbox)),
        *plan.import_directories,
        *map(project.map_to_sandbox, path_file_lines),
        f"{project.sandbox_directory}/src",
        project.sandbox_directory,
    ]
    # The modules of a package must not shadow those of the standard library.
    directories = [
        path
        for path in candidates
        if os.path.isdir(path) and not os.path.exists(f"{path}/__init__.py")
    ]
    overrides = {
        "VIRTUAL_ENV": active.directory,
        "PATH": ":".join(
            dict.fromkeys([f"{active.directory}/bin", *env.get("PATH", os.defpath).split(":")])
        ),
        "PYTHONPATH": ":".join(dict.fromkeys(directories + inherited)),
    }
    if env.get("UV_LINK_MODE") != "clone":
        overrides["UV_LINK_MODE"] = "copy"  # a hard link would share the file with the user's venv
    if os.path.isabs(env.get("UV_PROJECT_ENVIRONMENT", "")) or (
        os.path.exists(f"{active.manifest_directory}/uv.lock")
        and not os.path.exists(f"{active.manifest_directory}/.venv")
    ):
        overrides["UV_PROJECT_ENVIRONMENT"] = active.directory
    for name in ("PIP_USER", "UV_SYSTEM_PYTHON"):
        if name in env:
            overrides[name] = "0"
    return overrides


# Python install commands


class _Requirements(NamedTuple):
    """What the manifests of one directory declare."""

    name: str
    groups: dict[tuple[str, str], list[str]]  # by kind (base, extra, group or file) and name
    entry_points: object
    settings: object


def _read_requirements_file(path: str, ancestors: Collection[str] = ()) -> list[str]:
    lines = []
    for raw_line in _read_text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw_line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line):
            included_path = os.path.normpath(os.path.join(os.path.dirname(path), included[1]))
            if included_path not in ancestors:
                lines += _read_requirements_file(included_path, [*ancestors, path])
        elif line:
            lines.append(line)
    return lines


def _read_setuptools_options(directory: str) -> dict[str, Any]:
    """Return the literal arguments of `setup()` and their equivalents in setup.cfg."""
    options: dict[str, Any] = {}
    if text := _read_text(f"{directory}/setup.cfg"):
        parser = configparser.ConfigParser(interpolation=None)
        with suppress(configparser.Error):
            parser.read_string(text)
            options["name"] = parser.get("metadata", "name", fallback="")
            requirements = parser.get("options", "install_requires", fallback="")
            options["install_requires"] = requirements.strip().splitlines()
            for key in ("extras_require", "entry_points"):
                if parser.has_section(f"options.{key}"):
                    section = parser[f"options.{key}"]
                    options[key] = {name: section[name].strip().splitlines() for name in section}
    if source := _read_bytes(f"{directory}/setup.py"):
        with suppress(SyntaxError, ValueError):
            nodes = list(ast.walk(ast.parse(source)))
            constants = {
                ast.unparse(node.targets[0]): node.value
                for node in nodes
                if isinstance(node, ast.Assign)
            }
            for node in nodes:
                if isinstance(node, ast.keyword) and node.arg:
                    with suppress(ValueError, TypeError):
                        value = constants.get(ast.unparse(node.value), node.value)
                        options.setdefault(node.arg, None)
                        options[node.arg] = options[node.arg] or ast.literal_eval(value)
    return options


def _read_requirements(directory: str) -> _Requirements:
    pyproject = _read_toml(f"{directory}/pyproject.toml")
    metadata = _get_table(pyproject, "project")
    options = _read_setuptools_options(directory)
    poetry = _get_table(pyproject, "tool", "poetry")
    uv = _get_table(pyproject, "tool", "uv")
    groups = {
        ("base", ""): _get_strings(metadata.get("dependencies") or options.get("install_requires"))
    }
    groups["base", ""] += [
        name
        for name, constraint in _get_table(poetry, "dependencies").items()
        if name != "python" and isinstance(constraint, str)
    ]
    extras = _get_table(options, "extras_require") | _get_table(metadata, "optional-dependencies")
    for kind, table in (("extra", extras), ("group", _get_table(pyproject, "dependency-groups"))):
        groups |= {(kind, name): _get_strings(value) for name, value in table.items()}
    if "dev-dependencies" in uv:
        groups.setdefault(("group", "dev"), []).extend(_get_strings(uv["dev-dependencies"]))
    files = [name for name in _list_names(directory) if "requirements" in name]
    files += [f"requirements/{name}" for name in _list_names(f"{directory}/requirements")]
    for name in files:
        if name.endswith(".txt"):
            groups["file", name] = _read_requirements_file(f"{directory}/{name}")
    return _Requirements(
        name=_normalize_name(str(metadata.get("name") or options.get("name") or "")),
        groups=groups,
        entry_points=[
            *map(metadata.get, ("scripts", "gui-scripts", "entry-points")),
            options.get("entry_points"),
            poetry.get("scripts"),
        ],
        settings=[
            *map(poetry.get, ("dependencies", "dev-dependencies", "group")),
            *map(uv.get, ("sources", "override-dependencies", "constraint-dependencies")),
        ],
    )


def _parse_release(version: str) -> tuple[int, ...]:
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", match[0]).split("."))) if match else ()


def _check_requirement(requirement: str, versions: Mapping[str, str]) -> bool | None:
    """Return whether `versions` satisfies `requirement`, or None if that needs a resolver."""
    match = re.fullmatch(r"(\w[\w.-]*)\s*(?:\[.*?\])?\s*([(<>=!~@][^;]*)?", requirement)
    if match is None:
        return None
    version = versions.get(_normalize_name(match[1]))
    if version is None:
        return False
    installed = _parse_release(version)
    for operator, bound in re.findall(r"(==|>=|~=|<(?!=))\s*([\d.]+)(?![\w.*])", match[2] or ""):
        release = _parse_release(bound)
        is_satisfied = {"==": installed == release, "<": installed < release}.get(
            operator, installed >= release
        )
        if installed and not is_satisfied:
            return False
    return True


def _select_groups(
    project: Project,
    environment: Environment,
    directory: str,
    tree: _Requirements,
    user: _Requirements,
) -> tuple[list[tuple[str, str]], bool]:
    """Return the groups of `tree` that the user works with, and whether they need an install."""
    versions = environment.read_versions() | {tree.name: ""}
    installed_at_ns = max(map(_get_mtime_ns, environment.user_site_directories), default=0)
    selected = []
    needs_install = tree.settings != user.settings
    for (kind, name), requirements in tree.groups.items():
        previous = user.groups.get((kind, name))
        checks = [_check_requirement(line, versions) for line in previous or ()]
        words = set(re.split(r"[-_./]", name))
        is_required = kind == "base" or name == "requirements.txt"
        is_development = not words.isdisjoint(_DEVELOPMENT_GROUPS)
        is_installed = True in checks and False not in checks
        manifest = project.map_to_checkout(
            f"{directory}/{name if kind == 'file' else 'pyproject.toml'}"
        )
        # A partly installed group is the user's choice, unless it changed after the last install.
        is_outdated = not environment.is_overlay and _get_mtime_ns(manifest) > installed_at_ns
        lacks_runner = "pytest" not in versions and any(
            re.match(r"pytest(?![\w-])", line) for line in requirements
        )
        is_needed = is_required or (
            is_development and (lacks_runner or not previous or (is_outdated and True in checks))
        )
        added = [line for line in requirements if line not in (previous or ())]
        if is_needed or is_installed:
            selected.append((kind, name))
            needs_install |= any(
                _check_requirement(line, versions) is False for line in requirements
            )
            needs_install |= bool(added)
    return selected, needs_install


def _is_lock_outdated(project: Project, environment: Environment, path: str) -> bool:
    """Return whether the lock file `path` pins other versions than `environment` has."""
    if project.is_modified(path):
        return True
    locked: dict[str, list[str]] = {}
    pattern = r'(?m)^name = "(.+)"\nversion = "(.+)"\n(?!source = \{ (?:editable|virtual))'
    for name, version in re.findall(pattern, _read_text(path)):
        locked.setdefault(_normalize_name(name), []).append(version)
    installed_at_ns = max(map(_get_mtime_ns, environment.user_site_directories), default=0)
    if _get_mtime_ns(project.map_to_checkout(path)) <= installed_at_ns:
        return False
    versions = environment.read_versions()
    return any(versions.get(name, pins[0]) not in pins for name, pins in locked.items())


def _build_pip_command(project: Project, environment: Environment) -> list[str]:
    python = f"{environment.directory}/bin/python"
    options = ["install", "--no-input", "--disable-pip-version-check"]
    if "pip" in environment.read_versions():
        return [python, "-m", "pip", *options]
    if project.find_program("uv"):
        return ["uv", "pip", "install", "--python", python]
    return [project.find_program("pip3") or "pip", "--python", python, *options]


def _list_pip_arguments(
    directory: str,
    tree: _Requirements,
    selected: Iterable[tuple[str, str]],
    local_names: Collection[str],
) -> list[str]:
    """Return the `selected` groups as arguments, without the distributions in `local_names`."""
    arguments = []
    groups = list(selected)
    for kind, name in groups:  # grows with the extras that a group refers to
        if kind == "file":
            arguments += ["-r", f"{directory}/{name}"]
            continue
        for requirement in tree.groups.get((kind, name), ()):
            match = re.match(r"(\w[\w.-]*)\s*(?:\[(.*?)\])?", requirement)
            if match is None:
                continue
            if _normalize_name(match[1]) == tree.name:
                extras = [("extra", extra.strip()) for extra in (match[2] or "").split(",")]
                groups += [extra for extra in extras if extra not in groups]
            elif _normalize_name(match[1]) not in local_names:
                arguments.append(requirement)
    return arguments


def _list_environment_commands(
    project: Project, environment: Environment, extension_modules: Sequence[str]
) -> Iterator[list[str]]:
    installs = {
        project.map_to_sandbox(install.source_directory): install
        for directory in environment.user_site_directories
        for install in _list_local_installs(project, directory)
    }
    local_names = {
        _normalize_name(os.path.basename(install.metadata_directory).partition("-")[0])
        for install in installs.values()
    }
    pip = _build_pip_command(project, environment)
    for directory in dict.fromkeys([environment.manifest_directory, *installs]):
        tree = _read_requirements(directory)
        user = _read_requirements(project.map_to_checkout(directory))
        selected, needs_install = _select_groups(project, environment, directory, tree, user)
        is_redeclared = (tree.groups, tree.settings) != (user.groups, user.settings)
        options = [
            argument
            for kind, name in selected
            if kind in ("extra", "group")
            for argument in (f"--{kind}", name)
        ]
        uv_lock, poetry_lock, pipenv_lock = (
            f"{directory}/{name}" for name in ("uv.lock", "poetry.lock", "Pipfile.lock")
        )
        if os.path.exists(uv_lock) and project.find_program("uv"):
            if is_redeclared and not project.is_modified(uv_lock):
                if needs_install:
                    python = f"{environment.directory}/bin/python"
                    uv_pip = ["uv", "pip", "install", "--directory", directory, "--python", python]
                    yield [*uv_pip, "-r", "pyproject.toml", *options]
            elif needs_install or _is_lock_outdated(project, environment, uv_lock):
                variable = f"UV_PROJECT_ENVIRONMENT={environment.directory}"
                uv_sync = ["uv", "sync", "--frozen", "--inexact", "--project", directory]
                yield ["env", variable, *uv_sync, *options]
        elif os.path.exists(poetry_lock) and project.find_program("poetry"):
            is_empty = environment.is_overlay and b"[[package]]" in _read_bytes(poetry_lock)
            if needs_install or is_empty or _is_lock_outdated(project, environment, poetry_lock):
                extras = [f"--extras={name}" for kind, name in selected if kind == "extra"]
                yield ["poetry", "--directory", directory, "install", "--no-interaction", *extras]
        elif project.is_modified(pipenv_lock) and project.find_program("pipenv"):
            yield ["env", f"PIPENV_PIPFILE={directory}/Pipfile", "pipenv", "sync", "--dev"]
        elif needs_install:
            arguments = _list_pip_arguments(directory, tree, selected, local_names)
            if arguments:
                yield [*pip, *arguments]
        if directory in installs and (
            tree.entry_points != user.entry_points
            or _has_stale_extension(project, installs[directory], extension_modules)
        ):
            reinstall = "--reinstall" if pip[0] == "uv" else "--force-reinstall"
            yield [*pip, "--no-deps", reinstall, "--editable", directory]


def _has_stale_extension(
    project: Project, install: _LocalInstall, extension_modules: Sequence[str]
) -> bool:
    """Return whether `install` has compiled code, and the sandbox's native sources differ."""
    directory = project.map_to_sandbox(install.source_directory)
    is_compiled = b"Root-Is-Purelib: false" in _read_bytes(f"{install.metadata_directory}/WHEEL")
    if not is_compiled and not any(_is_within(path, directory) for path in extension_modules):
        return False
    sources = (f"{project.sandbox}/{p}" for p in project.tracked if p.endswith(_NATIVE_SOURCES))
    return any(map(project.is_modified, sources))


def list_python_install_commands(
    project: Project, plan: PythonPlan, extension_modules: Sequence[str]
) -> list[list[str]]:
    """Return the commands that make the environments of `plan` match the sandbox's manifests.

    `extension_modules` are the shared libraries that were copied into the sandbox's source tree.
    """
    by_manifest: dict[str, Environment] = {}
    for environment in plan.environments:
        by_manifest.setdefault(environment.manifest_directory, environment)
    return [
        command
        for environment in by_manifest.values()
        for command in _list_environment_commands(project, environment, extension_modules)
    ]


# Node.js


def _list_workspace_patterns(directory: str) -> list[str]:
    workspaces = _read_json(f"{directory}/package.json").get("workspaces")
    patterns = _get_strings(_get_table(workspaces).get("packages", workspaces))
    text = _read_text(f"{directory}/pnpm-workspace.yaml")
    if section := re.search(r"(?ms)^packages:(.*?)(?=^\w|\Z)", re.sub(r"#.*", "", text)):
        patterns += re.findall(r"""[!\w.*@][^\s'",\]]*""", section[1])
    return patterns


def _group_node_packages(project: Project) -> dict[str, list[str]]:
    """Return the sandbox's package directories, by the directory in which they are installed."""
    directories = sorted(
        os.path.dirname(f"{project.sandbox}/{path}")
        for path in project.list_tracked("package.json")
        if "node_modules/" not in path
    )
    groups: dict[str, list[str]] = {}
    members: set[str] = set()
    for root in directories:
        if root in members:
            continue
        matched: set[str] = set()
        for pattern in _list_workspace_patterns(root):
            expression = glob.translate(os.path.normpath(pattern.removeprefix("!")), recursive=True)
            matches = {
                path
                for path in directories
                if path.startswith(f"{root}/") and re.match(expression, path[len(root) + 1 :])
            }
            matched = matched - matches if pattern.startswith("!") else matched | matches
        groups[root] = [root, *sorted(matched)]
        members |= matched
    return groups


def _find_node_module(directory: str, root: str, name: str) -> str | None:
    paths = (f"{parent}/node_modules/{name}" for parent in _list_upwards(directory, root))
    return next(filter(os.path.exists, paths), None)


def _has_missing_node_modules(project: Project, packages: Sequence[str], manager: str) -> bool:
    """Return whether the sandbox evidently lacks a dependency that `packages` declare."""
    root = packages[0]
    if os.path.exists(f"{root}/.pnp.cjs"):
        return False
    installed_lock = _read_bytes(f"{root}/node_modules/.pnpm/lock.yaml")
    if installed_lock and not _read_bytes(f"{root}/pnpm-lock.yaml").endswith(installed_lock):
        return True
    locked = (
        _get_table(_read_json(f"{root}/package-lock.json"), "packages") if manager == "npm" else {}
    )
    for directory in packages:
        manifest = _read_json(f"{directory}/package.json")
        declared = _get_table(manifest, "dependencies") | _get_table(manifest, "devDependencies")
        if directory != root and manager == "npm" and "name" in manifest:
            declared[str(manifest["name"])] = "*"
        for name in declared.keys() - _get_table(manifest, "optionalDependencies").keys():
            path = _find_node_module(directory, project.sandbox, name)
            if path is None:
                return True
            expected = _get_table(locked, path.removeprefix(f"{root}/")).get("version")
            if expected is None and re.fullmatch(r"\d+\.\d+\.\d+", str(declared[name])):
                expected = declared[name]
            if expected not in (None, _read_json(f"{path}/package.json").get("version")):
                return True
    return False


def _read_node_declarations(directory: str, is_member: bool) -> list[object]:
    manifest = _read_json(f"{directory}/package.json")
    keys = (*_NODE_DECLARATIONS, "name", "bin") if is_member else _NODE_DECLARATIONS
    workspace_settings = _read_bytes(f"{directory}/pnpm-workspace.yaml")
    return [workspace_settings, *(manifest.get(key) or None for key in keys)]


def _detect_node_manager(root: str) -> str:
    declared = str(_read_json(f"{root}/package.json").get("packageManager")).partition("@")[0]
    if declared in _NODE_LOCKS.values():
        return declared
    markers = {
        "node_modules/.modules.yaml": "pnpm",
        "node_modules/.package-lock.json": "npm",
        **_NODE_LOCKS,
        "pnpm-workspace.yaml": "pnpm",
    }
    return next((tool for name, tool in markers.items() if os.path.exists(f"{root}/{name}")), "npm")


def _build_node_command(manager: str, root: str, has_current_lock: bool) -> list[str]:
    if manager == "pnpm":
        lock_option = "--frozen-lockfile" if has_current_lock else "--no-lockfile"
        return [
            "pnpm",
            "--dir",
            root,
            "install",
            lock_option,
            "--config.confirm-modules-purge=false",
        ]
    if manager == "yarn":
        if os.path.exists(f"{root}/.yarnrc.yml") or b"__metadata:" in _read_bytes(
            f"{root}/yarn.lock"
        ):
            return ["yarn", "--cwd", root, "install"]
        return ["yarn", "--cwd", root, "install", "--pure-lockfile", "--non-interactive"]
    if manager == "bun":
        return ["bun", "install", "--cwd", root, "--no-save"]
    return ["npm", "install", "--prefix", root, "--no-save", "--no-audit", "--no-fund"]


def list_node_install_commands(project: Project) -> list[list[str]]:
    """Return the commands that make the sandbox's `node_modules` match its manifests."""
    commands = []
    for root, packages in _group_node_packages(project).items():
        modules = f"{root}/node_modules"
        locks = [f"{root}/{name}" for name in _NODE_LOCKS if os.path.exists(f"{root}/{name}")]
        is_new = bool(locks) and not os.path.exists(project.map_to_checkout(f"{root}/package.json"))
        # Other packages are examples or fixtures, which the user has not installed either.
        is_used = project.sandbox_directory in packages or os.path.exists(modules) or is_new
        if not is_used or os.path.islink(modules):
            continue
        manager = _detect_node_manager(root)
        is_lock_modified = any(map(project.is_modified, locks))
        is_redeclared = any(
            _read_node_declarations(path, path != root)
            != _read_node_declarations(project.map_to_checkout(path), path != root)
            for path in packages
        )
        has_dependencies = len(packages) > 1 or any(_read_node_declarations(root, False))
        is_changed = (is_redeclared or is_lock_modified) and (
            has_dependencies or os.path.exists(modules)
        )
        if is_changed or _has_missing_node_modules(project, packages, manager):
            has_current_lock = bool(locks) and (is_lock_modified or not is_redeclared)
            commands.append(_build_node_command(manager, root, has_current_lock))
    return commands


def _list_entry_points(value: object) -> Iterator[str]:
    """Yield each path in the `main`, `bin` or `exports` of a package.json."""
    if isinstance(value, str):
        yield value.partition("*")[0]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_entry_points(item)


def _has_copied_build_output(project: Project, package: str) -> bool:
    """Return whether importing `package` loads an ignored file, built from the checkout's code."""
    manifest = _read_json(f"{package}/package.json")
    for entry_point in _list_entry_points([manifest.get(k) for k in ("main", "bin", "exports")]):
        path = os.path.normpath(f"{package}/{entry_point}")
        relative_path = path.removeprefix(f"{project.sandbox}/")
        if path == package or relative_path == path or "node_modules" in relative_path:
            continue
        exists = os.path.exists(path) or os.path.exists(f"{path}.js")
        if exists and not any(tracked.startswith(relative_path) for tracked in project.tracked):
            return True
    return False


def _find_build_script(package: str) -> str | None:
    scripts = _get_table(_read_json(f"{package}/package.json"), "scripts")
    return next((name for name in ("build", "compile", "prepare") if name in scripts), None)


def plan_node_builds(project: Project) -> tuple[list[list[str]], str | None]:
    """Return the commands that rebuild copied build output, and why some cannot be rebuilt."""
    commands = []
    reason = None
    for root, packages in _group_node_packages(project).items():
        stale = [package for package in packages if _has_copied_build_output(project, package)]
        manager = _detect_node_manager(root)
        # A workspace's own script knows the order of its members.
        for package in [root] if stale and _find_build_script(root) == "build" else stale:
            if script := _find_build_script(package):
                commands.append(["env", "-C", package, manager, "run", script])
            else:
                manifest = f"{package}/package.json".removeprefix(f"{project.sandbox}/")
                reason = (
                    f"{manifest} points at an ignored file that was built from the checkout's "
                    'code, and has no "build" script; add one'
                )
    return commands, reason


def _find_shared_workspace_package(project: Project) -> str | None:
    """Return a symlink in a shared `node_modules` that leads to the checkout's sources, or None."""
    for linked in project.linked:
        if os.path.basename(linked) != "node_modules":
            continue
        modules = f"{project.checkout}/{linked}"
        names = _list_names(modules)
        names += [
            f"{s}/{name}" for s in names if s[0] == "@" for name in _list_names(f"{modules}/{s}")
        ]
        for name in names:
            target = os.path.realpath(f"{modules}/{name}")
            if _is_within(target, project.checkout) and "/node_modules/" not in target:
                return f"{linked}/{name}"
    return None


# Cargo


def is_cargo_target(path: str) -> bool:
    """Return whether `path` is a target directory that Cargo created."""
    return b"created by cargo" in _read_bytes(f"{path}/CACHEDIR.TAG") or os.path.isfile(
        f"{path}/.rustc_info.json"
    )


def list_cargo_targets(project: Project) -> list[str]:
    """Return the target directories in the sandbox, which survive a synchronization."""
    paths = [
        f"{project.sandbox}/{manifest.removesuffix('Cargo.toml')}target"
        for manifest in project.list_tracked("Cargo.toml")
    ]
    return [path for path in paths if not os.path.islink(path) and is_cargo_target(path)]


def invalidate_cargo_caches(
    project: Project, targets: Sequence[str], has_changed_inputs: bool
) -> None:
    """Make Cargo rebuild the local crates if a source changed without getting a new mtime.

    That is the case for copied files, as `has_changed_inputs` reports, and for a tracked file that
    was renamed or restored since the previous call. `targets` are the caches within the sandbox.
    """
    if not project.list_tracked("Cargo.toml"):
        return
    stamp_path = f"{project.private_directory}/cargo-stamp"
    checked_at_ns = _get_mtime_ns(stamp_path)

    def is_backdated(path: str) -> bool:
        try:
            status = os.lstat(f"{project.sandbox}/{path}")
        except OSError:
            return False
        return status.st_ctime_ns >= max(checked_at_ns, status.st_mtime_ns + MAX_TIMESTAMP_SKEW_NS)

    if has_changed_inputs or any(map(is_backdated, project.tracked)):
        for target in (*targets, f"{project.private_directory}/cargo"):
            for directory, subdirectories, names in os.walk(target):
                subdirectories[:] = set(subdirectories) - {"incremental", "deps", "out"}
                # Cargo compares the sources of local crates, and no others, with these files.
                for name in names:
                    if name.startswith("dep-") and "fingerprint" in directory.removeprefix(target):
                        os.utime(f"{directory}/{name}", (1, 1), follow_symlinks=False)
    with open(stamp_path, "w") as file:
        file.write("\n")


def _build_cargo_env(project: Project) -> dict[str, str]:
    """Return overrides for each Cargo output directory that sandboxes would otherwise share."""
    env = project.env
    directories = [f"{path}/.cargo" for path in _list_upwards(project.sandbox_directory)]
    directories.append(env.get("CARGO_HOME") or f"{project.home}/.cargo")
    directories += [
        os.path.dirname(f"{project.sandbox}/{path}")
        for path in project.list_tracked("config.toml", "config")
        if os.path.dirname(path).endswith(".cargo")
    ]
    shared_keys = set()
    for directory in directories if project.list_tracked("Cargo.toml") else ():
        settings = _read_toml(f"{directory}/config") or _read_toml(f"{directory}/config.toml")
        for key, value in _get_table(settings, "build").items():
            path = os.path.normpath(os.path.join(os.path.dirname(directory), str(value)))
            if "{" in str(value) or not _is_within(path, project.sandbox):
                shared_keys.add(key)
    overrides: dict[str, str] = {}
    for key, names in (
        ("target-dir", ("CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR")),
        ("build-dir", ("CARGO_BUILD_BUILD_DIR",)),
    ):
        if key in shared_keys or any(map(env.get, names)):
            overrides |= dict.fromkeys(names, f"{project.private_directory}/cargo/{key}")
    return overrides


# All languages

_PATH_DEPENDENCY_MANIFESTS = (
    "Cargo.toml",
    "go.mod",
    "go.work",
    "package.json",
    "pnpm-workspace.yaml",
)
_PRISMA_OUTPUT_PATTERNS = (
    "node_modules/.prisma/client",
    "node_modules/.pnpm/@prisma+client*/node_modules/.prisma/client",
    *(f"{parent}generated/prisma" for parent in ("", "src/", "lib/", "app/")),
)
_BUILD_DIRECTORIES = frozenset({"build", "dist", "out"})
_COMPILED_EXTENSIONS = frozenset(
    {
        *(".proto", ".thrift", ".fbs", ".capnp", ".graphql", ".idl", ".y", ".l", ".g4", ".pegjs"),
        *(".pyx", ".ui", ".qrc", ".po", ".in", ".j2", ".templ", ".scss", ".sass", ".less"),
        *(".ts", ".tsx", ".jsx", ".coffee", ".c", ".cc", ".cpp", ".java"),
    }
)
_OUTPUT_EXTENSIONS = frozenset(
    {
        *(".py", ".pyi", ".go", ".rs", ".c", ".cc", ".cpp", ".h", ".java", ".class"),
        *(".js", ".mjs", ".cjs", ".ts", ".css", ".mo", ".o", ".so", ".wasm"),
    }
)


def list_siblings(project: Project) -> list[str]:
    """Return the names of the checkout's siblings that it refers to by a relative path.

    A sibling that only another sibling's top-level manifest refers to is included.
    """
    parent = os.path.dirname(project.checkout)
    manifest_names = (*_PATH_DEPENDENCY_MANIFESTS, *_PYTHON_MANIFESTS)
    # Each manifest's path, and the path that it has in the user's directory.
    manifests = [
        (f"{project.sandbox}/{path}", f"{project.checkout}/{path}")
        for path in project.list_tracked(*manifest_names)
    ]
    seen = {os.path.basename(project.checkout), os.path.basename(project.sandbox)}
    names = []
    for path, original_path in manifests:
        for reference in re.findall(r"""(?:\.\./)+[^\s"',/]+""", _read_text(path)):
            target = os.path.normpath(f"{os.path.dirname(original_path)}/{reference}")
            directory, name = os.path.split(target)
            is_new = name not in seen and not name.startswith(".")  # the pool uses hidden names
            if directory == parent and is_new and os.path.exists(target):
                seen.add(name)
                names.append(name)
                manifests += [(f"{target}/{file}", f"{target}/{file}") for file in manifest_names]
    return sorted(names)


def _is_compiled_from(output: str, source: str) -> bool:
    """Return whether the names of the two files say so, as do `api_pb2.py` and `api.proto`."""
    directory, output_name = os.path.split(output)
    source_name = os.path.basename(source)
    if output_name == source_name:
        return not _BUILD_DIRECTORIES.isdisjoint(directory.split("/"))
    stem, extension = os.path.splitext(source_name)
    return (
        extension in _COMPILED_EXTENSIONS
        and os.path.splitext(output_name)[1] in _OUTPUT_EXTENSIONS
        and re.search(rf"(^|[-_]){re.escape(stem)}[-_.]", output_name) is not None
    )


def find_stale_outputs(
    project: Project, copied: Iterable[str], changed: Sequence[str]
) -> dict[str, str]:
    """Return the `copied` files that were generated from a `changed` file, and that file.

    The evidence is the names of the two, or a header that says "generated" and names the source.
    """
    sources_by_word: dict[str, list[str]] = {}
    sources_by_name = {}
    for source in changed:
        name = os.path.basename(source)
        sources_by_name[name] = source
        sources_by_word.setdefault(re.split(r"[-_.]", name.lstrip("_"))[0], []).append(source)
    outputs = {}
    for path in copied if changed else ():
        words = re.split(r"[-_.]", os.path.basename(path))
        candidates = (source for word in words for source in sources_by_word.get(word, ()))
        sources = [source for source in candidates if _is_compiled_from(path, source)]
        header = os.fsdecode(_read_bytes(f"{project.sandbox}/{path}", SCRIPT_HEADER_BYTES))
        if "generated" in header.lower():
            names = re.findall(r"[\w.-]*\w", header)
            sources += [sources_by_name[name] for name in names if name in sources_by_name]
        if sources:
            outputs[path] = sources[0]
    schemas = {os.path.dirname(path): path for path in changed if path.endswith(".prisma")}
    for schema in schemas.values():
        outputs |= dict.fromkeys(_list_prisma_client_files(project, schema), schema)
    return outputs


def _list_prisma_client_files(project: Project, schema: str) -> Iterator[str]:
    """Yield the untracked files in the default output directories of `prisma generate`."""
    sandbox = os.path.realpath(project.sandbox)
    tracked = set(project.tracked)
    for directory in _list_upwards(os.path.dirname(f"{sandbox}/{schema}"), sandbox):
        for pattern in _PRISMA_OUTPUT_PATTERNS:
            for path in glob.glob(f"{glob.escape(directory)}/{pattern}/**", recursive=True):
                # A symlink may lead to the user's own files, as with `sandbox.link`.
                is_copy = os.path.isfile(path) and os.path.realpath(path) == path
                relative_path = path.removeprefix(f"{sandbox}/")
                if is_copy and relative_path not in tracked:
                    yield relative_path


def build_env(project: Project, plan: PythonPlan, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the toolchains need. `env` already has redirected paths."""
    overrides = _build_cargo_env(project)
    if plan.environments:
        overrides |= _build_python_env(project, plan, env)
    if project.list_tracked("pnpm-lock.yaml", "pnpm-workspace.yaml"):
        # A hard link from the store would share the file with the user's `node_modules`.
        overrides["pnpm_config_package_import_method"] = "clone-or-copy"
    return overrides


def find_foreign_code_reason(project: Project, plan: PythonPlan) -> str | None:
    """Return why tests in the sandbox would run code from outside it, or None."""
    if package := _find_shared_workspace_package(project):
        return (
            f"sandbox.link shares {package}, which resolves to the checkout's code; "
            "remove node_modules from sandbox.link"
        )
    return plan.foreign_code_reason


def describe_toolchain(project: Project, plan: PythonPlan) -> list[str]:
    """Return lines that change with the toolchain, but not with the slot."""
    slot = os.path.dirname(project.sandbox)
    lines = [
        f"{name}={value.replace(slot, '')}"
        for name, value in sorted(project.env.items())
        if _TOOLCHAIN_VARIABLES.fullmatch(name)
    ]
    programs = [*_TOOLCHAIN_PROGRAMS, *(argv[0] for argv in project.commands if argv)]
    paths = [path for path in map(project.find_program, programs) if path]
    rustup_home = project.env.get("RUSTUP_HOME") or f"{project.home}/.rustup"
    paths += [f"{rustup_home}/settings.toml", f"{rustup_home}/toolchains"]
    lines += [f"{os.path.realpath(path)} {_get_mtime_ns(path)}" for path in paths]
    for environment in plan.environments:
        if environment.is_overlay:
            lines += [*environment.user_site_directories, ascii(environment.read_versions())]
    return lines
