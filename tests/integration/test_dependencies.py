"""Real toolchains in a sandbox use its code, and leave the user's files unchanged."""

import json
import os
import shutil
import zipfile

import pytest
from test_sandbox_files import BASE_PYTHON, Checkout, read_tree, write_files

from harness import get_installed_path

PRINT_VALUE = "import calc; print(calc.VALUE)"
IGNORED = ".venv\nnode_modules\ntarget\nbuild\n*.egg-info\n__pycache__\n*.so\ngenerated.rs\n"
CARGO_MANIFEST = '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2024"\n'


@pytest.fixture
def checkout(tmp_path):
    checkout = Checkout(tmp_path.resolve())
    checkout.env |= {"npm_config_update_notifier": "false", "npm_config_audit": "false"}
    checkout.commit({".gitignore": IGNORED})
    return checkout


def create_venv(checkout, directory):
    """Create a venv without pip in `directory`, and return its site-packages."""
    checkout.run(BASE_PYTHON, "-m", "venv", "--without-pip", directory)
    return next(directory.glob("lib/python*/site-packages"))


def add_to_path(checkout, directory):
    checkout.env["PATH"] = f"{directory}:{checkout.env['PATH']}"


def format_pyproject(dependencies=(), tail=""):
    header = '[project]\nname = "calc"\nversion = "1"\nrequires-python = ">=3.15"\n'
    return f"{header}dependencies = {json.dumps(list(dependencies))}\n{tail}"


