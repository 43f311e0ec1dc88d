"""Detection of test commands, and of the changes that affect what they check."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from harness import get_installed_path
from swarm_test_detection import (
    BaseTestPlan,
    detect_check_commands,
    detect_command_prefixes,
    detect_test_commands,
    find_missing_program,
    is_test_path,
    plan_base_tests,
)

NO_PROGRAMS = {"PATH": "/nonexistent"}
PYTEST = ["python3", "-m", "pytest", "-q"]
CARGO_TEST = ["cargo", "test", "--workspace", "--no-fail-fast"]
MAKEFILE = ".PHONY: test\ntest:\n\tfalse\n"
FUNCTION_TEST = "def test_a(): assert False\n"
CLASS_TEST = "import unittest\nclass A(unittest.TestCase):\n    def test_a(self): self.fail()\n"
GO_TEST = 'package m\nimport "testing"\nfunc TestA(t *testing.T) { t.Fatal("expected failure") }\n'
EMPTY_PLAN = BaseTestPlan([], {}, False, [])


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    return str(directory)


def make_package(script=None, **fields):
    return json.dumps({"scripts": {"test": script} if script else {}, **fields})


def plan_change(base, changes, command=PYTEST, project_prefix=""):
    """Plan for `base` with `changes` applied; None deletes a file."""

    def make_reader(files):
        return lambda path: None if files.get(path) is None else files[path].encode()

    return plan_base_tests(
        list(changes), make_reader(base), make_reader(base | changes), [command], project_prefix
    )


TEST_COMMAND_CASES = {
    "empty": ({"README.md": ""}, []),
    "make first": (
        {"Makefile": MAKEFILE, "package.json": make_package("jest")},
        [["make", "test"]],
    ),
    "make bom crlf": ({"GNUmakefile": "\ufeff.PHONY: test\r\nall test: a\r\n"}, [["make", "test"]]),
    "make include": ({"makefile": "include a.mk\n", "a.mk": MAKEFILE}, [["make", "test"]]),
    "make variable": ({"Makefile": "test := a\ntest: X = 1\n"}, []),
    "npm placeholder": ({"package.json": make_package('echo "no test specified" && exit 1')}, []),
    "invalid manifest": ({"package.json": "[", "pnpm-workspace.yaml": "{"}, []),
    "npm watch": (
        {"package.json": make_package("jest --watchAll")},
        [["npm", "test", "--", "--watchAll=false"]],
    ),
    "pnpm": (
        {"package.json": make_package("vitest"), "pnpm-lock.yaml": ""},
        [["pnpm", "test", "--run"]],
    ),
    "yarn": (
        {"package.json": make_package("jest", packageManager="yarn@4.0.0")},
        [["yarn", "test"]],
    ),
    "bun": ({"package.json": make_package("jest"), "bun.lock": ""}, [["bun", "run", "test"]]),
    "workspace root": (
        {
            "package.json": make_package("jest", workspaces=["p/*"]),
            "p/a/package.json": make_package("jest"),
        },
        [["npm", "test"]],
    ),
    "workspace members": (
        {
            "package.json": make_package(workspaces=["p/*"]),
            "p/a/package.json": make_package("jest"),
            "p/b/package.json": "{}",
        },
        [["npm", "--prefix", "p/a", "test"]],
    ),
    "cargo": (
        {"Cargo.toml": '[workspace]\nexclude = ["b"]', "a/Cargo.toml": "", "b/Cargo.toml": ""},
        [CARGO_TEST, ["env", "-C", "b", *CARGO_TEST]],
    ),
    "go": (
        {"go.mod": "", "a.go": "", "b/go.mod": "", "b/c/d.go": "", "empty/go.mod": ""},
        [["go", "test", "./..."], ["go", "-C", "b", "test", "./..."]],
    ),
    "pytest": ({"a/b/c/test_deep.py": FUNCTION_TEST}, [PYTEST]),
    "unittest": (
        {"a/b/c/test_deep.py": CLASS_TEST},
        [["python3", "-m", "unittest", "discover", "-s", "a/b/c"]],
    ),
    "unittest misses a directory": (
        {"a/test_a.py": CLASS_TEST, "b/test_b.py": CLASS_TEST},
        [PYTEST],
    ),
    "unittest misses a class": ({"test_a.py": CLASS_TEST + "class TestB:\n    pass\n"}, [PYTEST]),
    "subdirectories": (
        {
            "backend/pyproject.toml": "",
            "backend/tests/test_a.py": FUNCTION_TEST,
            "frontend/package.json": make_package("jest"),
        },
        [["npm", "--prefix", "frontend", "test"], ["env", "-C", "backend", *PYTEST]],
    ),
    "excluded directories": (
        {
            f"{name}/a/package.json": make_package("jest")
            for name in ("examples", "vendor", "node_modules", "tests", ".git")
        },
        [],
    ),
    "script named like a test": ({"tools/test_connection.py": "print(1)"}, []),
    "virtual environment": ({"env/pyvenv.cfg": "", "env/lib/test_a.py": FUNCTION_TEST}, []),
}


@pytest.mark.parametrize("case", TEST_COMMAND_CASES)
def test_detection_covers_the_project(tmp_path, case):
    files, expected = TEST_COMMAND_CASES[case]
    assert detect_test_commands(write_files(tmp_path, files), NO_PROGRAMS) == expected


@pytest.mark.parametrize("search_path", ["global", ".venv/bin:global"])
def test_detection_is_independent_of_activation(tmp_path, search_path):
    files = {
        "test_a.py": CLASS_TEST,
        ".venv/bin/python": "",
        ".venv/bin/pytest": "",
        "global/pytest": "",
    }
    assert detect_test_commands(write_files(tmp_path, files), {"PATH": search_path}) == [PYTEST]


@pytest.mark.parametrize(
    ("files", "allowed", "denied"),
    [
        (
            {"pyproject.toml": "[tool.ruff]", "uv.lock": "", "test_a.py": FUNCTION_TEST},
            [
                "pytest -k a",
                "python -m pytest",
                "uv run pytest",
                "ruff format .",
                "uv run ruff check",
            ],
            ["python -c x", "uv run sh", "mypy"],
        ),
        (
            {"Makefile": "test:\n\tpytest\nfmt:\n\tx\ndeploy:\n\tx\n", "test_a.py": FUNCTION_TEST},
            ["make test", "make fmt", "pytest test_a.py"],
            ["make deploy"],
        ),
        (
            {"go.mod": "", "a_test.go": GO_TEST},
            ["go test -run A ./...", "go vet ."],
            ["go install"],
        ),
        ({"Cargo.toml": "[package]"}, ["cargo test name", "cargo fmt"], ["cargo publish"]),
        (
            {
                "package.json": make_package(
                    scripts=dict.fromkeys(("test", "lint:fix", "build:watch", "release"), "jest"),
                    devDependencies={"typescript": "6"},
                ),
            },
            ["npm test -- a", "npm run lint:fix", "npx tsc --noEmit"],
            ["npm run build:watch", "npm run release", "npx other"],
        ),
    ],
)
def test_command_prefixes_cover_development_but_not_deployment(tmp_path, files, allowed, denied):
    write_files(tmp_path, files)
    prefixes = tuple(f"{prefix} " for prefix in detect_command_prefixes(str(tmp_path), NO_PROGRAMS))
    assert [
        command for command in (*allowed, *denied) if f"{command} ".startswith(prefixes)
    ] == allowed


def test_detection_uses_standalone_pytest(tmp_path):
    directory = write_files(
        tmp_path, {"test_a.py": FUNCTION_TEST, "bin/pytest": "", "bin/python3": ""}
    )
    assert detect_test_commands(directory, {"PATH": f"{directory}/bin"}) == [["pytest", "-q"]]


def assert_failure_counts(directory, files, text, expected_counts, search_path=""):
    """Assert how often each detected command fails with `text`."""
    env = os.environ | {
        "PATH": f"{os.path.dirname(sys.executable)}:{search_path}:{os.environ['PATH']}"
    }
    results = [
        subprocess.run(
            argv, cwd=directory, env=env, input="", capture_output=True, text=True, timeout=90
        )
        for argv in detect_test_commands(write_files(directory, files), env)
    ]
    counts = [
        (result.stdout + result.stderr).count(text) for result in results if result.returncode
    ]
    assert counts == expected_counts, results


def test_unittest_command_runs_nested_packages(tmp_path):
    files = {"p/__init__.py": "", "p/t/__init__.py": "", "p/t/u/__init__.py": ""}
    files |= {"p/t/test_a.py": "from .. import t\n" + CLASS_TEST, "p/t/u/test_b.py": CLASS_TEST}
    assert_failure_counts(tmp_path, files, "FAIL: test_a", [2])


@pytest.mark.slow
def test_python_commands_run_each_test_once(tmp_path):
    files = {"test_a.py": FUNCTION_TEST, "sub/setup.py": "", "sub/test_b.py": FUNCTION_TEST}
    assert_failure_counts(tmp_path, files, "FAILED ", [1, 1])


@pytest.mark.interop
def test_make_command_runs_despite_a_test_directory(tmp_path):
    assert_failure_counts(
        tmp_path, {"Makefile": "test:\n\t@echo ran; false\n", "test/a": ""}, "ran", [1]
    )


@pytest.mark.interop
def test_go_commands_run_modules_inside_and_outside_the_workspace(tmp_path):
    files = {"go.work": "go 1.27\nuse (\n\t./a // first\n)\n"}
    for name in "ab":
        files |= {f"{name}/go.mod": f"module {name}\ngo 1.27\n", f"{name}/a_test.go": GO_TEST}
    assert_failure_counts(tmp_path, files, "expected failure", [1, 1])


@pytest.mark.interop
@pytest.mark.parametrize(
    "script", ["jest --watchAll", "vitest --globals --watch", "vitest watch --globals"]
)
@pytest.mark.parametrize("manager", ["npm", "pnpm"])
def test_member_command_exits_despite_watch_mode(tmp_path, manager, script):
    files = {
        "package.json": make_package(workspaces=["a"]),
        "a/package.json": make_package(script),
        "a/a.test.js": 'it("a", () => { throw new Error(); });',
    }
    if manager == "pnpm":
        files["pnpm-workspace.yaml"] = "packages: [a]\nverifyDepsBeforeRun: false\n"
    assert_failure_counts(
        tmp_path, files, "FAIL", [1], get_installed_path("runners/node_modules/.bin")
    )


CHECK_COMMAND_CASES = {
    "unconfigured": ({"pyproject.toml": "", "Cargo.toml": ""}, []),
    "python": (
        {"pyproject.toml": '[tool.ruff]\n[tool.mypy]\nfiles = ["a"]'},
        [["python3", "-m", "ruff", "check", "--no-fix", "."], ["python3", "-m", "mypy"]],
    ),
    "npm": (
        {
            "package.json": make_package(
                scripts={"lint": "eslint --fix .", "typecheck": "tsc --noEmit"}
            )
        },
        [["npm", "run", "typecheck"]],
    ),
    "make": (
        {"Makefile": ".PHONY: lint\nlint:\n\truff check\n", "ruff.toml": ""},
        [["make", "lint"]],
    ),
    "modifying make": ({"Makefile": "lint: format\nformat:\n\tblack .\n"}, []),
    "go": ({"go.mod": "", "a.go": ""}, [["go", "vet", "./..."]]),
    "clippy": ({"Cargo.toml": "[lints.clippy]\n"}, [["cargo", "clippy", "--workspace"]]),
}


@pytest.mark.parametrize("case", CHECK_COMMAND_CASES)
def test_checks_are_configured_and_read_only(tmp_path, case):
    files, expected = CHECK_COMMAND_CASES[case]
    assert detect_check_commands(write_files(tmp_path, files), NO_PROGRAMS) == expected


@pytest.mark.parametrize(
    ("argv", "script", "expected"),
    [
        (["absent"], "", "absent"),
        (["./absent"], "", None),
        (["env", "-C", ".", "absent"], "", "absent"),
        ([sys.executable, "-m", "absent"], "", "absent"),
        ([sys.executable, "-m", "pytest"], "", None),
        ([sys.executable, "-m", "local"], "", None),
        (["npm", "test"], "CI=1 absent --flag", "absent"),
        (["npm", "test"], "jest", None),
        (["npm", "test"], "cd a && absent", None),
        (["npm", "test", "--workspaces"], "absent", None),
    ],
)
def test_missing_program_is_named_only_when_certain(tmp_path, argv, script, expected):
    files = {
        "package.json": make_package(script),
        "bin/npm": "",
        "node_modules/.bin/jest": "",
        "local.py": "",
    }
    assert find_missing_program(argv, write_files(tmp_path, files), {"PATH": "bin"}) == expected


@pytest.mark.parametrize(
    "path",
    [
        "tests/data.json",
        "a/test_a.py",
        "a_test.go",
        "a/testdata/b",
        "a.spec.tsx",
        "a/__snapshots__/b.snap",
    ],
)
def test_test_path_is_recognized(path):
    assert is_test_path(path)


@pytest.mark.parametrize(
    "path", ["src/latest.py", "contest/a.py", "openapi.spec.yaml", "src/testing.py"]
)
def test_source_path_is_not_a_test_path(path):
    assert not is_test_path(path)


def test_plan_added_test_needs_a_run_only_beside_a_code_change():
    assert plan_change({}, {"tests/test_a.py": "", "a.py": ""}).needs_run
    assert plan_change({}, {"tests/test_a.py": ""}) == BaseTestPlan(
        ["tests/test_a.py"], {}, False, []
    )


@pytest.mark.parametrize("content", ["edited", None])
@pytest.mark.parametrize("path", ["tests/test_a.py", "tests/fixture/package.json"])
def test_plan_restores_changed_test(path, content):
    assert plan_change({path: "{}"}, {path: content}) == BaseTestPlan([path], {}, True, [])


@pytest.mark.parametrize(
    "path",
    ["tests/conftest.py", "pytest.ini", "src/sitecustomize.py", "pytest.py", "pytest/__main__.py",
     "jest.config.js", "vitest.config.ts", ".mocharc.yml", ".npmrc", ".cargo/config.toml", "main_test.go"],
)  # fmt: skip
def test_plan_removes_added_configuration(path):
    assert plan_change({}, {path: "func TestMain(m *testing.M) {}"}) == BaseTestPlan(
        [path], {}, True, []
    )


@pytest.mark.parametrize(
    ("command", "files", "expected"),
    [
        (["sh", "run.sh", "src.txt"], {"run.sh": "grep good src.txt; ./app.sh"}, ["run.sh"]),
        (["grep", "-q", "good", "src.txt"], {}, []),
        (["bash", "-ec", "cd a && ./run <../src.txt"], {"a/run": ""}, ["a/run"]),
        (["uv", "run", "--with", "x", "python", "run.py", "src.txt"], {"run.py": ""}, ["run.py"]),
        (
            ["make", "--eval=.PHONY: test", "test"],
            {
                "Makefile": "include a.mk\ntest: unit\nother:\n\t./app.sh\n",
                "a.mk": "S = sh\nunit:\n\t@$(S) run.sh src.txt\n",
                "run.sh": "",
            },
            ["Makefile", "a.mk", "run.sh"],
        ),
        (
            ["npm", "test"],
            {
                "package.json": make_package(
                    scripts={"test": "npm run unit", "unit": "A=1 node run.js src.txt"}
                ),
                "run.js": "",
            },
            ["run.js"],
        ),
        (
            ["pnpm", "-r", "test"],
            {"a/package.json": make_package("node run.js"), "a/run.js": ""},
            ["a/run.js"],
        ),
    ],
)
@pytest.mark.parametrize("prefix", ["", "sub/"])
def test_plan_restores_executed_scripts_only(command, files, expected, prefix):
    base = {prefix + path: text for path, text in (files | {"src.txt": "", "app.sh": ""}).items()}
    plan = plan_change(base, {path: text + "\n" for path, text in base.items()}, command, prefix)
    assert plan == BaseTestPlan([prefix + path for path in expected], {}, bool(expected), [])


def test_plan_removes_makefile_that_takes_precedence():
    assert plan_change(
        {"Makefile": MAKEFILE}, {"GNUmakefile": ""}, ["make", "test"]
    ).restored_paths == ["GNUmakefile"]


@pytest.mark.parametrize(
    ("name", "base", "head"),
    [
        (
            "pyproject.toml",
            "[tool.pytest]\na = 1",
            '[project]\ndependencies = ["a"]\n[tool.pytest]\na=1',
        ),
        (
            "package.json",
            make_package("jest"),
            make_package(scripts={"test": "jest", "dev": "a"}, dependencies={}),
        ),
        ("tox.ini", "[testenv]\ndeps = a\n", "[testenv]\ndeps = a\n  b\n"),
        ("Cargo.toml", "[package]", '[package]\n[dependencies]\na = "1"'),
    ],
)
def test_plan_ignores_dependency_changes(name, base, head):
    assert plan_change({name: base}, {name: head}) == EMPTY_PLAN


@pytest.mark.parametrize(
    ("name", "parse", "base", "head", "expected"),
    [
        (
            "pyproject.toml",
            tomllib.loads,
            "",
            'a = 1\n[tool.pytest]\naddopts = ["-k"]',
            {"a": 1, "tool": {}},
        ),
        (
            "Cargo.toml",
            tomllib.loads,
            '[workspace]\nmembers = ["a"]',
            "a = 1\n[lib]\ntest = false",
            {"a": 1, "lib": {}, "workspace": {"members": ["a"]}},
        ),
        (
            "package.json",
            json.loads,
            make_package("jest"),
            make_package(scripts={"pretest": "a"}, jest={}, a=1),
            {"scripts": {"test": "jest"}, "a": 1},
        ),
        (
            "setup.cfg",
            str.split,
            "[tool:pytest]\nb = 1",
            "[options]\na = 1\n[tool:pytest]\nb = 2",
            ["[options]", "a", "=", "1", "[tool:pytest]", "b", "=", "1"],
        ),
    ],
)
def test_plan_splices_test_configuration(name, parse, base, head, expected):
    plan = plan_change({name: base}, {name: head})
    assert (parse(plan.spliced_files[name].decode()), plan.needs_run) == (expected, True)


def test_plan_replaces_invalid_manifest():
    assert plan_change({"package.json": "{}"}, {"package.json": "["}).spliced_files == {
        "package.json": b"{}"
    }


INLINE_SOURCES = {
    "src/lib.rs": """\
