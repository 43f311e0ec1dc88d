"""Imports point one way, down `LAYER_ORDER`, and client commands make few."""

import ast
import re
import sys

from harness import PROJECT

MODULES = {path.stem: path for path in PROJECT.glob("*swarm*.py")}
# A module imports at run time only from those after it.
LAYER_ORDER = [
    "onlyne_swarm",
    "swarm_commands",
    "swarm_agent_llm",
    "swarm_agent_steps",
    "swarm_tools",
    "swarm_starter",
    "swarm_doctor",
    "swarm_prune",
    "swarm_tui",
    "swarm_tui_render",
    "swarm_report",
    "swarm_format",
    "swarm_cli",
    "swarm_server",
    "swarm_client",
    "swarm_operations",
    "swarm_queries",
    "swarm_jobs",
    "swarm_backlog",
    "swarm_gate",
    "swarm_merge",
    "swarm_review",
    "swarm_verification",
    "swarm_sandbox",
    "swarm_git",
    "swarm_sandbox_files",
    "swarm_dependencies",
    "swarm_test_detection",
    "swarm_test_results",
    "swarm_board",
    "swarm_scheduler",
    "swarm_admission",
    "swarm_workspaces",
    "swarm_hop",
    "swarm_continuation",
    "swarm_prompt",
    "swarm_terminal_slurm",
    "swarm_terminal_window",
    "swarm_terminal",
    "swarm_channel_onlyne",
    "swarm_channel",
    "swarm_store",
    "swarm_events",
    "swarm_ledger",
    "swarm_output",
    "swarm_secrets",
    "swarm_tree",
    "swarm_config",
    "swarm_agents",
    "swarm_streams",
    "swarm_isolation",
    "swarm_process",
    "swarm_runner",
    "swarm_validation",
    "swarm_proto",
    "swarm_rpc",
    "swarm_task",
    "swarm_paths",
    "swarm_text",
    "swarm_errors",
]


def iterate_imports(node):
    """Yield lazy imports too, but not those that only the type checker follows."""
    if isinstance(node, ast.ImportFrom):
        yield node.module
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iterate_imports(child)


def test_every_module_is_in_the_layer_order():
    assert sorted(LAYER_ORDER) == sorted(MODULES)


def test_imports_point_down():
    upward_imports = [
        (name, imported)
        for index, name in enumerate(LAYER_ORDER)
        for imported in sorted(set(iterate_imports(ast.parse(MODULES[name].read_text()))))
        if imported in LAYER_ORDER[:index]
    ]
    assert upward_imports == []


def test_hop_commands_import_no_library_except_docopt(swarm):
    swarm.write_template("a", ["true"])
    swarm.start().command = [sys.executable, "-X", "importtime", *swarm.command[1:]]
    for arguments in (["submit", "--to", "a", "x"], ["status"]):
        loaded = set(re.findall(r"(?m)\| +(\w+)$", swarm.run_cli(*arguments).stderr))
        project_modules = loaded & set(MODULES)
        assert loaded - project_modules - sys.stdlib_module_names - {
            "sitecustomize",
            "usercustomize",
        } == {"docopt"}
        assert not loaded & {"sqlite3", "socket", "subprocess", "swarm_ledger"}


def test_scheduler_without_sandboxes_does_not_load_their_modules(swarm):
    swarm.write_template("a", ["true"])
    swarm.command = [sys.executable, "-X", "importtime", *swarm.command[1:]]
    assert swarm.start().run_task("a")["result"] == ""
    loaded = set(re.findall(r"(?m)\| +(\w+)$", (swarm.base / "stderr").read_text()))
    assert "swarm_hop" in loaded
    assert not loaded & {"swarm_git", "swarm_sandbox", "swarm_merge", "hashlib", "tomlkit"}