def create_wheels(checkout, *names):
    """Make version 1 of the distributions `names` installable without an index."""
    directory = checkout.base / "wheels"
    directory.mkdir()
    for name in names:
        with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
            metadata = f"{name}-1.dist-info"
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(
                f"{metadata}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
            )
            wheel.writestr(
                f"{metadata}/WHEEL",
                "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            )
            wheel.writestr(f"{metadata}/RECORD", f"{name}.py,,\n")
    checkout.env |= {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
    checkout.env |= dict.fromkeys(("PIP_FIND_LINKS", "UV_FIND_LINKS"), str(directory))


@pytest.mark.parametrize(
    "location", ["root", "nested", "activated", "uv", "command", "symlink", "path", "aliased"]
)
def test_venv_imports_the_sandbox_code(checkout, location):
    checkout.commit({"python/calc/__init__.py": "VALUE = 1\n"})
    venv = {"root": checkout.path / ".venv", "nested": checkout.path / "a/b/env"}.get(
        location, checkout.base / "external"
    )
    site_directory = create_venv(checkout, venv)
    source = checkout.path
    commands = []
    match location:
        case "activated":
            checkout.env["VIRTUAL_ENV"] = str(venv)
        case "uv":
            checkout.env["UV_PROJECT_ENVIRONMENT"] = str(venv)
        case "command":
            commands = [[f"{venv}/bin/python", "-m", "unittest"]]
        case "symlink":
            (checkout.path / ".venv").symlink_to(venv)
        case "path":
            add_to_path(checkout, venv / "bin")
        case "aliased":
            add_to_path(checkout, venv / "bin")
            source = checkout.base / "alias"
            source.symlink_to(checkout.path)
    write_files(site_directory, {"calc.pth": f"{source}/python\n"})
    write_files(venv, {"bin/calc": f"#!{venv}/bin/python -I\n{PRINT_VALUE}\n"})
    expected = read_tree(venv)
    sandbox = checkout.create_sandbox({"python/calc/__init__.py": "VALUE = 2\n"})
    clone = sandbox.synchronize(commands=commands)["env"]["VIRTUAL_ENV"]
    assert sandbox.run("python", "-Ic", PRINT_VALUE) == sandbox.run("calc") == "2"
    assert clone.startswith(str(sandbox.path.parent))
    assert sandbox.run("sh", "-c", f". {clone}/bin/activate; echo $VIRTUAL_ENV") == clone
    assert read_tree(venv) == expected


def test_venv_script_runs_in_a_slot_with_a_space(checkout):
    venv = checkout.path / ".venv"
    create_venv(checkout, venv)
    write_files(venv, {"bin/prefix": f"#!{venv}/bin/python\nimport sys; print(sys.prefix)\n"})
    sandbox = checkout.create_sandbox(slot="a slot")
    sandbox.synchronize()
    assert sandbox.run("prefix") == f"{sandbox.path}/.venv"


def test_import_hook_bytecode_is_not_reused(checkout):
    checkout.commit({"python/calc.py": "VALUE = 1\n"})
    hook = f"import sys; sys.path.append('{checkout.path}/python')\n"
    site_directory = create_venv(checkout, checkout.path / ".venv")
    write_files(site_directory, {"_editable_calc.py": hook, "calc.pth": "import _editable_calc\n"})
    checkout.run(".venv/bin/python", "-c", PRINT_VALUE)
    # With a slot name of this length, the redirected hook has the size of the original.
    sandbox = checkout.create_sandbox({"python/calc.py": "VALUE = 2\n"}, slot="slot")
    sandbox.synchronize()
    assert sandbox.run("python", "-Ic", PRINT_VALUE) == "2"


def test_overlay_sees_the_packages_and_scripts_of_an_unrelated_venv(checkout):
    checkout.commit({"calc.py": ""})
    venv = checkout.base / "tools"
    write_files(create_venv(checkout, venv), {"tool.py": "import sys; print(sys.prefix)"})
    write_files(venv, {"bin/tool": f"#!{venv}/bin/python\nimport tool\n"})
    add_to_path(checkout, venv / "bin")
    sandbox = checkout.create_sandbox()
    result = sandbox.synchronize()
    assert sandbox.run("tool") == result["env"]["VIRTUAL_ENV"] != str(venv)
    assert str(venv) not in result["path_map"]


def test_overlay_redirects_an_editable_install_in_the_user_site(checkout):
    checkout.commit({"python/calc.py": "VALUE = 1\n", "python/deleted.py": ""})
    checkout.env["PYTHONUSERBASE"] = str(checkout.base / "local")
    user_site = checkout.base / checkout.run("python3", "-m", "site", "--user-site")
    write_files(user_site, {"calc.pth": f"{checkout.path}/python\n"})
    sandbox = checkout.create_sandbox({"python/calc.py": "VALUE = 2\n"})
    result = sandbox.synchronize(commands=[[BASE_PYTHON, "-m", "unittest"]])
    python = result["path_map"][BASE_PYTHON]
    assert sandbox.run(python, "-Ic", PRINT_VALUE) == "2"
    assert str(checkout.path) not in sandbox.run(python, "-c", "import sys; print(sys.path)")


def test_project_without_python_gets_no_environment(checkout):
    create_venv(checkout, checkout.base / "external")
    checkout.env["VIRTUAL_ENV"] = str(checkout.base / "external")
    result = checkout.create_sandbox({"package.json": "{}"}).synchronize()
    assert (result["env"], result["install_commands"]) == ({}, [])


def test_python_path_omits_a_package_directory(checkout):
    checkout.env["PYTHONPATH"] = "/inherited"
    sandbox = checkout.create_sandbox({"src/__init__.py": "", "src/json.py": ""})
    assert sandbox.synchronize()["env"]["PYTHONPATH"] == f"{sandbox.path}:/inherited"


def install_copy(checkout, files):
    """Put `files` in the project's venv as a non-editable install of the checkout."""
    origin = {"url": checkout.path.as_uri(), "dir_info": {}}
    metadata = {
        "calc-1.dist-info/direct_url.json": json.dumps(origin),
        "calc-1.dist-info/RECORD": "".join(f"{name},,\n" for name in files),
    }
    write_files(create_venv(checkout, checkout.path / ".venv"), files | metadata)


def test_installed_copy_does_not_shadow_the_sandbox(checkout):
    install_copy(checkout, {"calc/__init__.py": "VALUE = 1\n"})
    sandbox = checkout.create_sandbox({"python/calc/__init__.py": "VALUE = 2\n"})
    assert sandbox.synchronize()["foreign_code_reason"] is None
    assert sandbox.run("python", "-Ic", PRINT_VALUE) == "2"


def test_installed_extension_module_is_foreign_code(checkout):
    install_copy(checkout, {"calc/__init__.py": "", "calc/native.so": ""})
    result = checkout.create_sandbox({"calc/__init__.py": ""}).synchronize()
    assert "non-editable install" in result["foreign_code_reason"]


def test_linked_workspace_package_is_foreign_code(checkout):
    checkout.commit({"packages/core/index.js": ""})
    (checkout.path / "node_modules").mkdir()
    (checkout.path / "node_modules/core").symlink_to("../packages/core")
    result = checkout.create_sandbox().synchronize(link=["node_modules"])
    assert "node_modules/core" in result["foreign_code_reason"]


@pytest.mark.parametrize(
    ("user_requirements", "tree_requirements", "expected"),
    [
        (["alpha>=1.5"], ["alpha>=1.5"], []),
        (["alpha", "beta; os_name == 'nt'"], ["alpha", "beta; os_name == 'nt'"], []),
        (["alpha"], [], []),
        (["alpha"], ["alpha", "beta"], ["alpha", "beta"]),
        (["beta"], ["beta"], ["beta"]),
        (["alpha>=10"], ["alpha>=10"], ["alpha>=10"]),
    ],
)
def test_install_commands_follow_the_requirements(
    checkout, user_requirements, tree_requirements, expected
):
    extras = '[project.optional-dependencies]\ndocs = ["gamma"]\n'
    checkout.commit({"pyproject.toml": format_pyproject(user_requirements, extras)})
    (create_venv(checkout, checkout.path / ".venv") / "alpha-2.0.dist-info").mkdir()
    sandbox = checkout.create_sandbox(
        {"pyproject.toml": format_pyproject(tree_requirements, extras)}
    )
    arguments = [
        argument for argv in sandbox.synchronize()["install_commands"] for argument in argv
    ]
    assert [
        argument for argument in arguments if argument.startswith(("alpha", "beta", "gamma"))
    ] == expected


@pytest.mark.parametrize(
    "content", ["", "[", "[]", 'project = 1\n"', '{"workspaces": 1, "dependencies": 2}']
)
def test_malformed_manifests_do_not_fail_the_sync(checkout, content):
    names = (
        "package.json",
        "pyproject.toml",
        "setup.py",
        "setup.cfg",
        "Cargo.toml",
        ".cargo/config.toml",
    )
    checkout.commit(dict.fromkeys(names, content))
    assert checkout.create_sandbox().synchronize()["install_commands"] == []


def test_fingerprint_changes_with_a_sibling_dependency(checkout):
    write_files(checkout.path.parent, {"lib/go.mod": "module lib\n"})
    sandbox = checkout.create_sandbox({"go.mod": "module a\nreplace lib => ../lib\n"})
    fingerprint = sandbox.synchronize()["fingerprint"]
    write_files(checkout.path.parent, {"lib/lib.go": "package lib\n"})
    assert sandbox.synchronize()["fingerprint"] != fingerprint


def test_sibling_dependency_resolves_while_it_is_declared(checkout):
    write_files(checkout.path.parent, {"lib/go.mod": "module lib\n"})
    sandbox = checkout.create_sandbox({"go.mod": "module a\nreplace lib => ../lib\n"})
    sandbox.synchronize()
    assert sandbox.run("cat", "../lib/go.mod") == "module lib"
    sandbox.track({"go.mod": "module a\n"})
    sandbox.synchronize()
    assert sorted(os.listdir(sandbox.path.parent)) == [".private", "project"]


def test_edit_of_a_sibling_dependency_changes_only_its_copy_until_the_next_hop(checkout):
    files = {"lib/go.mod": "replace base => ../base\n", "lib/.git/HEAD": "", "base/a.go": "kept"}
    write_files(checkout.path.parent, files)
    sandbox = checkout.create_sandbox({"go.mod": "module a\nreplace lib => ../lib\n"})
    sandbox.synchronize()
    sandbox.run(
        "sh", "-c", "test ! -e ../lib/.git && echo edited | tee ../base/a.go ../base/new.go"
    )
    assert [file.read_text() for file in (checkout.path.parent / "base").iterdir()] == ["kept"]
    sandbox.synchronize()
    assert sandbox.run("sh", "-c", "cat ../base/*") == "kept"


def format_build_system(requirement, backend):
    return f'[build-system]\nrequires = {json.dumps(requirement.split())}\nbuild-backend = "{backend}"\n'


SETUPTOOLS = format_build_system("setuptools", "setuptools.build_meta")
SETUPTOOLS_PATH = f'{SETUPTOOLS}[tool.setuptools.packages.find]\nwhere = ["lib"]\n'
HATCHLING = format_build_system("hatchling editables", "hatchling.build")
HATCHLING += '[tool.hatch.build]\npackages = ["lib/calc"]\n'
PDM = format_build_system("pdm-backend editables", "pdm.backend")
PDM += '[tool.pdm.build]\npackage-dir = "lib"\n'
POETRY = format_build_system("poetry-core", "poetry.core.masonry.api")
POETRY += '[tool.poetry]\npackages = [{include = "calc", from = "lib"}]\n'
EDITABLE_INSTALLS = {
    "setuptools-path": SETUPTOOLS_PATH,
    "setuptools-finder": f'{SETUPTOOLS}[tool.setuptools]\npackages = ["calc"]\n'
    'package-dir = {calc = "lib/calc"}\n',
    "setuptools-strict": SETUPTOOLS_PATH,
    "not-editable": SETUPTOOLS_PATH,
    "hatchling": HATCHLING,
    "hatchling-exact": f"{HATCHLING}dev-mode-exact = true\n",
    "flit": format_build_system("flit_core", "flit_core.buildapi"),
    "pdm": PDM,
    "pdm-editables": f'{PDM}editable-backend = "editables"\n',
    "poetry": POETRY,
    "uv": format_build_system("uv_build", "uv_build")
    + '[tool.uv.build-backend]\nmodule-root = "lib"\n',
}


@pytest.mark.interop
@pytest.mark.parametrize("backend", EDITABLE_INSTALLS)
def test_build_backend_install_imports_the_sandbox_code(checkout, backend):
    package = "src/calc" if backend == "flit" else "lib/calc"
    pyproject = format_pyproject(tail=f'description = ""\n{EDITABLE_INSTALLS[backend]}')
    checkout.commit({"pyproject.toml": pyproject, f"{package}/__init__.py": "VALUE = 1\n"})
    create_venv(checkout, checkout.path / ".venv")
    if backend in ("hatchling-exact", "pdm-editables"):
        checkout.run(get_installed_path("uv/bin/uv"), "pip", "install", "editables")
    options = {"setuptools-strict": ["-Ceditable_mode=strict", "-e"], "not-editable": []}
    checkout.run(
        get_installed_path("uv/bin/uv"), "pip", "install", *options.get(backend, ["-e"]), "."
    )
    assert checkout.run(".venv/bin/python", "-Ic", PRINT_VALUE) == "1"
    expected = read_tree(checkout.path)
    sandbox = checkout.create_sandbox(
        {
            f"{package}/__init__.py": "from calc.added import VALUE\n",
            f"{package}/added.py": "VALUE = 2\n",
        }
    )
    result = sandbox.synchronize()
    assert (result["install_commands"], result["foreign_code_reason"]) == ([], None)
    assert sandbox.run("python", "-Ic", PRINT_VALUE) == "2"
    assert read_tree(checkout.path) == expected


@pytest.mark.interop
def test_extension_module_is_rebuilt_from_the_sandbox_sources(checkout):
    source = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "calc"};
PyMODINIT_FUNC PyInit_calc(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "VALUE", %d);
    return module;
}
"""
    settings = '[tool.setuptools]\next-modules = [{name = "calc", sources = ["calc.c"]}]\n'
    checkout.commit(
        {"pyproject.toml": format_pyproject(tail=SETUPTOOLS + settings), "calc.c": source % 1}
    )
    create_venv(checkout, checkout.path / ".venv")
    add_to_path(checkout, get_installed_path("uv/bin"))
    checkout.run("uv", "pip", "install", "-e", ".")
    sandbox = checkout.create_sandbox({"calc.c": source % 2})
    sandbox.synchronize()
    sandbox.install()
    assert sandbox.run("python", "-c", PRINT_VALUE) == "2"
    assert checkout.run(".venv/bin/python", "-c", PRINT_VALUE) == "1"


@pytest.mark.interop
@pytest.mark.parametrize("environment", ["venv", "venv-with-pip", "overlay"])
def test_pip_install_is_private_and_reverted(checkout, environment):
    create_wheels(checkout, "alpha", "beta")
    checkout.commit({"requirements.txt": ""})
    if environment != "overlay":
        options = ["--without-pip"] if environment == "venv" else []
        checkout.run(BASE_PYTHON, "-m", "venv", *options, ".venv")
    expected = read_tree(checkout.path)
    sandbox = checkout.create_sandbox({"requirements.txt": "alpha\n"})
    sandbox.synchronize()
    sandbox.install()
    # If `pip` were the user's, it would stop here instead of changing the interpreter.
    sandbox.run("pip", "install", "--require-virtualenv", "beta")
    locate = "import alpha, beta; print(alpha.__file__, beta.__file__)"
    paths = sandbox.run("python", "-c", locate).split()
    assert all(path.startswith(str(sandbox.path.parent)) for path in paths)
    sandbox.synchronize()
    assert not any(map(os.path.exists, paths))
    assert read_tree(checkout.path) == expected


@pytest.mark.interop
@pytest.mark.parametrize("state", ["locked", "unlocked", "fresh-clone"])
def test_uv_installs_an_added_dependency(checkout, state):
    create_wheels(checkout, "alpha", "beta", "gamma")
    add_to_path(checkout, get_installed_path("uv/bin"))
    groups = (
        '[project.optional-dependencies]\nfast = ["beta"]\n[dependency-groups]\ndev = ["gamma"]\n'
    )
    checkout.commit({"pyproject.toml": format_pyproject(tail=groups)})
    checkout.run("uv", "sync", "--extra", "fast")
    checkout.commit({})
    sandbox = checkout.create_sandbox()
    assert sandbox.synchronize()["install_commands"] == []
    sandbox.run("uv", "add", "--frozen" if state == "unlocked" else "--no-sync", "alpha")
    if state == "fresh-clone":
        shutil.rmtree(checkout.path / ".venv")
        for name in ("pyproject.toml", "uv.lock"):
            shutil.copy(sandbox.path / name, checkout.path)
    expected = read_tree(checkout.path)
    lock = (sandbox.path / "uv.lock").read_text()
    sandbox.synchronize()
    sandbox.install()
    sandbox.run(
        "python", "-c", "import alpha, gamma" + ("" if state == "fresh-clone" else ", beta")
    )
    assert (sandbox.path / "uv.lock").read_text() == lock
    assert read_tree(checkout.path) == expected


@pytest.mark.interop
def test_poetry_environment_is_cloned_and_updated(checkout):
    tools = checkout.base / "tools"
    create_venv(checkout, tools)
    checkout.run(get_installed_path("uv/bin/uv"), "pip", "install", "--python", tools, "poetry")
    checkout.env["PATH"] += f":{tools}/bin"
    checkout.env |= {
        "POETRY_CACHE_DIR": str(checkout.base / "cache"),
        "POETRY_KEYRING_ENABLED": "false",
    }
    create_wheels(checkout, "alpha")
    checkout.commit(
        {"pyproject.toml": format_pyproject(tail=POETRY), "lib/calc/__init__.py": "VALUE = 1\n"}
    )
    checkout.run("poetry", "install")
    checkout.commit({})
    expected = read_tree(checkout.base / "cache/virtualenvs")
    sandbox = checkout.create_sandbox({"lib/calc/__init__.py": "import alpha; VALUE = 2\n"})
    assert sandbox.synchronize()["install_commands"] == []
    sandbox.run("poetry", "add", "--lock", checkout.base / "wheels/alpha-1-py3-none-any.whl")
    sandbox.synchronize()
    sandbox.install()
    assert sandbox.run("poetry", "run", "python", "-Ic", PRINT_VALUE) == "2"
    assert read_tree(checkout.base / "cache/virtualenvs") == expected


def create_node_workspace(checkout, manager):
    """Commit and install a workspace with one package, and return the root manifest."""
    add_to_path(checkout, get_installed_path("runners/node_modules/.bin"))
    if manager == "yarn":
        checkout.run("npm", "install", "--prefix", checkout.base / "tools", "yarn")
        add_to_path(checkout, checkout.base / "tools/node_modules/.bin")
        checkout.env["YARN_REGISTRY"] = checkout.run("npm", "config", "get", "registry")
    manifest = {
        "private": True,
        "dependencies": {"core": "workspace:*" if manager == "pnpm" else "*", "semver": "7.6.0"},
    }
    files = {
        "packages/core/package.json": '{"name": "core", "version": "1.0.0"}',
        "packages/core/index.js": "exports.value = 1\n",
    }
    if manager == "pnpm":
        files["pnpm-workspace.yaml"] = "packages:\n  - packages/*\n"
    else:
        manifest["workspaces"] = ["packages/*"]
    checkout.commit(files | {"package.json": json.dumps(manifest)})
    checkout.run(manager, "install")
    checkout.commit({})
    return manifest


@pytest.mark.interop
@pytest.mark.parametrize("manager", ["npm", "pnpm"])
def test_node_workspace_uses_the_sandbox_code(checkout, manager):
    create_node_workspace(checkout, manager)
    expected = read_tree(checkout.path)
    sandbox = checkout.create_sandbox({"packages/core/index.js": "exports.value = 2\n"})
    assert sandbox.synchronize()["install_commands"] == []
    assert str(checkout.path) not in str(read_tree(sandbox.path))
    assert sandbox.run(manager, "exec", "--", "node", "-p", "require('core').value") == "2"
    sandbox.run(manager, "install")
    sandbox.run("sh", "-c", "echo >>node_modules/semver/index.js")
    assert read_tree(checkout.path) == expected


@pytest.mark.interop
@pytest.mark.parametrize("state", ["locked", "unlocked", "merged"])
@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn"])
def test_node_manager_installs_an_added_dependency(checkout, manager, state):
    manifest = create_node_workspace(checkout, manager)
    manifest["dependencies"]["ms"] = "2.1.3"
    sandbox = checkout.create_sandbox({"package.json": json.dumps(manifest)})
    sandbox.synchronize()
    if state != "unlocked":
        sandbox.run(manager, "install", *(["--no-frozen-lockfile"] if manager == "pnpm" else []))
        sandbox.run("git", "add", "-u")
    if state == "merged":
        for name in checkout.list_files():
            shutil.copy(sandbox.path / name, checkout.path / name)
    expected = read_tree(checkout.path)
    sandbox.synchronize()
    assert not (sandbox.path / "node_modules/ms").exists()
    sandbox.install()
    assert sandbox.run("node", "-p", "require('ms')('1s') + require('core').value") == "1001"
    assert sandbox.run("git", "diff", "--name-only") == ""
    assert (sandbox.path / "node_modules/ms/index.js").stat().st_nlink == 1
    assert read_tree(checkout.path) == expected


def format_rust_main(value):
    return f'fn main() {{ println!("{{}}", {value}) }}\n'


@pytest.mark.interop
@pytest.mark.parametrize(
    "setting",
    ["CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR", "CARGO_BUILD_BUILD_DIR", "config", "default"],
)
def test_cargo_does_not_run_the_artifacts_of_another_tree(checkout, setting):
    shared = checkout.base / "shared"
    if setting == "config":
        write_files(checkout.base, {".cargo/config.toml": '[build]\ntarget-dir = "shared"\n'})
    elif setting != "default":
        checkout.env[setting] = str(shared)
    checkout.commit({"Cargo.toml": CARGO_MANIFEST, "src/main.rs": format_rust_main(1)})
    sandbox = checkout.create_sandbox({"src/main.rs": format_rust_main(2)})
    assert checkout.run("cargo", "run") == "1"
    sandbox.synchronize()
    assert sandbox.run("cargo", "run") == "2"
    assert checkout.run("cargo", "run") == "1"


@pytest.mark.interop
def test_cargo_cache_survives_but_follows_backdated_sources(checkout):
    write_files(
        checkout.path.parent,
        {"lib/Cargo.toml": CARGO_MANIFEST.replace("calc", "lib"), "lib/src/lib.rs": ""},
    )
    checkout.commit(
        {
            "Cargo.toml": CARGO_MANIFEST + '[dependencies]\nlib = { path = "../lib" }\n',
            "src/main.rs": format_rust_main('include!("generated.rs")'),
            "src/generated.rs": "1",
        }
    )
    sandbox = checkout.create_sandbox()
    sandbox.synchronize()
    assert sandbox.run("cargo", "run") == "1"
    assert "target" in sandbox.synchronize()["copied"]
    assert '"fresh":false' not in sandbox.run("cargo", "build", "--message-format=json")
    write_files(checkout.path, {"src/generated.rs": "2"})
    sandbox.synchronize()
    assert sandbox.run("cargo", "run") == "2"
    sandbox.track({"src/main.rs": format_rust_main(3)})
    os.utime(sandbox.path / "src/main.rs", (1e9, 1e9))
    sandbox.synchronize()
    assert sandbox.run("cargo", "run") == "3"


@pytest.mark.interop
def test_maturin_install_is_rebuilt_from_the_sandbox_sources(checkout):
    settings = format_build_system("maturin", "maturin") + '[tool.maturin]\nbindings = "bin"\n'
    checkout.commit(
        {
            "pyproject.toml": format_pyproject(tail=settings),
            "Cargo.toml": CARGO_MANIFEST,
            "src/main.rs": format_rust_main(1),
        }
    )
    create_venv(checkout, checkout.path / ".venv")
    add_to_path(checkout, get_installed_path("uv/bin"))
    checkout.run("uv", "pip", "install", "-e", ".")
    sandbox = checkout.create_sandbox({"src/main.rs": format_rust_main(2)})
    sandbox.synchronize()
    sandbox.install()
    assert (sandbox.run("calc"), checkout.run(".venv/bin/calc")) == ("2", "1")