/// ```
/// assert!(add(0, 0) == 0);
/// ```
pub fn add<'a>(a: i32, b: i32) -> i32 { let _ = ('{', "}"); a + b }
#[cfg(test)]
mod tests {
    use super::*;
    #[test]
    fn sum() { assert_eq!(add(1, 2), 3); }
}
""",
    "a.py": 'def add(a, b):\n    """Add.\n\n    >>> add(1, 2)\n    3\n    """\n    return a + b\n',
    "a.ts": """\
export const add = (a, b) => a + b;
if (import.meta.vitest) {
  describe("add", () => {
    it("sum", () => { expect(add(1, 2)).toBe(3); });
  });
}
""",
}


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        *((path, "3", "4") for path in INLINE_SOURCES),
        ("src/lib.rs", "#[test]", "#[test] #[ignore]"),
        ("src/lib.rs", "#[test]", "// #[test]"),
        ("src/lib.rs", "#[cfg(test)]", "#[cfg(test)] #[cfg(any())]"),
        ("src/lib.rs", "== 0", "== 1"),
        ("src/lib.rs", "```\n/// assert", "```ignore\n/// assert"),
        ("a.py", "add(1, 2)", "add(1, 2)  # doctest: +SKIP"),
        ("a.ts", 'it("', 'it.skip("'),
        ("a.ts", "describe(", "describe.skip("),
        ("a.ts", "vitest)", "vitest && false)"),
    ],
)
def test_plan_reports_edited_inline_test(path, old, new):
    assert plan_change(
        INLINE_SOURCES, {path: INLINE_SOURCES[path].replace(old, new)}
    ).edited_inline_tests == [path]


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        *((path, "a + b", "b + a") for path in INLINE_SOURCES),
        *((path, "add(1, 2)", "add( 1,2 )") for path in INLINE_SOURCES),
        ("src/lib.rs", "use super::*;", "use super::add; #[test] fn other() {}"),
        ("src/lib.rs", "2), 3)", "2),\n 3, // comment\n)"),
        ("a.py", "    3\n", "    3\n    >>> add(0, 0)\n    0\n"),
        ("a.ts", '    it("', '    it("other", () => {});\n    it("'),
    ],
)
def test_plan_accepts_added_or_reformatted_inline_test(path, old, new):
    assert plan_change(INLINE_SOURCES, {path: INLINE_SOURCES[path].replace(old, new)}) == EMPTY_PLAN


def test_plan_keeps_added_rust_test_module():
    assert plan_change({}, {"src/tests/mod.rs": "#[test] fn a() {}"}) == EMPTY_PLAN


def test_plan_reads_nothing_for_documentation():
    def reject_read(path):
        pytest.fail(f"{path} was read")

    assert plan_base_tests(["README.md"], reject_read, reject_read, [PYTEST], "") == EMPTY_PLAN
